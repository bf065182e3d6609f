"""`extract` and `eval` with `--engine vllm`."""

import gc
import json
import subprocess
import sys

import pytest
import transformers
import vllm
from support import engines, models
from support.caches import rms_error
from support.command import run, succeed

import kvcompress as kvc

QUESTIONS = [{"question": text, "answers": [{"text": "at dusk"}]} for text in ("When?", "At what time was it?")]


def engine_options(**more):
    arguments = engines.ARGUMENTS | more
    return ["--engine", "vllm", *(f"--engine-arg={name}={value}" for name, value in arguments.items())]


@pytest.fixture(autouse=True)
def in_this_process():
    engines.prepare_for_many_engines()


def test_extract_writes_a_dump_for_each_rank(wide_folder, tmp_path):
    (tmp_path / "prompt").write_text(models.TEXT * 4)
    common = ["extract", "--model", wide_folder, "--prompt-file", tmp_path / "prompt", "--dtype", "float32"]
    ranks = engine_options(tensor_parallel_size=2, **engines.ON_RANKS)
    command = [sys.executable, "-m", "kvcompress", *common, "-o", tmp_path / "ranks", *ranks]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("\n")) == (0, 1), done.stdout + done.stderr
    succeed(*common, "-o", tmp_path / "one", *engine_options())
    succeed(*common, "-o", tmp_path / "transformers")

    shards = [kvc.load_dump(path) for path in sorted((tmp_path / "ranks").iterdir())]
    assert [shard.layout.layers[0].head_range for shard in shards] == [range(1), range(1, 2)]
    expected = kvc.load_dump(tmp_path / "transformers")
    for cache in (kvc.join(shards), kvc.load_dump(tmp_path / "one")):
        assert cache.layout == expected.layout
        assert rms_error(cache, expected) < 1e-4
    succeed("compress", tmp_path / "ranks", "-o", tmp_path / "joined.kvc")


@pytest.mark.parametrize("prefill", ["transformers", "vllm"])
def test_eval_gives_the_report_of_transformers(wide_folder, wide_profile, tmp_path, monkeypatch, prefill):
    paragraphs = [{"context": models.TEXT * count, "qas": QUESTIONS} for count in (2, 4)]
    (tmp_path / "data").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    common = ["eval", "--model", wide_folder, "--data", tmp_path / "data", "--dtype", "float32"]
    common += ["--codec", "lossless", "--codec", "transform:tiny", "--profile", wide_profile, "--max-new-tokens", 6]

    def loaded_models():
        return sum(issubclass(type(found), transformers.LlamaForCausalLM) for found in gc.get_objects())

    def start(*arguments, **options):
        assert loaded_models() <= before
        return real(*arguments, **options)

    gc.collect()
    before, real = loaded_models(), vllm.LLM
    monkeypatch.setattr(vllm, "LLM", start)
    succeed(*common, "-o", tmp_path / "vllm", "--prefill-engine", prefill, *engine_options())
    succeed(*common, "-o", tmp_path / "transformers")

    ours, theirs = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("vllm", "transformers"))
    assert (ours["engine"], ours["prefill_engine"], ours.keys()) == ("vllm", prefill, theirs.keys())
    assert ours["codecs"][2]["kl"] > 0.003
    for found, expected in zip(ours["codecs"], theirs["codecs"], strict=True):
        assert found["kl"] == pytest.approx(expected["kl"], rel=0.05, abs=1e-6)
        assert found["ratio"] == pytest.approx(expected["ratio"], rel=0.01)
    assert (tmp_path / "vllm/answers.jsonl").read_text() == (tmp_path / "transformers/answers.jsonl").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("tensor_parallel_size", "NAME=VALUE"), ("dtype=half", "set by kvcompress"), ("no_such=1", "no_such")],
)
def test_a_wrong_engine_argument_is_wrong_usage(wide_folder, tmp_path, arguments, message):
    (tmp_path / "prompt").write_text(models.TEXT)
    common = ["extract", "--model", wide_folder, "--prompt-file", tmp_path / "prompt", "-o", tmp_path / "out"]
    result = run(*common, "--engine", "vllm", "--engine-arg", arguments)
    assert (result.status, message in result.err, (tmp_path / "out").exists()) == (2, True, False)


def test_extract_does_not_pass_rounded_values_for_wider_ones(wide_folder, tmp_path):
    (tmp_path / "prompt").write_text(models.TEXT)
    common = ["extract", "--model", wide_folder, "--prompt-file", tmp_path / "prompt", "-o", tmp_path / "out"]
    result = run(*common, "--dtype", "float16", "--cache-dtype", "float32", *engine_options())
    assert (result.status, "narrower than --cache-dtype" in result.err) == (2, True)
