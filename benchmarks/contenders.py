"""treeopt and its peers. Each goes from a fitted model to an answer within a time limit."""

import contextlib
import io
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import treeopt
from treeopt import adapters


class Task(NamedTuple):
    """The arguments of `treeopt.optimize`."""

    objective: Any
    arguments: dict[str, Any]
    check: Callable[[Any], None] | None = None  # raises if a result is wrong


class Answer(NamedTuple):
    proved: bool
    value: float = math.nan
    bound: float = math.nan
    note: str = ""
    misread: bool = False  # the model's own `predict` contradicts the value
    checking_seconds: float = 0.0  # which the contender is not charged for


def _treeopt(task: Task, limit: float, **options: Any) -> Answer:
    try:
        result = treeopt.optimize(
            task.objective, **task.arguments, **options, time_limit=limit, progress=False
        )
    except treeopt.NoSolutionError:
        return Answer(False)
    began = time.perf_counter()
    if task.check:
        task.check(result)
    answer = Answer(result.status == "optimal", result.value, result.bound)
    return answer._replace(checking_seconds=time.perf_counter() - began)


def _highs(task: Task, limit: float) -> Answer:
    import highspy

    began = time.perf_counter()
    model = treeopt.formulate(task.objective, **task.arguments)
    matrix, solver = model.matrix, highspy.Highs()
    for name, value in {"output_flag": False, "mip_rel_gap": 0.0, "mip_abs_gap": 0.0}.items():
        solver.setOptionValue(name, value)
    sense = highspy.ObjSense.kMaximize if model.sense == "max" else highspy.ObjSense.kMinimize
    solver.passModel(
        *matrix.shape[::-1],
        matrix.nnz,
        highspy.MatrixFormat.kRowwise,
        sense,
        0.0,
        *(model.objective, model.low, model.high, model.row_low, model.row_high),
        *(matrix.indptr, matrix.indices, matrix.data, model.integer.astype(np.int32)),
    )
    solver.setOptionValue("time_limit", max(limit - (time.perf_counter() - began), 0.0))
    solver.run()
    info, proved = solver.getInfo(), solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return Answer(proved, info.objective_function_value, info.mip_dual_bound)


def _veritas(task: Task, limit: float) -> Answer:
    import veritas

    began, model, note = time.perf_counter(), task.objective, ""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            trees = veritas.get_addtree(model, silent=True)
    except veritas.NoRegisteredConverterException:
        trees = as_veritas_trees(adapters.read(model).ensemble, np.ones(1))
        note = "Veritas cannot read it, and was given the trees node by node as treeopt read them"
    config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
    config.focal_eps = 1.0  # At its default of 0.8 a proof takes far longer.
    search = config.get_search(trees)
    stopped = (veritas.StopReason.NO_MORE_OPEN, veritas.StopReason.OUT_OF_MEMORY)
    reason = None
    while not search.is_optimal() and reason not in stopped:
        if time.perf_counter() - began > limit:
            break
        reason = search.steps(100)
    finished = time.perf_counter()

    divisor = len(trees) if trees.get_type() == veritas.AddTreeType.REGR_MEAN else 1
    proved = search.is_optimal() or reason == veritas.StopReason.NO_MORE_OPEN
    value, misread = math.nan, False
    if search.num_solutions():
        solution = search.get_solution(0)
        # Its own sum can differ from the model's in the fifth digit, so the model's counts.
        value = _predict_inside(model, solution.box())
        misread = not math.isclose(value, solution.output / divisor, rel_tol=1e-4)
    if misread:
        note = "Veritas misreads it: the model does not predict its value at its answer"
    elif reason == veritas.StopReason.OUT_OF_MEMORY:
        note = "Veritas reached its 4 GB"
    bound = value if proved else search.current_bounds().best / divisor
    return Answer(proved, value, bound, note, misread, time.perf_counter() - finished)


def as_veritas_trees(ensemble: Any, weights: np.ndarray) -> Any:
    """A weighted sum of the ensemble's scores."""
    import veritas

    source, trees = ensemble.trees, veritas.AddTree(1, veritas.AddTreeType.REGR)
    trees.set_base_score(0, ensemble.base @ weights)
    left, right, feature = source.left.tolist(), source.right.tolist(), source.feature.tolist()
    above, value = np.nextafter(source.threshold, np.inf).tolist(), source.value[:, 0].tolist()
    for root, weight in zip(source.root.tolist(), weights[source.score].tolist(), strict=True):
        if not weight:
            continue
        tree = trees.add_tree()
        pending = [(root, tree.root())]
        while pending:
            node, copy = pending.pop()
            if left[node] < 0:
                tree.set_leaf_value(copy, 0, weight * value[node])
            else:
                tree.split(copy, feature[node], above[node])
                pending += [(left[node], tree.left(copy)), (right[node], tree.right(copy))]
    return trees


def _predict_inside(model: Any, box: dict[int, Any]) -> float:
    """The model's own prediction in the middle of a box of Veritas's."""
    x = np.zeros((1, len(adapters.read(model).ensemble.features)))
    for feature, interval in box.items():
        low, high = interval.lo, interval.hi
        if math.isfinite(high - low):
            x[0, feature] = (low + high) / 2
        elif math.isfinite(low) or math.isfinite(high):
            x[0, feature] = low + 1 + abs(low) if math.isfinite(low) else high - 1 - abs(high)
    return float(model.predict(np.clip(x, -1e38, 1e38))[0])


CONTENDERS: dict[str, Callable[[Task, float], Answer]] = {
    "treeopt": _treeopt,
    "treeopt, 1 thread": partial(_treeopt, threads=1),
    "Veritas": _veritas,
    "SCIP": partial(_treeopt, solver=treeopt.SCIP(lazy=False, warm_start=False)),
    "HiGHS": _highs,
}
