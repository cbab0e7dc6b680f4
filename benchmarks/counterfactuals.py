"""`counterfactuals` against Veritas, treecf, OCEAN's CP solver and a loop of `optimize`.

    python benchmarks/counterfactuals.py DATA [--only radii nearest table] [--cases TEXT...]

DATA has the folders `verification/` and `counterfactual/`. The peers need Python 3.12 and
`pip install dtai-veritas treecf oceanpy`. All run on one thread, and times are per row.

treeopt's time runs from the fitted model to the checked frame. A peer's leaves out reading the
model. A peer that reaches the limit counts with the time that it took, so its ratio is too low.
"""

import argparse
import copy
import gzip
import math
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xgboost
from contenders import as_veritas_trees
from harness import (
    Ratio,
    add_clock_option,
    argument_parser,
    figure,
    geometric_mean,
    print_table,
    run_parts,
)
from release import process_for
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import treeopt
from treeopt import adapters

VERIFIED = ["breast_cancer", "diabetes", "ijcnn", "webspam", "binary_mnist"]
PUBLISHED_L2 = 0.282763  # tree-ensemble-attack's mean on breast_cancer_unrobust, in its README
QUERIES, TABLE_ROWS = 50, 10_000

Peer = Callable[[int], float | None]  # a row's distance, or None if the limit came first


