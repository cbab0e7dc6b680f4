"""A prediction as a table, with a binary for each combination of the features' options.

All trees merge into it, so it is small where few features are free. Its relaxation is the convex
hull of its entries, the tightest there is, and an entry may hold any function of the scores.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from treeopt.backends.program import Program, blocks
from treeopt.mip.affine import dense_row, gather
from treeopt.mip.columns import Choices
from treeopt.problem.forest import scores_at
from treeopt.problem.structure import Points, Problem


def table_size(problem: Problem) -> int:
    """The number of entries in a problem's table."""
    return math.prod(np.add.reduceat(problem.allowed, problem.cells.start[:-1]).tolist())


class TableModel:
    """It stands in for `MisicModel` on a problem whose only row is a prediction."""

    def __init__(self, problem: Problem, predict: Callable[[np.ndarray], np.ndarray]) -> None:
        """`predict` turns scores of shape (entries, scores) into the entries' values."""
        self.problem, self.choices = problem, Choices(problem)
        first, counts = self.choices.start[:-1], np.diff(self.choices.start)
        self._free = np.flatnonzero(counts > 1)
        size = table_size(problem)
        self.width = size + 1  # of a form
        # (free features, entries)
        self._option = first[self._free, None] + np.indices(counts[self._free]).reshape(-1, size)
        self.values = np.concatenate(
            [
                predict(scores_at(problem, self._cells(block)))
                for block in blocks(np.full(size, len(first)))
            ]
        )

    @property
    def indicators(self) -> sparse.csr_array:
        """For each option, the form that is 1 if it is chosen and 0 if not.

        A feature's first option is written as 1 less the others. A form made of these then has
        differences from that option as coefficients, and no offset for a tolerance to multiply.
        """
        first = self.choices.start[:-1]
        axis, entry = np.nonzero(self._option != first[self._free, None])
        return gather(
            (len(self.choices.cell), self.width),
            np.concatenate([self._option[axis, entry], first[self._free[axis]], first]),
            np.concatenate([entry, entry, np.full(len(first), self.width - 1)]),
            np.repeat([1.0, -1.0, 1.0], [len(entry), len(entry), len(first)]),
        )

    def program(self) -> Program:
        """Choose one entry. What all values share is the objective's constant."""
        shared = float(np.clip(0.0, self.values.min(), self.values.max()))
        ones = np.ones(len(self.values))
        one_entry = dense_row(ones), ones[:1], ones[:1]
        return Program(self.values - shared, shared, *one_entry, 0 * ones, ones, ones > 0)

    def decode(self, solution: np.ndarray) -> Points:
        """The cells of the chosen entry, with the least finite input in each."""
        entry = int(solution[: len(self.values)].argmax())
        cell = self._cells(slice(entry, entry + 1))[0]
        low, high = self.problem.cells.low[cell], self.problem.cells.high[cell]
        return Points(cell, np.clip(np.nan_to_num(low, neginf=0.0), low, high))

    def _cells(self, entries: slice) -> np.ndarray:
        """Shape (entries, features)."""
        free = self._option[:, entries].T
        option = np.tile(self.choices.start[:-1], (len(free), 1))
        option[:, self._free] = free
        return self.choices.cell[option].astype(np.int32)
