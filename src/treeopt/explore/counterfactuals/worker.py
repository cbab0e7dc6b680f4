"""Solving chunks of the rows, in this process or in another one."""

from dataclasses import replace
from functools import partial

import numpy as np

from treeopt.compiler.formulas import Membership, ModelOutput, Resolver
from treeopt.core.clock import Clock
from treeopt.core.progress import Progress
from treeopt.core.run import Run, Status
from treeopt.explore.counterfactuals.moves import Origins
from treeopt.explore.counterfactuals.nearest import Nearest
from treeopt.explore.counterfactuals.question import ANY_CLASS, Question
from treeopt.explore.counterfactuals.ranking import ranked
from treeopt.explore.counterfactuals.sloped import Sloped
from treeopt.explore.many.worker import Chunk
from treeopt.explore.table import CODES, AnswerTable
from treeopt.problem.solver import Solver
from treeopt.solve.task import Task

_MOST_ROWS, _MOST_COSTS = 512, 1 << 22  # in a batch


class Worker:
    """The problems that all rows share: one, or one for each class that rows must leave."""

    def __init__(self, question: Question, solver: Solver, k: int, run: Run, each: float) -> None:
        """`each` is the time limit of a row."""
        self._question, self._k, self._each = question, k, each
        self._run = replace(run, progress=Progress(False))
        self._finders = {
            own: _finder(question, own, solver) for own in np.unique(question.classes).tolist()
        }
        cells = [f.n_cells for f in self._finders.values() if isinstance(f, Nearest)]
        self.batch_size = min(_MOST_ROWS, _MOST_COSTS // max(cells, default=1) + 1)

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
                finder = self._finders[int(chunk.values[rows[0], -1])]
                solve = partial(finder.solve, run=run, is_thorough=is_thorough)
                table.put(rows, ranked(solve, origins.at(rows), self._k, self._question.is_given))
        except KeyboardInterrupt:
            table.close(Status.INTERRUPTED, -1.0)
        return table


def _finder(question: Question, own: int, solver: Solver) -> Nearest | Sloped:
    """What finds the nearest inputs for the rows that must leave the class `own`."""
    statement = question.opened
    shared, resolver = statement.constraints, Resolver(statement.space, statement.tolerances)
    decisions = [] if own == ANY_CLASS else question.decisions()
    others = [decision for index, decision in enumerate(decisions) if index != own]
    required = [r for constraint in shared for r in resolver.requirements(constraint)]
    parts = [part for r in required if not r.formula.is_bound for part in r.formula.flat_parts()]
    if all(isinstance(part, ModelOutput | Membership) for part in parts):
        # A row leaves its class once any one class overtakes it. With tolerances, one class must
        # lead all others throughout.
        is_exposed = len(resolver.tolerances.feature) > 0
        laid_out = others if is_exposed or len(others) < 2 else [decisions[own]]
        tasks = [statement._replace(constraints=[*shared, *laid_out]).task(resolver)]
        if tasks[0].problem is not None and len(others) > 1:
            layout, objective, tasks = tasks[0].layout, tasks[0].objective, []
            for other in others:
                leads = resolver.requirements(other)
                leads = [r for r in leads if is_exposed or next(iter(r.formula.parts)).rival == own]  # type: ignore[union-attr]
                tasks.append(Task.of(layout, objective, (*shared, other), [*required, *leads]))
        if tasks[0].problem is not None:
            return Nearest(question, tasks, solver)
    choices = [[*shared, other] for other in others] if decisions else [shared]
    return Sloped(question, choices, solver)
