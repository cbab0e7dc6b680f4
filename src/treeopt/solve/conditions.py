"""The constraints and predictions that a result reports, and their values at its input."""

import math
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from treeopt.compiler.distance import Distance, DistanceTerm
from treeopt.compiler.formulas import (
    Compound,
    Evaluator,
    Formula,
    Membership,
    ModelOutput,
    Part,
    Requirement,
)
from treeopt.compiler.layout import Layout
from treeopt.compiler.resolver import Resolver
from treeopt.compiler.source import Source
from treeopt.core.tolerances import (
    ANSWER_FEASIBILITY,
    FLOAT32_ROUNDING,
    LINK_ROUNDING,
    NONLINEAR_TIE,
    SUM_ROUNDING,
)
from treeopt.errors import TreeoptError
from treeopt.expressions.constraints import Comparison, Constraint, Decision, Near
from treeopt.expressions.terms import ModelNames, distinct
from treeopt.model.outputs import Blend


class Condition(Constraint):
    """A constraint as resolved. Unlike the user's own, it keeps no row or table alive."""

    def __init__(self, constraint: Constraint, resolver: Resolver, models: ModelNames) -> None:
        self.name, self.is_near = constraint.name, isinstance(constraint, Near)
        # A classifier of one class requires nothing.
        given = resolver.requirements(constraint) or [Requirement(self, Formula({}, 1.0))]
        self.requirements = [_restated(requirement, self) for requirement in given]
        formula = given[0].formula
        self._text = partial(constraint.describe, models)  # Most results are never printed.
        if self.is_near or any(DistanceTerm in map(type, r.formula.flat_parts()) for r in given):
            self._text = partial(str, self._text())
        # A test of labels is met or not, so its slack says nothing.
        self.is_test = all(_is_test(own.formula) for own in given)
        self.is_logical = not isinstance(constraint, Comparison | Decision | Near)
        self.is_test |= self.is_logical
        self.relation, self.sides = ">=", (formula, Formula({}))
        if isinstance(constraint, Comparison):
            self.relation = constraint.relation
            if self.is_test and hasattr(constraint.left, "name"):  # as in feature("kind") == 2
                self.sides = Formula(formula.parts), Formula({}, 1.0)
            else:
                self.sides = resolver.formula(constraint.left), resolver.formula(constraint.right)

    @property
    def has_worst_case(self) -> bool:
        """Whether errors in the inputs, and so tolerances, act on it."""
        return any(own.formula.outputs for own in self.requirements) and not self.is_near

    def describe(self, models: ModelNames) -> str:
        return self._text()


def _is_test(formula: Formula) -> bool:
    return formula.is_bound and isinstance(next(iter(formula.parts)), Membership)


def _restated(requirement: Requirement, condition: Condition) -> Requirement:
    options = (tuple(_restated(own, condition) for own in some) for some in requirement.options)
    return requirement._replace(constraint=condition, options=tuple(options))


def labels(conditions: list[Condition]) -> list[Hashable]:
    """Each one's name, or else its text. No two print the same."""
    given = [
        str(condition) if condition.name is None else condition.name for condition in conditions
    ]
    texts = distinct([str(label) for label in given])
    return [label if str(label) == text else text for label, text in zip(given, texts, strict=True)]


def named_predictions(resolver: Resolver, models: ModelNames) -> dict[str, ModelOutput]:
    """A problem's predictions, each once and under a name of its own."""
    names: dict[ModelOutput, str] = {}
    for term, output in resolver.predictions():
        if term.name or output not in names:
            names[output] = term.name or term.arguments(models)
    return dict(zip(distinct(list(names.values())), names, strict=True))


class AsRead(Evaluator):
    """Predictions by the trees as treeopt read them, which is quick and calls no model."""

    def __init__(self, x: np.ndarray, seen: np.ndarray | None = None) -> None:
        """The trees read `seen` in place of `x`, if it is given."""
        super().__init__(x)
        self._seen, self._scores = x if seen is None else seen, dict[Source, np.ndarray]()

    def scores(self, source: Source) -> np.ndarray:
        if source not in self._scores:
            self._scores[source] = source.fitted.ensemble.scores(source.encoded(self._seen))
        return self._scores[source]

    def part(self, part: Part) -> np.ndarray:
        if isinstance(part, ModelOutput):
            return part.definition.evaluate(self.scores(part.source))
        return super().part(part)


