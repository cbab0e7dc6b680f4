"""Time every public function at a usual size, and at ten times that size in one dimension.

The models are LightGBM fits to synthetic data. Solves stop after 10 nodes, so that the table shows
the work around the search and not how hard the problem is.
"""

import argparse
import functools
import time
import tracemalloc
from collections.abc import Callable
from typing import Any, NamedTuple

import harness
import lightgbm
import numpy as np
import pandas as pd
import pyscipopt
from harness import figure

import treeopt


class Size(NamedTuple):
    trees: int = 100
    leaves: int = 16
    features: int = 10
    rows: int = 2000
    constraints: int = 3
    contexts: int = 500


@functools.cache
def fit(trees: int, leaves: int, features: int, rows: int) -> tuple[Any, pd.DataFrame, np.ndarray]:
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.random((max(rows, 20_000), features))).add_prefix("x")
    target = np.sin(3 * data).sum(axis=1) + data.x0 * data.x1 + random.normal(0, 0.1, len(data))
    model = lightgbm.LGBMRegressor(n_estimators=trees, num_leaves=leaves, verbose=-1)
    return model.fit(data[:20_000], target[:20_000]), data[:rows], target.to_numpy()[:rows]


def calls(size: Size) -> dict[str, tuple[str, Callable[[], object]]]:
    """Each call, with the dimensions that it depends on."""
    model, data, target = fit(*size[:4])
    options = {"data": data, "solver": treeopt.Search(node_limit=10), "threads": 1}
    weights = np.random.default_rng(1).random((size.constraints, 10))
    inputs = [treeopt.feature(name) for name in data]
    limits = [row @ inputs[:10] <= 0.45 * row.sum() for row in weights]
    contexts = data.iloc[:, 2:].sample(size.contexts, replace=True, random_state=0)
    level = treeopt.prediction(model) >= np.median(target)
    low_row, labels = data.iloc[target[:2000].argmin()], target > np.median(target)
    usual = "trees leaves features rows"

    def optimize(objective: Any = model, sense: str = "max", **more: Any) -> treeopt.Result:
        return treeopt.optimize(objective, sense, **options, **more)

    def show() -> object:
        result = optimize()
        return str(result), result.to_frame(), result.to_dict()

    def embed() -> object:
        host = pyscipopt.Model()
        return treeopt.embed(host, model, {name: host.addVar(lb=0, ub=1) for name in data})

    pair = [(model, "max"), (inputs[0] + inputs[1], "min")]
    return {
        "`Ensemble.from_model`": (
            "trees leaves features",
            lambda: treeopt.Ensemble.from_model(model),
        ),
        "`optimize`": (usual, optimize),
        "`optimize`, printed and exported": (usual, show),
        "`optimize`, constraints": (f"{usual} constraints", lambda: optimize(constraints=limits)),
        "`distance`": (
            usual,
            lambda: optimize(treeopt.distance(low_row), "min", constraints=level),
        ),
        "`changes`": (usual, lambda: optimize(constraints=treeopt.changes(low_row) <= 3)),
        "`near`": (usual, lambda: optimize(constraints=treeopt.near(data))),
        "A product": (usual, lambda: optimize(inputs[0] * treeopt.prediction(model))),
        "`formulate`": (
            f"{usual} constraints",
            lambda: treeopt.formulate(model, data=data, constraints=limits),
        ),
        "`embed`": ("trees leaves features", embed),
        "`alternatives`": (usual, lambda: treeopt.alternatives(model, k=3, **options)),
        "`optimize_many`": (
            f"{usual} contexts",
            lambda: treeopt.optimize_many(model, contexts, **options),
        ),
        "`profile`": (usual, lambda: treeopt.profile(model, "x0", **options)),
        "`pareto`": (usual, lambda: treeopt.pareto(pair, n_points=4, **options)),
        "`size_study`": (
            usual,
            lambda: treeopt.size_study(
                {"model": model},
                data,
                target,
                n_trees=[size.trees // 2, size.trees],
                solvers=[options["solver"]],
                threads=1,
            ),
        ),
        "`OptimalTreeClassifier`, depth 2": (
            "features rows",
            lambda: treeopt.OptimalTreeClassifier(max_depth=2, n_jobs=1).fit(data, labels),
        ),
    }


def measure(call: Callable[[], object]) -> tuple[float, float]:
    """Warm seconds, and the peak of the megabytes that Python and NumPy allocate."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    began = time.perf_counter()
    call()
    return time.perf_counter() - began, peak / 1e6


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    usual = Size()
    larger = {name: calls(usual._replace(**{name: 10 * n})) for name, n in usual._asdict().items()}

    def row(name: str, dimensions: str, call: Callable[[], object]) -> list[str]:
        call()
        seconds, megabytes = measure(call)
        growth = {key: measure(larger[key][name][1]) for key in dimensions.split()}
        times = [figure(growth[key][0] / seconds) if key in growth else "" for key in larger]
        most_memory = max(peak for _, peak in growth.values()) / megabytes
        return [name, figure(1000 * seconds), *times, figure(megabytes), figure(most_memory)]

    header = ["Call", "ms", *(f"10x {name}" for name in larger), "MB", "Most growth in MB"]
    harness.print_table(header, (row(name, *call) for name, call in calls(usual).items()))


if __name__ == "__main__":
    main()
