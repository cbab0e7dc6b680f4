"""Rows that subtract one score from a related one, restated on trees of differences.

A bound lets each tree take its best leaf, so it counts a tree that is both added and subtracted
twice, where the truth is 0. That happens with two scenarios of one model, and with a model and its
retrained or truncated copy.
"""

from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np

from treeopt.problem.edit import with_trees
from treeopt.problem.overlay import Overlay, overlay
from treeopt.problem.reach import DEPTH_FIRST, Nodes, gather, reach
from treeopt.problem.solver import PreparedSolver, Solver
from treeopt.problem.structure import Forest, Problem

# Trees of two models are paired if this share of their splits is in both. With less, the tree of
# differences makes the search slower.
_LEAST_SHARE = 0.9


class Lineage(NamedTuple):
    """Where the trees of a problem came from."""

    forest: Forest  # the problem's, before any of its cells were ruled out
    number: np.ndarray  # (trees,) each tree's place in its model
    origin: np.ndarray  # (nodes,) each node's place in its model
    model: np.ndarray  # (scores,) equal for the scores of one model
    source: np.ndarray  # (scores,) equal if they also read the same features

    def difference(self, plus: int, minus: int) -> Overlay | None:
        """The trees of one score less those of another; None if they have nothing in common."""
        if self.source[plus] == self.source[minus]:
            return None
        forest = self.forest
        first, second = (np.flatnonzero(forest.score == score) for score in (plus, minus))
        _, one, other = np.intersect1d(self.number[first], self.number[second], True, True)
        one, other = first[one], second[other]
        if self.model[plus] != self.model[minus]:
            is_alike = _are_alike(forest, one, other)
            one, other = one[is_alike], other[is_alike]
        if not len(one):
            return None
        first, second = np.setdiff1d(first, one), np.setdiff1d(second, other)
        one, other = np.r_[one, first, 0 * second - 1], np.r_[other, 0 * first - 1, second]
        return overlay(forest, one, other, self.origin)


@dataclass(frozen=True)
class Cancelling:
    """A solver that cancels shared trees and subtrees before another solver sees them.

    A problem may have more scores and splits than the lineage, and a split may have moved to other
    cells. But its first scores must be the lineage's trees on the splits of the same numbers.
    """

    solver: Solver
    lineage: Lineage
    _differences: dict[tuple[int, int], Overlay | None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.solver.name

    def prepare(self, problem: Problem) -> PreparedSolver:
        return self.solver.prepare(self.cancelled(problem))

    def cancelled(self, problem: Problem) -> Problem:
        """The same rows, with a further score for each difference that some of them hold."""
        weights = problem.rows.weights.copy()
        moved: dict[tuple[int, int], np.ndarray] = {}  # each difference's weight in every row
        for row, own in enumerate(weights[:, : len(self.lineage.model)]):
            for plus, minus in product(
                *(np.flatnonzero(own * side > 0).tolist() for side in (1, -1))
            ):
                amount = min(own[plus], -own[minus])
                if amount and self._difference(plus, minus):
                    own[plus], own[minus] = own[plus] - amount, own[minus] + amount
                    moved.setdefault((plus, minus), np.zeros(len(weights)))[row] = amount
        if not moved:
            return problem
        problem = _without_unused_trees(
            problem._replace(rows=problem.rows._replace(weights=weights))
        )
        for (plus, minus), column in moved.items():
            problem = with_trees(problem, self._reached(problem, plus, minus), column[:, None])
        return problem

    def _difference(self, plus: int, minus: int) -> Overlay | None:
        if (plus, minus) not in self._differences:
            self._differences[plus, minus] = self.lineage.difference(plus, minus)
        return self._differences[plus, minus]

    def _reached(self, problem: Problem, plus: int, minus: int) -> Forest:
        difference, base = self._difference(plus, minus), self.lineage.forest.base
        assert difference is not None
        nodes, score = difference.nodes, np.zeros_like(difference.nodes.root)
        reached = reach(nodes, problem.cells, problem.splits, problem.allowed)
        return gather(reached, nodes.split, difference.value, score, base[[plus]] - base[minus])


def _are_alike(forest: Forest, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which pairs of trees begin with the same split, and share nearly all the others."""
    pair = np.full(len(forest.score), -1)
    is_alike = forest.split[forest.root[first]] == forest.split[forest.root[second]]
    pair[first[is_alike]] = pair[second[is_alike]] = np.flatnonzero(is_alike)
    sizes = np.diff(forest.root)
    pair, is_first = pair.repeat(sizes), np.isin(np.arange(len(sizes)), first).repeat(sizes)
    nodes = np.flatnonzero((pair >= 0) & (forest.split >= 0))
    pair, is_first = pair[nodes], is_first[nodes]
    key = pair + len(first) * forest.split[nodes].astype(np.int64)
    is_shared = np.isin(key, np.intersect1d(key[is_first], key[~is_first]))
    return is_alike & (np.bincount(pair, is_shared - _LEAST_SHARE, len(first)) >= 0)


def _without_unused_trees(problem: Problem) -> Problem:
    forest, is_used = problem.forest, np.logical_or.reduce(problem.rows.weights != 0)
    for term in problem.rows.softmax:
        is_used[term.classes] = True
    trees = np.flatnonzero(is_used[forest.score])
    nodes = Nodes(forest.root[trees], DEPTH_FIRST, forest.right, forest.split)
    reached = reach(nodes, problem.cells, problem.splits, problem.allowed)
    kept = gather(reached, forest.split, forest.value, forest.score[trees], forest.base)
    return problem._replace(forest=kept)
