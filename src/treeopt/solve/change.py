"""The greatest change `link(a) - link(b)` between two sums of trees, with any solver.

Shared trees cancel in `a - b`, but the change also depends on where the link is steep. For the
sigmoid and the exponential, the pairs (a, b) with at least some positive change form a convex set.
So tangents of its edge are linear rows that lose no such input, and in them most trees still
cancel. Each input that meets the tangents either has that change, or yields one more tangent.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treeopt.core.run import Run, Status
from treeopt.core.tolerances import SUM_ROUNDING, WIDEST_TIE
from treeopt.model import links
from treeopt.problem.bounds import score_spans
from treeopt.problem.cells import cell_features, has_slope
from treeopt.problem.edit import with_rows
from treeopt.problem.forest import evaluate, scores_at
from treeopt.problem.graph import appended, extracted, is_nonlinear, scaled
from treeopt.problem.local_search import LocalSearch
from treeopt.problem.solver import Outcome, Solver, Starts
from treeopt.problem.structure import Points, Problem, Rows
from treeopt.solve.wrapper import Wrapper

_MOVES = 100  # Local search pairs up so many moves of each of two kinds,
_TRIED = 32  # and evaluates so many of the pairs.


class _Link(NamedTuple):
    """What the search needs to know of a link."""

    change: Callable[..., np.ndarray]  # at (a, b), without the rounding of a subtraction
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


_EXP = _Link(
    lambda a, b: links.exp(a) * -links.expm1(b - a),
    lambda difference, a: float(links.exp(np.array(a))) * -math.expm1(-difference),
    _exp_tangents,
)
_SIGMOID = _Link(
    lambda a, b: links.sigmoid(a) * links.sigmoid(-b) * -links.expm1(b - a),
    lambda difference, a: math.tanh(difference / 4),
    _sigmoid_tangents,
)
_LINKS: dict[object, _Link] = {links.sigmoid: _SIGMOID, np.exp: _EXP, np.expm1: _EXP}


class _Change(NamedTuple):
    """A row 0 that is `shift + scale * (link(a) - link(b))`."""

    link: _Link
    operands: list[int]  # the rows a and b
    scale: float
    shift: float

    @classmethod
    def of(cls, rows: Rows) -> "_Change | None":
        uses = [(c, own) for own in rows.operations for row, c in own.uses if row == 0]
        if len(uses) != 2 or rows.weights[0].any():
            return None
        (negated, low), (scale, high) = sorted(uses, key=lambda use: use[0])
        link = high.curve and _LINKS.get(high.curve.function)
        operands = [*high.operands, *low.operands]
        if not link or low.curve != high.curve or not 0 < scale == -negated:
            return None
        has_terms = rows.slope[[0, *operands]].any() or rows.offset[[0, *operands]].any()
        if has_terms or is_nonlinear(rows)[operands].any():
            return None
        return cls(link, operands, scale, rows.constant[0])

    def to_row(self, change: float) -> float:
        return self.shift + self.scale * change


class ChangeSolver(Wrapper):
    """Takes a row 0 that is such a change, and leaves all else to a solver of operations."""

    def _applies(self, problem: Problem) -> bool:
        return _Change.of(problem.rows) is not None

    def _solve(self, problem: Problem, run: Run, starts: Starts | None) -> Outcome:
        change = _Change.of(problem.rows)  # A variant may have added terms to row 0.
        if change and not (run.first_feasible and run.cutoff < change.shift):
            cutoff = (run.cutoff - change.shift) / change.scale
            inner = replace(run, cutoff=cutoff, to_user=lambda x: run.to_user(change.to_row(x)))
            if found := _ChangeSearch(self.solver, problem, change, inner).solve(starts):
                value, bound = map(change.to_row, (found.value, found.bound))
                return found._replace(value=value, bound=bound)
        return self.solver.prepare(problem).solve(run, starts=starts)


class _ChangeSearch:
    """One solve. Its values, bounds and cutoff are changes."""

    def __init__(self, solver: Solver, problem: Problem, change: _Change, run: Run) -> None:
        rows = problem.rows
        self._solver, self._link, self._run, self._tie = solver, change.link, run, WIDEST_TIE
        self._weights, self._constant = (
            rows.weights[change.operands],
            rows.constant[change.operands],
        )
        required = extracted(rows, rows.required)
        empty = scaled(extracted(rows, change.operands[:1]), [0], 0.0)
        self._problem = problem._replace(rows=appended(empty, required))
        self._local_search = LocalSearch(problem._replace(rows=empty))
        self._best = Outcome(Status.OPTIMAL, None, -math.inf, math.inf)
        self._missed: list[np.ndarray] = []  # the (a, b) of inputs that only met the tangents

    def solve(self, starts: Starts | None) -> Outcome | None:
        """None if the greatest change is negative, for then the better pairs are no convex set."""
        try:
            status = self._search(starts)
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        best, cutoff = self._best, self._run.cutoff
        if best.value <= cutoff:
            best = best._replace(point=None, value=-math.inf)
        if status == Status.OPTIMAL:
            status = Status.OPTIMAL if best.point else Status.INFEASIBLE
            return best._replace(status=status, bound=max(best.value, cutoff))
        if status is None:
            return None
        return best._replace(status=status, bound=max(best.bound, best.value, cutoff))

    def _search(self, starts: Starts | None) -> Status | None:
        """The greatest a - b gives a first input, and a bound."""
        low, high = np.array(score_spans(self._problem.forest, self._weights)) + self._constant
        noise = SUM_ROUNDING * float(np.abs([low, high]).max())
        run = Run(self._run.clock, self._run.threads)
        run.cutoff = noise if self._run.cutoff >= 0 else -math.inf
        found = self._maximise(np.array([1.0, -1.0, 0.0]), self._problem, run, starts)
        self._best = self._best._replace(bound=self._link.most(max(found.bound, 0.0), high[0]))
        if found.status != Status.OPTIMAL:
            return Status.OPTIMAL if found.status == Status.INFEASIBLE else found.status
        if found.value > noise:
            return self._close_gap()
        return Status.OPTIMAL if found.value >= -noise else None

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
            # Under a gap, ask for more: it is quicker to refute, and that is enough to stop.
            wanted = (value + bound) / 2 if run.gap or run.absolute_gap else least
            while wanted > least and not run.is_close(value, wanted):
                wanted = (value + wanted) / 2
            status = self._reach(wanted := max(wanted, least))
            if status == Status.INFEASIBLE:
                self._best = self._best._replace(bound=wanted)
            elif not status.is_conclusive:
                return status

    def _reach(self, change: float) -> Status:
        """Look for an input within the tangents for a change, led by that at the best input."""
        assert self._best.point is not None
        places = np.array([self._levels(self._best.point.cell), np.zeros(2), *self._missed])
        lines = np.column_stack(self._link.tangents(change, *places.T))
        constant, weights = self._as_rows(lines[1:])
        problem = with_rows(self._problem, constant, weights=weights)
        run = Run(self._run.clock, self._run.threads, cutoff=0.0, first_feasible=True)
        found = self._maximise(lines[0], problem, run, None)
        if found.point is not None:
            if (places == (levels := self._levels(found.point.cell))).all(axis=1).any():
                self._tie *= 10  # The solver's tolerance let in an input that a tangent rules out.
            if self._link.change(*levels) < change:
                self._missed.append(levels)
        return found.status

    def _maximise(
        self, line: np.ndarray, problem: Problem, run: Run, starts: Starts | None
    ) -> Outcome:
        """Solve for `line @ (a, b, 1)`, and keep what that leads to."""
        rows = scaled(problem.rows, [0], 0.0)
        rows.constant[0], rows.weights[0] = self._as_rows(line)
        found = self._solver.prepare(problem._replace(rows=rows)).solve(run, starts=starts)
        self._best = found.followed_by(self._best)
        if found.point is not None:
            point, value = self._improved(found.point)
            if value > self._best.value:
                self._best = self._best._replace(point=point, value=value)
        return found

    def _as_rows(self, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The constant and the weights of `line @ (a, b, 1)`, for one line or several."""
        return lines @ np.append(self._constant, 1.0), lines[..., :2] @ self._weights

    def _levels(self, cell: np.ndarray) -> np.ndarray:
        """The (a, b) of one point, or of several along the first axis."""
        levels = scores_at(self._problem, np.atleast_2d(cell)) @ self._weights.T + self._constant
        return levels.reshape(*cell.shape[:-1], 2)

    def _improved(self, point: Points) -> tuple[Points, float]:
        """A local maximum of the change, by moves of two features at a time."""
        problem, change = self._problem, self._link.change
        feature, required = cell_features(problem.cells), problem.rows.required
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
            if len(required):
                rows = evaluate(problem, Points(cell, np.broadcast_to(point.x, cell.shape)))
                values[~(rows[:, required] >= 0).all(axis=1)] = -np.inf
            if not (values > value).any():
                break
            point, value = point._replace(cell=cell[values.argmax()]), float(values.max())
        return point, value
