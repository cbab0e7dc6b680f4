"""A fitted model as variables and constraints of the user's own Gurobi or SCIP model."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from treeopt import adapters
from treeopt.adapters import Fitted
from treeopt.ensemble import Output
from treeopt.errors import InputError, NoSolutionError
from treeopt.expressions import Expression, prediction
from treeopt.formulation.affine import gather, split_constant
from treeopt.formulation.hosts import Host, Linear, host_of
from treeopt.formulation.inputs import Inputs, read_row, split_rows
from treeopt.formulation.margins import keep_margins
from treeopt.formulation.model import MisicModel, equilibrated
from treeopt.problem.space import Space
from treeopt.problem.spans import row_top
from treeopt.problem.structure import Points
from treeopt.ranges import Categories, Interval
from treeopt.result import Result
from treeopt.solvers.program import LinearRows, Program, stack
from treeopt.solving import Outcome, Status
from treeopt.task import Task, lay_out


def embed(
    solver_model: Any,
    model: Any,
    inputs: Any,
    *,
    data: Any = None,
    output: Hashable | None = None,
    raw: bool = False,
) -> "Embedding | Embeddings":
    """Add a variable to your own optimisation model that equals a fitted model's prediction.

    Each input keeps a small margin from the thresholds, so that `predict` on the solver's values
    gives the variable's value. The margin follows from the solver's tolerances and the variables'
    bounds: set both first. Nothing else in your model is touched, its callback included.

    Parameters
    ----------
    solver_model : gurobipy.Model or pyscipopt.Model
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
        Embed the score before the link, such as the log-odds. A model with a link requires it.

    Returns
    -------
    Embedding, or Embeddings for several rows

    Warns
    -----
    UserWarning
        If two thresholds are so close that the inputs between them had to be left out.
    """
    host = host_of(solver_model)
    if isinstance(model, Expression):
        raise InputError("embed takes a fitted model. Write arithmetic on its `output` variable.")
    fitted, output = _linear_output(adapters.read(model, data), output, raw)
    space = Space([(model, fitted)])
    rows, is_batch = split_rows(inputs, space)
    objective = prediction(model, output)
    # Every row is checked before the first is added, so an error leaves the model as it was.
    parts = [Embedding(host, space, objective, read_row(row, space, host)) for row in rows]
    _warn_of_exclusions(parts)
    for part in parts:
        part._attach()
    return Embeddings(parts, host.vector([part.output for part in parts])) if is_batch else parts[0]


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
        The prediction.
    margins : dict
        ``{feature: distance}`` that each variable input keeps from the thresholds.
    excluded : dict
        ``{feature: [Interval, ...]}`` that are too narrow for those margins, and cannot be chosen.
    """

    output: Any

    def __init__(self, host: Host, space: Space, objective: Expression, inputs: Inputs) -> None:
        self._host, self._inputs = host, inputs
        layout = lay_out(space, inputs.limits, [objective], [])
        self._task = Task.state(layout, objective, "max", [])
        problem, margins, excluded = keep_margins(self._task, inputs.numbers, host)
        self.margins = {space.names[index]: margin for index, margin in margins.items()}
        self.excluded = {space.names[index]: cells for index, cells in excluded.items()}
        self._model = MisicModel(problem)

    def decode(self) -> EmbeddedSolution:
        """After the solve, this row's input and ranges in the best solution."""
        values = self._host.values(self._columns)
        if values is None:
            raise NoSolutionError(
                "The solver has no solution yet. Solve first, and check its status."
            )
        cell, x = self._model.decode(values)
        answer = self._task.decode(Outcome(Status.FEASIBLE, Points(cell, x), 0.0, np.inf))
        ranges = Result(self._task, answer, "external", {}).ranges
        space = self._task.layout.space
        for feature, number in self._inputs.numbers.items():
            variables, coefficients, constant = number.total
            value = float(constant + self._host.values(variables) @ np.array(coefficients))
            value = float(
                np.clip(round(value) if number.is_integer else value, number.low, number.high)
            )
            span = ranges[space.names[feature]]
            assert isinstance(span, Interval)
            x[feature] = np.clip(value, span.low, span.high) + 0.0
            if x[feature] != value:
                warnings.warn(
                    f"The solver's value {value!r} of {space.names[feature]!r} is across a "
                    f"threshold from the range that it chose. Use {float(x[feature])!r}, as in `x`.",
                    stacklevel=2,
                )
        labelled = dict(zip(space.names, self._task.layout.decoded(x), strict=True))
        to_input = space.models[0][1].to_input
        return EmbeddedSolution(answer.value, labelled, ranges, lambda: to_input(x[None]))

    def _attach(self) -> None:
        """Add the columns and rows. The output takes the place of the forms' constant column."""
        model, program = self._model, self._model.program()
        totals, ties = self._ties()
        gains = np.append(program.objective, -1.0)[None]
        level = np.array([-program.constant])
        own = Program(
            np.zeros(model.width),
            0.0,
            *stack(
                [
                    _widened(program.rows, model.width),
                    equilibrated(LinearRows(sparse.csr_array(gains), level, level)),
                ]
            ),
            low=np.append(program.low, -row_top(model.problem, 0, -1.0)),
            high=np.append(program.high, row_top(model.problem, 0)),
            integer=np.append(program.integer, False),
        )
        self._columns = self._host.add_columns(own)
        self.output = self._columns[-1]

        # Each tie becomes low <= input - form <= high.
        forms, constant = split_constant(ties.matrix)
        constant = constant - [total.constant for total in totals]
        variables = [variable for total in totals for variable in total.variables]
        row = np.repeat(np.arange(len(totals)), [len(total.variables) for total in totals])
        coefficients = [value for total in totals for value in total.coefficients]
        shape = (len(totals), model.width + len(variables))
        inputs = gather(shape, row, model.width + np.arange(len(variables)), coefficients)
        tied = _widened(LinearRows(-forms, ties.low + constant, ties.high + constant), shape[1])
        rows = stack([_widened(own.rows, shape[1]), tied._replace(matrix=tied.matrix + inputs)])
        self._host.add_rows(self._columns + variables, rows)

    def _ties(self) -> tuple[list[Linear], LinearRows]:
        """Inputs of the user's, each with a form of the binaries and limits on their difference."""
        choices, cells = self._model.choices, self._model.problem.cells
        low, high = cells.low[choices.cell], cells.high[choices.cell]
        ties = []
        for feature, number in self._inputs.numbers.items():
            option = np.arange(choices.start[feature], choices.start[feature + 1])
            for end, limits in ((low[option], (0.0, np.inf)), (high[option], (-np.inf, 0.0))):
                if np.isfinite(end).all():
                    ties.append((number.total, option, end, limits))
        for feature, switches in self._inputs.switches.items():
            option = np.arange(choices.start[feature], choices.start[feature + 1])
            for value, binary in switches:
                is_value = np.isnan(low[option]) if np.isnan(value) else low[option] == value
                ties.append((binary, option[is_value], np.ones(is_value.sum()), (0.0, 0.0)))
        totals, options, weights, limits = zip(*ties, strict=True) if ties else ((),) * 4
        row = np.repeat(np.arange(len(ties)), list(map(len, options)))
        entries = (np.concatenate([np.empty(0), *part]) for part in (options, weights))
        forms = gather((len(ties), len(low)), row, *entries) @ self._model.indicators
        return list(totals), LinearRows(forms, *np.reshape(limits, (-1, 2)).T)


