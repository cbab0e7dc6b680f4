"""Iterated local search by itself, against enumeration."""

import numpy as np
import pytest
from support.cell_problems import optimum, random_problem, row_units, row_values
from support.noise_models import GRID, OPTIONS, grid_model
from support.seeds import seed_count

import treeopt
from treeopt.core.run import Run
from treeopt.search.iterated import IteratedLocalSearch
from treeopt.search.prepared import prepare
from treeopt.search.state import SearchState
from treeopt.solve.task import read_statement


def best_after(problem, steps):
    shared = SearchState(prepare(problem), Run(), 1e9)
    search = IteratedLocalSearch(shared)
    for _ in range(steps):
        search.step()
    return shared.incumbent.answer()[:2]


@pytest.mark.parametrize("seed", range(seed_count(24)))
def test_its_input_is_allowed_and_feasible_and_has_its_value(seed):
    problem = random_problem(seed, seed % 4)
    point, value = best_after(problem, 30)
    units = row_units(problem)
    assert value <= optimum(problem) + 1e-6 * units[0]
    if point is not None:
        rows = row_values(problem, point.cell, point.x)
        assert problem.allowed[point.cell].all()
        assert (rows[1:] >= -1e-6 * units[1:]).all()
        assert rows[0] == pytest.approx(value, abs=1e-6 * units[0])


def test_it_reaches_optima_that_one_local_search_misses():
    at_once = later = 0
    for seed in range(4):
        model = grid_model(seed)
        predictions = model.predict(GRID)
        level = np.quantile(predictions, 0.99)
        cost = sum(treeopt.feature(name) for name in "abcdef")
        constraints = [treeopt.prediction(model) >= level]
        statement = read_statement(cost, "min", constraints=constraints, **OPTIONS)
        problem = statement.task().solver_problem()
        least = GRID[list("abcdef")].sum(axis=1)[predictions >= level]
        at_once += best_after(problem, 1)[1] == pytest.approx(-least.min())
        later += best_after(problem, 400)[1] == pytest.approx(-least.min())
    assert at_once < later == 4
