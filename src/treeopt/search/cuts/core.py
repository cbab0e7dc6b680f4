"""The part of the relaxation that proximal steps work on."""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, signed, subkernel
from treeopt.search.cuts.boxes import Boxes
from treeopt.search.cuts.rows import COEFFICIENT, END, FIRST, RunRows


class Core(NamedTuple):
    """The nearly best columns and the nearly tight rows.

    Thresholds with none of the core's slots between them share a column. Numbers are float32, and
    costs are multiplied by the step length.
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

    def with_new_rows(self, n_rows: int, n_entries: int) -> "Core":
        """The same columns, and space for rows."""
        return Core(
            self.place,
            self.point,
            self.aim,
            np.zeros(n_rows + 1, np.uint32),
            np.empty(n_entries, np.uint32),
            np.empty(n_entries, np.float32),
            np.empty(n_rows, np.float32),
            np.empty(n_rows, np.float32),
            np.empty(n_rows, np.int32),
        )


ALWAYS, NEVER = -1, -2  # a threshold that all of the core's slots are at or above, or that none is
TREE, ORDER = -1, -2  # a tree picks one leaf; an axis's columns fall from one to the next
WEIGHTY = 1e-4  # A column with less weight counts as 0.
_LOOSE = 0.2  # An unpriced row with this much slack is left out.


class Columns(NamedTuple):
    """The relaxation's point, with its reduced costs times the step length."""

    point: np.ndarray
    reduced_cost: np.ndarray  # infinite once the column is ruled out
    margin: float  # The core leaves out the columns that cost this much more than the point does.


def make_core(
    boxes: Boxes,
    columns: Columns,
    constraints: np.ndarray,
    rows: RunRows,
    cost: np.ndarray,
    slack: np.ndarray,
) -> Core:
    """`cost` and `slack` are those of the dense `constraints`, and then those of `rows`."""
    n_dense, n_columns = len(constraints), len(columns.point)
    place, (centre, aim) = np.empty(n_columns + 1, np.int32), np.empty((2, n_columns), np.float32)
    chosen = np.flatnonzero(((cost > 0) | (slack < _LOOSE))[n_dense:])
    _choose_leaves(boxes, columns, place, centre, aim)
    n_entries = 2 * n_columns * (1 + n_dense) + _count_entries(boxes, rows, chosen, place)
    n_rows = len(boxes.tree_start) + len(boxes.slot_axis) + n_dense + len(chosen)
    core = Core(place, centre, aim, *[place] * 6).with_new_rows(n_rows, n_entries)
    n_rows, size = _add_trees_and_axes(boxes, columns, core)
    n_rows = _add_rows(boxes, rows, chosen, cost, core, n_rows)
    if n_dense:
        limit = slack[:n_dense] + constraints @ columns.point
        n_rows = _add_constraints(
            boxes, constraints, limit, cost, core._replace(aim=aim[:size]), n_rows
        )
    n_entries = int(core.start[n_rows])
    sizes = len(place), size, size, n_rows + 1, n_entries, n_entries, n_rows, n_rows, n_rows
    return Core(*(array[:size] for array, size in zip(core, sizes, strict=True)))


@lean_kernel
def _choose_leaves(
    boxes: Boxes, columns: Columns, place: np.ndarray, centre: np.ndarray, aim: np.ndarray
) -> None:
    """Give the core the leaves that have weight, or that cost little more than those do."""
    (point, reduced_cost, margin), size = columns, 0
    for tree in range(len(boxes.tree_start) - 1):
        first, end = np.uint32(boxes.tree_start[tree]), np.uint32(boxes.tree_start[tree + 1])
        weight, usual = 1e-9, 0.0
        for leaf in range(first, end):
            if point[leaf] > WEIGHTY and reduced_cost[leaf] < np.inf:
                weight, usual = weight + point[leaf], usual + point[leaf] * reduced_cost[leaf]
        usual /= weight
        for leaf in range(first, end):
            place[leaf], gain = size, usual - reduced_cost[leaf]
            centre[size], aim[size] = point[leaf], point[leaf] + gain
            size += (gain > -margin) | ((point[leaf] > WEIGHTY) & (gain > -np.inf))
    place[boxes.tree_start[-1]] = size  # The first slot of an axis is in no row, so this is free.


@lean_kernel
def _count_entries(boxes: Boxes, rows: RunRows, chosen: np.ndarray, place: np.ndarray) -> int:
    n_leaves, runs, count = boxes.tree_start[-1], rows.runs, 0
    for row in chosen:
        for run in range(np.uint32(rows.start[row]), np.uint32(rows.start[row + 1])):
            first, end = np.uint32(runs[run, FIRST]), np.uint32(runs[run, END])
            count += place[end] - place[first] if first < n_leaves else 1
    return count


@lean_kernel
def _add_trees_and_axes(boxes: Boxes, columns: Columns, core: Core) -> tuple[int, int]:
    """Add the thresholds' columns and the implied rows; return the numbers of rows and columns."""
    n_leaves, n_rows = boxes.tree_start[-1], len(boxes.tree_start) - 1
    size = signed(core.place[n_leaves])
    for k in range(size):
        core.column[k], core.coefficient[k] = k, 1.0
    for tree in range(n_rows):
        core.start[tree + 1] = core.place[boxes.tree_start[tree + 1]]
        core.limit[tree], core.multiplier[tree], core.origin[tree] = 1.0, 0.0, TREE
    for axis in range(len(boxes.axis_start) - 1):
        slots = n_leaves + boxes.axis_start[axis], n_leaves + boxes.axis_start[axis + 1]
        n_rows, size = _add_axis(columns, slots, core, n_rows, size)
    return n_rows, size


