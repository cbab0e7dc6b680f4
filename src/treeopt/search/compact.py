"""Copies what is left of a node, so that work on it is in step with what is left to decide.

Dead slots and leaves are dropped, and so are entries that leave out no live slot. A tree with one
leaf left becomes a constant, and one that varies along a single axis becomes values of its slots.
Slots that no leaf tells apart become one, and an axis with one slot left is dropped.

Most loops write each item and then advance only if it is kept, which needs no branch.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, signed, subkernel
from treeopt.search.node import DEAD, INDEX, MARK, Node, empty_node, record, unsigned

# A part of a node that is yet to be searched.
BRANCH = record(
    node=np.int64,  # its place in the pool
    bound=float,
    dual_bound=float,  # the bound that the node's own multipliers give; may be infinite
    axis=np.int64,  # on this axis,
    first=np.int64,  # these slots are ruled out,
    end=np.int64,
    low=float,  # and the input is limited to this range
    high=float,
    passes=np.int64,  # of messages so far
)

# The axes on which a leaf or a tree leaves out a live slot are summed up in one word. Each axis
# sets the bits of its number in the low half, and their complement in the high half. So the word
# is 0 for no axis, and the halves share a bit exactly if there are several.
_HALF, _LOW_HALF, _IS_DEAD = 31, (1 << 31) - 1, 1 << 62
_DROPPED, _MERGED = -1, -2  # in place of a leaf's new index
# Whether an entry's leaf has all live slots or only some; or the entry, of a set, has none itself.
_COVERS, _RESTRICTS, _IS_EMPTY = range(3)

_BY_SLOT = record(
    step=float,  # how much more the merged trees add here than at the live slot before
    covering=np.int32,  # likewise, how many more of them have a live leaf
    is_edge=bool,  # whether a segment begins here
    index=INDEX,
)
_BY_TREE = record(index=INDEX, merged_on=np.int32)  # an axis, or -1
_BY_GROUP = record(shift=float, index=INDEX, end_entry=INDEX)  # `end_entry` is 0 if it is dropped
_BY_SEGMENT = record(index=INDEX, is_edge=bool)


class Compaction(NamedTuple):
    """Scratch space, indexed as the old node is. Each `index` is the item's place in the new."""

    rank: np.ndarray  # (slots + 1,) the number of live slots before each
    slots: np.ndarray  # by rank
    trees: np.ndarray
    leaves: np.ndarray  # first the word of axes, and then the new index
    groups: np.ndarray
    segments: np.ndarray
    entries: np.ndarray  # _COVERS, _RESTRICTS or _IS_EMPTY


def new_compaction(largest: Node) -> Compaction:
    return Compaction(
        np.empty(len(largest.slots) + 1, INDEX),
        np.empty(len(largest.slots) + 1, _BY_SLOT),
        np.empty(len(largest.trees), _BY_TREE),
        np.empty(len(largest.leaves), np.int64),
        np.empty(len(largest.groups), _BY_GROUP),
        np.empty(len(largest.segments) + 1, _BY_SEGMENT),
        np.empty(len(largest.entries), np.uint8),
    )


def whole_branch(bound: float) -> np.ndarray:
    """A branch, in an array of one, that rules out nothing of a node outside the pool."""
    return np.array([(-1, bound, np.inf, -1, 0, 0, -np.inf, np.inf, 0)], BRANCH)


def compacted(node: Node) -> Node | None:
    """A compact copy of the node; None if no input is left."""
    new, size = empty_node(len(part) + 1 for part in node), np.zeros(1, MARK)[0]
    is_left = compact(node, whole_branch(np.inf)[0], new_compaction(node), new, size)
    return new.cut_to(size) if is_left else None


