"""Compiling kernels and caching them on disk, as fresh processes meet it."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import treeopt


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


@pytest.mark.slow
def test_the_kernel_cache_follows_imported_constants_and_nothing_else(tmp_path):
    package = with_a_small_kernel(tmp_path)
    assert output_of(SMALL_KERNEL, tmp_path) == ["11", "compiled"]
    (package / "core/arguments.py").write_text("")
    assert output_of(SMALL_KERNEL, tmp_path) == ["11", "cached"]
    (package / "core/ones.py").write_text("ONES = 2")
    assert output_of(SMALL_KERNEL, tmp_path) == ["12", "compiled"]
    (package / "core/tens.py").write_text("TENS = 20")
    assert output_of(SMALL_KERNEL, tmp_path) == ["22", "compiled"]


@pytest.mark.slow
def test_processes_that_compile_at_once_leave_a_usable_cache(tmp_path):
    with_a_small_kernel(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(output_of, [SMALL_KERNEL] * 2, [tmp_path] * 2)
    assert [output[0] for output in outputs] == ["11", "11"]
    assert output_of(SMALL_KERNEL, tmp_path) == ["11", "cached"]


@pytest.mark.slow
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


# Ctrl-C comes while LLVM calls back into Python, as it does to fetch or hand over machine code.
INTERRUPTED = """
import signal, sys
from treeopt.core.small import total
def press(frame, event, _):
    if frame.f_code.co_name == "_raw_object_cache_{}":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)
sys.setprofile(press)
try:
    total()
except KeyboardInterrupt:
    print("interrupted", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""


@pytest.mark.slow
def test_ctrl_c_while_a_kernel_is_compiled_or_loaded_is_raised_and_breaks_nothing(tmp_path):
    with_a_small_kernel(tmp_path)
    for callback, origin in ("notify", "compiled"), ("getbuffer", "cached"):
        script = INTERRUPTED.format(callback) + SMALL_KERNEL
        assert output_of(script, tmp_path) == ["interrupted", "True", "11", origin]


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


OUT_OF_RANGE = """
import numpy
from treeopt.core import jit
item = jit.subkernel(lambda array: array[3])
try:
    jit._compiled(lambda array: item(array), jit._LEAN)(numpy.zeros(3))
except IndexError:
    print("raised")
"""


def test_bounds_checks_reach_into_subkernels():
    source = Path(treeopt.__file__).parents[1]
    assert output_of(OUT_OF_RANGE, source, NUMBA_BOUNDSCHECK=1) == ["raised"]
