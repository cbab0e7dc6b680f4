"""Affine forms in a program's columns: sparse rows whose last column holds the constant."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from treeopt.backends.program import LinearRows


def gather(
    shape: tuple[int, int], row: ArrayLike, column: ArrayLike, value: ArrayLike = 1.0
) -> sparse.csr_array:
    """The matrix with these entries; repeated ones add up."""
    row, column, value = np.broadcast_arrays(row, column, np.asarray(value, float))
    return sparse.csr_array((value, (row.astype(np.int32), column.astype(np.int32))), shape=shape)


def dense_row(values: np.ndarray) -> sparse.csr_array:
    """The matrix with this one row. It is several times quicker than SciPy's conversion."""
    column = np.flatnonzero(values).astype(np.int32)
    start = np.array([0, len(column)], np.int32)
    return sparse.csr_array((values[column], column, start), shape=(1, len(values)))


def split_constant(forms: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
    """The forms' coefficients, and their constants."""
    matrix = sparse.csr_array(forms[:, :-1])
    matrix.eliminate_zeros()
    return matrix, forms[:, -1:].toarray().ravel()


def bounded(
    forms: sparse.csr_array, low: float | np.ndarray = -np.inf, high: float = np.inf
) -> LinearRows:
    """The rows `low <= form <= high`."""
    matrix, constant = split_constant(forms)
    return LinearRows(matrix, low - constant, high - constant)


def power_of_two(size: ArrayLike) -> np.ndarray:
    """A power of two near each size, or 1 for 0. Scaling by one loses no digits."""
    return np.ldexp(1.0, np.frexp(size)[1])
