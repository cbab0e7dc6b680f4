"""The best linear factor times a probability, such as a margin times a share, with any solver.

Facets bound the many curves of a softmax only loosely, whereas the search maximises its logarithm
directly. So this is a branch and bound over the factor's range. Maximising the probability on a
range gives a point. The factor is then pushed as far as that point's leaves allow. No input with a
smaller factor in the range can do better, so only the rest of the range stays open.
"""

import heapq
import math
from functools import partial
from typing import NamedTuple

import numpy as np

from treeopt.core.run import Run, Status
from treeopt.core.tolerances import SOLVER_FEASIBILITY
from treeopt.model import links
from treeopt.problem.bounds import cell_tops, feature_tops, row_range
from treeopt.problem.cells import cell_features
from treeopt.problem.edit import Variant, with_rows
from treeopt.problem.forest import evaluate, has_inputs, restrict, same_leaves
from treeopt.problem.graph import appended, extracted, is_nonlinear, scaled
from treeopt.problem.operations import PRODUCT, Operation, first_reaching
from treeopt.problem.solver import Outcome, Solver, Starts
from treeopt.problem.structure import Points, Problem, Rows, Softmax
from treeopt.solve.outliers import check_accuracy
from treeopt.solve.wrapper import Wrapper

_FARTHEST = 745.0  # of the levels from 0; beyond it, a probability is 0 or 1


class _Product(NamedTuple):
    """A row 0 that is a constant, plus the `factor` times `offset + scale * probability`.

    The probability is `1 / (1 + exp(rivals @ scores).sum())`.
    """

    factor: Rows  # one row, without trees
    offset: float
    scale: float
    rivals: np.ndarray  # (other classes, scores)

    @classmethod
    def of(cls, rows: Rows) -> "_Product | None":
        times, product = _only_term(rows, 0)
        if product is None or product.kind != PRODUCT or rows.weights[0].any():
            return None
        for factor, other in (product.operands, product.operands[::-1]):
            scale, link = _only_term(rows, other)
            if link is None or link.curve is None or link.curve.function is not links.sigmoid:
                continue
            if rows.weights[[factor, other]].any() or is_nonlinear(rows)[factor]:
                continue
            rivals = _exponents(rows, link.operands[0], -1.0)
            # With two classes and some constraint, facets are quicker.
            if rivals is not None and (len(rivals) > 1 or not rows.required):
                own = scaled(extracted(rows, [factor]), [0], times)
                return cls(own, rows.constant[other], scale, rivals)
        return None

    def level(self, side: float) -> Rows:
        """A row that rises with `side` times the second factor: log odds, or a log softmax."""
        sign, rows = math.copysign(1.0, side * self.scale), scaled(self.factor, [0], 0.0)
        if len(self.rivals) == 1:
            return rows._replace(weights=-sign * self.rivals)
        classes = np.append(self.rivals[0].argmin(), self.rivals.argmax(axis=1)).astype(np.int32)
        return rows._replace(softmax=(Softmax(0, sign, classes, 0),))

    def second(self, side: float, levels: np.ndarray) -> np.ndarray:
        """`side` times the second factor, at some values of its `level`."""
        signed = math.copysign(1.0, side * self.scale) * levels
        chance = links.sigmoid(signed) if len(self.rivals) == 1 else np.exp(np.minimum(signed, 0))
        return side * (self.offset + self.scale * chance)


def _only_term(rows: Rows, row: int) -> tuple[float, Operation | None]:
    """The one operation that adds to a row without inputs, if so, and its coefficient."""
    uses = [(c, own) for own in rows.operations for used, c in own.uses if used == row]
    has_inputs = rows.slope[row].any() or rows.offset[row].any()
    return uses[0] if len(uses) == 1 and not has_inputs else (0.0, None)


def _exponents(rows: Rows, row: int, sign: float) -> np.ndarray | None:
    """The weights for which `sign` times a row is `log(exp(weights @ scores).sum())`, if any.

    This undoes the way in which `compiler.lowering` writes the rivals of a class.
    """
    if rows.constant[row] or rows.slope[row].any() or rows.offset[row].any():
        return None
    own = sign * rows.weights[row, None]
    if not is_nonlinear(rows)[row]:
        return own
    coefficient, link = _only_term(rows, row)
    if link is None or link.curve is None or link.curve.function is not links.softplus:
        return None
    more = _exponents(rows, link.operands[0], 1.0) if sign * coefficient == 1 else None
    return None if more is None else np.vstack((own, own + more))


