"""Reading xgboost boosters and their scikit-learn wrappers."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from treeopt.adapters import thresholds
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
from treeopt.adapters.rewiring import splits_on
from treeopt.adapters.rounding import Rounding, sum_rounding, summed_in_float32
from treeopt.adapters.xgboost import ubjson
from treeopt.adapters.xgboost.labels import read_labels
from treeopt.errors import UnsupportedModelError
from treeopt.model import links
from treeopt.model.ensemble import FLOAT32_MAX, Ensemble, Rounds
from treeopt.model.feature import Feature
from treeopt.model.form import Form
from treeopt.model.labels import python_labels
from treeopt.model.table import Table
from treeopt.model.trees import (
    Trees,
    assemble,
    splits_by_feature,
    tree_sizes,
    with_missing_hole,
    with_subsets,
)

_MULTICLASS = ("multi:softprob", "multi:softmax")
_ORDERED_SINCE = {"reg:quantileerror": (3, 4), "reg:expectileerror": (3, 3)}
_LINKS: dict[str, links.Link | None] = {
    **dict.fromkeys(_MULTICLASS),
    **dict.fromkeys(["reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror"]),
    **dict.fromkeys(["reg:absoluteerror", "binary:logitraw", "reg:normal"]),
    **dict.fromkeys(_ORDERED_SINCE),
    **dict.fromkeys(["rank:pairwise", "rank:ndcg", "rank:map"]),
    **dict.fromkeys(["reg:logistic", "binary:logistic"], links.sigmoid),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], links.exp),
    **dict.fromkeys(["survival:cox", "survival:aft"], links.exp),
    "reg:squaredlog1perror": links.expm1,
    "binary:hinge": links.step,
}
_NODE_KEYS = ("left_children", "right_children", "split_indices", "split_conditions")
_SET_KEYS = ("categories", "categories_sizes")
_TREE_KEYS = {*_NODE_KEYS, *_SET_KEYS, "default_left", "split_type", "base_weights", "id"}
_TREE_KEYS |= {"categories_nodes", "categories_segments", "leaf_weights", "loss_changes"}
_TREE_KEYS |= {"parents", "sum_hessian", "tree_param"}
_MODEL_KEYS = {
    "cats",
    "gbtree_model_param",
    "iteration_indptr",
    "tree_info",
    "trees",
    "weight_drop",
}
_DELETED = 2**31 - 1  # the feature of a pruned node
_LEAST_MEAN = np.float32(1e-6)  # some versions keep the base this far from a link's poles
_NEVER = -800.0  # a score whose exponential is 0


def read_booster(booster: Any, given: Given) -> Reading:
    return _read(booster, given, wrapper=None)


def read_wrapper(model: Any, given: Given) -> Reading:
    if not model.__sklearn_is_fitted__():
        raise unfitted(model)
    return _read(model.get_booster(), given, model)


def _read(booster: Any, given: Given, wrapper: Any) -> Reading:
    learner = _load(booster)
    model, objective = learner["model"], learner["objective"]["name"]
    # A wrapper predicts with the rounds up to its best one, and a booster with all of them.
    ends = np.array(model["iteration_indptr"][1:], np.intp)
    if wrapper is not None and "best_iteration" in learner["attributes"]:
        ends = ends[: int(learner["attributes"]["best_iteration"]) + 1]
    if not len(ends):
        raise UnsupportedModelError("This xgboost model has no trees. Train at least one round.")
    model["trees"] = model["trees"]._replace(size=ends[-1])
    trees, is_categorical = _read_trees(model["trees"], model["tree_info"][: ends[-1]])
    base = _read_base(booster, learner["learner_model_param"], _LINKS[objective])
    trees, rounding = _as_summed(booster, learner, trees, base)

    missing = math.nan if wrapper is None or wrapper.missing is None else float(wrapper.missing)
    trees, features, form = _read_features(learner, trees, missing, given.table)
    is_numeric = "c" not in learner["feature_types"] and not is_categorical.any()
    if not is_numeric:
        trees, features, form = _read_categories(
            learner, trees, is_categorical, features, form, given
        )
    head = _read_head(learner, len(base), wrapper)
    ensemble = Ensemble(tuple(features), trees, base, *head, rounds=Rounds(ends), form=form)
    bare = partial(_predict, booster, objective, len(head.outputs))
    predict = bare if wrapper is None else public_method(wrapper)
    return Reading(ensemble, rounding, predict, is_numeric, np.float32)


def _predict(booster: Any, objective: str, n_outputs: int, rows: Any) -> np.ndarray:
    """A bare booster's predictions, with a probability for every class."""
    if objective == "multi:softmax":  # it predicts labels
        return links.softmax(booster.inplace_predict(rows, predict_type="margin"))
    return all_outputs(booster.inplace_predict(rows), n_outputs)


