"""Pairings that are too rare for the short form of the generated test to meet."""

import functools

import numpy as np
import pandas as pd
import pytest
from combined.worlds import LABELS, Model, SingleWorld, TracedWorld, World, typical
from scipy.optimize import milp
from scipy.special import softmax
from sklearn.tree import DecisionTreeRegressor
from support.host_models import SCIP
from support.models import every_row, small_model

import treeopt
from treeopt import feature, prediction, total

A, B, C, D = map(feature, "abcd")
SUM, PRODUCT = (World("ascii", relation, False) for relation in ("sum", "product"))


def stumps(names, *splits):
    """A sum of trees, each a (column, threshold, left value, right value)."""
    trees = [
        {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [column, 0, 0]}
        | {"threshold": [threshold, 0, 0], "value": [0, *values]}
        for column, threshold, *values in splits
    ]
    return treeopt.Ensemble.from_arrays(trees, features=list(names), split="<=")


def test_contexts_in_one_cell_each_get_their_own_derived_value():
    model, contexts = stumps("abd", (1, 1.25, 0, 1)), pd.DataFrame({"a": [1, 2, 3]})
    options = {"bounds": {"b": {1, 2}}, "derived": {"d": A * B}}
    assert treeopt.optimize_many(model, contexts, **options)["d"].tolist() == [2, 4, 6]


def test_a_conflict_is_found_under_a_tolerance_on_the_part_of_a_derived_feature():
    model = Model(PRODUCT, "lightgbm", "number").fitted
    rules = {"light": prediction(model) <= 99, "small": A + C <= 2, "large": A + C >= 3}
    with pytest.raises(treeopt.InfeasibleError) as caught:
        treeopt.optimize(model, data=PRODUCT.data, tolerance={"a": 0.3}, constraints=rules)
    assert caught.value.conflict == ("small", "large")


def test_a_worst_case_is_found_where_a_part_may_be_missing():
    # The lowest leaves, a > 1.5 with d <= 0.5, cannot be met together, as d is a - 1.
    model = stumps("acd", (0, 1.5, 0, -2), (2, 0.5, -1, 0), (2, 1.5, 0, 5))
    options = {"derived": {"d": A + C}, "tolerance": {"a": 0.6}, "fixed": {"c": -1}}
    data = every_row({"a": [1.0, 2, 3], "c": [-1.0, 0]}).eval("d = a + c")
    found = treeopt.optimize_many(model, pd.DataFrame({"a": [2.0]}), data=data, **options)
    assert found["value"].item() == -2


def test_a_derived_feature_keeps_its_cell_while_others_deviate():
    # At a = 1, d is 0, which a solver cannot tell from being above the threshold.
    model = stumps("abd", (0, 1.5, 1, 0), (1, 1.25, 0, 1), (2, 1e-35, 0, 2))
    options = {"bounds": {"a": (1, 3), "b": (1, 2)}, "integer": ["a"], "derived": {"d": A - 1}}
    assert treeopt.optimize(model, tolerance={"b": 0.1}, **options).value == 3


def test_a_scenario_reaches_the_thresholds_of_a_derived_feature():
    model = stumps("abd", (2, 6, 0, -9), (2, 5.9, 0, 1))
    options = {"bounds": {"a": (1, 4), "b": {2}}, "integer": ["a"], "derived": {"d": A * B}}
    later = prediction(model, fixed={"a": A + 1})
    assert treeopt.optimize(later, **options).x["a"] == 2
    rows = pd.DataFrame({"b": [2, 2]})
    assert treeopt.allocate(later, rows, **options, constraints=total(A) <= 3).value == 1


def test_two_inputs_meet_a_constraint_on_a_scenario():
    model, data = Model(SUM, "lightgbm", "number"), SUM.data
    rule = prediction(model.fitted, fixed={"c": 1}) >= 0
    allowed = data[model.predict(SUM.derive(data.assign(c=1))) >= 0]
    values = pd.Series(model.predict(allowed), allowed.index)
    spread = values.groupby([allowed[name] for name in "abc"]).agg(np.ptp).max()
    options = {"data": data, "bounds": {"b": set(data["b"])}, "constraints": rule}
    assert treeopt.sensitivity(model.fitted, "kind", **options).value == pytest.approx(spread)
    options["solver"] = treeopt.Search(node_limit=1)
    assert treeopt.sensitivity(model.fitted, "kind", **options).bound >= spread - 1e-9


