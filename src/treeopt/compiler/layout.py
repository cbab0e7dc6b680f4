"""The cells and trees that all the rows of a problem share."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from treeopt.compiler.corners import Corners, KnownRows
from treeopt.compiler.distance import DistanceTerm
from treeopt.compiler.domain import Domain, Limits, build_domain
from treeopt.compiler.formulas import Compound, Formula, Membership, ModelOutput, Part
from treeopt.compiler.partition import around, partition
from treeopt.compiler.relations import dummy_counts
from treeopt.compiler.resolver import Resolver
from treeopt.compiler.source import Source
from treeopt.compiler.space import Space
from treeopt.compiler.values import Values
from treeopt.compiler.writable import Writable
from treeopt.core.tolerances import FAR
from treeopt.errors import InputError
from treeopt.model.outputs import combinations
from treeopt.problem.cancel import Cancelling, Lineage
from treeopt.problem.cells import cell_features
from treeopt.problem.edit import concatenated
from treeopt.problem.forest import split_features
from treeopt.problem.operations import MAXIMUM
from treeopt.problem.reach import MAX_NODES, Nodes, gather, reach
from treeopt.problem.solver import Solver
from treeopt.problem.structure import Forest

_Places = tuple[np.ndarray, np.ndarray]  # where some trees, and their nodes, stand in their model


class Layout:
    """The domain cut into cells, and the reachable trees, for every part of some formulas.

    Any formula made of those parts can become a row; see `treeopt.compiler.rows`.
    """

    def __init__(
        self,
        resolver: Resolver,
        formulas: Sequence[Formula],
        bounds: Sequence[Formula],
        limits: Limits,
        more_thresholds: Sequence[Values] = (),
    ) -> None:
        """`formulas` may become rows, whereas each of `bounds` only limits one feature."""
        self.resolver, self.space, self.limits = resolver, resolver.space, limits
        self.tolerances = resolver.tolerances
        self.derived, self.relations = dict(resolver.derived), resolver.relations
        every = [*formulas, *self.derived.values(), *dummy_counts(self.relations)]
        in_rows = dict.fromkeys(part for formula in every for part in formula.flat_parts())
        parts = list(in_rows | dict.fromkeys(part for bound in bounds for part in bound.parts))
        self.outputs = [part for part in parts if isinstance(part, ModelOutput)]
        self.distances = [part for part in parts if isinstance(part, DistanceTerm)]
        self.memberships = [part for part in parts if isinstance(part, Membership)]
        # A value that the user's own row lacks may stay missing.
        gaps = [i for part in self.distances for i in part.features[np.isnan(part.origin)]]
        domain = build_domain(self.space, limits, self.tolerances, resolver.pins, gaps, resolver)
        self.kinds, self.has_own_step = domain.kinds, domain.has_own_step
        self.derived_parts = np.array(
            sorted({i for own in self.derived.values() for i in own.features}), np.intp
        )
        self.held = [i for i in map(self.space.find, limits.held) if i is not None]
        extents = np.bincount(domain.feature, 1 + (domain.low < domain.high))
        self.given = {*self.held, *np.flatnonzero(extents == 1).tolist()}  # held or fixed
        copied = (*self.tolerances.feature.tolist(), *(index for index, _ in resolver.pins))
        self.originals = (*range(len(self.space.names)), *copied)
        self._bases = _score_bases(self.outputs)
        self.sources = list(self._bases)
        _check_size(self._bases)
        thresholds, writable = [], None
        self.pinnable: list[int] = []  # the derived features whose margin can be waived
        self.known_rows = [KnownRows(own.features, own.origin[None]) for own in self.distances]
        self.corner_misses: dict[Hashable, float] = {}  # by a limit's key; see `Corners.of_limit`
        if len(parts) > len(self.outputs) or len(self.tolerances.feature):
            numbers = [part for part in in_rows if isinstance(part, int)]
            named, writable = self._writable(domain, parts, numbers, formulas, bounds)
            thresholds = [around(*named, named.value), _zeros(domain, numbers), writable.thresholds]
            thresholds.append(self._signs())
        thresholds += more_thresholds
        self._plan = domain, self.sources, thresholds, writable, self.tolerances
        self.lay_out()

    def _writable(
        self,
        domain: Domain,
        parts: list[Part],
        numbers: list[int],
        formulas: Sequence[Formula],
        bounds: Sequence[Formula],
    ) -> tuple[Values, Writable]:
        """The values that get cells of their own, and the rule for the ends of the other cells."""
        is_smooth = (domain.low < domain.high) & ~self.kinds.has_step[domain.feature]
        smooth, copies = set(domain.feature[is_smooth].tolist()), self.tolerances.copies.tolist()
        free = smooth - self.given
        corners = Corners(self.space, domain, self.sources, bounds, free, self.originals)
        named = self._pinned_values(corners, _named_values(parts), free)
        kept = [named]
        for formula in formulas:
            values, miss = corners.of_limit(formula)
            kept.append(values)
            if miss:
                self.corner_misses[formula.key] = miss
        ends = [(p, bound.root) for bound in bounds for p in bound.parts if isinstance(p, int)]
        bounded = Values(np.array([p for p, _ in ends], np.intp), np.array([e for _, e in ends]))

        # A derived feature whose parts all move in steps need not be round.
        stepwise = [index for index, own in self.derived.items() if smooth.isdisjoint(own.features)]
        determined = self._determined()
        compared = [test.feature for test in self.memberships if test.relation]
        entering = np.append(self.origin[0], numbers + compared).astype(np.intp)
        entering = np.setdiff1d(entering, [*copies, *stepwise, *determined])
        deviating = self.tolerances.feature[~self.tolerances.is_derived]
        movable = deviating[~np.isin(deviating, determined)]
        limits = bounded, Values.joined(kept)
        return named, Writable(self.space, domain, entering, *limits, movable, self.pinnable)

    def _pinned_values(self, corners: Corners, named: Values, free: set[int]) -> Values:
        """The `named` values and those of derived features' corners. Notes which are `pinnable`."""
        found, fixed = [named], self.given.difference(self.held)
        counts = np.bincount(named.feature, minlength=len(self.originals))
        has_step = self.has_own_step & self.kinds.has_step
        for index, formula in self.derived.items():
            if index in self.given or has_step[index] or index in self.tolerances.copies:
                continue
            values, rows = corners.of_derived(index, formula)
            found.append(values)
            self.known_rows += rows
            # Where the parts can be pinned only to one row, its value is simply kept.
            own = counts[list(formula.features & free)]
            has_several = (own > 1).any() or not formula.features <= free | fixed
            if len(values.feature) or (own.all() and has_several):
                self.pinnable.append(index)
        return Values.joined(found)

    def _signs(self) -> Values:
        """Thresholds at 0 for the numbers whose size matters, which is linear only to one side."""
        tolerances = self.tolerances
        has_share = ~tolerances.is_derived & (tolerances.share > 0)
        signed = np.intersect1d(tolerances.feature[has_share], self.derived_parts)
        # A given float32 feature allows its terms a rounding that goes with their size.
        for index in self.given.intersection(self.derived):
            if self.kinds.float32[own := [index, *self.derived[index].features]].any():
                signed = np.union1d(signed, own)
        return Values(signed, 0.0 * signed)

    def _determined(self) -> list[int]:
        """Each part that is the only free one of a given feature, and so cannot be made round."""
        formulas = [self.derived[index] for index in self.given & self.derived.keys()]
        free = [own.features - self.given for own in formulas if not _has_maximum(own)]
        return [part for own in free if len(own) == 1 for part in own]

    def name_of(self, feature: int) -> Hashable:
        """The name of a feature, or of the one that it is a copy of."""
        return self.space.names[self.originals[feature]]

    def lay_out(self) -> None:
        """Cut the cells, and find the trees on them."""
        self.cells, self.splits, node_splits, self.after_hole = partition(*self._plan)
        self.cell_feature = cell_features(self.cells)
        self.allowed = np.ones(len(self.cell_feature), bool)
        found = [own for some in map(self._forests, self.sources, node_splits) for own in some]
        self.forest = concatenated([forest for forest, _ in found])
        self._places = [places for _, places in found]

    def without_trees(self, space: Space) -> "Layout":
        """A light copy that holds none of the user's objects but the models, and this `space`.

        `lay_out` gives it the same cells and trees again, whatever rows that space has as data.
        """
        light = copy.copy(self)
        light.space = space
        del light.resolver, light.limits, light.splits, light.forest, light._places
        return light

    def score_weights(self, source: Source, weights: np.ndarray) -> np.ndarray:
        """A combination of one model's scores, as a combination of the problem's scores.

        Leaves that are vectors have only the combinations that the outputs need, and not their
        multiples. Any other comes out as 0.
        """
        combined = []
        for other, basis in self._bases.items():
            if other is not source:
                combined.append(np.zeros(len(basis)))
            elif source.trees.value.shape[1] == 1:
                combined.append(basis @ weights)
            else:
                combined.append(1.0 * (basis == weights).all(1) - (basis == -weights).all(1))
        return np.concatenate(combined)

    def cancelling(self, solver: Solver) -> Solver:
        """The solver, made to cancel what two sources share in problems on this layout."""
        if len(self.sources) < 2:
            return solver
        source = np.arange(len(self.sources)).repeat([len(basis) for basis in self._bases.values()])
        model = np.array([id(own.fitted) for own in self.sources])[source]
        numbers, origins = map(np.concatenate, zip(*self._places, strict=True))
        return Cancelling(solver, Lineage(self.forest, numbers, origins, model, source))

    @cached_property
    def deviations(self) -> tuple[np.ndarray, np.ndarray]:
        """For each cell, the first and last cell that the models may see in its place."""
        return self.tolerances.reach(self.kinds, self.cells)

    @cached_property
    def is_read(self) -> np.ndarray:
        """Which features some tree splits on, directly or through their copy."""
        is_read = np.zeros(len(self.cells.integer), bool)
        is_read[split_features(self.forest, self.splits)] = True
        is_read[self.tolerances.feature] |= is_read[self.tolerances.copies]
        for index, formula in self.derived.items():
            is_read[list(formula.features)] |= is_read[index]
        return is_read

    @cached_property
    def origin(self) -> tuple[np.ndarray, np.ndarray]:
        """The features that a distance or a count of changes measures, and from which values."""
        features = [np.empty(0, np.intp)] + [part.features for part in self.distances]
        values = [np.empty(0)] + [part.origin for part in self.distances]
        return np.concatenate(features), np.concatenate(values)

    @cached_property
    def is_discrete(self) -> np.ndarray:
        """For each feature, whether it takes only multiples of a step, or only single values."""
        cells = self.cells
        return self.kinds.has_step | ~np.logical_or.reduceat(
            cells.low < cells.high, cells.start[:-1]
        )

    def _forests(self, source: Source, node_split: np.ndarray) -> list[tuple[Forest, _Places]]:
        """The trees of a source's scores, with their places in the model."""
        trees, basis = source.trees, self._bases[source]
        base = basis @ source.fitted.ensemble.base
        is_scalar = trees.value.shape[1] == 1
        numbers, score = np.arange(len(trees.root)), np.zeros(len(trees.root), np.int32)
        if is_scalar and basis.shape[1] > 1:
            is_used = basis.sum(axis=0) > 0
            numbers = numbers[is_used[trees.score]]
            score = (is_used.cumsum() - 1).astype(np.int32)[trees.score[is_used[trees.score]]]
        nodes = Nodes(trees.root[numbers], trees.left, trees.right, node_split)
        reached = reach(nodes, self.cells, self.splits, self.allowed)
        if is_scalar:
            forests = [gather(reached, node_split, trees.value[:, 0], score, base)]
        else:
            forests = [
                gather(reached, node_split, trees.value @ weights, score, base[k : k + 1])
                for k, weights in enumerate(basis)
            ]
        for forest in forests:
            forest.value[:] *= forest.split < 0
        return [(forest, (numbers[reached.decided < 0], reached.origin)) for forest in forests]


