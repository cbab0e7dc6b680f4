import pickle
import traceback

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.noise_models import wide_model

import treeopt
from treeopt import feature as f

DATA = pd.DataFrame(np.indices((4, 4, 4)).reshape(3, -1).T * 1.0, columns=list("abc"))
MODEL = DecisionTreeRegressor().fit(DATA, DATA.sum(axis=1))
TOTAL = treeopt.prediction(MODEL)


def conflict(**options):
    with pytest.raises(treeopt.InfeasibleError) as caught:
        treeopt.optimize(MODEL, data=DATA, **options)
    assert all(text in str(caught.value) for text in caught.value.conflict)
    return caught.value


def test_a_target_out_of_reach_comes_with_the_best_reachable_value():
    error = conflict(fixed={"c": 1}, bounds={"b": (0, 9)}, constraints=[TOTAL >= 8, f("a") >= 1])
    assert error.conflict == ("fixed['c'] = 1", "prediction(DecisionTreeRegressor) >= 8")
    assert error.best == 7
    assert "is 7." in str(error)


def test_two_constraints_are_found_among_many():
    idle = [f("a") + k * f("c") <= 500 for k in range(1, 40)]
    error = conflict(constraints=[*idle[:9], f("a") + f("b") >= 5, *idle[9:], f("a") <= 1])
    assert (error.conflict, error.best) == (("a + b >= 5", "a <= 1"), 4)


def test_names_stand_for_their_constraints_and_models_are_told_apart():
    other = treeopt.prediction(DecisionTreeRegressor().fit(DATA, DATA.a))
    error = conflict(constraints={"größe": TOTAL >= 8, 7: [other <= 1, f("b") <= 9]})
    assert error.conflict == ("größe", "7[0]")
    assert "7[0]: prediction(DecisionTreeRegressor #2) <= 1" in str(error)


def test_integers_take_part():
    error = conflict(integer=["a", "b", "c"], constraints=[f("a") + f("b") == 1.5])
    assert error.conflict == ("'a' is an integer", "'b' is an integer", "a + b == 1.5")
    assert error.best is None


def test_an_even_sum_cannot_be_odd_however_many_integers_it_has():
    total = sum(2 * (k + 1) * f(k) for k in range(40))
    options = {"bounds": dict.fromkeys(range(40), range(20)), "solver": treeopt.Search(100)}
    with pytest.raises(treeopt.InfeasibleError):
        treeopt.optimize(f(0), constraints=[total == 5001], **options)


def test_a_bound_wider_than_the_data_is_named_rather_than_the_data():
    error = conflict(bounds={"a": (5, 6)}, constraints=[f("a") + f("b") <= 4])
    assert (error.conflict, error.best) == (("bounds['a'] = (5, 6)", "a + b <= 4"), 5)


def test_a_class_out_of_reach():
    classifier = DecisionTreeClassifier().fit(DATA, np.where(DATA.a > 2, "high", "low"))
    error = conflict(fixed={"a": 0}, constraints=[treeopt.predicts(classifier, "high")])
    assert error.conflict == ("fixed['a'] = 0", "predicts(DecisionTreeClassifier, 'high')")
    assert error.best == 0


def test_a_limit_before_any_feasible_input():
    limits = [f("a") + 2 * f("b") == 4.4, TOTAL - f("c") == 2.6]
    with pytest.raises(treeopt.NoSolutionError, match="time limit"):
        treeopt.optimize(MODEL, data=DATA, constraints=limits, time_limit=0, solver="scip")


class Counting:
    """The search, which counts the problems that it is given."""

    name, problems = "search", 0

    def prepare(self, problem):
        self.problems += 1
        return treeopt.Search().prepare(problem)


@pytest.mark.parametrize(
    "read",
    [
        str,
        repr,
        lambda error: error.args[0],
        lambda error: error.conflict[0] + error.conflict[1],
        lambda error: "".join(traceback.format_exception(error)),
        lambda error: str(pickle.loads(pickle.dumps(error))),
    ],
)
def test_the_conflict_is_found_when_first_read_and_only_then(read):
    solver = Counting()
    with pytest.raises(treeopt.InfeasibleError) as caught:
        treeopt.optimize(MODEL, data=DATA, fixed={"c": 1}, constraints=TOTAL >= 8, solver=solver)
    assert solver.problems == 1

    assert "fixed['c'] = 1" in read(caught.value)

    solves = solver.problems
    assert pickle.loads(pickle.dumps(caught.value)).best == caught.value.best == 7
    assert solver.problems == solves > 1


def test_a_late_read_ignores_what_the_user_has_edited_since():
    data, allowed, row = DATA.to_numpy().copy(), {0.0, 1.0}, {"a": 0.0, "b": 0.0}
    limits = [treeopt.distance(row) <= 1 / 3, TOTAL >= 6]
    errors = []
    for _ in range(2):
        with pytest.raises(treeopt.InfeasibleError) as caught:
            treeopt.optimize(MODEL, data=data, bounds={"c": allowed}, constraints=limits)
        errors.append(caught.value)
    early = str(errors[0])
    assert conflict(bounds={"c": {0: 0, 1: 1}.keys()}, constraints=limits).best == 2

    data[:] = 3.0
    allowed.add(3.0)
    row.update(a=3.0, b=3.0)

    assert (str(errors[1]), errors[1].best) == (early, errors[0].best)
    assert errors[1].best == 2


def test_steps_take_part_and_so_does_their_default():
    error = conflict(step={"a": 2, "b": 1, "c": 0.5}, constraints=[f("a") + f("b") == 1.5])
    assert error.conflict == ("step['a'] = 2", "step['b'] = 1", "a + b == 1.5")
    error = conflict(constraints=[f("a") + f("b") == 0.5])  # the data has no amount below 1
    assert len(error.conflict) == 2
    assert "step=0" in error.conflict[0]


def test_a_step_is_part_of_the_conflict_of_a_window():
    between = {"low": f("a") >= 0.5, "high": f("a") <= 1.5, "idle": TOTAL >= 1}
    with pytest.raises(treeopt.InfeasibleError) as caught:
        treeopt.window(between, data=DATA, step={"a": 2})
    assert caught.value.conflict == ("step['a'] = 2", "low", "high")


@pytest.mark.parametrize("overlap", [-1e-6, -1e-8, 0.0, 1e-8])
def test_limits_that_conflict_only_slightly_are_seen_at_once(overlap):
    model, data = wide_model(40)
    total = sum(map(f, range(12)))
    middle = float(data[:, :12].sum(axis=1).mean())
    options = {"data": data, "step": 0, "solver": treeopt.Search(node_limit=20), "threads": 1}
    constraints = [total >= middle, total <= middle + overlap]
    if overlap < 0:
        with pytest.raises(treeopt.InfeasibleError):
            treeopt.optimize(model, constraints=constraints, **options)
    else:
        found = treeopt.optimize(model, constraints=constraints, **options)
        assert found.evaluate(total) == pytest.approx(middle, abs=2e-8)
