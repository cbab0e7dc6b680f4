"""Reading a Pipeline as trees on its own input columns.

`tracing` finds the input behind each column that the last step sees. `inputs` runs the real
transform on a few rows that hold every label and bin, and `carrying` moves the splits back.
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from treeopt.adapters import thresholds
from treeopt.adapters.pipeline.arithmetic import Arithmetic, count_arithmetic
from treeopt.adapters.pipeline.carrying import bin_edges, carry_back, input_ranges
from treeopt.adapters.pipeline.inputs import Inputs
from treeopt.adapters.pipeline.tracing import Column, is_skipped
from treeopt.adapters.predicting import no_warnings
from treeopt.adapters.reading import (
    Given,
    Reading,
    accepts_missing,
    public_method,
    refuse_stored_zeros,
    unfitted,
)
from treeopt.adapters.registry import is_sklearn, read_member
from treeopt.errors import UnsupportedModelError
from treeopt.model.columns import read_table
from treeopt.model.ensemble import Ensemble
from treeopt.model.feature import Feature
from treeopt.model.table import Table


def read_pipeline(model: Any, given: Given) -> Reading:
    *steps, (name, last) = model.steps
    steps = [(name, step) for name, step in steps if not is_skipped(step)]
    place = f"the pipeline's step {name!r}"
    if not steps:
        return read_member(last, given, place)
    # A step that learns nothing needs no fitting, and leaves the columns as they are.
    fitted = [step for _, step in model.steps if hasattr(step, "n_features_in_")]
    if not fitted:
        raise unfitted(model)
    if count := count_arithmetic(steps):
        return _read_after_arithmetic(model, steps[:count], [*steps[count:], (name, last)], given)
    first = fitted[0] if is_sklearn(steps[0][1]) else steps[0][1]
    with no_warnings():
        inputs = Inputs(steps, first, given)
        inner = _read_last(inputs, last, place, has_data=given.table is not None)
        if inner.ensemble.form.sparse and given.table is not None:
            refuse_stored_zeros(given.table, "a pipeline")
        ensemble = _on_inputs(inputs, inner)
    return _as_pipeline(model, inner, ensemble)


def _as_pipeline(model: Any, inner: Reading, ensemble: Ensemble) -> Reading:
    predict = model.score_samples if hasattr(model, "score_samples") else public_method(model)
    return inner._replace(ensemble=ensemble, predict=predict, takes_array=False)


def _read_after_arithmetic(model: Any, first: list[Any], later: list[Any], given: Given) -> Reading:
    rest = copy.copy(model)
    rest.steps = later
    with no_warnings():
        arithmetic = Arithmetic(first, given)
        inner = read_pipeline(rest, arithmetic.given_after())
    return _as_pipeline(model, inner, arithmetic.before(inner.ensemble))


def _read_last(inputs: Inputs, last: Any, place: str, has_data: bool) -> Reading:
    """Read the last step, with transformed rows as its data wherever it needs those."""
    rows = inputs.transformed_rows()
    # Without data, a column that passes through as a category is still a mere number in the rows.
    is_usable = has_data or rows.sparse or all(c.discrete or c.path for c in inputs.columns)
    inner = read_member(last, inputs.for_last(rows if is_usable else None), place)
    if len(inner.ensemble.features) != len(inputs.columns):
        raise UnsupportedModelError(
            f"treeopt expected the pipeline to make {len(inputs.columns)} columns, but {place} "
            f"takes {len(inner.ensemble.features)}."
        )
    if inputs.adopt_labels(inner.ensemble, place):
        inner = read_member(last, inputs.for_last(inputs.transformed_rows()), place)
    return inner


def _on_inputs(inputs: Inputs, last: Reading) -> Ensemble:
    """The last step's ensemble, restated on the pipeline's inputs."""
    inner, features, sources = last.ensemble, inputs.features, inputs.sources
    # A column is read off the probe rows if its source has labels, whatever happens to them.
    columns = [
        column._replace(discrete=True) if features[column.source].categories else column
        for column in inputs.columns
    ]
    low, high = input_ranges(columns, inner.features, len(features))
    inputs.usual = np.clip(inputs.usual, low, high)
    narrow = set(inputs.form.float32_columns())
    # The numbers that an imputer takes for missing, as a range for each input that has one.
    markers = {
        index: thresholds.rounding_to(source.marker) if index in narrow else (source.marker,) * 2
        for index, source in enumerate(sources)
        if source.marker is not None and features[index].categories is None
    }
    binned = {c.source for c in columns if c.discrete and not features[c.source].categories}
    edges = bin_edges({i: sources[i] for i in binned | markers.keys()}, markers, low, high)
    rows = inputs.rows({i: _within(own, low[i], high[i]) for i, own in edges.items() if len(own)})
    transformed = inputs.transform(rows)
    seen = read_table(transformed, inner.features).dense()
    _follow_missing(features, columns, last, transformed, seen[-1])
    ranges = zip(features, low.tolist(), high.tolist(), strict=True)
    result = tuple(feature._replace(low=least, high=most) for feature, least, most in ranges)
    trees = carry_back(inner.trees, columns, result, seen, edges, markers)
    form = inputs.form
    if inner.form.array_dtype.kind in "iu":
        form = form._replace(array_dtype=inner.form.array_dtype)
    return replace(inner, features=result, trees=trees, form=form)


def _follow_missing(
    features: list[Feature], columns: list[Column], last: Reading, rows: Table, seen: np.ndarray
) -> None:
    """Mark in place which inputs may be missing, and which number stands for that.

    The last of the transformed `rows` comes from missing inputs, and `seen` is that row encoded.
    """
    # scikit-learn's trees take NaN in dense input only.
    takes_nan = not rows.sparse or accepts_missing(last.predict, len(columns), sparse=True)
    for index, (column, own) in enumerate(zip(columns, last.ensemble.features, strict=True)):
        feature = features[column.source]
        if np.isnan(seen[index]):
            # A label that the last step lacks is encoded as NaN too, but need not act like it.
            is_missing = pd.isna(np.array(rows.column(index))[-1])
            if not (is_missing and own.accepts_missing and takes_nan):
                feature = feature._replace(accepts_missing=False)
        if own.sentinel is not None and not (column.discrete or column.path) and column.holds_nan:
            feature = feature._replace(sentinel=own.sentinel, hole=own.hole)
        features[column.source] = feature


def _within(edges: np.ndarray, low: float, high: float) -> np.ndarray:
    """A number within each of the bins that end at `edges`, and within the one beyond."""
    reach = 1 + np.abs(edges).max()
    ends = np.clip([edges[0] - reach, *edges, edges[-1] + reach], low, high)
    return np.maximum(ends[:-1] / 2 + ends[1:] / 2, [low, *np.nextafter(edges, np.inf)])
