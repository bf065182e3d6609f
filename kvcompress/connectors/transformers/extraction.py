"""Takes a cache out of a model."""

from typing import Any

import torch

from kvcompress.connectors.transformers.caches import LOSSY_MARK, placement_of, read_layers, single_sequence_length
from kvcompress.connectors.transformers.forward import Model, check_prompt, evaluating, forward, new_cache
from kvcompress.connectors.transformers.identity import identify
from kvcompress.core.cache import KVCache, TokenIds, as_token_ids
from kvcompress.core.errors import InputError


@torch.no_grad()
def extract(model: Model, token_ids: TokenIds, *, dtype: torch.dtype | None = None) -> KVCache:
    """Prefills one sequence and returns its cache, rounded to `dtype` if that is given."""
    ids = as_token_ids(token_ids)
    if not len(ids):
        raise InputError("the prompt is empty")
    check_prompt(model, ids)
    placement_of(model)  # refuses an unsupported model before the long pass
    past = new_cache(model)
    for layer in past.layers:
        # One token more than the next needs, so that the last token can be computed again for its logits.
        if hasattr(layer, "sliding_window"):
            layer.sliding_window += 1
    with evaluating(model):
        forward(model, ids[None], past)
    cache = from_transformers(model, past, ids)
    return cache.to_dtype(dtype) if dtype else cache


def from_transformers(model: Model, past: Any, token_ids: TokenIds) -> KVCache:
    """A view of the cache object that `model` filled for one unpadded sequence.

    `token_ids` may have one id more than the cache has tokens, as the output of `generate` does.
    """
    ids, length = as_token_ids(token_ids), single_sequence_length(past)
    if len(ids) - length not in (0, 1):
        raise InputError(f"there are {len(ids)} token ids, but the cache holds {length} tokens")
    check_prompt(model, ids[:length])
    lossy = getattr(past, LOSSY_MARK, False)
    return KVCache(read_layers(model, past), ids[:length], model=identify(model), lossy=lossy)
