"""What must hold for each of our parsers, whatever it is given. Anything else that they raise is a fault."""

import json
from contextlib import suppress
from functools import cache

import httpx2

from backfold import BackfoldError, Session
from backfold.formats import OPENAI
from backfold.relay.tap import Tap
from backfold.replay.files import load
from support.views import grown


def request(value):
    before = json.dumps(value)
    with Session(window=1_800) as session, suppress(BackfoldError):
        view = session.compress(value)
        assert view.tokens <= 1_800
        assert not any(event.reason == "error" for event in view.events), view.events[-1].detail
        session.recall("MKT0001Z")
        session.prepare(view.request)
    assert json.dumps(value) == before


def log(records):
    data = records if isinstance(records, str) else "\n".join(map(json.dumps, records))
    with suppress(BackfoldError):
        Session(window=10**6).prepare(load(data.encode("utf-8", "surrogatepass"), lambda warning: None))


def stream(events):
    """The tap's own safety net is left out, so that what it would hide is seen."""
    session, usage = _session(), []
    tap = Tap(
        httpx2.Response(200, headers={"content-type": "text/event-stream"}), OPENAI, usage.append, repr, repr
    )
    for event in events:
        tap.parse(b"data: %b\n\n" % json.dumps(event).encode(), last=False)
        session.observe(event)
    assert all(type(tokens) is int and tokens > 0 for tokens in usage)
    _goes_on(session)


def error(value):
    session = _session()
    assert session.observe_error(value) in (True, False)
    _goes_on(session)


@cache
def _request():
    return grown("openai", 300).request()


def _session():
    session = Session(window=100_000)
    session.prepare(_request())
    return session


def _goes_on(session):
    with session, suppress(BackfoldError):
        assert session.prepare(_request()).tokens > 0


TARGETS = {target.__name__: target for target in (request, log, stream, error)}
