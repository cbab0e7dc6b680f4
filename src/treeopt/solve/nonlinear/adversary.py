"""The worst case of a row that has operations, or whose trees read derived features."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from treeopt.core.clock import Clock
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import NEAR_ZERO, NONLINEAR_TIE
from treeopt.problem.bounds import score_spans
from treeopt.problem.cells import allowed_extent, cell_mask
from treeopt.problem.edit import narrowed, with_rows
from treeopt.problem.forest import evaluate, restrict
from treeopt.problem.graph import appended, blank_row, extracted, scaled, with_minimum
from treeopt.problem.polish import row_values
from treeopt.problem.solver import Outcome
from treeopt.problem.structure import Points, Problem
from treeopt.search import Search
from treeopt.solve.adversary import Adversary, Policy
from treeopt.solve.nonlinear.followers import Followers
from treeopt.solve.nonlinear.solver import NonlinearSolver
from treeopt.solve.outliers import WithoutOutliers
from treeopt.solve.product import ProductSolver

_STEP = 1e-6  # of a score's range, over which a slope is measured
_DEPTH_GAP = 0.01  # Any deviation well within its cells will do for the deepest.


def _none(*_: Any) -> None:
    return None


class NonlinearAdversary:
    """Like `Adversary`, for row 0 of a problem. What is worst depends on the input: see `at`."""

    def __init__(
        self,
        followers: Followers,
        problem: Problem,
        linear: Callable[..., Adversary | None] = _none,
    ) -> None:
        """`linear` gives the adversary of some weights or a softmax, for policies."""
        self._followers, self._linear, self.problem = followers, linear, problem
        self._layout = followers.layout
        self.scores = np.asarray(problem.rows.weights.any(axis=0))
        for term in problem.rows.softmax:
            self.scores[term.classes] = True
        self._plain = Adversary(self._layout, 1.0 * self.scores, ())
        self._x = self._user_x = np.empty(0)
        self._worst: dict[bytes, Points] = {}
        self._missed: set[int] = set()  # cells of derived copies whose ends cannot be reached

    def at(self, x: np.ndarray, in_user_units: np.ndarray) -> "NonlinearAdversary":
        own = copy.copy(self)
        own._x, own._user_x, own._worst, own._missed = np.nan_to_num(x), in_user_units, {}, set()
        return own

    def levels(self, cell: np.ndarray) -> np.ndarray:
        return evaluate(self.problem, self._points(cell))[:, 0]

    def deviated(self, policy: Policy, cell: np.ndarray) -> np.ndarray:
        cell = self._plain.deviated(policy, cell)
        if not self._followers.any:
            return cell
        each = (
            self._followers.following(self._user_x, c, policy.place) for c in np.atleast_2d(cell)
        )
        return np.array(list(each)).reshape(cell.shape)

    def worst(self, cell: np.ndarray, clock: Clock | None = None) -> np.ndarray | None:
        key = self._key(cell)
        while key not in self._worst:
            found = self.search(
                Run(clock or Clock()), self._plain.deviations(cell), *self._ends(cell)
            )
            if found.status != Status.OPTIMAL or found.point is None:
                return None
            point, followers = found.point, self._followers
            if followers.any:
                values = self._deepest(point, clock or Clock())
                place = followers.places(self._user_x, point.cell, values)
                point.x[followers.parts] = followers.values(self._user_x, point.cell, place)
                reached = followers.following(self._user_x, point.cell, place)
                # Intervals miss the conflicts of several ties, and those of rounding.
                if missed := set(point.cell[reached != point.cell].tolist()) - self._missed:
                    self._missed |= missed
                    continue
                point = point._replace(cell=reached)
            if self._missed:  # That may have emptied a narrow cell, in which the input itself lies.
                if (nominal := self._without_deviating_parts(cell, clock)) is None:
                    return None
                point = (point, nominal)[self.levels(np.stack((point.cell, nominal.cell))).argmin()]
            self._worst[key] = point
        return self._worst[key].cell

    def search(self, run: Run, allowed: np.ndarray, low: np.ndarray, high: np.ndarray) -> Outcome:
        """Maximise minus the row over some cells, with each feature's number within its ends."""
        rows = scaled(self.problem.rows, [0], -1.0)  # Only row 0 can hold a softmax.
        rows = rows._replace(softmax=tuple(t._replace(sign=-t.sign) for t in rows.softmax))
        problem = self._within(self.problem._replace(rows=rows), allowed, low, high)
        solver = ProductSolver(NonlinearSolver(WithoutOutliers(Search())))
        while (found := solver.prepare(problem).solve(run)).status != Status.INTERRUPTED:
            # The solver may take a value on a threshold to lie on its other side.
            if found.point is None or not (blamed := self._in_conflict(problem, found.point.cell)):
                return found
            others = np.isin(self._layout.cell_feature, blamed)
            others[found.point.cell] = False
            problem = with_rows(problem, np.array([-1.0]), offset=1.0 * others[None])
        raise KeyboardInterrupt

    def local_worst(self, cell: np.ndarray) -> np.ndarray:
        """With followers, `worst` must have been found: no move of one copy keeps the ties."""
        if self._followers.any:
            return self._worst[self._key(cell)].cell
        moved = self._tangent(cell).local_worst(cell)
        return (cell, moved)[int(self.levels(np.stack((cell, moved))).argmin())]

    def policy(self, worst: np.ndarray) -> Policy:
        policy = self._tangent(worst).policy(worst)
        if not self._followers.any:
            return policy
        case = self._user_x, worst, self.deviated_values(worst)
        return Policy(policy.cell, self._followers.places(*case), self._followers.touched(*case))

    def aimed(self, policy: Policy, cell: np.ndarray, is_point: np.ndarray) -> Policy:
        """The policy of a worst case at some chosen cells, with an `Aim` if it can have one."""
        return self._followers.aimed(self._user_x, self.deviated(policy, cell), policy, is_point)

    def deviated_values(self, worst: np.ndarray) -> np.ndarray:
        """The values of the followers' parts in a worst case that `worst` has found."""
        return self._worst[self._key(worst)].x[self._followers.parts]

    def _key(self, cell: np.ndarray) -> bytes:
        return np.packbits(self._plain.deviations(cell)).tobytes()

    def _without_deviating_parts(self, cell: np.ndarray, clock: Clock | None) -> Points | None:
        """The worst case in which the followers' parts are as chosen."""
        parts, ends = self._followers.parts, np.array(self._ends(cell))
        values = self._followers.nominal(self._user_x)
        ends[:, parts] = np.where(np.isnan(values), ends[:, parts], values)
        own = self.at(self._x, self._user_x)
        found = own.search(Run(clock or Clock()), self._plain.deviations(cell), *ends)
        if found.status != Status.OPTIMAL or found.point is None:
            return None
        found.point.x[parts], followers = values, self._followers
        place = followers.places(self._user_x, found.point.cell, values)
        return found.point._replace(cell=followers.following(self._user_x, found.point.cell, place))

    def _in_conflict(self, problem: Problem, cell: np.ndarray) -> list[int]:
        """The features whose cells cannot go together; see `Followers.in_conflict`."""
        if not self._followers.any:
            return []
        cells, layout = problem.cells, self._layout
        own, whole = np.array(((cells.low[cell], cells.high[cell]), allowed_extent(problem)))
        whole[:, layout.cell_feature[problem.allowed & np.isnan(cells.low)]] = np.nan
        if len(self._x):  # The chosen inputs are held, and not in the user's units.
            x = np.clip(self._user_x, layout.cells.low[cell], layout.cells.high[cell])
            held = slice(layout.tolerances.first_copy)
            own[:, held] = whole[:, held] = x[held]
        return self._followers.in_conflict(cell, own, whole)

    def _deepest(self, found: Points, clock: Clock) -> np.ndarray:
        """Values of the parts that keep the derived copies as far within their cells as can be."""
        worst = found.cell
        blank = blank_row(self.problem.rows)
        allowed = cell_mask(self.problem.cells, worst)
        problem = self._within(self.problem._replace(rows=blank), allowed, *self._ends(worst))
        rows = problem.rows
        ties = rows.required
        for row, size in zip(ties, row_values(problem, found)[1][ties], strict=True):
            rows = scaled(rows, [row], 1 / (size if size > NEAR_ZERO else 1.0))
        solver = NonlinearSolver(Search()).prepare(
            problem._replace(rows=with_minimum(rows, 0, ties))
        )
        if (outcome := solver.solve(Run(clock, gap=_DEPTH_GAP))).status == Status.INTERRUPTED:
            raise KeyboardInterrupt
        deepest = outcome.point or found
        parts, cells = self._followers.parts, problem.cells
        low, high, values = cells.low[worst[parts]], cells.high[worst[parts]], deepest.x[parts]
        # Only the very end of a tolerance may reach a threshold.
        spare = NONLINEAR_TIE * (high - low)
        values = np.where(
            values <= low + spare, low, np.where(values >= high - spare, high, values)
        )
        # Only 0 itself takes a product to a cell that sets 0 apart.
        is_zero = (np.abs(values) <= spare + NEAR_ZERO) & (low <= 0) & (high >= 0)
        return np.where(is_zero, 0.0, values)

    def _points(self, cell: np.ndarray) -> Points:
        cells = self.problem.cells
        return Points(cell, np.clip(self._x, cells.low[cell], cells.high[cell]))

    def _ends(self, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chosen features are held, and the copies are free within their tolerances."""
        held = self._points(cell).x
        ends = np.array((held, held))
        ends[:, self._layout.tolerances.copies] = np.nan
        ends[:, self._followers.parts] = self._followers.ends(self._user_x)
        low, high = np.where(np.isnan(ends), [[-np.inf], [np.inf]], ends)
        return low, high

    def _within(
        self, problem: Problem, allowed: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> Problem:
        """A problem on some cells, with the followers' ties as its constraints."""
        if self._followers.any:
            ties, feature = self._followers.ties, self._layout.cell_feature
            rows, allowed = (
                self._followers.without_ends(ties, self._missed),
                allowed & ties[0].allowed,
            )
            if len(self._x):  # The ties are in the user's units, and the chosen inputs are held.
                is_held = feature < self._layout.tolerances.first_copy
                value = np.where(is_held, np.nan_to_num(self._user_x)[feature], 0.0)
                rows = rows._replace(
                    slope=rows.slope * ~is_held, offset=rows.offset + rows.slope * value
                )
            own = extracted(rows, rows.required)
            problem = problem._replace(rows=appended(problem.rows, own))
        within = narrowed(restrict(problem._replace(allowed=allowed), allowed), low, high)
        assert within is not None
        return within

    def _tangent(self, cell: np.ndarray) -> Adversary:
        """The adversary of a sum of scores that changes as the row does near some cells."""
        rows, forest = self.problem.rows, self.problem.forest
        if not rows.operations:
            return self._linear(rows.weights[0], rows.softmax) or self._plain
        slopes, units = np.zeros(len(self.scores)), np.eye(len(self.scores))
        low, high = score_spans(forest, units)
        for score in np.flatnonzero(self.scores & (low < high)).tolist():
            step = _STEP * (high - low) * units[score]
            moved = (forest._replace(base=forest.base + own) for own in (step, -step))
            up, down = (
                evaluate(self.problem._replace(forest=f), self._points(cell))[0] for f in moved
            )
            slopes[score] = np.nan_to_num((up - down) / step[score], posinf=0.0, neginf=0.0)
        if np.count_nonzero(slopes) <= 1:  # Only these are few enough to be remembered.
            return self._linear(slopes) or self._plain
        return Adversary(self._layout, slopes, ())
