"""The folders of vLLM's example connector. tests/in_vllm has one that vLLM wrote."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.caches import assert_identical
from support.command import fail, succeed
from support.dumps import plain_cache, stack_of
from transformers import LlamaConfig

import kvcompress as kvc

IDS = torch.arange(70)
CONFIG = LlamaConfig(num_hidden_layers=12, num_key_value_heads=4, head_dim=6)
CACHE = plain_cache(tokens=64, ids=IDS[:64])
for _layer in CACHE.layers.values():
    _layer.tensors["key"].mul_(3)
FOLDER = Path(hashlib.md5(IDS[:64].numpy().tobytes()).hexdigest())


def on_a_cpu(pair):
    blocks = pair.unflatten(2, (-1, 32))
    return torch.stack([blocks[0].mT.flatten(2), blocks[1].flatten(2)], 2).view(4, 64, 12).transpose(0, 1)


FORMS = {
    "older": (lambda pair: pair.transpose(1, 2).flatten(2), {"config": CONFIG}),
    "gpu": (lambda pair: pair.permute(2, 1, 0, 3).flatten(2), {}),
    "cpu": (on_a_cpu, {"block_size": 32}),
}


def write(form, cache=CACHE):
    FOLDER.mkdir()
    for index, pair in enumerate(stack_of(cache)[:, :, 0]):
        layer = FORMS[form][0](pair).contiguous()
        save_file({"kv_cache": layer}, FOLDER / f"model.layers.{index}.self_attn.attn.safetensors")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_cache_of_its_whole_blocks(form):
    write(form)
    for path in (FOLDER, "."):
        assert_identical(kvc.load_dump(path, token_ids=IDS, **FORMS[form][1]), CACHE)
    with pytest.raises(kvc.MismatchError, match="not the hash of these token ids"):
        kvc.load_dump(FOLDER, token_ids=IDS + 1, **FORMS[form][1])


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ("older", {}, "give --model"),
        ("cpu", {}, "give --block-size 32"),
        ("cpu", {"block_size": 16}, "give --block-size 32"),
        ("gpu", {"block_size": 32}, "a GPU wrote it"),
        ("gpu", {"config": LlamaConfig(num_hidden_layers=12, num_key_value_heads=8, head_dim=6)}, "overwrite each"),
        ("gpu", {"config": LlamaConfig(num_hidden_layers=13)}, "each of 13 layers, but has 12"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_that_would_be_misread_is_refused(form, options, message):
    write(form)
    with pytest.raises(kvc.KVCompressError, match=message):
        kvc.load_dump(FOLDER, **options)


def test_the_commands_take_the_folder_and_not_a_layer():
    write("gpu")
    succeed("compress", FOLDER, "-o", "a.kvc")
    assert json.loads(succeed("compare", FOLDER, "a.kvc", "--json"))["identical"]
    assert json.loads(succeed("inspect", FOLDER, "--json"))["tokens"] == 64
    assert "give its folder" in fail("inspect", next(FOLDER.iterdir()))


def test_a_backend_that_the_values_do_not_show_is_never_guessed():
    write("gpu", cache := plain_cache(tokens=64))
    with pytest.raises(kvc.InputError, match="give --block-size 0 for a GPU"):
        kvc.load_dump(FOLDER)
    assert_identical(kvc.load_dump(FOLDER, block_size=0), cache)


def test_a_dump_that_is_only_named_like_a_layer_is_read():
    kvc.save_dump(CACHE, "run.1.flash_attn.safetensors")
    assert_identical(kvc.load_dump("."), CACHE)
