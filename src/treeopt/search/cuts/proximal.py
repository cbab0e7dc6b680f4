"""Improves the multipliers by proximal steps, with one Gauss-Seidel pass over the rows each.

No step needs to be exact, because any multipliers give a valid bound. So the rows of a *block* are
updated at once, one in each lane of a vector, even if they share a column.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from treeopt.core.intrinsics import I32, I64, intrinsic, unpack
from treeopt.core.jit import lean_kernel, signed
from treeopt.search.cuts.core import TREE, Core
from treeopt.search.node import INDEX, unsigned

_STEPS = 20
_LANES = 8
_LONG = 32  # A row of this length fills a block by itself.
_FEW = 2 * _LANES  # So does each row of a kind that has fewer, as they are likely to overlap.
# Both kinds of move overshoot a little, which converges sooner.
_ROW_STRIDE, _POINT_STRIDE = 1.2, np.float32(1.4)
_LEAST_CURVATURE = 1.5  # for the columns that a move takes off their bounds
_TREES = 2 * _LONG + 2  # the first kind of row that stands for a tree


class _Blocks(NamedTuple):
    """The core's rows. A block's non-zeros take turns among its lanes, and are padded with 0."""

    start: np.ndarray  # (blocks + 1,) first non-zero
    is_one_row: np.ndarray  # (blocks,) whether one row is spread over all lanes
    column: np.ndarray
    coefficient: np.ndarray
    limit: np.ndarray  # (blocks * lanes,) of a single row, the first lane's counts
    multiplier: np.ndarray
    least: np.ndarray  # of the multiplier: 0, or -inf for an equation
    place: np.ndarray  # (rows,) each row's item in those three


def take_steps(core: Core) -> float:
    """Improve the core's multipliers and point, and return the work."""
    n_rows = len(core.limit)
    kinds = np.zeros((2 * _TREES, 4), np.int64)
    kind = np.empty(n_rows, INDEX)
    n_blocks, n_entries = _plan_blocks(core, kind, kinds)
    limit, multiplier, least = np.zeros((3, n_blocks * _LANES), np.float32)
    blocks = _Blocks(
        np.zeros(n_blocks + 1, INDEX),
        np.zeros(n_blocks, bool),
        np.zeros(n_entries, INDEX),
        np.zeros(n_entries, np.float32),
        limit,
        multiplier,
        least,
        np.empty(n_rows, INDEX),
    )
    _fill_blocks(core, kind, kinds, blocks)
    _iterate(core, blocks, _STEPS)
    return _STEPS * (0.0008 * n_entries + 0.005 * n_blocks) + 0.005 * n_entries


# The fields of a kind of row. Rows of one kind are equally long, and all or none are priced.
_COUNT, _BLOCK, _ENTRY, _BLOCKS = range(4)


