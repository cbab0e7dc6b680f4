"""Dividing a domain into cells, and restating the trees' splits in terms of cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treeopt.compiler.domain import Domain
from treeopt.compiler.source import Source
from treeopt.compiler.tolerance import Tolerances
from treeopt.compiler.values import Values
from treeopt.compiler.writable import Writable
from treeopt.model.trees import distinct_splits, splits_by_feature
from treeopt.problem.cells import sort_keys
from treeopt.problem.edit import splits_from_runs
from treeopt.problem.structure import Cells, Splits

_LARGEST = np.finfo(np.float64).max


def around(feature: np.ndarray, low: np.ndarray, high: np.ndarray) -> Values:
    """The thresholds that set each interval [low, high] apart."""
    with np.errstate(over="ignore"):  # A hole may reach down to the least float.
        below = np.nextafter(low, -np.inf)
    return Values(np.concatenate((feature, feature)), np.concatenate((below, high)))


class Partition(NamedTuple):
    cells: Cells
    splits: Splits
    node_splits: list[np.ndarray]  # for each source, (nodes,) index into `splits`, or -1
    after_hole: np.ndarray  # the cells that follow a hole which no cell covers


class _Tests(NamedTuple):
    """The distinct numeric tests of one source; all fields have shape (tests,)."""

    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    hole_low: np.ndarray  # inf for a test without a hole
    hole_high: np.ndarray
    hole_left: np.ndarray


class _Runs(NamedTuple):
    """Splits in the making: `counts` is the number of runs of each."""

    feature: np.ndarray
    counts: np.ndarray
    first: np.ndarray
    end: np.ndarray


def partition(
    domain: Domain,
    sources: Sequence[Source],
    thresholds: Sequence[Values],
    writable: Writable | None,
    tolerances: Tolerances,
) -> Partition:
    """Divide the domain at the sources' thresholds and at more `thresholds`, which end a cell."""
    found = [_distinct_tests(source) for source in sources]
    tests = _Tests(
        *_joined([tests for _, _, tests in found], (int, float, bool, float, float, bool))
    )
    holed = np.flatnonzero(tests.hole_low < np.inf)
    holes = around(tests.feature[holed], tests.hole_low[holed], tests.hole_high[holed])
    thresholds = [Values(tests.feature, tests.threshold), holes, *thresholds]
    if len(tolerances.feature):
        thresholds.append(tolerances.thresholds(domain.kinds, Values.joined(thresholds)))
    cells, keys = _divide(domain, Values.joined(thresholds), writable)

    runs, test_split = _numeric_splits(tests, holed, cells, keys)
    parts, node_splits, done = [runs], [], 0
    for source, (nodes, node_test, own) in zip(sources, found, strict=True):
        node_split = np.full(len(source.trees.left), -1, np.int32)
        node_split[nodes] = test_split[done : done + len(own.threshold)][node_test]
        node_splits.append(node_split)
        done += len(own.threshold)
    if cells.categorical.any():
        parts += _categorical_splits(sources, cells, node_splits, len(runs.feature))
    feature, counts, first, end = (a.astype(np.int32) for a in _joined(parts, (int,) * 4))
    start = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=start[1:])
    after_hole = np.empty(0, np.intp)
    if len(holed) or domain.holes.size:
        all_holes = (tests.feature[holed], tests.hole_low[holed], tests.hole_high[holed])
        begins, ends = _hole_cells(keys, *np.hstack((all_holes, domain.holes)))
        after_hole = ends[begins == ends]
    return Partition(cells, Splits(feature, start, first, end), node_splits, after_hole)


def _joined(records: Sequence[tuple[np.ndarray, ...]], dtypes: Sequence[type]) -> list[np.ndarray]:
    if len(records) == 1:
        return list(records[0])
    return [
        np.concatenate([np.empty(0, dtype), *(record[field] for record in records)])
        for field, dtype in enumerate(dtypes)
    ]


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A position of each distinct value, in rising order, and each value's rank among them."""
    order = values.argsort()
    ordered, is_new = values[order], np.ones(len(values), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_new[1:])
    rank = np.empty(len(values), np.intp)
    rank[order] = is_new.cumsum() - 1
    return order[is_new], rank


def _distinct_tests(source: Source) -> tuple[np.ndarray, np.ndarray, _Tests]:
    """The nodes with a numeric split, the test of each, and the tests."""
    trees = source.trees
    nodes = source.split_nodes(categorical=False)
    examples, node_test = distinct_splits(trees, nodes)
    holes = np.concatenate((trees.holes.reshape(-1, 2), [[np.inf, np.inf]]))
    low, high = holes.T.take(trees.hole[examples], axis=1)
    feature = source.columns[trees.feature[examples]]
    threshold, missing_left = trees.threshold[examples], trees.missing_left[examples]
    return (
        nodes,
        node_test,
        _Tests(feature, threshold, missing_left, low, high, trees.hole_left[examples]),
    )


