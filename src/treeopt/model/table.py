"""A user's table, in whatever form it comes, behind one interface."""

import difflib
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from treeopt.errors import InputError
from treeopt.model.frames import frame_or_array
from treeopt.model.labels import (
    factorize,
    is_number,
    listing,
    sorted_labels,
)
from treeopt.model.memo import Memo, recall

_FLOAT64, _OBJECT = np.dtype(np.float64), np.dtype(object)
_MANY_ROWS = 10_000  # Fewer are read again on every call.


class Table:
    """A user's table as one of three things: a pandas frame, a NumPy array or a sparse matrix."""

    def __init__(self, data: Any, name: str = "data") -> None:
        self.name = name  # the argument's name, for messages
        data = data._data if isinstance(data, Table) else data
        self.sparse = _is_sparse(data)
        if self.sparse and data.format == "lil":  # No checksum sees into its lists.
            data = data.tocsr()
        self._data: Any = data if self.sparse else frame_or_array(data, name)
        if self._data.ndim != 2:
            raise InputError(f"`{name}` must be a table of rows and columns, not {data!r:.60}.")
        self.n_rows, self.width = self._data.shape
        if self.n_rows == 0 or self.width == 0:
            raise InputError(f"`{name}` is empty: its shape is {self._data.shape}.")
        self.names: list[Hashable] | None = (
            self._data.columns.tolist() if hasattr(self._data, "columns") else None
        )
        self.memo = Memo()
        self._changeable: list[np.ndarray] = []  # the user's arrays, if the memo outlives the call

    def may_change(self, values: Any) -> bool:
        """Whether some encoded columns are the user's own memory, and so not for the memo."""
        is_dense = isinstance(values, np.ndarray)
        return is_dense and any(np.may_share_memory(values, own) for own in self._changeable)

    @cached_property
    def _own_dtypes(self) -> list[Any]:
        return [] if self.names is None else self._data.dtypes.tolist()

    @cached_property
    def dtypes(self) -> list[np.dtype]:
        """Each column's plain NumPy dtype; object for whatever is not a number."""
        if self.names is None:
            return [_plain(self._data.dtype)] * self.width
        return list(map(_plain, self._own_dtypes))

    @property
    def is_positional(self) -> bool:
        """Whether the columns have no names but their positions."""
        return self.names is None or self.names == list(range(self.width))

    def locate(self, names: Sequence[Hashable], *, partial: bool = False) -> np.ndarray:
        """The position of each feature's column; with `partial`, -1 for those that are absent."""
        names = list(names)
        in_order = np.arange(len(names))
        if self.names == names and len(set(names)) == len(names):
            return in_order
        if self.names is not None:
            positions = self._match(names)
            if names == in_order.tolist():  # the model has no names
                if self._is_numbered_like(positions, partial):
                    return positions
            elif (positions >= 0).all() or (partial and (positions >= 0).any()):
                return positions
            elif not self.is_positional:
                if partial:
                    return positions
                raise InputError(self._lacks([names[i] for i in np.flatnonzero(positions < 0)]))
        if self.width != len(names):
            raise InputError(
                f"`{self.name}` has {self.width} columns but the model has {len(names)} features, "
                "and there are no names to match them by. Pass just the model's columns, in order."
            )
        return in_order

    def _is_numbered_like(self, positions: np.ndarray, partial: bool) -> bool:
        """Whether the columns' numbers can be taken for the indices of a model's features."""
        found = positions >= 0
        # Any other number may be that of a target in front, which would shift all the rest.
        if sum(str(name).isdecimal() for name in self.names or ()) > found.sum():
            return False
        if not partial and found.all() and (positions > np.arange(len(positions))).any():
            raise InputError(
                f"The model has no names, and the columns of `{self.name}` are numbered out of "
                "order. Pass an array of the model's columns, in the order that it takes them."
            )
        return bool(found.any() if partial else found.all())

    def _match(self, names: list[Hashable]) -> np.ndarray:
        assert self.names is not None
        exact = {name: position for position, name in enumerate(self.names)}
        positions = [exact.get(name, -1) for name in names]
        if -1 in positions:
            stored = [_as_stored(name) for name in self.names]
            counts = Counter(stored)
            loose = {name: position for position, name in enumerate(stored) if counts[name] == 1}
            # CatBoost keeps a name of several levels as the tuple's text.
            loose |= {_as_stored(str(n)): at for n, at in exact.items() if isinstance(n, tuple)}
            positions = [exact.get(name, loose.get(_as_stored(name), -1)) for name in names]
        if len(exact) < self.width:
            repeats = Counter(self.names)
            for name in (self.names[position] for position in positions if position >= 0):
                if repeats[name] > 1:
                    raise InputError(f"`{self.name}` has several columns named {name!r}.")
        return np.array(positions, np.intp)

    def _lacks(self, absent: list[Hashable]) -> str:
        near = difflib.get_close_matches(str(absent[0]), map(str, self.names or ()), n=1)
        hint = f" Is {near[0]!r} meant to be {absent[0]!r}?" if near else ""
        return f"`{self.name}` lacks the model's columns {listing(absent)}.{hint}"

    def column(self, position: int) -> Any:
        if self.names is not None:
            return self._data.iloc[:, position]
        if self.sparse:
            return self._data.tocsc()[:, [position]].toarray().ravel()
        return self._data[:, position]

    def categories(self, position: int) -> Any:
        """The pandas index of a category column's labels, by code; None for any other column."""
        return getattr(self.column(position).dtype, "categories", None)

    def labels(self, position: int) -> tuple[Hashable, ...]:
        """A category column's labels by code, or any other column's distinct values, sorted."""
        categories = self.categories(position)
        if categories is not None:
            return tuple(categories.tolist())
        return self.distinct(position)

    def distinct(self, position: int) -> tuple[Any, ...]:
        """The values that occur in a column, sorted, without the missing ones."""
        if position not in (known := self.memo.distinct):
            known[position] = sorted_labels(factorize(self.column(position))[1])
        return known[position]

    def holds_labels(self, position: int) -> bool:
        """Whether the column has a category dtype, or values that are not numbers."""
        if self.dtypes[position] != _OBJECT:
            return False
        return self.categories(position) is not None or not all(
            map(is_number, self.labels(position))
        )

    def stores_zeros(self) -> np.ndarray:
        """Which columns of a sparse matrix store a zero, rather than leaving it out."""
        entries = self._data.tocoo()
        return np.bincount(entries.col[entries.data == 0], minlength=self.width) > 0

    @cached_property
    def sparse_fills(self) -> dict[int, Any]:
        """By position, the value that each of a frame's sparse columns leaves out."""
        dtypes = enumerate(self._own_dtypes)
        return {at: own.fill_value for at, own in dtypes if hasattr(own, "fill_value")}

    def numbers(self, positions: np.ndarray) -> Any:
        """Columns of numeric dtypes as one array or CSC matrix, copied only where needed."""
        data = self._data
        if self.sparse:
            data = sys.modules["scipy.sparse"].csc_array(data, dtype=np.float64, copy=True)
            data.sum_duplicates()
        if len(positions) != self.width or (positions != np.arange(self.width)).any():
            data = data[:, positions] if self.names is None else data.take(positions, axis=1)
        if self.names is None:
            return data
        if all(isinstance(dtype, np.dtype) for dtype in set(self._own_dtypes)):
            return data.to_numpy(np.float64)
        return data.astype(np.float64).to_numpy()


