"""Formulas within boxes where every prediction is constant, as affine functions of the inputs.

Most are exactly that. The others get a bound on their error, by the rules of affine arithmetic.
"""

import math
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler import curves
from treeopt.compiler.distance import Distance, DistanceTerm
from treeopt.compiler.formulas import (
    CellValues,
    Compound,
    Evaluator,
    Formula,
    Membership,
    Part,
    applied,
    greatest,
    least,
    summed,
)
from treeopt.problem.operations import MAXIMUM, PRODUCT, QUOTIENT, Curve, apply

_POSITIVE_PART = Curve(np.positive, convex=(-math.inf, math.inf), least=0.0)
_NEGATED_INVERSE = Curve(lambda x: -1 / x, convex=(-math.inf, 0.0), concave=(0.0, math.inf))


class Affine(NamedTuple):
    """In each box, something within `error` of `value + slope @ (input - x)`."""

    value: np.ndarray  # (boxes,)
    slope: np.ndarray  # (boxes, moving features)
    error: np.ndarray  # (boxes,)
    may_rise: np.ndarray  # (boxes, moving features) bool: somewhere, as that feature rises
    may_fall: np.ndarray

    def times(self, factor: np.ndarray | float) -> "Affine":
        return self.chained(factor, 0.0, np.greater(factor, 0), np.less(factor, 0))

    def chained(self, factor: Any, error: Any, may_rise: Any, may_fall: Any) -> "Affine":
        """A function of it that is within `error` of a multiple, and may rise or fall with it."""
        factor, up, down = np.asarray(factor), may_rise[..., None], may_fall[..., None]
        return Affine(
            self.value * factor,
            self.slope * factor[..., None],
            self.error * abs(factor) + error,
            (self.may_rise & up) | (self.may_fall & down),
            (self.may_fall & up) | (self.may_rise & down),
        )

    def plus(self, other: "Affine") -> "Affine":
        return Affine(*map(np.add, self, other))  # The sum of two flags is their "or".

    def shifted(self, by: np.ndarray) -> "Affine":
        return self._replace(value=self.value + by)

    def where(self, is_own: np.ndarray, other: "Affine") -> "Affine":
        pairs = zip(self, other, strict=True)
        return Affine(*(np.where(is_own, mine.T, theirs.T).T for mine, theirs in pairs))


def features_of(formula: Formula) -> tuple[set[int], set[int]]:
    """The features whose size enters a formula, and those that it only tests."""
    sized, tested = set(), set()
    for part in formula.flat_parts():
        if isinstance(part, int):
            sized.add(part)
        elif isinstance(part, Membership | CellValues):
            tested.add(part.feature)
        elif isinstance(part, DistanceTerm):
            sized.update(part.features[part.slope > 0].tolist())
            tested.update(part.features.tolist())
    return sized, tested


