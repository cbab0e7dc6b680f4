"""Real inputs that lie right on thresholds, and must not be lost by keeping off those.

xgboost splits at values of the data, so on gridded data there are many.
"""

import functools
import operator

import numpy as np
import pandas as pd
import pytest
import xgboost
from support.models import every_row

import treeopt
from treeopt import feature

FORMULAS = {
    "product": operator.mul,
    "ratio": operator.truediv,
    "sum": operator.add,
    "log": lambda a, b: np.log(a * b),
}
CASES = [(name, dtype) for name in FORMULAS for dtype in ("float64", "float32")]


@functools.cache
def fitted(name, dtype):
    """A classifier that accepts scattered values of d, its table, and the options of a call."""
    table = every_row({"a": range(1, 9), "b": np.arange(2, 14) * 0.37}).astype({"b": dtype})
    table["d"] = FORMULAS[name](table.a, table.b)
    _, level = np.unique(table.d.astype("float32"), return_inverse=True)
    model = xgboost.XGBClassifier(n_estimators=8, min_child_weight=0, learning_rate=1, n_jobs=1)
    model.fit(table, np.random.default_rng(0).random(len(table))[level] < 0.15)
    derived = {"d": FORMULAS[name](feature("a"), feature("b"))}
    return model, table, {"data": table, "derived": derived, "threads": 1}


@pytest.mark.parametrize("norm", [0, 1])
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_advice_leaves_the_smooth_part_alone_where_that_is_best(name, dtype, norm):
    model, table, options = fitted(name, dtype)
    is_accepted = model.predict(table) == 1
    rows = table[~is_accepted & table.b.isin(table.b[is_accepted])].sample(5, random_state=0)
    advice = treeopt.counterfactuals(model, rows, 1, norm=norm, weights={"b": 50}, **options)
    assert model.predict(advice[[*table]]).all()
    for (_, row), found in zip(rows.iterrows(), advice["distance"], strict=True):
        gaps = (table[is_accepted & (table.b == row.b)] - row).abs() / (table.max() - table.min())
        assert found <= (gaps if norm else gaps > 0).sum(axis=1).min() + 1e-7


@pytest.mark.parametrize("solver", ["search", "scip"])
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_choice_of_listed_values_reaches_all_of_them(name, dtype, solver):
    model, table, options = fitted(name, dtype)
    for listed in table.b.unique().reshape(4, 3).tolist():
        rule = (feature("b").isin(listed) >= 1) | (feature("a") + feature("b") >= 99)
        objective = treeopt.prediction(model, 1, raw=True) - feature("a") / 4
        result = treeopt.optimize(objective, constraints=[rule], solver=solver, **options)
        own = table[table.b.isin(listed)]
        best = (model.predict(own, output_margin=True) - own.a / 4).max()
        assert result.value == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize("name", FORMULAS)
def test_advice_that_moves_the_smooth_part_still_survives_rounding(name):
    model, table, options = fitted(name, "float64")
    rows = table[model.predict(table) == 0].sample(8, random_state=1)
    advice = treeopt.counterfactuals(model, rows, 1, weights={"a": 50}, **options)
    assert (advice.b != rows.b).any()
    written = pd.DataFrame({"a": advice.a, "b": advice.b.round(6)})
    assert model.predict(written.assign(d=FORMULAS[name](written.a, written.b))).all()


def only_at(table, row):
    """A model that gives 1 for each column that is from the row's value up to just over it."""
    trees = [
        {"left": [1, -1, 3, -1, -1], "right": [2, -1, 4, -1, -1], "feature": [column] * 5}
        | {"threshold": [value, 0, value + 0.1, 0, 0], "value": [0, 0, 0, 1, 0]}
        for column, value in enumerate(row)
    ]
    return treeopt.Ensemble.from_arrays(trees, features=[*table], split="<")


@pytest.mark.parametrize("limit", ["none", "bounds", "constraint", "no step"])
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_every_row_of_the_data_can_be_reached(name, dtype, limit):
    _, table, options = fitted(name, dtype)
    top = float(table.b.max() if limit == "none" else table.b[6])
    options = (
        options
        | {
            "none": {},
            "no step": {"step": {"d": 0}, "bounds": {"b": (None, top)}},
            "bounds": {"bounds": {"b": (None, top)}},
            "constraint": {"constraints": [feature("b") <= top]},
        }[limit]
    )
    rows = table[table.b <= top]
    for _, row in rows[rows.b.isin([top, table.b[3]]) & rows.a.isin([3, 7])].iterrows():
        model = only_at(table, row)
        assert treeopt.optimize(model, **options).value == 3
        cheapest = treeopt.optimize(treeopt.prediction(model) - feature("d") / 100, **options)
        assert cheapest.value >= 3 - row.d / 100 - 1e-6


