"""What it means for an input to differ from earlier answers, as constraints on a task."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.distance import DistanceTerm
from treeopt.compiler.values import Values, by_index
from treeopt.core.arguments import as_limit, as_mapping, as_names
from treeopt.errors import InputError
from treeopt.explore.table import differs
from treeopt.problem.cells import cell_features, cell_mask, finite_extent, locate
from treeopt.problem.edit import with_allowed, with_rows
from treeopt.problem.structure import Cells, Points
from treeopt.solve.answers import Answer
from treeopt.solve.box import Box
from treeopt.solve.task import Statement, Task

_DEFAULT_SHARE = 0.2  # of a feature's range, for `min_distance`


class Rule(NamedTuple):
    """Two inputs differ if `needed` of the features that count are `distance` apart."""

    counts: np.ndarray  # (features,) bool
    distance: np.ndarray  # (features,) 0 for labels
    width: np.ndarray  # (features,) of the allowed range
    needed: int


def read_rule(
    task: Task,
    min_distance: float | Mapping[Any, float] | None,
    needed: int,
    features: Iterable[Hashable] | None,
) -> Rule:
    assert task.problem is not None
    space, cells = task.layout.space, task.problem.cells
    terms = _distance_terms(task)
    # A count of changes does not say by how much, so there any change will do.
    is_count = bool(terms) and not any(term.slope.any() for term in terms)
    share, own = 0.0 if is_count else _DEFAULT_SHARE, {}
    is_by_feature = hasattr(min_distance, "items")
    if is_by_feature:
        own = by_index(space, as_mapping(min_distance, "min_distance"), "min_distance")
    elif min_distance is not None:
        share = as_limit(min_distance, "min_distance")
    if share > 1:
        raise InputError(
            f"`min_distance` is a share of each feature's range, so {share:g} is too much. "
            "To give it in a feature's own units, pass a dict: {feature: distance}."
        )
    low, high = finite_extent(cells, task.problem.allowed)
    width = np.nan_to_num(high - low)
    distance = share * width
    distance[list(own)] = [as_limit(value, "min_distance") for value in own.values()]
    distance[cells.categorical] = 0.0
    counts = np.full(len(width), features is None and not is_by_feature)
    counts[len(space.features) :] = False  # The inputs after the user's features are treeopt's own.
    counts[[*own, *(space.index(key, "features") for key in as_names(features))]] = True
    if needed > counts.sum():
        raise InputError(f"`min_features` is {needed}, but only {counts.sum()} features count.")
    return Rule(counts, distance, width, needed)


def exclusions(statement: Statement, task: Task, rule: Rule) -> "OtherRanges | OtherChanges":
    return OtherChanges(task, rule) if _distance_terms(task) else OtherRanges(statement, task, rule)


class _Region(NamedTuple):
    """The inputs that are too like an answer: its box, and a margin around its ranges."""

    box: Box
    below: np.ndarray  # (features,) numbers up to this differ; NaN where there is no margin
    above: np.ndarray  # (features,) and so do those from this on

    def outside(self, cells: Cells, feature: np.ndarray) -> np.ndarray:
        """Flags for some cells, which must divide those of the box and end at the margins."""
        before = locate(self.box.cells, feature, np.clip(0.0, cells.low, cells.high))
        is_near = (cells.high > self.below[feature]) & (cells.low < self.above[feature])
        is_inside = self.box.inside[before] & (before >= 0)
        return ~(is_near | is_inside | self.box.is_free[feature])


class OtherRanges:
    """A feature differs from an answer if it lies far enough outside that answer's range."""

    def __init__(self, statement: Statement, task: Task, rule: Rule) -> None:
        self._resolver = task.layout.resolver  # so that all the answers have the same formulas
        self._statement, self._rule, self._parts = statement, rule, task.layout.derived_parts
        self._regions: list[_Region] = []
        self._thresholds: list[Values] = []

    def exclude(self, answer: Answer) -> bool:
        """Rule out the inputs that are like an answer. Return whether it is one to report."""
        assert answer.box is not None
        assert answer.point is not None
        low, high = answer.box.number_ends(answer.point.cell)
        has_margin = self._rule.counts & ~answer.box.cells.categorical & ~np.isnan(low)
        margin = np.where(has_margin, self._rule.distance, np.nan)
        below = np.minimum(low - margin, np.nextafter(low, -np.inf))
        above = np.maximum(high + margin, np.nextafter(high, np.inf))
        # Beyond its range, a part moves its derived feature even if no tree reads the part itself.
        box, feature = answer.box, cell_features(answer.box.cells)
        is_part = np.isin(feature, self._parts) & has_margin[feature] & ~np.isnan(box.cells.low)
        self._regions.append(_Region(box._replace(inside=box.inside & ~is_part), below, above))
        for ends in (below, np.nextafter(above, -np.inf)):
            self._thresholds.append(Values(np.flatnonzero(has_margin), ends[has_margin]))
        return True

    def task(self) -> Task:
        """The task without what is ruled out. Its cells are cut anew, at the margins."""
        task = self._statement._replace(thresholds=self._thresholds).task(self._resolver)
        if task.problem is None:
            return task
        cells, feature = task.problem.cells, task.layout.cell_feature
        is_outside = np.array([region.outside(cells, feature) for region in self._regions])
        needed = np.full(len(is_outside), self._rule.needed)
        return _with_counts(task, is_outside & self._rule.counts[feature], needed)


