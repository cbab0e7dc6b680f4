"""`sensitivity` and `monotonicity`, against `predict` on every pair of inputs."""

import json
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
from support.grid_oracle import Interrupting
from support.pair_oracle import LIBRARIES, POINTS, SEEDS, SHAPE, SIZES, fitted

import treeopt
from treeopt import feature, monotonicity, sensitivity

CASES = [(library, kind) for library in LIBRARIES for kind in ("number", "binary", "multiclass")]
CASES += [("lightgbm", "count"), ("forest", "binary"), ("forest", "multiclass")]
CLOSE = {"rel": 1e-5, "abs": 2e-6}  # xgboost adds in float32


def draw_options(case, random):
    """Options of `optimize`, and which of the points they allow."""
    options, allowed = {"data": case.data, "threads": 1, **case.output}, np.ones(len(POINTS), bool)
    if random.random() < 0.4:
        options["bounds"] = {"a": {0, 2, 3, 5}, "size": {"S", "L", "XL"}}
        allowed &= POINTS.a.isin([0, 2, 3, 5]) & (POINTS["size"] != "M")
    other = fitted("lightgbm", "number", 0)
    constraints = [
        (feature("a") + feature("b") <= 6, POINTS.a + POINTS.b <= 6),
        (feature("b") >= 1, POINTS.b >= 1),
        (
            (feature("a") * feature("c") <= 4) | (feature("b") == 0),
            (POINTS.a * POINTS.c <= 4) | (POINTS.b == 0),
        ),
        (feature("c") + feature("size").isin(["L"]) >= 1, POINTS.c + (POINTS["size"] == "L") >= 1),
        (treeopt.prediction(other.model) >= 0, other.predict(POINTS) >= 0),
        (treeopt.changes({"a": 2, "c": 1}) <= 1, (POINTS.a == 2) | (POINTS.c == 1)),
    ]
    chosen = random.choice(len(constraints), random.choice([0, 0, 1, 2]), replace=False)
    options["constraints"] = [constraints[index][0] for index in chosen]
    for index in chosen:
        allowed &= constraints[index][1]
    tied = [["a", "b"], [], ["a", "b", "c"], ["c", "size"], list(POINTS), ["a", "c"]]
    return options, np.asarray(allowed), {name for index in chosen for name in tied[index]}


def check_witness(case, result, names, allowed, raw):
    """The two rows are allowed, differ only in those features, and are predicted as stated."""
    rows = pd.DataFrame(result.x).astype(POINTS.dtypes)
    assert len(rows.merge(POINTS[allowed])) == 2
    assert (rows.drop(columns=names).nunique() == 1).all()
    own = case.predict(result.to_input(), raw)
    assert own.tolist() == pytest.approx(case.predict(rows, raw).tolist(), abs=0)
    assert own.tolist() == pytest.approx(result.predictions, **CLOSE)
    return rows, own


def each_draw(library, kind):
    for seed in range(SEEDS):
        case, random = (
            fitted(library, kind, seed % 2),
            np.random.default_rng([seed, *f"{library}{kind}".encode()]),
        )
        options, allowed, tied = draw_options(case, random)
        options["raw"] = raw = bool(random.random() < 0.3)
        values = np.where(allowed, case.predict(POINTS, raw), np.nan).reshape(SHAPE)
        yield case, random, options, allowed, tied, values


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize(("library", "kind"), CASES)
def test_sensitivity_matches_enumeration(library, kind):
    for case, random, options, allowed, _, values in each_draw(library, kind):
        axes = tuple(random.choice(4, random.choice([1, 1, 2]), replace=False))
        names, low, high = (
            list(POINTS.columns[[*axes]]),
            np.nanmin(values, axes),
            np.nanmax(values, axes),
        )
        result = sensitivity(case.model, names, **options)
        assert result.status == "optimal"
        assert result.bound == result.value == pytest.approx(np.nanmax(high - low), **CLOSE)
        own = check_witness(case, result, names, allowed, options["raw"])[1]
        assert own[1] - own[0] == pytest.approx(result.value, **CLOSE)

        # The widest pair crosses its own two predictions, but nothing a little further apart.
        inner = np.sort(np.nanquantile(values, random.random(2))) + 1e-5
        own_ends = result.predictions
        for across in (own_ends, (own[0] - 1e-4, own[1]), inner):
            crossing = sensitivity(case.model, names, across=across, **options)
            is_found = ((low <= across[0]) & (high >= across[1])).any()
            assert crossing.found is bool(is_found or across is own_ends)
            if crossing.found:
                first, second = crossing.predictions
                check_witness(case, crossing, names, allowed, options["raw"])
                assert first <= across[0] <= across[1] <= second


