"""A model at two inputs that differ only in some features, and the tasks that compare them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from treeopt.compiler.formulas import Formula, Requirement
from treeopt.compiler.layout import Layout
from treeopt.compiler.second_input import TwoInputs
from treeopt.core.run import Run, Status
from treeopt.errors import InputError
from treeopt.explore.series import Series
from treeopt.explore.verification.result import Witness
from treeopt.expressions.functions import prediction
from treeopt.model.outputs import combinations
from treeopt.problem.graph import scaled
from treeopt.solve.answers import Answer
from treeopt.solve.objectives import Objective, as_objective
from treeopt.solve.prepared import PreparedTask
from treeopt.solve.task import Task, read_statement

NO_OBJECTIVE = Objective(Formula({}), 1.0, Formula({}))


class Pair:
    """Both inputs lie within the user's bounds and meet the user's constraints.

    Attributes
    ----------
    features : list of int
        Those that the user named.
    outputs : tuple of ModelOutput
        The prediction at the first input, and at the second.
    requirements : list of Requirement
        The constraints, for both inputs.
    of_second : list of Requirement
        Those of them that read a feature of the second input which the first does not share.
    """

    def __init__(
        self, series: Series, model: Any, features: Sequence[Any], argument: str, raw: bool
    ) -> None:
        """`argument` is the name under which the user gave the features."""
        self.series, arguments = series, dict(series.arguments)
        if arguments.get("tolerance") is not None:
            raise InputError(
                "`tolerance` does not apply when two inputs are compared, since every allowed "
                "input is covered already. To cover deviations beyond those, widen `bounds`."
            )
        self.expression = prediction(model, arguments.pop("output", None), raw=raw)
        self._statement = statement = read_statement(self.expression, **arguments)
        self.space = statement.space
        self.features = list(dict.fromkeys(self.space.index(key, argument) for key in features))
        self._check_can_differ(statement.limits.fixed)
        self.inputs = TwoInputs(self.space, statement.limits, self.features)
        resolvers = self.inputs.first, self.inputs.second
        self._formulas = [own.formula(self.expression) for own in resolvers]
        self.outputs = tuple(output for own in self._formulas for output in own.outputs)
        constraints = statement.constraints
        self.of_second = [r for own in constraints for r in self.inputs.of_second(own)]
        self.requirements = [r for own in constraints for r in resolvers[0].requirements(own)]
        self.requirements += self.of_second
        self._stated = tuple(self.requirements)  # without any that a question adds
        series.check_solver([*self._formulas, *(own.formula for own in self.requirements)])

    @cached_property
    def layout(self) -> Layout:
        return self.inputs.layout(self._formulas, self.requirements)

    def task(self, objective: Objective, requirements: Sequence[Requirement]) -> Task:
        task = Task.of(self.layout, objective, tuple(self._statement.constraints), requirements)
        if task.problem is None:
            self.fail(Status.INFEASIBLE)
        return task

    def rise(self, sign: float = 1.0) -> Objective:
        """By how much the prediction rises from the first input to the second, times `sign`."""
        low, high = self.outputs[:: int(sign)]
        return as_objective(self.layout, Formula({high: 1.0, low: -1.0}), 1.0)

    def leads(self, task: Task, sign: float = 1.0) -> Iterator[Task]:
        """The task with each of some sums of trees as its row 0, in which shared trees cancel.

        The greatest of them is at least the rise of the score, or for a softmax of the log odds.
        A blend rises only where one of them does.
        """
        assert task.problem is not None
        low, high = self.outputs[:: int(sign)]
        weigh = self.layout.score_weights
        sums = combinations(high.definition)
        rises = np.array([weigh(high.source, own) - weigh(low.source, own) for own in sums])
        if not high.is_blend and (chosen := high.plain.softmax) is not None:
            rises = rises[chosen] - np.delete(rises, chosen, axis=0)
        for weights in {own.tobytes(): own for own in rises}.values():
            rows = scaled(task.problem.rows, [0], 0.0)
            rows.weights[0] = weights
            yield replace(task, problem=task.problem._replace(rows=rows))

    def any_above(self, cutoff: float, is_enough: bool = True) -> Run:
        """The limits of a solve for any input that beats the cutoff, or else for the best."""
        run = self.series.next_run()
        return replace(run, gap=0.0, absolute_gap=0.0, cutoff=cutoff, first_feasible=is_enough)

    @property
    def is_softmax(self) -> bool:
        return not self.outputs[0].is_blend and self.outputs[0].plain.softmax is not None

    def change(self, answer: Answer) -> float:
        """By how much the model's own prediction is higher at an answer's second input."""
        assert answer.evaluator is not None
        first, second = (answer.evaluator.part(output)[0] for output in self.outputs)
        return float(second - first)

    def check_feasible(self) -> None:
        """Raise if the constraints leave no input, as anything would hold of none."""
        if self._stated:
            prepared = self.series.prepare(self.task(NO_OBJECTIVE, self._stated))
            if prepared.solve(self.any_above(-math.inf)).status == Status.INFEASIBLE:
                self.fail(Status.INFEASIBLE)

    def fail(self, status: Status) -> None:
        """Raise the error that `optimize` has for one input, where there is none."""
        self.series.fail(PreparedTask(self._statement.task(), self.series.solver), status)

    def witness(self, answer: Answer) -> Witness | None:
        """An answer's two inputs, with what the model itself predicts there."""
        if answer.point is None or answer.evaluator is None:
            return None
        predictions = [float(answer.evaluator.part(output)[0]) for output in self.outputs]
        source, x = self.outputs[0].source, self.inputs.rows(answer.point.x)
        rows = source.fitted.to_input(source.encoded(x))
        features, kinds = self.space.features, self.layout.kinds
        return Witness(features, kinds, x, rows, predictions, list(self.inputs.copies))

    def _check_can_differ(self, fixed: Mapping[Any, Any]) -> None:
        held, read = set(map(self.space.find, fixed)), self.space.columns(self.space.models[0][1])
        for index in self.features:
            name = self.space.names[index]
            if index not in read:
                raise InputError(f"The model does not read {name!r}, so that has no effect on it.")
            if index in held:
                raise InputError(
                    f"The two inputs are to differ in {name!r}, but it is `fixed`. Leave it out "
                    "there, or list the values to compare in `bounds`."
                )
