"""Pipelines with the steps of imbalanced-learn, category_encoders, feature-engine and users."""

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.adapter_oracle import (
    LABELS,
    Case,
    check,
    check_counterfactuals,
    check_optima,
    check_thresholds,
    sample,
)
from support.models import QUIET_CATBOOST

import treeopt

ce, imblearn = map(pytest.importorskip, ["category_encoders", "imblearn"])
encoding, imputation, outliers, selection, transformation = (
    pytest.importorskip(f"feature_engine.{name}")
    for name in ("encoding", "imputation", "outliers", "selection", "transformation")
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:The inplace keyword", "ignore:No categorical columns", "ignore:Could not infer format"
)


def rows(labels=LABELS, missing=False):
    X, y = sample(labels, missing)
    return X.assign(b=X["b"].tolist()), y


def fit(X, y, *steps):
    return make_pipeline(*steps, DecisionTreeRegressor(max_depth=6, random_state=0)).fit(X, y)


def one_hot():
    return make_column_transformer((OneHotEncoder(), ["b"]), remainder="passthrough")


class Step(TransformerMixin, BaseEstimator):
    """A user's own step, which records nothing about its columns."""

    def __init__(self, function):
        self.function = function

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return self.function(X)


def test_samplers_do_nothing_at_prediction():
    X, y = rows()
    tree = DecisionTreeClassifier(max_depth=5, random_state=0)
    fewer = imblearn.under_sampling.RandomUnderSampler(random_state=0)
    steps = fewer, one_hot(), imblearn.over_sampling.SMOTE(random_state=0), StandardScaler()
    case = Case(imblearn.pipeline.make_pipeline(*steps, tree).fit(X, y > 0.5), X)
    check(case, solvers=["search"], steps=2)
    check_counterfactuals(case)
    X, y = sample()
    model = imblearn.ensemble.BalancedBaggingClassifier(tree, 3, random_state=0).fit(X, y > 0.5)
    check(Case(model, X), solvers=["search"], steps=2)


CAPS = {"max_capping_dict": {"a": 0.05}, "min_capping_dict": {"a": -0.5, "c": 0.05}}
STEPS = {
    "target": (LABELS, True, lambda: [ce.TargetEncoder()]),
    "binary": (LABELS, True, lambda: [ce.BinaryEncoder(), StandardScaler()]),
    "coded": ([30, 7, 11], False, lambda: [ce.OneHotEncoder(cols=["b"])]),
    "coded as itself": ([1, 2, 3], False, lambda: [ce.OrdinalEncoder(cols=["b"])]),
    "strict": ([30, 7, 11], False, lambda: [ce.CountEncoder(cols=["b"], handle_unknown="error")]),
    "branch": (
        LABELS,
        False,
        lambda: [make_column_transformer((ce.HelmertEncoder(), ["b"]), remainder=StandardScaler())],
    ),
    "imputers": (
        LABELS,
        True,
        lambda: [
            imputation.AddMissingIndicator(),
            imputation.MeanMedianImputer(variables=["a"]),
            imputation.CategoricalImputer(),
            one_hot(),
        ],
    ),
    "rare": (
        LABELS,
        False,
        lambda: [encoding.RareLabelEncoder(0.25, 2), encoding.MeanEncoder(), StandardScaler()],
    ),
    "caps": (
        LABELS,
        False,
        lambda: [outliers.ArbitraryOutlierCapper(**CAPS), encoding.OneHotEncoder(drop_last=True)],
    ),
    "winsorised": (
        None,
        False,
        lambda: [
            StandardScaler(),
            outliers.Winsorizer("gaussian", "both", fold=1),
            selection.DropFeatures(["x1"]),
        ],
    ),
    "own": (LABELS, False, lambda: [Step(lambda X: X[["c", "a"]].assign(n=X["b"].map(min) < "c"))]),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_that_are_read_by_running_them(name):
    labels, missing, steps = STEPS[name]
    X, y = rows(labels, missing)
    case = Case(fit(X, y, *steps()), X)
    check_optima(case, solvers=["search"], steps=2)
    if name in ("target", "caps"):  # Each reading runs the step some twenty times.
        check_thresholds(case)
    if name == "target":
        check_counterfactuals(case)


def test_labels_that_pass_an_unknown_step_reach_a_model_that_takes_them():
    X, y = sample(LABELS, missing=True)
    for last in (
        catboost.CatBoostRegressor(8, depth=3, cat_features=["b"], **QUIET_CATBOOST),
        lightgbm.LGBMRegressor(n_estimators=4, min_data_per_group=5, verbose=-1, n_jobs=1),
    ):
        model = make_pipeline(imputation.CategoricalImputer(), last).fit(X, y)
        check(Case(model, X), solvers=["search"], steps=2)


def test_labels_that_the_data_lacks():
    X, y = rows()
    model, some = fit(X, y, ce.OneHotEncoder()), X[X["b"] != "teal"]
    for label in ("teal", "new"):
        result = treeopt.optimize(model, data=some, fixed={"b": label})
        assert result.value == model.predict(X.assign(b=label)).max()
    strict = fit(X, y, ce.OneHotEncoder(handle_unknown="error"))
    with pytest.raises(treeopt.InputError, match="Unknown label 'new'"):
        treeopt.optimize(strict, data=X, fixed={"b": "new"})
    with pytest.raises(treeopt.UnsupportedModelError, match="Pass the training rows as `data`"):
        treeopt.optimize(model)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (Step(lambda X: X.assign(a=X["a"] * (X["b"] == "red"))), "several columns"),
        (Step(lambda X: X.assign(a=X["a"].fillna(X["c"]))), "several columns"),
        (Step(lambda X: X.assign(a=X["a"].mask(X["a"] > 1e6, 0))), "more to the number 'a'"),
        (Step(lambda X: X.assign(large=X["a"] > 50)), "numbers beyond those in `data`"),
        (Step(lambda X: X.assign(b=X["b"].map(X["b"].value_counts()))), "the other rows"),
        (transformation.PowerTransformer(["c"], 3), "more to the number 'c'"),
        (imputation.DropMissingData(missing_only=False), "drops rows"),
    ],
)
def test_steps_that_do_more_are_refused(step, reason):
    X, y = rows()
    with pytest.raises(treeopt.UnsupportedModelError, match=reason):
        treeopt.optimize(fit(X, y, step, ce.OrdinalEncoder()), data=X)


def test_a_step_is_checked_on_the_rows_of_the_data():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.integers(20, size=(2000, 2)).astype(str), columns=["a", "b"])
    rarely = Step(lambda X: X.assign(a=X["a"].mask((X["a"] == "3") & (X["b"] == "12"), "0")))
    with pytest.raises(treeopt.UnsupportedModelError, match="several columns"):
        treeopt.optimize(fit(X, random.normal(size=2000), rarely, OneHotEncoder()), data=X)
