"""The nearest input for each of many rows, on cells that are laid out once.

A row's least cost lies between a lower and an upper bound. Each round asks, for all rows at once,
whether some budget between the two is enough. Budgets grow from 0 until an input is found, since a
small budget leaves few leaves to search.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treeopt.core.jit import lean_kernel
from treeopt.core.run import Run, Status
from treeopt.errors import SolverError
from treeopt.explore.counterfactuals.moves import Moves, Origins
from treeopt.explore.counterfactuals.question import Question
from treeopt.explore.counterfactuals.target import Target
from treeopt.explore.table import CODES, PENDING, AnswerTable
from treeopt.problem.solver import Solver
from treeopt.problem.structure import Points
from treeopt.search.within import Budgets
from treeopt.solve.task import Task

# A budget that fell short grows by these factors: if that was plain, and if it took a search.
_FAST_GROWTH, _GROWTH = 3.0, 1.5


class Bracket:
    """What is known of the least cost of each of some rows."""

    def __init__(self, cost: np.ndarray, n_targets: int, n_features: int, is_sum: bool) -> None:
        count, self.cost, self.is_sum = len(cost), cost, is_sum
        self.lower = np.zeros((count, n_targets))  # for each target
        self.upper = np.full(count, np.inf)  # the cost of the best input,
        self.cell = np.zeros((count, n_features), np.int32)  # its cells,
        self.target = np.zeros(count, np.intp)  # and the target that it meets

    @property
    def is_open(self) -> np.ndarray:
        return self.lower.min(axis=1) < self.upper

    def offer(self, rows: np.ndarray, target: int, cell: np.ndarray) -> np.ndarray:
        """Keep the inputs that are the best so far, and return what all of them cost."""
        parts = self.cost[rows[:, None], cell]
        total = parts.sum(axis=1) if self.is_sum else parts.max(axis=1)
        is_better = total < self.upper[rows]
        rows, cell = rows[is_better], cell[is_better]
        self.upper[rows], self.cell[rows], self.target[rows] = total[is_better], cell, target
        return total

    def next_cost(self, rows: np.ndarray, limit: np.ndarray) -> np.ndarray:
        """The least cost of a cell that is above each row's limit."""
        least = np.empty(len(rows))
        _find_next_costs(self.cost, rows, limit, least)
        return least

    def midway(self, rows: np.ndarray) -> np.ndarray:
        """A budget that is at least the lower bound, and less than the upper."""
        lower, upper = self.lower[rows].min(axis=1), self.upper[rows]
        middle = lower / 2 + upper / 2
        return np.where(middle < upper, middle, lower)


