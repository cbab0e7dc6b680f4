"""Requirements joined by "and" or "or", and their negations."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from treeopt.compiler.formulas import (
    Compound,
    Formula,
    Membership,
    Requirement,
    greatest,
    least,
    summed,
)
from treeopt.compiler.space import Space
from treeopt.expressions.constraints import Constraint
from treeopt.problem.operations import MAXIMUM

_MOST_CLAUSES = 64

Options = Sequence[Sequence[Requirement]]  # all the requirements of at least one must hold


def conjuncts(formula: Formula) -> list[Formula]:
    """Simpler formulas that are all at least 0 exactly if this one is.

    `abs(a - b) <= 5` is two linear limits. A formula with predictions stays whole, as its limit is
    moved as one to allow for their rounding.
    """
    maxima = [p for p in formula.parts if isinstance(p, Compound) and p.kind == MAXIMUM]
    if len(maxima) != 1 or (coefficient := formula.parts[maxima[0]]) > 0 or formula.outputs:
        return [formula]
    rest = summed([formula, Formula({maxima[0]: -coefficient})])
    sides = (summed([rest, operand.times(coefficient)]) for operand in maxima[0].formulas)
    return [own for side in sides for own in conjuncts(side)]


def opposite(space: Space, requirement: Requirement) -> Requirement:
    """That the formula of a requirement, which has no options, is below 0."""
    formula = requirement.formula.times(-1.0)
    if requirement.label is not None:
        (lead,) = formula.outputs
        # The rival must win outright, unless it wins ties.
        is_strict = lead.rival > lead.index and not lead.has_threshold  # type: ignore[operator]
        return requirement._replace(formula=formula, is_strict=is_strict, is_negated=True)
    negated = requirement._replace(formula=formula, is_strict=True)
    return _as_test(space, negated) or negated


def any_of(space: Space, constraint: Constraint, options: Options) -> list[Requirement]:
    """Requirements that hold exactly if one of the options does.

    Tests of single features need no choice: a row counts how many of them hold.
    """
    if len(options) == 1 or not all(options):
        return list(options[0]) if all(options) else []
    tests = [[_as_test(space, own) for own in option] for option in options]
    if all(map(all, tests)) and math.prod(map(len, tests)) <= _MOST_CLAUSES:
        clauses = ([own.formula for own in some if own] for some in itertools.product(*tests))
        return [Requirement(constraint, summed(some)._replace(constant=-1.0)) for some in clauses]
    chosen = tuple(
        tuple(test or own for test, own in zip(*pair, strict=True))
        for pair in zip(tests, options, strict=True)
    )
    formula = greatest([least([own.formula for own in option]) for option in chosen])
    return [Requirement(constraint, formula, options=chosen)]


def _as_test(space: Space, requirement: Requirement) -> Requirement | None:
    """The requirement as a count of tests that is at least 1, if it is about one feature."""
    formula, is_strict = requirement.formula, requirement.is_strict
    parts = list(formula.parts.items())
    is_count = all(isinstance(part, Membership) and c >= 1 for part, c in parts)
    if parts and is_count and formula.constant == -1 and not is_strict:
        return requirement
    if len(parts) != 1 or not isinstance(part := parts[0][0], int | Membership):
        return None
    coefficient = parts[0][1]
    if isinstance(part, int):
        relation = (">" if coefficient > 0 else "<") + "=" * (not is_strict)
        limit = formula.root
        if space.has_dtype("float32")[part]:
            limit = float(np.float32(limit))
        tests = [Membership(part, (limit,), False, relation)]
    else:
        cases = ((part, formula.constant + coefficient), (part.opposite, formula.constant))
        tests = [test for test, value in cases if value > 0 or (value == 0 and not is_strict)]
    return Requirement(requirement.constraint, Formula(dict.fromkeys(tests, 1.0), -1.0))