@pytest.mark.parametrize("solver", ["search", "scip"])
def test_a_ratio_that_ends_at_a_round_threshold_stays_on_its_side(solver):
    model = stumps("abd", (2, np.nextafter(4.5, 5), 1, 0))
    data = every_row({"a": [1.0, 5], "b": [0.5, 2]}).eval("d = a / b")
    options = {"data": data, "derived": {"d": A / B}, "fixed": {"a": 5}, "step": 0}
    away = treeopt.distance({"a": 5, "b": 1, "d": 5}, norm=2)
    x = treeopt.optimize(
        away, "min", constraints=prediction(model) >= 1, **options, solver=solver
    ).x
    assert 4.4999 < x["a"] / x["b"] <= np.nextafter(4.5, 5)


def test_a_ratio_of_whole_numbers_is_reached_however_near_its_threshold():
    model = stumps("abd", (2, 4 / 3 - 1e-9, 0, 1))
    options = {"data": every_row({"a": [1, 4], "b": [1, 4]}).eval("d = a / b"), "immutable": ["a"]}
    row, target = pd.DataFrame({"a": [4], "b": [4], "d": [1.0]}), [prediction(model) >= 1]
    advice = treeopt.counterfactuals(model, row, target, derived={"d": A / B}, **options)
    assert advice["b"].item() == 3


def test_a_window_holds_only_the_labels_that_its_constraints_allow():
    model, oak = Model(SUM, "lightgbm", "number").fitted, feature("kind").isin(["oak"])
    rules, tolerance = [prediction(model) >= -99, oak], {"kind": {"oak", "ash"}}
    safe = treeopt.window(rules, data=SUM.data, tolerance=tolerance)
    assert safe.ranges["kind"].values == ("oak",)


@pytest.mark.parametrize(
    ("scenario", "options", "kinds"),
    [
        (A + 1, {"fixed": {"a": 2}}, ("ash", "oak", "yew")),
        (3 + 2 * feature("kind").isin(["yew"]), {}, ("ash", "oak")),
    ],
)
def test_a_window_counts_only_the_values_that_a_scenario_takes(scenario, options, kinds):
    data = World("ascii", None, False).data
    model = DecisionTreeRegressor().fit(data[["a", "b"]], (data.a > 3) & (data.b > 1))
    rules = [prediction(model, fixed={"a": scenario}) <= 0.5, feature("kind").isin(LABELS)]
    safe = treeopt.window(rules, data=data, **options)
    assert (safe.width, safe.ranges["kind"].values) == (1, kinds)


@pytest.mark.parametrize(("name", "value"), [("c", True), ("kind", "yew")])
def test_a_window_follows_what_is_derived_from_bools_and_labels(name, value):
    data = every_row({"a": [0.0, 1.0], "b": [False, True], "c": [False, True], "kind": LABELS})
    data["d"] = 1 * data.b + (data[name] == value)
    model, formula = stumps("ad", (1, 1.5, 0, 1)), B + feature(name).isin([value])
    safe = treeopt.window(prediction(model) <= 0.5, data=data, derived={"d": formula})
    is_inside = [all(row[k] in safe.ranges[k] for k in ("b", name)) for row in data.iloc]
    assert (safe.width, set(data.d[is_inside])) == (1, {0, 1})


def test_a_window_leaves_out_a_tie_with_a_strict_limit():
    data = every_row({"a": [0.0, 1.0], "b": [0.0, 1.0]}).eval("d = a * b")
    model = stumps("abd", (0, 0.75, 1, 0.5), (2, 0.1, 0.25, 0))
    rule = ~(prediction(model) <= 0.5)
    safe = treeopt.window(rule, data=data, derived={"d": A * B}, fixed={"b": 0.2})
    assert (safe.ranges["a"].low, safe.ranges["a"].high) == (0, 0.75)


def test_a_window_may_touch_a_cell_of_a_derived_feature_that_it_never_enters():
    data = every_row({"a": [0, 1, 2], "b": [0, 1]}).eval("d = a + b")
    # Only a > 0.5 with d <= 0.5 is unsafe, which takes a negative b.
    model = stumps("abd", (0, 0.5, 0, 1), (2, 0.5, 1, 0))
    safe = treeopt.window(prediction(model) <= 1.5, data=data, derived={"d": A + B})
    assert safe.width == 1


