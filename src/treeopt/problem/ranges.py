"""Intervals that hold each row and operation, and the inputs that those intervals rule out.

They are carried *forward*, from the cells and leaves through the operations, and *backward*, from
what the constraints ask down to the cells. This is feasibility-based bound tightening.
"""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from treeopt.core.tolerances import SOLVER_FEASIBILITY, SUM_ROUNDING
from treeopt.problem.bounds import score_spans
from treeopt.problem.cell_spans import cell_spans
from treeopt.problem.cells import cell_features
from treeopt.problem.edit import with_ends
from treeopt.problem.graph import extracted
from treeopt.problem.operations import MAXIMUM, PRODUCT, Curve, Operation, change
from treeopt.problem.structure import Problem, Rows

HUGE = 1e100  # stands for infinity, so that sums and products of ends stay numbers

_SHARES = np.linspace(0.0, 1.0, 129)

Span = tuple[float, float]


class Graph:
    """The rows and operations that matter, once some maxima have each been given to one operand.

    Attributes
    ----------
    required : list of int
        The rows that must be at least 0.
    live : list of int
        The operations that matter, in their order.
    rows : ndarray
        The rows that matter.
    """

    def __init__(self, rows: Rows, chosen: Mapping[int, int]) -> None:
        """`chosen` has, by operation, the row that is taken to be the maximum."""
        self.operations, self.chosen = list(rows.operations), chosen
        self.required = rows.required
        # The directions, 1 for up and -1 for down, in which each row may be wanted.
        wanted: dict[int, set[float]] = {row: {1.0} for row in (0, *self.required)}
        self.live: list[int] = []
        for index in reversed(range(len(self.operations))):
            own = self.operations[index]
            sides = {s * math.copysign(1, c) for row, c in own.uses for s in wanted.get(row, ())}
            if not sides:
                continue
            if index in chosen and sides == {1.0}:
                own = self.operations[index] = own._replace(operands=(chosen[index],))
            is_rising = own.kind == MAXIMUM or (own.curve is not None and own.curve.is_rising)
            for row in own.operands:
                wanted.setdefault(row, set()).update(sides if is_rising else (1.0, -1.0))
            self.live.insert(0, index)
        self.rows = np.array(sorted(wanted))

    @cached_property
    def addends(self) -> dict[int, list[tuple[int, float]]]:
        """By row, the live operations that add to it, each with its coefficient."""
        addends: dict[int, list[tuple[int, float]]] = {}
        for index in self.live:
            for row, coefficient in self.operations[index].uses:
                addends.setdefault(row, []).append((index, coefficient))
        return addends


