"""Small models of every library on a grid, where `predict` on all the points is the whole truth."""

import itertools
import os
from functools import cache
from typing import Any, NamedTuple

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

SEEDS = int(os.environ.get("TREEOPT_SEEDS", 1))
LIBRARIES = ["xgboost", "lightgbm", "catboost", "sklearn"]
SIZES = ["S", "M", "L", "XL"]  # in their order, which is not that of the alphabet
SHAPE = (6, 5, 3, len(SIZES))
POINTS = pd.DataFrame(
    itertools.product(*map(range, SHAPE[:3]), SIZES), columns=["a", "b", "c", "size"]
).astype({"size": pd.CategoricalDtype(SIZES, ordered=True)})


class Case(NamedTuple):
    """Its `data` holds every one of `POINTS`, and allows no other input."""

    model: Any
    data: pd.DataFrame
    output: dict

    def predict(self, rows, raw=False):
        """The prediction for the last class, if there are classes."""
        model, library = self.model, type(self.model).__module__.partition(".")[0]
        if raw and library in _RAW:
            predicted = model.predict(rows, **_RAW[library])
        elif raw and hasattr(model, "decision_function"):
            predicted = model.decision_function(rows)
        else:
            predicted = getattr(model, "predict_proba", model.predict)(rows)
        return np.asarray(predicted, float).reshape(len(rows), -1)[:, -1]


_RAW = {
    "xgboost": {"output_margin": True},
    "lightgbm": {"raw_score": True},
    "catboost": {"prediction_type": "RawFormulaVal"},
}


@cache
def fitted(library, kind, seed, rounds=6):
    """The target has interactions, and rises with c, so that some models are monotone in it."""
    random, (a, b, c, size) = np.random.default_rng(seed), np.indices(SHAPE).reshape(4, -1)
    y = random.normal(size=(6, 5))[a, b] + random.normal(size=(5, 4))[b, size] + 1.5 * (c - 1)
    y = {
        "number": y,
        "count": np.exp(y / 2),
        "binary": y > np.median(y),
        "multiclass": pd.qcut(y, 3, labels=False),
    }[kind]
    model = _model(library, kind, seed, rounds).fit(POINTS, y)
    return Case(model, POINTS, {"output": 2} if kind == "multiclass" else {})


def _model(library, kind, seed, rounds):
    is_classifier = kind in ("binary", "multiclass")
    boosting = {"max_depth": 4, "learning_rate": 0.5, "random_state": seed}
    match library:
        case "xgboost":
            model = xgboost.XGBClassifier if is_classifier else xgboost.XGBRegressor
            return model(n_estimators=rounds, enable_categorical=True, n_jobs=1, **boosting)
        case "lightgbm":
            model = lightgbm.LGBMClassifier if is_classifier else lightgbm.LGBMRegressor
            boosting |= {"min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 0}
            boosting |= {"objective": "poisson"} if kind == "count" else {}
            return model(n_estimators=rounds, verbose=-1, n_jobs=1, **boosting)
        case "catboost":
            model = catboost.CatBoostClassifier if is_classifier else catboost.CatBoostRegressor
            quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
            return model(rounds, cat_features=["size"], one_hot_max_size=4, **quiet, **boosting)
        case "sklearn":
            model = (HistGradientBoostingRegressor, HistGradientBoostingClassifier)[is_classifier]
            return model(max_iter=rounds, min_samples_leaf=3, **boosting)
    model = RandomForestClassifier if is_classifier else RandomForestRegressor
    encoder = make_column_transformer((OneHotEncoder(), ["size"]), remainder="passthrough")
    return make_pipeline(encoder, model(rounds, random_state=seed))