def test_a_worst_case_finds_the_cell_that_sets_a_product_of_0_apart():
    # As in LightGBM, 0 has a cell of its own. Only there is the prediction 0.
    at_zero = (2, -1e-35, 1, 0), (2, 1e-35, 0, 1), (1, -1e-35, -0.1, 0), (1, 1e-35, 0, -0.1)
    model, data = stumps("abd", *at_zero), pd.DataFrame({"a": [1, 3], "b": -1.0, "d": [-1, 3]})
    options = {
        "data": data,
        "derived": {"d": A * B},
        "bounds": {"b": (-1, 1), "d": (-np.inf, np.inf)},
    }
    found = treeopt.optimize(model, fixed={"a": 3, "b": 0.1}, tolerance={"b": 0.7}, **options)
    assert (found.value, found.worst["b"]) == (0, 0)
    safe = treeopt.window(prediction(model) >= 0.5, **options)
    assert 0 not in safe.ranges["b"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("formula", "tolerance"), [(A * B, {"a": 1.25}), (A - B, {"a": 0.7, "b": 0.3})]
)
def test_lightgbm_may_set_a_derived_0_apart_under_a_tolerance(formula, tolerance, seed):
    def derived(rows):
        return rows.eval("d = a - b" if "b" in tolerance else "d = a * b")

    data = derived(every_row({"a": range(4), "b": range(-1, 2)}))
    y = np.random.default_rng(seed).normal(size=len(data)) - 3 * (data.d == 0)
    model = small_model("lightgbm", 3, 4).fit(pd.concat([data] * 4), np.tile(y, 4))
    options = {"data": data, "derived": {"d": formula}, "tolerance": tolerance}
    for row in data[data.d == 0].index[:2]:
        found = treeopt.optimize(model, fixed=data.loc[row, ["a", "b"]].to_dict(), **options)
        offsets = {name: np.linspace(-1, 1, 21) * tolerance.get(name, 0) for name in "ab"}
        seen = derived(every_row({name: data[name][row] + offsets[name] for name in "ab"}))
        assert found.value <= model.predict(seen).min() + 1e-12
        worst = derived(pd.DataFrame([found.x | found.worst])[["a", "b"]])
        assert found.value == pytest.approx(model.predict(worst)[0])


@pytest.mark.parametrize("seed", [1, 9])
def test_the_end_of_a_tolerance_may_take_a_difference_to_0(seed):
    data = every_row({"a": range(4), "b": range(-1, 2)}).eval("d = a - b")
    y = np.random.default_rng(seed).normal(size=len(data)) - 3 * (data.d == 0)
    model = small_model("lightgbm", 3, 4).fit(pd.concat([data] * 4), np.tile(y, 4))
    found = treeopt.optimize(model, data=data, derived={"d": A - B}, tolerance={"a": 1})
    seen = (data.assign(a=data.a + own, d=data.d + own) for own in np.linspace(-1, 1, 9))
    assert found.value == pytest.approx(np.min([*map(model.predict, seen)], axis=0).max())


@pytest.mark.parametrize("factor", [-2, 0.5, 1.5])
def test_a_worst_case_counts_each_probability_of_a_forest_by_its_own_factor(factor):
    world = World("ascii", None, False)
    model, shifts = Model(world, "forest", "multiclass"), np.array([-0.6, 0, 0.6])
    objective = prediction(model.fitted, 0) + factor * prediction(model.fitted, 1)
    rows = world.data[:12]
    found = treeopt.optimize_many(objective, rows, data=world.data, tolerance={"a": 0.6})
    each = (rows.assign(a=rows.a + shift) for shift in shifts)
    worst = np.min([model.predict(own, 0) + factor * model.predict(own, 1) for own in each], 0)
    assert found["value"].to_numpy() == pytest.approx(worst)


def test_a_window_takes_in_a_missing_part_only_if_that_is_safe():
    world = World("ascii", "product", True)
    model, listed = Model(world, "lightgbm", "number"), [0.5, 1.0]
    options = {"data": world.data, "bounds": {"b": set(listed)}, "allow_missing": ["b"]}
    options |= {"fixed": (fixed := {"a": 2, "c": 0, "kind": "oak"}), "around": {"b": 0.5}}
    rows = world.rows({name: [value] for name, value in fixed.items()} | {"b": [*listed, np.nan]})
    *numbers, missing = model.predict(rows)
    sign = np.sign(numbers[0] - missing)
    for limit, is_safe in ((missing + sign * 1e-6, False), (-sign * 99, True)):
        safe = treeopt.window(sign * prediction(model.fitted) >= sign * limit, **options)
        assert safe.ranges["b"].missing == safe.ranges["d"].missing == is_safe
    assert (safe.ranges["d"].low, safe.ranges["d"].high) == (1, 2)


