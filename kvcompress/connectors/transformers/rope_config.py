"""The rotations that a model's config could mean. It gives their frequencies, but not how channels are paired."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvcompress.core.layout import Rope


def ropes_in(config: Any) -> list[Rope]:
    """Empty if the config names no RoPE that Transformers knows."""
    text = config.get_text_config(decoder=True)
    settings = getattr(text, "rope_parameters", None) or {}
    by_type = {kind: found for kind, found in settings.items() if isinstance(found, dict)} or {None: settings}
    frequencies = (_frequencies(text, layer_type, found) for layer_type, found in by_type.items() if found)
    return [Rope(interleaved, 0, found) for found in frequencies if found for interleaved in (False, True)]


def _frequencies(config: Any, layer_type: str | None, settings: dict[str, Any]) -> tuple[float, ...]:
    kind = settings.get("rope_type", "default")
    if kind in ROPE_INIT_FUNCTIONS:
        return tuple(ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)[0].tolist())
    if kind != "default" or "rope_theta" not in settings:
        return ()
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = int(width * settings.get("partial_rotary_factor", 1))
    return tuple((settings["rope_theta"] ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)).tolist())
