"""How much some features alone can change a prediction."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, Unpack

import numpy as np
from scipy.special import logit

from treeopt.core.arguments import as_names
from treeopt.core.run import Status
from treeopt.core.tolerances import ANSWER_FEASIBILITY
from treeopt.errors import InputError
from treeopt.explore.series import Series
from treeopt.explore.verification.pair import NO_OBJECTIVE, Pair
from treeopt.explore.verification.result import Sensitivity
from treeopt.explore.verification.softmax import SoftmaxRise
from treeopt.solve.answers import Answer
from treeopt.solve.options import Options
from treeopt.solve.task import Task


def sensitivity(
    model: Any,
    features: Any,
    *,
    across: tuple[float, float] | None = None,
    raw: bool = False,
    **options: Unpack[Options],
) -> Sensitivity:
    """Find the greatest change in a prediction between inputs that differ only in some features.

    Changes of a probability that are within 1e-9 of each other, as a share, count as equal.

    Parameters
    ----------
    model : fitted model or Ensemble
        For a classifier, the prediction is the probability of the class `output`.
    features : list, str or int
        The features in which the two inputs may differ.
    across : (float, float), optional
        Ask only whether the prediction can be at most the first number at one input, and at least
        the second at the other. That is usually much quicker to decide.
    raw : bool, default=False
        Compare the score before the link, as in `prediction`.
    **options
        Those of `optimize`, but `tolerance`. Bounds and constraints apply to both inputs.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> tree = DecisionTreeRegressor().fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 5, 8])
    >>> sensitivity(tree, [1]).value
    3.0
    >>> sensitivity(tree, [1], across=(1, 5)).found
    False
    """
    series, keys = Series(options), as_names(features)
    if not keys:
        raise InputError("`features` is empty. List those in which the two inputs may differ.")
    across = None if across is None else _read_across(across)
    result = None
    with series.working():
        pair = Pair(series, model, keys, "features", raw)
        answer = _greatest(pair) if across is None else _crossing(pair, *across)
        series.note(answer.status)
        names = [pair.space.names[index] for index in pair.features]
        result = Sensitivity(names, answer, pair.witness(answer), across)
    return series.finish(result)


def _read_across(across: Any) -> tuple[float, float]:
    ends = tuple(across) if isinstance(across, Iterable) else ()
    is_pair = len(ends) == 2 and all(isinstance(x, Real) and math.isfinite(x) for x in ends)
    if not is_pair or ends[0] > ends[1]:
        raise InputError(
            f"`across` must be two finite numbers, the lower first, as in (0.35, 0.65), not "
            f"{across!r:.60}."
        )
    return float(ends[0]), float(ends[1])


def _greatest(pair: Pair) -> Answer:
    """Either input may be the higher one, so the greatest rise is the greatest change."""
    if pair.is_softmax:
        answer = SoftmaxRise(pair, 1.0, pair.series.prepare).solve()
    else:
        prepared = pair.series.prepare(pair.task(pair.rise(), pair.requirements))
        answer = prepared.solve(pair.series.next_run())
    if answer.point is None:
        pair.fail(answer.status)
    return answer


def _crossing(pair: Pair, low: float, high: float) -> Answer:
    """Any pair of inputs with predictions of at most `low` and at least `high`."""
    ends = pair.inputs.first.requirements(pair.expression <= low)
    ends = ends + pair.inputs.second.requirements(pair.expression >= high)
    free = pair.task(NO_OBJECTIVE, pair.requirements)
    limited = pair.task(NO_OBJECTIVE, [*pair.requirements, *ends])
    rise, status = _least_rise(limited), Status.INFEASIBLE
    for anywhere, lead in zip(pair.leads(free), pair.leads(limited), strict=True):
        # Most refutations need no limits on the two predictions, and so none of the shared trees.
        found = pair.series.prepare(anywhere).engine.solve(pair.any_above(rise))
        if (status := found.status).is_conclusive and found.point is not None:
            answer = pair.series.prepare(lead).solve(pair.any_above(rise))
            if answer.point is not None:
                status, value = Status.FEASIBLE, pair.change(answer)
                return answer._replace(status=status, value=value, bound=math.nan)
            status = answer.status
        if status != Status.INFEASIBLE:
            return Answer(status, math.nan, math.nan)
    pair.check_feasible()
    return Answer(status, math.nan, math.nan)


def _least_rise(task: Task) -> float:
    """A little less than the rise in the score, or the log odds, that the last two limits imply."""
    count = len(task.requirements)
    first, second = task.row_limits[count - 2 : count]
    if first.is_idle or second.is_idle:
        return -math.inf
    ends = np.array([first.constant, -second.constant])
    (output,) = task.requirements[-1].formula.outputs
    if output.is_blend:  # Some score must rise, unless one prediction can meet both limits.
        return 0.0 if ends[1] > ends[0] else -math.inf
    if output.plain.softmax is not None:  # The rows hold logarithms of probabilities.
        ends = logit(np.exp(ends.clip(-700, -ANSWER_FEASIBILITY)))
    return float(ends[1] - ends[0] - 1e4 * ANSWER_FEASIBILITY * (np.abs(ends).sum() or 1.0))