class Ranges:
    """Intervals for one problem. Rows that do not matter keep the intervals that they were given.

    Attributes
    ----------
    low, high : list of float
        By row.
    spans : dict
        The interval of each live operation. `first_spans` has them as they were going forward.
    varied : dict
        By row, the features that change its linear part.
    has_trees : dict
        By row, whether trees change it.
    """

    def __init__(self, problem: Problem, graph: Graph, low: list[float], high: list[float]) -> None:
        """Go forward, within the rows' given intervals."""
        self.problem, self._graph, self.low, self.high = problem, graph, list(low), list(high)
        cells, rows, live = problem.cells, problem.rows, graph.rows
        ends = np.nan_to_num(np.array((cells.low, cells.high)), posinf=HUGE, neginf=-HUGE)
        slope, offset = rows.slope[live], rows.offset[live]
        first, last = slope * ends[0] + offset, slope * ends[1] + offset
        # For each sign, row and cell, the most that the cell adds to the signed row.
        tops = np.array((np.maximum(first, last), -np.minimum(first, last)))
        self._tops = np.where(problem.allowed, tops, -np.inf)
        self._best = np.maximum.reduceat(self._tops, cells.start[:-1], axis=2)
        self._widths = self._best[0] + self._best[1]
        least, most = score_spans(problem.forest, rows.weights[live])
        self._place = {row: place for place, row in enumerate(live.tolist())}
        self.has_trees = dict(zip(self._place, (least < most).tolist(), strict=True))
        self.varied = dict(zip(self._place, map(np.flatnonzero, self._widths > 0), strict=True))

        # The ends of each row's sum before any interval limits it, and the size of its addends.
        sums, sizes = np.zeros((2, len(low))), np.zeros(len(low))
        sums[0, live] = rows.constant[live] + least - self._best[1].sum(axis=1)
        sums[1, live] = rows.constant[live] + most + self._best[0].sum(axis=1)
        sizes[live] = np.abs(self._best).max(axis=0).sum(axis=1) + np.fmax(-least, most)
        for term in rows.softmax:
            sums[:, term.row] = -HUGE, HUGE
        self._sum_low, self._sum_high = sums.tolist()
        self._sizes = (sizes + np.abs(rows.constant)).tolist()
        self.spans: dict[int, Span] = {}
        self.is_empty = not self._forward()
        self.first_spans = dict(self.spans)

    def tightened(self) -> Problem | None:
        """Go backward. Return the problem without the inputs that this rules out."""
        for index in reversed(self._graph.live):
            operation, (low, high) = self._graph.operations[index], self.spans[index]
            first, last = low, high
            for row, coefficient in operation.uses:
                if row in self._place:
                    down, up = (spare / abs(coefficient) for spare in self._spare(row))
                    down, up = (down, up) if coefficient > 0 else (up, down)
                    low, high = max(low, last - down), min(high, first + up)
            self.spans[index] = low, high
            if low > high or not self._limit_operands(index, operation, low, high):
                return None
        return self._without_useless_inputs()

    def term_ends(self, row: int) -> tuple[slice, np.ndarray, np.ndarray]:
        """For a linear row of one feature: its cells, and the row's least and most in each."""
        (feature,), place = self.varied[row], self._place[row]
        own = slice(*self.problem.cells.start[feature : feature + 2])
        rest = self._sum_high[row] - self._best[0, place, feature]
        low, high = rest - self._tops[1, place, own], rest + self._tops[0, place, own]
        return own, low, high

    def by_cell(self, row: int, feature: int) -> np.ndarray:
        """A row's least and most with a feature in each of its cells, shape (2, its cells)."""
        problem, place = self.problem, self._place[row]
        own = slice(*problem.cells.start[feature : feature + 2])
        terms = (
            self._tops[::-1, place, own]
            + (self._best[::-1, place].sum(axis=1) - self._best[::-1, place, feature])[:, None]
        )
        ends = problem.rows.constant[row] + np.where(problem.allowed[own], terms, 0.0) * [[-1], [1]]
        ends += cell_spans(problem, problem.rows.weights[row], feature)
        for index, coefficient in self._graph.addends.get(row, ()):
            operation = self._graph.operations[index]
            span, curve = np.array(self.spans[index])[:, None], operation.curve
            if curve is not None and curve.is_rising:
                span = curve(self.by_cell(operation.operands[0], feature))
            ends += coefficient * (span if coefficient > 0 else span[::-1])
        return ends.clip(self.low[row], self.high[row])

    def _forward(self) -> bool:
        for index in self._graph.live:
            operation = self._graph.operations[index]
            if not all(map(self._settle, operation.operands)):
                return False
            low, high = (min(max(end, -HUGE), HUGE) for end in self._span(index, operation))
            self.spans[index] = low, high
            has_trees = any(self.has_trees[row] for row in operation.operands)
            for row, coefficient in operation.uses:
                self.has_trees[row] = self.has_trees.get(row, False) or has_trees
                ends = coefficient * low, coefficient * high
                self._sum_low[row] += min(ends)
                self._sum_high[row] += max(ends)
                self._sizes[row] += max(map(abs, ends))
        return all(map(self._settle, (0, *self._graph.required)))

    def _settle(self, row: int) -> bool:
        return self._limit(row, self._sum_low[row], self._sum_high[row])

    def _limit(self, row: int, low: float, high: float) -> bool:
        """Narrow a row's interval; false if nothing is left of it."""
        low, high = max(low, self.low[row]), min(high, self.high[row])
        if low > high + SOLVER_FEASIBILITY * self._sizes[row]:
            return False
        self.low[row], self.high[row] = min(low, high), high
        return True

    def _span(self, index: int, operation: Operation) -> Span:
        lows = [self.low[row] for row in operation.operands]
        highs = [self.high[row] for row in operation.operands]
        if operation.curve is not None:
            values = operation.curve(np.array((lows[0], min(max(0, lows[0]), highs[0]), highs[0])))
            return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        if operation.kind == MAXIMUM:
            chosen = self._graph.chosen.get(index)
            return max(lows), max(highs) if chosen is None else max(self.high[chosen], *lows)
        combine = _times if operation.kind == PRODUCT else _over
        return combine((lows[0], highs[0]), (lows[1], highs[1]))

    def _spare(self, row: int) -> Span:
        """How far a row may fall below the top of its sum, and rise above its bottom."""
        rounding = 4 * SUM_ROUNDING * self._sizes[row]
        down, up = self._sum_high[row] - self.low[row], self.high[row] - self._sum_low[row]
        return max(down, 0.0) + rounding, max(up, 0.0) + rounding

    def _limit_operands(self, index: int, operation: Operation, low: float, high: float) -> bool:
        operands = operation.operands
        if (low, high) == self.first_spans[index] and index not in self._graph.chosen:
            return True
        if operation.kind == MAXIMUM:
            able = [row for row in operands if self.high[row] >= low]
            only = self._graph.chosen.get(index, able[0] if len(able) == 1 else -1)
            return all(self._limit(row, low if row == only else -HUGE, high) for row in operands)
        first, second = ((self.low[row], self.high[row]) for row in (operands[0], operands[-1]))
        if operation.curve is not None:
            spans = [_preimage(operation.curve, first, (low, high))]
        elif operation.kind == PRODUCT:
            spans = [_over((low, high), second), _over((low, high), first)]
        else:
            spans = [_times((low, high), second), _over(first, (low, high))]
        return all(
            self._limit(row, start - SUM_ROUNDING * abs(start), stop + SUM_ROUNDING * abs(stop))
            for row, (start, stop) in zip(operands, spans, strict=True)
        )

    def _without_useless_inputs(self) -> Problem | None:
        """Rule out the inputs at which one feature takes more from a row than it can spare."""
        problem, cells = self.problem, self.problem.cells
        spare = np.array([self._spare(row) for row in self._place]).T
        limiting = np.argwhere(spare < self._widths.max(axis=1)).tolist()
        if not limiting:
            return problem
        feature, allowed = cell_features(cells), problem.allowed.copy()
        low, high = cells.low, cells.high
        for side, place in limiting:
            left = self._tops[side, place] - self._best[side, place, feature] + spare[side, place]
            allowed &= left >= 0
            slope = (1 - 2 * side) * problem.rows.slope[self._graph.rows[place]]
            with np.errstate(all="ignore"):
                width = left / np.abs(slope)
                width = np.where(cells.integer[feature], np.floor(width * (1 + 1e-12)), width)
                low = np.where(allowed & (slope > 0), np.fmax(low, cells.high - width), low)
                high = np.where(allowed & (slope < 0), np.fmin(high, cells.low + width), high)
        allowed &= ~(low > high)
        low, high = np.where(allowed, low, cells.low), np.where(allowed, high, cells.high)
        return with_ends(problem, low, high, allowed)


