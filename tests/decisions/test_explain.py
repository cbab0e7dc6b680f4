import gc
import itertools
import json
import pickle
import weakref

import catboost
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import milp
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor
from support.models import QUIET_CATBOOST

import treeopt
from treeopt import feature as f
from treeopt import prediction

GRID = pd.DataFrame(np.indices((6, 6, 6)).reshape(3, -1).T, columns=list("abc"))
A, B, C = GRID.to_numpy().T
TREE = DecisionTreeRegressor().fit(GRID, A + B + C)
TOTAL, COST = prediction(TREE), 3 * f("a") + 2 * f("b") + f("c")


def boosted(seed, kind=GradientBoostingRegressor, classes=0):
    y = GRID.to_numpy() @ [1.0, 0.6, 0.3] + np.random.default_rng(seed).normal(0, 2, len(GRID))
    y = pd.qcut(y, classes, labels=False) if classes else y
    return kind(n_estimators=8, learning_rate=0.5, random_state=0).fit(GRID, y)


def lowest(values, reach):
    """For each row of the grid, the least value within `reach` of it in the feature a."""
    cube = values.reshape(6, 6, 6)
    return np.min(
        [cube[np.clip(np.arange(6) + d, 0, 5)] for d in range(-reach, reach + 1)], 0
    ).ravel()


def row_of(result):
    return int(np.ravel_multi_index(list(result.x.values()), (6, 6, 6)))


def rows_by_name(text):
    return {line.split()[0]: line for line in text.splitlines() if line}


@pytest.mark.parametrize("reach", [0, 1])
@pytest.mark.parametrize("seed", range(6))
def test_every_kind_of_constraint_matches_enumeration(seed, reach):
    random = np.random.default_rng(seed)
    first, second = boosted(seed), boosted(seed + 50)
    judge = boosted(seed, GradientBoostingClassifier, 2 + seed % 2)
    own, other, odds = first.predict(GRID), second.predict(GRID), judge.predict_proba(GRID)
    cost, budget, level = 3 * A + 2 * B + C, random.integers(16, 24), random.uniform(1, 3)
    lead = lowest(odds[:, 1] - np.delete(odds, 1, axis=1).max(axis=1), reach)
    low = lowest(other, reach)
    # Each constraint with its value, its limit and where it holds.
    known = {
        "budget": (budget >= COST, cost, budget, cost <= budget),
        "ratio": (f("b") >= 0.5 * f("a") - 1, B, 0.5 * A - 1, B >= 0.5 * A - 1),
        "cap": (f("c") <= 4, C, 4, C <= 4),
        "kinds": (~f("b").isin([5, 2]), 1, 1, ~np.isin(B, [5, 2])),
        "level": (prediction(second) >= level, low, level, low >= level),
        "mixed": (prediction(second) >= f("c") - 1, low, C - 1, low >= C - 1),
        "loose": (f("a") + f("b") <= 99, A + B, 99, A + B <= 99),
    }
    if seed % 3 == 0:
        known["sum"] = (f("b") + f("c") == 5, B + C, 5, B + C == 5)
    if (lead > 0)[np.all([holds for *_, holds in known.values()], axis=0)].any():
        known["class"] = (treeopt.predicts(judge, 1), None, None, lead > 0)
    objective, sense, score = (first, "max", lowest(own, reach))
    if seed % 2:
        objective, sense, score = COST, "min", -1.0 * cost

    def best(without=None):
        return score[np.all([v[3] for k, v in known.items() if k != without], axis=0)].max()

    constraints = {name: entry[0] for name, entry in known.items()}
    result = treeopt.optimize(
        objective, sense, data=GRID, constraints=constraints, tolerance={"a": reach}
    )
    frame, at, marks = result.explain(), row_of(result), result.to_dict()["constraints"]

    assert list(frame.index) == list(known)
    assert frame.gain.tolist() == pytest.approx([best(name) - best() for name in known], abs=1e-9)
    assert frame.gain.max() > 0
    for name, (_, value, limit, _) in known.items():
        row = frame.loc[name]
        if value is not None:
            value, limit = (np.broadcast_to(side, len(GRID))[at] for side in (value, limit))
            assert (row.value, row.limit, row.slack) == pytest.approx(
                (value, limit, abs(value - limit))
            )
        assert row.binding == (row.gain > 0 or (row.slack == 0 and name != "kinds"))
        is_sure = "likely" not in rows_by_name(str(result))[name]
        assert row.binding or not (marks[name]["binding"] and is_sure)
    if "class" in known and not reach:
        assert frame.value["class"] == odds[at, 1]
        assert frame.limit["class"] == (0.5 if odds.shape[1] == 2 else odds[at, [0, 2]].max())


