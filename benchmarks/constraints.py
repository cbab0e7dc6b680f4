"""Time problems with constraints: the search against SCIP on Mišić's model with all rows.

Each is timed warm, from the fitted model to the result, in a process of its own.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import harness
import models
import numpy as np
from contenders import Task

import treeopt
from treeopt import feature

PRICES = {
    "cement": 0.11,
    "slag": 0.06,
    "fly_ash": 0.055,
    "water": 0.0002,
    "superplasticizer": 2.9,
    "coarse_aggregate": 0.01,
    "fine_aggregate": 0.006,
}


def mix(folder: Path, size: str, goal: str) -> Task:
    model = models.load(folder, f"xgb:concrete:{size}")
    inputs, _ = datasets.load(folder, "concrete")
    cost = sum(price * feature(name) for name, price in PRICES.items())
    mass = sum(map(feature, PRICES))
    recipe = [feature("water") >= 0.4 * feature("cement"), mass >= 2300, mass <= 2450]
    objective, sense, constraints = {
        "strongest": (model, "max", [*recipe, cost <= 70]),
        "cheapest": (cost, "min", [*recipe, treeopt.prediction(model) >= 60]),
        "near": (model, "max", [treeopt.near(inputs)]),
    }[goal]
    arguments = {"sense": sense, "data": inputs, "fixed": {"age": 28}, "constraints": constraints}
    return Task(objective, arguments)


def counterfactual(folder: Path, dataset: str, index: int) -> Task:
    from xgboost import XGBClassifier

    inputs, target = datasets.load(folder, dataset)
    model = XGBClassifier(n_estimators=100, n_jobs=1).fit(inputs, target)
    row = inputs.iloc[[np.random.default_rng(0).permutation(len(inputs))[index]]]
    wanted = 1 - model.predict(row)[0]

    def check(result: Any) -> None:
        if model.predict(result.to_input())[0] != wanted:
            raise AssertionError(f"{result.x} does not change the decision.")

    arguments = {"sense": "min", "data": inputs, "constraints": [treeopt.predicts(model, wanted)]}
    return Task(treeopt.distance(row), arguments, check)


def limited_sum(folder: Path, name: str, share: float) -> Task:
    """The inputs, which are counts, may add up to a share of what the free maximum needs."""
    model = models.load(folder, name)
    bounds = dict.fromkeys(model.feature_name(), (0, 1000))
    needed = sum(span.low for span in treeopt.optimize(model, bounds=bounds).ranges.values())
    return Task(
        model, {"bounds": bounds, "constraints": [sum(map(feature, bounds)) <= share * needed]}
    )


def cases(folder: Path) -> dict[str, Callable[[], Task]]:
    mixes = {
        f"{goal}, `xgb:concrete:{size}`": partial(mix, folder, size, goal)
        for goal in ("strongest", "cheapest", "near")
        for size in ("4:100", "5:150", "6:200")
    }
    counterfactuals = {
        f"counterfactual {index + 1}, {dataset}": partial(counterfactual, folder, dataset, index)
        for dataset in ("banknote", "magic")
        for index in range(3)
    }
    wide = {
        f"sum limited to {share:.0%}, `ox2:4:350`": partial(limited_sum, folder, "ox2:4:350", share)
        for share in (0.8, 0.5)
    }
    return mixes | counterfactuals | wide


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_race_options(parser)
    options = parser.parse_args()
    stopwatch, tasks = harness.Stopwatch(options), cases(options.data)
    rows, failures = [], []
    for case in harness.selected(tasks, options):
        search = stopwatch.time(case, tasks[case], "treeopt")
        scip = stopwatch.time(case, tasks[case], "SCIP", stopwatch.peer_limit(search))
        rows.append([case, search, scip, harness.ratio(search, [scip]) or ""])
        failures += harness.contradictions(case, {"the search": search, "SCIP": scip})
    harness.print_table(["Seconds to a proof", "Search", "SCIP", "Ratio"], rows)
    harness.finish(failures, "All values and bounds agree.")


if __name__ == "__main__":
    main()
