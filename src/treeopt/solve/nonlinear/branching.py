"""What to do about a node whose relaxation is off at its best input."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treeopt.problem.cells import allowed_extent, cell_features
from treeopt.problem.edit import narrowed
from treeopt.problem.forest import same_leaves
from treeopt.problem.graph import is_nonlinear
from treeopt.problem.operations import MAXIMUM, PRODUCT, QUOTIENT
from treeopt.problem.ranges import Graph, Ranges
from treeopt.problem.structure import Points, Problem
from treeopt.solve.nonlinear.facets import candidates
from treeopt.solve.nonlinear.relaxation import Key, Relaxation

_MOST_CUTS = 40  # of one curve, past which its operand is split instead
# As shares of an operand's size: the narrowest interval that is split, and the distance to either
# side of a value within which a curve counts as linear.
_NARROWEST, _AROUND = 1e-11, 2e-9
# Splitting a feature only rules out cells, whereas a sum needs a row, and one with trees a hard
# row. So their intervals count as this much narrower.
_SUM, _TREES = 0.5, 1e-3
_TIE = 1e-3  # of the objective; inputs that a relaxation finds along a curve differ by less


class Part(NamedTuple):
    """A part of a problem, and what has been learnt about it."""

    allowed: np.ndarray  # (cells,) packed bits
    inputs: np.ndarray  # (2, features) the least and greatest number of each
    low: list[float]  # by row
    high: list[float]
    limited: tuple[Key, ...] = ()  # as for `Relaxation`
    cuts: Mapping[int, tuple[float, ...]] = {}  # by operation, as for `side_of`
    chosen: Mapping[int, int] = {}  # as for `Graph`
    near: list[float] | None = None  # the rows' values at the latest input

    @classmethod
    def of(cls, problem: Problem, low: list[float], high: list[float]) -> "Part":
        inputs = np.nan_to_num(allowed_extent(problem), posinf=np.inf, neginf=-np.inf)
        return cls(np.packbits(problem.allowed), inputs, low, high)

    def within(self, problem: Problem) -> Problem | None:
        allowed = np.unpackbits(self.allowed, count=len(problem.allowed)).view(bool)
        return narrowed(problem, self.inputs[0], self.inputs[1], allowed)


class Brancher:
    """The ways to improve one node, given the input that its relaxation found."""

    def __init__(
        self,
        part: Part,
        graph: Graph,
        ranges: Ranges,
        relaxation: Relaxation,
        root: Ranges,
        point: Points,
        values: list[float],
    ) -> None:
        self._graph, self._ranges, self._relaxation, self._root = graph, ranges, relaxation, root
        self._point, self._values, self._before = point, values, part.near
        narrow = Part.of(ranges.problem, ranges.low, ranges.high)
        self.part = Part(*narrow[:4], part.limited, part.cuts, part.chosen, values)

    def improved(self, keys: Sequence[Key]) -> tuple[list[Part], bool]:
        """Parts that cover the node and mend the first of some operations that can be mended.

        The flag says whether the node was split. There is no part if rounding is all that is left.
        """
        for index, sign in keys:
            operation, side = self._graph.operations[index], self._relaxation.sides[index, sign]
            if side.takes_cuts and (cuts := self._more_cuts(keys)) != self.part.cuts:
                return [self.part._replace(cuts=cuts)], False
            if operation.kind == MAXIMUM and sign > 0 and not side.is_exact:
                return self._choices(index), True
            if limits := self._missed_limits(operation.operands):
                return [self.part._replace(limited=self.part.limited + limits)], False
            if operation.kind != MAXIMUM and (parts := self._split(index)):
                return parts, True
        return [], False

    def _more_cuts(self, keys: Sequence[Key]) -> dict[int, tuple[float, ...]]:
        cuts = dict(self.part.cuts)
        for index, sign in keys:
            operation, side = self._graph.operations[index], self._relaxation.sides[index, sign]
            if not side.takes_cuts or side.is_exact:
                continue
            known = cuts.get(index, ())
            if operation.kind == MAXIMUM:
                new: list[float] = [*sorted(operation.operands, key=self._values.__getitem__)[-2:]]
            elif len(side.facets) < _MOST_CUTS:
                new = [self._values[operation.operands[0]]]
            else:
                continue
            if new := [at for at in new if at not in known]:
                cuts[index] = (*known, *new)
        return cuts

    def _choices(self, index: int) -> list[Part]:
        able = candidates(self._graph.operations[index], self._ranges, index)
        able.sort(key=lambda row: -self._values[row])
        return [self.part._replace(chosen={**self.part.chosen, index: row}) for row in able]

    def _missed_limits(self, operands: Sequence[int]) -> tuple[Key, ...]:
        """The ends of intervals that the input lies beyond. Only then do they get rows."""
        low, high, missed = self._ranges.low, self._ranges.high, []
        for row in operands:
            spare = _NARROWEST * self._size(row)
            if not low[row] - spare <= self._values[row] <= high[row] + spare:
                missed.append((row, 1.0 if self._values[row] > high[row] else -1.0))
        return tuple(key for key in dict.fromkeys(missed) if key not in self.part.limited)

    def _size(self, row: int) -> float:
        low, high = self._ranges.low[row], self._ranges.high[row]
        return max(abs(low), abs(high), (self._root.high[row] - self._root.low[row]) / 1e3)

    def _split(self, index: int) -> list[Part]:
        operation, ranges = self._graph.operations[index], self._ranges
        operands = operation.operands[operation.kind == QUOTIENT :]
        has_trees = any(ranges.has_trees[row] for row in operands)
        can_tie = operation.kind == QUOTIENT or (operation.kind == PRODUCT and not has_trees)
        if can_tie and self._is_tie(operands[0]) and (own := self._split_leaves()):
            return own
        for row in sorted(operands, key=self._merit, reverse=True):
            if ranges.high[row] - ranges.low[row] <= _NARROWEST * self._size(row):
                continue
            # An input that was found before is made an end of its parts, where facets are exact.
            is_repeat = self._before is not None and self._before[row] == self._values[row]
            if row in self._relaxation.single:
                return self._split_feature(row, is_repeat)
            # Narrowing a row that holds other curves does not make their facets any closer.
            if (
                is_repeat
                and is_nonlinear(ranges.problem.rows)[row]
                and (parts := self._split_leaves())
            ):
                return parts
            curve = operation.curve
            is_unknown = curve is not None and not curve.bend(ranges.low[row], ranges.high[row])
            if parts := self._split_row(row, is_repeat, is_unknown):
                return parts
        return []

    def _is_tie(self, operand: int) -> bool:
        """Whether the input is about as good as the one before, though an operand is another.

        A quotient, or a product of features, is the same all along a curve, which no splitting of
        its operands gets through. Once the trees are constant, the value to beat limits it.
        """
        before, now = self._before, self._values
        if before is None or before[operand] == now[operand]:
            return False
        size = min(abs(now[0]), self._root.high[0] - self._root.low[0])
        return self._ranges.has_trees[0] and abs(before[0] - now[0]) <= _TIE * size

    def _merit(self, row: int) -> float:
        """How much an operand is worth splitting: the share of its first interval that is left."""
        ranges, root = self._ranges, self._root
        share = (ranges.high[row] - ranges.low[row]) / (root.high[row] - root.low[row] or 1.0)
        if row in self._relaxation.single:
            return share
        return share * (_SUM if len(ranges.varied[row]) else _TREES)

    def _split_row(self, row: int, is_repeat: bool, is_unknown: bool) -> list[Part]:
        part, low, high = self.part, self._ranges.low[row], self._ranges.high[row]
        value, spare = min(max(self._values[row], low), high), _AROUND * self._size(row)
        edges = [(low + high) / 4 + value / 2]
        if is_unknown and high - low <= 3 * spare:
            return []
        if is_unknown and is_repeat:  # Its line is exact nowhere, so the value is set apart.
            edges = [edge for edge in (value - spare, value + spare) if low < edge < high]
        elif is_repeat and low + spare < value < high - spare:
            edges = [value]
        parts: list[Part] = []
        for start, stop in zip([low, *edges], [*edges, high], strict=True):
            own = part._replace(low=part.low.copy(), high=part.high.copy())
            own.low[row], own.high[row] = start, stop
            missed = [] if start <= value <= stop else [(row, 1.0 if value > stop else -1.0)]
            own = own._replace(limited=tuple(dict.fromkeys([*part.limited, *missed])))
            parts.insert(len(parts) if missed else 0, own)
        return parts

    def _split_leaves(self) -> list[Part]:
        """Set apart, in one feature, the cells that lead to the same leaves as the input."""
        problem = self._ranges.problem
        elsewhere = problem.allowed & ~same_leaves(problem, self._point.cell)
        feature = cell_features(problem.cells)
        if not elsewhere.any():
            return []
        is_own = feature == np.bincount(feature[elsewhere]).argmax()
        sides = (
            problem.allowed & ~(is_own & elsewhere),
            np.where(is_own, elsewhere, problem.allowed),
        )
        return [self.part._replace(allowed=np.packbits(allowed)) for allowed in sides]

    def _split_feature(self, row: int, is_repeat: bool) -> list[Part]:
        part, problem, feature = self.part, self._ranges.problem, self._relaxation.single[row]
        own, least, most = self._ranges.term_ends(row)
        cells = np.flatnonzero(problem.allowed[own])
        if problem.rows.slope[row, own][cells].any() and not np.isnan(
            problem.cells.low[own][cells[-1]]
        ):
            (low, high), x = part.inputs[:, feature], self._point.x[feature]
            edge = x if is_repeat and low < x < high else (low + high) / 4 + x / 2
            if x == edge == problem.cells.low[self._point.cell[feature]]:
                edge = math.nextafter(edge, -math.inf)
            is_whole = problem.cells.integer[feature]
            edge = min(max(math.floor(edge) if is_whole else edge, low), math.nextafter(high, low))
            edge = math.floor(edge) if is_whole else edge
            lower, upper = part.inputs.copy(), part.inputs.copy()
            lower[1, feature] = edge
            upper[0, feature] = edge + 1 if is_whole else math.nextafter(edge, math.inf)
            ordered = (lower, upper) if x <= edge else (upper, lower)
            return [part._replace(inputs=inputs) for inputs in ordered]
        cells = own.start + cells[np.argsort(least[cells] + most[cells], kind="stable")]
        rank = int(np.argmax(cells == self._point.cell[feature]))
        count = min(max(round(len(cells) / 4 + (rank + 0.5) / 2), 1), len(cells) - 1)
        parts = []
        for ruled_out in (cells[count:], cells[:count])[:: 1 if rank < count else -1]:
            allowed = problem.allowed.copy()
            allowed[ruled_out] = False
            parts.append(part._replace(allowed=np.packbits(allowed)))
        return parts
