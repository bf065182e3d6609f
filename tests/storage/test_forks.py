"""Prompts that diverge from stored ones inside an entry."""

import io
import random

import pytest
import torch
from msgspec.structs import replace
from support.caches import assert_identical, rms_error
from support.stores import LOSSY, NAMESPACE, cache_for, contents, overwrite, stored, tokens

import kvcompress as kvc
from kvcompress.codecs.container import Container
from kvcompress.storage.index.finder import Finder
from kvcompress.storage.index.forks import fork_key
from kvcompress.storage.keys import FORK_SUFFIX, Chain
from kvcompress.storage.maintenance import Selection, open_inventory
from kvcompress.storage.registry import open_url
from kvcompress.storage.transfer import export_frames


def diverging(shared, seed, length=600):
    return torch.cat([tokens(shared), 1000 + tokens(length - shared, seed)])


def values_of(cache):
    return torch.cat([part.flatten() for part in cache.parts()])


@pytest.mark.parametrize("codec", ["none", "lossless"])
@pytest.mark.parametrize(("shared", "restored"), [(31, 0), (32, 32), (182, 160), (255, 224), (287, 256), (595, 576)])
def test_a_prompt_gets_what_it_shares_to_within_32_tokens(shared, restored, codec):
    with kvc.Store("memory://", codec) as store:
        stored(store, cache_for(tokens(600)))
        ids = diverging(shared, 1)
        found = store.get(NAMESPACE, ids)
        assert store.lookup(NAMESPACE, ids) == found.tokens == restored
        if restored:
            assert_identical(found, cache_for(ids[:restored]))
            assert store.get(NAMESPACE, ids, limit=restored - 3).tokens == restored - 3
        assert store.stats().misses == {"new_ending" if restored else "new": 1}


def test_each_of_a_tree_of_prompts_finds_its_nearest_with_one_fork_for_each_entry(tmp_path):
    rng, known = random.Random(0), [tokens(0)]
    with kvc.Store(tmp_path) as store:
        for number in range(40):
            parent = rng.choice(known)
            ids = torch.cat([parent[: rng.randint(0, len(parent))], 1000 * number + tokens(rng.randint(1, 150))])
            shared = max(int((a := other[: len(ids)]).eq(ids[: len(a)]).cumprod(0).sum()) for other in known)
            found = store.get(NAMESPACE, ids)
            assert shared - shared % 32 <= found.tokens <= shared
            assert not found.tokens or values_of(found).equal(values_of(cache_for(ids[: found.tokens])))
            stored(store, cache_for(ids))
            known.append(ids)
    forks = [item.key for item in open_url(tmp_path).tier.scan() if item.key.endswith(FORK_SUFFIX)]
    assert 10 < len(forks) <= len(contents(tmp_path))


@pytest.mark.parametrize("codec", [LOSSY, "int4", "kivi"])
def test_after_a_lossy_hit_the_shared_tokens_are_stored_again_without_more_loss(codec, profile, tmp_path):
    ids, exact = diverging(182, 1), cache_for(diverging(182, 1))
    with kvc.Store(tmp_path, codec, profile=profile) as store:
        stored(store, cache_for(tokens(600)))
        hit = store.get(NAMESPACE, ids)
        rest = exact.select(start=160)
        stored(store, kvc.KVCache.of(replace(rest.layout, lossy=True), rest.layers, rest.token_ids), NAMESPACE, ids)
        again = store.get(NAMESPACE, ids)
    assert (hit.tokens, again.tokens) == (160, 600)
    assert rms_error(again.select(end=160), hit) < (1e-9 if codec == LOSSY else 0.2) * rms_error(
        hit, exact.select(end=160)
    )


@pytest.mark.parametrize("codec", ["lossless", LOSSY])
def test_an_exported_hit_has_nothing_of_the_other_prompt(codec, profile):
    files = []
    for ending in (1, 2):
        with kvc.Store("memory://", codec, profile=profile) as store:
            stored(store, cache_for(diverging(170, ending)))
            file = io.BytesIO()
            assert export_frames(store, NAMESPACE, tokens(200), file) == 160
            assert_identical(kvc.decompress(file.getvalue(), profile=profile), store.get(NAMESPACE, tokens(200)))
            files.append(file.getvalue())
    assert {frame.layout.end for frame in Container(io.BytesIO(files[0]), "exported").frames()} == {160}
    assert_identical(*(kvc.decompress(file, profile=profile) for file in files))
    assert codec == LOSSY or files[0] == files[1]  # the entropy coder's tables were chosen for the whole entry


