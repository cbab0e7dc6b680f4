"""What a model knows of one of its inputs."""

import math
from collections.abc import Hashable
from typing import NamedTuple


class Feature(NamedTuple):
    """One input column of a model."""

    name: Hashable  # spelled as in `data` if given; the column's index if neither has names
    categories: tuple[Hashable, ...] | None = None  # labels by code; None for a number
    accepts_missing: bool = True
    low: float = -math.inf  # the numbers that the model's `predict` accepts, ends included
    high: float = math.inf
    sentinel: float | None = None  # a number other than 0 that stands for missing
    hole: tuple[float, float] | None = None  # the numbers that count as that sentinel
    dropped: bool = False  # a pipeline discards it, so a table may hold anything there
    absent_is_missing: bool = False  # sparse input stores its zeros, and leaves out what is missing
    unseen: tuple[Hashable, ...] = ()  # of its labels, those that only the user has named
