"""Linear functions that lie above or below one operation, within its operands' intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treeopt.problem.operations import MAXIMUM, PRODUCT, Curve, Operation
from treeopt.problem.ranges import Graph, Ranges, samples
from treeopt.problem.structure import Points

_FIRST_CUTS = 8  # operands of a maximum that are given to the solver before any is seen to matter


class CellTerms(NamedTuple):
    """A slope and an offset for each cell of one feature."""

    feature: int
    cells: slice
    slope: np.ndarray
    offset: np.ndarray


class Facet(NamedTuple):
    """A constant, plus rows with coefficients, plus any terms."""

    constant: float
    coefficients: tuple[tuple[int, float], ...] = ()
    terms: CellTerms | None = None

    def at(self, values: Sequence[float], point: Points | None = None) -> float:
        value = self.constant + sum(c * values[row] for row, c in self.coefficients)
        if self.terms is not None and point is not None:
            feature, cells, slope, offset = self.terms
            own = point.cell[feature] - cells.start
            value += offset[own] + (slope[own] * point.x[feature] if slope[own] else 0.0)
        return value


class Side(NamedTuple):
    """The facets on one side of an operation. Each is valid by itself."""

    facets: list[Facet]
    is_exact: bool = False  # together, they are the operation itself
    takes_cuts: bool = False  # more facets come closer, so nothing needs to be split
    is_joint: bool = False  # all the facets are needed at once

    @property
    def needs_all(self) -> bool:
        return (self.takes_cuts or self.is_joint) and len(self.facets) > 1


def capped(side: Side, graph: Graph, ranges: Ranges, index: int, sign: float) -> Side:
    """The side with a level facet too, if another row that uses the operation limits its value."""
    end = ranges.spans[index][int(sign > 0)]
    is_shared = sum(row in ranges.varied for row, _ in graph.operations[index].uses) > 1
    if side.is_exact or not is_shared or end == ranges.first_spans[index][int(sign > 0)]:
        return side
    return side._replace(facets=[*side.facets, Facet(end)], is_joint=True)


def side_of(
    graph: Graph,
    ranges: Ranges,
    index: int,
    sign: float,
    cuts: Sequence[float],
    near: Sequence[float] | None,
    single: dict[int, int],
) -> Side:
    """The facets above an operation, or for `sign` -1 below it.

    `cuts` are where a curve gets tangents, or more operands of a maximum. `near` are the rows'
    values at an input where the first facet should be close. `single` has the feature of each
    linear row that depends on just one.
    """
    operation = graph.operations[index]
    if operation.kind == MAXIMUM:
        return _maximum(operation, ranges, index, sign, cuts, graph.chosen.get(index))
    first = operation.operands[0]
    if operation.curve is not None:
        low, high = ranges.low[first], ranges.high[first]
        if low == high or ranges.spans[index][0] == ranges.spans[index][1]:
            return Side([Facet(ranges.spans[index][int(sign > 0)])], True)
        if not (bend := operation.curve.bend(low, high)):
            return Side([_sampled(operation.curve, first, sign, low, high)])
        if first in single:
            return _by_cell(operation.curve, ranges, first, sign * bend, cuts)
        places: Sequence[float | None] = [None]
        if sign * bend < 0:
            places = sorted({min(max(at, low), high) for at in cuts}) or [low / 2 + high / 2]
        lines = (_line(operation.curve, np.array(low), np.array(high), at) for at in places)
        facets = [Facet(float(constant), ((first, float(slope)),)) for slope, constant in lines]
        return Side(facets, takes_cuts=sign * bend < 0)
    is_fixed = [ranges.low[row] == ranges.high[row] for row in operation.operands]
    facets = _mccormick(operation, ranges, ranges.spans[index], sign)
    if is_fixed[1] or (is_fixed[0] and operation.kind == PRODUCT):
        return Side(facets[:1], True)
    for own, other in (operation.operands, operation.operands[::-1]):
        if operation.kind == PRODUCT and own in single and ranges.has_trees[other]:
            return Side([_product_by_cell(ranges, own, other, sign, near)])
    if near is not None:
        inside = {r: min(max(near[r], ranges.low[r]), ranges.high[r]) for r in operation.operands}
        facets.sort(key=lambda facet: sign * facet.at(inside))  # type: ignore[arg-type]
    return Side(facets)


def _mccormick(
    operation: Operation, ranges: Ranges, span: tuple[float, float], sign: float
) -> list[Facet]:
    """A product's tangent planes at two corners of its operands' intervals (McCormick, 1976).

    A quotient q = a / b has those of the product `a == q * b`, solved for q.
    """
    a, b = operation.operands
    ends = ranges.low[b], ranges.high[b]
    if operation.kind == PRODUCT:
        corners = zip((ranges.high[a], ranges.low[a]), ends[:: int(sign)], strict=True)
        return [Facet(-x * y, ((a, y), (b, x))) for x, y in corners]
    if ends[0] <= 0 <= ends[1]:
        return [Facet(span[sign > 0])]
    corners = zip(span[:: int(sign)], sorted(ends, key=abs), strict=True)
    return [Facet(q, ((a, 1 / y), (b, -q / y))) for q, y in corners]


def _maximum(
    operation: Operation,
    ranges: Ranges,
    index: int,
    sign: float,
    cuts: Sequence[float],
    chosen: int | None,
) -> Side:
    able = candidates(operation, ranges, index)
    if sign > 0:
        if chosen is None and len(able) > 1:
            return Side([Facet(ranges.spans[index][1])])
        return Side([Facet(0.0, ((able[0] if chosen is None else chosen, 1.0),))], True)
    used = able if len(able) <= _FIRST_CUTS else able[:1] + [r for r in able[1:] if r in cuts]
    return Side([Facet(0.0, ((row, 1.0),)) for row in used], len(used) == len(able), True)


def candidates(operation: Operation, ranges: Ranges, index: int) -> list[int]:
    """The operands that may be a maximum's value, the likeliest first."""
    by_high = sorted(operation.operands, key=lambda row: -ranges.high[row] - ranges.low[row])
    surest = max(by_high, key=ranges.low.__getitem__)
    return [row for row in by_high if row == surest or ranges.high[row] > ranges.low[surest]]


