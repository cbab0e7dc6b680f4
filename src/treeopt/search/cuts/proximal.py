"""Improves the multipliers by proximal steps, with one Gauss-Seidel pass over the rows each.

No step needs to be exact, because any multipliers price out to a valid bound.
"""

import numpy as np

from treeopt.jit import kernel, lean_kernel
from treeopt.search.cuts.core import TREE, Core

_LONG = 63


@kernel
def sort_rows(core: Core) -> Core:
    """Order the rows by length and by whether they are priced, so that branches are predictable."""
    n_rows, n_entries = len(core.limit), len(core.column)
    key, cursor = np.empty(n_rows, np.uint32), np.zeros((2 * _LONG + 4, 2), np.uint32)
    for row in range(n_rows):
        length = np.int64(core.start[row + 1] - core.start[row])
        key[row] = 2 * min(length, _LONG) + (core.multiplier[row] == 0)
        key[row] = 2 * _LONG + 2 if core.origin[row] == TREE else key[row]
        cursor[key[row] + 1, 0] += 1
        cursor[key[row] + 1, 1] += length
    for k in range(1, len(cursor)):
        cursor[k, 0] += cursor[k - 1, 0]
        cursor[k, 1] += cursor[k - 1, 1]
    start, origin = np.empty(n_rows + 1, np.uint32), np.empty(n_rows, np.int32)
    column, coefficient = np.empty(n_entries, np.uint32), np.empty(n_entries, np.float32)
    limit, multiplier = np.empty(n_rows, np.float32), np.empty(n_rows, np.float32)
    for row in range(n_rows):
        to, entry = cursor[key[row], 0], np.uint64(cursor[key[row], 1])
        start[to], origin[to] = entry, core.origin[row]
        limit[to], multiplier[to] = core.limit[row], core.multiplier[row]
        for k in range(core.start[row], core.start[row + 1]):
            column[entry], coefficient[entry] = core.column[k], core.coefficient[k]
            entry += np.uint64(1)
        cursor[key[row], 0], cursor[key[row], 1] = to + 1, entry
    start[n_rows] = n_entries
    return Core(core.place, core.point, core.aim, start, column, coefficient, limit, multiplier, origin)


@lean_kernel
def take_steps(core: Core, passes: int, omega, h0, gamma) -> None:
    start, column, coefficient, aim = core.start, core.column, core.coefficient, core.aim
    zero, one = np.float32(0), np.float32(1)
    omega, h0, gamma = np.float32(omega), np.float32(h0), np.float32(gamma)
    for _ in range(passes):
        for row in range(len(core.limit)):
            excess, curvature = -core.limit[row], h0
            k, end = np.uint64(start[row]), np.uint64(start[row + 1])
            while k < end:
                value, factor = aim[column[k]], coefficient[k]
                clipped = value if value > zero else zero
                clipped = clipped if clipped < one else one
                excess += factor * clipped
                curvature += np.float32(clipped == value) * factor * factor
                k += np.uint64(1)
            change = omega * excess / curvature
            if core.origin[row] != TREE:
                change = max(change, -core.multiplier[row])
            if change != zero:
                core.multiplier[row] += change
                k = np.uint64(start[row])
                while k < end:
                    aim[column[k]] -= change * coefficient[k]
                    k += np.uint64(1)
        for k in range(len(aim)):
            move = gamma * (min(max(aim[k], zero), one) - core.point[k])
            core.point[k] += move
            aim[k] += move
