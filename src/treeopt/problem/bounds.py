"""Cheap bounds on a problem's rows, and the finite ends that they give its sloped cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treeopt.core.jit import lean_kernel
from treeopt.core.tolerances import ANSWER_FEASIBILITY, FAR
from treeopt.errors import InputError
from treeopt.problem.cells import cell_features
from treeopt.problem.graph import support
from treeopt.problem.structure import Forest, Problem

_ROUNDS = 50


def score_spans(forest: Forest, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds below and above on `weights @ scores`, from each tree's worst and best leaf."""
    low, high = forest.base.copy(), forest.base.copy()
    _add_extreme_leaves(forest, low, high)
    rising, falling = np.maximum(weights, 0), np.minimum(weights, 0)
    return rising @ low + falling @ high, rising @ high + falling @ low


@lean_kernel
def _add_extreme_leaves(forest: Forest, low: np.ndarray, high: np.ndarray) -> None:
    for tree in range(len(forest.score)):
        worst, best = np.inf, -np.inf
        for node in range(forest.root[tree], forest.root[tree + 1]):
            if forest.right[node] < 0:
                worst, best = min(worst, forest.value[node]), max(best, forest.value[node])
        low[forest.score[tree]] += worst
        high[forest.score[tree]] += best


def cell_tops(problem: Problem, row: int, sign: float) -> np.ndarray:
    """The most that each cell adds to `sign` times a row; -inf if it is not allowed."""
    cells, slope, offset = (
        problem.cells,
        sign * problem.rows.slope[row],
        sign * problem.rows.offset[row],
    )
    best_input = np.where(slope > 0, cells.high, np.where(slope < 0, cells.low, 0.0))
    return np.where(problem.allowed, slope * best_input + offset, -np.inf)


def feature_tops(problem: Problem, row: int, sign: float) -> np.ndarray:
    """The most that each feature adds to `sign` times a row."""
    return np.maximum.reduceat(cell_tops(problem, row, sign), problem.cells.start[:-1])


def row_top(problem: Problem, row: int, sign: float = 1.0) -> float:
    """A bound above on `sign` times a row."""
    shares, rest = _tops(problem, row, sign)
    return float(shares.sum() + rest)


def row_range(problem: Problem, row: int) -> tuple[float, float]:
    """Bounds below and above on a row."""
    return -row_top(problem, row, -1.0), row_top(problem, row)


def far_cells(problem: Problem, sizes: np.ndarray) -> np.ndarray:
    """The sloped cells with an end far beyond their other end, and their feature's usual size."""
    cells = problem.cells
    sloped = np.flatnonzero(problem.rows.slope.any(axis=0))
    low, high = np.abs(cells.low[sloped]), np.abs(cells.high[sloped])
    size = sizes[cells.start.searchsorted(sloped, "right") - 1]
    return sloped[np.maximum(low, high) >= FAR * np.maximum(np.minimum(low, high), size)]


def close_ends(problem: Problem, sizes: np.ndarray, names: Sequence[Any]) -> Problem:
    """Give every sloped cell finite ends that lose no optimum, or name a feature to bound.

    Ends that are finite but far, such as 1e9 for "no limit", are drawn in too: they would swamp
    a solver's tolerances.
    """
    cells, slope, loose = problem.cells, problem.rows.slope, far_cells(problem, sizes)
    if not len(loose):
        return problem
    cells = cells._replace(low=cells.low.copy(), high=cells.high.copy())
    problem, feature = problem._replace(cells=cells), cell_features(cells)[loose]
    for _ in range(_ROUNDS):
        widths = cells.high[loose] - cells.low[loose]
        for direction, far, close in ((1.0, cells.high, cells.low), (-1.0, cells.low, cells.high)):
            limit = _useful_reach(problem, loose, feature, direction)
            limit = np.where(cells.integer[feature], np.ceil(limit), limit)
            # A cell that is ruled out, or of no use, shrinks to its end that is not far.
            limit = np.where(problem.allowed[loose], limit, -np.inf)
            limit = np.maximum(limit, direction * close[loose])
            is_outer = direction * far[loose] > np.abs(close[loose])
            far[loose[is_outer]] = direction * np.minimum(limit, direction * far[loose])[is_outer]
        if not (cells.high[loose] - cells.low[loose] < widths / 2).any():
            break
    is_open = np.isinf([cells.high[loose], cells.low[loose]])
    if not is_open.any():
        return problem
    gain = slope[0, loose] * [[1.0], [-1.0]]
    is_cause = is_open & ((gain > 0) | slope[support(problem.rows, [0])][1:, loose].any(axis=0))
    side, position = np.argwhere(is_cause if is_cause.any() else is_open)[0]
    name = names[feature[position]]
    fault = "The objective looks unbounded" if is_cause.any() else "The constraints need bounds"
    raise InputError(
        f"{fault}: no bound or single constraint limits {name!r} from "
        f"{('above', 'below')[side]}. Pass `data`, or bounds={{{name!r}: (low, high)}}."
    )


def _tops(problem: Problem, row: int, sign: float) -> tuple[np.ndarray, float]:
    """Bounds above on `sign` times a row: for each feature's share, and for the rest."""
    rows = problem.rows
    shares = np.zeros(len(problem.cells.integer))
    if rows.slope[row].any() or rows.offset[row].any():
        shares = feature_tops(problem, row, sign)
    rest = sign * rows.constant[row]
    if rows.weights[row].any():
        rest += score_spans(problem.forest, sign * rows.weights[row])[1]
    if any(term.row == row and sign * term.sign < 0 for term in rows.softmax):
        rest += np.inf
    if any(row == used for operation in rows.operations for used, _ in operation.uses):
        rest += np.inf
    return shares, rest


def _useful_reach(
    problem: Problem, cell: np.ndarray, feature: np.ndarray, direction: float
) -> np.ndarray:
    """How far `direction * x` can usefully go in each cell; infinite if that is not known.

    It cannot go past where a row must fail. If going on helps no objective, it need not go past
    where every row that it helps must hold.
    """
    rows = problem.rows
    gain = direction * rows.slope[:, cell]
    possible = np.full(len(cell), np.inf)
    is_operand = rows.is_operand  # Either direction of an operand may be the better one.
    needed = np.where((gain[0] > 0) | gain[is_operand].any(axis=0), np.inf, -np.inf)
    gain[is_operand] = 0.0
    for row in (np.flatnonzero(gain[1:].any(axis=1)) + 1).tolist():
        for sign, hit in ((1.0, gain[row] < 0), (-1.0, gain[row] > 0)):
            shares, rest = _tops(problem, row, sign)
            is_infinite = np.isinf(shares)
            shares[is_infinite] = 0.0
            others = rest + shares.sum() - shares[feature[hit]] + sign * rows.offset[row, cell[hit]]
            # A derived end stays well clear of the rounding in its derivation.
            others += 10 * ANSWER_FEASIBILITY * (np.abs(shares).sum() + abs(rest))
            others[is_infinite.sum() > is_infinite[feature[hit]]] = np.inf
            reach = others / np.abs(gain[row, hit])
            if sign > 0:
                possible[hit] = np.minimum(possible[hit], reach)
            else:
                needed[hit] = np.maximum(needed[hit], reach)
    return np.minimum(possible, needed)
