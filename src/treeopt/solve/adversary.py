"""The worst that can happen to an input, within its tolerances."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from treeopt.compiler.formulas import Evaluator, Formula, Membership, ModelOutput
from treeopt.compiler.layout import Layout
from treeopt.compiler.linked import LinkedScore
from treeopt.core.clock import Clock
from treeopt.core.jit import lean_kernel
from treeopt.core.run import Run, Status
from treeopt.problem.cells import cell_mask
from treeopt.problem.edit import Variant
from treeopt.problem.forest import evaluate, scores_at
from treeopt.problem.local_search import LocalSearch
from treeopt.problem.solver import Outcome, PreparedSolver
from treeopt.problem.structure import Points, Problem, Rows, Softmax
from treeopt.search import Search
from treeopt.solve.box import Box
from treeopt.solve.outliers import WithoutOutliers
from treeopt.solve.preferred import roundest

_REMEMBERED = 256  # worst cases of one level


class Adversary:
    """Picks the deviations at which one *level*, the trees' part of a row, is lowest."""

    def __init__(
        self, layout: Layout, weights: np.ndarray, softmax: Sequence[Softmax], offset: Any = 0.0
    ) -> None:
        """The level is that of a row with these `weights`, `softmax` and `offset`."""
        zeros = np.zeros((1, len(layout.allowed)))
        negated = tuple(term._replace(row=0, sign=-term.sign) for term in softmax)
        rows = Rows(np.zeros(1), -weights[None], zeros, zeros - offset, negated)
        self.problem = Problem(layout.cells, layout.allowed, layout.splits, layout.forest, rows)
        self._feature, self._cancelling = layout.cell_feature, layout.cancelling
        self._first, self._last = layout.deviations  # for each cell, the ends of its deviations
        self._chosen, self._copies = layout.tolerances.feature, layout.tolerances.copies
        self.scores = weights != 0  # which of them the level reads
        for term in softmax:
            self.scores[term.classes] = True
        self._remembered: dict[bytes, np.ndarray] = {}

    def levels(self, cell: np.ndarray) -> np.ndarray:
        """The level for cells of shape (points, features)."""
        return -evaluate(self.problem, Points(cell, np.zeros(cell.shape)))[:, 0]

    def worst(self, cell: np.ndarray, clock: Clock | None = None) -> np.ndarray | None:
        """A point's cells with the worst ones for the copies; None if the time is up first."""
        allowed = self._deviations(cell)
        if (key := np.packbits(allowed).tobytes()) not in self._remembered:
            found = self.search(Run(clock or Clock()), allowed)
            if found.status != Status.OPTIMAL or found.point is None:
                return None
            if len(self._remembered) == _REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            self._remembered[key] = found.point.cell
        return self._remembered[key]

    def local_worst(self, cell: np.ndarray) -> np.ndarray:
        """A deviated point with its copies moved to a local minimum. It is far quicker to find."""
        start = Points(cell, np.zeros(len(cell)))
        return self._local_search.improve(start, self._deviations(cell)).cell

    def search(self, run: Run, allowed: np.ndarray) -> Outcome:
        """Maximise minus the level over some cells."""
        found = self._solver.solve(run, Variant(allowed))
        if found.status == Status.INTERRUPTED:
            raise KeyboardInterrupt
        return found

    def policy(self, worst: np.ndarray) -> np.ndarray:
        """A deviation for every cell, which is that of a worst case at its own chosen input.

        Each feature takes the deviation that would be worst if the others stayed as in that case.
        """
        rows, scores = self.problem.rows, scores_at(self.problem, worst[None])
        changes = self._local_search.changes(worst)
        # For each cell, how the level compares if its feature alone moves there.
        along = -changes @ rows.weights[0] - sum(t.value(scores + changes) for t in rows.softmax)
        # Rounding must not let another cell beat the worst case's own, which also wins all ties.
        for chosen, copy in zip(worst[self._chosen], worst[self._copies], strict=True):
            along[copy] = along[self._first[chosen] : self._last[chosen] + 1].min()
        is_worst = np.zeros(len(along), bool)
        is_worst[worst] = True
        policy = np.empty(len(along), np.int32)
        _find_lowest(np.lexsort((~is_worst, along)).argsort(), self._first, self._last, policy)
        return policy

    def deviated(self, policy: np.ndarray, cell: np.ndarray) -> np.ndarray:
        """Cells of shape (..., features), with those of the copies as a policy picks them."""
        cell = cell.copy()
        cell[..., self._copies] = policy[cell[..., self._chosen]]
        return cell

    def _deviations(self, cell: np.ndarray) -> np.ndarray:
        """Flags for the cells that the trees may see at a chosen input."""
        first, last, chosen = cell.copy(), cell.copy(), cell[self._chosen]
        first[self._copies], last[self._copies] = self._first[chosen], self._last[chosen]
        every = np.arange(len(self._feature))
        return (first[self._feature] <= every) & (every <= last[self._feature])

    @cached_property
    def _local_search(self) -> LocalSearch:
        return LocalSearch(self.problem)

    @cached_property
    def _solver(self) -> PreparedSolver:
        return self._cancelling(WithoutOutliers(Search())).prepare(self.problem)


