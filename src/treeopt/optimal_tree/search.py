"""From CART's tree to the optimal one, by solving ever deeper parts of it exactly."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from treeopt.core.run import Run, Status
from treeopt.optimal_tree.dataset import partition
from treeopt.optimal_tree.exact import Exact
from treeopt.optimal_tree.nodes import SolvedTree, Subtree, TreeProblem
from treeopt.optimal_tree.tables import make_tables

_WORK_ON_TIES = 1_000_000  # entries visited to find a tree as good with fewer splits


def search(
    problem: TreeProblem, order: np.ndarray, depth: int, start: Subtree, run: Run
) -> SolvedTree:
    """Improve `start` to the best tree of at most `depth` levels of splits."""
    if depth == 1:
        tree = problem.stump(order)
        return SolvedTree(Status.OPTIMAL, tree, problem.cost(tree))
    if not problem.min_weight and problem.data.squares is None:
        problem = problem._replace(tables=make_tables(problem.data, depth))
    deepening = _Deepening(Exact(problem, run), order, depth, start)
    status = deepening.run()
    tree = deepening.tree
    if status != Status.OPTIMAL:
        return SolvedTree(status, tree, min(deepening.bound, problem.cost(tree)))
    if problem.split_cost == 0 and tree.splits > 1 and order.size * len(order) < _WORK_ON_TIES:
        # Proving that no tree as good has fewer splits can take far longer than all the rest.
        exact = Exact(problem.breaking_ties(), replace(run, threads=1), _WORK_ON_TIES)
        deepening = _Deepening(exact, order, depth, tree)
        if deepening.run(look_ahead=False) == Status.INTERRUPTED:
            status = Status.INTERRUPTED
        tree = deepening.tree
    return SolvedTree(status, tree, problem.cost(tree))


class _Deepening:
    """Iterative deepening: solves parts of the best tree exactly, with more levels each time."""

    def __init__(self, exact: Exact, order: np.ndarray, depth: int, start: Subtree) -> None:
        self.exact, self.problem, self.order, self.depth = exact, exact.problem, order, depth
        self.tree = start
        self.bound = self.problem.bound(order, depth)

    def run(self, look_ahead: bool = True) -> Status:
        try:
            for levels in range(2, self.depth + 1):
                self._offer(self._refit(self.tree, self.order, self.depth, levels))
                if self.problem.cost(self.tree) <= self.bound and self.exact.stopped is None:
                    break
                # One level short of the whole, a deep look ahead costs more than it saves.
                last = self.depth - 2 if levels > 3 else self.depth - 1
                if look_ahead and levels <= last:
                    leaf = self.tree.as_leaf()
                    self._offer(self._look_ahead(leaf, self.order, self.depth, levels))
                if self.exact.stopped:
                    break
        except KeyboardInterrupt:
            self.exact.stopped = Status.INTERRUPTED
        finally:
            self.exact.close()
        if self.exact.stopped != Status.INTERRUPTED and self.problem.cost(self.tree) <= self.bound:
            return Status.OPTIMAL
        return self.exact.stopped or Status.OPTIMAL

    def _offer(self, tree: Subtree) -> None:
        self.tree = min(self.tree, self.problem.prune(tree), key=self.problem.breaking_ties().cost)

    def _solve(self, start: Subtree, order: np.ndarray, depth: int) -> Subtree:
        """Solve a subtree exactly. Only a solve of the full depth bounds the whole tree."""

        def watch(best: int, bound: int) -> None:
            if depth < self.depth:
                best = self.problem.cost(self.tree)
            else:
                self.bound = max(self.bound, min(bound, best))
            self.exact.run.show(-best, -self.bound, self.exact.opened)

        return self.exact.solve(order, depth, start, watch)

    def _refit(self, tree: Subtree, order: np.ndarray, depth: int, levels: int) -> Subtree:
        """Keep the top of `tree`, and solve its last `levels` levels exactly."""
        if depth == levels or not tree.sides:
            return self._solve(tree, order, levels)
        return self._below(tree, order, partial(self._refit, depth=depth - 1, levels=levels))

    def _look_ahead(self, start: Subtree, order: np.ndarray, depth: int, levels: int) -> Subtree:
        """Grow a tree in which each split is the root of an optimal tree of `levels` levels."""
        tree = self._solve(start, order, levels)
        if depth == levels or not tree.sides:
            return tree
        return self._below(tree, order, partial(self._look_ahead, depth=depth - 1, levels=levels))

    def _below(
        self, tree: Subtree, order: np.ndarray, improve: Callable[[Subtree, np.ndarray], Subtree]
    ) -> Subtree:
        """Keep the root of `tree`, and improve each of its sides on that side's rows."""
        if self.exact.stopped:
            return tree
        orders = partition(self.problem.data, order, tree.feature, tree.rank)
        return self.problem.join(tree, *map(improve, tree.sides, orders))