def _line(
    curve: Curve, low: np.ndarray, high: np.ndarray, at: np.ndarray | float | None
) -> tuple[np.ndarray, np.ndarray]:
    """The slope and constant of a curve's chords, or of its tangents `at` some points."""
    assert curve.derivative is not None
    with np.errstate(all="ignore"):
        if at is None:
            slope = np.where(high > low, (curve(high) - curve(low)) / (high - low), 0.0)
            return slope, curve(low) - slope * low
        at = np.clip(at, low, high)
        # A root has no tangent at 0.
        at = np.where(np.isfinite(curve.derivative(at)), at, at + 1e-6 * (high - low))
        slope = np.where(high > low, curve.derivative(at), 0.0)
        return slope, curve(at) - slope * at


def _product_by_cell(
    ranges: Ranges, row: int, other: int, sign: float, near: Sequence[float] | None
) -> Facet:
    """A row u of one feature times a row v with trees, as `u0 * v + (u - u0) * v`.

    The second term takes v's range in each cell of the feature. That is far narrower than its whole
    range where v depends much on the feature, as demand does on its price.
    """
    least, most = ranges.low[row], ranges.high[row]
    centre = least / 2 + most / 2 if near is None else min(max(near[row], least), most)
    low, high = _ends_by_cell(ranges, row)
    ends = ranges.by_cell(other, int(ranges.varied[row][0]))
    first, last = (sign * (sign * (end - centre) * ends).max(axis=0) for end in (low, high))
    slope = (last - first) / np.where(high > low, high - low, np.inf)
    return Facet(0.0, ((other, centre),), _as_terms(ranges, row, slope, first - slope * low))


def _ends_by_cell(ranges: Ranges, row: int) -> tuple[np.ndarray, np.ndarray]:
    own, low, high = ranges.term_ends(row)
    is_allowed = ranges.problem.allowed[own]
    return np.where(is_allowed, low, ranges.low[row]), np.where(is_allowed, high, ranges.low[row])


def _as_terms(ranges: Ranges, row: int, slope: np.ndarray, constant: np.ndarray) -> CellTerms:
    """`slope * row + constant` in each cell of a row's one feature."""
    problem, (own, low, _) = ranges.problem, ranges.term_ends(row)
    given = np.where(problem.allowed[own], problem.rows.slope[row, own], 0.0)
    start = np.where(given > 0, problem.cells.low[own], problem.cells.high[own])
    at_zero = np.where(problem.allowed[own], low, 0.0) - given * np.where(given != 0, start, 0.0)
    return CellTerms(int(ranges.varied[row][0]), own, slope * given, slope * at_zero + constant)


def _by_cell(curve: Curve, ranges: Ranges, row: int, bend: float, cuts: Sequence[float]) -> Side:
    """A curve of one feature gets a line of its own in each cell.

    The first tangents are where the curve is best, which is exact if nothing else moves the input.
    """
    low, high = _ends_by_cell(ranges, row)
    places: list[np.ndarray | float | None] = [None]
    is_exact = bool((low == high).all())
    if bend < 0 and not is_exact:
        ends = np.array((low, np.clip(0.0, low, high), high))
        best = (-curve.bend(ranges.low[row], ranges.high[row]) * curve(ends)).argmax(axis=0)
        places = [ends[best, np.arange(len(low))], *dict.fromkeys(cuts)]
    lines = (_line(curve, low, high, at) for at in places)
    facets = [Facet(0.0, (), _as_terms(ranges, row, *line)) for line in lines]
    return Side(facets, is_exact, bend < 0)


def _sampled(curve: Curve, row: int, sign: float, low: float, high: float) -> Facet:
    """A line for a curve of which nothing is known but that it is monotone between samples."""
    points = samples(low, high)
    values = curve(points)
    slope = float((values[-1] - values[0]) / (high - low))
    above = np.fmax(sign * values[:-1], sign * values[1:])
    line = np.fmin(sign * slope * points[:-1], sign * slope * points[1:])
    return Facet(sign * float((above - line).max()), ((row, slope),))
