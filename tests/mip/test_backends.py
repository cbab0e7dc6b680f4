import pickle
import signal
import sys
import threading

import gurobipy
import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from support.cell_problems import optimum, random_problem, row_units
from support.mip_models import BACKENDS, GRID, grid_model, noisy_model

import treeopt
from treeopt.backends.program import Program
from treeopt.core.run import Run
from treeopt.mip.model import MisicModel
from treeopt.solve.options import choose_solver

on_both = pytest.mark.parametrize("backend", [treeopt.Gurobi, treeopt.SCIP])


def knapsack():
    rng = np.random.default_rng(0)
    sizes = sparse.csr_array(rng.integers(1, 50, (6, 40)).astype(float))
    capacity = np.full(6, 300.0)
    columns = np.zeros(40), np.ones(40), np.ones(40, bool)
    return Program(rng.random(40), 3.0, sizes, np.full(6, -np.inf), capacity, *columns)


@on_both
def test_a_solve_stopped_at_a_gap_reports_a_true_bound(backend):
    best = backend().solve_program(knapsack(), Run()).bound

    report = backend().solve_program(knapsack(), Run(gap=0.1))

    value = knapsack().value(report.solution)
    assert report.status == "gap_limit"
    assert value <= best <= report.bound <= 1.1 * value


@pytest.mark.parametrize("solver", BACKENDS.values(), ids=BACKENDS)
def test_the_gap_is_in_the_users_units(solver):
    model = noisy_model(40, 4)
    best = treeopt.optimize(model, "min").value

    result = treeopt.optimize(model, "min", solver=solver, gap=0.5)

    assert result.status == "gap_limit"
    assert result.bound <= best <= result.value
    assert 0 < result.gap <= 0.5


@on_both
def test_an_exception_in_a_callback_reaches_the_caller(backend, monkeypatch, capfd):
    def fail(*_):
        raise ZeroDivisionError("in the walk")

    monkeypatch.setattr(MisicModel, "broken_by", fail)

    with pytest.raises(ZeroDivisionError, match="in the walk"):
        treeopt.optimize(noisy_model(7, 8), solver=backend(warm_start=False))
    assert capfd.readouterr() == ("", "")


@on_both
def test_ctrl_c_gives_the_best_so_far(backend, monkeypatch):
    walk, pressed, answered = MisicModel.broken_by, threading.Event(), threading.Event()

    def press_and_hang(model, candidate):
        if not pressed.is_set():
            pressed.set()
            signal.raise_signal(signal.SIGINT)
            answered.wait(60)  # like a solver deep in an LP
        return walk(model, candidate)

    monkeypatch.setattr(MisicModel, "broken_by", press_and_hang)
    model = noisy_model(7, 8)

    with pytest.raises(treeopt.Interrupted) as caught:
        treeopt.optimize(model, solver=backend(warm_start=False))
    answered.set()
    for thread in threading.enumerate():
        if thread.name == "treeopt-solver":
            thread.join()

    result = caught.value.result
    assert result.status == "interrupted"
    assert result.bound > result.value == model.predict(result.to_input())[0]


def test_a_time_limit_gives_an_input_and_a_bound():
    model = noisy_model(150, 6)

    result = treeopt.optimize(model, solver=treeopt.SCIP(warm_start=False), time_limit=0.5)

    assert result.status == "time_limit"
    assert result.bound > result.value == model.predict(result.to_input())[0]


@on_both
def test_solvers_are_silent_unless_asked(backend, capfd):
    model, solver = grid_model("xgboost"), backend(warm_start=False)
    treeopt.optimize(model, data=GRID, solver=solver)
    assert capfd.readouterr() == ("", "")

    treeopt.optimize(
        noisy_model(150, 6 if backend is treeopt.SCIP else 3),
        solver=solver,
        progress=True,
        time_limit=0.3,
    )
    assert "treeopt" in capfd.readouterr().err


@pytest.mark.parametrize(
    "solver",
    [
        treeopt.Gurobi(warm_start=False, params={"NodeLimit": 0}),
        treeopt.SCIP(warm_start=False, params={"limits/nodes": 1}),
    ],
)
def test_parameters_reach_the_solver(solver):
    assert treeopt.optimize(noisy_model(40, 4), solver=solver).status == "node_limit"


@on_both
def test_an_unknown_parameter_is_named(backend):
    solver = backend(params={"hurry": 1})

    with pytest.raises(treeopt.InputError, match="no parameter 'hurry'"):
        treeopt.optimize(noisy_model(1, 1), solver=solver)  # even with nothing to solve


def fit_tree(solver):
    rng = np.random.default_rng(0)
    tree = treeopt.OptimalTreeClassifier(2, solver=solver)
    return clone(tree).fit(rng.integers(5, size=(25, 3)), rng.integers(2, size=25))


