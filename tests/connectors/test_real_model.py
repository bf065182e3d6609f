"""The main job on SmolLM2-135M-Instruct."""

import runpy
from pathlib import Path

import pytest
import torch
from support.models import SMOL, TokenCounter, divergence_on, shorten_calibration

import kvcompress as kvc
from kvcompress.connectors.transformers.loading import choose_dtypes
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.connectors.transformers.rope_probe import probe_ropes
from kvcompress.eval.sample import SAMPLE


@pytest.fixture(scope="module")
def cache(smol):
    model, tokenizer = smol
    return kvc.extract(model, tokenizer(SAMPLE.context).input_ids, dtype=torch.bfloat16)


def test_lossless_saves_a_third_and_gives_the_same_text(smol, cache):
    model, tokenizer = smol
    data = kvc.compress(cache)
    assert cache.nbytes / len(data) > 1.5
    ids = torch.tensor([cache.token_ids.tolist() + tokenizer("\n\nThe lighthouse was designed by").input_ids])
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)
    with TokenCounter(model) as counter:
        output = kvc.generate(model, ids, kvc.decompress(data), max_new_tokens=6)
    assert output.equal(expected)
    assert counter.tokens == output.shape[1] - 1 - cache.tokens


def test_the_probe_finds_the_configured_rope(smol):
    (rope,) = {rope for named in probe_ropes(smol[0]).values() for rope in named.values()}
    assert not rope.interleaved
    assert rope.frequencies == pytest.approx([100_000 ** (-pair / 32) for pair in range(32)], rel=1e-5)


def test_even_a_rough_transform_beats_rounding_in_both_size_and_quality(smol, cache, home, monkeypatch):
    model, tokenizer = smol
    shorten_calibration(monkeypatch)
    kvc.calibrate(model, tokenizer, samples=4, sample_tokens=128, group_layers=2)
    data = kvc.compress(cache, "transform")
    divergence = divergence_on(model, cache, tokenizer("\n\n" + SAMPLE.context[400:900]).input_ids)
    assert cache.nbytes / len(data) > 4
    assert divergence(kvc.decompress(data)) < divergence(cache.to_dtype(torch.float8_e5m2))


def test_the_readmes_example_runs(capsys, monkeypatch):
    root = Path(__file__).parents[2]
    example = root / "examples" / "quickstart.py"
    assert example.read_text().partition('"""\n\n')[2] in (root / "README.md").read_text()
    # It makes its own model, so its tokens are counted in every embedding table.
    computed, embed = [], torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda self, ids: computed.append(ids.numel()) or embed(self, ids)
    )
    made = runpy.run_path(str(example))
    printed = capsys.readouterr().out
    assert printed.startswith(f"{len(made['data'])} bytes: The lighthouse") and "It was built in 1859" in printed
    assert computed.count(len(made["ids"])) == 1 and computed[-5:] == [1] * 5
    assert len(made["ids"]) - 1 not in computed  # as a miss would
    assert len(made["data"]) < kvc.decompress(made["data"]).nbytes


def test_an_older_torch_finds_whether_bfloat16_is_fast(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    for is_fast, computes_in in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda answer=is_fast: answer)
        assert choose_dtypes(ModelOptions(SMOL, device="cpu")) == (computes_in, torch.bfloat16)
