"""Lists the leaves that a variant can reach, as boxes, and centres each tree on them."""

from typing import Any, NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, signed, subkernel
from treeopt.problem.structure import Forest
from treeopt.search.axes import Axes
from treeopt.search.node import INDEX, Node, record, unsigned
from treeopt.search.standard import Standard

# A node of a tree. The slots below `slot` go to the `lower` child; `axis` is -1 at a leaf.
_FORK = record(axis=np.int32, slot=INDEX, lower=INDEX, upper=INDEX)
_BOX = record(
    first=INDEX,  # the open slots that the path leaves an axis; the first and the last are open
    end=INDEX,
    uses=INDEX,  # forks on the path that divide it
    entries=INDEX,  # listed so far
)
_STEP = record(node=INDEX, first=INDEX, end=INDEX, is_right=bool)  # with its axis's box before it
_LISTED = record(leaf=INDEX, axis=INDEX, first=INDEX, end=INDEX)  # in the root's slots
SCORE = record(
    base=float,  # the score is this plus its centred leaves,
    low=float,  # which add up to at least this
    high=float,  # and at most this
)


class SlotForest(NamedTuple):
    """The standard forest, with thresholds on axes in place of splits."""

    root: np.ndarray
    forks: np.ndarray
    value: np.ndarray
    score: np.ndarray
    base: np.ndarray
    links: np.ndarray
    merged_score: int  # whose trees may be merged into the slots' values, or -1
    centres_on_best: bool  # or else on the value nearest to 0, which keeps the rows' sizes small


class Listing(NamedTuple):
    """The leaves' entries in the order in which they are found, and scratch space."""

    rank: np.ndarray  # (slots + 1,) the root's slots before each of the problem's
    boxes: np.ndarray  # (axes,) a held axis has one slot
    path: np.ndarray
    on_path: np.ndarray  # the axes that the path divides
    entries: np.ndarray
    centre: np.ndarray  # (trees,) what was taken off each tree's leaves
    scores: np.ndarray  # SCORE


def slot_forest(standard: Standard, axes: Axes) -> SlotForest:
    forest: Forest = standard.forest
    split, left = forest.split, np.arange(1, len(forest.right) + 1, dtype=np.int32)
    forks = np.empty(len(split), _FORK)
    forks["axis"] = np.append(axes.split_axis, -1)[split]
    forks["slot"] = np.append(axes.split_slot, 0)[split]
    is_flipped = np.append(axes.split_flipped, False)[split]
    forks["lower"] = np.where(is_flipped, forest.right, left)
    forks["upper"] = np.where(is_flipped, left, forest.right)
    # The bound on a softmax is exact only once all scores are constants.
    merged_score = -1 if len(standard.logits) else 0
    trees = forest.root, forks, forest.value, forest.score, forest.base
    return SlotForest(*trees, axes.links, merged_score, standard.is_unconstrained)


def new_listing(forest: SlotForest, root: Node, n_slots: int, n_entries: int) -> Listing:
    """For a root that has its axes, slots and point. Other axes are held at that point."""
    rank = np.zeros(n_slots + 1, INDEX)
    rank[root.slots["first"] + 1] = 1
    boxes = np.zeros(len(root.point), _BOX)
    boxes["first"], boxes["end"] = root.point, root.point + 1
    boxes["end"][root.axes["origin"][:-1]] = root.slots["first"][root.axes["slot"][1:] - 1] + 1
    depth = int(np.diff(forest.root).max(initial=0)) // 2 + 1
    return Listing(
        rank.cumsum(dtype=INDEX),
        boxes,
        np.empty(depth, _STEP),
        np.empty(depth, INDEX),
        np.empty(n_entries, _LISTED),
        np.empty(len(forest.score)),
        np.empty(len(forest.base), SCORE),
    )


@lean_kernel
def list_leaves(forest: SlotForest, listing: Listing, root: Node, size: np.void) -> None:
    """Write the root's trees and leaves, and how many of them and of entries there are.

    Entries for which the listing has no space are only counted.
    """
    for axis in range(len(listing.boxes)):
        listing.boxes[axis]["entries"] = 0
    for index in range(len(listing.scores)):
        score = listing.scores[index]
        score["base"], score["low"], score["high"] = forest.base[index], 0.0, 0.0
    n_trees = n_leaves = n_entries = signed(0)
    for tree in range(len(forest.score)):
        first = n_leaves
        n_leaves, n_entries = _walk(forest, tree, listing, root, n_leaves, n_entries)
        worst = best = root.leaves[first]["value"]
        for leaf in range(unsigned(first + 1), unsigned(n_leaves)):
            value = root.leaves[leaf]["value"]
            worst, best = value if value < worst else worst, value if value > best else best
        centre = listing.centre[tree] = best if forest.centres_on_best else min(max(worst, 0), best)
        score = listing.scores[forest.score[tree]]
        score["base"] += centre
        score["low"] += worst - centre
        score["high"] += best - centre
        for leaf in range(unsigned(first), unsigned(n_leaves)):
            root.adjusted[leaf] = root.leaves[leaf]["value"] = root.leaves[leaf]["value"] - centre
            root.leaves[leaf]["tree"] = n_trees
        own = root.trees[n_trees]
        own["leaf"], own["score"] = first, forest.score[tree]
        own["may_merge"] = forest.score[tree] == forest.merged_score
        is_decided = n_leaves == first + 1
        n_trees, n_leaves = n_trees + 1 - is_decided, n_leaves - is_decided
    size["trees"], size["leaves"], size["entries"] = n_trees, n_leaves, n_entries
    _list_links(forest, listing, root, size)
    root.trees[size["trees"]]["leaf"] = size["adjusted"] = size["leaves"]
    size["trees"] += 1


