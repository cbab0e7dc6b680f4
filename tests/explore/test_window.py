"""`window`, against `predict` on a grid that meets every stretch between two thresholds."""

import itertools
import json
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from support.deviation_oracle import CLASSIFIERS, POINTS, REGRESSORS, VALUES, fitted, predict
from support.noise_models import wide_model
from support.seeds import seed_count

import treeopt
from treeopt import feature as f
from treeopt import prediction as p

SEEDS = seed_count(12)
HAIR = 2e-6
AXES = [
    np.unique(
        (np.arange(2 * x[0], 2 * x[-1] + 1)[:, None] / 2 + [-HAIR, 0, HAIR]).clip(*x[[0, -1]])
    )
    for x in VALUES.values()
]
GRID = pd.DataFrame(itertools.product(*AXES), columns=list(VALUES))


def widest(is_safe, step, around=None):
    """The greatest width of a safe box with its ends on the grid, or on multiples of `step`."""
    is_safe = np.asarray(is_safe).reshape([len(axis) for axis in AXES])
    ends = [axis[axis % step == 0] if step else axis for axis in AXES]

    def exists(width):
        left = is_safe
        for k, (name, axis, own) in enumerate(zip(VALUES, AXES, ends, strict=True)):
            slabs, inside = [], (around or {}).get(name)
            for low in own if inside is None else own[own <= inside]:
                least = max(
                    low + width * np.ptp(axis) - 1e-12, -np.inf if inside is None else inside
                )
                if least <= own[-1]:
                    is_between = (axis >= low) & (axis <= own[own >= least][0])
                    slabs.append(left.compress(is_between, k).all(k))
            left = np.stack(slabs, k)
        return left.any()

    widths = np.unique(np.concatenate([abs(e[:, None] - e).ravel() / np.ptp(e) for e in ends]))
    low, high = -1, len(widths)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if exists(widths[middle]) else (low, middle)
    return widths[low] if low >= 0 else None


def check(constraints, holds, step, around=None, **options):
    """The window must be the widest, safe, and unable to grow. `holds` takes a frame."""
    truth = widest(holds(GRID), step, around)
    options |= {"data": POINTS, "step": step, "around": around, "threads": 1}
    if truth is None:
        with pytest.raises(treeopt.InputError if around else treeopt.InfeasibleError):
            treeopt.window(constraints, **options)
        return
    safe = treeopt.window(constraints, **options)
    assert (safe.status, safe.bound) == ("optimal", safe.width)
    assert safe.width == pytest.approx(truth, abs=2 * HAIR)
    box = np.array([(r.low, r.high) for r in safe.ranges.values()])
    assert (np.diff(box)[:, 0] / np.ptp(POINTS.to_numpy(), axis=0)).min() == safe.width
    assert all(value in safe.ranges[name] for name, value in (safe.x | (around or {})).items())

    def throughout(box):
        axes = [[a, b, *x[(a <= x) & (x <= b)]] for (a, b), x in zip(box, AXES, strict=True)]
        return holds(pd.DataFrame(itertools.product(*axes), columns=list(VALUES))).all()

    assert throughout(box)
    for k, side in itertools.product(range(3), range(2)):
        wider = box.copy()
        wider[k, side] += (2 * side - 1) * (step or 1e-7)
        assert not (AXES[k][0] <= wider[k, side] <= AXES[k][-1] and throughout(wider))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_limits_on_predictions(seed):
    random = np.random.default_rng(seed)
    first, second = fitted(REGRESSORS[seed % 5], seed % 2), fitted(REGRESSORS[(seed + 1) % 5])
    floor = np.quantile(predict(first, POINTS), random.uniform(0.2, 0.7), method="nearest")
    ceiling = np.quantile(predict(second, POINTS), random.uniform(0.7, 1), method="nearest")
    around = {"a": 2.25, "c": 4} if seed % 3 == 2 else None
    check(
        [p(first) >= floor, p(second) <= ceiling],
        lambda x: (predict(first, x) >= floor) & (predict(second, x) <= ceiling),
        step=seed % 2,
        around=around,
        solver="scip" if seed % 4 == 3 else "search",
    )


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_decisions_and_linear_constraints(seed):
    model, step = fitted(CLASSIFIERS[seed % 3], seed % 2), [1, 0.5][seed % 2]
    label, limit = model.classes_[-1], 4 + seed % 5
    check(
        [treeopt.predicts(model, label), f("a") - 2 * f("b") + f("c") / 2 <= limit, f("c") >= 3],
        lambda x: (model.predict(x) == label) & (x.a - 2 * x.b + x.c / 2 <= limit) & (x.c >= 3),
        step,
        around=POINTS.iloc[-8 - seed].to_dict() if seed % 2 else None,
    )