def test_a_limit_on_a_prediction_is_marked_though_it_has_slack():
    constraints = {"strong": TOTAL >= 6.5, "mass": f("a") + f("c") >= 6, "idle": f("b") <= 4}
    result = treeopt.optimize(COST, "min", data=GRID, constraints=constraints)
    assert str(result).split("\n\n")[2:4] == [
        "prediction             at x\nDecisionTreeRegressor  7",
        "constraint  value  limit\n"
        "strong      7      >= 6.5  binding\n"
        "mass        6      >= 6    binding\n"
        "idle        1      <= 4",
    ]
    plain = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert plain["predictions"] == {"DecisionTreeRegressor": 7}
    strong = {"value": 7, "relation": ">=", "limit": 6.5, "slack": 0.5, "binding": True}
    assert plain["constraints"]["strong"] == strong


def test_a_limit_is_marked_where_only_two_features_together_can_move():
    constraints = {"strong": prediction(TREE, fixed={"c": 0}) >= 2.5, "mass": f("b") + f("c") == 5}
    result = treeopt.optimize(COST, "min", data=GRID, fixed={"a": 0}, constraints=constraints)
    assert result.to_dict()["constraints"]["strong"]["binding"]


def test_names_of_any_kind_leave_the_constraints_as_they_were():
    cap, keys = f("a") <= 2, [("line", 1), 1, "1", "<b>水</b>"]
    named = dict(zip(keys, [cap, [cap], f("b") <= 3, f("c") <= 9], strict=True))
    result = treeopt.optimize(TREE, data=GRID, constraints=named | {"pair": (cap, cap), "no": []})

    labels = [("line", 1), "1 #1", "1 #2", "<b>水</b>", "pair[0]", "pair[1]"]
    assert list(result.explain().index) == labels
    assert list(result.to_dict()["constraints"]) == list(map(str, labels))
    assert result.explain().gain.tolist() == [0, 0, 2, 0, 0, 0]
    assert "&lt;b&gt;水" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    assert list(treeopt.optimize(TREE, data=GRID, constraints=cap).explain().index) == ["a <= 2"]
    with pytest.raises(treeopt.InputError, match=r"constraints\['x'\]\[1\] is the plain value"):
        treeopt.optimize(TREE, constraints={"x": [cap, 1 <= 2]})


def test_every_function_takes_named_constraints():
    options = {"data": GRID, "constraints": {"cap": f("a") + f("b") <= 4}}
    assert treeopt.profile(TREE, "c", **options).to_frame().value.max() == 9
    assert treeopt.optimize_many(TREE, GRID[["c"]][:2], **options).value.tolist() == [4, 5]
    program = treeopt.formulate(TREE, **options)
    decoded = program.decode(milp(**program.milp_arguments()).x)
    for result in (decoded, *treeopt.alternatives(TREE, k=3, min_distance=0.3, **options)):
        row = result.explain().loc["cap"]
        assert (row.value, row.gain) == (result.x["a"] + result.x["b"], 6)


def test_each_alternative_and_each_point_of_a_front_has_its_own_values():
    model, cost = boosted(0), 3 * A + 2 * B + C
    own, constraints = model.predict(GRID), {"total": TOTAL <= 8, "cap": f("a") <= 3}
    options = {"data": GRID, "constraints": constraints}
    for result in treeopt.alternatives(model, k=3, tolerance={"b": 0.25}, **options):
        assert result.to_dict()["constraints"]["total"]["value"] == sum(result.x.values())

    front = treeopt.pareto([(model, "max"), (COST, "min")], n_points=4, **options)

    assert len(front) == 4
    for result in front:
        cheap = cost <= cost[row_of(result)]
        without = [own[cheap & (A <= 3)].max(), own[cheap & (A + B + C <= 8)].max()]
        assert result.explain().gain.tolist() == pytest.approx(np.subtract(without, result.value))


def test_dropping_a_constraint_keeps_the_rules_for_rounding():
    data = pd.DataFrame({"a": [0.0, 10, 20, 30], "b": [0.0, 1, 2, 3]})
    trace = treeopt.Ensemble.from_arrays(
        [
            {
                "left": [1, -1, 3, -1, -1],
                "right": [2, -1, 4, -1, -1],
                "feature": [0] * 5,
                "threshold": [1.0, 0, 2.0, 0, 0],
                "value": [0, 0, 0, 9.0, 1.0],
            }
        ],
        ["a", "b"],
    )
    result = treeopt.optimize(trace, data=data, constraints=[f("a") + f("b") <= 99])
    assert (result.value, treeopt.optimize(trace, data=data).value) == (1, 9)
    assert result.explain().gain.tolist() == [0]


