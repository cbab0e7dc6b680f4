"""Finding the relations that hold in every row of `data`, and cannot be chance.

A sample of rows suggests candidates at the cost of one matrix product. Each is then checked on all
rows, and kept only if so many rows agree that no search of this size would have found it by luck.
"""

import math
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from treeopt.compiler.relations import Relation, parts_of
from treeopt.compiler.space import Space
from treeopt.core.tolerances import FLOAT32_ROUNDING, RELATION_ROUNDING
from treeopt.expressions.algebra import Expression, FeatureExpression
from treeopt.expressions.terms import Input
from treeopt.model.labels import listing

MOST_COLUMNS = 150  # among which sums and products are sought

_WORK = 1 << 19  # sampled rows times columns squared
_FEW_ROWS, _MOST_ROWS = 48, 2048
_WEIGHTS = np.random.default_rng(0).uniform(1, 2, _MOST_ROWS)
_DEPENDENT = 1e-9  # the share of a column's variance that earlier columns may leave unexplained
_SURPRISE = 20.0  # A relation must be exp(20) times less likely than the search is large.
_OVERLAPS = 12.0  # rows in which dummies that share a name would both be 1, were they independent
_SEPARATOR = re.compile(r"[_=\[]")


def find_relations(space: Space) -> list[Relation]:
    if space.table is None:
        return []
    low, high = space.extent[:, : space.width]
    is_number = np.array([f.categories is None and not f.dropped for f in space.features])
    is_varied = is_number[: space.width] & (low < high) & (high < np.inf)
    is_flag = is_varied & (low == 0) & (high == 1)
    found = _Found(space, is_flag)
    found.add_named_dummies()
    is_varied[[index for own in found.relations for index in own.dummies]] = False
    columns = np.flatnonzero(is_varied if is_varied.sum() <= MOST_COLUMNS else is_varied & ~is_flag)
    if 2 <= len(columns) <= MOST_COLUMNS:
        columns, sample = _complete_sample(space, columns)
        for terms, coefficients in _sums(sample):
            found.add_sum(columns[terms].tolist(), coefficients)
        for triple in _products(sample):
            found.add_product(*columns[triple].tolist())
    return found.relations


