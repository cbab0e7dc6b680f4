"""Taking formulas apart into linear rows, and the operations that join those."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from treeopt.compiler import curves
from treeopt.compiler.distance import Distance, DistanceTerm, SquareGap
from treeopt.compiler.formulas import (
    Compound,
    Formula,
    ModelOutput,
    Part,
    applied,
    compound,
    greatest,
    least,
    summed,
)
from treeopt.compiler.source import Source
from treeopt.model import links
from treeopt.model.outputs import AnyOutput, Blend
from treeopt.problem.operations import MAXIMUM, PRODUCT, Operation


class Lowering:
    """Gathers the linear part of each row, and the operations. Equal operands share a row.

    Attributes
    ----------
    linear : list of Formula
        By row: the rows that were asked for, and after them the operands.
    """

    def __init__(self, count: int) -> None:
        self.linear = [Formula({}) for _ in range(count)]
        self._rows: dict[object, int] = {}
        self._operations: dict[object, Operation] = {}
        self._lowered: dict[Part, Formula] = {}
        self._products: dict[object, Formula] = {}  # by their factors, in either order

    @property
    def operations(self) -> tuple[Operation, ...]:
        return tuple(self._operations.values())

    def write(self, row: int, formula: Formula) -> None:
        parts = [self._lower(part).times(c) for part, c in formula.parts.items()]
        formula = _factored(summed([Formula({}, formula.constant), *parts]))
        linear: dict[Part, float]
        linear = {part: c for part, c in formula.parts.items() if not isinstance(part, Compound)}
        self.linear[row] = Formula(linear, formula.constant)
        for part, coefficient in formula.parts.items():
            if isinstance(part, Compound):
                if part not in self._operations:
                    operands = tuple(map(self._operand, part.formulas))
                    text = str(part.text or "")
                    self._operations[part] = Operation(part.kind, operands, (), part.curve, text)
                own = self._operations[part]
                self._operations[part] = own._replace(uses=(*own.uses, (row, coefficient)))

    def extend(self, formulas: Sequence[Formula]) -> None:
        """Add a row for each formula. Their new operands come after all of these."""
        for row, formula in [(self._new_row(), formula) for formula in formulas]:
            self.write(row, formula)

    def write_choice(self, row: int, options: Sequence[Sequence[int]]) -> None:
        """Make a row at least 0 exactly if all the rows of some option are."""
        operands = []
        for option in options:
            operands.append(option[0] if len(option) == 1 else self._new_row())
            if len(option) > 1:  # A minimum is minus the maximum of the negated rows.
                negated = tuple(self._new_row() for _ in option)
                for own, other in zip(option, negated, strict=True):
                    self._operations[object()] = Operation(MAXIMUM, (own,), ((other, -1.0),))
                self._operations[object()] = Operation(MAXIMUM, negated, ((operands[-1], -1.0),))
        self._operations[object()] = Operation(MAXIMUM, tuple(operands), ((row, 1.0),))

    def row_of(self, operand: Formula) -> int | None:
        return self._rows.get(operand.key)

    def _new_row(self) -> int:
        self.linear.append(Formula({}))
        return len(self.linear) - 1

    def _operand(self, formula: Formula) -> int:
        if (key := formula.key) not in self._rows:
            self._rows[key] = self._new_row()
            self.write(self._rows[key], formula)
        return self._rows[key]

    def _lower(self, part: Part) -> Formula:
        """A part as linear parts and compounds."""
        if isinstance(part, Distance):
            if part not in self._lowered:
                self._lowered[part] = _distance(part)
            return self._lowered[part]
        if isinstance(part, Compound) and part.kind == PRODUCT:
            return self._product(part)
        return _linked(part) if isinstance(part, ModelOutput) else Formula({part: 1.0})

    def _product(self, product: Compound) -> Formula:
        """Make `a * b` and `2 * b * a` one operation, so that a limit on one bears on the other."""
        factors, scale = product.formulas, 1.0
        for place, own in enumerate(factors):
            if len(own.parts) == 1 and not own.constant:
                ((part, coefficient),) = own.parts.items()
                factors[place], scale = Formula({part: 1.0}), scale * coefficient
        key = frozenset(own.key for own in factors)
        return self._products.setdefault(key, compound(PRODUCT, *factors)).times(scale)


def _linked(output: ModelOutput) -> Formula:
    """A prediction as its link's curve of a score."""
    definition = output.definition
    if isinstance(definition, Blend):
        return _blended(output.source, definition)
    if definition.softmax is None:
        link = definition.link
        return _through(link, Formula({output if link is None else output.score: 1.0}))
    # The other classes together have the score log(sum(exp(score))), which grows one at a time.
    count = len(output.source.fitted.ensemble.outputs)
    others = [ModelOutput(output.source, k, raw=True) for k in range(count) if k != output.index]
    rest = Formula({others[0]: 1.0})
    for other in others[1:]:
        more = applied(curves.SOFTPLUS, summed([rest, Formula({other: -1.0})]))
        rest = summed([Formula({other: 1.0}), more])
    return applied(curves.SIGMOID, summed([Formula({output.score: 1.0}), rest.times(-1.0)]))


