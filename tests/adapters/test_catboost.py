import itertools
import json

import catboost
import numpy as np
import pandas as pd
import pytest
from support.adapter_oracle import (
    LABELS,
    Case,
    axis,
    check,
    check_counterfactuals,
    classes_of,
    sample,
)
from support.models import QUIET_CATBOOST

import treeopt

SMALL = {"iterations": 5, "depth": 3, "learning_rate": 0.5, **QUIET_CATBOOST}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nan_mode": "Max"},
        {"grow_policy": "Depthwise"},
        {"grow_policy": "Lossguide", "nan_mode": "Max"},
        {"loss_function": "Poisson"},
        {"loss_function": "Tweedie:variance_power=1.5"},
        {"loss_function": "Quantile:alpha=0.3"},
    ],
    ids=str,
)
def test_regressors(options):
    X, y = sample(missing=True)
    check(Case(catboost.CatBoostRegressor(**SMALL | options).fit(X, np.exp(y / 2)), X))


def test_base_class_stays_raw_and_scale_may_be_negative():
    X, y = sample()
    model = catboost.CatBoost(SMALL | {"loss_function": "Poisson"}).fit(X, np.exp(y / 2))
    model.set_scale_and_bias(-2.0, 0.25)
    check(Case(model, sample(missing=True)[0]))


@pytest.mark.parametrize("policy", ["SymmetricTree", "Depthwise"])
def test_several_outputs(policy):
    X, y = sample()
    model = catboost.CatBoostRegressor(loss_function="MultiRMSE", grow_policy=policy, **SMALL)
    check(Case(model.fit(X, np.column_stack([y, 3 + y**2])), X, output=1, column=1))


def test_uncertainty():
    X, y = sample()
    model = catboost.CatBoostRegressor(loss_function="RMSEWithUncertainty", **SMALL).fit(X, y)
    check(Case(model, X, output=1, column=1))


@pytest.mark.parametrize(
    ("loss", "labels"),
    [("Logloss", ["x", "y"]), ("MultiClass", ["x", "y", "z"]), ("MultiClassOneVsAll", [4, 5, 6])],
)
def test_classifiers(loss, labels):
    X, y = sample()
    model = catboost.CatBoostClassifier(loss_function=loss, **SMALL).fit(X, classes_of(y, labels))
    check(Case(model, X, output=labels[0], column=0, is_linear=loss != "MultiClass"))


def test_soft_and_multiple_labels():
    X, y = sample()
    model = catboost.CatBoostClassifier(loss_function="CrossEntropy", **SMALL)
    check(Case(model.fit(X, 1 / (1 + np.exp(y))), X))
    model = catboost.CatBoostClassifier(loss_function="MultiLogloss", **SMALL)
    check(Case(model.fit(X, np.column_stack([y > 0, y**2 > 1]) * 1), X, output=0, column=0))


@pytest.mark.parametrize("policy", ["SymmetricTree", "Lossguide"])
@pytest.mark.parametrize(
    "labels", [LABELS, [30, 7, 11], ["süß", "", "日本"], [True, False]], ids=str
)
def test_one_hot_categories(labels, policy):
    X, y = sample(labels)
    X["b"] = X["b"].tolist()
    options = {"cat_features": ["b"], "one_hot_max_size": 10, "grow_policy": policy}
    model = catboost.CatBoostRegressor(**SMALL | options).fit(X, y)
    check(Case(model, X))
    with pytest.raises(treeopt.InputError, match="does not store the labels"):
        treeopt.optimize(model)


def test_model_from_a_file_and_without_names(tmp_path):
    X, y = sample()
    catboost.CatBoostRegressor(**SMALL).fit(X.to_numpy(), y).save_model(str(tmp_path / "model"))
    model = catboost.CatBoostRegressor().load_model(str(tmp_path / "model"))
    check(Case(model, X, lambda rows: model.predict(np.array(rows))))


def test_trees_without_splits():
    X, y = sample()
    check(Case(catboost.CatBoostRegressor(**SMALL | {"depth": 1}).fit(X, y), X))
    model = catboost.CatBoostRegressor(**SMALL | {"depth": 0}).fit(X, y)
    assert treeopt.optimize(model).value == model.predict(X)[0]


def with_two_categories(missing=False):
    """Columns b and c hold labels, and some of their pairs never occur."""
    X, y = sample(["süß", "", "日本", "teal"], missing, rows=400)
    X = X.assign(b=X["b"].astype(object).fillna("none"), c=X["c"].fillna(7).mul(10).astype(int))
    is_kept = X["b"].str.len() != X["c"] % 3 + 1
    return X[is_kept], y[is_kept]


def fit_statistics(X, y, kind=catboost.CatBoostRegressor, **options):
    settings = SMALL | {"iterations": 12, "depth": 4, "max_ctr_complexity": 3, "model_size_reg": 0}
    return kind(cat_features=["b", "c"], **settings | options).fit(X, y)


def parts_of_statistics(model, folder):
    model.save_model(str(folder / "model"), format="json")
    entries = json.loads((folder / "model").read_bytes())["features_info"]["ctrs"]
    return {tuple(part["combination_element"] for part in own["elements"]) for own in entries}