class Embeddings(Sequence[Embedding]):
    """One `Embedding` for each row.

    Attributes
    ----------
    output : gurobipy.MVar or pyscipopt.MatrixVariable
        The rows' predictions.
    """

    def __init__(self, parts: list[Embedding], output: Any) -> None:
        self._parts, self.output = parts, output

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: Any) -> Any:
        return self._parts[index]

    def decode(self) -> list[EmbeddedSolution]:
        """After the solve, each row's input and ranges in the best solution."""
        return [part.decode() for part in self._parts]


def _widened(rows: LinearRows, width: int) -> LinearRows:
    matrix = rows.matrix
    arrays = (matrix.data, matrix.indices, matrix.indptr)
    return rows._replace(matrix=sparse.csr_array(arrays, shape=(matrix.shape[0], width)))


def _linear_output(fitted: Fitted, output: Hashable | None, raw: bool) -> tuple[Fitted, Hashable]:
    """The model and output to embed: the ones given, or a model that predicts their score."""
    ensemble = fitted.ensemble
    chosen = ensemble.outputs[ensemble.output_index(output)]
    if chosen.link is None and chosen.softmax is None:
        return fitted, output
    if not raw:
        raise InputError(
            "This model's prediction is a nonlinear function of its trees' sum. Pass raw=True to "
            "embed that sum, the score, and state your limits on it."
        )
    weights = (
        chosen.weights if chosen.softmax is None else np.eye(len(ensemble.base))[chosen.softmax]
    )
    score = replace(ensemble, outputs=(Output(weights),), classes=None, decision=None)
    return fitted._replace(ensemble=score, predict=score.predict_encoded), None


def _warn_of_exclusions(parts: list[Embedding]) -> None:
    spans = {
        (name, span): None
        for part in parts
        for name, some in part.excluded.items()
        for span in some
    }
    if spans:
        name, span = next(iter(spans))
        warnings.warn(
            f"{len(spans)} range(s) between close thresholds are too narrow for the solver's "
            f"tolerances and cannot be chosen, such as {span} for {name!r}; see `excluded`. To keep "
            "them, tighten the variables' bounds or the solver's tolerances before embedding.",
            stacklevel=3,
        )
