import json

import pytest
import torch
from msgspec.structs import replace
from safetensors import safe_open
from safetensors.torch import save, save_file
from support.caches import MODEL, correlated_cache, synthetic_profile
from support.command import succeed

import kvcompress as kvc
from kvcompress.codecs.transform.profile_home import keep_profile, load_profile, profile_for_cache, receive_profile
from kvcompress.core.layout import ModelId
from kvcompress.storage.pinned import Newest

OTHER = ModelId("org/other", "1" * 32)


def test_a_profile_keeps_its_id_and_its_results_in_a_file(profile, tmp_path):
    profile.save(tmp_path / "p")
    assert kvc.Profile.load(tmp_path / "p").id == profile.id
    cache = correlated_cache(50)
    assert kvc.compress(cache, "transform", profile=tmp_path / "p") == kvc.compress(cache, "transform", profile=profile)


def test_a_kept_profile_is_found_by_id_by_model_and_by_shape(profile, home):
    assert keep_profile(profile).is_relative_to(home)
    for cache, given in (
        (correlated_cache(9), profile.id),
        (correlated_cache(9), None),
        (correlated_cache(9, model=None), None),
    ):
        assert profile_for_cache(cache.layout, given).id == profile.id
        assert kvc.decompress(kvc.compress(cache, "transform", profile=given)).tokens == 9


def test_the_newest_full_profile_is_chosen_and_older_ones_still_decode(profile, home):
    keep_profile(profile)
    old = kvc.compress(correlated_cache(9), "transform")
    newer, quick = synthetic_profile(seed=1), synthetic_profile(seed=2, quick=True)
    assert keep_profile(newer).parent != keep_profile(quick).parent
    assert profile_for_cache(correlated_cache(9).layout).id == newer.id
    assert kvc.decompress(old).tokens == 9
    assert kvc.decompress(kvc.compress(correlated_cache(9), "transform", profile=quick)).tokens == 9


def test_a_profile_from_very_little_text_never_displaces_a_fuller_one(profile, home, tmp_path):
    starved = kvc.Profile.create(
        replace(profile.info, calibration=replace(profile.info.calibration, text_tokens=3)), profile.tensors
    )
    keep_profile(starved)
    assert profile_for_cache(correlated_cache(9).layout).id == starved.id
    keep_profile(profile)
    assert profile_for_cache(correlated_cache(9).layout).id == profile.id and Newest.of(profile) > Newest.of(starved)


@pytest.mark.parametrize("name", ["handed.safetensors", "profile"])
def test_a_profile_that_was_copied_in_is_found_under_any_name(name, profile, home):
    profile.save(home / "profiles" / name)
    assert kvc.decompress(kvc.compress(correlated_cache(9), "transform")).tokens == 9
    assert (
        keep_profile(profile).name == name and json.loads(succeed("inspect", profile.id, "--json"))["id"] == profile.id
    )


def test_a_kept_profile_is_never_overwritten(profile, home):
    before = keep_profile(profile).stat()
    assert keep_profile(profile).stat().st_ino == before.st_ino


def test_a_damaged_kept_profile_is_written_again(profile, home):
    path = keep_profile(profile)
    path.write_bytes(path.read_bytes()[:-100] + b"\x55" * 100)
    assert keep_profile(profile) == path and kvc.Profile.load(path).id == profile.id


def test_the_file_is_laid_out_as_the_safetensors_library_does(profile):
    ours = profile.to_bytes()
    start = 8 + int.from_bytes(ours[:8], "little")
    header = json.loads(ours[8:start])
    theirs = save(dict(profile.tensors), header["__metadata__"])
    assert json.loads(theirs[8:start]) == header  # the library writes the metadata in any order
    assert ours[start:] == theirs[start:] and profile.contents()[0] == len(theirs)


def test_only_a_sound_profile_with_the_expected_id_is_received(profile, home):
    data = profile.to_bytes()
    for expected, parts in ((profile.id, [data[:-1]]), ("0" * 16, [data])):
        with pytest.raises(kvc.FormatError):
            receive_profile(expected, parts)
    assert not list((home / "profiles").iterdir())
    quick = synthetic_profile(quick=True)
    assert receive_profile(quick.id, quick.contents()[1]).id == quick.id
    assert [path.name for path in home.glob("*/*")] == [f"{quick.id}.v2.safetensors"]
    assert keep_profile(quick).parent.name == "quick-profiles"


