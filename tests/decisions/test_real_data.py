"""Random constrained problems on real data: x meets its constraints and predicts its value."""

from functools import cache

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from support.models import concrete

import treeopt


@cache
def fitted(variant):
    if variant % 2:
        data, target = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    else:
        data, target = concrete()
    model = [
        xgboost.XGBRegressor(n_estimators=60, max_depth=4, n_jobs=1),
        lightgbm.LGBMRegressor(n_estimators=40, num_leaves=12, verbose=-1, n_jobs=1),
        GradientBoostingRegressor(n_estimators=50, random_state=0),
        RandomForestRegressor(10, max_depth=5, random_state=0),
        lightgbm.LGBMRegressor(
            n_estimators=40, num_leaves=12, verbose=-1, objective="gamma", n_jobs=1
        ),
    ][variant]
    return model.fit(data, target), data


@pytest.mark.parametrize("seed", range(100))
def test_x_meets_the_constraints_and_predicts_the_value(seed):
    model, data = fitted(seed % 5)
    random = np.random.default_rng(seed)
    witness = data.iloc[[random.integers(len(data))]]  # meets every constraint drawn below
    row, own = witness.to_numpy(float)[0], float(model.predict(witness)[0])

    def linear(weights):
        return sum(w * treeopt.feature(name) for w, name in zip(weights, data, strict=True) if w)

    matrix = random.normal(size=(4, len(row))) / data.std().to_numpy()
    matrix *= 10.0 ** random.integers(-3, 4, (4, 1)) * (random.random(matrix.shape) < 0.6)
    matrix[:, 0] += ~matrix.any(axis=1)
    cost, *limits = matrix[: random.integers(2, 5)]
    constraints = [linear(weights) <= weights @ row for weights in limits]
    if is_equality := seed % 3 == 0:
        constraints[0] = linear(limits[0]) == limits[0] @ row
    if is_cheapest := seed % 4 < 2:
        constraints.append(treeopt.prediction(model) >= own)
    objective, sense = (linear(cost), "min") if is_cheapest else (model, "max")

    result = treeopt.optimize(objective, sense, data=data, constraints=constraints, threads=1)

    x = result.to_input().to_numpy(float)[0]
    predicted = float(model.predict(result.to_input())[0])
    excess = np.array([(w @ x - w @ row) / (np.abs(w * x).max() or 1) for w in limits])
    assert result.status == "optimal"
    assert x.tolist() == list(result.x.values())
    assert (data.min() <= x).all()
    assert (x <= data.max()).all()
    assert excess.max() <= 1e-9
    assert not is_equality or excess[0] >= -1e-9
    assert predicted >= own - 1e-9
    assert result.value == (pytest.approx(cost @ x, rel=1e-12) if is_cheapest else predicted)
    assert not is_cheapest or result.value <= cost @ row + 1e-9 * np.abs(cost * row).max()
