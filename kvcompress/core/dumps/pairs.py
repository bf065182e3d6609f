"""Writes a cache as older Transformers code holds one: a tuple of `(key, value)`, each `[1, heads, tokens, dim]`."""

from typing import BinaryIO

import torch

from kvcompress.core.cache import KVCache
from kvcompress.core.errors import InputError
from kvcompress.core.layout import LayerLayout, Layout


class PairsWriter:
    """Takes blocks as `DumpWriter` does, but holds them all until `finish`."""

    def __init__(self, file: BinaryIO, layout: Layout) -> None:
        for index in range(layout.num_layers):
            layer = layout.layers.get(index, LayerLayout())
            if layer.states or [tensor.name for tensor in layer.tensors] != ["key", "value"]:
                raise InputError(
                    f"layer {index} holds {layer.describe()}, which is not a (key, value) pair; write safetensors"
                )
        self._file, self._cache = file, KVCache.empty(layout)

    def write(self, block: KVCache) -> None:
        self._cache.write(block.read(block.layout.shared_with(self._cache.layout)))

    def finish(self) -> None:
        layers = self._cache.layers.values()
        try:
            torch.save(
                tuple((layer.tensors["key"][None], layer.tensors["value"][None]) for layer in layers), self._file
            )
        except RuntimeError as error:
            # After a failed write or a signal, torch fails again as it closes the archive, which hides the cause.
            raise error.__context__ or error from None


def left_out_of_pairs(layout: Layout, has_token_ids: bool) -> list[str]:
    """What a cache has, and pairs have no place for."""
    facts = {
        "the token ids": has_token_ids,
        "the model's identity": layout.model,
        "the mark that it is lossy": layout.lossy,
        f"its first position, {layout.start}": layout.start,
        "its windows": any(layer.window for layer in layout.layers.values()),
        "which heads it holds": any(layer.heads != layer.total_heads for layer in layout.layers.values()),
        "its notes": layout.notes,
    }
    return [name for name, held in facts.items() if held]
