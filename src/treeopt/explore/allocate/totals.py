"""The constraints on totals, set apart from those that hold for each row."""

from collections.abc import Sequence
from typing import NamedTuple

from treeopt.errors import InfeasibleError, InputError
from treeopt.expressions.algebra import Expression
from treeopt.expressions.constraints import Comparison, Constraint
from treeopt.expressions.terms import Total

MAX_TOTALS = 1000

_SIGNS = {">=": (1.0,), "<=": (-1.0,), "==": (1.0, -1.0)}
_TURNED = {">=": "<=", "<=": ">=", "==": "=="}


class Budget(NamedTuple):
    """That the sum of `use` over the rows stands in a relation to `limit`."""

    constraint: Constraint
    use: Expression
    relation: str
    limit: float


class Side(NamedTuple):
    """That `sign * (total use - limit)` is at least 0. An equality has two sides."""

    budget: Budget
    sign: float


def split_constraints(constraints: Sequence[Constraint]) -> tuple[list[Constraint], list[Budget]]:
    """The constraints of each row, and those on totals."""
    own, budgets = [], []
    for constraint in constraints:
        if not _has_total(*constraint.expressions()):
            own.append(constraint)
        elif isinstance(constraint, Comparison):
            budgets.append(_budget(constraint))
        else:
            raise InputError(
                f"The constraint {constraint} joins or negates a limit on a total. List each such "
                "limit by itself, and for either-or, allocate once under each."
            )
    if len(budgets) > MAX_TOTALS:
        raise InputError(
            f"There are {len(budgets):,} limits on totals, and allocate takes at most "
            f"{MAX_TOTALS:,}. Allocate separately for groups of rows that share no total."
        )
    return own, budgets


def sides_of(budgets: Sequence[Budget]) -> list[Side]:
    return [Side(budget, sign) for budget in budgets for sign in _SIGNS[budget.relation]]


def row_objective(objective: Expression, n_rows: int) -> Expression:
    """What one row adds to the objective, which may be written with `total` or without."""
    if not _has_total(objective):
        return objective
    return _for_one_row(objective, f"The objective {objective}") + objective.constant / n_rows


def out_of_reach(sides: Sequence[Side], most: float | None) -> InfeasibleError:
    """The error for sides that no plan meets together. If there is one, it reaches the `most`."""
    conflict = tuple(dict.fromkeys(str(side.budget.constraint) for side in sides))
    if len(sides) == 1 and most is not None:
        best, word = sides[0].sign * most + 0.0, "greatest" if sides[0].sign > 0 else "least"
        message = f"No plan meets {conflict[0]}: the {word} reachable total is {best:.10g}."
        return InfeasibleError(message, conflict, best)
    if len(conflict) == 1:
        message = f"No plan meets {conflict[0]} exactly. Allow a window around the target."
        return InfeasibleError(message, conflict)
    lines = "".join(f"\n  {line}" for line in conflict)
    return InfeasibleError(f"No plan meets these totals together:{lines}", conflict)


def _budget(comparison: Comparison) -> Budget:
    left, relation, right = comparison.left, comparison.relation, comparison.right
    if not left.terms:
        left, relation, right = right, _TURNED[relation], left
    excess = left - right
    use = _for_one_row(excess, f"The constraint {comparison}")
    return Budget(comparison, use, relation, 0.0 - excess.constant)


def _has_total(*expressions: Expression) -> bool:
    return any(isinstance(term, Total) for e in expressions for term in e.leaves())


def _for_one_row(expression: Expression, subject: str) -> Expression:
    """What one row adds to a weighted sum of totals."""
    share = Expression([])
    for term, coefficient in expression.terms.items():
        if not isinstance(term, Total) or _has_total(term.expression):
            raise InputError(
                f"{subject} must be a weighted sum of totals, none of them inside another. "
                "Multiply a ratio out, as in total(a) <= 0.5 * total(b) + 100."
            )
        share += coefficient * term.expression
    return share
