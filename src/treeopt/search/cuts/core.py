"""The part of the relaxation that proximal steps work on."""

from typing import NamedTuple

import numpy as np

from treeopt.jit import kernel, lean_kernel
from treeopt.search.cuts.boxes import Boxes
from treeopt.search.cuts.rows import RunRows


class Core(NamedTuple):
    """The nearly best columns and the nearly tight rows.

    Thresholds with no such slot between them share a column. Numbers are float32, and costs are
    multiplied by the step length.
    """

    place: np.ndarray  # (all columns + 1,) leaf: core leaves before it; slot: column, ALWAYS, NEVER
    point: np.ndarray  # (columns,) the centre of the next step
    aim: np.ndarray  # (columns,) that point plus the reduced cost, before clipping to [0, 1]
    start: np.ndarray  # (rows + 1,) uint32
    column: np.ndarray  # (non-zeros,) uint32
    coefficient: np.ndarray  # (non-zeros,)
    limit: np.ndarray  # (rows,)
    multiplier: np.ndarray  # (rows,)
    origin: np.ndarray  # (rows,) the full row; TREE or ORDER for the rows that are implied there


ALWAYS, NEVER = -1, -2
TREE, ORDER = -1, -2
_WEIGHTY = 1e-4


@kernel
def make_core(
    boxes: Boxes,
    rows: RunRows,
    side: np.ndarray,
    multiplier: np.ndarray,
    slack: np.ndarray,
    point: np.ndarray,
    loss: np.ndarray,
    step: float,
    margin: float,
    loose: float,
) -> Core:
    """Columns are left out when their loss times `step` is over `margin`, rows when `loose`.

    The rows of `side` come before `rows` in `multiplier` and `slack`.
    """
    n_leaves, n_side, runs = boxes.tree_start[-1], len(side), rows.runs
    place = np.empty(len(point) + 1, np.int32)
    centre, aim = np.empty(len(point), np.float32), np.empty(len(point), np.float32)
    most_rows = len(boxes.tree_start) + len(boxes.slot_axis) + len(slack)
    start, origin = np.empty(most_rows + 1, np.uint32), np.empty(most_rows, np.int32)
    limit, scaled = np.empty(most_rows, np.float32), np.empty(most_rows, np.float32)

    size = 0
    for leaf in range(n_leaves):
        place[leaf] = size
        size += (loss[leaf] * step < margin) | ((point[leaf] > _WEIGHTY) & (loss[leaf] < np.inf))
    place[n_leaves] = size  # The first slot of an axis is in no row, so its place is free.
    most_entries = 2 * len(point) * (1 + len(side))
    for row in range(len(rows.limit)):
        if multiplier[n_side + row] > 0 or slack[n_side + row] < loose:
            for run in range(np.uint32(rows.start[row]), np.uint32(rows.start[row + 1])):
                first, end = np.uint32(runs[run, 0]), np.uint32(runs[run, 1])
                most_entries += place[end] - place[first] if first < n_leaves else 1
    column, coefficient = np.empty(most_entries, np.uint32), np.empty(most_entries, np.float32)

    n_rows = n_entries = start[0] = 0
    for tree in range(len(boxes.tree_start) - 1):
        weight, mean_loss = 1e-9, 0.0
        for leaf in range(boxes.tree_start[tree], boxes.tree_start[tree + 1]):
            if place[leaf + 1] > place[leaf]:
                centre[place[leaf]], aim[place[leaf]] = point[leaf], point[leaf] - step * loss[leaf]
                weight += point[leaf]
                mean_loss += point[leaf] * loss[leaf]
        for k in range(place[boxes.tree_start[tree]], place[boxes.tree_start[tree + 1]]):
            aim[k] += step * mean_loss / weight
            column[n_entries], coefficient[n_entries] = k, 1.0
            n_entries += 1
        limit[n_rows], scaled[n_rows], origin[n_rows], start[n_rows + 1] = 1.0, 0.0, TREE, n_entries
        n_rows += 1

    for axis in range(len(boxes.axis_start) - 1):
        first, end = n_leaves + boxes.axis_start[axis], n_leaves + boxes.axis_start[axis + 1]
        first_column, previous, worth = size, -1, 0.0
        for slot in range(first, end):
            weight = (point[slot] if slot > first else 1.0) - (point[slot + 1] if slot + 1 < end else 0.0)
            if slot > first:
                place[slot] = ALWAYS if previous < 0 else NEVER
            if loss[slot] * step >= margin and (weight <= _WEIGHTY or loss[slot] == np.inf):
                continue
            if previous >= 0:
                for between in range(previous + 1, slot + 1):
                    place[between] = size
                centre[size], aim[size] = point[slot], point[slot] - step * loss[slot] - worth
                if size > first_column:  # The slot between two columns has no negative weight.
                    column[n_entries], coefficient[n_entries] = size - 1, -1.0
                    column[n_entries + 1], coefficient[n_entries + 1] = size, 1.0
                    n_entries += 2
                    empty = centre[size - 1] - centre[size] <= _WEIGHTY
                    scaled[n_rows] = -worth if empty else 0.0
                    aim[size - 1] += scaled[n_rows]
                    aim[size] -= scaled[n_rows]
                    limit[n_rows], origin[n_rows], start[n_rows + 1] = 0.0, ORDER, n_entries
                    n_rows += 1
                size += 1
            previous, worth = slot, -step * loss[slot]

    for row in range(len(rows.limit)):
        cost = multiplier[n_side + row] * step
        if cost == 0 and slack[n_side + row] >= loose:
            continue
        begin, room, most = n_entries, rows.limit[row], 0.0
        for run in range(np.uint32(rows.start[row]), np.uint32(rows.start[row + 1])):
            first, factor = np.uint32(runs[run, 0]), runs[run, 2]
            if first < n_leaves:
                for k in range(place[first], place[np.uint32(runs[run, 1])]):
                    column[n_entries], coefficient[n_entries] = k, factor
                    most += factor
                    n_entries += 1
            elif place[first] == ALWAYS:
                room -= factor
            elif n_entries > begin and column[n_entries - 1] == place[first]:
                coefficient[n_entries - 1] += factor
                most += max(factor, 0)
                n_entries -= coefficient[n_entries - 1] == 0
            elif place[first] != NEVER:
                column[n_entries], coefficient[n_entries] = place[first], factor
                most += max(factor, 0)
                n_entries += 1
        if (cost == 0 and most <= room) or (n_entries == begin and room == 0):
            n_entries = begin
            continue
        limit[n_rows], scaled[n_rows], origin[n_rows] = room, cost, n_side + row
        n_rows += 1
        start[n_rows] = n_entries

    for row in range(n_side):
        begin, room = n_entries, slack[row]
        for i in range(size):
            column[begin + i], coefficient[begin + i] = i, 0.0
        for full in range(len(point)):
            room += side[row, full] * point[full]
            if full < n_leaves:
                if place[full + 1] > place[full]:
                    coefficient[begin + place[full]] = side[row, full]
            elif full - n_leaves == boxes.axis_start[boxes.slot_axis[full - n_leaves]]:
                room -= side[row, full]
            elif place[full] == ALWAYS:
                room -= side[row, full]
            elif place[full] != NEVER:
                coefficient[begin + place[full]] += side[row, full]
        for i in range(size):
            column[n_entries], coefficient[n_entries] = i, coefficient[begin + i]
            n_entries += coefficient[n_entries] != 0
        limit[n_rows], scaled[n_rows], origin[n_rows] = room, multiplier[row] * step, row
        n_rows += 1
        start[n_rows] = n_entries

    return Core(
        place,
        centre[:size],
        aim[:size],
        start[: n_rows + 1],
        column[:n_entries],
        coefficient[:n_entries],
        limit[:n_rows],
        scaled[:n_rows],
        origin[:n_rows],
    )


@lean_kernel
def read_core(
    boxes: Boxes, core: Core, step: float, multiplier: np.ndarray, point: np.ndarray
) -> None:
    """Copy the core's multipliers and point back to the full relaxation."""
    n_leaves, place = boxes.tree_start[-1], core.place
    for row in range(len(core.origin)):
        if core.origin[row] >= 0:
            multiplier[core.origin[row]] = max(core.multiplier[row], 0.0) / step
    for column in range(len(point)):
        if column < n_leaves:
            at = place[column] if place[column + 1] > place[column] else NEVER
        else:
            slot = column - n_leaves
            at = ALWAYS if slot == boxes.axis_start[boxes.slot_axis[slot]] else place[column]
        point[column] = min(max(core.point[at], 0.0), 1.0) if at >= 0 else at == ALWAYS