class Recorded(Evaluator):
    """An answer's evaluator without its problem, but with the predictions that checked it."""

    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__(evaluator.x)
        self._outputs = evaluator._outputs

    def part(self, part: Part) -> np.ndarray:
        if isinstance(part, ModelOutput) and part.source not in self._outputs:
            self._outputs[part.source] = _as_solved(part.source, self.x)
        return super().part(part)


def _as_solved(source: Source, x: np.ndarray) -> np.ndarray:
    """The model's own outputs; those of its trees as read, if it has been fitted anew since."""
    read = source.fitted.ensemble.predict_encoded(source.encoded(x))
    try:
        own = source.predict(x)
    except TreeoptError:
        return read
    spare = source.fitted.rounding + 16 * LINK_ROUNDING * np.abs(read)
    return own if own.shape == read.shape and (np.abs(own - read) <= spare).all() else read


class Reading(NamedTuple):
    """How a constraint stands at an input; under tolerances, in its own worst case."""

    value: float
    relation: str
    limit: float
    slack: float
    is_active: bool  # it has no slack


def reading(condition: Condition, cases: list[Recorded], inputs: np.ndarray) -> Reading:
    """`cases` has the evaluator at which each of the condition's requirements is lowest.

    `inputs` is from `input_rounding`.
    """
    if condition.is_logical:
        return Reading(1.0, ">=", 1.0, 0.0, False)
    pairs = list(zip(condition.requirements, cases, strict=True))
    if pairs[0][0].label is not None:
        requirement, case = min(pairs, key=lambda p: AsRead(p[1].x).value(p[0].formula)[0])
        value, limit = _probabilities(requirement, case)
        return Reading(value, ">=", limit, max(value - limit, 0.0), value <= limit)
    requirement, case = min(pairs, key=lambda pair: pair[1].value(pair[0].formula)[0])
    value, limit = (float(case.value(side)[0]) + 0.0 for side in condition.sides)
    slack, size = (float(number[0]) for number in case.measure(requirement.formula))
    if slack <= rounding(requirement.formula, size, inputs) * (not requirement.is_exact):
        slack = 0.0
    return Reading(value, condition.relation, limit, slack, not (slack or condition.is_test))


def input_rounding(layout: Layout, x: np.ndarray) -> np.ndarray:
    """How far rounding may have left each number of an answer from where it is meant to be."""
    cells, size = layout.cells, np.abs(np.nan_to_num(x))
    width = np.fmax.reduceat(cells.high, cells.start[:-1]) - cells.low[cells.start[:-1]]
    single = FLOAT32_ROUNDING * size * layout.kinds.float32
    return 10 * ANSWER_FEASIBILITY * np.fmin(size, width) + single


def rounding(formula: Formula, size: float, inputs: np.ndarray) -> float:
    """Within this, a formula's values count as equal. `size` is that of its largest addend."""
    total = 16 * SUM_ROUNDING * size
    for part, coefficient in formula.parts.items():
        if isinstance(part, int):
            total += abs(coefficient) * inputs[part]
        elif isinstance(part, DistanceTerm):
            total += abs(coefficient) * (part.slope @ inputs[part.features])
        elif isinstance(part, Compound | Distance):
            total += 10 * NONLINEAR_TIE * size
    return float(total)


def _probabilities(requirement: Requirement, case: Recorded) -> tuple[float, float]:
    """The probability of the class that must lead, and the one at which it would lose its lead."""
    (lead,) = requirement.formula.outputs
    assert lead.rival is not None
    source, ensemble = lead.source, lead.source.fitted.ensemble
    own, rival = (float(case.part(ModelOutput(source, k))[0]) for k in (lead.index, lead.rival))
    if len(ensemble.outputs) > 2:
        return own, rival
    # A binary classifier may have a threshold of its own, so go to where the scores tie.
    trees, output = AsRead(case.x), ensemble.outputs[lead.index]
    ahead = trees.value(requirement.formula)[0]
    if isinstance(output, Blend):  # The lead is then the sum of its members, less the threshold.
        tie = output.linked(output._replace(link=None).evaluate(trees.scores(source)) - ahead)[0]
    else:
        weights = lead.plain.weights
        tie = output.evaluate(trees.scores(source) - ahead * weights / (weights @ weights))[0]
    return own, 0.5 if math.isclose(tie, 0.5) else float(tie)
