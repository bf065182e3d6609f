"""The S3 tier against SeaweedFS, through a proxy that counts its requests."""

import json
import multiprocessing
import re
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import seaweed as s3
from support.caches import MODEL, assert_identical, rms_error
from support.command import fail, run, succeed
from support.servers import free_port, wait_until
from support.stores import LOSSY, NAMESPACE, cache_for, contents, stored, tokens

import kvcompress as kvc
from kvcompress.storage import backoff, pinned
from kvcompress.storage.conformance import TierConformance
from kvcompress.storage.index.finder import Finder
from kvcompress.storage.registry import open_url
from kvcompress.storage.tiers import s3 as tier_module

PATIENT = {"timeout": 20}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def proxy(bucket):
    with s3.Proxy(bucket) as proxy:
        yield proxy


def wide(ids, windows=(None,) * 32):
    """It has several groups of layers."""
    layers = list(cache_for(ids).layers.values())
    return kvc.KVCache([kvc.Layer(layers[n % 4].tensors, window=w) for n, w in enumerate(windows)], ids, model=MODEL)


def fill(bucket, cache, *arguments, **options):
    with kvc.Store(bucket.url(), **PATIENT, **options) as store:
        store.put(cache, *arguments)
    assert not store.stats().tiers[0].errors


def bundles(bucket):
    """Their names by position."""
    return {
        int(end): name for name in bucket.objects() if "entries/" in name and (end := name.split(".")[-1]).isdigit()
    }


def methods(proxy):
    return {request.method for request in proxy.requests}


def later(monkeypatch, seconds):
    """For the tier alone."""
    clock = type("Clock", (), {"time": lambda: time.time() + seconds})
    monkeypatch.setattr(tier_module, "time", clock)


class TestConformance(TierConformance):
    @pytest.fixture(autouse=True)
    def _bucket(self, bucket):
        self.url = bucket.url()

    def open(self, size):
        return open_url(self.url, 20).tier


def test_a_hit_takes_about_a_request_for_each_chunk_and_writes_nothing(bucket, proxy):
    cache = wide(tokens(64 * 256))
    fill(bucket, cache)
    assert len(bucket.objects()) == 64 * 2 + 1 and len(list(open_url(bucket.url()).tier.scan())) == 64 * 5 + 1
    with kvc.Store(proxy.url(ttl="1d"), **PATIENT) as store:
        assert_identical(store.get(kvc.Namespace.of(cache.layout), tokens(64 * 256 + 20)), cache)
    assert 64 < len(proxy.requests) <= 64 + 12
    assert methods(proxy) == {"GET", "HEAD"}


def test_a_scheduler_asks_about_few_chunks_and_its_worker_fetches_each_once_in_parallel(bucket, proxy, profile):
    cache = cache_for(tokens(24 * 256))
    fill(bucket, cache, codec=LOSSY, profile=profile)
    scheduler, worker = (kvc.Store(proxy.url(), LOSSY, profile=profile, **PATIENT) for _ in range(2))
    plan = scheduler.plan(NAMESPACE, cache.token_ids)
    assert (plan.tokens, len(proxy.requests)) == (cache.tokens, 4)

    proxy.reset()
    together = threading.Barrier(24, timeout=15)
    proxy.fault = lambda _: together.wait() < 0
    hit = worker.get(NAMESPACE, cache.token_ids, plan=plan)
    assert hit.tokens == cache.tokens and 0 < rms_error(hit, cache) < 0.1
    assert len(proxy.requests) == 24


@pytest.mark.parametrize("codec", ["lossless", LOSSY])
def test_a_miss_takes_a_few_requests_however_long_the_prompt(codec, bucket, proxy, profile):
    fill(bucket, cache_for(tokens(300, 1)), codec=codec, profile=profile)
    with kvc.Store(proxy.url(), codec, profile=profile, **PATIENT) as store:
        assert store.get(NAMESPACE, tokens(32768)).tokens == 0
    assert len(proxy.requests) == 7 and methods(proxy) == {"GET", "HEAD"}


