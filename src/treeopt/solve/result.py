"""What `optimize` returns."""

import math
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from treeopt.compiler.domain import decoded
from treeopt.compiler.formulas import Evaluator, Formula
from treeopt.compiler.kinds import Kinds
from treeopt.core.arguments import as_limit
from treeopt.core.run import Status, relative_gap
from treeopt.model.feature import Feature
from treeopt.solve import report
from treeopt.solve.answers import Answer
from treeopt.solve.background import Background
from treeopt.solve.gains import NOT_SOLVED, Gain, Gains
from treeopt.solve.region import Region
from treeopt.solve.standing import ConstraintRow, Standing
from treeopt.solve.task import Task

if TYPE_CHECKING:
    import pandas as pd

# By default, each solve of `explain` may take this many times as long as the result did.
_EFFORT, _LEAST_SECONDS = 10, 10.0


@dataclass(frozen=True)
class Stats:
    """What a solve took.

    Attributes
    ----------
    solver : {"search", "gurobi", "scip", "external"}
    nodes : int
        Nodes of the branch and bound.
    generated_constraints : int
        Split constraints that a lazy back end added.
    features, cells, trees, leaves : int
        The size of the problem, without the trees and leaves that the bounds rule out.
    seconds : dict
        Wall time by phase, compilation aside.
    """

    solver: str
    nodes: int
    generated_constraints: int
    features: int
    cells: int
    trees: int
    leaves: int
    seconds: dict[str, float]

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class Result(Region):
    """The best input found, as ranges and as one point.

    It keeps neither the problem nor `data` alive, and its pickle holds no model either.

    Attributes
    ----------
    value : float
        The objective at `x`, by the model's own ``predict`` (``predict_proba`` for a classifier).
        With `tolerance`, its worst case.
    nominal : float
        The objective at `x` itself, which is `value` unless there is a `tolerance`.
    bound : float
        No allowed input does better. Equal to `value` when the status is optimal.
    gap : float
        ``abs(bound - value) / abs(value)``.
    status : str
        ``"optimal"``, or what stopped the solve: ``"time_limit"``, ``"gap_limit"``,
        ``"node_limit"``, ``"memory_limit"`` or ``"interrupted"``. A solution decoded from another
        solver is ``"feasible"``.
    sense : {"max", "min"}
    stats : Stats
    """

    def __init__(
        self,
        task: Task,
        answer: Answer,
        solver: str,
        seconds: dict[str, float],
        background: Background | None = None,
        kept: Formula | None = None,
    ) -> None:
        """`kept` is a second objective, signed, that `explain` keeps from getting worse."""
        assert task.problem is not None
        assert answer.point is not None
        assert answer.box is not None
        assert answer.evaluator is not None
        self.value, self.bound = answer.value, answer.bound
        self.gap = relative_gap(self.value, self.bound)
        self.status: Status = answer.status
        self.sense = task.objective.sense
        super().__init__(background or Background(task), answer.box, answer.point)
        self.nominal, self._worst = self.value, self._x
        if task.adversaries is not None:
            self.nominal = float(answer.evaluator.value(task.objective.formula)[0])
            self._worst = _worst_input(task, answer.evaluator)
        self._standing = Standing(self._background, answer.evaluator, kept)
        self._gains: list[Gain] | None = None  # from the last call of `explain`
        forest = task.problem.forest
        self.stats = Stats(
            solver,
            int(answer.nodes),
            int(answer.generated_constraints),
            features=len(self._is_free),
            cells=int(np.count_nonzero(task.problem.allowed)),
            trees=len(forest.score),
            leaves=(len(forest.right) + len(forest.score)) // 2,
            seconds=seconds,
        )

    @cached_property
    def worst(self) -> dict[Hashable, Any]:
        """``{feature: value}``: the input within the tolerances at which `value` is reached.

        For an objective without a prediction, such as a cost, it is the worst for the first
        constraint that has one. Without `tolerance` it is `x`.
        """
        space, kinds = self._background.space, self._background.kinds
        kinds = kinds._replace(integer=kinds.integer & (self._worst == np.floor(self._worst)))
        return dict(zip(space.names, decoded(space.features, kinds, self._worst), strict=True))

    def explain(self, time_limit: float | None = None) -> "pd.DataFrame":
        """How each constraint stands at `x`, and what it costs.

        This solves the problem again without each constraint, under the same rules for rounding.
        A pickle holds no problem, so it has only the gains that were found before it was made.

        Parameters
        ----------
        time_limit : float, optional
            Seconds for all the solves. By default each may take ten times as long as the result
            did, and at least ten seconds.

        Returns
        -------
        DataFrame
            A row for each constraint, under its name or its text, with these columns:

            - ``value``, ``limit``: its left and its right side; with `tolerance`, in its own worst
              case. For `predicts`, the class's probability and the one that it must beat.
            - ``slack``: how far it is from breaking.
            - ``binding``: whether it has no slack, or alone rules out a better input.
            - ``gain``: by how much the optimum would improve without it; on a Pareto front, at no
              loss in the second objective. It is infinite if there would be no optimum, and NaN
              if it is not proved.
            - ``status``: ``"optimal"`` for a proved gain, ``"unbounded"``, the limit that stopped
              its solve, or ``"not_solved"``, as for a model that has been fitted anew.
        """
        import pandas as pd

        if time_limit is not None:
            time_limit = as_limit(time_limit, "time_limit")
        rows, gains = self._constraints, self._found_gains(time_limit)
        columns: dict[str, Any] = {
            name: np.array([getattr(row, name) for row in rows.values()], float)
            for name in ("value", "limit", "slack")
        }
        # A proved gain of 0 overrules a mark that rests only on an estimate.
        binding = [
            gain.amount > 0 or (row.binding and not (row.is_estimate and gain.amount == 0))
            for row, gain in zip(rows.values(), gains, strict=True)
        ]
        columns["binding"] = np.array(binding, bool)
        columns["gain"] = np.array([gain.amount for gain in gains], float)
        columns["status"] = [gain.status for gain in gains]
        return pd.DataFrame(columns, pd.Index(rows, name="constraint", tupleize_cols=False))

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, with None for what is infinite or missing.

        ``"predictions"`` has each prediction at `x`. ``"constraints"`` has each constraint as it is
        printed, so one that is not ``"binding"`` there may still have a gain in `explain`.
        """
        names = ("status", "sense", "value", "nominal", "bound", "gap", "x", "worst")
        fields = {name: getattr(self, name) for name in names}
        fields["ranges"] = {name: asdict(r) for name, r in self.ranges.items()}
        fields["predictions"] = self._predictions
        shown = ("value", "relation", "limit", "slack", "binding")
        fields["constraints"] = {
            label: {name: getattr(row, name) for name in shown}
            for label, row in self._constraints.items()
        }
        return as_json_data({**fields, "stats": asdict(self.stats)})

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_standing", None)
        return state | {"_predictions": self._predictions, "_constraints": self._constraints}

    @property
    def _title(self) -> str:
        value = f"{self.value:.6g}" + " in the worst case" * (self.nominal != self.value)
        if self.status == Status.OPTIMAL:
            return f"{'Maximum' if self.sense == 'max' else 'Minimum'} {value}"
        return f"Best found {value}, bound {self.bound:.6g}"

    @cached_property
    def _summary(self) -> report.Summary:
        return report.summarise(self, self._standing, self._ends)

    @cached_property
    def _predictions(self) -> dict[str, float]:
        return self._standing.predictions

    @cached_property
    def _constraints(self) -> dict[Hashable, ConstraintRow]:
        return self._standing.constraints

    def _occurring(self, index: int) -> Sequence[float]:
        return self._background.tolerances.labels.get(index, ())

    def _found_gains(self, time_limit: float | None) -> list[Gain]:
        rows, gains = self._constraints.values(), self._gains
        if not rows or (gains and not any(math.isnan(gain.amount) for gain in gains)):
            return gains or []
        if hasattr(self, "_standing"):  # A pickle has none.
            each = max(_LEAST_SECONDS, _EFFORT * sum(self.stats.seconds.values()))
            limits = (each, math.inf) if time_limit is None else (math.inf, time_limit)
            solves = Gains(self._background, self._standing.conditions, *limits)
            found = solves.find([row.binding for row in rows])
            pairs = zip(gains or found, found, strict=True)  # An earlier proof stays.
            gains = self._gains = [new if math.isnan(old.amount) else old for old, new in pairs]
        elif gains is None:
            warnings.warn(
                "A pickled result holds no model, so it cannot find the gains. Call explain() "
                "before pickling it, or solve again.",
                stacklevel=3,
            )
        return gains or [Gain(math.nan, NOT_SOLVED)] * len(rows)


def _worst_input(task: Task, evaluator: Evaluator) -> np.ndarray:
    formulas = (task.objective.signed, *(requirement.formula for requirement in task.requirements))
    worst = next(
        (own for own in map(evaluator.lowest, formulas) if own is not evaluator), evaluator
    )
    x, tolerances = worst.x[0].copy(), task.layout.tolerances
    x[tolerances.feature] = x[tolerances.copies]
    return x


def encoded_inputs(results: Sequence[Result]) -> tuple[list[Feature], Kinds, np.ndarray]:
    """The features of some results of one call, their kinds, and `x` with a row for each result."""
    background = results[0]._background
    features = background.space.features
    return features, background.kinds, np.array([r._x[: len(features)] for r in results])


def as_json_data(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): as_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json_data(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)
