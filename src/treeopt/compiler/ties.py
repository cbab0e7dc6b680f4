"""The rows that tie each derived feature to its parts.

Trees see only a feature's cell. So a derived feature needs no value of its own in the problem:
two rows keep its formula between the ends of its cell, and its value is computed afterwards.
"""

import math
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.curves import INVERSES
from treeopt.compiler.formulas import (
    CellValues,
    Compound,
    Evaluator,
    Formula,
    Membership,
    compound,
    summed,
)
from treeopt.compiler.grid import on_grid
from treeopt.compiler.kinds import Kinds
from treeopt.compiler.layout import Layout
from treeopt.compiler.lowering import Lowering
from treeopt.compiler.relations import dummy_counts
from treeopt.compiler.rows import formula_rows, with_formulas
from treeopt.core.tolerances import FLOAT32_ROUNDING, NONLINEAR_TIE, SUM_ROUNDING, WRITTEN_DIGITS
from treeopt.errors import InputError
from treeopt.problem.cells import allowed_extent, finite_extent, has_slope, locate
from treeopt.problem.edit import narrowed
from treeopt.problem.operations import PRODUCT, QUOTIENT, apply
from treeopt.problem.ranges import HUGE, Graph, Ranges, whole_ranges
from treeopt.problem.structure import Points, Problem

_KEPT_OFF = 10.0**-WRITTEN_DIGITS


class Tie(NamedTuple):
    feature: int
    formula: Formula
    rows: tuple[int, ...]  # in the problem, those that limit its value
    rounding: float  # by how much the computed value may miss the solver's cell
    limits: tuple[Formula, ...]  # all that is kept at 0 or above, also about missing values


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
        ties.append(Tie(feature, formula, rows, rounding, tuple(own)))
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
    least, most = _span(layout, problem, feature, formula)
    share = FLOAT32_ROUNDING * _is_single(layout, feature, formula)
    size = max(abs(least), abs(most))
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
    own = slice(*problem.cells.start[feature : feature + 2])
    low, high = narrower.cells.low[own], narrower.cells.high[own]
    is_open = narrower.allowed[own] & ~np.isnan(low)
    is_read = has_slope(problem)[feature] or feature in layout.derived_parts
    # A context gives a value, and not just a cell, that the other parts must make up.
    is_read |= feature in layout.held and not formula.features.issubset(layout.held)
    at_rows, stay = _at_rows(layout, problem), np.zeros(len(low))
    if share:  # In float32, a row's own value is its parts' formula only to within rounding.
        is_origin = is_open & (low == high) & (low == at_rows[:, [feature]])
        by_row = _rounding_at(feature, formula, at_rows)[:, None]
        stay = np.where(is_origin, by_row, 0.0).max(axis=0, initial=0.0)
    if is_read or layout.has_own_step[feature] & layout.kinds.has_step[feature]:
        limits: list[Any] = [Formula({feature: 1.0})] * 2
        if stay.any():
            limits = [
                Formula({feature: 1.0, CellValues(feature, own): 1.0}) for own in (-stay, stay)
            ]
    else:
        margin = _margin(layout, narrower, feature, formula) if keeps_off else 0.0
        inner = _moved_inwards(layout, feature, low, high, is_open, margin)
        if margin and len(at := _kept_values(layout, feature, formula, at_rows)[:, None]):
            at = np.where((low <= at) & (at <= high), at, np.nan)
            below, above = at - share * np.abs(at), at + share * np.abs(at)
            inner = np.fmin.reduce([inner[0], *below]), np.fmax.reduce([inner[1], *above])
        low, high = inner
        room = 0.0 if margin else share * np.where(is_open, np.fmax(np.abs(low), np.abs(high)), 0)
        room = np.maximum(room, stay)
        limits = [np.where(is_open, low - room, least), np.where(is_open, high + room, most)]
        limits = [np.clip(limits[0], least, None), np.clip(limits[1], None, most)]
    # A threshold within the rounding of an end limits nothing yet, but its row may be tightened.
    formulas, is_needed = [], is_open.sum() > 1 or len(layout.tolerances.feature)
    for sign, limit, end in zip((1.0, -1.0), limits, (least, most), strict=True):
        if is_needed or isinstance(limit, Formula) or (limit != end).any():
            formulas.append(_beyond(layout, narrower, feature, formula, sign, limit))
    return narrower, _with_missing(layout, narrower, feature, formula, formulas), rounding


