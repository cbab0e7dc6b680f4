"""The bound by message passing: max-marginal averaging, one axis at a time.

Each group has a *message* for each of its segments, at most 0, and an entry's multiplier is the
best message within it. Whatever the messages are, every input satisfies

    sum of its leaves <= sum of each tree's best adjusted value - sum of the messages at its slots.

A *pass* sets the messages of one axis after the other to make that bound as low as it can.

Maxima over ranges use sparse tables, so that no loop depends on the length of a range. Item i of
such a table's level k stands for the 2**k items from i on, and two of these cover any range.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import signed, subkernel
from treeopt.search.node import DEAD, Node, larger, record, unsigned

# For each length of a range: its level, and how far its two items are from its first and its end.
_COVER = record(level=np.int64, from_first=np.int64, from_end=np.int64)
_BY_GROUP = record(
    weight=float,  # of its tree's score
    share=float,  # its part of a slot's reduced cost, before all parts are scaled to sum to 1
    highest=float,  # of its messages, which is taken off them all
)


class Messages(NamedTuple):
    """What a pass reads and leaves behind, apart from the node, and its scratch space."""

    weight: np.ndarray  # (scores,) read: the bound is on the scores with these weights
    term: np.ndarray  # (slots,) read: plus this at each chosen slot
    reduced_cost: np.ndarray  # (slots,) how far the bound falls if the slot is chosen
    message: np.ndarray  # (segments,) before its group's `highest` is taken off
    best: np.ndarray  # (trees,) the best adjusted value
    groups: np.ndarray
    cover: np.ndarray
    by_slot: np.ndarray  # (levels, width) a sparse table over one axis's slots
    by_segment: np.ndarray  # (levels, width) and one over its segments
    blocked: np.ndarray  # (width,) how many more trees have no leaf here than at the slot before


def new_messages(largest: Node, most_slots: int, most_segments: int) -> Messages:
    """Space for nodes up to this size, with at most so many slots and segments on one axis."""
    width = (max(most_slots, most_segments) + 1) | 1  # Even widths would compete for cache lines.
    cover = np.empty(most_slots + 1, _COVER)
    cover["level"] = level = np.frexp(np.maximum(np.arange(most_slots + 1), 1))[1] - 1
    cover["from_first"] = cover["level"] * width
    cover["from_end"] = cover["from_first"] - (1 << level)
    return Messages(
        np.ones(len(largest.decided)),
        np.zeros(len(largest.slots)),
        np.empty(len(largest.slots)),
        np.empty(len(largest.segments)),
        np.empty(len(largest.trees)),
        np.empty(len(largest.groups), _BY_GROUP),
        cover,
        np.empty((level[-1] + 1) * width),
        np.empty((level[-1] + 1) * width),
        np.empty(width),
    )


@subkernel
def pass_messages(node: Node, messages: Messages, kept_share: float, gap: float) -> float:
    """Update every axis once, and return the bound; DEAD if no input is left.

    `gap` is how far the bound before the pass is above the target. Slots with that reduced cost
    are ruled out. `kept_share` of each reduced cost stays with its slot, and is not shared out.
    """
    bound = 0.0
    for axis in range(len(node.axes) - 1):
        start, stop = node.axes[axis], node.axes[axis + 1]
        total_share = _find_max_marginals(node, start, stop, messages)
        best = _add_max_marginals(node, start, stop, messages)
        if best == DEAD:
            return DEAD
        for i in range(stop["slot"] - start["slot"]):
            slot, cost = unsigned(start["slot"] + i), best - messages.by_slot[i]
            messages.reduced_cost[slot], node.slots[slot]["is_alive"] = cost, cost < gap
            messages.by_slot[i] = cost * ((kept_share - 1.0) / total_share) if cost < gap else DEAD
        bound += best + _share_out(node, start, stop, messages)
    for score in range(len(node.decided)):
        bound += messages.weight[score] * node.decided[score]
    for tree in range(len(node.trees) - 1):
        bound += messages.weight[node.trees[tree]["score"]] * messages.best[tree]
    return bound


@subkernel
def _find_max_marginals(node: Node, start: np.void, stop: np.void, messages: Messages) -> float:
    """Find each tree's best leaf in each segment, this axis's multipliers aside.

    Returns the sum of the groups' shares. Until `_share_out`, a leaf with an entry here is DEAD,
    and the entry holds the rest of its adjusted value.
    """
    table, cover, width = messages.by_segment, messages.cover, len(messages.blocked)
    offset, count = signed(start["segment"]), signed(stop["segment"] - start["segment"])
    top_level = cover[start["longest"]]["level"]
    for level in range(top_level + 1):
        for i in range(count):
            table[unsigned(level * width + i)] = DEAD
    rest, previous = DEAD, -1
    for index in range(start["entry"], stop["entry"]):
        entry = node.entries[index]
        a, b = _covering(cover, entry["first"], entry["end"], offset)
        if not (start["has_sets"] and entry["leaf"] == previous):
            rest, previous = node.adjusted[entry["leaf"]] - entry["multiplier"], entry["leaf"]
        node.adjusted[entry["leaf"]], entry["multiplier"] = DEAD, rest
        table[a] = larger(table[a], rest)
        table[b] = larger(table[b], rest)

    total_share = 0.0
    for index in range(start["group"], stop["group"]):
        group, following = node.groups[index], node.groups[unsigned(index + 1)]
        tree, by_group = node.trees[group["tree"]], messages.groups[index]
        by_group["weight"] = messages.weight[tree["score"]]
        by_group["share"] = signed(following["entry"] - group["entry"])
        total_share += by_group["weight"] * by_group["share"]
        rest = DEAD  # The best leaf with no entry here lies in every segment.
        for leaf in range(tree["leaf"], node.trees[unsigned(group["tree"] + 1)]["leaf"]):
            rest = larger(node.adjusted[leaf], rest)
        a, b = _covering(cover, group["segment"], following["segment"], offset)
        table[a] = larger(table[a], rest)
        table[b] = larger(table[b], rest)

    for level in range(top_level, 0, -1):
        half, here = 1 << (level - 1), level * width
        for side in range(2):
            below = here - width + side * half
            for i in range(count - 2 * half + 1):
                a, b = unsigned(below + i), unsigned(here + i)
                table[a] = larger(table[a], table[b])
    return total_share or 1.0


@subkernel
def _add_max_marginals(node: Node, start: np.void, stop: np.void, messages: Messages) -> float:
    """Put each slot's own value plus all the trees' max-marginals in `by_slot`; return the best."""
    total, blocked, offset = messages.by_slot, messages.blocked, start["slot"]
    for i in range(stop["slot"] - offset + 1):
        total[i] = blocked[i] = 0.0
    for i in range(stop["segment"] - start["segment"]):
        segment, marginal = node.segments[unsigned(start["segment"] + i)], messages.by_segment[i]
        first, end = unsigned(segment["first"] - offset), unsigned(segment["end"] - offset)
        if marginal > DEAD:
            marginal *= messages.groups[segment["group"]]["weight"]
            total[first] += marginal
            total[end] -= marginal
        else:
            blocked[first] += 1.0
            blocked[end] -= 1.0
    trees, blockers, best, weight = 0.0, 0.0, DEAD, messages.weight[0]
    for i in range(stop["slot"] - offset):
        trees, blockers = trees + total[i], blockers + blocked[i]
        slot = node.slots[unsigned(offset + i)]
        value = trees + (weight * slot["value"] + messages.term[unsigned(offset + i)])
        total[i] = value = value if slot["is_alive"] & (blockers == 0) else DEAD
        best = larger(value, best)
    return best


@subkernel
def _share_out(node: Node, start: np.void, stop: np.void, messages: Messages) -> float:
    """Set the messages so that each tree's max-marginals become its share of `by_slot`.

    Returns what the axis adds to the bound by taking each group's highest message off the rest.
    """
    table, by_slot, cover = messages.by_segment, messages.by_slot, messages.cover
    offset, count = signed(start["segment"]), signed(stop["segment"] - start["segment"])
    n_slots, width = signed(stop["slot"] - start["slot"]), len(messages.blocked)
    _fill_maxima(by_slot, width, n_slots, cover[n_slots]["level"])
    for i in range(count):
        segment = node.segments[unsigned(offset + i)]
        a, b = _covering(cover, segment["first"], segment["end"], signed(start["slot"]))
        share = larger(by_slot[a], by_slot[b]) * messages.groups[segment["group"]]["share"]
        # A segment with no leaf has no live slot either, and `larger` turns that NaN into DEAD.
        table[i] = messages.message[unsigned(offset + i)] = larger(share - table[i], DEAD)
    _fill_maxima(table, width, count, cover[start["longest"]]["level"])

    taken = 0.0
    for index in range(start["group"], stop["group"]):
        group, by_group = node.groups[index], messages.groups[index]
        a, b = _covering(cover, group["segment"], node.groups[index + 1]["segment"], offset)
        by_group["highest"] = highest = larger(table[a], table[b])
        messages.best[group["tree"]] = -highest  # Its share of the best slot is 0.
        taken += by_group["weight"] * highest
    for index in range(start["entry"], stop["entry"]):
        entry = node.entries[index]
        a, b = _covering(cover, entry["first"], entry["end"], offset)
        multiplier = larger(table[a], table[b]) - messages.groups[entry["group"]]["highest"]
        adjusted = larger(entry["multiplier"] + multiplier, node.adjusted[entry["leaf"]])
        node.adjusted[entry["leaf"]] = adjusted
        entry["multiplier"] = larger(multiplier, _LEAST_MULTIPLIER)
    if start["has_sets"]:
        _equalise(node.entries[start["entry"] : stop["entry"]])
    return taken


@subkernel
def _equalise(entries: np.ndarray) -> None:
    """Give all the entries of one leaf the greatest of their multipliers."""
    for backwards in range(2):
        highest, previous = DEAD, -1
        for i in range(len(entries)):
            entry = entries[unsigned(len(entries) - 1 - i if backwards else i)]
            highest = larger(entry["multiplier"], highest if entry["leaf"] == previous else DEAD)
            entry["multiplier"], previous = highest, entry["leaf"]


_LEAST_MULTIPLIER = -1e300  # A dead leaf's, which must be finite so that it can be taken off again.


@subkernel
def _covering(cover: np.ndarray, first: int, end: int, offset: int) -> tuple[int, int]:
    """The two items that cover a range, in a sparse table whose item 0 stands for `offset`."""
    steps = cover[unsigned(end - first)]
    a, b = signed(first) + steps["from_first"], signed(end) + steps["from_end"]
    return unsigned(a - offset), unsigned(b - offset)


@subkernel
def _fill_maxima(table: np.ndarray, width: int, count: int, top_level: int) -> None:
    """Complete a sparse table from the `count` items of its level 0."""
    for level in range(1, top_level + 1):
        half, below = 1 << (level - 1), (level - 1) * width
        for i in range(count - 2 * half + 1):
            a, b = table[unsigned(below + i)], table[unsigned(below + half + i)]
            table[unsigned(below + width + i)] = larger(a, b)


@subkernel
def fix_leaves(node: Node, best: np.ndarray, allowance: np.ndarray) -> int:
    """Rule out the leaves that are over their score's allowance below their tree's best.

    Returns the number of leaves that are left.
    """
    left = 0
    for leaf in range(len(node.leaves)):
        tree = node.leaves[leaf]["tree"]
        stays = best[tree] - node.adjusted[leaf] <= allowance[node.trees[tree]["score"]]
        node.adjusted[leaf] = node.adjusted[leaf] if stays else DEAD
        left += stays
    return left
