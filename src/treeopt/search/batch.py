"""Many small solves in one compiled call, each with other values of some held features."""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, subkernel
from treeopt.core.run import Run
from treeopt.core.tolerances import WIDEST_TIE
from treeopt.problem.solver import Outcomes
from treeopt.problem.structure import Points
from treeopt.search.compact import whole_branch
from treeopt.search.goal import GOAL, accuracy, drop_hopeless, set_value, to_original
from treeopt.search.leaves import Listing, SlotForest, list_leaves, new_listing
from treeopt.search.memory import BYTES_PER_ENTRY
from treeopt.search.messages.constrained import Constrained
from treeopt.search.messages.loop import PAUSE_WORK, search
from treeopt.search.messages.probe import BEST, Scratch, Stack, Thread, new_thread
from treeopt.search.node import DEAD, MARK, Node, between
from treeopt.search.prepared import Prepared, Setup, set_up
from treeopt.search.root import EdgeSort, fill_root, with_space_for
from treeopt.search.rows import scale_rows
from treeopt.search.table import Table, new_table, solve_by_table
from treeopt.search.terms import with_held

_MOST_ENTRIES = 200_000  # A solve with a larger root is given up.
_SOLVE_WORK = 2 * PAUSE_WORK  # Past this, local search and cuts are likely to pay for a full solve.
_STALL = 0.4  # see `stall_share`; a small node is cheap to split
_WORK_PER_TREE, _WORK_PER_ENTRY, _WORK_PER_AXIS = 0.1, 0.03, 0.003  # of building a root
_PATIENCE = 8  # Stop once this many more solves have been given up than proved.


class Builder(NamedTuple):
    """What makes each solve's root."""

    forest: SlotForest
    listing: Listing
    sort: EdgeSort
    root: Node  # with space for the largest
    marks: np.ndarray  # (2,) 0, and the size of the root
    branch: np.ndarray  # (1,) the whole root
    table: Table


class _Batch(NamedTuple):
    features: np.ndarray  # those that are held
    links: np.ndarray  # theirs
    constants: np.ndarray  # (solves, rows)
    cell: np.ndarray  # (solves, all features) the held cells, and then the best for the others
    x: np.ndarray
    goals: np.ndarray  # (solves,)
    is_proved: np.ndarray


def new_builder(
    prepared: Prepared, setup: Setup, limits: tuple[float, float], most_work: float, copies: int
) -> tuple[Builder, Thread]:
    """Space for one solve after the other, each with these limits on nodes and memory.

    The pool holds so many `copies` of the largest root.
    """
    forest, (node_limit, memory_limit) = prepared.forest, limits
    n_entries = len(setup.root.leaves) * (len(setup.root.axes) - 1)
    n_entries = int(min(n_entries, _MOST_ENTRIES, memory_limit / (2 * BYTES_PER_ENTRY)))
    listing = new_listing(forest, setup.root, prepared.axes.start[-1], n_entries)
    root, sort = with_space_for(setup.root, forest, n_entries)
    marks = np.array([(0,) * len(root), tuple(map(len, root))], MARK)
    builder = Builder(forest, listing, sort, root, marks, whole_branch(np.inf), new_table(root))
    thread = new_thread(
        root, setup.scaled, min(copies * root.nbytes, memory_limit / 2), len(root.segments)
    )
    probe = thread.stack.probe
    probe["most_work"], probe["most_nodes"] = most_work, min(node_limit, 2**62)
    probe["stall"] = _STALL
    return builder, thread


def solve_batch(
    prepared: Prepared, run: Run, features: np.ndarray, held: Points, limits: tuple[float, float]
) -> Outcomes:
    """See `PreparedSolver.solve_many`. The limits are on each solve's nodes and on memory."""
    problem, forest = prepared.problem, prepared.forest
    features = np.asarray(features, np.int64)
    n_solves, is_free = len(held.cell), np.ones(len(problem.cells.integer), bool)
    is_free[features] = False
    setup = set_up(prepared, is_free)
    builder, thread = new_builder(prepared, setup, limits, _SOLVE_WORK, 8)

    outcomes = Outcomes.unproved(n_solves, len(is_free))
    cell, x = outcomes.points
    cell[:, features], goals = held.cell, np.empty(n_solves, GOAL)
    goals[:] = setup.goal
    links = forest.links[~is_free[forest.links["feature"]]]
    constants = with_held(setup.terms, problem, held)
    batch = _Batch(features, links, constants, cell, x, goals, outcomes.is_proved)
    done = proved = 0
    while done < n_solves and not run.clock.expired and done - 2 * proved < _PATIENCE:
        first, done = done, _solve_some(batch, done, builder, *thread)
        proved += int(batch.is_proved[first:done].sum())

    if setup.scaled is None:
        x = setup.terms.best_inputs(cell)
    points = setup.terms.to_original(problem, Points(cell, x))
    points.x[:, features] = held.x
    is_found = goals["value"] > -np.inf
    value = to_original(goals, np.where(is_found, goals["value"], 0.0))
    value = np.where(is_found & (value > run.cutoff), value, -np.inf)
    return Outcomes(batch.is_proved, points, value, accuracy(goals))


