"""The rows that link the user's variables to the cells that a model's binaries choose."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from treeopt.backends.program import LinearRows
from treeopt.core.arrays import expand
from treeopt.embedding.hosts.base import Host, Linear
from treeopt.embedding.inputs import Inputs, Number
from treeopt.mip.affine import dense_row, gather
from treeopt.mip.model import MisicModel
from treeopt.mip.table import TableModel


class _Link(NamedTuple):
    """`low <= total - (the weight of the chosen option) <= high`; other options weigh 0."""

    total: Linear
    options: np.ndarray
    weights: np.ndarray
    low: float = -np.inf
    high: float = np.inf


def add_copies(number: Number, host: Host) -> list[Any]:
    """Add a variable for each of the input's `units` but the first, and the rows that set them."""
    (variables, coefficients, constant), copies = number.total, []
    for unit, larger in pairwise(number.units):
        low, high = (np.array([end - constant]) / larger for end in (number.low, number.high))
        copies += host.add_columns(low, high, np.array([False]))
        row = dense_row(np.array([*coefficients, -larger]) / unit)
        host.add_rows([*variables, copies[-1]], LinearRows(row, np.zeros(1), np.zeros(1)))
        variables, coefficients = copies[-1:], [larger]
    if copies:
        host.keep(copies[-1])
    return copies


def link_rows(
    model: MisicModel | TableModel, inputs: Inputs, copies: dict[int, list[Any]]
) -> tuple[list[Any], LinearRows]:
    """The user's variables, and rows over the model's columns, the output and those variables."""
    links = list(_links(model, inputs, copies))
    variables = [variable for link in links for variable in link.total.variables]
    owner, options = _flat([link.options for link in links])
    _, weights = _flat([link.weights for link in links])
    weighing = gather((len(links), len(model.choices.cell)), owner, options, weights)
    chosen = weighing @ model.indicators
    row, _ = expand(chosen.indptr[:-1], chosen.indptr[1:])
    is_constant = chosen.indices == model.width - 1
    own_row, coefficients = _flat([link.total.coefficients for link in links])
    matrix = gather(
        (len(links), model.width + len(variables)),
        np.append(row[~is_constant], own_row),
        np.append(chosen.indices[~is_constant], model.width + np.arange(len(variables))),
        np.append(-chosen.data[~is_constant], coefficients),
    )
    constant = np.bincount(row, chosen.data * is_constant, len(links))
    shift = constant - [link.total.constant for link in links]
    low, high = shift + [link.low for link in links], shift + [link.high for link in links]
    return variables, LinearRows(matrix, low, high)


def _flat(lists: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """For each item of some lists, the number of its list, and the item."""
    owner = np.repeat(np.arange(len(lists)), [len(items) for items in lists])
    return owner, np.concatenate([np.empty(0), *lists])


def _links(
    model: MisicModel | TableModel, inputs: Inputs, copies: dict[int, list[Any]]
) -> Iterator[_Link]:
    start, cells = model.choices.start, model.problem.cells
    low, high = cells.low[model.choices.cell], cells.high[model.choices.cell]
    for feature, number in inputs.numbers.items():
        options = np.arange(start[feature], start[feature + 1])
        (variables, coefficients, constant), unit = number.total, number.units[-1]
        total = Linear(variables, [coefficient / unit for coefficient in coefficients], 0.0)
        if copies[feature]:
            total = Linear(copies[feature][-1:], [1.0], 0.0)
        if math.isfinite(number.low):
            yield _Link(total, options, (low[options] - constant) / unit, low=0.0)
        if math.isfinite(number.high):
            yield _Link(total, options, (high[options] - constant) / unit, high=0.0)
    for feature, switches in inputs.switches.items():
        options = np.arange(start[feature], start[feature + 1])
        for value, binary in switches:
            own = options[np.isnan(low[options]) if math.isnan(value) else low[options] == value]
            yield _Link(binary, own, np.ones(len(own)), 0.0, 0.0)
