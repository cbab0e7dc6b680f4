"""The best answers that really differ."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Unpack

import pandas as pd

from treeopt.core.arguments import as_count
from treeopt.core.run import Status
from treeopt.explore.differences import exclusions, read_rule
from treeopt.explore.frames import PRINT_PREFIX, results_frame
from treeopt.explore.series import Series
from treeopt.solve.options import Options, sense_sign
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.result import Result
from treeopt.solve.task import read_statement


class Alternatives(list[Result]):
    """A list of `Result`, best first.

    Attributes
    ----------
    status : str
        ``"optimal"`` if every answer is proved and the list is short only for lack of others;
        or else the limit that was met.
    """

    status = Status.OPTIMAL

    def to_frame(self, prefix: str = "") -> pd.DataFrame:
        """One row per answer: ``value``, ``bound``, ``status``, and the inputs after `prefix`."""
        about = {name: [getattr(result, name) for result in self] for name in ("value", "bound")}
        return results_frame(about, self, prefix)

    def __repr__(self) -> str:
        return f"{len(self)} alternatives ({self.status})\n\n{self.to_frame(PRINT_PREFIX)}"


def alternatives(
    objective: Any,
    sense: str | None = None,
    *,
    k: int = 5,
    min_distance: float | Mapping[Any, float] | None = None,
    min_features: int = 1,
    features: Iterable[Hashable] | None = None,
    **options: Unpack[Options],
) -> Alternatives:
    """Find the best answer, then the best that really differs from it, and so on.

    An input differs from an answer in a feature if its value is at least `min_distance` outside
    that answer's range, or if its label or missing value is not in the range. So a feature that
    the answer leaves free never counts.

    If the objective holds a `distance` or `changes`, each answer instead leaves unchanged a main
    change of every earlier one: a change of `min_distance` or more, or else its largest. One that
    is still within `min_distance` of an earlier answer's `x` is passed over.

    Parameters
    ----------
    objective : fitted model, Ensemble or expression
    sense : {"max", "min"}, optional
        By default "max", but a distance needs it spelled out.
    k : int, default=5
        The most answers to return. There are fewer if no other input differs enough.
    min_distance : float or dict, optional
        A share of each feature's allowed range; where that is unbounded, of the span of the
        model's thresholds. A dict gives distances in the features' own units instead, and then
        only those features count, unless `features` names more. The default is 0.2, and 0 for
        `changes`.
    min_features : int, default=1
        Each answer differs from each earlier one in at least this many features.
    features : list, optional
        The features that count; by default, all.
    **options
        Those of `optimize`.

    Returns
    -------
    Alternatives
        A list of `Result`, best first. The `bound` of each covers the inputs that differ from
        those before it.

    Raises
    ------
    Interrupted
        On Ctrl-C. Its `result` is the list so far.
    """
    series, found = Series(options), Alternatives()
    k, min_features = as_count(k, "k"), as_count(min_features, "min_features")
    with series.working():
        statement = read_statement(objective, sense, **series.arguments)
        prepared, sign = series.prepare(statement.task()), sense_sign(statement.sense)
        rule = read_rule(prepared.task, min_distance, min_features, features)
        others = exclusions(statement, prepared.task, rule)
        while True:
            began = series.run.clock.elapsed
            series.show(len(found) / k, f"{len(found)} of {k} alternatives")
            answer = series.solve(prepared)
            if answer.point is None:
                if not found:
                    series.fail(prepared, answer.status)
                break
            if found:  # Each answer is chosen from fewer inputs than the one before.
                answer = answer._replace(
                    bound=sorted((answer.value, answer.bound, found[-1].bound))[1]
                )
            if beaten := _first_beaten(found, answer.value, sign):
                # It will be listed before that answer, and so needs a bound on the same inputs.
                answer = answer._replace(bound=beaten.bound, status=beaten.status)
            if others.exclude(answer):
                found.append(series.result(prepared, answer, began))
            if len(found) == k or series.is_stopped:
                break
            prepared = PreparedTask(others.task(), series.solver)
    found.sort(key=lambda result: -sign * result.value)
    found.status = series.status
    return series.finish(found)


def _first_beaten(found: list[Result], value: float, sign: float) -> Result | None:
    """The first answer that stopped at a gap or a limit, and is worse than this value."""
    unproved = (result for result in found if result.status != Status.OPTIMAL)
    return next((result for result in unproved if sign * result.value < sign * value), None)
