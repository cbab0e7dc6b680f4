"""Writing formulas as the rows of a problem, through the models' links."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from treeopt.compiler.distance import DistanceTerm, SquareGap
from treeopt.compiler.formulas import CellValues, Formula, Membership, ModelOutput, Requirement
from treeopt.compiler.layout import Layout
from treeopt.compiler.linked import LinkedScore
from treeopt.compiler.lowering import Lowering
from treeopt.core.tolerances import (
    FAR,
    FLOAT32_ROUNDING,
    LINK_ROUNDING,
    STRICT_MARGIN,
    SUM_ROUNDING,
    WINNING_LEAD,
)
from treeopt.errors import InputError
from treeopt.model.outputs import combinations
from treeopt.problem.cells import finite_extent
from treeopt.problem.graph import appended
from treeopt.problem.ranges import carried_errors
from treeopt.problem.structure import Problem, Rows

MAX_ROW_ENTRIES = 100_000_000

_LARGEST_DENOMINATOR = 10**7  # of the ratio of two coefficients that lie on one lattice


class RowLimit(NamedTuple):
    """A row's constant, with what is added to it so that the row loses no feasible input.

    The models' own arithmetic decides whether an input is feasible, and it rounds.
    """

    exact: float
    for_link: float = 0.0  # what the rounding of a link, or of float32 inputs, can move the row
    for_sums: float = 0.0  # and that of the models' sums, at the worst input
    relative_rounding: float = 0.0  # the latter as a share of the leaves that one input reaches
    is_idle: bool = False  # every input meets the row
    shift: float = 0.0  # the constant terms of the links, such as the 1 in `1 - p`

    @property
    def constant(self) -> float:
        return self.exact + self.shift + self.for_link + self.for_sums


def build_rows(
    layout: Layout,
    lowering: Lowering,
    objective: Formula | LinkedScore,
    requirements: Sequence[Requirement],
    limits: Sequence[RowLimit],
) -> Rows:
    """Row 0, a row for each requirement and then for each of their `choices`, and any operands.

    There is a limit, and an empty row in `lowering`, for each requirement and each choice.
    """
    if isinstance(objective, Formula):
        lowering.write(0, objective)
    levels = {0: objective} if isinstance(objective, LinkedScore) else {}
    choice_rows = itertools.count(1 + len(requirements))

    def write(requirement: Requirement, row: int | None = None) -> int:
        options = [[write(own) for own in option] for option in requirement.options]
        row = row or next(choice_rows)
        if options:
            lowering.write_choice(row, options)
        elif not limits[row - 1].is_idle:
            if is_level(requirement.formula, is_operand=row > len(requirements)):
                levels[row] = LinkedScore(layout, requirement.formula)
            else:
                lowering.write(row, requirement.formula)
        return row

    for row, requirement in enumerate(requirements, 1):
        write(requirement, row)
    rows = _written(layout, lowering)
    for row, limit in enumerate(limits, 1):
        rows.constant[row] = 1.0 if limit.is_idle else limit.constant
    for row, level in levels.items():
        rows = level.written_to(rows, row)
    return rows


def formula_rows(layout: Layout, formulas: Sequence[Formula]) -> Rows:
    """A row that equals each formula, and then their operands."""
    lowering = Lowering(0)
    lowering.extend(formulas)
    return _written(layout, lowering)


def with_formulas(
    layout: Layout, rows: Rows, lowering: Lowering, formulas: Sequence[Formula]
) -> Rows:
    """The `rows` of a `lowering`, then those of more formulas, which share its operations."""
    lowering.extend(formulas)
    more = _written(layout, lowering, first=len(rows.constant))
    return appended(rows, more._replace(operations=()))._replace(operations=more.operations)


def is_level(formula: Formula, is_operand: bool) -> bool:
    """Whether a row holds the formula as one prediction's level. An operand holds no softmax."""
    if not formula.is_one_output:
        return False
    return not is_operand or next(iter(formula.outputs)).plain.softmax is None


def _written(layout: Layout, lowering: Lowering, first: int = 0) -> Rows:
    linear = lowering.linear[first:]
    count, cells = len(linear), len(layout.allowed)
    if count * cells > MAX_ROW_ENTRIES:
        raise InputError(
            f"{count - 1:,} constraint rows over {cells:,} cells are too many: treeopt takes at "
            f"most {MAX_ROW_ENTRIES:,} rows times cells. Drop constraints, or narrow the bounds."
        )
    constant = np.array([formula.constant for formula in linear])
    weights = np.zeros((count, len(layout.forest.base)))
    slope, offset = np.zeros((count, cells)), np.zeros((count, cells))
    rows = Rows(constant, weights, slope, offset, (), lowering.operations)
    for row, formula in enumerate(linear):
        _write_terms(layout, rows, row, formula)
    return rows


