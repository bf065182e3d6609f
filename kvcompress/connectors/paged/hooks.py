"""Lookup, load and save, between a store and an engine's blocks."""

import json
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch

from kvcompress.codecs.frames import decode_frame
from kvcompress.codecs.transform.profile_home import missing_profile
from kvcompress.connectors.paged.cache import PagedCache, Where
from kvcompress.connectors.paged.peers import Peers, joined_layout
from kvcompress.core.cache import KVCache, TokenIds, as_token_ids
from kvcompress.core.errors import InputError, ProfileError
from kvcompress.core.layout import Layout, is_narrower, overlap
from kvcompress.core.quantities import parse_size
from kvcompress.core.shards import missing_parts
from kvcompress.core.streams import mark_stream, side_stream
from kvcompress.storage.defaults import DEVICE_MEMORY
from kvcompress.storage.entries import Entry
from kvcompress.storage.keys import Namespace
from kvcompress.storage.matching import Copy, Match, Wanted
from kvcompress.storage.store import Store, slices
from kvcompress.storage.write_queue import Job, WriteQueue

_CPU = torch.device("cpu")
_LARGEST_SLICE = 2**28


class Loaded(NamedTuple):
    """The blocks hold the prefix up to `end`. If it is `lossy`, so is all that is computed on top."""

    end: int
    lossy: bool


