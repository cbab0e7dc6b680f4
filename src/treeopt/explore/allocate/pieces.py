"""What the rows can choose from: boxes of inputs within which every prediction is constant."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Pieces(NamedTuple):
    """Boxes, sorted by row. Each has its formulas as affine functions that are never too low.

    The formulas are those of `RowProblem`. A piece whose corners are the same is a *point*.
    """

    row: np.ndarray  # (pieces,)
    x: np.ndarray  # (pieces, varying features) one corner; the moving features come first
    far: np.ndarray  # (pieces, moving features) the opposite corner
    value: np.ndarray  # (pieces, formulas) at `x`
    slope: np.ndarray  # (pieces, formulas, moving features)
    error: np.ndarray  # (pieces, formulas) by how much the affine function may be too high

    @classmethod
    def empty(cls, varying: int, moving: int, formulas: int) -> "Pieces":
        shapes = (varying,), (moving,), (formulas,), (formulas, moving), (formulas,)
        return cls(np.empty(0, np.int32), *(np.empty((0, *shape)) for shape in shapes))

    @classmethod
    def joined(cls, parts: Sequence["Pieces"]) -> "Pieces":
        whole = cls(*map(np.concatenate, zip(*parts, strict=True)))
        if (whole.row[1:] >= whole.row[:-1]).all():
            return whole
        return whole.at(whole.row.argsort(kind="stable"))

    def at(self, index: Any) -> "Pieces":
        return Pieces(*(field[index] for field in self))

    def copied(self, example: np.ndarray) -> "Pieces":
        """For every row, the pieces of the row that is its `example`."""
        first, end = (self.row.searchsorted(example, side) for side in ("left", "right"))
        row = np.arange(len(example), dtype=np.int32).repeat(end - first)
        return self.at(np.arange(len(row)) + (end - (end - first).cumsum())[row])._replace(row=row)

    def with_formulas(self, count: int) -> "Pieces":
        """The pieces with only their first formulas, or with more that are 0."""
        fields = [field[:, :count] for field in (self.value, self.slope, self.error)]
        if added := [self.value.shape[1]] * (count - self.value.shape[1]):
            fields = [np.insert(field, added, 0.0, axis=1) for field in fields]
        return Pieces(self.row, self.x, self.far, *fields)

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self)

    @property
    def near(self) -> np.ndarray:
        """The moving features of `x`."""
        return self.x[:, : self.far.shape[1]]

    @property
    def span(self) -> np.ndarray:
        """From `x` to the far corner; 0 for a missing value."""
        span = self.far - self.near
        return np.where(np.isnan(span), 0.0, span)

    @property
    def starts(self) -> np.ndarray:
        """Each row's first piece."""
        return np.flatnonzero(np.diff(self.row, prepend=-1))

    def changes(self) -> np.ndarray:
        """What crossing the box along each feature adds; (pieces, formulas, moving features)."""
        return self.slope * np.where(self.slope == 0, 0.0, self.span[:, None])

    def tops(self) -> np.ndarray:
        """Each formula's greatest value in the box."""
        return self.value + np.maximum(self.changes(), 0.0).sum(axis=2)

    def bottoms(self) -> np.ndarray:
        """A bound below on each formula in the box."""
        return self.value - self.error + np.minimum(self.changes(), 0.0).sum(axis=2)

    def moved(self, to: np.ndarray, far: np.ndarray) -> "Pieces":
        """The same functions on the boxes with these two corners."""
        value = self._replace(far=to).changes().sum(axis=2) + self.value
        return self._replace(x=np.hstack((to, self.x[:, to.shape[1] :])), far=far, value=value)

    def between(self, low: np.ndarray, high: np.ndarray) -> "Pieces":
        """`moved`, for boxes of which one end may be infinite."""
        is_open = np.isinf(low)
        return self.moved(np.where(is_open, high, low), np.where(is_open, low, high))

    def at_best(self, weights: np.ndarray) -> "Pieces":
        """The same boxes, with `x` where a weighted sum of the first formulas is greatest."""
        is_turned = weights @ self.changes()[:, : len(weights)] > 0
        if not is_turned.any():
            return self
        ends = self.near, self.far
        return self.moved(np.where(is_turned, *ends[::-1]), np.where(is_turned, *ends))

    def best_corners(self, weights: np.ndarray) -> "Pieces":
        """Each row's best piece under some weights, with `x` at its best corner."""
        return self.at(Ranking(self).best(weights)).at_best(weights)

    def narrowed(self) -> "Pieces":
        """The boxes with each feature held at one end, if that end is best for every formula."""
        changes, is_exact = self.changes(), ~self.error.any(axis=1, keepdims=True)
        stays = (changes <= 0).all(axis=1) & is_exact
        crosses = (changes >= 0).all(axis=1) & is_exact & ~stays & np.isfinite(self.far)
        far = np.where(stays, self.near, self.far)
        return self.moved(np.where(crosses, self.far, self.near), far)


class Ranking:
    """Finds each row's best piece, under one set of weights after another."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._starts = pieces, pieces.starts
        self._wide = np.flatnonzero(pieces.span.any(axis=1))
        self._changes = pieces.at(self._wide).changes()

    def best(self, weights: np.ndarray) -> np.ndarray:
        values = self._pieces.value @ weights
        values[self._wide] += np.maximum(weights @ self._changes, 0.0).sum(axis=1)
        return best_of_rows(self._pieces, values, self._starts)


def best_of_rows(pieces: Pieces, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each row, the first of its pieces that has the greatest of `values`."""
    best = np.flatnonzero(values == np.maximum.reduceat(values, starts)[pieces.row])
    return best[best.searchsorted(starts)]


def column_sums(values: np.ndarray) -> np.ndarray:
    """Sums over many rows. NumPy adds pairwise, which rounds less, only along contiguous memory."""
    return np.ascontiguousarray(values.T).sum(axis=1)