def row_limit(layout: Layout, requirement: Requirement, is_choice: bool = False) -> RowLimit:
    """`is_choice` says that the requirement is among the options of another."""
    formula = requirement.formula
    if requirement.options:
        return RowLimit(0.0)
    if is_level(formula, is_choice):
        return _level_limit(LinkedScore(layout, formula), requirement)
    constant = formula.constant - (_strict_margin(layout, formula) if requirement.is_strict else 0)
    if not formula.is_linear or formula.is_one_output:
        return _nonlinear_limit(layout, formula, constant)
    if not formula.outputs:
        return _input_limit(layout, formula._replace(constant=constant))
    linked = LinkedScore(layout, formula)
    size = linked.scale * max(map(abs, linked.span))
    for_sums = linked.scale * linked.rounding + SUM_ROUNDING * size
    return RowLimit(constant, 0.0, for_sums, linked.relative_rounding)


def _strict_margin(layout: Layout, formula: Formula) -> float:
    """How far above 0 a formula must be to count as above it, and not as 0 within rounding."""
    if divisor := lattice(layout, formula)[1]:
        return min(STRICT_MARGIN * (divisor + abs(formula.constant)), divisor / 2)
    terms = [formula.constant, *(c * _only_value(layout, p) for p, c in formula.parts.items())]
    if math.isfinite(size := sum(map(abs, terms))):
        # Nothing varies of which a margin could be a share, so the comparison is decided here.
        return 0.0 if sum(terms) > SUM_ROUNDING * size else 1.0 + size
    low, high = finite_extent(layout.cells, layout.allowed)
    sizes = np.nan_to_num(np.fmin(high - low, FAR * np.fmax(np.abs(low), 1.0)))
    size = sum(abs(c) * (sizes[p] if isinstance(p, int) else 1.0) for p, c in formula.parts.items())
    return STRICT_MARGIN * size + 100 * SUM_ROUNDING * abs(formula.constant)


def _only_value(layout: Layout, part: object) -> float:
    """The value of a part that is a feature with no other; NaN for any other part."""
    if not isinstance(part, int):
        return math.nan
    is_own = layout.allowed & (layout.cell_feature == part)
    ends = np.unique([layout.cells.low[is_own], layout.cells.high[is_own]])
    return float(ends[0]) if len(ends) == 1 else math.nan


def _nonlinear_limit(layout: Layout, formula: Formula, constant: float) -> RowLimit:
    if not formula.outputs:
        return RowLimit(constant)
    rows = formula_rows(layout, [formula])
    by_score = np.zeros(len(layout.forest.base))
    for output in formula.outputs:
        fitted = output.source.fitted
        for unit in (*np.eye(len(fitted.ensemble.base)), *combinations(output.definition)):
            is_own = layout.score_weights(output.source, unit) != 0
            by_score[is_own] = fitted.rounding
    share = max(output.source.fitted.relative_rounding for output in formula.outputs)
    problem = Problem(layout.cells, layout.allowed, layout.splits, layout.forest, rows)
    for_sums = carried_errors(problem, np.abs(rows.weights) @ by_score)[0]
    # Where loose intervals make this absurd, the row would lose its constant to rounding.
    for_sums = min(for_sums, FAR * abs(constant) or FAR)
    shift = float(rows.constant[0] - formula.constant)
    for_link = LINK_ROUNDING * (abs(constant) + abs(shift)) * (share > SUM_ROUNDING * FAR)
    return RowLimit(constant, for_link, for_sums + SUM_ROUNDING * abs(shift), share, shift=shift)


def _level_limit(linked: LinkedScore, requirement: Requirement) -> RowLimit:
    """The limit of a row that holds the level of one prediction."""
    low, high = linked.span
    for_sums = linked.rounding + SUM_ROUNDING * max(abs(low), abs(high))
    # A lead is on the scale of the scores, where a float32 link hides about as much as at 1.
    is_lead = requirement.label is not None
    tolerance = LINK_ROUNDING if is_lead else linked.link_rounding * abs(linked.formula.constant)
    if requirement.is_strict and is_lead:
        exact = loose = linked.least_level(WINNING_LEAD)
    else:
        exact, loose = linked.least_level(0.0), linked.least_level(-tolerance)
        if loose == math.inf and linked(high + for_sums) >= -tolerance:
            loose = high  # The model's own rounding may just carry its best leaves to the limit.
    clear = for_sums + (high - low or 1.0)  # beyond the span by this much, no input is in doubt
    if loose == math.inf:
        return RowLimit(-high - clear)
    if exact == -math.inf and linked(low - for_sums) > tolerance:
        return RowLimit(clear - low, is_idle=True)
    exact, loose = min(max(exact, low), high), max(loose, low)
    for_sums *= not (requirement.is_strict and is_lead)
    return RowLimit(-exact, exact - loose, for_sums, linked.relative_rounding)


