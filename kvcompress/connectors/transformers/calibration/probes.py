"""Probes: what is read on top of a text's cache to learn which of its errors the model would notice."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kvcompress.codecs.transform.fitting import HeldBack
from kvcompress.connectors.transformers.batch import divergences
from kvcompress.connectors.transformers.caches import to_transformers
from kvcompress.connectors.transformers.forward import Model, Tokenizer, forward
from kvcompress.connectors.transformers.prompts import chat_turn, encode, encode_prompt
from kvcompress.core.cache import KVCache, Layer
from kvcompress.core.errors import InputError, UnsupportedError

_QUOTES = 4
_REQUESTS = ("Quote a few passages from this text.", "What does the text say?", "Repeat the key facts, word for word.")


class Case(NamedTuple):
    context: list[int]
    probe: list[int]


def make_case(tokenizer: Tokenizer, text: list[int], as_chat: bool, rng: random.Random) -> Case:
    """The probe goes on with the text and then quotes it, so that recall counts as well as gist."""
    turn = chat_turn(tokenizer) if as_chat else None
    body, probe = text[: -(len(text) // 12)], text[-(len(text) // 12) :]
    if turn:
        probe += encode(tokenizer, f"\n\n{rng.choice(_REQUESTS)}{turn.after}")
    length = max(len(text) // 28, 2)
    for number, start in enumerate(rng.sample(range(len(body) - length), _QUOTES)):
        probe += (encode(tokenizer, "\n\n") if number or not turn else []) + body[start : start + length]
    return Case(encode_prompt(tokenizer, turn.before if turn else "") + body, probe)


def _predict(model: Model, cache: KVCache, probe: list[int]) -> torch.Tensor:
    """`[probe tokens, vocabulary]` log-probabilities."""
    return forward(model, torch.tensor([probe]), to_transformers(model, cache), last=len(probe))[0].log_softmax(-1)


def sample_gradients(
    model: Model, cache: KVCache, probe: list[int], draws: int, generator: torch.Generator
) -> Iterator[KVCache]:
    """Gradients, with respect to the cache, of the log-probability of labels drawn from the model's predictions."""
    if torch.is_inference_mode_enabled():
        raise UnsupportedError("calibration needs gradients, so it cannot run under torch.inference_mode()")
    leaves = {
        index: {name: tensor.detach().requires_grad_() for name, tensor in layer.tensors.items()}
        for index, layer in cache.layers.items()
    }
    with torch.enable_grad():
        logp = _predict(model, _cache_like(cache, leaves), probe)
    if logp.isnan().any():
        raise InputError("the model gave NaN during calibration; try --dtype float32")
    flat = [leaf for named in leaves.values() for leaf in named.values()]
    for labels in torch.multinomial(logp.detach().exp().cpu(), draws, replacement=True, generator=generator).T:
        chosen = torch.zeros_like(logp).scatter_(1, labels[:, None].to(logp.device), 1)
        found = iter(torch.autograd.grad(logp, flat, chosen, retain_graph=True, materialize_grads=True))
        yield _cache_like(cache, {index: {name: next(found) for name in named} for index, named in leaves.items()})


def _cache_like(cache: KVCache, tensors: dict[int, dict[str, torch.Tensor]]) -> KVCache:
    layers = {index: Layer(tensors[index], window=layer.window) for index, layer in cache.layers.items()}
    return KVCache.of(cache.layout, layers)


@torch.no_grad()
def hold_back(model: Model, cache: KVCache, probe: list[int]) -> HeldBack:
    reference = _predict(model, cache, probe)

    @torch.no_grad()
    def divergence(restored: KVCache) -> float:
        return float(divergences(reference, _predict(model, restored, probe)).mean())

    return HeldBack(cache, divergence)
