"""OptimalTreeClassifier beside other trainers. Each part prints a Markdown table.

speed      beside pycontree
limits     with a leaf size or weights, beside pytrees-rs and pystreed
scale      time and memory up to a million rows
scip       the mixed-integer model beside the search
reference  known optima; fails if one is missed
"""

import argparse
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import sklearn.datasets
from harness import Ratio, argument_parser, figure, geometric_mean, print_table, selected
from sklearn.tree import DecisionTreeClassifier

from treeopt import OptimalTreeClassifier

BUNDLED = {"breast_cancer", "digits", "iris", "wine"}  # scikit-learn's copies

# Each set's (depth, alpha). The search was tuned on the first group and not on the second.
TUNED = {
    "ames_housing": [(2, 0)],
    "balance_scale": [(6, 0)],
    "banknote": [(4, 0.005)],
    "breast_cancer": [(3, 0), (4, 0)],
    "breast_cancer_wisconsin": [(4, 0), (5, 0)],
    "chembl_ox2_atompairs": [(2, 0)],
    "digits": [(3, 0)],
    "fault": [(3, 0)],
    "rice": [(3, 0)],
    "tic_tac_toe": [(4, 0)],
}
HELD_OUT = {
    "avila": [(2, 0), (3, 0)],
    "california_housing": [(2, 0)],
    "concrete": [(3, 0), (3, 0.01)],
    "cpu_act": [(2, 0)],
    "permeability": [(2, 0)],
    "solubility": [(2, 0), (2, 0.01)],
    "winequality_red": [(3, 0), (3, 0.01)],
}
SHORTEST_FIT = 0.2  # seconds; a peer's quicker fits do not count in the mean

# (set, depth, least rows in a leaf, or None for random weights)
LIMITED = [
    ("balance_scale", 5, 10),
    ("breast_cancer", 2, 20),
    ("banknote", 3, 50),
    ("breast_cancer_wisconsin", 4, 30),
    ("concrete", 2, 20),
    ("tic_tac_toe", 4, 20),
    ("balance_scale", 5, None),
    ("breast_cancer_wisconsin", 4, None),
    ("concrete", 2, None),
    ("tic_tac_toe", 4, None),
]

MOST_COLUMNS = 2000  # pystreed's memory grows with their square

# Training errors at depths 2, 3 and 4.
OPTIMA = {
    "avila": [4781, 4329],
    "balance_scale": [177, 141, 101],
    "banknote": [100, 23, 0],
    "breast_cancer": [22, 9],
    "breast_cancer_wisconsin": [22, 15, 7],
    "digits": [1111, 661],
    "fault": [647, 494],
    "iris": [6, 1, 0],
    "magic": [2971],
    "monks1": [22, 11, 2],
    "rice": [203, 189],
    "wine": [6, 0],
}


