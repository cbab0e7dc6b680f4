"""Whether a prediction only rises, or only falls, with a feature."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from treeopt.compiler.formulas import Formula, Requirement
from treeopt.compiler.space import Space
from treeopt.core.run import Status
from treeopt.core.tolerances import SUM_ROUNDING
from treeopt.errors import InputError
from treeopt.explore.series import Series
from treeopt.explore.verification.pair import NO_OBJECTIVE, Pair
from treeopt.explore.verification.result import Monotonicity
from treeopt.explore.verification.softmax import SoftmaxRise
from treeopt.explore.verification.steps import Order, PreparedSteps, with_order
from treeopt.expressions import functions
from treeopt.problem.bounds import score_spans
from treeopt.solve.answers import Answer
from treeopt.solve.options import Options
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.task import Task

_HOLDS = Answer(Status.OPTIMAL, 0.0, 0.0)


def monotonicity(
    model: Any,
    feature: Hashable,
    increasing: bool = True,
    *,
    raw: bool = False,
    **options: Unpack[Options],
) -> Monotonicity:
    """Prove that a prediction never falls as a feature rises, or find where it falls the most.

    A *step* takes the feature across one threshold, and keeps the other features as they are.
    Under a constraint that ties the feature to others, such as `near`, the values in between may
    be ruled out, so a step is then any move between two allowed inputs. The same goes for a
    feature from which others are derived, and those move with it.

    Parameters
    ----------
    model : fitted model or Ensemble
        For a classifier, the prediction is the probability of the class `output`.
    feature : str or int
        A number, or a column of `data` that is an ordered category. Missing is not compared.
    increasing : bool, default=True
        If false, the prediction must never rise.
    raw : bool, default=False
        Compare the score before the link, as in `prediction`.
    **options
        Those of `optimize`, but `tolerance`. Bounds and constraints apply to both inputs.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> tree = DecisionTreeRegressor().fit([[0], [1], [2], [3]], [0, 4, 3, 8])
    >>> check = monotonicity(tree, 0)
    >>> check.holds, check.value
    (False, 1.0)
    """
    series = Series(options)
    if not isinstance(increasing, bool | np.bool_):
        raise InputError(f"`increasing` must be True or False, not {increasing!r:.60}.")
    if not isinstance(feature, Hashable):
        raise InputError(f"`feature` must be one name or column index, not {feature!r:.60}.")
    result = None
    with series.working():
        pair = Pair(series, model, [feature], "feature", raw)
        answer = _WrongSteps(pair, -1.0 if increasing else 1.0).largest()
        series.note(answer.status)
        name = pair.space.names[pair.space.index(feature)]
        result = Monotonicity(name, bool(increasing), answer, pair.witness(answer))
    return series.finish(result)


class _WrongSteps:
    """The steps in which the prediction, times `sign`, rises."""

    def __init__(self, pair: Pair, sign: float) -> None:
        self._pair, self._sign, (feature,), copies = pair, sign, pair.features, pair.inputs.copies
        self._ranks = _ranks(pair.space, feature)
        # What is derived from a number changes within its cells too, so values must be compared.
        is_part = any(feature in own.features for own in pair.inputs.first.derived.values())
        self._is_by_value = is_part and self._ranks is None
        tying = {r.constraint for r in pair.of_second if not r.formula.is_bound}
        if self._is_by_value:
            own = functions.feature(pair.space.names[feature])
            rise = Formula({copies[feature]: 1.0, feature: -1.0})
            # Within a solver's tolerance, a fall across a threshold would pass for no move.
            pair.requirements.append(Requirement(own <= own, rise, is_strict=True))
        loose = [r for r in pair.requirements if r.constraint not in tying]
        self._is_tied, self._loose = bool(tying), pair.task(NO_OBJECTIVE, loose)
        assert self._loose.problem is not None
        self._order = Order.of(self._loose.problem, feature, copies[feature], self._ranks)

    def largest(self) -> Answer:
        pair = self._pair
        answer = _HOLDS
        if (status := self._first()) != Status.INFEASIBLE:
            if not status.is_conclusive:
                return Answer(status, 0.0, math.inf)
            prepare = partial(self._prepared, is_tied=self._is_tied)
            if pair.is_softmax:
                answer = SoftmaxRise(pair, self._sign, prepare).solve()
            else:
                task = pair.task(pair.rise(self._sign), pair.requirements)
                answer = prepare(task).solve(replace(pair.series.next_run(), cutoff=0.0))
        if answer.value > 0:
            return answer
        if answer.status not in (Status.OPTIMAL, Status.INFEASIBLE):
            return Answer(answer.status, 0.0, max(answer.bound, 0.0))
        pair.check_feasible()
        return _HOLDS

    def _first(self) -> Status:
        """Look for any wrong step of the scores, whatever the link and the tying constraints."""
        if self._order.cells.shape[1] < 2 and not self._is_by_value:
            return Status.INFEASIBLE
        forest = self._pair.layout.forest
        noise = SUM_ROUNDING * float(np.abs(score_spans(forest, np.eye(len(forest.base)))).max())
        for lead in self._pair.leads(self._loose, self._sign):
            found = self._prepared(lead, False).engine.solve(self._pair.any_above(noise))
            if found.status != Status.INFEASIBLE:
                return found.status
        return Status.INFEASIBLE

    def _prepared(self, task: Task, is_tied: bool) -> PreparedTask:
        solver, is_tied = self._pair.series.solver, is_tied or len(self._pair.inputs.copies) > 1
        if self._is_by_value:
            return PreparedTask(task, solver)
        if is_tied or self._ranks is not None:
            return PreparedTask(with_order(task, self._order, is_next=not is_tied), solver)
        return PreparedSteps(task, solver, self._order)


def _ranks(space: Space, feature: int) -> np.ndarray | None:
    """The place of each of a category's labels in their order; None for a number."""
    name, labels = space.features[feature][:2]
    if labels is None:
        return None
    if (ranks := space.ranks(feature)) is None:
        raise InputError(
            f"Feature {name!r} is a category without an order, so a prediction cannot be monotone "
            "in it. Make that column of `data` an ordered pandas Categorical, or measure its "
            f"effect with sensitivity(model, [{name!r}])."
        )
    return ranks
