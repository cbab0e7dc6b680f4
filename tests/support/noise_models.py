"""Models fitted to noise on a small grid: hard for the search, and easy to enumerate."""

import functools

import numpy as np

from support.models import every_row, small_model
from treeopt.solve.task import read_statement

LEVELS = {
    "a": [0.0, 1.0, 2.0, 3.0],
    "b": [0.0, 1.0, 2.0],
    "c": [0.0, 1.0, 2.0],
    "d": [0.0, 1.0],
    "e": [0.0, 1.0],
    "f": [0.0, 1.0],
    "gappy": [0.0, 1.0, 2.0, np.nan],
    "kind": list("vwxyz"),
}
GRID = every_row(LEVELS).astype({"kind": "category"})
OPTIONS = {"data": GRID, "allow_missing": ["gappy"], "integer": list("abcdef")}


@functools.cache
def grid_model(seed):
    random = np.random.default_rng(seed)
    settings = {"colsample_bynode": 0.4, "max_cat_to_onehot": 1 + 5 * (seed % 2)}
    model = small_model("xgboost", 60, 4, seed=seed, **settings)
    rows = GRID.iloc[random.choice(len(GRID), 400)]
    return model.fit(rows, random.normal(size=len(rows)))


def grid_problem(seed, sense="max", constraints=()):
    return (
        read_statement(grid_model(seed), sense, constraints=constraints, **OPTIONS)
        .task()
        .solver_problem()
    )


@functools.cache
def wide_model(n_trees):
    """Too large to enumerate; 60 trees take some tenths of a second, and 400 take hours."""
    random = np.random.default_rng(0)
    data = random.integers(4, size=(2000, 40)).astype(float)
    return small_model("xgboost", n_trees, 4).fit(data, random.normal(size=len(data))), data
