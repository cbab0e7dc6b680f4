"""The best worst case, by a branch and bound over the chosen inputs.

A *policy* names one deviation for each cell of each feature. The worst case is no better than what
any policy gives, and under a policy the trees are ordinary trees of the chosen inputs. So one
ordinary solve bounds a whole node, with every constraint in force.

A node's policies are exact at one input, its *anchor*. If the node's best input under them is not
as good as it seems, it becomes a second anchor, and the node is split between the two.

Under constraints, such inputs tend to be unsafe until the very end. So a search that is short of
time *dives* for a safe one, by tightening the constraints.
"""

import functools
import heapq
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.curves import SOFTPLUS
from treeopt.compiler.layout import Layout
from treeopt.core.clock import Clock
from treeopt.core.progress import Progress
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import ANSWER_FEASIBILITY, SUM_ROUNDING, TIE
from treeopt.errors import SolverError
from treeopt.problem.edit import concatenated, narrowed, splits_from_runs
from treeopt.problem.forest import evaluate, split_features
from treeopt.problem.graph import appended, blank_row, extracted, is_nonlinear, with_minimum
from treeopt.problem.operations import CURVE, Operation
from treeopt.problem.polish import row_values
from treeopt.problem.reach import DEPTH_FIRST, Nodes, gather, reach
from treeopt.problem.solver import Outcome, Starts
from treeopt.problem.structure import Forest, Points, Problem, Rows, Splits
from treeopt.solve.adversary import Policy
from treeopt.solve.units import InputUnits
from treeopt.solve.worst_case import Adversaries
from treeopt.solve.wrapper import Wrapper

_GRACE_SECONDS = 0.5  # past the time limit, to find the worst case of the last input
_PATIENCE = 0.2  # the share of a time limit after which any safe input is wanted
_POLICIES_BEFORE_HALVING, _MOST_POLICIES = 4, 60  # beyond a node's first
_MOST_DIVES = 30  # solves in the search for such an input
_DIVE_SHARE = 0.1  # of the time that is left, for each of them

_Cases = dict[int, np.ndarray]  # by row, an input's cells with bad deviations for that row


@dataclass(frozen=True)
class RobustSolver(Wrapper):
    """Maximises an objective's worst case, while each constraint holds in its own worst case."""

    adversaries: Adversaries
    units: InputUnits

    def _applies(self, problem: Problem) -> bool:
        return True

    def _solve(self, problem: Problem, run: Run, _: Starts | None) -> Outcome:
        return _RobustSearch(self, problem, run).solve()


class _Anchor(NamedTuple):
    cell: np.ndarray | None  # None for the first policies, which are exact nowhere
    policies: dict[int, Policy]  # by row


class _Node(NamedTuple):
    priority: float  # minus the bound
    order: int
    problem: Problem  # its forest is the whole one, whatever cells are allowed
    adversaries: dict[int, Any]  # of the rows that have trees
    anchor: _Anchor
    # With operations, the worst case can differ within one cell, so several policies may apply.
    more: tuple[tuple[int, Policy], ...] = ()


