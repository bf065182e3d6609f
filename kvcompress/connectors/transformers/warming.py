"""Prefills documents into a store, and makes sure that they are there."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvcompress.connectors.transformers.caches import keeping_cache, read_layers
from kvcompress.connectors.transformers.extraction import prefill
from kvcompress.connectors.transformers.forward import Model, check_prompt, context_length
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.connectors.transformers.prefixes import Prefix
from kvcompress.core.cache import KVCache, as_token_ids
from kvcompress.core.errors import StoreError
from kvcompress.core.progress import log
from kvcompress.storage.index.plan import Wanted
from kvcompress.storage.keys import Namespace, entry_start
from kvcompress.storage.load.sinks import FrameSink
from kvcompress.storage.store import Store


class Warmed(NamedTuple):
    name: str
    ids: torch.Tensor
    ends: list[int]  # where its entries end, since a short entry serves only prompts that have all its tokens
    was_computed: bool


class Warmer:
    """For a store of one tier. `namespace` is the model's, for caches of `dtype`."""

    def __init__(self, model: Model, store: Store, namespace: Namespace, dtype: torch.dtype, protect: bool) -> None:
        self._model = model
        self._store = store
        self._namespace = namespace
        self._dtype = dtype
        self._protect = protect
        self.done: list[Warmed] = []

    def add(self, name: str, prefix: Prefix) -> Warmed:
        """Returns once it is stored. Raises `StoreError` if it is not, or has pushed the first document out."""
        ids = as_token_ids(prefix.ids)
        length = context_length(self._model)
        if length and len(ids) > length:
            log.warning("%s has %d tokens, but the model takes %d. Only those are stored.", name, len(ids), length)
            ids = ids[:length]
        check_prompt(self._model, ids)
        # A prompt's last token is always computed, and a recurrent state cannot be cut back for that.
        last = max(len(ids) - placement_of(self._model).has_state, 1)
        ends = sorted({min(prefix.stable, last) or last, last})
        warmed = Warmed(name, ids, ends, was_computed=not self._can_read(ids, ends))
        self._require_no_faults()
        if warmed.was_computed:
            self._prefill(ids, ends)
        self._store.flush()
        self.require_stored([warmed, *self.done[:1]])
        if self._protect:
            self._protect_all(warmed)
        self.done.append(warmed)
        return warmed

    def require_stored(self, documents: Sequence[Warmed]) -> None:
        for name, ids, ends, _ in documents:
            missing = [end for end in ends if self._store.lookup(self._namespace, ids[:end]) < end]
            self._require_no_faults()
            if missing:
                raise StoreError(
                    f"the store does not keep all of {name}, so it is too small for these documents; raise its size, "
                    "tenant_size or ttl, or the server's maxmemory, or use --codec transform"
                )

    def _can_read(self, ids: torch.Tensor, ends: list[int]) -> bool:
        """Unlike a lookup, a read removes what is damaged, and saves what is there from being evicted next."""
        start = 0
        for end in ends:
            hit = self._store.read_into(FrameSink(), self._namespace, ids[:end], wanted=Wanted(start=start))
            if hit.plan.tokens < end or any(replica.donor for replica in hit.plan.replicas):
                return False
            start = entry_start(end)
        return True

    def _prefill(self, ids: torch.Tensor, ends: list[int]) -> None:
        """From the beginning, since what is computed on a lossy hit is worse."""
        past = keeping_cache(self._model)
        done = 0
        for end in ends:
            prefill(self._model, ids[:end], past, done)
            cache = KVCache(read_layers(self._model, past), ids[:end], model=self._namespace.model)
            self._store.put(cache.to_dtype(self._dtype), self._namespace)
            done = end

    def _protect_all(self, warmed: Warmed) -> None:
        for end in warmed.ends:
            protected = self._store.protect(self._namespace, warmed.ids[:end])
            self._require_no_faults()
            if protected < end:
                raise StoreError(
                    f"{warmed.name} is stored, but only {protected} of its {end} tokens could be protected; raise the "
                    "tier's protected_size, or make room with `kvcompress store unprotect`"
                )

    def _require_no_faults(self) -> None:
        """A store only logs and counts them."""
        stats = self._store.stats()
        (tier,) = stats.tiers
        if stats.failed_writes or tier.errors > tier.damaged:
            raise StoreError(
                f"store {tier.name} failed after {len(self.done)} documents; `kvcompress doctor` says what to do, "
                "and a second run goes on from there"
            )
