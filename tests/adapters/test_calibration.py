"""Calibrated probabilities, moved thresholds, and sums of members with links."""

import itertools
import pickle
from functools import partial

import lightgbm as lgb
import numpy as np
import pandas as pd
import pyscipopt
import pytest
import xgboost as xgb
from scipy.special import expit
from sklearn import ensemble as sk
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDRegressor
from sklearn.metrics import fbeta_score, make_scorer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.adapter_oracle import (
    LABELS,
    Case,
    axis,
    check,
    check_counterfactuals,
    classes_of,
    sample,
)

import treeopt

FEW = {"n_estimators": 4, "max_depth": 3, "random_state": 0}
LIGHT = FEW | {"verbose": -1, "n_jobs": 1, "min_child_samples": 3, "learning_rate": 0.5}
MEMBERS = {
    "xgboost": lambda: xgb.XGBClassifier(**FEW, n_jobs=1),
    "lightgbm": lambda: lgb.LGBMClassifier(**LIGHT, sigmoid=0.7),
    "lightgbm_forest": lambda: lgb.LGBMClassifier(
        **LIGHT, boosting_type="rf", subsample=0.7, subsample_freq=1
    ),
    "forest": lambda: sk.RandomForestClassifier(**FEW),
    "boosting": lambda: sk.GradientBoostingClassifier(**FEW, learning_rate=0.5),
    "exponential": lambda: sk.GradientBoostingClassifier(**FEW, loss="exponential"),
    "adaboost": lambda: sk.AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=3), n_estimators=4, random_state=0
    ),
    "bagged": lambda: sk.BaggingClassifier(MEMBERS["boosting"](), 2, random_state=0),
    "voting": lambda: sk.VotingClassifier(
        named("xgboost", "forest"), voting="soft", weights=[1, 3]
    ),
    "stacked": lambda: sk.StackingClassifier(
        named("lightgbm", "forest"), LogisticRegression(), cv=2
    ),
    "stacked_margins": lambda: sk.StackingClassifier(
        named("boosting", "adaboost"), cv=2, stack_method="decision_function"
    ),
}


def named(*names):
    return [(name, MEMBERS[name]()) for name in names]


def frozen(model):
    return pytest.importorskip("sklearn.frozen").FrozenEstimator(model)


def calibrated(model, method="sigmoid", cv=2, **options):
    if method == "temperature":
        pytest.importorskip("sklearn", minversion="1.8")
    return CalibratedClassifierCV(model, method=method, cv=cv, **options)


def thresholded(fitted, **options):
    pytest.importorskip("sklearn", minversion="1.6")  # from which it needs no fitting itself
    return FixedThresholdClassifier(fitted, **options)


def rows(n_classes=2):
    """More classes make larger problems, so their column c has fewer values."""
    X, y = sample()
    return X.clip(upper=[2, 2, 2 if n_classes == 2 else 0.1]), classes_of(y, range(n_classes))


def check_classifier(model, X):
    case = Case(model, X, output=0, column=0, is_linear=False)
    check(case, steps=4)
    check_counterfactuals(case, steps=4)


@pytest.mark.parametrize(
    ("member", "method", "n_classes"),
    [
        ("xgboost", "isotonic", 2),
        ("lightgbm", "sigmoid", 2),
        ("lightgbm_forest", "isotonic", 2),
        ("forest", "temperature", 2),
        ("exponential", "temperature", 2),
        ("bagged", "sigmoid", 2),
        ("xgboost", "temperature", 3),
        ("adaboost", "sigmoid", 3),
        ("forest", "isotonic", 3),
    ],
)
def test_calibration_of_a_frozen_model(member, method, n_classes):
    X, y = rows(n_classes)
    inner = frozen(MEMBERS[member]().fit(X[::2], y[::2]))
    check_classifier(calibrated(inner, method).fit(X[1::2], y[1::2]), X)


def sure(rounds):
    """Its probabilities are so near 1 that float32 tells few of them apart."""
    return xgb.XGBClassifier(n_estimators=rounds, eta=1, reg_lambda=0, min_child_weight=0, n_jobs=1)


@pytest.mark.parametrize("rounds", [8, 25])
def test_temperature_of_probabilities_near_one(rounds):
    X, y = rows()
    noisy = y ^ (np.arange(len(y)) % 6 == 0)
    check_classifier(calibrated(frozen(sure(rounds).fit(X, y)), "temperature").fit(X, noisy), X)


@pytest.mark.parametrize(
    ("member", "method", "n_classes"),
    [("xgboost", "sigmoid", 2), ("forest", "isotonic", 2)],
)
def test_calibration_by_folds(member, method, n_classes):
    X, y = rows(n_classes)
    check_classifier(calibrated(MEMBERS[member](), method).fit(X, y), X)


