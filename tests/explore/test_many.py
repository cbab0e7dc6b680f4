import os
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import polars
import pytest
import xgboost
from scipy import sparse
from sklearn.ensemble import GradientBoostingRegressor
from support.grid_oracle import KINDS, Interrupting, grid

import treeopt
from treeopt import feature, prediction, total
from treeopt.explore.allocate.offers import MOST_ENTRIES
from treeopt.problem.solver import FromScratch


@pytest.fixture(scope="module")
def shop():
    """Columns of every kind, with missing values, and contexts that stray outside the data."""
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.uniform(1, 9, (800, 3)), columns=["price", "shelf", "rain"])
    data["size"] = random.uniform(size=800).astype(np.float32)
    data["day"], data["sale"] = random.integers(0, 7, 800), random.random(800) < 0.5
    data["town"] = pd.Categorical(random.choice(["Åbo", "Oulu", "Pori", None], 800))
    y = 20 - data.price * (1 + data["size"]) + np.sin(data.shelf * data.rain + data.day) + data.sale
    y += np.cos(data.town.cat.codes * data.shelf)
    data.loc[::7, "rain"] = np.nan
    model = xgboost.XGBRegressor(n_estimators=25, n_jobs=1, enable_categorical=True).fit(data, y)
    contexts = data[:40].assign(rain=1.3 * data.rain, size=random.uniform(size=40))
    return model, data, contexts.set_axis(list("ab") * 20)


def check_against_loop(frame, objective, contexts, *sense, fixed=(), same_inputs=True, **options):
    assert frame.index.equals(contexts.index)
    for context, row in zip(contexts.to_dict("records"), frame.to_dict("records"), strict=True):
        try:
            result = treeopt.optimize(objective, *sense, fixed=context | dict(fixed), **options)
        except treeopt.InfeasibleError:
            assert row.pop("status") == "infeasible"
            assert pd.isna(list(row.values())).all()
            continue
        assert row.pop("status") == "optimal"
        assert row.pop("value") == row.pop("bound") == pytest.approx(result.value)
        assert row.keys() == result.x.keys() - context.keys()
        if same_inputs:
            assert row == pytest.approx({name: result.x[name] for name in row}, nan_ok=True)


@pytest.mark.parametrize(
    ("free", "sense", "options"),
    [
        (["price"], "max", {"bounds": {"price": {1.5, 2.5, 4.0, 8.0}}}),
        (["shelf", "town"], "min", {"allow_missing": ["town"]}),
        (["rain", "day", "size"], "max", {"allow_missing": ["rain"]}),
        (["price", "shelf", "sale"], "min", {"fixed": {"price": 3}}),
        (["shelf", "town"], "max", {"constraints": [~feature("town").isin(["Oulu"])]}),
        (["shelf"], "max", {"bounds": {"price": (3, None)}, "constraints": [feature("day") <= 4]}),
        (["price", "shelf"], "max", {"constraints": [feature("shelf") >= 12 * feature("size")]}),
        (["shelf"], "max", {"solver": "scip"}),
        (["price", "shelf"], "max", {"step": 0.25}),
        (
            ["price"],
            "min",
            {"step": {"price": 2}, "constraints": [feature("price") >= feature("shelf")]},
        ),
        ([], "max", {}),
    ],
)
def test_equals_a_loop_of_optimize(shop, free, sense, options):
    model, data, contexts = shop
    contexts = contexts.drop(columns=free)

    frame = treeopt.optimize_many(model, contexts, sense, data=data, **options)

    assert (frame.status == "optimal").any()
    # Under a constraint between inputs, many of them tie.
    same_inputs = free != ["price", "shelf"] or "constraints" not in options
    check_against_loop(frame, model, contexts, sense, same_inputs=same_inputs, data=data, **options)


def test_a_context_column_may_appear_in_expressions_alone(shop):
    model, data, contexts = shop
    contexts = contexts[:12].drop(columns="price").assign(cost=np.arange(12) / 2)
    profit = (feature("price") - feature("cost")) * treeopt.prediction(model)

    frame = treeopt.optimize_many(profit, contexts, data=data)

    check_against_loop(frame, profit, contexts, data=data)


