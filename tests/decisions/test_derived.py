"""Derived features, against a grid of their parts with the columns recomputed by pandas."""

import functools
import itertools

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import treeopt
from treeopt import feature as f
from treeopt import prediction

PARTS = pd.DataFrame(itertools.product(range(1, 10), range(2, 9), range(4)), columns=[*"abc"])
DECLARED = {"ratio": f("a") / f("b"), "total": f("a") + f("b") + f("c"), "area": f("b") * f("c")}
DECLARED["log_a"] = np.log(f("a"))
MODELS = {
    "xgboost": lambda: xgboost.XGBRegressor(n_estimators=12, max_depth=3, n_jobs=1),
    "lightgbm": lambda: lightgbm.LGBMRegressor(
        n_estimators=12, num_leaves=8, min_child_samples=3, verbose=-1, n_jobs=1
    ),
    "forest": lambda: RandomForestRegressor(5, max_depth=4, max_features=2, random_state=0),
}


def engineered(d):
    return d.assign(ratio=d.a / d.b, total=d.a + d.b + d.c, area=d.b * d.c, log_a=np.log(d.a))


@functools.cache
def fitted(seed, dtype="int64"):
    random, table = np.random.default_rng(seed), engineered(PARTS.astype(dtype))
    waves = np.sin(table / table.std() * random.normal(0, 2, table.shape[1]))
    target = waves @ random.normal(size=table.shape[1]) + random.normal(0, 0.3, len(table))
    return [*MODELS.values()][seed % 3]().fit(table, target), table


def recomputed(model, x):
    return model.predict(engineered(pd.DataFrame([x])[[*"abc"]]))[0]


