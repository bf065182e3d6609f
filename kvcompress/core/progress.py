"""Progress of long work, on standard error."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from kvcompress.core.launch import is_first_rank

Item = TypeVar("Item")

log = logging.getLogger("kvcompress")

_LINES_PER_TASK = 4


def track(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yields `items` under a bar on a terminal. Elsewhere it logs a few lines at level INFO."""
    if sys.stderr.isatty() and is_first_rank():
        from rich import progress
        from rich.console import Console

        yield from progress.track(items, description, total, console=Console(stderr=True))
        return
    started = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if done * _LINES_PER_TASK // total > (done - 1) * _LINES_PER_TASK // total:
            left = timedelta(seconds=round((time.monotonic() - started) * (total - done) / done))
            log.info("%s: %d of %d%s", description, done, total, f", about {left} left" if left else "")
