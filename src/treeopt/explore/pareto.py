"""The trade-off between two objectives."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from treeopt.core.arguments import as_count, as_names
from treeopt.core.run import Status
from treeopt.errors import InputError
from treeopt.explore.epsilon_constraint import FrontTracer
from treeopt.explore.frames import PRINT_PREFIX, results_frame
from treeopt.explore.series import Series
from treeopt.expressions.functions import Expression, as_expression
from treeopt.plotting.curves import plot_front
from treeopt.solve.options import Options, sense_sign
from treeopt.solve.result import Result
from treeopt.solve.task import read_statement

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Front(list[Result]):
    """A list of `Result`, from the best value of the first objective to the best of the second.

    Each result's `value` is that of the first objective, and its `status` is optimal only if no
    limit cut its solves short. Values count as equal within 1e-9 of their range along the front.

    Attributes
    ----------
    values : ndarray of shape (points, 2)
        Both objectives at each point.
    names, senses : tuple
        Each objective's name, and ``"max"`` or ``"min"``.
    status : str
        ``"optimal"`` if all that was asked for is found and proved, or else the limit that was met.
    is_complete : bool
        Whether the front has no other points.
    """

    values: np.ndarray
    names: tuple[Hashable, ...]
    senses: tuple[str, ...]
    status: Status
    is_complete: bool

    def to_frame(self, prefix: str = "") -> pd.DataFrame:
        """One row per point: both objectives, ``status``, and the inputs after `prefix`."""
        return results_frame(dict(zip(self.names, self.values.T, strict=True)), self, prefix)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the first objective against the second, on the given or new matplotlib axes."""
        is_proved = np.array([result.status == Status.OPTIMAL for result in self], bool)
        return plot_front(ax, self.values, is_proved, self.names, self.senses, self.is_complete)

    def __repr__(self) -> str:
        extent = "the whole front" if self.is_complete else "part of the front"
        return f"{len(self):,} points, {extent} ({self.status})\n\n{self.to_frame(PRINT_PREFIX)}"


def pareto(
    objectives: Sequence[tuple[Any, str]],
    *,
    n_points: int | None = None,
    names: Sequence[Hashable] = ("objective_1", "objective_2"),
    **options: Unpack[Options],
) -> Front:
    """Find the inputs at which neither of two objectives can improve without the other's loss.

    Parameters
    ----------
    objectives : list of two (objective, sense)
        Each objective is a fitted model or an expression, and each sense "max" or "min".
    n_points : int, optional
        Stop at this many points, spread along the front and including both ends. By default the
        whole front is found, one input for each pair of values. It is finite if one objective
        moves in steps, as a prediction does; otherwise `n_points` is required.
    names : pair, default=("objective_1", "objective_2")
        The objectives' names in frames and plots.
    **options
        Those of `optimize`. `output` applies to the objectives that are bare models.

    Returns
    -------
    Front

    Raises
    ------
    Interrupted
        On Ctrl-C. Its `result` is the front so far.
    """
    series, tracer = Series(options), None
    expressions, senses = _read_objectives(objectives, series.arguments.pop("output", None))
    most = math.inf if n_points is None else as_count(n_points, "n_points", least=2)
    names = as_names(names)
    if len(names) != 2 or len({*names, "status"}) != 3:
        raise InputError(f'`names` must be two different names other than "status", not {names}.')
    with series.working():
        first, also = expressions[0], expressions[1:]
        task = read_statement(first, senses[0], **series.arguments, also=also).task()
        tracer = FrontTracer(series, task, expressions, senses, most)
        tracer.trace()
    if tracer is None:
        return series.finish(None)
    points = tracer.undominated()
    front = Front(point.result for point in points)
    front.values = np.array([point.gains for point in points]).reshape(-1, 2) * tracer.signs + 0.0
    front.names, front.senses, front.status = names, tuple(senses), series.status
    front.is_complete = tracer.is_complete and series.status == Status.OPTIMAL
    return series.finish(front)


def _read_objectives(objectives: Any, output: Any) -> tuple[list[Expression], list[str]]:
    pairs = objectives if isinstance(objectives, list | tuple) else ()
    if len(pairs) != 2 or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise InputError(
            'pareto takes two pairs of an objective and a sense, as in [(model, "max"), '
            '(cost, "min")]. Limit any further objective with a constraint.'
        )
    # `output` is for the bare models. If there is none, `as_expression` refuses it.
    has_model = not all(isinstance(objective, Expression) for objective, _ in pairs)
    expressions = [
        as_expression(given, None if has_model and isinstance(given, Expression) else output)
        for given, _ in pairs
    ]
    for _, sense in pairs:
        sense_sign(sense)
    return expressions, [sense for _, sense in pairs]
