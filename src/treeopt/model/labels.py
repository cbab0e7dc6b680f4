"""The labels of categorical features: their order, and how a file may have respelled them."""

from collections.abc import Hashable, Iterable, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

EXACT_INTEGERS = 2**53  # float64 holds every integer up to this one


def python_labels(labels: Iterable[Any]) -> tuple[Hashable, ...]:
    return tuple(_unwrapped(label) if isinstance(label, np.generic) else label for label in labels)


def _unwrapped(label: np.generic) -> Hashable:
    if label.dtype.kind not in "mM":
        return label.item()
    import pandas as pd

    return pd.Index([label])[0]  # `item` would turn nanoseconds into an int, and NaT into None


def factorize(column: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
    """A code for each entry, -1 where it is missing, and the codes' labels as Python values."""
    import pandas as pd

    try:
        codes, labels = pd.factorize(column)
    except (TypeError, NotImplementedError):  # lists or dicts, in a column that a pipeline drops
        codes, labels = pd.factorize(np.array(list(map(repr, column)), object))
    return codes, python_labels(labels.tolist())


def holds_times(labels: Iterable[Any]) -> bool:
    """scikit-learn's encoders know a missing time as NaT, which is not the NaN that we pass."""
    return any(isinstance(label, datetime | timedelta) for label in labels)


def is_number(label: Any) -> bool:
    return isinstance(label, Real | Decimal)


def whole_numbers(labels: Iterable[Any]) -> set[int]:
    return {int(label) for label in labels if is_number(label) and label % 1 == 0}


def sorted_labels(labels: Iterable[Any]) -> tuple[Hashable, ...]:
    """Distinct labels in a repeatable order: numbers by size, then the rest as text."""
    distinct = set(labels)
    numbers = set(filter(is_number, distinct))
    return (*sorted(numbers), *sorted(distinct - numbers, key=str))


def is_blurred(label: Any) -> bool:
    """Whether this is a float so large that several integers round to it."""
    return isinstance(label, float) and EXACT_INTEGERS <= abs(label) <= 2.0**64


def respelled(labels: Iterable[Any], known: Iterable[Any]) -> dict[Any, Any]:
    """The labels that differ from a known one only in case, padding or type, each with that one.

    A CSV file, for one, turns "02139" into 2139.
    """
    by_gist = {_gist(label): label for label in known}
    return {label: by_gist[gist] for label in labels if (gist := _gist(label)) in by_gist}


def other_spellings(label: Any) -> set[str]:
    """Texts of which `label` may be a respelling, for a model that keeps only their hashes."""
    gist = _gist(label)
    if gist.isdecimal():
        truth = {"0": ["False", "false", "FALSE"], "1": ["True", "true", "TRUE"]}.get(gist, [])
        return {*(gist.zfill(width) for width in range(17)), f"{gist}.0", f" {gist}", *truth}
    cases = {str(label).strip(), gist, gist.upper(), gist.title(), gist.capitalize()}
    return {padded for text in cases for padded in (text, f" {text}", f"{text} ")}


def listing(items: Sequence[Any], most: int = 8) -> str:
    """The first few items, for a message."""
    shown = ", ".join(map(repr, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def _gist(label: Any) -> str:
    """What is left of a label in any spelling."""
    text = str(label).strip().casefold()
    text = {"false": "0", "true": "1"}.get(text, text)
    whole, _, fraction = text.partition(".")
    if whole.isdecimal() and (fraction.isdecimal() or not fraction):
        return f"{int(whole)}.{fraction}".rstrip("0").rstrip(".")
    return text
