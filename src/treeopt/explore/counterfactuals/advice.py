"""The public functions, and their frames."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from treeopt.core.arguments import as_count
from treeopt.core.progress import Progress
from treeopt.core.run import Status
from treeopt.errors import InputError
from treeopt.explore.chunks.pool import Pool
from treeopt.explore.counterfactuals.question import Question, Wishes
from treeopt.explore.counterfactuals.worker import Worker
from treeopt.explore.frames import answer_frame, input_labels
from treeopt.explore.series import Series
from treeopt.explore.table import CODES, AnswerTable, differs
from treeopt.model.table import Table
from treeopt.solve.options import Options

MAX_FURTHER_ENTRIES = 100_000_000  # rows times features times the answers after a row's first

_ABOUT = ["distance", "bound", "status"]
_LISTED = ["row", "feature", "from", "to"]


def counterfactuals(
    model: Any,
    rows: Any,
    target: Any = None,
    *,
    norm: float | str = 1,
    weights: Mapping[Any, float] | None = None,
    immutable: Iterable[Any] = (),
    increase: Iterable[Any] = (),
    decrease: Iterable[Any] = (),
    k: int = 1,
    n_jobs: int | None = None,
    time_limit_each: float | None = None,
    prefix: str = "",
    **options: Unpack[Options],
) -> pd.DataFrame:
    """For each row of a table, find the nearest input at which a model reaches a target.

    Parameters
    ----------
    model : fitted model or Ensemble
    rows : table
        With all the model's columns. Others are ignored.
    target : label or list of constraints, optional
        The class that the model must predict, or constraints such as
        ``[prediction(model) >= 0.8]``. By default, any class but the row's own.
    norm : {0, 1, 2, "inf"}, default=1
        0 counts the changes. The others measure them as `distance` does.
    weights : dict, optional
        ``{feature: factor}`` on its change; the other features have factor 1.
    immutable, increase, decrease : list, optional
        The features that cannot change, that may only rise, and that may only fall. A category
        rises and falls in its order, if it has one in `data`.
    k : int, default=1
        The most answers for a row. Each is the nearest that does not change all the features of an
        earlier one.
    n_jobs, time_limit_each, prefix
        As in `optimize_many`.
    **options
        Those of `optimize`. `data`, `bounds`, `integer` and `step` limit the values that change:
        a row's own values are always allowed. `fixed` and `constraints` hold for every answer.
        A `tolerance` that is given alone covers every number that is not immutable or fixed.

    Returns
    -------
    DataFrame
        With the index of `rows`, and the columns ``distance``, ``bound``, ``status`` and one for
        each feature. No answer is nearer than ``bound``. A row with no answer has missing values,
        and the status ``"infeasible"`` or that of the limit which came first. With ``k > 1`` the
        index gets a further level, ``rank``, and a row has as many entries as answers, or one.

    Raises
    ------
    Interrupted
        On Ctrl-C. Its `result` is the frame, with the rows that were finished.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> tree = DecisionTreeClassifier().fit([[10], [20]], ["no", "yes"])
    >>> counterfactuals(tree, [[12], [30]], "yes", step=1)["distance"].tolist()
    [4.0, 0.0]
    """
    series, k = Series(options, time_limit_each), as_count(k, "k")
    wishes, table = Wishes(norm, weights, immutable, increase, decrease), None
    with series.working():
        given = Table(rows, "rows")
        question = Question(model, given, target, wishes, series.arguments)
        # A name that clashes with a column is refused now, and not after all the solving.
        input_labels(question.space.names, _ABOUT, prefix)
        if given.n_rows * (k - 1) * len(question.space.names) > MAX_FURTHER_ENTRIES:
            raise InputError(
                f"k={k:,} is too many for {given.n_rows:,} rows: their further answers may hold at "
                f"most {MAX_FURTHER_ENTRIES:,} values. Lower `k`, or pass fewer rows at a time."
            )
        pool = Pool(series, question, n_jobs, options.get("threads"))
        run = pool.run if pool.n_jobs == 1 else replace(pool.run, progress=Progress(False))
        worker = Worker(question, series.solver, k, run, series.each)
        table = AnswerTable.blank((given.n_rows, k), len(question.space.names))
        places = np.flatnonzero(question.has_target()[question.order])
        table.status[places] = CODES[Status.INFEASIBLE]  # There is no further answer.
        table.put((places, 0), (CODES[Status.OPTIMAL], 0, 0, question.encoded(places)[:, :-1]))
        pool.fill(table, worker, in_batches=series.each > 0)
    if table is None:
        return series.finish(None)
    table.close(series.stop_reason, -1.0)
    table, index = table.at(question.order.argsort()), _index(rows, given)
    return series.finish(_frame(question, given, index, table, prefix))


def what_changes(rows: Any, advice: pd.DataFrame, *, prefix: str = "") -> pd.DataFrame:
    """List only what some counterfactuals change, from and to.

    Parameters
    ----------
    rows : table
        Those that `counterfactuals` was given.
    advice : DataFrame
        Its result, or some rows of that.
    prefix : str, default=""
        The one that it was given.

    Returns
    -------
    DataFrame
        With the columns ``feature``, ``from`` and ``to``, and a row for each change, under the
        index of its answer.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> tree = DecisionTreeClassifier().fit([[1, 10], [1, 20]], ["no", "yes"])
    >>> what_changes([[1, 12]], counterfactuals(tree, [[1, 12]], "yes", step=1))
      feature from    to
    0       1   12  16.0
    """
    if not isinstance(advice, pd.DataFrame) or list(advice.columns[:3]) != _ABOUT:
        raise InputError("`advice` must be the frame that treeopt.counterfactuals returned.")
    table, labels = Table(rows, "rows"), advice.columns[3:].tolist()
    names = [str(label).removeprefix(prefix) for label in labels] if prefix else labels
    if prefix and all(name.isdecimal() for name in names):
        names = list(map(int, names))
    if table.names is None:  # The columns that a pipeline computes, and helpers, come last.
        names = names[: table.width]
    positions = table.locate(names, partial=True)
    owners = _owners(_index(rows, table), advice.index)
    has_answer, changes = advice["distance"].notna().to_numpy(), []
    for column in np.flatnonzero(positions >= 0).tolist():
        before = pd.Series(np.asarray(table.column(positions[column]), object)[owners])
        after = pd.Series(np.asarray(advice.iloc[:, 3 + column], object))
        for row in np.flatnonzero(has_answer & _visibly_differs(before, after)).tolist():
            changes.append((row, names[column], before[row], after[row]))
    listed = pd.DataFrame(
        sorted(changes, key=lambda change: change[0]), columns=_LISTED, dtype=object
    )
    return listed.drop(columns="row").set_axis(advice.index[listed["row"].to_numpy(int)])


def _index(rows: Any, table: Table) -> pd.Index:
    if isinstance(rows, pd.Series) and rows.name is not None:
        return pd.Index([rows.name])
    return rows.index if isinstance(rows, pd.DataFrame) else pd.RangeIndex(table.n_rows)


def _owners(rows: pd.Index, answers: pd.Index) -> np.ndarray:
    """The position of each answer's row."""
    is_ranked = answers.nlevels > rows.nlevels
    own = answers.droplevel(-1) if is_ranked else answers
    is_first = answers.get_level_values(-1) == 0 if is_ranked else np.ones(len(own), bool)
    if own[is_first].equals(rows) and not rows.is_unique:
        return is_first.cumsum() - 1
    if not rows.is_unique or (owners := rows.get_indexer(own)).min(initial=0) < 0:
        raise InputError(
            "The index of `advice` does not say which of `rows` each answer is for. Pass the rows "
            "that counterfactuals was given and, if their index has repeats, all of its result."
        )
    return owners


