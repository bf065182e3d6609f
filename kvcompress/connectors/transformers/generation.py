"""Generation on top of a restored cache."""

from time import perf_counter
from typing import Any

import torch
from transformers import DynamicCache
from transformers.generation.streamers import BaseStreamer

from kvcompress.connectors.transformers.caches import to_transformers
from kvcompress.connectors.transformers.forward import (
    Model,
    cache_argument,
    check_prompt,
    evaluating,
    forward,
    new_cache,
)
from kvcompress.connectors.transformers.injection import usable_prefix
from kvcompress.core.cache import KVCache, TokenIds, as_token_ids
from kvcompress.core.errors import InputError
from kvcompress.core.tensors import rounded_to


@torch.no_grad()
def generate(
    model: Model,
    prompt_ids: TokenIds,
    cache: KVCache | None = None,
    *,
    cache_dtype: torch.dtype | None = None,
    **options: Any,
) -> Any:
    """`model.generate` for one prompt, computing only the tokens that `cache` does not hold.

    `options` and the result are those of `model.generate`. With `cache_dtype`, the prompt's cache is rounded to it
    before decoding, so that a run with no cache is comparable to one from a cache of that dtype.
    """
    ids = as_token_ids(prompt_ids)
    if not len(ids):
        raise InputError("the prompt is empty")
    check_prompt(model, ids, options.get("max_new_tokens") or 0)
    mask = options.pop("attention_mask", None)
    if mask is not None and not bool(mask.all()):
        raise InputError("the prompt is padded; give its own tokens only")

    prefix = None if cache is None else usable_prefix(model, cache, ids)
    past = new_cache(model) if prefix is None else to_transformers(model, prefix)
    restored = 0 if prefix is None else prefix.tokens
    with evaluating(model):
        if restored < len(ids) - 1:
            forward(model, ids[None, restored:-1], past)
        if cache_dtype is not None:
            _round(past, cache_dtype)
        if (rows := _rows_needed(model, options)) > 1:
            past.batch_repeat_interleave(rows)  # `generate` expands the ids, but not a cache that it was given
        ids = ids[None].to(model.device)
        # Either of these, from the model's own generation config, would pass over the cache.
        options |= {cache_argument(model): past, "use_cache": True, "cache_implementation": None}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options | {"prefill_chunk_size": None})


class FirstTokenClock(BaseStreamer):
    """A `streamer` that notes `perf_counter()` when the first new token has been chosen."""

    def __init__(self) -> None:
        self.time, self._calls = 0.0, 0

    def put(self, value: torch.Tensor) -> None:
        self._calls += 1
        if self._calls == 2:  # the first call brings the prompt
            self.time = perf_counter()

    def end(self) -> None:
        pass


def _round(past: DynamicCache, dtype: torch.dtype) -> None:
    for layer in past.layers:
        for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None)):
            if tensor is not None and tensor.dtype != dtype:
                tensor.copy_(rounded_to(tensor, dtype))


def _rows_needed(model: Model, options: dict[str, Any]) -> int:
    configs = (options.get("generation_config"), model.generation_config)

    def setting(name: str) -> int:
        return next(filter(None, (options.get(name), *(getattr(config, name, None) for config in configs))), 1)

    return max(setting("num_beams"), setting("num_return_sequences"))
