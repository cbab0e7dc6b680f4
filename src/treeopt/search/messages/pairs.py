"""Messages over pairs of axes, which tighten the bound on symmetric trees.

Messages on single axes let each tree combine two axes in its own way. A *pair* makes its *members*
agree on both at once. They are the trees in which each leaf lies within one segment on both axes,
and so within one *rectangle*. The update is that of one axis, in two dimensions: add up the
members' best leaves in a table, and hand each rectangle a share of the table's best within it.

A pair's messages are one for each slot of its row axis, the same for its column axis, and then one
for each rectangle of each member. Those of a slot are part of the slot's term in a pass.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import signed, subkernel
from treeopt.search.compact import Compaction
from treeopt.search.messages.passing import Messages
from treeopt.search.node import DEAD, INDEX, PAIR, Node, larger, record, unsigned

SHARE_FOR_AXES = 0.3  # of a reduced cost, which stays with the slots for the next pair to see
_MOST_CELLS = 100_000  # of one pair's table
_WORK_PER_PAIR, _WORK_PER_CELL, _WORK_PER_MEMBER, _WORK_PER_LEAF = 0.3, 0.003, 0.04, 0.002

# The members' thresholds cut an axis into *stripes*, which are the rows or columns of the table.
_STRIPE = record(
    own=float,  # the best that its slots have apart from this pair
    best=float,  # the table's best value within it
)


class Pairs(NamedTuple):
    """Scratch space. Arrays of two rows have one for a pair's row axis, and one for the other."""

    segment: np.ndarray  # (entries,) uint8: counted within the entry's group
    residual: np.ndarray  # (slots,) at most 0: what the slot adds to the bound beyond all messages
    stripe: np.ndarray  # (2, slots of an axis + 1) the stripe that each slot is in
    stripes: np.ndarray  # (2, as many) _STRIPE
    tables: np.ndarray  # (5, cells) the table, and its maxima up to a cell from each corner
    marginal: np.ndarray  # (pair messages,) a rectangle's best leaf, this pair's message aside
    new_axis: np.ndarray  # (axes,) during compaction


def new_pairs(largest: Node) -> Pairs:
    used = int(len(largest.pairs) > 0)
    width = used and int(np.diff(largest.axes["slot"]).max()) + 1
    return Pairs(
        np.empty(used * len(largest.entries), np.uint8),
        np.empty(used * len(largest.slots)),
        np.empty((2, width), INDEX),
        np.empty((2, width), _STRIPE),
        np.empty((5, min((width + 1) ** 2, _MOST_CELLS))),
        np.empty(len(largest.pair_messages)),
        np.empty(used * len(largest.axes), INDEX),
    )


def with_pairs(node: Node) -> Node:
    """A compact node with each pair of axes that has two members or more."""
    groups, n_axes = node.groups, len(node.axes) - 1
    tree, n_segments = groups["tree"][:-1], np.diff(groups["segment"]).astype(np.int64)
    axis = np.arange(n_axes).repeat(np.diff(node.axes["group"]))
    is_narrow = node.entries["end"] - node.entries["first"] == 1
    n_narrow = np.bincount(node.entries["group"][is_narrow], minlength=len(tree))
    fits = (n_narrow == np.diff(node.trees["leaf"])[tree]) & (n_segments < 256)
    fitting = np.flatnonzero(fits & ~node.axes["has_sets"][axis])
    fitting = fitting[np.argsort(tree[fitting], kind="stable")]
    apart = range(1, np.bincount(tree[fitting]).max(initial=0))
    members = np.vstack(
        [np.empty((0, 2), np.int64), *(np.column_stack([fitting[:-k], fitting[k:]]) for k in apart)]
    )
    members = members[tree[members[:, 0]] == tree[members[:, 1]]]
    key = axis[members] @ [n_axes, 1]
    members = members[np.lexsort((members[:, 0], key))]
    _, first, count = np.unique(np.sort(key), return_index=True, return_counts=True)
    if not len(first):
        return node

    axes, segments = axis[members[first]], n_segments[members]
    n_slots = np.diff(node.axes["slot"]).astype(np.int64)[axes]
    n_stripes = np.minimum(np.add.reduceat(segments - 1, first) + 1, n_slots)
    is_kept = (count > 1) & ((n_stripes + 2).prod(axis=1) <= _MOST_CELLS)
    n_messages = n_slots.sum(axis=1) + np.add.reduceat(segments.prod(axis=1), first)
    pairs = np.zeros(is_kept.sum() + 1, PAIR)
    pairs["row_axis"][:-1], pairs["column_axis"][:-1] = axes[is_kept].T
    pairs["member"][1:] = count[is_kept].cumsum()
    pairs["message"][1:] = n_messages[is_kept].cumsum()
    return node._replace(
        pairs=pairs,
        members=members[is_kept.repeat(count)].astype(INDEX).ravel(),
        pair_messages=np.zeros(pairs["message"][-1]),
    )


