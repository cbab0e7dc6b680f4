"""The bound under constraints, which alternates between message passing and the master LP.

A pass works on the sum of the rows, each times its dual. Its messages give an estimate of every
row, and the master LP over those gives the bound, the duals for the next pass, and an input.
"""

from typing import NamedTuple

import numpy as np

from treeopt.core.jit import signed, subkernel
from treeopt.core.tolerances import SUM_ROUNDING
from treeopt.search.messages.branching import Branching, Split, no_split
from treeopt.search.messages.estimates import (
    Estimates,
    find_best,
    fix_slots,
    new_estimates,
    price,
    tabulate_trees,
)
from treeopt.search.messages.master_lp import Master, new_master, round_mixture, solve_master
from treeopt.search.messages.passing import Messages
from treeopt.search.messages.softmax import make_valid, move_tangent, set_tangent
from treeopt.search.node import DEAD, Node, larger
from treeopt.search.rows import ScaledRows, inputs_around

KEPT_SHARE = 0.3  # of a slot's reduced cost, which a pass leaves for the master LP to see
_DECAY = 0.5  # A row with trees keeps this share of its dual, so that its messages stay of use.
_ACCURACY = 0.02  # of the master LP, as a share of the gap


class Constrained(NamedTuple):
    """What one thread needs beyond the scratch space of a search without constraints."""

    scaled: ScaledRows
    estimates: Estimates
    master: Master
    highest: np.ndarray  # (rows,) the most that each rival row can reach
    values: np.ndarray  # (rows,)
    x: np.ndarray  # (axes,) the input that stands for the mixture


def new_constrained(scaled: ScaledRows, largest: Node) -> Constrained:
    n_rows, n_axes = len(largest.duals), len(largest.axes)
    estimates, master = new_estimates(largest), new_master(n_rows, n_axes)
    highest, values = np.empty((2, n_rows))
    return Constrained(scaled, estimates, master, highest, values, np.empty(n_axes))


@subkernel
def apply_duals(node: Node, constrained: Constrained, messages: Messages) -> None:
    """Set the scores' weights and the slots' terms for a pass."""
    scaled, estimates, duals = constrained.scaled, constrained.estimates, constrained.master.duals
    for index in range(len(scaled.logits)):
        set_tangent(scaled, scaled.logits[index], node.duals)
    for row in range(len(duals)):
        duals[row] = node.duals[row]["dual"]
        constrained.master.rounding[row] = SUM_ROUNDING * scaled.rows[row]["magnitude"]
    for score in range(len(messages.weight)):
        weight = 1e-30  # A linking tree counts towards score 0, which may be in no row.
        for row in range(len(duals)):
            weight += duals[row] * scaled.weights[row, score]
        messages.weight[score] = weight
    price(estimates.terms, duals, len(node.slots), estimates.priced)
    for slot in range(len(node.slots)):
        messages.term[slot] = larger(estimates.priced[2 * slot], estimates.priced[2 * slot + 1])


@subkernel
def master_bound(
    node: Node, constrained: Constrained, messages: Messages, target: float
) -> tuple[float, float]:
    """After a pass, estimate the rows and solve the master LP. Return its bound and the work."""
    scaled, estimates = constrained.scaled, constrained.estimates
    tabulate_trees(node, messages, scaled, estimates)
    for index in range(len(scaled.logits)):
        logit = scaled.logits[index]
        for rival in range(logit["first"], logit["end"]):
            constrained.values[rival] = estimates.base[rival]
            most = find_best(node, estimates.table[rival], estimates.best)
            constrained.highest[rival] = estimates.base[rival] + most
        if not make_valid(node, scaled, logit, estimates, constrained.highest, target):
            return DEAD, 0.0
    accuracy = _ACCURACY if len(node.leaves) else 0.0
    bound, steps = solve_master(node, estimates, constrained.master, target, accuracy)
    n_rows = len(node.duals)
    return bound, 1 + 0.001 * n_rows * (2 * len(node.slots) + n_rows) * (steps + 8)


