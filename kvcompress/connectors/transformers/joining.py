"""Joins documents' caches, each made alone, into one that comes close to that of the documents read together."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from kvcompress.codecs.transform.rows import Ropes
from kvcompress.connectors.transformers.attention import Attention, hooked
from kvcompress.connectors.transformers.caches import to_transformers
from kvcompress.connectors.transformers.forward import Model, evaluating, forward, new_cache
from kvcompress.connectors.transformers.joining_settings import Joining
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.connectors.transformers.rope_probe import probe_ropes
from kvcompress.core.cache import KVCache, layer_like
from kvcompress.core.dtypes import torch_dtype
from kvcompress.core.errors import UnsupportedError
from kvcompress.core.layout import Rope
from kvcompress.core.rope import rotate, unrotate

# The first layer's values depend on no other token, so drift shows from the second on.
_DRIFT_LAYER = 1


def joinable_ropes(model: Model) -> Ropes:
    """Raises unless the model's keys can be moved to other positions."""
    layers = placement_of(model).shape.layers.values()
    if any(layer.window or layer.states or not layer.tensors for layer in layers):
        raise UnsupportedError("documents can be joined only if every layer has keys and values for all tokens")
    if not (ropes := probe_ropes(model)):
        raise UnsupportedError("documents cannot be joined for a model without RoPE, since their keys cannot be moved")
    return ropes


@torch.no_grad()
def join_documents(
    model: Model, ropes: Ropes, caches: Sequence[KVCache], opening: int, question: torch.Tensor, how: Joining
) -> KVCache:
    """Each cache is this rank's part of the same `opening` tokens and then one document. The result names no model."""
    joined = _side_by_side(model, ropes, caches, opening)
    assert joined.token_ids is not None
    count = round(how.recompute * (joined.tokens - opening))
    if not count:
        return joined
    with evaluating(model):
        scores = torch.zeros(joined.tokens)
        if count < joined.tokens - opening:
            scores = _attention_of(model, joined, question) if how.by == "question" else _drift(model, joined)
            scores = torch.stack(placement_of(model).ranks.gather(scores)).sum(0).cpu()
        scores[: caches[0].tokens] = -1  # the first document has seen all that comes before it
        chosen = opening + scores[opening:].topk(count).indices.sort().values
        stale = torch.arange(joined.tokens).ge(caches[0].tokens if how.shift else joined.tokens)
        stale[chosen] = False
        past = new_cache(model)
        past.layers = [_Patched(layer.tensors, chosen, stale, ropes.get(i, {})) for i, layer in joined.layers.items()]
        mask = torch.zeros(count, joined.tokens, dtype=model.dtype)
        mask.masked_fill_(torch.arange(joined.tokens) > chosen[:, None], torch.finfo(mask.dtype).min)
        with hooked(model, lambda attention: attention.mask):  # flash attention takes no such mask
            forward(
                model, joined.token_ids[None, chosen], past, position_ids=chosen[None], attention_mask=mask[None, None]
            )
    return joined


def _side_by_side(model: Model, ropes: Ropes, caches: Sequence[KVCache], opening: int) -> KVCache:
    """In new memory, with each document's keys turned to their new positions."""
    shape, devices, _ = placement_of(model)
    parts = [caches[0], *(cache.select(start=opening) for cache in caches[1:])]
    ids = torch.cat([part.token_ids for part in parts if part.token_ids is not None])
    layers = {}
    for index, expected in shape.layers.items():
        tensors = {}
        for kind in expected.tensors:
            size, rope = (expected.heads, len(ids), kind.width), ropes.get(index, {}).get(kind.name)
            whole = tensors[kind.name] = torch.empty(size, dtype=torch_dtype(kind.dtype), device=devices[index])
            at = 0
            for part in parts:
                where = part.layout.locate(index, expected.head_range, part.layout.positions(index))
                values = part.layers[index].tensors[kind.name][where].to(whole.device)
                if rope and at != part.layout.start:
                    values = rotate(values.float()[:, :, None], rope, at - part.layout.start)[:, :, 0]
                whole[:, at : (at := at + part.tokens)] = values
        layers[index] = layer_like(expected, tensors, {})
    return KVCache(layers, ids, lossy=True)


def _attention_of(model: Model, joined: KVCache, question: torch.Tensor) -> torch.Tensor:
    """`[tokens]`: how much the question attends to each, over all layers and heads."""
    found = []

    def observe(attention: Attention) -> torch.Tensor:
        found.append(attention.weights().sum((0, 1))[: joined.tokens].to(model.device))
        return attention.mask

    with hooked(model, observe):
        forward(model, question[None], to_transformers(model, [joined], share=True))
    if not found:
        raise UnsupportedError(f"{type(model).__name__} does not show its attention; choose tokens with by=drift")
    return torch.stack(found).sum(0)


class _Seen(Exception):
    """Ends a forward pass early, with a layer's values."""


class _Stopping(DynamicLayer):
    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        raise _Seen(value_states[0])


def _drift(model: Model, joined: KVCache) -> torch.Tensor:
    """`[tokens]`: how far each one's values in an early layer are from those of the documents read together."""
    assert joined.token_ids is not None
    past, index = new_cache(model), min(_DRIFT_LAYER, len(joined.layers) - 1)
    past.layers = [_Stopping() if number == index else DynamicLayer() for number in joined.layers]  # type: ignore[no-untyped-call]
    try:
        forward(model, joined.token_ids[None], past)
    except _Seen as seen:
        return torch.sub(seen.args[0], joined.layers[index].tensors["value"]).float().square().sum((0, 2))
    raise UnsupportedError(f"{type(model).__name__} does not use the cache that it is given")


class _Patched(DynamicLayer):
    """Writes the tokens that it is given over the `chosen` ones of its `[heads, tokens, width]` tensors.

    Those of the others that are `stale` are moved by the mean change.
    """

    def __init__(
        self, tensors: Mapping[str, torch.Tensor], chosen: torch.Tensor, stale: torch.Tensor, ropes: Mapping[str, Rope]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        device = tensors["key"].device
        self._tensors, self._chosen, self._stale, self._ropes = tensors, chosen.to(device), stale.to(device), ropes

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        for name, new in (("key", key_states[0]), ("value", value_states[0])):
            held, rope = self._tensors[name], self._ropes.get(name)
            if self._stale.any():
                change = torch.zeros_like(held, dtype=torch.float32)
                change[:, self._chosen] = new.float() - held[:, self._chosen]
                mean = (unrotate(change, rope) if rope else change).sum(1, keepdim=True) / len(self._chosen)
                change = mean * self._stale[:, None]
                held += rotate(change, rope) if rope else change
            held[:, self._chosen] = new
        return self._tensors["key"][None], self._tensors["value"][None]
