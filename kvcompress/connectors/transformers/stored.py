"""A model's side of a store: its namespace, and loads and saves on which all ranks agree."""

from typing import NamedTuple

import torch
from msgspec.structs import replace

from kvcompress.connectors.transformers.forward import Model
from kvcompress.connectors.transformers.identity import identify
from kvcompress.connectors.transformers.images import Images
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.core.cache import KVCache
from kvcompress.core.dtypes import dtype_name
from kvcompress.core.layout import Layout
from kvcompress.storage.index.plan import Wanted
from kvcompress.storage.keys import Namespace
from kvcompress.storage.load.sinks import CacheSink
from kvcompress.storage.save.saver import slices
from kvcompress.storage.store import Hit, Store

# What each rank holds of the whole cache at once, while saving.
_GATHER_BYTES = 2**28


class Restored(NamedTuple):
    cache: KVCache
    shared: int  # with a stored prompt, which may be more than could be restored
    miss: str | None


def namespace(model: Model, *, dtype: torch.dtype | None = None, salt: str | None = None) -> Namespace:
    """Where a store keeps this model's caches of `dtype`, by default its own. Active adapters count as the model."""
    return Namespace.of(_own_part(model, dtype), salt=salt)


def _own_part(model: Model, dtype: torch.dtype | None) -> Layout:
    return replace(with_dtype(placement_of(model).shape, dtype), model=identify(model))


def with_dtype(shape: Layout, dtype: torch.dtype | None) -> Layout:
    layers = {
        index: replace(
            layer, tensors=tuple(replace(t, dtype=dtype_name(dtype) if dtype else t.dtype) for t in layer.tensors)
        )
        for index, layer in shape.layers.items()
    }
    return replace(shape, layers=layers)


class ModelStore:
    """Under tensor parallelism every method is collective, and each rank has a `Store` of its own on the same URLs."""

    def __init__(self, model: Model, store: Store, dtype: torch.dtype | None, salt: str | None) -> None:
        self._store, self.part = store, _own_part(model, dtype)
        _, devices, self._ranks = placement_of(model)
        self._namespace = Namespace.of(self.part, salt=salt)
        self._device = devices[min(devices)] if len(set(devices.values())) == 1 else torch.device("cpu")
        store.prepare(self._namespace, part=self.part, device=self._device)

    def load(self, ids: torch.Tensor, limit: int, images: Images | None = None) -> Restored:
        """This rank's heads of the longest prefix, up to `limit` tokens, that every rank could read."""
        if self._ranks.size > 1:  # other ranks may still be writing their share
            self._store.plan(self._namespace, ids, limit=limit, wait=True)
            self._ranks.barrier()
        cache, first = self._get(ids, limit)
        while True:
            numbers = self._ranks.numbers([cache.tokens, cache.layout.lossy, first.plan.stranded])
            lengths, marks, stranded = zip(*numbers, strict=True)
            shortest = images.outside(min(lengths)) if images else min(lengths)
            if max(lengths) == shortest:
                cache = KVCache.of(replace(cache.layout, lossy=any(marks)), cache.layers, cache.token_ids)
                return Restored(cache, max(*stranded, shortest), first.miss or ("lost" if shortest < limit else None))
            if cache.tokens > shortest:
                can_cut = not any(layer.window or layer.states for layer in self.part.layers.values())
                cache = cache.select(end=shortest) if can_cut else self._get(ids, shortest)[0]

    def _get(self, ids: torch.Tensor, limit: int) -> tuple[KVCache, Hit]:
        sink = CacheSink(shape := self._namespace.narrowed_to(self.part), self._device)
        hit = self._store.read_into(sink, self._namespace, ids, limit, Wanted(shape.layers))
        return sink.result(ids, hit.lossy), hit

    def save(self, part: KVCache, ids: torch.Tensor) -> None:
        """`part` is this rank's heads of some positions of `ids`. Ranks take turns to encode stretches of them."""
        if self._ranks.size == 1:
            self._store.put(part, self._namespace, ids)
            return
        size = min(_GATHER_BYTES, part.nbytes) // self._ranks.size
        for number, stretch in enumerate(slices(part.layout, size)):
            ours = number % self._ranks.size == self._ranks.rank
            self._store.put(self._ranks.whole(part.read(stretch)), self._namespace, ids, shared=ours)
