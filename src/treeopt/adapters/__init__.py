"""Readers that turn each library's fitted models into an `Ensemble`.

`registry` picks a model's reader, which returns a `Reading` (see `reading`). `read` gives that the
names of the user's table, and wraps the model's own methods for checking answers (`predicting`).
"""

import difflib
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from treeopt.adapters.predicting import Predictor, library_errors
from treeopt.adapters.probe import check_reading
from treeopt.adapters.reading import NOT_STORED, Given, Reading
from treeopt.adapters.registry import read_model
from treeopt.adapters.rounding import sum_rounding
from treeopt.errors import InputError, UnsupportedModelError
from treeopt.model.ensemble import Ensemble
from treeopt.model.feature import Feature
from treeopt.model.labels import listing
from treeopt.model.table import Table, as_table

__all__ = ["NOT_STORED", "Fitted", "read"]

Labels = Mapping[int, Sequence[Hashable]]  # by the index of a model's column


class Fitted(NamedTuple):
    """An ensemble, with the way back to the model that it was read from."""

    ensemble: Ensemble
    to_input: Callable[[np.ndarray], Any]  # encoded rows, in the form that the model takes
    predict: Callable[[np.ndarray], np.ndarray]  # the model's own (rows, outputs) for encoded rows
    rounding: float  # how far the model's own arithmetic can move a score from its float64 sum
    relative_rounding: float  # the same, as a share of |base| + the sum of |leaves reached|
    decide: Callable[[np.ndarray], np.ndarray]  # a classifier's own class index for encoded rows


def read(
    model: Any, data: Any = None, more_labels: Callable[[Fitted], Labels] | None = None
) -> Fitted:
    """Read a fitted model or an `Ensemble`; `data` is the user's argument, or a `Table` of it.

    `more_labels` tells which labels the user names that a first reading lacks. Those that the
    model accepts join their features.
    """
    table = as_table(data)
    if isinstance(model, Ensemble):
        return _fitted(model, Reading(model, sum_rounding(model.trees, model.base), None), table)
    fitted = _read(model, Given(table))
    if all(feature.categories is None for feature in fitted.ensemble.features):
        return fitted
    labels = more_labels(fitted) if more_labels else {}
    features = enumerate(fitted.ensemble.features)
    if unlabelled := [
        f.name for i, f in features if f.categories == NOT_STORED and i not in labels
    ]:
        raise InputError(
            f"CatBoost does not store the labels of {listing(unlabelled)}. Pass the training rows "
            "as `data`, or list the labels in `bounds`."
        )
    return _with_unseen(fitted, _read(model, Given(table, labels))) if labels else fitted


def _read(model: Any, given: Given) -> Fitted:
    with library_errors(f"treeopt could not read this {type(model).__name__}"):
        reading = read_model(model, given)
    if not math.isfinite(reading.rounding.absolute):
        raise UnsupportedModelError(
            f"This {type(model).__name__} has a leaf or an intercept that is not a finite number. "
            "Refit it on finite targets that its objective allows."
        )
    return _fitted(model, reading, given.table)


def _fitted(model: Any, reading: Reading, table: Table | None) -> Fitted:
    ensemble = reading.ensemble if table is None else _spelled_as(table, reading.ensemble)
    predictor = Predictor(model, ensemble, reading.predict, reading.takes_array)
    return Fitted(
        ensemble, ensemble.to_input, predictor.predict, *reading.rounding, predictor.decide
    )


def _with_unseen(first: Fitted, second: Fitted) -> Fitted:
    """The second reading, with the labels marked that it adds, once it has passed a probe."""
    features = list(second.ensemble.features)
    for index, old in enumerate(first.ensemble.features):
        if old.categories not in (None, NOT_STORED):
            known = set(old.categories or ())
            unseen = tuple(x for x in features[index].categories or () if x not in known)
            features[index] = features[index]._replace(unseen=unseen)
            _warn_of_typo(old, unseen)
    ensemble = replace(second.ensemble, features=tuple(features))
    check_reading(ensemble, second.predict, second.rounding)
    return second._replace(ensemble=ensemble)


def _warn_of_typo(feature: Feature, unseen: Sequence[Hashable]) -> None:
    """Labels with digits, such as "store 7", are alike by design, so only words are suspected."""
    words = [label for label in feature.categories or () if str(label).isalpha()]
    for label in unseen[:3]:
        if close := difflib.get_close_matches(str(label), map(str, words), n=1, cutoff=0.75):
            warnings.warn(
                f"{label!r} goes to the model as a new label of {feature.name!r}. Did you mean "
                f"{close[0]!r}?",
                stacklevel=2,
            )


def _spelled_as(table: Table, ensemble: Ensemble) -> Ensemble:
    """The ensemble with the table's names and dtypes."""
    features, form = ensemble.features, ensemble.form
    stored = [feature.name for feature in features]
    positions = table.locate(stored).tolist()
    own = None if table.is_positional else table.names
    names = stored if own is None else [own[position] for position in positions]
    if names != stored:
        features = tuple(Feature(name, *old[1:]) for name, old in zip(names, features, strict=True))
        if form.columns is not None and stored != list(range(len(stored))):
            form = form._replace(columns=tuple(names))
    form = form.with_dtypes(table, positions)
    return replace(ensemble, features=features, form=form)
