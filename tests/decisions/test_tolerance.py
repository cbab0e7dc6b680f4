"""`tolerance`, against `predict` at every deviation of every input."""

import itertools
import pickle
from functools import partial

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeRegressor
from support.deviation_oracle import (
    CLASSIFIERS,
    POINTS,
    REGRESSORS,
    Deviations,
    ends,
    fitted,
    predict,
)
from support.noise_models import wide_model
from support.seeds import seed_count

import treeopt
from treeopt import feature as f
from treeopt import prediction as p

SEEDS = seed_count(16)
SIZES = [0, 0.25, 0.5, 1, 1.5, "10%", "25%", "50%"]  # Several end exactly on thresholds.
OPTIONS = {"data": POINTS, "step": 1, "threads": 1}
COST = 1.1 * f("a") + 0.7 * f("b") + 0.43 * f("c")
COSTS = POINTS.to_numpy() @ [1.1, 0.7, 0.43]


def draw(seed):
    random = np.random.default_rng(seed)
    tolerance = {name: SIZES[random.integers(len(SIZES))] for name in POINTS}
    return random, tolerance, Deviations(tolerance)


def solve(objective, sense, values, constraints=(), **options):
    """The result, which must be the best of `values`; None if there are none."""
    options = OPTIONS | options | {"constraints": constraints}
    if not len(values):
        with pytest.raises(treeopt.InfeasibleError):
            treeopt.optimize(objective, sense, **options)
        return None
    result = treeopt.optimize(objective, sense, **options)
    best = values.max() if sense == "max" else values.min()
    assert (result.status, result.value) == ("optimal", pytest.approx(best, abs=1e-5))
    return result


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_best_worst_case_of_a_prediction(seed):
    _, tolerance, around = draw(seed)
    kind = (REGRESSORS + CLASSIFIERS)[seed % 8]
    model, output = fitted(kind, seed % 3), 1 if kind in CLASSIFIERS else None
    own, is_cheap = partial(predict, model), COSTS <= 6
    for sense, worst in ("max", around.lowest(own)), ("min", around.highest(own)):
        solve(p(model, output), sense, worst[is_cheap], [COST <= 6], tolerance=tolerance)
        result = solve(p(model, output), sense, worst, tolerance=tolerance)
        assert own(pd.DataFrame([result.worst]))[0] == result.value
        assert own(result.to_input())[0] == result.nominal
        for name, x in result.x.items():
            assert result.worst[name] in result.ranges[name]
            if any(tolerance.values()):
                assert result.ranges[name] == treeopt.Interval(*ends(x, tolerance[name]))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_constraints_hold_for_every_deviation(seed):
    random, tolerance, around = draw(seed)
    first, second = fitted(REGRESSORS[seed % 4], seed % 2), fitted(REGRESSORS[(seed + 1) % 4], 2)
    one, two = partial(predict, first), partial(predict, second)
    low, high = around.lowest(one), around.highest(one)
    floor, ceiling = random.choice(low), random.choice(high)
    lead = around.lowest(lambda frame: one(frame) - two(frame))
    mixed, middle = low - 0.2 * COSTS, np.median(low - 0.2 * COSTS) + 1e-4
    solver = ["search", "search", "scip", "gurobi"][seed // 4 % 4]
    check = partial(solve, tolerance=tolerance, solver=solver)

    check(COST, "min", COSTS[low >= floor], [p(first) >= floor])
    between = [p(first) >= floor, p(first) <= ceiling]
    check(COST, "max", COSTS[(low >= floor) & (high <= ceiling)], between)
    check(p(second), "max", around.lowest(two)[high <= ceiling], between[1:])
    check(p(first) - p(second) - COST / 10, "max", lead - COSTS / 10)
    check(COST, "max", COSTS[mixed >= middle], [p(first) - 0.2 * COST >= middle])
    margin = POINTS.a.to_numpy() - 3.5
    check((f("a") - 3.5) * p(first), "max", np.minimum(margin * low, margin * high))


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_a_decision_holds_for_every_deviation(seed):
    _, tolerance, around = draw(seed)
    model, row = fitted(CLASSIFIERS[seed % 3], seed % 2), {"a": 4, "b": 0, "c": 3}
    distances = ((POINTS - row).abs() / (POINTS.max() - POINTS.min())).sum(axis=1)
    for label in model.classes_:
        is_safe = around.lowest(lambda frame, label=label: model.predict(frame) == label) > 0
        limits = [treeopt.predicts(model, label)]
        solve(treeopt.distance(row), "min", distances[is_safe], limits, tolerance=tolerance)


@pytest.mark.parametrize("seed", range(6))
def test_without_steps_the_input_is_at_least_as_good_and_as_safe(seed):
    _, tolerance, around = draw(seed + 1)
    model = fitted(REGRESSORS[seed % 4])
    floor = np.quantile(low := around.lowest(partial(predict, model)), 0.8)
    options = {"data": POINTS, "tolerance": tolerance, "constraints": [p(model) >= floor]}
    result = treeopt.optimize(COST, "min", step=0, **options)
    corners = [np.linspace(*ends(x, tolerance[name]), 25) for name, x in result.x.items()]
    batches = pd.DataFrame(itertools.product(*corners), columns=list(POINTS))
    assert result.value <= COSTS[low >= floor].min() + 1e-9
    assert predict(model, batches).min() >= floor


def test_fixed_numbers_and_labels_deviate_only_by_name():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.integers(0, 6, (400, 2)), columns=["dial", "air"])
    data["line"] = pd.Categorical(random.choice(["north", "south", "west"], 400))
    model = xgboost.XGBRegressor(n_estimators=10, enable_categorical=True)
    model.fit(data, random.normal(size=400))
    every = pd.DataFrame(itertools.product(range(6), range(6), data.line[:9].unique()))
    every = every.set_axis(data.columns, axis=1).astype(data.dtypes)
    every["y"] = model.predict(every)
    options = {"data": data, "fixed": {"air": 2}}

    named = treeopt.optimize(model, tolerance={"air": 1, "line": {"north", "west"}}, **options)
    alone = treeopt.optimize(model, tolerance=0.5, bounds={"dial": (1, 5)}, **options)

    occurring = every[every.air.between(1, 3) & (every.line != "south")]
    assert named.value == occurring.groupby("dial").y.min().max()
    assert named.ranges["line"].values == ("north", "west")
    table = every[every.air == 2].pivot(index="dial", columns="line", values="y")
    assert alone.value == table.rolling(2).min().max().max()  # xgboost reads 2.5 as 2
    assert alone.ranges["air"] == treeopt.Interval(2, 2)


