"""Solvers at their default settings, as functions from a file to its optimal value and solution."""

import shutil
import subprocess

import gurobipy
import highspy
import pulp
import pyscipopt
import pytest


def highs(path):
    solver = highspy.Highs()
    solver.silent()
    solver.readModel(str(path))
    solver.run()
    return solver.getObjectiveValue(), solver.getSolution().col_value


def scip(path):
    model = pyscipopt.Model()
    model.hideOutput()
    model.readProblem(str(path))
    model.optimize()
    return model.getObjVal(), {column.name: model.getVal(column) for column in model.getVars()}


def gurobi(path):
    with gurobipy.Env(params={"OutputFlag": 0}) as env, gurobipy.read(str(path), env) as model:
        model.optimize()
        return model.ObjVal, model.X


def through_pulp(path):
    columns, problem = pulp.LpProblem.fromMPS(str(path))
    problem.solve(pulp.HiGHS(msg=False))
    return problem.objective.value(), {name: column.value() for name, column in columns.items()}


def _answer(path, *command):
    """The words of each line that a command writes to the file named after it."""
    answer = path.with_suffix(".txt")
    answer.unlink(missing_ok=True)
    subprocess.run([*command, answer], check=True, capture_output=True)
    return [line.split() for line in answer.read_text().splitlines()]


def cbc(path):
    status, *columns = _answer(path, "cbc", path, "solve", "solution")
    assert status[0] == "Optimal"
    return float(status[-1]), {name: float(value) for *_, name, value, _ in columns}


def glpsol(path):
    lines = _answer(path, "glpsol", "--lp" if path.suffix == ".lp" else "--freemps", path, "-w")
    status = next(line for line in lines if line[0] == "s")
    place = 2 if status[1] == "mip" else 3
    return float(status[-1]), [float(line[place]) for line in lines if line[0] == "j"]


def _readers():
    """Each suffix and solver, as parameters of a test."""
    for solve in (highs, scip, gurobi, through_pulp, cbc, glpsol):
        is_missing = solve in (cbc, glpsol) and not shutil.which(solve.__name__)
        marks = pytest.mark.skipif(is_missing, reason=f"{solve.__name__} is not installed")
        for suffix in [".mps"] if solve is through_pulp else [".mps", ".lp"]:
            yield pytest.param(suffix, solve, marks=marks, id=solve.__name__ + suffix)


READERS = list(_readers())
