"""Compare the search with SCIP on random mid-sized problems, too large to enumerate.

The models have ties, tiny leaves, large offsets, categories and missing values, and most problems
have constraints. A seed gives the same problem on every run.
"""

import argparse
import math
from collections import Counter
from typing import Any, NamedTuple

import harness
import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from xgboost import XGBRegressor

import treeopt
from treeopt import feature

KINDS = ["bare", "budget", "equality", "target", "two models", "distance", "changes"]


class Case(NamedTuple):
    kind: str
    objective: Any
    arguments: dict[str, Any]
    spread: float  # how much the objective varies


def random_inputs(rng: np.random.Generator) -> pd.DataFrame:
    rows, columns = 400, rng.choice([4, 7, 30])
    numbers = rng.random((rows, columns)) * 10.0 ** rng.integers(-2, 4, columns)
    inputs = pd.DataFrame(numbers).add_prefix("x")
    inputs["count"] = rng.integers(0, 12, rows)
    inputs["gappy"] = np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows))
    inputs["kind"] = pd.Categorical(rng.choice(list("abcdefg"), rows))
    return inputs


def random_model(rng: np.random.Generator, inputs: pd.DataFrame) -> tuple[Any, np.ndarray]:
    """An ensemble, which adds in float64 whatever its library does, and its predictions."""
    ranks = inputs.assign(kind=inputs["kind"].cat.codes).rank(pct=True).fillna(1.5).to_numpy()
    target = np.sin(ranks @ rng.normal(0, 2, (ranks.shape[1], 3))).sum(axis=1)
    target += rng.normal(0, 0.3, len(target))
    trees, depth = int(rng.integers(10, 40)), int(rng.integers(2, 6))
    library = rng.choice(["xgb", "lgbm", "hgb", "rf"])
    if library == "rf":  # Whole-number targets make ties.
        inputs, target = inputs.drop(columns="kind"), target.round()
    estimator = {
        "xgb": XGBRegressor(n_estimators=trees, max_depth=depth, enable_categorical=True, n_jobs=1),
        "lgbm": LGBMRegressor(n_estimators=trees, max_depth=depth, n_jobs=1, verbose=-1),
        "hgb": HistGradientBoostingRegressor(max_iter=trees, max_depth=depth),
        "rf": RandomForestRegressor(trees // 2, max_depth=depth, max_features=2, random_state=0),
    }[library]
    scale, offset = [(1, 0), (1, 0), (1e-7, 0), (1, 1e5), (1e6, -1e7)][rng.integers(5)]
    ensemble = treeopt.Ensemble.from_model(estimator.fit(inputs, scale * target + offset), inputs)
    return ensemble, ensemble.predict(inputs)


def random_case(seed: int) -> Case:
    rng = np.random.default_rng(seed)
    inputs = random_inputs(rng)
    model, predictions = random_model(rng, inputs)
    kind, prediction = KINDS[seed % len(KINDS)], treeopt.prediction(model)
    prices = rng.normal(1, 1, 4) / inputs[["x0", "x1", "x2", "count"]].max()
    cost = sum(price * feature(name) for name, price in prices.items())
    budget = (inputs[prices.index] @ prices).quantile(rng.uniform(0.02, 0.5))
    row, spread = inputs.iloc[[rng.integers(len(inputs))]], float(np.ptp(predictions))
    # Halfway between two predictions, so that rounding cannot decide whether it is met.
    levels = np.unique(predictions)
    target = prediction >= levels[int(0.9 * len(levels)) - 1 :][:2].mean()
    objective, sense, constraints = prediction, rng.choice(["max", "min"]), []
    match kind:
        case "budget":
            constraints = [cost + 0.3 * feature("kind").isin(["a", "b"]) <= budget]
        case "equality":
            constraints = [cost == budget, feature("x0") <= row["x0"].item() * feature("count")]
        case "target":
            objective, sense, constraints, spread = cost, "min", [target], 1.0
        case "two models":
            other, others = random_model(rng, inputs)
            objective = prediction - spread / (np.ptp(others) or 1) * treeopt.prediction(other)
            constraints = [target, cost <= budget]
        case "distance":
            objective, sense, constraints, spread = treeopt.distance(row), "min", [target], 1.0
        case "changes":
            constraints = [treeopt.changes(row) <= rng.integers(1, 5)]
    missing = ["gappy"] if rng.random() < 0.7 else []
    arguments = {
        "sense": sense,
        "data": inputs,
        "allow_missing": missing,
        "constraints": constraints,
    }
    return Case(kind, objective, arguments, spread)


def optimum_range(case: Case, **options: Any) -> tuple[float, float]:
    """The least and the most that the optimum can be, as a maximum; -inf if infeasible."""
    try:
        result = treeopt.optimize(case.objective, **case.arguments, **options, progress=False)
    except treeopt.InfeasibleError:
        return -math.inf, -math.inf
    except treeopt.NoSolutionError:
        return -math.inf, math.inf
    sign = 1 if case.arguments["sense"] == "max" else -1
    return sign * result.value, sign * result.bound


def compare(case: Case, limit: float) -> tuple[str, str]:
    search = optimum_range(case, solver="search", time_limit=limit)
    scip = optimum_range(case, solver=treeopt.SCIP(warm_start=False), time_limit=limit)
    least, most = max(search[0], scip[0]), min(search[1], scip[1])
    if least > -math.inf and least - most > 1e-7 * case.spread + 1e-13 * abs(least):
        verdict = "Disagree"
    elif search[0] != search[1] or scip[0] != scip[1]:
        verdict = "Unfinished"
    else:
        verdict = "Same optimum" if least > -math.inf else "Both infeasible"
    return verdict, f"search {search}, SCIP {scip}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=210)
    parser.add_argument("--limit", type=float, default=10.0, help="seconds for each solve")
    options = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    failures = []
    for seed in range(options.first, options.first + options.count):
        case = random_case(seed)
        try:
            verdict, details = compare(case, options.limit)
        except treeopt.SolverError as error:
            verdict, details = "Disagree", str(error)
        counts[case.kind, verdict] += 1
        if verdict == "Disagree":
            failures.append(f"seed {seed} ({case.kind}): {details}")
    verdicts = ["Same optimum", "Both infeasible", "Unfinished", "Disagree"]
    rows = [[kind, *(counts[kind, verdict] for verdict in verdicts)] for kind in KINDS]
    harness.print_table(["Problems", *verdicts], rows)
    harness.finish(failures, "All values and bounds agree.")


if __name__ == "__main__":
    main()
