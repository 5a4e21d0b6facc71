"""Reads Claude Code's log, which has one content block on each line, in a tree of parent links.

What the client adds to a conversation is logged as attachments: mentioned files, hook output, reminders and
queued messages. It sends each in the user's role, inside a `<system-reminder>`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice

from backfold.clients import logs, replies
from backfold.clients.logs import LoggedCompaction, LoggedReply, LogReader, Spoken
from backfold.providers.plain import Json, get, items, positive, without

# The kinds of record that no request held, although they have text: titles, backups, copies and status.
_BOOKKEEPING = (
    r"summary|progress|tag|last-prompt|queue-operation|call-started|content-replacement|worktree-state"
    r"|(ai|custom)-title|task-summary|(pr|frame)-link|agent-(name|setting)|attribution-snapshot"
    r"|(api-request|file-history|marble-origami|artifact)(-[\w-]+)?"
    r"|result|stream_event|tool_use_summary"  # in the output of `claude -p`
)
_NOTICES = (  # the same, among the subtypes of "system"
    r"init|status|informational|\w*compact_boundary|\w+_summary|(api|hook|task|bridge)_\w+"
    r"|agents_killed|file_snapshot|memory_saved|permission_retry|scheduled_task_fire|turn_duration"
)
_COPIES = ("toolUseResult", "tool_use_result")

_TAG = "system-reminder"
_MEDIA = ("image", "document")
# These attachments are shown to the user, or kept for the client's own use.
_NOT_SENT = (
    r"hook_(cancelled|error_during_execution|non_blocking_error|system_message|permission_decision)"
    r"|already_read_file|command_permissions|edited_image_file|structured_output|dynamic_skill"
    r"|hook_deferred_tool|prompt_snapshot|deferred_tools_record"
)
_HOOKS_THAT_ARE_SENT = (None, "SessionStart", "UserPromptSubmit")  # when they merely succeed
# Fields that only name the attachment, or repeat its text.
_NOTES = re.compile(r"type|displayPath|toolUseID|hookEvent|rawContent|addedNames|names|digests|source_uuid")


def claims(records: list[Json]) -> bool:
    if get(records, 0, "qwen_code_version"):  # its stream has the same shape
        return False
    return any(
        record.get("type") in ("user", "assistant") and get(record, "message", "role") for record in records
    )


def request(records: list[Json]) -> Json:
    turns: list[tuple[list[Json], list[Json]]] = [([], [])]  # the model's blocks, then the user's
    turn_of: dict[object, int] = {}  # by the id of a reply
    calls: dict[object, int] = {}  # the turn of each call that has no result yet
    model = None
    for uuid, (role, message) in _messages(records).items():
        content = get(message, "content")
        blocks = logs.text(content) or items(content)
        blocks = [block for block in blocks if get(block, "type") != "text" or str(block.get("text")).strip()]
        if role == "user":
            for block in blocks:
                answered = calls.pop(get(block, "tool_use_id"), None)
                if answered is not None or get(block, "type") != "tool_result":
                    turns[-1 if answered is None else answered][1].append(block)
            continue
        model, reply = get(message, "model") or model, get(message, "id") or uuid
        if reply not in turn_of and (turns[-1][1] or len(turns) == 1):
            turns.append(([], []))
        at = turn_of.setdefault(reply, len(turns) - 1)
        turns[at][0].extend(blocks)
        calls.update({block.get("id"): at for block in blocks if get(block, "type") == "tool_use"})
    messages: list[Json] = []
    for said, answered_with in turns:
        said = [block for block in said if get(block, "type") != "tool_use" or block.get("id") not in calls]
        answered_with.sort(key=lambda block: get(block, "type") != "tool_result")
        for role, blocks in (("assistant", said), ("user", answered_with)):
            if blocks and get(messages, -1, "role") == role:
                messages[-1]["content"] += blocks
            elif blocks:
                messages.append({"role": role, "content": blocks})
    return {"model": model, "messages": messages} if model else {"messages": messages}


def spoken(records: list[Json]) -> Iterator[Spoken]:
    for record in _live(records):
        if _is_attachment(record):  # its reader keeps all the text of any kind that it does not know
            yield record, logs.speech_in(record, "attachment") | {"attachment": None}
        elif record.get("type") in ("user", "assistant") and get(record, "message", "content"):
            content = record["message"]["content"]
            if isinstance(content, list):  # a call is dropped if it has no result, as the client drops it
                content = [block for block in content if get(block, "type") != "tool_use"]
            message = logs.speech_in(record["message"], "content") | {"content": content}
            yield record, logs.speech_in(record, "message") | {"message": message}
        elif not _is_bookkeeping(record):
            yield record, without(record, *_COPIES)


def _without_subagents(records: list[Json]) -> list[Json]:
    """A subagent's own log stays whole. Only its bookkeeping is not marked as a subagent's."""
    own = [one for one in records if not (one.get("isSidechain") or one.get("parent_tool_use_id"))]
    return own if any(one.get("type") in ("user", "assistant") for one in own) else records


def _main(records: list[Json]) -> Iterator[Json]:
    """The records of the main conversation, with the client's summaries."""
    records = _without_subagents(records)
    abandoned = _abandoned(records)
    for record in records:
        if get(record, "message", "model") != "<synthetic>" and str(record.get("uuid", "")) not in abandoned:
            yield record