def test_a_shape_that_several_models_have_is_not_guessed(profile, home):
    other = synthetic_profile(OTHER)
    keep_profile(profile), keep_profile(other)
    with pytest.raises(kvc.ProfileError, match="several have its shape") as error:
        kvc.compress(correlated_cache(9, model=None), "transform")
    assert profile.id in str(error.value) and other.id in str(error.value)
    assert profile_for_cache(correlated_cache(9, model=MODEL).layout).id == profile.id


def test_without_a_profile_the_command_to_run_is_given(profile, home):
    keep_profile(profile)
    with pytest.raises(kvc.ProfileError, match="run: kvcompress calibrate --model org/other"):
        kvc.compress(correlated_cache(9, model=OTHER), "transform")


def test_a_missing_or_wrong_profile_names_the_one_needed(profile, home):
    data = kvc.compress(correlated_cache(9), "transform", profile=profile)
    with pytest.raises(kvc.ProfileError, match=f"needs profile {profile.id}, which is not in"):
        kvc.decompress(data)
    wrong = synthetic_profile(seed=1)
    with pytest.raises(kvc.ProfileError, match=f"needs profile {profile.id}, but was given profile {wrong.id}"):
        kvc.decompress(data, profile=wrong)


def test_an_unreadable_file_in_the_data_folder_is_passed_over(profile, home):
    (keep_profile(profile).parent / "junk.safetensors").write_bytes(b"junk")
    assert profile_for_cache(correlated_cache(9).layout).id == profile.id


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-9000] + b"\x55" + data[-8999:]])
def test_a_damaged_profile_is_refused(profile, damage, tmp_path):
    profile.save(tmp_path / "p")
    (tmp_path / "p").write_bytes(damage((tmp_path / "p").read_bytes()))
    with pytest.raises(kvc.FormatError, match="damaged"):
        kvc.Profile.load(tmp_path / "p")


def test_a_newer_profile_is_refused(profile, tmp_path):
    profile.save(tmp_path / "p")
    with safe_open(tmp_path / "p", "pt") as file:
        metadata = file.metadata() | {"kvcompress.profile": json.dumps({"version": 7})}
    save_file(profile.tensors, tmp_path / "newer", metadata)
    with pytest.raises(kvc.UnsupportedError, match="version 7"):
        kvc.Profile.load(tmp_path / "newer")


def test_a_dump_is_not_a_profile(tmp_path):
    kvc.save_dump(correlated_cache(3), tmp_path / "dump")
    with pytest.raises(kvc.FormatError, match="is not a profile"):
        kvc.Profile.load(tmp_path / "dump")


def test_a_large_profile_stays_in_its_file_and_notices_a_change(profile, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcompress.codecs.transform.profile._LARGEST_IN_MEMORY", 0)
    monkeypatch.setattr("kvcompress.codecs.transform.profile_file._KEPT_BYTES", 2000)
    cache = correlated_cache(50)
    for name in ("replaced", "overwritten"):
        profile.save(tmp_path / name)
    replaced, overwritten = kvc.Profile.load(tmp_path / "replaced"), kvc.Profile.load(tmp_path / "overwritten")
    synthetic_profile(seed=1).save(tmp_path / "replaced")
    (tmp_path / "overwritten").write_bytes((tmp_path / "replaced").read_bytes())

    data = kvc.compress(cache, "transform", profile=profile)
    assert (replaced.nbytes, kvc.compress(cache, "transform", profile=replaced)) == (profile.nbytes, data)
    with pytest.raises(kvc.ProfileError, match="overwritten while it was in use"):
        kvc.decompress(data, profile=overwritten)


def test_a_large_profile_that_is_cut_short_raises_and_is_loaded_anew_once_whole(profile, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcompress.codecs.transform.profile._LARGEST_IN_MEMORY", 0)
    monkeypatch.setattr("kvcompress.codecs.transform.profile_file._KEPT_BYTES", 2000)
    path = tmp_path / "p"
    profile.save(path)
    loaded = load_profile(path)
    path.write_bytes(b"")
    with pytest.raises(kvc.ProfileError, match="cut short"):
        loaded.save(tmp_path / "copy")
    assert loaded.is_damaged and not (tmp_path / "copy").exists()
    path.write_bytes(profile.to_bytes())
    assert load_profile(path).to_bytes() == profile.to_bytes()


def test_the_curve_leaves_out_a_16_bit_models_own_noise(profile):
    expected = [point.kl for point in profile.info.curve]
    noisy = synthetic_profile(dtype=torch.bfloat16, noise=2 * expected[0])
    assert [point.kl for point in noisy.info.curve] == pytest.approx(expected, rel=0.1)
    drowned = synthetic_profile(dtype=torch.bfloat16, noise=99 * expected[0])
    assert drowned.info.curve[0].kl == pytest.approx(25 * expected[0], rel=0.1)