def test_a_width_that_only_linear_constraints_limit():
    bounds = {"u": (0, 10), "v": (0, 2), "w": (-1, 1)}
    safe = treeopt.window([f("u") + 5 * f("v") <= 7, f("u") >= 1, f("w") <= 9], bounds=bounds)
    assert (safe.status, safe.width) == ("optimal", pytest.approx(0.3, abs=1e-6))
    assert safe.ranges["u"].high + 5 * safe.ranges["v"].high == pytest.approx(7, abs=1e-12)
    assert safe.ranges["w"] == treeopt.Interval(-1, 1)
    flat = treeopt.window([f("u") + f("v") == 3, f("w") <= 9], bounds=bounds)
    assert (flat.width, flat.ranges["w"]) == (0, treeopt.Interval(-1, 1))


@pytest.fixture(scope="module")
def plant():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"heat": random.integers(0, 11, 900), "air": random.integers(0, 11, 900)})
    data["línea & co"] = pd.Categorical(random.choice(["north", "south", "west"], 900))
    data["lid"] = random.random(900) < 0.5
    target = data.heat.between(3, 8) & (data["línea & co"] != "south") & data.lid
    target &= (data.air < 7) | (data.heat < 6)
    return xgboost.XGBRegressor(n_estimators=20, enable_categorical=True).fit(data, target), data


def test_labels_bools_and_listed_values_do_not_count_for_the_width(plant):
    model, data = plant
    safe = treeopt.window(p(model) >= 0.5, data=data, bounds={"air": {1, 4, 9}})
    assert safe.width == 0.5
    assert safe.ranges == {
        "heat": treeopt.Interval(3, 8),
        "air": treeopt.Interval(1, 4),
        "línea & co": treeopt.Categories(("north", "west")),
        "lid": treeopt.Interval(1, 1),
    }
    assert (safe.x["lid"], type(safe.x["heat"])) == (True, int)
    assert "50.0%" in repr(safe)
    assert "línea &amp; co" in safe._repr_html_()
    assert json.loads(json.dumps(safe.to_dict(), allow_nan=False))["width"] == 0.5
    assert pickle.loads(pickle.dumps(safe)).to_frame().equals(safe.to_frame())
    assert safe.plot(max_features=1).get_yticklabels()[0].get_text() == "heat"


def test_a_tolerance_lies_around_the_window(plant):
    model, data = plant
    options = {"data": data, "fixed": {"air": 5}}
    calm = treeopt.window(p(model) >= 0.5, tolerance={"air": 1, "heat": 1}, **options)
    windy = treeopt.window(p(model) >= 0.5, tolerance={"air": 2}, **options)
    assert calm.ranges["heat"] == treeopt.Interval(4, 7)
    assert windy.ranges["heat"] == treeopt.Interval(3, 5)