def _as_summed(
    booster: Any, learner: dict[str, Any], trees: Trees, base: np.ndarray
) -> tuple[Trees, Rounding]:
    """The trees with the leaves that xgboost adds up, and the rounding of that sum."""
    objective = learner["objective"]["name"]
    weights = learner["model"].get("weight_drop", learner["gradient_booster"].get("weight_drop"))
    if weights is None and '"device":"cpu"' in booster.save_config():
        has_link = _LINKS[objective] is not None or objective in _MULTICLASS
        return summed_in_float32(trees, base, has_link)
    if weights is not None:
        weight = np.repeat(weights[: len(trees.root)], tree_sizes(trees))
        trees = trees._replace(value=trees.value * weight[:, None])
    # DART adds the base to each leaf and takes it off again, and a GPU adds the base last.
    return trees, Rounding(*(3 * bound for bound in sum_rounding(trees, base, np.float32)))


def _load(booster: Any) -> dict[str, Any]:
    """The saved model's learner, with its `model` and the `version` of xgboost that wrote it."""
    try:
        buffer = booster.save_raw("ubj")
    except ValueError:  # the base of XGBoostError
        raise unfitted(booster) from None
    try:
        document = ubjson.load(buffer, bulk="trees")
    except (KeyError, IndexError, ValueError):
        raise unknown_format("xgboost", "a binary layout") from None
    if document["version"][0] not in (2, 3):
        raise unknown_format("xgboost", f"format version {document['version']}")
    learner = document["learner"]
    gradient_booster = learner["gradient_booster"]
    kind, objective = gradient_booster["name"], learner["objective"]["name"]
    if kind == "gblinear":
        raise UnsupportedModelError(
            "This xgboost model has no trees, as it was fitted with booster='gblinear'. Refit it "
            "with booster='gbtree'."
        )
    if kind not in ("gbtree", "dart"):
        raise unknown_format("xgboost", f"the booster {kind!r}")
    if objective not in _LINKS:
        raise unknown_format("xgboost", f"the objective {objective!r}")
    model = gradient_booster.get("gbtree", gradient_booster)["model"]
    if not model.keys() <= _MODEL_KEYS:
        raise unknown_format("xgboost", f"the fields {sorted(model.keys() - _MODEL_KEYS)}")
    return learner | {"model": model, "version": tuple(document["version"])}


def _read_trees(records: ubjson.Records, tree_info: list[int]) -> tuple[Trees, np.ndarray]:
    """The trees as if all splits were numeric, and a mask of the nodes where they are not."""
    if not records.last.keys() <= _TREE_KEYS:
        raise unknown_format("xgboost", f"tree fields {sorted(records.last.keys() - _TREE_KEYS)}")
    columns = records.columns(*_NODE_KEYS, "default_left", "split_type")
    left, right, feature, condition, default_left, split_type = (values for values, _ in columns)
    sizes = columns[0][1]
    value = condition
    width = int(records.last["tree_param"]["size_leaf_vector"])
    if width > 1 and "leaf_weights" in records.last:
        # A leaf's `right` is its row among the tree's leaves.
        [(weights, lengths)] = records.columns("leaf_weights")
        first_row = np.repeat(np.cumsum(lengths) - lengths, sizes) // width
        value = weights.reshape(-1, width)[np.where(left < 0, first_row + right, 0)]
    elif width > 1:
        value = records.columns("base_weights")[0][0].reshape(-1, width)
    left[feature == _DELETED] = -1
    trees = assemble(
        sizes,
        left=left,
        right=right,
        feature=feature,
        threshold=thresholds.float32_below(condition),
        missing_left=default_left,
        value=value,
        score=np.array(tree_info),
    )
    return trees, split_type != 0


