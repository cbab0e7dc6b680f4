"""`step`, against `predict` on every multiple."""

import itertools
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import xgboost
from lightgbm import LGBMRegressor

import treeopt
from treeopt import feature as f
from treeopt import prediction as p

STEPS = {"price": 0.05, "kilos": 2.5, "count": 3}
MULTIPLES = {
    "price": [cents / 100 for cents in range(105, 200, 5)],
    "kilos": np.arange(-17.5, 20, 2.5),
    "count": range(3, 20, 3),
}


def fitted(seed, dtype):
    random = np.random.default_rng(seed)
    data = pd.DataFrame(random.uniform([1.01, -19], [1.99, 19], (300, 2)), dtype=dtype)
    data = data.set_axis(["price", "kilos"], axis=1).assign(count=random.integers(1, 20, 300))
    light = LGBMRegressor(n_estimators=6, num_leaves=8, min_child_samples=3, verbose=-1)
    model = light if seed % 2 else xgboost.XGBRegressor(n_estimators=6, max_depth=3)
    points = pd.DataFrame(itertools.product(*MULTIPLES.values()), columns=list(data))
    return model.fit(data, random.normal(size=300)), data, points.astype(data.dtypes)


def cost(x):
    return 7 * x("price") + 0.3 * x("kilos") + 0.2 * x("count")


@pytest.mark.parametrize("solver", ["search", "scip", "gurobi"])
@pytest.mark.parametrize("seed", range(4))
def test_the_optimum_is_the_best_multiple(seed, solver):
    model, data, points = fitted(seed, "float32" if seed >= 2 else "float64")
    y, costs = model.predict(points).astype(float), cost(points.astype(float).__getitem__)
    level, total = np.quantile(y, 0.8), 20 * points.price.astype(float) + points["count"]
    problems = [
        (p(model), [], y),
        (p(model), [cost(f) <= 9.001], y[costs <= 9.001]),
        (p(model), [20 * f("price") + f("count") == 40], y[np.isclose(total, 40)]),
        (-cost(f), [p(model) >= level], -costs[y >= level]),
        ((f("price") - 1.3) * p(model), [], (points.price.astype(float) - 1.3) * y),
    ]
    for objective, limits, values in problems:
        result = treeopt.optimize(
            objective, data=data, step=STEPS, constraints=limits, solver=solver
        )
        assert result.value == pytest.approx(values.max(), abs=2e-6)
        assert len(result.to_input().merge(points)) == 1


def test_formulate_takes_steps():
    from scipy.optimize import milp

    model, data, points = fitted(1, "float64")
    y = model.predict(points)
    level = np.quantile(y, 0.9) - 1e-3
    program = treeopt.formulate(
        cost(f), "min", data=data, step=STEPS, constraints=p(model) >= level
    )
    result = program.decode(milp(**program.milp_arguments()).x)
    assert result.value == pytest.approx(cost(points.__getitem__)[y >= level].min())


def test_one_step_covers_all_that_is_not_fixed_or_listed():
    options = {"bounds": {"a": (0, 7.9), "b": {0.25, 0.75}}, "fixed": {"c": 0.3}}
    result = treeopt.optimize(f("a") + f("b") + f("c"), step=np.float32(0.7), **options)
    assert result.x == {"a": 7.7, "b": 0.75, "c": 0.3}


@pytest.mark.parametrize("step", [Decimal("0.05"), {"price": Decimal("0.05")}])
def test_a_step_may_be_a_decimal(step):
    _, data, _ = fitted(0, "float64")
    assert treeopt.optimize(f("price"), data=data, step=step).x["price"] == 1.95


def test_an_integer_feature_takes_the_whole_multiples():
    result = treeopt.optimize(f("a"), bounds={"a": (0, 8)}, integer=["a"], step={"a": 1.5})
    assert result.x == {"a": 6}


