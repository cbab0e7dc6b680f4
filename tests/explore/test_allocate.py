import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor
from support.allocation_oracle import (
    CHOICES,
    all_plans,
    best_amounts,
    boxes_of,
    campaign,
    compared,
    holds,
    inputs_of,
    shop,
)
from support.grid_oracle import Interrupting
from support.seeds import seed_count

import treeopt
from treeopt import feature, prediction, total
from treeopt.explore.allocate import offers
from treeopt.explore.allocate.offers import Offers

SEEDS = seed_count(6)
OBJECTIVES = [
    "sales",
    "profit",
    "waste",
    "chance",
    "margin",
    "volume",
    "outlay",
    "yield",
    "capped",
    "bowl",
]
TOTALS = [
    "spend",
    "staff",
    "gifts",
    "outlay",
    "shifts",
    "waste",
    "sales",
    "chance",
    "volume",
    "yield",
]
ROW_LIMITS = [
    ("outlay", "<=", 12),
    ("waste", "<=", 1.0),
    ("spend", ">=", 2),
    ("profit", ">=", 1.0),
    ("shifts", "<=", 4),
    ("yield", ">=", 0.5),
]


@pytest.fixture(params=["table", "solves"])
def method(request, monkeypatch):
    """Small problems would all be listed in a table, so half the tests forbid that."""
    if request.param == "solves":
        monkeypatch.setattr(offers, "MOST_ENTRIES", 0)
    return request.param


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_plan_is_the_best_of_all_plans(seed, method):
    random, (data, terms) = np.random.default_rng(seed), shop()
    free = random.permutation(list(CHOICES))[: random.integers(1, 4)].tolist()
    count = {1: 6, 2: 4, 3: 3}[len(free)] - (method == "solves")  # Listing a row is slow.
    contexts = data.drop(columns=free).iloc[random.integers(0, 3 * count, count)]
    objective = terms[random.choice(OBJECTIVES)]
    sense = random.choice(["max", "min"])
    names = random.permutation(TOTALS)[: 1 + seed % 3]
    tables, own = [inputs_of(row, free) for _, row in contexts.iterrows()], []
    if random.random() < 0.4:
        name, relation, limit = own = ROW_LIMITS[random.integers(len(ROW_LIMITS))]
        tables = [t[holds(terms[name].values(t), relation, limit)] for t in tables]
    constraints = [compared(terms[own[0]].expression, *own[1:])] if own else []

    def solve():
        return treeopt.allocate(
            objective.expression, contexts, str(sense), data=data, constraints=constraints
        )

    if not all(map(len, tables)):
        with pytest.raises(treeopt.InfeasibleError, match=r"in the row|No input"):
            solve()
        return
    used = [objective, *(terms[name] for name in names)]
    plans, limits = all_plans(tables, used), []
    example, is_feasible = plans[random.integers(len(plans))], np.ones(len(plans), bool)
    for column, name in enumerate(names, 1):
        is_whole = name in TOTALS[:5]
        relation = random.choice(["<=", ">=", "=="][: 2 + is_whole])
        limit = example[column] + random.choice([0, 0, 1, -1]) * (1 if is_whole else 0.1)
        limits.append((relation, limit))
        constraints.append(compared(total(terms[name].expression), relation, limit))
        is_feasible &= holds(plans[:, column], relation, limit)
    if not is_feasible.any():
        with pytest.raises(treeopt.InfeasibleError, match="No plan meets"):
            solve()
        return

    plan = solve()
    best = {"max": np.max, "min": np.min}[sense](plans[is_feasible, 0])
    assert plan.status == "optimal"
    assert plan.value == plan.bound == pytest.approx(best, rel=1e-6, abs=1e-6)
    frame = plan.to_frame()
    assert frame.index.equals(contexts.index)
    chosen = contexts.assign(**{name: frame[name].array for name in free if name in frame})
    chosen = chosen.assign(**{name: data[name][0] for name in free if name not in frame})
    chosen = chosen.astype(data.dtypes.to_dict())
    assert np.asarray(objective.values(chosen), float) == pytest.approx(frame["value"].to_numpy())
    totals = [np.sum(term.values(chosen)) for term in used[1:]]
    assert plan.totals["value"].tolist() == pytest.approx(totals)
    assert all(holds(value, *limit) for value, limit in zip(totals, limits, strict=True))
    assert not own or holds(terms[own[0]].values(chosen), *own[1:]).all()


