"""The training set as ranks and whole-number costs, so that every comparison is exact.

An *order* has shape (features, rows), and lists some rows by rising rank in each feature. Each of
its *entries* is `rank << 32 | row`. A split is likewise `feature << 32 | rank`, and sends the rows
up to that rank left.
"""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numba import types

from treeopt.core.jit import lean_kernel, subkernel
from treeopt.optimal_tree.squares import VALUE, Squares, in_grains, make_squares, within_groups

ROW = 0xFFFFFFFF  # the low half of an entry or a split

_TOTAL_COST_BITS = 58  # so that several costs can be added in an int64
_TOTAL_WEIGHT_BITS = 48  # so that a unit of weight costs more than the splits that break ties
_FEW_WEIGHTS = 32  # up to this many distinct weights are tried as exact fractions
_LEAST_GRAIN = 64  # so that a grain, too, costs more than the splits that break ties
_SQUARED_EFFORT = 8


class Dataset(NamedTuple):
    """Rows of positive weight. A tree costs `grain` times its loss, plus its splits.

    The loss is the weight of the errors, or with `squares` the squared error. Those two differ in
    type, so each has its own compiled copy of the kernels.
    """

    ranks: np.ndarray  # (features, rows) int32: how many distinct values are smaller
    labels: np.ndarray  # (rows,) int32
    weights: np.ndarray  # (rows,) int64
    unavoidable: np.ndarray  # (rows,) int64: what a row costs in any tree
    keys: np.ndarray  # (rows, 2) int64, random; their sum identifies a set of rows
    classes: int  # or the outputs of `squares`
    unit: int  # the cost of an error of weight 1
    shift: int  # the base-2 logarithm of `unit`
    weighted: bool  # whether any weight differs from 1
    grain: int
    capped: bool = True  # whether no row adds more to a tree's cost than an error would
    effort: int = 1  # the time that a sweep takes, relative to one that counts errors
    squares: Squares | None = None


def is_squared(kind: Any) -> bool:
    """Whether a `Dataset` of this Numba type has squares."""
    return kind[Dataset._fields.index("squares")] != types.none


def prepare(
    columns: np.ndarray, targets: np.ndarray, weights: np.ndarray, depth: int, squared: bool
) -> tuple[Dataset, np.ndarray]:
    """Return the data set and its order: for each feature, the rows' entries by rising rank.

    `targets` are floats, or integers that number the classes.
    """
    columns = np.require(columns, requirements=["C", "W"])  # for one signature of the kernel
    order = np.empty(columns.shape, np.int64)
    for feature, column in enumerate(columns):  # one by one, so that Ctrl-C is heard
        order[feature] = column.argsort()
    ranks = np.empty(columns.shape, np.int32)
    _rank(columns, order, ranks)
    weights = _whole_weights(weights)
    rows, total = len(weights), int(weights.sum())
    # The Gini impurity of two classes is twice the squared error of 0 and 1.
    is_number = targets.dtype.kind == "f" or (squared and targets.max() < 2)
    labels = np.zeros(rows, np.int32) if is_number else targets.astype(np.int32)
    shift = _TOTAL_COST_BITS - total.bit_length()
    data = Dataset(
        ranks=ranks,
        labels=labels,
        weights=weights,
        unavoidable=np.zeros(rows, np.int64),
        keys=np.random.PCG64(0).random_raw((rows, 2)).view(np.int64),
        classes=1 if is_number else max(int(labels.max()) + 1, 2),
        unit=1 << shift,
        shift=shift,
        weighted=total > rows,
        grain=1 << shift,
    )
    if squared:
        # If it can, a grain costs so little that no row is dearer than an error.
        squares, worst = make_squares(targets.astype(float) if is_number else None, weights)
        grain = int(data.unit / worst) if worst else _LEAST_GRAIN
        capped, grain = grain >= _LEAST_GRAIN, max(grain, _LEAST_GRAIN)
        data = data._replace(grain=grain, capped=capped, effort=_SQUARED_EFFORT, squares=squares)
    # These costs give a bound that shallow trees are far from, so for them it does not pay.
    if depth > 2 and (group := _equal_rows(ranks)) is not None:
        data = data._replace(unavoidable=_unavoidable_costs(data, group))
    return data, order


def class_weights(data: Dataset, order: np.ndarray) -> np.ndarray:
    """The weight of each class among the rows of `order`. Float64 holds these sums exactly."""
    rows = order[0] & ROW
    return np.bincount(data.labels[rows], data.weights[rows], data.classes).astype(np.int64)


@subkernel
def add_row(data: Dataset, entries: np.ndarray, position: int, totals: np.ndarray) -> int:
    """Add a row's weight to the total of its class, and return that total."""
    row = entries[np.uint64(position)] & ROW  # Numba checks signed indices for a minus sign.
    label = np.uint32(data.labels[row])
    totals[label] += data.weights[row]
    return totals[label]


