"""Numba's compiler, arranged so that each piece of code is optimised once, for many processors.

Left to itself, Numba optimises every function and makes machine code of it, and does both again
within each of its callers. This module and `kernel_cache` hold all that relies on its internals.
"""

import contextlib
import hashlib
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from numba.core import codegen, compiler, config, funcdesc, ir, lowering, registry, types
from numba.core.compiler_machinery import register_pass
from numba.core.typed_passes import NativeLowering

from treeopt.core.interrupts import deliver_interrupt, interrupts_held
from treeopt.core.kernel_cache import KernelCache

# The features of the newer x86-64 families. The tree trainer gains a fifth from v4.
_V3 = {"+avx2", "+bmi", "+bmi2", "+f16c", "+fma", "+lzcnt", "+movbe"}
_V4 = _V3 | {"+avx512f", "+avx512bw", "+avx512cd", "+avx512dq", "+avx512vl"}


class _Library(codegen.JITCodeLibrary):
    """One function's code. A subkernel's stays as it is, until a kernel takes it in."""

    load: Callable[[], None] | None = None  # for a kernel: puts its machine code in this process
    loads: tuple[Callable[[], None], ...] = ()  # those of the kernels that it calls
    _is_kernel = False

    def add_ir_module(self, ir_module: Any) -> None:
        if ir_module.name == "wrapper":
            # Python calls a kernel through this. It only unpacks arguments, but at great length.
            self._is_kernel = True
            for function in (own for own in ir_module.functions if not own.is_declaration):
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(ir_module)

    def _optimize_functions(self, ll_module: Any) -> None:
        """Nothing: the passes over the whole kernel include these."""

    def finalize(self) -> None:
        if self._is_kernel:
            deliver_interrupt()  # LLVM's work is long, and cannot be stopped.
            called = {own: getattr(own, "load", None) for own in _called(self, {})}
            self.loads = tuple(filter(None, called.values()))
            # LLVM takes in only the functions that are in use by then, so callers come first.
            self._linking_libraries = [own for own in reversed(called) if not called[own]]
            super().finalize()
        self._finalized = True


def _called(library: Any, found: dict[Any, None]) -> dict[Any, None]:
    """Add the libraries that one calls, directly or through subkernels, each after its callees."""
    for own in library._linking_libraries:
        if own not in found:
            if isinstance(own, _Library) and own.load is None:
                _called(own, found)
            found[own] = None
    return found


class _Codegen(codegen.JITCPUCodegen):
    """Compiles for a whole family of processors, so that one cache serves on all of them."""

    _library_class = _Library

    def _get_host_cpu_name(self) -> str:
        own = set(super()._get_host_cpu_features().split(","))
        family = "x86-64-v4" if own >= _V4 else "x86-64-v3" if own >= _V3 else "generic"
        return config.CPU_NAME or family  # type: ignore[attr-defined]

    def _get_host_cpu_features(self) -> str:
        return config.CPU_FEATURES or ""  # type: ignore[attr-defined]

    def set_env(self, env_name: str, env: Any) -> None:
        if self._engine.is_symbol_defined(env_name):  # A subkernel has no machine code.
            super().set_env(env_name, env)


def _symbol(name: str, arguments: Any, **details: Any) -> str:
    """A function's name in machine code, by which a cached kernel finds another.

    Numba's own names differ from one process to the next.
    """
    if not name.removeprefix(".NumbaEnv.").startswith("treeopt."):
        return funcdesc.default_mangler(name, arguments, **details)
    digest = hashlib.sha256(str(arguments).encode()).hexdigest()[:16]
    return funcdesc.default_mangler(f"{name}_{digest}", ())


class _LeanLower(lowering.Lower):
    """Writes LLVM's input for a function that counts no references.

    Numba gives each variable a place in memory, and clears it after use. LLVM takes long to undo
    that for a tuple of many arrays.
    """

    def init(self) -> None:
        super().init()
        # What is set just once, in the first block, needs no place. That covers most arguments.
        set_in = {label: own.find_insts(ir.Assign) for label, own in self.blocks.items()}
        names = {label: [line.target.name for line in own] for label, own in set_in.items()}
        counts = Counter(name for own in names.values() for name in own)
        self._singly_assigned_vars |= {name for name in names[self.firstblk] if counts[name] == 1}

    def delvar(self, name: str) -> None:
        """Nothing, as there is no reference to give up."""


@register_pass(mutates_CFG=True, analysis_only=False)
class _LeanLowering(NativeLowering):
    _name, lowering_class = "treeopt_lean_lowering", _LeanLower


class _Compiler(compiler.Compiler):
    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        if not self.state.flags.nrt:
            swap = {NativeLowering: _LeanLowering}
            pipeline.passes = [(swap.get(step, step), text) for step, text in pipeline.passes]
        return [pipeline]


class _Target:
    """Numba's own target, which other libraries' functions go on using, but for two parts."""

    options, typing_context = registry.cpu_target.options, registry.cpu_target.typing_context
    target_context = registry.cpu_target.target_context.subtarget(
        _internal_codegen=_Codegen("treeopt"), mangler=_symbol
    )


class Dispatcher(registry.CPUDispatcher):
    """A kernel or a subkernel, which is compiled for each new signature."""

    targetdescr: Any = _Target

    def __init__(self, function: Any, local_types: Any, options: dict[str, Any]) -> None:
        super().__init__(function, local_types, options, _Compiler)

    @property
    def is_kernel(self) -> bool:
        return not self.targetoptions.get("no_cpython_wrapper")

    def enable_caching(self) -> None:
        with contextlib.suppress(RuntimeError):  # There is no folder for it.
            self._cache = KernelCache(self.py_func)

    def compile(self, sig: Any) -> Any:
        """Compile or load one signature, and act on Ctrl-C only where nothing is half done.

        llvmlite's callbacks and destructors would swallow it, and leave a kernel without its code.
        """
        with interrupts_held():
            return super().compile(sig)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        # Numba would compile a function again for each constant that it is called with.
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)

    def add_overload(self, cres: Any) -> None:
        super().add_overload(cres)
        if self.is_kernel:
            name = self.__module__, self.py_func.__name__
            cres.library.load = partial(_load, *name, cres.signature.args)
            cres.reload_init.extend(cres.library.loads)  # Numba calls them when it loads this one.


def _load(module: str, name: str, arguments: Any) -> None:
    getattr(sys.modules[module], name).compile(arguments)
