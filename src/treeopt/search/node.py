"""What is left of the problem in one part of the search, and how it is made smaller."""

from typing import NamedTuple

import numpy as np

from treeopt.jit import kernel

DEAD = -np.inf

# The columns of Node.axes: where each axis's part of the other arrays begins, and its root axis.
SLOT, GROUP, SEGMENT, ENTRY, ORIGIN = range(5)


class Node(NamedTuple):
    """Leaves as boxes, with the multipliers of the sweep bound. Indices are uint32.

    An *entry* is a leaf's range on one axis. The entries of one tree on one axis are a *group*,
    whose ends cut the axis into *segments*. All three are sorted by axis, then by tree.
    """

    axes: np.ndarray  # (axes + 1, 5)
    slot_origin: np.ndarray  # (slots,) a root slot that this one stands for
    trees: np.ndarray  # (trees + 1, 2): first leaf, the score that the tree adds to
    leaf_origin: np.ndarray  # (leaves,) the leaf's node in the forest; links follow its last node
    value: np.ndarray  # (leaves,)
    worth: np.ndarray  # (leaves,) value plus multipliers; DEAD once ruled out
    groups: np.ndarray  # (groups + 1, 3): tree, first segment, first entry
    segments: np.ndarray  # (segments, 3): first and end slot, group
    entries: np.ndarray  # (entries, 3): leaf, first and end segment
    multiplier: np.ndarray  # (entries,) at most 0
    decided: np.ndarray  # (scores,) the sum of the trees that are down to one leaf and gone
    point: np.ndarray  # (root axes,) a root slot; final for the axes that are gone

    @property
    def nbytes(self) -> int:
        """An estimate that allows for the spare room behind the arrays."""
        sizes = 20 * len(self.entries) + 32 * len(self.segments) + 40 * len(self.value)
        return 3000 + sizes + 30 * len(self.slot_origin) + 4 * len(self.point)


def shrink(node: Node, alive: np.ndarray, pinned: np.ndarray) -> Node | None:
    """A copy without dead leaves and slots, or None if no input is left.

    Slots that no leaf tells apart are merged, and an axis that is down to one slot is dropped,
    except for the root axes that `pinned` marks.
    """
    possible, smaller = _shrink(node, alive, pinned)
    return smaller if possible else None


