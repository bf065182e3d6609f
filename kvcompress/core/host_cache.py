"""A cache on the CPU that is about to be cut into many frames."""

from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray

from kvcompress.core.cache import KVCache, Layer, token_ids_in
from kvcompress.core.layout import Layout
from kvcompress.core.tensors import bits_of

_CPU = torch.device("cpu")


def has_plain_heads(cache: KVCache) -> bool:
    """Whether it is on the CPU, with each head and each state contiguous, as the kernels need."""
    return isinstance(cache, _Whole | _Part) or all(
        t.is_cpu and (t.stride()[1:] == (t.shape[2], 1) if t.ndim == 3 else t.is_contiguous()) for t in cache.parts()
    )


def for_frames(cache: KVCache) -> KVCache:
    """The same values, with views that cost a tenth: cutting tensors would take longer than coding them losslessly.

    For one piece of work only, since it does not see a tensor being replaced in `cache`.
    """
    return _Whole(cache) if has_plain_heads(cache) else cache


class _Whole(KVCache):
    def __init__(self, cache: KVCache) -> None:
        self.layers, self.token_ids, self.layout = cache.layers, cache.token_ids, cache.layout
        self.arrays = {
            index: [{name: bits_of(part) for name, part in named.items()} for named in (layer.tensors, layer.states)]
            for index, layer in cache.layers.items()
        }

    def read(self, part: Layout) -> KVCache:
        return _Part(self, part) if list(part.layers) == sorted(part.layers) else super().read(part)


class _Part(KVCache):
    """It cuts arrays, and makes tensors only if they are asked for."""

    def __init__(self, whole: _Whole, part: Layout) -> None:
        self._whole, self.layout, self._bits = whole, part, []
        for index, layer, where in whole.places(part):
            tensors, states = whole.arrays[index]
            self._bits += [tensors[tensor.name][where] for tensor in layer.tensors]
            self._bits += [states[state.name] for state in layer.states]

    @cached_property
    def layers(self) -> dict[int, Layer]:  # type: ignore[override]
        return KVCache.read(self._whole, self.layout).layers

    @cached_property
    def token_ids(self) -> torch.Tensor | None:  # type: ignore[override]
        return token_ids_in(self._whole, self.layout)

    @property
    def device(self) -> torch.device:
        return _CPU

    def bits(self) -> list[NDArray[Any]]:
        return self._bits
