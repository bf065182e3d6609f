"""Files that llama.cpp and mlx-lm wrote. tests/in_engines runs the engines themselves."""

import gzip
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file
from support import models
from support.command import fail, run, succeed
from support.families import family

import kvcompress as kvc

GOLDEN = Path(__file__).parents[1] / "golden" / "other_programs"
MLX = ["mlx-lm-0.30.2.safetensors", "mlx-lm-0.32.2.safetensors"]
FILES = ["slot.bin", *MLX]
IDS = models.random_ids(12)


@pytest.fixture(autouse=True)
def workplace(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES:
        shutil.copy(GOLDEN / name, name)


@pytest.fixture
def model(tokenizer):
    """The slot file's."""
    model = models.build(num_hidden_layers=2)
    model.save_pretrained("M"), tokenizer.save_pretrained("M")
    return model


@pytest.mark.parametrize("name", FILES)
def test_a_file_goes_back_byte_for_byte_also_from_a_stored_kvc(name):
    succeed("compress", name, "-o", "new.kvc")
    for number, stored in enumerate(("new.kvc", GOLDEN / f"{name}.kvc")):
        succeed("decompress", stored, "-o", f"back{number}")
        assert Path(f"back{number}").read_bytes() == Path(name).read_bytes()
    assert json.loads(succeed("compare", name, "new.kvc", "--json"))["identical"]
    assert json.loads(succeed("inspect", "new.kvc", "--json"))["came_from"] in ("llama.cpp", "mlx")


def test_a_folder_of_them_goes_back_each_to_its_own_form():
    Path("other.bin").write_bytes(b"something else")
    succeed("compress", ".", "-o", "small")
    succeed("decompress", *sorted(Path("small").iterdir()), "-o", "back")
    assert {path.name: path.read_bytes() for path in Path("back").iterdir()} == {n: Path(n).read_bytes() for n in FILES}


def test_a_slot_has_transformers_values_and_can_be_stored(model):
    cache = kvc.load_dump("slot.bin", config=model.config)
    for found, expected in zip(cache.parts(), kvc.extract(model, IDS).parts(), strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()
    succeed("store", "put", "store", "slot.bin", "--model", "M", "--model-id", kvc.identify(model).digest)
    with kvc.Store("store") as store:
        assert store.lookup(kvc.namespace(model, dtype=torch.float16), IDS) == len(IDS)


def test_rows_without_their_model_are_never_taken_for_heads(model):
    Path("prompt.txt").write_text("Hello")
    succeed("compress", "slot.bin", "-o", "raw.kvc")
    for command in (
        ("compress", "slot.bin", "--codec", "transform", "-o", "out"),
        ("store", "put", "store", "raw.kvc", "--model-id", "mine"),
        ("generate", "--model", "M", "--prompt-file", "prompt.txt", "--cache", "raw.kvc"),
        ("decompress", "raw.kvc", "--format", "mlx", "-o", "out"),
    ):
        assert "give --model when that file is read" in fail(*command)
    with pytest.raises(kvc.MismatchError, match="raw_key"):
        kvc.inject(models.build(num_hidden_layers=2, num_key_value_heads=1, head_dim=32), kvc.load("raw.kvc"), IDS)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.LlamaConfig(num_hidden_layers=3), "it has 2 layers, but the model has 3"),
        (transformers.LlamaConfig(num_hidden_layers=2), "rows have 32 channels, but the model has 32 KV heads of 128"),
        (transformers.CohereConfig(num_hidden_layers=2), "but not for cohere"),
    ],
    ids=["layers", "heads", "architecture"],
)
def test_another_model_is_refused_both_ways(config, message, model):
    with pytest.raises(kvc.KVCompressError, match=message):
        kvc.load_dump("slot.bin", config=config)
    with pytest.raises(kvc.KVCompressError, match=r"where the model has|not for cohere"):
        kvc.save_dump(kvc.extract(model, IDS), "out", format="llama.cpp", config=config)


@pytest.mark.parametrize("name", MLX)
def test_a_ring_is_read_in_order_and_padding_is_left_out(name):
    cache = kvc.load_dump(name)
    assert [layer.tensors["key"][1, :, 3].tolist() for layer in cache.layers.values()] == [
        [*range(12)],
        [*range(4, 12)],
    ]
    assert (cache.layers[1].window, cache.layout.notes["model"]) == (8, "a/model")


def test_a_cache_that_was_cut_or_converted_gets_a_new_header(model):
    for name, form, config in (("slot.bin", "llama.cpp", model.config), (MLX[1], "mlx", None)):
        cache = kvc.load_dump(name, config=config)
        changed = cache.select(end=11) if config else cache
        kvc.save_dump(changed, "new", format=form, config=config, dtype=torch.float32)
        found = kvc.load_dump("new", config=config)
        assert found.tokens == changed.tokens
        assert all(map(torch.equal, found.parts(), changed.to_dtype(torch.float32).parts()))


