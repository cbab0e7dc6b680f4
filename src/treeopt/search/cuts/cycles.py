"""Odd-cycle cuts.

A tree bounds the chance that two literals differ: it is at most their weights, less twice the
weight of the tree's leaves that lie within both. Along a path from a literal to its negation
some two neighbours differ, so these *distances* add up to at least 1.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, signed, subkernel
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
from treeopt.search.node import INDEX, record

_UNIT = 256  # Distances are whole multiples of 1 / _UNIT, for a bucket queue.
_HOP = 2  # is added to each tree's distance, in favour of short rows
_RADIUS = _UNIT // 2
_LONGEST_EDGE = 0.7
_MOST_HOPS, _MOST_EDGES, _MOST_USES = 23, 1 << 17, 10
_EFFORT = 50_000  # arcs to scan in one round
_ONE = np.uint64(1)

# An edge joins two literals. With tree -1 they are on one axis, and `a` implies `b`.
_EDGE = record(a=np.int32, b=np.int32, tree=np.int32, distance=np.int32)
# A literal that one tree's weighty leaves use. The bitsets are of those leaves.
_USED = record(literal=np.int32, own=np.uint64, within=np.uint64, weight=float)
_ARC = record(to=INDEX, distance=INDEX, edge=INDEX)  # from a slot's even literal to a literal
# A slot in a tree of shortest paths. Its depth is 0 until its distance is final.
_REACHED = record(distance=INDEX, side=INDEX, parent=INDEX, edge=INDEX, depth=INDEX)
_QUEUED = record(slot=INDEX, next=INDEX)
_CLOSING = record(slot=INDEX, arc=INDEX)  # an arc that closes an odd cycle


class _Literals(NamedTuple):
    """Scratch space for one tree."""

    position: np.ndarray  # (literals,) in `used`, if it is there
    used: np.ndarray
    leaf_weight: np.ndarray  # (64,)


class _Paths(NamedTuple):
    """The graph by slot, and scratch space for Dijkstra's algorithm."""

    start: np.ndarray  # (slots + 2,) each slot's first arc
    arcs: np.ndarray
    reached: np.ndarray
    bucket: np.ndarray  # (_RADIUS,) the latest item queued at each distance; item 0 ends a list
    queued: np.ndarray
    closing: np.ndarray


class _Cycles(NamedTuple):
    """For each edge, the shortest odd cycle that it is known to close."""

    edges: np.ndarray
    length: np.ndarray  # (edges,)
    hops: np.ndarray  # (edges,) how many edges it has
    members: np.ndarray  # (edges, _MOST_HOPS) those edges
    uses: np.ndarray  # (edges,) how many rows have the edge


def find_cycles(
    boxes: Boxes,
    point: np.ndarray,
    contested: np.ndarray,
    alive: np.ndarray,
    random: np.random.Generator,
    most_rows: int,
) -> tuple[RunRows, float]:
    """Violated odd cycles, and the work."""
    fractional, edges = contested[0::2] | contested[1::2], np.empty(_MOST_EDGES, _EDGE)
    literals = _Literals(
        np.zeros(len(contested), np.int32), np.empty(len(contested), _USED), np.empty(64)
    )
    edges = edges[: _list_edges(boxes, point, fractional, literals, edges)]
    n_slots, n_arcs, longest = len(fractional), 2 * len(edges), int((1 - VIOLATED) * _UNIT)
    paths = _Paths(
        np.zeros(n_slots + 2, INDEX),
        np.empty(n_arcs, _ARC),
        np.empty(n_slots, _REACHED),
        np.empty(_RADIUS, INDEX),
        np.empty(n_arcs + 3, _QUEUED),
        np.empty(n_arcs + 1, _CLOSING),
    )
    length = np.full(len(edges), longest, np.int32)
    hops, uses = np.zeros((2, len(edges)), np.int32)
    cycles = _Cycles(edges, length, hops, np.empty((len(edges), _MOST_HOPS), np.int32), uses)
    effort = _close_cycles(paths, random.permutation(np.flatnonzero(fractional)), cycles)
    violated = np.flatnonzero(length < longest)
    rows = empty_rows(most_rows, 100 * most_rows)
    found = _write_rows(boxes, alive, cycles, violated[np.argsort(length[violated])], rows)
    return first_rows(rows, found), 50 + 0.1 * len(edges) + 0.01 * effort + 2 * found


