"""Products, ratios and derived features. Prints Markdown tables; everything runs on one thread.

`peer` solves 30 constrained problems beside SCIP, which gets a nonlinear model written here.
`times` solves a concrete mix with engineered columns, and the prices of five products.
"""

import itertools
import tempfile
import time

import datasets
import lightgbm
import numpy as np
import pandas as pd
import pyscipopt
import xgboost
from harness import (
    Ratio,
    add_clock_option,
    argument_parser,
    figure,
    finish,
    geometric_mean,
    print_table,
    selected,
)

import treeopt
from treeopt import feature, prediction

DATA_SETS = ("abalone", "california_housing", "concrete", "cpu_act", "winequality_red")
NAMES = [*"abcdef"]
AGREEMENT = 1e-4  # relative; SCIP keeps a little off the thresholds
_OFF_THRESHOLD = 2e-6

# Each takes the inputs and two predictions, and gives an objective to maximise and its constraints.
PROBLEMS = {
    "ratio and product limits": lambda x, p, q: (p, [x.a / x.b <= 0.8, x.c * x.d <= 3]),
    "derived ratio": lambda x, p, q: (-cost(x), [p >= 2.3]),
    "value for money": lambda x, p, q: (p / cost(x), [x.a / x.b >= 1.1]),
    "price times demand": lambda x, p, q: ((x.a - 0.5) * p, [cost(x) <= 11, q >= 1.8]),
    "two products": lambda x, p, q: (x.a * p + x.b * q, [x.a * x.b <= 4]),
    "two predictions": lambda x, p, q: (p * q, [x.c / cost(x) >= 0.18]),
}


def cost(x):
    return sum(getattr(x, name) for name in NAMES)


def fitted(folder, name: str, has_ratio: bool):
    """Six columns and the target as ranks from 1 to 3, and two models of 100 trees of depth 4."""
    inputs, target = datasets.load(folder, name)
    inputs = inputs.select_dtypes("number")
    table = 1 + 2 * inputs.iloc[:, -6:].rank(pct=True).set_axis(NAMES, axis=1)
    table = table.assign(ratio=table.a / table.b) if has_ratio else table
    target = 1 + 2 * pd.Series(target).rank(pct=True)
    settings = {"max_depth": 4, "num_leaves": 16, "verbose": -1, "n_jobs": 1}
    halves = (slice(0, None, 2), slice(1, None, 2))
    return table, [lightgbm.LGBMRegressor(**settings).fit(table[h], target[h]) for h in halves]


def by_treeopt(problem, table, models, limit: float) -> tuple[bool, float]:
    x = pd.Series({name: feature(name) for name in NAMES}, dtype=object)
    objective, constraints = problem(x, *map(prediction, models))
    options = {"data": table, "step": 0, "threads": 1, "time_limit": limit, "progress": False}
    result = treeopt.optimize(objective, constraints=constraints, **options)
    return result.status == "optimal", result.value


def by_scip(problem, table, models, limit: float, is_cpu: bool) -> tuple[bool, float]:
    """Mišić's formulation with a variable for each input, and SCIP's nonlinear constraints."""
    scip = pyscipopt.Model()
    scip.hideOutput()
    x = {name: scip.addVar(lb=table[name].min(), ub=table[name].max()) for name in table}
    if "ratio" in x:
        scip.addCons(x["ratio"] * x["b"] == x["a"])
    is_left = {}

    def leaves_of(node):
        if "leaf_value" in node:
            return [(scip.addVar(ub=1), node["leaf_value"])]
        key = table.columns[node["split_feature"]], node["threshold"]
        if key not in is_left:
            is_left[key] = scip.addVar(vtype="B")
        left, right = leaves_of(node["left_child"]), leaves_of(node["right_child"])
        scip.addCons(pyscipopt.quicksum(leaf for leaf, _ in left) <= is_left[key])
        scip.addCons(pyscipopt.quicksum(leaf for leaf, _ in right) <= 1 - is_left[key])
        return left + right

    outputs = [scip.addVar(lb=None) for _ in models]
    objective, constraints = problem(pd.Series(x, dtype=object), *outputs)
    symbols = pd.Series({name: feature(name) for name in NAMES}, dtype=object)
    written = repr(
        problem(symbols, *(prediction(m, name=f"model {k}") for k, m in enumerate(models)))
    )
    for k, (model, output) in enumerate(zip(models, outputs, strict=True)):
        if f"model {k}" in written:
            trees = [
                leaves_of(t["tree_structure"]) for t in model.booster_.dump_model()["tree_info"]
            ]
            for leaves in trees:
                scip.addCons(pyscipopt.quicksum(leaf for leaf, _ in leaves) == 1)
            scip.addCons(output == pyscipopt.quicksum(v * z for own in trees for z, v in own))
    for name, variable in x.items():
        cuts = sorted(threshold for own, threshold in is_left if own == name)
        flags = [0, *(is_left[name, threshold] for threshold in cuts), 1]
        inside = [after - before for before, after in itertools.pairwise(flags)]
        for own in inside[1:-1]:
            scip.addCons(own >= 0)
        lows = [table[name].min(), *(threshold + _OFF_THRESHOLD for threshold in cuts)]
        scip.addCons(variable >= pyscipopt.quicksum(map(np.multiply, lows, inside)))
        scip.addCons(
            variable <= pyscipopt.quicksum(map(np.multiply, [*cuts, table[name].max()], inside))
        )
    for constraint in constraints:
        scip.addCons(constraint)
    level = scip.addVar(lb=None)
    scip.addCons(level <= objective)
    scip.setObjective(level, "maximize")
    scip.setParams(
        {"limits/time": limit, "limits/gap": 1e-6, "timing/clocktype": 1 if is_cpu else 2}
    )
    with tempfile.NamedTemporaryFile("w") as settings:
        # The ordering that Ipopt takes by default crashes in PySCIPOpt's wheel.
        print("mumps_pivot_order 2", file=settings, flush=True)
        scip.setParam("nlpi/ipopt/optfile", settings.name)
        scip.optimize()
    is_proved = scip.getStatus() in ("optimal", "gaplimit")
    return is_proved, scip.getObjVal() if scip.getNSols() else -np.inf


