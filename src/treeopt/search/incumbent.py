"""The best input found so far, shared by all threads."""

import threading
from contextlib import suppress

import numpy as np

from treeopt.core.tolerances import GRID_ROUNDING, SOLVER_FEASIBILITY, SUM_ROUNDING
from treeopt.errors import SolverError
from treeopt.problem.forest import scores_at
from treeopt.problem.local_search import LocalSearch
from treeopt.problem.polish import polish
from treeopt.problem.structure import Points, Problem, Rows
from treeopt.search.goal import accuracy, drop_hopeless, set_value, to_original
from treeopt.search.node import Node
from treeopt.search.prepared import Prepared, Setup
from treeopt.search.rows import objective_at


class Incumbent:
    """Values are in standard units, and inputs count from their references."""

    def __init__(self, prepared: Prepared, setup: Setup, root: Node, centre: np.ndarray) -> None:
        self.point: Points | None = None
        self.value, self.target = -np.inf, float(setup.goal["target"][0])
        self.problem = _standard_problem(prepared, setup, centre)
        self._original, self._setup, self._lock = prepared.problem, setup, threading.Lock()
        self._goal = setup.goal[0]
        self._step = _least_step(root, self.problem.rows, self._goal)
        n_rows, scaled = len(self.problem.rows.constant), setup.scaled
        sizes = scaled.rows["magnitude"][:n_rows] if scaled else np.full(1, -self._goal["floor"])
        self.local_search = LocalSearch(self.problem, SUM_ROUNDING * sizes)

    def goal(self) -> np.ndarray:
        """A copy of the goal, in an array of one."""
        with self._lock:
            return self._setup.goal.copy()

    @property
    def tie(self) -> float:
        """By how much an input may beat this one unnoticed, in standard units."""
        return float(accuracy(self.goal())[0] / self._goal["scale"])

    def offer(self, point: Points, value: float | None = None) -> None:
        """Keep the point, or what local search makes of it, if that is the best.

        A `value` vouches for the point: branches have been closed on the strength of it.
        """
        cell, x = point
        if value is not None:
            self._keep_if_best(point, value)
        elif self._setup.scaled:
            cells = self.problem.cells
            x = np.where(cells.integer, np.rint(x), x).clip(cells.low[cell], cells.high[cell])
            point = Points(cell, x)
            self._keep_if_best(point, self.evaluate(point)[0])
        point = self.local_search.improve(point, self.problem.allowed, self.linear_rows(cell))
        self._keep_if_best(point, self.evaluate(point)[0])

    def _keep_if_best(self, point: Points, value: float) -> None:
        with self._lock:
            if value > self._goal["value"]:
                self._goal["step"] = self._step  # It does not apply to a cutoff.
                set_value(self._goal, value)
                self.point, self.value, self.target = point, value, float(self._goal["target"])

    def evaluate(self, point: Points) -> tuple[float, np.ndarray, np.ndarray]:
        """The objective, or -inf if the point is infeasible; the scores; and all the rows."""
        scores, scaled = scores_at(self.problem, point.cell[None])[0], self._setup.scaled
        if scaled is None:
            return float(scores[0] + self.problem.rows.offset[0, point.cell].sum()), scores, scores
        values = np.empty(len(scaled.rows))
        return objective_at(scaled, scores, point.cell, point.x, values), scores, values

    def linear_rows(self, cell: np.ndarray) -> Rows:
        """The rows, with each softmax replaced by its tangent at these cells."""
        rows, scaled = self.problem.rows, self._setup.scaled
        if scaled is None or not len(scaled.logits):
            return rows
        _, scores, values = self.evaluate(Points(cell, np.zeros(len(cell))))
        constant, weights = rows.constant.copy(), rows.weights.copy()
        for row, sign, first, end in scaled.logits.tolist():
            exponents = scaled.rows["shift"][first:end] - sign * values[first:end]
            shares = np.exp(exponents - np.logaddexp.reduce(exponents))
            weights[row] = shares @ scaled.given_weights[first:end]
            constant[row] = values[row] - weights[row] @ scores
        return rows._replace(constant=constant, weights=weights)

    def drop_hopeless(self, root: Node) -> None:
        drop_hopeless(root, self._goal)
        set_value(self._goal, self._goal["value"])
        self.target = float(self._goal["target"])

    def note_unresolved(self, gap: float) -> None:
        with self._lock:
            self._goal["unresolved"] = max(self._goal["unresolved"], gap)

    def to_original(self, value: float) -> float:
        return float(to_original(self._goal, value)) if value > -np.inf else value

    def answer(self) -> tuple[Points | None, float, float]:
        """The best point, row 0 there, and the accuracy, all in the problem's own units."""
        point, value, terms, goal = self.point, self.value, self._setup.terms, self.goal()
        if point is not None:
            if self._setup.scaled is None:
                point = Points(point.cell, terms.best_inputs(point.cell))
            else:
                point, value = self._without_loosening(point)
                goal["unresolved"] += max(self.value - value, 0.0)
            point = terms.to_original(self._original, point)
        return point, self.to_original(value), float(accuracy(goal)[0])

    def _without_loosening(self, point: Points) -> tuple[Points, float]:
        """Move the inputs back within limits that were loosened noticeably, where that can be."""
        assert self._setup.scaled is not None
        loosening = self._setup.scaled.rows["loosening"][: len(self.problem.rows.constant)]
        if (loosening > SOLVER_FEASIBILITY).any():
            rows = self.linear_rows(point.cell)
            exact = self.problem._replace(rows=rows._replace(constant=rows.constant - loosening))
            with suppress(SolverError):  # The exact limits may leave too thin a wedge for an LP.
                if (polished := polish(exact, point)).value > -np.inf:
                    return polished.point, polished.value
        return point, self.value


def _standard_problem(prepared: Prepared, setup: Setup, centre: np.ndarray) -> Problem:
    """The problem in standard units, with 0 in place of each softmax."""
    problem, forest = prepared.problem, prepared.standard.forest
    terms, scaled = setup.terms, setup.scaled
    value = forest.value - centre.repeat(np.diff(forest.root))
    forest = forest._replace(value=value, base=np.zeros(len(forest.base)))
    if scaled is None:
        assert setup.values is not None
        rows = Rows(np.zeros(1), np.ones((1, 1)), np.zeros_like(terms.slope), setup.values[None])
    else:
        own = scaled.rows[: len(terms.slope)]
        factor, weights = own["factor"][:, None], scaled.weights[: len(own)]
        rows = Rows(own["constant"].copy(), weights, factor * terms.slope, factor * terms.offset)
    cells = problem.cells._replace(low=terms.low, high=terms.high)
    return problem._replace(cells=cells, forest=forest, rows=rows)


def _least_step(root: Node, rows: Rows, goal: np.void) -> float:
    """Just under the least possible gain if the objective moves on a grid, as counts do; or 0."""
    if rows.slope[0].any() or goal["log_odds"]:
        return 0.0
    for count in 64, len(root.leaves):  # The first few leaves rule out most models.
        leaves = root.leaves[:count]
        values = leaves["value"] * rows.weights[0, root.trees["score"][leaves["tree"]]]
        sizes = np.abs(np.append(values, rows.offset[0]))
        step = sizes.min(where=sizes > 0, initial=np.inf)
        if sizes.max() > 1e6 * step:
            return 0.0
        multiples = sizes / step
        if np.abs(multiples - np.rint(multiples)).max() > GRID_ROUNDING:
            return 0.0
    return float(0.99 * step) if step < np.inf else 0.0