@subkernel
def _implying(boxes: Boxes, literal: int) -> tuple[int, int]:
    """The least and the greatest literal of the same side that implies this one."""
    axis = boxes.slot_axis[literal >> 1]
    if literal & 1:
        return signed(literal), 2 * boxes.axis_start[axis + 1] - 1
    return 2 * boxes.axis_start[axis], signed(literal)


@subkernel
def _is_among(literal: int, among: tuple[int, int]) -> bool:
    return (among[0] <= literal) & (literal <= among[1]) & ((literal ^ among[0]) & 1 == 0)


@lean_kernel
def _list_edges(
    boxes: Boxes, point: np.ndarray, fractional: np.ndarray, literals: _Literals, edges: np.ndarray
) -> int:
    """Join neighbouring fractional thresholds, and those that share leaves. Count the edges."""
    n_leaves, slot_axis = boxes.tree_start[-1], boxes.slot_axis
    count, previous = signed(0), -1
    for slot in range(len(fractional)):
        if fractional[slot] and count < len(edges):
            if previous >= 0 and slot_axis[previous] == slot_axis[slot]:
                distance = max(point[n_leaves + previous] - point[n_leaves + slot], 0.0)
                edge, count = edges[count], count + 1
                edge["a"], edge["b"], edge["tree"] = 2 * previous, 2 * slot, -1
                edge["distance"] = int(distance * _UNIT + 0.5)
            previous = slot
    for tree in range(len(boxes.tree_start) - 1):
        n_used = _list_literals(boxes, point, fractional, tree, literals)
        for i in range(n_used):
            one = literals.used[i]
            _weigh_literal(boxes, point, literals.used, n_used, one)
            for j in range(i):
                other = literals.used[j]
                both = one["within"] & other["within"]
                if both and slot_axis[one["literal"] >> 1] != slot_axis[other["literal"] >> 1]:
                    distance = one["weight"] + other["weight"]
                    while both:
                        distance -= 2 * literals.leaf_weight[lowest_bit(both)]
                        both &= both - _ONE
                    if distance < _LONGEST_EDGE and count < len(edges):
                        edge, count = edges[count], count + 1
                        edge["a"], edge["b"], edge["tree"] = one["literal"], other["literal"], tree
                        edge["distance"] = int(max(distance, 0.0) * _UNIT + 0.5) + _HOP
    return count


@subkernel
def _list_literals(
    boxes: Boxes, point: np.ndarray, fractional: np.ndarray, tree: int, literals: _Literals
) -> int:
    """List the fractional literals of a tree's first 64 weighty leaves, and count them."""
    position, used, n_used, n_weighty = literals.position, literals.used, 0, 0
    for leaf in range(boxes.tree_start[tree], boxes.tree_start[tree + 1]):
        if point[leaf] > FRACTIONAL and n_weighty < 64:
            for k in range(boxes.literal_start[leaf], boxes.literal_start[leaf + 1]):
                literal = boxes.literals[k]
                if fractional[literal >> 1]:
                    if position[literal] >= n_used or used[position[literal]]["literal"] != literal:
                        position[literal], used[n_used]["literal"] = n_used, literal
                        used[n_used]["own"], n_used = 0, n_used + 1
                    used[position[literal]]["own"] |= _ONE << np.uint64(n_weighty)
            literals.leaf_weight[n_weighty] = point[leaf]
            n_weighty += 1
    return n_used


@subkernel
def _weigh_literal(
    boxes: Boxes, point: np.ndarray, used: np.ndarray, n_used: int, one: np.void
) -> None:
    """Find a listed literal's weight, and the leaves that lie within it."""
    above = point[boxes.tree_start[-1] + (one["literal"] >> 1)]
    implying = _implying(boxes, one["literal"])
    one["within"], one["weight"] = 0, above if one["literal"] & 1 else 1 - above
    for j in range(n_used):
        if _is_among(used[j]["literal"], implying):
            one["within"] |= used[j]["own"]


