"""`precompile`, and calls that meet a kernel which is not compiled yet."""

import importlib
import json
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.noise_models import OPTIONS, grid_model, wide_model

import treeopt
from treeopt.core import dispatch, jit, run
from treeopt.core.clock import Clock
from treeopt.search import grid
from treeopt.search.cuts import iterate, relaxation
from treeopt.search.strategy import Strategy


def signatures():
    """By name, every kernel that Python can call, with the signatures that this process has."""
    found = {}
    for module in pkgutil.walk_packages(treeopt.__path__, "treeopt."):
        if "hosts" not in module.name:  # These import other libraries.
            for own in vars(importlib.import_module(module.name)).values():
                if isinstance(own, dispatch.Dispatcher) and own.is_kernel:
                    found[f"{own.__module__}.{own.__name__}"] = set(map(str, own.signatures))
    return found


def test_precompile_covers_every_kernel_and_every_signature_that_the_tests_have_used():
    """This file comes last, so by now the other tests have called the kernels in all their ways."""
    script = (
        "import json, treeopt, test_warming_up; treeopt.precompile();"
        "print(json.dumps(test_warming_up.signatures(), default=list))"
    )
    script = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); {script}"
    compiled = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert len(compiled) > 50
    assert [name for name, own in compiled.items() if not own] == []
    assert [name for name, own in signatures().items() if own - set(compiled[name])] == []


def with_a_new_kernel(monkeypatch, module, name):
    """Make a function first call a kernel that is in no cache. Return that, and the attempts."""
    kernel, function, attempts = jit._compiled(lambda: 0, jit._LEAN), getattr(module, name), []

    def wrapped(*arguments):
        attempts.append(name)
        kernel()
        return function(*arguments)

    monkeypatch.setattr(module, name, wrapped)
    return kernel, attempts


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("module", "name"),
    [(relaxation, "make_boxes"), (iterate, "find_cycles"), (grid, "_add_differences")],
)
def test_a_call_short_of_time_does_without_a_kernel(monkeypatch, module, name, threads):
    model, options = (grid_model(0), OPTIONS) if module is grid else (wide_model(30)[0], {})
    monkeypatch.setattr(grid, "_WORK_PER_NODE", 0)
    kernel, attempts = with_a_new_kernel(monkeypatch, module, name)
    monkeypatch.setattr(run, "_KERNEL_SECONDS", 1e3)
    monkeypatch.setattr(run, "_SEARCH_SECONDS", 1e3)
    without = treeopt.optimize(model, time_limit=100, threads=threads, **options)
    assert attempts
    assert not kernel.signatures
    patient = treeopt.optimize(model, threads=1, **options)
    assert kernel.signatures
    assert (without.status, without.value) == ("optimal", patient.value)


def test_the_grid_is_compiled_for_a_search_that_is_out_of_memory(monkeypatch):
    with_a_new_kernel(monkeypatch, grid, "_add_differences")
    monkeypatch.setattr(Strategy, "is_out_of_memory", lambda _: True)
    result = treeopt.optimize(grid_model(0), **OPTIONS)
    best = grid_model(0).predict(OPTIONS["data"]).max()
    assert (result.status, result.value) == ("optimal", pytest.approx(best, abs=1e-5))


def test_only_optional_kernels_count_against_the_limit():
    def share_counted():
        began, clock = time.perf_counter(), Clock()
        jit._compiled(lambda: 0, jit._LEAN)()
        return clock.elapsed / (time.perf_counter() - began)

    with jit.optional_kernels(lambda: True):
        counted = share_counted()
    assert share_counted() < 0.9 < counted
