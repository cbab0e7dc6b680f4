"""Intervals of split points, and the bounds that rule them out.

Solving both sides of one split point bounds the points around it: more rows never make a side
cheaper. If the data is `capped`, nor do they make it dearer than if they were all errors.

With a least leaf size, more rows can make a side cheaper. A side that gains up to k rows is
bounded by solving it with leaves that may be k rows smaller. Such a solve is called *relaxed*.
The same goes for a least weight.
"""

from typing import Any

import numpy as np

from treeopt.core.jit import subkernel
from treeopt.optimal_tree.dataset import Dataset
from treeopt.optimal_tree.state import DEEP, State


@subkernel
def count_below(values: np.ndarray, first: int, end: int, limit: int) -> int:
    """The first index in [first, end] from which the rising `values` are at least `limit`."""
    size = end - first
    while size > 1:
        half = size >> 1
        first += half * (values[np.uint64(first + half - 1)] < limit)
        size -= half
    return first + (size > 0 and values[np.uint64(first)] < limit)


@subkernel
def weight_before(data: Dataset, state: State, level: int, feature: int, point: int) -> int:
    """What it would cost to get all the rows before a split point wrong."""
    return state.cumulative[level, feature, point] if data.weighted else point * data.unit


@subkernel
def trim(data: Dataset, state: State, level: int, interval: Any) -> bool:
    """Drop the points that cannot beat the frame's best, and tell whether any is left."""
    budget = state.frames[level].best - state.split_cost
    if max(interval.left + interval.right, interval.left_offset + interval.right_offset) >= budget:
        return False
    # Each side's offset bound, plus the other side's plain one, limits the weight before a point.
    lightest = interval.left + interval.right_offset - budget + 1
    too_heavy = budget - interval.left_offset - interval.right
    _keep_between(data, state, level, interval, lightest, too_heavy)
    order = state.orders[level, interval.feature]
    # A split also needs two different ranks to lie between.
    return interval.first <= interval.last and (
        order[interval.first - 1] >> 32 < order[interval.last] >> 32
    )


@subkernel
def _keep_between(
    data: Dataset, state: State, level: int, interval: Any, lightest: int, too_heavy: int
) -> None:
    """Narrow an interval by the weight before its points."""
    if data.weighted:
        weights = state.cumulative[level, interval.feature]
        interval.first = count_below(weights, interval.first, interval.last + 1, lightest)
        interval.last = count_below(weights, interval.first, interval.last + 1, too_heavy) - 1
    else:
        interval.first = max(interval.first, -(-lightest >> data.shift))
        interval.last = min(interval.last, (too_heavy - 1) >> data.shift)


@subkernel
def next_slot(state: State, level: int, interval: Any) -> Any:
    """Copy an interval to just past the queue's tail."""
    slot = state.frames[level].tail & (state.queues.shape[1] - 1)
    state.queues[level, slot] = interval
    return state.queues[level, slot]


@subkernel
def head(state: State, level: int) -> Any:
    """The interval that a frame is working on."""
    return state.queues[level, state.frames[level].head & (state.queues.shape[1] - 1)]


@subkernel
def end_before(interval: Any, point: int, weight: int, left: int, larger_right: int) -> None:
    """Keep the part before a solved point, where left sides are smaller and right ones larger."""
    interval.last = point - 1
    interval.left_offset = max(interval.left_offset, left - weight)
    interval.right = max(interval.right, larger_right)


@subkernel
def begin_after(interval: Any, point: int, weight: int, larger_left: int, right: int) -> None:
    """Keep the part after a solved point, where left sides are larger and right ones smaller."""
    interval.first = point + 1
    interval.left = max(interval.left, larger_left)
    interval.right_offset = max(interval.right_offset, right + weight)


@subkernel
def share_splits(frame: Any) -> range:
    """Note the splits that the sides of a frame share, and return how many the left may have."""
    levels = min(frame.depth - 1, 60) if frame.stage == DEEP else 1
    full = (1 << levels) - 1
    frame.side_splits = min(frame.splits - 1, 2 * full)
    return range(max(frame.side_splits - full, 0), min(frame.side_splits, full) + 1)


@subkernel
def fill_queue(data: Dataset, state: State, level: int) -> None:
    """Queue for each feature the split points that leave large enough sides."""
    frame, order = state.frames[level], state.orders[level]
    frame.head = frame.tail = 0
    for splits in share_splits(frame):
        for feature in range(len(order)):
            interval = state.queues[level, frame.tail]
            interval.feature, interval.splits = feature, splits
            interval.first, interval.last = frame.min_rows, frame.size - frame.min_rows
            interval.low = order[feature, 0] >> 32
            interval.high = (order[feature, frame.size - 1] >> 32) - 1
            interval.left = interval.right = interval.right_offset = 0
            interval.left_offset = -frame.weight * data.unit
            if frame.min_weight:
                too_heavy = (frame.weight - frame.min_weight + 1) * data.unit
                _keep_between(data, state, level, interval, frame.min_weight * data.unit, too_heavy)
            frame.tail += interval.low <= interval.high


@subkernel
def relax(data: Dataset, state: State, level: int, interval: Any, point: int) -> tuple[int, int]:
    """The leaf limits, of rows and weight, under which solving `point` bounds its interval."""
    frame, entries = state.frames[level], state.orders[level, interval.feature]
    first = (
        interval.first if entries[interval.first - 1] >> 32 < entries[point - 1] >> 32 else point
    )
    last = interval.last if entries[point] >> 32 < entries[interval.last] >> 32 else point
    min_weight = 0
    if frame.min_weight:
        weights = state.cumulative[level, interval.feature]
        gained = max(weights[point] - weights[first], weights[last] - weights[point]) >> data.shift
        min_weight = max(frame.min_weight - gained, 0)
    return max(frame.min_rows - max(point - first, last - point), 1), min_weight
