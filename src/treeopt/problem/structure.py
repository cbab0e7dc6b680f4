"""The arrays that describe a problem. Indices are int32, numbers float64, all C-contiguous."""

from typing import NamedTuple

import numpy as np

from treeopt.problem.operations import Operation


class Cells(NamedTuple):
    """Each feature's inputs, cut into cells within which no split or term changes.

    Cells are numbered across all features, and every feature has at least one. A numeric
    feature's cells rise and are followed by its missing cell, if it has one.
    """

    start: np.ndarray  # (features + 1,) each feature's first cell
    low: np.ndarray  # (cells,) least input, included; a category's code; NaN if missing
    high: np.ndarray  # (cells,) greatest input, included; equal to `low` for the last two
    integer: np.ndarray  # (features,) bool: inputs are whole numbers, and so are the ends
    categorical: np.ndarray  # (features,) bool


class Splits(NamedTuple):
    """The distinct splits. Each sends some rising, non-touching runs of cells left.

    An ordinary numeric split has one run, which begins at its feature's first cell.
    """

    feature: np.ndarray  # (splits,)
    start: np.ndarray  # (splits + 1,) each split's first run
    first: np.ndarray  # (runs,) first cell
    end: np.ndarray  # (runs,) one past the last cell


class Forest(NamedTuple):
    """Trees in depth-first order: the left child of node n is n + 1.

    Some allowed input reaches each leaf, and each tree has two leaves or more.
    """

    root: np.ndarray  # (trees + 1,) each tree's first node
    right: np.ndarray  # (nodes,) right child; -1 at a leaf
    split: np.ndarray  # (nodes,) index into Splits; -1 at a leaf
    value: np.ndarray  # (nodes,) leaf value; 0 elsewhere
    score: np.ndarray  # (trees,) the score that the tree adds to
    base: np.ndarray  # (scores,) a score is its base plus its trees' leaf values


class Softmax(NamedTuple):
    """Adds `sign * log(softmax(scores[classes])[chosen])` to a row that is otherwise constant."""

    row: int
    sign: float  # 1 or -1
    classes: np.ndarray  # (classes,) the score of each class
    chosen: int  # index into `classes`

    def value(self, scores: np.ndarray) -> np.ndarray:
        """The term for the problem's scores, which lie along the last axis."""
        classes = scores[..., self.classes]
        return -self.sign * np.logaddexp.reduce(classes - classes[..., self.chosen, None], axis=-1)


class Rows(NamedTuple):
    """Row 0 is maximised, and every other row that is no operand must be at least 0.

    With input x[i] in cell c[i], row r is

        constant[r] + weights[r] @ scores + sum(slope[r, c[i]] * x[i] + offset[r, c[i]])

    plus any operations that add to it. A cell with a slope has finite ends.
    """

    constant: np.ndarray  # (rows,)
    weights: np.ndarray  # (rows, scores)
    slope: np.ndarray  # (rows, cells)
    offset: np.ndarray  # (rows, cells)
    softmax: tuple[Softmax, ...] = ()
    operations: tuple[Operation, ...] = ()  # each after those that add to its operands

    @property
    def is_operand(self) -> np.ndarray:
        is_operand = np.zeros(len(self.constant), bool)
        for operation in self.operations:
            is_operand[list(operation.operands)] = True
        return is_operand

    @property
    def required(self) -> list[int]:
        """The rows that must be at least 0."""
        return np.flatnonzero(~self.is_operand)[1:].tolist()


class Problem(NamedTuple):
    """Choose one allowed cell, and an input within it, for each feature."""

    cells: Cells
    allowed: np.ndarray  # (cells,) bool; true for at least one cell of each feature
    splits: Splits
    forest: Forest
    rows: Rows


class Points(NamedTuple):
    """Inputs with their cells; shape (features,) for one and (points, features) for several.

    A solver's `x` means something only in cells with a slope.
    """

    cell: np.ndarray
    x: np.ndarray

    def at(self, index: int | np.integer | np.ndarray) -> "Points":
        """One of several points, or some of them."""
        return Points(self.cell[index], self.x[index])
