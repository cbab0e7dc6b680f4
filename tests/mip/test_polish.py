"""The best input within chosen cells, against an LP written from the problem's definition."""

import numpy as np
import pytest
from support.cell_problems import optimum, random_problem, row_units, row_values

from treeopt.problem.cells import cell_mask
from treeopt.problem.edit import narrowed
from treeopt.problem.polish import polish
from treeopt.problem.structure import Points


def test_polishing_finds_the_best_input_of_the_cells_or_none():
    feasible = 0
    for seed in range(150):
        problem, rng = random_problem(seed, 1 + seed % 3), np.random.default_rng(seed)
        cells, units = problem.cells, row_units(problem)
        options = np.split(np.arange(len(cells.low)), cells.start[1:-1])
        cell = np.array([rng.choice(own[problem.allowed[own]]) for own in options], np.int32)
        x, is_whole = cells.high[cell], cells.integer
        low, high = np.where(is_whole, x, -np.inf), np.where(is_whole, x, np.inf)
        best = optimum(narrowed(problem, low, high, cell_mask(cells, cell)))

        polished = polish(problem, Points(cell, x))

        np.testing.assert_array_equal(x, cells.high[cell])
        assert polished.value == pytest.approx(best, abs=1e-9 * units[0])
        if best > -np.inf:
            values = row_values(problem, cell, polished.point.x) / units
            assert values[0] == pytest.approx(best / units[0], abs=1e-9)
            assert (values[1:] >= -1e-9).all()
            feasible += 1
    assert 30 < feasible < 120
