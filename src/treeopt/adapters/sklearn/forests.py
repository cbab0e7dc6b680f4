"""Reading scikit-learn's single trees and the forests of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from treeopt.adapters import thresholds
from treeopt.adapters.reading import (
    Given,
    Head,
    Reading,
    accepts_missing,
    alike_features,
    fitted_names,
    public_method,
    separate_head,
    threshold_rule,
    unknown_format,
)
from treeopt.adapters.rounding import sum_rounding
from treeopt.adapters.sklearn.categories import tree_sides, with_categories
from treeopt.errors import UnsupportedModelError
from treeopt.model import links
from treeopt.model.ensemble import FLOAT32_MAX, Ensemble, Rounds
from treeopt.model.feature import Feature
from treeopt.model.form import Form
from treeopt.model.labels import python_labels
from treeopt.model.outputs import Output, weighted_sum
from treeopt.model.trees import Trees, assemble, tree_sizes, with_subsets

_NODE_FIELDS = {"left_child", "right_child", "feature", "threshold", "missing_go_to_left"}
_NODE_FIELDS |= {
    "impurity",
    "n_node_samples",
    "weighted_n_node_samples",
    "left_cat_bitset",
    "split_kind",
}


def read_tree(model: Any, given: Given) -> Reading:
    return _read_average(model, [model], given)


def read_forest(model: Any, given: Given) -> Reading:
    return _read_average(model, model.estimators_, given)


def read_optimal_tree(model: Any, given: Given) -> Reading:
    """treeopt's own estimators have a scikit-learn tree, but compare float64 and keep their labels.

    A label that a split does not list goes right.
    """
    ensemble, rounding, public, *_ = read_tree(model, given)
    labels = {
        index: tuple(dict.fromkeys([*own, *given.labels.get(index, ())]))
        for index, own in model.categories_.items()
        if own
    }
    subsets = [
        (np.array([node]), np.array([model._sends_left(node, labels[model.tree_.feature[node]])]))
        for node in model.left_categories_
    ]
    trees = with_subsets(ensemble.trees._replace(threshold=model.tree_.threshold), subsets)
    features = tuple(Feature(own.name, labels.get(i)) for i, own in enumerate(ensemble.features))
    return Reading(replace(ensemble, features=features, trees=trees), rounding, public)


def _read_average(model: Any, members: Sequence[Any], given: Given) -> Reading:
    structures = [member.tree_ for member in members]
    head, columns = _read_head(model)
    value = np.concatenate([structure.value for structure in structures])
    value = value.reshape(len(value), -1)[:, columns] / len(members)
    records, sizes = _join_nodes(structures)
    trees = _assemble(records, sizes, value)
    base = np.zeros(trees.value.shape[1])
    features, form = read_inputs(model, _takes_missing(members[0]))
    ensemble = Ensemble(features, trees, base, *head, rounds=averaged(len(members)), form=form)
    rounding, public = sum_rounding(trees, base), public_method(model)
    if getattr(model, "is_categorical_", None) is not None:  # from scikit-learn 1.10 on
        if model._categorical_encoder is None:
            raise UnsupportedModelError(
                "This tree has categorical splits, but only its forest knows their labels. Pass "
                "the forest."
            )
        sides = partial(tree_sides, records)
        encoder = model._categorical_encoder
        ensemble = with_categories(ensemble, model.is_categorical_, encoder, sides, given)
        return Reading(ensemble, rounding, public)
    return Reading(ensemble, rounding, public, takes_array=True)


def _read_head(model: Any) -> tuple[Head, Any]:
    """The outputs, and their columns in a tree's flattened values."""
    if not hasattr(model, "classes_"):
        return separate_head(model.n_outputs_), slice(None)
    if getattr(model, "n_outputs_", 1) == 1:
        return separate_head(len(model.classes_), classes=model.classes_), slice(None)
    groups = [python_labels(classes) for classes in model.classes_]
    labels = tuple((index, label) for index, group in enumerate(groups) for label in group)
    width = max(map(len, groups))
    columns = [index * width + k for index, group in enumerate(groups) for k in range(len(group))]
    return separate_head(len(labels))._replace(classes=labels), columns


