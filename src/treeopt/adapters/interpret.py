"""Reading interpret's Explainable Boosting Machines, which are sums of tables over bins."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treeopt.adapters.reading import (
    Given,
    Head,
    Reading,
    binary_head,
    public_method,
    separate_head,
    softmax_head,
    unknown_format,
)
from treeopt.adapters.rounding import sum_rounding
from treeopt.model import links
from treeopt.model.ensemble import Ensemble
from treeopt.model.feature import Feature
from treeopt.model.form import Form
from treeopt.model.trees import Trees, assemble, join, splits_by_feature, with_subsets

_MISSING, _UNSEEN = 0, -1  # the bins at the ends of each of a table's axes


class _Axis(NamedTuple):
    """A feature's *places* in one table: its labels or its rising ranges, and then missing."""

    feature: int
    bins: np.ndarray  # (places,) the table's index for each
    thresholds: np.ndarray  # (places - 1,) where each range ends; 0 for labels


def read_model(model: Any, given: Given) -> Reading:
    stored = list(model.feature_names_in_)
    is_generated = stored == [f"feature_{index:04}" for index in range(len(stored))]
    names: Any = range(len(stored)) if is_generated else stored
    positions: Any = None if given.table is None else given.table.locate(names)
    features = []
    for index, (name, kind) in enumerate(zip(names, model.feature_types_in_, strict=True)):
        labels, levels = None, model.bins_[index]  # a feature that no term uses has no bins
        if kind in ("nominal", "ordinal"):
            in_data = () if given.table is None else given.table.labels(positions[index])
            own = _labels(levels[0], in_data) if levels else in_data
            labels = tuple(dict.fromkeys([*own, *given.labels.get(index, ())])) or None
        features.append(Feature(name, labels, dropped=labels is None and kind != "continuous"))
    base = np.array(model.intercept_, np.float64).ravel()
    parts = []
    for term, table in zip(model.term_features_, model.term_scores_, strict=True):
        axes = [_axis(index, features[index], model.bins_[index], len(term)) for index in term]
        table = table.reshape(*table.shape[: len(term)], len(base))
        parts.append(_tree(axes, table[np.ix_(*(axis.bins for axis in axes))], features))
    trees, form = join(parts), Form(None if is_generated else tuple(stored))
    ensemble = Ensemble(tuple(features), trees, base, *_head(model, len(base)), form=form)
    return Reading(ensemble, sum_rounding(trees, base), public_method(model))


def _text(label: Any) -> str:
    """A label as the model stores it."""
    if isinstance(label, bool | float):
        return str(np.float64(label) + 0.0).removesuffix(".0")
    return str(label)


def _labels(stored: dict[str, int], in_data: Sequence[Hashable]) -> list[Hashable]:
    """The model's labels as `data` spells them. It takes a column of two numbers for labels too."""
    spelled = {_text(label): label for label in in_data}
    numbers = list(map(_number, stored))
    are_numbers = None not in numbers and not any(isinstance(x, str) for x in in_data)
    usual = numbers if are_numbers else stored
    return [spelled.get(text, label) for text, label in zip(stored, usual, strict=True)]


def _number(text: str) -> int | float | None:
    """The finite number that is stored as this text, if there is one."""
    try:
        number = int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        return None
    return number if _text(number) == text and number - number == 0 else None


def _axis(index: int, feature: Feature, levels: list[Any], order: int) -> _Axis:
    bins = levels[min(len(levels), order) - 1]  # a table of several features may have coarser bins
    if feature.categories is not None:
        places = [bins.get(_text(label), _UNSEEN) for label in feature.categories]
        return _Axis(index, np.array([*places, _MISSING]), np.zeros(len(places)))
    ends = np.append(np.nextafter(bins, -np.inf), np.inf)  # a cut belongs to the bin above it
    return _Axis(index, np.append(np.arange(len(ends)) + 1, _MISSING), ends)


def _tree(axes: list[_Axis], table: np.ndarray, features: list[Feature]) -> Trees:
    """The tree that halves a table along one axis after another, until each part is level."""
    feature, threshold, left, middles, value = [], [], [], [], []
    parts = [(table, (0,) * len(axes))]  # each node's part of the table, and its first places
    for part, first in parts:  # grows as nodes are split
        varies = (k for k in range(len(axes)) if np.diff(part, axis=k).any())
        k = next(varies, None) if part.size > part.shape[-1] else None
        value.append(part[(0,) * len(axes)])
        left.append(-1 if k is None else len(parts))
        middle = 0 if k is None else first[k] + part.shape[k] // 2
        feature.append(axes[k or 0].feature)
        threshold.append(axes[k or 0].thresholds[middle - 1])
        middles.append(middle)
        if k is not None:
            before, half = (slice(None),) * k, middle - first[k]
            parts.append((part[(*before, slice(half))], first))
            parts.append(
                (part[(*before, slice(half, None))], (*first[:k], middle, *first[k + 1 :]))
            )
    children = np.array(left)
    trees = assemble(
        [len(parts)],
        left=children,
        right=children + 1,
        feature=np.array(feature),
        threshold=np.array(threshold),
        missing_left=np.zeros(len(parts), bool),
        value=np.array(value),
    )
    groups = (
        (nodes, np.arange(len(labels)) < np.array(middles)[nodes, None])
        for index, nodes in splits_by_feature(trees, np.flatnonzero(children >= 0))
        if (labels := features[index].categories)
    )
    return with_subsets(trees, groups)


def _head(model: Any, width: int) -> Head:
    if model.link_ in ("identity", "log"):
        return separate_head(1, links.exp if model.link_ == "log" else None)
    if model.link_ == "logit":
        return binary_head(model.classes_)
    if model.link_ == "mlogit":
        return softmax_head(width, model.classes_)
    if model.link_ == "vlogit":
        return separate_head(width, links.sigmoid, model.classes_)
    raise unknown_format("interpret", f"the link {model.link_!r}")