class Nearest:
    """Finds the nearest inputs that meet any one of some tasks, which share a layout."""

    def __init__(
        self, question: Question, moves: Moves, tasks: Sequence[Task], solver: Solver
    ) -> None:
        self._norm, self._is_sum = question.norm, question.norm < math.inf
        self._moves, self._has_slack = moves, question.has_slack
        self._targets = [Target(task, solver, self._is_sum) for task in tasks]
        self._n_features, weights = len(tasks[0].layout.cells.integer), question.term.step
        self._step = float(self._norm == 0 and (weights % 1 == 0).all())

    def solve(self, origins: Origins, run: Run, is_thorough: bool) -> AnswerTable:
        """Unless it `is_thorough`, the rows that are not easy are left pending."""
        cost = self._moves.costs(origins)
        bracket = Bracket(cost, len(self._targets), self._n_features, self._is_sum)
        table = AnswerTable.blank(*origins.values.shape)
        if all(target.within for target in self._targets):
            self._narrow_together(bracket, run)
            found = np.flatnonzero(bracket.upper < np.inf)
            bracket.upper[found[~self._write_inputs(bracket, found, origins, table, run)]] = np.inf
        is_open = bracket.is_open
        table.status[~is_open] = CODES[Status.OPTIMAL]
        for row in np.flatnonzero(is_open & is_thorough):
            rows, before = np.array([row]), bracket.upper[row]
            status = self._narrow_alone(bracket, rows, run)
            is_better = bracket.upper[row] < before
            if is_better and not self._write_inputs(bracket, rows, origins, table, run):
                raise SolverError(
                    "The model's own predict differs between two inputs that reach the same leaves "
                    "as treeopt read them, so no result is returned. Please report this."
                )
            table.status[row] = CODES[status]
            if status == Status.INTERRUPTED:
                table.status[table.status == PENDING] = CODES[status]
                break
        has_input, lower = bracket.upper < np.inf, np.minimum(bracket.lower.min(1), bracket.upper)
        table.value[has_input] = self._distance(bracket.upper[has_input])
        table.bound[lower < np.inf] = self._distance(lower[lower < np.inf])
        table.status[lower == np.inf] = CODES[Status.INFEASIBLE]
        return table

    def _distance(self, cost: np.ndarray) -> np.ndarray:
        return np.sqrt(cost) if self._norm == 2 else cost

    def _narrow_together(self, bracket: Bracket, run: Run) -> None:
        """Close the brackets of all rows that are easy, in rounds of compiled searches."""
        searchers = [
            target.within.searcher(1 / len(self._targets))
            for target in self._targets
            if target.within
        ]
        rows, power = np.arange(len(bracket.upper)), 1 + (self._norm == 2)
        trial, is_stuck = np.zeros(len(rows)), np.zeros(bracket.lower.shape, bool)
        while len(rows) and not run.clock.expired:
            work = np.zeros(len(trial))
            for target, searcher in enumerate(searchers):
                lower = bracket.lower[rows, target]
                is_asked = (lower <= trial[rows]) & (lower < bracket.upper[rows])
                asked = rows[is_asked & ~is_stuck[rows, target]]
                limit = np.minimum(trial[asked], bracket.upper[asked])
                found = searcher.search(Budgets(bracket.cost, asked, limit, self._step), run.clock)
                work[asked] += found.work
                is_stuck[asked, target] = ~found.is_proved
                cost = bracket.offer(asked[found.is_found], target, found.cell[found.is_found])
                if self._is_sum:
                    is_least = found.is_proved[found.is_found]
                    bracket.lower[asked[found.is_found][is_least], target] = cost[is_least]
                is_short = found.is_proved & ~found.is_found
                self._rule_out(bracket, asked[is_short], target, limit[is_short])
            rows = rows[bracket.is_open[rows] & ~is_stuck[rows].any(axis=1)]
            lower = bracket.lower[rows].min(axis=1)
            growth = np.where(work[rows] > 0, _GROWTH, _FAST_GROWTH) ** power
            grown = np.floor(lower * 1.3) if self._step else lower * growth
            if self._is_sum:
                grown = np.where(lower > 0, grown, bracket.next_cost(rows, lower))
            else:
                grown = np.where(bracket.upper[rows] < np.inf, bracket.midway(rows), grown)
            trial[rows] = grown

    def _rule_out(self, bracket: Bracket, rows: np.ndarray, target: int, limit: np.ndarray) -> None:
        """Note that no input within these limits meets a target."""
        if not self._is_sum:
            bracket.lower[rows, target] = bracket.next_cost(rows, limit)
            return
        # A budget that pays for the dearest cell in every feature is as good as none.
        is_ample = bracket.next_cost(rows, limit / self._n_features) == np.inf
        bracket.lower[rows, target] = np.where(is_ample, np.inf, limit + self._step)

    def _narrow_alone(self, bracket: Bracket, rows: np.ndarray, run: Run) -> Status:
        """Close one row's bracket by full solves, unless a limit comes first."""
        (row,), status = rows, Status.OPTIMAL
        cost, lower = bracket.cost[row], bracket.lower[row]
        while bracket.is_open[row]:
            ends = self._distance(np.array([bracket.upper[row], lower.min()]))
            if run.is_close(*-ends):
                return Status.GAP_LIMIT
            if not status.is_conclusive:
                return status
            if run.clock.expired:
                return Status.TIME_LIMIT
            target, limit = int(lower.argmin()), bracket.upper[rows]
            if self._is_sum:
                answer = self._targets[target].solve(self._on_costs(run), cost, limit[0])
            else:
                limit = bracket.midway(rows) if limit[0] < np.inf else limit
                within = np.where((cost <= limit) & (cost < np.inf), 0.0, np.inf)
                answer = self._targets[target].solve(replace(run, first_feasible=True), within)
            status = answer.status
            if answer.point is not None:
                spent = bracket.offer(rows, target, answer.point.cell[None])[0]
                if self._is_sum and status == Status.OPTIMAL:
                    lower[target] = spent
            if status == Status.INFEASIBLE:
                lower[target] = limit[0] if self._is_sum else bracket.next_cost(rows, limit)[0]
            elif self._is_sum and status != Status.OPTIMAL:
                lower[target] = max(lower[target], answer.bound)
                if status == Status.GAP_LIMIT and lower.argmin() == target:
                    return status
        return Status.OPTIMAL

    def _on_costs(self, run: Run) -> Run:
        """The run with gaps that hold for distances once they hold for costs."""
        return replace(run, absolute_gap=run.absolute_gap**2) if self._norm == 2 else run

    def _write_inputs(
        self, bracket: Bracket, rows: np.ndarray, origins: Origins, table: AnswerTable, run: Run
    ) -> np.ndarray:
        """Enter the best inputs of some rows in the table, and say which the models accept."""
        is_met = np.zeros(len(rows), bool)
        for index in np.unique(bracket.target[rows]).tolist():
            target, places = self._targets[index], np.flatnonzero(bracket.target[rows] == index)
            own = rows[places]
            choices = [bracket.cell[own]]
            if self._has_slack:
                plain = self._moves.costs(origins.at(own), is_plain=True)
                choices.insert(0, target.pulled_back(run, choices[0], bracket.cost[own], plain))
            for cell in choices:
                left = ~is_met[places]
                x = self._moves.inputs(origins.values[own[left]], cell[left])
                is_met[places[left]] = is_good = target.is_met(Points(cell[left], x))
                table.x[own[left][is_good]] = x[is_good, : table.x.shape[1]]
                bracket.offer(own[left][is_good], index, cell[left][is_good])
        return is_met


@lean_kernel
def _find_next_costs(
    cost: np.ndarray, rows: np.ndarray, limit: np.ndarray, least: np.ndarray
) -> None:
    for index in range(len(rows)):
        best, own, above = np.inf, cost[rows[index]], limit[index]
        for cell in range(len(own)):
            other = own[cell] if own[cell] > above else np.inf
            best = other if other < best else best
        least[index] = best