def test_a_label_that_one_fold_has_not_seen():
    X, y = sample(LABELS)
    X["b"] = ["rare", *X["b"][1:]]
    encoder = OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer((encoder, ["b"]), remainder="passthrough")
    model = calibrated(make_pipeline(columns, MEMBERS["boosting"]())).fit(X, y > 0)
    check(Case(model, X, is_linear=False), steps=2)


def test_a_calibration_that_falls_on_one_sum_of_trees_suits_every_solver():
    X, y = rows()
    model = calibrated(frozen(MEMBERS["boosting"]().fit(X, 1 - y)), cv=3, ensemble=True).fit(X, y)
    assert model.calibrated_classifiers_[0].calibrators[0].a_ > 0
    check(Case(model, X), steps=2)


@pytest.mark.parametrize(
    ("member", "n_classes"),
    [("voting", 3), ("bagged", 2), ("stacked", 2), ("stacked_margins", 3)],
)
def test_sums_of_classifiers(member, n_classes):
    X, y = rows(n_classes)
    check_classifier(MEMBERS[member]().fit(X, y), X)


@pytest.mark.parametrize(("member", "labels"), [("forest", ["no", "yes"]), ("boosting", [1, 2])])
def test_voting_of_frozen_members_with_labels_of_their_own(member, labels):
    X, y = sample()
    y = classes_of(y, labels)
    members = [(str(k), frozen(MEMBERS[member]().fit(X[k::2], y[k::2]))) for k in range(2)]
    model = sk.VotingClassifier(members, voting="soft").fit(X, y)
    check(Case(model, X, is_linear=False), steps=2)


def test_sums_of_regressors():
    X, y = sample(missing=True)
    # Both compare in float32. Enumeration would miss the inputs between nearly equal thresholds.
    tree = DecisionTreeRegressor(max_depth=3, random_state=0)
    counts = TransformedTargetRegressor(tree, func=np.log, inverse_func=np.exp)
    plain = [("tree", tree), ("gone", "drop"), ("boosted", xgb.XGBRegressor(**FEW, n_jobs=1))]
    linked = [("tree", tree), ("counts", counts)]
    against = sk.StackingRegressor(linked, LinearRegression(), cv=2).fit(X, np.exp(y))
    against.final_estimator_.coef_ *= [1, -1]
    roots = TransformedTargetRegressor(
        sk.VotingRegressor(linked), func=np.sqrt, inverse_func=np.square
    )
    stacked = sk.StackingRegressor(plain, SGDRegressor(random_state=0), cv=2).fit(X, y + 5)
    for model in (stacked, against, roots.fit(X, np.exp(y))):
        case = Case(model, X, is_linear=model is stacked)
        check(case, steps=4)
        check_counterfactuals(case, steps=4)


@pytest.mark.parametrize(
    ("member", "options"),
    [
        ("xgboost", {"threshold": 0.6}),
        ("forest", {"threshold": 0.4, "pos_label": 0}),
        ("exponential", {"threshold": 0.2, "response_method": "decision_function", "pos_label": 0}),
        ("voting", {"threshold": 0.6}),
        ("stacked", {"threshold": 0.5, "response_method": "decision_function"}),
    ],
)
def test_fixed_threshold(member, options):
    X, y = rows()
    model = FixedThresholdClassifier(MEMBERS[member](), **options).fit(X, y)
    assert (model.predict(X) != model.estimator_.predict(X)).any()
    check_classifier(model, X)


@pytest.mark.parametrize("threshold", [0.9999995, np.float64(0.9999995), 0.99999953], ids=repr)
def test_a_threshold_near_one(threshold):
    x = np.arange(60)[:, None]
    soft = expit(np.linspace(14.2, 14.8, len(x)))
    weights = np.concatenate([1 - soft, soft]) * 1e9
    inner = sure(25).fit(np.vstack([x, x]), np.repeat([0, 1], len(x)), sample_weight=weights)
    model = thresholded(inner, threshold=threshold)
    assert 0 < model.predict(x).sum() < len(x)
    for label, sense, best in [(1, "min", np.min), (0, "max", np.max)]:
        wanted = [treeopt.predicts(model, label)]
        result = treeopt.optimize(treeopt.feature(0), sense, data=x, constraints=wanted)
        assert result.value == best(x[model.predict(x) == label])


@pytest.mark.parametrize("positive", ["no", "yes"])
def test_a_probability_on_the_threshold_is_positive(positive):
    x = np.repeat(np.arange(5), 4)[:, None]
    y = np.where(np.tile(np.arange(4), 5) < x[:, 0], "yes", "no")
    tree = DecisionTreeClassifier().fit(x, y)
    model = thresholded(tree, threshold=0.75, pos_label=positive)
    for label, sense, best in [("yes", "min", np.min), ("no", "max", np.max)]:
        wanted = [treeopt.predicts(model, label)]
        result = treeopt.optimize(treeopt.feature(0), sense, data=x, constraints=wanted)
        assert result.value == best(x[model.predict(x) == label])


