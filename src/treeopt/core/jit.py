"""How kernels are compiled, and how long that has taken."""

import functools
import gc
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event

from treeopt.core.dispatch import Dispatcher

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_LEAN = _OPTIONS | {"_nrt": False}
_IMPORT = re.compile(r"\n(?:from|import) (treeopt[\w.]*)(?: import (\([^)]*|.*))?")

# Unsigned indices skip Numba's test for negative ones, but need this cast before a subtraction.
signed: Callable[[Any], int] = np.int64  # type: ignore[assignment]


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, and cache it on disk.

    It must not return arrays: Numba boxes them in Python code, and crashes if Ctrl-C comes then.
    """
    return _cached(function, _OPTIONS)


def lean_kernel(function: Function) -> Function:
    """A kernel that counts no references, and so cannot allocate."""
    return _cached(function, _LEAN)


def _cached(function: Any, options: dict[str, Any]) -> Any:
    # Numba names its cache after the function, and itself watches only the function's own file.
    function.__qualname__ += f"_{_fingerprint(function.__module__):08x}"
    if isinstance(compiled := _compiled(function, options), Dispatcher):
        compiled.enable_caching()
    return compiled


def _compiled(function: Any, options: dict[str, Any]) -> Any:
    is_off = numba.config.DISABLE_JIT  # type: ignore[attr-defined]
    return function if is_off else Dispatcher(function, {}, options)


@functools.cache
def _fingerprint(module: str) -> int:
    """A checksum of a module's source, and of all of ours that it imports, directly or not."""
    modules = [module]
    for name in modules:
        modules += sorted(_imports(name).difference(modules))
    return zlib.crc32(b"".join(map(_source, modules)))


@functools.cache
def _imports(module: str) -> set[str]:
    """Our modules that a module imports at its top level.

    They are read from its source, because an imported constant does not say where it came from.
    """
    found = set()
    for origin, names in _IMPORT.findall("\n" + _source(module).decode()):
        for name in re.findall(r"\w+", names) or [""]:
            found.add(f"{origin}.{name}" if f"{origin}.{name}" in sys.modules else origin)
    return found


@functools.cache
def _source(module: str) -> bytes:
    spec: Any = sys.modules[module].__spec__
    return spec.loader.get_data(spec.origin)  # The loader can also read from a zip file.


def subkernel(function: Function) -> Function:
    """A lean function that is pasted into the kernels that call it. From Python, it crashes.

    A kernel that another calls is not pasted in, and so is compiled only once.
    """
    return _compiled(function, _LEAN | {"no_cpython_wrapper": True, "forceinline": True})


class _NotCompiled(Exception):
    """A kernel was called that is not in the cache, and there is no time to compile it."""


_MAY_COMPILE: ContextVar[Callable[[], bool] | None] = ContextVar("may_compile", default=None)


@contextmanager
def optional_kernels(may_compile: Callable[[], bool]) -> Iterator[None]:
    """For work that can be done without: a kernel that may not be compiled ends it in silence.

    The clock runs on while the others compile.
    """
    token = _MAY_COMPILE.set(may_compile)
    try:
        with suppress(_NotCompiled):
            yield
    finally:
        _MAY_COMPILE.reset(token)


class _CompileWatch(event.Listener):
    """Times the compilation of our kernels. Numba compiles one function at a time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._outermost: Any = None
        self._began = 0.0
        self._stands = self._collects = self._announced = False

    def on_start(self, compilation: Any) -> None:
        dispatcher = compilation.data["dispatcher"]
        if self._outermost is None and isinstance(dispatcher, Dispatcher):
            if (may_compile := _MAY_COMPILE.get()) and not may_compile():
                raise _NotCompiled
            self._began, self._outermost = time.perf_counter(), dispatcher
            self._stands, self._collects = may_compile is None, gc.isenabled()
            gc.disable()  # Numba makes so many objects that collections take an eighth of its time.
            if not self._announced and sys.stderr is not None and sys.stderr.isatty():
                print("treeopt: compiling, on first use only ...", file=sys.stderr)
                self._announced = True

    def on_end(self, compilation: Any) -> None:
        if compilation.data["dispatcher"] is self._outermost:
            self.seconds += (time.perf_counter() - self._began) * self._stands
            self._outermost, self._stands = None, False
            if self._collects:
                gc.enable()

    def now(self) -> float:
        return (self._began if self._stands else time.perf_counter()) - self.seconds


_WATCH = _CompileWatch()
event.register("numba:compile", _WATCH)


def now() -> float:
    """Seconds on a wall clock that stands still while kernels compile, unless they are optional."""
    return _WATCH.now()
