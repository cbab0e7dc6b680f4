"""All the pieces of each row, where the varying features have few enough cells to list."""

import math
from typing import NamedTuple

import numpy as np

from treeopt.compiler.formulas import Evaluator
from treeopt.compiler.recompute import recomputed
from treeopt.compiler.relations import dummy_counts
from treeopt.core.jit import kernel, lean_kernel, subkernel
from treeopt.core.tolerances import SUM_ROUNDING
from treeopt.explore.allocate.pieces import Pieces
from treeopt.explore.allocate.rows import ByTrees, RowProblem
from treeopt.explore.chunks.pool import Chunk
from treeopt.problem.cells import locate
from treeopt.problem.forest import nearest_run
from treeopt.problem.structure import Forest, Splits
from treeopt.solve.answers import meets

_FEW_MULTIPLES = 256
_CHUNK_ENTRIES = 1 << 16
_FORMULAS_PER_ENTRY = 4  # A chunk's time and memory grow with the totals and limits too.


class _Axis(NamedTuple):
    """The entries of one feature: its allowed cells, or each multiple of its step."""

    cell: np.ndarray
    low: np.ndarray
    high: np.ndarray


class CellTable:
    """Every combination of the varying features' entries."""

    def __init__(self, rows: RowProblem, axes: list[_Axis]) -> None:
        self._rows, sizes = rows, [len(axis.cell) for axis in axes]
        self._size = math.prod(sizes)
        entries = self._size * math.ceil(len(rows.formulas) / _FORMULAS_PER_ENTRY)
        self.chunk_size = math.ceil(_CHUNK_ENTRIES / entries)
        # One walk of the trees covers all the entries of the longest axis, which changes fastest.
        order = np.argsort(sizes, kind="stable")
        places = np.indices([sizes[i] for i in order]).reshape(len(axes), self._size)
        self._low, self._high = np.empty((2, self._size, len(axes)))
        for column, place in zip(order, places, strict=True):
            self._low[:, column] = axes[column].low[place]
            self._high[:, column] = axes[column].high[place]
        self._feature = rows.varying[order[-1]]
        self._along = axes[order[-1]].cell

    @classmethod
    def of(cls, rows: RowProblem, most_entries: float) -> "CellTable | None":
        """The table, unless it has more entries than this.

        Under tolerances each entry would need a solve, and the cell of a derived feature is not
        free to choose.
        """
        if rows.task.adversaries is not None or not len(rows.varying):
            return None
        if any({tie.feature, *tie.formula.features} & {*rows.varying} for tie in rows.task.ties):
            return None
        # Where a row's own limits couple its features, single values spare cutting the boxes.
        is_coupled = len(rows.moving) > 1 and len(rows.formulas) > len(rows.criteria)
        for splits_cells in (is_coupled, False):
            axes = [_axis(rows, feature, splits_cells) for feature in rows.varying.tolist()]
            if math.prod(len(axis.cell) for axis in axes) <= most_entries:
                return cls(rows, axes)
        return None

    def pieces(self, chunk: Chunk) -> Pieces | None:
        """The feasible pieces that no other beats; None if the row's own limits leave no boxes."""
        rows, n_moving = self._rows, len(self._rows.moving)
        held_cell = locate(rows.problem.cells, rows.held, chunk.values)
        is_open = ((held_cell >= 0) & rows.problem.allowed[held_cell]).all(axis=1)
        if rows.task.ties:
            is_open[is_open] = self._are_tied(chunk.values[is_open])
        held, count = chunk.values[is_open], int(is_open.sum())
        if not count:  # Some models refuse to predict no rows.
            return Pieces.empty(len(rows.varying), n_moving, len(rows.criteria))
        row = chunk.rows[is_open].astype(np.int32).repeat(self._size)
        low, high = np.tile(self._low, (count, 1)), np.tile(self._high, (count, 1))
        x = rows.inputs(held.repeat(self._size, axis=0), np.clip(0.0, low, high))
        by_trees, own = ByTrees(rows.layout, x, self._scores(x)), Evaluator(x)
        pieces = rows.pieces(row, x, low[:, :n_moving], high[:, :n_moving], (by_trees, own))
        is_kept = np.ones(len(x), bool)
        for requirement in rows.task.requirements:
            formula = requirement.formula
            if not any(formula is limit for limit in rows.formulas):
                is_kept &= meets(own, requirement, np.array(rows.float32_spare(formula)))[1]
            elif requirement.options or requirement.is_strict:
                return None
        for formula in dummy_counts(rows.layout.relations):
            is_kept &= own.value(formula) >= 0
        within = _within_limits(rows, pieces if is_kept.all() else pieces.at(is_kept))
        return within and _unbeaten(within.narrowed())

    def _are_tied(self, held: np.ndarray) -> np.ndarray:
        """Whether the derived features that each row holds agree with their parts."""
        rows = self._rows
        points = rows.located(rows.inputs(held, np.clip(0.0, self._low[0], self._high[0])))
        inside = np.arange(len(rows.problem.allowed)) == points.cell[:, rows.layout.cell_feature]
        is_tied = recomputed(rows.layout, rows.problem, rows.task.ties, points, inside)
        return np.logical_and.reduce(is_tied, axis=1)

    def _scores(self, x: np.ndarray) -> np.ndarray:
        problem, length = self._rows.problem, len(self._along)
        cell = self._rows.located(x[::length]).cell
        first, end = problem.cells.start[self._feature : self._feature + 2]
        scores = np.tile(problem.forest.base[:, None], (len(cell), 1, end - first))
        _add_along(problem.forest, problem.splits, cell, int(self._feature), int(first), scores)
        return scores[:, :, self._along - first].swapaxes(1, 2).reshape(len(x), scores.shape[1])


