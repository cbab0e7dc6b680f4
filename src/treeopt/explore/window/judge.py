"""Whether every constraint holds throughout a box."""

import numpy as np

from treeopt.compiler.formulas import Evaluator
from treeopt.compiler.rows import formula_rows
from treeopt.core.clock import Clock
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import NONLINEAR_TIE, SUM_ROUNDING
from treeopt.explore.series import Stopped
from treeopt.explore.window.linear import widest_corner
from treeopt.problem.bounds import feature_tops, score_spans
from treeopt.problem.cells import allowed_extent
from treeopt.problem.graph import appended, extracted, is_nonlinear
from treeopt.solve.adversary import Adversary
from treeopt.solve.answers import meets
from treeopt.solve.nonlinear.adversary import NonlinearAdversary
from treeopt.solve.nonlinear.followers import Followers
from treeopt.solve.task import Task


class Judge:
    """Tells whether the constraints of a task hold throughout some cells."""

    def __init__(self, task: Task, threads: int) -> None:
        assert task.problem is not None
        self.task, self.problem, self._threads = task, task.problem, threads
        rows, low = task.problem.rows, np.nan_to_num(task.problem.cells.low)
        self._followers = Followers(task.layout)
        self._adversaries: dict[int, Adversary | NonlinearAdversary] = {}
        self.linear = []
        # A derived feature or a scenario has no interval of its own, so its ties decide what it
        # takes. Those that deviate are left to the followers.
        tied = [tie for tie in task.ties if tie.feature not in task.layout.tolerances.derived]
        self._is_tied = np.isin(task.layout.cell_feature, [tie.feature for tie in tied])
        ties = [formula for tie in tied for formula in tie.limits]
        for row, requirement in enumerate(task.requirements, 1):
            if not requirement.formula.outputs and not is_nonlinear(rows)[row]:
                self.linear.append(row)
            elif task.row_limits[row - 1].is_idle:
                continue
            elif is_nonlinear(rows)[row] or self._followers.any or ties:
                own = appended(extracted(rows, [row]), formula_rows(task.layout, ties))
                own.constant[0] = 0.0
                problem = task.problem._replace(rows=own)
                self._adversaries[row] = NonlinearAdversary(self._followers, problem)
            else:
                softmax = [term for term in rows.softmax if term.row == row]
                offset = rows.offset[row] + rows.slope[row] * low  # Such a cell is a single value.
                self._adversaries[row] = Adversary(task.layout, rows.weights[row], softmax, offset)
        forest = task.problem.forest
        sizes = np.abs(score_spans(forest, np.eye(len(forest.base)))).max(axis=0)
        self._sizes = {
            row: sizes[own.scores].max(initial=0.0) for row, own in self._adversaries.items()
        }
        self.slopes = rows.slope[self.linear][:, task.problem.cells.start[:-1]]  # (rows, features)

    def linear_bound(self, ranges: np.ndarray) -> float:
        """The linear constraints allow no greater width. `ranges` is as for `SafeBox`."""
        free, problem = np.flatnonzero(~np.isnan(ranges)), self.problem
        slope = self.slopes[:, free]
        if not slope.any():
            return 1.0
        tops = np.array([feature_tops(problem, row, 1.0) for row in self.linear])
        constant = problem.rows.constant[self.linear] + np.delete(tops, free, axis=1).sum(axis=1)
        low, high = (end[free] for end in allowed_extent(problem))
        return float(np.fmin(widest_corner(slope, constant, low, high, ranges[free])[1], 1.0))

    def slack(self, inside: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Each linear row at its worst corner, and the most by which that may be off."""
        cells, rows, feature = self.problem.cells, self.problem.rows, self.task.layout.cell_feature
        slope, constant = rows.slope[self.linear], rows.constant[self.linear]
        ends = np.fmax(cells.low, low[feature]), np.fmin(cells.high, high[feature])
        terms = slope * np.nan_to_num(np.where(slope > 0, *ends)) + rows.offset[self.linear]
        least = np.minimum.reduceat(np.where(inside, terms, np.inf), cells.start[:-1], axis=1)
        size = np.abs(constant) + np.abs(least).sum(axis=1)
        return np.array([constant + least.sum(axis=1), SUM_ROUNDING * size])

    def holds(self, inside: np.ndarray, low: np.ndarray, high: np.ndarray, clock: Clock) -> bool:
        slack, rounding = self.slack(inside, low, high)
        return bool((slack >= -rounding).all()) and self.predictions_hold(inside, low, high, clock)

    def predictions_hold(
        self, inside: np.ndarray, low: np.ndarray, high: np.ndarray, clock: Clock
    ) -> bool:
        """`inside` flags the chosen cells, and those of the copies are worked out here."""
        layout, allowed = self.task.layout, np.where(self._is_tied, self.problem.allowed, inside)
        (first, last), tolerances, starts = layout.deviations, layout.tolerances, layout.cells.start
        # A missing number stays missing, whereas any label may turn into any that occurs.
        is_missing = np.isnan(layout.cells.low) & ~layout.cells.categorical[layout.cell_feature]
        is_number = inside & ~is_missing
        begin = np.minimum.reduceat(np.where(is_number, first, len(first)), starts[:-1])
        end = np.maximum.reduceat(np.where(is_number, last, -1), starts[:-1])
        owner = np.repeat(tolerances.feature, np.diff(starts)[tolerances.copies])
        own = np.arange(len(owner)) + starts[tolerances.first_copy]
        allowed[own] = (begin[owner] <= own) & (own <= end[owner])
        allowed[last[inside & is_missing & (layout.cell_feature < tolerances.first_copy)]] = True
        ends = np.full((2, len(low)), [[-np.inf], [np.inf]])
        if self._followers.any:
            least, most = allowed_extent(self.problem._replace(allowed=inside))
            ends[0, self._followers.parts] = self._followers.ends(np.fmax(low, least))[0]
            ends[1, self._followers.parts] = self._followers.ends(np.fmin(high, most))[1]
        return all(self._row_holds(row, allowed, ends, clock) for row in self._adversaries)

    def _row_holds(self, row: int, allowed: np.ndarray, ends: np.ndarray, clock: Clock) -> bool:
        limit, constant = self.task.row_limits[row - 1], self.problem.rows.constant[row]
        # Below this, the model's own rounding decides. The search maximises `constant - row`.
        # Either-or has that rounding in the rows of its choices, whose limits come last.
        limits = (limit, *self.task.row_limits[len(self.task.requirements) :])
        doubt = 2 * max(own.for_link + own.for_sums for own in limits)
        # A search passes over what ties with its cutoff, and a strict limit fails on a tie.
        doubt += 10 * NONLINEAR_TIE * (abs(constant) + self._sizes[row])
        adversary = self._adversaries[row]
        for is_quick in (True, False):
            run = Run(clock, self._threads, cutoff=constant - doubt, first_feasible=is_quick)
            if isinstance(adversary, Adversary):
                found = adversary.search(run, allowed)
            else:
                found = adversary.search(run, allowed, ends[0], ends[1])
            if found.status == Status.INFEASIBLE or found.value > constant:
                return found.status == Status.INFEASIBLE
            if found.status not in (Status.OPTIMAL, Status.GAP_LIMIT):
                raise Stopped
        assert found.point is not None
        cells, cell = self.problem.cells, found.point.cell
        x = np.clip(found.point.x, cells.low[cell], cells.high[cell])
        if self._followers.any:
            x = self._followers.completed(x, x[self._followers.parts])
        worst = Evaluator(x[None])
        return bool(meets(worst, self.task.requirements[row - 1], np.zeros(1))[1].all())
