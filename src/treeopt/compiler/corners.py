"""Rows of `data` that lie in a corner between thresholds, and are lost by keeping off those.

xgboost splits at values of the data. With a whole `a`, the splits `b >= 1.75` and `a / b >= 4` then
leave the row a=7, b=1.75 alone in its leaves. So do `a >= 1/3` and `b >= 2/3` under the constraint
`a + b <= 1`. No margin fits around such a row, but it is a real input.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from treeopt.compiler import summaries
from treeopt.compiler.domain import Domain
from treeopt.compiler.formulas import Evaluator, Formula, Membership, computed
from treeopt.compiler.source import Source, thresholds_of
from treeopt.compiler.space import Space
from treeopt.compiler.values import Values
from treeopt.core.arrays import expand
from treeopt.core.tolerances import FLOAT32_ROUNDING, KEPT_OFF, NEAR_ZERO

_FEW_ROWS = 4096


class KnownRows(NamedTuple):
    """Inputs that are known to be real, in some of their features."""

    features: np.ndarray
    values: np.ndarray  # (rows, features)


class Corners:
    """Finds the values of `smooth` features in such rows, once the rows are within the bounds."""

    def __init__(
        self,
        space: Space,
        domain: Domain,
        sources: Sequence[Source],
        bounds: Sequence[Formula],
        smooth: Collection[int],
        originals: Sequence[int],
    ) -> None:
        """`bounds` each limit one feature. A copy has the data of its entry in `originals`."""
        self._space, self._domain, self._sources, self._bounds = space, domain, sources, bounds
        self._smooth, self._originals = smooth if space.table else (), np.array(originals)
        self._edges: dict[int, np.ndarray] = {}

    def of_derived(self, feature: int, formula: Formula) -> tuple[Values, list[KnownRows]]:
        """The values in rows where no part can take a derived feature off a threshold.

        Also returns those of the rows in which it must keep its own value.
        """
        parts, kinds = sorted(formula.features), self._domain.kinds
        if not len(x := self._rows_at_ends(parts, feature)):
            return Values.joined([]), []
        edges, (exact, size) = self._edges_of(feature), _measured(formula, parts, x)
        value = kinds.stored(feature, self._computed(formula, parts, x))
        # Float32 may have put the row's own value across a threshold from that of its formula.
        is_own = kinds.float32[feature] & (np.abs(x[:, -1] - value) <= FLOAT32_ROUNDING * size)
        x[:, -1] = own = np.where(is_own, x[:, -1], value)
        is_parted = (edges.searchsorted([exact, value]) != edges.searchsorted(own)).any(axis=0)
        inward, reached = self._inward(feature, own), np.append(edges, own)
        span = np.ptp(reached[np.isfinite(reached)]) if inward.any() else 0.0
        margin = np.minimum(2 * KEPT_OFF * span, np.abs(inward) / 4)
        stuck = self._stuck(formula, parts, x, np.sign(inward), margin)
        rows = np.unique(x[stuck[is_parted[stuck]]], axis=0)
        known = [KnownRows(np.array([*parts, feature]), rows)] if len(rows) else []
        return self._values(parts, x[stuck]), known

    def of_limit(self, formula: Formula) -> tuple[Values, float]:
        """The values in rows that only just meet `formula >= 0`, and would not if they were round.

        Also returns by how much float32 makes such a row miss it, as 0.4 + 0.6 misses 1.
        """
        parts = sorted(formula.features)
        columns = self._originals[[part for part in parts if part in self._smooth]]
        is_single = self._domain.kinds.float32[parts].any()
        if (
            len(parts) < 2
            or not all(isinstance(part, int | Membership) for part in formula.flat_parts())
            or not (is_single or self._space.summary(summaries.has_long_numbers, columns).any())
            or not len(x := self._rows_at_ends(parts))
        ):
            return Values.joined([]), 0.0
        value, size = _measured(formula, parts, x)
        margin = 2 * KEPT_OFF * len(parts) * size
        is_tight = (-FLOAT32_ROUNDING / 2 * size <= value) & (value <= margin)
        stuck = self._stuck(formula, parts, x, 1.0 * is_tight, margin)
        return self._values(parts, x[stuck]), -float(is_single * value[stuck].min(initial=0.0))

    def _stuck(
        self, formula: Formula, parts: list[int], x: np.ndarray, way: np.ndarray, by: np.ndarray
    ) -> np.ndarray:
        """The rows of `x` in which no part can move the formula `by` so much in its `way`.

        Rows whose way is 0 need not move.
        """
        rows = np.flatnonzero(way)
        for column, part in self._moving(parts):
            start, moved = x[rows], x[rows]
            moved[:, column] += self._inward(part, moved[:, column]) / 2
            move = self._computed(formula, parts, moved) - self._computed(formula, parts, start)
            rows = rows[~(way[rows] * move > by[rows])]
        return rows

    def _moving(self, parts: list[int]) -> list[tuple[int, int]]:
        return [(column, part) for column, part in enumerate(parts) if part in self._smooth]

    def _computed(self, formula: Formula, parts: list[int], x: np.ndarray) -> np.ndarray:
        kinds = self._domain.kinds._replace(float32=self._domain.kinds.float32[parts])
        with np.errstate(all="ignore"):  # A formula that is not finite is refused later.
            values = computed(_on_columns(formula, parts), x, kinds)
        return np.where(np.isfinite(values), values, np.nan)

    def _values(self, parts: list[int], x: np.ndarray) -> Values:
        """One value from the rows for each end of a cell. The others differ only by rounding."""
        found = []
        for column, part in self._moving(parts):
            own = x[:, column]
            ends = 2 * self._edges_of(part).searchsorted(own) + (self._inward(part, own) > 0)
            first = np.unique(ends, return_index=True)[1]
            found.append(Values(np.full(len(first), part), own[first]))
        return Values.joined(found)

    def _rows_at_ends(self, parts: list[int], *more: int) -> np.ndarray:
        """Some columns of the rows that have each smooth part at an end of its cell."""
        if not (moving := self._moving(parts)):
            return np.empty((0, 0))
        features = np.array([*parts, *more])
        space, columns = self._space, self._originals[features]
        # One sorted column picks few rows, unless it is gridded; but then few rows are distinct.
        column, part = moving[0]
        values, order = space.in_order(columns[column])
        edges = self._edges_of(part)
        rounding = np.nan_to_num(_rounding(edges))
        first = values.searchsorted(np.append(-np.inf, (edges - rounding)[1:]))
        end = values.searchsorted(np.append((edges + rounding)[:-1], np.inf), "right")
        first = np.maximum(first, np.r_[0, end[:-1]])
        count = (end - first).sum()
        if count <= _FEW_ROWS or count <= len(rows := space.distinct_rows(columns)):
            rows = order[expand(first, end)[1]]
        x = space.observed(columns, rows)
        low, high = (own[features] for own in self._extent)
        x = np.where(low == high, low, x.clip(low, high))
        x = self._domain.kinds.stored(features, x)
        for column, part in moving:
            x = x[self._inward(part, x[:, column]) != 0]
        return x

    def _inward(self, feature: int, x: np.ndarray) -> np.ndarray:
        """For a value within rounding of an end of its cell, the way to the other end; else 0."""
        edges = self._edges_of(feature)
        place = edges.searchsorted(x).clip(1, len(edges) - 1)
        with np.errstate(invalid="ignore"):
            down, up = edges[place - 1] - x, edges[place] - x
        is_at_end = (np.minimum(-down, up) <= _rounding(x)) & (down < 0) & (up >= 0)
        way = np.nan_to_num(np.where(-down <= up, up, down), posinf=1.0, neginf=-1.0)
        return np.where(is_at_end, way, 0.0)

    def _edges_of(self, feature: int) -> np.ndarray:
        """The rising numbers that end a feature's cells, after one just below its least value."""
        if feature not in self._edges:
            low, high = self._domain.kinds.stored(feature, np.array(self._extent)[:, feature])
            own = thresholds_of(self._sources, feature)
            inner = own[(low <= own) & (own < high)]
            self._edges[feature] = np.r_[np.nextafter(low, -np.inf), inner, max(low, high)]
        return self._edges[feature]

    @cached_property
    def _extent(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self._domain.extent
        for bound in self._bounds:
            for part, coefficient in bound.parts.items():
                if isinstance(part, int) and coefficient > 0:
                    low[part] = max(low[part], bound.root)
                elif isinstance(part, int):
                    high[part] = min(high[part], bound.root)
        return low, high


def _measured(formula: Formula, parts: list[int], x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(all="ignore"):
        return Evaluator(x).measure(_on_columns(formula, parts))


def _on_columns(formula: Formula, parts: list[int]) -> Formula:
    return formula.renamed({part: column for column, part in enumerate(parts)})


def _rounding(x: np.ndarray) -> np.ndarray:
    return FLOAT32_ROUNDING * np.abs(x) + NEAR_ZERO
