"""This version against another one, in the same run: nodes, seconds and their ratios.

    python benchmarks/release.py DATA CHECKOUT [--models NAME...] [--only models constraints ...]

CHECKOUT is a folder with the other version's `src`. Each version runs in a process of its own,
and the two take turns. Times run from the fitted model to the result, compilation aside.
"""

import argparse
import inspect
import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import datasets
import models
import numpy as np
from harness import add_clock_option, argument_parser, figure, print_table, run_parts

CONSTRAINED = ["xgb:concrete", "xgb:winequality_red", "xgb:california_housing"]
KINDS = ["budget", "cheapest", "nearest", "changes"]
OTHER_KINDS = [("file:airline", "plain", 2), ("file:multiclass", "least", 2)]
# Between them these compile the kernels of both bounds, with and without constraints.
WARM_UP = [("ox2:4:500", "plain", 1), ("xgb:california_housing", "changes", 1)]
BATCHES = [
    ("concrete", ["cement", "water"], None),
    ("concrete", ["cement", "slag", "water"], None),
    ("concrete", ["cement", "slag", "water"], 500.0),
]


Case = tuple[str, str, int]  # model, kind of problem, threads


class Solve(NamedTuple):
    seconds: float
    nodes: int
    value: float
    bound: float

    def __str__(self) -> str:
        if self.value == self.bound:
            return figure(self.seconds)
        return f"gap {abs((self.bound - self.value) / self.value):.1%}"


def statement(folder: Path, name: str, kind: str) -> tuple[Any, dict[str, Any]]:
    import treeopt

    model = models.load(folder, name)
    if kind == "plain":
        return model, {}
    if kind == "least":
        return model, {"sense": "min", "output": 1}
    if kind == "data":
        # An older version finds no relations between columns, so neither is asked to.
        knows_relations = "derived" in inspect.signature(treeopt.optimize).parameters
        data = models.numeric_columns(folder, name.split(":")[1])[0]
        return model, {"data": data} | ({"derived": {}} if knows_relations else {})
    data = datasets.load(folder, name.split(":")[1])[0].astype(float)
    cost, row = sum(treeopt.feature(n) * (1 / data[n].std()) for n in data), data.iloc[[5]]
    is_high = treeopt.prediction(model) >= np.quantile(model.predict(data), 0.98)
    objective, sense, constraint = {
        "budget": (model, "max", cost <= (data / data.std()).sum(axis=1).quantile(0.1)),
        "cheapest": (cost, "min", is_high),
        "nearest": (treeopt.distance(row), "min", is_high),
        "changes": (model, "max", treeopt.changes(row) <= 3),
    }[kind]
    return objective, {"sense": sense, "data": data, "constraints": [constraint]}


def solve(options: argparse.Namespace, name: str, kind: str, threads: int, limit: float) -> Solve:
    """The fastest of a few runs, or one run if it is long."""
    import treeopt

    objective, arguments = statement(options.data, name, kind)
    arguments |= {"threads": threads, "progress": False}
    seconds: list[float] = []
    while not seconds or (sum(seconds) < min(limit, 2.0) and len(seconds) < 9):
        began = options.clock()
        result = treeopt.optimize(objective, time_limit=limit, **arguments)
        seconds.append(min(options.clock() - began, limit))
    return Solve(min(seconds), result.stats.nodes, result.value, result.bound)


def source_folder() -> Path:
    import treeopt

    return Path(treeopt.__file__).parents[1]


def process_for(checkout: Path) -> ProcessPoolExecutor:
    """A new process copies this one's path as it starts."""
    source = checkout.resolve() / "src"
    sys.path.insert(0, str(source))
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    if process.submit(source_folder).result() != source:
        raise SystemExit(f"There is no treeopt in {source}.")
    sys.path.pop(0)
    return process


def race(
    options: argparse.Namespace, failures: list[str], cases: list[Case]
) -> Iterator[tuple[Case, Solve, Solve, ProcessPoolExecutor]]:
    """Each case with the other version's run, this one's, and this one's process."""
    with process_for(options.checkout) as other, process_for(Path(__file__).parents[1]) as own:
        for case, process in itertools.product(WARM_UP, (other, own)):
            process.submit(solve, options, *case, options.limit).result()
        for case in cases:
            old, new = (
                process.submit(solve, options, *case, options.limit).result()
                for process in (other, own)
            )
            print(*case, old, new, file=sys.stderr, flush=True)
            # Versions may keep inputs off the thresholds by different amounts.
            least, most = max(min(old[2:]), min(new[2:])), min(max(old[2:]), max(new[2:]))
            if least - most > (1e-3 if case[1] in KINDS else 1e-6) * abs(least):
                failures.append(f"{case}: {new!r} here contradicts {old!r} there.")
            yield case, old, new, own


