"""The grid on which a derived feature lies if it is a sum of features with steps or listed values.

A threshold often lies one rounding from a point of that grid, and a mixed-integer solver would put
the point on either side. So the feature's cells end on the grid, as those of a whole number do.
"""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from treeopt.compiler.formulas import Formula, Membership
from treeopt.compiler.kinds import as_fraction
from treeopt.compiler.layout import Layout
from treeopt.core.tolerances import FLOAT32_ROUNDING, SUM_ROUNDING
from treeopt.problem.structure import Problem


def on_grid(layout: Layout, problem: Problem, feature: int, formula: Formula) -> Problem:
    """The problem with a derived feature's cells drawn in to its grid, if it has one."""
    kinds, cells = layout.kinds, problem.cells
    if kinds.has_step[feature] or (terms := _terms(layout, problem, formula)) is None:
        return problem
    factors, size = terms
    units = [coefficient * own for coefficient, own in factors]
    unit = float(_common_unit(units))
    is_single = kinds.float32[[feature, *formula.features]].any()
    rounding = (FLOAT32_ROUNDING if is_single else 16 * SUM_ROUNDING) * size
    if not unit > 4 * rounding:
        return problem
    # Small multiples of one power of two are added without rounding, but 0.3 * 50 is rounded.
    finest = _common_unit([*units, Fraction(formula.constant)])
    is_binary = all(own.denominator.bit_count() == 1 for pair in factors for own in pair)
    if is_binary and rounding < 1 / finest.denominator:
        rounding = 0.0
    own, origin = slice(*cells.start[feature : feature + 2]), formula.constant
    low, high, allowed = cells.low.copy(), cells.high.copy(), problem.allowed.copy()
    first = _first_point(low[own] - rounding, origin, unit)
    last = -_first_point(-high[own] - rounding, -origin, unit) + 0.0
    is_empty = first > last
    allowed[own] &= ~is_empty
    if not allowed[own].any():  # The ties will show that no input is left.
        return problem
    low[own] = np.where(is_empty, low[own], np.maximum(low[own], first - rounding))
    high[own] = np.where(is_empty, high[own], np.minimum(high[own], last + rounding))
    return problem._replace(cells=cells._replace(low=low, high=high), allowed=allowed)


def _terms(
    layout: Layout, problem: Problem, formula: Formula
) -> tuple[list[tuple[Fraction, Fraction]], float] | None:
    """Each term's coefficient and its part's unit, and the size of all; None if one has no unit."""
    factors, size = [], abs(formula.constant)
    for part, coefficient in formula.parts.items():
        if isinstance(part, Membership):
            values, largest = [1.0], 1.0
        elif isinstance(part, int) and part not in layout.held:
            own = slice(*problem.cells.start[part : part + 2])
            is_number = problem.allowed[own] & ~np.isnan(problem.cells.low[own])
            low, high = problem.cells.low[own][is_number], problem.cells.high[own][is_number]
            values, largest = low[low == high].tolist(), np.abs([low, high]).max(initial=0.0)
            if (low < high).any():
                if not layout.kinds.has_step[part]:
                    return None
                values.append(float(layout.kinds.steps.size[part]))
        else:
            return None
        factors.append((_fraction(coefficient), _common_unit(map(_fraction, values))))
        size += abs(coefficient) * largest
    return factors, size


def _fraction(value: float) -> Fraction:
    return Fraction(*map(int, as_fraction(value, is_integer=False)))


def _common_unit(values: Iterable[Fraction]) -> Fraction:
    """The greatest number of which all values are whole multiples."""
    ratios = [value.as_integer_ratio() for value in values]
    return Fraction(math.gcd(*(top for top, _ in ratios)), math.lcm(*(own for _, own in ratios)))


def _first_point(ends: np.ndarray, origin: float, unit: float) -> np.ndarray:
    """The first point of a grid at or above each end."""
    count = np.rint((ends - origin) / unit)
    return origin + unit * (count + (origin + unit * count < ends))