def test_neither_a_plan_nor_a_fork_serves_another_prompt_or_tenant(tmp_path):
    with kvc.Store(tmp_path) as store:
        stored(store, cache_for(tokens(200)))
        plan, theirs = store.plan(NAMESPACE, diverging(182, 1)), kvc.Namespace.of(NAMESPACE.shape, salt="theirs")
        assert store.get(NAMESPACE, diverging(170, 2), plan=plan).tokens == 160
        assert_identical(store.get(NAMESPACE, diverging(100, 2), plan=plan), cache_for(tokens(96)))
        assert store.get(theirs, diverging(182, 1), plan=plan).tokens == 0

        (value,) = open_url(tmp_path).tier.get([fork_key(Chain(NAMESPACE, tokens(32).numpy()), 32)])
        overwrite(tmp_path, key := fork_key(Chain(NAMESPACE, tokens(32, 5).numpy()), 32), value)
        assert store.get(NAMESPACE, tokens(200, 5)).tokens == 0
    with open_inventory(tmp_path) as inventory:
        assert inventory.verify(Selection()).damaged == [key]


@pytest.mark.parametrize("fault", ["lost", "damaged"])
def test_a_fork_to_an_unusable_entry_is_a_miss_and_is_then_replaced(fault, tmp_path):
    with kvc.Store(tmp_path) as store:
        stored(store, cache_for(tokens(200)))
        for key, value in contents(tmp_path).items():
            overwrite(tmp_path, key, bytes(len(value))) if fault == "damaged" else open_url(tmp_path).tier.delete([key])
        assert store.get(NAMESPACE, diverging(182, 1)).tokens == 0
        assert store.stats().misses == {"lost" if fault == "damaged" else "new": 1}
        stored(store, cache_for(diverging(182, 1)))
        assert store.get(NAMESPACE, diverging(182, 2)).tokens == 160


def test_a_scheduler_follows_the_forks_of_its_workers_memory():
    finder, ids = Finder(["memory://"], 1, 1), diverging(182, 1)
    with kvc.Store("memory://") as worker:
        outline = worker.prepare(NAMESPACE).outline()
        finder.report(0, worker.take_changes())
        stored(worker, cache_for(tokens(200)))
        finder.report(0, worker.take_changes())
        found = finder.lookup(Chain(NAMESPACE, ids.numpy()), outline, 599)
        assert (found.tokens, found.end) == (160, 160)
        assert_identical(worker.get(NAMESPACE, ids, plan=found.plan), cache_for(ids[:160]))


def test_a_get_waits_for_its_own_stores_write_of_a_prompt_that_it_diverges_from(tmp_path):
    with kvc.Store(tmp_path) as store:
        store.put(cache_for(tokens(600)))
        assert store.get(NAMESPACE, diverging(182, 1)).tokens == 160


def test_a_lossy_chunk_that_was_borrowed_reaches_the_faster_tier(tmp_path):
    with kvc.Store(tmp_path, "int8") as store:
        stored(store, cache_for(tokens(200)))
    with kvc.Store(["memory://", tmp_path], "int8") as store:
        first, second = (store.get(NAMESPACE, diverging(182, seed)) for seed in (1, 2))
        assert [tier.hit_tokens for tier in store.stats().tiers] == [160, 160]
    assert rms_error(second, first) < 0.01


@pytest.mark.parametrize("is_protected", [False, True])
def test_a_shared_beginning_that_is_hit_or_protected_outlasts_other_traffic(is_protected):
    with kvc.Store("memory://?size=300kB") as store:
        store.put(cache_for(tokens(190)), protect=is_protected)
        for seed in range(1, 20):
            stored(store, cache_for(tokens(200, seed)))
            if not is_protected or seed == 19:
                assert store.get(NAMESPACE, diverging(182, seed)).tokens == 160
        assert store.stats().tiers[0].evictions


def test_whole_windows_are_not_borrowed_beyond_a_gap():
    def windowed(count):
        whole = cache_for(tokens(count))
        layers = [
            kvc.Layer(layer.tensors, window=128) for layer in whole.select(start=count - 76 - 256).layers.values()
        ]
        return kvc.KVCache(layers, whole.token_ids, model=whole.layout.model)

    with kvc.Store("memory://") as store:
        stored(store, cache := windowed(1100))
        ids, namespace = diverging(1070, 1, 1200), kvc.Namespace.of(cache.layout)
        assert [store.lookup(namespace, ids, whole_windows=whole) for whole in (False, True)] == [1056, 0]
