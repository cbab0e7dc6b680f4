"""Iterated local search: looks for better inputs beside a long search.

Line searches that must stay feasible cannot trade one feature for another. These work on the sum of
the rows instead, each times a dual that rises while the row is violated and falls while it holds.
So the point keeps crossing the boundary of the feasible inputs, near which the best ones lie.
"""

from functools import cached_property

import numpy as np

from treeopt.problem.structure import Points, Rows
from treeopt.search.state import SearchState

_AFTER = 100_000.0  # Shorter searches do without, in microseconds of work.
_SHARE, _LEAST_SHARE, _DECAY = 0.1, 0.01, 0.98  # of the work; it decays while nothing is found
_MOST_FACTOR, _MOST_DUAL = 2.0, 1e3  # Rows are scaled alike, so duals begin at 1.
_GIVE_UP = 0.4  # the chance that an infeasible point is perturbed, if a step did not move it
_BACK_TO_BEST = 0.6  # the chance that a perturbation begins at the incumbent


class IteratedLocalSearch:
    """For one thread only."""

    def __init__(self, shared: SearchState) -> None:
        self._shared, self._incumbent = shared, shared.incumbent
        self._point: Points | None = None
        self._duals = np.ones(len(shared.problem.rows.constant))
        self._share, self._due = _SHARE, _AFTER

    @cached_property
    def _random(self) -> np.random.Generator:  # Most solves end before they need it.
        return np.random.default_rng(0)

    def keep_up(self, work: float) -> None:
        """Take the steps that so much work of the search has earned."""
        while work > self._due:
            before = self._incumbent.value
            self.step()
            has_found = self._incumbent.value > before
            self._share = _SHARE if has_found else max(_DECAY * self._share, _LEAST_SHARE)
            self._due += 1.5 * self._shared.local_search_work / self._share

    def step(self) -> None:
        """Search locally and adapt the duals. A feasible point is then perturbed."""
        incumbent, duals = self._incumbent, self._duals
        start = self._point or self._shared.middle()
        rows = _summed(incumbent.linear_rows(start.cell), duals)
        point = incumbent.local_search.improve(start, incumbent.problem.allowed, rows)
        incumbent.offer(point)
        is_violated = incumbent.evaluate(point)[2][1 : len(duals)] < 0
        duals[1:] *= _MOST_FACTOR ** (np.where(is_violated, 1, -1) * self._random.random())
        duals.clip(1 / _MOST_DUAL, _MOST_DUAL, out=duals)
        is_stuck = np.array_equal(point.cell, start.cell)
        if not is_violated.any() or (is_stuck and self._random.random() < _GIVE_UP):
            best = incumbent.point if self._random.random() < _BACK_TO_BEST else None
            point = self._perturbed(best or point)
        self._point = point

    def _perturbed(self, point: Points) -> Points:
        """Random allowed cells for some features: from one to all, and more often few."""
        cells, random = self._incumbent.problem.cells, self._random
        allowed = np.flatnonzero(self._incumbent.problem.allowed)
        ends = allowed.searchsorted(cells.start)
        free = np.flatnonzero(np.diff(ends) > 1)
        moved = random.permutation(free)[: round(len(free) ** random.random())]
        cell = point.cell.copy()
        cell[moved] = allowed[random.integers(ends[moved], ends[moved + 1])]
        return Points(cell, point.x.clip(cells.low[cell], cells.high[cell]))


def _summed(rows: Rows, duals: np.ndarray) -> Rows:
    return Rows(*(duals[None] @ part for part in rows[:4]))