def _takes_missing(tree: Any) -> bool:
    supports = getattr(tree, "_support_missing_values", None)
    return supports is not None and bool(supports(np.empty((1, 0))))


def read_isolation_forest(model: Any, given: Given) -> Reading:
    structures = [member.tree_ for member in model.estimators_]
    depth = np.concatenate([structure.compute_node_depths() for structure in structures]) - 1
    samples = np.concatenate([structure.n_node_samples for structure in structures])
    expected = len(structures) * _expected_depth(np.array([model.max_samples_]))[0]
    length = depth + _expected_depth(samples)
    value = length / expected if expected else np.full(len(length), 1 / len(structures))
    trees = read_structures(structures, value)
    # A forest that draws all the features passes them on in their own order.
    if model._max_features != model.n_features_in_:
        columns = np.array(model.estimators_features_, np.int32)
        tree = np.repeat(np.arange(len(structures)), tree_sizes(trees))
        trees = trees._replace(feature=columns[tree, trees.feature] * (trees.left >= 0))
    features, form = read_inputs(model, accepts_missing(model.score_samples, model.n_features_in_))
    # The outliers' output is the anomaly score of Liu et al., which is minus `score_samples`.
    normality = Output(np.ones(1), links.normality)
    outputs = weighted_sum([(-1, normality)]), normality
    head = Head(outputs, (-1, 1), *threshold_rule(normality, 1, model.offset_))
    base, rounds = np.zeros(1), averaged(len(structures))
    ensemble = Ensemble(features, trees, base, *head, rounds=rounds, form=form, is_detector=True)
    return Reading(ensemble, sum_rounding(trees, base), model.score_samples, takes_array=True)


def _expected_depth(samples: np.ndarray) -> np.ndarray:
    """The mean depth at which random splits isolate one of so many samples (Liu et al. 2008)."""
    many = np.maximum(samples, 3)
    estimate = 2 * (np.log(many - 1) + np.euler_gamma) - 2 * (many - 1) / many
    return np.where(samples > 2, estimate, np.maximum(samples - 1, 0))


def read_structures(structures: Sequence[Any], value: np.ndarray, score: Any = None) -> Trees:
    """Numeric trees from scikit-learn's `tree_` objects, with `value` for all their nodes."""
    records, sizes = _join_nodes(structures)
    if "split_kind" in (records.dtype.names or ()) and (records["split_kind"] > 0).any():
        raise UnsupportedModelError(
            "This model is built on trees with categorical_features, which treeopt reads only "
            "alone, in forests and in bagging. Encode those columns in a Pipeline."
        )
    return _assemble(records, sizes, value, score)


def _join_nodes(structures: Sequence[Any]) -> tuple[np.ndarray, list[int]]:
    return join_records(
        [structure.__getstate__()["nodes"] for structure in structures], _NODE_FIELDS
    )


def _assemble(nodes: np.ndarray, sizes: list[int], value: np.ndarray, score: Any = None) -> Trees:
    return assemble(
        sizes,
        left=nodes["left_child"].astype(np.int32),
        right=nodes["right_child"],
        feature=nodes["feature"],
        threshold=thresholds.float32_at_most(np.ascontiguousarray(nodes["threshold"])),
        missing_left=nodes["missing_go_to_left"],
        value=value,
        score=score,
    )


def join_records(tables: Sequence[np.ndarray], known: set[str]) -> tuple[np.ndarray, list[int]]:
    """Tables of nodes end to end, and their lengths."""
    dtype = tables[0].dtype
    if not set(dtype.names or ()) <= known:
        raise unknown_format("scikit-learn", f"nodes with the fields {dtype.names}")
    # As bytes, since NumPy would compare and copy the records field by field.
    joined = b"".join([table.data for table in tables])
    return np.frombuffer(joined, dtype), [len(table) for table in tables]


def read_inputs(model: Any, takes_missing: bool) -> tuple[tuple[Feature, ...], Form]:
    """The features and form of an estimator that casts its input to float32."""
    names = fitted_names(model)
    like = Feature(None, None, takes_missing, -FLOAT32_MAX, FLOAT32_MAX)
    return tuple(alike_features(names or range(model.n_features_in_), like)), Form(names)


def averaged(n_trees: int) -> Rounds:
    return Rounds(np.arange(1, n_trees + 1), np.ones(n_trees))
