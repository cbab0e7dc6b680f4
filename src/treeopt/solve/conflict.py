"""Why a problem is infeasible: a small conflict, and how near its target can be approached."""

import copy
import math
from collections.abc import KeysView, Sequence, ValuesView
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.domain import Limits, describe_bound, describe_fixed
from treeopt.core.run import Run, Status
from treeopt.errors import Explanation, InfeasibleError
from treeopt.expressions.algebra import Expression
from treeopt.expressions.constraints import Comparison, Constraint, Decision
from treeopt.expressions.terms import Prediction, model_names
from treeopt.problem.solver import Solver
from treeopt.solve.answers import Answer
from treeopt.solve.task import Statement, Task
from treeopt.solve.trials import Trials

_LEAST_SECONDS = 5.0
_EFFORT = 5  # times as long as the proof of infeasibility took
_MOST_LINES = 12


class _Limit(NamedTuple):
    """One entry of `bounds`, `fixed`, `integer`, `step` or `derived`. A key of None means all."""

    argument: str
    key: Any
    text: str


_Condition = Constraint | _Limit
_DEFAULT_STEP = _Limit("step", None, "inputs keep off thresholds and trace amounts, unless step=0")


def explain(task: Task, solver: Solver, run: Run) -> InfeasibleError:
    """The error for an infeasible task, which looks for the conflict when it is first read.

    By then the user may have edited the data or the bounds, so it works on copies.
    """
    seconds = min(run.clock.remaining, max(_LEAST_SECONDS, _EFFORT * run.clock.elapsed))
    trials = _Trials(task, solver, run.threads, seconds)
    return InfeasibleError(partial(_explanation, task.constraints, trials))


def _explanation(constraints: Sequence[Constraint], trials: "_Trials") -> Explanation:
    """Short of time, it names more conditions than need be."""
    trials.start_clock(trials.seconds)
    limits = trials.limits
    relations, computed = enumerate(trials.space.relations), trials.space.computed
    conditions: list[_Condition] = [
        *_step_conditions(limits),
        *(_Limit("integer", key, f"{key!r} is an integer") for key in limits.integer),
        *(_Limit("bounds", key, describe_bound(key, b)) for key, b in limits.bounds.items()),
        *(_Limit("fixed", key, describe_fixed(key, v)) for key, v in limits.fixed.items()),
        *(_Limit("derived", k, str(own)) for k, own in relations if own.feature not in computed),
        *constraints,
    ]
    conflict = _shrink(conditions, trials)
    is_least = not trials.run.clock.expired  # If not, the default is hardly ever to blame.
    shown = [part for part in conflict if is_least or part is not _DEFAULT_STEP]
    texts = [c.text if isinstance(c, _Limit) else c.with_name(trials.models) for c in shown]
    scope = "No input" if trials.space.table is None else "No input in the range of `data`"
    lines = [f"{scope} meets {'this' if len(texts) == 1 else 'all of these'}:"]
    lines += [f"  {text}" for text in texts[:_MOST_LINES]]
    if len(texts) > _MOST_LINES:
        lines.append(f"  ... and {len(texts) - _MOST_LINES:,} more")
    best, remark = _best_reachable(conditions, conflict, trials)
    names = tuple(
        text if isinstance(part, _Limit) or part.name is None else str(part.name)
        for part, text in zip(shown, texts, strict=True)
    )
    return "\n".join(lines + [remark] * bool(remark)), names, best


def _step_conditions(limits: Limits) -> list[_Limit]:
    steps = [
        _Limit("step", k, f"step[{k!r}] = {step:g}") for k, step in limits.step.items() if step
    ]
    if limits.common_step is None:
        return [_DEFAULT_STEP, *steps]
    common = _Limit("step", None, f"step = {limits.common_step:g}")
    return [common, *steps] if limits.common_step else steps


