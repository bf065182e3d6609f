"""An engine for each way of setting the connector up."""

import gc
import logging
import shutil
import threading

import pytest
import torch
from support import engines, models
from support.engines import FINE, greedy
from support.stores import contents

import kvcompress as kvc
from kvcompress.storage.keys import key_facts
from kvcompress.storage.registry import open_url
from kvcompress.storage.tiers.disk import DiskTier

IDS = models.random_ids(600)


def representations(url):
    """Whether each entry is derived, by its end."""
    return {key_facts(key).end: key_facts(key).representation.endswith("-derived") for key in contents(url)}


def test_what_is_computed_on_lossy_blocks_is_derived_even_with_no_load(wide_folder, wide, wide_profile, tmp_path):
    url = str(tmp_path)
    with engines.engine(wide_folder, url, {"num_gpu_blocks_override": 34}, codec=FINE, profile=wide_profile) as vllm:
        vllm.run(IDS[:300])
        assert representations(url) == {256: False, 300: False}
        assert (vllm.run(IDS[:300], wishes={"save": False}), vllm.loaded) == (greedy(wide, IDS[:300]), 299)

        # It shares nine blocks with the last request, and only the first entry with the store.
        branch = torch.cat([IDS[:290], models.random_ids(250, 1)])
        assert (vllm.run(branch, fresh=False), vllm.loaded, vllm.computed) == (greedy(wide, branch), 0, 540 - 288)
        assert representations(url) == {256: False, 300: False, 512: True, 540: True}
        assert kvc.Store(url).lookup(kvc.namespace(wide), branch) == 0

        # The same blocks, now with exact values.
        other = models.random_ids(1000, 2)
        vllm.run(other[:990], wishes={"save": False})
        vllm.run(other, fresh=False)
        assert (vllm.computed, representations(url)[1000]) == (40, False)


def test_a_profile_comes_from_the_store_and_is_never_made(wide_folder, wide, wide_profile, home, server):
    with pytest.raises(kvc.ProfileError, match=f"kvcompress calibrate --model {wide_folder}"):  # noqa: SIM117
        with engines.engine(wide_folder, server.url, codec=FINE):
            pass
    with kvc.Store(server.url, FINE, profile=wide_profile) as store:
        store.put(kvc.extract(wide, IDS))
    with engines.engine(wide_folder, server.url, codec=FINE) as vllm:
        assert (vllm.run(IDS), vllm.loaded) == (greedy(wide, IDS), 599)


def test_unsalted_requests_can_be_kept_out_and_a_failing_policy_is_named(wide_folder, tmp_path, caplog):
    logging.getLogger("vllm").addHandler(caplog.handler)
    with engines.engine(wide_folder, tmp_path, transfer={"kv_load_failure_policy": "fail"}, require_salt=True) as vllm:
        vllm.run(IDS)
        assert not contents(tmp_path)
        vllm.run(IDS, salt="ada")
        vllm.run(IDS, salt="ada")
        assert vllm.loaded == 599
    logging.getLogger("vllm").removeHandler(caplog.handler)
    assert '"kv_load_failure_policy": "recompute"' in caplog.text


def test_a_consumer_reads_another_dtype_and_saves_nothing(wide_folder, wide, tmp_path):
    rounded = kvc.extract(wide, IDS[:300], dtype=torch.bfloat16)
    with kvc.Store(tmp_path) as store:
        store.put(rounded)
    expected = kvc.generate(wide, IDS, rounded, max_new_tokens=8, do_sample=False, eos_token_id=None)[0, 600:].tolist()
    with engines.engine(wide_folder, tmp_path, transfer={"kv_role": "kv_consumer"}, cache_dtype="bfloat16") as vllm:
        assert (vllm.run(IDS), vllm.loaded) == (expected, 300)
    assert max(representations(tmp_path)) == 300


