"""From a solver's points to tidy inputs, checked by the models' own `predict`. All in batches."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treeopt.compiler.formulas import Evaluator, ModelOutput, Requirement
from treeopt.compiler.linked import output_at
from treeopt.compiler.recompute import recomputed
from treeopt.core.run import Status
from treeopt.core.tolerances import (
    ANSWER_FEASIBILITY,
    FLOAT32_ROUNDING,
    LINK_ROUNDING,
    NONLINEAR_TIE,
    SOLVER_FEASIBILITY,
    SUM_ROUNDING,
)
from treeopt.errors import SolverError
from treeopt.problem.bounds import row_top
from treeopt.problem.cells import cell_mask, has_slope
from treeopt.problem.forest import evaluate, scores_at, split_features
from treeopt.problem.graph import is_nonlinear
from treeopt.problem.operations import change, stages
from treeopt.problem.solver import Outcome
from treeopt.problem.structure import Points, Problem
from treeopt.solve.box import Box
from treeopt.solve.nonlinear.tidy import tidy_nonlinear
from treeopt.solve.preferred import preferred_inputs
from treeopt.solve.task import Task
from treeopt.solve.tidy import tidy
from treeopt.solve.worst_case import deviation_box

NO_FEATURES = np.empty(0, np.intp)


class Answer(NamedTuple):
    """The checked end of a solve, in the user's units. Without a point, `value` is NaN."""

    status: Status
    value: float
    bound: float
    point: Points | None = None  # tidy; it also holds the layout's pinned features
    box: Box | None = None
    nodes: int = 0
    generated_constraints: int = 0
    evaluator: Evaluator | None = None  # at the point, as a batch of one; it has the predictions


class Checked(NamedTuple):
    """Tidy inputs, and what the models themselves make of them."""

    points: Points  # (points, features) in the user's units
    box: Box
    value: np.ndarray  # (points,) the objective
    own: np.ndarray  # (points, requirements and choices) each one's formula; NaN for a lead
    is_met: np.ndarray  # (points, requirements, choices and ties) bool; see `Task.subject`
    misread: dict[int, str]  # the points at which a model contradicts its trees, and how
    evaluator: Evaluator

    @property
    def is_valid(self) -> np.ndarray:
        is_valid = np.logical_and.reduce(self.is_met, axis=1)
        is_valid[list(self.misread)] = False
        return is_valid


def check_points(
    task: Task, found: Points, allowed: np.ndarray | None = None, held: np.ndarray = NO_FEATURES
) -> Checked:
    """Tidy and check points in the user's units. The `held` features stay exactly as they are."""
    problem = task.problem
    assert problem is not None
    problem = problem if allowed is None else problem._replace(allowed=problem.allowed & allowed)
    box = Box.around(problem, task.layout.after_hole, found.cell)
    if task.adversaries is not None:  # Another cell has other deviations.
        is_free = ~task.layout.is_read[None]
        box = box._replace(inside=cell_mask(problem.cells, found.cell)[None], is_free=is_free)
    points = _tidied(task, problem, box, found, held)
    is_tied = np.empty((len(points.x), 0), bool)
    if task.ties:
        inside = box.inside
        # Any cell of a derived feature that deviates will do, if trees read only its copy.
        if deviating := task.layout.tolerances.derived:
            unread = np.setdiff1d(deviating, split_features(problem.forest, problem.splits))
            inside = inside | (problem.allowed & np.isin(task.layout.cell_feature, unread))
        is_tied = recomputed(task.layout, problem, task.ties, points, inside)
        if not is_tied.all():
            # Ties allow for rounding, so tidying can take a part just too far. Then it stays put.
            ends = problem.cells.low[found.cell], problem.cells.high[found.cell]
            start = found._replace(x=np.clip(np.nan_to_num(found.x), *ends))
            stay = np.append(task.layout.derived_parts, [tie.feature for tie in task.ties])
            kept = _tidied(task, problem, box, start, np.union1d(held, stay))
            kept.x[:] = task.layout.kinds.stored(slice(None), kept.x)
            is_mended = recomputed(task.layout, problem, task.ties, kept, inside).all(axis=1)
            is_mended &= ~is_tied.all(axis=1)
            points.cell[is_mended], points.x[is_mended] = kept.cell[is_mended], kept.x[is_mended]
            is_tied[is_mended] = True
        for tie in task.ties:
            box.is_free[:, list(tie.formula.features)] &= box.is_free[:, [tie.feature]]
    evaluator = task.evaluator(points)
    points = points._replace(x=evaluator.x)
    own, is_met = _requirements_met(task, points, evaluator)
    value = evaluator.lowest(task.objective.signed).value(task.objective.formula)
    is_met = np.hstack((is_met, is_tied))
    # A pipeline computes its derived features anew, so where a tie fails it reaches other leaves.
    misread = {at: text for at, text in _misread(task, evaluator).items() if is_tied[at].all()}
    return Checked(points, box, value, own, is_met, misread, evaluator)


