"""What every reader returns, and the parts that they build it from."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from treeopt.adapters.predicting import no_warnings
from treeopt.adapters.rounding import Rounding
from treeopt.errors import UnsupportedModelError
from treeopt.model import links
from treeopt.model.ensemble import FLOAT32_MAX, Ensemble
from treeopt.model.feature import Feature
from treeopt.model.labels import python_labels
from treeopt.model.links import Link
from treeopt.model.outputs import AnyOutput, Output, weighted_sum
from treeopt.model.table import Table

# A booster's wrapper predicts the second class where the link is over one half, whatever it is.
HALFWAY: dict[Link | None, float] = {
    None: 0.5,
    links.sigmoid: 0.0,
    links.step: 0.0,
    links.exp: math.log(0.5),
    links.expm1: math.log1p(0.5),
    links.softplus: math.log(math.expm1(0.5)),
    links.signed_square: math.sqrt(0.5),
}

# The labels of a feature for which neither the model nor the user has given any.
NOT_STORED = ("(labels not stored)",)


class Given(NamedTuple):
    """What the user tells about a model's input."""

    table: Table | None  # rows of it
    labels: Mapping[int, Sequence[Hashable]] = {}  # by column, to be added if the model takes them


class Reading(NamedTuple):
    """A model's trees, under the names that it stores, and its own way to predict."""

    ensemble: Ensemble
    rounding: Rounding
    predict: Callable[[Any], Any] | None  # its public method, for rows in the ensemble's form
    takes_array: bool = False  # that method gives the same for an array of numbers as for a frame
    dtype: type = np.float64  # of its predictions
    margins: tuple[AnyOutput, ...] = ()  # its `decision_function`, unless that is just the scores


class Head(NamedTuple):
    """The fields of an `Ensemble` that lead from scores to predictions, in their order there."""

    outputs: tuple[AnyOutput, ...]
    classes: tuple[Hashable, ...] | None = None
    decision: np.ndarray | None = None
    decided_by: tuple[AnyOutput, ...] = ()


def separate_head(
    n_scores: int, link: Link | None = None, classes: Any = None, scale: float = 1.0
) -> Head:
    """One output for each score; with `classes`, the highest wins."""
    return _head([Output(row, link) for row in scale * np.eye(n_scores)], classes)


def softmax_head(n_scores: int, classes: Any = None) -> Head:
    outputs = [Output(row, softmax=index) for index, row in enumerate(np.eye(n_scores))]
    return _head(outputs, range(n_scores) if classes is None else classes)


def binary_head(
    classes: Any, link: Link | None = links.sigmoid, scale: float = 1.0, boundary: float = 0.0
) -> Head:
    """Two classes from one score. The second is predicted where the score is over `boundary`."""
    first = Output(
        np.array([-scale]), link if link is links.sigmoid else partial(links.complement, link)
    )
    decision = np.array([[0.0, boundary], [1.0, 0.0]])
    return Head((first, Output(np.array([scale]), link)), python_labels(classes), decision)


def blended_head(outputs: Sequence[AnyOutput], classes: Any = None) -> Head:
    """Any outputs; with `classes`, the highest wins. Of two classes, only the second's is given."""
    if classes is None:
        return Head(tuple(outputs))
    if len(classes) > 2:
        return _head(outputs, classes)._replace(decided_by=tuple(outputs))
    both = weighted_sum([(-1, outputs[0])], 1.0), outputs[0]
    return Head(
        both, python_labels(classes), *threshold_rule(outputs[0], 1, math.nextafter(0.5, 1))
    )


def threshold_rule(
    output: AnyOutput, index: int, least: float
) -> tuple[np.ndarray, tuple[AnyOutput, ...]]:
    """The last two fields of a head that predicts one of two classes where `output >= least`."""
    low, high = -FLOAT32_MAX, FLOAT32_MAX  # rows of a problem need a finite limit
    while low < (middle := low / 2 + high / 2) < high:
        value = middle if output.link is None else output.link(np.array([middle]))[0]
        low, high = (low, middle) if value >= least else (middle, high)
    level = output._replace(link=None)
    weights, basis = (level.weights, ()) if isinstance(level, Output) else (np.ones(1), (level,))
    decision = np.zeros((2, len(weights) + 1))
    decision[index, :-1], decision[1 - index, -1] = weights, low if index else high
    return decision, basis


def with_head(ensemble: Ensemble, head: Head) -> Ensemble:
    return replace(ensemble, **head._asdict())


def _head(outputs: Sequence[AnyOutput], classes: Any) -> Head:
    if classes is None:
        return Head(tuple(outputs))
    return Head(tuple(outputs), python_labels(classes), np.eye(len(outputs), len(outputs) + 1))


def alike_features(names: Sequence[Hashable], like: Feature) -> list[Feature]:
    """Features that differ only in name. Wide models make this worth doing without a loop."""
    fields = zip(names, *map(repeat, like[1:]), strict=False)
    return list(map(tuple.__new__, repeat(Feature), fields))


def fitted_names(model: Any) -> tuple[Hashable, ...] | None:
    """The names of the frame that a scikit-learn estimator was fitted on."""
    names = getattr(model, "feature_names_in_", None)
    return None if names is None else python_labels(names)


def public_method(model: Any) -> Callable[..., Any]:
    """The method of an estimator whose result treeopt optimises."""
    return getattr(model, "predict_proba", model.predict)


def all_outputs(predicted: np.ndarray, n_outputs: int) -> np.ndarray:
    """A booster's predictions, with a column added for the first class of a binary model."""
    is_binary = predicted.ndim == 1 and n_outputs == 2
    return np.column_stack([1 - predicted, predicted]) if is_binary else predicted


def accepts_missing(method: Any, width: int, sparse: bool = False) -> bool:
    """Whether a scikit-learn method takes NaN, which varies with its settings and version."""
    row = np.full((1, width), np.nan)
    with no_warnings():
        try:
            method(csr_matrix(row) if sparse else row)
        except ValueError:
            return False
    return True


def refuse_stored_zeros(table: Table, wrapper: str) -> None:
    """For xgboost within another model, which may or may not hand on a sparse matrix's zeros."""
    if table.sparse and table.stores_zeros().any():
        raise UnsupportedModelError(
            f"`{table.name}` stores some of its zeros, which xgboost tells from absent entries, "
            f"and treeopt cannot follow that through {wrapper}. Call `eliminate_zeros()` on it, "
            "and refit."
        )


def unfitted(model: Any) -> UnsupportedModelError:
    return UnsupportedModelError(f"This {type(model).__name__} is not fitted. Call `fit` first.")


def unknown_format(library: str, found: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This {library} model has {found}, which this version of treeopt does not know and will "
        f"not guess at. Upgrade treeopt, or fit the model with a {library} version that it lists."
    )
