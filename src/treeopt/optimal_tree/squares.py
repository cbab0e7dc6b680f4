"""Squared error as a loss. On one-hot labels it is the Gini impurity.

A leaf's loss is the sum of `weight * target**2`, less what its mean *explains*: the square of the
sum of `weight * target`, over the weight. A target has one or more *outputs*, and each row is 0 in
all but the output of its label.

All sums are exact. Only the loss is rounded, upwards to a whole *grain*, so that rounding can
neither reward a split nor make more rows cheaper.
"""

import math
from typing import NamedTuple

import numpy as np

from treeopt.core.jit import subkernel

GRAIN_BITS = 42  # the sum of all squares is about 2**42 grains
PARTS = 2.0**19  # of a grain, in which each row's square is counted
NOISE = 1 / 32  # of a grain. Arithmetic errs by less, so a leaf of equal targets has no loss.
WEIGHT, VALUE = range(2)  # the columns of `Squares.terms`


class Squares(NamedTuple):
    """What each row adds to a leaf."""

    terms: np.ndarray  # (rows, 2) whole numbers as float64: the weight, and weight * target
    squares: np.ndarray  # (rows,) int64: weight * target**2, in PARTS
    scale: float  # the grains in a value squared over a weight


def make_squares(targets: np.ndarray | None, weights: np.ndarray) -> tuple[Squares, float]:
    """The squares of numbers, or without `targets` of one-hot labels.

    With them comes the most that a row can add to any tree's loss, in grains per weight.
    """
    if targets is None:
        values, spread = weights.astype(float), math.sqrt(2)
    else:
        centred = np.ldexp(targets, -math.frexp(np.abs(targets).max())[1])
        centred -= centred[weights.argmax()]  # exact where the targets share their first digits
        centred -= np.average(centred, weights=weights)
        values = np.rint(weights * centred / (np.abs(centred) @ weights or 1.0) * 2.0**52)
        spread = float(np.ptp(values / weights))
    squares = values**2 / weights
    scale = 2.0**GRAIN_BITS / (squares.sum() or 1.0)
    terms = np.column_stack([weights, values])
    return Squares(terms, (squares * scale * PARTS).astype(np.int64), scale), spread**2 * scale


def within_groups(squares: Squares, group: np.ndarray, pair: np.ndarray) -> np.ndarray:
    """Each row's share, in grains, of the loss of a leaf that holds just its group.

    `pair` numbers the combinations of a group and a label.
    """
    weights, values = squares.terms.T
    means = np.bincount(pair, values)[pair] / np.bincount(group, weights)[group]
    losses = np.bincount(group, values * (values / weights - means)) * squares.scale
    return (np.maximum(losses - NOISE, 0) / np.bincount(group))[group]


@subkernel
def in_grains(squares: Squares, total: int, explained: float) -> int:
    """The loss of rows whose `squares` add up to `total`."""
    return max(math.ceil(total / PARTS - explained * squares.scale - NOISE), 0)
