"""Today's code beside the release that knows only format 1. `make test-release` builds that, and runs these."""

import json
import os
from pathlib import Path

import pytest
import torch
from support.caches import assert_identical, correlated_cache, random_floats, rms_error
from support.command import succeed
from support.reference_decoder.files import read_records
from support.release import Release
from support.stores import LOSSY, NAMESPACE, cache_for, tokens

import kvcompress as kvc
from kvcompress.codecs.transform.profile_home import keep_profile
from kvcompress.storage.keys import key_facts
from kvcompress.storage.registry import open_url

INSTALLED = os.environ.get("KVCOMPRESS_RELEASE")

pytestmark = pytest.mark.skipif(not INSTALLED, reason="needs the release: `make test-release`")
each_tier = pytest.mark.parametrize("kind", ["disk", "redis"])
each_codec = pytest.mark.parametrize("codec", ["lossless", LOSSY])


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    release = Release(INSTALLED, tmp_path_factory.mktemp("release"))
    yield release
    release.stop()


@pytest.fixture
def release(started, tmp_path, home):
    """As on two machines, each side has an empty data folder: profiles pass only through the store."""
    started.set_home(tmp_path / "their-home")
    started.assert_genuine()
    yield started
    started.assert_genuine()  # commands import more as they run


@pytest.fixture(scope="module")
def their_profile(started, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    for seed in range(4):
        kvc.save_dump(correlated_cache(500, seed=seed), folder / "dumps" / f"{seed}.safetensors")
    started.set_home(folder / "home")
    started.succeed("calibrate", "--from", folder / "dumps", "--group-layers", 2, "-o", folder / "profile.safetensors")
    return folder / "profile.safetensors"


@pytest.fixture
def calibrated(release, their_profile):
    """The release, with its profile in its data folder."""
    release.set_home(their_profile.parent / "home")
    return release


def put(url, cache, *arguments):
    with kvc.Store(url, timeout=20) as store:
        store.put(cache, *arguments)


def get(url, like):
    """The hit, and how many bytes were loaded for it."""
    with kvc.Store(url, timeout=20) as store:
        store.prepare(namespace := kvc.Namespace.of(like.layout))  # a profile's bytes count as read, too
        before = store.stats().tiers[0].bytes_read
        hit = store.get(namespace, like.token_ids)
    (tier,) = store.stats().tiers
    assert (tier.hit_tokens, tier.errors) == (hit.tokens, 0)
    return hit, tier.bytes_read - before


def values_in(url):
    """Everything that the tier holds, profiles included."""
    tier = open_url(url).tier
    keys = [item.key for item in tier.scan()]
    return dict(zip(keys, map(bytes, tier.get(keys)), strict=True))


def entries_of(values):
    return {key: value for key, value in values.items() if key_facts(key).kind in ("tokens", "state")}


def frame_versions(*values):
    return {record.version for value in values for record in read_records(value) if record.tag == b"KVCF"}


def with_state(cache):
    state = kvc.Layer(states={"ssm": random_floats((2, 300, 4), torch.bfloat16)})
    return kvc.KVCache([*cache.layers.values(), state], cache.token_ids, model=cache.layout.model)


def assert_restores(hit, cache, codec):
    assert hit.tokens == cache.tokens
    if codec == LOSSY:
        assert hit.layout.lossy and rms_error(hit, cache) < 0.03
    else:
        assert_identical(hit, cache)


def assert_repair_spares(release, url):
    """Returns the entries that it takes for a newer version's."""
    before = values_in(url)
    verdict = json.loads(release.succeed("store", "verify", url, "--repair", "--json"))
    assert (verdict["checked"], verdict["damaged"]) == (len(before), [])
    assert values_in(url) == before
    return set(verdict["newer"]) & entries_of(before).keys()


def assert_refused_as_newer(result):
    assert result.status == 1 and result.err.startswith("error: ") and result.err.count("\n") == 1
    assert "version 2" in result.err and "upgrade" in result.err and "damaged" not in result.err


@each_tier
@each_codec
def test_the_release_misses_a_new_entry_and_leaves_it_alone(kind, codec, url_of, release):
    # The two sides give one prompt different values, so that a hit shows whose entries it came from.
    url, ours, theirs = url_of(kind, codec=codec), cache_for(tokens(600)), cache_for(tokens(600), shift=1)
    keep_profile(kvc.Profile.load(Path(__file__).parents[1] / "golden" / "v1" / "profile.safetensors"))
    put(url, ours)
    written = values_in(url)
    entries = entries_of(written)
    assert frame_versions(*entries.values()) == {2}

    assert release.get(url, ours) is None
    assert values_in(url) == written
    release.put(url, theirs)
    assert_restores(release.get(url, theirs), theirs, codec)
    assert written.items() < values_in(url).items()
    assert assert_repair_spares(release, url) == entries.keys()

    hit, loaded = get(url, ours)
    assert_restores(hit, ours, codec)
    assert loaded == sum(map(len, entries.values()))


def test_the_release_passes_over_a_new_profile_in_a_data_folder_that_both_use(url_of, release, profile, home):
    url, cache = url_of("disk", codec=LOSSY), cache_for(tokens(300))
    keep_profile(profile)
    put(url, cache)
    release.set_home(home)
    assert release.get(url, cache) is None


@each_tier
@each_codec
def test_an_entry_of_the_release_hits_and_is_extended(kind, codec, url_of, calibrated):
    url, short, longer = url_of(kind, codec=codec), cache_for(tokens(300)), cache_for(tokens(400))
    calibrated.put(url, short)
    written = values_in(url)
    assert frame_versions(*entries_of(written).values()) == {1}

    hit, loaded = get(url, longer)
    assert_restores(hit, short, codec)
    assert loaded == sum(map(len, entries_of(written).values()))

    rest = kvc.KVCache(longer.select(start=300).layers, start=300, model=NAMESPACE.model, lossy=hit.layout.lossy)
    put(url, rest, NAMESPACE, longer.token_ids)
    added = {key: value for key, value in entries_of(values_in(url)).items() if key not in written}
    assert added and all(frame_versions(value) == {1, 2} for value in added.values())
    assert written.items() < values_in(url).items()

    assert_restores(calibrated.get(url, longer), short, codec)
    assert assert_repair_spares(calibrated, url) == added.keys()
    extended, _ = get(url, longer)
    assert_restores(extended, longer, codec)
    assert_identical(extended.select(end=300), hit)


@each_tier
@pytest.mark.parametrize("codec", ["none", "int8"])
def test_new_states_beside_an_older_codec_leave_the_release_its_own_keys(kind, codec, url_of, release):
    """States always use `lossless`, so here the newer frames belong to a codec that has not changed."""
    url, cache = url_of(kind, codec=codec), with_state(cache_for(tokens(300)))
    expected = kvc.decompress(kvc.compress(cache, codec))
    put(url, cache)
    written = values_in(url)
    newer = {key for key, value in entries_of(written).items() if frame_versions(value) == {2}}

    assert newer and release.get(url, cache) is None
    release.put(url, cache)
    assert_identical(release.get(url, cache), expected)
    assert written.items() < values_in(url).items()
    assert assert_repair_spares(release, url) == newer
    assert_identical(get(url, cache)[0], expected)


@pytest.mark.parametrize("codec", ["none", "lossless", "int8"])
def test_states_of_the_release_hit_and_are_extended(codec, url_of, release):
    url, short, longer = url_of("disk", codec=codec), *(with_state(cache_for(tokens(n))) for n in (300, 400))
    release.put(url, short)
    assert_identical(get(url, longer)[0], release.get(url, short))
    put(url, longer)
    assert (get(url, longer)[0].tokens, release.get(url, longer).tokens) == (400, 300)


def test_an_imported_file_with_new_states_leaves_the_release_its_own_keys(url_of, release, tmp_path):
    url, cache = url_of("disk", codec="int8"), with_state(cache_for(tokens(300)))
    kvc.save(cache, file := tmp_path / "file.kvc", "int8")
    succeed("store", "put", url, file)
    assert_identical(get(url, cache)[0], kvc.load(file))
    release.put(url, cache)
    assert_identical(release.get(url, cache), kvc.load(file))


def test_a_profile_of_the_release_serves_format_2(release, their_profile):
    cache, profile = correlated_cache(300, seed=9), kvc.Profile.load(their_profile)
    data = kvc.compress(cache, LOSSY, profile=profile)
    assert frame_versions(data) == {2}
    assert_restores(kvc.decompress(data, profile=profile), cache, LOSSY)


@each_tier
@each_codec
def test_an_export_of_the_release_is_imported(kind, codec, url_of, calibrated, their_profile, tmp_path):
    source, url, cache = f"file://{tmp_path}/theirs?codec={codec}", url_of(kind, codec=codec), cache_for(tokens(300))
    kvc.save_dump(cache, dump := tmp_path / "like.safetensors")
    calibrated.put(source, cache)
    calibrated.succeed("store", "get", source, "--like", dump, "-o", export := tmp_path / "export.kvc")
    assert frame_versions(export.read_bytes()) == {1}

    succeed("store", "put", url, export, "--profile", their_profile)
    hit, _ = get(url, cache)
    assert_restores(hit, cache, codec)
    # A second rounding would add far more than the two decoders differ by.
    assert rms_error(hit, calibrated.get(source, cache)) < 1e-3


@each_codec
def test_the_release_says_that_a_new_file_or_export_is_newer(codec, url_of, calibrated, their_profile, tmp_path):
    url, cache, profile = url_of("disk", codec=codec), cache_for(tokens(300)), kvc.Profile.load(their_profile)
    keep_profile(profile)
    kvc.save(cache, file := tmp_path / "file.kvc", codec, profile=profile)
    put(url, cache)
    succeed("store", "get", url, "--like", file, "-o", export := tmp_path / "export.kvc")
    before, output = values_in(url), tmp_path / "back.safetensors"
    for given in (file, export):
        for arguments in (("inspect", given), ("decompress", given, "-o", output), ("store", "put", url, given)):
            assert_refused_as_newer(calibrated.run(*arguments))
    assert not output.exists() and values_in(url) == before


@pytest.mark.parametrize("codec", ["none", "zstd", "int8", "kivi"])
def test_a_file_of_an_unchanged_codec_opens_in_the_release(codec, release, tmp_path):
    kvc.save(cache_for(tokens(300)), file := tmp_path / "file.kvc", codec)
    release.succeed("decompress", file, "-o", output := tmp_path / "back.safetensors")
    assert_identical(kvc.load_dump(output), kvc.load(file))


@pytest.mark.parametrize(("codec", "state"), [("int8", True), ("kivi:window=32", False)])
def test_exact_frames_make_a_file_of_an_unchanged_codec_newer(codec, state, release, tmp_path):
    cache = cache_for(tokens(300))
    kvc.save(with_state(cache) if state else cache, file := tmp_path / "file.kvc", codec)
    assert_refused_as_newer(release.run("decompress", file, "-o", output := tmp_path / "back.safetensors"))
    assert not output.exists()


@each_tier
def test_the_releases_repair_leaves_encrypted_values_alone(release, kind, url_of, profile, tmp_path):
    succeed("store", "keygen", "-o", tmp_path / "key")
    url, cache = url_of(kind, codec=LOSSY, key_file=tmp_path / "key"), cache_for(tokens(300))
    with kvc.Store(url, profile=profile, timeout=20) as store:
        store.put(cache)
    before = {item.key for item in open_url(url).tier.scan()}
    verdict = json.loads(release.succeed("store", "verify", url_of(kind), "--repair", "--json"))
    assert not verdict["damaged"] and set(verdict["newer"]) == before == {i.key for i in open_url(url).tier.scan()}
    assert release.get(url_of(kind), cache) is None
    with kvc.Store(url, timeout=20) as store:
        assert store.get(NAMESPACE, cache.token_ids).tokens == 300


def hits(url, namespace, seeds):
    with kvc.Store(url, timeout=20) as store:
        return [store.get(namespace, tokens(256, seed)).tokens for seed in seeds]


@pytest.mark.parametrize("kind", ["disk", "redis", "cluster"])
@pytest.mark.parametrize("repairs", [False, True])
def test_the_release_uses_protected_entries_and_evicts_others(kind, repairs, url_of, release):
    """With `none`, both sides have the same keys."""
    cache = cache_for(tokens(256))
    url = url_of(kind, codec="none", size=round(4.9 * cache.nbytes))
    with kvc.Store(url, timeout=20) as store:
        store.put(cache, protect=True)
    assert_identical(release.get(url, cache), cache)
    if repairs:  # which forgets the protection, until a newer version's does
        release.succeed("store", "verify", url, "--repair")
        succeed("store", "verify", url, "--repair")
    for seed in range(1, 7):
        release.put(url, cache_for(tokens(256, seed)))
    assert hits(url, NAMESPACE, range(7)) == [256, 0, 0, 0, 256, 256, 256]


@pytest.mark.parametrize("kind", ["disk", "redis", "cluster"])
def test_what_the_release_writes_uses_and_evicts_counts_for_its_tenant(kind, url_of, release):
    chunk, other = cache_for(tokens(256)).nbytes, NAMESPACE.with_owner(None, "other")
    theirs = url_of(kind, codec="none", size=round(5.9 * chunk))
    ours = f"{theirs}&tenant_size={round(3.5 * chunk)}"
    for seed in range(3):
        put(ours, cache_for(tokens(256, seed)))
    put(ours, cache_for(tokens(256)), other)
    release.get(theirs, cache_for(tokens(256, 0)))
    put(ours, cache_for(tokens(256, 3)))
    with kvc.Store(ours) as store:
        assert [store.lookup(NAMESPACE, tokens(256, seed)) for seed in range(4)] == [256, 0, 256, 256]
    for seed in (4, 5):  # the second evicts 2
        release.put(theirs, cache_for(tokens(256, seed)))
    assert hits(ours, NAMESPACE, [4, 5]) == [256, 256]  # in Redis, they count from here on
    put(ours, cache_for(tokens(256, 6)))
    assert hits(ours, NAMESPACE, range(7)) == [0, 0, 0, 0, 256, 256, 256] and hits(ours, other, [0]) == [256]
