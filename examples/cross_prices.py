"""The prices of three products that take sales from each other, under a floor on revenue."""

import lightgbm
import numpy as np
import pandas as pd

import treeopt
from treeopt import feature, prediction

COSTS = {"small": 2.0, "medium": 3.5, "large": 6.0}
# Units sold per day at a price of 0, and their change with each of the three prices.
BASE = (190, 170, 150)
EFFECTS = ((-30, 6, 1), (7, -20, 4), (1, 5, -12))


def simulate_sales(days: int = 3000) -> tuple[pd.DataFrame, pd.DataFrame]:
    random = np.random.default_rng(0)
    prices = pd.DataFrame({name: random.uniform(1.2, 2.6, days) * c for name, c in COSTS.items()})
    expected = BASE + prices.to_numpy() @ np.transpose(EFFECTS)
    return prices, pd.DataFrame(random.poisson(expected.clip(1)), columns=prices.columns)


def fit_demand() -> tuple[dict[str, lightgbm.LGBMRegressor], pd.DataFrame]:
    prices, sold = simulate_sales()
    settings = {"n_estimators": 50, "verbose": -1}
    models = {name: lightgbm.LGBMRegressor(**settings).fit(prices, sold[name]) for name in COSTS}
    return models, prices


def main() -> None:
    models, prices = fit_demand()
    demand = {name: prediction(model, name=f"{name} sold") for name, model in models.items()}
    revenue = sum(feature(name) * demand[name] for name in COSTS)
    profit = sum((feature(name) - cost) * demand[name] for name, cost in COSTS.items())

    best = treeopt.optimize(profit, data=prices, step=0.01)
    print(f"{best}\nRevenue: {best.evaluate(revenue):,.0f}\n")

    floor = round(1.02 * best.evaluate(revenue))
    print(f"With a revenue of at least {floor:,}:\n")
    print(treeopt.optimize(profit, data=prices, step=0.01, constraints={"floor": revenue >= floor}))


if __name__ == "__main__":
    main()
