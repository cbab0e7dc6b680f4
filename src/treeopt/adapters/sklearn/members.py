"""Putting the members of a meta-estimator on the same features, and their scores in one row."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from treeopt.adapters.reading import Reading
from treeopt.adapters.rewiring import by_label, with_features
from treeopt.adapters.rounding import Rounding
from treeopt.errors import UnsupportedModelError
from treeopt.model.ensemble import Ensemble
from treeopt.model.feature import Feature
from treeopt.model.form import Form
from treeopt.model.outputs import AnyOutput, Output, weighted_sum, with_weights, without_softmax
from treeopt.model.trees import Trees, join


def side_by_side(
    model: Any,
    members: Sequence[Reading],
    columns: Sequence[np.ndarray] | None = None,
    names: Sequence[Hashable] | None = None,
) -> tuple[Reading, list[Reading]]:
    """A reading with all the members' scores but no outputs, and each member as a view of that.

    The last two arguments are those of `align`.
    """
    ensembles = [member.ensemble for member in members]
    features, parts = align(model, ensembles, columns, names)
    ends = np.cumsum([len(ensemble.base) for ensemble in ensembles]).tolist()
    starts = [0, *ends[:-1]]
    trees = join(
        [
            part._replace(value=part.value[:, [column]], score=part.score + start + column)
            for part, start in zip(parts, starts, strict=True)
            for column in range(part.value.shape[1])
        ]
    )
    base = np.concatenate([ensemble.base for ensemble in ensembles])
    whole = Ensemble(features, trees, base, (), form=shared_form(ensembles))
    views = []
    for member, start, end in zip(members, starts, ends, strict=True):
        padded = partial(np.pad, pad_width=(start, len(base) - end))
        outputs = tuple(with_weights(output, padded) for output in member.ensemble.outputs)
        margins = tuple(with_weights(margin, padded) for margin in _margins(member))
        view = replace(whole, outputs=outputs, classes=member.ensemble.classes)
        views.append(member._replace(ensemble=view, margins=margins))
    rounding = Rounding(*np.max([member.rounding for member in members], axis=0).tolist())
    return Reading(whole, rounding, None, dtype=shared_dtype(members)), views


def response(model: Any, reading: Reading, method: str) -> list[AnyOutput]:
    """The columns that a model's method returns; of two classes, only the second's."""
    outputs, classes = reading.ensemble.outputs, reading.ensemble.classes
    if method == "decision_function" and len(_margins(reading)) in (1, len(outputs)):
        return list(_margins(reading))
    if method == ("predict" if classes is None else "predict_proba"):
        return list(map(without_softmax, outputs[classes is not None and len(classes) == 2 :]))
    raise UnsupportedModelError(
        f"treeopt cannot build on `{method}` of {name_of(model)}. Use `predict_proba`."
    )


def on_classes(outputs: Sequence[AnyOutput], own: Sequence[Any], count: int) -> list[AnyOutput]:
    """A probability for each of `count` classes, from a member that saw those of some indices."""
    given = dict(zip(own, outputs, strict=True))
    never = weighted_sum([(0.0, outputs[0])])
    return [given.get(index, never) for index in range(count)]


def _margins(reading: Reading) -> tuple[AnyOutput, ...]:
    return reading.margins or tuple(map(Output, np.eye(len(reading.ensemble.base))))


def align(
    model: Any,
    members: Sequence[Ensemble],
    columns: Sequence[np.ndarray] | None = None,
    names: Sequence[Hashable] | None = None,
) -> tuple[tuple[Feature, ...], list[Trees]]:
    """The features that suit all members, and each member's trees on those.

    A member's inputs are its `columns` of the features, by default all of them.
    """
    names = names or _fullest([tuple(f.name for f in member.features) for member in members])
    columns = columns or [np.arange(len(names))] * len(members)
    views: list[dict[Feature, None]] = [{} for _ in names]
    for member, drawn in zip(members, columns, strict=True):
        for feature, column in zip(member.features, drawn.tolist(), strict=True):
            views[column][Feature(None, *feature[1:])] = None
    features = tuple(_merge(model, name, list(own)) for name, own in zip(names, views, strict=True))
    parts = []
    for member, drawn in zip(members, columns, strict=True):
        values = {}
        for index, (own, column) in enumerate(zip(member.features, drawn.tolist(), strict=True)):
            labels = features[column].categories
            if labels is not None and labels != own.categories:
                seen = labels if own.categories is None else map(own.categories.index, labels)
                values[index] = np.array(list(seen), np.float64)
        parts.append(with_features(by_label(member.trees, values), drawn))
    return features, parts


def _merge(model: Any, name: Hashable, views: list[Feature]) -> Feature:
    """One feature from the ways in which members see it."""
    labelled = [view.categories for view in views if view.categories is not None]
    shared = set.intersection(*map(set, labelled)) if labelled else set()
    # Members that were fitted on the same rows differ only in labels that never occurred.
    if hasattr(model, "estimators_features_") and any(len(own) > len(shared) for own in labelled):
        raise UnsupportedModelError(
            f"The members of {name_of(model)} know different labels of {name!r}. Encode that "
            "column once, in a Pipeline in front of them all."
        )
    takes_missing = all(view.accepts_missing for view in views)
    if labelled:
        return Feature(name, tuple(x for x in labelled[0] if x in shared), takes_missing)
    low = max((view.low for view in views), default=-np.inf)
    high = min((view.high for view in views), default=np.inf)
    # A number stands for missing only if it does so for every member.
    sentinels = {(view.sentinel, view.hole) for view in views}
    sentinel = sentinels.pop() if len(sentinels) == 1 else (None, None)
    dropped = all(view.dropped for view in views)
    absent_is_missing = any(view.absent_is_missing for view in views)
    if absent_is_missing and not all(view.absent_is_missing for view in views):
        raise UnsupportedModelError(
            f"The members of {name_of(model)} disagree on the zeros that `data` stores for "
            f"{name!r}. Call `eliminate_zeros()` on it, and refit."
        )
    return Feature(name, None, takes_missing, low, high, *sentinel, dropped, absent_is_missing)


def shared_form(members: Sequence[Ensemble]) -> Form:
    forms = [member.form for member in members]
    sparse = any(form.sparse for form in forms)
    return Form(
        columns=None if sparse else _fullest([form.columns or () for form in forms]) or None,
        sparse=sparse,
        category={index: own for form in forms for index, own in form.category.items()},
        none=frozenset().union(*(form.none for form in forms)),
        objects=frozenset().union(*(form.objects for form in forms)),
        fills={index: own for form in forms for index, own in form.fills.items()},
        array_dtype=next(
            (f.array_dtype for f in forms if f.array_dtype.kind in "iu"), forms[0].array_dtype
        ),
    )


def _fullest(spellings: list[tuple[Hashable, ...]]) -> tuple[Hashable, ...]:
    """Of the members' names for the columns, the frame's own: LightGBM replaces their spaces."""
    return max(spellings, key=lambda names: (len(names), "".join(map(str, names)).count(" ")))


def shared_dtype(members: Iterable[Reading]) -> type:
    return np.result_type(*{member.dtype for member in members}).type


def name_of(model: Any) -> str:
    return f"the {type(model).__name__}"
