"""Reading the contexts, and the limits under which one problem covers them all."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from treeopt.compiler.domain import Limits
from treeopt.compiler.layout import Layout
from treeopt.compiler.space import Space
from treeopt.compiler.values import by_index
from treeopt.core.arguments import as_names
from treeopt.errors import InputError
from treeopt.explore.frames import answer_frame, input_labels
from treeopt.explore.table import COLUMNS, AnswerTable
from treeopt.model.labels import listing
from treeopt.model.table import Table
from treeopt.problem.cells import locate
from treeopt.solve.task import Statement

_BLOCK = 1 << 16  # entries checked at a time


class Contexts:
    """The user's table, as encoded values, and the task that its rows share.

    Attributes
    ----------
    held, decided : ndarray
        The features that the table holds, and the others.
    index : pandas.Index
        The rows' labels.
    task : Task
        It admits every row as it is, unless the user's own limits rule the row out.
    """

    def __init__(
        self,
        contexts: Any,
        columns: Sequence[Hashable] | None,
        prefix: str,
        read: Callable[..., Statement],
    ) -> None:
        """`read` is `read_statement`, with all its arguments but `held`."""
        table = Table(contexts, "contexts")
        names = table.names if columns is None else as_names(columns)
        statement = read(held=(table, names))
        space, self.objective = statement.space, statement.expression
        keys = _column_keys(table, names, space)
        found = {position: space.find(key) for position, key in enumerate(keys)}
        used = {position: index for position, index in found.items() if index is not None}
        _check_columns(keys, used, space)
        self.held = np.array(list(used.values()), np.intp)
        self.decided = np.setdiff1d(np.arange(len(space.names)), self.held)
        self.n_rows, self._space, self._prefix = table.n_rows, space, prefix
        self.index = (
            contexts.index if isinstance(contexts, pd.DataFrame) else pd.RangeIndex(table.n_rows)
        )
        self._columns = space.read_values(table, self.held, np.array(list(used)))
        self.task = statement._replace(limits=self._opened(statement.limits)).task()
        self._check(self.task.layout, statement.limits)
        # A name that clashes with a column is refused now, and not after all the solving.
        input_labels((space.names[index] for index in self.decided), COLUMNS, prefix)

    def encoded(self, rows: Any) -> np.ndarray:
        """Some rows, encoded as `fixed` would be: shape (rows, held features)."""
        return self._space.encode_numbers(self.held, self._columns.dense(rows=rows))

    def frame(self, answers: AnswerTable) -> pd.DataFrame:
        """The answers, which hold the decided features, under the rows' labels."""
        features, kinds = self._space.features, self.task.layout.kinds
        about, x = answers.columns(), answers.x
        return answer_frame(about, features, kinds, x, self._prefix, self.decided).set_axis(
            self.index
        )

    def _opened(self, limits: Limits) -> Limits:
        space, missing = self._space, []
        for index in set(self.held.tolist()) & by_index(space, limits.fixed, "fixed").keys():
            raise InputError(
                f"{space.names[index]!r} is both in `fixed` and a column of `contexts`. "
                "Drop it from one of them."
            )
        bounds = by_index(space, limits.bounds, "bounds")
        steps = by_index(space, limits.step, "step")
        for index, (low, high) in zip(self.held.tolist(), self._extent().T.tolist(), strict=True):
            feature, bound = space.features[index], bounds.get(index)
            if bound is None:
                bounds[index] = set(feature.categories or ()) or (low, high)
                missing += [feature.name] * feature.accepts_missing
            elif isinstance(bound, tuple | list) and len(bound) == 2 and not feature.categories:
                bounds[index] = _filled(bound, low, high)
            if feature.categories is None:
                steps.setdefault(index, 0.0)
        return limits._replace(
            bounds={space.names[index]: bound for index, bound in bounds.items()},
            step={space.names[index]: step for index, step in steps.items()},
            allow_missing=(*limits.allow_missing, *missing),
        )

    def _check(self, layout: Layout, limits: Limits) -> None:
        """Refuse a value that no bound of the user's rules out, but that a feature cannot take."""
        kinds, held = layout.kinds, self.held
        is_open = ~np.isin(held, list(by_index(self._space, limits.bounds, "bounds")))
        for start, values in self._blocks():
            is_off_step = kinds.has_step[held] & (kinds.nearest(held, values) != values)
            is_off_step &= ~np.isnan(values)
            is_wrong = is_off_step | ((locate(layout.cells, held, values) < 0) & is_open)
            for row, column in np.argwhere(is_wrong)[:1]:
                index, value = held[column], float(values[row, column])
                cause = "The model's predict does not accept that."
                if kinds.integer[index] and value % 1 > 0:
                    cause = (
                        "That feature must be a whole number. An integer column of `data` counts "
                        "as `integer`; cast it to float to lift that."
                    )
                elif is_off_step[row, column]:
                    cause = "That is no multiple of its `step`."
                raise InputError(
                    f"The row at position {start + row:,} of `contexts` has {value} for "
                    f"{self._space.names[index]!r}. {cause}"
                )

    def _blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        step = max(_BLOCK // len(self.held), 1)
        for start in range(0, self.n_rows, step):
            yield start, self.encoded(slice(start, start + step))

    def _extent(self) -> np.ndarray:
        """Bounds that take in the contexts and `data`, shape (2, held features).

        A solver needs finite bounds on a feature whose value enters an expression.
        """
        low, high = np.array(self._space.extent[:, self.held])
        low[np.isinf(low)], high[np.isinf(high)] = np.inf, -np.inf
        for _, values in self._blocks():
            is_number = np.isfinite(values)
            low = np.minimum(low, values.min(axis=0, where=is_number, initial=np.inf))
            high = np.maximum(high, values.max(axis=0, where=is_number, initial=-np.inf))
        return np.where(low <= high, [low, high], [[-np.inf], [np.inf]])


def _filled(bound: Sequence[Any], low: float, high: float) -> tuple[Any, Any]:
    """The user's pair, with ends of the extent for those that are None, or are infinite."""
    least, most = bound
    if least is None or least == -math.inf:
        least = low if not isinstance(most, Real) or low < float(most) else -math.inf
    if most is None or most == math.inf:
        most = high if not isinstance(least, Real) or float(least) < high else math.inf
    return least, most


def _column_keys(table: Table, keys: Sequence[Hashable] | None, space: Space) -> Sequence[Hashable]:
    if keys is None and table.width != len(space.names):
        raise InputError(
            f"`contexts` has {table.width} columns without names, and the problem has "
            f"{len(space.names)} features. Say which they are with columns=[...]."
        )
    if keys is not None and len(keys) != table.width:
        raise InputError(f"`columns` has {len(keys)} names, but `contexts` {table.width} columns.")
    return space.names if keys is None else keys


def _check_columns(keys: Sequence[Hashable], used: dict[int, int], space: Space) -> None:
    if not used:
        raise InputError(
            f"No column of `contexts` is a feature. Its columns are {listing(keys)}, and the "
            f"features are {listing(space.names)}."
        )
    if len(used) < len(keys) and list(keys) == list(range(len(keys))):
        raise InputError(
            f"`contexts` has {len(keys)} numbered columns, and the problem has only "
            f"{len(space.names)} features. Pass just their columns, or name them in `columns`."
        )
    held: set[int] = set()
    for index in used.values():
        if index in held:
            raise InputError(f"`contexts` has several columns for {space.names[index]!r}.")
        held.add(index)
    # Other columns are ignored, so a near miss would quietly turn a context into a decision.
    decided = {_folded(name): name for i, name in enumerate(space.names) if i not in held}
    for position, key in enumerate(keys):
        if position not in used and _folded(key) in decided:
            raise InputError(
                f"Is the column {key!r} of `contexts` meant to be the feature "
                f"{decided[_folded(key)]!r}? Rename it if so, and drop it if not."
            )


def _folded(name: Hashable) -> str:
    return str(name).strip().casefold()
