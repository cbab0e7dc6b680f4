"""Variants and batches of one prepared problem, against enumeration."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cell_problems import indices, optimum, random_problem, row_units, row_values
from support.noise_models import GRID, grid_model, grid_problem

from treeopt import Search, feature
from treeopt.core.clock import Clock
from treeopt.core.run import Run
from treeopt.problem.cells import cell_features, locate
from treeopt.problem.edit import Variant
from treeopt.problem.forest import evaluate
from treeopt.problem.structure import Cells, Forest, Points, Problem, Rows, Softmax, Splits


def random_variant(problem, rng):
    cells, units = problem.cells, row_units(problem)
    top = np.fmax.reduceat(cells.high, cells.start[:-1])
    low, high = np.sort(rng.uniform(-0.3, 1.3, (2, 4)), axis=0) * top
    low[2:], high[2:] = (rng.integers(-1, 2), -math.inf), (rng.integers(1, 4), math.inf)
    is_number = np.isfinite(cells.low) & ~cells.categorical[cell_features(cells)]
    slope = (rng.integers(-2, 3, 4) / top)[cell_features(cells)] * is_number
    changes = [
        {"allowed": rng.random(len(cells.low)) < 0.85},
        {"low": low, "high": high},
        {"constant": problem.rows.constant + units * rng.integers(-1, 3, len(units))},
        {"slope": units[0] * slope},
        {"offset": units[0] * rng.normal(size=len(cells.low))},
    ]
    return Variant(**{k: v for change in changes if rng.random() < 0.5 for k, v in change.items()})


def assert_is_optimum(problem, point, value):
    best = -math.inf if problem is None else optimum(problem)
    if best == -math.inf:
        assert value == best
        return
    units, cells = row_units(problem), problem.cells
    values, is_sloped = row_values(problem, *point), problem.rows.slope[:, point.cell].any(axis=0)
    assert value == pytest.approx(best, abs=1e-9 * units[0], rel=0)
    assert values[0] == pytest.approx(best, abs=1e-9 * units[0], rel=0)
    assert (values / units)[1:].min(initial=0) > -1e-10
    assert problem.allowed[point.cell].all()
    assert ((cells.low[point.cell] <= point.x) & (point.x <= cells.high[point.cell]))[
        is_sloped
    ].all()
    assert point.x[2] % 1 == 0


@pytest.mark.parametrize("constraints", range(4))
def test_variants_match_enumeration(constraints):
    feasible = 0
    for seed in range(12):
        problem, rng = random_problem(seed, constraints), np.random.default_rng(seed)
        prepared = pickle.loads(pickle.dumps(Search().prepare(problem)))
        for variant in random_variant(problem, rng), random_variant(problem, rng):
            outcome = prepared.solve(Run(), variant)
            assert outcome.status == ("optimal" if outcome.point else "infeasible")
            assert_is_optimum(variant.applied_to(problem), outcome.point, outcome.value)
            feasible += outcome.status == "optimal"
    assert 3 < feasible < 24


def held_inputs(problem, features, count, rng):
    cells = problem.cells
    options = [np.flatnonzero(problem.allowed & (cell_features(cells) == f)) for f in features]
    cell = indices([[rng.choice(own) for own in options] for _ in range(count)]).reshape(count, -1)
    x = cells.low[cell] + rng.random(cell.shape) * (cells.high[cell] - cells.low[cell])
    return Points(cell, np.where(cells.integer[features], np.rint(x), x))


def holding(problem, features, cell, x):
    low, high = np.full(4, -math.inf), np.full(4, math.inf)
    low[features] = high[features] = np.nan_to_num(x)
    allowed = ~np.isin(cell_features(problem.cells), features)
    allowed[cell] = True
    return Variant(allowed, low, high).applied_to(problem)


@pytest.mark.parametrize("constraints", range(4))
def test_a_batch_matches_enumeration(constraints):
    proved = feasible = 0
    for seed in range(16):
        problem, rng = random_problem(seed, constraints), np.random.default_rng(seed)
        features = rng.permutation(4)[: seed % 5]
        held = held_inputs(problem, features, 3, rng)
        outcomes = Search().prepare(problem).solve_many(Run(), features, held)
        for k in np.flatnonzero(outcomes.is_proved):
            own = holding(problem, features, *held.at(k))
            assert_is_optimum(own, outcomes.points.at(k), outcomes.value[k])
        proved += outcomes.is_proved.sum()
        feasible += np.isfinite(outcomes.value).sum()
    assert proved >= 44
    assert feasible > 5


@pytest.mark.parametrize("free", ["acdef", "ac", "c", ["a", "kind"], ["gappy"]])
def test_a_batch_on_a_fitted_model_matches_predict(free):
    names = [name for name in GRID if name not in list(free)]
    budget = feature("a") + 2 * feature("b") + feature("d") <= 3
    table = GRID.assign(value=grid_model(1).predict(GRID), kind=GRID.kind.cat.codes)
    for constraints, rows in ((), table), ((budget,), table.query("a + 2 * b + d <= 3")):
        problem, features = grid_problem(1, "max", constraints), GRID.columns.get_indexer(names)
        best = rows.groupby(names, dropna=False, observed=True)["value"].max().reset_index()
        x = best[names].to_numpy(float)
        held = Points(locate(problem.cells, features, x), x)
        outcomes = Search().prepare(problem).solve_many(Run(), features, held)
        assert outcomes.is_proved.all()
        assert outcomes.value == pytest.approx(best["value"].to_numpy(), abs=1e-5)
        assert evaluate(problem, outcomes.points)[:, 0] == pytest.approx(outcomes.value)


def test_a_batch_gives_up_at_its_limits():
    problem, features = grid_problem(0), np.array([3])
    held = held_inputs(problem, features, 4, np.random.default_rng(0))
    assert Search().prepare(problem).solve_many(Run(), features, held).is_proved.all()
    for solver, run in (
        (Search(node_limit=1), Run()),
        (Search(memory_limit=1e4), Run()),
        (Search(), Run(Clock(0))),
    ):
        assert not solver.prepare(problem).solve_many(run, features, held).is_proved.any()


def test_a_cutoff_and_a_first_feasible_input():
    prepared, best = Search().prepare(grid_problem(2)), float(grid_model(2).predict(GRID).max())
    beaten = prepared.solve(Run(cutoff=best + 1e-4))
    assert (beaten.status, beaten.point, beaten.bound) == ("infeasible", None, best + 1e-4)
    assert prepared.solve(Run(cutoff=best - 1e-4)).value == pytest.approx(best, abs=1e-5)
    first = prepared.solve(Run(cutoff=best - 1, first_feasible=True))
    assert first.status == "gap_limit"
    assert best - 1 < first.value < best + 1e-5 < first.bound


def test_threads_share_a_prepared_problem():
    problem = grid_problem(3, "max", (feature("a") + feature("b") <= 3,))
    prepared, rng = Search().prepare(problem), np.random.default_rng(0)
    variants = [Variant(offset=rng.normal(size=len(problem.allowed))) for _ in range(6)]
    alone = [prepared.solve(Run(), variant) for variant in variants]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda variant: prepared.solve(Run(), variant), variants))
    assert [(o.value, o.nodes) for o in together] == [(o.value, o.nodes) for o in alone]
    assert len({outcome.value for outcome in alone}) == 6


def with_outlier(problem, size):
    """One more tree, which adds `size` in the last cell of the category, and 0 elsewhere."""
    forest, splits, n = problem.forest, problem.splits, len(problem.forest.right)
    more = [n + 3], [n + 2, -1, -1], [len(splits.feature), -1, -1], [0, 0, size], [0], []
    forest = Forest(
        *(np.append(a, np.array(b, a.dtype)) for a, b in zip(forest, more, strict=True))
    )
    more = [3], [splits.start[-1] + 1], [9], [11]
    splits = Splits(*(np.append(a, indices(b)) for a, b in zip(splits, more, strict=True)))
    return problem._replace(forest=forest, splits=splits)


@pytest.mark.parametrize("size", [1e12, -1e12])
@pytest.mark.parametrize("constraints", [0, 1])
def test_outliers_that_are_ruled_out_cost_no_precision(constraints, size):
    problems = [random_problem(seed, constraints) for seed in range(30)]
    problems = [p for p in problems if p.allowed[[9, 11]].all() and p.rows.weights[0, 0]]
    assert len(problems) > 5
    for plain in problems:
        unit, is_outlying = row_units(plain)[0], np.arange(12) == 11
        problem = with_outlier(plain, size)
        offset = problem.rows.offset + size * unit * is_outlying
        prepared = Search().prepare(problem._replace(rows=problem.rows._replace(offset=offset)))
        variant = Variant(np.arange(12) != 11)
        outcome = prepared.solve(Run(), variant)
        assert_is_optimum(variant.applied_to(plain), outcome.point, outcome.value)
        held = Points(indices([[9]]), np.zeros((1, 1)))
        batch = prepared.solve_many(Run(), np.array([3]), held)
        assert_is_optimum(holding(plain, [3], *held.at(0)), batch.points.at(0), batch.value[0])
        assert max(outcome.accuracy, batch.accuracy[0]) < 1e-8 * unit


@pytest.mark.parametrize("constraints", [0, 1])
def test_the_accuracy_owns_up_to_outliers_that_can_be_reached(constraints):
    for seed in range(20):
        plain = random_problem(seed, constraints)
        if not plain.allowed[[9, 11]].all() or not plain.rows.weights[0, 0]:
            continue
        problem = with_outlier(plain, -1e12 * np.sign(plain.rows.weights[0, 0]))
        prepared, unit = Search().prepare(problem), row_units(plain)[0]
        best = optimum(Variant(np.arange(12) != 11).applied_to(plain))
        outcome = prepared.solve(Run())
        batch = prepared.solve_many(
            Run(), indices([]), held_inputs(plain, [], 1, np.random.default_rng(0))
        )
        assert outcome.bound + outcome.accuracy >= best - 1e-12 * unit
        assert not batch.is_proved[0] or batch.value[0] + batch.accuracy[0] >= best - 1e-12 * unit
        if not constraints:
            assert batch.value[0] == pytest.approx(best, abs=1e-9 * unit, rel=0)


@pytest.mark.parametrize(("origin", "unit"), [(0.0, 1.0), (1.7e9, 1.0), (1.7e18, 2.0**20)])
def test_the_offset_of_an_input_costs_no_precision(origin, unit):
    """Two times at most 6 apart, and a tree that rewards a late start by a hair."""
    low = origin + unit * np.array([0.0, 3, 0, 8])
    cells = Cells(
        indices([0, 2, 4]), low, low + unit * np.array([2, 1, 7, 4]), *np.zeros((2, 2), bool)
    )
    splits = Splits(indices([0]), indices([0, 1]), indices([0]), indices([1]))
    value = np.array([0, 0, 1e-7])
    forest = Forest(
        indices([0, 3]),
        indices([2, -1, -1]),
        indices([0, -1, -1]),
        value,
        indices([0]),
        np.zeros(1),
    )
    length = np.array([-1, -1, 1, 1]) / unit
    rows = Rows(
        np.array([0.0, 6]), np.array([[1.0], [0]]), np.array([length, -length]), np.zeros((2, 4))
    )

    outcome = Search().prepare(Problem(cells, np.ones(4, bool), splits, forest, rows)).solve(Run())

    assert outcome.point.cell.tolist() == [1, 3]
    assert np.diff(outcome.point.x)[0] / unit == pytest.approx(6, abs=1e-12)
    assert outcome.value == pytest.approx(6 + 1e-7, abs=1e-12)


@pytest.mark.parametrize("sign", [1.0, -1.0])
@pytest.mark.parametrize("row", [0, 1])
def test_a_softmax_row_matches_enumeration(row, sign):
    for seed in range(8):
        plain, rng = random_problem(seed, 0), np.random.default_rng(seed)
        score = indices(rng.integers(3, size=len(plain.forest.score)))
        forest = plain.forest._replace(score=score, base=rng.normal(size=3))
        plain = plain._replace(forest=forest)
        options = [
            np.flatnonzero(plain.allowed & (cell_features(plain.cells) == f)) for f in range(4)
        ]
        cell = np.stack(np.meshgrid(*options), axis=-1).reshape(-1, 4)
        as_rows = plain._replace(rows=Rows(np.zeros(3), np.eye(3), *np.zeros((2, 3, 12))))
        scores = np.array([row_values(as_rows, one, np.zeros(4)) for one in cell])
        term = sign * (scores[:, 1] - np.log(np.exp(scores).sum(axis=1)))
        offset, constant = np.zeros((2, 12)), np.zeros(2)
        offset[1 - row] = rng.normal(size=12)
        both = [term, offset[1 - row, cell].sum(axis=1)][:: 1 - 2 * row]
        constant[1] = 1e-9 - np.median(both[1])
        softmax = (Softmax(row, sign, np.arange(3), 1),)
        rows = Rows(constant, np.zeros((2, 3)), np.zeros((2, 12)), offset, softmax)
        prepared, is_feasible = (
            Search().prepare(plain._replace(rows=rows)),
            both[1] + constant[1] >= 0,
        )

        outcome = prepared.solve(Run())
        batch = prepared.solve_many(
            Run(),
            np.array([3]),
            Points(indices(options[3][:, None]), np.zeros((len(options[3]), 1))),
        )

        assert outcome.value == pytest.approx(both[0][is_feasible].max(), abs=1e-9)
        best = [
            both[0].max(where=is_feasible & (cell[:, 3] == c), initial=-np.inf) for c in options[3]
        ]
        assert batch.is_proved.all()
        assert batch.value == pytest.approx(best, abs=1e-9)