def _input_limit(layout: Layout, formula: Formula) -> RowLimit:
    """The limit of a row without predictions, moved to a total that its inputs can add up to.

    Without this, a solver would try every split of an odd total into even prices before it gave up.
    """
    constant, for_float32 = formula.constant, _float32_rounding(layout, formula)
    held, divisor = lattice(layout, formula)
    if not divisor:
        return RowLimit(constant, for_float32)
    total, spare = constant + held, 16 * SUM_ROUNDING * (abs(constant) + abs(held))
    rounded = divisor * math.floor((total + spare + min(for_float32, divisor / 4)) / divisor)
    if abs(total - rounded) <= spare:
        return RowLimit(constant)
    return RowLimit(rounded - held) if rounded < total else RowLimit(constant, rounded - total)


def lattice(layout: Layout, formula: Formula) -> tuple[float, float]:
    """What the fixed parts add up to, and a divisor of the sum of the rest; 0 if there is none."""
    cells, steps = layout.cells, layout.kinds.steps.size
    held, increments = 0.0, set()
    for part, coefficient in formula.parts.items():
        if isinstance(part, Membership):
            increments.add(abs(coefficient))
        elif not isinstance(part, int):
            return held, 0.0
        elif (value := cells.low[cells.start[part]]) == cells.high[cells.start[part + 1] - 1]:
            held += coefficient * value
        elif steps[part]:
            increments.add(abs(coefficient) * steps[part])
        else:
            return held, 0.0
    least, denominator = min(increments, default=0.0), 1
    for increment in increments:
        ratio = Fraction(increment / least).limit_denominator(_LARGEST_DENOMINATOR)
        denominator = math.lcm(denominator, ratio.denominator)
        is_exact = abs(ratio * least - increment) <= SUM_ROUNDING / 8 * increment
        if not is_exact or denominator > _LARGEST_DENOMINATOR:
            return held, 0.0
    return held, least / denominator


def _float32_rounding(layout: Layout, formula: Formula) -> float:
    """How far float32 moves a sum of discrete inputs from the sum of the decimals they stand for.

    This lets 0.1 + 0.2 be 0.3. A continuous input makes up for it, unless it lies in a corner.
    """
    cells, kinds = layout.cells, layout.kinds
    numbers = {part: c for part, c in formula.parts.items() if isinstance(part, int)}
    if not kinds.float32.any() or not layout.is_discrete[list(numbers)].all():
        return layout.corner_misses.get(formula.key, 0.0)
    size = 0.0
    for part, coefficient in numbers.items():
        own = slice(*cells.start[part : part + 2])
        ends = np.nan_to_num(np.append(cells.low[own], cells.high[own]))
        if kinds.float32[part] and (kinds.steps.size[part] % 1 or (ends % 1).any()):
            usual = np.clip(layout.space.extent[:, part], ends.min(), ends.max())
            size += abs(coefficient) * np.abs(usual).max()
    return FLOAT32_ROUNDING / 2 * size


def _write_terms(layout: Layout, rows: Rows, row: int, formula: Formula) -> None:
    cells, feature = layout.cells, layout.cell_feature
    slopes = np.zeros(len(cells.integer))
    for part, coefficient in formula.parts.items():
        if isinstance(part, int):
            slopes[part] = coefficient
        elif isinstance(part, ModelOutput):
            weights = layout.score_weights(part.source, part.plain.weights)
            rows.weights[row] += coefficient * weights
        elif isinstance(part, Membership):
            own = slice(*cells.start[part.feature : part.feature + 2])
            rows.offset[row, own] += coefficient * part.holds(cells.low[own])
        elif isinstance(part, CellValues):
            rows.offset[row, slice(*cells.start[part.feature : part.feature + 2])] += (
                coefficient * part.values
            )
        elif isinstance(part, DistanceTerm | SquareGap):
            slope, offset = (
                _square_gap(layout, part)
                if isinstance(part, SquareGap)
                else _shares(layout, part, 0.0)
            )
            rows.slope[row] += coefficient * slope
            rows.offset[row] += coefficient * offset
    if slopes.any():
        rows.slope[row] += np.where(np.isnan(cells.low), 0.0, slopes[feature])


def _shares(layout: Layout, term: DistanceTerm, at_origin: float) -> tuple[np.ndarray, np.ndarray]:
    """A distance's slope and offset in each cell. The row's own cell has the sign `at_origin`."""
    cells, by_feature = layout.cells, np.zeros((3, len(layout.cells.integer)))
    by_feature[:, term.features] = term.origin, term.slope, term.step
    origin, slope, step = by_feature[:, layout.cell_feature]
    is_sloped = (slope > 0) & ~np.isnan(cells.low)
    is_same = (cells.low == origin) | (np.isnan(cells.low) & np.isnan(origin))
    slope = np.where(
        is_sloped, slope * np.where(is_same, at_origin, np.sign(cells.low - origin)), 0.0
    )
    return slope, np.where(is_sloped, -slope * origin, step * ~is_same)


def _square_gap(layout: Layout, gap: SquareGap) -> tuple[np.ndarray, np.ndarray]:
    """In each cell, the square of one share less that of another, as a slope and an offset."""
    (a, b), (c, d) = _shares(layout, gap.row, 1.0), _shares(layout, gap.anchor, 1.0)
    return 2 * (a * b - c * d), b * b - d * d
