"""The pieces of each row that come close to its best, found by solving parts of its problem.

Each answer is a piece. The part that it came from is then divided so that the piece, and whatever
it beats, is left out.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.formulas import Formula
from treeopt.core.clock import Clock
from treeopt.core.progress import Progress
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import FRONT_RESOLUTION, SUM_ROUNDING
from treeopt.explore.allocate.pieces import Pieces
from treeopt.explore.allocate.rows import RowProblem
from treeopt.explore.chunks.pool import Chunk
from treeopt.problem.solver import Solver
from treeopt.problem.structure import Points
from treeopt.solve.answers import Answer
from treeopt.solve.prepared import Held, PreparedTask

_GROWTH = 10


class Listed(NamedTuple):
    """The pieces of some rows. Every other input is beaten, or loses at least `reach`."""

    pieces: list[Pieces]
    reach: float
    status: Status  # optimal, unless a limit cut some solve short


class _Part(NamedTuple):
    """Some of a row's inputs."""

    allowed: np.ndarray  # (cells,) bool
    ends: np.ndarray  # (2, criteria) the least value of each, and of its negative


class Lister:
    """Lists the pieces that lose at most `reach` against their row's best, under some weights."""

    def __init__(
        self, rows: RowProblem, solver: Solver, run: Run, weights: np.ndarray, sizes: np.ndarray
    ) -> None:
        """`sizes` say how large each criterion is in one row."""
        self._rows, self._solver, self._weights = rows, solver, weights
        self._run = replace(run, progress=Progress(False))
        self._limits = [sign * criterion >= 0 for sign in (1, -1) for criterion in rows.criteria]
        self._resolution = FRONT_RESOLUTION * np.where(sizes > 0, sizes, 1.0)
        self._resolution += list(map(_rounding, rows.formulas, sizes))
        self._prepared: dict[bytes, PreparedTask] = {}

    def pieces(self, chunk: Chunk, reach: float, most_solves: int) -> Listed:
        found: list[Pieces] = []
        run, status = replace(self._run, clock=Clock(chunk.remaining)), Status.OPTIMAL
        for row, values in zip(chunk.rows, chunk.values, strict=True):
            own = self._of_row(Held(self._rows.held, values), run, reach, most_solves)
            found += [piece._replace(row=np.array([row], np.int32)) for piece in own.pieces]
            reach = min(reach, own.reach)  # Listing the others any further would prove no more.
            status = status if own.status == Status.OPTIMAL else own.status
            if status in (Status.TIME_LIMIT, Status.INTERRUPTED):
                return Listed([], 0.0, status)
        return Listed(found and [Pieces.joined(found)], reach, status)

    def _of_row(self, held: Held, run: Run, reach: float, most_solves: int) -> Listed:
        """Solve the most promising part first, so that stopping early leaves a known reach."""
        pieces: list[Pieces] = []
        order, best = itertools.count(), -math.inf
        whole = _Part(self._rows.problem.allowed, np.full((2, len(self._weights)), -np.inf))
        parts = [(-math.inf, -1, whole)]
        for _ in range(most_solves):
            if not parts:
                break
            answer = self._solve(parts[0][2], held, run, best - reach)
            if answer.status not in (Status.OPTIMAL, Status.INFEASIBLE):
                return Listed(pieces, max(best + parts[0][0], 0.0), answer.status)
            part = heapq.heappop(parts)[2]
            if answer.point is None:
                continue
            best = max(best, answer.value)
            piece, inside = self._piece(answer)
            pieces.append(piece)
            for rest in self._without(part, piece, inside):
                heapq.heappush(parts, (-answer.value, next(order), rest))
        return Listed(pieces, min(best + parts[0][0], reach) if parts else reach, Status.OPTIMAL)

    def _solve(self, part: _Part, held: Held, run: Run, least: float) -> Answer:
        ends = part.ends.ravel()
        limits = {self._limits[index]: ends[index] for index in np.flatnonzero(ends > -np.inf)}
        if (key := (ends > -np.inf).tobytes()) not in self._prepared:
            task = self._rows.priced(self._weights, list(limits))
            self._prepared[key] = PreparedTask(task, self._solver)
        prepared = self._prepared[key]
        if least > -math.inf:
            run = replace(run, cutoff=prepared.task.objective.from_user(least))
        return prepared.solve(run, allowed=part.allowed, held=held, limits=limits)

    def _piece(self, answer: Answer) -> tuple[Pieces, np.ndarray]:
        """An answer's piece, and the cells that it stands for."""
        assert answer.point is not None
        assert answer.box is not None
        rows, (cell, x) = self._rows, answer.point
        feature = rows.layout.cell_feature
        is_own = np.arange(len(feature)) == cell[feature]
        is_exact = np.isin(feature, rows.named) | (rows.task.adversaries is not None)
        inside, row = np.where(is_exact, is_own, answer.box.inside), np.zeros(1, np.int32)
        piece, point = rows.in_cells(row, Points(cell[None], x[None])), rows.points(row, x[None])
        count = len(rows.criteria)
        if (piece.tops()[:, :count] <= point.value + SUM_ROUNDING * abs(point.value)).all():
            return point.with_formulas(len(rows.formulas)), inside
        # A limit that holds throughout the box must not keep it from narrowing.
        is_idle = count + np.flatnonzero(piece.bottoms()[0, count:] >= 0)
        piece.slope[0, is_idle] = piece.value[0, is_idle] = piece.error[0, is_idle] = 0.0
        return piece.narrowed(), inside

    def _without(self, part: _Part, piece: Pieces, inside: np.ndarray) -> Iterator[_Part]:
        """Parts that do not overlap, and hold all of `part` that the piece does not account for."""
        if not piece.span.any():
            # A point leaves only what is better in some criterion, which spares most other boxes.
            ends = part.ends.copy()
            for index in reversed(range(len(self._weights))):
                value, better = piece.value[0, index], ends.copy()
                # If an allowance for rounding let the point in below the limit, that must grow.
                step = max(self._resolution[index], _GROWTH * (ends[0, index] - value))
                better[0, index] = value + step
                if better[:, index].sum() <= 0:
                    yield part._replace(ends=better)
                ends[1, index] = max(-value - self._resolution[index], ends[1, index])
            return
        allowed = part.allowed
        for feature in self._rows.varying.tolist():
            is_own = self._rows.layout.cell_feature == feature
            if (allowed & is_own & ~inside).any():
                yield part._replace(allowed=allowed & ~(is_own & inside))
            allowed = allowed & (inside | ~is_own)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prepared": {}}


def _rounding(formula: Formula, size: float) -> float:
    """About how far the models' own arithmetic can move a criterion of this size."""
    return (
        2 * size * max((own.source.fitted.relative_rounding for own in formula.outputs), default=0)
    )
