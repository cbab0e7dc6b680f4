"""The upper envelope of the objective along one feature: its best value in each of the cells.

Local search finds a good point for every cell, whose value becomes that cell's *target*. One solve
then maximises the objective less the target of whichever cell it takes. If nothing is above zero,
all the targets are optimal; otherwise the solve has found a better point. Neighbouring cells differ
in few leaves, so this proof costs little more than that of a single cell.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from treeopt.core.run import Status
from treeopt.core.tolerances import SUM_ROUNDING, TIE
from treeopt.explore.series import Series
from treeopt.explore.table import CODES, PENDING
from treeopt.problem.bounds import row_range
from treeopt.problem.cells import cell_mask
from treeopt.problem.edit import Variant
from treeopt.problem.forest import evaluate
from treeopt.problem.local_search import LocalSearch
from treeopt.problem.structure import Points
from treeopt.solve.prepared import PreparedTask

_BLOCK = 64  # cells that one solve proves; a better point wastes the work done on its block
_REACH = 256  # cells to either side in which a new point is tried


def has_envelope(prepared: PreparedTask, cells: np.ndarray) -> bool:
    """Whether a target can be taken off row 0, and a point moved freely within these cells."""
    rows = prepared.problem.rows
    is_sum = all(term.row for term in rows.softmax)
    return is_sum and not rows.slope[:, cells].any() and prepared.is_plain


class Envelope:
    """What is known of each of `cells`, in the solver's units.

    Attributes
    ----------
    points : Points
        The best point so far.
    value, bound : ndarray
        Row 0 there, or -inf without one; and a bound on it.
    status : ndarray
        As in an `AnswerTable`.
    """

    def __init__(
        self, series: Series, prepared: PreparedTask, feature: int, cells: np.ndarray
    ) -> None:
        self._series, self._prepared, self._feature, self._cells = series, prepared, feature, cells
        self._problem = problem = prepared.problem
        low, high = row_range(problem, 0)
        self._tie = TIE * (high - low) + SUM_ROUNDING * max(abs(low), abs(high)) or TIE
        self._floor = low - 1e-3 * (high - low) - 1e3 * self._tie  # any input clearly beats this
        shape = len(cells), len(problem.cells.integer)
        self.points = Points(np.zeros(shape, np.int32), np.zeros(shape))
        self.value, self.bound = np.full(len(cells), -np.inf), np.full(len(cells), high)
        self.status = np.full(len(cells), PENDING, np.int8)
        self._is_new = np.zeros(len(cells), bool)  # local search has not started from its point
        self._other_cells = problem.allowed & ~cell_mask(problem.cells, cells)
        self._local_search = LocalSearch(problem)

    def prove(self) -> Iterator[np.ndarray]:
        """Work until the series stops, and yield the positions of each block that is done."""
        series, count = self._series, len(self._cells)
        for block in np.array_split(np.arange(count), math.ceil(count / _BLOCK)):
            while self.status[block[0]] == PENDING:
                series.show(block[0] / count, f"{block[0]:,} of {count:,} cells")
                self._prove_or_improve(block)
                if series.is_stopped:
                    return
            yield block

    def _prove_or_improve(self, block: np.ndarray) -> None:
        """Give a block of cells its status, or find a better point for one of them."""
        cells, targets, before = self._cells[block], self._targets(block), self.value[block]
        # Row 0 is raised to the highest target in every cell, so that one cutoff serves them all.
        highest, offset = targets.max(), np.zeros(len(self._other_cells))
        offset[cells] = highest - targets
        allowed = self._other_cells | cell_mask(self._problem.cells, cells)
        run = replace(self._series.next_run(), gap=0.0, absolute_gap=0.0)
        run.cutoff, run.first_feasible = highest + self._tie, True
        outcome = self._prepared.engine.solve(run, Variant(allowed, offset=offset))

        excess = max(outcome.bound - highest, 0.0)
        self.bound[block] = np.minimum(self.bound[block], targets + excess)
        if outcome.point is not None:
            self._try_nearby(outcome.point, is_feasible=True)
        if outcome.status not in (Status.OPTIMAL, Status.GAP_LIMIT, Status.INFEASIBLE):
            self._series.note(outcome.status)
            self.status[block] = CODES[outcome.status]
        elif (self.value[block] > before).any():
            self._search_locally()
        else:
            self.status[block] = CODES[Status.OPTIMAL]
            self.status[block[targets > before]] = CODES[Status.GAP_LIMIT]
            self.status[block[before == -np.inf]] = CODES[Status.INFEASIBLE]

    def _targets(self, block: np.ndarray) -> np.ndarray:
        """What a point must beat in each cell: its best value, plus the user's gap."""
        run, objective, targets = self._series.run, self._prepared.task.objective, self.value[block]
        if run.accepts_gap:
            is_found = np.isfinite(targets)
            values = np.array([objective.to_user(value) for value in targets[is_found]])
            values += objective.sign * np.maximum(run.absolute_gap, run.gap * np.abs(values))
            wanted = np.array([objective.from_user(value) for value in values])
            wanted = np.minimum(wanted, self.bound[block][is_found])
            targets[is_found] = np.maximum(wanted, targets[is_found])
        return np.maximum(targets, self._floor)

    def _search_locally(self) -> None:
        """Improve each new point with the feature held, until no point is new."""
        while self._is_new.any() and not (self._problem.rows.softmax or self._series.is_stopped):
            position = self._is_new.argmax()
            self._is_new[position] = False
            if position and self.value[position] == self.value[position - 1]:
                continue  # It is most likely its neighbour's point, with the same leaves.
            start = self.points.at(position)
            improved = self._local_search.improve(start, self._other_cells)
            if (improved.cell != start.cell).any():
                self._try_nearby(improved)

    def _try_nearby(self, point: Points, is_feasible: bool = False) -> None:
        """Try a point in the cells around its own, and in all that have none yet.

        If it `is_feasible` by a solver's tolerance, the others may break the rows by as much.
        """
        cells, own = self._problem.cells, self._cells.searchsorted(point.cell[self._feature])
        is_near = abs(np.arange(len(self._cells)) - own) < _REACH
        tried = np.flatnonzero(is_near | np.isinf(self.value))
        cell = np.tile(point.cell, (len(tried), 1))
        cell[:, self._feature] = self._cells[tried]
        x = np.clip(point.x, cells.low[point.cell], cells.high[point.cell])
        x = np.where(np.isfinite(x), x, 0.0)
        rows = evaluate(self._problem, Points(cell, np.broadcast_to(x, cell.shape)))
        least = np.minimum(rows[tried.searchsorted(own)], 0.0) * is_feasible
        is_better = (rows >= least)[:, 1:].all(axis=1)
        is_better &= rows[:, 0] > self.value[tried] + self._tie / 2
        is_better &= self.status[tried] == PENDING
        better = tried[is_better]
        self.points.cell[better], self.points.x[better] = cell[is_better], x
        self.value[better], self._is_new[better] = rows[is_better, 0], True
