"""The rows that tie each derived feature to its parts.

Trees see only a feature's cell. So a derived feature needs no value of its own in the problem:
two rows keep its formula between the ends of its cell, and its value is computed afterwards.
"""

import math
from typing import NamedTuple

import numpy as np

from treeopt.compiler.curves import INVERSES
from treeopt.compiler.derived import at_known_rows, finite_span, is_single, rounding_at
from treeopt.compiler.distance import DistanceTerm
from treeopt.compiler.formulas import (
    CellValues,
    Compound,
    Formula,
    Membership,
    compound,
    summed,
)
from treeopt.compiler.grid import on_grid
from treeopt.compiler.layout import Layout
from treeopt.compiler.lowering import Lowering
from treeopt.compiler.margin import (
    kept_values,
    margin_of,
    moved_inwards,
    moves_smoothly,
    waivers,
    with_round_ends,
)
from treeopt.compiler.relations import dummy_counts
from treeopt.compiler.rows import formula_rows, with_formulas
from treeopt.core.tolerances import FLOAT32_ROUNDING, NONLINEAR_TIE, SUM_ROUNDING
from treeopt.problem.cells import finite_extent, has_slope
from treeopt.problem.edit import narrowed
from treeopt.problem.operations import PRODUCT, QUOTIENT, Curve
from treeopt.problem.ranges import whole_ranges
from treeopt.problem.structure import Problem


class Tie(NamedTuple):
    feature: int
    formula: Formula
    rows: tuple[int, ...]  # in the problem, those that limit its value
    rounding: float  # by how much the computed value may miss the solver's cell
    limits: tuple[Formula, ...]  # all that is kept at 0 or above, also about missing values
    constraints: list[int]  # the problem's required rows that belong to no tie


class _Limit(NamedTuple):
    """A number for each cell of a derived feature, with its margin and without."""

    values: np.ndarray  # of shape (2, cells), or (1, cells) if they are the same
    pinned: Formula = Formula({})  # where this is 1, the limit gives up at least its margin

    def as_formula(self, feature: int) -> Formula:
        margins = np.nan_to_num(self.values[-1] - self.values[0])
        waived = self.pinned.times(margins[np.abs(margins).argmax()])
        return Formula({CellValues(feature, self.values[0]): 1.0} | waived.parts)


def with_ties(
    layout: Layout, problem: Problem, lowering: Lowering
) -> tuple[Problem | None, tuple[Tie, ...]]:
    """The problem in which all relations hold; None if that leaves some feature no value.

    `lowering` wrote its rows. Ties share its operations, so their limits bear on the objective too.
    """
    formulas, ties, count = dummy_counts(layout.relations), [], len(problem.rows.constant)
    copies = set(layout.tolerances.copies.tolist())
    for feature, formula in layout.derived.items():
        if feature in copies:  # The adversary has that tie.
            continue
        is_smooth = moves_smoothly(layout, problem, formula)
        problem = on_grid(layout, problem, feature, formula)
        narrower, own, rounding = tying(layout, problem, feature, formula, is_smooth)
        if narrower is None:
            return None, ()
        rows = tuple(row for row, f in enumerate(own, count + len(formulas)) if _is_on_value(f))
        ties.append(Tie(feature, formula, rows, rounding, tuple(own), problem.rows.required))
        problem, formulas = narrower, formulas + own
    if not formulas:
        return problem, tuple(ties)
    extended = with_formulas(layout, problem.rows, lowering, formulas)
    return problem._replace(rows=extended), tuple(ties)


def deviation_ties(layout: Layout, keeps_off: bool) -> tuple[Problem, np.ndarray]:
    """The problem whose rows tie the deviations of derived features to those of their parts.

    Also returns the copy whose value each row ties, or -1. With `keeps_off`, deviations keep off
    the thresholds as a chosen input does.
    """
    formulas, owners = [Formula({})], [-1]
    rows, tolerances = formula_rows(layout, formulas), layout.tolerances
    problem = Problem(layout.cells, layout.allowed, layout.splits, layout.forest, rows)
    for index, copy in zip(tolerances.feature.tolist(), tolerances.copies.tolist(), strict=True):
        if index in tolerances.derived:
            is_smooth = keeps_off and moves_smoothly(layout, problem, layout.derived[index])
            narrower, own, _ = tying(layout, problem, copy, layout.derived[copy], is_smooth)
            assert narrower is not None
            problem, formulas = narrower, formulas + own
            owners += [copy if _is_on_value(formula) else -1 for formula in own]
    rows = formula_rows(layout, formulas)
    return problem._replace(rows=rows), np.pad(
        owners, (0, len(rows.constant) - len(owners)), constant_values=-1
    )


