"""Trees of two levels, solved 32 root splits at a time.

Each split has a *lane* of the vectors in `lanes`, which find the best leaf and the best *stump*, a
tree of one split, on both its sides.
"""

import numpy as np

from treeopt.core.jit import subkernel
from treeopt.optimal_tree.dataset import ROW, Dataset
from treeopt.optimal_tree.intervals import (
    begin_after,
    count_below,
    end_before,
    head,
    next_slot,
    relax,
    share_splits,
    trim,
    weight_before,
)
from treeopt.optimal_tree.lanes import LANES
from treeopt.optimal_tree.state import BEST, LEAF, STUMP, WORK, State
from treeopt.optimal_tree.sweep import NO_LIMIT, ROWS, ROWS_AND_WEIGHT, Rows, sweep
from treeopt.optimal_tree.tables import SPLITS_PER_BLOCK, tabulate

_RELAXED, _TIGHTEST = range(2)  # the first index of `State.costs`


@subkernel
def solve_batch(data: Dataset, state: State, level: int) -> None:
    """Try the next points of the queue, with a stump or a leaf on each side."""
    state.counters[WORK] += (
        (state.frames[level].size + data.classes) * len(data.ranks) * data.effort
    )
    count = _choose_lanes(data, state, level)
    if count:
        _set_masks(state, level, count)
        _sweep_lanes(data, state, level, count)
        _queue_remainders(data, state, level, count)


@subkernel
def solve_block(data: Dataset, state: State, level: int, entries: np.ndarray) -> None:
    """Try the next block of the tables' splits on the rows of `entries`."""
    frame, tables, lanes = state.frames[level], state.tables, state.lanes
    masks, first = tables.masks[frame.head], frame.head * SPLITS_PER_BLOCK
    frame.head += 1
    tabulate(data, tables, lanes, state.table, masks, entries, frame.weight, frame.min_rows)
    for splits in share_splits(frame):
        for lane in range(1, min(len(tables.splits) - first + 1, LANES)):
            cost = state.split_cost + _side_cost(data, state, 0, lane, splits)
            cost += _side_cost(data, state, 1, lane, frame.side_splits - splits)
            if (
                cost < frame.best
                and min(lanes.size[0, lane], lanes.size[1, lane]) >= frame.min_rows
            ):
                _accept(state, level, cost, tables.splits[first + lane - 1], splits)
    buckets_per_row = len(tables.buckets) // len(data.labels)
    state.counters[WORK] += len(tables.splits) * data.classes + frame.size * buckets_per_row


@subkernel
def _side_cost(data: Dataset, state: State, side: int, lane: int, splits: int) -> int:
    """The least cost of one side of a lane's split, with at most 0 or 1 `splits` of its own."""
    leaf = state.lanes.leaf[side, lane] * data.grain
    stump = state.lanes.stump[side, lane] * data.grain + state.split_cost
    return min(leaf, stump) if splits else leaf


@subkernel
def _accept(state: State, level: int, cost: int, split: int, left_splits: int) -> None:
    """Make the frame's best tree this split, with the best stump or leaf on each side."""
    frame, tree = state.frames[level], state.trees[level, BEST]
    frame.best, tree[0], tree[1] = cost, 3, split
    tree[2] = STUMP if left_splits else LEAF
    tree[3] = STUMP if frame.side_splits > left_splits else LEAF


