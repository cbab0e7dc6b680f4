"""Each bound by itself, against every input of small models."""

import functools
import itertools

import numpy as np
import pytest
from support.models import every_row, small_model
from support.noise_models import GRID, OPTIONS, grid_model, grid_problem

import treeopt
from treeopt.core.jit import lean_kernel
from treeopt.core.run import Run
from treeopt.problem.local_search import LocalSearch
from treeopt.search.compact import compacted
from treeopt.search.cuts import iterate as iterates
from treeopt.search.cuts.branch import root_branch
from treeopt.search.cuts.node_rows import NodeRows
from treeopt.search.cuts.relaxation import Relaxation
from treeopt.search.frontier import Budget, Frontier
from treeopt.search.messages.branch import MessageBranch
from treeopt.search.messages.pairs import SHARE_FOR_AXES, begin_pairs, pass_pairs, set_terms
from treeopt.search.messages.passing import pass_messages
from treeopt.search.prepared import prepare
from treeopt.search.state import SearchState
from treeopt.solve.task import read_statement

BUDGET = treeopt.feature("a") + 2 * treeopt.feature("b") + treeopt.feature("d") <= 2
NUMBERS = {"a": [0.0, 1.0, 2.0, 3.0], "b": [0.0, 1.0, 2.0], "d": [0.0, 1.0]}


@functools.cache
def world(trees, seed):
    """A model fitted to noise, all of its inputs, and the options that describe them."""
    if trees == "plain":
        return grid_model(seed), GRID, OPTIONS
    if trees == "symmetric":
        inputs = every_row(NUMBERS | {name: range(5) for name in "efg"}).astype(float)
        model = small_model("catboost", 60, 4, seed=seed, learning_rate=0.5)
    else:
        inputs = every_row(NUMBERS | {"e": range(25), "f": range(20)})
        inputs = inputs.astype({"e": "category", "f": "category"})
        model = small_model("lightgbm", 12, 4, seed=seed, cat_smooth=0, cat_l2=0)
    random = np.random.default_rng(seed)
    model.fit(inputs.iloc[random.choice(len(inputs), 400)], random.normal(size=400))
    return model, inputs, {"data": inputs, "integer": list(NUMBERS)}


def problem_of(trees, seed, sense="max", constraints=()):
    model, _, options = world(trees, seed)
    return read_statement(model, sense, constraints=constraints, **options).task().solver_problem()


def open_root(problem):
    shared = SearchState(prepare(problem), Run(), np.inf)
    shared.complete_root()
    return shared, shared.root if len(shared.root.pairs) else compacted(shared.root)


