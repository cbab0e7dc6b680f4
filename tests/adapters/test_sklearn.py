import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.adapter_oracle import (
    LABELS,
    Case,
    check,
    check_ranges,
    check_thresholds,
    classes_of,
    sample,
)

import treeopt

SMALL = {"n_estimators": 5, "max_depth": 3, "random_state": 0}
HISTOGRAM = {"max_iter": 6, "max_depth": 3, "min_samples_leaf": 2, "random_state": 0}
STUMPY = {"max_depth": 2, "random_state": 0}


@pytest.mark.parametrize(
    ("model", "missing"),
    [
        (DecisionTreeRegressor(random_state=0), True),
        (DecisionTreeRegressor(max_leaf_nodes=9, random_state=0), False),
        (ensemble.RandomForestRegressor(**SMALL), True),
        (ensemble.RandomForestRegressor(criterion="poisson", **SMALL), False),
        (ensemble.GradientBoostingRegressor(**SMALL), False),
        (ensemble.GradientBoostingRegressor(loss="huber", init="zero", **SMALL), False),
        (ensemble.GradientBoostingRegressor(loss="quantile", **SMALL), False),
        (ensemble.GradientBoostingRegressor(init=DecisionTreeRegressor(**STUMPY), **SMALL), False),
        (
            ensemble.GradientBoostingRegressor(
                init=ensemble.RandomForestRegressor(3, **STUMPY), **SMALL
            ),
            False,
        ),
        (ensemble.HistGradientBoostingRegressor(**HISTOGRAM), True),
        (ensemble.HistGradientBoostingRegressor(loss="poisson", **HISTOGRAM), False),
        (ensemble.HistGradientBoostingRegressor(loss="gamma", **HISTOGRAM), False),
        (ensemble.HistGradientBoostingRegressor(early_stopping=True, **HISTOGRAM), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_regressors(model, missing):
    X, y = sample(missing=missing)
    check(Case(model.fit(X, np.exp(y)), X))


@pytest.mark.parametrize(
    ("model", "is_linear"),
    [
        (DecisionTreeClassifier(max_depth=4, random_state=0), True),
        (ensemble.RandomForestClassifier(class_weight="balanced", **SMALL), True),
        (ensemble.GradientBoostingClassifier(**SMALL), False),
        (
            ensemble.GradientBoostingClassifier(init=DecisionTreeClassifier(**STUMPY), **SMALL),
            False,
        ),
        (ensemble.HistGradientBoostingClassifier(**HISTOGRAM), False),
        (ensemble.AdaBoostClassifier(DecisionTreeClassifier(**STUMPY), n_estimators=6), False),
        (treeopt.OptimalTreeClassifier(max_depth=2), True),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("labels", [["no", "yes"], [3, 5, 9]], ids=str)
def test_classifiers(model, is_linear, labels):
    X, y = sample()
    model.fit(X, classes_of(y, labels))
    check(Case(model, X, output=labels[0], column=0, is_linear=is_linear or len(labels) == 2))


def test_exponential_loss():
    X, y = sample()
    check(Case(ensemble.GradientBoostingClassifier(loss="exponential", **SMALL).fit(X, y > 0), X))


def test_random_thresholds():
    X, y = sample(levels=[0, 3, 6, 9])
    X = X.astype(int)
    every_integer = pd.DataFrame(
        {name: np.resize(range(X[name].min(), X[name].max() + 1), 10) for name in X}
    )
    check(Case(ensemble.ExtraTreesRegressor(**SMALL).fit(X, y), every_integer))
    check(Case(ensemble.ExtraTreesClassifier(**SMALL).fit(X, y > 0), every_integer))
    for options in [{}, {"max_features": 2}, {"max_samples": 2}]:
        forest = ensemble.IsolationForest(n_estimators=4, random_state=0, **options).fit(X[:40])
        check_thresholds(Case(forest, X.astype(float), forest.score_samples))
        if "max_samples" not in options:  # which makes all scores equal
            check(Case(forest, every_integer, forest.score_samples))


def test_nan_goes_to_the_larger_child_if_training_had_none():
    X, y = sample()
    with_nan = sample(missing=True)[0]
    check(Case(ensemble.RandomForestRegressor(**SMALL).fit(X, y), with_nan))
    check(Case(ensemble.HistGradientBoostingRegressor(**HISTOGRAM).fit(X, y), with_nan))


def test_several_outputs():
    X, y = sample()
    model = ensemble.RandomForestRegressor(**SMALL).fit(X, np.column_stack([y, y**2]))
    check(Case(model, X, output=1, column=1))
    Y = np.column_stack([classes_of(y, [0, 1]), classes_of(y**2, [4, 5, 6])])
    model = ensemble.RandomForestClassifier(**SMALL).fit(X, Y)
    predict = lambda rows: np.hstack(model.predict_proba(rows))  # noqa: E731
    check(Case(model, X, predict, output=(1, 5), column=3))


@pytest.mark.parametrize("labels", [LABELS, [30, -1, 11], [0.5, 2.5, 1.5]], ids=str)
def test_histogram_boosting_with_categories(labels):
    X, y = sample(labels, missing=True)
    model = ensemble.HistGradientBoostingRegressor(categorical_features=["b"], **HISTOGRAM)
    check(Case(model.fit(X, y), X))
    assert treeopt.optimize(model).x["b"] in labels


@pytest.mark.skipif(
    not hasattr(DecisionTreeRegressor(), "categorical_features"), reason="needs scikit-learn 1.10"
)
@pytest.mark.parametrize("kind", [ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor])
def test_forests_with_categories(kind):
    X, y = sample(LABELS, missing=True)
    X = X.astype("category")
    check(Case(kind(categorical_features="from_dtype", **SMALL).fit(X, y), X))
    X, y = sample(LABELS, missing=True)
    check(Case(DecisionTreeRegressor(max_depth=4, categorical_features=["b"]).fit(X, y), X))


def test_histogram_boosting_takes_none_as_a_label():
    X, y = sample(LABELS, missing=True)
    X["b"] = X["b"].astype(object).where(X["b"].notna(), None)
    model = ensemble.HistGradientBoostingRegressor(categorical_features=["b"], **HISTOGRAM)
    model.fit(X, y + 3 * X["b"].isna())
    np.testing.assert_allclose(treeopt.Ensemble.from_model(model).predict(X), model.predict(X))
    result = treeopt.optimize(model, allow_missing=["a", "b", "c"])
    assert model.predict(result.to_input())[0] == result.value >= model.predict(X).max()


def test_unbounded_ranges_reach_as_far_as_predict_allows():
    X, y = sample()
    model = ensemble.RandomForestRegressor(**SMALL).fit(X, y)
    for sense in ["max", "min"]:
        check_ranges(Case(model, X), treeopt.optimize(model, sense))


def test_threshold_is_not_the_end_of_the_range():
    model = DecisionTreeRegressor().fit([[0.1], [0.2]], [1, 0])
    high = treeopt.optimize(model).ranges[0].high
    assert high < model.tree_.threshold[0]
    assert model.predict([[high], [np.nextafter(high, 1)]]).tolist() == [1, 0]


def test_very_deep_tree():
    X = np.arange(3000.0)[:, None]
    model = DecisionTreeRegressor().fit(X, (-1) ** np.arange(3000) * (1 + X[:, 0] / 1e6))
    assert model.get_depth() > 2000
    assert treeopt.optimize(treeopt.Ensemble.from_model(model)).value == model.predict(X).max()


def test_missing_is_refused_where_predict_refuses_it():
    model = ensemble.GradientBoostingRegressor(**SMALL).fit(*sample())
    with pytest.raises(treeopt.TreeoptError, match="missing"):
        treeopt.optimize(model, allow_missing=["a"])


@pytest.mark.parametrize(
    "model",
    [
        ensemble.GradientBoostingRegressor(init=LinearRegression(), **SMALL),
        ensemble.GradientBoostingClassifier(init=DummyClassifier(strategy="stratified"), **SMALL),
    ],
)
def test_other_initial_models_are_refused(model):
    X, y = sample()
    with pytest.raises(treeopt.UnsupportedModelError, match="init="):
        treeopt.optimize(model.fit(X, y > 0))
