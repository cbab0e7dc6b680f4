"""A task that is ready to be solved again and again, under other bounds and limits."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.formulas import Formula
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import SOLVER_FEASIBILITY, SUM_ROUNDING
from treeopt.errors import SolverError
from treeopt.mip.model import refuse_softmax
from treeopt.mip.solver import MipSolver
from treeopt.problem.bounds import far_cells, row_range
from treeopt.problem.cells import cell_features, locate
from treeopt.problem.edit import Variant
from treeopt.problem.forest import evaluate
from treeopt.problem.solver import PreparedSolver, Solver
from treeopt.problem.structure import Points, Problem
from treeopt.search import Search
from treeopt.solve.answers import NO_FEATURES, Answer, Checked, as_answer, check_one, check_points
from treeopt.solve.change import ChangeSolver
from treeopt.solve.corrections import Corrections
from treeopt.solve.far_ends import ScaleByScale
from treeopt.solve.nonlinear.solver import NonlinearSolver
from treeopt.solve.options import Auto
from treeopt.solve.outliers import WithoutOutliers, check_accuracy, has_outliers
from treeopt.solve.product import ProductSolver
from treeopt.solve.robust import RobustSolver
from treeopt.solve.starts import best_rows
from treeopt.solve.task import Task

_MOST_SOLVES = 80
_MOST_LATE_SOLVES = 1  # after the time limit, when a solver only tries the rows of `data`


class Held(NamedTuple):
    """Some features, and the encoded values that they are held at."""

    features: np.ndarray  # (held,)
    values: np.ndarray  # (held,), or (solves, held) for `solve_many`


class Answers(NamedTuple):
    """Many answers, in the user's units."""

    is_done: np.ndarray  # (solves,) bool: proved and checked. `solve` can deal with the others.
    value: np.ndarray  # (solves,) NaN if there is no feasible input
    x: np.ndarray  # (solves, features) encoded; NaN likewise


