"""The adversary of each row, and formulas at their worst."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from treeopt.compiler.derived import span_of
from treeopt.compiler.formulas import Evaluator, Formula, Membership
from treeopt.compiler.layout import Layout
from treeopt.compiler.linked import LinkedScore
from treeopt.compiler.rows import formula_rows
from treeopt.problem.cells import cell_mask
from treeopt.problem.graph import extracted, is_nonlinear
from treeopt.problem.structure import Points, Problem, Softmax
from treeopt.solve.adversary import Adversary
from treeopt.solve.box import Box
from treeopt.solve.nonlinear.adversary import NonlinearAdversary
from treeopt.solve.nonlinear.followers import Followers
from treeopt.solve.preferred import roundest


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

    @cached_property
    def followers(self) -> Followers:
        return Followers(self.layout)

    def of_row(self, problem: Problem, row: int) -> Adversary | NonlinearAdversary | None:
        rows = problem.rows
        if not (is_nonlinear(rows)[row] or self.followers.any):
            return self.of(rows.weights[row], [term for term in rows.softmax if term.row == row])
        own = problem._replace(rows=extracted(rows, [row]))
        has_trees = own.rows.weights.any() or own.rows.softmax
        return NonlinearAdversary(self.followers, own, self.of) if has_trees else None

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
        self._cases: dict[object, Evaluator] = {}

    def lowest(self, formula: Formula) -> Evaluator:
        adversaries, layout = self._adversaries, self._adversaries.layout
        if not formula.outputs:
            return self
        score = LinkedScore(layout, formula) if formula.is_linear else None
        adversary = score and adversaries.of_score(score)
        if score is not None and adversary is None:
            return self
        if (key := adversary or formula.key[0]) not in self._cases:
            own: Any = adversary
            if own is None or adversaries.followers.any:
                rows = formula_rows(layout, [formula if score is None else Formula({})])
                rows = rows if score is None else score.written_to(rows, 0)
                problem = Problem(layout.cells, layout.allowed, layout.splits, layout.forest, rows)
                own = NonlinearAdversary(adversaries.followers, problem, adversaries.of)
                own = own.at(self.x[0], self.x[0])
            worst = own.worst(self.cell[0])
            x = self._input_in(own, worst)
            if adversaries.followers.any:
                x = adversaries.followers.completed(x, own.deviated_values(worst))
            self._cases[key] = Evaluator(x[None], worst[None])
        return self._cases[key]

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
    for index in tolerances.derived:
        low[index], high[index] = span_of(layout, index, low, high)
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
