"""Cells narrowed so that no tolerance of a solver can carry an input across a threshold."""

import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import product
from typing import NamedTuple

import numpy as np

from treeopt.core.tolerances import MIP_SPREAD
from treeopt.embedding.hosts.base import Accuracy, Host, Linear
from treeopt.embedding.inputs import Number
from treeopt.errors import InputError
from treeopt.model.ranges import Interval
from treeopt.problem.edit import with_ends
from treeopt.problem.structure import Problem
from treeopt.solve.task import Task

_SAFETY = 1.25  # a margin's ratio to what the tolerances allow
_OVERSHOOT = 1e-10  # above a solver's rounding errors, and below its least tolerance
_WIDEST_MARGIN = 0.01  # of an input's range; wider ones would cut off answers of note


class Narrowed(NamedTuple):
    problem: Problem
    margins: dict[int, float]  # by feature
    excluded: dict[int, list[Interval]]  # cells that their margins cover
    exact_bounds: dict[int, list[float]]  # a variable's bounds that are cells of their own


def keep_margins(task: Task, numbers: dict[int, Number], host: Host) -> Narrowed:
    """The task's problem, with the cells of each variable input narrowed by its margin."""
    problem, names = task.solver_problem(), task.layout.space.names
    cells, begins = problem.cells, _separated(task)
    low, high, allowed = cells.low.copy(), cells.high.copy(), problem.allowed.copy()
    margins, excluded, exact_bounds = {}, {}, defaultdict(list)
    for feature, number in numbers.items():
        first, end = cells.start[feature : feature + 2]
        cell = first + np.flatnonzero(begins[first:end])
        least, most = cells.low[cell], cells.high[np.append(cell[1:], end) - 1]
        margin = _margin(number, host, names[feature]) if len(cell) > 1 else 0.0
        is_reached = np.ones(len(cell), bool)
        if 0 < margin < number.step:  # Less than a step cannot move the input to another value.
            margin, least, most = 0.0, _next_value(number, least, 1), _next_value(number, most, -1)
            is_reached = least <= most
        margins[feature] = margin
        reachable = [end for end in (number.low, number.high) if _can_equal(number.total, end)]
        inner_low, inner_high, exact = drawn_in(least, most, margin, reachable)
        for edge, bound in exact.items():
            exact_bounds[feature].append(bound)
            if not host.is_exact_at_bounds:
                inner_low[edge] = inner_high[edge] = _just_beyond(task, feature, number, bound)
        is_kept = inner_low <= inner_high
        if not is_kept.any():
            raise _too_fine(names[feature], margin)
        if len(lost := np.column_stack([least, most])[is_reached & ~is_kept]):
            excluded[feature] = [Interval(*ends) for ends in lost.tolist()]
        allowed[first:end] = False
        low[cell], high[cell], allowed[cell] = inner_low, inner_high, is_kept
    narrowed = with_ends(problem, low, high, allowed)
    assert narrowed is not None
    return Narrowed(narrowed, margins, excluded, exact_bounds)


def drawn_in(
    least: np.ndarray, most: np.ndarray, margin: float, bounds: Iterable[float]
) -> tuple[np.ndarray, np.ndarray, dict[int, float]]:
    """The ends of one feature's cells, a margin from the thresholds. They cross in a lost cell.

    An outer cell that would be lost shrinks to one of `bounds` instead. Those are returned too.
    """
    low, high, exact = least + margin, most - margin, {}
    low[0], high[-1] = least[0], most[-1]  # These are bounds, not thresholds.
    for bound, edge in product(bounds, (0, -1)):
        if low[edge] > high[edge] and least[edge] <= bound <= most[edge]:
            low[edge] = high[edge] = exact[edge] = bound
    return low, high, exact


def least_margin(accuracy: Accuracy, width: float, size: float, unit: float = 1.0) -> float:
    """How far an input can leave its cell when the binaries and rows are all slightly off.

    Its bounds are `width` apart and at most `size` from 0, and its rows count it in `unit`s.
    """
    return _SAFETY * (accuracy.integrality * width + unit * accuracy.row_error(size / unit))


