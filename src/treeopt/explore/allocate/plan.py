"""What `allocate` returns."""

from dataclasses import dataclass

import pandas as pd

from treeopt.core.run import Status, relative_gap


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """An input for each row, such that all totals are within their limits.

    Attributes
    ----------
    value : float
        The sum of the rows' objectives, by the models' own ``predict``.
    bound : float
        No plan does better. Equal to `value` when the status is optimal.
    gap : float
        ``abs(bound - value) / abs(value)``.
    status : str
        ``"optimal"``, or what stopped the search, as in `Result`.
    sense : {"max", "min"}
    totals : DataFrame
        A row for each constraint on totals, with its ``value``, ``limit``, ``slack`` and
        ``price``: by how much the objective changes at the margin, per unit added to the limit.
    """

    value: float
    bound: float
    status: Status
    sense: str
    totals: pd.DataFrame
    _frame: pd.DataFrame

    @property
    def gap(self) -> float:
        return relative_gap(self.value, self.bound)

    def to_frame(self) -> pd.DataFrame:
        """The rows, with the columns that `optimize_many` gives them.

        The ``status`` is the plan's. A row cannot pass its ``bound`` while the others stay put.
        """
        return self._frame.copy()

    def __repr__(self) -> str:
        state = "proved optimal"
        if self.status != Status.OPTIMAL:
            reason = self.status.replace("_", " ")
            state = f"{reason}: bound {self.bound:.6g}, gap {100 * self.gap:.2g}%"
        title = f"{self.sense.capitalize()}imum {self.value:.6g} over {len(self._frame):,} rows"
        totals = f"\n{self.totals.to_string(float_format='{:.6g}'.format)}" * len(self.totals[:1])
        return f"{title} ({state}){totals}"
