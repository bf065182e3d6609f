"""Which device codes, within what bound, and the store and the paged hooks on top of the kernels."""

import shutil
import threading
import weakref
from pathlib import Path

import pytest
import torch
from support.caches import assert_identical, correlated_cache, rms_error
from support.devices import empty_blocks
from support.stores import NAMESPACE, stored

import kvcompress as kvc
from kvcompress.codecs import on_device
from kvcompress.codecs.lossless import LosslessCodec
from kvcompress.codecs.transform.device import slices
from kvcompress.connectors.paged import PagedCache, PagedStore
from kvcompress.core import threads
from kvcompress.core.view import DenseView
from kvcompress.runtime import device as runtime
from kvcompress.storage.save.writer import Writer

# Finer ones are too fine for the kernels, with this profile.
LOSSY = "transform:step=0.08"


@pytest.fixture
def fresh_profile(profile):
    """With nothing on any device yet."""
    return kvc.Profile(profile.header, profile.tensors)


@pytest.fixture
def waits(monkeypatch):
    found, original = [], on_device.finish_stream
    monkeypatch.setattr(on_device, "finish_stream", lambda device: found.append(original(device)))
    return found


def test_a_prepared_store_codes_where_the_cache_is_and_waits_once_a_batch(device, fresh_profile, waits, monkeypatch):
    cache, store = correlated_cache(20), kvc.Store("memory://", LOSSY, profile=fresh_profile)
    with device.kernels():
        store.prepare(NAMESPACE, device=device.name)
        for name in ("analysis", "synthesis"):
            monkeypatch.setattr(fresh_profile.matrices, name, None)
        waits.clear()
        stored(store, cache.to_device(device.name))
        restored = store.get(NAMESPACE, cache.token_ids, device=device.name)
    assert len(waits) == 2 and (restored.device.type, restored.tokens) == (device.name, 20)
    monkeypatch.undo()
    on_host = store.get(NAMESPACE, cache.token_ids)
    assert rms_error(on_host, cache) < 0.02 and rms_error(restored.to_device("cpu"), on_host) < 4e-3


@pytest.mark.parametrize("codec", ["lossless", LOSSY])
def test_blocks_are_saved_and_loaded_by_the_kernels_with_what_was_prepared(device, fresh_profile, codec, monkeypatch):
    cache, store = correlated_cache(20), kvc.Store("memory://", codec, profile=fresh_profile)
    if codec == "lossless":  # so that so few tokens pay for their tables
        cache = cache.to_dtype(torch.float32)
    dtype = next(cache.parts()).dtype
    (source, table), (target, _) = (empty_blocks(cache.layout, device.name, dtype=dtype) for _ in range(2))
    source.scatter(cache, table)
    with device.kernels():
        saver, loader = PagedStore(store, source), PagedStore(store, target)
        for name in ("analysis", "synthesis"):
            monkeypatch.setattr(fresh_profile.matrices, name, None)
        assert saver.save(cache.token_ids, table, 0, 20) and saver.flush()
        assert loader.load(cache.token_ids, table, 0, 20) == (20, codec != "lossless")
    assert rms_error(target.gather(table, 0, 20, device="cpu"), cache) <= (0 if codec == "lossless" else 0.02)


def test_a_long_prompt_goes_in_slices_that_give_the_same_bytes(device, fresh_profile, monkeypatch, waits):
    cache, sizes, original = correlated_cache(12).to_device(device.name), [], slices.Slice.encode
    monkeypatch.setattr(
        slices.Slice, "encode", lambda work, *given: sizes.append(len(given[0])) or original(work, *given)
    )
    with device.kernels():
        whole = kvc.compress(cache, LOSSY, profile=fresh_profile, frame_tokens=6)
        runtime.workspace_for(cache.device).limit = 4 * slices.encoding_scratch(96, 64)
        assert kvc.compress(cache, LOSSY, profile=fresh_profile, frame_tokens=6) == whole
    assert sizes == [4, 1, 1, 1, 1] and len(waits) == 2


