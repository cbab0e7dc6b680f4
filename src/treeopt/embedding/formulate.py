"""Mišić's model for a solver of the user's choice."""

import os
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from treeopt.backends.files import lp_lines, mps_lines
from treeopt.backends.program import LinearRows, Program
from treeopt.core.clock import Clock
from treeopt.core.run import Status
from treeopt.core.tolerances import MIP_LOOSEST_TOLERANCE
from treeopt.embedding.exported import Input
from treeopt.embedding.scales import Magnitude, objective_magnitude, objective_scale
from treeopt.errors import InfeasibleError, InputError
from treeopt.mip.model import MisicModel
from treeopt.mip.wide_integers import relaxed, rounded
from treeopt.model.labels import listing
from treeopt.problem.polish import polish
from treeopt.problem.solver import Outcome
from treeopt.solve.answers import decode
from treeopt.solve.objectives import Linked
from treeopt.solve.result import Result
from treeopt.solve.task import Task, read_statement


def formulate(
    objective: Any,
    sense: str | None = None,
    *,
    data: Any = None,
    bounds: Mapping[Any, Any] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    integer: Iterable[Any] = (),
    step: Mapping[Any, float] | float | None = None,
    tolerance: None = None,
    allow_missing: Iterable[Any] = (),
    output: Hashable | None = None,
    constraints: Any = (),
    derived: Mapping[Any, Any] | str = "auto",
) -> "Formulation":
    """State a problem as a mixed-integer linear program, with all its split constraints.

    The parameters are those of `optimize`. What is not linear is refused, such as a product, a
    softmax probability or a derived ratio.

    Returns
    -------
    Formulation
    """
    if tolerance is not None:
        raise InputError(
            "A worst case under `tolerance` is not one linear program. Use treeopt.optimize."
        )
    task = read_statement(
        objective,
        sense,
        data=data,
        bounds=bounds,
        fixed=fixed,
        integer=integer,
        step=step,
        allow_missing=allow_missing,
        output=output,
        constraints=constraints,
        derived=derived,
    ).task()
    if task.problem is not None and task.problem.rows.operations:
        found = [
            str(own) for own in task.layout.relations if own.is_found and own.expression is not None
        ]
        raise InputError(
            "Products, ratios, minima, choices and sums of linked predictions are not one linear "
            "program. Use treeopt.optimize, or treeopt.embed and your solver's own nonlinear terms."
            + f" To leave out {listing(found)}, pass derived={{}}."
            * bool(found)
        )
    if task.problem is None:
        raise InfeasibleError("The bounds and the constraints on single features leave no input.")
    return Formulation(task)


