"""Finding a Pareto front by the epsilon-constraint method.

One objective is *optimized* while the other is *limited*, that is, made to reach some level. Each
optimum is then improved in the limited objective as far as that costs nothing, which puts it on
the front. Both objectives are held as *gains*: signed so that more is better.
"""

import heapq
import itertools
import math
from typing import NamedTuple

import numpy as np

from treeopt.core.run import Status
from treeopt.core.tolerances import FAR, FRONT_RESOLUTION, SUM_ROUNDING
from treeopt.errors import InputError
from treeopt.explore.series import Series
from treeopt.expressions.algebra import Expression
from treeopt.expressions.constraints import Constraint
from treeopt.problem.graph import support
from treeopt.problem.structure import Points
from treeopt.solve.answers import Answer
from treeopt.solve.outliers import median_step
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.result import Result
from treeopt.solve.task import Task

_OUTLINE = 16  # points that are spread out first, so that a time limit leaves the whole shape
_HALVINGS = 3  # in a row that find no point, before the rest of a gap is searched in one step
_MOST_HALVINGS = 12  # the same, where both objectives are smooth and no step is the next one


class FrontPoint(NamedTuple):
    gains: tuple[float, ...]
    sizes: tuple[float, ...]  # of the largest number that is added up in each objective
    input: Points
    result: Result
    is_tie_broken: bool = False  # until then, an optimum of one objective may lie off the front


class _Gap(NamedTuple):
    """Where points may still lie: past `left` in the limited objective, and short of `end`.

    Such a point also beats `right` in the optimized objective.
    """

    left: FrontPoint
    right: FrontPoint
    end: float
    misses: int = 0  # halvings in a row that have found nothing


