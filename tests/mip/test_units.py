"""A change of units or offsets changes no answer of a mixed-integer solver, or is refused."""

import warnings
from typing import NamedTuple

import numpy as np
import pytest
from scipy.optimize import milp
from sklearn.ensemble import RandomForestRegressor
from support.file_readers import READERS
from support.host_models import HOSTS, SCIP, Gurobi
from support.mip_models import BACKENDS

import treeopt
from treeopt import feature, prediction

NAMES = ["a", "b", "c"]
GRID = np.indices([8, 8, 8]).reshape(3, -1).T  # Thresholds lie halfway between these.
LEAST_SUM = np.maximum(GRID - 0.5, 0).sum(axis=1)  # of the inputs in each point's cells
EXPONENTS = [-9, 9, -6, 6, -3, 3, 0]


class World(NamedTuple):
    """Random trees on GRID. Each input and the target is `offset + unit * (the plain value)`."""

    model: treeopt.Ensemble
    units: list[float]  # of the inputs
    offsets: list[float]
    unit: float  # of the target
    offset: float
    values: np.ndarray  # the plain target on GRID
    budget: float  # for the sum of the plain inputs

    @property
    def bounds(self):
        ends = zip(NAMES, self.offsets, self.units, strict=True)
        return {name: (offset, offset + 7 * unit) for name, offset, unit in ends}

    def total(self, inputs):
        terms = zip(inputs, self.offsets, self.units, strict=True)
        return sum((x - offset) * (1 / unit) for x, offset, unit in terms)

    def best(self, sense="max"):
        return pytest.approx(getattr(self.values[self.budget >= LEAST_SUM], sense)(), abs=1e-4)

    def plain(self, value):
        return (value - self.offset) / self.unit


def world(seed, input_exponents=EXPONENTS, input_offsets=(0, 1e3, -1e6)):
    rng = np.random.default_rng(seed)
    unit = 10.0 ** EXPONENTS[seed % 7]
    offset = unit * [0, 1e9, -1e5][seed % 3]
    units = 10.0 ** rng.choice(input_exponents, 3)
    offsets = units * rng.choice(input_offsets, 3)
    trees, values = [], np.zeros(len(GRID))
    for _ in range(8):
        # A full tree of three levels, in which node n has the children 2n + 1 and 2n + 2.
        column, threshold = rng.integers(3, size=15), rng.integers(7, size=15) + 0.5
        value, node = rng.normal(size=15), np.zeros(len(GRID), int)
        for _ in range(3):
            node = 2 * node + 1 + (GRID[np.arange(len(GRID)), column[node]] > threshold[node])
        values += value[node]
        left, right = (np.append(np.arange(first, 15, 2), [-1] * 8) for first in (1, 2))
        tree = {"left": left, "right": right, "feature": column, "value": unit * value}
        trees.append(tree | {"threshold": offsets[column] + units[column] * threshold})
    model = treeopt.Ensemble.from_arrays(trees, NAMES, base=offset)
    budget = rng.integers(3, 12) + 0.25
    return World(model, units.tolist(), offsets.tolist(), unit, offset, values, budget)


def within_budget(w):
    return {"bounds": w.bounds, "constraints": [w.total(map(feature, NAMES)) <= w.budget]}


def cheapest_good_input(w):
    """A problem that limits the prediction, and its optimum."""
    low, high = np.unique(w.values)[-12:-10]
    target = prediction(w.model) >= w.offset + w.unit * (low + high) / 2
    arguments = {"bounds": w.bounds, "constraints": [target]}
    least = pytest.approx(LEAST_SUM[w.values >= high].min(), abs=1e-2)
    return (w.total(map(feature, NAMES)), "min"), arguments, least


@pytest.mark.parametrize("seed", range(21))
def test_the_back_ends(seed):
    w, solver = world(seed), list(BACKENDS.values())[seed % 4]
    objective, arguments, least = cheapest_good_input(w)

    best = treeopt.optimize(w.model, **within_budget(w), solver=solver)
    cheapest = treeopt.optimize(*objective, **arguments, solver=solver)

    assert (best.status, w.plain(best.value)) == ("optimal", w.best())
    assert (cheapest.status, cheapest.value) == ("optimal", least)


