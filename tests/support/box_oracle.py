"""Brute force over the boxes of a small world: two real features, an integer and a category.

Within a box every model is constant, so objectives and constraints are affine in the two real
features, and the optimum lies where two of their lines or of the box's edges cross.
"""

import itertools
from functools import cache, partial
from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import xgboost

import treeopt
from support.models import small_model

KINDS = ["ash", "birch", "cedar"]
SCALES = [(1.0, 1.0), (1000.0, 0.001), (0.1, 30.0)]


def _last_left(goes_left, threshold):
    """The largest float64 that a library's own comparison sends left."""
    low, high = threshold - abs(threshold) * 1e-5 - 1e-40, threshold + abs(threshold) * 1e-5 + 1e-40
    while (middle := low / 2 + high / 2) not in (low, high):
        low, high = (middle, high) if goes_left(middle, threshold) else (low, middle)
    return low


def _cuts(model, name):
    if isinstance(model, xgboost.XGBModel):
        nodes = model.get_booster().trees_to_dataframe()
        thresholds = np.float32(nodes.Split[nodes.Feature == name]).tolist()
        return {_last_left(lambda x, t: float(np.float32(x)) < t, t) for t in thresholds}
    if isinstance(model, lightgbm.LGBMModel):
        nodes = model.booster_.trees_to_dataframe()
        return set(nodes.threshold[nodes.split_feature == name].astype(float))
    column = list(model.feature_names_in_).index(name)
    trees = [tree.tree_ for tree in np.ravel(model.estimators_)]
    thresholds = {t for tree in trees for t in tree.threshold[tree.feature == column].tolist()}
    return {_last_left(lambda x, t: float(np.float32(x)) <= t, t) for t in thresholds}


def _own(model, frame):
    """The model's own numbers, for a frame of all four features."""
    return getattr(model, "predict_proba", model.predict)(frame[list(model.feature_names_in_)])