class _RobustSearch:
    def __init__(self, robust: RobustSolver, problem: Problem, run: Run) -> None:
        self._solver, self._run = robust.solver, run
        self._layout, self._units = robust.adversaries.layout, robust.units
        self._followers = robust.adversaries.followers
        self._best = Outcome(Status.INFEASIBLE, None, -math.inf, run.cutoff)
        self._effort = self._best  # only its counts of nodes and constraints matter
        self._closed_bound = run.cutoff  # of the nodes that were closed within the gap
        self._taken_bound = -math.inf  # of the node that is being expanded
        self._order, self._open = itertools.count(), list[_Node]()
        problem = problem._replace(allowed=problem.allowed & ~_dominated(self._layout, problem))
        rows = np.flatnonzero(~problem.rows.is_operand).tolist()
        found = {row: robust.adversaries.of_row(problem, row) for row in rows}
        adversaries = {row: own for row, own in found.items() if own is not None}
        anchor = _Anchor(None, dict.fromkeys(adversaries, Policy(self._layout.deviations[0])))
        self._root = _Node(-math.inf, 0, problem, adversaries, anchor)
        self._push(math.inf, self._root)
        # None once no dive lies ahead. Until then a node's solve stops with it, and is done again.
        patience = _PATIENCE * run.clock.remaining
        self._until_dive = Clock(patience) if math.isfinite(patience) else None

    def solve(self) -> Outcome:
        run, status = self._run, None
        try:
            while status is None and self._open and -self._open[0].priority > self._to_beat:
                run.show(self._best.value, self._bound, self._effort.nodes)
                if self._effort.nodes:
                    status = run.stop_reason(self._best.value, self._bound)
                    if status is None and self._until_dive and self._until_dive.expired:
                        self._until_dive = None
                        self._dive(self._root)
                        continue
                status = status or self._expand(heapq.heappop(self._open))
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        if self._bound <= self._to_beat and status != Status.INTERRUPTED:
            status = Status.OPTIMAL if self._best.point else Status.INFEASIBLE
        best = self._effort.followed_by(self._best._replace(nodes=0, generated_constraints=0))
        return best._replace(status=status or Status.GAP_LIMIT, bound=self._bound)

    @property
    def _to_beat(self) -> float:
        return max(self._best.value, self._run.cutoff)

    @property
    def _bound(self) -> float:
        waiting = -self._open[0].priority if self._open else -math.inf
        return max(waiting, self._taken_bound, self._closed_bound, self._to_beat)

    def _push(self, bound: float, node: _Node) -> None:
        heapq.heappush(self._open, node._replace(priority=-bound, order=-next(self._order)))

    def _expand(self, node: _Node) -> Status | None:
        """Solve a node, and queue its children if it has any. A status ends the search."""
        self._taken_bound = -node.priority
        until_dive = self._until_dive
        found = self._solve_under_policies(node, until_dive or self._run.clock)
        self._taken_bound = bound = min(found.bound, -node.priority)
        status, misled = None if found.status.is_conclusive else found.status, None
        if found.point is not None:
            node = self._at(node, found.point)
            if (tried := self._try_input(node, found)) is None:
                return status or Status.TIME_LIMIT
            worst, misled = tried
            if status is None and misled is not None:
                self._split(node, bound, _anchor_at(node, found.point.cell, worst), misled)
        if found.status == Status.GAP_LIMIT and misled is None:
            self._closed_bound = max(self._closed_bound, bound)
        if status == Status.TIME_LIMIT and until_dive and not self._run.clock.expired:
            self._push(bound, node)
            status = None
        if status is None:
            self._taken_bound = -math.inf
        return status

    def _dive(self, node: _Node) -> None:
        """Look for a safe input: tighten a row by what the last input missed, and retry."""
        problem, clock = node.problem, self._run.clock
        margin = np.zeros(len(problem.rows.constant))
        for _ in range(_MOST_DIVES):
            if self._best.point is not None or clock.expired:
                return
            rows = problem.rows._replace(constant=problem.rows.constant - margin)
            tight = node._replace(problem=problem._replace(rows=rows))
            found = self._solve_under_policies(tight, Clock(_DIVE_SHARE * clock.remaining))
            if found.status == Status.INTERRUPTED:
                raise KeyboardInterrupt
            if found.point is None and margin.any():
                margin /= 2
                continue
            if found.point is None:
                return
            if (tried := self._try_input(node := self._at(node, found.point), found)) is None:
                return
            (cell, x), (worst, row) = found.point, tried
            if not row:
                return
            margin[row] -= evaluate(problem, Points(worst[row], x))[row]
            node = node._replace(anchor=_anchor_at(node, cell, worst))

    def _solve_under_policies(self, node: _Node, clock: Clock) -> Outcome:
        run = replace(self._run, clock=clock, cutoff=self._to_beat, progress=Progress(False))
        found = self._solver.prepare(self._under_policies(node)).solve(run)
        if found.point is not None:
            found = found._replace(
                point=Points(*(own[: len(self._units.unit)] for own in found.point))
            )
        self._effort = self._effort.followed_by(found._replace(nodes=max(found.nodes, 1)))
        return found

    def _at(self, node: _Node, point: Points) -> _Node:
        both = point.x, self._units.to_user(point).x
        return node._replace(
            adversaries={row: own.at(*both) for row, own in node.adversaries.items()}
        )

    def _try_input(self, node: _Node, found: Outcome) -> tuple[_Cases, int | None] | None:
        """Keep an input if it is safe and the best so far.

        Returns its bad cases and a row whose policy misled, or None if the time ran out.
        """
        assert found.point is not None
        cell = found.point.cell
        if self._followers.any and self._worst_cases(node, cell) is None:
            return None  # They have no local search, so the exact cases come first.
        worst = {
            row: adversary.local_worst(_seeming_case(node, row, cell))
            for row, adversary in node.adversaries.items()
        }
        gain, misled = self._judge(node, found, worst)
        if gain > self._to_beat:  # Only now is it worth proving the worst cases.
            if (proved := self._worst_cases(node, cell)) is None:
                return None
            gain, misled = self._judge(node, found, worst := proved)
        if gain > self._to_beat:
            point = Points(next(iter(worst.values()), cell), found.point.x)
            self._best, self._until_dive = found._replace(point=point, value=gain), None
        return worst, misled

    def _worst_cases(self, node: _Node, cell: np.ndarray) -> _Cases | None:
        clock, worst = Clock(self._run.clock.remaining + _GRACE_SECONDS), {}
        for row, adversary in node.adversaries.items():
            if (found := adversary.worst(cell, clock)) is None:
                return None
            worst[row] = found
        return worst

    def _judge(self, node: _Node, found: Outcome, worst: _Cases) -> tuple[float, int | None]:
        """An input's gain in some cases, which is -inf if it is not safe in them.

        The second result is a row that *misled*: its policy made the input seem better or safe.
        """
        assert found.point is not None
        cell, x = found.point
        gain, misled = found.value, None
        for row, adversary in node.adversaries.items():
            cases = np.stack((_seeming_case(node, row, cell), worst[row]))
            seeming, true = adversary.levels(cases)
            # On a threshold, the solver may give a derived feature the better of two cells.
            if true >= seeming - SUM_ROUNDING * abs(seeming) and not self._followers.any:
                continue
            points = Points(cases[1:], x[None])
            value = evaluate(node.problem, points)[:, row]
            if row == 0:
                gain = float(value[0])
                misled = 0 if gain < found.value - TIE * abs(found.value) else None
            elif value[0] < -ANSWER_FEASIBILITY * self._size(node, points, row):
                return -math.inf, row
        return gain, misled

    def _size(self, node: _Node, points: Points, row: int) -> float:
        """The size of a row that a solver meets only to within rounding; 0 for any other."""
        is_rounded = self._followers.any or is_nonlinear(node.problem.rows)[row]
        return row_values(node.problem, points.at(0))[1][row] if is_rounded else 0.0

    def _split(self, node: _Node, bound: float, new: _Anchor, row: int) -> None:
        """Part the two anchors on the feature that most decides whose policy is the lower."""
        problem, old, adversary = node.problem, node.anchor, node.adversaries[row]
        assert new.cell is not None
        if old.cell is None:
            return self._push(bound, node._replace(anchor=new))
        is_candidate = (old.cell != new.cell) & self._layout.is_read
        tolerances = self._layout.tolerances
        is_candidate[[*tolerances.copies, *tolerances.derived]] = False
        features = np.flatnonzero(is_candidate)
        if not len(features):
            return self._split_within_cells(node, bound, new, row)
        # Each anchor with one feature taken from the other, and then each as it is.
        swapped = np.tile(np.stack((old.cell, new.cell))[:, None], (1, len(features) + 1, 1))
        swapped[:, np.arange(len(features)), features] = new.cell[features], old.cell[features]
        cell = swapped.reshape(-1, len(old.cell))
        old_level, new_level = (
            adversary.levels(adversary.deviated(anchor.policies[row], cell))
            for anchor in (old, new)
        )
        regret = (old_level - new_level).reshape(2, -1)[:, :-1]
        feature = features[(regret[0] - regret[1]).argmax()]
        lower, upper = sorted((old, new), key=lambda anchor: anchor.cell[feature])  # type: ignore[index]
        edge = (old.cell[feature] + new.cell[feature] + 1) // 2
        first, end = problem.cells.start[feature : feature + 2]
        for anchor, ruled_out in ((lower, slice(edge, end)), (upper, slice(first, edge))):
            allowed = problem.allowed.copy()
            allowed[ruled_out] = False
            self._push(
                bound, node._replace(problem=problem._replace(allowed=allowed), anchor=anchor)
            )

    def _split_within_cells(self, node: _Node, bound: float, new: _Anchor, row: int) -> None:
        """Add a policy for an input in the anchor's own cells. If that goes on, halve one too."""
        assert new.cell is not None
        policy, cells, wide = new.policies[row], node.problem.cells, []
        if self._followers.any:  # An aim doubles the ties, so it is kept for where it is needed.
            policy = node.adversaries[row].aimed(policy, new.cell, cells.low == cells.high)
            wide = self._followers.to_halve(cells, new.cell)
        if len(node.more) >= _MOST_POLICIES and not wide:
            raise SolverError(
                "The worst case could not be settled: it changes too often within one cell. Give "
                "the features that enter products or ratios a `step`, or use a smaller `tolerance`."
            )
        node = node._replace(more=(*node.more[1 - _MOST_POLICIES :], (row, policy)))
        if not wide or len(node.more) <= _POLICIES_BEFORE_HALVING:
            return self._push(bound, node)
        middle = (cells.low[new.cell[wide[0]]] + cells.high[new.cell[wide[0]]]) // 2
        for half in (-np.inf, middle), (middle + 1, np.inf):
            ends = np.full((2, len(cells.integer)), [[-np.inf], [np.inf]])
            ends[:, wide[0]] = half
            if (problem := narrowed(node.problem, *ends)) is not None:
                self._push(bound, node._replace(problem=problem))

    def _under_policies(self, node: _Node) -> Problem:
        """The ordinary problem of a node, in which each row has its own copy of its trees."""
        problem, rows, tolerances = node.problem, node.problem.rows, self._layout.tolerances
        allowed = problem.allowed & ~np.isin(self._layout.cell_feature, tolerances.copies)
        allowed[problem.cells.start[tolerances.copies]] = True  # No tree splits on a copy now.
        cases = [*node.anchor.policies.items(), *node.more]
        if not cases:
            return problem._replace(allowed=allowed, forest=_no_trees(problem.forest))
        problem, parts, ties = problem._replace(allowed=allowed), [], []
        for _, policy in cases:
            parts.append(self._splits_under(policy.cell))
            if self._followers.any:
                problem, own, first = self._followers.under(problem, policy, self._units)
                parts[-1] = self._with_followers(parts[-1], problem, first)
                ties.append(own)
        splits, rows, allowed = _joined(parts), problem.rows, problem.allowed
        for own in ties:
            more = ((0, 0), (0, len(allowed) - own.slope.shape[1]))
            rows = appended(
                rows, own._replace(slope=np.pad(own.slope, more), offset=np.pad(own.offset, more))
            )
        forests, forest = [], problem.forest
        for position, (row, _) in enumerate(cases):
            trees = np.flatnonzero(node.adversaries[row].scores[forest.score])
            split = np.where(
                forest.split < 0, -1, forest.split + position * len(problem.splits.feature)
            )
            nodes = Nodes(forest.root[trees], DEPTH_FIRST, forest.right, split)
            reached = reach(nodes, problem.cells, splits, allowed)
            forests.append(gather(reached, split, forest.value, forest.score[trees], forest.base))
        rows = _rows_by_case(rows, [row for row, _ in cases])
        return Problem(problem.cells, allowed, splits, concatenated(forests), rows)

    def _with_followers(self, splits: Splits, problem: Problem, first: int) -> Splits:
        """The splits, with those of derived copies moved to the features from `first` on."""
        moved = np.arange(len(self._layout.cells.integer))
        moved[self._followers.copies] = first + np.arange(len(self._followers.copies))
        feature, start = moved[splits.feature].astype(np.int32), problem.cells.start
        shift = (start[feature] - start[splits.feature]).repeat(np.diff(splits.start))
        return Splits(feature, splits.start, splits.first + shift, splits.end + shift)

    def _splits_under(self, policy: np.ndarray) -> Splits:
        """The splits of copies, as splits of the chosen inputs whose deviations they send left."""
        layout, splits, tolerances = self._layout, self._layout.splits, self._layout.tolerances
        chosen = np.arange(len(layout.cells.integer), dtype=np.int32)
        own = ~tolerances.is_derived
        chosen[tolerances.copies[own]] = tolerances.feature[own]
        # A policy never falls along a feature, so these cells are sorted by their deviations.
        cells = np.flatnonzero(np.isin(layout.cell_feature, tolerances.feature[own]))
        cells = cells[policy[cells].argsort(kind="stable")]
        split = np.arange(len(splits.feature)).repeat(np.diff(splits.start))
        is_moved = (chosen[splits.feature] != splits.feature)[split]
        begin, stop = (policy[cells].searchsorted(edge) for edge in (splits.first, splits.end))
        first = np.where(is_moved, cells[begin.clip(max=len(cells) - 1)], splits.first)
        end = np.where(is_moved, first + stop - begin, splits.end)
        return splits_from_runs(chosen[splits.feature], split, first, end)


