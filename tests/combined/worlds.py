"""A tiny table in each form that a user may have it, and models of every library fitted to it.

The oracle works on *plain* frames, with the columns a, b, c, kind and perhaps the derived d.
"""

import functools
import operator
import zlib
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from support.models import every_row, small_model

import treeopt
from treeopt.solve.task import read_statement

LABELS = ["oak", "ash", "yew"]
LEVELS = {"a": [1, 2, 3, 4, 5], "b": [0.5, 1.0, 1.5, 2.0], "c": [-1, 0, 1], "kind": LABELS}
RELATIONS = {
    "sum": (operator.add, "a", "c"),
    "product": (operator.mul, "a", "b"),
    "ratio": (operator.truediv, "a", "b"),
}
NAMES = {
    "ascii": {"a": "a", "b": "b", "c": "c", "kind": "kind", "d": "d"},
    "accents": {"a": "größe", "b": "水", "c": "Δt", "kind": "espèce", "d": "abgeleitet_ü"},
    "numbers": {"a": 0, "b": 1, "c": 2, "kind": 3, "d": 4},
}
FRAMES = ["pandas", "nullable", "reordered", "text", "polars"]
ARRAYS = ["array", "fortran", "lists"]
LIBRARIES = ["xgboost", "lightgbm", "catboost", "histogram", "forest", "boosting", "optimal"]
TARGETS = ["number", "count", "binary", "multiclass"]


class World(NamedTuple):
    naming: str
    relation: str | None
    has_missing: bool  # b is missing in some rows

    @property
    def names(self):
        return {k: name for k, name in NAMES[self.naming].items() if k != "d" or self.relation}

    @property
    def is_array(self):
        return self.naming == "numbers"

    def label(self, label):
        """An array holds a category as a number."""
        return LABELS.index(label) if self.is_array else label

    def own(self, column, value):
        return self.label(value) if column == "kind" else value

    def derive(self, rows):
        if self.relation is None:
            return rows
        function, first, second = RELATIONS[self.relation]
        return rows.assign(d=function(rows[first], rows[second]))

    def rows(self, levels):
        return self.derive(every_row(levels))

    @property
    def data(self):
        return self.derive(_data(World(*self)))

    def stored(self, column, values):
        """Numbers as a column holds them."""
        return values

    def as_fitted(self, rows):
        """Plain rows as the models take them."""
        rows = rows[[column for column in self.names if column in rows]]
        if "kind" in rows:
            kind = pd.Categorical(rows["kind"], LABELS)
            rows = rows.assign(kind=kind.codes if self.is_array else kind)
        return rows.to_numpy(float) if self.is_array else rows.rename(columns=self.names)

    def table(self, rows, form):
        """Plain rows as the user passes them."""
        table = self.as_fitted(rows)
        text = {name: object for name in [self.names["kind"]] if "kind" in rows}
        match form:
            case "nullable":
                return table.astype(text).convert_dtypes()
            case "reordered":
                return table.iloc[:, ::-1].assign(unused="x").set_axis(table.index[::-1] + 7)
            case "text":
                return table.astype(text)
            case "polars":
                columns = {name: own.tolist() for name, own in table.items()}
                return pl.DataFrame(columns).fill_nan(None)
            case "fortran":
                return np.asfortranarray(table)
            case "lists":
                return table.tolist()
        return table

    def plain(self, answers):
        """The inputs among treeopt's answers, a frame or a list of dicts, as plain rows."""
        answers = pd.DataFrame(answers).reset_index(drop=True)
        columns = {}
        for column, name in self.names.items():
            if name in answers and column == "kind" and not self.is_array:
                columns[column] = answers[name].astype(object)
            elif name in answers:
                columns[column] = answers[name].astype(float)
        if self.is_array and "kind" in columns:
            columns["kind"] = columns["kind"].map(dict(enumerate(LABELS)))
        return pd.DataFrame(columns)


class SingleWorld(World):
    """The user's floats are float32."""

    def stored(self, column, values):
        is_float = self.is_array or column == "b" or (column == "d" and self.relation != "sum")
        return values.astype(np.float32).astype(float) if is_float else values

    def derive(self, rows):
        rows = super().derive(rows.assign(**{k: self.stored(k, rows[k]) for k in "ab"}))
        return rows.assign(d=self.stored("d", rows["d"])) if self.relation else rows

    def as_fitted(self, rows):
        table = super().as_fitted(rows)
        if self.is_array:
            return table.astype(np.float32)
        # The columns of a and of a sum are whole, so their deviations are not rounded.
        whole = [self.names[own] for own in ("ad" if self.relation == "sum" else "a")]
        floats = table.select_dtypes(float).columns.drop(whole, errors="ignore")
        return table.astype(dict.fromkeys(floats, np.float32))


class TracedWorld(World):
    """The user's table lacks d, which the first step of each model's pipeline adds."""

    @property
    def names(self):
        return {column: name for column, name in super().names.items() if column != "d"}

    def with_d(self, table):
        (function, *parts), names = RELATIONS[self.relation], NAMES[self.naming]
        if self.is_array:
            return np.column_stack([table, function(*(table[:, names[k]] for k in parts))])
        return table.assign(**{names["d"]: function(*(table[names[k]] for k in parts))})


