"""Shares the work between two search trees over the same inputs: one by messages, one by cuts."""

from collections.abc import Sequence

import numpy as np

from treeopt.search.compact import compacted
from treeopt.search.cuts.branch import root_branch
from treeopt.search.cuts.relaxation import Relaxation
from treeopt.search.frontier import Branch, Frontier
from treeopt.search.memory import MOST_CUT_ENTRIES
from treeopt.search.messages.branch import MessageBranch
from treeopt.search.node import Node
from treeopt.search.state import SearchState

_MOST_SLOTS = 30_000  # With more, a round of cuts takes too long to be of use.
# The work that the root is expected to take with cuts. They converge slowly where many trees share
# an axis, through linking trees, and under constraints.
_ROOT_WORK, _WORK_PER_LINK, _WORK_PER_ROW = 1000.0, 30.0, 20_000.0
_CROWDED, _MOST_WORK_PER_ENTRY = 32.0, 10.0  # The work per entry is 1 at this crowding.
_SETUP_WORK, _SETUP_WORK_PER_ENTRY = 500.0, 0.1

# The *lead* is the gap of messages divided by that of cuts, and cuts get its cube times the work of
# messages. Only messages place an input within its slots, so under constraints the lead is capped
# to leave them a fifth of the work. Stuck cuts have a fixed lead, which gives them a quarter.
_MOST_LEAD, _MOST_CONSTRAINED_LEAD, _STUCK_LEAD = 100.0, 1.6, 0.7
_LEAST_LEAD = 0.46  # Cuts begin late, with the root's gap. A tenth of the work lets them catch up.
_STUCK = 0.02  # Cuts are stuck if doubling their work closes less than this share of their gap.
# Without constraints, messages that are this slow keep only a part of a long head start.
_SLOW, _KEPT_PART, _LONG = 0.3, 0.25, 150_000.0


class _Pace:
    """How far a tree's bound fell, as a share of the gap left, while its work last doubled."""

    def __init__(self) -> None:
        self._work, self._bound, self._share = 0.0, np.inf, np.inf

    def of(self, frontier: Frontier, target: float, least_work: float) -> float:
        if frontier.work > 2 * self._work + least_work:
            bound = frontier.bound()
            self._share = (self._bound - bound) / (bound - target) if bound > target else np.inf
            self._work, self._bound = frontier.work, bound
        return self._share


class Portfolio:
    """Messages start alone. Either tree's bound holds, and the first to finish ends both."""

    def __init__(self, shared: SearchState, node: Node, bound: float) -> None:
        self._shared = shared
        self.messages = Frontier(MessageBranch.whole(shared, node, bound))
        self.cuts: Frontier | None = None
        self.frontiers = [self.messages]
        self._has_branched = False
        self._cuts_root: tuple[Node, float] | None = None  # with its bound, until cuts start
        self._head_start = 0.0
        self._messages_pace, self._cuts_pace = _Pace(), _Pace()

    @property
    def work(self) -> float:
        return sum(frontier.work for frontier in self.frontiers)

    def bound(self) -> float:
        return min(frontier.bound() for frontier in self.frontiers)

    def is_finished(self) -> bool:
        target = self._shared.incumbent.target
        return any(frontier.is_finished(target) for frontier in self.frontiers)

    def by_priority(self) -> list[Frontier]:
        """Work is shared inversely to the cube of each tree's gap, so the leader gets most."""
        if self._cuts_root and self._is_head_start_over():
            self._start_cuts(*self._cuts_root)
        messages, cuts, target = self.messages, self.cuts, self._shared.incumbent.target
        if cuts is None:
            return self.frontiers
        is_stuck = self._cuts_pace.of(cuts, target, self._head_start) < _STUCK
        lead = (messages.bound() - target) / max(cuts.bound() - target, 1e-300)
        most = _MOST_LEAD if self._shared.standard.is_unconstrained else _MOST_CONSTRAINED_LEAD
        lead = _STUCK_LEAD if is_stuck else min(max(lead, _LEAST_LEAD), most)
        return [messages, cuts] if messages.work * lead**3 <= cuts.work else [cuts, messages]

    def plan_cuts(self, children: Sequence[Branch]) -> None:
        """Once messages branch, give them about the work that the root would take with cuts."""
        child = children[0] if children else None
        if self._has_branched or not isinstance(child, MessageBranch) or child.anchor is None:
            return
        self._has_branched, node, standard = True, child.anchor, self._shared.standard
        fits = 0 < len(node.entries) <= MOST_CUT_ENTRIES and len(node.slots) <= _MOST_SLOTS
        has_boxes = not node.axes["has_sets"][:-1].any()
        if fits and has_boxes and self._shared.memory.has_cuts:
            self._cuts_root = node, child.bound
            per_entry = min((node.crowding / _CROWDED) ** 2, _MOST_WORK_PER_ENTRY)
            work = _ROOT_WORK + per_entry * len(node.entries)
            work += _WORK_PER_LINK * len(self._shared.axes.links)
            work += _WORK_PER_ROW * (len(standard.weights) - 1)
            self._head_start = self.messages.work + work

    def _is_head_start_over(self) -> bool:
        pace = self._messages_pace.of(self.messages, self._shared.incumbent.target, 0.0)
        work = self.messages.work
        is_slow = pace < _SLOW and work > _LONG and self._shared.standard.is_unconstrained
        return work >= self._head_start * (_KEPT_PART if is_slow else 1.0)

    def _start_cuts(self, node: Node, bound: float) -> None:
        self._cuts_root, root = None, compacted(node)
        if root is not None and len(root.leaves):
            self.cuts = Frontier(root_branch(Relaxation(self._shared, root), bound))
            self.cuts.work = _SETUP_WORK + _SETUP_WORK_PER_ENTRY * len(root.entries)
            self.frontiers.append(self.cuts)
