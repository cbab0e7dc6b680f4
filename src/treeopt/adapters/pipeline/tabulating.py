"""Finding out what a step of an unknown class does, by running it.

Each of its outputs must follow from one of the pipeline's inputs. From labels it may follow in any
way, since all of them are tried. A number must pass as it is, or be capped, filled in or flagged
where it is missing; or else the step must take it for a label.
"""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from treeopt.adapters.pipeline.stages import Stage
from treeopt.adapters.pipeline.tracing import Column, Sample, refusal
from treeopt.model.labels import python_labels

if TYPE_CHECKING:
    from treeopt.adapters.pipeline.inputs import Inputs

_MOST_NUMBERS = 100  # of each numeric column's values, which are tried with some between them
_MOST_ROWS = 20_000  # of `data`, on which the findings are checked
_FAR = np.sort(np.outer([-1, 1], 2.0 ** np.arange(-20, 121, 2)).ravel())  # float32 holds them


class _Caps(NamedTuple):
    """What a winsoriser does to one column."""

    low: float
    high: float

    def transform(self, numbers: np.ndarray) -> np.ndarray:
        return np.clip(numbers, self.low, self.high)


_NO_CAPS = _Caps(-np.inf, np.inf)


class Tabulation:
    """One step under test. `columns` are its inputs, and `sample` gives them for encoded rows."""

    def __init__(
        self, inputs: "Inputs", step: Any, columns: list[Column], sample: Sample, place: str
    ) -> None:
        self._inputs, self._step, self._columns, self._sample = inputs, step, columns, sample
        self._refusal = partial(refusal, step, place)
        self._place, self._read = place, sorted({column.source for column in columns})

    def outputs(self) -> list[Column]:
        """The step's output columns. What it demands of its inputs is noted in their sources."""
        self._inputs.describe()
        for index in self._read:
            if not self._is_number(index):
                self._inputs.take_as_labels(index)
        has_new_labels = True
        while has_new_labels:
            data = self._inputs.encoded_data(_MOST_ROWS)
            rows = self._accepted_rows(data)
            origin, after_alone = self._origins(rows)
            self._mark_codes(rows, data, origin, after_alone)
            has_new_labels = self._inputs.describe()
        # The rows of `data`, and new combinations of their values, must agree with what was found.
        shuffled = np.random.default_rng(0).permuted(data, axis=0)
        rows = np.vstack([rows, data, shuffled])
        given = self._sample(rows)
        before, after = _as_numbers(given), self._transform(given, len(rows))
        if not _same(after_alone, after[: len(after_alone)]).all():
            raise self._refusal("its result for a row depends on the other rows, or on chance")
        far = self._far_out(rows[: len(_FAR)])
        outputs = [
            self._classify(source, rows, before, after[:, index], far[:, index])
            for index, source in enumerate(origin.tolist())
        ]
        self._note_fills(outputs, rows[:1])
        return outputs

    def _accepted_rows(self, data: np.ndarray) -> np.ndarray:
        """Encoded rows in which each input counts through those values that the step accepts."""
        inputs, usual = self._inputs, np.where(np.isnan(data).all(0), np.nan, np.fmax.reduce(data))
        plain = {i: _distinct(data[:, i], usual[i], self._is_number(i)) for i in self._read}
        self._run(_cycled(usual, plain))
        values = dict(plain)

        def extend(more: dict[int, Any]) -> list[int]:
            """Add values to those inputs for which the step takes them, and return the others."""
            longer = {i: np.append(values[i], own) for i, own in more.items() if len(own)}
            refused = _culprits(
                list(longer),
                lambda some: self._raises(_cycled(usual, plain | {i: longer[i] for i in some})),
            )
            values.update({i: own for i, own in longer.items() if i not in refused})
            return refused

        numbers = [i for i in self._read if self._is_number(i)]
        for index in extend({i: _between(plain[i]) for i in numbers}):
            inputs.take_as_labels(index)
        known = {i: inputs.codes(i, named=False) for i in self._read if i not in numbers}
        extend({i: np.setdiff1d(codes, plain[i]) for i, codes in known.items()})
        for index in extend({i: inputs.codes(i, named=True) for i in known}):
            inputs.sources[index].accepts_unseen = False
        for index in extend({i: [np.nan] for i in self._read if inputs.sources[i].accepts_missing}):
            inputs.sources[index].accepts_missing = False
        return _cycled(usual, values)

    def _origins(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The input behind each output, or -1 if it is constant; and the outputs for the rows.

        Some inputs at a time are moved on by a row, which tells one bit of each output's origin.
        """
        read = np.array(self._read)
        bits = np.arange(len(read)) >> np.arange(len(read).bit_length())[:, None] & 1 == 1
        is_moved = np.zeros((1 + 2 * len(bits), 1, rows.shape[1]), bool)
        is_moved[1:, 0, read] = np.vstack([bits, ~bits])
        tried = np.where(is_moved, np.roll(rows, 1, axis=0), rows)
        after, *others = np.split(self._run(np.concatenate(tried)), len(tried))
        with_bit, without = np.split(~_same(after, np.array(others)).all(axis=1), 2)
        if (with_bit & without).any():
            raise self._mixes()
        place = np.minimum(2 ** np.arange(len(bits)) @ with_bit, len(read) - 1)
        return np.where((with_bit | without).any(axis=0), read[place], -1), after

    def _mark_codes(
        self, rows: np.ndarray, data: np.ndarray, origin: np.ndarray, after: np.ndarray
    ) -> None:
        """Take as labels the numbers between which the step sees no difference."""
        for index in filter(self._is_number, self._read):
            own, is_given = after[:, origin == index], ~np.isnan(rows[:, index])
            is_new = is_given & ~np.isin(rows[:, index], data[:, index])
            is_level: Any = _same(own, own[is_new.argmax()]).all(axis=1)
            if is_new.any() and is_level[is_new].all() and not is_level[is_given].all():
                self._inputs.take_as_labels(index)

    def _far_out(self, rows: np.ndarray) -> np.ndarray:
        """The outputs where every number that the step gets is one of `_FAR`."""
        given = self._sample(rows[np.arange(len(_FAR)) % len(rows)])
        frame = pd.DataFrame(given).copy()
        for position, column in enumerate(self._columns):
            if self._is_number(column.source) and not column.discrete:
                frame.isetitem(position, _FAR)
        return self._transform(frame if hasattr(given, "iloc") else frame.to_numpy(), len(_FAR))

    def _classify(
        self, source: int, rows: np.ndarray, before: np.ndarray, after: np.ndarray, far: np.ndarray
    ) -> Column:
        """One output as a column. `before` has all the step's inputs for the encoded `rows`."""
        if source < 0:
            if not _same(after, after[0]).all():
                raise self._mixes()
            if not _same(far, after[0]).all():
                raise self._refusal(
                    "one of its outputs changes only for numbers beyond those in `data`. Use one "
                    "of scikit-learn's steps for that, such as Binarizer"
                )
            return Column(self._read[0], discrete=True, holds_nan=False)
        is_missing = np.isnan(rows[:, source])
        at_missing = after[is_missing]
        own = [position for position, c in enumerate(self._columns) if c.source == source]
        if not _same(at_missing, at_missing[:1]).all():
            raise self._mixes()
        holds_nan, is_number = bool(np.isnan(at_missing).any()), self._is_number(source)
        for position in own:
            is_given = ~is_missing & ~np.isnan(before[:, position])
            column = self._passed(position, before[is_given, position], after[is_given], far)
            if column is not None:
                return column._replace(holds_nan=holds_nan)
        # Otherwise it must be a function of a few keys: labels, bins, or whether it is missing.
        if not is_number:
            keys = rows[:, source]
        elif all(self._columns[position].discrete for position in own):
            keys = pd.util.hash_pandas_object(pd.DataFrame(before[:, own]), index=False).to_numpy()
        elif _same(np.append(far, after[~is_missing]), far[0]).all():
            keys = is_missing
        else:
            raise self._refusal(
                f"it does more to the number {self._inputs.features[source].name!r} than cap it or "
                "fill it in. Use one of scikit-learn's steps for that, or if those numbers are "
                "labels, give them the category dtype"
            )
        _, first, key = np.unique(keys, return_index=True, return_inverse=True)
        if not _same(after, after[first][key]).all():
            raise self._mixes()
        return Column(source, discrete=True, holds_nan=holds_nan)

    def _passed(
        self, position: int, before: np.ndarray, after: np.ndarray, far: np.ndarray
    ) -> Column | None:
        """The step's input at a position as an output, if that has the same values but for caps."""
        column, caps = self._columns[position], _NO_CAPS
        if self._is_number(column.source) and not column.discrete:
            caps = _Caps(*np.where(far == _FAR, _FAR * np.inf, far)[[0, -1]].tolist())
            before, after = np.append(before, _FAR), np.append(after, far)
        if not np.array_equal(caps.transform(before), after):
            return None
        stage = Stage(caps, partial(np.zeros, (1, 1)), self._place)
        return column if caps == _NO_CAPS else column._replace(path=(*column.path, (stage, 0)))

    def _note_fills(self, outputs: list[Column], row: np.ndarray) -> None:
        """Note the labels that the step puts in for missing ones, as a later encoder lists them."""
        sources = self._inputs.sources
        row = np.where([source.accepts_missing for source in sources], np.nan, row)
        filled = python_labels(pd.DataFrame(self._step.transform(self._sample(row))).iloc[0])
        for column, fill in zip(outputs, filled, strict=True):
            if not (column.discrete or column.holds_nan or self._is_number(column.source)):
                sources[column.source].fill = fill

    def _is_number(self, source: int) -> bool:
        return self._inputs.features[source].categories is None

    def _raises(self, rows: np.ndarray) -> bool:
        try:
            self._step.transform(self._sample(rows))
        except (KeyError, TypeError, ValueError):
            return True
        return False

    def _run(self, rows: np.ndarray) -> np.ndarray:
        return self._transform(self._sample(rows), len(rows))

    def _transform(self, given: Any, n_rows: int) -> np.ndarray:
        try:
            result = _as_numbers(self._step.transform(given))
        except (KeyError, TypeError, ValueError) as error:
            reason = (
                f"treeopt does not know its class, and it failed on rows made to probe it ({error})"
            )
            raise self._refusal(reason) from error
        if len(result) != n_rows:
            raise self._refusal("it drops rows. Take it out of the pipeline once that is fitted")
        return result

    def _mixes(self) -> Exception:
        return self._refusal(
            "one of its outputs depends on several columns, or on chance. Optimise the steps after "
            "it, whose features are its outputs"
        )


def needs_data(step: Any, place: str) -> Exception:
    return refusal(
        step,
        place,
        "treeopt does not know its class, and reads such a step by running it on each label. Pass "
        "the training rows as `data`, in a frame or a dense array",
    )


def _distinct(column: np.ndarray, usual: float, is_number: bool) -> np.ndarray:
    values = np.unique(column[np.isfinite(column)])
    if is_number and len(values) > _MOST_NUMBERS:
        values = values[np.linspace(0, len(values) - 1, _MOST_NUMBERS).astype(np.intp)]
    return values if len(values) else np.array([usual])


def _between(values: np.ndarray) -> np.ndarray:
    """Two numbers within each gap between some rising values, or just above a single one."""
    steps = np.outer(np.diff(values) if len(values) > 1 else [1.0], [0.3819, 0.7071])
    return (values[: len(steps), None] + steps).ravel()


def _cycled(usual: np.ndarray, values: dict[int, np.ndarray]) -> np.ndarray:
    rows = np.tile(usual, (max(map(len, values.values())), 1))
    for index, own in values.items():
        rows[:, index] = np.resize(own, len(rows))
    return rows


def _culprits(suspects: Sequence[int], fails: Callable[[Sequence[int]], bool]) -> list[int]:
    """Those that fail a test alone, found by halving the groups that fail it."""
    if not suspects or not fails(suspects):
        return []
    half = len(suspects) // 2
    return (
        _culprits(suspects[:half], fails) + _culprits(suspects[half:], fails)
        if half
        else [*suspects]
    )


def _as_numbers(rows: Any) -> np.ndarray:
    """A table as float64, with a hash for each text and NaN for what is missing."""
    frame = pd.DataFrame(rows.toarray() if hasattr(rows, "toarray") else rows)
    numbers = np.empty(frame.shape, order="F")
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind == "O":
            codes, labels = pd.factorize(column)
            own = [float(x) if isinstance(x, Real) else float(hash(x)) for x in labels.tolist()]
            numbers[:, position] = np.append(own, np.nan)[codes]
        else:
            numbers[:, position] = column.to_numpy(np.float64, na_value=np.nan)
    return numbers


def _same(first: Any, second: Any) -> np.ndarray:
    return (first == second) | (np.isnan(first) & np.isnan(second))
