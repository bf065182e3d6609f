"""Runs probes on top of a cache, to learn which of its errors the model would notice."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence

from kvcompress.codecs.transform.fitting import HeldBack
from kvcompress.connectors.transformers.batch import divergences
from kvcompress.connectors.transformers.caches import to_transformers
from kvcompress.connectors.transformers.calibration.cases import Probe
from kvcompress.connectors.transformers.extraction import gather
from kvcompress.connectors.transformers.forward import Model, forward
from kvcompress.connectors.transformers.layers import Tensors, forget_state_updates
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import InputError


class NoGradients(Exception):
    """The model cannot be differentiated, as with some quantised weights. The message says why."""


def _predict(model: Model, cache: KVCache, probes: Sequence[Probe]) -> torch.Tensor:
    """`[scored tokens, vocabulary]` log-probabilities. Each probe goes on from the cache by itself."""
    past = to_transformers(model, [cache] * len(probes))
    for layer in past.layers:
        forget_state_updates(layer)
    ids, scored = (pad_sequence(list(map(torch.tensor, rows)), batch_first=True) for rows in zip(*probes, strict=True))
    first = int(scored.any(0).nonzero()[0])
    logits = forward(model, ids, past, last=ids.shape[1] - first)
    return logits[scored[:, first:].to(logits.device)].log_softmax(-1)


def sample_gradients(
    model: Model, cache: KVCache, probe: Probe, draws: int, generator: torch.Generator
) -> Iterator[KVCache]:
    """Gradients, with respect to the cache, of the log-probability of labels drawn from the model's predictions.

    They are scaled to the energy of one label. `cache` is this rank's part, and the gradients are whole.
    Raises `NoGradients` if the model cannot give them.
    """
    if torch.is_inference_mode_enabled():
        raise NoGradients("torch.inference_mode() is on")
    leaves = {
        index: {name: tensor.detach().requires_grad_() for name, tensor in layer.tensors.items()}
        for index, layer in cache.layers.items()
    }
    flat = [leaf for named in leaves.values() for leaf in named.values()]
    with torch.enable_grad(), _as_no_gradients():
        logp = _predict(model, _cache_like(cache, leaves), [probe])
    if logp.isnan().any():
        raise InputError("the model gave NaN during calibration; try --dtype float32")
    for labels in torch.multinomial(logp.detach().exp().cpu(), draws, replacement=True, generator=generator).T:
        chosen = torch.zeros_like(logp).scatter_(1, labels[:, None].to(logp.device), len(logp) ** -0.5)
        with _as_no_gradients():
            found = iter(torch.autograd.grad(logp, flat, chosen, retain_graph=True))
        gradients = {index: {name: next(found) for name in named} for index, named in leaves.items()}
        yield gather(model, _cache_like(cache, _summed_over_replicas(model, cache, gradients)))


@contextmanager
def _as_no_gradients() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise NoGradients("the backward pass ran out of memory") from None
    except RuntimeError as error:
        raise NoGradients(str(error).partition("\n")[0].partition(". ")[0]) from error


def _summed_over_replicas(model: Model, cache: KVCache, gradients: dict[int, Tensors]) -> dict[int, Tensors]:
    """A tensor that every rank holds has a part of its gradient on each, unless the model has already added them."""
    ranks = placement_of(model).ranks
    for index, layer in cache.layout.layers.items():
        for name, gradient in gradients[index].items() if layer.heads == layer.total_heads and ranks.size > 1 else ():
            parts = ranks.gather(gradient)
            gradients[index][name] = parts[0] if parts[0].equal(parts[1]) else torch.stack(parts).sum(0)
    return gradients


def _cache_like(cache: KVCache, tensors: dict[int, Tensors]) -> KVCache:
    return KVCache.of(cache.layout, {i: replace(layer, tensors=tensors[i]) for i, layer in cache.layers.items()})


@torch.no_grad()
def hold_back(model: Model, cache: KVCache, probes: Mapping[str, Sequence[Probe]]) -> HeldBack:
    """`probes` are by kind. What is held waits on the host."""
    references = {kind: _predict(model, cache, found).cpu() for kind, found in probes.items()}

    @torch.no_grad()
    def by_kind(restored: KVCache) -> dict[str, torch.Tensor]:
        return {
            kind: divergences(references[kind], _predict(model, restored, found).cpu())
            for kind, found in probes.items()
        }

    return HeldBack(cache.copy(), by_kind)