@lean_kernel
def compact(node: Node, branch: np.void, scratch: Compaction, new: Node, size: np.void) -> bool:
    """Write the branch's part of the node to `new`, and its size; false if no input is left.

    Each array of `new` must be one item longer than the node's. The pairs are left out.
    """
    for score in range(len(node.decided)):
        new.decided[score] = node.decided[score]
    for axis in range(len(node.point)):
        new.point[axis] = node.point[axis]
    for row in range(len(node.duals)):
        new.duals[row] = node.duals[row]
    n_trees = _copy_trees(node, scratch, new) if _survey(node, branch, scratch) else -1
    if n_trees < 0:
        return False

    n_axes, start = signed(0), new.axes[0]
    start["slot"] = start["group"] = start["segment"] = start["entry"] = 0
    for axis in range(len(node.axes) - 1):
        old, start, end = node.axes[axis], new.axes[n_axes], new.axes[n_axes + 1]
        start["origin"], start["has_terms"] = old["origin"], old["has_terms"]
        start["low"], start["high"], start["has_sets"] = old["low"], old["high"], old["has_sets"]
        if axis == branch["axis"]:
            start["low"] = max(old["low"], branch["low"])
            start["high"] = min(old["high"], branch["high"])
        _copy_entries(node, axis, scratch, new, n_axes)
        n_merged = _copy_groups(node, axis, scratch, new, n_axes)
        _copy_slots(node, axis, scratch, new, n_axes, n_merged)
        _renumber(scratch, new, n_axes)
        if start["has_terms"] or end["group"] > start["group"]:
            n_axes += 1
        else:
            only = new.slots[start["slot"]]
            if not only["is_alive"]:
                return False
            new.decided[0] += only["value"]
            new.point[old["origin"]] = only["first"]

    end = new.axes[n_axes]
    last_group = new.groups[end["group"]]
    last_group["segment"], last_group["entry"] = end["segment"], end["entry"]
    size["axes"], size["trees"], size["groups"] = n_axes + 1, n_trees + 1, end["group"] + 1
    size["slots"], size["segments"], size["entries"] = end["slot"], end["segment"], end["entry"]
    size["leaves"] = size["adjusted"] = new.trees[n_trees]["leaf"]
    size["decided"], size["point"] = len(node.decided), len(node.point)
    size["duals"] = len(node.duals)
    size["pairs"] = size["members"] = size["pair_messages"] = 0
    return True


@subkernel
def _survey(node: Node, branch: np.void, scratch: Compaction) -> bool:
    """Rank the live slots, and find each leaf's word of axes; false if an axis has no slot."""
    rank, words = scratch.rank, scratch.leaves
    rank[0] = count = 0
    for slot in range(len(node.slots)):
        count += node.slots[slot]["is_alive"] & ((slot < branch["first"]) | (slot >= branch["end"]))
        rank[slot + 1] = count
    for leaf in range(len(node.adjusted)):
        words[leaf] = 0 if node.adjusted[leaf] > DEAD else _IS_DEAD
    for axis in range(len(node.axes) - 1):
        start, stop = node.axes[axis], node.axes[axis + 1]
        first, end = rank[start["slot"]], rank[stop["slot"]]
        if first == end:
            return False
        word = axis | (axis ^ _LOW_HALF) << _HALF
        if start["has_sets"]:
            _survey_sets(node, start["entry"], stop["entry"], signed(end - first), word, scratch)
            continue
        for index in range(start["entry"], stop["entry"]):
            entry = node.entries[index]
            low, high = _ranks(node, entry, rank)
            scratch.entries[index] = restricts = (low > first) | (high < end)
            words[entry["leaf"]] |= word * restricts | _IS_DEAD * (low == high)
    return True


@subkernel
def _survey_sets(
    node: Node, first: int, end: int, n_slots: int, word: int, scratch: Compaction
) -> None:
    """The same for the entries of an axis with sets, where a leaf has the slots of all its own."""
    begun, count = signed(first), 0
    for index in range(signed(first), signed(end)):
        entry = node.entries[unsigned(index)]
        low, high = _ranks(node, entry, scratch.rank)
        scratch.entries[unsigned(index)] = _RESTRICTS if low < high else _IS_EMPTY
        count += signed(high - low)
        if index + 1 == end or node.entries[unsigned(index + 1)]["leaf"] != entry["leaf"]:
            scratch.leaves[entry["leaf"]] |= word * (count < n_slots) | _IS_DEAD * (count == 0)
            for own in range(begun, index + 1 if count == n_slots else begun):
                scratch.entries[unsigned(own)] = _COVERS
            begun, count = index + 1, 0


@subkernel
def _ranks(node: Node, entry: np.void, rank: np.ndarray) -> tuple[int, int]:
    """The numbers of live slots before an entry's first slot and before its end."""
    first, last = node.segments[entry["first"]], node.segments[unsigned(entry["end"] - 1)]
    return rank[first["first"]], rank[last["end"]]


