"""Branches that are bounded by sweeps, for problems with constraints, terms or logits."""

import copy
from typing import NamedTuple

import numpy as np

from treeopt.search.box import best_in_box
from treeopt.search.dispute import find_dispute
from treeopt.search.estimates import cull, find_highest, tabulate_terms, tabulate_trees, weigh
from treeopt.search.frontier import Branch
from treeopt.search.logits import Tangents
from treeopt.search.mixture import Mixture, mix, new_mixture, unmix
from treeopt.search.node import DEAD, ORIGIN, SLOT, Node
from treeopt.search.sweep_branch import SweepBranch
from treeopt.search.sweeps import Swept, sweep
from treeopt.search.workspace import Workspace

_KEEP = 0.2  # the share of a slot's loss that a sweep leaves for the rows' prices to see
_DECAY = 0.5  # A row with trees keeps this share of its price, so that its messages stay useful.
_LEAST_PRICE = 1e-4
_ACCURACY = 0.02  # of the mixture, as a share of the room
_MIX_EFFORT = 50_000_000  # table entries, so that a round with very many rows still ends soon
_SETTLED = 1e-10  # how near its bound an input must be to close a node that has no trees left


class _Round(NamedTuple):
    """The arrays that the rounds on one node write to."""

    ends: np.ndarray  # (slots, 2) least and greatest input
    terms: np.ndarray  # the table of the rows' terms
    table: np.ndarray  # that of their terms and trees
    worth: np.ndarray  # (slots,)
    mixture: Mixture
    slots: np.ndarray  # (root axes,) the input that stands for the mixture
    x: np.ndarray  # (root axes,)
    mixed: np.ndarray  # (slots,) what the mixture gains by straddling the threshold below


