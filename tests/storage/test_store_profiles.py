"""Nothing about a profile raises from a store, or is repeated for each request."""

import logging
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from msgspec.structs import replace
from support.caches import assert_identical, correlated_cache, synthetic_profile
from support.stores import LOSSY, NAMESPACE, cache_for, contents, overwrite, stored, tokens

import kvcompress as kvc
from kvcompress.codecs.records import VERSION, pack_record
from kvcompress.codecs.transform.profile_home import keep_profile
from kvcompress.storage import pinned
from kvcompress.storage.entries import pack_pinned
from kvcompress.storage.registry import open_url
from kvcompress.storage.tier import Tier
from kvcompress.storage.tiers.disk import DiskTier

POINTER = NAMESPACE.pinned_key("newest")
PART_BYTES = 2**11
HOUR = 3600


class Clock:
    now = 0.0


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Backoffs pass only when a test says so."""
    clock = Clock()
    monkeypatch.setattr("kvcompress.storage.backoff.monotonic", lambda: clock.now)
    return clock


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Profiles have many parts, and their matrices stay in their files."""
    monkeypatch.setattr(pinned, "_PART_BYTES", PART_BYTES)
    monkeypatch.setattr("kvcompress.codecs.transform.profile._LARGEST_IN_MEMORY", 0)
    monkeypatch.setattr("kvcompress.codecs.transform.profile_file._KEPT_BYTES", 2000)


@pytest.fixture(autouse=True)
def new_machine(tmp_path, monkeypatch):
    """Called again, it gives another empty data folder."""
    numbers = count()

    def switch():
        home = tmp_path / f"home{next(numbers)}"
        monkeypatch.setenv("KVCOMPRESS_HOME", str(home))
        return home

    switch()
    return switch


@pytest.fixture(params=["disk", "redis"])
def url(request, url_of, profile):
    """A tier with the profile and one prompt."""
    url = url_of(request.param, codec=LOSSY, timeout=20)
    write(url, profile)
    return url


@pytest.fixture
def loads(monkeypatch):
    """The files that profiles were loaded from."""
    paths = []
    load = kvc.Profile.load
    monkeypatch.setattr(kvc.Profile, "load", lambda path: paths.append(path) or load(path))
    return paths


def write(url, profile, seed=0):
    with kvc.Store(url, profile=profile) as store:
        store.put(cache_for(tokens(300, seed)))


def hit(store, seed=0):
    return store.get(NAMESPACE, tokens(300, seed)).tokens


def parts_of(profile):
    return pinned.Newest.of(profile).keys(NAMESPACE)


def values(url, keys):
    return [value and bytes(value) for value in open_url(url).tier.get(keys)]


def bytes_read(store):
    return store.stats().tiers[-1].bytes_read


def calls(store):
    return sum(latency.calls for latency in store.stats().tiers[-1].latency.values())


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def spoil(path):
    """In place, so that those who have it open see it."""
    with path.open("r+b") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        file.seek(start)
        file.write(b"\x11" * (path.stat().st_size - start))


def cut_short(path):
    path.write_bytes(b"")


def every_request_misses(store):
    store.prepare(NAMESPACE, device="cpu")
    stored(store, cache_for(tokens(300, 7)))
    assert store.lookup(NAMESPACE, tokens(300)) == 0
    assert hit(store) == 0


BAD_POINTERS = {
    "junk": b"junk",
    "another key's": pack_pinned("other", (True, "2030", "0" * 16, 1)),
    "other facts": pack_pinned(POINTER, "text"),
    "a path for an id": pack_pinned(POINTER, (True, "2030", "../../x", 1)),
    "no parts": pack_pinned(POINTER, (True, "2030", "0" * 16, 0)),
    "countless parts": pack_pinned(POINTER, (True, "2030", "0" * 16, 2**40)),
}