def tying(
    layout: Layout, problem: Problem, feature: int, formula: Formula, keeps_off: bool
) -> tuple[Problem | None, list[Formula], float]:
    """The problem without values that a derived feature cannot take; its ties; their rounding."""
    least, most = finite_span(layout, problem, feature, formula)
    share = FLOAT32_ROUNDING * is_single(layout, feature, formula)
    missed = _missed_if_given(layout, feature, formula)
    terms = _largest_terms(problem, formula) if missed.parts else 0.0
    size = max(abs(least), abs(most), terms)
    if layout.kinds.float32[[*formula.features]].any():
        # The parts end where they are stored, but steps and policies reach their exact ends.
        least, most = least - FLOAT32_ROUNDING * size, most + FLOAT32_ROUNDING * size
    rounding = (share + 10 * NONLINEAR_TIE) * size
    ends = np.full((2, len(problem.cells.integer)), [[-np.inf], [np.inf]])
    spare = (share + 16 * SUM_ROUNDING) * size
    ends[:, feature] = least - spare, most + spare
    every = np.arange(ends.shape[1])
    if (narrower := narrowed(problem, *layout.kinds.snap(every, *ends))) is None:
        return None, [], rounding
    at_rows, cell_ends = at_known_rows(layout, problem), _allowed_ends(narrower, feature)
    room = _room_at_rows(layout, narrower, feature, formula, at_rows)

    def widened(own: np.ndarray, by: np.ndarray) -> np.ndarray:
        return np.array([np.fmax(own[0] - by, least), np.fmin(own[1] + by, most)])

    sizes = np.abs(cell_ends).max(axis=0)
    sizes = 2 * sizes + terms if missed.parts else sizes
    exact = widened(cell_ends, np.fmax(room, share * sizes))
    inner, pins = exact, []
    has_own_value = _needs_own_value(layout, problem, feature, formula)
    # The cells of a feature with a value of its own have round ends instead, unless it is pinnable.
    keeps_off &= not has_own_value or feature in layout.pinnable
    if keeps_off and (margin := margin_of(layout, narrower, feature, formula)):
        kept = kept_values(layout, feature, formula, at_rows)
        moved = moved_inwards(layout, feature, cell_ends, margin, kept)
        inner = widened(with_round_ends(cell_ends, moved, margin) if has_own_value else moved, room)
        pins = waivers(layout, narrower, feature, formula)
    # A threshold within the rounding of an end limits nothing yet, but its row may be tightened.
    is_needed = np.count_nonzero(~np.isnan(cell_ends[0])) > 1 or len(layout.tolerances.feature)
    formulas = []
    for side, (sign, end) in enumerate(((1.0, least), (-1.0, most))):
        limits: list[Formula | _Limit] = []
        always = exact[side] if pins else inner[side]
        if has_own_value:
            spared = [Formula({CellValues(feature, -sign * room): 1.0})] if room.any() else []
            limits.append(summed([Formula({feature: 1.0}), missed.times(-sign), *spared]))
        elif is_needed or (always != end).any():
            limits.append(_Limit(always[None]))
        # The margin is stated once for each smooth part, so it holds until all of them are pinned.
        if (sign * (inner[side] - exact[side]) > 0).any():
            limits += [_Limit(np.array([inner[side], exact[side]]), pin) for pin in pins]
            if has_own_value and not pins:
                limits.append(_Limit(inner[side][None]))
        formulas += [_beyond(layout, narrower, feature, formula, sign, own) for own in limits]
    return narrower, _with_missing(layout, narrower, feature, formula, formulas), rounding


def _allowed_ends(problem: Problem, feature: int) -> np.ndarray:
    """The low and the high ends of a feature's cells; NaN if they are missing or ruled out."""
    cells, own = problem.cells, slice(*problem.cells.start[feature : feature + 2])
    return np.where(problem.allowed[own], [cells.low[own], cells.high[own]], np.nan)


def _missed_if_given(layout: Layout, feature: int, formula: Formula) -> Formula:
    """How far its parts may miss a given value, which float32 has rounded along with its terms."""
    if feature not in layout.given or not is_single(layout, feature, formula):
        return Formula({})
    sizes = {part: abs(c) for part, c in formula.parts.items() if isinstance(part, int)}
    sizes[feature] = 1.0 if formula.is_linear else 2.0
    features, slope = np.array(list(sizes)), FLOAT32_ROUNDING / 2 * np.array(list(sizes.values()))
    return Formula({DistanceTerm(features, 0.0 * slope, slope, 0.0 * slope): 1.0})


def _largest_terms(problem: Problem, formula: Formula) -> float:
    """The size of a formula's largest linear term, which is above its own if terms cancel."""
    sizes = np.nan_to_num(np.abs(finite_extent(problem.cells, problem.allowed))).max(axis=0)
    terms = (abs(c) * sizes[part] for part, c in formula.parts.items() if isinstance(part, int))
    return float(max(terms, default=0.0))