def test_saving_what_was_hit_writes_nothing(bucket, proxy):
    fill(bucket, cache := cache_for(tokens(600)))
    with kvc.Store(["memory://", proxy.url()], **PATIENT) as store:
        stored(store, hit := store.get(NAMESPACE, cache.token_ids))
        assert_identical(store.get(NAMESPACE, cache.token_ids), hit)
        assert [tier.hit_tokens for tier in store.stats().tiers] == [600, 600]
    assert methods(proxy) == {"GET", "HEAD"}


def test_any_prefix_hits_as_far_as_it_does_in_memory(bucket):
    cache = cache_for(tokens(19 * 256 + 77))
    with kvc.Store(bucket.url(), **PATIENT) as store, kvc.Store("memory://") as memory:
        stored(store, cache), stored(memory, cache)
        for shared in (100, 256, 2047, 2048, 2304, 4100, 19 * 256, cache.tokens):
            ids = torch.cat([cache.token_ids[:shared], tokens(3000, 1) + 1000])
            assert store.lookup(NAMESPACE, ids) == memory.lookup(NAMESPACE, ids)
        assert_identical(store.get(NAMESPACE, ids), cache)


def test_a_chat_hits_across_exact_lossy_and_derived_turns(bucket, profile):
    cache = cache_for(tokens(20 * 256 + 9))
    fill(bucket, cache.select(end=300))
    with kvc.Store(bucket.url(), LOSSY, profile=profile, **PATIENT) as store:
        for start, end, lossy in (256, 1024, False), (1024, 1280, True), (1280, cache.tokens, False):
            turn = kvc.KVCache(cache.select(start=start, end=end).layers, start=start, model=MODEL, lossy=lossy)
            stored(store, turn, NAMESPACE, cache.token_ids)
        hit = store.get(NAMESPACE, cache.token_ids)
    assert hit.tokens == cache.tokens and rms_error(hit, cache) < 0.1
    with kvc.Store(bucket.url(), **PATIENT) as exact:
        assert_identical(exact.get(NAMESPACE, cache.token_ids), cache.select(end=300))


def test_a_hole_that_a_lookup_passes_over_ends_the_hit_and_is_filled(bucket):
    fill(bucket, cache := cache_for(tokens(12 * 256)))
    bucket.remove(bundles(bucket)[5 * 256])
    with kvc.Store(bucket.url(), **PATIENT) as store:
        assert store.lookup(NAMESPACE, cache.token_ids) == cache.tokens
        assert_identical(store.get(NAMESPACE, cache.token_ids), cache.select(end=4 * 256))
        stored(store, cache.select(start=4 * 256), NAMESPACE, cache.token_ids)
        assert_identical(store.get(NAMESPACE, cache.token_ids), cache)


def test_a_hit_leaves_the_windows_that_it_does_not_need_in_the_bucket(bucket, proxy):
    cache = wide(tokens(12 * 256), [None, *[200] * 7])
    fill(bucket, cache)
    with kvc.Store(proxy.url(), **PATIENT) as store, kvc.Store("memory://") as memory:
        stored(memory, cache)
        namespace = kvc.Namespace.of(cache.layout)
        assert_identical(store.get(namespace, cache.token_ids), memory.get(namespace, cache.token_ids))
    assert proxy.bytes_sent < store.stats().tiers[0].bytes_read * 2.5 < memory.stats().tiers[0].bytes_written


def test_a_model_with_state_hits_and_a_stage_gets_its_own_layers(bucket):
    ids = tokens(700)
    layers = [*wide(ids).layers.values(), kvc.Layer(states={"ssm": torch.arange(9000.0)})]
    fill(bucket, cache := kvc.KVCache(layers, ids, model=MODEL))
    stage = cache.select(layers=range(24, 33))
    with kvc.Store(bucket.url(), **PATIENT) as store:
        assert_identical(store.get(kvc.Namespace.of(cache.layout), tokens(900)), cache)
        assert_identical(store.get(kvc.Namespace.of(cache.layout), ids, part=stage.layout), stage)


