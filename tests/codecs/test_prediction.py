"""The transform's steps across tokens: prediction from earlier ones, and a step for each."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support.caches import MODEL, correlated_cache, noise_profile, random_floats, rms_error

import kvcompress as kvc
from kvcompress.codecs.container import Container
from kvcompress.codecs.payload import PayloadReader
from kvcompress.codecs.transform import analysis, codec
from kvcompress.codecs.transform.fitting import HeldBack, fit_profile
from kvcompress.codecs.transform.prediction import WEIGHT_UNIT, find_links
from kvcompress.codecs.transform.profile_info import Calibration
from kvcompress.codecs.transform.side import TOKEN, Side
from kvcompress.codecs.transform.statistics import Statistics
from kvcompress.codecs.transform.version1 import _read_links


def cache_of(rows, **options):
    return kvc.KVCache([kvc.Layer({"key": rows[None]})], start=256, **options)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_repeated_tokens_cost_a_fraction_of_new_ones_at_the_same_error():
    fresh, repeated = cache_of(noise(512, 256)), cache_of(noise(16, 256).repeat(32, 1) + 0.02 * noise(512, 256, seed=1))
    profile, sizes = noise_profile(fresh.layout), []
    for cache in (fresh, repeated):
        data = kvc.compress(cache, "transform:step=0.1", profile=profile)
        assert rms_error(kvc.decompress(data, profile=profile), cache) < 0.031
        sizes.append(len(data))
    assert sizes[1] < sizes[0] / 2.5


def test_links_find_a_mixture_and_stay_within_their_bound():
    values = 20 * noise(256, 128)
    values[100] = 0.5 * values[3] - 0.25 * values[70]
    values[200] = 3 * values[9]
    links = find_links(values.numpy(), np.full(128, 20, np.float32))
    assert (links.sources[100, :2].tolist(), links.weights[100].tolist()) == ([3, 70], [4, -2, 0])
    assert links.sources[200, 0] == 9 and np.abs(links.weights).sum(1).max() == WEIGHT_UNIT


@pytest.mark.parametrize(("distances", "weights"), [([2], [8]), ([0], [8]), ([1, 1], [8, 1])])
def test_an_impossible_link_is_refused_in_both_formats(distances, weights):
    tokens = np.zeros(2, TOKEN)
    tokens["sources"][1, : len(weights)] = (1 - np.array(distances)) % 256
    tokens["weights"][1, : len(weights)] = weights
    (payload, _) = Side(0, 4, 1, b"", np.zeros(1, np.int8), np.zeros(1, np.int8), tokens).payload([b""])
    with pytest.raises(kvc.FormatError, match="impossible prediction"):
        Side.read(memoryview(payload), cache_of(noise(2, 4)).layout)
    stored = bytes([*distances, sum(weight + 7 << 4 * place for place, weight in enumerate(weights))])
    with pytest.raises(kvc.FormatError, match="impossible prediction"):
        _read_links(PayloadReader(stored), np.array([0, len(weights)], np.uint8))


@pytest.mark.parametrize("unusual", [slice(0), slice(7, 8), slice(None)])
def test_a_frame_far_outside_the_leading_components_keeps_them_all(profile, unusual):
    cache = correlated_cache(256, torch.float32, start=256)
    cache.layers[0].tensors["value"][0, unusual] += torch.tensor([2.0, -2, 1, -1, 0, 2])
    data = kvc.compress(cache, "transform:step=0.25", profile=profile)
    frame = next(Container.of_bytes(data, "data").frames())
    assert Side.read(frame.payload, frame.layout)[0].kept == (32 if unusual == slice(0) else 56)
    restored = kvc.decompress(data, profile=profile)
    assert max((a - b).abs().max() for a, b in zip(restored.parts(), cache.parts(), strict=True)) < 0.5


def test_one_outlier_in_a_wide_frame_leaves_no_more_error_than_rounding():
    factors = noise(8, 1024, seed=1)
    statistics = Statistics(cache_of(noise(0, 1024), model=MODEL).layout, [(0,)], {})
    statistics.add(cache_of(noise(2000, 8) @ factors + 0.01 * noise(2000, 1024, seed=2)))
    rows = noise(256, 8, seed=3) @ factors
    profile = fit_profile(statistics, Calibration(False, "noise", 1, 2000, False), [HeldBack(cache_of(rows), None)])
    for outlier in (0, 2, 4, 8, 16, 64):
        rows[7, 100] = outlier
        data = kvc.compress(cache_of(rows), "transform:step=0.5", profile=profile)
        errors = next(kvc.decompress(data, profile=profile).parts())[0] - rows
        assert errors[7].square().mean() < 1.5 * 0.5**2 / 12


def test_tokens_like_those_that_had_large_gradients_get_a_finer_step():
    spread = torch.tensor([3.0] + [1.0] * 47)
    statistics = Statistics(cache_of(noise(0, 48), model=MODEL).layout, [(0,)], {})
    for seed in range(4):
        rows = noise(500, 48, seed=seed) * spread
        statistics.add(cache_of(rows), [cache_of(noise(500, 48, seed=10 + seed) * (rows[:, :1] / 6).exp())])
    cache = cache_of(rows := noise(1000, 48, seed=9) * spread)
    profile = fit_profile(statistics, Calibration(False, "noise", 4, 2000), [HeldBack(cache, None)])
    restored = kvc.decompress(kvc.compress(cache, "transform:step=0.2", profile=profile), profile=profile)
    errors = (next(restored.parts())[0] - rows).square().mean(1)
    assert errors[rows[:, 0] < -3].mean() > 6 * errors[rows[:, 0] > 3].mean()


def test_a_caches_last_tokens_get_finer_steps_if_their_gradients_were_larger_and_a_frames_last_do_not():
    statistics = Statistics(cache_of(noise(0, 48), model=MODEL).layout, [(0,)], {})
    for seed in range(4):
        gradient = noise(500, 48, seed=10 + seed) * (1 + 100 / torch.arange(500, 0, -1))[:, None].sqrt()
        statistics.add(cache_of(noise(500, 48, seed=seed)), [cache_of(gradient)])
    cache = cache_of(rows := noise(770, 48, seed=9))  # the last frame has 2 tokens
    profile = fit_profile(statistics, Calibration(False, "noise", 4, 2000), [HeldBack(cache, None)])
    restored = kvc.decompress(kvc.compress(cache, "transform:step=0.5", profile=profile), profile=profile)
    errors = (next(restored.parts())[0] - rows).square().mean(1)
    assert errors[-8:-2].mean() < errors[250:256].mean() / 8
    assert errors[250:256].mean() == pytest.approx(errors[300:400].mean(), rel=0.25)

    whole = kvc.KVCache([kvc.Layer({"key": rows[None]})], range(770), model=MODEL)
    with kvc.Store("memory://", "transform:step=0.5", profile=profile, queue_size="200kB") as in_slices:
        in_slices.put(whole)
        stored = in_slices.get(kvc.Namespace.of(whole.layout), whole.token_ids)
    assert (
        rms_error(stored, kvc.decompress(kvc.compress(whole, "transform:step=0.5", profile=profile), profile=profile))
        == 0
    )


def test_a_token_that_turns_into_a_sink_gets_a_finer_step():
    def with_sinks(seed, *positions):
        rows = noise(300, 48, seed=seed)
        rows[list(positions)] = 5 + rows[list(positions)] / 10
        return kvc.KVCache([kvc.Layer({"key": rows[None]})], model=MODEL)

    statistics = Statistics(with_sinks(0).select(end=0).layout, [(0,)], {})
    for seed in range(4):
        statistics.add(with_sinks(seed, 0), [with_sinks(10 + seed)])
    cache = with_sinks(9, 0, 150)
    profile = fit_profile(statistics, Calibration(False, "noise", 4, 1200), [HeldBack(cache, None)])
    restored = kvc.decompress(kvc.compress(cache, "transform:step=0.5", profile=profile), profile=profile)
    errors = (next(restored.parts()) - next(cache.parts()))[0].square().mean(1)
    assert errors[150] < errors[100:140].mean() / 50


@pytest.mark.parametrize(
    ("dtype", "ratio", "slack"),
    [
        *((torch.bfloat16, ratio, 1.06) for ratio in (2.5, 7, 12)),
        *((torch.float32, ratio, 1.06) for ratio in (5, 7, 12)),
        (torch.float32, 2.5, 2),  # 13 bits a value would take integers of more than 16
    ],
)
def test_a_ratio_is_met_closely_with_every_byte_counted(profile, dtype, ratio, slack):
    cache = correlated_cache(1000, dtype)
    cache.layers[1].tensors["value"][0, 100:300] += random_floats((200, 6), dtype) / 4  # the curve has not seen this
    data = kvc.compress(cache, f"transform:ratio={ratio}", profile=profile)
    assert ratio <= cache.nbytes / len(data) < slack * ratio
    assert kvc.decompress(data, profile=profile).tokens == 1000


@pytest.mark.parametrize("remembered", [2**30, 0])
def test_a_search_for_a_ratio_analyses_each_frame_once_within_its_bound(remembered, profile, monkeypatch):
    cache = correlated_cache(600)
    monkeypatch.setattr(analysis, "_MOST_REMEMBERED", remembered)
    monkeypatch.setattr(analysis, "_analyse", analyse := Mock(wraps=analysis._analyse))
    monkeypatch.setattr(codec, "quantise", quantise := Mock(wraps=codec.quantise))
    assert cache.nbytes / len(kvc.compress(cache, "transform:ratio=5", profile=profile)) >= 5
    frames = 3 * len(profile.groups)
    assert quantise.call_count >= 3 * frames
    assert analyse.call_count == (frames if remembered else quantise.call_count)


def test_a_codec_that_was_fitted_to_one_cache_codes_another_as_that_other(profile):
    first, second = correlated_cache(300, seed=1), correlated_cache(300, seed=2)
    aiming = codec.TransformCodec(codec.TransformSettings(ratio=5), profile)
    fitted = aiming.fitted(first.nbytes, lambda tried: len(kvc.compress(first, tried)))
    back = kvc.decompress(kvc.compress(second, fitted), profile=profile)
    assert rms_error(back, second) < rms_error(first, second) / 5


def test_narrowing_an_analysis_keeps_the_energy_of_what_it_drops():
    coefficients = np.arange(12, dtype=np.float32).reshape(2, 6)
    wide = analysis.Analysed(np.zeros((0, 8)), coefficients, np.array([1.0, 0.0]), np.zeros(2))
    narrow = wide.narrowed(4)
    assert narrow.coefficients.shape == (2, 4)
    assert narrow.dropped.tolist() == [(16 + 25 + 2) / 4, (100 + 121) / 4]


def test_a_ratio_out_of_reach_is_said_so_and_keeps_a_known_quality(profile, caplog):
    cache = correlated_cache(20, torch.float32)
    data = kvc.compress(cache, "transform:ratio=500", profile=profile)
    assert f"reaches {cache.nbytes / len(data):.1f}" in caplog.text
    assert rms_error(kvc.decompress(data, profile=profile), cache) ** 2 < 1.5 * profile.info.curve[-1].kl


def test_a_store_takes_a_ratios_step_from_the_curve(profile):
    cache = correlated_cache(1024)
    with kvc.Store("memory://", "transform:ratio=7", profile=profile) as store:
        store.put(cache)
        assert store.get(kvc.Namespace.of(cache.layout), cache.token_ids).tokens == 1024
        assert store.stats().tiers[0].ratio == pytest.approx(7, rel=0.1)
