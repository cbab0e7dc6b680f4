import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeRegressor
from support.grid_oracle import KINDS, Interrupting, grid
from support.noise_models import wide_model

import treeopt
from treeopt import feature


def differing_features(points, result, distances):
    count = np.zeros(len(points), int)
    for name, distance in distances.items():
        within = result.ranges[name]
        if name == "kind":
            count += ~points[name].isin(within.values)
        else:
            gap = np.maximum(within.low - points[name], points[name] - within.high)
            count += (gap > 0) & (gap >= distance)
    return np.asarray(count)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_each_is_the_best_that_differs_from_those_before(kind, seed):
    world, sign, needed = grid(kind, seed), (1, -1, 1)[seed], 1 + seed % 2
    points, share = world.points, (0.2, 0.3, 0.0)[seed]
    limits = [feature("a") + 2 * feature("c") <= 8] * (seed == 1)
    distances = {name: 0 if name == "kind" else share * np.ptp(points[name]) for name in points}

    found = treeopt.alternatives(
        world.model,
        "max" if sign > 0 else "min",
        k=6,
        min_distance=share,
        min_features=needed,
        data=world.data,
        constraints=limits,
        **world.output,
    )

    is_open = np.asarray(points.a + 2 * points.c <= 8) | (not limits)
    for result in found:
        assert result.status == "optimal"
        assert sign * result.value == pytest.approx((sign * world.values[is_open]).max())
        assert is_open[(points == list(result.x.values())).all(axis=1)].item()
        is_open = is_open & (differing_features(points, result, distances) >= needed)
    assert len(found) == 6 or not is_open.any()
    assert len(found) > 1


@pytest.mark.parametrize("solver", ["search", "scip"])
def test_distances_in_own_units_count_only_the_named_features(solver):
    world = grid("xgboost")

    found = treeopt.alternatives(
        world.model, k=50, min_distance={"b": 12}, data=world.data, solver=solver
    )

    is_open = np.ones(len(world.points), bool)
    for result in found:
        assert result.value == pytest.approx(world.values[is_open].max())
        is_open &= differing_features(world.points, result, {"b": 12}) > 0
    assert not is_open.any()
    assert found.status == "optimal"
    assert found.to_frame()["b"].tolist() == [result.x["b"] for result in found]


def test_the_default_passes_over_the_shoulders_of_a_peak():
    x = np.linspace(0, 10, 201)[:, None]
    y = 3 * np.exp(-((x[:, 0] - 2) ** 2)) + 2 * np.exp(-((x[:, 0] - 8) ** 2))
    tree = DecisionTreeRegressor().fit(x, y)

    for options in ({}, {"data": x}):
        found = treeopt.alternatives(tree, k=2, **options)
        assert [result.x[0] for result in found] == pytest.approx([2, 8], abs=0.03)


def test_counterfactuals_differ_in_what_they_change():
    world = grid("lightgbm")
    row, level = world.points.iloc[world.values.argmin()], np.quantile(world.values, 0.45)
    changed = world.points != row

    found = treeopt.alternatives(
        treeopt.changes(row),
        "min",
        k=20,
        data=world.data,
        constraints=[treeopt.prediction(world.model) >= level - 1e-6],
    )

    is_open = world.values >= level - 1e-6
    for result in found:
        assert result.value == changed[is_open].sum(axis=1).min()
        own = [name for name, value in result.x.items() if value != row[name]]
        is_open = is_open & ~changed[own].all(axis=1).to_numpy()
    assert len(found) > 1
    assert not is_open.any()


@pytest.mark.parametrize("min_distance", [None, 0, 0.7, {"a": 2, "b": 5, "c": 3}])
def test_under_a_distance_answers_lie_apart_and_change_nothing_in_vain(min_distance):
    points = pd.DataFrame(np.indices([10] * 3).reshape(3, -1).T, columns=list("abc"))
    y = 3 * (points.a >= 4) + (points.b >= 1) + (points.c >= 1)
    y += 4 * (points.b >= 7) + 4 * (points.c >= 9)
    tree = DecisionTreeRegressor().fit(points, y)
    good = treeopt.prediction(tree) >= 4

    found = treeopt.alternatives(
        treeopt.distance(points.iloc[0], {"c": 1.1}),
        "min",
        min_distance=min_distance,
        data=points,
        constraints=good,
    )

    near_copy = [[4, 0, 1]] * (min_distance == 0)
    expected = [[4, 1, 0], *near_copy, [0, 7, 0], [0, 0, 9]]
    if min_distance == 0.7:
        expected.remove([0, 7, 0])  # b is only 6 from the first answer's
    assert [list(result.x.values()) for result in found] == expected


def test_a_step_holds_and_a_priced_feature_keeps_off_the_thresholds():
    x = np.linspace(0, 10, 41)[:, None]
    tree = DecisionTreeRegressor().fit(x, np.sin(2 * x[:, 0]))
    profit = treeopt.prediction(tree) - 0.01 * feature(0)

    stepped = treeopt.alternatives(profit, k=3, data=x, step=0.5)
    close = treeopt.alternatives(profit, k=6, data=x, min_distance=1e-12)

    assert [result.x[0] for result in stepped] == [4, 7, 1]
    assert len({result.evaluate(tree) for result in close}) == 6
    assert all(result.x[0] == round(result.x[0], 4) for result in close)


class HastyAtFirst:
    """The search, which gives only the first problem a node limit."""

    name, node_limit = "search", 1

    def prepare(self, problem):
        limit, self.node_limit = self.node_limit, None
        return treeopt.Search(node_limit=limit).prepare(problem)


@pytest.mark.parametrize(("sense", "sign"), [("max", 1), ("min", -1)])
def test_a_later_answer_that_beats_an_unproved_one_takes_its_bound(sense, sign):
    model = wide_model(15)[0]
    first = treeopt.optimize(model, sense, solver=HastyAtFirst(), threads=1)
    found = treeopt.alternatives(model, sense, k=2, solver=HastyAtFirst(), threads=1)
    assert sign * found[0].value > sign * found[1].value == sign * first.value
    assert (found[0].bound, found[0].status) == (first.bound, "node_limit")


def test_ctrl_c_and_the_time_limit_keep_what_is_found():
    world = grid("lightgbm")
    whole = treeopt.alternatives(world.model, data=world.data)

    with pytest.raises(treeopt.Interrupted) as caught:
        treeopt.alternatives(world.model, data=world.data, solver=Interrupting(2))
    hurried = treeopt.alternatives(world.model, data=world.data, time_limit=0)

    assert [result.value for result in caught.value.result] == [r.value for r in whole[:2]]
    assert (len(hurried), hurried.status) == (1, "time_limit")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sense": np.zeros((3, 2))}, treeopt.InputError, "`sense`"),
        ({"k": 0}, treeopt.InputError, "`k`"),
        ({"min_distance": 20}, treeopt.InputError, "own units"),
        ({"min_features": 2, "features": ["a"]}, treeopt.InputError, "only 1"),
        ({"features": ["A"]}, treeopt.InputError, "Did you mean 'a'"),
        ({"constraints": [feature("a") >= 99]}, treeopt.InfeasibleError, "a >= 99"),
        ({"bound": {}}, TypeError, "Unknown option 'bound'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    world = grid("lightgbm")
    with pytest.raises(error, match=message):
        treeopt.alternatives(world.model, data=world.data, **arguments)