def test_a_label_that_only_an_expression_reads_is_a_category():
    model, north = stumps("a", (0, 2.5, 0, 1)), feature("region").isin(["north", "east"])
    options = {"bounds": {"a": (0, 5)}, "constraints": 2 + north >= A}
    stores = pd.DataFrame({"region": ["north", "south", None]})
    assert treeopt.optimize_many(model, stores, **options)["value"].tolist() == [1, 0, 0]
    assert treeopt.optimize(model, fixed={"region": "south"}, **options).value == 0
    options["bounds"]["region"] = {"north", "south"}
    assert treeopt.optimize(model, **options).x["region"] == "north"
    with pytest.raises(treeopt.InputError, match="Did you mean 'north'"):
        treeopt.optimize(feature("region").isin(["North"]), bounds={"region": {"north", "south"}})


def test_a_misspelt_column_is_refused_without_a_model():
    with pytest.raises(treeopt.InputError, match="Did you mean 'b'"):
        treeopt.optimize(A, data=SUM.data, fixed={"B": 1})


def test_a_limit_on_an_absolute_value_is_two_linear_ones():
    options = {"data": SUM.data[["a", "b"]].astype(float), "constraints": abs(A - 2 * B) <= 0.5}
    result = treeopt.optimize(A, **options)
    assert result.x == {"a": 4.5, "b": 2}
    assert result.explain()[["value", "limit", "slack"]].to_numpy().tolist() == [[0.5, 0.5, 0]]
    assert treeopt.window(**options).width == pytest.approx(1 / 7, abs=1e-6)


def test_nesting_is_solved_up_to_its_limit_and_then_refused():
    def nested(step, first, depth):
        return functools.reduce(lambda inner, _: step(inner), range(depth), first)

    options = {"bounds": {"a": {1, 2}}}
    deep = treeopt.optimize(nested(lambda e: np.sqrt(e + 2), A, 100), **options)
    assert deep.value == 2
    rule = nested(lambda c: ~c, A <= 1, 100)
    assert treeopt.optimize(A, **options, constraints=rule).value == 1
    running = nested(lambda e: treeopt.maximum(e, 2 * A), A, 300)
    assert treeopt.optimize(running, **options).value == 4
    with pytest.raises(treeopt.InputError, match="nests 101 products"):
        nested(lambda e: np.sqrt(e + 2), A, 101)
    with pytest.raises(treeopt.InputError, match="1,000,000 terms"):
        nested(lambda e: e * (e + 1), A, 40)
    with pytest.raises(treeopt.InputError, match="1,000,000 terms"):
        nested(lambda e: abs(e - 1), A, 40)
    with pytest.raises(treeopt.InputError, match="more than 100 deep"):
        _ = ~rule


def test_too_many_totals_or_answers_are_refused():
    model, rows = stumps("ab", (0, 1.5, 0, 1)), pd.DataFrame({"a": [1.0], "b": [1.0]})
    with pytest.raises(treeopt.InputError, match="1,001 limits on totals"):
        treeopt.allocate(model, rows[["b"]], constraints=[total(A) <= k for k in range(1001)])
    with pytest.raises(treeopt.InputError, match="k=100,000,000 is too many"):
        treeopt.counterfactuals(model, rows, [prediction(model) >= 1], k=10**8)


def test_sparse_counts_show_no_products():
    random = np.random.default_rng(0)
    counts = (random.random((5000, 100)) < 0.003) * random.integers(2, 9, (5000, 100))
    model = DecisionTreeRegressor(max_depth=3).fit(counts, counts[:, 0])
    assert "Derived" not in repr(treeopt.optimize(model, data=counts))


@pytest.mark.parametrize(
    ("step", "threshold"), [(1, 2 - 6e-8), (1, 2.0), (0.5, 2 - 1e-15), (0.1, 0.3 - 1e-8)]
)
@pytest.mark.parametrize("reward", [0.0, 0.01])
def test_a_program_keeps_a_sum_of_steps_on_its_own_side_of_a_threshold(step, threshold, reward):
    # Each side of the threshold pays as long as a + c can pass for being there.
    side = 1 if threshold < round(threshold, 1) else -1
    model = stumps("acd", (2, threshold, 10 * side, 0))
    levels = step * np.arange(5)
    grid = every_row({"a": levels, "c": levels}).eval("d = a + c")
    formulation = treeopt.formulate(
        prediction(model) + side * (A + C) + reward * D,
        bounds=dict.fromkeys("ac", (0, 4 * step)),
        step={"a": step, "c": step, "d": 0},
        derived={"d": A + C},
    )
    result = formulation.decode(milp(**formulation.milp_arguments()).x)
    assert result.value == pytest.approx((model.predict(grid) + (side + reward) * grid.d).max())


