"""A step on a curved derived feature, which leaves its parts only a few thin curves."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from support.models import every_row

import treeopt
from treeopt import feature


@pytest.mark.parametrize("seed", range(4))
def test_a_root_takes_the_best_multiple_of_its_step(seed):
    amounts = np.arange(2, 11) * 0.75
    table = every_row({"a": amounts, "b": amounts})
    table["d"] = np.sqrt(table.a + table.b)
    model = xgboost.XGBRegressor(n_estimators=4, max_depth=3, n_jobs=1)
    model.fit(table, np.random.default_rng(seed).random(len(table)))
    options = {"data": table, "derived": {"d": np.sqrt(feature("a") + feature("b"))}}
    objective = treeopt.prediction(model) - 0.6 * feature("d")
    result = treeopt.optimize(objective, step={"d": 0.05}, threads=1, **options)
    grid = every_row({"a": np.arange(150, 751) / 100, "d": np.arange(35, 78) / 20})
    grid = grid.assign(b=grid.d**2 - grid.a)[[*table]].query("1.5 <= b <= 7.5")
    assert result.value == pytest.approx((model.predict(grid) - 0.6 * grid.d).max(), abs=1e-6)


@pytest.mark.parametrize("bounds", [{}, {"d": (2.47, 2.58)}])
def test_a_curve_of_a_product_takes_the_best_multiple_of_its_step(bounds):
    random = np.random.default_rng(26)
    table = pd.DataFrame(random.uniform(1, 7, (200, 2)).round(random.choice([0, 1, 3])))
    table = table.set_axis([*"ab"], axis=1).eval("d = log(a * b)")
    model = xgboost.XGBRegressor(n_estimators=4, max_depth=3, n_jobs=1)
    model.fit(table, random.random(len(table)))
    options = {"data": table, "derived": {"d": np.log(feature("a") * feature("b"))}}
    result = treeopt.optimize(model, step={"d": 0.09}, bounds=bounds, threads=1, **options)
    grid = every_row({"a": np.arange(110, 701) / 100, "d": np.arange(5, 43) * 0.09})
    grid = grid.eval("b = exp(d) / a")[[*table]].query("1 <= b <= 7")
    assert result.value == model.predict(grid[grid.d.between(*bounds.get("d", (0, 4)))]).max()
