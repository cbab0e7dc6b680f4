import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost as xgb
from catboost import CatBoostRegressor
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer as by_column
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
)
from sklearn.feature_selection import SelectKBest, VarianceThreshold, f_regression
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from support.adapter_oracle import LABELS, Case, check, check_ranges, classes_of, sample
from support.models import QUIET_CATBOOST

import treeopt

POSITIVE = [0.5, 1.0, 1.7, 3.0]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def boosted(**options):
    return xgb.XGBRegressor(n_estimators=6, max_depth=3, n_jobs=1, **options)


def light(**options):
    small = {"n_estimators": 6, "num_leaves": 7, "min_child_samples": 2, "min_data_per_group": 2}
    return lgb.LGBMRegressor(n_jobs=1, verbose=-1, **small, **options)


def plain():
    return GradientBoostingRegressor(n_estimators=6, random_state=0)


def histogram(**options):
    return HistGradientBoostingRegressor(max_iter=6, max_depth=3, min_samples_leaf=2, **options)


def one_hot_catboost():
    return CatBoostRegressor(5, depth=3, cat_features=("b",), one_hot_max_size=9, **QUIET_CATBOOST)


def text(missing=False):
    X, y = sample(LABELS, missing)
    return X.astype({"b": object}), y


def encoded(encoder, numbers="passthrough", **options):
    return by_column((encoder, ["b"]), (numbers, ["a", "c"]), **options)


@pytest.mark.parametrize(
    "steps",
    [
        [pre.StandardScaler()],
        [pre.StandardScaler(copy=False), "passthrough", pre.MinMaxScaler(clip=True)],
        [pre.MaxAbsScaler(), pre.RobustScaler()],
        [pre.PowerTransformer()],
        [pre.PowerTransformer("box-cox")],
        [pre.QuantileTransformer(n_quantiles=20)],
        [pre.FunctionTransformer(np.log), pre.StandardScaler()],
        [pre.FunctionTransformer(lambda x: 1 - 2 * np.sqrt(x + 0.1))],
        [pre.FunctionTransformer(np.negative), pre.FunctionTransformer(lambda x: 2.0**-x)],
        [pre.KBinsDiscretizer(4, encode="ordinal", strategy="uniform")],
        [pre.KBinsDiscretizer(5, strategy="uniform")],
        [
            pre.KBinsDiscretizer(4, encode="ordinal", strategy="uniform"),
            pre.OneHotEncoder(handle_unknown="ignore"),
        ],
        [pre.FunctionTransformer(np.negative), pre.Binarizer(threshold=-1.2)],
        [SelectKBest(f_regression, k=2), VarianceThreshold()],
        [make_union(pre.StandardScaler(), pre.Binarizer(threshold=1.2))],
    ],
    ids=lambda steps: "-".join(type(step).__name__ for step in steps),
)
@pytest.mark.parametrize("last", [boosted, light])
def test_numeric_steps(steps, last):
    X, y = sample(levels=POSITIVE)
    case = Case(make_pipeline(*steps, last()).fit(X, y), X)
    check(case, solvers=["search", "gurobi", "scip"] if last is boosted else ["search"])
    check_ranges(case, treeopt.optimize(case.model))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "capped",
    [
        lambda X: X.clip(lower=0, upper=5),
        lambda X: X.clip(lower={"a": 0, "b": 1}, upper=[5, 7]),
        lambda X: np.clip(X, 0, 5),
        lambda X: 1 / X.clip(lower=1),
    ],
)
@pytest.mark.parametrize("last", [boosted(), light(zero_as_missing=True)], ids=["xgb", "lgb"])
def test_numbers_beyond_a_cap_are_read_as_the_cap(capped, last):
    X = pd.DataFrame(np.random.default_rng(0).uniform(-20, 40, (200, 2)), columns=["a", "b"])
    X.loc[::5, "a"] = np.nan
    model = make_pipeline(pre.FunctionTransformer(capped), last)
    model.fit(X, 9 * X.a.isna() + 3 * (X.a < 0) + (X.b > 3))

    assert treeopt.Ensemble.from_model(model, X).predict(X) == pytest.approx(model.predict(X), 1e-5)
    best = model.predict(X.dropna()).max()
    assert treeopt.optimize(model, data=X).value >= best - 1e-5


