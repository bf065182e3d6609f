"""Lookup, load and save, between a store and an engine's blocks."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
import xxhash

from kvcompress.codecs.base import Status
from kvcompress.codecs.transform.profile_home import missing_profile
from kvcompress.connectors.paged.cache import PagedCache, Where
from kvcompress.connectors.paged.lockstep import Lockstep, is_sound
from kvcompress.connectors.paged.peers import Holding, Peers, joined, joined_layout, routes_to
from kvcompress.connectors.paged.places import Slots
from kvcompress.connectors.paged.view import PagedView, Pool
from kvcompress.core.cache import KVCache, TokenIds, as_token_ids
from kvcompress.core.errors import InputError, ProfileError
from kvcompress.core.layout import Layout, is_narrower
from kvcompress.core.progress import log
from kvcompress.core.quantities import parse_size
from kvcompress.core.shards import missing_parts
from kvcompress.core.streams import await_mark, mark_stream, side_stream
from kvcompress.core.view import empty_view
from kvcompress.runtime.device import snapshot, workspace_for
from kvcompress.runtime.stages import stage
from kvcompress.storage.index.plan import LoadPlan, Wanted
from kvcompress.storage.keys import Namespace
from kvcompress.storage.load.loader import Fetched
from kvcompress.storage.load.sinks import decode_fetched
from kvcompress.storage.save.queue import WriteQueue
from kvcompress.storage.save.saver import WhenFull, slice_bytes, slices
from kvcompress.storage.store import Store

_CPU = torch.device("cpu")
# Of lookups whose loads may yet come.
_MOST_PLANS = 1024


class Loaded(NamedTuple):
    """The blocks hold the prefix up to `end`. If it is `lossy`, so is all that is computed on top."""

    end: int
    lossy: bool


class PagedStore:
    """A store as one rank of an engine sees it. Safe to share between threads.

    With several ranks, each has a `Store` on the same URLs, `peers` is a gloo group of them all that nothing else
    uses, and all make the same calls of `save` in the same order. `lockstep` is the engine's own group, on the
    blocks' devices, of the ranks that share this rank's layers and call `save` at the same time. They then gather
    their heads there. What else a writer lacks is sent to it compressed, over `peers`.

    `dtype` is that of the stored values, by default the blocks' own. `variant` keeps caches apart that the model's
    identity does not. Set `whole_windows` if the engine keeps blocks for positions that have left a sliding window.
    `device_memory` bounds what this process keeps on the blocks' GPU; what does not fit is coded by the host.
    """

    def __init__(
        self,
        store: Store,
        cache: PagedCache,
        *,
        peers: Any = None,
        lockstep: Any = None,
        dtype: torch.dtype | None = None,
        variant: str | None = None,
        whole_windows: bool = False,
        device_memory: int | str | None = None,
    ) -> None:
        self._store, self.cache, self._peers = store, cache, Peers(peers)
        self.whole_windows = any(self._peers.share(whole_windows, bool))
        # Scaled fp8 values are stored in a wider type, so they must not pass for the exact ones of that type.
        scaled = [name for name in self._peers.share(cache.scaled_type, str | None) if name and dtype is None]
        self._dtype = torch.bfloat16 if scaled else dtype
        self._pool = Pool(cache, self._dtype)
        self.part = self._pool.shape
        # Blocks that are narrower than what is stored make every save a derived one.
        self.rounds = not scaled and (cache.scaled_type is not None or is_narrower(cache.shape(), self.part))
        if scaled:
            variant = json.dumps([variant, f"scaled {scaled[0]}"])

        own = Holding(self.part, {index: dict(state.shares) for index, state in cache.states.items()})
        holdings = self._peers.share(own, Holding)
        parts = [held.shape for held in holdings]
        self.namespace = Namespace.of(joined_layout(parts), adapter=variant)
        self._lockstep = None
        if lockstep is not None and peers is not None:
            members = [holdings[dist.get_group_rank(peers, rank)] for rank in dist.get_process_group_ranks(lockstep)]
            if any(member != own for member in members):
                self._lockstep = Lockstep(lockstep, members, cache.device)
        self._holdings = self._peers.share(self._lockstep.holding if self._lockstep else own, Holding)
        self._lacking = missing_parts([*parts, _layers_with_no_cache(self.namespace.shape)])
        formats = store.prepare(self.namespace)
        if not formats.complete:
            raise missing_profile(cache.model, also_in="the store, which may be down")
        self.takes_loss = any(found.lossy for found in formats.accepted)
        self.widens = is_narrower(self.part, cache.shape())
        self.token_bytes = _filled(self.namespace.shape, 0, 1, False).nbytes
        self.outline, self.profile = formats.outline(), formats.profile
        if len(ids := set(self._peers.share(self.profile.id if self.profile else "", str))) > 1:
            raise ProfileError(f"the ranks found different profiles ({', '.join(sorted(ids))}); name one")
        limit = None if device_memory is None else parse_size(device_memory)
        workspace = workspace_for(self._pool.device)
        if workspace and limit is not None:
            workspace.limit = limit
        if workspace:
            workspace.fit_into_free()
        self.decodes_on = self._pool.device if workspace else _CPU
        self._encodes_on = self.decodes_on if formats.has_kernels else _CPU
        formats.warm_up(PagedView(self._pool, Slots([]), range(0)))
        if workspace and formats.has_kernels:
            formats.warm_up(empty_view(self.namespace.shape, self._encodes_on), encoding=True)
        store.pin_for(self._pool.device)
        self._homes = list(zip(*self._peers.share(store.homes(), list[int | None]), strict=True))  # by tier, then rank
        # Ranks wait for each other to join their parts, which the engine's thread must not.
        self._joins = WriteQueue(store.queue_size, store.note_failed_write)
        self._last_plans: dict[tuple[str | None, str | None, bytes], LoadPlan] = {}

    def lookup(
        self, token_ids: TokenIds, *, limit: int | None = None, salt: str | None = None, adapter: str | None = None
    ) -> int:
        """How many tokens are stored, up to `limit`. An engine must compute the prompt's last token itself."""
        ids = as_token_ids(token_ids)
        plan = self.plan(ids, limit=limit, salt=salt, adapter=adapter)
        if len(self._last_plans) >= _MOST_PLANS:
            self._last_plans.clear()
        self._last_plans[salt, adapter, _digest(ids[: plan.tokens])] = plan
        return plan.tokens

    def plan(
        self, token_ids: TokenIds, *, limit: int | None = None, salt: str | None = None, adapter: str | None = None
    ) -> LoadPlan:
        """`lookup`, with where the entries lie. Give it to every rank's `load`, and none searches again."""
        namespace = namespace_for(self.namespace, salt, adapter)
        return self._store.plan(namespace, token_ids, limit=limit, whole_windows=self.whole_windows)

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
        plan: LoadPlan | None = None,
    ) -> Loaded:
        """Fills the positions from `start` to `end`, and returns once they can be read.

        If entries were lost since the lookup, the result ends sooner, and the rest must be computed. A model with
        windows or recurrent state then gets nothing, since the blocks for the earlier end may be gone. On a thread of
        its own, give the engine thread's `mark_stream()` as `after`: a save may still be reading freed blocks.
        Without a `plan`, it takes that of this object's `lookup`, if there was one.
        """
        ids = _checked_ids(token_ids, start, end)
        # A tier of our own takes whole pieces only, so another stage's layers are fetched too.
        wanted = Wanted(None if self._store.has_private_tier else self.part.layers, start, self.whole_windows)
        sink = _BlockSink(self._pool, where, range(start, end))
        namespace = namespace_for(self.namespace, salt, adapter)
        plan = plan or self._last_plans.pop((salt, adapter, _digest(ids[:end])), None)
        try:
            with side_stream(self.cache.device, after or self.mark_stream()):
                loaded, lossy, _ = self._store.read_into(sink, namespace, ids, end, wanted, plan)
        except torch.OutOfMemoryError:  # not even for one frame that the host has decoded
            log.warning("A stored prefix is computed again, since %s has no memory to spare.", self.cache.device)
            return Loaded(start, False)
        needs_end = any(layer.window or layer.states for layer in self.namespace.shape.layers.values())
        if loaded.tokens <= start or (needs_end and loaded.tokens < end):
            return Loaded(start, False)
        return Loaded(loaded.tokens, lossy)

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
        with_state: bool = False,
    ) -> bool:
        """Copies the positions from `start` to `end`. Joining and encoding go on in the background.

        `start` is a multiple of 256, or where a stored prefix ends. With the queue full, the rest is dropped and the
        result is False, or without `may_drop` the queue is overfilled. It never waits: a later pipeline
        stage may need this step's results before it can take part. The rank `owner`, counted round, writes the tiers
        that all share. `with_state` says that the recurrent layers' blocks hold their state at `end`.
        """
        if self._lacking:
            raise InputError(f"no rank holds {self._lacking}, so nothing can be saved; give all ranks as peers")
        ids = _checked_ids(token_ids, start, end)[:end].clone()
        namespace = namespace_for(self.namespace, salt, adapter)
        whole = msgspec.structs.replace(
            _filled(self.namespace.shape, start, end, with_state), lossy=lossy or self.rounds
        )
        if self._peers.size == 1:
            tiers, copy = range(len(self._homes)), partial(self._whole_copy, where)
            when_full: WhenFull = "drop" if may_drop else "overfill"
            return self._store.write_from(copy, whole, namespace, ids, tiers, when_full, source=self.cache.device)

        rank, owner = self._peers.rank, owner % self._peers.size
        writers = {_writer_of(homes, other, owner) for other in range(self._peers.size) for homes in self._homes}
        routes = routes_to(writers, self._holdings)
        ours = self._tiers_written(owner)
        is_needed, is_queued = bool(ours) or any(sender == rank for sender, _ in routes), True
        # Cut by the whole model's size, so that every rank cuts alike.
        for part in slices(whole, slice_bytes(self._joins.limit)):
            size = _filled(self._holdings[rank].shape, part.start, part.end, _has_state(part)).nbytes * is_needed
            with self._joins.room(size, wait=False, overfill=not (may_drop and is_needed)) as has_room:
                held = self._hold(where, part, keeps=is_needed and is_queued and has_room)
                if is_needed and held is None:
                    is_queued = False
                    self._store.note_dropped_write()
                if routes or held:  # with routes, the other ranks must hear even of a drop
                    join = partial(self._join, namespace, ids, routes, ours, may_drop, held, self.mark_stream())
                    self._joins.submit(join, partial(int, size * is_queued))
        return is_queued

    def protect(
        self, token_ids: TokenIds, *, salt: str | None = None, adapter: str | None = None, owner: int = 0
    ) -> None:
        """`Store.protect`, in the background, after the saves so far. Every rank gives the `owner` of those."""
        ids, namespace = as_token_ids(token_ids).clone(), namespace_for(self.namespace, salt, adapter)
        tiers = self._tiers_written(owner % self._peers.size)
        write = partial(self._store.write_from, lambda _: None, namespace.shape, namespace, ids, tiers, "drop")
        self._joins.submit(partial(write, protect=True))

    def wait_for_room(self) -> None:
        """For an engine that drops no saves, before a step's first."""
        self._joins.wait_for_room()
        self._store.wait_for_room()

    def mark_stream(self) -> Any:
        """An event for the work that this thread has queued on the device so far, if the device has streams."""
        return mark_stream(self.cache.device)

    def flush(self, timeout: float | None = None) -> bool:
        """Waits for this rank's share of the saves. False if `timeout` passed first."""
        return self._joins.wait(timeout) and self._store.flush(timeout)

    def _tiers_written(self, owner: int) -> list[int]:
        rank = self._peers.rank
        return [number for number, homes in enumerate(self._homes) if _writer_of(homes, rank, owner) == rank]

    def _copy(self, where: Where, part: Layout, device: torch.device) -> KVCache:
        """This rank's share of `part`."""
        blocks = self.cache.state_blocks(where, part.end) if _has_state(part) else {}
        with stage("copy out of the blocks", self.cache.device):
            found = PagedView(self._pool, where, range(part.start, part.end), blocks).copy(device)
        return KVCache.of(msgspec.structs.replace(found.layout, lossy=True), found.layers) if part.lossy else found

    def _whole_copy(self, where: Where, part: Layout) -> KVCache | None:
        """For one rank. Even raw bytes stay on the device, for a writer's stream to download. None without memory."""
        with suppress(torch.OutOfMemoryError):
            return snapshot(self.decodes_on, part.nbytes, lambda on: joined([(self._copy(where, part, on), {})], on))
        return None

    def _hold(self, where: Where, part: Layout, keeps: bool) -> Callable[[], KVCache | None] | None:
        """Copies what this rank holds of `part`, and returns what gives that later. None unless it is kept."""
        own, copy = _filled(self.part, part.start, part.end, _has_state(part)), partial(self._copy, where, part)
        if not (lockstep := self._lockstep):
            with suppress(torch.OutOfMemoryError):
                values = snapshot(self.decodes_on, own.nbytes, copy) if keeps else None
                return (lambda: values) if values else None
            return None

        shape, values, rows = lockstep.shape_for(own), None, None
        with suppress(torch.OutOfMemoryError):
            values = copy(self.cache.device)
            if keeps:
                rows = snapshot(
                    self.decodes_on, prod(shape), lambda on: torch.empty(shape, dtype=torch.uint8, device=on)
                )
        lockstep.exchange(values, shape[1], rows)
        if values is None or rows is None:
            return None
        size, assemble = rows.nbytes, partial(lockstep.assemble, rows, values.layout)
        return lambda: snapshot(self.decodes_on, size, assemble) if is_sound(rows) else None

    def _join(
        self,
        namespace: Namespace,
        ids: torch.Tensor,
        routes: list[tuple[int, int]],
        tiers: list[int],
        may_drop: bool,
        held: Callable[[], KVCache | None] | None,
        copied: Any,
    ) -> None:
        own = None
        await_mark(copied)  # a copy on the host is read at once
        with side_stream(self.cache.device, copied):
            try:
                own = held() if held else None
            finally:  # the others wait to hear
                others = self._peers.swap(own, routes, self.decodes_on) if routes else {}
            if own is None or others is None or not tiers:
                return
            parts = [(part, self._holdings[rank].shares) for rank, part in ({self._peers.rank: own} | others).items()]
            size = sum(part.nbytes for part, _ in parts)
            whole = snapshot(self._encodes_on, size, partial(joined, parts))
        del own, others, parts
        when_full: WhenFull = "drop" if may_drop else "wait"
        self._store.write_from(whole.read, whole.layout, namespace, ids[: whole.layout.end], tiers, when_full, whole)


