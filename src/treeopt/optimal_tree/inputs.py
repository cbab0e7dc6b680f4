"""The user's table as numbers: each label becomes its code, and whatever is missing NaN."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from treeopt.errors import InputError
from treeopt.model.frames import frame_or_array
from treeopt.model.labels import is_number, listing, python_labels, respelled, sorted_labels

Categories = Mapping[int, tuple[Hashable, ...]]  # the labels of each categorical column, by code

_FRACTION = re.compile(r"\s*[-+]?\d*\.\d*[1-9]\d*([eE][-+]?\d+)?\s*")
_MOST_FRACTIONS = 8  # among a column's texts; more are likelier to be measurements than labels
_TIMES = {"date", "datetime", "datetime64", "period", "time", "timedelta", "timedelta64"}


def read_labels(X: Any, chosen: Any) -> tuple[Any, Categories]:
    """`X` encoded, and the labels in the columns that `categorical_features` stands for."""
    by_dtype = isinstance(chosen, str)
    if _is_refused(X) or (by_dtype and not _may_have_labels(X)):
        return X, {}
    if chosen is None:
        return encode(X, {}), {}
    frame = _as_frame(X)
    positions = _by_dtype(frame) if by_dtype else _positions(chosen, list(frame.columns))
    categories = {position: _labels(frame.iloc[:, position]) for position in positions}
    for position in positions if by_dtype else ():
        _refuse_numbers_as_text(frame.iloc[:, position], categories[position])
    return encode(frame, categories), categories


def encode(X: Any, categories: Categories) -> Any:
    """`X` with codes for labels. A label without a code counts as missing."""
    if _is_refused(X) or not (categories or _may_have_labels(X)):
        return X
    frame = _as_frame(X).copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if position in categories:
            frame.isetitem(position, _codes(frame.iloc[:, position], categories[position]))
        elif dtype.kind in "OmM":
            column = frame.iloc[:, position]
            _refuse_times(column)
            if dtype == np.dtype(object):  # `pd.NA` does not convert to a float.
                frame.isetitem(position, column.where(column.notna(), np.nan))
    return frame


def _refuse_times(column: Any) -> None:
    """As numbers, times would depend on their unit, which may be another at `predict`."""
    import pandas as pd

    if column.dtype.kind in "mM" or pd.api.types.infer_dtype(column) in _TIMES:
        raise InputError(
            f"Column {column.name!r} has dates, times or durations, but a tree splits on numbers "
            'and labels. Convert it, as with (column - start) / pd.Timedelta("1D") for a number of '
            "days, or list it in categorical_features."
        )


def _is_refused(X: Any) -> bool:
    """Whether scikit-learn has an error for the shape of `X`, and so must see it as it is."""
    return sparse.issparse(X) or getattr(X, "ndim", 2) != 2


def _may_have_labels(X: Any) -> bool:
    """Whether this is an array of times, or a frame other than one of pandas with only numbers."""
    if not hasattr(X, "columns"):
        return isinstance(X, np.ndarray) and X.dtype.kind in "mM"
    return not hasattr(X, "iloc") or any(dtype.kind in "OUSmM" for dtype in X.dtypes.to_numpy())


def _as_frame(X: Any) -> Any:
    import pandas as pd

    return pd.DataFrame(frame_or_array(X, "X"))


def _by_dtype(frame: Any) -> list[int]:
    """The columns of categories, and those that hold any text."""
    return [
        position
        for position, dtype in enumerate(frame.dtypes)
        if dtype.name == "category" or (dtype.kind in "OUS" and _is_text(frame.iloc[:, position]))
    ]


def _is_text(column: Any) -> bool:
    """An empty column counts, since other rows than these may have text in it."""
    return any(isinstance(value, str | bytes) for value in column) or column.isna().all()


def _refuse_numbers_as_text(column: Any, labels: tuple[Hashable, ...]) -> None:
    """One "?" in a file turns a column of numbers into text, where each would be a label."""
    if column.dtype.name == "category":
        return
    fractions = [label for label in labels if _FRACTION.fullmatch(str(label))]
    if len(fractions) > max(_MOST_FRACTIONS, len(labels) / 4):
        raise InputError(
            f"Column {column.name!r} has text, but many of its values look like numbers: "
            f'{listing(fractions, 3)}. Convert it with pd.to_numeric(..., errors="coerce"), or '
            'with astype("category") if they are labels.'
        )


def _positions(chosen: Any, names: list[Hashable]) -> list[int]:
    """Columns by name, by position or as a mask."""
    chosen = python_labels(chosen)
    if chosen and all(isinstance(entry, bool) for entry in chosen):
        if len(chosen) != len(names):
            raise InputError(
                f"categorical_features is a mask of {len(chosen)} entries, but X has "
                f"{len(names)} columns."
            )
        return np.flatnonzero(chosen).tolist()
    known = {name: position for position, name in enumerate(names)}
    known |= {position: position for position in range(len(names))}
    if unknown := [entry for entry in chosen if entry not in known]:
        raise InputError(
            f"categorical_features has {listing(unknown)}, but the columns of X are "
            f"{listing(names)}. Give their names, or their positions from 0."
        )
    return sorted({known[entry] for entry in chosen})


def _labels(column: Any) -> tuple[Hashable, ...]:
    """In the order of an ordered category, and otherwise sorted."""
    present = column.dropna().unique()
    if getattr(column.dtype, "ordered", False):
        return python_labels(present.sort_values())
    return sorted_labels(python_labels(present))


def _codes(column: Any, labels: tuple[Hashable, ...]) -> np.ndarray:
    index, present = column.factorize()
    present = python_labels(present)
    code_of = {label: code for code, label in enumerate(labels)}
    if labels and (new := [label for label in present if label not in code_of]):
        _refuse_another_type(column.name, new, labels)
    return np.array([*(code_of.get(label, np.nan) for label in present), np.nan], float)[index]


def _refuse_another_type(name: Hashable, new: list[Hashable], labels: tuple[Hashable, ...]) -> None:
    """2139 for "02139" is no new label, and nor is a code, or a number that was not binned."""
    clashes = [
        (given, known)
        for given, known in respelled(new, labels).items()
        if isinstance(given, str) != isinstance(known, str)
    ]
    if not any(map(is_number, labels)):
        clashes += [(given, labels[0]) for given in filter(is_number, new)]
    if clashes:
        given, known = clashes[0]
        raise InputError(
            f"Column {name!r} has the label {given!r}, but the tree was fitted with labels such as "
            f"{known!r}. Give the column the type that it had then."
        )
