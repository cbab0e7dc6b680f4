"""Small random problems over cells, and their optima by enumeration."""

import itertools
import math

import numpy as np
from scipy.optimize import linprog

from treeopt.problem.forest import restrict
from treeopt.problem.structure import Cells, Forest, Problem, Rows, Splits

GAP = 3e-8  # between neighbouring cells, relative: a float32 threshold, below solver tolerances


def indices(values):
    return np.array(values, np.int32)


def random_problem(seed, side_rows):
    """Two continuous features, an integer one and a categorical one, at mixed scales."""
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-3, 6, 2)
    ends = [[(k * s, (k + 1) * s * (1 - GAP)) for k in range(3)] for s in scale]
    ends[1].append((math.nan, math.nan))
    ends += [[(-1, 0), (1, 3)], [(code, code) for code in range(3)]]
    start = indices(np.cumsum([0, *map(len, ends)]))
    low, high = np.array([pair for feature in ends for pair in feature], float).T.copy()
    cells = Cells(start, low, high, np.arange(4) == 2, np.arange(4) == 3)
    allowed = rng.random(len(low)) > 0.15
    allowed[start[:-1] + rng.integers(2, size=4)] = True

    runs = [[(0, 1)], [(0, 2)], [(3, 4)], [(3, 5), (6, 7)], [(3, 6)], [(7, 8)], [(9, 10), (11, 12)]]
    first, end = indices([run for split in runs for run in split]).T.copy()
    splits = Splits(
        indices([0, 0, 1, 1, 1, 2, 3]), indices(np.cumsum([0, *map(len, runs)])), first, end
    )
    forest = _random_forest(rng, len(runs))

    count = 1 + side_rows
    weights = rng.integers(-1, 2, (count, 2)).astype(float)
    slope, offset = np.zeros((2, count, len(low)))
    if side_rows:
        per_feature = rng.integers(-2, 3, (count, 4)) * (rng.random((count, 4)) < 0.6)
        slope = np.repeat(per_feature / [*scale, 1, math.inf], np.diff(start), axis=1)
        slope[:, 6] = 0
        slope[0, 0] *= rng.choice([1, -1])  # a kink, as in a distance
        offset = rng.integers(-1, 2, slope.shape) * (rng.random(slope.shape) < 0.2) * 1.0
        slope[1:, 7:9] *= rng.choice([1, 1 - GAP])
    # Whole numbers make constraints touch the cells' ends.
    constant = rng.integers(-2, 3, count) - weights @ forest.base
    parts = [constant, weights, slope, offset]
    if side_rows == 3 and rng.random() < 0.5:
        for part in parts:
            part[3] = -part[2]  # an equality
    unit = 2.0 ** rng.integers(-30, 30, count)
    rows = Rows(*((part.T * unit).T.copy() for part in parts))
    return restrict(Problem(cells, allowed, splits, forest, rows), allowed)


def _random_forest(rng, splits):
    right, split, value, root = [], [], [], [0]
    jitter = rng.choice([0, 1e-7, 1])

    def grow(depth):
        node = len(right)
        is_leaf = depth == 3 or (depth and rng.random() < 0.3)
        right.append(-1)
        split.append(-1 if is_leaf else rng.integers(splits))
        value.append(rng.integers(-2, 3) + jitter * rng.normal() if is_leaf else 0.0)
        if not is_leaf:
            grow(depth + 1)
            right[node] = len(right)
            grow(depth + 1)

    for _ in range(5):
        grow(0)
        root.append(len(right))
    score, base = indices(rng.integers(2, size=5)), rng.choice([0.0, 64.0], 2)
    return Forest(indices(root), indices(right), indices(split), np.array(value), score, base)


def row_values(problem, cell, x):
    forest, splits, rows = problem.forest, problem.splits, problem.rows
    scores = forest.base.copy()
    for node, score in zip(forest.root[:-1], forest.score, strict=True):
        while forest.right[node] >= 0:
            split = forest.split[node]
            runs = range(splits.start[split], splits.start[split + 1])
            here = cell[splits.feature[split]]
            is_left = any(splits.first[run] <= here < splits.end[run] for run in runs)
            node = node + 1 if is_left else forest.right[node]
        scores[score] += forest.value[node]
    linear = rows.slope[:, cell] @ np.nan_to_num(x) + rows.offset[:, cell].sum(axis=1)
    return rows.constant + rows.weights @ scores + linear


def row_units(problem):
    rows = problem.rows
    reach = np.abs(rows.slope * np.nan_to_num(problem.cells.high))
    units = np.abs(np.column_stack([rows.constant / 256, rows.weights, reach, rows.offset]))
    return np.where(units.any(axis=1), units.max(axis=1), 1.0)


def optimum(problem):
    """The best value of row 0, by an LP in every box that could hold it; -inf if infeasible."""
    cells, units, best = problem.cells, row_units(problem), -math.inf
    options = [np.flatnonzero(problem.allowed[a:b]) + a for a, b in itertools.pairwise(cells.start)]
    for cell in map(list, itertools.product(*options)):
        low, width = np.nan_to_num([cells.low[cell], cells.high[cell] - cells.low[cell]])
        slope = (problem.rows.slope[:, cell] * width)[:, :2] / units[:, None]
        for step in range(int(width[2]) + 1):
            values = row_values(problem, cell, low + np.array([0, 0, step, 0])) / units
            highest = values + np.maximum(slope, 0).sum(axis=1)
            if highest[0] <= best or (highest[1:] < -1e-12).any():
                continue
            # Magnified, so that the LP's own tolerance is far below the gap between cells.
            room = 1e4 * np.append(0.0, values[1:] + 1e-13)
            answer = linprog(-slope[0], np.vstack([[0, 0], -slope[1:]]), room, bounds=(0, 1e4))
            if answer.success:
                best = max(best, values[0] - answer.fun / 1e4)
    return best * units[0]
