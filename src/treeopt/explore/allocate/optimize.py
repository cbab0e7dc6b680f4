"""One decision for each of many rows, under limits on their totals."""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from treeopt.core.arguments import as_names
from treeopt.core.run import Status
from treeopt.errors import NoSolutionError, SolverError
from treeopt.explore.allocate.offers import Offers, Stopped
from treeopt.explore.allocate.plan import Plan, totals_frame
from treeopt.explore.allocate.rows import RowProblem
from treeopt.explore.allocate.search import PlanSearch
from treeopt.explore.allocate.totals import row_objective, sides_of, split_constraints
from treeopt.explore.frames import answer_frame, input_labels
from treeopt.explore.many.contexts import Contexts
from treeopt.explore.many.optimize import share_cores
from treeopt.explore.series import Series
from treeopt.explore.table import CODES, AnswerTable
from treeopt.expressions.functions import as_constraints, as_expression
from treeopt.model.table import Table
from treeopt.solve.options import Options
from treeopt.solve.task import read_statement


def allocate(
    objective: Any,
    contexts: Any,
    sense: str | None = None,
    *,
    columns: Sequence[Hashable] | None = None,
    n_jobs: int | None = None,
    prefix: str = "",
    **options: Unpack[Options],
) -> Plan:
    """Choose an input for each row of a table, so that the sum of their objectives is best.

    A constraint on a `total` ties the rows together. Any other holds for each row.

    Parameters
    ----------
    objective : fitted model, Ensemble or expression
        That of one row.
    contexts, sense, columns, n_jobs, prefix
        As in `optimize_many`.
    **options
        Those of `optimize`. `time_limit`, `gap` and `absolute_gap` apply to the whole plan.

    Returns
    -------
    Plan

    Raises
    ------
    InfeasibleError
        If a row has no feasible input, or no plan meets the totals. For one total that is out of
        reach, `best` is the nearest that can be reached.
    NoSolutionError
        If a limit comes before any feasible plan.
    Interrupted
        On Ctrl-C. Its `result` is the best plan so far.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> tree = DecisionTreeRegressor().fit(X, [1, 2, 3, 7])
    >>> plan = allocate(tree, [[0], [1]], columns=[0], data=X, constraints=total(feature(1)) <= 1)
    >>> plan.value, plan.to_frame()["value"].tolist()
    (8.0, [1.0, 7.0])
    """
    series, search = _PlanSeries(options), None
    with series.working(), suppress(Stopped):
        given, arguments = Table(contexts, "contexts"), series.arguments
        keys = given.names if columns is None else as_names(columns)
        expression = as_expression(objective, arguments.pop("output", None))
        expression = row_objective(expression, given.n_rows)
        own, budgets = split_constraints(as_constraints(arguments.pop("constraints", ())))
        uses, sides = [budget.use for budget in budgets], sides_of(budgets)
        statement = read_statement(
            expression, sense, **arguments, constraints=own, also=uses, held=(given, keys)
        )
        read = Contexts(given, keys, statement.space)
        task = statement._replace(limits=read.opened(statement.limits)).task()
        read.check(task.layout, statement.limits)
        rows = RowProblem(task, expression, sides, read.held)
        series.prepare(rows.task)  # Constraints that leave no row an input are an error.
        names = (statement.space.names[index] for index in rows.decided)
        input_labels(names, AnswerTable.blank(0, 0).columns(), prefix)
        index = contexts.index if isinstance(contexts, pd.DataFrame) else pd.RangeIndex(read.n_rows)
        search = series.search = PlanSearch(series, series.goal, rows, read, sides)
        jobs = share_cores(series.run, n_jobs, options.get("threads"))
        search.run(Offers(series, rows, read, index, jobs))
    if search is None or (checked := search.incumbent.plan) is None:
        series.finish(None)
        raise _no_plan(series.status)
    status, sign = search.status or series.status, task.objective.sign
    room = 0.0 if status == Status.OPTIMAL else sign * (search.bound - search.incumbent.gain)
    codes, value = np.full(read.n_rows, CODES[status]), math.fsum(checked.value)
    about = AnswerTable(codes, checked.value, checked.value + room, checked.tidy).columns()
    features, kinds = statement.space.features, task.layout.kinds
    frame = answer_frame(about, features, kinds, checked.tidy, prefix, rows.decided).set_axis(index)
    totals = totals_frame(budgets, sides, checked.criteria, sign * search.weights)
    return series.finish(Plan(value, value + room, status, task.objective.sense, totals, frame))


class _PlanSeries(Series):
    """Solves each row exactly, since the user's gaps are those of the plan: `goal`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.goal, self.run = self.run, replace(self.run, gap=0.0, absolute_gap=0.0)
        self.search: PlanSearch | None = None

    def show(self, fraction: float, text: str) -> None:
        super().show(fraction, f"{self.search.describe()}; {text}" if self.search else text)


def _no_plan(status: Status) -> Exception:
    if status == Status.FEASIBLE:
        return SolverError(
            "No plan was found that meets the totals by the models' own arithmetic, though some "
            "come within its rounding. Allow a window around the target."
        )
    return NoSolutionError(
        f"The {status.replace('_', ' ')} came before any plan that meets the constraints was "
        "found. Raise that limit, or loosen the constraints."
    )