def _divide(
    domain: Domain, thresholds: Values, writable: Writable | None
) -> tuple[Cells, np.ndarray]:
    """The cells, and the keys of their low ends."""
    kinds = domain.kinds
    keys = sort_keys(thresholds.feature, thresholds.value)[np.abs(thresholds.value) < _LARGEST]
    keys.sort(kind="stable")
    lows, highs = sort_keys(domain.feature, domain.low), sort_keys(domain.feature, domain.high)
    is_kept = lows.searchsorted(keys, "right") > highs.searchsorted(keys, "right")
    is_kept[1:] &= keys[1:] != keys[:-1]
    keys = keys[is_kept]
    lows = np.concatenate((lows, sort_keys(keys.real, np.nextafter(keys.imag, np.inf))))
    highs = np.concatenate((highs, keys))
    lows.sort(kind="stable")
    highs.sort(kind="stable")

    feature = lows.real.astype(np.intp)
    low, high = (writable or kinds).snap(feature, lows.imag, highs.imag)
    is_accepted = (low <= kinds.ceiling[feature]) & (high >= kinds.floor[feature])
    is_missing = lows.imag == np.inf
    is_kept = ((low <= high) & is_accepted & (low < np.inf)) | is_missing
    feature, low, high, is_missing = (a[is_kept] for a in (feature, low, high, is_missing))
    keys = sort_keys(feature, np.maximum(low, -_LARGEST))
    low[is_missing] = high[is_missing] = np.nan
    start = feature.searchsorted(np.arange(len(kinds.integer) + 1)).astype(np.int32)
    return Cells(start, low, high, kinds.integer, kinds.categorical), keys


def _numeric_splits(
    tests: _Tests, holed: np.ndarray, cells: Cells, keys: np.ndarray
) -> tuple[_Runs, np.ndarray]:
    """The distinct splits, and the split of each test."""
    feature = tests.feature
    has_missing = np.isnan(cells.low[cells.start[1:] - 1])
    numbers_end = cells.start[1:] - has_missing
    end = keys.searchsorted(sort_keys(feature, np.minimum(tests.threshold, _LARGEST)), "right")
    hole_first, hole_end = numbers_end[feature], numbers_end[feature]
    key = end + feature
    if len(holed):
        holes = (feature[holed], tests.hole_low[holed], tests.hole_high[holed])
        hole_first[holed], hole_end[holed] = _hole_cells(keys, *holes)
        is_void = hole_first == hole_end
        hole_first[is_void] = hole_end[is_void] = numbers_end[feature[is_void]]
        key = key * len(key) + _distinct(hole_first * np.int64(len(keys) + 1) + hole_end)[1]
        key = 2 * key + (tests.hole_left & ~is_void)
    missing_left = tests.missing_left & has_missing[feature]
    examples, test_split = _distinct(2 * key + missing_left)
    feature, end, missing_left = feature[examples], end[examples], missing_left[examples]
    first = cells.start[feature]
    if not missing_left.any() and not len(holed):
        has_run = first < end
        return _Runs(feature, has_run, first[has_run], end[has_run]), test_split

    # What goes left, in order: numbers below the hole, the hole, numbers above it, missing.
    hole_first, hole_end, last = hole_first[examples], hole_end[examples], numbers_end[feature]
    firsts = np.column_stack((first, hole_first, hole_end, last))
    hole_end = np.where(tests.hole_left[examples], hole_end, hole_first)
    ends = np.column_stack((np.minimum(end, hole_first), hole_end, end, last + missing_left))
    return _merged_runs(feature, firsts, ends), test_split


def _hole_cells(
    keys: np.ndarray, feature: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    end = keys.searchsorted(sort_keys(feature, np.minimum(high, _LARGEST)), "right")
    return keys.searchsorted(sort_keys(feature, low)), end


def _merged_runs(feature: np.ndarray, firsts: np.ndarray, ends: np.ndarray) -> _Runs:
    """From a row of rising runs for each split, drop the empty ones and join those that touch."""
    split = np.arange(len(feature)).repeat(firsts.shape[1])
    splits = splits_from_runs(feature, split, firsts.ravel(), ends.ravel())
    return _Runs(feature, np.diff(splits.start), splits.first, splits.end)


def _categorical_splits(
    sources: Sequence[Source], cells: Cells, node_splits: list[np.ndarray], count: int
) -> list[_Runs]:
    """Number the categorical splits from `count` on, and enter them in `node_splits`."""
    sides: dict[int, list[tuple[np.ndarray, ...]]] = {}
    for source, node_split in zip(sources, node_splits, strict=True):
        trees = source.trees
        for column, group in splits_by_feature(trees, source.split_nodes(categorical=True)):
            feature = int(source.columns[column])
            codes = source.recode(
                column, cells.low[cells.start[feature] : cells.start[feature + 1]]
            )
            is_missing = np.isnan(codes)
            codes = np.where(is_missing, 0, codes).astype(np.intp)
            # With thousands of labels and splits, only a table of single bytes is small enough.
            subsets = np.lib.stride_tricks.sliding_window_view(trees.subsets, codes.max() + 1)
            # Many nodes may share one set of labels.
            examples, row = _distinct(trees.subset[group] + 0.5 * trees.missing_left[group])
            is_left = subsets[trees.subset[group[examples]]].take(codes, axis=1)
            is_left[:, is_missing] = trees.missing_left[group[examples], None]
            sides.setdefault(feature, []).append((node_split, group, row, is_left))
    parts = []
    for feature, groups in sides.items():
        is_left = np.concatenate([is_left for *_, is_left in groups])
        packed = np.packbits(is_left, axis=1)
        examples, rank = _distinct(packed.view(f"S{packed.shape[1]}").ravel())
        for node_split, group, row, own in groups:
            node_split[group], rank = count + rank[row], rank[len(own) :]
        parts.append(_flagged_runs(feature, cells.start[feature], is_left[examples]))
        count += len(examples)
    return parts


def _flagged_runs(feature: int, first_cell: int, is_left: np.ndarray) -> _Runs:
    """The splits of one feature, from a row for each that flags the cells that go left."""
    changes = np.diff(is_left, axis=1, prepend=False, append=False)
    split, cell = np.divmod(np.flatnonzero(changes), changes.shape[1])
    counts = np.bincount(split, minlength=len(is_left)) // 2
    cell += first_cell
    return _Runs(np.full(len(counts), feature), counts, cell[::2], cell[1::2])
