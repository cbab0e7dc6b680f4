"""One solve: hands out branches to one thread or several, and watches the limits."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from treeopt.core.jit import optional_kernels
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import ANSWER_FEASIBILITY, holds
from treeopt.problem.forest import evaluate
from treeopt.problem.solver import Outcome, Starts, allowed_only
from treeopt.problem.structure import Points
from treeopt.search.frontier import Budget, Expansion
from treeopt.search.grid import Grid
from treeopt.search.iterated import IteratedLocalSearch
from treeopt.search.prepared import Prepared
from treeopt.search.state import SearchState
from treeopt.search.strategy import Job, Strategy

# In microseconds of work. Most solves are over before threads or the given starts pay off.
_THREADS_AFTER, _STARTS_AFTER = 3_000.0, 2_000_000.0
_BEST_STARTS = 5  # Local search begins from so many of the starts.
# A branch is searched for this share of the work so far, within these limits. That is long enough
# to hide the cost of Python, and short enough to keep the order close to best bound first.
_BUDGET_SHARE, _LEAST_BUDGET, _MOST_BUDGET = 0.25, 1_000.0, 10_000.0


class Engine:
    """`_turn` guards the strategy and the counts; branches are expanded outside it."""

    def __init__(
        self,
        prepared: Prepared,
        run: Run,
        starts: Starts | None,
        node_limit: float,
        memory_limit: float,
    ) -> None:
        self._run, self._starts, self._node_limit = run, starts, min(node_limit, 2**62)
        self._shared = SearchState(prepared, run, memory_limit)
        self._shared.find_first_input()
        self._shared.complete_root()
        self._strategy = Strategy(self._shared)
        self._grid: Grid | None = None  # until the search has taken as much work as it would
        self._is_tabulated = False
        if len(prepared.axes.links) and prepared.standard.is_unconstrained:
            grid = Grid(self._shared.incumbent.problem, memory_limit)
            self._grid = grid if grid.work < np.inf else None
        self._turn = threading.Condition()
        self._status: Status | None = None
        self._nodes = self._promised_nodes = 0  # done, and in the budgets of running expansions

    def solve(self) -> Outcome:
        run, iterated = self._run, IteratedLocalSearch(self._shared)
        helpers: list[Future[None]] = []
        n_helpers = self._shared.memory.threads - 1
        with ThreadPoolExecutor(max(n_helpers, 1)) as pool:
            try:
                while self._step():
                    work = self._strategy.work
                    if work > _STARTS_AFTER or 4 * run.clock.elapsed > run.clock.time_limit:
                        self._try_starts()
                    iterated.keep_up(work / (1 + len(helpers)))
                    if work > _THREADS_AFTER and not helpers:
                        helpers = [pool.submit(self._help) for _ in range(n_helpers)]
                    if self._grid is not None and work > self._grid.work:
                        self._try_grid(self._grid)
                    if run.progress.due:
                        run.show(*self._value_and_bound(), self._nodes)
                if self._status == Status.MEMORY_LIMIT and self._grid is not None:
                    self._try_grid(self._grid)
            except KeyboardInterrupt:
                self._status = Status.INTERRUPTED
            finally:
                self._stop()
        for helper in helpers:
            helper.result()
        return self._outcome()

    def _outcome(self) -> Outcome:
        status = self._status or Status.INTERRUPTED
        is_answered = status == Status.GAP_LIMIT and self._run.first_feasible
        if status not in (Status.OPTIMAL, Status.INTERRUPTED) and not is_answered:
            self._try_starts()
        point, value, accuracy = self._shared.incumbent.answer()
        bound = self._value_and_bound()[1]
        if status != Status.INTERRUPTED and self._is_finished():
            status = Status.OPTIMAL if point else Status.INFEASIBLE
            bound = value if point else bound
        return Outcome(status, point, value, max(value, bound), self._nodes, accuracy=accuracy)

    def _help(self) -> None:
        try:
            while self._step():
                pass
        finally:
            self._stop()

    def _stop(self) -> None:
        with self._turn:
            self._status = self._status or Status.INTERRUPTED
            self._turn.notify_all()

    def _step(self) -> bool:
        """Expand one branch, or wait for one; false once the search is over."""
        with self._turn:
            budget = self._budget()
            job = None if self._is_over() or budget.nodes <= 0 else self._take()
            if job is None:
                if not self._is_over():
                    self._turn.wait(0.05)
                return self._status is None
            self._promised_nodes += budget.nodes
        expansion = self._expand(job, budget)
        with self._turn:
            self._promised_nodes -= budget.nodes
            if expansion is not None:
                self._nodes += expansion.nodes
                self._strategy.give(job, expansion)
            self._turn.notify_all()
        return True

    def _take(self) -> Job | None:
        with optional_kernels(self._may_compile):  # those that set up the cuts
            return self._strategy.take()
        return self._strategy.take()

    def _expand(self, job: Job, budget: Budget) -> Expansion | None:
        """None if the cuts lack a kernel. The branch then stays in their bound, as it is busy."""
        if job.frontier is not job.portfolio.cuts:
            return job.branch.expand(budget)
        with optional_kernels(self._may_compile):
            return job.branch.expand(budget)
        return None

    def _may_compile(self) -> bool:
        return self._status is None and self._run.has_time_to_compile()

    def _budget(self) -> Budget:
        """The next expansion's work, and one thread's share of the nodes that are left."""
        work = min(max(_BUDGET_SHARE * self._strategy.work, _LEAST_BUDGET), _MOST_BUDGET)
        left = self._node_limit - self._nodes - self._promised_nodes
        return Budget(work, int(-(-left // self._run.threads)))

    def _is_finished(self) -> bool:
        return self._is_tabulated or self._strategy.is_finished()

    def _is_over(self) -> bool:
        run = self._run
        if self._status is None:
            if self._is_finished():
                self._status = Status.OPTIMAL
            elif run.clock.expired:
                self._status = Status.TIME_LIMIT
            elif self._nodes >= self._node_limit:
                self._status = Status.NODE_LIMIT
            elif self._strategy.is_out_of_memory():
                self._status = Status.MEMORY_LIMIT
            elif run.accepts_gap and run.is_close(*self._value_and_bound()):
                self._status = Status.GAP_LIMIT
        return self._status is not None

    def _value_and_bound(self) -> tuple[float, float]:
        """A branch's bound covers only the inputs that beat the incumbent and the cutoff."""
        incumbent = self._shared.incumbent
        with self._turn:
            bound = -np.inf if self._is_finished() else self._strategy.bound()
        value = incumbent.to_original(incumbent.value)
        return value, max(value, incumbent.to_original(bound), self._run.cutoff)

    def _try_grid(self, grid: Grid) -> None:
        self._grid, cell, incumbent = None, None, self._shared.incumbent
        with optional_kernels(self._run.has_time_to_compile):
            cell = grid.best_cells(self._run, incumbent.tie)
        if cell is not None:
            incumbent.offer(Points(cell, np.zeros(len(cell))))
            self._is_tabulated = True

    def _try_starts(self) -> None:
        starts, self._starts, problem = self._starts, None, self._shared.problem
        if starts is None:
            return
        points = allowed_only(problem, starts())
        rows = evaluate(problem, points)
        sizes = np.abs(rows).max(axis=0, initial=0.0)
        feasible = np.flatnonzero(holds(rows, sizes, ANSWER_FEASIBILITY)[:, 1:].all(axis=1))
        count = 1 if self._run.clock.expired else _BEST_STARTS
        for best in feasible[np.argsort(-rows[feasible, 0])[:count]]:
            x = np.nan_to_num(points.x[best] - self._shared.terms.reference)
            self._shared.incumbent.offer(Points(points.cell[best].astype(np.int32), x))
