"""Calls a model, whichever version of Transformers it is from, and knows which inputs it cannot take."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from transformers import Cache, DynamicCache

from kvcompress.core.cache import check_vocabulary
from kvcompress.core.errors import InputError, UnsupportedError

# A causal language model, or a wrapper that forwards to one. Transformers' own hints do not cover what both offer.
Model = Any
Tokenizer = Any


@cache
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def unwrapped(model: Model) -> Model:
    """The model inside a PEFT or `torch.compile` wrapper."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def cache_argument(model: Model) -> str:
    """Chosen by signature, since a `forward` that lacks the name ignores it silently."""
    for name in ("cache", "past_key_values"):
        if name in _parameters(type(unwrapped(model)).forward):
            return name
    raise UnsupportedError(f"{type(model).__name__} takes no KV cache")


def text_config(model: Model) -> Any:
    return model.config.get_text_config(decoder=True)


def new_cache(model: Model) -> DynamicCache:
    if model.config.is_encoder_decoder:
        raise UnsupportedError("encoder-decoder models are not supported: their cache depends on the encoder's input")
    config = text_config(model)
    if getattr(config, "is_causal", True) is False or getattr(config, "use_bidirectional_attention", None) in (
        True,
        "all",
    ):
        raise UnsupportedError("the model attends to later tokens too, so a prefix's cache depends on what follows it")
    if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
        raise UnsupportedError(f"{type(model).__name__} has a cache class of its own, whose contents are unknown to us")
    return DynamicCache(config=model.config)


def forward(model: Model, ids: torch.Tensor, past: Cache, last: int = 1, **inputs: torch.Tensor) -> torch.Tensor:
    """Adds `[batch, tokens]` ids to `past`, and returns the float32 `[batch, last, vocabulary]` logits."""
    arguments: dict[str, Any] = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    arguments[cache_argument(model)] = past
    if "logits_to_keep" in _parameters(type(unwrapped(model)).forward):
        arguments["logits_to_keep"] = last
    logits: torch.Tensor = model(input_ids=ids.to(model.device), use_cache=True, return_dict=True, **arguments).logits
    return logits[:, -last:].float()


def forget_last_image(model: Model) -> dict[Any, torch.Tensor]:
    """Multimodal models keep a shift of positions from their last prompt, and apply it on top of any cache.

    Returns the shifts, by their module.
    """
    shifts = {module: shift for module in model.modules() if (shift := vars(module).get("rope_deltas")) is not None}
    for module in shifts:
        module.rope_deltas = None
    return shifts


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Readies the model for a text of ours: dropout is off, until each module's mode is put back afterwards."""
    forget_last_image(model)
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def context_length(model: Model) -> int | None:
    """How many positions the model was made for and computes alike whatever follows them, if its config says."""
    config = text_config(model)
    for rope in _rope_settings(config):
        if rope.get("rope_type") == "longrope":
            return int(rope.get("original_max_position_embeddings") or config.max_position_embeddings)
    length: int | None = getattr(config, "max_position_embeddings", None)
    return length


def check_prompt(model: Model, ids: torch.Tensor, new_tokens: int = 0) -> None:
    """Raises, in place of an index error deep in the model, if it cannot take `[tokens]` ids and so many more."""
    check_vocabulary(ids, model.get_input_embeddings().weight.shape[0])
    length, ropes = context_length(model), _rope_settings(text_config(model))
    if length is None:
        return
    if not ropes and len(ids) + new_tokens > length:
        more = f" and {new_tokens} new ones" if new_tokens else ""
        raise InputError(f"the prompt's {len(ids)} tokens{more} do not fit the model's {length} positions")
    if not is_reusable(model, len(ids)):
        raise UnsupportedError(
            f"the prompt has {len(ids)} tokens, and past {length} this model's dynamic RoPE makes a prefix's keys "
            "depend on the total length, so a cache cannot be reused"
        )


def is_reusable(model: Model, tokens: int) -> bool:
    return tokens <= (context_length(model) or tokens) or not has_dynamic_rope(text_config(model))


def has_dynamic_rope(config: Any) -> bool:
    """Whether its frequencies depend on the sequence's length."""
    kinds = [str(rope.get("rope_type")) for rope in _rope_settings(config)]
    return any(kind == "longrope" or "dynamic" in kind for kind in kinds)


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """One for the model, or one for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [value for value in settings.values() if isinstance(value, dict)] or ([settings] if settings else [])
