"""A branch and bound that solves row after row without leaving compiled code.

With all but a few features held, each tree is a handful of boxes, and setting up the full search
would take far longer than cutting those boxes until every tree has only one left.
"""

import numpy as np

from treeopt.jit import lean_kernel, subkernel
from treeopt.problem.structure import Forest, Problem, Splits

MAX_FEATURES = 8

_VISITS = 3_000_000  # of pieces, for one row; past this the full search is the quicker one
_VISITS_PER_CALL = 10_000_000
_PIECES = 1 << 16
_LISTED = 1 << 20
_PENDING = 1024

# A *slot* is a cell's rank among the allowed cells, and a box is a first and an end slot for each
# free feature. The other columns of a piece, and of a pending node:
_TREE, _NODE = -1, -1
_BEGIN, _END, _TOP, _DISPUTED = -4, -3, -2, -1  # its pieces in `listed`, and the room after them
_SETTLED, _BOUND = 0, 1


class FewFeatures:
    """Maximises row 0 of a bare problem over some `features`, for given cells of the others."""

    def __init__(self, problem: Problem, features: np.ndarray) -> None:
        forest, start = problem.forest, problem.cells.start
        weight = problem.rows.weights[0, forest.score].repeat(np.diff(forest.root))
        self._forest, self._splits = forest._replace(value=forest.value * weight), problem.splits
        self._features, self._slot_cell = features, np.flatnonzero(problem.allowed)
        self._slot = np.append(0, problem.allowed.cumsum()).astype(np.int32)
        self._box = self._slot[np.column_stack((start[features], start[features + 1]))].ravel()
        self._axis = np.full(len(start) - 1, -1, np.int32)
        self._axis[features] = np.arange(len(features))

    def solve(self, cell: np.ndarray) -> np.ndarray:
        """Write the best cells into the first rows of `cell`, for some tens of milliseconds.

        Returns, for each row that was tried, whether it was solved.
        """
        width = len(self._box)
        best, is_solved = np.zeros((len(cell), width // 2), np.int32), np.zeros(len(cell), bool)
        pieces, values = np.empty((_PIECES, width + 1), np.int32), np.empty(_PIECES)
        pending, sums = np.empty((_PENDING, width + 4), np.int32), np.empty((_PENDING, 2))
        work = pieces, values, pending, sums, np.empty(_LISTED, np.int32)
        trees = self._forest, self._splits, self._axis, self._slot, self._box
        count = _solve_rows(*trees, cell, *work, best, is_solved)
        cell[:count, self._features] = self._slot_cell[best[:count]]
        return is_solved[:count]


@lean_kernel
def _solve_rows(
    forest: Forest,
    splits: Splits,
    axis: np.ndarray,
    slot: np.ndarray,
    box: np.ndarray,
    cell: np.ndarray,
    pieces: np.ndarray,
    values: np.ndarray,
    pending: np.ndarray,
    sums: np.ndarray,
    listed: np.ndarray,
    best: np.ndarray,
    is_solved: np.ndarray,
) -> int:
    spent = 0
    for row in range(len(cell)):
        count = _list_pieces(forest, splits, axis, slot, box, cell[row], pieces, values, pending)
        visits = _VISITS
        if count >= 0:
            visits = _maximise(box, count, pieces, values, pending, sums, listed, best[row])
        is_solved[row] = visits < _VISITS
        spent += visits + 10 * len(forest.score)
        if spent > _VISITS_PER_CALL:
            return row + 1
    return len(cell)


@subkernel
def _list_pieces(
    forest: Forest,
    splits: Splits,
    axis: np.ndarray,
    slot: np.ndarray,
    box: np.ndarray,
    cell: np.ndarray,
    pieces: np.ndarray,
    values: np.ndarray,
    pending: np.ndarray,
) -> int:
    """Cut `box` into pieces for each tree in turn, and count them; -1 if there is no room."""
    count, width = 0, len(box)
    for tree in range(len(forest.score)):
        for k in range(width):
            pending[0, k] = box[k]
        pending[0, _NODE], top = forest.root[tree], 0
        while top >= 0:
            node = pending[top, _NODE]
            while forest.split[node] >= 0:
                split = forest.split[node]
                k = 2 * axis[splits.feature[split]]
                low = slot[cell[splits.feature[split]]] if k < 0 else pending[top, k]
                run, last = splits.start[split], splits.start[split + 1]
                while run < last and slot[splits.end[run]] <= low:
                    run += 1
                goes_left = run < last and slot[splits.first[run]] <= low
                if k >= 0 and run < last:
                    edge = slot[splits.end[run] if goes_left else splits.first[run]]
                    if edge < pending[top, k + 1]:  # what lies past the edge comes here again
                        if top + 1 == len(pending):
                            return -1
                        for j in range(width):
                            pending[top + 1, j] = pending[top, j]
                        pending[top, k], pending[top, _NODE] = edge, node
                        top += 1
                        pending[top, k + 1] = edge
                node = node + 1 if goes_left else forest.right[node]
            if count == len(values):
                return -1
            for k in range(width):
                pieces[count, k] = pending[top, k]
            pieces[count, _TREE], values[count] = tree, forest.value[node]
            count, top = count + 1, top - 1
    return count


@subkernel
def _maximise(
    box: np.ndarray,
    count: int,
    pieces: np.ndarray,
    values: np.ndarray,
    pending: np.ndarray,
    sums: np.ndarray,
    listed: np.ndarray,
    best: np.ndarray,
) -> int:
    """Search depth first, write the best slots, and count the visits; `_VISITS` on giving up."""
    width, record, visits, top = len(box), -np.inf, 0, 0
    for piece in range(count):
        listed[piece] = piece
    for k in range(width):
        pending[0, k] = box[k]
    _bound(pending[0], sums[0], 0.0, listed[:count], count, -1, pieces, values, listed)
    pending[0, _TOP] = pending[0, _END]
    while top >= 0:
        node, other = pending[top], pending[top + 1]
        own, room = listed[node[_BEGIN] : node[_END]], node[_TOP]
        if sums[top, _BOUND] <= record:
            top -= 1
        elif len(own) == 0:
            record = sums[top, _BOUND]
            for k in range(len(best)):
                best[k] = node[2 * k]
            top -= 1
        else:
            visits += 2 * len(own)
            if visits >= _VISITS or top + 2 == len(pending) or room + 2 * len(own) > len(listed):
                return _VISITS
            k, edge = _most_central_edge(node, pieces[node[_DISPUTED]], width)
            for j in range(width):
                other[j] = node[j]
            node[k + 1] = other[k] = edge
            settled = sums[top, _SETTLED]
            _bound(node, sums[top], settled, own, room, k, pieces, values, listed)
            _bound(other, sums[top + 1], settled, own, node[_END], k, pieces, values, listed)
            node[_TOP] = other[_TOP] = other[_END]
            if sums[top, _BOUND] > sums[top + 1, _BOUND]:
                for j in range(len(node)):
                    node[j], other[j] = other[j], node[j]
                for j in range(2):
                    sums[top, j], sums[top + 1, j] = sums[top + 1, j], sums[top, j]
            top += 1
    return visits


@subkernel
def _most_central_edge(node: np.ndarray, piece: np.ndarray, width: int) -> tuple[int, int]:
    """The side of a piece that cuts the most off a node's box: its first column and its slot."""
    chosen, margin = 0, 0
    for j in range(width):
        k = j - j % 2
        distance = min(piece[j] - node[k], node[k + 1] - piece[j])
        if distance > margin:
            chosen, margin = j, distance
    return chosen - chosen % 2, piece[chosen]


@subkernel
def _bound(
    node: np.ndarray,
    sums: np.ndarray,
    settled: float,
    inherited: np.ndarray,
    room: int,
    k: int,
    pieces: np.ndarray,
    values: np.ndarray,
    listed: np.ndarray,
) -> None:
    """List the pieces that meet the node's box in columns `k`, and add up each tree's best.

    A tree with one piece is settled. The disputed piece is the best of the most uneven tree.
    """
    end = room
    for piece in inherited:
        listed[end] = piece
        end += k < 0 or (pieces[piece, k] < node[k + 1]) & (pieces[piece, k + 1] > node[k])
    unsettled, widest, position, kept = 0.0, -1.0, room, room
    while position < end:
        first, leader = kept, listed[position]
        tree, most, least = pieces[leader, _TREE], values[leader], values[leader]
        while position < end and pieces[listed[position], _TREE] == tree:
            piece = listed[kept] = listed[position]
            if values[piece] > most:
                leader, most = piece, values[piece]
            least = min(least, values[piece])
            position, kept = position + 1, kept + 1
        if most == least:
            settled, kept = settled + most, first
        else:
            unsettled += most
            if most - least > widest:
                node[_DISPUTED], widest = leader, most - least
    node[_BEGIN], node[_END] = room, kept
    sums[_SETTLED], sums[_BOUND] = settled, settled + unsettled
