"""`memory://`: this process's memory."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from kvcompress.core.memory import Value
from kvcompress.core.quantities import parse_size
from kvcompress.storage.tier import Item, Tier, Write, admissible, is_pinned
from kvcompress.storage.urls import TierUrl

_DEFAULT_SIZE = 10**9


class MemoryTier(Tier):
    persistent = False

    def __init__(self, url: TierUrl, timeout: float) -> None:
        if url.host or url.path.strip("/"):
            raise url.error("it takes no host or path; write it like memory://?size=4GB")
        self._capacity = url.take("size", parse_size) or _DEFAULT_SIZE
        self._values: dict[str, Value] = {}
        self._used: OrderedDict[str, float] = OrderedDict()  # of keys that can be evicted, oldest first
        self._total = self._pinned = 0
        self._changes: dict[str, int | None] | None = None
        self._lock = threading.Lock()

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        return [None if value is None else len(value) for value in self.get(keys)]

    def get(self, keys: Sequence[str]) -> list[Value | None]:
        with self._lock:
            return [self._values.get(key) for key in keys]

    def put(self, writes: Sequence[Write]) -> int:
        with self._lock:
            for key, value in reversed(admissible(writes, self._capacity - self._pinned)):
                if value is not None:
                    self._remove(key)
                    self._values[key] = value
                    self._count(key, len(value))
                    self._record(key, len(value))
                if key in self._values and not is_pinned(key):
                    self._used[key] = time.time()
                    self._used.move_to_end(key)
            evicted = 0
            while self._total > self._capacity:
                self._remove(next(iter(self._used)))
                evicted += 1
            return evicted

    def delete(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                self._remove(key)

    def scan(self) -> Iterator[Item]:
        with self._lock:
            return iter(
                [Item(key, len(value), self._used.get(key, time.time())) for key, value in self._values.items()]
            )

    def take_changes(self) -> dict[str, int | None]:
        """Each key's new size, or None if it is gone, since the last call. The first call starts the record."""
        with self._lock:
            changes, self._changes = self._changes or {}, {}
            return changes

    def _record(self, key: str, size: int | None) -> None:
        if self._changes is not None:
            self._changes[key] = size

    def _remove(self, key: str) -> None:
        self._record(key, None)
        self._count(key, -len(self._values.pop(key, b"")))
        self._used.pop(key, None)

    def _count(self, key: str, change: int) -> None:
        self._total += change
        self._pinned += change * is_pinned(key)
