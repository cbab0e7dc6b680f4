"""What the functions that solve many times share: options, one clock and one progress bar."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from treeopt.compiler.formulas import Formula
from treeopt.core.arguments import as_limit
from treeopt.core.jit import now
from treeopt.core.progress import Progress
from treeopt.core.run import Run, Status
from treeopt.errors import Interrupted
from treeopt.mip.model import refuse_softmax
from treeopt.mip.solver import MipSolver
from treeopt.solve.answers import Answer
from treeopt.solve.background import Background
from treeopt.solve.optimize import conclude
from treeopt.solve.options import read_options
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.result import Result
from treeopt.solve.task import Task
from treeopt.solve.trials import Trials

_FIRST_BATCH = 64
_BATCH_SECONDS = 0.1
_BATCH_ENTRIES = 1 << 22  # points times cells, which bounds the memory that decoding takes


class Stopped(Exception):
    """A limit came in the middle of a step that has no partial result."""


class Series:
    """The solves of one call.

    Attributes
    ----------
    arguments : dict
        The options that describe the problem, for `read_statement`.
    status : Status
        Optimal, until a limit cuts one of the solves short.
    each : float
        The time limit of one row or model.
    """

    def __init__(self, options: Mapping[str, Any], each: float | None = None) -> None:
        self.run, self.solver, self.arguments = read_options(options)
        self.each = math.inf if each is None else as_limit(each, "time_limit_each")
        self.status = Status.OPTIMAL
        self._shown = 0.0, ""
        self._background: Background | None = None  # the first result's, which the rest share

    @property
    def is_stopped(self) -> bool:
        """Whether no further solve should begin."""
        if self.status != Status.INTERRUPTED and self.run.clock.expired:
            self.status = Status.TIME_LIMIT
        return self.status in (Status.TIME_LIMIT, Status.INTERRUPTED)

    @property
    def stop_reason(self) -> Status:
        """The status of whatever the series has not reached."""
        return Status.INTERRUPTED if self.status == Status.INTERRUPTED else Status.TIME_LIMIT

    def show(self, fraction: float, text: str) -> None:
        self._shown = fraction, text
        self.run.progress.update(fraction, text)

    def next_run(self) -> Run:
        """The limits for one solve, which keeps the series' bar alive while it works."""
        return replace(self.run, progress=_InnerProgress(self.run.progress, *self._shown))

    def check_solver(self, formulas: Iterable[Formula]) -> None:
        """Refuse now what the solver would refuse as an objective or a limit of a later solve."""
        outputs = (output for own in formulas if own.is_one_output for output in own.outputs)
        if isinstance(self.solver, MipSolver) and any(o.plain.softmax is not None for o in outputs):
            refuse_softmax()

    def prepare(self, task: Task) -> PreparedTask:
        """The task, ready to solve. One that is plainly infeasible is an error."""
        prepared = PreparedTask(task, self.solver)
        if task.problem is None:
            self.fail(prepared, Status.INFEASIBLE)
        return prepared

    def solve(self, prepared: PreparedTask, **variant: Any) -> Answer:
        answer = prepared.solve(self.next_run(), **variant)
        self.note(answer.status)
        return answer

    def note(self, status: Status) -> None:
        if status not in (Status.OPTIMAL, Status.INFEASIBLE) and self.status != Status.INTERRUPTED:
            self.status = status

    def result(
        self, prepared: PreparedTask, answer: Answer, began: float, kept: Formula | None = None
    ) -> Result:
        """The result of a solve that `began` at that time, or the error for having none."""
        if answer.point is None:
            self.fail(prepared, answer.status)
        trials = Trials(self.solver, self.run.threads)
        self._background = self._background or Background(prepared.task, trials)
        seconds = {"solve": self.run.clock.elapsed - began}
        return Result(prepared.task, answer, prepared.solver.name, seconds, self._background, kept)

    def fail(self, prepared: PreparedTask, status: Status) -> NoReturn:
        """Raise the error that `optimize` has for a task with no answer."""
        conclude(prepared.task, Answer(status, math.nan, math.nan), prepared.solver, self.run, {})
        raise AssertionError

    @contextmanager
    def working(self) -> Iterator[None]:
        """Show progress, and turn Ctrl-C into a status, so that finished work can be gathered."""
        try:
            with self.run.progress:
                yield
        except KeyboardInterrupt:
            self.status = Status.INTERRUPTED

    def finish(self, gathered: Any) -> Any:
        if self.status == Status.INTERRUPTED:
            raise Interrupted(gathered)
        return gathered


class Batches:
    """Cuts work on many points into batches.

    They grow until each takes some tenths of a second: long enough to share the cost of a call
    of `predict`, and short enough for the caller to keep a time limit.
    """

    def __init__(
        self, cells: int, first: int = _FIRST_BATCH, seconds: float = _BATCH_SECONDS
    ) -> None:
        self.largest, self._seconds = math.ceil(_BATCH_ENTRIES / cells), seconds
        self._size = min(first, self.largest)

    def of(self, count: int) -> Iterator[slice]:
        start = 0
        while start < count:
            end, began = min(start + self._size, count), now()
            yield slice(start, end)
            rate = (end - start) / max(now() - began, 1e-6)
            if end - start == self._size:
                self._size = min(math.ceil(rate * self._seconds), self.largest)
            start = end


class _InnerProgress(Progress):
    """Shows one solve's progress on the bar of the whole series."""

    def __init__(self, whole: Progress, fraction: float, text: str) -> None:
        super().__init__(False)
        self._whole, self._fraction, self._text = whole, fraction, text

    @property
    def due(self) -> bool:
        return self._whole.due

    def update(self, fraction: float, text: str) -> None:
        self._whole.update(self._fraction, f"{self._text}; this solve {fraction:.0%}")
