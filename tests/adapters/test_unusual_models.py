"""Models that predict well, though they were made in a way that few are."""

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor, VotingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from support.adapter_oracle import Case, check, classes_of, sample
from support.models import QUIET_CATBOOST

import treeopt

X, Y = sample()
SEARCH = {"solvers": ["search"]}
CATBOOST = {"iterations": 6, "depth": 3, **QUIET_CATBOOST}
CATBOOST["thread_count"] = 1
LIGHTGBM = {"n_estimators": 8, "min_child_samples": 2, "min_data_per_group": 2, "verbose": -1}
LIGHTGBM["n_jobs"] = 1
XGBOOST = tuple(map(int, xgboost.__version__.split(".")[:2]))


def test_sums_of_catboost_models():
    parts = [catboost.CatBoostRegressor(**CATBOOST, random_seed=s).fit(X, Y) for s in (0, 1)]
    check(Case(catboost.sum_models(parts), X), **SEARCH)
    parts = [catboost.CatBoostClassifier(**CATBOOST, random_seed=s).fit(X, Y > 0) for s in (0, 1)]
    check(Case(catboost.to_classifier(catboost.sum_models(parts)), X), **SEARCH)


@pytest.mark.parametrize("loss", ["MultiClass", "MultiClassOneVsAll"])
def test_catboost_class_that_never_occurred(loss):
    model = catboost.CatBoostClassifier(**CATBOOST, classes_count=4, loss_function=loss)
    check(Case(model.fit(X, classes_of(Y, [0, 1, 3])), X, output=3), **SEARCH)


def test_catboost_loss_under_its_other_name():
    check(
        Case(catboost.CatBoostRegressor(**CATBOOST, objective="Poisson").fit(X, Y**2), X), **SEARCH
    )


def test_catboost_models_that_cannot_be_exported_are_refused():
    endless = catboost.CatBoostRegressor(**CATBOOST).fit(X.replace(-1.0, -np.inf), X["a"] == -1)
    with pytest.raises(treeopt.UnsupportedModelError, match="infinity"):
        treeopt.optimize(endless)
    slim = catboost.CatBoostRegressor(**CATBOOST).fit(X.assign(a=1.0), Y)
    slim.drop_unused_features()
    with pytest.raises(treeopt.UnsupportedModelError, match="drop_unused_features"):
        treeopt.optimize(slim)


@pytest.mark.parametrize("last_labels", [[1, 7], [7]])
def test_lightgbm_continued_on_fewer_labels(last_labels):
    X, y = sample([1, 3, 7])
    X, y = X.astype({"b": int}), y + 4 * (X["b"] == 3)
    first = lightgbm.LGBMRegressor(**LIGHTGBM).fit(X, y, categorical_feature=["b"])
    rows = X["b"].isin(last_labels)
    model = lightgbm.LGBMRegressor(**LIGHTGBM)
    model.fit(X[rows], y[rows], init_model=first, categorical_feature=["b"])
    check(Case(model, X), **SEARCH)
    assert treeopt.optimize(model).x["b"] == 3


@pytest.mark.parametrize("labels", ["SML", "ABC", "ABCD"])
def test_lightgbm_labels_that_fit_two_columns_need_data(labels):
    X, y = sample([0, 1, 2], levels=[0.0, 1.0, 2.0])
    X = X.assign(a=pd.Categorical.from_codes(X["a"].astype(int), list(labels), ordered=True))
    model = lightgbm.LGBMRegressor(**LIGHTGBM)
    model.fit(X := X.astype({"b": int}), y, categorical_feature=["b"])
    with pytest.raises(treeopt.InputError, match="does not record which"):
        treeopt.optimize(model)
    check(Case(model, X), **SEARCH)


def test_lightgbm_category_beside_a_flag_needs_no_data():
    X, y = sample(["ash", "elm", "oak"], levels=[0.0, 1.0])
    model = lightgbm.LGBMRegressor(**LIGHTGBM).fit(X, y)
    assert treeopt.optimize(model).x["b"] in ("ash", "elm", "oak")


@pytest.mark.parametrize("objective", ["reg:logistic", "count:poisson"])
@pytest.mark.parametrize("mean", [0, 1e-7, 1])
def test_xgboost_base_at_the_pole_of_its_link(objective, mean):
    if objective == "count:poisson" and XGBOOST < (3, 2):
        pytest.skip("older versions fit one count at a time")
    model = xgboost.XGBRegressor(n_estimators=3, objective=objective, min_child_weight=0)
    model.fit(X, np.c_[Y > 0, np.full(len(Y), mean)])
    np.testing.assert_allclose(
        treeopt.Ensemble.from_model(model).predict(X), model.predict(X), 1e-4
    )


@pytest.mark.skipif(XGBOOST < (3, 5), reason="these objectives came with xgboost 3.5")
@pytest.mark.parametrize(
    ("objective", "output"), [("reg:normal", 1), ("reg:squaredlog1perror", None)]
)
def test_newest_xgboost_objectives(objective, output):
    model = xgboost.XGBRegressor(n_estimators=5, objective=objective).fit(X, abs(Y))
    check(Case(model, X, output=output), **SEARCH)


def test_columns_that_turn_sparse_before_a_forest():
    X, y = sample(list("abcdefghijklmnop"))
    columns = make_column_transformer((StandardScaler(), ["a", "c"]), (OneHotEncoder(), ["b"]))
    model = make_pipeline(columns, RandomForestRegressor(3, random_state=0)).fit(X, y)
    assert columns.sparse_output_
    check(Case(model, X), **SEARCH)
    with pytest.raises(treeopt.InputError, match="does not accept a missing 'a'"):
        treeopt.optimize(model, allow_missing=["a"])


def test_several_targets_in_a_pipeline():
    model = make_pipeline(StandardScaler(), RandomForestClassifier(3, random_state=0))
    model.fit(X, np.c_[Y > 0, classes_of(Y * Y, [0, 1, 2])])
    check(Case(model, X, lambda rows: model.predict_proba(rows)[1], output=(1, 2)), **SEARCH)


def test_first_step_that_was_never_fitted():
    forest = RandomForestRegressor(3, random_state=0).fit(np.arcsinh(X), Y)
    check(Case(make_pipeline(FunctionTransformer(np.arcsinh), forest), X), **SEARCH)


def test_voting_keeps_the_spaces_that_lightgbm_drops():
    spaced = X.set_axis(["fly ash", "b", "c"], axis=1)
    members = [("l", lightgbm.LGBMRegressor(**LIGHTGBM)), ("f", RandomForestRegressor(3))]
    model = VotingRegressor(members).fit(spaced, Y)
    assert list(treeopt.optimize(model).x) == list(spaced)
    check(Case(model, spaced), **SEARCH)


def test_a_failure_inside_the_library_is_a_refusal():
    damaged = RandomForestRegressor(2).fit(X, Y)
    del damaged.estimators_[0].tree_
    with pytest.raises(treeopt.UnsupportedModelError, match="could not read"):
        treeopt.optimize(damaged)