def test_caps_in_the_wrong_order_do_not_make_a_square_monotone():
    X = pd.DataFrame({"a": np.linspace(-9, 9, 50)})
    model = make_pipeline(pre.FunctionTransformer(lambda X: X.clip(5, -5) ** 2), boosted())
    with pytest.raises(treeopt.UnsupportedModelError, match="neither a monotone map"):
        treeopt.Ensemble.from_model(model.fit(X, X.a.abs()), X)


def test_float32_columns_are_scaled_in_float32():
    X, y = sample()
    X = X.astype(np.float32)
    check(Case(make_pipeline(pre.StandardScaler(), histogram()).fit(X, y), X))


def test_small_integers_beside_float32_keep_that_precision():
    X, y = sample(missing=True)
    X = X.assign(b=(10 * X["b"].fillna(3))).astype({"a": "float32", "b": "int16", "c": "float32"})
    check(Case(make_pipeline(SimpleImputer(), pre.StandardScaler(), light()).fit(X, y), X))


def test_dropped_columns_may_hold_anything():
    X, y = text()
    X = X.assign(when=pd.Timestamp("2020"), note="any")
    model = make_pipeline(encoded(pre.OneHotEncoder()), plain()).fit(X, y)
    np.testing.assert_allclose(treeopt.Ensemble.from_model(model).predict(X), model.predict(X))


def test_functions_that_change_only_the_container():
    X, y = text()
    as_category = pre.FunctionTransformer(lambda x: x.astype("category"))
    model = make_pipeline(encoded(as_category).set_output(transform="pandas"), light())
    check(Case(model.fit(X, y), X))
    as_dense = pre.FunctionTransformer(lambda x: x.toarray())
    model = make_pipeline(encoded(pre.OneHotEncoder(), sparse_threshold=1), as_dense, boosted())
    check(Case(model.fit(X, y), X))


def test_arrays_and_sparse_input():
    X, y = sample()
    for convert in [np.asarray, scipy.sparse.csr_matrix]:
        model = make_pipeline(pre.StandardScaler(with_mean=False), boosted()).fit(convert(X), y)
        predict = lambda rows, model=model, convert=convert: model.predict(convert(rows))  # noqa: E731
        check(Case(model, X, predict, data=convert))


@pytest.mark.parametrize(
    "encoder",
    [
        pre.OneHotEncoder(),
        pre.OneHotEncoder(drop="first", sparse_output=False),
        pre.OneHotEncoder(max_categories=3, handle_unknown="infrequent_if_exist"),
        pre.OrdinalEncoder(encoded_missing_value=-1),
        pre.TargetEncoder(),
        make_pipeline(SimpleImputer(strategy="most_frequent"), pre.OneHotEncoder()),
        make_pipeline(SimpleImputer(strategy="constant"), pre.OrdinalEncoder(), pre.MinMaxScaler()),
    ],
    ids=lambda step: type(step).__name__,
)
@pytest.mark.parametrize("last", [boosted, plain])
def test_encoders(encoder, last):
    X, y = text(missing=True)
    numbers = make_pipeline(SimpleImputer(add_indicator=True), pre.StandardScaler())
    model = make_pipeline(encoded(encoder, numbers), last()).fit(X, y)
    check(Case(model, X), solvers=["search", "gurobi", "scip"] if last is boosted else ["search"])
    features = treeopt.Ensemble.from_model(model).features
    assert [feature.name for feature in features] == ["a", "b", "c"]
    assert set(features[1].categories) == set(LABELS)


