"""The greatest change `link(a) - link(b)` between two related scores, with any solver.

Shared trees cancel in `a - b`, but the change also depends on where the link is steep. For the
sigmoid and the exponential, the pairs (a, b) with at least some positive change form a convex set.
So tangents of its edge are linear rows that lose no such input, and in them most trees still
cancel. Each input that meets the tangents either has that change, or yields one more tangent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treeopt.compiler.formulas import Formula, ModelOutput
from treeopt.compiler.layout import Layout
from treeopt.compiler.linked import LinkedScore
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import SUM_ROUNDING, WIDEST_TIE
from treeopt.model import links
from treeopt.problem.bounds import score_spans
from treeopt.problem.cells import cell_features, has_slope
from treeopt.problem.edit import with_rows
from treeopt.problem.forest import evaluate, scores_at
from treeopt.problem.graph import scaled
from treeopt.problem.local_search import LocalSearch
from treeopt.problem.solver import FromScratch, Outcome, PreparedSolver, Solver, Starts
from treeopt.problem.structure import Points, Problem
from treeopt.solve.objectives import Objective

_MOVES = 100  # Local search pairs up so many moves of each of two kinds,
_TRIED = 32  # and evaluates so many of the pairs.


class Curve(NamedTuple):
    """What the search needs to know of a link."""

    change: Callable[..., np.ndarray]  # at (a, b), without cancellation
    most: Callable[[float, float], float]  # the greatest change, from bounds on a - b and on a
    # For a change and points (a, b): tangents near them, as weights of a and b and a constant.
    tangents: Callable[[float, np.ndarray, np.ndarray], tuple[np.ndarray, ...]]


def _sigmoid_tangents(change: float, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, ...]:
    """With the mean m of a and b, the edge is `(a - b) / 2 = atanh(change) + asinh(k cosh m)`."""
    mean, k = np.clip((a + b) / 2, -300, 300), change / math.sqrt(1 - change**2)
    half = math.atanh(change) + np.arcsinh(k * np.cosh(mean))
    slope = k * np.sinh(mean) / np.hypot(1, k * np.cosh(mean))
    return 1 - slope, -1 - slope, 2 * (slope * mean - half)


def _exp_tangents(change: float, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, ...]:
    """The edge is `a = log(change + exp(b))`."""
    slope = links.sigmoid(b - math.log(change))
    return np.ones(len(b)), -slope, slope * b - np.logaddexp(math.log(change), b)


_EXP = Curve(
    lambda a, b: links.exp(a) * -links.expm1(b - a),
    lambda difference, a: float(links.exp(np.array(a))) * -math.expm1(-difference),
    _exp_tangents,
)
_SIGMOID = Curve(
    lambda a, b: links.sigmoid(a) * links.sigmoid(-b) * -links.expm1(b - a),
    lambda difference, a: math.tanh(difference / 4),
    _sigmoid_tangents,
)
CURVES: dict[object, Curve] = {links.sigmoid: _SIGMOID, links.exp: _EXP, links.expm1: _EXP}


class Change(Objective):
    """One prediction less another, where both have the same link of `CURVES`."""

    def __init__(self, layout: Layout, plus: ModelOutput, minus: ModelOutput) -> None:
        super().__init__(Formula({plus: 1.0, minus: -1.0}), 1.0, Formula({}))
        scores = [LinkedScore(layout, Formula({output: 1.0})) for output in (plus, minus)]
        self._curve = CURVES[plus.definition.link]
        self._weights = np.array([score.weights for score in scores])
        self._tie = max(WIDEST_TIE, *(score.link_rounding for score in scores))

    def solver(self, solver: Solver) -> Solver:
        return ChangeSolver(solver, self._curve, self._weights, self._tie)

    def top(self, problem: Problem) -> float:
        return math.inf


@dataclass(frozen=True)
class ChangeSolver:
    """Maximises the change in place of row 0, if that maximum or the cutoff is at least 0."""

    solver: Solver
    curve: Curve
    weights: np.ndarray  # (2, scores) of a and of b
    tie: float  # changes within this share of each other count as equal

    @property
    def name(self) -> str:
        return self.solver.name

    def prepare(self, problem: Problem) -> PreparedSolver:
        return FromScratch(problem, self._solve)

    def _solve(self, problem: Problem, run: Run, starts: Starts | None) -> Outcome:
        return _ChangeSearch(self, problem, run).solve(starts)


class _ChangeSearch:
    def __init__(self, settings: ChangeSolver, problem: Problem, run: Run) -> None:
        self._solver, self._curve, self._weights = settings.solver, settings.curve, settings.weights
        self._problem, self._run, self._tie = problem, run, settings.tie
        self._local_search = LocalSearch(problem)
        self._best = Outcome(Status.OPTIMAL, None, -math.inf, math.inf)
        self._missed: list[np.ndarray] = []  # the (a, b) of inputs that only met the tangents

    def solve(self, starts: Starts | None) -> Outcome:
        try:
            status = self._begin(starts) or self._close_gap()
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        best = self._best
        if best.value <= self._run.cutoff:
            best = best._replace(point=None, value=-math.inf)
        if status == Status.OPTIMAL:
            status = Status.OPTIMAL if best.point else Status.INFEASIBLE
            return best._replace(status=status, bound=max(best.value, self._run.cutoff))
        return best._replace(status=status, bound=max(best.bound, best.value))

    def _begin(self, starts: Starts | None) -> Status | None:
        """Bound the change by the greatest a - b. Returns a status if that ends the search."""
        low, high = score_spans(self._problem.forest, self._weights)
        noise = SUM_ROUNDING * float(np.abs([low, high]).max())
        cutoff = noise if self._run.cutoff >= 0 else -math.inf
        run = Run(self._run.clock, self._run.threads, cutoff=cutoff)
        found = self._maximise(np.array([1.0, -1.0, 0.0]), self._problem, run, starts)
        self._best = self._best._replace(bound=self._curve.most(max(found.bound, 0.0), high[0]))
        if found.status not in (Status.OPTIMAL, Status.INFEASIBLE):
            return found.status
        return Status.OPTIMAL if found.value <= noise else None

    def _close_gap(self) -> Status:
        """Ask for a better input than the best, until there is none."""
        run = self._run
        while True:
            _, _, value, bound, nodes, *_ = self._best
            least = max(max(value, run.cutoff) * (1 + self._tie), np.finfo(float).tiny)
            if least >= bound:
                return Status.OPTIMAL
            run.show(value, bound, nodes)
            if reason := run.stop_reason(value, bound):
                return reason
            wanted = max(
                least, value + min(max(run.gap * value, run.absolute_gap), bound - value) / 2
            )
            status = self._reach(wanted)
            if status == Status.INFEASIBLE:
                self._best = self._best._replace(bound=wanted)
            elif not status.is_conclusive:
                return status

    def _reach(self, change: float) -> Status:
        """Look for an input within the tangents for a change, led by that at the best input."""
        assert self._best.point is not None
        places = np.array([self._levels(self._best.point.cell), np.zeros(2), *self._missed])
        lead, *others = np.column_stack(self._curve.tangents(change, *places.T))
        lines = np.array(others)
        problem = with_rows(self._problem, lines[:, 2], weights=lines[:, :2] @ self._weights)
        run = Run(self._run.clock, self._run.threads, cutoff=0.0, first_feasible=True)
        found = self._maximise(lead, problem, run, None)
        if found.point is not None:
            if (places == (levels := self._levels(found.point.cell))).all(axis=1).any():
                self._tie *= 10  # The solver's tolerance let in an input that a tangent rules out.
            if self._curve.change(*levels) < change:
                self._missed.append(levels)
        return found.status

    def _maximise(
        self, line: np.ndarray, problem: Problem, run: Run, starts: Starts | None
    ) -> Outcome:
        """Solve for `line @ (a, b, 1)`, and keep what that leads to."""
        rows = scaled(problem.rows, [0], 0.0)
        rows.weights[0], rows.constant[0] = line[:2] @ self._weights, line[2]
        found = self._solver.prepare(problem._replace(rows=rows)).solve(run, starts=starts)
        self._best = found.followed_by(self._best)
        if found.point is not None:
            point, value = self._improved(found.point)
            if value > self._best.value:
                self._best = self._best._replace(point=point, value=value)
        return found

    def _levels(self, cell: np.ndarray) -> np.ndarray:
        """The (a, b) of one point, or of several along the first axis."""
        levels = scores_at(self._problem, np.atleast_2d(cell)) @ self._weights.T
        return levels.reshape(*cell.shape[:-1], 2)

    def _improved(self, point: Points) -> tuple[Points, float]:
        """A local maximum of the change, by moves of two features at a time."""
        problem, change = self._problem, self._curve.change
        feature = cell_features(problem.cells)
        movable = np.flatnonzero(problem.allowed & ~has_slope(problem)[feature])
        value = float(change(*self._levels(point.cell)))
        while len(movable) and not self._run.clock.expired:
            a, b = self._levels(point.cell)
            moves = self._local_search.changes(point.cell)[movable] @ self._weights.T
            _, distinct = np.unique(moves @ [1, 1j], return_index=True)
            up, down = moves[distinct].T
            # The best moves, and those that keep a - b high while they shift both scores.
            ranks = np.argsort([-change(a + up, b + down), down - up])
            kept = np.unique(ranks[:, :_MOVES])
            one, other = kept[np.array(np.triu_indices(len(kept), 1))]
            guess = change(a + up[one] + up[other], b + down[one] + down[other])
            best = np.argsort(-guess)[:_TRIED]
            cell = np.tile(point.cell, (len(best), 1))
            for chosen in (movable[distinct[one[best]]], movable[distinct[other[best]]]):
                cell[np.arange(len(best)), feature[chosen]] = chosen
            values = change(*self._levels(cell).T)
            if len(problem.rows.constant) > 1:
                rows = evaluate(problem, Points(cell, np.broadcast_to(point.x, cell.shape)))
                values[(rows[:, 1:] < 0).any(axis=1)] = -np.inf
            if not (values > value).any():
                break
            point, value = point._replace(cell=cell[values.argmax()]), float(values.max())
        return point, value
