"""The bounds on a model's rounding, and its own choice of class."""

import pickle
from dataclasses import replace

import catboost
import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, VotingRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.models import QUIET_CATBOOST

import treeopt
from treeopt import adapters

X = np.random.default_rng(0).random((400, 3))
Y = np.sin(6 * X[:, 0]) + X[:, 1] * X[:, 2]
CATBOOST = {"iterations": 20, **QUIET_CATBOOST}


def xgb(**settings):
    return xgboost.XGBRegressor(n_estimators=40, max_depth=3, n_jobs=1, **settings)


REGRESSORS = {
    "xgboost": xgb,
    "dart": lambda: xgb(booster="dart", rate_drop=0.2),
    "forest": lambda: xgb(num_parallel_tree=2, subsample=0.7),
    "scaled": lambda: TransformedTargetRegressor(xgb(), transformer=StandardScaler()),
    "voting": lambda: VotingRegressor([("a", xgb()), ("b", xgb(learning_rate=0.1))]),
}


@pytest.mark.parametrize("name", REGRESSORS)
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (3, 0.1), (2**23, 50), (-1e9, 1e3)])
def test_both_bounds_on_rounding_hold(name, offset, scale):
    model = REGRESSORS[name]().fit(X, offset + scale * Y)
    fitted = adapters.read(model)
    read = fitted.ensemble
    error = np.abs(read.scores(X)[:, 0] - model.predict(X))
    trees = read.trees._replace(value=np.abs(read.trees.value))
    size = replace(read, trees=trees, base=np.abs(read.base)).scores(X)[:, 0]
    assert (error <= fitted.rounding).all()
    assert (error <= fitted.relative_rounding * size).all()
    assert fitted.relative_rounding < 1e-4


@pytest.mark.parametrize("offset", [1e7, -1e9])
@pytest.mark.parametrize("strategy", [None, "one_output_per_tree", "multi_output_tree"])
def test_xgboost_is_read_to_the_last_bit_beside_a_large_offset(offset, strategy):
    y = offset * (1 + 1e-5 * (Y if strategy is None else np.c_[Y, -Y]))
    model = xgb(multi_strategy=strategy).fit(X, y)
    error = np.abs(treeopt.Ensemble.from_model(model).predict(X) - model.predict(X))
    assert np.median(error) == 0  # only a leaf that ends in exactly half a step leaves any
    assert error.max() <= adapters.read(model).rounding < 3 * np.spacing(np.float32(abs(offset)))


def with_threshold(wrap):
    model = wrap(catboost.CatBoostClassifier(**CATBOOST)).fit(X, Y > 0.3)
    inner = getattr(model, "best_estimator_", model)
    (inner[-1] if hasattr(inner, "steps") else inner).set_probability_threshold(0.8)
    return model


THREE = np.array(["low", "mid", "high"])[np.digitize(Y, [-0.3, 0.8])]
CLASSIFIERS = {
    "threshold": lambda: with_threshold(lambda m: m),
    "threshold in a pipeline": lambda: with_threshold(lambda m: make_pipeline(StandardScaler(), m)),
    "threshold in a search": lambda: with_threshold(
        lambda m: GridSearchCV(m, {"depth": [2]}, cv=2)
    ),
    "catboost": lambda: catboost.CatBoostClassifier(**CATBOOST).fit(X, THREE),
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(X, THREE),
    "logitraw": lambda: xgboost.XGBClassifier(n_estimators=5, objective="binary:logitraw").fit(
        X, Y > 0.3
    ),
    "forest with ties": lambda: RandomForestClassifier(2, random_state=0).fit(X[:40], THREE[:40]),
    "boosting with ties": lambda: GradientBoostingClassifier(n_estimators=1).fit(
        np.repeat([[0.0], [0.5], [1.0]], 2, axis=0) * np.ones(3), [0, 0, 0, 1, 1, 1]
    ),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_class_is_that_of_predict(name):
    model = CLASSIFIERS[name]()
    labels = np.ravel(model.predict(X))
    assert len(set(labels)) > 1
    for source in model, treeopt.Ensemble.from_model(model):
        fitted = pickle.loads(pickle.dumps(adapters.read(source)))
        assert np.array_equal(np.array(fitted.ensemble.classes)[fitted.decide(X)], labels)