EVERY_KIND = ["Buckets:TargetBorderCount=3", "BinarizedTargetMeanValue", "Counter:Prior=0.3"]


@pytest.mark.parametrize(
    ("options", "part"),
    [
        ({}, "cat_feature_value"),
        ({"nan_mode": "Max", "grow_policy": "Lossguide"}, None),
        ({"one_hot_max_size": 4}, "cat_feature_exact_value"),
        ({"nan_mode": "Max", "ctr_target_border_count": 3}, "float_feature"),
        ({"simple_ctr": EVERY_KIND, "combinations_ctr": EVERY_KIND}, "float_feature"),
    ],
    ids=str,
)
def test_target_statistics(options, part, tmp_path):
    X, y = with_two_categories(missing=True)
    model = fit_statistics(X, y, **options)
    assert part is None or any(part in own[1:] for own in parts_of_statistics(model, tmp_path))
    case = Case(model, X)
    check(case, solvers=("search", "scip") if not options else ("search",), steps=2)
    rows = pd.DataFrame(itertools.product(*(axis(X[name], 2) for name in X)), columns=X.columns)
    np.testing.assert_allclose(treeopt.Ensemble.from_model(model, X).predict(rows), case.own(rows))


@pytest.mark.parametrize("labels", [["x", "y"], ["x", "y", "z"]], ids=len)
def test_classifiers_with_target_statistics(labels):
    X, y = with_two_categories()
    model = fit_statistics(X, classes_of(y, labels), catboost.CatBoostClassifier)
    case = Case(model, X, output="x", column=0, is_linear=False)
    check(case, steps=2)
    check_counterfactuals(case)


@pytest.mark.parametrize("loss", ["MultiRMSE", "SurvivalAft"])
def test_statistics_of_several_targets_are_refused_but_frequencies_are_read(loss):
    X, y = with_two_categories()
    targets = np.exp(np.sort(np.column_stack([y, np.cos(y)])) / 4)
    with pytest.raises(treeopt.UnsupportedModelError, match="several target columns"):
        treeopt.Ensemble.from_model(fit_statistics(X, targets, loss_function=loss), X)
    counts = {"simple_ctr": "Counter", "combinations_ctr": "Counter"}
    model = fit_statistics(X, targets, loss_function=loss, **counts)
    np.testing.assert_allclose(treeopt.Ensemble.from_model(model, X).predict(X), model.predict(X))


def test_statistics_of_labels_that_are_new_or_misspelled():
    X, y = with_two_categories()
    model = fit_statistics(X, y)
    best = Case(model, X).at(itertools.product(axis(X["a"]), ["new"], axis(X["c"]))).max()
    assert treeopt.optimize(model, data=X, fixed={"b": "new"}).value == pytest.approx(best)
    with pytest.raises(treeopt.InputError, match="fitted on 'teal'"):
        treeopt.optimize(model, data=X.replace({"b": {"teal": "Teal"}}))
    with pytest.raises(treeopt.InputError, match="does not store the labels"):
        treeopt.optimize(model)


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ("statistics._MOST_ENTRIES", "combinations of features has"),
        ("reader._MOST_FLAGS", "sets of labels"),
        ("reader.MAX_NODES", "nodes"),
    ],
)
def test_too_many_labels_are_refused(monkeypatch, limit, reason):
    X, y = with_two_categories()
    monkeypatch.setattr(f"treeopt.adapters.catboost.{limit}", 1)
    with pytest.raises(treeopt.UnsupportedModelError, match=f"too many labels.*{reason}"):
        treeopt.optimize(fit_statistics(X, y), data=X)


def test_combinations_are_unfolded_only_as_far_as_they_are_free(monkeypatch):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.integers(12, size=(1500, 4)), columns=list("abcd"))
    y = sum(random.normal(size=(12, 12))[X[u], X[v]] for u, v in ("ab", "cd", "ac"))
    options = {"iterations": 3, "depth": 5, "max_ctr_complexity": 2, "model_size_reg": 0}
    model = catboost.CatBoostRegressor(cat_features=list(X), **SMALL | options).fit(X, y)
    rows = pd.DataFrame(itertools.product(range(12), repeat=4), columns=X.columns)
    predicted = model.predict(rows)
    monkeypatch.setattr("treeopt.problem.reach._FIRST_CAPACITY", 1)  # The walk's stacks must grow.
    monkeypatch.setattr("treeopt.adapters.catboost.statistics._ENTRIES_AT_ONCE", 50)
    assert treeopt.optimize(model, data=X).value == predicted.max()

    stored = len(treeopt.Ensemble.from_model(model, X).trees.left)
    monkeypatch.setattr("treeopt.problem.reach.MAX_NODES", stored)
    result = treeopt.optimize(model, data=X, fixed={"a": 3, "c": 5})
    assert result.value == predicted[(rows["a"] == 3) & (rows["c"] == 5)].max()
    with pytest.raises(treeopt.InputError, match="Fix some categorical features"):
        treeopt.optimize(model, data=X)