def whole_ranges(problem: Problem) -> Ranges:
    """The intervals with no regard to the constraints."""
    count = len(problem.rows.constant)
    return Ranges(problem, Graph(problem.rows, {}), [-math.inf] * count, [math.inf] * count)


def row_span(problem: Problem, row: int) -> Span:
    """One row's interval, with no regard to the constraints."""
    ranges = whole_ranges(problem._replace(rows=extracted(problem.rows, [row])))
    return ranges.low[0], ranges.high[0]


def carried_errors(problem: Problem, errors: np.ndarray) -> np.ndarray:
    """About the most that each row is off, if the rows' linear parts are off by `errors`."""
    ranges, errors = whole_ranges(problem), errors.copy()
    for operation in problem.rows.operations:
        own = list(operation.operands)
        values = [samples(ranges.low[row], ranges.high[row]) for row in own]
        if len(own) == 2:
            values[0] = values[0][:, None]
        if operation.kind == MAXIMUM:
            moved = errors[own].max()
        else:
            changes = change(operation.kind, operation.curve, values, list(errors[own]))
            moved = changes.max(where=np.isfinite(changes), initial=0.0)
        for row, coefficient in operation.uses:
            errors[row] += abs(coefficient) * moved
    return errors


def samples(low: float, high: float) -> np.ndarray:
    """Rising points from `low` to `high`, between any two of which a curve is monotone."""
    points = np.minimum(low + (high - low) * _SHARES, high)
    points[-1] = high
    return np.sort(np.append(points, 0.0)) if low < 0 < high else points


def _times(first: Span, second: Span) -> Span:
    corners = [a * b for a in first for b in second]
    return min(corners), max(corners)


def _over(first: Span, second: Span) -> Span:
    """An interval that holds each q with `q * b == a`, for `a` in the first and b in the second."""
    low, high = second
    if low <= 0 <= high and (low < 0 < high or first[0] <= 0 <= first[1]):
        return -HUGE, HUGE
    low, high = low or 1 / HUGE, high or -1 / HUGE  # Here `a` is not 0, so neither is b.
    corners = [a / b for a in first for b in (low, high)]
    return min(corners), max(corners)


def _preimage(curve: Curve, within: Span, wanted: Span) -> Span:
    """An interval outside which a curve takes none of the wanted values."""
    points = samples(*within)
    values = curve(points)
    least, most = np.fmin(values[:-1], values[1:]), np.fmax(values[:-1], values[1:])
    spare = SOLVER_FEASIBILITY * np.abs(wanted)
    meets = np.flatnonzero((most >= wanted[0] - spare[0]) & (least <= wanted[1] + spare[1]))
    if wanted[1] >= HUGE or wanted[0] <= -HUGE or not len(meets):
        return within
    return float(points[meets[0]]), float(points[meets[-1] + 1])
