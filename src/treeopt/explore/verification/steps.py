"""Keeping the second input's value of a feature above the first's."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treeopt.core.run import Run
from treeopt.problem.edit import UNCHANGED, Variant, splits_from_runs, with_rows
from treeopt.problem.forest import restrict
from treeopt.problem.solver import Outcome, Outcomes, PreparedSolver, Solver, Starts
from treeopt.problem.structure import Points, Problem
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.task import Task


class Order(NamedTuple):
    """A feature and its copy, with their allowed cells from the lowest value to the highest."""

    features: tuple[int, int]
    cells: np.ndarray  # (2, values)

    @classmethod
    def of(cls, problem: Problem, feature: int, copy: int, ranks: np.ndarray | None) -> "Order":
        """`ranks` has the place of each label of an ordered category. Missing has no place."""
        start, low = problem.cells.start, problem.cells.low
        own = np.arange(start[feature], start[feature + 1])
        own = own[problem.allowed[own] & ~np.isnan(low[own])]
        if ranks is not None:
            own = own[ranks[low[own].astype(np.intp)].argsort()]
        return cls((feature, copy), np.array([own, own - start[feature] + start[copy]]))

    def within(self, problem: Problem) -> np.ndarray:
        """The problem's cells in which the first input has a higher value, the second a lower."""
        allowed, start = problem.allowed.copy(), problem.cells.start
        for feature in self.features:
            allowed[start[feature] : start[feature + 1]] = False
        allowed[self.cells[0, :-1]] = allowed[self.cells[1, 1:]] = True
        return allowed


def with_order(task: Task, order: Order, is_next: bool) -> Task:
    """The task with rows that keep the copy in a higher cell; if `is_next`, in the next one."""
    assert task.problem is not None
    apart = np.zeros(len(task.problem.allowed))
    apart[order.cells] = np.outer([-1, 1], np.arange(order.cells.shape[1]))
    signs = np.array([1.0, -1.0][: 1 + is_next])
    problem = restrict(task.problem, order.within(task.problem))
    return replace(task, problem=with_rows(problem, -signs, offset=np.outer(signs, apart)))


class PreparedSteps(PreparedTask):
    """A task in which the copy of a number, which has no slope, is in the next cell up.

    That needs no row: a split of the copy is a split of the feature itself, one cell lower. In a
    tree of differences, only the leaves that touch a threshold are then other than 0.
    """

    def __init__(self, task: Task, solver: Solver, order: Order) -> None:
        assert task.problem is not None
        problem = restrict(task.problem, order.within(task.problem))
        super().__init__(replace(task, problem=problem), solver)
        self._order = order

    def _prepare(self, problem: Problem) -> PreparedSolver:
        (feature, copy), (lower, upper) = self._order
        splits, offset = problem.splits, problem.rows.offset.copy()
        split = np.arange(len(splits.feature)).repeat(np.diff(splits.start))
        is_moved = splits.feature[split] == copy
        first, end = (
            np.where(is_moved, lower[upper[1:].searchsorted(edge)], edge)
            for edge in (splits.first, splits.end)
        )
        features = np.where(splits.feature == copy, feature, splits.feature)
        offset[:, lower[:-1]] += offset[:, upper[1:]]
        offset[:, upper] = 0.0
        rows = problem.rows._replace(offset=offset)
        problem = problem._replace(splits=splits_from_runs(features, split, first, end), rows=rows)
        return _Stepped(super()._prepare(restrict(problem, problem.allowed)), self._order)


class _Stepped(NamedTuple):
    """Puts the copy, which the solver took no notice of, into its cell."""

    prepared: PreparedSolver
    order: Order

    def solve(
        self, run: Run, variant: Variant = UNCHANGED, starts: Starts | None = None
    ) -> Outcome:
        outcome = self.prepared.solve(run, variant, starts)
        if outcome.point is None:
            return outcome
        (feature, copy), (lower, upper) = self.order
        cell = outcome.point.cell.copy()
        cell[copy] = upper[lower.searchsorted(cell[feature]) + 1]
        return outcome._replace(point=outcome.point._replace(cell=cell))

    def solve_many(self, run: Run, features: np.ndarray, held: Points) -> Outcomes:
        return Outcomes.unproved(*held.cell.shape)