@pytest.mark.parametrize(
    "gain",
    [
        lambda price, sold: (price - 2) * sold,
        lambda price, sold: np.sqrt(price) * sold - price**2,  # best inside a cell
    ],
    ids=["product", "curve"],
)
def test_nonlinear_rows_match_enumeration(shop, gain):
    model, data, contexts = shop
    contexts, price, sold = contexts.drop(columns="price"), feature("price"), prediction(model)
    limits = {"bounds": {"price": (1, 9)}, "step": {"price": 0.125}}
    limits["constraints"] = [price * sold >= 60]

    frame = treeopt.optimize_many(gain(price, sold), contexts, data=data, **limits)

    prices = np.arange(1, 9.01, 0.125)[:, None]
    demand = np.array([model.predict(contexts.assign(price=p)[data.columns]) for (p,) in prices])
    values = np.where(prices * demand >= 60, gain(prices, demand), np.nan)
    np.testing.assert_allclose(frame["value"], np.fmax.reduce(values), rtol=1e-6)
    assert set(frame["status"]) == {"optimal", "infeasible"}


def test_scenarios_add_up(shop):
    model, data, contexts = shop
    contexts = contexts.drop(columns=["price", "shelf"])
    mean = treeopt.prediction(model) / 2 - treeopt.prediction(model, fixed={"day": 6}) / 3 + 1

    frame = treeopt.optimize_many(mean, contexts, data=data)

    check_against_loop(frame, mean, contexts, data=data, same_inputs=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("held", [["a"], ["b", "c"], ["c"]])
def test_matches_brute_force(kind, held):
    world = grid(kind, len(held))
    truth = world.points.assign(y=world.values).groupby(held).y.min()
    contexts = truth.index.to_frame(index=False)

    frame = treeopt.optimize_many(world.model, contexts, "min", data=world.data, **world.output)

    assert frame.value.tolist() == pytest.approx(truth.tolist())
    assert world.predict(contexts.join(frame)) == pytest.approx(truth.tolist())


def test_rows_that_are_too_hard_for_the_quick_route_are_still_solved():
    random = np.random.default_rng(0)
    x = random.uniform(size=(2000, 9))
    model = xgboost.XGBRegressor(n_estimators=60, max_depth=4, n_jobs=1)
    model.fit(x, random.normal(size=2000))
    contexts = pd.DataFrame({0: x[:3, 0]})

    check_against_loop(treeopt.optimize_many(model, contexts), model, contexts, same_inputs=False)


def test_every_form_of_table_gives_the_same_frame(shop):
    model, data, contexts = shop
    contexts = contexts[["rain", "day", "town"]].reset_index(drop=True)
    numbers = contexts[["rain", "day"]]

    def solve(table, **more):
        return treeopt.optimize_many(model, table, data=data, **more)

    for table in (
        contexts.iloc[:, ::-1].assign(target=1.0, id="x"),
        contexts.astype({"town": object}).convert_dtypes(),
        polars.from_pandas(contexts),
        contexts.to_dict("records"),
    ):
        pd.testing.assert_frame_equal(solve(table), solve(contexts))
    for table in (numbers.to_numpy(), numbers.to_numpy().tolist(), sparse.csr_array(numbers)):
        pd.testing.assert_frame_equal(solve(table, columns=["rain", "day"]), solve(numbers))
    assert solve(numbers).dtypes[["sale", "town"]].tolist() == [bool, data.town.dtype]


@pytest.mark.parametrize(
    ("contexts", "options", "message"),
    [
        ({"snow": [1]}, {}, "No column"),
        ({"day": [1], "Rain ": [2]}, {}, "meant to be the feature 'rain'"),
        ({"day": [1]}, {"fixed": {"day": 2}}, "both in `fixed`"),
        ({"day": [1, 2.5]}, {}, "position 1 .* whole number"),
        ({"shelf": [2, 2.2]}, {"step": {"shelf": 0.5}}, "position 1 .* `step`"),
        ({"rain": [np.inf]}, {}, "inf for 'rain'"),
        ({"town": ["Oulu", "Oslo"]}, {}, "Oslo"),
        ([[1, 2]], {}, r"columns=\["),
    ],
)
def test_unusable_contexts_are_refused_before_solving(shop, contexts, options, message):
    with pytest.raises(treeopt.InputError, match=message):
        treeopt.optimize_many(shop[0], contexts, data=shop[1], **options)


def test_a_feature_named_like_a_result_column_needs_a_prefix():
    data = pd.DataFrame({"value": [0.0, 1, 0, 1], "day": [0.0, 0, 1, 1]})
    model = GradientBoostingRegressor().fit(data, [1, 2, 4, 3])

    with pytest.raises(treeopt.InputError, match="prefix="):
        treeopt.optimize_many(model, data[["day"]])
    with pytest.raises(treeopt.InputError, match="does not accept"):
        treeopt.optimize_many(model, {"day": [np.nan]}, prefix="best_")
    frame = treeopt.optimize_many(model, data[["day"]], data=data, prefix="best_")

    assert list(frame) == ["value", "bound", "status", "best_value"]
    assert (frame.best_value > 0.5).tolist() == [True, True, False, False]


def test_limits_and_ctrl_c_keep_the_finished_rows(shop):
    model, data, contexts = shop
    contexts = contexts[["rain", "size"]]
    whole = treeopt.optimize_many(model, contexts, data=data)

    with pytest.raises(treeopt.Interrupted) as caught:
        treeopt.optimize_many(model, contexts, data=data, solver=Interrupting(20))
    none = treeopt.optimize_many(model, contexts, data=data, time_limit=0)
    hurried = treeopt.optimize_many(model, contexts, data=data, time_limit_each=0)

    part = caught.value.result
    assert part.value[:20].tolist() == whole.value[:20].tolist()
    assert (part.status.iloc[-1], part.bound.iloc[-1]) == ("interrupted", np.inf)
    assert set(none.status) == set(hurried.status) == {"time_limit"}
    assert none.value.isna().all()
    assert ((hurried.value <= whole.value) & (whole.value <= hurried.bound + 1e-4)).all()


def test_memory_grows_no_faster_than_the_result(shop):
    model, data, _ = shop

    def peak_and_result(rows):
        contexts = data.drop(columns="price").sample(rows, replace=True, random_state=0)
        tracemalloc.start()
        frame = treeopt.optimize_many(model, contexts, data=data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([peak, frame.memory_usage(deep=True).sum()])

    peak_and_result(10)
    peak, result = peak_and_result(12_000) - peak_and_result(2000)
    assert peak < 2.5 * result


@pytest.mark.parametrize("backend", ["multiprocessing", "threading"])
def test_other_joblib_backends_give_the_same_frame(backend):
    world = grid("forest")
    contexts = world.data[["a", "c"]][:12]

    with joblib.parallel_config(backend=backend, n_jobs=2):
        frame = treeopt.optimize_many(world.model, contexts, data=world.data)

    assert frame.equals(treeopt.optimize_many(world.model, contexts, data=world.data))


@pytest.fixture(scope="module")
def client():
    """A dask cluster. Its tests stand last and together, as it is slow to start and never idle."""
    from dask.distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.slow
def test_worker_processes_give_the_same_frame(shop, client, tmp_path):
    model, data, contexts = shop
    contexts = contexts.drop(columns=["price", "shelf"])
    limit = feature("shelf") >= 12 * feature("size")

    class Counted:
        """The search, which notes each process that unpickles it and the threads it is given."""

        name = "search"

        def __getstate__(self):
            return True

        def __setstate__(self, _):
            with open(tmp_path / "arrivals", "a") as file:
                print(os.getpid(), file=file)

        def prepare(self, problem):
            return FromScratch(problem, self._solve)

        def _solve(self, problem, run, starts):
            assert run.threads == 1
            return treeopt.Search().prepare(problem).solve(run)

    def solve(**more):
        bare = treeopt.optimize_many(model, contexts, data=data, **more)
        options = {"data": data, "constraints": limit, "solver": Counted(), **more}
        return pd.concat([bare, treeopt.optimize_many(model, contexts, **options)])

    alone = solve(threads=1)
    pd.testing.assert_frame_equal(solve(n_jobs=2), alone)
    with joblib.parallel_config(backend="dask"):
        pd.testing.assert_frame_equal(solve(), alone)
    cluster_processes = set(client.run(os.getpid).values())

    arrivals = [int(pid) for pid in (tmp_path / "arrivals").read_text().split()]
    assert len(arrivals) == len(set(arrivals))
    assert os.getpid() not in arrivals
    assert cluster_processes & set(arrivals)


@pytest.mark.slow
@pytest.mark.parametrize("most_entries", [MOST_ENTRIES, 0], ids=["table", "solves"])
def test_a_cluster_gives_the_same_plan(shop, client, most_entries, monkeypatch):
    model, data, _ = shop
    contexts, budget = data.drop(columns="price")[:8], total(feature("price")) >= 30

    def tasks_done():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    alone, before = treeopt.allocate(model, contexts, data=data, constraints=budget), tasks_done()
    monkeypatch.setattr("treeopt.explore.allocate.offers.MOST_ENTRIES", most_entries)
    with joblib.parallel_config(backend="dask"):
        plan = treeopt.allocate(model, contexts, data=data, constraints=budget)
    assert tasks_done() > before
    assert plan.status == alone.status == "optimal"
    assert plan.value == pytest.approx(alone.value, rel=1e-7)
