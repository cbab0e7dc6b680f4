"""What a result keeps of its problem and its data, in order to print, plot and explain itself."""

import copy
import math
from functools import cached_property, partial
from typing import Any

import numpy as np

from treeopt.compiler.space import Space
from treeopt.expressions.terms import model_names
from treeopt.model.table import Table
from treeopt.problem.cells import finite_extent
from treeopt.solve.conditions import Condition, named_predictions
from treeopt.solve.options import Auto
from treeopt.solve.task import Task
from treeopt.solve.trials import Trials

# The sample of `data` has about this many entries, within these numbers of rows.
_SAMPLE_ENTRIES, _SAMPLE_ROWS = 1 << 17, (128, 1280)
# Evenly spaced rows could fall in step with a pattern in the data, so each is moved a little.
_JITTER = np.random.default_rng(0).random(_SAMPLE_ROWS[1])
_BINS = 30
_OPEN_SHARE = 0.1  # of a feature's axis, for a side that has no end


class Background:
    """The part of a task that its results need. All the results of one task can share it.

    It holds the models, the cells and a sample of `data`, but no trees or rows of the problem.
    Everything else is worked out on first use, so that making one costs next to nothing. A pickle
    keeps only what has been worked out: no model, no cell and no row of `data`.

    Attributes
    ----------
    space : Space
        The features, with the sample as their table. Its `extent` is that of all of `data`.
    n_rows : int
        The rows of `data`; 0 without it.
    layout : Layout
        Without its trees.
    objective : Formula
        With the `sign` at which more is better.
    predictions : dict
        Each prediction in the problem, by its name.
    """

    def __init__(self, task: Task, trials: Trials | None = None) -> None:
        """`trials` has the solver with which to explain a result."""
        layout, problem = task.layout, task.problem
        assert problem is not None
        table = layout.space.table
        self.space, self.n_rows = _with_sample(layout.space), table.n_rows if table else 0
        self.kinds, self.origin = layout.kinds, layout.origin
        self.tolerances = layout.tolerances
        self.is_constrained = bool(task.requirements)
        self.layout, self.trials = layout.without_trees(self.space), trials or Trials(Auto(), 1)
        self.objective, self.sign = task.objective.signed, task.objective.sign
        models = model_names(model for model, _ in layout.space.models)
        self.conditions = [Condition(own, layout.resolver, models) for own in task.constraints]
        self.predictions = named_predictions(layout.resolver, models)
        self._cells, self._allowed = problem.cells, problem.allowed
        self._cell_has_term = problem.rows.slope.any(axis=0) | problem.rows.offset.any(axis=0)

    def sample_inputs(self, x: np.ndarray, most: int) -> np.ndarray:
        """Up to `most` rows of the sample as the problem's inputs, with the pins of `x`."""
        space, tolerances = self.space, self.tolerances
        assert space.table is not None
        every = slice(None, None, math.ceil(space.table.n_rows / most))
        rows = space.observed(np.arange(len(space.features)), every)
        inputs = np.hstack((rows, np.tile(x[len(space.features) :], (len(rows), 1))))
        inputs[:, tolerances.copies] = inputs[:, tolerances.feature]
        return inputs

    @property
    def has_term(self) -> np.ndarray:
        """Whether each feature's own value enters the objective or a constraint."""
        return np.logical_or.reduceat(self._cell_has_term, self._cells.start[:-1])

    @property
    def is_fixed(self) -> np.ndarray:
        """Whether each feature is allowed only one value."""
        cells, allowed = self._cells, self._allowed
        values = allowed * (1 + (cells.low < cells.high))  # 2 stands for many
        return np.add.reduceat(values, cells.start[:-1]) == 1

    @cached_property
    def axes(self) -> np.ndarray:
        """The ends of each feature's axis in a plot, shape (2, features).

        An axis covers the data and the allowed values, and goes a little further on an open side.
        """
        cells, count = self._cells, len(self.space.names)
        ends = np.vstack((finite_extent(cells, self._allowed)[:, :count], self.space.extent))
        ends[np.isinf(ends)] = np.nan
        least, most = np.nan_to_num(np.fmin.reduce(ends)), np.nan_to_num(np.fmax.reduce(ends))
        is_point = most == least
        margin = np.where(is_point, np.maximum(np.abs(most), 1.0), _OPEN_SHARE * (most - least))
        is_open_below = np.isinf(cells.low[cells.start[:count]])
        is_open_above = np.isinf(np.fmax.reduceat(cells.high, cells.start[:-1])[:count])
        least = least - margin * (is_point | is_open_below)
        return np.array([least, most + margin * (is_point | is_open_above)])

    @cached_property
    def histograms(self) -> list[list[int]]:
        """For each feature, the sample's count of each label, or in equal bins along its axis."""
        features, histograms = self.space.features, []
        sample = self.space.observed(np.arange(len(features)))
        for feature, column, (least, most) in zip(features, sample.T, self.axes.T, strict=True):
            column, bins = column[np.isfinite(column)], len(feature.categories or ()) or _BINS
            if feature.categories is None:
                column = np.minimum((column - least) / (most - least) * bins, bins - 1)
            histograms.append(np.bincount(column.astype(np.intp), minlength=bins).tolist())
        return histograms

    @cached_property
    def usual(self) -> np.ndarray:
        """Each feature's median or mode."""
        return self.space.typical(np.arange(len(self.space.names)))

    @cached_property
    def model_space(self) -> Space:
        """A space that can read further models, which take their names and labels from a table."""
        space = copy.copy(self.space)
        if self.n_rows or any(feature.categories for feature in space.features[: space.n_read]):
            space.data = _made_up_data(space, space.width or space.n_read)
        return space

    def __getstate__(self) -> dict[str, Any]:
        space = copy.copy(self.model_space)
        space.models, space._computed_by, space._known = [], [], {}
        if space.table is not None:
            space.table = space.table._replace(values=np.empty((0, space.width)), unknown={})
        kept = ("n_rows", "kinds", "tolerances", "axes", "histograms", "usual")
        return {"space": space, "model_space": space} | {name: getattr(self, name) for name in kept}


