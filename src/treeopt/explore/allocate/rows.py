"""The problem of one row, which all the rows share but for their held values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treeopt.compiler.formulas import Evaluator, Formula, ModelOutput, Part, Requirement, computed
from treeopt.compiler.layout import Layout
from treeopt.compiler.linked import output_at
from treeopt.compiler.presolve import apply_as_bounds
from treeopt.compiler.rows import row_limit
from treeopt.errors import InputError, SolverError
from treeopt.explore.allocate.affine import Affine, Boxes, features_of
from treeopt.explore.allocate.pieces import Pieces
from treeopt.explore.allocate.totals import Side
from treeopt.expressions.algebra import Expression
from treeopt.expressions.constraints import Constraint
from treeopt.problem.cells import locate
from treeopt.problem.forest import scores_at
from treeopt.problem.structure import Points, Problem
from treeopt.solve.answers import Checked, check_points
from treeopt.solve.task import Task


class ByTrees(Evaluator):
    """Formulas with predictions from the problem's scores, in place of the models' `predict`.

    That is quicker, and has none of the float32 noise that would set equal gains apart.
    """

    def __init__(self, layout: Layout, x: np.ndarray, scores: np.ndarray) -> None:
        super().__init__(x)
        self._layout, self._scores = layout, scores

    def part(self, part: Part) -> np.ndarray:
        if not isinstance(part, ModelOutput):
            return super().part(part)
        return output_at(self._layout, part, self._scores)


class RowProblem:
    """A row's task, and what the row adds to the objective and to each total.

    Attributes
    ----------
    criteria : list of Expression
        The gain, which is the objective with the sign at which more is better. Then, signed
        likewise, what the row adds to each side of a budget.
    formulas : list of Formula
        The criteria, and then the row's own limits that can cut through a box.
    varying : ndarray
        The features in which a row has a choice. The `moving` ones come first: those whose place
        within a cell matters to some formula.
    named : ndarray
        The features that some formula reads other than through a model.
    """

    def __init__(
        self, task: Task, objective: Expression, sides: Sequence[Side], held: np.ndarray
    ) -> None:
        self.layout, self.held = task.layout, held
        self.criteria = [task.objective.sign * objective]
        self.criteria += [side.sign * side.budget.use for side in sides]
        self.formulas = list(map(self.layout.resolver.formula, self.criteria))
        if task.adversaries is not None and any(own.outputs for own in self.formulas[1:]):
            raise InputError(
                "`tolerance` cannot be combined with a total of predictions. Leave it out, or "
                "limit the prediction in each row, without total()."
            )
        for feature in self.layout.tolerances.derived:
            raise InputError(
                f"allocate cannot give a `tolerance` to the parts of the derived feature "
                f"{self.layout.name_of(feature)!r}. Leave it out, or pass derived={{}}."
            )
        self.task = self._without_missing(task)
        self.decided = np.setdiff1d(np.arange(len(self.layout.space.names)), held)
        if self.task.problem is None:
            return
        cells, allowed = self.problem.cells, self.problem.allowed
        is_free = np.isin(np.arange(len(cells.integer)), self.decided)
        is_wide = is_free & np.logical_or.reduceat(
            allowed & (cells.low < cells.high), cells.start[:-1]
        )
        required = [requirement.formula for requirement in task.requirements]
        required += self._ties(is_wide)
        read = [features_of(formula) for formula in (*self.formulas, *required)]
        moving = {feature for sized, _ in read for feature in sized if is_wide[feature]}
        self.moving = np.array(sorted(moving), np.intp)
        has_cells = is_free & (np.add.reduceat(allowed, cells.start[:-1]) > 1)
        has_cells[[tie.feature for tie in task.ties if tie.feature not in held]] = True
        self.varying = np.append(self.moving, np.setdiff1d(np.flatnonzero(has_cells), self.moving))
        named = {feature for sized, tested in read for feature in sized | tested}
        named.update(feature for tie in task.ties for feature in tie.formula.features)
        self.named = np.array(sorted(named), np.intp)
        self.formulas += [formula for formula in required if features_of(formula)[0] & moving]
        open_cells = np.flatnonzero(allowed)
        first = open_cells[open_cells.searchsorted(cells.start[:-1])]
        self._template = np.clip(0.0, cells.low[first], cells.high[first])

    @property
    def problem(self) -> Problem:
        assert self.task.problem is not None
        return self.task.problem

    def priced(self, weights: np.ndarray, movable: Sequence[Constraint] = ()) -> Task:
        """The task of maximising a weighted sum of the criteria."""
        terms = zip(weights.tolist(), self.criteria, strict=True)
        expression = sum((w * criterion for w, criterion in terms if w), Expression([]))
        task = Task.state(self.layout, expression, "max", self.task.constraints, movable)
        return self._without_missing(task)

    def inputs(self, held: np.ndarray, varying: np.ndarray) -> np.ndarray:
        """Whole encoded inputs, from the values of the held and the varying features."""
        x = np.tile(self._template, (len(held), 1))
        x[:, self.held], x[:, self.varying] = held, varying
        tolerances = self.layout.tolerances
        x[:, tolerances.copies] = x[:, tolerances.feature]
        return x

    def completed(self, held: np.ndarray, decided: np.ndarray) -> np.ndarray:
        """Whole encoded inputs, from the values of the held and the decided features."""
        x = self.inputs(held, self._template[self.varying])
        x[:, self.decided] = decided
        x[:, self.layout.tolerances.copies] = x[:, self.layout.tolerances.feature]
        for tie in self.task.ties:
            if tie.feature >= len(self.layout.space.names):  # a scenario's own copy
                x[:, tie.feature] = computed(tie.formula, x, self.layout.kinds)
        return x

    def located(self, x: np.ndarray) -> Points:
        return Points(locate(self.problem.cells, np.arange(x.shape[1]), x), x)

    def checked(self, held: np.ndarray, varying: np.ndarray) -> Checked:
        """What the models make of some inputs. Only features that no formula reads are tidied."""
        points = self.located(self.inputs(held, varying))
        checked = check_points(self.task, points, held=np.union1d(self.held, self.named))
        for message in checked.misread.values():
            raise SolverError(message)
        return checked

    def points(self, row: np.ndarray, x: np.ndarray) -> Pieces:
        """Whole inputs as pieces, with their criteria alone."""
        pieces = self.pieces(row, x, x[:, self.moving], x[:, self.moving])
        return pieces.with_formulas(len(self.criteria))

    def in_cells(self, row: np.ndarray, points: Points) -> Pieces:
        """Whole inputs as boxes, in which each moving feature ranges over its cell."""
        cells, cell = self.problem.cells, points.cell[:, self.moving]
        return self.pieces(row, points.x, cells.low[cell], cells.high[cell])

    def pieces(
        self,
        row: np.ndarray,
        x: np.ndarray,
        low: np.ndarray,
        high: np.ndarray,
        evaluators: tuple[Evaluator, Evaluator] | None = None,
    ) -> Pieces:
        """The boxes in which the moving features of whole inputs go from `low` to `high`.

        `evaluators` are for the gain, and for the other formulas. Those decide what is feasible,
        so they take predictions from the models themselves.
        """
        if self.task.adversaries is not None and len(x) > 1:  # Each has its own worst case.
            each = zip(row[:, None], x[:, None], low[:, None], high[:, None], strict=True)
            return Pieces.joined([self.pieces(*one) for one in each])
        if evaluators is None:
            points = self.located(x)
            own = for_gain = self.task.evaluator(points)
            if self.task.adversaries is None:
                for_gain = ByTrees(self.layout, x, scores_at(self.problem, points.cell))
            evaluators = for_gain, own
        cases = [evaluators[index > 0].lowest(own) for index, own in enumerate(self.formulas)]
        forms = self._forms(cases, low, high)
        if forms.error.any():
            # Where one end is best for every formula, the curves between do not matter.
            high = np.where(forms.may_rise.any(axis=1) | np.isinf(low), high, low)
            low = np.where(forms.may_fall.any(axis=1) | np.isinf(high), low, high)
            forms = self._forms(cases, low, high)
        value, slope, error = forms[:3]
        for field in (value, slope, error):  # A derived feature that is missing has no limits.
            limits = field[:, len(self.criteria) :]
            limits[np.isnan(limits)] = 0.0
        pieces = Pieces(row, x[:, self.varying], high, value + error, slope, 2 * error)
        return pieces.between(low, high)

    def float32_spare(self, formula: Formula) -> float:
        """How far below 0 a limit may be because float32 holds decimals inexactly."""
        if formula.outputs or not formula.is_linear:
            return 0.0
        return row_limit(self.layout, Requirement(Constraint(), formula)).for_link

    def _forms(self, evaluators: Sequence[Evaluator], low: np.ndarray, high: np.ndarray) -> Affine:
        """The formulas along the second axis."""
        forms = [
            Boxes(evaluator, self.problem.cells.start, self.moving, low, high).affine(formula)
            for evaluator, formula in zip(evaluators, self.formulas, strict=True)
        ]
        return Affine(*(np.stack(field, axis=1) for field in zip(*forms, strict=True)))

    def _ties(self, is_wide: np.ndarray) -> list[Formula]:
        """The limits that keep each derived feature in its cell, as its parts move in theirs."""
        ties = [tie for tie in self.task.ties if is_wide[list(tie.formula.features)].any()]
        for tie in ties:
            is_sized = any(tie.feature in features_of(limit)[0] for limit in tie.limits)
            if is_sized and tie.feature not in self.layout.given:
                name = self.layout.name_of(tie.feature)
                raise InputError(
                    f"allocate takes no `step` for the derived {name!r}. Give its parts one."
                )
        return [limit for tie in ties for limit in tie.limits]

    def _without_missing(self, task: Task) -> Task:
        """A feature whose value enters a total cannot be missing, whatever that total's weight."""
        criteria = self.formulas[: len(self.criteria)]
        problem = task.problem and apply_as_bounds(self.layout, task.problem, [], criteria)
        return replace(task, problem=problem)