def mixtures(parts, dtype):
    table = every_row(dict.fromkeys("abc", range(parts + 1))).query("a + b + c == @parts")
    return (table / parts).astype(dtype)


@pytest.mark.parametrize("relation", [operator.le, operator.eq])
@pytest.mark.parametrize(("parts", "dtype"), [(3, float), (7, float), (7, "f4"), (10, "f4")])
def test_every_mixture_of_the_data_can_be_reached_under_its_total(parts, dtype, relation):
    table = mixtures(parts, dtype)
    rules = [relation(feature("a") + feature("b") + feature("c"), 1)]
    for _, row in table.sample(6, random_state=0).iterrows():
        result = treeopt.optimize(only_at(table, row), data=table, derived={}, constraints=rules)
        assert result.value == 3


@pytest.mark.parametrize("parts", [7, 10])
def test_a_float32_mixture_keeps_its_own_last_share(parts):
    table, rest = mixtures(parts, "f4"), {"c": 1 - feature("a") - feature("b")}
    for _, row in table.sample(20, random_state=0).iterrows():
        result = treeopt.optimize(only_at(table, row), data=table, derived=rest)
        assert result.value == 3
        assert sum(result.x.values()) == pytest.approx(1, abs=3e-7)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_least_amount_stays_when_a_threshold_follows_it(sign):
    table = pd.DataFrame({"a": [0, sign / 3, sign * 2 / 3]})
    tree = {"left": [1, -1, 3, -1, -1], "right": [2, -1, 4, -1, -1], "feature": [0] * 5}
    low, high = sorted([sign / 6, sign * 0.3333334])
    tree |= {"threshold": [low, 0, high, 0, 0], "value": [0, 0, 0, 1, 0]}
    model = treeopt.Ensemble.from_arrays([tree], features=["a"], split="<=")
    result = treeopt.optimize(treeopt.prediction(model) - feature("a"), data=table)
    assert result.value == pytest.approx(1 - sign / 3)


@pytest.mark.parametrize("function", [np.log, np.sqrt, operator.pos])
def test_the_margin_holds_while_one_of_two_smooth_parts_moves(function):
    a, b, low = feature("a"), feature("b"), function(10 / 3)
    tree = {"left": [1, -1, 3, -1, 5, -1, -1], "right": [2, -1, 4, -1, 6, -1, -1]}
    tree |= {"threshold": [low, 0, low + 1e-3, 0, function(900), 0, 0], "feature": [3] * 7}
    tree |= {"value": [0, 0, 0, 1, 0, 0, 0]}
    model = treeopt.Ensemble.from_arrays([tree], features=[*"abcd"], split="<=")
    result = treeopt.optimize(
        treeopt.distance({"a": 1, "b": 1, "c": 0}, weights={"b": 5, "c": 5000}),
        "min",
        bounds={"a": (0.5, 500), "b": (0.5, 500), "c": (0, 3)},
        integer=["c"],
        derived={"d": function(a + b + feature("c"))},
        constraints=[treeopt.prediction(model) >= 1],
    )
    assert (result.x["b"], result.x["c"]) == (1, 0)
    assert function(round(result.x["a"], 5) + 1) > low


