"""Clique cuts: boxes that exclude each other in pairs weigh at most 1 together.

An *item* is a box or, written as its bitwise complement, a single literal. Sets of items are
bitsets, in the order in which a greedy search should take them.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import kernel, lean_kernel, signed, subkernel
from treeopt.search.cuts.bits import lowest_bit
from treeopt.search.cuts.boxes import FRACTIONAL, Boxes
from treeopt.search.cuts.rows import (
    COEFFICIENT,
    END,
    FIRST,
    VIOLATED,
    RunRows,
    empty_rows,
    first_rows,
)
from treeopt.search.node import unsigned

_MOST_ITEMS, _MOST_FILLERS, _MOST_MEMBERS = 3500, 4000, 32
_SEED_SHARE, _TRIES, _MOST_USES = 0.3, 12, 2
_CHEAP = 3.0  # the greatest reduced cost, times the step length, of a leaf that fills up a clique
_LEAST_GAIN = 1e-6
_PROMISING = 0.9  # the weight from which a clique is worth improving by swaps
_ONE = np.uint64(1)


class _Graph(NamedTuple):
    """The conflicts between the weighty items, and scratch space. Sets are bitsets."""

    neighbours: np.ndarray  # (items, words)
    weight: np.ndarray  # (items,)
    trial: np.ndarray  # the members of a clique
    fitting: np.ndarray  # the items that could join it
    before: np.ndarray  # those that fit all members before one,
    after: np.ndarray  # (members, words) and all members after each


def find_cliques(
    boxes: Boxes,
    point: np.ndarray,
    contested: np.ndarray,
    reduced_cost: np.ndarray,
    random: np.random.Generator,
    most_rows: int,
) -> tuple[RunRows, float]:
    """Violated cliques, each filled up with the cheap leaves that fit; and the work."""
    n_leaves = boxes.tree_start[-1]
    weight, appeal = np.empty((2, len(boxes.leaves) + len(contested) + 1))
    items = np.empty(len(weight), np.int32)
    count = _list_items(boxes, point, contested, items, weight, appeal)
    order = np.argsort(-appeal[:count] * random.uniform(1.0, 1.3, count))[:_MOST_ITEMS]
    fillers = np.flatnonzero((reduced_cost[:n_leaves] < _CHEAP) & (point[:n_leaves] <= FRACTIONAL))
    fillers = fillers[np.argsort(reduced_cost[fillers] - point[fillers])[:_MOST_FILLERS]]
    weight, items = weight[order], np.concatenate([items[order], fillers], dtype=np.int32)

    slot_row = np.full(len(boxes.slot_axis), -1, np.int32)
    against = np.zeros((_number_literals(boxes, items, slot_row), _words(len(items))), np.uint64)
    neighbours = np.zeros((len(weight), _words(len(weight))), np.uint64)
    _find_conflicts(boxes, items, slot_row, against, neighbours)
    seeds = np.flatnonzero(random.random(len(weight)) < _SEED_SHARE)
    cliques, totals = np.empty((len(seeds), _MOST_MEMBERS + 1), np.int32), np.zeros(len(seeds))
    sets = np.empty((_MOST_MEMBERS + 2, neighbours.shape[1]), np.uint64)
    trial = np.empty(_MOST_MEMBERS, np.int32)
    _grow(_Graph(neighbours, weight, trial, sets[0], sets[1], sets[2:]), seeds, cliques, totals)
    cliques = cliques[np.argsort(-totals)[: np.count_nonzero(totals > 1 + VIOLATED)]]

    rows = empty_rows(most_rows, 100 * most_rows + len(items))
    found = _write_rows(boxes, items, slot_row, against, cliques, rows)
    return first_rows(rows, found), 100 + 0.001 * against.size + 0.005 * neighbours.size + 3 * found


def _words(n_bits: int) -> int:
    return (n_bits + 511) // 512 * 8  # whole vectors


@kernel
def _list_items(
    boxes: Boxes,
    point: np.ndarray,
    contested: np.ndarray,
    items: np.ndarray,
    weight: np.ndarray,
    appeal: np.ndarray,
) -> int:
    """The boxes and literals of fractional weight, without those that a smaller one equals.

    Disjoint boxes cannot weigh over 1 if the axes are independent. So a box appeals by its weight,
    and by how far that exceeds the product of its literals' weights.
    """
    n_leaves, leaves = boxes.tree_start[-1], boxes.leaves
    before = np.empty(n_leaves + 1, np.float64)
    before[0] = count = 0
    for leaf in range(n_leaves):
        before[leaf + 1] = before[leaf] + point[leaf]
    for box in range(len(leaves)):
        first = before[leaves[box]["middle"]] - before[leaves[box]["first"]]
        second = before[leaves[box]["end"]] - before[leaves[box]["middle"]]
        is_smallest = (second > FRACTIONAL) & ((first > FRACTIONAL) | (box < n_leaves))
        if is_smallest & (first + second < 1 - FRACTIONAL):
            volume, axis, on_axis = 1.0, -1, 1.0
            for k in range(boxes.literal_start[box], boxes.literal_start[box + 1]):
                slot = boxes.literals[k] >> 1
                if boxes.slot_axis[slot] != axis:
                    volume, axis, on_axis = volume * max(on_axis, 1e-3), boxes.slot_axis[slot], 1.0
                above = point[n_leaves + slot]
                on_axis -= 1 - above if boxes.literals[k] & 1 else above
            items[count], weight[count] = box, first + second
            appeal[count] = weight[count] * np.sqrt(weight[count] / (volume * max(on_axis, 1e-3)))
            count += 1
    for literal in range(len(contested)):
        above = point[n_leaves + (literal >> 1)]
        items[count] = ~literal
        weight[count] = appeal[count] = above if literal & 1 else 1 - above
        count += contested[literal ^ 1]
    return count


@subkernel
def _span(boxes: Boxes, item: int) -> tuple[int, int]:
    """The range of an item's literals, as indices for `_literal`."""
    if item < 0:
        return -1, 0
    return signed(boxes.literal_start[item]), signed(boxes.literal_start[item + 1])


