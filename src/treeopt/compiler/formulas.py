"""Expressions and constraints with their names resolved to features, and models to sources."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.distance import Distance, DistanceTerm, SquareGap
from treeopt.compiler.kinds import Kinds
from treeopt.compiler.source import Source
from treeopt.errors import InputError
from treeopt.expressions.constraints import Constraint
from treeopt.model.outputs import AnyOutput, Blend, Output, is_linear
from treeopt.problem import operations
from treeopt.problem.operations import CURVE, MAXIMUM, Curve

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Membership:
    """1 if a feature takes one of some encoded values, else 0; or the reverse.

    With a `relation`, the feature is compared with the one value instead.
    """

    feature: int
    values: tuple[float, ...]
    negated: bool
    relation: str = ""

    @property
    def opposite(self) -> "Membership":
        return replace(self, negated=not self.negated)

    def holds(self, x: np.ndarray) -> np.ndarray:
        if self.relation:
            return _COMPARISONS[self.relation](x, self.values[0]) != self.negated
        is_listed = np.isin(x, self.values) | (np.isnan(x) & np.isnan(self.values).any())
        return is_listed != self.negated


@dataclass(frozen=True)
class ModelOutput:
    """One output of a source or, with a `rival` class, its lead over that class."""

    source: Source
    index: int
    rival: int | None = None
    raw: bool = False  # the score before the link
    weights: tuple[float, ...] = ()  # with `raw`, this combination of the model's scores instead

    @property
    def score(self) -> "ModelOutput":
        return replace(self, raw=True)

    @property
    def is_linear(self) -> bool:
        return is_linear(self.definition)

    @property
    def is_blend(self) -> bool:
        return isinstance(self.definition, Blend)

    @property
    def has_threshold(self) -> bool:
        """Whether it is one of two classes that a threshold parts. Models differ on a tie there."""
        decision = self.source.fitted.ensemble.decision
        return decision is not None and not decision[:, :-1].any(axis=1).all()

    @cached_property
    def definition(self) -> AnyOutput:
        """How the output follows from the model's scores. A lead lacks its constant."""
        ensemble = self.source.fitted.ensemble
        if self.weights:
            return Output(np.array(self.weights))
        own = (
            ensemble.outputs[self.index]
            if self.rival is None
            else ensemble.lead(self.index, self.rival)
        )
        if not self.raw:
            return own
        if isinstance(own, Blend):
            raise InputError(
                "This model adds up members that each have a link, so it has no one score. Leave "
                "out raw=True, or ask for the score of one of its members."
            )
        return Output(
            own.weights if own.softmax is None else np.eye(len(ensemble.base))[own.softmax]
        )

    @property
    def plain(self) -> Output:
        """The definition of an output that is no blend."""
        assert isinstance(self.definition, Output)
        return self.definition


@dataclass(frozen=True, eq=False)
class CellValues:
    """A number for each cell of one feature."""

    feature: int
    values: np.ndarray


@dataclass(frozen=True)
class Compound:
    """An operation on formulas. They are held as their `key`, so that equal compounds are equal."""

    kind: str
    operands: tuple[tuple[tuple[tuple["Part", float], ...], float], ...]
    curve: Curve | None = None
    text: str = field(default="", compare=False)  # for an error

    @property
    def formulas(self) -> list["Formula"]:
        return [Formula(dict(parts), constant) for parts, constant in self.operands]


# An int is that feature's value.
Part = int | Membership | DistanceTerm | Distance | SquareGap | CellValues | ModelOutput | Compound