@subkernel
def _add_axis(
    columns: Columns, slots: tuple[int, int], core: Core, n_rows: int, size: int
) -> tuple[int, int]:
    """Choose an axis's slots as `_choose_leaves` does, and add a column between each two."""
    (point, reduced_cost, margin), (first, end) = columns, slots
    first_column, previous, usual = size, -1, 0.0
    for slot in range(first, end):
        weight = point[slot] - (point[slot + 1] if slot + 1 < end else 0.0)
        if weight > WEIGHTY and reduced_cost[slot] < np.inf:
            usual += weight * reduced_cost[slot]
    for slot in range(first, end):
        weight = point[slot] - (point[slot + 1] if slot + 1 < end else 0.0)
        cost = reduced_cost[slot]
        if slot > first:
            core.place[slot] = ALWAYS if previous < 0 else NEVER
        if cost - usual >= margin and (weight <= WEIGHTY or cost == np.inf):
            continue
        if previous >= 0:
            for between in range(previous + 1, slot + 1):
                core.place[between] = size
            core.point[size] = point[slot]
            core.aim[size] = point[slot] + reduced_cost[previous] - cost
            if size > first_column:
                _add_order(core, n_rows, size, max(reduced_cost[previous] - usual, 0.0))
                n_rows += 1
            size += 1
        previous = slot
    return n_rows, size


@subkernel
def _add_order(core: Core, row: int, column: int, cost: float) -> None:
    """The slot between a column and the one before has no negative weight. It has this cost."""
    entry = signed(core.start[row])
    core.column[entry], core.coefficient[entry] = column - 1, -1.0
    core.column[entry + 1], core.coefficient[entry + 1] = column, 1.0
    multiplier = cost if core.point[column - 1] - core.point[column] <= WEIGHTY else 0.0
    core.aim[column - 1] += multiplier
    core.aim[column] -= multiplier
    core.limit[row], core.multiplier[row], core.origin[row] = 0.0, multiplier, ORDER
    core.start[row + 1] = entry + 2


@lean_kernel
def _add_rows(
    boxes: Boxes, rows: RunRows, chosen: np.ndarray, cost: np.ndarray, core: Core, n_rows: int
) -> int:
    """Add the chosen rows on the core's columns, unless they cannot bind there; count all rows."""
    n_dense = len(cost) - len(rows.limit)
    n_leaves, runs, place = boxes.tree_start[-1], rows.runs, core.place
    column, coefficient = core.column, core.coefficient
    for row in chosen:
        begin = n_entries = signed(core.start[n_rows])
        right_side, most = signed(rows.limit[row]), 0
        for run in range(np.uint32(rows.start[row]), np.uint32(rows.start[row + 1])):
            first, factor = np.uint32(runs[run, FIRST]), runs[run, COEFFICIENT]
            if first < n_leaves:
                for k in range(place[first], place[np.uint32(runs[run, END])]):
                    column[np.uint64(n_entries)], coefficient[np.uint64(n_entries)] = k, factor
                    most += factor
                    n_entries += 1
            elif place[first] == ALWAYS:
                right_side -= factor
            elif n_entries > begin and column[n_entries - 1] == place[first]:
                coefficient[n_entries - 1] += factor
                most += max(factor, 0)
                n_entries -= coefficient[n_entries - 1] == 0
            elif place[first] != NEVER:
                column[n_entries], coefficient[n_entries] = place[first], factor
                most += max(factor, 0)
                n_entries += 1
        core.limit[n_rows], core.multiplier[n_rows] = right_side, cost[n_dense + row]
        core.origin[n_rows], core.start[n_rows + 1] = n_dense + row, n_entries
        may_bind = (cost[n_dense + row] > 0) | (most > right_side)
        n_rows += may_bind & ((n_entries > begin) | (right_side != 0))
    return n_rows


@lean_kernel
def _add_constraints(
    boxes: Boxes,
    constraints: np.ndarray,
    limit: np.ndarray,
    cost: np.ndarray,
    core: Core,
    n_rows: int,
) -> int:
    """Add the dense rows on the core's columns, and count all rows."""
    coefficient, size = core.coefficient, len(core.aim)
    for row in range(len(constraints)):
        begin = n_entries = signed(core.start[n_rows])
        core.limit[n_rows], core.multiplier[n_rows] = limit[row], cost[row]
        core.origin[n_rows] = row
        for k in range(size):
            coefficient[begin + k] = 0.0
        for column in range(constraints.shape[1]):
            at = _core_column(boxes, core.place, column)
            if at == ALWAYS:
                core.limit[n_rows] -= constraints[row, column]
            elif at != NEVER:
                coefficient[begin + at] += constraints[row, column]
        for k in range(size):
            core.column[n_entries], coefficient[n_entries] = k, coefficient[begin + k]
            n_entries += coefficient[n_entries] != 0
        n_rows += 1
        core.start[n_rows] = n_entries
    return n_rows


@subkernel
def _core_column(boxes: Boxes, place: np.ndarray, column: int) -> int:
    slot = column - boxes.tree_start[-1]
    if slot < 0:
        return place[column] if place[column + 1] > place[column] else NEVER
    return ALWAYS if slot == boxes.axis_start[boxes.slot_axis[slot]] else place[column]


@lean_kernel
def read_core(
    boxes: Boxes, core: Core, step: float, multiplier: np.ndarray, point: np.ndarray
) -> None:
    """Copy the core's multipliers and point back to the full relaxation."""
    for row in range(len(core.origin)):
        if core.origin[row] >= 0:
            multiplier[core.origin[row]] = max(core.multiplier[row], 0.0) / step
    for column in range(len(point)):
        at = _core_column(boxes, core.place, column)
        point[column] = min(max(core.point[at], 0.0), 1.0) if at >= 0 else at == ALWAYS
