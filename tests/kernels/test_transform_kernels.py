"""`transform` in Triton, against the host: the same integers from the same bytes, and as good an encoding."""

import random
from functools import cache

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.caches import rms_error
from support.devices import Family, bits_in, empty_blocks, frame_of, integers_on_device

import kvcompress as kvc
from kvcompress import Layer
from kvcompress.codecs.registry import codec_for
from kvcompress.codecs.transform.quantiser import Quantised
from kvcompress.codecs.transform.side import TOKEN, Side, band_starts
from kvcompress.connectors.paged import Slots
from kvcompress.connectors.paged.view import PagedView, Pool
from kvcompress.core.layout import Rope
from kvcompress.core.view import DenseView


def rope(pairs, interleaved=False, offset=0):
    return {"key": Rope(interleaved, offset, tuple(10_000 ** (-pair / pairs) for pair in range(pairs)))}


FAMILIES = {
    "llama": ([(2, {"key": 16, "value": 16}, rope(8))] * 2, [(0, 1)]),
    "unequal groups, odd widths, partial RoPE": ([(1, {"key": 11, "value": 7}, rope(3))] * 3, [(0, 1), (2,)]),
    "wide heads": ([(1, {"key": 136, "value": 8}, rope(48, offset=40))], [(0,)]),
    "latent": ([(1, {"key": 8, "value": 24}, rope(4, interleaved=True))], [(0,)]),
}
STEP = 0.25


@cache
def family(name="llama"):
    return Family(*FAMILIES[name])


def codec_of(name="llama", step=STEP):
    return codec_for(family(name).cache(0).layout, f"transform:step={step}", family(name).profile)


def assert_as_good_as_the_host(device, name, cache, step=STEP, slack=1.03):
    codec, profile = codec_of(name, step), family(name).profile
    theirs = kvc.compress(cache, codec)
    with device.kernels():
        ours = kvc.compress(cache.to_device(device.name), codec)
        on_device = kvc.decompress(theirs, profile=profile, device=device.name).to_device("cpu")
    on_host = kvc.decompress(theirs, profile=profile)
    error = rms_error(on_host, cache)
    assert on_device.layout == on_host.layout and rms_error(on_device, on_host) < 0.15 * error
    assert len(ours) < slack * len(theirs) and rms_error(kvc.decompress(ours, profile=profile), cache) < slack * error
    return ours


@pytest.mark.parametrize(
    ("name", "dtype", "start", "tokens"),
    [
        ("llama", torch.bfloat16, 0, 257),
        ("unequal groups, odd widths, partial RoPE", torch.float16, 0, 41),
        ("wide heads", torch.float32, 1_000_000, 30),
        ("latent", torch.float32, 250, 40),
        ("latent", torch.float32, 0, 1),
    ],
)
def test_each_family_is_coded_as_well_as_on_the_host(device, name, dtype, start, tokens):
    assert_as_good_as_the_host(device, name, family(name).cache(tokens, dtype, start))


def test_an_unusual_frame_keeps_every_component(device):
    cache, codec = family().cache(20, torch.float32, start=256), codec_of()
    assert Side.read(memoryview(codec.encode(cache)), cache.layout)[0].kept == 32
    cache.layers[1].tensors["value"][0, 7] += torch.linspace(-3, 3, 16)
    with device.kernels():
        (payload,) = codec.encode_batch(DenseView(cache.to_device(device.name)), [cache.layout])
    assert Side.read(memoryview(b"".join(payload)), cache.layout)[0].kept == 128
    assert_as_good_as_the_host(device, "llama", cache, slack=1.1)


@pytest.mark.parametrize("start", [0, 1000])
def test_tokens_near_the_caches_edges_get_the_hosts_steps(device, start):
    plain = family("latent").profile
    profile = kvc.Profile.create(plain.info, plain.tensors | {"groups.0.edge_slope": torch.ones(1)})
    cache = family("latent").cache(40, torch.float32, start)
    codec, chunk = codec_for(cache.layout, "transform:step=2", profile), cache.layout.select(end=start + 37)
    theirs = next(codec.encode_batch(DenseView(cache), [chunk]))
    with device.kernels():
        (ours,) = codec.encode_batch(DenseView(cache.to_device(device.name)), [chunk])
    classes = [Side.read(memoryview(b"".join(found)), chunk)[0].tokens["step_class"] for found in (ours, theirs)]
    assert classes[0].tolist() == classes[1].tolist() and classes[0][-1] < classes[0][20] < 5


