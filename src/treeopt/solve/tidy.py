"""Moving a solver's input towards round numbers, as far as the objective and constraints allow.

Every move stays within the point's box, so no prediction changes, and only the rows' slopes and
offsets matter. Each row has some *slack*, which is how much of its value the moves may still spend.
"""

from typing import NamedTuple

import numpy as np

from treeopt.compiler.kinds import Kinds
from treeopt.core.jit import kernel, subkernel
from treeopt.problem.structure import Cells, Points, Rows
from treeopt.solve.box import Box

# Significant digits: of a round number, the most for which a partner moves, and the most to try.
_ROUND, _WITH_PARTNER, _MOST_DIGITS = 3, 6, 13
_MOST_PARTNERS = 16


class _Terms(NamedTuple):
    """What all the points share."""

    cells: Cells
    slope: np.ndarray  # (rows, cells)
    offset: np.ndarray  # (rows, cells)
    numerator: np.ndarray  # (features,) of the step; 0 if there is none
    denominator: np.ndarray  # (features,)
    float32: np.ndarray  # (features,) bool
    chosen: np.ndarray  # the features that may move


class _Inputs(NamedTuple):
    """The points that are being tidied. Each array has a row for each."""

    cell: np.ndarray  # (features,)
    x: np.ndarray  # (features,)
    preferred_cell: np.ndarray  # (features,)
    preferred_x: np.ndarray  # (features,)
    low: np.ndarray  # (features,) the ends of the box's stretch that held x at first
    high: np.ndarray  # (features,)
    slack: np.ndarray  # (rows,)


def tidy(
    box: Box,
    rows: Rows,
    kinds: Kinds,
    chosen: np.ndarray,
    *,
    start: Points,
    preferred: Points,
    slack: np.ndarray,
) -> Points:
    """Move the `chosen` features of several points, while no row loses more than its slack."""
    terms = _Terms(box.cells, rows.slope, rows.offset, *kinds.steps, kinds.float32, chosen)
    cell, x = start.cell.astype(np.int32), start.x.copy()
    _tidy_all(terms, _Inputs(cell, x, *preferred, *box.ends(cell), slack.copy()))
    return Points(cell, kinds.stored(slice(None), x))


@kernel
def _tidy_all(terms: _Terms, inputs: _Inputs) -> None:
    after = np.empty(inputs.slack.shape[1], np.float64)  # the slack after a trial move
    for point in range(len(inputs.x)):
        if _prefer_all(terms, inputs, point, after):
            continue
        # Moves that cost nothing go first, and may free slack for the others.
        for feature in terms.chosen:
            cell, x = inputs.preferred_cell[point, feature], inputs.preferred_x[point, feature]
            _try_move(terms, inputs, point, feature, cell, x, after)
            is_harmless = True
            for row in range(len(after)):
                is_harmless &= after[row] >= inputs.slack[point, row]
            if is_harmless:
                _move(inputs, point, feature, cell, x, after)
        # Under an equality no feature can move alone. So in the second pass a partner makes up
        # for each move, and the third rounds the partners.
        for lap in range(3):
            for feature in terms.chosen:
                if lap == 0 or not _is_round(terms, feature, inputs.x[point, feature]):
                    _round(terms, inputs, point, feature, lap == 1, after)


@subkernel
def _prefer_all(terms: _Terms, inputs: _Inputs, point: int, after: np.ndarray) -> bool:
    """Move every feature to its preferred value, if the rows allow all those moves together."""
    for row in range(len(after)):
        after[row] = inputs.slack[point, row]
        for feature in terms.chosen:
            cell, x = inputs.preferred_cell[point, feature], inputs.preferred_x[point, feature]
            after[row] += _change(terms, inputs, point, row, feature, cell, x)
        if after[row] < 0:
            return False
    for feature in terms.chosen:
        inputs.cell[point, feature] = inputs.preferred_cell[point, feature]
        inputs.x[point, feature] = inputs.preferred_x[point, feature]
    return True


