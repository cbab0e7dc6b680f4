"""Growing a tree one split at a time: CART's, and the stumps that end a tree of the search."""

from typing import Any, NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, subkernel
from treeopt.optimal_tree.dataset import ROW, Dataset, add_row, weigh_leaf
from treeopt.optimal_tree.squares import VALUE, Squares
from treeopt.optimal_tree.state import LEAF, STUMP

# A *plan* lists a tree's nodes in depth-first order. Each is a split, LEAF, STUMP, or `CART - d`
# for CART's tree of depth d.
CART = -4
_PLANNED = -3  # stands for the plan's next node

# A node that is yet to be grown. Its rows are `order[feature, begin:end]`, and unless it is a leaf
# they are in that range for every other feature too.
_PENDING = np.dtype([(name, np.int64) for name in ("node", "feature", "begin", "end")])


class MinLeaf(NamedTuple):
    """The least that a leaf must hold."""

    rows: int
    weight: int


class _Scratch(NamedTuple):
    stack: np.ndarray  # (depth + 2,) _PENDING
    by_row: np.ndarray  # (rows,)
    totals: np.ndarray  # (classes,) the sums of a node, by label
    left: np.ndarray  # (classes,) those left of a split


def grow(
    data: Dataset, order: np.ndarray, min_leaf: MinLeaf, plan: np.ndarray, depth: int
) -> np.ndarray:
    """For each node, in depth-first order: its split or LEAF, and the loss of a leaf there."""
    rows = order.shape[1]
    nodes = np.empty((2 * min(2**depth, rows), 2), np.int64)
    weights = np.empty((2, data.classes), np.int64)
    scratch = _Scratch(np.empty(depth + 2, _PENDING), np.empty(rows, np.int64), *weights)
    return nodes[: _grow(data, data.squares, order.copy(), min_leaf, plan, nodes, scratch)]


@lean_kernel
def _grow(
    data: Dataset,
    squares: Squares | None,
    order: np.ndarray,
    min_leaf: MinLeaf,
    plan: np.ndarray,
    nodes: np.ndarray,
    scratch: _Scratch,
) -> int:
    """Fill `nodes` and count them. Each split rearranges its own range of `order`."""
    root = scratch.stack[0]
    root.node, root.feature, root.begin, root.end = _PLANNED, 0, 0, order.shape[1]
    top = count = planned = 0
    while top >= 0:
        pending = scratch.stack[top]
        node, begin, end = pending.node, pending.begin, pending.end
        top -= 1
        if node == _PLANNED:
            node = plan[planned]
            planned += 1
        weight, loss = weigh_leaf(data, squares, order[pending.feature, begin:end], scratch.totals)
        below = _PLANNED  # what this node's children are
        if node < LEAF:
            below = node + 1 if node < CART - 1 else LEAF
            if loss == 0:
                node = LEAF
            elif squares is not None:
                node = _least_squares_split(data, order[:, begin:end], weight, min_leaf, scratch)
            elif node == STUMP:
                node = _fewest_errors_split(data, order, begin, end, min_leaf, scratch)
            else:
                node = _purest_split(data, order, begin, end, min_leaf, scratch)
        nodes[count, 0], nodes[count, 1] = node, loss
        count += 1
        if node == LEAF:
            continue
        feature, rank, middle = node >> 32, node & ROW, begin
        while order[feature, middle] >> 32 <= rank:
            middle += 1
        for other in range(0 if below == LEAF else len(order)):
            _move_left(order[other], begin, end, data.ranks[feature], rank, scratch.by_row)
        for low, high in ((middle, end), (begin, middle)):
            top += 1
            child = scratch.stack[top]
            child.node, child.feature, child.begin, child.end = below, feature, low, high
    return count


@subkernel
def _move_left(
    entries: np.ndarray, begin: int, end: int, ranks: np.ndarray, rank: int, spare: np.ndarray
) -> None:
    """Put the entries that go left before the others, each in their order."""
    left, right = begin, 0
    for position in range(begin, end):
        entry = entries[np.uint64(position)]
        entries[np.uint64(left)] = spare[np.uint64(right)] = entry
        goes_right = ranks[entry & ROW] > rank
        left += 1 - goes_right
        right += goes_right
    for position in range(right):
        entries[np.uint64(left + position)] = spare[position]


