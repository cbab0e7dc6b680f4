"""The values of derived features: their rounding, and their intervals over the allowed inputs."""

import math
from itertools import takewhile

import numpy as np

from treeopt.compiler.formulas import Evaluator, Formula
from treeopt.compiler.layout import Layout
from treeopt.compiler.lowering import Lowering
from treeopt.compiler.rows import formula_rows
from treeopt.core.tolerances import FLOAT32_ROUNDING
from treeopt.errors import InputError
from treeopt.problem.cells import allowed_extent
from treeopt.problem.operations import QUOTIENT
from treeopt.problem.ranges import HUGE, Graph, Ranges, whole_ranges
from treeopt.problem.structure import Problem


def is_single(layout: Layout, feature: int, formula: Formula) -> bool:
    """Whether a derived feature is computed or stored in float32."""
    return bool(layout.kinds.float32[feature] or layout.kinds.float32[[*formula.features]].all())


def rounding_at(feature: int, formula: Formula, x: np.ndarray) -> np.ndarray:
    """How far float32 can move a derived feature from its formula, at each of some inputs."""
    return FLOAT32_ROUNDING * np.fmax(Evaluator(x).measure(formula)[1], np.abs(x[:, feature]))


def at_known_rows(layout: Layout, problem: Problem) -> np.ndarray:
    """The input at each known row, with NaN for the features that it leaves open."""
    low, high = allowed_extent(problem)
    blocks = [np.empty((0, len(low)))]
    for features, values in layout.known_rows:
        blocks.append(np.tile(np.where(low == high, low, np.nan), (len(values), 1)))
        blocks[-1][:, features] = values
    return np.vstack(blocks)


def span_of(layout: Layout, feature: int, low: np.ndarray, high: np.ndarray) -> tuple[float, float]:
    """Bounds on a derived feature while each of its parts lies from `low` to `high`."""
    formula, cells, own = layout.derived[feature], layout.cells, layout.cell_feature
    if np.isnan(low[list(formula.features)]).any():
        return math.nan, math.nan
    is_cut = ~cells.categorical[own] & ~np.isnan(cells.low)
    is_met = (cells.high >= low[own]) & (cells.low <= high[own])
    allowed = is_met | ~np.logical_or.reduceat(is_met, cells.start[:-1])[own]
    ends = (np.where(is_cut, end[own], cells.low) for end in (low, high))
    cells = cells._replace(low=next(ends), high=next(ends))
    rows = formula_rows(layout, [formula])
    ranges = whole_ranges(Problem(cells, allowed, layout.splits, layout.forest, rows))
    return ranges.low[0], ranges.high[0]


def finite_span(
    layout: Layout, problem: Problem, feature: int, formula: Formula
) -> tuple[float, float]:
    """Bounds on a derived feature's formula, which must be finite for all allowed inputs."""
    numbers = ~np.isnan(problem.cells.low) | problem.cells.categorical[layout.cell_feature]
    has_number = np.logical_or.reduceat(problem.allowed & numbers, problem.cells.start[:-1])
    if not has_number[list(formula.features)].all():
        return 0.0, 0.0
    allowed = problem.allowed & (numbers | ~has_number[layout.cell_feature])
    rows = formula_rows(layout, [formula])
    earlier = _earlier_rows(layout, feature, formula)
    ends = np.full((2, len(rows.constant)), [[-np.inf], [np.inf]])
    for row, index in earlier.items():  # A total may keep off 0 though each of its parts does not.
        is_own = allowed & numbers & (layout.cell_feature == index)
        if is_own.any():
            ends[:, row] = problem.cells.low[is_own].min(), problem.cells.high[is_own].max()
    ranges = Ranges(problem._replace(allowed=allowed, rows=rows), Graph(rows, {}), *ends.tolist())
    name = layout.name_of(feature)
    for operation in rows.operations:
        row, curve = operation.operands[-1], operation.curve
        low, high = ranges.low[row], ranges.high[row]
        if operation.kind == QUOTIENT and low <= 0 <= high:
            fault, floor = f"the divisor of {operation.text} can be 0", 0.0
        elif (
            curve
            and curve.least > -HUGE
            and (low < curve.least or np.isinf(curve(np.array([low]))))
        ):
            fault, floor = f"{operation.text} is taken of numbers down to {low:g}", curve.least
        else:
            continue
        # A deviation may pass the bounds, so those of a total do not keep it from 0.
        is_total = row in earlier and earlier[row] < len(layout.space.names)
        varied = [earlier[row]] if is_total else ranges.varied[row].tolist()
        read = [layout.name_of(index) for index in varied]
        cure = (
            f"bounds={{{read[0]!r}: (low, None)}} with low above {floor:g}"
            if len(read) == 1
            else ""
        )
        raise InputError(
            f"The derived feature {name!r} is not finite for some allowed inputs: {fault}. "
            f"Rule those out with {cure or '`bounds`'}, or pass derived={{}}."
        )
    if not max(-ranges.low[0], ranges.high[0]) < math.sqrt(HUGE):
        parts = ", ".join(repr(layout.name_of(index)) for index in sorted(formula.features))
        raise InputError(
            f"The derived feature {name!r} is not finite unless its parts are bounded. Pass "
            f"`data`, or finite `bounds` for {parts}."
        )
    return ranges.low[0], ranges.high[0]


def _earlier_rows(layout: Layout, feature: int, formula: Formula) -> dict[int, int]:
    """The features that are derived before one, by the row of a formula that equals each."""
    lowering, rows = Lowering(1), {}
    lowering.write(0, formula)
    for index in takewhile(lambda index: index != feature, layout.derived):
        own = layout.derived[index]
        if (row := 0 if own.key == formula.key else lowering.row_of(own)) is not None:
            rows[row] = index
    return rows
