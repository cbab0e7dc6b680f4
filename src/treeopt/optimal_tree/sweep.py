"""The inner loop: the best leaf and the best stump on both sides of 32 splits at once.

Each split is a lane of a vector, and bit i of a row's mask says that split i sends it left.
The loop is written in LLVM's vector types, which compile for any processor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32
SIDES = (0, 1)  # left and right

_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Sweep(NamedTuple):
    """The arrays of a sweep, int64 unless noted. Errors are in units of weight."""

    features: np.ndarray  # (features,) those that stumps may use; the first few count
    masks: np.ndarray  # (all rows,) uint32
    labels: np.ndarray  # (all rows,) int32
    weights: np.ndarray  # (all rows,) with two classes, negative for class 0
    tallies: np.ndarray  # (classes, 4, LANES) scratch, aligned to a vector of 256 bytes
    least: np.ndarray  # (LANES,) the fewest rows that a stump's leaf may have
    size: np.ndarray  # (2, LANES) the rows on each side
    weight: np.ndarray  # (2, LANES) their weight
    leaf: np.ndarray  # (2, LANES) out: the errors of a leaf
    stump: np.ndarray  # (2, LANES) out: the errors of the best stump, at most those of a leaf


@intrinsic
def sweep(
    _: Any, arrays: Any, order: Any, size: Any, features: Any, weight: Any, limited: Any
) -> Any:
    """Fill `arrays.leaf` and `arrays.stump` for the rows in `order[:, :size]`.

    `features` counts the usable entries of `arrays.features`, and `weight` is that of all the
    rows. Unless `limited`, `arrays.least` is taken to be 1.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        packed, order, size, features, weight, limited = arguments
        values = [*cgutils.unpack_tuple(builder, packed), order]
        kinds = [*signature.args[0], signature.args[1]]
        *fields, order = [
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(kinds, values, strict=True)
        ]
        arrays = Sweep(*fields)
        classes = builder.extract_value(arrays.tallies.shape, 0)
        binary = builder.icmp_signed("==", classes, _I64(2))
        # Narrower lanes are faster, so take the narrowest that holds the weight.
        bits = _I64(16)
        for narrow in (16, 32):
            overflows = builder.icmp_signed(">=", weight, _I64(2 ** (narrow - 1)))
            bits = builder.select(overflows, _I64(2 * narrow), bits)

        done = builder.append_basic_block()
        variant = builder.add(bits, builder.zext(binary, _I64))
        variant = builder.add(variant, builder.shl(builder.zext(limited, _I64), _I64(1)))
        switch = builder.switch(variant, done)
        for width in (16, 32, 64):
            for flags in range(4):
                block = builder.append_basic_block()
                switch.add_case(_I64(width + flags), block)
                builder.position_at_end(block)
                emitter = _Emitter(builder, arrays, width, limited=bool(flags & 2))
                counter = _TwoClasses(emitter) if flags & 1 else _ManyClasses(emitter, classes)
                emitter.sweep(counter, order, size, features)
                builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    integers = (types.int64,) * 3
    return types.void(arrays, order, *integers, types.boolean), generate


