"""One branch's approximate solution of the relaxation, and the steps that improve it."""

from typing import NamedTuple

import numpy as np

from treeopt.core.tolerances import SUM_ROUNDING
from treeopt.search.cuts.boxes import find_contested
from treeopt.search.cuts.cliques import find_cliques
from treeopt.search.cuts.core import WEIGHTY, Columns, make_core, read_core
from treeopt.search.cuts.cycles import find_cycles
from treeopt.search.cuts.node_rows import NodeRows
from treeopt.search.cuts.pricing import lagrangian_bound
from treeopt.search.cuts.proximal import take_steps
from treeopt.search.cuts.relaxation import Relaxation
from treeopt.search.cuts.rows import RunRows, empty_rows, find_slacks, stack_rows

# The step length begins as a multiple of the usual leaf's cost, and then moves so that the usual
# multiplier, times the step, is _USUAL_MOVE.
_FIRST_STEP, _USUAL_MOVE = 8.0, 0.35
_MARGIN, _WIDEST_MARGIN = 0.3, 10.0  # see `Columns`
_TIGHT = 0.15  # An unpriced cut with less slack is kept.
_NEW_ROWS, _NEW_ROWS_PER_LEAF, _MOST_NEW_ROWS = 400, 0.2, 3000


class Snapshot(NamedTuple):
    """An iterate in few bytes. It is only a start, so half precision will do."""

    cuts: RunRows
    priced: np.ndarray  # the rows that have a multiplier
    multiplier: np.ndarray  # theirs, times the step
    weighty: np.ndarray  # the columns that are not 0
    point: np.ndarray  # theirs
    step: float

    @property
    def nbytes(self) -> int:
        return 1500 + sum(array.nbytes for array in (*self.cuts, *self[1:-1]))

    def full_point(self, n_columns: int) -> np.ndarray:
        point = np.zeros(n_columns)
        point[self.weighty] = self.point
        return point


def first_snapshot(relaxation: Relaxation) -> Snapshot:
    """No cuts, and every slot of an axis equally likely."""
    boxes, slots = relaxation.boxes, np.arange(len(relaxation.first_slot))
    above = 1 - (slots - relaxation.first_slot) / np.diff(boxes.axis_start)[boxes.slot_axis]
    step = _FIRST_STEP / relaxation.usual_cost
    columns = relaxation.n_leaves + slots
    return Snapshot(empty_rows(0, 0), slots[:0], above[:0], columns, above, step)


