"""The best input within chosen cells.

With the cells fixed every score is constant, so what is left is a small LP in the continuous
inputs. It is solved by iterative refinement: each LP finds a correction to the last point, and
sees it magnified, so that the LP solver's own tolerance falls below ours.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from treeopt.core.tolerances import SOLVER_FEASIBILITY, holds
from treeopt.errors import SolverError
from treeopt.problem.forest import scores_at
from treeopt.problem.operations import add_sizes
from treeopt.problem.structure import Points, Problem

_MAGNIFIED = 1e4  # the size of each row, as the LP sees it
# An input that is near 0 by accident says nothing about the size of its rows. So in each round of
# refinement it counts as at least this share of its cell's width.
_LEAST_SHARES = (2.0**-10, 2.0**-20, 2.0**-30, 2.0**-40)
_BROKE_DOWN = 4  # the status of `linprog` for numerical trouble
_MOST_ITERATIONS = 1000  # of the interior point method, which usually takes tens
_LEAST_ENTRY, _LARGEST_ENTRY = 2e-9, 1e12  # HiGHS takes an entry of 1e-9 or less for 0
_LP_FEASIBILITY = _MAGNIFIED * SOLVER_FEASIBILITY / 10
_LP_OPTIONS = {
    "presolve": False,
    "primal_feasibility_tolerance": _LP_FEASIBILITY,
    "dual_feasibility_tolerance": 1e-10,  # the least that HiGHS takes
}


class Polished(NamedTuple):
    """The best that a choice of cells and of whole numbers can do."""

    point: Points  # the best input of that choice, if it is feasible
    value: float  # row 0 at `point`; -inf if the choice is infeasible
    duals: np.ndarray  # (rows,) a better input must raise the sum of the rows with these weights


def polish(problem: Problem, point: Points) -> Polished:
    """Move one point's continuous inputs, within their cells, to the best place that is feasible.

    Whole numbers stay as they are, and the given point is not changed. The rows hold to
    `SOLVER_FEASIBILITY`. An LP is solved only if some input that a constraint holds has to move.
    """
    cells, slope = problem.cells, problem.rows.slope[:, point.cell]
    low, high = cells.low[point.cell], cells.high[point.cell]
    point = Points(point.cell, np.clip(point.x, low, high))
    is_movable = (low < high) & ~cells.integer
    is_constrained = is_movable & slope[1:].any(axis=0)
    is_wanted = is_movable & (slope[0] != 0)
    best_end = np.where(slope[0] > 0, high, low)
    np.copyto(point.x, best_end, where=is_wanted & ~is_constrained)

    values, sizes = row_values(problem, point)
    broken = 1 + np.flatnonzero(~holds(values, sizes, SOLVER_FEASIBILITY)[1:])
    for row in broken.tolist():
        if not slope[row, is_movable].any():
            return Polished(point, -np.inf, _only(row, len(values)))
    if len(broken) or (is_wanted & (point.x != best_end)).any():
        return _refined(problem, point, np.flatnonzero(is_constrained))
    return Polished(point, float(values[0]), _only(0, len(values)))


def row_values(problem: Problem, point: Points) -> tuple[np.ndarray, np.ndarray]:
    """Each row's value at one point, and its size: the sum of its terms without their signs."""
    forest, rows, cell = problem.forest, problem.rows, point.cell
    unsigned = forest._replace(value=np.abs(forest.value), base=np.abs(forest.base))
    scores = scores_at(problem, cell[None])[0]
    score_sizes = scores_at(problem._replace(forest=unsigned), cell[None])[0]
    slope = rows.slope[:, cell]
    linear = slope * np.where(slope != 0, point.x, 0.0)
    terms = np.column_stack([rows.constant, linear, rows.offset[:, cell]])
    values = terms.sum(axis=1) + rows.weights @ scores
    sizes = np.abs(terms).sum(axis=1) + np.abs(rows.weights) @ score_sizes
    for term in rows.softmax:
        values[term.row] += term.value(scores)
        sizes[term.row] += score_sizes[term.classes].max()
    add_sizes(rows.operations, values, sizes)
    return values, sizes


