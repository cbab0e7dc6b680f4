"""The main call."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from treeopt.core.run import Run, Status
from treeopt.errors import InputError, Interrupted, NoSolutionError
from treeopt.problem.solver import Solver
from treeopt.solve.answers import Answer
from treeopt.solve.background import Background
from treeopt.solve.options import Options, read_options
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.result import Result
from treeopt.solve.task import Task, read_statement
from treeopt.solve.trials import Trials


def optimize(
    objective: Any,
    sense: str | None = None,
    *,
    data: Any = None,
    bounds: Mapping[Any, Any] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    integer: Iterable[Any] = (),
    step: Mapping[Any, float] | float | None = None,
    tolerance: Mapping[Any, Any] | float | str | None = None,
    allow_missing: Iterable[Any] = (),
    output: Hashable | None = None,
    constraints: Any = (),
    derived: Mapping[Any, Any] | str = "auto",
    solver: str | Solver = "auto",
    time_limit: float | None = None,
    gap: float = 0.0,
    absolute_gap: float = 0.0,
    threads: int | None = None,
    progress: bool | None = None,
) -> Result:
    """Find the inputs on which a fitted ensemble, or an expression, takes its best value.

    Parameters
    ----------
    objective : fitted model, Ensemble or expression
        For a classifier, the objective is the probability of the class `output`.
    sense : {"max", "min"}, optional
        By default "max", but a distance needs it spelled out.
    data : table, optional
        Training rows. They give each feature its default bounds and labels, and an integer, bool
        or float32 column allows only values of that type. Other columns are ignored.
    bounds : dict, optional
        ``{feature: (low, high)}``, or ``{feature: {allowed values or labels}}``; a feature is a
        name or a column index. In a pair, None keeps that side from `data` and an infinity opens
        it. Without `data` or a bound, a feature is unbounded.
    fixed : dict, optional
        ``{feature: value}``. NaN fixes a feature as missing.
    integer : list, optional
        Features that must be whole numbers.
    step : dict or float, optional
        ``{feature: size}``: the feature takes only multiples of it. One size covers every number
        that is not fixed or listed. By default, a feature whose own value enters an expression
        keeps off the thresholds by enough to be rounded to about six digits of its range, and
        takes no amount nearer 0 than `data` has. A step of 0 lifts both.
    tolerance : float, str or dict, optional
        How far the inputs may be off in practice: a number in a feature's own units, or a share of
        its value such as ``"2%"``. Alone, it covers every number that is not fixed. A dict gives
        it by feature, and for a category the set of labels that may occur. Every prediction then
        counts at its worst, in the objective and in each constraint.
    allow_missing : list, optional
        Features for which "missing" may be chosen.
    output : label or int, optional
        A class label or an output's index. A binary classifier defaults to its positive class.
    constraints : list or dict, optional
        Comparisons of expressions, `isin` tests, `predicts` and `near`. The keys of a dict name
        them in results and errors, and each of its values is one constraint or a list. Join them
        with ``|``, ``&`` and ``~``.
    derived : dict or "auto", default="auto"
        ``{feature: expression}``: features that are computed from others. "auto" takes the dummy
        columns, sums, differences, products and ratios that `data` shows, and ``{}`` takes none.
    solver : {"auto", "search", "gurobi", "scip"}, or a Search, Gurobi or SCIP
        "auto" is the search, or SCIP for 100 or more constraints on a very small model.
    time_limit : float, optional
        Seconds for the whole call, first compilation aside. Running out is not an error: you get
        the best input so far, with the status ``"time_limit"``.
    gap, absolute_gap : float, default=0
        Stop once the bound is this close to the value. By default the optimum is proved.
    threads : int, optional
        By default, the cores that this process may use.
    progress : bool, optional
        By default a bar appears after a second, on a terminal or in a notebook.

    Returns
    -------
    Result
        Every prediction is the same throughout `ranges`, and `x` is one input there. No allowed
        input beats `bound`. Other ranges may tie with these.

    Raises
    ------
    InputError, UnsupportedModelError
        Before any solving, for an argument or a model that cannot be used.
    InfeasibleError
        If no input meets the bounds and constraints. It names those that conflict.
    NoSolutionError
        If a limit comes before any feasible input.
    Interrupted
        On Ctrl-C. Its `result` is the best so far.

    Examples
    --------
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> forest = RandomForestRegressor(bootstrap=False).fit([[0], [2]], [1, 5])
    >>> optimize(forest).value
    5.0
    """
    given = {name: value for name, value in locals().items() if name in Options.__annotations__}
    run, chosen, arguments = read_options(given)
    try:
        with run.progress:
            prepared = PreparedTask(read_statement(objective, sense, **arguments).task(), chosen)
            began = run.clock.elapsed
            answer = prepared.solve(run)
        seconds = {"prepare": began, "solve": run.clock.elapsed - began}
        return conclude(prepared.task, answer, prepared.solver, run, seconds)
    except Interrupted:
        raise
    except KeyboardInterrupt:
        raise Interrupted() from None


def conclude(
    task: Task, answer: Answer, solver: Solver, run: Run, seconds: dict[str, float]
) -> Result:
    """The result for an answer, or the error that says why there is none."""
    if math.isinf(answer.value):
        raise InputError(
            "The objective overflows at some allowed inputs. Narrow the `bounds` of what its "
            "powers or exponentials are taken of."
        )
    result = None
    if answer.point is not None:
        background = Background(task, Trials(solver, run.threads))
        result = Result(task, answer, solver.name, seconds, background)
    if answer.status == Status.INTERRUPTED:
        raise Interrupted(result)
    if result is not None:
        return result
    if answer.status == Status.INFEASIBLE:
        from treeopt.solve.conflict import explain

        raise explain(task, solver, run)
    raise NoSolutionError(
        f"The {answer.status.replace('_', ' ')} came before any input that meets the constraints "
        "was found. Raise that limit, or loosen the constraints."
    )
