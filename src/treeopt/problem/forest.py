"""Walks over a problem's trees: dropping what cannot be reached, and scoring points."""

import numpy as np

from treeopt.core.jit import kernel, lean_kernel, signed, subkernel
from treeopt.problem.operations import add_operations
from treeopt.problem.reach import DEPTH_FIRST, Nodes, gather, reach
from treeopt.problem.structure import Cells, Forest, Points, Problem, Splits


def restrict(problem: Problem, allowed: np.ndarray) -> Problem:
    """The problem on those of its allowed cells that `allowed` keeps, numbered as before.

    Every feature must keep a cell: see `has_inputs`.
    """
    forest, allowed = problem.forest, allowed & problem.allowed
    nodes = Nodes(forest.root[:-1], DEPTH_FIRST, forest.right, forest.split)
    reached = reach(nodes, problem.cells, problem.splits, allowed)
    forest = gather(reached, forest.split, forest.value, forest.score, forest.base)
    return Problem(problem.cells, allowed, problem.splits, forest, problem.rows)


def has_inputs(cells: Cells, allowed: np.ndarray) -> bool:
    """Whether every feature has an allowed cell."""
    return bool(np.logical_or.reduceat(allowed, cells.start[:-1]).all())


def split_features(forest: Forest, splits: Splits) -> np.ndarray:
    """The feature of each node that is no leaf."""
    return splits.feature[forest.split[forest.split >= 0]]


def scores_at(problem: Problem, cell: np.ndarray) -> np.ndarray:
    """The scores, shape (points, scores), for cells of shape (points, features)."""
    scores = np.tile(problem.forest.base, (len(cell), 1))
    _add_leaves(problem.forest, problem.splits, np.ascontiguousarray(cell, np.int32), scores)
    return scores


def same_leaves(problem: Problem, cell: np.ndarray, trees: np.ndarray | None = None) -> np.ndarray:
    """Which allowed cells lead to the same leaves as a point, in all trees or in the given ones.

    For cells of shape (..., features), the flags have the shape (..., cells).
    """
    forest, start = problem.forest, problem.cells.start
    roots = forest.root[:-1] if trees is None else forest.root[trees]
    points = np.ascontiguousarray(cell.reshape(-1, len(start) - 1), np.int32)
    inside = np.empty((len(points), len(problem.allowed)), bool)
    _mark_same_leaves(forest._replace(root=roots), problem.splits, start, points, inside)
    return (inside & problem.allowed).reshape(*cell.shape[:-1], -1)


def evaluate(problem: Problem, points: Points) -> np.ndarray:
    """The rows' values: shape (rows,) at one point and (points, rows) at several."""
    rows, cell = problem.rows, np.atleast_2d(points.cell)
    scores = scores_at(problem, cell)
    values = rows.constant + scores @ rows.weights.T
    for row in np.flatnonzero(rows.slope.any(axis=1)):
        slope = rows.slope[row, cell]
        values[:, row] += (slope * np.where(slope != 0, points.x, 0.0)).sum(axis=1)
    for row in np.flatnonzero(rows.offset.any(axis=1)):
        values[:, row] += rows.offset[row, cell].sum(axis=1)
    for term in rows.softmax:
        values[:, term.row] += term.value(scores)
    add_operations(rows.operations, values.T)
    return values if points.cell.ndim == 2 else values[0]


@subkernel
def nearest_run(splits: Splits, split: int, cell: int) -> int:
    """A split's first run that ends after a cell, or else its last."""
    run, last = signed(splits.start[split]), signed(splits.start[split + 1]) - 1
    while run < last:
        middle = (run + last) >> 1
        run, last = (middle + 1, last) if splits.end[middle] <= cell else (run, middle)
    return run


@subkernel
def goes_left(splits: Splits, split: int, cell: int) -> bool:
    """Whether a split sends a cell of its feature left."""
    run = nearest_run(splits, split, cell)
    return (splits.first[run] <= cell) & (cell < splits.end[run])


@lean_kernel
def _add_leaves(forest: Forest, splits: Splits, cell: np.ndarray, scores: np.ndarray) -> None:
    for tree in range(len(forest.score)):
        for point in range(len(cell)):
            node = forest.root[tree]
            while forest.split[node] >= 0:
                split = forest.split[node]
                is_left = goes_left(splits, split, cell[point, splits.feature[split]])
                node = node + 1 if is_left else forest.right[node]
            scores[point, forest.score[tree]] += forest.value[node]


@kernel
def _mark_same_leaves(
    forest: Forest, splits: Splits, start: np.ndarray, cell: np.ndarray, inside: np.ndarray
) -> None:
    """Count, for each cell, the splits on a point's paths that would send it the other way."""
    change = np.empty(start[-1] + 1, np.int32)  # of that count, from the cell before
    for point in range(len(cell)):
        for position in range(len(change)):
            change[position] = 0
        for tree in range(len(forest.root)):
            node = forest.root[tree]
            while forest.split[node] >= 0:
                split = forest.split[node]
                feature = splits.feature[split]
                is_left = goes_left(splits, split, cell[point, feature])
                change[start[feature]] += is_left
                change[start[feature + 1]] -= is_left
                for run in range(splits.start[split], splits.start[split + 1]):
                    change[splits.first[run]] += 1 - 2 * is_left
                    change[splits.end[run]] -= 1 - 2 * is_left
                node = node + 1 if is_left else forest.right[node]
        count = 0
        for position in range(start[-1]):
            count += change[position]
            inside[point, position] = count == 0