@functools.cache
def _data(world):
    levels = LEVELS | {"b": LEVELS["b"] + [np.nan] * world.has_missing}
    return world.rows(levels).sample(frac=1, random_state=0, ignore_index=True)


class Model(NamedTuple):
    world: World
    library: str
    target: str

    @property
    def fitted(self):
        """The model as the user has it."""
        return _traced(self) if isinstance(self.world, TracedWorld) else self._inner

    @property
    def _inner(self):
        return _fitted(self._replace(world=World(*self.world)))

    def _table(self, rows):
        world = World(*self.world) if isinstance(self.world, TracedWorld) else self.world
        return world.as_fitted(rows if "d" in rows else world.derive(rows))

    @property
    def n_classes(self):
        return {"binary": 2, "multiclass": 3}.get(self.target, 0)

    def predict(self, rows, output=None):
        table = self._table(rows)
        own = self._inner.predict_proba(table)[:, output] if self.n_classes else None
        return np.asarray(self._inner.predict(table) if own is None else own, float)

    def score(self, rows, output=None):
        """The prediction before the link."""
        if self.target == "count":
            return np.log(self.predict(rows))
        if self.target == "number" or self.library in ("forest", "optimal"):
            return self.predict(rows, output)
        if self.target == "binary":
            return np.log(self.predict(rows, output) / self.predict(rows, 1 - output))
        if self.library in _RAW:
            return self._inner.predict(self._table(rows), **_RAW[self.library])[:, output]
        return self._inner.decision_function(self._table(rows))[:, output]

    def classify(self, rows):
        return np.ravel(self._inner.predict(self._table(rows)))


@functools.cache
def _traced(model):
    first = FunctionTransformer(model.world.with_d).fit(model.world.as_fitted(model.world.data))
    return make_pipeline(first, model._inner)


class Typical:
    """`near` some rows in which a and b rise together, and the trees that it learnt from them."""

    def __init__(self, world):
        self._world, data = world, world.data
        rows = data[~((data["a"] - 2.5 * data["b"]).abs() > 1.5)]
        self.near = treeopt.near(world.as_fitted(rows if world.is_array else rows[["a", "b"]]), 0.2)
        read_statement(0, "max", data=world.as_fitted(data), constraints=[self.near]).task()
        (self._fitted,) = self.near.nearness.fits.values()

    def score(self, rows):
        return self._fitted.ensemble.predict(self._world.as_fitted(rows))


typical = functools.lru_cache(maxsize=None, typed=True)(Typical)


@functools.cache
def _fitted(model):
    world, target = model.world, model.target
    random, data = np.random.default_rng(zlib.crc32(repr(model).encode())), world.data
    a, b, c, kind = (pd.factorize(data[name], sort=True)[0] for name in LEVELS)
    y = random.normal(size=(5, 5))[a, b] + random.normal(size=(3, 3))[c, kind]
    y += random.normal(0, 0.3, len(y)) + (np.sin(2 * data["d"].fillna(0)) if world.relation else 0)
    y = pd.qcut(y, model.n_classes, labels=False) if model.n_classes else y
    y = np.asarray(np.exp(y / 2) if target == "count" else y)
    return _unfitted(model).fit(world.as_fitted(data), y)


def _unfitted(model):
    world, library, target = model
    names, is_classifier = world.names, model.n_classes > 0
    size = (2 if target == "multiclass" else 4, 3, is_classifier)
    labels = [] if world.is_array else [names["kind"]]
    if library == "optimal":
        kind = treeopt.OptimalTreeClassifier if is_classifier else treeopt.OptimalTreeRegressor
        unfitted = kind(max_depth=2)
    elif library == "forest":
        columns = make_column_transformer((OneHotEncoder(), labels), remainder="passthrough")
        unfitted = make_pipeline(columns, small_model(library, *size))
    elif library == "boosting":
        numbers = [name for name in names.values() if name not in labels]
        columns = make_column_transformer(
            (OrdinalEncoder(), labels),
            (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numbers),
        )
        unfitted = make_pipeline(columns, small_model(library, *size, learning_rate=0.5))
        if target == "binary":
            return CalibratedClassifierCV(unfitted, cv=2)
    else:
        settings = _POISSON[library] if target == "count" else {}
        if library == "catboost":
            settings = settings | {"cat_features": labels}
        return small_model(library, *size, learning_rate=0.5, **settings)
    if target == "count":
        return TransformedTargetRegressor(unfitted, func=np.log, inverse_func=np.exp)
    return unfitted


_RAW = {
    "xgboost": {"output_margin": True},
    "lightgbm": {"raw_score": True},
    "catboost": {"prediction_type": "RawFormulaVal"},
}
_POISSON = {
    "xgboost": {"objective": "count:poisson"},
    "lightgbm": {"objective": "poisson"},
    "catboost": {"loss_function": "Poisson"},
    "histogram": {"loss": "poisson"},
}
