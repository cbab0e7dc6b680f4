"""Reading LightGBM boosters and their scikit-learn wrappers, from the model's text."""

import math
from functools import partial
from typing import Any

import numpy as np

from treeopt.adapters import thresholds
from treeopt.adapters.lightgbm.categories import read_categories
from treeopt.adapters.lightgbm.text import Text
from treeopt.adapters.reading import (
    HALFWAY,
    Given,
    Head,
    Reading,
    alike_features,
    all_outputs,
    binary_head,
    public_method,
    separate_head,
    softmax_head,
    unfitted,
    unknown_format,
)
from treeopt.adapters.rounding import sum_rounding
from treeopt.errors import UnsupportedModelError
from treeopt.model import links
from treeopt.model.ensemble import FLOAT32_MAX, Ensemble, Rounds
from treeopt.model.feature import Feature
from treeopt.model.form import Form, wide_integer_dtype
from treeopt.model.outputs import Output
from treeopt.model.trees import Trees, assemble, with_missing_hole

_LINKS: dict[str, links.Link | None] = {
    **dict.fromkeys(["custom", "regression", "regression_l1", "huber", "fair", "quantile", "mape"]),
    **dict.fromkeys(["lambdarank", "rank_xendcg", "multiclass"]),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], links.exp),
    **dict.fromkeys(["binary", "multiclassova", "cross_entropy"], links.sigmoid),
    "cross_entropy_lambda": links.softplus,
}
_ZERO = float(np.float32(1e-35))  # inputs no larger than this count as 0
_EXACT_IN_FLOAT32 = 2**24  # every integer up to this one is a float32
_CATEGORICAL, _DEFAULT_LEFT = 1, 2  # bits of `decision_type`; the next two say what is missing
_NOTHING_MISSING, _ZERO_MISSING, _NAN_MISSING = range(3)


def read_booster(booster: Any, given: Given) -> Reading:
    return _read(booster, given, wrapper=None)


def read_wrapper(model: Any, given: Given) -> Reading:
    if not model.__sklearn_is_fitted__():
        raise unfitted(model)
    if getattr(model, "pred_early_stop", False):
        raise UnsupportedModelError(
            "With pred_early_stop, this LightGBM model does not sum all its trees. Turn it off."
        )
    return _read(model.booster_, given, model)


def _read(booster: Any, given: Given, wrapper: Any) -> Reading:
    text = Text(booster)
    if text.has_linear_leaves():
        raise UnsupportedModelError(
            "This LightGBM model has linear leaves, but treeopt needs one constant value per leaf. "
            "Refit it with linear_tree=False."
        )
    n_scores = int(text.header["num_tree_per_iteration"])
    trees, is_categorical = _read_trees(text, n_scores)
    n_rounds = len(trees.root) // n_scores
    rounds = Rounds(n_scores * np.arange(1, n_rounds + 1))
    margins: tuple[Output, ...] = ()
    if "average_output" in text.header:
        margins = tuple(map(Output, n_rounds * np.eye(n_scores)))  # they stay a sum
        trees = trees._replace(value=trees.value / n_rounds)
        rounds = rounds._replace(share=np.ones(n_rounds))

    stored = text.header["feature_names"].split(" ")
    indices = range(len(stored))
    is_generated = any(
        stored[0] == f"{prefix}0" and stored == [f"{prefix}{index}" for index in indices]
        for prefix in ("Column_", "")
    )
    features = alike_features(indices if is_generated else stored, Feature(None))
    form = Form(columns=None if stored[0] == "Column_0" else tuple(stored))
    is_numeric = not booster.pandas_categorical and not is_categorical.any()
    if (dtype := wide_integer_dtype(given.table)) is not None and not booster.pandas_categorical:
        trees, features, form = _for_integer_array(trees, features, form, dtype)
    if not is_numeric:
        trees, form = read_categories(booster, text, trees, is_categorical, features, form, given)

    base = np.zeros(n_scores)
    classes = getattr(wrapper, "classes_", None)
    head = _read_head(text.header.get("objective", "custom"), n_scores, classes)
    ensemble = Ensemble(tuple(features), trees, base, *head, rounds=rounds, form=form)

    predict: Any = partial(_predict, booster, len(head.outputs))
    if wrapper is not None:
        predict = partial(public_method(wrapper), num_threads=1)
    return Reading(ensemble, sum_rounding(trees, base), predict, is_numeric, margins=margins)


