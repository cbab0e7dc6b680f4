"""The widest window, by bisection over its width."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from treeopt.compiler.distance import row_values
from treeopt.compiler.domain import decoded
from treeopt.core.clock import Clock
from treeopt.core.run import Status
from treeopt.core.tolerances import WIDTH_RESOLUTION
from treeopt.errors import InputError
from treeopt.explore.series import Series, Stopped
from treeopt.explore.window.judge import Judge
from treeopt.explore.window.placing import Placing
from treeopt.explore.window.result import Window
from treeopt.explore.window.widening import SafeBox
from treeopt.expressions.algebra import Expression
from treeopt.solve.answers import Answer
from treeopt.solve.background import Background
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.task import Statement, Task, read_statement

_SEARCH_SHARE = 0.8  # of a time limit; the rest is for widening the best box
# The share by which an interval grows at a time: while `width` can still rise, and afterwards.
_FINE_GROWTH, _COARSE_GROWTH = 1 / 16, 1 / 4
_MODEST_WIDTH = 0.02  # a trial that gains no more than this is never given up early


def window(constraints: Any, *, around: Any = None, **options: Any) -> Window:
    """Find the widest ranges of the inputs throughout which every constraint holds.

    First it maximises `width`: the least share of its allowed range that any free number's
    interval covers. Then it moves the sides outwards until none can move. Categories, bools and
    listed values do not count for the width, and get as many values as are then safe.

    Parameters
    ----------
    constraints : list or dict
        As in `optimize`. One constraint may not add a free number to a prediction.
    around : dict, Series or one-row table, optional
        An input that must lie inside. A dict may name only some features.
    **options
        Those of `optimize`. Each free number needs `data` or `bounds`. With `step`, the ends are
        multiples of it. With `tolerance`, the predictions also hold that far beyond the window.

    Returns
    -------
    Window
        It is safe whatever its `status`. A limit leaves open only whether a wider one exists.

    Raises
    ------
    InfeasibleError
        If no input meets the constraints.
    InputError
        If `around` does not.
    Interrupted
        On Ctrl-C. Its `result` is the widest window so far.
    """
    series, search = Series(options), None
    with series.working():
        statement = read_statement(Expression([]), constraints=constraints, **series.arguments)
        if statement.limits.common_step is None:  # Ranges need not keep off the thresholds.
            statement = statement._replace(limits=statement.limits._replace(common_step=0.0))
        search = _WidthSearch(series, statement, around)
        search.run()
    return series.finish(search and search.result())


class _WidthSearch:
    def __init__(self, series: Series, statement: Statement, around: Any) -> None:
        space, limits, run = statement.space, statement.limits, series.run
        self._around = {} if around is None else row_values(space, around, "around")
        # A value that the user's own row lacks may stay missing.
        gaps = [space.names[index] for index, x in self._around.items() if math.isnan(x)]
        limits = limits._replace(allow_missing=(*limits.allow_missing, *gaps))
        self._series, self._statement = series, (statement := statement._replace(limits=limits))
        self._placing = placing = Placing(statement, self._around)
        self._ranges = np.where(placing.is_free, placing.high - placing.low, np.nan)
        self._base = placing.whole(np.zeros(len(self._ranges)))
        self._clock = Clock(_SEARCH_SHARE * run.clock.remaining)
        self._nodes = 0
        lengths = placing.lengths(0.0)
        answer = self._solve(lengths, run.clock)
        if answer.point is None:
            self._fail(answer.status)
        self._judge = Judge(self._base, run.threads)
        self._best = SafeBox(self._judge, self._ranges, answer.point.x, Clock())
        self._best.stretch(lengths)  # whatever the time, or the box might not hold `around`
        self._best.clock = run.clock
        self._too_hard = 1.0  # the least width whose trial was given up
        self._bound = self._judge.linear_bound(self._ranges)

    def run(self) -> None:
        series = self._series
        try:
            self._best.widen(_FINE_GROWTH, until_stuck=True)
            for width in self._widths():
                series.show(1 - self._bound + self._best.width, f"width {self._best.width:.2%}")
                lengths = self._placing.lengths(width)
                # A bold trial must leave time for a more modest one.
                is_bold = width > 2 * self._best.width + _MODEST_WIDTH
                answer = self._solve(lengths, Clock(self._clock.remaining / (3 if is_bold else 1)))
                if answer.point is not None:
                    self._improve(answer.point.x, lengths)
                elif answer.status == Status.TIME_LIMIT and is_bold:
                    self._too_hard = width
                    continue
                elif answer.status != Status.INFEASIBLE:
                    series.note(answer.status)
                    break
                if self._best.width < width - WIDTH_RESOLUTION / 2:
                    self._bound = width
            if series.status != Status.INTERRUPTED:
                self._best.widen(_COARSE_GROWTH)
                self._best.add_choices()
        except Stopped:
            series.note(Status.TIME_LIMIT)

    def result(self) -> Window:
        width, (box, point) = self._best.width, self._best.finished()
        bound = width if self._is_proved else self._bound
        answer = Answer(self._series.status, width, bound, point, box, self._nodes)
        return Window(Background(self._base), answer, self._ranges)

    @property
    def _is_proved(self) -> bool:
        return self._bound - self._best.width <= 1.5 * WIDTH_RESOLUTION

    def _widths(self) -> Iterator[float]:
        """The widths to try: mostly the middle of what is open, and at times just over the best.

        Thresholds end most windows, so the best one is found long before bisection would prove it.
        """
        run = self._series.run
        for trial in itertools.count(1):
            width = self._best.width
            if self._is_proved:
                return
            if run.is_close(width, self._bound) or self._clock.expired:
                is_late = self._clock.expired
                return self._series.note(Status.TIME_LIMIT if is_late else Status.GAP_LIMIT)
            is_probe = trial % 2 == 0 and self._bound - width < 0.02
            top = min(self._too_hard, self._bound) if self._too_hard > 2 * width else self._bound
            yield width + WIDTH_RESOLUTION if is_probe else (width + top) / 2

    def _solve(self, lengths: np.ndarray, clock: Clock) -> Answer:
        task = self._placing.whole(lengths) if lengths.any() else self._base
        answer = self._solve_task(self._placing.placed(task, lengths), clock)
        self._nodes += answer.nodes
        return answer

    def _solve_task(self, task: Task, clock: Clock) -> Answer:
        run = replace(self._series.next_run(), clock=clock, gap=0.0, absolute_gap=0.0)
        answer = PreparedTask(task, self._series.solver).solve(run)
        if answer.status == Status.INTERRUPTED:
            raise KeyboardInterrupt
        return answer

    def _improve(self, corner: np.ndarray, lengths: np.ndarray) -> None:
        box = SafeBox(self._judge, self._ranges, corner, self._series.run.clock)
        box.stretch(lengths)
        try:
            box.balance()
            box.widen(_FINE_GROWTH, until_stuck=True)
        finally:
            self._best = max(self._best, box, key=lambda own: own.width)

    def _fail(self, status: Status) -> NoReturn:
        """Say why there is not even a window of no width."""
        series, statement, space = self._series, self._statement, self._statement.space
        if not self._around or status != Status.INFEASIBLE:
            series.fail(PreparedTask(statement.task(), series.solver), status)
        x = np.full(len(self._base.layout.kinds.integer), math.nan)
        x[list(self._around)] = list(self._around.values())
        values = decoded(space.features, self._base.layout.kinds, x)
        for index, value in self._around.items():
            if not self._placing.allows(index, value):
                raise InputError(
                    f"`around` has {space.names[index]!r} = {values[index]!r}, which `data`, "
                    "`bounds`, `fixed`, `step` or `tolerance` rules out. Widen or drop that limit."
                )
        for constraint in statement.constraints:
            alone = Placing(statement._replace(constraints=[constraint]), self._around)
            lengths = alone.lengths(0.0)
            task = alone.placed(alone.whole(lengths), lengths)
            if self._solve_task(task, series.run.clock).status == Status.INFEASIBLE:
                raise InputError(
                    f"`around` breaks {constraint}, so no window holds it. Pass an input that "
                    "meets the constraints, such as the `x` of `optimize`."
                )
        raise InputError("No input with the values of `around` meets all the constraints.")
