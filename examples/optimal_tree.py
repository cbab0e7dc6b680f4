"""The optimal tree beside scikit-learn's CART: accuracy and time over five folds.

Without a folder it compares them on two of scikit-learn's own data sets.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_iris, load_wine
from sklearn.model_selection import StratifiedKFold
from sklearn.tree import DecisionTreeClassifier, export_text

from treeopt import OptimalTreeClassifier

# max_depth, min_samples_leaf and alpha
SETTINGS = {
    "Depth 2": (2, 1, 0),
    "Depth 3": (3, 1, 0),
    "3, leaves 2%": (3, 0.02, 0),
    "3, alpha 0.02": (3, 1, 0.02),
    "Depth 4": (4, 1, 0),
    "4, leaves 2%": (4, 0.02, 0),
    "4, alpha 0.02": (4, 1, 0.02),
}
MOST_ROWS_AT_DEPTH_4 = 1400  # Larger sets take minutes.
MEASURES = {
    "training": "Training accuracy in %",
    "test": "Test accuracy in %",
    "time": "Milliseconds for a fit",
}


def fit_optimal(X, y, depth, leaf, alpha):
    return OptimalTreeClassifier(depth, leaf, alpha, time_limit=None).fit(X, y)


def fit_cart(X, y, depth, leaf, alpha):
    """CART's tree, pruned to its best subtree for the objective of the optimal tree."""
    model = DecisionTreeClassifier(max_depth=depth, min_samples_leaf=leaf, random_state=0)
    tree = model.fit(X, y).tree_
    cost = tree.n_node_samples * (1 - tree.value[:, 0].max(axis=1))
    split_cost = alpha * cost[0]
    for node in np.flatnonzero(tree.children_left >= 0)[::-1]:
        below = split_cost + cost[tree.children_left[node]] + cost[tree.children_right[node]]
        if below >= cost[node]:
            tree.children_left[node] = tree.children_right[node] = -1
        cost[node] = min(cost[node], below)
    return model


def cross_validate(fit, X, y, setting):
    """The mean of each of `MEASURES`."""
    folds = []
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
        began = time.perf_counter()
        model = fit(X[train], y[train], *setting)
        milliseconds = 1000 * (time.perf_counter() - began)
        accuracies = (100 * model.score(X[rows], y[rows]) for rows in (train, test))
        folds.append([*accuracies, milliseconds])
    return dict(zip(MEASURES, np.mean(folds, axis=0), strict=True))


def compare(sets, measures):
    results = {
        (name, title): [cross_validate(fit, X, y, setting) for fit in (fit_optimal, fit_cart)]
        for name, (X, y) in sets.items()
        for title, setting in SETTINGS.items()
        if setting[0] < 4 or len(y) <= MOST_ROWS_AT_DEPTH_4
    }
    for measure in measures:
        print(f"\n{MEASURES[measure]}, optimal tree / CART:\n")
        print("| Set |", " | ".join(SETTINGS), "|\n| --- |" + " ---: |" * len(SETTINGS))
        for name in sets:
            pairs = (results.get((name, title), []) for title in SETTINGS)
            cells = (" / ".join(f"{means[measure]:.1f}" for means in pair) for pair in pairs)
            print(f"| {name} |", " | ".join(cells), "|")


def read_sets(folder):
    sets = {}
    for path in sorted(folder.glob("*.csv*")):
        table = pd.read_csv(path)
        y = table.pop("target").to_numpy()
        sets[path.name.split(".")[0]] = pd.get_dummies(table).to_numpy(float), y
    return sets


def main(folder=None, measures=tuple(MEASURES)):
    X, y = load_wine(return_X_y=True, as_frame=True)
    # This first fit also compiles the search, which the times leave out.
    models = {"The optimal tree": fit_optimal(X, y, 2, 1, 0), "CART": fit_cart(X, y, 2, 1, 0)}
    if folder:
        compare(read_sets(folder), measures)
        return
    for name, model in models.items():
        print(f"{name} gets {(model.predict(X) != y).sum()} of {len(y)} wines wrong:\n")
        print(export_text(model, feature_names=X.columns))
    compare({"iris": load_iris(return_X_y=True), "wine": (X.to_numpy(), y.to_numpy())}, measures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="of CSV files with a `target` column")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    main(**vars(parser.parse_args()))