def _requirements_met(
    task: Task, points: Points, evaluator: Evaluator
) -> tuple[np.ndarray, np.ndarray]:
    """`Checked.own`, and whether each is met. A choice counts as met if it is not needed."""
    count = len(task.requirements)
    own = np.full((len(points.x), len(task.checks)), np.nan)
    is_met = np.ones(own.shape, bool)
    if not count:
        return own, is_met
    tolerance = _input_rounding(task, points, ANSWER_FEASIBILITY, 2 * FLOAT32_ROUNDING)[:, 1:]
    column = count
    for index, requirement in enumerate(task.requirements):
        case = evaluator.lowest(requirement.formula)
        own[:, index], is_met[:, index] = meets(case, requirement, tolerance[:, index])
        for choice in requirement.choices():
            own[:, column], holds = meets(case, choice, tolerance[:, index])
            is_met[:, column] = holds | is_met[:, index]
            column += 1
    return own, is_met


def as_answer(task: Task, outcome: Outcome, checked: Checked | None) -> Answer:
    """The answer for an outcome, whose point, if it has one, has passed its check."""
    objective, bound = task.objective, outcome.bound
    if bound == math.inf:
        bound = row_top(task.units.problem, 0)
    bound = objective.to_user(bound) if bound > -math.inf else objective.sign * bound
    counts = outcome.nodes, outcome.generated_constraints
    if checked is None:
        return Answer(outcome.status, math.nan, bound, None, None, *counts)
    value = float(checked.value[0])
    if outcome.status == Status.OPTIMAL or objective.sign * value > objective.sign * bound:
        bound = value
    point, box = checked.points.at(0), checked.box.at(0)
    if task.adversaries is not None:
        box = deviation_box(task.layout, point)
    return Answer(outcome.status, value, bound, point, box, *counts, checked.evaluator)


def check_one(
    task: Task, found: Points, allowed: np.ndarray | None = None, held: np.ndarray = NO_FEATURES
) -> Checked:
    """`check_points` for one point. A model that contradicts its trees is an error."""
    checked = check_points(task, Points(found.cell[None], found.x[None]), allowed, held)
    for message in checked.misread.values():
        raise SolverError(message)
    return checked


def decode(task: Task, outcome: Outcome) -> Answer:
    """The answer for the outcome of a solver of the user's on `task.solver_problem()`."""
    checked = outcome.point and check_one(task, task.units.to_user(outcome.point))
    if checked is not None and not checked.is_met.all():
        raise SolverError(
            f"This solution does not meet {task.subject(int(checked.is_met.argmin()))} "
            "by the model's own arithmetic. Tighten that limit slightly, or solve with "
            "treeopt.optimize."
        )
    return as_answer(task, outcome, checked)


def _tidied(task: Task, problem: Problem, box: Box, found: Points, held: np.ndarray) -> Points:
    """For each point, a tidy input in its box that is as good."""
    cells, rows, kinds = problem.cells, problem.rows, task.layout.kinds
    is_chosen = np.ones(len(cells.integer), bool)
    if task.adversaries is not None:  # Where a number's own value decides its worst case, it stays.
        is_own = rows.slope[rows.is_operand | is_nonlinear(rows)].any(axis=0)
        stay = np.append(task.layout.cell_feature[is_own], task.layout.derived_parts)
        held = np.union1d(held, stay[stay < task.layout.tolerances.first_copy]).astype(np.intp)
    is_chosen[held] = False
    preferred = preferred_inputs(task.layout, box, found.cell, is_chosen)
    preferred.cell[:, held], preferred.x[:, held] = found.cell[:, held], found.x[:, held]
    is_sloped = np.logical_or.reduce(rows.slope != 0)
    if not (is_sloped.any() or rows.offset.any()):
        return preferred
    x = np.where(is_sloped[found.cell], found.x, np.nan_to_num(preferred.x))
    start = Points(found.cell, np.clip(x, cells.low[found.cell], cells.high[found.cell]))

    slack, evaluator = evaluate(problem, start), task.evaluator(start)
    is_equality: np.ndarray = np.zeros(len(rows.constant), bool)
    for row, requirement in enumerate(task.requirements, 1):
        is_equality[row] = getattr(requirement.constraint, "relation", "") == "=="
        formula = requirement.formula
        if formula.outputs and formula.is_linear and len(formula.parts) > 1:
            # The row itself allows for the models' rounding.
            slack[:, row] = evaluator.lowest(formula).value(formula)
    slack[:, 0], is_equality[0] = 0.0, True
    # A float32 column cannot hold the exact optimum, or the exact solution of an equality.
    is_inexact = (is_chosen & (kinds.stored(slice(None), start.x) != start.x)).any(axis=1)
    float32 = FLOAT32_ROUNDING * np.outer(is_inexact, is_equality)
    slack = np.maximum(slack, 0.0) + _input_rounding(task, start, SOLVER_FEASIBILITY / 10, float32)
    if rows.operations:
        return tidy_nonlinear(task, problem, box, is_chosen, start, preferred, slack)
    chosen = np.flatnonzero(is_chosen)
    return tidy(box, rows, kinds, chosen, start=start, preferred=preferred, slack=slack)


