"""Several answers for a row, each of which leaves alone a feature that every nearer one changes.

If the nearest input changes all that an earlier answer does, the problem splits into one part for
each of those features, in which it is frozen. All rows take these steps together, so that their
solves share batches.
"""

import heapq
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treeopt.core.run import Status
from treeopt.explore.counterfactuals.moves import Origins
from treeopt.explore.table import CODES, PENDING, STATUSES, AnswerTable, differs

_LEAST_BATCH = 32  # parts that are solved at a time, however few the rows

_Features = frozenset[int]


class _Part(NamedTuple):
    """The nearest input with some more features frozen."""

    distance: float
    order: int
    bound: float
    status: int
    x: np.ndarray
    frozen: _Features
    changes: _Features


def ranked(
    solve: Callable[[Origins], AnswerTable], origins: Origins, k: int, is_given: np.ndarray
) -> AnswerTable:
    """Up to `k` answers for each row, along a second axis. Those that it lacks are infeasible."""
    if k == 1:
        return solve(origins).at(np.s_[:, None])
    table = AnswerTable.blank((len(origins.values), k), len(is_given))
    rankings = [_Ranking(AnswerTable(*fields)) for fields in zip(*table, strict=True)]
    asked: list[tuple[int, _Features]] = []
    size = max(len(rankings), _LEAST_BATCH)
    while asked := asked or [(i, own) for i, r in enumerate(rankings) for own in r.next_parts()]:
        batch, asked = asked[:size], asked[size:]
        parts = origins.at(np.array([row for row, _ in batch]))
        for is_frozen, (_, frozen) in zip(parts.is_frozen, batch, strict=True):
            is_frozen[list(frozen)] = True
        found = solve(parts)
        is_changed = differs(parts.values, found.x) & is_given
        for (row, frozen), flags, *fields in zip(batch, is_changed, *found, strict=True):
            rankings[row].add(frozen, frozenset(np.flatnonzero(flags).tolist()), *fields)
        if (found.status == CODES[Status.INTERRUPTED]).any():
            table.close(Status.INTERRUPTED, -1.0)
            break
    return table


class _Ranking:
    """One row's answers so far, and the parts that may hold the next."""

    def __init__(self, table: AnswerTable) -> None:
        self._table, self._answers = table, list[_Features]()
        self._parts, self._seen, self._order = list[_Part](), set[_Features](), itertools.count()
        self._limit: int | None = None  # the status of a solve that a limit cut short, or PENDING
        self._bound = np.inf  # of the parts that were given up

    def add(self, frozen: _Features, changes: _Features, *fields: Any) -> None:
        """Take in a part's row of an `AnswerTable`."""
        status, distance, bound, x = fields
        if self._limit != PENDING and (status == PENDING or not STATUSES[status].is_conclusive):
            self._limit = status
        if not np.isnan(distance):
            part = _Part(distance, next(self._order), bound, status, x, frozen, changes)
            heapq.heappush(self._parts, part)
        elif status != CODES[Status.INFEASIBLE]:
            self._bound = min(self._bound, np.nan_to_num(bound))

    def next_parts(self) -> set[_Features]:
        """Enter the answers that need no more solves, and say which parts must be solved next."""
        if not self._seen:
            self._seen.add(frozenset())
            return {frozenset()}
        if self._limit == PENDING:
            return set()
        table, answers = self._table, self._answers
        while self._parts and len(answers) < len(table.status):
            part = self._parts[0]
            repeated = [earlier for earlier in answers if earlier <= part.changes]
            if not repeated:
                self._enter(part)
                continue
            heapq.heappop(self._parts)
            parts = {part.frozen | {index} for index in min(repeated, key=len)} - self._seen
            if parts and self._limit is None:
                self._seen |= parts
                return parts
            if parts:
                self._bound = min(self._bound, part.bound)
        left = np.flatnonzero(table.status == PENDING)
        table.status[left] = CODES[Status.INFEASIBLE]
        if self._bound < np.inf:  # The list may go on, and its next place says so.
            table.put(left[:1], (self._limit, np.nan, self._bound, np.nan))
        return set()

    def _enter(self, part: _Part) -> None:
        bound = min(self._bound, *(other.bound for other in self._parts))
        status = part.status if bound == part.bound else self._limit or CODES[Status.GAP_LIMIT]
        self._table.put(len(self._answers), (status, part.distance, bound, part.x))
        self._answers.append(part.changes)
