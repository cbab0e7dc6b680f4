"""A tree over ranks as scikit-learn's `Tree`, with thresholds in the user's units."""

import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from sklearn.tree import DecisionTreeClassifier
from sklearn.tree._tree import Tree

from treeopt.optimal_tree.inputs import Categories
from treeopt.optimal_tree.nodes import Subtree
from treeopt.optimal_tree.orderings import Sample

# From a node's targets and weights to its value and its impurity.
Summary = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, float]]


class Exported(NamedTuple):
    tree: Tree
    left_categories: dict[int, tuple[Hashable, ...]]  # by node


def to_sklearn(
    tree: Subtree,
    sample: Sample,
    ranks: np.ndarray,
    column_of: list[int],
    categories: Categories,
    summarise: Summary,
) -> Exported:
    """Route the training rows through `tree` to find its splits and values.

    `ranks` and `column_of` are those of the orderings.
    """
    _, (_, _, _, *by_feature), pattern = _pattern().__reduce__()
    nodes = pattern["nodes"][1:2].repeat(2 * tree.splits + 1)
    values, left_categories = {}, {}
    pending = [(0, tree, np.arange(len(sample.targets)))]
    while pending:
        index, subtree, rows = pending.pop()
        nodes[index] = pattern["nodes"][0 if subtree.sides else 1]
        node, weights = nodes[index], sample.weights.take(rows)
        values[index], node["impurity"] = summarise(sample.targets.take(rows), weights)
        node["n_node_samples"], node["weighted_n_node_samples"] = len(rows), weights.sum()
        if not subtree.sides:
            continue
        node["feature"] = feature = column_of[subtree.feature]
        (left, right), sides = subtree.sides, subtree.route(rows, ranks)
        if _set_split(node, sample, sides, feature in categories):
            left, right, sides = right, left, sides[::-1]
        if feature in categories:
            codes = np.unique(sample.columns[feature, sides[0]]).astype(int)
            left_categories[index] = tuple(categories[feature][code] for code in codes)
        children = index + 1, index + 2 * left.splits + 2
        node["left_child"], node["right_child"] = children
        pending += zip(children, (left, right), sides, strict=True)
    width, features = len(values[0]), len(sample.columns)
    result = Tree(
        features, np.array([width], np.intp), 1, *(x.repeat(features) for x in by_feature)
    )
    table = np.array([[values[index]] for index in range(len(nodes))])
    result.__setstate__(
        {"max_depth": tree.height, "node_count": len(nodes), "nodes": nodes, "values": table}
    )
    return Exported(result, left_categories)


def _set_split(node: Any, sample: Sample, sides: list[np.ndarray], is_category: bool) -> bool:
    """Set a node's threshold and its side for missing values, and tell whether to swap its sides.

    Where no row is missing, the heavier side takes those that will be. They go right of a set of
    labels, and right of an infinite threshold if they are alone, as in scikit-learn.
    """
    low, high = map(sample.columns[node["feature"]].take, sides)
    highest, lowest = float(low.max()), float(high.min())
    missing_left = math.isnan(highest)
    if missing_left or math.isnan(lowest):
        highest, lowest = float(np.fmax.reduce(low)), float(np.fmin.reduce(high))
    else:
        missing_left = 2 * sample.weights.take(sides[0]).sum() > node["weighted_n_node_samples"]
    if is_category or math.isnan(highest) or math.isnan(lowest):
        node["threshold"], node["missing_go_to_left"] = np.nan if is_category else np.inf, False
        return missing_left
    node["threshold"], node["missing_go_to_left"] = _between(highest, lowest), missing_left
    return False


@cache
def _pattern() -> Tree:
    """A split and two leaves. They supply what differs between versions of scikit-learn."""
    return DecisionTreeClassifier(random_state=0).fit([[0.0], [1.0]], [0, 1]).tree_


def _between(low: float, high: float) -> float:
    """The midpoint, or `low` if no float lies between the two."""
    middle = low / 2 + high / 2
    return middle if low <= middle < high else low
