"""`tolerance`: how far the inputs that the models see may deviate from the chosen ones.

Each feature with a tolerance gets a *copy* in the problem. The feature itself is the chosen input,
and carries the bounds, steps and terms. The copy is what actually occurs, and the trees read it.
The values that the copy may take for a chosen input are that input's *deviations*.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.kinds import Kinds
from treeopt.compiler.relations import parts_of
from treeopt.compiler.space import Space
from treeopt.compiler.values import Values, by_index
from treeopt.core.arguments import as_mapping
from treeopt.core.jit import lean_kernel, subkernel
from treeopt.core.tolerances import SUM_ROUNDING
from treeopt.errors import InputError
from treeopt.model.ranges import Categories
from treeopt.problem.cells import cell_features, sort_keys
from treeopt.problem.structure import Cells

_LARGEST = np.finfo(np.float64).max
_LARGEST_BITS = int(_LARGEST.view(np.int64))


class Tolerances(NamedTuple):
    """All arrays have one entry for each copy. The copies follow the space's features."""

    first_copy: int
    feature: np.ndarray
    size: np.ndarray  # in the feature's units, to either side
    share: np.ndarray  # of the value, to either side
    length: np.ndarray  # for a window, in which the chosen input is the low end of an interval
    labels: Mapping[int, tuple[float, ...]] = {}  # by categorical feature, the codes that may occur
    derived: tuple[int, ...] = ()  # the features that have no tolerance, but follow parts that do

    @classmethod
    def none(cls, space: Space) -> "Tolerances":
        return cls(len(space.features), np.empty(0, np.intp), *np.empty((3, 0)))

    @property
    def copies(self) -> np.ndarray:
        return self.first_copy + np.arange(len(self.feature))

    @property
    def is_derived(self) -> np.ndarray:
        return np.isin(self.feature, self.derived)

    def with_derived(self, space: Space) -> "Tolerances":
        """These tolerances, and a copy of each derived feature whose parts deviate."""
        deviating, derived = set(self.feature.tolist()), list(self.derived)
        for relation in space.relations:
            is_new = relation.feature is not None and relation.feature not in derived
            if is_new and deviating & parts_of(space, relation):
                deviating.add(relation.feature)
                derived.append(relation.feature)
        if len(derived) == len(self.derived):
            return self
        features = np.array(derived)
        return self.with_lengths(features, 0.0 * features)._replace(derived=tuple(derived))

    def lowest(self, which: np.ndarray | slice, x: np.ndarray) -> np.ndarray:
        """The least deviation of some numbers. `which` indexes the arrays of this tuple."""
        return _moved(x, 0.0, -self.share[which], -self.size[which])

    def highest(self, which: np.ndarray | slice, x: np.ndarray) -> np.ndarray:
        return _moved(x, self.length[which], self.share[which], self.size[which])

    def with_lengths(self, features: np.ndarray, lengths: np.ndarray) -> "Tolerances":
        """These tolerances around intervals of some features."""
        feature = np.union1d(self.feature, features)
        size, share, length = np.zeros((3, len(feature)))
        own = feature.searchsorted(self.feature)
        size[own], share[own], length[own] = self.size, self.share, self.length
        length[feature.searchsorted(features)] = lengths
        return self._replace(feature=feature, size=size, share=share, length=length)

    def ends(self, kinds: Kinds, x: np.ndarray) -> np.ndarray:
        """The least and greatest deviation that the models accept, of one value for each copy."""
        every, copies = slice(None), self.copies
        ends = kinds.stored(copies, np.array((self.lowest(every, x), self.highest(every, x))))
        return ends.clip(kinds.floor[copies], kinds.ceiling[copies])

    def thresholds(self, kinds: Kinds, given: Values) -> Values:
        """The last chosen inputs at which each end of the deviations stays left of a threshold."""
        which = given.feature - self.first_copy
        is_own = (which >= 0) & (which < len(self.feature)) & (np.abs(given.value) < _LARGEST)
        is_own[is_own] = ~self.is_derived[which[is_own]]
        which, limit = which[is_own], given.value[is_own]
        size, share, length = self.size[which], self.share[which], self.length[which]
        terms = np.hstack(((0 * length, -share, -size), (length, share, size))).T.copy()
        last, is_float32 = np.full(len(terms), -_LARGEST), kinds.float32[self.copies[which]]
        _find_last_inputs(np.tile(limit, 2), terms, np.tile(is_float32, 2), last)
        return Values(np.tile(self.feature[which], 2), last)

    def reach(self, kinds: Kinds, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """For each cell, the first and last cell of its deviations; itself if it has no others."""
        first, feature = np.arange(len(cells.low)), cell_features(cells)
        last, which = first.copy(), np.full(len(cells.integer), -1)
        which[self.feature] = np.arange(len(self.feature))
        own = np.flatnonzero(which[feature] >= 0)
        which = which[feature[own]]
        copy = self.copies[which]
        # A missing value stays missing, and its cell comes last.
        low, high = (np.where(np.isnan(end), np.inf, end.clip(max=_LARGEST)) for end in cells[1:3])
        with np.errstate(all="ignore"):
            least, most = self.lowest(which, cells.low[own]), self.highest(which, cells.high[own])
        least, most = (
            np.where(np.isnan(cells.low[own]), np.inf, kinds.stored(copy, end).clip(max=_LARGEST))
            for end in (least, most)
        )
        is_label = cells.categorical[copy] | (self.is_derived[which] & ~np.isnan(cells.low[own]))
        least[is_label], most[is_label] = -np.inf, np.inf
        first[own] = sort_keys(feature, high).searchsorted(sort_keys(copy, least))
        last[own] = sort_keys(feature, low).searchsorted(sort_keys(copy, most), "right") - 1
        return first, last


def read_tolerance(space: Space, tolerance: Any, fixed: Iterable[Any]) -> Tolerances:
    """The user's `tolerance`. Given alone, it covers every number that is not `fixed`."""
    if tolerance is None:
        return Tolerances.none(space)
    if hasattr(tolerance, "items"):
        given = by_index(space, as_mapping(tolerance, "tolerance"), "tolerance")
    else:
        _read_size(tolerance, "`tolerance`")
        is_covered = np.array([feature.categories is None for feature in space.features])
        is_covered[list(fixed)] = False
        is_covered[
            [i for r in space.relations for i in (*r.dummies, r.feature) if i is not None]
        ] = False
        is_covered &= ~space.has_dtype("boolean")
        given = dict.fromkeys(np.flatnonzero(is_covered).tolist(), tolerance)
    for relation in space.relations:
        if relation.feature in given:
            raise InputError(
                f"{space.names[relation.feature]!r} deviates with its parts, since {relation}. "
                "Give those a `tolerance` instead, or pass derived={}."
            )
    sizes, labels = {}, {}
    for index, entry in given.items():
        what = f"tolerance[{space.names[index]!r}]"
        if space.features[index].categories is not None:
            sizes[index], labels[index] = (0.0, 0.0), _read_labels(space, index, entry, what)
        elif any(size := _read_size(entry, what)):
            sizes[index] = size
    absolute, share = np.array(list(sizes.values())).reshape(-1, 2).T
    features = np.array(list(sizes), np.intp)
    return Tolerances(
        len(space.features), features, absolute, share, 0 * share, labels
    ).with_derived(space)


def _read_size(entry: Any, what: str) -> tuple[float, float]:
    """A number's tolerance in its own units, and as a share."""
    if isinstance(entry, Real) and not isinstance(entry, bool) and 0 <= float(entry) < math.inf:
        return float(str(entry) if isinstance(entry, np.floating) else entry), 0.0
    found = isinstance(entry, str) and re.fullmatch(r"[\s±]*(\d+\.?\d*|\.\d+)\s*%\s*", entry)
    if not found or float(found[1]) >= 100:
        raise InputError(
            f"{what} is {entry!r}. It must be a finite number that is not negative, in the "
            'feature\'s own units, or a share of its value that is under 100%, as in "2%".'
        )
    return 0.0, float(found[1]) / 100


def _read_labels(space: Space, index: int, entry: Any, what: str) -> tuple[float, ...]:
    if isinstance(entry, Categories):
        entry = [*entry.values, *[math.nan] * entry.missing]
    if isinstance(entry, str | bytes) or not isinstance(entry, Collection) or not len(entry):
        raise InputError(
            f"{what} is {entry!r}, but that feature is a category, which cannot be off by an "
            "amount or a share. Pass the set of labels that may occur."
        )
    return tuple(space.encode(index, label) for label in entry)


def _moved(x: Any, length: Any, share: Any, size: Any) -> Any:
    """One end of the deviations of numbers. It never falls as they rise."""
    # A sum that cancels but for rounding is exactly 0, where many models have a threshold.
    end = (x + length) * (np.abs(x + length) > 4 * SUM_ROUNDING * length)
    return end * (1 + share * np.sign(end)) + size


_moved_in_kernel = subkernel(_moved)


@lean_kernel
def _find_last_inputs(
    limit: np.ndarray, terms: np.ndarray, is_float32: np.ndarray, last: np.ndarray
) -> None:
    """For each limit, the greatest float that `_moved`, with a row of `terms`, keeps within it."""
    # The bits of floats, read as integers, are in the floats' order once the negative are mirrored.
    for k in range(len(limit)):
        low, high = -_LARGEST_BITS, _LARGEST_BITS
        while low + 1 < high:
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            x = math.copysign(np.int64(abs(middle)).view(np.float64), middle)
            moved = _moved_in_kernel(x, terms[k, 0], terms[k, 1], terms[k, 2])
            if (np.float32(moved) if is_float32[k] else moved) <= limit[k]:
                low, last[k] = middle, x
            else:
                high = middle
