"""Reads Gemini CLI's log, which is one document, or a header line and a line for each message."""

from __future__ import annotations

from collections.abc import Iterator

from backfold.clients.logs import (
    LoggedCompaction,
    LoggedReply,
    LogReader,
    Spoken,
    compactions_in,
    mark,
    speech_in,
    stated,
)
from backfold.providers.plain import Json, get, items, positive, without

_SENT = ("user", "gemini", "qwen")
_FOR_DISPLAY = ("info", "warning", "error")
_EDITS = ("$set", "$patch", "$rewindTo")  # to the header, or to messages whose originals are used
_SUMMARY = "<state_snapshot>"
_REPLACEMENT = "$replacement"  # our own entry, which holds the list of messages after a compaction


def claims(records: list[Json]) -> bool:
    return any("sessionId" in record and "projectHash" in record for record in records[:1])


def request(records: list[Json]) -> Json:
    return _request(_live(records))


def _request(live: list[Json]) -> Json:
    messages = [message for message in live if get(message, "type") in _SENT]
    contents: list[Json] = []
    for message in messages:
        for role, parts in _turns(message):
            if parts and get(contents, -1, "role") == role == "model":
                contents[-1]["parts"] += parts
            elif parts:
                contents.append({"role": role, "parts": parts})
    models = [message["model"] for message in messages if message.get("model")]
    return {"model": models[-1], "contents": contents} if models else {"contents": contents}


def spoken(records: list[Json]) -> Iterator[Spoken]:
    answered = set()
    for message in _live(records):
        if get(message, "type") not in _SENT:
            yield message, message
            continue
        calls = items(message.get("toolCalls"))
        answered |= {get(call, "id") for call in calls if get(call, "id") and get(call, "result")}
        content = message.get("content")
        if isinstance(content, list):  # a result is logged again here, perhaps masked
            content = [
                part
                for part in content
                if not (get(part, "functionCall") or get(part, "functionResponse", "id") in answered)
            ]
        thoughts = [one for one in items(message.get("thoughts")) if get(one, "description") is None]
        results = [get(call, "result") for call in calls]
        rest = without(speech_in(message, "content"), "toolCalls", "displayContent")
        yield message, rest | {"content": content, "thoughts": thoughts, "result": results}


def _live(records: list[Json]) -> list[Json]:
    return [message for message in _history(records) if not get(message, _REPLACEMENT)]


def _compactions(records: list[Json]) -> Iterator[LoggedCompaction]:
    """A copy of a message has its calls among its parts, so their results are taken from the original."""
    live = _history(records)
    calls = {str(get(call, "id")): call for message in live for call in items(get(message, "toolCalls"))}

    def with_calls(copy: Json) -> Json:
        ids = (get(part, "functionCall", "id") for part in items(copy.get("content")))
        return {"toolCalls": [calls[id] for id in ids if id and id in calls]} | copy

    def replacement(at: int) -> list[Json] | None:
        return list(map(with_calls, items(get(live[at], _REPLACEMENT)))) or None

    return compactions_in(live, replacement, lambda one: get(one, "type") == "gemini", _request)


def _history(records: list[Json]) -> list[Json]:
    """The messages as they last stood, with any record that is not known to be something else.

    A compaction logs its summary and copies of what stays, and at once an edit that takes out the rest.
    """
    messages: dict[str, Json] = {}
    fresh: list[str] = []  # the ids of a summary and of the messages after it, until the next edit
    removed: set[str] = set()
    summary = ""  # the latest
    for number, record in enumerate(records):
        if (target := record.get("$rewindTo")) in messages:
            while messages.popitem()[0] != target:
                pass
        # A list that is set later only repeats the messages, or replaces them with the client's summary.
        again, gone = items(get(record, "$set", "messages")), items(get(record, "$patch", "removeIds"))
        removed.update(map(str, gone))
        listed = items(record.get("messages") or (not messages and again))
        if (again or gone) and not listed and len(messages) > len(fresh):
            copies = [messages.pop(id) for id in fresh if id in messages]
            unknown = copies or [one for one in again if str(get(one, "id")) not in messages]
            if (latest := next(filter(None, map(_summary_in, unknown)), summary)) != summary or copies:
                stay = (
                    one for id, one in messages.items() if id not in removed and not get(one, _REPLACEMENT)
                )
                kept = [messages.get(str(get(one, "id")), one) for one in again] or [*stay, *copies]
                messages[f"{_REPLACEMENT} {number}"], summary = {_REPLACEMENT: kept}, latest
        if any(name in record for name in _EDITS):
            fresh = []
        elif not listed and "projectHash" not in record:
            listed = [record]
            if str(record.get("id")) not in messages and (fresh or _summary_in(record)):
                fresh = [] if record.get("model") else [*fresh, str(record.get("id"))]  # No copy names one.
        for at, message in enumerate(listed):
            if get(message, "type") not in _FOR_DISPLAY:
                # A later line with the same id updates an earlier one.
                messages[str(get(message, "id") or (number, at))] = message
    return list(messages.values())


def _summary_in(message: Json) -> str:
    said = get(message, "content", 0, "text") or get(message, "content")
    return said if get(message, "type") == "user" and isinstance(said, str) and _SUMMARY in said else ""


def _turns(message: Json) -> list[tuple[str, list[Json]]]:
    """Calls and results are taken from the message's list of calls, and not from its parts."""
    content = message.get("content")
    parts = [{"text": content}] if content and isinstance(content, str) else items(content)
    parts = [part for part in parts if not (get(part, "functionCall") or get(part, "functionResponse"))]
    if message["type"] == "user":
        return [("user", parts)]
    thoughts = [
        {"text": f"**{get(thought, 'subject')}** {get(thought, 'description')}", "thought": True}
        for thought in items(message.get("thoughts"))
    ]
    calls: list[Json] = []
    results = []
    for call in items(message.get("toolCalls")):
        answers = [part for part in items(get(call, "result")) if get(part, "functionResponse")]
        if answers:
            calls.append({"functionCall": {k: call[k] for k in ("id", "name", "args") if k in call}})
            # Older versions put what a tool has read beside its response.
            beside = [part for part in items(call["result"]) if not get(part, "functionResponse")]
            response = answers[0]["functionResponse"]
            results.append({"functionResponse": response | {"parts": beside}} if beside else answers[0])
    if calls:  # the log has no signatures; this is what Gemini CLI itself sends on resuming
        calls[0]["thoughtSignature"] = "skip_thought_signature_validator"
    return [("model", [*thoughts, *parts, *calls]), ("user", results)] if parts or calls else []


def _replies(records: list[Json]) -> Iterator[tuple[Json, LoggedReply]]:
    for message in (one for one in _live(records) if get(one, "type") == "gemini"):
        content, tokens = message.get("content"), message.get("tokens")
        marks = [content, get(content, 0, "text"), *(get(c, "id") for c in items(message.get("toolCalls")))]
        reply = LoggedReply(
            marks=list(map(mark, marks)),
            model=str(message.get("model") or ""),
            prompt=positive(get(tokens, "input")),
            cached=stated(get(tokens, "cached")),
            output=positive(get(tokens, "output")) + positive(get(tokens, "thoughts")),
        )
        yield message, reply


LOG = LogReader(
    claims,
    request,
    spoken,
    replies=_replies,
    compactions=_compactions,
    folder=lambda record: record.get("cwd") or get(record, "directories", 0),
    time=lambda record: (
        record.get("timestamp") or record.get("lastUpdated") or get(record, "$set", "lastUpdated")
    ),
    other_files=((["sessionId", "messageId", "message"], "Gemini CLI's or Qwen Code's history of prompts"),),
)
