"""The cuts that were found lately, at any node. Most of them serve its relatives too."""

import numpy as np

from treeopt.search.cuts.rows import VIOLATED, RunRows, empty_rows, find_slacks, stack_rows

_BATCHES, _ROUNDS_PER_BATCH = 5, 9
_MEMORY_SHARE = 0.05


class CutPool:
    """Its cuts hold at the root, so they must come before `NodeRows` has adapted them to a node.

    Threads may lose each other's cuts, which can be found again.
    """

    def __init__(self, spare_bytes: float) -> None:
        self._batches, self._rounds = [empty_rows(0, 0)], 0
        self._batch_bytes = _MEMORY_SHARE * spare_bytes / _BATCHES

    def add(self, cuts: RunRows) -> None:
        batches, self._rounds = self._batches, self._rounds + 1
        has_space = batches[-1].runs.nbytes + cuts.runs.nbytes <= self._batch_bytes
        if self._rounds % _ROUNDS_PER_BATCH and has_space:
            self._batches = [*batches[:-1], stack_rows([batches[-1], cuts])]
        else:
            self._batches = [*batches[1 - _BATCHES :], cuts]

    def violated(self, point: np.ndarray, most_rows: int) -> tuple[RunRows, float]:
        """The cuts that the point violates most, and the work."""
        batches = self._batches
        slacks = [np.empty(len(batch.limit)) for batch in batches]
        for batch, slack in zip(batches, slacks, strict=True):
            find_slacks(batch, point, slack)
        violated = np.concatenate([slack[slack < -VIOLATED] for slack in slacks])
        limit = -VIOLATED
        if len(violated) > most_rows:
            limit = np.partition(violated, most_rows)[most_rows]
        cuts = stack_rows(batches, [np.flatnonzero(slack < limit) for slack in slacks])
        return cuts, 50 + 0.002 * sum(len(batch.runs) for batch in batches)