def test_adapters_are_known_by_their_weights(wide_folder, tmp_path):
    import peft
    from vllm.lora.request import LoRARequest

    def adapter(name, seed):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=8, lora_alpha=64, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(models.load(wide_folder), config).save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    first, second = LoRARequest("ada", 1, adapter("first", 1)), LoRARequest("ada", 2, adapter("second", 2))
    renamed = LoRARequest("bob", 3, str(shutil.copytree(first.lora_path, tmp_path / "copy")))
    with engines.engine(wide_folder, tmp_path / "store", {"enable_lora": True, "dtype": "float16"}) as vllm:
        replies = []
        for options in ({}, {"salt": "ada"}, {"lora": first}, {"lora": second}):
            replies.append(vllm.run(IDS, tokens=3, **options))
            assert vllm.loaded == 0
        assert replies[0] != replies[2] != replies[3]
        assert (vllm.run(IDS, tokens=3, lora=renamed), vllm.loaded) == (replies[2], 599)

        before = contents(tmp_path / "store")
        adapter("first", 3)  # the workers still have the old weights under its id
        vllm.run(models.random_ids(300, 5), lora=first)
        vllm.run(models.random_ids(300, 6), lora=LoRARequest("ada", 4, first.lora_path))  # and its blocks, by name
        assert contents(tmp_path / "store") == before


@pytest.mark.parametrize(
    ("arguments", "options", "reason"),
    [
        ({"load_format": "dummy"}, {}, '"model_id"'),
        ({}, {"kv_connector_extra_config": {"store": "memory://"}}, "unknown field `store`"),
        ({}, {"kv_connector_extra_config": {"stores": ["memory://"], "codec": "zip"}}, "unknown codec 'zip'"),
    ],
)
def test_start_up_stops_with_the_reason(wide_folder, arguments, options, reason):
    with pytest.raises(kvc.KVCompressError, match=reason), engines.engine(wide_folder, "memory://", arguments, options):
        pass


def test_an_unknown_backend_stops_start_up_with_its_name(wide_folder, monkeypatch):
    from kvcompress.connectors.vllm import pages

    monkeypatch.delitem(pages._LAYOUTS, "CPU_ATTN (vec)")
    with pytest.raises(kvc.UnsupportedError, match="backend CPU_ATTN"), engines.engine(wide_folder, "memory://"):
        pass


def test_a_layout_of_the_right_shape_and_other_contents_stops_start_up(wide_folder, monkeypatch):
    from kvcompress.connectors.vllm import pages

    monkeypatch.setitem(pages._LAYOUTS, "CPU_ATTN (vec)", "gpu")
    with pytest.raises(kvc.UnsupportedError, match="not write the gpu"), engines.engine(wide_folder, "memory://"):
        pass


def test_other_weights_or_settings_under_one_name_miss(wide_folder, tmp_path):
    folder = shutil.copytree(wide_folder, tmp_path / "model")
    for arguments, seed, loaded in [
        ({}, 0, 0),
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, 0, 0),
        ({}, 1, 0),
        ({}, 0, 599),
    ]:
        models.save_tiny_llama(folder, seed, **engines.WIDE)
        with engines.engine(folder, tmp_path / "store", arguments) as vllm:
            vllm.run(IDS)
            assert vllm.loaded == loaded


def test_a_prompt_far_larger_than_the_queue_is_saved_whole_after_its_reply(wide_folder, wide, tmp_path, monkeypatch):
    ids, opened, put = models.random_ids(2000), threading.Event(), DiskTier.put
    monkeypatch.setattr(DiskTier, "put", lambda *arguments: opened.wait(60) and put(*arguments))
    arguments = {"max_model_len": 2048, "max_num_batched_tokens": 512}
    with engines.engine(wide_folder, tmp_path, arguments, queue_size="600kB") as vllm:
        vllm.llm.generate({"prompt_token_ids": ids.tolist()}, vllm.sampling(1), use_tqdm=False)
        assert vllm.connector._backlog.size < 512 and not contents(tmp_path)
        opened.set()
        vllm.settle()
        vllm.assert_nothing_left()
        assert (vllm.run(ids), vllm.loaded) == (greedy(wide, ids), 1999)
        assert vllm.worker.store.stats().dropped_writes == 0