# Each takes (tv, web, prediction), as expressions or as arrays.
GAINS = [
    lambda tv, web, sales: sales,
    lambda tv, web, sales: sales - 0.2 * tv + 0.05 * web,
    lambda tv, web, sales: (tv + web) * sales,
    lambda tv, web, sales: (12 - tv) * sales,
]
USES = [lambda tv, web, _: tv + web, lambda tv, web, sales: sales + 0.3 * tv]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_amounts_may_lie_anywhere_in_their_cells(seed):
    random, (model, data) = np.random.default_rng(seed), campaign()
    contexts = data[["size", "web"][: 1 + seed % 2]].iloc[random.integers(0, 8, 3 + 4 * (seed % 2))]
    gain, cap, count = GAINS[random.integers(4)], random.choice([12.3, 20]), len(contexts)
    spent, sold = count * random.uniform(7, 9), count * random.uniform(4.5, 5)
    limits = [(USES[0], random.choice([0, spent]), spent), (USES[1], 0, sold)][
        : 1 + (seed % 3 == 0)
    ]
    inputs = feature("tv"), feature("web"), prediction(model)
    constraints = [inputs[0] + inputs[1] <= cap]
    constraints += [compared(total(u(*inputs)), "==" if a else "<=", b) for u, a, b in limits]

    plan = treeopt.allocate(gain(*inputs), contexts, data=data, step=0, constraints=constraints)

    assert plan.status == "optimal"
    assert plan.value == pytest.approx(best_amounts(contexts, gain, limits, cap), rel=1e-6)
    chosen = contexts.assign(**plan.to_frame().drop(columns=["value", "bound", "status"]))
    chosen = chosen.tv, chosen.web, model.predict(chosen[data.columns])
    assert plan.value == pytest.approx(gain(*chosen).sum(), rel=1e-12)
    assert (chosen[0] + chosen[1] <= cap + 1e-9).all()
    assert all(low - 1e-9 <= use(*chosen).sum() <= high + 1e-9 for use, low, high in limits)


def test_cells_with_equal_predictions_do_not_hold_up_a_proof():
    """The totals cap the objective itself, so no bound helps and every plan must be ruled out."""
    (model, data), tv = campaign(), feature("tv")
    contexts, spent, most = data[["size", "web"]].iloc[[7, 5, 5, 6, 1, 2, 1]], 22.05, 24.7014
    constraints = [tv + feature("web") <= 12.3, total(tv) == spent]
    constraints.append(total(prediction(model) + 0.3 * tv) <= most + 0.3 * spent)
    plan = treeopt.allocate(
        model, contexts, data=data, step=0, constraints=constraints, time_limit=60
    )
    plans = np.zeros((1, 3))
    for _, row in contexts.iterrows():
        cap = 12.3 - row["web"]
        own = [(a, min(b, cap), sales) for ((a, b), _), sales in boxes_of(row) if a <= cap]
        plans = (plans[:, None] + own).reshape(-1, 3)
    low, high, sales = plans.T
    assert plan.status == "optimal"
    assert plan.value == pytest.approx(
        sales[(low <= spent) & (spent <= high) & (sales <= most)].max()
    )


def test_an_amount_keeps_off_a_threshold_that_does_not_matter_to_its_row():
    (model, data), tv = campaign(), feature("tv")
    contexts = data[["size", "web"]][:1]
    trees = [tree.tree_ for tree in model.estimators_[:, 0]]
    thresholds = {cut for tree in trees for cut in tree.threshold[tree.feature == 0]}
    idle = thresholds - {low for ((low, _), _), _ in boxes_of(contexts.iloc[0])}
    just_past = total(tv) == max(idle) + 0.00005
    assert treeopt.allocate(model, contexts, data=data, step=0, constraints=just_past).gap == 0
    with pytest.raises(treeopt.InfeasibleError, match="exactly"):
        treeopt.allocate(model, contexts, data=data, constraints=just_past)


def test_an_equality_is_met_before_any_row_is_listed(monkeypatch):
    (model, data), tv = campaign(), feature("tv")
    contexts, options = data[["size", "web"]][:12], {"data": data, "constraints": total(tv) == 27.7}
    best = treeopt.allocate(model, contexts, **options).value
    monkeypatch.setattr(offers, "MOST_ENTRIES", 0)
    monkeypatch.delattr(Offers, "near_best")
    plan = treeopt.allocate(model, contexts, gap=0.02, **options)
    assert plan.to_frame()["tv"].sum() == pytest.approx(27.7, rel=1e-12)
    assert plan.value - 1e-9 <= best <= plan.bound + 1e-9


