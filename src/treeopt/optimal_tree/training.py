"""From rows to a tree that is optimal in the user's own numbers, whatever their sizes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import mul
from typing import NamedTuple

import numpy as np

from treeopt.core.run import Run, Status
from treeopt.errors import InputError
from treeopt.optimal_tree.nodes import SolvedTree, Subtree, TreeProblem
from treeopt.optimal_tree.rounding import PRECISION, Part, Rounded, narrowed

_MOST_DOUBT = 1e-4  # the share of its cost by which a tree that is called optimal may miss
_LAST_DIGITS = 2.0**-50  # targets that differ by this share of their size differ only by rounding

Solver = Callable[[TreeProblem, np.ndarray, int, Subtree, Run], SolvedTree]


class Trained(NamedTuple):
    """A tree over the `ranks` of the orderings, with its objective and a bound on any tree's."""

    status: Status
    tree: Subtree
    ranks: np.ndarray
    objective: float
    bound: float


class _Judged(NamedTuple):
    """A tree with its true loss."""

    tree: Subtree
    loss: float
    cost: float  # with that of its splits
    losses: np.ndarray  # of each row, before its weight; empty if the search counts exactly
    misfits: np.ndarray  # whether that is more than the rounding of the row's target
    is_settled: bool  # whether no tree is better by a gain that the search's rounding could hide

    def is_in_doubt(self, bound: float) -> bool:
        return not self.is_settled and self.cost - bound > _MOST_DOUBT * self.cost


class _Found(NamedTuple):
    status: Status
    best: _Judged
    bound: float


def train(whole: Part, alpha: float, solver: Solver, run: Run) -> Trained:
    """The best tree for these rows. A split costs `alpha` of a single leaf's loss."""
    whole = whole.rescaled()
    rounded = Rounded(whole)
    trainer = _Trainer(whole, rounded, alpha, solver, run)
    status, best, bound = trainer.solve(whole, rounded)
    objective = best.loss / trainer.baseline + alpha * best.tree.splits
    if status != Status.OPTIMAL:
        bound = min(bound / trainer.baseline, objective)
        return Trained(status, best.tree, rounded.ranks, objective, bound)
    if best.is_in_doubt(bound):
        raise InputError(
            "The weights or targets are so unequal that rounding could hide a tree that is better "
            f"by {1 - bound / best.cost:.2%}. Clip or drop the largest of them, and set negligible "
            "weights to 0. If a tree fits almost perfectly, alpha=1e-6 ignores such small gains."
        )
    return Trained(status, best.tree, rounded.ranks, objective, objective)


