"""The exact search for one subtree: its rounds, threads and limits."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from treeopt.core.run import Run, Status
from treeopt.optimal_tree.cache import CACHE_COLUMNS
from treeopt.optimal_tree.dataset import partition
from treeopt.optimal_tree.lanes import LANES
from treeopt.optimal_tree.nodes import Subtree, TreeProblem
from treeopt.optimal_tree.state import UNLIMITED
from treeopt.optimal_tree.worker import MOST_INTERVALS, Job, Worker

_WORK_PER_CALL = 5_000_000  # entries; some milliseconds between looks at the clock
_WORK_FOR_THREADS = 300_000  # entries in the points of a round, below which threads do not pay
_WORK_FOR_JOBS = 20_000_000  # rows times pairs of features, below which depth 2 is one job
_JOBS_PER_THREAD = 6
_BYTES_FOR_THREADS = 2**32  # each has an order, and perhaps weights, for each level
_CACHE_ENTRIES = (2**10, 2**20)  # at first and at most; an entry takes 160 bytes
_NO_CACHE = np.zeros((0, CACHE_COLUMNS), np.int64)

Watcher = Callable[[int, int], None]  # is told the best cost and a bound


class Exact:
    """Finds optimal subtrees until a limit is reached, which `stopped` then names."""

    def __init__(self, problem: TreeProblem, run: Run, work_limit: float = math.inf) -> None:
        self.problem = problem
        self.run = run
        self.work_left = work_limit
        self.stopped: Status | None = None
        self.opened = 0  # frames, as a count of nodes
        self.cache = _NO_CACHE
        self.pool = ThreadPoolExecutor(run.threads)

    def close(self) -> None:
        self.work_left = 0  # stops the threads, also after an error
        self.pool.shutdown()

    def should_stop(self) -> bool:
        if self.stopped is None and self.run.clock.expired:
            self.stopped = Status.TIME_LIMIT
        if self.stopped is None and self.work_left <= 0:
            self.stopped = Status.NODE_LIMIT
        return self.stopped is not None

    def solve(
        self, order: np.ndarray, depth: int, start: Subtree, watch: Watcher, splits: int = UNLIMITED
    ) -> Subtree:
        """The best tree of `depth`, at least 2, on these rows; `start` unless one is cheaper.

        If the problem limits the splits, then `splits` may tighten that limit.
        """
        problem = self.problem.breaking_ties() if depth == 2 else self.problem
        if self.problem.max_splits != UNLIMITED:
            problem = problem._replace(max_splits=min(splits, problem.max_splits))
        if self.should_stop() or order.shape[1] < 2 * problem.min_rows:
            return start
        if problem.cost(start) <= problem.floor(order):
            return start
        if depth > 3 and self.cache is _NO_CACHE:
            self.cache = np.zeros((_CACHE_ENTRIES[0], CACHE_COLUMNS), np.int64)
        search = _RootSearch(self, problem, order, depth, problem.cost(start), watch)
        try:
            search.run()
        except KeyboardInterrupt:
            self.stopped = Status.INTERRUPTED
        if search.nodes is None:
            return start
        tree = self.problem.grow(order, search.nodes, depth)
        return tree if depth == 2 else self._break_ties(tree, order)

    def _break_ties(self, tree: Subtree, order: np.ndarray) -> Subtree:
        """Solve the last two levels again, so that the threads' timing decides no tie there."""
        if not tree.sides or self.should_stop():
            return tree
        sides = []
        orders = partition(self.problem.data, order, tree.feature, tree.rank)
        for side, rows in zip(tree.sides, orders, strict=True):
            if side.height > 2:
                side = self._break_ties(side, rows)
            elif side.height:
                again = self.solve(rows, 2, side.as_leaf(), lambda *_: None, side.splits)
                side = side if self.stopped else again
            sides.append(side)
        return self.problem.join(tree, *sides)


