"""Reading the models that a problem's expressions mention."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from treeopt import adapters
from treeopt.compiler.domain import Limits
from treeopt.compiler.finding import find_relations
from treeopt.compiler.named_labels import HeldTable, NamedLabels
from treeopt.compiler.relations import computed_relations, declared_relations, in_order
from treeopt.compiler.space import Space
from treeopt.expressions.algebra import Expression
from treeopt.expressions.constraints import Constraint
from treeopt.expressions.terms import Input, Member, Prediction, Term
from treeopt.model.labels import listing
from treeopt.model.table import as_table


def read_space(
    expressions: Iterable[Expression],
    constraints: Sequence[Constraint],
    data: Any,
    limits: Limits,
    held: HeldTable | None = None,
    derived: Mapping[Any, Expression] | None = {},
) -> Space:
    """Read each model once, and gather the features. With `derived` None, `data` shows them."""
    terms = _terms([*expressions, *(derived or {}).values()], constraints)
    models = {id(term.model): term.model for term in terms if isinstance(term, Prediction)}
    mentioned = [term.name for term in terms if isinstance(term, Input | Member)]
    declared = [*limits.bounds, *limits.fixed, *((held and held[1]) or ()), *(derived or ())]
    mentioned += derived or ()
    table, named = as_table(data), NamedLabels(terms, constraints, limits, held)
    fitted = [
        (model, adapters.read(model, table, partial(named.lacking, model)))
        for model in models.values()
    ]
    if not models and table is None:  # Nothing else says which features there are.
        mentioned = declared + mentioned
    known = {feature.name for _, own in fitted for feature in own.ensemble.features}
    helpers = {name: named.of_helper(name) for name in {*declared} & {*mentioned} - known}
    space = Space(fitted, table, mentioned, helpers)
    space.offer(named.offered(space))
    if derived is None:
        relations = space.once("relations", partial(find_relations, space))
    else:
        relations = declared_relations(space, derived)
    relations = relations + computed_relations(space)
    space.relations = in_order(space, relations) if relations else ()
    _warn_of_unknown_labels(space, declared)
    return space


def _terms(expressions: Iterable[Expression], constraints: Iterable[Constraint]) -> list[Term]:
    every = [*expressions, *(own for constraint in constraints for own in constraint.expressions())]
    return [term for expression in every for term in expression.leaves()]


def _warn_of_unknown_labels(space: Space, declared: list[Any]) -> None:
    """Warn if labels of `data` are left out of the choices of a feature that is free."""
    for index, labels in (space.table.unknown if space.table else {}).items():
        if labels and index not in map(space.find, declared):
            warnings.warn(
                f"Column {space.names[index]!r} of `data` holds {listing(labels)}, which the model "
                "was not fitted on, so only its other labels are chosen from. List the labels that "
                "you allow in `bounds`.",
                stacklevel=2,
            )