def test_gains_rest_on_all_of_the_data_though_the_result_keeps_none():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"a": random.uniform(5, 9, 50_000), "b": random.random(50_000)})
    data.loc[:99, "a"], data.loc[777, "a"] = 0.0, 2.0  # the least amount is in one row
    model = DecisionTreeRegressor(max_depth=3).fit(data[:200], data.b[:200])
    limits = {
        "more": f("a") + f("b") >= 4,
        "some": ~f("a").isin([0]),
        "moved": treeopt.distance(data.iloc[0]) <= 5,
        "usual": treeopt.near(data, 0.3),
        "any": prediction(model) >= 0,
    }
    fewer = {name: limit for name, limit in limits.items() if name != "usual"}
    options = {"data": data, "fixed": {"b": 0.5}}
    plain, near = (
        treeopt.optimize(f("a"), "min", constraints=c, **options) for c in (fewer, limits)
    )
    alive = weakref.ref(data)

    del data, limits, fewer, options
    gc.collect()

    assert alive() is None
    assert plain.explain().gain.tolist() == [1.5, 0, 0, 0]
    assert near.explain().gain["usual"] == pytest.approx(near.value - plain.value)
    assert near.value > plain.value


def test_a_gain_is_infinite_only_if_there_is_no_optimum_without_the_constraint():
    x, y = f("x"), f("y")
    joint = {"one": 2 * x - y <= 4, "two": 2 * y - x <= 4, "sum": x + y <= 5}
    bounds = dict.fromkeys("xy", (0, np.inf))
    frame = treeopt.optimize(x + y, bounds=bounds, constraints=joint).explain()
    assert frame.gain.tolist() == pytest.approx([0, 0, 3])
    frame = treeopt.optimize(x + y, bounds=bounds, constraints=[x + y <= 5, x <= 9]).explain()
    assert (frame.gain.tolist(), frame.status.tolist()) == ([np.inf, 0], ["unbounded", "optimal"])


def test_an_offset_hides_neither_slack_nor_gain():
    start = 1.7e12
    limits = [f("t") <= start + 50, f("t") + f("u") <= start + 53]
    bounds = {"t": (start, start + 100), "u": (0, 1)}
    frame = treeopt.optimize(f("t") + f("u"), bounds=bounds, constraints=limits).explain()
    assert (frame.slack.tolist(), frame.gain.tolist()) == ([0, 2], [2, 0])


def test_a_gain_is_proved_or_missing():
    model, options = boosted(1), {"data": GRID, "constraints": [COST <= 12]}
    own = model.predict(GRID)
    stopped = treeopt.optimize(model, gap=10, **options)

    hurried = stopped.explain(time_limit=0)

    assert hurried.gain.isna().all()
    assert hurried.status.tolist() == ["time_limit"]
    expected = own.max() - own[3 * A + 2 * B + C <= 12].max()
    assert stopped.explain().gain.tolist() == pytest.approx([expected])
    with pytest.raises(treeopt.InputError, match="time_limit"):
        stopped.explain(time_limit=-1)


def test_a_pickle_has_the_gains_that_were_found_before():
    result = treeopt.optimize(TREE, data=GRID, constraints={"budget": COST <= 9})
    early = pickle.loads(pickle.dumps(result))
    frame = result.explain()
    packed = pickle.dumps(result)

    with pytest.warns(UserWarning, match="before pickling"):
        partial = early.explain()

    assert partial.iloc[:, :4].equals(frame.iloc[:, :4])
    assert partial.gain.isna().all()
    assert pickle.loads(packed).explain().equals(frame)
    assert b"sklearn" not in packed


def test_a_model_fitted_anew_changes_no_value():
    judge = catboost.CatBoostClassifier(9, learning_rate=0.5, **QUIET_CATBOOST).fit(
        GRID, 1 * (A + B > 5)
    )
    judge.set_probability_threshold(0.8)
    options = {"data": GRID, "constraints": {"good": treeopt.predicts(judge, 1)}}
    early, late = (treeopt.optimize(COST, "min", **options) for _ in range(2))
    row = early.explain().loc["good"]
    assert row.value == judge.predict_proba(early.to_input())[0, 1]
    assert row.limit == pytest.approx(0.8)

    judge.fit(GRID, 1 * (A + B < 5))

    assert late.to_dict()["constraints"]["good"]["value"] == pytest.approx(row.value)
    assert late.explain().status.tolist() == ["not_solved"]


