"""With a real llama-server and llama-completion."""

import json
import subprocess
from pathlib import Path
from urllib.error import HTTPError

import pytest
import torch
from support import models
from support.command import fail, succeed
from support.llama_cpp import ARCHITECTURES, save_gguf, serving
from support.models import TEXT, random_ids

import kvcompress as kvc
from kvcompress.dumps.programs import llama_cpp

WINDOWS = {"sliding_window": 24, "head_dim": 16, "num_hidden_layers": 6, "query_pre_attn_scalar": 16}
SETTINGS = {
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 2},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True},
    "gemma": {"head_dim": 16},
    "gemma2": WINDOWS,
    "gemma3_text": WINDOWS,
}
IDS = random_ids(300)


def tiny(tokenizer, model_type="llama"):
    model = models.build(model_type, **SETTINGS.get(model_type, {}))
    model.save_pretrained("M"), tokenizer.save_pretrained("M"), save_gguf(model, tokenizer, "model.gguf")
    return model


def goes_back_whole(name, *options):
    succeed("compress", name, *options, "-o", "whole.kvc", "--force")
    succeed("decompress", "whole.kvc", "-o", "back", "--force")
    return Path("back").read_bytes() == Path(name).read_bytes()


def continued(server, name, ids, slot=0):
    server.slot("erase", slot=slot)
    server.slot("restore", name, slot)
    return server.complete(ids, slot=slot)


def test_every_architecture_is_tested():
    assert ARCHITECTURES.keys() == llama_cpp._ARCHITECTURES.keys()


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_each_architectures_cache_goes_both_ways(model_type, tokenizer):
    model = tiny(tokenizer, model_type)
    ours = kvc.extract(model, IDS)
    kvc.save_dump(ours, "ours.bin", format="llama.cpp", config=model.config)
    with serving("model.gguf") as server:
        server.complete(IDS, 1)
        server.slot("save", "theirs.bin")
        expected = server.complete(IDS)[0]
        assert continued(server, "ours.bin", IDS) == (expected, 1)
    theirs = kvc.load_dump("theirs.bin", config=model.config)
    assert theirs.token_ids.equal(IDS)
    for found, wanted in zip(theirs.select(start=280).parts(), ours.select(start=280).parts(), strict=True):
        assert (found - wanted).norm() < 0.03 * wanted.norm()
    assert goes_back_whole("theirs.bin") and goes_back_whole("theirs.bin", "--model", "M")


@pytest.mark.parametrize(
    ("running", "written"),
    [
        (("-fa", "off"), ("--no-flash-attn",)),
        (("-np", 3), ("--streams", 3)),
        (("-ctk", "bf16", "-ctv", "bf16"), ("--cache-dtype", "bf16")),
    ],
)
def test_a_file_is_written_for_how_the_server_runs(running, written, tokenizer):
    model = tiny(tokenizer)
    kvc.save(kvc.extract(model, IDS), "ours.kvc")
    for name, options in (("usual.bin", ()), ("fitting.bin", written)):
        succeed("decompress", "ours.kvc", "--format", "llama.cpp", "--model", "M", *options, "-o", name)
    with serving("model.gguf", *running) as server:
        server.complete(IDS, 1, slot=1)
        server.slot("save", "theirs.bin", 1)
        expected = server.complete(IDS, 4, slot=1)[0]
        tokens, computed = continued(server, "fitting.bin", IDS, 2)
        assert (tokens[:4], computed) == (expected, 1)
        with pytest.raises(HTTPError):
            server.slot("restore", "usual.bin")
    assert goes_back_whole("theirs.bin") and goes_back_whole("theirs.bin", "--model", "M")
    assert json.loads(succeed("compare", "ours.kvc", "theirs.bin", "--model", "M", "--json"))["error"] < 0.05