class ProductSolver(Wrapper):
    """Takes a row 0 that is such a product, and leaves all else to a solver of operations."""

    def _applies(self, problem: Problem) -> bool:
        return _Product.of(problem.rows) is not None

    def _solve(self, problem: Problem, run: Run, starts: Starts | None) -> Outcome:
        if (product := _Product.of(problem.rows)) is None:  # A variant has added terms to row 0.
            return self.solver.prepare(problem).solve(run, starts=starts)
        return _ProductSearch(self.solver, problem, product, run).solve(starts)


class _Range(NamedTuple):
    """Values of `side * factor`, at which `side` times the second factor is at most `ceiling`.

    Negative factors have the side -1, so these values are never negative.
    """

    priority: float  # minus the bound
    side: float
    low: float
    high: float
    ceiling: float
    step: float  # how far past a finished factor the next range starts


class _BestLevel:
    """Maximises a level while a signed factor, which is row 0 of `problem`, is kept to a range."""

    def __init__(self, solver: Solver, problem: Problem, level: Rows) -> None:
        rows, feature, signs = problem.rows, cell_features(problem.cells), np.array([1.0, -1.0])
        # The most that the factor, and its negative, can be with each cell.
        self._most, spread = np.empty((2, len(feature))), np.zeros(len(problem.cells.integer))
        for most, sign in zip(self._most, signs, strict=True):
            tops, best = cell_tops(problem, 0, sign), feature_tops(problem, 0, sign)
            most[:] = sign * rows.constant[0] + best.sum() - best[feature] + tops
            spread += best
        is_varied = spread > 0
        # A factor of one feature that no constraint holds is kept to its range by cells alone.
        self._has_rows = is_varied.sum() > 1 or rows.slope[1:, is_varied[feature]].any()
        problem = problem._replace(rows=appended(level, extracted(rows, rows.required)))
        if self._has_rows:
            slope, offset = np.outer(signs, rows.slope[0]), np.outer(signs, rows.offset[0])
            problem = with_rows(problem, signs * rows.constant[0], slope=slope, offset=offset)
        self._problem, self._prepared = problem, solver.prepare(problem)

    def solve(self, run: Run, low: float, high: float) -> Outcome:
        limits = np.array([low, -high])
        allowed = (self._most >= limits[:, None] - SOLVER_FEASIBILITY / 4 * high).all(axis=0)
        if not has_inputs(self._problem.cells, allowed):
            return Outcome(Status.INFEASIBLE, None, -math.inf, run.cutoff)
        constant = self._problem.rows.constant.copy()
        if self._has_rows:
            constant[-2:] -= limits
        outcome = self._prepared.solve(run, Variant(allowed, constant=constant))
        check_accuracy(self._problem, outcome)
        return outcome


