"""optimize_many and profile against the loops of optimize that they replace, on one thread.

    python benchmarks/explore.py DATA [--only contexts profiles]

A loop is timed on an even sample of its calls and scaled up, and must give the same values there.
"""

import argparse
import statistics
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import models
import numpy as np
import pandas as pd
from harness import argument_parser, figure, print_table, run_parts

import treeopt

CONTEXTS = 10_000
DECISIONS = [
    ("concrete", ["cement", "water"]),
    ("concrete", ["cement", "slag", "water"]),
    ("winequality_red", ["sulphates", "alcohol"]),
    ("winequality_red", ["volatile_acidity", "sulphates", "alcohol"]),
    ("california_housing", ["longitude", "latitude"]),
    ("california_housing", ["longitude", "latitude", "medianIncome"]),
]
PROFILED = ["xgb:concrete", "lgbm:concrete", "xgb:concrete:6:500", "lgbm:california_housing:4:500"]


def timed(call: Callable[[], Any], clock: Callable[[], float]) -> tuple[Any, float]:
    began = clock()
    return call(), clock() - began


def loop_seconds(
    solve: Callable[..., treeopt.Result],
    fixings: pd.DataFrame,
    values: pd.Series,
    sample: int,
    clock: Callable[[], float],
    failures: list[str],
) -> float:
    rows = np.unique(np.linspace(0, len(fixings) - 1, sample).astype(int))
    sampled = fixings.iloc[rows].to_dict("records")
    looped, seconds = timed(lambda: [solve(fixed=fixed).value for fixed in sampled], clock)
    if not np.allclose(looped, values.iloc[rows], rtol=1e-5):
        failures.append(f"The loop over {list(fixings)} gives other values.")
    return seconds * len(fixings) / len(rows)


def problem(options: argparse.Namespace, name: str) -> tuple[Any, pd.DataFrame]:
    data = datasets.load(options.data, name.split(":")[1])[0].astype(float)
    model = models.load(options.data, name)
    treeopt.optimize(model, data=data, time_limit=0.2)
    return model, data


def peak_bytes(call: Callable[[], pd.DataFrame]) -> int:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def contexts(options: argparse.Namespace, failures: list[str]) -> None:
    random, rows = np.random.default_rng(0), []
    for dataset, free in DECISIONS:
        model, data = problem(options, f"xgb:{dataset}")
        # Columns are drawn independently, so that hardly any two contexts share a solve.
        held = data.drop(columns=free)
        table = pd.DataFrame({name: random.choice(held[name], 10 * CONTEXTS) for name in held})
        many = partial(treeopt.optimize_many, model, data=data, threads=1)
        many(table[:10])
        frame, seconds = timed(partial(many, table[:CONTEXTS]), options.clock)
        solve = partial(treeopt.optimize, model, data=data, threads=1)
        loop = loop_seconds(solve, table[:CONTEXTS], frame["value"], 300, options.clock, failures)
        rows.append(
            [f"{dataset}: {', '.join(free)}", *map(figure, (seconds, loop, loop / seconds))]
        )
        if len(rows) == 1:
            small, large = (peak_bytes(partial(many, table[:n])) for n in (CONTEXTS, len(table)))
            result = frame.memory_usage().sum() * len(table) / CONTEXTS
    print_table(["Data: free features", "optimize_many, s", "Loop, s", "Ratio"], rows)
    print(
        f"Peak memory in the first case: {small / 1e6:.0f} MB for {CONTEXTS:,} contexts, and "
        f"{large / 1e6:.0f} MB for ten times as many, whose result takes {result / 1e6:.0f} MB.\n"
    )


def profiles(options: argparse.Namespace, failures: list[str]) -> None:
    rows = []
    for name in PROFILED:
        model, data = problem(options, name)
        solve = partial(treeopt.optimize, model, data=data, threads=1)
        treeopt.profile(model, 0, data=data, time_limit=0.2)
        ours, loops, ratios = 0.0, 0.0, {}
        for feature in data:
            along = partial(treeopt.profile, model, feature, data=data, threads=1)
            found, seconds = timed(along, options.clock)
            frame = found.to_frame()
            loop = loop_seconds(
                solve, frame[[feature]], frame["value"], 14, options.clock, failures
            )
            ours, loops = ours + seconds, loops + loop
            ratios[f"{feature}, {len(frame)} cells"] = loop / seconds
        least, second = sorted(ratios, key=ratios.__getitem__)[:2]
        figures = map(figure, (ours, loops, statistics.median(ratios.values())))
        rows.append([name, *figures, *(f"{figure(ratios[k])} ({k})" for k in (least, second))])
    header = ["Model", "All profiles, s", "All cells, s", "Median ratio", "Least", "Next least"]
    print_table(header, rows)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="measure processor time, on a busy machine",
    )
    run_parts({"contexts": contexts, "profiles": profiles}, parser.parse_args())
