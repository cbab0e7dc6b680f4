"""A fitted model as variables and constraints of the user's own optimisation model."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from treeopt import adapters
from treeopt.backends.program import LinearRows, Program, stack
from treeopt.compiler.domain import decoded
from treeopt.compiler.linked import output_at
from treeopt.compiler.space import Space
from treeopt.core.run import Status
from treeopt.core.tolerances import MIP_TOLERANCE
from treeopt.embedding.hosts import host_of
from treeopt.embedding.hosts.base import Accuracy, Host
from treeopt.embedding.inputs import Inputs, Number, lacking_labels, read_row, split_rows
from treeopt.embedding.links import add_copies, link_rows
from treeopt.embedding.margins import keep_margins, warn_of_exclusions
from treeopt.embedding.outputs import LEAST_RESOLUTION, Output, check_uses, warn_of_scale
from treeopt.embedding.scales import objective_magnitude, table_magnitude
from treeopt.errors import InputError, NoSolutionError, SolverError, UnsupportedModelError
from treeopt.expressions.functions import Expression, prediction
from treeopt.mip.affine import dense_row
from treeopt.mip.model import MAX_NONZEROS, MisicModel, equilibrated
from treeopt.mip.table import TableModel, table_size
from treeopt.model.labels import is_number
from treeopt.model.ranges import Categories, Interval
from treeopt.problem.bounds import row_top
from treeopt.problem.solver import Outcome
from treeopt.problem.structure import Points, Problem
from treeopt.solve.answers import decode
from treeopt.solve.result import Result
from treeopt.solve.task import Statement, Task

_LARGEST_TABLE = 100_000  # entries for one row
# A table's tighter relaxation pays for more entries the more rows there are. So it is chosen with
# up to one entry per node of the trees for each row of the batch, and at most this many.
_ENTRIES_PER_NODE = 3
_SAMPLED_SHARE = 0.02  # of the limit on non-zeros, which is built before a batch is refused


def embed(
    solver_model: Any,
    model: Any,
    inputs: Any,
    *,
    data: Any = None,
    output: Hashable | None = None,
    raw: bool = False,
    integrality_tolerance: float | None = None,
    feasibility_tolerance: float | None = None,
) -> "Embedding | Embeddings":
    """Add a variable to your own optimisation model that equals a fitted model's prediction.

    Each input keeps a small margin from the thresholds, so that `predict` on the solver's values
    gives the variable's value. The margin follows from the solver's tolerances and the variables'
    bounds: set both first. Nothing else in your model is touched, its callback included.

    Parameters
    ----------
    solver_model : gurobipy.Model, pyscipopt.Model, highspy.Highs, or Pyomo model or block
    model : fitted model or Ensemble
    inputs : dict, or several rows
        ``{feature: input}`` for every feature, or a list in column order. An input is a bounded
        variable, a linear expression, a constant (NaN for missing), or ``{label: binary}`` to
        choose one of some labels or numbers. For several rows, pass a list of such rows, a frame,
        a matrix of variables, or a dict in which some inputs are vectors.
    data : table, optional
        Training rows, for the names and labels that a model does not store. They set no bounds.
    output : label or int, optional
        A class label or an output's index.
    raw : bool, default=False
        Embed the score before the link, such as the log-odds. A model with a link requires it,
        unless so few inputs are free that its predictions fit in a table.
    integrality_tolerance, feasibility_tolerance : float, optional
        The tolerances that the margins allow for; they change no setting of the solver. By default
        they are read from `solver_model`. For Pyomo they are 1e-5 and 1e-6.

    Returns
    -------
    Embedding, or Embeddings for several rows

    Raises
    ------
    KeyboardInterrupt
        On Ctrl-C. If adding to `solver_model` had begun, a note on the error says so, and that
        model must be built again.

    Warns
    -----
    UserWarning
        If two thresholds are so close that the inputs between them had to be left out, or
        if the predictions differ too little to serve as an objective without rescaling.
    """
    host = host_of(solver_model)
    host.accuracy = _stated(
        host.accuracy, integrality=integrality_tolerance, feasibility=feasibility_tolerance
    )
    if isinstance(model, Expression):
        raise InputError("embed takes a fitted model. Write arithmetic on its `output` variable.")
    # The space gets no rows of `data`, so those set no bounds and no relations between inputs.
    fitted = adapters.read(model, data, partial(lacking_labels, model, inputs, host))
    if fitted.ensemble.derived:
        raise UnsupportedModelError(
            "This pipeline computes columns from its inputs, which embed cannot state. Embed its "
            "later steps, and tie those columns to your variables in your own model."
        )
    space = Space([(model, fitted)])
    rows, is_batch = split_rows(inputs, space)
    objective = prediction(model, output, raw=raw)
    # Every row is checked before the first is added, so an error leaves the model as it was.
    parts, nonzeros = [], 0
    for row in rows:
        parts.append(Embedding(host, space, objective, read_row(row, space, host), len(rows)))
        nonzeros += parts[-1]._program.matrix.nnz
        _check_size(nonzeros, len(parts), len(rows))
    warn_of_exclusions(
        ((name, span) for part in parts for name, some in part.excluded.items() for span in some),
        "See `excluded`. To keep them, first tighten the bounds or the solver's tolerances.",
    )
    outputs, exact_bounds = [part._output for part in parts], []
    warn_of_scale(outputs)
    try:
        if 2 * sum(part.formulation == "table" for part in parts) > len(parts):
            host.expect_tables()
        for part in parts:
            exact_bounds += part._attach(outputs)
        host.hold_exactly(exact_bounds)
        return Embeddings(parts, host) if is_batch else parts[0]
    except BaseException as error:
        error.add_note(
            "embed was stopped while it added to your model, which may now hold part of the "
            "embedding. Build that model again before you solve it."
        )
        raise


@dataclass(frozen=True)
class EmbeddedSolution:
    """What a solver's solution means for one embedded row.

    Attributes
    ----------
    value : float
        The model's own prediction at `x`; with ``raw=True``, its score.
    x : dict
        The solver's inputs, with whole numbers rounded and categories as labels.
    ranges : dict
        ``{feature: Interval or Categories}`` on which the prediction stays the same.
    to_input : callable
        Returns `x` as one row that the model's ``predict`` takes.
    """

    value: float
    x: dict[Hashable, Any]
    ranges: dict[Hashable, Interval | Categories]
    to_input: Callable[[], Any] = field(repr=False, compare=False)


class Embedding:
    """One row of a fitted model inside a solver's model.

    Attributes
    ----------
    output : variable
        The prediction. If it is beyond the solver's tolerances, by its scale or its offset, this
        is a linear expression in a rescaled variable.
    formulation : {"table", "trees"}
        A table of all predictions, where few inputs are free, or else Mišić's model.
    margins : dict
        ``{feature: distance}`` that each variable input keeps from the thresholds.
    excluded : dict
        ``{feature: [Interval, ...]}`` that are too narrow for those margins, and cannot be chosen.
    """

    output: Any

    def __init__(
        self, host: Host, space: Space, objective: Expression, inputs: Inputs, rows: int
    ) -> None:
        self._host, self._inputs = host, inputs
        self._task = Statement(space, inputs.limits, objective, "max", []).task()
        problem, margins, excluded, self._exact_bounds = keep_margins(
            self._task, inputs.numbers, host
        )
        self.margins = {space.names[index]: margin for index, margin in margins.items()}
        self.excluded = {space.names[index]: cells for index, cells in excluded.items()}
        self._model, self._program, self._output = _formulated(self._task, problem, rows)
        self.formulation = "table" if isinstance(self._model, TableModel) else "trees"

    def decode(self) -> EmbeddedSolution:
        """After the solve, this row's input and ranges in the best solution."""
        return _decoded([self])[0]

    def _solution(self, values: np.ndarray) -> EmbeddedSolution:
        self._check_steps()
        cell, x = self._model.decode(values)
        answer = decode(self._task, Outcome(Status.FEASIBLE, Points(cell, x), 0.0, np.inf))
        ranges = Result(self._task, answer, "external", {}).ranges
        space = self._task.layout.space
        for feature, number in self._inputs.numbers.items():
            name = space.names[feature]
            x[feature] = self._solvers_input(number, name, ranges[name])
        labelled = dict(
            zip(space.names, decoded(space.features, self._task.layout.kinds, x), strict=True)
        )
        to_input = space.models[0][1].to_input
        return EmbeddedSolution(answer.value, labelled, ranges, lambda: to_input(x[None]))

    def _solvers_input(self, number: Number, name: Hashable, span: Interval | Categories) -> float:
        """An input's value in the solution, kept within the range that the solver chose for it."""
        assert isinstance(span, Interval)
        variables, coefficients, constant = number.total
        values = self._host.values(variables)  # Pyomo has none for a variable that is in no row.
        value = float(constant if values is None else constant + values @ np.array(coefficients))
        if number.step:
            value = constant + number.step * round((value - constant) / number.step)
        value = min(max(round(value) if number.is_integer else value, number.low), number.high)
        within = min(max(value, span.low), span.high) + 0.0
        if within != value:
            for bound in (number.low, number.high):  # 0 is plainer than a threshold of 1e-35.
                if bound in span and abs(bound - within) <= self.margins[name]:
                    within = bound + 0.0
            warnings.warn(
                f"The solver's value {value!r} of {name!r} is across a threshold from the range "
                f"that it chose. Use {within}, as in `x`.",
                stacklevel=5,
            )
        return within

    def _attach(self, batch: list[Output]) -> list[tuple[Any, float]]:
        """Add the columns and rows. Returns the variables and bounds to be held exactly."""
        self._batch = batch
        numbers = self._inputs.numbers
        copies = {feature: add_copies(number, self._host) for feature, number in numbers.items()}
        self._add_model(copies)
        held = []
        for feature, bounds in self._exact_bounds.items():
            variables = numbers[feature].total.variables + copies[feature]
            self._host.keep(variables[-1])  # One that is replaced by a sum cannot be set exactly.
            for variable, unit in zip(variables, numbers[feature].units, strict=True):
                held += [(variable, bound / unit) for bound in bounds]
        return held

    def _add_model(self, copies: dict[int, list[Any]]) -> None:
        """Add the table or the trees. The output takes the place of their forms' constant."""
        model, program, (shift, unit) = self._model, self._program, self._output.scale
        self._columns = self._host.add_columns(program.low, program.high, program.integer)
        self._output.attach(self._host)
        self.output = self._output.expression
        # With a table's entries in the objective, SCIP dives at length. With leaves there, its
        # presolving can lose the optimum.
        self._host.keep(self._output.variable)
        gains = dense_row(np.append(program.objective, -unit))
        level = np.array([shift - program.constant])
        variables, links = link_rows(model, self._inputs, copies)
        width = model.width + len(variables)
        parts = (program.rows, equilibrated(LinearRows(gains, level, level)), links)
        columns = [*self._columns, self._output.variable, *variables]
        self._host.add_rows(columns, stack([part.widened(width) for part in parts]))

    def _check_steps(self) -> None:
        """Raise if a wide integer's gain per step goes unseen. No copy can stand in for it."""
        for feature, number in self._inputs.numbers.items():
            if not number.is_integer or len(number.units) == 1:
                continue
            [coefficient], _ = self._host.objective([self._output.witness])
            variation = abs(coefficient) * self._output.reach
            steps = (number.high - number.low) / number.units[0]
            if 0 < LEAST_RESOLUTION * variation < MIP_TOLERANCE * steps:
                raise SolverError(
                    f"One step of {self._task.layout.space.names[feature]!r} moves your objective "
                    f"by about {variation / steps:.1g}, which the solver ignores, so its solution "
                    "may be far from optimal. Scale the objective up, or make the input continuous."
                )


