"""Whole transcripts, played turn by turn: generated ones, and real ones where they are at hand."""

import json

import pytest
from support.conversations import Agent
from support.logs import load
from support.validator import HISTORY_KEY, size, validate

from backfold import Session
from backfold.replay.recording import Recording
from backfold.transcript.counting import estimate

# What the recordings themselves get wrong.
QUIRKS = {"gemini": {"repeated_roles": True}, "openai": {"missing_reasoning": True}}


def play(format, request, window, **quirks):
    """Checks every view, and returns how many had an event."""
    recording, session, changed = Recording(request, window), Session(window=window), 0
    for moment in recording.moments:
        view = session.prepare(recording.request(moment))
        validate(format, view.request, **quirks)
        assert view.tokens <= window
        if view.events:
            assert size(format, view.request, estimate) <= window
            changed += 1
        session.wait()
    return changed


@pytest.mark.one_format
def test_every_view_of_a_generated_transcript_is_valid_and_fits(format):
    assert play(format, Agent(format, plain=True).run(60).request(), 6_000) > 4


@pytest.mark.parametrize("window", [32_000, 64_000])
@pytest.mark.broad
def test_every_view_of_a_real_transcript_is_valid_and_fits(corpus, format, window):
    files = sorted(corpus.glob(f"sessions/{format}-*.json"))
    assert sum(
        play(format, json.loads(file.read_bytes()), window, **QUIRKS.get(format, {})) for file in files
    )


def test_every_log_gives_a_valid_request(corpus):
    files = sorted(corpus.glob("logs/*"))
    assert files
    for file in files:
        request = load(file.read_bytes(), pytest.fail)
        format = next(name for name in ("anthropic", "responses", "gemini") if HISTORY_KEY[name] in request)
        validate(format, request)
        validate(format, Session(window=48_000).compress(request).request)
