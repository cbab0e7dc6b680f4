"""Trees over ranks, and the greedy ways to grow them."""

from typing import NamedTuple

import numpy as np

from treeopt.jit import kernel
from treeopt.optimal_tree.dataset import ROW, Dataset, class_weights, cut_at, partition
from treeopt.solving import Status


class Node(NamedTuple):
    """A subtree, with its totals. Rows up to `rank` in `feature` go left; a leaf has no sides."""

    errors: int  # in units of weight
    splits: int = 0
    height: int = 0
    feature: int = -1
    rank: int = -1
    sides: tuple["Node", ...] = ()


class Answer(NamedTuple):
    """What a solver returns."""

    status: Status
    tree: Node
    bound: int  # no tree costs less


class Goal(NamedTuple):
    """What makes a tree allowed, apart from its depth, and what it costs."""

    data: Dataset
    least: int  # rows in a leaf
    split_cost: int

    def cost(self, tree: Node) -> int:
        return tree.errors * self.data.unit + tree.splits * self.split_cost

    def breaking_ties(self) -> "Goal":
        """The same goal, but of two trees that tie the one with fewer splits wins."""
        return self._replace(split_cost=max(self.split_cost, 1))

    def floor(self, order: np.ndarray) -> int:
        """No tree with a split costs less."""
        return int(self.data.doomed[order[0] & ROW].sum()) * self.data.unit + self.split_cost

    def bound(self, order: np.ndarray, depth: int) -> int:
        """No tree of this depth costs less. Each leaf serves one class, and some rows none."""
        rising = np.sort(class_weights(self.data, order))
        unserved = int(rising[: max(len(rising) - 2**depth, 0)].sum()) * self.data.unit
        with_split = max(self.floor(order), unserved + self.split_cost)
        return min(self.cost(self.leaf(order)), with_split)

    def useful_depth(self, order: np.ndarray, depth: int) -> int:
        """At most `depth`: each level takes a threshold, a leaf's rows and a split's cost."""
        thresholds = int((order[:, -1] >> 32).sum())
        affordable = self.cost(self.leaf(order)) // max(self.split_cost, 1)
        return max(min(depth, thresholds, order.shape[1] // self.least - 1, affordable), 1)

    def leaf(self, order: np.ndarray) -> Node:
        weights = class_weights(self.data, order)
        return Node(int(weights.sum() - weights.max()))

    def join(self, order: np.ndarray, feature: int, rank: int, left: Node, right: Node) -> Node:
        """The tree with this split, or a leaf if that is no worse."""
        errors, splits = left.errors + right.errors, left.splits + right.splits + 1
        height = max(left.height, right.height) + 1
        tree, leaf = Node(errors, splits, height, feature, rank, (left, right)), self.leaf(order)
        return tree if self.cost(tree) < self.cost(leaf) else leaf

    def best_split(self, order: np.ndarray, gini: bool) -> tuple[int, int] | None:
        """The feature and rank of the best single split, if there is one to make."""
        totals = class_weights(self.data, order)
        if np.count_nonzero(totals) < 2:
            return None
        split = _best_split(self.data, order, self.least, gini, totals, np.empty_like(totals))
        return split if split[0] >= 0 else None

    def stump(self, order: np.ndarray, gini: bool = False) -> Node:
        """The best tree of at most one split."""
        split = self.best_split(order, gini)
        if split is None:
            return self.leaf(order)
        feature, rank = split
        sides = np.split(order[feature : feature + 1], [cut_at(order, feature, rank)], axis=1)
        return self.join(order, feature, rank, *map(self.leaf, sides))

    def cart(self, order: np.ndarray, depth: int) -> Node:
        """CART's tree by Gini impurity, without the splits that do not pay."""
        if depth == 1:
            return self.stump(order, gini=True)
        split = self.best_split(order, gini=True)
        if split is None:
            return self.leaf(order)
        feature, rank = split
        sides = [self.cart(side, depth - 1) for side in partition(self.data, order, feature, rank)]
        return self.join(order, feature, rank, *sides)


@kernel
def _best_split(
    data: Dataset, order: np.ndarray, least: int, gini: bool, totals: np.ndarray, left: np.ndarray
) -> tuple[int, int]:
    size = order.shape[1]
    total, squares = 0.0, 0.0
    for weight in totals:
        total += weight
        squares += float(weight) * weight
    best, best_feature, best_rank = -1.0, -1, -1
    for feature in range(len(order)):
        for label in range(data.classes):
            left[label] = 0
        left_weight, left_squares, right_squares = 0.0, 0.0, squares
        for cut in range(1, size - least + 1):
            entry = order[feature, cut - 1]
            label, weight = np.uint32(data.labels[entry & ROW]), data.weights[entry & ROW]
            left_squares += float(weight) * (2 * left[label] + weight)
            right_squares -= float(weight) * (2 * (totals[label] - left[label]) - weight)
            left[label] += weight
            left_weight += weight
            if cut < least or entry >> 32 == order[feature, cut] >> 32:
                continue
            if gini:
                score = left_squares / left_weight + right_squares / (total - left_weight)
            else:
                most_left = most_right = 0
                for label in range(data.classes):
                    most_left = max(most_left, left[label])
                    most_right = max(most_right, totals[label] - left[label])
                score = float(most_left + most_right)
            if score > best:
                best, best_feature, best_rank = score, feature, entry >> 32
    return best_feature, best_rank
