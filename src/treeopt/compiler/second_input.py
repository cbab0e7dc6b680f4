"""A second input in one problem, which differs from the first only in some features.

Each of those features gets a copy with the same values to choose from. Any expression can then be
read for the first input, or for the second, where the copies take their features' places.
"""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treeopt.adapters import Fitted
from treeopt.compiler.distance import Distance, DistanceTerm
from treeopt.compiler.domain import Limits
from treeopt.compiler.formulas import Formula, ModelOutput, Part, Requirement
from treeopt.compiler.layout import Layout
from treeopt.compiler.resolver import Resolver
from treeopt.compiler.source import Source
from treeopt.compiler.space import Space
from treeopt.compiler.tolerance import Tolerances
from treeopt.errors import InputError
from treeopt.expressions.constraints import Constraint
from treeopt.expressions.terms import Deviation, Input, Member, Nearness, Term


class TwoInputs:
    """Reads expressions for either input, and lays out a problem that holds both.

    Attributes
    ----------
    first, second : Resolver
    copies : dict
        The copy of each feature in which the inputs may differ: the given ones, and then those
        that follow from them.
    """

    def __init__(self, space: Space, limits: Limits, features: Sequence[int]) -> None:
        derived = Resolver(space).derived
        features = [*features, *_following(space, derived, features)]
        self.copies = copies = {index: len(space.features) + k for k, index in enumerate(features)}
        self._space = _SpaceWithCopies(space, features)
        self._limits = self._with_copies(limits)
        self.first = Resolver(space, Tolerances.none(self._space))
        for index in derived.keys() & copies.keys():
            self.first.derived[copies[index]] = derived[index].renamed(copies)
        self.first.relations += tuple(
            own._replace(dummies=tuple(copies.get(index, index) for index in own.dummies))
            for own in space.relations
            if copies.keys() & own.dummies
        )
        self.second = _SecondResolver(self.first, self._space, copies)

    def of_second(self, constraint: Constraint) -> list[Requirement]:
        """What it takes for the second input to meet a constraint that the first meets."""
        first, second = (own.requirements(constraint) for own in (self.first, self.second))
        return [new for old, new in zip(first, second, strict=True) if new != old]

    def layout(self, formulas: Sequence[Formula], requirements: Sequence[Requirement]) -> Layout:
        resolver = copy.copy(self.first)
        resolver.space = self._space
        rows = [r.formula for r in requirements if not r.formula.is_bound]
        bounds = [r.formula for r in requirements if r.formula.is_bound]
        return Layout(resolver, [*formulas, *rows], bounds, self._limits)

    def rows(self, x: np.ndarray) -> np.ndarray:
        """A point of the problem twice: with its features as in the first input, and the second."""
        rows = np.tile(x, (2, 1))
        rows[1, list(self.copies)] = x[list(self.copies.values())]
        return rows

    def _with_copies(self, limits: Limits) -> Limits:
        """The same limits on each copy as on its feature."""

        def keyed(given: Mapping[Any, Any]) -> dict[Any, Any]:
            found = ((self._space.find(key), value) for key, value in given.items())
            names = self._space.names
            return {**given, **{names[self.copies[i]]: v for i, v in found if i in self.copies}}

        return limits._replace(
            bounds=keyed(limits.bounds),
            fixed=keyed(limits.fixed),
            integer=tuple(keyed(dict.fromkeys(limits.integer))),
            allow_missing=tuple(keyed(dict.fromkeys(limits.allow_missing))),
            step=keyed(limits.step),
        )