@lean_kernel
def _close_cycles(paths: _Paths, sources: np.ndarray, cycles: _Cycles) -> int:
    """Look for odd cycles in the trees of shortest paths from the sources. Return the effort."""
    _list_arcs(cycles.edges, paths)
    reached, spent = paths.reached, 0
    for slot in range(len(reached)):
        reached[slot]["distance"], reached[slot]["depth"] = _RADIUS, 0
    for source in sources:
        if spent > _EFFORT:
            break
        n_queued, n_closing, effort = _find_shortest_paths(paths, source)
        for k in range(n_closing):
            _note_cycle(paths, paths.closing[k], cycles)
        for k in range(1, n_queued + 1):
            touched = reached[paths.queued[k]["slot"]]
            touched["distance"], touched["depth"] = _RADIUS, 0
        spent += effort
    return spent


@subkernel
def _list_arcs(edges: np.ndarray, paths: _Paths) -> None:
    """Sort both directions of each edge by the slot that they leave."""
    start = paths.start
    for index in range(len(edges)):
        start[(edges[index]["a"] >> 1) + 2] += 1
        start[(edges[index]["b"] >> 1) + 2] += 1
    for slot in range(len(start) - 2):
        start[slot + 2] += start[slot + 1]
    for index in range(len(edges)):
        edge = edges[index]
        for literal, other in ((edge["a"], edge["b"]), (edge["b"], edge["a"])):
            arc = paths.arcs[start[(literal >> 1) + 1]]
            arc["to"], arc["distance"], arc["edge"] = other ^ (literal & 1), edge["distance"], index
            start[(literal >> 1) + 1] += 1


@subkernel
def _find_shortest_paths(paths: _Paths, source: int) -> tuple[int, int, int]:
    """Count the slots that were queued, the arcs that close an odd cycle, and all arcs scanned."""
    reached, bucket, queued = paths.reached, paths.bucket, paths.queued
    for level in range(_RADIUS):
        bucket[level] = 0
    reached[source]["distance"], reached[source]["side"], reached[source]["parent"] = 0, 0, source
    bucket[0], queued[1]["slot"], queued[1]["next"] = 1, source, 0
    n_queued, n_closing, scanned = 1, 0, 0
    for level in range(_RADIUS):
        while bucket[level]:
            slot, bucket[level] = queued[bucket[level]]["slot"], queued[bucket[level]]["next"]
            here = reached[slot]
            if here["depth"]:
                continue
            here["depth"] = reached[here["parent"]]["depth"] + 1
            scanned += signed(paths.start[slot + 1] - paths.start[slot])
            for index in range(paths.start[slot], paths.start[slot + 1]):
                arc = paths.arcs[index]
                there, side = reached[arc["to"] >> 1], (arc["to"] & 1) ^ here["side"]
                paths.closing[n_closing]["slot"], paths.closing[n_closing]["arc"] = slot, index
                n_closing += (there["depth"] > 0) & (there["side"] != side)
                through = level + arc["distance"]
                if through < there["distance"]:
                    there["distance"], there["side"] = through, side
                    there["parent"], there["edge"], n_queued = slot, arc["edge"], n_queued + 1
                    queued[n_queued]["slot"] = arc["to"] >> 1
                    queued[n_queued]["next"] = bucket[through]
                    bucket[through] = n_queued
    return n_queued, n_closing, scanned


@subkernel
def _note_cycle(paths: _Paths, closing: np.void, cycles: _Cycles) -> None:
    """Follow both ends of an arc up to where their paths meet; keep that cycle if it is short."""
    reached, arc = paths.reached, paths.arcs[closing["arc"]]
    first, second, edge = signed(closing["slot"]), signed(arc["to"] >> 1), arc["edge"]
    total = signed(reached[first]["distance"] + reached[second]["distance"] + arc["distance"])
    a, b, hops = first, second, 1
    while a != b and total - 2 * signed(reached[a]["distance"]) < cycles.length[edge]:
        deeper = a if reached[a]["depth"] >= reached[b]["depth"] else b
        a, b, hops = signed(reached[deeper]["parent"]), a + b - deeper, hops + 1
    total -= 2 * signed(reached[a]["distance"])
    if a == b and total < cycles.length[edge] and hops <= _MOST_HOPS:
        cycles.length[edge], cycles.hops[edge], cycles.members[edge, hops - 1] = total, hops, edge
        for end in range(2):
            at = second if end else first
            while at != a:
                hops -= 1
                cycles.members[edge, hops - 1] = reached[at]["edge"]
                at = signed(reached[at]["parent"])


