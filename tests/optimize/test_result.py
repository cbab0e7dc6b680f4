import gc
import json
import pickle
import weakref

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from sklearn.tree import DecisionTreeRegressor
from support.models import QUIET_CATBOOST

import treeopt
from treeopt.core.run import Status
from treeopt.problem.solver import FromScratch
from treeopt.solve.preferred import roundest


@pytest.fixture(scope="module")
def rugged():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.random((600, 8)), columns=list("abcdefgh"))
    model = xgboost.XGBRegressor(n_estimators=40, max_depth=5, n_jobs=1).fit(
        data, random.normal(size=600)
    )
    return model, data


@pytest.fixture(scope="module")
def odd():
    data = pd.DataFrame({"$水$ & co": [1.0, 312.5] * 4, "idle": 5.0, "age": [1, 1, 9, 9] * 2})
    data["kind"] = pd.Categorical(list("xxxxyyyy"))
    target = data.iloc[:, 0] + 99 * (data.kind == "y")
    model = xgboost.XGBRegressor(n_estimators=9, enable_categorical=True).fit(data, target)
    return treeopt.optimize(
        model, data=data, fixed={"age": 9}, bounds={0: (0, 313), "idle": (-np.inf, np.inf)}
    )


def test_printed_table(odd):
    headline, _, *lines = str(odd).splitlines()
    assert headline.startswith(f"Maximum {odd.value:.7g}, proved optimal (search, ")
    assert lines == [
        "feature    x    range",
        "$水$ & co  313  312.5 to 313",
        "kind       y    y",
        "",
        "Fixed: age = 9.",
        "Free (no effect here): idle.",
        "The ranges leave x little room: with inputs off by 1%, the value can fall to 108.5. "
        'Pass tolerance="1%", or your own, to allow for that.',
    ]
    assert "$水$ &amp; co" in odd._repr_html_()


def test_dict_is_strict_json_and_frame_has_a_row_per_feature(odd):
    plain = json.loads(json.dumps(odd.to_dict(), allow_nan=False))
    assert plain["ranges"]["idle"] == {"low": None, "high": None, "missing": False}
    assert plain["ranges"]["kind"] == {"values": ["y"], "missing": False}
    assert (plain["status"], plain["x"], plain["stats"]["solver"]) == ("optimal", odd.x, "search")
    frame = odd.to_frame()
    assert frame.x.to_dict() == odd.x
    assert frame.loc["$水$ & co", "high"] == 313


def fitted_shop(library, rows):
    random = np.random.default_rng(0)
    data = pd.DataFrame({"price": random.random(rows), "day": random.integers(7, size=rows)})
    data["shelf size"] = random.random(rows).astype(np.float32)
    data["town"] = pd.Categorical(random.choice(["Åbo", "Oulu", "Pori"], rows))
    y = data.price * data.day - data["shelf size"] + data.town.cat.codes
    if library == "xgboost":
        model = xgboost.XGBRegressor(n_estimators=5, enable_categorical=True)
    elif library == "lightgbm":
        model = lightgbm.LGBMRegressor(n_estimators=5, verbose=-1)
    elif library == "catboost":
        data["town"] = data.town.astype(object)
        model = catboost.CatBoostRegressor(
            5, cat_features=["town"], one_hot_max_size=9, **QUIET_CATBOOST
        )
    elif library == "pipeline":
        data["town"] = data.town.astype(object)
        steps = make_column_transformer((OrdinalEncoder(), ["town"]), remainder="passthrough")
        model = make_pipeline(steps, DecisionTreeRegressor(max_depth=5))
    else:
        data = sparse.csr_array(data.drop(columns="town").to_numpy(float))
        model = xgboost.XGBRegressor(n_estimators=5)
    return model.fit(data[:500], y[:500]), data


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "catboost", "pipeline", "sparse"])
def test_a_pickle_holds_no_data_and_does_all_that_the_result_does(library):
    model, data = fitted_shop(library, 20_000)
    near = [treeopt.near(data)] * (library == "lightgbm")
    result = treeopt.optimize(model, data=data, constraints=near)

    packed = pickle.dumps(result)
    copy = pickle.loads(pickle.dumps(pickle.loads(packed)))

    assert len(packed) < 8000  # a column of the data takes 160,000 bytes
    assert (str(copy), copy.to_dict()) == (str(result), result.to_dict())
    assert copy.to_frame().equals(result.to_frame())
    assert model.predict(copy.to_input())[0] == result.value
    assert model.predict(copy.to_input(model))[0] == result.value
    assert copy.evaluate(treeopt.prediction(model) + treeopt.feature(1)) == pytest.approx(
        result.value + list(result.x.values())[1]
    )
    drawn = [one.plot(Figure().subplots()) for one in (result, copy)]
    assert len(drawn[0].patches) == len(drawn[1].patches) > 0


