"""Puts a cache back into a model, once it is known to belong there."""

from typing import Any

import torch
from transformers import Cache

from kvcompress.connectors.transformers.caches import to_transformers, what_it_lacks
from kvcompress.connectors.transformers.extraction import one_prompt
from kvcompress.connectors.transformers.forward import Model, check_prompt, forget_last_image
from kvcompress.connectors.transformers.identity import identify
from kvcompress.connectors.transformers.images import Images
from kvcompress.connectors.transformers.layers import read_layer
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.connectors.transformers.request import Inputs
from kvcompress.core.cache import KVCache, require_cache
from kvcompress.core.errors import InputError, MismatchError, UnsupportedError
from kvcompress.core.layout import span
from kvcompress.core.progress import log
from kvcompress.core.shards import whole_layout
from kvcompress.storage.keys import NO_TOKEN


def inject(model: Model, cache: KVCache, prompt_ids: Inputs, *, into: Cache | None = None) -> Cache:
    """A Transformers cache from which `model` can go on with the prompt. `get_seq_length()` says how far they agree.

    It is a `DynamicCache`, or else `into`, which must be empty: a `StaticCache`, say. Under tensor parallelism each
    rank takes its own heads. The prompt's last token is always left out: `generate` is silently wrong with nothing
    left to compute.
    """
    ids, images = one_prompt(model, prompt_ids)
    if images:
        raise UnsupportedError("a prompt with images needs more than its cache to go on; give both to `generate`")
    prefix = usable_prefix(model, cache, ids)
    if into is not None:
        _check_target(model, into, len(ids))
    forget_last_image(model)
    return to_transformers(model, [prefix], into)


def usable_prefix(model: Model, cache: KVCache, ids: torch.Tensor, images: Images | None = None) -> KVCache:
    """For a prompt that has been checked."""
    require_cache(cache)
    _check_model(model, cache)
    if cache.layout.start:
        raise MismatchError(f"the cache starts at position {cache.layout.start}, so it is not a prompt's beginning")
    if cache.token_ids is None:
        raise MismatchError(
            "the cache has no token ids, so it cannot be matched with the prompt; add `token_ids` to it"
        )
    check_prompt(model, cache.token_ids.where(cache.token_ids < NO_TOKEN, 0))
    shared = _agreeing(images.keys if images else ids, cache.token_ids)
    end = min(shared, len(ids) - 1)
    prefix = cache.select(end=images.outside(end) if images else end)
    if shared < min(len(ids), cache.tokens) and (lack := what_it_lacks(model, prefix)):
        log.warning("The cache is not used, since the prompt differs from it after %d tokens and %s.", shared, lack)
        return KVCache([])
    return prefix


def _check_target(model: Model, into: Any, tokens: int) -> None:
    shape, devices, _ = placement_of(model)
    if len(into.layers) <= max(devices):
        raise InputError(f"the cache object to fill has {len(into.layers)} layers; make it with this model's config")
    for index, device in devices.items():
        layer, expected = into.layers[index], shape.layers[index]
        allocated = [tensor for name in ("keys", "values") if (tensor := getattr(layer, name, None)) is not None]
        for part, held in zip(expected.tensors, allocated, strict=False):
            found = f"{held.dtype} {[*held.shape[:2], held.shape[-1]]} on {held.device}"
            if found != (wanted := f"torch.{part.dtype} {[1, expected.heads, part.width]} on {device}"):
                raise InputError(
                    f"layer {index} of the cache object was allocated as {found}, but the model needs {wanted}; "
                    "give one that is not yet allocated"
                )
        if any(tensor.shape[2] for tensor in read_layer(layer, index)[0].values()):
            raise InputError("the cache object to fill is not empty")
        if tokens > getattr(layer, "max_cache_len", tokens) and not layer.is_sliding:
            raise InputError(f"the prompt's {tokens} tokens do not fit a static cache of {layer.max_cache_len}")


def _check_model(model: Model, cache: KVCache) -> None:
    if cache.layout.model and cache.layout.model.digest != (ours := identify(model)).digest:
        raise MismatchError(f"the cache is from another model: {cache.layout.model}, not {ours}")
    if not cache.tokens:
        return
    shape = placement_of(model).shape
    if difference := whole_layout(cache.layout).shape_difference(whole_layout(shape)):
        raise MismatchError(f"the cache has another shape than the model's: {difference}")
    for index, layer in shape.layers.items():
        held = cache.layout.layers[index].head_range if layer.tensors else ()
        if any(head not in held for head in layer.head_range):
            raise MismatchError(
                f"the cache is a shard with heads {span(held)} of layer {index}, but heads {span(layer.head_range)} "
                "are needed here; join the shards first"
            )


def _agreeing(prompt: torch.Tensor, cached: torch.Tensor) -> int:
    """Text that is added to a prompt can change how its end is tokenised. A cache that mostly differs is another's."""
    shortest = min(len(prompt), len(cached))
    shared = int(prompt[:shortest].eq(cached[:shortest]).cumprod(0).sum())
    if 2 * shared >= len(cached):
        return shared
    problem = "the prompt does not begin with even half of the cache's tokens"
    if shared == len(prompt):
        raise MismatchError(f"{problem}: it ends after {shared} of their {len(cached)}")
    ours, theirs = ("an image" if ids[shared] >= NO_TOKEN else f"id {int(ids[shared])}" for ids in (prompt, cached))
    raise MismatchError(
        f"{problem}: at position {shared} of {len(cached)} it has {ours}, "
        f"where the cache has {'another' if ours == theirs else theirs}"
    )
