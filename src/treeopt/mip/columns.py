"""The columns that choose a cell for each feature, and an input within it."""

import numpy as np
from scipy import sparse

from treeopt.backends.program import LinearRows, stack
from treeopt.core.arrays import expand
from treeopt.core.tolerances import MIP_SPREAD
from treeopt.mip.affine import bounded, gather, power_of_two
from treeopt.problem.structure import Problem, Splits


class Choices:
    """Mišić's binaries x, which are a program's first columns.

    An *option* is an allowed cell. A categorical feature has one binary for each option. A numeric
    one has "at most this option" for all but its last; its missing cell simply comes last.
    """

    def __init__(self, problem: Problem) -> None:
        cells = problem.cells
        self.cell = np.flatnonzero(problem.allowed)  # (options,)
        self.rank = np.append(0, np.cumsum(problem.allowed))  # (cells + 1,) options before a cell
        self.start = self.rank[cells.start]  # (features + 1,) each feature's first option
        self.feature, option = expand(self.start[:-1], self.start[1:])  # (options,)
        self._one_hot = cells.categorical & (np.diff(self.start) > 1)  # (features,)
        # For each option: whether its feature is ordered, whether it has an option before it
        # in that order, and whether it has a binary.
        self._ordered = ~self._one_hot[self.feature]
        self._follows = self._ordered & (option > self.start[self.feature])
        self._has_column = ~self._ordered | (option + 1 < self.start[self.feature + 1])
        self.option = np.flatnonzero(self._has_column)  # (binaries,)
        self.count = len(self.option)

    def indicators(self, width: int) -> sparse.csr_array:
        """For each option, the form that is 1 if it is chosen and 0 if not."""
        option = np.arange(len(self.cell))
        return self._runs((len(option), width), option, option, option)

    def left_sides(self, splits: Splits, width: int) -> sparse.csr_array:
        """For each split s, the form X(s) that is 1 if the input goes left and 0 if not."""
        split, _ = expand(splits.start[:-1], splits.start[1:])
        first, end = self.rank[splits.first], self.rank[splits.end]
        # A run of ordered options takes two terms however long it is; categories take one each.
        ordered = ~self._one_hot[splits.feature[split]]
        run, option = expand(np.where(ordered, np.maximum(first, end - 1), first), end)
        lowest = np.where(ordered[run], first[run], option)
        return self._runs((len(splits.feature), width), split[run], lowest, option)

    def rows(self, width: int) -> LinearRows:
        """The order rows and the category rows."""
        inner = np.flatnonzero(self._follows & self._has_column)
        order = self._runs((len(inner), width), np.arange(len(inner)), inner, inner)
        option = np.flatnonzero(~self._ordered)
        row = np.cumsum(self._one_hot)[self.feature[option]] - 1
        category = self._runs((int(self._one_hot.sum()), width), row, option, option)
        return stack([bounded(order, low=0.0), bounded(category, 1.0, 1.0)])

    def encode(self, cell: np.ndarray) -> np.ndarray:
        chosen = self.rank[cell][self.feature[self.option]]
        return np.where(self._ordered[self.option], chosen <= self.option, chosen == self.option)

    def decode(self, solution: np.ndarray) -> np.ndarray:
        """Each feature's cell: its first option whose binary is set, or else its last."""
        is_set = np.ones(len(self.cell), bool)
        is_set[self.option] = solution[: self.count] > 0.5
        candidate = np.where(is_set, np.arange(len(is_set)), self.start[self.feature + 1] - 1)
        return self.cell[np.minimum.reduceat(candidate, self.start[:-1])].astype(np.int32)

    def _runs(
        self, shape: tuple[int, int], row: np.ndarray, first: np.ndarray, last: np.ndarray
    ) -> sparse.csr_array:
        """Add to each given row the form for "an option from `first` to `last` is chosen"."""
        column = np.where(self._has_column, np.cumsum(self._has_column) - 1, shape[1] - 1)
        follows = self._follows[first]
        return gather(shape, row, column[last]) - gather(
            shape, row[follows], column[first[follows] - 1]
        )


