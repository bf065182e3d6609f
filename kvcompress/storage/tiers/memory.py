"""`memory://`: one arena, which other tiers read into and a GPU copies from. With a name, processes share it."""

import mmap
import re
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kvcompress.core.memory import Value
from kvcompress.kernels import _native
from kvcompress.storage.keys import FORK_SUFFIX
from kvcompress.storage.quotas import Quotas
from kvcompress.storage.tier import PINNED, Item, Tier, Write, admissible
from kvcompress.storage.tiers.memory_mapping import private_mapping, shared_mapping
from kvcompress.storage.urls import TierUrl

if TYPE_CHECKING:
    import torch

    from kvcompress.runtime.pinning import PinnedRegion

_DEFAULT_SIZE = 10**9
# Beyond its size, an arena has room for its index, for gaps, and for values that are being written or still read.
_SLACK_SHARE, _LEAST_SLACK, _MOST_SLACK = 4, 2**25, 2**29


class Changes(NamedTuple):
    """Each key's new size, or None if it is gone. If `is_whole`, every key that is not named is gone."""

    sizes: dict[str, int | None]
    is_whole: bool = False
    forks: Sequence[tuple[str, bytes | None]] = ()  # of those keys, the ones whose values a lookup reads


class MemoryTier(Tier):
    """Each value has a note, a number that its writer chooses. It takes no memory until it is first used."""

    persistent = False

    def __init__(self, url: TierUrl, timeout: float) -> None:
        if url.host or url.path.strip("/"):
            raise url.error("it takes no host or path; write it like memory://?size=4GB")
        self._quotas = Quotas.take(url).filled_from(Quotas(_DEFAULT_SIZE))
        self.slack = min(max(self._quotas.size // _SLACK_SHARE, _LEAST_SLACK), _MOST_SLACK)
        self._name = url.take("name", str)
        if self._name is not None and not re.fullmatch(r"[A-Za-z0-9_.-]{1,100}", self._name):
            raise url.error("its name must be 1 to 100 letters, digits, dots, dashes or underscores")
        if self._name and sys.platform != "linux":
            raise url.error("only on Linux can processes share it by name")
        self._timeout = timeout
        self._opened: _native.Arena | None = None
        self._opening = threading.Lock()
        self._pinned: PinnedRegion | None = None
        self._changes_were_lost = False

    @property
    def token(self) -> int:
        """The same for all who share the arena, and for no others."""
        return self._arena.token

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        return self._arena.sizes(keys)

    def get(self, keys: Sequence[str]) -> list[Value | None]:
        return list(self.hold(keys)[0])

    def hold(self, keys: Sequence[str]) -> tuple[list[memoryview | None], list[int]]:
        """The values and their notes. A value stays in place while any view of it lives, even if it is evicted."""
        held = self._arena.hold(keys)
        self._cover()
        return held

    def reserve(self, sizes: Sequence[int]) -> list[memoryview | None]:
        """Buffers that `put` takes without a copy, or None where there is no room without evicting."""
        buffers, _ = self._arena.reserve(sizes, [], [], 0.0)
        self._cover()
        return buffers

    def put(self, writes: Sequence[Write], notes: Mapping[str, int] | None = None) -> int:
        arena = self._arena
        # A key that comes twice has its first place and its last value.
        merged: dict[str, Value | None] = {key: None for key, _ in writes}
        merged.update((key, value) for key, value in writes if value is not None)
        values = dict(admissible(self._quotas.within_tenant_size(list(merged.items())), arena.room))
        # A reserved buffer can lie under only one key, so any other gets a copy.
        owners = {
            id(value.obj): key
            for key, value in reversed(values.items())
            if isinstance(value, memoryview) and arena.is_reserved(value)
        }
        in_place = set(owners.values())
        outside = {key: value for key, value in values.items() if value is not None and key not in in_place}
        evicted = 0
        if outside:
            sizes = list(map(len, outside.values()))
            buffers, evicted = arena.reserve(sizes, list(outside), list(values), time.time())
            for (key, value), buffer in zip(outside.items(), buffers, strict=True):
                if buffer is not None:
                    _native.join_into([value], buffer)
                values[key] = buffer
            self._cover()
        noted = [notes.get(key, 0) for key in values] if notes else [0] * len(values)
        return evicted + arena.store(list(values), list(values.values()), noted, PINNED, time.time())

    def delete(self, keys: Sequence[str]) -> None:
        self._arena.remove(keys)

    def protect(self, groups: Sequence[Sequence[str]]) -> int:
        return self._arena.protect(groups)

    def unprotect(self, keys: Sequence[str]) -> None:
        self._arena.unprotect(keys, time.time())

    def are_protected(self, keys: Sequence[str]) -> list[bool]:
        return self._arena.are_protected(keys)

    def scan(self) -> Iterator[Item]:
        return map(Item._make, self._arena.scan())

    def usage(self) -> tuple[int, int]:
        return self._arena.stored_bytes, self._quotas.size

    def close(self) -> None:
        if self._opened:
            self._mapping.leave()

    def pin(self, device: "torch.device") -> None:
        """Pins the memory that is in use, now and later, so that the device copies straight from it."""
        from kvcompress.runtime.pinning import PinnedRegion

        if self._arena and not self._pinned:
            with self._opening:
                self._pinned = self._pinned or PinnedRegion(np.frombuffer(self._mapping.memory, np.uint8), device)
            self._cover()

    def take_changes(self) -> Changes:
        """Since the last call, whoever made them. The first call gives all that it holds."""
        keys = self._arena.changes()
        # If what follows times out, the arena will not name these keys again.
        were_lost, self._changes_were_lost = self._changes_were_lost, True
        if keys is None or were_lost:
            changes = Changes({item.key: item.size for item in self.scan()}, is_whole=True)
        else:
            changes = Changes(dict(zip(keys, self.sizes(keys), strict=True)))
        forks = [key for key in changes.sizes if key.endswith(FORK_SUFFIX)]
        values = (None if value is None else bytes(value) for value in self.get(forks))
        changes = changes._replace(forks=tuple(zip(forks, values, strict=True)))
        self._changes_were_lost = False
        return changes

    @property
    def _arena(self) -> _native.Arena:
        if not self._opened:
            with self._opening:
                self._opened = self._opened or self._open()
        return self._opened

    def _open(self) -> _native.Arena:
        size = self._quotas.size + self.slack
        size += -size % mmap.PAGESIZE
        mapping = shared_mapping(self._name, size) if self._name else private_mapping(size)
        memory = np.frombuffer(mapping.memory, np.uint8)
        bounds = self._quotas.size, self._quotas.tenant_size, self._quotas.most_protected
        try:
            arena = _native.Arena(memory, *bounds, secrets.randbits(63), mapping.file, self._timeout)
        except BaseException:
            mapping.leave()  # or it would keep alive the very arena that refuses it
            raise
        self._mapping = mapping
        return arena

    def _cover(self) -> None:
        if self._pinned and self._pinned.size < self._arena.touched_bytes:
            self._pinned.cover(self._arena.touched_bytes)