@subkernel
def _copy_trees(node: Node, scratch: Compaction, new: Node) -> int:
    """Copy the trees that stay trees, with their live leaves. Count them; -1 if one has none."""
    n_trees = n_leaves = 0
    for index in range(len(node.trees) - 1):
        tree, end, first_kept, word = node.trees[index], node.trees[index + 1]["leaf"], n_leaves, 0
        for leaf in range(tree["leaf"], end):
            is_alive, old = scratch.leaves[leaf] < _IS_DEAD, node.leaves[leaf]
            word |= scratch.leaves[leaf] * is_alive
            scratch.leaves[leaf] = n_leaves if is_alive else _DROPPED
            copy = new.leaves[unsigned(n_leaves)]
            copy["value"], copy["tree"], copy["origin"] = old["value"], n_trees, old["origin"]
            new.adjusted[unsigned(n_leaves)] = old["value"]
            n_leaves += is_alive
        if n_leaves == first_kept:
            return -1
        scratch.trees[index]["index"], scratch.trees[index]["merged_on"] = n_trees, -1
        if word == 0:  # Every input reaches this leaf, so it is the only one.
            new.decided[tree["score"]] += new.adjusted[first_kept]
            n_leaves = first_kept
        elif tree["may_merge"] and word & word >> _HALF == 0:
            scratch.trees[index]["merged_on"], n_leaves = word & _LOW_HALF, first_kept
            for leaf in range(tree["leaf"], end):
                scratch.leaves[leaf] = _DROPPED if scratch.leaves[leaf] == _DROPPED else _MERGED
        else:
            new.trees[n_trees] = tree
            new.trees[n_trees]["leaf"] = first_kept
            n_trees += 1
    new.trees[n_trees]["leaf"] = n_leaves
    return n_trees


@subkernel
def _copy_entries(node: Node, axis: int, scratch: Compaction, new: Node, new_axis: int) -> None:
    """Copy one axis's entries, and flag the groups and the segments' ends that they need."""
    start, stop, rank = node.axes[axis], node.axes[axis + 1], scratch.rank
    for slot in range(rank[start["slot"]], rank[stop["slot"]] + 1):
        by_slot = scratch.slots[unsigned(slot)]
        by_slot["step"], by_slot["covering"], by_slot["is_edge"] = 0.0, 0, False
    for group in range(start["group"], stop["group"]):
        scratch.groups[group]["shift"], scratch.groups[group]["end_entry"] = 0.0, 0
    for segment in range(start["segment"], stop["segment"]):
        scratch.segments[segment]["is_edge"] = False

    count = signed(new.axes[new_axis]["entry"])
    for index in range(start["entry"], stop["entry"]):
        entry, restricts = node.entries[index], scratch.entries[index] == _RESTRICTS
        leaf = scratch.leaves[entry["leaf"]]
        new.entries[unsigned(count)] = entry
        new.entries[unsigned(count)]["leaf"] = leaf
        count += (leaf >= 0) & restricts
        if (leaf >= 0) & (scratch.entries[index] == _COVERS):
            # The leaf loses this multiplier. Moving the whole group by as much keeps the bound.
            by_group = scratch.groups[entry["group"]]
            by_group["shift"] = min(by_group["shift"], entry["multiplier"])
        elif (leaf == _MERGED) & restricts:
            value = node.leaves[entry["leaf"]]["value"]
            low, high = _ranks(node, entry, rank)
            first, end = scratch.slots[low], scratch.slots[high]
            first["step"], first["covering"] = first["step"] + value, first["covering"] + 1
            end["step"], end["covering"] = end["step"] - value, end["covering"] - 1
    if start["has_sets"]:
        count = _join_runs(node, rank, new.entries, signed(new.axes[new_axis]["entry"]), count)
    new.axes[new_axis + 1]["entry"] = count

    for index in range(new.axes[new_axis]["entry"], new.axes[new_axis + 1]["entry"]):
        entry = new.entries[index]
        scratch.segments[entry["first"]]["is_edge"] = True
        scratch.segments[entry["end"]]["is_edge"] = True
        scratch.groups[entry["group"]]["end_entry"] = index + 1


@subkernel
def _join_runs(node: Node, rank: np.ndarray, entries: np.ndarray, first: int, end: int) -> int:
    """Join a leaf's copied entries that have no live slot between them; return their new end."""
    count, leaf, edge = first, -1, -1
    for index in range(first, end):
        entry = entries[unsigned(index)]
        low, high = _ranks(node, entry, rank)
        if entry["leaf"] == leaf and low == edge:
            entries[unsigned(count - 1)]["end"] = entry["end"]
        else:
            entries[unsigned(count)], count = entry, count + 1
        leaf, edge = signed(entry["leaf"]), signed(high)
    return count


