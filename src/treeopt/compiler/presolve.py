"""Constraints on a single feature, which need no row: they only rule out inputs."""

from collections.abc import Sequence

import numpy as np

from treeopt.compiler.formulas import Evaluator, Formula, Membership
from treeopt.compiler.layout import Layout
from treeopt.errors import InputError
from treeopt.problem.edit import narrowed
from treeopt.problem.structure import Problem


def apply_as_bounds(
    layout: Layout, problem: Problem, bounds: Sequence[Formula], others: Sequence[Formula]
) -> Problem | None:
    """The problem where each of `bounds` is at least 0; None if no input is left.

    A feature whose value enters arithmetic, there or in `others`, cannot be missing.
    """
    cells, kinds = problem.cells, layout.kinds
    parts = [part for formula in (*bounds, *others) for part in formula.flat_parts()]
    numbers = np.unique([part for part in parts if isinstance(part, int)]).astype(np.intp)
    if not bounds and not len(numbers):
        return problem
    for feature in numbers[np.isnan(cells.low[cells.start[numbers]])].tolist():
        raise InputError(
            f"Feature {layout.space.names[feature]!r} is fixed as missing, so it has no value to "
            "use in an expression."
        )
    allowed = problem.allowed.copy()
    last = cells.start[numbers + 1] - 1
    allowed[last[np.isnan(cells.low[last])]] = False
    low, high = np.full((2, len(cells.integer)), [[-np.inf], [np.inf]])
    for formula in bounds:
        part, coefficient = next(iter(formula.parts.items()))
        if isinstance(part, Membership):
            own = slice(*cells.start[part.feature : part.feature + 2])
            x = np.broadcast_to(cells.low[own, None], (own.stop - own.start, len(low)))
            allowed[own] &= Evaluator(x).value(formula) >= 0
        elif isinstance(part, int) and coefficient > 0:
            low[part] = max(low[part], formula.root)
        elif isinstance(part, int):
            high[part] = min(high[part], formula.root)
    exact = np.flatnonzero(layout.is_discrete | (low == high))
    low[exact], high[exact] = kinds.widened(exact, low[exact], high[exact])
    return narrowed(problem, *kinds.snap(np.arange(len(low)), low, high), allowed)
