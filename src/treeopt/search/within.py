"""Many searches for an input within a budget, in one compiled call.

Each search has its own cost for every cell. Its root holds only the cells and the leaves that the
budget can pay for, which is a small part of the problem when the budget is small.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.clock import Clock
from treeopt.core.jit import lean_kernel, signed, subkernel
from treeopt.core.tolerances import SOLVER_FEASIBILITY, WIDEST_TIE
from treeopt.problem.local_search import LocalSearch
from treeopt.problem.structure import Problem, Rows
from treeopt.search import Search
from treeopt.search.batch import Builder, new_builder
from treeopt.search.goal import drop_hopeless, set_value
from treeopt.search.leaves import list_leaves
from treeopt.search.messages.constrained import Constrained
from treeopt.search.messages.loop import PAUSE_WORK, search
from treeopt.search.messages.probe import BEST, Scratch, Stack
from treeopt.search.node import AXIS, DEAD, SLOT, Node, between, copied, record, unsigned
from treeopt.search.prepared import prepare, set_up
from treeopt.search.root import fill_root
from treeopt.search.rows import ScaledRows, scale_rows

_SOLVE_WORK = 5 * PAUSE_WORK  # Past this, local search and cuts are likely to pay for a full solve.
_COPIES = 48  # of the root, in the pool. Nodes shrink slowly until there is an input to beat.
_WORK_PER_TREE, _WORK_PER_ENTRY, _WORK_PER_SLOT = 0.1, 0.03, 0.005  # of building a root

_SLOT = record(
    is_allowed=bool,
    kind=np.int64,  # equal for neighbours that have the same offsets in the constraints
    is_open=bool,  # the rest is scratch space
)
_REACH = record(from_first=float, to_last=float)  # the least cost up to a slot, and from it on


class Budgets(NamedTuple):
    """What each search may spend."""

    cost: np.ndarray  # (rows, cells) at least 0; infinite for a cell that is ruled out
    row: np.ndarray  # (searches,) its row of `cost`
    limit: np.ndarray  # (searches,)
    step: float  # every sum of costs is a multiple of this; 0 if that is not known


class Findings(NamedTuple):
    """The ends of the searches."""

    is_proved: np.ndarray  # (searches,) bool: it was not given up
    is_found: np.ndarray
    cell: np.ndarray  # (searches, features) where one is found
    work: np.ndarray  # (searches,) beyond building the root


class _Space(NamedTuple):
    """The problem's axes and slots, from which each root takes some, and scratch space."""

    is_sum: bool
    start: np.ndarray  # (axes + 1,) each axis's first slot
    has_offsets: np.ndarray  # (axes,) bool: in some constraint
    slots: np.ndarray  # _SLOT
    constants: np.ndarray  # (rows,) CONSTANT
    goal: np.ndarray  # (1,) GOAL
    reach: np.ndarray  # (slots,) _REACH, by the root's slots
    spent: np.ndarray  # (leaves,) the least that it costs to reach each
    highest: np.ndarray  # (scores,) the most that the leaves within the budget add up to


