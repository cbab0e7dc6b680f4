"""Formulas within boxes where every prediction is constant, as affine functions of the inputs.

Most are exactly that. The others get a bound on their error, by the rules of affine arithmetic.
"""

from typing import NamedTuple

import numpy as np

from treeopt.compiler.distance import DistanceTerm
from treeopt.compiler.formulas import Evaluator, Formula, Membership, Part


class Affine(NamedTuple):
    """In each box, something within `error` of `value + slope @ (input - x)`."""

    value: np.ndarray  # (boxes,)
    slope: np.ndarray  # (boxes, moving features)
    error: np.ndarray  # (boxes,)

    def times(self, factor: np.ndarray | float) -> "Affine":
        factor = np.asarray(factor)
        return Affine(self.value * factor, self.slope * factor[..., None], self.error * abs(factor))

    def plus(self, other: "Affine") -> "Affine":
        return Affine(self.value + other.value, self.slope + other.slope, self.error + other.error)


def features_of(formula: Formula) -> tuple[set[int], set[int]]:
    """The features whose size enters a formula, and those that it only tests."""
    sized, tested = set(), set()
    for part in formula.flat_parts():
        if isinstance(part, int):
            sized.add(part)
        elif isinstance(part, Membership):
            tested.add(part.feature)
        elif isinstance(part, DistanceTerm):
            sized.update(part.features[part.slope > 0].tolist())
            tested.update(part.features.tolist())
    return sized, tested


class Boxes(NamedTuple):
    """Around each of an evaluator's inputs, the `moving` features range from `low` to `high`."""

    evaluator: Evaluator
    moving: np.ndarray
    low: np.ndarray  # (boxes, moving features)
    high: np.ndarray

    def affine(self, formula: Formula) -> Affine:
        total = self._constant(formula.constant)
        for part, coefficient in formula.parts.items():
            total = total.plus(self._part(part).times(coefficient))
        return total

    def _constant(self, value: np.ndarray | float) -> Affine:
        zeros = np.zeros(len(self.low))
        return Affine(zeros + value, np.zeros(self.low.shape), zeros)

    def _part(self, part: Part) -> Affine:
        if isinstance(part, tuple):
            return self._part(part[0]).times(self.evaluator.part(part[1]))
        own = self._constant(self.evaluator.part(part))
        if isinstance(part, int):
            own.slope[:, self.moving == part] = 1.0
        elif isinstance(part, DistanceTerm):
            # The row's own value is a cell by itself, so a box lies to one side of it.
            column, place = np.nonzero(self.moving[:, None] == part.features)
            side = np.nan_to_num(np.sign(self.low[:, column] - part.origin[place]))
            own.slope[:, column] = side * part.slope[place]
        return own
