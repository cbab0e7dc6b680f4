import itertools
import re
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pyscipopt
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor
from support.host_models import HOSTS, SCIP, Gurobi
from support.mip_models import GRID, LIBRARIES, grid_model
from support.models import concrete
from xgboost import XGBRegressor

import treeopt


@pytest.fixture(params=HOSTS)
def solver(request):
    return request.param()


def steps(*thresholds, values, link="identity"):
    """A model of one feature, in float64, with values[k] between thresholds k - 1 and k."""
    stumps = [
        {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [0] * 3}
        | {"threshold": [threshold, 0, 0], "value": [0, 0, rise]}
        for threshold, rise in zip(thresholds, np.diff(values), strict=True)
    ]
    return treeopt.Ensemble.from_arrays(stumps, ["a"], base=values[0], link=link)


@cache
def on_concrete(library):
    table, strength = concrete()
    table = table.astype(float)
    size = {"n_estimators": 16, "max_depth": 3, "learning_rate": 0.3, "n_jobs": 1}
    model = XGBRegressor(**size) if library == "xgboost" else LGBMRegressor(**size, verbose=-1)
    return table, model.fit(table, strength)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("budget", [35, 45, 75])
def test_predict_on_the_solvers_inputs_equals_the_embedded_variable(solver, library, budget):
    table, model = on_concrete(library)
    prices = dict(zip(table, [0.11, 0.06, 0.055, 0.0002, 2.9, 0.01, 0.006], strict=False))
    mix = {name: solver.variable(table[name].min(), table[name].max()) for name in prices}
    cost = sum(prices[name] * mix[name] for name in mix)
    solver.require(cost <= budget)
    solver.require(sum(mix.values()) >= 2300)

    part = treeopt.embed(solver.model, model, mix | {"age": 28})
    solver.maximise(part.output - 0.01 * cost)  # which presses every input against a threshold

    row = pd.DataFrame([{name: solver.value(mix[name]) for name in mix} | {"age": 28}])
    assert model.predict(row)[0] == pytest.approx(solver.value(part.output), abs=1e-4)
    assert part.decode().x == pytest.approx(row.iloc[0].to_dict(), abs=1e-9)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("sign", [1, -1])
def test_every_kind_of_input_matches_exhaustive_search(solver, library, sign):
    model = grid_model(library)
    kinds = {label: solver.variable(0, 1, "B") for label in ["a", "é", "d"]}
    gappy = {value: solver.variable(0, 1, "B") for value in [1.0, np.nan]}
    half, count = solver.variable(0, 2), solver.variable(0, 3, "I")
    solver.require(count + 2 * kinds["é"] <= 2)
    inputs = {"kind": kinds, "größe": 2 * half - 0.25, "count": count, "gappy": gappy}

    part = treeopt.embed(solver.model, model, inputs, data=GRID)
    best = solver.maximise(sign * part.output)

    allowed = (GRID["count"] + 2 * (GRID["kind"] == "é") <= 2) & (GRID["kind"] != "b")
    predictions = model.predict(GRID[allowed & (GRID["gappy"] != 0)])
    assert best == pytest.approx((sign * predictions).max(), abs=1e-5)
    solution = part.decode()
    assert model.predict(solution.to_input())[0] == solution.value == pytest.approx(sign * best)
    assert all(solution.x[name] in solution.ranges[name] for name in GRID)
    assert solution.x["größe"] == pytest.approx(2 * solver.value(half) - 0.25)
    assert solver.value(kinds[solution.x["kind"]]) == pytest.approx(1)


@pytest.mark.parametrize("form", ["columns", "rows", "frame", "one by one"])
def test_rows_share_a_budget(solver, form):
    model, kinds = grid_model("sklearn"), ["a", "b", "é"]
    counts = [solver.variable(0, 3, "I") for _ in kinds]
    solver.require(sum(counts) <= 2)
    columns = {"größe": 1.5, "count": counts, "gappy": None, "kind": kinds}
    rows = [
        columns | {"count": count, "kind": kind} for count, kind in zip(counts, kinds, strict=True)
    ]
    frame = pd.DataFrame(columns | {"count": np.fromiter(counts, object), "target": 0})

    if form == "one by one":
        parts = [treeopt.embed(solver.model, model, row, data=GRID) for row in rows]
    else:
        inputs = {"columns": columns, "rows": rows, "frame": frame}[form]
        parts = treeopt.embed(solver.model, model, inputs, data=GRID)
    best = solver.maximise(sum(part.output for part in parts))

    grid = GRID[(GRID["größe"] == 1.5) & GRID["gappy"].isna()]
    value = dict(
        zip(zip(grid["count"], grid["kind"], strict=True), model.predict(grid), strict=True)
    )
    shares = (share for share in itertools.product(range(3), repeat=3) if sum(share) <= 2)
    totals = [sum(map(value.get, zip(share, kinds, strict=True))) for share in shares]
    assert best == pytest.approx(max(totals))
    assert [part.decode().x["kind"] for part in parts] == kinds