@pytest.mark.parametrize("pointer", BAD_POINTERS)
def test_a_damaged_pointer_is_a_miss_for_every_store_until_a_writer_replaces_it(pointer, url, profile, clock, caplog):
    overwrite(url, POINTER, BAD_POINTERS[pointer])
    with kvc.Store(url) as first, kvc.Store(url) as second:
        for store in (first, second, first):
            every_request_misses(store)
            clock.now += HOUR
        assert first.stats().tiers[0].damaged == 1 and len(warnings(caplog)) == 2
        write(url, profile)
        assert hit(first) == 300


def test_a_newer_servers_pointer_is_a_miss_and_stays(url, profile):
    newer = pack_record(b"KVCP", (POINTER, None), version=VERSION + 1)
    overwrite(url, POINTER, newer)
    with kvc.Store(url) as store:
        every_request_misses(store)
    write(url, profile)
    assert values(url, [POINTER]) == [newer]


def test_many_threads_fetch_it_once_and_all_hit(url, profile):
    barrier = threading.Barrier(16)
    half = kvc.Namespace.of(correlated_cache(0, dtype=torch.half).layout)

    def lookup(namespace):
        barrier.wait()
        return store.lookup(namespace, tokens(300))

    with kvc.Store(url) as store, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lookup, [NAMESPACE, half] * 8)) == [300, 0] * 8
        assert profile.nbytes < bytes_read(store) < 1.5 * profile.nbytes


def test_other_threads_do_not_wait_for_a_retry(url_of, profile, clock, monkeypatch):
    url = url_of("disk", codec=LOSSY)
    fetching = threading.Event()
    resume = threading.Event()
    download = pinned.download

    def slow_download(*arguments):
        fetching.set()
        assert resume.wait(60)
        return download(*arguments)

    monkeypatch.setattr(pinned, "download", slow_download)
    with kvc.Store(url) as store, ThreadPoolExecutor(1) as pool:
        assert hit(store) == 0
        write(url, profile)
        clock.now += HOUR
        retry = pool.submit(hit, store)
        assert fetching.wait(60)
        meanwhile = hit(store)
        resume.set()
        assert (meanwhile, retry.result()) == (0, 300)


def test_it_moves_a_few_parts_at_a_time_and_straight_to_the_data_folder(url_of, profile, new_machine, monkeypatch):
    url, sent, fetched = url_of("disk", codec=LOSSY), [], []
    put, get = DiskTier.put, DiskTier.get

    def watched_put(tier, writes):
        sent.append(sum(".profile." in key for key, _ in writes))
        return put(tier, writes)

    def watched_get(tier, keys):
        if ".profile." in keys[0]:
            fetched.append((len(keys), sum(path.stat().st_size for path in home.rglob("*") if path.is_file())))
        return get(tier, keys)

    monkeypatch.setattr(DiskTier, "put", watched_put)
    monkeypatch.setattr(DiskTier, "get", watched_get)
    write(url, profile)
    home = new_machine()
    with kvc.Store(url) as store:
        assert hit(store) == 300
    assert max(sent) == max(fetched)[0] == 4 and sum(sent) == len(parts_of(profile)) > 8
    assert fetched[-1][1] > profile.nbytes / 2
    assert [path.name for path in (home / "profiles").iterdir()] == [f"{profile.id}.v2.safetensors"]


def test_a_lost_part_costs_no_fetch_and_is_all_that_a_writer_sends_again(url, profile, clock, caplog, monkeypatch):
    keys = parts_of(profile)
    sound = values(url, keys)
    open_url(url).tier.delete([keys[-1]])
    with kvc.Store(url) as store:
        every_request_misses(store)
        before = calls(store)
        for _ in range(20):
            store.prepare(NAMESPACE)
            store.put(cache_for(tokens(9)))
        assert calls(store) == before
        clock.now += HOUR
        every_request_misses(store)
        assert bytes_read(store) < PART_BYTES and len(warnings(caplog)) == 1

        overwrite(url, keys[0], b"left alone")
        write(url, profile)
        assert values(url, keys) == [b"left alone", *sound[1:]]
        overwrite(url, keys[0], sound[0])
        clock.now += HOUR
        assert hit(store) == 300


