"""Branches that are bounded by sweeps."""

import copy
from typing import Any, Self

import numpy as np

from treeopt.search.dispute import favour_medians, find_dispute
from treeopt.search.frontier import PAUSE_WORK, Branch
from treeopt.search.node import DEAD, ORIGIN, SLOT, Node
from treeopt.search.shrink import shrink
from treeopt.search.sweeps import Swept, cull_leaves, new_swept, sweep
from treeopt.search.workspace import Workspace

# Branch once a sweep closes less than a share of the room; on crowded axes branching gains more.
_STALL_PER_TREE, _LEAST_STALL, _MOST_STALL = 0.001, 0.02, 0.08
_SHRINK_BELOW = 0.6  # the share of a node's leaves that is left


class SweepBranch:
    """The inputs of a node that lie in the slots marked `alive`, for a bare sum of trees."""

    least_nbytes = 2000

    def __init__(self, space: Workspace, node: Node, alive: np.ndarray, bound: float) -> None:
        self.space, self.node, self.alive, self.bound = space, node, alive, bound
        self.nbytes = node.nbytes
        # To be found again from few bytes: the first node, and the root slots ruled out since.
        self._anchor, self._is_light = (node, alive), False
        self._decisions: tuple[Any, ...] = ()  # a linked list: (first and end slot, earlier ones)
        self._weight = space.standard.problem.rows.weights[0]  # of each score in a sweep
        self._dual = np.inf  # the bound that the node's own multipliers give
        self._branched: tuple[int, float] | None = None  # root axis, disputed share of the room
        self._stall = min(max(_STALL_PER_TREE * node.crowding, _LEAST_STALL), _MOST_STALL)
        self._work = 0.0

    def __copy__(self) -> Self:
        """Several times faster than the default, and called three times for every node."""
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def lighten(self) -> None:
        (self.node, self.alive), self._is_light = self._anchor, True
        self._dual, self.nbytes = np.inf, self.least_nbytes

    def expand(self) -> tuple[list[Branch], float]:
        state = copy.copy(self)
        if self._is_light:
            state.alive, state._is_light, decisions = self.alive.copy(), False, self._decisions
            while decisions:
                ruled_out, decisions = decisions
                first, end = self.node.slot_origin.searchsorted(ruled_out)
                state.alive[first:end] = False
        children = state._search()
        target = self.space.incumbent.target
        if self._branched and self.bound > target:
            after = max(state.bound if children else DEAD, target)
            gain = (self.bound - after) / (self.bound - target)
            self.space.pseudo_costs.record(*self._branched, gain)
        return children, state._work

    def _search(self) -> list[Branch]:
        self._branched, self._work, stalled, sweeps = None, 0.0, False, 0
        while not stalled:
            self._work += 15 + 0.007 * len(self.node.multiplier)
            node = shrink(self.node, self.alive, self.space.pinned)
            if node is None:
                return []
            swept = new_swept(node)
            self.node, self.alive, self.nbytes = node, swept.alive, node.nbytes
            self._enter()
            if len(node.value) == 0:
                return self._settle(swept)
            left = len(node.value)
            while not stalled and left > _SHRINK_BELOW * len(node.value):
                self._work += 5 + 0.007 * len(node.multiplier)
                before, sweeps = self.bound, sweeps + 1
                left = self._tighten(swept)
                room = self.bound - self.space.incumbent.target
                if room <= 0:
                    return []
                gains = before - self.bound >= self._stall * room
                if gains and self._work > PAUSE_WORK:
                    return [self]
                stalled = sweeps > 1 and not gains
        return self._split(swept, room) or [self]

    def _enter(self) -> None:
        """Prepare for sweeps over a node that has just been shrunk."""

    def _tighten(self, swept: Swept) -> int:
        """Sweep once, lower the bound, and return the number of leaves that are left."""
        target = self.space.incumbent.target
        room = self._dual - target
        self._dual = sweep(self.node, swept, self._weight, self.space.no_terms, 0.0, room)
        self.bound = min(self.bound, self._dual)
        if self.bound <= target:
            return 0
        return cull_leaves(self.node, swept.top, self._weight, self._dual - target)

    def _settle(self, swept: Swept) -> list[Branch]:
        """Finish a node in which every tree is down to one leaf."""
        if self._weight @ self.node.decided > self.space.incumbent.value:
            self.space.incumbent.offer_slots(self.node.point)
        return []

    def _find_dispute(self, swept: Swept, room: float) -> np.ndarray:
        dispute, slots = np.full(len(self.alive), 1e-9 * room), self.node.point.copy()
        find_dispute(self.node, swept, self._weight, room, dispute, slots)
        if self.space.should_climb(self._work):
            self.space.incumbent.offer_slots(slots)
        return dispute

    def _split(self, swept: Swept, room: float) -> list[Branch]:
        return self._split_at(self._find_dispute(swept, room), swept.loss, room)

    def _split_at(self, dispute: np.ndarray, loss: np.ndarray, room: float) -> list[Branch]:
        """Split at the threshold of most merit, scaled by what its axis has gained before."""
        space, starts, origins = self.space, self.node.axes[:, SLOT], self.node.axes[:-1, ORIGIN]
        favour_medians(self.node.axes, dispute)
        merit = np.maximum.reduceat(dispute, starts[:-1]) / room
        if not merit.any():
            return []
        axis = space.pseudo_costs.scale(origins, merit).argmax()
        first, end = starts[axis : axis + 2]
        slot = first + dispute[first:end].argmax()
        if not self._decisions:
            self._anchor = self.node, self.alive
        edge, root_start = self.node.slot_origin[slot], space.axes.start
        lower = self._without(slot, end, (edge, root_start[origins[axis] + 1]))
        upper = self._without(first, slot, (root_start[origins[axis]], edge))
        lower._branched = upper._branched = origins[axis], merit[axis]
        return [lower, upper] if loss[first:slot].min() <= loss[slot:end].min() else [upper, lower]

    def _without(self, first: int, end: int, root_slots: tuple[int, int]) -> Self:
        child = copy.copy(self)
        child.alive = self.alive.copy()
        child.alive[first:end], child._decisions = False, (root_slots, self._decisions)
        return child