def _hole(missing: float, sparse: bool) -> tuple[float, float] | None:
    """The numbers that xgboost routes as missing."""
    if not math.isfinite(missing):
        return (0.0, 0.0) if sparse else None
    if sparse and missing != 0:
        raise UnsupportedModelError(
            f"This xgboost model takes both {missing} and the zeros of sparse input as missing. "
            "Pass dense data, or refit it with NaN for missing values."
        )
    return thresholds.rounding_to(missing)


def _read_features(
    learner: dict[str, Any], trees: Trees, missing: float, table: Table | None
) -> tuple[Trees, list[Feature], Form]:
    """The features as numbers, and the trees with the numbers set apart that count as missing."""
    sparse = table is not None and table.sparse
    hole = _hole(missing, sparse)
    like = Feature(None, low=-FLOAT32_MAX, high=FLOAT32_MAX)
    if hole is not None and missing != 0 and not sparse:
        like = like._replace(sentinel=missing, hole=hole)
    indices = range(int(learner["learner_model_param"]["num_feature"]))
    stored: list[Hashable] = learner["feature_names"]
    is_generated = not stored or stored == list(map(str, indices))
    features = alike_features(indices if is_generated else stored, like)
    if hole is not None:
        has_hole = trees.left >= 0
        if table is not None and sparse and missing != 0:
            # Only absent entries are missing, so in a column that stores zeros they are numbers.
            stores_zeros = table.stores_zeros()[table.locate(indices)]
            has_hole &= ~stores_zeros[trees.feature]
            for index in np.flatnonzero(stores_zeros).tolist():
                features[index] = features[index]._replace(absent_is_missing=True)
        trees = with_missing_hole(trees, has_hole, hole)
    return trees, features, Form(tuple(stored) if stored and not sparse else None, sparse)


def _read_categories(
    learner: dict[str, Any],
    trees: Trees,
    is_categorical: np.ndarray,
    features: list[Feature],
    form: Form,
    given: Given,
) -> tuple[Trees, list[Feature], Form]:
    """Give the categorical features their labels, and their splits subsets."""
    model, table = learner["model"], given.table
    (listed, _), (set_sizes, _) = model["trees"].columns(*_SET_KEYS)
    # The sets are stored in the order of their nodes, those of pruned nodes included.
    listing_node = np.repeat(np.flatnonzero(is_categorical), set_sizes)
    is_live = trees.left[listing_node] >= 0
    listed, listing_node = listed[is_live], listing_node[is_live]
    highest = np.full(len(features), -1)
    np.maximum.at(highest, trees.feature[listing_node], listed)
    is_declared = np.array([kind == "c" for kind in learner["feature_types"]] or False)

    counts = np.zeros(len(features), np.intp)
    features, category = list(features), {}
    positions = None if table is None else table.locate([feature.name for feature in features])
    encodings = model.get("cats", {}).get("enc")
    for index in np.flatnonzero(is_declared | (highest >= 0)).tolist():
        name = features[index].name
        column = None if table is None or positions is None else (table, positions[index])
        stored = encodings and encodings[index]
        named = given.labels.get(index, ())
        labels = read_labels(name, stored, learner["version"], highest[index], column, named)
        absent_is_missing = features[index].absent_is_missing
        features[index] = Feature(name, python_labels(labels), absent_is_missing=absent_is_missing)
        counts[index] = len(labels)
        if form.columns is not None:
            category[index] = labels

    subsets = []
    for index, nodes in splits_by_feature(trees, splits_on(trees, np.flatnonzero(counts))):
        # A categorical split sends all codes left but those that it lists.
        codes, is_own = np.arange(counts[index]), trees.feature[listing_node] == index
        flags = codes <= np.where(is_categorical[nodes], np.inf, trees.threshold[nodes])[:, None]
        flags[nodes.searchsorted(listing_node[is_own]), listed[is_own]] = False
        for low, high in trees.holes:
            holed = trees.hole[nodes] >= 0
            in_hole = np.ix_(holed, (low <= codes) & (codes <= high))
            flags[in_hole] = trees.missing_left[nodes[holed], None]
        subsets.append((nodes, flags))
    return with_subsets(trees, subsets), features, form._replace(category=category)


