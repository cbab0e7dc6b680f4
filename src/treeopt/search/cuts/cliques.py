"""Clique cuts: boxes that exclude each other in pairs weigh at most 1 together.

An *item* is a box or, written as its bitwise complement, a single literal.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from treeopt.jit import kernel, subkernel
from treeopt.search.cuts.boxes import Boxes
from treeopt.search.cuts.rows import RunRows, empty_rows, first_rows
from treeopt.search.cuts.rows import scramble
from treeopt.search.tune import O

_MOST_MEMBERS = 32
_ONE = np.uint64(1)


def find_cliques(
    boxes: Boxes, point: np.ndarray, loss: np.ndarray, random: np.random.Generator
) -> tuple[RunRows, float]:
    """Violated cliques, each filled up with leaves of small loss; and the work."""
    n_leaves = boxes.tree_start[-1]
    weight = np.empty(len(boxes.leaves) + 2 * len(boxes.slot_axis))
    items = np.empty(len(weight), np.int32)
    count = _list_items(boxes, point, O.eps, items, weight)
    key = weight[:count].copy()
    if O.vol:
        _volume(boxes, point, items[:count], key, O.vol)
    order = np.argsort(-key * (1 + O.noise * random.random(count)))[: O.maxitems]
    fillers = np.flatnonzero((loss[:n_leaves] < O.cheap) & (point[:n_leaves] <= O.eps))
    fillers = fillers[np.argsort(loss[fillers] - point[fillers])[: O.maxfill]]
    weight, items = weight[order], np.concatenate([items[order], fillers], dtype=np.int32)

    slot_row, against = _conflicts(boxes, items)
    members, excess = _grow(boxes, items, weight, slot_row, against, O.tries, O.least, O.promising, O.share, O.lightest)
    violated = np.flatnonzero(excess)
    rows = empty_rows(O.ncl, 100 * O.ncl + len(items))
    found = _write_rows(
        boxes, items, slot_row, against, members, violated[np.argsort(-excess[violated])], rows, O.reuse
    )
    return first_rows(rows, found), 100 + 0.001 * against.size + 6e-5 * len(weight) ** 2 + 4 * found


@kernel
def _volume(boxes, point, items, key, power):
    L = boxes.tree_start[-1]
    for i in range(len(items)):
        if items[i] >= 0:
            v = 1.0; prev = -1; pm = 1.0
            for k in range(boxes.literal_start[items[i]], boxes.literal_start[items[i] + 1]):
                lit = boxes.literals[k]; z = point[L + (lit >> 1)]
                m = z if lit & 1 else 1 - z
                if boxes.slot_axis[lit >> 1] == prev:
                    v = v / max(pm, 1e-3) * max(pm + m - 1, 1e-3)
                else:
                    v *= max(m, 1e-3)
                prev, pm = boxes.slot_axis[lit >> 1], m
            key[i] *= (key[i] / v) ** power


@kernel
def _list_items(
    boxes: Boxes, point: np.ndarray, least: float, items: np.ndarray, weight: np.ndarray
) -> int:
    """The boxes and literals of fractional weight, without those that a smaller one equals."""
    n_leaves, leaves = boxes.tree_start[-1], boxes.leaves
    before = np.empty(n_leaves + 1, np.float64)
    before[0] = count = 0
    for leaf in range(n_leaves):
        before[leaf + 1] = before[leaf] + point[leaf]
    for box in range(len(leaves)):
        first = before[leaves[box, 1]] - before[leaves[box, 0]]
        second = before[leaves[box, 2]] - before[leaves[box, 1]]
        items[count], weight[count] = box, first + second
        count += (second > least) & ((first > least) | (box < n_leaves)) & (first + second < 1 - least)
    for axis in range(len(boxes.axis_start) - 1):
        first_slot, end_slot = boxes.axis_start[axis], boxes.axis_start[axis + 1]
        for slot in range(first_slot + 1, end_slot):
            above = point[n_leaves + slot]
            if least < above < 1 - least:
                if point[n_leaves + slot - 1] - above > 1e-3:
                    items[count], weight[count] = ~(2 * slot), 1 - above
                    count += 1
                if slot + 1 == end_slot or above - point[n_leaves + slot + 1] > 1e-3:
                    items[count], weight[count] = ~(2 * slot + 1), above
                    count += 1
    return count


@subkernel
def _span(start: np.ndarray, item: int) -> tuple[int, int]:
    """Where the item's literals are; a single literal has the one index -1."""
    return (np.int64(start[item]), np.int64(start[item + 1])) if item >= 0 else (-1, 0)


