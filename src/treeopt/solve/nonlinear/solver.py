"""The solver that takes operations, made from one that takes only linear rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from treeopt.core.run import Run, Status
from treeopt.core.tolerances import NONLINEAR_TIE
from treeopt.errors import InputError
from treeopt.problem.cells import cell_mask
from treeopt.problem.edit import with_allowed
from treeopt.problem.graph import appended, extracted, is_nonlinear, scaled
from treeopt.problem.operations import MAXIMUM, QUOTIENT, Operation, first_reaching
from treeopt.problem.polish import polish
from treeopt.problem.ranges import HUGE, Ranges, whole_ranges
from treeopt.problem.solver import Outcome, Starts
from treeopt.problem.structure import Points, Problem
from treeopt.search import Search
from treeopt.solve.nonlinear.branching import Part
from treeopt.solve.nonlinear.search import NonlinearSearch
from treeopt.solve.wrapper import Wrapper

_LOOSE = math.sqrt(HUGE)  # An interval this wide says nothing about the size of its row.


class _StoppedError(Exception):
    """A limit or Ctrl-C came while the operations' domains were checked."""


class NonlinearSolver(Wrapper):
    def _applies(self, problem: Problem) -> bool:
        return bool(problem.rows.operations)

    def _solve(self, problem: Problem, run: Run, starts: Starts | None) -> Outcome:
        try:
            parts = self._defined_parts(problem, run)
        except _StoppedError as stop:
            return Outcome(stop.args[0], None, -math.inf, math.inf)
        problem, outer = _without_outer_curves(problem, parts)
        if outer is None:
            return NonlinearSearch(self.solver, problem, run, parts).solve(starts)
        to_row, from_row = outer
        inner = replace(run, cutoff=from_row(run.cutoff), to_user=lambda x: run.to_user(to_row(x)))
        found = NonlinearSearch(self.solver, problem, inner, parts).solve(starts)
        return found._replace(value=to_row(found.value), bound=max(to_row(found.bound), run.cutoff))

    def _defined_parts(self, problem: Problem, run: Run) -> list[Part]:
        """Parts that cover the problem, in which no divisor is 0 and every curve is finite."""
        ranges = whole_ranges(problem)
        whole = Part.of(problem, ranges.low.copy(), ranges.high.copy())
        for row in problem.rows.required:
            whole.low[row] = max(whole.low[row], 0.0)
        parts = [whole]
        for operation in problem.rows.operations:
            row = operation.operands[-1]
            if (spans := self._domain(problem, ranges, operation, run)) is not None:
                parts = [_within(part, row, *span) for part in parts for span in spans]
        return parts

    def _domain(
        self, problem: Problem, ranges: Ranges, operation: Operation, run: Run
    ) -> list[tuple[float, float]] | None:
        """The intervals that hold an operation's last operand; None if its own needs no cut."""
        row, curve = operation.operands[-1], operation.curve
        low, high = ranges.low[row], ranges.high[row]
        if curve is not None and (low < curve.least or not np.isfinite(curve(np.array([low])))):
            if curve.least == -math.inf:
                return None
            low = self._least(problem, row, 1.0, run, False)
            if low < curve.least or not (low == math.inf or np.isfinite(curve(np.array([low])))):
                raise InputError(
                    f"{operation.text} is not finite for some allowed inputs, where what it is "
                    f"applied to falls to {low:.6g}. Keep that above {curve.least:g}, with "
                    "`bounds` or a linear constraint."
                )
            return [(low, high)]
        if operation.kind != QUOTIENT or not low <= 0 <= high:
            return None
        if high - low > _LOOSE:  # It may hold a quotient, whose own divisor keeps off 0.
            low, high = (sign * self._least(problem, row, sign, run, False) for sign in (1.0, -1.0))
        above, below = (self._least(problem, row, sign, run, True) for sign in (1.0, -1.0))
        if min(above, below) <= NONLINEAR_TIE * (high - low):
            raise InputError(
                f"The divisor of {operation.text} can be 0. Keep it above or below 0, with "
                "`bounds` or a linear constraint."
            )
        return [(start, stop) for start, stop in ((above, high), (low, -below)) if start <= stop]

    def _least(self, problem: Problem, row: int, sign: float, run: Run, is_signed: bool) -> float:
        """The least of `sign` times a row under the linear constraints; at least 0 if signed."""
        rows, own = problem.rows, scaled(extracted(problem.rows, [row]), [0], sign)
        linear = np.flatnonzero(~is_nonlinear(rows) & ~rows.is_operand)
        rows = appended(scaled(own, [0], -1.0), extracted(rows, linear[linear > 0].tolist()))
        rows = appended(rows, own) if is_signed else rows
        found = self.prepare(problem._replace(rows=rows)).solve(Run(run.clock, run.threads))
        if not found.status.is_conclusive:
            raise _StoppedError(found.status)
        return -found.value + 0.0


