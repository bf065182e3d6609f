"""The model, its prompt, the cache to store and the profile: real ones, or stand-ins made from a config."""

from typing import NamedTuple

import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM, Cache

from kvcompress.codecs.transform.groups import plan_groups
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_home import load_profile
from kvcompress.connectors.transformers.caches import keeping_cache, read_layers
from kvcompress.connectors.transformers.calibration.run import ensure_profile, profile_budget
from kvcompress.connectors.transformers.calibration.texts import read_corpus
from kvcompress.connectors.transformers.forward import Model, Tokenizer, context_length, forward
from kvcompress.connectors.transformers.loading import choose_dtypes, load_config, load_model
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.connectors.transformers.prompts import encode_prompt
from kvcompress.connectors.transformers.rope_probe import probe_ropes
from kvcompress.core.cache import KVCache
from kvcompress.core.dtypes import dtype_name
from kvcompress.core.errors import ModelError, UnsupportedError, UsageError
from kvcompress.core.layout import Layout
from kvcompress.core.limits import POSITIONS
from kvcompress.eval.bench.synthetic import synthetic_cache, synthetic_profile


class Workload(NamedTuple):
    """Shorter lengths take the beginnings of `token_ids` and `cache`."""

    model: Model
    token_ids: torch.Tensor
    cache: KVCache
    profile: Profile | None


@torch.no_grad()
def prefill(model: Model, token_ids: torch.Tensor) -> Cache:
    """In one pass, which is the quickest way, and with the logits of the last position only."""
    past = keeping_cache(model)
    forward(model, token_ids[None], past)
    return past


def real_workload(options: ModelOptions, tokens: int, needs_profile: bool, given_profile: str | None) -> Workload:
    profile = load_profile(given_profile) if needs_profile and given_profile else None
    model, tokenizer, cache_dtype = load_model(options)
    _check_model(model, tokens)
    if needs_profile:
        profile = ensure_profile(model, tokenizer, profile)
    token_ids = _corpus_ids(tokenizer, tokens)
    cache = KVCache(read_layers(model, prefill(model, token_ids)))
    return Workload(model, token_ids, cache.to_dtype(cache_dtype), profile)


def random_workload(options: ModelOptions, tokens: int) -> Workload:
    """Random weights take as long as trained ones, but their cache is noise. So a synthetic one is stored."""
    dtype, cache_dtype = choose_dtypes(options)
    model = _random_model(options, dtype)
    _check_model(model, tokens)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    token_ids = torch.randint(vocabulary, (tokens,), generator=torch.Generator().manual_seed(0))
    layout = _filled(placement_of(model).shape, tokens, cache_dtype)
    groups = plan_groups(layout, profile_budget(model))
    profile = synthetic_profile(layout, groups, probe_ropes(model), model.device)
    return Workload(model, token_ids, synthetic_cache(profile, layout, model.device), profile)


def _random_model(options: ModelOptions, dtype: torch.dtype) -> Model:
    config = load_config(options)
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    try:
        with torch.device(options.device or accelerator or "cpu"):  # so that the weights are never on the host
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=options.trust_remote_code)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"cannot build the model {options.model}: {str(error).splitlines()[0]}") from error
    return model.eval()


def _check_model(model: Model, tokens: int) -> None:
    length = context_length(model) or POSITIONS
    if tokens > length:
        raise UsageError(f"{tokens:,} tokens do not fit the model's {length:,} positions; give fewer with --tokens")
    if placement_of(model).has_state:
        raise UnsupportedError("the model has recurrent state, which paged blocks cannot hold")


def _corpus_ids(tokenizer: Tokenizer, tokens: int) -> torch.Tensor:
    """The corpus repeats if it is too short. No codec gains by that, since chunks are coded alone."""
    ids = torch.tensor(encode_prompt(tokenizer, "\n\n".join(entry.text for entry in read_corpus())))
    return ids[torch.arange(tokens) % len(ids)]


def _filled(shape: Layout, tokens: int, dtype: torch.dtype) -> Layout:
    layers = dict(shape.layers)
    for index, layer in shape.layers.items():
        if layer.tensors:
            tensors = tuple(replace(tensor, dtype=dtype_name(dtype)) for tensor in layer.tensors)
            layers[index] = replace(layer, tokens=tokens, tensors=tensors)
    return replace(shape, end=tokens, layers=layers)
