"""A mixed-integer linear program, and what a back end reports of it."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from treeopt.solving import Status


class Program(NamedTuple):
    """Maximise `objective @ z + constant` with `row_low <= matrix @ z <= row_high`."""

    objective: np.ndarray  # (columns,)
    constant: float
    matrix: sparse.csr_array  # (rows, columns)
    row_low: np.ndarray  # (rows,)
    row_high: np.ndarray  # (rows,)
    low: np.ndarray  # (columns,)
    high: np.ndarray  # (columns,)
    integer: np.ndarray  # (columns,) bool


class Report(NamedTuple):
    """What `backend.solve_program(program, run, start=None, lazy_rows=None)` returns."""

    status: Status
    solution: np.ndarray | None  # (columns,)
    bound: float
    nodes: int
    generated_constraints: int