@subkernel
def weigh_leaf(
    data: Dataset, squares: Squares | None, entries: np.ndarray, totals: np.ndarray
) -> tuple[int, int]:
    """The weight and the loss of a leaf with these entries. `totals` gets its sums by label.

    `squares` is that of `data`. As an argument, it lets Numba drop the other loss's branch.
    """
    totals[:] = 0
    weight = largest = square = 0
    if squares is None:
        for position in range(len(entries)):
            add_row(data, entries, position, totals)
        for total in totals:
            weight += total
            largest = max(largest, total)
        return weight, weight - largest
    for entry in entries:
        row = entry & ROW
        totals[data.labels[row]] += int(squares.terms[row, VALUE])
        weight += data.weights[row]
        square += squares.squares[row]
    explained = 0.0
    for total in totals:
        explained += total / weight * total
    return weight, in_grains(squares, square, explained)


def partition(data: Dataset, order: np.ndarray, feature: int, rank: int) -> list[np.ndarray]:
    """The orders of the rows up to `rank` in `feature`, and of the others."""
    size = int(order[feature].searchsorted(rank << 32 | ROW))
    sides = [np.empty((len(order), rows), np.int64) for rows in (size, order.shape[1] - size)]
    for side, target in enumerate(sides):
        keep_side(order, target, target.shape[1], data.ranks[feature], rank, side)
    return sides


@lean_kernel
def keep_side(
    order: np.ndarray, target: np.ndarray, size: int, ranks: np.ndarray, rank: int, side: int
) -> None:
    """Copy to `target` the `size` entries of each feature that lie on one side of a split."""
    for feature in range(len(order)):
        source, kept = order[feature], target[feature]
        read = written = np.uint64(0)
        while written < np.uint64(size):
            entry = source[read]
            kept[written] = entry
            read += np.uint64(1)
            written += np.uint64((ranks[entry & ROW] > rank) == side)


@lean_kernel
def _rank(columns: np.ndarray, order: np.ndarray, ranks: np.ndarray) -> None:
    """Fill `ranks`, and add them to the row numbers in `order`."""
    for feature in range(len(order)):
        rank = 0
        previous = columns[feature, order[feature, 0]]
        for position in range(order.shape[1]):
            row = order[feature, position]
            rank += columns[feature, row] > previous
            previous = columns[feature, row]
            ranks[feature, row] = rank
            order[feature, position] = rank << 32 | row


def _whole_weights(weights: np.ndarray) -> np.ndarray:
    """Whole numbers in the same proportions, as small as can be: those take narrower lanes."""
    if np.ptp(weights) == 0:
        return np.ones(len(weights), np.int64)
    values, index = np.unique(weights, return_inverse=True)
    if len(values) <= _FEW_WEIGHTS:
        # Class weights such as 0.1 and 0.3, or balanced ones, are ratios that rounding hides.
        exact = [Fraction(value) / Fraction(values[0]) for value in values]
        ratios = [ratio.limit_denominator(len(weights) + 1000) for ratio in exact]
        scale = math.lcm(*(ratio.denominator for ratio in ratios))
        same = all(
            abs(ratio / true - 1) < 2**-50 for ratio, true in zip(ratios, exact, strict=True)
        )
        if same and ratios[-1] * scale * len(weights) < 2**_TOTAL_WEIGHT_BITS:
            return np.array([int(ratio * scale) for ratio in ratios], np.int64)[index]
    shift = _TOTAL_WEIGHT_BITS - math.frexp(weights.sum())[1]
    whole = np.maximum(np.rint(np.ldexp(weights, shift)), 1).astype(np.int64)
    return whole // np.gcd.reduce(whole)


def _equal_rows(ranks: np.ndarray) -> np.ndarray | None:
    """Number the groups of rows that no split separates, unless each row is plainly alone.

    `group` numbers the rows' ranks as a mixed-radix integer, and is renumbered before it can
    overflow.
    """
    rows = ranks.shape[1]
    distinct = ranks.max(axis=1) + 1
    group, groups = np.zeros(rows, np.int64), 1
    for feature in np.argsort(-distinct):
        if groups * int(distinct[feature]) >= 2**62:
            found, group = np.unique(group, return_inverse=True)
            groups = len(found)
            if groups == rows:
                return None
        if distinct[feature] == rows:
            return None
        group = group * distinct[feature] + ranks[feature]
        groups *= int(distinct[feature])
    return np.unique(group, return_inverse=True)[1]


def _unavoidable_costs(data: Dataset, group: np.ndarray) -> np.ndarray:
    """The equivalent points bound: a group of equal rows costs at least a leaf of its own."""
    pairs, pair = np.unique(group * data.classes + data.labels, return_inverse=True)
    if data.squares is not None:
        return (within_groups(data.squares, group, pair) * data.grain).astype(np.int64)
    by_weight = np.lexsort((-np.bincount(pair, data.weights), pairs // data.classes))
    outweighed = np.zeros(len(pairs), bool)
    outweighed[by_weight[1:]] = np.diff(pairs[by_weight] // data.classes) == 0
    return data.weights * outweighed[pair] * data.unit
