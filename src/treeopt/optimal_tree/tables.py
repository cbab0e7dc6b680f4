"""Trees of two levels from tables of class weights, for data with few thresholds.

This is MurTree's idea (Demirovic et al., 2022), with a lane for each root split. It needs no
sorted rows, and a row costs nothing in a feature where it has the commonest value.

Each other value of a feature is a *bucket*. Adding up buckets from the feature's low or high end
towards its commonest value gives one side of each of its splits in turn.
"""

import sys
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import types

from treeopt.core.intrinsics import I64, intrinsic, unpack
from treeopt.optimal_tree.dataset import ROW, Dataset, is_squared
from treeopt.optimal_tree.lanes import LANES, SIDES, Emitter, variants

SPLITS_PER_BLOCK = LANES - 1  # lane 0 sends every row left, and so gives the totals

_MOST_VECTORS = 500_000  # in a table; 32 to 128 MB for each thread
_CYCLES_TO_OPEN = 2000  # that it takes to sort a frame's rows, which only sweeps need


class Tables(NamedTuple):
    """Bucket 0 holds every row. Bucket i + 1 completes one side of split i."""

    least_rows: int  # tables are quicker than sweeps on this many rows or more
    splits: np.ndarray  # (splits,) int64 `feature << 32 | rank`
    continues: np.ndarray  # (splits + 1,) uint8: whether a bucket adds to the one before
    start: np.ndarray  # (rows + 1,) int64 each row's first entry in `buckets`
    buckets: np.ndarray  # (entries,) uint32
    masks: np.ndarray  # (blocks, rows) uint32


NO_TABLES = Tables(
    least_rows=sys.maxsize,
    splits=np.empty(0, np.int64),
    continues=np.empty(0, np.uint8),
    start=np.empty(0, np.int64),
    buckets=np.empty(0, np.uint32),
    masks=np.empty((0, 0), np.uint32),
)