@subkernel
def _walk(
    forest: SlotForest, tree: int, listing: Listing, root: Node, n_leaves: int, n_entries: int
) -> tuple[int, int]:
    """List one tree's reachable leaves in depth-first order, and return the new counts."""
    boxes, path, rank = listing.boxes, listing.path, listing.rank
    node, depth, n_on_path = unsigned(forest.root[tree]), 0, 0
    while True:
        fork = forest.forks[node]
        while fork["axis"] >= 0:
            box = boxes[unsigned(fork["axis"])]
            if (box["first"] < fork["slot"]) & (fork["slot"] < box["end"]):
                break
            node = unsigned(fork["lower"] if box["end"] <= fork["slot"] else fork["upper"])
            fork = forest.forks[node]

        if fork["axis"] >= 0:  # Both children can be reached: go left first.
            box, step = boxes[unsigned(fork["axis"])], path[unsigned(depth)]
            step["node"], step["is_right"] = node, False
            step["first"], step["end"] = box["first"], box["end"]
            listing.on_path[unsigned(n_on_path)] = fork["axis"]
            depth, n_on_path = depth + 1, n_on_path + (box["uses"] == 0)
            box["uses"] += 1
            node = unsigned(node + 1)
        else:
            leaf = root.leaves[unsigned(n_leaves)]
            leaf["value"], leaf["origin"] = forest.value[node], node
            for k in range(n_on_path):
                box = boxes[listing.on_path[k]]
                first, end = rank[box["first"]], rank[box["end"]]
                n_entries = list_entry(listing, n_entries, n_leaves, listing.on_path[k], first, end)
            n_leaves += 1
            while True:  # Go up to the nearest fork whose right child is yet to come.
                if depth == 0:
                    return n_leaves, n_entries
                step = path[unsigned(depth - 1)]
                fork = forest.forks[step["node"]]
                box = boxes[unsigned(fork["axis"])]
                box["first"], box["end"] = step["first"], step["end"]
                if not step["is_right"]:
                    break
                box["uses"] -= 1
                depth, n_on_path = depth - 1, n_on_path - (box["uses"] == 0)
            step["is_right"], node = True, unsigned(max(fork["lower"], fork["upper"]))

        edge = rank[fork["slot"]]
        if node == fork["lower"]:
            box["end"] = root.slots[unsigned(edge - 1)]["first"] + 1
        else:
            box["first"] = root.slots[edge]["first"]


@subkernel
def _list_links(forest: SlotForest, listing: Listing, root: Node, size: np.void) -> None:
    """Add the linking trees of the extra axes on which some leaf has an entry."""
    rank, axis = listing.rank, -1
    for index in range(len(forest.links)):
        link = forest.links[index]
        first, end = rank[link["first"]], rank[link["end"]]
        if first == end or listing.boxes[link["axis"]]["entries"] == 0:
            continue
        if link["axis"] != axis:
            axis, tree = signed(link["axis"]), root.trees[size["trees"]]
            tree["leaf"], tree["score"], tree["may_merge"] = size["leaves"], 0, True
            size["trees"] += 1
        leaf, slot = root.leaves[size["leaves"]], rank[link["slot"]]
        leaf["value"] = root.adjusted[size["leaves"]] = 0.0
        leaf["tree"], leaf["origin"] = size["trees"] - 1, len(forest.forks) + index
        count = list_entry(
            listing, size["entries"], size["leaves"], INDEX(axis), slot, INDEX(slot + 1)
        )
        size["entries"] = list_entry(
            listing, count, size["leaves"], INDEX(link["feature"]), first, end
        )
        size["leaves"] += 1


@subkernel
def list_entry(listing: Listing, count: int, leaf: int, axis: Any, first: Any, end: Any) -> int:
    if count < len(listing.entries):
        entry = listing.entries[unsigned(count)]
        entry["leaf"], entry["axis"], entry["first"], entry["end"] = leaf, axis, first, end
    listing.boxes[axis]["entries"] += 1
    return count + 1
