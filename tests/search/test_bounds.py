"""Each bound by itself, against every input of small models."""

import itertools

import numpy as np
import pytest
from noise_models import GRID, grid_model, grid_problem

import treeopt
from treeopt.search.cuts import iterate as iterates
from treeopt.search.cuts.branch import root_branch
from treeopt.search.cuts.relaxation import Relaxation
from treeopt.search.frontier import Frontier
from treeopt.search.node import ORIGIN, SLOT
from treeopt.search.root import make_root
from treeopt.search.shrink import shrink
from treeopt.search.side_branch import sweep_branch
from treeopt.search.sweeps import new_swept, sweep
from treeopt.search.workspace import Workspace

BUDGET = treeopt.feature("a") + 2 * treeopt.feature("b") + treeopt.feature("d") <= 2
WITHIN_BUDGET = (GRID.a + 2 * GRID.b + GRID.d <= 2).to_numpy()


def open_root(problem):
    space = Workspace(problem, -np.inf)
    forest = space.standard.problem.forest
    root = make_root(forest, space.axes, np.full(len(forest.base), -np.inf))
    return space, shrink(root, np.ones(len(root.slot_origin), bool), space.pinned)


def every_input(space, node):
    """For each combination of cells: the node's leaves that it reaches, and its slots."""
    problem, axes = space.standard.problem, space.axes
    n_features = len(problem.cells.integer)
    ranges = itertools.starmap(range, itertools.pairwise(axes.start[: n_features + 1]))
    features = np.array(list(itertools.product(*ranges)))
    root_slots = np.zeros((len(features), len(axes.start) - 1), int)
    root_slots[:, :n_features] = features
    for feature, first, end, axis, slot in axes.bridges:
        root_slots[(first <= features[:, feature]) & (features[:, feature] < end), axis] = slot
    slots = node.slot_origin.searchsorted(root_slots[:, node.axes[:-1, ORIGIN]], "right") - 1

    forest, splits, cells = problem.forest, problem.splits, axes.cell[features]
    reaches = np.zeros((len(cells), len(forest.right)), bool)
    reaches[:, forest.root[:-1]] = True
    for inner in np.flatnonzero(forest.right >= 0):
        split = forest.split[inner]
        runs = slice(splits.start[split], splits.start[split + 1])
        cell = cells[:, splits.feature[split], None]
        left = ((splits.first[runs] <= cell) & (cell < splits.end[runs])).any(axis=1)
        reaches[:, inner + 1] = reaches[:, inner] & left
        reaches[:, forest.right[inner]] = reaches[:, inner] & ~left
    bridged = features[:, axes.bridges[:, 0]]
    in_bridge = (axes.bridges[:, 1] <= bridged) & (bridged < axes.bridges[:, 2])
    return np.hstack([reaches, in_bridge])[:, node.leaf_origin], slots


def dense(rows, n_columns):
    matrix = np.zeros((len(rows.limit), n_columns))
    for row, (first_run, end_run) in enumerate(itertools.pairwise(rows.start)):
        for first, end, coefficient in rows.runs[first_run:end_run]:
            matrix[row, first:end] += coefficient
    return matrix