def _only(row: int, rows: int) -> np.ndarray:
    return np.eye(1, rows, row)[0]


def _refined(problem: Problem, point: Points, free: np.ndarray) -> Polished:
    """Move the `free` features of the point, in place, by one LP after another."""
    cell = point.cell[free]
    low, high, slope = (
        problem.cells.low[cell],
        problem.cells.high[cell],
        problem.rows.slope[:, cell],
    )
    spans = np.abs(slope) @ (high - low)
    values, sizes = row_values(problem, point)
    for share in _LEAST_SHARES:
        x, sizes = point.x[free], sizes + share * spans
        scale = _MAGNIFIED / np.where(sizes > 0, sizes, 1.0)
        step, duals = _best_step(slope * scale[:, None], values * scale, low - x, high - x)
        if not duals[0]:
            return Polished(point, -np.inf, duals * scale)
        point.x[free] = np.clip(x + step, low, high)
        values, sizes = row_values(problem, point)
        if holds(values, sizes + _LEAST_SHARES[-1] * spans, SOLVER_FEASIBILITY)[1:].all():
            return Polished(point, float(values[0]), duals * scale)
    raise SolverError(
        "The constraints are too badly scaled to be met exactly. Give the features that they "
        "hold tighter `bounds`."
    )


def _best_step(
    slope: np.ndarray, values: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The step in [low, high] that maximises row 0 of `values + slope @ step`, and the duals.

    If no step keeps the other rows at 0 or above, the dual of row 0 is 0.
    """
    # A constraint that no step moves is known to hold, if only to the tolerance.
    constant = np.where(slope[1:].any(axis=1), values[1:], 1.0)
    # A column's largest entry becomes 1, or more where the LP would drop one that moves its row.
    entries = np.abs(slope[1:])
    unit, matters = 1 / entries.max(axis=0), entries * (high - low) > _LP_FEASIBILITY
    least = entries.min(axis=0, where=matters, initial=np.inf)
    unit = np.clip(_LEAST_ENTRY / least, unit, _LARGEST_ENTRY * unit)
    gain, matrix, box = (
        slope[0] * unit,
        slope[1:] * unit,
        np.column_stack([low / unit, high / unit]),
    )

    # Phase 1 maximises one more column: the least value of any constraint, up to 0.
    step, duals = _maximise(
        _only(len(unit), len(unit) + 1),
        np.column_stack([matrix, -np.ones(len(matrix))]),
        constant,
        np.vstack([box, [-np.inf, 0.0]]),
    )
    step, shortfall = step[:-1], -step[-1]
    if shortfall > _MAGNIFIED * SOLVER_FEASIBILITY / 2:
        return step * unit, np.append(0.0, duals)
    if not gain.any():
        return step * unit, _only(0, len(values))
    emphasis = 1 / np.abs(gain).max()
    try:
        step, duals = _maximise(gain * emphasis, matrix, constant + shortfall, box)
    except SolverError:  # Phase 1 has used the LP's tolerance, which phase 2 need not grant again.
        shortfall = 2 * _LP_FEASIBILITY - (constant + matrix @ step.clip(*box.T)).min()
        step, duals = _maximise(gain * emphasis, matrix, constant + shortfall, box)
    return step * unit, np.append(emphasis, duals)


def _maximise(
    gain: np.ndarray, matrix: np.ndarray, constant: np.ndarray, box: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The z in the box that maximises `gain @ z` with `constant + matrix @ z >= 0`; the duals."""
    from scipy.optimize import linprog

    solve = partial(linprog, -gain, -matrix, constant, bounds=box, options=_LP_OPTIONS)
    if (answer := solve(method="highs-ds")).status == _BROKE_DOWN:
        # The simplex method can fail on nearly parallel rows, and this one can go on for ever.
        answer = solve(method="highs-ipm", options=_LP_OPTIONS | {"maxiter": _MOST_ITERATIONS})
    if not answer.success:
        raise SolverError(
            f"The constraints could not be met exactly ({answer.message}). Give the features "
            "that they hold tighter `bounds`."
        )
    return answer.x, np.maximum(-answer.ineqlin.marginals, 0.0)
