"""Cache objects as any version of Transformers fills them. Run under an older one, it adds its files to a folder."""

import inspect
import sys
import zlib

import torch
import transformers

IDS = torch.arange(2, 14)
_SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 1}
_LINEAR = {f"linear_{name}": 2 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 8, "query_pre_attn_scalar": 8, "attn_logit_softcapping": None},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": _LINEAR | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]},
}
KINDS = ["llama-dynamic", "llama-static", "gemma2-dynamic", "gemma2-static", "lfm2-own", "qwen3_next-own"]


def build(model_type):
    """Its weights follow from their names, so that every version makes the same."""
    config = transformers.AutoConfig.for_model(model_type, **_SMALL | MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(0, 0.3, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return model


def filled(kind):
    model_type, form = kind.split("-")
    model, past = build(model_type), None
    if form == "static" and transformers.__version__ < "4.5":
        static = transformers.HybridCache if model_type == "gemma2" else transformers.StaticCache
        past = static(model.config, batch_size=1, max_cache_len=20)
    elif form == "static":
        past = transformers.StaticCache(config=model.config, max_cache_len=20)
    elif model_type == "llama":
        past = transformers.DynamicCache()
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(IDS[None], use_cache=True, cache_position=torch.arange(len(IDS)), **{name: past})[name]


if __name__ == "__main__":
    for kind in sys.argv[2:]:
        torch.save(filled(kind), f"{sys.argv[1]}/{kind}-{transformers.__version__}.pt")
