"""Rows that depend on other rows through operations: following them, and copying them."""

from collections.abc import Iterable, Sequence

import numpy as np

from treeopt.problem.operations import MAXIMUM, Operation
from treeopt.problem.structure import Rows


def support(rows: Rows, roots: Iterable[int]) -> np.ndarray:
    """Flags for some rows, and for all the operands that they depend on."""
    flags = np.zeros(len(rows.constant), bool)
    flags[list(roots)] = True
    for operation in reversed(rows.operations):
        if any(flags[row] for row, _ in operation.uses):
            flags[list(operation.operands)] = True
    return flags


def is_nonlinear(rows: Rows) -> np.ndarray:
    """Flags for the rows that an operation adds to."""
    flags = np.zeros(len(rows.constant), bool)
    flags[[row for operation in rows.operations for row, _ in operation.uses]] = True
    return flags


def blank_row(rows: Rows) -> Rows:
    """One row of 0, over the same scores and cells."""
    constant, weights, slope, offset = (np.zeros_like(array[:1]) for array in rows[:4])
    return Rows(constant, weights, slope, offset)


def extracted(rows: Rows, roots: Sequence[int]) -> Rows:
    """Some rows, none of which depends on another, followed by their operands."""
    is_rest = support(rows, roots)
    is_rest[list(roots)] = False
    kept = [*roots, *np.flatnonzero(is_rest).tolist()]
    return _renumbered(rows, kept, {old: new for new, old in enumerate(kept)})


def appended(rows: Rows, more: Rows) -> Rows:
    """The rows, and after them some more that depend only on each other."""
    own = range(len(more.constant))
    more = _renumbered(more, list(own), {row: row + len(rows.constant) for row in own})
    arrays = (np.concatenate(pair) for pair in zip(rows[:4], more[:4], strict=True))
    constant, weights, slope, offset = arrays
    softmax, operations = rows.softmax + more.softmax, rows.operations + more.operations
    return Rows(constant, weights, slope, offset, softmax, operations)


def scaled(rows: Rows, chosen: Sequence[int], factor: float) -> Rows:
    """The rows with some of them, which hold no softmax, multiplied by a factor."""
    constant, weights, slope, offset = (array.copy() for array in rows[:4])
    for array in (constant, weights, slope, offset):
        array[list(chosen)] *= factor
    operations = tuple(
        own._replace(uses=tuple((row, c * factor if row in chosen else c) for row, c in own.uses))
        for own in rows.operations
    )
    return Rows(constant, weights, slope, offset, rows.softmax, operations)


def with_minimum(rows: Rows, row: int, operands: Sequence[int]) -> Rows:
    """The rows with the least of some of them, which become operands, added to another."""
    rows = scaled(rows, operands, -1.0)
    least = Operation(MAXIMUM, tuple(operands), ((row, -1.0),))
    return rows._replace(operations=(*rows.operations, least))


def _renumbered(rows: Rows, kept: list[int], number: dict[int, int]) -> Rows:
    operations = []
    for operation in rows.operations:
        if uses := tuple((number[row], c) for row, c in operation.uses if row in number):
            operands = tuple(number[row] for row in operation.operands)
            operations.append(operation._replace(operands=operands, uses=uses))
    softmax = tuple(own._replace(row=number[own.row]) for own in rows.softmax if own.row in number)
    constant, weights, slope, offset = (array[kept] for array in rows[:4])
    return Rows(constant, weights, slope, offset, softmax, tuple(operations))