def every_input(shared, node):
    """For each combination of the node's cells: the leaves that it reaches, and its slots."""
    problem, links = shared.incumbent.problem, shared.axes.links
    n_features, first = len(problem.cells.integer), node.slots["first"]
    options = [[cell] for cell in node.point[:n_features]]
    for axis, following in itertools.pairwise(node.axes):
        if axis["origin"] < n_features:
            options[axis["origin"]] = first[axis["slot"] : following["slot"]]
    cells = np.array(list(itertools.product(*options)))
    in_link = (links["first"] <= cells[:, links["feature"]]) & (
        cells[:, links["feature"]] < links["end"]
    )
    own = np.hstack([cells, np.zeros((len(cells), len(node.point) - n_features), int)])
    for link, is_inside in zip(links, in_link.T, strict=True):
        own[is_inside, link["axis"]] = link["slot"]
    slots = first.searchsorted(own[:, node.axes["origin"][:-1]], "right") - 1

    forest, splits = problem.forest, problem.splits
    reaches = np.zeros((len(cells), len(forest.right)), bool)
    reaches[:, forest.root[:-1]] = True
    for inner in np.flatnonzero(forest.right >= 0):
        split = forest.split[inner]
        runs = slice(splits.start[split], splits.start[split + 1])
        cell = cells[:, splits.feature[split], None]
        left = ((splits.first[runs] <= cell) & (cell < splits.end[runs])).any(axis=1)
        reaches[:, inner + 1] = reaches[:, inner] & left
        reaches[:, forest.right[inner]] = reaches[:, inner] & ~left
    return np.hstack([reaches, in_link])[:, node.leaves["origin"]], slots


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
    shared, node = open_root(grid_problem(seed))
    relaxation = Relaxation(shared, node)
    leaves, slots = every_input(shared, node)
    above = slots[:, relaxation.boxes.slot_axis] >= np.arange(len(node.slots))
    inputs = np.hstack([leaves, above]).astype(np.float32)
    values = inputs @ relaxation.objective + relaxation.constant
    alive = np.ones(inputs.shape[1], bool)
    iterate = iterates.Iterate(relaxation, iterates.first_snapshot(relaxation), alive)

    for _ in range(4):
        for _ in range(4):
            iterate.improve()
        iterate.separate()
        chosen_loss = np.hstack([leaves, np.eye(len(above[0]), dtype=bool)[slots].any(axis=1)])
        assert (
            values <= iterate.bound - (chosen_loss * iterate.reduced_cost).max(axis=1) + 1e-12
        ).all()

    assert len(shared.axes.links) > 0
    assert all(sum(len(rows.limit) for rows in kept) > 20 for kept in found.values())
    for rows in [relaxation.intervals, iterate.snapshot().cuts, *itertools.chain(*found.values())]:
        assert (inputs @ dense(rows, inputs.shape[1]).T.astype(np.float32) <= rows.limit).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_nodes_rows_keep_their_slack_at_its_inputs_and_drop_only_what_is_implied(seed):
    shared, node = open_root(grid_problem(seed))
    relaxation = Relaxation(shared, node)
    boxes, (leaves, slots) = relaxation.boxes, every_input(shared, node)
    above = slots[:, boxes.slot_axis] >= np.arange(len(node.slots))
    inputs = np.hstack([leaves, above]).astype(np.float32)
    alive = np.ones(inputs.shape[1], bool)
    iterate = iterates.Iterate(relaxation, iterates.first_snapshot(relaxation), alive)
    for _ in range(3):
        iterate.improve()
    iterate.separate()

    # Two inputs span the node, and a third of the other slots stay too.
    random = np.random.default_rng(seed)
    is_kept = random.random(len(node.slots)) < 0.3
    is_kept[slots[random.choice(len(slots), 2)]] = True
    inputs = inputs[is_kept[slots].all(axis=1)]
    alive = np.append(inputs[:, : relaxation.n_leaves].any(axis=0), is_kept)
    for rows in iterate.snapshot().cuts, relaxation.intervals:
        own = NodeRows(relaxation.blocks)
        added = own.add(rows._replace(runs=rows.runs.astype(np.int32)), alive)
        slack, own_slack = (r.limit - inputs @ dense(r, len(alive)).T for r in (rows, own.rows))
        assert 0 < len(added) < len(rows.limit)
        assert np.array_equal(slack[:, added], own_slack)

    # A dropped interval row holds even if the trees and the axes choose apart.
    mixed = np.hstack([random.permutation(part) for part in np.hsplit(inputs, [len(leaves.T)])])
    is_violated = (mixed @ dense(rows, len(alive)).T > rows.limit).any(axis=0)
    assert is_violated[added].any()
    assert not np.delete(is_violated, added).any()


@lean_kernel
def one_pass(node, messages):
    return pass_messages(node, messages, 0.0, np.inf)


@pytest.mark.parametrize("seed", range(3))
def test_the_message_bound_equals_a_slow_recount_and_covers_every_input(seed):
    shared, node = open_root(grid_problem(seed))
    messages, own = shared.thread().scratch.messages, node.slots["value"]
    leaves, slots = every_input(shared, node)
    values = leaves @ node.leaves["value"] + own[slots].sum(axis=1) + node.decided[0]

    bounds = [0.0]
    for _ in range(6):
        bounds.append(one_pass(node, messages))
        highest = messages.groups["highest"][node.segments["group"]]
        sent = messages.message[: len(highest)] - highest
        adjusted, by_slot = node.leaves["value"].copy(), own.copy()
        for _, leaf, first, end, _ in node.entries.tolist():
            adjusted[leaf] += sent[first:end].max()
        for (first, end, _), message in zip(node.segments.tolist(), sent, strict=True):
            by_slot[first:end] -= message
        trees = np.maximum.reduceat(adjusted, node.trees["leaf"][:-1]).sum()
        axes = np.maximum.reduceat(by_slot, node.axes["slot"][:-1]).sum()
        assert bounds[-1] == pytest.approx(trees + axes + node.decided[0], abs=1e-12)
        assert (values <= bounds[-2] - messages.reduced_cost[slots].max(axis=1) + 1e-12).all()

    assert values.max() <= bounds[-1] < bounds[1] < 0


