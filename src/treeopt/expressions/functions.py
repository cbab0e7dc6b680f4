"""The functions that users start expressions with, and the checks of such arguments."""

import copy
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from treeopt.core.arguments import as_mapping, as_names, unwrapped
from treeopt.errors import InputError
from treeopt.expressions.algebra import (
    Expression,
    FeatureExpression,
    Indicator,
    as_operand,
    function_of,
)
from treeopt.expressions.constraints import Constraint, Decision, Near
from treeopt.expressions.terms import Deviation, Function, Nearness, Prediction, Total

_NORMS = (1, 2, "inf", math.inf)


def feature(name: Hashable) -> FeatureExpression:
    """An input, for use in objectives and constraints.

    Parameters
    ----------
    name : str or int
        The feature's name or column index. It may also be a column of `data` that no model reads.

    Examples
    --------
    >>> 0.11 * feature("cement") + 0.06 * feature("slag") <= 70
    0.11 * cement + 0.06 * slag <= 70
    """
    if not isinstance(name, Hashable):
        raise InputError(f"feature() takes one name or column index, not {name!r}.")
    return FeatureExpression(name)


def prediction(
    model: Any,
    output: Hashable | None = None,
    *,
    fixed: Mapping[Any, Any] | None = None,
    name: str | None = None,
    raw: bool = False,
) -> Expression:
    """A model's prediction, for use in objectives and constraints.

    Parameters
    ----------
    model : fitted model or Ensemble
        For a classifier, the prediction is the probability of the class `output`.
    output : label or int, optional
        A class label, or the index of one of several outputs. A binary classifier defaults to
        its positive class.
    fixed : dict, optional
        ``{feature: value}`` that this prediction alone sees in place of the chosen input, so
        that one model can stand for several scenarios. A value may be an expression of the chosen
        features, such as ``feature("income") + 10``, and may then lie beyond the bounds.
    name : str, optional
        What results and errors call it. By default, the model's class.
    raw : bool, default=False
        Take the score before the link, such as the log odds in place of a probability.
    """
    if name is not None and not isinstance(name, str):
        raise InputError(f"The `name` of a prediction must be a string, not {name!r:.60}.")
    return Expression([(replace(_prediction(model, output, fixed, name), raw=bool(raw)), 1.0)])


def predicts(model: Any, label: Hashable, *, fixed: Mapping[Any, Any] | None = None) -> Constraint:
    """The constraint that a classifier predicts `label`: no class is more probable.

    The model's own ``predict`` returns `label` at the answer, also where classes tie. `fixed` is
    as in `prediction`.
    """
    return Decision(Expression([(_prediction(model, label, fixed), 1.0)]))


def distance(
    row: Any,
    weights: Mapping[Any, float] | None = None,
    features: Iterable[Any] | None = None,
    *,
    norm: float | str = 1,
) -> Expression:
    """The distance of the input from `row`, or from the nearest row of a table.

    Each numeric feature's difference is divided by its range in `data` (by 1 without `data`).
    A changed category costs 1, and so does a change to or from missing.

    Parameters
    ----------
    row : dict, Series, array or table
        A dict may name only some features; then only those count.
    weights : dict, optional
        ``{feature: factor}``; the other features have factor 1.
    features : list, optional
        The features that count. The others may change for free: use `fixed` to hold them.
    norm : {1, 2, "inf"}, default=1
        The sum of the weighted differences, the root of the sum of their squares, or the largest.
    """
    if isinstance(norm, bool) or not isinstance(norm, Real | str) or norm not in _NORMS:
        raise InputError(
            f'`norm` must be 1, 2 or "inf", not {norm!r:.60}. To count the features that differ, '
            "use treeopt.changes(row)."
        )
    return _deviation(row, weights, features, float(norm))


def changes(
    row: Any, weights: Mapping[Any, float] | None = None, features: Iterable[Any] | None = None
) -> Expression:
    """The number of features in which the input differs from `row`.

    The parameters are those of `distance`.
    """
    return _deviation(row, weights, features, 0.0)


def minimum(*expressions: Any) -> Expression:
    """The least of some expressions or numbers, given one by one or as a list."""
    return _extreme("minimum", expressions)


def maximum(*expressions: Any) -> Expression:
    """The greatest of some expressions or numbers, given one by one or as a list."""
    return _extreme("maximum", expressions)


def _extreme(name: str, given: tuple[Any, ...]) -> Expression:
    items = given[0] if len(given) == 1 and _is_many(given[0]) else given
    if not (operands := [as_operand(item) for item in items]):
        raise InputError(f"{name}() needs at least one expression.")
    operands = [own for operand in operands for own in _unnested(name, operand)]
    return function_of(name, *operands) if len(operands) > 1 else operands[0]