class Within:
    """Searches a problem with some constraints, but no slopes and no objective.

    With `is_sum`, a search finds the input whose cells cost least in all, if that is within its
    limit. Otherwise it finds any input of which no single cell costs more than the limit.
    """

    def __init__(self, problem: Problem, is_sum: bool, solver: Search) -> None:
        self._rows = rows = problem.rows
        if not is_sum and len(rows.constant) == 2 and not (rows.softmax or rows.offset.any()):
            # One constraint is met if its greatest value is 0 or more, which needs no master LP.
            lifted = {name: getattr(rows, name)[1:] for name in Rows._fields[:4]}
            problem = problem._replace(rows=rows._replace(**lifted))
        self._prepared, self._is_sum = prepare(problem), is_sum
        self._limits = solver.node_limit, solver.memory_limit

    def pull_back(
        self, cell: np.ndarray, cost: np.ndarray, plain: np.ndarray, margin: np.ndarray
    ) -> None:
        """See `LocalSearch.pull_back`. Each row stays `margin` above 0; none may be a softmax."""
        problem, standard = self._prepared[:2]
        weights = standard.weights
        if standard.is_unconstrained:
            weights = np.vstack((0 * weights, weights))
        rows = self._rows._replace(constant=self._rows.constant - margin, weights=weights)
        LocalSearch(problem._replace(forest=standard.forest, rows=rows)).pull_back(
            cell, cost, plain
        )

    def searcher(self, share: float) -> "Searcher":
        """Space for one thread's searches, within a share of the memory limit."""
        prepared, (node_limit, memory_limit) = self._prepared, self._limits
        problem, axes = prepared.problem, prepared.axes
        n_cells, n_features = len(problem.allowed), len(problem.cells.integer)
        setup = set_up(prepared, np.ones(n_features, bool))
        # Each root writes its own axes and slots, and may keep one that has a single slot.
        root = setup.root._replace(
            axes=np.zeros(len(axes.start), AXIS), slots=np.zeros(axes.start[-1], SLOT)
        )
        root.axes["origin"], root.axes["slot"] = range(len(axes.start)), axes.start
        root.slots["first"], setup = range(axes.start[-1]), setup._replace(root=root)
        slots, has_offsets = np.zeros(axes.start[-1], _SLOT), np.zeros(len(axes.start) - 1, bool)
        slots["is_allowed"], offset = axes.open_slots(problem.allowed), setup.terms.offset
        slots["kind"][1:n_cells] = (offset[:, 1:] != offset[:, :-1]).any(axis=0).cumsum()
        has_offsets[:n_features] = np.logical_or.reduceat(offset.any(0), axes.start[:n_features])
        if setup.scaled is not None:
            setup = setup._replace(scaled=setup.scaled._replace(features=np.arange(n_features)))
        nodes = np.inf if node_limit is None else node_limit
        builder, thread = new_builder(
            prepared, setup, (nodes, share * memory_limit), _SOLVE_WORK, _COPIES
        )
        thread.stack.probe["stops_at_input"] = not self._is_sum
        root = builder.root
        scratch = np.empty(len(slots), _REACH), np.empty(len(root.leaves)), root.decided.copy()
        given = axes.start, has_offsets, slots, setup.terms.constant, copied(setup.goal)
        return Searcher(_Space(self._is_sum, *given, *scratch), builder, thread, n_features)


class Searcher(NamedTuple):
    space: _Space
    builder: Builder
    thread: tuple[Stack, Scratch, Constrained | None]
    n_features: int

    def search(self, budgets: Budgets, clock: Clock) -> Findings:
        """Give up on the searches that are not small, and on all that are left at the limit."""
        count, done = len(budgets.row), 0
        cell = np.zeros((count, self.n_features), np.int32)
        findings = Findings(np.zeros(count, bool), np.zeros(count, bool), cell, np.zeros(count))
        while done < count and not clock.expired:
            done = _search_some(budgets, findings, done, self.space, self.builder, *self.thread)
        return findings


@lean_kernel
def _search_some(
    budgets: Budgets,
    findings: Findings,
    first: int,
    space: _Space,
    builder: Builder,
    stack: Stack,
    scratch: Scratch,
    constrained: Constrained | None,
) -> int:
    """Search from the `first` on, for some tens of milliseconds, and return where to go on."""
    probe, size, work = stack.probe[0], builder.marks[1], 0.0
    for index in range(first, len(budgets.row)):
        if work > PAUSE_WORK:
            return index
        cost, limit = budgets.cost[budgets.row[index]], budgets.limit[index]
        probe["work"], probe["open"], probe["has_best"] = 0.0, 0, False
        size["entries"] = 0
        if _begin(cost, limit, budgets.step, space, builder, stack, constrained):
            size["groups"], size["segments"] = len(builder.root.groups), len(builder.root.segments)
            root = between(builder.root, builder.marks[0], size)
            fill_root(builder.listing, builder.sort, root, size)
            stack.branches[0], probe["open"], probe["nodes"] = builder.branch[0], 1, 0
            search(between(builder.root, builder.marks[0], size), stack, scratch, constrained)
        is_given_up = probe["open"] > 0 and (space.is_sum or not probe["has_best"])
        findings.is_proved[index] = not is_given_up
        findings.is_found[index], findings.work[index] = probe["has_best"], probe["work"]
        for feature in range(findings.cell.shape[1] if probe["has_best"] else 0):
            findings.cell[index, feature] = stack.cell[BEST, feature]
        work += probe["work"] + _WORK_PER_TREE * len(builder.listing.centre)
        work += _WORK_PER_ENTRY * size["entries"] + _WORK_PER_SLOT * len(space.slots)
    return len(budgets.row)


