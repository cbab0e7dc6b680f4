"""Reading the rows, the target, and the changes that the user allows."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from treeopt.compiler.distance import DistanceTerm, read_distance
from treeopt.compiler.domain import Limits, build_domain
from treeopt.compiler.formulas import Evaluator, Formula
from treeopt.compiler.resolver import Resolver
from treeopt.compiler.space import Space
from treeopt.compiler.tolerance import read_tolerance
from treeopt.compiler.values import by_index
from treeopt.core.arguments import as_names, unwrapped
from treeopt.errors import InputError
from treeopt.expressions.algebra import Expression
from treeopt.expressions.constraints import Constraint
from treeopt.expressions.functions import as_constraints, distance, prediction, predicts
from treeopt.model.labels import listing
from treeopt.model.table import Table
from treeopt.solve.answers import meets
from treeopt.solve.task import Statement, read_statement

ANY_CLASS = -1  # in place of a row's class, when the target is the same for all rows


class Wishes(NamedTuple):
    """The arguments of `counterfactuals` that say how a row may change."""

    norm: Any
    weights: Mapping[Any, float] | None
    immutable: Any
    increase: Any
    decrease: Any


class Question:
    """What is asked of every row. Arrays have an entry for each feature of the space.

    Attributes
    ----------
    statement : Statement
        With the user's own limits, which hold for every value that changes.
    values : ndarray of shape (rows, features)
        The rows, encoded.
    is_given : bool ndarray
        False for a helper variable that the rows do not hold, which is chosen at no cost.
    direction : ndarray
        1 for a feature that may only rise, -1 for one that may only fall, and else 0.
    has_slack : bool
        Whether a feature may move further than it needs to at no cost, under the norm and weights.
    """

    def __init__(
        self, model: Any, table: Table, target: Any, wishes: Wishes, arguments: Mapping[str, Any]
    ) -> None:
        if arguments.get("output") is not None:
            raise InputError("counterfactuals takes no `output`. Name the class in `target`.")
        self.model, self.norm, self.wishes = model, _read_norm(wishes.norm), wishes
        target = unwrapped(target)
        is_label = isinstance(target, str) or not isinstance(
            target, Iterable | Constraint | Expression
        )
        required = as_constraints(arguments.get("constraints"))
        required += [] if is_label else _read_constraints(target)
        keys = None if table.is_positional else table.names
        arguments = {**arguments, "constraints": required, "held": (table, keys)}
        statement = read_statement(prediction(model), "min", **arguments)
        statement = statement._replace(limits=statement.limits._replace(held=()))  # All can change.
        space = self.space = statement.space
        self.fitted = space.fitted(model)
        self._seeks_other_class = target is None
        if is_label:
            self._check_label(target)
        if is_label and target is not None:
            required.append(predicts(model, target))

        self._read_rows(table)
        self.is_fixed = self._flags(statement.limits.fixed, "fixed")
        self.is_immutable = self._flags(wishes.immutable, "immutable")
        self._ranks: dict[int, np.ndarray] = {}  # of the labels of a category with a direction
        self.direction = self._read_directions()
        held = np.flatnonzero(self.is_fixed | self.is_immutable).tolist()
        tolerances = read_tolerance(space, arguments.get("tolerance"), held)
        self.statement = statement._replace(
            expression=Expression([]), constraints=required, tolerances=tolerances
        )
        self.domain = build_domain(space, statement.limits, tolerances, [])
        self.term = self._read_weights()
        self.has_slack = self.norm in (0, math.inf) or not self.term.step[self.is_given].all()

    @cached_property
    def classes(self) -> np.ndarray:
        """For each row, the index of the class that it must leave, or ANY_CLASS."""
        if not self._seeks_other_class:
            return np.full(len(self.values), ANY_CLASS)
        return self.fitted.decide(self.values[:, self.space.columns(self.fitted)])

    @cached_property
    def order(self) -> np.ndarray:
        """The order of solving. Rows of one class share a problem, and so should share batches."""
        return self.classes.argsort(kind="stable")

    def encoded(self, places: np.ndarray) -> np.ndarray:
        """The rows at some places in that order, with their classes as a last column."""
        rows = self.order[places]
        return np.column_stack((self.values[rows], self.classes[rows]))

    @cached_property
    def decisions(self) -> list[Constraint]:
        """For each class, that the model predicts it."""
        return [predicts(self.model, label) for label in self.fitted.ensemble.classes or ()]

    @cached_property
    def opened(self) -> Statement:
        """The statement with limits that also admit every row as it is, and with no steps."""
        space, domain, limits = self.space, self.domain, self.statement.limits
        count, is_number = len(space.features), domain.low < np.inf
        values = np.where(self.is_given, self.values, np.nan)
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        is_own = domain.feature < count
        np.fmin.at(low, domain.feature[is_own & is_number], domain.low[is_own & is_number])
        np.fmax.at(high, domain.feature[is_own & is_number], domain.high[is_own & is_number])
        is_beyond = (low < space.extent[0]) | (high > space.extent[1])
        is_beyond |= self._flags(limits.bounds, "bounds") | self.is_fixed
        bounds: dict[Any, Any] = {}
        for index, feature in enumerate(space.features):
            if feature.categories is not None:
                codes = np.union1d(domain.low[domain.feature == index], values[:, index])
                labels = {feature.categories[int(code)] for code in codes[codes < np.inf]}
                bounds[feature.name] = labels or set(feature.categories)
            elif is_beyond[index] and low[index] <= high[index]:
                bounds[feature.name] = low[index], high[index]
        is_missing = np.isnan(values).any(axis=0) & self.is_given
        is_missing[domain.feature[is_own & ~is_number]] = True
        missing = tuple(space.names[index] for index in np.flatnonzero(is_missing))
        limits = Limits(bounds, {}, (), missing, {}, 0.0, limits.tolerance)
        return self.statement._replace(space=_admitting(space, values), limits=limits)

    def formulas(self, resolver: Resolver | None = None) -> list[Formula]:
        """Those of the constraints that all rows share."""
        resolver = resolver or Resolver(self.space)
        return [r.formula for c in self.statement.constraints for r in resolver.requirements(c)]

    def has_target(self) -> np.ndarray:
        """The rows that are seen to need no change, even if their derived columns are rounded."""
        resolver = Resolver(self.space, self.statement.tolerances)
        required = [r for c in self.statement.constraints for r in resolver.requirements(c)]
        is_whole = self.is_given.all() and not (resolver.pins or len(resolver.tolerances.feature))
        if self._seeks_other_class or not is_whole:
            return np.zeros(len(self.values), bool)
        is_met, evaluator = np.ones(len(self.values), bool), Evaluator(self.values)
        for index, value in by_index(self.space, self.statement.limits.fixed, "fixed").items():
            is_met &= self.values[:, index] == self.space.encode(index, value)
        for requirement in required:
            is_met &= meets(evaluator, requirement, np.zeros(1))[1]
        return is_met

    def frozen(self, values: np.ndarray) -> np.ndarray:
        """Which values of some rows cannot change. A missing one can neither rise nor fall."""
        return self.is_immutable | (np.isnan(values) & (self.direction != 0))

    def label_moves(self) -> dict[int, np.ndarray]:
        """For each category with a direction, whether each code may become each other."""
        return {
            index: self.direction[index] * (ranks - ranks[:, None]) >= 0
            for index, ranks in self._ranks.items()
        }

    def _check_label(self, label: Hashable | None) -> None:
        ensemble = self.fitted.ensemble
        if ensemble.decision is None:
            raise InputError(
                f"This {type(self.model).__name__} predicts no single class, so `target` must be "
                "a constraint or a list of them, such as [treeopt.prediction(model) >= 50]."
            )
        if label is not None and label not in (ensemble.classes or ()):
            raise InputError(
                f"Unknown target {label!r}. The model's classes are "
                f"{listing(ensemble.classes or ())}."
            )

    def _read_rows(self, table: Table) -> None:
        space, held = self.space, set(table.names or ())
        self.is_given = np.array([name in held for name in space.names])
        self.is_given[: max(space.n_read, table.width * table.is_positional)] = True
        given = np.flatnonzero(self.is_given)
        self.positions = np.full(len(space.names), -1)
        self.positions[given] = table.locate([space.names[index] for index in given])
        numbers = space.read_values(table, given, self.positions[given]).dense()
        self.values = np.zeros((table.n_rows, len(space.names)))
        self.values[:, given] = space.encode_numbers(given, numbers)
        for row, index in np.argwhere(np.isinf(self.values))[:1].tolist():
            raise InputError(
                f"The row at position {row:,} of `rows` has an infinite value for "
                f"{space.names[index]!r}, from which there is no distance."
            )
        accepts_missing = np.array([feature.accepts_missing for feature in space.features])
        for row, index in np.argwhere(np.isnan(self.values) & ~accepts_missing)[:1].tolist():
            raise InputError(
                f"The row at position {row:,} of `rows` lacks a value for {space.names[index]!r}, "
                "which the model's predict does not accept. Fill it in, or leave the row out."
            )

    def _flags(self, keys: Any, what: str) -> np.ndarray:
        flags = np.zeros(len(self.space.names), bool)
        flags[[self.space.index(key, what) for key in as_names(keys)]] = True
        return flags

    def _read_directions(self) -> np.ndarray:
        rises = self._flags(self.wishes.increase, "increase")
        falls = self._flags(self.wishes.decrease, "decrease")
        roles = {"immutable": self.is_immutable, "increase": rises, "decrease": falls}
        for index in np.flatnonzero(self.is_immutable | rises | falls).tolist():
            feature = self.space.features[index]
            own = [f"`{role}`" for role, flags in roles.items() if flags[index]]
            own += ["`fixed`"] * bool(self.is_fixed[index])
            if len(own) > 1:
                raise InputError(f"{feature.name!r} is in both {own[0]} and {own[1]}. Keep one.")
            if not self.is_given[index]:
                raise InputError(f"{feature.name!r} is in {own[0]}, but `rows` lacks that column.")
            if feature.categories is not None and not self.is_immutable[index]:
                if (ranks := self.space.ranks(index)) is None:
                    raise InputError(
                        f"{feature.name!r} is in {own[0]}, but it is a category without an order. "
                        "Make that column of `data` an ordered pandas Categorical."
                    )
                self._ranks[index] = ranks
        return 1.0 * rises - falls

    def _read_weights(self) -> DistanceTerm:
        """The distance from any row with no missing value, with an entry for every feature."""
        features = self.space.features
        row = {feature.name: (feature.categories or (1.0,))[0] for feature in features}
        (deviation,) = distance(row, self.wishes.weights).terms
        term = read_distance(self.space, deviation)  # type: ignore[arg-type]
        assert isinstance(term, DistanceTerm)
        term.slope[~self.is_given] = term.step[~self.is_given] = 0.0
        return term


def _read_norm(norm: Any) -> float:
    is_number = isinstance(norm, Real) and not isinstance(norm, bool)
    if (is_number or isinstance(norm, str)) and norm in (0, 1, 2, math.inf, "inf"):
        return float(norm)
    raise InputError(f'`norm` must be 0, 1, 2 or "inf", not {norm!r:.60}.')


def _read_constraints(target: Any) -> Sequence[Constraint]:
    try:
        constraints = as_constraints(target)
    except InputError as error:
        raise InputError(
            f"`target` must be one class label for all rows, or constraints. {error}"
        ) from None
    if not constraints:
        raise InputError("`target` is empty. Pass a class label, or some constraints.")
    return constraints


def _admitting(space: Space, values: np.ndarray) -> Space:
    """The space, in which no column of `data` counts as whole numbers if a row has a fraction."""
    if space.table is None:
        return space
    table, values = space.table, np.nan_to_num(values[:, : space.width])
    is_whole, is_flag = (values % 1 == 0).all(axis=0), np.isin(values, (0, 1)).all(axis=0)
    integer, boolean = table.integer & is_whole, table.boolean & is_flag
    if (integer == table.integer).all() and (boolean == table.boolean).all():
        return space
    return space.with_table(table._replace(integer=integer, boolean=boolean))