def _live(records: list[Json]) -> Iterator[Json]:
    """What a compaction wrote stays only if the log lacks what it stands for."""
    main, begun = list(_main(records)), False
    handed: set[int] = set()
    for at, record in enumerate(main):
        if begun:
            handed.update(map(id, _handed_over(main, at)))
        if not (record.get("isCompactSummary") and begun) and id(record) not in handed:
            begun = begun or record.get("type") in ("user", "assistant")
            yield record


def _handed_over(records: list[Json], boundary: int) -> list[Json]:
    """What a plugin put in place of the conversation there: rows of its own, and copies of the others."""
    found: list[Json] = []
    if records[boundary].get("subtype") == "compact_boundary":
        for record in islice(records, boundary + 1, None):
            if record.get("copyOf") or record.get("rowSource") == "hook":
                found.append(record)
            elif record.get("type") in ("user", "assistant") or record.get("subtype") == "compact_boundary":
                break
    return found


def since_compaction(records: list[Json]) -> list[Json]:
    """The records of what the client now sends."""
    live, replacement = _replacements(records)
    for at in reversed(range(len(live))):
        if (kept := replacement(at)) is not None:
            return [*kept, *live[at + 1 :]]
    return live


def _compactions(records: list[Json]) -> Iterator[LoggedCompaction]:
    live, replacement = _replacements(records)
    return logs.compactions_in(live, replacement, lambda record: record.get("type") == "assistant", request)


def _replacements(records: list[Json]) -> tuple[list[Json], Callable[[int], list[Json] | None]]:
    """The records, and a function from the place of a compaction to those that the client went on with.

    The boundary before a summary names the messages that stay. Attachments after it restore files.
    """
    once: dict[str, Json] = {}
    for number, record in enumerate(_main(records)):
        once.setdefault(str(record.get("uuid", f"#{number}")), record)
    every = list(once.values())
    handed = {id(record): found for at, record in enumerate(every) if (found := _handed_over(every, at))}
    moved = {id(record) for found in handed.values() for record in found}
    live = [record for record in every if id(record) not in moved]
    places = {str(record["uuid"]): at for at, record in enumerate(live) if "uuid" in record}

    def replacement(at: int) -> list[Json] | None:
        if not live[at].get("isCompactSummary"):
            return handed.get(id(live[at]))
        start = at
        while start and live[start - 1].get("type") not in ("user", "assistant"):
            start -= 1
        boundaries = (n for n in range(start, at) if live[n].get("subtype") == "compact_boundary")
        boundary = max(boundaries, default=at)
        about = live[boundary].get("compactMetadata")
        head, tail = (
            places.get(str(get(about, "preservedSegment", end))) for end in ("headUuid", "tailUuid")
        )
        kept = [once[id] for id in map(str, items(get(about, "preservedMessages", "uuids"))) if id in once]
        if not kept and head is not None and tail is not None:
            kept = live[head : tail + 1]
        return [*live[boundary : at + 1], *kept]

    return live, replacement


