"""The pieces that a plan can use, ranked by what they lose under the prices on the totals.

A plan that meets the totals is worth at most the prices' bound, less the losses of its pieces. So
only the pieces that lose less than the gap can improve a plan, and few do.
"""

import math

import numpy as np

from treeopt.core.tolerances import SOLVER_FEASIBILITY
from treeopt.explore.allocate.pieces import Pieces
from treeopt.explore.allocate.rows import RowProblem
from treeopt.explore.many.contexts import Contexts

_CROSSINGS_EACH = 16  # A direction to cross a box in costs the solver far less than a piece.
_PARTS = 4  # into which a box is cut


class Menu:
    """Some pieces. Any other input is beaten by one of them, or loses at least `reach`."""

    def __init__(
        self, rows: RowProblem, pieces: Pieces, weights: np.ndarray, best: np.ndarray, reach: float
    ) -> None:
        """`best` is the weighted value that each row is known to reach."""
        self._rows, self._weights, self._best, self.reach = rows, weights, best, reach
        sizes = np.maximum(pieces.value.max(axis=0), -pieces.value.min(axis=0))
        self._grain = SOLVER_FEASIBILITY * float(sizes[: len(weights)] @ weights)
        self._keep(pieces)

    def loss_at(self, size: int) -> float:
        """The loss up to which there are this many different ones."""
        return self._least(self._loss[self._loss > 0], size)

    def core(self, loss: float, size: int) -> tuple[Pieces, bool]:
        """What loses at most `loss`, and whether that is all of it.

        Of the boxes that can be crossed, `size` limits how many are.
        """
        kept = self._loss <= loss + self._grain
        pieces, left = self._pieces.at(kept), loss + self._grain - self._loss[kept]
        kinds, moving = self._rows.layout.kinds, self._rows.moving
        cost = -self._weights @ pieces.changes()[:, : len(self._weights)]
        with np.errstate(divide="ignore", invalid="ignore"):
            share = np.where(cost > left[:, None], left[:, None] / cost, 1.0)
        end = pieces.near + share * pieces.span
        ends = kinds.snap(
            np.tile(moving, len(end)), *np.sort([pieces.near, end], axis=0).reshape(2, -1)
        )
        end = np.where(pieces.span < 0, *(own.reshape(end.shape) for own in ends))
        far = np.where(share < 1, end, pieces.far)
        is_open = pieces._replace(far=far).span != 0
        is_closed = is_open & (cost > self._least(cost[is_open], _CROSSINGS_EACH * size))
        pieces = pieces._replace(far=np.where(is_closed, pieces.near, far))
        return pieces, not is_closed.any()

    def refine(self, picked: Pieces, contexts: Contexts) -> None:
        """Cut up the boxes that hold some picked pieces, which bounds curved formulas better."""
        rows, pieces = self._rows, self._pieces
        own = picked.row.searchsorted(pieces.row).clip(max=len(picked.row) - 1)
        is_same = (pieces.x == picked.x[own]) | (np.isnan(pieces.x) & np.isnan(picked.x[own]))
        is_cut = (picked.row[own] == pieces.row) & is_same.all(axis=1) & pieces.span.any(axis=1)
        cut = pieces.at(np.flatnonzero(is_cut).repeat(_PARTS))
        ranges = np.abs(pieces.span).max(axis=0)
        widest = (np.abs(cut.span) / np.where(ranges > 0, ranges, 1.0)).argmax(axis=1)
        at, place = (np.arange(len(widest)), widest), np.arange(len(widest)) % _PARTS
        low, high = np.sort([cut.near, cut.far], axis=0)
        start, stop = (low[at] + (high - low)[at] * (place + k) / _PARTS for k in (0, 1))
        start = np.where(place > 0, np.nextafter(start, np.inf), low[at])
        stop = np.where(place < _PARTS - 1, stop, high[at])
        low[at], high[at] = rows.layout.kinds.snap(rows.moving[widest], start, stop)
        is_left = low[at] <= high[at]
        cut, low, high = cut.at(is_left), low[is_left], high[is_left]
        cut.near[:] = low
        x = rows.inputs(contexts.encoded(cut.row), cut.x)
        self._keep(Pieces.joined([pieces.at(~is_cut), rows.pieces(cut.row, x, low, high)]))

    def _keep(self, pieces: Pieces) -> None:
        self._pieces = pieces.at_best(self._weights)
        values = self._pieces.value[:, : len(self._weights)] @ self._weights
        self._loss = self._best[pieces.row] - values

    def _least(self, losses: np.ndarray, count: int) -> float:
        """Just above the least `count` losses, of which equal ones count once."""
        for kept in (min(8 * count, len(losses)), len(losses)):
            ordered = np.sort(np.partition(losses, kept - 1)[:kept]) if kept else losses
            is_last = np.diff(ordered) > self._grain
            if np.count_nonzero(is_last) >= count:
                return float(ordered[:-1][is_last][count - 1])
        return math.inf