@pytest.mark.parametrize("dtype", [float, int])
def test_a_derived_share_takes_no_trace_amount_near_a_row(dtype):
    table = every_row({"a": range(10, 50, 3), "c": [0, 11.2, 20.5, 30.1]}).astype({"a": dtype})
    table = table.assign(b=100 - table.a - table.c)[[*"abc"]]
    tree = {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [2] * 3}
    tree |= {"threshold": [5.5, 0, 0], "value": [0, 0, 1]}
    model = treeopt.Ensemble.from_arrays([tree], features=[*"abc"], split="<=")
    options = {"data": table, "derived": {"c": 100 - feature("a") - feature("b")}}
    rules = [treeopt.prediction(model) >= 1]
    result = treeopt.optimize(treeopt.distance(table[4:5]), "min", constraints=rules, **options)
    assert result.x["c"] == pytest.approx(11.2, abs=1e-3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_distance_may_be_to_a_float32_row_whose_divisor_is_0():
    model, table, options = fitted("ratio", "float32")
    table = table.astype("float32")
    row, rules = {"a": 1, "b": 0, "d": 3}, [treeopt.predicts(model, 1)]
    options = options | {"data": table, "constraints": rules}
    assert model.predict(treeopt.optimize(treeopt.distance(row), "min", **options).to_input()) == 1


@functools.cache
def fitted_on_tenths(name, seed):
    table = every_row({"a": np.arange(1, 10) / 10, "b": np.arange(1, 10) / 10})
    table["d"] = FORMULAS[name](table.a, table.b)
    model = xgboost.XGBRegressor(n_estimators=4, max_depth=3, n_jobs=1)
    model.fit(table, np.random.default_rng(seed).random(len(table)))
    return model, table, {"data": table, "derived": {"d": FORMULAS[name](*map(feature, "ab"))}}


@pytest.mark.parametrize("weight", [10, -10])
@pytest.mark.parametrize("name", FORMULAS)
def test_rounding_takes_no_derived_value_onto_or_off_a_listed_one(name, weight):
    for seed in range(3):
        model, table, options = fitted_on_tenths(name, seed)
        listed = {"a": [0.1, 0.2, 0.6], "b": [0.2, 0.4, 0.7]}
        pairs = table[table.a.isin(listed["a"]) & table.b.isin(listed["b"])]
        listed["d"] = [FORMULAS[name](0.3, 0.6), *pairs.d.round(15)[1:]]
        weights = {"a": 1, "b": 1, "d": weight}

        def bonus(column):
            return sum(weights[own] * column(own).isin(listed[own]) for own in listed)  # noqa: B023

        result = treeopt.optimize(treeopt.prediction(model) + bonus(feature), **options)
        # A row that misses a listed value only by rounding is no evidence.
        gaps = np.abs(table.d.to_numpy()[:, None] - listed["d"]).min(axis=1)
        values = (model.predict(table) + bonus(table.get))[(gaps == 0) | (gaps > 1e-9)]
        assert result.value >= values.max() - 1e-5


@pytest.mark.parametrize("name", ["product", "ratio", "log"])
def test_a_float32_part_makes_up_a_fixed_float64_value(name):
    table = every_row({"a": range(1, 9), "b": np.arange(2, 11) / 3}).astype({"b": "float32"})
    table["d"] = FORMULAS[name](table.a, table.b)
    model = xgboost.XGBRegressor(n_estimators=8, max_depth=4, n_jobs=1)
    model.fit(table, np.random.default_rng(0).random(len(table)))
    options = {"data": table, "derived": {"d": FORMULAS[name](*map(feature, "ab"))}}
    for value in table.d[10:60:4]:
        x = treeopt.optimize(model, fixed={"d": value}, **options).x
        assert FORMULAS[name](x["a"], x["b"]) == pytest.approx(value, rel=1e-6)


def test_a_counterfactual_that_stops_at_a_derived_threshold_is_round():
    model, table, options = fitted("product", "float64")
    declined = table[model.predict(table) == 0][::4]
    advice = treeopt.counterfactuals(model, declined, [treeopt.predicts(model, 1)], **options)
    assert not advice.b.isin(table.b).all()
    np.testing.assert_allclose(advice.d, advice.d.round(5), rtol=0, atol=1e-9)


@pytest.mark.parametrize("rule", [operator.le, operator.ge, lambda d, value: ~(d == value)])
def test_a_choice_loses_no_context_whose_derived_value_is_the_one_compared(rule):
    amounts = np.arange(2, 8) * 0.75
    table = every_row({"a": amounts, "b": amounts, "c": [0.0, 1.0, 2.0]})
    table["d"] = table.a + table.b
    model = xgboost.XGBRegressor(n_estimators=4, max_depth=3, n_jobs=1)
    model.fit(table, np.random.default_rng(0).random(len(table)))
    options = {"data": table, "derived": {"d": feature("a") + feature("b")}}
    for value in (4.5, 6.0, 7.5):
        is_met = rule(table.d, value) | (table.c >= 1)
        best = table.assign(value=model.predict(table))[is_met].groupby(["a", "b"]).value.max()
        rules = [rule(feature("d"), value) | (feature("c") >= 1)]
        found = treeopt.optimize_many(model, best.index.to_frame(), constraints=rules, **options)
        np.testing.assert_allclose(found["value"], best, atol=1e-6)
