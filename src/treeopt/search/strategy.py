"""Which branch comes next, and how many bytes the waiting ones may hold."""

from typing import NamedTuple

from treeopt.search.frontier import Branch, Expansion, Frontier
from treeopt.search.neighbourhood import NeighbourhoodSearch
from treeopt.search.portfolio import Portfolio
from treeopt.search.state import SearchState

# Shares of the spare memory. The first two are what the branches of messages and of cuts may hold
# beyond their lightest form. Once the lightest forms hold the third, the search goes depth first,
# and at the fourth it stops. The rest is left to a neighbourhood and the pools.
_MESSAGES_SPARE, _CUTS_SPARE, _DIVE_AT, _STOP_AT = 0.1, 0.35, 0.12, 0.24


class Job(NamedTuple):
    portfolio: Portfolio
    frontier: Frontier
    branch: Branch


class Strategy:
    """Not thread-safe; only a job's `branch.expand` may run beside its methods."""

    def __init__(self, shared: SearchState) -> None:
        self._shared, self._spare = shared, shared.memory.spare
        self._whole = Portfolio(shared, shared.root, float(shared.incumbent.goal()["ceiling"][0]))
        self._neighbourhoods = NeighbourhoodSearch(shared)
        self.work = 0.0

    def bound(self) -> float:
        return self._whole.bound()

    def is_finished(self) -> bool:
        return self._whole.is_finished()

    def is_out_of_memory(self) -> bool:
        return not self._shared.memory.threads or self._least_nbytes() > _STOP_AT * self._spare

    def take(self) -> Job | None:
        whole, neighbourhoods = self._whole, self._neighbourhoods
        neighbourhoods.retire()
        leader, *trailers = whole.by_priority()
        if neighbourhoods.credit > 0 and (job := self._take_neighbourhood()):
            return job
        # With several threads the leader may have nothing to hand out yet.
        return (
            self._take(whole, [leader]) or self._take_neighbourhood() or self._take(whole, trailers)
        )

    def give(self, job: Job, expansion: Expansion) -> None:
        (portfolio, frontier, branch), (children, work, _, is_diving) = job, expansion
        by_cuts, is_whole = frontier is portfolio.cuts, portfolio is self._whole
        if not by_cuts:
            portfolio.plan_cuts(children)
        # Dives find good inputs early. For the cuts of the whole search, neighbourhoods do that.
        is_diving = is_diving or (by_cuts and not is_whole)
        is_tight = self._least_nbytes() > _DIVE_AT * self._spare
        frontier.add(children, len(children) if is_tight else int(is_diving))
        frontier.finish(branch, work)
        spare = self._spare * (_CUTS_SPARE if by_cuts else _MESSAGES_SPARE)
        spare *= 1.0 if is_whole else 0.25
        if frontier.nbytes - frontier.least_nbytes > spare:
            frontier.lighten(0.7 * spare)

        self.work += work
        if not is_whole:
            self._neighbourhoods.credit -= work
        elif by_cuts:
            self._neighbourhoods.earn(work)

    def _take_neighbourhood(self) -> Job | None:
        if self._whole.cuts is not None:
            self._neighbourhoods.start(self._whole.cuts)
        portfolio = self._neighbourhoods.portfolio
        return self._take(portfolio, portfolio.by_priority()) if portfolio else None

    def _take(self, portfolio: Portfolio, frontiers: list[Frontier]) -> Job | None:
        for frontier in frontiers:
            if branch := frontier.take(self._shared.incumbent.target):
                return Job(portfolio, frontier, branch)
        return None

    def _least_nbytes(self) -> int:
        """Beyond one whole node for each thread, which is part of the space that it works in."""
        planned = self._shared.memory.threads * self._shared.root.nbytes
        return sum(frontier.least_nbytes for frontier in self._whole.frontiers) - planned
