"""One budget over many rows, against a knapsack over the model's own predictions, on one thread.

    python benchmarks/allocate.py DATA [--only housing] [--cpu-time]

Each case runs in a process of its own, so that its peak memory is its own. The knapsack predicts
each row at every threshold, drops the dominated choices and gives the rest to HiGHS.
"""

import argparse
import multiprocessing
import resource
from typing import Any, NamedTuple

import datasets
import numpy as np
import pandas as pd
import xgboost
from harness import add_clock_option, argument_parser, figure, finish, print_table, selected
from scipy import sparse
from scipy.optimize import LinearConstraint, milp

import treeopt

_AGREEMENT = 1e-6  # relative; xgboost adds its leaves in float32
_MOST_KNAPSACK_ROWS = 1000
_ROOMS = ("totalRooms", "totalBedrooms", "households", "population")


class Case(NamedTuple):
    dataset: str
    free: tuple[str, ...]
    rows: int
    gap: float = 0.0


CASES = [
    Case("concrete", ("cement",), 1000),
    Case("winequality_red", ("alcohol",), 1000),
    Case("cpu_act", ("freemem",), 1000),
    Case("california_housing", ("medianIncome",), 1000),
    Case("california_housing", ("medianIncome",), 10_000, 1e-4),
    Case("california_housing", ("medianIncome",), 100_000, 1e-4),
    Case("california_housing", _ROOMS, 1000, 1e-4),
    Case("concrete", ("cement", "slag", "fly_ash", "superplasticizer"), 1000, 1e-4),
    Case("concrete", ("cement", "slag", "fly_ash", "superplasticizer"), 1000),
]


def knapsack(
    model: Any, data: pd.DataFrame, rows: pd.DataFrame, budget: float, limit: float
) -> Any:
    """The best value, or None without a proof."""
    (name,) = data.columns.difference(rows.columns)
    splits = model.get_booster().trees_to_dataframe().query("Feature == @name").Split
    costs = np.unique([data[name].min(), *splits.astype(np.float32)])
    every = rows.iloc[np.arange(len(rows)).repeat(len(costs))]
    every = every.assign(**{name: np.tile(costs, len(rows))})[data.columns]
    values = model.predict(every).astype(float).reshape(len(rows), -1)
    row, choice = np.nonzero(np.diff(np.maximum.accumulate(values, axis=1), prepend=-np.inf) > 0)
    one_each = sparse.csr_array((np.ones(len(row)), (row, np.arange(len(row)))))
    solved = milp(
        -values[row, choice],
        integrality=1,
        bounds=(0, 1),
        constraints=[LinearConstraint(one_each, 1, 1), LinearConstraint(costs[choice], ub=budget)],
        options={"mip_rel_gap": _AGREEMENT / 10, "time_limit": limit},
    )
    return -solved.fun if solved.status == 0 else None


def measure(case: Case, options: argparse.Namespace) -> tuple[list[str], bool]:
    """A line of the table, and whether both agree. The budget is what the first third spends."""
    data, target = datasets.load(options.data, case.dataset)
    data, free = data.astype(float), list(case.free)
    model = xgboost.XGBRegressor(n_estimators=100, max_depth=4, n_jobs=1).fit(data, target)
    # Each column is drawn by itself, so that no two rows are alike.
    random = np.random.default_rng(0)
    rows = data.drop(columns=free).apply(random.choice, size=case.rows)
    each = data[free].sum(axis=1).quantile(1 / 3)

    def allocate(count: int) -> treeopt.Plan:
        budget = treeopt.total(sum(map(treeopt.feature, free))) <= each * count
        limits = {"gap": case.gap, "time_limit": options.limit, "threads": 1}
        return treeopt.allocate(
            model, rows[:count], data=data, step=0, constraints=budget, **limits
        )

    allocate(5)  # Loads the kernels.
    began = options.clock()
    plan, seconds = allocate(case.rows), options.clock() - began
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    line = [f"{case.rows:,}", figure(seconds), f"{plan.gap:.0e}" if plan.gap else "proved"]
    line += [f"{megabytes:,.0f}", ""]
    if len(free) > 1 or case.rows > _MOST_KNAPSACK_ROWS:
        return line, True
    began = options.clock()
    value = knapsack(model, data, rows, each * case.rows, options.limit)
    line[-1] = "> " * (value is None) + figure((options.clock() - began) / seconds)
    return line, value is None or abs(value - plan.value) <= _AGREEMENT * abs(value)


def main() -> None:
    parser = argument_parser(__doc__)
    add_clock_option(parser)
    options, lines, failures = parser.parse_args(), [], []
    for case in CASES:
        if selected([name := f"{case.dataset}: {', '.join(case.free)}"], options):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                line, agrees = pool.apply(measure, (case, options))
            lines.append([name, *line])
            failures += [name] * (not agrees)
    print_table(["Data: free features", "Rows", "Seconds", "Gap", "Peak MB", "Knapsack"], lines)
    finish(failures, "Every value agrees with the knapsack's.")


if __name__ == "__main__":
    main()
