"""A primal heuristic that SCIP lacks for tables: it solves the *core* of the problem.

Tables under a few shared limits are a multiple-choice knapsack. Its relaxation is nearly whole, and
the optimum nearly always lies among the few entries with the least reduced costs. Given that
optimum at the root, SCIP fixes most other entries at once, where it would else dive for seconds.
"""

from typing import Any

import numpy as np
import pyscipopt as scip

from treeopt.core.tolerances import MIP_TOLERANCE

_NAME = "treeopt"
_CORE = 150  # binaries, beside those in the relaxation's solution
_FEWEST = 1000  # with fewer binaries than this, SCIP needs no help
_NODES = 500


def include_core_heuristic(model: Any) -> None:
    """Add it, unless an earlier call has."""
    try:
        model.getParam(f"heuristics/{_NAME}/freq")
    except KeyError:
        when = {"priority": 10**6, "freq": 0, "timingmask": scip.SCIP_HEURTIMING.DURINGLPLOOP}
        model.includeHeur(_Core(), _NAME, "solves the core", "T", usessubscip=True, **when)


class _Core(scip.Heur):
    def heurinitsol(self) -> None:
        self._has_run = False

    def heurexec(self, timing: Any, is_infeasible: bool) -> dict[str, Any]:
        model, result = self.model, scip.SCIP_RESULT
        if self._has_run or model.getLPSolstat() != scip.SCIP_LPSOLSTAT.OPTIMAL:
            return {"result": result.DIDNOTRUN}
        self._has_run, variables = True, model.getVars(transformed=True)
        unused = [v for v in variables if _is_ours(v) and v.getLPSol() < MIP_TOLERANCE]
        if len(unused) < _FEWEST:
            return {"result": result.DIDNOTRUN}
        # The sign of a reduced cost follows the objective's sense.
        order = np.argsort([abs(model.getVarRedcost(v)) for v in unused], kind="stable")
        values = self._solve_without({unused[index].name for index in order[_CORE:]})
        solution = model.createSol(self)
        for variable in variables:
            solution[variable] = values.get(variable.name, 0.0)
        is_found = model.trySol(solution, printreason=False)  # SCIP checks every constraint.
        return {"result": result.FOUNDSOL if is_found else result.DIDNOTFIND}

    def _solve_without(self, names: set[str]) -> dict[str, float]:
        """The best solution, by name, that a short solve finds with these binaries at 0."""
        left = self.model.getParam("limits/time") - self.model.getSolvingTime()
        core = scip.Model(sourceModel=self.model)
        core.setParam("display/verblevel", 0)  # `hideOutput` would silence the original too.
        core.setPresolve(scip.SCIP_PARAMSETTING.FAST)
        core.setHeuristics(scip.SCIP_PARAMSETTING.FAST)
        core.setSeparating(scip.SCIP_PARAMSETTING.OFF)
        core.setParams({"limits/nodes": _NODES, "limits/time": max(left, 0.0)})
        core.setParam("misc/catchctrlc", False)
        variables = core.getVars()
        for variable in variables:
            if variable.name in names:
                core.chgVarUb(variable, 0.0)
        core.optimize()
        best = core.getBestSol() if core.getNSols() else None
        return {} if best is None else {variable.name: best[variable] for variable in variables}


def _is_ours(variable: Any) -> bool:
    """Whether it is a binary of ours in the relaxation. SCIP puts "t_" before their names."""
    is_binary = variable.vtype() == "BINARY"
    return is_binary and variable.name.startswith("t_treeopt") and variable.isInLP()
