"""Limits, threads and memory, through the public call."""

import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from support.models import small_model
from support.noise_models import GRID, OPTIONS, grid_model, wide_model

import treeopt
from treeopt.core.clock import Clock
from treeopt.search import engine, portfolio
from treeopt.search.messages import branch
from treeopt.search.messages.loop import search
from treeopt.search.strategy import Strategy


@pytest.fixture(scope="module")
def proved():
    result = treeopt.optimize(wide_model(40)[0], threads=1)
    assert result.status == "optimal"
    assert result.stats.nodes > 20
    return result


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("seed", range(4))
def test_hard_small_models_match_exhaustive_search(seed, threads):
    predictions = grid_model(seed).predict(GRID)
    for sense, best in ("max", predictions.max()), ("min", predictions.min()):
        result = treeopt.optimize(grid_model(seed), sense, threads=threads, **OPTIONS)
        assert (result.status, result.value) == ("optimal", pytest.approx(best, abs=1e-5))


def test_one_thread_repeats_and_more_threads_agree(proved):
    again = treeopt.optimize(wide_model(40)[0], threads=1)
    assert (again.x, again.stats.nodes) == (proved.x, proved.stats.nodes)
    for threads in 2, 5:
        assert treeopt.optimize(wide_model(40)[0], threads=threads).value == proved.value


def test_calls_from_several_threads_do_not_disturb_each_other(proved):
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda _: treeopt.optimize(wide_model(40)[0], threads=1), range(3))
    assert [(r.x, r.stats.nodes) for r in results] == 3 * [(proved.x, proved.stats.nodes)]


@pytest.mark.parametrize("nodes", [0, 1, 15])
def test_a_node_limit_leaves_a_valid_bound_and_beats_the_data(proved, nodes):
    model, data = wide_model(40)
    result = treeopt.optimize(model, data=data, solver=treeopt.Search(node_limit=nodes), threads=1)
    assert (result.status, result.stats.nodes) == ("node_limit", nodes)
    assert model.predict(data).max() <= result.value <= proved.value < result.bound


def test_a_node_with_pairs_is_split_even_if_each_pass_ends_in_a_pause():
    random = np.random.default_rng(0)
    model = small_model("catboost", 170, 10)
    model.fit(random.integers(2, size=(3000, 30)), random.normal(size=3000))
    result = treeopt.optimize(model, solver=treeopt.Search(node_limit=2), time_limit=60, threads=1)
    assert result.status == "node_limit"


def test_a_gap_stops_early_with_a_valid_bound(proved):
    result = treeopt.optimize(wide_model(40)[0], gap=0.3, threads=1)
    assert result.status == "gap_limit"
    assert 0 < result.gap <= 0.3
    assert result.value <= proved.value <= result.bound


def test_a_tight_memory_limit_changes_the_order_but_not_the_optimum(proved, monkeypatch):
    peaks, give = [], Strategy.give

    def watch(self, job, *arguments):
        give(self, job, *arguments)
        peaks.append(job.frontier.nbytes)

    monkeypatch.setattr(Strategy, "give", watch)
    treeopt.optimize(wide_model(40)[0], threads=1)
    unlimited, peaks[:] = max(peaks), []
    result = treeopt.optimize(wide_model(40)[0], solver=treeopt.Search(memory_limit=3e6), threads=1)
    assert (result.status, result.value) == ("optimal", proved.value)
    assert max(peaks) < 6e5 < unlimited


@pytest.mark.parametrize(("depth", "trees"), [(2, 1500), (6, 60)])
def test_the_search_holds_no_more_than_the_memory_limit(depth, trees, monkeypatch):
    random, model = np.random.default_rng(0), small_model("xgboost", trees, depth)
    model.fit(random.normal(size=(1000, 20)), random.normal(size=1000))
    ensemble, plans = treeopt.Ensemble.from_model(model), []
    treeopt.optimize(ensemble, solver=treeopt.Search(node_limit=300))  # This loads the kernels.

    def traced(*arguments):
        tracemalloc.start()
        plans.append((own := engine.Engine(*arguments))._shared.memory)
        return own

    monkeypatch.setattr("treeopt.search.Engine", traced)
    for limit in 3e6, 8e6, 3e7, 1e8:
        try:
            treeopt.optimize(ensemble, solver=treeopt.Search(300, limit), threads=16)
            assert tracemalloc.get_traced_memory()[1] < limit
        finally:
            tracemalloc.stop()
    uses = [(min(own.threads, 2), own.has_cuts) for own in plans]
    assert uses == [(0, False), (1, False), (1, True), (2, True)]


def test_a_memory_limit_that_cannot_be_kept_is_a_status(proved):
    result = treeopt.optimize(wide_model(40)[0], solver=treeopt.Search(memory_limit=10))
    assert result.status == "memory_limit"
    assert result.value <= proved.value <= result.bound


def after_expansions(monkeypatch, count, act):
    """Call `act` once, on the main thread, when so many branches have been expanded."""
    give, given = Strategy.give, []

    def counting(*arguments):
        give(*arguments)
        given.append(threading.current_thread() is threading.main_thread())
        if sum(given) == count and given[-1]:
            act()

    monkeypatch.setattr(Strategy, "give", counting)


