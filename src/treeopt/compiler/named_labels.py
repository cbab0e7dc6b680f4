"""The labels that the user names outside `data`, of which a model may never have seen some."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from treeopt.adapters import NOT_STORED, Fitted
from treeopt.compiler.domain import Limits
from treeopt.compiler.space import Space
from treeopt.expressions.constraints import Comparison, Constraint
from treeopt.expressions.terms import Deviation, Member, Prediction, Term
from treeopt.model.feature import Feature
from treeopt.model.labels import is_blurred, is_number, python_labels, respelled, sorted_labels
from treeopt.model.ranges import Categories, is_missing
from treeopt.model.table import Table

# A table of values that will be fixed later, and its columns' features unless they go by position.
HeldTable = tuple[Table, Sequence[Hashable] | None]

_Named = Iterator[tuple[Any, Any]]  # features as the user keys them, each with some values


class NamedLabels:
    """The values in a problem's arguments. They are gathered only for categorical features."""

    def __init__(
        self,
        terms: Sequence[Term],
        constraints: Sequence[Constraint],
        limits: Limits,
        held: HeldTable | None,
    ) -> None:
        self._terms, self._constraints = terms, constraints
        self._limits, self._held = limits, held

    def lacking(self, model: Any, fitted: Fitted) -> dict[int, tuple[Hashable, ...]]:
        """By a model's column, the named labels that it lacks and that are no plain mistakes."""
        space = Space([(model, fitted)])
        declared = _by_feature(space, self._declared(space))
        named = _by_feature(space, [*self._in_expressions(space), *self._in_scenarios()])
        lacking = {}
        for index in declared.keys() | named.keys():
            feature = space.features[index]
            labels = declared.get(index, set()) | named.get(index, set())
            if feature.categories != NOT_STORED:
                lacking[index] = _unseen(feature, labels)
            elif index in declared:  # otherwise, nothing says which labels there are to choose
                lacking[index] = sorted_labels(labels)
        return {index: labels for index, labels in lacking.items() if labels}

    def of_helper(self, name: Hashable) -> tuple[Hashable, ...] | None:
        """The labels of a feature that only expressions read; None if it is a number."""
        bound = self._limits.bounds.get(name)
        given = [*(bound if isinstance(bound, Set) else ()), self._limits.fixed.get(name)]
        given += bound.values if isinstance(bound, Categories) else ()
        table, keys = self._held or (None, None)
        if table is not None and keys is not None and name in keys[: table.width]:
            position = keys.index(name)
            given += table.labels(position) if table.holds_labels(position) else ()
        labels = sorted_labels(_labels(given))
        if not any(isinstance(label, str) for label in labels):
            return None
        tests = (t for t in self._terms if isinstance(t, Member) and t.name == name)
        tested = _labels([value for test in tests for value in test.values])
        return labels + _unseen(Feature(name, labels), tested)

    def offered(self, space: Space) -> dict[int, set[Hashable]]:
        """By feature, the labels that an expression names, and so may be wanted in the answer."""
        has_unseen = any(feature.unseen for feature in space.features)
        return _by_feature(space, self._in_expressions(space)) if has_unseen else {}

    def _declared(self, space: Space) -> _Named:
        for key, bound in (*self._limits.bounds.items(), *self._limits.tolerance.items()):
            yield key, bound.values if isinstance(bound, Categories) else bound
        yield from ((key, [value]) for key, value in self._limits.fixed.items())
        if self._held is not None:
            yield from _in_table(space, *self._held)

    def _in_scenarios(self) -> _Named:
        for term in self._terms:
            if isinstance(term, Prediction):
                yield from ((key, [value]) for key, value in term.fixed)

    def _in_expressions(self, space: Space) -> _Named:
        for term in self._terms:
            if isinstance(term, Member):
                yield term.name, term.values
            elif isinstance(term, Deviation) and isinstance(term.row, Mapping):
                yield from ((key, [value]) for key, value in term.row.items())
            elif isinstance(term, Deviation):
                row = Table(term.row, "row")
                yield from _in_table(space, row, None if row.is_positional else row.names)
        for test in (own for constraint in self._constraints for own in constraint.members()):
            if isinstance(test, Comparison) and test.relation == "==" and not test.right.terms:
                yield getattr(test.left, "name", None), [test.right.constant]


def _in_table(space: Space, table: Table, keys: Sequence[Hashable] | None) -> _Named:
    for position, key in enumerate(range(table.width) if keys is None else keys):
        if _categorical(space, key) is not None:
            yield key, table.distinct(position)


def _categorical(space: Space, key: Any) -> int | None:
    index = space.find(key)
    return None if index is None or space.features[index].categories is None else index


def _by_feature(space: Space, named: Iterable[tuple[Any, Any]]) -> dict[int, set[Hashable]]:
    """The labels named for each categorical feature. What is malformed is refused elsewhere."""
    labels: dict[int, set[Hashable]] = {}
    for key, values in named:
        index = _categorical(space, key)
        if index is not None and isinstance(values, Collection) and not isinstance(values, str):
            labels.setdefault(index, set()).update(_labels(values))
    return labels


def _labels(values: Collection[Any]) -> set[Hashable]:
    return {x for x in python_labels(values) if isinstance(x, Hashable) and not is_missing(x)}


def _unseen(feature: Feature, labels: set[Hashable]) -> tuple[Hashable, ...]:
    """The new labels, but for respellings of known ones, and numbers among text or the reverse."""
    known = feature.categories or ()
    if not (new := labels.difference(known)):
        return ()
    kinds = set(map(is_number, known))
    return sorted_labels(
        int(label) if isinstance(label, float) and label.is_integer() else label
        for label in new - respelled(new, known).keys()
        if is_number(label) in kinds and not is_blurred(label)
    )
