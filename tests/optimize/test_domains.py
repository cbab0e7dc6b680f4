"""Bounds, fixed values, integers, labels and missing values, against exhaustive search."""

import itertools
from functools import cache

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

import treeopt

LABELS = ["a", "ö", "c", "d"]
NUMBERS = [-2.0, -1.0, 0.0, 1.0, 2.0]
# Thresholds fall on multiples of a half, so these values visit every cell.
PROBES = np.arange(-2, 2.01, 0.25)


@cache
def fitted(kind):
    random = np.random.default_rng(1)
    data = pd.DataFrame({name: random.choice([*NUMBERS, np.nan], 600) for name in "uv"})
    data["k"] = pd.Categorical.from_codes(random.integers(-1, 4, 600), LABELS)
    cell = data[["u", "v"]].fillna(3).astype(int).to_numpy().T + 2
    target = random.normal(size=(6, 6, 5))[*cell, data.k.cat.codes]
    boost = {"n_estimators": 8, "max_depth": 4, "n_jobs": 1, "enable_categorical": True}
    light = {
        "n_estimators": 8,
        "min_child_samples": 2,
        "min_data_per_group": 2,
        "verbose": -1,
        "n_jobs": 1,
    }
    model = {
        "xgboost": xgboost.XGBRegressor(**boost),
        "zero is missing": xgboost.XGBRegressor(**boost, missing=0),
        "sentinel": xgboost.XGBRegressor(**boost, missing=1),
        "lightgbm": lightgbm.LGBMRegressor(**light),
        "zero band": lightgbm.LGBMRegressor(**light, zero_as_missing=True),
        "histogram": HistGradientBoostingRegressor(
            max_iter=8, min_samples_leaf=2, categorical_features="from_dtype"
        ),
    }[kind]
    return model.fit(data, target), data


def predict_all(model, u, v, k):
    frame = pd.DataFrame(itertools.product(u, v, k), columns=["u", "v", "k"])
    frame["k"] = pd.Categorical(frame.k, LABELS)
    return model.predict(frame.astype({"u": float, "v": float}))


def draw_domain(random, sentinel):
    """Random arguments, with the values of each feature that they allow."""
    options = {"bounds": {}, "fixed": {}, "integer": [], "allow_missing": []}
    allowed = {}
    for name in "uvk":
        values = LABELS if name == "k" else [x for x in PROBES if x != sentinel]
        style = random.choice(["data", "pair", "set", "fixed", "missing", "integer"])
        if style in ("fixed", "missing"):
            values = [random.choice(values).item() if style == "fixed" else np.nan]
            options["fixed"][name] = values[0]
        elif style == "set":
            values = random.choice(values, 3).tolist()
            options["bounds"][name] = set(values)
        elif style == "pair" and name != "k":
            low, high = options["bounds"][name] = sorted(random.choice(values, 2))
            values = [x for x in values if low <= x <= high]
        elif style == "integer" and name != "k":
            options["integer"].append(name)
            values = [x for x in values if x == round(x)]
        if name not in options["fixed"] and random.random() < 0.4:
            options["allow_missing"].append(name)
            values = [*values, np.nan]
        allowed[name] = values
    return options, allowed


def members(values):
    """The ends of a range, and every probe within it."""
    if isinstance(values, treeopt.Categories):
        return [*values.values, *[np.nan] * values.missing]
    ends = [] if np.isnan(values.low) else [values.low, values.high]
    return [*ends, *(x for x in [*PROBES, np.nan] if x in values)]


@pytest.mark.parametrize(
    "kind", ["xgboost", "zero is missing", "sentinel", "lightgbm", "zero band", "histogram"]
)
def test_random_domains_match_exhaustive_search(kind):
    model, data = fitted(kind)
    for seed in range(25):
        random = np.random.default_rng(seed)
        options, allowed = draw_domain(random, 1.0 if kind == "sentinel" else None)
        sense, best = [("max", np.max), ("min", np.min)][seed % 2]

        result = treeopt.optimize(model, sense, data=data, **options)

        assert result.value == pytest.approx(best(predict_all(model, *allowed.values())), abs=1e-6)
        assert model.predict(result.to_input())[0] == result.value
        assert (predict_all(model, *map(members, result.ranges.values())) == result.value).all()
        for name, value in result.x.items():
            assert value in result.ranges[name]
            if pd.isna(value):
                assert pd.isna(allowed[name][-1])
            elif name == "k" or name in options["fixed"] or name in options["integer"]:
                assert value in allowed[name]
            elif isinstance(options["bounds"].get(name), set):
                assert value in options["bounds"][name]


def staircase(x):
    """One tree that predicts its input's rank among the values `x`."""
    return DecisionTreeRegressor().fit(pd.DataFrame({"x": x}), np.arange(len(x)))


