"""`key_file`: a tier shows nothing of its prompts, and gives nothing that a key's holder did not write."""

import codecs
import hmac
import inspect
import json
import stat
import sys
from pathlib import Path
from unittest import mock

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from support.caches import assert_identical
from support.command import fail, run, succeed
from support.stores import LOSSY, NAMESPACE, cache_for, contents, overwrite, stored, tokens

import kvcompress as kvc
from kvcompress.codecs.records import pack_record
from kvcompress.storage.conformance import TierConformance
from kvcompress.storage.index.finder import Finder
from kvcompress.storage.keys import key_facts, tenant_tag
from kvcompress.storage.registry import open_url
from kvcompress.storage.tier import Tier
from kvcompress.storage.tiers.disk import DiskTier
from kvcompress.storage.tiers.encrypted import EncryptedTier
from kvcompress.storage.tiers.key_file import read_keys
from kvcompress.storage.transfer import namespace_named

OLD, NEW, OTHER = "0123456789abcdef" * 4, "a1" * 32, "7e" * 32
ACME, RIVAL = (kvc.Namespace.of(NAMESPACE.shape, salt=salt) for salt in ("acme", "rival"))


@pytest.fixture(autouse=True)
def workplace(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)


def key_file(*keys):
    path = Path("-".join(key[:4] for key in keys) + ".key").absolute()
    path.write_text("".join(f"{key}\n" for key in keys))
    return path


@pytest.fixture(params=["disk", "redis", "s3"])
def url(request, url_of):
    """One tier's URL, with these keys or none."""

    def with_keys(*keys, **options):
        return url_of(request.param, timeout=20, **options, **({"key_file": key_file(*keys)} if keys else {}))

    return with_keys


def put(url, length, seed=0, namespace=NAMESPACE, **options):
    with kvc.Store(url, **options) as store:
        store.put(cache_for(tokens(length, seed)), namespace)


def hit(url, length, seed=0, namespace=NAMESPACE):
    """The tokens that were really loaded, from a tier that gave no trouble."""
    with kvc.Store(url) as store:
        cache = store.get(namespace, tokens(length, seed))
    if cache.tokens and not cache.layout.lossy:
        assert_identical(cache, cache_for(tokens(cache.tokens, seed)))
    assert store.stats().tiers[0].errors == 0
    return cache.tokens


def everything(url):
    tier = open_url(url).tier
    keys = [item.key for item in tier.scan()]
    return dict(zip(keys, map(bytes, tier.get(keys)), strict=True))


def answer(*arguments):
    return json.loads(succeed("store", *arguments, "--json"))


def flipped(value, at):
    return value[:at] + bytes([value[at] ^ 4]) + value[at + 1 :]


class NamedBack(EncryptedTier):
    """A scan lists entries by their keyed names, and the suite looks for those that it gave."""

    def __init__(self, tier):
        super().__init__(tier.inner, tier.keyring)
        self._given = {}

    def put(self, writes):
        self._given.update({self.keyring[0].stored_name(key): key for key, _ in writes})
        return super().put(writes)

    def scan(self):
        return (item._replace(key=self._given.get(item.key, item.key)) for item in super().scan())


class TestConformance(TierConformance):
    @pytest.fixture(autouse=True, params=[[OLD], [NEW, OLD]], ids=["one key", "two keys"])
    def _kind(self, request, url):
        self.url = lambda size: url(*request.param, size=size)

    def open(self, size):
        return NamedBack(open_url(self.url(size)).tier)


def test_a_second_machine_needs_only_the_url_and_the_key(url, profile, tmp_path, monkeypatch):
    put(url(OLD, codec=LOSSY), 600, profile=profile)
    monkeypatch.setenv("KVCOMPRESS_HOME", str(tmp_path / "elsewhere"))
    assert hit(url(OTHER, codec=LOSSY), 600) == 0
    assert hit(url(OLD, codec=LOSSY), 700) == 600


def test_a_hit_is_decrypted_into_the_memory_tier(url):
    put(url(OLD), 600)
    with kvc.Store(["memory://", url(OLD)]) as store:
        for _ in range(2):
            assert_identical(store.get(NAMESPACE, tokens(600)), cache_for(tokens(600)))
            store.flush()
    assert [tier.hit_tokens for tier in store.stats().tiers] == [600, 600]