def test_a_matrix_of_variables_gives_a_vector_of_outputs(solver):
    model = DecisionTreeRegressor().fit([[0, 0], [1, 0], [0, 1], [1, 1]], [0, 2, 3, 4])
    x = solver.matrix((3, 2), 0, 1)
    solver.require(x.sum() <= 2.2)  # enough to lift four inputs over 0.5

    parts = treeopt.embed(solver.model, model, x)

    assert solver.maximise(parts.output.sum()) == pytest.approx(10)
    assert sorted(solution.value for solution in parts.decode()) == [3, 3, 4]


def test_one_models_output_can_be_anothers_input(solver):
    first = treeopt.embed(solver.model, steps(1, 2, values=[5, 9, 1]), [solver.variable(0, 3)])
    second = treeopt.embed(solver.model, steps(3, 7, values=[0, 8, 2]), [first.output])

    assert solver.maximise(second.output) == pytest.approx(8)
    assert first.decode().value == 5


def test_a_constraint_on_a_threshold_cannot_reach_across_it(solver):
    a = solver.variable(0, 100)
    solver.require(a <= 40)

    part = treeopt.embed(solver.model, steps(20, 40, values=[0, 1, 9]), {"a": a})

    assert solver.maximise(part.output) == pytest.approx(1)


def test_a_cell_too_narrow_for_the_tolerances_is_left_out_with_a_warning(solver):
    model, a = steps(1, 1 + 1e-8, values=[0, 9, 1]), solver.variable(0, 2)

    with pytest.warns(UserWarning, match="too narrow.*'a'"):
        part = treeopt.embed(solver.model, model, {"a": a})

    assert solver.maximise(part.output) == pytest.approx(1)
    assert model.predict([[solver.value(a)]])[0] == 1
    assert 1 + 5e-9 in part.excluded["a"][0]


