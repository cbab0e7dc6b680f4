import math

import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.tree import DecisionTreeRegressor
from support.cell_problems import optimum, random_problem, row_units, row_values
from support.mip_models import BACKENDS, GRID, LIBRARIES, grid_model, noisy_model
from xgboost import XGBRegressor

import treeopt
from treeopt import feature, prediction
from treeopt.core.run import Run
from treeopt.solve.options import choose_solver

on_every_backend = pytest.mark.parametrize("solver", BACKENDS.values(), ids=BACKENDS)


@on_every_backend
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("sense", ["max", "min"])
@pytest.mark.parametrize("missing", [[], ["gappy"]])
def test_optimum_matches_exhaustive_search(solver, library, sense, missing):
    model = grid_model(library)
    grid = GRID if missing else GRID.dropna()
    predictions = model.predict(grid[grid["count"] >= 1])
    assert np.ptp(predictions) > 0.5

    result = treeopt.optimize(
        model, sense, data=GRID, bounds={"count": (1, 3)}, allow_missing=missing, solver=solver
    )

    assert result.status == "optimal"
    assert result.stats.solver == solver.name
    assert result.value == pytest.approx(getattr(predictions, sense)())
    assert model.predict(result.to_input())[0] == result.value


@on_every_backend
@pytest.mark.parametrize(("scale", "offset"), [(1e-10, 0.0), (1e-2, 1e5), (1e12, 0.0)])
def test_tiny_leaves_and_large_offsets_keep_the_optimum(solver, scale, offset):
    model = grid_model("lightgbm", scale, offset)
    predictions = model.predict(GRID.dropna())
    assert len(set(predictions)) > 20

    assert treeopt.optimize(model, data=GRID, solver=solver).value == predictions.max()


@on_every_backend
def test_a_huge_penalty_does_not_drown_the_leaves(solver):
    model = grid_model("sklearn")
    grid = GRID.dropna()
    arguments = {"data": grid[::5], "solver": solver}

    for penalty in (1e5, 1e15):
        objective = prediction(model) - penalty * feature("kind").isin(["a"])
        best = model.predict(grid[grid["kind"] != "a"]).max()
        assert treeopt.optimize(objective, **arguments).value == best


@pytest.mark.parametrize("seed", range(64))
def test_rows_that_touch_cells_match_enumeration(seed):
    problem = random_problem(seed, side_rows=seed % 4)
    best, units = optimum(problem), row_units(problem)

    for solver in BACKENDS.values():
        outcome = choose_solver(solver).prepare(problem).solve(Run())

        assert outcome.status == ("infeasible" if best == -math.inf else "optimal")
        if outcome.point is not None:
            cell, x = outcome.point
            values = row_values(problem, cell, x) / units
            assert values[0] == pytest.approx(best / units[0], abs=1e-9)
            assert values[1:].min(initial=0) > -1e-10
            assert problem.allowed[cell].all()
            assert not ((x < problem.cells.low[cell]) | (x > problem.cells.high[cell])).any()


@on_every_backend
def test_a_constraint_on_a_threshold_stays_on_its_own_side(solver):
    model = XGBRegressor(n_estimators=1, learning_rate=1, reg_lambda=0)
    model.fit([[1.0, 0.0], [2.0, 0.0]], [9.0, 3.0])  # 9 below 2, by a float32's breadth

    result = treeopt.optimize(
        model,
        bounds={0: (0, 5), 1: (0, 1)},
        constraints=[feature(0) - feature(1) >= 2],
        solver=solver,
    )

    assert (result.status, result.value) == ("optimal", 3.0)


@on_every_backend
def test_a_whole_number_just_short_of_a_limit_is_not_enough(solver):
    result = treeopt.optimize(
        feature("a") + 2 * feature("b"),
        "min",
        bounds={"a": (0, 50), "b": (0, 50)},
        integer=["a", "b"],
        constraints=[feature("a") + feature("b") >= 30 + 1e-8],
        solver=solver,
    )

    assert result.x == {"a": 31, "b": 0}


@on_every_backend
def test_only_inputs_that_beat_the_cutoff_count(solver):
    problem = random_problem(4, side_rows=0)
    best, unit = optimum(problem), row_units(problem)[0]

    assert choose_solver(solver).prepare(problem).solve(
        Run(cutoff=best - 0.01 * unit)
    ).value == pytest.approx(best)
    assert (
        choose_solver(solver).prepare(problem).solve(Run(cutoff=best + 1e-12 * unit)).status
        == "infeasible"
    )


@on_every_backend
def test_without_time_the_best_training_row_is_the_answer(solver):
    model = grid_model("sklearn")

    result = treeopt.optimize(model, data=GRID, solver=solver, time_limit=0)

    assert result.status == "time_limit"
    assert result.bound > result.value == model.predict(GRID.dropna()).max()


@on_every_backend
def test_a_constant_model_is_an_ordinary_model(solver):
    model = DecisionTreeRegressor().fit([[0], [1]], [4, 4])

    result = treeopt.optimize(model, solver=solver)

    assert (result.status, result.value) == ("optimal", 4)


@on_every_backend
def test_a_target_out_of_reach_is_infeasible(solver):
    model = grid_model("sklearn")
    target = prediction(model) >= model.predict(GRID).max() + 0.01

    with pytest.raises(treeopt.InfeasibleError):
        treeopt.optimize(feature("count"), data=GRID, constraints=[target], solver=solver)


@pytest.mark.parametrize("backend", [treeopt.Gurobi, treeopt.SCIP])
def test_the_warm_start_changes_no_optimum(backend):
    model = noisy_model(20, 4)
    arguments = {
        "bounds": dict.fromkeys(range(8), (0, 11)),
        "constraints": [sum(map(feature, range(8))) <= 20],
    }

    for some in ({}, arguments):
        cold = treeopt.optimize(model, **some, solver=backend(warm_start=False))
        warm = treeopt.optimize(model, **some, solver=backend.name)

        assert warm.status == "optimal"
        assert warm.value == pytest.approx(cold.value)


@on_every_backend
def test_a_softmax_probability_is_refused_with_the_remedy(solver):
    model = GradientBoostingClassifier(n_estimators=2).fit([[0], [1], [2]], [0, 1, 2])

    with pytest.raises(treeopt.InputError, match=r'softmax.*solver="search"'):
        treeopt.optimize(model, output=1, solver=solver)
