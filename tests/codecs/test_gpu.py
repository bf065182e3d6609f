"""The codecs and the store on a GPU, against the same on the host."""

import pytest
import torch
from support.caches import assert_identical, correlated_cache, rms_error
from support.stores import LOSSY, NAMESPACE, stored

import kvcompress as kvc
from kvcompress.codecs.transform import analysis
from kvcompress.connectors.paged import Blocks, PagedCache, PagedStore, paged_layer

# On the CPU these check only the tests themselves.
pytestmark = pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))],
)


@pytest.fixture
def analysed_on(monkeypatch):
    """The devices on which products were done by torch."""
    devices, original = set(), analysis._in_torch
    monkeypatch.setenv("KVCOMPRESS_KERNEL", "scalar")
    monkeypatch.setattr(
        analysis, "_in_torch", lambda block, *rest: devices.add(block.device.type) or original(block, *rest)
    )
    return devices


@pytest.mark.parametrize("codec", ["none", "lossless"])
def test_exact_codecs_are_exact(device, codec):
    cache = correlated_cache(600)
    data = kvc.compress(cache.to_device(device), codec)
    assert data == kvc.compress(cache, codec)
    restored = kvc.decompress(data, device=device)
    assert restored.device.type == device
    assert_identical(restored.to_device("cpu"), cache)


def test_a_store_codes_where_the_cache_is(device, profile, analysed_on):
    cache, store = correlated_cache(600, torch.bfloat16), kvc.Store("memory://", LOSSY, profile=profile)
    stored(store, cache.to_device(device))
    restored, on_host = (store.get(NAMESPACE, cache.token_ids, device=place) for place in (device, "cpu"))
    assert analysed_on == {device} == {restored.device.type} and restored.tokens == 600
    assert rms_error(on_host, cache) < 0.02 and rms_error(restored.to_device("cpu"), on_host) < 2e-3


def test_blocks_are_saved_and_loaded_on_their_device(device, profile, analysed_on):
    cache, table = correlated_cache(600), Blocks(range(63, -1, -1))

    def engine():
        memories = [torch.zeros(64, 2, 16, 14, dtype=torch.bfloat16, device=device) for _ in cache.layers]
        return PagedCache([paged_layer("gpu", memory, key_width=8) for memory in memories], cache.layout.model)

    source, target, store = engine(), engine(), kvc.Store("memory://", LOSSY, profile=profile, queue_size="100MB")
    source.scatter(cache, table)
    hooks = PagedStore(store, source)
    assert hooks.save(cache.token_ids, table, 0, 600) and hooks.flush()
    assert PagedStore(store, target).load(cache.token_ids, table, 0, 600) == (600, True)
    assert analysed_on == {device} and rms_error(target.gather(table, 0, 600, device="cpu"), cache) < 0.02
