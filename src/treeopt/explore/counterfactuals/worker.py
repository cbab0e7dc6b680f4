"""Solving chunks of the rows, in this process or in another one."""

from dataclasses import replace
from functools import partial

import numpy as np

from treeopt.core.clock import Clock
from treeopt.core.progress import Progress
from treeopt.core.run import Run, Status
from treeopt.explore.counterfactuals.finders import Finders
from treeopt.explore.counterfactuals.moves import Origins
from treeopt.explore.counterfactuals.question import Question
from treeopt.explore.counterfactuals.ranking import ranked
from treeopt.explore.many.worker import Chunk
from treeopt.explore.table import CODES, AnswerTable
from treeopt.problem.solver import Solver

_MOST_ROWS, _MOST_COSTS = 512, 1 << 22  # in a batch


class Worker:
    """The two ways to solve a chunk of the rows."""

    def __init__(self, question: Question, solver: Solver, k: int, run: Run, each: float) -> None:
        """`each` is the time limit of a row."""
        self._question, self._k, self._each = question, k, each
        self._run = replace(run, progress=Progress(False))
        self._finders = Finders(question, solver)
        self.batch_size = min(_MOST_ROWS, _MOST_COSTS // self._finders.n_cells + 1)

    def solve_in_batches(self, chunk: Chunk) -> AnswerTable:
        """Solve the rows that are easy, and leave the others pending."""
        classes = chunk.values[:, -1]
        groups = [np.flatnonzero(classes == own) for own in np.unique(classes)]
        return self._solve(chunk, groups, np.inf, is_thorough=False)

    def solve_singly(self, chunk: Chunk) -> AnswerTable:
        groups = list(np.arange(len(chunk.rows))[:, None])
        return self._solve(chunk, groups, self._each, is_thorough=True)

    def _solve(
        self, chunk: Chunk, groups: list[np.ndarray], seconds: float, *, is_thorough: bool
    ) -> AnswerTable:
        """The chunk's last column has each row's class, which the rows of a group share."""
        values = np.ascontiguousarray(chunk.values[:, :-1])
        origins = Origins(values, self._question.frozen(values))
        table = AnswerTable.blank((len(values), self._k), values.shape[1])
        try:
            for rows in groups:
                if not chunk.remaining or (table.status == CODES[Status.INTERRUPTED]).any():
                    break
                run = replace(self._run, clock=Clock(min(chunk.remaining, seconds)))
                finder = self._finders.of(int(chunk.values[rows[0], -1]))
                solve = partial(finder.solve, run=run, is_thorough=is_thorough)
                table.put(rows, ranked(solve, origins.at(rows), self._k, self._question.is_given))
        except KeyboardInterrupt:
            table.close(Status.INTERRUPTED, -1.0)
        return table
