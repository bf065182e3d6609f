"""Progress of long work, on standard error if that is a terminal."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from kvcompress.core.launch import is_first_rank

if TYPE_CHECKING:
    from kvcompress.core.cache import CacheSource, KVCache
    from kvcompress.core.layout import Layout

Item = TypeVar("Item")
Advance = Callable[[int], None]

log = logging.getLogger("kvcompress")

# Fewer bytes than this are coded before a bar could be read.
_WORTH_A_BAR = 2**25


def track(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yields `items` under a bar."""
    with _bar(description, total) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def track_bytes(description: str, total: int) -> Iterator[Advance]:
    """Gives a function to call with each number of bytes done. Work that takes another pass starts the bar again."""
    with _bar(description, total, wanted=total >= _WORTH_A_BAR, transient=True) as advance:
        yield advance


class Watched:
    """A `CacheSource` that reports the bytes read from it."""

    def __init__(self, source: CacheSource, advance: Advance) -> None:
        self.layout, self.token_ids = source.layout, source.token_ids
        self._source, self._advance = source, advance

    def read(self, part: Layout) -> KVCache:
        self._advance(part.nbytes)
        return self._source.read(part)


@contextmanager
def _bar(description: str, total: int, wanted: bool = True, transient: bool = False) -> Iterator[Advance]:
    if not (wanted and sys.stderr.isatty() and is_first_rank()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    from kvcompress.core.display import printable

    with Progress(console=Console(stderr=True), transient=transient, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(escape(printable(description)), total=total)

        def advance(done: int) -> None:
            if bar.finished:
                bar.reset(task)
            bar.advance(task, done)

        yield advance
