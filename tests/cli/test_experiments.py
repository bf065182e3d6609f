"""`eval`, `sweep` and `simulate`, as a user runs them."""

import csv
import json
import random
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from support import models, processes
from support.caches import correlated_cache
from support.command import run, succeed
from support.families import family
from support.ranks import torchrun
from support.servers import wait_until
from transformers import FalconConfig

import kvcompress as kvc
from kvcompress.connectors.transformers.sizes import values_per_token
from kvcompress.eval.data import Passage, Question
from kvcompress.eval.simulation import Machine, SimulatedTier, read_trace, replay
from kvcompress.eval.tasks import QuestionAnswering

ROOT = Path(__file__).parents[2]
HOSTILE = '=cmd|"/c calc"!A1 <script>alert(1)</script> [red]$x^$ \x1b[2J'
# It counts its calls in a file, and stops for good at the fourth while another file exists.
COUNTING = """
import time
from pathlib import Path

def halved(cache):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write("x")
        calls.flush()
        while calls.tell() == 4 and Path(__file__).with_name("hang").exists():
            time.sleep(1)
    for tensor in cache.parts():
        tensor *= 0.5
    return cache, 1000
"""


@pytest.fixture
def command(tiny_folder, tmp_path):
    rows = [
        {"context": f"Day {n}. {models.TEXT}", "question": text, "answer": "the lamp"}
        for n in range(12)
        for text in ("What?", HOSTILE)
    ]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "idea.py").write_text(COUNTING)
    return [
        "eval",
        "--model",
        tiny_folder,
        "--data",
        tmp_path / "data.jsonl",
        "--max-new-tokens",
        4,
        "--dtype",
        "float32",
    ]


def results(folder):
    """Without times."""
    text = (folder / "results.json").read_text()
    found = json.loads(text, object_hook=lambda fields: {k: v for k, v in fields.items() if not k.endswith("_seconds")})
    return found, (folder / "answers.jsonl").read_text()


def calls(folder):
    path = folder / "calls"
    return path.stat().st_size if path.exists() else 0


def test_a_killed_run_resumes_and_equals_an_unbroken_one_but_no_stale_result_is_reused(command, tmp_path):
    command += ["--codec", f"{tmp_path}/idea.py:halved", "--codec", "int4"]
    (tmp_path / "hang").touch()
    process = processes.start("-m", "kvcompress", *command, "-o", tmp_path / "broken")
    try:
        wait_until(lambda: calls(tmp_path) == 4 or not process.is_alive(), 300)
    finally:
        process.kill()
        process.join()
    (tmp_path / "hang").unlink()
    (journal,) = (tmp_path / "broken").rglob("*.jsonl")
    journal.write_bytes(journal.read_bytes()[:-30])  # as if it had died amid the third line

    def new_calls(*more):
        before = calls(tmp_path)
        succeed(*command, *more)
        return calls(tmp_path) - before

    assert (new_calls("-o", tmp_path / "broken"), new_calls("-o", tmp_path / "whole")) == (10, 12)
    assert results(tmp_path / "broken") == results(tmp_path / "whole")

    command += ["-o", tmp_path / "whole", "--limit", 2, "--force"]
    assert new_calls() == 0
    for change in (
        ["--max-new-tokens", 3],
        ["--cache-dtype", "bf16"],
        ["--instruction", "Hm."],
        ["--model-id", "other"],
    ):
        assert new_calls(*change) == 1
    (tmp_path / "idea.py").write_text(COUNTING.replace("0.5", "0.7"))
    assert new_calls() == 1


