"""A highspy model as a host."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from highspy import HighsStatus, HighsVarType, SolutionStatus
from highspy.highs import HighspyArray, highs_linear_expression, highs_var

from treeopt.backends.program import LinearRows
from treeopt.embedding.hosts.base import DEFAULT_GAP, Accuracy, Host, Linear, opened
from treeopt.errors import SolverError
from treeopt.mip.affine import gather


class Model(Host):
    def __init__(self, model: Any) -> None:
        self._model, options = model, model.getOptions()
        tolerance = options.mip_feasibility_tolerance  # for whole numbers and rows alike
        self.accuracy = Accuracy(tolerance, tolerance, False, options.small_matrix_value)

    def linear(self, value: Any) -> Linear | None:
        if not isinstance(value, highs_var | highs_linear_expression):
            return None
        if isinstance(value, highs_var) and value.highs != self._model:
            return None
        total = highs_linear_expression(value).simplify()
        if total.bounds is not None:  # It is a comparison.
            return None
        variables = [highs_var(index, self._model) for index in total.idxs]
        return Linear(variables, list(total.vals), total.constant or 0.0)

    def domain(self, variable: Any) -> tuple[float, float, bool]:
        _, _, low, high, _ = self._model.getCol(variable.index)
        _, kind = self._model.getColIntegrality(variable.index)
        if kind in (HighsVarType.kSemiContinuous, HighsVarType.kSemiInteger):  # It may also be 0.
            low, high = min(low, 0.0), max(high, 0.0)
        return opened(low), opened(high), kind in (HighsVarType.kInteger, HighsVarType.kSemiInteger)

    def name(self, variable: Any) -> str:
        return self._model.getColName(variable.index)[1] or repr(variable)

    def add_columns(self, low: np.ndarray, high: np.ndarray, binary: np.ndarray) -> list[Any]:
        model, first = self._model, self._model.getNumCol()
        _check(model.addVars(len(low), low, high))
        whole = first + np.flatnonzero(binary)
        _check(model.changeColsIntegrality(len(whole), whole, np.ones(len(whole), np.uint8)))
        return [highs_var(first + index, model) for index in range(len(low))]

    def add_rows(self, variables: list[Any], rows: LinearRows) -> None:
        # HiGHS takes a variable once in a row, though it may be several times in `variables`.
        columns, entries = np.array([v.index for v in variables]), rows.matrix.tocoo()
        shape = (len(rows.low), self._model.getNumCol())
        matrix = gather(shape, entries.row, columns[entries.col], entries.data)
        arrays = matrix.indptr[:-1], matrix.indices, matrix.data
        _check(self._model.addRows(shape[0], rows.low, rows.high, matrix.nnz, *arrays))

    def values(self, variables: list[Any]) -> np.ndarray | None:
        if self._model.getInfo().primal_solution_status != SolutionStatus.kSolutionStatusFeasible:
            return None
        return np.array(self._model.getSolution().col_value)[[v.index for v in variables]]

    def objective(self, variables: list[Any]) -> tuple[list[float], float]:
        model = self._model
        gap = min(model.getOptions().mip_rel_gap, DEFAULT_GAP)
        offset = min(abs(model.getObjectiveOffset()[1]), abs(model.getObjectiveValue()))
        costs = [model.getCol(variable.index)[1] for variable in variables]
        return costs, self.accuracy.feasibility + gap * offset

    def entries(self, variables: list[Any]) -> Iterator[tuple[Hashable, int, float]]:
        for index, variable in enumerate(variables):
            _, rows, values = self._model.getColEntries(variable.index)
            yield from ((row, index, value) for row, value in zip(rows, values, strict=True))

    def vector(self, items: list[Any]) -> Any:
        return HighspyArray(super().vector(items), self._model)


def _check(status: HighsStatus) -> None:
    if status == HighsStatus.kError:
        raise SolverError("HiGHS refused the embedded model. Its log gives the reason.")
