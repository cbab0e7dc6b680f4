"""Odd-cycle cuts.

A tree bounds the chance that two literals differ: it is at most their weights, less twice the
weight of the tree's leaves that lie within both. Along a path from a literal to its negation
some two neighbours differ, so these *distances* add up to at least 1.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from treeopt.jit import kernel, subkernel
from treeopt.search.cuts.boxes import Boxes
from treeopt.search.cuts.rows import RunRows, empty_rows, first_rows
from treeopt.search.cuts.rows import scramble
from treeopt.search.tune import O

_UNIT = 512  # Distances are whole multiples of 1 / _UNIT, for a bucket queue.
_FAR = 4 * _UNIT
_MOST_EDGES = 1 << 18
_ONE = np.uint64(1)


def find_cycles(
    boxes: Boxes, point: np.ndarray, random: np.random.Generator
) -> tuple[RunRows, float]:
    """Violated odd cycles, and the work."""
    above = point[boxes.tree_start[-1] :]
    fractional = (above > O.eps) & (above < 1 - O.eps)
    edges = np.empty((_MOST_EDGES, 4), np.int32)
    edges = edges[: _list_edges(boxes, point, fractional, O.eps, O.reach, O.hop, edges)]
    rows = empty_rows(O.ncy, 100 * O.ncy)
    sources = random.permutation(np.flatnonzero(fractional))
    found, effort = _write_cycles(boxes, edges, sources, O.least, O.effort, O.cyreuse, rows)
    return first_rows(rows, found), 50 + 0.08 * len(edges) + 0.003 * effort + found


@subkernel
def _implies(slot_axis: np.ndarray, literal: int, other: int) -> bool:
    same_side = (slot_axis[literal >> 1] == slot_axis[other >> 1]) & ((literal ^ other) & 1 == 0)
    return same_side & ((literal == other) | ((literal > other) == (literal & 1)))


@kernel
def _list_edges(
    boxes: Boxes,
    point: np.ndarray,
    fractional: np.ndarray,
    least: float,
    reach: float,
    hop: int,
    edges: np.ndarray,
) -> int:
    """Fill in (literal, literal, tree, distance). With tree -1, the first implies the second."""
    n_leaves, slot_axis = boxes.tree_start[-1], boxes.slot_axis
    start, literals = boxes.literal_start, boxes.literals
    count, previous = 0, -1
    for slot in range(len(fractional)):
        if fractional[slot] and count < len(edges):
            if previous >= 0 and slot_axis[previous] == slot_axis[slot]:
                distance = max(point[n_leaves + previous] - point[n_leaves + slot], 0.0)
                edges[count, 0], edges[count, 1] = 2 * previous, 2 * slot
                edges[count, 2], edges[count, 3] = -1, int(distance * _UNIT + 0.5)
                count += 1
            previous = slot

    position = np.empty(2 * len(fractional), np.int32)
    for literal in range(len(position)):
        position[literal] = 0
    used, own = np.empty(len(position), np.int32), np.empty(len(position), np.uint64)
    within, weight = np.empty(len(position), np.uint64), np.empty(len(position), np.float64)
    leaf_weight = np.empty(64, np.float64)
    for tree in range(len(boxes.tree_start) - 1):
        n_used = n_weighty = 0
        for leaf in range(boxes.tree_start[tree], boxes.tree_start[tree + 1]):
            if point[leaf] > least and n_weighty < 64:
                for k in range(start[leaf], start[leaf + 1]):
                    literal = literals[k]
                    if fractional[literal >> 1]:
                        if position[literal] >= n_used or used[position[literal]] != literal:
                            position[literal], used[n_used], own[n_used] = n_used, literal, 0
                            n_used += 1
                        own[position[literal]] |= _ONE << np.uint64(n_weighty)
                leaf_weight[n_weighty] = point[leaf]
                n_weighty += 1
        for i in range(n_used):
            above = point[n_leaves + (used[i] >> 1)]
            within[i], weight[i] = 0, above if used[i] & 1 else 1 - above
            for j in range(n_used):
                if _implies(slot_axis, used[j], used[i]):
                    within[i] |= own[j]
            for j in range(i):
                both = within[i] & within[j]
                if both and slot_axis[used[i] >> 1] != slot_axis[used[j] >> 1]:
                    distance = weight[i] + weight[j]
                    while both:
                        distance -= 2 * leaf_weight[trailing_zeros(both)]
                        both &= both - _ONE
                    if distance < reach and count < len(edges):
                        edges[count, 0], edges[count, 1], edges[count, 2] = used[i], used[j], tree
                        edges[count, 3] = int(max(distance, 0.0) * _UNIT + 0.5) + hop
                        count += 1
    return count


@subkernel
def _write_row(boxes: Boxes, edges: np.ndarray, cycle: np.ndarray, rows: RunRows, row: int) -> bool:
    """Write half of `-sum(distances) <= -1`; false if there is no room."""
    n_leaves, runs, start = boxes.tree_start[-1], rows.runs, boxes.literal_start
    size, twice_limit = np.int64(rows.start[row]), -1
    begin = size
    if size + len(cycle) > len(runs):
        return False
    for edge in cycle:  # Each threshold is in two edges, so its coefficient is even.
        for end in range(2):
            literal = edges[edge, end]
            factor = 1 if end == 0 and edges[edge, 2] < 0 else -1
            if not literal & 1:
                twice_limit, factor = twice_limit - factor, -factor
            column, at = n_leaves + (literal >> 1), begin
            while at < size and runs[at, 0] != column:
                at += 1
            if at == size:
                runs[at, 0], runs[at, 1], runs[at, 2] = column, column + 1, 0
                size += 1
            runs[at, 2] += factor
    end_thresholds, size = size, begin
    for at in range(begin, end_thresholds):
        runs[size, 0], runs[size, 1], runs[size, 2] = runs[at, 0], runs[at, 1], runs[at, 2] // 2
        size += runs[size, 2] != 0
    for edge in cycle:
        tree = edges[edge, 2]
        if tree < 0:
            continue
        first, end = boxes.tree_start[tree], boxes.tree_start[tree + 1]
        if size + end - first > len(runs):
            return False
        for leaf in range(first, end):
            found = 0
            for k in range(np.uint32(start[leaf]), np.uint32(start[leaf + 1])):
                found += _implies(boxes.slot_axis, boxes.literals[k], edges[edge, 0])
                found += _implies(boxes.slot_axis, boxes.literals[k], edges[edge, 1])
            runs[size, 0], runs[size, 1], runs[size, 2] = leaf, leaf + 1, 1
            size += found == 2
    rows.start[row + 1], rows.limit[row] = size, twice_limit // 2
    return True


@kernel
def _write_cycles(
    boxes: Boxes,
    edges: np.ndarray,
    sources: np.ndarray,
    least: float,
    effort: int,
    reuse: int,
    rows: RunRows,
) -> tuple[int, int]:
    """Search shortest paths from each source until some literal and its negation are both near."""
    n_slots = len(boxes.slot_axis)
    start = np.zeros(n_slots + 2, np.int32)
    for edge in range(len(edges)):
        start[(edges[edge, 0] >> 1) + 2] += 1
        start[(edges[edge, 1] >> 1) + 2] += 1
    for slot in range(n_slots):
        start[slot + 2] += start[slot + 1]
    arcs = np.empty((2 * len(edges), 3), np.int32)  # from a slot's even literal: to, distance, edge
    for edge in range(len(edges)):
        for end in range(2):
            literal = edges[edge, end]
            arc = start[(literal >> 1) + 1]
            start[(literal >> 1) + 1] += 1
            arcs[arc, 0] = edges[edge, 1 - end] ^ (literal & 1)
            arcs[arc, 1], arcs[arc, 2] = edges[edge, 3], edge

    distance, uses = np.empty(2 * n_slots, np.int32), np.zeros(n_slots, np.int32)
    for literal in range(len(distance)):
        distance[literal] = _FAR
    came_by, cycle = np.empty((2 * n_slots, 2), np.int32), np.empty(2 * n_slots + 1, np.int32)
    bucket, queued = np.empty(_UNIT, np.int32), np.empty((2 * len(arcs) + 1, 2), np.int32)
    seen = np.zeros(1 << 14, np.uint64)
    count = spent = 0
    for source in sources:
        if count == len(rows.limit) or spent > effort:
            break
        if uses[source] >= reuse:
            continue
        for level in range(_UNIT):
            bucket[level] = -1
        distance[2 * source] = bucket[0] = 0
        queued[0, 0], queued[0, 1], came_by[2 * source, 0] = 2 * source, -1, -1
        n_queued, level, shortest, meeting = 1, 0, int((1 - least) * _UNIT), -1
        closing = 0
        while 2 * level < shortest:
            item = bucket[level]
            if item < 0:
                level += 1
                continue
            literal, bucket[level] = queued[item, 0], queued[item, 1]
            if distance[literal] != level:
                continue
            first, end = np.uint32(start[literal >> 1]), np.uint32(start[(literal >> 1) + 1])
            spent += np.int64(end - first)
            for arc in range(first, end):
                to, through = np.uint32(arcs[arc, 0] ^ (literal & 1)), level + arcs[arc, 1]
                opposite = np.uint32(distance[to ^ 1])  # Large for a literal that is ruled out.
                if through + opposite < shortest and distance[to] >= 0:
                    shortest, meeting, closing = through + opposite, np.int64(literal), np.int64(arc)
                if (through < distance[to]) & (2 * through < shortest):
                    distance[to], came_by[to, 0], came_by[to, 1] = through, literal, arcs[arc, 2]
                    queued[n_queued, 0], queued[n_queued, 1] = to, bucket[through]
                    bucket[through] = n_queued
                    n_queued += 1

        length, key = 0, np.uint64(0)
        if meeting >= 0:  # The two paths may share a start, which is no part of the cycle.
            literal, other = meeting, np.int64(arcs[closing, 0] ^ (meeting & 1) ^ 1)
            while literal >= 0:
                distance[literal], literal = -2, came_by[literal, 0]
            fork, cycle[0], length = other, arcs[closing, 2], 1
            while distance[fork] != -2:
                fork = came_by[fork, 0]
            for side in range(2):
                literal = other if side else meeting
                while literal != fork:
                    cycle[length] = came_by[literal, 1]
                    uses[literal >> 1] += 1
                    length, literal = length + 1, came_by[literal, 0]
            for k in range(length):
                key += scramble(cycle[k])
        for item in range(n_queued):
            distance[queued[item, 0]] = _FAR
        if meeting < 0:  # No short cycle passes here, so later searches need not either.
            distance[2 * source] = distance[2 * source + 1] = -1
        elif seen[key >> np.uint64(50)] != key:
            seen[key >> np.uint64(50)] = key
            count += _write_row(boxes, edges, cycle[:length], rows, count)
    return count, spent