def test_a_buffer_is_filled_only_by_a_value_of_its_size(url):
    tier, buffers = open_url(url(OLD)).tier, [memoryview(bytearray(3)) for _ in range(3)]
    tier.put([("fits", b"abc"), ("longer", b"abcd")])
    values = tier.get_into(["fits", "absent", "longer"], buffers)
    assert values == [b"abc", None, b"abcd"] and values[0] is buffers[0]


def test_what_a_scan_lists_can_be_read_and_deleted(url):
    put(url(OLD), 300)
    put(url(NEW), 300, seed=1)
    assert [b"KVCF" in value for value in contents(url(NEW, OLD)).values()] == [True] * 4
    tier = open_url(url(NEW, OLD)).tier
    tier.delete([item.key for item in tier.scan()])
    assert not everything(url())


def test_nothing_of_a_plain_store_shows_but_the_shape_of_its_names(url, profile):
    put(url(codec=LOSSY), 600, namespace=ACME, profile=profile)
    plain = everything(url())
    succeed("store", "clear", url())
    put(url(OLD, codec=LOSSY), 600, namespace=ACME, profile=profile)
    encrypted = everything(url())

    def shapes(values):
        return sorted((facts.kind, facts.end, facts.representation) for facts in map(key_facts, values))

    assert shapes(encrypted) == shapes(plain) and {"marker", "shape", "profile", "newest"} < {
        s[0] for s in shapes(plain)
    }
    shown = " ".join(encrypted).encode() + b"".join(encrypted.values())
    hashes = {field for key in plain for field in key.split(".") if len(field) >= 12 and "-" not in field}
    assert {tenant_tag("acme"), profile.id, NAMESPACE.shape_tag} < hashes
    secrets = [*(field.encode() for field in hashes), NAMESPACE.model.name.encode(), bytes.fromhex(OLD)]
    assert not [secret for secret in (*secrets, *(value[-16:] for value in plain.values())) if secret in shown]


def test_the_manual_is_enough_to_decrypt_an_entry(url):
    def derived(label):
        return hmac.digest(bytes.fromhex(OLD), f"kvcompress:1:{label}".encode(), "sha256")

    put(url(), 50, namespace=ACME)
    ((key, plain),) = contents(url()).items()
    put(url(OLD), 50, namespace=ACME)
    model, tenant, prefix, rest = key.split(".", 3)
    fields = [derived(f"model:{model}")[:6], derived(f"tenant:{tenant}")[:8], derived(f"prefix:{key[:70]}")[:20]]
    name = ".".join([*(field.hex() for field in fields), rest])
    value = everything(url())[name]
    header, salt = value[:55], value[31:55]
    assert header == pack_record(b"KVCN", None, derived("id")[:8] + salt, 32769) and prefix not in name
    cipher = AESGCM(hmac.digest(derived(f"values:{fields[1].hex()}"), salt, "sha256"))
    assert cipher.decrypt(bytes(12), value[55:], header + name.encode()) == plain


def test_no_two_writes_share_a_key_stream(url):
    tier, bodies = open_url(url(OLD)).tier, set()
    for _ in range(5):
        tier.put([("same", bytes(32))])
        bodies |= {value[55:-16] for value in everything(url()).values()}
    assert len(bodies) == 5


def test_a_wrong_or_missing_key_is_a_miss_that_deletes_nothing(url, profile):
    put(url(OLD, codec=LOSSY), 300, profile=profile)
    put(url(codec=LOSSY), 300, seed=1, profile=profile)
    before = everything(url())
    for keys, expected in (([OLD], [300, 0]), ([OTHER], [0, 0]), ([], [0, 300])):
        assert [hit(url(*keys, codec=LOSSY), 300, seed) for seed in (0, 1)] == expected
        result = run("store", "verify", url(*keys), "--repair")
        assert result.status == 0 and "0 damaged, 0 of a newer" in result.out
        assert ("a key that was not given" in result.err) == (keys != [OLD])
    assert everything(url()) == before


