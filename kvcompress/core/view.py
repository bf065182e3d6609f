"""Where a cache's values lie, in a dense cache and in an engine's blocks alike. Codecs read and fill views."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.core.cache import CacheSource, KVCache
from kvcompress.core.layout import Layout

_CPU = torch.device("cpu")


class PagedTensor(NamedTuple):
    """`pages` is a `[blocks, heads, block size, width]` view of the engine's own memory.

    A value is what is stored times `scale`, `[1 or heads, 1, 1]`. Our channel i is the engine's `channels[i]`.
    """

    pages: torch.Tensor
    scale: torch.Tensor | None = None
    channels: torch.Tensor | None = None


class Memory(NamedTuple):
    """The part of a view that is the same for every request. Both mappings are by layer."""

    tensors: Mapping[int, Mapping[str, PagedTensor]]
    mappings: Mapping[int, int]  # into the view's slot mappings
    memo: dict[object, Any]  # for what kernels work out from the two


class KVView:
    """The positions, layers and heads of `layout`. This class can only be read, and only on the host."""

    device = _CPU
    sliced_from = 0  # the end of the longer cache, if it is a slice of one

    def __init__(self, source: CacheSource) -> None:
        self.layout, self._source = source.layout, source

    @property
    def cache_end(self) -> int:
        return max(self.sliced_from, self.layout.end)

    def read(self, part: Layout) -> KVCache:
        """The values that `part`, a selection from `layout`, describes. They may be the view's own memory."""
        return self._source.read(part)

    def touches(self, frame: Layout) -> bool:
        """Whether it holds any of a frame's values."""
        ours = self.layout
        if not frame.tokens:
            return frame.end == ours.end and not ours.layers.keys().isdisjoint(frame.layers)
        return frame.start < ours.end and any(
            index in ours.layers and ours.end - ours.layers[index].tokens < frame.end for index in frame.layers
        )


class MemoryView(KVView, ABC):
    """A view that can be filled, and that kernels can address."""

    @property
    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def slot_mappings(self) -> NDArray[np.int64]:
        """`[mappings, tokens]`: each position's slot, or -1 where a window has left it behind."""

    @abstractmethod
    def write(self, block: KVCache) -> None:
        """Sets whatever layers, heads and positions it shares with `block`."""

    @contextmanager
    def filling(self, part: Layout) -> Iterator[KVCache]:
        """A block to decode into, whose values are the view's on leaving. Several threads may fill at once."""
        block = KVCache.empty(part, device=self.device)
        yield block
        self.write(block)


class DenseView(MemoryView):
    """Each tensor is one block. A cache that is spread over devices counts as the host's."""

    def __init__(self, cache: KVCache) -> None:
        super().__init__(cache)
        self._cache = cache
        devices = {tensor.device for tensor in cache.parts()}
        self.device = devices.pop() if len(devices) == 1 else _CPU
        self._lengths = sorted({layer.tokens for layer in self.layout.layers.values()})

    @cached_property
    def memory(self) -> Memory:
        tensors = {
            index: {name: PagedTensor(tensor[None]) for name, tensor in layer.tensors.items()}
            for index, layer in self._cache.layers.items()
        }
        mappings = {index: self._lengths.index(layer.tokens) for index, layer in self.layout.layers.items()}
        return Memory(tensors, mappings, {})

    def slot_mappings(self) -> NDArray[np.int64]:
        slots = np.arange(-self.layout.tokens, 0) + np.array(self._lengths)[:, None]
        return np.asarray(np.maximum(slots, -1), np.int64)

    def write(self, block: KVCache) -> None:
        self._cache.write(block)

    @contextmanager
    def filling(self, part: Layout) -> Iterator[KVCache]:
        held = self.layout
        if part.tokens and part.end <= held.end and all(held.positions(i).start <= part.start for i in part.layers):
            yield self._cache.read(part)
        else:
            with super().filling(part) as block:
                yield block


def empty_view(layout: Layout, device: torch.device) -> DenseView:
    """A dense cache with these layers and heads and no tokens, to warm up for."""
    return DenseView(KVCache.empty(layout.select(start=layout.end), device=device))
