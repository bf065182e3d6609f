"""The manual's commands run, its other commands at least parse, and its links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
from support.command import succeed
from support.models import save_tiny_llama

from kvcompress.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_in(page):
    blocks = "\n".join(
        re.findall(r"^```\w*\n(.*?)^```", page.read_text().replace("\\\n", ""), re.DOTALL | re.MULTILINE)
    )
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:^|-m )kvcompress (.*)", blocks, re.MULTILINE)]


def test_getting_started_works_as_written(tmp_path, monkeypatch, home):

    monkeypatch.chdir(tmp_path)
    save_tiny_llama(tmp_path / "M", num_attention_heads=3, num_key_value_heads=3, hidden_size=48)
    Path("prompt.txt").write_text("The lighthouse was built in 1859 on a granite reef. " * 3)
    Path("questions.json").write_text(
        json.dumps([{"context": "Built in 1859.", "question": "When?", "answers": ["1859"]}])
    )
    briefly = {"calibrate": ["--samples", 4, "--sample-tokens", 96]}
    printed = [
        succeed(*words, *briefly.get(words[0], ())) for words in commands_in(ROOT / "docs" / "getting-started.md")
    ]
    (second_run,) = (json.loads(text) for text in printed if text.startswith("{"))
    assert second_run["restored_tokens"] == second_run["prompt_tokens"] - 1
    assert Path("report/report.html").exists() and len(list(Path("ranks").iterdir())) == 3 and Path("tuple.pt").exists()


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
