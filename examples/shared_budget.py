"""Five hundred stores share one marketing budget, by a model fitted to simulated campaigns."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

import treeopt
from treeopt import feature, total

BUDGET, DISPLAYS, MARGIN = 100_000, 60, 0.3


def simulate_campaigns(count: int = 8000) -> tuple[pd.DataFrame, np.ndarray]:
    random = np.random.default_rng(0)
    campaigns = pd.DataFrame(
        {
            "spend": 10 * random.integers(0, 101, count),
            "display": random.random(count) < 0.3,
            "visitors": random.lognormal(8, 0.5, count).round(),
            "rivals": random.integers(0, 5, count),
        }
    )
    reached = 1 - np.exp(-6 * campaigns.spend / campaigns.visitors)
    lift = (1.2 * reached + 0.2 * campaigns.display) / (1 + 0.3 * campaigns.rivals)
    return campaigns, 2 * campaigns.visitors * (1 + lift) * random.lognormal(0, 0.03, count)


def fit_sales() -> tuple[HistGradientBoostingRegressor, pd.DataFrame]:
    campaigns, sales = simulate_campaigns()
    model = HistGradientBoostingRegressor(monotonic_cst={"spend": 1}, random_state=0)
    return model.fit(campaigns, sales), campaigns


def main() -> None:
    model, campaigns = fit_sales()
    stores, spend = campaigns[["visitors", "rivals"]][:500], feature("spend")

    plan = treeopt.allocate(
        MARGIN * treeopt.prediction(model) - spend,
        stores,
        data=campaigns,
        step={"spend": 10},
        constraints={
            "budget": total(spend) <= BUDGET,
            "displays": total(feature("display")) <= DISPLAYS,
            "cap": spend <= 0.2 * feature("visitors"),  # in each store
        },
    )
    print(plan, end="\n\n")
    print(stores.join(plan.to_frame()[["spend", "display", "value"]]).head(8), end="\n\n")

    even = stores.assign(spend=BUDGET // len(stores), display=np.arange(len(stores)) < DISPLAYS)
    profit = MARGIN * model.predict(even[campaigns.columns]).sum() - BUDGET
    print(f"The plan earns {plan.value - profit:,.0f} more than an even split of the budget.")


if __name__ == "__main__":
    main()
