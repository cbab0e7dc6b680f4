"""Draws in the objective's outlying leaves and offsets, once a solve has shown them irrelevant.

Under constraints the search works to a share of the objective's whole range, so one huge leaf
would hide the differences between all the others.
"""

import numpy as np

from treeopt.problem.structure import Problem
from treeopt.search.standard import Standard

_ACCURACY = 1e-9  # of a solve, as a share of the range; a safe overestimate
_NEAR_AN_END = 1e-4  # An optimum this near an end of the range points to outliers.


def without_outliers(problem: Problem, standard: Standard, optimum: float) -> Problem | None:
    """A problem with the same optimal inputs and a far smaller range, if there is one.

    `optimum` is a solve's value in standard units.
    """
    below_top, above_bottom = standard.ceiling - optimum, optimum - (standard.ceiling - 1)
    if standard.is_bare or min(below_top, above_bottom) > _NEAR_AN_END:
        return None
    # A part that costs more than the first is in no optimum, and one that gains more than the
    # second is in no feasible input. Both stay so when they are drawn in to twice that.
    limits = 2 * standard.scale * (np.abs([below_top, above_bottom]) + _ACCURACY)
    forest, rows, starts = problem.forest, problem.rows, problem.cells.start
    weight = np.where(rows.weights[1:].any(axis=0), 0.0, rows.weights[0])
    for softmax in rows.softmax:
        weight[softmax.classes] = 0.0
    weight = np.repeat(weight[forest.score], np.diff(forest.root))
    leaves = np.where((forest.right < 0) & (weight != 0), weight * forest.value, np.nan)
    is_sloped = np.repeat(np.logical_or.reduceat(rows.slope[0] != 0, starts[:-1]), np.diff(starts))
    offsets = np.where(problem.allowed & ~is_sloped, rows.offset[0], np.nan)
    new_leaves, leaves_saved = _draw_in(leaves, forest.root, *limits)
    new_offsets, offsets_saved = _draw_in(offsets, starts, *limits)
    if leaves_saved + offsets_saved < 0.99 * standard.scale:
        return None
    value, offset = forest.value.copy(), rows.offset.copy()
    np.divide(new_leaves, weight, out=value, where=np.abs(new_leaves - leaves) > 0)
    np.copyto(offset[0], new_offsets, where=~np.isnan(offsets))
    return problem._replace(forest=forest._replace(value=value), rows=rows._replace(offset=offset))


def _draw_in(
    values: np.ndarray, starts: np.ndarray, below_top: float, above_bottom: float
) -> tuple[np.ndarray, float]:
    """Clip each block of values, NaN aside, from one end; return how much range that saves."""
    top, bottom = np.fmax.reduceat(values, starts[:-1]), np.fmin.reduceat(values, starts[:-1])
    saved = float(np.fmax(top - bottom - min(below_top, above_bottom), 0.0).sum())
    if below_top < above_bottom:
        return np.maximum(values, np.repeat(top - below_top, np.diff(starts))), saved
    return np.minimum(values, np.repeat(bottom + above_bottom, np.diff(starts))), saved
