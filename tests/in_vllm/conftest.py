import pytest
from support import engines, models

import kvcompress as kvc

pytest.importorskip("vllm", reason="`make test-vllm` installs vLLM and runs these")


@pytest.fixture(scope="session")
def wide_folder(tmp_path_factory):
    return models.save_tiny_llama(tmp_path_factory.mktemp("wide-llama"), **engines.WIDE)


@pytest.fixture(scope="session")
def wide(wide_folder):
    return models.load(wide_folder)


@pytest.fixture(scope="session")
def wide_profile(wide, tokenizer, tmp_path_factory):
    """The path of a profile with one group of all four layers. It is kept in no data folder that a test has."""
    folder = tmp_path_factory.mktemp("wide-profile")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVCOMPRESS_HOME", str(folder))
        kvc.calibrate(wide, tokenizer, samples=6, sample_tokens=160, group_layers=4).save(folder / "profile")
    return folder / "profile"
