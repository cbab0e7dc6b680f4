import catboost
import numpy as np
import pytest
from oracles import LABELS, Case, check, classes_of, sample

import treeopt

SMALL = {"iterations": 5, "depth": 3, "learning_rate": 0.5, "thread_count": 1, "verbose": False}
SMALL |= {"allow_writing_files": False}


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


@pytest.mark.parametrize("with_data", [True, False])
def test_target_statistics_are_refused(with_data):
    X, y = sample(LABELS)
    model = catboost.CatBoostRegressor(cat_features=["b"], **SMALL).fit(X, y + X["b"].cat.codes)
    with pytest.raises(treeopt.UnsupportedModelError, match="one_hot_max_size"):
        treeopt.optimize(model, data=X if with_data else None)