def test_polling_for_events_asks_a_bucket_less_and_less_often(bucket, proxy, monkeypatch):
    fill(bucket, cache_for(tokens(512)))
    key_sets, finder = [[key] for key in contents(bucket.url())], Finder([proxy.url()], 1, 20)
    for second in range(1000):
        monkeypatch.setattr(backoff, "monotonic", lambda now=second: now)
        assert finder.holders(key_sets) == [{0}, {0}]
    assert len(proxy.requests) < 30
    bucket.remove(bundles(bucket)[512])
    monkeypatch.setattr(backoff, "monotonic", lambda: 3000)
    assert finder.holders(key_sets) == [{0}, set()]


def test_a_table_may_be_longer_than_the_first_read(bucket):
    tier = open_url(bucket.url(), 20).tier
    values = {f"{'a' * 12}.{'b' * 16}.{'c' * 40}.256.some-representation.l{n}": bytes([n]) * 99 for n in range(250)}
    tier.put(list(values.items()))
    assert (tier.sizes(list(values)), len(bucket.objects())) == ([99] * 250, 1)


def test_a_second_machine_finds_the_profile_with_only_the_url(bucket, proxy, profile, home, monkeypatch):
    monkeypatch.setattr(pinned, "_PART_BYTES", profile.nbytes // 20)
    fill(bucket, cache := cache_for(tokens(600)), codec=LOSSY, profile=profile)
    assert not home.exists()
    with kvc.Store(proxy.url(codec=LOSSY), **PATIENT) as store:
        hit = store.get(NAMESPACE, cache.token_ids)
    assert hit.tokens == 600 and 0 < rms_error(hit, cache) < 0.1
    assert [request.method for request in proxy.requests if "/profile." in request.path] == ["GET"] * 21


def test_what_has_outlived_its_ttl_misses_and_is_written_again(bucket, proxy, monkeypatch):
    fill(bucket, cache := cache_for(tokens(300)))
    with kvc.Store(proxy.url(ttl="1h"), **PATIENT) as store:
        plan = store.plan(NAMESPACE, cache.token_ids)
        later(monkeypatch, 3000)
        assert store.get(NAMESPACE, cache.token_ids).tokens == 300
        later(monkeypatch, 4000)
        assert store.get(NAMESPACE, cache.token_ids, plan=plan).tokens == 0
        stored(store, cache)
    written = {request.path.partition(f"{bucket.prefix}/")[2] for request in proxy.requests if request.method == "PUT"}
    assert written == {name for name in bucket.objects() if "/entries/" in name}


def test_gc_removes_what_has_expired_and_nothing_else(bucket, proxy, profile, home, monkeypatch):
    fill(bucket, old := cache_for(tokens(600)), codec=LOSSY, profile=profile)
    expiring = {name for name in bucket.objects() if "/entries/" in name}
    for name in "notes.txt", "kvcompress/entries/Read me":
        bucket.write(name.replace(" ", "%20"), b"not ours")
    time.sleep(1.05 - time.time() % 1)  # objects are dated in whole seconds
    boundary = time.time() - 0.5
    fill(bucket, new := cache_for(tokens(600, 1)), codec=LOSSY, profile=profile)
    before = set(bucket.objects())
    assert succeed("store", "gc", proxy.url(ttl="1h")) == "Removed 0 objects; 0 B in all.\n"

    monkeypatch.setattr(tier_module, "time", type("Clock", (), {"time": lambda: boundary + 3600}))
    assert json.loads(succeed("store", "gc", proxy.url(ttl="1h"), "--json"))["objects"] == len(expiring)
    assert set(bucket.objects()) == before - expiring
    assert len(proxy.requests) == 3  # two listings, and one deletion
    with kvc.Store(bucket.url(codec=LOSSY), **PATIENT) as store:
        assert [store.get(NAMESPACE, cache.token_ids).tokens for cache in (old, new)] == [0, 600]


def test_gc_says_when_it_has_nothing_to_go_by(bucket, tmp_path):
    assert "no ttl" in fail("store", "gc", bucket.url(), status=2)
    assert "Removed nothing" in succeed("store", "gc", tmp_path)


def test_the_manuals_lifecycle_rule_takes_every_entry_and_no_profile(bucket, profile, home):
    page = (Path(__file__).parents[2] / "docs/s3.md").read_text()
    (rule,) = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])["Rules"]
    fill(bucket, cache := cache_for(tokens(600)), codec=LOSSY, profile=profile)
    for name in bucket.objects():
        if f"prod/{name}".startswith(rule["Filter"]["Prefix"]):
            bucket.remove(name)
    groups = json.loads(succeed("store", "stats", bucket.url(), "--json"))["groups"]
    assert {group["representation"] for group in groups} == {"shape", "profile", "newest"}
    assert len(bucket.objects()) == sum(group["entries"] for group in groups)
    with kvc.Store(bucket.url(codec=LOSSY), **PATIENT) as store:
        stored(store, cache)
        assert store.get(NAMESPACE, cache.token_ids).tokens == 600


