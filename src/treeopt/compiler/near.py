"""How typical of some data an input is, as one more tree ensemble.

Boosted trees learn to tell the data's rows from *ghosts*: rows with some of their values redrawn
at random. Unlike an isolation forest, they notice a combination of ordinary values that never
occurs together, which is what an optimum usually is.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from treeopt import adapters
from treeopt.adapters import Fitted
from treeopt.adapters.rewiring import by_label
from treeopt.compiler.space import Space
from treeopt.errors import InputError
from treeopt.model import trees
from treeopt.model.columns import read_table
from treeopt.model.ensemble import Ensemble
from treeopt.model.feature import Feature
from treeopt.model.outputs import Output
from treeopt.model.table import Table

_LEAST_ROWS = 10
_FIT_SHARE = 0.75  # the other rows set the threshold, since fitted rows look too typical
_FIT_ROWS = (1000, 3000)
_HELD_OUT_ROWS = 10_000
_GHOST_ROUNDS = 3
_CLEARANCE = 1e-3  # of a feature's range
_SPARE = 1e-9  # lets a row that is on the threshold pass
_MOST_FEATURES = 64
_BOOSTING = {"max_iter": 60, "learning_rate": 0.3, "max_leaf_nodes": 16, "max_bins": 32}


def fit_typicality(space: Space, data: Any, strictness: float) -> Fitted:
    """An ensemble that is below 0 outside the data's range, and on its least typical share."""
    given, positions = Table(data, "near(data)"), np.full(len(space.names), -1)
    count = space.count_in(given) if given.is_positional else len(space.names)
    positions[:count] = given.locate(space.names[:count], partial=True)
    table = read_table(given, space.features, positions=positions)
    if not table.present.any():
        raise InputError("The table given to near() has none of the problem's features.")
    if table.n_rows < _LEAST_ROWS:
        raise InputError(f"near() needs at least {_LEAST_ROWS} rows, not {table.n_rows}.")
    known = space.with_table(table)
    low, high = known.extent
    varied = np.flatnonzero(np.isfinite(low) & (low < high))
    by_use = varied[np.argsort(-split_counts(space)[varied], kind="stable")]
    chosen = np.sort(by_use[:_MOST_FEATURES]).astype(np.int32)
    parts, threshold, depth = [], 0.0, 1.0
    if len(chosen):
        learned, threshold = _learn(known.observed(chosen), low[chosen], high[chosen], strictness)
        depth += trees.leaf_extent(learned)[1].sum() - threshold
        parts.append(learned._replace(feature=chosen[learned.feature]))
    parts.append(_fences(np.flatnonzero(np.isfinite(low)), low, high, depth))
    forest = _on_labels(trees.join(parts), space.features)
    base = np.array([_SPARE - threshold])
    return adapters.read(Ensemble(tuple(space.features), forest, base, (Output(np.ones(1)),)))


def _learn(
    rows: np.ndarray, low: np.ndarray, high: np.ndarray, strictness: float
) -> tuple[trees.Trees, float]:
    """Trees whose sum is high on rows like these, and the sum that rules out `strictness`."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    random = np.random.default_rng(0)
    rows = random.permutation(np.where(np.isinf(rows), np.nan, rows))
    fit_count = min(int(_FIT_SHARE * len(rows)), _FIT_ROWS[1])
    real = np.resize(rows[:fit_count], (max(fit_count, _FIT_ROWS[0]), len(low)))
    mixed = np.vstack([real, *(_ghosts(real, low, high, random) for _ in range(_GHOST_ROUNDS))])
    model = HistGradientBoostingClassifier(**_BOOSTING, early_stopping=False, random_state=0)
    learned = adapters.read(model.fit(mixed, np.arange(len(mixed)) < len(real))).ensemble
    learned = replace(learned, trees=_off_the_rows(learned.trees, real), base=np.zeros(1))
    judged = rows[fit_count:][:_HELD_OUT_ROWS] if strictness else rows
    return learned.trees, float(np.quantile(learned.scores(judged)[:, 0], strictness))


def _off_the_rows(forest: trees.Trees, rows: np.ndarray) -> trees.Trees:
    """Raise the thresholds a little: one that sits on 0 would let 1e-300 pass for nonzero."""
    threshold = forest.threshold.copy()
    for feature, column in enumerate(rows.T):
        values = np.unique(column[~np.isnan(column)])
        if len(values) > 1:
            nodes = np.flatnonzero((forest.feature == feature) & (threshold < values[-1]))
            room = values[values.searchsorted(threshold[nodes], "right")] - threshold[nodes]
            threshold[nodes] += np.minimum(room / 2, _CLEARANCE * np.ptp(values))
    return forest._replace(threshold=threshold)


def split_counts(space: Space) -> np.ndarray:
    """How often the problem's models split on each feature."""
    counts = np.zeros(len(space.features))
    for _, fitted in space.models:
        own = fitted.ensemble.trees
        features = space.tree_columns(fitted)[own.feature[own.left >= 0]]
        counts += np.bincount(features, minlength=len(counts))
    return counts


def _ghosts(
    real: np.ndarray, low: np.ndarray, high: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Two copies of each row with some values redrawn: from other rows, and from the range."""
    count, width = real.shape
    borrowed = np.take_along_axis(real, random.integers(count, size=real.shape), axis=0)
    uniform = random.uniform(low, high, real.shape)
    is_whole = ~(real % 1 > 0).any(axis=0)
    uniform[:, is_whole] = np.rint(uniform[:, is_whole])
    is_redrawn = random.random((2 * count, width)) < random.uniform(0.1, 1, (2 * count, 1))
    is_redrawn[np.arange(2 * count), random.integers(width, size=2 * count)] = True
    return np.where(is_redrawn, np.vstack((borrowed, uniform)), np.vstack((real, real)))


def _fences(features: np.ndarray, low: np.ndarray, high: np.ndarray, depth: float) -> trees.Trees:
    """For each feature, a tree that subtracts `depth` outside the data's range."""
    count = len(features)
    threshold = np.zeros((count, 5))
    threshold[:, 0], threshold[:, 2] = np.nextafter(low[features], -np.inf), high[features]
    return trees.assemble(
        np.full(count, 5),
        left=np.tile([1, -1, 3, -1, -1], count),
        right=np.tile([2, -1, 4, -1, -1], count),
        feature=features.repeat(5),
        threshold=threshold.ravel(),
        missing_left=np.tile([False, False, True, False, False], count),
        value=np.tile([0, -depth, 0, 0, -depth], count),
    )


def _on_labels(forest: trees.Trees, features: list[Feature]) -> trees.Trees:
    """Restate the splits on categories' codes as splits on their labels."""
    sizes = (len(feature.categories or ()) for feature in features)
    return by_label(forest, {index: np.arange(size) for index, size in enumerate(sizes) if size})
