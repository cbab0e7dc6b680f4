"""The categorical features of a LightGBM model: their labels, and the splits on them."""

import re
from typing import Any

import numpy as np

from treeopt.adapters.lightgbm.text import Text
from treeopt.adapters.reading import Given
from treeopt.adapters.rewiring import splits_on
from treeopt.core.arrays import expand
from treeopt.errors import InputError
from treeopt.model.feature import Feature
from treeopt.model.form import Form
from treeopt.model.labels import python_labels, whole_numbers
from treeopt.model.table import Table
from treeopt.model.trees import Trees, goes_left, splits_by_feature, with_subsets


def read_categories(
    booster: Any,
    text: Text,
    trees: Trees,
    is_categorical: np.ndarray,
    features: list[Feature],
    form: Form,
    given: Given,
) -> tuple[Trees, Form]:
    """Give the categorical `features` their labels, in place, and their splits subsets."""
    sets = _Sets(text, trees, is_categorical)
    form, numbers = _label(features, form, _Record(text, trees, sets), booster, given)
    return _read_subsets(trees, sets, numbers), form


class _Sets:
    """The sets of numbers that the categorical splits send left, as bitsets of 32-bit words."""

    def __init__(self, text: Text, trees: Trees, is_categorical: np.ndarray) -> None:
        self.is_categorical = is_categorical
        nodes = np.flatnonzero(is_categorical)
        self._feature = trees.feature[nodes]
        self._start, self._length = np.zeros((2, len(is_categorical)), np.int64)  # by node
        self._words = np.zeros(1, np.int64)
        if len(nodes):
            n_sets = text.numbers("num_cat", np.int64)
            owners = np.flatnonzero(n_sets)
            self._words = text.numbers("cat_threshold", np.int64, owners)
            # Each tree's boundaries begin again at 0, so only their rises are lengths.
            rises = np.diff(text.numbers("cat_boundaries", np.int64, owners))
            lengths = rises[rises > 0]
            tree = np.searchsorted(trees.root, nodes, side="right") - 1
            own = (np.cumsum(n_sets) - n_sets)[tree] + trees.threshold[nodes].astype(np.int64)
            self._start[nodes] = (np.cumsum(lengths) - lengths)[own]
            self._length[nodes] = lengths[own]

    def hold(self, nodes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Whether each node's set holds each number, which may be NaN; (nodes, numbers)."""
        longest = self._length.max()
        # A number that no set can hold is looked up in a word beyond them all.
        whole = np.where((numbers >= 0) & (numbers < 32 * longest), numbers, 32 * longest)
        word, bit = np.divmod(whole.astype(np.int64), 32)
        needed, place = np.unique(word, return_inverse=True)
        words = self._words.take(self._start[nodes, None] + needed, mode="clip").astype("<u4")
        words[needed >= self._length[nodes, None]] = 0
        bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
        return bits.view(bool).take(32 * place + bit, axis=1)

    def listed(self) -> dict[int, set[int]]:
        """For each feature with such splits, the numbers that any of them holds."""
        nodes = np.flatnonzero(self.is_categorical)
        run, place = expand(0, self._length[nodes])
        words, feature = self._words[self._start[nodes][run] + place], self._feature[run]
        listed = {}
        for index in np.unique(self._feature).tolist():
            union = np.zeros(self._length.max(), "<u4")
            np.bitwise_or.at(union, place[feature == index], words[feature == index].astype("u4"))
            bits = np.unpackbits(union.view(np.uint8), bitorder="little")
            listed[index] = set(np.flatnonzero(bits).tolist())
        return listed


class _Record:
    """What a model's text records about the values of its features."""

    def __init__(self, text: Text, trees: Trees, sets: _Sets) -> None:
        # A number's info is "[low:high]", a constant's "none", and a category's the codes seen.
        self._infos, self._trees = text.header["feature_infos"].split(" "), trees
        # After `init_model` the infos describe only the last training rows, so splits count too.
        self.codes = sets.listed()
        for index, info in enumerate(self._infos):
            if info[0] != "[" and info != "none":
                seen = (code for code in map(int, info.split(":")) if code >= 0)
                self.codes.setdefault(index, set()).update(seen)

    def is_ambiguous(self, labels: list[list[Any]], columns: list[int]) -> bool:
        """Whether the labels of one of these columns could as well belong to a number near it.

        LightGBM takes an ordered category as a number that runs through its codes, and a column of
        integers as a category if it is told to. Either way round, the saved model is the same.
        """
        ends = [-1, *columns, len(self._infos)]
        return any(
            self._codes_spanned(index, len(own)) >= max(len(self.codes.get(column, ())), 2)
            for place, (column, own) in enumerate(zip(columns, labels, strict=True))
            for index in range(ends[place] + 1, ends[place + 2])
        )

    def _codes_spanned(self, index: int, count: int) -> int:
        """How many of `count` codes a number runs through; 0 if it holds anything but codes."""
        ends = re.fullmatch(r"\[(\d+):(\d+)\]", self._infos[index])
        if ends is None or int(ends[2]) >= count:
            return 0
        doubled = 2 * self._trees.threshold[splits_on(self._trees, [index])]
        return int(ends[2]) - int(ends[1]) + 1 if np.allclose(doubled, np.rint(doubled)) else 0


def _label(
    features: list[Feature], form: Form, record: _Record, booster: Any, given: Given
) -> tuple[Form, dict[int, np.ndarray]]:
    """Give the categorical features their labels, in place.

    Returns the form, and for each such feature the number that LightGBM sees for each label.
    """
    codes = record.codes
    table, stored = given.table, booster.pandas_categorical or []
    positions = [] if table is None else table.locate([f.name for f in features]).tolist()
    columns = _pandas_columns(booster, record, table, positions) if stored else []

    category, numbers = {}, {}
    for index, own in zip(columns, map(python_labels, stored), strict=True):
        unseen = [label for label in given.labels.get(index, ()) if label not in own]
        category[index] = (*own, *unseen)
        numbers[index] = np.append(np.arange(len(own)), [np.nan] * len(unseen))
    labels = dict(category)
    for index in codes.keys() - category.keys():
        in_data = () if table is None else table.labels(positions[index])
        named = whole_numbers([*in_data, *given.labels.get(index, ())])
        labels[index] = tuple(sorted(codes[index] | named))
        numbers[index] = np.array(labels[index], np.float64)
    for index, own in labels.items():
        features[index] = features[index]._replace(categories=own)
    return form._replace(category=category), numbers


def _pandas_columns(
    booster: Any, record: _Record, table: Table | None, positions: list[int]
) -> list[int]:
    """Which features had a category dtype. The model has their labels, but not their places."""
    stored, codes = booster.pandas_categorical, record.codes
    in_data = [index for index, at in enumerate(positions) if table and table.holds_labels(at)]
    # The parameters also list the categorical columns that were constant, which have no codes.
    declared = booster.params.get("categorical_column", booster.params.get("categorical_feature"))
    for columns in (in_data, sorted(codes), declared if isinstance(declared, list) else []):
        if len(columns) != len(stored) or set(in_data) - set(columns):
            continue
        pairs = zip(columns, stored, strict=True)
        fits = all(max(codes.get(index, ()), default=-1) < len(own) for index, own in pairs)
        if fits and (table is not None or not record.is_ambiguous(stored, columns)):
            return columns
    raise InputError(
        f"This LightGBM model was fitted on {len(stored)} columns of category dtype, but does not "
        "record which they were. Pass `data` in which just those columns have that dtype."
    )


def _read_subsets(trees: Trees, sets: _Sets, numbers: dict[int, np.ndarray]) -> Trees:
    """Restate the splits on each categorical feature, given the number for each of its labels."""
    subsets = []
    for index, nodes in splits_by_feature(trees, splits_on(trees, list(numbers))):
        flags = sets.hold(nodes, numbers[index])
        if (is_ordered := ~sets.is_categorical[nodes]).any():  # these are split as numbers
            flags[is_ordered] = goes_left(trees, nodes[is_ordered], numbers[index])
        subsets.append((nodes, flags))
    return with_subsets(trees, subsets)
