"""Rows of `data` that lie in a corner between thresholds on a derived feature and on its parts.

xgboost splits at values of the data. With a whole `a`, the splits `b >= 1.75` and `a / b >= 4` then
leave the row a=7, b=1.75 alone in its leaves. No margin fits around it, but it is a real input, so
its values get cells of their own, in which they need none.
"""

from collections.abc import Collection, Sequence

import numpy as np

from treeopt.compiler.domain import Domain
from treeopt.compiler.formulas import Formula, computed
from treeopt.compiler.source import Source
from treeopt.compiler.space import Space
from treeopt.compiler.values import Values
from treeopt.core.tolerances import FLOAT32_ROUNDING, KEPT_OFF, NEAR_ZERO


class Corners:
    """Finds them for one derived feature after another. Rows are first moved within the bounds."""

    def __init__(
        self,
        space: Space,
        domain: Domain,
        sources: Sequence[Source],
        bounds: Sequence[Formula],
        originals: Sequence[int],
    ) -> None:
        """`bounds` each limit one feature. A copy has the data of its entry in `originals`."""
        self._space, self._kinds, self._sources = space, domain.kinds, sources
        self._originals, self._low, self._high = originals, *domain.extent
        for bound in bounds:
            for part, coefficient in bound.parts.items():
                if isinstance(part, int) and coefficient > 0:
                    self._low[part] = max(self._low[part], bound.root)
                elif isinstance(part, int):
                    self._high[part] = min(self._high[part], bound.root)
        self._edges: dict[int, np.ndarray] = {}
        self._at_end: dict[int, np.ndarray] = {}

    def values(self, feature: int, formula: Formula, smooth: Collection[int]) -> Values:
        """The `smooth` parts' values in rows where none can take the feature off a threshold."""
        parts = sorted(formula.features)
        moving = {column: part for column, part in enumerate(parts) if part in smooth}
        rows = np.flatnonzero(np.all([self._is_at_end(part) for part in moving.values()], axis=0))
        if not len(rows):
            return Values.joined([])
        formula = formula.renamed({part: column for column, part in enumerate(parts)})
        kinds = self._kinds._replace(float32=self._kinds.float32[parts])
        x = np.column_stack([values[places[rows]] for values, places in map(self._column, parts)])
        with np.errstate(all="ignore"):  # A formula that is not finite is refused later.
            value = computed(formula, x, kinds)
            inward = self._inward(feature, self._kinds.stored(feature, value))
            x, value, inward = (own[inward != 0] for own in (x, value, inward))
            edges, is_stuck = self._edges_of(feature), np.ones(len(x), bool)
            span = np.ptp(np.append(edges[np.isfinite(edges)], value)) if len(x) else 0.0
            margin = np.minimum(2 * KEPT_OFF * span, np.abs(inward) / 4)
            for column, part in moving.items():
                moved = x.copy()
                moved[:, column] += self._inward(part, x[:, column]) / 2
                is_stuck &= ~((computed(formula, moved, kinds) - value) * np.sign(inward) > margin)
        return Values.joined([self._ends(part, x[is_stuck, at]) for at, part in moving.items()])

    def _ends(self, part: int, values: np.ndarray) -> Values:
        """One of the values for each end of a cell. The others differ from it only by rounding."""
        ends = 2 * self._edges_of(part).searchsorted(values) + (self._inward(part, values) > 0)
        first = np.unique(ends, return_index=True)[1]
        return Values(np.full(len(first), part), values[first])

    def _is_at_end(self, part: int) -> np.ndarray:
        """Which rows have a part at an end of its cell."""
        if part not in self._at_end:
            values, places = self._column(part)
            self._at_end[part] = (self._inward(part, values) != 0)[places]
        return self._at_end[part]

    def _column(self, part: int) -> tuple[np.ndarray, np.ndarray]:
        """A feature's distinct values, and each row's place among them."""
        space, index = self._space, self._originals[part]
        values, places = space.once(
            ("distinct", index),
            lambda: np.unique(space.observed(np.array([index]))[:, 0], return_inverse=True),
        )
        low, high = self._low[part], self._high[part]
        return self._kinds.stored(part, np.where(low == high, low, values.clip(low, high))), places

    def _inward(self, feature: int, x: np.ndarray) -> np.ndarray:
        """For a value within rounding of an end of its cell, the way to the other end; else 0."""
        edges = self._edges_of(feature)
        place = edges.searchsorted(x).clip(1, len(edges) - 1)
        with np.errstate(invalid="ignore"):
            down, up = edges[place - 1] - x, edges[place] - x
        is_at_end = np.minimum(-down, up) <= FLOAT32_ROUNDING * np.abs(x) + NEAR_ZERO
        way = np.nan_to_num(np.where(-down <= up, up, down), posinf=1.0, neginf=-1.0)
        return np.where(is_at_end & (down < 0) & (up >= 0), way, 0.0)

    def _edges_of(self, feature: int) -> np.ndarray:
        """The rising numbers that end a feature's cells, after one just below its least value."""
        if feature not in self._edges:
            ends = np.array([self._low[feature], self._high[feature]])
            low, high = self._kinds.stored(feature, ends)
            own = np.concatenate([[], *(source.thresholds(feature) for source in self._sources)])
            inner = np.unique(own[(low <= own) & (own < high)])
            self._edges[feature] = np.r_[np.nextafter(low, -np.inf), inner, high]
        return self._edges[feature]
