"""Products, ratios, links, extremes and choices, against enumeration through `predict`."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import RandomForestRegressor
from support.expression_oracle import GRID, Drawer, models
from support.seeds import seed_count

import treeopt
from treeopt import feature as f
from treeopt import prediction
from treeopt.core.run import Run
from treeopt.problem.ranges import Graph, whole_ranges
from treeopt.solve.nonlinear.branching import Part
from treeopt.solve.nonlinear.search import NonlinearSearch
from treeopt.solve.task import read_statement

SEEDS = seed_count(30)


def drawn(drawer):
    objective = drawer.expression(drawer.pick(1, 2, 2))
    constraints = [
        drawer.constraint(drawer.pick(0, 0, 1, 2)) for _ in range(drawer.pick(0, 1, 1, 2))
    ]
    is_feasible = np.all(
        [np.ones(len(drawer.grid), bool), *(own.values for own in constraints)], axis=0
    )
    return objective, [own.ours for own in constraints], is_feasible


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_expressions_in_both_senses(seed):
    objective, constraints, is_feasible = drawn(Drawer(seed))
    solver = {3: "scip", 7: "gurobi"}.get(seed % 10, "search")
    options = {"data": GRID, "constraints": constraints, "solver": solver, "threads": 1}
    if not is_feasible.any():
        with pytest.raises(treeopt.InfeasibleError):
            treeopt.optimize(objective.ours, "max", **options)
        return
    for sense in ("max", "min"):
        result = treeopt.optimize(objective.ours, sense, **options)
        row = (pd.Series(result.x) == GRID).all(axis=1).argmax()
        best = getattr(np, sense)(objective.values[is_feasible])
        assert (result.status, is_feasible[row]) == ("optimal", True)
        assert result.value == pytest.approx(objective.values[row], abs=1e-5, rel=1e-5)
        assert result.value == pytest.approx(best, abs=2e-5, rel=2e-5)
    assert "optimal" in str(result)


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b, p, q: ((a - 4) * p + b * q, []),
        lambda a, b, p, q: (p * q - a / 9, [p + q >= 0.5]),
        lambda a, b, p, q: (a - b, [(p >= 0.2) | (q >= 1.3)]),
        lambda a, b, p, q: (-abs(p - 0.3) - q / b, [a * q >= 2]),
    ],
)
def test_each_expression_counts_at_its_own_worst(build):
    pair, shifts = (models()["plain"], models()["poisson"]), (-1.2, -0.7, -0.2, 0.2, 0.7, 1.2)
    seen = (GRID + np.array([a, 0, c]) for a, c in itertools.product(shifts, shifts))
    cases = [build(GRID.a, GRID.b, *(model.predict(own) for model in pair)) for own in seen]
    worst = np.min([values for values, _ in cases], axis=0)
    is_safe = np.all([GRID.a > 0, *(limit for _, limits in cases for limit in limits)], axis=0)
    objective, constraints = build(f("a"), f("b"), *map(prediction, pair))
    options = {"data": GRID, "constraints": constraints, "tolerance": {"a": 1.2, "c": 1.2}}
    assert treeopt.optimize(objective, **options).value == pytest.approx(
        worst[is_safe].max(), abs=1e-5
    )


def smooth_grid(count):
    sides = np.linspace(1.001, 6.999, count), np.linspace(1.001, 5.999, count), [0.0]
    return pd.DataFrame(itertools.product(*sides), columns=[*"abc"])


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b, p, q: ((a - 1) * p + (b - 2) * q, [a * p + b * q >= 3]),
        lambda a, b, p, q: (p - a * b / 9, [a * b >= 11.3]),
        lambda a, b, p, q: (q / (a + 2 * b), [a / b >= 1.7]),
        lambda a, b, p, q: (p - (a - 3.3) ** 2 - (a - b) ** 2, [a + b <= 6.1]),
        lambda a, b, p, q: (q * np.log(a) - abs(b - 2.6), [(a + b <= 4.2) | (a - b >= 3.1)]),
    ],
)
def test_smooth_inputs_reach_the_best_of_a_fine_grid(build):
    grid, pair = smooth_grid(300), (models()["plain"], models()["poisson"])
    values, limits = build(grid.a, grid.b, *(model.predict(grid) for model in pair))
    objective, constraints = build(f("a"), f("b"), *map(prediction, pair))
    result = treeopt.optimize(objective, data=GRID * 1.0, fixed={"c": 0}, constraints=constraints)
    best, row = values[np.all(limits, axis=0)].max(), result.to_input(pair[0])
    assert result.status == "optimal"
    assert best <= result.value <= best + 0.1
    value, _ = build(row.a, row.b, *(model.predict(row) for model in pair))
    assert result.value == pytest.approx(value.item(), rel=1e-6)


@pytest.mark.parametrize("norm", [1, 2, "inf"])
def test_the_nearest_point_of_a_plane_and_the_farthest_from_some_rows(norm):
    bounds, weights = dict.fromkeys("abc", (0, 1)), np.array([1.0, 2.0, 3.0])
    plane = sum(w * f(name) for w, name in zip(weights, "abc", strict=True)) >= 1.5
    away = treeopt.distance(dict.fromkeys("abc", 0), norm=norm)
    nearest = treeopt.optimize(away, "min", bounds=bounds, constraints=[plane])
    dual = {1: np.inf, 2: 2, "inf": 1}[norm]
    assert nearest.value == pytest.approx(1.5 / np.linalg.norm(weights, dual), rel=1e-8)
    corners = pd.DataFrame(itertools.product((0.0, 1.0), repeat=3), columns=[*"abc"])
    farthest = treeopt.optimize(treeopt.distance(corners, norm=norm), "max", bounds=bounds)
    assert farthest.value == pytest.approx(np.linalg.norm([0.5] * 3, float(norm)), rel=1e-8)


@pytest.fixture(scope="module")
def shares():
    labels = np.random.default_rng(0).integers(0, 8, len(GRID))
    return xgboost.XGBClassifier(n_estimators=8, max_depth=3).fit(GRID, labels)


@pytest.mark.parametrize("sense", ["max", "min"])
@pytest.mark.parametrize(
    "build",
    [
        lambda a, b, p: (a * p, []),
        lambda a, b, p: (3 - (a - 4.5) * (0.1 - p), []),
        lambda a, b, p: (p * (a - 2 * b), [a + b <= 9]),
        lambda a, b, p: ((a - 1) * (1 - 9 * p), [a * b >= 7, p >= 0.1]),
    ],
)
def test_a_factor_times_a_softmax_needs_few_nodes(shares, build, sense):
    values, holds = build(GRID.a, GRID.b, shares.predict_proba(GRID)[:, 5].astype(float))
    objective, limits = build(f("a"), f("b"), prediction(shares, 5))
    result = treeopt.optimize(objective, sense, data=GRID, constraints=limits, threads=1)
    best = getattr(values[np.all([values.notna(), *holds], axis=0)], sense)()
    assert (result.status, result.value) == ("optimal", pytest.approx(best, abs=1e-6))
    assert result.stats.nodes < 200


def test_a_limit_that_the_best_input_meets_exactly_admits_it():
    model = models()["plain"]
    revenue = GRID.a * model.predict(GRID).astype(float)
    for limit in np.unique(revenue)[-4:]:
        reaches = f("a") * prediction(model) >= limit
        result = treeopt.optimize(f("a") + f("b") / 10, "min", data=GRID, constraints=[reaches])
        assert result.value == (GRID.a + GRID.b / 10)[revenue >= limit].min()


@pytest.mark.parametrize("offset", [0, 10, 1000])
@pytest.mark.parametrize("ratio", [6.1 / 13.1, 19.1 / 10.7])
def test_a_ratio_of_two_free_numbers_may_be_held_equal_to_a_number(ratio, offset):
    limit = f("c") / f("b") + f("a") == ratio + offset
    options = {"bounds": {"b": (1, 20), "c": (0, 20)}, "fixed": {"a": offset}}
    for sense, best in ("min", ratio), ("max", min(20, 20 * ratio)):
        result = treeopt.optimize(f("c"), sense, constraints=[limit], **options)
        assert result.value == pytest.approx(best)
        assert result.x["c"] / result.x["b"] == pytest.approx(ratio)


def test_a_choice_on_one_feature_leaves_a_gap_and_a_negation_is_strict():
    bounds, slag = {"slag": (0, 100)}, f("slag")
    gap = (slag == 0) | (slag >= 60)
    assert treeopt.optimize(abs(slag - 40), "min", bounds=bounds, constraints=gap).x["slag"] == 60
    assert treeopt.optimize(abs(slag - 25), "min", bounds=bounds, constraints=gap).x["slag"] == 0
    assert 5 < treeopt.optimize(slag, "min", bounds=bounds, constraints=~(slag <= 5)).value < 5.01
    above = ~(f("a") + f("b") <= 7)
    assert treeopt.optimize(f("a") + f("b"), "min", data=GRID, constraints=above).value == 8


def test_a_choice_that_is_listed_twice_is_still_a_choice():
    a, b = f("a"), f("b")
    either = (a + b <= 3) | (a - b >= 7)
    box = {"a": (0, 10), "b": (0, 10)}
    assert treeopt.optimize(a + b, bounds=box, constraints=[either, either]).value == 13


def test_a_constant_objective_asks_for_any_feasible_input():
    votes = models()["votes"]
    result = treeopt.optimize(
        0, data=GRID, constraints=[~treeopt.predicts(votes, 0), f("a") * f("b") == 12]
    )
    assert (result.value, result.x["a"] * result.x["b"]) == (0, 12)
    assert votes.predict(result.to_input())[0] != 0


def test_a_fixed_feature_is_a_coefficient_in_every_context():
    model, table = (
        models()["binary"],
        GRID.assign(value=GRID.a * models()["binary"].predict_proba(GRID)[:, 1] - GRID.b / 9),
    )
    frame = treeopt.optimize_many(
        f("a") * prediction(model) - f("b") / 9, pd.DataFrame({"a": range(1, 8)}), data=GRID
    )
    np.testing.assert_allclose(frame["value"], table.groupby("a")["value"].max(), rtol=1e-6)


def test_a_divisor_may_be_kept_from_zero_by_any_means():
    ratio = f("a") / f("c")
    for limits in ({"bounds": {"c": {-2, 1}}}, {"constraints": [f("c") >= f("b")]}):
        assert treeopt.optimize(ratio, data=GRID, **limits).value == 7
    with pytest.raises(treeopt.InputError, match=r"divisor of a / c can be 0.*`bounds`"):
        treeopt.optimize(ratio, data=GRID)
    with pytest.raises(treeopt.InputError, match=r"log\(c\) is not finite.*falls to -2"):
        treeopt.optimize(np.log(f("c")), data=GRID)
    with pytest.raises(treeopt.InputError, match=r"helper variable, pass bounds=\{'t'"):
        treeopt.optimize(f("t") * prediction(models()["plain"]), data=GRID)


def test_a_factor_of_zero_leaves_the_other_terms():
    model = models()["plain"]
    own, nothing = prediction(model), 0 * f("a")
    for factor, values in ((1, 1), (f("b"), GRID.b)):
        result = treeopt.optimize(factor * own + nothing * own, data=GRID)
        assert result.value == pytest.approx((values * model.predict(GRID)).max())


def test_a_distance_to_several_rows_prints_none_of_them_as_what_was():
    assert "was" not in str(treeopt.optimize(treeopt.distance(GRID[::50]), "max", data=GRID))
    nothing = treeopt.distance(GRID[:2], features=[], norm="inf")
    assert treeopt.optimize(nothing, "min", data=GRID).value == 0


def test_a_test_among_choices_is_printed_as_it_was_written():
    assert str(f("a").isin([1]) | (f("b") >= 1)) == "a.isin([1]) | (b >= 1)"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_objective_that_overflows_is_refused():
    with pytest.raises(treeopt.InputError, match="overflows"):
        treeopt.optimize(np.exp(f("a")), bounds={"a": (0, 1000)})


def test_a_limit_stops_the_search_with_a_valid_bound():
    pair = [models()[name] for name in ("plain", "softmax")]
    values = GRID.a * pair[0].predict(GRID) + GRID.b * pair[1].predict_proba(GRID)[:, 1]
    objective = f("a") * prediction(pair[0]) + f("b") * prediction(pair[1], 1)
    for limit in ({"time_limit": 0}, {"gap": 0.3}):
        result = treeopt.optimize(objective, data=GRID, **limit)
        assert result.value <= values.max() + 1e-5 <= result.bound + 2e-5


def tightened(objective, constraints, cutoff=-np.inf):
    """The least and greatest a and b, each from 1 to 10, that a search's first node is left."""
    bounds = dict.fromkeys("ab", (1, 10))
    problem = (
        read_statement(objective, "max", bounds=bounds, constraints=constraints).task().problem
    )
    whole = whole_ranges(problem)
    part = Part.of(problem, whole.low, whole.high)
    for row in problem.rows.required:
        part.low[row] = max(part.low[row], 0.0)
    search = NonlinearSearch(treeopt.Search(), problem, Run(cutoff=cutoff), [part])
    ranges = search._tightened(part, Graph(problem.rows, {}))
    return ranges and Part.of(ranges.problem, [], []).inputs


