"""The best plan so far. A plan counts only once the models' own `predict` has checked it."""

import math
from typing import NamedTuple

import numpy as np

from treeopt.core.tolerances import FLOAT32_ROUNDING, SOLVER_FEASIBILITY, WIDEST_TIE
from treeopt.explore.allocate.affine import features_of
from treeopt.explore.allocate.rows import RowProblem
from treeopt.explore.allocate.totals import Side
from treeopt.explore.chunks.contexts import Contexts
from treeopt.explore.series import Batches
from treeopt.explore.table import differs


class CheckedPlan(NamedTuple):
    """An input for each row, and what the models make of it."""

    x: np.ndarray  # (rows, varying features) as it was offered
    tidy: np.ndarray  # (rows, decided features)
    value: np.ndarray  # (rows,) the objective
    criteria: np.ndarray  # (rows, criteria)
    is_valid: np.ndarray  # (rows,) bool: the row's own constraints hold

    def copy(self) -> "CheckedPlan":
        return CheckedPlan(*(field.copy() for field in self))


class Incumbent:
    """`plan` is the best that has passed, and `gain` what it is worth."""

    def __init__(
        self, rows: RowProblem, contexts: Contexts, sides: list[Side], constants: np.ndarray
    ) -> None:
        self._rows, self._contexts, self._constants = rows, contexts, constants
        self.plan: CheckedPlan | None = None
        self.gain = -math.inf
        # Float32 numbers and curves seldom add up to an exact total.
        self._tolerance = np.full(len(sides), SOLVER_FEASIBILITY)
        for index, (side, formula) in enumerate(zip(sides, rows.formulas[1:], strict=False)):
            is_single = rows.layout.kinds.float32[list(features_of(formula)[0])].any()
            if side.budget.relation == "==" and (is_single or not formula.is_linear):
                self._tolerance[index] = FLOAT32_ROUNDING if is_single else WIDEST_TIE
        self._batches = Batches(len(rows.problem.allowed))
        count, widths = contexts.n_rows, (len(rows.varying), len(rows.decided), len(constants))
        x, tidy, criteria = (np.zeros((count, width)) for width in widths)
        self._last = CheckedPlan(x, tidy, np.full(count, np.nan), criteria, np.zeros(count, bool))

    def offer(self, x: np.ndarray) -> np.ndarray | None:
        """Keep a plan if it is feasible and better. If it is not feasible, return its slacks."""
        last = self._last
        changed = np.flatnonzero(differs(x, last.x).any(axis=1) | np.isnan(last.value))
        singly = (slice(row, row + 1) for row in range(len(changed)))
        for batch in singly if self._rows.task.adversaries else self._batches.of(len(changed)):
            self._check(changed[batch], x[changed[batch]])
        standing = np.array([math.fsum(column) for column in last.criteria.T.tolist()])
        standing += self._constants
        spare = self._tolerance * np.abs(last.criteria[:, 1:]).sum(axis=0)
        if not last.is_valid.all() or (standing[1:] < -spare).any():
            return standing[1:]
        if standing[0] > self.gain:
            self.plan, self.gain = last.copy(), float(standing[0])
        return None

    def _check(self, row: np.ndarray, varying: np.ndarray) -> None:
        rows, last = self._rows, self._last
        checked = rows.checked(self._contexts.encoded(row), varying)
        x = checked.points.x
        fields = varying, x[:, rows.decided], checked.value, rows.points(row, x).value
        for whole, part in zip(last, (*fields, checked.is_valid), strict=True):
            whole[row] = part
