"""The kinds of objective, and how each is put to a solver, which only maximises row 0."""

import numpy as np

from treeopt.compiler.formulas import Formula
from treeopt.compiler.layout import Layout
from treeopt.compiler.linked import LinkedScore
from treeopt.compiler.rows import is_level


class Objective:
    """A formula that row 0 equals, with the sign at which more is better."""

    def __init__(self, formula: Formula, sign: float, row: Formula | LinkedScore) -> None:
        self.formula, self.sign, self.row = formula, sign, row

    @property
    def sense(self) -> str:
        return "max" if self.sign > 0 else "min"

    @property
    def signed(self) -> Formula:
        """The formula with the sign at which more is better."""
        return self.formula.times(self.sign)

    def to_user(self, row: float) -> float:
        return self.sign * float(row) + 0.0

    def from_user(self, value: float) -> float:
        """The least row 0 at which the objective is as good as `value`."""
        return self.sign * value


class Linked(Objective):
    """One prediction, with any link. Row 0 is its level."""

    row: LinkedScore

    def to_user(self, row: float) -> float:
        level = row if self.row.is_linear else np.clip(row, *self.row.span)
        return super().to_user(self.row(level))

    def from_user(self, value: float) -> float:
        return self.row.least_level(self.sign * value)


def as_objective(layout: Layout, formula: Formula, sign: float) -> Objective:
    # With derived features, the worst case may be the least of several rows, which are operands.
    if is_level(formula, is_operand=bool(layout.tolerances.derived)):
        return Linked(formula, sign, LinkedScore(layout, formula.times(sign)))
    return Objective(formula, sign, formula.times(sign))
