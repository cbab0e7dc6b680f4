"""The part of some trees that allowed inputs can reach.

The walk keeps, for each feature, the *runs* of neighbouring cells that the path so far leaves it.
A split shares those runs out between its two sides, and a side that gets none is unreachable.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, subkernel
from treeopt.errors import InputError
from treeopt.problem.structure import Cells, Forest, Splits

DEPTH_FIRST = np.empty(0, np.int32)  # in place of `left`: the left child of node n is n + 1

MAX_NODES = 50_000_000

_FIRST_CAPACITY = 1024
_RUNS_AT_ONCE = 1 << 22  # after which the walk pauses, so that Ctrl-C is heard
_PAUSED, _PATH_FULL, _COPY_FULL = range(3)
_ROOT = -1  # in place of a node: the tree is yet to be entered

# Where the walk goes on: its tree and node, the tops of the forks and runs, and the nodes copied.
_Place = tuple[int, int, int, int, int]

_SLICE = np.dtype([("first", np.int32), ("end", np.int32)])
# A split on the path at which both sides are reachable. Its feature had the runs `before`, and its
# right side gets the runs `right`.
_FORK = np.dtype(
    [
        (name, np.int32)
        for name in (
            *("feature", "before_first", "before_end", "right_first", "right_end"),
            *("copy", "right_child"),  # its index in the copy; -1 once its right side is entered
        )
    ]
)


class Nodes(NamedTuple):
    """Trees with their nodes in any order. A subtree that several share is copied for each."""

    root: np.ndarray  # (trees,)
    left: np.ndarray  # (nodes,)
    right: np.ndarray  # (nodes,)
    split: np.ndarray  # (nodes,) index into Splits; -1 at a leaf


class Reached(NamedTuple):
    """The part of some `Nodes` that allowed inputs reach, in depth-first order."""

    root: np.ndarray  # (trees + 1,) a tree with one reachable leaf has no nodes
    right: np.ndarray  # (nodes,)
    origin: np.ndarray  # (nodes,) the node's index before
    decided: np.ndarray  # (trees,) the one reachable leaf's index before, or -1


class _Path(NamedTuple):
    """Where the walk stands."""

    allowed_below: np.ndarray  # (cells + 1,) the number of allowed cells before each
    runs: np.ndarray  # _SLICE of cells, each with an allowed one; a stack
    live: np.ndarray  # (features,) _SLICE of `runs`
    forks: np.ndarray  # _FORK; a stack


def reach(nodes: Nodes, cells: Cells, splits: Splits, allowed: np.ndarray) -> Reached:
    allowed_below = np.zeros(len(allowed) + 1, np.int32)
    allowed.cumsum(out=allowed_below[1:])
    trees = len(nodes.root)
    right, origin = np.empty((2, len(nodes.right)), np.int32)
    copy = Reached(np.zeros(trees + 1, np.int32), right, origin, np.empty(trees, np.int32))
    path, place = _new_path(cells, allowed_below, _FIRST_CAPACITY), (0, _ROOT, 0, 0, 0)
    while True:
        state, place = _copy_reachable(nodes, splits, path, copy, place)
        tree, count = place[0], place[-1]
        if tree == trees:
            return copy._replace(right=copy.right[:count].copy(), origin=copy.origin[:count])
        if state == _PAUSED:
            continue
        if state == _PATH_FULL:
            path = _new_path(cells, allowed_below, 8 * len(path.forks))
            place = tree, _ROOT, 0, 0, int(copy.root[tree])
        elif len(right) < MAX_NODES:
            right, origin = np.empty((2, min(8 * len(right), MAX_NODES)), np.int32)
            right[:count], origin[:count] = copy.right[:count], copy.origin[:count]
            copy = copy._replace(right=right, origin=origin)
        else:
            raise InputError(
                f"The model's splits on combinations of features come to over {MAX_NODES:,} nodes "
                "on single features. Fix some categorical features, or list fewer of their labels "
                "in `bounds`."
            )


def _new_path(cells: Cells, allowed_below: np.ndarray, capacity: int) -> _Path:
    """Feature i begins with run i, which holds all its cells."""
    features = len(cells.integer)
    runs, live = np.empty(features + capacity, _SLICE), np.empty(features, _SLICE)
    runs["first"][:features], runs["end"][:features] = cells.start[:-1], cells.start[1:]
    live["first"], live["end"] = np.arange(features), np.arange(1, features + 1)
    return _Path(allowed_below, runs, live, np.empty(capacity, _FORK))


def gather(
    reached: Reached, split: np.ndarray, value: np.ndarray, score: np.ndarray, base: np.ndarray
) -> Forest:
    """The reached trees as a forest, with the decided ones folded into `base`."""
    is_open = reached.decided < 0
    is_decided = ~is_open
    folded = np.bincount(score[is_decided], value[reached.decided[is_decided]], len(base))
    root = np.concatenate((reached.root[:-1][is_open], reached.root[-1:]))
    origin = reached.origin
    return Forest(
        root, reached.right, split.take(origin), value.take(origin), score[is_open], base + folded
    )


@lean_kernel
def _copy_reachable(
    nodes: Nodes, splits: Splits, path: _Path, copy: Reached, place: _Place
) -> tuple[int, _Place]:
    """Copy the reachable nodes from a place on. Say why it stopped, and where."""
    first, node, depth, top, count = place
    work = 0
    for tree in range(first, len(nodes.root)):
        if node == _ROOT:
            copy.root[tree], node, top = count, nodes.root[tree], len(path.live)
        while True:
            if count == len(copy.origin):
                return _COPY_FULL, (tree, node, depth, top, count)
            split = nodes.split[node]
            if split < 0:
                copy.origin[count], copy.right[count] = node, -1
                count, depth = count + 1, _last_open_fork(path, depth)
                if depth == 0:
                    break
                fork = path.forks[depth - 1]
                live = path.live[fork["feature"]]
                live["first"], live["end"] = fork["right_first"], fork["right_end"]
                copy.right[fork["copy"]], fork["copy"] = count, -1
                node, top = fork["right_child"], fork["right_end"]
                continue
            live = path.live[splits.feature[split]]
            most = live["end"] - live["first"] + splits.start[split + 1] - splits.start[split]
            if top + 2 * most > len(path.runs) or depth == len(path.forks):
                return _PATH_FULL, (tree, node, depth, top, count)
            if work > _RUNS_AT_ONCE:
                return _PAUSED, (tree, node, depth, top, count)
            work += most
            left_end, right_end = _share_runs(splits, split, path, top, top + most)
            left_child = nodes.left[node] if len(nodes.left) else node + 1
            if left_end == top or right_end == top + most:
                node = nodes.right[node] if left_end == top else left_child
                continue
            fork = path.forks[depth]
            fork["feature"], fork["copy"] = splits.feature[split], count
            fork["before_first"], fork["before_end"] = live["first"], live["end"]
            fork["right_first"], fork["right_end"] = top + most, right_end
            fork["right_child"], copy.origin[count] = nodes.right[node], node
            live["first"], live["end"] = top, left_end
            node, top, count, depth = left_child, right_end, count + 1, depth + 1
        copy.decided[tree] = -1
        if count == copy.root[tree] + 1:
            count -= 1
            copy.decided[tree] = node
        node = _ROOT
    copy.root[len(nodes.root)] = count
    return _PAUSED, (len(nodes.root), node, depth, top, count)


@subkernel
def _share_runs(splits: Splits, split: int, path: _Path, left: int, right: int) -> tuple[int, int]:
    """Write each side's runs to the stack, from `left` and `right` on; return where they end."""
    live, run, last = path.live[splits.feature[split]], splits.start[split], splits.start[split + 1]
    for position in range(live["first"], live["end"]):
        low, end = path.runs[position]["first"], path.runs[position]["end"]
        while low < end:
            while run < last and splits.end[run] <= low:
                run += 1
            high, is_left = end, False
            if run < last:
                is_left = splits.first[run] <= low
                edge = splits.end[run] if is_left else splits.first[run]
                high = edge if edge < high else high
            if path.allowed_below[high] > path.allowed_below[low]:
                piece = path.runs[left if is_left else right]
                piece["first"], piece["end"] = low, high
                left, right = left + is_left, right + (not is_left)
            low = high
    return left, right


@subkernel
def _last_open_fork(path: _Path, depth: int) -> int:
    """Leave the forks whose two sides are done, and return the depth that remains."""
    while depth > 0 and path.forks[depth - 1]["copy"] < 0:
        depth -= 1
        fork = path.forks[depth]
        live = path.live[fork["feature"]]
        live["first"], live["end"] = fork["before_first"], fork["before_end"]
    return depth
