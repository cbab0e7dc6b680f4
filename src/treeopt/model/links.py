"""The functions that turn a sum of leaves into a prediction. None of them ever falls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

Link = Callable[[np.ndarray], np.ndarray]


def exp(score: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.exp(score)


def expm1(score: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.expm1(score)


def sigmoid(score: np.ndarray) -> np.ndarray:
    return 1 / (1 + exp(-score))


def sigmoid_in_float32(score: np.ndarray) -> np.ndarray:
    """As xgboost computes it. Near 1 it rises in steps, and from a score of about 17 it is 1."""
    with np.errstate(over="ignore"):
        one, odds = np.float32(1), exp(-score).astype(np.float32)
    return (one / (one + odds)).astype(np.float64)


def softplus(score: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, score)


def signed_square(score: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return score * np.abs(score)


def step(score: np.ndarray) -> np.ndarray:
    return np.heaviside(score, 0.0)


def normality(depth: np.ndarray) -> np.ndarray:
    """An isolation forest's `score_samples`, from the mean depth over the expected depth."""
    return -exp(-np.log(2) * depth)


def softmax(scores: np.ndarray) -> np.ndarray:
    """The probabilities of all classes, along the last axis."""
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def complement(link: Link | None, negated: np.ndarray) -> np.ndarray:
    """The probability of a binary classifier's first class, from the negated score."""
    return 1 - (-negated if link is None else link(-negated))


def share_against(negated_odds: np.ndarray) -> np.ndarray:
    """A probability, from minus the odds against it."""
    return 1 / (1 - np.minimum(negated_odds, 0.0))


@dataclass(frozen=True)
class Scaled:
    """`factor * link(x)`; for a negative factor, as a function of `-x`."""

    link: Link
    factor: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.factor * self.link(-x if self.factor < 0 else x)


@dataclass(frozen=True)
class Affine:
    slope: float  # not negative
    shift: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.slope * x + self.shift


@dataclass(frozen=True)
class Chain:
    first: Link
    then: Link

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.then(self.first(x))


@dataclass(frozen=True)
class Sum:
    addends: tuple[Link | None, ...]  # None is the identity

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return reduce(np.add, (x if link is None else link(x) for link in self.addends))


@dataclass(frozen=True)
class Log:
    """The logarithm of a probability, to which `offset` is added so that it is finite."""

    offset: float

    def __call__(self, probability: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(probability, 0.0) + self.offset)

    def slope(self, probability: np.ndarray) -> np.ndarray:
        return 1 / (probability + self.offset)


@dataclass(frozen=True, eq=False)
class Interpolated:
    """Straight lines between points, and level beyond them."""

    x: np.ndarray
    y: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.interp(x, self.x, self.y)
