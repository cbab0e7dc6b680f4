"""Numba's cache on disk, changed so that it still serves once it is copied or made read-only."""

import contextlib
from pathlib import Path
from typing import Any

from numba.core import caching


class _Portable:
    """Mixed into one of Numba's *locators*, each of which knows one folder to try."""

    name = ""

    def __init__(self, function: Any, file: str) -> None:
        super().__init__(function, file)  # type: ignore[call-arg]
        self.name = function.__qualname__

    def get_source_stamp(self) -> None:
        """None, as a kernel's name holds a checksum of its source. A file's time may change."""

    def ensure_cache_path(self: Any) -> None:
        """Numba passes over a folder that it cannot write to, even if the kernel is there."""
        try:
            super().ensure_cache_path()  # type: ignore[misc]
        except OSError:
            if not any(Path(self.get_cache_path()).glob(f"*.{self.name}-*.nbi")):
                raise


class _Entries(caching.CompileResultCacheImpl):
    _locator_classes: Any = tuple(
        type(own.__name__, (_Portable, own), {}) for own in caching.CacheImpl._locator_classes
    )


class KernelCache(caching.FunctionCache):
    _impl_class = _Entries

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # The folder may be read-only, or full.
            super().save_overload(sig, data)
