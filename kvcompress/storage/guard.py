"""Stands between a store and a tier, so that a failing tier costs one short wait and never raises."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from kvcompress.core.memory import Value, borrow
from kvcompress.core.progress import log
from kvcompress.core.threads import Task, in_background
from kvcompress.storage.entries import UNVERIFIED
from kvcompress.storage.keys import MARKER
from kvcompress.storage.registry import OpenedTier
from kvcompress.storage.stats import Latency, Tally, TierStats
from kvcompress.storage.tier import PROBE_KEYS, Tier, Write, is_pinned
from kvcompress.storage.tiers.memory import Changes, MemoryTier

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")

# A remote call that is making progress may pass the timeout by what its work could take on a poor link.
_SLOWEST_BYTES_PER_SECOND = 10e6
_SLOWEST_KEYS_PER_SECOND = 10e3
_KEYS_PER_REQUEST = 50  # what a request to a bucket counts as
_FIRST_RETRY, _LONGEST_RETRY = 0.1, 2.0


class GuardedTier:
    """A tier that cannot be reached is skipped, and tried in the background until it answers.

    One that only refuses writes, such as a full one, is still read.
    """

    def __init__(self, tier: Tier, name: str, timeout: float, number: int = 0) -> None:
        self.number = number  # its place among the store's URLs
        # A subclass may keep its values in its own way.
        self.arena = tier if type(tier) is MemoryTier else None
        self._in_flight: dict[Task[Any], float] = {}  # the seconds that each remote call's work may take
        self.name, self.persistent, self.tally = name, tier.persistent, Tally(TierStats(name))
        self.evicts, self.bundles = tier.evicts, tier.bundles
        self._tier, self._timeout = tier, timeout
        self._down = False
        self._write_pause, self._write_after = 0.0, 0.0
        self._reported: set[str] = set()
        self._closed, self._lock = threading.Event(), threading.Lock()

    @property
    def readable(self) -> bool:
        return not self._down

    @property
    def writable(self) -> bool:
        return not self._down and time.monotonic() >= self._write_after

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        return self._call("sizes", lambda: self._tier.sizes(keys), self._work(keys)) or [None] * len(keys)

    def current_sizes(self, keys: Sequence[str]) -> list[int | None]:
        return self._call("sizes", lambda: self._tier.current_sizes(keys), len(keys)) or [None] * len(keys)

    def arena_token(self) -> int | None:
        """None unless it is an arena, and could be opened."""
        arena = self.arena
        return self._call("sizes", lambda: arena.token, 1) if arena else None

    def take_changes(self) -> Changes:
        """An arena's. While it fails there are none."""
        return (self._call("sizes", self.arena.take_changes, 1) if self.arena else None) or Changes({})

    def pin_for(self, device: "torch.device") -> None:
        if self.arena and device.type == "cuda" and self.arena_token() is not None:
            self.arena.pin(device)

    def reserve(self, sizes: Sequence[int]) -> list[memoryview]:
        """Buffers to fill. As far as an arena has room they lie in it, and `put` does not copy them."""
        found = self._call("reserve", partial(self.arena.reserve, sizes), len(sizes)) if self.arena else None
        return [buffer or borrow(size).data for buffer, size in zip(found or [None] * len(sizes), sizes, strict=True)]

    def get(self, keys: Sequence[str], expected_bytes: int = 0) -> list[Value | None]:
        return self._read(lambda: self._tier.get(keys), len(keys), expected_bytes)

    def peek(self, key: str) -> Value | None:
        """A small value that a lookup needs. It counts as part of that, and not as a read."""
        return (self._call("sizes", lambda: self._tier.get([key]), self._work([key])) or [None])[0]

    def fetch(
        self, keys: Sequence[str], sizes: Sequence[int], into: "GuardedTier | None" = None
    ) -> tuple[Sequence[Value | None], list[int]]:
        """The values, which should have these sizes, and their notes. They are read straight `into` another's arena."""
        unverified = [UNVERIFIED] * len(keys)
        if self.arena:
            held = self._call("get", partial(self.arena.hold, keys), len(keys))
            values, notes = held or ([None] * len(keys), unverified)
            self.count(bytes_read=sum(map(len, filter(None, values))))
            return values, notes
        if into and into.arena:
            reserve = into.reserve
        elif self._tier.remote:  # buffers tell its client how busy the link is
            reserve = self.reserve
        else:
            return self.get(keys, sum(sizes)), unverified
        return self._read(lambda: self._tier.get_into(keys, reserve(sizes)), len(keys), sum(sizes)), unverified

    def put(self, writes: Sequence[Write], raw_bytes: int = 0, notes: Mapping[str, int] | None = None) -> bool:
        values = {key: value for key, value in writes if value is not None}
        call = partial(self.arena.put, writes, notes) if self.arena else partial(self._tier.put, writes)
        evicted = self._call("put", call, self._work([key for key, _ in writes]), sum(map(len, values.values())))
        if evicted is None:
            return False
        # A tier leaves out what cannot fit.
        entries = {key: len(value) for key, value in values.items() if not is_pinned(key) and f".{MARKER}." not in key}
        kept = sum(filter(None, self.sizes(list(entries)) if self.evicts else entries.values()))
        raw_kept = raw_bytes * kept // max(sum(entries.values()), 1)
        self.count(evictions=evicted, bytes_written=kept, raw_bytes_written=raw_kept)
        if entries and not kept and self.readable:
            self.warn_once("small", "a prefix does not fit its size, and is kept only as far as it does")
        if values and self._write_pause:
            self._write_pause = 0
            log.info("Store %s takes writes again.", self.name)
        return True

    def offer(self, values: Sequence[tuple[str, Value]]) -> bool:
        """`put` for what may be too large for the server, so that a refusal does not pause other writes."""

        def attempt() -> bool:
            try:
                self._tier.put(values)
            except (ConnectionError, TimeoutError):
                raise
            except Exception:
                return False
            return True

        return bool(self._call("put", attempt, len(values), sum(len(value) for _, value in values)))

    def usage(self) -> tuple[int, int] | None:
        return self._call("sizes", self._tier.usage, 1)

    def protected_room(self) -> float | None:
        return self._call("put", self._tier.protected_room, 1)

    def protect(self, groups: Sequence[Sequence[str]]) -> int | None:
        """A call that fails protects none. None if the tier cannot protect."""
        answer = self._call("put", lambda: [self._tier.protect(groups)], 1 + sum(map(len, groups)))
        return answer[0] if answer else 0

    def delete(self, keys: Sequence[str]) -> None:
        self._call("delete", lambda: self._tier.delete(keys), self._work(keys))

    def remove_damaged(self, reasons: dict[str, Exception]) -> None:
        if reasons:
            self.count(damaged=len(reasons), errors=len(reasons))
            key, reason = next(iter(reasons.items()))
            self.warn_once("damage", f"removing the damaged entry {key} ({reason}). More are only counted")
            self.delete(list(reasons))

    def warn_once(self, topic: str, message: str) -> None:
        with self._lock:
            if topic not in self._reported:
                self._reported.add(topic)
                log.warning("Store %s: %s.", self.name, message)

    def stats(self) -> TierStats:
        stats = self.tally.snapshot()
        stats.available = self.readable
        return stats

    def count(self, **more: int) -> None:
        """Adds to these fields of its statistics."""
        with self.tally.lock:
            for name, number in more.items():
                setattr(self.tally.counts, name, getattr(self.tally.counts, name) + number)

    def close(self) -> None:
        self._closed.set()
        self._tier.close()

    def _work(self, keys: Sequence[str]) -> int:
        """Where a position's keys are bundled, a call's time goes by its positions."""
        return _KEYS_PER_REQUEST * len({key.rsplit(".", 2)[0] for key in keys}) if self.bundles else len(keys)

    def _read(self, call: Callable[[], list[Value | None]], keys: int, size: int) -> list[Value | None]:
        values = self._call("get", call, keys, size) or [None] * keys
        self.count(bytes_read=sum(map(len, filter(None, values))))
        return values

    def _call(self, name: str, call: Callable[[], Result], keys: int, size: int = 0) -> Result | None:
        if not keys:
            return None
        if not (self.writable if name == "put" else self.readable):
            self.count(skipped=1)
            return None
        started = time.perf_counter()
        try:
            return self._remotely(call, keys, size) if self._tier.remote else call()
        except Exception as error:
            self._note_failure(error, writing=name in ("put", "delete"))
            return None
        finally:
            with self.tally.lock:
                latency = self.tally.counts.latency
                (latency.get(name) or latency.setdefault(name, Latency())).add(time.perf_counter() - started)

    def _remotely(self, call: Callable[[], Result], keys: int, size: int) -> Result:
        """Calls share the link, so each may also take as long as those beside it."""
        began = time.monotonic()
        task = in_background(call)
        beside: dict[Task[Any], float] = {}
        try:
            self._in_flight[task] = keys / _SLOWEST_KEYS_PER_SECOND + size / _SLOWEST_BYTES_PER_SECOND
            beside |= self._in_flight
            while not task.wait(min(self._timeout, _FIRST_RETRY)):
                if time.monotonic() - began < self._timeout:  # later ones could extend its wait for ever
                    beside |= self._in_flight
                if self._down or time.monotonic() - began > self._timeout + sum(beside.values()):
                    raise TimeoutError
            return task.result()
        finally:
            self._in_flight.pop(task, None)

    def _note_failure(self, error: Exception, writing: bool) -> None:
        self.count(errors=1)
        reason = str(error).rstrip(".") or "no answer in time"
        with self._lock:
            if writing and not isinstance(error, ConnectionError | TimeoutError):
                if not self._write_pause:
                    log.warning("Store %s refuses writes (%s). It is only read until it recovers.", self.name, reason)
                self._write_pause = _next_retry(self._write_pause)
                self._write_after = time.monotonic() + self._write_pause
                return
            if self._down:
                return
            self._down = True
        log.warning("Store %s is failing (%s). It is skipped until it recovers.", self.name, reason)
        with suppress(RuntimeError):  # some Pythons start no thread while exiting
            threading.Thread(target=self._await_recovery, name="kvcompress", daemon=True).start()

    def _await_recovery(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause := _next_retry(pause)):
            try:
                self._tier.sizes(PROBE_KEYS)
            except Exception:
                continue
            self._down = False
            log.info("Store %s has recovered.", self.name)
            return


def guard_all(opened: Sequence[OpenedTier]) -> list[GuardedTier]:
    """Tiers of one name are told apart by their number."""
    names = [tier.name for tier in opened]
    return [
        GuardedTier(tier, name if names.count(name) == 1 else f"{name}#{number + 1}", timeout, number)
        for number, (tier, name, _, timeout) in enumerate(opened)
    ]


def _next_retry(previous: float) -> float:
    return min(max(2 * previous, _FIRST_RETRY), _LONGEST_RETRY)