def test_parts_are_cut_where_the_first_release_cuts_them(url, profile):
    keys = parts_of(profile)
    data = profile.to_bytes()
    cuts = [len(data) * number // len(keys) for number in range(len(keys) + 1)]
    assert values(url, keys) == [pack_pinned(key, None, data[cuts[n] : cuts[n + 1]]) for n, key in enumerate(keys)]


def test_a_damaged_part_is_removed_and_a_running_writer_sends_it_again(url, profile, clock):
    keys = parts_of(profile)
    with kvc.Store(url, profile=profile) as writer, kvc.Store(url) as reader:
        stored(writer, cache_for(tokens(50, 1)))
        overwrite(url, keys[5], b"junk")
        every_request_misses(reader)
        assert [key for key, value in zip(keys, values(url, keys), strict=True) if value is None] == [keys[5]]
        clock.now += HOUR
        stored(writer, cache_for(tokens(50, 2)))
        assert hit(reader) == 300


def test_sound_parts_of_another_profile_are_removed_and_not_kept(url, profile, new_machine):
    keys = parts_of(profile)
    data = synthetic_profile(seed=1).to_bytes()
    for number, key in enumerate(keys):
        overwrite(url, key, pack_pinned(key, None, b"" if number else data))
    home = new_machine()
    with kvc.Store(url) as store:
        every_request_misses(store)
    assert not any(values(url, keys)) and not list((home / "profiles").iterdir())


def test_a_fetch_that_keeps_failing_is_tried_ever_more_rarely(url_of, profile, clock, monkeypatch):
    url = url_of("disk", codec=LOSSY)
    write(url, profile)
    overwrite(url, parts_of(profile)[-1], b"junk")
    monkeypatch.setattr(DiskTier, "delete", lambda *_: None)  # as in a read-only folder
    with kvc.Store(url) as store:
        for clock.now in range(1000):
            store.lookup(NAMESPACE, tokens(9))
        assert 8 <= store.stats().tiers[0].damaged <= 11


def test_with_no_profile_a_lookup_rarely_searches_and_a_write_always_does(url_of, profile, monkeypatch):
    with kvc.Store(url_of("disk", codec=LOSSY)) as store:
        for _ in range(20):
            assert hit(store) == 0
        assert store.stats().tiers[0].latency["get"].calls == 1
        with pytest.raises(kvc.ProfileError, match="kvcompress calibrate"):
            store.put(cache_for(tokens(300)))
        keep_profile(profile)
        store.put(cache_for(tokens(300)))
        assert hit(store) == 300


def test_a_pointer_to_a_lost_profile_gives_way_to_an_older_whole_one(url, profile):
    newer = synthetic_profile(seed=1)
    write(url, newer)
    open_url(url).tier.delete(parts_of(newer)[:1])
    write(url, profile)
    with kvc.Store(url) as store:
        assert store.prepare(NAMESPACE).profile.id == profile.id


def test_a_data_folder_that_cannot_be_written_costs_no_second_fetch(url, profile, new_machine, caplog):
    new_machine().write_text("a file")
    with kvc.Store(url) as store:
        assert store.lookup(NAMESPACE, tokens(300)) == 300 and bytes_read(store) < 1.5 * profile.nbytes
        assert hit(store) == 300
    assert "Cannot keep profile" in caplog.text


def test_with_nowhere_to_write_it_every_request_misses(url, new_machine, monkeypatch):
    home = new_machine()
    home.write_text("a file")
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    with kvc.Store(url) as store:
        every_request_misses(store)


def test_a_tiers_profile_that_the_codec_cannot_use_is_a_miss_and_a_write_says_why(url_of, profile, clock):
    url = url_of("disk")
    bare = kvc.Profile.create(replace(profile.info, curve=[]), profile.tensors)
    write(f"{url}codec={LOSSY}", bare)
    with kvc.Store(url, "transform") as store:
        for _ in range(3):
            assert hit(store) == 0
            with pytest.raises(kvc.ProfileError, match="has no presets"):
                store.put(cache_for(tokens(9)))
            clock.now += HOUR
        assert bytes_read(store) < 1.5 * profile.nbytes


def test_a_damaged_kept_file_is_read_once_and_again_when_it_changes(url_of, profile, clock, loads):
    path = keep_profile(profile)
    spoil(path)
    with kvc.Store(url_of("disk", codec=LOSSY)) as store:
        for clock.now in (0, 0.2, 0.9):
            every_request_misses(store)
        assert len(loads) == 1
        clock.now += 0.5
        profile.save(path)
        store.put(cache_for(tokens(300)))
        assert hit(store) == 300


@pytest.mark.parametrize("damage", [spoil, cut_short])
@pytest.mark.parametrize("first_request", ["get", "put", "prepare"])
@pytest.mark.parametrize("given", [False, True])
def test_a_file_damaged_in_use_is_replaced_by_a_tiers_copy(given, first_request, damage, url, profile, tmp_path, clock):
    path = tmp_path / "given" if given else keep_profile(profile)
    profile.save(path)
    entries = contents(url)
    with kvc.Store(url, profile=path if given else None) as store:
        damaged = store.prepare(NAMESPACE).profile
        write(url, synthetic_profile(seed=1), seed=1)  # newer, but other ranks keep to the first
        damage(path)
        if first_request == "get":
            assert hit(store) == 0
        elif first_request == "put":
            stored(store, cache_for(tokens(300, 2)))
            assert store.stats().failed_writes == 1
        else:
            store.prepare(NAMESPACE, device="cpu")
        assert damaged.is_damaged and contents(url).items() >= entries.items()
        clock.now += HOUR
        stored(store, cache_for(tokens(300, 2)))
        assert [hit(store, seed) for seed in range(3)] == [300, 0, 300] and not store.stats().tiers[0].damaged
    assert kvc.Profile.load(keep_profile(profile)).id == profile.id


def test_with_no_sound_copy_exact_tiers_go_on_until_the_file_is_mended(url_of, profile, tmp_path, clock, loads, caplog):
    path = tmp_path / "given"
    profile.save(path)
    with kvc.Store([url_of("disk", codec=LOSSY), "memory://"], profile=path) as store:
        spoil(path)  # so it cannot be published
        for seed in range(5):
            stored(store, cache_for(tokens(300, seed)))
            assert_identical(store.get(NAMESPACE, tokens(300, seed)), cache_for(tokens(300, seed)))
        assert len(loads) == 2 and sum("cannot be used" in text for text in warnings(caplog)) == 1
        profile.save(path)
        clock.now += HOUR
        stored(store, cache_for(tokens(300, 9)))
        assert store.get(NAMESPACE, tokens(300, 9)).layout.lossy


def test_a_load_that_meets_the_damage_falls_back_on_exact_entries(url, profile, url_of, tmp_path):
    exact = f"file://{tmp_path}/exact"
    write(exact, None)
    path = keep_profile(profile)
    with kvc.Store([url, exact]) as store:
        store.prepare(NAMESPACE)
        spoil(path)
        assert_identical(store.get(NAMESPACE, tokens(300)), cache_for(tokens(300)))


def test_writes_check_the_profile_rarely_but_notice_an_emptied_tier(server, profile, clock):
    with kvc.Store(server.url, LOSSY, profile=profile, timeout=20) as store:
        for seed in range(10):
            stored(store, cache_for(tokens(256, seed)))
        assert store.stats().tiers[0].latency["get"].calls == 1
        clock.now += HOUR
        stored(store, cache_for(tokens(256)))
        server.wipe()
        stored(store, cache_for(tokens(300)))
    with kvc.Store(server.url, LOSSY, timeout=20) as store:
        assert hit(store) == 300


@pytest.fixture
def heavy(profile, monkeypatch):
    """16 MB, where a server needs one or two for itself."""
    monkeypatch.setattr(pinned, "_PART_BYTES", 2**18)
    padding = profile.tensors["tables.raw_bits"].new_zeros(2**24)
    return kvc.Profile.create(profile.info, {**profile.tensors, "padding": padding})


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
def test_a_profile_larger_than_maxmemory_is_not_sent_and_entries_are(policy, own_server, heavy, clock, caplog):
    client = own_server.client()
    client.config_set("maxmemory", "8mb", "maxmemory-policy", policy)
    with kvc.Store(own_server.url, LOSSY, profile=heavy, timeout=20) as store:
        for seed in range(4):
            stored(store, cache_for(tokens(300, seed)))
            clock.now += HOUR
        assert [hit(store, seed) for seed in range(4)] == [300] * 4
        assert client.info("stats")["total_net_input_bytes"] < 2**21
        assert ["no room for profile" in text for text in warnings(caplog)] == [True]
        own_server.make_room()
        stored(store, cache_for(tokens(300)))
    with kvc.Store(own_server.url, LOSSY, timeout=20) as store:
        assert hit(store) == 300


def test_a_server_that_hides_its_maxmemory_gets_entries_and_few_attempts(own_server, heavy, clock):
    client = own_server.client()
    client.config_set("maxmemory", "8mb")
    client.execute_command("ACL", "SETUSER", "limited", "on", ">word", "~*", "+@all", "-info")
    url = f"redis://limited:word@127.0.0.1:{own_server.port}"
    with kvc.Store(url, LOSSY, profile=heavy, timeout=20) as store:
        for seed in range(10):
            stored(store, cache_for(tokens(300, seed)))
            clock.now += 0.25
        assert [hit(store, seed) for seed in range(10)] == [300] * 10
    assert 2**23 < client.info("stats")["total_net_input_bytes"] < 3 * 2**23 and not client.keys("*.profile.*")


@pytest.mark.parametrize("kind", ["disk", "redis", "cluster", "plug-in"])
def test_a_profile_larger_than_size_evicts_nothing(kind, url_of, heavy, monkeypatch, caplog):
    if kind == "plug-in":
        monkeypatch.setattr(DiskTier, "protected_room", Tier.protected_room)
    url = url_of("disk" if kind == "plug-in" else kind, size="4MB", timeout=20)
    with kvc.Store(url, "none") as store:
        for seed in range(8):
            stored(store, cache_for(tokens(2048, seed)))
    before = contents(url)
    write(f"{url}&codec={LOSSY}", heavy, seed=9)
    assert sum(map(len, before.values())) > 2**21 and contents(url).keys() > before.keys()
    assert "no room for profile" in caplog.text


def test_parts_that_a_tier_has_lost_do_not_count_against_their_own_room(server, profile):
    url = f"{server.url}?codec={LOSSY}&size={profile.nbytes * 7 // 4}&timeout=20"
    write(url, profile)
    client = server.client()
    client.delete(*client.keys("*.profile.*"))
    write(url, profile)
    assert all(values(url, parts_of(profile)))


def test_a_profile_that_is_named_by_its_id_is_fetched_even_if_it_is_not_the_newest(profile, home, tmp_path):
    url = f"{tmp_path}/store?codec={LOSSY}"
    stored(kvc.Store(url, profile=profile), cache_for(tokens(300)))
    overwrite(url, POINTER, pack_pinned(POINTER, pinned.Newest(True, "2099", "f" * len(profile.id), 1)))
    with pytest.raises(kvc.ProfileError, match="neither in the data folder nor in the store"):
        kvc.Store(url, profile="e" * len(profile.id)).prepare(NAMESPACE)
    assert kvc.Store(url, profile=profile.id).get(NAMESPACE, tokens(300)).tokens == 300
