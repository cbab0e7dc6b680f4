import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, r2_score
from support.grid_oracle import Interrupting, grid

import treeopt
from treeopt.core.run import Status
from treeopt.problem.solver import FromScratch, Outcome


@pytest.fixture(scope="module")
def family():
    world = grid("lightgbm")
    settings = {"n_estimators": 30, "learning_rate": 0.3, "min_child_samples": 3, "verbose": -1}
    models = {
        f"depth {depth}": lightgbm.LGBMRegressor(max_depth=depth, n_jobs=1, **settings)
        for depth in (1, 4)
    }
    for model in models.values():
        model.fit(world.data[:400], world.target[:400])
    return world, models, world.data[400:], world.target[400:]


def test_each_row_matches_the_model_cut_by_its_own_library(family):
    world, models, X_test, y_test = family

    study = treeopt.size_study(
        models, X_test, y_test, "min", n_trees=[5, 2, 99], data=world.data, solvers=["auto", "scip"]
    )

    assert study.n_trees.tolist() == [2, 2, 5, 5, 30, 30] * 2
    assert study.solver.tolist() == ["search", "scip"] * 6
    for row, result in zip(study.itertuples(), study.results, strict=True):
        model, size = models[row.model], {"num_iteration": row.n_trees}
        trees = model.booster_.dump_model(**size)["tree_info"]
        assert row.leaves == sum(tree["num_leaves"] for tree in trees)
        assert row.score == pytest.approx(r2_score(y_test, model.predict(X_test, **size)))
        assert row.value == pytest.approx(model.predict(world.points, **size).min())
        assert row.value == pytest.approx(model.predict(result.to_input(), **size)[0])
        assert (row.status, row.gap) == ("optimal", 0)


def test_smallest_has_the_fewest_leaves_within_the_tolerance(family, tmp_path):
    _, models, X_test, y_test = family
    study = treeopt.size_study(
        models, X_test, y_test, scoring=lambda y, predicted: -mean_absolute_error(y, predicted)
    )
    study.to_csv(tmp_path / "study.csv", index=False)
    study = treeopt.SizeStudy(pd.read_csv(tmp_path / "study.csv"))

    assert study.score.max() < 0
    assert study.smallest(0).score == study.score.max()
    assert study.smallest(np.inf).leaves == study.leaves.min()
    good = study[study.score >= study.score.max() - 0.15]
    assert study.smallest(0.15).leaves == good.leaves.min() < good.leaves.max()


def test_a_classifier_is_scored_by_accuracy():
    world = grid("multiclass")
    labels = pd.qcut(world.target, 3, labels=False)

    study = treeopt.size_study(world.model, world.data, labels, n_trees=3, output=2)

    assert study.model.tolist() == ["LGBMClassifier"]
    assert study.score.item() == world.model.score(world.data, labels)


def test_limits_and_ctrl_c_keep_the_finished_rows(family):
    _, models, X_test, y_test = family

    with pytest.raises(treeopt.Interrupted) as caught:
        treeopt.size_study(models, X_test, y_test, solver=Interrupting(4))
    hurried = treeopt.size_study(models, X_test, y_test, time_limit_each=0)

    assert caught.value.result.status.tolist() == ["optimal"] * 3
    assert len(hurried) == 12
    assert hurried.status.iloc[-1] == "time_limit"
    assert len(treeopt.size_study(models, X_test, y_test, time_limit=0)) == 1


def test_ctrl_c_in_the_first_solve_ends_the_study(family):
    _, models, X_test, y_test = family
    solves = []

    def interrupted(problem, run, starts):  # The search reports Ctrl-C, rather than raise it.
        solves.append(problem)
        return Outcome(Status.INTERRUPTED, None, -np.inf, np.inf)

    solver = SimpleNamespace(name="search", prepare=lambda own: FromScratch(own, interrupted))
    with pytest.raises(treeopt.Interrupted) as caught:
        treeopt.size_study(models, X_test, y_test, solver=solver)

    assert (len(caught.value.result), len(solves)) == (0, 1)


def test_a_large_test_set_is_scored_in_full_or_not_at_all(family):
    _, models, X_test, y_test = family
    model, rows = next(iter(models.values())), np.arange(30_000) % len(y_test)
    X_test, y_test = X_test.take(rows, axis=0), y_test.take(rows, axis=0)

    study = treeopt.size_study(model, X_test, y_test, n_trees=10**6)

    assert study.score.item() == pytest.approx(model.score(X_test, y_test), abs=1e-6)
    assert treeopt.size_study(model, X_test, y_test, time_limit=0).empty


@pytest.mark.slow
def test_the_example_saves_results_and_redraws_them(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "size_study.py"
    command = [sys.executable, script, "concrete", "--out", tmp_path, "--depths", "2"]

    solved = subprocess.check_output([*command, "--sizes", "5", "20"])
    (tmp_path / "concrete.png").unlink()
    redrawn = subprocess.check_output([*command, "--redraw"])

    optima = pd.read_csv(tmp_path / "concrete.csv").pivot(index="n_trees", columns="solver").value
    assert optima.shape == (2, 3)
    assert np.ptp(optima.to_numpy(), axis=1).max() < 1e-4
    assert redrawn == solved
    assert (tmp_path / "concrete.png").exists()