@lean_kernel
def _plan_blocks(core: Core, kind: np.ndarray, kinds: np.ndarray) -> tuple[int, int]:
    """Sort the rows into kinds, and give each kind its blocks. Count blocks and non-zeros."""
    for row in range(len(kind)):
        length = signed(core.start[row + 1] - core.start[row])
        is_tree = core.origin[row] == TREE
        is_idle = (core.multiplier[row] == 0) & (not is_tree)
        kind[row] = 2 * min(length, _LONG) + is_idle + _TREES * is_tree
        kinds[kind[row], _COUNT] += 1
        kinds[kind[row], _ENTRY] += -(-length // _LANES) * _LANES
    n_blocks = n_entries = 0
    for index in range(len(kinds)):
        count, entries, length = kinds[index, _COUNT], kinds[index, _ENTRY], index % _TREES // 2
        if count >= _FEW and length < _LONG:
            count = kinds[index, _BLOCKS] = -(-count // _LANES)
            entries = count * _LANES * length
        kinds[index, _COUNT], kinds[index, _BLOCK], kinds[index, _ENTRY] = 0, n_blocks, n_entries
        n_blocks, n_entries = n_blocks + count, n_entries + entries
    return n_blocks, n_entries


@lean_kernel
def _fill_blocks(core: Core, kind: np.ndarray, kinds: np.ndarray, blocks: _Blocks) -> None:
    """Neighbouring rows often share columns, so they go to different blocks."""
    for row in range(len(kind)):
        own, length = kind[row], signed(core.start[row + 1] - core.start[row])
        count, n_blocks = INDEX(kinds[own, _COUNT]), INDEX(kinds[own, _BLOCKS])
        kinds[own, _COUNT] += 1
        if n_blocks:
            lane, stride = signed(count // n_blocks), _LANES
            index, size = signed(count) - lane * signed(n_blocks), _LANES * length
            start = kinds[own, _ENTRY] + index * size
        else:
            lane, stride, index, size = 0, 1, signed(count), -(-length // _LANES) * _LANES
            start = kinds[own, _ENTRY]
            kinds[own, _ENTRY] += size
        block = unsigned(kinds[own, _BLOCK] + index)
        blocks.start[block + unsigned(1)], blocks.is_one_row[block] = start + size, n_blocks == 0
        blocks.place[row] = place = unsigned(signed(block) * _LANES + lane)
        blocks.limit[place], blocks.multiplier[place] = core.limit[row], core.multiplier[row]
        blocks.least[place] = -np.inf if core.origin[row] == TREE else 0.0
        to = unsigned(start + lane)
        for k in range(core.start[row], core.start[row + 1]):
            blocks.column[to], blocks.coefficient[to] = core.column[k], core.coefficient[k]
            to += unsigned(stride)


@lean_kernel
def _iterate(core: Core, blocks: _Blocks, steps: int) -> None:
    aim, zero, one = core.aim, np.float32(0), np.float32(1)
    for _ in range(steps):
        for block in range(len(blocks.is_one_row)):
            _update_block(blocks, block, aim)
        for at in range(len(aim)):
            clipped = aim[at] if aim[at] > zero else zero
            move = _POINT_STRIDE * ((clipped if clipped < one else one) - core.point[at])
            core.point[at] += move
            aim[at] += move
    for row in range(len(blocks.place)):
        core.multiplier[row] = blocks.multiplier[blocks.place[row]]


@intrinsic
def _update_block(typing: Any, blocks: Any, block: Any, aim: Any) -> Any:
    """Move each row's multiplier by a Newton step, and the aim of its columns with it.

    Numba does not vectorise these loops, so they are written in LLVM's own vectors.
    """

    def emit(context: Any, b: Any, signature: Any, values: Any) -> None:
        blocks, block, aim = unpack(context, b, signature.args, values)
        first, end = (
            b.zext(b.load(b.gep(blocks.start.data, [index])), I64)
            for index in (block, b.add(block, I64(1)))
        )
        lanes, rows = _Lanes(b), b.mul(block, I64(_LANES))

        def addresses(entry: Any) -> list[Any]:
            columns = (b.gep(blocks.column.data, [b.add(entry, I64(k))]) for k in range(_LANES))
            return [b.gep(aim.data, [b.zext(b.load(column), I64)]) for column in columns]

        sums = [cgutils.alloca_once_value(b, lanes.of(0)) for _ in range(2)]
        with cgutils.for_range_slice(b, first, end, I64(_LANES)) as (entry, _):
            value, factor = lanes.gather(addresses(entry)), lanes.load(blocks.coefficient, entry)
            clipped = lanes.pick("<", lanes.pick(">", value, lanes.of(0)), lanes.of(1))
            is_free = b.fcmp_ordered("==", clipped, value)
            parts = b.fmul(factor, clipped), b.select(is_free, b.fmul(factor, factor), lanes.of(0))
            for total, part in zip(sums, parts, strict=True):
                b.store(b.fadd(b.load(total), part), total)

        is_one_row = b.trunc(b.load(b.gep(blocks.is_one_row.data, [block])), ir.IntType(1))
        change = cgutils.alloca_once(b, _FLOATS)
        with b.if_else(is_one_row) as cases:
            for case, is_summed in zip(cases, (True, False), strict=True):
                with case:
                    used, curvature = (b.load(total) for total in sums)
                    if is_summed:
                        used, curvature = lanes.sum_in_first(used), lanes.sum_in_first(curvature)
                    excess = b.fsub(used, lanes.load(blocks.limit, rows))
                    curvature = b.fadd(curvature, lanes.of(_LEAST_CURVATURE))
                    old = lanes.load(blocks.multiplier, rows)
                    new = b.fadd(old, b.fdiv(b.fmul(excess, lanes.of(_ROW_STRIDE)), curvature))
                    new = lanes.pick(">", new, lanes.load(blocks.least, rows))
                    b.store(new, lanes.address(blocks.multiplier, rows), align=4)
                    moved = b.fsub(new, old)
                    b.store(lanes.shuffle(moved, [0] * _LANES) if is_summed else moved, change)

        moved = b.load(change)
        has_moved = b.bitcast(b.fcmp_ordered("!=", moved, lanes.of(0)), ir.IntType(_LANES))
        with (
            b.if_then(cgutils.is_not_null(b, has_moved)),
            cgutils.for_range_slice(b, first, end, I64(_LANES)) as (entry, _),
        ):
            for lane, address in enumerate(addresses(entry)):
                factor = b.load(b.gep(blocks.coefficient.data, [b.add(entry, I64(lane))]))
                part = b.fmul(factor, b.extract_element(moved, I32(lane)), flags=["contract"])
                b.store(b.fsub(b.load(address), part, flags=["contract"]), address)

    return types.none(blocks, types.int64, aim), emit


_FLOATS = ir.VectorType(ir.FloatType(), _LANES)


class _Lanes(NamedTuple):
    """Emits operations on vectors of float32."""

    builder: Any

    def of(self, number: float) -> Any:
        return _FLOATS([float(np.float32(number))] * _LANES)

    def address(self, array: Any, index: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(array.data, [index]), _FLOATS.as_pointer())

    def load(self, array: Any, index: Any) -> Any:
        return self.builder.load(self.address(array, index), align=4)

    def gather(self, addresses: list[Any]) -> Any:
        vector = self.of(0)
        for lane, address in enumerate(addresses):
            vector = self.builder.insert_element(vector, self.builder.load(address), I32(lane))
        return vector

    def pick(self, order: str, first: Any, second: Any) -> Any:
        """The greater of each two lanes for ">", and the lesser for "<"."""
        return self.builder.select(self.builder.fcmp_ordered(order, first, second), first, second)

    def shuffle(self, vector: Any, lanes: list[int]) -> Any:
        """The given lanes of a vector, where the one after the last is 0."""
        return self.builder.shuffle_vector(vector, self.of(0), ir.VectorType(I32, _LANES)(lanes))

    def sum_in_first(self, vector: Any) -> Any:
        """The sum of all lanes in the first, and 0 in the others."""
        for bit in 4, 2, 1:
            others = self.shuffle(vector, [lane ^ bit for lane in range(_LANES)])
            vector = self.builder.fadd(vector, others)
        return self.shuffle(vector, [0] + [_LANES] * (_LANES - 1))