class PreparedTask:
    """A task with its solver. Every answer meets the constraints by the models' own `predict`.

    Arguments and answers are in the user's units. `problem` and `engine` are the level below, in
    the solver's units and with no checks; `decode` brings their points back.
    """

    def __init__(self, task: Task, solver: Solver) -> None:
        if isinstance(solver, Auto) and task.problem is not None:
            solver = solver.choose(task.problem)
        # A wrapper may settle some solves of a series without the solver, which would refuse late.
        if isinstance(solver, MipSolver) and task.problem is not None and task.problem.rows.softmax:
            refuse_softmax()
        self.task, self.solver = task, solver

    @property
    def problem(self) -> Problem:
        """The task's problem, which must exist. Its cells are finite if it `is_plain`."""
        return self.task.units.problem

    @cached_property
    def engine(self) -> PreparedSolver:
        """Maximises row 0 of variants of `problem`."""
        return self._prepare(self.problem)

    @cached_property
    def is_plain(self) -> bool:
        """Linear, and without tolerances, far bounds or outliers: `problem` tells the answer."""
        if self.task.adversaries is not None or self.problem.rows.operations:
            return False
        return not (
            len(far_cells(self.problem, self.task.units.sizes)) or has_outliers(self.problem)
        )

    def solve(
        self,
        run: Run,
        *,
        allowed: np.ndarray | None = None,
        held: Held | None = None,
        limits: Mapping[Any, float] | None = None,
        past: Points | None = None,
        beat: Points | None = None,
    ) -> Answer:
        """The best input, or with `run.first_feasible` any.

        Parameters
        ----------
        allowed : bool array of shape (cells,), optional
            The cells to keep.
        held : Held, optional
        limits : dict, optional
            Other numbers for the right sides of the task's movable constraints; see `Task.state`.
        past : Points, optional
            An answer's point that `limits` are meant to rule out. The allowance for the models'
            rounding would let it in again, at the cost of another solve.
        beat : Points, optional
            An answer's point. Only better inputs count, and "infeasible" means that there are none.
        """
        task = self.task
        if task.problem is None:
            return Answer(Status.INFEASIBLE, math.nan, -task.objective.sign * math.inf)
        variant = self._holding(allowed, held)
        if limits:
            task = task.with_limits(limits)
            variant = variant._replace(constant=self._constants(task, past))
        run = replace(run, to_user=task.objective.to_user)
        if beat is not None:
            run.cutoff = self.gain(beat)
        starts = None
        if task.layout.space.table is not None:
            starts = cache(partial(self._best_rows, variant, run))
        check = partial(self._check, task, variant.allowed, held)

        outcome = self.engine.solve(run, self.task.units.variant(variant), starts)
        corrections, late_solves = None, 0
        for _ in range(_MOST_SOLVES):
            check_accuracy(self.problem, outcome)
            if outcome.point is None:
                return as_answer(task, outcome, None)
            if (checked := check(outcome.point)).is_met.all():
                return as_answer(task, outcome, checked)
            corrections = corrections or self._corrections(task, variant)
            point = corrections.repaired(outcome.point, checked)
            if point is not None and (repaired := check(point)).is_met.all():
                return as_answer(task, outcome, repaired)
            late_solves += run.clock.expired
            if outcome.status == Status.INTERRUPTED or late_solves > _MOST_LATE_SOLVES:
                status = outcome.status
                status = status if status == Status.INTERRUPTED else Status.TIME_LIMIT
                return as_answer(task, outcome._replace(status=status), None)
            corrections.cut_off(outcome.point, checked)
            outcome = outcome.followed_by(
                self._prepare(corrections.problem).solve(run, starts=starts)
            )
        broken = task.subject(int(checked.is_met.argmin()))
        raise SolverError(
            f"No input was found that meets {broken} by the model's own arithmetic, though many "
            "come within its rounding. Allow a window around the target."
        )

    def solve_many(self, run: Run, held: Held) -> Answers:
        """Solve once for each row of held values, as far as that is quick."""
        problem, (features, values) = self.task.problem, held
        assert problem is not None
        cell = locate(problem.cells, features, values)
        is_open = ((cell >= 0) & problem.allowed[cell]).all(axis=1)
        x = np.full((len(values), len(problem.cells.integer)), np.nan)
        answers, rows = Answers(~is_open, np.full(len(values), np.nan), x), np.flatnonzero(is_open)
        if not len(rows) or not self.is_plain:
            return answers
        inputs = Points(cell[rows], self.task.units.to_solver(values[rows], features))
        outcomes = self.engine.solve_many(run, features, inputs)
        is_found = outcomes.is_proved & (outcomes.value > -np.inf)
        answers.is_done[rows], rows = outcomes.is_proved, rows[is_found]
        found = self.decode(outcomes.points.at(is_found), Held(features, values[rows]))
        for whole, part in zip(answers, found, strict=True):
            whole[rows] = part
        return answers

    def decode(self, points: Points, held: Held | None = None) -> Answers:
        """Tidy and check several points of `problem`, each with its row of any held values."""
        if not len(points.cell):
            return Answers(np.empty(0, bool), np.empty(0), np.empty(points.cell.shape))
        features = NO_FEATURES if held is None else held.features
        checked = check_points(self.task, self._to_user(points, held), held=features)
        value = np.where(is_done := checked.is_valid, checked.value, np.nan)
        return Answers(is_done, value, np.where(is_done[:, None], checked.points.x, np.nan))

    def gain(self, point: Points) -> float:
        """What `engine` makes of an answer's point."""
        cell = self._at_worst(point, self.task.objective.signed).cell
        points = Points(cell[None], self.task.units.to_solver(point.x)[None])
        return float(evaluate(self.problem, points)[0, 0])

    def __getstate__(self) -> dict[str, Any]:
        return {"task": self.task, "solver": self.solver}

    def _prepare(self, problem: Problem) -> PreparedSolver:
        task = self.task
        linear = task.layout.cancelling(WithoutOutliers(self.solver))
        solver: Solver = NonlinearSolver(linear)
        if isinstance(self.solver, Search):  # No other solver takes a softmax.
            solver = ProductSolver(solver)
        solver = ChangeSolver(solver)
        if task.adversaries is not None:
            solver = RobustSolver(solver, task.adversaries, task.units)
        return ScaleByScale(solver, task.units.sizes, task.close_ends).prepare(problem)

    def _holding(self, allowed: np.ndarray | None, held: Held | None) -> Variant:
        if held is None:
            return Variant(allowed)
        cells = self.task.problem.cells  # type: ignore[union-attr]
        own = locate(cells, *held)
        is_kept = ~np.isin(cell_features(cells), held.features)
        is_kept[own[own >= 0]] = True
        low, high = np.full((2, len(cells.integer)), [[-np.inf], [np.inf]])
        is_number = ~np.isnan(held.values)
        low[held.features[is_number]] = high[held.features[is_number]] = held.values[is_number]
        return Variant(is_kept if allowed is None else is_kept & allowed, low, high)

    def _constants(self, task: Task, past: Points | None) -> np.ndarray:
        """The rows' constants under a task's new limits, lowered so that they rule out `past`."""
        assert task.problem is not None
        constant = task.problem.rows.constant.copy()
        if past is None:
            return constant
        for row, (new, old) in enumerate(zip(task.requirements, self.task.requirements), 1):  # noqa: B905
            if new is old or not new.formula.outputs:
                continue
            if (value := evaluate(task.problem, self._at_worst(past, new.formula))[row]) >= 0:
                span = np.nan_to_num(np.ptp(row_range(task.problem, row)), posinf=0.0)
                spare = 10 * SOLVER_FEASIBILITY * span if self.is_plain else 0.0
                constant[row] -= value + spare + SUM_ROUNDING * abs(constant[row])
        return constant

    def _at_worst(self, point: Points, formula: Formula) -> Points:
        evaluator = self.task.evaluator(Points(point.cell[None], point.x[None]))
        return point._replace(cell=evaluator.lowest(formula).cell[0])

    def _corrections(self, task: Task, variant: Variant) -> Corrections:
        problem = self.task.units.variant(variant).applied_to(self.problem)
        assert problem is not None
        return Corrections(task, problem)

    def _check(
        self, task: Task, allowed: np.ndarray | None, held: Held | None, point: Points
    ) -> Checked:
        features = NO_FEATURES if held is None else held.features
        return check_one(task, self._to_user(point, held), allowed, features)

    def _to_user(self, points: Points, held: Held | None) -> Points:
        points = self.task.units.to_user(points)
        if held is not None:
            points.x[..., held.features] = held.values
        return points

    def _best_rows(self, variant: Variant, run: Run) -> Points:
        task = self.task
        problem = task.problem and variant.applied_to(task.problem)
        assert problem is not None
        rows = best_rows(task.layout.space, problem, run.clock)
        return rows._replace(x=task.units.to_solver(rows.x))
