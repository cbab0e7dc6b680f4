import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import milp
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.tree import DecisionTreeRegressor
from support.file_readers import READERS
from support.mip_models import GRID, LIBRARIES, grid_model

import treeopt
from treeopt import feature, prediction


def constrained(sense):
    """A problem with every kind of column, and its optimum by enumeration."""
    model = grid_model("sklearn")
    limit = 2 * feature("count") + feature("kind").isin(["é"]) <= 4
    objective = 3 * prediction(model) + 7
    formulation = treeopt.formulate(objective, sense, data=GRID, constraints=[limit])
    allowed = GRID[2 * GRID["count"] + (GRID["kind"] == "é") <= 4].dropna()
    return formulation, getattr(3 * model.predict(allowed) + 7, sense)()


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("sense", ["max", "min"])
def test_the_arrays_solved_by_scipy_decode_to_the_optimum(library, sense):
    model = grid_model(library)
    best = getattr(model.predict(GRID), sense)()
    formulation = treeopt.formulate(model, sense, data=GRID, allow_missing=["gappy"])

    solution = milp(**formulation.milp_arguments()).x
    result = formulation.decode(solution)

    assert formulation.objective @ solution == pytest.approx(best)
    assert (result.status, result.value) == ("feasible", best)
    assert model.predict(result.to_input())[0] == best


@pytest.mark.parametrize(("suffix", "solve"), READERS)
@pytest.mark.parametrize("sense", ["max", "min"])
def test_every_solver_reads_a_file_alike(suffix, solve, sense, tmp_path):
    formulation, best = constrained(sense)
    formulation.write(path := tmp_path / f"model{suffix}")

    value, solution = solve(path)

    assert value == pytest.approx(-best if (sense, suffix) == ("max", ".mps") else best)
    assert formulation.decode(solution).value == pytest.approx(best)


@pytest.mark.parametrize(("suffix", "solve"), READERS)
def test_every_solver_reads_negative_bounds_and_a_model_without_rows(suffix, solve, tmp_path):
    constant, path = DecisionTreeRegressor().fit([[0], [1]], [4, 4]), tmp_path / f"model{suffix}"
    linear = treeopt.formulate(
        feature("a") + feature("b"), "min", bounds={"a": (-7, -2), "b": (-3, 40)}, integer=["b"]
    )

    for formulation, best in ((treeopt.formulate(constant, "min"), 4), (linear, -10)):
        formulation.write(path)
        value, solution = solve(path)
        assert value == formulation.decode(solution).value == best


def test_the_model_has_the_published_size():
    tree = DecisionTreeRegressor().fit([[0], [1], [2], [3]], [0, 3, 1, 2])

    formulation = treeopt.formulate(tree)

    # Three split points and four leaves; two order rows, one leaf row and six split rows.
    assert formulation.names == ["x0_0", "x0_1", "x0_2", "y0_0", "y0_1", "y0_2", "y0_3", "one"]
    assert formulation.matrix.shape == (9, 8)
    assert formulation.integer.tolist() == [True] * 3 + [False] * 5


def test_a_model_with_a_link_is_stated_as_its_score_and_decoded_as_its_probability():
    inputs = np.arange(12.0)[:, None]
    model = GradientBoostingClassifier(n_estimators=3).fit(inputs, [0, 1, 1] * 4)
    formulation = treeopt.formulate(model)

    solution = milp(**formulation.milp_arguments()).x

    score = formulation.objective @ solution
    assert score == pytest.approx(model.decision_function(inputs).max())
    assert formulation.decode(solution).value == model.predict_proba(inputs)[:, 1].max()


def test_a_constant_model_can_be_solved_and_written(tmp_path):
    formulation = treeopt.formulate(DecisionTreeRegressor().fit([[0], [1]], [4, 4]))
    formulation.write(tmp_path / "constant.lp")

    assert formulation.decode(milp(**formulation.milp_arguments()).x).value == 4


def test_bad_solutions_and_paths_are_named(tmp_path):
    formulation, _ = constrained("max")

    for solution, message in [
        (None, "is None"),
        ([1, 0], "has shape"),
        (np.zeros(len(formulation.names)), "not a feasible solution"),
        ({"z": 1}, "'z'"),
    ]:
        with pytest.raises(treeopt.InputError, match=message):
            formulation.decode(solution)
    with pytest.raises(treeopt.InputError, match=r"\.mps or \.lp"):
        formulation.write(tmp_path / "model.txt")


def in_cvxpy(formulation, x):
    """The columns as a variable, and their constraints with the links to the variables in `x`."""
    z = cp.Variable(len(formulation.names), bounds=[formulation.low, formulation.high])
    whole = cp.Variable(formulation.integer.sum(), integer=True)
    rows = cp.Variable(len(formulation.row_low), bounds=[formulation.row_low, formulation.row_high])
    rules = [formulation.matrix @ z == rows, z[formulation.integer] == whole]
    for name, variable in x.items():
        low, high = formulation.inputs[name].ends()
        rules += [low @ z <= variable, variable <= high @ z]
    return z, rules


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("sense", ["max", "min"])
def test_inputs_link_the_variables_of_another_tool(library, sense):
    model = grid_model(library)
    formulation = treeopt.formulate(model, sense, data=GRID, allow_missing=["gappy"])
    x = {"größe": cp.Variable(), "count": cp.Variable(integer=True), "gappy": cp.Variable()}
    z, rules = in_cvxpy(formulation, x)
    kinds = {label: formulation.inputs["kind"].indicator(label) @ z for label in "abéd"}
    is_missing = formulation.inputs["gappy"].indicator(None) @ z
    rules += [x["count"] + 2 * kinds["é"] + is_missing <= 2, x["größe"] >= 1.5, kinds["a"] == 0]
    # The small term presses the inputs against their thresholds.
    gain = (1 if sense == "max" else -1) * formulation.objective @ z + 1e-4 * sum(x.values())

    cp.Problem(cp.Maximize(gain), rules).solve(cp.HIGHS)

    used = GRID["count"] + 2 * (GRID["kind"] == "é") + GRID["gappy"].isna()
    allowed = GRID[(used <= 2) & (GRID["größe"] >= 1.5) & (GRID["kind"] != "a")]
    best = getattr(model.predict(allowed), sense)()
    found = {name: float(variable.value) for name, variable in x.items()}
    found["count"] = round(found["count"])
    found["gappy"] = np.nan if is_missing.value > 0.5 else found["gappy"]
    found["kind"] = max(kinds, key=lambda label: kinds[label].value)
    row = pd.DataFrame([found]).astype(GRID.dtypes)
    assert model.predict(row)[0] == formulation.decode(z.value).value == best