def _needs_own_value(layout: Layout, problem: Problem, feature: int, formula: Formula) -> bool:
    """Whether more than the cell of a derived feature matters."""
    is_read = has_slope(problem)[feature] or feature in layout.derived_parts
    # A context gives a value, and not just a cell, that the other parts must make up.
    is_made_up = feature in layout.held and not formula.features.issubset(layout.held)
    # The room for a sum's rounding goes with the values of its terms.
    if feature in layout.given and formula.is_linear and is_single(layout, feature, formula):
        is_made_up |= not formula.features.issubset(layout.given)
    has_step = layout.has_own_step[feature] & layout.kinds.has_step[feature]
    return bool(is_read or is_made_up or has_step)


def _room_at_rows(
    layout: Layout, problem: Problem, feature: int, formula: Formula, at_rows: np.ndarray
) -> np.ndarray:
    """By cell, how far the formula may miss it if it holds the value of a known row.

    In float32, a row's own value is its parts' formula only to within rounding.
    """
    low, high = _allowed_ends(problem, feature)
    if not is_single(layout, feature, formula):
        return np.zeros(len(low))
    holds_it = (low <= at_rows[:, [feature]]) & (at_rows[:, [feature]] <= high)
    by_row = rounding_at(feature, formula, at_rows)[:, None]  # infinite if a divisor there is 0
    return np.where(holds_it & np.isfinite(by_row), by_row, 0.0).max(axis=0, initial=0.0)


def _beyond(
    layout: Layout,
    problem: Problem,
    feature: int,
    formula: Formula,
    sign: float,
    limit: Formula | _Limit,
) -> Formula:
    """That `sign * (formula - limit)` is at least 0, in as linear a form as can be."""
    whole = limit.as_formula(feature) if isinstance(limit, _Limit) else limit
    (part, coefficient), *rest = formula.parts.items() if formula.parts else [(0, 0.0)]
    if not rest and isinstance(part, Compound):
        own = sign * math.copysign(1.0, coefficient)
        if part.curve and part.curve.function in INVERSES and isinstance(limit, _Limit):
            low = finite_span(layout, problem, feature, part.formulas[0])[0]
            inner = _inverted(part.curve, (limit.values - formula.constant) / coefficient, low)
            limit = limit._replace(values=inner)
            return _beyond(layout, problem, feature, part.formulas[0], own, limit)
        if part.kind == QUOTIENT:
            top, bottom = part.formulas
            own *= math.copysign(1.0, sum(finite_span(layout, problem, feature, bottom)))
            ratio = summed([whole, Formula({}, -formula.constant)])
            times = compound(PRODUCT, ratio.times(1 / coefficient), bottom)
            return summed([top, times.times(-1.0)]).times(own)
    return summed([formula, whole.times(-1.0)]).times(sign)


def _inverted(curve: Curve, values: np.ndarray, low: float) -> np.ndarray:
    """The operands at which a rising curve has these values, for an operand of at least `low`.

    Rounding may have taken a value below all that the curve has there. That is given as `low` if
    float32 can explain it, and otherwise as an operand that is out of reach.
    """
    floor = curve(np.array([low]))
    with np.errstate(divide="ignore", invalid="ignore"):
        operands = np.where(values <= floor, low, INVERSES[curve.function](values))
    is_unreached = values < floor - FLOAT32_ROUNDING * np.abs(floor)
    return np.where(is_unreached, low - max(1.0, abs(low)), operands)


def _is_on_value(tie: Formula) -> bool:
    """Whether a tie limits a value, and so can be tightened. The others count missing values."""
    return not all(isinstance(part, Membership) for part in tie.parts)


def _with_missing(
    layout: Layout, problem: Problem, feature: int, formula: Formula, ties: list[Formula]
) -> list[Formula]:
    """The ties, such that the feature is missing, and free of them, exactly where a part is."""
    last = problem.cells.start[1:] - 1
    may_lack = problem.allowed[last] & np.isnan(problem.cells.low[last])
    parts = {part for part in formula.flat_parts() if isinstance(part, int) and may_lack[part]}
    if not parts and not may_lack[feature]:
        return ties
    own, *others = (Membership(index, (math.nan,), False) for index in (feature, *parts))
    if ties:
        lows = [whole_ranges(problem._replace(rows=formula_rows(layout, [t]))).low[0] for t in ties]
        ties = [
            summed([t, Formula({own: 2 * abs(low)})]) for t, low in zip(ties, lows, strict=True)
        ]
    either = Formula({**dict.fromkeys(others, 1.0), own: -1.0})
    return [*ties, either, *(Formula({own: 1.0, other: -1.0}) for other in others)]