@pytest.mark.parametrize(
    "gain",
    [
        lambda tv, sales, library: sales * np.sqrt(tv),
        lambda tv, sales, library: sales - (tv - 6) ** 2,
        lambda tv, sales, library: library.minimum(sales, tv) - 0.1 * tv,
        lambda tv, sales, library: sales / (1 + abs(tv - 4)),
        lambda tv, sales, library: 1 / (-1 - tv**2),
        lambda tv, sales, library: -1 / (1 + (tv + 1) * (tv + 2)),
    ],
)
def test_a_curved_objective_is_no_worse_than_on_a_fine_grid(gain):
    model, data = campaign()
    contexts, tv = data[["size", "web"]][:3], feature("tv")

    def values(row, tv):
        inputs = pd.DataFrame({"tv": tv}).assign(**contexts.iloc[row])[data.columns]
        return gain(tv, model.predict(inputs), np)

    objective = gain(tv, prediction(model), treeopt)
    plan = treeopt.allocate(objective, contexts, data=data, step=0, constraints=total(tv) <= 10.7)
    chosen, hundredths = plan.to_frame()["tv"].to_numpy(), np.arange(1001)
    assert plan.status == "optimal"
    assert chosen.sum() <= 10.7 + 1e-9
    assert plan.value == pytest.approx(sum(values(row, chosen[[row]])[0] for row in range(3)))
    on_grid = best_by_budget([values(row, hundredths / 100) for row in range(3)], hundredths)
    assert -1e-8 <= plan.value - on_grid[:1071].max() < 0.05


def test_choices_and_derived_features_hold_in_each_row():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"spend": random.integers(0, 21, 400), "size": random.uniform(1, 4, 400)})
    data["density"] = data.spend / data["size"]
    model = GradientBoostingRegressor(n_estimators=8, random_state=0)
    model.fit(data, np.sqrt(data.density) + np.sin(data.spend) / 3)
    contexts, spend, costs = data[["size"]][:4], feature("spend"), [0, *range(8, 21)]
    every = pd.concat([contexts.assign(spend=cost) for cost in costs])
    values = model.predict(every.assign(density=every.spend / every["size"])[data.columns])
    constraints = [total(spend) <= 29, (spend == 0) | (spend >= 8)]

    plan = treeopt.allocate(model, contexts, data=data, constraints=constraints)

    assert plan.status == "optimal"
    assert plan.value == pytest.approx(best_by_budget(values.reshape(-1, 4).T, costs)[:30].max())
    frame = plan.to_frame()
    assert frame["density"].tolist() == pytest.approx((frame["spend"] / contexts["size"]).tolist())


def best_by_budget(values, costs):
    """For each whole total cost, the best sum of one value from each row."""
    best = np.zeros(1)
    for row in values:
        padded = [
            np.pad(best + v, (c, max(costs) - c), constant_values=-np.inf)
            for v, c in zip(row, costs, strict=True)
        ]
        best = np.max(padded, axis=0)
    return best


@pytest.fixture(scope="module")
def stores():
    """300 rows, of which many are the same, and the best sales for each total spend."""
    data, terms = shop()
    contexts = data.drop(columns="spend")[:30].sample(300, replace=True, random_state=0)
    every = pd.concat([contexts.assign(spend=spend) for spend in CHOICES["spend"]])
    values = terms["sales"].values(every).reshape(-1, len(contexts)).T

    def solve(*constraints, **options):
        sales = terms["sales"].expression
        return treeopt.allocate(sales, contexts, data=data, constraints=constraints, **options)

    return solve, best_by_budget(values, CHOICES["spend"])


def test_many_rows_reach_the_knapsacks_optimum_and_report_the_margin(stores, method):
    solve, best = stores
    plan = solve(total(feature("spend")) <= 700.5)
    assert (plan.status, plan.gap) == ("optimal", 0)
    assert plan.value == pytest.approx(best[:701].max(), rel=1e-7)
    ((value, limit, slack, price),) = plan.totals.to_numpy()
    assert (value, limit, slack) == (plan.to_frame()["spend"].sum(), 700.5, 700.5 - value)
    assert (best[800] - best[700]) / 100 < price < (best[700] - best[600]) / 100
    assert "proved optimal" in repr(pickle.loads(pickle.dumps(plan)))
    saved, frame = json.loads(json.dumps(plan.to_dict(), allow_nan=False)), plan.to_frame()
    assert (saved["status"], saved["value"], saved["bound"]) == ("optimal", plan.value, plan.bound)
    assert pd.DataFrame(saved["totals"]).T.to_dict() == plan.totals.to_dict()
    assert (saved["index"], saved["rows"]) == (frame.index.tolist(), frame.to_dict("records"))


