"""Trees over ranks, and what they cost."""

import math
from typing import NamedTuple

import numpy as np

from treeopt.core.run import Status
from treeopt.optimal_tree.dataset import ROW, Dataset, class_weights
from treeopt.optimal_tree.greedy import CART, MinLeaf, grow
from treeopt.optimal_tree.state import LEAF, STUMP, UNLIMITED
from treeopt.optimal_tree.tables import NO_TABLES, Tables


class Subtree(NamedTuple):
    """A subtree, with its totals. Rows up to `rank` in `feature` go left; a leaf has no sides."""

    loss: int  # in grains
    leaf_loss: int  # of one leaf in its place
    splits: int = 0
    height: int = 0
    feature: int = -1
    rank: int = -1
    sides: tuple["Subtree", ...] = ()

    def as_leaf(self) -> "Subtree":
        return Subtree(self.leaf_loss, self.leaf_loss)

    def over(self, left: "Subtree", right: "Subtree") -> "Subtree":
        """The same split over other sides. Its `loss` stays as it is."""
        splits, height = left.splits + right.splits + 1, max(left.height, right.height) + 1
        return self._replace(splits=splits, height=height, sides=(left, right))

    def route(self, rows: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
        """Those of `rows` that the split sends left, and the others."""
        goes_left = ranks[self.feature].take(rows) <= self.rank
        return [rows.compress(goes_left), rows.compress(~goes_left)]


class SolvedTree(NamedTuple):
    """What a solver returns."""

    status: Status
    tree: Subtree
    bound: int  # no tree costs less


class TreeProblem(NamedTuple):
    """What makes a tree allowed, apart from its depth, and what it costs."""

    data: Dataset
    min_rows: int  # in a leaf
    min_weight: int  # in a leaf; 0 if all weights are 1
    split_cost: int
    max_splits: int = UNLIMITED
    tables: Tables = NO_TABLES

    @classmethod
    def of(cls, data: Dataset, min_rows: int, share: float) -> "TreeProblem":
        """A leaf has at least `min_rows` and `share` of the weight, and splits are free."""
        # The last factor admits a leaf of just that share, however the weights were rounded.
        weight = math.ceil(share * int(data.weights.sum()) * (1 - 2**-32))
        if data.weighted:
            return cls(data, min_rows, weight, 0)
        return cls(data, max(min_rows, weight), 0, 0)

    def cost(self, tree: Subtree) -> int:
        return tree.loss * self.data.grain + tree.splits * self.split_cost

    def breaking_ties(self) -> "TreeProblem":
        """The same problem, but of two trees that tie the one with fewer splits wins."""
        return self._replace(split_cost=max(self.split_cost, 1))

    def floor(self, order: np.ndarray) -> int:
        """No tree with a split costs less."""
        return int(self.data.unavoidable[order[0] & ROW].sum()) + self.split_cost

    def bound(self, order: np.ndarray, depth: int) -> int:
        """No tree of this depth costs less: beyond one class for each leaf, classes are errors."""
        rising = np.sort(class_weights(self.data, order))
        served = min(2**depth, self.max_splits + 1) if self.data.squares is None else len(rising)
        unserved = int(rising[:-served].sum()) * self.data.unit
        with_split = max(self.floor(order), unserved + self.split_cost)
        return min(self.cost(self.leaf(order)), with_split)

    def useful_depth(self, order: np.ndarray, depth: int) -> int:
        """At most `depth`: each level takes a threshold, a leaf's rows and a split's cost."""
        thresholds = int((order[:, -1] >> 32).sum())
        affordable = self.cost(self.leaf(order)) // max(self.split_cost, 1)
        depth = min(depth, self.max_splits)
        return max(min(depth, thresholds, order.shape[1] // self.min_rows - 1, affordable), 1)

    def leaf(self, order: np.ndarray) -> Subtree:
        if self.data.squares is not None:
            return self.grow(order[:1], np.array([LEAF]), 0)
        weights = class_weights(self.data, order)
        errors = int(weights.sum() - weights.max())
        return Subtree(errors, errors)

    def join(self, root: Subtree, left: Subtree, right: Subtree) -> Subtree:
        """The split of `root` over these sides, or a leaf if that is no worse."""
        loss, splits = left.loss + right.loss, left.splits + right.splits + 1
        if (root.leaf_loss - loss) * self.data.grain <= splits * self.split_cost:
            return root.as_leaf()
        height = max(left.height, right.height) + 1
        return Subtree(loss, root.leaf_loss, splits, height, root.feature, root.rank, (left, right))

    def prune(self, tree: Subtree) -> Subtree:
        """The best tree of at most `max_splits` that is the top of this one."""
        return tree if tree.splits <= self.max_splits else self._prunings(tree)[-1]

    def _prunings(self, tree: Subtree) -> list[Subtree]:
        """The best top of `tree` with at most 0 splits, 1 split, and so on."""
        best = [tree.as_leaf()]
        if tree.sides:
            left, right = map(self._prunings, tree.sides)
            for rest in range(min(tree.splits, self.max_splits)):
                shares = range(max(rest + 1 - len(right), 0), min(rest + 1, len(left)))
                trees = (self.join(tree, left[share], right[rest - share]) for share in shares)
                best.append(min(best[-1], *trees, key=self.cost))
        return best

    def stump(self, order: np.ndarray) -> Subtree:
        """The best tree of at most one split."""
        return self.grow(order, np.array([STUMP]), 1)

    def cart(self, order: np.ndarray, depth: int) -> Subtree:
        """CART's tree, without the splits that do not pay or that pass the limit."""
        return self.prune(self.grow(order, np.array([CART - depth]), depth))

    def grow(self, order: np.ndarray, plan: np.ndarray, depth: int) -> Subtree:
        """The tree whose nodes `plan` lists in depth-first order."""
        built: list[Subtree] = []
        nodes = grow(self.data, order, MinLeaf(self.min_rows, self.min_weight), plan, depth)
        for split, loss in reversed(nodes.tolist()):
            node = Subtree(loss, loss, feature=split >> 32, rank=split & ROW)
            built.append(node if split == LEAF else self.join(node, built.pop(), built.pop()))
        return built[0]
