import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor
from support.grid_oracle import KINDS, Interrupting, grid

import treeopt
from treeopt import feature

COST = 3 * feature("a") + 0.5 * feature("b") + feature("c")


def cost(points):
    return np.asarray(3 * points.a + 0.5 * points.b + points.c)


def true_front(first, second, signs):
    """By falling first gain, each pair that beats all before it in the second."""
    front = []
    for pair in sorted(set(zip(signs[0] * first, signs[1] * second, strict=True)), reverse=True):
        if not front or pair[1] > front[-1][1]:
            front.append(pair)
    return np.array(front) * signs


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_the_front_against_a_cost_matches_brute_force(kind, seed):
    world, sign = grid(kind, seed), (1, -1, 1)[seed]
    objectives = [(world.model, "max" if sign > 0 else "min"), (COST, "min" if sign > 0 else "max")]
    truth = true_front(world.values, cost(world.points), (sign, -sign))
    if seed == 2:
        objectives, truth = objectives[::-1], truth[::-1, ::-1]

    front = treeopt.pareto(objectives, data=world.data, **world.output)

    assert front.is_complete
    assert front.values == pytest.approx(truth)
    frame = front.to_frame()
    reached = np.column_stack((world.predict(frame), cost(frame)))
    assert front.values == pytest.approx(reached[:, ::-1] if seed == 2 else reached)
    assert [result.value for result in front] == front.values[:, 0].tolist()


@pytest.mark.parametrize("solver", ["search", "scip"])
@pytest.mark.parametrize("other", ["model", "feature", "changes", "product"])
def test_other_objectives_match_brute_force(other, solver):
    world, rival = grid("xgboost"), grid("lightgbm", 1)
    points, row = world.points, world.points.iloc[100]
    objective, values = {
        "model": (rival.model, rival.values),
        "feature": (feature("a"), points.a),
        "changes": (treeopt.changes(row), (points != row).sum(axis=1)),
        "product": (feature("a") * treeopt.prediction(rival.model), points.a * rival.values),
    }[other]
    limit = feature("b") + 10 * feature("c") <= 50
    is_feasible = np.asarray(points.b + 10 * points.c <= 50)

    front = treeopt.pareto(
        [(world.model, "max"), (objective, "min")],
        data=world.data,
        constraints=limit,
        solver=solver,
    )

    truth = true_front(world.values[is_feasible], np.asarray(values)[is_feasible], (1, -1))
    assert len(truth) > 2
    assert front.values == pytest.approx(truth)


def test_a_stated_number_of_points_lie_on_the_front_and_hold_its_ends():
    world = grid("xgboost")
    truth = true_front(world.values, cost(world.points), (1, -1))
    objectives = [(world.model, "max"), (COST, "min")]

    some = treeopt.pareto(objectives, n_points=4, data=world.data)
    plenty = treeopt.pareto(objectives, n_points=1000, data=world.data)

    assert (len(some), some.is_complete, some.status) == (4, False, "optimal")
    assert some.values[[0, -1]] == pytest.approx(truth[[0, -1]])
    assert all(np.isclose(truth, pair).all(axis=1).any() for pair in some.values)
    assert plenty.values == pytest.approx(truth)


def test_real_inputs_sit_on_the_cheap_edge_of_their_cells():
    world = grid("lightgbm")
    data = world.data.astype({"a": float, "b": float, "c": float})

    front = treeopt.pareto(
        [(COST, "min"), (world.model, "max")], data=data, names=["cost", "y"], step=0
    )

    # LightGBM splits just above zero, and halfway between the other values that it saw.
    points = world.points[world.points.b % 10 == 0].copy()
    for name, step in {"a": 1, "b": 10, "c": 1}.items():
        seen = points[name]
        points[name] = np.where(seen > step, seen - step / 2, 0) + 1e-10 * (seen > 0)
    truth = true_front(np.round(cost(points), 6), world.predict(points), (-1, 1))
    assert front.to_frame()[["cost", "y"]].to_numpy() == pytest.approx(truth, abs=1e-6)


def test_two_smooth_objectives_need_a_number_of_points():
    objectives = [(feature("a"), "max"), (feature("b"), "max")]
    options = {
        "bounds": {"a": (0, 4), "b": (0, 4)},
        "constraints": feature("a") + feature("b") <= 4,
    }

    with pytest.raises(treeopt.InputError, match="n_points"):
        treeopt.pareto(objectives, **options)
    front = treeopt.pareto(objectives, n_points=5, **options)

    assert front.values == pytest.approx(np.array([[4, 0], [3, 1], [2, 2], [1, 3], [0, 4]]))


def test_a_front_is_called_whole_when_it_has_no_more_points_than_were_asked_for():
    data = np.array([[0.0], [1.0], [2.0], [3.0]])
    tree = DecisionTreeRegressor().fit(data, [1, 1, 5, 2])
    smooth = treeopt.prediction(tree) - feature(0) / 10

    for gain, n_points in ((tree, 2), (tree, None), (smooth, 2), (smooth, 10)):
        front = treeopt.pareto([(gain, "max"), (feature(0), "min")], n_points=n_points, data=data)
        assert str(front).startswith("2 points, the whole front")


def test_steps_make_a_smooth_front_finite():
    objectives = [(feature("a"), "max"), (feature("b"), "max")]
    bounds, limit = {"a": (0, 1), "b": (0, 1)}, feature("a") + feature("b") <= 0.3

    front = treeopt.pareto(objectives, bounds=bounds, constraints=limit, step=0.1)

    assert front.values.tolist() == [[0.3, 0], [0.2, 0.1], [0.1, 0.2], [0, 0.3]]
    assert front.is_complete


def test_ctrl_c_and_the_time_limit_keep_what_is_found():
    world = grid("lightgbm")
    objectives = [(world.model, "max"), (COST, "min")]
    truth = true_front(world.values, cost(world.points), (1, -1))

    with pytest.raises(treeopt.Interrupted) as caught:
        treeopt.pareto(objectives, data=world.data, solver=Interrupting(6))
    hurried = treeopt.pareto(objectives, data=world.data, time_limit=0)

    front = caught.value.result
    assert 2 <= len(front) < len(truth)
    assert all(np.isclose(truth, pair).all(axis=1).any() for pair in front.values)
    assert (len(hurried), hurried.status, hurried.is_complete) == (1, "time_limit", False)


@pytest.mark.parametrize("solves", range(1, 7))
def test_a_point_that_a_stop_leaves_off_the_front_is_not_called_optimal(solves):
    # Each optimum of `b` ties over all the other inputs.
    world = grid("lightgbm")
    objectives = [(world.model, "max"), (feature("b"), "min")]
    truth = true_front(world.values, np.asarray(world.points.b), (1, -1))

    with pytest.raises(treeopt.Interrupted) as caught:
        treeopt.pareto(objectives, data=world.data, solver=Interrupting(solves))

    front = caught.value.result
    for result, pair in zip(front, front.values, strict=True):
        if result.status == "optimal":
            assert np.isclose(truth, pair).all(axis=1).any()
        else:
            assert (result.status, result.bound) == ("interrupted", np.inf)


@pytest.mark.parametrize("objectives", [[COST, COST], [(COST, "min")] * 3, COST])
def test_anything_but_two_pairs_is_refused(objectives):
    with pytest.raises(treeopt.InputError, match="two pairs"):
        treeopt.pareto(objectives)
