"""The inner loop: the best leaf and the best stump on both sides of 32 splits at once.

It walks the rows in the order of each feature that a stump may use.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from treeopt.core.intrinsics import I64, intrinsic, unpack
from treeopt.optimal_tree.dataset import ROW, is_squared
from treeopt.optimal_tree.lanes import SIDES, Emitter, variants
from treeopt.optimal_tree.squared_sweep import emit_squared_sweep

NO_LIMIT, ROWS, ROWS_AND_WEIGHT = range(3)  # which limits a stump's leaves keep to


class Sweep(NamedTuple):
    """The arrays of a sweep, int64 unless noted."""

    features: np.ndarray  # (features,) those that stumps may use; the first few count
    masks: np.ndarray  # (all rows,) uint32
    labels: np.ndarray  # (all rows,) int32
    weights: np.ndarray  # (all rows,) with two classes, negative for class 0
    tallies: np.ndarray  # (classes, 4) vectors, for what a sweep keeps of each class


class Rows(NamedTuple):
    """What one sweep covers: the rows in `order[:, :size]`."""

    order: np.ndarray
    size: int
    weight: int  # of those rows
    usable: int  # entries of `Sweep.features`
    lanes: int  # in use
    limits: int  # which of `Lanes.min_rows` and `Lanes.min_weight` apply


@intrinsic
def sweep(_: Any, data: Any, arrays: Any, lanes: Any, rows: Any) -> Any:
    """Fill `lanes.leaf` and `lanes.stump`. Only the code for the loss of `data` is compiled."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = emit_squared_sweep if is_squared(data) else _emit_error_sweep
        emit(builder, *unpack(context, builder, signature.args, values))
        return context.get_dummy_value()

    return types.void(data, arrays, lanes, rows), generate


def _emit_error_sweep(builder: Any, data: Any, arrays: Any, lanes: Any, rows: Any) -> None:
    is_binary = builder.icmp_signed("==", data.classes, I64(2))
    for emitter, binary, limits in variants(
        builder, rows.weight, (is_binary, 2), (rows.limits, ROWS_AND_WEIGHT + 1)
    ):
        counter = _TwoClasses(emitter) if binary else _ManyClasses(emitter, arrays, data.classes)
        _walk(counter, arrays, lanes, rows, limits)


def _walk(counter: Any, arrays: Any, lanes: Any, rows: Any, limits: int) -> None:
    """Emit the loops over features and rows. The `counter` keeps the best stump so far."""
    order = rows.order
    e, b = counter.emitter, counter.emitter.builder
    # For each limit: what each side has seen so far, and the range in which it may be split.
    measures = []
    for least, total in [(lanes.min_rows, lanes.size), (lanes.min_weight, lanes.weight)][:limits]:
        most = [b.sub(e.read(total, side), e.read(least)) for side in SIDES]
        measures.append((e.variables(), e.read(least), most))

    def add_row(entry: Any) -> None:
        row = b.and_(entry, I64(ROW))
        mask, signed = e.item(arrays.masks, row), e.item(arrays.weights, row)
        counter.add(row, e.share(mask, signed))
        amounts = I64(1), e.larger(signed, b.neg(signed))
        for (seen, _, _), amount in zip(measures, amounts, strict=False):
            for side, part in enumerate(e.share(mask, amount)):
                e.update(seen[side], b.add, part)

    def try_split(side: int, variable: Any, combine: Callable[..., Any], value: Any) -> None:
        """Combine `value` into the lanes of `variable` in which a stump may split here."""
        old = b.load(variable)
        new = combine(old, value)
        for seen, least, most in measures:
            left = b.load(seen[side])
            fits = b.and_(b.icmp_signed(">=", left, least), b.icmp_signed("<=", left, most[side]))
            new = b.select(fits, new, old)
        b.store(new, variable)

    with e.loop(rows.usable) as index:
        first = b.mul(e.item(arrays.features, index), b.extract_value(order.shape, 1))
        last = b.add(first, b.sub(rows.size, I64(1)))
        for seen, _, _ in measures:
            e.clear(seen)
        counter.begin()
        with e.loop(last, begin=first) as position:
            entry, following = e.item(order, position), e.item(order, b.add(position, I64(1)))
            add_row(entry)
            # The rank changes if the two entries differ above their row numbers.
            with b.if_then(b.icmp_unsigned(">", b.xor(entry, following), I64(ROW))):
                counter.try_split(try_split)
        add_row(e.item(order, last))
        counter.end()
    for side in SIDES:
        leaf, stump = counter.errors(side, e.read(lanes.weight, side))
        e.write(lanes.leaf, side, leaf)
        e.write(lanes.stump, side, stump)


