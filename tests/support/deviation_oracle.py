"""Small models whose worst case around every input is known from `predict` alone.

The training values are whole numbers, so the thresholds lie at whole and half numbers, but for the
libraries' rounding. Those numbers, their nearest neighbours and the ends of the deviations then
meet every stretch between two thresholds.
"""

import itertools
from functools import cache

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

VALUES = {"a": np.arange(1.0, 8), "b": np.arange(-2.0, 4), "c": np.arange(2.0, 7)}
POINTS = pd.DataFrame(itertools.product(*VALUES.values()), columns=list(VALUES))
REGRESSORS = ["xgboost", "lightgbm", "forest", "catboost", "poisson"]
CLASSIFIERS = ["binary", "multiclass", "votes"]


@cache
def fitted(kind, seed=0):
    random = np.random.default_rng(seed)
    target = random.normal(size=len(POINTS)) + np.sin(POINTS.a + seed) + 0.3 * POINTS.b
    small = {"n_estimators": 8, "max_depth": 3, "random_state": seed}
    alone = {**small, "n_jobs": 1}  # On so few rows, threads only cost time.
    light = {**alone, "min_child_samples": 3, "verbose": -1}
    thirds = pd.qcut(POINTS.a + POINTS.c + target, 3, labels=False)
    model, target = {
        "xgboost": (xgboost.XGBRegressor(**alone), target),
        "lightgbm": (lightgbm.LGBMRegressor(**light), target),
        "forest": (RandomForestRegressor(**small), target),
        "catboost": (
            catboost.CatBoostRegressor(
                **small, verbose=0, allow_writing_files=False, thread_count=1
            ),
            target,
        ),
        "poisson": (lightgbm.LGBMRegressor(**light, objective="poisson"), np.exp(target)),
        "binary": (xgboost.XGBClassifier(**alone), thirds > 0),
        "multiclass": (lightgbm.LGBMClassifier(**light | {"n_estimators": 3}), thirds),
        "votes": (RandomForestClassifier(4, max_depth=4, random_state=seed), thirds),
    }[kind]
    return model.fit(POINTS, target)


def predict(model, frame):
    """A regressor's prediction, or a classifier's probability of class 1."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(frame)[:, 1].astype(float)
    return model.predict(frame).astype(float)


def ends(x, tolerance):
    if isinstance(tolerance, str):
        share = float(tolerance[:-1]) / 100
        return np.sort([x * (1 - share), x * (1 + share)], axis=0)
    return np.array([x - tolerance, x + tolerance])


class Deviations:
    """`lowest(function)` is the least of a function of frames around each of `POINTS`."""

    def __init__(self, tolerance):
        axes, self._spans = [], []
        for name, x in VALUES.items():
            low, high = ends(x, tolerance.get(name, 0))
            halves = np.arange(np.ceil(2 * low.min()), 2 * high.max()) / 2
            axes.append(axis := np.unique([*low, *high, *halves, *halves + 1e-9, *halves + 0.25]))
            self._spans.append(zip(axis.searchsorted(low), axis.searchsorted(high), strict=True))
        self._spans = list(map(list, self._spans))
        self._shape = [len(axis) for axis in axes]
        self._frame = pd.DataFrame(itertools.product(*axes), columns=list(VALUES))

    def lowest(self, function):
        values = np.asarray(function(self._frame), float).reshape(self._shape)
        for axis, spans in enumerate(self._spans):
            least = [values.take(range(a, b + 1), axis).min(axis) for a, b in spans]
            values = np.stack(least, axis)
        return values.ravel()

    def highest(self, function):
        return -self.lowest(lambda frame: -function(frame))
