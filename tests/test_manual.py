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
from support.models import SMOL, byte_tokenizer, load, save_tiny_llama
from support.processes import python
from support.ranks import torchrun

import kvcompress as kvc
from kvcompress.cli import app
from kvcompress.codecs.transform.profile_home import keep_profile

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TEXT = "The lighthouse was built in 1859 on a granite reef. " * 3
BRIEFLY = ["--samples", 4, "--sample-tokens", 96]


def blocks_in(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text().replace("\\\n", ""), re.DOTALL | re.MULTILINE)


def typed(language, text):
    """A console's output is not typed."""
    return "\n".join(re.findall(r"^\$ (.*)", text, re.MULTILINE)) if language == "console" else text


def commands_in(page):
    blocks = "\n".join(typed(*block) for block in blocks_in(page) if block[0] != "py")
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
    (folder / "examples/data/prompt.txt").write_text(TEXT)
    (folder / "examples/data/questions.json").write_text(questions)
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
            text = typed(language, text)
            for theirs, ours in (("$M", "M"), (SMOL, "M"), *places):
                text = text.replace(theirs, ours)
            if named := re.match(r"# (\w+\.py)\n", text):
                Path(named[1]).write_text(text)
            elif language == "python" and "sys.argv" not in text and page != "README.md":  # those are examples/
                exec(text, variables)
            for name, value in re.findall(r"^export (\w+)=(.*)", text, re.MULTILINE):
                monkeypatch.setenv(name, value)
            for program, *words in map(shlex.split, re.findall(r"^(?:kvcompress|torchrun) .*", text, re.MULTILINE)):
                if program == "torchrun":
                    printed.append(torchrun(*words[1:]).stdout)
                else:
                    printed.append(succeed(*words, *BRIEFLY * (words[0] == "calibrate" and "--from" not in words)))
        return printed, variables

    return run


def test_getting_started_and_the_pages_that_go_on_from_it(follow, monkeypatch):
    printed, _ = follow("docs/getting-started.md", [("--store kv", "--store kv --json")], calibrates=True)
    assert kvc.load("small.kvc").layout.lossy and Path("report/report.html").exists()
    miss, hit = map(json.loads, printed[-3:-1])
    assert (miss["restored_tokens"], hit["restored_tokens"]) == (0, hit["prompt_tokens"] - 1)

    Path("small.kvc").unlink()
    assert "with transform" in follow("README.md", calibrates=True)[0][0]

    assert "1.99 times, with one-byte" in follow("docs/guides/codec.md", calibrates=True)[0][1]
    assert "12 passed" in python("-m", "pytest", "-q", "test_byte_codec.py").stdout


def test_a_benchmark(follow):
    printed, _ = follow("docs/guides/benchmark.md", [("xquad.en.json", "squad.json")])
    assert "int8" not in printed[0] and "int8" in printed[1] and "KL of 0.01" in printed[2]


def test_a_deployment(follow, server):
    page = Path("page.md").absolute()
    page.write_text((ROOT / "docs/guides/deployment.md").read_text().partition("## A cluster")[0])
    printed, _ = follow(page, [("redis://localhost:6379/0", server.url)])
    assert "failed" not in printed[0] and server.stored_bytes()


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


@pytest.fixture
def example(follow, monkeypatch, capsys):
    """Runs one on a model with a chat template. Returns the tokens that it says were restored."""
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    byte_tokenizer(chat_template=template).save_pretrained("M")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        assert len((ROOT / "examples" / name).read_text().splitlines()) < 40
        capsys.readouterr()
        runpy.run_path(ROOT / "examples" / name)
        return [int(count) for count in re.findall(r"[Rr]estored (\d+)", capsys.readouterr().out)]

    return run


def test_a_chat(follow, example):
    page = ROOT / "docs/guides/chat.md"
    assert (ROOT / "examples/chat.py").read_text().partition('"""\n\n')[2] in page.read_text()
    printed, _ = follow(page, [("--store chats", "--store chats --json")])
    miss, hit = map(json.loads, printed)
    assert miss["miss"]["reason"] == "new" and hit["restored_tokens"] == hit["prompt_tokens"] - 1
    first, second, third = example("chat.py", "M")
    assert 0 == first < 64 <= second < third


def test_documents(follow, example):
    Path("passages.json").write_text(json.dumps([{"ctxs": [TEXT, TEXT], "question": "When?", "answers": ["1859"]}]))
    printed, variables = follow("docs/guides/documents.md", [("examples/data/questions.json", "passages.json")])
    assert "documents:recompute=0.2" in printed[0] and variables["output"].shape[1] > sum(map(len, variables["texts"]))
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
