"""Reading the classifiers that recalibrate another's probabilities, or move its threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treeopt.adapters.reading import (
    Given,
    Head,
    Reading,
    blended_head,
    public_method,
    threshold_rule,
    unknown_format,
    with_head,
)
from treeopt.adapters.registry import read_member
from treeopt.adapters.rounding import unit_roundoff
from treeopt.adapters.sklearn.members import name_of, on_classes, response, side_by_side
from treeopt.errors import UnsupportedModelError
from treeopt.model import links
from treeopt.model.labels import python_labels
from treeopt.model.outputs import AnyOutput, softmax_of, through, weighted_sum

_TEMPERATURE_OFFSET = 1e-12  # scikit-learn adds it to a probability before taking the logarithm
# Added to each class's share, so that classes which are all calibrated to 0 share alike.
_NEXT_TO_NOTHING = 1e-30


def read_calibrated(model: Any, given: Given) -> Reading:
    folds = model.calibrated_classifiers_
    estimators = {id(fold.estimator): fold.estimator for fold in folds}  # a frozen one recurs
    whole, members = side_by_side(model, _read_folds(model, list(estimators.values()), given))
    by_fold, rounding = [], whole.rounding
    for fold in folds:
        member = members[list(estimators).index(id(fold.estimator))]
        has_margin = hasattr(fold.estimator, "decision_function")
        method = "decision_function" if has_margin else "predict_proba"
        raw = response(fold.estimator, member, method)
        is_coarse = member.dtype == np.float32 and not has_margin
        if is_coarse and fold.method == "isotonic":
            error = member.rounding.absolute + _hidden_by_float32(fold)
            rounding = rounding._replace(absolute=max(rounding.absolute, error))
        elif is_coarse and fold.method == "temperature":  # it takes the logarithm of 1 - p
            raw = list(map(_in_float32, raw))
        by_fold.append(_calibrated(fold, raw, has_margin))
    means = [weighted_sum((1 / len(folds), p) for p in own) for own in zip(*by_fold, strict=True)]
    ensemble = with_head(whole.ensemble, blended_head(means, model.classes_))
    return Reading(ensemble, rounding, model.predict_proba)


def _read_folds(model: Any, estimators: list[Any], given: Given) -> list[Reading]:
    """A rare label is new to some folds. Those that accept new labels are read with it."""
    readings = [read_member(own, given, _place(model)) for own in estimators]
    labels = dict(given.labels)
    for index, views in enumerate(zip(*(own.ensemble.features for own in readings), strict=True)):
        known = [view.categories or () for view in views]
        union = dict.fromkeys(label for own in known for label in own)
        if any(len(own) < len(union) for own in known):
            labels[index] = tuple(union | dict.fromkeys(labels.get(index, ())))
    if labels == given.labels:
        return readings
    return [read_member(own, given._replace(labels=labels), _place(model)) for own in estimators]


def _place(model: Any) -> str:
    return f"the classifier within {name_of(model)}"


def _calibrated(fold: Any, raw: Sequence[AnyOutput], has_margin: bool) -> list[AnyOutput]:
    """One fold's probability of each class; of two classes, only the second's."""
    if fold.method == "temperature":
        beta = float(fold.calibrators[0].beta_)
        if len(raw) == 1 and has_margin:  # the first class's logit is minus the margin
            return [_logistic(raw[0], 2 * beta, 0.0)]
        if len(raw) == 1:
            raw = [weighted_sum([(-1, raw[0])], 1.0), raw[0]]
        logits = raw if has_margin else [through(links.Log(_TEMPERATURE_OFFSET), p) for p in raw]
        shares = softmax_of([weighted_sum([(beta, logit)]) for logit in logits])
    else:
        shares = [_mapped(fold.method, *pair) for pair in zip(fold.calibrators, raw, strict=True)]
        if len(fold.classes) == 2:
            return shares
        shares = softmax_of([through(links.Log(_NEXT_TO_NOTHING), share) for share in shares])
    own = np.searchsorted(fold.classes, fold.estimator.classes_)
    return on_classes(shares, own.tolist(), len(fold.classes))[len(fold.classes) == 2 :]


def _mapped(method: str, calibrator: Any, raw: AnyOutput) -> AnyOutput:
    if method == "sigmoid":
        return _logistic(raw, -float(calibrator.a_), -float(calibrator.b_))
    if method == "isotonic":
        points = np.array([calibrator.X_thresholds_, calibrator.y_thresholds_], np.float64)
        return through(links.Interpolated(*points), raw)
    raise unknown_format("scikit-learn", f"the calibration method {method!r}")


def _logistic(raw: AnyOutput, slope: float, shift: float) -> AnyOutput:
    """The slope goes into the link, so that the score stays the classifier's own."""
    link = links.Chain(links.Affine(abs(slope), shift), links.sigmoid)
    return through(link, weighted_sum([(-1 if slope < 0 else 1, raw)]))


def _in_float32(probability: AnyOutput) -> AnyOutput:
    """With the steps that it takes near 1, each of which spans a wide range of scores."""
    is_logistic = probability.link is links.sigmoid
    return probability._replace(link=links.sigmoid_in_float32) if is_logistic else probability


def _hidden_by_float32(fold: Any) -> float:
    """The change in a score that a float32 probability hides, where the calibration still rises."""
    tops = (own.X_thresholds_[own.y_thresholds_.argmax()] for own in fold.calibrators)
    unit = unit_roundoff(np.float32)
    return 4 * unit / max(1 - float(max(tops)), 1000 * unit)


def read_thresholded(model: Any, given: Given) -> Reading:
    estimator = getattr(model, "estimator_", model.estimator)
    inner = read_member(estimator, given, _place(model))
    classes = python_labels(estimator.classes_)
    if len(classes) != 2:
        raise UnsupportedModelError(
            f"A threshold parts two classes, but this {type(model).__name__} has {len(classes)}. "
            "Pass the classifier inside it."
        )
    method = model.response_method
    if method == "auto":
        method = "predict_proba" if hasattr(estimator, "predict_proba") else "decision_function"
    if hasattr(model, "best_threshold_"):
        threshold, label = model.best_threshold_, model._curve_scorer._get_pos_label()
    else:
        usual = 0.5 if method == "predict_proba" else 0.0
        threshold, label = usual if model.threshold == "auto" else model.threshold, model.pos_label
    positive = 1 if label is None else classes.index(label)
    (own,) = response(estimator, inner, method)
    if method == "predict_proba" and inner.dtype == np.float32:
        # NumPy rounds some kinds of number to float32 before it compares them with such an array.
        own, threshold = _in_float32(own), (np.zeros(1, np.float32) + threshold).item()
    if not positive:
        own = weighted_sum([(-1, own)], 1.0 if method == "predict_proba" else 0.0)
    head = Head(inner.ensemble.outputs, classes, *threshold_rule(own, positive, threshold))
    ensemble = with_head(inner.ensemble, head)
    return inner._replace(ensemble=ensemble, predict=public_method(model), takes_array=False)
