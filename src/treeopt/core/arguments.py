"""Checks of the plain arguments that several public functions take."""

import math
from collections.abc import Iterable
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from treeopt.errors import InputError


def unwrapped(value: Any) -> Any:
    """The value itself, or the one entry of an array that has no dimensions."""
    return value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value


def as_limit(value: Any, name: str) -> float:
    is_number = isinstance(value, Real | Decimal) and not isinstance(value, bool)
    if not is_number or not 0 <= float(value) <= math.inf:
        raise InputError(f"`{name}` must be a number that is not negative, not {value!r}.")
    return float(value)


def as_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def as_mapping(argument: Any, what: str) -> dict[Any, Any]:
    """A dict or Series argument, keyed by feature, as a dict."""
    if argument is None:
        return {}
    if not hasattr(argument, "items") or getattr(argument, "ndim", 1) != 1:
        raise InputError(
            f"`{what}` must be a dict keyed by feature, not {type(argument).__name__}."
        )
    return dict(argument.items())


def as_names(argument: Any) -> tuple[Any, ...]:
    """One feature or several, as a tuple."""
    if (argument := unwrapped(argument)) is None:
        return ()
    is_one = isinstance(argument, str) or not isinstance(argument, Iterable)
    return (argument,) if is_one else tuple(argument)
