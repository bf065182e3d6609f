import pytest
import torch
from support.models import SMOL, load
from transformers import AutoTokenizer

import kvcompress as kvc
from kvcompress.eval.sample import SAMPLE


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """SmolLM2's cache from Transformers in .kvc files, the prompt's ids, and the profile of the lossy one."""
    folder, model, tokenizer = tmp_path_factory.mktemp("shipped"), load(SMOL), AutoTokenizer.from_pretrained(SMOL)
    messages = [{"role": "user", "content": SAMPLE.context[:300] + "\n\nWhen was the lighthouse built?"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    kvc.calibrate(model, tokenizer, samples=2, sample_tokens=96, group_layers=1).save(folder / "profile")
    cache = kvc.extract(model, ids, dtype=torch.bfloat16)
    kvc.save(cache, folder / "lossless.kvc")
    kvc.save(cache, folder / "transform.kvc", "transform", profile=folder / "profile")
    for layer in cache.layers.values():
        layer.tensors["value"].neg_()
    kvc.save(cache, folder / "altered.kvc")
    return folder, ids