@pytest.mark.parametrize(("library", "kind"), CASES)
def test_monotonicity_matches_enumeration(library, kind):
    for case, random, options, allowed, tied, values in each_draw(library, kind):
        axis, sign = random.integers(4), random.choice([1, -1])
        name, lines = POINTS.columns[axis], np.moveaxis(sign * values, axis, 0)
        if name == "size" and library == "forest":
            continue
        lines = lines[~np.isnan(lines).all(axis=(1, 2, 3))]
        reach = len(lines) if name in tied else 2
        falls = [(lines[:-k] - lines[k:]).ravel() for k in range(1, reach)]
        largest = np.nanmax(np.concatenate([[0.0], *falls]))
        check = monotonicity(case.model, name, bool(sign > 0), **options)
        assert check.status == "optimal"
        assert check.bound == check.value == pytest.approx(largest, **CLOSE)
        assert check.holds is bool(largest == 0)
        if not check.holds:
            rows, own = check_witness(case, check, [name], allowed, options["raw"])
            assert rows[name].is_monotonic_increasing
            assert sign * (own[0] - own[1]) == pytest.approx(check.value, **CLOSE)


@pytest.mark.parametrize("solver", ["scip", "gurobi"])
@pytest.mark.parametrize("kind", ["number", "binary"])
def test_every_solver_gives_the_same_answers(solver, kind):
    case = fitted("lightgbm", kind, 0)
    values, options = case.predict(POINTS).reshape(SHAPE), {"data": case.data, "solver": solver}
    effect = sensitivity(case.model, "size", **options)
    assert effect.value == pytest.approx(np.ptp(values, axis=3).max())
    low, high = effect.predictions
    assert sensitivity(case.model, "size", across=(low, high), **options).found is True
    assert sensitivity(case.model, "size", across=(low, high + 1e-3), **options).found is False
    fall = monotonicity(case.model, "a", **options)
    assert fall.value == pytest.approx(-np.diff(values, axis=0).min())


def test_a_model_with_a_monotone_constraint_is_proved_without_a_search():
    random = np.random.default_rng(0)
    X = random.uniform(0, 1, (1000, 6))
    y = X.sum(axis=1) + random.normal(0, 0.7, 1000) > 3
    model = lightgbm.LGBMClassifier(monotone_constraints=[0, 1, 1, 1, 1, 1], verbose=-1, n_jobs=1)
    options = {"data": X, "solver": treeopt.Search(node_limit=1), "threads": 1}
    check = monotonicity(model.fit(X, y), 1, **options)
    assert (check.holds, check.value, check.bound, check.x) == (True, 0, 0, ())
    assert "never falls" in repr(check)
    with pytest.raises(treeopt.NoSolutionError, match="no pair of inputs"):
        check.to_input()
    assert monotonicity(model, 1, increasing=False, data=X, gap=10).holds is False


def test_missing_counts_for_sensitivity_where_it_is_allowed_but_has_no_place_in_an_order():
    X = pd.DataFrame({"größe": np.tile([1, 2, 3, np.nan], 30), "b": np.arange(120) % 3})
    y = X["größe"].fillna(-10)
    model = lightgbm.LGBMRegressor(n_estimators=1, learning_rate=1, verbose=-1).fit(X, y)
    assert sensitivity(model, "größe", data=X).value == pytest.approx(2)
    effect = sensitivity(model, "größe", data=X, allow_missing="größe")
    assert effect.value == pytest.approx(13)
    assert np.isnan(effect.x[0]["größe"])
    assert monotonicity(model, "größe", data=X, allow_missing="größe").holds is True


