"""Reading CatBoost models, from their JSON export."""

import json
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import logit

from treeopt.adapters import thresholds
from treeopt.adapters.catboost.diagrams import Diagrams
from treeopt.adapters.catboost.statistics import Statistics, too_many_labels
from treeopt.adapters.reading import (
    NOT_STORED,
    Given,
    Head,
    Reading,
    alike_features,
    binary_head,
    separate_head,
    softmax_head,
    unfitted,
    unknown_format,
)
from treeopt.adapters.rounding import largest_score, sum_rounding
from treeopt.core.arrays import expand
from treeopt.errors import InputError, UnsupportedModelError
from treeopt.model import links
from treeopt.model.columns import misspelled
from treeopt.model.ensemble import FLOAT32_MAX, Ensemble, Rounds
from treeopt.model.feature import Feature
from treeopt.model.form import Form
from treeopt.model.labels import listing, other_spellings
from treeopt.model.outputs import Output
from treeopt.model.trees import Trees, assemble, with_subsets
from treeopt.problem.reach import MAX_NODES

_Split = dict[str, Any]
_MOST_FLAGS = 500_000_000
_NEVER = 800.0  # a class this far behind has a probability of 0


def read_model(model: Any, given: Given) -> Reading:
    if not model.is_fitted():
        raise unfitted(model)
    features, form = _read_features(model, given)
    document = _export(model, features, form)
    info = document["features_info"]
    entries = [*info.get("float_features", ()), *info.get("categorical_features", ())]
    if max(entry["flat_feature_index"] for entry in entries) >= len(features):
        raise UnsupportedModelError(
            "After drop_unused_features(), a CatBoost model no longer records all its columns. "
            "Pass the model as it was fitted."
        )
    hashes = _label_hashes(document, features)
    statistics = Statistics(document, hashes)
    _check_labels(model, features, form, _known_hashes(info, statistics), hashes, given)
    if "oblivious_trees" in document:
        shape, splits, split_at = _symmetric(document["oblivious_trees"])
    elif "trees" in document:
        shape, splits, split_at = _nested(document["trees"], len(document["scale_and_bias"][1]))
    else:
        raise unknown_format("CatBoost", "a layout of trees")
    scale, bias = document["scale_and_bias"]
    shape = shape._replace(value=shape.value * scale)
    trees = _fill_splits(shape, splits, split_at, info, hashes)
    if info.get("ctrs"):
        trees = _with_statistics(trees, splits, split_at, statistics)
    base = np.resize(np.array(bias, np.float64), trees.value.shape[1])
    trees, base = _with_absent_classes(model, document["model_info"], trees, base)
    head, predict = _read_head(model, document["model_info"], len(base))
    rounds = Rounds(np.arange(1, len(trees.root) + 1))
    ensemble = Ensemble(tuple(features), trees, base, *head, rounds=rounds, form=form)
    return Reading(ensemble, sum_rounding(trees, base), predict, takes_array=not hashes)


def _read_features(model: Any, given: Given) -> tuple[list[Feature], Form]:
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise UnsupportedModelError(
            "This CatBoost model has text or embedding features, from which it computes the "
            "numbers that it splits on. Refit it without them."
        )
    stored, categorical = model.feature_names_, model.get_cat_feature_indices()
    is_generated = stored == list(map(str, range(len(stored))))
    features = alike_features(range(len(stored)) if is_generated else stored, Feature(None))
    table = given.table
    positions: Any = table.locate([f.name for f in features]) if table and categorical else []
    for index in categorical:
        labels = [*(table.labels(positions[index]) if table else ()), *given.labels.get(index, ())]
        # CatBoost takes text and integers only.
        whole = (int(x) if isinstance(x, float) and x % 1 == 0 else x for x in labels)
        own = tuple(dict.fromkeys(whole)) or NOT_STORED
        features[index] = Feature(features[index].name, own, accepts_missing=False)
    return features, Form(None if is_generated and not categorical else tuple(stored))


def _export(model: Any, features: list[Feature], form: Form) -> dict[str, Any]:
    """The model's JSON, which lists the hashes of just those labels that a pool shows it."""
    import catboost

    pool = None
    if categorical := model.get_cat_feature_indices():
        counts = np.array([len(feature.categories or [0]) for feature in features])
        rows = form.build(np.arange(counts.max())[:, None] % counts * 1.0, features)
        pool = catboost.Pool(rows, cat_features=categorical)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.json")
        try:
            model.save_model(str(path), format="json", pool=pool)
        except catboost.CatBoostError as error:
            if "invalid float value" not in str(error):
                raise
            raise UnsupportedModelError(
                "CatBoost cannot export a model that holds an infinity, as it does when it was "
                "fitted on one. Replace infinite inputs with NaN or a large number, and refit."
            ) from None
        return json.loads(path.read_bytes())


