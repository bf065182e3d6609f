"""Each baseline is the method that it is named after, and takes the bytes that the method should."""

import pytest
import torch
from support.caches import assert_identical, random_floats, rms_error
from support.stores import NAMESPACE, cache_for, stored, tokens

import kvcompress as kvc
from kvcompress.codecs.turboquant import codebook


def cache_of(layers=2, heads=4, length=512, dtype=torch.bfloat16):
    def tensor(seed):
        return random_floats((heads, length, 64), torch.bfloat16, seed).to(dtype)

    return kvc.KVCache([kvc.Layer({"key": tensor(2 * i), "value": tensor(2 * i + 1)}) for i in range(layers)])


def round_trip(cache, spec):
    return kvc.decompress(kvc.compress(cache, spec))


@pytest.mark.parametrize(
    ("spec", "bits"),
    [("fp8", 8), ("int8", 8.25), ("int4", 4.25), ("turboquant:bits=3", 3.25)]
    + [(f"kivi:bits={bits}", bits + 1) for bits in range(2, 9)],
)
def test_bits_are_really_packed(spec, bits):
    cache = cache_of()
    assert bits <= 16 * len(kvc.compress(cache, spec)) / cache.nbytes < bits + 0.02


def test_fp8_is_a_plain_cast():
    cache = cache_of()
    assert rms_error(round_trip(cache, "fp8"), cache.to_dtype(torch.float8_e4m3fn)) == 0


def test_kivi_confines_an_outlying_channel_of_keys_and_an_outlying_token_of_values():
    cache = cache_of(1, dtype=torch.float32)
    key, value = cache.parts()
    key[:, :, 5] *= 1000
    value[:, 5] *= 1000
    key_error, value_error = (
        (a - b).abs() for a, b in zip(round_trip(cache, "kivi").parts(), (key, value), strict=True)
    )
    assert key_error[:, :, 6:].max() < 1.5 and value_error[:, 6:].max() < 1.5


@pytest.mark.parametrize("length", [127, 128, 129, 300])
def test_kivis_window_is_exact(length):
    cache = cache_of(length=length)
    restored, first = round_trip(cache, "kivi:bits=2,window=128"), max(length - 128, 0)
    assert rms_error(restored.select(start=first), cache.select(start=first)) == 0
    assert not first or rms_error(restored.select(start=first - 1), cache.select(start=first - 1)) > 0


def test_a_store_refuses_a_window_and_takes_the_other_codecs(tmp_path):
    with pytest.raises(kvc.UsageError, match="no tokens are the last"):
        kvc.Store("memory://", "kivi:window=8").prepare(NAMESPACE)
    cache = cache_for(tokens(300))
    for spec in ("zstd", "fp8", "int8", "int4", "kivi", "turboquant", "cachegen"):
        with kvc.Store(tmp_path / spec, spec) as store:
            stored(store, cache)
            assert_identical(store.get(NAMESPACE, cache.token_ids), round_trip(cache, spec))


def test_turboquants_codebook_tends_to_maxs_for_a_gaussian():
    assert codebook(4096, 1).tolist() == pytest.approx([-0.7979, 0.7979], abs=1e-3)
    assert codebook(4096, 2)[2:].tolist() == pytest.approx([0.4528, 1.510], abs=1e-3)
    assert codebook(4096, 3)[4:].tolist() == pytest.approx([0.2451, 0.7560, 1.344, 2.152], abs=2e-3)
    assert codebook(3, 2).tolist() == pytest.approx([3**0.5 * n / 4 for n in (-3, -1, 1, 3)], abs=1e-3)  # uniform


def test_turboquants_error_does_not_depend_on_the_direction():
    spikes = kvc.KVCache([kvc.Layer({"key": torch.eye(64)[None]})])
    assert (8 * rms_error(round_trip(spikes, "turboquant:bits=2"), spikes)) ** 2 == pytest.approx(0.117, rel=0.1)


@pytest.mark.parametrize(("layers", "tp"), [(12, 1), (12, 2), (12, 8), (9, 1)])
def test_cachegen_rounds_as_lmcache_does(layers, tp):
    cache = cache_of(layers, length=40, dtype=torch.float32)
    restored = round_trip(cache, f"cachegen:tp={tp}")
    for rank in range(tp):
        for index, layer in kvc.shard(cache, rank, tp).layers.items():
            for name, values in layer.tensors.items():
                top = 15 if layers < 10 or index < {"key": 10, "value": 2}[name] else 7
                peak = values.abs().amax((0, 2), keepdim=True).double()
                expected = (values / peak * top).round() / top * peak
                assert kvc.shard(restored, rank, tp).layers[index].tensors[name].equal(expected.float())


def test_cachegens_levels_are_in_order_and_its_tables_are_small():
    cache = cache_of(12, length=256)
    sizes = [len(kvc.compress(cache, f"cachegen:{level}")) for level in ("fine", "default", "small")]
    assert sizes == sorted(sizes, reverse=True)

    ideal = 0
    for tensor in round_trip(cache, "cachegen:fine").parts():
        symbols = (tensor.float() / tensor.float().abs().amax((0, 2), keepdim=True) * 15).round().long() + 15
        counts = torch.nn.functional.one_hot(symbols, 31).sum(1)
        ideal -= float(torch.special.xlogy(counts, counts / 256).sum()) / 0.693 / 8
    assert ideal < sizes[0] < 1.1 * ideal


def test_cachegen_names_ranks_that_do_not_fit_the_heads():
    with pytest.raises(kvc.MismatchError, match="4 heads cannot be divided by tp=3"):
        kvc.compress(cache_of(), "cachegen:tp=3")