@pytest.mark.parametrize("seed", range(9))
def test_the_optimum_is_that_of_the_grid_with_its_columns_recomputed(seed):
    dtype = ("int64", "float64", "float32")[seed // 3]
    model, table = fitted(seed, dtype)
    predicted, sense = model.predict(table), ("max", "min")[seed % 2]
    options = {"data": table, "derived": DECLARED, "step": 1, "threads": 1}
    cases = [
        (prediction(model), [], predicted, table.a > 0),
        (
            prediction(model),
            [f("ratio") <= 0.75, f("total") >= 9],
            predicted,
            table.eval("ratio <= 0.75 and total >= 9"),
        ),
        (
            prediction(model) - f("ratio") / 4,
            [f("area") + f("a") <= 12],
            predicted - table.ratio / 4,
            table.eval("area + a <= 12"),
        ),
    ]
    for objective, constraints, values, is_feasible in cases:
        result = treeopt.optimize(objective, sense, constraints=constraints, **options)
        assert result.value == pytest.approx(getattr(np, sense)(values[is_feasible]), abs=1e-5)
        row = result.to_input()
        pd.testing.assert_frame_equal(row, engineered(row[[*"abc"]]), check_dtype=False)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("solver", ["search", "scip"])
def test_smooth_parts_beat_a_fine_grid_and_survive_rounding(seed, solver):
    model, table = fitted(seed, "float64")
    fine = itertools.product(np.linspace(1.01, 8.99, 70), np.linspace(2.01, 7.99, 60), [1.0])
    fine = engineered(pd.DataFrame(fine, columns=[*"abc"]))
    predicted = model.predict(fine)
    level = np.quantile(predicted, 0.9) - 1e-4
    fixed = {"c": 1.0}
    result = treeopt.optimize(
        f("a") + 2 * f("b"),
        "min",
        data=table,
        fixed=fixed,
        derived=DECLARED,
        constraints=[prediction(model) >= level],
        solver=solver,
    )
    assert result.value <= (fine.a + 2 * fine.b)[predicted >= level].min()
    assert recomputed(model, result.x) == result.evaluate(model) >= level
    assert recomputed(model, {name: round(x, 5) for name, x in result.x.items()}) >= level


@pytest.mark.parametrize("seed", range(3))
def test_a_derived_feature_deviates_with_its_parts(seed):
    model, table = fitted(seed)
    shifts = np.array(
        [*itertools.product(np.linspace(-0.7, 0.7, 57), np.linspace(-0.3, 0.3, 25), [0])]
    )
    parts = PARTS[PARTS.c == 2]
    seen = pd.DataFrame((parts.to_numpy()[:, None] + shifts).reshape(-1, 3), columns=[*"abc"])
    worst = model.predict(engineered(seen)).reshape(len(parts), -1).min(axis=1)
    options = {
        "data": table,
        "derived": DECLARED,
        "fixed": {"c": 2},
        "tolerance": {"a": 0.7, "b": 0.3},
    }
    result = treeopt.optimize(model, **options)
    assert result.value == pytest.approx(worst.max(), abs=1e-6)
    assert recomputed(model, result.worst) == result.value
    assert result.ranges["total"].high == pytest.approx(result.x["total"] + 1)


@pytest.mark.parametrize("sense", ["max", "min"])
def test_a_deviation_that_ends_exactly_on_a_threshold_counts_as_the_model_has_it(sense):
    model, table = fitted(1)
    parts, shifts = PARTS[PARTS.b == 4], np.linspace(-0.5, 0.5, 201)
    seen = (engineered(parts.assign(c=parts.c + shift)) for shift in shifts)
    cases = model.predict(pd.concat(seen)).reshape(len(shifts), -1)
    best = cases.min(axis=0).max() if sense == "max" else cases.max(axis=0).min()
    options = {"data": table, "derived": DECLARED, "fixed": {"b": 4}, "tolerance": {"c": 0.5}}
    assert treeopt.optimize(model, sense, **options).value == pytest.approx(best, abs=1e-9)


def test_a_softmax_probability_deviates_with_a_ratio():
    table = engineered(PARTS * 1.0)[["a", "b", "ratio"]]
    classes = np.digitize(np.sin(3 * table.ratio) + table.b / 9, [0.3, 1.0])
    model = xgboost.XGBClassifier(n_estimators=3, max_depth=2, n_jobs=1).fit(table, classes)
    result = treeopt.optimize(model, data=table, output=1, tolerance="8%", threads=1)

    def worst(a, b):
        shares = np.array([*itertools.product(np.linspace(0.92, 1.08, 21), repeat=2)])
        seen = pd.DataFrame((np.c_[a, b][:, None] * shares).reshape(-1, 2), columns=["a", "b"])
        chances = model.predict_proba(seen.assign(ratio=seen.a / seen.b))[:, 1]
        return chances.reshape(len(a), -1).min(axis=1)

    assert result.value == worst([result.x["a"]], [result.x["b"]])[0]
    assert result.value >= worst(table.a[::4], table.b[::4]).max()


def test_a_window_is_safe_with_its_derived_features_recomputed():
    model, table = fitted(1, "float64")
    level = np.quantile(model.predict(table), 0.6)
    safe = treeopt.window(
        [prediction(model) >= level, f("total") <= 17],
        data=table,
        derived=DECLARED,
        fixed={"c": 1},
        gap=0.3,
    )
    sides = (np.linspace(safe.ranges[name].low, safe.ranges[name].high, 60) for name in "ab")
    inside = engineered(pd.DataFrame(itertools.product(*sides, [1.0]), columns=[*"abc"]))
    assert 0.2 < safe.width <= safe.bound <= 1.3 * safe.width
    assert model.predict(inside).min() >= level
    assert inside.total.max() == pytest.approx(safe.ranges["total"].high)
    assert inside.total.max() <= 17
    assert safe.x["ratio"] == safe.x["a"] / safe.x["b"]


def test_a_scenario_recomputes_what_follows_from_its_values():
    model, table = fitted(0)
    uplift = prediction(model, fixed={"b": 8}) - prediction(model)
    values = model.predict(engineered(PARTS.assign(b=8))) - model.predict(table)
    result = treeopt.optimize(uplift, data=table, derived=DECLARED)
    assert result.value == pytest.approx(values.max(), abs=1e-6) == result.evaluate(uplift)


def test_exploring_keeps_the_relations():
    model, table = fitted(1)
    table, options = table.assign(value=model.predict(table)), {"data": table, "derived": DECLARED}
    frame = treeopt.optimize_many(model, pd.DataFrame({"b": range(2, 9)}), **options)
    np.testing.assert_allclose(frame["value"], table.groupby("b")["value"].max())
    pd.testing.assert_series_equal(frame.ratio, frame.a / np.arange(2, 9), check_names=False)
    for result in treeopt.alternatives(model, "max", k=3, **options):
        assert recomputed(model, result.x) == result.value
    front = treeopt.pareto([(model, "max"), (f("total"), "min")], **options)
    best = table.groupby("total")["value"].max().cummax().drop_duplicates()
    np.testing.assert_allclose(sorted(result.value for result in front), best)
    curve = treeopt.profile(model, "a", **options).to_frame()
    for row in curve.itertuples():
        assert row.value == table["value"][table.a.between(row.low, row.high)].max()


def test_a_context_may_hold_a_derived_feature():
    model, table = fitted(1, "float64")
    ratios = [0.61, 0.62, 1.37]
    frame = treeopt.optimize_many(model, pd.DataFrame({"ratio": ratios}), data=table)
    np.testing.assert_allclose(frame.a / frame.b, ratios)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("held", "width"), [(["a", "b"], 1e-3), (["a", "total"], 20), (["a", "b", "total"], 20)]
)
def test_each_row_of_the_data_is_a_context_with_an_answer(held, width, dtype):
    """The free part is far narrower than the total, or is 0 but for the total's rounding."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        random.integers(0, 200, (300, 3)) * [5.1, 0.1, width / 200], None, [*"abc"]
    )
    table = table.assign(c=table.c * (random.random(300) < 0.7)).astype(dtype)
    table["total"] = table.a + table.b + table.c
    model = MODELS["xgboost"]().fit(table, np.sin(table.total / 30) + table.c / width)
    options = {"data": table, "derived": {"total": DECLARED["total"]}}
    frame = treeopt.optimize_many(model, table[held], **options)
    assert (frame.status == "optimal").all()
    rows = table[held].join(frame)[table.columns].astype(dtype)
    np.testing.assert_allclose(rows.a + rows.b + rows.c, rows.total, rtol=1e-6)
    np.testing.assert_array_equal(model.predict(rows), frame.value)
    if "total" in held:
        assert (frame.value >= model.predict(table)).all()
    for index, row in table[held][:8].iterrows():
        assert treeopt.optimize(model, fixed=row.to_dict(), **options).value == frame.value[index]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("shifts", [(-20, 0, 0), (1000, -1020, 0)], ids=["signs", "cancelling"])
def test_a_given_total_admits_the_rows_of_the_data_whatever_its_terms(shifts, dtype):
    """The thresholds of c are values in the data, and not round ones."""
    table = pd.DataFrame(np.random.default_rng(0).uniform(0, 20, (300, 3)) + shifts, None, [*"abc"])
    table = table.assign(total=table.sum(axis=1)).astype(dtype)
    model = MODELS["xgboost"]().fit(table, np.sin(table.total / 3) + np.sin(table.c))
    options, own = {"data": table, "derived": {"total": DECLARED["total"]}}, model.predict(table)
    for given in table.drop(columns="c"), table:
        frame = treeopt.optimize_many(model, given, **options)
        assert (frame.value >= own).all()
        np.testing.assert_allclose(given.join(frame).c, table.c, atol=1e-6 * np.abs(shifts).max())
        for index, row in given[:5].iterrows():
            assert treeopt.optimize(model, fixed=row.to_dict(), **options).value >= own[index]


def test_a_part_that_a_fixed_maximum_leaves_free_is_still_round():
    data = pd.DataFrame({"a": [0, 12.5, 14.5, 20], "d": [0, 10, 10, 10]})
    objective = prediction(DecisionTreeRegressor().fit(data, data.a > 13)) - 0.01 * f("a")
    options = {"data": data, "derived": {"d": treeopt.minimum(f("a"), 10)}, "fixed": {"d": 10}}
    assert 13.5 < (a := treeopt.optimize(objective, **options).x["a"]) == round(a, 4) < 13.6


@pytest.mark.parametrize(
    ("formula", "value", "best"), [(lambda a, b: a / b, 0.1, 10), (lambda a, _: np.exp(a), 1, 0)]
)
def test_a_fixed_float32_feature_holds_however_wide_its_formula_ranges(formula, value, best):
    data = pd.DataFrame({"a": [0, 5, 20], "b": [100, 1, 0.001]}, dtype="float32")
    data["d"] = formula(data.a, data.b)
    objective = f("a") + prediction(DecisionTreeRegressor().fit(data, [0, 0, 0.1]))
    options = {"data": data, "derived": {"d": formula(f("a"), f("b"))}, "fixed": {"d": value}}
    assert treeopt.optimize(objective, **options).x["a"] == pytest.approx(best, abs=1e-4)


def test_the_rows_of_a_plan_may_hold_a_derived_feature():
    model, table = fitted(0)
    totals = [8, 11, 14]
    budget = treeopt.total(f("a")) <= 9
    options = {"data": table, "derived": DECLARED, "constraints": budget}
    plan = treeopt.allocate(model, pd.DataFrame({"total": totals}), **options)
    rows = [table[table.total == own] for own in totals]
    values = sum(np.ix_(*map(model.predict, rows)))
    is_within = sum(np.ix_(*(own.a for own in rows))) <= 9
    assert plan.value == pytest.approx(values[is_within].max(), rel=1e-5)
    assert plan.value < values.max() - 0.01
    assert plan.to_frame()[[*"abc"]].sum(axis=1).tolist() == totals


def test_the_parts_in_a_plan_make_up_a_held_curve():
    table = pd.DataFrame(np.random.default_rng(15).uniform(1, 20, (99, 2)), columns=[*"ac"])
    table["log_a"] = np.log(table.a)
    model = MODELS["forest"]().fit(table, np.sin(4 * table.log_a) + np.sin(table.a) + table.c / 9)
    budget = treeopt.total(f("c")) <= table.c[:4].sum()
    options = {"data": table, "derived": {"log_a": DECLARED["log_a"]}, "constraints": budget}
    plan = treeopt.allocate(model, table[["log_a"]][:4], gap=1e-3, **options)
    np.testing.assert_allclose(plan.to_frame().a, table.a[:4], rtol=1e-6)
    assert plan.bound >= model.predict(table[:4]).sum()


def test_the_changes_of_an_array_leave_out_what_its_pipeline_computes():
    first = FunctionTransformer(lambda X: np.c_[X, X[:, 0] + X[:, 1]])
    rows = PARTS[["a", "b"]].to_numpy()
    model = make_pipeline(first, DecisionTreeRegressor()).fit(rows, rows.sum(axis=1) > 8)
    target = [prediction(model) >= 1]
    advice = treeopt.counterfactuals(model, [[3, 4]], target, data=rows, immutable=[0])
    assert treeopt.what_changes([[3, 4]], advice).to_numpy().tolist() == [[1, 4, 6]]


def shares(d):
    return d.assign(total=d.a + d.b, share=d.a / (d.a + d.b))


def test_a_total_keeps_a_share_finite_though_each_part_can_be_zero():
    table = shares(pd.DataFrame([*itertools.product(range(9), range(9))][1:], columns=[*"ab"]))
    model = MODELS["lightgbm"]().fit(table, np.sin(5 * table.share) - table.total / 9)
    for sense in ("max", "min"):
        result = treeopt.optimize(model, sense, data=table)
        assert result.value == getattr(np, sense)(model.predict(table))
    with pytest.raises(treeopt.InputError, match=r"can be 0.*bounds=\{'total'"):
        treeopt.optimize(model, data=table, bounds={"total": (0, 9)})
    with pytest.raises(treeopt.InfeasibleError, match=r"(?s)total = a \+ b.*share = a / total"):
        treeopt.optimize(model, data=table, constraints=[f("share") >= 0.9, f("b") >= 5])


@pytest.mark.parametrize("seed", range(3))
def test_a_ratio_that_is_best_all_along_a_ray_is_proved(seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.uniform(1, 9, (200, 3)), columns=[*"abc"])
    model = MODELS["lightgbm"]().fit(table, np.sin(table.c) + np.sin(table.c * 3) - table.a / 9)
    share = f("a") / (f("a") + f("b"))
    result = treeopt.optimize(
        prediction(model) + 9 * share, data=table, constraints=[f("b") >= f("a") / 2], time_limit=20
    )
    assert result.status == "optimal"
    assert result.evaluate(share) == pytest.approx(2 / 3)
    assert result.stats.nodes < 1000


@pytest.mark.parametrize("case", ["cost", "least", "reordered"])
def test_a_product_that_is_best_all_along_a_curve_is_proved(case):
    table = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (200, 2)), columns=[*"bc"])
    table = table.assign(area=table.b * table.c)
    model = MODELS["lightgbm"]().fit(table, 9.0 * (table.area > 20) + np.sin(table.b))
    own, area, predicted = prediction(model), f("area"), model.predict(table)
    objective, constraints, values = {
        "cost": (own - area / 9, [], predicted - table.area / 9),
        "least": (-area, [own >= 7], -table.area[predicted >= 7]),
        "reordered": (
            own + area,
            [2 * f("c") * f("b") <= 60],
            (predicted + table.area)[table.area <= 30],
        ),
    }[case]
    result = treeopt.optimize(objective, data=table, constraints=constraints, time_limit=20)
    assert result.status == "optimal"
    assert result.value >= values.max()
    assert result.stats.nodes < 1000


def test_a_derived_feature_is_missing_where_a_part_is():
    table = pd.concat([PARTS, PARTS.assign(a=np.nan)[::3], PARTS.assign(b=np.nan)[::5]])
    table = engineered(table).drop(columns=["area", "log_a"])
    target = np.sin(table.total.fillna(1)) + 2 * table.ratio.isna() * (table.c == 2)
    model = MODELS["xgboost"]().fit(table, target)
    every = itertools.product([*range(1, 10), np.nan], [*range(2, 9), np.nan], range(4))
    every = engineered(pd.DataFrame(every, columns=[*"abc"]))[table.columns]
    for sense, (fixed, rows) in itertools.product(
        ("max", "min"), (({}, every), ({"a": np.nan}, every[every.a.isna()]))
    ):
        result = treeopt.optimize(
            model, sense, data=table, allow_missing=["a", "b"], step=1, fixed=fixed
        )
        assert result.value == getattr(np, sense)(model.predict(rows))
        row = result.to_input()
        pd.testing.assert_frame_equal(row, engineered(row[[*"abc"]])[table.columns])


@pytest.mark.parametrize("kind", ["frame", "array", "labels"])
def test_columns_that_a_pipeline_computes_are_derived(kind):
    def function(d):
        if kind == "array":
            return np.column_stack([d[:, 1:], d[:, 0] / d[:, 1], np.sqrt(d[:, 0] * d[:, 2])])
        return d.assign(ratio=d.a / d.b, a=np.log(d.a), sum=d.a + 2 * d.c - 1)

    table = {"frame": PARTS, "array": PARTS.to_numpy(), "labels": PARTS.assign(é=[*"xyz"] * 84)}[
        kind
    ]
    encoder = make_column_transformer((OneHotEncoder(), ["é"]), remainder=StandardScaler())
    steps = [FunctionTransformer(function), *[encoder] * (kind == "labels"), MODELS["lightgbm"]()]
    model = make_pipeline(*steps).fit(table, fitted(1)[0].predict(fitted(1)[1]))
    every = PARTS.merge(pd.DataFrame({"é": [*"xyz"]}), "cross") if kind == "labels" else table
    for sense in ("max", "min"):
        result = treeopt.optimize(model, sense, data=table, derived={})
        assert result.value == getattr(np, sense)(model.predict(every))
        assert model.predict(result.to_input())[0] == result.value == result.evaluate(model)
    np.testing.assert_allclose(
        treeopt.Ensemble.from_model(model, table).predict(every), model.predict(every)
    )
    if kind == "frame":
        assert result.x["ratio"] == result.x["a"] / result.x["b"]
        assert "Derived: log(a)." in str(result)
        robust = treeopt.optimize(model, data=table, tolerance={"b": 0.25})
        assert robust.value == model.predict(pd.DataFrame([robust.worst])[[*"abc"]])[0]
        advice = treeopt.counterfactuals(
            model, table[:2], [prediction(model) >= robust.value], data=table
        )
        assert (model.predict(advice[[*"abc"]]) >= robust.value).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda d: d.assign(z=d.a.cumsum()), "different rows"),
        (lambda d: d.assign(z=d.a % d.b), "nor arithmetic"),
        (lambda d: d.assign(z=d.a / d.b).round(3), "nor arithmetic"),
        (lambda d: d.assign(z=d.select_dtypes("number").sum(axis=1)), "nor arithmetic"),
    ],
)
def test_a_function_that_is_no_arithmetic_on_a_row_is_refused(function, message):
    model = make_pipeline(FunctionTransformer(function), MODELS["forest"]()).fit(PARTS, PARTS.a)
    with pytest.raises(treeopt.UnsupportedModelError, match=message):
        treeopt.optimize(model, data=PARTS)


@pytest.mark.parametrize(
    "function",
    [
        lambda d: d.assign(z=d[["a", "b"]].sum(axis=1), one=1),
        lambda d: d.assign(z=d.a / d.b).fillna(3),
    ],
)
def test_a_function_that_skips_missing_values_is_read_for_the_others(function):
    steps = FunctionTransformer(function), MODELS["lightgbm"]()
    model = make_pipeline(*steps).fit(PARTS, np.sin(PARTS.a + PARTS.b))
    assert treeopt.optimize(model, data=PARTS).value == model.predict(PARTS).max()
    with pytest.raises(treeopt.InputError, match="missing"):
        treeopt.optimize(model, data=PARTS, allow_missing=["a"])
    with pytest.raises(treeopt.InputError, match="missing"):
        treeopt.Ensemble.from_model(model, PARTS).predict(PARTS.assign(a=np.nan))


def test_a_function_that_validates_is_traced_on_an_array():
    step = FunctionTransformer(lambda d: np.c_[d, d[:, 0] / d[:, 1]], validate=True)
    model = make_pipeline(step, MODELS["forest"]()).fit(PARTS, np.sin(PARTS.a / PARTS.b))
    assert treeopt.optimize(model, data=PARTS).value == pytest.approx(model.predict(PARTS).max())


def relations(table):
    """The relations that a result prints."""
    lines = str(treeopt.optimize(0, data=table)).splitlines()
    return [
        line.removeprefix("Derived: ").split(" (found")[0] for line in lines if "(found" in line
    ]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_sums_differences_products_and_ratios_are_found(dtype):
    d = pd.DataFrame(
        np.random.default_rng(0).uniform(1, 9, (40, 8)).astype(dtype), columns=[*"abcdefgh"]
    )
    d = d.assign(
        s=d.a + d.b + d.c, r=lambda d: d.d / d.s, m=d.e * d.f, gap=d.g - d.h, rest=20 - d.a - d.h
    )
    found = relations(d)
    assert {"s = a + b + c", "r = d / s", "m = e * f", "g = h + gap", "rest = -a - h + 20"} == set(
        found
    )
    d.loc[17, "m"] *= 1.001
    assert set(found) - set(relations(d)) == {"m = e * f"}


@pytest.mark.parametrize("step", [None, 0])
@pytest.mark.parametrize("computed_in", ["float32", "float64"])
@pytest.mark.parametrize("formula", ["a / b", "a + b"])
def test_a_float32_derived_feature_can_stay_as_it_is_in_a_row(formula, computed_in, step):
    parts = pd.DataFrame(np.random.default_rng(0).uniform(1, 5, (200, 3)), columns=[*"abc"])
    data = parts.astype(computed_in).eval(f"d = {formula}").astype("float32")
    model = MODELS["lightgbm"]().fit(data, 9 * data.c + data.d)
    level = np.median(model.predict(data))
    rows = data[model.predict(data) < level][:6]
    assert (model.predict(rows.assign(c=data.c.max())) >= level).all()
    target, options = prediction(model) >= level, {"data": data, "step": step, "progress": False}
    for constraints in [], [f("c") + f("d") <= 100]:
        advice = treeopt.counterfactuals(
            model, rows, target, norm=0, constraints=constraints, **options
        )
        assert (advice.distance == 1).all()
        assert advice[[*"abd"]].astype("float32").equals(rows[[*"abd"]])


def test_a_float32_ratio_of_wide_range_does_not_stay_while_its_part_moves():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"a": random.uniform(1, 1000, 99), "b": np.geomspace(0.001, 1000, 99)})
    data = data.astype("float32").eval("d = a / b")
    row = data[90:91]
    model = DecisionTreeRegressor().fit(pd.concat([row, row * [1.01, 1, 1]]), [0, 1])
    options = {"data": data, "derived": {"d": f("a") / f("b")}, "norm": 0, "immutable": ["b"]}
    advice = treeopt.counterfactuals(model, row, prediction(model) >= 1, **options).iloc[0]
    assert advice.distance == 2
    assert advice.d == pytest.approx(advice.a / advice.b, rel=2**-21)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("curve", "low"),
    [
        (np.exp, -12),
        (np.exp, -800),
        (np.expm1, -12),
        (np.expm1, -30),
        (np.expm1, -40),
        (np.sqrt, 0),
    ],
)
def test_a_float32_curve_reaches_its_lowest_end(curve, low):
    data = pd.DataFrame({"a": np.linspace(low, 12, 25)}, dtype="float32")
    data["e"] = curve(data.a)
    model = DecisionTreeRegressor().fit(data[["e"]], data.a > 5)
    options = {"data": data, "derived": {"e": curve(f("a"))}, "bounds": {"a": (low, 12)}}
    result = treeopt.optimize(f("a") + prediction(model), "min", **options)
    assert result.x["a"] == pytest.approx(low, abs=1e-5)


def test_a_cell_below_all_values_of_a_float32_curve_stays_out_of_reach():
    data = pd.DataFrame({"a": np.arange(-3, 21)}, dtype="float32")
    data["e"] = np.exp(data.a)
    model = DecisionTreeRegressor().fit(data[["e"]], np.where(data.a < 0, 9, data.a > 10))
    options = {"data": data, "derived": {"e": np.exp(f("a"))}, "bounds": {"a": (0, 20)}}
    result = treeopt.optimize(model, step=0, **options)
    assert (result.status, result.value) == ("optimal", 1)


def test_step_0_narrows_the_margin_also_beside_a_whole_part():
    data = pd.DataFrame(itertools.product([1, 2, 3], [1.0, 1.5, 2.0]), columns=[*"ab"])
    data = data.eval("d = a * b")
    model = DecisionTreeRegressor().fit(data[["d"]], data.d)
    is_high = prediction(model) >= 4
    options = {"data": data, "derived": {"d": f("a") * f("b")}, "fixed": {"a": 3}, "step": 0}
    result = treeopt.optimize(f("b"), "min", constraints=[is_high], **options)
    assert result.x["d"] == pytest.approx(3.5, abs=1e-6)


def test_dummy_columns_are_one_category():
    random = np.random.default_rng(0)
    raw = pd.DataFrame(
        {
            "size": random.choice([*"SML"], 300),
            "base_coat": random.choice(["a_1", "a_2", "b", "c"], 300),
        }
    )
    every = pd.DataFrame(itertools.product([*"SML"], ["a_1", "a_2", "b", "c"]), columns=raw.columns)
    for drop_first, dtype, is_named in (
        (False, bool, True),
        (True, float, True),
        (False, int, False),
    ):
        table, rows = (
            pd.get_dummies(own, drop_first=drop_first, dtype=dtype) for own in (raw, every)
        )
        table, rows = (table, rows) if is_named else (table.to_numpy(), rows.to_numpy())
        weights = random.uniform(1, 2, table.shape[1])
        model = RandomForestRegressor(20, max_features=1, random_state=0).fit(
            table, np.asarray(table) @ weights
        )
        for sense in ("max", "min"):
            result = treeopt.optimize(model, sense, data=table)
            assert result.value == pytest.approx(getattr(np, sense)(model.predict(rows)))
            assert (np.asarray(rows) == np.asarray(result.to_input())).all(axis=1).any()
        assert "one of" in str(result)


def test_a_table_of_few_rows_has_no_relation_by_chance():
    random = np.random.default_rng(0)
    for rows, columns, values in itertools.product((2, 3, 5, 8, 12), (4, 30), (2, 4)):
        table = pd.DataFrame(random.integers(0, values, (rows, columns))).add_prefix("x_")
        assert not relations(table)
        assert not relations(
            pd.concat([table.assign(other=random.random(rows))] * 50).set_axis(
                range(columns + 1), axis=1
            )
        )


def test_derived_off_restores_independent_features():
    model, table = fitted(0)
    free = treeopt.optimize(model, data=table, derived={})
    assert free.value > treeopt.optimize(model, data=table).value
    assert "Derived" not in str(free)


def test_a_conflict_names_a_relation_that_was_found():
    model, table = fitted(0)
    with pytest.raises(
        treeopt.InfeasibleError, match=r"total = a \+ b \+ c \(found in `data`\)"
    ) as caught:
        treeopt.optimize(model, data=table, fixed={"a": 9}, constraints=[f("total") <= 8])
    assert "ratio" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"derived": {"ratio": f("a") / f("c")}},
            r"'ratio'.*divisor of a / c can be 0.*bounds=\{'c'",
        ),
        ({"derived": {"log_a": np.log(f("c"))}}, r"'log_a' is not finite.*bounds=\{'c'.*above 0"),
        ({"derived": {"total": f("a") + f("b")}, "data": None}, "finite `bounds` for 'a', 'b'"),
        ({"derived": {"a": f("total") - 1, "total": f("a") + f("b")}}, "cycle.*'total'"),
        ({"derived": {"ratio": 3}}, "expression of features"),
        ({"derived": None}, r"derived=\{\}"),
        ({"derived": {"ratio": f("a") / f("bb")}}, "Unknown feature 'bb'"),
        ({"tolerance": {"total": 1}}, "'total' deviates with its parts"),
    ],
)
def test_bad_relations(options, message):
    model, table = fitted(0)
    with pytest.raises(treeopt.InputError, match=message):
        treeopt.optimize(model, **{"data": table, **options})
