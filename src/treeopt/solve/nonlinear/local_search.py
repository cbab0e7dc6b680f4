"""Local search on the rows themselves, whose operations a linear solver cannot see."""

import numpy as np

from treeopt.problem.cells import cell_features
from treeopt.problem.forest import evaluate, scores_at
from treeopt.problem.local_search import LocalSearch
from treeopt.problem.operations import add_operations
from treeopt.problem.structure import Points, Problem

_MOST_MOVES = 40
_MOST_ENTRIES = 1_000_000  # rows times cells, beyond which a move costs more than it gains
_GAIN = 1e-9  # the share by which a move must improve


class NonlinearLocalSearch:
    """Makes the best move of one feature to an end of a cell, again and again.

    A move first lowers the sum of the constraints' violations, and then raises the objective.
    """

    def __init__(self, problem: Problem, scales: np.ndarray) -> None:
        """`scales` has the size of each row, by which violations are compared."""
        self._problem, self._lines = problem, LocalSearch(problem)
        cells, rows = problem.cells, problem.rows
        cell = np.flatnonzero(problem.allowed)
        wide = cell[rows.slope[:, cell].any(axis=0) & (cells.low < cells.high)[cell]]
        self._cell = np.append(cell, wide)
        self._x = np.append(np.clip(0.0, cells.low[cell], cells.high[cell]), cells.high[wide])
        self._x[cell.searchsorted(wide)] = cells.low[wide]
        self._feature = cell_features(cells)[self._cell]
        self._weights = np.where(rows.is_operand, 0.0, 1 / scales)[1:]

    def improved(self, point: Points) -> Points:
        problem, rows = self._problem, self._problem.rows
        if len(rows.constant) * len(self._cell) > _MOST_ENTRIES:
            return point
        plain = problem._replace(rows=rows._replace(softmax=(), operations=()))
        terms = rows.slope[:, self._cell] * np.nan_to_num(self._x) + rows.offset[:, self._cell]
        cell, x = point.cell.copy(), point.x.copy()
        for _ in range(_MOST_MOVES):
            changes = self._lines.changes(cell)[self._cell]
            own = rows.slope[:, cell] * np.nan_to_num(x) + rows.offset[:, cell]
            moves = terms - own[:, self._feature] + rows.weights @ changes.T
            # The last column stands for no move.
            values = np.pad(moves, ((0, 0), (0, 1))) + evaluate(plain, Points(cell, x))[:, None]
            for term in rows.softmax:
                scores = scores_at(problem, cell[None]) + np.pad(changes, ((0, 1), (0, 0)))
                values[term.row] += term.value(scores)
            add_operations(rows.operations, values)
            violation = np.nan_to_num(self._weights @ np.maximum(-values[1:], 0.0), nan=np.inf)
            gain = np.where(violation == violation.min(), np.nan_to_num(values[0]), -np.inf)
            best = int(gain.argmax())
            is_better = (
                gain[best] > gain[-1] + _GAIN * abs(gain[-1]) if gain[-1] > -np.inf else True
            )
            if not is_better or 0 < (1 - _GAIN) * violation[-1] < violation[best] < violation[-1]:
                break
            cell[self._feature[best]], x[self._feature[best]] = self._cell[best], self._x[best]
        return Points(cell, x)
