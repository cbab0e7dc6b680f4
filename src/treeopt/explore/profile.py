"""The best reachable value along one feature."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from treeopt.core.clock import Clock
from treeopt.core.run import Status
from treeopt.explore.envelope import Envelope, has_envelope
from treeopt.explore.frames import answer_frame
from treeopt.explore.series import Batches, Series
from treeopt.explore.table import CODES, PENDING, AnswerTable, as_row
from treeopt.plotting.curves import ProfileCells, plot_profile
from treeopt.solve.options import Options
from treeopt.solve.preferred import roundest
from treeopt.solve.prepared import Held, PreparedTask
from treeopt.solve.task import Task, read_statement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# After a stop, checking the points found so far may take these seconds and this share of the time.
_GRACE_SECONDS, _GRACE_SHARE = 0.1, 0.1
# A profile's status is the first of these that any of its cells has.
_LIMITS = (
    Status.INTERRUPTED,
    Status.TIME_LIMIT,
    Status.NODE_LIMIT,
    Status.MEMORY_LIMIT,
    Status.GAP_LIMIT,
    Status.FEASIBLE,
)


class Profile:
    """The best value that can be reached in each cell of one feature.

    A cell is a label, a missing value, or a stretch of numbers that no split divides.

    Attributes
    ----------
    feature : str or int
    sense : {"max", "min"}
    status : str
        ``"optimal"`` if every cell is settled, or else the limit that stopped some.
    is_stepwise : bool
        Whether each cell's value can be reached from anywhere in it. If the feature's own value
        enters the objective or a constraint, the best of a cell is reached at one point only.
    """

    def __init__(self, task: Task, index: int, cells: np.ndarray, table: AnswerTable) -> None:
        assert task.problem is not None
        self.feature: Hashable = task.layout.space.names[index]
        self.sense = task.objective.sense
        met = (limit for limit in _LIMITS if CODES[limit] in table.status)
        self.status = next(met, Status.OPTIMAL)
        self.is_stepwise = not task.problem.rows.slope[:, cells].any()
        self._features, self._kinds = task.layout.space.features, task.layout.kinds
        self._index, self._table = index, table
        self._low, self._high = task.problem.cells.low[cells], task.problem.cells.high[cells]

    def __len__(self) -> int:
        return len(self._low)

    def to_frame(self, prefix: str = "") -> pd.DataFrame:
        """One row per cell: ``low``, ``high``, ``value``, ``bound``, ``status``, the best input.

        Both ends are included; they are NaN for a label or a missing value. `prefix` goes before
        the names of the inputs.
        """
        is_label = self._kinds.categorical[self._index]
        low, high = (end + (np.nan if is_label else 0.0) for end in (self._low, self._high))
        about = {"low": low, "high": high, **self._table.columns()}
        return answer_frame(about, self._features, self._kinds, self._table.x, prefix)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the best value against the feature, on the given or new matplotlib axes."""
        table, labels = self._table, self._features[self._index].categories
        x = table.x[:, self._index]
        cells = ProfileCells(self._low, self._high, x, table.value, table.bound)
        return plot_profile(ax, cells, self.feature, labels, self.sense, self.is_stepwise)

    def __repr__(self) -> str:
        values = pd.Series(self._table.value)
        return (
            f"Profile of {self.feature!r}: {len(self):,} cells, with values from "
            f"{values.min():.7g} to {values.max():.7g} ({self.status})"
        )


def profile(
    objective: Any, feature: Hashable, sense: str | None = None, **options: Unpack[Options]
) -> Profile:
    """Find the best value that can be reached at each value of one feature.

    Unlike a partial dependence, which averages over the other features, a profile chooses them.

    One solve proves up to 64 cells. Each cell takes a solve of its own with a nonlinear term, a
    probability among more than two classes, a `tolerance` or outlying leaves, and in a profile
    that is not stepwise.

    Parameters
    ----------
    objective : fitted model, Ensemble or expression
    feature : str or int
        It runs over all that `data` and `bounds` allow. To profile only some values, list them
        in `bounds`.
    sense : {"max", "min"}, optional
        By default "max", but a distance needs it spelled out.
    **options
        Those of `optimize`. At the time limit, each cell has a bound, and the best value
        found unless there are too many cells to check in time.

    Returns
    -------
    Profile

    Raises
    ------
    Interrupted
        On Ctrl-C. Its `result` is the profile so far.
    """
    series, profiler = Series(options), None
    with series.working():
        statement = read_statement(objective, sense, **series.arguments)
        index = statement.space.index(feature)
        profiler = _Profiler(series, series.prepare(statement.task()), index)
        profiler.solve()
    return series.finish(profiler and profiler.gather())