def _rows_by_case(rows: Rows, cases: list[int]) -> Rows:
    """The rows, of which each case names one that reads that case's own copy of the scores."""
    count = rows.weights.shape[1]

    def reading(own: Rows, position: int) -> Rows:
        weights = np.zeros((len(own.weights), len(cases), count))
        weights[:, position] = own.weights
        softmax = (t._replace(classes=t.classes + position * count) for t in own.softmax)
        return own._replace(
            weights=weights.reshape(len(weights), len(cases) * count), softmax=tuple(softmax)
        )

    objectives, constraints = list[Rows](), list[Rows]()
    for position, row in enumerate(cases):
        (constraints if row else objectives).append(reading(extracted(rows, [row]), position))
    plain = [row for row in np.flatnonzero(~rows.is_operand).tolist() if row not in cases]
    whole = objectives[0] if len(objectives) == 1 else reading(extracted(rows, [0]), 0)
    if len(objectives) > 1:
        objectives = [_as_operand(own) for own in objectives]
        firsts = np.cumsum([1, *(len(own.constant) for own in objectives[:-1])]).tolist()
        whole = with_minimum(functools.reduce(appended, objectives, blank_row(whole)), 0, firsts)
    rest = reading(extracted(rows, [row for row in plain if row]), 0)
    return functools.reduce(appended, [*constraints, rest], whole)