def test_a_large_token_gets_no_finer_step_than_its_integers_allow(device):
    plain = family("latent").profile
    profile = kvc.Profile.create(plain.info, plain.tensors | {"groups.0.edge_slope": torch.tensor([9.0])})
    cache = family("latent").cache(9, torch.float32, start=1)
    for tensor in cache.parts():
        tensor[:, 8] *= 2000
    codec = codec_for(cache.layout, "transform:step=1", profile)
    with device.kernels():
        (ours,) = codec.encode_batch(DenseView(cache.to_device(device.name)), [cache.layout])
    for payload in (b"".join(ours), codec.encode(cache)):
        *others, large = Side.read(memoryview(payload), cache.layout)[0].tokens["step_class"]
        assert set(others) == {0} and large > 1


@pytest.mark.parametrize("position", [0, 5])
def test_nan_is_refused_and_huge_values_are_kept(device, position):
    cache, codec = family("latent").cache(9, torch.float32), codec_of("latent")
    cache.layers[0].tensors["value"][0, position, 3] = 3e38
    with device.kernels(on_host=2):
        data = kvc.compress(cache.to_device(device.name), codec)
        restored = kvc.decompress(data, profile=codec.profile, device=device.name)
    assert rms_error(restored.to_device("cpu"), cache) == 0
    cache.layers[0].tensors["value"][0, position, 3] = torch.nan
    with device.kernels(on_host=1), pytest.raises(kvc.InputError, match=f"position {position}"):
        kvc.compress(cache.to_device(device.name), codec)


def test_a_step_too_fine_for_float16_is_the_hosts(device, caplog):
    cache, codec = family("latent").cache(9, torch.float32), codec_of("latent", 0.001)
    with device.kernels(on_host=1):
        data = kvc.compress(cache.to_device(device.name), codec)
    assert data == kvc.compress(cache, codec) and "too fine" in caplog.text


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "options", "rank"),
    [
        ("llama", "gpu", torch.bfloat16, {}, 1),
        ("llama", "cpu", torch.float16, {"channels": {"key": torch.arange(16).flip(0)}}, 0),
        ("llama", "gpu-kv-first", torch.float8_e4m3fn, {"scales": (torch.tensor([0.3, 0.02]), 1.7)}, None),
        ("latent", "latent", torch.float32, {"window": 16}, None),
    ],
)
def test_blocks_are_filled_and_read_as_the_host_does(device, name, kind, dtype, options, rank):
    stored = torch.bfloat16 if "scales" in options else dtype
    cache, codec = family(name).cache(40, stored), codec_of(name)
    part = cache.layout if rank is None else kvc.shard(cache, rank, 2, stage=rank, stages=2).layout
    (ours, table), (theirs, _) = (empty_blocks(part, at, kind, dtype, **options) for at in (device.name, "cpu"))
    where, first = (Slots(range(90, 70, -1), start=17), 17) if "window" in options else (table, 0)
    view, frame = PagedView(Pool(ours), where, range(37)), frame_of(codec, cache.layout, codec.encode_pieces(cache))
    with device.kernels():
        assert list(codec.decode_batch([frame], view)) == [None]
    assert list(codec.decode_batch([frame], PagedView(Pool(theirs), where, range(37)))) == [None]
    found, expected = (blocks.gather(where, 0, 37, device="cpu") for blocks in (ours, theirs))
    error = rms_error(expected, cache.read(expected.layout))
    assert rms_error(found, expected) < 0.3 * error < 0.1

    if rank is None:
        chunk = view.layout.select(start=first)
        with device.kernels():
            (payload,) = codec.encode_batch(view, [chunk])
        again = codec.decode(memoryview(b"".join(payload)), chunk, torch.device("cpu"))
        assert rms_error(again, found.read(chunk)) < 1.2 * error
    ours.scatter(expected, where)
    assert bits_in(ours).equal(bits_in(theirs))  # so nothing was written anywhere else


