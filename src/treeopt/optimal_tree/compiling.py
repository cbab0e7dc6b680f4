"""How the kernels of this package are compiled: they call each other across its files."""

import zlib
from pathlib import Path
from typing import Any

from numba import extending

from treeopt import jit

_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def kernel(function: jit.Function) -> jit.Function:
    """Numba's cache watches only a kernel's own file, so its name there covers the others."""
    function.__qualname__ += f"_{_SOURCES:08x}"
    return jit.lean_kernel(function)


def subkernel(function: jit.Function) -> jit.Function:
    """Inlined, because a call would copy every array of the named tuples that it is given."""
    compiled = jit.subkernel(function)
    getattr(compiled, "targetoptions", {})["forceinline"] = True
    return compiled


intrinsic: Any = extending.intrinsic  # Its type stub counts the typing context as an argument.
