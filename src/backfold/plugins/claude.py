"""Claude Code, whose mods may replace a compaction but no single request.

The engine follows the client's log, and keeps a fold ready. What it hands over becomes the client's history,
so each later request is a stored view.
"""

from __future__ import annotations

import json
import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from backfold.clients import claude
from backfold.clients.claude import log
from backfold.clients.launching import table
from backfold.core.events import CompressionError
from backfold.core.feedback import Sent
from backfold.core.folding import FollowUp, Written
from backfold.core.turn import Turn
from backfold.phrases import Notice
from backfold.plugins.engine import Engine
from backfold.plugins.following import FollowedLog
from backfold.plugins.installing import (
    Changes,
    Plugin,
    client_folder,
    own_folder,
    run_client,
    settings_in,
    shim,
)
from backfold.providers import ANTHROPIC, usage_of
from backfold.providers.models import Window
from backfold.providers.plain import Json, get, items, positive
from backfold.recall import answering
from backfold.recall.archive import Archive
from backfold.session.driver import Driver
from backfold.text import block_in, printable
from backfold.waiting import drive

_MARKET, _ID = "backfold-local", "backfold@backfold-local"
_LOGS = 16  # that are followed at once: a session's and its subagents'


class _Claude:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._log_at = lru_cache(_LOGS)(FollowedLog)
        self._seen: dict[str, object] = {}  # the last reply of each conversation that was looked at
        self._stepping = threading.Lock()

    def step(self, call: Json) -> None:
        """Takes the newest request that was answered as a turn, which may start a summary."""
        with self._stepping:
            records = self._current(call)
            reply = _last_reply(records)
            if not (reply and call.get("threshold")) or self._seen.get(_name(call)) == reply.get("id"):
                return
            self._seen[_name(call)] = reply.get("id")
            end = next(at for at, one in enumerate(records) if get(one, "message", "id") == reply.get("id"))
            driver, turn, _ = self._turn(call, records[:end], reply.get("model", ""))
            turn.prepares = True
            _, sent = drive(driver.take(turn))
            if not sent.rewrite:  # or else the client was interrupted before it took a fold
                driver.answered(usage_of(reply), sent)
        if not call.get("agent"):
            self._show(driver)
            if turn.jobs:
                drive(driver.wait(None))
                self._show(driver)

    def _show(self, driver: Driver) -> None:
        job, say = driver.state.job, self._engine.say
        if job and job.outcome is None:
            self._engine.link.send(status=say("preparing"))
        else:
            self._engine.link.send(status=say("ready") if job and isinstance(job.outcome, Written) else "")

    def compact(self, call: Json) -> Json | None:
        """The rows that replace the conversation. With None, the client compacts as it would alone."""
        engine = self._engine
        with self._stepping:  # so that no earlier request is taken after this one
            logged = self._records(call, until=get(call, "rows", -1, "handle") or "")
            records = log.since_compaction(logged)
            self._seen[_name(call)] = _last_reply(records).get("id")
        if not records:  # it keeps no log of this conversation
            return None
        driver, turn, places = self._turn(call, records)
        if focus := call.get("focus"):
            driver.cancel()  # the summary that is ready was written without it
        job, is_main = driver.state.job, not call.get("agent")
        if is_main and not (job and job.outcome):
            engine.link.send(status=engine.say("waiting"))
        # At the client's limit a prepared fold is used as it is. Otherwise one is made, whatever the size.
        turn.manual, turn.focus = call["trigger"] != "auto" or not job, focus or None
        sent = _folded(driver, turn)
        if sent is None and not (turn.manual or any(event.kind == "failed" for event in turn.events)):
            turn.manual = True
            sent = _folded(driver, turn)
        if is_main:
            engine.link.send(status=turn.events[-1].message(engine.lang) if sent and turn.events else "")
        if sent is None:
            engine.tell_once(engine.say("compacts_itself"))
            return None
        return _rows(call["rows"], places, sent, {str(record.get("uuid")) for record in logged})

    def memory(self, call: Json) -> str:
        opening = items(get(self._request(self._current(call)), "messages", 0, "content"))
        memory = next(filter(None, (block_in(block.get("text", "")) for block in opening)), "")
        return "\n".join(map(printable, memory.split("\n"))) or self._engine.say("no_memory")

    def recall(self, call: Json) -> str:
        """The log has every original, also from before the client's own compactions."""
        if not isinstance(query := call.get("query"), str):
            return answering.BAD_ARGUMENTS
        records, current = self._records(call), self._current(call)
        blank = self._engine.settings.default.blank(ANTHROPIC)
        whole, shown = (blank.read(self._request(some)).transcript for some in (records, current))
        in_view = {original.ref for original in Archive.of(shown.redacted).originals()}
        kept = [one for one in Archive.of(whole.redacted).originals() if one.ref not in in_view]
        return answering.recall(kept, query, answering.result_tokens(call["window"]), whole.count)

    def _records(self, call: Json, until: str = "") -> list[Json]:
        if not call["log"]:
            return []
        path = Path(call["log"])
        if agent := call.get("agent"):
            path = next((path.with_suffix("") / "subagents").rglob(f"agent-{agent}.jsonl"), Path(os.devnull))
        return self._log_at(path).records(until)

    def _current(self, call: Json) -> list[Json]:
        return log.since_compaction(self._records(call))

    def _request(self, records: list[Json]) -> Json:
        with self._engine.reading():
            return log.request(records)

    def _turn(self, call: Json, records: list[Json], model: str = "") -> tuple[Driver, Turn, dict[str, int]]:
        """The turn for the request that these records make, and the message that each of them is in."""
        request = self._request(records)
        request["model"] = model = model or request.get("model") or call["model"]
        # The log shows neither the cache markers nor how the model thinks, so the strictest way is assumed.
        request |= {"cache_control": {"type": "ephemeral"}, "thinking": {"type": "enabled"}}
        request["tools"] = [answering.tool(ANTHROPIC)]
        places = _places(records, request["messages"])

        def follow_up(view: FollowUp, text: str, limit: int) -> Json:
            row = [uuid for uuid, place in places.items() if place < view.length][-1]
            return {"text": text, "from": {"upTo": row} | ({"agentId": agent} if agent else {})}

        agent, size = call.get("agent"), call["window"]
        window = Window(size, size, positive(call.get("threshold")))
        if agent and not call["model"].startswith(model) and (own := claude.limit(model, {})).size < size:
            window = replace(own, compacts_at=min(own.compacts_at, window.compacts_at or own.compacts_at))
        driver, turn = self._engine.read(request, ANTHROPIC, 0, name=_name(call))
        self._engine.set_up(turn, _name(call), window, follow_up)
        # If no summary can be had, the client's own compaction is a better cure than clearing.
        turn.policy = replace(
            turn.policy, clear_tools=(), stop_on_failure=True, idle=None, idle_when_full=None
        )
        return driver, turn, places


