"""What `sensitivity` and `monotonicity` return."""

import copy
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treeopt.compiler.domain import decoded
from treeopt.compiler.kinds import Kinds
from treeopt.core.run import Status
from treeopt.errors import NoSolutionError
from treeopt.model.feature import Feature
from treeopt.model.labels import listing
from treeopt.solve import report
from treeopt.solve.answers import Answer
from treeopt.solve.result import as_json_data

if TYPE_CHECKING:
    import pandas as pd


class Witness(NamedTuple):
    """Two inputs, and the model's own prediction at each."""

    features: Sequence[Feature]
    kinds: Kinds
    x: np.ndarray  # (2, features) encoded; the problem's copies follow the features
    rows: Any  # the same in the form that the model takes
    predictions: list[float]
    differing: list[int]  # the features in which they may differ


class _Comparison:
    """A finding about all pairs of inputs, with the pair that shows it if there is one."""

    def __init__(
        self, names: Sequence[Hashable], status: Status, witness: Witness | None, headline: str
    ) -> None:
        self.features, self.status = tuple(names), status
        self._witness, self._headline = witness, headline

    @property
    def x(self) -> tuple[dict[Hashable, Any], ...]:
        """The two inputs, each as ``{feature: value}``; empty if there is no such pair."""
        if self._witness is None:
            return ()
        features, kinds, x = self._witness[:3]
        names = [feature.name for feature in features]
        return tuple(dict(zip(names, decoded(features, kinds, row), strict=True)) for row in x)

    @property
    def predictions(self) -> tuple[float, ...]:
        """What the model itself predicts at the two inputs; empty if there is no such pair."""
        return () if self._witness is None else tuple(self._witness.predictions)

    def to_input(self) -> Any:
        """The two inputs as two rows, in the form and dtypes that the model's ``predict`` takes."""
        return copy.deepcopy(self._pair().rows)

    def to_frame(self, prefix: str = "") -> "pd.DataFrame":
        """The two inputs as two rows, after a column "prediction". `prefix` is as elsewhere."""
        from treeopt.explore.frames import answer_frame

        features, kinds, x, _, predictions, _ = self._pair()
        return answer_frame(
            {"prediction": predictions}, features, kinds, x[:, : len(features)], prefix
        )

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, with None for what is infinite or missing."""
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return as_json_data(fields | {"x": self.x, "predictions": self.predictions})

    def __repr__(self) -> str:
        return report.as_text(self._summary())

    def _repr_html_(self) -> str:
        return report.as_html(self._summary())

    def _pair(self) -> Witness:
        if self._witness is None:
            raise NoSolutionError(f"There is no pair of inputs to show. {self._headline}.")
        return self._witness

    def _summary(self) -> report.Summary:
        if self._witness is None:
            return report.Summary(self._headline, [], [])
        first, second = self.x
        names = [self._witness.features[index].name for index in self._witness.differing]
        table: report.Table = [("", "first", "second")]
        table += [tuple(map(report.short_text, (k, first[k], second[k]))) for k in names]
        table.append(("prediction", *(f"{value:.6g}" for value in self.predictions)))
        note = "The other features are the same in both; see to_frame()."
        return report.Summary(self._headline, [table], [note] * (len(first) > len(names)))


class Sensitivity(_Comparison):
    """How much some features alone can change a prediction.

    Of its two inputs, the second has the higher prediction.

    Attributes
    ----------
    value : float
        The change between the two inputs, by the model's own ``predict``; NaN if there are none.
    bound : float
        No allowed pair has a greater change. NaN with `across`, which does not look for that.
    found : bool or None
        With `across`, whether some pair crosses it; None if a limit came first. Without, whether
        the features can change the prediction at all.
    status : str
        ``"optimal"``; with `across`, ``"feasible"`` or ``"infeasible"``; or the limit that was met.
    features : tuple
    """

    def __init__(
        self,
        names: Sequence[Hashable],
        answer: Answer,
        witness: Witness | None,
        across: tuple[float, float] | None,
    ) -> None:
        self.value, self.bound = answer.value, answer.bound
        subject, reason = listing(names), answer.status.replace("_", " ")
        if across is None:
            self.found = _is_positive(answer)
            headline = f"Greatest effect of {subject}: {_extent(answer)}"
        else:
            is_decided = witness is not None or answer.status == Status.INFEASIBLE
            self.found = witness is not None if is_decided else None
            move = f"move the prediction from at most {across[0]:g} to at least {across[1]:g}"
            headline = {
                True: f"{subject} alone can {move}",
                False: f"{subject} alone cannot {move}, proved",
                None: f"Not known whether {subject} alone can {move} ({reason})",
            }[self.found]
        super().__init__(names, answer.status, witness, headline)


class Monotonicity(_Comparison):
    """Whether a prediction only rises, or only falls, with a feature.

    If not, its two inputs show the largest step the wrong way, and the second has the higher value
    of the feature.

    Attributes
    ----------
    holds : bool or None
        None if a limit came first.
    value : float
        The size of that step, by the model's own ``predict``; 0 if none was found.
    bound : float
        No step the wrong way is larger.
    status : str
        ``"optimal"``, or the limit that was met.
    """

    def __init__(
        self, name: Hashable, increasing: bool, answer: Answer, witness: Witness | None
    ) -> None:
        self.value, self.bound, self.increasing = answer.value, answer.bound, increasing
        is_broken, wrong = _is_positive(answer), "falls" if increasing else "rises"
        self.holds = None if is_broken is None else not is_broken
        reason = answer.status.replace("_", " ")
        headline = {
            True: f"The prediction never {wrong} as {name!r} rises, proved",
            False: f"The prediction {wrong} as {name!r} rises. Largest step: {_extent(answer)}",
            None: f"Not known whether the prediction ever {wrong} as {name!r} rises ({reason})",
        }[self.holds]
        super().__init__([name], answer.status, witness, headline)


def _is_positive(answer: Answer) -> bool | None:
    """Whether the maximum is above 0; None if that is still open."""
    return True if answer.value > 0 else False if answer.bound <= 0 else None


def _extent(answer: Answer) -> str:
    if answer.status == Status.OPTIMAL:
        return f"{answer.value:.6g}, proved"
    return f"{answer.value:.6g} found, bound {answer.bound:.6g} ({answer.status.replace('_', ' ')})"
