"""Trees as flat arrays, with the one split rule that every library is reduced to."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from treeopt.core.jit import kernel, lean_kernel, subkernel


class Trees(NamedTuple):
    """Indices are int32 and numbers float64. Nodes that no root leads to are ignored.

    Each tree's nodes are one block that begins with its root. Several splits of a tree may share a
    child. A split sends an input x left if, taking the first case that applies:

    - x is NaN: `missing_left`
    - the feature is categorical: `subsets[subset + code of x]`
    - `hole >= 0` and x lies within `holes[hole]`, ends included: `hole_left`
    - otherwise: `x <= threshold`
    """

    root: np.ndarray  # (trees,)
    score: np.ndarray  # (trees,) the tree adds its `value` row to the scores from this one on
    left: np.ndarray  # (nodes,) -1 at a leaf
    right: np.ndarray  # (nodes,) -1 at a leaf
    feature: np.ndarray  # (nodes,) 0 at a leaf
    threshold: np.ndarray  # (nodes,) may be infinite
    missing_left: np.ndarray  # (nodes,) bool
    subset: np.ndarray  # (nodes,) offset into `subsets`; -1 unless the feature is categorical
    hole: np.ndarray  # (nodes,) index into `holes`, or -1
    hole_left: np.ndarray  # (nodes,) bool
    value: np.ndarray  # (nodes, width) with every weight included, 0 at a split; width 1 or all
    subsets: np.ndarray  # bool; for each categorical split, one flag per category of its feature
    holes: np.ndarray  # (holes, 2) ranges of numbers that are routed apart, as if missing


NODE_FIELDS = Trees._fields[2:-2]
_MIXER = 0x5851F42D4C957F2D  # a large odd factor, which spreads the bits of a hash


def assemble(
    sizes: np.ndarray | Sequence[int],
    *,
    left: np.ndarray,
    right: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    missing_left: np.ndarray,
    value: np.ndarray,
    score: np.ndarray | None = None,
) -> Trees:
    """Trees with plain numeric splits, from node arrays in which each tree counts from 0.

    A negative `left` marks a leaf. Entries that mean nothing for a node may hold anything.
    """
    sizes = np.asarray(sizes, np.int32)
    root = np.cumsum(sizes, dtype=np.int32) - sizes
    shift = np.repeat(root + 1, sizes)
    is_split = left >= 0
    value = np.array(value[:, None] if value.ndim == 1 else value, np.float64, order="C")
    # Products with the mask are several times quicker than `where`, which mispredicts branches.
    # On the bits, they also clear a NaN.
    value.view(np.int64)[...] *= ~is_split[:, None]
    return Trees(
        root=root,
        score=np.zeros(len(root), np.int32) if score is None else np.array(score, np.int32),
        left=np.add(left, shift, dtype=np.int32, casting="unsafe") * is_split - 1,
        right=np.add(right, shift, dtype=np.int32, casting="unsafe") * is_split - 1,
        feature=np.multiply(feature, is_split, dtype=np.int32, casting="unsafe"),
        threshold=np.ascontiguousarray(threshold, np.float64),
        missing_left=missing_left.astype(bool),
        subset=np.full(len(left), -1, np.int32),
        hole=np.full(len(left), -1, np.int32),
        hole_left=np.zeros(len(left), bool),
        value=value,
        subsets=np.zeros(0, bool),
        holes=np.zeros((0, 2)),
    )


def tree_sizes(trees: Trees) -> np.ndarray:
    return np.diff(trees.root, append=len(trees.left))


def first_trees(trees: Trees, count: int) -> Trees:
    end = trees.root[count] if count < len(trees.root) else len(trees.left)
    nodes = {name: getattr(trees, name)[:end] for name in NODE_FIELDS}
    return trees._replace(root=trees.root[:count], score=trees.score[:count], **nodes)


def join(parts: Sequence[Trees]) -> Trees:
    """All the trees of parts that share their features, scores and width."""
    shifted = []
    nodes = flags = holes = 0
    for part in parts:
        shifts = {"root": nodes, "left": nodes, "right": nodes, "subset": flags, "hole": holes}
        indices = {name: getattr(part, name) for name in shifts}
        moved = {name: np.where(i < 0, i, i + shifts[name]) for name, i in indices.items()}
        shifted.append(part._replace(**moved))
        nodes += len(part.left)
        flags += len(part.subsets)
        holes += len(part.holes)
    return Trees(*map(np.concatenate, zip(*shifted, strict=True)))


def splits_by_feature(trees: Trees, nodes: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each feature that some of these nodes split on, with those nodes in their order."""
    nodes = nodes[trees.feature[nodes].argsort(kind="stable")]
    features, firsts = np.unique(trees.feature[nodes], return_index=True)
    return list(zip(features.tolist(), np.split(nodes, firsts)[1:], strict=True))


