"""What is left of the problem in one part of the search: some slots, and the leaves on them.

Every leaf is a box. An *entry* is its range on one axis. The entries of one tree on one axis are a
*group*, and their ends cut the axis into that group's *segments*. Groups, segments and entries are
sorted by axis, then by tree.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from treeopt.core.jit import subkernel

DEAD = -np.inf  # the value of what has been ruled out

# Indices are unsigned, which spares Numba's test for negative ones in the inner loops.
INDEX = np.uint32
unsigned: Callable[[Any], int] = np.uint64  # type: ignore[assignment]


def record(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


AXIS = record(
    origin=INDEX,  # its number among the problem's axes
    slot=INDEX,  # these four are where its part of each array begins
    group=INDEX,
    segment=INDEX,
    entry=INDEX,
    longest=INDEX,  # the most segments in one of its groups
    has_terms=bool,  # whether the master LP has a slope or an offset on it
    has_sets=bool,  # whether a leaf may have several entries on it; see `sets.py`
    low=float,  # what branching has left of its input, in the slots with a slope
    high=float,
)
SLOT = record(
    value=float,  # what it adds to score 0
    first=INDEX,  # the problem's slots that it stands for, ends included; one, without a slope
    last=INDEX,
    kind=INDEX,  # equal for neighbours that have the same slopes and offsets
    is_sloped=bool,
    is_alive=bool,
)
TREE = record(
    leaf=INDEX,  # its first
    score=INDEX,
    may_merge=bool,  # into the slots' values, once it varies along one axis only
)
LEAF = record(
    value=float,
    tree=INDEX,
    origin=INDEX,  # its node in the forest; the leaves of linking trees follow the last node
)
GROUP = record(tree=INDEX, segment=INDEX, entry=INDEX)
SEGMENT = record(first=INDEX, end=INDEX, group=INDEX)  # of slots
ENTRY = record(multiplier=float, leaf=INDEX, first=INDEX, end=INDEX, group=INDEX)  # of segments
PAIR = record(row_axis=INDEX, column_axis=INDEX, member=INDEX, message=INDEX)  # see `pairs.py`
DUAL = record(dual=float, share=float)  # `share` is a rival row's part in its softmax's tangent


class Node(NamedTuple):
    """`axes`, `trees`, `groups` and `pairs` end with an item that holds the other arrays' ends."""

    axes: np.ndarray  # AXIS
    slots: np.ndarray  # SLOT
    trees: np.ndarray  # TREE
    leaves: np.ndarray  # LEAF
    adjusted: np.ndarray  # (leaves,) the value plus the leaf's multipliers, or DEAD
    groups: np.ndarray  # GROUP
    segments: np.ndarray  # SEGMENT
    entries: np.ndarray  # ENTRY
    decided: np.ndarray  # (scores,) the sum of the trees and axes that are gone
    point: np.ndarray  # (the problem's axes,) int32: the slot of each axis that is gone
    duals: np.ndarray  # (rows,) DUAL
    pairs: np.ndarray  # PAIR; most nodes have none, and then no last item either
    members: np.ndarray  # (2 * members,) the groups of each on its pair's two axes
    pair_messages: np.ndarray

    @property
    def crowding(self) -> float:
        """How many trees share an axis, on average: a few in wide models, hundreds in narrow."""
        return len(self.groups) / len(self.axes)

    @property
    def nbytes(self) -> int:
        return 3000 + sum(part.nbytes for part in self)

    def cut_to(self, size: np.void) -> "Node":
        """The first items of each array, up to a MARK."""
        return Node(*(part[:end] for part, end in zip(self, size.item(), strict=True)))

    def with_slots(self, is_kept: np.ndarray) -> "Node":
        """The same node with the other slots ruled out."""
        slots = copied(self.slots)
        slots["is_alive"] &= is_kept
        return self._replace(slots=slots)


_TYPES: list[Any] = [AXIS, SLOT, TREE, LEAF, float, GROUP, SEGMENT, ENTRY, float, np.int32, DUAL]
_TYPES += [PAIR, INDEX, float]

# A position in each array of a node. A *pool* is a large node, which holds others between marks.
MARK = record(**dict.fromkeys(Node._fields, np.int64))


def empty_node(sizes: Iterable[int]) -> Node:
    return Node(*(np.empty(size, kind) for size, kind in zip(sizes, _TYPES, strict=True)))


def copied(records: np.ndarray) -> np.ndarray:
    """NumPy copies records field by field, which is many times slower than copying bytes."""
    return records.view(np.uint8).copy().view(records.dtype)


def copy_between(pool: Node, start: np.void, end: np.void) -> Node:
    spans = zip(pool, start.item(), end.item(), strict=True)
    return Node(*(copied(part[first:last]) for part, first, last in spans))


@subkernel
def between(pool: Node, start: np.void, end: np.void) -> Node:
    return Node(
        pool.axes[start["axes"] : end["axes"]],
        pool.slots[start["slots"] : end["slots"]],
        pool.trees[start["trees"] : end["trees"]],
        pool.leaves[start["leaves"] : end["leaves"]],
        pool.adjusted[start["adjusted"] : end["adjusted"]],
        pool.groups[start["groups"] : end["groups"]],
        pool.segments[start["segments"] : end["segments"]],
        pool.entries[start["entries"] : end["entries"]],
        pool.decided[start["decided"] : end["decided"]],
        pool.point[start["point"] : end["point"]],
        pool.duals[start["duals"] : end["duals"]],
        pool.pairs[start["pairs"] : end["pairs"]],
        pool.members[start["members"] : end["members"]],
        pool.pair_messages[start["pair_messages"] : end["pair_messages"]],
    )


@subkernel
def larger(a: float, b: float) -> float:
    return a if a > b else b  # One instruction, unlike `max`, which looks out for NaN.