class Formulation:
    """Optimise ``objective @ z`` with ``row_low <= matrix @ z <= row_high``.

    Attributes
    ----------
    sense : {"max", "min"}
    objective : ndarray of shape (columns,)
        It gives the user's objective; for a model with a link, its score.
    matrix : scipy.sparse.csr_array of shape (rows, columns)
    row_low, row_high : ndarray of shape (rows,)
    low, high : ndarray of shape (columns,)
    integer : bool ndarray of shape (columns,)
    names : list of str
        ``x{i}_{j}`` for the binaries of feature number i, ``y{t}_{l}`` for the leaves,
        ``u{i}_{k}`` for what places feature i within a cell, and ``one``, which is fixed at 1.
    inputs : dict
        ``{feature: Input}``, whose `ends` and `indicator` link your own variables to the columns.
    shift, unit : float
        `milp_arguments` and `write` state ``(objective @ z - shift) / unit``, since a solver's
        tolerances would swallow an objective that is tiny, huge or far from 0. For any other they
        are 0 and 1.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._problem = task, task.solver_problem()
        self._model = MisicModel(relaxed(self._problem))
        program, objective = self._model.program(), task.objective
        factor, shift = objective.sign, 0.0
        if isinstance(objective, Linked) and objective.row.is_linear:
            factor *= objective.row.scale
            shift = objective.to_user(0.0)
        self.sense = "max" if objective.sign > 0 else "min"
        # The constant is a column, since solvers disagree on how a file states one.
        self.objective = factor * np.append(program.objective, program.constant) + 0.0
        self.objective[-1] += shift
        self.matrix, self.row_low, self.row_high = program.rows.widened(self._model.width)
        self.low, self.high = np.append(program.low, 1.0), np.append(program.high, 1.0)
        self.integer = np.append(program.integer, False)
        _, typical, largest = objective_magnitude(self._model, is_maximised=True)
        size = Magnitude(float(self.objective[-1]), abs(factor) * typical, abs(factor) * largest)
        self.shift, self.unit = self._scale = objective_scale(size)

    @property
    def names(self) -> list[str]:
        return [*self._model.column_names(), "one"]

    @cached_property
    def inputs(self) -> dict[Hashable, Input]:
        names = self._task.layout.space.names
        return {name: Input(self._task, self._model, index) for index, name in enumerate(names)}

    def milp_arguments(self) -> dict[str, Any]:
        """The arguments with which ``scipy.optimize.milp``, a minimiser, proves the optimum."""
        return {
            "c": 0.0 - self._program().objective,
            "integrality": self.integer,
            "bounds": (self.low, self.high),
            "constraints": [(self.matrix, self.row_low, self.row_high)],
            "options": {"mip_rel_gap": 0.0},
        }

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the program as a free MPS file or an LP file, by the suffix .mps or .lp.

        Many solvers take every MPS file for a minimisation, so there an objective that is to be
        maximised is negated. The first line of a file says how its objective relates to yours.
        """
        path, program = Path(path), self._program()
        stated = self._scale.applied_to("objective")
        if path.suffix.lower() == ".lp":
            lines = lp_lines(program, self.names, self.sense, f"value = {stated}")
        elif path.suffix.lower() == ".mps":
            lines = mps_lines(program, self.names, f"value = {'-' * (self.sense == 'max')}{stated}")
        else:
            raise InputError(f"Cannot tell the format of {path.name!r}. End it in .mps or .lp.")
        with path.open("w", encoding="ascii") as file:
            file.writelines(f"{line}\n" for line in lines)

    def decode(self, solution: Any) -> Result:
        """Turn a solver's solution into an input and ranges, checked by the models' `predict`.

        Parameters
        ----------
        solution : array of shape (columns,), or dict
            The columns' values in order, or by name; a name that is left out is 0.

        Returns
        -------
        Result
            Its status is ``"feasible"``, since only the solver knows whether it is optimal.
        """
        clock, model = Clock(), self._model
        polished = polish(model.problem, model.decode(self._checked(solution)))
        if model.problem is not self._problem:
            polished = rounded(self._problem, polished.point)
        if polished.value == -np.inf:
            raise InputError(
                "This solution meets the constraints only within its solver's tolerance: one of "
                "them touches a threshold. Tighten it slightly, or use treeopt.optimize."
            )
        outcome = Outcome(Status.FEASIBLE, polished.point, polished.value, np.inf)
        answer = decode(self._task, outcome)
        return Result(self._task, answer, "external", {"decode": clock.elapsed})

    def __repr__(self) -> str:
        rows, columns = self.matrix.shape
        return (
            f"Formulation({self.sense}, {columns:,} columns of which {self.integer.sum():,} "
            f"integer, {rows:,} rows, {self.matrix.nnz:,} non-zeros)"
        )

    def _program(self) -> Program:
        """What a solver is given, as a maximisation."""
        gains = np.append(self.objective[:-1], self.objective[-1] - self.shift) / self.unit
        gains = gains if self.sense == "max" else 0.0 - gains
        rows = LinearRows(self.matrix, self.row_low, self.row_high)
        return Program(gains, 0.0, *rows, self.low, self.high, self.integer)

    def _checked(self, solution: Any) -> np.ndarray:
        """The solution as an array, provided that it is feasible."""
        if hasattr(solution, "items") and isinstance(next(iter(solution.keys()), ""), str):
            given, names = dict(solution.items()), self.names
            if unknown := given.keys() - set(names):
                raise InputError(f"The solution names {min(unknown)!r}, which is not a column.")
            solution = [given.get(name, 0.0) for name in names]
        if solution is None or np.shape(solution) != self.objective.shape:
            found = "is None" if solution is None else f"has shape {np.shape(solution)}"
            raise InputError(f"The solution {found}; it needs {len(self.objective):,} values.")
        values = np.asarray(solution, float)
        activity = self.matrix @ values
        slack = MIP_LOOSEST_TOLERANCE * np.maximum(np.abs(activity), 1.0)
        holds = (self.row_low - slack <= activity) & (activity <= self.row_high + slack)
        is_whole = np.abs(values - np.round(values))[self.integer] <= MIP_LOOSEST_TOLERANCE
        if not (holds.all() and is_whole.all()):
            raise InputError(
                "These values are not a feasible solution. If the solver reorders the columns, "
                "pass a dict of names and values."
            )
        return values
