"""Branches that are bounded by sweeps, for problems with constraints, terms or logits."""

import copy

import numpy as np

from treeopt.search.box import best_in_box
from treeopt.search.estimates import cull, find_highest, tabulate_terms, tabulate_trees, weigh
from treeopt.search.frontier import Branch
from treeopt.search.incumbent import ROUNDING
from treeopt.search.logits import rival_minima
from treeopt.search.mixture import mix, new_mixture, unmix
from treeopt.search.node import DEAD, ORIGIN, SLOT, Node
from treeopt.search.sweep_branch import SweepBranch
from treeopt.search.sweeps import Swept, find_dispute, sweep
from treeopt.search.tune import O
from treeopt.search.workspace import Workspace

_KEEP = 0.2  # the share of a slot's loss that a sweep leaves for the rows' prices to see
_DECAY = 0.5  # A row with trees keeps this share of its price, so that its messages stay useful.
_LEAST_PRICE = 1e-4
_ACCURACY = 0.02
_MIX_EFFORT = 50_000_000  # table entries, so that a round with very many rows still ends soon
_SETTLED = 1e-10  # how near its bound an input must be to close a node that has no trees left


class SideBranch(SweepBranch):
    """A sweep replaces each row's trees by a separable estimate, and a small linear program over
    those gives the bound, the rows' prices for the next sweep, and an input."""

    def __init__(self, space: Workspace, node: Node, alive: np.ndarray, bound: float) -> None:
        super().__init__(space, node, alive, bound)
        standard = space.standard
        self._has_trees = space.weights.any(axis=1)
        self._price = self._has_trees.astype(float)
        self._price[0] = 1.0
        self._limits = np.tile([-np.inf, np.inf], (len(space.pinned), 1))  # of x, by root axis
        self._constant = np.zeros(len(self._price))
        self._constant[: len(standard.magnitude)] = standard.problem.rows.constant
        self._rounding = np.full(len(self._price), ROUNDING * standard.magnitude.max())
        self._rounding[: len(standard.magnitude)] = ROUNDING * standard.magnitude
        sizes = [len(logit.rivals) for logit in standard.logits]
        edges = len(standard.magnitude) + np.cumsum([0, *sizes])
        self._rivals = [slice(first, end) for first, end in zip(edges, edges[1:], strict=False)]
        self._shares = [np.full(size, 1 / size) for size in sizes]
        for logit, rivals in zip(standard.logits, self._rivals, strict=True):
            self._price[logit.row], self._price[rivals] = 1.0, _LEAST_PRICE

    def lighten(self) -> None:
        super().lighten()
        self._ends = self._terms = self._table = self._worth = self._mixed = self._constant
        self._slots = self._x = self._constant

    def _enter(self) -> None:
        space, n_slots, n_rows = self.space, len(self.alive), len(self._price)
        self._ends, self._terms = np.empty((n_slots, 2)), np.empty((n_slots, 2, n_rows))
        self._table, self._worth = np.empty_like(self._terms), np.empty(n_slots)
        self._mixture = new_mixture(n_rows, len(self.node.axes) - 1)
        self.nbytes += self._terms.nbytes
        tabulate_terms(
            self.node, space.slot_ends, space.slot_terms, self._limits, self.alive, self._ends, self._terms
        )

    def _tighten(self, swept: Swept) -> int:
        space, node, incumbent = self.space, self.node, self.space.incumbent
        decided = len(node.value) == 0
        self._work += 60 + 0.01 * self._table.size
        weights = self._tangent_weights()
        self._weight = self._price @ weights
        weigh(node.axes, swept.alive, self._terms, self._price, self._worth)
        keep = O.keep_side if len(self._price) > 1 else 0.0
        if sweep(node, swept, self._weight, self._worth, keep, self._dual - incumbent.target) == DEAD:
            self.bound = DEAD
            return 0
        base = self._constant.copy()
        tabulate_trees(node, swept, weights, self._terms, self._table, base)
        if space.standard.logits and not self._bound_logits(base, decided):
            self.bound = DEAD
            return 0

        price, accuracy = self._price.copy(), 0.0 if decided else _ACCURACY
        steps = min(40 + 20 * len(price), 10 + _MIX_EFFORT // (self._table.size + len(price) ** 2))
        self._work += 2e-4 * steps * (self._table.size + len(price) ** 2)
        dual = mix(
            node.axes, swept.alive, self._table, base, self._rounding, incumbent.target, accuracy, steps, price, self._mixture
        )
        self.bound = min(self.bound, dual)
        if self.bound <= incumbent.target:
            return 0
        self._slots, self._x = node.point.copy(), np.zeros(len(node.point))
        self._mixed = np.zeros(len(swept.alive))
        unmix(node, swept.alive, self._ends, self._table, price, self._mixture, self._slots, self._x, self._mixed)
        if decided:
            return 0

        surplus = base + self._rounding
        surplus[0] -= incumbent.target
        find_highest(node.axes, swept.alive, self._table, surplus)
        left = cull(node, swept, weights, self._table, price, dual - incumbent.target, surplus)
        floor = np.maximum(_DECAY * self._price, _LEAST_PRICE)
        self._price = np.maximum(price, floor * self._has_trees)
        if space.standard.logits:
            self._move_shares(base)
        else:
            self._dual = self._price @ (base + self._rounding)
            self._dual += weigh(node.axes, swept.alive, self._table, self._price, self._worth)
        return left

    def _tangent_weights(self) -> np.ndarray:
        """The rows' weights, with each logit's row as a mean of its rival rows."""
        logits, weights = self.space.standard.logits, self.space.weights
        weights = weights.copy() if logits else weights
        for logit, rivals, shares in zip(logits, self._rivals, self._shares, strict=True):
            weights[logit.row] = shares @ weights[rivals]
        return weights

    def _bound_logits(self, base: np.ndarray, decided: bool) -> bool:
        """Make the logits' rows valid estimates, and their rival rows constraints."""
        highest = base.copy()
        find_highest(self.node.axes, self.alive, self._table, highest)
        self._highest, self._rival_base = highest, base.copy()
        for logit, rivals, shares in zip(self.space.standard.logits, self._rivals, self._shares, strict=True):
            constant = self._constant[logit.row]
            need = (-constant if logit.row else self.space.incumbent.target) - self._rounding[logit.row]
            most = -logit.sign * np.logaddexp.reduce(logit.shift - logit.sign * highest[rivals])
            if not most >= need:
                return False
            if logit.sign < 0 or decided:  # A convex row lies above its tangents.
                self._table[:, :, logit.row], base[logit.row] = 0.0, constant + most
            else:
                base[logit.row] += shares @ (np.log(shares) - logit.shift)
            minima = rival_minima(logit, highest[rivals], need)
            base[rivals] -= np.clip(minima, -self.space.standard.magnitude[logit.row], highest[rivals])
        return True

    def _move_shares(self, base: np.ndarray) -> None:
        """Move each logit's tangent halfway to the mixture."""
        moved = []
        for logit, rivals, shares in zip(self.space.standard.logits, self._rivals, self._shares, strict=True):
            reached = self._highest[rivals]
            if logit.sign > 0:
                reached = self._mixture.rows[rivals] + self._rival_base[rivals] - base[rivals]
            exponents = logit.shift - logit.sign * reached
            shares = np.sqrt(shares * np.exp(exponents - exponents.max())) + 1e-9
            moved.append(shares / shares.sum())
            least = 1.0 if logit.row == 0 else _LEAST_PRICE
            self._price[logit.row] = max(self._price[logit.row], least)
        self._shares = moved

    def _find_dispute(self, swept: Swept, room: float) -> np.ndarray:
        self.space.incumbent.offer_slots(self._slots, self._x, passes=0)
        if self.space.should_climb(self._work):
            self.space.incumbent.offer_slots(self._slots, self._x)
        dispute = O.mixed * self._mixed + 1e-9 * room
        find_dispute(self.node, swept, self._weight, room, dispute, self._slots.copy())
        return dispute

    def _settle(self, swept: Swept) -> list[Branch]:
        space, node, incumbent = self.space, self.node, self.space.incumbent
        self._tighten(swept)
        if self.bound <= incumbent.target:
            return []
        whole = np.flatnonzero(space.standard.problem.cells.integer & space.standard.has_terms)
        x = self._x.copy()
        x[whole] = np.rint(x[whole])
        incumbent.offer_slots(self._slots, x, passes=1)
        room = self.bound - incumbent.target
        if room <= _SETTLED:
            return []
        if self._mixed.max(initial=0.0) > 1e-6 * _SETTLED:
            return self._split_at(self._mixed, swept.loss, room)
        apart = np.abs(x - self._x)
        if apart.max(initial=0.0) > 1e-7:
            axis, children = apart.argmax(), [copy.copy(self), copy.copy(self)]
            for side, child in enumerate(children):
                child._limits = self._limits.copy()
                child._limits[axis, side] = np.floor(self._x[axis]) + 1 - side
            return list(children)
        if len(self.alive) > len(node.axes) - 1:  # Rounding is in the way: go down to one box.
            middles = (node.axes[:-1, SLOT] + node.axes[1:, SLOT]) // 2
            dispute = np.zeros(len(self.alive))
            dispute[middles] = np.diff(node.axes[:, SLOT]) - 1
            return self._split_at(dispute, swept.loss, room)
        x[node.axes[:-1, ORIGIN]] = best_in_box(space, node, self._ends)
        if not np.isnan(x).any():
            incumbent.offer_slots(self._slots, x, passes=1)
        return []


def sweep_branch(space: Workspace, node: Node, alive: np.ndarray, bound: float) -> SweepBranch:
    return (SweepBranch if space.standard.is_bare else SideBranch)(space, node, alive, bound)