def best_in_cells(problem: Problem, point: Points) -> Points | None:
    """The best input in a point's own cells, if one is feasible."""
    if not problem.rows.operations:
        polished = polish(problem, point)
        return polished.point if polished.value > -np.inf else None
    within = with_allowed(problem, cell_mask(problem.cells, point.cell))
    found = within and NonlinearSolver(Search()).prepare(within).solve(Run())
    if found and found.status == Status.INTERRUPTED:
        raise KeyboardInterrupt
    return found.point if found else None


def _within(part: Part, row: int, low: float, high: float) -> Part:
    """The part with an operand held to an interval by rows."""
    part = part._replace(low=part.low.copy(), high=part.high.copy())
    part.low[row], part.high[row] = max(low, part.low[row]), min(high, part.high[row])
    return part._replace(limited=tuple(dict.fromkeys([*part.limited, (row, -1.0), (row, 1.0)])))


_Map = Callable[[float], float]


def _without_outer_curves(
    problem: Problem, parts: list[Part]
) -> tuple[Problem, tuple[_Map, _Map] | None]:
    """The problem with each row that is just a rising curve replaced by that curve's operand.

    If row 0 is one, this also returns the maps from the new row 0 to the old, and back. The parts'
    intervals are changed in place.
    """
    rows, outer = problem.rows, None
    counts = np.bincount([row for own in rows.operations for row, _ in own.uses])
    is_operand, operations, constant = rows.is_operand, [], rows.constant.copy()
    for operation in rows.operations:
        uses, curve = list(operation.uses), operation.curve
        for row, coefficient in operation.uses if curve is not None and curve.is_rising else ():
            if (
                is_operand[row]
                or counts[row] > 1
                or any(a[row].any() for a in rows[1:4])
                or not parts
            ):
                continue
            (operand,), sign = operation.operands, math.copysign(1.0, coefficient)
            ends = [sign * end for part in parts for end in (part.low[operand], part.high[operand])]
            if max(ends) - min(ends) > _LOOSE:
                continue
            own = _Outer(operation, coefficient, constant[row], min(ends), max(ends))
            if row:  # A limit that is always or never met becomes one just beyond the range.
                limit = own.from_row(0.0)
                constant[row] = -min(max(limit, own.low - own.width), own.high + own.width)
            else:
                constant[row], outer = 0.0, (own.to_row, own.from_row)
            uses.remove((row, coefficient))
            operations.append(Operation(MAXIMUM, (operand,), ((row, sign),)))
            for part in parts:
                part.low[row], part.high[row] = 0.0 if row else -math.inf, math.inf
        operations += [operation._replace(uses=tuple(uses))] * bool(uses)
    rows = rows._replace(constant=constant, operations=tuple(operations))
    return problem._replace(rows=rows), outer


@dataclass(frozen=True)
class _Outer:
    """A row that is `constant + coefficient * curve(operand)`, by its signed operand."""

    operation: Operation
    coefficient: float
    constant: float
    low: float
    high: float

    @property
    def width(self) -> float:
        return self.high - self.low or abs(self.high) or 1.0

    def to_row(self, level: float) -> float:
        if level == -math.inf:
            return level
        return float(self._values(np.array([min(max(level, self.low), self.high)]))[0])

    def from_row(self, value: float) -> float:
        return first_reaching(self._values, value, self.low, self.high)

    def _values(self, levels: np.ndarray) -> np.ndarray:
        assert self.operation.curve is not None
        operand = math.copysign(1.0, self.coefficient) * levels
        return self.constant + self.coefficient * self.operation.curve(operand)