class PagedStore:
    """A store as one rank of an engine sees it. Safe to share between threads.

    With several ranks, each has a `Store` on the same URLs, `peers` is a gloo group of them all that nothing else
    uses, and all make the same calls of `save` in the same order.

    `dtype` is that of the stored values, by default the blocks' own. `variant` keeps caches apart that the model's
    identity does not. Set `whole_windows` if the engine keeps blocks for positions that have left a sliding window.
    A profile's matrices go to the device only if they fit in `device_memory`; otherwise the host decodes.
    A single rank encodes there too if those and the store's queue fit twice.
    """

    def __init__(
        self,
        store: Store,
        cache: PagedCache,
        *,
        peers: Any = None,
        dtype: torch.dtype | None = None,
        variant: str | None = None,
        whole_windows: bool = False,
        device_memory: int | str = DEVICE_MEMORY,
    ) -> None:
        self._store, self._cache, self._peers = store, cache, Peers(peers)
        self.whole_windows = any(self._peers.share(whole_windows, bool))
        # Scaled fp8 values are stored in a wider type, so they must not pass for the exact ones of that type.
        scaled = [name for name in self._peers.share(cache.scaled_type, str | None) if name and dtype is None]
        self._dtype = torch.bfloat16 if scaled else dtype
        self.part = cache.shape(self._dtype)
        # Blocks that are narrower than what is stored make every save a derived one.
        self.rounds = not scaled and (cache.scaled_type is not None or is_narrower(cache.shape(), self.part))
        if scaled:
            variant = json.dumps([variant, f"scaled {scaled[0]}"])

        parts = self._peers.share(self.part, Layout)
        self.namespace = Namespace.of(joined_layout(parts), adapter=variant)
        self._lacking = missing_parts([*parts, _layers_with_no_cache(self.namespace.shape)])
        formats = store.prepare(self.namespace)
        if not formats.complete:
            raise missing_profile(cache.model, also_in="the store, which may be down")
        self.outline, self.profile = formats.outline(), formats.profile
        if len(ids := set(self._peers.share(self.profile.id if self.profile else "", str))) > 1:
            raise ProfileError(f"the ranks found different profiles ({', '.join(sorted(ids))}); name one")
        matrices, room = formats.matrix_bytes(self.part), parse_size(device_memory)
        self.decodes_on = cache.device if matrices <= room else _CPU
        # Encoding has matrices of its own, and the saves that wait in two queues then lie on the device too.
        encodes_there = self.profile and self._peers.size == 1 and 2 * (matrices + store.queue_size) <= room
        self.encodes_on = cache.device if encodes_there else _CPU
        formats.prepare(self.part, self.decodes_on)
        self._saves = WriteQueue(store.queue_size, store.note_failed_write)

    def lookup(
        self, token_ids: TokenIds, *, limit: int | None = None, salt: str | None = None, adapter: str | None = None
    ) -> int:
        """How many tokens are stored, up to `limit`. An engine must compute the prompt's last token itself."""
        namespace = namespace_for(self.namespace, salt, adapter)
        return self._store.lookup(namespace, token_ids, limit=limit, whole_windows=self.whole_windows)

    def load(
        self,
        token_ids: TokenIds,
        where: Where,
        start: int,
        end: int,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        after: Any = None,
    ) -> Loaded:
        """Fills the positions from `start` to `end`, one frame at a time, and returns once they can be read.

        If entries were lost since the lookup, the result ends sooner, and the rest must be computed. Layers with a
        window are then no use at all, since the blocks for the earlier end may be gone. On a thread of its own, give
        the engine thread's `mark_stream()` as `after`: a save may still be reading blocks that were just freed.
        """
        ids = _checked_ids(token_ids, start, end)
        # A tier of our own takes whole pieces only, so another stage's layers are fetched too.
        wanted = Wanted(None if self._store.has_private_tier else self.part.layers, start, self.whole_windows)
        sink = _BlockSink(self._cache, self.part, where, range(start, end), self.decodes_on)
        with side_stream(self._cache.device, after or self.mark_stream()):
            match = self._store.read_into(sink, namespace_for(self.namespace, salt, adapter), ids, end, wanted)
        has_windows = any(layer.window for layer in self.namespace.shape.layers.values())
        if match.tokens <= start or (has_windows and match.tokens < end):
            return Loaded(start, False)
        return Loaded(match.tokens, any(copy.format.lossy for copy in match.copies))

    def save(
        self,
        token_ids: TokenIds,
        where: Where,
        start: int,
        end: int,
        *,
        lossy: bool = False,
        salt: str | None = None,
        adapter: str | None = None,
        may_drop: bool = True,
        owner: int = 0,
    ) -> bool:
        """Copies the positions from `start` to `end`. Joining and encoding go on in the background.

        `start` is a multiple of 256, or where a stored prefix ends. With the queue full, the rest is dropped and the
        result is False, or without `may_drop` the queue is overfilled. It never waits: a later pipeline
        stage may need this step's results before it can take part. The rank `owner`, counted round, writes the tiers
        that all share.
        """
        if self._lacking:
            raise InputError(f"no rank holds {self._lacking}, so nothing can be saved; give all ranks as peers")
        ids = _checked_ids(token_ids, start, end)[:end].clone()
        finish = partial(self._finish, namespace_for(self.namespace, salt, adapter), ids, owner % self._peers.size)

        def copy(part: Layout) -> Job:
            found = self._cache.gather(
                where, part.start, part.end, dtype=self._dtype, device=self.encodes_on, wait=False
            )
            marked = KVCache.of(msgspec.structs.replace(found.layout, lossy=lossy or self.rounds), found.layers)
            return Job(partial(finish, marked, self.mark_stream()))

        queued = True
        # Cut by the whole model's size, so that every rank cuts alike.
        for part in slices(_filled(self.namespace.shape, start, end), min(self._saves.limit // 4, _LARGEST_SLICE)):
            size = _filled(self.part, part.start, part.end).nbytes
            if not (queued := queued and self._saves.submit(size, partial(copy, part), False, not may_drop)):
                self._store.note_dropped_write()
                self._saves.submit(
                    0, lambda: Job(partial(finish, None, None)), False, True
                )  # the other ranks must hear
        return queued

    def wait_for_room(self) -> None:
        """For an engine that drops no saves, before a step's first."""
        self._saves.wait_for_room()

    def mark_stream(self) -> Any:
        """An event for the work that this thread has queued on the device so far, if the device has streams."""
        return mark_stream(self._cache.device)

    def flush(self, timeout: float | None = None) -> bool:
        """Waits for this rank's share of the saves. False if `timeout` passed first."""
        return self._saves.wait(timeout=timeout) and self._store.flush(timeout)

    def _finish(self, namespace: Namespace, ids: torch.Tensor, owner: int, part: KVCache | None, copied: Any) -> None:
        if copied is not None:
            copied.synchronize()
        if whole := self._peers.join(part, None if self._store.has_private_tier else owner):
            self._store.put(whole, namespace, ids, shared=owner == self._peers.rank, copy=False)


def namespace_for(base: Namespace, salt: str | None, adapter: str | None) -> Namespace:
    """One request's. The engine's own variant stays part of it."""
    return replace(base, salt=salt, adapter=base.adapter if adapter is None else json.dumps([base.adapter, adapter]))


class _BlockSink:
    def __init__(self, cache: PagedCache, part: Layout, where: Where, positions: range, device: torch.device) -> None:
        self._cache, self._part, self._where, self._positions = cache, part, where, positions
        self._decodes_on, self.device = device, cache.device

    def expect(self, match: Match) -> None:
        pass

    def take(self, copy: Copy, entry: Entry) -> None:
        for frame in entry.frames:
            if wanted := overlap(range(frame.layout.start, frame.layout.end), self._positions):
                block = decode_frame(frame, copy.format.codec, self._decodes_on, self._part)
                self._cache.scatter(block, self._where, wanted.start, wanted.stop)


def _checked_ids(token_ids: TokenIds, start: int, end: int) -> torch.Tensor:
    ids = as_token_ids(token_ids)
    if not 0 <= start <= end <= len(ids):
        raise InputError(f"positions {start} to {end} are not within the {len(ids)} token ids, which begin at 0")
    return ids


def _filled(shape: Layout, start: int, end: int) -> Layout:
    layers = {index: msgspec.structs.replace(layer, tokens=end - start) for index, layer in shape.layers.items()}
    return msgspec.structs.replace(shape, start=start, end=end, layers=layers)


def _layers_with_no_cache(shape: Layout) -> Layout:
    return shape.select(layers=[index for index, layer in shape.layers.items() if not layer.tensors])