def _visibly_differs(before: pd.Series, after: pd.Series) -> np.ndarray:
    """Which values differ, other than by being stored as float32."""
    is_missing, becomes_missing = before.isna().to_numpy(), after.isna().to_numpy()
    is_same = before.mask(is_missing, 0).to_numpy() == after.mask(becomes_missing, 0).to_numpy()
    old, new = (pd.to_numeric(side, errors="coerce").astype(float) for side in (before, after))
    with np.errstate(over="ignore"):
        is_same |= ((old.to_numpy(np.float32) == new) & (old % 1 != 0)).to_numpy()
    return (is_missing != becomes_missing) | ~is_same


def _frame(
    question: Question, given: Table, index: pd.Index, table: AnswerTable, prefix: str
) -> pd.DataFrame:
    is_listed = np.ones(table.status.shape, bool)
    is_listed[:, 1:] = ~np.isnan(table.value[:, :-1]) & (
        table.status[:, 1:] != CODES[Status.INFEASIBLE]
    )
    row, rank = is_listed.nonzero()
    table, features = table.at((row, rank)), question.space.features
    x, has_answer, kinds = table.x, ~np.isnan(table.value), question.domain.kinds
    for column, feature in enumerate(features):
        if feature.hole:  # The model takes a number in place of a missing value.
            x[has_answer & np.isnan(x[:, column]), column] = feature.sentinel or 0.0
    # A row's own value may be a fraction where a value that changes must be whole.
    numbers, count = np.nan_to_num(x), len(features)
    integer = kinds.integer[:count] & (numbers % 1 == 0).all(axis=0)
    boolean = kinds.boolean[:count] & ((numbers == 0) | (numbers == 1)).all(axis=0)
    table.bound.clip(0.0, out=table.bound)
    about = dict(zip(_ABOUT, table.columns().values(), strict=True))
    frame = answer_frame(
        about, features, kinds._replace(integer=integer, boolean=boolean), x, prefix
    )
    for column, feature in enumerate(features):
        if not feature.dropped:
            continue
        if not differs(question.values[row, column], x[:, column])[has_answer].any():
            own = pd.Series(given.column(question.positions[column])).iloc[row]
            frame.isetitem(len(about) + column, own.reset_index(drop=True).where(has_answer))
    frame.index = index[row]
    if is_listed.size > given.n_rows:
        frame = frame.set_index(pd.Index(rank, name="rank"), append=True)
    return frame