@pytest.mark.parametrize("seed", range(2))
def test_every_row_and_cut_holds_at_every_input(seed, monkeypatch):
    found = {"find_cliques": [], "find_cycles": []}
    for name, kept in found.items():
        find = getattr(iterates, name)

        def keep(*arguments, find=find, kept=kept):
            rows, work = find(*arguments)
            kept.append(rows)
            return rows, work

        monkeypatch.setattr(iterates, name, keep)
    space, node = open_root(grid_problem(seed))
    relaxation = Relaxation(space, node)
    leaves, slots = every_input(space, node)
    above = slots[:, relaxation.boxes.slot_axis] >= np.arange(len(node.slot_origin))
    inputs = np.hstack([leaves, above]).astype(np.float32)
    values = inputs @ relaxation.objective + relaxation.constant
    alive = np.ones(inputs.shape[1], bool)
    iterate = iterates.Iterate(relaxation, iterates.first_snapshot(relaxation), alive)

    for _ in range(4):
        for _ in range(4):
            iterate.improve()
        iterate.separate()
        chosen_loss = np.hstack([leaves, np.eye(len(above[0]), dtype=bool)[slots].any(axis=1)])
        assert (values <= iterate.dual - (chosen_loss * iterate.loss).max(axis=1) + 1e-12).all()

    assert len(space.axes.bridges) > 0
    assert all(sum(len(rows.limit) for rows in kept) > 20 for kept in found.values())
    for rows in [relaxation.intervals, iterate.cuts, *itertools.chain(*found.values())]:
        assert (inputs @ dense(rows, inputs.shape[1]).T.astype(np.float32) <= rows.limit).all()


@pytest.mark.parametrize("seed", range(3))
def test_the_sweep_bound_equals_a_slow_recount_and_covers_every_input(seed):
    space, node = open_root(grid_problem(seed))
    weight, swept = space.standard.problem.rows.weights[0], new_swept(node)
    leaves, slots = every_input(space, node)
    values = weight[0] * (leaves @ node.value + node.decided[0])

    bounds = [0.0]
    for _ in range(6):
        bounds.append(sweep(node, swept, weight, space.no_terms, 0.0, np.inf))
        worth, messages = node.value.copy(), np.zeros(len(node.slot_origin))
        for leaf, first, end in node.entries:
            worth[leaf] += swept.message[first:end].max()
        for (first, end, _), message in zip(node.segments, swept.message, strict=True):
            messages[first:end] += message
        trees = np.maximum.reduceat(worth, node.trees[:-1, 0]).sum()
        axes = np.maximum.reduceat(-messages, node.axes[:-1, SLOT]).sum()
        assert bounds[-1] == pytest.approx(weight[0] * (trees + axes + node.decided[0]), abs=1e-13)
        assert (values <= bounds[-2] - swept.loss[slots].max(axis=1) + 1e-13).all()

    assert values.max() <= bounds[-1] < bounds[1] < 0


@pytest.mark.parametrize("constraints", [(), (BUDGET,)], ids=["bare", "budget"])
@pytest.mark.parametrize("is_light", [False, True], ids=["whole", "lightened"])
@pytest.mark.parametrize("kind", ["sweeps", "cuts"])
@pytest.mark.parametrize(("seed", "sense"), [(0, "max"), (1, "min"), (2, "min"), (3, "max")])
def test_each_bound_alone_finds_the_optimum(seed, sense, kind, is_light, constraints, monkeypatch):
    # Without local search the optimum is found only if no bound or filter cuts it off.
    monkeypatch.setattr(Workspace, "should_climb", lambda *_: False)
    signed = grid_model(seed).predict(GRID) * (1 if sense == "max" else -1)
    best = signed[WITHIN_BUDGET].max() if constraints else signed.max()
    space, node = open_root(grid_problem(seed, sense, constraints))
    ceiling, alive = space.standard.ceiling, np.ones(len(node.slot_origin), bool)
    if kind == "cuts":
        frontier = Frontier(root_branch(Relaxation(space, node), ceiling))
    else:
        frontier = Frontier(sweep_branch(space, node, alive, ceiling))

    while branch := frontier.take(space.incumbent.target):
        children, work = branch.expand()
        frontier.add(children, dive=1)
        frontier.finish(branch, work)
        if is_light and len(children) == 2:
            frontier.lighten(0)
        reachable = max(frontier.bound(), space.incumbent.value)
        assert space.standard.to_original(reachable) >= best - 1e-5

    assert space.standard.to_original(space.incumbent.value) == pytest.approx(best, abs=1e-5)
    assert frontier.nbytes == 0
