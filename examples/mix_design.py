"""The strongest concrete mix within a budget, and the cheapest that is strong enough."""

from concrete import fit_strength

import treeopt
from treeopt import feature

# Illustrative prices, in dollars per kg.
PRICES = {
    "cement": 0.11,
    "blast_furnace_slag": 0.06,
    "fly_ash": 0.055,
    "water": 0.0002,
    "superplasticizer": 2.9,
    "coarse_aggregate": 0.01,
    "fine_aggregate": 0.006,
}


def main() -> None:
    model, mixes = fit_strength()
    strength = treeopt.prediction(model)
    early_strength = treeopt.prediction(model, fixed={"age": 7})
    cost = sum(price * feature(name) for name, price in PRICES.items())
    mass = sum(feature(name) for name in PRICES)
    workable = [
        feature("water") >= 0.4 * feature("cement"),
        mass >= 2300,
        mass <= 2450,
        treeopt.near(mixes),
    ]

    def solve(objective: treeopt.Expression, sense: str, *limits: treeopt.Constraint) -> None:
        constraints = [*workable, *limits]
        result = treeopt.optimize(
            objective, sense, data=mixes, fixed={"age": 28}, constraints=constraints
        )
        print(result)
        print(
            f"It costs ${result.evaluate(cost):.2f}, and reaches "
            f"{result.evaluate(early_strength):.1f} MPa in 7 days and "
            f"{result.evaluate(strength):.1f} in 28."
        )

    print("The strongest mix for $70:\n")
    solve(strength, "max", cost <= 70)

    print("\nThe cheapest mix with 60 MPa, and 35 of them in the first week:\n")
    solve(cost, "min", strength >= 60, early_strength >= 35)

    print("\nA target out of reach:\n")
    try:
        solve(cost, "min", strength >= 120)
    except treeopt.InfeasibleError as error:
        print(error)


if __name__ == "__main__":
    main()