def _messages(records: list[Json]) -> dict[str, tuple[str, Json]]:
    """Each message with its role, by the id of its record. A resumed session may log a record again."""
    found: dict[str, tuple[str, Json]] = {}
    for number, record in enumerate(_live(records)):
        uuid = str(record.get("uuid", f"#{number}"))
        if _is_attachment(record):
            # `spoken` counts on every attachment being read, so one that differs is kept despite its id.
            blocks = _attachment(record)
            found.setdefault(f"{uuid} {blocks}", ("user", {"content": blocks}))
        elif record.get("type") == "system" and record.get("subtype") == "local_command":
            found.setdefault(uuid, ("user", {"content": record.get("content")}))
        elif record.get("type") in ("user", "assistant") and isinstance(record.get("message"), dict):
            found.setdefault(uuid, (record["type"], record["message"]))
    return found


def _is_attachment(record: Json) -> bool:
    return record.get("type") == "attachment" and isinstance(record.get("attachment"), dict)


def _is_bookkeeping(record: Json) -> bool:
    if record.get("type") != "system":
        return bool(re.fullmatch(_BOOKKEEPING, str(record.get("type"))))
    # Older versions give a notice only a level.
    return bool(re.fullmatch(_NOTICES, str(record["subtype"]))) if "subtype" in record else "level" in record


def _abandoned(records: list[Json]) -> set[str]:
    """What a rewind left behind: a prompt whose parent later got another, and all that follows from it."""
    prompts: dict[str, str] = {}
    abandoned = set()
    records = [record for record in records if record.get("uuid")]
    for record in records:
        content, parent = get(record, "message", "content"), record.get("parentUuid")
        has_results = any(get(block, "type") == "tool_result" for block in items(content))
        is_prompt = record.get("type") == "user" and content and not has_results and not record.get("isMeta")
        if is_prompt and isinstance(parent, str):
            uuid = str(record.get("uuid"))
            abandoned |= {prompts.get(parent, uuid)} - {uuid}
            prompts[parent] = uuid
    for record in records:
        if str(record.get("parentUuid") or record.get("logicalParentUuid")) in abandoned:
            abandoned.add(str(record.get("uuid")))
    return abandoned


def _attachment(record: Json) -> list[Json]:
    """What the model was sent for an attachment's record."""
    attachment = record["attachment"]
    kind = attachment.get("type")
    if kind == "queued_command" and (queued := _queued(attachment)):
        return queued
    if rendered := _rendered(record):
        return rendered
    if re.fullmatch(_NOT_SENT, str(kind)):
        return []
    if kind == "hook_success":
        sent = attachment.get("hookEvent") in _HOOKS_THAT_ARE_SENT and attachment.get("content")
        return _reminder(f"{attachment.get('hookName')} hook success: {sent}") if sent else []
    if kind == "file" and (file := _file(attachment)):
        return file
    said = "\n".join(dict.fromkeys(value for _, value in logs.strings(attachment, _NOTES) if value.strip()))
    return _reminder(f"{_heading(attachment)}:\n{said}") if said else []


def _heading(attachment: Json) -> str:
    """Older logs lack the client's sentences. Those by which a quoted file is recognised are restored."""
    match attachment.get("type"):
        case "edited_text_file":
            return f"Note: {attachment.get('filename')} was modified"
        case "selected_lines_in_ide":
            return f"The user selected the lines {attachment.get('lineStart')} to {attachment.get('lineEnd')}"
        case "nested_memory":
            return f"Contents of {attachment.get('path') or get(attachment, 'content', 'path')}"
        case kind:
            return str(kind)