@pytest.mark.parametrize("by_stop_string", [False, True])
def test_a_save_after_the_reply_holds_no_rejected_draft(wide_folder, wide, tmp_path, monkeypatch, by_stop_string):
    ids, opened, put = models.random_ids(900).tolist(), threading.Event(), DiskTier.put
    monkeypatch.setattr(DiskTier, "put", lambda *arguments: opened.wait(60) and put(*arguments))
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1}
    with engines.engine(wide_folder, tmp_path, {"speculative_config": ngram}, queue_size="600kB") as vllm:
        stop = vllm.run_all([ids], wishes={"save": False})[0].outputs[0].text[:1] if by_stop_string else None
        assert vllm.llm.reset_prefix_cache()
        (result,) = vllm.llm.generate({"prompt_token_ids": ids}, vllm.sampling(4, stop=stop), use_tqdm=False)
        assert result.outputs[0].finish_reason == ("stop" if by_stop_string else "length") and vllm.connector.tracked
        opened.set()
        vllm.settle()
        vllm.assert_nothing_left()
    turn = ids + list(result.outputs[0].token_ids)
    assert 900 <= kvc.Store(tmp_path).lookup(kvc.namespace(wide), turn) < len(turn)


def test_a_store_that_is_required_must_answer(wide_folder, own_server):
    own_server.client().config_set("requirepass", "right")
    url = own_server.url.replace("//", "//:wrong@")
    with pytest.raises(kvc.StoreError, match="WRONGPASS"), engines.engine(wide_folder, url, require_store=True):
        pass


def test_events_say_what_each_kind_of_tier_gains_and_loses(wide_folder, tmp_path):
    from vllm.config import KVEventsConfig

    arguments = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}
    with engines.engine(wide_folder, ["memory://?size=1500kB", tmp_path], arguments, codec="none") as vllm:
        events = []
        vllm.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)

        def blocks(medium):
            held = {}
            for event in (event for event in events if getattr(event, "medium", None) == medium):
                for number, block in enumerate(event.block_hashes):
                    if type(event).__name__ == "BlockStored":
                        held[block] = event.token_ids[number * event.block_size :][: event.block_size]
                    else:
                        del held[block]
            return held

        vllm.run(IDS)
        first = blocks("GPU")
        ours = {block: ids for block, ids in first.items() if ids in [run.tolist() for run in IDS.split(engines.BLOCK)]}
        assert blocks("CPU") == blocks("STORAGE") == ours and len(ours) == 600 // engines.BLOCK
        vllm.run(models.random_ids(700, 1), fresh=False)
        assert not blocks("CPU").keys() & ours.keys() and blocks("STORAGE").keys() > ours.keys()
        open_url(tmp_path).tier.delete(list(contents(tmp_path)))  # as another server's eviction
        vllm.run(models.random_ids(100, 2), fresh=False)
        assert len(blocks("STORAGE")) == 3


def test_an_engine_that_keeps_blocks_of_earlier_weights_shares_with_none():
    from kvcompress.connectors.vllm.eras import Eras

    def era(change, keeps_blocks):
        (eras := Eras(1)).reset(keeps_blocks)
        return eras.report(0, 1, change)

    assert era("", True) == "" and era("new", False) == era("new", False) != era("new", True) != era("new", True)


def sleep(vllm, change=lambda model: None):
    """A request is queued meanwhile."""
    vllm.llm.sleep(level=0)
    assert vllm.llm.reset_prefix_cache(reset_connector=True)  # as the other levels do, which need a GPU
    vllm.llm.apply_model(change)
    vllm.llm.llm_engine.add_request("queued", {"prompt_token_ids": [5, 6]}, vllm.sampling(1))
    vllm.llm.wake_up(["scheduling"])
    while vllm.llm.llm_engine.has_unfinished_requests():
        vllm.llm.llm_engine.step()


