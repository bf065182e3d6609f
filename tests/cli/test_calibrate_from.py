"""Profiles that need no gradients: from dumps, and in KVTC's style."""

import json

import pytest
from support import models
from support.caches import correlated_cache, rms_error
from support.command import run, succeed

import kvcompress as kvc
from kvcompress.codecs.transform.from_dumps import _suited
from kvcompress.codecs.transform.profile_home import keep_profile, profile_for_model
from kvcompress.connectors.transformers.rope_config import ropes_in
from kvcompress.connectors.transformers.rope_probe import probe_ropes

LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def dumps(tiny, tokenizer, tmp_path):
    paths = [tmp_path / f"{number}.safetensors" for number in range(3)]
    for number, path in enumerate(paths):
        kvc.save_dump(kvc.extract(tiny, tokenizer(models.TEXT[9 * number :] * 12).input_ids), path)
    return paths


def test_dumps_give_a_profile_with_ratios_and_steps_but_no_presets(dumps, tiny_folder, tmp_path, home):
    errors = []
    for model in ([], ["--model", tiny_folder]):
        result = run("calibrate", "--from", *dumps[:2], *model, "-o", tmp_path / "profile", "--force")
        assert (result.status, "RoPE is unknown" in result.err) == (0, not model)
        succeed("compress", dumps[2], "-o", tmp_path / "out", "--codec", "transform:ratio=10", "--force")
        cache = kvc.load_dump(dumps[2])
        assert 10 <= cache.nbytes / (tmp_path / "out").stat().st_size < 10.6
        errors.append(rms_error(kvc.load(tmp_path / "out"), cache))
    assert errors[1] < 0.8 * errors[0]

    curve = json.loads(succeed("inspect", tmp_path / "profile", "--json"))["curve"]
    assert [point["kl"] for point in curve] == [None] * len(curve) != []
    assert f"{curve[0]['ratio']:.4g}" in succeed("inspect", tmp_path / "profile")
    result = run("compress", dumps[2], "-o", tmp_path / "preset", "--codec", "transform")
    assert result.status == 1 and "no presets; give transform:ratio=R" in result.err


def test_neither_kind_displaces_a_profile_with_presets(dumps, tiny, tokenizer, tiny_profile, home):
    keep_profile(tiny_profile)
    kvc.calibrate_from([kvc.load_dump(path) for path in dumps])
    baseline = kvc.calibrate(tiny, tokenizer, samples=3, sample_tokens=64, kvtc=True)
    assert (baseline.groups, baseline.info.calibration.gradients) == ([(0, 1, 2, 3)], False)
    assert all((baseline.tensors[f"layers.{index}.scales"] == 1).all() for index in range(4))
    assert profile_for_model(kvc.identify(tiny)).id == tiny_profile.id
    assert profile_for_model(kvc.identify(tiny), quick=True) is None


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 256}}),
        ("cohere", {}),
        ("gpt_neox", {"rotary_pct": 0.5}),
        ("gemma3_text", {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("gpt2", {}),
    ],
)
def test_a_config_and_a_dump_give_the_rope_that_the_model_has(model_type, settings, tokenizer):
    model = models.build(model_type, **settings)
    found = _suited(kvc.extract(model, tokenizer(models.TEXT * 6).input_ids), ropes_in(model.config))
    expected = probe_ropes(model)
    assert {index: set(named) for index, named in found.items()} == {index: {"key"} for index in expected}
    for index, named in expected.items():
        assert found[index]["key"].interleaved == named["key"].interleaved
        ours = found[index]["key"].frequencies
        assert ours == pytest.approx(named["key"].frequencies[: len(ours)], abs=1e-5)


def test_wrong_dumps_and_options_are_named(dumps, tmp_path, home):
    kvc.save_dump(correlated_cache(200), tmp_path / "foreign")
    kvc.save_dump(correlated_cache(200, model=None), tmp_path / "shape")
    kvc.save_dump(kvc.load_dump(dumps[0]).select(end=100), tmp_path / "short")
    kvc.save_dump(kvc.shard(kvc.load_dump(dumps[0]), 0, 2), tmp_path / "shard")
    for arguments, status, message in [
        (["--from", dumps[0], tmp_path / "foreign"], 1, "several models"),
        (["--from", dumps[0], "--from", tmp_path / "shape"], 1, "has another shape than"),
        (["--from", tmp_path / "short"], 1, "at least 128 tokens"),
        (["--from", tmp_path / "shard"], 1, "is one shard"),
        (["--from", dumps[0], "--quick"], 2, "takes no"),
        (["--from", dumps[0], "--kvtc", "--group-layers", 2], 2, "has them all"),
        ([dumps[0]], 2, "behind --from"),
        ([], 2, "give --model"),
    ]:
        result = run("calibrate", *arguments)
        assert (result.status, message in result.err) == (status, True), result.err
    assert not list(home.rglob("*.safetensors"))