class World:
    def __init__(self, seed):
        random = np.random.default_rng(seed)
        self.scale = np.array(SCALES[seed % len(SCALES)])
        grid = random.integers(1, 5, (200, 2))
        n, kind = random.integers(0, 3, 200), random.integers(0, 3, 200)
        self.data = data = self.frame(*(grid * self.scale).T, n, kind)

        def target():
            return random.normal(size=(5, 5))[*grid.T] + random.normal(size=(3, 3))[n, kind]

        def labels(count):
            return pd.qcut(target() + random.normal(0, 0.3, 200), count, labels=False)

        boosted = partial(small_model, trees=4, depth=3, learning_rate=0.6)
        self.models = {
            "xgb": boosted("xgboost").fit(data, target()),
            "sk": boosted("boosting").fit(data[["n", "b", "a"]], target()),
            "demand": boosted("lightgbm", objective="poisson").fit(
                data[["kind", "b", "a"]], np.exp(target() / 2 - grid[:, 0] / 2)
            ),
            "binary": boosted("lightgbm", is_classifier=True).fit(data, labels(2)),
            "softmax": boosted("xgboost", trees=2, is_classifier=True).fit(
                data[["a", "b", "n"]], labels(3)
            ),
            "forest": small_model("forest", 2, None, True, max_leaf_nodes=12).fit(
                data[["a", "n", "b"]], labels(3)
            ),
        }
        self.row = data.iloc[0]
        self.spans = np.ptp(data[["a", "b", "n"]].to_numpy(), axis=0)
        boxes = list(itertools.product(self._cells("a"), self._cells("b"), range(3), range(3)))
        a, b, self.n, self.kind = (np.array(part) for part in zip(*boxes, strict=True))
        self.low, self.high = np.stack((a, b), axis=2).transpose(1, 0, 2)
        self.in_boxes = self.values(self.frame(*self.low.T, self.n, self.kind))
        self.at_rows = self.values(data)

    @staticmethod
    def frame(a, b, n, kind):
        return pd.DataFrame(
            {"a": a, "b": b, "n": n, "kind": pd.Categorical.from_codes(kind, KINDS)}
        )

    def _cells(self, name):
        low, high, own = self.data[name].min(), self.data[name].max(), self.row[name]
        cuts = set().union(*(_cuts(model, name) for model in self.models.values()))
        cuts = sorted(c for c in {*cuts, own, np.nextafter(own, -np.inf)} if low <= c < high)
        return list(zip([low, *np.nextafter(cuts, np.inf)], [*cuts, high], strict=True))

    def terms(self):
        """Each quantity as treeopt's expression."""
        f, p, m = treeopt.feature, treeopt.prediction, self.models
        return SimpleNamespace(
            a=f("a") / self.scale[0],
            b=f("b") / self.scale[1],
            n=f("n"),
            ash=f("kind").isin(["ash"]),
            xgb=p(m["xgb"]),
            xgb_early=p(m["xgb"], fixed={"n": 0, "kind": "birch"}),
            sk=p(m["sk"]),
            demand=p(m["demand"]),
            binary=p(m["binary"]),
            softmax=p(m["softmax"], output=1),
            forest=p(m["forest"], output=2),
            distance=treeopt.distance(self.row, weights={"b": 2}),
            changes=treeopt.changes(self.row),
        )

    def values(self, frame):
        """The same quantities as numbers, from the models' own methods."""
        own = {name: _own(model, frame).astype(float) for name, model in self.models.items()}
        early = frame.assign(n=0, kind=pd.Categorical(["birch"] * len(frame), KINDS))
        gaps = frame[["a", "b", "n"]].to_numpy() - self.row[["a", "b", "n"]].to_numpy(float)
        new_kind = (frame.kind != self.row.kind).to_numpy()
        return SimpleNamespace(
            a=frame.a.to_numpy() / self.scale[0],
            b=frame.b.to_numpy() / self.scale[1],
            n=frame.n.to_numpy(),
            ash=1.0 * (frame.kind == "ash").to_numpy(),
            xgb=own["xgb"],
            xgb_early=_own(self.models["xgb"], early).astype(float),
            sk=own["sk"],
            demand=own["demand"],
            binary=own["binary"][:, 1],
            softmax=own["softmax"][:, 1],
            forest=own["forest"][:, 2],
            distance=np.abs(gaps) / self.spans @ [1, 2, 1] + new_kind,
            changes=np.count_nonzero(gaps, axis=1) + new_kind,
            sides=np.sign(gaps[:, :2]),
            classes={
                name: self.models[name].predict(frame[list(self.models[name].feature_names_in_)])
                for name in ("binary", "softmax", "forest")
            },
        )

    def _affine(self, function):
        """A function's value at each box's low corner, and its slopes along a and b."""
        values, slopes = self.in_boxes, []
        for axis, name in enumerate("ab"):
            rate = values.sides[:, axis] * (axis + 1) * self.scale[axis] / self.spans[axis]
            moved = {name: getattr(values, name) + 1, "distance": values.distance + rate}
            slopes.append(function(SimpleNamespace(**vars(values) | moved)) - function(values))
        return np.column_stack((*slopes, function(values)))

    def best(self, objective, rows, allowed, tolerance):
        """The most of `objective` where every row is at least `-tolerance`; -inf if nowhere.

        A negative tolerance keeps clear of thresholds instead, by that share of their size.
        """
        width, ones = (self.high - self.low) / self.scale, np.ones((len(self.low), 1))
        inset = np.minimum(max(-tolerance, 0), width / 2)
        start = np.where(self.low == self.low.min(axis=0), 0, inset)
        stop = width - np.where(self.high == self.high.max(axis=0), 0, inset)
        edges = [np.c_[ones * np.eye(2)[k], -start[:, k]] for k in (0, 1)]
        edges += [np.c_[ones * -np.eye(2)[k], stop[:, k]] for k in (0, 1)]
        lines = np.array([*edges, *map(self._affine, rows)])
        first, second = np.triu_indices(len(lines), 1)
        corners = np.cross(lines[first], lines[second])
        with np.errstate(all="ignore"):
            corners /= corners[..., 2:]
            slack = np.einsum("lbk,cbk->lcb", lines, corners)
            is_feasible = (slack >= -max(tolerance, 1e-13)).all(axis=0) & allowed
            values = np.einsum("bk,cbk->cb", self._affine(objective), corners)
        return values[is_feasible].max(initial=-np.inf)


@cache
def world(seed):
    return World(seed)
