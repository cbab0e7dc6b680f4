"""What it costs a row to move to each cell, and the value that it would take there.

The cells are those of the opened statement, so they hold every row as it is. A value that changes
must also keep to the user's own limits, which leave a part of each cell, or none.
"""

from typing import NamedTuple

import numpy as np

from treeopt.compiler.values import Values
from treeopt.core.jit import lean_kernel
from treeopt.explore.counterfactuals.question import Question
from treeopt.expressions.algebra import Expression
from treeopt.expressions.terms import Input
from treeopt.problem.cells import cell_features, locate
from treeopt.problem.structure import Cells, Problem
from treeopt.solve.task import Task


class Origins(NamedTuple):
    """Some rows; both fields have shape (rows, features)."""

    values: np.ndarray  # encoded
    is_frozen: np.ndarray  # bool: the value must stay

    def at(self, rows: np.ndarray | slice) -> "Origins":
        return Origins(self.values[rows], self.is_frozen[rows])


class _CostTerms(NamedTuple):
    """All that a cost depends on, apart from the row."""

    start: np.ndarray  # (features + 1,) each feature's first cell
    low: np.ndarray  # (cells,) the least value that a change may take; NaN for missing
    high: np.ndarray
    is_offered: np.ndarray  # (cells,) bool: whether there is such a value
    direction: np.ndarray  # (features,)
    slope: np.ndarray  # (features,) as in `DistanceTerm`
    step: np.ndarray
    is_squared: bool


class Moves:
    """The moves among the cells of a task, and of all others with its layout and its bounds."""

    def __init__(self, question: Question, task: Task) -> None:
        assert task.problem is not None
        self._cells, self._allowed = task.problem.cells, task.problem.allowed
        self._count, self._is_given = len(question.is_given), question.is_given
        self._is_fixed, self.n_cells = question.is_fixed, len(self._allowed)
        low, high, self._usual = np.full((3, len(self._allowed)), np.nan)
        is_offered = np.zeros(len(self._allowed), bool)
        if (offered := _offered(question, task)) is not None:
            cells = offered.cells
            own = np.flatnonzero(offered.allowed)
            feature = cell_features(cells)[own]
            typical = question.space.typical(np.arange(self._count))[feature]
            usual = question.domain.kinds.nearest(feature, typical)
            usual = usual.clip(cells.low[own], cells.high[own])
            cell = locate(self._cells, feature, usual)
            own, cell, usual = (part[cell >= 0] for part in (own, cell, usual))
            np.fmin.at(low, cell, cells.low[own])
            np.fmax.at(high, cell, cells.high[own])
            self._usual[cell], is_offered[cell] = usual, True
        start, term = self._cells.start[: self._count + 1], question.term
        slope = term.slope * (question.norm > 0)
        ends = start, low, high, is_offered & self._allowed
        is_number = ~self._cells.categorical[: self._count]
        self._label_moves = question.label_moves()
        direction = question.direction * is_number
        self._terms = _CostTerms(*ends, direction, slope, term.step, question.norm == 2)
        ranges = np.diff(question.space.extent, axis=0)[0]
        slope = is_number * self._is_given / np.where((ranges > 0) & (ranges < np.inf), ranges, 1)
        self._plain = self._terms._replace(slope=slope, step=1.0 * self._is_given, is_squared=False)

    def costs(self, origins: Origins, *, is_plain: bool = False) -> np.ndarray:
        """Shape (rows, cells); infinite for what a row cannot reach. Under L2 they are squares.

        With `is_plain` they are those of L1 without weights, which break ties.
        """
        cost = np.zeros((len(origins.values), len(self._allowed)))
        terms = self._plain if is_plain else self._terms
        _write_costs(terms, origins, self.own_cells(origins.values), cost)
        for feature, is_allowed in self._label_moves.items():
            own = slice(*self._cells.start[feature : feature + 2])
            before, after = origins.values[:, feature, None], self._cells.low[own]
            codes = (np.nan_to_num(side).astype(np.intp) for side in (before, after))
            is_ruled_out = ~is_allowed[tuple(codes)] | np.isnan(after)
            cost[:, own][is_ruled_out & ~np.isnan(before)] = np.inf
        return cost

    def own_cells(self, values: np.ndarray) -> np.ndarray:
        """The cell in which each value can stay as it is, or -1."""
        cell = locate(self._cells, np.arange(self._count), values)
        return np.where(self._allowed[cell] & self._is_given & ~self._is_fixed, cell, -1)

    def inputs(self, values: np.ndarray, cell: np.ndarray) -> np.ndarray:
        """The inputs in the given cells that are nearest to some rows, with any pinned features."""
        x, chosen = self._cells.low[cell], cell[:, : self._count]
        moved = np.clip(values, self._terms.low[chosen], self._terms.high[chosen])
        moved = np.where(np.isnan(values) | ~self._is_given, self._usual[chosen], moved)
        x[:, : self._count] = np.where(chosen == self.own_cells(values), values, moved)
        return x


def _offered(question: Question, task: Task) -> Problem | None:
    """The cells under the user's own limits, cut wherever the task's are. It has no trees."""
    statement, cells, resolver = question.statement, task.layout.cells, task.layout.resolver
    bounds = [
        constraint
        for constraint in statement.constraints
        if all(requirement.formula.is_bound for requirement in resolver.requirements(constraint))
    ]
    # The answers must survive being written down, as when their values enter an expression.
    numbers = [(Input(f.name), 1.0) for f in statement.space.features if f.categories is None]
    also, ends = [Expression(numbers)], [_ends(cells, len(question.is_given))]  # type: ignore[arg-type]
    statement = statement._replace(constraints=bounds, also=also, thresholds=ends, tolerances=None)
    return statement.task().problem


def _ends(cells: Cells, count: int) -> Values:
    """Where the cells of the first features meet."""
    feature = cell_features(cells)
    is_inner = (feature[:-1] == feature[1:]) & (feature[1:] < count) & ~np.isnan(cells.low[1:])
    return Values(feature[:-1][is_inner], cells.high[:-1][is_inner])


@lean_kernel
def _write_costs(terms: _CostTerms, origins: Origins, own: np.ndarray, cost: np.ndarray) -> None:
    for row in range(len(cost)):
        for feature in range(len(terms.direction)):
            x, is_free = origins.values[row, feature], not origins.is_frozen[row, feature]
            slope, step = terms.slope[feature], terms.step[feature]
            direction = terms.direction[feature]
            for cell in range(np.uint32(terms.start[feature]), np.uint32(terms.start[feature + 1])):
                low, high = terms.low[cell], terms.high[cell]
                change = (low if not low <= x else high if high < x else x) - x  # NaN if missing
                is_same = (change == 0) | (np.isnan(x) & np.isnan(low))
                is_open = is_free & ((direction == 0) | (direction * change > 0))
                price = slope * abs(change) if (slope > 0) & ~np.isnan(change) else step
                price = 0.0 if is_same else price * price if terms.is_squared else price
                cost[row, cell] = price if terms.is_offered[cell] & (is_open | is_same) else np.inf
            if own[row, feature] >= 0:
                cost[row, own[row, feature]] = 0.0
