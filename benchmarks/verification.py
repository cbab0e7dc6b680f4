"""What `sensitivity` and `monotonicity` take on published xgboost models. Prints Markdown tables.

`across` asks, for every feature of every binary model, whether it alone can move the probability
from at most 0.35 to at least 0.65. `effects` proves the greatest effect of sex and of race.
`monotone` proves a constrained LightGBM model monotone. Times are CPU seconds on one thread, from
the fitted model to the result. Each witness is checked here by xgboost's own `predict`.
"""

import argparse
import gzip
import time
from collections.abc import Iterator
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import xgboost

import treeopt

ACROSS = (0.35, 0.65)


def binary_models(folder: Path, pattern: str) -> Iterator[tuple[str, xgboost.Booster, dict]]:
    """Each model with its published bounds, which are [0, 1] unless a file gives others."""
    for part in ("verification", "sensitivity"):
        for path in sorted((folder / part).glob(f"{pattern}.json.gz")):
            name, model = path.name.removesuffix(".json.gz"), xgboost.Booster({"nthread": 1})
            model.load_model(bytearray(gzip.decompress(path.read_bytes())))
            ends = [(0.0, 1.0)] * model.num_features()
            if part == "sensitivity":
                details = pd.read_csv(path.with_name(f"{name.rsplit('_', 2)[0]}_details.csv.gz"))
                ends = list(zip(details.lb, details.ub, strict=True))
            if len(treeopt.Ensemble.from_model(model).classes) == 2:
                yield name, model, dict(enumerate(ends))


def timed(question, *arguments, **options):
    began = time.process_time()
    result = question(*arguments, threads=1, **options)
    return result, time.process_time() - began


def own_predictions(model: xgboost.Booster, result: treeopt.Sensitivity, raw=False) -> np.ndarray:
    rows = result.to_input()
    assert np.count_nonzero(np.diff(np.asarray(rows), axis=0)) == len(result.features)
    return model.predict(xgboost.DMatrix(rows), output_margin=raw)


def across(folder: Path, pattern: str) -> None:
    print("| Model | Features | Can cross | Cannot | Open | Median, s | Longest, s |")
    print("| --- |" + " ---: |" * 6)
    runs = []
    for name, model, bounds in binary_models(folder, pattern):
        own = []
        for index in bounds:
            options = {"across": ACROSS, "bounds": bounds, "time_limit": 60}
            result, seconds = timed(treeopt.sensitivity, model, [index], **options)
            if result.found:
                low, high = own_predictions(model, result)
                assert low <= ACROSS[0] < ACROSS[1] <= high
            own.append((result.found, seconds))
        print_row(name, own)
        runs += own
    print_row("All", runs)


def print_row(name: str, runs: list[tuple[bool | None, float]]) -> None:
    found, seconds = zip(*runs, strict=True)
    counts = " | ".join(str(found.count(answer)) for answer in (True, False, None))
    print(f"| {name} | {len(runs)} | {counts} | {np.median(seconds):.3f} | {max(seconds):.2f} |")


def effects(folder: Path) -> None:
    print("| Feature | Scale | Greatest effect | Status | Seconds |")
    print("| --- | --- | ---: | --- | ---: |")
    ((_, model, bounds),) = binary_models(folder, "adult_t500_d6")
    for name in ("sex", "race"):
        for raw in (True, False):
            options = {"raw": raw, "bounds": bounds, "time_limit": 60}
            result, seconds = timed(treeopt.sensitivity, model, [name], **options)
            assert np.isclose(np.ptp(own_predictions(model, result, raw)), result.value)
            scale = "log odds" if raw else "probability"
            print(f"| {name} | {scale} | {result.value:.4f} | {result.status} | {seconds:.2f} |")


def monotone() -> None:
    random = np.random.default_rng(0)
    X = random.uniform(0, 1, (3000, 10))
    y = X.sum(axis=1) + random.normal(0, 0.7, len(X))
    print("| Model | Constraint method | Proved | Longest, s | The free feature, s |")
    print("| --- | --- | ---: | ---: | ---: |")
    for kind, target in ((lightgbm.LGBMRegressor, y), (lightgbm.LGBMClassifier, y > 5)):
        for method in ("basic", "intermediate", "advanced"):
            rule = {"monotone_constraints": [0] + [1] * 9, "monotone_constraints_method": method}
            model = kind(**rule, verbose=-1, n_jobs=1).fit(X, target)
            runs = [timed(treeopt.monotonicity, model, k, data=X, time_limit=60) for k in range(10)]
            (free, *checks), (free_seconds, *seconds) = zip(*runs, strict=True)
            assert free.holds is False
            proved = sum(check.holds is True for check in checks)
            times = f"{max(seconds):.3f} | {free_seconds:.2f}"
            print(f"| {kind.__name__} | {method} | {proved} of 9 | {times} |")


def warm_up() -> None:
    """Load the compiled code, so that no timing includes that."""
    X = np.random.default_rng(0).uniform(0, 1, (500, 8))
    model = xgboost.XGBClassifier(n_estimators=20, n_jobs=1).fit(X, X.sum(axis=1) > 4)
    treeopt.sensitivity(model, [0], across=ACROSS, threads=1)
    treeopt.sensitivity(model, [0], time_limit=1, threads=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has verification/ and sensitivity/ in it")
    parser.add_argument("part", choices=["across", "effects", "monotone"])
    parser.add_argument("--models", default="*", help="a pattern for the names, for `across`")
    given = parser.parse_args()
    warm_up()
    if given.part == "across":
        across(given.data, given.models)
    elif given.part == "effects":
        effects(given.data)
    else:
        monotone()