class Counting:
    """The search, which counts the problems that it is given."""

    name, problems = "search", 0

    def prepare(self, problem):
        self.problems += 1
        return treeopt.Search().prepare(problem)


def test_hundreds_of_constraints_print_briefly_and_take_few_solves():
    solver, idle = Counting(), [f("a") + k * f("c") <= 9000 for k in range(1, 300)]
    limits = {"idle": idle, "budget": COST <= 9}
    result = treeopt.optimize(TREE, data=GRID, constraints=limits, solver=solver)

    text = str(result)

    assert solver.problems == 1
    assert len(text.splitlines()) < 30
    assert rows_by_name(text)["budget"].endswith("binding")
    assert "and 288 more constraints" in text
    assert result.explain().gain.tolist() == [0] * 299 + [15 - 7]
    assert solver.problems <= 5


def test_models_have_distinct_names_and_one_caution_each():
    first, second = boosted(0), boosted(1)
    late = prediction(second, fixed={"c": 5}, name="late")
    limits = [prediction(second) >= 0, prediction(second) <= 99, late >= 0]
    result = treeopt.optimize(first, data=GRID[A < 2], bounds={"a": (0, 5)}, constraints=limits)
    row, names = result.to_input(), [f"GradientBoostingRegressor #{k}" for k in (1, 2)]

    assert result.to_dict()["predictions"] == {
        names[0]: first.predict(row)[0],
        names[1]: second.predict(row)[0],
        "late": second.predict(row.assign(c=5))[0],
    }
    assert list(result.explain().index)[::2] == [f"prediction({names[1]}) >= 0", "late >= 0"]
    cautions = [line for line in str(result).splitlines() if "above any" in line]
    assert [name in line for line, name in zip(cautions, names, strict=True)] == [True, True]


def steps(*edges):
    """A model of one feature that is 10 between two edges, and 1 elsewhere."""
    x = np.array([[edge + side] for edge, side in itertools.product(edges, (-0.01, 0.01))])
    return DecisionTreeRegressor().fit(x, [1, 10, 10, 1])


@pytest.mark.parametrize(
    ("edges", "has_cost", "harm"),
    [
        ((99.5, 100.5), False, "the value can fall to 1"),
        ((80, 130), False, None),
        ((80, 130), True, "the constraint good can fail"),
        ((10, 130), True, None),  # the cost stops at a bound, which is no threshold
    ],
)
def test_tolerance_is_suggested_only_where_a_small_error_does_harm(edges, has_cost, harm):
    model, options = steps(*edges), {"bounds": {0: (50, 150)}}
    if has_cost:
        options |= {"sense": "min", "constraints": {"good": prediction(model) >= 5}}
    objective = f(0) if has_cost else model

    result = treeopt.optimize(objective, **options)

    notes = [line for line in str(result).splitlines() if "tolerance=" in line]
    assert [harm in note for note in notes] == [True] * bool(harm)
    assert (model.predict(result.x[0] * np.array([[0.99], [1.01]])).min() < 10) == bool(harm)
    assert "tolerance=" not in str(treeopt.optimize(objective, tolerance=0.2, **options))


def test_a_worst_case_is_printed_as_one():
    options = {"data": GRID, "fixed": {"c": 2}, "tolerance": {"a": 1, "c": 1}}
    best = treeopt.optimize(TREE, bounds={"a": (0, 4)}, **options)
    cheapest = treeopt.optimize(COST, "min", constraints={"strong": TOTAL >= 7.5}, **options)

    assert str(best).startswith("Maximum 9 in the worst case (nominal 11), proved optimal")
    assert rows_by_name(str(best))["c"].split() == ["c", "2", "1", "to", "3"]
    plain = best.to_dict()
    assert (plain["nominal"], plain["predictions"]) == (11, {"DecisionTreeRegressor": 11})
    assert TREE.predict(pd.DataFrame([plain["worst"]]))[0] == 9
    assert "worst" not in str(cheapest).splitlines()[0]
    assert rows_by_name(str(cheapest))["strong"].split() == ["strong", "8", ">=", "7.5", "binding"]
    assert "Predictions hold throughout" not in str(cheapest)
