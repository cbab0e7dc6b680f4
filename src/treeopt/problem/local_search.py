"""Local search: line searches over all cells of one feature at a time.

A *line* holds the scores at each cell of a feature, with the other features as they are.
A move first lowers the sum of the constraints' violations, and then raises the objective.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, signed, subkernel
from treeopt.core.tolerances import GRID_ROUNDING, SUM_ROUNDING
from treeopt.problem.bounds import score_spans
from treeopt.problem.forest import goes_left, nearest_run
from treeopt.problem.structure import Cells, Forest, Points, Problem, Rows, Splits

_ROUNDS = 8  # over all features
# There is space for this many features on the average path. Past that, a line misses some trees.
_LISTED_PER_TREE = 24

_ROW = np.dtype([("value", float), ("trial", float)])  # at the point; in the cell being tried
_TREE = np.dtype([("leaf_value", float), ("seen_for", np.int64)])  # the latest feature, or -1
_LISTED = np.dtype([("tree", np.uint32), ("next", np.uint32)])
_PIECE = np.dtype([("node", np.int64), ("first", np.int64), ("end", np.int64)])  # of cells


class _Linear(NamedTuple):
    """A problem's arrays, with linear rows only."""

    cells: Cells
    allowed: np.ndarray
    splits: Splits
    forest: Forest
    has_terms: np.ndarray  # (features,) bool
    constant: np.ndarray  # with the scores' bases
    weights: np.ndarray
    slope: np.ndarray
    offset: np.ndarray
    rounding: np.ndarray  # (rows,) smaller differences do not count


class _Scratch(NamedTuple):
    rows: np.ndarray
    trees: np.ndarray
    # For each feature, a linked list of the trees whose paths have tested it. Item 0 ends a list.
    latest: np.ndarray  # (features,)
    listed: np.ndarray
    stale: np.ndarray  # the trees whose paths may have changed
    pieces: np.ndarray  # a stack
    line: np.ndarray  # (a feature's cells + 1, scores) how each score changes from the cell before


class LocalSearch:
    """Improves points of one problem.

    Its results are guesses, which callers must evaluate: it ignores softmax terms, and it misses
    some trees if paths are very long.
    """

    def __init__(self, problem: Problem, rounding: np.ndarray | None = None) -> None:
        rows, start = problem.rows, problem.cells.start
        if rounding is None:
            low, high = score_spans(problem.forest, rows.weights)
            rounding = SUM_ROUNDING * (high - low + np.abs(rows.constant + high))
        self._problem, self._rounding = problem, rounding
        self._has_terms = np.logical_or.reduceat(rows.slope.any(0) | rows.offset.any(0), start[:-1])
        self._widest = int(np.diff(start).max(initial=0))

    def improve(self, point: Points, allowed: np.ndarray, rows: Rows | None = None) -> Points:
        """A point that is nearer to feasible, or else no worse. It moves only to `allowed` cells.

        So a feature with no allowed cell is held. `rows` may be sums of the problem's rows.
        """
        point = Points(point.cell.astype(np.int32), point.x.astype(float))
        _improve(self._linear(allowed, rows), point, self._scratch(rows))
        return point

    def pull_back(self, cell: np.ndarray, cost: np.ndarray, plain: np.ndarray) -> None:
        """Improve many points in place, each with its own `plain` costs of the cells as row 0.

        No feature moves to a cell of greater `cost`. Both have the shape (points, cells).
        """
        linear = self._linear(self._problem.allowed.copy(), None)
        linear = linear._replace(offset=linear.offset.copy(), has_terms=self._has_terms | True)
        _pull_back(linear, Points(cell, np.zeros(cell.shape)), cost, plain, self._scratch())

    def changes(self, cell: np.ndarray) -> np.ndarray:
        """How the scores change if one feature alone moves to each cell; shape (cells, scores)."""
        problem, point = self._problem, Points(cell.astype(np.int32), np.zeros(len(cell)))
        changes = np.empty((len(problem.allowed), len(problem.forest.base)))
        _trace_lines(self._linear(problem.allowed, None), point, self._scratch(), changes)
        return changes

    def _linear(self, allowed: np.ndarray, rows: Rows | None) -> _Linear:
        cells, _, splits, forest, own_rows = self._problem
        constant, weights, slope, offset = (rows or own_rows)[:4]
        terms = constant + weights @ forest.base, weights, slope, offset
        return _Linear(cells, allowed, splits, forest, self._has_terms, *terms, self._rounding)

    def _scratch(self, rows: Rows | None = None) -> _Scratch:
        forest, n_trees = self._problem.forest, len(self._problem.forest.score)
        return _Scratch(
            np.empty(len((rows or self._problem.rows).constant), _ROW),
            np.empty(n_trees, _TREE),
            np.empty(len(self._has_terms), np.uint32),
            np.empty(min(len(forest.right), _LISTED_PER_TREE * n_trees) + 1, _LISTED),
            np.empty(n_trees, np.uint32),
            np.empty(self._widest + 1, _PIECE),
            np.empty((self._widest + 1, len(forest.base))),
        )


