"""The branch and bound over trees, as a stack of frames that can pause after any step.

A frame looks for the cheapest tree on a set of rows. It keeps a queue of intervals of cuts, a cut
being the number of rows that a split sends left. Solving both sides of one cut bounds the cuts
around it: more rows never make a side cheaper, nor dearer by more than their weight.

With a least leaf size, more rows can make a side cheaper. A side that gains up to k rows is
bounded by solving it with leaves that may be k rows smaller. Such a solve is called *relaxed*.
"""

from typing import Any, NamedTuple

import numpy as np

from treeopt.jit import kernel, subkernel
from treeopt.optimal_tree.dataset import ROW, Dataset, keep_side
from treeopt.optimal_tree.sweep import LANES, Sweep, sweep

# A tree is its length, then its nodes in depth-first order: `feature << 32 | rank`, or these.
LEAF, STUMP = -1, -2  # STUMP stands for the best tree of at most one split

# What `advance` returns.
DONE, PAUSED, QUEUE_FULL = range(3)

# The stages of a frame. From FIRST on, the frame above it is solving one side of `Frame.cut`.
SHALLOW, DEEP, FIRST, SECOND = range(4)

CACHED_TREE = 16  # the longest tree that the cache holds, with its length
_KEY, _CHECK, _COST, _TREE = range(4)  # the columns of the cache
CACHE_COLUMNS = _TREE + CACHED_TREE