class Positions:
    """The columns that place an input within its cell, where a row has a slope.

    A *piece* is the options of one feature that have the same slopes. In a piece that is chosen
    the input is `anchor + unit * column`; in any other the column is 0.
    """

    def __init__(self, problem: Problem, choices: Choices, first_column: int) -> None:
        self._choices, self._cells = choices, problem.cells
        slope, offset = problem.rows.slope[:, choices.cell], problem.rows.offset[:, choices.cell]
        low, high = self._cells.low[choices.cell], self._cells.high[choices.cell]
        self._option = np.flatnonzero(slope.any(axis=0) & (low < high))  # those in some piece
        self._find_pieces(slope[:, self._option])
        self.column = first_column + np.arange(self.count)  # (pieces,)
        self._scale_columns(np.array([low[self._option], high[self._option]]))
        # Each option's input, and what it adds to each row, while its column is 0.
        self._origin = np.nan_to_num(low, posinf=0.0, neginf=0.0)
        self._origin[self._option] = self._anchor[self._piece]
        self._constant = offset + slope * self._origin

    def _find_pieces(self, slope: np.ndarray) -> None:
        keys = np.vstack([self._choices.feature[self._option], slope])
        keys, piece = np.unique(keys, axis=1, return_inverse=True)
        self._piece = piece.ravel()  # of each option in `_option`
        self.count = keys.shape[1]
        self.feature, self._slope = keys[0].astype(int), keys[1:]  # (pieces,), (rows, pieces)
        self.integer = self._cells.integer[self.feature]

    def _scale_columns(self, ends: np.ndarray) -> None:
        """Choose anchors and units that make the columns of order 1, given the options' ends."""
        least, most = np.full((2, self.count), [[np.inf], [-np.inf]])
        np.minimum.at(least, self._piece, ends[0])
        np.maximum.at(most, self._piece, ends[1])
        self._anchor = np.clip(0.0, least, most)
        ends = ends - self._anchor[self._piece]
        self._unit = np.where(self.integer, 1.0, _typical(np.abs(ends).max(axis=0), self._piece))
        self._ends = ends / self._unit[self._piece]
        self.low, self.high = (np.array([least, most]) - self._anchor) / self._unit

    def least_sizes(self) -> np.ndarray:
        """For each of the problem's rows, the size of the terms that every input adds to it."""
        by_feature = np.minimum.reduceat(np.abs(self._constant), self._choices.start[:-1], axis=1)
        return by_feature.sum(axis=1)

    def terms(self, indicators: sparse.csr_array) -> sparse.csr_array:
        """For each of the problem's rows, the form of its slopes and offsets."""
        row, piece = np.nonzero(self._slope)
        shape = (len(self._slope), indicators.shape[1])
        within = gather(shape, row, self.column[piece], (self._slope * self._unit)[row, piece])
        return within + sparse.csr_array(self._constant) @ indicators

    def rows(self, indicators: sparse.csr_array) -> LinearRows:
        """Keep each column between the ends of the chosen cell."""
        options, width = indicators.shape
        own = gather((self.count, width), np.arange(self.count), self.column)
        low, high = (
            gather((self.count, options), self._piece, self._option, end) @ indicators
            for end in self._ends
        )
        return stack([bounded(own - low, low=0.0), bounded(own - high, high=0.0)])

    def placing(self, feature: int, width: int) -> tuple[np.ndarray, sparse.csr_array]:
        """Each option's anchor, NaN if it is in no piece, and the form of a feature's rest."""
        anchor = np.full(len(self._origin), np.nan)
        anchor[self._option] = self._origin[self._option]
        own = self.feature == feature
        return anchor, gather((1, width), 0, self.column[own], self._unit[own])

    def encode(self, cell: np.ndarray, x: np.ndarray) -> np.ndarray:
        values, piece = np.zeros(self.count), self._chosen_pieces(cell)
        values[piece] = (x[self.feature[piece]] - self._anchor[piece]) / self._unit[piece]
        return values

    def decode(self, cell: np.ndarray, solution: np.ndarray) -> np.ndarray:
        x, piece = self._origin[self._choices.rank[cell]], self._chosen_pieces(cell)
        x[self.feature[piece]] += self._unit[piece] * solution[self.column[piece]]
        x = np.where(self._cells.integer, np.round(x), x)
        return np.clip(x, self._cells.low[cell], self._cells.high[cell])

    def _chosen_pieces(self, cell: np.ndarray) -> np.ndarray:
        return self._piece[np.isin(self._option, self._choices.rank[cell])]


def _typical(sizes: np.ndarray, group: np.ndarray) -> np.ndarray:
    """About each group's median, which ignores a far-away bound or a threshold next to 0."""
    ordered, counts = sizes[np.lexsort((sizes, group))], np.bincount(group)
    last = np.cumsum(counts) - 1
    # With two sizes or fewer, the median is the larger.
    return power_of_two(np.maximum(ordered[last - (counts - 1) // 2], ordered[last] / MIP_SPREAD))
