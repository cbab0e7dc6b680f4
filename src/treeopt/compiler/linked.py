"""A prediction as a rising function of something that a row can hold."""

import math
from functools import cached_property

import numpy as np

from treeopt.compiler.formulas import Formula, ModelOutput
from treeopt.compiler.layout import Layout
from treeopt.core.tolerances import LINK_ROUNDING, SOLVER_FEASIBILITY, SUM_ROUNDING
from treeopt.problem.bounds import score_spans
from treeopt.problem.operations import first_reaching
from treeopt.problem.structure import Rows, Softmax

_LEAST_LOG = -745.0  # exp() of anything less is 0


class LinkedScore:
    """A formula of one model output, or of several without links, as a function of its *level*.

    The level is a signed sum of scores, or the signed logarithm of a softmax. The formula never
    falls as the level rises, so a limit on the one is a limit on the other.
    """

    def __init__(self, layout: Layout, formula: Formula) -> None:
        self.formula, self._forest = formula, layout.forest
        first, coefficient = next(iter(formula.outputs.items()))
        self.scale, self._sign = abs(coefficient), math.copysign(1.0, coefficient)
        self._link, fitted = first.plain.link, first.source.fitted
        self.softmax: Softmax | None = None
        self.weights = np.zeros(len(layout.forest.base))
        # How far the models' own arithmetic can move the level: at any input, and as a share of
        # the leaves that one input reaches.
        self.rounding = 0.0
        self.relative_rounding = max(o.source.fitted.relative_rounding for o in formula.outputs)
        if (chosen := first.plain.softmax) is not None:
            units = np.eye(len(fitted.ensemble.base))
            classes = [layout.score_weights(first.source, unit).argmax() for unit in units]
            self._link, self.rounding = np.exp, 2 * fitted.rounding
            self.softmax = Softmax(0, self._sign, np.array(classes, np.int32), chosen)
            return
        for output, own in formula.outputs.items():
            factor, weights = own / self.scale, output.plain.weights
            self.weights += factor * layout.score_weights(output.source, weights)
            self.rounding += output.source.fitted.rounding * float(np.abs(factor * weights).sum())

    @property
    def is_linear(self) -> bool:
        return self._link is None

    @property
    def link_rounding(self) -> float:
        """The share by which the model's link is off. One that sums in float32 links so too."""
        if self.is_linear or self.relative_rounding < LINK_ROUNDING / 16:
            return SUM_ROUNDING
        return LINK_ROUNDING

    @cached_property
    def span(self) -> tuple[float, float]:
        """Bounds on the level. A link need only be monotone between them."""
        if self.softmax is not None:
            return (_LEAST_LOG, 0.0) if self._sign > 0 else (0.0, -_LEAST_LOG)
        low, high = score_spans(self._forest, self.weights)
        return float(low), float(high)

    def level(self, scores: np.ndarray) -> np.ndarray:
        """The level for the problem's scores, along the last axis. More may follow them."""
        if self.softmax is not None:
            return self.softmax.value(scores)
        return scores[..., : len(self.weights)] @ self.weights

    def __call__(self, level: float) -> float:
        return float(self.values(np.array([level]))[0])

    def values(self, levels: np.ndarray) -> np.ndarray:
        output = self._sign * levels
        if self._link is not None:
            with np.errstate(all="ignore"):
                output = self._link(output)
        return self._sign * self.scale * output + self.formula.constant

    def least_level(self, value: float) -> float:
        """The level below which the formula is under `value`: -inf if never, inf if always."""
        low, high = self.span
        if self.is_linear and self(low) < value <= self(high):
            return (value - self.formula.constant) / self.scale
        return first_reaching(self.values, value, low, high)

    def written_to(self, rows: Rows, row: int) -> Rows:
        """The rows with the level in one that held no trees, whose weights are set in place."""
        rows.weights[row, : len(self.weights)] = self.weights
        if self.softmax is None:
            return rows
        return rows._replace(softmax=(*rows.softmax, self.softmax._replace(row=row)))


def output_at(
    layout: Layout, output: ModelOutput, scores: np.ndarray, side: np.ndarray | float = 0.0
) -> np.ndarray:
    """An output for the problem's scores, which have the shape (points, scores).

    With a `side` of 1 or -1, it is as high or as low as the model's own rounding can make it.
    """
    fitted = output.source.fitted
    if output.is_blend:
        units = np.eye(len(fitted.ensemble.base))
        weights = np.transpose([layout.score_weights(output.source, unit) for unit in units])
        own = scores[..., : len(weights)] @ weights
        error = np.expand_dims(side, -1) * (fitted.rounding + SOLVER_FEASIBILITY * np.abs(own))
        return output.definition.highest(own - error, own + error)
    linked = LinkedScore(layout, Formula({output: 1.0}))
    level = linked.level(scores)
    size = np.maximum(np.abs(level), np.abs(scores).max(axis=-1, initial=0.0))
    return linked.values(level + side * (linked.rounding + SOLVER_FEASIBILITY * size))