@subkernel
def _slots(node: Node, pair: np.void, side: int) -> tuple[int, int, int]:
    """The first slot of one of a pair's axes, the number of slots, and their first message."""
    rows, columns = node.axes[pair["row_axis"]], node.axes[pair["column_axis"]]
    n_rows = signed(node.axes[pair["row_axis"] + 1]["slot"]) - signed(rows["slot"])
    n_columns = signed(node.axes[pair["column_axis"] + 1]["slot"]) - signed(columns["slot"])
    if side:
        return signed(columns["slot"]), n_columns, signed(pair["message"]) + n_rows
    return signed(rows["slot"]), n_rows, signed(pair["message"])


class _Member(NamedTuple):
    """Where a member's leaves, and its entries and segments on the two axes, begin; how many."""

    tree: int
    leaf: int
    n_leaves: int
    row_entry: int
    column_entry: int
    row: int
    n_rows: int
    column: int
    n_columns: int


@subkernel
def _member(node: Node, index: int) -> _Member:
    by_row, by_column = node.members[unsigned(2 * index)], node.members[unsigned(2 * index + 1)]
    rows, columns = node.groups[by_row], node.groups[by_column]
    after_rows = node.groups[unsigned(by_row + 1)]
    after_columns = node.groups[unsigned(by_column + 1)]
    return _Member(
        signed(rows["tree"]),
        signed(node.trees[rows["tree"]]["leaf"]),
        signed(after_rows["entry"] - rows["entry"]),
        signed(rows["entry"]),
        signed(columns["entry"]),
        signed(rows["segment"]),
        signed(after_rows["segment"] - rows["segment"]),
        signed(columns["segment"]),
        signed(after_columns["segment"] - columns["segment"]),
    )


@subkernel
def _rectangle(scratch: Pairs, member: _Member, leaf: int) -> int:
    """The rectangle of a member's leaf. Both count from the member's first."""
    row = scratch.segment[unsigned(member.row_entry + leaf)]
    return row * member.n_columns + scratch.segment[unsigned(member.column_entry + leaf)]


@subkernel
def _add_to_leaves(node: Node, scratch: Pairs, member: _Member, by: np.ndarray, at: int) -> None:
    """Add a number for each of a member's rectangles, from `by[at]` on, to its leaves."""
    for leaf in range(member.n_leaves):
        change = by[unsigned(at + _rectangle(scratch, member, leaf))]
        node.adjusted[unsigned(member.leaf + leaf)] += change


@subkernel
def begin_pairs(node: Node, scratch: Pairs) -> None:
    """Before the first pass on a compact node, add the pairs' messages to its leaves."""
    for index in range(len(node.entries)):
        entry = node.entries[index]
        scratch.segment[index] = entry["first"] - node.groups[entry["group"]]["segment"]
    for index in range(len(node.pairs) - 1):
        _, n_slots, at = _slots(node, node.pairs[index], 1)
        at += n_slots
        first, end = signed(node.pairs[index]["member"]), signed(node.pairs[index + 1]["member"])
        for k in range(first, end):
            member = _member(node, k)
            _add_to_leaves(node, scratch, member, node.pair_messages, at)
            at += member.n_rows * member.n_columns


