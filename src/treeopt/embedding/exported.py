"""The inputs of an exported program, as rows by which any modelling tool can link its variables."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from scipy import sparse

from treeopt.embedding.hosts.base import Accuracy
from treeopt.embedding.margins import drawn_in, least_margin, warn_of_exclusions
from treeopt.errors import InputError
from treeopt.mip.model import MisicModel
from treeopt.model.labels import is_number
from treeopt.model.ranges import Interval
from treeopt.solve.task import Task


class Input:
    """What the columns `z` of a `Formulation` say about one feature."""

    def __init__(self, task: Task, model: MisicModel, feature: int) -> None:
        self._task, self._model, self._feature = task, model, feature
        self._name = task.layout.space.names[feature]
        self._options = slice(*model.choices.start[feature : feature + 2])
        assert task.problem is not None
        cells, cell = task.problem.cells, model.choices.cell[self._options]
        self._low, self._high = cells.low[cell], cells.high[cell]

    def ends(self, margin: float | None = None) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Two matrices that link a variable x to this feature, by ``low @ z <= x <= high @ z``.

        Each has one row, and a second if the feature's own value is in the problem's expressions.
        Where `z` has the feature missing, x is free within the bounds.

        Parameters
        ----------
        margin : float, optional
            How far x keeps from the thresholds. By default it allows for an integrality tolerance
            of 1e-5 and a relative feasibility tolerance of 1e-6.
        """
        is_given = ~np.isnan(self._low)
        if self._task.layout.kinds.categorical[self._feature] or not is_given.any():
            raise InputError(f"Feature {self._name!r} is not a number. Link it by `indicator`.")
        least, most = self._low[is_given], self._high[is_given]
        if not np.isfinite(most[-1] - least[0]):
            raise InputError(
                f"Feature {self._name!r} needs finite bounds to be linked. Pass `data` or `bounds`."
            )
        ends = np.full((2, len(is_given)), [least[:1], most[-1:]])
        ends[:, is_given] = self._inner_ends(least, most, margin)
        low, high = map(self._rows, ends)
        return low, high

    def indicator(self, value: Any) -> sparse.csr_array:
        """The row that times `z` is 1 if the feature takes this value, and else 0.

        The value is a label, None for missing, or one of a set of numbers in `bounds`.
        """
        code = self._task.layout.space.encode(self._feature, value)
        is_chosen = np.isnan(self._low) if np.isnan(code) else self._low <= code
        is_chosen &= ~(self._high < code)
        if (self._low < self._high)[is_chosen].any():
            raise InputError(f"Feature {self._name!r} takes a range of numbers. Link it by `ends`.")
        return self._form(is_chosen)

    def __repr__(self) -> str:
        return f"Input({self._name!r}, {len(self._low):,} cells)"

    def _inner_ends(
        self, least: np.ndarray, most: np.ndarray, margin: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if margin is None:
            size = max(abs(least[0]), abs(most[-1]))
            margin = least_margin(Accuracy(), most[-1] - least[0], size)
        elif not (is_number(margin) and margin >= 0):
            raise InputError(f"`margin` must be a number of at least 0, not {margin!r}.")
        if step := self._task.layout.kinds.steps.size[self._feature]:
            margin -= margin % step  # Less than a step cannot move a multiple of it.
        low, high, _ = drawn_in(least, most, margin, (least[0], most[-1]))
        is_point = least == most  # such as a fixed value, or the row of a distance
        low[is_point] = high[is_point] = least[is_point]
        lost = np.column_stack([least, most])[low > high].tolist()
        excluded: list[tuple[Hashable, Interval]] = [(self._name, Interval(*e)) for e in lost]
        warn_of_exclusions(excluded, "To keep them, pass a smaller `margin` and tighten those.")
        return low, high

    def _rows(self, ends: np.ndarray) -> sparse.csr_array:
        """The chosen option's end; and the same with the input itself, where a column holds it."""
        positions, units, feature = self._model.positions, self._task.units, self._feature
        anchor, within = positions.placing(feature, self._model.width)
        if not within.nnz:
            return self._form(ends)
        anchor = units.origin[feature] + units.unit[feature] * anchor[self._options]
        placed = self._form(np.where(np.isnan(anchor), ends, anchor)) + units.unit[feature] * within
        return sparse.csr_array(sparse.vstack([self._form(ends), placed]))

    def _form(self, weights: np.ndarray) -> sparse.csr_array:
        """The row that gives the weight of the chosen option."""
        return sparse.csr_array(1.0 * weights[None]) @ self._model.indicators[self._options]
