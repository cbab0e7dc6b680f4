"""Vectors of 32 whole numbers, one lane for each of 32 splits, written in LLVM's own types.

Numba does not vectorise our inner loops, and these types compile for any processor. The functions
here, and the classes of `sweep` and `tables`, run only at compile time: they emit instructions.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from treeopt.core.intrinsics import I32, I64

LANES = 32
SIDES = (0, 1)  # left and right
_WIDTHS = (16, 32, 64)  # of a lane, in bits


class Lanes(NamedTuple):
    """What is known of each lane's split, as int64. Losses are in grains."""

    min_rows: np.ndarray  # (LANES,) the fewest rows that a stump's leaf may have
    min_weight: np.ndarray  # (LANES,) the least weight that it may have
    size: np.ndarray  # (2, LANES) the rows on each side
    weight: np.ndarray  # (2, LANES) their weight
    leaf: np.ndarray  # (2, LANES) the loss of a leaf
    stump: np.ndarray  # (2, LANES) the loss of the best stump, at most that of a leaf


def vectors(*shape: int) -> np.ndarray:
    """Memory for vectors of any width, which must start at a multiple of their size."""
    size = math.prod(shape) * LANES
    memory = np.empty(size + LANES, np.int64)
    start = -(memory.ctypes.data // 8) % LANES
    return memory[start : start + size].reshape(*shape, LANES)


def branches(builder: Any, *choices: tuple[Any, int]) -> Iterator[tuple[int, ...]]:
    """Branch to a copy of the code for each value of the choices.

    A choice is a value and how many there can be.
    """
    variant = I64(0)
    for value, count in choices:
        variant = builder.add(builder.mul(variant, I64(count)), builder.zext(value, I64))
    done = builder.append_basic_block()
    switch = builder.switch(variant, done)
    for case, values in enumerate(product(*(range(count) for _, count in choices))):
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        yield values
        builder.branch(done)
    builder.position_at_end(done)


def variants(builder: Any, weight: Any, *choices: tuple[Any, int]) -> Iterator[tuple[Any, ...]]:
    """`branches` that also take the narrowest lanes that hold `weight`, as those are fastest."""
    narrowest = I64(0)
    for width in _WIDTHS[:-1]:
        overflows = builder.icmp_signed(">=", weight, I64(2 ** (width - 1)))
        narrowest = builder.add(narrowest, builder.zext(overflows, I64))
    for index, *values in branches(builder, (narrowest, len(_WIDTHS)), *choices):
        yield Emitter(builder, _WIDTHS[index]), *values


class Emitter:
    """Emits operations on lanes of `width` bits."""

    def __init__(self, builder: Any, width: int) -> None:
        self.builder = builder
        self.vector = ir.VectorType(ir.IntType(width), LANES)
        self.zero = self.vector(None)

    @contextmanager
    def loop(self, end: Any, begin: Any = None) -> Iterator[Any]:
        with cgutils.for_range(self.builder, end, start=begin) as loop:
            yield loop.index

    def variables(self, count: int = len(SIDES)) -> list[Any]:
        """Vectors that start as zeros."""
        return [cgutils.alloca_once_value(self.builder, self.zero) for _ in range(count)]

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
        """An entry of an array of int64, or of smaller numbers that are not negative."""
        return self.builder.zext(self.builder.load(self.builder.gep(array.data, [index])), I64)

    def slot(self, memory: Any, index: Any) -> Any:
        """The address of a vector in memory from `vectors`."""
        start = self.builder.bitcast(memory.data, self.vector.as_pointer())
        return self.builder.gep(start, [index])

    def spread(self, number: Any) -> Any:
        """The same number in every lane."""
        number = self.builder.trunc(number, self.vector.element)
        return self.spread_first(self.builder.insert_element(self.zero, number, I32(0)))

    def spread_first(self, vector: Any) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(I32, LANES)(None))

    def share(self, mask: Any, number: Any) -> list[Any]:
        """For each side, `number` in the lanes that send a row there, and 0 in the others.

        Bit i of the row's mask says that the split of lane i sends it left.
        """
        b, value = self.builder, self.spread(number)
        left = b.bitcast(b.trunc(mask, I32), ir.VectorType(ir.IntType(1), LANES))
        return [b.select(left, value, self.zero), b.select(left, self.zero, value)]

    def read(self, array: Any, side: int = 0) -> Any:
        """One side of a field of `Lanes`."""
        return self.builder.trunc(self.builder.load(self._row(array, side), align=8), self.vector)

    def write(self, array: Any, side: int, value: Any) -> None:
        wide = self.builder.sext(value, ir.VectorType(I64, LANES))
        self.builder.store(wide, self._row(array, side), align=8)

    def _row(self, array: Any, side: int) -> Any:
        start = self.builder.gep(array.data, [I64(side * LANES)])
        return self.builder.bitcast(start, ir.VectorType(I64, LANES).as_pointer())