FAULTS = {
    "503 SlowDown": s3.refusal(503, "SlowDown"),
    "403 AccessDenied": s3.refusal(403, "AccessDenied"),
    "in another region": s3.refusal(301, "PermanentRedirect"),
    "no answer in time": s3.delay(4),
    "cannot be reached": s3.hang_up,
}


@pytest.mark.parametrize("reason", FAULTS)
@pytest.mark.parametrize("is_planned", [False, True])
def test_a_failing_endpoint_is_one_counted_wait_and_recovers(reason, is_planned, bucket, proxy, caplog):
    fill(bucket, cache := cache_for(tokens(40 * 256 if is_planned and "time" in reason else 600)))
    plan = kvc.Store(bucket.url(), **PATIENT).plan(NAMESPACE, cache.token_ids) if is_planned else None
    proxy.fault = FAULTS[reason]
    with kvc.Store(proxy.url(), timeout=0.5) as store:
        began = time.monotonic()
        assert [store.get(NAMESPACE, cache.token_ids, plan=plan).tokens for _ in range(10)] == [0] * 10
        assert time.monotonic() - began < 3
        (stats,) = store.stats().tiers
        assert 1 <= stats.errors <= 2 and stats.skipped and not stats.available
        proxy.fault = None
        wait_until(lambda: store.get(NAMESPACE, cache.token_ids).tokens == cache.tokens)
    assert reason in caplog.records[0].message and s3.ACCESS_KEY not in caplog.text


def test_a_failing_endpoint_is_probed_with_single_requests(proxy):
    proxy.fault = s3.refusal(403, "AccessDenied")
    with kvc.Store(proxy.url(), **PATIENT) as store:
        store.lookup(NAMESPACE, tokens(300))
        proxy.fault = None
        wait_until(lambda: store.stats().tiers[0].available)
    assert len(proxy.requests) <= 4


def test_one_slow_down_is_retried(bucket, proxy):
    fill(bucket, cache := cache_for(tokens(600)))
    proxy.fault = lambda handler: len(proxy.requests) == 1 and FAULTS["503 SlowDown"](handler)
    with kvc.Store(proxy.url(), **PATIENT) as store:
        assert_identical(store.get(NAMESPACE, cache.token_ids), cache)
    assert proxy.requests[0] == proxy.requests[1]


def test_a_dead_endpoint_a_wrong_secret_and_a_missing_bucket_are_named(bucket, monkeypatch, caplog):
    def assert_fails(url, reason):
        caplog.clear()
        with kvc.Store(url, **PATIENT) as store:
            stored(store, cache_for(tokens(300)))
            assert store.get(NAMESPACE, tokens(300)).tokens == 0 < store.stats().tiers[0].errors
        assert reason[:3] in caplog.text and reason in fail("store", "stats", url)

    assert_fails(s3.url_at(free_port(), "x"), "cannot be reached")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert_fails(bucket.url(), "403 SignatureDoesNotMatch; check the AWS credentials")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.READER_KEY)
    assert_fails(bucket.url().replace(s3.BUCKET, "absent"), "404 NoSuchBucket")