def _blended(source: Source, member: AnyOutput) -> Formula:
    """A blend, or a member of one, as curves of the source's scores."""
    if isinstance(member, Blend):
        return _through(member.link, summed(_blended(source, own) for own in member.members))
    units, scores = np.eye(len(member.weights)), Formula({})
    for index in np.flatnonzero(member.weights):
        score = ModelOutput(source, 0, raw=True, weights=tuple(units[index].tolist()))
        scores.parts[score] = float(member.weights[index])
    return _through(member.link, scores)


def _through(link: links.Link | None, operand: Formula) -> Formula:
    """A link of a formula. Factors and shifts are taken off it, which may leave a known curve.

    Several curves in a row stay one, as a search then has only one operand to narrow down.
    """
    if link is None:
        return operand
    if isinstance(link, links.Affine):
        return summed([operand.times(link.slope), Formula({}, link.shift)])
    if isinstance(link, links.Scaled):
        return _through(link.link, operand.times(np.sign(link.factor))).times(link.factor)
    if isinstance(link, links.Chain) and links.Affine in (type(link.first), type(link.then)):
        return _through(link.then, _through(link.first, operand))
    return applied(curves.of_link(link), operand)


def _distance(distance: Distance) -> Formula:
    rows = distance.rows
    if distance.norm == 1:
        return least([Formula({row: 1.0}) for row in rows])
    places = range(len(rows[0].features))
    if distance.norm > 2:
        return least([greatest([Formula({row.only([i]): 1.0}) for i in places]) for row in rows])
    # The squared distances to two rows differ by something linear, unless just one lacks a value.
    groups: dict[bytes, list[DistanceTerm]] = {}
    for row in rows:
        groups.setdefault(np.isnan(row.origin).tobytes(), []).append(row)
    sums = []
    for anchor, *others in groups.values():
        squares = [applied(curves.power(2.0), Formula({anchor.only([i]): 1.0})) for i in places]
        gaps = [Formula({}), *(Formula({SquareGap(row, anchor): 1.0}) for row in others)]
        sums.append(summed([*squares, least(gaps)]))
    return applied(curves.LENGTH, least(sums))


def _factored(formula: Formula) -> Formula:
    """The formula with products that share a factor made one, and that factor's own part in it.

    Then what is known of the whole, such as that it must beat some value, bears on each factor.
    """
    products = [p for p in formula.parts if isinstance(p, Compound) and p.kind == PRODUCT]
    if not products:
        return formula
    parts = dict(formula.parts)
    counts = Counter(own.key for product in products for own in product.formulas)
    first: dict[object, Part] = {}
    groups: dict[object, tuple[Formula, list[Formula]]] = {}
    for product in products:
        other, shared = sorted(product.formulas, key=lambda f: (counts[f.key], bool(f.outputs)))
        first[shared.key] = product
        groups.setdefault(shared.key, (shared, []))[1].append(other.times(parts.pop(product)))
    joined = []
    for shared, others in groups.values():
        if len(shared.parts) == 1 and not shared.constant:
            ((part, coefficient),) = shared.parts.items()
            if part in parts:
                others.append(Formula({}, parts.pop(part) / coefficient))
        if len(others) > 1:
            joined.append(compound(PRODUCT, summed(others), shared))
        else:  # As it was written, it may be shared with another row.
            joined.append(Formula({first[shared.key]: formula.parts[first[shared.key]]}))
    return summed([Formula(parts, formula.constant), *joined])
