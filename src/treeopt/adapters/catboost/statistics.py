"""CatBoost's splits on target statistics, as tables of the side to which each input goes.

A statistic belongs to a *combination*: some categorical features, and perhaps the outcomes of some
other splits. The model hashes their values together, and keeps counts of the target under each
hash that it met in training. The rules are those of `static_ctr_provider.cpp`, `ctr_provider.h`
and `online_ctr.h` in CatBoost's `libs/model`.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from treeopt.adapters import thresholds
from treeopt.adapters.catboost.diagrams import Axis
from treeopt.adapters.reading import unknown_format
from treeopt.errors import UnsupportedModelError

_MULTIPLIER = 0x4906BA494954CB65
_EMPTY_BUCKET = 2**64 - 1
_MOST_ENTRIES = 30_000_000  # in the table of one combination
_ENTRIES_AT_ONCE = 1 << 20  # that are looked up, so that Ctrl-C is heard
_OF_SEVERAL_TARGETS = (
    "MultiRMSE",
    "MultiRMSEWithMissingValues",
    "MultiLogloss",
    "MultiCrossEntropy",
    "PythonUserDefinedMultiTarget",
)


class _Counts(NamedTuple):
    """What a model has counted for one combination."""

    keys: np.ndarray  # (keys,) rising hashes
    counts: np.ndarray  # (keys + 1, columns) with a last row of zeros, for any other hash
    denominator: int  # of a frequency


class Statistics:
    """The statistics of an exported model, for labels with the given unsigned hashes."""

    def __init__(self, document: dict[str, Any], hashes: dict[int, np.ndarray]) -> None:
        info, self._hashes = document["features_info"], hashes
        self._numeric = {e["feature_index"]: e for e in info.get("float_features", ())}
        self._categorical = {e["feature_index"]: e for e in info.get("categorical_features", ())}
        self._entries = info.get("ctrs", ())
        if self._entries:
            _check_settings(document["model_info"].get("params", {}))
            _check_targets(document)
        self._counts = {key: _read_counts(own) for key, own in document.get("ctr_data", {}).items()}
        # A model numbers its splits: the numeric ones, the one-hot ones, and then these.
        first = sum(len(entry["borders"] or ()) for entry in self._numeric.values())
        first += sum(len(entry.get("values", ())) for entry in self._categorical.values())
        splits = [(entry, border) for entry in self._entries for border in entry["borders"]]
        self._splits = dict(enumerate(splits, first))

    def sides(self, splits: list[dict[str, Any]]) -> Iterator[tuple[int, list[Axis], np.ndarray]]:
        """Each distinct split's number, its axes, and where it goes left.

        The axes are thresholds and then fewest labels first. A combination's table can be large, so
        its splits come together, and only one table is held at a time.
        """
        by_table: dict[str, dict[int, Any]] = {}
        for split in splits:
            entry, border = self._splits[split["split_index"]]
            if border != split["border"]:
                raise unknown_format("CatBoost", "a numbering of splits")
            by_table.setdefault(entry["identifier"], {})[split["split_index"]] = entry, border
        for key, own in by_table.items():
            counts, (entry, _) = self._counts[key], next(iter(own.values()))
            axes, rows = self._look_up(entry["elements"], counts.keys)
            for number, (entry, border) in own.items():
                yield number, axes, (~(_statistic(entry, counts) > np.float32(border)))[rows]

    def known_hashes(self, feature: int) -> np.ndarray:
        """The hashes of a feature's labels in training, if it has a statistic of its own."""
        for entry in self._entries:
            first, *others = entry["elements"]
            if not others and self._element(first)[0].feature == feature:
                # The key of one label is its hash times the multiplier, twice.
                undo = np.uint64(pow(_MULTIPLIER, -2, 2**64))
                return (self._counts[entry["identifier"]].keys * undo % 2**32).astype(np.int64)
        return np.empty(0, np.int64)

    def _look_up(self, elements: list[Any], keys: np.ndarray) -> tuple[list[Axis], np.ndarray]:
        """A combination's axes, and the row of counts for each of its values."""
        axes, values = zip(*map(self._element, elements), strict=True)
        if (size := math.prod(map(len, values))) > _MOST_ENTRIES:
            raise too_many_labels(f"One of its combinations of features has {size:,} values")
        hashed, multiplier = np.zeros((), np.uint64), np.uint64(_MULTIPLIER)
        for own in values:
            hashed = multiplier * (hashed[..., None] + multiplier * own.astype(np.uint64))
        rows, padded = np.empty(hashed.shape, np.int32), np.append(keys, np.uint64(0))
        for start in range(0, size, _ENTRIES_AT_ONCE):
            part = slice(start, start + _ENTRIES_AT_ONCE)
            found = keys.searchsorted(own := hashed.ravel()[part])
            rows.ravel()[part] = np.where(padded[found] == own, found, len(keys))
        has_labels = [axis.threshold is None for axis in axes]
        order = np.argsort(np.multiply(has_labels, rows.shape))
        return [axes[i] for i in order], np.ascontiguousarray(rows.transpose(order))

    def _element(self, element: dict[str, Any]) -> tuple[Axis, np.ndarray]:
        """One part of a combination, and the number that is hashed for each place on its axis."""
        kind = element["combination_element"]
        if kind == "float_feature":
            own = self._numeric[element["float_feature_index"]]
            threshold = thresholds.last_rounding_to(element["border"]).item()
            missing_left = own["nan_value_treatment"] != "AsTrue"
            return Axis(own["flat_feature_index"], threshold, missing_left), np.arange(2)
        feature = self._categorical[element["cat_feature_index"]]["flat_feature_index"]
        if kind == "cat_feature_value":
            return Axis(feature), self._hashes[feature].astype(np.uint32).view(np.int32)
        if kind == "cat_feature_exact_value":
            return Axis(feature), self._hashes[feature] == element["value"] % 2**32
        raise unknown_format("CatBoost", f"a combination with a part of the type {kind!r}")