def with_subsets(trees: Trees, groups: Iterable[tuple[np.ndarray, np.ndarray]]) -> Trees:
    """Make splits categorical. A group is some nodes, and which codes go left: (nodes, codes)."""
    subset, hole, threshold = trees.subset.copy(), trees.hole.copy(), trees.threshold.copy()
    parts, count = [trees.subsets], len(trees.subsets)
    for nodes, flags in groups:
        subset[nodes] = count + flags.shape[1] * np.arange(len(nodes))
        hole[nodes], threshold[nodes] = -1, 0.0
        parts.append(flags.ravel())
        count += flags.size
    subsets = np.concatenate(parts)
    return trees._replace(subset=subset, hole=hole, threshold=threshold, subsets=subsets)


def with_missing_hole(trees: Trees, where: np.ndarray, hole: tuple[float, float]) -> Trees:
    """Route the numbers within `hole` like NaN, at the nodes of the mask `where`."""
    return trees._replace(
        hole=where.astype(np.int32) - 1, hole_left=trees.missing_left, holes=np.array([hole])
    )


def leaf_extent(trees: Trees) -> tuple[np.ndarray, np.ndarray]:
    """Each tree's least and greatest leaf, both of shape (trees, width)."""
    leaves = np.flatnonzero(trees.left < 0)
    values, first = trees.value.take(leaves, axis=0), leaves.searchsorted(trees.root)
    return np.minimum.reduceat(values, first), np.maximum.reduceat(values, first)


@subkernel
def _goes_left(trees: Trees, node: int, x: float) -> bool:
    if np.isnan(x):
        return trees.missing_left[node]
    if trees.subset[node] >= 0:
        return trees.subsets[trees.subset[node] + int(x)]
    hole = trees.hole[node]
    if hole >= 0 and trees.holes[hole, 0] <= x <= trees.holes[hole, 1]:
        return trees.hole_left[node]
    return x <= trees.threshold[node]


@kernel
def _fill_sides(trees: Trees, nodes: np.ndarray, x: np.ndarray, left: np.ndarray) -> None:
    for i in range(len(nodes)):
        row = i if len(x) > 1 else 0
        for j in range(x.shape[1]):
            left[i, j] = _goes_left(trees, nodes[i], x[row, j])


@kernel
def add_leaves(trees: Trees, encoded: np.ndarray, scores: np.ndarray) -> None:
    """Add to each row of `scores` the leaves that the same row of `encoded` reaches."""
    left, right, feature = trees.left, trees.right, trees.feature
    for tree in range(len(trees.root)):
        for row in range(len(encoded)):
            node = trees.root[tree]
            while left[node] >= 0:
                x = encoded[row, feature[node]]
                node = left[node] if _goes_left(trees, node, x) else right[node]
            for column in range(trees.value.shape[1]):
                scores[row, trees.score[tree] + column] += trees.value[node, column]


def goes_left(trees: Trees, nodes: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Whether each split sends each encoded input left, shape (nodes, inputs).

    `x` is one row of inputs for all the nodes, or has a row for each.
    """
    x = np.array(x, np.float64, order="C", ndmin=2)
    left = np.empty((len(nodes), x.shape[1]), bool)
    _fill_sides(trees, nodes.astype(np.int32), x, left)
    return left


def distinct_splits(trees: Trees, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One of the numeric `nodes` for each distinct split, and each node's index among those.

    They are in order of feature and threshold. A forest repeats most of its splits many times, so
    only the distinct ones are sorted.
    """
    slots = np.full(1 << (2 * len(nodes)).bit_length(), -1, np.int32)
    examples, index = np.empty((2, len(nodes)), np.intp)
    count = _hash_splits(trees, trees.threshold.view(np.int64), nodes, slots, examples, index)
    order = trees.threshold[examples[:count]].argsort()
    order = order[trees.feature[examples[order]].argsort(kind="stable")]
    rank = np.empty(count, np.intp)
    rank[order] = np.arange(count)
    return examples[order], rank[index]


@subkernel
def _routing(trees: Trees, node: int) -> int:
    """All that a numeric split depends on but its threshold, as one number."""
    sides = 2 * trees.missing_left[node] + (trees.hole_left[node] and trees.hole[node] >= 0)
    return (trees.feature[node] * (len(trees.holes) + 1) + trees.hole[node] + 1) * 4 + sides


@lean_kernel
def _hash_splits(
    trees: Trees,
    bits: np.ndarray,
    nodes: np.ndarray,
    slots: np.ndarray,
    examples: np.ndarray,
    index: np.ndarray,
) -> int:
    """Fill `examples` and `index`, and count the former. `slots` is a hash table of examples."""
    count, last = 0, len(slots) - 1
    for i in range(len(nodes)):
        threshold, routing = bits[nodes[i]], _routing(trees, nodes[i])
        slot = ((threshold ^ threshold >> 32) * _MIXER + routing) * _MIXER >> 32 & last
        while slots[slot] >= 0:
            seen = examples[slots[slot]]
            if bits[seen] == threshold and _routing(trees, seen) == routing:
                break
            slot = (slot + 1) & last
        if slots[slot] < 0:
            slots[slot], examples[count] = count, nodes[i]
            count += 1
        index[i] = slots[slot]
    return count