def test_bounds_override_data_and_none_keeps_a_side():
    data = pd.DataFrame({"x": [0.0, 1.0, 2.0, 3.0]})
    model = staircase(data.x)
    assert treeopt.optimize(model, data=data[:2]).value == 1
    assert treeopt.optimize(model, data=data[:2], bounds={"x": (None, 2)}).value == 2
    assert treeopt.optimize(model, "min", data=data[1:], bounds={0: (None, 2)}).value == 1
    assert treeopt.optimize(model, data=data[:2], fixed={"x": 9}).value == 3
    opened = treeopt.optimize(model, data=data[:2], bounds={"x": [None, np.inf]})
    assert opened.ranges["x"].high == np.inf


def test_a_range_lists_values():
    model = staircase([0.0, 10.0, 20.0])
    assert treeopt.optimize(model, bounds={"x": range(0, 16, 4)}).x["x"] in (8, 12)
    result = treeopt.optimize(model, "min", bounds={"x": range(-(10**12), 10**12)})
    assert result.ranges["x"] == treeopt.Interval(-1e12, 5)


def test_ranges_of_one_result_serve_as_bounds_of_the_next():
    model, data = fitted("xgboost")
    best = treeopt.optimize(model, data=data, allow_missing=["u", "k"])
    assert treeopt.optimize(model, "min", data=data, bounds=best.ranges).value == best.value


@pytest.mark.parametrize("dtype", ["int64", "Int32", "uint8", "float32"])
def test_a_column_keeps_its_dtype(dtype):
    data = pd.DataFrame({"x": [1, 2, 5, 9]}, dtype=dtype)
    model = lightgbm.LGBMRegressor(min_child_samples=1, min_data_in_bin=1, verbose=-1, n_jobs=1)
    model.fit(data, [0, 1, 0, 0])

    result = treeopt.optimize(model, data=data)

    low, high = result.ranges["x"].low, result.ranges["x"].high
    assert [low, high] == pd.Series([low, high]).astype(dtype).tolist()
    assert (low, high) == ((1.5 + 2**-23, 3.5) if dtype == "float32" else (2, 3))


def test_bool_columns_stay_bool():
    data = pd.DataFrame({"x": [False, True]})
    assert treeopt.optimize(staircase(data.x), data=data, bounds={"x": (0, 5)}).x["x"] is True


def test_a_fixed_decimal_in_a_float32_column_is_its_stored_value():
    data = pd.DataFrame({"x": [0.0, 0.1, 0.2]}, dtype="float32")
    result = treeopt.optimize(staircase(data.x), data=data, fixed={"x": 0.1})
    assert (result.value, result.x["x"]) == (1, data.x[1])


def test_free_features_take_the_median_the_mode_or_the_value_nearest_zero():
    data = pd.DataFrame({"x": [0.0, 1.0] * 3, "free": [1.0, 2.0, 7.25, 7.5, 50.0, np.inf]})
    data["kind"] = pd.Categorical(list("abbbcc"))
    data["empty"] = np.nan
    model = xgboost.XGBRegressor(n_estimators=1, enable_categorical=True)
    model.fit(data.replace(np.inf, 60.0), data.x)

    result = treeopt.optimize(model, data=data)

    assert result.x == {"x": 1, "free": 7.25, "kind": "b", "empty": 0}
    assert result.free == ("free", "kind", "empty")
    assert treeopt.optimize(model, bounds={"free": (3, 9)}).x["free"] == 3


def test_a_sentinel_in_data_counts_as_missing():
    data = pd.DataFrame({"x": [-999.0, 1.0, 2.0, 3.0]})
    model = xgboost.XGBRegressor(n_estimators=20, missing=-999).fit(data, [9, 0, 1, 2])
    assert treeopt.optimize(model, "min", data=data).ranges["x"].low == 1
    result = treeopt.optimize(model, data=data, fixed={"x": -999})
    assert np.isnan(result.x["x"])
    assert result.value == model.predict(data)[0]


def test_a_constant_model_is_an_ordinary_model():
    model = RandomForestRegressor(3).fit([[0.0], [1.0]], [4, 4])
    result = treeopt.optimize(model)
    assert (result.value, result.status, result.x) == (4, "optimal", {0: 0})
    assert result.ranges[0] == treeopt.Interval(-np.inf, np.inf)


def test_a_tree_thousands_of_levels_deep():
    depth = 3000
    node = np.arange(2 * depth + 1)
    is_split = (node % 2 == 0) & (node < 2 * depth)
    tree = {
        "left": np.where(is_split, node + 2, -1),
        "right": np.where(is_split, node + 1, -1),
        "feature": 0 * node,
        "threshold": -node / 2,
        "value": -np.abs(node - 4001.0),
    }
    result = treeopt.optimize(treeopt.Ensemble.from_arrays([tree], 1), integer=[0])
    assert (result.value, result.x) == (0, {0: -1999})
