"""The rows of a problem with constraints, scaled to a range of about 1 over what a root reaches."""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import lean_kernel, signed, subkernel
from treeopt.core.tolerances import CONSTANT_ROUNDING, SOLVER_FEASIBILITY, SUM_ROUNDING, TIE
from treeopt.problem.structure import Problem
from treeopt.search.goal import signed_log_odds
from treeopt.search.node import record
from treeopt.search.standard import Standard
from treeopt.search.terms import Terms

ROW = record(
    reach=float,  # before scaling, the most that its terms add up to, signs aside
    most=float,  # and with their signs
    level=float,  # of a softmax constraint: the signed log odds that it must reach
    is_linear=bool,  # false for a softmax row and for a rival row
    factor=float,  # by which the terms are scaled
    constant=float,
    shift=float,  # of a rival row; see LOGIT
    magnitude=float,  # the most that its parts add up to, signs aside
    tolerance=float,  # the rounding of its trees and of its constant
    loosening=float,  # the part of `constant` that only makes up for its rounding
    least_dual=float,
)
# Messages depend on the duals. So a row with trees keeps this much, and its messages stay of use.
_LEAST_DUAL = 1e-4


class ScaledRows(NamedTuple):
    """The last two arrays are one thread's own; the others are shared."""

    logits: np.ndarray
    given_weights: np.ndarray  # (rows, scores)
    slope: np.ndarray  # (the problem's rows, cells) as in `Terms`
    offset: np.ndarray
    low: np.ndarray  # (cells,)
    high: np.ndarray
    is_integer: np.ndarray  # (features,)
    features: np.ndarray  # those with terms
    weights: np.ndarray  # (rows, scores) scaled; a softmax row has those of its latest tangent
    rows: np.ndarray  # ROW

    def for_another_thread(self) -> "ScaledRows":
        return self._replace(weights=self.weights.copy(), rows=self.rows.copy())


def new_rows(problem: Problem, standard: Standard, terms: Terms) -> ScaledRows:
    """The rows as far as they do not depend on the trees. `scale_rows` completes them."""
    starts, n_own = problem.cells.start[:-1], len(terms.slope)
    at_ends, rows = terms.at_ends(), np.zeros(len(standard.weights), ROW)
    reach = np.maximum.reduceat(np.abs(at_ends).max(axis=0), starts, axis=1)
    most = np.where(problem.allowed, at_ends.max(axis=0), -np.inf)
    rows["reach"][:n_own] = reach.sum(axis=1)
    rows["most"][:n_own] = np.maximum.reduceat(most, starts, axis=1).sum(axis=1)
    rows["is_linear"][:n_own] = True
    for row, sign, _, _ in standard.logits.tolist():
        rows["level"][row] = signed_log_odds(-terms.constant["value"][row], sign)
        rows["is_linear"][row] = False
    return ScaledRows(
        standard.logits,
        standard.weights,
        terms.slope,
        terms.offset,
        terms.low,
        terms.high,
        problem.cells.integer,
        np.flatnonzero(reach.any(axis=0)),
        standard.weights.copy(),
        rows,
    )


@lean_kernel
def scale_rows(
    scaled: ScaledRows, constants: np.ndarray, scores: np.ndarray, goal: np.void, duals: np.ndarray
) -> None:
    """Complete the rows for these constants and ranges of the scores; set the goal and duals."""
    for index in range(len(scaled.rows)):
        row, base, size, span, high = scaled.rows[index], 0.0, 0.0, 0.0, 0.0
        for k in range(len(scores)):
            weight, score = scaled.given_weights[index, k], scores[k]
            base, size = base + weight * score["base"], size + weight * abs(score["base"])
            span += weight * (score["high"] - score["low"])
            high += weight * score["high"]
        row["factor"], row["shift"], row["magnitude"] = 1.0, base, span
        row["least_dual"] = _LEAST_DUAL if span > 0 or not row["is_linear"] else 0.0
        if index == 0:
            goal["scale"] = row["reach"] + span or 1.0
            goal["shift"] = constants[0]["value"] + base
            goal["ceiling"] = (row["most"] + high) / goal["scale"]
            row["factor"], row["magnitude"], goal["floor"] = 1 / goal["scale"], 1.0, -2.0
        elif row["is_linear"]:
            _scale(row, constants[index]["value"] + base, constants[index]["size"] + size, span)
        for k in range(len(scores)):
            scaled.weights[index, k] = scaled.given_weights[index, k] * row["factor"]
        is_priced = index < len(constants) and row["least_dual"] > 0
        duals[index]["dual"] = 1.0 if is_priced else row["least_dual"]
    duals[0]["dual"] = scaled.rows[0]["least_dual"] = 1.0
    for index in range(len(scaled.logits)):
        _scale_softmax(scaled.rows, scaled.logits[index], goal, duals)
    goal["tie"] = TIE * scaled.rows[0]["magnitude"]


