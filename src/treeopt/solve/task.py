"""From the arguments of `optimize` to a problem, with the meaning of each of its rows."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from treeopt.compiler.domain import Limits
from treeopt.compiler.formulas import Evaluator, Requirement
from treeopt.compiler.layout import Layout
from treeopt.compiler.lowering import Lowering
from treeopt.compiler.models import read_space
from treeopt.compiler.named_labels import HeldTable
from treeopt.compiler.presolve import apply_as_bounds
from treeopt.compiler.relations import read_declared
from treeopt.compiler.resolver import Resolver
from treeopt.compiler.rows import RowLimit, build_rows, row_limit
from treeopt.compiler.space import Space
from treeopt.compiler.ties import Tie, with_ties
from treeopt.compiler.tolerance import Tolerances, read_tolerance
from treeopt.compiler.values import Values
from treeopt.core.arguments import as_mapping, as_names
from treeopt.expressions.algebra import Expression
from treeopt.expressions.constraints import Comparison, Constraint
from treeopt.expressions.functions import as_constraints, as_expression
from treeopt.problem.bounds import close_ends
from treeopt.problem.structure import Points, Problem
from treeopt.solve.objectives import Objective, as_objective
from treeopt.solve.options import read_sense, read_steps, sense_sign
from treeopt.solve.units import InputUnits
from treeopt.solve.worst_case import Adversaries, WorstCase


@dataclass(frozen=True, eq=False)
class Task:
    """An objective and constraints over a layout, in the user's units.

    `problem` may be replaced by a restriction of it, or get more rows after the task's own.
    """

    layout: Layout
    objective: Objective
    constraints: tuple[Constraint, ...]
    requirements: tuple[Requirement, ...]  # one for each of the task's rows after row 0
    row_limits: tuple[RowLimit, ...]  # likewise, and then one for each of the `choices`
    problem: Problem | None  # None if the constraints on single features leave no input
    adversaries: Adversaries | None  # None without tolerances
    choices: tuple[Requirement, ...] = ()  # among the requirements' options; their rows come next
    ties: tuple[Tie, ...] = ()  # of the derived features

    @classmethod
    def state(
        cls,
        layout: Layout,
        expression: Expression,
        sense: str,
        constraints: Sequence[Constraint],
        movable: Sequence[Constraint] = (),
    ) -> "Task":
        """A task whose terms all appear in those that the layout was made for.

        The `movable` comparisons are more constraints, whose numbers `with_limits` can change.
        """
        resolver = layout.resolver
        objective = as_objective(layout, resolver.formula(expression), sense_sign(sense))
        given, moving = (
            [r for constraint in some for r in resolver.requirements(constraint)]
            for some in (constraints, movable)
        )
        return cls.of(layout, objective, (*constraints, *movable), given, moving)

    @classmethod
    def of(
        cls,
        layout: Layout,
        objective: Objective,
        constraints: tuple[Constraint, ...],
        given: Sequence[Requirement],
        movable: Sequence[Requirement] = (),
    ) -> "Task":
        """`state`, once the constraints are resolved to requirements."""
        bounds = [r.formula for r in given if r.formula.is_bound]
        requirements = [r for r in given if not r.formula.is_bound]
        limits = [row_limit(layout, requirement) for requirement in requirements]
        for requirement in movable:
            requirements.append(requirement)
            limits.append(row_limit(layout, requirement)._replace(is_idle=False))
        choices = [own for requirement in requirements for own in requirement.choices()]
        limits += [row_limit(layout, own, is_choice=True) for own in choices]
        lowering = Lowering(1 + len(limits))
        rows = build_rows(layout, lowering, objective.row, requirements, limits)
        whole = Problem(layout.cells, layout.allowed, layout.splits, layout.forest, rows)
        formulas = [objective.formula, *(r.formula for r in requirements)]
        problem = apply_as_bounds(layout, whole, bounds, formulas)
        ties: tuple[Tie, ...] = ()
        if problem is not None and (layout.derived or layout.relations):
            problem, ties = with_ties(layout, problem, lowering)
        adversaries = Adversaries(layout) if len(layout.tolerances.feature) else None
        rest = (*requirements,), (*limits,), problem, adversaries, (*choices,), ties
        return cls(layout, objective, constraints, *rest)

    def with_limits(self, numbers: Mapping[Any, float]) -> "Task":
        """The task with other numbers on the right sides of some movable comparisons."""
        assert self.problem is not None
        constraints, constant = list(self.constraints), self.problem.rows.constant.copy()
        requirements, limits = list(self.requirements), list(self.row_limits)
        for old, number in numbers.items():
            new = Comparison(old.left, old.relation, old.right - old.right.constant + number)
            constraints[constraints.index(old)] = new
            rows = [row for row, r in enumerate(requirements) if r.constraint is old]
            for row, requirement in zip(rows, self.layout.resolver.requirements(new), strict=True):
                requirements[row], limits[row] = requirement, row_limit(self.layout, requirement)
                constant[row + 1] = limits[row].constant
        problem = self.problem._replace(rows=self.problem.rows._replace(constant=constant))
        changed = tuple(constraints), tuple(requirements), tuple(limits), problem
        return Task(
            self.layout, self.objective, *changed, self.adversaries, self.choices, self.ties
        )

    @cached_property
    def checks(self) -> tuple[Requirement, ...]:
        """The requirements and then the choices: one for each of the `row_limits`."""
        return *self.requirements, *self.choices

    def subject(self, check: int) -> str:
        """What one of an answer's checks is about: a requirement's constraint, or else a tie."""
        if (place := check - len(self.checks)) < 0:
            return str(self.checks[check].constraint)
        return f"the formula of {self.layout.name_of(self.ties[place].feature)!r}"

    def evaluator(self, points: Points) -> Evaluator:
        """The formulas at several points; under tolerances, at one point and at their worst."""
        if self.adversaries is None:
            return Evaluator(points.x, points.cell)
        return WorstCase(self.adversaries, points)

    @cached_property
    def units(self) -> InputUnits:
        assert self.problem is not None
        return InputUnits(self.problem, self.layout.kinds, self.layout.space.extent)

    def close_ends(self, problem: Problem) -> Problem:
        """A problem in the solver's units, with a finite end to every sloped cell."""
        return close_ends(problem, self.units.sizes, self.layout.space.names)

    def solver_problem(self) -> Problem:
        """The problem as a solver needs it."""
        return self.close_ends(self.units.problem)


