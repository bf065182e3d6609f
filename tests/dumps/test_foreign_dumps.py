"""Dumps as other programs save them."""

import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.caches import assert_identical
from support.dumps import named, pairs_of, plain_cache, save_as, stack_of
from transformers import LlamaConfig

import kvcompress as kvc
from kvcompress.dumps.token_ids import read_token_ids

CACHE = plain_cache()
PAIRS, STACK = pairs_of(CACHE), stack_of(CACHE)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(kind, contents, **options):
    return kvc.load_dump(save_as(kind, contents, "dump"), **options)


def config_with(heads, layers=12):
    return LlamaConfig(num_hidden_layers=layers, num_key_value_heads=heads)


FORMS = {
    "pairs": ("pt", PAIRS),
    "lists without a batch": ("pt", [[key[0], value[0]] for key, value in PAIRS]),
    "pairs and no window": ("pt", [(*pair, None) for pair in PAIRS]),
    "token-major pairs": ("pt", [[tensor.transpose(1, 2) for tensor in pair] for pair in PAIRS]),
    "parameters": ("pt", [[torch.nn.Parameter(tensor) for tensor in pair] for pair in PAIRS]),
    "pairs in a dict": ("pt", {"past_key_values": PAIRS}),
    "two lists": ("pt", {"key_cache": [key for key, _ in PAIRS], "value_cache": [value for _, value in PAIRS]}),
    "a stack for each layer": ("pt", list(STACK)),
    "a stack": ("pt", STACK[:, :, 0]),
    "a stack with a batch": ("pt", STACK),
    "a batch of stacks": ("pt", STACK[None, :, :, 0]),
    "keys first": ("pt", STACK[:, :, 0].transpose(0, 1)),
    "a token-major stack": ("npy", STACK[:, :, 0].transpose(2, 3)),
    "big-endian": ("npy", np.asfortranarray(STACK.numpy().astype(">f2"))),
    "an unnamed array": ("npz", {"arr_0": STACK}),
    "two stacks": ("packed npz", {"keys": STACK[:, 0], "values": STACK[:, 1]}),
    "short names": ("npz", named(PAIRS, "k_{}", "v_{}", lambda tensor: tensor[0])),
    "ONNX names": ("safetensors", named(PAIRS, "past_key_values.{}.key", "past_key_values.{}.value")),
    "cache names": ("safetensors", named(PAIRS, "key_cache.{}", "value_cache.{}")),
    "padded numbers": ("safetensors", named(PAIRS, "layer{:02}/K", "layer{:02}/V")),
    "our names with a batch": ("safetensors", named(PAIRS, "layers.{}.key", "layers.{}.value")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_cache(form):
    assert_identical(load(*FORMS[form]), CACHE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_torch_file_keeps_its_dtype_its_ids_and_its_notes(dtype):
    cache = plain_cache(dtype=dtype)
    found = load("pt", {"kv": pairs_of(cache), "input_ids": list(range(130)), "prompt": "Hi", "step": 3})
    assert_identical(found, kvc.KVCache(cache.layers, range(130), notes={"prompt": "Hi", "step": "3"}))


def test_a_torch_file_that_was_packed_again_is_read():
    repack(save_as("pt", PAIRS, "dump"), "packed")
    assert_identical(kvc.load_dump("packed"), CACHE)


@pytest.mark.parametrize("layout", ["heads,tokens,dim", "tokens,heads,dim"])
def test_short_axes_are_never_guessed(layout):
    cache = plain_cache(tokens=9)
    pairs = [[t.transpose(1, 2) if layout[0] == "t" else t for t in pair] for pair in pairs_of(cache)]
    with pytest.raises(kvc.InputError, match=r"ambiguous; give --layout batch,heads,tokens,dim or .* or --model"):
        load("pt", pairs)
    assert_identical(load("pt", pairs, layout=layout), cache)
    assert_identical(load("pt", pairs, config=config_with(4)), cache)
    assert_identical(load("pt", pairs, token_ids=range(9)), kvc.KVCache(cache.layers, range(9)))
    with pytest.raises(kvc.MismatchError, match="the model has 8 KV heads"):
        load("pt", pairs, config=config_with(8))


def test_as_many_tokens_as_heads_need_a_layout():
    with pytest.raises(kvc.InputError, match="ambiguous"):
        load("pt", pairs_of(plain_cache(tokens=4)), config=config_with(4), token_ids=range(4))


def test_our_names_have_our_axes_unless_told_otherwise():
    tensors = named(PAIRS, "layers.{}.key", "layers.{}.value", lambda tensor: tensor[0].transpose(0, 1))
    assert load("npz", tensors).tokens == 4
    assert_identical(load("npz", tensors, layout="tokens,heads,dim"), CACHE)


def test_a_layout_can_name_any_order():
    pairs = [[tensor.permute(2, 0, 1, 3) for tensor in pair] for pair in PAIRS]
    with pytest.raises(kvc.InputError, match="no usual order"):
        load("pt", pairs, config=config_with(4))
    assert_identical(load("pt", pairs, layout="tokens,batch,heads,dim"), CACHE)
    with pytest.raises(kvc.UsageError, match="must name heads, tokens and dim"):
        load("pt", pairs, layout="sbhd")


def test_a_row_of_a_batch_has_its_own_values_and_ids():
    caches = [plain_cache(seed=row, ids=range(row, row + 130)) for row in range(2)]
    ids, mask = torch.stack([cache.token_ids for cache in caches]), torch.ones(2, 130, dtype=torch.bool)
    batch = {"past_key_values": pairs_of(*caches), "input_ids": ids, "attention_mask": mask}
    assert_identical(load("pt", batch, row=1), caches[1])
    assert_identical(load("pt", pairs_of(*caches), row=1, token_ids=ids), caches[1])
    assert_identical(load("pt", stack_of(*caches), row=1, token_ids=ids[1], layout="batch,heads,tokens,dim"), caches[1])
    mask[0, :3] = False
    for options, message in [({}, "row 0 is padded"), ({"row": 2}, "no row 2")]:
        with pytest.raises(kvc.InputError, match=message):
            load("pt", batch, **options)
    with pytest.raises(kvc.InputError, match="holds 2 caches"):
        load("pt", pairs_of(*caches))
    with pytest.raises(kvc.InputError, match="ambiguous"):
        load("pt", stack_of(*caches), row=1)


SHORT = named(PAIRS, "k_{}", "v_{}")


@pytest.mark.parametrize(
    ("kind", "contents", "message"),
    [
        ("pt", SHORT | {"k_scale_0": torch.ones(1)}, "'k_scale_0' is not one of"),
        ("pt", SHORT | {"scale": 0.5}, "'scale' is a float"),
        ("npz", SHORT | {"logits": np.ones(3)}, "'logits' is not one of"),
        ("pt", [pair * 2 for pair in PAIRS], "'0.2' is not one of"),
        ("pt", SHORT | {"key_3": PAIRS[0][0]}, "'k_3' and 'key_3' are both layer 3's key"),
        ("pt", {name: t for name, t in SHORT.items() if name != "v_10"}, r"layers\.10\.value"),
        ("pt", SHORT | {"k_0": PAIRS[0][0][0]}, "not of one form"),
        ("pt", SHORT | {"token_ids": torch.arange(131)}, "131 token ids"),
        ("pt", SHORT | {"token_ids": torch.arange(130), "input_ids": torch.arange(130)}, "'input_ids' is not one of"),
        ("pt", (), "no keys and values"),
        ("pt", torch.zeros(3, 5), r"shape \[3, 5\]"),
        ("npy", STACK.double(), "holds float64"),
        ("npz", {"kv": np.zeros(3, "V2")}, "as NumPy saves bfloat16"),
        ("npz", {"kv": np.array([{}], object)}, "Python objects"),
        ("npy", np.zeros((10**9, 2, 1, 0, 4), "f2"), "declares 1000000000 layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_place_in_a_cache_is_named(kind, contents, message):
    with pytest.raises(kvc.InputError, match=message):
        load(kind, contents)


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("save", [torch.save, pickle.dump])
def test_no_code_in_a_file_is_run(save):
    with Path("dump").open("wb") as file:
        save(Touching(), file)
    with pytest.raises(kvc.InputError, match="can run code"):
        kvc.load_dump("dump")
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "save",
    [
        lambda file: torch.save([[tensor.numpy() for tensor in pair] for pair in PAIRS], file),
        lambda file: torch.save(PAIRS, file, _use_new_zipfile_serialization=False),
        lambda file: torch.save(PAIRS, file, pickle_protocol=4),
        lambda file: pickle.dump(PAIRS, file),
    ],
    ids=["arrays", "old torch", "newer protocol", "pickle"],
)
def test_the_line_that_a_refusal_gives_converts_the_file(save):
    with Path("it's.pt").open("wb") as file:
        save(file)
    with pytest.raises(kvc.InputError) as refusal:
        kvc.load_dump("it's.pt")
    exec(str(refusal.value).partition("in Python: ")[2], {})
    assert_identical(kvc.load_dump("it's.plain.pt"), CACHE)


def repack(source, target, change=lambda name, data: data, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


def test_a_file_that_declares_more_than_it_holds_is_refused():
    zeros, header, nested = torch.zeros(2, 2, 1, 2**15, 64, dtype=torch.half), io.BytesIO(), [None]
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f2", "fortran_order": False, "shape": (9, 2, 8, 2**30, 64)}
    )
    Path("header.npy").write_bytes(header.getvalue())
    repack(save_as("npz", {"kv": STACK}, "sound.npz"), "header.npz", lambda *_: header.getvalue())
    save_as("packed npz", {"kv": zeros}, "bomb.npz")
    repack(save_as("pt", zeros, "zeros.pt"), "bomb.pt")
    save_as("pt", torch.zeros(1).expand(9, 2, 8, 2**30, 64), "expanded.pt")
    save_as("pt", [PAIRS[0]] * 3000, "repeated.pt")
    cut = lambda name, data: data[:-64] if name.endswith("data/0") else data  # noqa: E731
    repack(save_as("pt", PAIRS, "sound.pt"), "short.pt", cut, zipfile.ZIP_STORED)
    for name in ("header.npy", "header.npz", "bomb.npz", "bomb.pt", "expanded.pt", "repeated.pt", "short.pt"):
        with pytest.raises(kvc.FormatError, match=f"{name}.* declares"):
            kvc.load_dump(name)
    nested.append(nested)
    with pytest.raises(kvc.FormatError, match="nests or repeats"):
        load("pt", nested)
    with pytest.raises(kvc.InputError, match="can run code"):
        load("pt", bytearray(8))


@pytest.mark.parametrize("kind", ["pt", "npz", "packed npz"])
def test_a_flipped_bit_or_a_missing_end_is_found(kind):
    data = bytearray(Path(save_as(kind, {"kv": STACK}, "dump")).read_bytes())
    Path("cut").write_bytes(data[:-100])
    data[len(data) // 2] ^= 1
    Path("flipped").write_bytes(data)
    for name in ("cut", "flipped"):
        with pytest.raises(kvc.FormatError, match=f"{name} is damaged"):
            kvc.load_dump(name)


def save_ranks(cache, ranks, name="rank{}.pt"):
    return [save_as("pt", pairs_of(kvc.shard(cache, rank, ranks)), name.format(rank)) for rank in range(ranks)]


def test_rank_files_are_joined_in_the_order_of_their_numbers():
    cache = plain_cache(heads=12, layers=2)
    paths = save_ranks(cache, 12)
    assert_identical(kvc.load_dump(sorted(paths), shards=True), cache)
    assert_identical(kvc.load_dump(".", shards=True, config=config_with(12)), cache)
    for given, options, message in [
        (paths, {}, "join rank files with --shards"),
        (paths[:4] + paths[5:], {"shards": True}, "missing between rank3.pt and rank5.pt"),
        (paths[2:], {"shards": True}, "missing before rank2.pt"),
        (paths + paths[:1], {"shards": True}, "doubled"),
        (paths[:-1], {"shards": True, "config": config_with(12)}, "the model has 12 KV heads"),
        (save_ranks(cache, 3, "{}-of-3.pt")[:2], {"shards": True}, "one of 3 shards"),
        ([paths[0], "0-of-3.pt"], {"shards": True}, "order as ranks is unknown"),
    ]:
        with pytest.raises(kvc.KVCompressError, match=message):
            kvc.load_dump(given, **options)


def test_replicas_among_rank_files_are_kept_once():
    cache = plain_cache(heads=2, layers=2)
    paths = save_ranks(cache, 4)
    assert_identical(kvc.load_dump(paths, shards=True, config=config_with(2)), cache)
    with pytest.raises(kvc.InputError, match=r"same values.*--model"):
        kvc.load_dump(paths, shards=True)


@pytest.mark.parametrize("text", ["[5, 60, 7]", '{"input_ids": [5, 60, 7]}', "5,60,7\r\n", "5\n60\n\n7", " 5; 60;\n7"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_token_ids_are_read_from_text(text, encoding):
    Path("ids").write_text(text, encoding)
    assert read_token_ids("ids").tolist() == [5, 60, 7]


def test_token_ids_are_read_from_tensors_and_must_fit():
    assert read_token_ids(save_as("npy", np.arange(3, dtype="u4"), "ids")).tolist() == [0, 1, 2]
    for text, wrong in [("5 6.0", "6.0"), ("5,1 200", "1 200"), ("5,,7", "")]:
        Path("ids").write_text(text)
        with pytest.raises(kvc.InputError, match=f"'{wrong}' is not a token id"):
            read_token_ids("ids")
    with pytest.raises(kvc.MismatchError, match="ids of its own"):
        load("pt", {"kv": PAIRS, "token_ids": torch.arange(130)}, token_ids=range(1, 131))