class _Profiler:
    """Fills a table with a row for each allowed cell of the feature."""

    def __init__(self, series: Series, prepared: PreparedTask, index: int) -> None:
        self._series, self._prepared, self._index = series, prepared, index
        layout, problem = prepared.task.layout, prepared.task.problem
        assert problem is not None
        self._is_own = layout.cell_feature == index
        self._cells = np.flatnonzero(problem.allowed & self._is_own)
        self._table = AnswerTable.blank(len(self._cells), len(layout.space.names))
        low, high = problem.cells.low[self._cells], problem.cells.high[self._cells]
        x = roundest(low, high, problem.cells.integer[index].repeat(len(low)))
        self._examples = np.clip(layout.kinds.nearest(index, x), low, high)  # a value in each cell
        self._envelope: Envelope | None = None

    def solve(self) -> None:
        series, count = self._series, len(self._cells)
        if has_envelope(self._prepared, self._cells):
            self._envelope = Envelope(series, self._prepared, self._index, self._cells)
            for block in self._envelope.prove():
                # A point may meet a limit only by the trees' sum, and not by the model's own.
                for position in self._decode(self._envelope, block):
                    if not series.is_stopped:
                        self._solve_cell(position)
            return
        for position in range(count):
            series.show(position / count, f"{position:,} of {count:,} cells")
            self._solve_cell(position)
            if series.is_stopped:
                return

    def gather(self) -> Profile | None:
        """The profile so far, or the error for having no answer at all."""
        series, table, task = self._series, self._table, self._prepared.task
        if self._envelope is not None:
            self._decode_unfinished(self._envelope)
        table.close(series.status, task.objective.sign)
        if np.isnan(table.value).all():
            if series.status == Status.INTERRUPTED:
                return None
            is_proved = series.status == Status.OPTIMAL
            series.fail(self._prepared, Status.INFEASIBLE if is_proved else series.status)
        # A cell without an answer still says which it is.
        own = table.x[:, self._index]
        own[np.isnan(own)] = self._examples[np.isnan(own)]
        return Profile(task, self._index, self._cells, table)

    def _solve_cell(self, position: int) -> None:
        allowed = ~self._is_own
        allowed[self._cells[position]] = True
        answer = self._series.solve(self._prepared, allowed=allowed)
        self._table.put(position, as_row(answer, slice(self._table.x.shape[1])))

    def _decode(self, envelope: Envelope, positions: np.ndarray) -> np.ndarray:
        """Enter some cells in the table. Those whose points fail the check are returned instead."""
        table, objective = self._table, self._prepared.task.objective
        found = positions[np.isfinite(envelope.value[positions])]
        held = Held(np.array([self._index]), self._examples[found, None])
        answers = self._prepared.decode(envelope.points.at(found), held)
        table.value[found], table.x[found] = answers.value, answers.x[:, : table.x.shape[1]]

        status, value = envelope.status[positions], table.value[positions]
        status[status == PENDING] = CODES[self._series.status]
        table.status[positions], table.bound[positions] = status, value
        unproved = positions[~np.isin(status, (CODES[Status.OPTIMAL], CODES[Status.INFEASIBLE]))]
        further = np.fmax if objective.sign > 0 else np.fmin
        table.bound[unproved] = further(self._bounds(envelope, unproved), table.value[unproved])
        failed = found[~answers.is_done]
        table.status[failed] = PENDING
        return failed

    def _decode_unfinished(self, envelope: Envelope) -> None:
        """After a stop, enter the best points so far. Short of time, a cell gets only its bound."""
        pending = np.flatnonzero(self._table.status == PENDING)
        grace = Clock(_GRACE_SECONDS + _GRACE_SHARE * self._series.run.clock.elapsed)
        for batch in Batches(len(self._is_own)).of(len(pending)):
            self._decode(envelope, pending[batch])
            if grace.expired:
                break
        rest = np.flatnonzero(self._table.status == PENDING)
        self._table.status[rest] = CODES[self._series.status]
        self._table.bound[rest] = self._bounds(envelope, rest)

    def _bounds(self, envelope: Envelope, positions: np.ndarray) -> np.ndarray:
        """In the user's units. Most cells share theirs with others."""
        distinct, index = np.unique(envelope.bound[positions], return_inverse=True)
        return np.array(list(map(self._prepared.task.objective.to_user, distinct)))[index]
