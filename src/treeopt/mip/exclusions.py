"""Rows that exclude an answer which held only within a solver's tolerances.

A solver cannot tell `x < 2` from `x <= 2`. So its cells are taken as a proposal: `polish` finds
the best input within them, and its duals say why no similar choice of cells does better.
"""

import numpy as np

from treeopt.backends.program import LinearRows
from treeopt.core.arrays import expand
from treeopt.core.tolerances import SOLVER_FEASIBILITY
from treeopt.mip.affine import bounded, gather
from treeopt.mip.model import MisicModel
from treeopt.problem.polish import Polished
from treeopt.problem.structure import Points, Problem


def exclusion(model: MisicModel, polished: Polished) -> LinearRows:
    """A row that every input better than the polished one meets, and that one does not.

    Such an input raises the sum of the rows weighted by the duals, so one of its features or trees
    must add more to that sum.
    """
    choices = model.choices
    option_gain, leaf_gain = _gains(model, polished.duals)
    chosen, reached = choices.rank[polished.point.cell], model.leaves_at(polished.point.cell)
    better_option = np.flatnonzero(option_gain > option_gain[chosen][choices.feature])
    better_leaf = np.flatnonzero(leaf_gain > leaf_gain[reached][model.tree])
    options = gather((1, len(option_gain)), 0, better_option) @ model.indicators
    return bounded(options + gather((1, model.width), 0, model.leaf_column[better_leaf]), low=1.0)


def _gains(model: MisicModel, duals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The most that each option, and each leaf, adds to the weighted sum of the rows."""
    cells, forest, rows = model.problem.cells, model.problem.forest, model.problem.rows
    cell = model.choices.cell
    slope = duals @ rows.slope[:, cell]
    # Where the LP put an input inside its cell, the slopes cancel, up to rounding.
    slope[np.abs(slope) <= SOLVER_FEASIBILITY * (duals @ np.abs(rows.slope[:, cell]))] = 0.0
    best_end = np.select([slope > 0, slope < 0], [cells.high[cell], cells.low[cell]])
    return (
        slope * best_end + duals @ rows.offset[:, cell],
        (duals @ rows.weights)[forest.score[model.tree]] * forest.value[model.leaf],
    )


def isolate(problem: Problem, point: Points) -> tuple[Problem, np.ndarray, Points]:
    """Give the point's whole numbers cells of their own, so that `exclusion` spares the others.

    Returns the new problem, the old cell of each new cell, and the point in the new cells.
    """
    cells, splits, rows = problem.cells, problem.splits, problem.rows
    pinned = cells.integer & rows.slope[:, point.cell].any(axis=0)
    cell, x = point.cell[pinned], point.x[pinned]
    below, above = cells.low[cell] < x, cells.high[cell] > x
    parts = np.ones(len(cells.low), int)
    parts[cell] += below.astype(int) + above
    first = np.append(0, np.cumsum(parts)).astype(np.int32)
    old, _ = expand(first[:-1], first[1:])
    low, high, own = cells.low[old], cells.high[old], first[cell] + below
    low[own] = high[own] = x
    high[own[below] - 1], low[own[above] + 1] = x[below] - 1, x[above] + 1
    divided = problem._replace(
        cells=cells._replace(start=first[cells.start], low=low, high=high),
        allowed=problem.allowed[old],
        splits=splits._replace(first=first[splits.first], end=first[splits.end]),
        rows=rows._replace(slope=rows.slope[:, old], offset=rows.offset[:, old]),
    )
    moved = first[point.cell]
    moved[pinned] = own
    return divided, old, Points(moved, point.x)