@subkernel
def set_terms(node: Node, term: np.ndarray) -> None:
    """Set each slot's term to the sum of its messages from the pairs."""
    for slot in range(len(node.slots)):
        term[slot] = 0.0
    for index in range(len(node.pairs) - 1):
        for side in range(2):
            first, count, message = _slots(node, node.pairs[index], side)
            for i in range(count):
                term[unsigned(first + i)] += node.pair_messages[unsigned(message + i)]


@subkernel
def pass_pairs(
    node: Node, messages: Messages, scratch: Pairs, bound: float, gap: float
) -> tuple[float, float]:
    """After a pass that gave `bound`, update every pair once. Return the bound and the work.

    `bound` leaves out what the pairs themselves add. No loss counts as more than the `gap`, which
    keeps the messages finite.
    """
    for slot in range(len(node.slots)):
        kept = -SHARE_FOR_AXES * messages.reduced_cost[slot]
        scratch.residual[slot] = kept if node.slots[slot]["is_alive"] else DEAD
    for index in range(len(node.pair_messages)):
        scratch.marginal[index] = DEAD
    work = 0.0
    for index in range(len(node.pairs) - 1):
        pair = node.pairs[index]
        first, end = signed(pair["member"]), signed(node.pairs[index + 1]["member"])
        height = _cut_into_stripes(node, pair, 0, first, end, scratch)
        width = _cut_into_stripes(node, pair, 1, first, end, scratch)
        n_leaves = _add_members(node, pair, first, end, scratch, height, width, gap)
        best = _sum_table(scratch, height, width)
        if best == DEAD:
            return DEAD, work
        for corner in range(4):
            _fill_corner(scratch.tables, corner, height, width)
        bound += best - _share_out(node, pair, first, end, scratch, width, best, gap, messages)
        work += _WORK_PER_PAIR + _WORK_PER_CELL * height * width
        work += _WORK_PER_MEMBER * (end - first) + _WORK_PER_LEAF * n_leaves
    return bound, work


@subkernel
def _cut_into_stripes(
    node: Node, pair: np.void, side: int, first: int, end: int, scratch: Pairs
) -> int:
    """Find the stripes of one axis and their own values, and count them."""
    stripe, stripes = scratch.stripe[side], scratch.stripes[side]
    offset, n_slots, message = _slots(node, pair, side)
    for i in range(n_slots + 1):
        stripe[i] = 0
    for index in range(first, end):
        group = node.members[unsigned(2 * index + side)]
        for segment in range(node.groups[group]["segment"], node.groups[group + 1]["segment"]):
            stripe[unsigned(node.segments[segment]["end"] - offset)] = 1
    count, own = 0, DEAD
    for i in range(n_slots):
        own = DEAD if stripe[i] else own
        stripe[i] = count = count + stripe[i]
        slot = unsigned(offset + i)
        scratch.residual[slot] -= node.pair_messages[unsigned(message + i)]
        own = stripes[unsigned(count)]["own"] = larger(scratch.residual[slot], own)
    stripe[n_slots] = count + 1
    return count + 1


@subkernel
def _add_members(
    node: Node,
    pair: np.void,
    first: int,
    end: int,
    scratch: Pairs,
    height: int,
    width: int,
    gap: float,
) -> int:
    """Find the members' marginals, and note each at the corners of its rectangle in the table.

    A rectangle with no live leaf counts as `gap` below the member's best. Returns the leaves seen.
    """
    table, marginal, n_leaves = scratch.tables[0], scratch.marginal, 0
    for cell in range((height + 1) * (width + 1)):
        table[cell] = 0.0
    row_offset = _slots(node, pair, 0)[0]
    column_offset, n_slots, at = _slots(node, pair, 1)
    at += n_slots
    for index in range(first, end):
        member, best = _member(node, index), DEAD
        for leaf in range(member.n_leaves):
            own = unsigned(at + _rectangle(scratch, member, leaf))
            value = node.adjusted[unsigned(member.leaf + leaf)]
            marginal[own], best = larger(marginal[own], value), larger(best, value)
        n_leaves += member.n_leaves
        top = 0
        for row in range(member.row, member.row + member.n_rows):
            bottom = _edge(node, scratch, 0, row, row_offset) * (width + 1)
            left, before = 0, 0.0
            for column in range(member.column, member.column + member.n_columns):
                own = unsigned(at)
                value = larger(marginal[own], best - gap)
                marginal[own] = value = value - node.pair_messages[own]
                table[unsigned(top + left)] += value - before
                table[unsigned(bottom + left)] -= value - before
                left, before = _edge(node, scratch, 1, column, column_offset), value
                at += 1
            top = bottom
    return n_leaves


