"""Over-estimates of the rows that are sums over the axes, made from a pass's messages.

A *corner* is one end of a slot, numbered `2 * slot + end`. A *table* has shape (rows, corners):
what an axis adds to each row at each corner. Terms are linear between a slot's corners, and each
row is at most its *base* plus the table's values at the input.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import subkernel
from treeopt.search.messages.passing import Messages
from treeopt.search.node import DEAD, INDEX, Node, larger, unsigned
from treeopt.search.rows import ScaledRows


class Estimates(NamedTuple):
    """Scratch space for one node."""

    ends: np.ndarray  # (corners,) the input
    terms: np.ndarray  # the table of the rows' terms
    table: np.ndarray  # that of their terms and trees
    base: np.ndarray  # (rows,)
    priced: np.ndarray  # (corners,) a sum of a table's rows
    best: np.ndarray  # (axes,) the best corner of such a sum
    steps: np.ndarray  # (scores, slots + 1) each score's estimate, at first as differences


def new_estimates(largest: Node) -> Estimates:
    n_rows, n_corners = len(largest.duals), 2 * len(largest.slots)
    return Estimates(
        np.empty(n_corners),
        np.empty((n_rows, n_corners)),
        np.empty((n_rows, n_corners)),
        np.empty(n_rows),
        np.empty(n_corners),
        np.empty(len(largest.axes), INDEX),
        np.empty((len(largest.decided), len(largest.slots) + 1)),
    )


@subkernel
def tabulate_terms(node: Node, scaled: ScaledRows, estimates: Estimates) -> None:
    """Fill in the corners' inputs and terms, and rule out the slots beyond an axis's limits."""
    ends, terms = estimates.ends, estimates.terms
    for row in range(len(terms)):
        for corner in range(2 * len(node.slots)):
            terms[row, corner] = ends[corner] = 0.0
    for index in range(len(node.axes) - 1):
        axis = node.axes[index]
        end = node.axes[index + 1]["slot"] if axis["has_terms"] else axis["slot"]
        for k in range(axis["slot"], end):
            slot, corner = node.slots[k], unsigned(2 * k)
            low, high = scaled.low[slot["first"]], scaled.high[slot["last"]]
            if slot["is_sloped"]:
                low, high = max(low, axis["low"]), min(high, axis["high"])
                slot["is_alive"] &= low <= high
            ends[corner], ends[corner + 1] = low, high
            for row in range(len(scaled.slope)):
                slope, offset = scaled.slope[row, slot["first"]], scaled.offset[row, slot["first"]]
                terms[row, corner] = scaled.rows[row]["factor"] * (slope * low + offset)
                terms[row, corner + 1] = scaled.rows[row]["factor"] * (slope * high + offset)


@subkernel
def tabulate_trees(
    node: Node, messages: Messages, scaled: ScaledRows, estimates: Estimates
) -> None:
    """Make the table and the base from the terms, the messages and the trees' best leaves."""
    steps, table = estimates.steps, estimates.table
    for axis in range(len(node.axes) - 1):
        start, stop = node.axes[axis], node.axes[axis + 1]
        for score in range(len(steps)):
            for slot in range(start["slot"], stop["slot"] + 1):
                steps[score, unsigned(slot)] = 0.0
        for index in range(start["segment"], stop["segment"]):
            segment = node.segments[index]
            score = node.trees[node.groups[segment["group"]]["tree"]]["score"]
            message = messages.message[index] - messages.groups[segment["group"]]["highest"]
            message = message if message > DEAD else 0.0
            steps[score, segment["first"]] -= message
            steps[score, segment["end"]] += message
        for k in range(len(steps)):
            total = 0.0
            for index in range(start["slot"], stop["slot"]):
                total += steps[k, index]
                steps[k, index] = total + (node.slots[index]["value"] if k == 0 else 0.0)

    n_slots = len(node.slots)
    for k in range(len(steps)):  # The column after the slots takes each score's base.
        steps[k, n_slots] = node.decided[k]
    for tree in range(len(node.trees) - 1):
        steps[node.trees[tree]["score"], n_slots] += messages.best[tree]
    for row in range(len(table)):
        estimates.base[row] = scaled.rows[row]["constant"]
        for corner in range(2 * n_slots):
            table[row, corner] = estimates.terms[row, corner]
        for k in range(len(steps)):
            weight = scaled.weights[row, k]
            estimates.base[row] += weight * steps[k, n_slots]
            for corner in range(2 * n_slots if weight else 0):
                table[row, corner] += weight * steps[k, corner >> 1]


@subkernel
def price(table: np.ndarray, duals: np.ndarray, n_slots: int, priced: np.ndarray) -> None:
    """Add up a table's rows, each times its dual."""
    for corner in range(2 * n_slots):
        priced[corner] = 0.0
    for row in range(len(duals)):
        dual = duals[row]
        for corner in range(2 * n_slots if dual else 0):
            priced[corner] += dual * table[row, corner]


@subkernel
def find_best(node: Node, values: np.ndarray, best: np.ndarray) -> float:
    """Find each axis's live corner with the best value, and add up those values."""
    total = 0.0
    for axis in range(len(node.axes) - 1):
        highest, chosen = DEAD, unsigned(node.axes[axis]["slot"])
        for slot in range(node.axes[axis]["slot"], node.axes[axis + 1]["slot"]):
            value = larger(values[unsigned(2 * slot)], values[unsigned(2 * slot + 1)])
            is_better = (value > highest) & node.slots[slot]["is_alive"]
            highest = value if is_better else highest
            chosen = unsigned(slot) if is_better else chosen
        best[axis] = 2 * chosen + (values[2 * chosen + 1] > values[2 * chosen])
        total += highest
    return total


@subkernel
def fix_slots(node: Node, values: np.ndarray, best: np.ndarray, allowance: float) -> None:
    """Rule out the slots whose corners are both over `allowance` below their axis's best."""
    for axis in range(len(node.axes) - 1):
        highest = values[best[axis]]
        for slot in range(node.axes[axis]["slot"], node.axes[axis + 1]["slot"]):
            value = larger(values[unsigned(2 * slot)], values[unsigned(2 * slot + 1)])
            node.slots[slot]["is_alive"] &= highest - value <= allowance
