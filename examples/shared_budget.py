"""Three concrete products share one cement budget, in a SCIP model with the strength embedded."""

import pyscipopt
from concrete import fit_strength

import treeopt

# Cubic metres, the age in days at which the strength counts, and the least MPa by then.
PRODUCTS = {"beams": (40, 28, 55), "paving": (120, 7, 25), "footings": (200, 56, 35)}
CEMENT_BUDGET = 80_000  # kg


def main() -> None:
    model, mixes = fit_strength()
    # A solver's time grows quickly with the trees, and here there are three copies of them.
    ensemble = treeopt.Ensemble.from_model(model, mixes).truncate(30)

    plan = pyscipopt.Model()
    plan.hideOutput()
    safety = plan.addVar("safety factor")
    recipes = [
        {
            name: plan.addVar(lb=column.min(), ub=column.max())
            for name, column in mixes.drop(columns="age").items()
        }
        for _ in PRODUCTS
    ]
    volumes, ages, minima = zip(*PRODUCTS.values(), strict=True)
    rows = [recipe | {"age": age} for recipe, age in zip(recipes, ages, strict=True)]
    strengths = treeopt.embed(plan, ensemble, rows)

    for recipe, strength, least in zip(recipes, strengths, minima, strict=True):
        plan.addCons(sum(recipe.values()) == 2350)
        plan.addCons(recipe["water"] >= 0.4 * recipe["cement"])
        plan.addCons(strength.output >= least * safety)
    cement = sum(volume * recipe["cement"] for volume, recipe in zip(volumes, recipes, strict=True))
    plan.addCons(cement <= CEMENT_BUDGET)
    plan.setObjective(safety, "maximize")
    plan.optimize()

    print(f"{plan.getVal(cement):,.0f} kg of cement, safety factor {plan.getVal(safety):.2f}.")
    for (product, (_, age, least)), mix in zip(PRODUCTS.items(), strengths.decode(), strict=True):
        print(f"\n{product}: {mix.value:.1f} MPa after {age} days, where {least} are needed")
        for name in recipes[0]:
            print(f"  {name:20}{mix.x[name]:8.1f}   same strength for {mix.ranges[name]}")


if __name__ == "__main__":
    main()
