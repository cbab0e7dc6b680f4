"""The compiled node loop: a depth-first branch and bound that stops when its budget is spent.

Open branches are on a stack. Each refers to a node in the pool, which is a stack too: a branch's
part of its node is compacted into the place after that node, over whatever was searched before.
"""

import numpy as np

from treeopt.core.jit import lean_kernel, signed, subkernel
from treeopt.core.tolerances import CLOSED_GAP
from treeopt.search.compact import compact
from treeopt.search.goal import set_value
from treeopt.search.messages.branching import Split, best_threshold, no_split
from treeopt.search.messages.constrained import (
    KEPT_SHARE,
    Constrained,
    apply_duals,
    choose_input,
    fix_by_reduced_cost,
    master_bound,
    round_input,
    update_duals,
)
from treeopt.search.messages.estimates import tabulate_terms
from treeopt.search.messages.pairs import (
    SHARE_FOR_AXES,
    begin_pairs,
    carry_pairs,
    pass_pairs,
    set_terms,
)
from treeopt.search.messages.passing import fix_leaves, pass_messages
from treeopt.search.messages.probe import BEST, LATEST, LEVELS, Scratch, Stack
from treeopt.search.node import DEAD, Node, between, unsigned
from treeopt.search.rows import objective_at

# Work is an estimate in microseconds. It is counted and not timed, so that runs repeat.
PAUSE_WORK = 20_000.0  # After this much on one node, the loop stops so that limits are seen.
_WORK_PER_ENTRY, _WORK_PER_AXIS = 0.007, 0.1  # of a pass
_COMPACTION_WORK = 1.5  # in passes

# Split once a pass closes less than a share of the gap. Where many trees share an axis, passes
# converge slowly and a split gains much, so that share grows with their number.
_STALL_PER_TREE, _LEAST_STALL, _MOST_STALL = 0.002, 0.02, 0.15
_COMPACT_BELOW = 0.55  # the share of a node's leaves that is left
_NO_STRADDLE = 1e-6 * CLOSED_GAP  # A mixture that gains less by straddling lies in one box.


# What becomes of a branch: it is closed, compacted again, split, or left to `polish`.
_CLOSED, _GOES_ON, _STALLED, _NEEDS_POLISH = range(4)


def stall_share(crowding: float) -> float:
    return min(max(_STALL_PER_TREE * crowding, _LEAST_STALL), _MOST_STALL)


@lean_kernel
def search(source: Node, stack: Stack, scratch: Scratch, constrained: Constrained | None) -> None:
    """Work on the stack until it is empty, the budget is spent, or the pool is full.

    It also stops at a box that needs `polish`. Threads may share `source`, which is only read
    unless the probe `is_in_place`.
    """
    probe, goal, marks = stack.probe[0], stack.goal[0], stack.marks
    while probe["open"] > 0:
        branch = stack.branches[probe["open"] - 1]
        if branch["bound"] <= goal["target"]:
            probe["open"], probe["closed"] = probe["open"] - 1, probe["closed"] + 1
            continue
        level, is_new = branch["node"] + 1, branch["passes"] == 0
        is_spent = (
            probe["work"] >= probe["most_work"] or probe["has_best"] & probe["stops_at_input"]
        )
        if is_spent or (is_new and probe["nodes"] >= probe["most_nodes"]):
            return
        parent = between(scratch.pool, marks[level - 1], marks[level]) if level else source
        free = between(scratch.pool, marks[level], marks[-1])
        if level == LEVELS or not _fits(parent, free):
            return

        probe["nodes"] += is_new
        node = parent
        if not probe["is_in_place"]:
            probe["work"] += _COMPACTION_WORK * _work(parent)
            if not compact(parent, branch, scratch.compaction, free, marks[level + 1]):
                branch["bound"] = DEAD
                continue
            # Numba drops what follows a test of `constrained` itself, which saves compile time.
            has_pairs = len(parent.pairs) > 0
            if constrained is None and has_pairs:
                carry_pairs(parent, scratch.compaction, scratch.pairs, free, marks[level + 1])
            _advance(marks[level + 1], marks[level])
            node = between(scratch.pool, marks[level], marks[level + 1])
            if constrained is None and has_pairs:
                begin_pairs(node, scratch.pairs)
                branch["dual_bound"] = np.inf  # The messages of the members that left are lost.
                probe["work"] += _COMPACTION_WORK * _work(parent) / 2
            branch["node"], branch["axis"], branch["end"] = level, -1, 0
        probe["is_in_place"] = False
        state, split = _tighten(node, branch, stack, scratch, constrained)
        if state == _STALLED:
            state = _split(node, branch, split, stack, scratch)
        if state == _CLOSED:
            branch["bound"] = DEAD
        elif state == _NEEDS_POLISH:
            probe["needs_polish"] = True
            return


@subkernel
def _work(node: Node) -> float:
    """The work of one pass."""
    return (
        0.3
        + _WORK_PER_ENTRY * (len(node.entries) + len(node.slots))
        + _WORK_PER_AXIS * len(node.axes)
    )


