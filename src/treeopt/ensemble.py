"""A model as treeopt sees it: features, trees, and the way from leaves to a prediction."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treeopt.trees import Trees


class Feature(NamedTuple):
    """One input column of a model."""

    name: Hashable  # spelled as in `data` if given; the column's index if the model has no names
    categories: tuple[Hashable, ...] | None = None  # labels by code; None for a number
    accepts_missing: bool = True
    low: float = -math.inf  # the numbers that the model's `predict` accepts, ends included
    high: float = math.inf
    sentinel: float | None = None  # a number other than 0 that stands for missing
    hole: tuple[float, float] | None = None  # the numbers that count as that sentinel


class Output(NamedTuple):
    """One predicted number: `link(weights @ scores)`, or one class of `softmax(scores)`."""

    weights: np.ndarray  # (scores,)
    link: Callable[[np.ndarray], np.ndarray] | None = None  # never falling; None is the identity
    softmax: int | None = None  # the class's score; then `weights` and `link` do not apply


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A tree ensemble, read once so that it can be solved often.

    An *encoded* matrix is float64, shape (rows, features), with category codes and NaN.
    """

    features: tuple[Feature, ...]
    trees: Trees
    base: np.ndarray  # (scores,)
    outputs: tuple[Output, ...]
    classes: tuple[Hashable, ...] | None = None  # a classifier's label for each output

    @classmethod
    def from_model(cls, model: Any, data: Any = None) -> "Ensemble":
        raise NotImplementedError

    def output_index(self, output: Hashable | None) -> int:
        """Resolve the user's `output=` argument."""
        raise NotImplementedError

    def scores(self, encoded: np.ndarray) -> np.ndarray:
        """The float64 sums of leaves, shape (rows, scores)."""
        raise NotImplementedError