def test_a_window_whose_cells_were_used_again_is_read_in_order(tokenizer):
    model, ids = tiny(tokenizer, "gemma3_text"), random_ids(700)
    with serving("model.gguf", "-np", 1, "-ub", 32) as server:
        server.complete(ids[:520], 1)
        server.slot("save", "theirs.bin")
    cache = kvc.load_dump("theirs.bin", config=model.config)
    assert len(json.loads(cache.layout.notes["kvcompress.llama.cpp"])["sections"][1]["runs"]) > 1
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (kvc.generate(model, ids[:521], given, **options).logits[0] for given in (cache, None))
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert goes_back_whole("theirs.bin") and goes_back_whole("theirs.bin", "--model", "M")


def test_session_files(tokenizer):
    def complete(session, *options):
        command = ["llama-completion", "-m", "model.gguf", "--offline", "-no-cnv", "-t", "1", "--temp", "0", "-n", "8"]
        command += ["-p", TEXT, "--prompt-cache", session, *options]
        return subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout

    model = tiny(tokenizer)
    complete("theirs")
    kvc.save(cache := kvc.extract(model, tokenizer(TEXT).input_ids[:-1]), "ours.kvc")
    succeed("decompress", "ours.kvc", "--format", "llama.cpp", "--session", "--model", "M", "-o", "ours")
    cache.layers[0].tensors["value"].neg_()
    kvc.save_dump(cache, "altered", format="llama.cpp", config=model.config, session=True)
    assert complete("theirs") == complete("ours") != complete("altered")
    assert goes_back_whole("theirs") and goes_back_whole("theirs", "--model", "M")
    Path("prompt.txt").write_text(TEXT)
    generated = succeed("generate", "--model", "M", "--cache", "theirs", "--prompt-file", "prompt.txt", "--json")
    assert json.loads(generated)["restored_tokens"] == len(TEXT) - 1

    complete("theirs", "--prompt-cache-all")  # computes a token twice, so that its ids no longer describe it
    assert goes_back_whole("theirs") and kvc.load_dump("theirs", config=model.config).token_ids is None


def test_what_is_not_read_is_named(tokenizer):
    model = models.build(head_dim=64)
    with serving(save_gguf(model, tokenizer, "model.gguf"), "-ctk", "q8_0") as server:
        server.slot("save", "empty.bin")
        server.complete(IDS, 1)
        server.slot("save", "quantised.bin")
    assert "quantised to q8_0" in fail("compress", "quantised.bin", "-o", "out")
    assert "holds no tokens" in fail("compress", "empty.bin", "-o", "out")
    assert "is a GGUF file" in fail("inspect", "model.gguf")


def test_a_real_model_goes_on_from_transformers_and_back(shipped, smol):
    (folder, ids), (model, tokenizer) = shipped, smol
    for name in ("lossless", "transform", "altered"):
        succeed(
            "decompress", folder / f"{name}.kvc", "--profile", folder / "profile", "--format", "llama.cpp", "-o", name
        )
    with serving(save_gguf(model, tokenizer, "smol.gguf")) as server:
        assert server.complete(ids, 1)[1] == len(ids)
        server.slot("save", "theirs.bin")
        expected = server.complete(ids)[0]
        found = {name: continued(server, name, ids) for name in ("lossless", "transform", "altered")}
    Path("smol.gguf").unlink()
    assert found["lossless"] == (expected, 1) and found["altered"][0] != expected
    assert (found["transform"][0][:2], found["transform"][1]) == (expected[:2], 1)

    lossy = ("--codec", "transform", "--profile", folder / "profile")
    succeed("compress", "theirs.bin", "--model", models.SMOL, *lossy, "-o", "theirs.kvc")
    sizes = [path.stat().st_size for path in (Path("theirs.kvc"), folder / "transform.kvc")]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05)
    with models.TokenCounter(model) as counter:
        output = kvc.generate(model, ids, kvc.load_dump("theirs.bin", config=model.config), max_new_tokens=8)
    assert output[0, len(ids) :].equal(torch.tensor(expected)) and counter.tokens < 8 + len(ids) // 2
