import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.caches import DTYPES, assert_identical, correlated_cache, odd_cache, random_bits

import kvcompress as kvc


def plain_tensors(layers=12, tokens=5):
    return {
        f"layers.{i}.{name}": torch.full((2, tokens, 4), float(i)) for i in range(layers) for name in ("key", "value")
    }


@pytest.mark.parametrize("cache", [odd_cache(), correlated_cache(0), correlated_cache(1)], ids=["odd", "empty", "one"])
def test_a_dump_keeps_everything(cache, tmp_path):
    kvc.save_dump(cache, tmp_path / "dump")
    assert_identical(kvc.load_dump(tmp_path / "dump"), cache)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_safetensors_library_reads_our_dumps(dtype, tmp_path):
    key, value = random_bits((3, 7, 5), dtype), random_bits((3, 7, 3), torch.float32)
    kvc.save_dump(kvc.KVCache([kvc.Layer({"key": key, "value": value})], range(7)), tmp_path / "dump")
    tensors = load_file(tmp_path / "dump")
    assert set(tensors) == {"layers.0.key", "layers.0.value", "token_ids"}
    assert tensors["layers.0.key"].dtype == dtype
    assert tensors["layers.0.key"].view(torch.uint8).equal(key.view(torch.uint8))
    assert tensors["layers.0.value"].view(torch.uint8).equal(value.view(torch.uint8))
    assert tensors["token_ids"].tolist() == list(range(7))


def test_a_dump_without_metadata_is_a_whole_cache(tmp_path):
    save_file(plain_tensors() | {"token_ids": torch.arange(5, dtype=torch.int32)}, tmp_path / "dump")
    cache = kvc.load_dump(tmp_path / "dump")
    assert (cache.layout.start, cache.tokens, cache.layout.model, cache.layout.num_layers) == (0, 5, None, 12)
    assert [int(layer.tensors["key"][0, 0, 0]) for layer in cache.layers.values()] == list(range(12))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers.3.value": None}, "no tensor named layers.3.value"),
        ({"layers.3.key": None, "layers.3.value": None}, "no tensor named layers.3.key"),
        ({"logits": torch.zeros(3)}, "the tensor 'logits' is not one of"),
        ({"layers.2.key": torch.zeros(2, 6, 4)}, "layer 2: its tensors differ"),
        ({"layers.2.key": torch.zeros(2, 5, 4, dtype=torch.float64)}, "layer 2: key holds F64"),
        ({"token_ids": torch.arange(9)}, "9 token ids, but layer 0 holds 5"),
        ({"token_ids": torch.arange(5) - 1}, "token id -1 at position 0"),
    ],
)
def test_a_malformed_dump_is_refused(change, message, tmp_path):
    save_file({name: t for name, t in (plain_tensors() | change).items() if t is not None}, tmp_path / "dump")
    with pytest.raises(kvc.InputError, match=f"dump: .*{message}"):
        kvc.load_dump(tmp_path / "dump")


def test_a_truncated_dump_is_refused(tmp_path):
    kvc.save_dump(odd_cache(), tmp_path / "dump")
    (tmp_path / "dump").write_bytes((tmp_path / "dump").read_bytes()[:-1])
    with pytest.raises(kvc.FormatError, match="damaged or cut short"):
        kvc.load_dump(tmp_path / "dump")


def test_a_newer_dump_is_refused(tmp_path):
    save_file(plain_tensors(), tmp_path / "dump", {"kvcompress": json.dumps({"version": 2, "layers": "new"})})
    with pytest.raises(kvc.UnsupportedError, match="version 2"):
        kvc.load_dump(tmp_path / "dump")


@pytest.mark.parametrize("write", [kvc.save, kvc.save_dump])
@pytest.mark.parametrize(
    "given",
    [
        {"notes": {"step": 3}},
        {"notes": {"text": b"bytes"}},
        {"notes": {"text": "\ud800"}},
        {"model": "llama"},
        {"lossy": 1},
        {"start": 1.0},
        {"num_layers": 2.0},
        {"window": 0},
        {"window": 2**31},
    ],
    ids=ascii,
)
def test_what_could_not_be_loaded_is_not_saved(given, write, tmp_path):
    layer = kvc.Layer({"key": torch.ones(1, 3, 4)}, window=given.get("window"))
    cache = kvc.KVCache([layer], **{name: value for name, value in given.items() if name != "window"})
    with pytest.raises(kvc.InputError, match="cannot be saved"):
        write(cache, tmp_path / "cache")
    assert not list(tmp_path.iterdir())


def test_a_dumps_note_may_be_of_a_subclass_of_str(tmp_path):
    kvc.save_dump(kvc.KVCache([], notes={"torch": torch.__version__}), tmp_path / "dump")
    assert kvc.load_dump(tmp_path / "dump").layout.notes == {"torch": str(torch.__version__)}


def test_notes_too_long_for_the_safetensors_library_are_not_saved(tmp_path):
    with pytest.raises(kvc.InputError, match="notes are too long"):
        kvc.save_dump(kvc.KVCache([], notes={"log": "x" * 10**8}), tmp_path / "dump")
