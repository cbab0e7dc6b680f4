"""treeopt in other processes: forked, spawned, with no terminal, with no writable cache."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from support.noise_models import wide_model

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


def copy_of_treeopt(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(treeopt.__file__).parent, folder / "treeopt", ignore=ignored)


def output_of(code, path, **variables):
    """What a fresh Python prints with treeopt taken from `path`."""
    inherited = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    settings = inherited | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": 1} | variables
    env = {name: str(value) for name, value in settings.items()}
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()


def with_a_small_kernel(folder):
    """Add a kernel whose two constants come by different kinds of import, one through a module."""
    package = copy_of_treeopt(folder)
    (package / "core/ones.py").write_text("ONES = 1")
    (package / "core/tens.py").write_text("TENS = 10")
    (package / "core/between.py").write_text("from treeopt.core.ones import (\n    ONES,\n)")
    (package / "core/small.py").write_text(
        "from treeopt.core import jit, tens\n"
        "from treeopt.core.between import ONES\n"
        "@jit.lean_kernel\n"
        "def ones(scale): return scale * ONES\n"
        "@jit.lean_kernel\n"
        "def total(): return tens.TENS + ones(1)"
    )
    return package


SMALL_KERNEL = """
from treeopt.core.small import total
print(total(), "cached" if total.stats.cache_hits else "compiled")
"""


def test_the_kernel_cache_follows_imported_constants_and_nothing_else(tmp_path):
    package = with_a_small_kernel(tmp_path)
    assert output_of(SMALL_KERNEL, tmp_path) == ["11", "compiled"]
    (package / "core/arguments.py").write_text("")
    assert output_of(SMALL_KERNEL, tmp_path) == ["11", "cached"]
    (package / "core/ones.py").write_text("ONES = 2")
    assert output_of(SMALL_KERNEL, tmp_path) == ["12", "compiled"]
    (package / "core/tens.py").write_text("TENS = 20")
    assert output_of(SMALL_KERNEL, tmp_path) == ["22", "compiled"]


def test_a_cached_kernel_finds_one_that_it_calls_and_that_is_compiled_anew(tmp_path):
    package = with_a_small_kernel(tmp_path)
    assert output_of(SMALL_KERNEL, tmp_path) == ["11", "compiled"]
    next(package.rglob("small.ones*.nbi")).unlink()
    first = "from treeopt.core.small import ones; ones(0.5)"
    assert output_of(first + SMALL_KERNEL, tmp_path) == ["11", "cached"]


# Permissions do not bind the superuser, so the folders are made read-only from within.
ELSEWHERE = """
import llvmlite.binding, os, tempfile
llvmlite.binding.get_host_cpu_name = lambda: "another"
def refuse(*arguments, **options): raise PermissionError
tempfile.TemporaryFile = os.replace = refuse
from treeopt.core.small import ones
assert ones(0.5) == 0.5
"""


def test_a_cache_serves_once_copied_and_read_only_on_another_processor(tmp_path):
    with_a_small_kernel(tmp_path / "built")
    assert output_of(SMALL_KERNEL, tmp_path / "built") == ["11", "compiled"]
    shutil.copytree(tmp_path / "built", tmp_path / "run", copy_function=shutil.copyfile)
    assert output_of(ELSEWHERE + SMALL_KERNEL, tmp_path / "run") == ["11", "cached"]


def test_kernels_run_from_a_zip_file(tmp_path):
    with_a_small_kernel(tmp_path / "source")
    archive = shutil.make_archive(tmp_path / "treeopt", "zip", tmp_path / "source")
    assert output_of(SMALL_KERNEL, archive, XDG_CACHE_HOME=tmp_path) == ["11", "compiled"]


def test_kernels_run_with_no_writable_cache_folder(tmp_path):
    # A file in the way stops even the superuser from making a folder.
    blocked = with_a_small_kernel(tmp_path) / "core/__pycache__"
    blocked.touch()
    assert output_of(SMALL_KERNEL, tmp_path, HOME=blocked, XDG_CACHE_HOME=blocked)[0] == "11"
    assert not list(tmp_path.rglob("*.nbi"))