@pytest.mark.parametrize(("offset", "step", "best"), [(0, None, 6.3), (1e5, None, 6.3), (0, 2, 6)])
def test_a_linked_variable_obeys_the_formulations_own_constraints(offset, step, best):
    tree = DecisionTreeRegressor().fit(offset + np.array([[0, 0], [8, 0]]), [0, 1])
    formulation = treeopt.formulate(
        tree,
        bounds={0: (offset, offset + 10), 1: (1, 2)},
        step=step and {0: step},
        constraints=[feature(0) + feature(1) <= offset + 7.3],
    )
    _, rules = in_cvxpy(formulation, {0: (x := cp.Variable())})

    cp.Problem(cp.Maximize(x), rules).solve(cp.HIGHS, mip_rel_gap=0)

    assert x.value - offset == pytest.approx(best, abs=1e-5)


def test_inputs_that_cannot_be_linked_so_are_named():
    inputs = treeopt.formulate(grid_model("sklearn"), data=GRID).inputs
    unbounded = treeopt.formulate(DecisionTreeRegressor().fit([[0], [1]], [0, 1])).inputs[0]

    for link, message in [
        (inputs["kind"].ends, "'kind' is not a number"),
        (lambda: inputs["kind"].indicator("zz"), "Unknown label 'zz'"),
        (lambda: inputs["größe"].indicator(1.5), "by `ends`"),
        (lambda: inputs["größe"].ends(margin=-1), "at least 0"),
        (unbounded.ends, "finite bounds"),
    ]:
        with pytest.raises(treeopt.InputError, match=message):
            link()
    with pytest.warns(UserWarning, match="too narrow.*'größe'"):
        inputs["größe"].ends(margin=0.6)


def mixes():
    """Two amounts with their sum, and the dummy columns of a category."""
    a, b, kind = np.indices([6, 6, 3]).reshape(3, -1)
    table = pd.DataFrame({"a": 1.0 + a, "b": 1.0 + b, "total": 2.0 + a + b})
    return table.join(pd.get_dummies(kind, prefix="kind", dtype=int))


def test_sums_and_dummies_in_the_data_hold_for_linked_variables():
    table = mixes()
    stumps = [
        {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [column] * 3}
        | {"threshold": [threshold, 0, 0], "value": [0, 0, rise]}
        for column, (threshold, rise) in enumerate(
            [(3.5, 2), (3.5, 3), (6.5, -4), (0.5, 1), (0.5, 2), (0.5, 4)]
        )
    ]
    model = treeopt.Ensemble.from_arrays(stumps, list(table))
    formulation = treeopt.formulate(model, data=table)
    x = {name: cp.Variable() for name in table}
    z, rules = in_cvxpy(formulation, x)
    rules.append(x["total"] == x["a"] + x["b"])

    cp.Problem(cp.Maximize(formulation.objective @ z + 1e-3 * x["a"]), rules).solve(cp.HIGHS)

    row = pd.DataFrame([{name: float(x[name].value) for name in x}])
    result = formulation.decode(z.value)
    assert model.predict(row)[0] == result.value == 3 + 4
    assert -milp(**formulation.milp_arguments()).fun == pytest.approx(7)  # Free columns reach 12.
    assert result.x["total"] == result.x["a"] + result.x["b"]
    dummies = [formulation.inputs[f"kind_{k}"].indicator(1) @ z.value for k in range(3)]
    assert np.ravel(dummies) == pytest.approx([0, 0, 1])


@pytest.mark.parametrize(("limit", "best"), [(5, 0), (7, 7)])
def test_a_linked_variable_keeps_out_of_the_gap_in_a_choice(limit, best):
    tree = DecisionTreeRegressor().fit([[0], [8]], [0, 1])
    choice = (feature(0) == 0) | (feature(0) >= 6)
    formulation = treeopt.formulate(tree, bounds={0: (0, 10)}, constraints=[choice])
    z, rules = in_cvxpy(formulation, {0: (x := cp.Variable())})

    cp.Problem(cp.Maximize(x), [*rules, x <= limit]).solve(cp.HIGHS)

    assert x.value == pytest.approx(best)
    assert (formulation.inputs[0].indicator(0) @ z.value)[0] == pytest.approx(float(best == 0))
    result = formulation.decode(z.value)
    assert result.value == tree.predict([[best]])[0]
    assert best in result.ranges[0]


def test_what_is_not_linear_is_refused():
    table = mixes().assign(ratio=lambda table: table["a"] / table["b"])
    tree = DecisionTreeRegressor(max_depth=3).fit(table, table["ratio"])

    with pytest.raises(treeopt.InputError, match="Products"):
        treeopt.formulate(feature("a") * prediction(tree), data=table, derived={})
    with pytest.raises(treeopt.InputError, match=r"ratio.*found in `data`.*derived=\{\}"):
        treeopt.formulate(tree, data=table)