class Embeddings(Sequence[Embedding]):
    """One `Embedding` for each row.

    Attributes
    ----------
    output : vector
        The rows' outputs, as the modelling tool's own kind of array; for Pyomo, a NumPy array.
    """

    def __init__(self, parts: list[Embedding], host: Host) -> None:
        self._parts, self.output = parts, host.vector([part.output for part in parts])

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: Any) -> Any:
        return self._parts[index]

    def decode(self) -> list[EmbeddedSolution]:
        """After the solve, each row's input and ranges in the best solution."""
        return _decoded(self._parts) if self._parts else []


def _check_size(nonzeros: int, done: int, rows: int) -> None:
    """Raise if a batch is too large, judged by its first rows once those are many enough."""
    expected = nonzeros * rows // done
    if nonzeros > _SAMPLED_SHARE * MAX_NONZEROS and expected > MAX_NONZEROS:
        raise InputError(
            f"These {rows:,} rows would add about {expected:,} non-zeros to your model, and the "
            f"limit is {MAX_NONZEROS:,}. Embed fewer rows or a smaller model, or use "
            "treeopt.allocate if only totals tie the rows together."
        )


def _decoded(parts: list[Embedding]) -> list[EmbeddedSolution]:
    """The solutions of some rows that were embedded together."""
    host, solutions = parts[0]._host, []
    values = host.values([column for part in parts for column in part._columns])
    if values is None or host.values([parts[0]._output.variable]) is None:
        raise NoSolutionError("The solver has no solution yet. Solve first, and check its status.")
    check_uses(host, parts[0]._batch)
    for part in parts:
        own, values = np.split(values, [len(part._columns)])
        solutions.append(part._solution(own))
    return solutions


