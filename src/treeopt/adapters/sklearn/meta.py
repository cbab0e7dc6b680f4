"""Reading scikit-learn's meta-estimators, which wrap other models or add them up."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csc_array

from treeopt.adapters.reading import (
    Given,
    Head,
    Reading,
    accepts_missing,
    blended_head,
    fitted_names,
    public_method,
    refuse_stored_zeros,
    separate_head,
    with_head,
)
from treeopt.adapters.registry import PREDICTING, is_sklearn, kind_of, read_member
from treeopt.adapters.rounding import (
    Rounding,
    largest_score,
    shifted_relative,
    sum_rounding,
    unit_roundoff,
)
from treeopt.adapters.sklearn.members import (
    align,
    name_of,
    on_classes,
    response,
    shared_dtype,
    shared_form,
    side_by_side,
)
from treeopt.errors import UnsupportedModelError
from treeopt.model import links
from treeopt.model.ensemble import Ensemble, Rounds
from treeopt.model.form import Form
from treeopt.model.outputs import AnyOutput, is_linear, softmax_of, through, weighted_sum
from treeopt.model.table import Table
from treeopt.model.trees import Trees, join, tree_sizes

_LINEAR_REGRESSIONS = {"sklearn.LinearModel", "sklearn.BaseSGDRegressor"}


def read_search(model: Any, given: Given) -> Reading:
    if not hasattr(model, "best_estimator_"):
        raise UnsupportedModelError(
            f"This {type(model).__name__} holds no fitted model. Fit it with refit=True."
        )
    return read_member(model.best_estimator_, given, f"the best estimator of {name_of(model)}")


def read_frozen(model: Any, given: Given) -> Reading:
    return read_member(model.estimator, given, name_of(model))


def read_multi_output(model: Any, given: Given) -> Reading:
    members = [
        read_member(member, given, f"output {index} of {name_of(model)}")
        for index, member in enumerate(model.estimators_)
    ]
    whole, views = side_by_side(model, members)
    outputs = tuple(view.ensemble.outputs[0] for view in views)
    return whole._replace(ensemble=replace(whole.ensemble, outputs=outputs), predict=model.predict)


def read_voting(model: Any, given: Given) -> Reading:
    if getattr(model, "voting", "soft") != "soft":
        raise UnsupportedModelError(
            "With voting='hard', a VotingClassifier has no probabilities. Use voting='soft'."
        )
    kept, readings = _named_members(model, given)
    weights = np.array([1.0 if model.weights is None else model.weights[i] for i in kept])
    reading = _sum(model, readings, weights / weights.sum())
    return reading if model.weights is None else reading._replace(dtype=np.float64)


def read_stacking(model: Any, given: Given) -> Reading:
    final, classes = model.final_estimator_, getattr(model, "classes_", None)
    wanted = _LINEAR_REGRESSIONS if classes is None else {"sklearn.LogisticRegression"}
    # scikit-learn's own linear models override `predict` only to prepare their input.
    kind = kind_of(final, wanted, () if is_sklearn(final) else PREDICTING)
    has_several_targets = isinstance(classes, list)
    if kind is None or has_several_targets:
        raise UnsupportedModelError(
            f"The final step of {name_of(model)} is {type(final).__name__}, and treeopt follows "
            "only a weighted sum of the members. Refit it with a linear regression, or for one "
            "target's classes with LogisticRegression."
        )
    if model.passthrough:
        raise UnsupportedModelError(
            f"With passthrough=True, {name_of(model)} is linear in its inputs, and so not constant "
            "between its trees' thresholds. Refit it with passthrough=False."
        )
    _, readings = _named_members(model, given)
    weights, intercepts = np.atleast_2d(final.coef_), np.atleast_1d(final.intercept_)
    if classes is None:
        reading = _sum(model, readings, weights[0], float(intercepts[0]))
        return reading._replace(dtype=np.result_type(reading.dtype, weights).type)
    whole, views = side_by_side(model, readings)
    methods = [method for method in model.stack_method_ if method is not None]
    columns = [
        column
        for own in zip(model.estimators_, views, methods, strict=True)
        for column in response(*own)
    ]
    margins = [
        weighted_sum(zip(row, columns, strict=True), intercept)
        for row, intercept in zip(weights.tolist(), intercepts.tolist(), strict=True)
    ]
    if len(margins) == 1:
        head = blended_head([through(links.sigmoid, margins[0])], classes)
    else:
        head = blended_head(softmax_of(margins), classes)._replace(decided_by=tuple(margins))
    return whole._replace(
        ensemble=with_head(whole.ensemble, head),
        predict=model.predict_proba,
        margins=tuple(margins),
    )


def _named_members(model: Any, given: Given) -> tuple[list[int], list[Reading]]:
    """The places in `estimators` of the members that are not dropped, and their readings."""
    kept = [index for index, (_, member) in enumerate(model.estimators) if member != "drop"]
    places = (f"member {model.estimators[index][0]!r} of {name_of(model)}" for index in kept)
    pairs = zip(model.estimators_, places, strict=True)
    return kept, [read_member(member, given, place) for member, place in pairs]


def read_bagging(model: Any, given: Given) -> Reading:
    names, width = fitted_names(model), model.n_features_in_
    table = given.table
    row, fills = (None, {}) if table is None else _row_for_members(table, names or range(width))
    readings = []
    for index, (member, drawn) in enumerate(
        zip(model.estimators_, model.estimators_features_, strict=True)
    ):
        rows = None if row is None else Table(row[:, drawn])
        place = f"member {index} of {name_of(model)}"
        labels = {at: given.labels[i] for at, i in enumerate(drawn.tolist()) if i in given.labels}
        readings.append(read_member(member, Given(rows, labels), place))
    weights = np.full(len(readings), 1 / len(readings))
    reading = _sum(model, readings, weights, 0.0, model.estimators_features_, names or range(width))
    features, shared, rounds = reading.ensemble.features, reading.ensemble.form, None
    if all(map(is_linear, reading.ensemble.outputs)) and not reading.ensemble.base.any():
        rounds = Rounds(np.cumsum([len(r.ensemble.trees.root) for r in readings]), weights)
    if shared.sparse and table is not None:
        refuse_stored_zeros(table, name_of(model))
    sparse = shared.sparse and not fills
    form = Form(None if sparse else names, sparse, fills=fills, array_dtype=shared.array_dtype)
    if not accepts_missing(public_method(model), width, sparse=bool(fills)):
        features = tuple(feature._replace(accepts_missing=False) for feature in features)
    ensemble = replace(reading.ensemble, features=features, rounds=rounds, form=form)
    return reading._replace(ensemble=ensemble)


def _row_for_members(table: Table, names: Sequence[Hashable]) -> tuple[Any, dict[int, Any]]:
    """One row as bagging hands it on, if not as plain float64, and a frame's sparse columns."""
    positions = table.locate(names).tolist()
    dtype = np.result_type(*{table.dtypes[position] for position in positions})
    is_sparse_frame = all(position in table.sparse_fills for position in positions)
    if table.sparse or is_sparse_frame:
        fills = {i: table.sparse_fills[at] for i, at in enumerate(positions) if is_sparse_frame}
        return csc_array(np.ones((1, len(positions)), dtype)), fills
    return (None if dtype.char in "dO" else np.ones((1, len(positions)), dtype)), {}


