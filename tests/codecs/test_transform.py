from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.caches import (
    DTYPES,
    assert_identical,
    assert_same_layout,
    correlated_cache,
    random_floats,
    rms_error,
)

import kvcompress as kvc
from kvcompress.codecs.registry import codec_for
from kvcompress.codecs.transform.groups import groups_of_size, plan_groups
from kvcompress.codecs.transform.profile_info import CurvePoint
from kvcompress.core.layout import LayerLayout, Layout, ModelId, TensorLayout


def round_trip(cache, profile, spec="transform:step=0.05", **options):
    data = kvc.compress(cache, spec, profile=profile, **options)
    return kvc.decompress(data, profile=profile), len(data)


@given(
    tokens=st.sampled_from([0, 1, 2, 3, 4, 5, 33, 255, 256, 257, 600]),
    start=st.sampled_from([0, 2, 4, 255, 100_000]),
    dtype=st.sampled_from(DTYPES),
    step=st.sampled_from([0.02, 0.1, 0.5]),
    frame_tokens=st.sampled_from([3, 100, 256]),
)
def test_the_error_is_bounded_by_the_step(profile, tokens, start, dtype, step, frame_tokens):
    cache = correlated_cache(tokens, dtype, start=start)
    restored, _ = round_trip(cache, profile, f"transform:step={step}", frame_tokens=frame_tokens)
    assert_same_layout(restored, cache)
    assert restored.layout.lossy
    # Rounding to the cache's dtype can double an error; sinks add up to 0.01.
    assert not tokens or rms_error(restored, cache) < 2 * step / 12**0.5 + 0.01


def test_correlated_values_shrink_to_about_a_bit_each(profile):
    cache = correlated_cache(2000, start=5000)
    restored, size = round_trip(cache, profile, "transform:step=0.2")
    assert cache.nbytes / size > 13
    assert rms_error(restored, cache) < 0.035


def test_presets_trade_size_for_the_error_that_they_name(profile):
    cache = correlated_cache(1000, torch.float32)
    sizes = []
    for preset, target in (("fine", 0.003), ("default", 0.008)):
        restored, size = round_trip(cache, profile, f"transform:{preset}")
        assert rms_error(restored, cache) ** 2 <= 1.2 * target
        sizes.append(size)
    assert sizes[0] >= sizes[1]


@pytest.mark.parametrize(
    ("preset", "step", "warning"),
    [("fine", 0.0548, "down to 0.005"), ("small", 0.158, None), ("tiny", 0.2, "up to 0.02")],
)
def test_a_preset_off_the_curve_warns_once(profile, caplog, preset, step, warning):
    curve = [CurvePoint(step=0.1, kl=0.005, ratio=10), CurvePoint(step=0.2, kl=0.02, ratio=20)]
    profile = kvc.Profile.create(replace(profile.info, curve=curve), profile.tensors)
    for _ in range(2):
        codec = codec_for(profile.shape, f"transform:{preset}", profile)
        assert codec.settings.step == pytest.approx(step, rel=0.05)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_a_released_profile_keeps_its_presets_steps():
    released = kvc.Profile.load(Path(__file__).parents[1] / "golden" / "v1" / "profile.safetensors")
    specs = [codec_for(released.shape, f"transform:{preset}", released).spec for preset in ("fine", "default")]
    assert specs == ["transform:step=0.522", "transform:step=0.878"]


@pytest.mark.parametrize("scale", [30, 3000])
def test_unusual_values_cost_bytes_and_are_not_clipped(profile, scale):
    cache = correlated_cache(300, torch.float32)
    _, usual_size = round_trip(cache, profile)
    cache.layers[1].tensors["value"][0, 100:110] = scale * random_floats((10, 6), torch.float32)
    restored, size = round_trip(cache, profile)
    assert size > usual_size
    error = (restored.layers[1].tensors["value"] - cache.layers[1].tensors["value"]).abs().max()
    assert error < 0.1 + 0.005 * scale


@pytest.mark.parametrize("position", [0, 20])
def test_huge_values_stay_finite_and_close(profile, position):
    cache = correlated_cache(30)
    cache.layers[0].tensors["key"][0, position] = 3e38
    restored, _ = round_trip(cache, profile)
    assert all(tensor.isfinite().all() for tensor in restored.parts())
    assert restored.layers[0].tensors["key"][0, position].float().div(3e38).sub(1).abs().max() < 0.02


def test_all_zero_tokens_give_no_nan(profile):
    cache = correlated_cache(20)
    for tensor in cache.parts():
        tensor.zero_()
    restored, _ = round_trip(cache, profile)
    assert rms_error(restored, cache) < 0.03