def _has_maximum(formula: Formula) -> bool:
    """Such a formula can have one value over a whole interval of a part."""
    compounds = (part for part in formula.parts if isinstance(part, Compound))
    return any(own.kind == MAXIMUM or any(map(_has_maximum, own.formulas)) for own in compounds)


def _score_bases(outputs: Sequence[ModelOutput]) -> dict[Source, np.ndarray]:
    """For each source, the combinations of its scores that become scores of the problem.

    Trees with one number per leaf keep their own scores. Trees with a vector per leaf are copied
    for each combination, so that the search sees a leaf's whole contribution at once.
    """
    wanted: dict[Source, list[np.ndarray]] = {}
    for output in outputs:
        # One class's raw score is checked through its probability, which takes all the scores.
        needs = combinations(replace(output, raw=False).definition)
        wanted.setdefault(output.source, []).extend(needs)
    bases = {}
    for source, needs in wanted.items():
        if source.trees.value.shape[1] == 1:
            bases[source] = np.eye(len(needs[0]))[np.any(needs, axis=0)]
        else:
            distinct = {max(tuple(weights), tuple(-weights)): None for weights in needs}
            bases[source] = np.array(list(distinct))
    return bases


def _check_size(bases: dict[Source, np.ndarray]) -> None:
    nodes = sum(
        len(source.trees.left) * (len(basis) if source.trees.value.shape[1] > 1 else 1)
        for source, basis in bases.items()
    )
    if nodes > MAX_NODES:
        raise InputError(
            f"The problem's trees have {nodes:,} nodes, and treeopt takes at most {MAX_NODES:,}. "
            "Use fewer or shallower trees, or fewer scenarios."
        )


def _named_values(parts: Sequence[object]) -> Values:
    """The values that `isin` and distances set apart."""
    values = []
    for part in parts:
        if isinstance(part, Membership):
            values.append(Values(np.full(len(part.values), part.feature), np.array(part.values)))
        elif isinstance(part, DistanceTerm):
            values.append(Values(part.features, part.origin))
    return Values.joined(values)


def _zeros(domain: Domain, numbers: list[int]) -> Values:
    """Thresholds at 0 for unbounded numbers: a sloped cell needs one end to derive the other."""
    unbounded = domain.feature[(domain.low <= -FAR) & (domain.high >= FAR)]
    unbounded = np.intersect1d(unbounded, numbers).astype(np.intp)
    return Values(unbounded, np.zeros(len(unbounded)))
