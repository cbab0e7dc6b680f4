import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn import ensemble
from sklearn import preprocessing as pre
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.model_selection import GridSearchCV, HalvingGridSearchCV, RandomizedSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.adapter_oracle import LABELS, Case, check, classes_of, sample

import treeopt

SMALL = {"n_estimators": 4, "max_depth": 3, "random_state": 0, "n_jobs": 1}
LIGHT = SMALL | {"verbose": -1, "min_child_samples": 2, "min_data_per_group": 2}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tree():
    return DecisionTreeRegressor(max_depth=3, random_state=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"func": np.log, "inverse_func": np.exp},
        {"func": np.log1p, "inverse_func": np.expm1},
        {"func": np.sqrt, "inverse_func": np.square},
        {"func": lambda y: 1 / y, "inverse_func": lambda y: 1 / y},
        {"func": lambda y: -np.log(y), "inverse_func": lambda y: np.exp(-y)},
        {"transformer": pre.StandardScaler()},
        {"transformer": pre.PowerTransformer("box-cox")},
        {"transformer": pre.QuantileTransformer(n_quantiles=20, output_distribution="normal")},
        {"transformer": make_pipeline(pre.FunctionTransformer(np.log, np.exp), pre.MinMaxScaler())},
    ],
)
@pytest.mark.parametrize("inner", [xgb.XGBRegressor(**SMALL), tree()], ids=["xgboost", "tree"])
def test_transformed_target(options, inner):
    X, y = sample()
    check(Case(TransformedTargetRegressor(inner, **options).fit(X, 5 + y), X))


def test_inverse_needs_to_be_monotone_only_where_the_model_predicts():
    X, y = sample()
    inner = xgb.XGBRegressor(n_estimators=40, max_depth=2, learning_rate=1, n_jobs=1)
    model = TransformedTargetRegressor(inner, func=np.sqrt, inverse_func=np.square)
    model.fit(X, (y - y.min() + 2) ** 2)
    leaves = model.regressor_.get_booster().trees_to_dataframe().query("Feature == 'Leaf'")
    assert (y - y.min() + 2).mean() + leaves.groupby("Tree")["Gain"].min().sum() < 0
    check(Case(model, X), solvers=["search"])


def test_inverse_that_turns_is_refused():
    X, y = sample()
    model = TransformedTargetRegressor(
        tree(), func=np.positive, inverse_func=np.square, check_inverse=False
    )
    with pytest.raises(treeopt.UnsupportedModelError, match="square to numbers on both sides"):
        treeopt.optimize(model.fit(X, y))


@pytest.mark.parametrize("transformer", [pre.StandardScaler(), pre.PowerTransformer()])
def test_several_transformed_targets(transformer):
    X, y = sample()
    inner = MultiOutputRegressor(xgb.XGBRegressor(**SMALL))
    model = TransformedTargetRegressor(inner, transformer=transformer)
    check(Case(model.fit(X, np.column_stack([y, np.exp(12 + y / 3)])), X, output=1, column=1))


def test_multi_output_keeps_each_link():
    X, y = sample(LABELS)
    model = MultiOutputRegressor(lgb.LGBMRegressor(objective="poisson", **LIGHT))
    check(Case(model.fit(X, np.column_stack([y**2, np.exp(y)])), X, output=1, column=1))


@pytest.mark.parametrize("search", [GridSearchCV, RandomizedSearchCV, HalvingGridSearchCV])
def test_searches(search):
    X, y = sample()
    pipeline = make_pipeline(pre.StandardScaler(), tree())
    check(Case(search(pipeline, {"decisiontreeregressor__max_depth": [2, 3]}, cv=2).fit(X, y), X))


def test_search_without_refit_is_refused():
    model = GridSearchCV(tree(), {"max_depth": [2]}, cv=2, refit=False).fit(*sample())
    with pytest.raises(treeopt.UnsupportedModelError, match="refit=True"):
        treeopt.optimize(model)


def test_frozen_estimators():
    frozen = pytest.importorskip("sklearn.frozen").FrozenEstimator
    X, y = sample()
    scaler = pre.StandardScaler().fit(X)
    check(Case(frozen(make_pipeline(frozen(scaler), tree()).fit(X, y)), X))


@pytest.mark.parametrize("inner", [tree(), xgb.XGBRegressor(**SMALL)], ids=["tree", "xgboost"])
def test_bagging_draws_and_repeats_columns(inner):
    X, y = sample(missing=True)
    model = ensemble.BaggingRegressor(inner, 4, bootstrap_features=True, random_state=0).fit(X, y)
    assert any(len(set(drawn)) < 3 for drawn in model.estimators_features_)
    check(Case(model, X))


def test_bagged_pipelines_compute_in_float32():
    X, y = sample()
    X = X.astype(np.float32)
    inner = make_pipeline(pre.StandardScaler(), xgb.XGBRegressor(**SMALL))
    check(
        Case(ensemble.BaggingRegressor(inner, 2, random_state=0).fit(X, y), X), solvers=["search"]
    )


def test_bagged_classifiers_that_miss_a_class():
    X, y = sample()
    labels = np.where(np.arange(len(y)) < 4, "rare", classes_of(y, ["x", "y"]))
    inner = make_pipeline(pre.StandardScaler(), DecisionTreeClassifier(max_depth=3))
    model = ensemble.BaggingClassifier(inner, 6, max_samples=40, max_features=2, random_state=0)
    assert any(len(member.classes_) == 2 for member in model.fit(X, labels).estimators_)
    check(Case(model, X, output="x", column=1))


def test_voting_across_libraries():
    X, y = sample(LABELS, missing=True)
    X["b"] = X["b"].cat.set_categories(["unused", *LABELS])
    one_hot = make_column_transformer((pre.OneHotEncoder(), ["b"]), remainder="passthrough")
    members = [
        ("xgboost", xgb.XGBRegressor(enable_categorical=True, **SMALL)),
        ("gone", "drop"),
        ("lightgbm", lgb.LGBMRegressor(**LIGHT)),
        ("pipeline", make_pipeline(one_hot, tree())),
    ]
    check(Case(ensemble.VotingRegressor(members, weights=[1, 50, 2, 4]).fit(X, y), X))


def test_soft_voting_of_forests():
    X, y = sample()
    members = [
        ("forest", ensemble.RandomForestClassifier(**SMALL)),
        ("tree", DecisionTreeClassifier(max_depth=3)),
    ]
    model = ensemble.VotingClassifier(members, voting="soft", weights=[3, 1])
    check(Case(model.fit(X, classes_of(y, list("xyz"))), X, output="z", column=2))


@pytest.mark.parametrize(
    "parent", [xgb.XGBRegressor, lgb.LGBMRegressor, ensemble.RandomForestRegressor]
)
def test_subclasses(parent):
    class Described(parent):
        def describe(self):
            return "mine"

    class Shifted(Described):
        def predict(self, X):
            return super().predict(X) + 1

    X, y = sample()
    check(Case(Described(**SMALL).fit(X, y), X), solvers=["search"])
    with pytest.raises(treeopt.UnsupportedModelError, match="Shifted overrides `predict`"):
        treeopt.optimize(make_pipeline(pre.StandardScaler(), Shifted(**SMALL)).fit(X, y))


def test_probe_rows_expose_a_changed_private_method():
    class Shifted(ensemble.GradientBoostingRegressor):
        def _raw_predict(self, X):
            return super()._raw_predict(X) + 1e-3

    with pytest.raises(treeopt.UnsupportedModelError, match="probe row"):
        treeopt.Ensemble.from_model(Shifted(n_estimators=3).fit(*sample()))