@subkernel
def choose_input(
    node: Node, constrained: Constrained, branching: Branching, chosen: np.ndarray
) -> float:
    """Round the mixture to a slot and an input on each axis. Return the most that it straddles."""
    for slot in range(len(node.slots)):
        branching.slots[slot]["straddle"] = 0.0
    most = 0.0
    for axis in range(len(node.axes) - 1):
        chosen[axis], constrained.x[axis], threshold, gain = round_mixture(
            node, axis, constrained.estimates, constrained.master
        )
        branching.slots[threshold]["straddle"], most = gain, max(most, gain)
    return most


@subkernel
def fix_by_reduced_cost(
    node: Node, constrained: Constrained, bound: float, target: float, allowance: np.ndarray
) -> None:
    """Rule out the slots that cost more than the gap, or more than one row has to spare.

    Fills in how far below its tree's best a leaf of each score may be, by the same two rules.
    """
    scaled, estimates, master = constrained.scaled, constrained.estimates, constrained.master
    gap = bound - target
    price(estimates.table, master.duals, len(node.slots), estimates.priced)
    for score in range(len(allowance)):
        weight = 0.0
        for row in range(len(master.duals)):
            weight += master.duals[row] * scaled.weights[row, score]
        allowance[score] = gap / weight if weight > 0 else np.inf
    for row in range(-1, len(master.duals)):  # -1 stands for the priced sum
        values = estimates.table[row] if row >= 0 else estimates.priced
        spare = find_best(node, values, estimates.best)
        if row >= 0:
            spare += estimates.base[row] + master.rounding[row] - (0.0 if row else target)
            for score in range(len(allowance)):
                if scaled.weights[row, score] > 0:
                    allowance[score] = min(allowance[score], spare / scaled.weights[row, score])
        fix_slots(node, values, estimates.best, spare if row >= 0 else gap)


@subkernel
def update_duals(node: Node, constrained: Constrained) -> float:
    """Set the node's duals and tangents for the next pass. Return the bound that it starts from."""
    scaled, estimates, master = constrained.scaled, constrained.estimates, constrained.master
    bound = 0.0
    for row in range(len(node.duals)):
        least = scaled.rows[row]["least_dual"]
        least = max(least, _DECAY * node.duals[row]["dual"]) if least > 0 else 0.0
        node.duals[row]["dual"] = master.trial[row] = max(master.duals[row], least)
        bound += master.trial[row] * (estimates.base[row] + master.rounding[row])
    for index in range(len(scaled.logits)):
        logit, values = scaled.logits[index], constrained.values
        for rival in range(logit["first"], logit["end"]):
            at_mixture = values[rival] - estimates.base[rival] + master.mixed[rival]
            values[rival] = at_mixture if logit["sign"] > 0 else constrained.highest[rival]
        move_tangent(scaled.rows, logit, values, node.duals)
    if len(scaled.logits):
        return np.inf  # The next pass works on other rows than these estimates do.
    price(estimates.table, master.trial, len(node.slots), estimates.priced)
    return bound + find_best(node, estimates.priced, estimates.best)


@subkernel
def round_input(
    node: Node, constrained: Constrained, chosen: np.ndarray, cell: np.ndarray, x: np.ndarray
) -> Split:
    """Move the chosen inputs to the nearest that exist, and write them by feature.

    Returns a split that rules out the one which moves furthest, if any moves.
    """
    split, furthest = no_split(), 0.0
    for axis in range(len(node.axes) - 1):
        index, feature = signed(chosen[axis]), signed(node.axes[axis]["origin"])
        x[feature], wanted = 0.0, constrained.x[axis]
        if node.slots[index]["is_sloped"]:
            lower, below, above = inputs_around(
                constrained.scaled, node.slots[index], feature, wanted
            )
            is_lower = wanted - below <= above - wanted
            x[feature] = below if is_lower else above
            cell[feature] = lower + (x[feature] > constrained.scaled.high[lower])
            if below < above and abs(x[feature] - wanted) / (above - below) > furthest:
                furthest = abs(x[feature] - wanted) / (above - below)
                split = Split(axis, index + 1, index, below, above, is_lower)
    return split
