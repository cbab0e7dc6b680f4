"""The best rows of `data`, which a solver's answer must at least match."""

import numpy as np

from treeopt.compiler.space import Space
from treeopt.core.clock import Clock
from treeopt.problem.cells import locate
from treeopt.problem.forest import evaluate
from treeopt.problem.structure import Points, Problem

_KEPT = 8
_BATCH = 1 << 19  # rows of `data` times terms or trees, between two looks at the clock
_LEAST_SECONDS = 0.5


def best_rows(space: Space, problem: Problem, clock: Clock) -> Points:
    """The best few rows that are feasible once they are given the problem's fixed values.

    The rows get up to half of the time that is left.
    """
    cells, allowed = problem.cells, problem.allowed
    first = np.flatnonzero(allowed)
    first = first[first.searchsorted(cells.start[:-1])].astype(np.int32)
    default = np.clip(0.0, cells.low[first], cells.high[first])
    has_slope = problem.rows.slope[:, first].any(axis=0)
    is_varied = np.add.reduceat(allowed, cells.start[:-1], dtype=int) > 1
    is_varied |= has_slope & (cells.low[first] < cells.high[first])
    read = np.flatnonzero(is_varied)
    narrow = _on_features(problem, read, Points(first, default))

    count, trees = space.table.n_rows if space.table else 0, len(problem.forest.score)
    deadline = clock.elapsed + max(clock.remaining / 2, _LEAST_SECONDS)
    # Each batch passes over all cells of the problem's rows, so it must not be much smaller.
    least = len(problem.allowed) // max(len(read), 1)
    step = max(_BATCH // max(len(read) * len(problem.rows.constant), trees, 1), least, 1)
    best, values = Points(np.empty((0, len(read)), np.int32), np.empty((0, len(read)))), np.empty(0)
    for start in range(0, count, step):
        x = space.observed(read, slice(start, start + step))
        cell = locate(cells, read, x)
        is_allowed = ((cell >= 0) & allowed[cell]).all(axis=1)
        points = Points(cell[is_allowed], x[is_allowed])
        rows = evaluate(narrow, points)
        is_feasible = ((rows >= 0) | problem.rows.is_operand)[:, 1:].all(axis=1)
        values = np.r_[values, np.where(is_feasible, rows[:, 0], -np.inf)]
        top = np.argsort(-values, kind="stable")[:_KEPT]
        top = top[values[top] > -np.inf]
        best = Points(*(np.r_[old, new][top] for old, new in zip(best, points, strict=True)))
        values = values[top]
        if clock.elapsed > deadline:
            break
    cell, x = np.tile(first, (len(values), 1)), np.tile(default, (len(values), 1))
    cell[:, read], x[:, read] = best
    return Points(cell, x)


def _on_features(problem: Problem, read: np.ndarray, default: Points) -> Problem:
    """The problem as `evaluate` sees it when only some features vary, as in a wide table."""
    rows, is_held = problem.rows, np.ones(len(default.cell), bool)
    is_held[read] = False
    cell, x = default.cell[is_held], np.nan_to_num(default.x[is_held])
    constant = rows.constant + rows.slope[:, cell] @ x + rows.offset[:, cell].sum(axis=1)
    column = np.zeros(len(is_held), np.int32)  # no tree splits on the other features
    column[read] = np.arange(len(read))
    splits = problem.splits._replace(feature=column[problem.splits.feature])
    return problem._replace(splits=splits, rows=rows._replace(constant=constant))
