import gc
import json
import logging
import os
from collections import Counter
from pathlib import Path

import psycopg
import pytest
from support.provider import Provider

CORPUS = Path(os.environ.get("BACKFOLD_CORPUS") or Path(__file__).parents[2] / "shared" / "corpus")
ONE_IN = 5  # of a broad test's cases. As a prime, it does not fall in step with the usual parameters.

# The SDKs and frameworks are millions of objects, which the collector would walk again and again.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run every case of the tests marked broad")


def pytest_collection_modifyitems(config, items):
    gc.freeze()
    if config.getoption("--all-cases"):
        return
    seen, kept, left_out = Counter(), [], []
    for item in items:
        test, broad = item.nodeid.partition("[")[0], item.get_closest_marker("broad")
        wanted = not broad or (not broad.kwargs.get("only_in_full") and seen[test] % ONE_IN == 0)
        (kept if wanted else left_out).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(
            ("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "AWS_", "OLLAMA_")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # No test talks to a real server, and loading the machine's certificates is most of making a client.
    monkeypatch.setenv("SSL_CERT_DIR", str(Path(__file__).parent / "fixtures"))
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))  # where the default store is
    monkeypatch.delenv("BACKFOLD_STORE", raising=False)


@pytest.fixture(params=["openai", "responses", "anthropic", "gemini"])
def format(request):
    return request.param


@pytest.fixture
def postgres():
    """The URL of an empty database."""
    server = os.environ.get("BACKFOLD_TEST_POSTGRES")
    if not server:
        pytest.skip("no PostgreSQL server: set BACKFOLD_TEST_POSTGRES to its URL")
    name = f"backfold_{os.urandom(6).hex()}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        yield f"{server.rpartition('/')[0]}/{name}"
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path / 'store.db'}"


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    """The URL of an empty store that outlives its sessions."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def saved(tmp_path):
    def save(value, name="request.json"):
        (tmp_path / name).write_bytes(value if isinstance(value, bytes) else json.dumps(value).encode())
        return tmp_path / name

    return save


@pytest.fixture
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("no real transcripts: set BACKFOLD_CORPUS")
    return CORPUS


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(autouse=True)
def log_level():
    """A command that runs in this process sets the level, which later tests would inherit."""
    logger = logging.getLogger("backfold")
    before = logger.level
    yield
    logger.setLevel(before)
