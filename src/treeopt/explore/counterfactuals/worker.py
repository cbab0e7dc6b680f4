"""Solving chunks of the rows, in this process or in another one."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from treeopt.core.clock import Clock
from treeopt.core.progress import Progress
from treeopt.core.run import Run, Status
from treeopt.explore.chunks.pool import Chunk
from treeopt.explore.counterfactuals.finders import Finders
from treeopt.explore.counterfactuals.moves import Origins
from treeopt.explore.counterfactuals.question import Question
from treeopt.explore.counterfactuals.ranking import ranked
from treeopt.explore.series import Batches
from treeopt.explore.table import CODES, AnswerTable
from treeopt.problem.solver import Solver

_MOST_ROWS = 4096  # in a chunk
_BATCH_SECONDS = 0.3
# Rows may be hard where there are many cells, so the first batch has this many cells in all.
_FIRST_CELLS, _LEAST_ROWS = 1 << 16, 8


class Worker:
    """The two ways to solve a chunk, whose last column has each row's class."""

    def __init__(self, question: Question, solver: Solver, k: int, run: Run, each: float) -> None:
        """`each` is the time limit of a row. The run's progress bar moves within chunks."""
        self._question, self._k, self._run, self._each = question, k, run, each
        self._finders, self.batch_size = Finders(question, solver), _MOST_ROWS
        cells = self._finders.n_cells
        self._batches = Batches(cells, max(_FIRST_CELLS // cells, _LEAST_ROWS), _BATCH_SECONDS)

    def solve_in_batches(self, chunk: Chunk) -> AnswerTable:
        """Solve the rows that are easy, and leave the others pending."""
        return self._solve(chunk, self._groups(chunk), math.inf, is_thorough=False)

    def solve_singly(self, chunk: Chunk) -> AnswerTable:
        return self._solve(chunk, np.arange(len(chunk.rows))[:, None], self._each, is_thorough=True)

    def _groups(self, chunk: Chunk) -> Iterator[np.ndarray]:
        classes, count = chunk.values[:, -1], len(self._question.values)
        for own in np.unique(classes):
            rows = np.flatnonzero(classes == own)
            for batch in self._batches.of(len(rows)):
                done = chunk.rows[rows[batch.start]]
                self._run.progress.update(done / count, f"{done:,} of {count:,} rows tried")
                yield rows[batch]

    def _solve(
        self, chunk: Chunk, groups: Iterable[np.ndarray], seconds: float, *, is_thorough: bool
    ) -> AnswerTable:
        """Solve one group of rows after the other. Those of a group have the same class."""
        values = np.ascontiguousarray(chunk.values[:, :-1])
        origins = Origins(values, self._question.frozen(values))
        table = AnswerTable.blank((len(values), self._k), values.shape[1])
        try:
            for rows in groups:
                if not chunk.remaining or (table.status == CODES[Status.INTERRUPTED]).any():
                    break
                finder = self._finders.of(int(chunk.values[rows[0], -1]))
                clock = Clock(min(chunk.remaining, seconds))
                run = replace(self._run, clock=clock, progress=Progress(False))
                solve = partial(finder.solve, run=run, is_thorough=is_thorough)
                table.put(rows, ranked(solve, origins.at(rows), self._k, self._question.is_given))
        except KeyboardInterrupt:
            table.close(Status.INTERRUPTED, -1.0)
        return table
