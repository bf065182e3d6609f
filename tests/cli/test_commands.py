import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import models
from support.caches import assert_identical, correlated_cache, odd_cache, synthetic_profile
from support.command import fail, run, succeed
from support.models import TEXT

import kvcompress as kvc
from kvcompress.core.layout import ModelId

SQUAD = {
    "data": [
        {"paragraphs": [{"context": TEXT, "qas": [{"question": q, "answers": [{"text": "dusk"}]} for q in "ABC"]}]}
    ]
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, home, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    Path("prompt.txt").write_text(TEXT * 4)
    Path("squad.json").write_text(json.dumps(SQUAD))


def test_the_main_job(tiny_folder):
    model = ("--model", tiny_folder)
    calibrated = succeed("calibrate", *model, "--text", "prompt.txt", "--samples", 4, "--sample-tokens", 64, "-o", "p")
    profile = json.loads(succeed("inspect", "p", "--json"))
    assert profile["id"] in calibrated

    succeed("extract", *model, "--prompt-file", "prompt.txt", "-o", "dump")
    assert load_file("dump")["layers.3.key"].shape == (2, 4 * len(TEXT), 16)
    succeed("compress", "dump", "-o", "exact.kvc")
    succeed("compress", "dump", "-o", "small.kvc", "--codec", "transform")
    exact, small = (json.loads(succeed("inspect", name, "--json")) for name in ("exact.kvc", "small.kvc"))
    assert (exact["codec"], exact["lossy"], small["lossy"], small["profile"]) == (
        "lossless",
        False,
        True,
        profile["id"],
    )
    assert small["stored_bytes"] == Path("small.kvc").stat().st_size < exact["stored_bytes"]

    succeed("decompress", "exact.kvc", "-o", "back")
    assert Path("back").read_bytes() == Path("dump").read_bytes()
    succeed("decompress", "small.kvc", "-o", "rough")
    assert_identical(kvc.load_dump("rough"), kvc.load("small.kvc"))

    generate = ("generate", *model, "--prompt-file", "prompt.txt", "--max-new-tokens", 8, "--json")
    plain = json.loads(succeed(*generate))
    assert (plain["prompt_tokens"], plain["restored_tokens"]) == (4 * len(TEXT), 0)
    for name in ("dump", "exact.kvc", "small.kvc"):
        restored = json.loads(succeed(*generate, "--cache", name))
        assert restored["restored_tokens"] == 4 * len(TEXT) - 1 and restored["ttft_seconds"] > 0
        assert name == "small.kvc" or restored["text"] == plain["text"]


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ((), torch.bfloat16),
        (("--dtype", "fp32"), torch.float32),
        (("--dtype", "fp32", "--cache-dtype", "fp8"), torch.float8_e4m3fn),
    ],
)
def test_the_cache_dtype_follows_the_options(tiny_folder, options, dtype):
    succeed("extract", "--model", tiny_folder, "--prompt-file", "prompt.txt", "-o", "dump", *options)
    assert load_file("dump")["layers.0.value"].dtype == dtype


def test_several_inputs_go_to_a_folder_and_keep_their_stems():
    caches = {"a.v1": correlated_cache(300), "b": correlated_cache(0)}
    for stem, cache in caches.items():
        kvc.save_dump(cache, f"{stem}.safetensors")
    succeed("compress", "a.v1.safetensors", "b.safetensors", "-o", "packed")
    succeed("decompress", "packed/a.v1.kvc", "packed/b.kvc", "-o", "back")
    for stem, cache in caches.items():
        assert_identical(kvc.load_dump(f"back/{stem}.safetensors"), cache)
    assert "would both be written" in fail("compress", "b.safetensors", "back/b.safetensors", "-o", "x", status=2)


def test_eval_writes_the_fixed_fields_and_calibrates_if_it_must(tiny_folder, monkeypatch):
    models.shorten_calibration(monkeypatch)
    codecs = ("--codec", "lossless", "--codec", "transform")
    result = run("eval", "--model", tiny_folder, "--data", "squad.json", *codecs, "--limit", 2, "-o", "out")
    assert result.status == 0 and "being calibrated now" in result.err and "transform" in result.out
    report = json.loads(Path("out/results.json").read_text())
    assert [row["codec"] for row in report["codecs"]] == ["none", "lossless", "transform"]
    assert all({"ratio", "f1", "exact_match", "kl"} <= row.keys() for row in report["codecs"])
    answers = [json.loads(line)["answers"] for line in Path("out/answers.jsonl").read_bytes().splitlines()]
    assert report["questions"] == len(answers) == 2
    assert all(row["lossless"] == row["none"] for row in answers)


def test_the_demo_calibrates_quickly_once_and_keeps_that_apart(tiny_folder, home):
    folder = models.save_tiny_llama(Path("long"), max_position_embeddings=4096)
    first, second = run("demo", "--model", folder), run("demo", "--model", folder)
    assert (first.status, second.status) == (0, 0)
    assert "being calibrated" in first.err and "being calibrated" not in second.err
    assert "Who designed" in second.out and "times smaller" in second.out
    succeed("extract", "--model", folder, "--prompt-file", "prompt.txt", "-o", "dump")
    assert "run: kvcompress calibrate --model long" in fail("compress", "dump", "-o", "x", "--codec", "transform")


