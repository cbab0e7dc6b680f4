"""How large a model should be: its accuracy against the time to optimize it."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

import numpy as np
import pandas as pd

from treeopt.core.arguments import as_count, as_limit, as_names
from treeopt.core.clock import Clock
from treeopt.core.run import Status, relative_gap
from treeopt.errors import InputError
from treeopt.explore.series import Batches, Series, Stopped
from treeopt.model.columns import read_table
from treeopt.model.ensemble import Ensemble
from treeopt.model.table import Table
from treeopt.plotting.sizes import plot_sizes
from treeopt.problem.solver import Solver
from treeopt.solve.options import Options, choose_solver
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.result import Result
from treeopt.solve.task import read_statement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OF_MODEL = ("model", "n_trees", "leaves", "score")
_OF_SOLVE = ("solver", "value", "bound", "gap", "status", "seconds")
_FIRST_ROWS = 10_000  # in the test set's first batch, which is scored whatever the time limit
_SHARES = (0.1, 0.2, 0.35, 0.5, 0.75, 1.0)  # of a model's trees, unless the user gives sizes


class SizeStudy(pd.DataFrame):
    """A DataFrame with a row for each model, size and solver.

    Its columns are ``model``, ``n_trees``, ``leaves``, the test ``score``, ``solver``, the
    optimum as ``value``, ``bound``, ``gap``, ``status`` and ``seconds``. A saved one comes back
    with ``SizeStudy(pandas.read_csv(path))``.

    Attributes
    ----------
    results : list
        Each row's `Result`, or None where it has none.
    """

    _metadata: ClassVar[list[str]] = ["results"]
    results: list[Result | None]

    def to_frame(self) -> pd.DataFrame:
        """The same rows as a plain DataFrame."""
        return pd.DataFrame(self, copy=True)

    def smallest(self, tolerance: float = 0.01) -> pd.Series:
        """The row of the model with the fewest leaves whose score is this close to the best.

        With several solvers, it is the row of the quickest that proved the optimum.
        """
        good = self[self["score"] >= self["score"].max() - as_limit(tolerance, "tolerance")]
        if good.empty:
            raise InputError("The study has no scores to choose by.")
        keys = good["seconds"], good["status"] != "optimal", -good["score"], good["leaves"]
        return good.iloc[np.lexsort(keys)[0]]

    def plot(self, ax: "Axes | None" = None, *, tolerance: float = 0.01) -> "Axes":
        """Draw score against solve time, and mark the `smallest` model within the tolerance."""
        return plot_sizes(ax, self, self.smallest(tolerance), tolerance)


def size_study(
    models: Any,
    X_test: Any,
    y_test: Any,
    sense: str = "max",
    *,
    n_trees: Iterable[int] | None = None,
    solvers: Any = None,
    scoring: Callable[[Any, Any], float] | None = None,
    time_limit_each: float | None = None,
    **options: Unpack[Options],
) -> SizeStudy:
    """Cut models to several sizes, and measure each one's test score and time to optimize.

    Parameters
    ----------
    models : dict, list or one fitted model
        ``{name: model}``, each fitted at its largest size: one for each depth, say.
    X_test, y_test
        Rows that the models were not fitted on, and their targets.
    sense : {"max", "min"}, default="max"
    n_trees : list of int, optional
        The sizes, as in `Ensemble.truncate`. A size beyond a model's own stands for all of it.
        By default, six sizes from a tenth of each model up.
    solvers : list or dict, optional
        Several values of `solver` to compare, or ``{name: solver}``.
    scoring : callable, optional
        ``scoring(y_test, predicted)``, where more is better; a classifier predicts labels.
        By default R², or a classifier's accuracy.
    time_limit_each : float, optional
        Seconds for one solve, whereas `time_limit` covers them all.
    **options
        Those of `optimize`.

    Returns
    -------
    SizeStudy
        A DataFrame with `smallest` and `plot`. The seconds run from the read model to the result.

    Raises
    ------
    Interrupted
        On Ctrl-C. Its `result` is the study so far.
    """
    series = Series(options, time_limit_each)
    engines = _named_solvers(solvers, options.get("solver"))
    counts = None if n_trees is None else [as_count(n, "n_trees") for n in as_names(n_trees)]
    rows: list[tuple[Any, ...]] = []
    results: list[Result | None] = []
    with series.working(), suppress(Stopped):
        if (data := series.arguments.get("data")) is not None:
            data = series.arguments["data"] = Table(data)
        test = Table(X_test, "X_test")
        if len(y_test) != test.n_rows:
            raise InputError(f"`X_test` has {test.n_rows:,} rows, but `y_test` {len(y_test):,}.")
        named = _named_models(models)
        for done, (name, model) in enumerate(named.items()):
            whole = Ensemble.from_model(model, test if data is None else data)
            if done == 0 and whole.rounds:
                # A solver's first use loads its code, which is no part of a model's time.
                for solver in engines.values():
                    _solve(series, whole.truncate(1), sense, solver)
                    if series.status == Status.INTERRUPTED:
                        raise Stopped
            sizes = counts or [math.ceil(share * whole.n_trees) for share in _SHARES]
            sizes = sorted({min(size, whole.n_trees) for size in sizes})
            for position, size in enumerate(sizes):
                series.show((done + position / len(sizes)) / len(named), f"{name}, {size} trees")
                ensemble = whole if size == whole.n_trees else whole.truncate(size)
                leaves = int(np.count_nonzero(ensemble.trees.left < 0))
                about = name, size, leaves, _score(series, ensemble, test, y_test, scoring)
                for label, solver in engines.items():
                    result, fields = _solve(series, ensemble, sense, solver)
                    rows.append((*about, label, *fields))
                    results.append(result)
                    if series.is_stopped:
                        raise Stopped
    study = SizeStudy(rows, columns=[*_OF_MODEL, *_OF_SOLVE])
    study.results = results
    return series.finish(study)


def _solve(
    series: Series, ensemble: Ensemble, sense: str, solver: Solver
) -> tuple[Result | None, tuple[Any, ...]]:
    """The result, if there is one, and the columns `_OF_SOLVE` after the solver's name."""
    clock = Clock(min(series.each, series.run.clock.remaining))
    task = read_statement(ensemble, sense, **series.arguments).task()
    prepared = PreparedTask(task, solver)
    answer = prepared.solve(replace(series.next_run(), clock=clock))
    seconds, gap = clock.elapsed, relative_gap(answer.value, answer.bound)
    if answer.status == Status.INTERRUPTED:
        series.note(answer.status)
    result = None
    if answer.point is not None:
        result = Result(task, answer, prepared.solver.name, {"solve": seconds})
    return result, (answer.value, answer.bound, gap, str(answer.status), seconds)