class _RootSearch:
    """Rules out a root's split points in rounds. A round is divided into jobs for the threads."""

    def __init__(
        self,
        exact: Exact,
        problem: TreeProblem,
        order: np.ndarray,
        depth: int,
        budget: int,
        watch: Watcher,
    ) -> None:
        self.exact, self.problem, self.order, self.depth = exact, problem, order, depth
        self.watch = watch
        self.best = budget
        self.bound = 0
        self.nodes: np.ndarray | None = None  # of the best tree, as `state` lists them
        self._first_budget = budget  # of this round
        self._finder = -1  # the job of this round that found `nodes`
        self._lock = threading.Lock()
        self._workers: list[Worker] = []
        copies = max(_BYTES_FOR_THREADS // (order.nbytes * (depth - 1) * 2), 2)
        self._threads = min(exact.run.threads, copies)

    def run(self) -> None:
        features, rows = self.order.shape
        intervals = self._worker(0).intervals()
        large = rows * features**2 * self.problem.data.effort >= _WORK_FOR_JOBS
        if self.depth == 2 and rows >= self.problem.tables.least_rows:
            blocks = range(len(self.problem.tables.masks))
            self._run_round(self._divide(blocks, large), large, to_the_end=True)
        elif self.depth == 2 and not large:
            self._run_round([intervals], threaded=False, to_the_end=True)
        else:
            self._halve(intervals)

    def _halve(self, intervals: np.ndarray) -> None:
        """Halve every interval in each round, until none is left."""
        while len(intervals) and not self.exact.should_stop():
            sides = intervals["left"] + intervals["right"]
            offsets = intervals["left_offset"] + intervals["right_offset"]
            self.bound = int(np.maximum(sides, offsets).min()) + self.problem.split_cost
            if self.depth == 2:  # Its jobs steer the search, so they ignore the number of threads.
                size = min(max(len(intervals) // (4 * LANES), 1) * LANES, MOST_INTERVALS)
                threaded, jobs = True, _pieces(intervals, size)
            else:
                work = len(intervals) * self.order.size * len(self.order) ** (self.depth - 3)
                threaded = work * self.problem.data.effort >= _WORK_FOR_THREADS
                jobs = self._divide(intervals, threaded)
            intervals = np.concatenate(self._run_round(jobs, threaded, to_the_end=False))
        if not len(intervals):
            self.bound = self.best
        self._show()

    def _divide(self, whole: Job, threaded: bool) -> list[Job]:
        count = self._threads * _JOBS_PER_THREAD if threaded and self._threads > 1 else 1
        return _pieces(whole, min(-(-len(whole) // count), MOST_INTERVALS))

    def _worker(self, index: int) -> Worker:
        if index == len(self._workers):
            self._workers.append(Worker(self.problem, self.order, self.depth, self.exact.cache))
        return self._workers[index]

    def _run_round(self, jobs: list[Job], threaded: bool, to_the_end: bool) -> list[Job]:
        """Replace each job by what is left of it."""
        self._finder, self._first_budget = -1, self.best
        indices = iter(range(len(jobs)))
        threads = min(self._threads, len(jobs)) if threaded else 1
        if threads == 1:
            self._work(self._worker(0), jobs, indices, to_the_end, self._show)
            return jobs
        workers = [self._worker(index) for index in range(threads)]
        futures = [
            self.exact.pool.submit(self._work, worker, jobs, indices, to_the_end)
            for worker in workers
        ]
        while wait(futures, timeout=0.05).not_done:
            self._show()
        for future in futures:
            future.result()
        return jobs

    def _show(self) -> None:
        self.watch(self.best, self.bound)

    def _work(
        self,
        worker: Worker,
        jobs: list[Job],
        indices: Iterator[int],
        to_the_end: bool,
        show: Callable[[], None] | None = None,
    ) -> None:
        """One thread's loop: take the next job, and run it in slices between looks at the clock."""
        exact = self.exact
        for index in indices:
            worker.load(jobs[index], to_the_end)
            budget, done = self._first_budget, False
            while not done:
                if show:
                    show()
                if exact.should_stop():
                    return
                # The tree must not depend on timing, so a tie goes to the earlier job. At depth
                # 2 the budget also steers which points are tried, so jobs share it between rounds.
                with self._lock:
                    if self.depth > 2:
                        budget = min(budget, self.best + (index < self._finder))
                opened, work = worker.opened, worker.work
                allowed = int(min(_WORK_PER_CALL, exact.work_left))
                done, budget, nodes = worker.advance(budget, allowed, exact.cache)
                with self._lock:
                    if len(nodes) and (budget, index) < (self.best, self._finder):
                        self.best, self._finder, self.nodes = budget, index, nodes
                    exact.work_left -= worker.work - work
                    exact.opened += worker.opened - opened
                    if 0 < len(exact.cache) < min(exact.opened // 2, _CACHE_ENTRIES[1]):
                        exact.cache = np.tile(exact.cache, (4, 1))
            if not to_the_end:
                jobs[index] = worker.intervals()


def _pieces(whole: Job, size: int) -> list[Job]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]