def warn_of_exclusions(excluded: Iterable[tuple[Hashable, Interval]], remedy: str) -> None:
    if spans := dict.fromkeys(excluded):
        name, span = next(iter(spans))
        warnings.warn(
            f"{len(spans)} range(s) between close thresholds are too narrow for the solver's "
            f"tolerances and cannot be chosen, such as {span} for {name!r}. {remedy}",
            stacklevel=3,
        )


def _next_value(number: Number, ends: np.ndarray, side: int) -> np.ndarray:
    """The input's first value at or above each end; for `side` -1, its last at or below it."""
    start, step, ends = side * number.total.constant, number.step, side * ends
    count = np.rint((ends - start) / step)
    return side * (start + step * (count + (start + step * count < ends)))


def _just_beyond(task: Task, feature: int, number: Number, bound: float) -> float:
    """Where to hold an input that must not come out a rounding error inside its bound.

    LightGBM tells 0 from 1e-13, but seldom from -1e-10. So the input is held outside the bound, by
    far less than any tolerance, unless the model tells that side from the bound too.
    """
    step = _OVERSHOOT * number.units[0] * (-1 if bound == number.low else 1)
    ensemble = task.layout.space.models[0][1].ensemble
    trees, own = ensemble.trees, ensemble.features[feature]
    is_own = (trees.left >= 0) & (trees.feature == feature)
    holes = trees.holes.reshape(-1, 2)[trees.hole[is_own & (trees.hole >= 0)]]
    ends = np.concatenate([trees.threshold[is_own], holes.ravel()])
    low, high = sorted([bound, bound + 2 * step])
    is_told = low < own.low or high > own.high or ((low <= ends) & (ends < high)).any()
    return bound if is_told else bound + step


def _can_equal(total: Linear, bound: float) -> bool:
    """Whether an input can sit exactly on its bound, and so needs no margin there."""
    if len(total.variables) != 1 or total.constant:
        return False
    return total.coefficients == [1.0] or bound == 0


def _separated(task: Task) -> np.ndarray:
    """Whether a reachable split parts each cell from the one before. If not, they become one."""
    problem = task.solver_problem()
    cells, splits, forest = problem.cells, problem.splits, problem.forest
    is_used = np.isin(np.arange(len(splits.feature)), forest.split).repeat(np.diff(splits.start))
    begins = np.zeros(len(cells.low) + 1, bool)
    for cell in (cells.start, splits.first[is_used], splits.end[is_used], task.layout.after_hole):
        begins[cell] = True
    return begins


def _margin(number: Number, host: Host, name: object) -> float:
    """The margin of an input, provided that the solver can place it."""
    width, unit = number.high - number.low, number.units[-1]
    if not math.isfinite(width):
        side = "lower" if math.isinf(number.low) else "upper"
        unbounded = [v for v in number.total.variables if np.isinf(host.domain(v)[:2]).any()]
        raise InputError(
            f"The input {name!r} has no finite {side} bound, which is needed to tie it to the "
            f"model's thresholds. Bound {', '.join(map(host.name, unbounded))}, as tightly as you "
            "can."
        )
    if 2 * host.accuracy.least_coefficient * width > number.units[0]:
        raise InputError(
            f"The input {name!r} spans {width:.2g}, and the solver takes the coefficients that "
            "suit such a variable for 0. Tighten its bounds, or pass it as `unit * variable`, "
            "with a variable from about 0 to 1."
        )
    if number.is_integer and width > MIP_SPREAD * number.units[0]:
        raise InputError(
            f"The input {name!r} has over a million whole values, more than a solver can tell "
            "apart. Tighten its bounds, or make it continuous and round the answer."
        )
    size = max(abs(end - number.total.constant) for end in (number.low, number.high))
    margin = least_margin(host.accuracy, width, size, unit)
    margin += 4 * math.ulp(abs(number.total.constant) + size)
    if number.is_integer:
        margin = math.floor(margin)  # Less than a whole step cannot move a whole number.
    if margin > _WIDEST_MARGIN * width:
        raise _too_fine(name, margin)
    return margin


def _too_fine(name: object, margin: float) -> InputError:
    return InputError(
        f"The solver can place the input {name!r} only to within {margin:.2g}, which is too coarse "
        "for its thresholds. Pass it as `offset + unit * variable`, with a variable from about "
        "0 to 1, or tighten the solver's tolerances."
    )
