"""A linear problem that loses no input of one node, and how far it is off at an input."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treeopt.problem.edit import with_features
from treeopt.problem.graph import is_nonlinear
from treeopt.problem.ranges import Graph, Ranges
from treeopt.problem.structure import Cells, Points, Problem, Rows
from treeopt.solve.nonlinear.facets import CellTerms, Facet, Side, capped, side_of

Key = tuple[int, float]  # an operation or a row, and 1 for above it or -1 for below

_LEAST_WIDTH = 1e-4  # of an extra input, as a share of its size or, if less, its first width


class Goal(NamedTuple):
    """That `sign * row + constant` is as large as can be, or at least 0."""

    row: int
    sign: float = 1.0
    constant: float = 0.0


class _Linear(NamedTuple):
    """A row of the relaxation, in the making."""

    constant: float
    factors: dict[int, float]  # of the rows' linear parts
    terms: list[tuple[float, CellTerms]]
    extras: dict[Key, float]  # the slopes of the extra inputs


class Relaxation:
    """Each operation is replaced by a facet, on the side where that can only raise its row.

    Where an operation needs several facets at once, an extra input stands for it, and rows keep
    that below them all.

    Attributes
    ----------
    goals : list of Goal
        The objective, then the constraints.
    sides : dict
        The facets of each operation, by the side on which they are needed.
    """

    def __init__(
        self,
        graph: Graph,
        ranges: Ranges,
        root: Ranges,
        limited: Sequence[Key],
        cuts: Mapping[int, Sequence[float]],
        near: Sequence[float] | None,
    ) -> None:
        """`limited` are the operands that rows must keep within one end of their intervals."""
        self._graph, self._ranges, self._cuts, self._near = graph, ranges, cuts, near
        self._root = root
        is_linear = ~is_nonlinear(ranges.problem.rows)
        self.single = {
            row: int(features[0])
            for row, features in ranges.varied.items()
            if len(features) == 1 and is_linear[row] and not ranges.has_trees[row]
        }
        self.goals = [Goal(row) for row in (0, *graph.required)] + [
            Goal(row, -side, side * (ranges.high if side > 0 else ranges.low)[row])
            for row, side in limited
            if row in ranges.varied
        ]
        self.sides: dict[Key, Side] = {}
        self._extras: list[Key] = []
        linear = [self._expanded(goal) for goal in self.goals]
        # A constraint can have both of McCormick's facets, as a row each.
        for goal, first in zip(self.goals[1:], linear[1:], strict=True):
            if not is_linear[goal.row] and (last := self._expanded(goal, -1))[:2] != first[:2]:
                linear.append(last)
        for index, sign in self._extras:  # The list grows meanwhile.
            for facet in self.sides[index, sign].facets:
                own = _Linear(0.0, {}, [], {(index, sign): -sign})
                linear.append(self._completed(_with_facet(own, facet, sign), index, 0))
        self.problem = self._assembled(linear)

    @property
    def is_exact(self) -> bool:
        return all(side.is_exact for side in self.sides.values())

    def errors(self, goal: Goal, values: Sequence[float], point: Points) -> dict[Key, float]:
        """What each operation adds to a goal's linear row beyond its own value, at an input."""
        if goal.row:
            # A constraint has rows for some choices of facets, but surely only for the first ones.
            # If the closest facets do not explain why the input misses it, their row is absent.
            closest = dict(self._errors(goal, values, point, None))
            if 2 * sum(closest.values()) >= -(goal.sign * values[goal.row] + goal.constant):
                return closest
        return dict(self._errors(goal, values, point, 1))

    def _errors(
        self, goal: Goal, values: Sequence[float], point: Points, count: int | None
    ) -> Iterator[tuple[Key, float]]:
        """Where one facet of an operation will do, the closest of the first `count` is taken."""
        factors = {goal.row: goal.sign}
        for index in reversed(self._graph.live):
            operation = self._graph.operations[index]
            if factor := sum(c * factors.get(row, 0.0) for row, c in operation.uses):
                sign = 1.0 if factor > 0 else -1.0
                side = self._side(index, sign)
                used = side.facets if side.needs_all else side.facets[:count]
                facet = min(used, key=lambda own: sign * own.at(values, point))
                yield (index, sign), factor * (facet.at(values, point) - operation.at(values))
                for row, coefficient in facet.coefficients:
                    factors[row] = factors.get(row, 0.0) + factor * coefficient

    def _side(self, index: int, sign: float) -> Side:
        if (index, sign) not in self.sides:
            given = self._cuts.get(index, ()), self._near, self.single
            own = self._graph, self._ranges, index, sign
            self.sides[index, sign] = capped(side_of(*own, *given), *own)
        return self.sides[index, sign]

    def _expanded(self, goal: Goal, pick: int = 0) -> _Linear:
        """A goal's linear row. Where one facet of an operation will do, `pick` says which."""
        own = _Linear(goal.constant, {goal.row: goal.sign}, [], {})
        return self._completed(own, len(self._graph.operations), pick)

    def _completed(self, own: _Linear, end: int, pick: int) -> _Linear:
        """Replace the operations before `end` by facets, the last first."""
        for index in reversed(self._graph.live):
            uses = self._graph.operations[index].uses
            if index < end and (factor := sum(c * own.factors.get(row, 0.0) for row, c in uses)):
                key = index, 1.0 if factor > 0 else -1.0
                side = self._side(*key)
                if side.needs_all:
                    self._extras += [key] * (key not in self._extras)
                    own.extras[key] = factor
                else:
                    own = _with_facet(own, side.facets[pick], factor)
        return own

    def _assembled(self, linear: list[_Linear]) -> Problem:
        problem, live = self._ranges.problem, self._graph.rows
        rows, count = problem.rows, len(self._extras)
        factors = np.zeros((len(linear), len(rows.constant)))
        for place, own in enumerate(linear):
            factors[place, list(own.factors)] = list(own.factors.values())
        live = live[factors[:, live].any(axis=0)]
        constant, weights, slope, offset = (factors[:, live] @ array[live] for array in rows[:4])
        constant += [own.constant for own in linear]
        for place, own in enumerate(linear):
            for factor, terms in own.terms:
                slope[place, terms.cells] += factor * terms.slope
                offset[place, terms.cells] += factor * terms.offset
        places = {goal.row: place for place, goal in enumerate(self.goals)}
        softmax = tuple(term._replace(row=places[term.row]) for term in rows.softmax)
        problem = problem._replace(rows=Rows(constant, weights, slope, offset, softmax))
        if count:
            low, high = np.array([self._extra_span(*key) for key in self._extras]).T
            no = np.zeros(count, bool)
            problem = with_features(problem, Cells(np.arange(count + 1), low, high, no, no), ~no)
            more = [[own.extras.get(key, 0.0) for key in self._extras] for own in linear]
            problem.rows.slope[:, -count:] = more
        return problem

    def _extra_span(self, index: int, sign: float) -> tuple[float, float]:
        """An operation's interval, widened at the end that no row pushes its extra input to.

        Solvers scale rows by their ranges, so an interval of a few floats would magnify rounding.
        """
        (low, high), (least, most) = self._ranges.spans[index], self._root.spans[index]
        width = _LEAST_WIDTH * min(abs(low), abs(high), most - least)
        return (min(low, high - width), high) if sign > 0 else (low, max(high, low + width))


def _with_facet(own: _Linear, facet: Facet, factor: float) -> _Linear:
    for row, coefficient in facet.coefficients:
        own.factors[row] = own.factors.get(row, 0.0) + factor * coefficient
    if facet.terms is not None:
        own.terms.append((factor, facet.terms))
    return own._replace(constant=own.constant + factor * facet.constant)