@pytest.mark.parametrize(
    "numbers",
    [
        "passthrough",
        SimpleImputer(strategy="constant", fill_value=2),
        make_pipeline(SimpleImputer(), pre.MinMaxScaler()),
    ],
    ids=lambda step: type(step).__name__,
)
def test_xgboost_reads_the_zeros_of_sparse_output_as_missing(numbers):
    X, y = text(missing=True)
    model = make_pipeline(encoded(pre.OneHotEncoder(), numbers, sparse_threshold=1), boosted())
    assert model.fit(X, y)[0].sparse_output_
    check(Case(model, X))
    check_ranges(Case(model, X), treeopt.optimize(model))


def test_nesting_drop_remainder_and_pandas_output():
    X, y = text()
    X = X.assign(note=np.where(y > 0, "up", "down"))
    inner = by_column((pre.StandardScaler(), [1]), remainder="passthrough")
    one_hot = pre.OneHotEncoder(sparse_output=False)
    outer = by_column((one_hot, ["b"]), ("drop", ["note"]), remainder=make_pipeline(inner))
    model = make_pipeline(outer, make_pipeline(pre.MaxAbsScaler(), light()))
    check(Case(model.set_output(transform="pandas").fit(X, y), X))


@pytest.mark.parametrize(
    "last",
    [
        boosted(enable_categorical=True),
        light(),
        histogram(categorical_features="from_dtype"),
        one_hot_catboost(),
    ],
    ids=lambda step: type(step).__name__,
)
def test_categories_pass_through_to_a_model_that_takes_them(last):
    X, y = sample(LABELS)
    columns = encoded("passthrough", pre.StandardScaler(), verbose_feature_names_out=False)
    check(Case(make_pipeline(columns.set_output(transform="pandas"), last).fit(X, y), X))


def test_imputed_label_reaches_catboost():
    X, y = text(missing=True)
    imputer = SimpleImputer(strategy="constant", fill_value="none")
    columns = encoded(imputer, verbose_feature_names_out=False).set_output(transform="pandas")
    model = make_pipeline(columns, one_hot_catboost()).fit(X, y + 3 * X["b"].isna())
    check(Case(model, X))
    assert treeopt.optimize(model, data=X).x["b"] in LABELS


def test_labels_of_a_passed_category_come_from_the_last_step():
    X, y = sample(LABELS)
    columns = encoded("passthrough", pre.StandardScaler()).set_output(transform="pandas")
    check(Case(make_pipeline(columns, light()).fit(X, y), X))
    assert treeopt.optimize(make_pipeline(columns, light()).fit(X, y)).x["b"] in LABELS


@pytest.mark.parametrize(
    "last",
    [
        boosted(enable_categorical=True, feature_types=["c", "q", "q"]),
        light(categorical_column=[0]),
        histogram(categorical_features=[0]),
    ],
    ids=lambda step: type(step).__name__,
)
def test_ordinal_codes_as_native_categories(last):
    X, y = text(missing=True)
    model = make_pipeline(encoded(pre.OrdinalEncoder()), last).fit(X, y)
    check(Case(model, X))
    assert treeopt.optimize(model).x["b"] in LABELS


def test_column_that_is_both_encoded_and_a_number():
    X, y = sample([1, 5, 12])
    X = X.astype({"b": int})
    columns = by_column((pre.OneHotEncoder(), ["b"]), (pre.StandardScaler(), ["a", "b", "c"]))
    check(Case(make_pipeline(columns, plain()).fit(X, y), X))


def test_imputer_drops_an_empty_column():
    X, y = sample(missing=True)
    X.insert(0, "empty", np.nan)
    check(Case(make_pipeline(SimpleImputer(), plain()).fit(X, y), X))


def test_encoded_column_that_is_always_missing():
    X, y = sample()
    X["b"] = np.nan
    check(Case(make_pipeline(encoded(pre.OneHotEncoder()), plain()).fit(X, y), X))


