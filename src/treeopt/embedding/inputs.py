"""The `inputs` of `embed`: from what the user passes to what each feature of each row is."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from treeopt.adapters import Fitted
from treeopt.compiler.domain import Limits
from treeopt.compiler.named_labels import NamedLabels
from treeopt.compiler.space import Space
from treeopt.compiler.values import by_index
from treeopt.embedding.hosts import LIBRARIES
from treeopt.embedding.hosts.base import Host, Linear
from treeopt.errors import InputError
from treeopt.model.ranges import is_missing

_WIDEST_VARIABLE = 1024  # in its own unit
_UNIT_STEP = 64  # a power of two, which loses no digits; SCIP substitutes no ratio over 1,000


class Number(NamedTuple):
    """A numeric feature that the solver chooses."""

    total: Linear
    low: float
    high: float
    is_integer: bool
    step: float  # between its values, if it is a multiple of one whole variable; else 0

    @property
    def units(self) -> list[float]:
        """The unit of the variables in `total`, and then that of each copy that it needs.

        A solver ignores a tiny gain per unit of a variable, though over a range of millions it adds
        up. So a wide input gets copies in ever larger units, by steps small enough for presolving
        to substitute them, and the last copy is the one that is linked to the thresholds.
        """
        units = [max(map(abs, self.total.coefficients), default=0.0) or 1.0]
        while _WIDEST_VARIABLE * units[-1] < self.high - self.low < math.inf:
            units.append(_UNIT_STEP * units[-1])
        return units


class Inputs(NamedTuple):
    """One row's inputs by feature index."""

    numbers: dict[int, Number]
    switches: dict[int, list[tuple[float, Linear]]]  # each encoded value, with its binary
    limits: Limits  # of all features, the constants too


def split_rows(inputs: Any, space: Space) -> tuple[list[dict[Any, Any]], bool]:
    """One mapping for each row, and whether the user gave a batch rather than one row."""
    if hasattr(inputs, "columns") and hasattr(inputs, "iloc"):
        known = [name for name in inputs.columns if space.find(name) is not None]
        return inputs[known].to_dict("records"), True
    if hasattr(inputs, "items") and _is_keyed_by_row(list(inputs.keys()), space):
        rows: dict[Any, dict[Any, Any]] = {}
        for (row, key), value in inputs.items():
            rows.setdefault(row, {})[key] = value
        return list(rows.values()), True
    if hasattr(inputs, "items"):
        columns = {key: _by_label(value, key, space) for key, value in inputs.items()}
        parts = [part for value in columns.values() for part in _parts(value)]
        lengths = {len(_items(part)) for part in parts if _is_vector(part)}
        if len(lengths) > 1:
            raise InputError(f"The columns of `inputs` have different lengths: {sorted(lengths)}.")
        _check_row_orders(columns)
        if not lengths:
            return [columns], False
        listed = {key: _column(value, *lengths) for key, value in columns.items()}
        return [
            dict(zip(listed, row, strict=True)) for row in zip(*listed.values(), strict=True)
        ], True
    if not (_is_vector(inputs) or isinstance(inputs, tuple)):
        raise InputError(f"`inputs` must be a dict keyed by feature, not {type(inputs).__name__}.")
    items = _items(inputs)
    if all(_is_vector(item) or isinstance(item, Mapping | tuple) for item in items):
        return [row for item in items for row in split_rows(item, space)[0]], True
    if len(items) != len(space.names):
        raise InputError(
            f"A row of `inputs` has {len(items)} values for {len(space.names)} features."
        )
    return [dict(zip(space.names, items, strict=True))], False


def lacking_labels(
    model: Any, inputs: Any, host: Host, fitted: Fitted
) -> dict[int, tuple[Hashable, ...]]:
    """By column, the labels in `inputs` that the model has not seen or does not store."""
    space = Space([(model, fitted)])
    labels: dict[Hashable, list[Any]] = defaultdict(list)
    for row in split_rows(inputs, space)[0]:
        for index, value in by_index(space, row, "inputs").items():
            name = space.names[index]
            if isinstance(value, Mapping):
                labels[name] += value.keys()
            elif space.features[index].categories is not None and host.linear(value) is None:
                labels[name].append(_constant(value, name))
    return NamedLabels([], [], Limits(labels, {}), None).lacking(model, fitted)


