"""What the rows answer when asked for their pieces. The work goes through joblib."""

import math
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from treeopt.core.run import Status
from treeopt.errors import InfeasibleError, InputError
from treeopt.explore.allocate.listing import Lister
from treeopt.explore.allocate.pieces import Pieces
from treeopt.explore.allocate.rows import RowProblem
from treeopt.explore.allocate.table import CellTable
from treeopt.explore.chunks.contexts import Contexts
from treeopt.explore.chunks.pool import Broadcast, Method, Pool
from treeopt.explore.chunks.worker import Worker
from treeopt.explore.series import Batches, Series, Stopped
from treeopt.explore.table import CODES, PENDING, STATUSES, AnswerTable
from treeopt.model.labels import listing
from treeopt.problem.cells import locate

MOST_ENTRIES = 10_000  # in one row's table; beyond this, solving it many times is quicker
_ALL_ENTRIES, _TABLE_BYTES = 100_000_000, 400e6
_LISTING_CHUNK = 16


class Offers:
    """The rows' pieces so far: `known`. With a table, they are all there from the start."""

    known: Pieces

    def __init__(self, series: Series, rows: RowProblem, contexts: Contexts, pool: Pool) -> None:
        self._series, self._rows, self._contexts, self._pool = series, rows, contexts, pool
        self._every = np.arange(contexts.n_rows, dtype=np.int32)
        self._has_answers = False
        self.is_table = self._fill_table()

    def best(self, weights: np.ndarray) -> tuple[Pieces, float]:
        """Each row's best corner under some weights, and how much more is not ruled out in all."""
        if self.is_table:
            return self.known.best_corners(weights), 0.0
        rows, series, count = self._rows, self._series, len(self._every)
        if series.is_stopped:
            raise Stopped
        table = AnswerTable.blank(count, len(rows.decided))
        worker = Worker(series.prepare(rows.priced(weights)), rows.held, self._pool.run, math.inf)
        self._pool.fill(table, worker)
        self._refuse_rows(table.status == CODES[Status.INFEASIBLE])
        for code in np.unique(table.status).tolist():
            series.note(Status.TIME_LIMIT if code == PENDING else STATUSES[code])
        if np.isnan(table.value).any():
            raise Stopped
        parts = []
        for batch in Batches(len(rows.problem.allowed)).of(count):
            x = rows.completed(self._contexts.encoded(batch), table.x[batch])
            parts.append(rows.points(self._every[batch], x))
        best = Pieces.joined(parts)
        self._add(best)
        return best, float((table.bound - table.value).sum())

    def widened(self) -> Pieces:
        """The rows' answers so far, and the boxes around them that are finite."""
        rows, parts = self._rows, [self.known.with_formulas(len(self._rows.formulas))]
        for batch in Batches(len(rows.problem.allowed)).of(len(self.known.row)):
            if self._series.is_stopped:
                raise Stopped
            row, varying = self.known.row[batch], self.known.x[batch]
            x = rows.inputs(self._contexts.encoded(row), varying)
            boxes = rows.in_cells(row, rows.located(x))
            parts.append(boxes.at(np.isfinite(np.hstack((boxes.span, boxes.value))).all(axis=1)))
        return Pieces.joined(parts)

    def near_best(
        self, weights: np.ndarray, reach: float, most_solves: int
    ) -> tuple[Pieces, float]:
        """The known pieces with those that lose at most `reach`, and the reach that was covered."""
        rows, series = self._rows, self._series
        sizes = np.abs(self.known.value).mean(axis=0)
        lister = Lister(rows, series.solver, self._pool.run, weights, sizes)
        method = partial(Lister.pieces, reach=reach, most_solves=most_solves)
        known = self.known.with_formulas(len(rows.formulas))
        parts, example = [known.at(slice(0))], self._examples()
        for listed in self._ask(lister, method, np.unique(example), _LISTING_CHUNK):
            if listed.status == Status.INTERRUPTED:
                raise KeyboardInterrupt
            series.note(listed.status)
            parts += listed.pieces
            reach = min(reach, listed.reach)
        return Pieces.joined([known, self._bounded(Pieces.joined(parts)).copied(example)]), reach

    def _examples(self) -> np.ndarray:
        """For each row, the first that has the same problem."""
        rows, values = self._rows, self._contexts.encoded(self._every)
        cell = locate(rows.problem.cells, rows.held, values)
        keys = np.where(np.isin(rows.held, rows.named), np.nan_to_num(values, nan=np.inf), cell)
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True, axis=0)
        return first[inverse.ravel()]

    def _add(self, points: Pieces) -> None:
        known, self._has_answers = self.known if self._has_answers else points, True
        is_same = (known.value == points.value[known.row]).all(axis=1)
        self.known = Pieces.joined([known.at(~is_same), points])

    def _fill_table(self) -> bool:
        count, parts, size = len(self._every), [], 0
        if (table := CellTable.of(self._rows, min(MOST_ENTRIES, _ALL_ENTRIES / count))) is None:
            return False
        n_chunks = math.ceil(count / table.chunk_size)
        with closing(self._ask(table, CellTable.pieces, self._every, table.chunk_size)) as answers:
            for pieces in answers:
                if pieces is None:
                    return False
                parts.append(self._bounded(pieces))
                size += pieces.nbytes
                if size * max(n_chunks / len(parts), 1) > _TABLE_BYTES:
                    return False
        self.known = Pieces.joined(parts)
        self._refuse_rows(np.bincount(self.known.row, minlength=len(self._every)) == 0)
        return True

    def _ask(
        self, worker: Any, method: Method, rows: np.ndarray, size: int
    ) -> Generator[Any, None, None]:
        series, done, count = self._series, 0, len(rows)
        with closing(self._pool.map(Broadcast(worker), method, rows, size)) as arrivals:
            for row, answer in arrivals:
                yield answer
                done += len(row)
                series.show(done / count, f"{done:,} of {count:,} rows")
        if done < count:
            raise Stopped

    def _bounded(self, pieces: Pieces) -> Pieces:
        for column in np.flatnonzero(np.isinf(pieces.far).any(axis=0))[:1]:
            name = self._rows.layout.space.names[self._rows.moving[column]]
            raise InputError(
                f"allocate needs finite bounds on {name!r} in each row. Pass `data`, or "
                f"bounds={{{name!r}: (low, high)}}."
            )
        for label in self._contexts.index[
            pieces.row[~np.isfinite(pieces.value).all(axis=1)][:1]
        ].tolist():
            raise InputError(
                f"In the row {label!r} of `contexts`, the objective or a total is not finite for "
                "some inputs. Rule those out with `bounds`."
            )
        return pieces

    def _refuse_rows(self, is_infeasible: np.ndarray) -> None:
        if not is_infeasible.any():
            return
        rows, labels = self._rows, self._contexts.index[is_infeasible].tolist()
        criteria = rows.formulas[: len(rows.criteria)]
        numbers = [part for own in criteria for part in own.flat_parts() if isinstance(part, int)]
        is_missing = np.isnan(self._contexts.encoded(self._every[is_infeasible]))
        for row, column in np.argwhere(is_missing & np.isin(rows.held, numbers))[:1]:
            raise InputError(
                f"The row {labels[row]!r} of `contexts` has no value for "
                f"{rows.layout.name_of(rows.held[column])!r}, which the objective or a total "
                "needs. Fill it in, or drop the row."
            )
        subject = f"row {labels[0]!r}" if len(labels) == 1 else f"rows {listing(labels)}"
        raise InfeasibleError(
            f"No input meets the bounds and constraints in the {subject} of `contexts`, whatever "
            "the totals. Drop what cannot be served, or loosen the constraints of each row. "
            "treeopt.optimize with fixed=row names those that conflict."
        )
