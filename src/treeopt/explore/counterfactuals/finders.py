"""Setting up the problems that the rows share, and choosing how they are solved."""

from typing import NamedTuple

from treeopt.compiler.formulas import Membership, ModelOutput, Requirement
from treeopt.compiler.resolver import Resolver
from treeopt.explore.counterfactuals.moves import Moves
from treeopt.explore.counterfactuals.nearest import Nearest
from treeopt.explore.counterfactuals.question import ANY_CLASS, Question
from treeopt.explore.counterfactuals.row_by_row import RowByRow
from treeopt.expressions.constraints import Constraint
from treeopt.problem.solver import Solver
from treeopt.solve.task import Task


class _LaidOut(NamedTuple):
    task: Task
    moves: Moves


class Finders:
    """What finds the nearest inputs: for all rows, or for those that must leave each class.

    Only the latest is kept, since a forest of many classes has its trees copied for each rival.
    """

    def __init__(self, question: Question, solver: Solver) -> None:
        self._question, self._solver = question, solver
        own = int(question.classes.min())
        self._laid_out = self._lay_out(own)
        self._latest = own, self._finder(own, self._laid_out)
        self.n_cells = self._laid_out.moves.n_cells if self._laid_out else 1

    def of(self, own: int) -> Nearest | RowByRow:
        latest = self._latest
        if latest[0] != own:
            ensemble = self._question.fitted.ensemble
            is_shared = ensemble.trees.value.shape[1] == 1 or len(ensemble.classes or ()) == 2
            laid_out = self._laid_out if is_shared else self._lay_out(own)
            latest = self._latest = own, self._finder(own, laid_out)
        return latest[1]

    def _rivals(self, own: int) -> list[Constraint]:
        """That the model predicts each of the other classes."""
        decisions = [] if own == ANY_CLASS else self._question.decisions
        return [decision for index, decision in enumerate(decisions) if index != own]

    def _lay_out(self, own: int) -> _LaidOut | None:
        """None if some row of the problem is no plain sum over cells, or if no input is left."""
        statement = self._question.opened
        resolver = Resolver(statement.space, statement.tolerances)
        formulas = [f for f in self._question.formulas(resolver) if not f.is_bound]
        parts = [part for formula in formulas for part in formula.flat_parts()]
        decisions = self._rivals(own)
        is_cellwise = all(isinstance(part, ModelOutput | Membership) for part in parts)
        if not is_cellwise or resolver.derived or not (decisions or own == ANY_CLASS):
            return None
        if len(decisions) > 1 and not len(resolver.tolerances.feature):
            decisions = [self._question.decisions[own]]  # Its leads are those of `_leads`, negated.
        task = statement._replace(constraints=[*statement.constraints, *decisions]).task(resolver)
        if task.problem is None or task.problem.rows.operations:
            return None
        return _LaidOut(task, Moves(self._question, task))

    def _finder(self, own: int, laid_out: _LaidOut | None) -> Nearest | RowByRow:
        question, rivals = self._question, self._rivals(own)
        shared = question.opened.constraints
        if laid_out is None:
            choices = [shared] if own == ANY_CLASS else [[*shared, rival] for rival in rivals]
            return RowByRow(question, choices, self._solver)
        task, moves = laid_out
        resolver = task.layout.resolver
        required = [r for constraint in shared for r in resolver.requirements(constraint)]
        tasks = [
            Task.of(
                task.layout,
                task.objective,
                (*shared, rival),
                required + _leads(resolver, rival, own),
            )
            for rival in rivals
        ]
        return Nearest(question, moves, [task] if own == ANY_CLASS else tasks, self._solver)


def _leads(resolver: Resolver, rival: Constraint, own: int) -> list[Requirement]:
    """What it takes for a rival class to displace the class `own`.

    It need only overtake that one. But under tolerances it must lead all classes, throughout.
    """
    leads = resolver.requirements(rival)
    if len(resolver.tolerances.feature):
        return leads
    return [lead for lead in leads if any(part.rival == own for part in lead.formula.outputs)]
