"""Small tables whose inputs can be enumerated, and checks through a model's own `predict`."""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest

import treeopt
from support.seeds import seed_count

LEVELS = [-1.0, 0.0, 0.1, 2.0]  # 0 is special to LightGBM, and 0.1 is no float32
LABELS = ["red", "blue", "teal", "green"]  # not sorted, so that codes and ranks differ
SOLVERS = ("search", "gurobi", "scip")
ROWS = seed_count(2)  # that get a counterfactual for each target


def sample(labels=None, missing=False, levels=LEVELS, rows=240, seed=0):
    """Columns a, b and c, and a target with a random value for each combination of their levels.

    Column b holds `labels`, if given.
    """
    random = np.random.default_rng(seed)
    choices = [levels, labels or levels[:3], levels[1:]]
    codes = [random.integers(len(own) + missing, size=rows) for own in choices]
    y = random.normal(size=[len(own) + 1 for own in choices])[tuple(codes)]
    columns = [[[*own, np.nan][k] for k in at] for own, at in zip(choices, codes, strict=True)]
    X = pd.DataFrame(dict(zip("abc", columns, strict=True)))
    if labels:
        X["b"] = pd.Categorical(X["b"], categories=labels)
    return X, y


def classes_of(y, labels):
    return np.array(labels)[pd.qcut(y, len(labels), labels=False)]


class Case(NamedTuple):
    """A fitted model, its training rows and how to call it."""

    model: Any
    X: pd.DataFrame
    predict: Callable | None = None  # for a frame like X; by default the model's own method
    output: Any = None
    column: int = -1  # of the predictions, for that output
    data: Callable = lambda X: X  # the `data` argument, from X
    is_linear: bool = True
    as_input: Callable = lambda row: row  # what `predict` takes, from `to_input()`

    def own(self, rows):
        predict = self.predict or getattr(self.model, "predict_proba", self.model.predict)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            predicted = np.asarray(predict(rows), np.float64)
        return predicted.reshape(len(predicted), -1)[:, self.column]

    def at(self, rows):
        """The model's predictions for rows given as tuples."""
        return self.own(self.frame(rows))

    def frame(self, rows):
        return pd.DataFrame(list(rows), columns=self.X.columns, dtype=object).astype(self.X.dtypes)


def axis(column, steps=8):
    """A column's labels, or its numbers with so many steps between that no range is skipped."""
    values = column.dropna().unique().tolist()
    if column.dtype.kind == "f":
        between = [np.linspace(*pair, steps + 1) for pair in itertools.pairwise(sorted(values))]
        values = np.unique(between or values).tolist()
    return values + [np.nan] * bool(column.isna().any())


def check_optima(case, solvers=SOLVERS, steps=8):
    """In both senses, the optimum is that of exhaustive search, and holds throughout its ranges."""
    X = case.X
    predictions = case.at(itertools.product(*(axis(X[name], steps) for name in X)))
    assert len(np.unique(predictions)) > 1  # A constant model would let any answer pass.
    has_missing = np.flatnonzero(X.isna().any()).tolist()
    for solver, (sense, best) in itertools.product(
        solvers if case.is_linear else ["search"], [("max", np.max), ("min", np.min)]
    ):
        result = treeopt.optimize(
            case.model,
            sense,
            data=case.data(X),
            allow_missing=has_missing,
            output=case.output,
            solver=solver,
        )
        assert result.status == "optimal"
        assert result.value == pytest.approx(best(predictions), rel=1e-6, abs=1e-7)
        assert case.own(case.as_input(result.to_input()))[0] == pytest.approx(result.value, 1e-6)
        check_ranges(case, result)


def check_counterfactuals(case, steps=2):
    """The fewest changes after which the model's own `predict` gives each class, or its top."""
    X, model = case.X.dropna(), case.model
    grid = case.frame(itertools.product(*(axis(X[name], steps) for name in X)))
    predicted = np.ravel(model.predict(grid))
    if predicted.dtype.kind == "f":
        limit = np.unique(predicted)[-2:].mean()
        goals = [([treeopt.prediction(model) >= limit], predicted >= limit)]
    else:
        goals = [(label, predicted == label) for label in np.unique(predicted).tolist()]
    for target, is_met in goals:
        rows = grid[~is_met].sample(ROWS, random_state=0, replace=True, ignore_index=True)
        fewest = [(grid[is_met] != row).sum(axis=1).min() for _, row in rows.iterrows()]
        advice = treeopt.counterfactuals(model, rows, target=target, data=X, norm=0, threads=1)
        assert (advice["status"] == "optimal").all()
        assert advice["distance"].tolist() == fewest
        reached = np.ravel(model.predict(case.frame(advice[X.columns].to_numpy(object))))
        assert np.isin(reached, predicted[is_met]).all()


def check_ranges(case, result):
    """Every corner of the ranges predicts the value."""
    ends = []
    for own in result.ranges.values():
        inner = own.values if hasattr(own, "values") else [own.low, own.high]
        is_empty = not hasattr(own, "values") and not own.low <= own.high
        finite = [x for x in inner if x not in (-math.inf, math.inf) and not is_empty]
        ends.append([*finite, *[np.nan] * own.missing] or [0.0])
    corners = case.at(itertools.product(*ends))
    np.testing.assert_allclose(corners, result.value, rtol=1e-6, atol=1e-12)


def check_thresholds(case):
    """The trees as read predict like the model on each threshold, and on the float after it."""
    ensemble = treeopt.Ensemble.from_model(case.model, case.data(case.X))
    trees, contexts = ensemble.trees, case.X.head(24).astype(object).to_numpy()
    rows = [contexts]
    for index, feature in enumerate(ensemble.features):
        dtype = case.X.dtypes.iloc[index]
        if feature.categories is None and dtype.kind == "f":
            here = (trees.left >= 0) & (trees.feature == index)
            holes = trees.holes[trees.hole[here & (trees.hole >= 0)]].ravel()
            limits = np.union1d(trees.threshold[here], [0.0, *holes])
            limits = limits[np.abs(limits) < 1e30].astype(dtype)
            for x in np.concatenate(
                [np.nextafter(limits, -np.inf), limits, np.nextafter(limits, np.inf)]
            ):
                if feature.low <= x <= feature.high:
                    rows.append(np.where(np.arange(contexts.shape[1]) == index, x, contexts))
    frame = pd.DataFrame(np.vstack(rows), columns=case.X.columns).astype(case.X.dtypes)
    read = ensemble.predict(frame).reshape(len(frame), -1)[:, case.column]
    np.testing.assert_allclose(read, case.own(frame), rtol=1e-5, atol=1e-6)


def check(case, **options):
    check_thresholds(case)
    check_optima(case, **options)
