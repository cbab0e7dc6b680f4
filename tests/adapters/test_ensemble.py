import pickle

import catboost
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn import ensemble
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_wine
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from support.adapter_oracle import LABELS, Case, check_optima, classes_of, sample
from support.models import QUIET_CATBOOST

import treeopt
from treeopt import Ensemble
from treeopt.adapters import thresholds

LIGHT = {"verbose": -1, "n_jobs": 1, "min_child_samples": 2}
STUMP = {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [0, 0, 0]}
STUMP |= {"threshold": [0.1, 0, 0], "value": [0, 1.0, 2.0]}

GROWING = {
    "xgboost": lambda n: xgb.XGBClassifier(n_estimators=n, num_parallel_tree=2, n_jobs=1),
    "lightgbm": lambda n: lgb.LGBMClassifier(n_estimators=n, **LIGHT),
    "lightgbm forest": lambda n: lgb.LGBMClassifier(
        boosting_type="rf", n_estimators=n, subsample=0.5, subsample_freq=1, **LIGHT
    ),
    "catboost": lambda n: catboost.CatBoostClassifier(n, 0.3, 3, **QUIET_CATBOOST),
    "forest": lambda n: ensemble.RandomForestClassifier(n, max_depth=3, random_state=0),
    "boosting": lambda n: ensemble.GradientBoostingClassifier(n_estimators=n, random_state=0),
    "histogram": lambda n: ensemble.HistGradientBoostingClassifier(max_iter=n),
    "adaboost": lambda n: ensemble.AdaBoostClassifier(n_estimators=n, random_state=0),
    "pipeline": lambda n: make_pipeline(StandardScaler(), GROWING["boosting"](n)),
}


@pytest.mark.parametrize("name", GROWING)
def test_truncation_equals_a_shorter_fit(name):
    X, y = sample()
    short, long = (GROWING[name](n).fit(X, classes_of(y, [0, 1, 2])) for n in (3, 7))
    whole = Ensemble.from_model(long)
    assert whole.n_trees == 7
    truncated = pickle.loads(pickle.dumps(whole.truncate(5).truncate(3)))
    np.testing.assert_allclose(truncated.predict(X), short.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("n_trees", [0, 2, 0.5, None])
def test_bad_truncation(n_trees):
    with pytest.raises(treeopt.InputError, match="from 1 to 1"):
        Ensemble.from_arrays([STUMP], 1).truncate(n_trees)


@pytest.mark.parametrize("name", GROWING)
@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 2]], ids=str)
def test_predicted_class_as_a_constraint(name, labels):
    X, y = sample()
    model = GROWING[name](6).fit(X, classes_of(y, labels))
    grid = X.drop_duplicates()
    ladders = {column: set(grid[column]) for column in grid}
    total = sum(
        weight * treeopt.feature(column) for weight, column in zip([1, 7, 31], X, strict=True)
    )
    for label in np.unique(model.predict(grid)):
        rule = treeopt.predicts(model, label)
        result = treeopt.optimize(total, data=X, bounds=ladders, constraints=[rule])
        best = (grid @ [1, 7, 31])[model.predict(grid).ravel() == label].max()
        assert result.value == pytest.approx(best)


WINE = {
    "xgboost": (xgb.XGBClassifier(n_estimators=20, n_jobs=1), "predict", {"output_margin": True}),
    "lightgbm": (lgb.LGBMClassifier(n_estimators=8, **LIGHT), "predict", {"raw_score": True}),
    "catboost": (
        catboost.CatBoostClassifier(12, 0.5, 4, **QUIET_CATBOOST),
        "predict",
        {"prediction_type": "RawFormulaVal"},
    ),
    "scikit-learn": (ensemble.HistGradientBoostingClassifier(max_iter=8), "decision_function", {}),
}


@pytest.mark.parametrize("name", WINE)
def test_best_probability_is_not_at_the_best_margin(name):
    model, method, options = WINE[name]
    X, y = load_wine(return_X_y=True, as_frame=True)
    X = X[["alcohol", "malic_acid", "magnesium"]].rank(pct=True).mul(9).round().astype(int)
    model.fit(X, y)
    grid = pd.MultiIndex.from_product([range(10)] * 3, names=X.columns).to_frame(index=False)
    probabilities, margins = model.predict_proba(grid), getattr(model, method)(grid, **options)
    gains = []
    for label, (probability, margin) in enumerate(zip(probabilities.T, margins.T, strict=True)):
        best = treeopt.optimize(model, data=grid, output=label)
        assert best.value == pytest.approx(probability.max(), abs=1e-6)
        gains.append(best.value - probability[margin == margin.max()].max())
        likely = treeopt.prediction(model, output=label) >= 0.45
        least = treeopt.optimize(treeopt.feature("alcohol"), "min", data=grid, constraints=[likely])
        assert least.value == grid["alcohol"][probability >= 0.45].min()
    assert max(gains) > 1e-4


