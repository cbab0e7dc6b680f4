"""The features of a problem: the columns of all its models, matched by name."""

import copy
import difflib
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from treeopt import adapters
from treeopt.adapters import Fitted
from treeopt.compiler import summaries
from treeopt.errors import InputError
from treeopt.model.columns import Columns, read_table
from treeopt.model.ensemble import FLOAT32_MAX
from treeopt.model.feature import Feature
from treeopt.model.labels import EXACT_INTEGERS, is_blurred, listing
from treeopt.model.numbers import as_number, inner_ends
from treeopt.model.ranges import is_missing
from treeopt.model.table import Table

_BLOCK = 1 << 22  # entries of `data` read at a time


class Space:
    """Features by name and index, with the rows of `data` encoded for them.

    Values are *encoded* as float64: a number as itself, a label as its code, missing as NaN.
    """

    relations: tuple[Any, ...] = ()  # each a `Relation`, after those that it depends on

    def __init__(
        self,
        models: Sequence[tuple[Any, Fitted]],
        table: Table | None = None,
        mentioned: Iterable[Any] = (),
        declared: Mapping[Any, tuple[Hashable, ...] | None] = {},
    ) -> None:
        """Expressions may mention columns of `data`, or `declared` names, that no model reads.

        A declared name comes with its labels, or with None if it is a number.
        """
        self.models, self.data = list(models), table
        self.features = list(models[0][1].ensemble.features) if models else []
        self._positions = {feature[0]: i for i, feature in enumerate(self.features)}
        for model, fitted in models[1:]:
            self._merge(model, fitted.ensemble.features)
        n_read = len(self.features)
        unknown = [name for name in dict.fromkeys(mentioned) if self.find(name) is None]
        if table is not None and (unknown or not models):
            names = table.names or (() if models else range(table.width))
            wanted = set(unknown if models else names)
            for position, name in enumerate(names):
                if name in wanted:
                    labels = table.labels(position) if table.holds_labels(position) else None
                    self._add(Feature(name, labels))
        self.table: Columns | None = None
        self._known: dict[Hashable, Any] = {}  # see `once`
        if table is not None:
            self._known = table.memo.of_features(tuple(self.features))
            self.table = self._known.get("table") or self._read(table)
        self.width = 0 if table is None else len(self.features)  # the features that `data` holds
        for name in unknown:
            if name not in self._positions and (name in declared or not (models or table)):
                self._add(Feature(name, declared.get(name)))
        # The columns that models compute for themselves. Equal ones are shared.
        self.computed: dict[int, Any] = {}
        self._computed_by = [
            (own, self._add_computed(own)) for _, own in models if own.ensemble.derived
        ]
        if not self.features:
            raise InputError("The problem has no features: give a model or an expression of some.")
        self.names = tuple(self._positions)
        self.n_read = n_read or self.width  # the features after these are helper variables
        self._offered: Mapping[int, set[Hashable]] = {}

    def _read(self, table: Table) -> Columns:
        columns = _without_sentinels(read_table(table, self.features), self.features)
        if not table.may_change(columns.values):
            self._known["table"] = columns
        return columns

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Something that follows from `data`, which later calls with the same rows share."""
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def with_table(self, table: Columns) -> "Space":
        """The same features, with other rows as their data."""
        other = copy.copy(self)
        other.table, other.width = _without_sentinels(table, self.features), len(self.features)
        other.data, other._known = None, {}
        for cached in ("extent", "_recoding"):
            vars(other).pop(cached, None)
        return other

    def find(self, key: Any) -> int | None:
        """The index of the feature with this name or index, if there is one."""
        if isinstance(key, bool) or not isinstance(key, Hashable):
            return None
        if key in self._positions:
            return self._positions[key]
        if isinstance(key, Integral) and 0 <= int(key) < len(self.features):
            return int(key)
        return self._match(key)

    def index(self, key: Any, where: str = "") -> int:
        """Like `find`, but an unknown feature is an error; `where` is the argument it came in."""
        found = self.find(key)
        if found is None:
            helper = f" To add it as a helper variable, pass bounds={{{key!r}: (low, high)}}."
            helper, where = helper * (not where), f" in `{where}`" if where else ""
            raise InputError(
                f"Unknown feature {key!r}{where}. {_hint(key, self.names, 'features')}{helper}"
            )
        return found

    def columns(self, fitted: Fitted) -> np.ndarray:
        """The index here of each of a model's columns."""
        features = fitted.ensemble.features
        if self.models and fitted is self.models[0][1]:
            return np.arange(len(features))
        return np.array([self.index(feature.name) for feature in features], np.intp)

    def tree_columns(self, fitted: Fitted) -> np.ndarray:
        """`columns`, and then those that the model computes; -1 if the problem does not hold it."""
        if not (derived := fitted.ensemble.derived):
            return self.columns(fitted)
        own = next(
            (own for other, own in self._computed_by if other is fitted), [-1] * len(derived)
        )
        return np.append(self.columns(fitted), own)

    def _add_computed(self, fitted: Fitted) -> list[int]:
        names, indices = list(self._positions), []
        by_column = {k: names[index] for k, index in enumerate(self.columns(fitted).tolist())}
        for feature, formula in fitted.ensemble.derived:
            formula = formula.renamed(by_column)
            known = {own.key: index for index, own in self.computed.items()}
            if formula.key not in known:
                known[formula.key] = len(self.features)
                self.computed[len(self.features)] = formula
                is_taken = feature.name in self._positions
                self._add(
                    feature._replace(name=f"{feature.name} = {formula}") if is_taken else feature
                )
            indices.append(known[formula.key])
        return indices

    def fitted(self, model: Any) -> Fitted:
        """A model as read; one that the problem does not hold is read now."""
        known = next((fitted for other, fitted in self.models if other is model), None)
        return known or adapters.read(model, self.data, self._unseen_by)

    def _unseen_by(self, fitted: Fitted) -> dict[int, tuple[Hashable, ...]]:
        """The labels here that the user has named, by the columns of another model."""
        indices = (self.find(feature.name) for feature in fitted.ensemble.features)
        unseen = (() if index is None else self.features[index].unseen for index in indices)
        return {column: labels for column, labels in enumerate(unseen) if labels}

    def offer(self, labels: Mapping[int, set[Hashable]]) -> None:
        """Let features take these labels by default, where no model has seen them."""
        self._offered = labels

    def default_codes(self, index: int) -> np.ndarray:
        """The codes of the labels that a categorical feature may take, unless it is bounded."""
        codes, unseen = self._codes[index], self.features[index].unseen
        seen = self.once(index, lambda: summaries.counts(self.observed(np.array([index]))))
        is_allowed = np.isin(np.arange(len(codes)), np.flatnonzero(seen))
        is_allowed |= not is_allowed.any()
        for label in unseen:
            is_allowed[int(codes[label])] = label in self._offered.get(index, ())
        return 1.0 * np.flatnonzero(is_allowed)

    def default_gaps(self) -> list[int]:
        """The features that may be missing unless bounded: a sparse matrix may leave them out."""
        if self.data is None or not self.data.sparse:
            return []
        marked = np.flatnonzero([feature.absent_is_missing for feature in self.features])
        return marked[self.summary(summaries.has_missing, marked) > 0].tolist()

    def encode(self, index: int, value: Any) -> float:
        """A user's value for a feature, encoded."""
        return self.encode_values(index, [value]).item()

    def encode_values(self, index: int, values: Iterable[Any]) -> np.ndarray:
        """Several of the user's values for one feature, encoded."""
        numbers = np.array([self._code_or_number(index, value) for value in values], np.float64)
        return self.encode_numbers(index, numbers) if self._recoding.applies[index] else numbers

    def encode_numbers(self, features: Any, numbers: np.ndarray) -> np.ndarray:
        """Encode in place the numbers or codes of `features`, which run along the last axis."""
        _, is_single, low, high = self._recoding
        # In a float32 column, 0.1 means what 0.1 is stored as.
        is_rounded = is_single[features] & (np.abs(numbers) <= FLOAT32_MAX)
        numbers[is_rounded] = numbers[is_rounded].astype(np.float32)
        numbers[(low[features] <= numbers) & (numbers <= high[features])] = np.nan
        return numbers

    def count_in(self, table: Table) -> int:
        """How many of the first features a table without names holds: the models' own at least."""
        return min(max(table.width, self.n_read), len(self.names))

    def read_values(self, table: Table, features: np.ndarray, positions: np.ndarray) -> Columns:
        """Columns of values for `features`, ready for `encode_numbers`. None may be unknown."""
        own = [self.features[index] for index in features.tolist()]
        columns = read_table(table, own, strict=True, positions=positions)
        for column in _large_integers(columns, own, *columns.extent()):
            for value in table.distinct(positions[column]):
                as_number(value, own[column].name)
        return columns

    def _code_or_number(self, index: int, value: Any) -> float:
        feature = self.features[index]
        if is_missing(value):
            return math.nan
        if feature.categories is None:
            return as_number(value, feature.name)
        codes = self._codes[index]
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, Hashable) or value not in codes:
            hint = _hint(value, feature.categories, "labels")
            raise InputError(f"Unknown label {value!r} for feature {feature.name!r}. {hint}")
        if is_blurred(value) and not any(map(is_blurred, feature.categories)):
            raise InputError(
                f"The float {value!r} is too large to tell the labels of {feature.name!r} apart. "
                "Pass an int."
            )
        return codes[value]

    @cached_property
    def _recoding(self) -> "_Recoding":
        is_single, (low, high) = self.has_dtype("float32"), _holes(self.features)
        return _Recoding(is_single | (low <= high), is_single, low, high)

    def has_dtype(self, kind: str) -> np.ndarray:
        """Which features are "integer", "boolean" or "float32" columns of `data`."""
        flags = np.zeros(len(self.features), bool)
        if self.table is not None:
            flags[: self.width] = getattr(self.table, kind)
        return flags

    def ranks(self, index: int) -> np.ndarray | None:
        """Each label's place, by code, if the feature is an ordered category in `data`."""
        if (
            self.data is None
            or self.table is None
            or not self.table.present[index : index + 1].any()
        ):
            return None
        dtype = self.data.column(self.table.positions[index]).dtype
        if not getattr(dtype, "ordered", False):
            return None
        return dtype.categories.get_indexer(self.features[index].categories)

    def observed(self, features: np.ndarray, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Some encoded columns of `data`, shape (rows, features); NaN where it has no value."""
        if self.table is None:
            return np.empty((0, len(features)))
        index = rows if isinstance(rows, slice) else rows[:, None]
        picked = self.table.values[index, np.minimum(features, self.width - 1)]
        values = self.table._replace(values=picked).dense()
        values[:, features >= self.width] = np.nan
        return values

    def in_order(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        """An encoded column of `data` in rising order, and the row of each value."""

        def compute() -> tuple[np.ndarray, np.ndarray]:
            values = self.observed(np.array([feature]))[:, 0]
            order = values.argsort()
            return values[order], order

        return self.once(("in order", min(feature, self.width)), compute)

    def distinct_rows(self, features: np.ndarray) -> np.ndarray:
        """One row of `data` for each combination of values that some features have there."""

        def compute() -> np.ndarray:
            values = np.nan_to_num(self.observed(features), nan=np.inf)
            order = np.lexsort(values.T)
            return order[np.r_[True, (values[order[1:]] != values[order[:-1]]).any(axis=1)]]

        return self.once(("distinct", *np.minimum(features, self.width).tolist()), compute)

    @cached_property
    def extent(self) -> np.ndarray:
        """Each feature's least and greatest finite value in `data`, or infinities."""
        extent = np.full((2, len(self.features)), np.nan)
        if self.table is not None:
            extent[:, : self.width] = self.once("extent", self._find_extent)
        return np.where(np.isnan(extent), [[-np.inf], [np.inf]], extent)

    def _find_extent(self) -> np.ndarray:
        assert self.table is not None
        ends = np.array(self.table.extent())
        for index in _large_integers(self.table, self.features, *ends):
            if self.data is not None:
                values = self.data.distinct(self.table.positions[index])
                ends[:, index] = inner_ends(values, self.names[index])
        return ends

    def summary(self, compute: Callable[[np.ndarray], Any], features: np.ndarray) -> np.ndarray:
        """One of the `summaries` for some features; 0 for those that `data` lacks."""
        if self.table is None:
            return np.zeros(len(features))
        known = self.once(compute, lambda: np.append(np.full(self.width, np.nan), 0.0))
        features = np.minimum(features, self.width)
        new, step = features[np.isnan(known[features])], max(_BLOCK // self.table.n_rows, 1)
        for start in range(0, len(new), step):
            block = new[start : start + step]
            known[block] = compute(self.observed(block))
        return known[features]

    def typical(self, features: np.ndarray) -> np.ndarray:
        """The median of some features in `data`, or a category's mode; 0 where there is none."""
        values = np.zeros(len(features))
        if (table := self.table) is None:
            return values
        # Most columns of a wide table are mostly 0, and then need no sorting.
        is_zero = self.once("zeros", lambda: summaries.is_mostly_zero(table.values))
        places = np.flatnonzero(features < self.width)
        places = places[~is_zero[features[places]]]
        is_label = np.array([index in self._codes for index in features[places].tolist()], bool)
        for compute, own in (summaries.median, ~is_label), (summaries.mode, is_label):
            values[places[own]] = self.summary(compute, features[places[own]])
        return values

    @cached_property
    def _codes(self) -> dict[int, dict[Hashable, float]]:
        return {
            index: {label: float(code) for code, label in enumerate(feature.categories)}
            for index, feature in enumerate(self.features)
            if feature.categories is not None
        }

    def _add(self, feature: Feature) -> None:
        self._positions[feature.name] = len(self.features)
        self.features.append(feature)

    def _match(self, name: Any) -> int | None:
        """LightGBM writes a name's spaces as underscores, so either spelling stands for both."""
        if not isinstance(name, str) or not re.search(r"[\s_]", name):
            return None
        return self._spellings.get(_underscored(name))

    @cached_property
    def _spellings(self) -> dict[str, int]:
        return {_underscored(n): i for n, i in self._positions.items() if isinstance(n, str)}

    def _merge(self, model: Any, features: tuple[Feature, ...]) -> None:
        if _is_unnamed(features) != _is_unnamed(self.features):
            raise InputError(
                f"Models are matched by feature name, but only one of {type(model).__name__} and "
                f"{type(self.models[0][0]).__name__} has names. Fit both on frames, or both on "
                "arrays with the same columns."
            )
        own = {feature.name for feature in features}
        for feature in features:
            index = self._positions.get(feature.name)
            if index is None:
                index = self._match(feature.name)
                if index is None or self.features[index].name in own:
                    self._add(feature)
                    continue
            self.features[index] = _common(self.features[index], feature)
        vars(self).pop("_spellings", None)


class _Recoding(NamedTuple):
    """How the numbers that the user gives are changed; all fields have shape (features,)."""

    applies: np.ndarray
    is_single: np.ndarray
    hole_low: np.ndarray  # the numbers that stand for missing, or NaN
    hole_high: np.ndarray


def _holes(features: Sequence[Feature]) -> np.ndarray:
    if not any(map(attrgetter("hole"), features)):
        return np.full((2, len(features)), np.nan)
    return np.array([feature.hole or (np.nan, np.nan) for feature in features]).T


def _large_integers(
    columns: Columns, features: Sequence[Feature], low: np.ndarray, high: np.ndarray
) -> list[int]:
    """The numeric columns, with these ends, in which float64 may have rounded an integer."""
    large = np.flatnonzero(columns.integer & (np.maximum(-low, high) >= EXACT_INTEGERS))
    return [index for index in large.tolist() if not features[index].dropped]


def _without_sentinels(table: Columns, features: Sequence[Feature]) -> Columns:
    """The table with NaN for the numbers that stand for missing."""
    low, high = _holes(features)
    if np.isnan(low).all():
        return table
    values = numbers = table.values.astype(np.float64)
    if not isinstance(values, np.ndarray):
        numbers, counts = values.data, np.diff(values.indptr)
        low, high = low.repeat(counts), high.repeat(counts)
    numbers[(low <= numbers) & (numbers <= high)] = np.nan
    return table._replace(values=values)


def _common(first: Feature, second: Feature) -> Feature:
    """The inputs that two models both accept."""
    if first == second:
        return first
    if (first.categories is None) != (second.categories is None):
        raise InputError(
            f"Feature {first.name!r} is a category in one model and a number in another. "
            "Fit both models with the same dtype for it."
        )
    if first.hole and second.hole and first.sentinel != second.sentinel:
        raise InputError(
            f"The models use different values for a missing {first.name!r}: {first.sentinel} and "
            f"{second.sentinel}. Fit both with the same one, or with NaN."
        )
    categories = first.categories
    if categories is not None:
        shared = set(second.categories or ())
        if not shared.intersection(categories):
            raise InputError(
                f"The models have no label of {first.name!r} in common. Pass `data`, if one of "
                "them knows its categories by code only."
            )
        categories = tuple(label for label in categories if label in shared)
    marked = first if first.hole else second
    return first._replace(
        categories=categories,
        accepts_missing=first.accepts_missing and second.accepts_missing,
        low=max(first.low, second.low),
        high=min(first.high, second.high),
        sentinel=marked.sentinel,
        hole=marked.hole,
        dropped=first.dropped and second.dropped,
        absent_is_missing=first.absent_is_missing or second.absent_is_missing,
        unseen=tuple(x for x in categories or () if x in first.unseen or x in second.unseen),
    )


def _is_unnamed(features: Sequence[Feature]) -> bool:
    return isinstance(features[0].name, Integral)


def _underscored(name: str) -> str:
    return re.sub(r"\s", "_", name)


def _hint(key: Any, known: Sequence[Any], noun: str) -> str:
    by_text = {str(name).lower(): name for name in known}
    if close := difflib.get_close_matches(str(key).lower(), by_text, n=1):
        return f"Did you mean {by_text[close[0]]!r}?"
    return f"The {noun} are {listing(known)}."