class SideBranch(SweepBranch):
    """A sweep replaces each row's trees by a separable estimate, and a small linear program over
    those gives the bound, the rows' prices for the next sweep, and an input."""

    _round: _Round

    def __init__(self, space: Workspace, node: Node, alive: np.ndarray, bound: float) -> None:
        super().__init__(space, node, alive, bound)
        self._limits = np.tile([-np.inf, np.inf], (len(space.pinned), 1))  # of x, by root axis
        self._tangents = Tangents(space.standard)
        self._least_price = np.where(self._tangents.weights().any(axis=1), _LEAST_PRICE, 0.0)
        self._price = self._least_price.copy()
        self._price[: len(space.rounding)] /= _LEAST_PRICE
        self._price[0] = self._least_price[0] = 1.0

    def _search(self) -> list[Branch]:
        children = super()._search()
        for child in children:
            vars(child).pop("_round", None)
        return children

    def _enter(self) -> None:
        space, node, n_slots, n_rows = self.space, self.node, len(self.alive), len(self._price)
        ends, (terms, table) = np.empty((n_slots, 2)), np.empty((2, n_slots, 2, n_rows))
        tabulate_terms(
            node, space.slot_ends, space.slot_terms, self._limits, self.alive, ends, terms
        )
        mixture, (worth, mixed) = new_mixture(n_rows, len(node.axes) - 1), np.empty((2, n_slots))
        slots, x = node.point.copy(), np.zeros(len(node.point))
        self._round = _Round(ends, terms, table, worth, mixture, slots, x, mixed)

    def _tighten(self, swept: Swept) -> int:
        node, alive, target, tangents = (
            self.node,
            self.alive,
            self.space.incumbent.target,
            self._tangents,
        )
        ends, terms, table, worth, mixture, slots, x, mixed = self._round
        is_decided, weights = len(node.value) == 0, tangents.weights()
        self._weight = self._price @ weights
        weigh(node.axes, alive, terms, self._price, worth)
        keep = _KEEP if len(self._price) > 1 else 0.0
        possible = sweep(node, swept, self._weight, worth, keep, self._dual - target) > DEAD
        base, rounding = tangents.constant.copy(), tangents.rounding
        if possible:
            tabulate_trees(node, swept, weights, terms, table, base)
        if possible and self.space.standard.logits:
            highest = base.copy()
            find_highest(node.axes, alive, table, highest)
            needs = tangents.make_valid(table, base, weights, highest, target, is_decided)
            possible = bool(np.isfinite(needs).all())
        if not possible:
            self.bound = DEAD
            return 0

        price, accuracy = self._price.copy(), 0.0 if is_decided else _ACCURACY
        step_size = table.size + len(price) ** 2
        steps = min(40 + 20 * len(price), 10 + _MIX_EFFORT // step_size)
        dual = mix(node.axes, alive, table, base, rounding, target, accuracy, steps, price, mixture)
        self._work += 60 + step_size * (0.01 + 1e-4 * steps)
        self.bound = min(self.bound, dual)
        if self.bound <= target:
            return 0
        unmix(node, alive, ends, table, price, mixture, slots, x, mixed)
        if is_decided:
            return 0

        surplus = base + rounding
        surplus[0] -= target
        find_highest(node.axes, alive, table, surplus)
        left = cull(node, swept, weights, table, price, dual - target, surplus)
        least = np.maximum(_DECAY * self._price, self._least_price) * (self._least_price > 0)
        self._price = np.maximum(price, least)
        if self.space.standard.logits:
            self._tangents = tangents.moved(mixture.rows + needs, highest)
        else:
            self._dual = self._price @ (base + rounding)
            self._dual += weigh(node.axes, alive, table, self._price, worth)
        return left

    def _find_dispute(self, swept: Swept, room: float) -> np.ndarray:
        slots, x, incumbent = self._round.slots, self._round.x, self.space.incumbent
        incumbent.offer_slots(slots, x, passes=0)
        if self.space.should_climb(self._work):
            incumbent.offer_slots(slots, x)
        dispute = self._round.mixed + 1e-9 * room
        find_dispute(self.node, swept, self._weight, room, dispute, slots)
        return dispute

    def _settle(self, swept: Swept) -> list[Branch]:
        """The estimates are now exact, but a mixture may still straddle slots or whole numbers."""
        space, node, incumbent = self.space, self.node, self.space.incumbent
        self._tighten(swept)
        if self.bound <= incumbent.target:
            return []
        slots, x, mixed = self._round.slots, self._round.x, self._round.mixed
        incumbent.offer_slots(slots, x, passes=1)
        room = self.bound - incumbent.target
        if room <= _SETTLED:
            return []
        if mixed.max(initial=0.0) > 1e-6 * _SETTLED:
            return self._split_at(mixed, swept.loss, room)
        if children := self._split_between_whole_numbers(x):
            return children

        # Rounding is in the way: go down to single boxes, and solve those another way.
        starts = node.axes[:, SLOT]
        if len(self.alive) >= len(starts):
            dispute = np.zeros(len(self.alive))
            dispute[(starts[:-1] + starts[1:]) // 2] = np.diff(starts) - 1
            return self._split_at(dispute, swept.loss, room)
        best = best_in_box(space, node, self._round.ends)
        if best is None:
            return []
        x[node.axes[:-1, ORIGIN]] = best
        incumbent.offer_slots(slots, x, passes=1)
        return self._split_between_whole_numbers(x)

    def _split_between_whole_numbers(self, x: np.ndarray) -> list[Branch]:
        standard = self.space.standard
        whole = np.flatnonzero(standard.problem.cells.integer & standard.has_terms)
        fraction = np.abs(x[whole] - np.rint(x[whole]))
        if not fraction.any():
            return []
        axis, children = whole[fraction.argmax()], [copy.copy(self), copy.copy(self)]
        for side, child in enumerate(children):
            child._limits = self._limits.copy()
            child._limits[axis, side] = np.floor(x[axis]) + 1 - side
        return [*children]


def sweep_branch(space: Workspace, node: Node, alive: np.ndarray, bound: float) -> SweepBranch:
    return (SweepBranch if space.standard.is_bare else SideBranch)(space, node, alive, bound)