def timed(clock, solve, *arguments, **options):
    began = clock()
    answer = solve(*arguments, **options)
    return answer, clock() - began


def peer(options) -> list[str]:
    cases = {f"{name}: {kind}": (name, kind) for name in DATA_SETS for kind in PROBLEMS}
    rows, ratios, failures, clock = [], [], [], options.clock
    for case in selected(cases, options):
        name, kind = cases[case]
        task = PROBLEMS[kind], *fitted(options.data, name, kind == "derived ratio"), options.limit
        by_treeopt(*task)  # Compilation is not timed.
        (is_proved, value), ours = timed(clock, by_treeopt, *task)
        (is_done, other), theirs = timed(clock, by_scip, *task, clock is time.process_time)
        spare = AGREEMENT * abs(value)
        if not is_proved or other > value + spare or (is_done and other < value - spare):
            failures.append(f"{case}: treeopt has {value}, and SCIP {other}")
        ratios.append(Ratio(theirs / ours, "> " * (not is_done)))
        rows.append(
            (
                case,
                f"{value:.5f}",
                f"{other:.5f}",
                figure(ours),
                "> " * (not is_done) + figure(theirs),
                ratios[-1],
            )
        )
        print(*rows[-1], flush=True)
    print_table(("Problem", "Value", "SCIP's", "treeopt, s", "SCIP, s", "Ratio"), rows)
    print(f"Geometric mean: {geometric_mean(ratios)}")
    return failures


def times(options) -> list[str]:
    mixes, strength = datasets.load(options.data, "concrete")
    cement, slag, ash, water = (mixes[name] for name in mixes.columns[:4])
    mixes = mixes.assign(ratio=water / cement, binder=cement + slag + ash)
    prices = zip((0.11, 0.06, 0.055, 0.0002, 2.9, 0.01, 0.006), mixes.columns, strict=False)
    budget = sum(price * feature(name) for price, name in prices) <= 60
    cases = {}
    for model in (xgboost.XGBRegressor(n_jobs=1), lightgbm.LGBMRegressor(verbose=-1, n_jobs=1)):
        name = type(model.fit(mixes, strength)).__name__
        cases[f"Concrete, {name}"] = model, mixes, []
        cases[f"Concrete, {name}, under a budget"] = model, mixes, [budget]
    for seed in (0, 1):
        random = np.random.default_rng(seed)
        offers = pd.DataFrame(random.uniform(5, 15, (5000, 5))).add_prefix("price ")
        profit = revenue = 0
        for index, name in enumerate(offers):
            effects = np.where(np.arange(5) == index, -12, random.uniform(-1, 2.5, 5))
            sold = 200 + offers.to_numpy() @ effects + random.normal(0, 8, len(offers))
            demand = prediction(lightgbm.LGBMRegressor(verbose=-1, n_jobs=1).fit(offers, sold))
            profit += (feature(name) - 3 - 0.7 * index) * demand
            revenue += feature(name) * demand
        # The floor lies halfway between the revenue of the best profit, and the best revenue.
        ends = (treeopt.optimize(own, data=offers).evaluate(revenue) for own in (profit, revenue))
        cases[f"Five prices, seed {seed}"] = profit, offers, []
        cases[f"Five prices, seed {seed}, over a floor"] = (
            profit,
            offers,
            [revenue >= sum(ends) / 2],
        )
    rows = []
    for case, (objective, data, constraints) in cases.items():
        given = {"data": data, "constraints": constraints, "threads": 1, "progress": False}
        treeopt.optimize(objective, data=data, time_limit=0.1)
        result, seconds = timed(
            options.clock, treeopt.optimize, objective, time_limit=options.limit, **given
        )
        rows.append((case, result.status, figure(seconds)))
    print_table(("Problem", "Status", "Seconds"), rows)
    return []


if __name__ == "__main__":
    parser = argument_parser(__doc__, limit=20.0)
    parser.add_argument("part", choices=("peer", "times"))
    add_clock_option(parser)
    chosen = parser.parse_args()
    finish({"peer": peer, "times": times}[chosen.part](chosen), "Nothing contradicts the answers.")