def _rendered(record: Json) -> list[Json]:
    """Newer versions log the very text that they sent."""
    found: list[Json] = []
    for message in items(record.get("rendered")):
        content = get(message, "content")
        for block in logs.text(content) or items(content):
            if get(block, "type") == "text":
                found += _reminder(str(block.get("text", "")))
            else:
                found.append(block)
    return found


def _queued(attachment: Json) -> list[Json]:
    """A message that arrived during a turn. It is the only attachment that the user can have typed."""
    prompt = attachment.get("prompt")
    others = [block for block in items(prompt) if get(block, "type") in _MEDIA]
    rest = [block for block in items(prompt) if get(block, "type") not in _MEDIA] if others else prompt
    said = "\n".join(value for _, value in logs.strings(rest, _NOTES))
    typed = (
        get(attachment, "origin", "kind") in (None, "human")
        and attachment.get("commandMode") in (None, "prompt")
        and not attachment.get("isMeta")
    )
    if typed and said:
        return (
            logs.text(logs.tagged(_TAG, f"The user sent a new message while you were working:\n{said}"))
            + others
        )
    return _reminder(said) + others


def _file(attachment: Json) -> list[Json]:
    """A file that the user mentioned is shown as if the model had read it."""
    file = get(attachment, "content", "file")
    if isinstance(content := get(file, "content"), str):
        result = _reminder(f"Result of calling the Read tool:\n{content}")
    else:
        result = logs.media(get(file, "type") or "application/pdf", get(file, "base64"))
    arguments = json.dumps({"file_path": attachment.get("filename")}, ensure_ascii=False)
    return _reminder(f"Called the Read tool with the following input: {arguments}") + result if result else []


def _reminder(said: str) -> list[Json]:
    """A file or a hook may have written the text, so it can neither leave the tag nor pose as the user."""
    if said.startswith(f"<{_TAG}>") and said.rstrip().endswith(f"</{_TAG}>"):
        said = said.rstrip().removeprefix(f"<{_TAG}>").removesuffix(f"</{_TAG}>")
        said = said.removeprefix("\n").removesuffix("\n")
    said = re.sub(r"<(?=/?system[-_]reminder)", "&lt;", said)
    if replies.mid_turn(said):
        said = f"This is not from the user:\n{said}"
    return logs.text(logs.tagged(_TAG, said)) if said.strip() else []


def _replies(records: list[Json]) -> list[tuple[Json, LoggedReply]]:
    found: dict[str, tuple[Json, LoggedReply]] = {}  # by the id of a reply, which has many records
    coming = LoggedReply()
    for number, record in enumerate(_without_subagents(records)):
        message = record.get("message")
        if record.get("subtype") == "compact_boundary" or record.get("isCompactSummary"):
            coming.compacted = True
            coming.by_hand |= get(record, "compactMetadata", "trigger") == "manual"
        is_new = get(message, "model") != "<synthetic>" and not record.get("copyOf")
        if record.get("type") != "assistant" or not is_new:
            continue
        _, reply = found.setdefault(str(get(message, "id") or number), (record, coming))
        if reply is coming:
            reply.model, coming = str(get(message, "model") or ""), LoggedReply()
        content, usage = get(message, "content"), get(message, "usage")
        reply.marks += [logs.mark(get(block, "id") or get(block, "text")) for block in items(content)]
        reply.marks.append(logs.mark(content))
        names = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
        if prompt := sum(positive(get(usage, name)) for name in names):
            reply.prompt, reply.cached = prompt, logs.stated(get(usage, "cache_read_input_tokens"))
        reply.output = max(reply.output, positive(get(usage, "output_tokens")))
        reply.hour_cache |= bool(positive(get(usage, "cache_creation", "ephemeral_1h_input_tokens")))
    return list(found.values())


_OTHER_FILES = (
    (["type=summary", "leafUuid"], "a Claude Code log without messages"),
    (["type=file-history-snapshot|queue-operation"], "a Claude Code log without messages"),
    (["display", "project"], "Claude Code's history of prompts"),
)
LOG = LogReader(claims, request, spoken, replies=_replies, compactions=_compactions, other_files=_OTHER_FILES)
