"""Small fitted models on a grid that reaches every prediction, for the mixed-integer tests."""

from functools import cache

import numpy as np

import treeopt
from support.models import every_row, small_model

BACKENDS = {
    f"{backend.name}-{'lazy' if lazy else 'full'}": backend(lazy=lazy, warm_start=False)
    for backend in (treeopt.Gurobi, treeopt.SCIP)
    for lazy in (False, True)
}
LIBRARIES = ["xgboost", "lightgbm", "sklearn"]

GRID = every_row(
    {"größe": np.arange(4) + 0.5, "count": range(4), "gappy": [0.0, 1.0, np.nan], "kind": "abéd"}
).astype({"kind": "category"})


@cache
def grid_model(library, scale=1.0, offset=0.0):
    target = offset + scale * np.random.default_rng(0).normal(size=len(GRID))
    leafy = {"num_leaves": 12, "min_child_samples": 2, "min_data_per_group": 100}
    histogram = {"categorical_features": "from_dtype", "min_samples_leaf": 2}
    return {
        "xgboost": small_model("xgboost", 12, 4),
        "lightgbm": small_model("lightgbm", 12, -1, learning_rate=0.6, **leafy),
        "sklearn": small_model("histogram", 12, 4, learning_rate=0.6, **histogram),
    }[library].fit(GRID, target)


@cache
def noisy_model(trees, depth):
    """Fitted to noise, which makes it hard for its size."""
    rng = np.random.default_rng(0)
    inputs = rng.integers(12, size=(600, 8))
    return small_model("boosting", trees, depth).fit(inputs, rng.normal(size=len(inputs)))
