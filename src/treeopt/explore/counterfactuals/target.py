"""One set of constraints on the opened cells, and the ways to meet it within a budget."""

import math
from dataclasses import replace

import numpy as np

from treeopt.compiler.formulas import Formula
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import WIDEST_TIE
from treeopt.problem.cells import cell_features
from treeopt.problem.edit import Variant
from treeopt.problem.solver import Solver
from treeopt.problem.structure import Points
from treeopt.search import Search
from treeopt.search.within import Within
from treeopt.solve.answers import Answer, meets
from treeopt.solve.objectives import Objective
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.task import Task

_PULLING_GAP = 0.25  # It only breaks ties, so it needs no proof.


class Target:
    """A task that has no objective, and whose rows are constant within each cell."""

    def __init__(self, task: Task, solver: Solver, is_sum: bool) -> None:
        """With `is_sum` an input costs the sum of its cells' costs, and otherwise the greatest."""
        prepared = PreparedTask(task, solver)
        self._task, self._solver, self._problem = task, prepared.solver, prepared.problem
        self.within: Within | None = None  # solves many rows at once, if they are easy
        if isinstance(prepared.solver, Search) and prepared.is_plain and task.requirements:
            self.within = Within(self._problem, is_sum, prepared.solver)

    def solve(self, run: Run, cost: np.ndarray, limit: float = math.inf) -> Answer:
        """The cells that cost least in all, if within the limit. The answer has no value."""
        is_open = cost < np.inf
        problem = Variant(is_open, offset=np.where(is_open, -cost, 0.0)).applied_to(self._problem)
        if problem is None:
            return Answer(Status.INFEASIBLE, math.nan, math.inf)
        # No formula says what cells cost. The worst value leaves the answer its solver's bound.
        objective = Objective(Formula({}, math.inf), -1.0, Formula({}))
        task = replace(self._task, objective=objective, problem=problem)
        run = replace(run, cutoff=-limit * (1 + WIDEST_TIE) - WIDEST_TIE * (limit == 0))
        return PreparedTask(task, self._solver).solve(run)

    def is_met(self, points: Points) -> np.ndarray:
        """Whether each input meets the constraints, by the models' own `predict`."""
        task, is_met = self._task, np.ones(len(points.x), bool)
        size = 1 if task.adversaries else max(len(is_met), 1)
        for start in range(0, len(is_met), size):
            some = slice(start, start + size)
            evaluator = task.evaluator(Points(points.cell[some], points.x[some]))
            for requirement in task.requirements:
                worst = evaluator.lowest(requirement.formula)
                is_met[some] &= meets(worst, requirement, np.zeros(1))[1]
        return is_met

    def pulled_back(
        self, run: Run, cell: np.ndarray, cost: np.ndarray, plain: np.ndarray
    ) -> np.ndarray:
        """For some inputs, cells of no greater `cost` that are also cheap by `plain` costs."""
        cell = cell.copy()
        rows, limits = self._problem.rows, self._task.row_limits
        # Local search knows no softmax, and cannot move two dummies of one category at once.
        if self.within and not rows.softmax and not self._task.layout.relations:
            # The rows allow for the models' rounding, and these inputs keep clear of it.
            rounding = [0.0, *(limit.for_link + limit.for_sums for limit in limits)]
            self.within.pull_back(cell, cost, plain, 2 * np.array(rounding))
            return cell
        feature, run = cell_features(self._problem.cells), replace(run, gap=_PULLING_GAP)
        for own, costs, plain_costs in zip(cell, cost, plain, strict=True):
            found = self.solve(run, np.where(costs <= costs[own][feature], plain_costs, np.inf))
            if found.status == Status.INTERRUPTED:
                raise KeyboardInterrupt
            own[:] = own if found.point is None else found.point.cell
        return cell