def _label_hashes(document: dict[str, Any], features: list[Feature]) -> dict[int, np.ndarray]:
    """For each categorical feature, the unsigned hash of each of its labels."""
    entries = document["features_info"].get("cat_features_hash", ())
    by_text = {entry["value"]: entry["hash"] for entry in entries}
    return {
        index: np.array([by_text[str(int(x) if isinstance(x, bool) else x)] for x in labels])
        for index, feature in enumerate(features)
        if (labels := feature.categories)
    }


def _known_hashes(info: dict[str, Any], statistics: Statistics) -> dict[int, np.ndarray]:
    """For each categorical feature, the hashes of the labels that the model tells apart."""
    one_hot = {
        e["flat_feature_index"]: e.get("values") for e in info.get("categorical_features", ())
    }
    return {
        index: np.mod(values, 2**32) if values else statistics.known_hashes(index)
        for index, values in one_hot.items()
    }


def _check_labels(
    model: Any,
    features: list[Feature],
    form: Form,
    known: dict[int, np.ndarray],
    hashes: dict[int, np.ndarray],
    given: Given,
) -> None:
    """Look into labels that no split names, if the splits name others that the user has not.

    The model keeps only the hashes that it splits on, so it takes a misspelled label in silence.
    """
    for index, split_on in known.items():
        name, labels = features[index].name, features[index].categories or ()
        unmatched = np.setdiff1d(split_on, hashes[index])
        spare = [labels[code] for code in np.flatnonzero(~np.isin(hashes[index], split_on))]
        if labels == NOT_STORED or not spare or not len(unmatched):
            continue
        guesses = {text: label for label in spare for text in other_spellings(label)}
        guessed = [*features[:index], Feature(name, tuple(guesses)), *features[index + 1 :]]
        guess_hashes = _label_hashes(_export(model, guessed, form), guessed)[index]
        for code in np.flatnonzero(np.isin(guess_hashes, unmatched)).tolist():
            text = list(guesses)[code]
            raise misspelled(f"Feature {name!r}", guesses[text], text)
        if index in given.labels:
            continue
        if 1 < len(spare) == len(labels):
            raise InputError(
                f"This CatBoost model splits on labels of {name!r}, but on none of "
                f"{listing(spare)}. Pass `data` with the labels that it was fitted on."
            )
        warnings.warn(
            f"This CatBoost model splits on labels of {name!r} that `data` lacks, and not on "
            f"{listing(spare)}. Check that these are spelled as in training.",
            stacklevel=2,
        )


def _unsplit(sizes: Any, left: np.ndarray, value: np.ndarray) -> Trees:
    """Trees in which each right child follows its sibling, with their splits yet to be filled."""
    blank = np.zeros(len(left), np.int32)
    return assemble(
        sizes,
        left=left,
        right=left + 1,
        feature=blank,
        threshold=blank,
        missing_left=blank,
        value=value,
    )


def _symmetric(trees: list[dict[str, Any]]) -> tuple[Trees, list[_Split], np.ndarray]:
    """The trees' shape, their splits, and which of those each splitting node has."""
    levels = [tree["splits"] or [] for tree in trees]
    depths = np.array([len(splits) for splits in levels])
    sizes = 2 ** (depths + 1) - 1
    tree, node = expand(0, sizes)
    level = np.frexp(node + 1)[1] - 1
    is_split = level < depths[tree]
    # Split d sets bit d of a leaf's index, so with split 0 at the root the path's bits reverse.
    path, depth = node[~is_split] + 1, level[~is_split]
    leaf = (np.cumsum(2**depths) - 2**depths)[tree[~is_split]]
    for bit in range(depths.max()):
        leaf += (bit < depth) * (path >> np.maximum(depth - 1 - bit, 0) & 1) << bit
    leaves = np.concatenate([tree["leaf_values"] for tree in trees]).reshape(len(leaf), -1)
    value = np.zeros((len(node), leaves.shape[1]))
    value[~is_split] = leaves[leaf]
    split_at = ((np.cumsum(depths) - depths)[tree] + level)[is_split]
    shape = _unsplit(sizes, np.where(is_split, 2 * node + 1, -1), value)
    return shape, [split for splits in levels for split in splits], split_at


def _nested(roots: list[dict[str, Any]], width: int) -> tuple[Trees, list[_Split], np.ndarray]:
    sizes, left, value, splits = [], [], [], []
    for root in roots:
        nodes = [root]
        for node in nodes:  # grows as children are found
            if "split" in node:
                left.append(len(nodes))
                nodes += node["left"], node["right"]
                splits.append(node["split"])
            else:
                left.append(-1)
                value.append(node["value"])
        sizes.append(len(nodes))
    values = np.zeros((len(left), width))
    values[np.array(left) < 0] = np.reshape(value, (-1, width))
    return _unsplit(sizes, np.array(left), values), splits, np.arange(len(splits))


