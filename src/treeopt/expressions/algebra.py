"""Expressions, and the arithmetic that builds one from another."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from treeopt.core.arguments import unwrapped
from treeopt.errors import InputError
from treeopt.expressions.constraints import AllOf, AnyOf, Comparison, Constraint, as_condition
from treeopt.expressions.terms import (
    MAX_DEPTH,
    MAX_TERMS,
    Function,
    Input,
    Member,
    ModelNames,
    Prediction,
    Term,
    describe,
)

_SHOWN_TERMS = 8

CURVES = ("exp", "expm1", "log", "log10", "log1p", "log2", "sqrt")  # by their names in NumPy
_UFUNCS = {"*": "multiply", "/": "divide", "**": "power"}
_OPERATORS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "power": "pow",
    "negative": "neg",
    "positive": "pos",
    "absolute": "abs",
    "fabs": "abs",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}


def _method(name: str) -> Callable[[Expression], Expression]:
    return lambda self: function_of(name, self)


class Expression:
    """A constant plus a weighted sum of terms, for use as an objective or in a constraint.

    Build one with `feature`, `prediction`, `distance` or `changes`. Combine them with ``+``,
    ``-``, ``*``, ``/``, ``**``, ``sum()``, ``abs()``, `minimum`, `maximum` and NumPy's ``log``,
    ``exp`` and ``sqrt``. Compare them with ``<=``, ``>=`` or ``==``.
    """

    __slots__ = ("_count", "_items", "constant")
    __pandas_priority__ = 5000
    is_indicator = False  # whether it can also stand for the constraint that it is 1

    def __init__(self, items: list[tuple[Term, float]], constant: float = 0.0) -> None:
        # A sum appends to its left side's list, so that `sum()` takes linear time.
        # Only the first `_count` items are this expression's.
        self._items, self._count = items, len(items)
        self.constant = _finite(constant)

    @property
    def terms(self) -> dict[Term, float]:
        """Each distinct term with its coefficient."""
        terms: dict[Term, float] = {}
        for term, coefficient in self._items[: self._count]:
            terms[term] = terms.get(term, 0.0) + coefficient
        return terms

    @property
    def number(self) -> float:
        """The constant as it was given: a large whole number keeps digits that a float loses."""
        return self.constant

    @property
    def is_atom(self) -> bool:
        """Whether it is written without brackets inside a product."""
        if not self._count:
            return self.constant >= 0
        (term, coefficient), is_alone = self._items[0], self._count == 1 and not self.constant
        is_operator = isinstance(term, Function) and not term.name.isidentifier()
        return is_alone and coefficient == 1 and not is_operator

    def leaves(self) -> Iterator[Term]:
        """The terms, with its operands' in place of each function, and those of any scenario."""
        for term in self.terms:
            if isinstance(term, Function):
                for operand in term.operands:
                    yield from operand.leaves()
            else:
                yield term
            for _, value in term.fixed if isinstance(term, Prediction) else ():
                yield from value.leaves() if isinstance(value, Expression) else ()

    @property
    def key(self) -> Hashable:
        """Equal for expressions of features that were written alike."""
        terms = (
            (term.name, *(own.key for own in term.operands)) if isinstance(term, Function) else term
            for term in self.terms
        )
        return tuple(terms), tuple(self.terms.values()), self.constant

    def renamed(self, names: Mapping[Any, Hashable]) -> Expression:
        """An expression of features alone, with other names for them."""
        items: list[tuple[Term, float]] = []
        for term, coefficient in self.terms.items():
            if isinstance(term, Function):
                term = replace(term, operands=tuple(own.renamed(names) for own in term.operands))
            items.append(
                (Input(names[term.name]) if isinstance(term, Input) else term, coefficient)
            )
        return Expression(items, self.constant)

    def at(self, columns: Any) -> Any:
        """An expression of features alone, which are named by their places in `columns`."""
        total: Any = 0.0 if self._count else np.zeros(len(columns[0]))
        with np.errstate(all="ignore"):
            for term, coefficient in self.terms.items():
                if isinstance(term, Function):
                    function = getattr(np, _UFUNCS.get(term.name, term.name))
                    # A plain number, unlike an array, leaves float32 as it is.
                    operands = (o.at(columns) if o._count else o.constant for o in term.operands)
                    total = total + coefficient * function(*operands)
                else:
                    total = total + coefficient * columns[term.name]  # type: ignore[union-attr]
        return total + self.constant

    # NumPy applies a function to a column of objects by calling their method of the same name.
    exp, expm1, log, log10, log1p, log2, sqrt = map(_method, CURVES)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, operands = ufunc.__name__, [as_operand(own) for own in inputs]
        if method == "__call__" and not options:
            if name in _OPERATORS:
                plain = (own if own._count else own.number for own in operands)
                return getattr(operator, _OPERATORS[name])(*plain)
            if name in ("square", "reciprocal"):
                return operands[0] ** (2 if name == "square" else -1)
            if name in (*CURVES, "minimum", "maximum"):
                return function_of(name, *operands)
        raise InputError(
            f"np.{name} cannot be applied to an expression. The functions that can are abs, "
            f"minimum, maximum, {', '.join(CURVES)} and powers."
        )

    def __add__(self, other: Any) -> Expression:
        other = as_operand(other)
        added, items = other._items[: other._count], self._items
        count = self._count + len(added)
        is_last = len(items) == self._count
        if is_last:
            items.extend(added)
        if not is_last or len(items) != count:  # another sum, or another thread, came first
            items = self._items[: self._count] + added
        total = Expression(items, _sum_as_written(self.constant, other.constant))
        total._count = count
        return total

    def __radd__(self, other: Any) -> Expression:
        return self + other

    def __sub__(self, other: Any) -> Expression:
        return self + -as_operand(other)

    def __rsub__(self, other: Any) -> Expression:
        return -self + other

    def __neg__(self) -> Expression:
        return self._scaled(-1.0)

    def __pos__(self) -> Expression:
        return self

    def __mul__(self, other: Any) -> Expression:
        other = as_operand(other)
        if not other._count:
            return self._scaled(other.constant)
        if not self._count:
            return other._scaled(self.constant)
        return function_of("*", self, other)

    def __rmul__(self, other: Any) -> Expression:
        return self * other

    def __truediv__(self, other: Any) -> Expression:
        other = as_operand(other)
        if other._count:
            return function_of("/", self, other)
        if not other.constant:
            raise InputError(f"Cannot divide {self} by zero.")
        return self._scaled(1.0, other.constant)

    def __rtruediv__(self, other: Any) -> Expression:
        return as_operand(other) / self

    def __pow__(self, other: Any) -> Expression:
        exponent = as_operand(other)
        if exponent._count:
            if self._count or self.constant <= 0:
                raise InputError(f"Cannot raise {self} to the power {exponent}: use np.exp.")
            return function_of("exp", math.log(self.constant) * exponent)
        if exponent.constant < 0:
            return 1 / self**-exponent.constant
        if exponent.constant in (0, 1):
            return self if exponent.constant else as_operand(1)
        return function_of("**", self, exponent)

    def __rpow__(self, other: Any) -> Expression:
        return as_operand(other) ** self

    def __abs__(self) -> Expression:
        return function_of("abs", self)

    def __or__(self, other: Any) -> Constraint:
        return AnyOf.of(self, other)

    def __and__(self, other: Any) -> Constraint:
        return AllOf.of(self, other)

    __ror__, __rand__ = __or__, __and__

    def __invert__(self) -> Any:
        return ~as_condition(self, "~")

    def __le__(self, other: Any) -> Constraint:
        return Comparison(self, "<=", as_operand(other))

    def __ge__(self, other: Any) -> Constraint:
        return Comparison(self, ">=", as_operand(other))

    def __eq__(self, other: Any) -> Constraint:  # type: ignore[override]
        return Comparison(self, "==", as_operand(other))

    def __lt__(self, other: Any) -> NoReturn:
        raise InputError(
            "Strict comparisons (< and >) are not supported, since they may have no optimum. "
            "Write <= or >=, with a margin if you need one. For a classifier's decision, "
            "use treeopt.predicts(model, label). In place of Python's min and max, use "
            "treeopt.minimum and treeopt.maximum."
        )

    __gt__ = __lt__

    def __ne__(self, other: Any) -> NoReturn:
        raise InputError(
            "!= is not supported. To rule out values or labels, write "
            "~treeopt.feature(name).isin([...]), or list the allowed ones in `bounds`."
        )

    def __bool__(self) -> NoReturn:
        raise InputError(
            f"{self} has no truth value. Join constraints with & and |, in place of `and` and `or`."
        )

    def __repr__(self) -> str:
        return self.describe({})

    def describe(self, models: ModelNames) -> str:
        terms = list(self.terms.items())
        parts = [
            f"{'-' if weight < 0 else '+'} "
            + f"{abs(weight):.10g} * " * (abs(weight) != 1)
            + describe(term, models)
            for term, weight in terms[:_SHOWN_TERMS]
        ]
        if len(terms) > _SHOWN_TERMS:
            parts.append(f"+ ... ({len(terms) - _SHOWN_TERMS:,} more terms)")
        if self.constant or not parts:
            parts.append(f"{'-' if self.constant < 0 else '+'} {abs(self.constant):.10g}")
        text = " ".join(parts)
        return text[2:] if text[0] == "+" else "-" + text[2:]

    def _scaled(self, factor: float, divisor: float = 1.0) -> Expression:
        items = [(t, _finite(c * factor / divisor)) for t, c in self._items[: self._count]]
        return Expression(items, self.constant * factor / divisor)


