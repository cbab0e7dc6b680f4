"""Expressions and constraints with their names resolved to features, and models to sources."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treeopt.adapters import Fitted
from treeopt.compiler.distance import DistanceTerm, distance_term
from treeopt.compiler.near import fit_typicality
from treeopt.compiler.source import Source
from treeopt.compiler.space import Space
from treeopt.compiler.tolerance import Tolerances
from treeopt.compiler.values import by_index
from treeopt.errors import InputError
from treeopt.expressions.algebra import Comparison, Constraint, Decision, Expression, Near
from treeopt.expressions.terms import Deviation, Member, Nearness, Prediction, Product, Term, Total
from treeopt.model.ensemble import Output


@dataclass(frozen=True)
class Membership:
    """1 if a feature takes one of some encoded values, else 0; or the reverse."""

    feature: int
    values: tuple[float, ...]
    negated: bool

    def holds(self, x: np.ndarray) -> np.ndarray:
        is_listed = np.isin(x, self.values) | (np.isnan(x) & np.isnan(self.values).any())
        return is_listed != self.negated


@dataclass(frozen=True)
class ModelOutput:
    """One output of a source or, with a `rival` class, its lead over that class."""

    source: Source
    index: int
    rival: int | None = None

    @property
    def definition(self) -> Output:
        """How the output follows from the model's scores. A lead lacks its constant."""
        ensemble = self.source.fitted.ensemble
        if self.rival is None:
            return ensemble.outputs[self.index]
        assert ensemble.decision is not None
        return Output((ensemble.decision[self.index] - ensemble.decision[self.rival])[:-1])


Separable = int | Membership | DistanceTerm  # an int is that feature's value
Part = Separable | ModelOutput | tuple[Separable, ModelOutput]  # a tuple is a product


class Formula(NamedTuple):
    """A constant plus a weighted sum of parts."""

    parts: dict[Part, float]
    constant: float = 0.0

    def times(self, factor: float) -> "Formula":
        return Formula({part: c * factor for part, c in self.parts.items()}, self.constant * factor)

    @property
    def outputs(self) -> dict[ModelOutput, float]:
        return {part: c for part, c in self.parts.items() if isinstance(part, ModelOutput)}

    @property
    def is_one_output(self) -> bool:
        return len(self.parts) == 1 and isinstance(next(iter(self.parts)), ModelOutput)

    @property
    def is_bound(self) -> bool:
        """Whether `formula >= 0` says something about one feature's value or label alone."""
        return len(self.parts) == 1 and isinstance(next(iter(self.parts)), int | Membership)

    @property
    def root(self) -> float:
        """The value of its one part at which the formula is 0."""
        (coefficient,) = self.parts.values()
        root = -self.constant / coefficient
        if abs(coefficient) == 1 or root.is_integer():
            return root
        short = float(f"{root:.15g}")  # Undo the division's rounding: 0.1 * x <= 0.3 admits 3.
        return short if abs(short - root) <= 3 * math.ulp(root) else root

    def flat_parts(self) -> list[Separable | ModelOutput]:
        """The parts, with each product as its two factors."""
        return [p for part in self.parts for p in (part if isinstance(part, tuple) else (part,))]


class Requirement(NamedTuple):
    """That a formula is at least 0: one side of a comparison, or one class's lead over another."""

    constraint: Constraint
    formula: Formula
    is_exact: bool = False  # the formula's sign is that of the user's comparison, rounding and all
    label: int | None = None  # for a lead, the class that the model itself must decide for
    is_strict: bool = False  # a lead of 0 is known to lose


class Evaluator:
    """Formulas at encoded inputs, with predictions by the models' own `predict`.

    `x` has the shape (features,) or (points, features), and values the shape () or (points,).
    """

    def __init__(self, x: np.ndarray, cell: Any = None) -> None:
        self.x, self.cell = x, cell
        self._outputs: dict[Source, np.ndarray] = {}
        self._decisions: dict[Source, np.ndarray] = {}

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
        # A running sum gives each point the same digits, alone or in a batch.
        return addends.cumsum(axis=0)[-1], np.abs(addends).max(axis=0)

    def part(self, part: Part) -> np.ndarray:
        if isinstance(part, int):
            return self.x[..., part]
        if isinstance(part, tuple):
            return self.part(part[0]) * self.part(part[1])
        if isinstance(part, Membership):
            return 1.0 * part.holds(self.x[..., part.feature])
        if isinstance(part, DistanceTerm):
            x = self.x[..., part.features]
            gap = np.abs(x - part.origin)
            is_same = (gap == 0) | (np.isnan(x) & np.isnan(part.origin))
            cost = np.where((part.slope > 0) & (gap > 0), part.slope * gap, part.step)
            return np.where(is_same, 0.0, cost).sum(axis=-1)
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