TAMPERING = {
    "flipped body": lambda value, other, plain: flipped(value, len(value) // 2),
    "cut": lambda value, other, plain: value[:-1],
    "cut within its header": lambda value, other, plain: value[:30],
    "another entry's": lambda value, other, plain: other,
    "another key's id": lambda value, other, plain: pack_record(b"KVCN", None, bytes(32), 32769) + value[55:],
    "plain": lambda value, other, plain: plain,
}


@pytest.mark.parametrize("tampering", TAMPERING)
def test_a_tampered_entry_is_damage_and_is_never_decoded(url, tampering):
    put(url(OLD), 700)
    sound = contents(url())
    first, second, _ = sound
    changed = TAMPERING[tampering](bytes(sound[second]), sound[first], contents(url(OLD))[second])
    overwrite(url(), second, changed)
    assert json.loads(run("store", "verify", url(OLD), "--json").out)["damaged"] == [second]
    with kvc.Store(url(NEW, OLD)) as store:
        assert_identical(store.get(NAMESPACE, tokens(700)), cache_for(tokens(256)))
        assert second not in contents(url()) and store.stats().tiers[0].damaged == 1
        stored(store, cache_for(tokens(700)))
        assert_identical(store.get(NAMESPACE, tokens(700)), cache_for(tokens(700)))


def test_every_byte_of_a_value_is_authenticated():
    tier = open_url(f"kv?key_file={key_file(OLD)}").tier
    tier.put([("a", b"secret")])
    (path,) = Path("kv").rglob("a.*")
    value = path.read_bytes()
    for at in range(len(value)):
        path.write_bytes(flipped(value, at))
        assert tier.get(["a"]) == [b""]
    path.write_bytes(value)
    assert tier.get(["a"]) == [b"secret"]


def test_repair_removes_tampered_values_of_every_kind(url, profile):
    put(url(OLD, codec=LOSSY), 50, profile=profile)
    sound = everything(url())
    assert answer("verify", url(OLD)) == {"checked": len(sound) - 3, "damaged": [], "newer": [], "repaired": False}
    open_url(url()).tier.put([(key, flipped(value, len(value) - 1)) for key, value in sound.items()])
    assert answer("verify", url(OTHER), "--repair")["damaged"] == []
    assert set(answer("verify", url(OLD), "--repair")["damaged"]) == set(sound) and not everything(url())


def test_the_first_key_writes_and_all_read(url):
    put(url(OLD), 300)
    put(url(NEW, OLD), 700)
    put(url(NEW, OLD), 50, seed=1)
    assert [hit(url(*keys), 700) for keys in ([OLD], [NEW], [OLD, NEW], [OTHER, NEW, OLD])] == [300, 0, 700, 700]
    assert [hit(url(*keys), 50, seed=1) for keys in ([OLD], [NEW])] == [0, 50]


def test_what_was_written_after_a_rotation_outlives_the_old_key(url, profile, tmp_path, monkeypatch):
    put(url(OLD, codec=LOSSY), 50, profile=profile)
    monkeypatch.setenv("KVCOMPRESS_HOME", str(tmp_path / "second"))
    put(url(NEW, OLD, codec=LOSSY), 60, seed=1)  # its first marker is there already, under the old key
    (retired,) = {group["model"] for group in answer("stats", url(NEW))["groups"]} - {str(NAMESPACE.model)}
    assert answer("clear", url(NEW), "--model", retired)["entries"] == 2  # one for each group of layers
    assert retired not in " ".join(everything(url()))
    monkeypatch.setenv("KVCOMPRESS_HOME", str(tmp_path / "third"))
    assert hit(url(NEW, codec=LOSSY), 60, seed=1) == 60


@pytest.mark.parametrize("url", ["disk", "redis"], indirect=True)  # a bucket keeps no order of use
def test_a_hit_under_an_old_key_counts_as_a_use(url):
    put(url(OLD), 256)
    (used,) = contents(url())
    put(url(OLD), 256, seed=1)
    assert answer("ls", url(OLD))["entries"][1]["key"] == used
    assert hit(url(NEW, OLD), 256) == 256
    assert answer("ls", url(OLD))["entries"][0]["key"] == used


def test_more_keys_add_no_calls_to_a_lookup():
    put(f"kv?key_file={key_file(OLD)}", 600)
    calls = []
    for keys in ([OLD], [OTHER, NEW, OLD]):
        with (
            kvc.Store(f"kv?key_file={key_file(*keys)}") as store,
            mock.patch.object(DiskTier, "sizes", autospec=True, side_effect=DiskTier.sizes) as sizes,
        ):
            assert [store.lookup(NAMESPACE, tokens(2000, seed)) for seed in (0, 1)] == [600, 0]
            calls.append([len(call.args[1]) for call in sizes.call_args_list])
    assert calls[1] == [3 * asked for asked in calls[0]]


@pytest.mark.parametrize("url", ["disk", "redis"], indirect=True)
def test_a_prefix_that_lies_under_two_keys_is_protected_whole(url):
    put(url(OLD), 256, namespace=ACME)
    put(url(NEW, OLD), 600, namespace=ACME)
    size = 4 * sum(map(len, everything(url()).values()))

    def hit_after_a_flood():
        for seed in range(1, 8):
            put(url(NEW, OLD, size=size), 600, seed, RIVAL)
        return hit(url(NEW, OLD), 600, namespace=ACME)

    with kvc.Store(url(NEW, OLD, size=size)) as store:
        store.protect(ACME, tokens(600))
    assert hit_after_a_flood() == 600
    succeed("store", "unprotect", url(NEW, OLD), "--tenant", "acme")
    assert hit_after_a_flood() == 0


def test_a_tenant_is_erased_under_every_key(url):
    writers = [url(), url(OLD), url(NEW)]
    for writer in writers:
        put(writer, 300, namespace=ACME)
        put(writer, 300, namespace=RIVAL)
    assert answer("clear", url(NEW, OLD), "--tenant", "acme")["entries"] == 6
    assert [[hit(writer, 300, 0, tenant) for tenant in (ACME, RIVAL)] for writer in writers] == [[0, 300]] * 3
    partly = run("store", "clear", url(NEW), "--tenant", "rival")
    assert "Removed 4 entries" in partly.out and "a key that was not given" in partly.err


def test_the_commands_take_the_key(url):
    kvc.save_dump(cache_for(tokens(600)), "given.safetensors")
    succeed("store", "put", url(OLD), "given.safetensors")
    succeed("store", "put", url(OLD), "given.safetensors", "--tenant", "acme")
    name = str(NAMESPACE.model)
    groups = [group for group in answer("stats", url(NEW, OLD), "--model", name)["groups"] if group["tenant"]]
    assert [(group["model"], group["tokens"]) for group in groups] == [(name, 600)] * 2
    assert "(none)" in succeed("store", "stats", url(OLD))
    assert name not in succeed("store", "stats", url()) + succeed("store", "ls", url())
    assert [row["model"] for row in answer("ls", url(OLD), "--tenant", "acme")["entries"]] == [name] * 3
    assert namespace_named(url(NEW, OLD), name, None, "acme").root == ACME.root

    get = "--like", "given.safetensors", "-o", "back.safetensors"
    assert "holds no prefix" in fail("store", "get", url(OTHER), *get)
    succeed("store", "get", url(NEW, OLD), *get)
    assert_identical(kvc.load_dump("back.safetensors"), cache_for(tokens(600)))
    assert answer("clear", url(OLD), "--model", name)["entries"] == 6 and not everything(url())


def test_a_lossy_file_is_put_with_its_profile(url, profile, tmp_path, monkeypatch):
    profile.save("profile")
    kvc.save(cache_for(tokens(300)), "given.kvc", LOSSY, profile=profile)
    succeed("store", "put", url(OLD), "given.kvc", "--profile", "profile")
    monkeypatch.setenv("KVCOMPRESS_HOME", str(tmp_path / "elsewhere"))
    assert hit(url(OLD, codec=LOSSY), 300) == 300


def test_a_plain_shape_does_not_name_a_model_for_a_reader_with_a_key(url):
    put(url(), 50)
    with pytest.raises(kvc.StoreError, match="holds nothing"):
        namespace_named(url(OLD), str(NAMESPACE.model), None, None)


def test_every_call_of_a_tier_is_passed_on():
    """One that is left at its default would silently do nothing."""
    assert {name for name, member in vars(Tier).items() if inspect.isfunction(member)} <= set(vars(EncryptedTier))


def test_an_encrypted_tier_is_still_of_its_kind(url_of):
    urls = [url_of(kind, key_file=key_file(OLD)) for kind in ("disk", "redis")]
    assert Finder(urls, 1, 20).kinds == ["DiskTier", "RedisTier"]
    assert [open_url(url).tier.remote for url in urls] == [False, True]


@pytest.mark.parametrize(
    "saved",
    [
        f"{NEW}\n{OLD}".encode(),
        codecs.BOM_UTF8 + f"{NEW}\r\n{OLD}\r\n\r\n".encode(),
        f"{NEW}\r\n{OLD}\r\n".encode("utf-16"),
        f"{NEW}\n".encode("utf-8-sig") + f"{OLD}\n".encode("utf-8-sig"),
        f"\n  {NEW.upper()} \t\n\n{OLD}\u00a0\n{NEW}\n".encode(),
        f"# since March\n{NEW}\n{OLD}  # until June\n#{OTHER}\n".encode(),
    ],
    ids=["no last newline", "BOM and CRLF", "UTF-16", "joined", "spaces, capitals and a repeat", "comments"],
)
def test_a_key_file_reads_as_people_save_it(saved):
    Path("key").write_bytes(saved)
    assert read_keys("key") == [bytes.fromhex(NEW), bytes.fromhex(OLD)]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"\n# none yet\n", "holds no key"),
        (f"{NEW}\n{OLD[:-1]}\n".encode(), "line 2 of key must be one key of 64 hex digits, but has 63 characters"),
        (f"{NEW}{OLD}\n".encode(), "but has 128 characters"),
        (f"{OLD[:-1]}g\n".encode(), "but has other characters"),
        (bytes.fromhex(NEW), "is not UTF-8 text"),
    ],
    ids=["empty", "short", "run together", "not hex", "binary"],
)
def test_a_malformed_key_file_is_named_and_not_quoted(saved, cause):
    Path("key").write_bytes(saved)
    message = fail("store", "stats", "kv?key_file=key", status=2)
    assert cause in message and OLD[:8] not in message and NEW[:8] not in message


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("kv?key_file=absent", "key_file: absent: No such file"),
        ("kv?key_file=.", "Is a directory"),
        (f"kv?key_file={OLD}", "not the key itself"),
        (f"kv?key={OLD}", "it takes .*key_file"),
        (f"memory://?key_file={OLD}", "never encrypted"),
    ],
    ids=["absent", "folder", "the key", "misspelt", "memory"],
)
def test_a_wrong_option_stops_the_store_from_opening(given, cause):
    with pytest.raises(kvc.UsageError, match=cause) as raised:
        kvc.Store(given)
    assert OLD[:8] not in str(raised.value)


