"""Outlying leaves and penalties: drawn in where that changes no answer, and otherwise refused.

A solver works to a share of a row's whole range, so one leaf of 1e12 hides the differences between
all the others. A row is a sum of *parts*, one for each tree and each feature. Its `top` is the sum
of their best values, and its `bottom` that of their worst. For any level:

1. An input with one part more than `top - level` below that part's best is below the level.
2. An input with one part more than `level - bottom` above that part's worst is above the level.

Both stay true if that part is moved in to twice this distance. So a constraint keeps the same
feasible inputs, with the level 0. With the level of a known optimum, the inputs of (1) are worse
than it and those of (2) infeasible, so the objective keeps the same best inputs.
"""

import numpy as np

from treeopt.core.run import Run, Status
from treeopt.core.tolerances import COARSEST_ACCURACY, OUTLYING, SUM_ROUNDING, WIDEST_TIE
from treeopt.errors import SolverError
from treeopt.problem.bounds import cell_tops, feature_tops, row_range
from treeopt.problem.cells import cell_features
from treeopt.problem.edit import with_allowed, with_trees
from treeopt.problem.solver import Outcome, Starts
from treeopt.problem.structure import Problem
from treeopt.solve.wrapper import Wrapper

_SAMPLE = 2000  # nodes whose neighbours give the median step
_WORTHWHILE = 100  # times smaller, for a range to be worth another solve


class WithoutOutliers(Wrapper):
    """A solver that draws outliers in before another solver sees them."""

    def _applies(self, problem: Problem) -> bool:
        return has_outliers(problem)

    def _solve(self, problem: Problem, run: Run, starts: Starts | None) -> Outcome:
        for row in _rows_with_trees(problem):
            while sharper := _drawn_in(problem, row, 0.0, 0.0):
                problem = sharper
        outcome = self.solver.prepare(problem).solve(run, starts=starts)
        while outcome.status.is_conclusive and np.isfinite(outcome.bound):
            reached, bound = max(outcome.value, run.cutoff), outcome.bound + outcome.accuracy
            if (sharper := _drawn_in(problem, 0, reached, bound)) is None:
                return outcome
            problem, before = sharper, outcome
            outcome = before.followed_by(self.solver.prepare(problem).solve(run))
            if outcome.value < before.value:  # A limit stopped it, or it lost a tie.
                status = before.status if outcome.status == Status.INFEASIBLE else outcome.status
                bound = max(outcome.bound, before.value)
                outcome = outcome._replace(status=status, point=before.point, value=before.value)
                outcome = outcome._replace(bound=bound)
        return outcome._replace(bound=outcome.bound + outcome.accuracy)


def has_outliers(problem: Problem) -> bool:
    """Whether the objective's range, or that of a limit on a prediction, hides its usual step."""
    for row in (0, *_rows_with_trees(problem)):
        bottom, top = row_range(problem, row)
        if OUTLYING * median_step(problem, row) < top - bottom < np.inf:
            return True
    return False


def check_accuracy(problem: Problem, outcome: Outcome) -> None:
    """Refuse a proof beside which clearly better inputs may hide."""
    if not outcome.status.is_conclusive or outcome.accuracy <= WIDEST_TIE * abs(outcome.bound):
        return
    if outcome.accuracy > COARSEST_ACCURACY * median_step(problem, 0):
        raise SolverError(
            f"The optimum can be found only to within {outcome.accuracy:.2g}, because some leaves "
            "or terms of the objective are many orders of magnitude larger than the rest. Rule "
            "those inputs out with `bounds`, or refit the model without its outlying targets."
        )


def median_step(problem: Problem, row: int) -> float:
    """The usual size of a row's changes: between neighbouring leaves, or along one feature."""
    forest, rows, steps = problem.forest, problem.rows, [np.empty(0)]
    if rows.weights[row].any():
        node = np.arange(0, len(forest.right), len(forest.right) // _SAMPLE + 1)
        node = node[forest.right[node] == node + 2]  # its left child is a leaf
        neighbour = node + 2
        while (is_split := forest.right[neighbour] >= 0).any():
            neighbour += is_split
        weight = rows.weights[row, forest.score[forest.root.searchsorted(node, "right") - 1]]
        steps.append(np.abs(weight * (forest.value[node + 1] - forest.value[neighbour])))
    if rows.slope[row].any() or rows.offset[row].any():
        steps.append(feature_tops(problem, row, 1.0) + feature_tops(problem, row, -1.0))
    sizes = np.concatenate(steps)
    sizes = np.sort(sizes[sizes > 0])
    return float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else np.inf


def _rows_with_trees(problem: Problem) -> list[int]:
    return (np.flatnonzero(problem.rows.weights[1:].any(axis=1)) + 1).tolist()


def _drawn_in(problem: Problem, row: int, low: float, high: float) -> Problem | None:
    """The problem with a far smaller range in one row, if the levels `low` and `high` allow it."""
    bottom, top = row_range(problem, row)
    step = median_step(problem, row)
    if not OUTLYING * step < top - bottom < np.inf:
        return None
    side = 1.0 if top - low < high - bottom else -1.0
    distance = abs(min(top - low, high - bottom)) + SUM_ROUNDING * abs(top if side > 0 else bottom)
    sharper: Problem | None = _with_leaves_within(problem, row, side, 2 * distance + step)
    if row == 0 and sharper is not None:
        sharper = _with_inputs_within(sharper, side, 2 * distance + step)
    if sharper is None or _WORTHWHILE * np.ptp(row_range(sharper, row)) > top - bottom:
        return None
    return sharper


def _with_leaves_within(problem: Problem, row: int, side: float, reach: float) -> Problem:
    """Move each leaf to within `reach` of its tree's best, or for `side` -1 its worst."""
    forest, rows = problem.forest, problem.rows
    weight = np.repeat(side * rows.weights[row, forest.score], np.diff(forest.root))
    leaves = np.where((forest.right < 0) & (weight != 0), weight * forest.value, np.nan)
    least = np.repeat(np.fmax.reduceat(leaves, forest.root[:-1]) - reach, np.diff(forest.root))
    is_far, value = leaves < least, forest.value.copy()
    value[is_far] = least[is_far] / weight[is_far]
    is_shared = np.delete(rows.weights, row, axis=0)[:, rows.weights[row] != 0].any()
    if not is_far.any() or not (is_shared or rows.softmax):
        return problem._replace(forest=forest._replace(value=value))
    moved = np.zeros_like(rows.weights)  # The other rows keep the trees as they are.
    moved[row] = rows.weights[row]
    problem = problem._replace(rows=rows._replace(weights=rows.weights - moved))
    return with_trees(problem, forest._replace(value=value), moved)


def _with_inputs_within(problem: Problem, side: float, reach: float) -> Problem | None:
    """Rule out the inputs at which a feature adds `reach` less to `side * row 0` than it can."""
    cells, tops, best = problem.cells, cell_tops(problem, 0, side), feature_tops(problem, 0, side)
    feature, slope = cell_features(cells), side * problem.rows.slope[0]
    spare = tops - (best[feature] - reach)
    with np.errstate(all="ignore"):
        width = np.where(cells.integer[feature], np.floor(spare / abs(slope)), spare / abs(slope))
        low = np.where(
            (slope > 0) & (spare >= 0), np.fmax(cells.low, cells.high - width), cells.low
        )
        high = np.where(
            (slope < 0) & (spare >= 0), np.fmin(cells.high, cells.low + width), cells.high
        )
    return with_allowed(problem._replace(cells=cells._replace(low=low, high=high)), spare >= 0)