@subkernel
def _begin(
    cost: np.ndarray,
    limit: float,
    step: float,
    space: _Space,
    builder: Builder,
    stack: Stack,
    constrained: Constrained | None,
) -> bool:
    """List the root and set the goal. Say whether that leaves anything to search."""
    size, listing = builder.marks[1], builder.listing
    spare = _open_slots(cost, limit, space, builder)
    if not spare >= 0:
        return False
    list_leaves(builder.forest, listing, builder.root, size)
    if size["entries"] > len(listing.entries):
        stack.probe[0]["open"] = 1
        return False
    stack.goal[0], root = space.goal[0], between(builder.root, builder.marks[0], size)
    goal, stack.probe[0]["is_in_place"] = stack.goal[0], constrained is None
    if constrained is None:
        constant, base = space.constants[0], goal["scale"] * listing.scores[0]["base"]
        rounding = SOLVER_FEASIBILITY * (constant["size"] + abs(base)) or SOLVER_FEASIBILITY
        goal["value"] = -(constant["value"] + base + rounding) / goal["scale"]
        if goal["value"] >= 0:
            return False
        drop_hopeless(root, goal)
        goal["tie"] = goal["relative_tie"] = 0.0
        set_value(goal, goal["value"])
        return True

    scaled = constrained.scaled
    _write_costs(cost, space, root, scaled)
    scale_rows(scaled, space.constants, listing.scores, goal, root.duals)
    if space.is_sum:
        _drop_costly_leaves(spare, space, builder, root)
        set_value(goal, -spare / goal["scale"] - 2 * goal["tie"])
        goal["step"] = 0.99 * step / goal["scale"]
    else:
        set_value(goal, DEAD)
    return _may_be_met(space, root, scaled)


@subkernel
def _open_slots(cost: np.ndarray, limit: float, space: _Space, builder: Builder) -> float:
    """Give the root the slots within the limit. Return what the cheapest input leaves of it."""
    slots, links, size = space.slots, builder.forest.links, builder.marks[1]
    root, listing, spare = builder.root, builder.listing, limit * (1 + WIDEST_TIE * space.is_sum)
    for slot in range(len(cost)):
        is_affordable = (cost[slot] <= limit) & (cost[slot] < np.inf)
        slots[slot]["is_open"] = slots[slot]["is_allowed"] & is_affordable
    for slot in range(len(cost), len(slots)):
        slots[unsigned(slot)]["is_open"] = False
    for index in range(len(links)):
        link = links[index]
        for cell in range(link["first"], link["end"]):
            slots[link["slot"]]["is_open"] |= slots[unsigned(cell)]["is_open"]

    n_axes = n_slots = signed(0)
    for origin in range(len(space.start) - 1):
        first, least = n_slots, np.inf
        for index in range(space.start[origin], space.start[origin + 1]):
            listing.rank[unsigned(index)] = n_slots
            if slots[unsigned(index)]["is_open"]:
                root.slots[unsigned(n_slots)]["first"], n_slots = index, n_slots + 1
                least = min(least, cost[unsigned(index)] if index < len(cost) else 0.0)
        if n_slots == first:
            return -1.0
        box, spare = listing.boxes[origin], spare - least * space.is_sum
        box["first"] = root.point[origin] = root.slots[first]["first"]
        box["end"] = root.slots[n_slots - 1]["first"] + 1
        if n_slots == first + 1 and not space.has_offsets[origin]:
            n_slots = first
            for index in range(box["end"], space.start[origin + 1]):
                listing.rank[unsigned(index)] = first
            continue
        axis, n_axes = root.axes[n_axes], n_axes + 1
        axis["origin"], axis["slot"], axis["low"], axis["high"] = origin, first, -np.inf, np.inf
        is_priced = space.is_sum and space.start[origin] < len(cost)
        axis["has_terms"] = is_priced or space.has_offsets[origin]
    listing.rank[-1] = root.axes[n_axes]["slot"] = n_slots
    for index in range(n_slots):
        slot = root.slots[index]
        slot["last"], slot["kind"] = slot["first"], slots[slot["first"]]["kind"]
        slot["value"], slot["is_sloped"], slot["is_alive"] = 0.0, False, True
    root.axes[0]["group"] = root.axes[0]["segment"] = 0
    size["axes"], size["slots"] = n_axes + 1, n_slots
    return spare