def test_a_pickle_made_without_data_still_knows_the_labels():
    model, _ = fitted_shop("catboost", 500)
    result = treeopt.optimize(model, bounds={"town": {"Oulu", "Pori"}})
    assert pickle.loads(pickle.dumps(result)).evaluate(model) == result.value


def test_a_result_keeps_no_data_alive_and_does_not_follow_edits():
    data = np.random.default_rng(0).random((300, 3))
    model = GradientBoostingRegressor(n_estimators=20).fit(data, data.sum(axis=1))
    read_early, read_late = (treeopt.optimize(model, data=data) for _ in range(2))
    notes, alive = str(read_early).splitlines()[1:], weakref.ref(data)

    data[:] = 7.0
    model.fit(np.zeros((2, 1)), [0, 1])
    del data
    gc.collect()

    assert alive() is None
    assert str(read_late).splitlines()[1:] == notes


def test_evaluate_and_to_input_take_a_model_that_the_problem_never_saw(rugged):
    model, data = rugged
    other = DecisionTreeRegressor().fit(data[["c", "a"]], data.a)
    result = treeopt.optimize(treeopt.Ensemble.from_model(model).truncate(5), data=data)
    row = result.to_input(other)
    assert row.to_dict("records") == [{"c": result.x["c"], "a": result.x["a"]}]
    assert result.evaluate(other) == other.predict(row)[0]
    early = treeopt.prediction(other, fixed={"a": 0.5}) + 2 * treeopt.feature("b")
    assert result.evaluate(early) == other.predict(row.assign(a=0.5))[0] + 2 * result.x["b"]


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (312.4999847, 312.51, 312.5),
        (0.29, 0.31, 0.3),
        (-0.4, 7.0, 0.0),
        (-1260.0, -1190.0, -1200.0),
        (2.5, np.inf, 3.0),
        (-np.inf, -2.5, -3.0),
        (1e-35, np.inf, 1.0),
        (0.1 + 0.2, 0.1 + 0.2, 0.1 + 0.2),
        (1700000001.0, 1700000003.0, 1700000002.0),
    ],
)
def test_roundest(low, high, expected):
    assert roundest(np.array([low]), np.array([high]), np.array([False])) == expected


def test_tidy_values_and_printed_ends_stay_in_their_range_even_as_float32():
    random = np.random.default_rng(0)
    low = random.normal(size=2000) * 10.0 ** random.integers(-12, 12, 2000)
    high = low + np.abs(low) * 10.0 ** random.uniform(-16, 1, 2000)
    x = roundest(low, high, np.zeros(2000, bool))
    assert ((low <= x) & (x <= high)).all()
    holds_float32 = ((low <= (single := np.float32(low))) & (single <= high)) | (
        (low > single) & (np.nextafter(single, np.float32(np.inf)) <= high)
    )
    assert ((low <= np.float32(x)) & (np.float32(x) <= high))[holds_float32].all()
    for interval in map(treeopt.Interval, low[:300].tolist(), high[:300].tolist()):
        assert all(float(end) in interval for end in str(interval).split(" to "))


