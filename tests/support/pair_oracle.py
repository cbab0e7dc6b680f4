"""Small models of every library on a grid, where `predict` on all the points is the whole truth."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from support.models import every_row, predicted, small_model
from support.seeds import seed_count

SEEDS = seed_count(1)
LIBRARIES = ["xgboost", "lightgbm", "catboost", "sklearn"]
SIZES = ["S", "M", "L", "XL"]  # in their order, which is not that of the alphabet
SHAPE = (6, 5, 3, len(SIZES))
POINTS = every_row({"a": range(6), "b": range(5), "c": range(3), "size": SIZES})
POINTS["size"] = pd.Categorical(POINTS["size"], SIZES, ordered=True)


class Case(NamedTuple):
    """Its `data` holds every one of `POINTS`, and allows no other input."""

    model: Any
    data: pd.DataFrame
    output: dict

    def predict(self, rows, raw=False):
        """The prediction for the last class, if there are classes."""
        model, library = self.model, type(self.model).__module__.partition(".")[0]
        if raw and library in _RAW:
            scores = model.predict(rows, **_RAW[library])
        elif raw and hasattr(model, "decision_function"):
            scores = model.decision_function(rows)
        else:
            return predicted(model, rows)
        return np.asarray(scores, float).reshape(len(rows), -1)[:, -1]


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
    if library == "forest":
        encoder = make_column_transformer((OneHotEncoder(), ["size"]), remainder="passthrough")
        return make_pipeline(encoder, small_model(library, rounds, None, is_classifier, seed))
    settings = {
        "lightgbm": {"cat_smooth": 0, "objective": "poisson" if kind == "count" else None},
        "catboost": {"cat_features": ["size"], "one_hot_max_size": 4},
    }.get(library, {})
    library = "histogram" if library == "sklearn" else library
    return small_model(library, rounds, 4, is_classifier, seed, learning_rate=0.5, **settings)
