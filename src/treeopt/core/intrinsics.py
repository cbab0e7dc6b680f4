"""What is needed to write part of a kernel in LLVM's own instructions."""

from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils

I32, I64 = ir.IntType(32), ir.IntType(64)

intrinsic: Any = extending.intrinsic  # Its type stub counts the typing context as an argument.


def unpack(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """An intrinsic's arguments, with arrays and named tuples opened to their fields."""
    opened = []
    for kind, value in zip(kinds, values, strict=True):
        if hasattr(kind, "instance_class"):
            fields = cgutils.unpack_tuple(builder, value)
            value = kind.instance_class(*unpack(context, builder, kind, fields))
        elif hasattr(kind, "ndim"):
            value = context.make_array(kind)(context, builder, value)
        opened.append(value)
    return opened
