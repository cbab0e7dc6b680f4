"""Adding the trees up at every input of a small problem."""

import itertools

import catboost
import numpy as np
import pandas as pd
import pytest
from support.cell_problems import random_problem, row_values

import treeopt
from treeopt.problem.structure import Rows
from treeopt.search.grid import Grid


class NoLimit:
    class clock:
        expired = False


def with_one_score(seed):
    problem = random_problem(seed, 0)
    forest = problem.forest._replace(score=0 * problem.forest.score, base=np.zeros(1))
    offset = np.random.default_rng(seed).normal(size=(1, len(problem.allowed)))
    rows = Rows(np.zeros(1), np.ones((1, 1)), 0 * offset, offset)
    return problem._replace(forest=forest, rows=rows)


@pytest.mark.parametrize("seed", range(20))
def test_the_best_cells_are_those_of_enumeration(seed):
    problem = with_one_score(seed)
    options = np.split(np.arange(len(problem.allowed)), problem.cells.start[1:-1])
    inputs = itertools.product(*(own[problem.allowed[own]] for own in options))
    best = max(inputs, key=lambda cell: row_values(problem, list(cell), np.zeros(4))[0])
    assert Grid(problem, 1e9).best_cells(NoLimit, 1e-12).tolist() == list(best)


def test_it_gives_up_where_an_outlying_leaf_would_hide_the_others():
    problem = with_one_score(0)
    problem.forest.value[-1] = -1e15
    assert Grid(problem, 1e9).best_cells(NoLimit, 1e-12) is None


def test_many_sets_of_labels_are_proved_in_few_nodes():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.integers(9, size=(600, 5)), columns=list("abcde"))
    quiet = {"thread_count": 1, "verbose": False, "allow_writing_files": False}
    model = catboost.CatBoostRegressor(100, cat_features=list("abcd"), learning_rate=0.3, **quiet)
    model.fit(X, random.normal(size=len(X)))
    rows = pd.DataFrame(itertools.product(range(9), repeat=5), columns=X.columns)
    objective = treeopt.prediction(model) - 0.1 * treeopt.feature("e")
    result = treeopt.optimize(objective, data=X, threads=1, solver=treeopt.Search(node_limit=300))
    assert result.status == "optimal"
    assert result.value == pytest.approx((model.predict(rows) - 0.1 * rows["e"]).max())