@subkernel
def _literal(boxes: Boxes, item: int, index: int) -> int:
    return boxes.literals[index] if index >= 0 else ~item


@subkernel
def _first_member(bitset: np.ndarray, word: int) -> int:
    """The first member in this word or a later one, or -1."""
    while word < len(bitset):
        if bitset[word]:
            return 64 * word + lowest_bit(bitset[word])
        word += 1
    return -1


@subkernel
def _add_conflicts(
    boxes: Boxes, item: int, slot_row: np.ndarray, against: np.ndarray, bitset: np.ndarray
) -> None:
    first, end = _span(boxes, item)
    for k in range(first, end):
        literal = _literal(boxes, item, k)
        row = np.uint32(slot_row[literal >> 1] + (literal & 1))
        for word in range(len(bitset)):
            bitset[word] |= against[row, word]


@lean_kernel
def _number_literals(boxes: Boxes, items: np.ndarray, slot_row: np.ndarray) -> int:
    """Give two rows, one for each side, to each slot that some item's literal names."""
    for item in items:
        first, end = _span(boxes, item)
        for k in range(first, end):
            slot_row[_literal(boxes, item, k) >> 1] = 0
    count = 0
    for slot in range(len(slot_row)):
        if slot_row[slot] == 0:
            slot_row[slot], count = count, count + 2
    return count


@lean_kernel
def _find_conflicts(
    boxes: Boxes,
    items: np.ndarray,
    slot_row: np.ndarray,
    against: np.ndarray,
    neighbours: np.ndarray,
) -> None:
    """Fill in the items that contradict each literal, and the weighty items' neighbours."""
    for index in range(len(items)):
        first, end = _span(boxes, items[index])
        for k in range(first, end):
            opposite = _literal(boxes, items[index], k) ^ 1
            row = slot_row[opposite >> 1] + (opposite & 1)
            against[row, index >> 6] |= _ONE << np.uint64(index & 63)
    for upper in range(2):  # What contradicts a literal also contradicts those that imply it.
        axis = weaker = -1
        for k in range(len(slot_row)):
            slot = k if upper else len(slot_row) - 1 - k
            if slot_row[slot] >= 0:
                row = np.uint32(slot_row[slot] + upper)
                for word in range(against.shape[1] if boxes.slot_axis[slot] == axis else 0):
                    against[row, word] |= against[np.uint32(weaker), word]
                axis, weaker = boxes.slot_axis[slot], signed(row)
    count = len(neighbours)
    for index in range(count):
        _add_conflicts(boxes, items[index], slot_row, against, neighbours[index])
        for word in range(count >> 6, neighbours.shape[1]):
            neighbours[index, word] &= (_ONE << np.uint64(max(count - 64 * word, 0))) - _ONE


@subkernel
def _fill(
    neighbours: np.ndarray, weight: np.ndarray, fitting: np.ndarray, clique: np.ndarray, size: int
) -> tuple[int, float]:
    """Add fitting items greedily; return the new size and the weight that was added."""
    total, member = 0.0, _first_member(fitting, 0)
    while member >= 0 and size < _MOST_MEMBERS:
        clique[size], size, total = member, size + 1, total + weight[member]
        for word in range(len(fitting)):
            fitting[word] &= neighbours[np.uint32(member), word]
        member = _first_member(fitting, member >> 6)
    return size, total


