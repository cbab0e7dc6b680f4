"""The terms that expressions are sums of. They name features and models, and resolve nothing."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

ModelNames = Mapping[int, str]  # by a model's `id`; any other model goes by its class

MAX_DEPTH = 100  # of nested functions or logic; each level takes several of Python's 1,000 frames
MAX_TERMS = 1_000_000  # within one function

_SHOWN_OPERANDS = 8


@dataclass(frozen=True, slots=True)
class Input:
    """A feature's value."""

    name: Hashable

    def __str__(self) -> str:
        return self.name if isinstance(self.name, str) else f"feature({self.name})"


@dataclass(frozen=True, slots=True)
class Member:
    """1 if a feature takes one of `values`, else 0; or the reverse."""

    name: Hashable
    values: tuple[Hashable, ...]
    negated: bool = False

    def __str__(self) -> str:
        values = ", ".join(map(_literal, self.values))
        return f"{'~' * self.negated}{Input(self.name)}.isin([{values}])"


@dataclass(frozen=True, slots=True, eq=False)
class Prediction:
    """One output of a model, some of whose inputs may be overridden."""

    model: Any
    output: Hashable | None
    fixed: tuple[tuple[Any, Any], ...]
    name: str | None = None
    raw: bool = False  # the score before the link

    def model_name(self, models: ModelNames) -> str:
        return models.get(id(self.model), type(self.model).__name__)

    def arguments(self, models: ModelNames) -> str:
        """The model, with whatever sets this prediction apart from its others."""
        output = "" if self.output is None else f", output={self.output!r}"
        pairs = ", ".join(f"{_literal(key)}: {_literal(value)}" for key, value in self.fixed)
        fixed = f", fixed={{{pairs}}}" if self.fixed else ""
        return f"{self.model_name(models)}{output}{fixed}{', raw=True' * self.raw}"

    def __str__(self) -> str:
        return describe(self, {})


@dataclass(frozen=True, slots=True, eq=False)
class Deviation:
    """How far the input is from a row, or from the nearest row of a table."""

    row: Any
    weights: dict[Any, float]
    features: tuple[Any, ...] | None
    norm: float  # 0 counts the changes

    def __str__(self) -> str:
        norm = {1: "", 2: ", norm=2"}.get(self.norm, ', norm="inf"')  # type: ignore[call-overload]
        return f"distance(row{norm})" if self.norm else "changes(row)"


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    """An operator such as `*`, or a function such as `log`, applied to some expressions."""

    name: str
    operands: tuple[Any, ...]
    depth: int = 1  # of the functions that are nested in it, itself included
    size: int = 0  # the terms in it, each counted as often as it is used

    def describe(self, models: ModelNames) -> str:
        texts = [operand.describe(models) for operand in self.operands[:_SHOWN_OPERANDS]]
        if self.name.isidentifier():
            return f"{self.name}({', '.join(texts + ['...'] * (len(texts) < len(self.operands)))})"
        pairs = zip(texts, self.operands, strict=True)
        return f" {self.name} ".join(text if own.is_atom else f"({text})" for text, own in pairs)

    def __str__(self) -> str:
        return self.describe({})


@dataclass(frozen=True, slots=True, eq=False)
class Nearness:
    """How typical of some data the input must be."""

    data: Any
    strictness: float
    fits: dict[Any, Any] = field(default_factory=dict)  # by the features that it was fitted for


@dataclass(frozen=True, slots=True, eq=False)
class Total:
    """The sum of an expression over the rows that `allocate` plans for."""

    expression: Any


Term = Input | Member | Prediction | Deviation | Function | Total


def describe(term: Term, models: ModelNames) -> str:
    if isinstance(term, Function):
        return term.describe(models)
    if isinstance(term, Prediction):
        return term.name or f"prediction({term.arguments(models)})"
    if isinstance(term, Total):
        return f"total({term.expression.describe(models)})"
    return str(term)


def _literal(value: Any) -> str:
    """Its `repr`, with a NumPy scalar written as Python's own: 7, and not np.int64(7)."""
    if isinstance(value, np.str_):
        return repr(str(value))
    return str(value) if isinstance(value, np.number | np.bool_) else repr(value)


def model_names(models: Iterable[Any]) -> ModelNames:
    """Each model's class, with a number where several have the same."""
    classes = {id(model): type(model).__name__ for model in models}
    return dict(zip(classes, distinct(list(classes.values())), strict=True))


def distinct(names: list[str]) -> list[str]:
    """The names, with " #1", " #2" and so on after those that are repeated."""
    counts, numbers, numbered = Counter(names), Counter[str](), []
    for name in names:
        own = name
        while counts[name] > 1 and own in counts:
            numbers[name] += 1
            own = f"{name} #{numbers[name]}"
        numbered.append(own)
    return numbered
