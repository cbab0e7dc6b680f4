"""Which branch comes next, and how many bytes the waiting ones may hold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treeopt.search.frontier import Branch, Frontier
from treeopt.search.nearby import Nearby
from treeopt.search.race import Race
from treeopt.search.root import make_root
from treeopt.search.workspace import Workspace

# Shares of the memory limit: what sweeps and cuts may hold to save work, and what branches may
# hold at their lightest before the search goes depth first, or stops. The rest is left to the
# threads and the allocator.
_SWEEPS_SPARE, _CUTS_SPARE, _DIVE_AT, _STOP_AT = 0.1, 0.35, 0.2, 0.4


class Job(NamedTuple):
    race: Race
    frontier: Frontier
    branch: Branch


class Strategy:
    """Not thread-safe; only a job's `branch.expand` may run beside its methods."""

    def __init__(self, space: Workspace, memory_limit: float) -> None:
        self._space, self._memory_limit = space, memory_limit
        standard, axes, incumbent = space.standard, space.axes, space.incumbent
        incumbent.offer_slots((axes.start[:-1] + axes.start[1:]) // 2)
        weights = standard.problem.rows.weights[0]
        least = np.minimum(incumbent.target / weights, 0) if standard.is_bare else weights - np.inf
        try:
            root, self._fits = make_root(standard.problem.forest, axes, least, memory_limit), True
        except MemoryError:  # A root without leaves is never expanded, and holds the cheap bound.
            root, self._fits = make_root(standard.problem.forest, axes, weights + np.inf), False
        self._whole = Race(space, root, np.ones(len(axes.cell), np.bool_), standard.ceiling)
        self._nearby = Nearby(space)
        self.work = 0.0

    def bound(self) -> float:
        return self._whole.bound()

    def is_finished(self) -> bool:
        return self._whole.is_finished()

    def is_out_of_memory(self) -> bool:
        return not self._fits or self._least_nbytes() > _STOP_AT * self._memory_limit

    def take(self) -> Job | None:
        whole, nearby = self._whole, self._nearby
        nearby.retire()
        leader, *trailers = whole.by_priority()
        if nearby.credit > 0 and (job := self._take_nearby()):
            return job
        # With several threads the leader may have nothing to hand out yet.
        return self._take(whole, [leader]) or self._take_nearby() or self._take(whole, trailers)

    def give(self, job: Job, children: Sequence[Branch], work: float) -> None:
        race, frontier, branch = job
        by_cuts, is_whole = frontier is race.cuts, race is self._whole
        if not by_cuts:
            race.note_sweeps(children)
        # Dives find good inputs early; for cuts, neighbourhoods do that better.
        dive = int(not (by_cuts and is_whole) or len(children) == 1)
        is_tight = self._least_nbytes() > _DIVE_AT * self._memory_limit
        frontier.add(children, 2 if is_tight else dive)
        frontier.finish(branch, work)
        spare = self._memory_limit * (_CUTS_SPARE if by_cuts else _SWEEPS_SPARE)
        spare *= 1.0 if is_whole else 0.25
        if frontier.nbytes - frontier.least_nbytes > spare:
            frontier.lighten(0.7 * spare)

        self.work += work
        if not is_whole:
            self._nearby.credit -= work
        elif by_cuts:
            self._nearby.earn(work)

    def _take_nearby(self) -> Job | None:
        if self._whole.cuts is not None:
            self._nearby.start(self._whole.cuts)
        race = self._nearby.race
        return self._take(race, race.by_priority()) if race else None

    def _take(self, race: Race, frontiers: list[Frontier]) -> Job | None:
        for frontier in frontiers:
            if branch := frontier.take(self._space.incumbent.target):
                return Job(race, frontier, branch)
        return None

    def _least_nbytes(self) -> int:
        return sum(frontier.least_nbytes for frontier in self._whole.frontiers)
