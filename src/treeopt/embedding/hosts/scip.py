"""A PySCIPOpt model as a host."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pyscipopt as scip

from treeopt.backends.program import LinearRows
from treeopt.backends.scip_model import add_columns, add_rows, collector_paused
from treeopt.core.tolerances import MIP_TOLERANCE
from treeopt.embedding.hosts.base import Accuracy, Host, Linear, opened
from treeopt.embedding.hosts.scip_core import include_core_heuristic
from treeopt.errors import InputError

_NOISE = MIP_TOLERANCE / 100  # so that rounding breaks no row of ordinary coefficients


class Model(Host):
    is_exact_at_bounds = True  # by `hold_exactly`

    def __init__(self, model: Any) -> None:
        if model.getStage() != scip.SCIP_STAGE.PROBLEM:
            raise InputError("This SCIP model has been solved. Call its freeTransform() first.")
        self._model, self._propagates = model, True
        self.accuracy = Accuracy(model.feastol(), model.feastol(), True, model.epsilon())

    def linear(self, value: Any) -> Linear | None:
        if not isinstance(value, scip.Expr) or value.degree() > 1:
            return None
        linear = {term: coefficient for term, coefficient in value.terms.items() if len(term)}
        constant = sum(coefficient for term, coefficient in value.terms.items() if not len(term))
        return Linear([term[0] for term in linear], list(linear.values()), constant)

    def domain(self, variable: Any) -> tuple[float, float, bool]:
        low, high = variable.getLbOriginal(), variable.getUbOriginal()
        return opened(low), opened(high), variable.vtype() in ("BINARY", "INTEGER")

    def name(self, variable: Any) -> str:
        return variable.name

    def add_columns(self, low: np.ndarray, high: np.ndarray, binary: np.ndarray) -> list[Any]:
        with collector_paused():
            return list(add_columns(self._model, low, high, binary, np.zeros(len(low))))

    def add_rows(self, variables: list[Any], rows: LinearRows) -> None:
        with collector_paused():
            for _ in add_rows(self._model, variables, rows, self._propagates):
                pass

    def values(self, variables: list[Any]) -> np.ndarray | None:
        if self._model.getStage() == scip.SCIP_STAGE.PROBLEM or not self._model.getNSols():
            return None
        solution = self._model.getBestSol()
        return np.array([solution[variable] for variable in variables])

    def objective(self, variables: list[Any]) -> tuple[list[float], float]:
        return [variable.getObj() for variable in variables], self._model.feastol()

    def entries(self, variables: list[Any]) -> Iterator[tuple[Hashable, int, float]]:
        index = {variable.name: index for index, variable in enumerate(variables)}
        for row, constraint in enumerate(self._model.getConss(transformed=False)):
            if constraint.isLinear():
                terms = self._model.getValsLinear(constraint)
                yield from ((row, index[name], terms[name]) for name in terms if name in index)

    def vector(self, items: list[Any]) -> Any:
        is_plain = all(isinstance(item, scip.Variable) for item in items)
        return super().vector(items).view(scip.MatrixVariable if is_plain else scip.MatrixExpr)

    def expect_tables(self) -> None:
        # Probing their binaries takes seconds, and finds nothing that the relaxation does not.
        self._propagates = False
        include_core_heuristic(self._model)

    def keep(self, variable: Any) -> None:
        self._model.markDoNotAggrVar(variable)
        self._model.markDoNotMultaggrVar(variable)

    def hold_exactly(self, bounds: list[tuple[Any, float]]) -> None:
        if bounds:
            rounder = _BoundRounder(bounds)
            self._model.includeEventhdlr(rounder, f"treeopt{id(rounder)}", "rounds to bounds")


class _BoundRounder(scip.Eventhdlr):
    """Puts the inputs of each new best solution back on the bounds that they all but lie on.

    LightGBM tells 0 from 1e-15, and SCIP often returns the second for the first. No margin fits
    between a bound and such a threshold.
    """

    def __init__(self, bounds: list[tuple[Any, float]]) -> None:
        self._bounds = bounds

    def eventinit(self) -> None:
        self.model.catchEvent(scip.SCIP_EVENTTYPE.BESTSOLFOUND, self)

    def eventexec(self, event: Any) -> None:
        solution = self.model.getBestSol()
        for variable, bound in self._bounds:
            if 0 < abs(solution[variable] - bound) <= _NOISE and self._is_settable(variable):
                solution[variable] = bound

    def _is_settable(self, variable: Any) -> bool:
        return self.model.getTransformedVar(variable).isActive()
