"""Time `embed` from a fitted LightGBM model to a proof, beside PySCIPOpt-ML on the same SCIP.

The parts, for --only, are budget (many rows, one free input each) and single (one row, all free).
"""

import argparse
import math
import time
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


class Deadline:
    """The time limit, which counts from the fitted model."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._clock, self._end = options.clock, options.clock() + options.limit
        self.is_cpu_time = options.clock is time.process_time

    @property
    def left(self) -> float:
        return max(self._end - self._clock(), 0.0)


def on_scip(case: Case, deadline: Deadline) -> tuple[float, float]:
    """The value and the bound."""
    plan, is_free, x = pyscipopt.Model(), case.low < case.high, case.low.astype(object)
    low, high = case.low[is_free], case.high[is_free]
    x[is_free] = plan.addMatrixVar(low.shape, lb=low, ub=high)
    return solved(plan, x[is_free], treeopt.embed(plan, case.model, x).output, case, deadline)


def on_peer(case: Case, deadline: Deadline) -> tuple[float, float]:
    """It takes only variables, so the constants are fixed ones."""
    plan, outputs = pyscipopt.Model(), []
    x = np.array(plan.addMatrixVar(case.low.shape, lb=case.low, ub=case.high))
    for first in range(0, len(x), 10):  # in parts, since loading alone can outlast the limit
        if not deadline.left:
            return -math.inf, math.inf
        part = add_predictor_constr(plan, case.model, x[first : first + 10], None, f"p{first}_")
        outputs += list(part.output.ravel())
    return solved(plan, x[case.low < case.high], outputs, case, deadline)


def solved(
    plan: Any, free: Any, outputs: Any, case: Case, deadline: Deadline
) -> tuple[float, float]:
    if case.budget < math.inf:
        plan.addCons(pyscipopt.quicksum(free) <= case.budget)
    plan.setObjective(pyscipopt.quicksum(outputs), "maximize")
    plan.setParams({"limits/time": deadline.left, "timing/clocktype": 2 - deadline.is_cpu_time})
    plan.hideOutput()
    plan.optimize()
    return plan.getPrimalbound(), plan.getDualbound()


def on_pyomo(case: Case, deadline: Deadline) -> tuple[float, float]:
    plan, is_free, x = pyo.ConcreteModel(), case.low < case.high, case.low.astype(object)
    low, high = case.low[is_free], case.high[is_free]
    plan.x = pyo.Var(range(len(low)), bounds=lambda _, i: (low[i], high[i]))
    x[is_free] = np.fromiter(plan.x.values(), object)
    # This is HiGHS's own tolerance. It gives SCIP's margins, so the optima must agree.
    output = treeopt.embed(plan, case.model, x, integrality_tolerance=1e-6).output
    plan.budget = pyo.Constraint(expr=sum(plan.x.values()) <= case.budget)
    plan.gain = pyo.Objective(expr=sum(output), sense=pyo.maximize)
    options = {"time_limit": deadline.left, "mip_rel_gap": 0.0, "threads": 1}
    problem = pyo.SolverFactory("highs").solve(plan, options=options).problem
    return problem.lower_bound, problem.upper_bound


def timed(solve: Callable[..., Any], case: Case, options: argparse.Namespace) -> Timing:
    began = options.clock()
    value, bound = solve(case, Deadline(options))
    is_proved = math.isclose(value, bound, rel_tol=1e-8)
    # A run that overshoots without a proof is charged its limit only.
    return Timing(
        options.clock() - began if is_proved else options.limit, 0, is_proved, value, bound
    )


def budget(options: argparse.Namespace, failures: list[str]) -> None:
    rows = []
    for name in options.sets or BUDGETS:
        (model, inputs), free = fitted(options, name, 100), BUDGETS[name]
        chosen, ends = inputs.sample(options.rows, random_state=0), inputs[free].agg(["min", "max"])
        low, high = (chosen.assign(**{free: end}).to_numpy() for end in ends)
        case = Case(model, low, high, chosen[free].sum())
        solvers = {"SCIP": on_scip, "Pyomo and HiGHS": on_pyomo, "PySCIPOpt-ML": on_peer}
        timings = {
            label: timed(solve, case, options)
            for label, solve in solvers.items()
            if not (solve is on_peer and options.no_peer)
        }
        failures += harness.contradictions(name, timings)
        peer = timings.get("PySCIPOpt-ML")
        last = [harness.ratio(timings["SCIP"], [peer])] if peer else ["", ""]
        rows.append([name, *timings.values(), *last])
    harness.print_table(["Data", *(f"{label}, s" for label in solvers), "Ratio on SCIP"], rows)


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
