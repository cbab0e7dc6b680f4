"""Readers that turn each library's fitted models into an `Ensemble`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treeopt.ensemble import Ensemble


class Fitted(NamedTuple):
    """An ensemble, with the way back to the model that it was read from."""

    ensemble: Ensemble
    to_input: Callable[[np.ndarray], Any]  # encoded rows, in the form that the model takes
    predict: Callable[[np.ndarray], np.ndarray]  # the model's own (rows, outputs) for encoded rows
    rounding: float  # how far the model's own arithmetic can move a score from its float64 sum


def read(model: Any, data: Any = None) -> Fitted:
    """Read a fitted model or an `Ensemble`; `data` is the user's argument as it was given."""
    raise NotImplementedError
