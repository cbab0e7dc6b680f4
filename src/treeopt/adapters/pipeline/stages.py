"""Carrying thresholds back through a monotone transformer, by bisection over the floats."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from treeopt.core.arrays import expand
from treeopt.errors import UnsupportedModelError

HUGE = float(np.finfo(np.float64).max)
_SIGN = np.uint64(1 << 63)
_CHEAP_ENTRIES = 20_000  # up to this size, a transform's time is mostly its fixed overhead


@dataclass(eq=False)
class Stage:
    """A fitted transformer that maps each of its columns by a monotone function of its own."""

    transformer: Any
    sample: Callable[[], Any]  # one row of its input, in the form in which that arrives
    place: str  # in the pipeline
    direction: int = 1  # -1 if the functions fall
    least: float = -HUGE  # it raises on smaller inputs

    def pull_back(self, columns: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """For thresholds on outputs, the thresholds on inputs that part them in the same way.

        Under a falling function, inputs up to the returned threshold are the outputs above the
        given one. An input for which the function is not defined counts as an infinite output.
        """
        if self.direction < 0:
            thresholds = np.nextafter(-thresholds, -np.inf)
        # Complex numbers sort by their real part first, far quicker than rows do.
        pairs = np.empty(len(thresholds), complex)
        pairs.real, pairs.imag = columns, thresholds
        pairs, inverse = np.unique(pairs, return_inverse=True)
        columns = pairs.real.astype(np.intp)
        _, rows = expand(0, np.bincount(columns))
        targets = np.zeros((rows.max() + 1, len(self._anchor)))
        targets[rows, columns] = pairs.imag
        return self._last_at_most(targets)[rows, columns][inverse]

    def _last_at_most(self, targets: np.ndarray) -> np.ndarray:
        """The largest input whose rising output is at most each target.

        It is a search over the ranks of all floats. Each transform settles a few leading bits.
        """
        bits = next((b for b in (4, 2) if targets.size << b <= _CHEAP_ENTRIES), 1)
        digits = np.arange(1, 1 << bits, dtype=np.uint64)[:, None, None]
        found = np.zeros(targets.shape, np.uint64)
        for shift in np.arange(64 - bits, -1, -bits).astype(np.uint64):
            holds = self._rising(_from_rank(found + (digits << shift))) <= targets
            # Counting only up to the first failure makes both sides of the threshold tested inputs,
            # even where a function's rounding wavers in the last place.
            found += np.logical_and.accumulate(holds).sum(axis=0).astype(np.uint64) << shift
        return _from_rank(found)

    def _rising(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs times the direction; infinite beyond the inputs that have one."""
        most = float(np.finfo(self._dtype).max)
        least = max(self.least, -most) if self.least < 0 else float(np.finfo(self._dtype).tiny)
        taken = np.clip(inputs, least, most)
        outputs = self._transform(taken.reshape(-1, inputs.shape[-1])).reshape(inputs.shape)
        is_defined = (taken == inputs) & ~np.isnan(outputs)
        beyond = np.where(inputs < self._anchor, -np.inf, np.inf)
        return np.where(is_defined, outputs * self.direction, beyond)

    def _transform(self, rows: np.ndarray) -> np.ndarray:
        """The real transform, in the form and precision that it has within the pipeline."""
        like = self._like
        given: Any = rows.astype(self._dtype)
        if hasattr(like, "iloc"):
            given = pd.DataFrame(given, columns=like.columns)
            if hasattr(like, "sparse"):  # scalers round differently on sparse input
                given = given.astype(pd.SparseDtype(self._dtype, 0))
        elif hasattr(like, "columns"):
            given = type(like)(given, schema=like.columns)
        elif hasattr(like, "toarray"):
            given = type(like)(given)
        try:
            return _dense(self.transformer.transform(given))
        except ValueError as error:
            raise UnsupportedModelError(
                f"The pipeline's step {self.place!r} failed on numbers made to probe it: {error}"
            ) from error

    @cached_property
    def _like(self) -> Any:
        return self.sample()

    @cached_property
    def _dtype(self) -> Any:
        like = self._like if hasattr(self._like, "dtype") else np.asarray(self._like)
        return np.float32 if like.dtype == np.float32 else np.float64

    @cached_property
    def _anchor(self) -> np.ndarray:
        """For each column, an input for which the function is defined."""
        given = _dense(self._like)
        tries = np.outer([0.5, 1e3, 1e9, -0.5, -1e3, -1e9], np.ones(given.shape[1]))
        tries = np.vstack([np.nan_to_num(given, nan=0.5), tries])
        tries[tries < self.least] = 0.5
        first = np.isfinite(self._transform(tries)).argmax(axis=0)
        return tries[first, np.arange(len(first))]


def _dense(rows: Any) -> np.ndarray:
    return np.asarray(rows.toarray() if hasattr(rows, "toarray") else rows, np.float64)


def _from_rank(ranks: np.ndarray) -> np.ndarray:
    """The floats in rising order, as counted by uint64. Infinities replace the NaN at both ends."""
    numbers = np.where(ranks >= _SIGN, ranks ^ _SIGN, ~ranks).view(np.float64)
    return np.where(np.isnan(numbers), np.copysign(np.inf, numbers), numbers)