@subkernel
def _choose_lanes(data: Dataset, state: State, level: int) -> int:
    """Spread the lanes evenly over the next intervals, and return how many are in use."""
    frame, lanes = state.frames[level], state.lanes
    count = 0
    while count < LANES and frame.head < frame.tail:
        interval = head(state, level)
        share = max((LANES - count) // (frame.tail - frame.head), 1)
        frame.head += 1
        if not trim(data, state, level, interval):
            continue
        order = state.orders[level, interval.feature]
        low = order[interval.first - 1] >> 32
        span = (order[interval.last] >> 32) - low
        share = min(share, span)
        step = ((span + 1) << 16) // (share + 1)  # between the lanes' ranks, in 16-bit fixed point
        point, first_lane = interval.first - 1, count
        for part in range(1, share + 1):
            rank = low + (part * step >> 16) - 1
            if rank < order[point] >> 32:
                continue  # The same point as in the lane before.
            point = count_below(order, point + 1, interval.last, (rank + 1) << 32)
            weight = weight_before(data, state, level, interval.feature, point) >> data.shift
            state.batch[count] = interval
            state.ranks[count] = rank
            lanes.size[0, count], lanes.size[1, count] = point, frame.size - point
            lanes.weight[0, count], lanes.weight[1, count] = weight, frame.weight - weight
            state.follows[count] = count > first_lane
            if count > first_lane:
                state.batch[count].first = lanes.size[0, count - 1] + 1
                state.batch[count - 1].last = point - 1
            count += 1
    state.follows[count] = False
    return count


@subkernel
def _set_masks(state: State, level: int, count: int) -> None:
    """Give each row a mask, whose bit i says that the split of lane i sends it left."""
    size, lanes = state.frames[level].size, state.lanes
    for position in range(size):
        state.sweep.masks[state.orders[level, 0, position] & ROW] = 0
    end = 0
    while end < count:
        # A run of lanes with one feature and rising points takes one walk.
        start, feature = end, state.batch[end].feature
        end += 1
        while (
            end < count
            and state.batch[end].feature == feature
            and lanes.size[0, end] > lanes.size[0, end - 1]
        ):
            end += 1
        order = state.orders[level, feature]
        begin = 0
        for lane in range(start, end):
            bits = (1 << end) - (1 << lane)
            for position in range(begin, lanes.size[0, lane]):
                state.sweep.masks[order[np.uint64(position)] & ROW] |= bits
            begin = lanes.size[0, lane]


@subkernel
def _sweep_lanes(data: Dataset, state: State, level: int, count: int) -> None:
    """Fill `state.costs`: by a relaxed sweep, then by an exact one if some lane may still win."""
    frame, lanes, costs, order = state.frames[level], state.lanes, state.costs, state.orders[level]
    usable = frame.usable if frame.side_splits else min(frame.usable, 1)  # Leaves need one walk.
    for kind in range(_RELAXED, _TIGHTEST + 1):
        limits, exact = NO_LIMIT, True
        for lane in range(count):
            min_rows, weight = frame.min_rows, frame.min_weight
            if kind == _RELAXED and (min_rows > 1 or weight):
                min_rows, weight = relax(data, state, level, state.batch[lane], lanes.size[0, lane])
            lanes.min_rows[lane], lanes.min_weight[lane] = min_rows, weight
            limits = max(limits, ROWS_AND_WEIGHT if weight else ROWS if min_rows > 1 else NO_LIMIT)
            exact &= min_rows == frame.min_rows and weight == frame.min_weight
        sweep(
            data, state.sweep, lanes, Rows(order, frame.size, frame.weight, usable, count, limits)
        )
        best, winner = frame.best, 0
        for lane in range(count):
            total, splits = state.split_cost, state.batch[lane].splits
            for side in range(2):
                cost = _side_cost(data, state, side, lane, splits)
                costs[kind, side, lane] = costs[_TIGHTEST, side, lane] = cost
                total, splits = total + cost, frame.side_splits - splits
            if total < best:
                best, winner = total, lane
        if best == frame.best:
            return
        if exact:
            interval = state.batch[winner]
            split = interval.feature << 32 | state.ranks[winner]
            _accept(state, level, best, split, interval.splits)
            return


@subkernel
def _queue_remainders(data: Dataset, state: State, level: int, count: int) -> None:
    """Queue what lies before each lane's point, and after the last one in each interval."""
    frame, points, weights = state.frames[level], state.lanes.size[0], state.lanes.weight[0]
    relaxed, tightest, capped = state.costs[_RELAXED], state.costs[_TIGHTEST], data.capped
    for lane in range(count):
        point, weight = points[lane], weights[lane] * data.unit
        before = next_slot(state, level, state.batch[lane])
        if state.follows[lane]:
            last = lane - 1
            passed = weights[last] * data.unit
            begin_after(before, points[last], passed, relaxed[0, last], tightest[1, last] * capped)
        end_before(before, point, weight, tightest[0, lane] * capped, relaxed[1, lane])
        frame.tail += trim(data, state, level, before)
        if not state.follows[lane + 1]:
            after = next_slot(state, level, state.batch[lane])
            begin_after(after, point, weight, relaxed[0, lane], tightest[1, lane] * capped)
            frame.tail += trim(data, state, level, after)
