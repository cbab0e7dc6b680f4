"""Holding Ctrl-C back from code that it would break."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _Holder:
    """Stands in for the handler of Ctrl-C, and only notes that it came."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler, self._has_come = handler, False

    def __call__(self, *_: Any) -> None:
        self._has_come = True

    def deliver(self) -> None:
        if self._has_come:
            self._has_come = False
            self.handler(signal.SIGINT, None)


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Keep Ctrl-C back until `deliver_interrupt` is called, or the block ends. Blocks may nest."""
    handler = _handler()
    if not callable(handler):
        yield
        return
    holder = handler if isinstance(handler, _Holder) else _Holder(handler)
    signal.signal(signal.SIGINT, holder)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        holder.deliver()


def deliver_interrupt() -> None:
    """Act on a Ctrl-C that is being held."""
    if isinstance(handler := _handler(), _Holder):
        handler.deliver()


def _handler() -> Any:
    """The handler that can interrupt this thread. Python runs it only on the main one."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None
