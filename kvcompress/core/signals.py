"""Signals that end a command, turned into exceptions so that it can clean up, and held back while it does."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def exiting_on_signals() -> AbstractContextManager[None]:
    return _handled(_ENDING, lambda number: sys.exit(128 + number))


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For a few quick steps that must all happen. A signal takes effect after them."""
    held: list[int] = []
    try:
        with _handled([signal.SIGINT, *_ENDING], held.append):
            yield
    finally:
        for number in held[:1]:
            signal.raise_signal(number)


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Leaves alone signals that are ignored, as under nohup, or handled outside Python."""
    is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers, or runs them
    before = {n: found for n in numbers if is_main and (found := signal.getsignal(n)) not in (None, signal.SIG_IGN)}
    try:
        for number in before:
            signal.signal(number, lambda caught, _: handler(caught))
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
