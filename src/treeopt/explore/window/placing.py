"""Whether a window of some width exists.

That is a problem with tolerances. Its chosen input is the window's lowest corner, and each free
number may deviate upwards by the length of its interval.
"""

from dataclasses import replace

import numpy as np

from treeopt.adapters import Fitted
from treeopt.compiler.distance import DistanceTerm
from treeopt.compiler.domain import build_domain
from treeopt.compiler.formulas import Formula, Membership, Requirement, summed
from treeopt.compiler.resolver import Resolver
from treeopt.compiler.source import Source
from treeopt.compiler.tolerance import Tolerances
from treeopt.core.tolerances import SUM_ROUNDING
from treeopt.errors import InputError
from treeopt.expressions.constraints import Constraint
from treeopt.problem.cells import cell_features, locate
from treeopt.problem.edit import narrowed
from treeopt.solve.task import Statement, Task


class Placing:
    """Makes the task for each width. Its arrays have one entry for each feature of the space.

    Attributes
    ----------
    is_free : ndarray
        The numbers that count for the width: all but bools, and fixed or listed values.
    low, high : ndarray
        Each feature's allowed range.
    """

    def __init__(self, statement: Statement, around: dict[int, float]) -> None:
        """`around` has the encoded values that must lie in the window."""
        space, self._statement, self._around = statement.space, statement, around
        assert statement.tolerances is not None
        only_labels = Tolerances.none(space)._replace(labels=statement.tolerances.labels)
        resolver = Resolver(space)
        self._statement = statement = _with_open_derived(statement, resolver)
        self._domain = domain = build_domain(space, statement.limits, only_labels, [], (), resolver)
        self._kinds, count = domain.kinds, len(space.features)
        feature, low, high = (part[domain.low < np.inf] for part in domain[:3])
        self.low, self.high = np.full((2, count), np.nan)
        np.fmin.at(self.low, feature, low)
        np.fmax.at(self.high, feature, high)
        is_number = (self.low < self.high) & ~self._kinds.categorical & ~self._kinds.boolean
        is_number[list(resolver.derived)] = False
        is_number[[index for own in space.relations for index in own.dummies]] = False
        self.is_free = is_number & np.isin(np.arange(count), feature[low < high])
        self._numbers = np.flatnonzero(is_number)
        for index in np.flatnonzero(self.is_free & np.isinf(self.high - self.low)).tolist():
            raise InputError(
                f"{space.names[index]!r} is unbounded, so no interval covers a share of its range. "
                "Pass `data`, give it `bounds`, or hold it with `fixed`."
            )
        # The interval that each free number must cover: its value in `around`, out to whole steps.
        least, most = np.full((2, count), [[np.inf], [-np.inf]])
        least[list(around)] = most[list(around)] = list(around.values())
        self.is_free &= ~np.isnan(least)
        self._most, self._least = self._kinds.snap(np.arange(count), most, least)

    def allows(self, index: int, value: float) -> bool:
        """Whether a feature's own limits let a window hold an encoded value."""
        feature, low, high = self._domain[:3]
        value = np.inf if np.isnan(value) else value
        return bool(((feature == index) & (low <= value) & (value <= high)).any())

    def lengths(self, width: float) -> np.ndarray:
        """The shortest intervals that cover this share of each range."""
        step = self._kinds.steps.size
        with np.errstate(all="ignore"):
            length = np.fmax(width * (self.high - self.low), self._most - self._least)
            length = np.where(step > 0, step * np.ceil(length / step * (1 - 1e-12)), length)
        # A hair shorter, so that the sum with the low end never rounds past a multiple.
        return np.where(self.is_free, length * (1 - SUM_ROUNDING * ~self._kinds.integer), 0.0)

    def whole(self, lengths: np.ndarray) -> Task:
        """The task of placing intervals of these lengths, which may stick out of the bounds."""
        statement = self._statement
        assert statement.tolerances is not None
        tolerances = statement.tolerances.with_lengths(self._numbers, lengths[self._numbers])
        tolerances = tolerances.with_derived(statement.space)
        return statement.task(_Everywhere(statement, tolerances, self.is_free, lengths))

    def placed(self, task: Task, lengths: np.ndarray) -> Task:
        """A task of `whole`, with its intervals within the bounds and over `around`."""
        if (problem := task.problem) is None:
            return task
        cells, free = problem.cells, np.flatnonzero(self.is_free)
        low, high = np.full((2, len(cells.integer)), [[-np.inf], [np.inf]])
        spare = self._kinds.steps.size / 2  # snapped away again; it absorbs rounding
        low[free] = (self._most - lengths - spare)[free]
        top = np.maximum(self.high - lengths + spare, self.low)
        high[free] = np.minimum(self._least, top)[free]
        feature = cell_features(cells)
        allowed = ~(np.isin(feature, free) & np.isnan(cells.low))
        for index, value in self._around.items():
            if not self.is_free[index] and index not in task.layout.derived:
                own = locate(cells, np.array(index), np.array(value))
                allowed &= (feature != index) | (np.arange(len(feature)) == own)
        ends = task.layout.kinds.snap(np.arange(len(low)), low, high)
        return replace(task, problem=narrowed(problem, *ends, allowed))