def test_the_chosen_label_is_among_those_that_occur():
    data = pd.DataFrame({"line": pd.Categorical([*"uvw"] * 30 + [None] * 30)})
    model = lightgbm.LGBMRegressor(min_data_per_group=1, verbose=-1)
    model.fit(data, data.line.cat.codes)
    options = {"data": data, "tolerance": {"line": treeopt.Categories(("v", "w"))}}

    lacking = treeopt.optimize(model, fixed={"line": np.nan}, **options)
    unseen = treeopt.optimize(model, data=data, tolerance={"line": {"w", "new"}})

    assert lacking.value == unseen.value == model.predict(data).min()
    assert unseen.worst == {"line": "new"}
    with pytest.raises(treeopt.InputError, match="may be 'u', which tolerance"):
        treeopt.optimize(model, bounds={"line": {"u", "v"}}, **options)
    with pytest.raises(treeopt.InputError, match="may be 'u', which tolerance"):
        treeopt.optimize_many(model, data[:3], **options)


@pytest.mark.parametrize("seed", range(3))
def test_a_tolerance_that_just_fits_between_thresholds_gives_a_round_input(seed):
    result = treeopt.optimize(fitted("lightgbm", seed), data=POINTS, tolerance=0.5)
    assert all(x == round(x, 5) for x in result.x.values())


def test_ranges_end_where_the_model_stops_accepting_numbers():
    model = make_pipeline(FunctionTransformer(np.sqrt), DecisionTreeRegressor())
    model.fit(data := POINTS[["a"]], data.a)
    result = treeopt.optimize(model, data=data, fixed={"a": 1}, tolerance={"a": 2})
    assert (result.ranges["a"].low, result.ranges["a"].high) == (pytest.approx(0), 3)


@pytest.mark.parametrize("seed", range(3))
def test_a_search_that_is_short_of_time_dives_for_a_safe_input(seed, monkeypatch):
    monkeypatch.setattr("treeopt.solve.robust._PATIENCE", 0.0)
    model, tolerance = fitted(REGRESSORS[seed]), dict.fromkeys(POINTS, 1)
    low = Deviations(tolerance).lowest(partial(predict, model))
    floor = np.quantile(low, 0.9, method="nearest")
    check = partial(solve, tolerance=tolerance, time_limit=60)
    check(COST, "min", COSTS[low >= floor], [p(model) >= floor])
    check(p(model), "max", low)