class Iterate:
    """Multipliers and slacks are in the order: constraints, interval rows, cuts."""

    def __init__(self, relaxation: Relaxation, snapshot: Snapshot, alive: np.ndarray) -> None:
        self.relaxation, self.alive, self.step = relaxation, alive, snapshot.step
        self._node_rows, n_constraints = NodeRows(relaxation.blocks), len(relaxation.constraints)
        intervals = n_constraints + self._node_rows.add(relaxation.intervals, alive)
        self._fixed = np.append(np.arange(n_constraints), intervals)  # as a snapshot counts them
        self._first_cut = n_constraints + len(relaxation.intervals.limit)
        cuts = snapshot.cuts._replace(runs=snapshot.cuts.runs.astype(np.int32))
        multiplier = np.zeros(self._first_cut + len(cuts.limit))
        multiplier[snapshot.priced] = snapshot.multiplier
        kept = np.append(self._fixed, self._first_cut + self._node_rows.add(cuts, alive))
        self.multiplier = multiplier[kept] / self.step
        self.point, self.reduced_cost = snapshot.full_point(len(alive)), np.empty(len(alive))
        self._margin = _MARGIN
        self.work = 0.0
        self._evaluate()

    @property
    def _rows(self) -> RunRows:
        return self._node_rows.rows

    def _evaluate(self) -> None:
        """Find the slacks at the point, and the bound and reduced costs of the multipliers."""
        relaxation, n_constraints = self.relaxation, len(self.relaxation.constraints)
        objective, constant = relaxation.objective, relaxation.constant
        self._slack = np.empty(len(self.multiplier))
        if n_constraints:
            objective = objective - self.multiplier[:n_constraints] @ relaxation.constraints
            constant += self.multiplier[:n_constraints] @ relaxation.constraint_limit
            self._slack[:n_constraints] = (
                relaxation.constraint_limit - relaxation.constraints @ self.point
            )
        find_slacks(self._rows, self.point, self._slack[n_constraints:])
        self.bound = constant + lagrangian_bound(
            relaxation.blocks,
            objective,
            self._rows,
            self.multiplier[n_constraints:],
            self.alive,
            self.reduced_cost,
        )
        self.bound += SUM_ROUNDING * self.multiplier.sum()
        self.work += 60 + 0.003 * len(self._rows.runs) + 0.005 * len(self.point)

    def _scaled_reduced_cost(self) -> np.ndarray:
        return np.where(self.alive, self.step * self.reduced_cost, np.inf)

    def improve(self) -> None:
        """Take proximal steps on the core, and bound the whole relaxation anew."""
        boxes, constraints = self.relaxation.boxes, self.relaxation.constraints
        columns = Columns(self.point, self._scaled_reduced_cost(), self._margin)
        cost = self.step * self.multiplier
        core = make_core(boxes, columns, constraints, self._rows, cost, self._slack)
        work = take_steps(core)
        read_core(boxes, core, self.step, self.multiplier, self.point)
        self.work += work + 0.006 * len(self._rows.runs)
        self._evaluate()

    def widen(self) -> None:
        """Let more columns into the core."""
        self._margin = min(2 * self._margin, _WIDEST_MARGIN)

    def recall(self) -> None:
        """Add the pool's violated cuts, which is far cheaper than finding new ones."""
        cuts, work = self.relaxation.pool.violated(self.point, self._most_new_rows())
        self._add_cuts(cuts)
        self.work += 100 + work

    def separate(self) -> None:
        """Replace the cuts that have gone slack by violated ones."""
        relaxation, point, most = self.relaxation, self.point, self._most_new_rows()
        boxes, random = relaxation.boxes, relaxation.random
        contested = np.zeros(2 * len(boxes.slot_axis), np.bool_)
        find_contested(boxes, point, contested)
        cliques, clique_work = find_cliques(
            boxes, point, contested, self._scaled_reduced_cost(), random, most
        )
        cycles, cycle_work = find_cycles(boxes, point, contested, self.alive, random, most)
        known, pool_work = relaxation.pool.violated(point, most)
        new = stack_rows([cliques, cycles])
        relaxation.pool.add(new)
        self._drop_slack_cuts()
        self._add_cuts(stack_rows([known, new]))
        self.work += 300 + clique_work + cycle_work + pool_work
        costs = self.step * self.multiplier[len(relaxation.constraints) :]
        if costs.any():
            usual = costs.sum() / np.count_nonzero(costs)
            self.step *= np.sqrt(np.clip(_USUAL_MOVE / usual, 0.25, 4))

    def _most_new_rows(self) -> int:
        """How many cuts of each kind one round may add."""
        n_weighty = np.count_nonzero(self.point[: self.relaxation.n_leaves] > WEIGHTY)
        return int(min(_NEW_ROWS + _NEW_ROWS_PER_LEAF * n_weighty, _MOST_NEW_ROWS))

    def _add_cuts(self, cuts: RunRows) -> None:
        new = np.zeros(len(self._node_rows.add(cuts, self.alive)))
        self.multiplier, self._slack = np.append(self.multiplier, new), np.append(self._slack, new)

    def _useful_cuts(self) -> np.ndarray:
        """The places of the cuts that are priced or nearly tight, among the multipliers."""
        n_fixed = len(self._fixed)
        is_useful = (self.multiplier[n_fixed:] > 0) | (self._slack[n_fixed:] < _TIGHT)
        return n_fixed + np.flatnonzero(is_useful)

    def _drop_slack_cuts(self) -> None:
        n_fixed, n_dense = len(self._fixed), len(self.relaxation.constraints)
        cuts = self._useful_cuts()
        self._node_rows.keep(n_fixed - n_dense, cuts - n_dense)
        self.multiplier = np.append(self.multiplier[:n_fixed], self.multiplier[cuts])
        self._slack = np.append(self._slack[:n_fixed], self._slack[cuts])

    def snapshot(self) -> Snapshot:
        """A start for the children, without the slack cuts."""
        useful = self._useful_cuts()
        cuts = stack_rows([self._rows], [useful - len(self.relaxation.constraints)])
        multiplier = np.append(self.multiplier[: len(self._fixed)], self.multiplier[useful])
        place = np.append(self._fixed, self._first_cut + np.arange(len(useful)))
        priced, weighty = np.flatnonzero(multiplier > 0), np.flatnonzero(self.point > WEIGHTY)
        column_type = np.min_scalar_type(-len(self.point) - 1000)
        return Snapshot(
            cuts._replace(runs=cuts.runs.astype(column_type)),
            place[priced].astype(np.min_scalar_type(self._first_cut + len(useful))),
            np.minimum(multiplier[priced] * self.step, 6e4).astype(np.float16),
            weighty.astype(column_type),
            self.point[weighty].astype(np.float16),
            self.step,
        )
