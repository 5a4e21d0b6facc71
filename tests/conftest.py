import gc
import json
import logging
import os
from collections import Counter, defaultdict
from pathlib import Path

import psycopg
import pytest
from support.provider import Provider
from support.validator import FORMATS

CORPUS = Path(os.environ.get("BACKFOLD_CORPUS") or Path(__file__).parents[2] / "shared" / "corpus")
# A broad test runs one case in this many. The number is prime, so that it varies each of the parameters.
ONE_IN = 5

# The SDKs and frameworks are millions of objects, which the collector would walk again and again.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run all cases of broad and one_format tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "one_format: each case runs in one format, or with --all-cases in all")


def pytest_collection_modifyitems(config, items):
    gc.freeze()
    if config.getoption("--all-cases"):
        return
    left_out = in_other_formats(items)
    left_out |= beyond_the_sample([item for item in items if item not in left_out])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def name_of(item):
    """The test's name, without its parameters."""
    return item.nodeid.partition("[")[0]


def in_other_formats(items):
    """Returns the items that `one_format` leaves out. The formats take turns over the cases of a file."""
    cases, seen = defaultdict(list), Counter()
    for item in items:
        if item.get_closest_marker("one_format") and "format" in item.fixturenames:
            # A test's nth item in one format is the same case as its nth item in any other.
            test, format = name_of(item), item.callspec.params["format"]
            cases[test, seen[test, format]].append(item)
            seen[test, format] += 1
    left_out, turns = set(), Counter()
    for twins in cases.values():
        file = twins[0].path
        kept = twins[turns[file] % len(twins)]
        turns[file] += 1
        left_out.update(item for item in twins if item is not kept)
    return left_out


def beyond_the_sample(items):
    """Returns the items that `broad` leaves out."""
    left_out, seen = set(), Counter()
    for item in items:
        if broad := item.get_closest_marker("broad"):
            if broad.kwargs.get("only_in_full") or seen[name_of(item)] % ONE_IN:
                left_out.add(item)
            seen[name_of(item)] += 1
    return left_out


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
    # Many tests start Python anew. With no cache of bytecode, each would compile the package again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture(params=FORMATS)
def format(request):
    """Each format that `Provider` serves. A file that needs no server overrides this with `ALL_FORMATS`."""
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