@lean_kernel
def _solve_some(
    batch: _Batch,
    first: int,
    builder: Builder,
    stack: Stack,
    scratch: Scratch,
    constrained: Constrained | None,
) -> int:
    """Solve from the `first` on, for some tens of milliseconds, and return where to go on."""
    goal, work = stack.goal[0], 0.0
    for solve in range(first, len(batch.cell)):
        if work > PAUSE_WORK:
            return solve
        _hold(batch, solve, builder.listing.boxes, builder.root.point)
        stack.goal[0] = batch.goals[solve]
        # If outliers have made ties too wide, the first optimum drops them for a second search.
        for attempt in range(2):
            is_proved = _solve_one(batch, solve, builder, stack, scratch, constrained)
            work += stack.probe[0]["work"]
            is_sharp = goal["tie"] <= WIDEST_TIE * abs(goal["value"])
            if constrained is not None or attempt == 1 or is_sharp or not is_proved:
                break
            goal["value"] -= goal["tie"]
        batch.goals[solve], batch.is_proved[solve] = goal, is_proved
    return len(batch.cell)


@subkernel
def _solve_one(
    batch: _Batch,
    solve: int,
    builder: Builder,
    stack: Stack,
    scratch: Scratch,
    constrained: Constrained | None,
) -> bool:
    """Build a root and beat the goal's value, if that can be done. Say whether it is a proof."""
    probe, goal, size, listing = stack.probe[0], stack.goal[0], builder.marks[1], builder.listing
    list_leaves(builder.forest, listing, builder.root, size)
    probe["work"] = _WORK_PER_TREE * len(listing.centre) + _WORK_PER_ENTRY * size["entries"]
    probe["work"] += _WORK_PER_AXIS * (len(batch.links) + len(listing.boxes))
    if size["entries"] > len(listing.entries):
        return False
    root = between(builder.root, builder.marks[0], size)
    if constrained is None:
        goal["shift"] = (
            batch.constants[solve, 0]["value"] + goal["scale"] * listing.scores[0]["base"]
        )
        drop_hopeless(root, goal)
        if goal["value"] == DEAD and probe["most_nodes"] > 0:
            for feature in range(batch.cell.shape[1]):
                batch.cell[solve, feature] = root.point[feature]
            goal["value"] = solve_by_table(listing, root, size, builder.table, batch.cell[solve])
            if goal["value"] > DEAD:
                return True
    else:
        scale_rows(constrained.scaled, batch.constants[solve], listing.scores, goal, root.duals)

    fill_root(listing, builder.sort, builder.root, size)
    set_value(goal, goal["value"])
    stack.branches[0], goal["unresolved"] = builder.branch[0], 0.0
    probe["open"], probe["nodes"], probe["has_best"] = 1, 0, False
    # Compaction pays at once only where it merges slots for the master LP, or drops outliers.
    probe["is_in_place"] = constrained is None and goal["value"] == DEAD
    search(between(builder.root, builder.marks[0], size), stack, scratch, constrained)
    for feature in range(batch.cell.shape[1] if probe["has_best"] else 0):
        batch.cell[solve, feature] = stack.cell[BEST, feature]
        batch.x[solve, feature] = stack.x[BEST, feature]
    return probe["open"] == 0


@subkernel
def _hold(batch: _Batch, solve: int, boxes: np.ndarray, point: np.ndarray) -> None:
    """Narrow the held features, and their extra axes, to one slot each."""
    for k in range(len(batch.features)):
        box, cell = boxes[batch.features[k]], batch.cell[solve, batch.features[k]]
        box["first"], box["end"], point[batch.features[k]] = cell, cell + 1, cell
    for k in range(len(batch.links)):
        link = batch.links[k]
        if link["first"] <= batch.cell[solve, link["feature"]] < link["end"]:
            box = boxes[link["axis"]]
            box["first"], box["end"] = link["slot"], link["slot"] + 1
