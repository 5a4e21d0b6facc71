"""Real transcripts, where they are at hand."""

import json

import pytest
from support.validator import HISTORY_KEY, size, validate

from backfold import Session
from backfold.core.counting import estimate
from backfold.replay.files import load
from backfold.replay.recording import Recording

# What the recordings themselves get wrong.
QUIRKS = {"gemini": {"repeated_roles": True}, "openai": {"missing_reasoning": True}}


@pytest.mark.parametrize("window", [32_000, 64_000])
def test_every_view_is_valid_and_fits(corpus, format, window):
    files = sorted(corpus.glob(f"sessions/{format}-*.json"))
    assert files
    for file in files:
        recording, session = Recording(json.loads(file.read_bytes()), window), Session(window=window)
        for moment in recording.moments:
            view = session.prepare(recording.request(moment))
            validate(format, view.request, **QUIRKS.get(format, {}))
            assert view.tokens <= window
            if view.events:
                assert size(format, view.request, estimate) <= window
            session.wait()


def test_every_log_gives_a_valid_request(corpus):
    files = sorted(corpus.glob("logs/*"))
    assert files
    for file in files:
        request = load(file.read_bytes(), pytest.fail)
        format = next(name for name in ("anthropic", "responses", "gemini") if HISTORY_KEY[name] in request)
        validate(format, request)
        validate(format, Session(window=48_000).compress(request).request)
