"""The branch and bound over trees, as a stack of frames that can pause after any step."""

from typing import Any

import numpy as np

from treeopt.core.jit import lean_kernel, subkernel
from treeopt.optimal_tree.cache import copy_nodes, recall, store
from treeopt.optimal_tree.dataset import ROW, Dataset, keep_side, weigh_leaf
from treeopt.optimal_tree.intervals import (
    begin_after,
    count_below,
    end_before,
    fill_queue,
    head,
    next_slot,
    relax,
    trim,
    weight_before,
)
from treeopt.optimal_tree.lanes import LANES
from treeopt.optimal_tree.shallow import solve_batch, solve_block
from treeopt.optimal_tree.state import (
    BEST,
    DEEP,
    END,
    FIRST,
    LEAF,
    LEVEL,
    OPENED,
    SECOND,
    SWEEPS,
    TABLES,
    UNLIMITED,
    WORK,
    State,
)

DONE, PAUSED, QUEUE_FULL = range(3)  # what `advance` returns

_FEW_POINTS = 4  # in an interval; a relaxed solve then rules out too little to pay for itself


@lean_kernel
def advance(data: Dataset, state: State, work: int) -> int:
    """Search on until about `work` entries are visited, or level 0 is through its intervals."""
    pause = state.counters[WORK] + work
    while state.counters[WORK] < pause:
        level = state.counters[LEVEL]
        frame = state.frames[level]
        free_slots = state.queues.shape[1] - (frame.tail - frame.head)
        if free_slots < 2 * LANES + len(data.ranks):
            return QUEUE_FULL
        state.counters[WORK] += frame.size + data.classes
        end = frame.tail if level else min(frame.tail, state.counters[END])
        if frame.stage >= FIRST:
            _take_side(data, state, level)
        elif frame.head < end and frame.best > frame.floor:
            if frame.stage == TABLES:
                solve_block(data, state, level, state.orders[_rows(state, level)])
            elif frame.stage == SWEEPS:
                solve_batch(data, state, level)
            else:
                _begin_split(data, state, level)
        elif frame.stage < DEEP and _can_go_deep(frame, state.split_cost):
            is_sorted, frame.stage = frame.stage == SWEEPS, DEEP
            if is_sorted:
                fill_queue(data, state, level)
            else:
                _sort_side(data, state, level)
        elif level == 0:
            return DONE
        else:
            store(state, level)
            state.counters[LEVEL] -= 1
            continue
        if frame.stage >= FIRST:
            _open_side(data, state, level)
    return PAUSED


@lean_kernel
def open_frame(data: Dataset, state: State, level: int) -> None:
    """Given a frame's order, note its usable features and weights, and queue all its points."""
    frame = state.frames[level]
    order = state.orders[level]
    frame.usable = 0
    for feature in range(len(order)):
        state.sweep.features[frame.usable] = feature
        frame.usable += order[feature, 0] >> 32 != order[feature, frame.size - 1] >> 32
        if data.weighted:
            total = state.cumulative[level, feature, 0] = 0
            for position in range(frame.size):
                total += data.weights[order[feature, position] & ROW] * data.unit
                state.cumulative[level, feature, position + 1] = total
    fill_queue(data, state, level)
    state.counters[WORK] += frame.size * len(order)


@subkernel
def _can_go_deep(frame: Any, split_cost: int) -> bool:
    """After the trees of two levels, raise the floor, and tell whether a deeper one may win."""
    frame.floor = max(frame.floor, frame.unavoidable + 3 * split_cost)
    return frame.depth > 2 and frame.size >= 4 * frame.min_rows and frame.best > frame.floor