def test_an_equality_is_met_at_a_loss(stores):
    solve, best = stores
    assert solve(total(feature("spend")) == 1790).value == pytest.approx(best[1790], rel=1e-7)
    assert solve().value == pytest.approx(best.max(), rel=1e-7)
    assert solve(total(feature("spend")) <= 0).value == pytest.approx(best[0], rel=1e-7)


def test_a_bound_holds_at_every_stop(stores, method):
    solve, best = stores
    budget, best = total(feature("spend")) <= 700, best[:701].max()
    plans = [solve(budget, gap=0.05), solve(budget, absolute_gap=1)]
    assert plans[0].gap <= 0.05
    assert plans[1].bound - plans[1].value <= 1
    for solves in (0, 40, 70) if method == "solves" else ():
        with pytest.raises(treeopt.Interrupted) as caught:
            solve(budget, solver=Interrupting(solves))
        assert (caught.value.result is None) == (solves == 0)
        plans += [caught.value.result] * (solves > 0)
    for plan in plans:
        assert plan.value - 1e-4 <= best <= plan.bound + 1e-4
        assert plan.to_frame()["spend"].sum() <= 700
    with pytest.raises(treeopt.NoSolutionError, match="time limit"):
        solve(budget, time_limit=0)


def test_each_row_counts_at_its_worst_under_a_tolerance():
    data, terms = shop()
    contexts = data.drop(columns="spend")[:3]
    every = pd.concat([contexts.assign(spend=s) for s in np.arange(-1, 7.1, 0.5)])
    values = terms["sales"].values(every).reshape(-1, len(contexts)).T
    worst = np.array([values[:, 2 * s : 2 * s + 5].min(axis=1) for s in CHOICES["spend"]]).T
    options = {"data": data, "tolerance": {"spend": 1}}
    sales, budget = terms["sales"].expression, total(feature("spend")) <= 7
    plan = treeopt.allocate(sales, contexts, constraints=budget, **options)
    best = best_by_budget(worst, CHOICES["spend"])
    assert plan.value == pytest.approx(best[:8].max())
    plan = treeopt.allocate(sales, contexts, constraints=total(feature("spend")) == 7, **options)
    assert plan.value == pytest.approx(best[7])
    with pytest.raises(treeopt.InputError, match=r"tolerance.*total"):
        treeopt.allocate(sales, contexts, constraints=total(sales) <= 20, **options)


@pytest.mark.parametrize("step", [None, 0.1])
@pytest.mark.parametrize("relation", ["<=", "=="])
def test_a_float32_column_adds_up_to_its_total(step, relation):
    model, data = campaign()
    contexts, spent = data[["size", "web"]][:20], feature("tv")
    plans = [
        treeopt.allocate(
            spent * prediction(model),
            contexts,
            data=own,
            step=step and {"tv": step},
            constraints=compared(total(spent), relation, 77.7),
        )
        for own in (data, data.astype({"tv": np.float32}))
    ]
    assert [plan.status for plan in plans] == ["optimal"] * 2
    assert plans[1].value == pytest.approx(plans[0].value, rel=1e-6)
    assert plans[1].to_frame()["tv"].sum() == pytest.approx(77.7, rel=3e-7)
    assert plans[1].to_frame()["tv"].sum() <= 77.7 or step or relation == "=="


def test_the_allowance_for_float32_does_not_list_one_input_for_ever(method):
    model, data = campaign()
    data, tv, halves = data.astype({"tv": np.float32}), feature("tv"), np.arange(21) / 2
    contexts = data[["size", "web"]][:3]
    uses = [
        halves * model.predict(pd.DataFrame({"tv": halves}).assign(**row)[data.columns])
        for row in contexts.to_dict("records")
    ]
    limit = total(tv * prediction(model)) <= 20.3
    plan = treeopt.allocate(tv, contexts, data=data, step={"tv": 0.5}, constraints=limit)
    assert plan.status == "optimal"
    assert plan.value == sum(np.ix_(*[halves] * 3))[sum(np.ix_(*uses)) <= 20.3].max()


