"""treeopt in other processes: forked, spawned, with no terminal, with no writable cache."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
from noise_models import wide_model

import treeopt

ONE_KERNEL = """
import numpy, treeopt
from sklearn.tree import DecisionTreeRegressor
tree = DecisionTreeRegressor().fit([[0], [2]], [1, 5])
print(treeopt.Ensemble.from_model(tree).predict(numpy.array([[2.0]]))[0])
"""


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


def test_processes_that_compile_at_once_leave_a_usable_cache(tmp_path):
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "text": True}
    command = [sys.executable, "-c", ONE_KERNEL]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, **options) for _ in range(2)]
    assert [racer.communicate()[0] for racer in racers] == ["5.0\n", "5.0\n"]
    cached = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}
    assert subprocess.check_output(command, **options) == "5.0\n"
    assert cached == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")} != {}