@subkernel
def _edge(node: Node, scratch: Pairs, side: int, segment: int, offset: int) -> int:
    """The stripe after a segment."""
    return signed(scratch.stripe[side, unsigned(node.segments[unsigned(segment)]["end"] - offset)])


@subkernel
def _sum_table(scratch: Pairs, height: int, width: int) -> float:
    """Turn the table's steps into its values, and find the best in each stripe and in all."""
    table, above, best = scratch.tables[0], scratch.tables[1], DEAD
    rows, columns = scratch.stripes[0], scratch.stripes[1]
    for y in range(width):
        above[y], columns[y]["best"] = 0.0, DEAD
    for x in range(height):
        steps, own, highest = 0.0, rows[x]["own"], DEAD
        for y in range(width):
            cell, column = unsigned(x * (width + 1) + y), columns[y]
            steps += table[cell]
            above[y] = total = above[y] + steps
            table[cell] = total = total + column["own"] + own
            highest, column["best"] = larger(highest, total), larger(column["best"], total)
        rows[x]["best"], best = highest, larger(best, highest)
    return best


@subkernel
def _fill_corner(tables: np.ndarray, corner: int, height: int, width: int) -> None:
    """For each cell, find the table's maximum between it and a corner."""
    table, maxima = tables[0], tables[1 + corner]
    down, across = (-(width + 1) if corner & 1 else width + 1), (-1 if corner & 2 else 1)
    start = (corner & 1) * (height - 1) * (width + 1) + (corner >> 1) * (width - 1)
    for x in range(height):
        cell, highest = start + x * down, DEAD
        before, back = (maxima, down) if x else (table, 0)
        for _ in range(width):
            highest = larger(highest, table[unsigned(cell)])
            maxima[unsigned(cell)] = larger(highest, before[unsigned(cell - back)])
            cell += across


@subkernel
def _share_out(
    node: Node,
    pair: np.void,
    first: int,
    end: int,
    scratch: Pairs,
    width: int,
    best: float,
    gap: float,
    messages: Messages,
) -> float:
    """Set the pair's messages. That makes each member's best 0; return what they were in all."""
    at = 0
    for side in range(2):
        offset, n_slots, at = _slots(node, pair, side)
        for i in range(n_slots):
            stripe = scratch.stripes[side, scratch.stripe[side, i]]
            message = SHARE_FOR_AXES / 2 * larger(stripe["best"] - best, -gap) - stripe["own"]
            node.pair_messages[unsigned(at + i)] = message = message if message < np.inf else 0.0
            scratch.residual[unsigned(offset + i)] += message
        at += n_slots

    tables, marginal, taken = scratch.tables, scratch.marginal, 0.0
    row_offset, column_offset = _slots(node, pair, 0)[0], _slots(node, pair, 1)[0]
    share = (1.0 - SHARE_FOR_AXES) / (end - first)
    for index in range(first, end):
        member, start, top = _member(node, index), at, 0
        for row in range(member.row, member.row + member.n_rows):
            bottom, left = (_edge(node, scratch, 0, row, row_offset) - 1) * (width + 1), 0
            for column in range(member.column, member.column + member.n_columns):
                right, own = _edge(node, scratch, 1, column, column_offset) - 1, unsigned(at)
                # Any upper bound on the rectangle will do. This one is exact at the corners.
                most = min(
                    min(tables[1, unsigned(bottom + right)], tables[2, unsigned(top + right)]),
                    min(tables[3, unsigned(bottom + left)], tables[4, unsigned(top + left)]),
                )
                message = share * larger(most - best, -gap) - marginal[own]
                marginal[own], node.pair_messages[own] = message - node.pair_messages[own], message
                left, at = right + 1, at + 1
            top = bottom + width + 1
        _add_to_leaves(node, scratch, member, marginal, start)
        taken += messages.best[member.tree]
        messages.best[member.tree] = 0.0
    return taken


