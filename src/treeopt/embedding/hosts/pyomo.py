"""A Pyomo model or block as a host. Its solver is not known yet, so `accuracy` is the default."""

import math
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.modeling import unique_component_name
from pyomo.contrib.fbbt.fbbt import compute_bounds_on_expr
from pyomo.core.expr import NumericValue, identify_variables, is_constant
from pyomo.repn import generate_standard_repn

from treeopt.backends.program import LinearRows
from treeopt.embedding.hosts.base import DEFAULT_GAP, Host, Linear, opened
from treeopt.errors import InputError


class Model(Host):
    def __init__(self, block: Any) -> None:
        if not block.parent_component().is_constructed():
            raise InputError("This Pyomo model is abstract. Embed in its create_instance().")
        self._block = block

    @cached_property
    def _own(self) -> Any:
        """The block that holds all that we add."""
        own = pyo.Block(concrete=True)
        self._block.add_component(unique_component_name(self._block, "treeopt"), own)
        own.columns, own.rows = pyo.VarList(), pyo.ConstraintList()
        return own

    def linear(self, value: Any) -> Linear | None:
        if not isinstance(value, NumericValue):
            return None
        form = generate_standard_repn(value, compute_values=False, quadratic=False)
        if not form.is_linear():
            return None
        # A mutable parameter or a fixed variable may change later. So a term that holds one counts
        # as a variable of its own, and stays in our rows, where its present value would go stale.
        terms = [
            (variable, pyo.value(factor)) if is_constant(factor) else (factor * variable, 1.0)
            for factor, variable in zip(form.linear_coefs, form.linear_vars, strict=True)
        ]
        constant = pyo.value(form.constant) if is_constant(form.constant) else 0.0
        terms += [] if is_constant(form.constant) else [(form.constant, 1.0)]
        return Linear([term for term, _ in terms], [float(c) for _, c in terms], float(constant))

    def domain(self, variable: Any) -> tuple[float, float, bool]:
        if variable.is_fixed():
            value = float(pyo.value(variable))
            return value, value, value.is_integer()
        low, high = compute_bounds_on_expr(variable)
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        return opened(low), opened(high), variable.is_variable_type() and variable.is_integer()

    def name(self, variable: Any) -> str:
        return next(identify_variables(variable, include_fixed=False)).name

    def add_columns(self, low: np.ndarray, high: np.ndarray, binary: np.ndarray) -> list[Any]:
        columns = [self._own.columns.add() for _ in low]
        for column, least, most, is_binary in zip(
            columns, low.tolist(), high.tolist(), binary.tolist(), strict=True
        ):
            if is_binary:
                column.domain = pyo.Binary
            else:
                column.bounds = least, most
                column.value = least if least == most else None  # Solvers set only what rows hold.
        return columns

    def add_rows(self, variables: list[Any], rows: LinearRows) -> None:
        for columns, values, low, high in rows.unpack():
            terms = [value * variables[c] for c, value in zip(columns, values, strict=True)]
            body = pyo.quicksum(terms or [0 * variables[0]])  # Pyomo takes no empty row.
            least, most = (end if math.isfinite(end) else None for end in (low, high))
            self._own.rows.add((body, low) if low == high else (least, body, most))

    def values(self, variables: list[Any]) -> np.ndarray | None:
        values = [pyo.value(variable, exception=False) for variable in variables]
        return None if None in values else np.array(values, float)

    def objective(self, variables: list[Any]) -> tuple[list[float], float]:
        coefficients, offset = [0.0] * len(variables), 0.0
        for objective in self._block.model().component_data_objects(pyo.Objective, active=True):
            form = generate_standard_repn(objective.expr)
            offset = min(abs(form.constant), abs(pyo.value(objective)))
            by_id = dict(zip(map(id, form.linear_vars), form.linear_coefs, strict=True))
            coefficients = [by_id.get(id(variable), 0.0) for variable in variables]
        return coefficients, self.accuracy.feasibility + DEFAULT_GAP * offset

    def entries(self, variables: list[Any]) -> Iterator[tuple[Hashable, int, float]]:
        index = {id(variable): index for index, variable in enumerate(variables)}
        for row in self._block.model().component_data_objects(pyo.Constraint, active=True):
            if row.parent_block() is not self._own:
                form = generate_standard_repn(row.body)
                terms = zip(map(id, form.linear_vars), form.linear_coefs, strict=True)
                yield from ((id(row), index[key], value) for key, value in terms if key in index)