def _following(space: Space, derived: Mapping[int, Formula], features: Sequence[int]) -> list[int]:
    """The other features that change with some, which must themselves be able to change."""
    following: list[int] = []
    for relation in space.relations:
        given = [index for index in (relation.feature, *relation.dummies) if index in features]
        if relation.feature is not None:
            is_free = not derived[relation.feature].features.isdisjoint([*features, *following])
            following += [relation.feature] * (is_free and not given)
        elif len(given) == 1 and len(relation.dummies) == 2 and relation.is_complete:
            is_free = True
            following += set(relation.dummies).difference(given)
        else:
            is_free = len(given) > 1 or not relation.is_complete
        if given and not is_free:
            raise InputError(
                f"Two inputs cannot differ only in {space.names[given[0]]!r}, since {relation}. "
                "Name the features that it is tied to, or pass derived={} to let it differ alone."
            )
    return following


@dataclass(frozen=True)
class _CopyName:
    name: Hashable

    def __repr__(self) -> str:
        return repr(self.name)  # A message about a copy is about its feature.


class _SpaceWithCopies(Space):
    """A space with copies of some features after its own. A copy shares its column of `data`."""

    def __init__(self, space: Space, features: Sequence[int]) -> None:
        vars(self).update(vars(space))
        self._own, self._origin = space, np.r_[: len(space.features), features].astype(np.intp)
        self.features, self._positions = list(space.features), dict(space._positions)
        for index in features:
            self._add(space.features[index]._replace(name=_CopyName(space.names[index])))
        self.names, self.extent = tuple(self._positions), space.extent[:, self._origin]

    def default_codes(self, index: int) -> np.ndarray:
        return self._own.default_codes(self._origin[index])

    def encode_values(self, index: int, values: Any) -> np.ndarray:
        return self._own.encode_values(self._origin[index], values)

    def has_dtype(self, kind: str) -> np.ndarray:
        return self._own.has_dtype(kind)[self._origin]

    def observed(self, features: np.ndarray, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        return self._own.observed(self._columns(features), rows)

    def in_order(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        return self._own.in_order(self._columns(np.array(feature)).item())

    def distinct_rows(self, features: np.ndarray) -> np.ndarray:
        return self._own.distinct_rows(self._columns(features))

    def summary(self, compute: Any, features: np.ndarray) -> np.ndarray:
        return self._own.summary(compute, self._columns(features))

    def typical(self, features: np.ndarray) -> np.ndarray:
        return self._own.typical(self._columns(features))

    def _columns(self, features: np.ndarray) -> np.ndarray:
        """A scenario's pins come after the copies, and are beyond the columns of `data`."""
        return np.append(self._origin, len(self._origin))[np.minimum(features, len(self._origin))]


class _SecondResolver(Resolver):
    """Reads the copies in place of their features. Whatever reads none is the first input's own."""

    def __init__(self, first: Resolver, space: Space, copies: dict[int, int]) -> None:
        vars(self).update(vars(first), space=space, _parts={}, _requirements={})
        self._first, self._copies = first, copies

    def copies_for(self, fitted: Fitted) -> dict[int, int]:
        columns = self.space.tree_columns(fitted)
        return {index: own for index, own in self._copies.items() if index in columns}

    def derived_copy(self, index: int, formula: Formula) -> int:
        return super().derived_copy(index, formula.renamed(self._copies))

    def _nearness(self, nearness: Nearness) -> Formula:
        (output,) = self._first._nearness(nearness).outputs
        source = Source(self.space, output.source.fitted, self._copies)
        return Formula({ModelOutput(source, 0): 1.0})

    def _resolve(self, term: Term) -> Part | Formula:
        if not isinstance(term, Input | Member | Deviation):
            return super()._resolve(term)
        part = self._first._part(term)
        if isinstance(part, Distance):
            rows = tuple(map(self._moved, part.rows))
            return part if rows == part.rows else replace(part, rows=rows)
        if isinstance(part, DistanceTerm):
            return self._moved(part)
        (moved,) = Formula({part: 1.0}).renamed(self._copies).parts
        return moved

    def _moved(self, term: DistanceTerm) -> DistanceTerm:
        moved = np.array([self._copies.get(i, i) for i in term.features.tolist()], np.intp)
        return term if (moved == term.features).all() else replace(term, features=moved)
