"""Reads Codex's log, which has Responses items among records of its own."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from backfold.clients.logs import (
    LoggedCompaction,
    LoggedReply,
    LogHeader,
    LogReader,
    Spoken,
    compactions_in,
    mark,
    paired,
    stated,
)
from backfold.providers.plain import Json, get, items, positive
from backfold.text import block_in

_USABLE = 0.95  # the share of the window that it logs
_BOOKKEEPING = ("session_meta", "turn_context", "world_state", "token_usage_record")
_ENCRYPTED = ("compaction", "compaction_summary")
_NOT_SENT = ("ghost_snapshot", *_ENCRYPTED)
_KEPT_PROMPTS = 80_000  # characters of the user's newest messages, which it keeps beside a summary
# Events that tell the screen how the work goes. The model gets their text, if at all, in an item.
_PROGRESS = (
    r"\w+_(begin|end|delta|started|completed?|aborted|updated?|applied|request|review_mode)"
    r"|token_count|agent_reasoning\w*|(\w+_)?(error|warning|notice)|background_event|turn_diff"
    r"|session_configured|guardian_assessment|view_image_tool_call"
)


def claims(records: list[Json]) -> bool:
    return any(
        record.get("type") in ("session_meta", "response_item") or record.get("record_type") == "state"
        for record in records
    )


def _conversation(records: list[Json]) -> list[Json]:
    """The records without the replies in which the model wrote a summary. These look like any other."""
    own: set[int] = set()
    reply: list[int] = []  # the latest message of the model, with the reasoning just before it
    said = ""
    for at, record in enumerate(records):
        kind, payload = record.get("type"), record.get("payload")
        if kind == "response_item":
            is_message = get(payload, "role") == "assistant"
            reply = (
                [*([] if said else reply), at] if is_message or get(payload, "type") == "reasoning" else []
            )
            said = str(get(payload, "content", 0, "text") or "").strip() if is_message else ""
        elif said and kind == "event_msg" and str(get(payload, "message")).strip() == said:
            reply.append(at)
        elif said and kind == "compacted" and str(get(payload, "message")).rstrip().endswith(said):
            own.update(reply)
    return [record for at, record in enumerate(records) if at not in own]


def request(records: list[Json]) -> Json:
    body: Json = {}
    for record in records:
        kind, payload = record.get("type"), record.get("payload")
        if kind == "session_meta" and (instructions := get(payload, "base_instructions", "text")):
            body["instructions"] = instructions
        elif kind == "turn_context" and get(payload, "model"):
            body["model"] = get(payload, "model")
    return body | {"input": paired([item for item in _items(_conversation(records)) if not _is_memory(item)])}


def _is_memory(item: Json) -> bool:
    """Whether our plugin added it after a compaction."""
    return item.get("role") == "developer" and bool(block_in(str(get(item, "content", 0, "text"))))


def spoken(records: list[Json]) -> Iterator[Spoken]:
    bare, begun = _is_bare(records), False
    for number, record in enumerate(_conversation(records)):
        kind, payload = record.get("type"), record.get("payload")
        if kind == "response_item" and isinstance(payload, dict):
            begun = True
            yield record, _speech(payload)
        elif bare and (kind or number):  # the first record is then a header with no type
            yield record, _speech(record)
        elif kind == "event_msg":
            # The events for messages repeat items, and so show when an item is missing.
            if get(payload, "item", "type") in ("UserMessage", "AgentMessage"):
                yield record, {"text": [get(one, "text") for one in items(get(payload, "item", "content"))]}
            elif get(payload, "type") in ("user_message", "agent_message") and get(payload, "message"):
                yield record, {"message": get(payload, "message")}
            elif not re.fullmatch(_PROGRESS, str(get(payload, "type"))):
                yield record, record
        elif not (bare or kind in _BOOKKEEPING or (kind == "compacted" and begun)):
            yield record, record


def _speech(item: Json) -> Json:
    """A call with no output is dropped with the reasoning before it, since no request can hold them."""
    kind = str(item.get("type"))
    is_left_out = kind.endswith("_call") or kind in ("reasoning", *_NOT_SENT) or _is_memory(item)
    return {} if is_left_out else _as_sent(item)


def _is_bare(records: list[Json]) -> bool:
    """The first versions wrote the items with no record around them."""
    return any("record_type" in record for record in records)


def _items(records: list[Json]) -> list[Json]:
    wrapped = [record.get("payload") for record in records if record.get("type") == "response_item"]
    found: list[Any] = records if _is_bare(records) else wrapped
    return [_as_sent(item) for item in found if get(item, "type") not in (None, *_NOT_SENT)]


def _as_sent(item: Json) -> Json:
    return {k: v for k, v in item.items() if v is not None and not k.startswith("internal_")}


def _is_reply(item: object) -> bool:
    return not str(get(item, "type")).endswith("_output") and get(item, "role") in (None, "assistant")


def _compactions(records: list[Json]) -> Iterator[LoggedCompaction]:
    """Older logs have only the summary, so the user's messages are added as Codex adds them on resuming."""
    live: list[Json] = []
    histories: dict[int, list[Json]] = {}
    readable, prompts = [], list[Json]()
    for record in _conversation(records):
        payload = record.get("payload")
        if record.get("type") != "compacted":
            live += (said := _items([record]))
            prompts += [item for item in said if item.get("role") == "user"]
            continue
        history, summary = items(get(payload, "replacement_history")), get(payload, "message")
        readable.append(
            bool(history or summary) and all(get(one, "type") not in _ENCRYPTED for one in history)
        )
        if not history and summary:
            sizes = accumulate(len(str(item.get("content"))) for item in reversed(prompts))
            prompts = prompts[len(prompts) - sum(size <= _KEPT_PROMPTS for size in sizes) :]
            content = [{"type": "input_text", "text": summary}]
            history = [*prompts, {"type": "message", "role": "user", "content": content}]
        histories[len(live)] = _items([{"type": "response_item", "payload": item} for item in history])
        live.append(record)
    found = compactions_in(live, histories.get, _is_reply, lambda some: {"input": paired(some)})
    return (replace(one, readable=is_read) for one, is_read in zip(found, readable, strict=True))