def _with_open_derived(statement: Statement, resolver: Resolver) -> Statement:
    """A derived feature goes wherever the intervals of its parts take it."""
    space, limits = statement.space, statement.limits
    for key in (*limits.bounds, *limits.fixed):
        is_open = isinstance(bound := limits.bounds.get(key), tuple) and bound == (-np.inf, np.inf)
        if space.find(key) in resolver.derived and not is_open:
            raise InputError(
                f"A window cannot bound or fix {key!r}, which is derived. Write that as a linear "
                "constraint on its parts, as in a <= 0.5 * b, or pass derived={}."
            )
    given = set(map(space.find, limits.bounds))
    opened = {space.names[index]: (-np.inf, np.inf) for index in resolver.derived.keys() - given}
    return statement._replace(limits=limits._replace(bounds=limits.bounds | opened))


class _Everywhere(Resolver):
    """Resolves constraints so that they hold throughout a window, not just at its lowest corner."""

    def __init__(
        self, statement: Statement, tolerances: Tolerances, is_free: np.ndarray, lengths: np.ndarray
    ) -> None:
        super().__init__(statement.space, tolerances)
        self._is_free, self._lengths = is_free, lengths

    def nearness_source(self, fitted: Fitted) -> Source:
        return Source(self.space, fitted, self.copies_for(fitted))

    def _require(self, constraint: Constraint) -> list[Requirement]:
        return [self._at_worst_corner(own) for own in super()._require(constraint)]

    def _at_worst_corner(self, requirement: Requirement) -> Requirement:
        formula, loss = requirement.formula, 0.0
        if formula.is_bound and (part := next(iter(formula.parts))) in self.derived:
            own = self.derived[part].times(formula.parts[part])
            formula = summed([own, Formula({}, formula.constant)])
        for part in formula.flat_parts():
            if isinstance(part, int) and not formula.outputs and formula.is_linear:
                loss += min(formula.parts[part], 0.0) * float(self._lengths[part])
            elif problem := self._obstacle(part, formula.is_linear):
                raise InputError(f"A window cannot keep {requirement.constraint}: {problem}")
        return requirement._replace(formula=formula._replace(constant=formula.constant + loss))

    def _obstacle(self, part: object, is_linear: bool) -> str | None:
        if isinstance(part, Membership) and part.feature in self.derived:
            return "it tests a derived feature. Write a linear constraint on its parts."
        if isinstance(part, Membership) and part.relation and self._is_free[part.feature]:
            return "it is a choice, or a strict limit, on a free number. Use <= or >= alone."
        if isinstance(part, int) and self._is_free[part] and not is_linear:
            return "it is not linear in a free number. Write a / b <= 0.5 as a <= 0.5 * b."
        if isinstance(part, int) and self._is_free[part]:
            return "it adds a free number to a prediction. Limit the two separately."
        if isinstance(part, Membership) and self._is_free[part.feature]:
            return "it tests a free number for single values. List those in `bounds`."
        if isinstance(part, DistanceTerm) and self._is_free[part.features].any():
            return "it holds a distance. Use `around` and `bounds` to stay near a row."
        return None