class _Trainer:
    """Runs the solver, and runs it again wherever its rounding may have hidden a better tree."""

    def __init__(
        self, whole: Part, rounded: Rounded, alpha: float, solver: Solver, run: Run
    ) -> None:
        self._solver, self._run = solver, run
        self._exact_grain = rounded.grain if rounded.is_exact else None
        self._is_interrupted = False
        self._price = 0.0  # of a split
        self.baseline = self._judge(whole, rounded, rounded.leaf).loss or 1.0
        self._price = min(alpha, 1.0) * self.baseline

    def solve(self, part: Part, rounded: Rounded) -> _Found:
        status, best, bound, rounded = self._solve_narrowing(part, rounded)
        if status == Status.OPTIMAL and best.misfits.any():
            tree = self._refine(part, rounded, best)
            best = best if tree == best.tree else self._judge(part, rounded, tree)
        self._is_interrupted |= status == Status.INTERRUPTED
        return _Found(Status.INTERRUPTED if self._is_interrupted else status, best, bound)

    def _judge(self, part: Part, rounded: Rounded, tree: Subtree) -> _Judged:
        paid = self._price * tree.splits
        if self._exact_grain:
            loss = tree.loss * self._exact_grain
            return _Judged(tree, loss, loss + paid, np.empty(0), np.empty(0, bool), True)
        losses = part.losses(tree, rounded.ranks)
        misfits = part.weights * losses > part.weights * (_LAST_DIGITS * part.targets) ** 2
        loss = float(part.weights @ losses)
        # A perfect tree loses only to one that saves more in splits than the least error costs.
        is_settled = not misfits.any() and (
            not paid or paid <= part.weights.min() * part.least_gap() ** 2 / 2
        )
        return _Judged(tree, loss, loss + paid, losses, misfits, is_settled)

    def _solve_narrowing(
        self, part: Part, rounded: Rounded
    ) -> tuple[Status, _Judged, float, Rounded]:
        """Narrow the part whenever the best tree so far is too good for the rounding."""
        clock, judged = self._run.clock, list[_Judged]()
        narrowed_at = math.inf  # the cost of the tree that `rounded` was made for

        def offer(tree: Subtree) -> _Judged:
            """The best so far. A tie goes to the later tree, as the solver breaks ties."""
            judged.append(self._judge(part, rounded, tree))
            least = min(each.cost for each in judged) * (1 + PRECISION)
            return next(each for each in reversed(judged) if each.cost <= least)

        def should_narrow(best: _Judged, doubt: float) -> bool:
            is_coarse = doubt > PRECISION * best.cost and not best.is_settled
            return is_coarse and best.cost < narrowed_at / 2

        while True:
            problem, order, began = rounded.problem(self._price), rounded.order, clock.elapsed
            depth = problem.useful_depth(order, part.depth)
            start = problem.cart(order, depth)
            best = offer(start)
            if not should_narrow(best, rounded.doubt(best.cost)):
                clock.time_limit -= clock.elapsed - began  # Building the last tree takes as long.
                run = replace(self._run, to_user=partial(mul, rounded.in_units(-1) / self.baseline))
                status, tree, cost = self._solver(problem, order, depth, start, run)
                best = offer(tree)
                if self._price and judged[-1].misfits.any():
                    # A tree that only seemed perfect may have hidden a smaller one that is.
                    best = best._replace(is_settled=False)
                bound = max(rounded.in_units(cost) - rounded.doubt(best.cost), 0.0)
                if status == Status.OPTIMAL and not best.misfits.any() and best.is_in_doubt(bound):
                    # Only fewer splits can beat a perfect tree. If it is still the best when a
                    # split also costs all that rounding can add to a rival's loss, it is optimal.
                    dearer = rounded.problem(self._price + rounded.doubt(best.cost))
                    status, _, cost = self._solver(dearer, order, depth, tree, run)
                    if cost >= best.tree.splits * dearer.split_cost:
                        bound = best.cost
                if status != Status.OPTIMAL or not should_narrow(best, best.cost - bound):
                    return status, best, bound, rounded
            narrowed_at, rounded = best.cost, Rounded(narrowed(part, best.losses, best.cost))

    def _refine(self, part: Part, rounded: Rounded, best: _Judged) -> Subtree:
        """Solve again, each on its own, the subtrees whose loss is too small for the rounding.

        An outlier that no tree can set apart makes up nearly all of the loss. The objective then
        hardly depends on the other branches, but their rows' predictions do.
        """
        spare, losses = part.max_splits - best.tree.splits, part.weights * best.losses

        def visit(tree: Subtree, rows: np.ndarray, depth: int) -> Subtree:
            nonlocal spare
            is_over = self._is_interrupted or self._run.clock.expired
            if depth == 0 or is_over or not best.misfits[rows].any():
                return tree
            cost = losses[rows].sum() + self._price * tree.splits
            is_coarse = rounded.doubt(cost, 2**depth) > PRECISION * (cost + self._price)
            if is_coarse and depth < part.depth and tree.splits + spare:
                own = part.take(rows, depth, tree.splits + spare)
                found = self.solve(own, Rounded(own)).best
                if found.cost >= cost * (1 - PRECISION):
                    return tree
                spare -= found.tree.splits - tree.splits
                return _reranked(found.tree, rounded.ranks[:, rows])
            if not tree.sides:
                return tree
            sides = zip(tree.sides, tree.route(rows, rounded.ranks), strict=True)
            return tree.over(*(visit(side, own, depth - 1) for side, own in sides))

        return visit(best.tree, np.arange(len(losses)), part.depth)


def _reranked(tree: Subtree, ranks: np.ndarray) -> Subtree:
    """A tree that ranks just some rows, in the `ranks` that these have among all."""
    if not tree.sides:
        return tree
    tree = tree._replace(rank=int(np.unique(ranks[tree.feature])[tree.rank]))
    return tree.over(*(_reranked(side, ranks) for side in tree.sides))
