"""What a model's cache looks like on this rank, found by running the model. No model is known by name."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from kvcompress.connectors.transformers.forward import Model, evaluating, forward, new_cache, text_config
from kvcompress.connectors.transformers.layers import Tensors, fill_layer, read_layer, window_of
from kvcompress.connectors.transformers.ranks import Ranks, ranks_of
from kvcompress.core.cache import KVCache, Layer
from kvcompress.core.errors import UnsupportedError
from kvcompress.core.layout import Layout

_TRIAL_TOKENS = 6


class Placement(NamedTuple):
    """The layers, heads and dtypes that this rank holds, with no tokens, and the device of each layer."""

    shape: Layout
    devices: dict[int, torch.device]
    ranks: Ranks

    @property
    def has_state(self) -> bool:
        return any(layer.states for layer in self.shape.layers.values())


_placements: WeakKeyDictionary[Model, tuple[object, Placement]] = WeakKeyDictionary()


def placement_of(model: Model) -> Placement:
    """Collective the first time, and whenever weights have moved."""
    whereabouts = [(weight.device, weight.dtype) for weight in model.parameters()]
    if model not in _placements or _placements[model][0] != whereabouts:
        with torch.no_grad(), evaluating(model):
            _placements[model] = whereabouts, _probe(model)
    return _placements[model][1]


def _probe(model: Model) -> Placement:
    """Offloaded parameters do not say where their layer computes, nor a config how its heads are divided."""
    past, ranks = new_cache(model), ranks_of(model)
    ids = torch.linspace(0, model.get_input_embeddings().weight.shape[0] - 1, 2 * _TRIAL_TOKENS + 2)[None, 1:-1].long()
    forward(model, ids[:, :_TRIAL_TOKENS], past)
    held = [read_layer(layer, index) for index, layer in enumerate(past.layers)]
    layers, devices = [], {}
    for index, (tensors, states) in enumerate(held):
        if states and ranks.size > 1:
            raise UnsupportedError("recurrent state under tensor parallelism is not supported; use a device map")
        first_head, total_heads = _heads(tensors, ranks)
        no_tokens = {name: tensor[0, :, :0] for name, tensor in tensors.items()}
        window = window_of(past.layers[index]) if tensors else None
        layers.append(
            Layer(no_tokens, {name: state[0] for name, state in states.items()}, first_head, total_heads, window)
        )
        if tensors or states:
            devices[index] = next(iter((tensors | states).values())).device
    if not any(layer.tensors for layer in layers):
        raise UnsupportedError(f"{type(model).__name__} keeps no keys and values")
    # Some versions leave out the last layers, if those share another's cache.
    layers += [Layer()] * (getattr(text_config(model), "num_hidden_layers", 0) - len(layers))
    if any(layer.states or not layer.tensors for layer in layers):
        _check_resumes(model, ids, held)
    return Placement(KVCache(layers).layout, devices, ranks)


def _heads(tensors: Tensors, ranks: Ranks) -> tuple[int, int]:
    """This rank's first head, and the total. Neighbouring ranks that computed the same values share their heads."""
    if not tensors:
        return 0, 0
    parts, heads = [part.float() for part in ranks.gather(tensors["key"])], tensors["key"].shape[1]
    alike = (count for count in range(1, ranks.size) if (parts[count] - parts[0]).norm() > 0.02 * parts[0].norm())
    copies = next(alike, ranks.size)
    return ranks.rank // copies * heads, ranks.size // copies * heads


def _check_resumes(model: Model, ids: torch.Tensor, held: list[tuple[Tensors, Tensors]]) -> None:
    """Some models keep state outside the cache, or start it afresh when given several tokens at once."""
    past = new_cache(model)
    for layer, (tensors, states) in zip(past.layers, held, strict=True):
        fill_layer(layer, tensors, states, _TRIAL_TOKENS)
    expected = forward(model, ids, new_cache(model), last=_TRIAL_TOKENS)
    resumed = forward(model, ids[:, _TRIAL_TOKENS:], past, last=_TRIAL_TOKENS)
    if (resumed - expected).norm() > (1e-3 if model.dtype == torch.float32 else 0.1) * expected.norm():
        raise UnsupportedError(
            f"in this version of Transformers, {type(model).__name__} gives other logits when it goes on from its "
            "own cache than when it reads the whole prompt, so its cache cannot be reused"
        )
