"""By default an answer survives being written down."""

import io
from functools import cache

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from support.models import QUIET_CATBOOST, concrete
from support.seeds import seed_count

import treeopt
from treeopt import feature as f
from treeopt import prediction as p

MODELS = [
    lambda: xgboost.XGBRegressor(n_estimators=15, max_depth=3),
    lambda: lightgbm.LGBMRegressor(n_estimators=15, num_leaves=8, verbose=-1),
    lambda: catboost.CatBoostRegressor(15, depth=3, **QUIET_CATBOOST),
    lambda: RandomForestRegressor(6, max_depth=4, random_state=0),
    lambda: HistGradientBoostingRegressor(max_iter=15, max_depth=3),
]


@cache
def fitted(table, library):
    data, target = load_diabetes(return_X_y=True, as_frame=True) if table else concrete()
    return MODELS[library]().fit(data, target), data


@pytest.mark.parametrize("seed", range(seed_count(50)))
def test_rounding_casting_and_a_csv_file_change_no_prediction(seed):
    random = np.random.default_rng(seed)
    (model, data), (other, _) = (fitted(seed % 2, library % 5) for library in (seed, seed // 5))
    spans, row = data.max() - data.min(), data.iloc[random.integers(len(data))]
    cost = sum(random.uniform(0.1, 1) / spans[name] * f(name) for name in data)
    least, most = np.quantile(model.predict(data), [random.uniform(0.3, 0.9), 0.99]).tolist()
    limits = [p(model) >= least, p(other) <= float(other.predict(data).max())]
    if seed % 3 == 0:
        objective, sense = cost, "min"
    elif seed % 3 == 1:
        objective, sense = treeopt.distance(row) + cost / 100, "min"
    else:
        objective, sense = p(model) - most * cost / 10, "max"
        limits.append(sum(f(name) for name in data) == data.sum(axis=1).median())

    result = treeopt.optimize(objective, sense, data=data, constraints=limits, threads=1)

    x = result.to_input()
    # The row of a distance and the data's own ends stay as they are.
    places = {name: 5 - int(np.floor(np.log10(span))) for name, span in spans.items()}
    own = [name for name in data if x[name][0] not in (row[name], *data[name].agg(["min", "max"]))]
    rounded = x.round({name: places[name] for name in own})
    finer = x.round({name: places[name] + 2 for name in own})
    single = rounded.astype(dict.fromkeys(own, "float32"))
    read = pd.read_csv(io.StringIO(rounded.to_csv(index=False)))
    for written in (rounded, finer, single, read):
        assert model.predict(written)[0] == model.predict(x)[0] >= least
        assert other.predict(written)[0] == other.predict(x)[0]
    for name in data.columns[(data == 0).any()]:
        assert x[name][0] == 0 or x[name][0] >= data[name][data[name] > 0].min()


def stairs(values):
    data = pd.DataFrame({"a": values}, dtype=float)
    return DecisionTreeRegressor().fit(data, np.arange(len(values))), data


@pytest.mark.parametrize("solver", ["search", "scip", "gurobi"])
def test_a_cost_stops_one_digit_short_of_a_threshold_unless_the_step_is_0(solver):
    model, data = stairs([100, 200, 300, 400])
    options = {"data": data, "constraints": p(model) >= 2, "solver": solver}
    assert treeopt.optimize(f("a"), "min", **options).value == 250.001
    for step in (0, {"a": 0}):
        last = treeopt.optimize(f("a"), "min", step=step, **options).value
        assert model.predict(pd.DataFrame({"a": [last - 1e-10, last]})).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        (f("a"), {"bounds": {"a": (250.0002, 400)}}),
        (f("a"), {"fixed": {"a": 250.0002}}),
        (f("a"), {"bounds": {"a": {250.0002, 300}}}),
        (f("a"), {"constraints": [f("a") >= 250.0002]}),
        (f("a"), {"constraints": [f("a") == 250.0002]}),
        (f("a"), {"constraints": [f("a").isin([250.0002, 300])]}),
        (treeopt.distance({"a": 250.0002}), {}),
    ],
)
def test_a_value_that_the_user_names_stays_reachable(objective, options):
    model, data = stairs([100, 200, 300, 400])
    options = options | {"constraints": [p(model) >= 2, *options.get("constraints", [])]}
    assert treeopt.optimize(objective, "min", data=data, **options).x == {"a": 250.0002}


def test_an_equality_may_put_x_between_two_round_numbers():
    model, data = stairs([100, 200, 300, 400])
    limits = [3 * f("a") + f("b") == 1000]
    result = treeopt.optimize(model, data=data, fixed={"b": 0}, constraints=limits)
    assert result.x["a"] == pytest.approx(1000 / 3, rel=1e-12)


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({}, 20),
        ({"bounds": {"a": (0, 100)}}, 20),
        ({"bounds": {"a": (0, 15)}}, 10.0001),
        ({"constraints": [f("a") >= 1]}, 10.0001),
        ({"fixed": {"a": 12}}, 12),
        ({"step": 4}, 12),
    ],
)
def test_an_amount_is_0_or_as_large_as_some_in_the_data(options, least):
    model, data = stairs([0, 20, 30, 40])
    options = options | {"constraints": [p(model) >= 1, *options.get("constraints", [])]}
    assert treeopt.optimize(f("a"), "min", data=data, **options).value == least


@pytest.mark.parametrize("measure", [treeopt.distance, treeopt.changes])
def test_a_column_of_zeros_and_ones_is_changed_to_1(measure):
    data = np.random.default_rng(0).integers(2, size=(100, 2)).astype(float)
    model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(data, data[:, 0])
    limits = [treeopt.predicts(model, 1)]
    result = treeopt.optimize(measure([0.0, 1.0]), "min", data=data, constraints=limits)
    assert (result.x, result.value) == ({0: 1, 1: 1}, 1)


def test_a_long_tail_does_not_cost_the_cells_among_the_ordinary_values():
    model, data = stairs([*range(1, 30), 1e9])
    result = treeopt.optimize(f("a"), "min", data=data, constraints=p(model) >= 10)
    assert 10.5 < result.value <= 11


@pytest.mark.parametrize("seed", range(4))
def test_float32_columns_meet_an_equality_to_their_precision(seed):
    random = np.random.default_rng(seed)
    data = pd.DataFrame(random.dirichlet(np.ones(3), 300), columns=list("abc"), dtype="float32")
    model = make_pipeline(StandardScaler(), MODELS[1]()).fit(data, np.sin(9 * data.a) + data.b)
    cost, level = 0.3 * f("a") + f("b") + 0.7 * f("c"), np.quantile(model.predict(data), 0.8)
    limits = [f("a") + f("b") + f("c") == 1, p(model) >= level]

    x = treeopt.optimize(cost, "min", data=data, constraints=limits).to_input()

    assert set(x.dtypes) == {np.dtype("float32")}
    assert x.sum(axis=1)[0] == pytest.approx(1, abs=1e-6)
    assert model.predict(x)[0] >= level


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("least", [*np.float32([0.1, 0.7]), *np.float64([0.1 * 3, 0.1, 0.7])])
def test_the_least_amount_in_the_data_stays_reachable(least, sign):
    data = pd.DataFrame({"a": sign * np.array([0, least, 5], least.dtype), "b": [0.0, 1.0, 1.0]})
    limit = sign * f("a") >= 0.01 * f("b")
    result = treeopt.optimize(sign * f("a"), "min", data=data, fixed={"b": 1}, constraints=limit)
    assert result.value == pytest.approx(float(least), rel=1e-14)
