"""With real mlx-lm."""

import json
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm.utils
import pytest
from huggingface_hub import snapshot_download
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache, trim_prompt_cache
from support import models
from support.command import fail, succeed
from support.models import random_ids

import kvcompress as kvc

WINDOW = 24
IDS = random_ids(100)
WITH_LOGITS = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}


def tiny(windows=False):
    """The same model in both."""
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": WINDOW, "head_dim": 16}
    model = models.build("ministral", **kinds) if windows else models.build(head_dim=32)
    model.save_pretrained("M"), models.byte_tokenizer().save_pretrained("M")
    config = json.loads(Path("M/config.json").read_text()) | {"model_type": "llama", "rope_theta": 1e4}
    Path("M/config.json").write_text(json.dumps(config))
    return model, mlx_lm.utils.load_model(Path("M"))[0]


def fed(model, cache, *pieces):
    """The last logits."""
    for piece in pieces:
        logits = model(mx.array(piece.tolist())[None], cache=cache)
    return logits[0, -1].tolist()


def goes_back_whole(name):
    succeed("compress", name, "-o", "whole.kvc", "--force")
    succeed("decompress", "whole.kvc", "-o", "back.safetensors", "--force")
    return Path("back.safetensors").read_bytes() == Path(name).read_bytes()


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("pieces", [[10], [10, 1, 1], [60], [60, 1, 1, 1], [60, 1, 1, 9], [20, *[1] * 30]], ids=str)
def test_a_cache_goes_both_ways_wherever_its_ring_has_turned(pieces, windows):
    (ours, theirs), end = tiny(windows), sum(pieces)
    fed(theirs, cache := make_prompt_cache(theirs), *IDS[:end].split(pieces))
    save_prompt_cache("theirs.safetensors", cache, {"purpose": "a test"})
    expected = kvc.generate(ours, IDS[: end + 3], **WITH_LOGITS).logits[0][0].tolist()

    read = kvc.load_dump("theirs.safetensors", token_ids=IDS[:end])
    assert read.layout.notes["purpose"] == "a test" and goes_back_whole("theirs.safetensors")
    assert kvc.generate(ours, IDS[: end + 3], read, **WITH_LOGITS).logits[0][0].tolist() == pytest.approx(
        expected, abs=1e-3
    )

    kvc.save_dump(kvc.extract(ours, IDS[:end]), "ours.safetensors", format="mlx")
    assert kvc.load_dump("ours.safetensors").token_ids.equal(IDS[:end])
    for size in (1, 3):
        found = fed(theirs, load_prompt_cache("ours.safetensors"), *IDS[end : end + 3].split(size))
        assert found == pytest.approx(expected, abs=1e-3)


def test_trimmed_tokens_are_kept_only_by_an_exact_codec():
    _, model = tiny()
    fed(model, cache := make_prompt_cache(model), IDS)
    trim_prompt_cache(cache, 30)
    save_prompt_cache("theirs.safetensors", cache)
    assert kvc.load_dump("theirs.safetensors").tokens == 70 and goes_back_whole("theirs.safetensors")
    succeed("compress", "theirs.safetensors", "--codec", "int8", "-o", "lossy.kvc")
    succeed("decompress", "lossy.kvc", "-o", "lossy.safetensors")
    (layer, *_) = load_prompt_cache("lossy.safetensors")
    assert layer.offset == 70 and layer.keys[:, :, :70].any() and not layer.keys[:, :, 70:].any()
    assert kvc.load_dump("lossy.safetensors").layout.lossy


def test_a_cache_that_has_dropped_tokens_only_goes_back():
    _, model = tiny()
    cache = [mlx_lm.models.cache.RotatingKVCache(max_size=32, keep=4) for _ in model.layers]
    fed(model, cache, *IDS[:50].split([30, *[1] * 20]))
    save_prompt_cache("theirs.safetensors", cache)
    assert goes_back_whole("theirs.safetensors")
    assert "--max-kv-size" in fail("compress", "theirs.safetensors", "--codec", "int8", "-o", "out")


def test_a_quantised_cache_is_named():
    _, model = tiny()
    fed(model, cache := make_prompt_cache(model), IDS)
    save_prompt_cache("theirs.safetensors", [layer.to_quantized(32, 8) for layer in cache])
    assert "QuantizedKVCache is not read" in fail("inspect", "theirs.safetensors")


def test_its_own_command_takes_our_file():
    def generated(*options):
        command = [sys.executable, "-m", "mlx_lm", "generate", "--verbose", "false", "--max-tokens", "6", *options]
        return subprocess.run(command, capture_output=True, check=True).stdout

    ours, _ = tiny()
    kvc.save(kvc.extract(ours, models.byte_tokenizer()(models.TEXT).input_ids), "ours.kvc")
    succeed("decompress", "ours.kvc", "--format", "mlx", "--model", "M", "-o", "ours.safetensors")
    found = generated("--prompt-cache-file", "ours.safetensors", "--prompt", "Then")
    assert found == generated("--model", "M", "--prompt", models.TEXT + "Then")


def test_a_real_model_goes_on_from_transformers(shipped):
    def greedy(prompt, cache):
        return [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=6, prompt_cache=cache)]

    folder, ids = shipped
    model, _ = mlx_lm.utils.load_model(
        Path(snapshot_download(models.SMOL, allow_patterns=["config.json", "*.safetensors"]))
    )
    model.set_dtype(mx.float32)
    expected, found = greedy(ids, None), {}
    for name in ("lossless", "transform", "altered"):
        options = ("--profile", folder / "profile", "--format", "mlx", "--cache-dtype", "fp32")
        succeed("decompress", folder / f"{name}.kvc", *options, "-o", f"{name}.safetensors")
        trim_prompt_cache(cache := load_prompt_cache(f"{name}.safetensors"), 1)
        assert cache[0].offset == len(ids) - 1
        found[name] = greedy(ids[-1:], cache)
    assert found["lossless"] == expected != found["altered"] and found["transform"][:2] == expected[:2]


def test_gemma_2_gets_no_rings():
    ours = models.build("gemma2", head_dim=16, sliding_window=WINDOW)
    ours.save_pretrained("M")
    kvc.save_dump(kvc.extract(ours, IDS[:60]), "ours.safetensors", format="mlx", config=ours.config)
    cache = load_prompt_cache("ours.safetensors")
    fed(mlx_lm.utils.load_model(Path("M"))[0], cache, IDS[60:63])
    assert [(type(layer).__name__, layer.offset) for layer in cache] == [("KVCache", 63)] * 4