@subkernel
def _begin_split(data: Dataset, state: State, level: int) -> None:
    """Choose the split to solve next: the one in the middle of the next interval's block of ranks.

    Blocks do not depend on any bound, so points are tried in a fixed order. The first optimal one
    wins, whatever the timing of other threads.
    """
    frame, interval = state.frames[level], head(state, level)
    if not trim(data, state, level, interval):
        frame.head += 1
        return
    order = state.orders[level, interval.feature]
    rank = (interval.low + interval.high) >> 1
    lowest, highest = order[interval.first - 1] >> 32, (order[interval.last] >> 32) - 1
    if not lowest <= rank <= highest:
        half = next_slot(state, level, interval)
        half.low, half.high = (half.low, rank - 1) if rank > highest else (rank + 1, half.high)
        frame.head += 1
        frame.tail += 1
        return
    # Equal ranks cannot be split, so the ends move in to the nearest change of rank.
    interval.first = count_below(order, interval.first, interval.last, (lowest + 1) << 32)
    interval.last = count_below(order, interval.first, interval.last, (highest + 1) << 32)
    _aim_at(data, state, level, rank)
    is_plain = frame.min_rows == 1 and not frame.min_weight
    frame.bounds_larger = is_plain or highest - lowest >= _FEW_POINTS


@subkernel
def _aim_at(data: Dataset, state: State, level: int, rank: int) -> None:
    """Note the split at `rank` in the frame, its sides' bounds, and the side to solve first."""
    frame, interval = state.frames[level], head(state, level)
    order = state.orders[level, interval.feature]
    frame.rank = rank
    frame.point = count_below(order, interval.first, interval.last, (rank + 1) << 32)
    weight = weight_before(data, state, level, interval.feature, frame.point)
    frame.larger_left, frame.larger_right = interval.left, interval.right
    frame.left = max(interval.left, interval.left_offset + weight)
    frame.right = max(interval.right, interval.right_offset - weight)
    # A lone point is ruled out soonest by its heavier side. Otherwise both sides are of use.
    frame.side = (2 * weight < frame.weight * data.unit) == (interval.first == interval.last)
    frame.stage = FIRST


@subkernel
def _open_side(data: Dataset, state: State, level: int) -> None:
    """Solve one side of the split in the frame above: at once, or else by stacking that frame."""
    frame, child, interval = state.frames[level], state.frames[level + 1], head(state, level)
    splits = frame.side_splits - interval.splits if frame.side else interval.splits
    child.splits = UNLIMITED if frame.splits == UNLIMITED else splits
    child.depth = min(frame.depth - 1, splits)
    child.min_rows, child.min_weight = frame.min_rows, frame.min_weight
    if frame.bounds_larger:
        child.min_rows, child.min_weight = relax(data, state, level, interval, frame.point)
    leaf = _describe(data, state, child, state.orders[_rows(state, level + 1)])

    # The budget allows for the weakest bound on the other side, to rule out the points nearby too.
    own, other = (frame.right, interval.left) if frame.side else (frame.left, interval.right)
    if interval.first == interval.last:
        other = frame.left if frame.side else frame.right
    frame.budget = frame.best - state.split_cost - other
    child.best = min(frame.budget, leaf)
    child.floor = max(child.unavoidable + state.split_cost, 0 if _is_relaxed(frame, child) else own)
    if child.size < 2 * child.min_rows or not splits:
        child.floor = leaf
    tree = state.trees[level + 1, BEST]
    tree[0], tree[1] = leaf < frame.budget, LEAF  # one leaf, or no tree yet
    if child.best <= child.floor or recall(state, level + 1):
        child.best = max(child.best, min(child.floor, leaf))
        return
    _push(data, state, level + 1, leaf)


@subkernel
def _push(data: Dataset, state: State, level: int, leaf: int) -> None:
    """Start work on the frame that `_open_side` has described. One leaf there costs `leaf`."""
    frame = state.frames[level]
    state.counters[OPENED] += 1
    state.counters[LEVEL] += 1
    if frame.size < state.tables.least_rows:
        frame.stage = SWEEPS
        _sort_side(data, state, level)
        return
    frame.stage, frame.head, frame.tail = TABLES, 0, len(state.tables.masks)
    if frame.depth <= 2:  # A budget saves tables no time, and the optimum is of more use later.
        frame.best, state.trees[level, BEST, 0] = leaf, 1