@pytest.mark.parametrize("cause", ["policy", "throttling"])
def test_a_bucket_that_refuses_writes_is_still_read(cause, bucket, proxy, monkeypatch, caplog):
    fill(bucket, cache := cache_for(tokens(300)))
    if cause == "policy":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.READER_KEY)
    else:
        proxy.fault = lambda handler: handler.command == "PUT" and FAULTS["503 SlowDown"](handler)
    with kvc.Store(proxy.url(), **PATIENT) as store:
        stored(store, cache_for(tokens(300, 1)))
        assert_identical(store.get(NAMESPACE, cache.token_ids), cache)
        assert (store.stats().tiers[0].errors, store.stats().tiers[0].bytes_written) == (1, 0)
    assert "refuses writes" in caplog.text


def test_a_writer_that_is_cut_off_leaves_a_sound_prefix(bucket, proxy):
    cache = cache_for(tokens(6 * 256))
    proxy.fault = lambda handler: handler.command == "PUT" and handler.path.endswith(".768") and s3.hang_up(handler)
    with kvc.Store(proxy.url(), **PATIENT) as store:
        store.put(cache)
    assert not {768, cache.tokens} & set(bundles(bucket))
    with kvc.Store(bucket.url(), **PATIENT) as store:
        hit = store.get(NAMESPACE, cache.token_ids)
        assert store.lookup(NAMESPACE, cache.token_ids) == hit.tokens <= 512
        assert_identical(hit, cache.select(end=hit.tokens))
        stored(store, cache)
        assert_identical(store.get(NAMESPACE, cache.token_ids), cache)


def test_writers_that_race_with_different_codecs_never_give_a_wrong_cache(bucket):
    def serve(codec):
        with kvc.Store(bucket.url(), codec, **PATIENT) as store:
            for seed in range(3):
                stored(store, cache := wide(tokens(600, seed)))
                hit = store.get(kvc.Namespace.of(cache.layout), cache.token_ids)
                assert_identical(hit, cache.select(end=hit.tokens))
            return store.stats().tiers[0]

    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(serve, ["none", "lossless"] * 2))
    assert all(stats.hit_tokens and not stats.errors for stats in outcomes)
    assert " 0 damaged" in succeed("store", "verify", bucket.url())


def test_a_bundle_that_is_replaced_between_two_reads_is_a_miss(bucket, proxy):
    first, second = (f"{'a' * 12}.{'b' * 16}.{'c' * 40}.256.one-0.l{n}" for n in range(2))
    tier, other = open_url(proxy.url(), 20).tier, open_url(bucket.url(), 20).tier
    other.put([(first, b"1" * 9000), (second, b"2" * 100)])
    proxy.fault = lambda handler: "If-Match" in handler.headers and other.put([(first, b"3" * 9050)])
    assert tier.get_into([second], [memoryview(bytearray(100))]) == [None]
    assert tier.get([second]) == [b"2" * 100]


DAMAGE = {
    "a value": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "the table": lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:],
    "cut short": lambda data: data[:-100],
    "emptied": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_bundle_ends_the_hit_and_is_replaced(damage, bucket):
    fill(bucket, cache := wide(tokens(1024)))
    namespace, name = kvc.Namespace.of(cache.layout), bundles(bucket)[512]
    damaged = DAMAGE[damage](bucket.read(name))
    bucket.write(name, damaged)
    with kvc.Store(bucket.url(), **PATIENT) as store:
        plan = store.plan(namespace, cache.token_ids)
        assert_identical(store.get(namespace, cache.token_ids, plan=plan), cache.select(end=256))
        stored(store, cache)
        assert_identical(store.get(namespace, cache.token_ids), cache)

    bucket.write(name, damaged)
    assert "1 entries are damaged" in run("store", "verify", bucket.url()).err
    assert "removed: " in succeed("store", "verify", bucket.url(), "--repair")
    assert " 0 damaged" in succeed("store", "verify", bucket.url())


