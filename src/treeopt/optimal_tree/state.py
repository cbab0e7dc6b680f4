"""What the search keeps in memory: a stack of frames, each with a queue of intervals.

A *frame* looks for the cheapest tree on a set of rows. A *cut* is the number of those rows that a
split sends left, and an *interval* is a run of one feature's cuts that may still win.
"""

from typing import NamedTuple

import numpy as np

from treeopt.optimal_tree.lanes import Lanes
from treeopt.optimal_tree.sweep import Sweep
from treeopt.optimal_tree.tables import Tables

# A tree is its length, then its nodes in depth-first order: `feature << 32 | rank`, or these.
LEAF, STUMP = -1, -2  # STUMP stands for the best tree of at most one split

BEST = 2  # a level's best tree follows those of its two sides

# The stages of a frame: it tries trees of two levels, by TABLES or by SWEEPS, then DEEP ones. In
# FIRST and SECOND, the frame above it is solving one side of its `cut`.
TABLES, SWEEPS, DEEP, FIRST, SECOND = range(5)

# `State.counters`: the level in use, where level 0 stops in its queue, frames opened, and
# entries of orders visited.
LEVEL, END, OPENED, WORK = range(4)


def _record(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


# With W the cost of the weight before a cut, its left side costs at least `left` and
# `left_offset + W`, and its right side at least `right` and `right_offset - W`.
INTERVAL = _record(
    "feature",
    "first",  # the cuts that may still win, ends included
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
    "least",  # rows in a leaf
    "least_weight",  # in a leaf
    "size",  # rows
    "weight",
    "doomed",  # the cost of the doomed rows
    "best",  # the cost of the tree found, and until then the budget that it has to beat
    "floor",  # no tree that is yet to be tried costs less
    "key",
    "check",
    "usable",  # features that are not constant
    "head",  # the queue is a ring; its head is the interval being worked on
    "tail",  # with TABLES, these two count blocks instead
    "rank",  # of the split being solved
    "cut",
    "may_grow",  # whether that solve also bounds larger sides
    "side",  # being solved
    "budget",  # for that side
    "left",  # lower bounds on the sides of `cut`
    "right",
    "grown_left",  # lower bounds that also hold as a side grows within the interval
    "grown_right",
)


class State(NamedTuple):
    """One thread's search. Arrays are int64 unless noted; levels are those of the stack."""

    split_cost: int
    frames: np.ndarray  # (levels,) FRAME
    queues: np.ndarray  # (levels, a power of two) INTERVAL
    orders: np.ndarray  # (levels, features, rows)
    cumulative: np.ndarray  # (levels, features, rows + 1) W of each cut; empty without weights
    trees: np.ndarray  # (levels, 3, length) the trees of the two sides of `cut`, and the best
    cache: np.ndarray  # (0 or a power of two, CACHE_COLUMNS), shared by all threads
    totals: np.ndarray  # (classes,) scratch
    batch: np.ndarray  # (LANES,) INTERVAL: the interval of each lane
    ranks: np.ndarray  # (LANES,) the split of each lane
    costs: np.ndarray  # (2, 2, LANES) of each lane's sides: relaxed, and the best bound
    follows: np.ndarray  # (LANES + 1,) whether a lane cuts the same interval as the one before
    counters: np.ndarray  # (4,)
    lanes: Lanes
    sweep: Sweep
    tables: Tables
    table: np.ndarray  # (splits + 1, classes + 1) vectors