def _read_base(booster: Any, parameters: dict[str, str], link: links.Link | None) -> np.ndarray:
    """The scores before any tree. xgboost stores them as predictions, after the link."""
    n_scores = max(int(parameters["num_class"]), int(parameters["num_target"]))
    stored = np.array(parameters["base_score"].strip("[]").split(","), np.float32)
    stored = np.resize(stored, n_scores)
    base = _before_link(stored, link)
    if link in (links.sigmoid, links.exp):
        most = np.float32(1) - _LEAST_MEAN if link is links.sigmoid else np.inf
        clamped = _before_link(np.clip(stored, _LEAST_MEAN, most), link)
        if (clamped != base).any():
            # Whether it is clamped varies with the version and the objective, so ask the model.
            row = np.zeros((1, int(parameters["num_feature"])))
            margin = partial(booster.inplace_predict, row, predict_type="margin")
            own = np.ravel(margin() - margin(base_margin=np.zeros((1, n_scores)))).clip(_NEVER)
            base = np.where(np.abs(own - clamped) < np.abs(own - base), clamped, base)
    return base


def _before_link(means: np.ndarray, link: links.Link | None) -> np.ndarray:
    with np.errstate(divide="ignore"):
        if link is links.sigmoid:
            # In float32, as xgboost has it: near 1 this ratio's rounding is far from negligible.
            return -np.log(np.float32(1) / means - np.float32(1), dtype=np.float64)
        if link is links.exp:
            return np.maximum(np.log(means, dtype=np.float64), _NEVER)
    return np.log1p(means, dtype=np.float64) if link is links.expm1 else means.astype(np.float64)


def _read_head(learner: dict[str, Any], n_scores: int, wrapper: Any) -> Head:
    objective = learner["objective"]["name"]
    link = _LINKS[objective]
    if n_scores > 1 and learner["version"] >= _ORDERED_SINCE.get(objective, (math.inf,)):
        raise UnsupportedModelError(
            f"This xgboost keeps the several outputs of {objective} in order, so they are not sums "
            "of their own trees. Fit one model for each level."
        )
    if wrapper is None:
        is_classifier = objective in ("binary:logistic", "binary:hinge", *_MULTICLASS)
    else:
        is_classifier = hasattr(wrapper, "predict_proba")
    if objective == "multi:softmax" and not is_classifier:
        raise UnsupportedModelError(
            f"With multi:softmax, {type(wrapper).__name__} predicts labels. Use XGBClassifier."
        )
    if objective in _MULTICLASS:
        return softmax_head(n_scores)
    boundary = HALFWAY[link]
    if objective == "binary:logitraw" and is_classifier:
        # From 3.5 on `predict_proba` applies the sigmoid, though `predict` still does not.
        row = np.zeros((1, wrapper.n_features_in_))
        last = wrapper.predict_proba(row).flat[-1]
        link = None if last == wrapper.predict(row, output_margin=True).flat[-1] else links.sigmoid
    if is_classifier and n_scores == 1:
        return binary_head((0, 1), link, boundary=boundary)
    return separate_head(n_scores, link)
