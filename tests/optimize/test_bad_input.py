"""Each mistake gets a message that names its cause, before any solving."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import GradientBoostingRegressor

import treeopt
from treeopt import feature as f
from treeopt import prediction as p

DATA = pd.DataFrame(
    {"water": np.arange(8.0), "age": np.arange(8) % 3, "kind": pd.Categorical(["oak", "elm"] * 4)}
)
SMALL = {"n_estimators": 2, "enable_categorical": True, "n_jobs": 1}
MODEL = xgboost.XGBRegressor(**SMALL).fit(DATA, DATA.water)
ODDS = xgboost.XGBClassifier(**SMALL).fit(DATA, DATA.water > 3)
STRICT = GradientBoostingRegressor(n_estimators=2).fit(DATA[["water"]], DATA.water)
UNNAMED = GradientBoostingRegressor(n_estimators=2).fit(np.eye(3), [1, 2, 3])


class Unreached:
    name = "unreached"

    def prepare(self, problem):
        pytest.fail("The mistake reached the solver.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sense": "maximum"}, '"max" or "min"'),
        ({"solver": "cplex"}, "Unknown solver 'cplex'"),
        ({"solver": treeopt.Search}, "Unknown solver"),
        ({"output": 3}, "no output 3"),
        ({"time_limit": -1}, "time_limit"),
        ({"gap": np.nan}, "gap"),
        ({"absolute_gap": "1"}, "absolute_gap"),
        ({"threads": 0}, "threads"),
        ({"data": DATA[:0]}, "empty"),
        ({"data": DATA[["water", "kind"]]}, "lacks .*'age'"),
        ({"bounds": {"watr": (0, 1)}}, "Did you mean 'water'"),
        ({"fixed": {7: 1}}, "Unknown feature 7 in `fixed`"),
        ({"integer": ["zzz"]}, "The features are 'water', 'age', 'kind'"),
        ({"bounds": [(0, 1)] * 3}, "must be a dict"),
        ({"bounds": {"water": (0, 1), 0: (0, 2)}}, "twice"),
        ({"bounds": {"water": (2, 1)}}, "empty"),
        ({"bounds": {"water": (50, None)}}, "empty with the other side from `data`"),
        ({"bounds": {"water": (np.nan, 1)}}, "NaN"),
        ({"bounds": {"water": set()}}, "lists 0 values"),
        ({"bounds": {"water": range(0, 10**9, 2)}}, "lists 500,000,000 values"),
        ({"bounds": {"water": [1, 2, 3]}}, "as a set"),
        ({"bounds": {"water": 3}}, "use `fixed`"),
        ({"bounds": {"age": (0.2, 0.8)}}, "no integer"),
        ({"bounds": {"water": (0.2, 0.8)}, "integer": "water"}, "no integer"),
        ({"fixed": {"age": 1.5}}, "no integer"),
        ({"fixed": {"water": "wet"}}, "is numeric"),
        ({"fixed": {"water": np.inf}}, "only finite numbers"),
        ({"fixed": {"kind": "oaks"}}, "Unknown label 'oaks'.*Did you mean 'oak'"),
        ({"bounds": {"kind": (0, 1)}}, "Unknown label 0"),
        ({"objective": STRICT, "allow_missing": ["water"]}, "does not accept a missing"),
        ({"objective": STRICT, "fixed": {"water": None}}, "does not accept a missing"),
        ({"objective": p(ODDS), "output": 1}, "applies to a bare model"),
        ({"objective": f("water") <= 1}, "is a constraint"),
        ({"objective": f("watr")}, "Did you mean 'water'"),
        ({"objective": f("kind")}, r"is a category.*isin"),
        ({"objective": p(MODEL) + p(UNNAMED), "data": None}, "only one of"),
        ({"objective": p(STRICT, fixed={"age": 1}) + p(MODEL)}, "does not read 'age'"),
        ({"objective": f("water") + p(MODEL), "data": None}, "unbounded.*'water' from above"),
        ({"objective": f("water") + p(MODEL), "fixed": {"water": np.nan}}, "fixed as missing"),
        ({"constraints": [f("water") <= 1, DATA.water[0] <= 1]}, r"constraints\[1\] is the plain"),
        ({"constraints": [f("water")]}, "not a constraint"),
        ({"constraints": [f("kind").isin(["ash"])]}, "Unknown label"),
        ({"constraints": [treeopt.predicts(MODEL, 1)]}, "needs a classifier"),
        ({"constraints": [treeopt.changes(DATA.iloc[0, :2]) <= 1]}, "lacks .*'kind'"),
        ({"constraints": [treeopt.near(DATA[:3])]}, "at least 10 rows"),
    ],
)
def test_bad_argument(options, message):
    options = {"objective": MODEL, "data": DATA, "solver": Unreached()} | options
    with pytest.raises(treeopt.InputError, match=message):
        treeopt.optimize(**options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: 0 <= f("a") <= 1, "two constraints"),
        (lambda: f("a") < 1, "Write <= or >="),
        (lambda: np.float64(1) < f("a"), "Write <= or >="),
        (lambda: f("a") != 1, "isin"),
        (lambda: np.nan * f("a"), "finite"),
        (lambda: f("a") <= np.inf, "finite"),
        (lambda: f("a") / 0, "by zero"),
        (lambda: min(f("a"), f("b")), "treeopt.minimum"),
        (lambda: (f("a") <= 1) or (f("b") <= 1), r"Use &, \| and ~"),
        (lambda: not treeopt.predicts(ODDS, 1), r"Use &, \| and ~"),
        (lambda: f("a") == 0 | f("b") >= 60, "brackets"),
        (lambda: np.sin(f("a")), "np.sin cannot"),
        (lambda: f("a") ** f("b"), "np.exp"),
        (lambda: treeopt.minimum([]), "at least one"),
        (lambda: treeopt.distance({"a": 1}, norm=0), "changes"),
        (lambda: f("a") + MODEL, r"prediction\(model\)"),
        (lambda: np.ones(2) * f("a"), "single numbers"),
        (lambda: treeopt.distance({"a": 1}, weights={"a": -1}), "negative"),
        (lambda: treeopt.near(DATA, strictness=1), "below 1"),
    ],
)
def test_bad_expression(build, message):
    with pytest.raises(treeopt.InputError, match=message):
        build()


def test_fixing_a_feature_outside_its_explicit_bounds_is_infeasible():
    with pytest.raises(treeopt.InfeasibleError, match="outside its bounds"):
        treeopt.optimize(MODEL, data=DATA, bounds={"water": (None, 2)}, fixed={"water": 3})
    options = {"bounds": {"water": (None, 2)}, "fixed": {"water": -3}}
    assert treeopt.optimize(MODEL, data=DATA, **options).x["water"] == -3


def test_too_many_rows_are_refused_before_they_take_memory():
    ladder = {"water": set(np.linspace(0, 7, 60_000).tolist())}
    limits = [f("water") + k * f("age") <= 99 for k in range(2000)]
    with pytest.raises(treeopt.InputError, match="too many"):
        treeopt.optimize(MODEL, data=DATA, bounds=ladder, constraints=limits)


def test_too_many_nodes_are_refused_before_they_take_memory():
    nodes = np.arange(2**18 - 1)
    left = np.where(nodes < len(nodes) // 2, 2 * nodes + 1, -1)
    tree = {"left": left, "right": left + (left > 0), "feature": nodes % 2}
    model = treeopt.Ensemble.from_arrays([tree | {"threshold": nodes, "value": nodes}], ["a", "b"])
    scenarios = sum(treeopt.prediction(model, fixed={"b": b}) for b in range(200))
    tracemalloc.start()
    with pytest.raises(treeopt.InputError, match="at most 50,000,000"):
        treeopt.optimize(scenarios)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500e6


@pytest.mark.parametrize("measure", [treeopt.distance, treeopt.changes])
def test_a_distance_is_not_maximised_unless_that_is_asked_for(measure):
    far, rows = measure({"water": 1.0}), DATA[["age"]]
    for call in (
        lambda: treeopt.optimize(far, data=DATA),
        lambda: treeopt.optimize(2 * far + f("age"), data=DATA),
        lambda: treeopt.optimize_many(far, rows, data=DATA),
        lambda: treeopt.alternatives(far, data=DATA),
        lambda: treeopt.profile(far, "age", data=DATA),
        lambda: treeopt.formulate(far, data=DATA),
    ):
        with pytest.raises(treeopt.InputError, match='Pass "min" for the nearest'):
            call()
    assert treeopt.optimize(far, "max", data=DATA).value > 0.8
    assert treeopt.optimize(-far, data=DATA).x["water"] == 1.0