@subkernel
def _rows(state: State, level: int) -> tuple[int, int, slice]:
    """Where `state.orders` lists a frame's rows, before it has an order of its own."""
    if level == 0:
        return 0, 0, slice(0, state.frames[0].size)
    parent = state.frames[level - 1]
    begin, end = (parent.point, parent.size) if parent.side else (0, parent.point)
    return level - 1, head(state, level - 1).feature, slice(begin, end)


@subkernel
def _sort_side(data: Dataset, state: State, level: int) -> None:
    """Give a frame its order, from that of its parent."""
    parent, ranks = state.frames[level - 1], data.ranks[head(state, level - 1).feature]
    size = state.frames[level].size
    keep_side(state.orders[level - 1], state.orders[level], size, ranks, parent.rank, parent.side)
    open_frame(data, state, level)


@subkernel
def _is_relaxed(frame: Any, child: Any) -> bool:
    """Whether the child allows smaller leaves than its parent, so that it gives only a bound."""
    return child.min_rows < frame.min_rows or child.min_weight < frame.min_weight


@subkernel
def _describe(data: Dataset, state: State, frame: Any, entries: np.ndarray) -> int:
    """Note a frame's totals over the rows of `entries`, and return the cost of a leaf."""
    weight, loss = weigh_leaf(data, data.squares, entries, state.totals)
    unavoidable = key = check = 0
    for entry in entries:
        unavoidable += data.unavoidable[entry & ROW]
        key += data.keys[entry & ROW, 0]
        check += data.keys[entry & ROW, 1]
    frame.size, frame.weight, frame.unavoidable = len(entries), weight, unavoidable
    frame.key = key + frame.depth + (frame.min_rows << 8) + (frame.splits << 40)
    frame.check = check + frame.min_weight
    return loss * data.grain


@subkernel
def _take_side(data: Dataset, state: State, level: int) -> None:
    """Take the answer of the frame above, then go on to another side or close the split."""
    frame, trees = state.frames[level], state.trees[level]
    cost, tree = state.frames[level + 1].best, state.trees[level + 1, BEST]
    larger = cost if frame.bounds_larger else 0
    if frame.side:
        frame.right, frame.larger_right = max(frame.right, cost), max(frame.larger_right, larger)
    else:
        frame.left, frame.larger_left = max(frame.left, cost), max(frame.larger_left, larger)
    copy_nodes(tree, 0, trees[frame.side], 0, tree[0] + 1)
    frame.side = 1 - frame.side
    # A side that misses its budget lifts the total to the best or above. So if the total is
    # lower, both sides have a tree.
    total = frame.left + frame.right + state.split_cost
    if frame.stage == FIRST and cost < frame.budget:
        frame.stage = SECOND
    elif total < frame.best and _is_relaxed(frame, state.frames[level + 1]):
        frame.stage, frame.bounds_larger = FIRST, False  # Solve again, with the true leaf limits.
    else:
        if total < frame.best:
            frame.best, best = total, trees[BEST]
            best[0], best[1] = 1, head(state, level).feature << 32 | frame.rank
            for side in range(2):
                copy_nodes(trees[side], 1, best, best[0] + 1, trees[side, 0])
                best[0] += trees[side, 0]
        _close_split(data, state, level)


@subkernel
def _close_split(data: Dataset, state: State, level: int) -> None:
    """Replace the interval by its parts before and after the point."""
    frame, interval = state.frames[level], head(state, level)
    weight = weight_before(data, state, level, interval.feature, frame.point)
    # Unless the data is capped, a side's cost says nothing of smaller sides.
    before = next_slot(state, level, interval)
    end_before(before, frame.point, weight, frame.left * data.capped, frame.larger_right)
    before.high = frame.rank - 1
    frame.tail += trim(data, state, level, before)
    after = next_slot(state, level, interval)
    begin_after(after, frame.point, weight, frame.larger_left, frame.right * data.capped)
    after.low = frame.rank + 1
    frame.tail += trim(data, state, level, after)
    frame.head += 1
    frame.stage = DEEP
