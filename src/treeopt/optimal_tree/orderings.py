"""Missing values and categories as thresholds, which is all that the search knows.

An *ordering* sorts the rows by one column of the user's, and is a feature to the search. A number
that can be missing has two, with the missing rows first and last. A category has enough orderings
of its labels that each set to be searched is at one end of some ordering.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from treeopt.optimal_tree.dataset import prepare
from treeopt.optimal_tree.inputs import Categories
from treeopt.optimal_tree.nodes import TreeProblem

MOST_LABELS = 8  # of a category whose every subset is searched; with missing values 255 splits
_MOST_ALONE = 64  # labels of a larger category that are each tried against the rest
_GREEDY_LEVELS = 4  # of CART's tree, whose sets of labels are tried too


class Sample(NamedTuple):
    """The rows of positive weight."""

    columns: np.ndarray  # (columns, rows) float64: numbers or the codes of labels, and NaN
    incomplete: np.ndarray  # (columns,) whether each has any NaN
    targets: np.ndarray  # (rows,) floats, or integers that number the classes
    weights: np.ndarray  # (rows,) float64


class Orderings(NamedTuple):
    values: np.ndarray  # (orderings, rows) float64
    column: list[int]  # that each ordering sorts by
    restricted: list[int]  # the categorical columns of which only some subsets are searched


def make_orderings(sample: Sample, categories: Categories, depth: int, min_rows: int) -> Orderings:
    """Each column's orderings, for a tree of this depth and leaf size."""
    columns = sample.columns
    if not categories and not sample.incomplete.any():
        return Orderings(columns, list(range(len(columns))), [])
    found: list[tuple[int, np.ndarray]] = []
    many: dict[int, np.ndarray] = {}  # the codes of the columns with many labels
    for index, column in enumerate(columns):
        if index not in categories:
            found += [(index, values) for values in _by_value(column)]
            continue
        present, codes = np.unique(column, return_inverse=True)  # Missing is one more label.
        commonest = np.argsort(-np.bincount(codes), kind="stable")
        if np.isfinite(present).sum() <= MOST_LABELS:
            own = list(_all_subsets(len(present))[:, commonest.argsort()[codes]])
        else:
            many[index] = codes
            by_mean = _by_mean(codes, sample, np.arange(len(codes)))
            own = [*by_mean, *_by_value(column), *_alone(codes, commonest[:_MOST_ALONE])]
        found += [(index, values) for values in own]
    if many:
        fixed, rows = np.array([values for _, values in found]), np.arange(columns.shape[1])
        found += _greedy_sets(sample, fixed, many, rows, min(depth, _GREEDY_LEVELS), min_rows)
    values = np.array([values for _, values in found], float)
    return Orderings(values, [index for index, _ in found], list(many))


def _by_value(column: np.ndarray) -> list[np.ndarray]:
    missing = np.isnan(column)
    return [np.where(missing, end, column) for end in (np.inf, -np.inf)[: 1 + missing.any()]]


@cache
def _all_subsets(labels: int) -> np.ndarray:
    """Ranks of shape (orderings, labels), in which each subset without label 0 comes first once.

    The subsets of an ordering are a chain, each within the next. The fewest chains that hold them
    all are the symmetric ones of de Bruijn, Tengbergen and Kruyswijk.
    """
    chains: list[list[set[int]]] = [[set()]]
    for label in range(1, labels):
        longer = [[*chain, chain[-1] | {label}] for chain in chains]
        shorter = [[subset | {label} for subset in chain[:-1]] for chain in chains if chain[1:]]
        chains = longer + shorter
    return np.array(
        [
            [sum(label not in subset for subset in chain) for label in range(labels)]
            for chain in chains
        ]
    )


def _by_mean(codes: np.ndarray, sample: Sample, rows: np.ndarray) -> Iterator[np.ndarray]:
    """The labels by their mean target in these rows, or by their share of each class."""
    targets, weights = sample.targets[rows], sample.weights[rows]
    if targets.dtype.kind == "f":
        outputs = [targets - np.median(targets)]
    else:
        classes = np.unique(targets)
        outputs = [targets == label for label in (classes if len(classes) > 2 else classes[:1])]
    totals = np.bincount(codes[rows], weights, codes.max() + 1)
    for output in outputs:
        sums = np.bincount(codes[rows], weights * output, len(totals))
        yield np.divide(sums, totals, out=np.full(len(totals), np.inf), where=totals > 0)[codes]


def _alone(codes: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Each of these labels against the rest: one comes first in an ordering, and one last."""
    for start in range(0, len(labels), 2):
        yield np.isin(codes, labels[start + 1 : start + 2]) - 1.0 * (codes == labels[start])


def _greedy_sets(
    sample: Sample,
    fixed: np.ndarray,
    many: dict[int, np.ndarray],
    rows: np.ndarray,
    depth: int,
    min_rows: int,
) -> Iterator[tuple[int, np.ndarray]]:
    """The sets that CART picks beyond the `fixed` orderings. It sorts labels at each node."""
    local = [(index, own) for index, codes in many.items() for own in _by_mean(codes, sample, rows)]
    values = np.vstack([fixed[:, rows], *(own[rows] for _, own in local)])
    data, order = prepare(values, sample.targets[rows], sample.weights[rows], 1, squared=True)
    stump = TreeProblem.of(data, min_rows, 0).stump(order)
    if not stump.sides:
        return
    goes_left = data.ranks[stump.feature] <= stump.rank
    if stump.feature >= len(fixed):
        index, own = local[stump.feature - len(fixed)]
        yield index, own > own[rows[goes_left]].max()
    for side in (rows[goes_left], rows[~goes_left]) if depth > 1 else ():
        yield from _greedy_sets(sample, fixed, many, side, depth - 1, min_rows)
