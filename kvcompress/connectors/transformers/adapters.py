"""Tells a PEFT model's adapters from its base, without importing PEFT."""

import re
from typing import Any

import torch

from kvcompress.connectors.transformers.forward import Model, unwrapped
from kvcompress.core.errors import UnsupportedError

Weights = dict[str, torch.Tensor]

_WRAPPING = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


def split_adapters(model: Model) -> tuple[Weights, Weights, list[Any]]:
    """The base's weights under their checkpoint names, the active adapters' weights, and those adapters' settings.

    Names of adapters are left out, so an adapter is the same under any. With none active, a model is its base.
    """
    weights = _weights_of(unwrapped(model))
    configs = getattr(model, "peft_config", None)
    if not configs:
        return weights, {}, []
    if any(
        config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) for config in configs.values()
    ):
        raise UnsupportedError("adapters that add virtual tokens or switch on amid a prompt are not supported")

    adapters: Weights = {}
    settings = []
    for path, module in unwrapped(model).named_modules():
        if not (hasattr(module, "adapter_layer_names") and hasattr(module, "disable_adapters")):
            continue
        active = [] if module.disable_adapters else list(module.active_adapters)
        for key, weight in module.named_parameters():
            parts = key.split(".")
            if owner := next((part for part in parts if part in configs), None):
                weights.pop(f"{path}.{key}", None)
                if owner in active:
                    adapters[f"{path}.{key.replace(owner, str(active.index(owner)))}"] = weight
        for name in active:
            values = [getattr(module, option, None) for option in module.other_param_names]
            found = [value[name] for value in values if isinstance(value, dict) and name in value]
            settings.append([path, type(module).__name__, [value for value in found if isinstance(value, int | float)]])
    return {_WRAPPING.sub("", key): weight for key, weight in weights.items()}, adapters, settings if adapters else []


def _weights_of(model: Model) -> Weights:
    """Tied weights once. Quantised ones are often buffers, or tuples that their module unpacks."""
    named = model.state_dict(keep_vars=True).items()
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, value in named:
        for key, part in (
            ((f"{name}.{n}", p) for n, p in enumerate(value)) if isinstance(value, tuple) else [(name, value)]
        ):
            if isinstance(part, torch.Tensor):
                found.setdefault(id(part), (key, part.dequantize() if part.is_quantized else part))
    return dict(found.values())
