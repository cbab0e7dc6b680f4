"""The master LP against SciPy's, and the softmax's tangents against the softmax."""

import itertools

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.special import logsumexp

from treeopt.core.jit import lean_kernel
from treeopt.search.messages.estimates import new_estimates
from treeopt.search.messages.master_lp import new_master, solve_master
from treeopt.search.messages.softmax import make_valid, move_tangent, set_tangent
from treeopt.search.node import empty_node
from treeopt.search.rows import ROW, ScaledRows
from treeopt.search.standard import LOGIT

AXES, SLOTS = 3, 4  # on each axis
INPUTS = np.array(list(itertools.product(range(2 * SLOTS), repeat=AXES))) + 2 * SLOTS * np.arange(
    AXES
)


def random_estimates(rng, n_rows):
    """A node with some dead slots, random estimates, and the rows' values at its corners."""
    node = empty_node((AXES + 1, AXES * SLOTS, 1, 1, 1, 1, 0, 0, 4, AXES, n_rows, 0, 0, 0))
    node.axes["slot"] = SLOTS * np.arange(AXES + 1)
    node.slots["is_alive"] = (rng.random(AXES * SLOTS) < 0.7) | (
        np.arange(AXES * SLOTS) % SLOTS == 1
    )
    estimates = new_estimates(node)
    estimates.table[:], estimates.base[:] = (
        rng.normal(size=estimates.table.shape),
        rng.normal(size=n_rows),
    )
    return node, estimates, INPUTS[node.slots["is_alive"][INPUTS // 2].all(axis=1)]


def values_at(estimates, corners):
    return estimates.base[:, None] + estimates.table[:, corners].sum(axis=2)


@lean_kernel
def master_bound(node, estimates, master):
    return solve_master(node, estimates, master, -100.0, 0.0)[0]


@pytest.mark.parametrize("n_rows", [1, 2, 3, 6])
def test_the_master_lp_finds_the_best_mixture_of_all_corners(n_rows):
    feasible = 0
    for seed in range(20):
        node, estimates, corners = random_estimates(np.random.default_rng(seed), n_rows)
        estimates.base[1:] -= 3 / n_rows
        if n_rows == 3 and seed % 2:  # an equality
            estimates.table[2], estimates.base[2] = -estimates.table[1], -estimates.base[1]
        values, master = values_at(estimates, corners), new_master(n_rows, AXES)
        master.duals[:], master.rounding[:] = np.eye(n_rows)[0], 1e-17

        bound = master_bound(node, estimates, master)

        best = linprog(
            -values[0], -values[1:], np.zeros(n_rows - 1), np.ones((1, len(corners))), [1]
        )
        if not best.success:
            assert bound <= -100
            continue
        feasible += 1
        mixed = (
            values_at(estimates, master.corners[master.share > 0]) @ master.share[master.share > 0]
        )
        assert bound == pytest.approx(-best.fun, abs=1e-9)
        assert bound == pytest.approx((master.duals @ values).max(), abs=1e-9)
        assert (master.share.sum(), mixed[0]) == pytest.approx((1, bound), abs=1e-9)
        assert mixed == pytest.approx(master.mixed, abs=1e-12)
        assert mixed[1:].min(initial=0) > -1e-12
    assert 5 < feasible < 20 or n_rows == 1


@lean_kernel
def estimate_softmax(node, scaled, estimates, highest, target):
    return make_valid(node, scaled, scaled.logits[0], estimates, highest, target)


@lean_kernel
def move_and_set(node, scaled, values):
    move_tangent(scaled.rows, scaled.logits[0], values, node.duals)
    set_tangent(scaled, scaled.logits[0], node.duals)


def softmax_rows(rng, sign):
    """Row 0 is a softmax of the three rival rows that follow it."""
    rows, weights, unused = np.zeros(4, ROW), np.eye(4), np.zeros((1, 0))
    rows["shift"][1:], rows["magnitude"], weights[1:, 0] = rng.normal(size=3), 100.0, 1.0
    logits = np.array([(0, sign, 1, 4)], LOGIT)
    no_terms = unused, unused, unused[0], unused[0], np.zeros(0, bool), np.zeros(0, int)
    return ScaledRows(logits, weights.copy(), *no_terms, weights, rows)


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_a_softmax_estimate_cuts_off_no_input_that_reaches_the_target(sign):
    cut_off = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        (node, estimates, corners), scaled = random_estimates(rng, 4), softmax_rows(rng, sign)
        node.duals["share"][1:] = shares = rng.dirichlet(np.ones(3))
        estimates.table[0], estimates.base[0] = (
            shares @ estimates.table[1:],
            shares @ estimates.base[1:],
        )
        before = values_at(estimates, corners)
        true = -sign * logsumexp(scaled.rows["shift"][1:, None] - sign * before[1:], axis=0)
        highest, target = before.max(axis=1), np.quantile(true, 0.98)

        assert not estimate_softmax(node, scaled, estimates, highest, true.max() + 20)
        assert estimate_softmax(node, scaled, estimates, highest, target)

        after = values_at(estimates, corners)
        assert (after[0] >= true - 1e-12).all()
        assert (after[1:, true >= target] >= 0).all()
        cut_off += (after[1:] < 0).any()
    assert cut_off > (10 if sign > 0 else 0)


def test_the_tangent_moves_to_the_gradient_at_a_point():
    rng = np.random.default_rng(0)
    node, scaled, values = random_estimates(rng, 4)[0], softmax_rows(rng, 1.0), rng.normal(size=4)
    node.duals["share"][1:] = 1 / 3
    for _ in range(40):
        move_and_set(node, scaled, values)
    exponents = scaled.rows["shift"][1:] - values[1:]
    assert scaled.weights[0] == pytest.approx(
        [1, *np.exp(exponents - logsumexp(exponents))], abs=1e-7
    )
