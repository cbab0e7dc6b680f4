"""The nearest input when a constraint holds the features' own values, as a budget does.

The best value then need not be the nearest of its cell, so each row gets a problem of its own, with
`distance` as its objective.

A row's own value may lie outside the user's limits, which are for values that change. Such a
feature first gets the opened limits. If it then changes, the problem splits in two: in one the
feature stays, and in the other it keeps to the user's limits.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.domain import Limits, decoded
from treeopt.compiler.resolver import Resolver
from treeopt.compiler.values import by_index
from treeopt.core.run import Run, Status
from treeopt.explore.counterfactuals.moves import Origins
from treeopt.explore.counterfactuals.question import Question
from treeopt.explore.table import CODES, AnswerTable, differs
from treeopt.expressions.constraints import Constraint
from treeopt.expressions.functions import changes, distance, feature
from treeopt.problem.solver import Solver
from treeopt.solve.answers import Answer
from treeopt.solve.prepared import PreparedTask


class _Part(NamedTuple):
    """A part of one row's problem."""

    bound: float
    order: int
    constraints: Sequence[Constraint]
    opened: frozenset[int]  # features
    staying: frozenset[int]


class _Found(NamedTuple):
    """One row's nearest input so far; NaN if there is none."""

    status: Status
    distance: float
    bound: float
    x: np.ndarray
    constraints: Sequence[Constraint]  # the choice that it meets