class _Emitter:
    """Emits one variant of the sweep, on lanes of `width` bits."""

    def __init__(self, builder: Any, arrays: Any, width: int, limited: bool) -> None:
        self.builder = builder
        self.arrays = arrays
        self.limited = limited
        self.vector = ir.VectorType(ir.IntType(width), LANES)
        self.zero = self.vector(None)

    def sweep(self, counter: Any, order: Any, size: Any, features: Any) -> None:
        b, arrays = self.builder, self.arrays
        least = self.read_lanes(arrays.least, 0)
        most = [b.sub(self.read_lanes(arrays.size, side), least) for side in SIDES]
        seen = self.variables()

        def add_row(entry: Any) -> None:
            row = b.and_(entry, _I64(0xFFFFFFFF))
            left = b.bitcast(self.item(arrays.masks, row), ir.VectorType(ir.IntType(1), LANES))
            counter.add(row, self.share(left, self.spread(self.item(arrays.weights, row))))
            if self.limited:
                for side, one in enumerate(self.share(left, self.spread(_I64(1)))):
                    self.update(seen[side], b.add, one)

        def cut(side: int, variable: Any, combine: Callable[..., Any], value: Any) -> None:
            """Combine `value` into the lanes of `variable` in which a stump may split here."""
            old = b.load(variable)
            new = combine(old, value)
            if self.limited:
                rows = b.load(seen[side])
                fits = b.and_(
                    b.icmp_signed(">=", rows, least), b.icmp_signed("<=", rows, most[side])
                )
                new = b.select(fits, new, old)
            b.store(new, variable)

        with self.loop(features) as index:
            stride = b.extract_value(order.shape, 1)
            entries = b.gep(order.data, [b.mul(self.item(arrays.features, index), stride)])
            self.clear(seen)
            counter.begin()
            last = b.sub(size, _I64(1))
            with self.loop(last) as position:
                entry = b.load(b.gep(entries, [position]))
                following = b.load(b.gep(entries, [b.add(position, _I64(1))]))
                add_row(entry)
                with b.if_then(b.icmp_unsigned(">", b.xor(entry, following), _I64(0xFFFFFFFF))):
                    counter.cut(cut)
            add_row(b.load(b.gep(entries, [last])))
            counter.end()
        for side in SIDES:
            leaf, stump = counter.errors(side, self.read_lanes(arrays.weight, side))
            self.write_lanes(arrays.leaf, side, leaf)
            self.write_lanes(arrays.stump, side, stump)

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        with cgutils.for_range(self.builder, count) as loop:
            yield loop.index

    def variables(self) -> list[Any]:
        """One vector of zeros for each side."""
        return [cgutils.alloca_once_value(self.builder, self.zero) for _ in SIDES]

    def clear(self, variables: list[Any]) -> None:
        for variable in variables:
            self.builder.store(self.zero, variable)

    def update(self, variable: Any, combine: Callable[..., Any], value: Any) -> Any:
        new = combine(self.builder.load(variable), value)
        self.builder.store(new, variable)
        return new

    def larger(self, first: Any, second: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed(">", first, second), first, second)

    def smaller(self, first: Any, second: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", first, second), first, second)

    def item(self, array: Any, index: Any) -> Any:
        return self.builder.load(self.builder.gep(array.data, [index]))

    def spread(self, number: Any) -> Any:
        """The same number in every lane."""
        number = self.builder.trunc(number, self.vector.element)
        first = self.builder.insert_element(self.zero, number, _I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))

    def share(self, left: Any, value: Any) -> list[Any]:
        """For each side, `value` in the lanes that send the row there, and 0 in the others."""
        select = self.builder.select
        return [select(left, value, self.zero), select(left, self.zero, value)]

    def read_lanes(self, array: Any, row: int) -> Any:
        wide = self.builder.load(self._row(array, row), align=8)
        return self.builder.trunc(wide, self.vector)

    def write_lanes(self, array: Any, row: int, value: Any) -> None:
        wide = self.builder.sext(value, ir.VectorType(_I64, LANES))
        self.builder.store(wide, self._row(array, row), align=8)

    def _row(self, array: Any, row: int) -> Any:
        start = self.builder.gep(array.data, [_I64(row * LANES)])
        return self.builder.bitcast(start, ir.VectorType(_I64, LANES).as_pointer())


class _TwoClasses:
    """The best stump splits where the running lead of class 1 is greatest or least."""

    def __init__(self, emitter: _Emitter) -> None:
        self.emitter = emitter
        self.lead, self.greatest, self.least = (emitter.variables() for _ in range(3))

    def begin(self) -> None:
        self.emitter.clear(self.lead)

    def add(self, row: Any, weights: list[Any]) -> None:
        for side in SIDES:
            self.emitter.update(self.lead[side], self.emitter.builder.add, weights[side])

    def cut(self, cut: Callable[..., None]) -> None:
        for side in SIDES:
            lead = self.emitter.builder.load(self.lead[side])
            cut(side, self.greatest[side], self.emitter.larger, lead)
            cut(side, self.least[side], self.emitter.smaller, lead)

    def end(self) -> None:
        pass

    def errors(self, side: int, weight: Any) -> tuple[Any, Any]:
        e, b = self.emitter, self.emitter.builder
        ones = b.lshr(b.add(weight, b.load(self.lead[side])), e.spread(_I64(1)))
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

    def __init__(self, emitter: _Emitter, classes: Any) -> None:
        self.emitter = emitter
        self.classes = classes
        self.top_count, self.left, self.top_correct = (emitter.variables() for _ in range(3))

    def _tallies(self, label: Any) -> tuple[list[Any], list[Any]]:
        b = self.emitter.builder
        start = b.bitcast(self.emitter.arrays.tallies.data, self.emitter.vector.as_pointer())
        slots = [b.gep(start, [b.add(b.mul(label, _I64(4)), _I64(slot))]) for slot in range(4)]
        return slots[:2], slots[2:]

    def begin(self) -> None:
        self.emitter.clear(self.top_count + self.left)
        with self.emitter.loop(self.classes) as label:
            count, correct = self._tallies(label)
            self.emitter.clear(count + correct)

    def add(self, row: Any, weights: list[Any]) -> None:
        e, b = self.emitter, self.emitter.builder
        count, correct = self._tallies(b.zext(e.item(e.arrays.labels, row), _I64))
        for side in SIDES:
            e.update(self.top_count[side], e.larger, e.update(count[side], b.add, weights[side]))
            before = e.larger(b.load(correct[side]), b.load(self.left[side]))
            b.store(b.add(before, weights[side]), correct[side])

    def cut(self, cut: Callable[..., None]) -> None:
        for side in SIDES:
            top_count = self.emitter.builder.load(self.top_count[side])
            cut(side, self.left[side], lambda _, new: new, top_count)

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
