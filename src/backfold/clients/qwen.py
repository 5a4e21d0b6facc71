"""Qwen Code, whose log has Gemini's parts in a tree of records. At first it logged as Gemini CLI does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from backfold.clients import logs
from backfold.clients.client import Client
from backfold.clients.gemini import log as gemini_log
from backfold.clients.logs import LoggedCompaction, LogReader, RequestBuilder, Spoken
from backfold.providers.plain import Json, dumps, get, items, without

_MESSAGES = ("user", "assistant", "tool_result")
_NOT_SENT = ("realtime_message", "code_mode_tool_result")


def claims(records: list[Json]) -> bool:
    if gemini_log.claims(records):
        return any(get(message, "type") == "qwen" for message in items(records[0].get("messages")))
    return any("uuid" in record and get(record, "message", "parts") for record in records)


def request(records: list[Json]) -> Json:
    if gemini_log.claims(records):
        return gemini_log.request(records)
    return _built(_sent(records)).request()


def _is_reply(record: Json) -> bool:
    return get(record, "message", "role") in ("model", "assistant")


def _built(sent: list[Json]) -> RequestBuilder:
    built = RequestBuilder()
    for record in sent:
        built.model = record.get("model") or built.model
        parts = items(get(record, "message", "parts"))
        if _is_reply(record):
            built.reply(_blocks(parts))
            continue
        for part in parts:
            if result := get(part, "functionResponse"):
                response = result.get("response")
                blocks = logs.text(_output(response)) + _blocks(items(result.get("parts")))
                built.result(result.get("id") or result.get("name"), blocks, failed=get(response, "error"))
            else:
                built.user(_blocks([part]))
    return built


def spoken(records: list[Json]) -> Iterator[Spoken]:
    if gemini_log.claims(records):
        yield from gemini_log.spoken(records)
        return
    is_rewound = logs.rewound(_main(records), _sent(records), "uuid", "parentUuid")
    for record in _main(records):
        is_known = record.get("type") in _MESSAGES and get(record, "message", "parts")
        if not (is_known and is_rewound(record)) and record.get("subtype") not in _NOT_SENT:
            yield record, without(logs.speech_in(record, "message"), "systemPayload", "toolCallResult")


def _main(records: list[Json]) -> list[Json]:
    return [record for record in records if not record.get("isSidechain")] or records


def _branch(records: list[Json]) -> list[Json]:
    """The messages and the compactions of the live branch."""
    records = _main(records)
    # Titles and the like are appended with any parent, so they do not tell which branch is live.
    end = max((at for at, r in enumerate(records) if r.get("type") != "system" or _rewinds(r)), default=0)
    # Only a rewind starts the conversation anew. Any other record without a parent has lost its link.
    linked = [r if r.get("parentUuid") or _rewinds(r) else r | {"parentUuid": ""} for r in records[: end + 1]]
    return [
        record
        for record in logs.branch(linked, "uuid", "parentUuid")
        if _compressed(record) or (record.get("type") != "system" and record.get("subtype") not in _NOT_SENT)
    ]


def _compressed(record: Json) -> list[Json]:
    return [{"message": one} for one in items(get(record, "systemPayload", "compressedHistory"))]


def _sent(records: list[Json]) -> list[Json]:
    found: list[Json] = []
    for record in _branch(records):
        if not (history := _compressed(record)):
            found.append(record)
        elif not found:  # a compaction stays only if the log lacks what it stands for
            found += history
    return found


def _compactions(records: list[Json]) -> Iterator[LoggedCompaction]:
    live, whole = _branch(records), _built(_sent(records))
    if live:  # The request holds a summary with which the log opens.
        live[:1] = _compressed(live[0]) or live[:1]
    return logs.compactions_in(
        live,
        lambda at: _compressed(live[at]) or None,
        _is_reply,
        lambda some: _built(some).request_like(whole),
    )


def _rewinds(record: Json) -> bool:
    return record.get("subtype") == "rewind"


def _output(response: object) -> str:
    if not response:
        return ""
    values = list(response.values()) if isinstance(response, dict) else [response]
    return dumps(values[0] if len(values) == 1 else response)


def _blocks(parts: list[Any]) -> list[Json]:
    blocks = []
    for part in parts:
        if made := get(part, "functionCall"):
            blocks += logs.call(made.get("id") or made.get("name"), made.get("name"), made.get("args"))
        elif blob := get(part, "inlineData") or get(part, "fileData"):
            blocks += logs.media(blob.get("mimeType"), blob.get("data") or blob.get("fileUri"))
        elif get(part, "thought"):
            blocks += logs.thinking(part.get("text"), part.get("thoughtSignature"))
        else:
            blocks += logs.text(get(part, "text") or part)
    return blocks


LOG = LogReader(
    claims,
    request,
    spoken,
    compactions=_compactions,
    folder=gemini_log.LOG.folder,
    time=gemini_log.LOG.time,
    other_files=((["qwen_code_version"], "the output of `qwen --output-format stream-json`"),),
)
CLIENT = Client("Qwen Code", log=f"{__name__}:LOG")
