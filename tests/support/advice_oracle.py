"""Counterfactuals by trying every allowed input with the model's own `predict`."""

import functools
import itertools

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

LIBRARIES = ["sklearn", "xgboost", "lightgbm", "catboost"]
KINDS = ["oak", "ash", "yew", "elm"]
KIND = pd.CategoricalDtype(KINDS, ordered=True)
GRID = {"age": range(6), "debt": range(5), "rate": np.arange(4) / 2, "kind": KINDS}
RANGES = {"age": 5.0, "debt": 4.0, "rate": 1.5}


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
    size = {"n_estimators": 8, "max_depth": 3, "random_state": 0}
    if library == "sklearn":
        steps = (OneHotEncoder(), ["kind"]), (StandardScaler(), ["age", "debt", "rate"])
        model = make_pipeline(make_column_transformer(*steps), RandomForestClassifier(**size))
    elif library == "xgboost":
        model = xgboost.XGBClassifier(**size, enable_categorical=True, n_jobs=1)
    elif library == "lightgbm":
        small = {"min_child_samples": 5, "min_data_per_group": 5, "learning_rate": 0.3}
        model = lightgbm.LGBMClassifier(**size, **small, n_jobs=1, verbose=-1)
    else:
        quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
        model = catboost.CatBoostClassifier(**size, **quiet, cat_features=["kind"])
        model.set_params(one_hot_max_size=4, learning_rate=0.5)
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
    inputs = pd.DataFrame(itertools.product(*choices.values()), columns=list(GRID))
    return inputs.astype(dict.fromkeys(RANGES, float) | {"kind": KIND})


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