@subkernel
def _copy_groups(node: Node, axis: int, scratch: Compaction, new: Node, new_axis: int) -> int:
    """Copy one axis's groups and segments, the latter in ranks. Count the trees merged on it."""
    start, stop, new_start = node.axes[axis], node.axes[axis + 1], new.axes[new_axis]
    count, entry, n_merged = signed(new_start["group"]), new_start["entry"], 0
    for group in range(start["group"], stop["group"]):
        by_group, tree = scratch.groups[group], scratch.trees[node.groups[group]["tree"]]
        copy = new.groups[unsigned(count)]
        copy["tree"], copy["entry"], by_group["index"] = tree["index"], entry, count
        copy["segment"] = node.groups[group]["segment"]
        entry = max(entry, by_group["end_entry"])
        count += by_group["end_entry"] > 0
        n_merged += tree["merged_on"] == axis
    new.axes[new_axis + 1]["group"] = count

    first, end = scratch.rank[start["slot"]], scratch.rank[stop["slot"]]
    count, edge = signed(new_start["segment"]), first
    for index in range(start["segment"], stop["segment"]):
        segment, copy = node.segments[index], new.segments[unsigned(count)]
        by_group, next_edge = scratch.groups[segment["group"]], scratch.rank[segment["end"]]
        is_needed = scratch.segments[unsigned(index + 1)]["is_edge"] | (next_edge == end)
        ends_here = (by_group["end_entry"] > 0) & (next_edge > edge) & is_needed
        copy["first"], copy["end"], copy["group"] = edge, next_edge, by_group["index"]
        scratch.segments[index]["index"] = count
        count += ends_here
        edge = next_edge if ends_here else edge
        edge = first if segment["end"] == stop["slot"] else edge
    scratch.segments[stop["segment"]]["index"] = new.axes[new_axis + 1]["segment"] = count
    for index in range(new_start["segment"], new.axes[new_axis + 1]["segment"]):
        scratch.slots[new.segments[index]["first"]]["is_edge"] = True
    return n_merged


@subkernel
def _copy_slots(
    node: Node, axis: int, scratch: Compaction, new: Node, new_axis: int, n_merged: int
) -> None:
    """Copy one axis's live slots, with the merged trees' values, joining those that are alike.

    Rows rise with every score. So of slots that differ only in value, the best stands for all.
    """
    start, stop, rank = node.axes[axis], node.axes[axis + 1], scratch.rank
    first = count = signed(new.axes[new_axis]["slot"])
    merged, covering = 0.0, 0
    for index in range(start["slot"], stop["slot"]):
        if rank[unsigned(index + 1)] == rank[index]:
            continue
        slot, by_slot = node.slots[index], scratch.slots[rank[index]]
        merged, covering = merged + by_slot["step"], covering + by_slot["covering"]
        value, is_alive = slot["value"] + merged, covering == n_merged
        by_slot["index"] = count
        if count > first and not by_slot["is_edge"]:
            before = new.slots[unsigned(count - 1)]
            if slot["kind"] == before["kind"] and not slot["is_sloped"]:
                if is_alive and (value > before["value"] or not before["is_alive"]):
                    before["value"], before["is_alive"] = value, True
                    before["first"] = before["last"] = slot["first"]
                continue
            is_next = slot["kind"] == before["kind"] and slot["first"] == before["last"] + 1
            if is_next and value == before["value"] and is_alive == before["is_alive"]:
                before["last"] = slot["last"]
                continue
        new.slots[unsigned(count)] = slot
        copy = new.slots[unsigned(count)]
        copy["value"], copy["is_alive"] = value, is_alive
        count += 1
    scratch.slots[rank[stop["slot"]]]["index"] = new.axes[new_axis + 1]["slot"] = count


@subkernel
def _renumber(scratch: Compaction, new: Node, new_axis: int) -> None:
    """Make one axis's copies refer to each other, and add its multipliers to the leaves."""
    start, stop = new.axes[new_axis], new.axes[new_axis + 1]
    for index in range(start["segment"], stop["segment"]):
        segment = new.segments[index]
        segment["first"] = scratch.slots[segment["first"]]["index"]
        segment["end"] = scratch.slots[segment["end"]]["index"]
    longest, end = 1, signed(stop["segment"])
    for index in range(signed(stop["group"]) - 1, signed(start["group"]) - 1, -1):
        group = new.groups[unsigned(index)]
        group["segment"] = scratch.segments[group["segment"]]["index"]
        longest, end = max(longest, end - signed(group["segment"])), signed(group["segment"])
    start["longest"] = longest
    previous = -1
    for index in range(start["entry"], stop["entry"]):
        entry = new.entries[index]
        by_group = scratch.groups[entry["group"]]
        entry["first"] = scratch.segments[entry["first"]]["index"]
        entry["end"] = scratch.segments[entry["end"]]["index"]
        multiplier = entry["multiplier"] - by_group["shift"]
        entry["multiplier"] = multiplier = multiplier if multiplier < 0.0 else 0.0
        entry["group"] = by_group["index"]
        new.adjusted[entry["leaf"]] += multiplier if entry["leaf"] != previous else 0.0
        previous = signed(entry["leaf"])
