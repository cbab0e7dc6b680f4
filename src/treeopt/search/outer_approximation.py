"""The least probability of one of several classes, from a series of linear objectives.

A rival's *lead* is its score less the class's own. The log odds against the class are
`log(sum(exp(leads)))`. That is convex, so a node's bound has to assume that all leads peak at once,
and is weak. But the greatest weighted mean of the leads is an ordinary solve, and gives a
half-space that holds all inputs. Within the half-spaces the log odds are greatest at a vertex, and
the softmax of that vertex gives the weights that cut it off, unless an input is as good.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.spatial import HalfspaceIntersection
from scipy.special import expit, logsumexp, softmax

from treeopt.core.run import Run, Status
from treeopt.core.tolerances import SUM_ROUNDING
from treeopt.problem.bounds import score_spans
from treeopt.problem.forest import scores_at
from treeopt.problem.solver import Outcome
from treeopt.problem.structure import Problem, Softmax

HEAD_START = 10_000  # nodes, in which the search's own bound settles most problems
_MOST_CLASSES = 7  # With more, the vertices are too many to list.
_LOOSENESS = 0.3  # A solve may leave this share of the whole gap open.


def convex_objective(problem: Problem) -> Softmax | None:
    """The softmax of row 0, if this method suits it."""
    for term in problem.rows.softmax:
        if term.row == 0 and term.sign < 0 and 2 < len(term.classes) <= _MOST_CLASSES:
            return term
    return None


def finish(
    problem: Problem,
    term: Softmax,
    run: Run,
    best: Outcome,
    solve: Callable[[Problem, Run, int], Outcome],
) -> Outcome:
    """Go on from an unfinished search. `solve` is also told the number of nodes so far."""
    try:
        for outcome in _outcomes(problem, term, run, best, solve):
            best = outcome
    except KeyboardInterrupt:
        return best._replace(status=Status.INTERRUPTED)
    return best


def _outcomes(
    problem: Problem,
    term: Softmax,
    run: Run,
    best: Outcome,
    solve: Callable[[Problem, Run, int], Outcome],
) -> Iterator[Outcome]:
    """Ever better outcomes. Only the last one's status counts."""
    rows, constant = problem.rows, problem.rows.constant[0]
    classes = np.eye(len(problem.forest.base))[term.classes]
    leads = np.delete(classes - classes[term.chosen], term.chosen, axis=0)
    polytope = _Polytope(*score_spans(problem.forest, leads))
    others = tuple(other for other in rows.softmax if other is not term)
    rows = rows._replace(constant=np.append(0.0, rows.constant[1:]), softmax=others)
    while True:
        vertex, error = polytope.best_vertex()
        odds, reached = logsumexp(vertex), max(best.value, run.cutoff)
        bound, accuracy = min(best.bound, constant + np.logaddexp(0.0, odds)), error * expit(odds)
        if bound <= reached + accuracy + SUM_ROUNDING * abs(bound):
            status = Status.OPTIMAL if best.point else Status.INFEASIBLE
            yield best._replace(status=status, bound=reached, accuracy=2 * accuracy)
            return
        best = best._replace(bound=bound)
        run.show(best.value, bound, best.nodes)
        if reason := run.stop_reason(best.value, bound):
            yield best._replace(status=reason)
            return

        shares = softmax(vertex)
        linear = rows._replace(weights=np.vstack((shares @ leads, rows.weights[1:])))
        loose = Run(
            run.clock, run.threads, absolute_gap=_LOOSENESS * (bound - reached) / expit(odds)
        )
        outcome = solve(problem._replace(rows=linear), loose, best.nodes)
        best = best._replace(status=outcome.status, nodes=best.nodes + outcome.nodes)
        if outcome.point is not None:
            value = constant + term.value(scores_at(problem, outcome.point.cell[None])[0])
            if value > reached:
                best = best._replace(point=outcome.point, value=float(value))
        is_empty = outcome.status == Status.INFEASIBLE and best.point is None
        yield best._replace(bound=run.cutoff if is_empty else max(bound, best.value))
        if outcome.status not in (Status.OPTIMAL, Status.GAP_LIMIT):
            return
        polytope.cut(shares, outcome.bound, outcome.accuracy)


class _Polytope:
    """A box of leads, less what has been cut off. No cut reaches its lowest corner."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        width = max((high - low).max(), 1.0)
        self._inside, sides = low - 0.5 * width, np.eye(len(low))
        self._normals, self._limits = np.vstack((sides, -sides)), np.append(high, width - low)
        self._error = SUM_ROUNDING * np.abs(self._limits).max()

    def cut(self, normal: np.ndarray, limit: float, error: float) -> None:
        self._normals = np.vstack((self._normals, normal))
        self._limits, self._error = np.append(self._limits, limit), max(self._error, error)

    def best_vertex(self) -> tuple[np.ndarray, float]:
        """The vertex with the greatest log odds, and by how much those may be off."""
        # Many half-spaces meet at each good input, so Qhull has to shift them a little at random.
        half_spaces = np.column_stack((self._normals, -self._limits))
        found = HalfspaceIntersection(half_spaces, self._inside, qhull_options="QJ1e-14")
        vertices = found.intersections
        reach = np.array([(vertices @ normal).max() for normal in self._normals])
        shift = max((reach - self._limits).max(), 0.0)
        return vertices[logsumexp(vertices, axis=1).argmax()], self._error + 2 * shift