def computed(formula: Formula, x: np.ndarray, kinds: Kinds) -> np.ndarray:
    """A derived feature at inputs of shape (points, features), in the precision of its parts."""
    dtype: Any = np.float32 if kinds.float32[list(formula.features)].all() else np.float64
    total = np.zeros(len(x), dtype)
    for part, coefficient in formula.parts.items():
        if isinstance(part, Compound):
            value = apply(part.kind, part.curve, [computed(own, x, kinds) for own in part.formulas])
        else:
            value = Evaluator(x).part(part)
        # A third was written as a division, which rounds otherwise than a product does.
        value, divisor = value.astype(dtype), 1 / coefficient
        is_division = divisor.is_integer() and coefficient != round(coefficient, 6)
        total += value / dtype(divisor) if is_division else dtype(coefficient) * value
    return (total + dtype(formula.constant)).astype(np.float64)


def recomputed(
    layout: Layout, problem: Problem, ties: tuple[Tie, ...], points: Points, inside: np.ndarray
) -> np.ndarray:
    """Compute the derived features of some points in place.

    Returns, for each point and tie, whether that left the point in the cells that are `inside`.
    """
    cells, is_met = problem.cells, np.empty((len(points.x), len(ties)), bool)
    for place, (feature, formula, _, rounding, _) in enumerate(ties):
        value = computed(formula, points.x, layout.kinds)
        value, chosen = layout.kinds.stored(feature, value), points.cell[:, feature]
        cell = locate(cells, np.array(feature), value)
        # A value that misses a bound, or a cell of one value, only by rounding is moved onto it.
        nearest = np.clip(
            layout.kinds.nearest(feature, value), cells.low[chosen], cells.high[chosen]
        )
        is_exact = (cell >= 0) & ~layout.kinds.has_step[feature] | np.isnan(value)
        is_near = ~is_exact & (np.abs(nearest - value) <= rounding)
        if _is_single(layout, feature, formula):
            is_rounded = np.abs(nearest - value) <= 2 * _rounding_at(feature, formula, points.x)
            is_near |= is_rounded & (cells.low[chosen] == cells.high[chosen])
        # Only a feature that must take one of some values may cross a threshold to get there.
        own = slice(*cells.start[feature : feature + 2])
        is_moved = is_near & (nearest != value) & (cells.low[own] < cells.high[own]).any()
        if is_moved.any() and not layout.kinds.has_step[feature]:
            is_near &= ~(is_moved & _is_parted(layout, feature, value, nearest))
        cell, value = np.where(is_near, chosen, cell), np.where(is_near, nearest, value)
        is_met[:, place] = (is_exact | is_near) & (cell >= 0) & inside[np.arange(len(cell)), cell]
        points.cell[:, feature] = np.where(is_met[:, place], cell, chosen)
        points.x[:, feature] = np.where(is_met[:, place], value, points.x[:, feature])
    return is_met


