"""`derived`: features that follow from others, as declared or as `data` shows them."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from treeopt.compiler.formulas import Formula, Membership
from treeopt.compiler.space import Space
from treeopt.compiler.values import by_index
from treeopt.core.arguments import as_mapping
from treeopt.errors import InputError
from treeopt.expressions.algebra import Expression, as_operand
from treeopt.expressions.terms import Input, Member


class Relation(NamedTuple):
    """That a feature equals an expression of others, or that at most one of some dummies is 1."""

    text: str
    feature: int | None = None
    expression: Expression | None = None
    dummies: tuple[int, ...] = ()
    is_complete: bool = False  # one of the dummies must be 1
    is_found: bool = False  # in `data`, and not declared

    def __str__(self) -> str:
        return self.text + " (found in `data`)" * self.is_found


def read_declared(derived: Any) -> dict[Any, Expression] | None:
    """The user's `derived`; None for "auto"."""
    if isinstance(derived, str) and derived == "auto":
        return None
    if derived is None or isinstance(derived, str):
        raise InputError(
            f'`derived` must be "auto" or a dict of expressions, not {derived!r:.60}. '
            "Pass derived={} to treat all features as independent."
        )
    declared = as_mapping(derived, "derived")
    for key, value in declared.items():
        leaves = value.leaves() if isinstance(value, Expression) else None
        if leaves is None or not all(isinstance(term, Input | Member) for term in leaves):
            raise InputError(
                f"derived[{key!r}] must be an expression of features alone, as in "
                'treeopt.feature("water") / treeopt.feature("cement").'
            )
    return {key: as_operand(value) for key, value in declared.items()}


def declared_relations(space: Space, declared: Mapping[Any, Expression]) -> list[Relation]:
    relations = []
    for index, expression in by_index(space, declared, "derived").items():
        if space.features[index].categories is not None:
            raise InputError(f"{space.names[index]!r} is a category, so it cannot be derived.")
        relations.append(Relation(f"{Input(space.names[index])} = {expression}", index, expression))
    return relations


def computed_relations(space: Space) -> list[Relation]:
    """Those of the columns that models compute for themselves."""
    texts = {i: dict.fromkeys((str(space.names[i]), str(own))) for i, own in space.computed.items()}
    return [Relation(" = ".join(texts[i]), i, own) for i, own in space.computed.items()]


def in_order(space: Space, relations: Sequence[Relation]) -> tuple[Relation, ...]:
    """The relations, each after those of the features that it reads."""
    by_feature = {own.feature: own for own in relations if own.feature is not None}
    needs = {index: parts_of(space, own) for index, own in by_feature.items()}
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        names = " from ".join(repr(space.names[index]) for index in reversed(error.args[1]))
        raise InputError(
            f"`derived` goes round in a cycle: it derives {names}. Leave one of them out."
        ) from None
    derived = (by_feature[index] for index in order if index in by_feature)
    return (*derived, *(own for own in relations if own.feature is None))


def parts_of(space: Space, relation: Relation) -> set[int]:
    terms = relation.expression.leaves() if relation.expression is not None else ()
    return {space.index(term.name, "derived") for term in terms}  # type: ignore[union-attr]


def dummy_counts(relations: Sequence[Relation]) -> list[Formula]:
    """Formulas that are at least 0 where the dummies of each category agree."""
    formulas = []
    for relation in relations:
        if relation.dummies:
            tests = (Membership(index, (1.0,), False) for index in relation.dummies)
            excess = Formula(dict.fromkeys(tests, 1.0), -1.0)
            formulas += [excess.times(-1.0), *[excess] * relation.is_complete]
    return formulas