@subkernel
def _ends_rank(entries: np.ndarray, position: int) -> bool:
    """Whether a split can fall between this entry and the next."""
    return entries[np.uint64(position)] >> 32 < entries[np.uint64(position + 1)] >> 32


@subkernel
def _allowed(
    data: Dataset, entries: np.ndarray, begin: int, end: int, min_leaf: MinLeaf
) -> tuple[int, int]:
    """The range of positions after which a split leaves enough on both sides."""
    left = right = weight = 0
    while weight < min_leaf.weight and left < end - begin:
        weight += data.weights[entries[begin + left] & ROW]
        left += 1
    weight = 0
    while weight < min_leaf.weight and right < end - begin:
        right += 1
        weight += data.weights[entries[end - right] & ROW]
    return begin + max(left, min_leaf.rows) - 1, end - max(right, min_leaf.rows)


@subkernel
def _purest_split(
    data: Dataset,
    order: np.ndarray,
    begin: int,
    end: int,
    min_leaf: MinLeaf,
    scratch: _Scratch,
) -> int:
    """The first split of least Gini impurity; LEAF if none is allowed."""
    totals, left = scratch.totals, scratch.left
    total = squares = 0.0
    for weight in totals:
        total += weight
        squares += float(weight) * weight
    best, split = -1.0, LEAF
    for feature in range(len(order)):
        entries = order[feature]
        first, stop = _allowed(data, entries, begin, end, min_leaf)
        left[:] = 0
        left_weight, left_squares, right_squares = 0.0, 0.0, squares
        for position in range(begin, stop):
            entry = entries[np.uint64(position)]
            label, weight = np.uint32(data.labels[entry & ROW]), data.weights[entry & ROW]
            left_squares += float(weight) * (2 * left[label] + weight)
            right_squares -= float(weight) * (2 * (totals[label] - left[label]) - weight)
            left[label] += weight
            left_weight += weight
            if position >= first and _ends_rank(entries, position):
                purity = left_squares / left_weight + right_squares / (total - left_weight)
                if purity > best:
                    best, split = purity, feature << 32 | entry >> 32
    return split


@subkernel
def _least_squares_split(
    data: Any, order: np.ndarray, weight: int, min_leaf: MinLeaf, scratch: _Scratch
) -> int:
    """The first split of least squared error; LEAF if none is allowed."""
    totals, left = scratch.totals, scratch.left
    best, split = -1.0, LEAF
    for feature in range(len(order)):
        entries = order[feature]
        first, stop = _allowed(data, entries, 0, len(entries), min_leaf)
        left[:] = left_weight = 0
        for position in range(stop):
            row = entries[np.uint64(position)] & ROW
            left[np.uint32(data.labels[row])] += int(data.squares.terms[row, VALUE])
            left_weight += data.weights[row]
            if position >= first and _ends_rank(entries, position):
                on_left = on_right = 0.0
                for label in range(len(left)):
                    on_left += float(left[label]) ** 2
                    on_right += float(totals[label] - left[label]) ** 2
                explained = on_left / left_weight + on_right / (weight - left_weight)
                if explained > best:
                    best, split = explained, feature << 32 | entries[position] >> 32
    return split


@subkernel
def _fewest_errors_split(
    data: Dataset,
    order: np.ndarray,
    begin: int,
    end: int,
    min_leaf: MinLeaf,
    scratch: _Scratch,
) -> int:
    """The first split with the fewest errors; LEAF if none is allowed."""
    totals, largest_after = scratch.totals, scratch.by_row
    best, split = -1, LEAF
    for feature in range(len(order)):
        entries = order[feature]
        first, stop = _allowed(data, entries, begin, end, min_leaf)
        totals[:] = largest = 0
        for position in range(end - 1, begin - 1, -1):
            largest_after[np.uint64(position)] = largest
            largest = max(largest, add_row(data, entries, position, totals))
        totals[:] = largest = 0
        for position in range(begin, stop):
            largest = max(largest, add_row(data, entries, position, totals))
            correct = largest + largest_after[np.uint64(position)]
            if correct > best and position >= first and _ends_rank(entries, position):
                best, split = correct, feature << 32 | entries[position] >> 32
    return split
