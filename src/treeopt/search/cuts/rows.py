"""Rows with small whole coefficients, stored as runs of neighbouring columns."""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import kernel, lean_kernel

VIOLATED = 0.03  # A cut is added if the point exceeds its limit by this much.

# The fields of a run. It is no record, since NumPy joins and filters plain arrays much faster.
FIRST, END, COEFFICIENT = range(3)


class RunRows(NamedTuple):
    """Each row's sum is at most its limit. A subtree's leaves are one run."""

    start: np.ndarray  # (rows + 1,) int32: first run
    runs: np.ndarray  # (runs, 3) int32: the columns from FIRST to END have one COEFFICIENT
    limit: np.ndarray  # (rows,) float32


def empty_rows(n_rows: int, n_runs: int) -> RunRows:
    start = np.zeros(n_rows + 1, np.int32)
    return RunRows(start, np.empty((n_runs, 3), np.int32), np.empty(n_rows, np.float32))


def first_rows(rows: RunRows, count: int) -> RunRows:
    return RunRows(rows.start[: count + 1], rows.runs[: rows.start[count]], rows.limit[:count])


def stack_rows(parts: list[RunRows], chosen: list[np.ndarray] | None = None) -> RunRows:
    """The parts' rows, or those of each with the `chosen` indices, one after the other."""
    chosen = chosen or [np.arange(len(part.limit)) for part in parts]
    stacked = empty_rows(sum(map(len, chosen)), sum(len(part.runs) for part in parts))
    count = 0
    for part, own in zip(parts, chosen, strict=True):
        count = append_rows(part, own, stacked, count)
    return first_rows(stacked, count)


@lean_kernel
def append_rows(rows: RunRows, chosen: np.ndarray, stacked: RunRows, count: int) -> int:
    """Write the chosen rows after the first `count` of `stacked`, and count them all."""
    source, runs, size = rows.runs, stacked.runs, np.uint32(stacked.start[count])
    for row in chosen:
        for run in range(np.uint32(rows.start[row]), np.uint32(rows.start[row + 1])):
            for field in range(3):
                runs[np.uint32(size), field] = source[run, field]
            size += np.uint32(1)
        stacked.limit[count], stacked.start[count + 1] = rows.limit[row], size
        count += 1
    return count


@kernel
def find_slacks(rows: RunRows, point: np.ndarray, slack: np.ndarray) -> None:
    before = np.empty(len(point) + 1, np.float64)
    before[0] = 0.0
    for column in range(len(point)):
        before[column + 1] = before[column] + point[column]
    runs, total = rows.runs, np.empty(len(rows.runs) + 1, np.float64)
    total[0] = 0.0
    for run in range(len(runs)):
        weight = before[np.uint32(runs[run, END])] - before[np.uint32(runs[run, FIRST])]
        total[run + 1] = total[run] + runs[run, COEFFICIENT] * weight
    for row in range(len(slack)):
        used = total[np.uint32(rows.start[row + 1])] - total[np.uint32(rows.start[row])]
        slack[row] = rows.limit[row] - used
