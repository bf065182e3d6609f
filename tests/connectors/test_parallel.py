import json
import shutil
from pathlib import Path

import pytest
import torch
from support import models
from support.caches import assert_identical, correlated_cache
from support.command import run, succeed
from support.families import family
from support.models import TEXT, TokenCounter, random_ids
from support.ranks import real_torchrun, torchrun
from torch.torch_version import TorchVersion

import kvcompress as kvc

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def workplace(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompt.txt").write_text(TEXT * 4)
    models.save_tiny_llama(Path("llama"), num_key_value_heads=4, vocab_size=260)


def test_the_library_goes_from_four_ranks_to_two_and_to_one(tmp_path):
    for name in ("latent", "mixed windows"):
        family(name).save_pretrained(name)
    for ranks in (4, 2):
        torchrun(ranks, Path(__file__).with_name("on_ranks.py"), tmp_path)
    model, ids = models.load("llama"), random_ids(1100)
    expected = model.generate(ids[None], attention_mask=torch.ones_like(ids[None]), max_new_tokens=5)
    with kvc.Store("sizes") as store:
        kvc.namespace(model)
        with TokenCounter(model) as counter:
            assert kvc.generate(model, ids, store=store, max_new_tokens=5).equal(expected)
    assert counter.tokens == 5


def test_the_commands_go_from_four_ranks_to_two_and_to_one():
    prompt = ("--model", "llama", "--prompt-file", "prompt.txt", "--dtype", "float32")
    assert len(torchrun(4, "-m", "kvcompress", "extract", *prompt, "-o", "four").stdout.splitlines()) == 1
    assert [kvc.load_dump(path).layout.layers[0].head_range for path in sorted(Path("four").iterdir())] == [
        range(n, n + 1) for n in range(4)
    ]
    succeed("compress", *Path("four").iterdir(), "-o", "whole.kvc")
    succeed("decompress", "whole.kvc", "--tp", 2, "-o", "two")

    generate = ("generate", *prompt, "--max-new-tokens", 8, "--json")
    expected = json.loads(succeed(*generate))["text"]
    for output in (
        real_torchrun(2, "-m", "kvcompress", *generate, "--cache", "two").stdout,
        succeed(*generate, "--cache", "whole.kvc"),
    ):
        assert (json.loads(output)["text"], json.loads(output)["restored_tokens"]) == (expected, 4 * len(TEXT) - 1)


def test_calibrate_and_eval_on_two_ranks_agree_with_one():
    questions = [{"question": question, "answers": [{"text": "at dusk"}]} for question in ("When?", "And who else?")]
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": [{"context": TEXT, "qas": questions}]}]}))
    torchrun(2, "-m", "kvcompress", "calibrate", "--model", "llama", "--samples", 2, "--sample-tokens", 48, "-o", "p")
    evaluate = (
        "eval",
        "--model",
        "llama",
        "--data",
        "squad.json",
        "--codec",
        "transform",
        "--codec",
        "snapkv:keep=0.5",
        "--max-new-tokens",
        5,
        "--dtype",
        "fp32",
    )
    torchrun(2, "-m", "kvcompress", *evaluate, "-o", "two")
    succeed(*evaluate, "--profile", "p", "-o", "one")
    two, one = (json.loads(Path(name, "results.json").read_text())["codecs"][1] for name in ("two", "one"))
    assert two["profile"] == one["profile"]
    assert (two["ratio"], two["kl"]) == pytest.approx((one["ratio"], one["kl"]), rel=0.05)
    assert Path("two/answers.jsonl").read_text() == Path("one/answers.jsonl").read_text()


def test_the_tensor_parallel_example():
    kvc.calibrate(models.load("llama"), models.byte_tokenizer(), samples=2, sample_tokens=48)
    output = torchrun(2, ROOT / "examples" / "tensor_parallel.py", "llama").stdout
    assert output.count("times smaller") == 1 and "transform: F1" in output


def test_a_size_that_does_not_divide_the_heads_is_named(monkeypatch):
    for name, value in (("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "3")):
        monkeypatch.setenv(name, value)
    result = run("extract", "--model", "llama", "--prompt-file", "prompt.txt", "-o", "out")
    assert result.status == 2 and "4 KV heads in Transformers; use one of 1, 2, 4" in result.err
    assert not Path("out").exists()


def test_a_torch_too_old_for_ranks_is_named(monkeypatch):
    for name, value in (("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "2")):
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1"))
    result = run("extract", "--model", "llama", "--prompt-file", "prompt.txt", "-o", "out")
    assert result.status == 1 and "needs torch 2.10 or later, not 2.9.1" in result.err


@pytest.mark.parametrize("split", [("--tp", 2), ("--tp", 12), ("--pp", 3), ("--tp", 2, "--pp", 2)])
def test_resharded_dumps_join_again(split):
    cache = correlated_cache(300)
    kvc.save(cache, "a.kvc")
    succeed("decompress", "a.kvc", *split, "-o", "shards")
    if split[0] == "--tp":
        assert kvc.load_dump(sorted(Path("shards").iterdir())[-1]).layout.layers[3].head_range == range(1, 2)
    succeed("compress", "shards", "-o", "b.kvc")
    assert_identical(kvc.load("b.kvc"), cache)


def test_a_missing_doubled_or_foreign_shard_is_named(profile):
    for name, seed in (("ours", 0), ("theirs", 1)):
        kvc.save(correlated_cache(9, seed=seed), f"{name}.kvc")
        succeed("decompress", f"{name}.kvc", "--tp", 4, "-o", name)
    ours, theirs = sorted(Path("ours").iterdir()), sorted(Path("theirs").iterdir())
    shutil.copy(ours[2], "copy.safetensors"), profile.save("profile")
    for inputs, message in (
        (ours[:2], "none from rank 2-3, which has heads 1 of layers 0-3"),
        (ours[1:], "none from rank 0"),
        ([*ours, "copy.safetensors"], f"doubled: {ours[2]} and copy.safetensors"),
        ([*ours[:3], theirs[3]], f"{theirs[3]} is from another prompt than {ours[0]}"),
        ([*ours, theirs[3]], f"{theirs[3]} is from another prompt than {ours[0]}"),
        ([ours[0], "--codec", "transform", "--profile", "profile"], "heads 1 of layers 0-3 are missing"),
    ):
        result = run("compress", *inputs, "-o", "out")
        assert result.status == 1 and message in result.err and not Path("out").exists()

    assert "is compressed alone" in run("compress", ours[0], "-o", "lone.kvc").err
    assert_identical(kvc.load("lone.kvc"), kvc.load_dump(ours[0]))
    succeed("compress", *ours, *theirs, "-o", "both")
    assert sorted(path.name for path in Path("both").iterdir()) == ["ours.kvc", "theirs.kvc"]
    assert "another size" in run("decompress", "ours.kvc", "--tp", 2, "-o", "ours").err
