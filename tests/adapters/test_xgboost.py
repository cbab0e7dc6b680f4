import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost as xgb
from support.adapter_oracle import LABELS, Case, check, check_ranges, classes_of, sample

import treeopt

SMALL = {"n_estimators": 6, "max_depth": 3, "n_jobs": 1}
VERSION = tuple(map(int, xgb.__version__.split(".")[:2]))
STORES_LABELS = VERSION >= (3, 1)


def regressor(X, y, **options):
    is_exact = options.get("tree_method") == "exact"
    return xgb.XGBRegressor(enable_categorical=not is_exact, **SMALL | options).fit(X, y)


def booster_case(booster, X, **options):
    def predict(rows):
        return booster.predict(xgb.DMatrix(rows, enable_categorical=True))

    return Case(booster, X, predict, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tree_method": "exact", "gamma": 4, "max_depth": 5},  # leaves pruned nodes behind
        {"tree_method": "approx"},
        {"booster": "dart", "rate_drop": 0.5},
        {"num_parallel_tree": 3, "subsample": 0.5, "n_estimators": 3},
        {"grow_policy": "lossguide", "max_leaves": 6, "max_depth": 0},
        {"base_score": 3.3},
        {"objective": "reg:absoluteerror"},
        {"objective": "reg:squaredlogerror"},
        {"objective": "reg:pseudohubererror"},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.3},
        {"objective": "reg:logistic"},
        {"objective": "count:poisson"},
        {"objective": "reg:gamma"},
        {"objective": "reg:tweedie"},
        {"objective": "survival:cox"},
    ],
    ids=str,
)
def test_regressors(options):
    X, y = sample(missing=True)
    y = 1 / (1 + np.exp(-y)) if "objective" in options else y
    check(Case(regressor(X, y, **options), X))


@pytest.mark.parametrize("objective", ["binary:logistic", "binary:logitraw", "binary:hinge"])
@pytest.mark.parametrize("label", [0, 1])
def test_binary_classifiers(objective, label):
    X, y = sample()
    model = xgb.XGBClassifier(objective=objective, **SMALL).fit(X, y > 0.2)
    check(Case(model, X, output=label, column=label), solvers=["search"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "multi:softmax"},
        {"num_parallel_tree": 2, "subsample": 0.6, "n_estimators": 3},
        {"multi_strategy": "multi_output_tree"},
    ],
    ids=str,
)
def test_multiclass(options):
    X, y = sample()
    model = xgb.XGBClassifier(**SMALL | options).fit(X, classes_of(y, [0, 1, 2]))
    check(Case(model, X, output=1, column=1, is_linear=False))


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_several_outputs(strategy):
    X, y = sample()
    Y = np.column_stack([y, 5 + y**2])
    check(Case(regressor(X, Y, multi_strategy=strategy), X, output=1, column=1))
    model = xgb.XGBClassifier(multi_strategy=strategy, **SMALL).fit(X, np.median(Y, axis=0) < Y)
    check(Case(model, X, output=0, column=0), solvers=["search"])


def test_several_quantiles():
    X, y = sample()
    model = regressor(X, y, objective="reg:quantileerror", quantile_alpha=np.array([0.4, 0.5]))
    if VERSION < (3, 4):
        check(Case(model, X, output=0, column=0))
    else:
        with pytest.raises(treeopt.UnsupportedModelError, match="one model for each level"):
            treeopt.optimize(model, output=0)


@pytest.mark.skipif(VERSION < (3, 3), reason="xgboost has expectiles from 3.3 on")
def test_expectile():
    X, y = sample()
    check(Case(regressor(X, y, objective="reg:expectileerror", expectile_alpha=0.3), X))