class _ProductSearch:
    """One solve. Its bounds are those of the product, without the constant of row 0."""

    def __init__(self, solver: Solver, problem: Problem, product: _Product, run: Run) -> None:
        self._solver, self._problem, self._product, self._run = solver, problem, product, run
        self._required = extracted(problem.rows, problem.rows.required)
        self._shift = float(problem.rows.constant[0])
        self._best = Outcome(Status.INFEASIBLE, None, -math.inf, run.cutoff)
        self._effort = self._best  # only its counts of nodes and constraints matter
        self._levels: dict[float, _BestLevel] = {}
        self._open: list[_Range] = []

    def solve(self, starts: Starts | None) -> Outcome:
        for side in (1.0, -1.0):
            low, high = row_range(self._with_factor(side), 0)
            if high > 0 or (side > 0 and high == 0):
                ceiling = self._second(side, _FARTHEST)
                step = max(SOLVER_FEASIBILITY * high, math.ulp(0.0))  # Even [0, 0] must end.
                self._push(side, max(low, 0.0), high, ceiling, step)
        run, status, bound = self._run, Status.OPTIMAL, -math.inf
        try:
            while self._open and status == Status.OPTIMAL:
                if -self._open[0].priority <= self._target + SOLVER_FEASIBILITY * abs(self._target):
                    break
                bound = self._shift - self._open[0].priority
                run.show(self._best.value, bound, self._effort.nodes)
                reason = self._best.point and run.stop_reason(self._best.value, bound)
                status = reason or self._explore(heapq.heappop(self._open))
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        if status == Status.OPTIMAL:
            status, bound = Status.OPTIMAL if self._best.point else Status.INFEASIBLE, run.cutoff
        elif starts is not None:
            self._keep_best(starts())
        best = self._effort.followed_by(self._best)
        return best._replace(status=status, bound=max(bound, best.value))

    @property
    def _target(self) -> float:
        """The product to beat."""
        return max(self._best.value, self._run.cutoff) - self._shift

    def _with_factor(self, sign: float) -> Problem:
        """The problem whose row 0 is the factor times a sign."""
        rows = appended(scaled(self._product.factor, [0], sign), self._required)
        return self._problem._replace(rows=rows)

    def _second(self, side: float, level: float) -> float:
        return float(self._product.second(side, np.array([level]))[0])

    def _push(self, side: float, low: float, high: float, ceiling: float, step: float) -> None:
        if low <= high:
            bound = ceiling * (high if ceiling >= 0 else low)
            heapq.heappush(self._open, _Range(-bound, side, low, high, ceiling, step))

    def _explore(self, span: _Range) -> Status:
        """Finish part of a range and queue the rest; any status but optimal ends the search."""
        _, side, low, high, _, step = span
        divisor, second = high if self._target >= 0 else low, partial(self._product.second, side)
        needed = self._target / divisor if divisor else -math.inf
        if (cutoff := first_reaching(second, needed, -_FARTHEST, _FARTHEST)) == math.inf:
            return Status.OPTIMAL
        if side not in self._levels:
            level = self._product.level(side)
            self._levels[side] = _BestLevel(self._solver, self._with_factor(side), level)
        found = self._levels[side].solve(self._inner_run(cutoff), low, high)
        self._effort = self._effort.followed_by(found)
        if found.point is None:
            return Status.OPTIMAL if found.status == Status.INFEASIBLE else found.status
        ceiling = self._second(side, found.value)
        direction = 1.0 if ceiling >= 0 else -1.0  # in which the factor raises the product
        factor, status = self._furthest(found.point, side * direction)
        if found.status != Status.OPTIMAL or status != Status.OPTIMAL:
            return status if found.status == Status.OPTIMAL else found.status
        if factor < (low if direction > 0 else -high):
            step *= 10  # The solver's tolerance let it return a factor that was already finished.
        if direction > 0:
            low = max(max(factor, low) + step, self._target / ceiling if ceiling else low)
        else:
            high = min(min(-factor, high) - step, self._target / ceiling)
        if low <= high:
            middle = low / 2 + high / 2
            self._push(side, low, middle, ceiling, step)
            self._push(side, math.nextafter(middle, math.inf), high, ceiling, step)
        return Status.OPTIMAL

    def _furthest(self, point: Points, sign: float) -> tuple[float, Status]:
        """The most that `sign * factor` can be within the point's leaves."""
        box, inside = self._with_factor(sign), same_leaves(self._problem, point.cell)
        cells, status = box.cells, Status.OPTIMAL
        if box.rows.required:
            found = self._solver.prepare(restrict(box, inside)).solve(self._inner_run(-math.inf))
            self._effort = self._effort.followed_by(found)
            cell, x = found.point or point
            status = Status.OPTIMAL if found.status == Status.INFEASIBLE else found.status
        else:  # Each feature takes its best end.
            tops = cell_tops(box._replace(allowed=inside), 0, 1.0)
            cell = np.lexsort((tops, cell_features(cells)))[cells.start[1:] - 1].astype(np.int32)
            x = np.choose(np.sign(box.rows.slope[0, cell]).astype(int) + 1, [-np.inf, 0.0, np.inf])
        point = Points(cell, np.clip(np.nan_to_num(x), cells.low[cell], cells.high[cell]))
        self._keep_best(Points(point.cell[None], point.x[None]))
        return float(evaluate(box, point)[0]), status

    def _keep_best(self, points: Points) -> None:
        values = evaluate(self._problem, points)[:, 0]
        if len(values) and (value := float(values.max())) > max(self._best.value, self._run.cutoff):
            self._best = self._best._replace(point=points.at(values.argmax()), value=value)

    def _inner_run(self, cutoff: float) -> Run:
        return Run(self._run.clock, self._run.threads, cutoff=cutoff)
