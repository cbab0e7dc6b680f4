import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn import datasets
from sklearn.tree import DecisionTreeClassifier
from support.tree_oracle import brute_force, objective_of, random_case

import treeopt
from treeopt import OptimalTreeClassifier
from treeopt.optimal_tree import exact, search, tables, worker


def check_case(seed, rows, depths, **options):
    """Return the model, the fewest splits of an optimal tree, and whether it beats CART."""
    X, y, weights, parameters = random_case(seed, rows, depths)
    optimum, splits = brute_force(X, y, weights, **parameters)

    model = OptimalTreeClassifier(**parameters, **options).fit(X, y, weights)

    assert model.status_ == "optimal", seed
    assert objective_of(model, X, y, weights) == pytest.approx(optimum, abs=1e-9), seed
    assert model.bound_ == model.objective_ == pytest.approx(optimum, abs=1e-9), seed
    assert model.get_depth() <= parameters["max_depth"], seed
    _, sizes = np.unique(model.apply(X[weights > 0]), return_counts=True)
    assert len(sizes) == model.get_n_leaves(), seed
    assert len(sizes) == 1 or sizes.min() >= parameters["min_samples_leaf"], seed
    shares = np.bincount(model.apply(X), weights) / weights.sum()
    assert shares[shares > 0].min() >= parameters["min_weight_fraction_leaf"] - 1e-12, seed
    del parameters["alpha"]
    cart = DecisionTreeClassifier(**parameters, random_state=0).fit(X, y, weights)
    return model, splits, optimum < objective_of(cart, X, y, weights) - 1e-9


@pytest.mark.parametrize(
    ("rows", "depths", "cases"), [(70, [1, 2], 40), (36, [3], 30), (22, [4, 5], 25)]
)
def test_search_matches_brute_force_with_the_fewest_splits(rows, depths, cases):
    wins = 0
    for seed in range(cases):
        model, splits, beats_cart = check_case(seed, rows, depths)
        assert model.get_n_leaves() == splits + 1, seed
        wins += beats_cart
    assert wins > cases / 5


def test_search_is_exact_from_a_bare_leaf_with_threads_and_many_pauses(monkeypatch):
    # A good start would hide a bound that prunes too much.
    monkeypatch.setattr(search._Deepening, "_look_ahead", lambda self, start, *_: start)
    monkeypatch.setattr(search.TreeProblem, "cart", lambda self, order, depth: self.leaf(order))
    monkeypatch.setattr(search, "_WORK_ON_TIES", 0)
    monkeypatch.setattr(exact, "_WORK_PER_CALL", 500)
    monkeypatch.setattr(exact, "_WORK_FOR_THREADS", 0)
    for seed in range(1000, 1030):
        check_case(seed, 30, [3, 4], n_jobs=3)


@pytest.mark.parametrize("saving", [-1, 1e9])
def test_sweeps_and_tables_are_each_exact(monkeypatch, saving):
    monkeypatch.setattr(tables, "_cycles", lambda *_: (0, saving))
    monkeypatch.setattr(exact, "_WORK_FOR_JOBS", 1)
    for seed in range(2000, 2050):
        check_case(seed, 28, [2, 3, 4], n_jobs=2)


@pytest.mark.parametrize("solver", ["scip", "gurobi"])
def test_mixed_integer_model_matches_brute_force(solver):
    wins = sum(check_case(seed, 13, [1, 2, 2], solver=solver)[2] for seed in range(30))
    wins += sum(check_case(seed, 7, [3], solver=solver)[2] for seed in range(30, 35))
    assert wins >= 3


def test_mixed_integer_model_is_exact_without_a_start():
    for seed in range(40, 50):
        check_case(seed, 11, [2], solver=treeopt.SCIP(warm_start=False))


@pytest.mark.parametrize(
    ("name", "parameters", "errors", "objective"),
    [
        ("iris", {"max_depth": 2}, 6, 0.06),
        ("iris", {"max_depth": 3}, 1, 0.01),
        ("iris", {"max_depth": 4}, 0, 0.0),
        ("iris", {"max_depth": 3, "min_samples_leaf": 10}, 4, 0.04),
        ("iris", {"max_depth": 3, "min_samples_leaf": 0.2}, 6, 0.06),
        ("iris", {"max_depth": 2, "alpha": 0.02}, 6, 0.10),
        ("iris", {"max_depth": 3, "alpha": 0.02}, 3, 0.09),
        ("wine", {"max_depth": 2, "alpha": 0.02}, 6, 0.116075),
        ("wine", {"max_depth": 3}, 0, 0.0),
        ("breast_cancer", {"max_depth": 2}, 22, 22 / 212),
        ("breast_cancer", {"max_depth": 3}, 9, 9 / 212),
        ("digits", {"max_depth": 2}, 1111, 1111 / 1614),
    ],
)
def test_optima_that_other_trainers_confirm(name, parameters, errors, objective):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    model = OptimalTreeClassifier(**parameters).fit(X, y)
    assert (model.predict(X) != y).sum() == errors
    assert model.objective_ == pytest.approx(objective, abs=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("copies", [32_767 // 20, 32_768 // 20 + 1])
def test_many_rows_do_not_overflow_a_lane(classes, copies):
    rng = np.random.default_rng(classes)
    X, y = rng.normal(size=(20, 2)), np.maximum(rng.integers(-2, classes, 20), 0)
    optimum, _ = brute_force(X, y, np.ones(20), 2, 2, 0.0)
    model = OptimalTreeClassifier(2, 2 * copies).fit(X.repeat(copies, axis=0), y.repeat(copies))
    assert model.objective_ == pytest.approx(optimum)


@pytest.mark.parametrize(("depth", "features"), [(2, 40), (3, 6), (4, 4), (5, 3)])
@pytest.mark.parametrize("criterion", ["misclassification", "gini"])
def test_threads_and_pauses_do_not_change_the_tree(monkeypatch, criterion, depth, features):
    monkeypatch.setattr(exact, "_WORK_FOR_THREADS", 0)
    monkeypatch.setattr(exact, "_WORK_FOR_JOBS", 1)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X, y = rng.integers(0, 12, (70, features)), rng.integers(0, 2, 70)
        trees = []
        for n_jobs, work in [(1, 10**7), (2, 10**7), (4, 20_000)]:
            monkeypatch.setattr(exact, "_WORK_PER_CALL", work)
            tree = OptimalTreeClassifier(depth, criterion=criterion, n_jobs=n_jobs).fit(X, y).tree_
            trees.append((tree.feature.tolist(), tree.threshold.tolist()))
        assert trees[0] == trees[1] == trees[2]


def test_queues_that_grow_lose_no_interval(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(120, 20)), rng.integers(0, 2, 120)
    expected = OptimalTreeClassifier(3, 10).fit(X, y).tree_.threshold
    grown, tile = [], np.tile
    monkeypatch.setattr(np, "tile", lambda queues, times: grown.append(1) or tile(queues, times))
    for module in exact, worker:
        monkeypatch.setattr(module, "MOST_INTERVALS", 20)
    assert (OptimalTreeClassifier(3, 10).fit(X, y).tree_.threshold == expected).all()
    assert grown


@pytest.mark.slow
def test_kernels_are_correct_without_vector_extensions():
    test = (
        f"{__file__}::{test_search_is_exact_from_a_bare_leaf_with_threads_and_many_pauses.__name__}"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
