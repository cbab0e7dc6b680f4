"""Neighbouring boxes of a row that the formulas cannot tell apart, merged into one.

Cells come from the thresholds of all the trees, and most of those do not matter to a given row.
Left apart, such boxes multiply the plans that a solver must rule out one by one.
"""

import numpy as np

from treeopt.core.tolerances import SUM_ROUNDING, WRITTEN_DIGITS
from treeopt.explore.allocate.pieces import Pieces
from treeopt.explore.table import differs

_WIDEST_GAP = 10.0 ** (2 - WRITTEN_DIGITS)  # as a share of the feature's range


def merged(pieces: Pieces, steps: np.ndarray) -> Pieces:
    """Fewer boxes that hold the same inputs, and also the gaps that keep cells off thresholds.

    `steps` are those of the moving features, and 0 for one without.
    """
    for column in np.flatnonzero(pieces.span.any(axis=0)).tolist():
        pieces = _merged_along(pieces, column, steps[column])
    return pieces


def is_within(pieces: Pieces, x: np.ndarray) -> bool:
    """Whether each row's input lies in one of its pieces."""
    own, count = x[pieces.row], pieces.far.shape[1]
    is_inside = ~differs(own, pieces.x)
    low, high = np.sort([pieces.near, pieces.far], axis=0)
    is_inside[:, :count] |= (low <= own[:, :count]) & (own[:, :count] <= high)
    return bool(np.logical_or.reduceat(is_inside.all(axis=1), pieces.starts).all())


def _merged_along(pieces: Pieces, column: int, step: float) -> Pieces:
    rising = pieces.moved(*np.sort([pieces.near, pieces.far], axis=0))
    others = np.column_stack(
        (np.delete(rising.x, column, axis=1), np.delete(rising.far, column, axis=1), rising.row)
    )
    order = np.lexsort((rising.x[:, column], *others.T))
    rising, others = rising.at(order), others[order]
    low, high = rising.x[:, column], rising.far[:, column]

    # Compare each box with the one before it, whose formulas are carried on to this box's corner.
    before, after = rising.at(slice(-1)), rising.at(slice(1, None))
    change = before.slope[:, :, column] * np.diff(low)[:, None]
    rounding = 4 * SUM_ROUNDING * (np.abs(before.value) + np.abs(change))
    is_same = np.abs(before.value + change - after.value) <= rounding
    is_same &= (before.slope == after.slope).all(axis=2) & (before.error + after.error == 0)
    widest_gap = 1.5 * step if step else _WIDEST_GAP * (np.nanmax(high) - np.nanmin(low))
    is_next = (others[1:] == others[:-1]).all(axis=1) & (low[1:] - high[:-1] <= widest_gap)
    first = np.flatnonzero(np.append(True, ~(is_next & is_same.all(axis=1))))
    if len(first) == len(low):
        return pieces
    whole = rising.at(first)
    whole.far[:, column] = np.maximum.reduceat(high, first)
    return whole