class _Trials(Trials):
    """Solves under some of a task's conditions."""

    def __init__(self, task: Task, solver: Solver, threads: int, seconds: float) -> None:
        super().__init__(solver, threads)
        layout, self.seconds = task.layout, seconds
        self.space, self._cells = copy.copy(layout.space), layout.cells
        self.space.table = copy.deepcopy(self.space.table)
        bounds = {key: _copied(bound) for key, bound in layout.limits.bounds.items()}
        self.limits = layout.limits._replace(bounds=bounds)
        # The resolver has read the rows that `distance` and `near` were given.
        self._resolver = copy.copy(layout.resolver)
        self._resolver.space = self.space
        self.models = model_names(model for model, _ in self.space.models)
        self.has_tolerances = task.adversaries is not None

    def under(
        self, conditions: Sequence[_Condition], objective: Expression, sense: str = "max"
    ) -> Answer | None:
        """None if time is up, or if this variant cannot be solved, as when it is unbounded."""
        if self.run.clock.expired:
            return None
        constraints = [c for c in conditions if isinstance(c, Constraint)]
        kept = {(c.argument, c.key) for c in conditions if isinstance(c, _Limit)}
        statement = Statement(self.space, self._limits(kept), objective, sense, constraints)
        relations, computed = enumerate(self.space.relations), self.space.computed
        resolver = self._resolver.with_relations(
            [own for k, own in relations if ("derived", k) in kept or own.feature in computed]
        )
        return self.solve(partial(statement.task, resolver))

    def _limits(self, kept: set[tuple[str, Any]]) -> Limits:
        """Dropping a bound must only add inputs, so it widens to take in the range of `data`."""
        given, space, cells = self.limits, self.space, self._cells
        bounds = {key: b for key, b in given.bounds.items() if ("bounds", key) in kept}
        fixed = {key: v for key, v in given.fixed.items() if ("fixed", key) in kept}
        held = {space.index(key) for key in (*bounds, *fixed)}
        missing = list(given.allow_missing)
        for index in {space.index(key) for key in (*given.bounds, *given.fixed)} - held:
            name, labels = space.features[index][:2]
            own = slice(*cells.start[index : index + 2])
            ends = np.r_[space.extent[:, index], cells.low[own], cells.high[own]]
            bounds[name] = set(labels) if labels else (np.nanmin(ends), np.nanmax(ends))
            missing += [name] * bool(np.isnan(ends).any())
        integer = tuple(key for key in given.integer if ("integer", key) in kept)
        step = {key: size * (("step", key) in kept) for key, size in given.step.items()}
        common_step = given.common_step if ("step", None) in kept else 0.0
        return Limits(bounds, fixed, integer, tuple(missing), step, common_step)


def _copied(bound: Any) -> Any:
    if isinstance(bound, KeysView | ValuesView):
        return set(bound) if isinstance(bound, KeysView) else list(bound)
    return copy.copy(bound)


def _shrink(conditions: list[_Condition], trials: _Trials) -> list[_Condition]:
    """Drop ever smaller blocks of conditions while the rest stay infeasible."""
    size = len(conditions)
    while size > 1 and not trials.run.clock.expired:
        size, start = (size + 1) // 2, 0
        while start < len(conditions):
            rest, answer = conditions[:start] + conditions[start + size :], None
            if any(not isinstance(c, _Limit) or c.argument == "derived" for c in rest):
                answer = trials.under(rest, Expression([]))
            if answer is not None and answer.status == Status.INFEASIBLE:
                conditions = rest
            else:
                start += size
    return conditions


def _best_reachable(
    conditions: list[_Condition], conflict: list[_Condition], trials: _Trials
) -> tuple[float | None, str]:
    """The best value of the conflict's likeliest target, and a sentence that says so."""
    targets = [c for c in reversed(conflict) if isinstance(c, Comparison | Decision)]
    if not targets:
        return None, ""
    target = max(targets, key=_target_rank)
    expression, senses, wanted = _pursuit(target)
    for pool in (conditions, conflict):
        others = [condition for condition in pool if condition is not target]
        for sense in senses:
            answer = trials.under(others, expression, sense)
            if answer is None or answer.point is None:
                continue
            if len(senses) == 2 and (answer.value > wanted) == (sense == "max"):
                continue
            is_proved = answer.status == Status.OPTIMAL
            extreme = "highest" if sense == "max" else "lowest"
            under = "the other conditions" if pool is conditions else "the rest of these"
            has_others = any(condition is not _DEFAULT_STEP for condition in others)
            safely = " that can be guaranteed within the tolerances" * trials.has_tolerances
            return answer.value, (
                f"The {extreme} {'reachable' if is_proved else 'found'} value of "
                f"{expression.describe(trials.models)}{safely}{f' under {under}' * has_others} "
                f"is {answer.value:.7g}."
            )
    return None, ""


def _target_rank(constraint: Comparison | Decision) -> tuple[bool, bool]:
    terms = list(_pursuit(constraint)[0].leaves())
    return any(isinstance(term, Prediction) for term in terms), len(terms) > 1


def _pursuit(target: Comparison | Decision) -> tuple[Expression, tuple[str, ...], float]:
    """What a constraint asks more or less of, which of those, and how much."""
    if isinstance(target, Decision):
        return Expression([(target.prediction, 1.0)]), ("max",), math.nan
    left, right = target.left, target.right
    senses = {">=": ("max",), "<=": ("min",), "==": ("max", "min")}[target.relation]
    if right.terms:
        return left - right, senses, 0.0
    return left, senses, right.constant
