"""Labels that a model has not seen, labels that a file has respelled, and very large integers."""

import io

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, VotingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.tree import DecisionTreeRegressor
from support.models import QUIET_CATBOOST

import treeopt
from treeopt import changes, distance, feature, prediction

BIG = 2**53


def table(labels):
    """Every pair of a dial's level and a label, with a random target for each."""
    X = pd.DataFrame([(d, k) for d in range(5) for k in labels] * 6, columns=["dial", "kind"])
    return X, np.tile(np.random.default_rng(0).normal(size=len(X) // 6), 6)


def lgbm():
    small = {"min_child_samples": 2, "min_data_per_group": 2, "learning_rate": 0.5}
    return lightgbm.LGBMRegressor(n_estimators=8, verbose=-1, n_jobs=1, **small)


def histogram(column="kind"):
    return HistGradientBoostingRegressor(
        max_iter=8, min_samples_leaf=2, categorical_features=[column]
    )


def cat():
    return catboost.CatBoostRegressor(
        20, 0.5, 3, cat_features=["kind"], one_hot_max_size=9, **QUIET_CATBOOST
    )


def encoded(encoder, last=None):
    columns = make_column_transformer((encoder, ["kind"]), remainder="passthrough")
    return make_pipeline(columns, last or DecisionTreeRegressor(random_state=0))


ACCEPTING = {
    "lightgbm": lgbm,
    "catboost": cat,
    "histogram": histogram,
    "one-hot": lambda: encoded(OneHotEncoder(handle_unknown="ignore")),
    "ordinal": lambda: encoded(
        OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), histogram(0)
    ),
    "passed through": lambda: make_pipeline(
        make_column_transformer(
            ("passthrough", ["dial", "kind"]), verbose_feature_names_out=False
        ).set_output(transform="pandas"),
        lgbm(),
    ),
    "voting": lambda: VotingRegressor([("l", lgbm()), ("h", histogram())]),
}


def as_category(X):
    return X.astype({"kind": "category"})


@pytest.mark.parametrize("name", ACCEPTING)
@pytest.mark.parametrize(("labels", "new"), [(["oak", "elm", "ash"], "pine"), ([5, 2, 9], 40)])
def test_an_unseen_label_works_wherever_it_is_given(name, labels, new):
    X, y = table(labels)
    X = as_category(X)
    model = ACCEPTING[name]().fit(X, y)
    own = model.predict(as_category(pd.DataFrame({"dial": range(5), "kind": new})))
    best = pytest.approx(own.max())

    for options in [
        {"fixed": {"kind": new}},
        {"bounds": {"kind": {new}}},
        {"constraints": [feature("kind").isin([new]) >= 1]},
        {"constraints": [changes({"kind": new}) <= 0]},
        {"constraints": [changes(pd.Series({"dial": 0, "kind": new}), features=["kind"]) <= 0]},
    ]:
        result = treeopt.optimize(model, data=X, **options)
        assert (result.value, result.x["kind"]) == (best, new)
    contexts = pd.DataFrame({"kind": [labels[0], new]})
    assert treeopt.optimize_many(model, contexts, data=X, n_jobs=1)["value"][1] == best
    # A scenario's label does not become a choice for the feature itself.
    lift = prediction(model, fixed={"kind": new}) - prediction(model)
    result = treeopt.optimize(lift, "min", data=X)
    assert result.value == pytest.approx((own[X["dial"]] - model.predict(X)).min())


@pytest.mark.parametrize(
    "make",
    [lambda: encoded(OneHotEncoder()), lambda: xgboost.XGBRegressor(enable_categorical=True)],
)
def test_an_unseen_label_is_refused_where_the_model_refuses_it(make):
    X, y = table(["oak", "elm"])
    with pytest.raises(treeopt.InputError, match="Unknown label 'pine'"):
        treeopt.optimize(make().fit(as_category(X), y), data=as_category(X), fixed={"kind": "pine"})


def test_a_column_that_a_pipeline_drops_takes_any_label():
    X, y = table(["oak", "elm"])
    model = make_pipeline(make_column_transformer(("passthrough", ["dial"])), lgbm()).fit(X, y)
    result = treeopt.optimize(model, data=X, fixed={"kind": "pine"})
    assert (result.value, result.x["kind"]) == (model.predict(X).max(), "pine")


def test_a_likely_mistake_is_not_taken_for_a_new_label():
    X, y = table(["oak", "elm"])
    model = ACCEPTING["one-hot"]().fit(X, y)
    for label in "Oak ", 0:
        with pytest.raises(treeopt.InputError, match="Unknown label"):
            treeopt.optimize(model, fixed={"kind": label})
    with pytest.warns(UserWarning, match="Did you mean 'oak'"):
        treeopt.optimize(model, fixed={"kind": "oaks"})


@pytest.mark.parametrize("name", ["lightgbm", "catboost", "histogram", "one-hot"])
def test_respelled_labels_in_data_are_refused(name):
    X, y = table(["02139", "10001", "A7"])
    model = ACCEPTING[name]().fit(as_category(X), y + 5 * (X["kind"] == "02139"))
    from_file = pd.read_csv(io.StringIO(X[X["kind"] != "A7"].to_csv(index=False)))
    for data in from_file, X.replace("02139", "2139"):
        with pytest.raises(treeopt.InputError, match="'02139'"):
            treeopt.optimize(model, data=as_category(data))


def test_other_unknown_labels_in_data_are_reported_and_not_chosen():
    X, y = table(["oak", "elm", "ash"])
    model = ACCEPTING["one-hot"]().fit(X, y)
    with pytest.warns(UserWarning, match="holds 'pine'"):
        result = treeopt.optimize(model, data=X.replace("oak", "pine"))
    assert result.value == model.predict(X[X["kind"] != "oak"]).max()


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_catboost_takes_its_labels_from_bounds(in_pipeline):
    X, y = table(["oak", "elm", "ash"])
    model = ACCEPTING["passed through"]().set_params(lgbmregressor=cat()) if in_pipeline else cat()
    model.fit(X, y)
    result = treeopt.optimize(model, bounds={"kind": {"oak", "ash"}})
    assert result.value == model.predict(X[X["kind"] != "elm"]).max()
    with pytest.raises(treeopt.InputError, match="list the labels in `bounds`"):
        treeopt.optimize(prediction(model) - distance({"kind": "oak"}))


def test_a_pair_of_labels_is_not_mistaken_for_an_interval():
    X, y = table([1, 2, 3])
    with pytest.raises(treeopt.InputError, match="looks like an interval"):
        treeopt.optimize(encoded(OneHotEncoder()).fit(X, y), bounds={"kind": (1, 3)})


@pytest.mark.parametrize("name", ["lightgbm", "catboost", "one-hot"])
def test_large_integers_are_exact_as_labels(name):
    X, y = table([BIG, BIG + 1, BIG + 2])
    X = as_category(X)
    model = ACCEPTING[name]().fit(X, y)
    best = pytest.approx(model.predict(X[X["kind"] == BIG + 1]).max())
    for options in [
        {"fixed": {"kind": np.int64(BIG + 1)}},
        {"constraints": [changes([0.5, BIG + 1], features=["kind"]) <= 0]},
    ]:
        result = treeopt.optimize(model, data=X, **options)
        assert (result.value, result.x["kind"]) == (best, BIG + 1)
    with pytest.raises(treeopt.InputError, match="too large to tell"):
        treeopt.optimize(
            distance(pd.Series({"dial": 0.5, "kind": BIG + 1})) + prediction(model), data=X
        )


def test_large_integers_are_exact_or_refused_as_numbers():
    X, y = table([BIG, BIG + 1, BIG + 3])
    model = lgbm().fit(X, y)
    for call in [
        lambda: treeopt.optimize(model, data=X),
        lambda: treeopt.optimize(model, fixed={"kind": BIG + 1}),
        lambda: treeopt.optimize(model, bounds={"kind": (BIG + 1, BIG + 3)}),
        lambda: treeopt.optimize(model, bounds={"kind": {BIG, BIG + 1}}),
        lambda: treeopt.optimize(model, constraints=[changes(X.iloc[[1]]) <= 1]),
        lambda: treeopt.optimize_many(model, X[["kind"]]),
    ]:
        with pytest.raises(treeopt.InputError, match="too large for a float"):
            call()


@pytest.mark.parametrize("sense", ["min", "max"])
def test_times_in_nanoseconds_stay_within_the_data(sense):
    X, y = table([1_700_000_000 * 10**9 + k * 10**12 + 77 for k in range(4)])
    model = lgbm().fit(X, y + X["kind"].rank(pct=True) * 20)
    result = treeopt.optimize(model, sense, data=X)
    assert result.value == getattr(model.predict(X), sense)()
    ends = result.ranges["kind"]
    assert int(X["kind"].min()) <= int(ends.low) <= int(ends.high) <= int(X["kind"].max())


@pytest.mark.parametrize(
    "as_row", [lambda X: X.iloc[3], lambda X: X.iloc[[3]], lambda X: X.to_numpy()[3]]
)
def test_a_row_need_not_hold_a_helper_variable(as_row):
    X, y = table([0.0, 1.0, 2.0])
    model = DecisionTreeRegressor(random_state=0).fit(X, y)
    constraints = [changes(as_row(X)) <= 1, feature("spare") <= prediction(model)]
    result = treeopt.optimize(
        feature("spare"), data=X, bounds={"spare": (-9, 9)}, step=0, constraints=constraints
    )
    assert result.value == pytest.approx(y[(X.iloc[3] != X).sum(axis=1) <= 1].max())
