"""Files that users have stored must open for ever, and docs/format.md must describe them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.caches import (
    BASELINES,
    DTYPES,
    MODEL,
    assert_identical,
    assert_same_layout,
    correlated_cache,
    noise_profile,
    odd_cache,
    random_floats,
    rms_error,
)
from support.reference_decoder.files import decode_file

import kvcompress as kvc
from kvcompress.codecs.records import VERSION
from kvcompress.core.identity import model_digest, sample_of
from kvcompress.core.tensors import bits_of
from kvcompress.kernels.cpu import KERNELS

FOLDERS = [Path(__file__).parents[1] / "golden" / f"v{version}" for version in range(1, VERSION + 1)]


def named_tensors(cache):
    return {
        (i, name): t for i, layer in cache.layers.items() for name, t in (*layer.tensors.items(), *layer.states.items())
    }


def assert_agrees(decoded, expected):
    assert decoded.token_ids.tolist() == expected.token_ids.tolist()
    assert decoded.tensors.keys() == named_tensors(expected).keys()
    for key, tensor in named_tensors(expected).items():
        if decoded.tensors[key].dtype == float:
            np.testing.assert_allclose(decoded.tensors[key], tensor.numpy(), atol=1e-3, rtol=1e-5)
        else:
            assert np.array_equal(decoded.tensors[key], bits_of(tensor).view(f"u{tensor.element_size()}"))


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_golden_files_open(folder, kernel, monkeypatch):
    monkeypatch.setenv("KVCOMPRESS_KERNEL", kernel)
    exact = kvc.load_dump(folder / "exact.safetensors")
    assert_same_layout(exact, odd_cache(300))
    for codec in ("none", "lossless"):
        assert_identical(kvc.load(folder / f"{codec}.kvc"), exact)

    restored = kvc.load(folder / "transform.kvc", profile=kvc.Profile.load(folder / "profile.safetensors"))
    expected = kvc.load_dump(folder / "transform.safetensors")
    assert_same_layout(restored, expected)
    torch.testing.assert_close(list(restored.parts()), list(expected.parts()), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("name", BASELINES)
def test_golden_files_of_the_baselines_open(folder, name):
    restored, expected = kvc.load(folder / f"{name}.kvc"), kvc.load_dump(folder / f"{name}.safetensors")
    torch.testing.assert_close(list(restored.parts()), list(expected.parts()))


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_golden_store_hits_and_takes_more(folder, tmp_path, home):
    cache, copy = kvc.load_dump(folder / "stored.safetensors"), shutil.copytree(folder / "store", tmp_path / "store")
    with kvc.Store(copy, "transform:step=0.05") as store:  # whose profile only the store has
        assert_identical(store.get(kvc.Namespace.of(cache.layout), cache.token_ids), cache)
        lossy = store.get(kvc.Namespace.of(cache.layout, salt="a tenant"), cache.token_ids)
        assert lossy.layout.lossy and lossy.tokens == 260 and rms_error(lossy, cache) < 0.02
        store.put(cache, another := kvc.Namespace.of(cache.layout, salt="another"))
        assert store.get(another, cache.token_ids).tokens == 260 and not store.stats().tiers[0].errors


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("codec", ["none", "lossless", "transform"])
def test_a_decoder_written_from_the_specification_agrees(codec, folder):
    decoded = decode_file((folder / f"{codec}.kvc").read_bytes(), folder / "profile.safetensors")
    assert f"v{max(decoded.versions)}" == folder.name  # also for `none`, whose states use `lossless`
    assert_agrees(decoded, kvc.load_dump(folder / f"{'transform' if codec == 'transform' else 'exact'}.safetensors"))


@pytest.mark.parametrize(
    ("codec", "features"),
    [
        (
            "lossless",
            {"several tables", "flipped sign", "escapes in one step", "fewer than 64 lanes", "short last step"},
        ),
        ("transform", {"sink", "link", "stripes in one stream", "mingled stripes", "short last stripe", "completion"}),
        ("transform", {"escape with raw bits", "raw bits in several words", "raw bits that leave a word short"}),
    ],
)
def test_the_golden_files_of_version_2_cover(codec, features):
    """The tests below cover the rest."""
    folder = FOLDERS[1]
    assert features <= decode_file((folder / f"{codec}.kvc").read_bytes(), folder / "profile.safetensors").seen


def second_opinion(cache, codec, folder, profile=None):
    """Returns the features that the second decoder met."""
    data = kvc.compress(cache, codec, profile=profile)
    if profile:
        profile.save(folder / "profile.safetensors")
    decoded = decode_file(data, folder / "profile.safetensors")
    assert_agrees(decoded, kvc.decompress(data, profile=profile))
    return decoded.seen


def test_the_specification_covers_wide_lossless_tensors(tmp_path):
    # 250 does not divide 2^17, so the number of channels in a stream is rounded.
    tensors = {"key": random_floats((3, 250, 180), torch.bfloat16).float()}
    seen = second_opinion(kvc.KVCache([kvc.Layer(tensors)], range(250)), "lossless", tmp_path)
    assert {"streams in one tensor", "zero bits"} <= seen


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_specification_covers_every_dtype(dtype, tmp_path):
    cache = kvc.KVCache([kvc.Layer({"key": random_floats((4, 250, 30), dtype)})], range(250))
    assert "stored plain" not in second_opinion(cache, "lossless", tmp_path)


@pytest.mark.parametrize(
    ("tokens", "step", "features"),
    [(1, 0.05, {"sink alone"}), (240, 0.5, {"kept < width", "links of one token"})],
)
def test_the_specification_covers_short_and_coarse_frames(tokens, step, features, profile, tmp_path):
    cache = correlated_cache(tokens, torch.float32)
    assert features <= second_opinion(cache, f"transform:step={step}", tmp_path, profile)


def test_the_specification_covers_wide_rows(tmp_path):
    values = torch.randn(1, 200, 600, generator=torch.Generator().manual_seed(0))
    cache = kvc.KVCache([kvc.Layer({"key": values})], range(200), model=MODEL)
    seen = second_opinion(cache, "transform:step=0.5", tmp_path, noise_profile(cache.layout))
    assert {"several streams", "stripes in one stream", "short last stream", "band past 128"} <= seen


def test_the_specification_covers_values_too_large_to_round(profile, tmp_path):
    cache = correlated_cache(30, torch.float32)
    cache.layers[0].tensors["key"][0, 20] = 3e38
    assert "too large to round" in second_opinion(cache, "transform:step=0.05", tmp_path, profile)


def test_model_identity_does_not_drift():
    """Stored caches name their model by this hash."""
    samples = {"a.weight": sample_of(torch.arange(1000.0).view(10, 100)), "b": sample_of(torch.ones(3))}
    config = {"model_type": "llama", "rope_parameters": {"rope_theta": 10000}, "transformers_version": "5"}
    assert model_digest(config, samples) == "3c68b2c1db031b6a98ce7b311b8b17a4"


@pytest.mark.parametrize("shape", [(300, 8), (2, 300, 4), (2, 3, 100, 4)])
def test_states_of_any_shape_are_coded_as_specified(shape, tmp_path):
    cache = kvc.KVCache([kvc.Layer(states={"ssm": random_floats(shape, torch.bfloat16)})], [1, 2, 3])
    data = kvc.compress(cache)
    assert len(data) < 0.9 * cache.nbytes  # or it was stored as it is
    assert_agrees(decode_file(data, tmp_path / "unused"), cache)