class Data(Table):
    """A copy of a table, read once so that it can be passed as `data` often.

    Calls with it take no longer for more rows, once the first has found the ranges, the usual
    values and the relations. It does not follow later changes to the table.

    Parameters
    ----------
    table : table
        Anything that `data` takes.
    """

    def __init__(self, table: Any) -> None:
        super().__init__(table)
        self._data = self._data.copy()

    def __repr__(self) -> str:
        return f"Data({self.n_rows:,} rows, {self.width:,} columns)"


def as_table(data: Any) -> Table | None:
    """The argument `data`, which may be None or a `Table` already."""
    if data is None or isinstance(data, Table):
        return data
    table = Table(data)
    if table.n_rows >= _MANY_ROWS:
        table.memo, table._changeable = recall(table._data)
    return table


def _as_stored(name: Hashable) -> str:
    """A name as xgboost and LightGBM keep it: as text, and the latter without spaces."""
    text = " ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    return text.replace(" ", "_")


def _plain(dtype: Any) -> np.dtype:
    if dtype is _FLOAT64:
        return dtype
    if not isinstance(dtype, np.dtype):
        # Nullable and Arrow-backed dtypes have the first attribute, and sparse ones the second.
        dtype = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", _OBJECT))
        dtype = dtype if isinstance(dtype, np.dtype) else _OBJECT
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return dtype if dtype.kind in "iub" else _OBJECT


def _is_sparse(data: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(data)
