"""One decision for each of many contexts."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Unpack

import pandas as pd

from treeopt.core.run import Status
from treeopt.explore.allocate.tabulated import tabulated
from treeopt.explore.chunks.contexts import Contexts
from treeopt.explore.chunks.pool import Pool
from treeopt.explore.chunks.worker import Worker
from treeopt.explore.series import Series
from treeopt.explore.table import CODES, AnswerTable
from treeopt.solve.options import Options
from treeopt.solve.task import read_statement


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

    A row gets the value of ``optimize(objective, fixed=row)``, and its inputs unless several tie.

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
        On Ctrl-C. Its `result` is the frame, with the rows that were finished. With `n_jobs`, it
        lacks those of the chunk that each worker was solving.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> tree = DecisionTreeRegressor().fit([[0, 0], [0, 1], [1, 0], [1, 1]], [1, 2, 4, 3])
    >>> optimize_many(tree, [[0], [1]], columns=[0])["value"].tolist()
    [2.0, 4.0]
    """
    series, table = Series(options, time_limit_each), None
    with series.working():
        read = partial(read_statement, objective, sense, **series.arguments)
        rows = Contexts(contexts, columns, prefix, read)
        table = AnswerTable.blank(rows.n_rows, len(rows.decided))
        if rows.task.problem is None:
            table.status[:] = CODES[Status.INFEASIBLE]
        else:
            pool = Pool(series, rows, n_jobs, options.get("threads"))
            prepared = tabulated(series.prepare(rows.task), rows)
            worker = Worker(prepared, rows.held, pool.run, series.each)
            pool.fill(table, worker, in_batches=series.each > 0)
    if table is None:
        return series.finish(None)
    table.close(series.stop_reason, rows.task.objective.sign)
    return series.finish(rows.frame(table))
