"""Solving chunks of the contexts, in this process or in another one."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from treeopt.core.clock import Clock
from treeopt.core.progress import Progress
from treeopt.core.run import Run, Status
from treeopt.explore.chunks.pool import Chunk
from treeopt.explore.series import Batches
from treeopt.explore.table import CODES, PENDING, AnswerTable, as_row
from treeopt.problem.cells import has_slope, locate
from treeopt.solve.prepared import Held, PreparedTask

_MOST_ROWS = 1024  # in a chunk that is solved in batches
_REMEMBERED = 1 << 18  # numbers kept so that contexts in the same cells share a solve


class Worker:
    """The problem that all contexts share, and the two ways to solve it for some of them."""

    def __init__(self, prepared: PreparedTask, held: np.ndarray, run: Run, each: float) -> None:
        """`held` are the features that the contexts fix, and `each` is the time limit of a row."""
        problem = prepared.task.problem
        assert problem is not None
        self._prepared, self._held, self._cells = prepared, held, problem.cells
        self._run, self._each = replace(run, progress=Progress(False)), each
        self._decided = np.setdiff1d(np.arange(len(prepared.task.layout.space.names)), held)
        # A derived feature is computed from its parts' values, even if nothing else reads those.
        layout = prepared.task.layout
        is_tied = np.isin(held, [*layout.derived_parts, *layout.derived])
        self._needs_value = has_slope(problem)[held] | is_tied
        self._remembered: dict[bytes, tuple[Any, ...]] = {}
        self._batches = Batches(len(problem.allowed))
        self.batch_size = min(_MOST_ROWS, self._batches.largest)

    def solve_in_batches(self, chunk: Chunk) -> AnswerTable:
        """Solve the rows that the solver finds easy, and leave the others pending."""
        keys = self._keys(chunk)
        _, examples, example_of = np.unique(keys, return_index=True, return_inverse=True)
        table = AnswerTable.blank(len(examples), len(self._decided))
        run = replace(self._run, clock=Clock(chunk.remaining))
        for batch in self._batches.of(len(examples)):
            if run.clock.expired:
                break
            held = Held(self._held, chunk.values[examples[batch]])
            is_done, value, x = self._prepared.solve_many(run, held)
            status = np.where(np.isnan(value), CODES[Status.INFEASIBLE], CODES[Status.OPTIMAL])
            table.put(
                batch, (np.where(is_done, status, PENDING), value, value, x[:, self._decided])
            )
        return table.at(example_of)

    def solve_singly(self, chunk: Chunk) -> AnswerTable:
        table = AnswerTable.blank(len(chunk.rows), len(self._decided))
        for row, key in enumerate(self._keys(chunk).tolist()):
            if not chunk.remaining:
                break
            fields = self._remembered.get(key) or self._solve(chunk.values[row], chunk.remaining)
            table.put(row, fields)
            if table.status[row] == CODES[Status.INTERRUPTED]:
                break
            if len(self._remembered) * (len(self._cells.integer) + 64) < _REMEMBERED:
                self._remembered[key] = fields
        return table

    def _keys(self, chunk: Chunk) -> np.ndarray:
        """Bytes for each row, which are equal for rows that have the same answer."""
        cell = locate(self._cells, self._held, chunk.values)
        keys = np.ascontiguousarray(np.where(self._needs_value, chunk.values, cell))
        return keys.view(f"V{keys.itemsize * len(self._held)}").ravel()

    def _solve(self, values: np.ndarray, seconds: float) -> tuple[Any, ...]:
        run = replace(self._run, clock=Clock(min(seconds, self._each)))
        try:
            return as_row(self._prepared.solve(run, held=Held(self._held, values)), self._decided)
        except KeyboardInterrupt:
            bound = self._prepared.task.objective.sign * math.inf
            return CODES[Status.INTERRUPTED], math.nan, bound, math.nan
