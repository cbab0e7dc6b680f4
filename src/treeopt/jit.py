"""How kernels are compiled, and how long that has taken."""

import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, and cache it on disk."""
    return _cached(function, _OPTIONS)


def lean_kernel(function: Function) -> Function:
    """A kernel that counts no references, and so can neither allocate nor return an array."""
    return _cached(function, _OPTIONS | {"_nrt": False})


def _cached(function: Function, options: dict[str, Any]) -> Function:
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no writable cache folder.
        return numba.njit(**options)(function)


def subkernel(function: Function) -> Function:
    """A lean function that only kernels call. Calling it from Python crashes."""
    return numba.njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)


class _CompileWatch(event.Listener):
    """Times the compilation of our kernels. Numba compiles one function at a time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._outermost: Any = None
        self._began = 0.0
        self._announced = False

    def on_start(self, compilation: Any) -> None:
        dispatcher = compilation.data["dispatcher"]
        if self._outermost is None and str(dispatcher.__module__).startswith("treeopt."):
            self._began, self._outermost = time.perf_counter(), dispatcher
            if not self._announced and sys.stderr is not None and sys.stderr.isatty():
                print("treeopt: compiling, on first use only ...", file=sys.stderr)
                self._announced = True

    def on_end(self, compilation: Any) -> None:
        if compilation.data["dispatcher"] is self._outermost:
            self.seconds += time.perf_counter() - self._began
            self._outermost = None

    def now(self) -> float:
        return (self._began if self._outermost else time.perf_counter()) - self.seconds


_WATCH = _CompileWatch()
event.register("numba:compile", _WATCH)


def now() -> float:
    """Seconds on a wall clock that stands still while kernels compile."""
    return _WATCH.now()
