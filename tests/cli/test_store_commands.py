import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import processes
from support.caches import assert_identical
from support.command import run, succeed
from support.models import TEXT
from support.stores import LOSSY, NAMESPACE, cache_for, contents, overwrite, tokens

import kvcompress as kvc
from kvcompress.core.layout import ModelId

OTHER = ModelId("org/other", "1234567890abcdef")


@pytest.fixture(autouse=True)
def workplace(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompt.txt").write_text(TEXT * 4)


def answer(*arguments):
    return json.loads(succeed(*arguments, "--json"))


def fill(url):
    with kvc.Store(url, timeout=20) as store:
        for model, salt, length in ((NAMESPACE.model, None, 300), (NAMESPACE.model, "acme", 600), (OTHER, "acme", 10)):
            cache = cache_for(tokens(length), model)
            store.put(cache, kvc.Namespace.of(cache.layout, salt=salt))


@pytest.mark.parametrize("kind", ["disk", "redis", "cluster"])
def test_a_second_process_restores_all_but_one_token(kind, url_of, tiny_folder):
    generate = (
        "generate",
        "--model",
        tiny_folder,
        "--prompt-file",
        "prompt.txt",
        "--store",
        url_of(kind, timeout=20),
        "--json",
    )
    command = ["-m", "kvcompress", *generate]
    if kind == "disk":  # one starts as a user's would, with nothing imported
        first = json.loads(subprocess.check_output([sys.executable, *command]))
    else:
        first = json.loads(processes.python(*command).stdout)
    second = json.loads(succeed(*generate))
    assert (first["restored_tokens"], second["restored_tokens"]) == (0, 4 * len(TEXT) - 1)
    assert first["text"] == second["text"]
    assert json.loads(succeed(*generate, "--tenant", "acme"))["restored_tokens"] == 0


def test_generate_takes_the_profile_from_the_store_and_survives_a_dead_one(tiny_folder, tiny_profile, own_server):
    tiny_profile.save("profile")
    generate = (
        "generate",
        "--model",
        tiny_folder,
        "--prompt-file",
        "prompt.txt",
        "--store",
        own_server.url,
        "--codec",
        "transform",
    )
    assert answer(*generate, "--profile", "profile")["restored_tokens"] == 0
    assert answer(*generate)["restored_tokens"] == 4 * len(TEXT) - 1
    own_server.stop()
    result = run(*generate, "--json")
    assert (result.status, json.loads(result.out)["restored_tokens"], result.err.count("is failing")) == (0, 0, 1)


@pytest.mark.parametrize("kind", ["disk", "redis", "cluster"])
def test_one_customer_or_model_can_be_counted_and_erased(kind, url_of):
    url = url_of(kind)
    fill(url)
    assert [
        answer("store", "stats", url, *only)["entries"] for only in ((), ("--tenant", "acme"), ("--model", "org/other"))
    ] == [6, 4, 1]
    assert sorted(group["tokens"] for group in answer("store", "stats", url)["groups"] if group["tenant"]) == [
        10,
        300,
        600,
    ]
    assert sum(row["bytes"] for row in answer("store", "ls", url)["entries"]) == sum(map(len, contents(url).values()))
    assert "org/other" in succeed("store", "stats", url) and len(succeed("store", "ls", url).splitlines()) == 6

    assert "only of" in run("store", "clear", url, "--model", "org/typo").err
    assert answer("store", "clear", url, "--tenant", "acme", "--model", "synthetic")["entries"] == 3
    assert answer("store", "clear", url, "--model", "12345678")["entries"] == 1
    assert answer("store", "clear", url, "--older-than", "1h")["entries"] == 0
    time.sleep(0.02)
    assert answer("store", "clear", url, "--older-than", "10ms")["entries"] == 2
    succeed("store", "clear", url)
    assert answer("store", "stats", url) == {"entries": 0, "bytes": 0, "groups": []}


def test_clear_removes_only_our_keys(server):
    foreign = {b"kvcompress:notes", b"session", b"kvcompress:kv:Capital"}
    server.client().mset(dict.fromkeys(foreign, "x"))
    fill(server.url), fill(f"{server.url}?prefix=kvcompress:kv")
    succeed("store", "clear", server.url)
    assert answer("store", "stats", f"{server.url}?prefix=kvcompress:kv")["entries"] == 6
    succeed("store", "clear", f"{server.url}?prefix=kvcompress:kv")
    assert set(server.client().keys()) == foreign

    fill(".")
    succeed("store", "clear", ".")
    assert Path("prompt.txt").exists()


def test_verify_finds_damage_and_repairs_it_only_when_asked():
    fill("store")
    assert answer("store", "verify", "store")["damaged"] == []
    key = next(iter(contents("store")))
    overwrite("store", key, b"junk")
    result = run("store", "verify", "store")
    assert result.status == 1 and key in result.out and key in contents("store")
    assert answer("store", "verify", "store", "--repair")["damaged"] == [key]
    assert len(contents("store")) == 5


def test_a_command_aimed_at_a_missing_store_fails(own_server):
    own_server.stop()
    kvc.save(cache_for(tokens(9)), "a.kvc")
    dead = own_server.url.replace("//", "//:hunter2@")
    for arguments in (
        ("stats", "absent"),
        ("ls", "memory://"),
        ("clear", dead),
        ("put", dead, "a.kvc"),
        ("get", dead, "--like", "a.kvc", "-o", "x"),
    ):
        result = run("store", *arguments)
        assert result.status == 1 and "error: store " in result.err and "hunter2" not in result.err
    assert not Path("absent").exists() and not Path("x").exists()


@pytest.mark.parametrize("kind", ["disk", "redis"])
def test_store_stats_never_imports_torch(kind, url_of):
    fill(url_of(kind))
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kvcompress", "store", "stats", url_of(kind)],
        capture_output=True,
        text=True,
    )
    assert "6 entries" in done.stdout and " torch" not in done.stderr