def _as_operand(rows: Rows) -> Rows:
    """A row with any softmax written as curves, since an operand cannot hold one.

    With the scores s, the chosen first, minus its logarithm is `softplus(s1 - s0 + softplus(...))`.
    """
    if not rows.softmax:
        return rows
    (term,), units = rows.softmax, np.eye(rows.weights.shape[1])
    leads = np.diff(units[np.roll(term.classes, -term.chosen)], axis=0)
    zeros = np.zeros((len(leads), rows.slope.shape[1]))
    curves = (
        Operation(CURVE, (row + 1,), ((row, 1.0 if row else -term.sign),), SOFTPLUS)
        for row in reversed(range(len(leads)))
    )
    rows = appended(rows._replace(softmax=()), Rows(np.zeros(len(leads)), leads, zeros, zeros))
    return rows._replace(operations=tuple(curves))


def _seeming_case(node: _Node, row: int, cell: np.ndarray) -> np.ndarray:
    """An input's cells with the deviations of the policy under which a row is lowest."""
    adversary, more = node.adversaries[row], [policy for own, policy in node.more if own == row]
    cases = [adversary.deviated(policy, cell) for policy in (node.anchor.policies[row], *more)]
    return cases[int(adversary.levels(np.stack(cases)).argmin()) if more else 0]


