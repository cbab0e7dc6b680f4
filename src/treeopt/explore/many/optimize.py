"""One decision for each of many contexts."""

import math
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Unpack

import joblib
import numpy as np
import pandas as pd

from treeopt.core.arguments import as_limit, as_names
from treeopt.core.run import Run, Status
from treeopt.explore.frames import answer_frame, input_labels
from treeopt.explore.many.contexts import Contexts
from treeopt.explore.many.parallel import Broadcast, Method, solve_chunks
from treeopt.explore.many.worker import Chunk, Worker
from treeopt.explore.series import Series
from treeopt.explore.table import CODES, AnswerTable
from treeopt.model.table import Table
from treeopt.solve.options import Options
from treeopt.solve.task import read_statement

_SINGLE_CHUNK = 16  # the most rows in a chunk that is solved row by row
_CHUNKS_PER_JOB = 4


def optimize_many(
    objective: Any,
    contexts: Any,
    sense: str | None = None,
    *,
    columns: Sequence[Hashable] | None = None,
    n_jobs: int | None = None,
    time_limit_each: float | None = None,
    prefix: str = "",
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Optimize once for each row of a table: the row fixes its columns, and the rest is decided.

    Parameters
    ----------
    objective : fitted model, Ensemble or expression
    contexts : table
        Each row acts as `fixed`, so NaN fixes a feature as missing. Columns that the problem does
        not use are ignored.
    sense : {"max", "min"}, optional
        By default "max", but a distance needs it spelled out.
    columns : list, optional
        The feature that each column holds, for a table without names.
    n_jobs : int, optional
        Worker processes, as in joblib: -1 for one on each core, and by default what
        ``joblib.parallel_config`` says, or else none. Workers solve with one thread each, unless
        `threads` is given.
    time_limit_each : float, optional
        Seconds for one row, whereas `time_limit` covers them all.
    prefix : str, default=""
        Text to put before the names of the chosen inputs.
    **options
        Those of `optimize`.

    Returns
    -------
    DataFrame
        With the index of `contexts`, and the columns ``value``, ``bound``, ``status`` and one for
        each feature that `contexts` does not hold. A row with no answer has missing values, and
        the status ``"infeasible"`` or that of the limit which came first.

    Raises
    ------
    Interrupted
        On Ctrl-C. Its `result` is the frame, with the rows that were finished.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> tree = DecisionTreeRegressor().fit([[0, 0], [0, 1], [1, 0], [1, 1]], [1, 2, 4, 3])
    >>> optimize_many(tree, [[0], [1]], columns=[0])["value"].tolist()
    [2.0, 4.0]
    """
    series = Series(options)
    each = math.inf if time_limit_each is None else as_limit(time_limit_each, "time_limit_each")
    frame = table = None
    with series.working():
        given = Table(contexts, "contexts")
        keys = given.names if columns is None else as_names(columns)
        statement = read_statement(objective, sense, **series.arguments, held=(given, keys))
        read, names = Contexts(given, keys, statement.space), statement.space.names
        task = statement._replace(limits=read.opened(statement.limits)).task()
        read.check(task.layout, statement.limits)
        decided = np.setdiff1d(np.arange(len(names)), read.held)
        # A name that clashes with a column is refused now, and not after all the solving.
        input_labels((names[index] for index in decided), AnswerTable.blank(0, 0).columns(), prefix)
        table = AnswerTable.blank(read.n_rows, len(decided))
        if task.problem is None:
            table.status[:] = CODES[Status.INFEASIBLE]
        else:
            n_jobs, run = share_cores(series.run, n_jobs, options.get("threads"))
            worker = Worker(series.prepare(task), read.held, run, each)
            solve_rows(series, read, worker, table, n_jobs, in_batches=each > 0)
    if table is not None:
        stop = Status.INTERRUPTED if series.status == Status.INTERRUPTED else Status.TIME_LIMIT
        table.close(stop, task.objective.sign)
        features, kinds = statement.space.features, task.layout.kinds
        frame = answer_frame(table.columns(), features, kinds, table.x, prefix, decided)
        if isinstance(contexts, pd.DataFrame):
            frame.index = contexts.index
    return series.finish(frame)


class Rows(Protocol):
    def encoded(self, rows: np.ndarray, /) -> np.ndarray:
        """What a worker needs to know of the rows at these positions."""


def share_cores(run: Run, n_jobs: int | None, threads: int | None) -> tuple[int, Run]:
    """The number of workers, and the run for each, given the user's `n_jobs` and `threads`."""
    count = joblib.effective_n_jobs(n_jobs)
    return count, replace(run, threads=1) if count > 1 and threads is None else run


def solve_rows(
    series: Series,
    contexts: Rows,
    worker: Any,
    table: AnswerTable,
    n_jobs: int,
    in_batches: bool = True,
) -> None:
    """Enter the answers of a table's pending rows, until the series is stopped.

    The worker has a `batch_size`, and the two ways to solve a chunk that `Worker` has.
    """
    scheduler = _Scheduler(series, contexts, Broadcast(worker), table, n_jobs)
    # Easy rows go first, so that under a time limit no hard row keeps them waiting.
    if in_batches:
        scheduler.solve(type(worker).solve_in_batches, worker.batch_size)
    scheduler.solve(type(worker).solve_singly, _SINGLE_CHUNK)


class _Scheduler(NamedTuple):
    """Hands out the pending rows of a table in chunks, and enters their answers."""

    series: Series
    contexts: Rows
    broadcast: Broadcast
    table: AnswerTable
    n_jobs: int

    def solve(self, method: Method, chunk_size: int) -> None:
        series, table, count = self.series, self.table, len(self.table.status)
        pending = np.flatnonzero(table.is_pending)
        if not len(pending) or series.is_stopped:
            return
        chunks = cut_chunks(series, self.contexts, pending, chunk_size, self.n_jobs)
        done = count - len(pending)
        with closing(solve_chunks(self.broadcast, method, chunks, self.n_jobs)) as arrivals:
            for rows, part in arrivals:
                table.put(rows, part)
                if (part.status == CODES[Status.INTERRUPTED]).any():
                    raise KeyboardInterrupt
                done += int((~part.is_pending).sum())
                series.show(done / count, f"{done:,} of {count:,} rows")


def cut_chunks(
    series: Series, contexts: Rows, rows: np.ndarray, size: int, n_jobs: int
) -> Iterator[Chunk]:
    """The rows in chunks of at most `size`, until the series is stopped."""
    if n_jobs > 1:
        size = min(size, math.ceil(len(rows) / n_jobs / _CHUNKS_PER_JOB))
    for start in range(0, len(rows), size):
        if series.is_stopped:
            return
        own, seconds = rows[start : start + size], series.run.clock.remaining
        yield Chunk(own, contexts.encoded(own), time.time() + seconds)
