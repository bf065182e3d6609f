"""The identity of a loaded model: its checkpoint, what has changed in memory since, and its active adapters."""

import hashlib
import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import constants

from kvcompress.connectors.transformers.adapters import Weights, split_adapters
from kvcompress.connectors.transformers.checkpoint import expert_openings, is_loaded_from
from kvcompress.connectors.transformers.forward import Model, text_config, unwrapped
from kvcompress.connectors.transformers.ranks import Ranks, ranks_of
from kvcompress.core.errors import FormatError, UnsupportedError
from kvcompress.core.identity import Sample, checkpoint_samples, model_digest, sample_of, sample_places
from kvcompress.core.layout import ModelId, checked_identity
from kvcompress.core.tensors import bytes_of

_given: weakref.WeakKeyDictionary[Model, str] = weakref.WeakKeyDictionary()
_first_seen: weakref.WeakKeyDictionary[Model, Mapping[str, weakref.ref[Any]]] = weakref.WeakKeyDictionary()
# By a weight's `id`: the version that was hashed, and its hash.
_hashes: dict[int, tuple[int, int]] = {}


def set_identity(model: Model, identity: str) -> None:
    """Replaces the computed identity. From then on, it is for the caller to change it when the weights change."""
    _given[model] = checked_identity(identity)


def identify(model: Model) -> ModelId:
    """Equal on every rank, and collective under tensor parallelism."""
    name, ranks = model.name_or_path or type(model).__name__, ranks_of(model)
    weights, adapters, settings = split_adapters(model)
    if model in _given:
        digest, edited = _given[model], {}
    else:
        digest, edited = _sampled_digest(model, weights, ranks), _edited(unwrapped(model), weights, ranks)
    if not edited and not adapters:
        return ModelId(name, digest)
    # Adapters are small, and are swapped in ways that torch does not count, so they are hashed every time.
    hashes = {key: _full_hash(weight) for key, weight in adapters.items()} | _remembered_hashes(edited, ranks)
    described = json.dumps([digest, hashes, settings], sort_keys=True, default=str)
    return ModelId(name, hashlib.sha256(described.encode()).hexdigest()[:32])


def _edited(model: Model, weights: Weights, ranks: Ranks) -> Weights:
    """The parameters that any rank has changed in place, which torch counts, or replaced since we first saw them.

    Buffers are left out: loading itself may write to them in place.
    """
    parameters = {key: w for key, w in weights.items() if isinstance(w, torch.nn.Parameter) and not w.is_meta}
    first = _first_seen.setdefault(model, {key: weakref.ref(weight) for key, weight in parameters.items()})
    ours = [bool(_version(w)) or (key in first and first[key]() is not w) for key, w in parameters.items()]
    flags = zip(*ranks.numbers(ours), strict=True)
    return {key: weight for (key, weight), on_ranks in zip(parameters.items(), flags, strict=True) if any(on_ranks)}


def _remembered_hashes(weights: Weights, ranks: Ranks) -> dict[str, int]:
    stale = ranks.numbers([_hashes.get(id(w), (-1,))[0] != _version(w) for w in weights.values()])
    for weight, on_ranks in zip(weights.values(), zip(*stale, strict=True), strict=True):
        if id(weight) not in _hashes:
            weakref.finalize(weight, _hashes.pop, id(weight), None)
        if any(on_ranks):
            _hashes[id(weight)] = _version(weight), _full_hash(weight)
    return {key: _hashes[id(weight)][1] for key, weight in weights.items()}


def _sampled_digest(model: Model, weights: Mapping[str, torch.Tensor], ranks: Ranks) -> str:
    """That of the checkpoint if the weights' samples are still its own, and otherwise that of the samples."""
    config = text_config(model).to_dict()
    present = {key: weight for key, weight in weights.items() if not weight.is_meta}
    loaded = _samples(present, ranks, _spread)
    openings = _samples({key: weight for key, weight in present.items() if weight.ndim == 3}, ranks, expert_openings)
    for folder in _checkpoint_folders(model.name_or_path):
        with suppress(FormatError):  # the model did not come from a damaged checkpoint
            stored = checkpoint_samples(folder)
            if stored and is_loaded_from(stored, loaded, openings, model.base_model_prefix):
                return model_digest(config, stored)
    if len(loaded) < len(weights):
        raise UnsupportedError(
            "some weights are offloaded and the rest match no checkpoint, so the model cannot be told from others; "
            "name it with set_identity or --model-id"
        )
    return model_digest(config, loaded)


def _spread(shape: torch.Size) -> torch.Tensor:
    return sample_places(shape.numel())


def _samples(
    weights: Mapping[str, torch.Tensor], ranks: Ranks, places: Callable[[torch.Size], torch.Tensor]
) -> dict[str, Sample]:
    """A weight that is divided among the ranks gives the samples that it would give whole."""
    divided = {
        key: _own_share(weight, ranks, places(weight.shape))
        for key, weight in weights.items()
        if _division(weight) is not None
    }
    samples = {
        key: sample_of(_local(weight), places(weight.shape)) for key, weight in weights.items() if key not in divided
    }
    if divided:
        summed = torch.stack(ranks.gather(torch.cat(list(divided.values())))).sum(0)
        for key, values in zip(divided, summed.split([len(share) for share in divided.values()]), strict=True):
            samples[key] = Sample(tuple(weights[key].shape), values.to(weights[key].dtype))
    return samples


def _own_share(weight: torch.Tensor, ranks: Ranks, places: torch.Tensor) -> torch.Tensor:
    """The samples that this rank holds as float32, with zeros for the others."""
    division, local = _division(weight), _local(weight).detach()
    where = list(torch.unravel_index(places, tuple(weight.shape)))
    # Each of the tensors that were fused along this axis is cut into a chunk for every rank.
    fused = int(getattr(division, "split_factor", 1))
    length = weight.shape[division.dim] // fused
    chunk = -(-length // ranks.size)
    part, place = where[division.dim] // length, where[division.dim] % length
    ours = place // chunk == ranks.rank
    where[division.dim] = part * (local.shape[division.dim] // fused) + place % chunk
    values = torch.zeros(len(ours))
    values[ours] = local[tuple(axis[ours].to(local.device) for axis in where)].float().cpu()
    return values


def _division(weight: torch.Tensor) -> Any:
    return next((placement for placement in getattr(weight, "placements", ()) if hasattr(placement, "dim")), None)


def _local(weight: torch.Tensor) -> torch.Tensor:
    local: torch.Tensor = getattr(weight, "_local_tensor", weight)
    return local


def _version(weight: torch.Tensor) -> int:
    return 0 if weight.is_inference() else int(weight._version)


def _full_hash(weight: torch.Tensor) -> int:
    """Of the whole weight, however it is divided among ranks."""
    values: Any = weight.detach()
    return xxhash.xxh3_64_intdigest(bytes_of(values.full_tensor() if hasattr(values, "full_tensor") else values))


def _checkpoint_folders(name: str) -> Iterator[Path]:
    if not name:
        return
    if Path(name).is_dir():
        yield Path(name)
    else:  # a loaded model does not say which revision it is
        yield from sorted(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*"))
