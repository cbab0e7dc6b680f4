"""The inputs that the user allows, from `data` and the arguments that limit single features."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.formulas import Compound, Formula, Membership
from treeopt.compiler.kinds import Kinds, Steps, as_fraction
from treeopt.compiler.resolver import Resolver
from treeopt.compiler.space import Space
from treeopt.compiler.tolerance import Tolerances
from treeopt.compiler.values import by_index
from treeopt.errors import InfeasibleError, InputError
from treeopt.model.feature import Feature
from treeopt.model.labels import is_number
from treeopt.model.numbers import inner_ends
from treeopt.model.ranges import Categories, Interval, is_missing
from treeopt.problem.operations import MAXIMUM, PRODUCT

MAX_LISTED_VALUES = 1_000_000

_OVERFLOW = 1e30  # a model's limit beyond this only guards against overflow
_MOST_STEPS = 2.0**50  # from 0; float64 cannot count many more


class Limits(NamedTuple):
    """The user's arguments, keyed by feature as they were given."""

    bounds: dict[Any, Any]
    fixed: dict[Any, Any]
    integer: tuple[Any, ...] = ()
    allow_missing: tuple[Any, ...] = ()
    step: Mapping[Any, float] = {}
    common_step: float | None = None  # for every other number that is not fixed, listed or a bool
    tolerance: Mapping[Any, Any] = {}  # if given by feature; it may name labels
    held: tuple[Any, ...] = ()  # features that will be fixed later, each time at another value


class Domain(NamedTuple):
    """The allowed inputs, as disjoint pieces sorted by feature and value.

    A label or a listed value is a piece of one point. Missing is the piece [inf, inf].
    """

    feature: np.ndarray  # (pieces,)
    low: np.ndarray  # (pieces,)
    high: np.ndarray  # (pieces,)
    kinds: Kinds
    holes: np.ndarray  # (3, holes) feature, low and high of the numbers that stand for missing
    has_own_step: np.ndarray  # (features,) bool: the user gave a step, if only 0

    @property
    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's least and greatest number."""
        is_number, count = self.low < np.inf, len(self.has_own_step)
        return extremes(self.feature[is_number], self.low[is_number], self.high[is_number], count)