def _name(call: Json) -> str:
    return "/".join(filter(None, [Path(call["log"]).stem, call.get("agent")]))


def _last_reply(records: list[Json]) -> Json:
    """A copy that a compaction has kept answered another request, so it does not count."""
    messages = (one.get("message") for one in reversed(records) if "copyOf" not in one)
    return next((message for message in messages if message and get(message, "usage")), {})


def _folded(driver: Driver, turn: Turn) -> Sent | None:
    with suppress(CompressionError):  # the user is told of it as of any warning
        _, sent = drive(driver.take(turn))
        return sent if sent.rewrite.fold else None
    return None


def _places(records: list[Json], messages: list[Json]) -> dict[str, int]:
    """By a row's id, the message that holds it. A request is made of the very blocks of its records."""
    by_block = {id(block): at for at, message in enumerate(messages) for block in message["content"]}
    places, at = {}, 0
    for record in records:
        if record.get("type") in ("user", "assistant"):
            found = (
                by_block[id(one)] for one in items(get(record, "message", "content")) if id(one) in by_block
            )
            follows_reply = record["type"] == "user" and get(messages, at, "role") == "assistant"
            at = places[str(record.get("uuid"))] = next(found, at + follows_reply)
    return places


def _rows(rows: Sequence[Json], places: dict[str, int], sent: Sent, logged: set[str]) -> Json:
    """The view as rows. A number stands for one of the client's own, with its signature and attachments."""
    layout, rewrite, fold = sent.layout, sent.rewrite, sent.rewrite.fold
    assert fold
    # An edited row loses its attachments, perhaps a message from the user, so only needed edits are made.
    needed = (one for one in rewrite.edits.items() if one[0][0] < fold.cut or one[1].kind == "shortened")
    edited = {layout.part(place).id: edit.text for place, edit in needed}
    opening, kept, at = list[object](), list[tuple[int, object]](), 0
    for number, row in enumerate(rows):
        at = places.get(row["handle"], at)
        if at < fold.start:
            # As text only, since its attachments may be outdated, such as one that turns plan mode on.
            if text := row["text"].removesuffix(block_in(row["text"])).strip():
                opening.append(_row(row["role"], text))
        elif at < fold.cut and at not in fold.carried:
            if row["handle"] not in logged:
                raise LookupError("the client holds a message that its log lacks")
        elif edited.keys() & set(row["results"]):
            kept.append(
                (at, {"row": number, "results": {id: edited[id] for id in row["results"] if id in edited}})
            )
        elif not (row["isThinking"] and layout.binds_reasoning):  # also in a row that is not yet logged
            kept.append((at, number))
    if not kept:
        raise LookupError("the client's messages are not those of its log")
    newest = layout.transcript.newest_round()
    return {
        "earlier": [
            *opening,
            _row("user", fold.text_for(recall=True)),
            *(row for at, row in kept if at < newest),
        ],
        "newest": [row for at, row in kept if at >= newest],
    }