@pytest.mark.parametrize("width", [1e-3, 4e-8])
@pytest.mark.parametrize(
    ("formula", "best"),
    [(A * B, 2.75 / 5.3), (B / A * 25, 2.75 * 4.7 / 25), (A + 4 * B - 4, 0.3625)],
)
def test_a_deviation_finds_a_narrow_cell_of_a_derived_feature(formula, best, width):
    model = stumps("abd", (2, 2.75, 0, -1), (2, 2.75 + width, 0, 1))
    result = treeopt.optimize(
        prediction(model) - abs(B - best - 0.02),
        bounds={"b": (0.1, 1)},
        fixed={"a": 5},
        tolerance={"a": 0.3},
        derived={"d": formula},
    )
    assert result.status == "optimal"
    assert result.x["b"] == pytest.approx(best, abs=1e-4)
    assert result.value == pytest.approx(-0.02, abs=1e-4)


@pytest.mark.parametrize(
    ("never", "fixed"),
    [(~(abs(A + 2) - A == 2), {}), (~(B <= C), {"b": 0.5, "c": 0.5}), (~(A - A <= 0), {})],
)
def test_a_strict_comparison_of_two_equal_constants_is_no_way_out_of_a_choice(never, fixed):
    model = stumps("abc", (0, 2.5, 1, 0))
    rule = never | (prediction(model) + A / 100 >= 0.5)
    result = treeopt.optimize(A, bounds={"a": (1, 5)}, fixed=fixed, constraints=rule)
    assert result.value == pytest.approx(2.5, abs=1e-3)


def test_a_softmax_is_refused_even_where_intervals_alone_would_settle_the_solve():
    model, never = Model(SUM, "lightgbm", "multiclass").fitted, A * C >= 99
    with pytest.raises(treeopt.InputError, match="A softmax probability is not linear"):
        treeopt.optimize(model, output=0, data=SUM.data, constraints=never, solver="scip")


def test_an_alternative_may_differ_in_a_part_that_no_tree_reads():
    found = treeopt.alternatives(
        stumps("acd", (2, 3.5, 0, 1)),
        bounds={"a": (1, 5)},
        integer=["a"],
        fixed={"c": 0},
        derived={"d": A + C},
        constraints=A.isin([2, 5]),
        min_distance={"a": 2},
    )
    assert [result.x["a"] for result in found] == [5, 2]


def test_near_takes_an_array_without_the_columns_that_a_pipeline_computes():
    world = TracedWorld("numbers", "sum", False)
    model, table = Model(world, "lightgbm", "number").fitted, world.as_fitted(world.data)
    near = treeopt.near(table[table[:, 0] == 3], 0)
    assert treeopt.optimize(model, data=table, constraints=near).x[0] == 3


@pytest.mark.parametrize("tolerance", [{"c": 0.6}, {"a": 0.3}])
@pytest.mark.parametrize(("sense", "sign"), [("max", 1), ("min", -1)])
def test_the_worst_softmax_may_change_within_a_cell_of_a_part(tolerance, sense, sign):
    # No tree reads b. Which deviation of c is the worst changes with d, and so along b.
    leaves = sign * np.array([[0, 0, 0]] * 3 + [[0, 3, 1], [0, 0.5, 0], [1, 1.5, 0], [0, 4, 2]])
    tree = {"left": [1, 3, 5, -1, -1, -1, -1], "right": [2, 4, 6, -1, -1, -1, -1], "value": leaves}
    name = "a" if "a" in tolerance else "c"
    tree["feature"] = [3, *["abc".index(name)] * 2, 0, 0, 0, 0]
    tree["threshold"] = [2.5, 2, 2, 0, 0, 0, 0]
    model = treeopt.Ensemble.from_arrays([tree], list("abcd"), link="softmax", classes=[0, 1, 2])
    options = {"bounds": {"b": (0.5, 2)}, "fixed": {"a": 2, "c": 2}, "derived": {"d": A * B}}
    result = treeopt.optimize(model, sense, output=1, tolerance=tolerance, **options)
    chances = softmax(leaves, axis=1)[:, 1]
    assert result.value == pytest.approx(sign * (sign * chances[5:]).min())