def read_row(row: dict[Any, Any], space: Space, host: Host) -> Inputs:
    given = by_index(space, row, "inputs")
    numbers, switches, fixed, may_be_missing = {}, {}, {}, []
    bounds: dict[Any, Any] = {}
    for index, (name, feature) in enumerate(zip(space.names, space.features, strict=True)):
        if index not in given:
            raise InputError(f"`inputs` lacks {name!r}. Give it a variable or a constant.")
        value = given[index]
        if isinstance(value, Mapping):
            if feature.categories is None:
                _check_not_rows(value, name, host)
            switches[index] = [
                (space.encode(index, label), _switch(binary, name, host))
                for label, binary in value.items()
            ]
            # A model may take a number, such as -999, for missing.
            pairs = zip(value, switches[index], strict=True)
            bounds[name] = {label for label, (code, _) in pairs if not math.isnan(code)}
            may_be_missing += [name] * (len(bounds[name]) < len(value))
        elif (total := host.linear(value)) is None:
            fixed[name] = _constant(value, name)
        elif feature.categories is not None:
            raise InputError(
                f"Feature {name!r} is a category. Give it one binary for each label that it may "
                f"take, as in {{{feature.categories[0]!r}: variable, ...}}, or one label."
            )
        else:
            numbers[index] = number = _number(total, host)
            bounds[name] = (number.low, number.high)
    whole = tuple(space.names[index] for index, number in numbers.items() if number.is_integer)
    return Inputs(numbers, switches, Limits(bounds, fixed, whole, tuple(may_be_missing)))


def _number(total: Linear, host: Host) -> Number:
    low = high = total.constant
    is_integer = float(total.constant).is_integer()
    steps = []
    for variable, coefficient in zip(total.variables, total.coefficients, strict=True):
        if coefficient:
            *ends, is_whole = host.domain(variable)
            least, most = sorted(coefficient * end for end in ends)
            low, high = low + least, high + most
            is_integer &= is_whole and float(coefficient).is_integer()
            steps.append(abs(coefficient) * is_whole)
    return Number(total, low, high, is_integer, steps[0] if len(steps) == 1 else 0.0)


def _check_not_rows(binaries: Mapping[Any, Any], name: Any, host: Host) -> None:
    """Raise if a choice among numbers is rather a variable for each row, as from `addVars`."""
    for total in filter(None, map(host.linear, binaries.values())):
        number = _number(total, host)
        if not number.is_integer or (len(total.variables) == 1 and number.high > 1):
            raise InputError(
                f"The input {name!r} is a dict, which chooses one of its keys, but its values are "
                "not binary. For a variable in each row, pass list(variables.values())."
            )


def _switch(binary: Any, name: Any, host: Host) -> Linear:
    total = host.linear(binary)
    if total is None and _constant(binary, name) not in (0, 1):
        raise InputError(f"Each label of {name!r} needs a binary variable, 0 or 1, not {binary!r}.")
    return total or Linear([], [], float(binary))


def _constant(value: Any, name: Any) -> Any:
    if type(value).__module__.partition(".")[0] in LIBRARIES:
        raise InputError(
            f"The input {name!r} is not a linear expression of this solver. Add a variable that "
            "equals it, and pass that."
        )
    return math.nan if is_missing(value) else value


def _is_keyed_by_row(keys: list[Any], space: Space) -> bool:
    """Whether the keys are pairs of a row and a feature, as those of an indexed variable are."""
    are_pairs = all(isinstance(key, tuple) and len(key) == 2 for key in keys)
    return bool(keys) and are_pairs and space.find(keys[0]) is None


def _by_label(value: Any, key: Any, space: Space) -> Any:
    """An indexed Pyomo component as the binaries of a category's labels. Else it is a vector."""
    index = space.find(key) if _is_indexed(value) else None
    is_category = index is not None and space.features[index].categories is not None
    return dict(value.items()) if is_category else value


def _check_row_orders(columns: dict[Any, Any]) -> None:
    """Raise if two vectors would pair their rows one way by position and another by index."""
    first: dict[frozenset[Hashable], tuple[Any, list[Hashable]]] = {}
    for key, value in columns.items():
        for part in _parts(value):
            if _is_indexed(part) or hasattr(part, "iloc"):
                order = list(part.keys())
                other, expected = first.setdefault(frozenset(order), (key, order))
                if order != expected:
                    raise InputError(
                        f"The inputs {other!r} and {key!r} index the same rows in different "
                        "orders. Put them in one order, or pass lists to pair them by position."
                    )


def _is_indexed(value: Any) -> bool:
    return hasattr(value, "is_indexed") and value.is_indexed()


def _is_vector(value: Any) -> bool:
    return isinstance(value, list | range) or getattr(value, "ndim", 0) > 0 or _is_indexed(value)


def _items(vector: Any) -> list[Any]:
    if _is_indexed(vector):
        return list(vector.values())
    if hasattr(vector, "iloc") or not hasattr(vector, "shape"):
        return list(vector)
    return [vector[index] for index in range(vector.shape[0])]


def _parts(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, Mapping) else [value]


def _column(value: Any, rows: int) -> list[Any]:
    """A feature's input in each row. What is not a vector is shared by all rows."""
    if isinstance(value, Mapping):
        columns = {label: _column(binary, rows) for label, binary in value.items()}
        return [{label: column[row] for label, column in columns.items()} for row in range(rows)]
    return _items(value) if _is_vector(value) else [value] * rows
