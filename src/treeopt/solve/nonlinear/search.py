"""A spatial branch and bound, whose nodes are linear problems for another solver.

At each node, intervals are tightened and each operation is replaced by linear facets. If the best
input of that relaxation is not what it seems, the operation that is most to blame gets another
facet, or the interval of one of its operands is split.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from treeopt.core.progress import Progress
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import NONLINEAR_TIE, SOLVER_FEASIBILITY
from treeopt.problem.graph import is_nonlinear
from treeopt.problem.polish import row_values
from treeopt.problem.ranges import HUGE, Graph, Ranges, whole_ranges
from treeopt.problem.solver import Outcome, Solver, Starts
from treeopt.problem.structure import Points, Problem
from treeopt.solve.nonlinear.branching import Brancher, Part
from treeopt.solve.nonlinear.local_search import NonlinearLocalSearch
from treeopt.solve.nonlinear.relaxation import Key, Relaxation
from treeopt.solve.outliers import check_accuracy

# A node that will be split anyway needs no proof. So its solve stops once it has an input whose
# lead over the best known value is at least 1 / (1 + _LOOSE_GAP) of its bound's lead.
_LOOSE_GAP = 1.0
_TIGHTENINGS = 2  # passes forward and backward over a node's intervals
_PLUNGE = 0.5  # A child is searched at once while its lead is this share of the greatest.
_LOCAL_EVERY = 32  # nodes between local searches, once the first few have had theirs
_GOOD_STEP = 0.5  # An input that closes this share of a node's gap is worth new intervals alone.


class _Node(NamedTuple):
    priority: float  # minus the bound
    order: int
    part: Part
    is_strict: bool = False  # its relaxation must be solved to the end


class NonlinearSearch:
    """One solve, over some parts of a problem in which all operations are defined."""

    def __init__(self, solver: Solver, problem: Problem, run: Run, parts: Sequence[Part]) -> None:
        self._solver, self._problem, self._run = solver, problem, run
        self._root, self._whole = whole_ranges(problem), Graph(problem.rows, {})
        self._best = Outcome(Status.INFEASIBLE, None, -math.inf, run.cutoff)
        self._effort = self._best  # only its counts of nodes and constraints matter
        self._tie = NONLINEAR_TIE if is_nonlinear(problem.rows)[0] else SOLVER_FEASIBILITY
        # Only a bound above this is searched.
        self._target = self._least = self._clearing(run.cutoff, abs(run.cutoff))
        self._closed_bound = -math.inf  # of the nodes that were closed within the user's gap
        self._order, self._solves = itertools.count(), 0
        self._open = [_Node(-math.inf, next(self._order), part) for part in parts]
        self._next: _Node | None = None  # taken from the heap, or a child on the way down

    def solve(self, starts: Starts | None) -> Outcome:
        run, status = self._run, None
        try:
            while status is None and self._take():
                run.show(self._best.value, self._bound, self._effort.nodes)
                if self._effort.nodes:
                    status = run.stop_reason(self._best.value, self._bound)
                status = status or self._expand()
            if status not in (None, Status.INTERRUPTED, Status.GAP_LIMIT) and starts is not None:
                points = starts()
                for index in range(len(points.cell)):
                    self._try(points.at(index))
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        best = self._effort.followed_by(self._best)
        if self._bound <= self._target and status != Status.INTERRUPTED:
            status = Status.OPTIMAL if best.point else Status.INFEASIBLE
            return best._replace(status=status, bound=max(best.value, run.cutoff))
        return best._replace(status=status or Status.GAP_LIMIT, bound=self._bound)

    @cached_property
    def _local_search(self) -> NonlinearLocalSearch:
        widths = np.subtract(self._root.high, self._root.low)
        return NonlinearLocalSearch(
            self._problem, np.where((widths > 0) & (widths < HUGE), widths, 1.0)
        )

    @property
    def _bound(self) -> float:
        waiting = [-node.priority for node in (*self._open[:1], self._next) if node is not None]
        return max([*waiting, self._closed_bound, self._best.value, self._run.cutoff])

    def _take(self) -> bool:
        """Choose the next node; false if none is left that can beat the target."""
        target, node = self._target, self._next
        if node is not None and -node.priority > target:
            lead, most = -node.priority - target, self._bound - target
            if self._best.point is None or not lead < _PLUNGE * most:
                return True
            heapq.heappush(self._open, node)
        self._next = heapq.heappop(self._open) if self._open else None
        return self._next is not None and -self._next.priority > target

    def _expand(self) -> Status | None:
        """Solve the next node, and replace it by its children. A status ends the search."""
        node = self._next
        assert node is not None
        part = node.part
        graph = Graph(self._problem.rows, part.chosen) if part.chosen else self._whole
        if (ranges := self._tightened(part, graph)) is None:
            self._next = None
            return None
        relaxation = Relaxation(graph, ranges, self._root, part.limited, part.cuts, part.near)
        is_strict, before = node.is_strict or relaxation.is_exact, self._target
        found = self._solve_linear(relaxation.problem, is_strict)
        bound = min(found.bound, -node.priority, ranges.high[0])
        self._next = node._replace(priority=-bound)
        if found.point is None:
            self._next = None if found.status == Status.INFEASIBLE else self._next
            return None if found.status == Status.INFEASIBLE else found.status
        cells, count = ranges.problem.cells, len(self._problem.cells.integer)
        cell = found.point.cell[:count]
        x = np.clip(np.nan_to_num(found.point.x[:count]), cells.low[cell], cells.high[cell])
        values, sizes = self._try(point := Points(cell, x))
        if not found.status.is_conclusive:
            return found.status
        self._solves += 1
        if bound > self._target and (
            self._target > before
            or self._solves.bit_count() == 1
            or self._solves % _LOCAL_EVERY == 0
        ):
            self._try(self._local_search.improved(point))

        keys = self._to_blame(relaxation, point, values, sizes) if bound > self._target else []
        brancher = Brancher(part, graph, ranges, relaxation, self._root, point, values)
        is_good_step = before > -math.inf and self._target - before >= _GOOD_STEP * (bound - before)
        parts, is_split = (
            ([brancher.part], False) if keys and is_good_step else brancher.improved(keys)
        )
        if not parts and bound > self._target:
            if not is_strict and found.status == Status.GAP_LIMIT:
                parts, is_strict = [brancher.part], True
            else:
                self._close(point, values, sizes)
                if found.status == Status.GAP_LIMIT:
                    self._closed_bound = max(self._closed_bound, bound)
        is_strict &= not (is_split or relaxation.is_exact)
        children = [_Node(-bound, -next(self._order), own, is_strict) for own in reversed(parts)]
        self._next = children.pop() if children else None
        for child in children:
            heapq.heappush(self._open, child)
        return None

    def _tightened(self, part: Part, graph: Graph) -> Ranges | None:
        """The intervals of a part, and in them its problem; None if no better input is left."""
        problem, low, high = part.within(self._problem), part.low.copy(), part.high
        low[0] = max(low[0], self._target)
        if problem is None:
            return None
        for _ in range(_TIGHTENINGS):
            ranges = Ranges(problem, graph, low, high)
            if ranges.is_empty or (narrower := ranges.tightened()) is None:
                return None
            if narrower is problem:
                break
            problem, low, high = narrower, ranges.low, ranges.high
        return ranges

    def _solve_linear(self, problem: Problem, is_strict: bool) -> Outcome:
        run, target = self._run, self._target
        own = Run(run.clock, run.threads, cutoff=target, first_feasible=run.first_feasible)
        if is_strict:
            own.gap, own.absolute_gap, own.to_user = run.gap, run.absolute_gap, run.to_user
            own.progress = Progress(False) if self._open else run.progress
        elif target > -math.inf:
            own.gap, own.to_user = _LOOSE_GAP, lambda value: value - target
        else:
            own.first_feasible = True
        found = self._solver.prepare(problem).solve(own)
        if is_strict:
            check_accuracy(problem, found)
        self._effort = self._effort.followed_by(found._replace(nodes=max(found.nodes, 1)))
        return found

    def _try(self, point: Points) -> tuple[list[float], np.ndarray]:
        """Keep an input if it is feasible and the best. Return the rows' values and sizes."""
        values, sizes = row_values(self._problem, point)
        required = self._whole.required
        if (values[required] >= -NONLINEAR_TIE / 10 * sizes[required]).all():
            self._keep(point, values[0], sizes[0])
        return values.tolist(), sizes

    def _keep(self, point: Points, value: float, size: float) -> None:
        if math.isfinite(value) and value > max(self._best.value, self._least):
            self._best = self._best._replace(point=point, value=float(value))
            self._target = self._clearing(float(value), float(size))

    def _clearing(self, value: float, size: float) -> float:
        """What is more than a tie above a value of the objective, whose addends have this size."""
        tie = self._tie * abs(size - abs(self._problem.rows.constant[0]))
        return value + tie if math.isfinite(value) else value

    def _to_blame(
        self, relaxation: Relaxation, point: Points, values: list[float], sizes: np.ndarray
    ) -> list[Key]:
        """The operations through which the relaxation is off at an input, the worst first."""
        blame: dict[Key, float] = {}
        for goal in relaxation.goals:
            row, least = goal.row, NONLINEAR_TIE / 100 * sizes[goal.row]
            if row and goal.sign * values[row] + goal.constant >= -10 * least:
                continue
            scale = min(self._root.high[row] - self._root.low[row], sizes[row] or math.inf) or 1.0
            for key, error in relaxation.errors(goal, values, point).items():
                if not error <= least / len(self._whole.live):
                    blame[key] = max(blame.get(key, 0.0), error / scale if error > 0 else math.inf)
        return sorted(blame, key=blame.__getitem__, reverse=True)

    def _close(self, point: Points, values: list[float], sizes: np.ndarray) -> None:
        """End a node at whose best input the relaxation is exact, but for rounding."""
        required = self._whole.required
        widths = np.subtract(self._root.high, self._root.low)[required]
        spare = NONLINEAR_TIE * np.maximum(
            sizes[required], np.fmin(widths, 1e3 * sizes[required]) / 10
        )
        if (np.array(values)[required] >= -spare - SOLVER_FEASIBILITY * widths).all():
            self._keep(point, values[0], sizes[0])
