"""Problems made from other problems. Cells, features and rows keep their numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treeopt.problem.cells import cell_features
from treeopt.problem.forest import has_inputs, restrict
from treeopt.problem.graph import appended
from treeopt.problem.structure import Cells, Forest, Problem, Rows, Splits


class Variant(NamedTuple):
    """The changes to a problem that need no new preparation. None changes nothing."""

    allowed: np.ndarray | None = None  # (cells,) bool: rules out the others too
    low: np.ndarray | None = None  # (features,) with `high`, bounds on the inputs; see `narrowed`
    high: np.ndarray | None = None
    constant: np.ndarray | None = None  # (rows,) in place of the rows' own, which moves the limits
    slope: np.ndarray | None = None  # (cells,) added to row 0; only cells with finite ends
    offset: np.ndarray | None = None  # (cells,) added to row 0

    def applied_to(self, problem: Problem) -> Problem | None:
        """The variant as a problem of its own; None if some feature has no value left."""
        rows = problem.rows
        if self.constant is not None:
            rows = rows._replace(constant=self.constant)
        if self.slope is not None:
            rows = rows._replace(slope=np.vstack((rows.slope[0] + self.slope, rows.slope[1:])))
        if self.offset is not None:
            rows = rows._replace(offset=np.vstack((rows.offset[0] + self.offset, rows.offset[1:])))
        problem = problem._replace(rows=rows)
        if self.low is not None and self.high is not None:
            return narrowed(problem, self.low, self.high, self.allowed)
        return problem if self.allowed is None else with_allowed(problem, self.allowed)


UNCHANGED = Variant()


def with_allowed(problem: Problem, allowed: np.ndarray) -> Problem | None:
    """The problem on those of its cells that `allowed` keeps; None if a feature has none left."""
    allowed = allowed & problem.allowed
    if not has_inputs(problem.cells, allowed):
        return None
    return problem if np.array_equal(allowed, problem.allowed) else restrict(problem, allowed)


def narrowed(
    problem: Problem, low: np.ndarray, high: np.ndarray, allowed: np.ndarray | None = None
) -> Problem | None:
    """The problem with each feature's numbers kept within [low, high], and its cells clipped.

    The ends must be whole for an integer feature. A missing cell is no number, so only `allowed`
    rules it out.
    """
    cells, feature = problem.cells, cell_features(problem.cells)
    low, high = np.maximum(cells.low, low[feature]), np.minimum(cells.high, high[feature])
    is_kept = ~(low > high) if allowed is None else ~(low > high) & allowed
    low, high = np.where(is_kept, low, cells.low), np.where(is_kept, high, cells.high)
    return with_ends(problem, low, high, is_kept)


def with_ends(
    problem: Problem, low: np.ndarray, high: np.ndarray, allowed: np.ndarray
) -> Problem | None:
    """`with_allowed`, and each cell with these ends in place of its own."""
    cells = problem.cells._replace(low=low, high=high)
    return with_allowed(problem._replace(cells=cells), allowed)


def with_rows(
    problem: Problem,
    constant: np.ndarray,
    *,
    weights: np.ndarray | None = None,
    slope: np.ndarray | None = None,
    offset: np.ndarray | None = None,
) -> Problem:
    """The problem with more constraints after its own. What is not given is 0."""
    weights, slope, offset = (
        np.zeros((len(constant), own.shape[1])) if more is None else more
        for own, more in zip(problem.rows[1:4], (weights, slope, offset), strict=True)
    )
    return problem._replace(rows=appended(problem.rows, Rows(constant, weights, slope, offset)))


def with_features(problem: Problem, cells: Cells, allowed: np.ndarray) -> Problem:
    """The problem with more features after its own, on which nothing depends yet."""
    own, rows = problem.cells, problem.rows
    start = np.append(own.start, own.start[-1] + cells.start[1:]).astype(np.int32)
    joined = Cells(start, *map(np.append, own[1:], cells[1:]))
    zeros = np.zeros((len(rows.constant), len(allowed)))
    rows = rows._replace(
        slope=np.hstack((rows.slope, zeros)), offset=np.hstack((rows.offset, zeros))
    )
    return problem._replace(cells=joined, allowed=np.append(problem.allowed, allowed), rows=rows)


def with_trees(problem: Problem, forest: Forest, weights: np.ndarray) -> Problem:
    """The problem with more trees and scores, whose `weights` have the shape (rows, scores)."""
    rows = problem.rows._replace(weights=np.hstack((problem.rows.weights, weights)))
    return problem._replace(forest=concatenated([problem.forest, forest]), rows=rows)


def concatenated(forests: Sequence[Forest]) -> Forest:
    """Forests over the same splits as one, in which each keeps scores of its own."""
    if len(forests) == 1:
        return forests[0]
    empty = np.empty(0, np.int32)
    pieces = [Forest(np.zeros(1, np.int32), empty, empty, np.empty(0), empty, np.empty(0))]
    nodes = scores = 0
    for forest in forests:
        right = np.where(forest.right < 0, forest.right, forest.right + nodes)
        root, score = forest.root[1:] + nodes, forest.score + scores
        pieces.append(forest._replace(root=root, right=right, score=score))
        nodes, scores = nodes + len(right), scores + len(forest.base)
    return Forest(*(np.concatenate(field) for field in zip(*pieces, strict=True)))


def splits_from_runs(
    feature: np.ndarray, split: np.ndarray, first: np.ndarray, end: np.ndarray
) -> Splits:
    """Splits from runs that rise within each `split`, of which some may be empty or touch."""
    is_run = first < end
    split, first, end = split[is_run], first[is_run], end[is_run]
    is_break = np.ones(len(split) + 1, bool)
    is_break[1:-1] = (split[1:] != split[:-1]) | (first[1:] != end[:-1])
    start = split[is_break[:-1]].searchsorted(np.arange(len(feature) + 1))
    fields = feature, start, first[is_break[:-1]], end[is_break[1:]]
    return Splits(*(field.astype(np.int32) for field in fields))
