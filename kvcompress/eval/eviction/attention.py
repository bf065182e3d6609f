"""What eviction needs of a Transformers model: to hide dropped tokens from each head, and to see attention."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.nn.functional import pad
from transformers import Cache, DynamicCache

from kvcompress.connectors.transformers.attention import Attention, hooked
from kvcompress.connectors.transformers.caches import keeping_cache, to_transformers
from kvcompress.connectors.transformers.extraction import prefill
from kvcompress.connectors.transformers.forward import Model, evaluating, forward, text_config
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import InputError, UnsupportedError
from kvcompress.eval.eviction.masks import Evicted, keep_of


@torch.no_grad()
def require_maskable(model: Model) -> None:
    """Runs a token through the model, since one with attention code of its own would ignore a mask in silence."""
    shape = placement_of(model).shape
    if getattr(text_config(model), "kv_lora_rank", None):
        raise UnsupportedError("eviction needs keys for each head, but this model caches one latent for all of them")
    heads = {}

    def count(attention: Attention) -> torch.Tensor:
        heads[attention.layer] = attention.key.shape[1]
        return attention.mask

    with evaluating(model), hooked(model, count):
        forward(model, torch.zeros(1, 1, dtype=torch.int64), keeping_cache(model))
    if any(layer.tensors and heads.get(index) != layer.heads for index, layer in shape.layers.items()):
        raise UnsupportedError(
            f"eviction cannot mask the heads of {type(model).__name__}: it does not hand its cached keys to "
            "Transformers' attention interface"
        )


class _MaskedCache(DynamicCache):
    """`dropped` is `[rows, KV heads, positions]` by layer, from position 0 on. It follows the rows as they move."""

    dropped: dict[int, torch.Tensor]

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        super().reorder_cache(beam_idx)
        self.dropped = {index: rows[beam_idx.to(rows.device)] for index, rows in self.dropped.items()}


@contextmanager
def resumed(model: Model, caches: Sequence[KVCache], into: Cache | None = None) -> Iterator[Cache]:
    """A cache object with a row for each cache. While this lasts, no head of the model sees what it dropped."""
    if not any(isinstance(cache, Evicted) for cache in caches):
        yield to_transformers(model, caches, into)
        return
    shape, devices, _ = placement_of(model)
    past = _MaskedCache(config=model.config)
    if into is not None:
        past.layers = into.layers
    to_transformers(model, caches, past)
    keeps = [keep_of(cache) for cache in caches]
    past.dropped = {}
    for index in keeps[0]:  # under tensor parallelism, this rank takes its own heads
        rows = [pad(~keep[index], (caches[0].tokens - keep[index].shape[1], 0)) for keep in keeps]
        past.dropped[index] = torch.stack(rows)[:, list(shape.layers[index].head_range)].to(devices[index])

    def hide(attention: Attention) -> torch.Tensor:
        index = attention.layer if attention.layer in past.dropped else _lender(model, attention.layer, list(keeps[0]))
        # The keys end with the queries' own, which the layer has counted by now.
        dropped, end = past.dropped[index], past.get_seq_length(index)
        dropped = pad(dropped, (0, end - dropped.shape[2]))[..., end - attention.key.shape[2] :]
        by_query_head = dropped.repeat_interleave(attention.query.shape[1] // dropped.shape[1], 1)
        return attention.mask.where(~by_query_head[:, :, None].to(attention.mask.device), -torch.inf)

    with hooked(model, hide):
        yield past


def _lender(model: Model, borrower: int, holders: list[int]) -> int:
    """The layer whose keys one without a cache of its own attends to: the last of its type."""
    kinds = text_config(model).layer_types
    return max(index for index in holders if index < borrower and kinds[index] == kinds[borrower])


@torch.no_grad()
def recent_attention(model: Model, cache: KVCache, count: int) -> dict[int, torch.Tensor]:
    """How the cache's last `count` tokens attend: by layer, `[query heads, count, the layer's tokens]` weights."""
    if cache.token_ids is None or cache.layout.start or count < 1:
        raise InputError("attention is observed for 1 or more tokens, on a whole cache that has its token ids")
    ids, keep, first = cache.token_ids, keep_of(cache), max(cache.tokens - count, 0)
    weights = {}

    def observe(attention: Attention) -> torch.Tensor:
        if attention.layer in keep:
            found = attention.weights()
            weights[attention.layer] = pad(found, (keep[attention.layer].shape[1] - found.shape[2], 0))
        return attention.mask

    # Those tokens are run again. State and windows cannot be cut back, so then all before them are run again too.
    layers = cache.layout.layers.values()
    can_cut = all(not layer.states and (layer.tokens == cache.tokens or not layer.tensors) for layer in layers)
    earlier = cache.select(end=first if can_cut else 0)
    if isinstance(cache, Evicted) and earlier.tokens:
        earlier = Evicted(earlier, {index: kept[:, :first] for index, kept in keep.items()})
    with evaluating(model), resumed(model, [earlier], keeping_cache(model)) as past:
        prefill(model, ids[:first], past, earlier.tokens)
        with hooked(model, observe):
            forward(model, ids[None, first:], past)
    ranks = placement_of(model).ranks
    return {index: torch.cat(ranks.gather(ours)) for index, ours in weights.items()}
