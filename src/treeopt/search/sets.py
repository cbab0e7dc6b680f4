"""Replaces a root's linking trees by sets of slots, where they would be most of the root.

A leaf then has one entry for each run of its slots on a feature. Messages reach the feature
directly, which is quicker and gives a tighter bound. Cuts need boxes, and cannot be used.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, signed, subkernel
from treeopt.search.leaves import Listing, SlotForest, list_entry
from treeopt.search.node import DEAD, INDEX, Node, unsigned


class _Links(NamedTuple):
    """The linking trees' leaves, and scratch space for one leaf of the forest."""

    leaves: np.ndarray  # LINK
    start: np.ndarray  # (axes + 1,) each extra axis's first
    feature: np.ndarray  # (axes,) to which each belongs
    is_listed: np.ndarray  # (axes,) whether the leaf's set on this feature has been listed
    # At a slot plus its feature's number: how many more entries rule it out than the slot before.
    steps: np.ndarray


def with_sets(
    forest: SlotForest, listing: Listing, root: Node, size: np.void, most_entries: float
) -> Listing:
    """A listing without linking trees, which `root` and `size` then describe; or the given one."""
    n_leaves = int(root.leaves["origin"][: size["leaves"]].searchsorted(len(forest.forks)))
    if size["leaves"] <= 2 * n_leaves:
        return listing
    n_axes, entries = len(listing.boxes), listing.entries[: size["entries"]]
    feature = np.arange(n_axes, dtype=INDEX)
    feature[forest.links["axis"]] = forest.links["feature"]
    start = forest.links["axis"].searchsorted(np.arange(n_axes + 1))
    steps = np.zeros(len(root.slots) + n_axes, np.int32)
    links = _Links(forest.links, start, feature, np.zeros(n_axes, bool), steps)
    entries = entries[: entries["leaf"].searchsorted(n_leaves)]
    sets = listing._replace(boxes=listing.boxes.copy(), entries=entries[:0])
    if (count := _list_sets(entries, links, sets, root)) > most_entries:
        return listing
    sets = sets._replace(entries=np.empty(count, entries.dtype))
    _list_sets(entries, links, sets, root)
    n_trees = root.leaves["tree"][n_leaves]
    size["trees"], size["entries"] = n_trees + 1, count
    size["leaves"] = size["adjusted"] = n_leaves
    root.axes["has_sets"][:-1] = np.isin(root.axes["origin"][:-1], forest.links["feature"])
    return sets


@lean_kernel
def _list_sets(entries: np.ndarray, links: _Links, sets: Listing, root: Node) -> int:
    """List each leaf's runs on each feature, and count them. A leaf with none is ruled out."""
    for axis in range(len(sets.boxes)):
        sets.boxes[axis]["entries"] = 0
    first = end = count = signed(0)
    while first < len(entries):
        leaf = signed(entries[first]["leaf"])
        while end < len(entries) and entries[end]["leaf"] == leaf:
            _rule_out(entries[end], links, sets)
            end += 1
        for index in range(first, end):
            feature = links.feature[entries[index]["axis"]]
            if not links.is_listed[feature]:
                before, count = count, _list_runs(leaf, feature, links.steps, sets, count)
                links.is_listed[feature] = True
                if count == before:
                    root.adjusted[leaf] = DEAD
        first = end
    return count


@subkernel
def _rule_out(entry: np.void, links: _Links, sets: Listing) -> None:
    """Note the slots of its feature that an entry leaves out."""
    axis, feature, rank = entry["axis"], links.feature[entry["axis"]], sets.rank
    steps = links.steps[feature:]
    links.is_listed[feature] = False
    if axis == feature:
        steps[rank[sets.boxes[axis]["first"]]] += 1
        steps[entry["first"]] -= 1
        steps[entry["end"]] += 1
        steps[rank[sets.boxes[axis]["end"]]] -= 1
    for index in range(links.start[axis], links.start[axis + 1]):
        link = links.leaves[index]
        is_out = not entry["first"] <= rank[link["slot"]] < entry["end"]
        steps[rank[link["first"]]] += is_out
        steps[rank[link["end"]]] -= is_out


@subkernel
def _list_runs(leaf: int, feature: int, steps: np.ndarray, sets: Listing, count: int) -> int:
    """List the runs of a feature's slots that nothing rules out, and clear its steps."""
    box = sets.boxes[feature]
    first, end = signed(sets.rank[box["first"]]), signed(sets.rank[box["end"]])
    level, begun = 0, first
    for slot in range(first, end + 1):
        was_in = level == 0 and slot > first
        level += steps[unsigned(slot + feature)]
        steps[unsigned(slot + feature)] = 0
        if was_in and (level != 0 or slot == end):
            count = list_entry(sets, count, leaf, feature, INDEX(begun), INDEX(slot))
        begun = begun if was_in else slot
    return count
