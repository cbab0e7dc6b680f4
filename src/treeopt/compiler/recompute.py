"""Computing derived features at a solver's points, and whether that keeps what the solver chose."""

import numpy as np

from treeopt.compiler.derived import at_known_rows, is_single, rounding_at
from treeopt.compiler.formulas import (
    computed,
)
from treeopt.compiler.layout import Layout
from treeopt.compiler.source import thresholds_of
from treeopt.compiler.ties import Tie
from treeopt.core.tolerances import NONLINEAR_TIE
from treeopt.problem.cells import locate
from treeopt.problem.forest import evaluate
from treeopt.problem.structure import Points, Problem


def recomputed(
    layout: Layout, problem: Problem, ties: tuple[Tie, ...], points: Points, inside: np.ndarray
) -> np.ndarray:
    """Compute the derived features of some points in place.

    Returns, for each point and tie, whether that left the point in the cells that are `inside`.
    """
    cells, is_met = problem.cells, np.empty((len(points.x), len(ties)), bool)
    every = np.arange(len(points.x))
    for place, tie in enumerate(ties):
        feature, formula, rounding = tie.feature, tie.formula, tie.rounding
        value = computed(formula, points.x, layout.kinds)
        value, chosen = layout.kinds.stored(feature, value), points.cell[:, feature]
        is_missed = np.zeros(len(value), bool)
        if feature in layout.held:  # A context's value stays, whichever way the parts' sum rounds.
            room = 2 * rounding_at(feature, formula, points.x)
            room = room if is_single(layout, feature, formula) else rounding
            given = points.x[:, feature]
            value = np.where(np.abs(value - given) <= room, given, value)
            if not formula.features.issubset(layout.held):  # The other parts must make it up.
                is_missed = np.abs(value - given) > rounding
        if is_single(layout, feature, formula) and layout.known_rows:
            value = _as_known(layout, problem, feature, points.x, value)
        cell = locate(cells, np.array(feature), value)
        # A value that misses a bound, or a cell of one value, only by rounding is moved onto it.
        nearest = np.clip(
            layout.kinds.nearest(feature, value), cells.low[chosen], cells.high[chosen]
        )
        is_exact = (cell >= 0) & ~layout.kinds.has_step[feature] | np.isnan(value)
        is_point = cells.low[chosen] == cells.high[chosen]
        is_near = (~is_exact | is_point) & (np.abs(nearest - value) <= rounding)
        if layout.kinds.float32[[feature, *formula.features]].any():
            is_rounded = np.abs(nearest - value) <= 2 * rounding_at(feature, formula, points.x)
            is_near |= is_rounded & is_point
        # Only a feature that must take one of some values may cross a threshold to get there.
        own = slice(*cells.start[feature : feature + 2])
        is_moved = is_near & (nearest != value) & (cells.low[own] < cells.high[own]).any()
        if is_moved.any() and not layout.kinds.has_step[feature]:
            is_moved &= (cell < 0) | ~inside[every, cell]
            is_near &= ~(is_moved & _is_parted(layout, feature, value, nearest))
        cell, value = np.where(is_near, chosen, cell), np.where(is_near, nearest, value)
        is_met[:, place] = (is_exact | is_near) & (cell >= 0) & inside[every, cell]
        is_missed |= _is_worse(layout, problem, tie, points, cell)
        is_met[:, place] &= ~is_missed
        points.cell[:, feature] = np.where(is_met[:, place], cell, chosen)
        points.x[:, feature] = np.where(is_met[:, place], value, points.x[:, feature])
    return is_met


def _is_worse(
    layout: Layout, problem: Problem, tie: Tie, points: Points, cell: np.ndarray
) -> np.ndarray:
    """Whether other cells of a derived feature lower the objective or break a constraint.

    Trees may take two cells alike, while `isin` or a comparison does not.
    """
    before, after = problem.cells.low[points.cell[:, tie.feature]], problem.cells.low[cell]
    is_worse = np.zeros(len(cell), bool)
    for test in layout.memberships:
        if test.feature == tie.feature:
            is_worse |= (cell >= 0) & (test.holds(before) != test.holds(after))
    if is_worse.any():
        own = Points(points.cell[is_worse], points.x[is_worse])
        old = evaluate(problem, own)[:, [0, *tie.constraints]]
        own.cell[:, tie.feature] = cell[is_worse]
        new = evaluate(problem, own)[:, [0, *tie.constraints]]
        is_lower = new < old - NONLINEAR_TIE * np.abs(old)
        is_worse[is_worse] = is_lower[:, 0] | (is_lower & (new < 0)).any(axis=1)
    return is_worse


def _as_known(
    layout: Layout, problem: Problem, feature: int, x: np.ndarray, value: np.ndarray
) -> np.ndarray:
    """Computed values; but a known row's own for its parts, if only float32 sets the two apart."""
    formula, known = layout.derived[feature], at_known_rows(layout, problem)
    parts = [*formula.features]
    with np.errstate(all="ignore"):
        gaps = np.abs(computed(formula, known, layout.kinds) - known[:, feature])
    is_apart = (gaps > 0) & np.isfinite(gaps)
    known = known[is_apart & (gaps <= 2 * rounding_at(feature, formula, known))]
    if not len(known):
        return value
    group = np.unique(np.vstack((known[:, parts], x[:, parts])), axis=0, return_inverse=True)[1]
    group, own = group.ravel(), np.full(len(group), np.nan)
    own[group[: len(known)]] = known[:, feature]
    own = own[group[len(known) :]]
    return np.where(np.isnan(own), value, own)


def _is_parted(layout: Layout, feature: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For pairs of a feature's values, whether some tree tells the two apart."""
    thresholds = thresholds_of(layout.sources, feature)
    return thresholds.searchsorted(first) != thresholds.searchsorted(second)
