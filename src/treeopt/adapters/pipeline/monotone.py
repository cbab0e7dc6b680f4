"""Showing that a user's function is monotone, by following the operations that it applies."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.mixins import NDArrayOperatorsMixin

# NumPy's and SciPy's functions that never fall, wherever they are defined.
_RISING = {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt", "positive"}
_RISING |= {"sinh", "arcsinh", "tanh", "arctanh", "arctan", "floor", "ceil", "rint", "trunc"}
_RISING |= {"sign", "exp10", "expit", "logit", "ndtr", "ndtri", "erf", "maximum", "minimum"}
_RISING |= {"logaddexp", "clip"}
_RISING_IN_FIRST = {"boxcox", "boxcox1p", "inv_boxcox", "inv_boxcox1p"}
_AFFINE = {"negative", "add", "subtract", "multiply"}
_TURNING_AT_ZERO = {"square", "absolute", "fabs", "reciprocal", "cosh"}


class Span(NDArrayOperatorsMixin):
    """Stands in for an array of numbers in a range, and raises at all that is not monotone.

    `direction` is 1 if the numbers rise with the original input, and -1 if they fall.
    """

    def __init__(self, low: float, high: float, direction: int = 1) -> None:
        self.low, self.high, self.direction = low, high, direction

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        spans = [operand for operand in operands if isinstance(operand, Span)]
        name = ufunc.__name__
        if name == "multiply" and len(spans) == 2 and spans[0] is spans[1]:
            return np.square(self)
        constants = [operand for operand in operands if operand is not self]
        if method != "__call__" or options or len(spans) > 1 or any(map(np.ndim, constants)):
            raise TypeError(f"it applies {name} to more than one column's own values")

        def apply(x: tuple[float, float]) -> np.ndarray:
            with np.errstate(all="ignore"):
                return ufunc(*(np.array(x) if operand is self else operand for operand in operands))

        least = self.low + 0.0  # never -0.0, whose reciprocal is on the far side
        if name in _RISING or (name in _RISING_IN_FIRST and operands[0] is self):
            sign = 1
        else:
            piece = self._monotone_piece(name, operands[0] is self, constants)
            first, last = apply(piece)
            sign, least = 1 if last >= first else -1, max(least, piece[0])
        low, high = apply((least, self.high))[::sign].tolist()
        # An end is NaN where the range reaches beyond the function's domain.
        low, high = -math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high
        return Span(low, high, self.direction * sign)

    def _monotone_piece(
        self, name: str, is_first: bool, constants: list[Any]
    ) -> tuple[float, float]:
        """A range on which an operation is monotone, and which holds all its valid inputs here."""
        is_power, is_ratio = name in ("power", "float_power"), name == "divide"
        if name in _AFFINE or (is_ratio and is_first):
            return -math.inf, math.inf
        if is_power and constants[0] > 0 and (not is_first or constants[0] % 2 == 1):
            return -math.inf, math.inf
        if not (name in _TURNING_AT_ZERO or is_ratio or (is_power and is_first)):
            raise TypeError(f"it applies {name}")
        if self.low >= 0 or (is_power and constants[0] % 1 != 0):
            return 0.0, math.inf
        if self.high < 0:
            return -math.inf, -0.0
        raise TypeError(f"it applies {name} to numbers on both sides of 0")

    def __array__(self, *arguments: Any, **options: Any) -> np.ndarray:
        raise TypeError("it does more than apply NumPy functions to each number")

    def __bool__(self) -> bool:
        raise TypeError("it branches on its input")

    def clip(self, lower: Any = None, upper: Any = None, **options: Any) -> "Span":
        """As in pandas, or in NumPy with its names. Each column may have caps of its own."""
        if options.get("inplace") or options.get("out") is not None:
            raise TypeError("it clips in place")
        lower, upper = options.get("min", lower), options.get("max", upper)
        floor, ceiling = (
            pd.Series(math.nan if cap is None else cap, dtype=float).fillna(none)
            for cap, none in ((lower, -math.inf), (upper, math.inf))
        )
        if floor.min() > ceiling.max():  # pandas swaps them, and NumPy gives a constant.
            floor, ceiling = ceiling, floor
        low = min(max(self.low, floor.min()), ceiling.min())
        return Span(low, min(max(self.high, floor.max()), ceiling.max()), self.direction)

    def astype(self, dtype: Any) -> "Span":
        if dtype == "category":
            return self
        if np.dtype(dtype).kind != "f":
            raise TypeError(f"it casts to {dtype}")
        return Span(self.low, self.high, self.direction)

    def toarray(self) -> "Span":
        return self

    copy = to_numpy = toarray


def direction_of(
    function: Callable[..., Any], options: dict[str, Any] | None, low: float, high: float
) -> int:
    """1 if `function` never falls between `low` and `high`, and -1 if it never rises.

    It is 0 if the function changes no value, but at most the container.

    Raises TypeError, with the reason, unless one of the two can be shown.
    """
    given = Span(low, high)
    try:
        result = function(given, **(options or {}))
    except TypeError:
        raise
    except Exception as error:  # a user's function may fail on the stand-in in any way
        raise TypeError("it does more than apply NumPy functions to each number") from error
    if not isinstance(result, Span):
        raise TypeError("it does not return its input's numbers")
    return 0 if result is given else result.direction
