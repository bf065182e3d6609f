"""Through the OpenAI server, with Redis."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from support import models
from support.command import succeed
from support.engines import FINE, greedy
from support.servers import free_port, wait_until
from support.vllm_server import running, serving

import kvcompress as kvc

ROOT = Path(__file__).parents[2]
PROMPTS = [models.random_ids(600, seed) for seed in range(6)]


def absent_series(client):
    """Those that the dashboard and the alerts name, with their labels."""
    text = "".join((ROOT / "deploy" / name).read_text() for name in ("dashboard.json", "alerts.yaml"))
    named = set(re.findall(r"vllm:kvcompress_(\w+)", text))
    wanted = {(name, label) for label, name in re.findall(r"by \((?:instance, )?(\w+)\)[^:]*:kvcompress_(\w+)", text)}
    samples = [s for family in text_string_to_metric_families(client.call("/metrics")) for s in family.samples]
    found = {(s.name.removeprefix("vllm:kvcompress_"), label) for s in samples for label in ("instance", *s.labels)}
    assert len(named) > 15 and len(wanted) > 15
    return (wanted | {(name, "instance") for name in named}) - found


def test_a_second_server_hits_what_the_first_left_and_outlives_redis(wide_folder, wide, own_server):
    expected, store = [greedy(wide, ids) for ids in PROMPTS], kvc.Store(own_server.url)
    with serving(wide_folder, own_server.url) as client:
        assert [client.complete(ids, "ada") for ids in PROMPTS] == [(reply, 0) for reply in expected]
        wait_until(lambda: all(store.lookup(kvc.namespace(wide, salt="ada"), ids) == 600 for ids in PROMPTS))

    with serving(wide_folder, own_server.url) as client, ThreadPoolExecutor(12) as pool:
        wait_until(lambda: not absent_series(client))  # before any request
        assert client.complete(PROMPTS[0], "bob") == (expected[0], 0)
        assert client.complete(PROMPTS[0], "ada") == (expected[0], 599)
        assert client.complete(PROMPTS[1], "ada", kv_transfer_params={"kvcompress": {"load": False}}) == (
            expected[1],
            0,
        )
        wait_until(lambda: client.metric("hit_tokens_total") == 599)
        assert client.metric("tier_bytes_read_total") > 0
        assert client.metric("requested_tokens_total") == 2 * 599

        # Redis dies as the first values are asked for, so after some lookups have hit.
        jobs = [(number, salt) for salt in ("ada", "eve", "kim") for number in range(2, 6)]
        with own_server.client().monitor() as monitor:
            replies = [pool.submit(client.complete, PROMPTS[number], salt) for number, salt in jobs]
            next(seen for seen in monitor.listen() if "GET" in seen["command"].split()[0])
            own_server.stop()
        assert [reply.result()[0] for reply in replies] == [expected[number] for number, _ in jobs]
        wait_until(lambda: client.metric("tier_errors_total") > 0)


def test_a_server_with_only_the_url_and_the_key_hits_in_s3(wide_folder, wide, wide_profile, bucket, home, tmp_path):
    succeed("store", "keygen", "-o", tmp_path / "key")
    url, ids = bucket.url(key_file=tmp_path / "key", codec=FINE, timeout="20s"), PROMPTS[0]
    with serving(wide_folder, url, profile=wide_profile) as client:
        assert client.complete(ids, "ada") == (greedy(wide, ids), 0)
        wait_until(lambda: client.metric("save_seconds_count") > 0)
    assert bucket.objects() and not list(home.rglob("*.safetensors"))
    with serving(wide_folder, url) as client:
        assert client.complete(ids, "ada") == (greedy(wide, ids), 599)
        wait_until(lambda: client.metric("tier_hit_tokens_total") == 599)
    assert not kvc.Store(bucket.url(codec=FINE), profile=wide_profile).lookup(kvc.namespace(wide, salt="ada"), ids)


def test_a_decode_server_waits_for_a_prefill_server_and_both_outlive_redis(wide_folder, wide, own_server):
    prompts, port = [models.random_ids(200 + seed, seed) for seed in range(100)], free_port()
    expected = [greedy(wide, ids) for ids in prompts]
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        prefill, decode = pool.map(
            lambda role: stack.enter_context(serving(wide_folder, own_server.url, role)), ("kv_producer", "kv_consumer")
        )
        script = ROOT / "examples" / "prefill_decode_proxy.py"
        command = [script, *(f"http://127.0.0.1:{s._port}" for s in (prefill, decode)), f"--port={port}"]
        proxy = stack.enter_context(running(command, port, "/docs"))
        assert decode.metric("bypassed_requests_total", reason="no_salt") == decode.metric("load_seconds_count") == 0

        replies = list(pool.map(lambda ids: proxy.complete(ids, "ada"), prompts))
        assert [reply for reply, _ in replies] == expected
        wait_until(lambda: decode.metric("hit_tokens_total") == sum(len(ids) - 1 for ids in prompts))
        assert decode.metric("misses_total") == 0
        assert decode.metric("prompt_tokens_by_source_total", "vllm:", source="local_compute") == 100
        # Both are idle by now.
        wait_until(lambda: decode.metric("load_seconds_count") == 100 and prefill.metric("queued_bytes") == 0)
        wait_until(lambda: decode.metric("tier_used_bytes") == own_server.stored_bytes())
        assert prefill.metric("tier_bytes_written_total") > 0.95 * own_server.stored_bytes()

        later = [pool.submit(proxy.complete, ids, "bob") for ids in prompts]
        later[50].result()
        own_server.stop()
        assert [reply.result()[0] for reply in later] == expected
        assert 0 < decode.metric("missed_handoffs_total") < 50
        wait_until(lambda: decode.metric("misses_total", reason="tier_down") > 0)
        wait_until(lambda: decode.metric("tier_available", process="frontend") == 0)
