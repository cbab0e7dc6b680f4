"""The open branches of one search tree."""

import heapq
import itertools
from typing import Protocol

import numpy as np

PAUSE_WORK = 30_000.0  # After this much work a branch hands itself back, so that limits are seen.


class Branch(Protocol):
    """A part of the inputs that is yet to be searched."""

    bound: float
    nbytes: int

    def expand(self) -> tuple[list["Branch"], float]:
        """The branches that replace this one, best first, and the work that it took.

        Work is an estimate in microseconds, counted and not timed so that runs repeat.
        """

    def lighten(self) -> None:
        """Hold fewer bytes, at the cost of more work in `expand`."""


class Frontier:
    """Hands out the best bound first, except during a dive."""

    def __init__(self, root: Branch) -> None:
        self.work = 0.0
        self.nbytes = 0
        self._heap: list[tuple[float, int, Branch]] = []
        self._stack: list[Branch] = []
        self._busy: list[Branch] = []
        self._order = itertools.count()
        self.add([root], dive=0)

    def bound(self) -> float:
        best = -self._heap[0][0] if self._heap else -np.inf
        return max([best, *(branch.bound for branch in self._stack + self._busy)])

    def is_finished(self, target: float) -> bool:
        if self._heap and -self._heap[0][0] > target:
            return False
        return all(branch.bound <= target for branch in itertools.chain(self._busy, self._stack))

    def take(self, target: float) -> Branch | None:
        """A branch that may beat the target. It stays in the bound until `finish` is called."""
        while self._stack and self._stack[-1].bound <= target:
            self.nbytes -= self._stack.pop().nbytes
        if self._heap and -self._heap[0][0] <= target:
            self.nbytes -= sum(item[2].nbytes for item in self._heap)
            self._heap.clear()
        if not self._stack and not self._heap:
            return None
        self._busy.append(self._stack[-1] if self._stack else self._heap[0][2])
        _ = self._stack.pop() if self._stack else heapq.heappop(self._heap)
        return self._busy[-1]

    def add(self, branches: list[Branch], dive: int) -> None:
        """The first `dive` of the branches come next, whatever their bound."""
        for rank, branch in reversed(list(enumerate(branches))):
            self.nbytes += branch.nbytes
            if rank < dive:
                self._stack.append(branch)
            else:
                heapq.heappush(self._heap, (-branch.bound, -next(self._order), branch))

    def lighten(self, nbytes: float) -> None:
        """Lighten branches, those needed last first, until they hold at most `nbytes`."""
        self._heap.sort()
        for branch in itertools.chain((item[2] for item in reversed(self._heap)), self._stack):
            if self.nbytes <= nbytes:
                break
            self.nbytes -= branch.nbytes
            branch.lighten()
            self.nbytes += branch.nbytes

    def best(self) -> Branch | None:
        return self._heap[0][2] if self._heap else None

    def finish(self, branch: Branch, work: float) -> None:
        self._busy.remove(branch)
        self.nbytes -= branch.nbytes
        self.work += work