def random_frame(codec, tokens, kept, per_stream, seed, start=256):
    """Its shifts reach every table, and its integers every size."""
    rng = np.random.default_rng(seed)
    stripes = -(-tokens // 32)
    records = np.zeros(tokens, TOKEN)
    records["place"] = np.argsort(np.argsort(rng.permutation(tokens) // 32, kind="stable"))
    shifts = (rng.integers(-100, 128, count).astype(np.int8) for count in (stripes, len(band_starts(kept))))
    side = Side(codec.step, kept, per_stream, b"", *shifts, records)
    values = rng.laplace(size=tokens * kept) * 4.0 ** rng.integers(-2, 8, tokens * kept)
    quantised = Quantised(side, values.clip(-32768, 32767).astype(np.int32))
    layout = family().cache(tokens, start=start).layout
    return frame_of(codec, layout, codec.write_integers(quantised, 0)), quantised


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 256), st.integers(1, 18), st.integers(1, 8), st.integers(0, 99))
def test_any_integers_are_decoded_alike(device, tokens, kept, per_stream, seed):
    frame, quantised = random_frame(codec_of(), tokens, kept, per_stream, seed)
    (values,), _ = integers_on_device(device, codec_of(), [frame])
    assert values.tolist() == quantised.values.tolist()


def test_a_garbled_stream_gets_the_hosts_verdict_and_integers(device):
    codec, rng, frames = codec_of(), random.Random(0), []
    for seed in range(24):
        frame, _ = random_frame(codec, rng.choice([5, 32, 45]), 6, rng.choice([1, 2]), seed)
        garbled, first = bytearray(frame.payload), int(Side.read(frame.payload, frame.layout)[1][0])
        if seed % 3:
            garbled[rng.randrange(first, len(garbled))] ^= 1 << rng.randrange(8)
        else:
            garbled[first:] = rng.randbytes(len(garbled) - first) if seed % 2 else bytes(len(garbled) - first)
        frames.append(msgspec.structs.replace(frame, payload=memoryview(garbled)))
    found, faults = integers_on_device(device, codec, frames)
    for frame, values, fault in zip(frames, found, faults, strict=True):
        if fault:
            with pytest.raises(kvc.FormatError):
                codec.read_integers(frame.payload, frame.layout)
        else:
            assert values.tolist() == codec.read_integers(frame.payload, frame.layout).values.tolist()
    assert 8 < sum(faults) < len(faults)


def test_a_damaged_frame_gets_a_status_and_spares_the_others(device):
    cache, codec = family("latent").cache(12, torch.float32), codec_of("latent")
    chunks = [cache.layout.select(start=start, end=start + 4) for start in (0, 4, 8)]
    frames = [frame_of(codec, chunk, codec.encode_pieces(cache.read(chunk))) for chunk in chunks]
    frames[0] = msgspec.structs.replace(frames[0], payload=frames[0].payload[:-2])
    states = int(Side.read(frames[1].payload, chunks[1])[1][0])
    frames[1] = frame_of(codec, chunks[1], [frames[1].payload[:states], b"damage", frames[1].payload[states + 6 :]])
    target = kvc.KVCache.empty(cache.layout, device=device.name)
    with device.kernels(on_host=2):
        statuses = list(codec.decode_batch(frames, DenseView(target)))
    assert [type(status) for status in statuses] == [kvc.FormatError, kvc.FormatError, type(None)]
    assert rms_error(target.read(chunks[2]).to_device("cpu"), cache.read(chunks[2])) < STEP


def test_a_frame_of_other_tensors_than_the_views_is_not_written(device):
    cache, codec = family("latent").cache(4, torch.float32), codec_of("latent")
    narrow = kvc.KVCache([Layer({name: torch.zeros(1, 4, 2, device=device.name) for name in ("key", "value")})])
    frame = frame_of(codec, replace(cache.layout, model=None), codec.encode_pieces(cache))
    with device.kernels(on_host=1), pytest.raises(kvc.InputError):
        list(codec.decode_batch([frame], DenseView(narrow)))
    assert not any(tensor.any() for tensor in narrow.parts())
