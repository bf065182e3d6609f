"""What a lookup asks, and what a plan is good for."""

import pickle
from collections import Counter

import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.caches import MODEL, assert_identical
from support.stores import LOSSY, NAMESPACE, cache_for, contents, overwrite, stored, tokens

import kvcompress as kvc
from kvcompress.storage.entries import ShapeFacts, open_pinned, pack_pinned
from kvcompress.storage.keys import key_facts
from kvcompress.storage.maintenance import Selection, open_inventory
from kvcompress.storage.registry import open_url
from kvcompress.storage.tiers.disk import DiskTier


@pytest.fixture
def asked(monkeypatch):
    """The keys of each call of a disk tier's `sizes`."""
    calls, sizes = [], DiskTier.sizes
    monkeypatch.setattr(DiskTier, "sizes", lambda self, keys: calls.append(list(keys)) or sizes(self, keys))
    return calls


def windowed(ids, windows):
    layers = [
        kvc.Layer(layer.tensors, window=w) for layer, w in zip(cache_for(ids).layers.values(), windows, strict=False)
    ]
    return kvc.KVCache(layers, ids, model=MODEL)


@pytest.mark.parametrize(("codec", "most"), [("lossless", 8), (LOSSY, 15)])
def test_a_miss_asks_a_few_keys_however_long_the_prompt(codec, most, tmp_path, profile, asked):
    with kvc.Store(tmp_path, codec, profile=profile) as store:
        for seed in range(1, 4):
            stored(store, cache_for(tokens(100 * seed, seed)))
        asked.clear()
        assert store.get(NAMESPACE, tokens(4096)).tokens == 0
    assert 0 < sum(map(len, asked)) <= most


@pytest.mark.parametrize("windows", [(300, None), (300, 300), (5000, 700)])
def test_a_miss_with_windows_asks_about_a_key_for_each_chunk(windows, tmp_path, asked):
    with kvc.Store(tmp_path) as store:
        stored(store, cache := windowed(tokens(1000, 1), windows))
        asked.clear()
        assert store.lookup(kvc.Namespace.of(cache.layout), tokens(32768)) == 0
    assert 0 < sum(map(len, asked)) <= 32768 // 256 + 10


def test_holes_in_windows_cost_each_key_once(tmp_path, asked):
    cache = windowed(tokens(64 * 256), (2048, None))
    with kvc.Store(tmp_path) as store:
        stored(store, cache)
        lost = [key for key in contents(tmp_path) if key.endswith(".l0") and key_facts(key).end % 1024 == 0]
        open_url(tmp_path).tier.delete(lost)
        asked.clear()
        assert store.lookup(kvc.Namespace.of(cache.layout), cache.token_ids) == 768
    entries = Counter(key for keys in asked for key in keys if key_facts(key).kind == "tokens")
    assert max(entries.values()) == 1 and len(asked) < 64


@given(ends=st.sets(st.integers(1, 800), min_size=1, max_size=5), length=st.integers(1, 900))
def test_the_longest_of_several_short_entries_is_found(ends, length):
    with kvc.Store("memory://", "none") as store:
        for end in ends:
            store.put(cache_for(tokens(end)))
        whole = min(max(ends), length) // 32 * 32
        assert store.lookup(NAMESPACE, tokens(length)) == max([whole, *(end for end in ends if end <= length)])


def test_a_lost_marker_is_written_again(tmp_path):
    with kvc.Store(tmp_path) as store:
        stored(store, cache_for(tokens(300)))
        tier = open_url(tmp_path).tier
        tier.delete([item.key for item in tier.scan() if item.key.endswith("marker.l8")])
        assert store.lookup(NAMESPACE, tokens(300)) == 288
        stored(store, cache_for(tokens(300)))
        assert store.lookup(NAMESPACE, tokens(300)) == 300


