"""Tiny models that between them have every kind of cache."""

from functools import cache

from support.models import build

WINDOW = 24
_MIXED = {"sliding_window": WINDOW, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "first_k_dense_replace": 4,
}
_SHARED = _MIXED | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 258, "hidden_size_per_layer_input": 8}
_LINEAR = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}

FAMILIES = {
    "grouped": ("llama", {}),
    "multi-query": ("llama", {"num_key_value_heads": 1}),
    "full, no RoPE": ("gpt2", {"num_key_value_heads": None}),
    "partial RoPE": ("gpt_neox", {"rotary_pct": 0.25}),
    "interleaved RoPE": ("cohere", {}),
    "scaled RoPE": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **_LLAMA3}}),
    "normed keys": ("qwen3", {"head_dim": 16}),
    "sliding": ("mistral", {"sliding_window": WINDOW}),
    "mixed windows": ("gemma3_text", _MIXED),
    "windows with sinks": (
        "gpt_oss",
        _MIXED
        | {
            "num_local_experts": 2,
            "num_experts_per_tok": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
        },
    ),
    "chunked": (
        "llama4_text",
        {"attention_chunk_size": WINDOW, "head_dim": 16, "intermediate_size_mlp": 64, "moe_layers": []},
    ),
    "latent": ("deepseek_v3", _LATENT),
    "shared": ("gemma3n_text", _SHARED | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4}),
    "shared, unequal widths": ("gemma4_text", _SHARED | {"global_head_dim": 32}),
    "linear attention": ("qwen3_5_text", _LINEAR),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}),
    "state beside keys": ("falcon_h1", _MAMBA | {"head_dim": 16}),
}


@cache
def family(name):
    model_type, settings = FAMILIES[name]
    return build(model_type, **settings)
