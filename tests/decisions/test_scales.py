"""Other units, offsets and outliers give the optimum of exhaustive search, or a refusal."""

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import (
    ExtraTreesRegressor,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from support.models import QUIET_CATBOOST
from support.seeds import seed_count

import treeopt
from treeopt import feature as f
from treeopt import prediction as p

SEEDS = seed_count(20)  # enough to pair each library with each solver
GRID = pd.DataFrame(np.indices([6] * 4).reshape(4, -1).T + 1, columns=list("abcd"))
PRICES = np.array([1.137, 0.921, 1.733, 0.613])
SOLVERS = ["search", "search", "scip", "gurobi"]


def regressor(kind):
    return [
        xgboost.XGBRegressor(n_estimators=10, max_depth=3),
        lightgbm.LGBMRegressor(n_estimators=10, num_leaves=8, min_child_samples=3, verbose=-1),
        ExtraTreesRegressor(4, max_depth=5, bootstrap=True, random_state=0),
        HistGradientBoostingRegressor(max_iter=10, max_depth=3),
        catboost.CatBoostRegressor(10, depth=3, **QUIET_CATBOOST),
    ][kind]


def linear(weights):
    return sum(weight * f(name) for weight, name in zip(weights, GRID, strict=True))


def check_all(model, points, units, random, **options):
    """Each kind of problem on `points`, which are all the allowed inputs."""
    y, weights = model.predict(points).astype(float), PRICES / units
    cost, costs = linear(weights), (points - points.min()).to_numpy() @ weights
    base, spread = points.min().to_numpy() @ weights, np.subtract(*np.quantile(y, [0.6, 0.2])) or 1
    level, budget = random.choice(y), np.quantile(costs, random.uniform(0.1, 0.6)) + 1e-4
    rounding = 1e-15 * 50 * np.abs(y[y <= np.median(y)]).max() + 1e-7 * spread
    cheap, strong = costs <= budget, y >= level
    problems = [
        (p(model), "min", [], y, rounding),
        (p(model), "max", [cost <= base + budget], y[cheap], rounding),
        (p(model), "min", [p(model) >= level], y[strong], rounding),
        (cost - base, "min", [p(model) >= level], costs[strong], 1e-5),
        (cost - base, "max", [p(model) <= level], costs[y <= level], 1e-5),
        (cost - base, "min", [p(model) == level], costs[y == level], 1e-5),
        (p(model) - spread * (cost - base), "max", [], y - spread * costs, 1e-5 * spread),
    ]
    is_single = isinstance(model, xgboost.XGBRegressor)
    for objective, sense, limits, values, tolerance in problems:
        result = treeopt.optimize(objective, sense, data=points, constraints=limits, **options)
        best = values.max() if sense == "max" else values.min()
        assert result.status == "optimal"
        assert abs(result.value - best) <= tolerance + abs(best) * (3e-7 if is_single else 1e-12)
        assert len(result.to_input().merge(points)) == 1


@pytest.mark.parametrize("seed", range(SEEDS))
def test_units_and_offsets_of_inputs_and_targets(seed):
    random = np.random.default_rng(seed)
    exponents = random.integers(-9, 10, 4)
    origins = random.choice([0, 0, 10**4, 10**9], 4) * (exponents <= 0)
    points = (GRID + origins) * 10.0 ** exponents.clip(0) / 10.0 ** (-exponents).clip(0)
    scale, offset = 10.0 ** random.integers(-9, 10), random.choice([0, 1e3, 1e6, -1e9])
    rows = points.sample(600, random_state=seed)
    target = scale * (offset + random.normal(size=600) + GRID.sum(axis=1)[rows.index] / 3)
    model = regressor(seed % 4).fit(rows, target)
    units = 10.0**exponents
    steps = {name: float(f"1e{exponent}") for name, exponent in zip(GRID, exponents, strict=True)}
    check_all(model, points, units, random, step=steps, solver=SOLVERS[seed // 4 % 4])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_outlying_targets(seed):
    random = np.random.default_rng(seed)
    rows, outlier = GRID.sample(600, random_state=seed), 10.0 ** random.integers(6, 16)
    is_outlying = (rows.a == 6) & (rows.b >= random.integers(1, 7))
    target = random.normal(size=600) + random.choice([1, -1]) * outlier * is_outlying
    model = regressor([2, 1, 2, 4, 2][seed % 5]).fit(rows, target)
    check_all(model, GRID, np.ones(4), random, solver=SOLVERS[seed % 4])


@pytest.mark.parametrize("offset", [1e5, 2.0**23, 1e7])
def test_a_limit_on_a_float32_sum_with_a_large_offset(offset):
    rows = GRID.sample(600, random_state=0)
    target = offset + 20 * (rows.sum(axis=1) - 14 + np.random.default_rng(0).normal(size=600))
    model = xgboost.XGBRegressor(n_estimators=100, max_depth=2, learning_rate=0.1).fit(rows, target)
    y = model.predict(GRID).astype(float)
    for level in np.quantile(y, [0.3, 0.6, 0.9, 1]):
        result = treeopt.optimize(linear(PRICES), "min", data=GRID, constraints=p(model) >= level)
        assert model.predict(result.to_input())[0] >= level
        clearly = y >= min(level + 8 * np.spacing(np.float32(offset)), y.max())
        assert result.value <= (GRID @ PRICES)[clearly].min() + 1e-9


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
@pytest.mark.parametrize("label", [0, 1])
def test_a_probability_near_1(library, label):
    settings = {
        "n_estimators": 150,
        "learning_rate": 0.5,
        "min_child_weight": 1e-12,
        "reg_lambda": 0,
    }
    if library == "lightgbm":
        model = lightgbm.LGBMClassifier(num_leaves=4, verbose=-1, **settings)
    else:
        model = xgboost.XGBClassifier(max_depth=2, **settings)
    y = model.fit(GRID, GRID.sum(axis=1) > 14).predict_proba(GRID)[:, label].astype(float)
    costs, chance = GRID @ PRICES * (2 * label - 1), p(model, label)
    for level in np.minimum([1 - 1e-5, 1 - 1e-9, 1 - 1e-12], y.max()):
        cost = linear(PRICES * (2 * label - 1))
        result = treeopt.optimize(cost, "min", data=GRID, constraints=chance >= level)
        assert result.value == pytest.approx(costs[y >= level].min())


@pytest.mark.parametrize("solver", ["search", "scip"])
@pytest.mark.parametrize("far", [1e9, 1e12, 1e18])
def test_far_bounds_on_features_that_only_limit_each_other(far, solver):
    data = pd.DataFrame(10 * np.random.default_rng(0).random((400, 2)), columns=["a", "b"])
    model = regressor(1).fit(data, np.sin(data.a) + np.cos(data.b) + data.a / 9)
    a, b, line = f("a"), f("b"), np.arange(0, 12, 1 / 64)
    y = model.predict(pd.DataFrame({"a": line + 1, "b": line}))
    options = {
        "bounds": {"a": (0, far), "b": (0, far)},
        "solver": solver,
        "step": 1 / 64 * (far < 1e13),
    }
    equal = treeopt.optimize(model, constraints=[a == b + 1], **options)
    assert (equal.value, equal.x["a"] - equal.x["b"]) == pytest.approx((y.max(), 1))
    large = treeopt.optimize(a, constraints=[a == b + 1], **options)
    assert large.value == pytest.approx(far)


CLASSIFIERS = {
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=3),
    "hinge": lambda: xgboost.XGBClassifier(n_estimators=3, objective="binary:hinge"),
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=3, verbose=-1),
    "boosting": lambda: GradientBoostingClassifier(n_estimators=3),
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=3),
    "catboost": lambda: catboost.CatBoostClassifier(9, **QUIET_CATBOOST),
}


