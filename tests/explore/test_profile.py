import numpy as np
import pytest
import xgboost
from sklearn.ensemble import RandomForestRegressor
from support.grid_oracle import KINDS, Interrupting, grid

import treeopt
from treeopt import feature


def check(frame, world, name, values, is_feasible, sign):
    """Each row against the grid points in its cell; the cells cover the grid once."""
    points, covered = world.points, 0
    for row in frame.itertuples():
        column = points[name]
        is_inside = column == row.kind if name == "kind" else column.between(row.low, row.high)
        covered = covered + is_inside
        reachable = sign * values[is_inside & is_feasible]
        if not len(reachable):
            assert row.status == "infeasible"
            continue
        own = (points == [getattr(row, column) for column in points]).all(axis=1)
        assert (is_inside & is_feasible)[own].item()
        assert row.value == pytest.approx(values[own].item())
        assert sign * row.value == pytest.approx(reachable.max())
        assert (row.status, row.bound) == ("optimal", row.value)
    assert (covered == 1).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_every_cell_matches_brute_force(kind, seed):
    world, sign = grid(kind, seed), (1, -1, 1)[seed]
    limits = [feature("a") + 3 * feature("c") <= 5] * (seed == 2)
    is_feasible = (world.points.a + 3 * world.points.c <= 5) | (not limits)
    options = {"data": world.data, "constraints": limits, **world.output}

    for name in world.points:
        found = treeopt.profile(world.model, name, "max" if sign > 0 else "min", **options)

        assert found.status == "optimal"
        assert found.is_stepwise == (not limits or name not in "ac")
        check(found.to_frame(), world, name, world.values, is_feasible, sign)


@pytest.mark.parametrize("solver", ["search", "scip"])
@pytest.mark.parametrize("goal", ["cost", "profit", "revenue"])
def test_expressions_match_brute_force(goal, solver):
    world = grid("lightgbm")
    points, strength = world.points, treeopt.prediction(world.model)
    level = np.quantile(world.values, 0.9) - 1e-6
    objective, values = {
        "cost": (-feature("a") - 2 * feature("c"), -points.a - 2 * points.c),
        "profit": (strength - 0.1 * feature("a"), world.values - 0.1 * points.a),
        "revenue": (feature("c") * strength, points.c * world.values),
    }[goal]

    found = treeopt.profile(
        objective, "b", data=world.data, constraints=[strength >= level], solver=solver
    )

    check(found.to_frame(), world, "b", np.asarray(values), world.values >= level, 1)


@pytest.fixture(scope="module")
def rugged():
    random = np.random.default_rng(0)
    x = random.uniform(size=(1000, 4))
    y = np.sin(9 * x[:, 0] * x[:, 1]) + np.cos(7 * x[:, 2] - 5 * x[:, 0]) + x[:, 3]
    x[::9, 0] = np.nan
    return xgboost.XGBRegressor(n_estimators=30, max_depth=5, n_jobs=1).fit(x, y)


def test_many_cells_and_a_missing_one_match_separate_solves(rugged):
    frame = treeopt.profile(rugged, 0, allow_missing=[0]).to_frame()

    assert len(frame) > 100
    assert (frame.low.iloc[0], frame.high.iloc[-2]) == (-np.inf, np.inf)
    assert np.isnan(frame[0].iloc[-1])
    assert frame.value.tolist() == rugged.predict(frame[[0, 1, 2, 3]].to_numpy()).tolist()
    separate = [treeopt.optimize(rugged, fixed={0: x}).value for x in frame[0]]
    assert frame.value.tolist() == pytest.approx(separate)


@pytest.mark.parametrize(
    ("limit", "status"),
    [
        ({"gap": 0.05}, "gap_limit"),
        ({"time_limit": 0}, "time_limit"),
        ({"solver": treeopt.Search(node_limit=1)}, "node_limit"),
        ({"solver": Interrupting(1)}, "interrupted"),
    ],
)
def test_a_limit_leaves_values_and_bounds_around_the_truth(rugged, limit, status):
    truth = treeopt.profile(rugged, 0).to_frame().value

    try:
        found = treeopt.profile(rugged, 0, **limit)
    except treeopt.Interrupted as interrupted:
        found = interrupted.result

    frame = found.to_frame()
    assert found.status == status
    assert (frame.value <= truth + 1e-5).all()
    assert (truth <= frame.bound + 1e-5).all()
    if "gap" in limit:
        assert (frame.bound - frame.value <= 0.0501 * frame.value).all()


def test_listed_values_are_profiled_one_by_one(rugged):
    frame = treeopt.profile(rugged, 1, bounds={1: {0.1, 0.5, 0.7}}).to_frame()

    assert frame[1].tolist() == frame.low.tolist() == frame.high.tolist() == [0.1, 0.5, 0.7]


def test_a_step_holds_for_the_feature_and_for_the_others(rugged):
    points = np.indices([5] * 4).reshape(4, -1).T / 4

    frame = treeopt.profile(rugged, 0, data=points, step=0.25).to_frame()

    assert frame[0].tolist() == [0, 0.25, 0.5, 0.75, 1]
    assert (frame[[1, 2, 3]] % 0.25 == 0).all(axis=None)
    assert frame.value.tolist() == rugged.predict(points).reshape(5, -1).max(axis=1).tolist()


@pytest.mark.parametrize("outlier", [1e5, 1e9, -1e12])
def test_outlying_leaves_in_one_cell_leave_the_others_exact(outlier):
    points = np.indices([5] * 3).reshape(3, -1).T
    y = np.where(points[:, 0] == 4, outlier, np.random.default_rng(0).normal(size=125))
    forest = RandomForestRegressor(8, max_depth=5, random_state=0).fit(points, y)

    frame = treeopt.profile(forest, 0, data=points).to_frame()

    truth = forest.predict(points).reshape(5, -1).max(axis=1)
    assert frame.value.tolist() == pytest.approx(truth[frame[0]], rel=1e-9)


def test_an_infeasible_problem_is_explained():
    world = grid("lightgbm")
    beyond = treeopt.prediction(world.model) >= 99
    with pytest.raises(treeopt.InfeasibleError, match="99"):
        treeopt.profile(world.model, "a", data=world.data, constraints=beyond)
