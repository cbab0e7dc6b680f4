"""treeopt in other processes: forked, spawned, and with no terminal."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from support.noise_models import wide_model

import treeopt


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods()[:2])
def test_a_worker_process_gets_the_same_optimum_after_threads_ran_here(method):
    ensemble = treeopt.Ensemble.from_model(wide_model(40)[0])
    here = treeopt.optimize(ensemble, threads=2)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        there = pool.submit(treeopt.optimize, ensemble, threads=2).result(120)
    assert (there.status, there.value) == ("optimal", here.value)


def test_nothing_is_printed_without_a_terminal(capfd):
    result = treeopt.optimize(wide_model(400)[0], time_limit=1.2)
    assert result.status == "time_limit"
    assert capfd.readouterr() == ("", "")


def test_progress_is_drawn_on_request(capfd):
    treeopt.optimize(wide_model(400)[0], time_limit=0.3, progress=True)
    assert "gap" in capfd.readouterr().err
