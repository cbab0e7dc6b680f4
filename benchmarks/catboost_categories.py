"""Default CatBoost models with text columns: reading them, and solving for five free features.

    python benchmarks/catboost_categories.py FOLDER [--cache FOLDER]

The folder is that of `datasets.py`, with `counterfactual/Adult.csv.gz` in it.
"""

import argparse
import time
from pathlib import Path

import catboost
import joblib
import numpy as np
import pandas as pd
from datasets import load

import treeopt

RANDOM_ROWS, SOLVES = 100_000, 20


def fit(folder: Path, name: str) -> tuple[catboost.CatBoost, pd.DataFrame]:
    if name == "Adult":  # its second row marks the columns that are binary (B) or categories (E)
        X = pd.read_csv(folder / "counterfactual/Adult.csv.gz", header=[0, 1])
        text = [column for column, kind in X.columns if kind in "BE"]
        X = X.droplevel(1, axis=1)
        y, kind = X.pop("Class"), catboost.CatBoostClassifier
    else:
        (X, y), kind = load(folder, name), catboost.CatBoostRegressor
        text = X.select_dtypes("category").columns.tolist()
    X[text] = X[text].astype(object).fillna("none").astype(str)
    return kind(cat_features=text, verbose=0, allow_writing_files=False).fit(X, y), X


def measure(model: catboost.CatBoost, X: pd.DataFrame) -> str:
    random = np.random.default_rng(0)
    treeopt.optimize(model, data=X, fixed=X.iloc[0, 1:].to_dict())  # loads the kernels
    start = time.process_time()
    ensemble = treeopt.Ensemble.from_model(model, X)
    reading = time.process_time() - start

    drawn = {name: random.choice(X[name].unique(), RANDOM_ROWS) for name in X}
    rows = pd.concat([X, pd.DataFrame(drawn)])
    own = getattr(model, "predict_proba", model.predict)(rows)
    error = np.abs(ensemble.predict(rows) - own).max() / np.abs(own).max()

    seconds = []
    for index in range(SOLVES):
        fixed = X.drop(columns=random.choice(X.columns, 5, replace=False)).iloc[index].to_dict()
        start = time.process_time()
        result = treeopt.optimize(model, ("max", "min")[index % 2], data=X, fixed=fixed, threads=1)
        seconds.append(time.process_time() - start)
        assert result.status == "optimal"
    return f"{reading:.2f} | {error:.0e} | {np.median(seconds):.2f} | {max(seconds):.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", help="a folder in which to keep the fitted models")
    arguments = parser.parse_args()
    cached_fit = joblib.Memory(arguments.cache, verbose=0).cache(fit)
    print("| Data | Reading, s | Largest error | Median solve, s | Slowest solve, s |")
    for name in ("auto_imports", "ames_housing", "Adult"):
        print(f"| {name} | {measure(*cached_fit(arguments.folder, name))} |", flush=True)
