"""`precompile`: small problems that between them call every kernel, in every signature."""

from typing import Any

import numpy as np

import treeopt
from treeopt.adapters.xgboost import ubjson
from treeopt.expressions.functions import feature, prediction
from treeopt.model.trees import goes_left

_LEVELS = 8  # Each feature takes so many whole numbers, or labels.
_QUIET: dict[str, Any] = {"threads": 1, "progress": False}


def precompile() -> None:
    """Compile all of treeopt's kernels now, so that no later call has to.

    They go into the cache on disk, where other processes find them. Run it while building an
    image, or when a service starts. What is in the cache already is only loaded.
    """
    random = np.random.default_rng(0)
    _search(random)
    _explore(random)
    _read(random)
    _fit_trees(random)


def _search(random: np.random.Generator) -> None:
    easy, data = _model(random, 3, 4), _rows(random, 3)
    options: dict[str, Any] = _QUIET | {"data": data}
    score, total = prediction(easy), feature(0) + feature(1)
    treeopt.optimize(easy, **options)
    treeopt.optimize(easy, constraints=[total <= 5.5], **options)
    treeopt.optimize(feature(0) * score, **options)
    treeopt.optimize(easy, tolerance=1, **options)
    treeopt.optimize(easy, solver="scip", **options)
    # These two are hard enough for the cuts, and for the grid.
    wide, limited = _model(random, 30, 60), treeopt.Search(node_limit=300)
    bounds = dict.fromkeys((0, 1), (0, _LEVELS))
    treeopt.optimize(wide, solver=limited, **_QUIET)
    treeopt.optimize(wide, constraints=[total <= 5.5], bounds=bounds, solver=limited, **_QUIET)
    treeopt.optimize(_model(random, 4, 60, has_labels=True), **_QUIET)


def _explore(random: np.random.Generator) -> None:
    model, data = _model(random, 3, 4), _rows(random, 3)
    options: dict[str, Any] = _QUIET | {"data": data}
    contexts, total = {0: [1.0, 2.0, 5.0]}, feature(1) + feature(2)
    treeopt.optimize_many(model, contexts, **options)
    treeopt.optimize_many(model, contexts, constraints=[total <= 5.5], **options)
    budget = treeopt.total(feature(1)) <= 8
    treeopt.allocate(model, contexts, constraints=[budget], fixed={2: 1}, **options)
    classifier = _model(random, 3, 4, link="sigmoid", classes=[0, 1])
    for norm in 1, "inf":
        treeopt.counterfactuals(classifier, data[:8], norm=norm, **options)


def _read(random: np.random.Generator) -> None:
    """A large table, and the parts of other libraries' readers, which may not be installed."""
    model, data = _model(random, 3, 4), random.random((10_000, 3))
    treeopt.optimize(model, data=data, **_QUIET)
    goes_left(model.trees, model.trees.root, data[0])
    array = b"[$d#L" + (1).to_bytes(8) + bytes(4)
    ubjson.Records(bytearray(array), 0, 1, {"": np.zeros(1, ">f")}).columns("")


def _fit_trees(random: np.random.Generator) -> None:
    data, target = _rows(random, 3), random.random(40)
    treeopt.OptimalTreeClassifier(max_depth=3).fit(data, target < 0.5)
    treeopt.OptimalTreeRegressor(max_depth=3).fit(data, target)


def _rows(random: np.random.Generator, width: int) -> np.ndarray:
    return random.random((40, width)) * (_LEVELS - 1)


def _model(
    random: np.random.Generator, width: int, n_trees: int, has_labels: bool = False, **options: Any
) -> treeopt.Ensemble:
    """Random full trees of three levels."""
    left, trees = np.append(np.arange(1, 15, 2), np.full(8, -1)), []
    for _ in range(n_trees):
        tree: dict[str, Any] = {
            "left": left,
            "right": np.where(left < 0, -1, left + 1),
            "feature": random.integers(width, size=15),
            "threshold": random.integers(_LEVELS - 1, size=15) + 0.5,
            "value": random.normal(size=15),
        }
        if has_labels:
            sets = (random.permutation(_LEVELS)[: _LEVELS // 2].tolist() for _ in range(7))
            tree["left_categories"] = dict(enumerate(sets))
        trees.append(tree)
    categories: Any = dict.fromkeys(range(width), range(_LEVELS)) if has_labels else None
    return treeopt.Ensemble.from_arrays(trees, width, categories=categories, **options)
