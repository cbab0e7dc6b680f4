"""Time `embed` from a fitted LightGBM model to a proof, beside PySCIPOpt-ML on the same SCIP.

The parts, for --only, are budget (many rows, one free input each) and single (one row, all free).
"""

import argparse
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import datasets
import harness
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pyscipopt
from harness import Timing
from lightgbm import LGBMRegressor
from pyscipopt_ml import add_predictor_constr

import treeopt

# Each data set, with the input that its rows share.
BUDGETS = {
    "concrete": "cement",
    "winequality_red": "alcohol",
    "california_housing": "medianIncome",
    "stores": "spend",
}
SINGLE = [
    (name, trees)
    for name in ("concrete", "winequality_red", "california_housing")
    for trees in (10, 30, 100)
]


class Case(NamedTuple):
    """Maximise the sum of the predictions, with each input between its `low` and `high`."""

    model: LGBMRegressor
    low: np.ndarray  # (rows, features)
    high: np.ndarray
    budget: float  # for the sum of the free inputs


def stores() -> tuple[pd.DataFrame, np.ndarray]:
    """Sales that rise ever more slowly with the spend, so that almost no cell is dominated."""
    rng = np.random.default_rng(0)
    spend, reach, appeal, base = rng.uniform([0, 0, 1, 0], [100, 1, 2.5, 1], (6000, 4)).T
    sales = 30 * appeal * (1 - np.exp(-spend / (10 + 60 * reach))) + 10 * base
    inputs = pd.DataFrame({"spend": spend, "reach": reach, "appeal": appeal, "base": base})
    return inputs, sales + 3 * rng.normal(size=len(sales))


def fitted(options: argparse.Namespace, name: str, trees: int) -> tuple[Any, pd.DataFrame]:
    inputs, target = stores() if name == "stores" else datasets.load(options.data, name)
    model = LGBMRegressor(n_estimators=trees, max_depth=4, n_jobs=1, verbose=-1)
    return model.fit(inputs.to_numpy(float), target), inputs.astype(float)


def on_scip(case: Case, limit: float, cpu_time: bool, is_peer: bool = False) -> tuple[float, float]:
    """The value and the bound."""
    plan = pyscipopt.Model()
    plan.hideOutput()
    plan.setParams({"limits/time": limit, "timing/clocktype": 1 if cpu_time else 2})
    is_free = case.low < case.high
    if is_peer:  # It takes only variables, so the constants are fixed ones.
        x = np.array(plan.addMatrixVar(is_free.shape, lb=case.low, ub=case.high))
        output = add_predictor_constr(plan, case.model, x).output.ravel()
    else:
        x = case.low.astype(object)
        x[is_free] = plan.addMatrixVar(
            (int(is_free.sum()),), lb=case.low[is_free], ub=case.high[is_free]
        )
        output = treeopt.embed(plan, case.model, x).output
    if case.budget < math.inf:
        plan.addCons(pyscipopt.quicksum(x[is_free]) <= case.budget)
    plan.setObjective(pyscipopt.quicksum(output), "maximize")
    plan.optimize()
    return plan.getPrimalbound(), plan.getDualbound()


def on_peer(case: Case, limit: float, cpu_time: bool) -> tuple[float, float]:
    return on_scip(case, limit, cpu_time, is_peer=True)


def on_pyomo(case: Case, limit: float, cpu_time: bool, gap: float = 0.0) -> tuple[float, float]:
    plan, is_free, x = pyo.ConcreteModel(), case.low < case.high, case.low.astype(object)
    low, high = case.low[is_free], case.high[is_free]
    plan.x = pyo.Var(range(len(low)), bounds=lambda _, i: (low[i], high[i]))
    x[is_free] = np.fromiter(plan.x.values(), object)
    output = treeopt.embed(plan, case.model, x).output
    plan.budget = pyo.Constraint(expr=sum(plan.x.values()) <= case.budget)
    plan.gain = pyo.Objective(expr=sum(output), sense=pyo.maximize)
    options = {"time_limit": limit, "mip_rel_gap": gap, "threads": 1}
    problem = pyo.SolverFactory("highs").solve(plan, options=options).problem
    return problem.lower_bound, problem.upper_bound


def timed(
    solve: Callable[..., Any], case: Case, options: argparse.Namespace, gap: float = 1e-8
) -> Timing:
    began = options.clock()
    value, bound = solve(case, options.limit, options.clock.__name__ == "process_time")
    return Timing(options.clock() - began, 0, bound - value <= gap * abs(value), value, bound)


def budget(options: argparse.Namespace, failures: list[str]) -> None:
    rows = []
    for name in options.sets or BUDGETS:
        (model, inputs), free = fitted(options, name, 100), BUDGETS[name]
        chosen, ends = inputs.sample(options.rows, random_state=0), inputs[free].agg(["min", "max"])
        low, high = (chosen.assign(**{free: end}).to_numpy() for end in ends)
        case = Case(model, low, high, chosen[free].sum())
        timings = {
            "SCIP": timed(on_scip, case, options),
            "HiGHS": timed(lambda *given: on_pyomo(*given, gap=1e-4), case, options, gap=1e-4),
            "HiGHS, no gap": timed(on_pyomo, case, options),
        }
        if not options.no_peer:
            timings["peer"] = timed(on_peer, case, options)
        failures += harness.contradictions(name, timings)
        ratio = "" if options.no_peer else harness.ratio(timings["SCIP"], [timings["peer"]])
        rows.append([name, *timings.values(), ratio])
    header = ["SCIP, s", "Pyomo and HiGHS, s", "The same with no gap, s", "PySCIPOpt-ML, s"]
    harness.print_table(["Data", *header, "Ratio on SCIP"], rows)


def single(options: argparse.Namespace, failures: list[str]) -> None:
    rows = []
    for name, trees in SINGLE:
        model, inputs = fitted(options, name, trees)
        case = Case(model, *inputs.agg(["min", "max"]).to_numpy()[:, None], math.inf)
        ours, peer = timed(on_scip, case, options), timed(on_peer, case, options)
        best = treeopt.optimize(model, data=inputs.to_numpy()).value
        if ours.proved and not math.isclose(ours.value, best, rel_tol=1e-6):
            failures.append(f"{name}, {trees} trees: {ours.value} by embed, {best} by optimize")
        rows.append([f"{name}, {trees}", ours, peer, harness.ratio(ours, [peer])])
    harness.print_table(["Data, trees", "`embed`, s", "PySCIPOpt-ML, s", "Ratio"], rows)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_clock_option(parser)
    parser.add_argument("--rows", type=int, default=250, help="that share the budget")
    parser.add_argument("--sets", nargs="+", choices=BUDGETS, help="the data for the budgets")
    parser.add_argument("--no-peer", action="store_true", help="under a budget, time only `embed`")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    model, inputs = fitted(options, "stores", 2)
    for solve in (on_scip, on_peer, on_pyomo):  # to compile and import
        timed(solve, Case(model, *inputs.agg(["min", "max"]).to_numpy()[:, None], 50), options)
    harness.run_parts({"budget": budget, "single": single}, options)


if __name__ == "__main__":
    main()
