"""`distance` and `changes`, with the user's row encoded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from treeopt.compiler.space import Space
from treeopt.compiler.values import by_index
from treeopt.errors import InputError
from treeopt.expressions.terms import Deviation
from treeopt.model.table import Table

MAX_DISTANCE_ENTRIES = 100_000


@dataclass(frozen=True, eq=False)
class DistanceTerm:
    """A sum over features of `slope * abs(x - origin)`, or `step` where that does not apply."""

    features: np.ndarray
    origin: np.ndarray
    slope: np.ndarray  # 0 where every change costs `step`
    step: np.ndarray

    def only(self, places: np.ndarray | list[int]) -> "DistanceTerm":
        """The sum over some of its features, given by their places."""
        arrays = self.features, self.origin, self.slope, self.step
        return DistanceTerm(*(array[places] for array in arrays))

    def differences(self, x: np.ndarray) -> np.ndarray:
        """Each feature's share, along the last axis, for whole inputs."""
        x = x[..., self.features]
        gap = np.abs(x - self.origin)
        is_same = (gap == 0) | (np.isnan(x) & np.isnan(self.origin))
        cost = np.where((self.slope > 0) & (gap > 0), self.slope * gap, self.step)
        return np.where(is_same, 0.0, cost)


@dataclass(frozen=True, eq=False)
class Distance:
    """The least, over some rows, of a norm of the features' shares in each row's term."""

    rows: tuple[DistanceTerm, ...]
    norm: float  # 1, 2 or inf

    def value(self, x: np.ndarray) -> np.ndarray:
        each = [np.linalg.norm(row.differences(x), self.norm, axis=-1) for row in self.rows]
        return np.min(each, axis=0)


@dataclass(frozen=True, eq=False)
class SquareGap:
    """The sum of a row's squared shares, less that of another row that lacks the same values."""

    row: DistanceTerm
    anchor: DistanceTerm


def read_distance(space: Space, term: Deviation) -> DistanceTerm | Distance:
    subset = None if term.features is None else [space.index(k, "features") for k in term.features]
    features, origins = _rows_values(space, term.row, subset)
    if len(origins) * len(features) > MAX_DISTANCE_ENTRIES:
        raise InputError(
            f"A distance to {len(origins):,} rows of {len(features):,} features is too large: "
            f"treeopt takes {MAX_DISTANCE_ENTRIES:,} entries. Pass fewer rows or `features`."
        )
    rows = tuple(_term_of(space, term, features, origin) for origin in origins)
    is_sum = not len(features) or (len(rows) == 1 and (term.norm <= 1 or len(features) == 1))
    return rows[0] if is_sum else Distance(rows, max(term.norm, 1.0))


def _term_of(
    space: Space, term: Deviation, features: np.ndarray, origin: np.ndarray
) -> DistanceTerm:
    if np.isinf(origin).any():
        name = space.names[features[np.isinf(origin)][0]]
        raise InputError(f"The row of {term} has an infinite value for {name!r}.")
    weights = by_index(space, term.weights, "weights")
    step = np.array([weights.get(index, 1.0) for index in features.tolist()])
    low, high = space.extent[:, features]
    scale = np.where((low < high) & (high < np.inf), high - low, 1.0)
    is_number = np.array([space.features[index].categories is None for index in features], bool)
    is_sloped = is_number & ~np.isnan(origin) & (term.norm > 0)
    return DistanceTerm(features, origin, np.where(is_sloped, step / scale, 0.0), step)


def row_values(space: Space, row: Any, name: str) -> dict[int, float]:
    """The encoded values of the argument `name`, for all the features that it stands for."""
    features, values = _rows_values(space, row, None, name)
    if len(values) != 1:
        raise InputError(f"`{name}` must be one row, but it has {len(values):,}.")
    return dict(zip(features.tolist(), values[0].tolist(), strict=True))


def _rows_values(
    space: Space, rows: Any, subset: list[int] | None, name: str = "row"
) -> tuple[np.ndarray, np.ndarray]:
    """The features in rising order, and their values with a row for each of the user's."""
    if isinstance(rows, Mapping):
        given = by_index(space, dict(rows), name)
        held = sorted(given if subset is None else given.keys() & subset)
        values = np.array([[space.encode(index, given[index]) for index in held]])
    else:
        held, values = _table_values(space, Table(rows, name), subset)
    if lacking := [space.names[index] for index in subset or () if index not in held]:
        raise InputError(
            f"The row has no value for {lacking[0]!r}. To count only some features, "
            "list them in `features`."
        )
    features = np.array(held, np.intp)
    is_kept = np.isin(features, held if subset is None else subset)
    return features[is_kept], values[:, is_kept]


def _table_values(
    space: Space, rows: Table, subset: list[int] | None
) -> tuple[list[int], np.ndarray]:
    """A table need not hold the problem's helper variables."""
    if rows.is_positional:
        wanted = list(range(space.count_in(rows)))
    elif subset is None:
        held = set(rows.names or ())
        wanted = [i for i, name in enumerate(space.names) if i < space.n_read or name in held]
    else:
        wanted = sorted(set(subset))
    features, positions = np.array(wanted, np.intp), rows.locate([space.names[i] for i in wanted])
    numbers = space.read_values(rows, features, positions).dense()
    return wanted, space.encode_numbers(features, numbers)
