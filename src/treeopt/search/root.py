"""Builds the first node of a search: its slots from a variant, and the rest from a listing."""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, signed, subkernel
from treeopt.search.axes import Axes
from treeopt.search.leaves import Listing, SlotForest
from treeopt.search.node import (
    AXIS,
    ENTRY,
    GROUP,
    INDEX,
    SEGMENT,
    SLOT,
    Node,
    empty_node,
    record,
    unsigned,
)
from treeopt.search.standard import Standard
from treeopt.search.terms import Terms

# An *edge* is where one of a group's segments ends.
_EDGE = record(slot=INDEX, group=INDEX, segment=INDEX)  # `segment` is the one after it
_BY_SLOT = record(group=np.int32, edge=np.int32, count=INDEX)  # the latest edge here; how many


class EdgeSort(NamedTuple):
    """Scratch space for a counting sort of one axis's edges."""

    edges: np.ndarray
    order: np.ndarray
    slots: np.ndarray
    filled: np.ndarray  # (groups,) the next segment of each


def begin_root(
    standard: Standard, axes: Axes, is_open: np.ndarray, terms: Terms, values: np.ndarray | None
) -> Node:
    """A root with the open slots, and space for all trees and leaves.

    `values` are the cells' own values if there are no constraints. An axis with no open slot is
    held, and one with a single slot and no terms is settled: neither is in the root.
    """
    n_cells, starts = len(terms.low), axes.start[:-1]
    has_term = np.zeros(len(is_open), bool)
    if values is None:
        has_term[:n_cells] = terms.slope.any(axis=0) | terms.offset.any(axis=0)
    has_terms = np.logical_or.reduceat(has_term, starts)
    counts = np.add.reduceat(is_open, starts, dtype=np.int64)
    is_kept = (counts > 1) | has_terms
    origins = np.flatnonzero(is_kept)
    kept = np.flatnonzero(is_open & is_kept.repeat(np.diff(axes.start)))

    table = np.zeros(len(origins) + 1, AXIS)
    table["origin"][:-1], table["has_terms"][:-1] = origins, has_terms[origins]
    table["slot"][1:], table["low"], table["high"] = counts[origins].cumsum(), -np.inf, np.inf
    slots = np.zeros(len(kept), SLOT)
    slots["first"], slots["last"], slots["is_alive"] = kept, kept, True
    cell = kept[kept < n_cells]
    if values is None:
        both = np.vstack([terms.slope[:, cell], terms.offset[:, cell]])
        slots["kind"][1 : len(cell)] = (both[:, 1:] != both[:, :-1]).any(axis=0).cumsum()
        slots["is_sloped"][: len(cell)] = both[: len(terms.slope)].any(axis=0)
    else:
        slots["value"][: len(cell)] = values[cell]

    n_trees = len(standard.forest.score) + len(starts) + 1
    n_leaves = len(standard.forest.right) // 2 + n_trees + len(axes.links)
    n_rows, n_scores = standard.weights.shape
    sizes = 0, 0, n_trees, n_leaves, n_leaves, 0, 0, 0, n_scores, len(starts), n_rows, 0, 0, 0
    root = empty_node(sizes)
    root.decided[:] = 0.0
    root.point[:] = np.append(np.flatnonzero(is_open), 0)[counts.cumsum() - counts]
    return root._replace(axes=table, slots=slots)


def with_space_for(root: Node, forest: SlotForest, n_entries: int) -> tuple[Node, EdgeSort]:
    """The root with space for so many entries, and for their groups and segments."""
    n_forks = len(forest.forks) // 2
    n_groups = min(n_entries, n_forks + 2 * len(root.point)) + 2
    n_segments = min(3 * n_entries, 2 * n_forks + 2 * len(forest.links)) + 1
    if root.axes["has_sets"].any():
        n_segments = min(3 * n_entries, len(forest.score) * len(root.slots)) + 1
    root = root._replace(
        groups=np.empty(n_groups, GROUP),
        segments=np.empty(n_segments, SEGMENT),
        entries=np.empty(n_entries, ENTRY),
    )
    by_slot = np.empty(len(root.slots) + 1, _BY_SLOT)
    edges, order = np.empty(n_segments, _EDGE), np.empty(n_segments, INDEX)
    return root, EdgeSort(edges, order, by_slot, np.empty(n_groups, INDEX))