def test_what_passes_the_bound_is_the_hosts_and_that_is_said_once(device, fresh_profile, monkeypatch, caplog):
    cache = correlated_cache(6)
    monkeypatch.setenv("KVCOMPRESS_DEVICE_MEMORY", "4KB")
    for codec in ("lossless", LOSSY):
        expected = kvc.compress(cache, codec, profile=fresh_profile)
        with device.kernels(None) as left:
            assert kvc.compress(cache.to_device(device.name), codec, profile=fresh_profile) == expected
        assert left
    assert caplog.text.count("device_memory") == 1


def test_matrices_count_against_the_bound_until_their_profile_is_gone(device, profile):
    own, data = kvc.Profile(profile.header, profile.tensors), kvc.compress(correlated_cache(2), LOSSY, profile=profile)
    with device.kernels():
        kvc.decompress(data, profile=own, device=device.name)
        workspace = runtime.workspace_for(torch.device(device.name))
    assert 0 < workspace.held_bytes <= 2 * 2 * 56 * 56
    own.matrices.forget()
    assert workspace.held_bytes == 0


def test_a_save_counts_against_the_bound_while_it_waits_in_the_store(device, monkeypatch):
    released, store = threading.Event(), kvc.Store("memory://")
    monkeypatch.setattr(Writer, "write", lambda *_: released.wait(60))
    workspace, cache = runtime.Workspace(torch.device(device.name)), correlated_cache(20)
    store.put(workspace.hold(cache.nbytes, lambda: cache.copy(device.name)), copy=False)
    held = workspace.held_bytes
    released.set()
    assert store.flush() and (held, workspace.held_bytes) == (cache.nbytes, 0)


def test_entries_of_format_1_are_the_hosts_and_that_is_said_once(device, tmp_path, caplog):
    golden = Path(__file__).parents[1] / "golden" / "v1"
    cache = kvc.load_dump(golden / "stored.safetensors")
    with kvc.Store(shutil.copytree(golden / "store", tmp_path / "store")) as store, device.kernels(None):
        for _ in range(2):
            hit = store.get(kvc.Namespace.of(cache.layout), cache.token_ids, device=device.name)
            assert_identical(hit.to_device("cpu"), cache)
    assert caplog.text.count("format 1") == 1


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_running_out_of_memory_never_fails_a_request(device, fresh_profile, monkeypatch, caplog):
    cache, store = correlated_cache(20), kvc.Store("memory://", LOSSY, profile=fresh_profile)
    (source, table), (target, _) = (empty_blocks(cache.layout, device.name) for _ in range(2))
    source.scatter(cache, table)
    monkeypatch.setattr(slices, "_multiply", out_of_memory)
    monkeypatch.setattr(slices, "decode_stripes", out_of_memory)
    with device.kernels(on_host=4):
        saver, loader = PagedStore(store, source), PagedStore(store, target)
        assert saver.save(cache.token_ids, table, 0, 20) and saver.flush()
        assert loader.load(cache.token_ids, table, 0, 20) == (20, True)
    assert rms_error(target.gather(table, 0, 20, device="cpu"), cache) < 0.02
    assert caplog.text.count("out of memory") == 1

    # With no memory even for one frame, a load misses and a save is dropped.
    monkeypatch.setattr(PagedCache, "scatter", out_of_memory)
    monkeypatch.setattr(PagedCache, "gather", out_of_memory)
    with device.kernels(None):
        assert loader.load(cache.token_ids, table, 0, 20) == (0, False)
        saver.save(cache.token_ids, table, 0, 20, salt="another")
    assert saver.flush() and store.stats().dropped_writes == 1
    assert store.lookup(NAMESPACE, cache.token_ids) == 20


def test_a_batch_that_fails_midway_keeps_its_earlier_slices_until_the_device_has_finished(device, monkeypatch):
    alive, seen = weakref.WeakSet(), []

    def one_slice():
        alive.add(finish := list)
        return finish

    monkeypatch.setattr(on_device, "finish_stream", lambda _: seen.append(len(alive)))
    view = DenseView(correlated_cache(2).to_device(device.name))
    coder = LosslessCodec().device_coder(view, runtime.Workspace(view.device))
    with pytest.raises(torch.OutOfMemoryError):
        coder.wait(make() for make in (one_slice, out_of_memory))
    assert seen == [1]