class _WholeNumber(Expression):
    __slots__ = ("_number",)

    def __init__(self, number: int) -> None:
        super().__init__([], float(number))
        self._number = number

    @property
    def number(self) -> float:
        return self._number


class FeatureExpression(Expression):
    """One input of the models; see `feature`."""

    __slots__ = ("name",)

    def __init__(self, name: Hashable) -> None:
        super().__init__([(Input(name), 1.0)])
        self.name = name

    def isin(self, values: Iterable[Hashable]) -> Indicator:
        """1 where the feature takes one of these labels or numbers, otherwise 0.

        Use it in arithmetic, or as a constraint by itself. ``~`` gives the opposite test.
        """
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            values = [values]
        return Indicator(Member(self.name, tuple(values)))

    def __eq__(self, other: Any) -> Any:
        return self.isin([other]) if isinstance(other, str) else super().__eq__(other)


class Indicator(Expression):
    """A test of one feature, worth 1 or 0; see `FeatureExpression.isin`."""

    __slots__ = ("member",)
    is_indicator = True

    def __init__(self, member: Member) -> None:
        super().__init__([(member, 1.0)])
        self.member = member

    def __invert__(self) -> Indicator:
        name, values, negated = self.member.name, self.member.values, self.member.negated
        return Indicator(Member(name, values, not negated))