def _is_parted(layout: Layout, feature: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For pairs of a feature's values, whether some tree tells the two apart."""
    thresholds = np.sort(np.concatenate([[], *(own.thresholds(feature) for own in layout.sources)]))
    return thresholds.searchsorted(first) != thresholds.searchsorted(second)


def span_of(layout: Layout, feature: int, low: np.ndarray, high: np.ndarray) -> tuple[float, float]:
    """Bounds on a derived feature while each of its parts lies from `low` to `high`."""
    formula, cells, own = layout.derived[feature], layout.cells, layout.cell_feature
    if np.isnan(low[list(formula.features)]).any():
        return math.nan, math.nan
    is_cut = ~cells.categorical[own] & ~np.isnan(cells.low)
    is_met = (cells.high >= low[own]) & (cells.low <= high[own])
    allowed = is_met | ~np.logical_or.reduceat(is_met, cells.start[:-1])[own]
    ends = (np.where(is_cut, end[own], cells.low) for end in (low, high))
    cells = cells._replace(low=next(ends), high=next(ends))
    rows = formula_rows(layout, [formula])
    ranges = whole_ranges(Problem(cells, allowed, layout.splits, layout.forest, rows))
    return ranges.low[0], ranges.high[0]


def _span(layout: Layout, problem: Problem, feature: int, formula: Formula) -> tuple[float, float]:
    """Bounds on a derived feature's formula, which must be finite for all allowed inputs."""
    numbers = ~np.isnan(problem.cells.low) | problem.cells.categorical[layout.cell_feature]
    has_number = np.logical_or.reduceat(problem.allowed & numbers, problem.cells.start[:-1])
    if not has_number[list(formula.features)].all():
        return 0.0, 0.0
    allowed = problem.allowed & (numbers | ~has_number[layout.cell_feature])
    rows = formula_rows(layout, [formula])
    earlier = _earlier_rows(layout, feature, formula)
    ends = np.full((2, len(rows.constant)), [[-np.inf], [np.inf]])
    for row, index in earlier.items():  # A total may keep off 0 though each of its parts does not.
        is_own = allowed & numbers & (layout.cell_feature == index)
        if is_own.any():
            ends[:, row] = problem.cells.low[is_own].min(), problem.cells.high[is_own].max()
    ranges = Ranges(problem._replace(allowed=allowed, rows=rows), Graph(rows, {}), *ends.tolist())
    name = layout.name_of(feature)
    for operation in rows.operations:
        row, curve = operation.operands[-1], operation.curve
        low, high = ranges.low[row], ranges.high[row]
        if operation.kind == QUOTIENT and low <= 0 <= high:
            fault, floor = f"the divisor of {operation.text} can be 0", 0.0
        elif (
            curve
            and curve.least > -HUGE
            and (low < curve.least or np.isinf(curve(np.array([low]))))
        ):
            fault, floor = f"{operation.text} is taken of numbers down to {low:g}", curve.least
        else:
            continue
        # A deviation may pass the bounds, so those of a total do not keep it from 0.
        is_total = row in earlier and earlier[row] < len(layout.space.names)
        varied = [earlier[row]] if is_total else ranges.varied[row].tolist()
        read = [layout.name_of(index) for index in varied]
        cure = (
            f"bounds={{{read[0]!r}: (low, None)}} with low above {floor:g}"
            if len(read) == 1
            else ""
        )
        raise InputError(
            f"The derived feature {name!r} is not finite for some allowed inputs: {fault}. "
            f"Rule those out with {cure or '`bounds`'}, or pass derived={{}}."
        )
    if not max(-ranges.low[0], ranges.high[0]) < math.sqrt(HUGE):
        parts = ", ".join(repr(layout.name_of(index)) for index in sorted(formula.features))
        raise InputError(
            f"The derived feature {name!r} is not finite unless its parts are bounded. Pass "
            f"`data`, or finite `bounds` for {parts}."
        )
    return ranges.low[0], ranges.high[0]


def _earlier_rows(layout: Layout, feature: int, formula: Formula) -> dict[int, int]:
    """The features that are derived before one, by the row of a formula that equals each."""
    lowering, rows = Lowering(1), {}
    lowering.write(0, formula)
    for index in takewhile(lambda index: index != feature, layout.derived):
        own = layout.derived[index]
        if (row := 0 if own.key == formula.key else lowering.row_of(own)) is not None:
            rows[row] = index
    return rows


def _is_single(layout: Layout, feature: int, formula: Formula) -> bool:
    """Whether a derived feature is computed or stored in float32."""
    return bool(layout.kinds.float32[feature] or layout.kinds.float32[[*formula.features]].all())


def moves_smoothly(layout: Layout, problem: Problem, formula: Formula) -> bool:
    """Whether some feature of a formula is chosen from an interval."""
    return bool(_smooth_parts(layout, problem, formula))


def _smooth_parts(layout: Layout, problem: Problem, formula: Formula) -> list[int]:
    cells = problem.cells
    is_wide = np.logical_or.reduceat(problem.allowed & (cells.low < cells.high), cells.start[:-1])
    is_smooth = is_wide & ~layout.kinds.has_step
    is_smooth[layout.held] = False
    return [part for part in formula.flat_parts() if isinstance(part, int) and is_smooth[part]]


def _margin(layout: Layout, problem: Problem, feature: int, formula: Formula) -> float:
    """A share of the range of a feature's thresholds. With `step=0`, only its rounding."""
    low, high = finite_extent(problem.cells, problem.allowed)[:, feature]
    least = FLOAT32_ROUNDING if _is_single(layout, feature, formula) else 10 * NONLINEAR_TIE
    least *= max(abs(low), abs(high)) * 4
    own = layout.originals[feature]  # A deviation or a scenario keeps off as far as its feature.
    parts = _smooth_parts(layout, problem, layout.derived.get(own, formula))
    if layout.has_own_step[own] or layout.has_own_step[parts].all():
        return least
    inner = layout.cells.high[layout.cells.start[feature] : layout.cells.start[feature + 1] - 1]
    inner = inner[np.isfinite(inner)]
    return max(_KEPT_OFF * min(np.ptp(inner) if len(inner) > 1 else np.inf, high - low), least)


def _at_rows(layout: Layout, problem: Problem) -> np.ndarray:
    """The input at the row of each distance, with NaN for the features that it leaves open."""
    low, high = allowed_extent(problem)
    x = np.tile(np.where(low == high, low, np.nan), (len(layout.distances), 1))
    for row, term in zip(x, layout.distances, strict=True):
        row[term.features] = term.origin
    return x


def _rounding_at(feature: int, formula: Formula, x: np.ndarray) -> np.ndarray:
    """How far float32 can move a derived feature from its formula, at each of some inputs."""
    return FLOAT32_ROUNDING * np.fmax(Evaluator(x).measure(formula)[1], np.abs(x[:, feature]))


def _kept_values(layout: Layout, feature: int, formula: Formula, at_rows: np.ndarray) -> np.ndarray:
    """The values of a derived feature that stay reachable, however near a threshold they are.

    They are its values at the distances' rows, and the 0 of a product or ratio, which one part at 0
    gives whatever the other is.
    """
    values = layout.kinds.stored(feature, computed(formula, at_rows, layout.kinds))
    kinds = [part.kind if isinstance(part, Compound) else None for part in formula.parts]
    if kinds in ([PRODUCT], [QUOTIENT]) and feature not in layout.tolerances.copies:
        values = np.append(values, layout.kinds.stored(feature, np.array([formula.constant])))
    return np.unique(values)


def _moved_inwards(
    layout: Layout,
    feature: int,
    low: np.ndarray,
    high: np.ndarray,
    is_open: np.ndarray,
    margin: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The cells' ends, of which those that are thresholds move by up to the margin."""
    own = slice(*layout.cells.start[feature : feature + 2])
    whole_low, whole_high = layout.cells.low[own], layout.cells.high[own]
    by = np.fmin(margin, np.subtract(high, low, np.zeros(len(low)), where=is_open) / 4)
    has_next = np.append(~np.isnan(whole_low[1:]), False)
    has_previous = np.arange(len(low)) > 0
    return low + by * (has_previous & (low == whole_low)), high - by * (
        has_next & (high == whole_high)
    )


def _beyond(
    layout: Layout, problem: Problem, feature: int, formula: Formula, sign: float, limit: Any
) -> Formula:
    """That `sign * (formula - limit)` is at least 0, in as linear a form as can be.

    The limit is a formula, or a number for each cell of the feature.
    """
    (part, coefficient), *rest = formula.parts.items() if formula.parts else [(0, 0.0)]
    if not rest and isinstance(part, Compound):
        own = sign * math.copysign(1.0, coefficient)
        if part.curve and part.curve.function in INVERSES and not isinstance(limit, Formula):
            # Rounding may have taken a limit below all values of a root or an exponential.
            low = _span(layout, problem, feature, part.formulas[0])[0]
            floor = part.curve(np.array([max(low - FLOAT32_ROUNDING * abs(low), part.curve.least)]))
            reached = np.fmax((limit - formula.constant) / coefficient, floor)
            inner = INVERSES[part.curve.function](reached)
            return _beyond(layout, problem, feature, part.formulas[0], own, inner)
        if part.kind == QUOTIENT:
            top, bottom = part.formulas
            own *= math.copysign(1.0, sum(_span(layout, problem, feature, bottom)))
            ratio = summed([_as_formula(feature, limit), Formula({}, -formula.constant)])
            times = compound(PRODUCT, ratio.times(1 / coefficient), bottom)
            return summed([top, times.times(-1.0)]).times(own)
    return summed([formula, _as_formula(feature, limit).times(-1.0)]).times(sign)


def _as_formula(feature: int, limit: Any) -> Formula:
    return limit if isinstance(limit, Formula) else Formula({CellValues(feature, limit): 1.0})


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