@pytest.mark.parametrize("name", ["cache.kvc", "dump", "profile"])
def test_inspect_never_imports_torch(name, profile):
    kvc.save(odd_cache(), "cache.kvc"), kvc.save_dump(odd_cache(), "dump"), profile.save("profile")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kvcompress", "inspect", name], capture_output=True, text=True
    )
    assert done.returncode == 0 and "synthetic" in done.stdout
    assert " kvcompress.cli" in done.stderr and " torch" not in done.stderr


def test_one_damaged_input_leaves_no_output_for_any():
    kvc.save(correlated_cache(600), "good.kvc")
    Path("cut.kvc").write_bytes(Path("good.kvc").read_bytes()[:-500])
    assert "cut.kvc is damaged or truncated at frame 2" in fail("decompress", "good.kvc", "cut.kvc", "-o", "new/out")
    assert "truncated" in fail("inspect", "cut.kvc")


def test_a_failed_write_leaves_the_old_output():
    kvc.save_dump(correlated_cache(600), "dump")
    Path("old.kvc").write_text("kept")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        message = fail("compress", "dump", "-o", "old.kvc", "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "too large" in message


def test_profile_mistakes_are_named(profile):
    profile.save("right"), synthetic_profile(seed=1).save("wrong")
    kvc.save(correlated_cache(9), "a.kvc", "transform", profile=profile)
    assert profile.id in fail("decompress", "a.kvc", "-o", "x")
    assert profile.id in fail("decompress", "a.kvc", "-o", "x", "--profile", "wrong")
    assert profile.id in fail("decompress", "a.kvc", "-o", "x", "--profile", "absent")
    assert profile.id in fail("generate", "--model", "unused", "--prompt-file", "prompt.txt", "--cache", "a.kvc")
    cache = correlated_cache(9)
    cache.layers[3].tensors["key"][0, 5, 0] = torch.nan
    kvc.save_dump(cache, "nan")
    assert "nan: layer 3 has NaN" in fail("compress", "nan", "-o", "x", "--codec", "transform", "--profile", "right")


def test_a_cache_that_does_not_belong_is_named(tiny_folder):
    succeed("extract", "--model", tiny_folder, "--prompt-file", "prompt.txt", "-o", "dump")
    Path("other.txt").write_text("Another prompt.")
    generate = ("generate", "--cache", "dump", "--prompt-file")
    assert "does not begin with even half of the cache's tokens" in fail(*generate, "other.txt", "--model", tiny_folder)
    assert "from another model" in fail(*generate, "prompt.txt", "--model", models.save_tiny_llama(Path("m"), seed=1))


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("compress absent -o x", 1, "absent: No such file"),
        ("compress . -o x", 1, "holds no dumps"),
        ("compress prompt.txt -o x", 1, "prompt.txt is not a"),
        ("compress a.kvc -o x", 1, "compressed already"),
        ("decompress dump -o x", 1, "dump is not a .kvc file"),
        ("compress dump -o x --codec zip", 2, "unknown codec 'zip'"),
        ("compress dump -o ./dump", 2, "also an input"),
        ("compress dump -o .", 2, "is a folder"),
        ("extract --model ./absent --prompt-file prompt.txt -o x", 1, "no such folder"),
        ("extract --model . --prompt-file prompt.txt -o x", 1, "cannot load the model"),
        ("extract --model . --prompt-file empty -o x", 1, "empty is empty"),
        ("extract --model . --prompt-file prompt.txt -o x --dtype int4", 2, "unknown dtype 'int4'"),
        ("extract --model . --prompt-file prompt.txt -o x --device abacus", 2, "cannot use the device"),
        ("eval --model . --data prompt.txt --codec lossless -o out", 1, "is the context; name it with --column"),
        ("eval --model . --data squad.json --codec transform:huge -o out", 2, "unknown preset"),
        ("eval --model . --data squad.json --codec lossless -o out", 1, "cannot load the model"),
    ],
)
def test_bad_input_gets_one_message(line, status, message):
    kvc.save_dump(correlated_cache(9), "dump"), kvc.save(correlated_cache(9), "a.kvc"), Path("empty").touch()
    assert message in fail(*line.split(), status=status)


def test_a_file_inside_an_input_folder_is_never_overwritten():
    kvc.save(correlated_cache(9), "a.kvc")
    succeed("decompress", "a.kvc", "--tp", 2, "-o", "shards")
    assert "also an input" in fail("compress", "shards", "-o", next(Path("shards").iterdir()), status=2)
    model = models.save_tiny_llama(Path("m"))
    assert "also an input" in fail(
        "extract", "--model", model, "--prompt-file", "prompt.txt", "-o", "m/model.safetensors", status=2
    )


def test_a_start_token_with_the_paddings_id_is_part_of_the_prompt():
    Path("prompt.txt").write_text("<s>" + TEXT)
    prompt = ("--model", models.save_tiny_llama(Path("m"), pad_token_id=0), "--prompt-file", "prompt.txt")
    succeed("extract", *prompt, "-o", "dump")
    assert json.loads(succeed("generate", *prompt, "--cache", "dump", "--json"))["restored_tokens"] == len(TEXT)


def test_output_survives_an_ascii_locale():
    kvc.save(correlated_cache(3, model=ModelId("modèle", "0")), "a.kvc")
    command = [sys.executable, "-m", "kvcompress", "inspect", "a.kvc"]
    assert b"mod\\xe8le" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_missing_option_is_wrong_usage():
    assert run("compress", "dump").status == 2