@cache
def load(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Text becomes indicator columns, and a regression target its three tertiles."""
    if name in BUNDLED:
        return getattr(sklearn.datasets, f"load_{name}")(return_X_y=True)
    inputs, target = datasets.load(folder, name)
    if not (folder / "classification" / f"{name}.csv.gz").exists():
        target = target > np.quantile(target, [[1 / 3], [2 / 3]])
        target = target.sum(axis=0)
    X = pd.get_dummies(inputs).fillna(0).to_numpy(float)
    return X, np.unique(target, return_inverse=True)[1]


def timed(fit: Callable[[], object]) -> tuple[float, object]:
    """The median seconds of up to five fits, within half a second, and the model."""
    seconds = []
    while len(seconds) < 5 and sum(seconds) < 0.5:
        began = time.perf_counter()
        model = fit()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), model


def ours(X, y, *parameters, weights=None, n_jobs=1, **options):
    model = OptimalTreeClassifier(*parameters, n_jobs=n_jobs, progress=False, **options)
    return timed(partial(model.fit, X, y, weights))


def errors(model, X, y, weights=1) -> float:
    return np.sum(weights * (model.predict(X) != y))


def versus(seconds: float, peer_seconds: float, limit: float) -> tuple[str, Ratio]:
    """A peer's time and its ratio to ours; both are lower bounds if it ran to its limit."""
    sign = "> " if peer_seconds > 0.98 * limit else ""
    return f"{sign}{figure(peer_seconds)}", Ratio(peer_seconds / seconds, sign)


def speed(options: argparse.Namespace) -> None:
    from pycontree import ConTree

    rows, summary = [], []
    for group, cases in ("tuned", TUNED), ("held out", HELD_OUT):
        ratios = []
        for name in selected(cases, options):
            X, y = load(options.data, name)
            X = X.astype(np.float32).astype(float)  # as pycontree sees it
            baseline = len(y) - np.bincount(y).max()
            for depth, alpha in cases[name]:
                seconds, model = ours(X, y, depth, 1, alpha)
                threaded, _ = ours(X, y, depth, 1, alpha, n_jobs=-1)
                cost, limit = alpha * baseline / len(y), int(options.limit)
                peer = ConTree(max_depth=depth, complexity_cost=cost, time_limit=limit)
                peer_seconds, _ = timed(partial(peer.fit, X, y))
                found, peer_found = errors(model, X, y), errors(peer, X, y)
                assert model.status_ == "optimal"
                assert alpha or found <= peer_found, name
                shown, ratio = versus(seconds, peer_seconds, limit)
                ratios += [ratio] * (peer_seconds > SHORTEST_FIT)
                times = figure(seconds), figure(threaded), shown, ratio
                size = "{:,} x {:,}".format(*X.shape)
                rows.append([name, group, size, depth, alpha, f"{found} / {peer_found}", *times])
        if ratios:
            summary.append([group, len(ratios), geometric_mean(ratios), min(ratios)])
    header = ["Set", "Group", "Size", "Depth", "alpha", "Errors, treeopt / pycontree"]
    print_table([*header, "treeopt, s", "On all cores, s", "pycontree, s", "Ratio"], rows)
    print_table(["Group", f"Fits over {SHORTEST_FIT} s", "Geometric mean", "Least"], summary)


def limits(options: argparse.Namespace) -> None:
    import pystreed
    import pytrees

    rows, limit = [], options.limit
    for name, depth, least in LIMITED:
        X, y = load(options.data, name)
        weights = np.ones(len(y)) if least else np.random.default_rng(0).lognormal(size=len(y))
        seconds, model = ours(X, y, depth, least or 1, weights=weights)
        # pystreed searches every threshold only if each is a column of its own.
        binary = np.column_stack([x > value for x in X.T for value in np.unique(x)[:-1]]).astype(
            int
        )
        if least:
            contree = pytrees.ConTreeClassifier(max_depth=depth, min_sup=least, max_time=limit)
            streed = pystreed.STreeDClassifier(
                max_depth=depth, min_leaf_node_size=least, time_limit=limit
            )
            peers = [("pytrees-rs", contree, X, y), ("pystreed", streed, binary, y)]
        else:
            streed = pystreed.STreeDInstanceCostSensitiveClassifier(depth, time_limit=limit)
            costs = weights[:, None] * (y[:, None] != np.unique(y))
            peers = [("pystreed", streed, binary, costs)]
        for peer_name, peer, inputs, target in peers:
            if inputs.shape[1] > MOST_COLUMNS:
                continue
            peer_seconds, _ = timed(partial(peer.fit, inputs, target))
            found, peer_found = errors(model, X, y, weights), errors(peer, inputs, y, weights)
            assert found <= peer_found + 1e-9, name
            case = name, depth, f"leaves of {least}" if least else "weights", peer_name
            times = figure(seconds), *versus(seconds, peer_seconds, limit)
            rows.append([*case, f"{found:.4g} / {peer_found:.4g}", *times])
    header = ["Set", "Depth", "With", "Peer", "Errors, treeopt / peer"]
    print_table([*header, "treeopt, s", "Peer, s", "Ratio"], rows)


def scale(options: argparse.Namespace) -> None:
    rows = []
    for size, depth in (10_000, 2), (100_000, 2), (1_000_000, 2), (100_000, 3), (100_000, 5):
        X, y = sklearn.datasets.make_classification(size, 20, n_informative=8, random_state=0)
        tracemalloc.start()
        limit = options.limit if depth > 2 else None
        seconds, model = ours(X, y, depth, n_jobs=-1, time_limit=limit)
        memory = tracemalloc.get_traced_memory()[1] / X.nbytes
        tracemalloc.stop()
        cart = DecisionTreeClassifier(max_depth=depth, random_state=0).fit(X, y)
        counts = f"{errors(model, X, y):,}", f"{errors(cart, X, y):,}"
        outcome = model.status_, f"{model.gap_:.0%}", figure(seconds), figure(memory)
        rows.append([f"{size:,}", depth, *counts, *outcome])
    header = ["Rows", "Depth", "Errors", "CART's errors", "Status", "Gap", "Seconds"]
    print_table([*header, "Peak memory / size of X"], rows)


def scip(options: argparse.Namespace) -> None:
    rows = []
    for name in "monks1", "iris", "wine":
        X, y = load(options.data, name)
        for solver in "search", "scip":
            seconds, model = ours(X, y, 2, solver=solver, time_limit=options.limit)
            rows.append([name, solver, figure(seconds), errors(model, X, y), f"{model.gap_:.0%}"])
    print_table(["Set", "Solver", "Seconds", "Errors", "Gap"], rows)


def reference(options: argparse.Namespace) -> None:
    rows = []
    for name in selected(OPTIMA, options):
        X, y = load(options.data, name)
        depths = range(2, 2 + len(OPTIMA[name]))
        found = [int(errors(OptimalTreeClassifier(depth).fit(X, y), X, y)) for depth in depths]
        assert found == OPTIMA[name], (name, found)
        rows.append([name, " / ".join(map(str, found))])
    print_table(["Set", "Errors at depth 2 / 3 / 4"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (speed, limits, scale, scip, reference)}
    parser = argument_parser(__doc__, limit=5.0)
    parser.add_argument("part", choices=parts)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # Fits that reach the limit warn.
    OptimalTreeClassifier().fit(*load(options.data, "iris"))  # Compile first.
    parts[options.part](options)


if __name__ == "__main__":
    main()
