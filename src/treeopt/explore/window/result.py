"""What `window` returns."""

from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from treeopt.core.run import Status
from treeopt.solve import report
from treeopt.solve.answers import Answer
from treeopt.solve.background import Background
from treeopt.solve.region import Region
from treeopt.solve.result import as_json_data

if TYPE_CHECKING:
    import pandas as pd


class Window(Region):
    """Ranges of the inputs throughout which every constraint holds.

    Attributes
    ----------
    ranges : dict
        ``{feature: Interval or Categories}``.
    x : dict
        A round input near the centre.
    width : float
        The least share of its allowed range that any free number's interval covers.
    bound : float
        No window is wider. Equal to `width` when the status is optimal.
    status : str
        ``"optimal"``, or the limit that was met.
    """

    def __init__(self, background: Background, answer: Answer, lengths: np.ndarray) -> None:
        """`lengths` has that of each free number's allowed range, and NaN for other features."""
        assert answer.box is not None
        assert answer.point is not None
        super().__init__(background, answer.box, answer.point)
        self.width, self.bound, self.status = answer.value, answer.bound, answer.status
        self._shares = (self._ends[1] - self._ends[0]) / lengths

    def to_frame(self) -> "pd.DataFrame":
        """One row per feature, with the columns x, low, high, values, missing and share."""
        return super().to_frame().drop(columns="free").assign(share=self._shares)

    def to_dict(self) -> dict[str, Any]:
        """The window as strict JSON data."""
        fields = {name: getattr(self, name) for name in ("status", "width", "bound", "x")}
        return as_json_data(fields | {"ranges": {k: asdict(r) for k, r in self.ranges.items()}})

    @property
    def _title(self) -> str:
        if self.status == Status.OPTIMAL:
            return f"Window of width {self.width:.2%}, proved widest"
        reason = self.status.replace("_", " ")
        return f"Window of width {self.width:.2%}, bound {self.bound:.2%} ({reason})"

    def _most_telling(self, count: int) -> np.ndarray:
        """The narrowest features, in their own order."""
        return np.sort(self._shares.argsort(kind="stable")[:count])

    @cached_property
    def _summary(self) -> report.Summary:
        names, shown = list(self.ranges), self._most_telling(report.MOST_ROWS)
        table: report.Table = [("feature", "x", "range", "share")]
        for index in shown.tolist():
            share = "" if np.isnan(self._shares[index]) else f"{self._shares[index]:.1%}"
            table.append((*report.feature_row(self, names[index]), share))
        notes = ["Every constraint holds throughout these ranges."]
        notes += report.on_relations(self._background)
        if more := len(names) - len(shown):
            notes.insert(0, f"... and {more:,} more features; see to_frame().")
        return report.Summary(self._title, [table], notes)