def test_without_cryptography_the_error_says_what_to_install(monkeypatch):
    put(f"kv?key_file={key_file(OLD)}", 50)
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers.aead", None)
    assert "kvcompress[encryption]" in fail("store", "stats", f"kv?key_file={key_file(OLD)}", status=2)
    assert answer("stats", "kv")["entries"] == 1


def test_keygen_makes_a_private_key_and_shows_none_of_it():
    shown = [run("store", "keygen", "-o", path) for path in ("first", "new/second")]
    (first,), (second,) = read_keys("first"), read_keys("new/second")
    assert first != second and first.hex()[:8] not in str(shown)
    assert stat.S_IMODE(Path("first").stat().st_mode) == 0o600
    put("kv?key_file=first", 50)
    assert [hit(f"kv?key_file={path}", 50) for path in ("first", "new/second")] == [50, 0]


def test_keygen_replaces_nothing_and_leaves_nothing_when_it_fails():
    Path("link").symlink_to("nowhere")
    for path in (key_file(OLD), "link", "."):
        assert "never replaced" in fail("store", "keygen", "-o", path, status=2)
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left on device")):
        assert "key: No space left" in fail("store", "keygen", "-o", "key")


def test_a_refused_upload_under_a_new_key_leaves_the_profile_under_the_old(url, profile, monkeypatch):
    put(url(OLD, codec=LOSSY), 300, profile=profile)
    with monkeypatch.context() as patch:
        patch.setattr("kvcompress.storage.guard.GuardedTier.offer", lambda *_: False)
        put(url(NEW, OLD, codec=LOSSY), 300, 1, profile=profile)
    with kvc.Store(url(NEW, OLD, codec=LOSSY)) as store:
        assert store.get(NAMESPACE, tokens(300)).tokens == 300
