"""Reading LightGBM boosters and their scikit-learn wrappers, from the model's text."""

import ctypes
import math
import re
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
from treeopt.adapters.rounding import sum_rounding
from treeopt.core.arrays import expand
from treeopt.errors import InputError, UnsupportedModelError
from treeopt.model import links
from treeopt.model.ensemble import FLOAT32_MAX, Ensemble, Rounds
from treeopt.model.feature import Feature
from treeopt.model.form import Form, wide_integer_dtype
from treeopt.model.labels import python_labels, whole_numbers
from treeopt.model.outputs import Output
from treeopt.model.table import Table
from treeopt.model.trees import (
    Trees,
    assemble,
    goes_left,
    splits_by_feature,
    with_missing_hole,
    with_subsets,
)

_LINKS: dict[str, links.Link | None] = {
    **dict.fromkeys(["custom", "regression", "regression_l1", "huber", "fair", "quantile", "mape"]),
    **dict.fromkeys(["lambdarank", "rank_xendcg", "multiclass"]),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], links.exp),
    **dict.fromkeys(["binary", "multiclassova", "cross_entropy"], links.sigmoid),
    "cross_entropy_lambda": links.softplus,
}
_TEXT_BYTES = 1 << 24  # memory costs nothing until it is written
_ZERO = float(np.float32(1e-35))  # inputs no larger than this count as 0
_EXACT_IN_FLOAT32 = 2**24  # every integer up to this one is a float32
_CATEGORICAL, _DEFAULT_LEFT = 1, 2  # bits of `decision_type`; the next two say what is missing
_NOTHING_MISSING, _ZERO_MISSING, _NAN_MISSING = range(3)


class _Text:
    """A model's header, and its trees' lines gathered by field."""

    def __init__(self, text: str) -> None:
        header, *blocks = text[: text.rindex("\nend of trees")].split("\nTree=")
        self.header = dict(line.partition("=")[::2] for line in header.split("\n"))
        if self.header.get("version") != "v4":
            raise unknown_format("LightGBM", f"format version {self.header.get('version')}")
        if not blocks:
            raise UnsupportedModelError("This LightGBM model has no trees. Train it first.")
        self._blocks = [block.split("\n") for block in blocks]

    def numbers(self, field: str, dtype: Any, trees: Any = None) -> np.ndarray:
        """A field's numbers from all trees, or from some that have it, end to end."""
        blocks = self._blocks if trees is None else [self._blocks[tree] for tree in trees]
        prefix = f"{field}="
        row = next((i for i, line in enumerate(blocks[0]) if line.startswith(prefix)), 0)
        lines = [block[row].removeprefix(prefix) for block in blocks]
        text = " ".join(filter(None, lines))
        if "=" in text or row == 0:
            raise unknown_format("LightGBM", f"trees without {field!r} in the usual place")
        # NumPy parses long doubles twice as fast, and 17 digits round to the same float64.
        parsed = np.fromstring(text, np.longdouble if dtype is np.float64 else dtype, sep=" ")
        return parsed.astype(dtype, copy=False)

    def has_linear_leaves(self) -> bool:
        return any("is_linear=1" in block for block in self._blocks)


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
    text = _Text(_dump(booster))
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
        sets = _Sets(text, trees, is_categorical)
        form, numbers = _label(features, form, _Record(text, trees, sets), booster, given)
        trees = _read_subsets(trees, sets, numbers)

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


def _dump(booster: Any) -> str:
    """The model's text, which like `predict` stops at the best iteration.

    `model_to_string` writes it twice if it is over 1 MB, so this gives the C API a larger buffer.
    """
    from lightgbm.basic import _LIB, _safe_call

    buffer, length = np.empty(0, np.uint8), ctypes.c_int64(_TEXT_BYTES)
    while length.value > len(buffer):
        buffer = np.empty(length.value, np.uint8)
        rounds, size = ctypes.c_int(booster.best_iteration), ctypes.c_int64(len(buffer))
        address = ctypes.c_void_p(buffer.ctypes.data)
        save = _LIB.LGBM_BoosterSaveModelToString
        _safe_call(save(booster._handle, 0, rounds, 0, size, ctypes.byref(length), address))
    return str(buffer.data[: length.value], "utf-8")


def _predict(booster: Any, n_outputs: int, rows: Any) -> np.ndarray:
    return all_outputs(booster.predict(rows, num_threads=1), n_outputs)


def _read_trees(text: _Text, n_scores: int) -> tuple[Trees, np.ndarray]:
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


class _Sets:
    """The sets of numbers that the categorical splits send left, as bitsets of 32-bit words."""

    def __init__(self, text: _Text, trees: Trees, is_categorical: np.ndarray) -> None:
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

    def __init__(self, text: _Text, trees: Trees, sets: _Sets) -> None:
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