@pytest.mark.parametrize("name", ["a.kvc", "a.safetensors"])
def test_an_exact_file_goes_in_and_comes_out(name):
    cache = cache_for(tokens(600))
    save, load = (kvc.save, kvc.load) if name.endswith("kvc") else (kvc.save_dump, kvc.load_dump)
    save(cache, name)
    assert "Stored 600 tokens" in succeed("store", "put", "store", name, "--tenant", "acme")
    assert "holds no prefix" in run("store", "get", "store", "--like", name, "-o", "x").err
    succeed("store", "get", "store", "--like", name, "--tenant", "acme", "-o", f"back-{name}")
    assert_identical(load(f"back-{name}"), cache)
    overwrite("store", next(iter(contents("store"))), b"junk")
    succeed("store", "put", "store", name, "--tenant", "acme")
    assert answer("store", "verify", "store")["damaged"] == []
    assert "too small" in run("store", "put", "small?size=100kB", name).err


def test_a_lossy_file_is_copied_not_encoded_again(profile):
    profile.save("profile")
    kvc.save(cache_for(tokens(600)), "a.kvc", LOSSY, profile=profile, frame_tokens=128)
    assert run("store", "put", "store", "a.kvc", "--profile", "profile", "--codec", "lossless").status == 2
    succeed("store", "put", "store", "a.kvc", "--profile", "profile")
    assert run("store", "get", "store", "--like", "a.kvc", "-o", "b.kvc").status == 1
    succeed("store", "get", "store", "--like", "a.kvc", "--codec", LOSSY, "-o", "b.kvc")
    assert_identical(kvc.load("b.kvc"), kvc.load("a.kvc"))
    assert Path("b.kvc").stat().st_size == Path("a.kvc").stat().st_size


def test_get_finds_a_prompt_by_the_models_name(tiny_folder):
    prompt = ("--model", tiny_folder, "--prompt-file", "prompt.txt")
    succeed("extract", *prompt, "-o", "dump")
    succeed("store", "put", "store", "dump")
    Path("prompt.txt").write_text(TEXT * 5)
    assert f"{4 * len(TEXT)} of {5 * len(TEXT)} tokens" in succeed("store", "get", "store", *prompt, "-o", "a.kvc")
    assert_identical(kvc.load("a.kvc"), kvc.load_dump("dump"))


def test_an_age_with_no_unit_erases_nothing():
    fill("kv")
    result = run("store", "clear", "kv", "--older-than", 7)
    assert result.status == 2 and "needs a unit" in result.err and answer("store", "stats", "kv")["entries"] == 6


def test_a_tenant_is_its_salt_or_its_listed_hash_and_a_typo_is_reported():
    fill("kv")
    assert "nothing of that tenant" in run("store", "clear", "kv", "--tenant", "acmee").err
    listed = answer("store", "stats", "kv", "--tenant", "acme")["groups"][0]["tenant"]
    assert answer("store", "clear", "kv", "--tenant", listed)["entries"] == 4
    assert "(none)" in succeed("store", "stats", "kv")
