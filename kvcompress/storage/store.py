"""The store: hand it caches, and ask it for the longest stored prefix of a prompt."""

import secrets
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import torch

from kvcompress.codecs.registry import DEFAULT_CODEC
from kvcompress.codecs.transform.profile_home import ProfileLike
from kvcompress.core.cache import CacheSource, KVCache, TokenIds, as_token_ids, require_cache
from kvcompress.core.errors import InputError, MismatchError, UsageError
from kvcompress.core.files import PathLike
from kvcompress.core.layout import Layout
from kvcompress.core.quantities import parse_duration, parse_size
from kvcompress.core.tensors import usable_device
from kvcompress.core.view import empty_view
from kvcompress.runtime.device import snapshot
from kvcompress.storage.catalogue import Catalogue
from kvcompress.storage.defaults import QUEUE_SIZE, TIMEOUT
from kvcompress.storage.formats import Formats
from kvcompress.storage.guard import guard_all
from kvcompress.storage.index.plan import LoadPlan, Wanted
from kvcompress.storage.index.search import Search
from kvcompress.storage.keys import Chain, Namespace
from kvcompress.storage.load.loader import Loader, Sink
from kvcompress.storage.load.sinks import CacheSink
from kvcompress.storage.registry import OpenedTier, open_urls
from kvcompress.storage.save.saver import Saver, WhenFull
from kvcompress.storage.stats import StoreStats, Tally
from kvcompress.storage.tiers.memory import Changes

if TYPE_CHECKING:
    from kvcompress.storage.metrics import StoreCollector

_CPU = torch.device("cpu")


class Hit(NamedTuple):
    """What a load really gave."""

    plan: LoadPlan
    lossy: bool
    miss: str | None = None  # a key of `MISS_REASONS`, unless it is all that was asked for


