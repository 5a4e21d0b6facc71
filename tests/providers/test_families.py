"""Unlisted models. The names are far in the future, so that a newer table changes nothing."""

import pytest
from support.views import grown

from backfold import InvalidRequestError, Session
from backfold.providers.models import nearest


@pytest.mark.parametrize(
    ("model", "like"),
    [
        ("claude-opus-99-1", "claude-opus-"),
        ("claude-haiku-99-20990101", "claude-haiku-"),
        ("us.anthropic.claude-sonnet-99-v1:0", "claude-sonnet-"),
        ("a-gateway/claude-newword-99", "claude-"),
        ("gpt-99-mini", "-mini"),
        ("gemini-pro-newest", "-pro"),
    ],
)
def test_the_member_that_shares_most_words_stands_in(model, like):
    window = nearest(model)
    assert like in window.assumed_from and window.size >= 400_000


def test_a_newer_member_does_not_stand_in_for_an_older_one():
    assert nearest("claude-opus-4-2").size == 200_000


@pytest.mark.parametrize("model", ["", "default", "my-model", "local-7b", "9" * 9_000, "模型", "gpt"])
def test_a_name_that_shows_no_family_gets_no_window(model):
    assert nearest(model) is None


def test_a_session_assumes_the_familys_window_and_says_so_once(caplog):
    caplog.set_level("WARNING", "backfold")
    session, request = Session(), grown("anthropic", 500).request() | {"model": "claude-opus-99"}
    assert [session.prepare(request).request for _ in range(2)] == [request] * 2
    (said,) = caplog.messages
    assert "'claude-opus-99' is not listed" in said and "as for claude-opus-" in said
    with pytest.raises(InvalidRequestError, match="is unknown"):
        session.prepare(request | {"model": "my-model"})


@pytest.mark.parametrize("limit", [8_000, 5_000_000])
def test_an_overflow_replaces_what_a_session_assumed(limit):
    session, request = Session(), grown("anthropic", 9_000).request() | {"model": "claude-opus-99"}
    session.prepare(request)
    assert session.observe_error(f"prompt is too long: {limit + 1_000} tokens > {limit} maximum")
    assert limit / 2 <= session.compress(request).events[-1].budget <= limit
