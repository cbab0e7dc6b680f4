"""The operations that make a row nonlinear: products, quotients, maxima and curves."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

PRODUCT, QUOTIENT, MAXIMUM, CURVE = "product", "quotient", "maximum", "curve"

_NOWHERE = (math.inf, -math.inf)
_PROBE = 1e-7  # the share of their sizes by which operands are moved, to see what that changes


class Curve(NamedTuple):
    """A function of one number that is monotone on each side of 0. It takes arrays."""

    function: Callable[[np.ndarray], np.ndarray]
    derivative: Callable[[np.ndarray], np.ndarray] | None = None  # needed if its bend is known
    convex: tuple[float, float] = _NOWHERE  # the interval on which it is known to be so
    concave: tuple[float, float] = _NOWHERE
    least: float = -math.inf  # the low end of its domain
    is_rising: bool = True  # it never falls

    def __call__(self, x: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(self.function(np.maximum(x, self.least)), float)

    def bend(self, low: float, high: float) -> float:
        """1 if it is convex on an interval, -1 if it is concave, and 0 if neither is known."""
        for sign, (first, last) in ((1.0, self.convex), (-1.0, self.concave)):
            if first <= low and high <= last:
                return sign
        return 0.0


class Operation(NamedTuple):
    """A function of some rows, its *operands*, whose value adds to other rows."""

    kind: str
    operands: tuple[int, ...]
    uses: tuple[tuple[int, float], ...]  # the rows that it adds to, each with a coefficient
    curve: Curve | None = None
    text: str = ""  # as the user wrote it, for an error

    def at(self, values: Any) -> Any:
        """Its value for those of the rows, which run along the first axis."""
        return apply(self.kind, self.curve, [values[row] for row in self.operands])


def apply(kind: str, curve: Curve | None, operands: Sequence[Any]) -> Any:
    if curve is not None:
        return curve(np.atleast_1d(operands[0])).reshape(np.shape(operands[0]))
    if kind == MAXIMUM:
        return np.max(operands, axis=0)
    with np.errstate(all="ignore"):
        return (np.multiply if kind == PRODUCT else np.divide)(*operands)


def change(
    kind: str, curve: Curve | None, operands: Sequence[Any], errors: Sequence[Any]
) -> np.ndarray:
    """The most that an operation's value moves if its operands are off by up to `errors`."""
    signs = [(1, 1), (-1, -1)] + [(1, -1), (-1, 1)] * (kind in (PRODUCT, QUOTIENT))
    pairs = list(enumerate(zip(operands, errors, strict=True)))
    moved = [apply(kind, curve, [x + own[i % 2] * e for i, (x, e) in pairs]) for own in signs]
    with np.errstate(invalid="ignore"):
        return np.fmax.reduce(np.abs(np.array(moved) - apply(kind, curve, operands)), axis=0)


def size(kind: str, curve: Curve | None, operands: Sequence[Any], sizes: Sequence[Any]) -> Any:
    """The size that an operation's rounding is a share of, given its operands' own sizes."""
    value = np.abs(apply(kind, curve, operands))
    carried = change(kind, curve, operands, [_PROBE * own for own in sizes]) / _PROBE
    return np.fmax(value, np.fmin(carried, 1e3 * value + sum(sizes) * (kind == MAXIMUM)))


def add_operations(operations: Sequence[Operation], values: np.ndarray) -> None:
    """Complete the rows' values, which run along the first axis and hold their linear parts."""
    for operation in operations:
        value = operation.at(values)
        for row, coefficient in operation.uses:
            values[row] += coefficient * value


def add_sizes(operations: Sequence[Operation], values: np.ndarray, sizes: np.ndarray) -> None:
    """Like `add_operations`, and also complete the rows' sizes."""
    for operation in operations:
        own = list(operation.operands)
        added = size(operation.kind, operation.curve, list(values[own]), list(sizes[own]))
        for row, coefficient in operation.uses:
            sizes[row] += abs(coefficient) * added
        add_operations([operation], values)


def first_reaching(
    rising: Callable[[np.ndarray], np.ndarray], value: float, low: float, high: float
) -> float:
    """The point below which a function that never falls is under `value`.

    It is -inf if the function reaches the value at `low`, and inf if it does not at `high`.
    """
    first, last = rising(np.array([low, high]))
    if first >= value or last < value:
        return -math.inf if first >= value else math.inf
    for _ in range(8):  # 256 ** 8 is more than a float64 resolves
        points = np.linspace(low, high, 257)
        above = int(np.argmax(rising(points) >= value))
        low, high = points[max(above - 1, 0)], points[above]
    return float(high)