@lean_kernel
def pass_with_pairs(node, messages, pairs, is_first):
    if is_first:
        begin_pairs(node, pairs)
    set_terms(node, messages.term)
    bound = pass_messages(node, messages, SHARE_FOR_AXES, np.inf)
    return pass_pairs(node, messages, pairs, bound, 1e3)[0]


@pytest.mark.parametrize("seed", range(2))
def test_pairs_tighten_the_bound_and_cover_every_input_with_its_leaves_losses(seed):
    shared, node = open_root(problem_of("symmetric", seed))
    scratch, (leaves, slots) = shared.thread().scratch, every_input(shared, node)
    values = leaves @ node.leaves["value"] + node.slots["value"][slots].sum(1) + node.decided[0]
    for done in range(20):
        bound = pass_with_pairs(node, scratch.messages, scratch.pairs, done == 0)
        best = np.maximum.reduceat(node.adjusted, node.trees["leaf"][:-1])
        losses = leaves @ (best[node.leaves["tree"]] - node.adjusted)
        assert (values <= bound - losses + 1e-9).all()

    shared, node = open_root(problem_of("symmetric", seed))
    assert bound < min(one_pass(node, shared.thread().scratch.messages) for _ in range(100))


@pytest.mark.parametrize("seed", range(2))
def test_messages_on_sets_cover_every_input_with_its_slots_losses(seed):
    shared, node = open_root(problem_of("labelled", seed))
    messages, (leaves, slots) = shared.thread().scratch.messages, every_input(shared, node)
    values = leaves @ node.leaves["value"] + node.slots["value"][slots].sum(1) + node.decided[0]
    bounds = [0.0]
    for _ in range(6):
        bounds.append(one_pass(node, messages))
        assert (values <= bounds[-2] - messages.reduced_cost[slots].max(axis=1) + 1e-12).all()
    assert node.axes["has_sets"].sum() == 2
    assert values.max() - 1e-12 <= bounds[-1] < bounds[1] < 0


@pytest.mark.parametrize("constraints", [(), (BUDGET,)], ids=["unconstrained", "budget"])
@pytest.mark.parametrize("is_light", [False, True], ids=["whole", "lightened"])
@pytest.mark.parametrize(
    ("kind", "trees"),
    [("cuts", "plain"), *(("messages", trees) for trees in ("plain", "symmetric", "labelled"))],
)
@pytest.mark.parametrize(("seed", "sense"), [(0, "max"), (1, "min"), (2, "min"), (3, "max")])
def test_each_bound_alone_finds_the_optimum(
    seed, sense, kind, trees, is_light, constraints, monkeypatch
):
    # Without local search the optimum is found only if no bound or filter cuts it off.
    monkeypatch.setattr(SearchState, "should_search_locally", lambda *_: False)
    monkeypatch.setattr(LocalSearch, "improve", lambda _, point, *__: point)
    model, inputs, _ = world(trees, seed)
    signed = model.predict(inputs) * (1 if sense == "max" else -1)
    best = signed[inputs.eval("a + 2 * b + d <= 2")].max() if constraints else signed.max()
    shared, node = open_root(problem_of(trees, seed, sense, constraints))
    incumbent, ceiling = shared.incumbent, shared.incumbent.goal()["ceiling"][0]
    if kind == "cuts":
        frontier = Frontier(root_branch(Relaxation(shared, node), ceiling))
    else:
        frontier = Frontier(MessageBranch.whole(shared, node, ceiling))

    while branch := frontier.take(incumbent.target):
        children, work, *_ = branch.expand(Budget(np.inf, 2))
        frontier.add(children, dive=1)
        frontier.finish(branch, work)
        if is_light and len(children) > 1:
            frontier.lighten(0)
        assert incumbent.to_original(max(frontier.bound(), incumbent.value)) >= best - 1e-5

    assert incumbent.to_original(incumbent.value) == pytest.approx(best, abs=1e-5)
    assert frontier.nbytes == 0
