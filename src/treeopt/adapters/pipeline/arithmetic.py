"""A pipeline whose first steps are functions that add or replace columns by arithmetic.

The functions are run on a table of expressions, so each column that they make comes out as its own
formula. Those columns become the model's derived features.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from treeopt.adapters.pipeline.monotone import direction_of
from treeopt.adapters.pipeline.tracing import FUNCTION, refusal
from treeopt.adapters.reading import Given, fitted_names
from treeopt.adapters.registry import kind_of
from treeopt.adapters.rewiring import with_features
from treeopt.errors import InputError
from treeopt.expressions.algebra import Expression, FeatureExpression, as_operand
from treeopt.expressions.terms import Input, distinct
from treeopt.model.columns import read_table
from treeopt.model.ensemble import Derived, Ensemble
from treeopt.model.feature import Feature
from treeopt.model.form import Form
from treeopt.model.table import Table


def count_arithmetic(steps: Sequence[tuple[str, Any]]) -> int:
    """How many of the first steps are functions, up to the last that is no monotone map."""
    count = 0
    for place, (_, step) in enumerate(steps, 1):
        if kind_of(step, {FUNCTION: None}, ("transform",)) is None:
            break
        try:
            if step.func is not None:
                direction_of(step.func, step.kw_args, -np.inf, np.inf)
        except TypeError:
            count = place
    return count


class Arithmetic:
    """What some functions make of a pipeline's inputs."""

    def __init__(self, steps: Sequence[tuple[str, Any]], given: Given) -> None:
        self._steps, self._given, first = steps, given, steps[0][1]
        self._stored = fitted_names(first)
        self._names = list(self._stored or range(first.n_features_in_))
        # The second row is there to show any function that mixes rows, as a mean does.
        rows = np.empty((2, len(self._names)), object)
        for row, column in np.ndindex(rows.shape):
            rows[row, column] = FeatureExpression(_OTHER_ROW if row else column)
        table = self._as_table(rows)
        for name, step in steps:
            try:
                table = _applied(step, table)
                self._columns, second = (
                    [*map(as_operand, row)] for row in np.asarray(table, object)
                )
            except Exception as error:
                raise refusal(step, name, _NO_ARITHMETIC.format(error)) from None
            first_row, second_row = (
                {t for own in row for t in own.leaves()} for row in (self._columns, second)
            )
            if Input(_OTHER_ROW) in first_row or second_row - {Input(_OTHER_ROW)}:
                raise refusal(step, name, "it mixes the values of different rows")
        self._made = list(getattr(table, "columns", [None] * len(self._columns)))
        # The input that each column passes on as it is, or None.
        self._passed: list[Any] = [getattr(own, "name", None) for own in self._columns]
        self._check_on_numbers()

    def _check_on_numbers(self) -> None:
        """Some methods, such as `round` and `fillna`, leave a table of expressions as it is."""
        count, (name, step) = len(self._names), self._steps[-1]
        rows = np.random.default_rng(0).lognormal(0.0, 2.0, (_PROBES, count))
        if not self._agrees(rows * np.where(np.arange(_PROBES) % 4, 1.0, -1.0)[:, None]).all():
            raise refusal(
                step, name, _NO_ARITHMETIC.format("it treats numbers in a way of its own")
            )
        # An input may be missing only if that makes the columns that read it missing too.
        self._keeps_missing = self._agrees(np.where(np.eye(count), np.nan, rows[1]), True)

    def _agrees(self, rows: np.ndarray, counts_missing: bool = False) -> np.ndarray:
        """For each row, whether the functions give what the formulas do."""
        traced = np.column_stack([own.at(rows.T) for own in self._columns])
        table = self._as_table(rows.copy())
        try:
            for _, step in self._steps:
                table = _applied(step, table)
            is_same = np.isclose(np.asarray(table, float), traced, equal_nan=True)
        except Exception:
            return np.zeros(len(rows), bool)
        return (is_same | (~np.isfinite(traced) & (not counts_missing))).all(axis=1)

    def _as_table(self, rows: np.ndarray) -> Any:
        return pd.DataFrame(rows, columns=self._stored) if self._stored else rows

    def given_after(self) -> Given:
        """What the user has told, for the steps that follow."""
        table, labels = self._given
        pairs = enumerate(self._passed)
        labels = {column: labels[source] for column, source in pairs if source in labels}
        if table is None:
            return Given(None, labels)
        features = [own._replace(dropped=False) for own in self._plain_features()]
        form = Form(self._stored, category=self._categories())
        form = form.with_dtypes(table, table.locate(self._names).tolist())
        rows = form.build(read_table(table, features).dense(), features)
        for _, step in self._steps:
            rows = step.transform(rows)
        return Given(Table(rows, "the transformed data"), labels)

    def before(self, inner: Ensemble) -> Ensemble:
        """The later steps' ensemble, restated on the pipeline's inputs."""
        features, made = self._plain_features(), list[tuple[Feature, Expression, Hashable]]()
        for own, source, formula, name in zip(
            inner.features, self._passed, self._columns, self._made, strict=True
        ):
            if source is not None:
                is_dropped = own.dropped and features[source].dropped
                features[source] = own._replace(name=self._names[source], dropped=is_dropped)
            elif own.categories is not None:
                raise refusal(self._steps[-1][1], self._steps[-1][0], _ENCODED.format(own.name))
            else:
                made.append((own, formula, name))
        for own, formula, _ in made:
            for index in (term.name for term in formula.leaves()):  # type: ignore[union-attr]
                assert isinstance(index, int)
                part = features[index]
                if part.categories is not None:
                    raise InputError(
                        f"{part.name!r} holds labels, but the pipeline computes with it."
                    )
                accepts = part.accepts_missing and own.accepts_missing
                features[index] = part._replace(dropped=False, accepts_missing=accepts)
        for index in np.flatnonzero(~self._keeps_missing).tolist():
            features[index] = features[index]._replace(accepts_missing=False)
        derived = tuple(self._derived(*own) for own in made)
        names = distinct([str(own.feature.name) for own in derived])
        derived = tuple(
            d._replace(feature=d.feature._replace(name=n))
            for d, n in zip(derived, names, strict=True)
        )
        later = iter(range(len(features), len(features) + len(derived)))
        places = np.array([next(later) if source is None else source for source in self._passed])
        moved = {column: source for column, source in enumerate(self._passed) if source is not None}
        form = Form(
            self._stored,
            category={moved[c]: own for c, own in inner.form.category.items() if c in moved},
            none=frozenset(moved[c] for c in inner.form.none if c in moved),
            objects=frozenset(moved[c] for c in inner.form.objects if c in moved),
        )
        trees = with_features(inner.trees, places)
        return replace(inner, features=tuple(features), trees=trees, form=form, derived=derived)

    def _derived(self, own: Feature, formula: Expression, name: Hashable) -> Derived:
        """A column that replaces an input, or has no name, goes by its formula."""
        if name is None or name in self._names:
            name = str(formula.renamed(dict(enumerate(self._names))))
        return Derived(own._replace(name=name), formula)

    def _plain_features(self) -> list[Feature]:
        """The inputs as `data` has them. None counts as used yet."""
        table = self._given.table
        if table is None:
            return [Feature(name, dropped=True) for name in self._names]
        places = table.locate(self._names).tolist()
        labels = (table.labels(at) if table.holds_labels(at) else None for at in places)
        return [Feature(n, own, dropped=True) for n, own in zip(self._names, labels, strict=True)]

    def _categories(self) -> dict[int, Any]:
        table = self._given.table
        assert table is not None
        places = enumerate(table.locate(self._names).tolist())
        return {index: own for index, at in places if (own := table.categories(at)) is not None}


def _applied(step: Any, table: Any) -> Any:
    """A step's own `transform` would check the table for numbers."""
    table = np.asarray(table) if step.validate else table
    return step.func(table, **step.kw_args or {}) if step.func else table


_PROBES = 32
_OTHER_ROW = "another row"
_NO_ARITHMETIC = (
    "its function is neither a monotone map of each column nor arithmetic on columns ({}). Apply "
    "it before the pipeline, and state what you can of it in `derived`"
)
_ENCODED = "a later step takes its computed column {!r} as labels"