def too_many_labels(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This CatBoost model combines features with too many labels. {reason}. Pass `data` with "
        "just the labels that matter, or refit it with max_ctr_complexity=1."
    )


def _check_settings(parameters: dict[str, Any]) -> None:
    """The export keeps one table for each combination and type, whatever the target's borders."""
    settings = parameters.get("cat_feature_params", {})
    groups = [settings.get(name, ()) for name in ("simple_ctrs", "combinations_ctrs")]
    for group in (*groups, *(settings.get("per_feature_ctrs") or {}).values()):
        kinds = {(own["ctr_type"], str(own.get("target_binarization"))) for own in group}
        if len(kinds) > len(dict(kinds)):
            raise UnsupportedModelError(
                "This CatBoost model has statistics of one type on different borders of the "
                "target, and its export keeps just one of them. Refit it with one "
                "TargetBorderCount and TargetBorderType for each type."
            )


def _check_targets(document: dict[str, Any]) -> None:
    """Nor does the export tell the tables of several targets apart. Frequencies need no target."""
    loss = document["model_info"].get("params", {}).get("loss_function", {}).get("type")
    is_wide = len(document["scale_and_bias"][1]) > 1
    has_several = loss == "SurvivalAft" or (is_wide and loss in _OF_SEVERAL_TARGETS)
    kinds = {entry["ctr_type"] for entry in document["features_info"]["ctrs"]}
    if has_several and not kinds <= {"Counter", "FeatureFreq"}:
        raise UnsupportedModelError(
            "This CatBoost model has statistics of several target columns, and its export keeps "
            "those of just one. Refit it with a one_hot_max_size that covers every category, or "
            "fit a model for each target."
        )


def _read_counts(table: dict[str, Any]) -> _Counts:
    flat, stride = table["hash_map"], table["hash_stride"]
    keys = np.array(list(map(int, flat[::stride])), np.uint64)
    counts = np.transpose([flat[column::stride] for column in range(1, stride)])
    order = keys.argsort()[: np.count_nonzero(keys != _EMPTY_BUCKET)]
    counts = np.vstack([counts[order], np.zeros(stride - 1)])
    return _Counts(keys[order], counts, table["counter_denominator"])


def _statistic(entry: dict[str, Any], table: _Counts) -> np.ndarray:
    """The statistic for each row of counts, in float32 as the model computes it."""
    kind, counts, level = entry["ctr_type"], table.counts, entry["target_border_idx"]
    if kind == "Borders":  # the share of targets above a level
        part, whole = counts[:, level + 1 :].sum(axis=1), counts.sum(axis=1)
    elif kind == "Buckets":  # the share at that level
        part, whole = counts[:, level], counts.sum(axis=1)
    elif kind in ("Counter", "FeatureFreq"):
        part, whole = counts[:, 0], table.denominator
    elif kind in ("BinarizedTargetMeanValue", "FloatTargetMeanValue"):
        part, whole = counts.T
    else:
        raise unknown_format("CatBoost", f"a statistic of the type {kind!r}")
    names = "prior_numerator", "prior_denomerator", "shift", "scale"  # sic
    prior_part, prior_whole, shift, scale = np.array([entry[name] for name in names], np.float32)
    with np.errstate(divide="ignore", invalid="ignore"):
        return ((np.float32(part) + prior_part) / (np.float32(whole) + prior_whole) + shift) * scale
