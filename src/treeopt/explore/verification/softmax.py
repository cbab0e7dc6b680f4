"""The greatest rise in the probability of one of several classes.

This is a branch and bound over the lower of the two probabilities. Maximising the higher one, with
the lower at most some level, settles a stretch below that level. The log odds rise by no more than
the class's lead over some rival does, so each rival has a search of its own, with a row for that
lead in which shared trees cancel.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from treeopt.compiler.formulas import Formula
from treeopt.core.run import Status
from treeopt.core.tolerances import WIDEST_TIE
from treeopt.explore.verification.pair import NO_OBJECTIVE, Pair
from treeopt.problem.edit import with_rows
from treeopt.solve.answers import Answer
from treeopt.solve.objectives import as_objective
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.task import Task

# A solve may leave a gap of this share of its stretch, unless that is narrower than the second.
_LOOSENESS, _NARROW = 0.25, 1e-3


class _Stretch(NamedTuple):
    priority: float  # minus the bound
    lead: int
    low: float  # the ends of the lower probability
    high: float


class SoftmaxRise:
    """Maximises `Pair.rise`. `prepare` adds whatever else the two inputs must meet."""

    def __init__(self, pair: Pair, sign: float, prepare: Callable[[Task], PreparedTask]) -> None:
        self._pair, self._sign, self._prepare = pair, sign, prepare
        self._leads = list(pair.leads(pair.task(NO_OBJECTIVE, pair.requirements), sign))
        self._most: list[float] = []  # of each lead
        self._best = Answer(Status.INFEASIBLE, -math.inf, 1.0)
        self._open: list[_Stretch] = []

    def solve(self) -> Answer:
        """The best answer. Only a positive rise is proved the greatest."""
        run = self._pair.series.next_run()
        status: Status | None = None
        for index, lead in enumerate(self._leads):
            prepared = self._prepare(lead)
            found = prepared.engine.solve(self._pair.any_above(-math.inf, is_enough=False))
            self._most.append(max(found.bound, 0.0))
            self._open.append(_Stretch(-math.tanh(self._most[-1] / 4), index, 0.0, 1.0))
            if found.status == Status.INTERRUPTED:  # There is no pair to keep yet.
                raise KeyboardInterrupt
            if not found.status.is_conclusive:
                status = status or found.status
        self._open.sort()
        first = self._prepare(self._leads[self._open[0].lead]).solve(
            self._pair.any_above(-math.inf, is_enough=False)
        )
        self._keep(first)
        if first.point is None:
            return first._replace(bound=-self._open[0].priority)
        status = first.status if first.status == Status.INTERRUPTED else status
        while status is None and self._open and -self._open[0].priority > self._wanted:
            run.show(self._best.value, bound := -self._open[0].priority, len(self._open))
            status = run.stop_reason(self._best.value, bound) or self._explore()
        bound = max(-self._open[0].priority if status else -math.inf, self._best.value)
        return self._best._replace(status=status or Status.OPTIMAL, bound=bound)

    @property
    def _wanted(self) -> float:
        """The least rise that is of interest."""
        return max(self._best.value, 0.0) + WIDEST_TIE * max(self._best.value, 1e-3)

    def _explore(self) -> Status | None:
        """Replace the first stretch by what is left of it. A status ends the search."""
        priority, lead, low, high = self._open[0]
        high = min(high, 1 - self._wanted)
        steepest = np.clip((1 - self._wanted) / 2, low, high)
        needed = float(logit(steepest + self._wanted) - logit(steepest))
        top = -math.inf
        if low <= high and needed <= self._most[lead]:
            found = self._highest(lead, needed, low, high)
            self._keep(found)
            if not found.status.is_conclusive:
                return found.status
            top = top if found.point is None else found.bound
        heapq.heappop(self._open)
        if low < (high := min(high, top - self._wanted)):
            middle = (low + high) / 2
            for ends in ((low, middle), (middle, high)):
                heapq.heappush(self._open, _Stretch(max(priority, ends[0] - top), lead, *ends))
        return None

    def _highest(self, lead: int, needed: float, low: float, high: float) -> Answer:
        """Maximise the higher probability, with the lower at most `high`."""
        pair, is_rise = self._pair, self._sign > 0
        lower, higher = pair.inputs.first if is_rise else pair.inputs.second, pair.outputs[is_rise]
        objective = as_objective(pair.layout, Formula({higher: 1.0}), 1.0)
        task = pair.task(objective, pair.requirements + lower.requirements(pair.expression <= high))
        weights = self._leads[lead].problem.rows.weights[:1]  # type: ignore[union-attr]
        assert task.problem is not None
        task = replace(task, problem=with_rows(task.problem, np.array([-needed]), weights=weights))
        run = pair.any_above(objective.from_user(low + self._wanted), is_enough=False)
        run.absolute_gap = _LOOSENESS * (high - low) * (high - low > _NARROW)
        return self._prepare(task).solve(run)

    def _keep(self, answer: Answer) -> None:
        rise = -math.inf if answer.point is None else self._sign * self._pair.change(answer)
        if rise > self._best.value:
            self._best = answer._replace(value=rise)
