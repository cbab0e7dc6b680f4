import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from support.adapter_oracle import LABELS, Case, check, classes_of, sample

import treeopt

SMALL = {"n_estimators": 6, "num_leaves": 7, "learning_rate": 0.4, "n_jobs": 1, "verbose": -1}
SMALL |= {"min_child_samples": 2, "min_data_per_group": 2, "cat_smooth": 1}
FOREST = {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1}


def regressor(X, y, fit=(), **options):
    return lgb.LGBMRegressor(**SMALL | options).fit(X, y, **dict(fit))


@pytest.mark.parametrize(
    "options",
    [
        {},
        FOREST,
        FOREST | {"objective": "poisson"},
        {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0},
        {"zero_as_missing": True},
        {"use_missing": False},
        {"reg_sqrt": True},
        {"objective": "huber", "reg_sqrt": True},
        *({"objective": name} for name in ["l1", "fair", "quantile", "mape", "poisson", "gamma"]),
        *({"objective": name} for name in ["tweedie", "cross_entropy", "cross_entropy_lambda"]),
    ],
    ids=str,
)
def test_regressors(options):
    X, y = sample(missing=True)
    y = 1 / (1 + np.exp(-y)) if "objective" in options else y
    check(Case(regressor(X, y, **options), X))


def test_nan_counts_as_zero_if_training_had_none():
    X, y = sample()
    check(Case(regressor(X, y), sample(missing=True)[0]))


@pytest.mark.parametrize("options", [{}, {"sigmoid": 0.7}, FOREST], ids=str)
@pytest.mark.parametrize(("label", "column"), [("no", 0), (None, 1)])
def test_binary_classifiers(options, label, column):
    X, y = sample()
    model = lgb.LGBMClassifier(**SMALL | options).fit(X, classes_of(y, ["no", "yes"]))
    check(Case(model, X, output=label, column=column), solvers=["search"])


@pytest.mark.parametrize("options", [{}, FOREST, {"objective": "multiclassova"}], ids=str)
def test_multiclass(options):
    X, y = sample()
    model = lgb.LGBMClassifier(**SMALL | options).fit(X, classes_of(y, ["x", "y", "z"]))
    check(Case(model, X, output="y", column=1, is_linear="objective" in options))


def test_ranker_custom_objective_and_initial_score():
    X, y = sample()
    check(Case(lgb.LGBMRanker(**SMALL).fit(X, y > 0, group=[20] * 12), X))
    check(Case(regressor(X, y, objective=lambda y, p: (p - y, np.ones_like(y))), X))
    check(Case(regressor(X, y, fit={"init_score": y / 2}), X))


def test_early_stopping():
    X, y = sample()
    booster = lgb.train(
        SMALL | {"n_estimators": 30},
        lgb.Dataset(X, y),
        valid_sets=[lgb.Dataset(X, 0.3 * y)],
        callbacks=[lgb.early_stopping(4, verbose=False)],
        keep_training_booster=True,
    )
    assert booster.num_trees() > booster.best_iteration
    check(Case(booster, X))


def test_binary_booster_from_text():
    X, y = sample(LABELS, missing=True)
    text = lgb.LGBMClassifier(**SMALL).fit(X, y > 0).booster_.model_to_string()
    check(Case(lgb.Booster(model_str=text), X))


@pytest.mark.parametrize("one_hot", [1, 10])
@pytest.mark.parametrize(
    "labels", [LABELS, [30, 7, 11], ["süß", "b", "日本"], [True, False]], ids=str
)
def test_categories(labels, one_hot):
    X, y = sample(labels, missing=True)
    model = regressor(X, y, max_cat_to_onehot=one_hot)
    check(Case(model, X))
    assert treeopt.optimize(model).x["b"] in labels


def test_constant_and_empty_columns():
    X, y = sample(LABELS)
    X = X.assign(same=pd.Categorical(["u"] * len(X)), zero=0.0)
    model = regressor(X, y)
    assert treeopt.optimize(model).x["same"] == "u"
    X["empty"] = pd.Categorical([None] * len(X))
    check(Case(regressor(X, y), X), solvers=["search"])


def test_integer_categories_beyond_one_word():
    X, y = sample([3, 40, 70, 100])
    X = X.astype({"b": int})
    check(Case(regressor(X, y, fit={"categorical_feature": ["b"]}, max_cat_to_onehot=1), X))


def test_ordered_categories_are_split_as_numbers():
    X, y = sample(LABELS, missing=True)
    X["b"] = X["b"].cat.as_ordered()
    X["c"] = X["c"].astype("category")
    model = regressor(X, y)
    check(Case(model, X))
    with pytest.raises(treeopt.InputError, match="does not record which"):
        treeopt.optimize(model)


def test_names_are_spelled_as_in_data():
    X, y = sample()
    X.columns = ["fine sand", "größe µm", "c"]
    model = regressor(X, y)
    check(Case(model, X, data=lambda X: X.assign(target=y).iloc[:, ::-1]))
    assert list(treeopt.optimize(model, data=X).x) == list(X)
    assert list(treeopt.optimize(regressor(X.to_numpy(), y)).x) == [0, 1, 2]


def test_large_integers_stay_exact():
    X = pd.DataFrame({"time": 1_700_000_000 + np.arange(120) % 4})
    model = regressor(X.to_numpy(float), X["time"] % 4 == 1)
    result = treeopt.optimize(model, data=X.to_numpy())
    assert result.x[0] == 1_700_000_001
    assert model.booster_.predict(result.to_input())[0] == result.value


def test_constant_model():
    X, _ = sample()
    assert treeopt.optimize(regressor(X, np.full(len(X), 2.5))).value == 2.5


def test_linear_leaves_are_refused():
    with pytest.raises(treeopt.UnsupportedModelError, match="linear_tree=False"):
        treeopt.optimize(regressor(*sample(), linear_tree=True))


@pytest.mark.parametrize(
    ("old", "new"),
    [("version=v4", "version=v5"), ("=regression", "=futuristic"), ("\nthreshold=", "\nborder=")],
)
def test_unknown_format_is_refused(old, new, monkeypatch):
    booster = regressor(*sample()).booster_
    text = booster.model_to_string().replace(old, new)
    monkeypatch.setattr("treeopt.adapters.lightgbm.text._dump", lambda booster: text)
    with pytest.raises(treeopt.UnsupportedModelError, match="does not know"):
        treeopt.optimize(booster)


def test_text_longer_than_the_first_buffer(monkeypatch):
    monkeypatch.setattr("treeopt.adapters.lightgbm.text._TEXT_BYTES", 100)
    X, y = sample()
    check(Case(regressor(X, y), X), solvers=["search"])


def test_hundreds_of_labels_and_some_beyond_every_set():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"store": 3 * random.integers(300, size=3000), "a": random.random(3000)})
    y = random.normal(size=900)[X["store"]] + X["a"]
    model = regressor(X, y, fit={"categorical_feature": ["store"]})
    every = pd.DataFrame({"store": np.arange(-1, 1200), "a": 0.5})

    ensemble = treeopt.Ensemble.from_model(model, data=every)

    assert len(np.unique(model.predict(every))) > 10
    np.testing.assert_allclose(ensemble.predict(every), model.predict(every))