def test_the_sink_keeps_its_precision_at_any_step(profile):
    cache = correlated_cache(50, torch.float32)
    restored, _ = round_trip(cache, profile, "transform:step=100")
    assert rms_error(restored.select(end=1), cache.select(end=1)) < 0.01
    assert rms_error(restored.select(start=1), cache.select(start=1)) > 0.5


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2])
def test_nan_and_infinity_are_refused_by_layer(profile, bad, dtype):
    cache = correlated_cache(300, dtype)
    cache.layers[2].tensors["value"][1, 280, 3] = bad
    with pytest.raises(kvc.InputError, match=r"layer 2 has NaN or infinity in its value \(head 1, position 280\)"):
        round_trip(cache, profile)


def test_state_beside_lossy_tensors_is_exact(profile):
    plain = correlated_cache(20)
    state = {"ssm": random_floats((3, 5), torch.float32)}
    cache = kvc.KVCache({**plain.layers, 1: kvc.Layer(plain.layers[1].tensors, state)}, plain.token_ids)
    assert round_trip(cache, profile)[0].layers[1].states["ssm"].equal(state["ssm"])


def test_loss_is_never_hidden_by_a_later_exact_codec(profile, tmp_path):
    restored, _ = round_trip(correlated_cache(20), profile)
    kvc.save_dump(restored, tmp_path / "dump")
    again = kvc.decompress(kvc.compress(kvc.load_dump(tmp_path / "dump"), "lossless"))
    assert again.layout.lossy
    assert_identical(again, restored)


def test_autocast_does_not_change_the_result(profile):
    cache = correlated_cache(100, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        inside, _ = round_trip(cache, profile)
    assert_identical(inside, round_trip(cache, profile)[0])


def test_another_model_or_shape_is_refused(profile):
    with pytest.raises(kvc.MismatchError, match=r"from other .*, but profile \w+ is for synthetic"):
        round_trip(correlated_cache(9, model=ModelId("other", "1" * 32)), profile)
    layers = correlated_cache(9).layers
    with pytest.raises(kvc.MismatchError, match="it has 3 layers, not 4"):
        round_trip(kvc.KVCache([layers[0]] * 3), profile)
    narrow = kvc.Layer({name: tensor[:1] for name, tensor in layers[3].tensors.items()})
    with pytest.raises(kvc.MismatchError, match="layer 3 holds 1 head of key 8 and value 6, not 2 heads"):
        round_trip(kvc.KVCache(layers | {3: narrow}), profile)
    with pytest.raises(kvc.MismatchError, match="layers 0-1 are coded together"):
        round_trip(correlated_cache(9).select(layers=[1, 2, 3]), profile)


def test_every_step_has_one_spelling_that_names_it_again(profile):
    layout = correlated_cache(0).layout
    for exponent in range(-1200, 601):
        codec = codec_for(layout, f"transform:step={10 ** (exponent / 100)}", profile)
        again = codec_for(layout, codec.spec, profile)
        assert (again.step, again.spec) == (codec.step, codec.spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("transfrom", "unknown codec 'transfrom'; choose from none, lossless, transform"),
        ("transform:huge", "unknown preset 'huge'"),
        ("transform:bits=2", "unknown option 'bits=2'"),
        ("transform:step=0", "step"),
        ("transform:step=nan", "step"),
        ("transform:step=big", "step"),
        ("transform:small,step=1", "only one of"),
        ("transform:step=1,step=2", "given twice"),
        ("lossless:small", "lossless takes no options"),
    ],
)
def test_a_wrong_spec_is_refused(spec, message):
    with pytest.raises(kvc.UsageError, match=message):
        kvc.compress(correlated_cache(5), spec)


def test_groups_fit_the_budget_and_never_mix_windows():
    def shape(windows):
        tensors = (TensorLayout("key", "bfloat16", 64), TensorLayout("value", "bfloat16", 64))
        return Layout(0, 0, len(windows), {i: LayerLayout(0, 0, 3, 3, tensors, (), w) for i, w in enumerate(windows)})

    assert [len(group) for group in plan_groups(shape([None] * 30), 65_000_000)] == [10] * 3
    assert [len(group) for group in plan_groups(shape([None] * 30), 10**10)] == [15] * 2
    assert [len(group) for group in plan_groups(shape([None] * 3), 1)] == [1] * 3
    assert groups_of_size(shape([8, None, 8, None, 8, 8]), 3) == [(0, 2), (1, 3), (4, 5)]
