"""Small models whose worst case around every input is known from `predict` alone.

The training values are whole numbers, so the thresholds lie at whole and half numbers, but for the
libraries' rounding. Those numbers, their nearest neighbours and the ends of the deviations then
meet every stretch between two thresholds.
"""

from functools import cache

import numpy as np
import pandas as pd

from support.models import every_row, predicted, small_model

VALUES = {"a": np.arange(1.0, 8), "b": np.arange(-2.0, 4), "c": np.arange(2.0, 7)}
POINTS = every_row(VALUES)
REGRESSORS = ["xgboost", "lightgbm", "forest", "catboost", "poisson"]
CLASSIFIERS = ["binary", "multiclass", "votes"]


@cache
def fitted(kind, seed=0):
    random = np.random.default_rng(seed)
    target = random.normal(size=len(POINTS)) + np.sin(POINTS.a + seed) + 0.3 * POINTS.b
    thirds = pd.qcut(POINTS.a + POINTS.c + target, 3, labels=False)
    if kind in CLASSIFIERS:
        *size, labels = {
            "binary": ("xgboost", 8, 3, thirds > 0),
            "multiclass": ("lightgbm", 3, 3, thirds),
            "votes": ("forest", 4, 4, thirds),
        }[kind]
        return small_model(*size, True, seed).fit(POINTS, labels)
    if kind == "poisson":
        return small_model("lightgbm", 8, 3, seed=seed, objective=kind).fit(POINTS, np.exp(target))
    return small_model(kind, 8, 3, seed=seed).fit(POINTS, target)


def predict(model, frame):
    """A regressor's prediction, or a classifier's probability of class 1."""
    return predicted(model, frame, 1 if hasattr(model, "predict_proba") else 0)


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
        self._frame = every_row(dict(zip(VALUES, axes, strict=True)))

    def lowest(self, function):
        values = np.asarray(function(self._frame), float).reshape(self._shape)
        for axis, spans in enumerate(self._spans):
            least = [values.take(range(a, b + 1), axis).min(axis) for a, b in spans]
            values = np.stack(least, axis)
        return values.ravel()

    def highest(self, function):
        return -self.lowest(lambda frame: -function(frame))