class OtherChanges:
    """For counterfactuals: each answer must do without the main changes of those before it.

    Asking only for a distance from them would be met by any pointless change on top of theirs.
    An answer that still lies too near an earlier one is ruled out likewise, but not reported.
    """

    def __init__(self, task: Task, rule: Rule) -> None:
        self._task, self._rule = task, rule
        self._reported: list[np.ndarray] = []
        self._unchanged: list[np.ndarray] = []  # for each answer, the cells that undo its changes
        self._needed: list[int] = []

    def exclude(self, answer: Answer) -> bool:
        """Rule out the inputs that are like an answer. Return whether it is one to report."""
        assert answer.point is not None
        x, rule, layout = answer.point.x, self._rule, self._task.layout
        is_new = all(self._apart(x, other).sum() >= rule.needed for other in self._reported)
        if is_new:
            self._reported.append(x)
        self._needed.append(rule.needed if is_new else 1)
        row = x.copy()
        row[layout.origin[0]] = layout.origin[1]
        main = self._main_changes(answer.point, row, self._needed[-1])
        cell = locate(layout.cells, main, row[main])
        self._unchanged.append(cell_mask(layout.cells, cell[cell >= 0]))
        return is_new

    def task(self) -> Task:
        return _with_counts(self._task, np.array(self._unchanged), np.array(self._needed))

    def _apart(self, x: np.ndarray, other: np.ndarray) -> np.ndarray:
        is_near = np.abs(x - other) < self._rule.distance
        return self._rule.counts & differs(x, other) & ~is_near

    def _main_changes(self, point: Points, row: np.ndarray, least: int) -> np.ndarray:
        """The features that moved by the rule's distance or, if too few did, the most."""
        problem, rule = self._task.problem, self._rule
        assert problem is not None
        features = np.flatnonzero(rule.counts & differs(point.x, row))
        own = locate(problem.cells, features, row[features])
        features = features[(own >= 0) & problem.allowed[own]]  # The bounds force the others.
        is_far = self._apart(point.x, row)[features]
        shares = np.abs(point.x - row)[features] / rule.width[features].clip(np.finfo(float).tiny)
        return features[np.lexsort((-shares, ~is_far))[: max(least, is_far.sum())]]


def _distance_terms(task: Task) -> list[DistanceTerm]:
    return [part for part in task.objective.formula.parts if isinstance(part, DistanceTerm)]


def _with_counts(task: Task, flags: np.ndarray, needed: np.ndarray) -> Task:
    """The task in which, for each row of `flags`, that many features take a flagged cell."""
    problem = task.problem
    assert problem is not None
    flags, start = flags & problem.allowed, problem.cells.start
    is_candidate = np.logical_or.reduceat(flags, start[:-1], axis=1)
    spare = is_candidate.sum(axis=1) - needed
    # With no feature to spare, each must take a flagged cell, and no row is needed.
    is_forced = (is_candidate & (spare == 0)[:, None]).repeat(np.diff(start), axis=1)
    problem = with_allowed(problem, (flags | ~is_forced).all(axis=0))
    if problem is None or (spare < 0).any():
        return replace(task, problem=None)
    return replace(task, problem=with_rows(problem, -needed[spare > 0], offset=flags[spare > 0]))
