import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest
from support.caches import MODEL, assert_identical, random_floats, rms_error, synthetic_profile
from support.stores import LOSSY, NAMESPACE, cache_for, contents, stored, tokens

import kvcompress as kvc
from kvcompress.codecs.lossless import LosslessCodec
from kvcompress.codecs.transform.profile_home import keep_profile
from kvcompress.core.layout import ModelId
from kvcompress.storage.entries import open_entry
from kvcompress.storage.keys import Chain, key_facts
from kvcompress.storage.registry import open_url
from kvcompress.storage.tiers.disk import DiskTier
from kvcompress.storage.tiers.memory import MemoryTier

LENGTHS = st.sampled_from([1, 2, 5, 255, 256, 257, 300, 511, 512, 513, 700])


@given(length=LENGTHS, more=st.sampled_from([0, 1, 200, 600]))
def test_a_prompt_that_repeats_or_extends_gets_everything(length, more):
    with kvc.Store("memory://") as store:
        store.put(cache_for(tokens(length)))
        assert_identical(store.get(NAMESPACE, tokens(length + more)), cache_for(tokens(length)))
        assert store.lookup(NAMESPACE, tokens(length + more)) == length
        assert_identical(store.get(NAMESPACE, tokens(length), limit=length - 1), cache_for(tokens(length - 1)))