def _complete_sample(space: Space, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some rows with no value missing, in as many of the columns as leave enough such rows."""
    assert space.table is not None
    count = min(max(_WORK // len(columns) ** 2, 2 * len(columns)), _MOST_ROWS // 2)
    sample = space.observed(columns, slice(None, None, max(space.table.n_rows // count, 1)))
    if (is_known := np.isfinite(sample)).all():
        return columns, sample
    order = np.argsort(-is_known.sum(axis=0), kind="stable")
    complete = np.logical_and.accumulate(is_known[:, order], axis=1).sum(axis=0)
    kept = np.sort(order[complete >= np.arange(len(order)) + min(20, len(sample) // 2)])
    return columns[kept], sample[is_known[:, kept].all(axis=1)][:, kept]


def _sums(sample: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Columns that seem to add up to a constant, each with a coefficient of 1 or -1."""
    if not sample.size:
        return
    centred = sample - sample.mean(axis=0)
    gram = centred.T @ centred
    sizes = np.sqrt(gram.diagonal())
    varied = np.flatnonzero(sizes > 0)
    gram = gram[varied][:, varied] / sizes[varied] / sizes[varied, None]
    unexplained = np.linalg.cholesky(gram + _DEPENDENT / 1e3 * np.eye(len(gram))).diagonal() ** 2
    is_dependent = unexplained < _DEPENDENT
    for last in np.flatnonzero(is_dependent[: len(sample) - 1]).tolist():
        basis = np.flatnonzero(~is_dependent[:last])
        shares = np.linalg.solve(gram[basis][:, basis], gram[basis, last])
        coefficients = np.rint(shares * sizes[varied[last]] / sizes[varied[basis]])
        if np.abs(coefficients).max(initial=0) == 1:
            used = np.flatnonzero(coefficients)
            yield varied[[*basis[used], last]].tolist(), np.append(coefficients[used], -1.0)


def _products(sample: np.ndarray) -> Iterator[list[int]]:
    """Columns a, b and c with `a * b == c` in a weighted sum of the rows."""
    weighted = np.abs(sample) * _WEIGHTS[: len(sample), None]
    totals, pairs = weighted.sum(axis=0), weighted.T @ np.abs(sample)
    order = totals.argsort()
    first = totals[order].searchsorted(pairs * (1 - FLOAT32_ROUNDING))
    end = totals[order].searchsorted(pairs * (1 + FLOAT32_ROUNDING))
    # Sparse columns are often all 0 in the sample, and would match every pair that never overlaps.
    for a, b in np.argwhere(np.triu((first < end) & (pairs > 0))).tolist():
        for c in order[first[a, b] : end[a, b]].tolist():
            if c not in (a, b):
                error = np.abs(sample[:, a] * sample[:, b] - sample[:, c])
                if (error <= 2 * FLOAT32_ROUNDING * np.abs(sample[:, c])).all():
                    yield [a, b, c]


class _Found:
    """Checks candidates, and says which feature of each follows from the others."""

    def __init__(self, space: Space, is_flag: np.ndarray) -> None:
        self._space, self._is_flag = space, is_flag
        self.relations: list[Relation] = []
        self._parts: dict[int, set[int]] = {}  # of each derived feature, and theirs in turn
        self._hashes: dict[int, np.ndarray] = {}  # of the rows of a sample, by its size

    def add_named_dummies(self) -> None:
        """Flags whose names begin alike, as those of `get_dummies` do, and are never 1 together."""
        groups: dict[str, list[int]] = {}
        for index, name in enumerate(
            self._space.names[: self._space.width] * bool(self._is_flag.sum() > 1)
        ):
            if isinstance(name, str):
                for separator in _SEPARATOR.finditer(name):
                    groups.setdefault(name[: separator.end()], []).append(index)
        taken: set[int] = set()
        low, high = self._space.extent
        for _, named in sorted(groups.items()):
            # A label may occur in no row of `data`. Any other column shows that it is no category.
            group = [index for index in named if not low[index] == high[index] == 0]
            if len(group) < 2 or not self._is_flag[group].all() or taken.intersection(group):
                continue
            if self._values(group, slice(64)).sum(axis=1).max() > 1:
                continue
            values = self._values(group)
            ones, counts = values.sum(axis=1), values.sum(axis=0)
            overlaps = (counts.sum() ** 2 - counts @ counts) / (2 * len(values))
            is_complete = bool(ones.min() == 1)
            is_sure = _is_surprising(values, _OVERLAPS) if is_complete else overlaps >= _OVERLAPS
            if ones.max() == 1 and is_sure and np.isin(values, (0, 1)).all():
                self._add_dummies(group, is_complete)
                taken.update(group)

    def add_sum(self, columns: list[int], coefficients: np.ndarray) -> None:
        values = self._values(columns)
        spare = np.abs(values) @ np.full(len(columns), self._rounding(columns))
        is_known = np.isfinite(spare)
        known, spare = values.compress(is_known, axis=0), spare[is_known]
        if self._is_flag[columns].all() and np.isin(known, (0, 1)).all():
            is_one = (values.sum(axis=1) == 1).all()
            if is_one and self._is_beyond_chance(columns):
                self._add_dummies(columns, True)
            return
        totals = known @ coefficients
        middle = totals[spare.argmin()]
        constants = chain([0.0], (float(f"{middle:.{digits}g}") for digits in range(1, 16)))
        total = next((c for c in constants if (np.abs(totals - c) <= spare).all()), None)
        if total is None or len(columns) < 3 or not self._is_beyond_chance(columns):
            return
        # A total is derived from its parts where that is possible, and otherwise the last column.
        signs, names, places = coefficients.tolist(), self._space.names, range(len(columns))
        is_finite = np.isfinite(values.compress(~is_known, axis=0))
        for place in sorted(places, key=lambda k: (signs.count(signs[k]) == 1, k), reverse=True):
            sign = signs[place]
            others = sorted((k for k in places if k != place), key=lambda k: sign * signs[k])
            # It must be missing exactly where one of its parts is.
            if (is_finite[:, others].all(axis=1) == is_finite[:, place]).all():
                terms: list[Any] = [(Input(names[columns[k]]), -sign * signs[k]) for k in others]
                if self._add(columns[place], Expression(terms, sign * total + 0.0)):
                    return

    def add_product(self, a: int, b: int, c: int) -> None:
        columns = list(dict.fromkeys((a, b, c)))
        if self._is_flag[columns].all() or not self._is_beyond_chance(columns):
            return
        low, high = self._space.extent
        ways = [(c, a, b, False), *[(a, c, b, True), (b, c, a, True)] * (a != b)]
        # The last column is derived, unless it would need a divisor that can be 0.
        ways.sort(key=lambda way: (way[3] and low[way[2]] <= 0 <= high[way[2]], -way[0]))
        for target, first, second, is_ratio in ways:
            wanted, x, y = self._values([target, first, second]).T
            with np.errstate(all="ignore"):
                computed = x / y if is_ratio else x * y
            if np.allclose(computed, wanted, self._rounding(columns), 0.0, equal_nan=True):
                left, right = self._feature(first), self._feature(second)
                if self._add(target, left / right if is_ratio else left * right):
                    return

    def _add(self, index: int, expression: Expression) -> bool:
        """Derive a feature, unless it is derived already or would then depend on itself."""
        text = f"{Input(self._space.names[index])} = {expression}"
        relation = Relation(text, index, expression, is_found=True)
        parts = parts_of(self._space, relation)
        parts = parts.union(*(self._parts.get(part, ()) for part in parts))
        if index in self._parts or index in parts:
            return False
        for known in self._parts.values():
            known |= parts if index in known else set()
        self._parts[index] = parts
        self.relations.append(relation)
        return True

    def _add_dummies(self, columns: list[int], is_complete: bool) -> None:
        names = listing([self._space.names[index] for index in columns])
        text = f"{'exactly' if is_complete else 'at most'} one of {names} is 1"
        self.relations.append(Relation(text, None, None, tuple(columns), is_complete, True))

    def _is_beyond_chance(self, columns: list[int]) -> bool:
        ways = min(len(columns) * math.log(2 * self._space.width), self._space.width * math.log(3))
        samples = (self._distinct_rows(columns, count) for count in (_FEW_ROWS, _MOST_ROWS))
        return any(_is_surprising(sample, ways + _SURPRISE) for sample in samples)

    def _distinct_rows(self, columns: list[int], count: int) -> np.ndarray:
        """Some columns of a sample. A copy of a row is no more evidence, unless all are flags."""
        assert self._space.table is not None
        rows = slice(None, None, max(self._space.table.n_rows // count, 1))
        values, width = _zeroed(self._values(columns, rows)), self._space.width
        if self._is_flag.all():
            return values
        if count not in self._hashes:
            others = _zeroed(self._values(list(range(0, width, math.ceil(width / 32))), rows))
            self._hashes[count] = others @ _WEIGHTS[-others.shape[1] :]
        hashes = self._hashes[count] + values @ _WEIGHTS[: len(columns)]
        return values[np.unique(hashes, return_index=True)[1]]

    def _values(self, columns: list[int], rows: slice = slice(None)) -> np.ndarray:
        return self._space.observed(np.array(columns), rows)

    def _feature(self, index: int) -> Expression:
        return FeatureExpression(self._space.names[index])

    def _rounding(self, columns: list[int]) -> float:
        is_single = self._space.has_dtype("float32")[columns].any()
        return FLOAT32_ROUNDING if is_single else RELATION_ROUNDING


def _zeroed(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0.0)


def _is_surprising(values: np.ndarray, least: float) -> bool:
    """Whether a shuffle leaves some column as it is with a chance of at most exp(-least)."""
    counts = (np.unique(column, return_counts=True)[1] for column in values.T)
    return any(-own @ np.log(own / len(values)) >= least for own in counts)
