"""The most profitable price, from a demand model fitted to simulated sales."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

import treeopt
from treeopt import feature

UNIT_COST = 4.0


def simulate_sales(days: int = 5000) -> tuple[pd.DataFrame, np.ndarray]:
    random = np.random.default_rng(0)
    offers = pd.DataFrame(
        {
            "price": random.uniform(5, 20, days).round(2),
            "display": pd.Categorical(random.choice(["shelf", "aisle end", "entrance"], days)),
            "weekend": random.random(days) < 2 / 7,
        }
    )
    reach = offers.display.map({"shelf": 1.0, "aisle end": 1.3, "entrance": 1.6}).astype(float)
    sensitivity = np.where(offers.weekend, 0.12, 0.2)
    return offers, random.poisson(300 * reach * np.exp(-sensitivity * offers.price))


def fit_demand() -> tuple[HistGradientBoostingRegressor, pd.DataFrame]:
    offers, sold = simulate_sales()
    model = HistGradientBoostingRegressor(
        loss="poisson", monotonic_cst={"price": -1}, categorical_features="from_dtype"
    )
    return model.fit(offers, sold), offers


def main() -> None:
    model, offers = fit_demand()
    demand = treeopt.prediction(model)
    profit = (feature("price") - UNIT_COST) * demand

    print("The best weekday offer:\n")
    print(treeopt.optimize(profit, data=offers, fixed={"weekend": False}))

    print("\nThe best weekend offer at a .99 price, off the entrance, selling 110 or more:\n")
    result = treeopt.optimize(
        profit,
        data=offers,
        fixed={"weekend": True},
        bounds={"price": {dollars + 0.99 for dollars in range(5, 20)}},
        constraints=[~feature("display").isin(["entrance"]), demand >= 110],
    )
    print(result)
    print(f"Expected sales: {result.evaluate(demand):.0f}")


if __name__ == "__main__":
    main()