@pytest.mark.parametrize("solver", ["search", "scip"])
@pytest.mark.parametrize("name", [*CLASSIFIERS, "threshold"])
def test_a_tied_score_goes_where_the_model_sends_it(name, solver):
    x = np.repeat([0, 1, 2], 40)[:, None]
    model = CLASSIFIERS.get(name, CLASSIFIERS["catboost"])()
    model.fit(x, np.r_[np.zeros(40), np.tile([0, 1], 20), np.ones(40)].astype(int))
    if name == "threshold":
        model.set_probability_threshold(0.45)
    labels = model.predict([[0], [1], [2]])
    for label, sense, best in (0, "max", np.max), (1, "min", np.min):
        limits = [treeopt.predicts(model, label)]
        result = treeopt.optimize(f(0), sense, data=x, constraints=limits, solver=solver)
        assert result.value == best(np.flatnonzero(labels == label))


def test_a_label_past_2_to_the_53_keeps_its_digits():
    labels = [2**53, 2**53 + 1, 2**53 + 2]
    data = pd.DataFrame({"id": pd.Categorical(labels * 30)})
    model = lightgbm.LGBMRegressor(n_estimators=2, verbose=-1).fit(data, np.arange(90) % 3)
    for label in (labels[1], np.int64(labels[1])):
        assert treeopt.optimize(model, data=data, constraints=f("id") == label).x == {"id": label}


@pytest.mark.parametrize("seed", range(6))
def test_a_limit_just_above_the_least_prediction_rules_out_just_that(seed):
    target = 3 + GRID.a + 0.1 * np.random.default_rng(seed).normal(size=len(GRID))
    model = xgboost.XGBRegressor(n_estimators=5, max_depth=1).fit(GRID[["a"]], target)
    least, second = np.unique(model.predict(GRID[["a"]]))[:2].tolist()
    limit = p(model) >= np.nextafter(least, np.inf)
    assert treeopt.optimize(model, "min", data=GRID, constraints=limit).value == second


@pytest.mark.parametrize("unit", [1e-9, 1e-15, 1e-40])
def test_tiny_bounds_set_the_scale_of_a_feature_without_data(unit):
    bounds, limit = dict.fromkeys("ab", (0, unit)), f("a") + f("b") <= 0.3141592653 * unit
    result = treeopt.optimize(f("a"), bounds=bounds, constraints=limit)
    assert result.value / unit == pytest.approx(0.3141592653, rel=1e-10)


@pytest.mark.parametrize("tenths", range(1, 8))
def test_a_distance_far_from_0_admits_a_multiple_exactly_at_its_limit(tenths):
    start, end = 1e8 + 0.1, (1e9 + 1 + tenths) / 10
    limit = treeopt.distance({"a": start}) <= end - start
    result = treeopt.optimize(f("a"), bounds={"a": (1e8, 1e8 + 1)}, step=0.1, constraints=limit)
    assert result.value == end