@lean_kernel
def fill_root(listing: Listing, sort: EdgeSort, root: Node, size: np.void) -> None:
    """Sort the listed entries by axis, make their groups and segments, and complete `size`."""
    count = 0
    for axis in range(len(root.axes) - 1):
        box = listing.boxes[root.axes[axis]["origin"]]
        count, root.axes[axis]["entry"], box["entries"] = count + box["entries"], count, count
    root.axes[-1]["entry"] = count
    for index in range(size["entries"]):
        listed = listing.entries[index]
        box = listing.boxes[listed["axis"]]
        entry = root.entries[box["entries"]]
        entry["leaf"], entry["first"], entry["end"] = listed["leaf"], listed["first"], listed["end"]
        entry["multiplier"] = 0.0
        box["entries"] += 1

    for axis in range(len(root.axes) - 1):
        start, stop = root.axes[axis], root.axes[axis + 1]
        _find_edges(root, start, stop, sort)
        _make_segments(root, start, stop, sort)
    end = root.axes[-1]
    root.groups[end["group"]]["segment"], root.groups[end["group"]]["entry"] = end["segment"], count
    size["groups"], size["segments"] = end["group"] + 1, end["segment"]


@subkernel
def _find_edges(root: Node, start: np.void, stop: np.void, sort: EdgeSort) -> None:
    """Make one axis's groups, and list their distinct edges.

    An entry's ends become numbers of edges, counted from 1. The axis's first slot is no edge, and
    has the number 0.
    """
    for slot in range(start["slot"], stop["slot"] + 1):
        by_slot = sort.slots[unsigned(slot)]
        by_slot["group"], by_slot["edge"], by_slot["count"] = -1, 0, 0
    group, count, tree = signed(start["group"]) - 1, signed(start["segment"]), -1
    for index in range(start["entry"], stop["entry"]):
        entry, ahead = root.entries[index], root.groups[unsigned(group + 1)]
        own_tree = signed(root.leaves[entry["leaf"]]["tree"])
        ahead["tree"], ahead["segment"], ahead["entry"] = own_tree, count, index
        group, tree = group + (own_tree != tree), own_tree
        sort.slots[start["slot"]]["group"] = entry["group"] = group
        entry["first"], count = _note_edge(sort, entry["first"], group, count)
        entry["end"], count = _note_edge(sort, entry["end"], group, count)
        count = _note_edge(sort, stop["slot"], group, count)[1]
    stop["group"], stop["segment"] = group + 1, count


@subkernel
def _note_edge(sort: EdgeSort, slot: int, group: int, count: int) -> tuple[int, int]:
    """List the group's edge at a slot, unless it is listed. Return its number and the new count."""
    by_slot, edge = sort.slots[slot], sort.edges[unsigned(count)]
    is_new = by_slot["group"] != group
    number = count + 1 if is_new else signed(by_slot["edge"])
    edge["slot"], edge["group"], by_slot["group"], by_slot["edge"] = slot, group, group, number
    return number, count + is_new


@subkernel
def _make_segments(root: Node, start: np.void, stop: np.void, sort: EdgeSort) -> None:
    """Sort one axis's edges into its groups' segments, and make the entries refer to those."""
    for index in range(start["segment"], stop["segment"]):
        sort.slots[sort.edges[index]["slot"]]["count"] += 1
    position = signed(start["segment"])
    for slot in range(start["slot"], stop["slot"] + 1):
        by_slot = sort.slots[unsigned(slot)]
        position, by_slot["count"] = position + by_slot["count"], position
    for index in range(start["segment"], stop["segment"]):
        by_slot = sort.slots[sort.edges[index]["slot"]]
        sort.order[by_slot["count"]] = index
        by_slot["count"] += 1

    for group in range(start["group"], stop["group"]):
        sort.filled[group] = root.groups[group]["segment"]
    longest, end = 1, signed(stop["segment"])
    for group in range(signed(stop["group"]) - 1, signed(start["group"]) - 1, -1):
        longest, end = max(longest, end - sort.filled[group]), signed(sort.filled[group])
    start["longest"] = longest
    for index in range(start["segment"], stop["segment"]):
        edge = sort.edges[sort.order[index]]
        segment = root.segments[sort.filled[edge["group"]]]
        segment["end"], segment["group"] = edge["slot"], edge["group"]
        edge["segment"] = sort.filled[edge["group"]] = sort.filled[edge["group"]] + 1
    first = start["slot"]
    for index in range(start["segment"], stop["segment"]):
        segment = root.segments[index]
        segment["first"] = first
        first = start["slot"] if segment["end"] == stop["slot"] else segment["end"]
    for index in range(start["entry"], stop["entry"]):
        entry = root.entries[index]
        inner = sort.edges[unsigned(max(signed(entry["first"]) - 1, 0))]["segment"]
        entry["first"] = inner if entry["first"] else root.groups[entry["group"]]["segment"]
        entry["end"] = sort.edges[unsigned(entry["end"] - 1)]["segment"]