def _unnested(name: str, operand: Expression) -> tuple[Expression, ...]:
    """A maximum of maxima is one maximum, so a running maximum does not nest ever deeper."""
    term = next(iter(operand.terms), None) if operand.is_atom else None
    return term.operands if isinstance(term, Function) and term.name == name else (operand,)


def total(expression: Any) -> Expression:
    """The sum of an expression, or of a model's prediction, over all rows of `allocate`."""
    if isinstance(expression, Constraint):
        raise InputError(
            f"total() takes an expression, but {expression} is a constraint. Put a limit outside "
            "it, as in total(spend) <= 100. To count rows, use isin, as in total(~spend.isin([0]))."
        )
    return Expression([(Total(as_expression(expression)), 1.0)])


def near(data: Any, strictness: float = 0.5) -> Constraint:
    """The constraint that the input lies where the data is.

    Parameters
    ----------
    data : table
        Rows with the problem's features, usually the training data.
    strictness : float, default=0.5
        The share of those rows that would themselves be ruled out as too unusual. At 0 the input
        must be as typical as the least typical row; at 0.9, as the most typical tenth.
    """
    if not isinstance(strictness, Real) or not 0 <= float(strictness) < 1:
        raise InputError(f"strictness must be at least 0 and below 1, not {strictness!r}.")
    return Near(Nearness(data, float(strictness)))


def as_expression(objective: Any, output: Hashable | None = None) -> Expression:
    """An expression as it is, and a model as its prediction."""
    if isinstance(objective, Constraint):
        raise InputError(f"{objective} is a constraint. Pass it in `constraints`.")
    if isinstance(objective, Real) and output is None:
        return as_operand(objective)
    if not isinstance(objective, Expression):
        return prediction(objective, output)
    if output is not None:
        raise InputError(
            "`output` applies to a bare model. In an expression, write "
            "treeopt.prediction(model, output=...)."
        )
    return objective


def as_constraints(constraints: Any) -> list[Constraint]:
    """The user's `constraints` argument as a list. Those of a dict are copies, with names."""
    if constraints is None:
        return []
    if isinstance(constraints, Mapping):
        return [own for key, value in constraints.items() for own in _named(key, value)]
    items = constraints if _is_many(constraints) else [constraints]
    return [_constraint(item, f"constraints[{index}]") for index, item in enumerate(items)]


def _is_many(value: Any) -> bool:
    return isinstance(unwrapped(value), Iterable) and not isinstance(value, str | Mapping)


def _named(key: Hashable, value: Any) -> list[Constraint]:
    """One entry of a dict. Several constraints under one key are `key[0]`, `key[1]` and so on."""
    key = key.item() if isinstance(key, np.generic) else key
    items, named = list(value) if _is_many(value) else [value], []
    for index, item in enumerate(items):
        place = f"[{index}]" * (len(items) > 1)
        named.append(copy.copy(_constraint(item, f"constraints[{key!r}]{place}")))
        named[-1].name = f"{key}{place}" if place else key
    return named


def _constraint(item: Any, where: str) -> Constraint:
    if isinstance(item, Constraint):
        return item
    if isinstance(item, Indicator):
        return item >= 1
    if isinstance(item, bool | np.bool_):
        raise InputError(
            f"{where} is the plain value {item}: Python compared two numbers before "
            "treeopt saw them. Build one side from treeopt.feature(name) or "
            "treeopt.prediction(model)."
        )
    found = item if isinstance(item, Expression) else f"a {type(item).__name__}"
    raise InputError(
        f"{where} is {found}, not a constraint. "
        "Write a comparison, such as treeopt.feature(name) <= 5."
    )


def _prediction(
    model: Any, output: Hashable | None, fixed: Mapping[Any, Any] | None, name: str | None = None
) -> Prediction:
    if isinstance(model, Expression | Constraint):
        raise InputError(f"Expected a fitted model, not {model}.")
    if not isinstance(output := unwrapped(output), Hashable):
        raise InputError(f"`output` must be one class label or output index, not {output!r}.")
    output = output.item() if isinstance(output, np.generic) else output
    return Prediction(model, output, tuple(as_mapping(fixed, "fixed").items()), name)


def _deviation(row: Any, weights: Any, features: Any, norm: float) -> Expression:
    factors = {name: as_operand(w).constant for name, w in as_mapping(weights, "weights").items()}
    if any(factor < 0 for factor in factors.values()):
        raise InputError(f"`weights` must not be negative, but they are {weights!r}.")
    subset = None if features is None else as_names(features)
    return Expression([(Deviation(row, factors, subset, norm), 1.0)])