@pytest.mark.parametrize("seed", range(21))
def test_milp_arguments(seed):
    w, sense = world(seed), ["max", "min"][seed % 2]
    objective, arguments, least = cheapest_good_input(w)
    best = treeopt.formulate(w.model, sense, **within_budget(w))
    cheapest = treeopt.formulate(*objective, **arguments)

    answer = milp(**best.milp_arguments())

    stated = best.shift + best.unit * (-answer.fun if sense == "max" else answer.fun)
    for value in (best.decode(answer.x).value, best.objective @ answer.x, stated):
        assert w.plain(value) == w.best(sense)
    assert cheapest.decode(milp(**cheapest.milp_arguments()).x).value == least


@pytest.mark.parametrize("seed", range(8))
def test_whole_numbers_with_millions_of_values(seed):
    w, solver = world(seed, [6, 7, 9], [0, 1000]), list(BACKENDS.values())[seed % 4]
    arguments = within_budget(w) | {"integer": NAMES}
    formulation, host = treeopt.formulate(w.model, **arguments), Gurobi()

    exported = formulation.decode(milp(**formulation.milp_arguments()).x)
    solved = treeopt.optimize(w.model, **arguments, solver=solver)

    for result in (exported, solved):
        assert w.plain(result.value) == w.best()
        assert all(x == round(x) for x in result.x.values())
        assert w.total(result.x.values()) <= w.budget + 1e-9
    with pytest.raises(treeopt.InputError, match="million whole values"):
        treeopt.embed(
            host.model, w.model, [host.variable(*ends, "I") for ends in w.bounds.values()]
        )


def test_an_optimum_that_turns_on_one_of_millions_of_steps_is_refused():
    a, b = feature("a"), feature("b")
    arguments = {"bounds": dict.fromkeys("ab", (0, 10**8)), "integer": ["a", "b"], "solver": "scip"}
    arguments["constraints"] = [3 * a + 7 * b <= 10**8 + 0.5]

    with pytest.raises(treeopt.SolverError, match="over a million values"):
        treeopt.optimize(a + 2 * b, **arguments)
    assert treeopt.optimize(a + 2 * b, **arguments, gap=1e-6).value == pytest.approx(10**8 / 3)


@pytest.mark.parametrize(("suffix", "solve"), READERS)
def test_files(suffix, solve, tmp_path):
    for seed in range(5):
        w, path = world(seed), tmp_path / f"model{suffix}"
        formulation = treeopt.formulate(w.model, **within_budget(w))
        formulation.write(path)

        assert w.plain(formulation.decode(solve(path)[1]).value) == w.best()


def embedded(w, host, as_expressions=False):
    if as_expressions:
        pairs = zip(w.offsets, w.units, strict=True)
        inputs = [offset + unit * host.variable(0, 7) for offset, unit in pairs]
    else:
        inputs = [host.variable(*ends) for ends in w.bounds.values()]
    host.require(w.total(inputs) <= w.budget)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The predictions differ by only")
        return treeopt.embed(host.model, w.model, inputs)


@pytest.mark.parametrize("make_host", HOSTS)
@pytest.mark.parametrize("seed", range(14))
def test_embed(make_host, seed):
    host, as_expressions = make_host(), seed % 2
    w = world(seed) if as_expressions else world(seed, [-2, 0, 4, 7], [0, 100])
    part = embedded(w, host, as_expressions)

    host.maximise((part.output - w.offset) * (1 / w.unit))

    assert w.plain(part.decode().value) == w.best()
    assert w.plain(host.value(part.output)) == w.best()


@pytest.mark.parametrize("make_host", HOSTS)
@pytest.mark.parametrize("seed", [18, 39, 60, 81])  # targets of 1e-3, with no offset
def test_embed_with_a_tiny_gain_per_unit_of_input(make_host, seed):
    w, host = world(seed, [6, 7], [0]), make_host()
    part = embedded(w, host)

    host.maximise(part.output)

    assert w.plain(part.decode().value) == w.best()


@pytest.mark.parametrize("make_host", HOSTS)
def test_embed_names_what_its_solver_cannot_resolve(make_host):
    with pytest.raises(treeopt.InputError, match=r"offset \+ unit \* variable"):
        embedded(world(6, [-6], [0]), make_host())


