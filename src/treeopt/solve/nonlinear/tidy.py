"""Tidying the inputs that enter operations, by trying round numbers one feature at a time."""

import numpy as np

from treeopt.compiler.kinds import Kinds
from treeopt.core.tolerances import SUM_ROUNDING
from treeopt.problem.cells import locate
from treeopt.problem.forest import evaluate
from treeopt.problem.polish import row_values
from treeopt.problem.structure import Points, Problem
from treeopt.solve.box import Box

_DIGITS = np.arange(10)


def tidy_by_trial(
    problem: Problem,
    box: Box,
    kinds: Kinds,
    features: np.ndarray,
    point: Points,
    preferred: Points,
    spare: np.ndarray,
) -> None:
    """Move some features of one point, in place and within its box, while no row suffers.

    A constraint may fall as far as its `spare`, which it keeps for the models' rounding.
    """
    values, sizes = row_values(problem, point)
    floor = np.where(problem.rows.is_operand, -np.inf, np.fmin(values, spare))
    floor[0] = values[0]
    floor -= SUM_ROUNDING * sizes
    for feature in features.tolist():
        x, wanted = point.x[feature], preferred.x[feature]
        tried = np.array([wanted])
        if np.isfinite(x) and x != wanted and not kinds.categorical[feature]:
            unit = 10.0 ** (np.floor(np.log10(abs(x) or 1.0)) - _DIGITS)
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
        if len(fits := np.flatnonzero((evaluate(problem, moved) >= floor).all(axis=1))):
            point.cell[feature], point.x[feature] = (part[fits[0], feature] for part in moved)
    point.x[:] = kinds.stored(slice(None), point.x)