class Boxes(NamedTuple):
    """The `moving` features range from `low` to `high`, within the cells of an evaluator's `x`."""

    evaluator: Evaluator
    first_cell: np.ndarray  # (features,)
    moving: np.ndarray
    low: np.ndarray  # (boxes, moving features)
    high: np.ndarray

    def affine(self, formula: Formula) -> Affine:
        total = self._constant(formula.constant)
        for part, coefficient in formula.parts.items():
            total = total.plus(self._part(part).times(coefficient))
        return total

    def _constant(self, value: np.ndarray | float) -> Affine:
        zeros, flat = np.zeros(len(self.low)), np.zeros(self.low.shape, bool)
        return Affine(zeros + value, np.zeros(self.low.shape), zeros, flat, flat)

    def _part(self, part: Part) -> Affine:
        if isinstance(part, CellValues):
            cell = self.evaluator.cell[:, part.feature] - self.first_cell[part.feature]
            return self._constant(part.values[cell])
        if isinstance(part, Distance):
            return self.affine(least([_norm(row, part.norm) for row in part.rows]))
        if isinstance(part, Compound):
            with np.errstate(all="ignore"):
                return self._compound(part)
        own = self._constant(self.evaluator.part(part))
        if isinstance(part, int):
            own.slope[:, self.moving == part] = 1.0
        elif isinstance(part, DistanceTerm):
            # The row's own value is a cell by itself, so a box lies to one side of it.
            column, place = np.nonzero(self.moving[:, None] == part.features)
            side = np.nan_to_num(np.sign(self.low[:, column] - part.origin[place]))
            own.slope[:, column] = side * part.slope[place]
        return own._replace(may_rise=own.slope > 0, may_fall=own.slope < 0)

    def _compound(self, part: Compound) -> Affine:
        operands = list(map(self.affine, part.formulas))
        if part.kind == MAXIMUM:
            return reduce(self._greater, operands)
        if part.kind == QUOTIENT:
            ends = self._ends(part.formulas[1], operands[1])
            inverse = self._curved(_NEGATED_INVERSE, operands[1], *ends).times(-1)
            return self._product(operands[0], inverse)
        if part.kind == PRODUCT:
            return self._product(*operands)
        assert part.curve is not None
        if part.curve.least == -math.inf:
            return self._curved(part.curve, operands[0], *self._range(operands[0]))
        return self._curved(part.curve, operands[0], *self._ends(part.formulas[0], operands[0]))

    def _ends(self, formula: Formula, form: Affine) -> Any:
        """The range of a formula's band, cut by interval arithmetic if it reaches 0.

        The band can leave the domain of a logarithm or an inverse, though the formula does not.
        """
        low, high = self._range(form)
        if ((low > 0) | (high < 0)).all():
            return low, high
        terms = [coefficient * self._extremes(part) for part, coefficient in formula.parts.items()]
        floor = formula.constant + sum(own.min(axis=0) for own in terms)
        ceiling = formula.constant + sum(own.max(axis=0) for own in terms)
        low = np.fmin(np.fmax(low, floor), high)
        return low, np.fmax(np.fmin(high, ceiling), low)

    def _extremes(self, part: Part) -> np.ndarray:
        """Values between which a part lies, of shape (values, boxes)."""
        if not isinstance(part, Compound):
            return np.array(self._range(self._part(part)))
        ends = [self._ends(own, self.affine(own)) for own in part.formulas]
        if part.kind == MAXIMUM:
            return np.max(ends, axis=0)
        if part.curve is not None:
            return part.curve(np.array([*ends[0], np.clip(0.0, *ends[0])]))
        corners = np.array([apply(part.kind, None, pair) for pair in product(*ends)])
        has_pole = (part.kind == QUOTIENT) & (ends[1][0] <= 0) & (ends[1][1] >= 0)
        return np.where(has_pole, np.nan, corners)

    def _range(self, form: Affine) -> tuple[np.ndarray, np.ndarray]:
        ends = form.slope * (np.array([self.low, self.high]) - self.evaluator.x[:, self.moving])
        ends[:, form.slope == 0] = 0.0
        low, high = ends.min(axis=0).sum(axis=1), ends.max(axis=0).sum(axis=1)
        return form.value + low - form.error, form.value + high + form.error

    def _product(self, a: Affine, b: Affine) -> Affine:
        """The tangent plane at the factors' middles; exact where one of them is constant."""
        (a_low, a_high), (b_low, b_high) = self._range(a), self._range(b)
        a_middle, b_middle = (a_low + a_high) / 2, (b_low + b_high) / 2
        error = (a_high - a_low) * (b_high - b_low) / 4
        by_a = a.chained(b_middle, error, b_high > 0, b_low < 0).shifted(-a_middle * b_middle)
        both = by_a.plus(b.chained(a_middle, 0.0, a_high > 0, a_low < 0))
        return a.times(b_low).where(b_low == b_high, b.times(a_low).where(a_low == a_high, both))

    def _greater(self, a: Affine, b: Affine) -> Affine:
        lead = a.plus(b.times(-1.0))
        (low, high), either = self._range(lead), a.plus(b)
        crossing = b.plus(self._curved(_POSITIVE_PART, lead, low, high))
        crossing = crossing._replace(may_rise=either.may_rise, may_fall=either.may_fall)
        return a.where(low >= 0, b.where(high <= 0, crossing))

    def _curved(self, curve: Curve, form: Affine, low: np.ndarray, high: np.ndarray) -> Affine:
        """Along the chord where the curve's bend is known, and otherwise flat."""
        first, middle, last = curve(np.array([low, (low + high) / 2, high]))
        is_bent = [(start <= low) & (high <= end) for start, end in (curve.convex, curve.concave)]
        has_chord = np.logical_or(*is_bent) & (low < high) & (low >= curve.least)
        has_chord |= (curve is _POSITIVE_PART) & (low < high)
        slope = np.where(has_chord, (last - first) / (high - low), 0.0)
        # A curve with one bend is nowhere further from its chord than twice as far as midway.
        other = np.where(has_chord, first + 2 * middle - (first + last), last)
        turn = np.where(has_chord, first, curve(np.clip(0.0, low, high)))
        bottom, top = np.min([first, other, turn], axis=0), np.max([first, other, turn], axis=0)
        may_rise, may_fall = (high > 0) | curve.is_rising, (low < 0) & (not curve.is_rising)
        curved = form.chained(slope, (top - bottom) / 2, may_rise, may_fall)
        return curved.shifted((top + bottom) / 2 - slope * np.where(has_chord, low, 0.0))


def _norm(row: DistanceTerm, norm: float) -> Formula:
    shares = [Formula({row.only([place]): 1.0}) for place in range(len(row.features))]
    if norm == 2:
        return applied(curves.LENGTH, summed(applied(curves.power(2.0), own) for own in shares))
    return summed(shares) if norm == 1 else greatest(shares)