def test_markers_other_than_nan():
    X, y = sample()
    imputer = SimpleImputer(missing_values=0.1, add_indicator=True)
    check(Case(make_pipeline(imputer, pre.StandardScaler(), plain()).fit(X, y), X))
    X, y = sample(missing=True)
    imputer = SimpleImputer(strategy="constant", fill_value=-999)
    check(Case(make_pipeline(imputer, boosted(missing=-999)).fit(X, y), X))
    check(
        Case(make_pipeline(make_union(MissingIndicator(), SimpleImputer()), plain()).fit(X, y), X)
    )


def test_none_as_the_missing_label():
    X, y = text(missing=True)
    X["b"] = X["b"].where(X["b"].notna(), None)
    y = y + 9 * X["b"].isna()
    model = make_pipeline(encoded(pre.OneHotEncoder()), boosted()).fit(X, y)
    result = treeopt.optimize(model, data=X, allow_missing=["a", "b", "c"])
    assert model.predict(result.to_input())[0] == result.value >= model.predict(X).max()


def test_classifier_and_detector():
    X, y = text()
    forest = RandomForestClassifier(5, max_depth=3, random_state=0)
    model = make_pipeline(encoded(pre.TargetEncoder()), forest).fit(X, classes_of(y, list("xyz")))
    check(Case(model, X, output="y", column=1))
    model = make_pipeline(pre.OneHotEncoder(), IsolationForest(n_estimators=4, random_state=0))
    X = X.astype(str)
    check(Case(model.fit(X[:40]), X, model.score_samples))


def test_missing_is_refused_where_a_step_refuses_it():
    X, y = text()
    model = make_pipeline(encoded(pre.OneHotEncoder(), pre.StandardScaler()), plain()).fit(X, y)
    assert not any(f.accepts_missing for f in treeopt.Ensemble.from_model(model).features)


class Doubling(pre.StandardScaler):
    def transform(self, X):
        return 2 * super().transform(X)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (PCA(2), "'columntransformer__pca', PCA"),
        (pre.PolynomialFeatures(), "'columntransformer__polynomialfeatures', PolynomialFeatures"),
        (pre.Normalizer(), "Normalizer"),
        (KNNImputer(), "KNNImputer"),
        (pre.FunctionTransformer(np.sin), "sin cannot be shown monotone"),
        (pre.FunctionTransformer(np.square), "both sides of 0"),
        (pre.FunctionTransformer(lambda x: ((x + 1) ** 1.5 - 3) ** 2), "both sides of 0"),
        (pre.FunctionTransformer(lambda x: x - x.mean()), "cannot be shown monotone"),
        (pre.FunctionTransformer(lambda x: x * np.exp(-x)), "cannot be shown monotone"),
        (pre.FunctionTransformer(lambda x: np.cumsum(x, axis=1)), "cannot be shown monotone"),
        (Doubling(), "Doubling overrides `transform`"),
    ],
)
def test_steps_that_are_refused(step, message):
    X, y = sample()
    model = make_pipeline(by_column((step, ["a", "b"])), plain()).fit(X, y)
    with pytest.raises(treeopt.UnsupportedModelError, match=message):
        treeopt.optimize(model)


def test_refused_last_step_is_named_with_its_place():
    model = make_pipeline(pre.StandardScaler(), xgb.XGBRegressor(booster="gblinear"))
    with pytest.raises(treeopt.UnsupportedModelError, match=r"step 'xgbregressor'.*gblinear"):
        treeopt.optimize(model.fit(*sample()))


def test_ranges_speak_in_the_raw_columns():
    X = pd.DataFrame({"dose": np.tile([10.0, 100.0, 1000.0], 8), "site": ["arm", "leg"] * 12})
    y = (X["dose"] == 100) & (X["site"] == "leg")
    columns = by_column(
        (pre.FunctionTransformer(np.log10), ["dose"]), (pre.OneHotEncoder(), ["site"])
    )
    ranges = treeopt.optimize(make_pipeline(columns, plain()).fit(X, y * 1.0)).ranges
    assert ranges["site"].values == ("leg",)
    assert (ranges["dose"].low, ranges["dose"].high) == pytest.approx((10**1.5, 10**2.5), 1e-6)