def test_tuned_threshold_around_calibration_around_a_pipeline():
    X, y = sample(LABELS)
    y = np.where(y > 0.6, "bad", "good")
    columns = make_column_transformer((OneHotEncoder(), ["b"]), remainder=StandardScaler())
    inner = calibrated(frozen(make_pipeline(columns, MEMBERS["boosting"]()).fit(X, y))).fit(X, y)
    catches_bad = make_scorer(fbeta_score, beta=4, pos_label="bad")
    model = TunedThresholdClassifierCV(inner, scoring=catches_bad, cv="prefit", refit=False)
    assert (model.fit(X, y).predict(X) != inner.predict(X)).any()
    case = Case(model, X)
    check(case, solvers=["search"], steps=2)
    check_counterfactuals(case)
    copy = pickle.loads(pickle.dumps(treeopt.Ensemble.from_model(model, X)))
    np.testing.assert_allclose(copy.predict(X), model.predict_proba(X))


def test_outliers_of_an_isolation_forest():
    X = sample(rows=60)[0]
    forest = sk.IsolationForest(n_estimators=3, contamination=0.3, random_state=0)
    for model in (forest, make_pipeline(StandardScaler(), forest)):
        check_counterfactuals(Case(model.fit(X), X), steps=8)
    for output, sign in [(None, 1), (0, 1), (1, 1), (-1, -1)]:
        result = treeopt.optimize(model, data=X, output=output)
        assert result.value == sign * model.score_samples(result.to_input())[0]


def test_tolerance_on_a_blend():
    X, y = rows()
    model = calibrated(MEMBERS["boosting"]()).fit(X, y)
    axes = [np.linspace(-1.6, 2.6, 106), axis(X["b"], 2), axis(X["c"], 2)]
    table = Case(model, X).at(itertools.product(*axes)).reshape(len(axes[0]), -1)
    worst = np.lib.stride_tricks.sliding_window_view(table, 31, axis=0).min(axis=-1)
    result = treeopt.optimize(model, data=X, tolerance={"a": 0.6})
    assert result.status == "optimal"
    assert result.value == pytest.approx(worst.max())
    assert worst.max() < table.max()


def test_a_blend_suits_the_other_functions():
    X, y = rows()
    model = MEMBERS["voting"]().fit(X, y)
    axes = [axis(X[name], 4) for name in X]
    table = Case(model, X).at(itertools.product(*axes)).reshape(*map(len, axes))
    near = partial(pytest.approx, abs=1e-6)

    assert treeopt.sensitivity(model, ["a"], data=X).value == near(np.ptp(table, axis=0).max())
    assert (
        treeopt.sensitivity(model, ["a"], across=(0.4, 0.6), data=X).found
        == ((table.min(axis=0) <= 0.4) & (table.max(axis=0) >= 0.6)).any()
    )
    assert treeopt.monotonicity(model, "a", data=X).value == near(-np.diff(table, axis=0).min())
    plan = treeopt.allocate(model, pd.DataFrame({"b": axes[1]}), data=X)
    assert plan.value == near(table.max(axis=(0, 2)).sum())
    wanted = [treeopt.predicts(model, 1)]
    result = treeopt.optimize(model, "min", data=X, constraints=wanted)
    assert result.value == near(table[table > 0.5].min())
    assert result.explain()["limit"].tolist() == [0.5]

    host = pyscipopt.Model()
    host.hideOutput()
    inputs = {name: host.addVar(lb=X[name].min(), ub=X[name].max()) for name in X}
    host.setObjective(treeopt.embed(host, model, inputs, data=X).output, "maximize")
    host.optimize()
    assert host.getObjVal() == near(table.max())
    with pytest.raises(treeopt.InputError, match="no one score"):
        treeopt.optimize(treeopt.prediction(model, raw=True), data=X)


@pytest.mark.parametrize("name", ["voting", "bagged"])
def test_a_limit_on_either_class_of_a_blend_is_right(name):
    """The first class's probability is 1 less the other's, and that 1 is part of the row."""
    X = pd.DataFrame(itertools.product(range(8), range(5)), columns=["a", "b"])
    model = MEMBERS[name]().fit(X, X.a + X.b > 5)
    total, cost = X.a + 1.1 * X.b, treeopt.feature("a") + 1.1 * treeopt.feature("b")
    for label, own in zip(model.classes_, model.predict_proba(X).T, strict=True):
        p, level = treeopt.prediction(model, label), (own.min() + own.max()) / 2
        for rule, holds in ((p >= level, own >= level), (p <= level, own <= level)):
            result = treeopt.optimize(cost, "min", data=X, constraints=[rule])
            assert result.value == pytest.approx(total[holds].min())
        across = own.min() + 1e-6, level
        assert treeopt.sensitivity(model, ["a", "b"], across=across, data=X, output=label).found
        point = {"bounds": {"a": (0, 0), "b": (0, 0)}, "data": X, "output": label}
        assert treeopt.sensitivity(model, "a", across=(own[0], own[0]), **point).found
