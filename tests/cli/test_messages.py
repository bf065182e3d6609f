"""Chats on the command line."""

import json
import shutil
from pathlib import Path

import pytest
from support import models
from support.command import fail, succeed
from transformers import GenerationConfig

import kvcompress as kvc

TEMPLATE = (
    "{% if tools %}<tools>{{ tools | length }}{% endif %}{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{{ hint }}{% endif %}"
)
SYSTEM, USER = {"role": "system", "content": models.TEXT}, {"role": "user", "content": "Who?"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = models.save_tiny_llama(tmp_path_factory.mktemp("chatty"))
    models.byte_tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    return "--model", folder


@pytest.fixture(autouse=True)
def workplace(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(chat, encoding="utf-8"):
    Path("chat.json").write_text(chat if isinstance(chat, str) else json.dumps(chat), encoding)
    return "--messages", "chat.json"


@pytest.mark.parametrize(
    ("chat", "text"),
    [
        ([USER], "<user>Who?</s><assistant>"),
        ([USER, {"role": "assistant", "content": "I"}], "<user>Who?</s><assistant>I</s>"),
        ([{"role": "user", "content": [{"type": "text", "text": "Who?"}]}], "<user>Who?</s><assistant>"),
        (
            {"model": "any", "messages": [USER], "tools": [{"name": "f"}], "chat_template_kwargs": {"hint": "!"}},
            "<tools>1<user>Who?</s><assistant>!",
        ),
    ],
)
def test_a_chat_goes_through_the_models_template(chat, text, model, tokenizer):
    succeed("extract", *model, *saved(chat, "utf-8-sig"), "-o", "dump.safetensors")
    assert tokenizer.decode(kvc.load_dump("dump.safetensors").token_ids) == text


def test_generate_says_when_the_models_own_settings_bypass_the_store(tiny_folder):
    folder = shutil.copytree(tiny_folder, "assisted")
    GenerationConfig(prompt_lookup_num_tokens=3).save_pretrained(folder)
    Path("prompt.txt").write_text("Who came, and who came then?")
    found = json.loads(succeed("generate", "--model", folder, "--prompt-file", "prompt.txt", "--store", "kv", "--json"))
    assert (found["restored_tokens"], found["miss"]["reason"]) == (0, "bypassed")


def test_generate_says_why_a_chat_missed(model):
    def asked(question):
        chat = saved([SYSTEM, USER | {"content": question}])
        found = json.loads(succeed("generate", *model, *chat, "--store", "kv", "--max-new-tokens", 2, "--json"))
        return found["restored_tokens"], found["miss"] and found["miss"]["reason"]

    assert [asked(question) for question in ("Who?", "And when?", "Who?")] == [
        (0, "new"),
        (96, "new_ending"),
        (118, None),
    ]
    succeed("store", "get", "kv", *model, "--messages", "chat.json", "-o", "hit.kvc")
    assert kvc.load("hit.kvc").tokens == 119


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ("Who?", "no JSON list of messages"),
        ([], "no JSON list of messages"),
        ([{"from": "human", "value": "Who?"}], "message 1 of chat.json needs a `role`"),
        (
            [USER, {"role": "user", "content": [{"type": "image"}]}],
            "message 2 of chat.json has a part that is not text",
        ),
    ],
)
def test_a_file_that_is_no_chat_is_refused(chat, message, model):
    assert message in fail("generate", *model, *saved(chat))


def test_messages_need_a_template_and_rule_out_a_prompt_file(tiny_folder):
    assert "no chat template" in fail("generate", "--model", tiny_folder, *saved([USER]))
    assert "one of" in fail("generate", "--model", tiny_folder, *saved([USER]), "--prompt-file", "chat.json", status=2)