class Resolver:
    """Turns expressions into formulas over a space, collecting the sources that they read."""

    def __init__(self, space: Space, tolerances: Tolerances | None = None) -> None:
        self.space, self.tolerances = space, tolerances or Tolerances.none(space)
        self.pins: list[tuple[int, float]] = []  # fixed copies of features; they come last
        self._sources: dict[Any, Source] = {}
        self._parts: dict[Term, Part] = {}
        self._requirements: dict[Constraint, list[Requirement]] = {}

    def formula(self, expression: Expression) -> Formula:
        parts: dict[Part, float] = {}
        for term, coefficient in expression.terms.items():
            part = self._part(term)
            parts[part] = parts.get(part, 0.0) + coefficient
        return Formula({part: c for part, c in parts.items() if c}, expression.constant)

    def requirements(self, constraint: Constraint) -> list[Requirement]:
        if constraint not in self._requirements:
            self._requirements[constraint] = self._require(constraint)
        return self._requirements[constraint]

    def predictions(self) -> list[tuple[Prediction, ModelOutput]]:
        """The predictions that have been resolved, in that order."""
        return [(t, self._part(t)) for t in self._parts if isinstance(t, Prediction)]

    def _require(self, constraint: Constraint) -> list[Requirement]:
        if isinstance(constraint, Near):
            return [Requirement(constraint, self._nearness(constraint.nearness), True)]
        if isinstance(constraint, Decision):
            return self._decision(constraint)
        assert isinstance(constraint, Comparison)
        signs = {">=": (1.0,), "<=": (-1.0,), "==": (1.0, -1.0)}[constraint.relation]
        formula = self._label_test(constraint)
        if formula is not None:
            return [Requirement(constraint, formula)]
        left, right = constraint.left, constraint.right
        formula = self.formula(left - right)
        # Moving numbers from side to side rounds, except in a plain `prediction >= number`.
        is_exact = formula.is_one_output and abs(sum(formula.parts.values())) == 1
        is_exact &= not (left.terms and left.constant) and not (right.terms and right.constant)
        return [Requirement(constraint, formula.times(sign), is_exact) for sign in signs]

    def source(self, model: Any, fixed: Sequence[tuple[Any, Any]] = ()) -> Source:
        fitted, tolerances = self.space.fitted(model), self.tolerances
        pinned = self.copies_for(fitted)
        for index, value in by_index(self.space, dict(fixed), "fixed").items():
            encoded = self.space.encode(index, value)
            pin = (index, np.nan if np.isnan(encoded) else encoded)  # one NaN, equal to itself
            if pin not in self.pins:
                self.pins.append(pin)
            pinned[index] = tolerances.first_copy + len(tolerances.feature) + self.pins.index(pin)
        key = (id(model), frozenset(pinned.items()))
        if key not in self._sources:
            self._sources[key] = Source(self.space, fitted, pinned)
        return self._sources[key]

    def copies_for(self, fitted: Fitted) -> dict[int, int]:
        """The copy of each of a model's features that has a tolerance."""
        feature, copies = self.tolerances.feature, self.tolerances.copies
        if not len(feature):
            return {}
        is_read = np.isin(feature, self.space.columns(fitted))
        return dict(zip(feature[is_read].tolist(), copies[is_read].tolist(), strict=True))

    def nearness_source(self, fitted: Fitted) -> Source:
        """`near` is about the chosen input, whatever its tolerances."""
        return Source(self.space, fitted, {})

    def _part(self, term: Term) -> Any:
        if term not in self._parts:
            self._parts[term] = self._resolve(term)
        return self._parts[term]

    def _resolve(self, term: Term) -> Part:
        space = self.space
        if isinstance(term, Product):
            return self._part(term.factor), self._part(term.prediction)
        if isinstance(term, Prediction):
            source = self.source(term.model, term.fixed)
            return ModelOutput(source, source.fitted.ensemble.output_index(term.output))
        if isinstance(term, Total):
            raise InputError(
                "total() is a sum over many rows, so it belongs in the `constraints` of "
                "treeopt.allocate(objective, rows). For one input, leave total() out."
            )
        if isinstance(term, Deviation):
            return distance_term(space, term)
        index = space.index(term.name)
        if isinstance(term, Member):
            return Membership(
                index, tuple(space.encode(index, v) for v in term.values), term.negated
            )
        if (labels := space.features[index].categories) is not None:
            name = space.names[index]
            raise InputError(
                f"Feature {name!r} is a category, so it has no arithmetic. Test it instead: "
                f"feature({name!r}).isin([{labels[0]!r}]) is 1 or 0."
            )
        return index

    def _label_test(self, comparison: Comparison) -> Formula | None:
        """`feature(name) == 2` on a category whose labels are numbers."""
        name = getattr(comparison.left, "name", None)
        if name is None or comparison.relation != "==" or comparison.right.terms:
            return None
        if self.space.features[self.space.index(name)].categories is None:
            return None
        return Formula({self._part(Member(name, (comparison.right.number,))): 1.0}, -1.0)

    def _decision(self, decision: Decision) -> list[Requirement]:
        term = decision.prediction
        ensemble = self.source(term.model, term.fixed).fitted.ensemble
        if ensemble.decision is None:
            raise InputError(
                f"predicts() needs a classifier, and this {type(term.model).__name__} is not one. "
                "Write a limit on treeopt.prediction(model) instead."
            )
        own = self._part(term)
        # A tie goes to the first class, except that boosters disagree on a score of exactly 0.
        # There both classes may try it, and the model's own decision settles the matter.
        is_boosted_pair = len(ensemble.decision) == 2 and own.definition.link is not None
        leads = []
        for rival, head_start in enumerate(
            ensemble.decision[own.index, -1] - ensemble.decision[:, -1]
        ):
            if rival != own.index:
                lead = Formula({ModelOutput(own.source, own.index, rival): 1.0}, float(head_start))
                is_strict = rival < own.index and not is_boosted_pair
                leads.append(Requirement(decision, lead, True, own.index, is_strict))
        return leads

    def _nearness(self, nearness: Nearness) -> Formula:
        if nearness not in self._sources:
            key = tuple(self.space.features)
            if key not in nearness.fits:
                nearness.fits[key] = fit_typicality(self.space, nearness.data, nearness.strictness)
            self._sources[nearness] = self.nearness_source(nearness.fits[key])
        return Formula({ModelOutput(self._sources[nearness], 0): 1.0})
