"""The mixed-integer model of the optimal tree (Bertsimas and Dunn, 2017), over ranks.

Branch m has the children 2m + 1 and 2m + 2, and one that does not split sends every row right.
Ranks keep neighbouring values further apart than any solver's tolerance.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from treeopt.backends import Backend
from treeopt.backends.program import LinearRows, Program, stack
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import MIP_TOLERANCE
from treeopt.errors import InputError, SolverError
from treeopt.optimal_tree.dataset import ROW, class_weights, partition
from treeopt.optimal_tree.nodes import SolvedTree, Subtree, TreeProblem

MAX_COEFFICIENTS = 5_000_000
_MOST_SLACK = 0.01  # the share of a tree's cost that the solver's tolerances may add up to


def solve_program(
    problem: TreeProblem, order: np.ndarray, depth: int, start: Subtree, run: Run, backend: Backend
) -> SolvedTree:
    """Solve the model from `start`, and count the errors of its tree again."""
    model = _Model(problem, depth)
    to_user = run.to_user
    run = backend.with_gaps(replace(run, to_user=lambda value: to_user(value * model.scale)))
    first = model.encode(start, order) if backend.warm_start else None
    report = backend.solve_program(model.program(), run, start=first)
    tree = start
    if report.solution is not None:
        tree = min(start, model.decode(report.solution, order), key=problem.breaking_ties().cost)
    cost, bound = problem.cost(tree), max(-report.bound * model.scale, problem.bound(order, depth))
    proved = report.status == Status.OPTIMAL
    slack = 10 * MIP_TOLERANCE * order.shape[1] * model.scale  # Each row's binaries may be off.
    if bound > cost + slack or (proved and bound < cost - slack):
        raise SolverError(
            f"The tree from {backend.name} does not have the objective that the solver claims. "
            'Use solver="search", which has no tolerances.'
        )
    lightest = problem.data.weights.min() * problem.data.unit
    if proved and tree.loss and slack > max(lightest, _MOST_SLACK * cost):
        raise InputError(
            f"The weights differ so much that {backend.name}'s tolerances hide the errors on the "
            'lighter rows. Use solver="search".'
        )
    return SolvedTree(report.status, tree, cost if proved else min(int(bound), cost))


class _Model:
    """The columns of the model, by name, and the way between them and a tree."""

    def __init__(self, problem: TreeProblem, depth: int) -> None:
        self.problem, data = problem, problem.data
        features, rows = data.ranks.shape
        self.branches, leaves = 2**depth - 1, 2**depth
        size = rows * leaves * (2 * features + data.classes + depth + 4)
        if size > MAX_COEFFICIENTS:
            raise InputError(
                f"The mixed-integer model would have about {size:,} coefficients, and the limit "
                f'is {MAX_COEFFICIENTS:,}. Use solver="search", or a lower max_depth.'
            )
        self.weights = data.weights / data.weights.mean()
        self.scale = float(data.weights.mean()) * data.unit  # the cost of 1 in the objective
        self.steps = 1 / np.maximum(data.ranks.max(axis=1), 1)  # between scaled ranks
        self.width = 0
        self.splits = self._columns(self.branches)  # whether a branch splits
        self.uses = self._columns(self.branches, features)  # on which feature
        self.reaches = self._columns(leaves, rows)  # whether a row ends in a leaf
        self.used = self._columns(leaves)  # whether any row does
        self.predicts = self._columns(leaves, data.classes)
        self.binaries = self.width
        self.threshold = self._columns(self.branches)
        self.errors = self._columns(leaves)

    def _columns(self, *shape: int) -> np.ndarray:
        columns = self.width + np.arange(np.prod(shape)).reshape(shape)
        self.width += columns.size
        return columns

    def _leaves(self, node: int) -> np.ndarray:
        """The numbers of the leaves below a node."""
        first = last = node
        while first < self.branches:
            first, last = 2 * first + 1, 2 * last + 2
        return np.arange(first, last + 1) - self.branches

    def _rows(self, count: int, low: Any, high: Any, *terms: tuple[Any, Any]) -> LinearRows:
        """`count` rows; a term's coefficients and columns broadcast to shape (count, any)."""
        lines = np.arange(count)[:, None]
        parts = [np.broadcast_arrays(values, lines, columns) for values, columns in terms]
        values, lines, columns = (np.hstack(part).ravel() for part in zip(*parts, strict=True))
        matrix = sparse.csr_array((values.astype(float), (lines, columns)), (count, self.width))
        matrix.eliminate_zeros()
        return LinearRows(matrix, np.full(count, low, float), np.full(count, high, float))

    def program(self) -> Program:
        objective = np.zeros(self.width)
        objective[self.errors] = -1
        objective[self.splits] = -self.problem.split_cost / self.scale
        high = np.ones(self.width)
        high[self.errors] = self.weights.sum()
        most = min(self.problem.max_splits, self.branches)
        limit = self._rows(1, 0, most, (1, self.splits))
        parts = [limit, *self._branch_rows(), *self._leaf_rows()]
        integer = np.arange(self.width) < self.binaries
        return Program(objective, 0.0, *stack(parts), np.zeros(self.width), high, integer)

    def _branch_rows(self) -> list[LinearRows]:
        """A branch splits on one feature, only if its parent splits, and rows follow its split."""
        count, splits = self.branches, self.splits[:, None]
        parents = splits[np.arange(count - 1) // 2]
        parts = [
            self._rows(count, 0, 0, (1, self.uses), (-1, splits)),
            self._rows(count, -np.inf, 0, (1, self.threshold[:, None]), (-1, splits)),
            self._rows(count - 1, -np.inf, 0, (1, splits[1:]), (-1, parents)),
        ]
        x = self.problem.data.ranks.T * self.steps
        big = 1 + self.steps.max()
        for branch in range(count):
            left, right = self._leaves(2 * branch + 1), self._leaves(2 * branch + 2)
            uses, split = self.uses[branch], splits[branch]
            less_threshold = (-1, self.threshold[branch])
            goes_left, goes_right = (big, self.reaches[left].T), (-1, self.reaches[right].T)
            rightmost = self.used[[left[-1], right[-1]], None]
            parts += [
                self._rows(len(x), -1, np.inf, (x, uses), less_threshold, goes_right),
                self._rows(len(x), -np.inf, big, (x + self.steps, uses), less_threshold, goes_left),
                # No row goes left without a split, and a split sends rows both ways.
                self._rows(len(left), -np.inf, 0, (1, self.used[left, None]), (-1, split)),
                self._rows(2, 0, np.inf, (1, rightmost), (-1, split)),
            ]
        return parts

    def _leaf_rows(self) -> list[LinearRows]:
        """Each row ends in one leaf, which is large enough, has one class and counts its errors."""
        (leaves, rows), used = self.reaches.shape, self.used[:, None]
        each_pair = (1, self.reaches.reshape(-1, 1)), (-1, used.repeat(rows, axis=0))
        parts = [
            self._rows(rows, 1, 1, (1, self.reaches.T)),
            self._rows(leaves * rows, -np.inf, 0, *each_pair),
            self._rows(leaves, 0, np.inf, (1, self.reaches), (-self.problem.min_rows, used)),
            self._rows(leaves, 0, 0, (1, self.predicts), (-1, used)),
        ]
        if self.problem.min_weight:
            least = self.problem.min_weight * self.problem.data.unit / self.scale
            parts.append(
                self._rows(leaves, 0, np.inf, (self.weights, self.reaches), (-least, used))
            )
        for label in range(self.problem.data.classes):
            wrong = self.weights * (self.problem.data.labels != label)
            terms = (wrong, self.reaches), (wrong.sum(), self.predicts[:, [label]])
            parts.append(
                self._rows(leaves, -np.inf, wrong.sum(), *terms, (-1, self.errors[:, None]))
            )
        return parts

    def encode(self, tree: Subtree, order: np.ndarray) -> np.ndarray:
        """The values of all columns for a tree."""
        data, solution = self.problem.data, np.zeros(self.width)
        pending = [(0, tree, order)]
        while pending:
            node, tree, order = pending.pop()
            if tree.sides:
                solution[[self.splits[node], self.uses[node, tree.feature]]] = 1
                solution[self.threshold[node]] = (tree.rank + 1) * self.steps[tree.feature]
                orders = partition(data, order, tree.feature, tree.rank)
                pending += zip((2 * node + 1, 2 * node + 2), tree.sides, orders, strict=True)
            else:
                leaf, label = self._leaves(node)[-1], class_weights(data, order).argmax()
                solution[self.reaches[leaf, order[0] & ROW]] = 1
                solution[[self.used[leaf], self.predicts[leaf, label]]] = 1
                solution[self.errors[leaf]] = tree.loss * data.grain / self.scale
        return solution

    def decode(self, solution: np.ndarray, order: np.ndarray, node: int = 0) -> Subtree:
        """Read each split from the rows that go left: its threshold may sit on a row."""
        leaf = self.problem.leaf(order)
        if node >= self.branches or solution[self.splits[node]] < 0.5:
            return leaf
        data, feature = self.problem.data, int(solution[self.uses[node]].argmax())
        goes_left = solution[self.reaches[self._leaves(2 * node + 1)]].sum(axis=0) > 0.5
        rank = int(data.ranks[feature, goes_left].max())
        left, right = partition(data, order, feature, rank)
        rows = min(left.shape[1], right.shape[1])
        weight = min(class_weights(data, left).sum(), class_weights(data, right).sum())
        if rows < self.problem.min_rows or weight < self.problem.min_weight:
            return leaf  # The solver's tolerance let a row stray.
        sides = (
            self.decode(solution, left, 2 * node + 1),
            self.decode(solution, right, 2 * node + 2),
        )
        return self.problem.join(leaf._replace(feature=feature, rank=rank), *sides)