def timed(options: argparse.Namespace, *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    """The frame of `counterfactuals`, and the seconds per row."""
    keywords |= {"threads": 1, "progress": False, "time_limit_each": options.limit}
    seconds: list[float] = []
    model, rows, *rest = arguments
    treeopt.counterfactuals(model, rows[:QUERIES], *rest, **keywords)  # This may compile.
    while len(seconds) < 3 and sum(seconds) < 1:
        began = options.clock()
        frame = treeopt.counterfactuals(*arguments, **keywords)
        seconds.append(options.clock() - began)
    return frame, min(seconds) / len(frame)


def race(
    options: argparse.Namespace, peer: Peer, ours: pd.DataFrame, seconds: float
) -> tuple[list[str], Ratio, np.ndarray]:
    """A peer's cells of the table, its ratio, and by how much its distances exceed ours."""
    began, found = options.clock(), []
    while len(found) < len(ours) and options.clock() - began < options.peer_seconds:
        found.append(peer(len(found)))
    each, distances = (options.clock() - began) / len(found), np.array(found, float)
    ratio = Ratio(each / seconds, "> " * bool(np.isnan(distances).any()))
    cells = [figure(1000 * each), f"{np.isfinite(distances).sum()} of {len(found)}", str(ratio)]
    return cells, ratio, distances - ours["distance"].to_numpy()[: len(found)]


def is_chosen(options: argparse.Namespace, name: str) -> bool:
    return any(text in name for text in options.cases)


def verified(folder: Path, name: str, training: str) -> tuple[Any, pd.DataFrame, np.ndarray]:
    booster = xgboost.Booster({"nthread": 1})
    path = folder / "verification" / f"{name}_{training}.json.gz"
    booster.load_model(bytearray(gzip.decompress(path.read_bytes())))
    rows = pd.read_csv(folder / "verification" / f"{name}_test.csv.gz")
    return booster, rows.drop(columns="target"), rows["target"].to_numpy()


def radius_cases(options: argparse.Namespace) -> Iterator[tuple[str, Any, np.ndarray]]:
    for name in VERIFIED:
        for training in ("unrobust", "robust"):
            if is_chosen(options, f"{name}_{training}"):
                booster, rows, _ = verified(options.data, name, training)
                yield f"{name}_{training}", booster, rows.to_numpy()[: options.rows]
    images, digits = load_digits(return_X_y=True)
    known, rows, labels, _ = train_test_split(images, digits, random_state=0)
    for name, target in {"digits, 3 or not": labels == 3, "digits, ten classes": labels}.items():
        if is_chosen(options, name):
            yield name, xgboost.XGBClassifier(n_jobs=1).fit(known, target), rows[: options.rows]


def veritas_radius(model: Any, rows: np.ndarray, limit: float) -> Peer:
    """A bisection over the distances to the thresholds, in which each search has a cutoff."""
    import veritas

    ensemble = adapters.read(model).ensemble
    classes, is_split = ensemble.decide_encoded(rows), ensemble.trees.left >= 0
    cuts = (
        ensemble.trees.feature[is_split],
        np.nextafter(ensemble.trees.threshold[is_split], np.inf),
    )
    feature, cut = np.unique(cuts, axis=1)
    feature, used = feature.astype(int), np.unique(feature).astype(int).tolist()
    leads = {
        own: [as_veritas_trees(ensemble, (other - decision)[:-1]) for other in others]
        for own, decision in enumerate(ensemble.decision)
        if (others := np.delete(ensemble.decision, own, axis=0)).size and own in classes
    }
    config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
    config.ignore_state_when_worse_than, config.stop_when_num_solutions_exceeds = 0.0, 1
    config.focal_eps, config.max_focal_size = 0.2, 1000  # as in its own search for a radius
    config.max_memory = 1 << 30

    def found_within(trees: Any, x: list[float], reach: float, deadline: float) -> float:
        """The distance of an input of the other class; infinite if there is none."""
        box = [(k, veritas.Interval(x[k] - reach, x[k] + reach)) for k in used]
        search = config.get_search(trees, box)
        while not search.num_solutions():
            reason = search.steps(10)
            if reason == veritas.StopReason.NO_MORE_OPEN and not search.num_solutions():
                return math.inf
            if reason == veritas.StopReason.OUT_OF_MEMORY or time.perf_counter() > deadline:
                raise TimeoutError
        sides = search.get_solution(0).box().items()
        return max((max(side.lo - x[k], x[k] - side.hi, 0.0) for k, side in sides), default=0.0)

    def radius(row: int) -> float | None:
        x, deadline = rows[row].tolist(), time.perf_counter() + limit
        radii = np.unique(np.abs(cut - rows[row, feature]))
        low, high = 0, len(radii)
        try:
            while low < high:
                middle = (low + high) // 2
                if len(radii) > 2000:  # A large model does better if the boxes grow from small.
                    middle = min(middle, 2 * low + len(radii) // 256)
                reach = radii[middle] + 1e-12
                found = (found_within(trees, x, reach, deadline) for trees in leads[classes[row]])
                if (near := next((d for d in found if d < math.inf), None)) is None:
                    low = middle + 1
                else:
                    high = min(middle, int(radii.searchsorted(near - 1e-12)))
        except TimeoutError:
            return None
        return radii[low] if low < len(radii) else math.inf

    return radius


def radii(options: argparse.Namespace, failures: list[str]) -> None:
    lines, ratios = [], []
    for name, model, rows in radius_cases(options):
        frame, seconds = timed(options, model, rows, norm="inf", step=0)
        failures += [f"{name}: not proved"] * bool(frame["status"].ne("optimal").any())
        lines.append([name, len(rows), figure(frame["distance"].mean()), figure(1000 * seconds)])
        if "Veritas" in options.peers:
            peer = veritas_radius(model, rows, options.limit)
            cells, ratio, excess = race(options, peer, frame, seconds)
            failures += [f"{name}: the radii differ"] * bool((np.abs(excess) > 1e-6).any())
            lines[-1] += cells
            ratios.append(ratio)
        print(*lines[-1], sep=", ", flush=True)
    print_table(["Model", "Rows", "Mean radius", "ms", "Veritas, ms", "Proved", "Ratio"], lines)
    if ratios:
        print(f"Geometric mean: {geometric_mean(ratios)}\n")

    booster, rows, labels = verified(options.data, "breast_cancer", "unrobust")
    is_right = (booster.inplace_predict(rows.to_numpy()) > 0.5) == labels
    mean = timed(options, booster, rows.to_numpy()[is_right], norm=2)[0]["distance"].mean()
    print(f"Mean L2 distance of {is_right.sum()} rows: {mean:.6f}; published {PUBLISHED_L2}\n")
    failures += ["The mean L2 distance is above the published one"] * bool(mean > PUBLISHED_L2)


class Case(NamedTuple):
    """A classifier, and OCEAN's distance: a step of a discrete feature, or a whole range, is 1."""

    model: Any  # a pipeline that encodes the categories
    data: pd.DataFrame
    kinds: pd.Series  # B, D, E or F for each column
    queries: pd.DataFrame

    @property
    def options(self) -> dict[str, Any]:
        discrete = self.data.loc[:, self.kinds == "D"]
        return {"data": self.data, "weights": discrete.max() - discrete.min(), "step": 0}


def load_case(folder: Path, name: str) -> Case:
    title, kind = name.split(", ")
    table = pd.read_csv(folder / "counterfactual" / f"{title}.csv.gz", header=[0, 1]).dropna()
    kinds = pd.Series(dict(table.columns.tolist()))
    table = table.droplevel(1, axis=1)
    labels = pd.factorize(table.loc[:, kinds == "T"].iloc[:, 0], sort=True)[0]
    kinds = kinds[(kinds != "T") & (table.nunique() > 1)]
    kinds = pd.concat(
        [kinds[kinds == "E"], kinds[kinds != "E"]]
    )  # the order of the encoded columns
    readers = {
        "B": lambda column: pd.factorize(column, sort=True)[0],
        "D": lambda column: column.astype(int),
        "E": lambda column: column.astype(str),
        "F": lambda column: (column - column.min()) / np.ptp(column) - 0.5,
    }
    data = pd.DataFrame({column: readers[kind](table[column]) for column, kind in kinds.items()})
    encode = OneHotEncoder(sparse_output=False), kinds.index[kinds == "E"].tolist()
    forest = RandomForestClassifier(100, max_depth=5, random_state=0)
    learner = forest if kind == "forest" else xgboost.XGBClassifier(n_jobs=1)
    model = make_pipeline(make_column_transformer(encode, remainder="passthrough"), learner)
    return Case(model.fit(data, labels), data, kinds, data.sample(QUERIES, random_state=0))


def treecf_distance(case: Case, targets: np.ndarray, limit: float) -> Peer:
    import treecf

    widths = [case.data[column].nunique() if k == "E" else 1 for column, k in case.kinds.items()]
    owner, kinds = np.repeat(range(len(widths)), widths), case.kinds.to_numpy().repeat(widths)
    data, queries = (case.model[0].transform(rows) for rows in (case.data, case.queries))
    names = np.array([f"f{index}" for index in range(len(owner))], object)
    rules: list[Any] = list(map(treecf.Range, names, data.min(axis=0), data.max(axis=0)))
    rules += [treecf.OneHot(tuple(names[owner == k])) for k in np.unique(owner[kinds == "E"])]
    explainer = treecf.Explainer(
        case.model[-1],
        constraints=rules,
        normalizers=np.where(kinds == "E", 2.0, 1.0),
        value_policy=dict.fromkeys(names[(kinds == "B") | (kinds == "D")], "integer"),
    )
    level = 0.5 if isinstance(case.model[-1], RandomForestClassifier) else 0.0

    def distance(row: int) -> float | None:
        target = treecf.Target.raw(op=">=" if targets[row] else "<=", value=level)
        found = explainer.explain(queries[row], target, "exact", limit, seed=0, node_budget=10**12)
        if getattr(found, "proof", "") != "optimal":
            return None
        change = np.abs(found.x_cf - queries[row])  # It leaves some whole numbers at a threshold.
        return float(
            np.where(kinds == "F", change, np.ceil(change)) @ np.where(kinds == "E", 0.5, 1)
        )

    return distance


def ocean_distance(case: Case, targets: np.ndarray, limit: float) -> Peer:
    import ocean

    discrete, encoded = (tuple(case.kinds.index[case.kinds == kind]) for kind in "DE")
    data, mapper = ocean.feature.parse_features(case.data, discretes=discrete, encoded=encoded)
    assert np.allclose(data, case.model[0].transform(case.data))
    learner = copy.deepcopy(case.model[-1])
    if isinstance(learner, xgboost.XGBClassifier):  # OCEAN finds its columns by name.
        learner.get_booster().feature_names = [" ".join(np.atleast_1d(k)).strip() for k in data]
    explainer = ocean.ConstraintProgrammingExplainer(learner, mapper=mapper)
    queries = case.model[0].transform(case.queries)

    def distance(row: int) -> float | None:
        explainer.explain(queries[row], y=int(targets[row]), norm=1, max_time=limit, num_workers=1)
        return explainer.get_distance() if explainer.get_solving_status() == "OPTIMAL" else None

    return distance


def case_names(options: argparse.Namespace) -> list[str]:
    paths = sorted((options.data / "counterfactual").glob("*.csv.gz"))
    names = [f"{path.name[:-7]}, {kind}" for path in paths for kind in ("forest", "xgboost")]
    return [name for name in names if is_chosen(options, name)]


def nearest(options: argparse.Namespace, failures: list[str]) -> None:
    """The nearest input of another class by L1. A peer is told which class that is."""
    peers = {"treecf": treecf_distance, "OCEAN": ocean_distance}
    peers = {peer: make for peer, make in peers.items() if peer in options.peers}
    lines, ratios = [], {peer: list[Ratio]() for peer in peers}
    for name in case_names(options):
        case = load_case(options.data, name)
        frame, seconds = timed(options, case.model, case.queries, **case.options)
        failures += [f"{name}: not proved"] * bool(frame["status"].ne("optimal").any())
        targets = case.model.predict(frame[case.data.columns])
        lines.append([name, figure(1000 * seconds)])
        for peer, make in peers.items():
            if peer == "treecf" and len(case.model.classes_) > 2:  # It takes only two classes.
                lines[-1] += ["", "", ""]
                continue
            cells, ratio, excess = race(options, make(case, targets, options.limit), frame, seconds)
            if (np.abs(excess) > 1e-4).any():
                print(f"{name}: {peer}'s distances exceed ours by {excess.round(4).tolist()}")
            failures += [f"{name}: {peer} is nearer"] * bool((excess < -1e-4).any())
            lines[-1] += cells
            ratios[peer].append(ratio)
        print(*lines[-1], sep=", ", flush=True)
    header = [text for peer in peers for text in (f"{peer}, ms", "Proved", "Ratio")]
    print_table(["Model", "ms", *header], lines)
    for peer, own in ratios.items():
        print(f"Geometric mean against {peer}: {geometric_mean(own) if own else 'none'}\n")


def loop(options: argparse.Namespace, name: str) -> tuple[float, list[float]]:
    """The seconds per row of a loop of `optimize`, and its distances."""
    case, seconds, distances = load_case(options.data, name), [], []
    arguments = case.options | {"threads": 1, "progress": False}
    weights, targets = arguments.pop("weights"), 1 - case.model.predict(case.queries).clip(max=1)
    for row, target in enumerate(targets):
        began, goal = options.clock(), [treeopt.predicts(case.model, target)]
        objective = treeopt.distance(case.queries.iloc[[row]], weights)
        distances.append(treeopt.optimize(objective, "min", constraints=goal, **arguments).value)
        seconds.append(options.clock() - began)
    return float(np.mean(seconds[1:])), distances  # The first may compile.


def table(options: argparse.Namespace, failures: list[str]) -> None:
    """A large table, against a loop over its first rows."""
    lines, ratios = [], []
    process = process_for(options.checkout)
    for name in case_names(options):
        case = load_case(options.data, name)
        if len(case.data) < TABLE_ROWS:
            continue
        rest = case.data.drop(case.queries.index).sample(TABLE_ROWS - QUERIES, random_state=0)
        frame, seconds = timed(options, case.model, pd.concat([case.queries, rest]), **case.options)
        looped, distances = process.submit(loop, options, name).result()
        failures += [f"{name}: not proved"] * bool(frame["status"].ne("optimal").any())
        if not np.allclose(distances, frame["distance"][:QUERIES]):
            failures.append(f"{name}: the loop's distances differ")
        ratios.append(Ratio(looped / seconds, ""))
        lines.append([name, figure(1000 * seconds), figure(1000 * looped), ratios[-1]])
        print(*lines[-1], sep=", ", flush=True)
    print_table(["Model", "ms", "Loop, ms", "Ratio"], lines)


def main() -> None:
    parser = argument_parser(__doc__)
    add_clock_option(parser)
    parser.add_argument("--cases", nargs="+", default=[""], help="those with one of these texts")
    parser.add_argument("--peers", nargs="*", default=["Veritas", "treecf", "OCEAN"])
    parser.add_argument("--rows", type=int, default=500, help="the most rows for a radius")
    parser.add_argument(
        "--peer-seconds",
        type=float,
        default=math.inf,
        help="start no further row of a case after this long",
    )
    parser.add_argument(
        "--checkout", type=Path, default=Path(__file__).parents[1], help="the version that loops"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    treeopt.precompile()  # Only a hard row needs some kernels, so a first call would not load them.
    run_parts({"radii": radii, "nearest": nearest, "table": table}, options)


if __name__ == "__main__":
    main()