def compare(options: argparse.Namespace, failures: list[str], cases: list[Case]) -> None:
    rows, ratios = [], []
    for case, old, new, _ in race(options, failures, cases):
        ratios.append(old.seconds / new.seconds)
        rows.append([*case, old.nodes, new.nodes, old, new, figure(ratios[-1])])
    header = ["Model", "Problem", "Threads", "Nodes there", "here", "Seconds there", "here"]
    print_table([*header, "Ratio"], rows)
    print(f"The ratios' geometric mean is {figure(geometric_mean(ratios))}.\n")


def table(options: argparse.Namespace, failures: list[str]) -> None:
    """Default and tuned models on two threads, and how good the input is after one second."""
    cells: dict[str, list[str]] = {}
    ratios: dict[bool, list[float]] = {False: [], True: []}
    shortfalls = []
    for case, old, new, own in race(options, failures, [(n, "data", 2) for n in models.TABLE]):
        name, dataset = case[0], case[0].split(":")[1]
        cells.setdefault(dataset, []).append(f"{old} → {new}")
        if old.seconds > 1:
            ratios[models.is_held_out(name)].append(old.seconds / new.seconds)
        if new.seconds > 1:
            early = own.submit(solve, options, *case, 1.0).result()
            data = models.numeric_columns(options.data, dataset)[0]
            span = np.ptp(models.load(options.data, name).predict(data))
            shortfalls.append([name, f"{(max(old.value, new.value) - early.value) / span:.2%}"])
    print_table(["Seconds", *models.TABLE_KINDS], ([name, *own] for name, own in cells.items()))
    means = (
        [is_held_out, len(own), figure(geometric_mean(own)), figure(min(own))]
        for is_held_out, own in ratios.items()
    )
    print_table(["Held out", "Models over a second there", "Geometric mean ratio", "Least"], means)
    print_table(["After one second", "Below the best, of the predictions' range"], shortfalls)


def prepared(options: argparse.Namespace, failures: list[str]) -> None:
    """Microseconds for each solve of a batch, from arrays to arrays, in this version."""
    import treeopt
    from treeopt.core.run import Run
    from treeopt.problem.cells import locate
    from treeopt.problem.structure import Points
    from treeopt.solve.task import read_statement

    random, rows = np.random.default_rng(0), []
    for dataset, free, limit in BATCHES:
        data = datasets.load(options.data, dataset)[0].astype(float)
        constraints = [sum(map(treeopt.feature, free)) <= limit] if limit else []
        model = models.load(options.data, f"xgb:{dataset}")
        problem = read_statement(model, data=data, constraints=constraints).task().solver_problem()
        held = data.columns.drop(free)
        features, solver = data.columns.get_indexer(held), treeopt.Search().prepare(problem)
        x = np.column_stack([random.choice(data[name], 2000) for name in held])
        points, seconds = Points(locate(problem.cells, features, x), x), []
        for _ in range(3):
            began = options.clock()
            outcomes = solver.solve_many(Run(), features, points)
            seconds.append(options.clock() - began)
        if not outcomes.is_proved.all():
            failures.append(f"Some solves over {free} were given up.")
        rows.append(
            [f"{dataset}: {', '.join(free)}", limit or "", figure(1e6 * min(seconds) / len(x))]
        )
    print_table(["Data: free features", "Limit on their sum", "Microseconds a solve"], rows)


def comparing(cases: Callable[[argparse.Namespace], list[Case]]) -> Any:
    return lambda options, failures: compare(options, failures, cases(options))


if __name__ == "__main__":
    parser = argument_parser(__doc__, limit=30.0)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--models", nargs="+", default=[*models.QUICK, "xgb:california_housing"])
    add_clock_option(parser)
    parts = {
        "models": comparing(lambda options: [(name, "plain", 1) for name in options.models]),
        "threads": comparing(lambda _: [("xgb:california_housing", "plain", n) for n in (1, 2)]),
        "constraints": comparing(
            lambda _: [(name, kind, 1) for name in CONSTRAINED for kind in KINDS]
        ),
        "table": table,
        "kinds": comparing(lambda _: OTHER_KINDS),
        "prepared": prepared,
    }
    run_parts(parts, parser.parse_args())
