"""Remembering what was worked out from a large table, for as long as its contents stay the same.

Nothing tells when a table is changed in place, so each call takes a checksum of all its memory.
That is one pass at the speed of the memory, where reading the table takes many slower ones.
"""

import functools
import io
import pickle
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from treeopt.core.jit import lean_kernel

_READINGS = 4  # kept of one table, each for other features
_BLOCK = 1 << 22  # bytes summed at a time
_WORD = np.dtype([("bits", np.uint64)])  # A packed record may lie at any address.

# Those of the SplitMix64 generator, whose output changes throughout with any bit of its state.
_STEP, _FIRST, _SECOND = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64
)


class Memo:
    """What is known of one table's rows. A pickle keeps none of it."""

    def __init__(self) -> None:
        self.distinct: dict[int, tuple[Any, ...]] = {}  # by position
        # For a tuple of features, a dict for whatever follows from the rows as encoded for them.
        self.of_features: Callable[[Hashable], dict[Any, Any]]
        self.of_features = functools.lru_cache(_READINGS)(lambda features: {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()


class Contents(pickle.Pickler):
    """A table's arrays, and a checksum of it. Pickling finds both, whatever the columns' dtypes."""

    def __init__(self, table: Any) -> None:
        self.arrays = arrays = list[np.ndarray]()
        rest = io.BytesIO()
        super().__init__(rest, 5, buffer_callback=lambda own: arrays.append(np.asarray(own.raw())))
        self.dump(table)
        self.checksum = rest.getvalue(), [_checksum(array) for array in self.arrays]

    def persistent_id(self, part: Any) -> str | None:
        if not isinstance(part, np.ndarray) or part.dtype.kind == "T":  # Its text lies elsewhere.
            return None
        self.arrays.append(part)
        return f"{part.dtype.str} {part.shape} {part.strides}"


# The latest table's checksum, memo and objects, under a weak reference to it.
_LATEST: dict[int, tuple[Any, Memo, list[np.ndarray], weakref.ref]] = {}


def recall(table: Any) -> tuple[Memo, list[np.ndarray]]:
    """The memo of an array, frame or sparse matrix, and the arrays that the memo must not hold."""
    try:
        contents = Contents(table)
    except Exception:  # Whatever is among a frame's `attrs` may refuse to pickle, in its own way.
        return Memo(), []
    latest = _LATEST.get(0)
    if latest is None or latest[0] != contents.checksum:
        # An object counts by its address, which no other can take while it is kept here.
        objects = [array.copy() for array in contents.arrays if array.dtype.hasobject]
        forget = weakref.ref(table, lambda _: _LATEST.clear())
        latest = _LATEST[0] = contents.checksum, Memo(), objects, forget
    return latest[1], contents.arrays


def _checksum(array: np.ndarray) -> list[Any]:
    array = np.atleast_1d(array.T if array.strides[:1] < array.strides[-1:] else array)
    step, sums = max(_BLOCK * len(array) // max(array.nbytes, 1), 1), list[Any]()
    for start in range(0, len(array), step):
        block = np.ascontiguousarray(array[start : start + step])
        data = np.frombuffer(block.tobytes() if block.dtype.kind in "OMmV" else block, np.uint8)
        data.flags.writeable = False  # so that the kernel has one signature
        whole = len(data) // 8 * 8
        sums += _mixed_sum(data[:whole].view(_WORD)), data[whole:].tobytes()
    return sums


@lean_kernel
def _mixed_sum(words: np.ndarray) -> np.uint64:
    total = state = np.uint64(0)
    for index in range(len(words)):
        state += _STEP
        mixed = words[index]["bits"] + state
        mixed = (mixed ^ mixed >> np.uint64(30)) * _FIRST
        mixed = (mixed ^ mixed >> np.uint64(27)) * _SECOND
        total += mixed ^ mixed >> np.uint64(31)
    return total
