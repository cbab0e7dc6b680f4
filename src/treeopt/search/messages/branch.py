"""Branches that are searched by the compiled loop, one probe at a time."""

from typing import Self

import numpy as np

from treeopt.problem.polish import polish
from treeopt.problem.structure import Points
from treeopt.search.compact import BRANCH, whole_branch
from treeopt.search.frontier import Budget, Expansion
from treeopt.search.messages.loop import PAUSE_WORK, search
from treeopt.search.messages.probe import BEST, LATEST, Thread
from treeopt.search.node import Node, copied, copy_between
from treeopt.search.rows import inputs_around
from treeopt.search.state import SearchState

_OWN_BYTES = 600


class MessageBranch:
    """A part of a node, as one BRANCH in an array.

    Its *anchor* is the node at the first split of its search tree. To save memory, a branch can
    drop its own node and keep only which of the anchor's slots are left.
    """

    def __init__(
        self, shared: SearchState, node: Node, part: np.ndarray, anchor: Node | None
    ) -> None:
        self._shared, self._node, self._part, self._anchor = shared, node, part, anchor
        self._light: tuple[np.ndarray, np.ndarray] | None = None  # packed slots, limited axes
        self.bound, self.nbytes = float(part["bound"][0]), node.nbytes
        # A branch that was paused keeps its node, or it might never get further.
        may_lighten = anchor is not None and part["passes"][0] == 0
        self.least_nbytes = (
            _OWN_BYTES + len(anchor.slots) // 8 if anchor and may_lighten else self.nbytes
        )
        self.nbytes = max(self.nbytes, self.least_nbytes)

    @classmethod
    def whole(cls, shared: SearchState, node: Node, bound: float) -> Self:
        """The root of a search tree."""
        return cls(shared, node, whole_branch(bound), None)

    @property
    def anchor(self) -> Node | None:
        return self._anchor

    def lighten(self) -> None:
        assert self._anchor is not None
        node, anchor = self._restricted(), self._anchor
        is_gone = np.ones(len(node.point), bool)
        is_gone[node.axes["origin"][:-1]] = False
        slots = node.slots[node.slots["is_alive"]]
        first = np.sort(np.append(slots["first"], node.point[is_gone]))
        last = np.sort(np.append(slots["last"], node.point[is_gone]))
        # An anchor's slot is left if more of these ranges begin by its end than end before it.
        begun = first.searchsorted(anchor.slots["last"], "right")
        is_left = begun > last.searchsorted(anchor.slots["first"])
        is_limited = np.isfinite(node.axes["low"][:-1]) | np.isfinite(node.axes["high"][:-1])
        self._light = np.packbits(is_left), node.axes[:-1][is_limited]
        self._node, self._part, self.nbytes = anchor, whole_branch(self.bound), self.least_nbytes

    def _restricted(self) -> Node:
        """The node with the branch's own decision written into it."""
        part, axes = self._part[0], copied(self._node.axes)
        is_kept = np.ones(len(self._node.slots), bool)
        is_kept[part["first"] : part["end"]] = False
        if part["axis"] >= 0:
            axis = axes[part["axis"]]
            axis["low"] = max(axis["low"], part["low"])
            axis["high"] = min(axis["high"], part["high"])
        return self._node.with_slots(is_kept)._replace(axes=axes)

    def _source(self) -> Node:
        """The node to search: the branch's own, or what a lightened one leaves of the anchor."""
        if self._light is None:
            return self._node
        packed, limited = self._light
        axes = copied(self._node.axes)
        places = axes["origin"][:-1].searchsorted(limited["origin"])
        axes["low"][places], axes["high"][places] = limited["low"], limited["high"]
        is_left = np.unpackbits(packed, count=len(self._node.slots)).view(bool)
        return self._node.with_slots(is_left)._replace(axes=axes)

    def expand(self, budget: Budget) -> Expansion:
        shared, source = self._shared, self._source()
        thread = shared.thread()
        stack, probe = thread.stack, thread.stack.probe[0]
        if self._anchor is None:  # Stop at the first split, whose node becomes the anchor.
            budget = Budget(PAUSE_WORK, int(self._part["passes"][0] == 0))
        thread.begin(self._part, shared.incumbent.goal(), *budget)
        search(source, *thread)

        if probe["has_best"]:
            shared.incumbent.offer(_input(shared, thread, BEST), float(stack.goal[0]["value"]))
        shared.incumbent.note_unresolved(stack.goal[0]["unresolved"])
        children = self._open_branches(thread, source)
        if probe["needs_polish"]:
            children[:1] = children[0]._polished()
        if children and probe["has_latest"] and shared.should_search_locally(probe["work"]):
            shared.incumbent.offer(_input(shared, thread, LATEST))
        return Expansion(children, probe["work"], int(probe["nodes"]), not probe["closed"])

    def _open_branches(self, thread: Thread, source: Node) -> list["MessageBranch"]:
        """Copy what the probe has left on its stack, the top first."""
        stack, target = thread.stack, self._shared.incumbent.target
        nodes, children = {-1: source}, []
        parts = stack.branches[: stack.probe[0]["open"]][::-1].copy()
        for index, (level, bound) in enumerate(parts[["node", "bound"]].tolist()):
            if bound <= target and (index or not stack.probe[0]["needs_polish"]):
                continue
            if level not in nodes:
                nodes[level] = copy_between(thread.scratch.pool, *stack.marks[level : level + 2])
            anchor = self._anchor or (nodes[level] if len(parts) > 1 else None)
            part = parts[index : index + 1]
            part["node"] = -1
            children.append(MessageBranch(self._shared, nodes[level], part, anchor))
        return children

    def _polished(self) -> list["MessageBranch"]:
        """Solve a box with no trees by a more accurate LP, and return what is left of it.

        That is nothing, unless the LP's input lies between two whole numbers or two cells.
        """
        shared, node = self._shared, self._node
        scaled, linear = shared.scaled, shared.incumbent.problem
        assert scaled is not None
        slots, origins = node.slots[node.slots["is_alive"]], node.axes["origin"][:-1]
        point = node.point.copy()
        point[origins] = slots["first"]
        cell, is_sloped = point[: len(linear.cells.integer)], slots["is_sloped"]
        low, high = linear.cells.low.copy(), linear.cells.high.copy()
        own, axes = slots[is_sloped], node.axes[:-1][is_sloped]
        low[own["first"]] = np.maximum(low[own["first"]], axes["low"])
        high[own["first"]] = np.minimum(high[own["last"]], axes["high"])
        cells = linear.cells._replace(low=low, high=high, integer=np.zeros(len(cell), bool))
        rows = shared.incumbent.linear_rows(cell)
        spare = scaled.rows["tolerance"][: len(rows.constant)] / 2
        rows = rows._replace(constant=rows.constant + spare)
        best = polish(linear._replace(cells=cells, rows=rows), Points(cell, np.zeros(len(cell))))
        if best.value <= shared.incumbent.target:
            return []
        for axis, slot in zip(np.flatnonzero(is_sloped).tolist(), own, strict=True):
            feature = int(origins[axis])
            cell[feature], below, above = inputs_around(
                scaled, slot, feature, best.point.x[feature]
            )
            if below < above:
                limits = [(-np.inf, below), (above, np.inf)]
                parts = [[(-1, self.bound, np.inf, axis, 0, 0, *ends, 0)] for ends in limits]
                return [
                    MessageBranch(shared, node, np.array(part, BRANCH), self._anchor or node)
                    for part in parts
                ]
        shared.incumbent.offer(Points(cell, best.point.x), best.value)
        return []


def _input(shared: SearchState, thread: Thread, which: int) -> Points:
    n_features = len(shared.problem.cells.integer)
    return Points(
        thread.stack.cell[which, :n_features].copy(), thread.stack.x[which, :n_features].copy()
    )