def test_entries_without_markers_are_found_until_a_repair_sees_none_left(tmp_path, asked):
    with kvc.Store(tmp_path, "none") as store:
        stored(store, cache_for(tokens(300)))
    tier = open_url(tmp_path).tier
    tier.delete([item.key for item in tier.scan() if key_facts(item.key).kind == "marker"])
    facts, _ = open_pinned(NAMESPACE.shape_key, tier.get([NAMESPACE.shape_key])[0], ShapeFacts)
    overwrite(tmp_path, NAMESPACE.unmarked_key, pack_pinned(NAMESPACE.unmarked_key, facts))

    def after_repair():
        with open_inventory(tmp_path) as inventory, kvc.Store(tmp_path) as store:
            assert len(inventory.shapes) == 1 and not inventory.verify(Selection(), repair=True).damaged
            asked.clear()
            return store.lookup(NAMESPACE, tokens(400)), sum(map(len, asked))

    assert after_repair()[0] == 300
    tier.delete(list(contents(tmp_path)))
    assert after_repair() == (0, 8)


@pytest.mark.parametrize(
    "sent", [lambda plan: pickle.loads(pickle.dumps(plan)), lambda p: msgspec.convert(msgspec.to_builtins(p), type(p))]
)
def test_another_store_loads_a_plan_without_searching(sent, tmp_path, asked, monkeypatch):
    monkeypatch.setattr("kvcompress.storage.save.saver.Saver.mark", lambda *_: None)
    with kvc.Store(tmp_path) as scheduler, kvc.Store(tmp_path) as worker:
        stored(scheduler, cache_for(tokens(700)))
        plan = sent(scheduler.plan(NAMESPACE, tokens(900)))
        asked.clear()
        for limit in (None, 699, 300, 256):
            assert_identical(
                worker.get(NAMESPACE, tokens(900), limit=limit, plan=plan), cache_for(tokens(limit or 700))
            )
    assert not asked


def test_a_wrong_or_stale_plan_never_gives_a_wrong_cache(tmp_path, profile):
    with kvc.Store(tmp_path) as store, kvc.Store(["memory://", tmp_path], LOSSY, profile=profile) as lossy:
        stored(store, cache_for(tokens(700)))
        stored(store, cache_for(tokens(300, 1)))
        stored(lossy, cache_for(tokens(700, 2)))
        plan = store.plan(NAMESPACE, tokens(700))
        assert_identical(store.get(NAMESPACE, tokens(700, 1), plan=plan), cache_for(tokens(300, 1)))
        assert_identical(store.get(NAMESPACE, tokens(600), plan=plan), cache_for(tokens(576)))
        assert store.get(NAMESPACE, tokens(700, 2), plan=lossy.plan(NAMESPACE, tokens(700, 2))).tokens == 0
        for forged in (
            plan._replace(replicas=plan.replicas[1:]),
            plan._replace(tokens=701),
            plan._replace(replicas=()),
        ):
            assert_identical(store.get(NAMESPACE, tokens(800), plan=forged), cache_for(tokens(700)))
        open_url(tmp_path).tier.delete([key for key in contents(tmp_path) if key_facts(key).end == 512])
        assert_identical(store.get(NAMESPACE, tokens(700), plan=plan), cache_for(tokens(256)))
        assert store.stats().tiers[0].damaged == 0


def test_exact_entries_are_taken_after_a_lossy_one(tmp_path, profile):
    cache = cache_for(tokens(1024))
    with kvc.Store(tmp_path, LOSSY, profile=profile) as lossy, kvc.Store(tmp_path) as exact:
        stored(lossy, cache)
        stored(exact, cache.select(start=256), NAMESPACE, cache.token_ids)
        hit = lossy.get(NAMESPACE, cache.token_ids)
    assert hit.layout.lossy and all(map(torch.equal, hit.select(start=256).parts(), cache.select(start=256).parts()))


def test_a_size_that_no_memory_holds_is_a_miss(tmp_path):
    with kvc.Store(tmp_path) as store:
        stored(store, cache_for(tokens(256)))
        plan = store.plan(NAMESPACE, tokens(256))
    huge = plan._replace(replicas=(plan.replicas[0]._replace(tier=1, sizes=(2**60,)),))
    with kvc.Store(["memory://", tmp_path]) as store:
        assert store.get(NAMESPACE, tokens(256), plan=huge).tokens in (0, 256)
        assert store.stats().tiers[1].errors == 1