@subkernel
def _round(
    terms: _Terms, inputs: _Inputs, point: int, feature: int, with_partner: bool, after: np.ndarray
) -> None:
    """Take the preferred value, or else the one with the fewest digits that the rows allow."""
    cell, x = inputs.preferred_cell[point, feature], inputs.preferred_x[point, feature]
    value = inputs.x[point, feature]
    is_stretch = inputs.low[point, feature] < inputs.high[point, feature]
    is_number = is_stretch and not terms.cells.categorical[feature]
    size = abs(x) if abs(x) > abs(value) else abs(value)
    leading = np.floor(np.log10(size)) if size > 0 else 0.0
    for trial in range(1 + 2 * is_number * (_WITH_PARTNER if with_partner else _MOST_DIGITS)):
        if trial:
            x = _typed(terms, feature, _rounded(value, leading - (trial - 1) // 2, trial % 2 == 0))
            cell = _cell_in_stretch(terms.cells, inputs, point, feature, x)
        if cell < 0:
            continue
        if _try_move(terms, inputs, point, feature, cell, x, after) or (
            with_partner and _shift_a_partner(terms, inputs, point, feature, after)
        ):
            _move(inputs, point, feature, cell, x, after)
            return


@subkernel
def _shift_a_partner(
    terms: _Terms, inputs: _Inputs, point: int, feature: int, after: np.ndarray
) -> bool:
    """Move one other feature that is not yet round, within its cell, to restore the slack."""
    tried = 0
    for partner in terms.chosen:
        cell, x = inputs.cell[point, partner], inputs.x[point, partner]
        if partner == feature or tried == _MOST_PARTNERS or _is_round(terms, partner, x):
            continue
        least, most = terms.cells.low[cell] - x, terms.cells.high[cell] - x
        for row in range(len(after)):
            slope = terms.slope[row, cell]
            if slope > 0 and -after[row] / slope > least:
                least = -after[row] / slope
            elif slope < 0 and -after[row] / slope < most:
                most = -after[row] / slope
        shift = least if most == np.inf else most if least == -np.inf else (least + most) / 2
        x, tried = _typed(terms, partner, x + shift), tried + 1
        fits = terms.cells.low[cell] <= x <= terms.cells.high[cell] and np.isfinite(x)
        for row in range(len(after)):
            fits &= after[row] + _change(terms, inputs, point, row, partner, cell, x) >= 0
        if fits:
            for row in range(len(after)):
                after[row] += _change(terms, inputs, point, row, partner, cell, x)
            inputs.x[point, partner] = x
            return True
    return False


@subkernel
def _change(
    terms: _Terms, inputs: _Inputs, point: int, row: int, feature: int, cell: int, x: float
) -> float:
    """What a row gains if a feature moves to `x` in `cell`."""
    old_cell, old_x = inputs.cell[point, feature], inputs.x[point, feature]
    slope, old_slope = terms.slope[row, cell], terms.slope[row, old_cell]
    change = terms.offset[row, cell] - terms.offset[row, old_cell]
    return change + ((slope * x if slope else 0.0) - (old_slope * old_x if old_slope else 0.0))


@subkernel
def _try_move(
    terms: _Terms, inputs: _Inputs, point: int, feature: int, cell: int, x: float, after: np.ndarray
) -> bool:
    """Write the slack that a move would leave, and return whether it is enough."""
    fits = True
    for row in range(len(after)):
        after[row] = inputs.slack[point, row] + _change(terms, inputs, point, row, feature, cell, x)
        fits &= after[row] >= 0
    return fits


@subkernel
def _move(
    inputs: _Inputs, point: int, feature: int, cell: int, x: float, after: np.ndarray
) -> None:
    inputs.cell[point, feature], inputs.x[point, feature] = cell, x
    for row in range(len(after)):
        inputs.slack[point, row] = after[row]


@subkernel
def _cell_in_stretch(cells: Cells, inputs: _Inputs, point: int, feature: int, x: float) -> int:
    """The cell that holds x; -1 unless x is in the stretch, also once it is cast to float32."""
    low, high = inputs.low[point, feature], inputs.high[point, feature]
    is_safe = (
        low <= np.float32(x) <= high or not low <= np.float32(inputs.x[point, feature]) <= high
    )
    if not (low <= x <= high and is_safe):
        return -1
    cell = inputs.cell[point, feature]
    while cell > cells.start[feature] and not cells.low[cell] <= x:
        cell -= 1
    while x > cells.high[cell]:
        cell += 1
    return cell if cells.low[cell] <= x else -1


@subkernel
def _rounded(x: float, exponent: float, is_farther: bool) -> float:
    """The nearer or the farther of the two multiples of `10 ** exponent` that lie around x."""
    up, down = (10.0**exponent, 1.0) if exponent > 0 else (1.0, 10.0**-exponent)
    count = np.rint(x * down / up)
    if is_farther:
        count += 1.0 if count * up / down < x else -1.0
    return count * up / down + 0.0


@subkernel
def _typed(terms: _Terms, feature: int, x: float) -> float:
    """As `Kinds.nearest`."""
    numerator, denominator = terms.numerator[feature], terms.denominator[feature]
    if numerator > 0:
        x = np.rint(x * denominator / numerator) * numerator / denominator + 0.0
    return np.float64(np.float32(x)) if terms.float32[feature] else x


@subkernel
def _is_round(terms: _Terms, feature: int, x: float) -> bool:
    if x == 0 or np.isnan(x):
        return True
    exponent = np.floor(np.log10(abs(x))) + 1 - _ROUND
    return _typed(terms, feature, _rounded(x, exponent, False)) == x