def _writer_of(homes: Sequence[int | None], rank: int, owner: int) -> int:
    """Of the ranks that share a tier with `rank`, the one that writes it. `homes` has each rank's for that tier."""
    return owner if homes[owner] == homes[rank] else homes.index(homes[rank])


def namespace_for(base: Namespace, salt: str | None, adapter: str | None) -> Namespace:
    """One request's. The engine's own variant stays part of it."""
    return base.with_owner(base.adapter if adapter is None else json.dumps([base.adapter, adapter]), salt)


class _BlockSink:
    def __init__(self, pool: Pool, where: Where, positions: range) -> None:
        self._pool, self._where, self._positions = pool, where, positions
        self.device = pool.device

    def expect(self, tokens: int) -> None:
        start, is_whole = self._positions.start, tokens == self._positions.stop
        blocks = self._pool.cache.state_blocks(self._where, tokens) if is_whole else {}
        if is_whole and tokens > start and len(blocks) < len(self._pool.cache.states):
            raise InputError(f"a recurrent layer has no block for its state after {tokens} tokens")
        self._view = PagedView(self._pool, self._where, range(start, max(tokens, start)), blocks)

    def take(self, batch: Sequence[Fetched]) -> list[Status]:
        return decode_fetched(batch, self._view)


def _digest(ids: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(ids.numpy().tobytes())


def _checked_ids(token_ids: TokenIds, start: int, end: int) -> torch.Tensor:
    ids = as_token_ids(token_ids)
    if not 0 <= start <= end <= len(ids):
        raise InputError(f"positions {start} to {end} are not within the {len(ids)} token ids, which begin at 0")
    return ids


def _filled(shape: Layout, start: int, end: int, with_state: bool) -> Layout:
    layers = {
        index: msgspec.structs.replace(
            layer, tokens=end - start if layer.tensors else 0, states=layer.states if with_state else ()
        )
        for index, layer in shape.layers.items()
    }
    return msgspec.structs.replace(shape, start=start, end=end, layers=layers)


def _has_state(layout: Layout) -> bool:
    return any(layer.states for layer in layout.layers.values())


def _layers_with_no_cache(shape: Layout) -> Layout:
    return shape.select(layers=[index for index, layer in shape.layers.items() if not layer.parts])