def _axis(rows: RowProblem, feature: int, splits_cells: bool) -> _Axis:
    cells, kinds = rows.problem.cells, rows.layout.kinds
    cell = np.flatnonzero(rows.problem.allowed & (rows.layout.cell_feature == feature))
    low, high = cells.low[cell], cells.high[cell]
    if splits_cells and feature in rows.moving and kinds.has_step[feature]:
        steps = kinds.steps.of(feature)
        first, last = steps.nearest(low), steps.nearest(high)
        if (last - first + 1).sum() <= _FEW_MULTIPLES:
            counts = np.concatenate(list(map(np.arange, first, last + 1)))
            low = high = kinds.stored(feature, steps.times(counts))
            cell = locate(cells, np.array(feature), low)
    return _Axis(cell, low, high)


def _within_limits(rows: RowProblem, pieces: Pieces) -> Pieces | None:
    """The boxes cut down to the row's own limits; None if what is left of one is no box."""
    kinds, first = rows.layout.kinds, len(rows.criteria)
    for index, formula in enumerate(rows.formulas[first:], first):
        slope, near = pieces.slope[:, index], pieces.near
        size = abs(formula.constant) + np.nansum(np.abs(slope * near), axis=1)
        spare = 16 * SUM_ROUNDING * size + rows.float32_spare(formula)
        is_possible = pieces.tops()[:, index] >= -spare
        pieces, spare = pieces.at(is_possible), spare[is_possible]
        value, changes = pieces.value[:, index], pieces.changes()[:, index]
        is_broken = pieces.bottoms()[:, index] < -spare
        is_cut = is_broken[:, None] & (changes != 0)
        if (is_cut.sum(axis=1) > 1).any() or pieces.error[is_broken, index].any():
            return None
        piece, column = np.nonzero(is_cut)
        slope, feature = pieces.slope[piece, index, column], rows.moving[column]
        spare = np.where(kinds.has_step[feature], spare[piece], 0.0)
        low, high = np.sort([pieces.near, pieces.far], axis=0)
        own = low[piece, column], high[piece, column]
        edge = np.clip(pieces.near[piece, column] - (value[piece] + spare) / slope, *own)
        cut = np.where(slope > 0, edge, own[0]), np.where(slope > 0, own[1], edge)
        low[piece, column], high[piece, column] = kinds.snap(feature, *cut)
        pieces = pieces.between(low, high).at(~(low > high).any(axis=1))
    return pieces.with_formulas(first)


def _unbeaten(pieces: Pieces) -> Pieces:
    """Without the pieces that another's corner matches in every criterion."""
    tops, is_kept = pieces.tops(), np.zeros(len(pieces.row), bool)
    starts = np.append(pieces.starts, len(tops))
    _mark_unbeaten(
        starts,
        np.ascontiguousarray(pieces.value - pieces.error),
        np.ascontiguousarray(tops),
        is_kept,
    )
    return pieces.at(is_kept)


@kernel
def _mark_unbeaten(
    starts: np.ndarray, corners: np.ndarray, tops: np.ndarray, is_kept: np.ndarray
) -> None:
    """Keep a list of each row's unbeaten pieces. A new one drops those that it beats."""
    kept = np.empty(len(tops), np.int64)
    for row in range(len(starts) - 1):
        count = 0
        for piece in range(starts[row], starts[row + 1]):
            place = count - 1  # A neighbour is likeliest to beat it.
            while place >= 0 and not _beats(corners, kept[place], tops, piece):
                place -= 1
            if place >= 0:
                continue
            left = 0
            for place in range(count):
                kept[left] = kept[place]
                left += 1 - _beats(corners, piece, tops, kept[place])
            kept[left], count = piece, left + 1
        for place in range(count):
            is_kept[kept[place]] = True


@subkernel
def _beats(corners: np.ndarray, piece: int, tops: np.ndarray, other: int) -> bool:
    is_as_good = True
    for criterion in range(tops.shape[1]):
        is_as_good &= corners[piece, criterion] >= tops[other, criterion]
    return is_as_good


@lean_kernel
def _add_along(
    forest: Forest, splits: Splits, cell: np.ndarray, feature: int, first: int, scores: np.ndarray
) -> None:
    """Add the leaves for each cell of one feature, from its `first` on, to some points' scores.

    `scores` has the shape (points, scores, the feature's cells). Each walk to a leaf also finds
    how many of the following cells take the same path.
    """
    for point in range(len(cell)):
        for tree in range(len(forest.score)):
            own, start = scores[point, forest.score[tree]], first
            while start < first + len(own):
                node, end = forest.root[tree], first + len(own)
                while forest.split[node] >= 0:
                    split = forest.split[node]
                    is_along = splits.feature[split] == feature
                    at = start if is_along else cell[point, splits.feature[split]]
                    run = nearest_run(splits, split, at)
                    is_left = splits.first[run] <= at < splits.end[run]
                    if is_along and at < splits.end[run]:
                        end = min(end, splits.end[run] if is_left else splits.first[run])
                    node = node + 1 if is_left else forest.right[node]
                stretch, value = own[start - first : end - first], forest.value[node]
                for place in range(len(stretch)):
                    stretch[place] += value
                start = end