@pytest.mark.parametrize("sense", ["max", "min"])
@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"time_limit": 0}, "time_limit"),
        ({"solver": treeopt.Search(node_limit=1)}, "node_limit"),
        ({"gap": 0.5}, "gap_limit"),
        ({"absolute_gap": 1.0}, "gap_limit"),
    ],
)
def test_a_limit_leaves_a_valid_bound(rugged, sense, options, status):
    model, data = rugged
    sign = 1 if sense == "max" else -1
    best = treeopt.optimize(model, sense, data=data)

    result = treeopt.optimize(model, sense, data=data, **options)

    assert result.status == status
    assert (sign * model.predict(data)).max() <= sign * result.value <= sign * best.value + 1e-5
    assert sign * best.value - 1e-5 <= sign * result.bound < np.inf
    assert result.gap == abs(result.bound - result.value) / abs(result.value)
    assert status.replace("_", " ") in str(result)


class Stopped:
    """The search, as if Ctrl-C came as it finished."""

    name = "search"

    def prepare(self, problem):
        return FromScratch(problem, self._solve)

    def _solve(self, problem, run, starts):
        return (
            treeopt.Search(node_limit=1)
            .prepare(problem)
            .solve(run)
            ._replace(status=Status.INTERRUPTED)
        )


def test_ctrl_c_keeps_the_best_so_far(rugged):
    model, data = rugged
    with pytest.raises(treeopt.Interrupted) as caught:
        treeopt.optimize(model, data=data, solver=Stopped())
    result = caught.value.result
    assert result.status == "interrupted"
    assert model.predict(result.to_input())[0] == result.value


def test_a_model_whose_predict_differs_from_its_trees_gives_no_result():
    model = GradientBoostingRegressor(n_estimators=3).fit([[0.0], [1.0]], [0, 1])
    raw = model._raw_predict
    model._raw_predict = lambda rows: raw(rows) + 1e-3
    with pytest.raises(treeopt.TreeoptError, match="predict"):
        treeopt.optimize(model)


def test_cautions_appear_only_when_the_answer_leaves_the_data():
    random = np.random.default_rng(0)
    line = random.random(500)
    data = pd.DataFrame({"a": line, "b": line + random.normal(0, 0.03, 500)})
    rising = GradientBoostingRegressor(max_depth=1, random_state=0).fit(data, data.a + data.b)
    apart = treeopt.prediction(rising) - 9 * treeopt.feature("b")
    assert "far from the data" in str(treeopt.optimize(apart, data=data))
    assert "Caution" not in str(treeopt.optimize(rising, data=data, fixed={"a": 0.5, "b": 0.5}))
    assert "above any on the data" in str(
        treeopt.optimize(rising, data=data[line < 0.5], bounds={"a": (0, 1)})
    )


@pytest.mark.parametrize("rows", [400, 20_000])
def test_an_unusual_combination_of_ordinary_values_is_far_and_unseen_rows_are_not(rows):
    random = np.random.default_rng(0)
    table = random.random((rows + 60, 8))
    table[:, 1] = 1e9 * np.exp(5 * table[:, 0] + random.normal(0, 0.1, len(table)))
    data, unseen = table[:rows], table[rows:]
    unseen = unseen[((data.min(axis=0) < unseen) & (unseen < data.max(axis=0))).all(axis=1)]
    model = DecisionTreeRegressor(max_depth=3).fit(data[:400], data[:400, 2])

    def printed(row):
        return str(treeopt.optimize(model, data=data, fixed=dict(enumerate(row))))

    assert "far from the data" in printed([0.3, 1e9 * np.exp(5 * 0.7), *[0.5] * 6])
    assert sum("Caution" in printed(row) for row in unseen[:30]) <= 2


def test_a_caution_from_a_sample_says_so():
    data = np.random.default_rng(0).random((30_000, 2))
    model = GradientBoostingRegressor(n_estimators=30).fit(2 * data[:300], data[:300, 0])
    result = treeopt.optimize(model, data=data, bounds={0: (0, 2)})
    assert result.value > model.predict(data).max()
    assert "is above any on a sample of" in str(result)