def _input_rounding(
    task: Task, points: Points, share: float, float32_share: float | np.ndarray
) -> np.ndarray:
    """How far each row may be off through its sloped inputs, shape (points, rows).

    `share` applies to the inputs as measured from their origins, so an offset does not widen it.
    """
    assert task.problem is not None
    units, sloped = task.units, np.flatnonzero(has_slope(task.problem))
    slope = np.abs(task.problem.rows.slope[:, points.cell[:, sloped]])  # (rows, points, features)
    x = np.nan_to_num(points.x[:, sloped])
    # An input that is near its origin by accident says nothing about the size of its rows.
    size = np.abs(x - units.origin[sloped]) + (units.unit * units.sizes)[sloped] / 100
    rounding = (slope * (share * size + SUM_ROUNDING / 16 * np.abs(x))).sum(axis=2).T
    single = (slope * np.abs(x) * task.layout.kinds.float32[sloped]).sum(axis=2).T
    errors = rounding + float32_share * single
    if operations := task.problem.rows.operations:
        values = evaluate(task.problem, points)
        for stage in stages(operations):
            own = values.T[stage.operands], errors.T[stage.operands]
            moved = change(stage.kind, stage.curve, *own)
            stage.add(errors.T, np.nan_to_num(moved), is_signed=False)
    return errors


def meets(
    evaluator: Evaluator, requirement: Requirement, tolerance: np.ndarray
) -> tuple[np.ndarray | float, np.ndarray]:
    """A requirement's formula by the models' own arithmetic, and whether it holds."""
    if requirement.options:
        held = (
            [meets(evaluator, own, tolerance)[1] for own in some] for some in requirement.options
        )
        return math.nan, np.any([np.all(some, axis=0) for some in held], axis=0)
    if requirement.label is not None:
        (lead,) = requirement.formula.outputs
        loser = lead.index if requirement.is_negated else lead.rival
        return math.nan, evaluator.decision(lead.source) != loser
    value, size = evaluator.measure(requirement.formula)
    if requirement.is_strict:
        return value, value > (0.0 if requirement.is_exact else SUM_ROUNDING * size)
    share = SUM_ROUNDING if requirement.formula.is_linear else 10 * NONLINEAR_TIE
    return value, value >= (0.0 if requirement.is_exact else -tolerance - share * size)


def _misread(task: Task, chosen: Evaluator) -> dict[int, str]:
    """Compare what each model predicts with what its trees, as read, add up to."""
    assert task.problem is not None
    used = {
        (chosen.lowest(formula), replace(part, raw=False)): None
        for formula in (task.objective.signed, *(r.formula for r in task.requirements))
        for part in formula.flat_parts()
        if isinstance(part, ModelOutput) and part.rival is None
    }
    misread = {}
    for evaluator, output in used:
        own, scores = evaluator.part(output), scores_at(task.problem, evaluator.cell)
        low, expected, high = output_at(task.layout, output, scores, np.c_[[-1.0, 0.0, 1.0]])
        spare = 0.0 if output.is_linear else 16 * LINK_ROUNDING * np.maximum(np.abs(own), 0.1)
        is_right = (np.fmin(low, expected) - spare <= own) & (
            own <= np.fmax(high, expected) + spare
        )
        for point in np.flatnonzero(~is_right).tolist():
            misread[point] = (
                f"The model predicts {float(own[point])!r} at the answer, but its trees as treeopt "
                f"read them give {float(expected[point])!r}. The model has a setting that treeopt "
                "does not know, so no result is returned. Please report this, with the model."
            )
    return misread
