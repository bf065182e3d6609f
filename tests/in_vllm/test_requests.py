"""One engine, and the many things that a request can do."""

import itertools
import threading
import time
from unittest import mock

import pytest
import torch
from support import engines, models
from support.engines import BLOCK, greedy
from support.servers import wait_until
from support.stores import contents

import kvcompress as kvc
from kvcompress.storage.keys import key_facts
from kvcompress.storage.registry import open_url
from kvcompress.storage.tiers.disk import DiskTier

_seeds = itertools.count(100)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return str(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def started(wide_folder, url):
    # Prompts are prefilled in chunks that fit neither blocks nor entries, and two long replies do not fit at once.
    arguments = {"max_num_batched_tokens": 200, "max_num_seqs": 8, "num_gpu_blocks_override": 40}
    with engines.engine(wide_folder, url, arguments | {"enable_prompt_embeds": True}) as engine:
        yield engine


@pytest.fixture
def vllm(started, url):
    erase(url, contents(url))
    yield started
    started.assert_nothing_left()


@pytest.fixture
def ids():
    return models.random_ids(600, next(_seeds))


def erase(url, keys):
    open_url(url).tier.delete(list(keys))


def ends(url):
    return sorted({key_facts(key).end for key in contents(url)})


def test_a_prompt_prefilled_in_chunks_is_stored_in_whole_entries_and_loaded(vllm, wide, url, ids):
    before = vllm.counts.copy()
    assert (vllm.run(ids), vllm.loaded) == (greedy(wide, ids), 0)
    assert ends(url) == [256, 512, 600]
    assert (vllm.run(ids), vllm.loaded, vllm.computed) == (greedy(wide, ids), 599, 1)
    vllm.run(torch.cat([ids[:300], models.random_ids(50)]))
    misses = {name: count for name, count in (vllm.counts - before).items() if name.startswith("misses")}
    assert misses == {"misses:new": 1, "misses:new_ending": 1}


def test_transformers_hits_what_vllm_stored(vllm, wide, url, ids):
    vllm.run(ids)
    with kvc.Store(url) as store, models.TokenCounter(wide) as counter:
        output = kvc.generate(wide, ids, store=store, max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert output[0, 600:].tolist() == greedy(wide, ids)
    assert counter.tokens < 20


@pytest.mark.parametrize(("stored", "asked"), [(1, 2), (31, 300), (256, 256), (256, 257), (300, 600), (512, 512)])
def test_vllm_hits_what_transformers_stored(vllm, wide, url, ids, stored, asked):
    with kvc.Store(url) as store:
        store.put(kvc.extract(wide, ids[:stored]))
    assert vllm.run(ids[:asked]) == greedy(wide, ids[:asked])
    assert vllm.loaded == min(stored, asked - 1)
    assert ends(url)[-1] == asked


def test_only_what_vllms_own_cache_lacks_is_loaded(vllm, wide, url, ids):
    vllm.run(ids[:300])
    with kvc.Store(url) as store:
        store.put(kvc.extract(wide, ids))
    read = vllm.worker.store.stats().tiers[0].bytes_read
    assert (vllm.run(ids, fresh=False), vllm.loaded) == (greedy(wide, ids), 599 - 300 // BLOCK * BLOCK)
    wanted = sum(len(value) for key, value in contents(url).items() if key_facts(key).end in (512, 600))
    assert vllm.worker.store.stats().tiers[0].bytes_read - read == wanted


def test_nothing_is_loaded_when_vllms_own_hit_is_longer_and_the_store_is_filled_from_it(vllm, wide, url, ids):
    vllm.run(ids)
    erase(url, [key for key in contents(url) if key_facts(key).end > 256])
    assert (vllm.run(ids, fresh=False), vllm.loaded) == (greedy(wide, ids), 0)
    assert (vllm.run(ids), vllm.loaded) == (greedy(wide, ids), 599)


def test_a_reply_is_stored_as_it_fills_entries(vllm, wide, ids):
    reply = vllm.run(ids[:240], tokens=30)
    turn = torch.cat([ids[:240], torch.tensor(reply), ids[:9]])
    assert (vllm.run(turn), vllm.loaded) == (greedy(wide, turn), 256)


def test_salts_never_meet(vllm, wide, url, ids):
    vllm.run(ids, salt="ada")
    for salt, loaded in [("bob", 0), (None, 0), ("ada", 599)]:
        assert (vllm.run(ids, salt=salt), vllm.loaded) == (greedy(wide, ids), loaded)
    assert kvc.Store(url).lookup(kvc.namespace(wide, salt="bob"), ids) == 600


def test_a_request_can_opt_out(vllm, url, ids):
    for wishes in ({"save": False}, {"sav": False}, "no"):
        vllm.run(ids, wishes=wishes)
        assert not ends(url)
    vllm.run(ids, wishes={"load": False})
    vllm.run(ids, wishes={"load": False})
    assert (vllm.loaded, ends(url)[-1]) == (0, 600)
    vllm.run(ids, wishes={"save": False})
    assert vllm.loaded == 599


def test_prompt_logprobs_cover_a_stored_prompt(vllm, wide, url, ids):
    vllm.run(ids[:100], tokens=1, prompt_logprobs=0)
    assert ends(url) == [100]
    (result,) = vllm.run_all([ids], prompt_logprobs=0)
    found = [row[token].logprob for row, token in zip(result.prompt_logprobs[1:], ids[1:].tolist(), strict=True)]
    expected = wide(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    assert vllm.loaded == 0
    assert torch.allclose(torch.tensor(found), expected, atol=1e-2)


def test_embeddings_bypass_the_store(vllm, wide, url, ids):
    vllm.run(torch.zeros(300, dtype=torch.int64))  # the ids that vLLM gives to embeddings
    before = contents(url)
    embedded = wide.get_input_embeddings()(ids[:400]).detach()
    (result,) = vllm.llm.generate({"prompt_embeds": embedded}, vllm.sampling(), use_tqdm=False)
    vllm.llm.collective_rpc("kvcompress_flush")
    assert list(result.outputs[0].token_ids) == greedy(wide, ids[:400])
    assert contents(url) == before


@pytest.mark.parametrize("fault", ["lost", "damaged"])
def test_an_entry_that_fails_after_the_lookup_costs_one_recomputation(vllm, wide, url, ids, fault):
    vllm.run(ids)
    key, load, failed = list(contents(url))[1], vllm.worker.paged.load, vllm.counts["failed_loads"]

    def failing(*arguments, **options):
        erase(url, [key]) if fault == "lost" else open_url(url).tier.put([(key, b"x" * 99)])
        return load(*arguments, **options)

    with mock.patch.object(vllm.worker.paged, "load", side_effect=failing) as loads:
        assert vllm.run(ids) == greedy(wide, ids)
    assert (loads.call_count, vllm.counts["failed_loads"] - failed, vllm.loaded) == (1, 1, 0)
    assert (vllm.run(ids), vllm.loaded) == (greedy(wide, ids), 599)


class Gate:
    """Holds up a call of the disk tier, on whichever thread makes it."""

    def __init__(self, call):
        self.opened, self.reached = threading.Event(), threading.Event()
        original = getattr(DiskTier, call)

        def held(*arguments):
            self.reached.set()
            assert self.opened.wait(60)
            return original(*arguments)

        self._patch = mock.patch.object(DiskTier, call, held)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *_):
        self.opened.set()
        self._patch.stop()


def add(vllm, name, ids, **options):
    vllm.llm.llm_engine.add_request(name, {"prompt_token_ids": ids.tolist()}, vllm.sampling(**options))


def step_until(vllm, condition):
    """The replies that ended meanwhile, by name."""
    replies, deadline = {}, time.monotonic() + 60
    while not condition(replies):
        assert time.monotonic() < deadline
        replies |= {r.request_id: list(r.outputs[0].token_ids) for r in vllm.llm.llm_engine.step() if r.finished}
    return replies


@pytest.mark.parametrize("call", ["sizes", "get"])
def test_other_requests_decode_while_a_lookup_or_load_hangs(vllm, wide, ids, call):
    vllm.run(ids)
    assert vllm.llm.reset_prefix_cache()
    hits = vllm.counts["hit_tokens"]
    with Gate(call) as gate:
        add(vllm, "slow", ids)
        step_until(vllm, lambda _: gate.reached.is_set())
        add(vllm, "other", ids[5:50], wishes={"load": False, "save": False})
        assert step_until(vllm, bool) == {"other": greedy(wide, ids[5:50])}
    assert step_until(vllm, bool) == {"slow": greedy(wide, ids)}
    assert vllm.counts["hit_tokens"] - hits == 599


def test_a_lookup_that_never_ends_is_a_miss(vllm, wide, ids):
    with Gate("sizes"), mock.patch.object(vllm.connector.lookups, "_patience", 0.2):
        add(vllm, "stuck", ids)
        assert step_until(vllm, bool) == {"stuck": greedy(wide, ids)}


def test_a_request_ends_while_its_save_hangs(vllm, wide, url, ids):
    with Gate("put") as gate:
        add(vllm, "first", ids)
        assert step_until(vllm, bool) == {"first": greedy(wide, ids)}
        assert gate.reached.wait(10)
        add(vllm, "overwriting", models.random_ids(1000), wishes={"load": False, "save": False})
        step_until(vllm, bool)
    vllm.llm.collective_rpc("kvcompress_flush")
    assert (vllm.run(ids), vllm.loaded) == (greedy(wide, ids), 599)


@pytest.mark.parametrize("call", ["sizes", "get"])
def test_an_abort_amid_a_lookup_or_load_leaves_nothing(vllm, wide, ids, call):
    vllm.run(ids)
    assert vllm.llm.reset_prefix_cache()
    with Gate(call) as gate:
        add(vllm, "doomed", ids)
        step_until(vllm, lambda _: gate.reached.is_set())
        vllm.llm.llm_engine.abort_request(["doomed"])
    step_until(vllm, lambda _: not vllm.scheduler.requests)
    wait_until(lambda: not vllm.connector.lookups._pending)
    assert not vllm.worker._loads
    assert (vllm.run(ids, fresh=False), vllm.loaded) == (greedy(wide, ids), 599)


def test_a_preempted_request_resumes_from_the_store(vllm, wide, ids):
    prompts = [ids[:500], models.random_ids(500, next(_seeds))]
    with mock.patch.object(vllm.scheduler, "_preempt_request", wraps=vllm.scheduler._preempt_request) as preempt:
        add(vllm, "0", prompts[0], tokens=400)
        add(vllm, "1", prompts[1], tokens=400)
        step_until(vllm, lambda _: preempt.called)
        vllm.llm.collective_rpc("kvcompress_flush")
        hits = vllm.counts["hit_tokens"]
        replies = step_until(vllm, lambda replies: len(replies) == 2)
    assert vllm.counts["hit_tokens"] > hits
    assert replies == {str(number): greedy(wide, prompt, 400) for number, prompt in enumerate(prompts)}
    vllm.llm.collective_rpc("kvcompress_flush")


def test_a_callers_own_exception_does_not_stop_saves(vllm, url, ids):
    try:
        raise KeyError
    except KeyError:
        vllm.run(ids)
    assert ends(url)[-1] == 600


def test_an_altered_cache_gives_other_tokens(vllm, wide, url, ids):
    other = kvc.extract(wide, models.random_ids(600, next(_seeds)))
    with kvc.Store(url) as store:
        store.put(kvc.KVCache.of(other.layout, other.layers, ids), kvc.namespace(wide))
    assert vllm.run(ids) != greedy(wide, ids)
    assert vllm.loaded == 599


def test_a_failed_forward_pass_saves_nothing(vllm, url, ids):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    connector = get_kv_transfer_group()
    with mock.patch.object(connector.worker, "save") as save:
        connector.bind_connector_metadata("orders")
        try:
            raise MemoryError
        except MemoryError:
            connector.wait_for_save()
        assert not save.called
        connector.bind_connector_metadata("orders")
        connector.wait_for_save()
    connector.clear_connector_metadata()
    assert save.called


def test_a_misspelt_option_is_told_to_the_client(vllm, ids):
    before = vllm.counts["bypassed_requests:wrong_params"]
    (result,) = vllm.run_all([ids], wishes={"sav": False})
    assert "unknown field `sav`" in result.kv_transfer_params["kvcompress"]["error"]
    assert vllm.counts["bypassed_requests:wrong_params"] == before + 1
