"""Puts a cache back into a model, once it is known to belong there."""

from typing import Any

import torch
from transformers import Cache

from kvcompress.connectors.transformers.caches import to_transformers
from kvcompress.connectors.transformers.forward import Model, check_prompt, forget_last_image
from kvcompress.connectors.transformers.identity import identify
from kvcompress.connectors.transformers.layers import read_layer
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.core.cache import KVCache, TokenIds, as_token_ids, require_cache
from kvcompress.core.errors import InputError, MismatchError
from kvcompress.core.layout import span
from kvcompress.core.shards import whole_layout


def inject(model: Model, cache: KVCache, prompt_ids: TokenIds, *, into: Cache | None = None) -> Cache:
    """A Transformers cache from which `model` can go on with the prompt, which must begin with the cache's tokens.

    It is a `DynamicCache`, or else `into`, which must be empty: a `StaticCache`, say. Under tensor parallelism each
    rank takes its own heads. The prompt's last token is always left out: `generate` is silently wrong with nothing
    left to compute.
    """
    ids = as_token_ids(prompt_ids)
    prefix = usable_prefix(model, cache, ids)
    if into is not None:
        _check_target(model, into, len(ids))
    forget_last_image(model)
    return to_transformers(model, [prefix], into)


def usable_prefix(model: Model, cache: KVCache, ids: torch.Tensor) -> KVCache:
    require_cache(cache)
    if not len(ids):
        raise InputError("the prompt is empty")
    check_prompt(model, ids)
    _check_model(model, cache)
    if cache.layout.start:
        raise MismatchError(f"the cache starts at position {cache.layout.start}, so it is not a prompt's beginning")
    if cache.token_ids is None:
        raise MismatchError(
            "the cache has no token ids, so it cannot be matched with the prompt; add `token_ids` to it"
        )
    check_prompt(model, cache.token_ids)
    _check_beginning(ids, cache.token_ids)
    return cache.select(end=min(cache.tokens, len(ids) - 1))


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


def _check_beginning(prompt: torch.Tensor, cached: torch.Tensor) -> None:
    problem = "the prompt does not begin with the cache's tokens"
    shared = min(len(prompt), len(cached))
    if len(differing := (prompt[:shared] != cached[:shared]).nonzero()):
        at = int(differing[0])
        hint = "; text added to a prompt can change how its end is tokenised" if 0 < at >= len(cached) - 2 else ""
        raise MismatchError(
            f"{problem}: at position {at} of {len(cached)} it has id {int(prompt[at])}, "
            f"where the cache has {int(cached[at])}{hint}"
        )
    if len(prompt) < len(cached):
        raise MismatchError(f"{problem}: it ends after {len(prompt)} of their {len(cached)}")