@lean_kernel
def _trace_lines(linear: _Linear, point: Points, scratch: _Scratch, changes: np.ndarray) -> None:
    _begin_round(linear, point, scratch)
    n_listed = signed(0)
    for k in range(len(scratch.trees)):
        n_listed = _follow_path(linear, point, scratch, scratch.stale[k], signed(0), n_listed)
    for feature in range(len(point.cell)):
        _trace_line(linear, point, scratch, feature)
        first = linear.cells.start[feature]
        for score in range(changes.shape[1]):
            change = 0.0
            for cell in range(first, linear.cells.start[feature + 1]):
                change += scratch.line[cell - first, score]
                changes[cell, score] = change


@lean_kernel
def _pull_back(
    linear: _Linear, points: Points, cost: np.ndarray, plain: np.ndarray, scratch: _Scratch
) -> None:
    start = linear.cells.start
    for index in range(len(cost)):
        point = Points(points.cell[index], points.x[index])
        for feature in range(len(point.cell)):
            own = point.cell[feature]
            for cell in range(np.uint32(start[feature]), np.uint32(start[feature + 1])):
                is_allowed = (cost[index, cell] <= cost[index, own]) & (
                    plain[index, cell] <= plain[index, own]
                )
                linear.allowed[cell] = is_allowed
                linear.offset[0, cell] = -plain[index, cell] if is_allowed else 0.0
        _improve(linear, point, scratch)


@lean_kernel
def _improve(linear: _Linear, point: Points, scratch: _Scratch) -> None:
    for _ in range(_ROUNDS):
        _begin_round(linear, point, scratch)
        n_listed, n_stale, has_moved = signed(0), len(scratch.trees), False
        for feature in range(len(point.cell)):
            for k in range(n_stale):
                n_listed = _follow_path(linear, point, scratch, scratch.stale[k], feature, n_listed)
            n_stale, before = 0, point.cell[feature]
            if scratch.latest[feature] or linear.has_terms[feature]:
                n_on_line = _trace_line(linear, point, scratch, feature)
                has_moved |= _move_along_line(linear, point, scratch, feature)
                n_stale = n_on_line if point.cell[feature] != before else 0
        if not has_moved:
            return


@subkernel
def _begin_round(linear: _Linear, point: Points, scratch: _Scratch) -> None:
    """Set the rows to their constants and terms, with every tree yet to be followed."""
    for feature in range(len(point.cell)):
        scratch.latest[feature] = 0
    for tree in range(len(scratch.trees)):
        scratch.stale[tree] = tree
        scratch.trees[tree]["leaf_value"], scratch.trees[tree]["seen_for"] = 0.0, -1
    for row in range(len(scratch.rows)):
        value = linear.constant[row]
        for feature in range(len(point.cell)):
            if linear.has_terms[feature]:
                value += _term(linear, row, signed(point.cell[feature]), point.x[feature])
        scratch.rows[row]["value"] = value


@subkernel
def _term(linear: _Linear, row: int, cell: int, x: float) -> float:
    slope = linear.slope[row, cell]
    return (slope * x if slope else 0.0) + linear.offset[row, cell]


@subkernel
def _side(splits: Splits, split: int, cell: int, end: int) -> tuple[bool, int]:
    """Whether a cell goes left, and the first cell before `end` that may go the other way."""
    run = nearest_run(splits, split, cell)
    if splits.end[run] <= cell:
        return False, end
    is_left = splits.first[run] <= cell
    return is_left, min(signed(splits.end[run] if is_left else splits.first[run]), end)


@subkernel
def _follow_path(
    linear: _Linear, point: Points, scratch: _Scratch, tree: int, feature: int, n_listed: int
) -> int:
    """Update the rows for the tree's leaf, and list it for the features from `feature` on."""
    forest, latest, listed = linear.forest, scratch.latest, scratch.listed
    node = signed(forest.root[tree])
    while forest.right[node] >= 0:
        split = signed(forest.split[node])
        tested = linear.splits.feature[split]
        is_new = latest[tested] == 0 or listed[latest[tested]]["tree"] != tree
        if is_new and tested >= feature and n_listed + 1 < len(listed):
            n_listed += 1
            listed[n_listed]["tree"], listed[n_listed]["next"] = tree, latest[tested]
            latest[tested] = n_listed
        is_left = goes_left(linear.splits, split, point.cell[tested])
        node = node + 1 if is_left else signed(forest.right[node])
    change = forest.value[node] - scratch.trees[tree]["leaf_value"]
    scratch.trees[tree]["leaf_value"] = forest.value[node]
    for row in range(len(scratch.rows)):
        scratch.rows[row]["value"] += linear.weights[row, forest.score[tree]] * change
    return n_listed


