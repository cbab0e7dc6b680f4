"""What one thread needs for a *probe*: one run of the compiled node loop, within a budget."""

from typing import NamedTuple

import numpy as np

from treeopt.search.compact import BRANCH, Compaction, new_compaction
from treeopt.search.goal import GOAL
from treeopt.search.messages.branching import Branching, new_branching
from treeopt.search.messages.constrained import Constrained, new_constrained
from treeopt.search.messages.pairs import Pairs, new_pairs
from treeopt.search.messages.passing import Messages, new_messages
from treeopt.search.node import INDEX, MARK, Node, empty_node, record
from treeopt.search.rows import ScaledRows

# The most nodes in the pool. Each of them, and the source, has at most one branch that waits. With
# the branch on top, that makes at most LEVELS + 2 on the stack.
LEVELS = 256
_LEAST_COPIES, _MOST_COPIES = 1.7, 64.0  # of the largest node, which the pool has space for

PROBE = record(
    most_work=float,  # the budget
    most_nodes=np.int64,
    stops_at_input=bool,  # whether to stop at the first better input
    stall=float,  # see `stall_share`
    is_in_place=bool,  # whether the first passes work on the source itself, and not on a copy
    open=np.int64,  # branches on the stack
    work=float,  # spent so far
    nodes=np.int64,
    closed=np.int64,  # branches
    has_best=bool,  # whether the stack holds an input that beat the goal's value
    has_latest=bool,  # whether any input has been tried
    needs_polish=bool,  # the top branch is a box in which the master LP is not accurate enough
)


class Stack(NamedTuple):
    """A probe's state. It starts from its *source*, which is node -1, outside the pool."""

    probe: np.ndarray  # (1,) PROBE
    goal: np.ndarray  # (1,) GOAL
    branches: np.ndarray  # BRANCH
    marks: np.ndarray  # node k is between marks k and k + 1; the last is the pool's end
    cell: np.ndarray  # (2, the problem's axes) the latest input, and the best
    x: np.ndarray


LATEST, BEST = 0, 1


class Scratch(NamedTuple):
    pool: Node
    compaction: Compaction
    messages: Messages
    pairs: Pairs
    branching: Branching
    chosen: np.ndarray  # (axes,) the most promising slot
    by_score: np.ndarray  # (scores,) in turn an input's scores, and the allowances of `fix_leaves`
    misses: np.ndarray  # (leaves,) on how many axes the chosen slots miss it


def _new_stack(largest: Node, pool: Node) -> Stack:
    marks = np.zeros(LEVELS + 2, MARK)
    marks[-1] = tuple(map(len, pool))
    cell, x = np.zeros((2, len(largest.point)), np.int32), np.zeros((2, len(largest.point)))
    return Stack(
        np.zeros(1, PROBE), np.zeros(1, GOAL), np.empty(LEVELS + 2, BRANCH), marks, cell, x
    )


def _new_scratch(largest: Node, copies: float, most_segments: int) -> Scratch:
    """For nodes up to this size, with a pool that holds so many copies of the largest."""
    pool = empty_node(int(copies * (len(part) + 1)) + 1000 for part in largest)
    most_slots = int(np.diff(largest.axes["slot"]).max(initial=1))
    return Scratch(
        pool,
        new_compaction(largest),
        new_messages(largest, most_slots, most_segments),
        new_pairs(largest),
        new_branching(largest),
        np.empty(len(largest.axes), INDEX),
        np.empty(len(largest.decided)),
        np.empty(len(largest.leaves), np.int32),
    )


class Thread(NamedTuple):
    """One thread's arguments of `search`."""

    stack: Stack
    scratch: Scratch
    constrained: Constrained | None

    def begin(self, part: np.ndarray, goal: np.ndarray, work: float, nodes: int) -> None:
        """Put one branch on the stack, with a budget."""
        probe = self.stack.probe[0]
        self.stack.branches[:1], self.stack.goal[:] = part, goal
        probe["most_work"], probe["most_nodes"], probe["open"] = work, nodes, 1
        probe["work"] = probe["nodes"] = probe["closed"] = 0
        probe["has_best"] = probe["has_latest"] = probe["needs_polish"] = False


def new_thread(
    largest: Node, scaled: ScaledRows | None, pool_bytes: float, most_segments: int
) -> Thread:
    copies = min(max(pool_bytes / largest.nbytes, _LEAST_COPIES), _MOST_COPIES)
    scratch = _new_scratch(largest, copies, most_segments)
    constrained = scaled and new_constrained(scaled.for_another_thread(), largest)
    stack = _new_stack(largest, scratch.pool)
    return Thread(stack, scratch, constrained)