def function_of(name: str, *operands: Expression) -> Expression:
    inner = [term for own in operands for term in own.terms if isinstance(term, Function)]
    depth = 1 + max((term.depth for term in inner), default=0)
    size = sum(own._count for own in operands) + sum(term.size for term in inner)
    size *= 2 if name == "abs" else 1  # It is the greater of its operand and the negative of that.
    if depth > MAX_DEPTH or size > MAX_TERMS:
        raise InputError(
            f"This expression nests {depth} products, ratios or functions, with {size:,} terms "
            f"once written out. treeopt takes at most {MAX_DEPTH} levels and {MAX_TERMS:,} terms. "
            "Give a repeated part a helper variable in `bounds`, and tie it with ==."
        )
    return Expression([(Function(name, operands, depth, size), 1.0)])


def as_operand(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    value = unwrapped(value)
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or np.ndim(value):
        raise InputError(
            f"An expression takes single numbers and other expressions, not a "
            f"{type(value).__name__}. Wrap a model in treeopt.prediction(model), and test a "
            "category with treeopt.feature(name).isin([...])."
        )
    return _WholeNumber(int(value)) if isinstance(value, Integral) else Expression([], float(value))


def _sum_as_written(a: float, b: float) -> float:
    """The sum of two numbers as decimals, so that `x + 0.1 <= 0.3` admits 0.2."""
    if not (a and b) or not (a % 1 or b % 1):
        return a + b
    return float(Fraction(str(a)) + Fraction(str(b)))


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise InputError(
            f"Numbers in an expression must be finite, but one is {number}. Fill in a missing "
            "coefficient, and leave out a limit that does not apply."
        )
    return number