@pytest.mark.parametrize("solver", ["search", "scip"])
def test_a_fall_of_a_part_across_a_threshold_is_no_step(solver):
    model = stumps("abd", (1, 1.75, 0, 1), (2, 2.0, 0.5, 0))
    options = {"bounds": {"a": (1, 5), "b": (0.5, 2)}, "derived": {"d": A / B}, "step": 0}
    assert treeopt.monotonicity(model, "b", solver=solver, **options).holds
    assert treeopt.monotonicity(model, "b", False, constraints=B == 1, **options).holds


def test_a_row_stays_reachable_though_its_derived_feature_lies_on_a_threshold():
    model = stumps("abcd", (3, 2.0, 1, 0), (2, 0.5, 0, 1))
    result = treeopt.optimize(
        treeopt.changes({"a": 3, "b": 1.5, "c": 0}),
        "min",
        bounds={"a": (1, 5), "b": (0.5, 2), "c": (0, 1)},
        derived={"d": A / B},
        constraints=prediction(model) >= 2,
    )
    assert (result.value, result.x["d"]) == (1, 2)


@pytest.mark.parametrize("solver", ["search", "scip"])
@pytest.mark.parametrize("a", [1, 2, 3])
def test_advice_on_a_threshold_of_a_ratio_holds_once_that_is_recomputed(solver, a):
    model = stumps("abd", (2, 1.75 * a, 1, 0))
    data = every_row({"a": [1, 2, 3, 4, 5], "b": [0.5, 1.0, 2.0]}).eval("d = a / b")
    row, options = data.query(f"a == {a} and b == 0.5"), {"step": 0, "solver": solver}
    advice = treeopt.counterfactuals(
        model, row, [prediction(model) >= 1], data=data, norm="inf", weights={"b": 0.1}, **options
    )
    assert model.predict(advice[["a", "b"]].eval("d = a / b")) == [1]


def test_a_node_limit_that_leaves_a_row_without_an_answer_leaves_no_plan():
    world = TracedWorld("accents", "product", False)
    classes, number = Model(world, "xgboost", "multiclass"), Model(world, "optimal", "number")
    shared = prediction(classes.fitted, 1, raw=True) * prediction(number.fitted)
    with pytest.raises(treeopt.NoSolutionError, match="node limit"):
        treeopt.allocate(
            prediction(classes.fitted, 2),
            pd.DataFrame({"größe": [3, 3, 2], "espèce": ["oak", "yew", "ash"]}),
            "min",
            data=world.as_fitted(world.data),
            bounds={"水": {0.5, 1.5, 2.0}},
            constraints=[prediction(classes.fitted, 1) <= 0.292, total(shared) >= -0.23],
            solver=treeopt.Search(node_limit=1),
            threads=1,
        )


SINGLE = SingleWorld("ascii", "ratio", False)


@pytest.mark.parametrize("tolerance", ["15%", "10%", 0.3])
@pytest.mark.parametrize(("a", "b"), [(1, 2), (5, 0.5)])
def test_a_float32_ratio_deviates_from_the_ends_of_its_range(tolerance, a, b):
    result = treeopt.optimize(
        stumps("abd", (2, 0.7, 1, 0), (2, 6, 0, 1)),
        data=SINGLE.data[["a", "b", "d"]].astype(np.float32),
        fixed={"a": a, "b": b},
        tolerance={"a": tolerance},
    )
    assert result.value == 1


def test_tidying_that_takes_a_float32_ratio_over_a_threshold_loses_no_input():
    # 2 / 1.5 lies one float32 step above the first threshold.
    result = treeopt.optimize(
        stumps("abd", (2, 1.3333333134651184, 1, 0), (0, 1.5, 0, 1)),
        data=SINGLE.data.query("b == 1.5 or a < 3")[["a", "b", "d"]].astype(np.float32),
        bounds={"b": (1.5, 2)},
        step={"a": 1, "b": 0.5},
        derived={"d": A / B},
    )
    assert result.value == 2


