"""What `allocate` returns."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from treeopt.core.run import Status, relative_gap
from treeopt.explore.allocate.totals import Budget, Side
from treeopt.expressions.terms import distinct
from treeopt.solve.result import as_json_data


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

    def to_dict(self) -> dict[str, Any]:
        """The plan as strict JSON data, with None for what is infinite or missing.

        ``"rows"`` lists the rows of `to_frame`, and ``"index"`` has their labels.
        """
        names = ("status", "sense", "value", "bound", "gap")
        fields = {name: getattr(self, name) for name in names}
        rows = self._frame.astype(object).where(self._frame.notna(), None)
        fields["totals"] = self.totals.to_dict("index")
        fields["index"], fields["rows"] = rows.index.tolist(), rows.to_dict("records")
        return as_json_data(fields)

    def __repr__(self) -> str:
        state = "proved optimal"
        if self.status != Status.OPTIMAL:
            reason = self.status.replace("_", " ")
            state = f"{reason}: bound {self.bound:.6g}, gap {100 * self.gap:.2g}%"
        rows = "1 row" if len(self._frame) == 1 else f"{len(self._frame):,} rows"
        name = f"{self.sense.capitalize()}imum" if self.status == Status.OPTIMAL else "Best found"
        title = f"{name} {self.value:.6g} over {rows}"
        totals = self.totals.to_string(float_format="{:.6g}".format) if len(self.totals) else ""
        return f"{title} ({state})\n{totals}".rstrip()


def totals_frame(
    budgets: list[Budget], sides: list[Side], criteria: np.ndarray, weights: np.ndarray
) -> pd.DataFrame:
    """`Plan.totals`, from the rows' criteria and their weights in units of the objective."""
    records = []
    for budget in budgets:
        signs = {index: side.sign for index, side in enumerate(sides, 1) if side.budget is budget}
        index, sign = next(iter(signs.items()))
        value = sign * math.fsum(criteria[:, index]) + 0.0
        slack = 0.0 if budget.relation == "==" else max(0.0, sign * (value - budget.limit))
        price = 0.0 - sum(weights[index] * sign for index, sign in signs.items())
        records.append((value, budget.limit, slack, price))
    constraints = [budget.constraint for budget in budgets]
    texts = zip(constraints, distinct(list(map(str, constraints))), strict=True)
    labels = pd.Index(
        [text if c.name is None else c.name for c, text in texts], tupleize_cols=False
    )
    return pd.DataFrame(records, labels, ["value", "limit", "slack", "price"], float)
