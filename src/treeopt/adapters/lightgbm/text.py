"""The text in which LightGBM saves a model."""

import ctypes
from typing import Any

import numpy as np

from treeopt.adapters.reading import unknown_format
from treeopt.errors import UnsupportedModelError

_TEXT_BYTES = 1 << 24  # memory costs nothing until it is written


class Text:
    """A model's header, and its trees' lines gathered by field."""

    def __init__(self, booster: Any) -> None:
        text = _dump(booster)
        header, *blocks = text[: text.rindex("\nend of trees")].split("\nTree=")
        self.header = dict(line.partition("=")[::2] for line in header.split("\n"))
        if self.header.get("version") != "v4":
            raise unknown_format("LightGBM", f"format version {self.header.get('version')}")
        if not blocks:
            raise UnsupportedModelError("This LightGBM model has no trees. Train it first.")
        self._blocks = [block.split("\n") for block in blocks]

    def numbers(self, field: str, dtype: Any, trees: Any = None) -> np.ndarray:
        """A field's numbers from all trees, or from some that have it, end to end."""
        blocks = self._blocks if trees is None else [self._blocks[tree] for tree in trees]
        prefix = f"{field}="
        row = next((i for i, line in enumerate(blocks[0]) if line.startswith(prefix)), 0)
        lines = [block[row].removeprefix(prefix) for block in blocks]
        text = " ".join(filter(None, lines))
        if "=" in text or row == 0:
            raise unknown_format("LightGBM", f"trees without {field!r} in the usual place")
        # NumPy parses long doubles twice as fast, and 17 digits round to the same float64.
        parsed = np.fromstring(text, np.longdouble if dtype is np.float64 else dtype, sep=" ")
        return parsed.astype(dtype, copy=False)

    def has_linear_leaves(self) -> bool:
        return any("is_linear=1" in block for block in self._blocks)


def _dump(booster: Any) -> str:
    """The model's text, which like `predict` stops at the best iteration.

    `model_to_string` writes it twice if it is over 1 MB, so this gives the C API a larger buffer.
    """
    from lightgbm.basic import _LIB, _safe_call

    buffer, length = np.empty(0, np.uint8), ctypes.c_int64(_TEXT_BYTES)
    while length.value > len(buffer):
        buffer = np.empty(length.value, np.uint8)
        rounds, size = ctypes.c_int(booster.best_iteration), ctypes.c_int64(len(buffer))
        address = ctypes.c_void_p(buffer.ctypes.data)
        save = _LIB.LGBM_BoosterSaveModelToString
        _safe_call(save(booster._handle, 0, rounds, 0, size, ctypes.byref(length), address))
    return str(buffer.data[: length.value], "utf-8")
