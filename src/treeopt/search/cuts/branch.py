"""Branches that are bounded by the linear relaxation with cuts."""

import numpy as np

from treeopt.search.cuts.iterate import Iterate, Snapshot, first_snapshot
from treeopt.search.cuts.pricing import propagate
from treeopt.search.cuts.relaxation import Relaxation
from treeopt.search.cuts.rounding import round_point
from treeopt.search.frontier import Branch, Budget, Expansion
from treeopt.search.messages.branch import MessageBranch
from treeopt.search.messages.loop import PAUSE_WORK
from treeopt.search.node import DEAD

# Branch once the last few rounds of cuts have each closed less than a share of the gap. Below the
# root that is nearly always after one round: more rounds were measured to save no nodes.
_ROOT_STALL, _STALL = (0.08, 2), (0.6, 1)  # (share, rounds)
_FIRST_IMPROVEMENTS, _IMPROVEMENTS = 8, 2
_FEW_LEAVES = 1.2  # With fewer live leaves for each tree, messages finish the node.


class CutBranch:
    """The inputs that use only the relaxation's columns that are marked `alive`."""

    def __init__(
        self,
        relaxation: Relaxation,
        alive: np.ndarray,
        bound: float,
        start: Snapshot,
        fallback: Snapshot | None = None,
        branched: tuple[int, float] | None = None,
    ) -> None:
        self.relaxation, self.bound, self._start = relaxation, bound, start
        self._alive = np.packbits(alive)
        self._fallback = fallback  # the root's last snapshot; None at the root
        self._branched = branched  # slot, merit
        self._first_bound = bound
        self._iterate: Iterate | None = None
        self._bounds: list[float] = []  # one for each round of cuts
        self.least_nbytes = 1000 + self._alive.nbytes
        own_share = start.nbytes * 2 // 3 if fallback else 0  # A sibling holds the start too.
        self.nbytes = self.least_nbytes + own_share

    def lighten(self) -> None:
        self._start, self.nbytes = self._fallback or self._start, self.least_nbytes

    def fractional_point(self) -> np.ndarray | None:
        """The latest solution of the relaxation here or above; None before the first cuts."""
        if self._iterate is not None and len(self._bounds) > 1:
            return self._iterate.point.copy()
        return self._start.full_point(len(self.relaxation.objective)) if self._fallback else None

    def expand(self, budget: Budget) -> Expansion:
        """Work on this one node, whatever the budget. After `PAUSE_WORK` it is its own child."""
        relaxation = self.relaxation
        if self._iterate is None:
            alive = np.unpackbits(self._alive, count=len(relaxation.objective)).view(np.bool_)
            if propagate(relaxation.boxes, alive):
                self._iterate = Iterate(relaxation, self._start, alive)
        children, work = [], 100.0
        if self._iterate is not None:
            children = self._search(self._iterate)
            work, self._iterate.work = work + self._iterate.work, 0.0
        if self._branched and children != [self]:
            after = max(self.bound if children else DEAD, relaxation.shared.incumbent.target)
            relaxation.branching.record(*self._branched, max(self._first_bound - after, 0.0))
        return Expansion(children, work, 1, len(children) == 1)

    def _search(self, iterate: Iterate) -> list[Branch]:
        relaxation, bounds = self.relaxation, self._bounds
        shared, incumbent = relaxation.shared, relaxation.shared.incumbent
        is_root = self._fallback is None
        stall, span = _ROOT_STALL if is_root else _STALL
        while iterate.work < PAUSE_WORK:
            started = iterate.work
            if bounds:
                iterate.separate()
            for done in range(_FIRST_IMPROVEMENTS if is_root and not bounds else _IMPROVEMENTS):
                if done and not (bounds or is_root):
                    iterate.recall()
                before = iterate.bound
                iterate.improve()
                self.bound = min(self.bound, iterate.bound)
                if self.bound <= incumbent.target:
                    return []
                if bounds and iterate.bound - before > 0.5 * (self.bound - incumbent.target):
                    iterate.widen()  # The steps missed columns that matter.
            if shared.should_search_locally(iterate.work - started):
                incumbent.offer(round_point(relaxation, iterate.point))
            iterate.alive[iterate.reduced_cost >= iterate.bound - incumbent.target] = False
            if self.bound <= incumbent.target or not propagate(relaxation.boxes, iterate.alive):
                return []
            left = np.count_nonzero(iterate.alive[: relaxation.n_leaves])
            if left < _FEW_LEAVES * len(relaxation.node.trees):
                return self._hand_over(iterate)
            bounds.append(iterate.bound)
            gap = self.bound - incumbent.target
            if len(bounds) > span and min(bounds[:-span]) - min(bounds) < span * stall * gap:
                return self._split(iterate)
        return [self]

    def _hand_over(self, iterate: Iterate) -> list[Branch]:
        """Messages finish what is left, and place the input within its slots."""
        node = self.relaxation.node_with(iterate.alive)
        return [MessageBranch.whole(self.relaxation.shared, node, self.bound)]

    def _split(self, iterate: Iterate) -> list[Branch]:
        relaxation, n_leaves = self.relaxation, self.relaxation.n_leaves
        slot, merit = relaxation.branching.choose(iterate.point, iterate.alive)
        if merit <= 0:
            return self._hand_over(iterate)
        axis = relaxation.boxes.slot_axis[slot]
        first, end = relaxation.boxes.axis_start[axis : axis + 2]
        sides = [(first, slot), (slot, end)]
        likely_above, snapshot = iterate.point[n_leaves + slot] > 0.5, iterate.snapshot()
        children: list[Branch] = []
        for low, high in sides if likely_above else sides[::-1]:
            alive = iterate.alive.copy()
            alive[n_leaves + low : n_leaves + high] = False
            fallback = self._fallback or snapshot
            children.append(
                CutBranch(relaxation, alive, self.bound, snapshot, fallback, (slot, merit))
            )
        return children


def root_branch(relaxation: Relaxation, bound: float) -> CutBranch:
    alive = np.append(np.ones(relaxation.n_leaves, bool), relaxation.node.slots["is_alive"])
    return CutBranch(relaxation, alive, bound, first_snapshot(relaxation))