@pytest.mark.parametrize("make_host", HOSTS)
@pytest.mark.parametrize("unit", [1e-6, 1e-9, 1e-12, 1e-18])
@pytest.mark.parametrize("shape", [(1,), (2, 1)])
def test_a_tiny_output_is_refused_as_the_objective_until_it_is_scaled(make_host, unit, shape):
    stump = {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [0] * 3, "threshold": [3, 0, 0]}
    model = treeopt.Ensemble.from_arrays([stump | {"value": [0, unit, 4 * unit]}], ["a"])

    def solved(weight):
        host = make_host()
        with pytest.warns(UserWarning, match="output / 1e-"):
            parts = treeopt.embed(host.model, model, host.matrix(shape, 0, 7))
        host.maximise(weight * (parts.output.sum() if len(shape) > 1 else parts.output))
        return np.ravel(parts.decode())

    for weight in (1, 0.01):
        with pytest.raises(treeopt.SolverError, match="output / 1e-"):
            solved(weight)
    assert {row.value for row in solved(1 / unit)} == {4 * unit}


@pytest.mark.parametrize("make_host", HOSTS)
def test_a_tiny_output_is_refused_in_a_constraint_until_it_is_scaled(make_host):
    stump = {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [0] * 3, "threshold": [3, 0, 0]}
    model = treeopt.Ensemble.from_arrays([stump | {"value": [0, 1e-8, 4e-8]}], ["a"])

    def solved(weight):
        host = make_host()
        a = host.variable(0, 7)
        with pytest.warns(UserWarning, match="output / 1e-"):
            part = treeopt.embed(host.model, model, [a])
        host.require(weight * part.output >= weight * 2e-8)
        host.maximise(-a)
        return part.decode()

    with pytest.raises(treeopt.SolverError, match=r"constraints.*output / 1e-"):
        solved(1)
    assert solved(1e8).value == 4e-8


def test_embed_names_an_integer_whose_steps_gain_too_little():
    w, host = world(6, [5], [0]), SCIP()
    inputs = [host.variable(*ends, "I") for ends in w.bounds.values()]
    part = treeopt.embed(host.model, w.model, inputs)
    host.maximise(1e-4 * part.output)

    with pytest.raises(treeopt.SolverError, match="One step of 'a'"):
        part.decode()


def test_scip_is_not_given_a_variable_whose_coefficients_it_would_drop():
    with pytest.raises(treeopt.InputError, match=r"unit \* variable"):
        embedded(world(6, [9], [0]), SCIP())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unit", [1, 1e7])
def test_a_wide_input_can_sit_exactly_on_zero(unit):
    stump = {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [0] * 3, "value": [0, 9, 1]}
    model = treeopt.Ensemble.from_arrays([stump | {"threshold": [1e-35, 0, 0]}], ["a"])
    for host in (make_host() for make_host in HOSTS):
        a, b = unit * host.variable(0, 1e7 / unit), host.variable(0, 1e7)
        host.require(0.3 * a + 0.7 * b == 1e6)
        part = treeopt.embed(host.model, model, [a])

        assert host.maximise(part.output + 1e-7 * a) == pytest.approx(9)
        assert part.decode().x == {"a": 0}


def test_outlying_leaves_are_refused_until_they_are_ruled_out():
    target = np.random.default_rng(0).normal(size=64)
    target[-1] = 1e10
    inputs = np.arange(64.0)[:, None]
    model = RandomForestRegressor(3, bootstrap=False).fit(inputs, target)
    host = SCIP()

    for state in (
        lambda: treeopt.formulate(model, "min"),
        lambda: treeopt.formulate(feature(0), data=inputs, constraints=[prediction(model) <= -1]),
        lambda: treeopt.embed(host.model, model, [host.variable(0, 63)]),
    ):
        with pytest.raises(treeopt.InputError, match=r"million.*bounds"):
            state()
    formulation = treeopt.formulate(model, "min", bounds={0: (0, 60)})
    value = formulation.decode(milp(**formulation.milp_arguments()).x).value
    assert value == pytest.approx(target[:61].min())


@pytest.mark.parametrize("shape", ["a narrow peak", "a step with rounding noise"])
def test_leaves_of_very_different_sizes_are_not_all_outliers(shape):
    inputs = np.linspace(0, 1, 200)[:, None]
    target = np.exp(-100 * inputs[:, 0] ** 2)
    if shape != "a narrow peak":
        target = np.where(inputs[:, 0] < 0.05, 1, 0.1 + 1e-17 * np.arange(200) % 1e-16)
    model, host = RandomForestRegressor(3, bootstrap=False).fit(inputs, target), SCIP()

    formulation = treeopt.formulate(model, constraints=[prediction(model) <= 1.5])
    part = treeopt.embed(host.model, model, [host.variable(0, 1)])

    assert formulation.decode(milp(**formulation.milp_arguments()).x).value == pytest.approx(1)
    assert host.maximise(part.output) == pytest.approx(1)
