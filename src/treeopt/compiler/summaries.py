"""What is usual in the columns of `data`. A block has some of them, encoded, side by side."""

from typing import Any

import numpy as np

from treeopt.core.tolerances import FLOAT32_ROUNDING, WRITTEN_DIGITS


def median(block: np.ndarray) -> list[float]:
    """Each column's median among its finite values, or 0."""
    columns = (np.sort(column[np.isfinite(column)]) for column in block.T)
    return [x[(len(x) - 1) // 2] / 2 + x[len(x) // 2] / 2 if len(x) else 0.0 for x in columns]


def mode(block: np.ndarray) -> list[int]:
    """Each column's commonest code, or 0."""
    return [int(counts(column).argmax()) for column in block.T]


def counts(codes: np.ndarray) -> np.ndarray:
    """How often each code occurs, up to the highest that does."""
    return np.bincount(codes[codes >= 0].astype(np.intp), minlength=1)


def has_missing(block: np.ndarray) -> np.ndarray:
    return np.isnan(block).any(axis=0)


def least_amount(block: np.ndarray) -> np.ndarray:
    """For each column that is 0 in some rows, its nearest other value's size; else 0."""
    sizes = np.abs(block)
    nearest = sizes.min(axis=0, where=sizes > 0, initial=np.inf)
    return np.where((sizes == 0).any(axis=0) & (nearest < np.inf), nearest, 0.0)


def has_long_numbers(block: np.ndarray) -> np.ndarray:
    """Which columns have a value with more digits than an answer is written with."""
    with np.errstate(all="ignore"):
        ranges = np.fmax.reduce(block) - np.fmin.reduce(block)
        counts = block / 10.0 ** (np.floor(np.log10(ranges)) - WRITTEN_DIGITS)
        return (np.abs(counts - np.rint(counts)) > FLOAT32_ROUNDING / 4 * np.abs(counts)).any(0)


def is_mostly_zero(values: Any) -> np.ndarray:
    """Which columns of a whole table, dense or CSC, are 0 in over half of the rows."""
    if isinstance(values, np.ndarray):
        return 2 * np.add.reduce(values != 0, axis=0, dtype=np.int32) < len(values)
    return 2 * np.diff(values.indptr) < values.shape[0]
