"""Random expressions and constraints, each with its values on a whole grid by NumPy alone."""

import functools
from typing import Any, NamedTuple

import numpy as np
from sklearn.compose import TransformedTargetRegressor

import treeopt
from support.models import every_row, small_model
from treeopt import feature, prediction

NAMES = ["a", "b", "c"]
GRID = every_row({"a": range(1, 8), "b": range(1, 7), "c": range(-2, 3)})


class Both(NamedTuple):
    ours: Any
    values: np.ndarray


@functools.cache
def models():
    random = np.random.default_rng(0)
    a, b, c = GRID.to_numpy().T

    def target():
        w = random.normal(size=4)
        return np.sin(w[0] * a + w[1] * c) + w[2] * np.cos(b) + random.normal(0, 0.4, len(a))

    cubed = TransformedTargetRegressor(
        small_model("boosting", 6, 3, learning_rate=0.4),
        func=np.cbrt,
        inverse_func=lambda y: y**3,
        check_inverse=False,
    )
    poisson = small_model(
        "lightgbm", 6, 3, objective="poisson", learning_rate=0.5, min_child_samples=20
    )
    thirds = np.digitize(target(), [-0.5, 0.5])
    return {
        "plain": small_model("xgboost", 6, 3).fit(GRID, target()),
        "poisson": poisson.fit(GRID, np.exp(target())),
        "cubed": cubed.fit(GRID, target() + 1),
        "binary": small_model("xgboost", 6, 3, True).fit(GRID, target() > 0),
        "softmax": small_model("xgboost", 6, 3, True).fit(GRID, thirds),
        "votes": small_model("forest", 4, None, True, max_leaf_nodes=40).fit(GRID, thirds),
    }


class Drawer:
    def __init__(self, seed, grid=GRID, seen=None):
        """The models see `seen`, if it is given, in place of the grid."""
        self.random, self.grid = np.random.default_rng(seed), grid
        self.seen = grid if seen is None else seen

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def number(self):
        return self.pick(-2, -1, -0.5, 0.25, 1, 1.5, 3)

    def feature(self):
        name = self.pick(*NAMES)
        return Both(feature(name), self.grid[name].to_numpy(float))

    def prediction(self):
        kind = self.pick(*models())
        model = models()[kind]
        if kind in ("plain", "poisson", "cubed"):
            return Both(prediction(model), model.predict(self.seen).astype(float))
        label = self.random.integers(len(model.classes_))
        if kind == "binary" and self.random.random() < 0.3:
            margin = model.predict(self.seen, output_margin=True).astype(float)
            return Both(prediction(model, raw=True), margin)
        return Both(
            prediction(model, label), model.predict_proba(self.seen)[:, label].astype(float)
        )

    def distance(self):
        rows, norm = (
            GRID.sample(self.pick(1, 1, 3), random_state=self.random),
            self.pick(1, 2, np.inf),
        )
        gaps = (self.grid.to_numpy()[:, None] - rows.to_numpy()) / np.ptp(GRID.to_numpy(), axis=0)
        return Both(
            treeopt.distance(rows, norm=norm), np.linalg.norm(gaps, norm, axis=2).min(axis=1)
        )

    def test(self):
        own = self.feature()
        return Both(own.ours.isin([1, 2]), 1.0 * np.isin(own.values, [1, 2]))

    def expression(self, depth):
        if depth == 0:
            leaves = [self.feature] * 4 + [self.prediction] * 5 + [self.distance, self.test]
            return self.pick(*leaves)()
        one, two = (self.expression(own) for own in (depth - 1, self.random.integers(depth)))
        k, above = self.number(), 0.5 - np.floor(two.values.min())
        ways = [
            lambda x, y, _: x + k * y,
            lambda x, y, _: x + k * y,
            lambda x, y, _: (x + k) * y,
            lambda x, y, _: x * y,
            lambda x, y, _: x / (y + above),
            lambda x, y, library: library.minimum(x, k * y),
            lambda x, y, library: library.maximum(x, y + k),
            lambda x, y, _: abs(x - k) - y,
            lambda x, y, _: x + k * np.log(y + above),
            lambda x, y, _: k * (x - 1) ** 2 + y,
        ]
        way = self.pick(*ways)
        return Both(way(one.ours, two.ours, treeopt), way(one.values, two.values, np))

    def constraint(self, depth):
        if depth:
            one, two = (self.constraint(own) for own in (depth - 1, self.random.integers(depth)))
            way = self.pick(
                *[lambda x, y: x | y] * 2,
                lambda x, y: x & y,
                lambda x, y: ~x | y,
                lambda x, y: ~(x & y),
            )
            return Both(way(one.ours, two.ours), way(one.values, two.values))
        if self.random.random() < 0.2:
            model = models()[self.pick("binary", "softmax", "votes")]
            label = self.random.integers(len(model.classes_))
            return Both(treeopt.predicts(model, label), model.predict(self.seen) == label)
        own = self.feature() if self.random.random() < 0.3 else self.expression(self.pick(0, 1, 1))
        levels = np.unique(own.values)
        if (levels % 1 == 0).all():
            limit = self.pick(*levels)
            way = self.pick(np.less_equal, np.greater_equal, np.equal)
        else:  # The limit lies clear of every value, so that no rounding decides.
            clear = np.flatnonzero(np.diff(levels) > 1e-4)
            limit = levels[(place := self.pick(*clear)) : place + 2].mean() if len(clear) else 1e3
            way = self.pick(np.less_equal, np.greater_equal)
        return Both(way(own.ours, limit), way(own.values, limit))
