"""A gurobipy model as a host."""

from collections.abc import Hashable, Iterator
from typing import Any

import gurobipy as gp
import numpy as np

from treeopt.backends.gurobi import add_rows
from treeopt.backends.program import LinearRows
from treeopt.embedding.hosts.base import DEFAULT_GAP, Accuracy, Host, Linear, opened


class _Output(gp.LinExpr):
    X = property(gp.LinExpr.getValue)


class Model(Host):
    is_exact_at_bounds = True

    def __init__(self, model: Any) -> None:
        self._model = model
        model.update()  # Until then, new variables have no bounds to read.
        self.accuracy = Accuracy(model.Params.IntFeasTol, model.Params.FeasibilityTol, False, 0.0)

    def linear(self, value: Any) -> Linear | None:
        if isinstance(value, gp.MVar | gp.MLinExpr):
            value = value.item()
        if not isinstance(value, gp.Var | gp.LinExpr):
            return None
        total = gp.LinExpr(value)
        terms = range(total.size())
        return Linear(
            [*map(total.getVar, terms)], [*map(total.getCoeff, terms)], total.getConstant()
        )

    def domain(self, variable: Any) -> tuple[float, float, bool]:
        low, high, kind = variable.LB, variable.UB, variable.VType
        if kind == "B":
            low, high = max(low, 0.0), min(high, 1.0)
        elif kind in "SN":  # Semi-continuous variables may also be 0.
            low, high = min(low, 0.0), max(high, 0.0)
        return opened(low), opened(high), kind in "BIN"

    def name(self, variable: Any) -> str:
        return variable.VarName

    def add_columns(self, low: np.ndarray, high: np.ndarray, binary: np.ndarray) -> list[Any]:
        return self._model.addMVar(len(low), low, high, vtype=np.where(binary, "B", "C")).tolist()

    def add_rows(self, variables: list[Any], rows: LinearRows) -> None:
        add_rows(self._model, gp.MVar.fromlist(variables), rows)

    def values(self, variables: list[Any]) -> np.ndarray | None:
        return np.array(self._model.getAttr("X", variables)) if self._model.SolCount else None

    def objective(self, variables: list[Any]) -> tuple[list[float], float]:
        model = self._model
        gap = min(model.Params.MIPGap, DEFAULT_GAP)  # A wider one is the user's own choice.
        offset = min(abs(model.ObjCon), abs(model.ObjVal))
        return model.getAttr("Obj", variables), model.Params.OptimalityTol + gap * offset

    def entries(self, variables: list[Any]) -> Iterator[tuple[Hashable, int, float]]:
        for index, column in enumerate(map(self._model.getCol, variables)):
            for entry in range(column.size()):
                yield column.getConstr(entry).index, index, column.getCoeff(entry)

    def vector(self, items: list[Any]) -> Any:
        if all(isinstance(item, gp.Var) for item in items):
            return gp.MVar.fromlist(items)
        vector: Any = gp.MLinExpr.zeros(len(items))
        for index, item in enumerate(items):
            vector[index] = gp.LinExpr(item)
        return vector

    def readable(self, expression: Any) -> Any:
        return _Output(expression)