@pytest.mark.parametrize("solver", ["search", "scip"])
@pytest.mark.parametrize("derived", [A + B, A * B + A, A / (B + 1)], ids=str)
def test_parts_that_are_all_0_do_not_pass_a_threshold_next_to_0(derived, solver):
    result = treeopt.optimize(
        A + B,
        "min",
        constraints=[prediction(stumps("abd", (2, 1e-35, 0, 1))) >= 1],
        bounds={"a": (0, 1), "b": (0, 3)},
        step={"a": 0.1, "b": 0.3},
        derived={"d": derived},
        solver=solver,
    )
    assert (result.status, result.value) == ("optimal", pytest.approx(0.1))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("curve", [np.log, lambda x: -1 / x, lambda x: np.log(np.log(x))])
def test_a_plan_takes_a_curve_of_a_square_over_a_wide_cell(curve):
    plan = treeopt.allocate(
        curve(A**2 + 1) + prediction(stumps("ac", (1, 0.5, 0, 1))),
        pd.DataFrame({"c": [0, 1]}),
        bounds={"a": (1, 9)},
        integer=["a"],
        constraints=[total(A) <= 7],
    )
    assert plan.value == pytest.approx(curve(10) + curve(17) + 1)


def single_grid(a, b, derive):
    rows = every_row({"a": a, "b": b}).astype(np.float32)
    return rows.assign(d=derive(rows.a, rows.b))


def test_a_float32_value_just_outside_one_end_of_a_cell_does_not_rule_out_the_cell():
    model = stumps("abd", (2, -1e-35, 1, 0), (2, -0.2, -5, 0), (1, -0.1, 0, 0.5), (0, 0.1, 0.1, 0))
    rows = single_grid([0, 0.25, 0.5], [-0.5, -0.25, 0, 0.25], lambda a, b: a + 0.3 * b)
    result = treeopt.optimize(model, data=rows, step=0.25, derived={"d": A + 0.3 * B})
    assert result.value == pytest.approx(model.predict(rows).max())


def test_stepped_float32_parts_reach_the_end_of_a_derived_features_range():
    model = stumps("abd", (2, 0.5, 1, 0))
    rows = single_grid([-0.75, -0.5, 0.75], [0.4, 0.5, 0.6], lambda a, b: a / b)
    options = {"data": rows, "step": {"a": 0.25, "b": 0.1}, "derived": {"d": A / B}}
    result = treeopt.optimize(A + B, "min", constraints=[prediction(model) >= 1], **options)
    assert result.value == pytest.approx(-0.35)


def test_a_whole_sum_keeps_the_rounding_of_its_coefficients():
    # In float32, 0.3 * 50,000 is just above 15,000.
    model = stumps("abd", (2, 15015, 0, 1), (0, 35, 1, 0))
    rows = single_grid([0, 30, 60], [0, 5e4], lambda a, b: 0.5 * a + 0.3 * b)
    options = {"step": {"a": 10, "b": 1e4}, "derived": {"d": 0.5 * A + 0.3 * B}}
    assert treeopt.optimize(model, data=rows, **options).value == model.predict(rows).max() == 2


@pytest.mark.parametrize("derived", [A * B, A / B], ids=str)
def test_a_context_of_0_puts_a_product_next_to_a_threshold(derived):
    model = stumps("abd", (2, 1e-35, 0, 1), (2, 2, 0, 1), (1, 2, 0, 1))
    options = {"bounds": {"b": (1, 3)}, "derived": {"d": derived}}
    frame = treeopt.optimize_many(model, {"a": [-1.0, 0.0, 9.0]}, **options)
    assert frame["value"].tolist() == [1, 1, 3]


def test_a_float32_sum_passes_a_threshold_next_to_its_least_value():
    rows = single_grid([0, 0.25], [0, 0.25, 0.5], lambda a, b: a + 0.3 * b)
    result = treeopt.optimize(
        prediction(stumps("abd", (2, 1e-35, 0, 1))) - A - B,
        data=rows,
        bounds={"d": (-1, 1)},
        step=0.25,
        derived={"d": A + 0.3 * B},
    )
    assert result.value == 0.75


def test_near_reads_the_right_cell_of_a_derived_feature_that_deviates():
    world = World("numbers", "ratio", True)
    model, judge = Model(world, "catboost", "number"), Model(world, "optimal", "binary")
    rules = [~typical(world).near, treeopt.predicts(judge.fitted, 1)]
    options = {"derived": {4: feature(0) / feature(1)}, "integer": [0, 2], "step": {1: 0.5}}
    options |= {"data": world.as_fitted(world.data), "bounds": {3: {0, 1, 2}, 0: (2, 5)}}
    options |= {"tolerance": {0: 0.6}, "constraints": rules, "threads": 1}
    found = treeopt.alternatives(model.fitted, k=3, min_distance={0: 2, 2: 1}, **options)
    assert (len(found), found.status) == (3, "optimal")
    assert (typical(world).score(world.plain([result.x for result in found])) < 0).all()


