"""Writing formulas as the rows of a problem, through the models' links."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from treeopt.compiler.distance import DistanceTerm
from treeopt.compiler.formulas import Formula, Membership, ModelOutput, Requirement
from treeopt.compiler.layout import Layout
from treeopt.compiler.linked import LinkedScore
from treeopt.core.tolerances import FLOAT32_ROUNDING, LINK_ROUNDING, SUM_ROUNDING, WINNING_LEAD
from treeopt.errors import InputError
from treeopt.problem.structure import Rows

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

    @property
    def constant(self) -> float:
        return self.exact + self.for_link + self.for_sums


def build_rows(
    layout: Layout,
    objective: Formula | LinkedScore,
    requirements: Sequence[Requirement],
    limits: Sequence[RowLimit],
) -> Rows:
    """Row 0, then one row for each requirement, under its limit."""
    count, cells = 1 + len(requirements), len(layout.allowed)
    if count * cells > MAX_ROW_ENTRIES:
        raise InputError(
            f"{count - 1:,} constraint rows over {cells:,} cells are too many: treeopt takes at "
            f"most {MAX_ROW_ENTRIES:,} rows times cells. Drop constraints, or narrow the bounds."
        )
    weights = np.zeros((count, len(layout.forest.base)))
    rows = Rows(np.zeros(count), weights, np.zeros((count, cells)), np.zeros((count, cells)))
    if isinstance(objective, LinkedScore):
        rows = objective.written_to(rows, 0)
    else:
        rows.constant[0] = objective.constant
        _write_terms(layout, rows, 0, objective)
    for row, (requirement, limit) in enumerate(zip(requirements, limits, strict=True), 1):
        rows.constant[row] = 1.0 if limit.is_idle else limit.constant
        if not requirement.formula.is_one_output:
            _write_terms(layout, rows, row, requirement.formula)
        elif not limit.is_idle:
            rows = LinkedScore(layout, requirement.formula).written_to(rows, row)
    return rows


def row_limit(layout: Layout, requirement: Requirement) -> RowLimit:
    formula = requirement.formula
    if any(isinstance(part, tuple) for part in formula.parts):
        raise InputError(
            f"The constraint {requirement.constraint} holds a product, which is solved exactly "
            "only as the objective. Limit its two factors separately."
        )
    if not formula.outputs:
        return _input_limit(layout, formula)
    linked = LinkedScore(layout, formula)
    if formula.is_one_output:
        return _level_limit(linked, requirement)
    check_linear(formula)
    size = linked.scale * max(map(abs, linked.span))
    for_sums = linked.scale * linked.rounding + SUM_ROUNDING * size
    return RowLimit(formula.constant, 0.0, for_sums, linked.relative_rounding)


def check_linear(formula: Formula) -> None:
    for output in formula.outputs:
        if output.definition.link is not None or output.definition.softmax is not None:
            raise InputError(
                "A prediction that passes through a link (a probability, or the exp of a Poisson "
                "or gamma model) cannot be added to other terms and solved exactly. Use it alone: "
                "as the objective with limits on the rest, or in a constraint of its own, such as "
                "prediction(model) >= 0.9."
            )


def _level_limit(linked: LinkedScore, requirement: Requirement) -> RowLimit:
    """The limit of a row that holds the level of one prediction."""
    low, high = linked.span
    for_sums = linked.rounding + SUM_ROUNDING * max(abs(low), abs(high))
    # A lead is on the scale of the scores, where a float32 link hides about as much as at 1.
    is_lead = requirement.label is not None
    tolerance = LINK_ROUNDING if is_lead else linked.link_rounding * abs(linked.formula.constant)
    if requirement.is_strict:
        exact = loose = linked.least_level(WINNING_LEAD)
    else:
        exact, loose = linked.least_level(0.0), linked.least_level(-tolerance)
        if loose == math.inf and linked(high + for_sums) >= -tolerance:
            loose = high  # The model's own rounding may just carry its best leaves to the limit.
    clear = for_sums + (high - low or 1.0)  # beyond the span by this much, no input is in doubt
    if loose == math.inf:
        return RowLimit(-high - clear)
    if exact == -math.inf and linked(low - for_sums) >= tolerance:
        return RowLimit(clear - low, is_idle=True)
    exact, loose = min(max(exact, low), high), max(loose, low)
    for_sums *= not requirement.is_strict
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

    This lets 0.1 + 0.2 be 0.3. It is 0 if there is a continuous input, which makes up for it.
    """
    cells, kinds = layout.cells, layout.kinds
    numbers = {part: c for part, c in formula.parts.items() if isinstance(part, int)}
    if not kinds.float32.any() or not layout.is_discrete[list(numbers)].all():
        return 0.0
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
            weights = layout.score_weights(part.source, part.definition.weights)
            rows.weights[row] += coefficient * weights
        elif isinstance(part, Membership):
            own = slice(*cells.start[part.feature : part.feature + 2])
            rows.offset[row, own] += coefficient * part.holds(cells.low[own])
        elif isinstance(part, DistanceTerm):
            by_feature = np.zeros((3, len(slopes)))
            by_feature[:, part.features] = part.origin, part.slope, part.step
            origin, slope, step = by_feature[:, feature]
            is_sloped = (slope > 0) & ~np.isnan(cells.low)
            is_same = (cells.low == origin) | (np.isnan(cells.low) & np.isnan(origin))
            slope = np.where(is_sloped, coefficient * slope * np.sign(cells.low - origin), 0.0)
            rows.slope[row] += slope
            rows.offset[row] += np.where(is_sloped, -slope * origin, coefficient * step * ~is_same)
    if slopes.any():
        rows.slope[row] += np.where(np.isnan(cells.low), 0.0, slopes[feature])