def _record(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


# With W the cost of the weight before a cut, its left side costs at least `left` and
# `left_offset + W`, and its right side at least `right` and `right_offset - W`.
INTERVAL = _record(
    "feature",
    "first",  # the cuts that may still win, ends included
    "last",
    "low",  # the block of ranks that deep frames halve, ends included
    "high",
    "left",
    "right",
    "left_offset",
    "right_offset",
)
FRAME = _record(
    "stage",
    "depth",
    "least",  # rows in a leaf
    "size",  # rows
    "weight",
    "doomed",  # the cost of the doomed rows
    "best",  # the cost of the tree found, and until then the budget that it has to beat
    "floor",  # no tree that is yet to be tried costs less
    "key",
    "check",
    "usable",  # features that are not constant
    "head",  # the queue is a ring; its head is the interval being worked on
    "tail",
    "rank",  # of the split being solved
    "cut",
    "relaxed",  # rows in a leaf for that solve
    "side",  # being solved
    "left",  # lower bounds on the sides of `cut`
    "right",
    "exact",  # how many sides are solved exactly
    "grown_left",  # lower bounds that also hold as a side grows within the interval
    "grown_right",
)


class State(NamedTuple):
    """One thread's search. Arrays are int64 unless noted; levels are those of the stack."""

    split_cost: int
    frames: np.ndarray  # (levels,) FRAME
    queues: np.ndarray  # (levels, a power of two) INTERVAL
    orders: np.ndarray  # (levels, features, rows)
    cumulative: np.ndarray  # (levels, features, rows + 1) W of each cut; empty without weights
    trees: np.ndarray  # (levels, 3, length) the trees of the two sides of `cut`, and the best
    cache: np.ndarray  # (0 or a power of two, CACHE_COLUMNS), shared by all threads
    counts: np.ndarray  # (classes,) scratch
    batch: np.ndarray  # (LANES,) INTERVAL: the interval of each lane
    ranks: np.ndarray  # (LANES,) the split of each lane
    costs: np.ndarray  # (2, 2, LANES) of each lane's sides: relaxed, and the best bound
    follows: np.ndarray  # (LANES + 1,) whether a lane cuts the same interval as the one before
    counters: np.ndarray  # (4,) see below


# The level in use, where level 0 stops in its queue, frames opened, and entries visited.
LEVEL, END, OPENED, WORK = range(4)


@kernel
def advance(data: Dataset, state: State, arrays: Sweep, work: int) -> int:
    """Search on until about `work` entries are visited, or level 0 is through its intervals."""
    pause = state.counters[WORK] + work
    while state.counters[WORK] < pause:
        level = state.counters[LEVEL]
        frame = state.frames[level]
        room = state.queues.shape[1] - (frame.tail - frame.head)
        if room < 2 * LANES + len(data.ranks):
            return QUEUE_FULL
        state.counters[WORK] += frame.size
        end = state.counters[END] if level == 0 and frame.stage != SHALLOW else frame.tail
        if frame.stage >= FIRST:
            _take_side(data, state, level)
        elif frame.head < end and frame.best > frame.floor:
            if frame.stage == SHALLOW:
                state.counters[WORK] += frame.size * len(data.ranks)
                _solve_batch(data, state, arrays, level)
            else:
                _begin_cut(data, state, level)
        elif frame.stage == SHALLOW and _can_go_deep(frame, state.split_cost):
            frame.stage = DEEP
            _fill_queue(data, state, level)
        elif level == 0:
            return DONE
        else:
            _store(state, level)
            state.counters[LEVEL] -= 1
            continue
        if frame.stage >= FIRST:
            _open_side(data, state, arrays, level)
    return PAUSED


@kernel
def open_frame(data: Dataset, state: State, arrays: Sweep, level: int) -> None:
    """Given a frame's order, note its usable features and weights, and queue all its cuts."""
    frame = state.frames[level]
    order = state.orders[level]
    frame.usable = 0
    for feature in range(len(order)):
        arrays.features[frame.usable] = feature
        frame.usable += order[feature, 0] >> 32 != order[feature, frame.size - 1] >> 32
        if data.weighted:
            total = state.cumulative[level, feature, 0] = 0
            for position in range(frame.size):
                total += data.weights[order[feature, position] & ROW] * data.unit
                state.cumulative[level, feature, position + 1] = total
    _fill_queue(data, state, level)
    frame.stage = SHALLOW
    state.counters[OPENED] += 1
    state.counters[WORK] += frame.size * len(order)


# Intervals


@subkernel
def _count_below(values: np.ndarray, first: int, end: int, limit: int) -> int:
    """The first index in [first, end] from which the rising `values` are at least `limit`."""
    size = end - first
    while size > 1:
        half = size >> 1
        first += half * (values[np.uint64(first + half - 1)] < limit)
        size -= half
    return first + (size > 0 and values[np.uint64(first)] < limit)


@subkernel
def _weight_before(data: Dataset, state: State, level: int, feature: int, cut: int) -> int:
    return state.cumulative[level, feature, cut] if data.weighted else cut * data.unit


@subkernel
def _trim(data: Dataset, state: State, level: int, interval: Any) -> bool:
    """Drop the cuts that cannot beat the frame's best, and tell whether any is left."""
    budget = state.frames[level].best - state.split_cost
    if max(interval.left + interval.right, interval.left_offset + interval.right_offset) >= budget:
        return False
    lightest = interval.left + interval.right_offset - budget + 1
    too_heavy = budget - interval.left_offset - interval.right
    if data.weighted:
        weights = state.cumulative[level, interval.feature]
        interval.first = _count_below(weights, interval.first, interval.last + 1, lightest)
        interval.last = _count_below(weights, interval.first, interval.last + 1, too_heavy) - 1
    else:
        interval.first = max(interval.first, (lightest + data.unit - 1) // data.unit)
        interval.last = min(interval.last, (too_heavy - 1) // data.unit)
    order = state.orders[level, interval.feature]
    return interval.first <= interval.last and (
        order[interval.first - 1] >> 32 < order[interval.last] >> 32
    )


@subkernel
def _next_slot(state: State, level: int, interval: Any) -> Any:
    """Copy an interval to just past the queue's tail."""
    slot = state.frames[level].tail & (state.queues.shape[1] - 1)
    state.queues[level, slot] = interval
    return state.queues[level, slot]


@subkernel
def _head(state: State, level: int) -> Any:
    return state.queues[level, state.frames[level].head & (state.queues.shape[1] - 1)]


@subkernel
def _end_before(interval: Any, cut: int, weight: int, left: int, grown_right: int) -> None:
    interval.last = cut - 1
    interval.left_offset = max(interval.left_offset, left - weight)
    interval.right = max(interval.right, grown_right)


@subkernel
def _begin_after(interval: Any, cut: int, weight: int, grown_left: int, right: int) -> None:
    interval.first = cut + 1
    interval.left = max(interval.left, grown_left)
    interval.right_offset = max(interval.right_offset, right + weight)


@subkernel
def _fill_queue(data: Dataset, state: State, level: int) -> None:
    frame = state.frames[level]
    frame.head = frame.tail = 0
    for feature in range(len(data.ranks)):
        interval = state.queues[level, frame.tail]
        interval.feature = feature
        interval.first, interval.last = frame.least, frame.size - frame.least
        interval.low = state.orders[level, feature, 0] >> 32
        interval.high = (state.orders[level, feature, frame.size - 1] >> 32) - 1
        interval.left = interval.right = interval.right_offset = 0
        interval.left_offset = -frame.weight * data.unit
        frame.tail += interval.low <= interval.high


# The last two levels


@subkernel
def _choose_lanes(data: Dataset, state: State, arrays: Sweep, level: int) -> int:
    """Spread the lanes evenly over the next intervals, and return how many are in use."""
    frame = state.frames[level]
    lanes = 0
    while lanes < LANES and frame.head < frame.tail:
        interval = _head(state, level)
        share = max((LANES - lanes) // (frame.tail - frame.head), min(MIN_SHARE, LANES - lanes))
        frame.head += 1
        if not _trim(data, state, level, interval):
            continue
        order = state.orders[level, interval.feature]
        low = order[interval.first - 1] >> 32
        span = (order[interval.last] >> 32) - low
        share = min(share, span)
        step = ((span + 1) << 16) // (share + 1)
        cut, first_lane = interval.first - 1, lanes
        for part in range(1, share + 1):
            rank = low + (part * step >> 16) - 1
            if rank < order[cut] >> 32:
                continue  # The same cut as in the lane before.
            cut = _count_below(order, cut + 1, interval.last, (rank + 1) << 32)
            weight = cut
            if data.weighted:
                weight = state.cumulative[level, interval.feature, cut] // data.unit
            state.batch[lanes] = interval
            state.ranks[lanes] = rank
            arrays.size[0, lanes], arrays.size[1, lanes] = cut, frame.size - cut
            arrays.weight[0, lanes], arrays.weight[1, lanes] = weight, frame.weight - weight
            state.follows[lanes] = lanes > first_lane
            if lanes > first_lane:
                state.batch[lanes].first = arrays.size[0, lanes - 1] + 1
                state.batch[lanes - 1].last = cut - 1
            lanes += 1
    state.follows[lanes] = False
    return lanes


MIN_SHARE = 2


@subkernel
def _set_masks(state: State, arrays: Sweep, level: int, lanes: int) -> None:
    size = state.frames[level].size
    for position in range(size):
        arrays.masks[state.orders[level, 0, position] & ROW] = 0
    end = 0
    while end < lanes:
        # A run of lanes with one feature and rising cuts takes one walk.
        start, feature = end, state.batch[end].feature
        end += 1
        while (
            end < lanes
            and state.batch[end].feature == feature
            and arrays.size[0, end] > arrays.size[0, end - 1]
        ):
            end += 1
        order = state.orders[level, feature]
        begin = 0
        for lane in range(start, end):
            bits = (1 << end) - (1 << lane)
            for position in range(begin, arrays.size[0, lane]):
                arrays.masks[order[np.uint64(position)] & ROW] |= bits
            begin = arrays.size[0, lane]


@subkernel
def _solve_batch(data: Dataset, state: State, arrays: Sweep, level: int) -> None:
    """Try the next cuts with a stump or a leaf on each side."""
    frame = state.frames[level]
    lanes = _choose_lanes(data, state, arrays, level)
    if lanes == 0:
        return
    _set_masks(state, arrays, level, lanes)
    costs = state.costs
    for attempt in range(2):
        limited, exact, promising = False, True, -1
        for lane in range(lanes):
            least = frame.least
            if attempt == 0:
                least = _relax(least, state.batch[lane], arrays.size[0, lane])
            arrays.least[lane] = least
            limited |= least > 1
            exact &= least == frame.least
        sweep(arrays, state.orders[level], frame.size, frame.usable, frame.weight, limited)
        best = frame.best
        for lane in range(lanes):
            for side in range(2):
                stump = arrays.stump[side, lane] * data.unit + state.split_cost
                cost = min(arrays.leaf[side, lane] * data.unit, stump)
                costs[attempt, side, lane] = costs[1, side, lane] = cost
            total = costs[1, 0, lane] + costs[1, 1, lane] + state.split_cost
            if total < best:
                best, promising = total, lane
        if promising < 0:
            break
        if exact:
            frame.best = best
            tree = state.trees[level, 2]
            tree[0], tree[2], tree[3] = 3, STUMP, STUMP
            tree[1] = state.batch[promising].feature << 32 | state.ranks[promising]
            break

    for lane in range(lanes):
        cut, weight = arrays.size[0, lane], arrays.weight[0, lane] * data.unit
        before = _next_slot(state, level, state.batch[lane])
        if state.follows[lane]:
            other = lane - 1
            passed = arrays.weight[0, other] * data.unit
            _begin_after(
                before, arrays.size[0, other], passed, costs[0, 0, other], costs[1, 1, other]
            )
        _end_before(before, cut, weight, costs[1, 0, lane], costs[0, 1, lane])
        frame.tail += _trim(data, state, level, before)
        if not state.follows[lane + 1]:
            after = _next_slot(state, level, state.batch[lane])
            _begin_after(after, cut, weight, costs[0, 0, lane], costs[1, 1, lane])
            frame.tail += _trim(data, state, level, after)


@subkernel
def _relax(least: int, interval: Any, cut: int) -> int:
    return max(least - max(cut - interval.first, interval.last - cut), 1)


# The levels above


@subkernel
def _can_go_deep(frame: Any, split_cost: int) -> bool:
    frame.floor = max(frame.floor, frame.doomed + 3 * split_cost)
    return frame.depth > 2 and frame.size >= 4 * frame.least and frame.best > frame.floor


@subkernel
def _begin_cut(data: Dataset, state: State, level: int) -> None:
    """Halve the next interval's block of ranks.

    Blocks do not depend on any bound, so cuts are tried in a fixed order. The first optimal one
    wins, whatever the timing of other threads.
    """
    frame, interval = state.frames[level], _head(state, level)
    if not _trim(data, state, level, interval):
        frame.head += 1
        return
    order = state.orders[level, interval.feature]
    rank = (interval.low + interval.high) >> 1
    above, below = rank >= order[interval.last] >> 32, rank < order[interval.first - 1] >> 32
    if above or below:
        half = _next_slot(state, level, interval)
        half.low, half.high = (half.low, rank - 1) if above else (rank + 1, half.high)
        frame.head += 1
        frame.tail += 1
        return
    frame.rank = rank
    frame.cut = _count_below(order, interval.first, interval.last, (rank + 1) << 32)
    weight = _weight_before(data, state, level, interval.feature, frame.cut)
    frame.grown_left, frame.grown_right = interval.left, interval.right
    frame.left = max(interval.left, interval.left_offset + weight)
    frame.right = max(interval.right, interval.right_offset - weight)
    frame.relaxed = _relax(frame.least, interval, frame.cut)
    frame.side = 2 * weight < frame.weight * data.unit
    frame.stage, frame.exact = FIRST, 0


@subkernel
def _open_side(data: Dataset, state: State, arrays: Sweep, level: int) -> None:
    """Set up the frame above for one side of the cut; stack it unless its answer is at hand."""
    frame, child, interval = state.frames[level], state.frames[level + 1], _head(state, level)
    order = state.orders[level, interval.feature]
    begin, end = (frame.cut, frame.size) if frame.side else (0, frame.cut)
    child.depth, child.least, child.size = frame.depth - 1, frame.relaxed, end - begin
    for label in range(data.classes):
        state.counts[label] = 0
    weight = doomed = largest = key = check = 0
    for position in range(begin, end):
        row = order[np.uint64(position)] & ROW
        state.counts[np.uint32(data.labels[row])] += data.weights[row]
        doomed += data.doomed[row]
        key += data.keys[row, 0]
        check += data.keys[row, 1]
    for label in range(data.classes):
        weight += state.counts[label]
        largest = max(largest, state.counts[label])
    child.weight, child.doomed = weight, doomed * data.unit
    child.key, child.check = key + child.depth, check + child.least

    # A bound beyond the one that rules out this cut also rules out the cuts around it.
    if frame.side:
        own, other, weakest = frame.right, frame.left, interval.left
    else:
        own, other, weakest = frame.left, frame.right, interval.right
    child.best = frame.best - state.split_cost - weakest
    if frame.stage == SECOND:
        low = _weight_before(data, state, level, interval.feature, interval.first)
        high = _weight_before(data, state, level, interval.feature, interval.last)
        child.best = min(child.best, frame.best - state.split_cost - other + (high - low) // SLACK)
    child.floor = max(child.doomed + state.split_cost, own if child.least == frame.least else 0)

    tree = state.trees[level + 1, 2]
    leaf = (weight - largest) * data.unit
    tree[0], tree[1] = leaf < child.best, LEAF
    child.best = min(child.best, leaf)
    if child.size < 2 * child.least:
        child.floor = leaf
    if child.best <= child.floor or _recall(state, level + 1):
        child.best = max(child.best, min(child.floor, leaf))
        return
    ranks = data.ranks[interval.feature]
    keep_side(
        state.orders[level], state.orders[level + 1], child.size, ranks, frame.rank, frame.side
    )
    open_frame(data, state, arrays, level + 1)
    state.counters[LEVEL] += 1


SLACK = 2


@subkernel
def _take_side(data: Dataset, state: State, level: int) -> None:
    """Take the answer of the frame above, then go on to another side or close the cut."""
    frame, interval = state.frames[level], _head(state, level)
    cost, trees = state.frames[level + 1].best, state.trees[level]
    if frame.side:
        frame.right = max(frame.right, cost)
    else:
        frame.left = max(frame.left, cost)
    # The exact solve after a relaxed one says nothing about larger sides.
    if frame.relaxed == _relax(frame.least, interval, frame.cut):
        if frame.side:
            frame.grown_right = max(frame.grown_right, cost)
        else:
            frame.grown_left = max(frame.grown_left, cost)
    solved = state.trees[level + 1, 2, 0] > 0
    _copy(state.trees[level + 1, 2], 0, trees[frame.side], 0, state.trees[level + 1, 2, 0] + 1)
    frame.exact += solved and frame.relaxed == frame.least
    total = frame.left + frame.right + state.split_cost
    frame.side = 1 - frame.side
    if frame.stage == FIRST and solved:
        frame.stage = SECOND
        return
    if total < frame.best and frame.relaxed < frame.least:
        frame.stage, frame.relaxed = FIRST, frame.least
        return
    if total < frame.best and frame.exact == 2:
        frame.best = total
        trees[2, 0], trees[2, 1] = 1, interval.feature << 32 | frame.rank
        for side in range(2):
            _copy(trees[side], 1, trees[2], trees[2, 0] + 1, trees[side, 0])
            trees[2, 0] += trees[side, 0]

    weight = _weight_before(data, state, level, interval.feature, frame.cut)
    before = _next_slot(state, level, interval)
    _end_before(before, frame.cut, weight, frame.left, frame.grown_right)
    before.high = frame.rank - 1
    frame.tail += _trim(data, state, level, before)
    after = _next_slot(state, level, interval)
    _begin_after(after, frame.cut, weight, frame.grown_left, frame.right)
    after.low = frame.rank + 1
    frame.tail += _trim(data, state, level, after)
    frame.head += 1
    frame.stage = DEEP


@subkernel
def _copy(source: np.ndarray, begin: int, target: np.ndarray, to: int, count: int) -> None:
    for index in range(count):
        target[to + index] = source[begin + index]


# The cache. Threads share it without locks: an entry that is being written fails its check.


@subkernel
def _mix(check: int, value: int) -> int:
    return (check ^ (check >> 29) ^ value) * 0x5851F42D4C957F2D


@subkernel
def _store(state: State, level: int) -> None:
    if len(state.cache) == 0:
        return
    frame, tree = state.frames[level], state.trees[level, 2]
    entry = state.cache[frame.key & (len(state.cache) - 1)]
    length = tree[0] if tree[0] < CACHED_TREE else 0
    check = _mix(_mix(frame.check, frame.best), length)
    for index in range(1, length + 1):
        entry[_TREE + index] = tree[index]
        check = _mix(check, tree[index])
    entry[_KEY], entry[_CHECK], entry[_COST], entry[_TREE] = frame.key, check, frame.best, length


@subkernel
def _recall(state: State, level: int) -> bool:
    """Use what the cache knows of a frame, and tell whether that settles it."""
    if len(state.cache) == 0:
        return False
    frame, tree = state.frames[level], state.trees[level, 0]
    entry = state.cache[frame.key & (len(state.cache) - 1)]
    if entry[_KEY] != frame.key:
        return False
    cost, length = entry[_COST], entry[_TREE]
    check = _mix(_mix(frame.check, cost), length)
    tree[0] = length
    for index in range(1, length + 1):
        tree[index] = entry[_TREE + index]
        check = _mix(check, tree[index])
    if check != entry[_CHECK]:
        return False
    if length and cost < frame.best:
        frame.best = cost
        _copy(tree, 0, state.trees[level, 2], 0, length + 1)
    frame.floor = max(frame.floor, cost)
    return frame.best <= frame.floor
