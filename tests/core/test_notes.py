"""A caller stores a view whose texts were cleared or shortened, and a later fold reads their originals."""

import re

import pytest
from support.summarizers import Recorder
from support.users import prose, said
from support.views import CLEARED, kinds, text_of

from backfold import Policy, Session
from backfold.providers.message import Part
from backfold.recall.archive import Archive
from backfold.transcript.request import Request

WRAPPERS = [
    "Observation: {}",
    "[read_file for 'a.py'] Result:\n{}",
    "<tool_response>{}</tool_response>\nBe quick.",
    "<returncode>0</returncode>\n<output>\n{}\n</output>",
    "FETCHED {}",
]
POLICY = Policy(target=0.01, is_observation=lambda text: text.startswith("FETCHED"))
OPENING = [said("system", "Work."), said("user", "Read the files.")]


def call(n):
    return said("assistant", f"Action: read\nAction Input: file{n}.txt")


def marked(n, words):
    return f"{prose(words // 2, n)} MIDDLE_{n} {prose(words // 2, -n)}"


def without_summaries(messages, **options):
    """Returns the session, whose summarizer works from now on, that summarizer, and the view."""
    summarizer = Recorder("error")
    session = Session(window=6_000, summarizer=summarizer, policy=POLICY, **options)
    view = session.prepare({"messages": messages})
    session.wait()
    summarizer.fault, summarizer.requests = None, []
    return session, summarizer, view


def fold(session, view):
    more = [one for n in range(4) for one in (said("assistant", prose(300, n)), said("user", "Go on."))]
    assert "compressed" in kinds(session.compress({"messages": [*view.request["messages"], *more]}))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_cleared_observations_are_read_whole(wrapper):
    rounds = [one for n in range(10) for one in (call(n), said("user", wrapper.format(marked(n, 480))))]
    session, summarizer, view = without_summaries([*OPENING, *rounds])
    assert CLEARED in text_of(view.request) and "MIDDLE_1" not in text_of(view.request)
    fold(session, view)
    assert set(re.findall(r"MIDDLE_(\d)", summarizer.read)) == set("0123456789")
    assert CLEARED not in summarizer.read


@pytest.mark.parametrize("wrapper", [*WRAPPERS, "Here is my log:\n{}"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_shortened_observation_or_paste_is_read_whole(wrapper, restart, tmp_path):
    kept = {"store": f"sqlite:///{tmp_path}/store.db", "id": "one"} if restart else {}
    turn = said("assistant", "Show me.") if wrapper.startswith("Here") else call(0)
    messages = [*OPENING, turn, said("user", wrapper.format(marked(0, 7_000)))]
    session, summarizer, view = without_summaries(messages, **kept)
    assert "shortened" in kinds(view) and "MIDDLE_0" not in text_of(view.request)
    if restart:
        session.close()
        session = Session(window=6_000, summarizer=summarizer, policy=POLICY, **kept)
    fold(session, view)
    session.close()
    assert "MIDDLE_0" in summarizer.read


BODY = "first line\nsecond line\nlast line"
SHORTENED = "\n[Tool output was shortened to save context: 13 characters left out] ref:{ref}\n"


@pytest.mark.parametrize(
    ("role", "text", "is_swapped"),
    [
        ("user", "OBSERVATION:\n{note}", True),
        ("user", "OBSERVATION:\n{note}" + "0" * 20, True),
        ("user", f"OBSERVATION:\nfirst line{SHORTENED}last line", True),
        ("model", "OBSERVATION:\n{note}", False),
        ("user", "{note}", False),
        ("user", "What does {note} mean?", False),
        ("user", "OBSERVATION:\n{note}\nWhy is that?", False),
        ("user", SHORTENED, False),
        ("user", f"I saw this:\nfirst line{SHORTENED}last line", False),
        ("user", "<previous_review_summary>\nOBSERVATION:\n{note}\n</previous_review_summary>", False),
    ],
)
def test_a_text_that_quotes_a_note_is_not_swapped(role, text, is_swapped):
    archive, original = Archive(), f"OBSERVATION:\n{BODY}"
    (entry,) = Request.blank(None).read({"messages": [said("user", original)]}).transcript.entries
    archive.add(entry)
    text = text.format(note=f"{CLEARED} ref:{entry.ref(0)}", ref=entry.ref(0))
    assert archive.restore(Part("text", text), role).text == (original if is_swapped else text)
