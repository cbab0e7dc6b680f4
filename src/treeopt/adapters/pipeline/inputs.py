"""A pipeline's input features, and rows of them that show what its steps do."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from treeopt.adapters.pipeline.tabulating import Tabulation, needs_data
from treeopt.adapters.pipeline.tracing import Column, InputColumn, Sample, Tracer
from treeopt.adapters.reading import Given, fitted_names
from treeopt.errors import UnsupportedModelError
from treeopt.model.columns import read_table
from treeopt.model.ensemble import Ensemble
from treeopt.model.feature import Feature
from treeopt.model.form import Form, wide_integer_dtype
from treeopt.model.labels import EXACT_INTEGERS, sorted_labels, whole_numbers
from treeopt.model.table import Table


class Inputs:
    """A pipeline's features as far as they are known, and a way to run rows of them through it.

    `columns` are those that the last step sees. Each is a function of one input column, and
    `sources` tells what the steps do with each of those.
    """

    def __init__(self, steps: list[tuple[str, Any]], first: Any, given: Given) -> None:
        """`first` is the first step that may change the columns. If it lacks them, `data` tells."""
        table = given.table
        self._steps, self._table, self._named = steps, table, given.labels
        if hasattr(first, "n_features_in_"):
            self._stored, width = fitted_names(first), first.n_features_in_
        elif table is None:
            raise needs_data(first, steps[0][0])
        else:
            self._stored, width = tuple(table.names or ()) or None, table.width
        self._names = self._stored or range(width)
        self._positions = [] if table is None else table.locate(self._names).tolist()
        self.sources = [InputColumn() for _ in range(width)]
        self.columns = list(map(Column, range(width)))
        self.features: list[Feature] = []
        tracer = Tracer(self.sources, self._tabulate)
        self.columns = tracer.steps(steps, self.columns, self._sample, "")
        self.describe()

    def _tabulate(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        if self._table is None or self._table.sparse:
            raise needs_data(step, place)
        return Tabulation(self, step, columns, sample, place).outputs()

    def describe(self) -> bool:
        """Set the features and their form from the steps traced so far. Are any labels new?"""
        before, used = [f.categories for f in self.features], {c.source for c in self.columns}
        self.features = [
            Feature(
                name, self._labels(index, source), source.accepts_missing, dropped=index not in used
            )
            for index, (name, source) in enumerate(zip(self._names, self.sources, strict=True))
        ]
        none = frozenset(i for i, source in enumerate(self.sources) if source.missing_is_none)
        objects = frozenset(i for i, source in enumerate(self.sources) if source.holds_objects)
        self.form = Form(self._stored, none=none, objects=objects)
        # A number that the steps take: any is a valid category code, and logs need a positive one.
        self.usual = np.ones(len(self.features))
        self.usual[[column.source for column in self.columns if column.path]] = 0.5
        if self._table is not None:
            self._follow(self._table)
        return before != [feature.categories for feature in self.features]

    def take_as_labels(self, index: int) -> None:
        """Note that a step encodes an input, whose labels only the data tells."""
        source = self.sources[index]
        source.labels |= dict.fromkeys(self._in_data(index))
        source.is_encoded = True

    def codes(self, index: int, named: bool) -> list[int]:
        """The codes of an input's labels that only the user has named, or else of the others."""
        only_named = set(self._named.get(index, ())).difference(self._in_data(index))
        labels = enumerate(self.features[index].categories or ())
        return [code for code, label in labels if (label in only_named) == named]

    def encoded_data(self, most: int) -> np.ndarray:
        """Evenly spaced rows of the data."""
        columns = read_table(self._table, self.features)
        return columns.dense(rows=slice(None, None, -(-columns.n_rows // most)))

    def _follow(self, table: Table) -> None:
        """Take the form of the rows, and a valid number for each feature, from the data."""
        category = {
            index: tuple(dict.fromkeys([*self._in_data(index), *(feature.categories or ())]))
            for index, (feature, at) in enumerate(zip(self.features, self._positions, strict=True))
            if table.categories(at) is not None and self._keeps_category(index)
        }
        places = enumerate(self._positions)
        fills = {index: table.sparse_fills[at] for index, at in places if at in table.sparse_fills}
        form = self.form.with_dtypes(table, self._positions)
        self.form = form._replace(sparse=table.sparse, category=category, fills=fills)
        highest = read_table(table, self.features).extent()[1]
        self.usual = np.where(np.isnan(highest), self.usual, highest)

    def _keeps_category(self, index: int) -> bool:
        """A category dtype turns None into NaN, and beside a NaN its integers into floats."""
        labels = whole_numbers(self.sources[index].labels)
        return index not in self.form.none and all(abs(x) <= EXACT_INTEGERS for x in labels)

    def _labels(self, index: int, source: InputColumn) -> tuple[Hashable, ...] | None:
        """A feature's labels, as far as the steps before the last tell; None for a number."""
        named = self._named.get(index, ())
        if not source.is_encoded:
            is_text = self._table is not None and self._table.holds_labels(self._positions[index])
            return tuple(dict.fromkeys([*self._in_data(index), *named])) if is_text else None
        marker = [] if source.marker in (None, *source.labels) else [source.marker]
        unseen = named if source.accepts_unseen else ()
        known = self._without_fill(index, tuple(source.labels))
        return tuple(dict.fromkeys([*known, *marker, *unseen]))

    def _without_fill(self, index: int, labels: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
        """An imputer's constant is a later step's name for missing, unless the data has it too."""
        fill = self.sources[index].fill
        if fill not in labels or len(labels) == 1:
            return labels
        is_made_up = (
            isinstance(fill, str) if self._table is None else fill not in self._in_data(index)
        )
        return tuple(label for label in labels if not (is_made_up and label == fill))

    def _in_data(self, index: int) -> tuple[Hashable, ...]:
        return () if self._table is None else self._table.labels(self._positions[index])

    def for_last(self, rows: Table | None) -> Given:
        """Transformed rows, with the user's labels for the columns that pass through unchanged."""
        passed = {i: c.source for i, c in enumerate(self.columns) if not (c.path or c.discrete)}
        return Given(rows, {i: self._named[s] for i, s in passed.items() if s in self._named})

    def adopt_labels(self, inner: Ensemble, place: str) -> bool:
        """Give their labels to inputs that reach the last step as categories. Are there any?"""
        category, found = dict(self.form.category), False
        for index, (column, seen) in enumerate(zip(self.columns, inner.features, strict=True)):
            source, own = column.source, self.features[column.source]
            found |= seen.categories is not None
            if seen.categories is None or self.sources[source].is_encoded:
                continue
            if column.path or (column.discrete and self.sources[source].binnings):
                raise UnsupportedModelError(
                    f"{place.capitalize()} takes {own.name!r} as categorical after it has been "
                    "transformed as a number. Pass it through unchanged, or leave it numeric."
                )
            if column.discrete:  # an indicator of missing values
                continue
            labels = seen.categories
            if index in inner.form.category:  # the last step wants the dtype that it was fitted on
                category[source] = inner.form.category[index]
            elif own.categories is None:  # whole numbers that it takes as labels
                labels = sorted_labels({*self._in_data(source), *labels})
            elif source in category:
                category[source] = labels
            self.features[source] = own._replace(categories=self._without_fill(source, labels))
        self.form = self.form._replace(category=category)
        return found

    def rows(self, numbers: dict[int, np.ndarray] | None = None) -> np.ndarray:
        """Encoded rows that count through each feature's labels or given numbers, and then NaN."""
        values = {
            index: np.arange(len(feature.categories)) if feature.categories else np.array([np.nan])
            for index, feature in enumerate(self.features)
            if feature.categories is not None
        }
        values |= numbers or {}
        rows = np.tile(self.usual, (max(map(len, values.values()), default=1), 1))
        for index, own in values.items():
            rows[:, index] = np.resize(own, len(rows))
        takes_missing = [feature.accepts_missing for feature in self.features]
        rows = np.vstack([rows, np.where(takes_missing, np.nan, rows[0])])
        narrow = self.form.float32_columns()
        rows[:, narrow] = rows[:, narrow].astype(np.float32)
        return rows

    def transformed_rows(self) -> Table:
        """What the last step sees for `rows`."""
        if (dtype := wide_integer_dtype(self._table)) is None:
            return self.transform(self.rows())
        # LightGBM minds whether it gets an integer array, which cannot hold the row of NaN.
        return self.transform(self.rows()[:-1], self.form._replace(array_dtype=dtype))

    def _sample(self, encoded: np.ndarray | None = None) -> Any:
        return self.form.build(self.rows()[:1] if encoded is None else encoded, self.features)

    def transform(self, encoded: np.ndarray, form: Form | None = None) -> Table:
        rows = (form or self.form).build(encoded, self.features)
        for name, step in self._steps:
            try:
                rows = step.transform(rows)
            except (TypeError, ValueError) as error:
                hint = " Pass the training rows as `data`." if self._table is None else ""
                raise UnsupportedModelError(
                    f"The pipeline's step {name!r} failed on rows made to probe it: {error}{hint}"
                ) from error
        return Table(rows, "the last step's input")
