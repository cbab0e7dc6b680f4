"""Every kind of objective and constraint, on every solver, against brute force over boxes."""

import operator

import numpy as np
import pytest
from support.box_oracle import KINDS, world
from support.seeds import seed_count

import treeopt

OBJECTIVES = {
    "model": lambda v: v.xgb,
    "models": lambda v: 2 * v.xgb - v.sk,
    "scenarios": lambda v: v.xgb - v.xgb_early,
    "link": lambda v: 3 - 2 * v.demand,
    "probability": lambda v: v.binary,
    "forest": lambda v: v.forest,
    "softmax": lambda v: v.softmax,
    "linear": lambda v: 0.3 * v.a - 0.7 * v.b + 0.2 * v.n + 0.5 * v.ash,
    "mixed": lambda v: v.sk - 0.4 * v.a + 0.1 * v.n,
    "distance": lambda v: v.distance,
    "changes": lambda v: v.changes,
    "revenue": lambda v: v.a * v.demand,
    "margin": lambda v: (v.a - 2.2) * (v.xgb + 0.3) - 1,
    "markets": lambda v: v.b * (3 * v.sk - v.xgb_early),
    "bundle": lambda v: (v.a - 0.5 * v.b + v.ash) * v.binary,
}
LIMITS = {
    "bound": (lambda v: v.a, "<>="),
    "sum": (lambda v: v.a + v.b, "<>="),
    "ratio": (lambda v: v.b - 0.5 * v.a, "<>="),
    "integers": (lambda v: v.a + 2 * v.n - v.ash, "<>="),
    "category": (lambda v: v.ash, "="),
    "model": (lambda v: v.xgb, "<>="),
    "models": (lambda v: v.sk + v.xgb_early, "<>="),
    "mixed": (lambda v: v.xgb + 0.5 * v.b, "<>="),
    "link": (lambda v: v.demand, "<>="),
    "probability": (lambda v: v.binary, "<>"),
    "forest": (lambda v: v.forest, "<>="),
    "softmax": (lambda v: v.softmax, "<>"),
    "distance": (lambda v: v.distance, "<"),
    "changes": (lambda v: v.changes, "<="),
}
RELATIONS = {"<": operator.le, ">": operator.ge, "=": operator.eq}


def draw_limits(place, random, with_softmax):
    """Limits that some row of the data just meets, so that they touch thresholds and leaves."""
    names = [name for name in LIMITS if with_softmax or name != "softmax"]
    for name in random.choice(names, random.integers(0, 4), replace=False):
        function, relations = LIMITS[name]
        level = float(random.choice(function(place.at_rows)))
        yield function, random.choice(list(relations)), level


def check(solver, name, seed):
    place, random = world(seed % 3), np.random.default_rng([seed, *name.encode()])
    objective, sign, terms = OBJECTIVES[name], random.choice([1, -1]), place.terms()
    limits = list(draw_limits(place, random, with_softmax=solver == "search"))
    constraints = [RELATIONS[r](function(terms), level) for function, r, level in limits]
    rows = [
        lambda v, function=function, level=level, side=side: side * (function(v) - level)
        for function, relation, level in limits
        for side in {"<": [-1], ">": [1], "=": [1, -1]}[relation]
    ]
    allowed, decision = True, None
    if random.random() < 0.4:
        classifier = random.choice(["binary", "softmax", "forest"])
        decision = random.choice(place.models[classifier].classes_)
        constraints.append(treeopt.predicts(place.models[classifier], decision))
        allowed = place.in_boxes.classes[classifier] == decision
    surely, at_most = (
        place.best(lambda v: sign * objective(v), rows, allowed, tolerance)
        for tolerance in (-1e-9, 1e-9)
    )

    options = {"data": place.data, "constraints": constraints, "solver": solver, "threads": 1}
    options["step"] = 0  # The limits touch thresholds, and the oracle goes right up to those.
    stated = objective(terms) + 0 * terms.xgb  # so that every feature is in the problem
    try:
        result = treeopt.optimize(stated, "max" if sign > 0 else "min", **options)
    except treeopt.InfeasibleError:
        if surely > -np.inf:
            raise
        return False

    x = result.x
    own = place.values(place.frame([x["a"]], [x["b"]], [x["n"]], [KINDS.index(x["kind"])]))
    assert result.status == "optimal"
    assert surely - 2e-5 <= sign * result.value <= at_most + 2e-5  # xgboost adds in float32
    assert result.value == pytest.approx(objective(own)[0], rel=1e-9, abs=1e-12)
    assert all(row(own)[0] >= -1e-9 for row in rows)
    assert decision is None or own.classes[classifier][0] == decision
    assert all(x[feature] in values for feature, values in result.ranges.items())
    assert isinstance(x["n"], int)
    return True


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize(("solver", "count"), [("search", 12), ("scip", 3), ("gurobi", 4)])
def test_optimum_matches_brute_force(solver, count, name):
    if name == "softmax" and solver != "search":
        with pytest.raises(treeopt.TreeoptError, match="search"):
            check(solver, name, seed=0)
        return
    solved = [check(solver, name, seed) for seed in range(seed_count(count))]
    assert np.mean(solved) >= 1 / 3  # Infeasible problems alone would show little.
