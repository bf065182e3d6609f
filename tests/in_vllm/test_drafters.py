"""Speculative decoding. Each hit is in a new engine, and its tokens are those of one with no connector."""

import pytest
from support import engines, models, vllm_models
from support.engines import greedy

IDS = models.random_ids(600)
_MTP = {"num_nextn_predict_layers": 1, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def drafted(vllm, ids, **options):
    """The reply, and the numbers of tokens that were drafted and accepted."""
    counts = []
    original = vllm.scheduler.make_spec_decoding_stats

    def noted(stats, num_draft_tokens, num_accepted_tokens, *more, **named):
        counts.append((num_draft_tokens, num_accepted_tokens))
        return original(stats, num_draft_tokens, num_accepted_tokens, *more, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vllm.scheduler, "make_spec_decoding_stats", noted)
        reply = vllm.run(ids, tokens=24, **options)
    # vLLM pads a first step of one token, as after a hit, with drafts that are no drafter's.
    return reply, [sum(column) for column in zip(*counts[vllm.computed == 1 :], strict=True)]


@pytest.mark.parametrize("method", ["ngram", "eagle", "draft_model", "mtp"])
def test_a_restarted_engine_hits(method, wide_folder, wide, tmp_path):
    folder, options, speculative = wide_folder, {}, {"method": method, "num_speculative_tokens": 2}
    arguments = {"speculative_config": speculative}
    if method == "ngram":
        speculative |= {"prompt_lookup_max": 3, "prompt_lookup_min": 1}
    elif method == "mtp":
        folder, options = vllm_models.save(tmp_path / "model", "glm4_moe", **_MTP), {"model_id": "random weights"}
        arguments["load_format"] = "dummy"
    else:
        speculative["model"] = str(vllm_models.save_eagle_head(tmp_path / "head") if method == "eagle" else folder)

    if method == "mtp":
        with engines.engine(folder, None, {"load_format": "dummy"}) as vllm:
            expected = vllm.run(IDS, tokens=24)
    else:
        expected = greedy(wide, IDS, 24)
    with engines.engine(folder, tmp_path / "store", arguments, **options) as vllm:
        reply, after_prefill = drafted(vllm, IDS)
        assert (reply, vllm.loaded) == (expected, 0)
    with engines.engine(folder, tmp_path / "store", arguments, **options) as vllm:
        reply, after_hit = drafted(vllm, IDS)
        assert (reply, vllm.loaded, after_hit) == (expected, 599, after_prefill)
        assert after_hit[0] and len(vllm.worker.sections) == 1 + (method != "ngram")
        assert method == "ngram" or vllm.worker.stores[1].stats().hit_tokens == 599
        vllm.assert_nothing_left()
    assert method != "draft_model" or after_hit[1] > 0.9 * after_hit[0]


def test_a_draft_entry_is_keyed_by_the_token_after_it_and_by_its_drafter(wide_folder, wide, tmp_path):
    branch = IDS.clone()
    branch[512] += 1
    head = vllm_models.save_eagle_head(tmp_path / "head")
    eagle = {"speculative_config": {"method": "eagle", "model": str(head), "num_speculative_tokens": 2}}
    with engines.engine(wide_folder, tmp_path / "store", eagle) as vllm:
        vllm.run(IDS)
        assert (vllm.run(branch), vllm.loaded) == (greedy(wide, branch), 480)
    own = {"speculative_config": {"method": "draft_model", "model": str(wide_folder), "num_speculative_tokens": 2}}
    with engines.engine(wide_folder, tmp_path / "store", own) as vllm:
        assert (vllm.run(IDS), vllm.loaded) == (greedy(wide, IDS), 0)
