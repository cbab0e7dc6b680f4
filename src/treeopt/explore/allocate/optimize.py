"""One decision for each of many rows, under limits on their totals."""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from treeopt.core.run import Status
from treeopt.errors import InputError, NoSolutionError, SolverError
from treeopt.explore.allocate.offers import Offers
from treeopt.explore.allocate.plan import Plan, totals_frame
from treeopt.explore.allocate.rows import RowProblem
from treeopt.explore.allocate.search import PlanSearch
from treeopt.explore.allocate.totals import row_objective, sides_of, split_constraints
from treeopt.explore.chunks.contexts import Contexts
from treeopt.explore.chunks.pool import Pool
from treeopt.explore.series import Series, Stopped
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

    It is quickest where the chosen features have at most 10,000 combinations of cells, and none is
    derived or has a `tolerance`. Otherwise `solver` solves each row several times.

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
        arguments = series.arguments
        expression = as_expression(objective, arguments.pop("output", None))
        expression = row_objective(expression, Table(contexts, "contexts").n_rows)
        own, budgets = split_constraints(as_constraints(arguments.pop("constraints", ())))
        uses, sides = [budget.use for budget in budgets], sides_of(budgets)
        read = partial(read_statement, expression, sense, **arguments, constraints=own, also=uses)
        given = Contexts(contexts, columns, prefix, read)
        if not len(given.decided):
            raise InputError(
                "`contexts` fixes every feature, so there is nothing to allocate. Leave out the "
                "columns that are to be chosen."
            )
        rows = RowProblem(given.task, expression, sides, given.held)
        series.check_solver(rows.formulas)
        series.prepare(rows.task)  # Constraints that leave no row an input are an error.
        pool = Pool(series, given, n_jobs, options.get("threads"))
        search = series.search = PlanSearch(series, series.goal, rows, given, sides)
        search.run(Offers(series, rows, given, pool))
    if search is None or (checked := search.incumbent.plan) is None:
        series.finish(None)
        raise _no_plan(series.status)
    status, goal = search.status or series.status, given.task.objective
    gap = 0.0 if status == Status.OPTIMAL else goal.sign * (search.bound - search.incumbent.gain)
    codes, value = np.full(given.n_rows, CODES[status]), math.fsum(checked.value)
    frame = given.frame(AnswerTable(codes, checked.value, checked.value + gap, checked.tidy))
    totals = totals_frame(budgets, sides, checked.criteria, goal.sign * search.weights)
    return series.finish(Plan(value, value + gap, status, goal.sense, totals, frame))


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