def test_a_total_out_of_reach_says_how_near_it_can_come(method):
    data, terms = shop()
    contexts, sales = data.drop(columns="spend")[:4], terms["sales"].expression

    def solve(constraints):
        return treeopt.allocate(sales, contexts, data=data, constraints=constraints)

    spend = feature("spend")
    with pytest.raises(treeopt.InfeasibleError, match=r"budget: .* least reachable total is 8\."):
        solve({"budget": total(spend) <= 5, "least": spend >= 2})
    with pytest.raises(treeopt.InfeasibleError, match="greatest reachable total") as caught:
        solve(total(sales) >= 1000)
    plans = all_plans(
        [inputs_of(row, ["spend"]) for _, row in contexts.iterrows()], [terms["sales"]]
    )
    assert caught.value.best == pytest.approx(plans.max())
    assert solve(total(sales) >= caught.value.best).value == caught.value.best
    with pytest.raises(treeopt.InfeasibleError, match="together") as caught:
        solve([total(spend) <= 1, total(sales) >= plans.max() - 0.01])
    assert len(caught.value.conflict) == 2
    with pytest.raises(treeopt.InfeasibleError, match="exactly"):
        solve(total(2 * spend) == 7)


def test_a_row_without_an_input_is_named(method):
    data, terms = shop()
    contexts = data.drop(columns="spend")[:3].assign(cost=[1, 9, 2]).set_axis(["a", "Åbo", "c"])
    constraints = [feature("spend") >= feature("cost"), total(feature("spend")) <= 99]
    with pytest.raises(treeopt.InfeasibleError, match="row 'Åbo' of `contexts`"):
        treeopt.allocate(terms["sales"].expression, contexts, data=data, constraints=constraints)


def test_rows_that_all_lie_outside_the_bounds_are_named():
    model, data = campaign()
    contexts, enough = data[["size", "web"]][:3].assign(size=99), total(model) >= 1
    with pytest.raises(treeopt.InfeasibleError, match="rows 0, 1"):
        treeopt.allocate(model, contexts, data=data, bounds={"size": (0, 9)}, constraints=enough)


def test_a_missing_coefficient_is_named(method):
    model, data = campaign()
    contexts = data[["size", "web"]][:3].assign(cost=[1, np.nan, 2]).set_axis(["a", "Åbo", "c"])
    budget = total(feature("cost") * feature("tv")) <= 9
    with pytest.raises(treeopt.InputError, match="row 'Åbo' of `contexts` has no value for 'cost'"):
        treeopt.allocate(model, contexts, data=data, constraints=budget)


def test_rows_that_leave_nothing_to_choose_are_refused():
    model, data = campaign()
    with pytest.raises(treeopt.InputError, match="Leave out the columns"):
        treeopt.allocate(model, data[:3], data=data, constraints=total(feature("tv")) <= 1000)


def test_a_misplaced_total_is_refused():
    (model, data), tv = campaign(), feature("tv")
    contexts = data[["size", "web"]][:3]
    with pytest.raises(treeopt.InputError, match=r"treeopt\.allocate"):
        treeopt.optimize(model, data=data, constraints=total(tv) <= 5)
    with pytest.raises(treeopt.InputError, match=r"treeopt\.allocate"):
        treeopt.optimize_many(total(model), contexts, data=data)
    for constraint in (tv <= 0.5 * total(tv), total(total(tv)) <= 5, total(tv) / total(model) <= 1):
        with pytest.raises(treeopt.InputError, match="weighted sum of totals"):
            treeopt.allocate(model, contexts, data=data, constraints=constraint)
    with pytest.raises(treeopt.InputError, match="To count rows"):
        total(tv >= 1)
    with pytest.raises(treeopt.InputError, match="bounds on 'tv'"):
        treeopt.allocate(model, contexts, constraints=total(tv) <= 5)
    plans = [
        treeopt.allocate(objective, contexts, bounds={"tv": (0, None)}, constraints=total(tv) <= 5)
        for objective in (model, total(model) + 1)
    ]
    assert plans[1].value == pytest.approx(plans[0].value + 1)


@pytest.mark.parametrize("seed", [3, 6])
def test_a_plan_is_proved_though_each_row_alone_would_cost_nothing(seed):
    data = pd.DataFrame(np.argwhere(np.ones((6, 4))), columns=["store", "units"])
    prices = np.random.default_rng(seed).random(24) + 0.1
    cost = prediction(DecisionTreeRegressor().fit(data, prices)) * feature("units")
    stores, demand = data[["store"]][::4], total(feature("units")) >= 8
    plan = treeopt.allocate(cost, stores, "min", data=data, constraints=demand)
    costs = sum(np.ix_(*prices.reshape(6, 4) * np.arange(4)))
    assert plan.status == "optimal"
    assert plan.value == pytest.approx(costs[np.indices(costs.shape).sum(axis=0) >= 8].min())