@lean_kernel
def _write_rows(
    boxes: Boxes, alive: np.ndarray, cycles: _Cycles, order: np.ndarray, rows: RunRows
) -> int:
    """Write half of `-sum(distances) <= -1` for cycles that share few edges; count the rows."""
    count = 0
    for cycle in order:
        members = cycles.members[cycle, : cycles.hops[cycle]]
        most_runs, most_uses, least_uses = 0, 0, 1
        for member in members:
            tree, uses = cycles.edges[member]["tree"], cycles.uses[member]
            most_runs += 2
            if tree >= 0:
                most_runs += boxes.tree_start[tree + 1] - boxes.tree_start[tree]
                most_uses, least_uses = max(most_uses, uses), min(least_uses, uses)
        if count == len(rows.limit) or rows.start[count] + most_runs > len(rows.runs):
            break
        if most_uses >= _MOST_USES or least_uses:
            continue
        size = _write_thresholds(boxes, cycles.edges, members, rows, count)
        for member in members:
            cycles.uses[member] += 1
            if cycles.edges[member]["tree"] >= 0:
                size = _write_leaves(boxes, alive, cycles.edges[member], rows.runs, size)
        rows.start[count + 1] = size
        count += 1
    return count


@subkernel
def _write_thresholds(
    boxes: Boxes, edges: np.ndarray, members: np.ndarray, rows: RunRows, row: int
) -> int:
    """Write a cycle's limit and its thresholds' coefficients, and return the end of the runs."""
    runs, twice_limit = rows.runs, -1
    begin = size = signed(rows.start[row])
    for member in members:
        edge = edges[member]
        for end in range(2):
            literal = edge["b"] if end else edge["a"]
            factor = 1 if end == 0 and edge["tree"] < 0 else -1
            if not literal & 1:
                twice_limit, factor = twice_limit - factor, -factor
            column, at = boxes.tree_start[-1] + (literal >> 1), begin
            while at < size and runs[at, FIRST] != column:
                at += 1
            if at == size:
                runs[at, FIRST], runs[at, COEFFICIENT], size = column, 0, size + 1
            runs[at, COEFFICIENT] += factor
    rows.limit[row], kept = twice_limit // 2, begin
    for at in range(begin, size):  # Each threshold is in two edges, so its coefficient is even.
        column, coefficient = runs[at, FIRST], runs[at, COEFFICIENT] // 2
        runs[kept, FIRST] = column
        runs[kept, END] = column + 1
        runs[kept, COEFFICIENT] = coefficient
        kept += coefficient != 0
    return kept


@subkernel
def _write_leaves(
    boxes: Boxes, alive: np.ndarray, edge: np.void, runs: np.ndarray, size: int
) -> int:
    """Write the live leaves that lie within both of an edge's literals; return the runs' end."""
    a, b, previous_end = _implying(boxes, edge["a"]), _implying(boxes, edge["b"]), -1
    for leaf in range(boxes.tree_start[edge["tree"]], boxes.tree_start[edge["tree"] + 1]):
        if alive[leaf]:
            found = 0
            for k in range(INDEX(boxes.literal_start[leaf]), INDEX(boxes.literal_start[leaf + 1])):
                found += _is_among(boxes.literals[k], a) + _is_among(boxes.literals[k], b)
            if found == 2:
                if leaf != previous_end:
                    runs[size, FIRST], runs[size, COEFFICIENT], size = leaf, 1, size + 1
                runs[size - 1, END] = previous_end = leaf + 1
    return size
