"""What must hold for the readers of what a coding agent or its model hands us, whatever that is.

An engine answers any failed call with an error. That net is left out, so that what it would hide is seen.
"""

import io
import json
import logging
import os
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from backfold import BackfoldError
from backfold.clients import CLIENTS, launching, outputs
from backfold.clients.calls import Call
from backfold.clients.changes import changed_lines, deed_of
from backfold.clients.effects import touched_by
from backfold.clients.scripts import calls_in
from backfold.exam import questions
from backfold.exam.calls import UnusableError
from backfold.exam.history import CutHistory
from backfold.exam.sitting import SavedPapers
from backfold.plugins import installing
from backfold.plugins.engine import Engine
from backfold.providers.plain import decode_json, get, items
from backfold.relay.settings import Settings
from backfold.replay.files import Loaded
from support.shims import SUMMARY
from support.views import grown

WINDOW = 3_000
ANSWER = {"text": SUMMARY, "stop": "stop", "usage": [1000, 0, 0, 20]}


def client(value):
    """`value` names a reader, and holds its input."""
    for name, data in value.items():
        if name in READERS and isinstance(data, dict):
            READERS[name](data)


# Plugins. Our own shim writes a call's other fields, so only the client's data comes from the fuzzer.


class _Engine(Engine):
    def serve(self, calls, in_order=()):
        self.calls = calls

    def call(self, name, **data):
        """Its result. The data goes through JSON, as on the link, and JavaScript writes no NaN."""
        if message := decode_json(json.dumps({"session": "s", "size": 0, **data}).encode()):
            with suppress(BackfoldError):
                return json.loads(json.dumps(self.calls[name](message)))


@contextmanager
def _engine(command, line=b""):
    plugin, log = installing.plugin_of(command), logging.getLogger("backfold")
    link = plugin.link([line], io.BytesIO())
    link.ask = lambda seconds, **request: ANSWER
    with mock.patch.object(log, "handlers", []):
        engine = _Engine(plugin.client, link, Settings(), "owner", "en")
        try:
            with suppress(BackfoldError):
                plugin.serve(engine)
            yield engine
        finally:
            engine.close()


@contextmanager
def _log(records):
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.writelines(f"{json.dumps(record)}\n" for record in records)
        file.flush()
        yield file.name


def pi(data):
    with _engine("pi") as engine:
        about = {"api": str(data.get("api")), "window": WINDOW, "saved": True}
        engine.call(
            "request", payload=launching.table(data, "payload"), compaction=data.get("compaction"), **about
        )
        engine.call("answered", usage=[get(data, "usage", at) for at in range(4)], error=data.get("error"))
        engine.call("recall", query=data.get("query"))


def opencode(data):
    messages = items(data.get("messages"))
    with _engine("opencode") as engine:
        for sent in (messages[:-1], messages):
            view = engine.call("request", model="claude-opus-5-6", limit=data.get("limit"), messages=sent)
            assert all(isinstance(one, dict) or one < len(sent) for one in view or ())


def claude(data):
    records = items(data.get("records"))
    rows = [
        {"handle": one["uuid"], "role": one["type"], "text": "", "isThinking": False, "results": []}
        for one in records
        if isinstance(get(one, "uuid"), str) and get(one, "type") in ("user", "assistant")
    ]
    with _engine("claude") as engine, _log(records) as log:
        about = {"log": log, "model": "claude-opus-5-6", "window": 200_000, "threshold": WINDOW}
        engine.call("step", **about)
        try:
            engine.call("compact", trigger="auto", rows=rows, **about)
        except LookupError as error:  # This is how it leaves a compaction to the client.
            if type(error) is not LookupError:
                raise
        assert engine.call("memory", **about) != ""
        engine.call("recall", query=data.get("query"), **about)


def codex(data):
    with (
        _log(items(data.get("records"))) as log,
        _engine("codex", b'{"transcript_path": "%b"}' % log.encode()),
    ):
        pass


def settings(data):
    """`install` and `uninstall` leave the user's own entries as they were, in a file that is still JSON."""

    def entries(text):
        found = json.loads(text, parse_constant=int)
        hooks = found.pop("hooks", {})
        return found, {event: groups for event, groups in hooks.items() if groups != []}

    text = str(data["text"]) if "text" in data else json.dumps(data.get("file"))
    before = text.encode(errors="replace")
    with tempfile.TemporaryDirectory() as home:
        names = ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "XDG_DATA_HOME", "PATH")  # so that no client is run
        Path(home, "config.toml").write_text('[mcp_servers.backfold]\ncommand = "backfold"\n')
        for name in ("hooks.json", "settings.json"):
            Path(home, name).write_bytes(before)
        with mock.patch.dict(os.environ, dict.fromkeys(names, home)):
            for plugin in map(installing.plugin_of, ("claude", "codex")):
                with suppress(BackfoldError):
                    list(installing.install(plugin, "en"))
                    installing.state(plugin)
                    list(installing.uninstall(plugin))
        after = file.read_bytes() if (file := Path(home, "hooks.json")).exists() else b"{}"
    assert after == before or entries(after) == entries(before.decode("utf-8-sig").strip() or "{}")


# The exam


@cache
def history():
    cut = CutHistory("a", Loaded(grown("openai", 6_000).request(), None))
    cut.cut(4_000, 100_000)
    return cut


def exam(data):
    """Whatever a model answers is read, or is called unusable. What is read can be saved and shown."""
    text = f"{data.get('before', '')}{json.dumps(data.get('answer'))}{data.get('after', '')}"
    asker = SimpleNamespace(ask=lambda prompt: prompt.read(text))
    asked = [questions.Question("user", f"Which {at}?", f"Key {at}", 3, "") for at in range(2)]
    for role in (
        lambda: questions.write(history(), asker),
        lambda: questions.answer(history(), [], asked, asker),
        lambda: questions.mark(asked, {"backfold": ["Key 0", "Key 1"]}, asker),
    ):
        with suppress(UnusableError):
            str(role()).encode()
    with suppress(BackfoldError):
        saved = SavedPapers.read(text.encode(errors="replace"))
        assert SavedPapers.read(saved.dump()) == saved
        saved.paper_for(history())


def headless(data):
    events = [launching.parsed(json.dumps(event)) for event in items(data.get("events"))]
    for one in CLIENTS:
        if one.launcher and (way := launching.launcher_of(one).headless):
            with suppress(launching.HeadlessError):
                reply = way.reply(launching.Wiring("", [], {}, None), events)
                assert reply is None or (isinstance(reply.text, str) and reply.prompt_tokens >= 0)


def call(data):
    """Scripts and patches."""
    given, output = data.get("arguments"), str(data.get("output"))
    whole = Call(str(data.get("tool")), given if isinstance(given, str) else json.dumps(given))
    made = outputs.made(calls_in(whole), output)
    assert len(outputs.of_steps(made, output)) == len(made)
    for one in made:
        paths = tuple(touched_by(one).changed)
        assert deed_of(one) and len(lines := changed_lines(one, paths)) == len(paths)
        assert all(line[0] in "+-" for of_file in lines for line in of_file)


READERS = {one.__name__: one for one in (pi, opencode, claude, codex, settings, exam, headless, call)}