@kernel
def _shrink(node: Node, alive: np.ndarray, pinned: np.ndarray) -> tuple[bool, Node]:
    axes, trees, groups = node.axes, node.trees, node.groups
    segments, entries, multiplier = node.segments, node.entries, node.multiplier
    n_slots, n_leaves = len(alive), len(node.value)
    rank = np.empty(n_slots + 1, np.uint32)
    rank[0] = 0
    for slot in range(n_slots):
        rank[slot + 1] = rank[slot] + alive[slot]

    # Find the leaves that keep some slot of every entry, and count the entries that still restrict.
    live, restricting = np.empty(n_leaves, np.uint32), np.empty(n_leaves, np.uint32)
    for leaf in range(n_leaves):
        live[leaf], restricting[leaf] = node.worth[leaf] > DEAD, 0
    restricts = np.empty(len(entries), np.uint32)
    for axis in range(len(axes) - 1):
        first, end = rank[axes[axis, SLOT]], rank[axes[axis + 1, SLOT]]
        if first == end:
            return False, node
        for entry in range(axes[axis, ENTRY], axes[axis + 1, ENTRY]):
            leaf = entries[entry, 0]
            low = rank[segments[entries[entry, 1], 0]]
            high = rank[segments[entries[entry, 2] - 1, 1]]
            restricts[entry] = (low > first) | (high < end)
            live[leaf] &= low < high
            restricting[leaf] += restricts[entry]

    new_trees, tree_index = np.empty((len(trees), 2), np.uint32), np.empty(len(trees), np.uint32)
    leaf_index, leaf_origin = np.empty(n_leaves, np.uint32), np.empty(n_leaves + 1, np.uint32)
    value, worth = np.empty(n_leaves + 1, np.float64), np.empty(n_leaves + 1, np.float64)
    decided = np.empty(len(node.decided), np.float64)
    for score in range(len(decided)):
        decided[score] = node.decided[score]
    n_trees = n_leaves = n_entries = 0
    for tree in range(len(trees) - 1):
        first_leaf, first_entry = n_leaves, n_entries
        for leaf in range(trees[tree, 0], trees[tree + 1, 0]):
            leaf_index[leaf], leaf_origin[n_leaves] = n_leaves, node.leaf_origin[leaf]
            value[n_leaves] = worth[n_leaves] = node.value[leaf]
            n_leaves += live[leaf]
            n_entries += np.int64(live[leaf] * restricting[leaf])
        if n_leaves == first_leaf:
            return False, node
        if n_entries == first_entry:  # Leaves are disjoint, so this is the tree's only one.
            n_leaves = first_leaf
            decided[trees[tree, 1]] += value[first_leaf]
        else:
            tree_index[tree] = n_trees
            new_trees[n_trees, 0], new_trees[n_trees, 1] = first_leaf, trees[tree, 1]
            n_trees += 1
    new_trees[n_trees, 0], new_trees[n_trees, 1] = n_leaves, 0

    new_axes, slot_origin = np.empty((len(axes), 5), np.uint32), np.empty(n_slots, np.uint32)
    new_groups = np.empty((min(len(groups), n_entries + 1), 3), np.uint32)
    new_segments = np.empty((min(len(segments), 3 * n_entries) + 1, 3), np.uint32)
    new_entries = np.empty((n_entries + 1, 3), np.uint32)
    new_multiplier = np.empty(n_entries + 1, np.float64)
    point = np.empty(len(node.point), np.uint32)
    for axis in range(len(point)):
        point[axis] = node.point[axis]
    # Both hold a flag at first, and then the new index: by rank, and by old segment.
    slot_index, segment_index = np.empty(n_slots + 1, np.uint32), np.empty(n_slots + 2, np.uint32)
    n_axes = n_slots = n_groups = n_segments = n_entries = 0
    for axis in range(len(axes) - 1):
        origin = axes[axis, ORIGIN]
        first, end = rank[axes[axis, SLOT]], rank[axes[axis + 1, SLOT]]
        for slot in range(first, end):
            slot_index[slot] = pinned[origin]
        new_axes[n_axes, SLOT], new_axes[n_axes, GROUP] = n_slots, n_groups
        new_axes[n_axes, SEGMENT], new_axes[n_axes, ENTRY] = n_segments, n_entries
        new_axes[n_axes, ORIGIN] = origin
        for group in range(axes[axis, GROUP], axes[axis + 1, GROUP]):
            first_segment, end_segment = np.int64(groups[group, 1]), np.int64(groups[group + 1, 1])
            for segment in range(end_segment - first_segment + 1):
                segment_index[segment] = 0
            first_entry, shift = n_entries, 0.0
            for entry in range(groups[group, 2], groups[group + 1, 2]):
                leaf = entries[entry, 0]
                keep = live[leaf] & restricts[entry]
                low, high = entries[entry, 1] - first_segment, entries[entry, 2] - first_segment
                segment_index[low] |= keep
                segment_index[high] |= keep
                new_entries[n_entries, 0] = leaf_index[leaf]
                new_entries[n_entries, 1], new_entries[n_entries, 2] = low, high
                new_multiplier[n_entries] = multiplier[entry]
                n_entries += keep
                shift = min(shift, multiplier[entry] * (live[leaf] ^ keep))
            if n_entries == first_entry:
                continue
            new_groups[n_groups, 0] = tree_index[groups[group, 0]]
            new_groups[n_groups, 1], new_groups[n_groups, 2] = n_segments, first_entry
            segment_index[0], edge = n_segments, first
            for segment in range(first_segment, end_segment):
                after, next_edge = segment + 1 - first_segment, rank[segments[segment, 1]]
                ends_here = (next_edge > edge) & ((segment_index[after] > 0) | (next_edge == end))
                new_segments[n_segments, 0], new_segments[n_segments, 1] = edge, next_edge
                new_segments[n_segments, 2] = n_groups
                slot_index[next_edge] |= ends_here
                n_segments += ends_here
                edge = next_edge if ends_here else edge
                segment_index[after] = n_segments
            # An entry that stopped restricting loses its multiplier; moving the others with it
            # keeps the bound from rising.
            for entry in range(first_entry, n_entries):
                new_entries[entry, 1] = segment_index[new_entries[entry, 1]]
                new_entries[entry, 2] = segment_index[new_entries[entry, 2]]
                new_multiplier[entry] = min(new_multiplier[entry] - shift, 0.0)
                worth[new_entries[entry, 0]] += new_multiplier[entry]
            n_groups += 1

        slot_index[first] = 1
        for slot in range(axes[axis, SLOT], axes[axis + 1, SLOT]):
            if alive[slot] and slot_index[rank[slot]]:
                slot_index[rank[slot]], slot_origin[n_slots] = n_slots, node.slot_origin[slot]
                n_slots += 1
        slot_index[end] = n_slots
        for segment in range(new_axes[n_axes, SEGMENT], n_segments):
            new_segments[segment, 0] = slot_index[new_segments[segment, 0]]
            new_segments[segment, 1] = slot_index[new_segments[segment, 1]]
        point[origin] = slot_origin[new_axes[n_axes, SLOT]]
        if pinned[origin] or n_groups > new_axes[n_axes, GROUP]:
            n_axes += 1
        else:
            n_slots -= 1

    new_axes[n_axes, SLOT], new_axes[n_axes, GROUP] = n_slots, n_groups
    new_axes[n_axes, SEGMENT], new_axes[n_axes, ENTRY] = n_segments, n_entries
    new_groups[n_groups, 1], new_groups[n_groups, 2] = n_segments, n_entries
    return True, Node(
        new_axes[: n_axes + 1],
        slot_origin[:n_slots],
        new_trees[: n_trees + 1],
        leaf_origin[:n_leaves],
        value[:n_leaves],
        worth[:n_leaves],
        new_groups[: n_groups + 1],
        new_segments[:n_segments],
        new_entries[:n_entries],
        new_multiplier[:n_entries],
        decided,
        point,
    )
