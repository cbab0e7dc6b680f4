"""One thread's memory for the kernels, and the way in and out of it."""

import numpy as np

from treeopt.optimal_tree import frames
from treeopt.optimal_tree.cache import CACHED_TREE
from treeopt.optimal_tree.dataset import ROW
from treeopt.optimal_tree.lanes import LANES, Lanes, vectors
from treeopt.optimal_tree.nodes import TreeProblem
from treeopt.optimal_tree.state import (
    BEST,
    DEEP,
    END,
    FRAME,
    INTERVAL,
    OPENED,
    SWEEPS,
    TABLES,
    UNLIMITED,
    WORK,
    State,
)
from treeopt.optimal_tree.sweep import Sweep

MOST_INTERVALS = 128  # in one job of a deep search; a new queue can hold all their halves

Job = np.ndarray | range  # intervals of split points, or blocks of the tables


class Worker:
    """Searches for the best root of a tree on `order`, a few intervals at a time."""

    def __init__(
        self, problem: TreeProblem, order: np.ndarray, depth: int, cache: np.ndarray
    ) -> None:
        self._data = data = problem.data
        features, rows = order.shape
        levels = depth - 1
        orders = order[None]
        if levels > 1:
            orders = _empty(levels, features, rows)
            orders[0] = order
        shares = 1 if problem.max_splits == UNLIMITED else problem.max_splits
        slots = 1 << (2 * features * shares + 3 * MOST_INTERVALS).bit_length()
        self._state = State(
            split_cost=problem.split_cost,
            frames=np.zeros(levels, FRAME),
            queues=np.empty((levels, slots), INTERVAL),
            orders=orders,
            cumulative=_empty(levels, features, rows + 1 if data.weighted else 0),
            trees=_empty(levels, BEST + 1, max(2 * min(2**depth, rows), CACHED_TREE)),
            cache=cache,
            totals=_empty(data.classes),
            batch=np.empty(LANES, INTERVAL),
            ranks=_empty(LANES),
            costs=_empty(2, 2, LANES),
            follows=_empty(LANES + 1),
            counters=np.zeros(WORK + 1, np.int64),
            lanes=Lanes(*np.zeros((2, LANES), np.int64), *np.zeros((4, 2, LANES), np.int64)),
            sweep=Sweep(
                features=_empty(features),
                masks=np.empty(len(data.labels), np.uint32),
                labels=data.labels,
                weights=data.weights * (2 * data.labels - 1 if data.classes == 2 else 1),
                tallies=vectors(data.classes, 4),
            ),
            tables=problem.tables,
            table=vectors(len(problem.tables.continues), data.classes + 1),
        )
        self._root = root = self._state.frames[0]
        root["depth"], root["min_rows"], root["size"] = depth, problem.min_rows, rows
        root["min_weight"], root["splits"] = problem.min_weight, problem.max_splits
        root["weight"], root["floor"] = data.weights[order[0] & ROW].sum(), problem.floor(order)
        root["stage"] = DEEP if depth > 2 else SWEEPS
        frames.open_frame(data, self._state, 0)

    @property
    def opened(self) -> int:
        return int(self._state.counters[OPENED])

    @property
    def work(self) -> int:
        return int(self._state.counters[WORK])

    def intervals(self) -> np.ndarray:
        """At first all split points; after a job, the parts of its intervals that may still win."""
        slots = np.arange(max(self._state.counters[END], self._root["head"]), self._root["tail"])
        return self._state.queues[0].take(slots, mode="wrap")

    def load(self, job: Job, to_the_end: bool) -> None:
        """Take a job. Unless `to_the_end`, it is done once each interval has been halved."""
        root = self._root
        if isinstance(job, range):
            root["stage"], root["head"], root["tail"] = TABLES, job.start, job.stop
        else:
            self._state.queues[0, : len(job)] = job
            root["head"], root["tail"] = 0, len(job)
        self._state.counters[END] = 2**62 if to_the_end else root["tail"]

    def advance(self, budget: int, work: int, cache: np.ndarray) -> tuple[bool, int, np.ndarray]:
        """Whether the job is done, and the cost and nodes of any tree found below `budget`."""
        if cache is not self._state.cache:
            self._state = self._state._replace(cache=cache)
        tree = self._state.trees[0, BEST]
        self._root["best"], tree[0] = budget, 0
        status = frames.advance(self._data, self._state, work)
        if status == frames.QUEUE_FULL:
            # A ring that is repeated holds each interval at its place in the longer ring.
            self._state = self._state._replace(queues=np.tile(self._state.queues, 2))
        nodes = tree[1 : tree[0] + 1].copy()
        return status == frames.DONE, int(self._root["best"]), nodes


def _empty(*shape: int) -> np.ndarray:
    return np.empty(shape, np.int64)
