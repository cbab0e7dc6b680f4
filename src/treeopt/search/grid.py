"""Solves a problem of few features and no constraints by adding its trees up at every input.

Bounds are weak where trees split on many different sets of labels, as CatBoost's do, while such
features have few cells. A leaf changes the differences of the sum only where it begins and ends
along each feature, so the work is about one step for each input, however many trees there are.
"""

import math
from typing import NamedTuple

import numpy as np

from treeopt.core.jit import kernel, subkernel
from treeopt.core.run import Run
from treeopt.problem.cells import cell_features
from treeopt.problem.forest import goes_left, split_features
from treeopt.problem.structure import Forest, Problem, Splits

_MOST_INPUTS = 60_000_000
_WORK_PER_INPUT, _WORK_PER_NODE = 0.012, 1.0  # in microseconds
_TREES_AT_ONCE = 64  # between looks at the clock


class _Sides(NamedTuple):
    """The allowed cells of the features that the trees split on. Each is a side of the grid."""

    cell: np.ndarray  # (places,)
    start: np.ndarray  # (sides + 1,) each side's first place
    of_feature: np.ndarray  # (features,) its side, if it has one
    stride: np.ndarray  # (sides,) between neighbours in the flattened grid


class Grid:
    """For a problem with one score, and one row that adds offsets to it."""

    def __init__(self, problem: Problem, memory_limit: float) -> None:
        self._problem = problem
        self._features = np.unique(split_features(problem.forest, problem.splits))
        counts = np.add.reduceat(problem.allowed, problem.cells.start[:-1], dtype=np.intp)
        self._shape = counts[self._features].tolist()
        size = math.prod(self._shape)
        self.work = math.inf  # what a solve would take
        if len(self._shape) and size <= min(_MOST_INPUTS, memory_limit / 32):
            self.work = _WORK_PER_INPUT * size + _WORK_PER_NODE * len(problem.forest.split)

    def best_cells(self, run: Run, tie: float) -> np.ndarray | None:
        """Each feature's cell at the optimum; None if time runs out, or it may be `tie` off."""
        problem, forest = self._problem, self._problem.forest
        feature, offset = cell_features(problem.cells), problem.rows.offset[0]
        is_on_grid = problem.allowed & np.isin(feature, self._features)
        # Whole multiples of a unit add up exactly, so the differences leave no residue.
        size = np.maximum.reduceat(np.abs(forest.value), forest.root[:-1]).sum()
        unit = (size + np.abs(offset[is_on_grid]).sum()) / 2.0**62
        if not 0 < unit * (len(forest.score) + len(self._shape)) <= tie:
            return None
        grid = np.zeros(self._shape, np.int64)
        start = np.cumsum([0, *self._shape])
        of_feature = self._features.searchsorted(np.arange(len(problem.cells.integer)))
        sides = _Sides(np.flatnonzero(is_on_grid), start, of_feature, np.array(grid.strides) // 8)
        units = np.rint(forest.value / unit).astype(np.int64)
        for first in range(0, len(forest.score), _TREES_AT_ONCE):
            some = forest._replace(
                root=forest.root[first : first + _TREES_AT_ONCE + 1], value=units
            )
            _add_differences(some, problem.splits, sides, grid.reshape(-1))
            if run.clock.expired:
                return None
        cells = np.split(sides.cell, start[1:-1])
        for own, stride in zip(cells, sides.stride.tolist(), strict=True):
            steps = np.diff(np.rint(offset[own] / unit).astype(np.int64), prepend=0)
            grid.reshape(-1)[stride * np.arange(len(own))] += steps
        for count, stride in zip(self._shape, sides.stride.tolist(), strict=True):
            _accumulate(grid.reshape(-1, count, stride))

        # The other features take their best offsets.
        best = np.lexsort((-offset, ~problem.allowed, feature))[problem.cells.start[:-1]]
        best[self._features] = sides.cell[start[:-1] + np.unravel_index(grid.argmax(), grid.shape)]
        return best.astype(np.int32)


@kernel
def _add_differences(forest: Forest, splits: Splits, sides: _Sides, grid: np.ndarray) -> None:
    """Walk each tree, and count for each place the splits on the path that rule it out."""
    ruled_out = np.zeros(len(sides.cell), np.int64)
    steps = np.empty((len(ruled_out), 2), np.int64)
    ends = np.empty((len(sides.stride), 2), np.int64)
    for tree in range(len(forest.root) - 1):
        path = np.empty((forest.root[tree + 1] - forest.root[tree], 2), np.int64)  # node, went left
        depth = 0
        for node in range(forest.root[tree], forest.root[tree + 1]):
            if forest.split[node] >= 0:
                path[depth, 0], path[depth, 1], depth = node, True, depth + 1
                _rule_out(splits, forest.split[node], True, 1, sides, ruled_out)
                continue
            _add_leaf(forest.value[node], sides, ruled_out, steps, ends, grid)
            while depth > 0:
                split, went_left = forest.split[path[depth - 1, 0]], path[depth - 1, 1] == 1
                _rule_out(splits, split, went_left, -1, sides, ruled_out)
                if went_left:
                    path[depth - 1, 1] = False
                    _rule_out(splits, split, False, 1, sides, ruled_out)
                    break
                depth -= 1


@subkernel
def _rule_out(
    splits: Splits, split: int, left: bool, change: int, sides: _Sides, ruled_out: np.ndarray
) -> None:
    side = sides.of_feature[splits.feature[split]]
    for place in range(sides.start[side], sides.start[side + 1]):
        ruled_out[place] += change * (goes_left(splits, split, sides.cell[place]) != left)


@subkernel
def _add_leaf(
    value: int,
    sides: _Sides,
    ruled_out: np.ndarray,
    steps: np.ndarray,
    ends: np.ndarray,
    grid: np.ndarray,
) -> None:
    """Add the value, with its sign, at each combination of one step from every side.

    A row of `steps` is a shift in the grid, and 1 or -1 as the leaf begins or ends there. A row of
    `ends` is a side's current step, and one past its last.
    """
    for side in range(len(ends)):
        count, was_in = sides.start[side], False
        for place in range(sides.start[side], sides.start[side + 1]):
            if (ruled_out[place] == 0) != was_in:
                steps[count, 0] = (place - sides.start[side]) * sides.stride[side]
                steps[count, 1], count, was_in = -1 if was_in else 1, count + 1, not was_in
        if count == sides.start[side]:
            return
        ends[side, 0], ends[side, 1] = sides.start[side], count
    side = 0
    while side < len(ends):
        at, signed_value = 0, value
        for other in range(len(ends)):
            at += steps[ends[other, 0], 0]
            signed_value *= steps[ends[other, 0], 1]
        grid[at] += signed_value
        side = 0
        while side < len(ends) and ends[side, 0] + 1 == ends[side, 1]:
            ends[side, 0], side = sides.start[side], side + 1
        if side < len(ends):
            ends[side, 0] += 1


@kernel
def _accumulate(grid: np.ndarray) -> None:
    """The running sums along the middle one of three axes, in place."""
    for i in range(grid.shape[0]):
        for j in range(1, grid.shape[1]):
            for k in range(grid.shape[2]):
                grid[i, j, k] += grid[i, j - 1, k]
