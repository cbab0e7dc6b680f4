"""One problem, given as each kind of table, has one answer in every function that takes a table."""

from decimal import Decimal
from functools import cache

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingRegressor, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from support.models import QUIET_CATBOOST

import treeopt
from treeopt import changes, feature, prediction

KINDS = {
    "numpy": lambda X: X,
    "narrow": lambda X: X.astype({name: "int8" for name in X if name != "c"}),
    "nullable": lambda X: X.convert_dtypes(),
    "arrow": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "object": lambda X: X.astype(object),
    "decimal": lambda X: X.map(lambda value: Decimal(str(value))),
    "sparse frame": lambda X: X.astype(pd.SparseDtype(float, 0)),
    "reordered": lambda X: X.iloc[:, ::-1].assign(note="any"),
    "polars": lambda X: pl.DataFrame(X.to_dict("list")),
    "array": lambda X: X.to_numpy(),
    "object array": lambda X: X.astype(object).to_numpy(),
    "lists": lambda X: X.to_numpy().tolist(),
    "dicts": lambda X: X.to_dict("records"),
    "scipy": lambda X: scipy.sparse.csr_array(X.to_numpy()),
}
MODELS = [
    lambda: lightgbm.LGBMRegressor(n_estimators=5, min_child_samples=2, verbose=-1, n_jobs=1),
    lambda: make_pipeline(StandardScaler(with_mean=False), DecisionTreeRegressor(max_depth=4)),
    lambda: catboost.CatBoostRegressor(5, depth=3, **QUIET_CATBOOST),
    lambda: RandomForestRegressor(3, max_depth=4, random_state=0),
]


def grid(seed, c=(0.0, 0.25, 1.5)):
    X = pd.DataFrame(
        [(a, b, own) for a in range(4) for b in (0, 2, 3) for own in c], columns=[*"abc"]
    )
    y = np.random.default_rng(seed).normal(size=len(X))
    return pd.concat([X] * 3, ignore_index=True), np.tile(y, 3)


@cache
def problem(seed):
    X, y = grid(seed)
    return MODELS[seed]().fit(X, y), X, y


@cache
def answers(seed, kind):
    """What each public function finds when all its tables are of this kind."""
    (model, X, y), convert = problem(seed), KINDS[kind]
    # A kind that cannot tell integers from floats is told so, that the problem is the same.
    options = {"data": convert(X), "integer": ["a", "b"], "threads": 1}
    contexts = convert(X[["a"]].iloc[[0, 20, 35]])
    columns = ["a"] if kind in ("array", "object array", "lists", "scipy") else None
    row = changes(convert(X.iloc[[14]]))
    front = treeopt.pareto([(model, "max"), (feature("a"), "min")], **options)
    return {
        "optimize": treeopt.optimize(model, **options).value,
        "row": treeopt.optimize(model, constraints=[row <= 1], **options).value,
        "many": treeopt.optimize_many(model, contexts, columns=columns, **options)["value"],
        "profile": treeopt.profile(model, "b", **options).to_frame()["value"],
        "alternatives": [result.value for result in treeopt.alternatives(model, k=2, **options)],
        "pareto": [result.evaluate(prediction(model)) for result in front],
        "sizes": treeopt.size_study(model, convert(X), y, n_trees=[1], **options).to_frame()[
            "value"
        ],
        "predict": treeopt.Ensemble.from_model(model, convert(X)).predict(convert(X)),
    }


@pytest.mark.parametrize("kind", KINDS)
def test_every_function_gives_the_same_answer(kind):
    seed = np.random.default_rng(list(KINDS).index(kind)).integers(len(MODELS))
    model, X, _ = problem(seed)
    found, own = answers(seed, kind), model.predict(X)
    for name, expected in answers(seed, "numpy").items():
        np.testing.assert_allclose(found[name], expected, err_msg=name)
    np.testing.assert_allclose(found["predict"], own)
    assert found["optimize"] >= own.max() - 1e-12


@pytest.mark.parametrize("kind", ["nullable", "decimal", "polars", "lists", "scipy"])
def test_near_takes_every_kind(kind):
    model, X, _ = problem(0)
    assert nearest(kind) == nearest("numpy") <= model.predict(X).max()


@cache
def nearest(kind):
    model, X, _ = problem(0)
    near = treeopt.near(KINDS[kind](X[X["a"] < 2]), strictness=0)
    result = treeopt.optimize(model, data=X, constraints=[near])
    assert result.x["a"] < 2
    return result.value


