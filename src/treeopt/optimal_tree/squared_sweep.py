"""The sweep for squared error: the best leaf and the best stump on both sides of many splits.

Take a side of weight N and mean m, and a stump whose one leaf has the weight W and the sum S. That
stump explains `N * (S - W * m)**2 / (W * (N - W))` more than a leaf. Either of its leaves gives
the same, so a feature is walked from both ends, and the rows at its median are never visited.
Those are most of the rows of a sparse feature, or of a set of labels.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from treeopt.core.intrinsics import I32, I64
from treeopt.optimal_tree.dataset import ROW
from treeopt.optimal_tree.lanes import LANES, SIDES, Emitter, branches
from treeopt.optimal_tree.squares import NOISE, PARTS, VALUE, WEIGHT

_GROUP = 16  # lanes in one walk; the sums of more would not fit in the registers
_F64 = ir.DoubleType()
_FLOATS, _WHOLES = ir.VectorType(_F64, _GROUP), ir.VectorType(I64, _GROUP)
_FUSED = ("contract",)  # lets a product and a sum be one instruction


class _Sum(NamedTuple):
    """The addresses of a sum over the rows walked so far."""

    left: Any  # a vector: of those that each lane sends left
    both: Any  # a number: of them all


def emit_squared_sweep(builder: Any, data: Any, arrays: Any, lanes: Any, rows: Any) -> None:
    """Emit a copy of the sweep for one output and for several, with and without counting rows.

    Where all weights are 1, the weight of a leaf is also its count.
    """
    is_single = builder.icmp_signed("==", data.classes, I64(1))
    is_counted = builder.and_(data.weighted, builder.icmp_signed("!=", rows.limits, I64(0)))
    groups = builder.udiv(builder.add(rows.lanes, I64(_GROUP - 1)), I64(_GROUP))
    for single, counted in branches(builder, (is_single, 2), (is_counted, 2)):
        with cgutils.for_range(builder, groups) as group:
            first_lane = builder.mul(group.index, I64(_GROUP))
            _Walk(builder, data, arrays, lanes, first_lane, single, counted).emit(rows)


class _Walk:
    """Emits the sweep of one group of lanes. Lists of two are by side."""

    def __init__(
        self, b: Any, data: Any, arrays: Any, lanes: Any, first: Any, single: int, counted: int
    ) -> None:
        self.b, self.e = b, Emitter(b, 64)
        self.data, self.arrays, self.lanes, self.first_lane = data, arrays, lanes, first
        self.weight, self.count = self._new_sum(), self._new_sum() if counted else None
        # One output stays in registers, and several are in `arrays.tallies`.
        self.only_output = (self._new_sum(), self._variables()) if single else None
        self.best = self._variables()  # what the best stump explains more than a leaf, over N

    def emit(self, rows: Any) -> None:
        b, e = self.b, self.e
        squares = self._add_all(rows)
        self.side_weights = self._by_side(self.weight)
        self.side_counts = self._by_side(self.count) if self.count else None
        by_leaf = self._take_means()
        self.min_rows, min_weight = (
            b.sitofp(b.load(self._lanes(array), align=8), _FLOATS)
            for array in (self.lanes.min_rows, self.lanes.min_weight)
        )
        self.min_weight = self._larger(self.min_rows, min_weight)  # No row weighs less than 1.
        with e.loop(rows.usable) as index:
            feature = e.item(self.arrays.features, index)
            first = b.mul(feature, b.extract_value(rows.order.shape, 1))
            median = e.item(rows.order, b.add(first, b.lshr(rows.size, I64(1))))
            with e.loop(I64(2)) as from_top:
                start = b.add(first, b.mul(from_top, b.sub(rows.size, I64(1))))
                self._walk(rows.order, start, b.sub(I64(1), b.shl(from_top, I64(1))), median)
        for side in SIDES:
            gain = b.fmul(b.load(self.best[side]), self.side_weights[side])
            self._write(self.lanes.leaf, side, squares[side], by_leaf[side])
            self._write(self.lanes.stump, side, squares[side], b.fadd(by_leaf[side], gain))

    def _add_all(self, rows: Any) -> list[Any]:
        """Add up every row, and return the sums of their squares."""
        b, squares = self.b, self._new_sum(_WHOLES)
        self._clear()
        with self.e.loop(rows.size) as position:
            row = b.and_(self.e.item(rows.order, position), I64(ROW))
            self._add(squares, self._add_row(row), self.e.item(self.data.squares.squares, row))
        return [b.sitofp(total, _FLOATS) for total in self._by_side(squares)]

    def _take_means(self) -> list[Any]:
        """Note each side's means, and return what they explain."""
        b, explained = self.b, self._variables()
        with self._outputs() as (total, means):
            for side, value in enumerate(self._by_side(total)):
                mean = b.fdiv(value, self._larger(self.side_weights[side], self._spread(_F64(1))))
                b.store(mean, means[side])
                self.e.update(explained[side], b.fadd, b.fmul(mean, value))
        return [b.load(variable) for variable in explained]

    def _walk(self, order: Any, start: Any, step: Any, median: Any) -> None:
        """Walk from one end of a feature to its median, and try a stump at each change of rank."""
        b, e = self.b, self.e
        self._clear()
        position = cgutils.alloca_once_value(b, start)
        test, body, done = (b.append_basic_block() for _ in range(3))

        def differ(entry: Any, other: Any) -> Any:
            return b.icmp_unsigned(">", b.xor(entry, other), I64(ROW))

        b.branch(test)
        b.position_at_end(test)
        b.cbranch(differ(e.item(order, b.load(position)), median), body, done)
        b.position_at_end(body)
        entry = e.item(order, b.load(position))
        self._add_row(b.and_(entry, I64(ROW)))
        ends_rank = b.append_basic_block()
        b.cbranch(differ(entry, e.item(order, e.update(position, b.add, step))), ends_rank, body)
        b.position_at_end(ends_rank)
        self._try_stumps()
        b.branch(test)
        b.position_at_end(done)

    def _try_stumps(self) -> None:
        b, weights, tops = self.b, self._by_side(self.weight), self._variables()
        with self._outputs() as (total, means):
            for side, value in enumerate(self._by_side(total)):
                expected = b.fmul(weights[side], b.load(means[side]), flags=_FUSED)
                excess = b.fsub(value, expected, flags=_FUSED)
                square = b.fmul(excess, excess, flags=_FUSED)
                if not self.only_output:
                    square = b.fadd(b.load(tops[side]), square, flags=_FUSED)
                b.store(square, tops[side])
        for side, weight in enumerate(weights):
            rest = b.fsub(self.side_weights[side], weight)
            fits = b.fcmp_ordered(">=", self._smaller(weight, rest), self.min_weight)
            if self.count and self.side_counts:
                count = self._by_side(self.count)[side]
                fewest = self._smaller(count, b.fsub(self.side_counts[side], count))
                fits = b.and_(fits, b.fcmp_ordered(">=", fewest, self.min_rows))
            gain = b.fdiv(b.load(tops[side]), b.fmul(weight, rest))
            self.e.update(self.best[side], self._larger, b.select(fits, gain, _FLOATS(None)))

    def _write(self, array: Any, side: int, squares: Any, explained: Any) -> None:
        """Store losses in a field of `Lanes`, rounded as by `squares.in_grains`."""
        b = self.b
        whole = b.fmul(squares, self._spread(_F64(1 / PARTS)))
        loss = b.fsub(whole, b.fmul(explained, self._spread(self.data.squares.scale)))
        grains = self._larger(b.fadd(loss, self._spread(_F64(1 - NOISE))), _FLOATS(None))
        b.store(b.fptosi(grains, _WHOLES), self._lanes(array, side), align=8)

    def _add_row(self, row: Any) -> Any:
        """Add a row to the sums, and return which lanes send it left."""
        b, e = self.b, self.e
        mask = self._spread(b.lshr(e.item(self.arrays.masks, row), self.first_lane))
        bits = _WHOLES([1 << lane for lane in range(_GROUP)])
        goes_left = b.icmp_unsigned("==", b.and_(mask, bits), bits)
        terms = b.gep(self.data.squares.terms.data, [b.mul(row, I64(2))])
        weight, value = (b.load(b.gep(terms, [I64(column)])) for column in (WEIGHT, VALUE))
        total, _ = self.only_output or self._output(e.item(self.data.labels, row))
        self._add(total, goes_left, value)
        self._add(self.weight, goes_left, weight)
        if self.count:
            self._add(self.count, goes_left, _F64(1))
        return goes_left

    def _add(self, total: _Sum, goes_left: Any, number: Any) -> None:
        add, vector = self.b.fadd if number.type == _F64 else self.b.add, self._spread(number)
        self.e.update(total.left, add, self.b.select(goes_left, vector, vector.type(None)))
        self.e.update(total.both, add, number)

    def _by_side(self, total: _Sum) -> list[Any]:
        left, both = self.b.load(total.left), self._spread(self.b.load(total.both))
        return [left, (self.b.fsub if left.type == _FLOATS else self.b.sub)(both, left)]

    def _clear(self) -> None:
        def clear(total: _Sum) -> None:
            self.b.store(_FLOATS(None), total.left)
            self.b.store(_F64(0), total.both)

        clear(self.weight)
        if self.count:
            clear(self.count)
        with self._outputs() as (total, _):
            clear(total)

    @contextmanager
    def _outputs(self) -> Iterator[tuple[_Sum, list[Any]]]:
        """Loop over the outputs: the sum of each, and the addresses of its means."""
        if self.only_output:
            yield self.only_output
        else:
            with self.e.loop(self.data.classes) as label:
                yield self._output(label)

    def _output(self, label: Any) -> tuple[_Sum, list[Any]]:
        b = self.b
        memory = b.bitcast(self.arrays.tallies.data, _FLOATS.as_pointer())
        left, both, *means = (
            b.gep(memory, [b.add(b.mul(label, I64(4)), I64(slot))]) for slot in range(4)
        )
        return _Sum(left, b.bitcast(both, _F64.as_pointer())), means

    def _new_sum(self, kind: Any = _FLOATS) -> _Sum:
        zeros = kind(None), kind.element(0)
        return _Sum(*(cgutils.alloca_once_value(self.b, zero) for zero in zeros))

    def _variables(self) -> list[Any]:
        return [cgutils.alloca_once_value(self.b, _FLOATS(None)) for _ in SIDES]

    def _lanes(self, array: Any, side: int = 0) -> Any:
        """The address of this group in a field of `Lanes`."""
        start = self.b.gep(array.data, [self.b.add(self.first_lane, I64(side * LANES))])
        return self.b.bitcast(start, _WHOLES.as_pointer())

    def _spread(self, number: Any) -> Any:
        vector = self.b.insert_element(ir.VectorType(number.type, _GROUP)(None), number, I32(0))
        return self.b.shuffle_vector(vector, vector, ir.VectorType(I32, _GROUP)(None))

    def _larger(self, first: Any, second: Any) -> Any:
        return self.b.select(self.b.fcmp_ordered(">", first, second), first, second)

    def _smaller(self, first: Any, second: Any) -> Any:
        return self.b.select(self.b.fcmp_ordered("<", first, second), first, second)
