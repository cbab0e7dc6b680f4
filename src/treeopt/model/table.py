"""Reading a user's table, in whatever form it comes, into encoded columns."""

import difflib
import sys
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treeopt.errors import InputError
from treeopt.model.frames import frame_or_array
from treeopt.model.labels import (
    is_blurred,
    is_number,
    listing,
    python_labels,
    respelled,
    sorted_labels,
)
from treeopt.model.memo import Memo, recall

if TYPE_CHECKING:
    from treeopt.model.ensemble import Feature

_FLOAT64, _OBJECT = np.dtype(np.float64), np.dtype(object)
_MANY_ROWS = 10_000  # Fewer are read again on every call.


class Columns(NamedTuple):
    """A table's columns for a sequence of features: numbers, category codes and NaN."""

    values: Any  # (rows, features) a numeric array, or CSC if sparse; may be the user's memory
    integer: np.ndarray  # (features,) bool: a number from a column of integers or bools
    boolean: np.ndarray  # (features,) bool: a number from a column of bools
    float32: np.ndarray  # (features,) bool
    positions: np.ndarray  # (features,) in the table; -1 for a column that it lacks, all NaN here
    unknown: Mapping[int, list[Any]]  # by feature, the labels that became NaN as it lacks them

    @property
    def present(self) -> np.ndarray:
        return self.positions >= 0

    @property
    def n_rows(self) -> int:
        return self.values.shape[0]

    def dense(self, columns: Any = None, rows: Any = None) -> np.ndarray:
        """A new encoded matrix of some columns and rows, each given as indices or a slice."""
        values = self.values if columns is None else self.values[:, columns]
        values = values if rows is None else values[rows, :]
        if not isinstance(values, np.ndarray):
            values = values.toarray()
        return np.array(values, np.float64, order="C")

    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's least and greatest finite value; NaN where it has none."""
        values = self.values
        if isinstance(values, np.ndarray):
            ends = [np.fmin.reduce(values), np.fmax.reduce(values)]
        else:
            ends = [values.min(axis=0).toarray().ravel(), values.max(axis=0).toarray().ravel()]
        low, high = np.array(ends, np.float64)
        for column in np.flatnonzero(~np.isfinite(low) | ~np.isfinite(high)):
            numbers = self.dense([column])
            numbers = numbers[np.isfinite(numbers)]
            low[column] = numbers.min() if len(numbers) else np.nan
            high[column] = numbers.max() if len(numbers) else np.nan
        return low, high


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
            known[position] = sorted_labels(_factorize(self.column(position))[1])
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


def read_table(
    data: Any,
    features: "Sequence[Feature]",
    *,
    name: str = "data",
    strict: bool = False,
    partial: bool = False,
    positions: np.ndarray | None = None,
) -> Columns:
    """Encode the columns of `features` in a user's table or a `Table`, by default found by name.

    A label that a feature lacks becomes NaN, or with `strict` an error. With `partial`, a table
    with names may lack columns.
    """
    table = data if isinstance(data, Table) else Table(data, name)
    if positions is None:
        positions = table.locate([feature.name for feature in features], partial=partial)
    present = positions >= 0
    is_numeric = present & np.array([feature.categories is None for feature in features], bool)
    chars = np.array([dtype.char for dtype in table.dtypes])[positions]
    direct = is_numeric & (chars != "O")
    boolean, float32 = direct & (chars == "?"), direct & (chars == "f")
    integer, unknown = direct & ~float32 & (chars != "d"), {}
    if direct.all():
        values = table.numbers(positions)
    else:
        values = np.full((table.n_rows, len(features)), np.nan, order="F")
        if direct.any():
            block = table.numbers(positions[direct])
            values[:, direct] = block.toarray() if table.sparse else block
    for index in np.flatnonzero(present & ~direct).tolist():
        feature = features[index]
        codes, labels = _factorize(table.column(positions[index]))
        if feature.categories is None:
            encoded = [_as_number(label, feature, table.name) for label in labels]
            types = set(map(type, labels))
            integer[index], boolean[index] = types in ({int}, {bool}), types == {bool}
        else:
            encoded, unknown[index] = _as_codes(labels, feature, table.name, strict)
        values[:, index] = np.array([*encoded, np.nan])[codes]
    if table.sparse and any(feature.absent_is_missing for feature in features):
        values = _absent_as_nan(values, table.numbers(positions), features)
    return Columns(values, integer, boolean, float32, positions, unknown)


def _as_number(label: Any, feature: "Feature", name: str) -> float:
    try:
        return float(label)
    except (TypeError, ValueError, OverflowError):
        if feature.dropped:
            return np.nan
        raise InputError(
            f"Column {feature.name!r} of `{name}` holds {label!r}, but the model takes a number "
            "there. Pass the columns as the model was fitted on them."
        ) from None


def _as_codes(
    labels: Sequence[Any], feature: "Feature", name: str, strict: bool
) -> tuple[list[float], list[Any]]:
    """The codes of a column's distinct labels, with NaN for unknown ones, and those labels."""
    known = feature.categories or ()
    code_of = {label: code for code, label in enumerate(known)}
    codes = [code_of.get(label, np.nan) for label in labels]
    if feature.dropped:
        return codes, []
    column = f"Column {feature.name!r} of `{name}`"
    if any(map(is_blurred, labels)) and not any(map(is_blurred, known)):
        raise InputError(
            f"{column} holds floats too large to tell whole labels apart. Give it an integer "
            "dtype, or pass a row as a dict."
        )
    unknown = [label for label in labels if label not in code_of]
    if unknown and (strict or len(unknown) == len(labels)):
        raise InputError(
            f"{column} holds {listing(unknown)}, but the model knows only the labels "
            f"{listing(known)}."
        )
    if unknown and (meant := respelled(unknown, set(known) - set(labels))):
        raise misspelled(column, *meant.popitem())
    return codes, unknown


def misspelled(place: str, label: Any, meant: Any) -> InputError:
    return InputError(
        f"{place} holds {label!r}, but the model was fitted on {meant!r}. Spell the labels as in "
        "training; from a CSV file, read them with dtype=str."
    )


def _absent_as_nan(values: Any, stored: Any, features: "Sequence[Feature]") -> Any:
    """The values of a sparse table, with NaN wherever an absent entry means missing."""
    columns = np.flatnonzero([feature.absent_is_missing for feature in features])
    stored.data[:] = 1.0
    row, column = np.nonzero(stored[:, columns].toarray() == 0)
    return values + type(stored)((np.full(len(row), np.nan), (row, columns[column])), stored.shape)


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


def _factorize(column: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
    """A code for each entry, -1 where it is missing, and the codes' labels as Python values."""
    import pandas as pd

    try:
        codes, labels = pd.factorize(column)
    except (TypeError, NotImplementedError):  # lists or dicts, in a column that a pipeline drops
        codes, labels = pd.factorize(np.array(list(map(repr, column)), object))
    return codes, python_labels(labels.tolist())


def _is_sparse(data: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(data)