@subkernel
def _fits(node: Node, free: Node) -> bool:
    """Whether each free array has the one spare item that `compact` needs."""
    fits = len(node.axes) < len(free.axes) and len(node.slots) < len(free.slots)
    fits &= len(node.trees) < len(free.trees) and len(node.leaves) < len(free.leaves)
    fits &= len(node.groups) < len(free.groups) and len(node.segments) < len(free.segments)
    fits &= len(node.entries) < len(free.entries) and len(node.point) < len(free.point)
    fits &= len(node.pairs) < len(free.pairs) and len(node.members) < len(free.members)
    fits &= len(node.pair_messages) < len(free.pair_messages)
    return fits and len(node.decided) < len(free.decided) and len(node.duals) < len(free.duals)


@subkernel
def _advance(size: np.void, start: np.void) -> None:
    """Turn a node's size into its end mark."""
    size["axes"] += start["axes"]
    size["slots"] += start["slots"]
    size["trees"] += start["trees"]
    size["leaves"] = size["adjusted"] = size["leaves"] + start["leaves"]
    size["groups"] += start["groups"]
    size["segments"] += start["segments"]
    size["entries"] += start["entries"]
    size["decided"] += start["decided"]
    size["point"] += start["point"]
    size["duals"] += start["duals"]
    size["pairs"] += start["pairs"]
    size["members"] += start["members"]
    size["pair_messages"] += start["pair_messages"]


@subkernel
def _tighten(
    node: Node, branch: np.void, stack: Stack, scratch: Scratch, constrained: Constrained | None
) -> tuple[int, Split]:
    """Lower the branch's bound by passes, until they stall or the node is worth compacting.

    Returns what becomes of the branch, and the split that the latest input calls for.
    """
    probe, goal, messages = stack.probe[0], stack.goal[0], scratch.messages
    pause, split, is_decided = probe["work"] + PAUSE_WORK, no_split(), len(node.leaves) == 0
    if constrained is not None:
        tabulate_terms(node, constrained.scaled, constrained.estimates)
    while True:
        before, target = branch["bound"], goal["target"]
        branch["passes"] += 1
        bound = _pass(node, branch, stack, scratch, constrained)
        branch["bound"] = min(before, bound)
        gain = before - branch["bound"] if constrained is not None else branch["dual_bound"] - bound
        gains = gain >= probe["stall"] * (branch["bound"] - target)
        is_stalled = is_decided or (branch["passes"] > 1 and not gains)
        if branch["bound"] > target and (is_stalled or goal["value"] == DEAD):
            split = _try_input(node, stack, scratch, constrained)
        if branch["bound"] <= goal["target"]:
            return _CLOSED, split
        if is_decided:
            if constrained is not None and branch["bound"] - goal["target"] > CLOSED_GAP:
                return _STALLED, split
            goal["unresolved"] = max(goal["unresolved"], branch["bound"] - goal["target"])
            return _CLOSED, split

        if constrained is None:
            branch["dual_bound"], scratch.by_score[0] = bound, bound - goal["target"]
        else:
            fix_by_reduced_cost(node, constrained, bound, goal["target"], scratch.by_score)
            branch["dual_bound"] = update_duals(node, constrained)
            branch["bound"] = min(branch["bound"], branch["dual_bound"])
            if branch["bound"] <= goal["target"]:
                return _CLOSED, split
        n_left = fix_leaves(node, messages.best, scratch.by_score)
        is_sparse = n_left <= _COMPACT_BELOW * len(node.leaves)
        # A better input has narrowed the gap, so further passes may yet close it.
        if is_stalled and goal["target"] == target:
            return _STALLED, split
        # A pause loses the pairs' bound. If no gain were measured first, passes could never stall.
        if is_sparse or (probe["work"] > pause and gain < np.inf):
            return _GOES_ON, split


@subkernel
def _pass(
    node: Node, branch: np.void, stack: Stack, scratch: Scratch, constrained: Constrained | None
) -> float:
    """Pass messages once, and return the bound."""
    messages, target = scratch.messages, stack.goal[0]["target"]
    work, kept_share = 0.0, 0.0
    if constrained is not None:
        apply_duals(node, constrained, messages)
        kept_share = KEPT_SHARE
    elif len(scratch.pairs.marginal):
        set_terms(node, messages.term)
        kept_share = SHARE_FOR_AXES if len(node.pairs) else 0.0
    bound = pass_messages(node, messages, kept_share, branch["dual_bound"] - target)
    if constrained is not None:
        if bound > DEAD:
            bound, work = master_bound(node, constrained, messages, target)
    elif bound > DEAD and len(node.pairs):
        bound, work = pass_pairs(node, messages, scratch.pairs, bound, branch["bound"] - target)
    stack.probe[0]["work"] += _work(node) + work
    return bound


