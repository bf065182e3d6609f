"""Puts a cache back into a model, once it is known to belong there."""

import torch
from transformers import DynamicCache

from kvcompress.connectors.transformers.caches import placement_of, to_transformers
from kvcompress.connectors.transformers.forward import Model, check_prompt
from kvcompress.connectors.transformers.identity import identify
from kvcompress.core.cache import KVCache, TokenIds, as_token_ids
from kvcompress.core.errors import InputError, MismatchError


def inject(model: Model, cache: KVCache, prompt_ids: TokenIds) -> DynamicCache:
    """A Transformers cache from which `model` can go on with the prompt, which must begin with the cache's tokens.

    The prompt's last token is always left out: `generate` is silently wrong with nothing left to compute.
    """
    return to_transformers(model, usable_prefix(model, cache, as_token_ids(prompt_ids)))


def usable_prefix(model: Model, cache: KVCache, ids: torch.Tensor) -> KVCache:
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


def _check_model(model: Model, cache: KVCache) -> None:
    if cache.layout.model and cache.layout.model.digest != (ours := identify(model)).digest:
        raise MismatchError(f"the cache is from another model: {cache.layout.model}, not {ours}")
    if difference := cache.layout.shape_difference(placement_of(model).shape):
        raise MismatchError(f"the cache has another shape than the model's: {difference}")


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
