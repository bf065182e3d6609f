"""The manual's examples run on a tiny model, its other commands at least parse, and its links lead somewhere."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import prometheus_client
import pytest
import torch
import typer
from support.command import succeed
from support.models import byte_tokenizer, load, save_tiny_llama
from support.ranks import torchrun

import kvcompress as kvc
from kvcompress.cli import app
from kvcompress.codecs.transform.profile_home import keep_profile

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "The lighthouse was built in 1859 on a granite reef. " * 3
BRIEFLY = ["--samples", 4, "--sample-tokens", 96]


def blocks_in(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text().replace("\\\n", ""), re.DOTALL | re.MULTILINE)


def commands_in(page):
    blocks = "\n".join(text for _, text in blocks_in(page))
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:^|-m )kvcompress (.*)", blocks, re.MULTILINE)]


@pytest.fixture(scope="module")
def given(tmp_path_factory, tokenizer):
    """A folder of the files that the pages speak of, and the names that their Python takes for granted."""
    folder = tmp_path_factory.mktemp("manual")
    model = load(save_tiny_llama(folder / "M", num_attention_heads=3, num_key_value_heads=3, hidden_size=48))
    cache = kvc.extract(model, ids := tokenizer(TEXT).input_ids)
    questions = json.dumps([{"context": "Built in 1859.", "question": "When?", "answers": ["1859"]}])
    texts = {"prompt.txt": TEXT, "yours.txt": TEXT, "questions.json": questions, "squad.json": questions}
    texts |= {"ids.json": json.dumps(ids), "trace.jsonl": '{"input_length": 600, "hash_ids": [1, 2]}\n' * 2}
    for name, text in texts.items():
        (folder / name).write_text(text)
    for name in ("dump.safetensors", "dumps/first.safetensors"):
        kvc.save_dump(cache, folder / name)
    (folder / "ranks").mkdir()
    for name, part in [("past.pt", cache), *((f"ranks/{rank}.pt", kvc.shard(cache, rank, 3)) for rank in range(3))]:
        torch.save([[t[None].clone() for t in layer.tensors.values()] for layer in part.layers.values()], folder / name)
    shutil.copytree(ROOT / "examples", folder / "examples")
    profile = kvc.calibrate(model, tokenizer, samples=4, sample_tokens=96)
    return folder, profile, {"kvc": kvc, "model": model, "tokenizer": tokenizer, "ids": ids, "cache": cache}


@pytest.fixture
def follow(given, tmp_path, monkeypatch, home):
    """Does as a page says. Returns what its commands printed, and its Python's variables."""
    folder, profile, names = given
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))
    monkeypatch.setattr(prometheus_client, "REGISTRY", prometheus_client.CollectorRegistry())

    def run(page, places=(), calibrates=False):
        printed, variables = [], names | {"prometheus_client": prometheus_client}
        calibrates or keep_profile(profile)
        for language, text in blocks_in(ROOT / page):
            for theirs, ours in places:
                text = text.replace(theirs, ours)
            if language == "python" and page != "README.md":  # which has examples/quickstart.py, for a real model
                exec(text, variables)
            for program, *words in map(shlex.split, re.findall(r"^(?:kvcompress|torchrun) .*", text, re.MULTILINE)):
                if program == "torchrun":
                    printed.append(torchrun(*words[1:]).stdout)
                else:
                    printed.append(succeed(*words, *BRIEFLY * (words[0] == "calibrate" and "--from" not in words)))
        return printed, variables

    return run


def test_the_readme(follow):
    follow("README.md", calibrates=True)
    assert kvc.load("cache.kvc").layout.lossy and Path("out/report.html").exists()


def test_getting_started(follow):
    shutil.rmtree("ranks")
    printed, _ = follow("docs/getting-started.md", calibrates=True)
    (second_run,) = (json.loads(text) for text in printed if text.startswith("{"))
    assert second_run["restored_tokens"] == second_run["prompt_tokens"] - 1
    assert Path("report/report.html").exists() and len(list(Path("ranks").iterdir())) == 3 and Path("tuple.pt").exists()


def test_codecs(follow):
    printed, variables = follow("docs/codecs.md")
    assert variables["cache"].layout.lossy and kvc.load_dump("back.safetensors").layout.lossy
    assert kvc.Profile.load("profile.safetensors").id in printed[-2] and "profile" in printed[-1]


def test_files(follow):
    printed, variables = follow("docs/files.md")
    assert "identical, bit for bit" in printed[-1]
    assert all(map(torch.equal, kvc.load("joined.kvc").parts(), variables["cache"].parts()))


def test_storage(follow, server):
    _, variables = follow("docs/storage.md", [("redis://localhost:6379/0", server.url), ("/var/kv", "kv")])
    assert variables["cache"].tokens == len(variables["ids"]) and server.stored_bytes() and Path("kv").is_dir()
    assert variables["planned"].tokens == variables["plan"].tokens > 0
    assert prometheus_client.REGISTRY.get_sample_value("kvcompress_hit_tokens_total") == len(variables["ids"])


def test_encryption(follow):
    printed, _ = follow("docs/encryption.md", [("/var/kv", "kv")])
    assert "(none)" in printed[2] and "(none)" not in succeed("store", "stats", "kv")


def test_quotas(follow):
    printed, variables = follow("docs/quotas.md", [("/var/kv", "kv")])
    assert variables["tokens"] == len(variables["ids"]) and "of that is protected" in printed[0]


def test_transformers(follow):
    follow("docs/transformers.md")
    assert [len(list(Path(folder).iterdir())) for folder in ("shards", "other-shards")] == [3, 12]


def test_prompts(follow, given, monkeypatch, capsys):
    chatty = byte_tokenizer(chat_template="{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}")
    chatty.save_pretrained("M")
    monkeypatch.setitem(given[2], "tokenizer", chatty)
    Path("chat.json").write_text(json.dumps([{"role": "user", "content": "When?"}]))
    Path("passages.json").write_text(json.dumps([{"ctxs": [TEXT, TEXT], "question": "When?", "answers": ["1859"]}]))
    printed, variables = follow("docs/prompts.md", [("/var/kv", "kv")])
    assert json.loads(printed[0])["miss"]["reason"] == "new" and "documents+int8" in printed[1]
    assert variables["answer"].shape[1] > sum(map(len, variables["texts"]))

    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        assert len((ROOT / "examples" / name).read_text().splitlines()) < 40
        capsys.readouterr()
        runpy.run_path(ROOT / "examples" / name)
        return [int(count) for count in re.findall(r"[Rr]estored (\d+)", capsys.readouterr().out)]

    first, second, third = example("chat.py", "M")
    assert 0 == first < 64 <= second < third
    assert example("documents.py", ".", "When?", "M")[0] > 2 * len(TEXT)


def test_evaluation(follow):
    printed, variables = follow("docs/evaluation.md")
    assert "brevity" in variables["rows"][0] and "KL by turn" in printed[1]
    joined = [entry.codec for entry in kvc.read_report("joined").entries]
    assert joined == ["none", "transform", "kivi", "int8", "int4"]
    assert "50.0% of tokens hit" in printed[-1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links_exist(page):
    for words in commands_in(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(words))) <= known
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