@pytest.mark.parametrize(("offset", "step"), [(0, 0.5), (1, -0.25), (0.3, 0.1), (0.5, 2)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_multiple_of_a_whole_variable_may_lie_on_a_threshold(solver, offset, step, sign):
    values = offset + step * np.arange(7)
    thresholds = np.sort([*values[1:-1], values[2] + step / 3])
    model = steps(*thresholds, values=np.random.default_rng(0).normal(size=7))
    count = solver.variable(0, 6, "I")

    with warnings.catch_warnings(action="error"):
        part = treeopt.embed(solver.model, model, {"a": offset + step * count})
        best = solver.maximise(sign * part.output - 0.01 * count)

    own = sign * model.predict(values[:, None]) - 0.01 * np.arange(7)
    assert (best, part.decode().x["a"]) == pytest.approx((own.max(), values[own.argmax()]))


def test_ctrl_c_says_that_the_model_holds_part_of_the_embedding():
    class Interrupted(pyscipopt.Model):
        def addVar(self, *arguments, **keywords):
            if self.getNVars() == 9:
                raise KeyboardInterrupt
            return super().addVar(*arguments, **keywords)

    own = Interrupted()
    with pytest.raises(KeyboardInterrupt, match="Build that model again"):
        treeopt.embed(own, steps(1, 2, values=[0, 2, 1]), [{"a": own.addVar(ub=4)}] * 9)


def test_a_batch_that_is_too_large_is_refused_before_its_later_rows_are_read(monkeypatch):
    monkeypatch.setattr("treeopt.embedding.embed.MAX_NONZEROS", 1000)
    solver, model = SCIP(), steps(1, 2, 3, values=[0, 2, 1, 3])
    row = {"a": solver.variable(0, 4)}

    with pytest.raises(treeopt.InputError, match="1,001 rows would add about"):
        treeopt.embed(solver.model, model, [row] * 1000 + [{}])

    assert (solver.model.getNVars(), solver.model.getNConss()) == (1, 0)
    assert len(treeopt.embed(solver.model, model, [row] * 20)) == 20


def test_zero_at_a_bound_stays_reachable(solver):
    model, a = steps(1e-35, values=[9, 1]), solver.variable(0, 400)  # as LightGBM splits at 0

    with warnings.catch_warnings(action="error"):
        part = treeopt.embed(solver.model, model, {"a": a})
        best = solver.maximise(part.output + 0.001 * a)

        assert (best, part.decode().x) == (pytest.approx(9), {"a": 0})


@pytest.mark.parametrize("seed", [1, 4, 5, 8])
def test_no_rounding_error_lifts_an_input_off_zero(solver, seed):
    table, _ = on_concrete("lightgbm")
    table = table.drop(columns="age")
    target = table["cement"] + 100 * (table == 0).sum(axis=1)
    model = LGBMRegressor(n_estimators=10, max_depth=3, colsample_bytree=0.7, verbose=-1)
    model.set_params(learning_rate=0.4, random_state=seed, n_jobs=1).fit(table, target)
    mix = {name: solver.variable(table[name].min(), table[name].max()) for name in table}
    solver.require(sum(mix.values()) >= 2300)
    solver.require(mix["water"] >= 0.45 * mix["cement"])

    part = treeopt.embed(solver.model, model, mix)
    best = solver.maximise(part.output)

    row = pd.DataFrame([{name: solver.value(mix[name]) for name in mix}])
    assert 0 in part.decode().x.values()
    assert (row == 0).any(axis=None) or not isinstance(solver, Gurobi | SCIP)
    assert model.predict(row)[0] == pytest.approx(best)


def test_stated_tolerances_set_the_margins(solver):
    a = solver.variable(0, 100)
    stated = {"integrality_tolerance": 1e-3, "feasibility_tolerance": 1e-9}

    part = treeopt.embed(solver.model, steps(40, values=[0, 90]), [a], **stated)
    solver.maximise(part.output - a)

    assert part.margins["a"] == pytest.approx(1.25 * 1e-3 * 100, rel=1e-5)
    assert solver.value(a) == pytest.approx(40.125)


def test_zero_is_not_passed_where_the_model_tells_both_its_sides_apart(solver):
    model, a = steps(-1e-35, 1e-35, values=[0, 9, 1]), solver.variable(0, 400)

    part = treeopt.embed(solver.model, model, {"a": a})

    assert solver.maximise(part.output + 0.001 * a) == pytest.approx(9)
    assert model.predict([[solver.value(a)]])[0] == 9


@cache
def linked(kind):
    """A model of the whole numbers 0 to 5, the output to embed, and that output's function."""
    rng = np.random.default_rng(0)
    inputs = rng.integers(6, size=(300, 3)).astype(float)
    if kind == "count":
        model = HistGradientBoostingRegressor(loss="poisson", max_iter=8, learning_rate=0.5)
        return model.fit(inputs, rng.poisson(3, 300)), None, model.predict
    model = GradientBoostingClassifier(n_estimators=5, learning_rate=0.8, random_state=0)
    model.fit(inputs, rng.choice(list("abc" if kind == "softmax" else "ab"), 300))
    return model, "a", lambda rows: model.predict_proba(rows)[:, 0]


@pytest.mark.parametrize("kind", ["count", "sigmoid", "softmax"])
def test_linked_predictions_share_a_budget(solver, kind):
    model, output, predict = linked(kind)
    a, b = ([solver.variable(0, 5, "I") for _ in range(2)] for _ in "ab")
    solver.require(sum(a) + 2 * sum(b) == 11)

    parts = treeopt.embed(solver.model, model, {0: a, 1: b, 2: [1, 4]}, output=output)
    best = solver.maximise(parts[0].output - 2 * parts[1].output)

    plans = np.indices([6] * 4).reshape(4, -1).T
    plans = plans[plans @ [1, 2, 1, 2] == 11]
    first, second = (np.insert(plans[:, k : k + 2], 2, c, axis=1) for k, c in ((0, 1), (2, 4)))
    assert best == pytest.approx((predict(first) - 2 * predict(second)).max())
    for part, solution in zip(parts, parts.decode(), strict=True):
        assert predict(solution.to_input())[0] == pytest.approx(solver.value(part.output))
        assert solution.value == predict(solution.to_input())[0]


def test_probabilities_next_to_zero_are_no_obstacle(solver):
    stumps = [
        {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [feature] * 3}
        | {"threshold": [threshold, 0, 0], "value": [0, 0, rise]}
        for feature, threshold, rise in [(0, 1, 1), (0, 2, 1), (0, 3, 1), (0, 4, 18), (1, 0, -15)]
    ]
    model = treeopt.Ensemble.from_arrays(stumps, ["a", "b"], base=-20, link="sigmoid")
    a = [solver.variable(0, 5) for _ in range(2)]
    solver.require(sum(a) <= 6)

    parts = treeopt.embed(solver.model, model, {"a": a, "b": [1, 0]})

    assert solver.maximise(parts.output.sum()) == pytest.approx(1 / (1 + np.exp(-1)))
    assert parts.decode()[1].x["a"] > 4


def test_a_link_on_many_free_inputs_needs_raw_and_then_gives_the_score(solver):
    inputs = np.indices([2] * 18).reshape(18, -1).T[::101]
    model = GradientBoostingClassifier(n_estimators=40, max_depth=1, learning_rate=1)
    model.fit(inputs, inputs.sum(axis=1) > 9)
    free = [solver.variable(0, 1) for _ in range(18)]
    with pytest.raises(treeopt.InputError, match="raw=True"):
        treeopt.embed(solver.model, model, free)

    part = treeopt.embed(solver.model, model, free, raw=True)

    [best] = model.decision_function(np.ones((1, 18)))
    assert (part.formulation, solver.maximise(part.output)) == ("trees", pytest.approx(best))
    assert part.decode().value == pytest.approx(best)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_one_free_input_gives_a_table_with_the_optimum_of_a_sweep(solver, library):
    table, model = on_concrete(library)
    rows, cement = table.iloc[[0, 500]], [solver.variable(100, 540) for _ in range(2)]
    solver.require(sum(cement) <= 600.2)

    parts = treeopt.embed(solver.model, model, dict(rows) | {"cement": cement})

    sweep = np.linspace(100, 500.2, 20_000)
    first, second = (
        model.predict(rows.iloc[[row] * len(sweep)].assign(cement=values))
        for row, values in enumerate([sweep, sweep[::-1]])
    )
    assert [part.formulation for part in parts] == ["table", "table"]
    assert solver.maximise(parts.output.sum()) == pytest.approx((first + second).max())


@pytest.mark.parametrize("sense", ["maximize", "minimize"])
def test_scip_solves_many_tables_as_a_knapsack_does_and_keeps_its_log(sense, capfd):
    values, host = np.random.default_rng(0).random((30, 40)).cumsum(axis=1), SCIP()
    values *= 1 if sense == "maximize" else -1
    grid = np.indices(values.shape).reshape(2, -1).T
    model = DecisionTreeRegressor().fit(grid, values.ravel())
    spend = [host.variable(0, 39, "I") for _ in values]
    host.require(sum(spend) <= 333)
    halves = [
        treeopt.embed(host.model, model, {0: range(first, first + 15), 1: spend[first:][:15]})
        for first in (0, 15)
    ]
    host.model.setObjective(sum(half.output.sum() for half in halves), sense)
    host.model.hideOutput(False)

    host.model.optimize()

    best = np.zeros(334)  # for each budget
    for row in np.abs(values):
        best = np.array([(row[: left + 1] + best[left::-1][:40]).max() for left in range(334)])
    assert abs(host.model.getObjVal()) == pytest.approx(best[-1])
    assert re.search(r"\| *treeopt\|.*problem is solved", capfd.readouterr().out, re.S)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("link", ["identity", "exp"])
def test_a_sharp_step_among_tiny_corrections_is_no_outlier(solver, link):
    values = [16, 16 + 1e-9, 16 + 3e-9, 16 + 2e-9, 17]
    model, a = steps(1, 2, 3, 4, values=values, link=link), solver.variable(0, 5)

    part = treeopt.embed(solver.model, model, [a])

    assert part.formulation == "table"
    assert solver.maximise(part.output) == pytest.approx(np.exp(17) if link == "exp" else 17)
    assert part.decode().x["a"] > 4


@pytest.mark.parametrize("library", ["catboost", "lightgbm"])
def test_labels_that_the_model_does_not_store_or_has_not_seen(library):
    host, model, data = SCIP(), grid_model("lightgbm"), GRID
    if library == "catboost":
        settings = {"iterations": 4, "one_hot_max_size": 4, "thread_count": 1, "verbose": 0}
        model = CatBoostRegressor(cat_features=["kind"], allow_writing_files=False, **settings)
        model.fit(GRID, GRID["kind"].cat.codes)
        data = None
    kinds = [{label: host.variable(0, 1, "B") for label in "bé"}, "new"]

    parts = treeopt.embed(host.model, model, [[1.5, 2, 0, kind] for kind in kinds], data=data)

    rows = GRID.query("größe == 1.5 and count == 2 and gappy == 0")[:3]
    *chosen, new = model.predict(rows.assign(kind=pd.Categorical(["b", "é", "new"])))
    assert host.maximise(parts.output.sum()) == pytest.approx(max(chosen) + new)
    assert (parts.decode()[1].x["kind"], parts.decode()[1].value) == ("new", new)


def test_a_choice_may_hold_the_number_that_a_model_takes_for_missing():
    X = np.array([[1.0], [2.0], [-999.0]] * 3)
    model, host = XGBRegressor(n_estimators=3, missing=-999, n_jobs=1).fit(X, X == -999), SCIP()
    choice = {value: host.variable(0, 1, "B") for value in (1, 2, -999)}
    best = host.maximise(treeopt.embed(host.model, model, {0: choice}).output)
    assert best == pytest.approx(model.predict(X).max())
    assert host.value(choice[-999]) == pytest.approx(1)


def test_relations_in_the_data_do_not_bind_the_inputs():
    table, host = pd.DataFrame(np.indices([9, 9]).reshape(2, -1).T / 4, columns=["a", "b"]), SCIP()
    table["total"] = table["a"] + table["b"]
    model = DecisionTreeRegressor(max_depth=3).fit(table, table["total"])
    assert "found in `data`" in str(treeopt.optimize(model, data=table))
    inputs = dict(table.iloc[0]) | {"total": host.variable(0, 4)}

    part = treeopt.embed(host.model, model, inputs, data=table)

    assert host.maximise(part.output) == pytest.approx(model.predict(table).max())
    assert (part.decode().x["a"], part.decode().x["total"] > 3) == (0, True)


def test_bad_inputs_are_named(solver):
    a, model = solver.variable(0, 3), grid_model("sklearn")
    good = {"größe": a, "count": 1, "gappy": 0, "kind": "a"}

    for change, message in [
        ({"größe": solver.variable(0, np.inf)}, "'größe' has no finite upper bound"),
        ({"größe": a <= 1}, "'größe' is not a linear expression"),
        ({"kind": a}, "'kind' is a category"),
        ({"kind": {7: a}}, "Unknown label 7"),
        ({"größe": {0: solver.variable(0, 1), 1: 0}}, r"'größe' is a dict.*list\("),
        ({"count": {"north": solver.variable(0, 3, "I")}}, r"'count' is a dict.*list\("),
        ({"cuont": 1}, "Did you mean 'count'"),
        ({"count": [1, 2], "gappy": [0]}, "different lengths"),
        ({"count": pd.Series([1, 2]), "gappy": pd.Series([0, 1])[::-1]}, "different orders"),
    ]:
        with pytest.raises(treeopt.InputError, match=message):
            treeopt.embed(solver.model, model, good | change, data=GRID)
    with pytest.raises(treeopt.InputError, match="`feasibility_tolerance` must be"):
        treeopt.embed(solver.model, model, good, data=GRID, feasibility_tolerance="1e-6")
    with pytest.raises(treeopt.InputError, match="lacks 'count'"):
        treeopt.embed(solver.model, model, {"größe": a}, data=GRID)
    with pytest.raises(treeopt.InputError, match=r"gurobipy\.Model"):
        treeopt.embed(model, solver.model, good)
    with pytest.raises(treeopt.NoSolutionError):
        treeopt.embed(solver.model, model, good, data=GRID).decode()
