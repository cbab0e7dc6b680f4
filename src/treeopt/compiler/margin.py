"""The margin by which a derived feature keeps off its thresholds while a part moves smoothly.

A solver would leave it on a threshold, and the least rounding of that part would carry it across.
Parts that are all pinned to single values, such as those of a distance's row, need no margin.
"""

import math

import numpy as np

from treeopt.compiler.derived import is_single, span_of
from treeopt.compiler.formulas import CellValues, Compound, Formula, computed
from treeopt.compiler.kinds import Steps
from treeopt.compiler.layout import Layout
from treeopt.compiler.writable import round_inwards
from treeopt.core.tolerances import FLOAT32_ROUNDING, KEPT_OFF, NONLINEAR_TIE
from treeopt.problem.cells import finite_extent
from treeopt.problem.operations import PRODUCT, QUOTIENT
from treeopt.problem.structure import Problem


def moves_smoothly(layout: Layout, problem: Problem, formula: Formula) -> bool:
    """Whether some feature of a formula is chosen from an interval."""
    return bool(_smooth_parts(layout, problem, formula))


def _smooth_parts(layout: Layout, problem: Problem, formula: Formula) -> list[int]:
    cells = problem.cells
    is_wide = np.logical_or.reduceat(problem.allowed & (cells.low < cells.high), cells.start[:-1])
    is_smooth = is_wide & ~layout.kinds.has_step
    is_smooth[layout.held] = False
    return [part for part in formula.flat_parts() if isinstance(part, int) and is_smooth[part]]


def waivers(layout: Layout, problem: Problem, feature: int, formula: Formula) -> list[Formula]:
    """For each smooth part, a formula that is 1 where it is pinned. Empty unless all can be."""
    cells, parts = problem.cells, sorted({*_smooth_parts(layout, problem, formula)})
    is_point = problem.allowed & (cells.low == cells.high)
    flags = {part: is_point[slice(*cells.start[part : part + 2])] for part in parts}
    if feature not in layout.pinnable or not all(own.any() for own in flags.values()):
        return []
    return [Formula({CellValues(part, 1.0 * own): 1.0}) for part, own in flags.items()]


def moved_inwards(
    layout: Layout, feature: int, ends: np.ndarray, margin: float, kept: np.ndarray
) -> np.ndarray:
    """The cells' low and high ends, of which those that are thresholds move by up to the margin.

    The `kept` values stay in their cells, with room for their rounding.
    """
    (low, high), own = ends, slice(*layout.cells.start[feature : feature + 2])
    whole_low, whole_high = layout.cells.low[own], layout.cells.high[own]
    by = np.fmin(margin, (high - low) / 4)
    moves_low = (np.arange(len(low)) > 0) & (low == whole_low)
    moves_high = np.append(~np.isnan(whole_low[1:]), False) & (high == whole_high)
    at = np.where((low <= kept[:, None]) & (kept[:, None] <= high), kept[:, None], np.nan)
    room = FLOAT32_ROUNDING * is_single(layout, feature, layout.derived[feature]) * np.abs(at)
    low = np.fmin.reduce([low + by * moves_low, *(at - room)])
    return np.array([low, np.fmax.reduce([high - by * moves_high, *(at + room)])])


def with_round_ends(ends: np.ndarray, moved: np.ndarray, margin: float) -> np.ndarray:
    """The `moved` ends, of which those that took the whole margin go on to a round number."""
    steps = Steps.powers_of_ten(np.floor(np.log10(margin)))
    rounded = round_inwards(steps, *moved)
    return np.where(moved == ends + np.c_[[margin, -margin]], rounded, moved)


def kept_values(layout: Layout, feature: int, formula: Formula, at_rows: np.ndarray) -> np.ndarray:
    """The values of a derived feature that stay reachable, however near a threshold they are.

    They are the 0 of a product or ratio, which one part at 0 gives whatever the other is, and its
    values at the known rows unless `waivers` see to those.
    """
    at_rows = at_rows[:0] if feature in layout.pinnable else at_rows
    with np.errstate(all="ignore"):
        values = computed(formula, at_rows, layout.kinds)
    kinds = [part.kind if isinstance(part, Compound) else None for part in formula.parts]
    if kinds in ([PRODUCT], [QUOTIENT]) and feature not in layout.tolerances.copies:
        values = np.append(values, formula.constant)
    return np.unique(layout.kinds.stored(feature, values))


def margin_of(layout: Layout, problem: Problem, feature: int, formula: Formula) -> float:
    """A share of the range of a feature's thresholds. With `step=0`, only its rounding.

    It stays well below what the free parts can move, or it could leave a context no value.
    """
    extent = finite_extent(problem.cells, problem.allowed)
    low, high = extent[:, feature]
    reach = min(high - low, _reach_in_context(layout, feature, extent))
    margin = FLOAT32_ROUNDING if is_single(layout, feature, formula) else 10 * NONLINEAR_TIE
    margin *= max(abs(low), abs(high)) * 4
    own = layout.originals[feature]  # A deviation or a scenario keeps off as far as its feature.
    parts = _smooth_parts(layout, problem, layout.derived.get(own, formula))
    if not (layout.has_own_step[own] or layout.has_own_step[parts].all()):
        inner = layout.cells.high[layout.cells.start[feature] : layout.cells.start[feature + 1] - 1]
        inner = inner[np.isfinite(inner)]
        margin = max(KEPT_OFF * min(np.ptp(inner) if len(inner) > 1 else np.inf, reach), margin)
    return min(margin, reach / 4)


def _reach_in_context(layout: Layout, feature: int, extent: np.ndarray) -> float:
    """How far a derived feature can move while the held ones are at their least or greatest."""
    if layout.derived[feature].features.isdisjoint(layout.held):
        return math.inf
    is_held = np.isin(np.arange(extent.shape[1]), layout.held)
    spans = [span_of(layout, feature, *np.where(is_held, context, extent)) for context in extent]
    return max((high - low for low, high in spans if low < high), default=math.inf)
