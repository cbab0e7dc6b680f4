"""One prediction less a related one, in plain `optimize`, against enumeration."""

import lightgbm
import numpy as np
import pytest
from pair_oracle import LIBRARIES, POINTS, SEEDS, SHAPE, fitted
from scipy.ndimage import minimum_filter1d

import treeopt
from treeopt import prediction


def differences(library, seed):
    """Expressions, each with its value at every point."""
    case, retrained = fitted(library, "number", 0), fitted(library, "number", 1)
    random = np.random.default_rng(seed)
    name = random.choice(list(POINTS))
    scenarios = [{name: value} for value in random.choice(POINTS[name].unique(), 3, replace=False)]
    first, second, third = (
        (
            prediction(case.model, fixed=own),
            case.predict(POINTS.assign(**own).astype(POINTS.dtypes)),
        )
        for own in scenarios
    )
    short = treeopt.Ensemble.from_model(case.model, POINTS)
    short = short.truncate(3)
    whole = prediction(case.model), case.predict(POINTS)
    others = [(prediction(short), fitted(library, "number", 0, 3).predict(POINTS))]
    others += [(prediction(retrained.model), retrained.predict(POINTS)), first]
    yield [a - b for a, b in zip(first, second, strict=True)]
    yield [2 * a - b - 0.5 * c for a, b, c in zip(first, second, third, strict=True)]
    for other in others:
        yield [a - b for a, b in zip(whole, other, strict=True)]


@pytest.mark.parametrize(
    ("library", "solver"),
    [
        *((own, "search") for own in [*LIBRARIES, "forest"]),
        ("lightgbm", "scip"),
        ("xgboost", "gurobi"),
    ],
)
def test_a_difference_is_right_as_the_objective_and_in_a_constraint(library, solver):
    options = {"data": POINTS, "solver": solver, "threads": 1}
    for seed in range(SEEDS // 3):
        for expression, values in differences(library, seed):
            for sense, best in (("max", np.max), ("min", np.min)):
                result = treeopt.optimize(expression, sense, **options)
                assert result.status == "optimal"
                assert result.value == pytest.approx(best(values), abs=1e-5)
            level, cost = (
                np.quantile(values, 0.8) - 1e-4,
                treeopt.feature("a") + treeopt.feature("b"),
            )
            result = treeopt.optimize(cost, "min", constraints=[expression >= level], **options)
            assert result.value == (POINTS.a + POINTS.b)[values >= level].min()


def test_a_difference_counts_at_its_worst_under_a_tolerance():
    case, sizes = fitted("lightgbm", "number", 0), ("S", "L")
    first, second = (prediction(case.model, fixed={"size": size}) for size in sizes)
    values = np.diff(case.predict(POINTS).reshape(SHAPE)[..., [0, 2]])[..., 0]
    worst = minimum_filter1d(values, 3, axis=0, mode="nearest")
    level = np.median(worst) - 1e-6
    options = {"data": POINTS, "tolerance": {"a": 1}, "threads": 1}
    assert treeopt.optimize(second - first, **options).value == pytest.approx(worst.max())
    result = treeopt.optimize(first - second, constraints=[second - first >= level], **options)
    highest = -minimum_filter1d(-values, 3, axis=0, mode="nearest")
    assert result.value == pytest.approx(-highest[worst >= level].min())


def test_shared_trees_need_no_search():
    random = np.random.default_rng(0)
    X = random.uniform(0, 1, (1000, 8)).round(2)
    y = X.sum(axis=1) + random.normal(0, 0.7, 1000)
    model = lightgbm.LGBMRegressor(monotone_constraints=[1] * 8, verbose=-1, n_jobs=1).fit(X, y)
    options = {"data": X, "solver": treeopt.Search(node_limit=3), "threads": 1}
    for higher in (0.4001, 0.6):
        fall = prediction(model, fixed={1: 0.4}) - prediction(model, fixed={1: higher})
        assert treeopt.optimize(fall, **options).bound <= 1e-9

    last = treeopt.optimize(
        prediction(model) - prediction(treeopt.Ensemble.from_model(model).truncate(99)), **options
    )
    assert last.status == "optimal"
    assert last.value == pytest.approx(model.predict(X, start_iteration=99).max())