@lean_kernel
def _find_lowest(rank: np.ndarray, first: np.ndarray, last: np.ndarray, lowest: np.ndarray) -> None:
    """For each cell, the one of least `rank` from its `first` to its `last`."""
    for cell in range(len(first)):
        best = first[cell]
        for other in range(first[cell] + 1, last[cell] + 1):
            best = other if rank[other] < rank[best] else best
        lowest[cell] = best


class Adversaries:
    """One adversary for each level of a layout, made on first use."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._known: dict[tuple[object, ...], Adversary] = {}

    def of(self, weights: np.ndarray, softmax: Sequence[Softmax] = ()) -> Adversary | None:
        """The adversary of a row with these weights or this softmax; None if it has no trees."""
        if not (weights.any() or softmax):
            return None
        weights = weights / (np.abs(weights).max() or 1.0) + 0.0
        key = (weights.tobytes(), *((s.sign, s.classes.tobytes(), s.chosen) for s in softmax))
        if key not in self._known:
            self._known[key] = Adversary(self.layout, weights, softmax)
        return self._known[key]

    def of_score(self, score: LinkedScore) -> Adversary | None:
        return self.of(score.weights, [] if score.softmax is None else [score.softmax])


class WorstCase(Evaluator):
    """Formulas at one chosen input, each at the deviations for which it is lowest."""

    def __init__(self, adversaries: Adversaries, points: Points) -> None:
        """`points` is a batch of one. The evaluator itself is at no deviation."""
        tolerances, x = adversaries.layout.tolerances, points.x.copy()
        x[:, tolerances.copies] = x[:, tolerances.feature]
        super().__init__(x, points.cell)
        self._adversaries = adversaries
        self._cases: dict[Adversary, Evaluator] = {}

    def lowest(self, formula: Formula) -> Evaluator:
        coefficients: dict[ModelOutput, float] = {}
        for part, coefficient in formula.parts.items():
            *factors, output = part if isinstance(part, tuple) else (part,)
            for factor in factors:  # A linear factor counts at the chosen input.
                coefficient *= float(self.part(factor)[0])
            if isinstance(output, ModelOutput):
                coefficients[output] = coefficients.get(output, 0.0) + coefficient
        level = Formula({output: c for output, c in coefficients.items() if c})
        layout = self._adversaries.layout
        adversary = self._adversaries.of_score(LinkedScore(layout, level)) if level.parts else None
        if adversary is None:
            return self
        if adversary not in self._cases:
            worst = adversary.worst(self.cell[0])
            assert worst is not None
            self._cases[adversary] = Evaluator(self._input_in(adversary, worst)[None], worst[None])
        return self._cases[adversary]

    def _input_in(self, adversary: Adversary, worst: np.ndarray) -> np.ndarray:
        """The deviated input: as chosen where that is as bad, and otherwise a round number."""
        layout, x = self._adversaries.layout, self.x[0].copy()
        tolerances, cells, copies = layout.tolerances, layout.cells, layout.tolerances.copies
        box = Box.around(adversary.problem, layout.after_hole, worst)
        low, high = (end[copies] for end in box.ends(worst))
        chosen, is_label = x[copies], cells.categorical[copies]
        least, most = tolerances.ends(layout.kinds, chosen)
        low, high = np.fmax(low, least), np.fmin(high, most)
        rounded = np.clip(layout.kinds.stored(copies, roundest(low, high, is_label)), low, high)
        number = np.where((low <= chosen) & (chosen <= high) | np.isnan(chosen), chosen, rounded)
        x[copies] = np.where(is_label, cells.low[worst[copies]], number)
        return x


def deviation_box(layout: Layout, point: Points) -> Box:
    """A point's `ranges` under tolerances: each number with its deviations, and each label."""
    cells, tolerances, feature = layout.cells, layout.tolerances, layout.cell_feature
    low, high = point.x.copy(), point.x.copy()
    low[tolerances.feature], high[tolerances.feature] = tolerances.ends(
        layout.kinds, point.x[tolerances.feature]
    )
    is_number = ~cells.categorical[feature] & ~np.isnan(cells.low) & ~np.isnan(low[feature])
    inside = is_number | cell_mask(cells, point.cell)
    for index, codes in tolerances.labels.items():
        inside |= (feature == index) & Membership(index, codes, False).holds(cells.low)
    cells = cells._replace(
        low=np.where(is_number, low[feature], cells.low),
        high=np.where(is_number, high[feature], cells.high),
    )
    is_free = ~layout.is_read
    return Box(cells, np.ones(len(feature) + 1, bool), inside, is_free)
