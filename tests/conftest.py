import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import gc
import shutil
from urllib.parse import quote

import hypothesis
import pytest
import torch
from support import caches, models, seaweed, servers

# Triton reads this as its kernels are defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


# Started last, one of these would keep one worker busy long after the other.
_SLOWEST = (
    "tests/connectors/test_real_model.py",
    "tests/connectors/test_parallel.py",
    "tests/storage/test_faults.py",
    "tests/test_manual.py",
)


def pytest_collection():
    gc.disable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(_SLOWEST))


def pytest_collection_finish():
    """Each full collection would walk all that has been imported, for half a second."""
    gc.collect()
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or nanobind reports Triton's types as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """Keeps fixtures that calibrate away from the user's own data folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVCOMPRESS_HOME", str(tmp_path_factory.mktemp("session-home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def dummy_aws_keys():
    """So that no client ever looks for real ones."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in seaweed.ENVIRONMENT.items():
            patch.setenv(name, value)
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


def _server_fixture(name, make):
    """One server for the session, emptied for each test."""

    @pytest.fixture(scope="session", name=f"{name}_for_session")
    def started(tmp_path_factory):
        servers.require_redis()
        server = make(tmp_path_factory.mktemp("r"))
        yield server
        server.stop()

    @pytest.fixture(name=name)
    def emptied(request):
        server = request.getfixturevalue(f"{name}_for_session")
        server.wipe()
        return server

    return started, emptied


_started, _emptied = _server_fixture("server", servers.Server)
_started_tls, _emptied_tls = _server_fixture(
    "tls_server", lambda path: servers.Server(path, tls=True, password=servers.PASSWORD)
)
_started_cluster, _emptied_cluster = _server_fixture("cluster", servers.Cluster)


@pytest.fixture(scope="session")
def starting_bucket(tmp_path_factory):
    server = seaweed.Seaweed(tmp_path_factory.mktemp("r"), wait=False)
    yield server
    server.stop()


@pytest.fixture(scope="session", autouse=True)
def bucket_starts_early(request):
    """SeaweedFS idles for its first 15 seconds, in which other tests can run."""
    if shutil.which("weed") and any("bucket" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("starting_bucket")


@pytest.fixture
def bucket(request):
    seaweed.require_seaweed()
    server = request.getfixturevalue("starting_bucket")
    server.wait()
    server.wipe()
    return server


@pytest.fixture
def own_server(tmp_path_factory):
    """For tests that stop, pause or fill it."""
    servers.require_redis()
    server = servers.Server(tmp_path_factory.mktemp("r"))
    yield server
    server.stop()


@pytest.fixture
def url_of(request, tmp_path):
    """The URL of an empty tier of some kind, with options."""

    def url(kind, **options):
        if kind == "s3":
            options.pop("size", None)
            return request.getfixturevalue("bucket").url(**options)
        if kind == "tls":
            server = request.getfixturevalue("tls_server")
            base, options["ssl_ca_certs"] = (
                f"rediss://:{quote(servers.PASSWORD, '')}@127.0.0.1:{server.port}",
                server.certificate,
            )
        elif kind == "unix":
            base = f"unix://{request.getfixturevalue('server').socket}"
        elif kind in ("redis", "cluster"):
            base = request.getfixturevalue("server" if kind == "redis" else kind).url
        else:
            base = {"memory": "memory://", "disk": f"file://{tmp_path}/store"}[kind]
        return f"{base}?{'&'.join(f'{name}={value}' for name, value in options.items())}"

    return url
