"""Mišić's model: V. Mišić, "Optimization of tree ensembles", Operations Research 68(5), 2020."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

from treeopt.backends.program import LinearRows, Program, blocks, stack
from treeopt.core.arrays import expand
from treeopt.core.tolerances import SUM_ROUNDING
from treeopt.errors import InputError
from treeopt.mip import affine
from treeopt.mip.affine import bounded, gather
from treeopt.mip.columns import Choices, Positions
from treeopt.mip.walk import STRAY_WEIGHT, LeafRanges, Walked, walk
from treeopt.problem.structure import Forest, Points, Problem

MAX_NONZEROS = 100_000_000
_ROW_SIZE = 128  # the largest coefficient of a constraint, as a solver sees it


def refuse_softmax() -> None:
    raise InputError(
        "A softmax probability is not linear, so it has no mixed-integer linear model. "
        'Use the default solver, solver="search".'
    )


class MisicModel:
    """The columns are the binaries x, one y for each leaf, and the positions within cells.

    Each node but a root has a split constraint: its leaves weigh at most its side of the split.
    The model serves a back end as the `LazyRows` for those. A *form* is an affine function of the
    columns: see `affine`.
    """

    def __init__(self, problem: Problem) -> None:
        if problem.rows.softmax:
            refuse_softmax()
        self.problem, forest = problem, problem.forest
        self.leaf = np.flatnonzero(forest.right < 0)  # (leaves,) node
        leaves_before = np.append(0, np.cumsum(forest.right < 0))  # (nodes + 1,)
        self.tree_start = leaves_before[forest.root]  # (trees + 1,) first leaf
        self.tree, _ = expand(self.tree_start[:-1], self.tree_start[1:])  # (leaves,)
        self._parent = _parents(forest)
        self._leaves = LeafRanges(leaves_before[:-1], leaves_before[_subtree_ends(forest)])

        self.choices = Choices(problem)
        self.leaf_column = self.choices.count + np.arange(len(self.leaf))
        self.positions = Positions(problem, self.choices, self.choices.count + len(self.leaf))
        self.width = self.choices.count + len(self.leaf) + self.positions.count + 1  # of a form
        self.indicators = self.choices.indicators(self.width)
        left_sides = self.choices.left_sides(problem.splits, self.choices.count + 1)
        self._left_sides, self._left_constant = affine.split_constant(left_sides)
        self.row_forms = self.positions.terms(self.indicators) + self._score_terms()

    def program(self, lazy: bool = False) -> Program:
        """The whole model, or with `lazy` all but its split constraints."""
        objective, constant = affine.split_constant(self.row_forms[:1])
        trees = gather((len(self.tree_start) - 1, self.width), self.tree, self.leaf_column)
        parts = [
            equilibrated(bounded(self.row_forms[1:], low=-self._rounding()[1:])),
            self.positions.rows(self.indicators),
            self.choices.rows(self.width),
            bounded(trees, 1.0, 1.0),
        ]
        if not lazy:
            parts += self.all_split_rows()
        shared = self.choices.count + len(self.leaf)
        return Program(
            objective.toarray().ravel(),
            float(constant[0]),
            *stack(parts),
            low=np.append(np.zeros(shared), self.positions.low),
            high=np.append(np.ones(shared), self.positions.high),
            integer=np.append(np.arange(shared) < self.choices.count, self.positions.integer),
        )

    def all_split_rows(self) -> Iterator[LinearRows]:
        """Every split constraint, in blocks that are quick to build."""
        node = np.flatnonzero(self._parent >= 0)
        binaries = np.diff(self._left_sides.indptr)[self.problem.forest.split[self._parent[node]]]
        nonzeros = binaries + self._leaves.end[node] - self._leaves.first[node]
        if nonzeros.sum() > MAX_NONZEROS:
            raise InputError(
                f"The split constraints have {nonzeros.sum():,} non-zeros, and the limit is "
                f"{MAX_NONZEROS:,}. Use the default solver, or a solver with lazy=True."
            )
        return (self.split_rows(node[block]) for block in blocks(nonzeros))

    def split_rows(self, node: np.ndarray) -> LinearRows:
        """The split constraints of these nodes."""
        parent, sides = self._parent[node], self._left_sides
        split, is_right = self.problem.forest.split[parent], node != parent + 1
        # Left: sum of y - X <= 0. Right: sum of y + X <= 1.
        sign = np.where(is_right, 1.0, -1.0)
        x_row, entry = expand(sides.indptr[split], sides.indptr[split + 1])
        y_row, leaf = expand(self._leaves.first[node], self._leaves.end[node])
        matrix = gather(
            (len(node), self.width - 1),
            np.append(x_row, y_row),
            np.append(sides.indices[entry], self.leaf_column[leaf]),
            np.append(sign[x_row] * sides.data[entry], np.ones(len(leaf))),
        )
        high = is_right - sign * self._left_constant[split]
        return LinearRows(matrix, np.full(len(node), -np.inf), high)

    def broken_by(self, candidate: np.ndarray) -> LinearRows | None:
        """For each tree, the first split constraint on the candidate's path that it breaks."""
        weight_before = np.append(0.0, np.cumsum(candidate[self.leaf_column]))
        stray = self._walk(candidate[: self.choices.count], weight_before).stray
        return self.split_rows(stray[stray >= 0]) if (stray >= 0).any() else None

    def accepts(self, read: Callable[[np.ndarray], np.ndarray]) -> bool:
        """Whether each tree's whole weight is on the leaf that the candidate's binaries lead to."""
        reached = self._leaves_reached(read(np.arange(self.choices.count)))
        return bool((read(self.leaf_column[reached]) >= 1 - 10 * STRAY_WEIGHT).all())

    def encode(self, point: Points) -> np.ndarray:
        """The values of all columns at an input."""
        solution = np.zeros(self.width - 1)
        solution[: self.choices.count] = self.choices.encode(point.cell)
        solution[self.leaf_column[self.leaves_at(point.cell)]] = 1.0
        solution[self.positions.column] = self.positions.encode(point.cell, point.x)
        return solution

    def decode(self, solution: np.ndarray) -> Points:
        """The input that a solution stands for. It meets the rows to a solver's tolerance only."""
        cell = self.choices.decode(solution)
        return Points(cell, self.positions.decode(cell, solution))

    def column_names(self) -> list[str]:
        """Names that any file format takes, as they hold numbers and not the features' names."""
        choices = self.choices
        groups = {"x": choices.feature[choices.option], "y": self.tree, "u": self.positions.feature}
        return [
            f"{letter}{owner}_{index}"
            for letter, owners in groups.items()
            for owner, index in zip(
                owners.tolist(),
                (np.arange(len(owners)) - owners.searchsorted(owners)).tolist(),
                strict=True,
            )
        ]

    def leaves_at(self, cell: np.ndarray) -> np.ndarray:
        """Each tree's leaf for an input in these cells."""
        return self._leaves_reached(self.choices.encode(cell))

    def _leaves_reached(self, binaries: np.ndarray) -> np.ndarray:
        return self._walk(binaries, np.zeros(len(self.leaf) + 1)).leaf

    def _walk(self, binaries: np.ndarray, weight_before: np.ndarray) -> Walked:
        left_share = self._left_sides @ binaries + self._left_constant
        walked = Walked(*np.empty((2, len(self.tree_start) - 1), np.int32))
        walk(self.problem.forest, self._leaves, left_share, weight_before, walked)
        return walked

    def _rounding(self) -> np.ndarray:
        """The most that each row's constant is off, where large offsets cancel in it.

        Beside the row's other terms, that can be far more than a solver would let pass.
        """
        rows = self.problem.rows
        bases = np.abs(rows.weights) @ np.abs(self.problem.forest.base)
        return SUM_ROUNDING * (np.abs(rows.constant) + bases + self.positions.least_sizes())

    def _score_terms(self) -> sparse.csr_array:
        """For each of the problem's rows, the form of its constant and its trees."""
        forest, rows = self.problem.forest, self.problem.rows
        value, first = forest.value[self.leaf], self.tree_start[:-1]
        # What all of a tree's leaves share goes to the constant, where it cannot drown the rest.
        shared = np.clip(0.0, np.minimum.reduceat(value, first), np.maximum.reduceat(value, first))
        shape = (len(forest.base), self.width)
        scores = gather(shape, forest.score[self.tree], self.leaf_column, value - shared[self.tree])
        base = forest.base + np.bincount(forest.score, shared, len(forest.base))
        constant = rows.constant + rows.weights @ base
        constants = gather(
            (len(constant), self.width), np.arange(len(constant)), self.width - 1, constant
        )
        return sparse.csr_array(rows.weights) @ scores + constants


def equilibrated(rows: LinearRows) -> LinearRows:
    """Give each row a largest coefficient near `_ROW_SIZE`, whatever the user's units."""
    scaled, largest = rows.matrix.copy(), np.zeros(len(rows.low))
    row, _ = expand(scaled.indptr[:-1], scaled.indptr[1:])
    np.maximum.at(largest, row, np.abs(scaled.data))
    factor = np.where(largest > 0, _ROW_SIZE / affine.power_of_two(largest), 1.0)
    scaled.data *= factor[row]
    return LinearRows(scaled, rows.low * factor, rows.high * factor)


def _parents(forest: Forest) -> np.ndarray:
    inner = np.flatnonzero(forest.right >= 0)
    parent = np.full(len(forest.right), -1)
    parent[inner + 1] = parent[forest.right[inner]] = inner
    return parent


def _subtree_ends(forest: Forest) -> np.ndarray:
    """One past each node's rightmost leaf, found by doubling the steps to the right."""
    last = np.where(forest.right < 0, np.arange(len(forest.right)), forest.right)
    while (forest.right[last] >= 0).any():
        last = last[last]
    return (last + 1).astype(np.int32)