@pytest.mark.parametrize("threads", [1, 2])
def test_time_limit_and_ctrl_c_keep_the_best_so_far(monkeypatch, threads):
    (model, data), running = wide_model(400), threading.active_count()
    with monkeypatch.context() as patch:
        after_expansions(patch, 8, lambda: patch.setattr(Clock, "elapsed", 1e6))
        stopped = treeopt.optimize(model, time_limit=1e5, threads=threads)
    after_expansions(monkeypatch, 8, lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(treeopt.Interrupted) as caught:
        treeopt.optimize(model, threads=threads)

    assert (stopped.status, caught.value.result.status) == ("time_limit", "interrupted")
    assert threading.active_count() <= running
    for result in stopped, caught.value.result:
        assert model.predict(data).max() < result.value < min(stopped.bound, result.bound)


@pytest.mark.parametrize("constraints", [[], [treeopt.feature(0) + treeopt.feature(1) <= 2]])
def test_the_work_budget_changes_the_order_but_not_the_optimum(constraints, monkeypatch):
    results, probes = [], []
    monkeypatch.setattr(portfolio, "MOST_CUT_ENTRIES", 0)  # no cuts
    monkeypatch.setattr(
        branch, "search", lambda *args: (probes.append(len(results)), search(*args))
    )
    for work in 1e-3, 1e9:
        monkeypatch.setattr(engine, "_LEAST_BUDGET", work)
        monkeypatch.setattr(engine, "_MOST_BUDGET", work)
        model, data = wide_model(20)
        results.append(treeopt.optimize(model, data=data, constraints=constraints, threads=1))
    assert [result.status for result in results] == ["optimal", "optimal"]
    assert results[0].value == results[1].value
    assert probes.count(0) > 5 * probes.count(1)


def test_a_node_limit_is_exact_on_several_threads():
    result = treeopt.optimize(wide_model(400)[0], solver=treeopt.Search(node_limit=25), threads=3)
    assert (result.status, result.stats.nodes) == ("node_limit", 25)


def test_an_error_on_another_thread_reaches_the_caller(monkeypatch):
    give = Strategy.give

    def fail(*arguments):
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError("on a helper")
        give(*arguments)

    monkeypatch.setattr(Strategy, "give", fail)
    with pytest.raises(MemoryError, match="on a helper"):
        treeopt.optimize(wide_model(400)[0], threads=2)


def test_votes_are_proved_although_many_inputs_tie():
    random = np.random.default_rng(0)
    grid = GRID[list("abcdef")].drop_duplicates()
    rows = grid.sample(120, random_state=0)
    model = RandomForestClassifier(50, random_state=0).fit(rows, random.random(120) < 0.15)
    result = treeopt.optimize(model, data=grid, integer=list(grid))
    assert result.value == pytest.approx(model.predict_proba(grid)[:, 1].max())
    assert 0.5 < result.value < 1


@pytest.mark.parametrize("outlier", [1e12, -1e12, 1e8])
@pytest.mark.parametrize("seed", range(3))
def test_an_outlier_does_not_hide_the_differences_between_other_leaves(seed, outlier):
    grid = np.indices([5] * 4).reshape(4, -1).T
    target = np.random.default_rng(seed).normal(size=len(grid))
    target[(grid[:, :2] == 4).all(axis=1)] += outlier
    model = ExtraTreesRegressor(8, max_depth=7, bootstrap=True, random_state=seed).fit(grid, target)
    allowed, limit = grid[:, 0] + grid[:, 1] <= 5, treeopt.feature(0) + treeopt.feature(1) <= 5

    result = treeopt.optimize(model, data=grid, constraints=[limit])

    predictions = model.predict(grid[allowed])
    assert result.value == pytest.approx(predictions.max(), rel=1e-10)
    if outlier < 0:
        also = treeopt.prediction(model) >= np.median(predictions)
        result = treeopt.optimize(model, data=grid, constraints=[limit, also])
        assert result.value == pytest.approx(predictions.max(), rel=1e-10)


def test_an_outlier_does_not_drown_a_limit():
    grid = np.indices([5] * 4).reshape(4, -1).T
    target = np.random.default_rng(0).normal(size=len(grid)) + 1e12 * (grid[:, :2] == 4).all(axis=1)
    model = ExtraTreesRegressor(8, max_depth=7, bootstrap=True, random_state=0).fit(grid, target)
    result = treeopt.optimize(
        model, "min", data=grid, constraints=treeopt.prediction(model) >= 0.05
    )
    predictions = model.predict(grid)
    assert result.value == predictions[predictions >= 0.05].min()


def test_a_huge_penalty_does_not_hide_the_leaves():
    model, banned = grid_model(0), treeopt.feature("a").isin([0, 3])
    result = treeopt.optimize(treeopt.prediction(model) - 1e13 * banned, **OPTIONS)
    assert result.value == pytest.approx(model.predict(GRID)[GRID.a.isin([1, 2])].max())


@pytest.mark.parametrize("limit", [-1, np.nan, "many"])
@pytest.mark.parametrize("name", ["node_limit", "memory_limit"])
def test_a_bad_limit_is_named(name, limit):
    with pytest.raises(treeopt.InputError, match=name):
        treeopt.Search(**{name: limit})


def test_kernels_run_as_plain_python_which_checks_every_index():
    script = (
        "import treeopt\n"
        "from sklearn.ensemble import GradientBoostingRegressor\n"
        "import itertools, numpy as np\n"
        "grid = np.array(list(itertools.product(range(3), repeat=4)), float)\n"
        "y = np.random.default_rng(0).normal(size=len(grid))\n"
        "model = GradientBoostingRegressor(n_estimators=15, random_state=0).fit(grid, y)\n"
        "assert treeopt.optimize(model).value == model.predict(grid).max()\n"
    )
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True
    )
