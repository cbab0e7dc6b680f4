"""Which branch comes next: from the race over all inputs, or from one over a neighbourhood."""

from typing import NamedTuple

import numpy as np

from treeopt.search.frontier import Branch, Frontier
from treeopt.search.race import Race
from treeopt.search.root import make_root
from treeopt.search.tune import O
from treeopt.search.workspace import Workspace

# Shares of the memory limit. The rest is for what threads have in hand, and for the allocator.
_LIGHTEN_AT, _LIGHTEN_TO, _DIVE_AT, _STOP_AT = 0.6, 0.45, 0.5, 0.8


class Job(NamedTuple):
    race: Race
    frontier: Frontier
    branch: Branch


class Strategy:
    """Not thread-safe; only `Job.branch.expand` may run beside its methods."""

    def __init__(self, space: Workspace, memory_limit: float, threads: int) -> None:
        self._space, self._memory_limit = space, memory_limit
        standard, axes, incumbent = space.standard, space.axes, space.incumbent
        incumbent.offer_slots((axes.start[:-1] + axes.start[1:]) // 2, 10)
        weights = standard.problem.rows.weights[0]
        least = np.minimum(incumbent.target / weights, 0) if standard.is_bare else weights - np.inf
        root = make_root(standard.problem.forest, axes, least)
        if O.known is not None: incumbent.target = standard.from_original(O.known) - 1e-7
        self._whole = Race(space, root, np.ones(len(axes.cell), np.bool_), standard.ceiling)
        self._nearby: Race | None = None
        self._nearby_size, self._nearby_credit, self._nearby_limit = O.lnssize, 0.0, 0.0
        self._improvements = 0
        self._memory_is_short = False
        self.work = 0.0
        self.log = []

    def describe(self):
        so = self._space.standard.to_original
        return " ".join(f"[{f.work/1e6:.2f} {so(f.bound()):.3f} {f.nbytes/1e6:.0f}MB]" for f in self._whole.frontiers) + f" lns {len(self.log)} {self._nearby_size:.2f} found " + " ".join(self.found[-4:])
    found = []

    def bound(self) -> float:
        return self._whole.bound()

    def is_finished(self) -> bool:
        return self._whole.is_finished()

    def is_out_of_memory(self) -> bool:
        return self._nbytes() > _STOP_AT * self._memory_limit

    def take(self) -> Job | None:
        self._renew_neighbourhood()
        races = [self._whole]
        if self._nearby is not None:
            races.insert(0 if self._nearby_credit >= 0 else 1, self._nearby)
        choices = [(race, race.by_priority()) for race in races]
        for rank in range(2):
            for race, frontiers in choices:
                for frontier in frontiers[rank : rank + 1]:
                    if branch := frontier.take(self._space.incumbent.target):
                        return Job(race, frontier, branch)
        return None

    def give(self, job: Job, children: list[Branch], work: float) -> None:
        race, frontier, branch = job
        is_whole = race is self._whole
        if frontier is race.sweeps:
            race.note_branching(children)
        dives = frontier is race.sweeps or not is_whole or children == [branch] or O.cdive
        frontier.add(children, 2 if self._memory_is_short else int(dives))
        frontier.finish(branch, work)
        self.work += work
        if not is_whole:
            self._nearby_credit -= work
        elif frontier is race.cuts:
            self._nearby_credit += O.lns * work
        if self._space.incumbent.improvements != getattr(self, "_seen", 0):
            self._seen = self._space.incumbent.improvements
            self.found = self.found + [f"{self._space.standard.to_original(self._space.incumbent.value):.4f}@{self.work/1e6:.2f}{'' if is_whole else 'L'}"]
        if self._nbytes() > _LIGHTEN_AT * self._memory_limit:
            share = _LIGHTEN_TO * self._memory_limit / self._nbytes()
            for each in self._frontiers():
                each.lighten(share * each.nbytes)
            self._memory_is_short = self._nbytes() > _DIVE_AT * self._memory_limit

    def _frontiers(self) -> list[Frontier]:
        return self._whole.frontiers + (self._nearby.frontiers if self._nearby else [])

    def _nbytes(self) -> int:
        return sum(frontier.nbytes for frontier in self._frontiers())

    def _renew_neighbourhood(self) -> None:
        """Search between the incumbent and the most promising fractional point.

        Neighbourhoods grow while they are finished within their limit, and shrink otherwise.
        """
        incumbent, nearby, cuts = self._space.incumbent, self._nearby, self._whole.cuts
        if nearby is not None:
            finished = nearby.is_finished()
            if not finished and nearby.work < self._nearby_limit:
                return
            easy = finished and nearby.work < self._nearby_limit / 2
            self._nearby_size = min(self._nearby_size * (1.25 if easy else 1.0 if finished else 0.8), 0.95)
            if incumbent.improvements > self._improvements:
                self._nearby_credit += nearby.work
            self._nearby = None
            self.log.append(1)
            if O.verbose > 1: print("lns", self._nearby_size, finished, nearby.work, self._nearby_limit, self._space.standard.to_original(incumbent.value))
        if cuts is None or incumbent.point is None or self._nearby_credit <= 0:
            return
        best = cuts.best()
        if not hasattr(best, "start") or not len(best.start.priced):
            return
        from treeopt.search.cuts.rounding import neighbourhood

        relaxation, point = best.relaxation, np.zeros(len(best.relaxation.objective))
        point[best.start.weighty] = best.start.point
        centre = np.searchsorted(self._space.axes.cell[self._space.axes.cell >= 0], incumbent.point.cell)
        alive = neighbourhood(relaxation, point, centre, self._nearby_size)
        self._nearby = Race(self._space, relaxation.node, alive, cuts.bound())
        self._nearby_limit = O.lnswork * len(relaxation.node.entries) + 0.02 * self.work
        self._nearby_credit -= 500
        self._improvements = incumbent.improvements
