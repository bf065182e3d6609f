import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import hypothesis
import pytest
from support import caches, models

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """Keeps fixtures that calibrate away from the user's own data folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVCOMPRESS_HOME", str(tmp_path_factory.mktemp("session-home")))
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty data folder."""
    monkeypatch.setenv("KVCOMPRESS_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def profile():
    """Fits `caches.correlated_cache`."""
    return caches.synthetic_profile()


@pytest.fixture(scope="session")
def tokenizer():
    return models.byte_tokenizer()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return models.save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return models.load(tiny_folder)


@pytest.fixture(scope="session")
def tiny_profile(tiny, tokenizer):
    import kvcompress

    return kvcompress.calibrate(tiny, tokenizer, samples=4, sample_tokens=96, group_layers=2)


@pytest.fixture(scope="session")
def smol():
    """A real model and its tokenizer."""
    from transformers import AutoTokenizer

    return models.load(models.SMOL), AutoTokenizer.from_pretrained(models.SMOL)