def test_without_triton_the_host_codes_on_every_core_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(runtime, "_has_triton", lambda: False)
    monkeypatch.setattr(threads, "_has_every_core", False)
    monkeypatch.setattr(threads, "_cores", lambda: 37)
    runtime.warn_once.cache_clear()
    assert runtime.workspace_for(torch.device("cpu")) is None and threads.thread_count() != 37 and not caplog.text
    assert [runtime.workspace_for(torch.device("cuda", 0)) for _ in range(2)] == [None, None]
    assert threads.thread_count() == 37 and caplog.text.count("Triton is not installed") == 1


def test_forcing_the_kernels_where_they_cannot_run_is_explained(monkeypatch):
    monkeypatch.setenv("KVCOMPRESS_KERNEL", "triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(kvc.UsageError, match="TRITON_INTERPRET=1"):
        kvc.compress(correlated_cache(2))
    monkeypatch.setattr(runtime, "_has_triton", lambda: False)
    with pytest.raises(kvc.UsageError, match="not installed"):
        kvc.compress(correlated_cache(2))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["", "scalar"])
@pytest.mark.parametrize("codec", ["none", "lossless", "int8", LOSSY])
def test_a_long_cache_on_a_gpu_comes_back_whoever_codes_it(profile, codec, kernel, monkeypatch, waits):
    monkeypatch.setenv("KVCOMPRESS_KERNEL", kernel)
    cache = correlated_cache(20_000)
    with torch.cuda.stream(torch.cuda.Stream()):
        data = kvc.compress(cache.to_device("cuda"), codec, profile=profile)
        restored = kvc.decompress(data, profile=profile, device="cuda").to_device("cpu")
    assert bool(waits) == (not kernel and codec in ("lossless", LOSSY))
    if restored.layout.lossy:
        assert rms_error(restored, cache) < 0.02
    else:
        assert data == kvc.compress(cache, codec)
        assert_identical(restored, cache)


@pytest.mark.gpu
@pytest.mark.parametrize("codec", ["lossless", LOSSY])
def test_a_gpu_stays_within_its_bound(fresh_profile, codec, monkeypatch):
    monkeypatch.setattr(runtime, "_workspaces", {})
    monkeypatch.setenv("KVCOMPRESS_DEVICE_MEMORY", "100MB")
    cache = correlated_cache(100_000).to_device("cuda")
    kvc.compress(cache.select(end=300), codec, profile=fresh_profile)  # cuBLAS takes a workspace of its own
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kvc.decompress(kvc.compress(cache, codec, profile=fresh_profile), profile=fresh_profile, device="cuda")
    assert torch.cuda.max_memory_allocated() - before <= cache.nbytes + 25e6


def test_a_save_to_the_host_waits_for_its_copy(device, monkeypatch):
    """A GPU is kept busy. Elsewhere the copy is made to land only once its event is awaited."""
    cache, store = correlated_cache(20), kvc.Store("memory://", "none")
    source, table = empty_blocks(cache.layout, device.name, dtype=next(cache.parts()).dtype)
    source.scatter(cache, table)
    hooks = PagedStore(store, source)
    if device.name == "cuda":
        torch.cuda._sleep(10**9)
    else:
        late = kvc.KVCache.empty(cache.layout)
        for tensor in late.parts():
            tensor.zero_()
        monkeypatch.setattr(source, "gather", lambda *_, **__: late)
        monkeypatch.setattr("kvcompress.storage.save.part.mark_stream", lambda _: lambda: late.write(cache))
        monkeypatch.setattr("kvcompress.storage.save.part.await_mark", lambda land: land())
    assert hooks.save(cache.token_ids, table, 0, 20) and hooks.flush()
    assert rms_error(store.get(hooks.namespace, cache.token_ids), cache) == 0
