import numpy as np
import pandas as pd
import pytest
import xgboost

import treeopt
from treeopt import feature as f


@pytest.fixture(scope="module")
def ridge():
    """Rows along a diagonal, where "cold" goes with low values."""
    random = np.random.default_rng(0)
    line = random.random(600)
    data = pd.DataFrame({"a": line, "b": line + random.normal(0, 0.04, 600)})
    data["kind"] = pd.Categorical(np.where(line < 0.5, "cold", "hot"))
    model = xgboost.XGBRegressor(n_estimators=20, enable_categorical=True).fit(data, line)
    return treeopt.prediction(treeopt.Ensemble.from_model(model, data)), data


def test_near_keeps_correlated_features_together(ridge):
    model, data = ridge
    apart = f("a") - f("b") + 0 * model
    gaps = [
        treeopt.optimize(apart, data=data, constraints=[treeopt.near(data, strictness)]).value
        for strictness in (0.1, 0.5, 0.9)
    ]
    assert treeopt.optimize(apart, data=data).value > 1
    assert 0.3 > gaps[0] >= gaps[1] >= gaps[2]


def test_near_knows_categories_and_the_range_of_its_data(ridge):
    model, data = ridge
    near = treeopt.near(data.assign(target=0)[::-1])
    cold = treeopt.optimize(
        f("a") + 0 * model, fixed={"kind": "cold"}, bounds={"a": (-9, 9)}, constraints=[near]
    )
    assert cold.x["a"] < 0.6
    assert treeopt.optimize(model, constraints=[near]).ranges["a"].high <= data.a.max()


def test_strictness_is_the_share_of_rows_ruled_out(ridge):
    model, data = ridge

    def admits(near, row):
        try:
            return bool(treeopt.optimize(model, fixed=row, constraints=[near]))
        except treeopt.InfeasibleError:
            return False

    rows = data[:60].to_dict("records")
    for strictness, least, most in [(0, 60, 60), (0.5, 25, 45)]:
        near = treeopt.near(data, strictness)
        assert least <= sum(admits(near, row) for row in rows) <= most


def test_near_rules_out_its_share_of_new_rows_and_the_least_likely_first():
    """The rows come from a known density, which says how typical each one is."""
    random = np.random.default_rng(0)
    normal = random.normal(size=(6000, 2))
    rows = pd.DataFrame(normal @ [[1, 1], [0, 0.2]], columns=["a", "b"])
    data, new, radius = rows[:4000], rows[4000:], np.hypot(*normal[4000:].T)
    frame = treeopt.optimize_many(f("a") + f("b"), new, constraints=[treeopt.near(data, 0.3)])
    is_out = (frame.status == "infeasible").to_numpy()
    assert is_out.mean() == pytest.approx(0.3, abs=0.05)
    assert is_out[radius < 1].mean() < 0.2 < 0.8 < is_out[radius > 2.5].mean()


def test_near_repeats(ridge):
    model, data = ridge
    first, second = (
        treeopt.optimize(model, constraints=[treeopt.near(data)], threads=1) for _ in range(2)
    )
    assert (first.x, first.ranges) == (second.x, second.ranges)
