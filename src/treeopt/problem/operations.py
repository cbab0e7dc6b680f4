"""The operations that make a row nonlinear: products, quotients, maxima and curves."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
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


def apply(kind: str, curve: Curve | None, operands: Any) -> Any:
    if curve is not None:
        return curve(np.ravel(operands[0])).reshape(np.shape(operands[0]))
    if kind == MAXIMUM:
        return np.max(operands, axis=0)
    with np.errstate(all="ignore"):
        return (np.multiply if kind == PRODUCT else np.divide)(*operands)


def change(kind: str, curve: Curve | None, operands: Any, errors: Any) -> np.ndarray:
    """The most that an operation's value moves if its operands are off by up to `errors`."""
    signs = [(1, 1), (-1, -1)] + [(1, -1), (-1, 1)] * (kind in (PRODUCT, QUOTIENT))
    pairs = list(enumerate(zip(operands, errors, strict=True)))
    moved = [apply(kind, curve, [x + own[i % 2] * e for i, (x, e) in pairs]) for own in signs]
    with np.errstate(invalid="ignore"):
        return np.fmax.reduce(np.abs(np.array(moved) - apply(kind, curve, operands)), axis=0)


def size(kind: str, curve: Curve | None, operands: Any, sizes: Any) -> Any:
    """The size that an operation's rounding is a share of, given its operands' own sizes."""
    value = np.abs(apply(kind, curve, operands))
    carried = change(kind, curve, operands, [_PROBE * own for own in sizes]) / _PROBE
    return np.fmax(value, np.fmin(carried, 1e3 * value + sum(sizes) * (kind == MAXIMUM)))


class Stage(NamedTuple):
    """Operations of one kind that do not wait for each other, and so are computed together."""

    kind: str
    curve: Curve | None
    operands: np.ndarray  # (operands, operations) rows
    uses: list[tuple[int, np.ndarray, np.ndarray]]  # a row, its operations, their coefficients

    def add(self, totals: np.ndarray, addends: np.ndarray, is_signed: bool = True) -> None:
        """Add a number for each operation to the rows, which run along the first axis."""
        for row, own, coefficients in self.uses:
            totals[row] += (coefficients if is_signed else np.abs(coefficients)) @ addends[own]


@lru_cache(maxsize=8)
def stages(operations: tuple[Operation, ...]) -> list[Stage]:
    """The operations in stages, each of which reads only rows that earlier ones complete."""
    depths: dict[int, int] = defaultdict(int)
    groups: dict[tuple[int, str, Curve | None, int], list[Operation]] = defaultdict(list)
    for operation in operations:
        depth = max(depths[row] for row in operation.operands)
        groups[depth, operation.kind, operation.curve, len(operation.operands)].append(operation)
        for row, _ in operation.uses:
            depths[row] = max(depths[row], depth + 1)
    return [_stage(groups[key]) for key in sorted(groups, key=lambda key: key[0])]


def _stage(operations: list[Operation]) -> Stage:
    by_row = defaultdict(list)
    for index, operation in enumerate(operations):
        for row, coefficient in operation.uses:
            by_row[row].append((index, coefficient))
    uses = [(row, *map(np.array, zip(*pairs, strict=True))) for row, pairs in by_row.items()]
    operands = np.array([operation.operands for operation in operations]).T
    return Stage(operations[0].kind, operations[0].curve, operands, uses)  # type: ignore[arg-type]


def add_operations(operations: tuple[Operation, ...], values: np.ndarray) -> None:
    """Complete the rows' values, which run along the first axis and hold their linear parts."""
    for stage in stages(operations):
        stage.add(values, apply(stage.kind, stage.curve, values[stage.operands]))


def add_sizes(operations: tuple[Operation, ...], values: np.ndarray, sizes: np.ndarray) -> None:
    """Like `add_operations`, and also complete the rows' sizes."""
    add_operations(operations, values)
    for stage in stages(operations):
        added = size(stage.kind, stage.curve, values[stage.operands], sizes[stage.operands])
        stage.add(sizes, added, is_signed=False)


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
