"""Which experiments to run next: where some model is hopeful, and no run has been yet."""

import numpy as np
import pandas as pd
from sklearn.ensemble import GradientBoostingRegressor

import treeopt

BOUNDS = {"temperature": (40, 120), "minutes": (5, 90), "catalyst": (0.5, 5)}
STEPS = {"temperature": 1, "minutes": 1, "catalyst": 0.1}
CURIOSITY = 20  # points of yield that the width of one whole range is worth


def simulate_runs(count: int = 30) -> tuple[pd.DataFrame, np.ndarray]:
    random = np.random.default_rng(0)
    runs = pd.DataFrame({name: random.uniform(*ends, count) for name, ends in BOUNDS.items()})
    heat = np.exp(-(((runs.temperature - 95) / 30) ** 2))
    conversion = 1 - np.exp(-runs.minutes * runs.catalyst / 60)
    return runs, 95 * heat * conversion + random.normal(0, 2, count)


def fit_yield() -> tuple[list[GradientBoostingRegressor], pd.DataFrame]:
    runs, measured = simulate_runs()
    # Each model sees a different half of the runs at each step, so they differ where runs are few.
    models = [
        GradientBoostingRegressor(n_estimators=40, subsample=0.5, random_state=seed)
        for seed in range(4)
    ]
    return [model.fit(runs, measured) for model in models], runs


def main() -> None:
    models, runs = fit_yield()
    optimistic = treeopt.maximum(treeopt.prediction(model) for model in models)

    planned = runs
    for number in range(1, 4):
        novelty = treeopt.distance(planned, norm=2)
        result = treeopt.optimize(
            optimistic + CURIOSITY * novelty, "max", data=runs, bounds=BOUNDS, step=STEPS
        )
        hope, away = result.evaluate(optimistic), result.evaluate(novelty)
        print(f"Run {number} ({result.status}): {result.x}")
        print(f"  a yield of up to {hope:.0f}%, at a distance of {away:.2f} from any other run")
        planned = pd.concat([planned, result.to_input()])


if __name__ == "__main__":
    main()