def test_a_missing_value_is_inside_only_where_it_is_safe():
    data = POINTS.assign(b=POINTS.b.where(POINTS.b != 0))
    target = data.b.notna() | (data.a < 3)
    model = xgboost.XGBRegressor(n_estimators=20).fit(data, target)
    safe = treeopt.window(p(model) >= 0.5, data=data, allow_missing=["b"])
    assert (safe.width, safe.ranges["b"]) == (1, treeopt.Interval(-2, 3))
    row = treeopt.window(p(model) >= 0.5, data=data, around=np.array([2, np.nan, 4]))
    assert row.ranges["b"].missing
    assert row.ranges["a"].high == pytest.approx(3)


def test_a_number_that_stands_for_missing_may_lie_beyond_the_bounds():
    data = POINTS[["a"]] - 8
    model = xgboost.XGBRegressor(n_estimators=20, missing=0).fit(data, data.a >= -4)
    assert treeopt.window(p(model) >= 0.5, data=data, step=1).width == 0.5


def test_a_linear_limit_that_is_round_is_reached():
    safe = treeopt.window(f("u") + 3 * f("v") <= 8, bounds={"u": (0, 7)}, fixed={"v": 1})
    assert safe.ranges["u"] == treeopt.Interval(0, 5)


def test_near_holds_throughout():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["u", "v"])
    usual = treeopt.near(data, 0.3)
    safe = treeopt.window(usual, data=data)
    assert 0.1 < safe.width < 0.6
    for corner in itertools.product(*((r.low, 0.0, r.high) for r in safe.ranges.values())):
        fixed = dict(zip("uv", corner, strict=True))
        assert treeopt.optimize(f("u"), data=data, fixed=fixed, constraints=usual).x == fixed


@pytest.mark.parametrize("limit", [{"time_limit": 1}, {"absolute_gap": 0.6}])
def test_a_stopped_search_is_still_safe(limit):
    model, data = wide_model(40)
    floor = np.quantile(model.predict(data), 0.3)
    safe = treeopt.window(p(model) >= floor, data=data, threads=1, **limit)
    low, high = np.array([(r.low, r.high) for r in safe.ranges.values()]).T
    assert safe.status in ("time_limit", "gap_limit")
    assert safe.bound > safe.width
    assert model.predict(np.random.default_rng(0).uniform(low, high, (2000, 40))).min() >= floor


def test_bad_input_is_named(plant):
    model, data = plant
    good, row = p(model) >= 0.5, {"heat": 4, "air": 2, "línea & co": "west", "lid": True}
    assert treeopt.window(good, data=data, around=pd.Series(row)).ranges["air"].low == 0
    for message, constraints, options in [
        ("'heat' is unbounded", good, {"bounds": {"heat": (0, np.inf)}}),
        (r"`around` breaks prediction", good, {"around": row | {"heat": 1}}),
        (r"`around` breaks air <= 1", [good, f("air") <= 1], {"around": row}),
        (r"`around` has 'air' = 12", good, {"around": row | {"air": 12}}),
        (r"`around` has 'air' = 2", good, {"around": row, "bounds": {"air": {1, 3}}}),
        ("Unknown feature 'z' in `around`", good, {"around": {"z": 1}}),
        ("Limit the two separately", p(model) - f("heat") >= 0, {}),
        ("List those in `bounds`", f("heat").isin([1, 2]), {}),
        ("holds a distance", treeopt.distance(row) <= 1, {}),
    ]:
        with pytest.raises(treeopt.InputError, match=message):
            treeopt.window(constraints, data=data, **options)
    with pytest.raises(treeopt.InfeasibleError, match="highest reachable"):
        treeopt.window(p(model) >= 2, data=data)


def test_an_interval_of_decimal_steps_that_ends_at_zero_holds_zero():
    data = pd.DataFrame({"u": np.arange(-3, 4).repeat(20) / 10})
    for unsafe in ([-0.3, 0], [0, 0.3]):
        model = lightgbm.LGBMRegressor(min_child_samples=1, verbose=-1)
        model.fit(data, ~data.u.isin(unsafe))
        safe = treeopt.window(p(model) >= 0.5, data=data, step=0.1)
        assert safe.width == pytest.approx(1 / 3)