def test_ensemble_stands_in_for_its_model():
    X, y = sample(LABELS, missing=True)
    X.columns = ["fine sand", "b", "c"]
    inner = lgb.LGBMRegressor(n_estimators=5, **LIGHT)
    model = TransformedTargetRegressor(inner, func=np.log, inverse_func=np.exp).fit(X, 9 + y)
    copy = pickle.loads(pickle.dumps(Ensemble.from_model(model)))
    check_optima(Case(copy, X, model.predict))


@pytest.mark.parametrize(
    ("output", "message"), [(None, "is required"), ("w", "no output 'w'"), (0, "'x', 'y', 'z'")]
)
def test_bad_output(output, message):
    X, y = sample()
    model = GROWING["forest"](2).fit(X, classes_of(y, list("xyz")))
    with pytest.raises(treeopt.InputError, match=message):
        treeopt.optimize(model, output=output)


def test_cuts_are_the_last_float_that_goes_left():
    random = np.random.default_rng(0)
    points = random.integers(2**32, size=50_000, dtype=np.uint32).view(np.float32)
    tiny, most = np.finfo(np.float32).tiny, np.finfo(np.float32).max
    edges = np.array([0, 1e-45, 3e-45, tiny, 2 * tiny, 0.5, 1, 2, most], np.float32)
    points = np.concatenate([points[np.isfinite(points)], edges, -edges])
    between = points.astype(float) * random.uniform(0.5, 1, len(points))
    with np.errstate(over="ignore"):
        for found, goes_left in [
            (thresholds.float32_below(points), lambda x: x < points),
            (thresholds.last_rounding_to(points), lambda x: x <= points),
            (thresholds.float32_at_most(between), lambda x: x <= between),
        ]:
            assert goes_left(found.astype(np.float32)).all()
            assert not goes_left(np.nextafter(found, np.inf).astype(np.float32)).any()
    assert thresholds.float32_at_most(np.array([np.inf])) == np.inf


def test_arrays_of_another_library():
    X, y = sample(missing=True)
    members = [DecisionTreeRegressor(max_depth=depth).fit(X, y) for depth in (2, 4)]
    trees = [
        {
            "left": tree.children_left,
            "right": tree.children_right,
            "feature": tree.feature,
            "threshold": tree.threshold,
            "missing_left": tree.missing_go_to_left,
            "value": tree.value.ravel(),
        }
        for tree in (member.tree_ for member in members)
    ]
    built = Ensemble.from_arrays(trees, X.columns, base=0.5, link="exp", float32=True)
    check_optima(Case(built, X, lambda rows: np.exp(0.5 + sum(m.predict(rows) for m in members))))


@pytest.mark.parametrize(
    ("options", "goes_left"),
    [
        ({}, lambda x: x <= 0.1),
        ({"split": "<"}, lambda x: x < 0.1),
        ({"float32": True}, lambda x: float(np.float32(x)) <= 0.1),
    ],
)
def test_split_rules_of_arrays(options, goes_left):
    high = treeopt.optimize(Ensemble.from_arrays([STUMP], 1, **options), "min").ranges[0].high
    assert goes_left(high)
    assert not goes_left(np.nextafter(high, 1))


def test_classifiers_and_categories_from_arrays():
    tree = STUMP | {"left_categories": {0: ["v"]}, "value": [[0, 0], [0, np.log(3)], [0, 0]]}
    built = Ensemble.from_arrays(
        [tree], ["kind"], categories={"kind": list("uvw")}, link="softmax", classes=["no", "yes"]
    )
    result = treeopt.optimize(built)
    assert (result.x["kind"], result.value) == ("v", pytest.approx(0.75))
    binary = Ensemble.from_arrays([STUMP], 1, base=-1, link="sigmoid", classes=["no", "yes"])
    assert treeopt.optimize(binary, output="no").value == 0.5


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"left": [1, -1]}, {}, "Tree 1: each of its arrays"),
        ({"left": [3, -1, -1]}, {}, "node 0 must have two children"),
        ({"left": [1, 0, -1], "right": [2, 2, -1]}, {}, "node 1 must have two children"),
        ({"left": [1, 1, -1], "right": [2, 2, -1]}, {}, "node 1 must have one parent"),
        ({"feature": [4, 0, 0]}, {}, "node 0 must have a feature"),
        ({"threshold": [np.nan, 0, 0]}, {}, "not NaN"),
        ({"value": [0, 1, np.inf]}, {}, "node 2 must have a finite value"),
        ({"value": np.ones((3, 2))}, {}, "same number of values"),
        ({"values": []}, {}, "needs the keys"),
        ({"left_categories": {0: [1]}}, {}, "just if categorical"),
        ({}, {"categories": {"z": [1]}}, "names 'z'"),
        ({}, {"base": [1, 2]}, "`base`"),
        ({}, {"link": "probit"}, "`link`"),
        ({}, {"link": "softmax"}, "one value per class"),
        ({}, {"classes": [1, 2, 3]}, "2 distinct labels"),
        ({}, {"split": ">"}, "`split`"),
    ],
)
def test_bad_arrays(change, options, message):
    with pytest.raises(treeopt.InputError, match=message):
        Ensemble.from_arrays([STUMP, STUMP | change], 1, **options)
