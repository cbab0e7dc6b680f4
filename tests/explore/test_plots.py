import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from sklearn.ensemble import GradientBoostingRegressor
from support.grid_oracle import grid

import treeopt
from treeopt import feature

ODD = r"cost in $ \nonsense{ or $, naïvely"  # not valid as mathtext


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


def texts(ax):
    """Drawing is what fails on mathtext."""
    ax.figure.draw_without_rendering()
    return [text.get_text().replace(r"\$", "$") for text in ax.figure.findobj(Text)]


@pytest.fixture(scope="module")
def wide():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.integers(0, 5, (200, 2000))).add_prefix("a long name " * 9)
    data = data.rename(columns={data.columns[1500]: ODD})
    y = data[ODD] * 3 + data.iloc[:, :30].sum(axis=1)
    model = GradientBoostingRegressor(n_estimators=25, max_features=300, random_state=0)
    return model.fit(data, y), data, y


def test_a_result_draws_each_range_on_the_scale_of_its_data(ax):
    world = grid("xgboost")
    result = treeopt.optimize(world.model, data=world.data)

    assert result.plot(ax, features=["b", "kind"]) is ax

    (bar,) = (line for line in ax.lines if line.get_linewidth() > 5)
    assert bar.get_xdata() * 50 == pytest.approx([result.ranges["b"].low, result.ranges["b"].high])
    assert {"b", "kind", str(result.ranges["kind"])} <= set(texts(ax))


def test_thousands_of_features_leave_a_few_distinct_rows(ax, wide):
    model, data, _ = wide
    result = treeopt.optimize(model, data=data)

    result.plot(ax, max_features=40)

    names = [text.get_text() for text in ax.get_yticklabels()]
    assert len(set(names)) == len(names) == 40
    assert max(map(len, names)) < 40
    assert any(text.endswith("40 of 2,000 features") for text in texts(ax))


def test_open_and_missing_ranges_are_drawn_without_data(ax):
    world = grid("lightgbm")
    ensemble = treeopt.Ensemble.from_model(world.model, world.data)
    treeopt.optimize(ensemble, fixed={"a": np.nan}).plot(ax)

    assert "missing" in texts(ax)
    assert "data" not in texts(ax)


def test_a_profile_draws_a_step_for_each_cell(ax, wide):
    found = treeopt.profile(wide[0], ODD)

    found.plot(ax)

    assert ax.lines[0].get_ydata()[::2].tolist() == found.to_frame().value.tolist()
    assert np.isfinite(ax.lines[0].get_xdata()).all()
    assert ODD in texts(ax)


def test_a_profile_that_is_not_stepwise_has_no_line(ax):
    world = grid("lightgbm")
    profit = treeopt.prediction(world.model) - 0.1 * feature("b")
    found = treeopt.profile(profit, "b", data=world.data)

    (dots,) = found.plot(ax).lines

    assert dots.get_linestyle() == "None"
    assert dots.get_xydata().tolist() == found.to_frame()[["b", "value"]].to_numpy().tolist()


def test_what_the_functions_return_pickles_without_the_data_and_still_prints_and_plots(ax):
    world = grid("lightgbm")
    data = pd.concat([world.data] * 100, ignore_index=True)
    for found in (
        treeopt.profile(world.model, "kind", data=data),
        treeopt.pareto([(world.model, "max"), (feature("a"), "min")], data=data),
        treeopt.alternatives(world.model, data=data),
        treeopt.size_study(world.model, world.data, world.target, n_trees=[2, 4], data=data),
    ):
        packed = pickle.dumps(found)
        copy = pickle.loads(packed)

        assert len(packed) < 20_000  # a column of the data takes 400,000 bytes
        assert str(copy) == str(found)
        assert copy.to_frame().equals(found.to_frame())
        assert (copy[1] if isinstance(copy, treeopt.Alternatives) else copy).plot(ax) is ax
    assert copy.results[0].x == found.results[0].x


def test_a_profile_of_labels_is_sorted_and_names_the_infeasible(ax):
    world = grid("lightgbm")
    limit = feature("a") + 9 * feature("kind").isin(["oak"]) <= 8
    found = treeopt.profile(world.model, "kind", data=world.data, constraints=limit)

    found.plot(ax)

    order = found.to_frame().sort_values("value", ascending=False).kind.tolist()
    assert [text.get_text() for text in ax.get_yticklabels()] == order
    assert order[-1] == "oak"
    assert "infeasible" in texts(ax)


def test_a_front_draws_the_first_objective_against_the_second(ax):
    world = grid("lightgbm")
    objectives = [(world.model, "max"), (feature("a"), "min")]
    front = treeopt.pareto(objectives, data=world.data, names=["gain", ODD])

    front.plot(ax)

    assert ax.lines[1].get_xydata().tolist() == front.values[:, ::-1].tolist()
    assert f"{ODD} (min)" in texts(ax)


def test_a_study_rings_its_smallest_good_model(ax, wide):
    model, data, y = wide
    study = treeopt.size_study({"_$a^$": model}, data, y, n_trees=[2, 20, 25])

    study.plot(ax, tolerance=0.3)

    chosen = study.smallest(0.3)
    assert chosen.n_trees == 20
    assert ax.lines[-1].get_xydata().tolist() == [[chosen.seconds, chosen.score]]
    assert "_$a^$" in texts(ax)