class _TwoClasses:
    """The *lead* is the weight of class 1 so far, less that of class 0.

    The best stump splits where the lead is greatest or least.
    """

    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter
        self.lead, self.greatest, self.least = (emitter.variables() for _ in range(3))

    def begin(self) -> None:
        self.emitter.clear(self.lead)

    def add(self, row: Any, weights: list[Any]) -> None:
        for side in SIDES:
            self.emitter.update(self.lead[side], self.emitter.builder.add, weights[side])

    def try_split(self, try_split: Callable[..., None]) -> None:
        for side in SIDES:
            lead = self.emitter.builder.load(self.lead[side])
            try_split(side, self.greatest[side], self.emitter.larger, lead)
            try_split(side, self.least[side], self.emitter.smaller, lead)

    def end(self) -> None:
        pass

    def errors(self, side: int, weight: Any) -> tuple[Any, Any]:
        e, b = self.emitter, self.emitter.builder
        ones = b.lshr(b.add(weight, b.load(self.lead[side])), e.spread(I64(1)))
        zeros = b.sub(weight, ones)
        ones_left = b.sub(ones, b.load(self.greatest[side]))
        zeros_left = b.add(zeros, b.load(self.least[side]))
        return e.smaller(ones, zeros), e.smaller(ones_left, zeros_left)


class _ManyClasses:
    """Constant work for a row, however many classes there are.

    For each class, `count` is its weight so far, and `correct` is the most weight so far that a
    stump gets right if its right leaf predicts that class. `left` is the most that a left leaf
    gets right.
    """

    def __init__(self, emitter: Emitter, arrays: Any, classes: Any) -> None:
        self.emitter, self.arrays, self.classes = emitter, arrays, classes
        self.top_count, self.left, self.top_correct = (emitter.variables() for _ in range(3))

    def _tallies(self, label: Any) -> tuple[list[Any], list[Any]]:
        e, b = self.emitter, self.emitter.builder
        first = b.mul(label, I64(4))
        slots = [e.slot(self.arrays.tallies, b.add(first, I64(slot))) for slot in range(4)]
        return slots[:2], slots[2:]

    def begin(self) -> None:
        self.emitter.clear(self.top_count + self.left)
        with self.emitter.loop(self.classes) as label:
            count, correct = self._tallies(label)
            self.emitter.clear(count + correct)

    def add(self, row: Any, weights: list[Any]) -> None:
        e, b = self.emitter, self.emitter.builder
        count, correct = self._tallies(e.item(self.arrays.labels, row))
        for side in SIDES:
            e.update(self.top_count[side], e.larger, e.update(count[side], b.add, weights[side]))
            before = e.larger(b.load(correct[side]), b.load(self.left[side]))
            b.store(b.add(before, weights[side]), correct[side])

    def try_split(self, try_split: Callable[..., None]) -> None:
        for side in SIDES:
            top_count = self.emitter.builder.load(self.top_count[side])
            try_split(side, self.left[side], lambda _, new: new, top_count)

    def end(self) -> None:
        e = self.emitter
        with e.loop(self.classes) as label:
            _, correct = self._tallies(label)
            for side in SIDES:
                e.update(self.top_correct[side], e.larger, e.builder.load(correct[side]))

    def errors(self, side: int, weight: Any) -> tuple[Any, Any]:
        b = self.emitter.builder
        leaf = b.sub(weight, b.load(self.top_count[side]))
        return leaf, b.sub(weight, b.load(self.top_correct[side]))