def test_advice_is_found_where_the_rows_of_a_ratio_are_nearly_parallel():
    world = World("numbers", "ratio", False)
    model, rows = Model(world, "xgboost", "multiclass"), [[2, 1.5, 1, 0, 4 / 3], [4, 2, 0, 2, 2]]
    options = {"derived": {4: feature(0) / feature(1)}, "integer": [0, 2], "step": 0}
    options |= {"data": world.as_fitted(world.data), "bounds": {3: {0, 1, 2}}, "norm": 0}
    options |= {"immutable": [2], "weights": {0: 2, 1: 0.5}, "solver": treeopt.Search(node_limit=1)}
    advice = treeopt.counterfactuals(model.fitted, rows, 0, **options)
    assert model.classify(world.plain(advice)).tolist() == [0, 0]


def test_a_divisor_may_hold_a_quotient_whose_own_divisor_keeps_off_0():
    options = {"bounds": {"a": (1, 3), "b": (-2, 2), "c": (-3, 3)}, "integer": [*"abc"]}
    result = treeopt.optimize(A / (abs(B / (abs(C) + 1)) + 1), "min", **options)
    assert result.value == pytest.approx(1 / 3)
    assert treeopt.optimize(A / (B / (2 * C - 1) + 10), **options).value == pytest.approx(3 / 8)


def test_a_limit_holds_on_the_root_of_a_quotient_whose_divisor_a_constraint_keeps_off_0():
    rules = [A - B >= 1, np.sqrt(C / (A - B)) >= 1]
    bounds = {"a": (0, 5), "b": (0, 5), "c": (1, 4)}
    assert treeopt.optimize(A - B, bounds=bounds, constraints=rules).value == pytest.approx(4)


def test_presolving_keeps_the_optimum_of_an_embedded_tree():
    world, host = World("accents", "product", False), SCIP()
    model = Model(world, "optimal", "binary")
    a, c = host.variable(1, 5, "I"), host.variable(-1, 1, "I")
    host.require(a + 2 * c <= 4)
    inputs = {"a": a, "b": 2.0, "c": c, "kind": {own: host.variable(0, 1, "B") for own in LABELS}}
    inputs = {world.names[column]: own for column, own in (inputs | {"d": 2 * a}).items()}
    output = treeopt.embed(host.model, model.fitted, inputs, output=1).output
    rows = world.data.query("b == 2 and a + 2 * c <= 4")
    best = (-model.predict(rows, 1) - 0.1 * rows.a).max()
    assert host.maximise(-output - 0.1 * a) == pytest.approx(best)


@pytest.mark.parametrize("row", [{"a": 2, "b": 0.5, "c": 0}, {"a": 2, "b": 0.5}, {"a": 2, "c": 0}])
def test_a_distance_times_a_probability_is_proved_least_at_the_row(row):
    world = TracedWorld("accents", "sum", False)
    chance = prediction(Model(world, "lightgbm", "multiclass").fitted, 1)
    distance = treeopt.distance({world.names[column]: own for column, own in row.items()})
    options = {"data": world.as_fitted(world.data), "step": 0, "time_limit": 10}
    result = treeopt.optimize(distance * chance, "min", **options)
    assert (result.status, result.value) == ("optimal", 0)


def test_scip_proves_that_a_branch_cannot_beat_the_best_input():
    world = World("accents", "product", False)
    model, (a, b, c, kind, d) = Model(world, "boosting", "number"), world.names.values()
    rules = [
        (feature(kind).isin(LABELS[:2]) >= 1) | (feature(b) >= 0.7185),
        (feature(a) <= 3.437) | (treeopt.changes({a: 1, c: 1}) <= 1.437),
    ]
    options = {"derived": {d: feature(a) * feature(b)}, "bounds": {b: {0.5, 1, 1.5, 2}}}
    options |= {"data": world.as_fitted(world.data), "constraints": rules, "solver": "scip"}
    result = treeopt.optimize(prediction(model.fitted, fixed={a: feature(a) + 1}), **options)
    rows = world.data.query("(kind != 'yew' or b > 0.7) and (a <= 3 or c == 1)")
    assert result.value == pytest.approx(
        model.predict(world.derive(rows.assign(a=rows.a + 1))).max()
    )
