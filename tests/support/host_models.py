"""A user's own model in each modelling tool that `embed` takes."""

import gurobipy
import highspy
import numpy as np
import pyomo.environ as pyo
import pyscipopt


class Gurobi:
    """The little that these tests need of a solver, at its default tolerances."""

    def __init__(self):
        self.model = gurobipy.Model(env=gurobipy.Env(params={"OutputFlag": 0, "Threads": 1}))
        self.require = self.model.addConstr

    def variable(self, low, high, kind="C"):
        return self.model.addVar(low, high, vtype=kind)

    def matrix(self, shape, low, high):
        return self.model.addMVar(shape, low, high)

    def maximise(self, objective):
        self.model.setObjective(objective, gurobipy.GRB.MAXIMIZE)
        self.model.optimize()
        return self.model.ObjVal

    def value(self, variable):
        return variable.X


class SCIP:
    def __init__(self):
        self.model = pyscipopt.Model()
        self.model.hideOutput()
        self.require, self.value = self.model.addCons, self.model.getVal

    def variable(self, low, high, kind="C"):
        return self.model.addVar(lb=low, ub=high, vtype=kind)

    def matrix(self, shape, low, high):
        return self.model.addMatrixVar(shape, lb=low, ub=high)

    def maximise(self, objective):
        self.model.setObjective(objective, "maximize")
        self.model.optimize()
        return self.model.getObjVal()


class HiGHS:
    def __init__(self):
        self.model = highspy.Highs()
        self.model.silent()
        self.require, self.value = self.model.addConstr, self.model.val

    def variable(self, low, high, kind="C"):
        return (self.model.addVariable if kind == "C" else self.model.addIntegral)(low, high)

    def matrix(self, shape, low, high):
        return self.model.addVariables(*shape, lb=low, ub=high)

    def maximise(self, objective):
        self.model.maximize(objective)
        return self.model.getObjectiveValue()


class Pyomo:
    def __init__(self, solver="highs"):
        self.model, self.solver = pyo.ConcreteModel(), pyo.SolverFactory(solver)
        self.model.x, self.model.rules = pyo.VarList(), pyo.ConstraintList()
        self.require, self.value = self.model.rules.add, pyo.value

    def variable(self, low, high, kind="C"):
        variable = self.model.x.add()
        variable.domain, variable.bounds = pyo.Reals if kind == "C" else pyo.Integers, (low, high)
        return variable

    def matrix(self, shape, low, high):
        variables = (self.variable(low, high) for _ in np.ndindex(shape))
        return np.fromiter(variables, object).reshape(shape)

    def maximise(self, objective):
        self.model.del_component("objective")
        self.model.objective = pyo.Objective(expr=objective, sense=pyo.maximize)
        self.solver.solve(self.model)
        return pyo.value(self.model.objective)


HOSTS = [Gurobi, SCIP, HiGHS, Pyomo]
