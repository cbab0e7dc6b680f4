"""The deviations of derived features, which follow those of their parts."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from treeopt.compiler.derived import is_single, rounding_at, span_of
from treeopt.compiler.formulas import computed
from treeopt.compiler.layout import Layout
from treeopt.compiler.ties import deviation_ties
from treeopt.core.tolerances import FLOAT32_ROUNDING, NEAR_ZERO, NONLINEAR_TIE, SUM_ROUNDING
from treeopt.problem.cells import locate
from treeopt.problem.edit import with_features
from treeopt.problem.graph import appended, extracted
from treeopt.problem.ranges import row_span
from treeopt.problem.structure import Cells, Problem, Rows
from treeopt.solve.adversary import Aim, Policy
from treeopt.solve.units import InputUnits


class Followers:
    """The derived features that deviate with their parts. Inputs are in the user's units.

    Attributes
    ----------
    copies : ndarray
        Those of the derived features.
    parts : ndarray
        The copies of the numbers that they are derived from. Unlike any other copy's, their values
        matter, and not just their cells.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, tolerances = layout, layout.tolerances
        self.copies = tolerances.copies[tolerances.is_derived]
        self.any = bool(layout.is_read[self.copies].any())
        is_part = np.isin(tolerances.copies, layout.derived_parts)
        self._which = np.flatnonzero(is_part & ~layout.kinds.categorical[tolerances.feature])
        self.parts, self._chosen = tolerances.copies[self._which], tolerances.feature[self._which]
        # By feature, the share of its size within which a tie cannot tell two values apart.
        self._rounding = 4 * np.where(layout.kinds.float32, FLOAT32_ROUNDING, NONLINEAR_TIE)

    @cached_property
    def ties(self) -> tuple[Problem, np.ndarray]:
        """A problem whose constraints a worst case must keep, and the copy that each row ties."""
        return deviation_ties(self.layout, keeps_off=False)

    def without_ends(self, ties: tuple[Problem, np.ndarray], cells: Iterable[int]) -> Rows:
        """The rows of some ties, under which some cells of the copies lose their very ends."""
        (problem, owners), offset = ties, ties[0].rows.offset.copy()
        for cell in cells:
            for row in np.flatnonzero(owners == self.layout.cell_feature[cell]).tolist():
                offset[row, cell] -= self._rounding[owners[row]] * np.ptp(row_span(problem, row))
        return problem.rows._replace(offset=offset)

    def in_conflict(self, cell: np.ndarray, own: np.ndarray, whole: np.ndarray) -> list[int]:
        """A derived copy whose cell its parts' cells do not reach, and the parts to blame.

        `own` has the ends of each feature within its cell, and `whole` those over all its cells,
        or NaN if it may be missing.
        """
        layout, cells = self.layout, self.layout.cells

        def misses(copy: int, held: set[int]) -> bool:
            ends = np.where(np.isin(np.arange(len(cell)), [*held]), own, whole)
            span, formula = np.array(span_of(layout, copy, *ends)), layout.derived[copy]
            if is_single(layout, copy, formula):  # Each of its operations rounds.
                at_ends = np.where(np.arange(len(cell)) == copy, 0.0, ends)
                by_terms = rounding_at(copy, formula, at_ends).max()
                span += np.array([-1, 1]) * np.fmax(by_terms, FLOAT32_ROUNDING * np.abs(span))
            least, most = layout.kinds.stored(copy, span)
            return bool(least > cells.high[cell[copy]] or most < cells.low[cell[copy]])

        for copy in self.copies[layout.is_read[self.copies]].tolist():
            if misses(copy, parts := layout.derived[copy].features):
                for part in sorted(parts):
                    parts = parts - {part} if misses(copy, parts - {part}) else parts
                return [copy, *parts]
        return []

    def touched(self, x: np.ndarray, cell: np.ndarray, values: np.ndarray) -> tuple[int, ...]:
        """The cells next to the copies' own that rounding alone keeps them out of."""
        cells, own = self.layout.cells, cell[self.copies]
        value = self.completed(x, values)[self.copies]
        spare = self._rounding[self.copies] * abs(value)
        spare[(value != 0) & (abs(value) < NEAR_ZERO)] = -np.inf  # The next cell's end holds 0.
        is_low = (value - cells.low[own] <= spare) & (own > cells.start[self.copies])
        is_high = (cells.high[own] - value <= spare) & (own + 1 < cells.start[self.copies + 1])
        return (*(own - 1)[is_low].tolist(), *(own + 1)[is_high].tolist())

    def ends(self, x: np.ndarray) -> np.ndarray:
        """The least and greatest value of each of `parts` at a chosen input."""
        tolerances = self.layout.tolerances
        return tolerances.ends(self.layout.kinds, x[tolerances.feature])[:, self._which]

    def places(self, x: np.ndarray, cell: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The `place` of a policy that gives these cells and values of the parts at an input."""
        (low, high), place = self._within(x, cell), np.zeros(len(cell))
        with np.errstate(all="ignore"):
            place[self.parts] = np.nan_to_num((values - low) / (high - low)).clip(0, 1)
        return place

    def values(self, x: np.ndarray, cell: np.ndarray, place: np.ndarray | None) -> np.ndarray:
        """The values of the parts at some places in their cells."""
        low, high = self._within(x, cell)
        values = low if place is None else low + place[self.parts] * (high - low)
        for exact in (0.0, self.nominal(x)):  # Rounding would miss a cell of one value.
            is_near = np.abs(values - exact) <= SUM_ROUNDING * (high - low)
            values = np.where(is_near & (low <= exact) & (exact <= high), exact, values)
        return np.minimum(values, high)

    def nominal(self, x: np.ndarray) -> np.ndarray:
        """The values of the parts if they do not deviate."""
        return self.layout.kinds.stored(self.parts, x[self._chosen]).clip(*self.ends(x))

    def completed(self, x: np.ndarray, values: np.ndarray) -> np.ndarray:
        """An input with these values of the parts, and the derived copies computed from them."""
        x, kinds = x.copy(), self.layout.kinds
        x[self.parts] = kinds.stored(self.parts, values)
        for copy in self.copies.tolist():
            x[copy] = kinds.stored(copy, computed(self.layout.derived[copy], x[None], kinds))[0]
        return x

    def following(self, x: np.ndarray, cell: np.ndarray, place: np.ndarray | None) -> np.ndarray:
        """One point's cells, with those that the derived copies take at some places."""
        cells, cell = self.layout.cells, cell.copy()
        x = np.where(
            cells.categorical, cells.low[cell], np.clip(x, cells.low[cell], cells.high[cell])
        )
        value = self.completed(x, self.values(x, cell, place))[self.copies]
        found = locate(cells, self.copies, value)
        cell[self.copies] = np.where(found >= 0, found, cells.start[self.copies])
        return cell

    def aimed(
        self, x: np.ndarray, cell: np.ndarray, policy: Policy, is_point: np.ndarray
    ) -> Policy:
        """The policy of a worst case, aimed at its cells by the parts that move just one copy.

        `is_point` flags the cells that hold just one value wherever the policy will apply.
        """
        assert policy.place is not None
        layout, places, targets = self.layout, np.array((policy.place, policy.place)), []

        def value(place: np.ndarray, copy: int) -> float:
            return self.completed(x, self.values(x, cell, place))[copy]

        read = {copy: layout.derived[copy].features for copy in self.copies.tolist()}
        for copy in self.copies[layout.is_read[self.copies]].tolist():
            shared = {part for other in read if other != copy for part in read[other]}
            if copy in shared:
                continue
            ends = places.copy()
            for part in set(self.parts.tolist()).intersection(read[copy]) - shared:
                tried = np.array((policy.place, policy.place))
                tried[:, part] = 0, 1
                ends[:, part] = (0, 1) if value(tried[0], copy) <= value(tried[1], copy) else (1, 0)
            low, own, high = (value(place, copy) for place in (ends[0], policy.place, ends[1]))
            if low < high and low <= own <= high:
                places = ends
                targets.append(int(cell[copy]))
        known = []
        for copy in self.copies.tolist():
            parts = [*layout.derived[layout.originals[copy]].features]
            if is_point[cell[parts]].all() and layout.derived.keys().isdisjoint(parts):
                known.append((int(cell[copy]), cell[parts]))
        aim = Aim(tuple(targets), places) if targets else None
        return policy._replace(aim=aim, known=tuple(known))

    def to_halve(self, cells: Cells, cell: np.ndarray) -> list[int]:
        """The whole parts whose cells must shrink to one value for a copy's cell to be `known`."""
        layout, wide = self.layout, []
        for copy in self.copies[layout.is_read[self.copies]].tolist():
            parts = np.array(sorted(layout.derived[layout.originals[copy]].features))
            widths = cells.high[cell[parts]] - cells.low[cell[parts]]
            if (cells.integer[parts] & np.isfinite(widths) | (widths == 0)).all():
                wide += parts[widths > 0].tolist()
        return wide

    def under(
        self, problem: Problem, policy: Policy, units: InputUnits
    ) -> tuple[Problem, Rows, int]:
        """Give a problem a further copy of each derived copy, whose value a policy decides.

        Also returns the rows that tie those to the chosen inputs, and the first of the features.
        """
        layout, ties, first = self.layout, self._chosen_ties[0], len(problem.cells.integer)
        feature, rows = layout.cell_feature, self.without_ends(self._chosen_ties, policy.touched)
        own = np.flatnonzero(np.isin(feature, self.copies))
        start = np.append(0, np.diff(layout.cells.start)[self.copies].cumsum())
        flags = (part[self.copies] for part in layout.cells[3:])
        more = Cells(start, ties.cells.low[own], ties.cells.high[own], *flags)
        problem = with_features(problem, more, ties.allowed[own])

        width = len(problem.allowed)
        # On a threshold, ties leave the solver a choice of cells. These rows do not.
        offset = np.zeros((len(policy.known), width))
        for row, (target, parts) in zip(offset, policy.known, strict=True):
            row[np.flatnonzero(np.isin(feature, feature[parts]))] = 1.0
            row[parts], row[width - len(own) + own.searchsorted(target)] = 0.0, 1.0
        weights = np.zeros((len(offset), rows.weights.shape[1]))
        known = Rows(-np.ones(len(offset)), weights, 0 * offset, offset)
        if policy.aim is None:
            return problem, appended(self._on_chosen(rows, policy, units, width), known), first
        low, high = (
            self._on_chosen(eased, policy._replace(place=place), units, width)
            for eased, place in zip(self._eased(rows, policy.aim), policy.aim.places, strict=True)
        )
        return problem, appended(appended(low, high), known), first

    def _eased(self, rows: Rows, aim: Aim) -> tuple[Rows, Rows]:
        """The ties at an aim's low place and at its high one.

        A copy lies above its target only if the low place takes it there, and below only if the
        high one does. Otherwise the target lies between the two, so some deviation reaches it.
        """
        (ties, owners), feature = self._chosen_ties, self.layout.cell_feature
        at_low, at_high = rows.offset.copy(), rows.offset.copy()
        for target in aim.cells:
            own = np.flatnonzero(feature == feature[target])
            # The first row keeps the value above the cell's low end, the second below its high end.
            above, below = np.flatnonzero(owners == feature[target]).tolist()
            for row, edge in ((above, target + 1), (below, target)):
                room = 2 * np.abs(row_span(ties, row)).max()
                at_low[row, own[own < edge]] += room
                at_high[row, own[own >= edge]] += room
        return rows._replace(offset=at_low), rows._replace(offset=at_high)

    def _on_chosen(self, rows: Rows, policy: Policy, units: InputUnits, width: int) -> Rows:
        """Ties, restated on the chosen inputs and on the further copies, whose cells come last."""
        layout, feature = self.layout, self.layout.cell_feature
        own = np.flatnonzero(np.isin(feature, self.copies))
        slope, offset = np.zeros((2, len(rows.constant), width))
        offset[:, -len(own) :] = rows.offset[:, own]
        chosen = np.flatnonzero(feature < layout.tolerances.first_copy)
        factor, shift = self._lines(policy, chosen)
        seen = np.where(
            np.isin(feature[chosen], layout.tolerances.derived), chosen, policy.cell[chosen]
        )
        slope[:, chosen] = rows.slope[:, seen] * factor * units.unit[feature[chosen]]
        offset[:, chosen] = rows.slope[:, seen] * (factor * units.origin[feature[chosen]] + shift)
        offset[:, chosen] += rows.offset[:, seen]
        rows = rows._replace(slope=slope, offset=offset)
        return extracted(rows, rows.required)

    @cached_property
    def _chosen_ties(self) -> tuple[Problem, np.ndarray]:
        return deviation_ties(self.layout, keeps_off=True)

    def _within(self, x: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (low, high), cells, own = self.ends(x), self.layout.cells, cell[self.parts]
        return np.maximum(low, cells.low[own]), np.minimum(high, cells.high[own])

    def _lines(self, policy: Policy, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In each of the chosen cells, the deviated value is `factor * x + shift`."""
        layout, tolerances = self.layout, self.layout.tolerances
        cells, (first, last) = layout.cells, layout.deviations
        factor, shift = np.ones(len(chosen)), np.zeros(len(chosen))
        for which, index, copy in zip(self._which, self._chosen, self.parts, strict=True):
            own = np.arange(*cells.start[index : index + 2])
            seen, place = policy.cell[own], 0.0 if policy.place is None else policy.place[copy]
            share = tolerances.share[which] * np.where(cells.high[own] > 0, 1.0, -1.0)
            size, length = tolerances.size[which], tolerances.length[which]
            # Each end of what can be reached is that of the tolerance, or else that of the cell.
            is_first, is_last = seen == first[own], seen == last[own]
            low = (1 - share) * is_first, np.where(is_first, -size, cells.low[seen])
            high = (
                (1 + share) * is_last,
                np.where(is_last, size + length * (1 + share), cells.high[seen]),
            )
            factor[own], shift[own] = (1 - place) * np.array(low) + place * np.array(high)
        return factor, np.nan_to_num(shift)