def _score(series: Series, ensemble: Ensemble, test: Table, truth: Any, scoring: Any) -> float:
    from sklearn.metrics import accuracy_score, r2_score

    columns, parts = read_table(test, ensemble.features, strict=True), list[np.ndarray]()
    for rows in Batches(len(ensemble.features), _FIRST_ROWS).of(test.n_rows):
        if parts and series.is_stopped:
            raise Stopped
        parts.append(_predicted(ensemble, columns.dense(rows=rows)))
    usual = accuracy_score if _predicts_labels(ensemble) else r2_score
    return float((scoring or usual)(truth, np.concatenate(parts)))


def _predicted(ensemble: Ensemble, encoded: np.ndarray) -> np.ndarray:
    if not _predicts_labels(ensemble):
        return ensemble.predict_batch(encoded)
    if ensemble.decision is None:
        chosen = ensemble.predict_batch(encoded).argmax(axis=1)
    else:
        chosen = ensemble.decide_encoded(encoded)
    return np.asarray(ensemble.classes)[chosen]


def _predicts_labels(ensemble: Ensemble) -> bool:
    return ensemble.classes is not None and not ensemble.is_detector


def _named_models(models: Any) -> dict[Hashable, Any]:
    if not isinstance(models, Mapping):
        models = models if isinstance(models, list | tuple) else [models]
        kinds = [type(model).__name__ for model in models]
        names = [kind if kinds.count(kind) == 1 else f"{kind} {i}" for i, kind in enumerate(kinds)]
        models = dict(zip(names, models, strict=True))
    if not models:
        raise InputError("`models` is empty. Pass {name: fitted model}.")
    return dict(models)


def _named_solvers(solvers: Any, solver: Any) -> dict[Hashable, Solver]:
    if solvers is not None and solver is not None:
        raise InputError("Pass either `solver` or `solvers`, not both.")
    if isinstance(solvers, Mapping) and solvers:
        return {name: choose_solver(solver) for name, solver in solvers.items()}
    engines = [choose_solver(given) for given in as_names(solvers) or [solver or "auto"]]
    names = [engine.name for engine in engines]
    return {
        e.name if names.count(e.name) == 1 else repr(getattr(e, "backend", e)): e for e in engines
    }