@given(length=LENGTHS, data=st.data())
def test_a_prompt_that_diverges_gets_what_it_shares_in_whole_32s(length, data):
    at = data.draw(st.integers(0, length - 1))
    other = tokens(length + 9)
    other[at] += 1
    with kvc.Store("memory://") as store:
        stored(store, cache_for(tokens(length)))
        assert_identical(store.get(NAMESPACE, other), cache_for(tokens(at // 32 * 32)))


@pytest.mark.parametrize("codec", ["none", "lossless", LOSSY])
@pytest.mark.parametrize("kind", ["memory", "disk", "redis", "unix", "tls", "cluster"])
def test_every_codec_works_on_every_tier(kind, codec, url_of, profile):
    cache, url = cache_for(tokens(600)), url_of(kind, codec=codec)
    with kvc.Store(url, profile=profile, timeout=20) as store:
        store.put(cache)
        restored = store.get(NAMESPACE, tokens(650))
    (tier,) = store.stats().tiers
    assert (restored.tokens, restored.layout.lossy) == (600, codec == LOSSY)
    assert rms_error(restored, cache) <= (0.03 if codec == LOSSY else 0)
    assert (tier.hit_tokens, tier.raw_bytes_written, tier.errors) == (600, cache.nbytes, 0)
    assert tier.ratio > {"none": 0.98, "lossless": 1.1, LOSSY: 2}[codec]
    if kind != "memory":
        assert tier.bytes_written == sum(map(len, contents(url).values()))


def test_namespaces_never_meet():
    cache = cache_for(tokens(300))
    spaces = [
        NAMESPACE,
        kvc.Namespace.of(cache.layout, salt="x"),
        kvc.Namespace.of(cache.layout, salt=""),
        kvc.Namespace.of(cache.layout, adapter="x"),
        kvc.Namespace.of(cache.layout, adapter="x", salt="x"),
        kvc.Namespace.of(cache.layout, adapter="xx"),
        kvc.Namespace.of(cache.to_dtype(torch.float16).layout),
        kvc.Namespace.of(cache_for(tokens(1), ModelId("synthetic", "other weights")).layout),
    ]
    for writer in spaces[:6]:
        with kvc.Store("memory://") as store:
            stored(store, cache, writer)
            assert [store.lookup(space, tokens(300)) for space in spaces] == [300 * (s is writer) for s in spaces]


def test_keys_are_the_same_in_every_process_and_release():
    script = (
        "import numpy; from kvcompress.storage.keys import *; from kvcompress.core.layout import *\n"
        "layer = LayerLayout(0, 0, 2, 2, (TensorLayout('key', 'bfloat16', 8),))\n"
        "space = Namespace.of(Layout(0, 0, 1, {0: layer}, ModelId('any name', 'abc')), adapter='a', salt='s')\n"
        "print(Chain(space, numpy.arange(300)).key(300, representation_tag(Representation('lossless')), 'l0'))"
    )
    keys = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    }
    assert keys == {
        "b1390eff9a6b.90c71e8cb7f36798.166f97eb56c8e7020850cfe4b4d8c210ba4b0436.300.lossless-0dcbe6fc41dd.l0\n"
    }


def test_a_shard_has_the_keys_of_the_whole_but_cannot_be_stored_alone():
    part = kvc.shard(cache_for(tokens(9)), 1, 2)
    assert Chain(kvc.Namespace.of(part.layout), tokens(9).numpy()).hash_at(9) == Chain(
        NAMESPACE, tokens(9).numpy()
    ).hash_at(9)
    with kvc.Store("memory://") as store, pytest.raises(kvc.MismatchError, match="all layers and heads"):
        store.put(part)


@pytest.mark.parametrize("codec", ["lossless", LOSSY])
def test_a_rank_or_stage_reads_only_its_part(codec, profile):
    with kvc.Store("memory://", codec, profile=profile) as store:
        store.put(cache_for(tokens(300)))
        whole = store.get(NAMESPACE, tokens(300))
        expected = kvc.shard(whole, 1, 2, stage=1, stages=3)
        found = store.get(NAMESPACE, tokens(300), part=expected.layout)
    assert found.layout == expected.layout and rms_error(found, expected) < 1e-3


def chat_turn(store, length):
    """As a connector would: restore, compute the rest on top, and store that."""
    ids = tokens(length)
    hit = store.get(NAMESPACE, ids)
    fresh = cache_for(ids).select(start=hit.tokens)
    store.put(
        kvc.KVCache(fresh.layers, start=hit.tokens, model=NAMESPACE.model, lossy=hit.layout.lossy), NAMESPACE, ids
    )
    return hit


def test_a_long_lossy_chat_keeps_hitting_and_never_encodes_twice(url_of, profile):
    url = url_of("disk", codec=LOSSY)
    with kvc.Store(url, profile=profile) as store:
        hits = [chat_turn(store, 37 * turn) for turn in range(1, 22)]
    assert [hit.tokens for hit in hits] == [37 * turn for turn in range(21)]
    for hit in hits[1:]:
        assert_identical(hits[-1].select(end=hit.tokens), hit)
    first_frames = {
        bytes(open_entry(key, value)[0].payload)
        for key, value in contents(url).items()
        if key_facts(key).end <= 256 and key_facts(key).layer == 0
    }
    assert len(first_frames) == 1


def test_an_exact_reader_gets_nothing_lossy_or_derived(url_of, profile):
    url = url_of("disk")
    with kvc.Store(url, LOSSY, profile=profile) as lossy, kvc.Store(url) as exact:
        stored(lossy, cache_for(tokens(300)))
        assert exact.lookup(NAMESPACE, tokens(300)) == 0
        with kvc.Store([url, f"memory://?codec={LOSSY}"], profile=profile) as mixed:
            assert chat_turn(mixed, 900).layout.lossy
            assert mixed.get(NAMESPACE, tokens(900)).tokens == 900
        assert any(key_facts(key).representation.startswith("lossless") for key in contents(url))

        stored(exact, cache_for(tokens(512)))
        assert_identical(exact.get(NAMESPACE, tokens(900)), cache_for(tokens(512)))
        assert_identical(lossy.get(NAMESPACE, tokens(512)), cache_for(tokens(512)))
        assert lossy.get(NAMESPACE, tokens(900)).layout.lossy


def test_a_lossy_reader_takes_only_its_own_settings_and_profile(url_of, profile):
    url = url_of("disk")
    with kvc.Store(url, LOSSY, profile=profile) as store:
        store.put(cache_for(tokens(300)))
    before = contents(url)
    for codec, used in (("transform:step=0.04", profile), (LOSSY, synthetic_profile(seed=1))):
        with kvc.Store(url, codec, profile=used) as other:
            assert other.get(NAMESPACE, tokens(300)).tokens == 0
    assert contents(url) == before


@pytest.mark.parametrize("kind", ["disk", "redis", "cluster"])
def test_a_second_machine_gets_the_profile_from_the_store(kind, url_of, profile, tmp_path, monkeypatch):
    url = url_of(kind, codec=LOSSY, size="200kB")
    with kvc.Store(url, profile=profile, timeout=20) as store:
        for seed in range(30):  # enough to evict all that can be
            stored(store, cache_for(tokens(300, seed)))
        assert store.stats().tiers[0].evictions
    monkeypatch.setenv("KVCOMPRESS_HOME", str(tmp_path / "other-machine"))
    with kvc.Store(url, timeout=20) as store:
        assert store.get(NAMESPACE, tokens(300, 29)).tokens == 300
    assert (tmp_path / "other-machine" / "profiles" / f"{profile.id}.v2.safetensors").is_file()


def test_the_newest_profile_wins_wherever_it_is(url_of, profile, home):
    url, newer = url_of("disk", codec=LOSSY), synthetic_profile(seed=1)
    for seed, used in ((1, newer), (2, profile)):
        with kvc.Store(url, profile=used) as store:
            store.put(cache_for(tokens(50, seed)))
    keep_profile(profile)
    with kvc.Store(url) as store:
        assert [store.lookup(NAMESPACE, tokens(50, seed)) for seed in (1, 2)] == [50, 0]


def test_with_no_profile_anywhere_a_write_gives_the_command(url_of, home):
    with kvc.Store(url_of("disk"), "transform") as store:
        assert store.get(NAMESPACE, tokens(9)).tokens == 0
        with pytest.raises(kvc.ProfileError, match="run: kvcompress calibrate --model synthetic"):
            store.put(cache_for(tokens(9)))


def test_a_profile_too_large_for_a_tier_is_reported_once(url_of, profile, caplog):
    with kvc.Store(url_of("redis", size=profile.nbytes - 1), LOSSY, profile=profile) as store:
        for seed in range(3):
            stored(store, cache_for(tokens(20, seed)))
        assert store.lookup(NAMESPACE, tokens(20)) == 20
    assert caplog.text.count("no room for profile") == 1


def test_a_hit_is_promoted_by_copying_its_bytes(url_of, profile):
    near, far = url_of("disk"), url_of("redis", codec=LOSSY)
    with kvc.Store(far, profile=profile) as store:
        store.put(cache_for(tokens(600)))
    with kvc.Store([near, far], profile=profile) as store:
        first = store.get(NAMESPACE, tokens(600))
        store.flush()
        assert_identical(store.get(NAMESPACE, tokens(600)), first)
        assert [tier.hit_tokens for tier in store.stats().tiers] == [600, 600]
    assert contents(near) == contents(far)


def test_each_tier_has_its_own_codec_and_the_first_is_read(url_of, profile):
    far = url_of("redis", codec=LOSSY)
    with kvc.Store(["memory://", far], profile=profile) as store:
        store.put(cache_for(tokens(300)))
        assert_identical(store.get(NAMESPACE, tokens(300)), cache_for(tokens(300)))
    assert {key_facts(key).representation.split("-")[0] for key in contents(far)} == {"transform"}


@pytest.mark.parametrize("kind", ["memory", "disk", "redis", "cluster"])
def test_eviction_takes_a_prefixs_end_before_its_beginning(kind, url_of):
    entry = cache_for(tokens(256)).nbytes
    with kvc.Store(url_of(kind, size=6 * entry + entry * 3 // 4), "none", queue_size=4 * entry, timeout=20) as store:
        stored(store, cache_for(tokens(10 * 256)))
        assert store.lookup(NAMESPACE, tokens(5000)) == 6 * 256
        stored(store, cache_for(tokens(2 * 256, 1)))
        assert store.get(NAMESPACE, tokens(5000)).tokens == 4 * 256
        stored(store, cache_for(tokens(256, 2)))
        assert [store.lookup(NAMESPACE, tokens(5000, seed)) for seed in range(3)] == [4 * 256, 256, 256]


def test_a_hit_in_one_tier_renews_the_prefix_in_the_others(server):
    with kvc.Store(["memory://", f"{server.url}?ttl=1h"]) as store:
        stored(store, cache_for(tokens(300)))
        names = [f"kvcompress:kv:{key}" for key in contents(server.url)]
        assert all(server.client().expire(name, 50) for name in names)
        store.get(NAMESPACE, tokens(300))
    assert all(server.client().ttl(name) > 3000 for name in names)


def test_writes_wait_in_a_bounded_queue_and_keep_their_own_copy(monkeypatch):
    gate, put = threading.Event(), MemoryTier.put
    monkeypatch.setattr(MemoryTier, "put", lambda *arguments: gate.wait(30) and put(*arguments))
    caches = [cache_for(tokens(256, seed)) for seed in range(4)]
    with kvc.Store("memory://", queue_size=5 * caches[0].nbytes // 2) as store:
        assert [store.put(cache, block=False) for cache in caches] == [True, True, False, False]
        caches[1].layers[0].tensors["key"].zero_()
        stats = store.stats()
        assert stats.dropped_writes == 2 and 0 < stats.queued_bytes <= 2.5 * caches[0].nbytes
        assert not store.flush(0.01) and store.get(NAMESPACE, tokens(256, 9)).tokens == 0
        gate.set()
        assert store.flush() and store.stats().queued_bytes == 0
        assert_identical(store.get(NAMESPACE, tokens(256, 1)), cache_for(tokens(256, 1)))


@pytest.mark.parametrize("kind", ["memory", "disk", "redis"])
def test_large_raw_entries_do_not_change_with_the_cache_or_with_later_ones(kind, url_of):
    def wide(seed):
        layers = [kvc.Layer({"key": random_floats((4, 600, 128), torch.float32, seed)})] * 2
        return kvc.KVCache(layers, tokens(600, seed), model=MODEL)

    with kvc.Store(url_of(kind), "none", timeout=20) as store:
        for seed in range(3):
            store.put(cache := wide(seed))
            cache.layers[0].tensors["key"].zero_()
        restored = [store.get(kvc.Namespace.of(cache.layout), tokens(600, seed)) for seed in range(3)]
    for seed, found in enumerate(restored):
        assert_identical(found, wide(seed))


def test_fetching_overlaps_decoding(monkeypatch, tmp_path):
    fetches, get, decode = threading.Semaphore(0), DiskTier.get, LosslessCodec.decode_packed
    overlapped = []

    def decode_once_the_next_batch_is_asked_for(self, *arguments):
        if not overlapped:
            overlapped.append(None)
            overlapped[0] = fetches.acquire(timeout=10) and fetches.acquire(timeout=10)
        return decode(self, *arguments)

    with kvc.Store(tmp_path) as store:
        stored(store, cache_for(tokens(20_000)))
        monkeypatch.setattr(DiskTier, "get", lambda self, keys: fetches.release() or get(self, keys))
        monkeypatch.setattr(LosslessCodec, "decode_packed", decode_once_the_next_batch_is_asked_for)
        assert store.get(NAMESPACE, tokens(20_000)).tokens == 20_000
    assert overlapped[0]


def test_a_process_that_just_exits_finishes_its_writes(url_of):
    urls = [url_of("disk"), url_of("redis")]
    script = "import sys; from support.stores import *; kvc.Store(sys.argv[1:]).put(cache_for(tokens(9000)))"
    done = subprocess.run([sys.executable, "-c", script, *urls], cwd=Path(__file__).parents[1], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    for url in urls:
        with kvc.Store(url) as store:
            assert_identical(store.get(NAMESPACE, tokens(9000)), cache_for(tokens(9000)))


def test_threads_share_a_store(url_of):
    def work(number):
        ids = tokens(100 + 70 * (number % 9), number % 5)
        hit = store.get(NAMESPACE, ids)
        assert_identical(hit, cache_for(ids[: hit.tokens]))
        store.put(cache_for(ids))
        return hit.tokens

    with kvc.Store(["memory://?size=300kB", url_of("disk", size="1MB")]) as store, ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(work, range(160))) == store.stats().hit_tokens > 0
    assert not any(tier.errors for tier in store.stats().tiers)


def test_nan_skips_only_the_lossy_tier(profile, caplog):
    cache = cache_for(tokens(20))
    cache.layers[1].tensors["key"][0, 9, 0] = torch.nan
    with kvc.Store([f"memory://?codec={LOSSY}", "memory://"], profile=profile) as store:
        store.put(cache)
        assert_identical(store.get(NAMESPACE, tokens(20)), cache)
        assert store.stats().failed_writes == 1 and "layer 1 has NaN" in caplog.text


def test_a_cache_that_cannot_be_keyed_is_refused():
    cache = cache_for(tokens(20))
    with kvc.Store("memory://") as store:
        for arguments, message in (
            ((kvc.KVCache(cache.layers, cache.token_ids),), "which model"),
            ((kvc.KVCache(cache.layers, model=NAMESPACE.model),), "token ids"),
            ((cache.select(start=5),), "token ids"),
            ((cache, NAMESPACE, tokens(20, 1)), "not those of the cache"),
            ((cache.to_dtype(torch.float16), NAMESPACE), "another shape or dtype"),
            ((cache_for(tokens(20), ModelId("b", "b")), NAMESPACE), "the namespace is that of"),
        ):
            with pytest.raises(kvc.KVCompressError, match=message):
                store.put(*arguments)
    with pytest.raises(kvc.UsageError, match="closed"):
        store.put(cache)


def test_statistics_reach_prometheus(url_of):
    registry = CollectorRegistry()
    with kvc.Store(["memory://", url_of("tls")], timeout=20) as store:
        registry.register(store.collector())
        stored(store, cache_for(tokens(300)))
        store.get(NAMESPACE, tokens(400))
    memory = {"tier": "memory://"}
    assert registry.get_sample_value("kvcompress_requested_tokens_total") == 400
    assert registry.get_sample_value("kvcompress_tier_hit_tokens_total", memory) == 300
    assert registry.get_sample_value("kvcompress_tier_ratio", memory) > 1
    assert registry.get_sample_value("kvcompress_tier_seconds_count", memory | {"call": "get"}) == 1
    assert registry.get_sample_value("kvcompress_misses_total", {"reason": "new_ending"}) == 1
    assert b"rediss://127.0.0.1" in generate_latest(registry) and b"s3cr3t" not in generate_latest(registry)


def test_other_packages_add_tiers_and_codecs(tmp_path, monkeypatch):
    (tmp_path / "acme.py").write_text(
        "from kvcompress.codecs.raw import RawCodec\n"
        "from kvcompress.storage.tiers.memory import MemoryTier\n"
        "class Shelf(MemoryTier): pass\n"
        "class Backwards(RawCodec):\n"
        "    name = 'backwards'\n"
        "    def encode(self, block): return super().encode(block)[::-1]\n"
        "    def decode(self, payload, *rest): return super().decode(memoryview(bytes(payload)[::-1]), *rest)\n"
    )
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[kvcompress.tiers]\nshelf = acme:Shelf\ns3 = acme:Shelf\n"
        "[kvcompress.codecs]\nbackwards = acme:Backwards\nwrong = acme:Shelf\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with kvc.Store("shelf://?codec=backwards") as store:
        store.put(cache_for(tokens(300)))
        assert_identical(store.get(NAMESPACE, tokens(300)), cache_for(tokens(300)))
    assert type(open_url("s3://").tier).__name__ == "Shelf"  # as before there was one of ours
    with pytest.raises(kvc.UsageError, match="not a Codec"):
        kvc.Store("shelf://", "wrong")
