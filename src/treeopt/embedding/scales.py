"""The scale at which a user's own solver sees a prediction or an objective.

A solver's tolerances are absolute, or relative to a value with its offset. So a quantity that
varies very little or very much, or lies far from 0, is shifted and scaled. Ordinary ones are left
alone, and the solver then reports the user's own numbers.
"""

import math
from typing import NamedTuple

import numpy as np

from treeopt.backends.program import Program
from treeopt.core.tolerances import MIP_SPREAD, SUM_ROUNDING
from treeopt.errors import InputError
from treeopt.mip.affine import split_constant
from treeopt.mip.model import MisicModel
from treeopt.problem.structure import Problem

_OUTLIER_GAP = MIP_SPREAD**0.5  # a leaf this many times the next smaller one is an outlier


class Scale(NamedTuple):
    """The user's value is `shift + unit * (the solver's value)`."""

    shift: float = 0.0
    unit: float = 1.0  # a power of ten

    def applied_to(self, name: str) -> str:
        """The solver's value as a formula in the user's."""
        shifted = f"({name} - {self.shift!r})".replace("- -", "+ ") if self.shift else name
        return shifted if self.unit == 1 else f"{shifted} / {self.unit:g}"


class Magnitude(NamedTuple):
    """How large the terms of a row are."""

    constant: float
    typical: float  # how much the other terms differ between ordinary inputs
    largest: float  # the largest coefficient


def objective_magnitude(model: MisicModel, is_maximised: bool) -> Magnitude:
    """The magnitude of row 0. Raises if some row has terms that no solver could see together.

    Row 0 `is_maximised` unless it is a prediction, which the user may push either way.
    """
    matrix, constants = split_constant(model.row_forms)
    forest, rows, magnitudes = model.problem.forest, model.problem.rows, []
    for row, constant in enumerate(constants.tolist()):
        coefficients = matrix[[row]].toarray()[0]
        leaves = coefficients[model.leaf_column]
        medians = _medians(leaves, model.tree)
        size = abs(constant) + np.abs(medians).sum() + np.abs(rows.weights[row] * forest.base).sum()
        # The answer lies among the leaves that raise the row, so theirs are the gains that count.
        deviation = leaves - medians[model.tree]
        deviation = deviation if is_maximised else np.abs(deviation)
        # A limit that is far from ordinary values needs no fine resolution.
        enough = abs(constant + medians.sum()) if row else 0.0
        magnitude = _magnitude(constant, coefficients, deviation, model.tree, size)
        magnitudes.append(_checked(magnitude, enough, "a constraint" if row else "the objective"))
    return magnitudes[0]


def table_magnitude(table: Program, problem: Problem, is_linked: bool) -> Magnitude:
    """`objective_magnitude` for the program of a table, which is like one tree."""
    values, tree = table.objective, np.zeros(len(table.objective), int)
    [median] = _medians(values, tree)
    size = abs(table.constant) + abs(median)
    magnitude = _magnitude(table.constant, values, np.abs(values - median), tree, size)
    ordinary = 0.0  # a difference up to this is no outlier, however alike the other entries are
    if is_linked:
        ordinary = max(1.0, abs(table.constant + median))
    elif magnitude.largest > _OUTLIER_GAP * magnitude.typical:
        # A sharp step among the tiny corrections of later trees looks the same, but not by tree.
        ordinary = objective_magnitude(MisicModel(problem), is_maximised=False).typical
    return _checked(magnitude, min(np.ptp(values), ordinary), "the objective")


def objective_scale(size: Magnitude) -> Scale:
    """A scale at which solvers' default gaps, about 1e-5 and 0.01%, hide no difference of note."""
    is_ordinary = not size.largest or (size.typical >= 0.1 and size.largest <= 1e7)
    return Scale(
        size.constant if size.typical and abs(size.constant) > 10 * size.typical else 0.0,
        1.0 if is_ordinary else _power_of_ten(size.largest / 1e4),
    )


def output_scale(size: Magnitude) -> Scale:
    """The scale of an embedded prediction. A plain variable is handier, so more is left alone."""
    is_far = abs(size.constant) > 1e4 * size.typical
    if not size.largest or (1e-4 <= size.typical <= 1e8 and not is_far):
        return Scale()
    # SCIP drops a coefficient of 1e-9 unseen, so a unit stays above that for as long as it can.
    unit = _power_of_ten(max(size.typical, min(1e-8, 100 * size.typical)))
    return Scale(objective_scale(size).shift, unit)


def _magnitude(
    constant: float, coefficients: np.ndarray, deviation: np.ndarray, tree: np.ndarray, size: float
) -> Magnitude:
    """From each leaf's `deviation` within its tree, in a sum whose terms have this `size`."""
    largest, counts = float(np.abs(coefficients).max(initial=0.0)), deviation > SUM_ROUNDING * size
    typical = _sum_without_outliers(deviation[counts], tree[counts])
    return Magnitude(constant, typical or largest, largest)


def _checked(magnitude: Magnitude, enough: float, row_name: str) -> Magnitude:
    """The magnitude with `enough` as its least typical size, provided that it has no outliers."""
    magnitude = magnitude._replace(typical=max(magnitude.typical, enough))
    if magnitude.largest > MIP_SPREAD * magnitude.typical:
        raise InputError(
            f"Some terms of {row_name} are over a million times the differences between ordinary "
            "leaves, which a mixed-integer solver cannot resolve. Rule out the outlying leaves or "
            "terms with tighter bounds, or use treeopt.optimize."
        )
    return magnitude


def _sum_without_outliers(size: np.ndarray, tree: np.ndarray) -> float:
    """The sum of each tree's largest size, short of the first wide gap above its median."""
    order = np.lexsort((size, tree))
    size, tree = size[order], np.unique(tree[order], return_inverse=True)[1]
    is_last = np.diff(tree, append=-1) != 0
    is_before_gap = (np.roll(size, -1) > _OUTLIER_GAP * size) & (size >= _medians(size, tree)[tree])
    ends = np.flatnonzero(is_last | is_before_gap)
    return float(size[ends[np.unique(tree[ends], return_index=True)[1]]].sum())


def _medians(value: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The lower median of each group that occurs."""
    _, first, count = np.unique(group, return_index=True, return_counts=True)
    return value[np.lexsort((value, group))][first + (count - 1) // 2]


def _power_of_ten(size: float) -> float:
    return float(f"1e{math.floor(math.log10(size))}")
