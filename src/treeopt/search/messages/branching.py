"""Where to split a node after messages have been passed.

Each tree spreads a weight of 1 over its leaves, mostly on those of least reduced cost. A leaf's
*stake* is its weight times how far its value is from the tree's mean. The best threshold rules out
much stake on both of its sides.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import signed, subkernel
from treeopt.search.messages.passing import Messages
from treeopt.search.node import Node, record, unsigned

# A leaf's weight falls by a factor of about e for this reduced cost, in shares of the gap per tree.
_TEMPERATURE = 0.5
_LEAST_STAKE = 1e-9  # as a share of the gap, so that trees with equal leaves are decided too
_EVENNESS = 1e-20  # Among thresholds with no stake, this prefers those that halve their axis.

_BY_SLOT = record(
    below=float,  # the stake of the leaves that end at this slot
    above=float,  # that of those that begin here, and then of those that begin here or later
    straddle=float,  # what the master LP gains by mixing slots from both sides of the threshold
)


class Branching(NamedTuple):
    """Scratch space. A slot stands for the threshold just below it."""

    stake: np.ndarray  # (leaves,)
    slots: np.ndarray


class Split(NamedTuple):
    """Two children that share out an axis. They share a slot if it is split within."""

    axis: int  # -1 for no split
    lower_end: int  # the end of the lower child's slots
    upper_first: int
    lower_high: float  # the greatest input of the lower child
    upper_low: float
    is_lower_first: bool  # in the order of search


@subkernel
def no_split() -> Split:
    return Split(-1, 0, 0, np.inf, -np.inf, False)


def new_branching(largest: Node) -> Branching:
    return Branching(np.empty(len(largest.leaves)), np.zeros(len(largest.slots), _BY_SLOT))


@subkernel
def best_threshold(
    node: Node, messages: Messages, branching: Branching, chosen: np.ndarray, gap: float
) -> Split:
    """The split between two live slots with the best score. The `chosen` slots go first."""
    _add_stakes(node, messages, branching, gap)
    best_score, best_axis, best_slot = 0.0, -1, 0
    for axis in range(len(node.axes) - 1):
        first, end = signed(node.axes[axis]["slot"]), signed(node.axes[axis + 1]["slot"])
        above, alive_above = 0.0, 0
        for slot in range(end - 1, first - 1, -1):
            by_slot = branching.slots[unsigned(slot)]
            by_slot["above"] = above = above + by_slot["above"]
            alive_above += node.slots[unsigned(slot)]["is_alive"]
        below, alive_below = 0.0, 0
        for slot in range(first, end):
            by_slot, pairs = branching.slots[unsigned(slot)], alive_below * alive_above
            score = np.sqrt(below * by_slot["above"]) + by_slot["straddle"]
            score += _EVENNESS * gap * pairs
            if score > best_score and pairs > 0:
                best_score, best_axis, best_slot = score, axis, slot
            is_alive = node.slots[unsigned(slot)]["is_alive"]
            below += by_slot["below"]
            alive_below, alive_above = alive_below + is_alive, alive_above - is_alive
    is_lower_first = best_axis >= 0 and chosen[best_axis] < best_slot
    return Split(best_axis, best_slot, best_slot, np.inf, -np.inf, is_lower_first)


@subkernel
def _add_stakes(node: Node, messages: Messages, branching: Branching, gap: float) -> None:
    """Find each leaf's stake, and add it up at the slots where the leaf begins and ends."""
    stake, n_trees = branching.stake, len(node.trees) - 1
    for tree in range(n_trees):
        first, end = node.trees[tree]["leaf"], node.trees[tree + 1]["leaf"]
        weight = messages.weight[node.trees[tree]["score"]]
        rate, total, mean = weight * n_trees / (4 * _TEMPERATURE * gap), 0.0, 0.0
        for leaf in range(first, end):
            # (1 + x / 4) ** -4 is a cheap stand-in for exp(-x).
            root = 1.0 / (1.0 + abs(messages.best[tree] - node.adjusted[leaf]) * rate)
            stake[leaf] = part = (root * root) * (root * root)
            total, mean = total + part, mean + part * node.leaves[leaf]["value"]
        scale = 1.0 / (total + 1e-300)
        for leaf in range(first, end):
            away = abs(node.leaves[leaf]["value"] - mean * scale)
            stake[leaf] *= scale * (weight * away + _LEAST_STAKE * gap)

    for slot in range(len(node.slots)):
        branching.slots[slot]["below"] = branching.slots[slot]["above"] = 0.0
    for axis in range(len(node.axes) - 1):
        begun, stop = signed(node.axes[axis]["entry"]), signed(node.axes[axis + 1]["entry"])
        while begun < stop:
            leaf, ended = node.entries[unsigned(begun)]["leaf"], begun + 1
            while ended < stop and node.entries[unsigned(ended)]["leaf"] == leaf:
                ended += 1
            part = stake[leaf] / (ended - begun)  # The entries of a set share its stake.
            for index in range(begun, ended):
                entry = node.entries[unsigned(index)]
                first_slot = node.segments[entry["first"]]["first"]
                last_slot = unsigned(node.segments[unsigned(entry["end"] - 1)]["end"] - 1)
                branching.slots[first_slot]["above"] += part
                branching.slots[last_slot]["below"] += part
            begun = ended
