"""One prediction less a related one, in plain `optimize`, against enumeration."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import minimum_filter1d
from sklearn.tree import DecisionTreeRegressor
from support.pair_oracle import LIBRARIES, POINTS, SEEDS, SHAPE, fitted

import treeopt
from treeopt import prediction


def differences(library, seed):
    """Expressions, each with its value at every point."""
    case, retrained = fitted(library, "number", 0), fitted(library, "number", 1)
    random = np.random.default_rng(seed)
    name = random.choice(list(POINTS))
    scenarios = [{name: value} for value in random.choice(POINTS[name].unique(), 3, replace=False)]
    first, second, third = (
        (
            prediction(case.model, fixed=own),
            case.predict(POINTS.assign(**own).astype(POINTS.dtypes)),
        )
        for own in scenarios
    )
    short = treeopt.Ensemble.from_model(case.model, POINTS)
    short = short.truncate(3)
    whole = prediction(case.model), case.predict(POINTS)
    others = [(prediction(short), fitted(library, "number", 0, 3).predict(POINTS))]
    others += [(prediction(retrained.model), retrained.predict(POINTS)), first]
    yield [a - b for a, b in zip(first, second, strict=True)]
    yield [2 * a - b - 0.5 * c for a, b, c in zip(first, second, third, strict=True)]
    for other in others:
        yield [a - b for a, b in zip(whole, other, strict=True)]


@pytest.mark.parametrize(
    ("library", "solver"),
    [
        *((own, "search") for own in [*LIBRARIES, "forest"]),
        ("lightgbm", "scip"),
        ("xgboost", "gurobi"),
    ],
)
def test_a_difference_is_right_as_the_objective_and_in_a_constraint(library, solver):
    options = {"data": POINTS, "solver": solver, "threads": 1}
    for seed in range(1 + SEEDS // 10):
        for expression, values in differences(library, seed):
            for sense, best in (("max", np.max), ("min", np.min)):
                result = treeopt.optimize(expression, sense, **options)
                assert result.status == "optimal"
                assert result.value == pytest.approx(best(values), abs=1e-5)
            level, cost = (
                np.quantile(values, 0.8) - 1e-4,
                treeopt.feature("a") + treeopt.feature("b"),
            )
            result = treeopt.optimize(cost, "min", constraints=[expression >= level], **options)
            assert result.value == (POINTS.a + POINTS.b)[values >= level].min()


SCENARIOS = [
    lambda v: {"a": v("a") + 2},
    lambda v: {"a": 0.5 * v("a") + 0.1, "c": 1},
    lambda v: {"a": v("b"), "b": v("a")},
    lambda v: {"b": v("a") * v("c") - 1},
    lambda v: {"b": v("b") + v("size").isin(["S", "XL"])},
]


@pytest.mark.parametrize(
    ("library", "kind", "solver"),
    [
        ("xgboost", "binary", "search"),
        ("lightgbm", "count", "search"),
        ("catboost", "number", "search"),
        ("sklearn", "binary", "search"),
        ("lightgbm", "number", "scip"),
    ],
)
def test_a_scenario_can_be_an_expression_of_the_chosen_input(library, kind, solver):
    case, options = fitted(library, kind, 0), {"data": POINTS, "solver": solver, "threads": 1}
    for scenario in SCENARIOS:
        moved = case.predict(POINTS.assign(**scenario(POINTS.get)))
        other = prediction(case.model, fixed=scenario(treeopt.feature))
        for sense, best in (("max", np.max), ("min", np.min)):
            result = treeopt.optimize(other - prediction(case.model), sense, **options)
            assert result.status == "optimal"
            assert result.value == pytest.approx(best(moved - case.predict(POINTS)), abs=1e-6)
            at_x = (pd.Series(result.x) == POINTS).all(axis=1)
            assert result.evaluate(other) == pytest.approx(moved[at_x].item())


def test_a_scenario_follows_a_number_that_is_not_whole():
    X = pd.DataFrame({"income": np.arange(100.0), "bonus": np.arange(100.0) % 7})
    model = DecisionTreeRegressor().fit(X[["income"]], 1.0 * (X.income > 40) + 2 * (X.income > 52))
    income, now = treeopt.feature("income"), prediction(model)
    for more, best in ((10, 2), (13, 3), (10 + treeopt.feature("bonus"), 3)):
        gain = prediction(model, fixed={"income": income + more}) - now
        assert treeopt.optimize(gain, data=X).value == best
    gain = prediction(model, fixed={"income": income + 13}) - now
    with pytest.raises(treeopt.InputError, match="since 'income' has a `tolerance`"):
        treeopt.optimize(gain, data=X, tolerance=0.5)


def test_a_derived_feature_follows_a_scenario():
    def with_total(X):
        return X.assign(total=X.a + X.b)

    X, y = with_total(POINTS[["a", "b", "c"]]), fitted("lightgbm", "number", 0).predict(POINTS)
    model = lightgbm.LGBMRegressor(n_estimators=6, min_child_samples=3, verbose=-1).fit(X, y)
    for scenario in SCENARIOS[:4]:
        change = model.predict(with_total(X.assign(**scenario(X.get)))) - model.predict(X)
        gain = prediction(model, fixed=scenario(treeopt.feature)) - prediction(model)
        for sense, best in (("max", np.max), ("min", np.min)):
            assert treeopt.optimize(gain, sense, data=X).value == pytest.approx(best(change))


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ({"size": treeopt.feature("a")}, "'size' is a category. Fix it at a label"),
        ({"a": treeopt.changes({"b": 1})}, "an expression of features alone"),
        ({"a": treeopt.feature("aa")}, "Unknown feature 'aa'"),
    ],
)
def test_a_bad_scenario_is_named(scenario, message):
    model = fitted("lightgbm", "number", 0).model
    with pytest.raises(treeopt.InputError, match=message):
        treeopt.optimize(prediction(model, fixed=scenario), data=POINTS)


@pytest.mark.parametrize("kind", ["binary", "count"])
def test_a_change_of_a_linked_prediction_is_right_whatever_its_sign(kind):
    case = fitted("lightgbm", kind, 0)
    values = case.predict(POINTS).reshape(SHAPE)
    low, high = (prediction(case.model, fixed={"c": c}) for c in (0, 2))
    change = 3 * (values[:, :, 2] - values[:, :, 0]) + 1
    assert change.min() > 1
    for sense, best in (("max", np.max), ("min", np.min)):
        result = treeopt.optimize(3 * (high - low) + 1, sense, data=POINTS, threads=1)
        assert result.bound == result.value == pytest.approx(best(change))


def test_a_difference_counts_at_its_worst_under_a_tolerance():
    case, sizes = fitted("lightgbm", "number", 0), ("S", "L")
    first, second = (prediction(case.model, fixed={"size": size}) for size in sizes)
    values = np.diff(case.predict(POINTS).reshape(SHAPE)[..., [0, 2]])[..., 0]
    worst = minimum_filter1d(values, 3, axis=0, mode="nearest")
    level = np.median(worst) - 1e-6
    options = {"data": POINTS, "tolerance": {"a": 1}, "threads": 1}
    assert treeopt.optimize(second - first, **options).value == pytest.approx(worst.max())
    result = treeopt.optimize(first - second, constraints=[second - first >= level], **options)
    highest = -minimum_filter1d(-values, 3, axis=0, mode="nearest")
    assert result.value == pytest.approx(-highest[worst >= level].min())


def test_shared_trees_need_no_search():
    random = np.random.default_rng(0)
    X = random.uniform(0, 1, (1000, 8)).round(2)
    y = X.sum(axis=1) + random.normal(0, 0.7, 1000)
    model = lightgbm.LGBMRegressor(monotone_constraints=[1] * 8, verbose=-1, n_jobs=1).fit(X, y)
    options = {"data": X, "solver": treeopt.Search(node_limit=3), "threads": 1}
    for higher in (0.4001, 0.6):
        fall = prediction(model, fixed={1: 0.4}) - prediction(model, fixed={1: higher})
        assert treeopt.optimize(fall, **options).bound <= 1e-9

    last = treeopt.optimize(
        prediction(model) - prediction(treeopt.Ensemble.from_model(model).truncate(99)), **options
    )
    assert last.status == "optimal"
    assert last.value == pytest.approx(model.predict(X, start_iteration=99).max())
