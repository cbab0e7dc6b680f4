"""The bound that any multipliers give, and what it rules out."""

import numpy as np

from treeopt.core.jit import kernel, lean_kernel, signed, subkernel
from treeopt.search.cuts.boxes import Blocks, Boxes
from treeopt.search.cuts.rows import COEFFICIENT, END, FIRST, RunRows
from treeopt.search.node import record

_FEW_LEAVES = 4  # A tree with more live leaves seldom has a literal that they all share.
_SHARED = record(leaves=np.int32, weakest=np.int32)  # of the literals on one side of an axis


@kernel
def lagrangian_bound(
    blocks: Blocks,
    objective: np.ndarray,
    rows: RunRows,
    multiplier: np.ndarray,
    alive: np.ndarray,
    reduced_cost: np.ndarray,
) -> float:
    """The Lagrangian bound. Fills in how far it falls if a leaf or a slot is chosen."""
    change = np.empty(len(objective) + 1, np.float64)  # of the rows' cost, from the column before
    for column in range(len(change)):
        change[column] = 0.0
    bound, runs = 0.0, rows.runs
    for row in range(len(multiplier)):
        if multiplier[row] > 0:
            cost = np.float64(multiplier[row])
            bound += cost * rows.limit[row]
            for run in range(np.uint32(rows.start[row]), np.uint32(rows.start[row + 1])):
                change[np.uint32(runs[run, FIRST])] -= cost * runs[run, COEFFICIENT]
                change[np.uint32(runs[run, END])] += cost * runs[run, COEFFICIENT]

    running = 0.0
    for block in range(len(blocks.start) - 1):
        first, end = blocks.start[block], blocks.start[block + 1]
        carry = 0.0 if first < blocks.n_leaves else 1.0
        best, total = -np.inf, 0.0
        for column in range(first, end):
            running += change[column]
            total = carry * total + objective[column] + running  # A slot sets the columns below it.
            reduced_cost[column] = total if alive[column] else -np.inf
            best = reduced_cost[column] if reduced_cost[column] > best else best
        for column in range(first, end):
            reduced_cost[column] = best - reduced_cost[column]
        bound += best
    return bound


def propagate(boxes: Boxes, alive: np.ndarray) -> bool:
    """Rule out the leaves that have no slot left, and the slots outside all of a tree's leaves.

    Returns whether any input is left.
    """
    holds = np.empty(2 * len(boxes.slot_axis), bool)
    shared = np.empty(2 * len(boxes.axis_start), _SHARED)
    return _propagate(boxes, alive, holds, shared)


@lean_kernel
def _propagate(boxes: Boxes, alive: np.ndarray, holds: np.ndarray, shared: np.ndarray) -> bool:
    start, has_changed = boxes.literal_start, True
    while has_changed:
        has_changed = False
        if not _find_possible_literals(boxes, alive, holds):
            return False
        for tree in range(len(boxes.tree_start) - 1):
            count, example = signed(0), signed(-1)
            for leaf in range(boxes.tree_start[tree], boxes.tree_start[tree + 1]):
                if alive[leaf]:
                    fits = True
                    for k in range(np.uint32(start[leaf]), np.uint32(start[leaf + 1])):
                        fits &= holds[np.uint32(boxes.literals[k])]
                    alive[leaf], count, example = fits, count + fits, leaf if fits else example
            if count == 0:
                return False
            if count <= _FEW_LEAVES:
                _find_shared_literals(boxes, alive, tree, example, shared)
                for k in range(start[example], start[example + 1]):
                    side = shared[_side(boxes, boxes.literals[k])]
                    if side["leaves"] == count and holds[side["weakest"] ^ 1]:
                        _enforce(boxes, alive, side["weakest"])
                        has_changed = True
    return True


@subkernel
def _find_possible_literals(boxes: Boxes, alive: np.ndarray, holds: np.ndarray) -> bool:
    """Flag the literals that some live slot makes true; false if an axis has no such slot."""
    n_leaves = boxes.tree_start[-1]
    for axis in range(len(boxes.axis_start) - 1):
        first, end = boxes.axis_start[axis], boxes.axis_start[axis + 1]
        below = above = False
        for slot in range(first, end):
            holds[2 * slot] = below
            below |= alive[n_leaves + slot]
            mirrored = first + end - 1 - slot
            above |= alive[n_leaves + mirrored]
            holds[2 * mirrored + 1] = above
        if not below:
            return False
    return True


@subkernel
def _side(boxes: Boxes, literal: int) -> int:
    """A number for the literal's axis and direction."""
    return 2 * boxes.slot_axis[literal >> 1] + (literal & 1)


@subkernel
def _find_shared_literals(
    boxes: Boxes, alive: np.ndarray, tree: int, example: int, shared: np.ndarray
) -> None:
    """For each side on which one leaf has a literal, sum up those of the tree's live leaves."""
    start, literals = boxes.literal_start, boxes.literals
    for k in range(start[example], start[example + 1]):
        side = shared[_side(boxes, literals[k])]
        side["leaves"], side["weakest"] = 0, literals[k]
    for leaf in range(boxes.tree_start[tree], boxes.tree_start[tree + 1]):
        for k in range(start[leaf], start[leaf + 1] if alive[leaf] else 0):
            side = shared[_side(boxes, literals[k])]
            side["leaves"] += 1
            if (literals[k] < side["weakest"]) == (literals[k] & 1):
                side["weakest"] = literals[k]


@subkernel
def _enforce(boxes: Boxes, alive: np.ndarray, literal: int) -> None:
    """Rule out the slots that make a literal false."""
    edge, axis = literal >> 1, boxes.slot_axis[literal >> 1]
    first, end = boxes.axis_start[axis], boxes.axis_start[axis + 1]
    for slot in range(first if literal & 1 else edge, edge if literal & 1 else end):
        alive[boxes.tree_start[-1] + slot] = False