def make_tables(data: Dataset, depth: int) -> Tables:
    """The tables, unless sweeps would be quicker at every size."""
    features, rows = data.ranks.shape
    splits = int(data.ranks.max(axis=1).sum())
    blocks = max(-(-splits // SPLITS_PER_BLOCK), 1)
    if blocks > 4 * features or splits * data.classes > _MOST_VECTORS:
        return NO_TABLES
    counts = [np.bincount(ranks) for ranks in data.ranks]
    buckets_per_row = sum(1 - count.max() / rows for count in counts)
    fixed, saving = _cycles(features, data.classes, splits, blocks, buckets_per_row)
    building = features * (50 * rows + 100_000) if depth == 2 else 0  # for a single solve
    if saving * rows <= fixed + building:
        return NO_TABLES
    return _build(data, counts, blocks, int((fixed - _CYCLES_TO_OPEN) / saving))


def _build(data: Dataset, counts: list[np.ndarray], blocks: int, least_rows: int) -> Tables:
    """Number the splits, and list each row's buckets and masks. `counts` are rows by rank."""
    features, rows = data.ranks.shape
    codes: list[int] = []
    continues = [False]
    buckets = np.zeros((rows, features + 1), np.uint32)
    listed = np.ones((rows, features + 1), bool)
    masks = np.ones((blocks, rows), np.uint32)
    for feature, (count, ranks) in enumerate(zip(counts, data.ranks, strict=True)):
        commonest, top, first = int(count.argmax()), len(count) - 1, len(codes)
        buckets[:, feature] = (
            first + 1 + np.where(ranks < commonest, ranks, commonest + top - ranks)
        )
        listed[:, feature] = ranks != commonest
        by_rank: dict[int, np.ndarray] = defaultdict(partial(np.zeros, top + 1, np.uint32))
        for run in range(commonest), range(top - 1, commonest - 1, -1):
            for rank in run:
                block, lane = divmod(len(codes), SPLITS_PER_BLOCK)
                by_rank[block][: rank + 1] |= np.uint32(2 << lane)
                codes.append(feature << 32 | rank)
                continues.append(rank != run[0])
        for block, mask in by_rank.items():
            masks[block] |= mask[ranks]
    return Tables(
        least_rows,
        np.array(codes, np.int64),
        np.array(continues, np.uint8),
        np.append(0, listed.sum(axis=1).cumsum()),
        buckets[listed],
        masks,
    )


def _cycles(
    features: int, classes: int, splits: int, blocks: int, buckets_per_row: float
) -> tuple[float, float]:
    """Roughly what tables cost for each solve, and what they save over sweeps for each row."""
    per_row = blocks * (10 + 1.5 * buckets_per_row)
    batches = min(blocks, 1 + features / 8)
    per_swept_row = features * (3 + batches * (2.5 if classes == 2 else 6))
    return blocks * splits * classes * 4, per_swept_row - per_row


@intrinsic
def tabulate(
    _: Any,
    data: Any,
    tables: Any,
    lanes: Any,
    memory: Any,
    masks: Any,
    entries: Any,
    weight: Any,
    min_rows: Any,
) -> Any:
    """Fill `lanes.leaf`, `stump` and `size` for one block's `masks` and the rows of `entries`.

    `weight` is that of those rows, and `memory` holds (splits + 1, classes + 1) vectors. If
    `min_rows` is 1, the size is the weight, which tells as well whether a side is empty.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if is_squared(signature.args[0]):  # has no tables
            return context.get_dummy_value()
        data, tables, lanes, memory, masks, entries, weight, min_rows = unpack(
            context, builder, signature.args, values
        )
        is_limited = builder.icmp_signed(">", min_rows, I64(1))
        for emitter, limited in variants(builder, weight, (is_limited, 2)):
            table = _Table(emitter, memory, data.classes, limited)
            table.fill(data, tables, masks, entries)
            table.solve(tables, lanes, emitter.spread(min_rows))
        return context.get_dummy_value()

    arguments = data, tables, lanes, memory, masks, entries, types.int64, types.int64
    return types.void(*arguments), generate


class _Table:
    """For each bucket and class, the weight that each lane sends left; if `limited`, also rows."""

    def __init__(self, emitter: Emitter, memory: Any, classes: Any, limited: bool) -> None:
        self.emitter, self.memory, self.classes, self.limited = emitter, memory, classes, limited
        self.buckets = emitter.builder.extract_value(memory.shape, 0)
        self.columns = emitter.builder.add(classes, I64(int(limited)))

    def _slot(self, bucket: Any, column: Any) -> Any:
        b = self.emitter.builder
        return self.emitter.slot(self.memory, b.add(b.mul(bucket, self.columns), column))

    def fill(self, data: Any, tables: Any, masks: Any, entries: Any) -> None:
        """Add each row to its buckets."""
        e, b = self.emitter, self.emitter.builder
        with e.loop(b.mul(self.buckets, self.columns)) as index:
            e.clear([e.slot(self.memory, index)])
        with e.loop(entries.nitems) as position:
            row = b.and_(e.item(entries, position), I64(ROW))
            mask, label = e.item(masks, row), e.item(data.labels, row)
            weight, one = e.share(mask, e.item(data.weights, row))[0], e.share(mask, I64(1))[0]
            end = e.item(tables.start, b.add(row, I64(1)))
            with e.loop(end, begin=e.item(tables.start, row)) as index:
                bucket = e.item(tables.buckets, index)
                e.update(self._slot(bucket, label), b.add, weight)
                if self.limited:
                    e.update(self._slot(bucket, self.classes), b.add, one)

    def _sides(self, left: Any) -> list[Any]:
        """What each lane sends left and right, given the first. Lane 0 holds the total."""
        return [left, self.emitter.builder.sub(self.emitter.spread_first(left), left)]

    def _totals(self, column: Any) -> list[Any]:
        return self._sides(self.emitter.builder.load(self._slot(I64(0), column)))

    def _leaves(self, tables: Any, bucket: Any, column: Any) -> list[Any]:
        """What reaches the two leaves of the left side's stump, then those of the right side's."""
        e, b = self.emitter, self.emitter.builder
        continues = b.icmp_signed("!=", e.item(tables.continues, bucket), I64(0))
        before = b.load(self._slot(b.sub(bucket, I64(1)), column))
        inside = e.update(self._slot(bucket, column), b.add, b.select(continues, before, e.zero))
        pairs = zip(self._sides(inside), self._totals(column), strict=True)
        return [leaf for part, total in pairs for leaf in (part, b.sub(total, part))]

    def solve(self, tables: Any, lanes: Any, min_rows: Any) -> None:
        """Find each side's best leaf from the totals, then its best stump from the buckets."""
        e, b = self.emitter, self.emitter.builder
        weight, correct = e.variables(), e.variables()
        with e.loop(self.classes) as label:
            for side, total in enumerate(self._totals(label)):
                e.update(weight[side], b.add, total)
                e.update(correct[side], e.larger, total)
        weights = [b.load(variable) for variable in weight]
        sizes = self._totals(self.classes) if self.limited else weights
        for side in SIDES:
            e.write(lanes.size, side, sizes[side])
            e.write(lanes.leaf, side, b.sub(weights[side], b.load(correct[side])))

        with e.loop(self.buckets, begin=I64(1)) as bucket:
            largest = e.variables(4)
            with e.loop(self.classes) as label:
                for variable, leaf in zip(
                    largest, self._leaves(tables, bucket, label), strict=True
                ):
                    e.update(variable, e.larger, leaf)
            rows = self._leaves(tables, bucket, self.classes) if self.limited else []
            for side in SIDES:
                pair = slice(2 * side, 2 * side + 2)
                stump = b.add(*map(b.load, largest[pair]))
                if self.limited:
                    fits = b.icmp_signed(">=", e.smaller(*rows[pair]), min_rows)
                    stump = b.select(fits, stump, e.zero)
                e.update(correct[side], e.larger, stump)
        for side in SIDES:
            e.write(lanes.stump, side, b.sub(weights[side], b.load(correct[side])))
