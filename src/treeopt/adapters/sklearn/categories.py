"""The categorical splits of scikit-learn's models, which encode their columns themselves."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from treeopt.adapters.reading import Given
from treeopt.adapters.rewiring import splits_on
from treeopt.model.ensemble import Ensemble
from treeopt.model.feature import Feature
from treeopt.model.labels import holds_times, python_labels
from treeopt.model.trees import with_subsets


def with_categories(
    ensemble: Ensemble,
    is_categorical: np.ndarray,
    encoder: Any,
    goes_left: Callable[[np.ndarray, np.ndarray], np.ndarray],
    given: Given,
) -> Ensemble:
    """Give features the labels of the model's ordinal encoder, and their splits subsets.

    `goes_left(nodes, codes)` tells the side of the encoder's codes at nodes. Shapes broadcast.
    """
    trees, features = ensemble.trees, list(ensemble.features)
    columns = np.flatnonzero(is_categorical).tolist()
    none, objects = set(), set()
    for index, categories in zip(columns, encoder.categories_, strict=True):
        # NaN comes last and is routed as missing. None comes just before, and has a code.
        labels = [label for label in python_labels(categories) if label == label]
        nodes = splits_on(trees, [index])
        flags = goes_left(nodes[:, None], np.arange(len(labels)))
        like_nan = trees.missing_left[nodes, None]
        if None in labels:
            none.add(index)
            labels.remove(None)
            trees.missing_left[nodes], flags = flags[:, -1], flags[:, :-1]
        if categories.dtype == object:
            objects.add(index)
        unseen = [label for label in given.labels.get(index, ()) if label not in labels]
        flags = np.hstack([flags, np.tile(like_nan, len(unseen))])
        trees = with_subsets(trees, [(nodes, flags)])
        own = features[index]
        features[index] = Feature(
            own.name, (*labels, *unseen), own.accepts_missing and not holds_times(labels)
        )
    form = ensemble.form._replace(none=frozenset(none), objects=frozenset(objects))
    return replace(ensemble, features=tuple(features), trees=trees, form=form)


def in_bitset(bitsets: np.ndarray, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Whether each code is in its row of a table of 32-bit words."""
    return bitsets[rows, codes // 32] >> codes % 32 & 1 == 1


def tree_sides(records: np.ndarray, nodes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Where a decision tree's nodes send codes: by a bitset, or in random trees by a hash."""
    bitsets, is_hashed = records["left_cat_bitset"], records["split_kind"][nodes] == 2
    # The hash is Chris Wellons' lowbias32, seeded with the first word.
    mixed = bitsets[nodes, 0] ^ codes.astype(np.uint32)
    for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
        mixed = (mixed ^ mixed >> np.uint32(shift)) * np.uint32(factor)
    return np.where(is_hashed, mixed & 1 == 1, in_bitset(bitsets, nodes, codes * ~is_hashed))
