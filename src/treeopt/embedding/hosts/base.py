"""What `embed` needs of a modelling tool, and how accurate its solver is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from treeopt.backends.program import LinearRows
from treeopt.core.tolerances import MIP_TOLERANCE

DEFAULT_GAP = 1e-4  # relative; that of CPLEX, Gurobi and HiGHS


class Linear(NamedTuple):
    """`constant` plus the sum of `coefficients` times `variables`."""

    variables: list[Any]
    coefficients: list[float]
    constant: float


class Accuracy(NamedTuple):
    """A solver's tolerances. The defaults cover those of CBC, CPLEX, GLPK, Gurobi, HiGHS, SCIP."""

    integrality: float = 1e-5  # how far from whole an integer variable may be
    feasibility: float = MIP_TOLERANCE  # how far a row may be broken
    is_relative: bool = True  # whether that grows with the row's terms
    least_coefficient: float = 1e-9  # the solver takes those up to this for 0

    def row_error(self, size: float) -> float:
        """How far a row whose terms have this size may be broken."""
        if self.is_relative:
            return self.feasibility * max(size, 1.0)
        return self.feasibility + 1e-12 * size


class Host(ABC):
    """A thin translation between arrays and one tool's variables and constraints."""

    accuracy = Accuracy()
    is_exact_at_bounds = False  # whether a variable on its bound has no rounding error

    @abstractmethod
    def linear(self, value: Any) -> Linear | None:
        """A variable or linear expression of this tool; None for anything else."""

    @abstractmethod
    def domain(self, variable: Any) -> tuple[float, float, bool]:
        """A variable's bounds, and whether it is an integer."""

    @abstractmethod
    def name(self, variable: Any) -> str: ...

    @abstractmethod
    def add_columns(self, low: np.ndarray, high: np.ndarray, binary: np.ndarray) -> list[Any]: ...

    @abstractmethod
    def add_rows(self, variables: list[Any], rows: LinearRows) -> None: ...

    @abstractmethod
    def values(self, variables: list[Any]) -> np.ndarray | None:
        """The variables in the best solution, if there is one."""

    @abstractmethod
    def objective(self, variables: list[Any]) -> tuple[list[float], float]:
        """The variables' coefficients in the objective, and the least gain that the solver sees."""

    @abstractmethod
    def entries(self, variables: list[Any]) -> Iterator[tuple[Hashable, int, float]]:
        """Where linear constraints hold these variables: a row, a list index and a coefficient.

        The rows that `add_rows` added may be left out.
        """

    def vector(self, items: list[Any]) -> Any:
        """Variables or expressions as the tool's own kind of array."""
        return np.fromiter(items, object)

    def readable(self, expression: Any) -> Any:
        """The expression in a form whose value is read as a variable's is."""
        return expression

    def expect_tables(self) -> None:  # noqa: B027
        """Learn that most rows to come are those of tables, if the solver can gain by that."""

    def keep(self, variable: Any) -> None:  # noqa: B027
        """Ask that presolving does not replace this variable by others, if the tool can ask."""

    def hold_exactly(self, bounds: list[tuple[Any, float]]) -> None:  # noqa: B027
        """Keep rounding errors off variables that lie on these bounds, if the tool can."""


def opened(bound: float) -> float:
    """Solvers write infinity as a large number."""
    return bound if abs(bound) < 1e20 else math.copysign(math.inf, bound)