class Statement(NamedTuple):
    """What the user has asked for, with its models and data read."""

    space: Space
    limits: Limits
    expression: Expression
    sense: str
    constraints: Sequence[Constraint]
    also: Sequence[Expression] = ()  # the layout provides for these too; see `Task.state`
    thresholds: Sequence[Values] = ()  # further places at which cells end
    tolerances: Tolerances | None = None

    def task(self, resolver: Resolver | None = None) -> Task:
        """Lay the problem out. An earlier task's `resolver` spares reading its terms again."""
        resolver = resolver or Resolver(self.space, self.tolerances)
        formulas = [resolver.formula(expression) for expression in (self.expression, *self.also)]
        required = [r.formula for c in self.constraints for r in resolver.requirements(c)]
        formulas += [formula for formula in required if not formula.is_bound]
        bounds = [formula for formula in required if formula.is_bound]
        layout = Layout(resolver, formulas, bounds, self.limits, self.thresholds)
        return Task.state(layout, self.expression, self.sense, self.constraints)


def read_statement(
    objective: Any,
    sense: str | None = None,
    *,
    data: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    integer: Any = (),
    step: Any = None,
    tolerance: Any = None,
    allow_missing: Any = (),
    output: Hashable | None = None,
    constraints: Any = (),
    derived: Any = "auto",
    also: Sequence[Expression] = (),
    held: HeldTable | None = None,
) -> Statement:
    """Check the arguments of `optimize` that describe a problem, and read its models and data.

    `held` has values that the caller will fix later, whose features are known as if `fixed`.
    """
    expression, constraints = as_expression(objective, output), as_constraints(constraints)
    sense = read_sense(sense, expression)
    bounds, fixed = as_mapping(bounds, "bounds"), as_mapping(fixed, "fixed")
    limits = Limits(bounds, fixed, as_names(integer), as_names(allow_missing), *read_steps(step))
    if hasattr(tolerance, "items"):
        limits = limits._replace(tolerance=as_mapping(tolerance, "tolerance"))
    space = read_space([expression, *also], constraints, data, limits, held, read_declared(derived))
    limits = limits._replace(held=() if held is None else tuple(held[1] or space.names))
    keys = [*fixed, *limits.held]
    tolerances = read_tolerance(space, tolerance, {*map(space.find, keys)} - {None})
    return Statement(space, limits, expression, sense, constraints, also, (), tolerances)
