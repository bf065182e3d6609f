"""Converts between Transformers' cache objects and the neutral cache. Checks nothing but lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvcompress.connectors.transformers.forward import Model, new_cache
from kvcompress.connectors.transformers.layers import KeepingWindowLayer, fill_layer, read_layer
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.core.cache import KVCache, Layer, layer_like
from kvcompress.core.dtypes import torch_dtype
from kvcompress.core.errors import MismatchError
from kvcompress.core.layout import is_narrower

# Set on a cache object that was filled with lossy or rounded values, so that what is computed on top stays marked.
LOSSY_MARK = "kvcompress_lossy"
# Set on one that holds joined documents, which must never pass for the prefix that has their tokens.
JOINED_MARK = "kvcompress_joined"


def keeping_cache(model: Model) -> DynamicCache:
    """An empty cache whose sliding-window layers drop nothing by themselves."""
    past = new_cache(model)
    past.layers = [
        KeepingWindowLayer(layer.sliding_window) if type(layer) is DynamicSlidingWindowLayer else layer
        for layer in past.layers
    ]
    return past


def resume_sliding(past: Cache) -> None:
    """Turns the layers of a `keeping_cache` into ordinary ones, which drop what leaves the window."""
    for index, layer in enumerate(past.layers):
        if isinstance(layer, KeepingWindowLayer):
            past.layers[index] = DynamicSlidingWindowLayer(layer.sliding_window)
            fill_layer(past.layers[index], *read_layer(layer, index), layer.get_seq_length())


def read_layers(model: Model, past: Any, row: int = 0, tokens: int | None = None) -> dict[int, Layer]:
    """This rank's part of one sequence of a batch, or of its last `tokens` tokens. State is copied; the rest is not."""
    layers = {}
    for index, expected in placement_of(model).shape.layers.items():
        tensors, states = read_layer(past.layers[index], index) if index < len(past.layers) else ({}, {})
        if {*tensors, *states} != {part.name for part in expected.parts}:
            raise MismatchError(f"layer {index} of the cache object does not hold what this model's does")
        first = 0 if tokens is None or not tensors else max(tensors["key"].shape[2] - tokens, 0)
        layers[index] = layer_like(
            expected,
            {name: tensor[row, :, first:] for name, tensor in tensors.items()},
            {name: state[row].clone() for name, state in states.items()},  # the model updates it in place
        )
    return layers


def to_transformers(
    model: Model, rows: Sequence[KVCache], into: Cache | None = None, length: int = 0, share: bool = False
) -> Cache:
    """A cache object with a row for each cache, padded on the left to the longest or to `length`.

    Each layer is on its own device, in its own dtype. A cache may have all heads, or just this rank's.
    With `share`, the result may use the caches' memory and dtypes until the model's next pass, and never changes it.
    """
    past, (shape, devices, _) = new_cache(model) if into is None else into, placement_of(model)
    for row in rows:
        if lack := what_it_lacks(model, row):
            raise MismatchError(f"{lack}; the prompt must go on past the cache")
    length = max(length, *(row.tokens for row in rows))
    setattr(past, LOSSY_MARK, any(row.layout.lossy or is_narrower(row.layout, shape) for row in rows))
    for index, device in devices.items() if length else ():
        expected = shape.layers[index]
        held = max((row.layout.layers[index].tokens for row in rows if row.tokens), default=0)
        width = max(held, min(length, expected.window - 1)) if expected.window else length
        tensors, states = {}, {}
        for part in expected.tensors:
            size, found = (expected.heads, width, part.width), []
            for row in rows:
                where = row.layout.locate(index, expected.head_range, row.layout.positions(index)) if row.tokens else ()
                found.append(row.layers[index].tensors[part.name][where] if row.tokens else None)
            dtype, given = torch_dtype(part.dtype), found[0].dtype if found[0] is not None else None
            # Such a layer copies all that it holds at its next update, and that copy widens it at no cost.
            stays_narrow = share and len(rows) == 1 and type(past.layers[index]) is DynamicLayer
            if stays_narrow and dtype == torch.float32 and given in (torch.bfloat16, torch.float16):
                dtype = given or dtype
            tensors[part.name] = _stacked(found, size, dtype, device)
        for state in expected.states:
            found = [row.layers[index].states[state.name] if row.tokens else None for row in rows]
            states[state.name] = _stacked(found, state.shape, torch_dtype(state.dtype), device)
        fill_layer(past.layers[index], tensors, states, length, share)
    return past


def what_it_lacks(model: Model, cache: KVCache) -> str | None:
    """Why the model cannot go on from the cache's end, if it cannot."""
    for index, expected in placement_of(model).shape.layers.items() if cache.tokens else ():
        held = cache.layout.layers[index]
        needed = min(cache.tokens, expected.window - 1 if expected.window else cache.tokens)
        if expected.tensors and held.tokens < needed:
            return f"layer {index} holds {held.tokens} tokens, but position {cache.tokens} needs the last {needed}"
        if expected.states and not held.states:
            return f"layer {index}'s recurrent state was not saved at position {cache.tokens}, and cannot be cut back"
    return None


def _stacked(
    rows: Sequence[torch.Tensor | None], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """`[rows, *shape]`, with zeros for a missing row, and before a row that has too few tokens on axis 1."""

    def full(row: torch.Tensor | None) -> torch.Tensor:
        if row is None:
            return torch.zeros(shape, dtype=dtype, device=device)
        row = row.to(device, dtype)
        return row if row.shape == shape else torch.nn.functional.pad(row, (0, 0, shape[1] - row.shape[1], 0))

    return full(rows[0])[None] if len(rows) == 1 else torch.stack([full(row) for row in rows])
