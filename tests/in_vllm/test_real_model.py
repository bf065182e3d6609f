"""SmolLM2-135M, from three Transformers ranks to one of vLLM."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from support import engines, processes
from support.engines import greedy
from support.models import SMOL
from support.ranks import torchrun

import kvcompress as kvc

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_to_vllm.py"
LOSSY = "transform:fine"


@pytest.fixture(scope="module")
def ids(smol):
    return torch.tensor(smol[1](runpy.run_path(str(EXAMPLE))["PROMPT"]).input_ids)


@pytest.fixture(scope="module")
def folder(smol, tmp_path_factory):
    """Holds a store for each codec, both written by one run on three ranks."""
    folder = tmp_path_factory.mktemp("smol")
    kvc.calibrate(*smol, samples=3, sample_tokens=64, group_layers=1)
    stores = [str(folder / "exact"), f"{folder}/lossy?codec={LOSSY}"]
    (folder / "both.py").write_text(f"import runpy\nrunpy.run_path({str(EXAMPLE)!r})['prefill']({SMOL!r}, {stores!r})")
    torchrun(3, folder / "both.py")
    return folder


def test_the_example_gives_transformers_text(smol, ids, folder):
    arguments = ["decode", SMOL, folder / "exact", "lossless", json.dumps(engines.ARGUMENTS)]
    printed = processes.python(EXAMPLE, *arguments).stdout
    assert f"Loaded {len(ids) - 1} of {len(ids)} tokens: {smol[1].decode(greedy(smol[0], ids, 12))!r}" in printed


def test_vllm_decodes_the_stored_values_and_no_others(smol, ids, folder, home):
    """The profile is only in the store."""
    model, namespace, expected = smol[0], kvc.namespace(smol[0]), greedy(smol[0], ids, 12)
    with kvc.Store(folder / "lossy", LOSSY) as store:
        restored = store.get(namespace, ids)
        assert (restored.tokens, restored.layout.lossy) == (len(ids), True)
    from_restored = kvc.generate(model, ids, restored, max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()

    with kvc.Store(folder / "exact") as store:
        cache = store.get(namespace, ids)
        store.put(cache, kvc.namespace(model, salt="exact"))
        for layer in cache.layers.values():
            layer.tensors["value"][:, 4:] = layer.tensors["value"][:, 4:].flip(1)
        store.put(cache, kvc.namespace(model, salt="altered"))

    stores = [f"{folder}/lossy?codec={LOSSY}", folder / "exact"]
    with engines.engine(SMOL, stores) as vllm:
        assert (vllm.run(ids, tokens=12), vllm.computed) == (from_restored, 1)
        assert vllm.worker.store.stats().tiers[0].hit_tokens == len(ids) - 1
        assert (vllm.run(ids, tokens=12, salt="exact"), vllm.computed) == (expected, 1)
        assert vllm.run(ids, tokens=12, salt="altered") != expected
        assert vllm.computed == 1
