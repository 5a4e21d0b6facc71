import os
from pathlib import Path

import pytest

CORPUS = Path(os.environ.get("BACKFOLD_CORPUS") or Path(__file__).parents[2] / "shared" / "corpus")


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_")) or name.lower().endswith(
            "_proxy"
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("LC_ALL", "C.UTF-8")


@pytest.fixture(params=["openai", "responses", "anthropic", "gemini"])
def format(request):
    return request.param


@pytest.fixture
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("no real transcripts: set BACKFOLD_CORPUS")
    return CORPUS
