"""The cuts that were found lately, at any node. Most of them serve its relatives too."""

import numpy as np

from treeopt.search.cuts.rows import (
    VIOLATED,
    RunRows,
    empty_rows,
    find_slacks,
    stack_rows,
    take_rows,
)

_ROUNDS = 40


class CutPool:
    """Its cuts hold at the root, so they must come before `tidy_rows` has adapted them to a node.

    Threads may lose each other's cuts, which can be found again.
    """

    def __init__(self) -> None:
        self._batches: list[RunRows] = []
        self._recent: list[RunRows] = []

    def add(self, cuts: RunRows) -> None:
        self._batches = [*self._batches[1 - _ROUNDS :], cuts]

    def violated(self, point: np.ndarray, most_rows: int) -> tuple[RunRows, float]:
        """The cuts that the point violates most, and the work."""
        cuts = stack_rows([empty_rows(0, 0), *self._batches])
        slack = np.empty(len(cuts.limit))
        find_slacks(cuts, point, slack)
        least = VIOLATED
        if np.count_nonzero(slack < -least) > most_rows:
            least = -np.partition(slack, most_rows)[most_rows]
        return take_rows(cuts, slack < -least), 50 + 0.003 * len(cuts.runs)