@subkernel
def _scale(row: np.void, constant: float, size: float, span: float) -> None:
    """Scale a linear constraint, given its constant with its size, and the range of its trees."""
    reach, rounding = row["reach"] + span, CONSTANT_ROUNDING * size if size < np.inf else 0.0
    if reach == 0 or abs(constant) > 2 * reach + rounding:  # It always holds, or never.
        row["factor"], row["constant"] = 0.0, 1.0 if constant + rounding >= 0 else -1.0
        row["magnitude"], row["tolerance"], row["loosening"], row["least_dual"] = 1.0, 0.0, 0.0, 0.0
        return
    row["factor"], row["magnitude"] = 1 / reach, 1 + abs(constant) / reach
    # Bounds allow for SUM_ROUNDING of the magnitude. Large offsets can leave a constant less exact.
    covered = min(rounding / reach, SUM_ROUNDING * row["magnitude"])
    row["loosening"] = rounding / reach - covered
    row["constant"] = constant / reach + row["loosening"]
    row["tolerance"] = covered + SUM_ROUNDING * span / reach


@subkernel
def _scale_softmax(rows: np.ndarray, logit: np.void, goal: np.void, duals: np.ndarray) -> None:
    """Turn the rival rows' bases into shifts, and set the softmax row's level and magnitude."""
    row, magnitude = rows[logit["row"]], 1.0
    for rival in range(logit["first"], logit["end"]):
        rows[rival]["shift"] *= -logit["sign"]
        magnitude += rows[rival]["magnitude"] + abs(rows[rival]["shift"]) + 1
        duals[rival]["share"] = 1 / (logit["end"] - logit["first"])
    for rival in range(logit["first"], logit["end"]):
        rows[rival]["magnitude"] = magnitude
    row["magnitude"], row["tolerance"] = magnitude, SOLVER_FEASIBILITY * magnitude
    if logit["row"] == 0:
        goal["log_odds"], goal["floor"], goal["ceiling"] = logit["sign"], -magnitude, magnitude
    else:
        row["constant"] = -min(max(row["level"], -2 * magnitude), 2 * magnitude)


@lean_kernel
def objective_at(
    scaled: ScaledRows, scores: np.ndarray, cell: np.ndarray, x: np.ndarray, values: np.ndarray
) -> float:
    """Row 0 at an input with these centred scores, or -inf if that is infeasible.

    Leaves each row's value in `values`.
    """
    is_feasible = True
    for index in range(len(scaled.rows)):
        row, value, size = scaled.rows[index], 0.0, 0.0
        for k in range(len(scores)):
            part = scaled.given_weights[index, k] * scores[k]
            value, size = value + part, size + abs(part)
        for k in range(len(scaled.features) if row["is_linear"] else 0):
            feature = scaled.features[k]
            part = scaled.slope[index, cell[feature]] * x[feature]
            offset = scaled.offset[index, cell[feature]]
            value, size = value + (part + offset), size + abs(part) + abs(offset)
        values[index] = row["constant"] + row["factor"] * value
        allowed = SOLVER_FEASIBILITY * (abs(row["constant"]) + row["factor"] * size)
        if index and row["is_linear"]:
            is_feasible &= values[index] >= -allowed - row["tolerance"]
    for index in range(len(scaled.logits)):
        logit = scaled.logits[index]
        values[logit["row"]] += log_odds(scaled.rows, logit, values)
        if logit["row"]:
            is_feasible &= values[logit["row"]] >= -scaled.rows[logit["row"]]["tolerance"]
    return values[0] if is_feasible else -np.inf


@subkernel
def log_odds(rows: np.ndarray, logit: np.void, values: np.ndarray) -> float:
    """A softmax's signed log odds, where its rival rows have these values."""
    sign, largest, total = logit["sign"], -np.inf, 0.0
    for rival in range(logit["first"], logit["end"]):
        largest = max(largest, rows[rival]["shift"] - sign * values[rival])
    for rival in range(logit["first"], logit["end"]):
        total += np.exp(rows[rival]["shift"] - sign * values[rival] - largest)
    return -sign * (largest + np.log(total))


@lean_kernel
def inputs_around(
    scaled: ScaledRows, slot: np.void, feature: int, x: float
) -> tuple[int, float, float]:
    """The nearest inputs at or below and at or above `x` in a sloped slot, and the lower's cell.

    They differ if `x` lies between two whole numbers, or between two cells.
    """
    cell, last = signed(slot["first"]), signed(slot["last"])
    while cell < last:
        middle = (cell + last + 1) >> 1
        cell, last = (middle, last) if scaled.low[middle] <= x else (cell, middle - 1)
    if x > scaled.high[cell]:
        return cell, scaled.high[cell], scaled.low[cell + 1]
    return (cell, np.floor(x), np.ceil(x)) if scaled.is_integer[feature] else (cell, x, x)
