"""Reading scikit-learn's boosted models."""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from treeopt.adapters.reading import (
    Given,
    Head,
    Reading,
    alike_features,
    binary_head,
    fitted_names,
    public_method,
    separate_head,
    softmax_head,
    unknown_format,
)
from treeopt.adapters.registry import PREDICTING, kind_of
from treeopt.adapters.rewiring import with_features
from treeopt.adapters.rounding import sum_rounding
from treeopt.adapters.sklearn.categories import in_bitset, with_categories
from treeopt.adapters.sklearn.forests import join_records, read_inputs, read_structures
from treeopt.errors import UnsupportedModelError
from treeopt.model import links
from treeopt.model.ensemble import Ensemble, Rounds
from treeopt.model.feature import Feature
from treeopt.model.form import Form
from treeopt.model.outputs import Output
from treeopt.model.trees import assemble, tree_sizes

_TREES = {"sklearn.DecisionTreeRegressor", "sklearn.DecisionTreeClassifier"}
_DUMMIES = {"sklearn.DummyRegressor", "sklearn.DummyClassifier"}
_HISTOGRAM_FIELDS = {"value", "count", "feature_idx", "num_threshold", "missing_go_to_left", "gain"}
_HISTOGRAM_FIELDS |= {"left", "right", "depth", "is_leaf", "bin_threshold", "is_categorical"}
_HISTOGRAM_FIELDS |= {"bitset_idx"}


def read_gradient_boosting(model: Any, given: Given) -> Reading:
    n_rounds, n_scores = model.estimators_.shape
    base, first, first_values = _read_init(model, n_scores)
    boosted = [member.tree_ for member in model.estimators_.ravel()]
    value = model.learning_rate * np.concatenate([tree.value for tree in boosted]).ravel()
    score = np.arange(len(first) + len(boosted)) % n_scores
    trees = read_structures(first + boosted, np.concatenate([*first_values, value]), score)
    rounds = Rounds(len(first) + n_scores * np.arange(1, n_rounds + 1))
    features, form = read_inputs(model, takes_missing=False)
    ensemble = Ensemble(features, trees, base, *_read_head(model), rounds=rounds, form=form)
    return Reading(ensemble, sum_rounding(trees, base), public_method(model), takes_array=True)


def _read_init(model: Any, n_scores: int) -> tuple[np.ndarray, list[Any], list[np.ndarray]]:
    """The initial scores: a constant, and trees with their nodes' values, score by score."""
    from sklearn.ensemble._gb import _init_raw_predictions

    init, zeros = model.init_, np.zeros(n_scores)
    if isinstance(init, str):
        return zeros, [], []

    def scores_of(estimator: Any, rows: np.ndarray) -> np.ndarray:
        return _init_raw_predictions(rows, estimator, model._loss, hasattr(model, "classes_"))

    kind = kind_of(init, {*_TREES, *_DUMMIES, "sklearn.ForestRegressor"}, PREDICTING)
    if kind in _DUMMIES and init.strategy != "stratified":
        return scores_of(init, np.zeros((1, model.n_features_in_)))[0], [], []
    if kind == "sklearn.ForestRegressor":
        members = [member.tree_ for member in init.estimators_]
        return zeros, members, [tree.value.ravel() / len(members) for tree in members]
    if kind in _TREES:
        at_nodes = SimpleNamespace(predict=np.ravel, predict_proba=np.asarray)
        return zeros, [init.tree_] * n_scores, list(scores_of(at_nodes, init.tree_.value[:, 0]).T)
    raise UnsupportedModelError(
        f"This {type(model).__name__} starts from init={init!r}, which is neither a constant nor "
        "a scikit-learn tree or regression forest. Refit it with one of those."
    )


