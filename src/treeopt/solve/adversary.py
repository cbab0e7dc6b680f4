"""The worst that can happen to an input, within its tolerances."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.layout import Layout
from treeopt.core.clock import Clock
from treeopt.core.jit import lean_kernel
from treeopt.core.run import Run, Status
from treeopt.problem.edit import Variant
from treeopt.problem.forest import evaluate, scores_at
from treeopt.problem.local_search import LocalSearch
from treeopt.problem.solver import Outcome, PreparedSolver
from treeopt.problem.structure import Points, Problem, Rows, Softmax
from treeopt.search import Search
from treeopt.solve.outliers import WithoutOutliers

_REMEMBERED = 256  # worst cases of one level


class Aim(NamedTuple):
    """That parts deviate to wherever, between two places, takes derived copies nearest some cells.

    No one place would do for a narrow cell, which it hits from only a narrow range of inputs.
    """

    cells: tuple[int, ...]
    places: np.ndarray  # (2, features) at which those copies are low, and high


class Policy(NamedTuple):
    """One deviation for each chosen input."""

    cell: np.ndarray  # (cells,) the copy's cell for each cell of a chosen feature
    # (features,) for the copy of a derived feature's part: where it lies, from 0 to 1, among the
    # values in that cell that it can reach
    place: np.ndarray | None = None
    touched: tuple[int, ...] = ()  # cells of derived copies that the worst case only just misses
    aim: Aim | None = None
    # Cells of derived copies, each with the single values of its chosen parts that lead there.
    known: tuple[tuple[int, np.ndarray], ...] = ()


class Adversary:
    """Picks the deviations at which one *level*, the trees' part of a row, is lowest."""

    def __init__(
        self, layout: Layout, weights: np.ndarray, softmax: Sequence[Softmax], offset: Any = 0.0
    ) -> None:
        """The level is that of a row with these `weights`, `softmax` and `offset`."""
        zeros = np.zeros((1, len(layout.allowed)))
        negated = tuple(term._replace(row=0, sign=-term.sign) for term in softmax)
        rows = Rows(np.zeros(1), -weights[None], zeros, zeros - offset, negated)
        self.problem = Problem(layout.cells, layout.allowed, layout.splits, layout.forest, rows)
        self._feature, self._cancelling = layout.cell_feature, layout.cancelling
        self._first, self._last = layout.deviations  # for each cell, the ends of its deviations
        self._chosen, self._copies = layout.tolerances.feature, layout.tolerances.copies
        self.scores = weights != 0  # which of them the level reads
        for term in softmax:
            self.scores[term.classes] = True
        self._remembered: dict[bytes, np.ndarray] = {}

    def at(self, x: np.ndarray, in_user_units: np.ndarray) -> "Adversary":
        """The adversary at a chosen input. For a linear row, only the cells matter."""
        return self

    def levels(self, cell: np.ndarray) -> np.ndarray:
        """The level for cells of shape (points, features)."""
        return -evaluate(self.problem, Points(cell, np.zeros(cell.shape)))[:, 0]

    def worst(self, cell: np.ndarray, clock: Clock | None = None) -> np.ndarray | None:
        """A point's cells with the worst ones for the copies; None if the time is up first."""
        allowed = self.deviations(cell)
        if (key := np.packbits(allowed).tobytes()) not in self._remembered:
            found = self.search(Run(clock or Clock()), allowed)
            if found.status != Status.OPTIMAL or found.point is None:
                return None
            if len(self._remembered) == _REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            self._remembered[key] = found.point.cell
        return self._remembered[key]

    def local_worst(self, cell: np.ndarray) -> np.ndarray:
        """A deviated point with its copies moved to a local minimum. It is far quicker to find."""
        start = Points(cell, np.zeros(len(cell)))
        return self._local_search.improve(start, self.deviations(cell)).cell

    def search(self, run: Run, allowed: np.ndarray) -> Outcome:
        """Maximise minus the level over some cells."""
        found = self._solver.solve(run, Variant(allowed))
        if found.status == Status.INTERRUPTED:
            raise KeyboardInterrupt
        return found

    def policy(self, worst: np.ndarray) -> Policy:
        """A deviation for every cell, which is that of a worst case at its own chosen input.

        Each feature takes the deviation that would be worst if the others stayed as in that case.
        """
        rows, scores = self.problem.rows, scores_at(self.problem, worst[None])
        changes = self._local_search.changes(worst)
        # For each cell, how the level compares if its feature alone moves there.
        along = -changes @ rows.weights[0] - sum(t.value(scores + changes) for t in rows.softmax)
        # Rounding must not let another cell beat the worst case's own, which also wins all ties.
        for chosen, copy in zip(worst[self._chosen], worst[self._copies], strict=True):
            along[copy] = along[self._first[chosen] : self._last[chosen] + 1].min()
        is_worst = np.zeros(len(along), bool)
        is_worst[worst] = True
        policy = np.empty(len(along), np.int32)
        _find_lowest(np.lexsort((~is_worst, along)).argsort(), self._first, self._last, policy)
        return Policy(policy)

    def deviated(self, policy: Policy, cell: np.ndarray) -> np.ndarray:
        """Cells of shape (..., features), with those of the copies as a policy picks them."""
        cell = cell.copy()
        cell[..., self._copies] = policy.cell[cell[..., self._chosen]]
        return cell

    def deviations(self, cell: np.ndarray) -> np.ndarray:
        """Flags for the cells that the trees may see at a chosen input."""
        first, last, chosen = cell.copy(), cell.copy(), cell[self._chosen]
        first[self._copies], last[self._copies] = self._first[chosen], self._last[chosen]
        every = np.arange(len(self._feature))
        return (first[self._feature] <= every) & (every <= last[self._feature])

    @cached_property
    def _local_search(self) -> LocalSearch:
        return LocalSearch(self.problem)

    @cached_property
    def _solver(self) -> PreparedSolver:
        return self._cancelling(WithoutOutliers(Search())).prepare(self.problem)


@lean_kernel
def _find_lowest(rank: np.ndarray, first: np.ndarray, last: np.ndarray, lowest: np.ndarray) -> None:
    """For each cell, the one of least `rank` from its `first` to its `last`."""
    for cell in range(len(first)):
        best = first[cell]
        for other in range(first[cell] + 1, last[cell] + 1):
            best = other if rank[other] < rank[best] else best
        lowest[cell] = best
