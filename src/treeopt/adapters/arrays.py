"""Building an ensemble from any library's trees, given as plain arrays."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from treeopt.adapters import thresholds
from treeopt.adapters.reading import Head, binary_head, separate_head, softmax_head
from treeopt.errors import InputError
from treeopt.model import links
from treeopt.model.ensemble import Ensemble, Rounds
from treeopt.model.feature import Feature
from treeopt.model.form import Form
from treeopt.model.labels import listing, python_labels
from treeopt.model.trees import Trees, assemble, join, with_subsets

_REQUIRED = ("left", "right", "feature", "threshold", "value")
_OPTIONAL = ("missing_left", "left_categories")
_LINKS = {"identity": None, "exp": links.exp, "sigmoid": links.sigmoid, "softmax": None}


def read_arrays(
    given: Sequence[Mapping[str, Any]],
    names: Any,
    categories: Mapping[Hashable, Sequence[Hashable]],
    base: float | Sequence[float],
    link: str,
    classes: Sequence[Hashable] | None,
    split: str,
    float32: bool,
) -> Ensemble:
    """See `Ensemble.from_arrays`."""
    if split not in ("<=", "<"):
        raise InputError(f"`split` must be '<=' or '<', not {split!r}.")
    if not len(given) or not all(isinstance(tree, Mapping) for tree in given):
        raise InputError("`trees` must be a sequence of one dict of arrays or more.")
    features = _features(names, categories, all("missing_left" in tree for tree in given))
    parts = []
    for index, tree in enumerate(given):
        try:
            parts.append(_read_tree(tree, features))
        except (TypeError, ValueError) as error:
            raise InputError(f"Tree {index}: {error}") from None
    width = parts[0].value.shape[1]
    if any(part.value.shape[1] != width for part in parts):
        raise InputError("The leaves of all trees must have the same number of values.")
    if np.size(base) not in (1, width) or not np.isfinite(base).all():
        raise InputError(f"`base` must be one finite number, or one for each of {width} outputs.")
    trees = join(parts)
    return Ensemble(
        features,
        trees._replace(threshold=_thresholds(trees.threshold, split == "<", float32)),
        np.resize(np.array(base, np.float64), width),
        *_head(link, width, classes),
        rounds=Rounds(np.arange(1, len(parts) + 1)),
        form=Form(None if np.ndim(names) == 0 else tuple(feature.name for feature in features)),
    )


def _features(
    names: Any, categories: Mapping[Hashable, Sequence[Hashable]], takes_missing: bool
) -> tuple[Feature, ...]:
    names = python_labels(range(names) if np.ndim(names) == 0 else names)
    labels = {name: python_labels(own) for name, own in categories.items()}
    for what, group in [
        ("`features`", names),
        *((f"The labels of {n!r}", labels[n]) for n in labels),
    ]:
        if not group or len(set(group)) < len(group):
            raise InputError(f"{what} must be distinct, and there must be at least one.")
    if unknown := list(labels.keys() - set(names)):
        raise InputError(f"`categories` names {listing(unknown)}, which `features` does not.")
    return tuple(Feature(name, labels.get(name), takes_missing) for name in names)


def _read_tree(tree: Mapping[str, Any], features: tuple[Feature, ...]) -> Trees:
    if not set(_REQUIRED) <= tree.keys() <= {*_REQUIRED, *_OPTIONAL}:
        raise ValueError(f"it needs the keys {_REQUIRED} and may have {_OPTIONAL}, not {[*tree]}.")
    left, right, feature, threshold, value = (np.array(tree[key], float) for key in _REQUIRED)
    missing_left = np.array(tree.get("missing_left", np.zeros(left.shape)), bool)
    shapes = {array.shape for array in (left, right, feature, threshold, missing_left)}
    if shapes != {value.shape[:1]} or value.ndim not in (1, 2) or not value.size:
        raise ValueError("each of its arrays must have one entry per node.")
    is_split, nodes = left != -1, np.arange(len(left))
    is_child = np.isin(left, nodes[1:]) & np.isin(right, nodes[1:])
    _require(np.where(is_split, is_child, right == -1), "two children in the tree, or both -1")
    _require(~is_split | np.isin(feature, range(len(features))), "a feature's index")
    value = value.reshape(len(left), -1)
    _require(is_split | np.isfinite(value).all(axis=1), "a finite value")
    trees = assemble(
        [len(left)],
        left=left.astype(int),
        right=right.astype(int),
        feature=np.where(is_split, feature, 0).astype(int),
        threshold=threshold,
        missing_left=missing_left,
        value=np.where(is_split[:, None], 0, value),
    )
    # With one parent at most for each node and none for the root, no path from it can loop.
    children = np.concatenate([trees.left[is_split], trees.right[is_split]])
    _require(np.bincount(children, minlength=len(left)) <= 1, "one parent only")

    sets = tree.get("left_categories", {})
    labels = [features[index].categories for index in trees.feature]
    is_categorical = is_split & [own is not None for own in labels]
    _require(is_categorical == np.isin(nodes, list(sets)), "`left_categories` just if categorical")
    _require(~is_split | is_categorical | ~np.isnan(threshold), "a threshold that is not NaN")
    subsets = []
    for node in nodes[is_categorical]:
        if unknown := list(set(sets[node]) - set(labels[node])):
            raise ValueError(f"node {node} lists {listing(unknown)}, which `categories` does not.")
        subsets.append((node[None], np.array([[label in sets[node] for label in labels[node]]])))
    return with_subsets(trees, subsets)


def _require(holds: np.ndarray, what: str) -> None:
    if not holds.all():
        raise ValueError(f"node {holds.argmin()} must have {what}.")


def _thresholds(threshold: np.ndarray, strict: bool, float32: bool) -> np.ndarray:
    threshold = np.where(np.isnan(threshold), 0.0, threshold)  # at leaves
    at_most = np.nextafter(threshold, -np.inf) if strict else threshold
    return thresholds.float32_at_most(at_most) if float32 else at_most


def _head(link: str, width: int, classes: Sequence[Hashable] | None) -> Head:
    if link not in _LINKS:
        raise InputError(f"`link` must be one of {listing(list(_LINKS))}, not {link!r}.")
    if link == "softmax" and width == 1:
        raise InputError("With link='softmax', each leaf needs one value per class.")
    if classes is not None and not len(set(classes)) == len(classes) == max(width, 2):
        raise InputError(f"`classes` must be {max(width, 2)} distinct labels.")
    if link == "softmax":
        return softmax_head(width, classes)
    if classes is not None and width == 1:
        return binary_head(classes, _LINKS[link])
    return separate_head(width, _LINKS[link], classes)