@subkernel
def _write_costs(cost: np.ndarray, space: _Space, root: Node, scaled: ScaledRows) -> None:
    """Make the costs the objective, with each feature's cheapest slot at 0."""
    total, changes = 0.0, 0
    for feature in range(len(scaled.is_integer)):
        scaled.offset[0, root.point[feature]] = 0.0
    for index in range(len(root.axes) - 1 if space.is_sum else 0):
        first, end = signed(root.axes[index]["slot"]), signed(root.axes[index + 1]["slot"])
        is_feature, least, most, before = root.slots[first]["first"] < len(cost), np.inf, 0.0, 0.0
        for k in range(first, end):
            own = cost[root.slots[k]["first"]] if is_feature else 0.0
            changes, before = changes + (own != before), own
            root.slots[k]["kind"] += changes
            least = space.reach[k]["from_first"] = min(least, own)
            most = max(most, own)
        to_last = np.inf
        for k in range(end - 1, first - 1, -1):
            own = (cost[root.slots[k]["first"]] if is_feature else 0.0) - least
            to_last = space.reach[k]["to_last"] = min(to_last, own)
            space.reach[k]["from_first"] -= least
            if is_feature:
                scaled.offset[0, root.slots[k]["first"]] = -own
        total += most - least
    scaled.rows[0]["reach"] = total


@subkernel
def _drop_costly_leaves(spare: float, space: _Space, builder: Builder, root: Node) -> None:
    """Rule out the leaves whose paths alone cost too much, and take their entries off the list."""
    listing, size, spent, reach = builder.listing, builder.marks[1], space.spent, space.reach
    for leaf in range(len(root.leaves)):
        spent[leaf] = 0.0
    for index in range(size["entries"]):
        entry = listing.entries[index]
        # No slot of the range is cheaper than this, and costs mostly rise away from one slot.
        spent[entry["leaf"]] += max(
            reach[entry["first"]]["to_last"], reach[unsigned(entry["end"] - 1)]["from_first"]
        )
    count = 0
    for index in range(size["entries"]):
        entry = listing.entries[index]
        is_kept = spent[entry["leaf"]] <= spare
        listing.boxes[entry["axis"]]["entries"] -= not is_kept
        listing.entries[unsigned(count)] = entry
        count += is_kept
    size["entries"] = count
    for leaf in range(len(root.leaves)):
        root.adjusted[leaf] = root.adjusted[leaf] if spent[leaf] <= spare else DEAD


@subkernel
def _may_be_met(space: _Space, root: Node, scaled: ScaledRows) -> bool:
    """Whether each tree's best leaf meets the linear constraints."""
    highest = space.highest
    for score in range(len(highest)):
        highest[score] = 0.0
    for tree in range(len(root.trees) - 1):
        best = DEAD
        for leaf in range(root.trees[tree]["leaf"], root.trees[tree + 1]["leaf"]):
            best = max(best, root.adjusted[leaf])
        highest[root.trees[tree]["score"]] += best
    for index in range(1, len(scaled.rows)):
        row = scaled.rows[index]
        top = row["constant"] + row["factor"] * row["most"]
        for score in range(len(highest)):
            top += scaled.weights[index, score] * highest[score]
        if row["is_linear"] and top < -WIDEST_TIE * row["magnitude"]:
            return False
    return True