def test_derived_features_and_dummies_move_with_the_compared_feature():
    def with_columns(X):
        is_small = X["size"].isin(["S", "M"])
        more = {"total": X.a + X.b, "small": 1 * is_small, "large": 1 * ~is_small}
        return X.drop(columns="size").assign(**more)

    X, y = with_columns(POINTS), fitted("lightgbm", "number", 0).predict(POINTS)
    model = lightgbm.LGBMRegressor(n_estimators=6, min_child_samples=3, verbose=-1).fit(X, y)
    values = model.predict(X).reshape(SHAPE)
    options = {"data": X, "threads": 1}
    for name, axis in (("a", 0), ("small", 3), ("large", 3)):
        effect = sensitivity(model, name, **options)
        assert effect.value == pytest.approx(np.ptp(values, axis=axis).max())
        assert len(effect.to_input().merge(X.drop_duplicates())) == 2
    fall = monotonicity(model, "a", **options)
    assert fall.value == pytest.approx((np.maximum.accumulate(values) - values).max())
    fall = monotonicity(model, "large", **options)
    assert fall.value == pytest.approx((values[..., 0] - values[..., 3]).max())
    with pytest.raises(treeopt.InputError, match=r"only in 'total', since total = a \+ b"):
        sensitivity(model, "total", **options)
    assert sensitivity(model, "total", derived={}, **options).value > 0


def test_a_limit_leaves_the_question_open():
    case = fitted("xgboost", "binary", 0)
    options = {"data": case.data, "solver": treeopt.Search(node_limit=0), "threads": 1}
    values = case.predict(POINTS).reshape(SHAPE)
    effect = sensitivity(case.model, "a", **options)
    assert effect.status == "node_limit"
    assert effect.value - 1e-6 <= np.ptp(values, axis=0).max() <= effect.bound
    across = (0.5 - effect.bound / 2 + 0.01, 0.5 + effect.bound / 2 - 0.01)
    assert sensitivity(case.model, "a", across=across, **options).found is None
    for solves in (0, 1):
        with pytest.raises(treeopt.Interrupted):
            monotonicity(case.model, "a", data=case.data, solver=Interrupting(solves))


def test_a_result_prints_pickles_and_becomes_a_frame():
    case = fitted("lightgbm", "binary", 0)
    effect = pickle.loads(pickle.dumps(sensitivity(case.model, ["size", 0], data=case.data)))
    frame = effect.to_frame()
    assert effect.features == ("size", "a")
    assert frame.prediction.tolist() == case.predict(effect.to_input()).tolist()
    assert frame["size"].tolist() == [x["size"] for x in effect.x]
    assert f"{effect.value:.6g}, proved" in repr(effect)
    assert json.loads(json.dumps(effect.to_dict()))["x"][1] == effect.x[1]


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        (sensitivity, {"features": ["sise"]}, "'sise' in `features`. Did you mean 'size'"),
        (sensitivity, {"features": []}, "`features` is empty"),
        (sensitivity, {"features": "a", "fixed": {"a": 1}}, "differ in 'a', but it is `fixed`"),
        (sensitivity, {"features": "a", "across": (0.6, 0.4)}, "the lower first"),
        (sensitivity, {"features": "a", "across": 0.5}, "two finite numbers"),
        (sensitivity, {"features": "a", "tolerance": 1}, "`tolerance` does not apply"),
        (monotonicity, {"feature": ["a", "b"]}, "one name or column index"),
        (monotonicity, {"feature": "a", "increasing": "no"}, "True or False"),
        (monotonicity, {"feature": "size"}, "'size' is a category without an order"),
    ],
)
def test_bad_input_is_named(call, arguments, message):
    case = fitted("lightgbm", "binary", 0)
    data = case.data.astype({"size": pd.CategoricalDtype(SIZES)})
    with pytest.raises(treeopt.InputError, match=message):
        call(case.model, data=data, **arguments)


def test_nothing_is_certified_of_constraints_that_no_input_meets():
    case = fitted("lightgbm", "binary", 0)
    options = {"data": case.data, "constraints": [feature("a") + feature("b") >= 100]}
    for call, arguments in (
        (sensitivity, {}),
        (sensitivity, {"across": (0, 1)}),
        (monotonicity, {}),
    ):
        with pytest.raises(treeopt.InfeasibleError, match=r"a \+ b >= 100"):
            call(case.model, "a", **arguments, **options)
