"""Rows that share no total, solved by their tables. `optimize_many` does so for nonlinear tasks."""

import math
from typing import Any

import numpy as np

from treeopt.core.run import Run
from treeopt.explore.allocate.pieces import Pieces
from treeopt.explore.allocate.rows import RowProblem
from treeopt.explore.allocate.table import CellTable
from treeopt.explore.chunks.contexts import Contexts
from treeopt.explore.chunks.pool import Chunk
from treeopt.problem.cells import allowed_extent
from treeopt.problem.solver import Solver
from treeopt.search import Search
from treeopt.solve.prepared import Answers, Held, PreparedTask

_MOST_ENTRIES = 2000  # of one row; a larger table can take longer than the one solve that it saves


def tabulated(prepared: PreparedTask, contexts: Contexts) -> PreparedTask:
    """The same task, with a table for its batches if the search has none and the table is small."""
    task = prepared.task
    is_searched = isinstance(prepared.solver, Search) and task.adversaries is None
    if not is_searched or task.ties or not prepared.problem.rows.operations:
        return prepared
    rows = RowProblem(task, contexts.objective, [], contexts.held)
    if rows.task.problem is None or np.isinf(allowed_extent(rows.problem))[:, rows.moving].any():
        return prepared
    table = CellTable.of(rows, _MOST_ENTRIES)
    return prepared if table is None else _TabulatedTask(rows, prepared.solver, table)


class _TabulatedTask(PreparedTask):
    def __init__(self, rows: RowProblem, solver: Solver, table: CellTable) -> None:
        super().__init__(rows.task, solver)
        self._rows, self._table = rows, table

    def solve_many(self, run: Run, held: Held) -> Answers:
        """A row is done if its best piece is exact and passes the check. `solve` does the rest."""
        rows, count, size = self._rows, len(held.values), self._table.chunk_size
        x = np.full((count, len(rows.problem.cells.integer)), np.nan)
        answers = Answers(np.zeros(count, bool), np.full(count, np.nan), x)
        for some in np.split(np.arange(count), range(size, count, size)):
            if run.clock.expired:
                break
            pieces = self._table.pieces(Chunk(some, held.values[some], math.inf))
            if pieces is None:
                break
            row, varying = _exact_optima(pieces)
            if len(row):
                checked = rows.checked(held.values[row], varying)
                fields = checked.is_valid, checked.value, checked.points.x
                for whole, part in zip(answers, fields, strict=True):
                    whole[row[checked.is_valid]] = part[checked.is_valid]
        return answers

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_rows": self._rows, "_table": self._table}


def _exact_optima(pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose best piece has no error, and that piece's best corner."""
    pieces = pieces.at(~np.isin(pieces.row, pieces.row[~np.isfinite(pieces.value[:, 0])]))
    row, place = np.unique(pieces.row, return_inverse=True)
    best = pieces._replace(row=place).best_corners(np.ones(1))
    is_exact = best.error[:, 0] == 0
    return row[is_exact], best.x[is_exact]