class Formula(NamedTuple):
    """A constant plus a weighted sum of parts."""

    parts: dict[Part, float]
    constant: float = 0.0

    def times(self, factor: float) -> "Formula":
        return Formula({part: c * factor for part, c in self.parts.items()}, self.constant * factor)

    @property
    def key(self) -> tuple[tuple[tuple[Part, float], ...], float]:
        return tuple(self.parts.items()), self.constant

    @property
    def outputs(self) -> dict[ModelOutput, float]:
        """The predictions in it, with their coefficients; 0 for one that is only in a compound."""
        found = (part for part in self._flat() if isinstance(part, ModelOutput))
        return {part: self.parts.get(part, 0.0) for part in found}

    @property
    def is_linear(self) -> bool:
        """Whether one row holds it without operations, as a sum or as one prediction's level."""
        return self.is_one_output or not any(
            isinstance(part, Compound | Distance)
            or (isinstance(part, ModelOutput) and not part.is_linear)
            for part in self.parts
        )

    @property
    def is_one_output(self) -> bool:
        """Whether it is a function of one sum of trees, or of one softmax."""
        first = next(iter(self.parts), None)
        return len(self.parts) == 1 and isinstance(first, ModelOutput) and not first.is_blend

    @property
    def is_bound(self) -> bool:
        """Whether `formula >= 0` says something about one feature's value or label alone."""
        if len(self.parts) == 1:
            return isinstance(next(iter(self.parts)), int | Membership)
        tested = {part.feature if isinstance(part, Membership) else -1 for part in self.parts}
        return len(tested) == 1 and -1 not in tested

    @property
    def root(self) -> float:
        """The value of its one part at which the formula is 0."""
        (coefficient,) = self.parts.values()
        root = -self.constant / coefficient
        if abs(coefficient) == 1 or root.is_integer():
            return root
        short = float(f"{root:.15g}")  # Undo the division's rounding: 0.1 * x <= 0.3 admits 3.
        return short if abs(short - root) <= 3 * math.ulp(root) else root

    def flat_parts(self) -> list[Part]:
        """The parts, with its operands' in place of each compound, and a distance as its rows."""
        return list(self._flat())

    def renamed(self, features: Mapping[int, int]) -> "Formula":
        """A formula of numbers and tests, with other features in place of some."""
        parts: dict[Part, float] = {}
        for part, coefficient in self.parts.items():
            if isinstance(part, Compound):
                part = replace(part, operands=tuple(f.renamed(features).key for f in part.formulas))
            elif isinstance(part, Membership):
                part = replace(part, feature=features.get(part.feature, part.feature))
            parts[features.get(part, part) if isinstance(part, int) else part] = coefficient
        return Formula(parts, self.constant)

    def expanded(self, derived: Mapping[int, "Formula"]) -> "Formula":
        """A formula of numbers and tests, with the formulas of derived numbers in their place."""
        addends = [Formula({}, self.constant)]
        for part, coefficient in self.parts.items():
            if isinstance(part, Compound):
                part = replace(part, operands=tuple(f.expanded(derived).key for f in part.formulas))
            own = derived.get(part) if isinstance(part, int) else None
            addends.append((own or Formula({part: 1.0})).times(coefficient))
        return summed(addends)

    @property
    def features(self) -> set[int]:
        """The features that it reads as numbers, or tests."""
        read = (part.feature if isinstance(part, Membership) else part for part in self._flat())
        return {part for part in read if isinstance(part, int)}

    def _flat(self) -> Iterator[Part]:
        for part in self.parts:
            if isinstance(part, Compound):
                for formula in part.formulas:
                    yield from formula._flat()
            else:
                yield from part.rows if isinstance(part, Distance) else (part,)


def summed(formulas: Iterable[Formula]) -> Formula:
    parts: dict[Part, float] = {}
    constant = 0.0
    for formula in formulas:
        constant += formula.constant
        for part, coefficient in formula.parts.items():
            parts[part] = parts.get(part, 0.0) + coefficient
    return Formula({part: c for part, c in parts.items() if c}, constant)


def compound(kind: str, *operands: Formula, curve: Curve | None = None, text: str = "") -> Formula:
    return Formula({Compound(kind, tuple(own.key for own in operands), curve, text): 1.0})


def applied(curve: Curve, operand: Formula, text: str = "") -> Formula:
    return compound(CURVE, operand, curve=curve, text=text)


def greatest(formulas: Sequence[Formula]) -> Formula:
    distinct = list({own.key: own for own in formulas}.values())
    return compound(MAXIMUM, *distinct) if len(distinct) > 1 else distinct[0]


def least(formulas: Sequence[Formula]) -> Formula:
    return greatest([own.times(-1.0) for own in formulas]).times(-1.0)


class Requirement(NamedTuple):
    """That a formula is at least 0: one side of a comparison, or one class's lead over another."""

    constraint: Constraint
    formula: Formula
    is_exact: bool = False  # the formula's sign is that of the user's comparison, rounding and all
    label: int | None = None  # for a lead, the class that the model itself must decide for
    is_strict: bool = False  # a value of 0 does not meet it
    is_negated: bool = False  # for a lead, the model must decide for any class but `label`
    options: tuple[tuple["Requirement", ...], ...] = ()  # if given, all of one of these must hold

    def choices(self) -> list["Requirement"]:
        """The requirements among its options, and among theirs."""
        return [r for option in self.options for own in option for r in (*own.choices(), own)]


