"""Many answers, held as arrays."""

import math
from typing import Any, NamedTuple

import numpy as np

from treeopt.core.run import Status
from treeopt.solve.answers import Answer

STATUSES = list(Status)
CODES = {status: code for code, status in enumerate(STATUSES)}
PENDING = -1
COLUMNS = ("value", "bound", "status")  # of a frame of answers


class AnswerTable(NamedTuple):
    """A row for each solve. One without an answer holds NaN, and so does an infeasible bound."""

    status: np.ndarray  # (rows,) one of CODES, or PENDING
    value: np.ndarray  # (rows,)
    bound: np.ndarray  # (rows,)
    x: np.ndarray  # (rows, features) encoded

    @classmethod
    def blank(cls, rows: int | tuple[int, int], features: int) -> "AnswerTable":
        """With a pair for `rows`, each row has several answers, along a second axis."""
        status, value = np.full(rows, PENDING, np.int8), np.full(rows, np.nan)
        return cls(status, value, value.copy(), np.full((*value.shape, features), np.nan))

    @property
    def is_pending(self) -> np.ndarray:
        """For each row, whether it still lacks some answer."""
        return (self.status == PENDING).reshape(len(self.status), -1).any(axis=1)

    def at(self, rows: Any) -> "AnswerTable":
        return AnswerTable(*(field[rows] for field in self))

    def put(self, rows: Any, fields: tuple[Any, ...]) -> None:
        for own, field in zip(self, fields, strict=True):
            own[rows] = field

    def close(self, status: Status, sign: float) -> None:
        """Give the rows that were never reached the status that stopped the work."""
        self.put(self.status == PENDING, (CODES[status], np.nan, sign * np.inf, np.nan))

    def columns(self) -> dict[str, np.ndarray]:
        status = np.array([str(status) for status in STATUSES], object)[self.status]
        return dict(zip(COLUMNS, (self.value, self.bound, status), strict=True))


def differs(x: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Which encoded values differ. Two missing ones do not."""
    return (x != other) & ~(np.isnan(x) & np.isnan(other))


def as_row(answer: Answer, features: np.ndarray | slice) -> tuple[Any, ...]:
    """An answer as the fields of a row, with the inputs of some features."""
    x = math.nan if answer.point is None else answer.point.x[features]
    bound = math.nan if answer.status == Status.INFEASIBLE else answer.bound
    return CODES[answer.status], answer.value, bound, x