@lean_kernel
def _grow(graph: _Graph, seeds: np.ndarray, cliques: np.ndarray, totals: np.ndarray) -> None:
    """Find a heavy clique around each seed. A row of `cliques` ends with the number of members."""
    for row in range(len(seeds)):
        clique = cliques[row]
        size, total = _best_greedy_clique(graph, unsigned(seeds[row]), clique)
        gain = 1.0 if total > _PROMISING else 0.0
        while gain > 0:
            size, gain = _swap_one(graph, clique, size)
            total += gain
        clique[_MOST_MEMBERS], totals[row] = size, total


@subkernel
def _best_greedy_clique(graph: _Graph, seed: int, clique: np.ndarray) -> tuple[int, float]:
    """Each try begins with a neighbour that no earlier try took. Return the size and weight."""
    neighbours, weight, trial, untried = graph.neighbours, graph.weight, graph.trial, graph.before
    size, best, second = 0, 0.0, signed(0)
    for word in range(len(untried)):
        untried[word] = neighbours[seed, word]
    for _ in range(_TRIES):
        second = _first_member(untried, second >> 6)
        if second < 0:
            break
        trial[0], trial[1] = seed, second
        for word in range(len(untried)):
            graph.fitting[word] = neighbours[seed, word] & neighbours[np.uint32(second), word]
        trial_size, total = _fill(neighbours, weight, graph.fitting, trial, signed(2))
        total += weight[seed] + weight[second]
        for k in range(trial_size):
            untried[trial[k] >> 6] &= ~(_ONE << np.uint64(trial[k] & 63))
        if total > best:
            best, size = total, trial_size
            for k in range(size):
                clique[k] = trial[k]
    return size, best


@subkernel
def _swap_one(graph: _Graph, clique: np.ndarray, size: int) -> tuple[int, float]:
    """Swap a member but the first for others that weigh more together. Return size and gain."""
    neighbours, weight, trial, fitting, before, after = graph
    for word in range(len(before)):
        after[size - 1, word] = before[word] = neighbours[np.uint32(clique[0]), word]
    for k in range(size - 1, 1, -1):
        member = np.uint32(clique[k])
        for word in range(len(before)):
            after[k - 1, word] = after[k, word] & neighbours[member, word]
    for k in range(1, size):
        member = np.uint32(clique[k])
        for word in range(len(before)):
            fitting[word] = before[word] & after[k, word] & ~neighbours[member, word]
            before[word] &= neighbours[member, word]
        fitting[member >> 6] &= ~(_ONE << np.uint64(member & 63))
        new_size, total = _fill(neighbours, weight, fitting, trial, size - 1)
        if total > weight[member] + _LEAST_GAIN:
            clique[k] = clique[size - 1]
            for i in range(size - 1, new_size):
                clique[i] = trial[i]
            return new_size, total - weight[member]
    return size, 0.0


@kernel
def _write_rows(
    boxes: Boxes,
    items: np.ndarray,
    slot_row: np.ndarray,
    against: np.ndarray,
    cliques: np.ndarray,
    rows: RunRows,
) -> int:
    """Extend cliques by every item that fits, unless their seed is used up; count the rows."""
    n_leaves, n_words, runs = boxes.tree_start[-1], against.shape[1], rows.runs
    uses = np.zeros(len(items), np.uint32)
    fitting, excluded = np.empty(n_words, np.uint64), np.empty(n_words, np.uint64)
    count = size = 0
    for clique in range(len(cliques)):
        if count == len(rows.limit) or size + len(items) > len(runs):
            break
        if uses[cliques[clique, 0]] >= _MOST_USES:
            continue
        for word in range(n_words):
            fitting[word] = ~np.uint64(0)
        n_members, taken, limit = cliques[clique, _MOST_MEMBERS], 0, 1
        index = signed(cliques[clique, 0])
        while index >= 0:
            item = items[index]
            if item >= 0:
                runs[size, FIRST] = boxes.leaves[item]["first"]
                runs[size, END] = boxes.leaves[item]["end"]
                runs[size, COEFFICIENT] = 1
            else:
                runs[size, FIRST] = n_leaves + (~item >> 1)
                runs[size, END] = n_leaves + (~item >> 1) + 1
                runs[size, COEFFICIENT] = 1 if ~item & 1 else -1
                limit -= item & 1
            uses[index] += taken < n_members
            size, taken = size + 1, taken + 1
            for word in range(n_words):
                excluded[word] = 0
            _add_conflicts(boxes, item, slot_row, against, excluded)
            for word in range(n_words):
                fitting[word] &= excluded[word]
            if taken < n_members:
                index = signed(cliques[clique, taken])
            else:
                index = _first_member(fitting, index >> 6 if taken > n_members else 0)
        rows.limit[count], rows.start[count + 1] = limit, size
        count += 1
    return count