class Evaluator:
    """Formulas at encoded inputs, with predictions by the models' own `predict`.

    `x` has the shape (features,) or (points, features), and values the shape () or (points,).
    """

    def __init__(self, x: np.ndarray, cell: Any = None) -> None:
        self.x, self.cell = x, cell
        self._outputs: dict[Source, np.ndarray] = {}
        self._decisions: dict[Source, np.ndarray] = {}
        self._compounds: dict[Compound, tuple[np.ndarray, np.ndarray]] = {}

    def lowest(self, formula: Formula) -> "Evaluator":
        """The evaluator at which a formula is lowest. Without tolerances there is only this one."""
        return self

    def value(self, formula: Formula) -> Any:
        return self.measure(formula)[0]

    def measure(self, formula: Formula) -> tuple[Any, Any]:
        """The formula's value, and the size of the largest number in that sum."""
        addends = np.empty((1 + len(formula.parts), *self.x.shape[:-1]))
        addends[0] = formula.constant
        for position, (part, coefficient) in enumerate(formula.parts.items(), 1):
            addends[position] = coefficient * self.part(part)
        size = np.abs(addends).max(axis=0)
        for part, coefficient in formula.parts.items():
            if isinstance(part, Compound):
                size = np.fmax(size, abs(coefficient) * self._compound(part)[1])
        # A running sum gives each point the same digits, alone or in a batch.
        return addends.cumsum(axis=0)[-1], size

    def _compound(self, part: Compound) -> tuple[np.ndarray, np.ndarray]:
        if part not in self._compounds:
            values, sizes = zip(*map(self.measure, part.formulas), strict=True)
            own = part.kind, part.curve, values
            self._compounds[part] = operations.apply(*own), operations.size(*own, sizes)
        return self._compounds[part]

    def part(self, part: Part) -> np.ndarray:
        if isinstance(part, int):
            return self.x[..., part]
        if isinstance(part, Compound):
            return self._compound(part)[0]
        if isinstance(part, Membership):
            return 1.0 * part.holds(self.x[..., part.feature])
        if isinstance(part, DistanceTerm):
            return part.differences(self.x).sum(axis=-1)
        if isinstance(part, Distance):
            return part.value(self.x)
        assert isinstance(part, ModelOutput)
        if part.raw or part.rival is not None:  # A model's own methods give neither.
            scores = part.source.fitted.ensemble.scores(part.source.encoded(np.atleast_2d(self.x)))
            return part.definition.evaluate(scores).reshape(self.x.shape[:-1])
        if part.source not in self._outputs:
            predicted = part.source.predict(np.atleast_2d(self.x))
            self._outputs[part.source] = predicted.reshape(*self.x.shape[:-1], -1)
        return self._outputs[part.source][..., part.index]

    def decision(self, source: Source) -> np.ndarray:
        """The index of the class that a classifier's own `predict` returns."""
        if source not in self._decisions:
            decided = source.fitted.decide(source.encoded(np.atleast_2d(self.x)))
            self._decisions[source] = decided.reshape(self.x.shape[:-1])
        return self._decisions[source]


def computed(formula: Formula, x: np.ndarray, kinds: Kinds) -> np.ndarray:
    """A derived feature at inputs of shape (points, features), in the precision of its parts."""
    dtype: Any = np.float32 if kinds.float32[list(formula.features)].all() else np.float64
    total = np.zeros(len(x), dtype)
    for part, coefficient in formula.parts.items():
        if isinstance(part, Compound):
            operands = [computed(own, x, kinds) for own in part.formulas]
            value = operations.apply(part.kind, part.curve, operands)
        else:
            value = Evaluator(x).part(part)
        # A third was written as a division, which rounds otherwise than a product does.
        value, divisor = value.astype(dtype), 1 / coefficient
        is_division = divisor.is_integer() and coefficient != round(coefficient, 6)
        total += value / dtype(divisor) if is_division else dtype(coefficient) * value
    return (total + dtype(formula.constant)).astype(np.float64)