def _for_integer_array(
    trees: Trees, features: list[Feature], form: Form, dtype: np.dtype
) -> tuple[Trees, list[Feature], Form]:
    """LightGBM casts an array of integers, though not a frame of them, to float32."""
    size = np.abs(trees.threshold)
    is_moved = (trees.left >= 0) & (size >= _EXACT_IN_FLOAT32) & (size < FLOAT32_MAX)
    # A model that was fitted on such an array has its thresholds halfway between two float32.
    quarters = size[is_moved] / np.spacing(size[is_moved].astype(np.float32)) * 4
    if not is_moved.any() or not np.allclose(quarters, np.rint(quarters), rtol=0, atol=1e-6):
        return trees, features, form
    threshold = np.where(is_moved, thresholds.float32_at_most(trees.threshold), trees.threshold)
    # A NaN would make the array one of float64, which LightGBM reads otherwise.
    features = [feature._replace(accepts_missing=False) for feature in features]
    return trees._replace(threshold=threshold), features, Form(array_dtype=dtype)


def _predict(booster: Any, n_outputs: int, rows: Any) -> np.ndarray:
    return all_outputs(booster.predict(rows, num_threads=1), n_outputs)


def _read_trees(text: Text, n_scores: int) -> tuple[Trees, np.ndarray]:
    """The trees, each with its splits before its leaves, and a mask of the categorical splits.

    At those, `threshold` is the index of the split's set within its tree.
    """
    n_splits = text.numbers("num_leaves", np.int32) - 1
    sizes = 2 * n_splits + 1
    is_split = np.repeat(
        np.tile([True, False], len(sizes)), np.column_stack([n_splits, n_splits + 1]).ravel()
    )

    def spread(at_splits: np.ndarray, at_leaves: Any = 0) -> np.ndarray:
        nodes = np.full(len(is_split), at_leaves, at_splits.dtype)
        nodes[is_split] = at_splits
        return nodes

    def children(field: str) -> np.ndarray:
        child = text.numbers(field, np.int32)
        return spread(np.where(child < 0, np.repeat(n_splits, n_splits) + ~child, child), -1)

    kind = text.numbers("decision_type", np.int32)
    if (kind >> 2 > _NAN_MISSING).any():
        raise unknown_format("LightGBM", f"the decision type {kind.max()}")
    is_categorical, missing = kind & _CATEGORICAL != 0, kind >> 2
    threshold = text.numbers("threshold", np.float64)
    missing_left = np.where(missing == _NOTHING_MISSING, threshold >= 0, kind & _DEFAULT_LEFT != 0)
    near_zero = (threshold >= -_ZERO) & (threshold < _ZERO) & ~is_categorical
    threshold[near_zero] = np.where(threshold[near_zero] < 0, math.nextafter(-_ZERO, -1), _ZERO)
    value = np.zeros(len(is_split))
    value[~is_split] = text.numbers("leaf_value", np.float64)
    trees = assemble(
        sizes,
        left=children("left_child"),
        right=children("right_child"),
        feature=spread(text.numbers("split_feature", np.int32)),
        threshold=spread(threshold),
        missing_left=spread(missing_left & ~is_categorical),
        value=value,
        score=np.arange(len(sizes)) % n_scores,
    )
    has_hole = (missing == _ZERO_MISSING) & ~is_categorical
    if has_hole.any():
        trees = with_missing_hole(trees, spread(has_hole), (-_ZERO, _ZERO))
    return trees, spread(is_categorical)


def _read_head(objective: str, n_scores: int, classes: Any) -> Head:
    name, *words = objective.split(" ")
    options = dict(word.partition(":")[::2] for word in words)
    if name not in _LINKS or not options.keys() <= {"sqrt", "sigmoid", "num_class"}:
        raise unknown_format("LightGBM", f"the objective {objective!r}")
    link = links.signed_square if "sqrt" in options else _LINKS[name]
    scale = float(options.get("sigmoid", 1))
    if name == "multiclass":
        return softmax_head(n_scores, classes)
    if name == "multiclassova":
        return separate_head(n_scores, link, range(n_scores) if classes is None else classes, scale)
    if name == "binary" or (classes is not None and name != "custom" and n_scores == 1):
        if classes is not None and len(classes) == 1:
            classes = [classes[0], None]
        return binary_head((0, 1) if classes is None else classes, link, scale, HALFWAY[link])
    return separate_head(n_scores, link, classes if n_scores > 1 else None)