def _replies(records: list[Json]) -> list[tuple[Json, LoggedReply]]:
    """A count follows its reply's items, or in older logs stands just before them, and may be repeated."""
    found: list[tuple[Json, LoggedReply]] = []
    coming, model, total = LoggedReply(), "", None
    last: LoggedReply | None = None
    speaking = False  # the latest item was the model's
    for record in _conversation(records):
        kind, payload = record.get("type"), record.get("payload")
        item, info = str(get(payload, "type")), get(payload, "info")
        if kind == "turn_context":
            model = str(get(payload, "model") or model)
        elif kind == "compacted":
            coming, speaking = LoggedReply(compacted=True), False
        elif kind == "response_item" and item != "ghost_snapshot":
            by_model = _is_reply(payload)
            if by_model and not speaking:
                last, coming = coming, LoggedReply()
                last.model = model
                found.append((record, last))
            speaking = by_model
            if last and by_model:
                last.marks.append(mark(get(payload, "call_id") or get(payload, "content", 0, "text")))
        elif item == "token_count" and info and total != (get(info, "total_token_usage") or info):
            total, usage = get(info, "total_token_usage") or info, get(info, "last_token_usage")
            reply = last if last and not last.prompt and not coming.compacted else coming
            reply.prompt = positive(get(usage, "input_tokens"))
            reply.cached = stated(get(usage, "cached_input_tokens"))
            reply.output = positive(get(usage, "output_tokens"))
            reply.window = round(positive(get(info, "model_context_window")) / _USABLE)
    return found


def _header(record: Json) -> LogHeader:
    """A base's `thread_id` is the last id in its file's name. After a revert, that is not the thread's."""
    about = record.get("payload")
    base = get(about, "history_base", "thread_id")
    return LogHeader(
        id=str(get(about, "id")),
        by_subagent=bool(get(about, "source", "subagent")),
        base="rollout-*[-_]{}.jsonl".format(re.sub(r"[^\w-]", "_", str(base)[:100])) if base else "",
        base_bytes=positive(get(about, "history_base", "end_byte_offset")),
    )


LOG = LogReader(
    claims,
    request,
    spoken,
    replies=_replies,
    compactions=_compactions,
    folder=lambda record: record.get("cwd") or get(record, "payload", "cwd"),
    header=_header,
    other_files=(
        ([r"type=(thread|turn|item)\.\w+"], "the output of `codex exec --json`"),
        (["session_id", "ts", "text"], "Codex's history of prompts"),
    ),
)