@pytest.mark.parametrize("step", [None, 0.01])
@pytest.mark.parametrize("prices", [[2.0, 2.5, 5.0], [0.02, 0.06, 0.1], [3e-9, 6e-9, 9e-9]])
def test_a_total_that_no_multiples_reach_is_found_out_at_once(prices, step):
    total = sum(price * f(name) for price, name in zip(prices, "abc", strict=True)) + f("fee")
    options = {"bounds": dict.fromkeys("abc", (0, 10_000)), "fixed": {"fee": prices[0] / 7}}
    options |= {"step": step} if step else {"integer": list("abc")}
    unit, search = prices[0] * (step or 1), treeopt.Search(node_limit=50)
    limit = total == 5000.1 * unit + prices[0] / 7
    with pytest.raises(treeopt.InfeasibleError):
        treeopt.optimize(f("a"), constraints=limit, solver=search, **options)
    limit = total == 5000 * unit + prices[0] / 7
    assert treeopt.optimize(f("a"), constraints=limit, **options).value == 5000 * (step or 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": -1}, "`step` must be a number"),
        ({"step": {"a": np.nan}}, r"step\['a'\]"),
        ({"step": {"a": np.inf}}, "finite"),
        ({"step": [1]}, "`step` must be"),
        ({"step": {"z": 1}}, "Unknown feature 'z' in `step`"),
        ({"step": {"kind": 1}}, "category"),
        ({"step": {"a": 1e-20}}, "finer than floats"),
        ({"step": {"a": 5}}, r"multiple of 5.*\[1, 2\]"),
        ({"step": {"a": 0.5}, "fixed": {"a": 1.2}}, "multiple of 0.5"),
    ],
)
def test_a_bad_step_is_named(options, message):
    data = pd.DataFrame({"a": [1.0, 2.0], "kind": ["x", "y"]})
    with pytest.raises(treeopt.InputError, match=message):
        treeopt.optimize(f("a") + (f("kind") == "x"), data=data, **options)


SINGLE = pd.DataFrame({"a": [0, 0.05, 1], "b": [0, 0.05, 1]}, dtype="float32")


@pytest.mark.parametrize("tenths", range(1, 10))
def test_a_float32_value_meets_a_limit_at_the_decimal_that_it_stands_for(tenths):
    a, b, limit = f("a"), f("b"), tenths / 10
    listed = {"a": {k / 10 for k in range(11)}, "b": {0.1, 5.0}}
    stored_total = float(np.float32(limit)) + float(np.float32(0.1))
    for sense, options in [
        ("max", {"step": 0.1, "bounds": {"a": (0, limit)}}),
        ("min", {"step": 0.1, "bounds": {"a": (limit, 1)}}),
        ("max", {"step": 0.1, "constraints": a <= limit}),
        ("min", {"step": 0.1, "constraints": a >= limit}),
        ("max", {"bounds": listed, "constraints": a <= limit}),
        ("max", {"fixed": {"a": limit}, "bounds": {"a": (0, limit)}, "constraints": a >= limit}),
        ("max", {"step": 0.1, "fixed": {"b": 0.1}, "constraints": a + b == (tenths + 1) / 10}),
        ("max", {"step": 0.1, "constraints": [a + b == stored_total, b >= 0.1]}),
        ("max", {"bounds": listed, "constraints": a + b == (tenths + 1) / 10}),
    ]:
        assert treeopt.optimize(a, sense, data=SINGLE, **options).value == np.float32(limit)


def test_the_rounding_of_large_float32_values_does_not_let_small_ones_pass_a_limit():
    limit = f("a") + f("b") <= 0.029
    result = treeopt.optimize(f("a"), data=SINGLE * 100_000, step=0.01, constraints=limit)
    assert result.value == np.float32(0.02)


@pytest.mark.parametrize(
    ("limit", "step", "best"),
    [
        (f("a") + 0.1 == 0.3, 0.1, 0.2),
        (f("a") + 100.2 <= 100.3, 0.01, 0.1),
        (f("a") + 100 <= 100.1, 0.01, 0.1),
        (f("a") - 100.1 <= 0.1, 0.01, 100.2),
        (0.1 * f("a") <= 0.3, 1, 3),
        (3 * f("a") == 1, 1 / 3, 1 / 3),
        (2 * f("a") <= 2 * 1_700_000_000_123_456, 2, 1_700_000_000_123_456),
    ],
)
def test_arithmetic_in_a_limit_on_one_feature_loses_no_multiple(limit, step, best):
    options = {"bounds": {"a": (0, 1.2 * best + 1)}, "step": step}
    assert treeopt.optimize(f("a"), constraints=limit, **options).value == best
