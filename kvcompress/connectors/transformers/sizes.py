"""The size of a model's cache, from its config alone."""

from typing import Any

from kvcompress.core.errors import UnsupportedError


def values_per_token(config: Any) -> int:
    """Over all layers that keep keys and values. A sliding window counts in full, as vLLM stores it; state does not."""
    text = config.get_text_config(decoder=True)
    try:
        kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
        own = kinds[: len(kinds) - (getattr(text, "num_kv_shared_layers", 0) or 0)]
        layers = sum((kind.endswith("attention") and kind != "linear_attention") or kind == "hybrid" for kind in own)
        if getattr(text, "kv_lora_rank", None):
            return int(layers * (text.kv_lora_rank + text.qk_rope_head_dim))
        heads = 1 if getattr(text, "multi_query", False) else text.num_attention_heads
        heads = text.num_kv_heads if getattr(text, "new_decoder_architecture", False) else heads  # larger Falcons
        width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return int(2 * layers * (getattr(text, "num_key_value_heads", None) or heads) * width)
    except (AttributeError, TypeError) as error:
        raise UnsupportedError(f"the config does not give its cache's size ({error}); give --bytes-per-token") from None