def _with_sample(space: Space) -> Space:
    """The space with a copy of some rows of `data`, and no reference to the rest."""
    light = copy.copy(space)
    light.data, light.extent, light._known = None, space.extent, {}
    if (table := space.table) is not None:
        light.table = table._replace(values=space.once("sample", partial(_sample, table.values)))
    return light


def _sample(values: Any) -> Any:
    (least, most), (n_rows, width) = _SAMPLE_ROWS, values.shape
    count = min(max(_SAMPLE_ENTRIES // width, least), most)
    if n_rows <= count:
        return copy.deepcopy(values)
    rows = np.arange(count) * n_rows // count
    rows += (_JITTER[:count] * (n_rows // count)).astype(np.intp)
    is_by_column = isinstance(values, np.ndarray) and values.flags.f_contiguous
    return values.T.take(rows, axis=1).T if is_by_column else values[rows]


def _made_up_data(space: Space, width: int) -> Table:
    """A table with the names, dtypes and labels of the first features, but no real row."""
    import pandas as pd
    from scipy.sparse import csr_array

    features = space.features[:width]
    numbers = np.nan_to_num(space.extent[1, :width], posinf=1.0)
    dtypes: dict[int, Any] = {}
    for _, fitted in space.models:
        form, columns = fitted.ensemble.form, space.columns(fitted).tolist()
        if form.sparse:
            return Table(csr_array(numbers[None]))
        dtypes |= zip(columns, form.dtypes or (), strict=False)
        for column, labels in form.category.items():
            dtypes[columns[column]] = pd.CategoricalDtype(pd.Index(labels, tupleize_cols=False))
    count = max(len(feature.categories or (0,)) for feature in features)
    values: dict[int, Any] = {}
    for index, feature in enumerate(features):
        dtype = dtypes.get(index, object if feature.categories else float)
        if feature.categories is None and isinstance(dtype, np.dtype | type):
            values[index] = np.full(count, numbers[index], dtype)
        else:
            entries = np.resize(np.fromiter(feature.categories or [numbers[index]], object), count)
            values[index] = pd.Series(entries, dtype=object).astype(dtype)
    names = pd.Index(space.names[:width], tupleize_cols=False)
    return Table(pd.DataFrame(values).set_axis(names, axis=1))