@subkernel
def _split(node: Node, branch: np.void, within: Split, stack: Stack, scratch: Scratch) -> int:
    """Replace the branch by two, split between slots or else as `within` says.

    With no trees left the estimates are exact, but the mixture may still straddle slots or lie
    between whole numbers. Failing those, rounding is in the way: go down to single boxes.
    """
    probe, gap, split = stack.probe[0], branch["bound"] - stack.goal[0]["target"], within
    probe["work"] += _work(node)
    if len(node.leaves) > 0 or within.axis < 0:
        split = best_threshold(node, scratch.messages, scratch.branching, scratch.chosen, gap)
    if split.axis < 0:
        return _GOES_ON if len(node.leaves) > 0 else _NEEDS_POLISH
    _make_children(node, split, branch, stack.branches[probe["open"]])
    probe["open"] += 1
    return _GOES_ON


@subkernel
def _choose_cheapest(node: Node, reduced_cost: np.ndarray, chosen: np.ndarray) -> None:
    for axis in range(len(node.axes) - 1):
        least = np.inf
        for slot in range(node.axes[axis]["slot"], node.axes[axis + 1]["slot"]):
            if reduced_cost[slot] < least:
                chosen[axis], least = slot, reduced_cost[slot]


@subkernel
def _try_input(
    node: Node, stack: Stack, scratch: Scratch, constrained: Constrained | None
) -> Split:
    """Make the most promising input the latest, and keep it if it is the best.

    Returns a split within a slot, if the master LP's input lies in one but had to be rounded.
    """
    probe, goal, cell, x = stack.probe[0], stack.goal[0], stack.cell[LATEST], stack.x[LATEST]
    probe["work"] += _work(node) / 2
    straddle = 0.0
    if constrained is None:
        _choose_cheapest(node, scratch.messages.reduced_cost, scratch.chosen)
    else:
        straddle = choose_input(node, constrained, scratch.branching, scratch.chosen)
    for axis in range(len(node.point)):
        cell[axis] = node.point[axis]
    for axis in range(len(node.axes) - 1):
        cell[node.axes[axis]["origin"]] = node.slots[scratch.chosen[axis]]["first"]
    probe["has_latest"], split = True, no_split()
    is_covered, scores = _find_scores(node, scratch), scratch.by_score
    value = scores[0]
    if constrained is not None:
        split = round_input(node, constrained, scratch.chosen, cell, x)
        value = objective_at(constrained.scaled, scores, cell, x, constrained.values)
    if is_covered and value > goal["value"]:
        set_value(goal, value)
        probe["has_best"] = True
        for axis in range(len(cell)):
            stack.cell[BEST, axis], stack.x[BEST, axis] = cell[axis], x[axis]
    return split if straddle < _NO_STRADDLE else no_split()


@subkernel
def _find_scores(node: Node, scratch: Scratch) -> bool:
    """Add up the scores at the chosen slots; false if a leaf that they reach has been dropped."""
    scores, misses, is_covered = scratch.by_score, scratch.misses, True
    for score in range(len(scores)):
        scores[score] = node.decided[score]
    for leaf in range(len(node.leaves)):
        misses[leaf] = 0
    for axis in range(len(node.axes) - 1):
        slot, previous = scratch.chosen[axis], -1
        scores[0] += node.slots[slot]["value"]
        is_covered &= node.slots[slot]["is_alive"]
        for index in range(node.axes[axis]["entry"], node.axes[axis + 1]["entry"]):
            entry = node.entries[index]
            first = node.segments[entry["first"]]["first"]
            end = node.segments[unsigned(entry["end"] - 1)]["end"]
            # A leaf with several entries on the axis misses it unless one of them holds the slot.
            is_inside = (first <= slot) & (slot < end)
            misses[entry["leaf"]] += signed(entry["leaf"] != previous) - is_inside
            previous = signed(entry["leaf"])
    reached = 0
    for index in range(len(node.leaves)):
        if misses[index] == 0:
            leaf = node.leaves[index]
            scores[node.trees[leaf["tree"]]["score"]] += leaf["value"]
            reached += 1
    return is_covered and reached == len(node.trees) - 1


@subkernel
def _make_children(node: Node, split: Split, later: np.void, sooner: np.void) -> None:
    """Turn the branch `later` into the child that is searched later, and write the other."""
    sooner["node"] = later["node"]
    sooner["bound"] = later["bound"]
    sooner["dual_bound"] = later["dual_bound"]
    lower, upper = (sooner, later) if split.is_lower_first else (later, sooner)
    lower["axis"] = upper["axis"] = split.axis
    lower["passes"] = upper["passes"] = 0
    lower["first"], lower["end"] = split.lower_end, signed(node.axes[split.axis + 1]["slot"])
    upper["first"], upper["end"] = signed(node.axes[split.axis]["slot"]), split.upper_first
    lower["low"], lower["high"] = -np.inf, split.lower_high
    upper["low"], upper["high"] = split.upper_low, np.inf