@subkernel
def carry_pairs(old: Node, moved: Compaction, scratch: Pairs, new: Node, size: np.void) -> None:
    """After `compact`, copy what is left of the pairs to the new node too, and complete `size`."""
    count = 0
    for axis in range(len(old.axes) - 1):
        scratch.new_axis[axis] = count
        count += count < size["axes"] - 1 and new.axes[count]["origin"] == old.axes[axis]["origin"]
    n_pairs, new.pairs[0]["member"], new.pairs[0]["message"] = 0, 0, 0
    for index in range(len(old.pairs) - 1):
        pair, copy, following = old.pairs[index], new.pairs[n_pairs], new.pairs[n_pairs + 1]
        first, end = signed(pair["member"]), signed(old.pairs[index + 1]["member"])
        n_left = 0
        for member in range(first, end):
            n_left += _is_left(old, moved, member)
        if n_left < 2:
            continue
        copy["row_axis"] = scratch.new_axis[pair["row_axis"]]
        copy["column_axis"] = scratch.new_axis[pair["column_axis"]]
        at = to = 0
        for side in range(2):
            offset, n_slots, at = _slots(old, pair, side)
            new_offset, n_new, to = _slots(new, copy, side)
            for i in range(n_slots):
                rank = moved.rank[unsigned(offset + i + 1)]
                if rank > moved.rank[unsigned(offset + i)]:
                    slot = signed(moved.slots[rank]["index"]) - 1 - new_offset
                    new.pair_messages[unsigned(to + slot)] = old.pair_messages[unsigned(at + i)]
            at, to = at + n_slots, to + n_new
        count = signed(copy["member"])
        for member in range(first, end):
            was = _member(old, member)
            if _is_left(old, moved, member):
                for side in range(2):
                    group = old.members[unsigned(2 * member + side)]
                    new.members[unsigned(2 * count + side)] = moved.groups[group]["index"]
                to += _carry_member(old, was, at, moved, new, _member(new, count), to)
                count += 1
            at += was.n_rows * was.n_columns
        following["member"], following["message"] = count, to
        n_pairs += 1
    last = new.pairs[n_pairs]
    size["pairs"], size["pair_messages"] = n_pairs + (n_pairs > 0), last["message"]
    size["members"] = 2 * last["member"]


@subkernel
def _is_left(old: Node, moved: Compaction, member: int) -> bool:
    rows, columns = old.members[unsigned(2 * member)], old.members[unsigned(2 * member + 1)]
    return (moved.groups[rows]["end_entry"] > 0) & (moved.groups[columns]["end_entry"] > 0)


@subkernel
def _carry_member(
    old: Node, was: _Member, at: int, moved: Compaction, new: Node, member: _Member, to: int
) -> int:
    """Copy a member's messages, and count them.

    A segment that has lost its slots has the index of the next, which then writes over it.
    """
    for i in range(was.n_rows):
        row = signed(moved.segments[unsigned(was.row + i)]["index"]) - member.row
        for k in range(was.n_columns if row < member.n_rows else 0):
            column = signed(moved.segments[unsigned(was.column + k)]["index"]) - member.column
            if column < member.n_columns:
                message = old.pair_messages[unsigned(at + i * was.n_columns + k)]
                new.pair_messages[unsigned(to + row * member.n_columns + column)] = message
    return member.n_rows * member.n_columns
