"""What is particular to Pyomo: blocks, indexed and mutable components, and a solver of choice."""

import shutil

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.gdp import Disjunct, Disjunction
from sklearn.tree import DecisionTreeRegressor
from support.host_models import Pyomo
from support.mip_models import GRID, grid_model

import treeopt

TREE = DecisionTreeRegressor().fit([[0, 0], [2, 0], [0, 2], [2, 2]], [0, 5, 1, 3])


def maximise(model, objective):
    model.del_component("gain")
    model.gain = pyo.Objective(expr=objective, sense=pyo.maximize)
    pyo.SolverFactory("highs").solve(model)
    return pyo.value(model.gain)


@pytest.mark.parametrize("name", ["cbc", "glpk", "gurobi_direct", "scip_direct", "appsi_highs"])
def test_any_solver_agrees_with_predict(name):
    if name in ("cbc", "glpk") and not shutil.which(name.replace("glpk", "glpsol")):
        pytest.skip(f"{name} is not installed")
    host, model = Pyomo(name), grid_model("xgboost")
    size, count = host.variable(0.5, 3.5), host.variable(0, 3, "I")
    host.require(size + count <= 4.6)
    inputs = {"größe": size, "count": count, "gappy": 0, "kind": "a"}

    part = treeopt.embed(host.model, model, inputs, data=GRID)
    host.maximise(part.output + 1e-3 * size)

    rows = GRID.query("gappy == 0 and kind == 'a' and größe + count <= 4.6")
    found = rows.iloc[:1].assign(größe=size.value, count=round(count.value))
    assert model.predict(found)[0] == part.decode().value == model.predict(rows).max()


def test_indexed_variables_are_rows_or_labels_and_any_block_takes_them():
    plan, model = pyo.ConcreteModel(), grid_model("sklearn")
    plan.site = pyo.Block(["north"])
    plan.count = pyo.Var(["shop", "stall"], domain=pyo.Integers, bounds=(0, 3))
    plan.kind = pyo.Var(["b", "é"], domain=pyo.Binary)
    plan.budget = pyo.Constraint(expr=plan.count["shop"] == plan.count["stall"] + 2)
    inputs = {"größe": 1.5, "count": plan.count, "gappy": 1, "kind": plan.kind}

    parts = treeopt.embed(plan.site["north"], model, inputs, data=GRID)
    best = maximise(plan, parts.output.sum())

    rows = GRID.query("größe == 1.5 and gappy == 1 and kind in ['b', 'é']")
    value = model.predict(rows).reshape(4, 2)  # by count and kind
    assert best == pytest.approx((value[2:] + value[:2]).max())
    assert [row.x["count"] for row in parts.decode()] == [
        round(v.value) for v in plan.count.values()
    ]


def test_the_binary_of_each_label_can_be_indexed_by_row():
    plan, model = pyo.ConcreteModel(), grid_model("sklearn")
    plan.is_a, plan.is_b = (pyo.Var(["shop", "stall"], domain=pyo.Binary) for _ in "ab")
    plan.once = pyo.Constraint(expr=sum(plan.is_a.values()) == 1)
    inputs = {"größe": 1.5, "count": [0, 1], "gappy": 1, "kind": {"a": plan.is_a, "b": plan.is_b}}

    parts = treeopt.embed(plan, model, inputs, data=GRID)

    rows = GRID.query("größe == 1.5 and count < 2 and gappy == 1 and kind in ['a', 'b']")
    a0, b0, a1, b1 = model.predict(rows)
    assert maximise(plan, parts.output.sum()) == pytest.approx(max(a0 + b1, b0 + a1))


def test_a_variable_indexed_by_row_and_feature_is_several_rows():
    plan = pyo.ConcreteModel()
    plan.x = pyo.Var(["north", "south"], [1, 0], bounds=(0, 2))
    plan.x["south", 0].setub(0.5)

    parts = treeopt.embed(plan, TREE, plan.x)

    assert maximise(plan, parts.output.sum()) == pytest.approx(6)
    assert [row.value for row in parts.decode()] == [5, 1]


def test_each_side_of_a_disjunction_can_hold_a_prediction():
    plan = pyo.ConcreteModel()
    plan.a, plan.gained = pyo.Var(bounds=(0, 2)), pyo.Var(bounds=(0, 9))
    plan.side = Disjunct([0, 2])
    for b, side in plan.side.items():
        side.rule = pyo.Constraint(
            expr=plan.gained == treeopt.embed(side, TREE, [plan.a, b]).output
        )
    plan.either = Disjunction(expr=list(plan.side.values()))
    pyo.TransformationFactory("gdp.bigm").apply_to(plan)

    assert maximise(plan, plan.gained) == pytest.approx(5)
    assert maximise(plan, plan.gained - 10 * plan.a) == pytest.approx(1)


def test_a_parameter_that_changes_later_is_still_linked():
    plan = pyo.ConcreteModel()
    plan.a, plan.b = pyo.Var(bounds=(0, 2)), pyo.Var(bounds=(0, 2))
    plan.share, plan.c = pyo.Param(initialize=1, mutable=True), pyo.Param(default=0.1, mutable=True)
    plan.b.fix(0.1)
    rows = [[plan.share * plan.a, plan.b], [plan.a, plan.c]]

    parts = treeopt.embed(plan, TREE, rows)

    assert maximise(plan, parts.output.sum()) == pytest.approx(10)
    plan.share = 0.25
    assert maximise(plan, parts.output.sum()) == pytest.approx(5)
    assert [row.value for row in parts.decode()] == [0, 5]


def test_decode_puts_back_an_input_that_a_tolerance_lifted_over_a_threshold():
    stump = {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [0] * 3, "value": [0, 9, 1]}
    model = treeopt.Ensemble.from_arrays([stump | {"threshold": [1e-35, 0, 0]}], ["a"])
    plan = pyo.ConcreteModel()
    plan.a = pyo.Var(bounds=(0, 400))
    part = treeopt.embed(plan, model, [plan.a])
    maximise(plan, part.output)
    plan.a.value = 1e-7  # No margin fits between this bound and its threshold.

    with pytest.warns(UserWarning, match="'a' is across a threshold.*Use 0.0"):
        solution = part.decode()

    assert (solution.x, solution.value) == ({"a": 0}, 9)


def test_bad_models_and_variables_are_named():
    plan = pyo.ConcreteModel()
    plan.spend = pyo.Var(["north", "south"], domain=pyo.NonNegativeReals)
    plan.spend["north"].setub(2)
    plan.size = pyo.Param(["south", "north"], initialize=1)

    for model, inputs, message in [
        (plan, {0: plan.spend, 1: 0}, r"no finite upper bound.*Bound spend\[south\],"),
        (plan, [pyo.exp(plan.spend["north"]), 0], "not a linear expression"),
        (plan, {0: plan.spend, 1: plan.size}, "0 and 1 index the same rows in different orders"),
        (pyo.AbstractModel(), np.zeros(2), "create_instance"),
    ]:
        with pytest.raises(treeopt.InputError, match=message):
            treeopt.embed(model, TREE, inputs)
    assert list(plan.component_map()) == ["spend", "size"]