def read_histogram_boosting(model: Any, given: Given) -> Reading:
    predictors = [predictor for stage in model._predictors for predictor in stage]
    nodes, sizes = join_records([predictor.nodes for predictor in predictors], _HISTOGRAM_FIELDS)
    n_scores = model.n_trees_per_iteration_
    trees = assemble(
        sizes,
        left=nodes["left"].astype(np.int32) - nodes["is_leaf"],  # a leaf's children are 0
        right=nodes["right"],
        feature=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        missing_left=nodes["missing_go_to_left"],
        value=nodes["value"],
        score=np.arange(len(sizes)) % n_scores,
    )
    names = fitted_names(model)
    features = alike_features(names or range(model.n_features_in_), Feature(None))
    base = np.array(model._baseline_prediction, np.float64).ravel()
    rounds = Rounds(n_scores * np.arange(1, len(model._predictors) + 1))
    head = _read_head(model)
    ensemble = Ensemble(tuple(features), trees, base, *head, rounds=rounds, form=Form(names))
    is_numeric = model.is_categorical_ is None
    if not is_numeric:
        ensemble = _with_categories(model, ensemble, nodes["bitset_idx"], given)
    return Reading(ensemble, sum_rounding(trees, base), public_method(model), is_numeric)


def _with_categories(
    model: Any, ensemble: Ensemble, bitset_in_tree: np.ndarray, given: Given
) -> Ensemble:
    # The model sees its categorical columns first.
    trees = with_features(ensemble.trees, np.argsort(~model.is_categorical_, kind="stable"))
    bitsets = [predictor.raw_left_cat_bitsets for stage in model._predictors for predictor in stage]
    first = np.cumsum([0, *map(len, bitsets[:-1])])
    row = np.repeat(first, tree_sizes(trees)) + bitset_in_tree
    return with_categories(
        replace(ensemble, trees=trees),
        model.is_categorical_,
        model._preprocessor.named_transformers_["encoder"],
        lambda nodes, codes: in_bitset(np.concatenate(bitsets), row[nodes], codes),
        given,
    )


def _read_head(model: Any) -> Head:
    link = type(model._loss.link).__name__
    if link in ("IdentityLink", "LogLink"):
        return separate_head(1, links.exp if link == "LogLink" else None)
    if link in ("LogitLink", "HalfLogitLink"):
        # At a score of exactly 0, only GradientBoostingClassifier predicts the second class.
        boundary = -math.ulp(0) if hasattr(model, "init_") else 0.0
        scale = 2.0 if link == "HalfLogitLink" else 1.0
        return binary_head(model.classes_, scale=scale, boundary=boundary)
    if link == "MultinomialLogit":
        return softmax_head(len(model.classes_), model.classes_)
    raise unknown_format("scikit-learn", f"the link {link}")


def read_adaboost(model: Any, given: Given) -> Reading:
    members, n_classes = model.estimators_, model.n_classes_
    if kind_of(members[0], _TREES, PREDICTING) is None or n_classes < 2:
        raise UnsupportedModelError(
            f"This AdaBoostClassifier boosts {type(members[0]).__name__} on {n_classes} classes, "
            "but treeopt needs single trees and two classes or more."
        )
    structures = [member.tree_ for member in members]
    fractions = np.concatenate([tree.value[:, 0] for tree in structures])
    weights = model.estimator_weights_[: len(members)]
    if getattr(model, "algorithm", None) == "SAMME.R":  # the default of scikit-learn 1.5
        logs = np.log(np.maximum(fractions, np.finfo(np.float64).eps))
        votes = (n_classes - 1) * (logs - logs.mean(axis=1, keepdims=True))
    else:
        is_chosen = fractions.argmax(axis=1)[:, None] == np.arange(n_classes)
        votes = np.where(is_chosen, 1, -1 / (n_classes - 1))
        votes *= np.repeat(weights, [tree.node_count for tree in structures])[:, None]
    votes /= weights.sum() * (n_classes - 1)
    if n_classes == 2:
        trees, head = read_structures(structures, votes @ [-1, 1]), binary_head(model.classes_)
    else:
        trees, head = read_structures(structures, votes), softmax_head(n_classes, model.classes_)
    base = np.zeros(trees.value.shape[1])
    features, form = read_inputs(model, takes_missing=False)
    rounds = Rounds(np.arange(1, len(members) + 1), weights.copy())
    ensemble = Ensemble(features, trees, base, *head, rounds=rounds, form=form)
    margins = tuple(map(Output, (n_classes - 1) * np.eye(len(base))))
    return Reading(
        ensemble, sum_rounding(trees, base), model.predict_proba, takes_array=True, margins=margins
    )