def test_ranks_share_the_contexts_and_give_the_results_of_one_process(command, tmp_path):
    command += ["--codec", f"{tmp_path}/idea.py:halved", "--limit", 10]
    torchrun(2, "-m", "kvcompress", *command, "--data-parallel", "-o", tmp_path / "two")
    assert sorted(len(path.read_text().splitlines()) for path in (tmp_path / "two" / "progress").rglob("*.jsonl")) == [
        2,
        3,
    ]
    succeed(*command, "-o", tmp_path / "one")
    (ours, our_answers), (theirs, their_answers) = results(tmp_path / "two"), results(tmp_path / "one")
    assert (calls(tmp_path), our_answers, ours["questions"]) == (10, their_answers, 10)
    assert ours["codecs"][1]["kl"] == pytest.approx(theirs["codecs"][1]["kl"], rel=1e-4)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_names_the_smallest_passing_codec_and_keeps_text_as_text(command, tmp_path):
    out = tmp_path / "out"
    command += ["--codec", "lossless", "--codec", "int8", "--codec", "kivi:bits=2", "-o", out]
    printed = succeed(*command, "--max-kl", 0.01)
    assert "The smallest codec within a KL of 0.01 is int8." in printed
    found = json.loads((out / "results.json").read_text())
    change = found["codecs"][3]["differences"]["kl"]
    assert 0.01 < change["low"] < change["value"] == found["codecs"][3]["kl"] < change["high"]
    assert (found["verdict"]["passing"], found["task_settings"]["max_new_tokens"]) == (["lossless", "int8"], 4)

    with (out / "questions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), rows[4]["question"]) == (24 * 4, "'" + HOSTILE.replace("\x1b", "\\x1b"))
    page = Page((out / "report.html").read_text())
    assert "script" not in page.tags and "<script>alert(1)</script>" in page.text
    assert page.sources and all(source.startswith("data:") for source in page.sources)
    assert (out / "quality.png").read_bytes().startswith(b"\x89PNG") and "<svg" in (out / "quality.svg").read_text()

    result = run(*command[:-8], "--codec", "kivi:bits=2", "-o", out, "--max-kl", 0.01, "--limit", 4, "--force")
    assert (result.status, "No codec stays within" in result.out, "too few questions" in result.out) == (1, True, True)


def test_needle_and_perplexity_run_from_the_command_line(tiny_folder, tmp_path):
    (tmp_path / "text").write_text(models.TEXT * 9)
    common = ["eval", "--model", tiny_folder, "--codec", "int4", "-o", tmp_path / "out"]
    grid = ["--length", 100, "--length", 5000, "--depth", 0, "--depth", 1, "--repeats", 1, "--max-new-tokens", 2]
    assert "2 were skipped" in succeed(*common, "--task", "needle", *grid)
    assert (tmp_path / "out" / "needle.svg").exists()
    succeed(*common, "-f", "--task", "perplexity", "--data", tmp_path / "text", "--length", 200, "--scored-tokens", 20)
    found = results(tmp_path / "out")[0]
    assert (found["contexts"], found["codecs"][1]["perplexity"] > 1, (tmp_path / "out" / "needle.svg").exists()) == (
        3,
        True,
        False,
    )


def test_ruler_and_longbench_run_from_the_command_line(tiny_folder, tmp_path):
    common = ["eval", "--model", tiny_folder, "--codec", "int4", "--max-new-tokens", 2, "--samples", 1]
    tasks = ["--subset", "fwe", "--subset", "niah_single_1"]
    printed = succeed(*common, "--task", "ruler", "--length", 600, *tasks, "-o", tmp_path / "ruler")
    assert (results(tmp_path / "ruler")[0]["questions"], "niah_single_1" in printed) == (2, True)

    (tmp_path / "data").mkdir()
    for name in ("qasper", "passage_count"):
        record = {"input": "", "context": models.TEXT, "answers": ["1"], "length": 9, "all_classes": None}
        (tmp_path / "data" / f"{name}.jsonl").write_text(json.dumps(record | {"input": "Who?" * (name == "qasper")}))
    (tmp_path / "ours.json").write_text(json.dumps({"qasper": "{context} {input}", "passage_count": "{context} Sum:"}))
    succeed(*common, "--data", tmp_path / "data", "--prompt-template", tmp_path / "ours.json", "-o", tmp_path / "out")
    metrics = results(tmp_path / "out")[0]["task_settings"]["metrics"]
    assert metrics == {"qasper": "english_f1", "passage_count": "share_of_numbers"}
    assert "the file ours.json" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--depth", 0.5], 2, "--depth means nothing for --task qa"),
        (["--column", "query"], 2, "PART=NAME"),
        (["--column", "question=nope"], 1, "is the question"),
        (["--data-parallel"], 2, "under torchrun"),
        (["--codec", "{}/idea.py:missing"], 2, "no function or Codec subclass named 'missing'"),
        (["--codec", "{}/idea.py"], 2, "say which function"),
        (["--codec", "{}/absent.py:f"], 1, "No such file"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_output(command, tmp_path, arguments, status, message):
    result = run(*command, "--codec", "int8", "-o", tmp_path / "out", *(str(a).format(tmp_path) for a in arguments))
    assert (result.status, message in result.err, (tmp_path / "out").exists()) == (status, True, False), result.err


def test_the_example_idea_runs_in_a_sweep_and_an_evaluation(tiny, tokenizer, tmp_path):
    example, caches = (
        f"{ROOT}/examples/my_codec.py:per_channel",
        [correlated_cache(300, seed=seed) for seed in range(2)],
    )
    for number, cache in enumerate(caches):
        kvc.save_dump(cache, tmp_path / f"{number}.safetensors")
    command = ["sweep", tmp_path, "--codec", "lossless", "--codec", "int4", "--codec", example]
    lossless, int4, idea = json.loads(succeed(*command, "--json"))["codecs"]
    assert (lossless["error"], int4["stored_bytes"]) == (0, sum(len(kvc.compress(cache, "int4")) for cache in caches))
    given, found = (
        torch.stack([each(cache).layers[2].tensors["value"].double() for cache in caches])
        for each in (lambda cache: cache, lambda cache: kvc.decompress(kvc.compress(cache, "int4")))
    )
    assert int4["layer_errors"]["2"]["value"] == pytest.approx(float((found - given).norm() / given.norm()))
    assert idea["estimated"] and idea["ratio"] > 4 and 0.05 < idea["error"] < 0.15
    assert "A size with ~ is estimated" in succeed(*command)

    task = QuestionAnswering(tokenizer, [Passage(models.TEXT, (Question("", "Who?", ("he",)),))])
    assert kvc.evaluate(tiny, tokenizer, task, [example]).summaries[1].kl > 0


def write_trace(path, prompts):
    lines = ({"timestamp": n, "input_length": 512 * len(ids) - 12, "hash_ids": ids} for n, ids in enumerate(prompts))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def repeated_blocks(path):
    seen, count = set(), 0
    for line in path.read_text().splitlines():
        ids = json.loads(line)["hash_ids"]
        count += next((place for place, block in enumerate(ids) if block not in seen), len(ids))
        seen.update(ids)
    return count


def test_with_no_bound_the_simulator_counts_the_repeated_prefix_blocks(tmp_path):
    rng, prompts = random.Random(0), [[0]]
    for number in range(1, 300):
        prompts.append([*rng.choice(prompts)[: rng.randrange(9)], *range(10 * number, 10 * number + rng.randint(1, 5))])
    trace = write_trace(tmp_path / "trace", prompts)
    found = json.loads(succeed("simulate", trace, "--bytes-per-token", 10**6, "--ratio", 10, "--json"))
    assert (found["simulation"], found["unbounded"]["hit_blocks"]) == (True, repeated_blocks(trace))
    by_size = {row["capacity"]: row for row in found["by_capacity"]}
    assert 0 < by_size[10**10]["uncompressed"]["hit_rate"] < by_size[10**10]["compressed"]["hit_rate"]
    assert by_size[10**10]["compressed"]["hit_blocks"] == by_size[10**11]["uncompressed"]["hit_blocks"]
    assert found["compression_wins_below"] == 9e9
    assert succeed("simulate", trace, "--bytes-per-token", 1000).startswith("This is a simulation")


def test_a_prefix_loses_its_end_first_and_a_slow_link_saves_nothing(tmp_path):
    requests = read_trace(write_trace(tmp_path / "trace", [[1, 2, 3], [4, 5], [1, 2, 3]]), 512)
    near, far = SimulatedTier(3 * 512, 200), SimulatedTier(10**6, 200)
    machine = Machine(bytes_per_token=1, prefill_speed=100, decode_speed=1000)
    found = replay(requests, [near, far], machine)
    assert (found.hit_tokens_by_tier, found.prefill_seconds_saved) == (
        [512, 1012],
        pytest.approx(1524 * (1 / 100 - 1 / 200)),
    )
    assert replay(requests, [far._replace(link_speed=50)], machine).prefill_seconds_saved == 0


def test_a_block_hits_only_behind_the_same_blocks_and_under_the_same_salt(tmp_path):
    def hits(*requests):
        lines = (json.dumps({"input_length": 16 * len(request["hash_ids"])} | request) for request in requests)
        (tmp_path / "trace").write_text("\n".join(lines))
        return replay(read_trace(tmp_path / "trace", 16), [SimulatedTier(10**6, 1)], Machine(1, 1, 1)).hit_blocks

    assert hits(*({"hash_ids": ids} for ids in ([0, 1, 2], [4, 5, 6], [0, 5, 6], [0, 5, 6]))) == 1 + 3
    assert hits(*({"hash_ids": [0], "cache_salt": salt} for salt in "aba")) == 1
    assert hits(*({"hash_ids": [0], "hash_id_scope": "local", "session_id": name} for name in "aba")) == 1
    with pytest.raises(kvc.InputError, match="line 2: it has no timestamp"):
        hits({"hash_ids": [0], "timestamp": 5}, {"hash_ids": [0]})
    with pytest.raises(kvc.InputError, match="its block_size is 20; give --block-tokens 20"):
        hits({"hash_ids": [0], "block_size": 20})


def test_a_trace_may_spell_whole_numbers_with_a_point(tmp_path):
    (tmp_path / "trace").write_text('{"timestamp": "1.5", "input_length": 600.0, "hash_ids": [7, 8]}')
    assert read_trace(tmp_path / "trace", 512) == [(["block.7", "block.8"], [512, 88])]


def test_a_trace_of_other_blocks_is_refused_with_its_line(tmp_path):
    result = run(
        "simulate", write_trace(tmp_path / "t", [[1], [1, 2, 3]]), "--bytes-per-token", 1, "--block-tokens", 300
    )
    assert (result.status, "line 2: 3 hash ids do not fit" in result.err) == (1, True)
    assert "--block-tokens 512" in " ".join(result.err.split())


@pytest.mark.parametrize("name", ["grouped", "full, no RoPE", "mixed windows", "latent", "shared", "linear attention"])
def test_a_config_gives_the_size_of_the_models_cache(name):
    layers = kvc.extract(family(name), [5, 6]).layout.layers.values()
    assert values_per_token(family(name).config) == sum(layer.row_width for layer in layers)


def test_a_large_falcon_has_its_own_number_of_heads():
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 8, "num_kv_heads": 2}
    assert values_per_token(FalconConfig(**sizes, new_decoder_architecture=True)) == 2 * 2 * 2 * 8


def test_a_trace_in_mooncakes_form_and_a_folder_with_only_a_config(tmp_path):
    prompts = [[0, 1, 2], [3, 4], [0, 1, 5, 6], [3, 4]]
    requests = [{"timestamp": 0, "input_length": 512 * len(p) - 9, "output_length": 6, "hash_ids": p} for p in prompts]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, requests)))
    config = json.loads((ROOT / "benchmarks" / "llama-3.1-8b" / "config.json").read_text())
    del config["head_dim"]  # as in the published ones
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    found = json.loads(succeed("simulate", tmp_path / "trace.jsonl", "--model", tmp_path / "model", "--json"))
    assert (found["assumed"]["bytes_per_token"], found["unbounded"]["hit_blocks"]) == (128 * 1024, 4)