@pytest.mark.parametrize("form", ["llama.cpp", "mlx"])
def test_a_shard_or_another_models_cache_is_not_written(form, model):
    cache = kvc.extract(model, IDS)
    for part in (kvc.shard(cache, 0, 2), kvc.shard(cache, stage=0, stages=2)):
        with pytest.raises(kvc.InputError, match="join the shards"):
            kvc.save_dump(part, "out", format=form, config=model.config)
    with pytest.raises(kvc.MismatchError, match="where the model has"):
        kvc.save_dump(cache, "out", format=form, config=transformers.LlamaConfig())


def test_listed_ids_follow_the_cache_and_other_text_there_is_only_a_note(model):
    kvc.save_dump(kvc.extract(model, IDS), "ours", format="mlx")
    cache = kvc.load_dump("ours")
    cache.token_ids += 1
    kvc.save_dump(cache, "changed", format="mlx")
    assert kvc.load_dump("changed").token_ids.equal(IDS + 1)
    pair = {"0.0": torch.ones(2, 1, 3, 4), "0.1": torch.ones(2, 1, 3, 4)}
    notes = {"0.0": "", "1.token_ids": "5,6,7", "2.0": "KVCache"}
    save_file({name: tensor[:1] for name, tensor in pair.items()}, "older", notes)
    assert kvc.load_dump("older").layout.notes["token_ids"] == "5,6,7"
    save_file(pair, "batch", notes)
    assert kvc.load_dump("batch", layout="heads,tokens,dim", row=1).tokens == 3


def test_a_lossy_cache_is_marked_or_else_warned_of(model):
    kvc.save(kvc.extract(model, IDS), "lossy.kvc", "int8")
    assert (
        "cannot say that a cache is lossy"
        in run("decompress", "lossy.kvc", "--format", "llama.cpp", "--model", "M", "-o", "a").err
    )
    succeed("decompress", "lossy.kvc", "--format", "mlx", "-o", "b")
    assert kvc.load_dump("b").layout.lossy


def test_the_output_can_still_be_our_dump():
    for name, options in (("slot.bin", ()), (MLX[1], ("--format", "safetensors"))):
        succeed("compress", name, "-o", "a.kvc", "--force")
        succeed("decompress", "a.kvc", *options, "-o", "ours.safetensors", "--force")
        assert json.loads(succeed("inspect", "ours.safetensors", "--json"))["format"] == "safetensors"
    assert "only for llama.cpp's" in fail("decompress", "a.kvc", "--streams", 2, "-o", "out", status=2)
    assert "needs safetensors" in fail("decompress", "a.kvc", "--tp", 2, "--format", "mlx", "-o", "out", status=2)


@pytest.mark.parametrize(
    ("name", "form", "message"),
    [
        ("latent", "mlx", "a latent"),
        ("convolution", "mlx", "not keys and values"),
        ("sliding", "llama.cpp", "needs the last 600 tokens"),
    ],
)
def test_a_cache_that_an_engine_cannot_hold_is_refused(name, form, message):
    model = family(name)
    with pytest.raises(kvc.KVCompressError, match=message):
        kvc.save_dump(kvc.extract(model, models.random_ids(600)), "out", format=form, config=model.config)
    assert not Path("out").exists()


def test_other_versions_and_kinds_are_named():
    slot = Path("slot.bin").read_bytes()
    state = torch.tensor([1, 11, 0, 0, 2, 0], dtype=torch.int32).numpy().tobytes()
    for data, message in [
        (slot[:4] + b"\3" + slot[5:], "slot file of version 3"),
        (b"nsgg\12" + slot[5:], "session file of version 10"),
        (slot + state, "recurrent state"),
        (slot[:-9], "cut short"),
        (gzip.compress(slot), "packed with gzip"),
        (b"version https://git-lfs", "Git LFS pointer"),
    ]:
        Path("file").write_bytes(data)
        assert message in (error := fail("inspect", "file")) and "damaged" not in error


@pytest.mark.parametrize("name", FILES)
def test_damage_to_a_file_or_its_note_gives_an_error_of_ours_or_a_file(name):
    sound, draw = Path(name).read_bytes(), random.Random(0)
    cache = kvc.load_dump(name)
    form, note = next((key, text) for key, text in cache.layout.notes.items() if key.startswith("kvcompress."))
    for _ in range(40):
        at = draw.randrange(min(len(sound), 700))
        Path("file").write_bytes(sound[:at] + draw.choice([b"0", b"7", b"\0", b"\xff"]) + sound[at + 1 :])
        assert "unexpected" not in run("compress", "file", "-o", "out.kvc", "--force").err
        at = draw.randrange(len(note))
        cache.layout = replace(cache.layout, notes={form: note[:at] + draw.choice("019A") + note[at + 1 :]})
        kvc.save(cache, "note.kvc")
        assert "unexpected" not in run("decompress", "note.kvc", "-o", "back", "--force").err