def _formulated(
    task: Task, problem: Problem, rows: int
) -> tuple[MisicModel | TableModel, Program, Output]:
    """The prediction as a table, if that is small or there is a link, or else as Mišić's model."""
    (predicted,) = task.objective.formula.outputs
    size, worthwhile = table_size(problem), min(rows, _ENTRIES_PER_NODE) * len(problem.forest.split)
    if predicted.is_linear and size > min(worthwhile, _LARGEST_TABLE):
        trees = MisicModel(problem)
        magnitude = objective_magnitude(trees, is_maximised=False)
        output = Output(magnitude, -row_top(problem, 0, -1.0), row_top(problem, 0))
        return trees, trees.program(), output
    if size > _LARGEST_TABLE:
        remedy = "pass raw=True to embed the sum, and state your limits on that score"
        raise InputError(
            "This model's prediction is a nonlinear function of its trees' sum, so it is embedded "
            f"as a table, and these inputs would give that over {_LARGEST_TABLE:,} entries. Free "
            f"fewer inputs, or {'embed each member on its own' if predicted.is_blend else remedy}."
        )
    table = TableModel(problem, lambda scores: output_at(task.layout, predicted, scores))
    program = table.program()
    magnitude = table_magnitude(program, problem, is_linked=not predicted.is_linear)
    return table, program, Output(magnitude, table.values.min(), table.values.max())


def _stated(accuracy: Accuracy, **tolerances: Any) -> Accuracy:
    """The accuracy with those tolerances that the user has given."""
    for name, value in tolerances.items():
        if value is not None:
            if not (is_number(value) and 0 < value < 0.5):
                raise InputError(f"`{name}_tolerance` must be between 0 and 0.5, not {value!r}.")
            accuracy = accuracy._replace(**{name: float(value)})  # type: ignore[arg-type]
    return accuracy
