"""The user's losses, the whole numbers that the search counts instead, and the gap between them.

The search rounds weights to a share of their sum, and squared errors to a share of the sum of
squares. That is too coarse if the best tree's loss is a tiny share of these, as when it sets an
outlier apart. `narrowed` then takes away the magnitudes that no good tree pays for.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from treeopt.optimal_tree.dataset import prepare
from treeopt.optimal_tree.nodes import Subtree, TreeProblem
from treeopt.optimal_tree.squares import GRAIN_BITS
from treeopt.optimal_tree.state import UNLIMITED

PRECISION = 1e-6  # the share of a tree's cost that rounding may hide
# How far `narrowed` lets a weight, and a squared gap between targets, pass those of the loss.
_HEAVIEST, _WIDEST = 2.0**15, 2.0**18


class Part(NamedTuple):
    """Some rows, and the limits on their tree."""

    values: np.ndarray  # (orderings, rows)
    targets: np.ndarray  # (rows,) floats, or integers that number the classes
    weights: np.ndarray  # (rows,)
    criterion: str
    depth: int
    max_splits: int
    min_rows: int  # in a leaf
    min_share: float  # of the weight, in a leaf

    def rescaled(self) -> Self:
        """The same in other units, where no loss overflows and none that matters underflows."""

        def below(numbers: np.ndarray, exponent: int) -> np.ndarray:
            return np.ldexp(numbers, exponent - math.frexp(np.abs(numbers).max())[1])

        return self._replace(
            targets=below(self.targets, 300) if self.is_regression else self.targets,
            weights=np.maximum(below(self.weights, 100), np.finfo(float).tiny),
        )

    def take(self, rows: np.ndarray, depth: int, max_splits: int) -> Self:
        """The part for a subtree that these rows reach."""
        weights = self.weights[rows]
        return self._replace(
            values=self.values.take(rows, axis=1),
            targets=self.targets[rows],
            weights=weights,
            depth=depth,
            max_splits=max_splits,
            min_share=self.min_share * (self.weights.sum() / weights.sum()),
        )

    @property
    def is_regression(self) -> bool:
        return self.criterion == "squared_error"

    def losses(self, tree: Subtree, ranks: np.ndarray) -> np.ndarray:
        """Each row's loss in a tree, before its weight."""
        losses = np.empty(len(self.targets))
        pending = [(tree, np.arange(len(losses)))]
        while pending:
            tree, rows = pending.pop()
            if tree.sides:
                pending += zip(tree.sides, tree.route(rows, ranks), strict=True)
            else:
                losses[rows] = self.leaf_losses(self.targets[rows], self.weights[rows])
        return losses

    def leaf_losses(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The same in one leaf. Nothing is subtracted from a large sum, which would lose digits."""
        if self.is_regression:
            centred = targets - targets[weights.argmax()]
            return (centred - centred @ weights / weights.sum()) ** 2
        shares = np.bincount(targets, weights) / weights.sum()
        top = shares.argmax()
        if self.criterion != "gini":
            return 1.0 * (targets != top)
        by_class = 1 - 2 * shares + shares @ shares
        shares[top] = 0
        by_class[top] = shares.sum() ** 2 + shares @ shares
        return by_class[targets]

    def least_gap(self) -> float:
        """The least distance between two targets that differ. Classes are 1 apart."""
        if not self.is_regression:
            return 1.0
        return float(np.diff(np.unique(self.targets)).min(initial=math.inf))

    def most_added(self, extra: np.ndarray) -> float:
        """The most that any tree's loss grows if each row gains this `extra` weight."""
        total = float(extra.sum())
        if not (self.is_regression and total):
            return 2 * total
        # The extra weight pays for its own distance from the mean of all rows, and for that of its
        # leaf's mean. The second is at most what as much weight of the farthest rows would pay.
        squares = self.leaf_losses(self.targets, self.weights)
        farthest = np.argsort(-squares)
        taken = np.diff(np.minimum(self.weights[farthest].cumsum(), total), prepend=0)
        by_distance = (math.sqrt(extra @ squares) + math.sqrt(taken @ squares[farthest])) ** 2
        return min(by_distance, np.ptp(self.targets) ** 2 * total)


class Rounded:
    """A part as the search sees it."""

    def __init__(self, part: Part) -> None:
        squared = part.criterion != "misclassification"
        data, self.order = prepare(part.values, part.targets, part.weights, part.depth, squared)
        self.ranks = data.ranks
        self._problem = TreeProblem.of(data, part.min_rows, part.min_share)
        self._most_leaves = min(2**part.depth, len(part.targets))
        if part.max_splits + 1 < self._most_leaves:
            self._problem = self._problem._replace(max_splits=part.max_splits)
            self._most_leaves = part.max_splits + 1
        self.leaf = self._problem.leaf(self.order)

        self.grain = float(part.weights.max() / data.weights.max())  # in the part's units
        weights = data.weights * self.grain
        excess = weights - part.weights
        # Errors under weights that all keep their size are as precise in any subtree.
        self.is_exact = not squared and bool((np.abs(excess) <= PRECISION * part.weights).all())
        self._by_leaf, self._by_weights = 0.0, [(0.0, 0.0)]
        if self.is_exact:
            return
        if squared:
            squares = part.leaf_losses(part.targets, weights) if data.classes == 1 else 1.0
            self._by_leaf = math.ldexp((weights * squares).sum(), -GRAIN_BITS)
            self.grain = self._by_leaf or 1.0
        # A weight that grew by up to some share adds at most that share to a loss.
        self._by_weights = [
            (share, part.most_added(np.maximum(excess - share * part.weights, 0)))
            for share in (1e-9, 1e-7, 1e-5)
        ]

    def problem(self, price: float) -> TreeProblem:
        """The search's problem, where a split costs `price` in the part's units."""
        grains = min(price / self.grain, self.leaf.loss)
        # Rounded up, so that a split that only just pays for itself is not made.
        cost = int(grains * self._problem.data.grain * (1 + 2**-50)) + (price > 0)
        return self._problem._replace(split_cost=cost)

    def in_units(self, cost: float) -> float:
        """A cost of the search in the part's units."""
        return cost / self._problem.data.grain * self.grain

    def doubt(self, cost: float, leaves: int = UNLIMITED) -> float:
        """The most that rounding adds to a tree of at most this cost and this many leaves."""
        by_weights = min(share * cost + rest for share, rest in self._by_weights)
        return min(leaves, self._most_leaves) * self._by_leaf + by_weights


def narrowed(part: Part, losses: np.ndarray, cost: float) -> Part:
    """Cap the weights and the gaps between targets, given a tree with these `losses` and `cost`.

    No tree gets dearer, so a bound for the new part holds for the old. The caps are so high that
    a tree as good as the given one should hardly get cheaper: it does not put both ends of such a
    gap in one leaf, and fits such a heavy row all but exactly.
    """
    weights, targets = part.weights, part.targets
    loss, deviation = float(weights @ losses), float(weights @ np.sqrt(losses))
    # The weight of the rows that bear the loss, and how far they miss. A perfect tree has none,
    # but a rival with fewer splits would miss by at least the least gap.
    miss = loss / deviation if loss else part.least_gap()
    bearing = deviation / miss
    if not part.min_share:  # That limit needs the true weights.
        weights = np.minimum(weights, _HEAVIEST * (cost / miss / miss))
    if part.is_regression:
        # Two rows of weight w that share a leaf cost at least w * gap**2 / 2.
        widest = math.sqrt(cost) / math.sqrt(max(weights.min() / 4, bearing / _WIDEST))
        levels, index = np.unique(targets, return_inverse=True)
        targets = np.append(0.0, np.minimum(np.diff(levels), widest).cumsum())[index]
    return part._replace(targets=targets, weights=weights)
