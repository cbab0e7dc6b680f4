"""The search for the best plan: price the totals, list what comes close, and pick from that.

Rows meet only in the totals. With a price on each, every row is a problem of its own, and the sum
of their optima bounds every plan (a Lagrangian relaxation).
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from treeopt.compiler.rows import lattice
from treeopt.core.run import Run, Status, relative_gap
from treeopt.core.tolerances import (
    FLOAT32_ROUNDING,
    MIP_TOLERANCE,
    NONLINEAR_TIE,
    SOLVER_FEASIBILITY,
    SUM_ROUNDING,
    WIDEST_TIE,
)
from treeopt.explore.allocate.affine import features_of
from treeopt.explore.allocate.incumbent import Incumbent
from treeopt.explore.allocate.knapsack import pick_points
from treeopt.explore.allocate.menu import Menu
from treeopt.explore.allocate.merging import is_within, merged
from treeopt.explore.allocate.offers import Offers
from treeopt.explore.allocate.picking import Picked, Picker
from treeopt.explore.allocate.pieces import Pieces
from treeopt.explore.allocate.prices import Pricer
from treeopt.explore.allocate.rows import RowProblem
from treeopt.explore.allocate.totals import Side, out_of_reach
from treeopt.explore.chunks.contexts import Contexts
from treeopt.explore.series import Series, Stopped

_FIRST_SIZE, _GROWTH = 32, 4  # of the pieces to pick from, and of the solves for listing a row
_TRIAL_NODES = 1000  # for a pick that cannot end in a proof
_TRIAL_SIZE = 512  # the most pieces to pick from while more remain to be listed
_PRICE_PRECISION = 1e-5  # as a share of how much one row's gain varies
_MOST_PASSES = 200  # over all rows, in pricing
_REPAIRS = 4  # further picks, after one whose plan narrowly breaks a limit


class PlanSearch:
    """All values are gains: the objective, with the sign at which more is better.

    Attributes
    ----------
    bound : float
        No plan beats it, whenever the search stops.
    weights : ndarray
        1 for the gain, and then the price of each side of a budget.
    """

    def __init__(
        self, series: Series, goal: Run, rows: RowProblem, contexts: Contexts, sides: list[Side]
    ) -> None:
        """`goal` has the user's gaps, which apply to the plan and not to its rows."""
        self._series, self._rows, self._contexts, self._sides = series, rows, contexts, sides
        sign = rows.task.objective.sign
        self._goal = replace(goal, to_user=lambda gain: sign * gain)
        self._constants = np.array([0.0, *map(self._constant, range(len(sides)))])
        self.incumbent = Incumbent(rows, contexts, sides, self._constants)
        self.bound, self.weights = math.inf, np.full(len(self._constants), np.nan)
        self._priced_bound, self._best = math.inf, np.empty(0)  # under `weights`; of each row
        self._tie = self._size = 0.0  # the least gain that counts; the size of a plan's gain

    @property
    def status(self) -> Status | None:
        """Optimal or at the gap limit, once the search has come that far."""
        if self.bound <= self.incumbent.gain + self._tie:  # also when there is no plan at all
            return Status.OPTIMAL
        return Status.GAP_LIMIT if self._goal.is_close(self.incumbent.gain, self.bound) else None

    def describe(self) -> str:
        value, bound = map(self._goal.to_user, (self.incumbent.gain, self.bound))
        if math.isinf(value):
            return f"bound {bound:.6g}"
        return f"best {value:.6g}, bound {bound:.6g}, gap {relative_gap(value, bound):.2%}"

    def run(self, offers: Offers) -> None:
        pricer = Pricer(self._constants, self._goal.clock)
        try:
            with suppress(Stopped):
                self._price(offers, pricer)
        finally:
            if (fallback := pricer.feasible) is not None:
                self.incumbent.offer(fallback.x)
        with suppress(Stopped):
            self._pick(offers)
        if not self._series.is_stopped and self._series.status == Status.OPTIMAL:
            self._series.note(self.status or Status.FEASIBLE)  # Only rounding leaves a gap here.

    def _constant(self, index: int) -> float:
        """A side's constant, moved to a total that inputs with steps can add up to."""
        side, formula = self._sides[index], self._rows.formulas[1 + index]
        layout = self._rows.layout
        constant = -side.sign * side.budget.limit
        held, divisor = lattice(layout, formula)
        if not divisor:
            return constant
        shared = self._contexts.n_rows * (formula.constant + held)
        size = abs(constant) + abs(shared)
        total = divisor * math.floor((constant + shared + 16 * SUM_ROUNDING * size) / divisor)
        is_single = layout.kinds.float32[list(features_of(formula)[0])].any()
        return total - shared + is_single * min(FLOAT32_ROUNDING * size, divisor / 4)

    def _price(self, offers: Offers, pricer: Pricer) -> None:
        """Column generation: ask the rows at the best prices for the pieces known so far."""
        # Each side by itself comes first, so that a time limit is likely to find a feasible plan.
        units = np.roll(np.eye(len(self._constants)), -1, axis=0)
        bounds = {weights.tobytes(): self._bound_at(offers, pricer, weights) for weights in units}
        spread, size = pricer.spread, np.abs(self._best).sum()
        self._measure(spread, size)
        for _ in range(_MOST_PASSES):
            weights, reached = pricer.best_prices(offers.known)
            if (key := weights.tobytes()) in bounds:
                return
            bounds[key] = self._bound_at(offers, pricer, weights)
            self._measure(spread, size)
            is_close = self._goal.is_close(reached, reached + _GROWTH * (self.bound - reached))
            is_close |= self.bound - reached <= _PRICE_PRECISION * spread / len(self._best)
            if offers.is_table or (weights[0] and is_close):
                return

    def _measure(self, spread: float, size: float) -> None:
        """`size` is that of the gain without prices, which is 0 if a cost need not be spent."""
        self._size = max(size, abs(self.bound) if np.isfinite(self.bound) else 0.0)
        is_linear = all(formula.is_linear for formula in self._rows.formulas)
        self._tie = NONLINEAR_TIE * (min(spread, self._size) if is_linear else self._size)
        self._tie += SUM_ROUNDING * self._size

    def _bound_at(self, offers: Offers, pricer: Pricer, weights: np.ndarray) -> float:
        """Ask the rows. Without a weight on the gain, a bound below 0 means that no plan exists."""
        best, unproved = offers.best(weights)
        standing = pricer.note(best)
        bound = float(standing @ weights) + unproved
        if weights[0] and bound <= self._priced_bound:
            self.bound = self._priced_bound = bound
            self.weights, self._best = weights, best.value @ weights
        elif not weights[0] and bound < -SOLVER_FEASIBILITY * (np.abs(best.value) @ weights).sum():
            sides = [side for side, weight in zip(self._sides, weights[1:], strict=True) if weight]
            raise out_of_reach(sides, math.fsum(best.value @ weights) + unproved)
        return bound

    def _pick(self, offers: Offers) -> None:
        # A node limit can end the pricing before each row has an answer, without ending the series.
        if self.status or self._series.is_stopped or self._priced_bound == math.inf:
            return
        rows, reach = self._rows, math.inf if offers.is_table else 0.0
        # Answers lie at the ends of cells, and seldom add up to a total that is held on both sides.
        pieces = offers.known if offers.is_table or len(self._sides) < 2 else offers.widened()
        menu = Menu(rows, pieces, self.weights, self._best, reach)
        if offers.is_table and offers.known.error.any():
            self._priced_bound -= menu.sharpen(_FIRST_SIZE, self._contexts, self._goal.clock)
            self.bound = min(self.bound, self._priced_bound)
        self._pick_from(menu)
        most_solves = _FIRST_SIZE
        while not self.status and self._series.status == Status.OPTIMAL and reach < self._gap:
            pieces, reach = offers.near_best(self.weights, self._gap, most_solves)
            self._pick_from(Menu(rows, pieces, self.weights, self._best, reach))
            most_solves *= _GROWTH
        if self.bound == -math.inf:
            raise out_of_reach(self._sides, None)

    @property
    def _gap(self) -> float:
        """The most that a better plan's pieces can lose."""
        return self._priced_bound - self.incumbent.gain

    def _pick_from(self, menu: Menu) -> None:
        """Pick from ever more of the pieces, until the others lose too much to matter.

        A plan either is among those picked from, or has a piece that loses more than was covered.
        """
        size = _FIRST_SIZE
        while not self.status and not self._series.is_stopped:
            loss = min(menu.loss_at(size), self._gap)
            pieces, is_whole = menu.core(loss, size)
            is_last = is_whole and loss >= self._gap
            is_proof = is_last and menu.reach >= loss
            self._series.show(1.0, f"picking from {len(pieces.row):,} boxes")
            picked, is_exact = self._solve(pieces, None if is_proof else _TRIAL_NODES)
            if is_whole:
                covered = min(loss, menu.reach)
                outside = self._priced_bound - covered if covered < self._gap else -math.inf
                self.bound = min(self.bound, max(picked.bound, outside, self.incumbent.gain))
            if not is_exact and picked.pieces is not None and (is_proof or not is_last):
                menu.refine(picked.pieces.at(picked.pieces.error.any(axis=1)), self._contexts)
            if is_last and (is_exact or not is_proof):
                return
            if size >= _TRIAL_SIZE and menu.reach < loss and self.incumbent.plan is not None:
                return  # Listing more pieces will do more good than a larger pick.
            if not is_last and (is_exact or picked.bound < self._priced_bound - loss):
                size *= _GROWTH

    def _solve(self, pieces: Pieces, node_limit: int | None) -> tuple[Picked, bool]:
        """Pick a better plan and offer it. Also say whether its pieces were as good as exact."""
        first = picked = self._pick_once(pieces, self._constants, node_limit, False)
        is_exact, constants = True, self._constants.copy()
        if first.pieces is not None:
            errors = first.pieces.error.sum(axis=0)
            sizes = np.abs(first.pieces.value).sum(axis=0)
            is_exact = errors[0] <= self._tie / 2 and (errors <= WIDEST_TIE * sizes)[1:].all()
        for attempt in range(_REPAIRS + 1):
            slack = None if picked.x is None else self.incumbent.offer(picked.x)
            if picked.status == Status.INTERRUPTED:
                raise KeyboardInterrupt
            if slack is None or self._series.is_stopped or (attempt and not is_exact):
                break
            # The solver's tolerance, float32 or a curved formula has broken a limit: aim inside it.
            is_equality = np.array([side.budget.relation == "==" for side in self._sides], bool)
            constants[1:] += np.where(is_equality, slack, 4.0**attempt * 2 * np.minimum(slack, 0.0))
            picked = self._pick_once(pieces, constants, node_limit, True)
        # The solver's own tolerances must not stand between a plan and its proof.
        is_reached = first.bound <= self.incumbent.gain + MIP_TOLERANCE * self._size
        if is_exact and first.status == Status.OPTIMAL and is_reached:
            first = first._replace(bound=self.incumbent.gain)
        return first, is_exact

    def _pick_once(
        self, pieces: Pieces, constants: np.ndarray, node_limit: int | None, is_cautious: bool
    ) -> Picked:
        run = replace(self._goal, progress=self._series.next_run().progress)
        run.cutoff = self.incumbent.gain + self._tie / 2
        are_points = not (pieces.span.any() or (pieces.value[:, 2:] < 0).any())
        if len(self._sides) == 1 and are_points:
            points = pick_points(pieces, constants[1], self.weights[1], run)
            if points is not None:
                return points
        kinds, moving = self._rows.layout.kinds, self._rows.moving
        # Merged boxes give a valid bound, but on rare occasions an input in a gap between cells.
        for boxes in (merged(pieces, kinds.steps.size[moving]).at_best(self.weights), pieces):
            picker = Picker(boxes, self.weights, kinds, moving)
            picked = picker.solve(constants, run, node_limit, is_cautious)
            if picked.x is None or len(boxes.row) == len(pieces.row) or is_within(pieces, picked.x):
                break
            if picked.status == Status.INTERRUPTED:
                raise KeyboardInterrupt
        return picked
