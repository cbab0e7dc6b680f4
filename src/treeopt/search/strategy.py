"""Which branch comes next."""

import numpy as np

from treeopt.search.frontier import Branch, Frontier
from treeopt.search.root import make_root
from treeopt.search.side_branch import SideBranch
from treeopt.search.sweep_branch import SweepBranch
from treeopt.search.tune import O
from treeopt.search.workspace import Workspace


class Strategy:
    def __init__(self, space: Workspace, memory_limit: float, threads: int) -> None:
        self._space, self._memory_limit = space, memory_limit
        standard, axes, incumbent = space.standard, space.axes, space.incumbent
        incumbent.offer_slots((axes.start[:-1] + axes.start[1:]) // 2, 10)
        weights = standard.problem.rows.weights[0]
        least = np.minimum(incumbent.target / weights, 0) if standard.is_bare else weights - np.inf
        root = make_root(standard.problem.forest, axes, least)
        kind = SweepBranch if standard.is_bare else SideBranch
        self._sweeps = Frontier(kind(space, root, np.ones(len(axes.cell), bool), standard.ceiling))
        self.work = 0.0

    def bound(self) -> float:
        return self._sweeps.bound()

    def is_finished(self) -> bool:
        return self._sweeps.is_finished(self._space.incumbent.target)

    def is_out_of_memory(self) -> bool:
        return self._sweeps.nbytes > self._memory_limit

    def take(self) -> tuple[Frontier, Branch] | None:
        branch = self._sweeps.take(self._space.incumbent.target)
        return (self._sweeps, branch) if branch else None

    def give(self, frontier: Frontier, branch: Branch, children: list[Branch], work: float) -> None:
        frontier.add(children, 2 if frontier.nbytes > self._memory_limit / 2 else O.dive)
        frontier.finish(branch, work)
        self.work += work