class Store:
    """Tiers, given as URLs in the order in which they are read. Safe to share between threads.

    `codec` is for tiers whose URL names none. A tier that fails costs a wait of about `timeout` seconds and is then
    skipped: it causes misses, never exceptions. `queue_size` bounds the memory of writes that are not yet done.
    """

    def __init__(
        self,
        urls: PathLike | Sequence[PathLike | OpenedTier],
        codec: str = DEFAULT_CODEC,
        *,
        profile: ProfileLike | None = None,
        timeout: float | str = TIMEOUT,
        queue_size: int | str = QUEUE_SIZE,
    ) -> None:
        opened = open_urls(urls, parse_duration(timeout))
        self._tiers = guard_all(opened)
        self._catalogue = Catalogue(self._tiers, [tier.codec for tier in opened], codec, profile)
        self._tally = Tally(StoreStats())
        self._saver = Saver(self._tiers, self._catalogue, parse_size(queue_size), self._tally)
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def has_private_tier(self) -> bool:
        """Whether a tier lies inside this process."""
        return not all(tier.persistent for tier in self._tiers)

    @property
    def queue_size(self) -> int:
        return self._saver.queue_size

    def homes(self) -> list[int | None]:
        """For each tier, None if all processes share it, or else a number that is the same in those that do."""
        return [None if tier.persistent else tier.arena_token() or secrets.randbits(63) for tier in self._tiers]

    def take_changes(self) -> dict[int, Changes]:
        """What each memory tier has gained and lost since the last call, by its place among the URLs."""
        return {tier.number: tier.take_changes() for tier in self._tiers if tier.arena}

    def memory_usage(self) -> dict[str, tuple[int, int]]:
        """Each memory tier's bytes and bound, by name."""
        return {tier.name: tier.usage() or (0, 0) for tier in self._tiers if tier.arena}

    def prepare(
        self, namespace: Namespace, *, part: Layout | None = None, device: torch.device | str | None = None
    ) -> Formats:
        """Finds the profile that the tiers' codecs need, now. Raises `ProfileError` if there is none to be had.

        With a `device`, it also makes the matrices and compiles the kernels for a `get` of `part` to that device,
        and without a `part` for a `put` from it too.
        """
        formats = self._formats(_checked(namespace), require_profile=True)
        if device is not None:
            shape = namespace.shape if part is None else namespace.narrowed_to(part)
            formats.warm_up(empty_view(shape, usable_device(device)), encoding=part is None)
            self.pin_for(usable_device(device))
        return formats

    def pin_for(self, device: torch.device) -> None:
        """Lets a GPU copy straight from the memory tier. A load does this if nothing has before."""
        for tier in self._tiers:
            tier.pin_for(device)

    def lookup(
        self, namespace: Namespace, token_ids: TokenIds, *, limit: int | None = None, whole_windows: bool = False
    ) -> int:
        """How many tokens `get` would restore if no entry were damaged or lost meanwhile. Reads no values."""
        return self.plan(namespace, token_ids, limit=limit, whole_windows=whole_windows).tokens

    def plan(
        self,
        namespace: Namespace,
        token_ids: TokenIds,
        *,
        limit: int | None = None,
        whole_windows: bool = False,
        wait: bool = False,
    ) -> LoadPlan:
        """`lookup`, with where the entries lie. It spares `get` its search, in any store that has the same URLs.

        With `wait`, this store's own writes of the prompt are awaited.
        """
        chain, formats = Chain(_checked(namespace), as_token_ids(token_ids).numpy()), self._formats(namespace)
        if wait:
            return self._search(formats, chain, _within(limit, chain), whole_windows)
        return Search(self._tiers, formats, chain, whole_windows).longest(_within(limit, chain))

    def get(
        self,
        namespace: Namespace,
        token_ids: TokenIds,
        *,
        limit: int | None = None,
        part: Layout | None = None,
        device: torch.device | str = "cpu",
        plan: LoadPlan | None = None,
    ) -> KVCache:
        """The cache of the longest stored prefix, of at most `limit` tokens. On a miss it has no tokens.

        `part` names the layers and heads to restore, if not all. This store's own writes of the prompt are awaited,
        unless a `plan` says what to load.
        """
        ids = as_token_ids(token_ids)
        shape = _checked(namespace).shape if part is None else _checked(namespace).narrowed_to(part)
        sink = CacheSink(shape, usable_device(device))
        return sink.result(ids, self.read_into(sink, namespace, ids, limit, Wanted(shape.layers), plan).lossy)

    def read_into(
        self,
        sink: Sink,
        namespace: Namespace,
        ids: torch.Tensor,
        limit: int | None = None,
        wanted: Wanted | None = None,
        plan: LoadPlan | None = None,
    ) -> Hit:
        """`get`, for callers that want the entries put somewhere else."""
        chain, formats = Chain(namespace, ids.numpy()), self._formats(namespace)
        limit, wanted = _within(limit, chain), wanted or Wanted()
        loader = Loader(self._tiers, formats, chain, wanted, partial(self._saver.promote, formats, chain))
        fitted = None if plan is None else loader.fitted(plan, limit)
        self.pin_for(sink.device)
        planned = fitted or self._search(formats, chain, limit, wanted.whole_windows)
        loaded = loader.load(planned, sink)
        miss = self._why_short(formats, planned, loaded) if loaded.tokens < limit else None
        self._count(loaded, wanted.start, limit)
        if miss:
            self.note_miss(miss)
        if loaded.tokens:
            self._saver.mark(formats, chain, loaded.end)
        return Hit(loaded, any(formats.readable[replica.tag].lossy for replica in loaded.replicas), miss)

    def put(
        self,
        cache: CacheSource,
        namespace: Namespace | None = None,
        token_ids: TokenIds | None = None,
        *,
        block: bool = True,
        shared: bool = True,
        copy: bool = True,
        protect: bool = False,
    ) -> bool:
        """Copies the cache, and writes what each tier lacks in the background.

        The namespace is by default the cache's own, with no adapter or salt. A cache that starts later than position
        0 needs the `token_ids` from 0 on. Give only the newly computed part of a cache whose beginning was lossy.
        With the queue full, this waits; without `block`, it drops the rest and returns False. Without `shared`,
        only tiers inside this process are written: another rank is writing the rest. Without `copy`, the cache must
        never change again. With `protect`, the prefix is then protected in the background.
        """
        require_cache(cache)
        namespace = Namespace.of(cache.layout) if namespace is None else _checked(namespace)
        namespace.require_whole(cache.layout)
        ids = _prefix_ids(cache, token_ids)

        def values_of(part: Layout, has_kernels: bool) -> KVCache:
            # A codec with kernels encodes where the cache is, so that only its payloads reach the host.
            device = cache.device if has_kernels and isinstance(cache, KVCache) else _CPU
            return snapshot(device, part.nbytes, cache.read(part).copy) if copy else cache.read(part)

        formats = self._formats(namespace, require_profile=True)
        chain = Chain(namespace, ids.numpy())
        tiers = [tier.number for tier in self._tiers if shared or not tier.persistent]
        is_queued = self._saver.save(
            formats,
            chain,
            cache.layout,
            partial(values_of, has_kernels=formats.has_kernels),
            tiers,
            "wait" if block else "drop",
            borrowed=cache if copy and isinstance(cache, KVCache) else None,
            owner=None if copy else cache,
        )
        if protect:
            self._saver.protect(formats, chain, tiers)
        return is_queued

    def write_from(
        self,
        values_of: Callable[[Layout], KVCache | None],
        layout: Layout,
        namespace: Namespace,
        ids: torch.Tensor,
        tiers: Collection[int],
        when_full: WhenFull,
        owner: object = None,
        source: torch.device | None = None,
        protect: bool = False,
    ) -> bool:
        """`put` after `prepare`, for callers that make their own copy of each slice, or give None to drop the rest.

        A copy from the device `source` need only be queued. This never waits for a lost profile. With `protect`, all
        that these tiers then hold of `ids` is protected in the background, even if `layout` has no positions.
        """
        self._require_open()
        formats, chain = self._catalogue.formats_now(namespace), Chain(namespace, ids.numpy())
        is_queued = self._saver.save(formats, chain, layout, values_of, tiers, when_full, owner=owner, source=source)
        if protect:
            self._saver.protect(formats, chain, tiers)
        return is_queued

    def protect(self, namespace: Namespace, token_ids: TokenIds) -> int:
        """Keeps the stored prefix from eviction and expiry in every tier that can, after this store's own writes.

        Each tier protects as much of the beginning as its `protected_size` allows. Returns the most tokens that one
        did. A memory tier counts only if no other can protect, since it ends with its processes.
        """
        chain = Chain(_checked(namespace), as_token_ids(token_ids).numpy())
        protected = self._saver.protect(self._formats(namespace), chain, range(len(self._tiers)))
        self.flush()
        lasting = [tokens for number, tokens in protected.items() if self._tiers[number].persistent]
        return max(lasting or protected.values(), default=0)

    def wait_for_room(self) -> None:
        """Until no tier's queue is full."""
        self._saver.wait_for_room()

    def flush(self, timeout: float | None = None) -> bool:
        """Waits until all that is queued has been written, or has failed. False if `timeout` passed first."""
        return self._saver.flush(timeout)

    def close(self) -> None:
        """Flushes, and releases connections. A store that is never closed still finishes its writes at exit."""
        self._is_closed = True
        self.flush()
        for tier in self._tiers:
            tier.close()

    def stats(self) -> StoreStats:
        stats = self._tally.snapshot()
        stats.queued_bytes, stats.tiers = self._saver.queued_bytes, [tier.stats() for tier in self._tiers]
        return stats

    def collector(self) -> "StoreCollector":
        """For `prometheus_client.REGISTRY.register`."""
        from kvcompress.storage.metrics import StoreCollector

        return StoreCollector(self.stats)

    def note_miss(self, reason: str) -> None:
        with self._tally.lock:
            misses = self._tally.counts.misses
            misses[reason] = misses.get(reason, 0) + 1

    def note_dropped_write(self) -> None:
        self._saver.note_dropped_write()

    def note_failed_write(self, error: Exception) -> None:
        self._saver.note_failed_write(error)

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError("the store is closed")

    def _formats(self, namespace: Namespace, require_profile: bool = False) -> Formats:
        self._require_open()
        return self._catalogue.formats(namespace, require_profile)

    def _search(self, formats: Formats, chain: Chain, limit: int, whole_windows: bool) -> LoadPlan:
        """It waits for a persistent tier's writer only if that has more of the prompt than can be had without."""
        for tier in self._tiers:
            if not tier.persistent:
                self._saver.await_writes(tier.number, chain, 0)
        pending = self._saver.pending()
        plan = Search(self._tiers, formats, chain, whole_windows).longest(limit)
        for number, spans in pending.items():
            if plan.tokens < limit and any(span.passes(chain, plan.tokens) for span in spans):
                self._saver.await_writes(number, chain, plan.tokens)
                plan = Search(self._tiers, formats, chain, whole_windows).longest(limit)
        return plan

    def _why_short(self, formats: Formats, planned: LoadPlan, loaded: LoadPlan) -> str:
        if not all(tier.readable for tier in self._tiers):
            return "tier_down"
        if not formats.complete:
            return "no_profile"
        if loaded.tokens < planned.tokens:
            return "lost"
        return loaded.why_short(formats.kinds)

    def _count(self, loaded: LoadPlan, start: int, end: int) -> None:
        with self._tally.lock:
            stats = self._tally.counts
            stats.requests += 1
            stats.requested_tokens += max(end - start, 0)
            stats.hit_tokens += max(loaded.tokens - start, 0)
        # Each position counts once, for the tier of the first chunk that ends after it.
        position = min(start, loaded.tokens)
        by_tier = [0] * len(self._tiers)
        for replica in loaded.replicas:
            reached = min(replica.chunk.end, loaded.tokens)
            by_tier[replica.tier] += reached - position
            position = reached
        for tier, tokens in zip(self._tiers, by_tier, strict=True):
            tier.count(hit_tokens=tokens)


def _checked(namespace: Namespace) -> Namespace:
    if not isinstance(namespace, Namespace):
        raise UsageError(f"expected a Namespace, as from namespace(model), not a {type(namespace).__name__}")
    return namespace


def _within(limit: int | None, chain: Chain) -> int:
    return chain.tokens if limit is None else max(min(limit, chain.tokens), 0)


def _prefix_ids(cache: CacheSource, given: TokenIds | None) -> torch.Tensor:
    """The ids from position 0 to the cache's end."""
    start, end = cache.layout.start, cache.layout.end
    if given is None:
        if cache.token_ids is None or start:
            raise InputError("a cache is stored under its token ids from position 0 on, and this one lacks them")
        return cache.token_ids
    ids = as_token_ids(given)[:end]
    if len(ids) < end or (cache.token_ids is not None and not ids[start:].equal(cache.token_ids)):
        raise MismatchError(f"the token ids are not those of the cache's positions {start} to {end}")
    return ids