class FrontTracer:
    """Finds up to `most` points of the front."""

    def __init__(
        self,
        series: Series,
        first: Task,
        expressions: list[Expression],
        senses: list[str],
        most: float,
    ) -> None:
        self._series, self._expressions, self._most = series, expressions, most
        tasks = first, Task.state(first.layout, expressions[1], senses[1], first.constraints)
        series.check_solver(task.objective.formula for task in tasks)
        self.signs = [task.objective.sign for task in tasks]
        # A limit on a linear objective is the easier one to keep.
        limitable = sorted((0, 1), key=lambda index: not tasks[index].objective.formula.is_linear)
        stepped = [index for index in limitable if _moves_in_steps(tasks[index])]
        if not stepped and most == math.inf:
            raise InputError(
                "Both objectives change smoothly with the inputs, so their front has no end of "
                "points. Say how many you want, as in n_points=20."
            )
        self._limited, self._has_steps = (stepped or limitable)[0], bool(stepped)
        self._optimized = 1 - self._limited
        self._alone = [series.prepare(task) for task in tasks]
        self._movable: dict[int, tuple[PreparedTask, Constraint]] = {}
        self._scales = np.zeros(2)  # how much each objective varies
        self._points: list[FrontPoint] = []
        self._gaps: list[tuple[float, int, _Gap]] = []  # a heap, the largest first
        self._narrow_gaps: list[_Gap] = []  # not worth halving again
        self._order = itertools.count()
        self.is_complete = False

    def trace(self) -> None:
        series, limited = self._series, self._limited
        if not self._find_ends():
            return
        left, right = self._points[self._optimized], self._points[limited]
        width = right.gains[limited] - left.gains[limited]
        self._push(_Gap(left, right, right.gains[limited]))
        while self._gaps and len(self._points) < self._most and not series.is_stopped:
            if series.run.progress.due:
                unknown = sum(gap.end - gap.left.gains[limited] for *_, gap in self._gaps)
                done = max(1 - unknown / width, len(self._points) / self._most)
                series.show(done, f"{len(self._points):,} points")
            self._search(heapq.heappop(self._gaps)[-1])
        rest = [gap for *_, gap in sorted(self._gaps)] + self._narrow_gaps
        self.is_complete = series.status == Status.OPTIMAL and all(map(self._is_empty, rest))

    def undominated(self) -> list[FrontPoint]:
        """The points, from the best in the first objective to the best in the second.

        One whose tie a limit kept from being broken takes that limit as its status.
        """
        kept: list[FrontPoint] = []
        for point in sorted(self._points, key=lambda point: point.gains, reverse=True):
            if not kept or self._beats(point.gains[1], kept[-1], 1):
                if kept and not self._beats(kept[-1].gains[0], point, 0):
                    kept.pop()
                kept.append(point)
        for point in kept:
            result = point.result
            if result.status == Status.OPTIMAL and not point.is_tie_broken:
                result.status = self._series.status
                result.bound, result.gap = self.signs[0] * math.inf, math.inf
        return kept

    def _find_ends(self) -> bool:
        """Add the optimum of each objective in turn. Return whether no limit came first."""
        series = self._series
        for prepared in self._alone:
            began = series.run.clock.elapsed
            answer = series.solve(prepared)
            if answer.point is not None:
                self._points.append(self._point(answer, began))
            elif not self._points:
                series.fail(prepared, answer.status)
            if series.is_stopped or answer.point is None:
                return False
        widths = np.abs(np.subtract(self._points[0].gains, self._points[1].gains))
        self._scales = np.minimum(widths, [FAR * _usual_step(p.task) for p in self._alone])
        for index in (0, 1):
            self._break_tie(index, solved_for=index)
        return True

    def _search(self, gap: _Gap) -> None:
        """Look for a point in the upper half of a gap, or else for the next one after its left."""
        (left, right, end, misses), series = gap, self._series
        is_spreading = len(self._points) < _OUTLINE or self._most < math.inf
        halves = not self._has_steps or (is_spreading and misses < _HALVINGS)
        level = left.gains[self._limited] / 2 + end / 2 if halves else -math.inf
        began = series.run.clock.elapsed
        answer = self._best_in(gap, level)
        series.note(answer.status)
        point = None
        if answer.point is not None:
            self._points.append(self._point(answer, began))
            point = self._break_tie(-1, solved_for=self._optimized)
            self._push(_Gap(point, right, end))
        if halves:
            self._push(_Gap(left, point or right, level, 0 if point else misses + 1))

    def _is_empty(self, gap: _Gap) -> bool:
        if self._series.run.clock.expired:
            return False
        status = self._best_in(gap, -math.inf).status
        if status == Status.INTERRUPTED:
            self._series.note(status)
        return status == Status.INFEASIBLE

    def _best_in(self, gap: _Gap, level: float) -> Answer:
        """The best input in a gap that also reaches `level` in the limited objective."""
        limited, left = self._limited, gap.left
        step = self._resolution(left, limited)
        while (level := max(level, left.gains[limited] + step)) <= gap.right.gains[limited]:
            answer = self._improve_on(gap.right, self._optimized, level, left.input)
            if answer.point is None or self._measure(answer)[0][limited] > left.gains[limited]:
                return answer
            step *= 100  # The solver's tolerance has let `left` in again.
        return Answer(Status.INFEASIBLE, math.nan, math.nan)

    def _break_tie(self, position: int, solved_for: int) -> FrontPoint:
        """Let an optimum of one objective gain all that it can for free in the other."""
        series, point = self._series, self._points[position]
        is_done = False
        if not series.is_stopped:
            began = series.run.clock.elapsed - point.result.stats.seconds["solve"]
            better = self._improve_on(point, 1 - solved_for, point.gains[solved_for])
            series.note(better.status)
            is_done = better.status in (Status.OPTIMAL, Status.INFEASIBLE)
            if point.result.status != Status.OPTIMAL:
                better = better._replace(status=point.result.status)
            if better.point is not None:
                point = self._point(better, began)
        self._points[position] = point._replace(is_tie_broken=is_done)
        return self._points[position]

    def _improve_on(
        self, point: FrontPoint, index: int, level: float, past: Points | None = None
    ) -> Answer:
        """The best input that beats a point in one objective and reaches `level` in the other."""
        number = self.signs[1 - index] * level
        prepared, limit = self._under_limit(index, number)
        run = self._series.next_run()
        answer = prepared.solve(run, limits={limit: number}, past=past, beat=point.input)
        if answer.point is None or self._beats(self.signs[index] * answer.value, point, index):
            return answer
        status = Status.INFEASIBLE if answer.status == Status.OPTIMAL else answer.status
        return Answer(status, math.nan, answer.bound)

    def _under_limit(self, index: int, number: float) -> tuple[PreparedTask, Constraint]:
        """One objective, with a movable limit on the other. The first call gives it its number."""
        if index not in self._movable:
            other, alone = self._expressions[1 - index], self._alone[index].task
            limit = other >= number if self.signs[1 - index] > 0 else other <= number
            expression, sense = self._expressions[index], alone.objective.sense
            task = Task.state(alone.layout, expression, sense, alone.constraints, [limit])
            self._movable[index] = self._series.prepare(task), limit
        return self._movable[index]

    def _point(self, answer: Answer, began: float) -> FrontPoint:
        """An answer for either objective, as a result for the first."""
        assert answer.point is not None
        gains, sizes = self._measure(answer)
        value = self.signs[0] * gains[0] + 0.0
        bound = value if answer.status == Status.OPTIMAL else self.signs[0] * math.inf
        first = answer._replace(value=value, bound=bound)
        second = self._alone[1].task.objective.signed
        result = self._series.result(self._alone[0], first, began, second)
        return FrontPoint(gains, sizes, answer.point, result)

    def _measure(self, answer: Answer) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The `gains` and `sizes` of an answer's point."""
        assert answer.evaluator is not None
        formulas = (prepared.task.objective.signed for prepared in self._alone)
        gains, sizes = np.hstack([answer.evaluator.lowest(own).measure(own) for own in formulas])
        return tuple(gains.tolist()), tuple(sizes.tolist())

    def _resolution(self, point: FrontPoint, index: int) -> float:
        """The least gain on a point that counts.

        It is a share of how much the objective varies, so an offset adds only its own rounding.
        Small values are told apart more finely, since a link such as exp spreads them unevenly.
        """
        size, scale = point.sizes[index], float(self._scales[index])
        has_trees = self._alone[index].task.objective.formula.outputs
        rounding = SUM_ROUNDING * size * (2 if has_trees else 1 / 16)  # A few terms round less.
        return FRONT_RESOLUTION * min(size + scale / FAR, scale) + rounding

    def _beats(self, gain: float, point: FrontPoint, index: int) -> bool:
        return gain > point.gains[index] + self._resolution(point, index)

    def _push(self, gap: _Gap) -> None:
        (left, right, end, misses), limited, optimized = gap, self._limited, self._optimized
        if not (
            self._beats(end, left, limited) and self._beats(left.gains[optimized], right, optimized)
        ):
            return
        if misses > _MOST_HALVINGS:
            self._narrow_gaps.append(gap)
        else:
            area = (end - left.gains[limited]) * (left.gains[optimized] - right.gains[optimized])
            heapq.heappush(self._gaps, (-area, next(self._order), gap))


def _usual_step(task: Task) -> float:
    """The objective's median change between neighbouring leaves or along one feature.

    Unlike its range, this ignores outliers. It is infinite where a link or a product bends it.
    """
    objective = task.objective
    if not objective.formula.is_linear or not getattr(objective.row, "is_linear", True):
        return math.inf
    return getattr(objective.row, "scale", 1.0) * median_step(task.solver_problem(), 0)


def _moves_in_steps(task: Task) -> bool:
    """Whether the objective takes only finitely many values."""
    if task.problem is None:
        return True
    cells, has_step = task.problem.cells, task.layout.kinds.has_step[task.layout.cell_feature]
    is_smooth = task.problem.allowed & (cells.low < cells.high) & ~has_step
    rows = task.problem.rows
    return not rows.slope[support(rows, [0])][:, is_smooth].any()
