"""The commands on files: other programs' dumps, `inspect`, `compare`, and outputs that are never lost or partial."""

import io
import json
import resource
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from support.caches import MODEL, assert_identical, correlated_cache, odd_cache
from support.command import fail, run, succeed
from support.dumps import pairs_of, plain_cache
from support.models import TEXT

import kvcompress as kvc
from kvcompress.cli.compress import compress
from kvcompress.cli.decompress import decompress
from kvcompress.cli.store_transfer import get, put
from kvcompress.codecs.container import write_container
from kvcompress.codecs.frame_header import Representation
from kvcompress.core import progress
from kvcompress.core.difference import blocks_of, differences
from kvcompress.core.display import show_json
from kvcompress.core.layout import LayerLayout, Layout, TensorLayout


@pytest.fixture(autouse=True)
def workplace(tmp_path, home, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def answer(*arguments):
    return json.loads(succeed(*arguments, "--json"))


def test_a_tuple_of_pairs_goes_in_and_comes_back():
    torch.save(pairs := pairs_of(plain_cache(300)), "a.pt")
    facts = answer("inspect", "a.pt")
    assert (facts["format"], facts["axes"], facts["checksums"]) == ("pt", "batch,heads,tokens,dim", "verified")
    succeed("compress", "a.pt", "-o", "a.kvc")
    assert run("decompress", "a.kvc", "-o", "b.pt").err == ""
    back = torch.load("b.pt", weights_only=True)
    assert (type(back), type(back[0])) == (tuple, tuple)
    torch.testing.assert_close(back, pairs, rtol=0, atol=0)

    succeed("decompress", "a.kvc", "--tp", 2, "--format", "pt", "-o", "ranks")
    succeed("compress", "ranks", "--shards", "-o", "joined.kvc")
    assert Path("joined.kvc").read_bytes() == Path("a.kvc").read_bytes()
    assert answer("compare", "a.pt", "ranks", "--shards")["identical"]
    assert "all ranks" in fail("store", "put", "store", "ranks/rank-00000-of-00002.pt", "--shards", status=2)
    assert answer("inspect", "ranks", "--shards")["raw_bytes"] == facts["raw_bytes"]


def test_what_a_tuple_cannot_hold_is_named():
    kvc.save(correlated_cache(9), "a.kvc", "int8"), kvc.save(odd_cache(), "odd.kvc")
    assert (
        "the token ids; the model's identity; the mark that it is lossy" in run("decompress", "a.kvc", "-o", "a.pt").err
    )
    assert "layer 1 holds 1 head of latent" in fail("decompress", "odd.kvc", "-o", "odd.pt")


def test_a_batch_is_split_and_gets_its_ids():
    caches = [plain_cache(seed=row, ids=range(row, row + 130)) for row in range(2)]
    torch.save(pairs_of(*caches), "batch.pt")
    Path("ids.json").write_text(json.dumps([cache.token_ids.tolist() for cache in caches]))
    succeed("compress", "batch.pt", "--token-ids", "ids.json", "-o", "out")
    for row, cache in enumerate(caches):
        assert_identical(kvc.load(f"out/batch-row-{row}.kvc"), cache)
    assert answer("sweep", "batch.pt", "--codec", "lossless")["caches"] == answer("inspect", "batch.pt")["batch"] == 2
    assert answer("compare", "batch.pt", "out/batch-row-1.kvc", "--row", 1)["identical"]
    Path("one.json").write_text(json.dumps(list(range(130))))
    assert "a list for each row" in fail("compress", "batch.pt", "--token-ids", "one.json", "-o", "x", status=2)


def test_a_models_own_tuple_serves_every_command(tiny_folder):
    Path("prompt.txt").write_text((TEXT * 2)[:100], "utf-16")
    model = ("--model", tiny_folder)
    succeed("extract", *model, "--prompt-file", "prompt.txt", "-o", "dump")
    cache = kvc.load_dump("dump")
    torch.save([[tensor.transpose(1, 2) for tensor in pair] for pair in pairs_of(cache)], "a.pt")
    Path("ids").write_text(" ".join(map(str, cache.token_ids.tolist())))

    assert "ambiguous" in fail("compress", "a.pt", "-o", "a.kvc")
    succeed("compress", "a.pt", *model, "-o", "a.kvc")
    assert answer("compare", "dump", "a.kvc")["identical"]
    generate = ("generate", *model, "--prompt-file", "prompt.txt", "--max-new-tokens", 2)
    assert "--token-ids" in fail(*generate, "--cache", "a.pt")
    for name in ("a.pt", "a.kvc"):
        assert answer(*generate, "--cache", name, "--token-ids", "ids")["restored_tokens"] == 99
    put = ("store", "put", "store", "a.pt", "--token-ids", "ids")
    assert "--model-id" in fail(*put)
    succeed(*put, "--model-id", cache.layout.model.digest)
    assert answer(*generate, "--store", "store")["restored_tokens"] == 99
    Path("b.pt").write_bytes(Path("a.pt").read_bytes())
    succeed("calibrate", "--from", "a.pt", "b.pt", "--layout", "tokens,heads,dim", "-o", "profile")
    assert answer("inspect", "profile")["calibration"]["text_tokens"] == 100


@pytest.mark.parametrize(
    "line",
    [
        "compress dump -o old",
        "decompress a.kvc -o old",
        "store get store --like a.kvc -o old",
        "extract --model {} --prompt-file text -o old",
        "calibrate --from dump -o old",
    ],
)
def test_an_existing_output_is_replaced_only_by_force(line, tiny_folder):
    kvc.save_dump(correlated_cache(130), "dump"), kvc.save(correlated_cache(9), "a.kvc")
    succeed("store", "put", "store", "a.kvc")
    Path("text").write_text("A prompt."), Path("old").write_text("kept")
    arguments = line.format(tiny_folder).split()
    assert "old exists; give --force" in fail(*arguments, status=2)
    succeed(*arguments, "--force")
    assert answer("inspect", "old")["stored_bytes"] > len("kept")


def test_not_even_force_replaces_an_input():
    kvc.save_dump(correlated_cache(2, model=None), "dump")
    Path("ids").write_text(str(correlated_cache(2).token_ids.tolist())), Path("link").symlink_to("dump")
    for output in ("dump", "link", "ids", "new/../dump"):
        assert "also an input" in fail("compress", "dump", "--token-ids", "ids", "-o", output, "--force", status=2)


def test_eval_leaves_a_folder_alone_that_is_not_its_own():
    Path("out").mkdir(), Path("out/results.json").write_text("kept"), Path("text").write_text(TEXT)
    command = ("eval", "--model", ".", "--task", "needle", "--codec", "lossless", "-o", "out")
    assert "out holds a report that cannot be read" in fail(*command, status=2)
    assert "cannot load the model" in fail(*command, "--force")


@pytest.mark.parametrize("options", ["-o new/b", "-o new/b.pt", "--tp 2 -o new/ranks"])
def test_a_full_disk_is_named_and_leaves_nothing(options):
    kvc.save(correlated_cache(600), "a.kvc")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        message = fail("decompress", "a.kvc", *options.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{options.split()[-1]}: File too large" in message


# The command as it is, except that it stops after its first block until it gets a signal.
PAUSING = """
import signal, time
from kvcompress.cli import main
from kvcompress.dumps.io import DumpWriter

def write_and_wait(writer, block, write=DumpWriter.write):
    write(writer, block)
    print("writing", flush=True)
    time.sleep(100)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
DumpWriter.write = write_and_wait
main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(number):
    kvc.save(correlated_cache(600), "a.kvc")
    command = [sys.executable, "-c", PAUSING, "decompress", "a.kvc", "--tp", "2", "-o", "new/ranks"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "writing\n" and len(list(Path("new/ranks").iterdir())) == 2
        process.send_signal(number)
        _, errors = process.communicate()
    assert (process.returncode, errors.strip(), list(Path().iterdir())) == (128 + number, "", [Path("a.kvc")])


def test_inspect_gives_each_layers_bytes():
    cache = odd_cache(600)
    kvc.save(cache, "a.kvc", "int8")
    facts = answer("inspect", "a.kvc")
    rows = facts["bytes_per_layer"]
    assert (facts["fidelity"], facts["codec"], facts["checksums"]) == ("lossy", "int8", "verified")
    assert {row["layer"]: row["raw_bytes"] for row in rows} == {i: x.nbytes for i, x in cache.layout.layers.items()}
    assert 0 < facts["stored_bytes"] - sum(row["stored_bytes"] for row in rows) < 1500  # the header and the ids
    assert "fidelity:       lossy" in succeed("inspect", "a.kvc")


def test_inspect_finds_a_flipped_bit_unless_told_not_to_look(profile):
    kvc.save(correlated_cache(600), "a.kvc"), profile.save("profile")
    for path in (Path("a.kvc"), Path("profile")):
        data = bytearray(path.read_bytes())
        data[-100] ^= 1
        path.write_bytes(data)
        assert "damaged" in fail("inspect", path)
        assert answer("inspect", path, "--no-verify")["checksums"] == "not verified"


def test_compare_measures_each_tensor_however_the_files_are_cut():
    cache = odd_cache(600)
    kvc.save_dump(cache, "dump"), kvc.save(cache, "exact.kvc", frame_tokens=100), kvc.save(cache, "rough.kvc", "int4")
    assert "bit for bit" in succeed("compare", "dump", "exact.kvc")
    rough = kvc.load("rough.kvc")
    for reference in ("dump", "exact.kvc"):
        facts = answer("compare", reference, "rough.kvc")
        assert (facts["identical"], facts["same_token_ids"]) == (False, True)
        assert len(facts["layers"]) == len(list(cache.parts()))
        for row in facts["layers"]:
            if row["tensor"].startswith("state."):
                assert row["identical"]
                continue
            ours, theirs = (c.layers[row["layer"]].tensors[row["tensor"]].double() for c in (cache, rough))
            assert row["error"] == pytest.approx(float((ours - theirs).norm() / ours.norm()))
            assert row["max_error"] == float((ours - theirs).abs().max())


def test_compare_hides_neither_nan_nor_another_prompt():
    cache = correlated_cache(9)
    cache.layers[0].tensors["key"][0, 0, 0] = torch.nan
    kvc.save_dump(cache, "a")
    cache.layers[1].tensors["key"][0, 0, 0] = torch.inf
    kvc.save_dump(kvc.KVCache(cache.layers, range(9), model=MODEL), "b")
    kvc.save_dump(correlated_cache(8), "short"), kvc.save_dump(plain_cache(9), "other")
    facts = answer("compare", "a", "b")
    assert [facts[name] for name in ("identical", "error", "non_finite", "same_token_ids")] == [False, 0, 1, False]
    assert "positions 0 to 9 and 0 to 8" in fail("compare", "a", "short")
    assert "layer 0 holds 4 heads" in fail("compare", "a", "other")


def test_neither_side_of_a_comparison_runs_ahead():
    cache, ends, leads = correlated_cache(3000), [0, 0], []

    def watched(side, blocks):
        for block in blocks:
            ends[side] = block.layout.end
            leads.append(abs(ends[0] - ends[1]))
            yield block

    fine = (cache.select(start=start, end=start + 30) for start in range(0, 3000, 30))
    found = differences(watched(0, blocks_of(cache)), watched(1, fine))
    assert all(difference.identical for difference in found.values()) and ends == [3000, 3000] and max(leads) <= 256


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_progress_shows_only_on_a_terminal(stream, monkeypatch, caplog):
    kvc.save_dump(correlated_cache(600), "dump")
    caplog.set_level("INFO", "kvcompress")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_WORTH_A_BAR", 0)
    monkeypatch.setattr(sys, "stderr", stream())
    unsaid = {"layout": None, "shards": False, "token_ids": None, "row": None, "block_size": None, "model": None}
    compress(inputs=[Path("dump")], output=Path("a.kvc"), **unsaid)
    decompress([Path("a.kvc")], Path("back"))
    put(url="kv", file=Path("dump"), **unsaid)
    get("kv", Path("b.kvc"), like=Path("dump"))
    assert list(progress.track("abcd", "Counting", 4)) == list("abcd")
    shown = sys.stderr.getvalue() + caplog.text
    if stream is Terminal:
        assert all(text in shown for text in ("Compressing dump", "Decompressing a.kvc", "Storing", "Reading", "100%"))
    else:
        assert shown == ""


@pytest.mark.parametrize(("option", "text"), [("--help", "compare"), ("--version", version("kvcompress"))])
def test_help_and_version_never_import_torch(option, text):
    command = [sys.executable, "-X", "importtime", "-m", "kvcompress", option]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert text in done.stdout and " kvcompress.cli" in done.stderr and " torch" not in done.stderr


def test_json_is_strict_and_ascii(capsys):
    show_json({"text": "é\x9b", "ratio": float("inf"), "model": MODEL})
    printed = capsys.readouterr().out
    assert printed.isascii() and printed.count("\n") == 1
    assert json.loads(printed) == {"text": "é\x9b", "ratio": None, "model": {"name": "synthetic", "digest": "0" * 32}}


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("compress dump -o x.safetensors", "x.safetensors is written as a .kvc file"),
        ("decompress a.kvc -o x.kvc", "x.kvc is written as a .safetensors file"),
        ("compress dump other -o x.kvc", "x.kvc is a folder"),
        ("compress dump -o x.kvc --profile dump", "give --codec transform"),
        ("decompress a.kvc -o x.pth", "holds only values"),
    ],
)
def test_a_likely_slip_gets_one_warning(line, warning):
    cache = correlated_cache(9)
    kvc.save_dump(cache, "dump"), kvc.save_dump(cache, "other"), kvc.save(cache, "a.kvc")
    status, _, said = run(*line.split())
    assert (status, said.count("\n")) == (0, 1) and warning in said


def test_a_shortened_digest_is_not_taken_for_an_identity():
    kvc.save_dump(correlated_cache(9, model=None), "dump")
    assert "all 32 digits" in fail("compress", "dump", "-o", "x", "--model-id", "b11686534f49", status=2)
    assert str(kvc.ModelId("m", "ours-finetune-v2")) == "m (ours-finetune-v2)"


@pytest.mark.parametrize("output", [["out.pt"], ["out.safetensors"], ["ranks", "--tp", 2, "--format", "pt"]])
def test_no_room_is_made_for_what_a_file_only_declares(output, monkeypatch):
    layer = LayerLayout(2**24, 0, 8, 8, tuple(TensorLayout(name, "bfloat16", 128) for name in ("key", "value")))
    with Path("vast.kvc").open("wb") as file:
        write_container(file, Layout(0, 2**24, 1, {0: layer}), None, Representation("lossless"), [])
    monkeypatch.setattr("kvcompress.core.files.Outputs.stage", lambda *_: pytest.fail("an output was begun"))
    assert "frames are missing" in fail("decompress", "vast.kvc", "-o", *output)
