"""The folder that vLLM's own example connector writes."""

import pytest
import torch
from support import engines
from support.models import SMOL, TEXT

import kvcompress as kvc


def test_its_folder_has_transformers_cache(smol, tmp_path):
    model, tokenizer = smol
    ids = tokenizer(TEXT * 4).input_ids
    theirs = {"kv_connector": "ExampleConnector", "kv_connector_module_path": None}
    theirs["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    with engines.engine(SMOL, tmp_path, transfer=theirs) as vllm:
        vllm.run_all([ids], tokens=1)
    with pytest.raises(kvc.InputError, match=f"give --block-size {engines.BLOCK}"):
        kvc.load_dump(tmp_path)
    cache = kvc.load_dump(tmp_path, config=model.config, token_ids=ids, block_size=engines.BLOCK)
    assert cache.tokens == 64
    torch.testing.assert_close(list(cache.parts()), list(kvc.extract(model, ids[:64]).parts()), atol=1e-3, rtol=1e-3)
