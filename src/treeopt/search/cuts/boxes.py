"""Leaves and inner nodes as sets of literals.

*Literal* `2 * slot + 1` says that the input is at or above the slot, and `2 * slot` that it is
below it.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import kernel
from treeopt.problem.structure import Forest
from treeopt.search.node import Node, record

FRACTIONAL = 0.03  # Weights nearer than this to 0 or 1 count as whole.

_LEAVES = record(first=np.int32, middle=np.int32, end=np.int32)  # The second child begins between.


class Boxes(NamedTuple):
    """Leaves, and after them the inner nodes of their trees, as sets of literals."""

    tree_start: np.ndarray  # (trees + 1,) first leaf
    axis_start: np.ndarray  # (axes + 1,) first slot
    slot_axis: np.ndarray  # (slots,)
    leaves: np.ndarray  # (boxes,) _LEAVES
    literal_start: np.ndarray  # (boxes + 1,)
    literals: np.ndarray  # rising within a box; at most one per axis and side


class Blocks(NamedTuple):
    """A *block* is a tree's leaves or an axis's slots, of which one is chosen."""

    start: np.ndarray  # (blocks + 1,) uint32: first column
    of_column: np.ndarray  # (columns,) uint32
    n_leaves: int


def make_boxes(node: Node, forest: Forest) -> Boxes:
    axis_start = node.axes["slot"].astype(np.int32)
    slot_axis = np.repeat(np.arange(len(axis_start) - 1, dtype=np.int32), np.diff(axis_start))
    low = node.segments["first"][node.entries["first"]].astype(np.int32)
    high = node.segments["end"][node.entries["end"] - 1].astype(np.int32)
    axis = slot_axis[low]
    restricts = np.stack([low > axis_start[axis], high < axis_start[axis + 1]], axis=1)
    leaf = np.repeat(node.entries["leaf"].astype(np.int64), 2)[restricts.ravel()]
    keys = np.sort(leaf << 32 | np.stack([2 * low + 1, 2 * high], axis=1)[restricts])
    n_leaves, n_trees = len(node.leaves), len(node.trees) - 1
    literal_start = np.empty(2 * n_leaves - n_trees + 1, np.int32)
    literal_start[: n_leaves + 1] = np.searchsorted(keys, np.arange(n_leaves + 1) << 32)
    literals = np.empty(2 * len(keys), np.int32)
    literals[: len(keys)] = keys & 0xFFFFFFFF

    # In depth-first order, two leaves part at the earliest parent of the nodes between them.
    parent = np.arange(-1, max(len(forest.right), int(node.leaves["origin"][-1]) + 1))
    inner = np.flatnonzero(forest.right >= 0)
    parent[forest.right[inner]] = inner
    fork = np.minimum.reduceat(parent, node.leaves["origin"].astype(np.int64) + 1)

    leaves = np.empty(len(literal_start) - 1, _LEAVES)
    tree_start = node.trees["leaf"].astype(np.int32)
    boxes = Boxes(tree_start, axis_start, slot_axis, leaves, literal_start, literals)
    _add_inner_boxes(boxes, fork)
    return boxes


@kernel
def _add_inner_boxes(boxes: Boxes, fork: np.ndarray) -> None:
    """Each inner node's box is the smallest that holds its two children's."""
    leaves, start, literals = boxes.leaves, boxes.literal_start, boxes.literals
    stack = np.empty(len(fork), np.int32)
    n_boxes = len(fork)
    for tree in range(len(boxes.tree_start) - 1):
        height, end = 0, boxes.tree_start[tree + 1]
        for leaf in range(boxes.tree_start[tree], end):
            leaves[leaf]["first"] = leaf
            leaves[leaf]["middle"] = leaf
            leaves[leaf]["end"] = leaf + 1
            box = leaf
            while height and (leaf + 1 == end or fork[leaves[box]["first"] - 1] >= fork[leaf]):
                height -= 1
                other, size = stack[height], start[n_boxes]
                for i in range(start[other], start[other + 1]):
                    for j in range(start[box], start[box + 1]):
                        a, b = literals[i], literals[j]
                        if boxes.slot_axis[a >> 1] == boxes.slot_axis[b >> 1] and a & 1 == b & 1:
                            literals[size] = min(a, b) if a & 1 else max(a, b)
                            size += 1
                leaves[n_boxes]["first"] = leaves[other]["first"]
                leaves[n_boxes]["middle"] = leaves[box]["first"]
                leaves[n_boxes]["end"], start[n_boxes + 1] = leaf + 1, size
                box = n_boxes
                n_boxes += 1
            stack[height] = box
            height += 1


@kernel
def find_contested(boxes: Boxes, point: np.ndarray, contested: np.ndarray) -> None:
    """Mark the fractional literals of weighty leaves, on the axes that several trees use so."""
    n_leaves, start, literals = boxes.tree_start[-1], boxes.literal_start, boxes.literals
    user = np.zeros(len(boxes.axis_start), np.int32)  # one more than the only tree; -1 if several
    for tree in range(len(boxes.tree_start) - 1):
        for leaf in range(boxes.tree_start[tree], boxes.tree_start[tree + 1]):
            for k in range(start[leaf], start[leaf + 1] if point[leaf] > FRACTIONAL else 0):
                slot = literals[k] >> 1
                if FRACTIONAL < point[n_leaves + slot] < 1 - FRACTIONAL:
                    axis = boxes.slot_axis[slot]
                    contested[literals[k]] = True
                    user[axis] = tree + 1 if user[axis] == 0 or user[axis] == tree + 1 else -1
    for literal in range(len(contested)):
        contested[literal] &= user[boxes.slot_axis[literal >> 1]] < 0
