"""The rows that tie each tree's leaves to the axes. With them, whole points are exact."""

import numpy as np

from treeopt.core.jit import lean_kernel, signed
from treeopt.search.cuts.rows import COEFFICIENT, END, FIRST, RunRows
from treeopt.search.node import Node


def interval_rows(node: Node) -> RunRows:
    """For each tree and range of an axis: the leaves within it weigh no more than the range."""
    low, high = (node.entries[name].astype(np.int64) for name in ("first", "end"))
    group, starts = node.entries["group"], node.groups["segment"].astype(np.int64)
    first, end = starts[group], starts[group + 1]
    keys = [low << 32 | high, (first << 32 | high)[high < end], (low << 32 | end)[low > first]]
    ordered = np.sort(np.concatenate(keys))
    ranges = np.divmod(ordered[np.diff(ordered, prepend=-1) > 0], 1 << 32)
    start, limit = np.zeros(len(ranges[0]) + 1, np.int32), np.empty(len(ranges[0]), np.float32)
    _fill_interval_rows(node, *ranges, RunRows(start, np.empty((0, 3), np.int32), limit))
    rows = RunRows(start, np.empty((start[-1], 3), np.int32), limit)
    _fill_interval_rows(node, *ranges, rows)
    return rows


@lean_kernel
def _fill_interval_rows(node: Node, firsts: np.ndarray, ends: np.ndarray, rows: RunRows) -> None:
    """Write a row for each range of segments. Only counts the runs if there is no space."""
    runs, size = rows.runs, 0
    store = len(runs) > 0
    for row in range(len(firsts)):
        first, end, previous_end = firsts[row], ends[row], -1
        index = node.segments[first]["group"]
        group, following = node.groups[index], node.groups[index + 1]
        for k in range(group["entry"], following["entry"]):
            entry = node.entries[k]
            if entry["first"] >= first and entry["end"] <= end:
                leaf = signed(entry["leaf"])
                if store and leaf != previous_end:
                    runs[size, FIRST], runs[size, COEFFICIENT] = leaf, 1
                size += leaf != previous_end
                previous_end = leaf + 1
                if store:
                    runs[size - 1, END] = previous_end
        # The range's weight is that of being at or above its first slot, less that of its end.
        rows.limit[row] = first == group["segment"]
        for segment, coefficient in ((first, -1), (end, 1)):
            if group["segment"] < segment < following["segment"]:
                if store:
                    column = len(node.leaves) + node.segments[segment]["first"]
                    runs[size, FIRST] = column
                    runs[size, END] = column + 1
                    runs[size, COEFFICIENT] = coefficient
                size += 1
        rows.start[row + 1] = size