@pytest.mark.parametrize(
    ("backend", "name"),
    [(treeopt.Gurobi, name) for name in ("Cutoff", "best_obj_stop", "BESTBDSTOP", "PoolGapAbs")]
    + [(treeopt.SCIP, name) for name in ("limits/primal", "limits/dual", "misc/referencevalue")],
)
def test_a_parameter_that_is_a_value_of_the_objective_is_refused(backend, name):
    solver, message = backend(params={name: 5}), f"(?i){name.replace('_', '')}.*value of the obj"

    with pytest.raises(treeopt.InputError, match=message):
        treeopt.optimize(noisy_model(2, 2), solver=solver)
    with pytest.raises(treeopt.InputError, match=message):
        fit_tree(solver)


def test_a_cutoff_in_the_environment_is_refused():
    with gurobipy.Env(params={"OutputFlag": 0, "Cutoff": 5}) as env:
        solver = treeopt.Gurobi(env=env)
        with pytest.raises(treeopt.InputError, match="Cutoff"):
            treeopt.optimize(noisy_model(2, 2), solver=solver)


@pytest.mark.parametrize(
    ("backend", "relative", "absolute"),
    [(treeopt.Gurobi, "MIPGap", "mipgapabs"), (treeopt.SCIP, "limits/gap", "limits/absgap")],
)
def test_gap_parameters_are_in_the_users_units(backend, relative, absolute):
    def solve(objective, **params):
        return treeopt.optimize(objective, solver=backend(warm_start=False, params=params))

    prediction = treeopt.prediction(noisy_model(40, 4))
    best = treeopt.optimize(prediction).value

    near_zero = solve(prediction - best + 0.01, **{relative: 0.5})
    large = solve(1e9 * prediction, **{absolute: 1e9})

    assert near_zero.gap <= 0.5
    assert large.status == "gap_limit"
    assert large.value <= 1e9 * best <= large.bound <= large.value + 1e9


@pytest.mark.parametrize(
    "solver",
    [
        treeopt.Gurobi(warm_start=False, params={"ConcurrentMIP": 2, "Threads": 2}),
        treeopt.Gurobi(params={"Seed": "one"}),
        treeopt.Gurobi(params={"MIPGap": None}),
        treeopt.SCIP(params={"limits/nodes": 10**30}),
        treeopt.SCIP(params={3: 4}),
    ],
)
def test_a_parameter_that_cannot_work_gives_our_own_error(solver):
    with pytest.raises(treeopt.TreeoptError, match=r"param|MIPGap"):
        treeopt.optimize(noisy_model(40, 4), solver=solver)


@pytest.mark.parametrize("solver", BACKENDS.values(), ids=BACKENDS)
def test_a_first_feasible_input_and_the_accuracy_of_a_proof(solver):
    for seed in range(8):
        problem = random_problem(seed, side_rows=2)
        best, unit = optimum(problem), row_units(problem)[0]
        prepared = choose_solver(solver).prepare(problem)

        first = prepared.solve(Run(first_feasible=True, cutoff=best - unit))
        proved = prepared.solve(Run())

        assert (first.point is None) == (best == -np.inf)
        if first.point is not None:
            assert best - unit < first.value <= first.bound
            assert best - 1e-11 * unit <= proved.bound + proved.accuracy <= best + 1e-7 * unit


def test_a_gurobi_environment_can_be_cloned_but_not_pickled():
    with gurobipy.Env(params={"OutputFlag": 0}) as env:
        assert fit_tree(treeopt.Gurobi(env=env)).status_ == "optimal"
        with pytest.raises(treeopt.InputError, match="n_jobs=1"):
            pickle.dumps(treeopt.Gurobi(env=env))
    assert pickle.loads(pickle.dumps(treeopt.Gurobi(lazy=False))) == treeopt.Gurobi(lazy=False)


def test_the_users_gurobi_environment_stays_open():
    with gurobipy.Env(params={"OutputFlag": 0}) as env:
        solver = treeopt.Gurobi(env=env, warm_start=False)
        first, second = (treeopt.optimize(noisy_model(7, 8), solver=solver) for _ in range(2))

    assert first.value == second.value


def test_gurobi_absent_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gurobipy", None)

    with pytest.raises(treeopt.SolverError, match=r"treeopt\[gurobi\]"):
        treeopt.optimize(noisy_model(7, 8), solver=treeopt.Gurobi(warm_start=False))


def test_a_model_over_the_pip_licence_gives_its_size_and_the_way_out():
    with pytest.raises(treeopt.SolverError, match=r"has \d,\d+ variables.*scip.*no limit"):
        treeopt.optimize(noisy_model(150, 6), solver=treeopt.Gurobi(warm_start=False))
