"""Solve the models of Reijonen's study (2023), and time treeopt's start.

The parts, for --only, are concrete, defaults, ox2 and start-up.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import datasets
import harness
import models
from harness import figure

import treeopt

DEPTHS = [2, 4, 6, 8, 11]
TREES = [50, 100, 200, 350, 500, 750, 1000]
OX2 = ["ox2:2:100", "ox2:2:500", "ox2:4:50", "ox2:4:200", "ox2:6:50", "ox2:6:100"]
PUBLISHED_GAP = 1e-4

IMPORTS = "import sklearn.ensemble, numba"
SMALL_SOLVE = """
import numpy, sklearn.ensemble, treeopt
x = numpy.random.default_rng(0).random((200, 4))
model = sklearn.ensemble.GradientBoostingRegressor(n_estimators=20).fit(x, x.prod(axis=1))
assert treeopt.optimize(model).status == "optimal"
"""


def prove(name: str, options: argparse.Namespace, failures: list[str]) -> tuple[float, str]:
    """The optimum, and the seconds that it took, compilation aside."""
    model = models.load(options.data, name)
    treeopt.optimize(model, time_limit=0.2, progress=False)
    began = time.perf_counter()
    result = treeopt.optimize(model, time_limit=options.limit, progress=False)
    if result.status != "optimal":
        failures.append(f"{name} was not proved: gap {result.gap:.2%}")
    return result.value, figure(time.perf_counter() - began)


def concrete(options: argparse.Namespace, failures: list[str]) -> None:
    def row(depth: int) -> list[object]:
        names = [f"xgb:concrete:{depth}:{trees}:rows=75:bins=32" for trees in TREES]
        return [f"depth {depth}", *(prove(name, options, failures)[1] for name in names)]

    harness.print_table(["Seconds to a proof", *(f"{n} trees" for n in TREES)], map(row, DEPTHS))


def defaults(options: argparse.Namespace, failures: list[str]) -> None:
    names = [f"{library}:concrete" for library in ("xgb", "lgbm", "hgb", "rf", "catboost")]
    rows = ([f"`{name}`", prove(name, options, failures)[1]] for name in names)
    harness.print_table(["Default regressor", "Seconds to a proof"], rows)


def ox2(options: argparse.Namespace, failures: list[str]) -> None:
    published, rows = datasets.published_optima(options.data), []
    for name in OX2:
        value, seconds = prove(name, options, failures)
        if abs(value / published[name] - 1) > PUBLISHED_GAP:
            failures.append(f"{name}: {value} here, {published[name]} published")
        rows.append([f"`{name}`", f"{published[name]:.6f}", f"{value:.6f}", seconds])
    harness.print_table(["Model", "Published optimum", "treeopt", "Seconds"], rows)


def start_up(options: argparse.Namespace, failures: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache:

        def seconds(code: str) -> float:
            began, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", code], env=environment, check=True)
            return time.perf_counter() - began

        first = seconds(SMALL_SOLVE)
        runs = [(seconds(IMPORTS), seconds(SMALL_SOLVE)) for _ in range(5)]
    imports, later = map(statistics.median, zip(*runs, strict=True))
    labels = [f"`{IMPORTS}`", "A small solve", "The same, the first time ever"]
    times = zip(labels, (imports, later, first), strict=True)
    rows = [[label, figure(taken), figure(taken / imports)] for label, taken in times]
    harness.print_table(["In a new process", "Seconds", "Ratio"], rows)


def main() -> None:
    options = harness.argument_parser(__doc__).parse_args()
    parts = {"concrete": concrete, "defaults": defaults, "ox2": ox2, "start-up": start_up}
    harness.run_parts(parts, options)


if __name__ == "__main__":
    main()