@kernel
def _conflicts(boxes: Boxes, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each literal that an item has, the row of a table of the items that contradict it."""
    start, literals, slot_axis = boxes.literal_start, boxes.literals, boxes.slot_axis
    slot_row = np.empty(len(slot_axis), np.int32)
    for slot in range(len(slot_row)):
        slot_row[slot] = -1
    for item in items:
        first, end = _span(start, item)
        for k in range(first, end):
            slot_row[(literals[k] if k >= 0 else ~item) >> 1] = 0
    row_axis, count = np.empty(len(slot_axis), np.int32), 0
    for slot in range(len(slot_row)):
        if slot_row[slot] == 0:
            slot_row[slot], row_axis[count] = 2 * count, slot_axis[slot]
            count += 1
    n_words = (len(items) + 511) // 512 * 8
    against = np.zeros((2 * count, n_words), np.uint64)
    for index in range(len(items)):
        first, end = _span(start, items[index])
        for k in range(first, end):
            literal = literals[k] if k >= 0 else ~items[index]
            against[slot_row[literal >> 1] + (~literal & 1), index >> 6] |= _ONE << np.uint64(index & 63)
    for row in range(1, count):
        if row_axis[row] == row_axis[row - 1]:
            for word in range(n_words):
                against[2 * row + 1, word] |= against[2 * row - 1, word]
        row = count - 1 - row
        if row_axis[row] == row_axis[row + 1]:
            for word in range(n_words):
                against[2 * row, word] |= against[2 * row + 2, word]
    return slot_row, against


@kernel
def _grow(
    boxes: Boxes,
    items: np.ndarray,
    weight: np.ndarray,
    slot_row: np.ndarray,
    against: np.ndarray,
    tries: int,
    least: float,
    promising: float,
 share, lightest) -> tuple[np.ndarray, np.ndarray]:
    """From each weighty item, the heaviest of a few greedy cliques, and its weight over 1."""
    count = len(weight)
    n_words = (count + 511) // 512 * 8
    neighbours = np.zeros((count, n_words), np.uint64)
    for index in range(count):
        first, end = _span(boxes.literal_start, items[index])
        for k in range(first, end):
            literal = boxes.literals[k] if k >= 0 else ~items[index]
            row = np.uint32(slot_row[literal >> 1] + (literal & 1))
            for word in range(n_words):
                neighbours[index, word] |= against[row, word]
        for word in range(count >> 6, n_words):
            neighbours[index, word] &= (_ONE << np.uint64(max(count - 64 * word, 0))) - _ONE

    members, excess = np.empty((count, _MOST_MEMBERS + 1), np.int32), np.zeros(count, np.float64)
    untried, clique = np.empty(n_words, np.uint64), np.empty(2 * _MOST_MEMBERS, np.int32)
    fitting, after = np.empty(n_words, np.uint64), np.empty((_MOST_MEMBERS + 1, n_words), np.uint64)
    before = np.empty(n_words, np.uint64)
    for seed in range(count):
        if (seed * 0.618034) % 1.0 > share or weight[seed] < lightest: continue
        for word in range(n_words):
            untried[word] = neighbours[seed, word]
        at, clique[0] = 0, seed
        for _ in range(tries):
            while at < n_words and untried[at] == 0:
                at += 1
            if at == n_words:
                break
            second = clique[1] = 64 * at + np.int64(trailing_zeros(untried[at]))
            for word in range(n_words):
                fitting[word] = neighbours[seed, word] & neighbours[np.uint32(second), word]
            size, total = _fill(neighbours, weight, fitting, clique, 2)
            total += weight[seed] + weight[second]
            for k in range(size):
                untried[clique[k] >> 6] &= ~(_ONE << np.uint64(clique[k] & 63))
            if total > excess[seed]:
                excess[seed], members[seed, _MOST_MEMBERS] = total, size
                for k in range(size):
                    members[seed, k] = clique[k]

        # Swap one member for several lighter ones, for as long as that gains.
        size, improved = members[seed, _MOST_MEMBERS], excess[seed] > promising
        while improved:
            improved = False
            for word in range(n_words):
                after[size - 1, word], before[word] = neighbours[seed, word], neighbours[seed, word]
            for k in range(size - 1, 1, -1):
                member = np.uint32(members[seed, k])
                for word in range(n_words):
                    after[k - 1, word] = after[k, word] & neighbours[member, word]
            for k in range(1, size):
                member = np.uint32(members[seed, k])
                for word in range(n_words):
                    fitting[word] = before[word] & after[k, word] & ~neighbours[member, word]
                    before[word] &= neighbours[member, word]
                fitting[member >> 6] &= ~(_ONE << np.uint64(member & 63))
                new_size, gained = _fill(neighbours, weight, fitting, clique, size - 1)
                if gained > weight[member] + 1e-6:
                    members[seed, k] = members[seed, size - 1]
                    for i in range(size - 1, new_size):
                        members[seed, i] = clique[i]
                    size, improved = new_size, True
                    members[seed, _MOST_MEMBERS] = size
                    excess[seed] += gained - weight[member]
                    break
        excess[seed] = excess[seed] - 1 if excess[seed] > 1 + least else 0.0
    return members, excess


@subkernel
def _fill(
    neighbours: np.ndarray, weight: np.ndarray, fitting: np.ndarray, clique: np.ndarray, size: int
) -> tuple[int, float]:
    """Add fitting items, heaviest first; return the new size and the weight that was added."""
    total, at, n_words = 0.0, 0, len(fitting)
    while size < _MOST_MEMBERS:
        while at < n_words and fitting[at] == 0:
            at += 1
        if at == n_words:
            break
        clique[size] = member = 64 * at + np.int64(trailing_zeros(fitting[at]))
        size, total = size + 1, total + weight[member]
        for word in range(n_words):
            fitting[word] &= neighbours[np.uint32(member), word]
    return size, total


@kernel
def _write_rows(
    boxes: Boxes,
    items: np.ndarray,
    slot_row: np.ndarray,
    against: np.ndarray,
    members: np.ndarray,
    seeds: np.ndarray,
    rows: RunRows,
    reuse: int,
) -> int:
    """Extend the seeds' cliques by every item that fits, and count the rows written."""
    n_leaves, n_words, runs = boxes.tree_start[-1], against.shape[1], rows.runs
    uses, seen = np.zeros(len(members), np.int32), np.zeros(1 << 14, np.uint64)
    fitting, excluded = np.empty(n_words, np.uint64), np.empty(n_words, np.uint64)
    count = size = 0
    for seed in seeds:
        if count == len(rows.limit) or size + len(items) > len(runs):
            break
        n_members, key = members[seed, _MOST_MEMBERS], np.uint64(0)
        for k in range(n_members):
            key += scramble(members[seed, k])
        if uses[seed] >= reuse or seen[key >> np.uint64(50)] == key:
            continue
        seen[key >> np.uint64(50)] = key
        for word in range(n_words):
            fitting[word] = ~np.uint64(0)
        taken, at, limit = 0, 0, 1
        while True:
            if taken < n_members:
                index = np.int64(members[seed, taken])
                uses[index] += 1
            else:
                while at < n_words and fitting[at] == 0:
                    at += 1
                if at == n_words:
                    break
                index = 64 * at + np.int64(trailing_zeros(fitting[at]))
            taken += 1
            item = items[index]
            if item >= 0:
                runs[size, 0], runs[size, 1] = boxes.leaves[item, 0], boxes.leaves[item, 2]
                runs[size, 2] = 1
            else:
                runs[size, 0], runs[size, 1] = n_leaves + (~item >> 1), n_leaves + (~item >> 1) + 1
                runs[size, 2] = 1 if ~item & 1 else -1
                limit -= item & 1
            size += 1
            for word in range(n_words):
                excluded[word] = 0
            first, end = _span(boxes.literal_start, item)
            for k in range(first, end):
                literal = boxes.literals[k] if k >= 0 else ~item
                row = np.uint32(slot_row[literal >> 1] + (literal & 1))
                for word in range(n_words):
                    excluded[word] |= against[row, word]
            for word in range(n_words):
                fitting[word] &= excluded[word]
        rows.limit[count], rows.start[count + 1] = limit, size
        count += 1
    return count
