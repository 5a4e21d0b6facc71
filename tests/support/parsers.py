"""What must hold for each of our parsers, whatever it is given. Anything else that they raise is a fault."""

import io
import json
import os
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import httpx2

from backfold import BackfoldError, Session
from backfold.agents.review import changes
from backfold.agents.review.git import git
from backfold.agents.review.selection import Skipping
from backfold.agents.secrets.masking import masked
from backfold.cli.mcp import fold, serve
from backfold.providers import PROVIDERS
from backfold.providers.framing import AWS_FRAMES, LINES
from backfold.relay import accounts, bodies, settings
from backfold.relay.tap import Tap
from backfold.replay import files
from backfold.replay.comparison import compare
from backfold.replay.simulation import STRATEGIES, ReplaySetup
from support import screens
from support.client_parsers import client
from support.clouds import frame
from support.conversations import Agent
from support.validator import validate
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
    data = "\n".join(map(json.dumps, records)) if isinstance(records, list) else json.dumps(records)
    with suppress(BackfoldError):
        loaded = files.read(data.encode(), lambda warning: None)
        compare("a log", loaded, 10**6, STRATEGIES, ReplaySetup())


def stream(value):
    """The tap's own safety net is left out, so that what it would hide is seen."""
    format = value["format"] if _string(value, "format") in PROVIDERS else "openai"
    events = _list(value, "events") or [value]
    kind = {"converse": AWS_FRAMES, "ollama": LINES}.get(format, "text/event-stream")
    session, usage = _session(), []
    response = httpx2.Response(200, headers={"content-type": kind})
    tap = Tap(response, PROVIDERS[format], usage.append, repr, repr, repr)
    for event in events:
        if format == "converse":
            named = event.items() if isinstance(event, dict) else ()
            data = b"".join(
                frame("event", name, payload)
                for name, payload in named
                if name.isalpha() and name.isascii() and name != "chunk"
            )
        else:
            data = (b"%b\n" if format == "ollama" else b"data: %b\n\n") % json.dumps(event).encode()
        tap.parse(data, last=False)
        session.observe(event)
    assert all(type(one.prompt) is int and one.prompt > 0 for one in usage)
    _goes_on(session)


def error(value):
    session = _session()
    assert session.observe_error(value) in (True, False)
    _goes_on(session)


def text(value):
    """What users, models and tools write: markers, calls as text, shell commands and recall queries."""
    said, wrote, tool, output = (
        _string(value, name).strip() or "a" for name in ("said", "wrote", "tool", "output")
    )
    arguments = value["arguments"] if isinstance(value.get("arguments"), dict) else {}
    agent = Agent("openai", plain=True)
    agent.step(calls=[(tool, arguments)], output=lambda marker, chars: output)
    agent.messages += [{"role": "assistant", "content": wrote}, {"role": "user", "content": said}]
    with Session(window=2_000) as session, suppress(BackfoldError):
        view = session.compress(agent.run(5, output_chars=1_200).request())
        assert not any(event.reason == "error" for event in view.events), view.events[-1].detail
        validate("openai", view.request)
        assert (
            view.tokens <= 2_000
            and json.dumps(view.request["messages"][:2]).count("</previous_review_summary>") <= 1
        )
        session.recall(output)
        Session(window=2_000).compress(view.request)  # as a caller that stores its views would


def wire(value):
    """Bytes from outside: bodies, tokens, Bedrock's frames, the settings file and MCP."""
    kind, data = _string(value, "kind"), bytes(ord(one) % 256 for one in _string(value, "data"))
    if kind == "token":
        accounts.claimed_holder(
            httpx2.Request("GET", "http://127.0.0.1", headers={b"authorization": b"Bearer " + data})
        )
    elif kind == "frames":
        response = httpx2.Response(200, headers={"content-type": AWS_FRAMES})
        tap = Tap(response, PROVIDERS["converse"], repr, repr)
        tap.feed(data)
        tap.feed(b"")
        assert not tap.opening
    elif kind == "settings":
        with suppress(BackfoldError):
            settings.settings_from(settings.read_toml(data.decode("latin-1")), {})
    elif kind == "mcp":
        serve([fold()], io.BytesIO(data), answers := io.BytesIO())
        assert b"A fault in backfold" not in answers.getvalue()
    else:
        with suppress(BackfoldError):
            bodies.request_of(data, kind)


def patch(value):
    """Through the real git: each line that the model is shown has the number that it has in the file."""
    name = re.sub("[/\0]", "", _string(value, "name")).encode(errors="replace")[:200].strip(b".") or b"a"
    old, new = ("".join(map(str, _list(value, side))).encode(errors="replace") for side in ("old", "new"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "old").mkdir()
        Path(folder, "old", "file").write_bytes(old)
        Path(folder, os.fsdecode(b"new " + name)).write_bytes(new)
        compared = (*changes.DIFF, "--no-index", "--", "old/file", os.fsdecode(b"new " + name))
        found = changes.read_patch(git(*compared, accept=(0, 1), folder=Path(folder)))
        alone = changes.read_patch(
            git(*compared[:-2], "/dev/null", compared[-1], accept=(0, 1), folder=Path(folder))
        )
    assert [change.path for change in alone] == [compared[-1]] and len(found) == (old != new)
    lines = new.decode().split("\n")
    for change in (change for change in (*found, *alone) if change.hunks):
        assert masked(change.hunks).count("\n") == change.hunks.count("\n")
        shown = "\n".join(changes.split(change, 10**6))
        assert all(lines[int(number) - 1] == line for number, line in re.findall(r"(?m)^(\d+)\t.(.*)", shown))
    Skipping().reason(compared[-1], new)
    with suppress(BackfoldError):
        Skipping([compared[-1][4:]]).reason("a/b")


def markdown(pieces):
    """Only styles and the redrawing of a line reach the terminal."""
    written = screens.written(map(str, pieces))
    assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f]", re.sub(r"\x1b\[(?:[\d;]*m|A|2K)", "", written))


def _list(value, name):
    return value[name] if isinstance(value.get(name), list) else []


def _string(value, name):
    return value[name] if isinstance(value.get(name), str) else ""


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


TARGETS = {
    target.__name__: target for target in (request, log, stream, error, text, wire, patch, markdown, client)
}
