"""Shares the work between two search trees over the same inputs: one by sweeps, one by cuts."""

import numpy as np

from treeopt.search.frontier import Branch, Frontier
from treeopt.search.node import Node, shrink
from treeopt.search.side_branch import sweep_branch
from treeopt.search.tune import O
from treeopt.search.workspace import Workspace

# Past these sizes a round of cuts takes too long, or too much memory, to be of use.
_MOST_LEAVES, _MOST_SLOTS, _MOST_ROWS = 150_000, 30_000, 50


class Race:
    """Sweeps start alone. Either tree's bound holds, and the first to finish ends the race."""

    def __init__(self, space: Workspace, node: Node, alive: np.ndarray, bound: float) -> None:
        self._space = space
        self.sweeps = Frontier(sweep_branch(space, node, alive, bound))
        self.cuts: Frontier | None = None
        self.frontiers = [self.sweeps]
        self._start: tuple[Node, np.ndarray, float] | None = None  # where the sweeps first branched
        self._head_start = np.inf

    @property
    def work(self) -> float:
        return sum(frontier.work for frontier in self.frontiers)

    def bound(self) -> float:
        return min(frontier.bound() for frontier in self.frontiers)

    def is_finished(self) -> bool:
        target = self._space.incumbent.target
        return any(frontier.is_finished(target) for frontier in self.frontiers)

    def by_priority(self) -> list[Frontier]:
        """Work goes by a high power of each tree's gap, so the one that is ahead gets most."""
        if self.cuts is None:
            if self.sweeps.work < self._head_start:
                return self.frontiers
            self._start_cuts()
        target = self._space.incumbent.target
        rooms = [max(frontier.bound() - target, 0.0) for frontier in self.frontiers]
        owed = [frontier.work * room**O.power for frontier, room in zip(self.frontiers, rooms, strict=True)]
        if O.mode == "cuts": return self.frontiers[-1:]
        return self.frontiers if owed[0] <= owed[-1] else self.frontiers[::-1]

    def note_branching(self, children: list[Branch]) -> None:
        """Keep the filtered root, and give the sweeps about the work that a root with cuts takes."""
        if self._start is not None or len(children) != 2:
            return
        node, standard = children[0].node, self._space.standard
        self._start = node, children[0].alive | children[1].alive, children[0].bound
        fits = 0 < len(node.value) <= _MOST_LEAVES and len(node.slot_origin) <= _MOST_SLOTS
        if fits and len(standard.magnitude) <= _MOST_ROWS and not standard.logits and O.mode != "sweeps":
            trees_per_axis = len(node.groups) / len(node.axes)
            self._head_start = self.sweeps.work + (O.mode != "cuts") * O.head * (3000 + len(node.entries) * min(0.1 * trees_per_axis, 10))

    def _start_cuts(self) -> None:
        from treeopt.search.cuts.branch import root_branch
        from treeopt.search.cuts.relaxation import Relaxation

        node, alive, bound = self._start
        self._head_start = np.inf
        node = shrink(node, alive, self._space.pinned)
        if node is not None and len(node.value):
            self.cuts = Frontier(root_branch(Relaxation(self._space, node), bound))
            self.frontiers.append(self.cuts)