class RowByRow:
    """Finds the nearest inputs that meet any one of some lists of constraints."""

    def __init__(
        self, question: Question, choices: Sequence[Sequence[Constraint]], solver: Solver
    ) -> None:
        self._question, self._choices, self._solver = question, choices, solver
        parts = (part for formula in question.formulas() for part in formula.flat_parts())
        self._numbers = {part for part in parts if isinstance(part, int)}  # These need a value.

    def solve(self, origins: Origins, run: Run, is_thorough: bool) -> AnswerTable:
        """No row is easy, so all are left pending unless it `is_thorough`."""
        table = AnswerTable.blank(*origins.values.shape)
        for row in range(len(table.status) if is_thorough else 0):
            table.put(row, self._solve(origins.values[row], origins.is_frozen[row], run))
            if table.status[row] == CODES[Status.INTERRUPTED]:
                break
        return table

    def _solve(self, values: np.ndarray, is_frozen: np.ndarray, run: Run) -> tuple[Any, ...]:
        question = self._question
        found = self._search(values, is_frozen, self._choices, run, question.norm)
        if found.status == Status.OPTIMAL and question.has_slack:
            found = found._replace(x=self._pulled_back(values, found, run))
        return CODES[found.status], found.distance, found.bound, found.x

    def _search(
        self,
        values: np.ndarray,
        is_frozen: np.ndarray,
        choices: Sequence[Sequence[Constraint]],
        run: Run,
        norm: float | None,
    ) -> _Found:
        """The nearest input under the user's weights; with no `norm`, by L1 without them."""
        question, order = self._question, itertools.count()
        best = _Found(Status.INFEASIBLE, math.nan, math.nan, np.full(len(values), np.nan), ())
        is_outside = question.is_given & ~self._admits(values)
        if (is_outside & question.is_fixed & is_frozen).any():
            return best
        is_outside &= ~question.is_fixed & ~is_frozen
        opened, staying = (frozenset(np.flatnonzero(f).tolist()) for f in (is_outside, is_frozen))
        parts = [_Part(0.0, next(order), choice, opened, staying) for choice in choices]
        status, least, bound = Status.OPTIMAL, math.inf, math.inf
        while parts and parts[0].bound < least and status.is_conclusive:
            part = heapq.heappop(parts)
            answer = self._answer(values, part, run, norm)
            x = values if answer.point is None else answer.point.x[: len(values)]
            moved = differs(values, x).nonzero()[0].tolist()
            if answer.status not in (Status.OPTIMAL, Status.INFEASIBLE):
                status = answer.status
            if outside := part.opened.intersection(moved):
                first = {min(outside)}
                part = part._replace(bound=answer.bound, opened=part.opened - first)
                for stays in (part.staying, part.staying | first):
                    heapq.heappush(parts, part._replace(order=next(order), staying=stays))
            elif answer.status != Status.INFEASIBLE:
                bound = min(bound, max(answer.bound, part.bound))
                if answer.value < least:
                    least = answer.value
                    best = best._replace(distance=least, x=x, constraints=part.constraints)
        bound = min([bound, *(part.bound for part in parts)])
        return best if bound == math.inf else best._replace(status=status, bound=bound)

    def _pulled_back(self, values: np.ndarray, found: _Found, run: Run) -> np.ndarray:
        """Of the inputs between the row and its answer, the nearest by L1 without weights."""
        question, x, limits = self._question, found.x, list(found.constraints)
        values = np.where(np.isnan(x), x, values)  # Nothing lies between a value and missing.
        is_moved = differs(values, x) & question.is_given
        if not is_moved.any():
            return x
        derived, slope = Resolver(question.space).derived, question.term.slope * (question.norm > 0)
        for index in np.flatnonzero(is_moved & ~np.isnan(values)).tolist():
            (name, labels), ends = question.space.features[index][:2], [values[index], x[index]]
            # A derived feature may move further as its parts move less, while that costs nothing.
            if labels is not None or (index in derived and not slope[index]):
                continue
            if index in derived and question.norm == math.inf:
                ends += [values[index] + side * found.distance / slope[index] for side in (-1, 1)]
            limits += [feature(name) >= min(ends), feature(name) <= max(ends)]
        is_frozen = question.is_given & ~is_moved & ~question.is_fixed
        nearer = self._search(values, is_frozen, [limits], run, None)
        if nearer.status == Status.INTERRUPTED:
            raise KeyboardInterrupt
        return x if math.isnan(nearer.distance) else nearer.x

    def _admits(self, values: np.ndarray) -> np.ndarray:
        """Which of a row's values lie within the user's limits."""
        domain, count = self._question.domain, len(values)
        is_own = domain.feature < count
        index, low, high = (part[is_own] for part in domain[:3])
        place = np.where(np.isnan(values), np.inf, values)[index]
        is_inside = np.bincount(index[(low <= place) & (place <= high)], minlength=count) > 0
        return is_inside & ~differs(values, domain.kinds.nearest(slice(count), values))

    def _answer(self, values: np.ndarray, part: _Part, run: Run, norm: float | None) -> Answer:
        question, names = self._question, self._question.space.names
        if np.isnan(values[list(part.staying & self._numbers)]).any():
            return Answer(Status.INFEASIBLE, math.nan, math.inf)
        kinds = question.domain.kinds
        labelled = decoded(
            question.space.features, kinds._replace(integer=kinds.categorical), values
        )
        row = {names[index]: labelled[index] for index in np.flatnonzero(question.is_given)}
        norm, weights = (1, None) if norm is None else (norm, question.wishes.weights)
        objective = distance(row, weights, norm=norm) if norm else changes(row, weights)
        directed = [
            self._onward(index, values[index])
            for index in np.flatnonzero(question.direction).tolist()
            if index not in part.staying
        ]
        limits = self._limits(part, {index: labelled[index] for index in part.staying})
        statement = question.opened._replace(
            expression=objective, constraints=[*part.constraints, *directed], limits=limits
        )
        return PreparedTask(statement.task(), self._solver).solve(run)

    def _onward(self, index: int, value: float) -> Constraint:
        """That a feature does not go against its direction."""
        name, labels = self._question.space.features[index][:2]
        if labels is None:
            return self._question.direction[index] * (feature(name) - value) >= 0
        is_allowed = self._question.label_moves()[index][int(value)]
        return feature(name).isin(list(itertools.compress(labels, is_allowed))) >= 1

    def _limits(self, part: _Part, staying: dict[int, Any]) -> Limits:
        """The user's limits, but for the features that the part opens or holds."""
        space, domain = self._question.space, self._question.domain
        own, opened = self._question.statement.limits, self._question.opened.limits
        exempt = part.opened | part.staying

        def mixed(given: Any, instead: Any) -> dict[Any, Any]:
            kept = {i: v for i, v in by_index(space, given, "").items() if i not in exempt}
            kept |= {i: v for i, v in by_index(space, instead, "").items() if i in part.opened}
            return {space.names[index]: value for index, value in kept.items()}

        numbers = [f.name for f in space.features if f.categories is None]
        whole = [name for name in numbers if domain.kinds.integer[space.index(name)]]
        missing = dict.fromkeys(own.allow_missing), dict.fromkeys(opened.allow_missing)
        return own._replace(
            bounds=mixed(own.bounds, opened.bounds),
            fixed=mixed(own.fixed, {}) | {space.names[i]: value for i, value in staying.items()},
            integer=tuple(mixed(dict.fromkeys(whole), {})),
            allow_missing=tuple(mixed(*missing)),
            step=mixed(own.step, dict.fromkeys(numbers, 0.0)),
        )
