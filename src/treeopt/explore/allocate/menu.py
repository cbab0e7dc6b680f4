"""The pieces that a plan can use, ranked by what they lose under the prices on the totals.

A plan that meets the totals is worth at most the prices' bound, less the losses of its pieces. So
only the pieces that lose less than the gap can improve a plan, and few do.
"""

import math

import numpy as np

from treeopt.core.clock import Clock
from treeopt.core.tolerances import SOLVER_FEASIBILITY
from treeopt.explore.allocate.pieces import Pieces
from treeopt.explore.allocate.rows import RowProblem
from treeopt.explore.chunks.contexts import Contexts
from treeopt.explore.table import differs

_CROSSINGS_EACH = 16  # A direction to cross a box in costs the solver far less than a piece.
_MOST_CUTS = 20
_PARTS = 4  # into which a box is cut


class Menu:
    """Some pieces. Any other input is beaten by one of them, or loses at least `reach`."""

    _loss: np.ndarray  # (pieces,) against the row's best
    _is_best: np.ndarray  # (pieces,) bool: no piece of its row loses less

    def __init__(
        self, rows: RowProblem, pieces: Pieces, weights: np.ndarray, best: np.ndarray, reach: float
    ) -> None:
        """`best` is the weighted value that each row is known to reach."""
        self._rows, self._weights, self._best, self.reach = rows, weights, best, reach
        sizes = np.maximum(pieces.value.max(axis=0), -pieces.value.min(axis=0))
        self._grain = SOLVER_FEASIBILITY * float(sizes[: len(weights)] @ weights)
        self._keep(pieces)
        self._first_losses = self._loss[self._loss > 0]  # Parts of cut boxes would crowd the list.

    def loss_at(self, size: int) -> float:
        """The loss up to which there are this many different ones."""
        return self._least(self._first_losses, size)

    def core(self, loss: float, size: int) -> tuple[Pieces, bool]:
        """What loses at most `loss`, and whether that is all of it.

        Of the boxes that can be crossed, `size` limits how many are.
        """
        kept = (self._loss <= loss + self._grain) | self._is_best
        pieces, left = self._pieces.at(kept), np.maximum(loss + self._grain - self._loss[kept], 0.0)
        kinds, moving = self._rows.layout.kinds, self._rows.moving
        # A box is worth crossing only as far as that loses what is left.
        cost = -self._weights @ pieces.changes()[:, : len(self._weights)]
        with np.errstate(divide="ignore", invalid="ignore"):
            share = np.where(cost > left[:, None], left[:, None] / cost, 1.0)
        end = pieces.near + share * pieces.span
        low, high = np.sort([pieces.near, end], axis=0).reshape(2, -1)
        low, high = kinds.snap(np.tile(moving, len(end)), low, high)
        end = np.where(pieces.span < 0, low.reshape(end.shape), high.reshape(end.shape))
        far = np.where(share < 1, end, pieces.far)
        is_open = pieces._replace(far=far).span != 0
        is_closed = is_open & (cost > self._least(cost[is_open], _CROSSINGS_EACH * size))
        pieces = pieces._replace(far=np.where(is_closed, pieces.near, far))
        return pieces, not is_closed.any()

    def sharpen(self, size: int, contexts: Contexts, clock: Clock) -> float:
        """Cut up each row's best box while it is curved. Return how far that lowers the bound.

        Their errors then add up to no more than `loss_at(size)`. The menu must hold all pieces.
        """
        harmless = max(self.loss_at(size) / len(self._best), self._grain)
        for _ in range(_MOST_CUTS):
            error = self._pieces.error[:, : len(self._weights)] @ self._weights
            if clock.expired or not (is_cut := self._is_best & (error > harmless)).any():
                break
            self._cut(is_cut, contexts)
        least = np.minimum.reduceat(self._loss, self._pieces.starts)
        self._best, self._loss = self._best - least, self._loss - least[self._pieces.row]
        return float(least.sum())

    def refine(self, picked: Pieces, contexts: Contexts) -> None:
        """Cut up the boxes that hold some picked pieces, which bounds curved formulas better."""
        pieces = self._pieces
        own = picked.row.searchsorted(pieces.row).clip(max=len(picked.row) - 1)
        is_same = ~differs(pieces.x, picked.x[own]).any(axis=1) & (picked.row[own] == pieces.row)
        self._cut(is_same & pieces.error.any(axis=1), contexts)

    def _cut(self, is_cut: np.ndarray, contexts: Contexts) -> None:
        rows, pieces = self._rows, self._pieces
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
        parts = rows.pieces(cut.row, x, low, high).with_formulas(pieces.value.shape[1])
        self._keep(Pieces.joined([pieces.at(~is_cut), parts]))

    def _keep(self, pieces: Pieces) -> None:
        self._pieces = pieces.at_best(self._weights)
        values = self._pieces.value[:, : len(self._weights)] @ self._weights
        self._loss = self._best[pieces.row] - values
        self._is_best = self._loss == np.minimum.reduceat(self._loss, pieces.starts)[pieces.row]

    def _least(self, losses: np.ndarray, count: int) -> float:
        """The loss at this place in rising order, where equal ones count once; or infinity."""
        for kept in (min(8 * count, len(losses)), len(losses)):
            ordered = np.sort(np.partition(losses, kept - 1)[:kept]) if kept else losses
            is_last = np.diff(ordered) > self._grain
            if np.count_nonzero(is_last) >= count:
                return float(ordered[:-1][is_last][count - 1])
        return math.inf
