"""From expressions and constraints to formulas and requirements."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from treeopt.adapters import Fitted
from treeopt.compiler import curves
from treeopt.compiler.distance import read_distance
from treeopt.compiler.formulas import (
    Evaluator,
    Formula,
    Membership,
    ModelOutput,
    Part,
    Requirement,
    applied,
    compound,
    greatest,
    least,
    summed,
)
from treeopt.compiler.logic import any_of, conjuncts, opposite
from treeopt.compiler.near import fit_typicality
from treeopt.compiler.relations import Relation
from treeopt.compiler.source import Source
from treeopt.compiler.space import Space
from treeopt.compiler.tolerance import Tolerances
from treeopt.compiler.values import by_index
from treeopt.errors import InputError
from treeopt.expressions.algebra import Expression
from treeopt.expressions.constraints import (
    AllOf,
    AnyOf,
    Comparison,
    Constraint,
    Decision,
    Near,
    Negation,
)
from treeopt.expressions.terms import (
    Deviation,
    Function,
    Input,
    Member,
    Nearness,
    Prediction,
    Term,
    Total,
)
from treeopt.problem.operations import PRODUCT, QUOTIENT


class Resolver:
    """Turns expressions into formulas over a space, collecting the sources that they read."""

    def __init__(self, space: Space, tolerances: Tolerances | None = None) -> None:
        self.space, self.tolerances = space, tolerances or Tolerances.none(space)
        self.pins: list[tuple[int, Any]] = []  # copies that come last: fixed, or derived
        self._sources: dict[Any, Source] = {}
        self._parts: dict[Term, Part | Formula] = {}
        self._requirements: dict[Constraint, list[Requirement]] = {}
        self.derived: dict[int, Formula] = {}  # by feature or copy, of features that are not
        self._relate(space.relations)
        copies = dict(
            zip(self.tolerances.feature.tolist(), self.tolerances.copies.tolist(), strict=True)
        )
        for index in self.tolerances.derived:
            self.derived[copies[index]] = self.derived[index].renamed(copies)

    def _relate(self, relations: Sequence[Relation]) -> None:
        self.relations = tuple(relations)
        for _, feature, expression, *_ in relations:
            if feature is not None and expression is not None:
                self.derived[feature] = self.formula(expression)

    def formula(self, expression: Expression) -> Formula:
        """A derived feature is replaced by what it is derived from."""
        parts: dict[Part, float] = {}
        more = []
        for term, coefficient in expression.terms.items():
            part = self._part(term)
            part = self.derived.get(part, part) if isinstance(part, int) else part
            if isinstance(part, Formula):
                more.append(part.times(coefficient))
            else:
                parts[part] = parts.get(part, 0.0) + coefficient
        return summed([Formula(parts, expression.constant), *more])

    def requirements(self, constraint: Constraint) -> list[Requirement]:
        if constraint not in self._requirements:
            self._requirements[constraint] = self._require(constraint)
        return self._requirements[constraint]

    def predictions(self) -> list[tuple[Prediction, ModelOutput]]:
        """The predictions that have been resolved, in that order."""
        return [(t, self._part(t)) for t in self._parts if isinstance(t, Prediction)]

    def _require(self, constraint: Constraint) -> list[Requirement]:
        return [own._replace(constraint=constraint) for own in self._logic(constraint, False)]

    def _logic(self, constraint: Constraint, is_negated: bool) -> list[Requirement]:
        if isinstance(constraint, Negation):
            return self._logic(constraint.part, not is_negated)
        if isinstance(constraint, AnyOf | AllOf):
            options = [self._logic(part, is_negated) for part in constraint.parts]
            if isinstance(constraint, AllOf) != is_negated:
                return [own for option in options for own in option]
        elif is_negated:
            options = [[opposite(self.space, own)] for own in self._plain(constraint)]
        else:
            return self._plain(constraint)
        never = [Requirement(constraint, Formula({}, -1.0))]
        return any_of(self.space, constraint, options or [never])

    def _plain(self, constraint: Constraint) -> list[Requirement]:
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
        excess = left - right
        formula = self.formula(excess)
        if len(terms := excess.terms) == 1 and isinstance(part := self._part(*terms), int):
            # A limit on a derived feature is a bound like any other.
            formula = summed([Formula({part: sum(terms.values())}, excess.constant)])
        # Moving numbers from side to side rounds, except in a plain `prediction >= number`.
        is_exact = len(formula.parts) == 1 and abs(sum(formula.outputs.values())) == 1
        is_exact &= not (left.terms and left.constant) and not (right.terms and right.constant)
        sides = (own for sign in signs for own in conjuncts(formula.times(sign)))
        return [Requirement(constraint, side, is_exact) for side in sides]

    def source(self, model: Any, fixed: Sequence[tuple[Any, Any]] = ()) -> Source:
        fitted, tolerances = self.space.fitted(model), self.tolerances
        pinned = self.copies_for(fitted)
        for index, value in by_index(self.space, dict(fixed), "fixed").items():
            if isinstance(value, Expression) and value.terms:
                pinned[index] = self.derived_copy(index, self._scenario(index, value))
                continue
            value = value.number if isinstance(value, Expression) else value
            encoded = self.space.encode(index, value)
            pin = (index, np.nan if np.isnan(encoded) else encoded)  # one NaN, equal to itself
            if pin not in self.pins:
                self.pins.append(pin)
            pinned[index] = tolerances.first_copy + len(tolerances.feature) + self.pins.index(pin)
        self._derive_anew(fitted, pinned)
        key = (id(model), frozenset(pinned.items()))
        if key not in self._sources:
            self._sources[key] = Source(self.space, fitted, pinned)
        return self._sources[key]

    def with_relations(self, relations: Sequence[Relation]) -> "Resolver":
        """The same terms, in a problem where only some of the relations hold."""
        other = copy.copy(self)
        kept = {own.feature for own in relations}
        dropped = {
            index for _, index, *_ in self.relations if index is not None and index not in kept
        }
        # Such a feature no longer deviates with its parts, so its copy just equals it.
        tolerances = self.tolerances
        following = tuple(index for index in tolerances.derived if index not in dropped)
        other.tolerances = tolerances._replace(derived=following)
        dropped |= {*tolerances.copies[np.isin(tolerances.feature, [*dropped])].tolist()}
        other.derived = {index: own for index, own in self.derived.items() if index not in dropped}
        if dropped:  # Their formulas stand in for them in whatever has been resolved.
            other._parts = {t: own for t, own in self._parts.items() if not isinstance(t, Function)}
            other._requirements = {}
        other._relate(relations)
        return other

    def _scenario(self, index: int, expression: Expression) -> Formula:
        """What one prediction reads in place of a feature."""
        name = self.space.names[index]
        if self.space.features[index].categories is not None:
            raise InputError(f"{name!r} is a category. Fix it at a label, not at {expression}.")
        if not all(isinstance(term, Input | Member) for term in expression.leaves()):
            raise InputError(
                f"A prediction can fix {name!r} at an expression of features alone, as in "
                f"treeopt.feature({name!r}) + 10, but not at {expression}."
            )
        formula = self.formula(expression)
        if deviating := formula.features.intersection(self.tolerances.feature.tolist()):
            raise InputError(
                f"A prediction cannot fix {name!r} at {expression}, since "
                f"{self.space.names[min(deviating)]!r} has a `tolerance`. Give the other features "
                "theirs by name, or fix it at a number."
            )
        return formula

    def completed(self, x: np.ndarray) -> np.ndarray:
        """One input of the space's features, followed by its pins. There must be no tolerances."""
        x = np.r_[x, [np.nan if isinstance(own, tuple) else own for _, own in self.pins]]
        for index, formula in self.derived.items():
            if index >= len(self.space.features):
                x[index] = Evaluator(x).value(formula)
        return x

    def _derive_anew(self, fitted: Fitted, pinned: dict[int, int]) -> None:
        """Give a model its own copy of each derived feature whose parts a scenario changes."""
        first_pin = self.tolerances.first_copy + len(self.tolerances.feature)
        if not (scenario := [index for index, own in pinned.items() if own >= first_pin]):
            return
        for index in set(self.space.tree_columns(fitted).tolist()) & self.derived.keys():
            formula = self.derived[index]
            if formula.features.intersection(scenario) and index not in scenario:
                if formula.features & {*self.tolerances.feature.tolist()} - set(scenario):
                    raise InputError(
                        f"{self.space.names[index]!r} is derived from a feature that this "
                        "prediction fixes, and from one with a `tolerance`. Fix it there too."
                    )
                pinned[index] = self.derived_copy(
                    index, formula.renamed(pinned).expanded(self.derived)
                )

    def derived_copy(self, index: int, formula: Formula) -> int:
        """A copy of a feature that takes the value of a formula of the other features."""
        if (pin := (index, formula.key)) not in self.pins:
            self.pins.append(pin)
        own = self.tolerances.first_copy + len(self.tolerances.feature) + self.pins.index(pin)
        self.derived[own] = formula
        return own

    def copies_for(self, fitted: Fitted) -> dict[int, int]:
        """The copy of each of a model's features that has a tolerance."""
        feature, copies = self.tolerances.feature, self.tolerances.copies
        if not len(feature):
            return {}
        is_read = np.isin(feature, self.space.tree_columns(fitted))
        return dict(zip(feature[is_read].tolist(), copies[is_read].tolist(), strict=True))

    def nearness_source(self, fitted: Fitted) -> Source:
        """`near` is about the chosen input, whatever its tolerances."""
        return Source(self.space, fitted, {})

    def _part(self, term: Term) -> Any:
        if term not in self._parts:
            self._parts[term] = self._resolve(term)
        return self._parts[term]

    def _resolve(self, term: Term) -> Part | Formula:
        space = self.space
        if isinstance(term, Function):
            return self._function(term)
        if isinstance(term, Prediction):
            source = self.source(term.model, term.fixed)
            output = ModelOutput(source, source.fitted.ensemble.output_index(term.output))
            return output.score if term.raw and not output.is_linear else output
        if isinstance(term, Total):
            raise InputError(
                "total() is a sum over many rows, so it belongs in the `constraints` of "
                "treeopt.allocate(objective, rows). For one input, leave total() out."
            )
        if isinstance(term, Deviation):
            return read_distance(space, term)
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

    def _function(self, term: Function) -> Formula:
        operands, name = [self.formula(own) for own in term.operands], term.name
        first, last = operands[0], operands[-1]
        if name in ("minimum", "maximum", "abs"):
            operands += [first.times(-1.0)] * (name == "abs")
            return (least if name == "minimum" else greatest)(operands)
        if name == "*" and not (first.parts and last.parts):  # as when a coefficient is 0
            return summed(
                [first.times(last.constant) if first.parts else last.times(first.constant)]
            )
        if name == "*" and first.key != last.key:
            return compound(PRODUCT, first, last)
        if name == "/":
            return compound(QUOTIENT, first, last, text=str(term))
        if name in ("*", "**"):
            return applied(curves.power(2.0 if name == "*" else last.constant), first, str(term))
        return applied(curves.NAMED[name], first, str(term))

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
        # A tie goes to the first class, except at a threshold, on which classifiers disagree.
        # There both classes may try it, and the model's own decision settles the matter.
        leads = []
        for rival, head_start in enumerate(
            ensemble.decision[own.index, -1] - ensemble.decision[:, -1]
        ):
            if rival != own.index:
                lead = Formula({ModelOutput(own.source, own.index, rival): 1.0}, float(head_start))
                is_strict = rival < own.index and not own.has_threshold
                leads.append(Requirement(decision, lead, True, own.index, is_strict))
        return leads

    def _nearness(self, nearness: Nearness) -> Formula:
        if nearness not in self._sources:
            key = tuple(self.space.features)
            if key not in nearness.fits:
                nearness.fits[key] = fit_typicality(self.space, nearness.data, nearness.strictness)
            self._sources[nearness] = self.nearness_source(nearness.fits[key])
        return Formula({ModelOutput(self._sources[nearness], 0): 1.0})
