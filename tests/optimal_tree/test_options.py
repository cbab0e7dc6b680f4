"""Each loss with missing values, categories and a limit on the leaves, against brute force."""

import numpy as np
import pytest
from support.seeds import seed_count
from support.tree_oracle import brute_force, estimator, objective_of, random_table

from treeopt.optimal_tree import exact, search, tables

CRITERIA = ["misclassification", "gini", "squared_error"]
SEEDS = seed_count(20)


def check(criterion, X, y, weights, parameters, **options):
    optimum, _ = brute_force(X, y, weights, criterion=criterion, **parameters)
    model = estimator(criterion, **parameters, **options).fit(X, y, weights)

    assert model.status_ == "optimal"
    assert objective_of(model, X, y, weights, criterion) == pytest.approx(optimum, abs=1e-10)
    assert model.bound_ == model.objective_ == pytest.approx(optimum, abs=1e-10)
    assert model.get_depth() <= parameters["max_depth"]
    leaves = model.apply(X[weights > 0])
    _, sizes = np.unique(leaves, return_counts=True)
    assert len(sizes) == model.get_n_leaves() <= (parameters.get("max_leaf_nodes") or np.inf)
    assert sizes.min() >= parameters["min_samples_leaf"]
    shares = np.bincount(leaves, weights[weights > 0]) / weights.sum()
    assert shares[shares > 0].min() >= parameters.get("min_weight_fraction_leaf", 0) - 1e-12
    return model


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize(("rows", "depths"), [(50, [1, 2, 2]), (22, [3]), (14, [4, 5])])
def test_the_search_matches_brute_force(criterion, rows, depths):
    cases = [random_table(seed, rows, depths, criterion) for seed in range(SEEDS)]
    models = [check(criterion, *case) for case in cases]
    assert any(model.left_categories_ for model in models)
    assert any(model.get_n_leaves() == model.max_leaf_nodes for model in models)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_the_search_is_exact_from_a_bare_leaf_with_threads_and_pauses(monkeypatch, criterion):
    # A good start would hide a bound that prunes too much.
    monkeypatch.setattr(search._Deepening, "_look_ahead", lambda self, start, *_: start)
    monkeypatch.setattr(search.TreeProblem, "cart", lambda self, order, depth: self.leaf(order))
    monkeypatch.setattr(search, "_WORK_ON_TIES", 0)
    monkeypatch.setattr(exact, "_WORK_PER_CALL", 5000)
    monkeypatch.setattr(exact, "_WORK_FOR_THREADS", 0)
    for seed in range(1000, 1000 + SEEDS):
        monkeypatch.setattr(tables, "_cycles", lambda *_, saving=seed % 2 * 1e9: (0, saving))
        check(criterion, *random_table(seed, 18, [2, 3, 4], criterion), n_jobs=2)


def test_the_mixed_integer_model_has_every_option_of_its_criterion():
    for seed in range(SEEDS // 2):
        check(CRITERIA[0], *random_table(seed, 10, [2], CRITERIA[0]), solver="scip")


@pytest.mark.parametrize("criterion", CRITERIA)
def test_every_subset_of_eight_labels_is_searched(criterion):
    # No label differs from another on its own, so no ordering by the target finds the set.
    rng = np.random.default_rng(0)
    labels = np.append(np.arange(8.0), np.nan)
    X = np.column_stack([labels.repeat(2), np.tile([0, 1], 9)])
    for _ in range(SEEDS):
        y = rng.integers(0, 2, 9).repeat(2) ^ X[:, 1].astype(int)
        model = estimator(criterion, max_depth=2, categorical_features=[0]).fit(X, y)
        assert (model.predict(X) == y).all()
        assert model.restricted_features_ == []


@pytest.mark.parametrize("criterion", CRITERIA[1:])
def test_weights_and_targets_of_very_different_sizes(criterion):
    for seed in range(SEEDS // 2):
        rng = np.random.default_rng(seed)
        X, weights = rng.normal(size=(16, 2)), 10.0 ** rng.integers(0, 13, 16)
        y = rng.integers(0, 3, 16) if criterion == "gini" else rng.normal(size=16) / weights**0.5
        parameters = {"max_depth": 2 + seed % 2, "min_samples_leaf": 1, "alpha": 0.0}
        optimum, _ = brute_force(X, y, weights, criterion=criterion, **parameters)
        model = estimator(criterion, **parameters).fit(X, y, weights)
        assert objective_of(model, X, y, weights, criterion) == pytest.approx(optimum, abs=1e-8)