def _fill_splits(
    trees: Trees,
    splits: list[_Split],
    split_at: np.ndarray,
    info: dict[str, Any],
    hashes: dict[int, np.ndarray],
) -> Trees:
    numeric = {entry["feature_index"]: entry for entry in info.get("float_features", ())}
    categorical = {entry["feature_index"]: entry for entry in info.get("categorical_features", ())}
    rows = []  # feature, border or hash, whether NaN goes left
    for split in splits:
        if split["split_type"] == "FloatFeature":
            entry = numeric[split["float_feature_index"]]
            nan_left = entry["nan_value_treatment"] != "AsTrue"
            rows.append((entry["flat_feature_index"], split["border"], nan_left))
        elif split["split_type"] == "OneHotFeature":
            entry = categorical[split["cat_feature_index"]]
            rows.append((entry["flat_feature_index"], split["value"] % 2**32, True))
        elif split["split_type"] == "OnlineCtr":
            rows.append((-1, 0, True))  # left to `_with_statistics`
        else:
            raise unknown_format("CatBoost", f"splits of the type {split['split_type']!r}")
    feature, border, nan_left = np.array(rows, np.float64).reshape(-1, 3).T
    nodes = np.flatnonzero(trees.left >= 0)
    trees.feature[nodes] = feature[split_at]
    trees.threshold[nodes] = thresholds.last_rounding_to(border)[split_at]
    trees.missing_left[nodes] = nan_left[split_at]
    for index, own in hashes.items():
        here = feature[split_at] == index
        flags = border[split_at[here], None] != own  # only the label that matches goes right
        trees = with_subsets(trees, [(nodes[here], flags)])
    return trees


def _with_statistics(
    trees: Trees, splits: list[_Split], split_at: np.ndarray, statistics: Statistics
) -> Trees:
    """Restate the splits on target statistics as splits on the features behind them."""
    diagrams, numbers = Diagrams(), dict[int, int]()
    chosen = {at: split for at, split in enumerate(splits) if split["split_type"] == "OnlineCtr"}
    for number, axes, goes_left in statistics.sides(list(chosen.values())):
        numbers[number] = len(numbers)
        diagrams.add(axes, goes_left)
        if diagrams.n_flags > _MOST_FLAGS:
            raise too_many_labels(f"Its sets of labels take over {_MOST_FLAGS:,} bytes")
    diagram = np.full(len(splits), -1)
    diagram[list(chosen)] = [numbers[split["split_index"]] for split in chosen.values()]
    nodes, diagram = np.flatnonzero(trees.left >= 0), diagram[split_at]
    if (count := diagrams.sizes()[diagram[diagram >= 0]].sum()) > MAX_NODES:
        raise too_many_labels(f"Its splits on them take {count:,} nodes")
    return diagrams.grafted(trees, nodes[diagram >= 0], diagram[diagram >= 0])


def _with_absent_classes(
    model: Any, about: dict[str, Any], trees: Trees, base: np.ndarray
) -> tuple[Trees, np.ndarray]:
    """Add a score for each class that was declared, but did not occur in training."""
    count = len(model.classes_) if hasattr(model, "predict_proba") else 0
    if not 1 < len(base) < count:
        return trees, base
    present = about["class_params"]["class_to_label"]
    value = np.zeros((len(trees.left), count))
    wider = np.full(count, -_NEVER - largest_score(trees, base))
    value[:, present], wider[present] = trees.value, base
    return trees._replace(value=value), wider


def _read_head(model: Any, about: dict[str, Any], width: int) -> tuple[Head, Any]:
    """The outputs, and the model's method for them."""
    import catboost

    if isinstance(model, catboost.CatBoostClassifier):
        # A sum of models has no parameters of its own, but may name the loss that they share.
        named = about.get("params", about).get("loss_function", {})
        loss = (json.loads(named) if isinstance(named, str) else named).get("type")
        predict = partial(model.predict_proba, thread_count=1)
        if loss in ("MultiLogloss", "MultiCrossEntropy"):
            return separate_head(width, links.sigmoid), predict
        if loss == "MultiClassOneVsAll":
            return separate_head(width, links.sigmoid, model.classes_), predict
        classes = model.classes_ if len(model.classes_) else range(max(width, 2))
        if width > 1:
            return softmax_head(width, classes), predict
        # A threshold of 0 or 1 leaves one class, and rows of a problem need a finite limit.
        boundary = np.clip(logit(model.get_probability_threshold()), -FLOAT32_MAX, FLOAT32_MAX)
        return binary_head(classes, boundary=boundary), predict
    predict = partial(model.predict, thread_count=1)
    if isinstance(model, catboost.CatBoostRegressor):
        settings = model.get_params()
        loss = str(settings.get("objective", settings.get("loss_function")))
        if loss.startswith(("Poisson", "Tweedie")):
            return separate_head(width, links.exp), predict
        if loss == "RMSEWithUncertainty":
            variance = Output(np.array([0, 2.0]), links.exp)
            return Head((Output(np.array([1.0, 0])), variance)), predict
    return separate_head(width), predict
