"""What to do when a solver's input misses a constraint by the models' own arithmetic.

Rows begin loosened by all that the models' rounding can add, so they lose no feasible input. They
may let in an infeasible one, and are then corrected in the way that cuts off the least.
"""

import numpy as np

from treeopt.compiler.ties import Tie
from treeopt.core.tolerances import (
    ANSWER_FEASIBILITY,
    NONLINEAR_TIE,
    OUTLYING,
    SUM_ROUNDING,
    WINNING_LEAD,
)
from treeopt.errors import SolverError
from treeopt.problem.bounds import row_range
from treeopt.problem.cells import has_slope
from treeopt.problem.edit import with_rows
from treeopt.problem.forest import same_leaves
from treeopt.problem.graph import is_nonlinear, support
from treeopt.problem.polish import row_values
from treeopt.problem.ranges import row_span
from treeopt.problem.structure import Points, Problem
from treeopt.solve.answers import Checked
from treeopt.solve.nonlinear.solver import best_in_cells
from treeopt.solve.outliers import median_step
from treeopt.solve.task import Task

_MOST_EXCLUSIONS = 12  # each costs a solve; past these, many inputs lie within the rounding
_STEPS = 8  # in which a limit is then moved through the rounding
_EXCESS = 4


class Corrections:
    """A task's `problem` in the solver's units, as corrected so far."""

    def __init__(self, task: Task, problem: Problem) -> None:
        self._task, self.problem, self._exclusions = task, problem, 0
        # How far each row now lies above its exact value. It falls with every correction.
        self._loosened = np.array([0.0, *(x.for_link + x.for_sums for x in task.row_limits)])
        self._moves: dict[tuple[int, int], float] = {}  # the latest of each tie's row and cell

    def repaired(self, point: Points, checked: Checked) -> Points | None:
        """The best input in the point's cells at which the inputs make up for the rounding."""
        rows = self.problem.rows
        if not checked.is_met[0, len(self._task.checks) :].all():
            return None
        for row in self._broken_rows(point, checked):
            values, sizes = self._at_worst(point, checked, row)
            is_sloped = rows.slope[support(rows, [row])][:, point.cell].any()
            # The allowance for an operation's rounding is taken at its largest operands.
            rounding = self._rounding(row, sizes) * (_EXCESS if is_nonlinear(rows)[row] else 1)
            if not is_sloped or values[row] - self._loosened[row] < -rounding:
                return None
        if self._task.adversaries is not None and rows.operations:
            return None
        constant = rows.constant.copy()
        for row, requirement in enumerate(self._task.checks, 1):
            formula = requirement.formula
            if formula.outputs and not formula.is_one_output and not requirement.options:
                exact = self._task.row_limits[row - 1].exact - formula.constant
                constant[row] += checked.own[0, row - 1] + exact - self._value_at(checked, row)
        problem = self.problem._replace(rows=rows._replace(constant=constant))
        return best_in_cells(self._task.close_ends(problem), point)

    def cut_off(self, point: Points, checked: Checked) -> None:
        """Change the problem so that the point is no longer feasible."""
        for tie, is_met in zip(
            self._task.ties, checked.is_met[0, len(self._task.checks) :], strict=True
        ):
            if tie.rows and not is_met:
                self._retie(tie, point)
        for row in self._broken_rows(point, checked):
            values, sizes = self._at_worst(point, checked, row)
            exact, rounding = values[row] - self._loosened[row], self._rounding(row, sizes)
            is_lead = self._task.checks[row - 1].label is not None
            rows = self.problem.rows
            own = support(rows, [row])
            has_terms = rows.slope[own].any() or rows.offset[own].any() or rows.is_operand[row]
            if exact < -rounding and self._loosened[row] > rounding:
                # The row allowed for the rounding of outlying leaves, which this point is far from.
                self._loosen(row, rounding)
            elif is_lead and abs(exact) <= SUM_ROUNDING * sizes[row] and self._loosened[row] >= 0:
                self._loosen(row, -WINNING_LEAD)  # The model gives ties to the other class.
            elif not (has_terms or self._task.adversaries) and self._exclusions < _MOST_EXCLUSIONS:
                self._exclude(row, point)
            else:
                self._tighten(row, exact, rounding)

    def _broken_rows(self, point: Points, checked: Checked) -> list[int]:
        """Of a requirement's choices, only those that the solver took to be met are to blame."""
        broken = []
        for row in (np.flatnonzero(~checked.is_met[0, : len(self._task.checks)]) + 1).tolist():
            values, sizes = self._at_worst(point, checked, row)
            is_choice = row > len(self._task.requirements)
            is_blamed = not is_choice or values[row] >= -ANSWER_FEASIBILITY * sizes[row]
            broken += [row] * (bool(is_blamed) and not self._task.checks[row - 1].options)
        return broken

    def _retie(self, tie: Tie, point: Points) -> None:
        """Move the end of a derived feature's cell past a value that lies just outside it."""
        cells, cell, x = self.problem.cells, point.cell[tie.feature], point.x[tie.feature]
        by = tie.rounding / self._task.units.unit[tie.feature]
        is_smooth = not cells.integer[tie.feature] and cells.high[cell] - cells.low[cell] > by
        if is_smooth and has_slope(self.problem)[tie.feature]:
            # Its rows are an equality with the feature's own value, and cannot be tightened.
            low, high = cells.low.copy(), cells.high.copy()
            is_low = x - low[cell] < high[cell] - x
            (low if is_low else high)[cell] += by if is_low else -by
            self.problem = self.problem._replace(cells=cells._replace(low=low, high=high))
            return
        values, sizes = row_values(self.problem, point)
        row = min(tie.rows, key=lambda own: values[own])  # the nearer end of the cell
        # Where all parts are 0, so is the size. A move that the solver has ignored then grows.
        least = min(SUM_ROUNDING * float(np.ptp(row_span(self.problem, row))), tie.rounding)
        move = max(10 * NONLINEAR_TIE * sizes[row], least, 4 * self._moves.get((row, cell), 0.0))
        offset, self._moves[row, cell] = self.problem.rows.offset.copy(), move
        offset[row, cell] -= max(values[row], 0) + move
        self.problem = self.problem._replace(rows=self.problem.rows._replace(offset=offset))

    def _at_worst(self, point: Points, checked: Checked, row: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows' values and sizes at the point, with any deviations at their worst for one."""
        cell, copies = point.cell.copy(), self._task.layout.tolerances.copies
        own = self._task.checks[row - 1]
        whole = next(
            (r for r in self._task.requirements if any(own is c for c in r.choices())), own
        )
        worst = checked.evaluator.lowest(whole.formula)
        cell[copies] = worst.cell[0, copies]
        return row_values(self.problem, Points(cell, point.x))

    def _value_at(self, checked: Checked, row: int) -> float:
        tidy = checked.points.at(0)
        return row_values(self.problem, tidy._replace(x=self._task.units.to_solver(tidy.x)))[0][row]

    def _rounding(self, row: int, sizes: np.ndarray) -> float:
        """How far the models and the solver can be off in a row, at a point with these sizes."""
        limit, (bottom, top) = self._task.row_limits[row - 1], row_range(self.problem, row)
        sums = min(limit.for_sums, 2 * (limit.relative_rounding + SUM_ROUNDING) * sizes[row])
        scale = min(top - bottom, OUTLYING * median_step(self.problem, row))
        scale = np.inf if is_nonlinear(self.problem.rows)[row] else scale
        solver = ANSWER_FEASIBILITY * (scale if scale < np.inf else 10 * sizes[row])
        return limit.for_link + sums + SUM_ROUNDING * sizes[row] + solver

    def _exclude(self, row: int, point: Points) -> None:
        """Require some feature to lie outside the leaves that the point reaches in a row."""
        problem, rows = self.problem, self.problem.rows
        is_used = rows.weights[support(rows, [row])].any(axis=0)
        for term in rows.softmax:
            is_used[term.classes] |= term.row == row
        inside = same_leaves(problem, point.cell, np.flatnonzero(is_used[problem.forest.score]))
        outside = problem.allowed & ~inside
        self.problem = with_rows(problem, np.array([-1.0]), offset=1.0 * outside[None])
        self._exclusions += 1

    def _tighten(self, row: int, exact: float, rounding: float) -> None:
        """Move the limit a little past the point, but never further than the rounding explains."""
        loosened = min(self._loosened[row], -exact) - rounding / _STEPS
        if not loosened > -2 * rounding - WINNING_LEAD * self._task.checks[row - 1].is_strict:
            raise SolverError(
                f"{self._task.checks[row - 1].constraint} cannot be met accurately, because "
                "some of its leaves or terms are many orders of magnitude larger than the rest. "
                "Rule those out with `bounds`, or refit the model without its outlying targets."
            )
        self._loosen(row, loosened)

    def _loosen(self, row: int, amount: float) -> None:
        constant = self.problem.rows.constant.copy()
        constant[row] += amount - self._loosened[row]
        self.problem = self.problem._replace(rows=self.problem.rows._replace(constant=constant))
        self._loosened[row] = amount
