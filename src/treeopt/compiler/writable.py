"""The defaults that let an answer be written down.

A cost or a distance pushes an input to the very end of its cell, where the least rounding carries
it across a threshold. So for a feature whose own value enters an expression, the cells' ends move
inwards to round numbers, and amounts too near 0 to occur in the data are left out.
"""

import numpy as np

from treeopt.compiler import summaries
from treeopt.compiler.domain import Domain, extremes
from treeopt.compiler.kinds import Kinds, Steps
from treeopt.compiler.space import Space
from treeopt.compiler.values import Values
from treeopt.core.tolerances import FAR, FLOAT32_ROUNDING, NEAR_ZERO, WRITTEN_DIGITS
from treeopt.problem.cells import sort_keys

_NARROW = 100  # bounds this many times narrower than the data set the feature's range
_CROWD = 100  # a step that spans one in this many of a feature's thresholds is too coarse


class Writable:
    """Narrows the cells of `features`, but never past a bound or a value that the user named."""

    def __init__(
        self,
        space: Space,
        domain: Domain,
        features: np.ndarray,
        bounds: Values,
        named: Values,
        deviating: np.ndarray,
        unrounded: list[int],
    ) -> None:
        """`bounds` are those that constraints put on single features, beside the domain's own.

        The `deviating` features get round ends too, but keep their small amounts. A tolerance that
        just fits between two thresholds would otherwise leave a cell of a few floats. The
        `unrounded` ones only lose their small amounts.
        """
        count, self._kinds = len(domain.kinds.integer), domain.kinds
        is_number = domain.low < np.inf
        feature, low, high = (part[is_number] for part in domain[:3])
        self._low, self._high = domain.extent
        is_entering = np.isin(np.arange(count), features)
        self._applies = is_entering | np.isin(np.arange(count), deviating)
        self._applies &= ~domain.has_own_step & ~domain.kinds.categorical & (self._low < self._high)
        self._is_rounded = ~np.isin(np.arange(count), unrounded)
        self._data_range = np.full(count, np.inf)
        self._data_range[: len(space.features)] = space.extent[1] - space.extent[0]

        every = np.arange(count)
        bounds = Values.joined([bounds, Values(every, self._low), Values(every, self._high)])
        # Each feature's least amount; 0 where any amount is allowed.
        amounts = _least_amounts(space, self._applies & is_entering)
        self._least = _as_decimals(amounts, domain.kinds.float32)
        is_inside = (bounds.value != 0) & (np.abs(bounds.value) < self._least[bounds.feature])
        self._least[bounds.feature[is_inside]] = 0.0
        gapped = np.flatnonzero(self._least)
        listed, zeros = Values(feature[low == high], low[low == high]), Values(gapped, 0.0 * gapped)
        kept = Values.joined([bounds, named, listed, zeros])
        self._kept = np.sort(sort_keys(*kept)[np.isfinite(kept.value)])

    @property
    def thresholds(self) -> Values:
        """Where cells must end, so that 0 and the amounts that are too near it have their own."""
        gapped = np.flatnonzero(self._least)
        least, zero = self._least[gapped], np.zeros(len(gapped))
        ends = -least, np.nextafter(zero, -1), zero, np.nextafter(least, 0)
        return Values(np.tile(gapped, len(ends)), np.concatenate(ends))

    def snap(
        self, feature: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Like `Kinds.snap`, for all the cells of a problem in their order."""
        kinds = self._kinds
        least, most = kinds.snap(feature, low, high)
        own = np.flatnonzero(self._applies[feature] & (low < np.inf))
        if not len(own):
            return least, most
        feature, low, high = feature[own], low[own], high[own]
        exponent = self._exponents(feature, high)[feature]
        steps = Steps.powers_of_ten(np.where(kinds.integer[feature], exponent.clip(0), exponent))
        first, last = round_inwards(steps, low, high)
        first, last = np.where(self._is_rounded[feature], (first, last), (low, high))
        # The least amount is no model's threshold, so a cast to float32 may carry x across it.
        amount = self._least[feature]
        is_round = (amount > 0) & (steps.times(steps.nearest(amount)) == amount)
        first = np.where(is_round & (low == amount), low, first)
        last = np.where(is_round & (high == -amount), high, last)
        # A threshold may follow right after the least amount, which `data` has, round or not.
        is_alone = (first > last) & (amount > 0) & ((low == amount) | (high == -amount))
        first[is_alone] = last[is_alone] = np.copysign(amount, low)[is_alone]
        is_lost = (first > last) | (np.maximum(-low, high) < amount)
        first[is_lost], last[is_lost] = np.inf, -np.inf

        begin = self._kept.searchsorted(sort_keys(feature, low))
        end = self._kept.searchsorted(sort_keys(feature, high), "right")
        has_kept = begin < end
        first[has_kept] = np.minimum(first[has_kept], self._kept.imag[begin[has_kept]])
        last[has_kept] = np.maximum(last[has_kept], self._kept.imag[end[has_kept] - 1])
        first, last = _typed(kinds, feature, first, last)
        least, most = least.copy(), most.copy()
        least[own], most[own] = np.maximum(least[own], first), np.minimum(most[own], last)
        return least, most

    def _exponents(self, feature: np.ndarray, high: np.ndarray) -> np.ndarray:
        """For each feature, the power of ten that its cells' ends move to."""
        is_inner = feature[:-1] == feature[1:]
        feature, edge = feature[:-1][is_inner], high[:-1][is_inner]
        exponent = np.floor(np.log10(self._ranges(feature, edge)) + 1e-9) - WRITTEN_DIGITS

        # Where a long tail sets the range, most thresholds crowd into a few steps, and the cells
        # between them would all be lost. Thresholds that differ only by rounding count once.
        is_new = np.ones(len(edge), bool)
        is_new[1:] = np.diff(edge) > FLOAT32_ROUNDING * np.abs(edge[1:]) + NEAR_ZERO
        is_new[1:] |= feature[1:] != feature[:-1]
        feature, edge = feature[is_new], edge[is_new]
        later = np.arange(len(edge)) + np.maximum(np.bincount(feature)[feature] // _CROWD, 2)
        has_later = later < feature.searchsorted(feature, "right")
        finest = np.floor(np.log10(edge[later[has_later]] - edge[has_later]))
        np.minimum.at(exponent, feature[has_later], finest)
        return exponent

    def _ranges(self, feature: np.ndarray, edge: np.ndarray) -> np.ndarray:
        """Each feature's range: that of `data`, or of the bounds unless they are far."""
        first, last = extremes(feature, edge, edge, len(self._low))
        size = np.maximum(np.abs(first), np.abs(last))
        span = np.where(last - first > FLOAT32_ROUNDING * size, last - first, size)
        span = np.where((span > NEAR_ZERO) & (span < np.inf), span, 1.0)
        has_data = (self._data_range > 0) & (self._data_range < np.inf)
        usual, allowed = np.where(has_data, self._data_range, span), self._high - self._low
        is_like_data = has_data & (allowed <= usual) & (_NARROW * allowed >= usual)
        return np.where(is_like_data | ~(allowed > 0) | (allowed > FAR * usual), usual, allowed)


def round_inwards(steps: Steps, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last multiple within each interval."""
    return 0.0 - _round_below(steps, -low), _round_below(steps, high)


def _round_below(steps: Steps, x: np.ndarray) -> np.ndarray:
    """The greatest multiple up to `x` that stays so when cast to float32, if that is finer."""
    with np.errstate(all="ignore"):
        count = steps.nearest(x)
        count -= steps.times(count) > x
        single = steps.times(count).astype(np.float32)
        count -= (single > x) & (np.abs(np.spacing(single)) <= steps.size)
        return np.fmin(steps.times(count), x)


def _typed(
    kinds: Kinds, feature: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return kinds.snap(feature, kinds.stored(feature, low), kinds.stored(feature, high))


def _as_decimals(amounts: np.ndarray, is_float32: np.ndarray) -> np.ndarray:
    """Lower each amount that is just above a decimal, as float32(0.1) and 0.1 * 3 are, to it."""
    amounts = amounts.copy()
    for feature in np.flatnonzero(amounts).tolist():
        amount = amounts[feature]
        text = str(np.float32(amount)) if is_float32[feature] else f"{amount:.15g}"
        amounts[feature] = min(amount, float(text))
    return amounts


def _least_amounts(space: Space, is_wanted: np.ndarray) -> np.ndarray:
    """For each wanted feature that is 0 in some rows of `data`, its nearest other value's size."""
    least = np.zeros(len(is_wanted))
    low, high = space.extent
    features = np.flatnonzero(is_wanted[: len(low)] & (low <= 0) & (high >= 0) & (low < high))
    least[features] = space.summary(summaries.least_amount, features)
    return least
