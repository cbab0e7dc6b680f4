"""Cells narrowed so that no tolerance of a solver can carry an input across a threshold."""

import math
from typing import NamedTuple

import numpy as np

from treeopt.errors import InputError
from treeopt.formulation.hosts import Host
from treeopt.formulation.inputs import Number
from treeopt.problem.forest import restrict
from treeopt.problem.structure import Problem
from treeopt.ranges import Interval
from treeopt.task import Task

_SAFETY = 1.25


class Narrowed(NamedTuple):
    problem: Problem
    margins: dict[int, float]  # by feature
    excluded: dict[int, list[Interval]]  # cells with no room between their margins


def keep_margins(task: Task, numbers: dict[int, Number], host: Host) -> Narrowed:
    problem = task.solver_problem()
    cells, splits = problem.cells, problem.splits
    low, high, allowed = cells.low.copy(), cells.high.copy(), problem.allowed.copy()
    # Neighbouring cells that no remaining split separates need no margin, and become one.
    is_used = np.isin(np.arange(len(splits.feature)), problem.forest.split).repeat(
        np.diff(splits.start)
    )
    begins = np.zeros(len(allowed) + 1, bool)
    for cell in (cells.start, splits.first[is_used], splits.end[is_used], task.layout.after_hole):
        begins[cell] = True

    margins, excluded = {}, {}
    for feature, number in numbers.items():
        own = slice(cells.start[feature], cells.start[feature + 1])
        cell = own.start + np.flatnonzero(begins[own])
        least, most = cells.low[cell], cells.high[np.append(cell[1:], own.stop) - 1]
        margin = _margin(number, host, task.layout.space.names[feature]) if len(cell) > 1 else 0.0
        inner_low, inner_high = least + margin, most - margin
        # At the input's own bounds there is no threshold, and the solver can hit them exactly.
        inner_low[0], inner_high[-1] = least[0], most[-1]
        if len(number.total.variables) == 1:
            inner_high[0], inner_low[-1] = (
                max(inner_high[0], least[0]),
                min(inner_low[-1], most[-1]),
            )
        has_room = inner_low <= inner_high
        allowed[own] = False
        low[cell], high[cell], allowed[cell] = inner_low, inner_high, has_room
        margins[feature] = margin
        if not has_room.all():
            excluded[feature] = list(
                map(Interval, least[~has_room].tolist(), most[~has_room].tolist())
            )
        if not has_room.any():
            raise _too_fine(task.layout.space.names[feature], margin)
    narrowed = restrict(problem._replace(cells=cells._replace(low=low, high=high)), allowed)
    return Narrowed(narrowed, margins, excluded)


def _margin(number: Number, host: Host, name: object) -> float:
    """How far the input can leave its cell when the binaries and rows are all slightly off."""
    width, size = number.high - number.low, max(abs(number.low), abs(number.high))
    if not math.isfinite(width):
        side = "lower" if math.isinf(number.low) else "upper"
        raise InputError(
            f"The input {name!r} has no finite {side} bound, which is needed to tie it to the "
            "model's thresholds. Bound its variables, as tightly as you can."
        )
    margin = _SAFETY * (host.integrality * width + host.feasibility(size))
    if number.is_integer:
        margin = math.floor(margin)  # Less than a whole step cannot move a whole number.
    if 4 * margin > width:
        raise _too_fine(name, margin)
    return margin


def _too_fine(name: object, margin: float) -> InputError:
    return InputError(
        f"The solver can place the input {name!r} only to within {margin:.2g}, which is too coarse "
        "for its thresholds. Tighten the solver's tolerances, or rescale the feature and refit."
    )
