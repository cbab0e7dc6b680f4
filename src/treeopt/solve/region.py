"""Ranges of the inputs, with one point in them: what results and windows have in common."""

import copy
import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from treeopt.compiler.domain import decoded
from treeopt.compiler.formulas import Evaluator
from treeopt.compiler.resolver import Resolver
from treeopt.compiler.space import Space
from treeopt.core.arguments import as_count, as_names
from treeopt.errors import InputError
from treeopt.expressions.functions import as_expression
from treeopt.model.ranges import Categories, Interval
from treeopt.plotting.ranges import LabelRow, NumberRow, plot_ranges
from treeopt.problem.structure import Points
from treeopt.solve import report
from treeopt.solve.background import Background
from treeopt.solve.box import Box

if TYPE_CHECKING:
    import pandas as pd


class Region:
    """A box of inputs and a point in it, in the user's terms."""

    def __init__(self, background: Background, box: Box, point: Points) -> None:
        count, self._background = len(background.space.features), background
        self._x, self._is_free = point.x.copy(), box.is_free[:count]
        self._ends = np.array(box.number_ends(point.cell))[:, :count]
        self._box = box.cells, box.inside

    @cached_property
    def x(self) -> dict[Hashable, Any]:
        """``{feature: value}``: one tidy input in `ranges` that meets the constraints."""
        space = self._background.space
        values = decoded(space.features, self._background.kinds, self._x)
        return dict(zip(space.names, values, strict=True))

    @cached_property
    def ranges(self) -> dict[Hashable, Interval | Categories]:
        """``{feature: Interval or Categories}``: each feature's range, ends included.

        A result's are the inputs that reach the same leaves as `x`, of which not all need be
        feasible. With `tolerance`, they are `x` with its tolerances.
        """
        (cells, inside), (lows, highs) = self._box, self._ends.tolist()
        last = cells.start[1:] - 1
        missing = (np.isnan(cells.low[last]) & inside[last]).tolist()
        ranges: dict[Hashable, Interval | Categories] = {}
        for index, feature in enumerate(self._background.space.features):
            if feature.categories is None:
                ranges[feature.name] = Interval(lows[index], highs[index], missing[index])
            else:
                own = slice(*cells.start[index : index + 2])
                codes = np.union1d(cells.low[own][inside[own]], self._occurring(index))
                labels = tuple(feature.categories[int(code)] for code in codes[~np.isnan(codes)])
                ranges[feature.name] = Categories(labels, bool(np.isnan(codes).any()))
        return ranges

    def _occurring(self, index: int) -> Sequence[float]:
        """The codes of the labels that a category's range holds beside those of the box."""
        return ()

    @cached_property
    def free(self) -> tuple[Hashable, ...]:
        """The features on which no prediction depends here: their range is all that is allowed."""
        flags = zip(self._background.space.names, self._is_free.tolist(), strict=True)
        return tuple(name for name, is_free in flags if is_free)

    def to_input(self, model: Any = None) -> Any:
        """`x` as one row, in the form and dtypes that a model's ``predict`` takes.

        Parameters
        ----------
        model : fitted model, optional
            By default the objective's model, or else the first one in the constraints. For a bare
            xgboost Booster, wrap the row in a ``DMatrix``.
        """
        if model is not None:
            return self._input_for(self._background.model_space, model)
        if self._input is None:
            raise InputError("This problem has no model: pass one, or use `x`.")
        return copy.deepcopy(self._input)

    def evaluate(self, expression: Any) -> float:
        """The value of any model or expression at `x`."""
        resolver = Resolver(self._background.model_space)
        formula = resolver.formula(as_expression(expression))
        return float(Evaluator(resolver.completed(self._x[: len(self._is_free)])).value(formula))

    def to_frame(self) -> "pd.DataFrame":
        """One row per feature, with the columns x, low, high, values, missing and free."""
        import pandas as pd

        ranges = self.ranges.values()
        columns = {
            "x": pd.array(list(self.x.values()), dtype=object),
            "low": [getattr(r, "low", math.nan) for r in ranges],
            "high": [getattr(r, "high", math.nan) for r in ranges],
            "values": [getattr(r, "values", None) for r in ranges],
            "missing": [r.missing for r in ranges],
            "free": self._is_free,
        }
        index = pd.Index(self._background.space.names, name="feature", tupleize_cols=False)
        return pd.DataFrame(columns, index).infer_objects()

    def plot(self, ax: Any = None, *, features: Any = None, max_features: int = 20) -> Any:
        """Draw each range against the spread of `data`, and return the matplotlib axes.

        Parameters
        ----------
        ax : matplotlib axes, optional
        features : list, optional
            The features to draw. By default, the `max_features` whose ranges lie furthest from
            the data's median, or for a window the narrowest.
        max_features : int, default=20
        """
        space = self._background.space
        if features is None:
            shown = self._most_telling(as_count(max_features, "max_features")).tolist()
        else:
            shown = [space.index(key, "features") for key in as_names(features)]
        title = self._title
        if len(shown) < len(space.names):
            title += f"\n{len(shown)} of {len(space.names):,} features"
        return plot_ranges(ax, list(map(self._plot_row, shown)), title)

    def __repr__(self) -> str:
        return report.as_text(self._summary)

    def _repr_html_(self) -> str:
        return report.as_html(self._summary)

    def __getstate__(self) -> dict[str, Any]:
        """Work out now whatever needs the models, the cells or the data, and leave those behind."""
        state = vars(self) | {
            name: getattr(self, name) for name in ("ranges", "_summary", "_input")
        }
        state.pop("_box", None)
        return state

    @property
    def _title(self) -> str:
        raise NotImplementedError

    @cached_property
    def _summary(self) -> report.Summary:
        raise NotImplementedError

    @cached_property
    def _input(self) -> Any:
        space = self._background.space
        return self._input_for(space, space.models[0][0]) if space.models else None

    def _input_for(self, space: Space, model: Any) -> Any:
        source = Resolver(space).source(model)
        return source.fitted.to_input(source.encoded(self._x[None]))

    def _most_telling(self, count: int) -> np.ndarray:
        """All features in their own order if they fit; else those furthest from the usual input."""
        if len(self._is_free) <= count:
            return np.arange(len(self._is_free))
        if self._is_free.all():
            return np.arange(count)
        background, chosen = self._background, np.flatnonzero(~self._is_free)
        (low, high), (least, most) = self._ends[:, chosen], background.axes[:, chosen]
        usual, is_label = background.usual[chosen], background.kinds.categorical[chosen]
        width = (np.minimum(high, most) - np.maximum(low, least)) / (most - least)
        away = np.maximum(np.maximum(low - usual, usual - high), 0.0) / (most - least)
        away[is_label] = 0.5 * (self._x[chosen] != usual)[is_label]
        return chosen[np.lexsort((width, -away))[:count]]

    def _plot_row(self, index: int) -> NumberRow | LabelRow:
        name, labels = self._background.space.features[index][:2]
        within, x, counts = self.ranges[name], self._x[index], self._background.histograms[index]
        if isinstance(within, Categories):
            chosen = set(within.values)
            is_inside = np.array([label in chosen for label in labels or ()], bool)
            return LabelRow(name, str(within), np.array(counts), is_inside, x)
        least, most = self._background.axes[:, index]
        places = (np.array([within.low, within.high, x]) - least) / (most - least)
        return NumberRow(name, str(within), np.array(counts), *places)
