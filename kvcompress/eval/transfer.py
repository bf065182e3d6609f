"""Times the reading of stored bytes from a real tier."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from kvcompress.core.errors import StoreError
from kvcompress.storage.registry import OpenedTier, open_url

_PART_BYTES = 2**22
_TIMEOUT = 30


@contextmanager
def timed_tier(url: str | None) -> Iterator[tuple[str, Callable[[bytes], float]]]:
    """The tier's name, and a function from bytes to the seconds that reading them back takes. Nothing stays there.

    Without `url` it is a scratch folder, so the reads come from the system's page cache.
    """
    with ExitStack() as stack:
        scratch = None if url else Path(stack.enter_context(TemporaryDirectory(prefix="kvcompress-")))
        opened = open_url(f"{scratch.as_uri()}?size=1PB" if scratch else url or "", _TIMEOUT)
        stack.enter_context(closing(opened.tier))
        _read_back(opened, b"0")  # a store that is down fails now
        yield "a scratch folder" if scratch else opened.name, partial(_read_back, opened)


def _read_back(opened: OpenedTier, data: bytes) -> float:
    stem = f"eval.{secrets.token_hex(8)}"
    parts = {f"{stem}.{at}": data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)}
    try:
        try:
            opened.tier.put(list(parts.items()))
            started = perf_counter()
            values = opened.tier.get(list(parts))
            seconds = perf_counter() - started
        finally:
            opened.tier.delete(list(parts))
    except Exception as error:  # a tier raises whatever its client does
        raise StoreError(f"store {opened.name} failed: {error}") from error
    if values != list(parts.values()):
        raise StoreError(f"store {opened.name} did not keep {len(data)} bytes; is its size too small?")
    return seconds