@subkernel
def _trace_line(linear: _Linear, point: Points, scratch: _Scratch, feature: int) -> int:
    """Fill in the line along a feature. Put the trees that vary on it in `stale`; count them."""
    forest, splits, line, pieces = linear.forest, linear.splits, scratch.line, scratch.pieces
    first, end = signed(linear.cells.start[feature]), signed(linear.cells.start[feature + 1])
    for i in range(end - first + 1):
        for score in range(line.shape[1]):
            line[i, score] = 0.0
    item, count = scratch.latest[feature], 0
    while item:
        tree, item = scratch.listed[item]["tree"], scratch.listed[item]["next"]
        if scratch.trees[tree]["seen_for"] == feature:
            continue
        scratch.trees[tree]["seen_for"], scratch.stale[count] = feature, tree
        pieces[0]["node"], pieces[0]["first"], pieces[0]["end"] = forest.root[tree], first, end
        count, height = count + 1, 1
        while height:
            height -= 1
            node, low, high = pieces[height]["node"], pieces[height]["first"], pieces[height]["end"]
            while forest.right[node] >= 0:
                split = signed(forest.split[node])
                is_along = splits.feature[split] == feature
                cell = low if is_along else signed(point.cell[splits.feature[split]])
                is_left, turn = _side(splits, split, cell, high)
                if is_along and turn < high:  # The cells from the turn on come here again.
                    rest = pieces[height]
                    rest["node"], rest["first"], rest["end"] = node, turn, high
                    height, high = height + 1, turn
                node = node + 1 if is_left else signed(forest.right[node])
            change = forest.value[node] - scratch.trees[tree]["leaf_value"]
            line[low - first, forest.score[tree]] += change
            line[high - first, forest.score[tree]] -= change
    return count


@subkernel
def _move_along_line(linear: _Linear, point: Points, scratch: _Scratch, feature: int) -> bool:
    """Move one feature to its best cell and input, and update the rows' terms. Say if it moved."""
    rows, line, first = scratch.rows, scratch.line, signed(linear.cells.start[feature])
    best_value, least_violation, has_moved = rows[0]["value"] + linear.rounding[0], 0.0, False
    for row in range(len(rows)):
        least_violation += max(-rows[row]["value"] - linear.rounding[row], 0.0) if row else 0.0
        rows[row]["value"] -= _term(linear, row, signed(point.cell[feature]), point.x[feature])
    for cell in range(first, signed(linear.cells.start[feature + 1])):
        for score in range(line.shape[1]):
            line[cell - first + 1, score] += line[cell - first, score]
        if not linear.allowed[cell]:
            continue
        for row in range(len(rows)):
            value = rows[row]["value"] + linear.offset[row, cell]
            for score in range(line.shape[1]):
                value += linear.weights[row, score] * line[cell - first, score]
            rows[row]["trial"] = value
        x = _best_input(linear, rows, feature, cell) if linear.has_terms[feature] else 0.0
        value, violation = rows[0]["trial"] + linear.slope[0, cell] * x, 0.0
        for row in range(1, len(rows)):
            shortfall = -rows[row]["trial"] - linear.slope[row, cell] * x
            violation += max(shortfall - linear.rounding[row], 0.0)
        if violation < least_violation or (violation == least_violation and value > best_value):
            best_value, least_violation = value, violation
            point.cell[feature], point.x[feature], has_moved = cell, x, True
    for row in range(len(rows)):
        rows[row]["value"] += _term(linear, row, signed(point.cell[feature]), point.x[feature])
    return has_moved


@subkernel
def _best_input(linear: _Linear, rows: np.ndarray, feature: int, cell: int) -> float:
    """As far in a cell as the constraints allow, in the direction that the objective prefers."""
    least, most, is_sloped, relief = -np.inf, np.inf, False, 0.0
    for row in range(len(rows)):
        slope = linear.slope[row, cell]
        is_sloped, relief = is_sloped | (slope != 0), relief + slope
        if row and slope > 0:
            least = max(least, -rows[row]["trial"] / slope)
        elif row and slope < 0:
            most = min(most, -rows[row]["trial"] / slope)
    if not is_sloped:
        return 0.0
    if linear.cells.integer[feature]:
        least, most = np.ceil(least - GRID_ROUNDING), np.floor(most + GRID_ROUNDING)
    x = most if (linear.slope[0, cell] or relief) > 0 else least
    return min(max(x, linear.cells.low[cell]), linear.cells.high[cell])