def check_rows(model, data, **options):
    """The optima are those of the rows, which hold every combination of the columns' levels."""
    own = model.predict(data)
    np.testing.assert_allclose(
        treeopt.Ensemble.from_model(model, data).predict(data), own, atol=1e-5
    )
    for sense in "min", "max":
        result = treeopt.optimize(model, sense, data=data, **options)
        assert result.value == pytest.approx(getattr(own, sense)())
        assert model.predict(result.to_input())[0] == pytest.approx(result.value)


def xgb():
    return xgboost.XGBRegressor(n_estimators=6, n_jobs=1)


@pytest.mark.parametrize("wrap", [lambda m: make_pipeline(MaxAbsScaler(), m), BaggingRegressor])
def test_sparse_frames_reach_xgboost_as_sparse_matrices(wrap):
    X, y = grid(0, c=(0, 1))
    X = (X > 0).astype(pd.SparseDtype(int, 0))
    check_rows(wrap(xgb()).fit(X, y), X)


def test_xgboost_tells_stored_zeros_from_absent_entries():
    X, y = grid(0, c=(0.0, 1.0, np.nan))
    stored = np.nonzero(X.notna().to_numpy())
    data = scipy.sparse.csr_matrix((X.to_numpy()[stored], stored))
    model = xgb().fit(data, y + 3 * X["c"].isna() - 3 * (X["c"] == 0))
    check_rows(model, data, bounds={1: {0, 2, 3}})
    best = model.predict(data)[X["c"] == 0].max()
    assert treeopt.optimize(model, data=data, fixed={2: 0}).value == best
    with pytest.raises(treeopt.UnsupportedModelError, match="eliminate_zeros"):
        treeopt.optimize(make_pipeline(MaxAbsScaler(), xgb()).fit(data, y), data=data)


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_lightgbm_rounds_an_integer_array_to_float32(in_pipeline):
    X = 1_700_000_000 + np.arange(1500)[:, None]
    model = MODELS[0]()
    if in_pipeline:
        model = make_pipeline(make_column_transformer(("passthrough", [0])), model)
    own = model.fit(X, np.sin(np.arange(1500) / 200)).predict(X)
    check_rows(model, X)
    best = treeopt.optimize(model, data=X).ranges[0]
    assert [best.low, best.high] == X[own == own.max(), 0][[0, -1]].tolist()


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["x", "y"])])
def test_polars_nulls_are_none_to_an_encoder(dtype):
    X, y = grid(0, c=("x", "y", "gap"))
    data = pl.DataFrame(X.to_dict("list")).with_columns(
        pl.col("c").replace("gap", None).cast(dtype)
    )
    columns = make_column_transformer((OneHotEncoder(), ["c"]), remainder="passthrough")
    model = make_pipeline(columns, DecisionTreeRegressor()).fit(data, y + 5 * (X["c"] == "gap"))
    check_rows(model, data, allow_missing=["c"])


def test_integers_of_the_dtype_object_reach_an_encoder_as_such():
    X, y = grid(0)
    X = X.astype({"a": object})
    columns = make_column_transformer((OneHotEncoder(), ["a"]), remainder="passthrough")
    check_rows(make_pipeline(columns, DecisionTreeRegressor()).fit(X, y), X)


@pytest.mark.parametrize("make", [MODELS[2], xgb])
def test_names_of_several_levels(make):
    X, y = grid(0)
    X.columns = pd.MultiIndex.from_tuples([("p q", "x"), ("p q", "y"), ("r", "x")])
    check_rows(make().fit(X, y), X)


@pytest.mark.parametrize("names", [range(4), list("0123")])
def test_a_numbered_target_beside_numbered_columns_is_refused(names):
    X, y = grid(0)
    whole = pd.DataFrame(np.c_[y, X], columns=names)
    model = DecisionTreeRegressor().fit(X.to_numpy(), y)
    for options in [
        {"data": whole},
        {"constraints": [changes(whole.iloc[0]) <= 1]},
        {"constraints": [treeopt.near(whole)]},
    ]:
        with pytest.raises(treeopt.InputError, match="has 4 columns"):
            treeopt.optimize(model, **options)
    with pytest.raises(treeopt.InputError, match="column"):
        treeopt.optimize_many(model, whole)
    check_rows(model, whole.iloc[:, 1:].to_numpy())