def extremes(
    feature: np.ndarray, low: np.ndarray, high: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The least `low` and the greatest `high` of each feature."""
    least, most = np.full(count, np.inf), np.full(count, -np.inf)
    np.minimum.at(least, feature, low)
    np.maximum.at(most, feature, high)
    return least, most


def build_domain(
    space: Space,
    limits: Limits,
    tolerances: Tolerances,
    pins: Sequence[tuple[int, Any]],
    gaps: Iterable[int] = (),
    resolver: Resolver | None = None,
) -> Domain:
    """The domain of the space's features, then of the tolerances' copies, then of the `pins`.

    A pin is a copy of a feature, fixed at an encoded value or derived by the `resolver`. The
    features in `gaps` may stay missing unless the user has bounded them.
    """
    draft = _Draft(space, [*tolerances.feature.tolist(), *(index for index, _ in pins)])
    for key in limits.integer:
        index = space.index(key, "integer")
        draft.kinds.integer[index] = not draft.kinds.categorical[index]
    for key in limits.allow_missing:
        draft.allow_missing(space.index(key, "allow_missing"))
    bounds = by_index(space, limits.bounds, "bounds")
    fixed = by_index(space, limits.fixed, "fixed")
    for index in (*gaps, *space.default_gaps()):
        draft.missing[index] |= index not in bounds and draft.features[index].accepts_missing
    for index, bound in bounds.items():
        draft.bound(index, bound, keep_data=index not in fixed)
    for index, value in fixed.items():
        encoded = space.encode(index, value)
        if index in bounds and not draft.admits(index, encoded):
            name = space.names[index]
            conflict = (describe_fixed(name, value), describe_bound(name, bounds[index]))
            raise InfeasibleError(
                f"{name!r} is fixed at {value!r}, outside its bounds {bounds[index]!r}.", conflict
            )
        draft.fix(index, encoded)
    for index, (_, encoded) in enumerate(pins, len(space.features) + len(tolerances.feature)):
        if not isinstance(encoded, tuple):
            draft.fix(index, encoded)
    derived = resolver.derived if resolver else {}
    for relation in resolver.relations if resolver else ():
        for index in {*relation.dummies} - {*bounds, *fixed}:
            draft.list_codes(index, [0.0, 1.0])
    held = {space.find(key) for key in limits.held}
    for index, formula in derived.items():
        is_given = index in bounds or index in fixed
        draft.derive(index, formula, is_given, held, index in map(space.find, limits.integer))
    for index, codes in tolerances.labels.items():
        if index not in bounds and index not in fixed:
            draft.list_codes(index, codes)
    for index, step in by_index(space, limits.step, "step").items():
        draft.set_step(index, step)
    if limits.common_step is not None:
        for index in np.flatnonzero(~draft.has_own_step & ~draft.kinds.boolean).tolist():
            if index not in draft.listed and index < len(space.features) and index not in derived:
                draft.set_step(index, limits.common_step)
    draft.deviate(tolerances)
    return draft.finish()


def decoded(features: Sequence[Feature], kinds: Kinds, x: np.ndarray) -> list[Any]:
    """The user's value of each feature, for one encoded input."""
    x = x[: len(features)]
    values: list[Any] = x.tolist()
    is_discrete = (kinds.categorical | kinds.integer)[: len(x)] & ~np.isnan(x)
    for index in np.flatnonzero(is_discrete).tolist():
        whole, labels = int(values[index]), features[index].categories
        values[index] = labels[whole] if labels else bool(whole) if kinds.boolean[index] else whole
    return values


def describe_bound(name: Any, bound: Any) -> str:
    return f"bounds[{name!r}] = {bound!r}"


def describe_fixed(name: Any, value: Any) -> str:
    return f"fixed[{name!r}] = {value.item() if isinstance(value, np.generic) else value!r}"


class _Draft:
    """Each feature has the interval [low, high], or else the values in `listed`."""

    def __init__(self, space: Space, pinned: list[int]) -> None:
        self.space = space
        self.features = space.features + [space.features[index] for index in pinned]
        origin = np.array([*range(len(space.features)), *pinned])
        _, categories, _, floor, ceiling, _, self.holes = list(zip(*self.features, strict=True))[:7]
        categorical = np.array([labels is not None for labels in categories])
        integer, boolean, float32 = (
            space.has_dtype(kind)[origin] for kind in ("integer", "boolean", "float32")
        )
        least, most = np.array((floor, ceiling), float)
        least[boolean], most[boolean] = 0.0, 1.0
        steps = Steps(np.zeros(len(origin)), np.ones(len(origin)))
        self.kinds = Kinds(categorical, integer, boolean, float32, least, most, steps)
        self.has_own_step = np.zeros(len(origin), bool)
        self.low, self.high = space.extent[:, origin]
        self.missing = np.zeros(len(origin), bool)
        self.listed: dict[int, np.ndarray] = {}
        for index in np.flatnonzero(categorical[: len(space.features)]).tolist():
            self.listed[index] = space.default_codes(index)

    def allow_missing(self, index: int) -> None:
        feature = self.features[index]
        if not feature.accepts_missing:
            raise InputError(f"The model's predict does not accept a missing {feature.name!r}.")
        self.missing[index] = True

    def bound(self, index: int, bound: Any, keep_data: bool) -> None:
        name = self.features[index].name
        if isinstance(bound, Interval | Categories):
            if bound.missing:
                self.allow_missing(index)
            if bound.is_only_missing:
                return self.fix(index, math.nan)
            bound = (bound.low, bound.high) if isinstance(bound, Interval) else set(bound.values)
        if isinstance(bound, str | bytes) or not hasattr(bound, "__len__"):
            raise InputError(
                f"{describe_bound(name, bound)} is neither a pair (low, high) nor a set of "
                "values. To hold a feature at one value, use `fixed`."
            )
        if (labels := self.features[index].categories) is not None:
            is_pair = isinstance(bound, tuple) and len(bound) == 2 and all(map(is_number, bound))
            if is_pair and any(bound[0] < x < bound[1] for x in filter(is_number, labels)):
                raise InputError(
                    f"{describe_bound(name, bound)} looks like an interval, but {name!r} is a "
                    "category. List all its allowed labels in a set."
                )
            return self._list(index, bound)
        if isinstance(bound, range) and bound.step == 1 and bound:
            self.kinds.integer[index], bound = True, (bound.start, bound.stop - 1)
        if isinstance(bound, Set | range):
            return self._list(index, bound)
        if len(bound) != 2 or isinstance(bound, dict):
            raise InputError(
                f"{describe_bound(name, bound)} is not a pair (low, high). "
                "To list the allowed values, pass them as a set."
            )
        if any(end is not None and is_missing(end) for end in bound):
            raise InputError(
                f"{describe_bound(name, bound)} holds NaN. Write None to keep that side from "
                "`data`, or an infinity to leave it open."
            )
        kept = (self.low[index], self.high[index]) if keep_data else (-math.inf, math.inf)
        ends = zip(bound, kept, strict=True)
        low, high = inner_ends([default if end is None else end for end, default in ends], name)
        if low > high or low == math.inf or high == -math.inf:
            source = " with the other side from `data`" * any(end is None for end in bound)
            raise InputError(f"{describe_bound(name, bound)} is empty{source}: [{low}, {high}].")
        if low == high:
            return self._list(index, [low])
        self.low[index], self.high[index] = low, high

    def admits(self, index: int, encoded: float) -> bool:
        if math.isnan(encoded):
            return bool(self.missing[index])
        if index in self.listed:
            return bool(encoded in self.listed[index])
        low, high = self.kinds.widened(index, self.low[index], self.high[index])
        return bool(low <= encoded <= high)

    def fix(self, index: int, encoded: float) -> None:
        self.missing[index] = False
        if math.isnan(encoded):
            self.allow_missing(index)
            self.listed[index] = np.empty(0)
        else:
            self.listed[index] = np.array([encoded])

    def derive(
        self, index: int, formula: Formula, is_given: bool, held: set[Any], is_integer: bool
    ) -> None:
        """A derived feature keeps to the range of `data` only if its parts do, and can move."""
        parts, count = list(formula.features), len(self.space.features)
        self.kinds.integer[index] = is_integer or (
            self.kinds.integer[index] and self._is_whole(formula)
        )
        self.kinds.boolean[index] &= self.kinds.integer[index]
        self.has_own_step[index] |= is_integer
        is_open = index not in self.listed and -self.low[index] == self.high[index] == math.inf
        if self.missing[parts].any() and self.features[index].accepts_missing:
            self.missing[index] |= is_open or not is_given
        if is_given:
            return
        is_free = is_beyond = False
        for part in parts:
            ends = self.listed.get(part, np.array([self.low[part], self.high[part]]))
            is_free |= len(ends) > 1 and part not in held
            least, most = self.space.extent[:, part] if part < count else (np.inf, -np.inf)
            is_beyond |= bool(((ends < least) | (ends > most)).any())
        if is_beyond or not is_free or index >= count:
            self.low[index], self.high[index] = -math.inf, math.inf

    def _is_whole(self, formula: Formula) -> bool:
        return formula.constant % 1 == 0 and all(
            coefficient % 1 == 0
            and (self.kinds.integer[part] if isinstance(part, int) else True)
            and (
                not isinstance(part, Compound)
                or (part.kind in (PRODUCT, MAXIMUM) and all(map(self._is_whole, part.formulas)))
            )
            for part, coefficient in formula.parts.items()
        )

    def list_codes(self, index: int, codes: Iterable[float]) -> None:
        """Allow just these labels, of which NaN stands for missing."""
        values = np.unique(list(codes))
        self.missing[index], self.listed[index] = False, values[~np.isnan(values)]
        if np.isnan(values).any():
            self.allow_missing(index)

    def deviate(self, tolerances: Tolerances) -> None:
        """Let each copy take all the deviations of its feature, and every number in between."""
        for which, (index, copy) in enumerate(
            zip(tolerances.feature, tolerances.copies, strict=True)
        ):
            self.kinds.integer[copy] = False
            if index in tolerances.derived:
                self.missing[copy] = self.missing[index]
                continue
            if index in tolerances.labels:
                self.list_codes(copy, self._occurring(index, tolerances.labels[index]))
                continue
            ends = self.listed.get(index, np.array([self.low[index], self.high[index]]))
            self.missing[copy] = self.missing[index]
            if len(ends):
                own, top = slice(which, which + 1), ends.max()
                ends = np.r_[tolerances.lowest(own, ends.min()), tolerances.highest(own, top)]
                self.low[copy], self.high[copy] = self.kinds.stored(copy, ends)
                # A window's interval ends within the bounds, so its length adds nothing here.
                top = tolerances.highest(own, top - tolerances.length[own])[0]
                if (hole := self.holes[copy]) and ends[0] <= hole[1] and hole[0] <= top:
                    raise InputError(
                        f"{self.features[index].name!r} may pass through {np.mean(hole):g}, which "
                        "the model reads as missing. Keep it away from that value with `bounds`."
                    )
            else:
                self.fix(copy, math.nan)

    def _occurring(self, index: int, codes: Sequence[float]) -> list[float]:
        """The labels that may occur. They must include the chosen one, whichever that is."""
        feature = self.features[index]
        chosen = [*self.listed[index].tolist(), *[math.nan] * int(self.missing[index])]
        is_listed = Membership(index, tuple(codes), False).holds(np.array(chosen))
        if len(chosen) > 1 and not is_listed.all():
            code = chosen[is_listed.argmin()]
            label = "missing" if math.isnan(code) else repr((feature.categories or ())[int(code)])
            raise InputError(
                f"{feature.name!r} may be {label}, which tolerance[{feature.name!r}] does not list "
                "among the labels that may occur. Add it there, or rule it out."
            )
        return [*codes, *chosen]

    def set_step(self, index: int, step: float) -> None:
        name, kinds = self.features[index].name, self.kinds
        if kinds.categorical[index]:
            raise InputError(f"Feature {name!r} is a category, so it has no `step`.")
        self.has_own_step[index] = True
        if not step:
            return
        ends = np.abs(np.clip(self.space.extent[:, index], self.low[index], self.high[index]))
        if (size := ends.max(where=ends < _OVERFLOW, initial=0.0)) > _MOST_STEPS * step:
            raise InputError(
                f"The step {step:g} of {name!r} is finer than floats can count up to {size:g}. "
                "Pass a larger step or narrower `bounds`, or step=0 to allow any number."
            )
        fraction = as_fraction(step, kinds.integer[index])
        kinds.steps.numerator[index], kinds.steps.denominator[index] = fraction

    def finish(self) -> Domain:
        kinds, is_interval = self.kinds, np.ones(len(self.low), bool)
        kinds.steps.numerator[kinds.integer & ~kinds.has_step] = 1.0
        if len(own := np.flatnonzero(kinds.has_step & kinds.float32)):
            self.low[own], self.high[own] = kinds.widened(own, self.low[own], self.high[own])
        is_interval[list(self.listed)] = False
        feature = np.flatnonzero(is_interval)
        low, high = self.low[feature], self.high[feature]
        if self.listed:
            sizes = [len(values) for values in self.listed.values()]
            feature = np.concatenate((feature, np.repeat(list(self.listed), sizes)))
            low, high = (np.concatenate((end, *self.listed.values())) for end in (low, high))
        floor, ceiling = kinds.floor[feature], kinds.ceiling[feature]
        low = np.where(np.isinf(low) & (floor <= -_OVERFLOW), low, np.maximum(low, floor))
        high = np.where(np.isinf(high) & (ceiling >= _OVERFLOW), high, np.minimum(high, ceiling))
        holes = np.empty((3, 0))
        if any(self.holes):
            holes = np.array([(i, *hole) for i, hole in enumerate(self.holes) if hole]).T
            below, above = np.array([hole or (math.inf,) * 2 for hole in self.holes])[feature].T
            low = np.concatenate((low, np.maximum(low, np.nextafter(above, np.inf))))
            below = np.where(np.isinf(below), below, np.nextafter(below, -np.inf))
            high = np.concatenate((np.minimum(high, below), high))
            feature = np.concatenate((feature, feature))
        low, high = kinds.snap(feature, low, high)
        kept = (low <= high) & (low < np.inf) & (high > -np.inf)
        is_empty = np.bincount(feature[kept], minlength=len(is_interval)) == 0
        for index in np.flatnonzero(is_empty).tolist():
            if len(self.listed.get(index, [0])):
                raise InputError(self._why_empty(index))
        gaps = np.flatnonzero(self.missing)
        feature = np.concatenate((feature[kept], gaps))
        low, high = (np.concatenate((end[kept], np.full(len(gaps), np.inf))) for end in (low, high))
        order = np.lexsort((low, feature))
        return Domain(feature[order], low[order], high[order], kinds, holes, self.has_own_step)

    def _list(self, index: int, values: Any) -> None:
        name = self.features[index].name
        if not 0 < len(values) <= MAX_LISTED_VALUES:
            raise InputError(
                f"bounds[{name!r}] lists {len(values):,} values; it must list between 1 and "
                f"{MAX_LISTED_VALUES:,}. For an interval, pass a pair (low, high)."
            )
        encoded = self.space.encode_values(index, values)
        if not np.isfinite(encoded).all():
            raise InputError(
                f"bounds[{name!r}] lists a missing or infinite value. "
                "To let the feature be missing, name it in `allow_missing`."
            )
        self.listed[index] = np.unique(encoded)

    def _why_empty(self, index: int) -> str:
        name, kinds = self.features[index].name, self.kinds
        if index in self.listed:
            values = self.listed[index]
            within = "{" + ", ".join(f"{value:g}" for value in values[:5]) + "}"
            low, high = values[0], values[-1]
        else:
            low, high = self.low[index], self.high[index]
            within = f"[{low:g}, {high:g}]"
        floor, ceiling = kinds.floor[index], kinds.ceiling[index]
        if high < floor or low > ceiling or low == math.inf or high == -math.inf:
            return (
                f"Feature {name!r} is limited to {within}, but the model and the column's dtype "
                f"accept only finite numbers in [{floor:g}, {ceiling:g}]."
            )
        if self.has_own_step[index] and kinds.steps.size[index] not in (0, kinds.integer[index]):
            return (
                f"Feature {name!r} must be a multiple of {kinds.steps.size[index]:g}, but there is "
                f"none in {within}. Change its `step`, or its bounds."
            )
        if kinds.integer[index]:
            return (
                f"Feature {name!r} must be a whole number, but there is no integer in {within}. "
                "An integer column of `data` counts as `integer`; cast it to float to lift that."
            )
        return f"Feature {name!r} can take no value in {within} that its dtype and model accept."
