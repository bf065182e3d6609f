"""Converts between Transformers' cache objects and the neutral cache."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvcompress.connectors.transformers.forward import Model, evaluating, forward, new_cache
from kvcompress.core.cache import KVCache, Layer
from kvcompress.core.errors import InputError, MismatchError, UnsupportedError
from kvcompress.core.layout import Layout

# Set on a cache object that was filled with lossy values, so that what is computed on top of them stays marked.
LOSSY_MARK = "kvcompress_lossy"


class Placement(NamedTuple):
    """A model's cache as the model itself makes it: its shape and dtypes, and each layer's device."""

    shape: Layout
    devices: dict[int, torch.device]


_placements: WeakKeyDictionary[Model, tuple[object, Placement]] = WeakKeyDictionary()


def placement_of(model: Model) -> Placement:
    """Found by running one token, since offloaded parameters do not say where their layer computes."""
    whereabouts = [(weight.device, weight.dtype) for weight in model.parameters()]
    if model not in _placements or _placements[model][0] != whereabouts:
        past = new_cache(model)
        with torch.no_grad(), evaluating(model):
            forward(model, torch.zeros(1, 1, dtype=torch.int64), past)
        cache = KVCache(read_layers(model, past))
        if not cache.nbytes:
            raise UnsupportedError(f"{type(model).__name__} keeps no KV cache")
        devices = {index: layer.tensors["key"].device for index, layer in cache.layers.items() if layer.tensors}
        _placements[model] = whereabouts, Placement(cache.layout, devices)
    return _placements[model][1]


def read_layers(model: Model, past: Any, row: int = 0) -> list[Layer]:
    """Views of one sequence of a batch."""
    expected = new_cache(model).layers
    layers = []
    for index, layer in enumerate(past.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) or type(layer).__name__ == "DummyLayer":
            held = layer.keys is not None and layer.keys.ndim == 4
            window = getattr(expected[index], "sliding_window", None) if index < len(expected) else None
            layers.append(
                Layer({"key": layer.keys[row], "value": layer.values[row]}, window=window) if held else Layer()
            )
        else:
            raise UnsupportedError(f"layer {index} keeps its cache in a {type(layer).__name__}, which is not supported")
    return layers


def to_transformers(model: Model, cache: KVCache, copies: int = 1) -> DynamicCache:
    """A cache object with `copies` rows, each layer on its own device and in its own dtype. Checks only lengths."""
    past, (shape, devices) = new_cache(model), placement_of(model)
    if not cache.tokens:
        return past
    setattr(past, LOSSY_MARK, cache.layout.lossy)
    for index, device in devices.items():
        expected = shape.layers[index]
        needed = min(cache.tokens, expected.window - 1 if expected.window else cache.tokens)
        held = cache.layout.layers[index].tokens
        if held < needed:
            raise MismatchError(
                f"layer {index} holds {held} tokens, but position {cache.tokens} needs the last {needed}"
            )
        key, value = (
            cache.layers[index].tensors[part.name][:, held - needed :].to(device, getattr(torch, part.dtype))
            for part in expected.tensors
        )
        past.update(key.expand(copies, -1, -1, -1), value.expand(copies, -1, -1, -1), index)
        if expected.window:
            past.layers[index].cumulative_length = cache.tokens  # type: ignore[union-attr]
    return past


def single_sequence_length(past: Any) -> int:
    if not hasattr(past, "layers"):
        raise InputError(f"expected a Transformers cache object, not a {type(past).__name__}")
    rows = {len(layer.keys) for layer in past.layers if getattr(layer, "keys", None) is not None}
    if rows - {0, 1}:
        raise InputError(f"the cache holds a batch of {max(rows)} sequences; give one")
    return max((int(layer.get_seq_length()) for layer in past.layers if hasattr(layer, "get_seq_length")), default=0)
