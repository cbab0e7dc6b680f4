"""The way back from encoded rows to the table that a model's `predict` takes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treeopt.model.feature import Feature
from treeopt.model.labels import EXACT_INTEGERS
from treeopt.model.table import Table

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Form(NamedTuple):
    """How a model wants its input. Columns are given by feature index."""

    columns: tuple[Hashable, ...] | None = None  # a frame's names; None for an array
    sparse: bool = False  # a SciPy matrix
    category: Mapping[int, Sequence[Any]] = {}  # pandas category columns, with their labels by code
    none: frozenset[int] = frozenset()  # columns of labels in which None stands for missing
    objects: frozenset[int] = frozenset()  # columns of labels that are objects even if numbers
    fills: Mapping[int, Any] = {}  # pandas sparse columns, with the value that each leaves out
    # The dtypes of `data` are kept wherever that changes no value.
    dtypes: tuple[np.dtype, ...] | None = None
    array_dtype: np.dtype = _FLOAT64

    def with_dtypes(self, table: Table, positions: Sequence[int]) -> "Form":
        """The form with the dtypes of these columns of a table."""
        dtypes = tuple(map(table.dtypes.__getitem__, positions))
        array_dtype = _FLOAT32 if set(dtypes) == {_FLOAT32} else self.array_dtype
        return self._replace(dtypes=dtypes, array_dtype=array_dtype)

    def float32_columns(self) -> list[int]:
        """The columns that a model may get in float32: those, and small integers beside them."""
        if _FLOAT32 not in (self.dtypes or ()):
            return []
        return [i for i, dtype in enumerate(self.dtypes or ()) if np.can_cast(dtype, _FLOAT32)]

    def build(self, encoded: np.ndarray, features: Sequence[Feature]) -> Any:
        """The model's input for encoded rows."""
        labelled = {
            index: self._labels(index, feature.categories, encoded[:, index])
            for index, feature in enumerate(features)
            if feature.categories is not None
        }
        if self.columns is not None or self.category or self.fills:
            return self._frame(encoded, labelled)
        array = self._array(encoded, labelled)
        if not self.sparse:
            return array
        from scipy.sparse import csr_matrix

        keeps_zeros = [feature.absent_is_missing for feature in features]
        stored = np.nonzero(np.where(keeps_zeros, ~np.isnan(array), array != 0))
        return csr_matrix((array[stored], stored), array.shape)

    def _array(self, encoded: np.ndarray, labelled: dict[int, Any]) -> np.ndarray:
        needs_objects = any(
            column.dtype == object or (np.abs(column) > EXACT_INTEGERS).any()
            for column in labelled.values()
        )
        array = encoded.astype(object if needs_objects else np.float64)
        for index, column in labelled.items():
            array[:, index] = column
        return _narrow(array, self.array_dtype)

    def _frame(self, encoded: np.ndarray, labelled: dict[int, Any]) -> Any:
        import pandas as pd

        dtypes = self.dtypes or (_FLOAT64,) * encoded.shape[1]
        if not labelled and not self.fills and len(set(dtypes)) == 1:
            frame = pd.DataFrame(_narrow(encoded, dtypes[0]), copy=True)
        else:
            columns: dict[int, Any]
            columns = {i: _narrow(encoded[:, i], dtype) for i, dtype in enumerate(dtypes)}
            for index in self.float32_columns():
                # A NaN among small integers must not change the precision of a pipeline's steps.
                if columns[index].dtype != dtypes[index]:
                    columns[index] = _narrow(columns[index], _FLOAT32)
            for index, column in labelled.items():
                # Left to itself, pandas would turn None into NaN.
                columns[index] = pd.Series(column, dtype=object) if index in self.none else column
            for index, fill in self.fills.items():
                columns[index] = pd.arrays.SparseArray(columns[index], fill_value=fill)
            frame = pd.DataFrame(columns)
        if self.columns is not None:
            frame.columns = pd.Index(list(self.columns))
        return frame

    def _labels(self, index: int, categories: tuple[Hashable, ...], encoded: np.ndarray) -> Any:
        codes = np.nan_to_num(encoded, nan=-1).astype(np.intp)
        if index in self.category:
            import pandas as pd

            labels = self.category[index]
            code_of = {label: code for code, label in enumerate(labels)}
            recoded = np.array([*map(code_of.__getitem__, categories), -1])[codes]
            return pd.Categorical.from_codes(recoded, pd.Index(labels, tupleize_cols=False))
        choices: list[Any] = list(categories)
        if (codes < 0).any():
            choices.append(None if index in self.none else np.nan)
        if index not in self.objects and all(isinstance(x, int | float) for x in choices):
            numbers = np.array(choices)
            if numbers[: len(categories)].tolist() == list(categories):  # no large one is rounded
                return numbers[codes]
        return np.fromiter(choices, object)[codes]


def wide_integer_dtype(table: Table | None) -> np.dtype | None:
    """The dtype of an array or a sparse matrix, if it is of integers that float32 may not hold."""
    if table is None or table.names is not None:
        return None
    dtype = table.dtypes[0]
    return dtype if dtype.kind in "iu" and dtype.itemsize >= 4 else None


def _narrow(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The numbers in `dtype`, unless that would change one."""
    if dtype.char in "dO" or numbers.dtype == object:
        return numbers
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = numbers.astype(dtype)
    return narrow if np.array_equal(narrow, numbers, equal_nan=True) else numbers
