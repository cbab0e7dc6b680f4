"""Reading a TransformedTargetRegressor, whose inverse transform becomes part of the link."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treeopt.adapters.pipeline.monotone import direction_of
from treeopt.adapters.pipeline.tracing import AFFINE, CURVED, FUNCTION
from treeopt.adapters.predicting import no_warnings
from treeopt.adapters.reading import Given, Reading
from treeopt.adapters.registry import kind_of, read_member
from treeopt.adapters.rounding import (
    Rounding,
    largest_score,
    shifted_relative,
    sum_rounding,
    unit_roundoff,
)
from treeopt.errors import UnsupportedModelError
from treeopt.model.ensemble import Ensemble
from treeopt.model.links import Link
from treeopt.model.outputs import is_linear, through, weighted_sum
from treeopt.model.trees import leaf_extent, tree_sizes

_HUGE = float(np.finfo(np.float64).max)
_NODE_LIMIT = 100_000  # for bounding the predictions; a limit of time would not repeat


@dataclass(frozen=True)
class _Inverse:
    """The inverse transform of one output as a rising link, held level outside its range."""

    steps: tuple[Any, ...]
    link: Link | None  # the regressor's own, which comes first
    column: int
    width: int
    dtype: Any  # of the regressor's predictions, in which the transformers then compute
    direction: int = 1
    low: float = -_HUGE
    high: float = _HUGE

    def __call__(self, score: np.ndarray) -> np.ndarray:
        score = np.asarray(score, np.float64) * self.direction
        inner = score if self.link is None else self.link(score)
        values = np.clip(inner, self.low, self.high).ravel()
        for step in self.steps if len(values) else ():  # scikit-learn refuses an empty array
            values = self.undo(step, values)
        return values.astype(np.float64).reshape(score.shape)

    def undo(self, step: Any, values: np.ndarray) -> np.ndarray:
        most = np.finfo(self.dtype).max
        rows = np.repeat(np.clip(values, -most, most).astype(self.dtype)[:, None], self.width, 1)
        with no_warnings():
            return np.asarray(step.inverse_transform(rows))[:, self.column]

    def oriented(self) -> "_Inverse":
        """With its direction found. Raises TypeError unless it is monotone over its range."""
        ends, direction = np.array([self.low, self.high]), 1
        for step in self.steps:
            if _kind(step) == FUNCTION and step.inverse_func is not None:
                direction *= direction_of(step.inverse_func, step.inv_kw_args, *np.sort(ends)) or 1
            ends = self.undo(step, ends)
            if np.isnan(ends).any():
                raise TypeError("it is not defined at an end")
        return replace(self, direction=direction)


def read_transformed_target(model: Any, given: Given) -> Reading:
    inner = read_member(model.regressor_, given, "the regressor of the TransformedTargetRegressor")
    ensemble, steps = inner.ensemble, _steps(model.transformer_)
    inverses = [
        _Inverse(steps, output.link, column, len(ensemble.outputs), inner.dtype)
        for column, output in enumerate(ensemble.outputs)
    ]
    is_plain = all(map(is_linear, ensemble.outputs))
    if is_plain and all(_kind(step) in AFFINE for step in steps):
        return _rescaled(inner, inverses)._replace(predict=model.predict)
    inverses = [_monotone(inverse, ensemble) for inverse in inverses]
    outputs = tuple(
        through(inverse, weighted_sum([(inverse.direction, output._replace(link=None))]))
        for output, inverse in zip(ensemble.outputs, inverses, strict=True)
    )
    # Fewer trees might predict outside a range that was found for all of them.
    rounds = ensemble.rounds if all(inverse.high == _HUGE for inverse in inverses) else None
    ensemble = replace(ensemble, outputs=outputs, rounds=rounds)
    return Reading(ensemble, inner.rounding, model.predict, dtype=inner.dtype)


def _kind(step: Any) -> str | None:
    return kind_of(step, {*AFFINE, *CURVED, FUNCTION, "sklearn.Pipeline"}, ("inverse_transform",))


def _steps(transformer: Any) -> tuple[Any, ...]:
    """The transformers in the order in which they are undone."""
    steps, waiting = [], [transformer]
    while waiting:
        step = waiting.pop()
        if _kind(step) is None:
            raise UnsupportedModelError(
                f"The inverse of {type(step).__name__}, in the TransformedTargetRegressor, cannot "
                "be shown to be monotone. Use a scaler, a power or quantile transform, or `func`."
            )
        if _kind(step) == "sklearn.Pipeline":
            waiting += [part for _, part in step.steps if part not in (None, "passthrough")]
        else:
            steps.append(step)
    return tuple(steps)


def _rescaled(inner: Reading, inverses: list[_Inverse]) -> Reading:
    """Fold an affine inverse into the leaves, so that the model stays linear for the solvers."""
    ensemble, trees = inner.ensemble, inner.ensemble.trees
    far = 2.0**200  # so far out that the shift does not blur the slope
    shift, at_far = np.transpose(
        [replace(i, dtype=np.float64)(np.array([0, far])) for i in inverses]
    )
    slope = (at_far - shift) / far
    is_wide = trees.value.shape[1] > 1
    factor = slope if is_wide else slope[np.repeat(trees.score, tree_sizes(trees)), None]
    trees, base = trees._replace(value=trees.value * factor), ensemble.base * slope + shift
    added = np.abs(ensemble.base * slope) + np.abs(shift)
    # Each step of the inverse scales and shifts, in the regressor's precision.
    of_inverse = 4 * (len(inverses[0].steps) + 1) * unit_roundoff(inner.dtype)
    ours = sum_rounding(trees, base)
    absolute = inner.rounding.absolute * slope.max() + of_inverse * largest_score(trees, added)
    relative = shifted_relative(inner.rounding.relative + of_inverse, added, trees, base)
    rounding = Rounding(float(absolute) + ours.absolute, relative + ours.relative)
    return Reading(
        replace(ensemble, trees=trees, base=base), rounding, inner.predict, dtype=inner.dtype
    )


def _monotone(inverse: _Inverse, ensemble: Ensemble) -> _Inverse:
    """The inverse on the widest of three ranges over which it can be shown to be monotone."""
    for find_range in (_any_range, _range_of_leaves, _range_by_search):
        low, high = find_range(ensemble, inverse.column)
        try:
            return replace(inverse, low=low, high=high).oriented()
        except TypeError as error:
            reason = error
    raise UnsupportedModelError(
        "The inverse transform of the TransformedTargetRegressor cannot be shown to be monotone "
        f"from {low:.6g} to {high:.6g}, where its regressor may predict: {reason}. Use an inverse "
        "that is, or optimise `regressor_` itself."
    )


def _any_range(ensemble: Ensemble, index: int) -> tuple[float, float]:
    return -_HUGE, _HUGE


def _range_of_leaves(ensemble: Ensemble, index: int) -> tuple[float, float]:
    trees, output = ensemble.trees, ensemble.outputs[index]
    scores = np.array([ensemble.base, ensemble.base])
    columns = trees.score[:, None] + np.arange(trees.value.shape[1])
    for total, extreme in zip(scores, leaf_extent(trees), strict=True):
        np.add.at(total, columns, extreme)
    least, most = scores
    return float(output.highest(most, least)), float(output.highest(least, most))


def _range_by_search(ensemble: Ensemble, index: int) -> tuple[float, float]:
    """Summed extremes are loose for boosting, so this alone among the readers calls the search."""
    import treeopt

    takes_missing = [i for i, feature in enumerate(ensemble.features) if feature.accepts_missing]
    options: Any = {"output": index, "allow_missing": takes_missing, "progress": False}
    search = treeopt.Search(node_limit=_NODE_LIMIT)
    low, high = (
        treeopt.optimize(ensemble, sense, solver=search, gap=0.1, threads=1, **options).bound
        for sense in ("min", "max")
    )
    return low, high
