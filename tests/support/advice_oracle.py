"""Counterfactuals by trying every allowed input with the model's own `predict`."""

import functools

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from support.models import every_row, small_model

LIBRARIES = ["sklearn", "xgboost", "lightgbm", "catboost"]
KINDS = ["oak", "ash", "yew", "elm"]
KIND = pd.CategoricalDtype(KINDS, ordered=True)
GRID = {"age": range(6), "debt": range(5), "rate": np.arange(4) / 2, "kind": KINDS}
RANGES = {"age": 5.0, "debt": 4.0, "rate": 1.5}
_SETTINGS = {
    "lightgbm": {"min_child_samples": 5, "min_data_per_group": 5, "learning_rate": 0.3},
    "catboost": {"cat_features": ["kind"], "one_hot_max_size": 4, "learning_rate": 0.5},
}


@functools.cache
def fitted(library, n_classes):
    """A small classifier and its data, in which `rate` may be missing."""
    rng = np.random.default_rng(n_classes)
    data = pd.DataFrame({name: rng.choice(values, 300) for name, values in GRID.items()})
    score = data.age / 2 - data.debt * (data.rate - 0.5) + data.kind.isin(["ash", "oak"])
    score += rng.normal(0, 0.6, len(data))
    labels = pd.qcut(score, n_classes, labels=False).to_numpy()
    data.loc[rng.random(len(data)) < 0.1, "rate"] = np.nan
    data = data.astype({"kind": KIND})
    if library == "sklearn":
        steps = (OneHotEncoder(), ["kind"]), (StandardScaler(), ["age", "debt", "rate"])
        model = make_pipeline(make_column_transformer(*steps), small_model("forest", 8, 3, True))
    else:
        model = small_model(library, 8, 3, True, **_SETTINGS.get(library, {}))
    return model.fit(data, labels), data


def labels_of(model, inputs):
    return np.ravel(model.predict(inputs[list(GRID)]))


def allowed_inputs(row, options):
    """All that a row may become: its own values, and those of the grid within the limits."""
    choices = {}
    for name, grid in GRID.items():
        own, values = row[name], list(grid)
        place = KINDS.index if name == "kind" else float
        if isinstance(bound := options.get("bounds", {}).get(name), tuple):
            values = [value for value in values if bound[0] <= value <= bound[1]]
        elif bound is not None:
            values = [value for value in values if value in bound]
        values += [np.nan] * (name in options.get("allow_missing", ()))
        if name in options.get("immutable", ()):
            values = []
        if name in options.get("increase", ()):
            values = [value for value in values if place(value) > place(own)]
        if name in options.get("decrease", ()):
            values = [value for value in values if place(value) < place(own)]
        fixed = options.get("fixed", {})
        choices[name] = [fixed[name]] if name in fixed else [own, *values]
    return every_row(choices).astype(dict.fromkeys(RANGES, float) | {"kind": KIND})


def changes(row, inputs):
    """The size of each feature's change, before weights; shape (inputs, features)."""
    sizes = []
    for name in GRID:
        new = inputs[name].to_numpy(float if name in RANGES else object)
        is_same = (new == row[name]) | (pd.isna(new) & pd.isna(row[name]))
        size = np.abs(new - row[name]) / RANGES[name] if name in RANGES else np.ones(len(new))
        sizes.append(np.where(is_same, 0.0, np.nan_to_num(size, nan=1.0)))
    return np.column_stack(sizes)


def distances(row, inputs, norm, weights):
    sizes = changes(row, inputs)
    sizes = (sizes > 0 if norm == 0 else sizes) * [weights.get(name, 1.0) for name in GRID]
    return sizes.sum(axis=1) if norm == 0 else np.linalg.norm(sizes, float(norm), axis=1)