def _anchor_at(node: _Node, cell: np.ndarray, worst: _Cases) -> _Anchor:
    return _Anchor(cell, {row: node.adversaries[row].policy(case) for row, case in worst.items()})


def _dominated(layout: Layout, problem: Problem) -> np.ndarray:
    """The cells whose deviations include all those of a neighbour, which is otherwise as good."""
    (first, last), rows = layout.deviations, problem.rows
    # A plain feature matters only through its copy: no term and no tree reads the chosen value.
    is_plain = np.zeros(len(problem.cells.integer), bool)
    is_plain[layout.tolerances.feature] = True
    is_plain[[*layout.derived, *layout.derived_parts]] = False
    is_plain[split_features(problem.forest, problem.splits)] = False
    is_plain[layout.cell_feature[rows.slope.any(axis=0) | rows.offset.any(axis=0)]] = False
    cell = np.flatnonzero(problem.allowed & is_plain[layout.cell_feature])
    is_dominated = np.zeros(len(first), bool)
    # Both ends only rise along a feature. Of cells with the same first end, the lowest is best.
    is_dominated[cell[1:]] = np.diff(first[cell]) == 0
    cell = cell[~is_dominated[cell]]
    is_dominated[cell[:-1]] = np.diff(last[cell]) == 0
    return is_dominated


def _no_trees(forest: Forest) -> Forest:
    nodes, value = forest.right[:0], forest.value[:0]
    return Forest(forest.root[:1], nodes, nodes, value, nodes, forest.base)


def _joined(parts: list[Splits]) -> Splits:
    feature, _, first, end = map(np.concatenate, zip(*parts, strict=True))
    counts = np.concatenate([[0], *(np.diff(part.start) for part in parts)])
    return Splits(feature, counts.cumsum(dtype=np.int32), first, end)