def test_tightening_keeps_just_the_inputs_that_can_beat_the_cutoff():
    a, b = f("a"), f("b")
    assert tightened(a * b, []) == pytest.approx(np.array([[1, 1], [10, 10]]))
    assert tightened(a * b, [], cutoff=80) == pytest.approx(np.array([[8, 8], [10, 10]]))
    assert tightened(a + b, [a * b <= 4]) == pytest.approx(np.array([[1, 1], [4, 4]]))
    assert tightened(a * b, [], cutoff=101) is None


def test_tightening_ends_a_node_that_only_its_last_pass_finds_empty():
    a, b = f("a"), f("b")
    rules = [a + b <= 12, 2 * a - b >= 10]  # They meet at 22/3 and 14/3, whose product is 34.2.
    assert tightened(a * b, rules, cutoff=34.2) is not None
    assert tightened(a * b, rules, cutoff=50) is None


@pytest.mark.parametrize("start", [0, 100])
def test_a_curve_of_a_sum_far_from_zero_has_its_whole_front(start):
    a, b = f("a"), f("b")
    goals = [(a + b, "min"), (np.sqrt(start + a + b), "max")]
    front = treeopt.pareto(goals, bounds=dict.fromkeys("ab", (1, 3)), integer=["a", "b"])
    assert front.values == pytest.approx(np.array([(k, np.sqrt(start + k)) for k in range(2, 7)]))


def test_an_optimum_that_ties_along_the_threshold_of_a_derived_product_is_proved():
    random = np.random.default_rng(9)
    table = pd.DataFrame(random.integers(2, 12, (200, 2)) * 0.75, columns=[*"ab"]).eval("d = a * b")
    target = np.sin(2 * table.d / table.d.std()) + random.normal(0, 0.5, 200)
    model = RandomForestRegressor(4, max_depth=6, max_features=2, random_state=0).fit(table, target)
    price = 0.3 / table.d.std()
    result = treeopt.optimize(prediction(model) - price * f("d"), data=table, time_limit=20)
    assert result.status == "optimal"
    assert result.value >= (model.predict(table) - price * table.d).max()
