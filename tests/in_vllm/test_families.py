"""Every type of model that the engines exchange caches of, and some that they do not."""

import pytest
from support import engines, models
from support.engines import greedy

import kvcompress as kvc
from kvcompress.connectors.vllm.identity import EXCHANGEABLE

IDS = models.random_ids(600)
WINDOW = 48
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_FULL_HEADS = {"num_key_value_heads": 4}
# vLLM's CPU kernel has only DeepSeek's own widths.
_LATENT = _FULL_HEADS | {
    "kv_lora_rank": 512,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 4,
}
# vLLM's CPU kernel for RoPE misreads the strided tensors of latent attention, with or without a connector.
_PLAIN_ROPE = {"compilation_config": {"custom_ops": ["none"]}}
SETTINGS = {
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "gemma2": _MIXED,
    "gemma3_text": _MIXED,
    "gpt2": _FULL_HEADS,
    "gpt_neox": _FULL_HEADS | {"rotary_pct": 0.25},
    "gpt_oss": _MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 128},
    "llama4_text": {"attention_chunk_size": 64, "intermediate_size_mlp": 64, "interleave_moe_layer_step": 8},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 64},
    "olmo3": _MIXED,
    "opt": _FULL_HEADS | {"ffn_dim": 96, "word_embed_proj_dim": 128, "init_std": 0.15},
    "phi": _FULL_HEADS,
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": _EXPERTS,
}


def saved(folder, model_type, **settings):
    models.build(model_type, **engines.WIDE | SETTINGS.get(model_type, {}) | settings).save_pretrained(folder)
    models.byte_tokenizer().save_pretrained(folder)
    return models.load(folder)


@pytest.mark.parametrize("model_type", sorted(EXCHANGEABLE))
def test_each_engine_goes_on_from_the_others_cache(model_type, tmp_path):
    model, url = saved(tmp_path / "model", model_type), tmp_path / "store"
    ours, expected = kvc.extract(model, IDS), greedy(model, IDS, 4)
    with engines.engine(tmp_path / "model", url, _PLAIN_ROPE) as vllm, kvc.Store(url) as store:
        assert vllm.run(IDS, tokens=4, salt="vllm") == expected
        theirs = store.get(kvc.namespace(model, salt="vllm"), IDS)
        assert theirs.tokens == 600
        for found, wanted in zip(theirs.parts(), ours.parts(), strict=True):
            assert (found[:, -WINDOW:] - wanted[:, -WINDOW:]).norm() < 0.01 * wanted[:, -WINDOW:].norm()

        store.put(ours)
        store.flush()
        assert (vllm.run(IDS, tokens=4), vllm.loaded) == (expected, 599)
        assert (vllm.run(IDS, tokens=4, salt="vllm"), vllm.loaded) == (expected, 599)


@pytest.mark.parametrize("keeps_all_blocks", [False, True])
def test_windows_with_chunked_prefill_and_vllms_own_cache(tmp_path, keeps_all_blocks):
    model, url = saved(tmp_path / "model", "gemma3_text"), tmp_path / "store"
    arguments = {"max_num_batched_tokens": 100, "max_num_seqs": 4, "disable_hybrid_kv_cache_manager": keeps_all_blocks}
    with engines.engine(tmp_path / "model", url, arguments) as vllm:
        for length in (WINDOW - 1, WINDOW, WINDOW + 1, 300, 600):
            vllm.run(IDS[:length])
            assert (vllm.run(IDS[:length]), vllm.loaded) == (greedy(model, IDS[:length]), length - 1)
        assert not vllm.worker.store.stats().failed_writes

        # A shorter prompt may find the loaded blocks in vLLM's own cache, so none may have been left unwritten.
        other = models.random_ids(600, 1)
        with kvc.Store(url) as store:
            store.put(kvc.extract(model, other))
        assert (vllm.run(other), vllm.loaded) == (greedy(model, other), 0 if keeps_all_blocks else 599)
        assert vllm.run(other[:200], fresh=False) == greedy(model, other[:200])


def test_a_latent_cache_serves_a_longer_prompt_through_the_transform(tmp_path, tokenizer, home):
    model = saved(tmp_path / "model", "deepseek_v3")
    kvc.calibrate(model, tokenizer, samples=4, sample_tokens=96, group_layers=1)
    with engines.engine(tmp_path / "model", tmp_path / "store", _PLAIN_ROPE, codec="transform:step=0.00002") as vllm:
        vllm.run(IDS[:300])
        assert (vllm.run(IDS), vllm.loaded) == (greedy(model, IDS), 300)


def test_an_unchecked_type_is_kept_apart_unless_the_user_vouches_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr("kvcompress.connectors.vllm.identity.EXCHANGEABLE", ())
    model = saved(tmp_path / "model", "llama", head_dim=80, hidden_size=320)  # this width takes another CPU kernel
    with kvc.Store(tmp_path / "store") as store:
        store.put(kvc.extract(model, IDS))
    for exchange, loads in [(None, [0, 599]), (True, [599])]:
        with engines.engine(tmp_path / "model", tmp_path / "store", exchange=exchange) as vllm:
            for loaded in loads:
                assert (vllm.run(IDS), vllm.loaded) == (greedy(model, IDS), loaded)


def test_a_type_is_kept_apart_on_a_backend_that_was_not_compared(tmp_path):
    # That backend alters Transformers' class for the rest of the process, so no later test may use this type.
    model = saved(tmp_path / "model", "granite")
    expected = greedy(model, IDS)
    with kvc.Store(tmp_path / "store") as store:
        store.put(kvc.extract(model, IDS))
    with engines.engine(tmp_path / "model", tmp_path / "store", {"model_impl": "transformers"}) as vllm:
        for loaded in (0, 599):
            assert (vllm.run(IDS), vllm.loaded) == (expected, loaded)
