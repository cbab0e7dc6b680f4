"""Constraints, and the logic that builds one from others."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from treeopt.errors import InputError
from treeopt.expressions.terms import MAX_DEPTH, ModelNames, Nearness, Prediction

if TYPE_CHECKING:
    from treeopt.expressions.algebra import Expression


class Constraint:
    """A condition on the inputs, for the `constraints` argument."""

    name: Hashable = None  # its key in a dict of constraints; only treeopt's own copies have one
    depth = 0  # of the logic that is nested in it

    def describe(self, models: ModelNames) -> str:
        """The condition as it was written."""
        raise NotImplementedError

    def with_name(self, models: ModelNames) -> str:
        return f"{self.name}: " * (self.name is not None) + self.describe(models)

    def __repr__(self) -> str:
        return self.with_name({})

    def expressions(self) -> list[Expression]:
        """The expressions that it is about."""
        return [expression for own in self.members() for expression in own.expressions()]

    def members(self) -> Iterator[Constraint]:
        """The constraints that it is made of, which are not made of others."""
        yield self

    def __or__(self, other: Any) -> Constraint:
        return AnyOf.of(self, other)

    def __and__(self, other: Any) -> Constraint:
        return AllOf.of(self, other)

    __ror__, __rand__ = __or__, __and__

    def __invert__(self) -> Constraint:
        return Negation(self)

    def __bool__(self) -> NoReturn:
        raise InputError(
            f"The constraint {self} has no truth value, so it cannot be chained or joined with "
            "`and`, `or` or `not`. Use &, | and ~, with brackets: write 0 <= a <= 1 as "
            "(a >= 0) & (a <= 1), or as two constraints."
        )


class _Joined(Constraint):
    symbol: str

    def __init__(self, parts: list[Constraint]) -> None:
        self.parts, self.depth = parts, _depth_over(parts)

    @classmethod
    def of(cls, *sides: Any) -> Constraint:
        given = [as_condition(side, cls.symbol) for side in sides]
        return cls([one for own in given for one in (own.parts if isinstance(own, cls) else [own])])

    def members(self) -> Iterator[Constraint]:
        for part in self.parts:
            yield from part.members()

    def describe(self, models: ModelNames) -> str:
        return f" {self.symbol} ".join(_bracketed(part, models) for part in self.parts)


class AnyOf(_Joined):
    """That at least one of some constraints holds."""

    symbol = "|"


class AllOf(_Joined):
    """That each of some constraints holds."""

    symbol = "&"


class Negation(Constraint):
    """That a constraint does not hold."""

    def __init__(self, part: Constraint) -> None:
        self.part, self.depth = part, _depth_over([part])

    def members(self) -> Iterator[Constraint]:
        return self.part.members()

    def describe(self, models: ModelNames) -> str:
        return "~" + _bracketed(self.part, models)


class Comparison(Constraint):
    """Two expressions joined by ``<=``, ``>=`` or ``==``."""

    def __init__(self, left: Expression, relation: str, right: Expression) -> None:
        self.left, self.relation, self.right = left, relation, right

    def describe(self, models: ModelNames) -> str:
        return f"{self.left.describe(models)} {self.relation} {self.right.describe(models)}"

    def expressions(self) -> list[Expression]:
        return [self.left, self.right]


class Decision(Constraint):
    """That a classifier predicts a class; see `predicts`."""

    def __init__(self, probability: Expression) -> None:
        (term,) = probability.terms
        assert isinstance(term, Prediction)
        self.prediction, self._probability = term, probability

    def describe(self, models: ModelNames) -> str:
        return f"predicts({self.prediction.model_name(models)}, {self.prediction.output!r})"

    def expressions(self) -> list[Expression]:
        return [self._probability]


class Near(Constraint):
    """That the input lies where the data is; see `near`."""

    def __init__(self, nearness: Nearness) -> None:
        self.nearness = nearness

    def describe(self, models: ModelNames) -> str:
        return f"near(data, strictness={self.nearness.strictness:g})"

    def expressions(self) -> list[Expression]:
        return []


def as_condition(value: Any, symbol: str) -> Constraint:
    """One side of a logical operator."""
    if getattr(value, "is_indicator", None) is True:
        return value >= 1
    if not isinstance(value, Constraint):
        raise InputError(
            f"{symbol} takes constraints, but got {value!r:.60}. Put brackets around each "
            "comparison, as in (a == 0) | ~(b <= 60)."
        )
    return value


def _depth_over(parts: list[Constraint]) -> int:
    if (depth := max((part.depth for part in parts), default=0)) >= MAX_DEPTH:
        raise InputError(
            f"This constraint nests &, | and ~ more than {MAX_DEPTH} deep, which is the most that "
            "treeopt takes. Write it as several constraints."
        )
    return depth + 1


def _bracketed(constraint: Constraint, models: ModelNames) -> str:
    text = constraint.describe(models)
    if (
        isinstance(constraint, Comparison)
        and constraint.left.is_indicator
        and text.endswith(" >= 1")
    ):
        return text.removesuffix(" >= 1")  # as `as_condition` made it
    return f"({text})" if isinstance(constraint, Comparison | _Joined) else text