def test_a_sleep_keeps_the_cache_unless_the_weights_change(wide_folder, wide, tmp_path):
    def flip(model):
        row = model.model.layers[1].mlp.down_proj.weight.data[3]
        row[[5, 6]] = row[[6, 5]]

    with engines.engine(wide_folder, tmp_path) as vllm:
        from kvcompress.connectors.vllm.eras import Weights

        gc.freeze()  # on a GPU, vLLM has done so before it makes the connector
        vllm.worker._weights = Weights(vllm.worker._weights._layers)
        gc.unfreeze()
        vllm.run(IDS)
        sleep(vllm)
        assert (vllm.run(IDS), vllm.loaded, vllm.counts["resets:kept"]) == (greedy(wide, IDS), 599, 1)
        sleep(vllm, flip)
        vllm.run(IDS[:400])
        assert (vllm.loaded, vllm.counts["resets:apart"]) == (0, 1)
        vllm.run(IDS)
        assert vllm.loaded == 400
        sleep(vllm, flip)
        assert (vllm.run(IDS[:400]), vllm.loaded, vllm.counts["resets:kept"]) == (greedy(wide, IDS[:400]), 384, 2)


@pytest.mark.parametrize(("keep", "loaded"), [(False, 0), (True, 599)])
def test_weights_that_cannot_be_read_count_as_changed_unless_the_user_knows(
    wide_folder, tmp_path, monkeypatch, keep, loaded
):
    engines.prepare_for_many_engines()
    monkeypatch.setattr(engines.cpu_kernels(), "_supports_onednn", True)  # which takes the weights out of parameters
    with engines.engine(wide_folder, tmp_path, keep_after_reset=keep) as vllm:
        vllm.run(IDS)
        sleep(vllm)
        vllm.run(IDS)
        assert (vllm.loaded, vllm.counts["resets:kept"], vllm.counts["resets:apart"]) == (loaded, keep, not keep)


def test_a_scheduler_that_runs_ahead_of_its_tokens_saves_only_known_ones(wide_folder, wide, tmp_path, monkeypatch):
    import vllm.v1.worker.cpu.shm  # noqa: F401  # its stand-ins for CUDA's streams and events
    from vllm.platforms.cpu import CpuPlatform

    def keep_it_on(config, check=CpuPlatform.check_and_update_config):
        check(config)
        config.scheduler_config.async_scheduling = True

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_it_on))
    with engines.engine(wide_folder, tmp_path, {"async_scheduling": True}) as engine:
        assert type(engine.scheduler).__name__ == "AsyncScheduler"
        whole = IDS[:500].tolist() + engine.run(IDS[:500], tokens=20)
        assert (whole[500:], engine.loaded) == (greedy(wide, IDS[:500], 20), 0)
        assert (engine.run(whole), engine.loaded) == (greedy(wide, whole), 512)
        engine.assert_nothing_left()


def test_quantisation_schemes_and_mistrals_own_files_enter_the_identity(wide_folder, tmp_path):
    from vllm.config import LoadConfig, ModelConfig

    from kvcompress.connectors.vllm.identity import identify
    from kvcompress.connectors.vllm.settings import Settings

    def identity(folder, **scheme):
        config = ModelConfig(str(folder), dtype="float32")
        config.hf_config.quantization_config = scheme or None
        model, variant = identify(config, LoadConfig(), Settings("memory://"))
        return model.digest, variant

    engines.prepare_for_many_engines()
    found = {identity(wide_folder), *(identity(wide_folder, activation_scheme=s) for s in ("static", "dynamic"))}
    for seed in range(2):
        folder = models.save_tiny_llama(tmp_path / str(seed), seed + 1, **engines.WIDE)
        (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
        found.add(identity(folder))
    assert len(found) == 5


@pytest.mark.parametrize("allowed", [False, True])
def test_a_request_protects_its_prompt_where_the_server_allows_it(wide_folder, wide, tmp_path, allowed):
    new = models.random_ids(300, 9)
    with engines.engine(wide_folder, f"{tmp_path}?size=5MB", codec="none", allow_protect=allowed) as vllm:
        vllm.run(IDS)
        for ids in (IDS, new):  # one is stored already
            (result,) = vllm.run_all([ids], tokens=1, wishes={"protect": True})
            assert allowed or "allow_protect" in result.kv_transfer_params["kvcompress"]["error"]
        for seed in range(1, 5):
            vllm.run(models.random_ids(900, seed), tokens=1)
        for ids in (IDS, new):
            assert (vllm.run(ids), vllm.loaded) == (greedy(wide, ids), allowed * (len(ids) - 1))