def test_the_commands_list_and_erase_by_tenant_also_what_has_expired(bucket, monkeypatch):
    spaces = [NAMESPACE.with_owner(None, salt) for salt in ("a", "b")]
    for space in spaces:
        fill(bucket, cache := cache_for(tokens(600)), space)
    bucket.write("notes.txt", b"not ours")
    groups = json.loads(succeed("store", "stats", bucket.url(), "--json"))["groups"]
    assert [group["tokens"] for group in groups if group["tenant"]] == [600, 600]
    rows = json.loads(succeed("store", "ls", bucket.url(), "--tenant", "a", "--json"))["entries"]
    assert {row["end"] for row in rows} == {256, 512, 600}

    later(monkeypatch, 4000)
    assert f"Removed {len(rows)} entries" in succeed("store", "clear", bucket.url(ttl="1h"), "--tenant", "a")
    assert not any(rows[0]["tenant"] in name for name in bucket.objects())
    with kvc.Store(bucket.url(), **PATIENT) as store:
        assert [store.get(space, cache.token_ids).tokens for space in spaces] == [0, 600]
    succeed("store", "clear", bucket.url())
    assert bucket.objects() == ["notes.txt"]


def test_the_environment_gives_credentials_and_the_url_overrides_its_endpoint(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{s3.ACCESS_KEY}\r\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{s3.SECRET}\n")
    for name in "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3":
        monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_port}")
    fill(bucket, cache := cache_for(tokens(300)))
    assert not proxy.requests
    with kvc.Store(f"s3://{s3.BUCKET}/{bucket.prefix}/", **PATIENT) as store:
        assert_identical(store.get(NAMESPACE, cache.token_ids), cache)
    assert proxy.requests


def test_tls_needs_a_trusted_certificate(bucket, tmp_path, monkeypatch):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    request += f" -addext basicConstraints=CA:FALSE -keyout {key} -out {certificate}"
    subprocess.run(request.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    fill(bucket, cache := cache_for(tokens(300)))
    with s3.Proxy(bucket, context) as proxy:
        url = proxy.url().replace("http:", "https:")
        assert "certificate is not trusted" in fail("store", "stats", url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with kvc.Store(url, **PATIENT) as store:
            assert_identical(store.get(NAMESPACE, cache.token_ids), cache)


def test_credentials_that_fit_no_header_are_a_miss(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "two\nlines")
    with kvc.Store(bucket.url(), **PATIENT) as store:
        assert store.get(NAMESPACE, tokens(300)).tokens == 0 < store.stats().tiers[0].errors


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_of_a_process_that_used_s3_fails_at_once(bucket):
    def use():
        with pytest.raises(ConnectionError, match="spawn"):
            open_url(bucket.url()).tier.sizes(["a"])

    open_url(bucket.url(), 20).tier.sizes(["a"])
    child = multiprocessing.get_context("fork").Process(target=use, daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3:///prefix", "must name a bucket"),
        ("s3://127.0.0.1:9000/bucket", "must name a bucket"),
        ("s3://key:hunter2@bucket", "not from the URL"),
        ("s3://bucket?endpoint=127.0.0.1:9000", "endpoint: it must be like"),
        ("s3://bucket?endpoint=http://key:hunter2%40127.0.0.1", "without credentials"),
        ("s3://bucket?region=us%20east", "region: it must be like"),
        ("s3://bucket?size=1GB", "a bucket has no size"),
        ("s3://bucket/a//b", "its prefix"),
        ("s3://bucket?tll=1d", "it takes codec, timeout, endpoint, region, ttl"),
    ],
)
def test_a_wrong_url_is_named(url, message, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(kvc.UsageError, match=message) as raised:
        kvc.Store(url)
    assert "hunter2" not in str(raised.value)


def test_without_obstore_the_error_says_what_to_install(monkeypatch):
    for name in ("s3", "s3_bucket", "s3_bundle"):
        monkeypatch.delitem(sys.modules, f"kvcompress.storage.tiers.{name}")
    monkeypatch.setitem(sys.modules, "obstore.exceptions", None)
    with pytest.raises(kvc.UnsupportedError, match=r"kvcompress\[s3\]"):
        kvc.Store(s3.url_at(free_port(), "x"))
