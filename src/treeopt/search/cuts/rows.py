"""Rows with small whole coefficients, stored as runs of neighbouring columns."""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import kernel, lean_kernel, signed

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
        count = _append_rows(part, own, stacked, count)
    return first_rows(stacked, count)


@lean_kernel
def _append_rows(rows: RunRows, chosen: np.ndarray, stacked: RunRows, count: int) -> int:
    source, runs, size = rows.runs, stacked.runs, np.uint32(stacked.start[count])
    for row in chosen:
        for run in range(np.uint32(rows.start[row]), np.uint32(rows.start[row + 1])):
            for field in range(3):
                runs[np.uint32(size), field] = source[run, field]
            size += np.uint32(1)
        stacked.limit[count], stacked.start[count + 1] = rows.limit[row], size
        count += 1
    return count


def tidy_rows(rows: RunRows, alive: np.ndarray, n_leaves: int) -> RunRows:
    """Sort each row's runs, merge them across dead leaves, and drop those that are all dead."""
    rank = np.arange(len(alive) + 1, dtype=np.int32) + 1
    rank[0] = 0
    np.cumsum(alive[:n_leaves], out=rank[1 : n_leaves + 1])
    tidied = empty_rows(len(rows.limit), len(rows.runs))._replace(limit=rows.limit)
    _tidy(rows, rank, n_leaves, tidied)
    return first_rows(tidied, len(rows.limit))


@lean_kernel
def _tidy(rows: RunRows, rank: np.ndarray, n_leaves: int, tidied: RunRows) -> None:
    source, runs = rows.runs, tidied.runs
    for row in range(len(rows.limit)):
        begin = size = signed(tidied.start[row])
        for run in range(rows.start[row], rows.start[row + 1]):  # an insertion sort
            first, end = source[run, FIRST], source[run, END]
            if rank[first] == rank[end]:
                continue
            at = size
            while at > begin and runs[at - 1, FIRST] > first:
                for field in range(3):
                    runs[at, field] = runs[at - 1, field]
                at -= 1
            runs[at, FIRST] = first
            runs[at, END] = end
            runs[at, COEFFICIENT] = source[run, COEFFICIENT]
            size += 1
        kept = begin  # Then merge each run with the one before, where that can be.
        for run in range(begin, size):
            first, end, coefficient = runs[run, FIRST], runs[run, END], runs[run, COEFFICIENT]
            if kept > begin and first == runs[kept - 1, FIRST] and end == runs[kept - 1, END]:
                runs[kept - 1, COEFFICIENT] += coefficient
                kept -= runs[kept - 1, COEFFICIENT] == 0
            elif (
                kept > begin
                and first < n_leaves
                and rank[first] == rank[runs[kept - 1, END]]
                and coefficient == runs[kept - 1, COEFFICIENT]
            ):
                runs[kept - 1, END] = end
            else:
                runs[kept, FIRST] = first
                runs[kept, END] = end
                runs[kept, COEFFICIENT] = coefficient
                kept += 1
        tidied.start[row + 1] = kept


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