def test_forests_and_rankers():
    X, y = sample()
    check(Case(xgb.XGBRFRegressor(**SMALL).fit(X, y), X))
    check(Case(xgb.XGBRFClassifier(**SMALL).fit(X, y > 0), X))
    check(Case(xgb.XGBRanker(**SMALL).fit(X, y > 0, qid=np.arange(len(X)) // 20), X))


def test_survival_times():
    X, y = sample()
    rows = xgb.DMatrix(X, label_lower_bound=np.exp(y), label_upper_bound=np.exp(y))
    check(booster_case(xgb.train({"objective": "survival:aft", "max_depth": 3}, rows, 5), X))


def test_custom_objective():
    X, y = sample()
    check(Case(regressor(X, y, objective=lambda y, p: (p - y, np.ones_like(y))), X))


def test_wrapper_stops_early_and_booster_does_not():
    X, y = sample()
    model = xgb.XGBRegressor(**SMALL | {"n_estimators": 30, "early_stopping_rounds": 4})
    model.fit(X, y, eval_set=[(X, 0.3 * y)], verbose=False)
    booster = model.get_booster()
    assert booster.num_boosted_rounds() > model.best_iteration + 1
    check(Case(model, X))
    check(booster_case(booster, X))


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_booster_from_a_file(tmp_path, suffix):
    X, y = sample(LABELS, missing=True)
    regressor(X, y).get_booster().save_model(tmp_path / f"model.{suffix}")
    check(booster_case(xgb.Booster(model_file=tmp_path / f"model.{suffix}"), X))


@pytest.mark.parametrize("one_hot", [1, 10])
@pytest.mark.parametrize(
    "labels",
    [LABELS, [30, 7, 11], pd.Index([30, 7, 11], "int16"), ["süß", "b", "日本", "é"]],
    ids=str,
)
def test_categories(labels, one_hot):
    X, y = sample(list(labels), missing=True)
    X["b"] = X["b"].cat.rename_categories(labels)
    check(Case(regressor(X, y, max_cat_to_onehot=one_hot), X))


@pytest.mark.skipif(not STORES_LABELS, reason="xgboost stores labels from 3.1 on")
def test_labels_come_from_the_model():
    X, y = sample(LABELS)
    model = regressor(X, y)
    reordered = X.assign(b=X["b"].cat.reorder_categories(sorted(LABELS)))
    check(Case(model, X, data=lambda X: reordered))
    assert treeopt.optimize(model).x["b"] in LABELS


@pytest.mark.skipif(not (3, 1) <= VERSION < (3, 4), reason="only these versions damage labels")
def test_damaged_labels_need_data():
    X, y = sample(["süß", "b", "日本"])
    with pytest.raises(treeopt.InputError, match="not ASCII"):
        treeopt.optimize(regressor(X, y))


def test_category_codes_in_an_array():
    X, y = sample([0, 1, 2, 3])
    X = X.astype({"b": int})
    model = regressor(X.to_numpy(), y, feature_types=["q", "c", "q"])
    case = Case(model, X, lambda rows: model.predict(np.asarray(rows)))
    check(case)
    # Without data, one more code than the splits name stands for all that they do not.
    assert treeopt.Ensemble.from_model(model).features[1].categories == (0, 1, 2, 3, 4)


def test_zero_as_missing_is_a_hole():
    X, y = sample()
    check(Case(regressor(X, y, missing=0), X))


def test_zero_as_missing_takes_the_first_category():
    X, y = sample(LABELS)
    check(Case(regressor(X, y, missing=0), X))


def test_sentinel_counts_as_missing():
    X, y = sample(missing=True)
    model = regressor(X.fillna(0.05), y, missing=0.05)
    check(Case(model, X, data=lambda X: X.fillna(0.05)), steps=7)


def test_sparse_data_means_that_zeros_are_missing():
    X, y = sample()
    as_sparse = lambda rows: scipy.sparse.csr_matrix(rows)  # noqa: E731
    model = regressor(as_sparse(X), y)
    assert not np.allclose(model.predict(as_sparse(X)), model.predict(X.to_numpy()))
    check(Case(model, X, lambda rows: model.predict(as_sparse(rows)), data=as_sparse))
    assert scipy.sparse.issparse(treeopt.optimize(model, data=as_sparse(X)).to_input())


def test_huge_inputs_share_the_leaf_of_missing_ones():
    X = pd.DataFrame({"a": [1.0, 2.0, np.nan] * 20})
    model = regressor(X, X["a"].isna() * 10.0)
    result = treeopt.optimize(model)
    assert result.value == model.predict(X).max()
    check_ranges(Case(model, X), result)


def test_value_is_the_float32_sum():
    X, y = sample()
    model = regressor(X, 1e6 + 100 * y, n_estimators=200)
    result = treeopt.optimize(model, data=X)
    assert result.value == model.predict(result.to_input())[0]


def test_columns_numbered_by_pandas():
    X, y = sample()
    X.columns = range(3)
    booster = regressor(X, y).get_booster()
    check(booster_case(booster, X))
    assert list(treeopt.optimize(booster).x) == [0, 1, 2]


def test_constant_model():
    X, _ = sample()
    assert treeopt.optimize(regressor(X, np.full(len(X), 2.5))).value == 2.5


def test_linear_booster_is_refused():
    with pytest.raises(treeopt.UnsupportedModelError, match="gblinear"):
        treeopt.optimize(xgb.XGBRegressor(booster="gblinear").fit(*sample()))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"reg:squarederror", b"reg:futuristical", "reg:futuristical"),
        (b"gbtree_model_param", b"leaves_are_doubled", "leaves_are_doubled"),
        (b"sum_hessian", b"leaf_slopes", "leaf_slopes"),
        (b"version[#L\0\0\0\0\0\0\0\3i", b"version[#L\0\0\0\0\0\0\0\3?", "layout"),
    ],
)
def test_unknown_format_is_refused(old, new, message):
    booster = regressor(*sample()).get_booster()
    saved = booster.save_raw("ubj").replace(old, new)
    booster.save_raw = lambda raw_format: saved
    with pytest.raises(treeopt.UnsupportedModelError, match=message):
        treeopt.optimize(booster)


def test_model_is_left_unchanged():
    X, y = sample(LABELS)
    booster = regressor(X, y).get_booster()
    before = json.loads(booster.save_config()), booster.save_raw()
    treeopt.optimize(booster, data=X)
    assert (json.loads(booster.save_config()), booster.save_raw()) == before
