"""Tidying the inputs that enter operations, by trying round numbers one feature at a time."""

import numpy as np

from treeopt.compiler.kinds import Kinds
from treeopt.core.tolerances import NEAR_ZERO, SUM_ROUNDING
from treeopt.problem.cells import locate
from treeopt.problem.forest import evaluate
from treeopt.problem.graph import is_nonlinear
from treeopt.problem.polish import row_values
from treeopt.problem.structure import Points, Problem, Rows
from treeopt.solve.box import Box
from treeopt.solve.task import Task
from treeopt.solve.tidy import tidy

_DIGITS = np.arange(10)


def tidy_nonlinear(
    task: Task,
    problem: Problem,
    box: Box,
    is_chosen: np.ndarray,
    start: Points,
    preferred: Points,
    slack: np.ndarray,
) -> Points:
    """`tidy` for the chosen features that enter only linear rows, and trials for the others."""
    rows, kinds = problem.rows, task.layout.kinds
    operands = rows.is_operand | is_nonlinear(rows)
    has_term = (rows.slope[operands] != 0) | (rows.offset[operands] != 0)
    is_tried = np.logical_or.reduceat(has_term.any(axis=0), problem.cells.start[:-1])
    slack, linear = np.where(operands, 0.0, slack), np.flatnonzero(is_chosen & ~is_tried)
    points = tidy(box, rows, kinds, linear, start=start, preferred=preferred, slack=slack)
    points.x[:, is_tried] = start.x[:, is_tried]
    is_tried[[tie.feature for tie in task.ties]] = False
    tried, spare = np.flatnonzero(is_chosen & is_tried), _spare(task, len(rows.constant))
    for index in range(len(points.x)):
        own = points.at(index), preferred.at(index)
        _tidy_by_trial(problem, box.at(index), kinds, tried, *own, spare)
    return points


def _spare(task: Task, count: int) -> np.ndarray:
    """What each row keeps for the models' rounding. One with options keeps the most of any."""
    spare = np.zeros(count)
    for row, limit in enumerate(task.row_limits, 1):
        spare[row] = 2 * (limit.for_link + limit.for_sums)
    spare[[row for row, own in enumerate(task.requirements, 1) if own.options]] = spare.max()
    return spare


def _tidy_by_trial(
    problem: Problem,
    box: Box,
    kinds: Kinds,
    features: np.ndarray,
    point: Points,
    preferred: Points,
    spare: np.ndarray,
) -> None:
    """Move some features of one point, in place and within its box, while no row suffers.

    A constraint may fall as far as its `spare`.
    """
    values, sizes = row_values(problem, point)
    floor = np.where(problem.rows.is_operand, -np.inf, np.fmin(values, spare))
    floor[0] = values[0]
    floor -= SUM_ROUNDING * sizes
    # A trial changes one feature's terms, so the sum of them all joins the rows' constants.
    rows, terms = problem.rows, _terms(problem.rows, *point)
    bare = rows._replace(slope=rows.slope[:, :0], offset=rows.offset[:, :0])
    for feature in features.tolist():
        x, wanted = point.x[feature], preferred.x[feature]
        tried = np.array([wanted])
        if np.isfinite(x) and x != wanted and not kinds.categorical[feature]:
            unit = 10.0 ** (np.floor(np.log10(max(abs(x) or 1.0, NEAR_ZERO))) - _DIGITS)
            nearer = np.rint(x / unit)
            counts = np.column_stack((nearer, nearer + np.sign(x / unit - nearer)))
            rounded = [float(f"{own:.12g}") for own in (counts * unit[:, None]).ravel()]
            tried = np.append(tried, kinds.nearest(feature, np.array(rounded)))
        tried = np.append(tried, kinds.stored(feature, np.array([x])))
        cell = locate(problem.cells, np.array(feature), tried)
        single = locate(problem.cells, np.array(feature), tried.astype(np.float32))
        is_safe = (single >= 0) & box.inside[single] | (np.abs(tried - x) <= 1e-12 * abs(x))
        is_kept = (cell >= 0) & box.inside[cell] & is_safe
        moved = Points(*(np.tile(part, (is_kept.sum(), 1)) for part in point))
        moved.cell[:, feature], moved.x[:, feature] = cell[is_kept], tried[is_kept]
        own = _terms(rows, cell[is_kept], tried[is_kept])
        constant = rows.constant + terms[:feature].sum(axis=0) + terms[feature + 1 :].sum(axis=0)
        values = evaluate(problem._replace(rows=bare._replace(constant=constant + own)), moved)
        if len(fits := np.flatnonzero((values >= floor).all(axis=1))):
            point.cell[feature], point.x[feature] = (part[fits[0], feature] for part in moved)
            terms[feature] = own[fits[0]]
    point.x[:] = kinds.stored(slice(None), point.x)


def _terms(rows: Rows, cell: np.ndarray, x: np.ndarray) -> np.ndarray:
    """What each value, in its cell, adds to each row; shape (values, rows)."""
    slope = rows.slope[:, cell]
    return (slope * np.where(slope != 0, x, 0.0) + rows.offset[:, cell]).T
