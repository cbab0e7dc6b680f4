"""Bounds on a sum of scores for each cell of one feature, whatever the other features are."""

import numpy as np

from treeopt.core.jit import kernel
from treeopt.problem.structure import Forest, Problem, Splits


def cell_spans(problem: Problem, weights: np.ndarray, feature: int) -> np.ndarray:
    """The least and the most of `weights @ scores`, shape (2, the feature's cells)."""
    first, end = problem.cells.start[feature : feature + 2]
    spans = np.full((2, end - first), weights @ problem.forest.base)
    own = np.flatnonzero(problem.allowed[first:end])
    within = np.zeros((2, own[-1] + 1 - own[0]))
    _add_extreme_leaves(problem.forest, problem.splits, weights, feature, first + own[0], within)
    spans[:, own[0] : own[-1] + 1] += within
    return spans


@kernel
def _add_extreme_leaves(
    forest: Forest, splits: Splits, weights: np.ndarray, feature: int, first: int, spans: np.ndarray
) -> None:
    """`spans` covers some cells from `first` on. A split into several runs is passed over."""
    count = spans.shape[1]
    least, most = np.empty(count, np.float64), np.empty(count, np.float64)
    begin, end = np.empty(len(forest.right), np.int64), np.empty(len(forest.right), np.int64)
    for tree in range(len(forest.score)):
        weight = weights[forest.score[tree]]
        if weight == 0:
            continue
        for cell in range(count):
            least[cell], most[cell] = np.inf, -np.inf
        begin[forest.root[tree]], end[forest.root[tree]] = 0, count
        for node in range(forest.root[tree], forest.root[tree + 1]):  # Parents come first.
            split, right, value = (
                forest.split[node],
                forest.right[node],
                weight * forest.value[node],
            )
            if split < 0:
                for cell in range(begin[node], end[node]):
                    least[cell], most[cell] = min(least[cell], value), max(most[cell], value)
                continue
            begin[node + 1] = begin[right] = begin[node]
            end[node + 1] = end[right] = end[node]
            run = splits.start[split]
            is_threshold = splits.start[split + 1] == run + 1 and splits.first[run] <= first
            if splits.feature[split] == feature and is_threshold:
                end[node + 1] = min(end[node], splits.end[run] - first)
                begin[right] = max(begin[node], splits.end[run] - first)
        for cell in range(count):
            if least[cell] <= most[cell]:  # Otherwise the cell is not allowed.
                spans[0, cell] += least[cell]
                spans[1, cell] += most[cell]
