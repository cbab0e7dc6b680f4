"""The rows of one node, without the leaves that it rules out and the thresholds that it decides."""

import numpy as np

from treeopt.core.jit import lean_kernel, signed, subkernel
from treeopt.search.cuts.boxes import Blocks
from treeopt.search.cuts.rows import (
    COEFFICIENT,
    END,
    FIRST,
    RunRows,
    append_rows,
    empty_rows,
    first_rows,
)
from treeopt.search.node import unsigned

_ONE = unsigned(1)


class NodeRows:
    """They change in place, since most of them stay for as long as the node is worked on."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self.rows = self._space = empty_rows(0, 0)

    def add(self, rows: RunRows, alive: np.ndarray) -> np.ndarray:
        """Append those of the rows that still tie several blocks, and return their indices."""
        count = len(self.rows.limit)
        n_rows, n_runs = count + len(rows.limit), len(self.rows.runs) + len(rows.runs)
        if n_rows > len(self._space.limit) or n_runs > len(self._space.runs):
            self._space = empty_rows(2 * n_rows, 2 * n_runs)
            append_rows(self.rows, np.arange(count), self._space, 0)
        rank, added = np.zeros(len(alive) + 1, np.int32), np.empty(len(rows.limit), np.int64)
        np.cumsum(alive, out=rank[1:])
        end = _append_tidied(self._blocks, rank, rows, self._space, count, added)
        self.rows = first_rows(self._space, end)
        return added[: end - count]

    def keep(self, first: int, kept: np.ndarray) -> None:
        """From the row `first` on, keep only the rows with these rising indices."""
        self.rows = first_rows(self._space, append_rows(self.rows, kept, self._space, first))


@lean_kernel
def _append_tidied(
    blocks: Blocks, rank: np.ndarray, rows: RunRows, tidied: RunRows, count: int, added: np.ndarray
) -> int:
    """`rank` counts the live columns before each. Returns the new number of rows."""
    source, runs, n_added = rows.runs, tidied.runs, 0
    for row in range(len(rows.limit)):
        begin = size = signed(tidied.start[count])
        limit = rows.limit[row]
        for run in range(np.uint32(rows.start[row]), np.uint32(rows.start[row + 1])):
            first, end = unsigned(source[run, FIRST]), unsigned(source[run, END])
            if first < blocks.n_leaves:
                is_open = rank[first] < rank[end]
            else:
                block = blocks.of_column[first]
                is_always = rank[first] == rank[blocks.start[block]]
                is_open = (rank[first] < rank[blocks.start[block + 1]]) & (not is_always)
                limit -= np.float32(is_always * source[run, COEFFICIENT])
            if is_open:
                size = _insert(runs, begin, size, first, end, source[run, COEFFICIENT])
        size = _merge(blocks, rank, runs, begin, size)
        tidied.limit[count], tidied.start[count + 1], added[n_added] = limit, size, row
        if size > begin:
            first, last = unsigned(runs[begin, FIRST]), unsigned(runs[size - 1, END] - 1)
            ties_blocks = blocks.of_column[first] != blocks.of_column[last]
            count, n_added = count + ties_blocks, n_added + ties_blocks
    return count


@subkernel
def _insert(runs: np.ndarray, begin: int, size: int, first: int, end: int, coefficient: int) -> int:
    """Put a run in its place among a row's sorted runs, and return their new end."""
    at = unsigned(size)
    while at > begin and runs[at - _ONE, FIRST] > first:
        for field in range(3):
            runs[at, field] = runs[at - _ONE, field]
        at -= _ONE
    runs[at, FIRST], runs[at, END], runs[at, COEFFICIENT] = first, end, coefficient
    return size + 1


@subkernel
def _merge(blocks: Blocks, rank: np.ndarray, runs: np.ndarray, begin: int, size: int) -> int:
    """Merge each run with the one before, also across dead leaves. Return their new end."""
    kept = begin
    for run in range(unsigned(begin), unsigned(size)):
        first, end, coefficient = runs[run, FIRST], runs[run, END], runs[run, COEFFICIENT]
        last = unsigned(kept - 1)
        if kept > begin and first == runs[last, FIRST] and end == runs[last, END]:
            runs[last, COEFFICIENT] += coefficient
            kept -= runs[last, COEFFICIENT] == 0
        elif (
            kept > begin
            and first < blocks.n_leaves
            and rank[np.uint32(first)] == rank[np.uint32(runs[last, END])]
            and coefficient == runs[last, COEFFICIENT]
        ):
            runs[last, END] = end
        else:
            at = unsigned(kept)
            runs[at, FIRST], runs[at, END], runs[at, COEFFICIENT] = first, end, coefficient
            kept += 1
    return kept