def _row(role: str, text: str) -> Json:
    return {"role": role, "text": text, "toolUses": []}


def _serve(engine: Engine) -> None:
    mod = _Claude(engine)
    with tempfile.TemporaryDirectory(prefix="backfold-", ignore_cleanup_errors=True) as inbox:
        engine.link.through_files(Path(inbox))
        engine.serve({"step": mod.step, "compact": mod.compact, "memory": mod.memory, "recall": mod.recall})


# Installing


def _files(lang: str) -> dict[Path, str]:
    market, about = own_folder("claude"), {"name": "backfold", "description": "Folds long conversations."}
    listing = {"name": _MARKET, "owner": {"name": "backfold"}, "plugins": [about | {"source": "./backfold"}]}
    return {
        market / ".claude-plugin/marketplace.json": json.dumps(listing),
        market / "backfold/.claude-plugin/plugin.json": json.dumps(about),
        market / "backfold/hooks/hooks.json": json.dumps({"modules": ["./backfold.js"]}),
        market / "backfold/hooks/backfold.js": shim("Claude Code", "claude", lang, "link.js", "claude.js"),
    }


def _settings() -> Json:
    return settings_in(client_folder("CLAUDE_CONFIG_DIR", ".claude") / "settings.json")


def _register() -> Changes:
    if _ID not in (enabled := table(_settings(), "enabledPlugins")):
        yield run_client(
            "claude", "plugin", "install", "backfold", "--marketplace", str(own_folder("claude"))
        )
    elif not enabled[_ID]:
        yield run_client("claude", "plugin", "enable", _ID)
    else:
        return
    yield Notice("plugin.claude_settings")


def _unregister() -> Changes:
    if _ID in table(_settings(), "enabledPlugins"):
        yield run_client("claude", "plugin", "uninstall", _ID)
    if _MARKET in table(_settings(), "extraKnownMarketplaces"):
        yield run_client("claude", "plugin", "marketplace", "remove", _MARKET)


def _obstacle() -> str:
    settings = _settings()
    if _ID not in table(settings, "enabledPlugins"):
        return "absent"
    return "" if settings["enabledPlugins"][_ID] and not settings.get("disableAllHooks") else "turned_off"


PLUGIN = Plugin("Claude Code", "claude", _serve, _files, _register, _unregister, _obstacle)