def _sum(
    model: Any, members: list[Reading], weights: np.ndarray, intercept: float = 0.0, *inputs: Any
) -> Reading:
    """A weighted sum of the members' outputs. `inputs` are the last arguments of `align`."""
    ensembles = [member.ensemble for member in members]
    if all(is_linear(output) for ensemble in ensembles for output in ensemble.outputs):
        features, parts = align(model, ensembles, *inputs)
        trees, base, head, rounding = _linear_sum(model, members, parts, weights, intercept)
        ensemble = Ensemble(features, trees, base, *head, form=shared_form(ensembles))
        return Reading(ensemble, rounding, public_method(model), dtype=shared_dtype(members))
    whole, views = side_by_side(model, members, *inputs)
    classes = getattr(model, "classes_", None)
    width = 1 if classes is None else len(classes)

    def summed(columns: Iterable[Sequence[AnyOutput]]) -> tuple[AnyOutput, ...]:
        addends = (zip(weights.tolist(), own, strict=True) for own in zip(*columns, strict=False))
        return tuple(weighted_sum(own, intercept) for own in addends)

    outputs = summed(
        on_classes(view.ensemble.outputs, _columns(view.ensemble, width), width)[width == 2 :]
        for view in views
    )
    return whole._replace(
        ensemble=with_head(whole.ensemble, blended_head(outputs, classes)),
        predict=public_method(model),
        margins=summed(view.margins for view in views)
        if hasattr(model, "decision_function")
        else (),
    )


def _columns(member: Ensemble, width: int) -> list[Any]:
    """The column of the sum that each of a member's outputs is added to.

    A bagged member may have missed some classes. It was fitted on their indices, which tell.
    """
    return list(range(width) if len(member.outputs) == width else member.classes or ())


def _linear_sum(
    model: Any, members: list[Reading], parts: list[Trees], weights: np.ndarray, intercept: float
) -> tuple[Trees, np.ndarray, Head, Rounding]:
    """For members without links, the sum is one of trees: those, its base, head and rounding."""
    classes = getattr(model, "classes_", None)
    width = 1 if classes is None else len(classes)
    base, base_size, projected = np.full(width, intercept), np.full(width, abs(intercept)), []
    # The sum is taken in the members' own precision, and rounds once for each of them.
    of_sum = (len(parts) + 2) * unit_roundoff(shared_dtype(members))
    absolute = of_sum * abs(intercept)
    for member, part, weight in zip(members, parts, weights, strict=True):
        ensemble: Any = member.ensemble
        matrix = np.zeros((len(ensemble.base), width))
        matrix[:, _columns(ensemble, width)] = np.transpose([o.weights for o in ensemble.outputs])
        matrix *= weight
        if part.value.shape[1] == len(matrix):
            value = part.value @ matrix
        else:
            value = part.value * matrix[np.repeat(part.score, tree_sizes(part))]
        projected.append(part._replace(value=value, score=np.zeros_like(part.score)))
        base += ensemble.base @ matrix
        base_size += np.abs(ensemble.base) @ np.abs(matrix)
        error = member.rounding.absolute + of_sum * largest_score(ensemble.trees, ensemble.base)
        absolute += error * np.abs(matrix).sum(axis=0).max()
    trees = join(projected)
    ours = sum_rounding(trees, base)
    relative = max(member.rounding.relative for member in members) + of_sum
    relative = shifted_relative(relative, base_size, trees, base)
    rounding = Rounding(float(absolute) + ours.absolute, relative + ours.relative)
    return trees, base, separate_head(width, classes=classes), rounding
