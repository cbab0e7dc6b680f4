"""Targets and weights of very different sizes, against brute force."""

import numpy as np
import pytest
from support.seeds import seed_count
from support.tree_oracle import brute_force, estimator, objective_of

import treeopt

SEEDS = seed_count(6)


def noise(seed, rows=18):
    rng = np.random.default_rng(seed)
    parameters = {"max_depth": 2 + seed % 2, "min_samples_leaf": 1, "alpha": 0.0}
    if seed % 3 == 2:
        parameters["max_leaf_nodes"] = 4
    return rng, rng.normal(size=(rows, 2)), rng.normal(size=rows), parameters


def check(criterion, X, y, weights, parameters, **options):
    """The objective is right to a share of itself, however small it is."""
    optimum, _ = brute_force(X, y, weights, criterion=criterion, **parameters)
    model = estimator(criterion, **parameters, **options).fit(X, y, weights)
    assert model.status_ == "optimal"
    expected = pytest.approx(optimum, rel=1e-5, abs=0)
    assert objective_of(model, X, y, weights, criterion) == expected
    assert model.bound_ == model.objective_ == expected


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", ["outlier", "outliers", "groups", "hidden groups", "priced"])
def test_far_targets_do_not_hide_the_others(kind, seed):
    rng, X, y, parameters = noise(seed)
    if kind == "groups":
        y += 1e8 * (X[:, 0] > 0)
    elif kind == "hidden groups":  # CART's first split does not find these.
        y += 1e8 * ((X[:, 0] > 0) ^ (X[:, 1] > 0))
    else:
        y[X[:, 0].argmax()] = 1e9
    if kind == "outliers":
        y[X[:, 1].argmin()] = -1e40
    if kind == "priced":
        parameters["alpha"] = 1e-18
    check("squared_error", X, y, rng.integers(1, 2 + seed % 4, len(y)) * 1.0, parameters)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("criterion", ["misclassification", "gini", "squared_error"])
@pytest.mark.parametrize("kind", ["heavy", "decaying"])
def test_heavy_rows_do_not_hide_the_others(kind, criterion, seed):
    rng, X, y, parameters = noise(seed)
    if criterion != "squared_error":
        y = rng.integers(0, 2 + seed // 2 % 2, len(y))
    weights = rng.lognormal(size=len(y))
    if kind == "heavy":
        weights[:2] = 1e18, 1e25
    else:
        weights *= 0.1 ** np.arange(len(y))
    check(criterion, X, y, weights, parameters)


@pytest.mark.parametrize("criterion", ["misclassification", "gini", "squared_error"])
@pytest.mark.parametrize("light", [1e-2, 1e-6, 1e-200])
def test_a_perfect_tree_gives_way_to_one_whose_error_costs_less_than_a_split(criterion, light):
    X, y = np.arange(4.0)[:, None], np.array([0, 0, 1, 0])
    parameters = {"max_depth": 2, "min_samples_leaf": 1, "alpha": 1e-3}
    check(criterion, X, y, np.array([0.3, 1, 1e16, light]), parameters)


@pytest.mark.parametrize("criterion", ["misclassification", "gini", "squared_error"])
def test_a_perfect_tree_is_proved_under_weights_that_decay_to_nothing(criterion):
    X = np.random.default_rng(0).integers(4, size=(3000, 2)) * 1.0
    y, weights = (X[:, 0] > 1) * (X[:, 1] > 0) * 1, 0.5 ** np.linspace(0, 60, 3000)
    parameters = {"max_depth": 2, "min_samples_leaf": 1, "alpha": 1e-12}
    check(criterion, X, y, weights, parameters | {"min_weight_fraction_leaf": 0.01})


def test_the_smallest_perfect_tree_is_found_beside_far_targets():
    X = np.array([[2, 3, 0, 1, 1, 2, 2, 1], [0, 2, 2, 1, 0, 2, 3, 2]], float).T
    y = np.array([1, 1e9, 0, 1e9, 1e9, 0, 1e9, 0])
    rows = [*range(8), 2, 5]
    parameters = {"max_depth": 5, "min_samples_leaf": 1, "alpha": 1e-22}
    check("squared_error", X[rows], y[rows], np.ones(10), parameters)


def test_negligible_weights_do_not_rule_out_a_leaf_of_just_the_least_share():
    X, weights = np.arange(14.0)[:, None], np.repeat([1, 1e-30], [10, 4])
    model = treeopt.OptimalTreeRegressor(1, min_weight_fraction_leaf=0.1)
    assert model.fit(X, X[:, 0] == 0, weights).predict(X[:2]).tolist() == [1, 0]


def test_rare_large_claims_are_fitted_under_weights_that_decay_to_nothing():
    rng = np.random.default_rng(0)
    X, weights = rng.integers(6, size=(5000, 2)) * 1.0, 0.5 ** np.linspace(0, 100, 5000)
    claims = rng.lognormal(7 + X[:, 0] / 3, 2.5) * (rng.random(5000) < 0.05)
    claims[-1] = 1e9
    check("squared_error", X, claims, weights, {"max_depth": 2, "min_samples_leaf": 1, "alpha": 0})


@pytest.mark.parametrize("max_leaf_nodes", [None, 5])
def test_outliers_that_must_share_a_leaf_spoil_no_other_branch(max_leaf_nodes):
    _, X, y, _ = noise(0, 30)
    y[X[:, 0].argsort()[-3:]] = 1e9, 2e9, 3e9
    model = treeopt.OptimalTreeRegressor(3, 3, max_leaf_nodes=max_leaf_nodes).fit(X, y)
    rest = model.predict(X) < 1e8
    assert rest.sum() == 27
    X, y, weights = X[rest], y[rest], np.ones(27)
    optimum, _ = brute_force(X, y, weights, 2, 3, 0.0, criterion="squared_error")
    assert objective_of(model, X, y, weights, "squared_error") == pytest.approx(optimum)


def test_targets_that_differ_only_by_rounding_share_a_leaf():
    model = treeopt.OptimalTreeRegressor().fit([[0], [1], [2]], [0.1 + 0.2, 0.3, 7])
    assert model.get_n_leaves() == 2


def test_a_stopped_fit_resolves_the_rows_beside_an_outlier():
    _, X, y, _ = noise(0, 200)
    y[X[:, 0].argmax()] = 1e9
    with pytest.warns(UserWarning, match="not proved"):
        model = treeopt.OptimalTreeRegressor(time_limit=0).fit(X, y)
    assert model.get_n_leaves() > 2
    assert model.bound_ <= treeopt.OptimalTreeRegressor().fit(X, y).objective_ <= model.objective_


def test_what_rounding_hides_is_refused():
    _, X, y, _ = noise(0)
    labels, weights = y > 0, np.where(np.arange(len(y)) < 2, 1e30, 1.0)
    labels[:2] = True, False
    # A least share of the weight in a leaf keeps the heavy rows from being capped.
    with pytest.raises(treeopt.InputError, match="Clip or drop"):
        treeopt.OptimalTreeClassifier(2, min_weight_fraction_leaf=1e-40).fit(X, labels, weights)
    with pytest.raises(treeopt.InputError, match='solver="search"'):
        treeopt.OptimalTreeClassifier(1, solver="scip").fit(X, labels, weights ** (1 / 3))