def test_a_missing_value_and_a_scenario_do_not_deviate():
    data = POINTS.assign(b=POINTS.b.where(POINTS.b != 0))
    model = lightgbm.LGBMRegressor(n_estimators=8, verbose=-1).fit(data, data.b.isna() + data.a)
    options = {"data": data, "step": 1, "tolerance": 1, "allow_missing": ["b"]}
    result = treeopt.optimize(p(model, fixed={"a": 7}), **options)
    assert np.isnan(result.worst["b"])
    assert result.value == result.nominal == model.predict(data).max()


def test_if_nothing_is_safe_the_error_says_what_can_be_guaranteed():
    model, tolerance = fitted("xgboost"), dict.fromkeys(POINTS, 1)
    best = Deviations(tolerance).lowest(partial(predict, model)).max()
    with pytest.raises(treeopt.InfeasibleError, match="guaranteed") as caught:
        treeopt.optimize(COST, "min", constraints=p(model) >= best + 0.01, tolerance=1, **OPTIONS)
    assert caught.value.best == pytest.approx(best)


@pytest.mark.parametrize("limit", [{"solver": treeopt.Search(node_limit=1)}, {"gap": 0.3}])
def test_the_guarantee_holds_when_a_limit_stops_the_search(limit):
    model, data = wide_model(40)
    result = treeopt.optimize(model, data=data, tolerance="5%", threads=1, **limit)
    low, high = np.array([(r.low, r.high) for r in result.ranges.values()]).T
    batches = np.random.default_rng(0).uniform(low, high, (2000, len(low)))
    assert result.status != "optimal"
    assert result.bound > result.value <= model.predict(batches).min()
    assert pickle.loads(pickle.dumps(result)).worst == result.worst


@pytest.mark.parametrize("seed", range(1, 4))
def test_the_exploring_functions_count_the_worst_case(seed):
    _, tolerance, around = draw(seed)
    model, options = fitted(REGRESSORS[seed]), OPTIONS | {"tolerance": tolerance}
    table = POINTS.assign(y=around.lowest(partial(predict, model)), cost=COSTS)

    many = treeopt.optimize_many(model, table[["a"]].drop_duplicates(), **options)
    assert many["value"].tolist() == pytest.approx(table.groupby("a").y.max().tolist())

    for row in treeopt.profile(model, "b", **options).to_frame().itertuples():
        assert row.value == pytest.approx(table.y[table.b.between(row.low, row.high)].max())

    front = treeopt.pareto([(model, "max"), (COST, "min")], **options)
    by_cost = table.round(9).sort_values(["cost", "y"], ascending=[True, False])
    truth = by_cost[by_cost.y > by_cost.y.cummax().shift(fill_value=-np.inf)]
    assert front.values[::-1] == pytest.approx(truth[["y", "cost"]].to_numpy(), abs=1e-6)

    left = table
    for answer in treeopt.alternatives(model, k=3, min_distance={"a": 1}, **options):
        assert answer.value == pytest.approx(left.y.max())
        span = answer.ranges["a"]
        left = left[(left.a <= span.low - 1) | (left.a >= span.high + 1)]


@pytest.mark.parametrize(
    ("tolerance", "message"),
    [
        (-1, "`tolerance` is -1"),
        (np.nan, "`tolerance` is nan"),
        ("2", "`tolerance` is '2'"),
        ("100%", "under 100%"),
        (True, "`tolerance` is True"),
        ({"a": "-2%"}, r"tolerance\['a'\] is '-2%'"),
        ({"a": {1, 2}}, r"tolerance\['a'\]"),
        ({"kind": "2%"}, "category"),
        ({"kind": {"z"}}, "Unknown label 'z'"),
        ({"z": 1}, "Unknown feature 'z' in `tolerance`"),
    ],
)
def test_a_bad_tolerance_is_named(tolerance, message):
    data = pd.DataFrame({"a": [1.0, 2.0], "kind": ["x", "y"]})
    with pytest.raises(treeopt.InputError, match=message):
        treeopt.optimize(f("a") + (f("kind") == "x"), data=data, tolerance=tolerance)


def test_formulate_refuses_a_tolerance():
    with pytest.raises(treeopt.InputError, match=r"tolerance.*treeopt\.optimize"):
        treeopt.formulate(fitted("xgboost"), data=POINTS, tolerance=1)
