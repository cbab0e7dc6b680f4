"""What the search keeps in memory: a stack of frames, each with a queue of intervals.

A *frame* looks for the cheapest tree on a set of rows that costs less than a given *budget*. To try
a split, it solves each of the split's two *sides* in the frame above it. A *split point* is the
number of a frame's rows that a split sends left, and an *interval* is a run of one feature's split
points that may still give a better tree. Under a limit on the splits, a feature has an interval for
each way to share them between the sides.
"""

from typing import NamedTuple

import numpy as np

from treeopt.optimal_tree.lanes import Lanes
from treeopt.optimal_tree.sweep import Sweep
from treeopt.optimal_tree.tables import Tables

# A tree is its length, then its nodes in depth-first order: `feature << 32 | rank`, or these.
LEAF, STUMP = -1, -2  # STUMP stands for the best tree of at most one split

UNLIMITED = 2**62  # splits in a tree

BEST = 2  # a level's best tree follows those of its two sides

# The stages of a frame. It first tries trees of two levels, by TABLES or by SWEEPS, and then DEEP
# ones. In FIRST and SECOND, the frame above it is solving one side of its split `point`.
TABLES, SWEEPS, DEEP, FIRST, SECOND = range(5)

# `State.counters`: the level in use, where level 0 stops in its queue, frames opened, and
# entries of orders visited.
LEVEL, END, OPENED, WORK = range(4)


def _record(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


# An interval holds lower bounds on the two sides of all its split points. Let W be what it would
# cost to get every row before a point wrong. That point's left side costs at least `left` and
# `left_offset + W`, and its right side at least `right` and `right_offset - W`.
INTERVAL = _record(
    "feature",
    "splits",  # the most on the left side; the right side may have the rest of `side_splits`
    "first",  # the points that may still win, ends included
    "last",
    "low",  # the block of ranks that deep frames halve, ends included
    "high",
    "left",
    "right",
    "left_offset",
    "right_offset",
)
FRAME = _record(
    "stage",
    "depth",
    "splits",  # the most in its tree
    "side_splits",  # the most on both sides of its root together, at this stage
    "min_rows",  # in a leaf
    "min_weight",  # in a leaf
    "size",  # rows
    "weight",
    "unavoidable",  # the cost of its rows in any tree
    "best",  # the cost of the tree found, and until then the budget that it has to beat
    "floor",  # no tree that is yet to be tried costs less
    "key",  # two hashes of the rows, the depth and the other limits, for the cache
    "check",
    "usable",  # features that are not constant
    "head",  # the queue is a ring; its head is the interval being worked on
    "tail",  # with TABLES, these two count blocks instead
    "rank",  # of the split being solved
    "point",
    "bounds_larger",  # whether that solve also bounds the interval's larger sides
    "side",  # being solved
    "budget",  # for that side
    "left",  # lower bounds on the sides of `point`
    "right",
    "larger_left",  # lower bounds that also hold for those larger sides
    "larger_right",
)


class State(NamedTuple):
    """One thread's search. Arrays are int64 unless noted; levels are those of the stack."""

    split_cost: int
    frames: np.ndarray  # (levels,) FRAME
    queues: np.ndarray  # (levels, a power of two) INTERVAL
    orders: np.ndarray  # (levels, features, rows)
    cumulative: np.ndarray  # (levels, features, rows + 1) W of each point; empty without weights
    trees: np.ndarray  # (levels, 3, length) the trees of the two sides of `point`, and the best
    cache: np.ndarray  # (0 or a power of two, CACHE_COLUMNS), shared by all threads
    totals: np.ndarray  # (classes,) scratch
    batch: np.ndarray  # (LANES,) INTERVAL: the interval of each lane
    ranks: np.ndarray  # (LANES,) the split of each lane
    costs: np.ndarray  # (2, 2, LANES) of each lane's sides: relaxed, and the best bound
    follows: np.ndarray  # (LANES + 1,) whether a lane is in the same interval as the one before
    counters: np.ndarray  # indexed by LEVEL, END, OPENED and WORK
    lanes: Lanes
    sweep: Sweep
    tables: Tables
    table: np.ndarray  # (splits + 1, classes + 1) vectors
