"""Small fitted models on a grid that reaches every prediction, for the mixed-integer tests."""

import itertools
from functools import cache

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from xgboost import XGBRegressor

import treeopt

BACKENDS = {
    f"{backend.name}-{'lazy' if lazy else 'full'}": backend(lazy=lazy, warm_start=False)
    for backend in (treeopt.Gurobi, treeopt.SCIP)
    for lazy in (False, True)
}
LIBRARIES = ["xgboost", "lightgbm", "sklearn"]

_ROWS = itertools.product([0.5, 1.5, 2.5, 3.5], range(4), [0.0, 1.0, np.nan], ["a", "b", "é", "d"])
GRID = pd.DataFrame(_ROWS, columns=["größe", "count", "gappy", "kind"]).astype({"kind": "category"})


@cache
def grid_model(library, scale=1.0, offset=0.0):
    target = offset + scale * np.random.default_rng(0).normal(size=len(GRID))
    return {
        "xgboost": XGBRegressor(n_estimators=12, max_depth=4, enable_categorical=True, n_jobs=1),
        "lightgbm": LGBMRegressor(
            learning_rate=0.6,
            n_estimators=12,
            num_leaves=12,
            min_child_samples=2,
            n_jobs=1,
            verbose=-1,
        ),
        "sklearn": HistGradientBoostingRegressor(
            learning_rate=0.6,
            categorical_features="from_dtype",
            max_iter=12,
            max_depth=4,
            min_samples_leaf=2,
        ),
    }[library].fit(GRID, target)


@cache
def noisy_model(trees, depth):
    """Fitted to noise, which makes it hard for its size."""
    rng = np.random.default_rng(0)
    inputs = rng.integers(12, size=(600, 8))
    model = GradientBoostingRegressor(n_estimators=trees, max_depth=depth, random_state=0)
    return model.fit(inputs, rng.normal(size=len(inputs)))
