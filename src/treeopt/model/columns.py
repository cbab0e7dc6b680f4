"""Encoding the columns of a user's table for a model's features."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treeopt.errors import InputError
from treeopt.model.feature import Feature
from treeopt.model.labels import factorize, is_blurred, listing, respelled
from treeopt.model.table import Table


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


def read_table(
    data: Any,
    features: Sequence[Feature],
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
        codes, labels = factorize(table.column(positions[index]))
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


def _as_number(label: Any, feature: Feature, name: str) -> float:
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
    labels: Sequence[Any], feature: Feature, name: str, strict: bool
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


def _absent_as_nan(values: Any, stored: Any, features: Sequence[Feature]) -> Any:
    """The values of a sparse table, with NaN wherever an absent entry means missing."""
    columns = np.flatnonzero([feature.absent_is_missing for feature in features])
    stored.data[:] = 1.0
    row, column = np.nonzero(stored[:, columns].toarray() == 0)
    return values + type(stored)((np.full(len(row), np.nan), (row, columns[column])), stored.shape)
