"""Claude Code writes one content block to a line, in a tree of parent links."""

from __future__ import annotations

import re
from collections.abc import Iterator

from backfold.clients.logs import claude_attachments
from backfold.clients.logs.unread import Spoken, speech_in, without
from backfold.providers.plain import Json, get, items

CLIENT = "Claude Code"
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


def claims(records: list[Json]) -> bool:
    if get(records, 0, "qwen_code_version"):  # its stream has the same shape
        return False
    return any(
        record.get("type") in ("user", "assistant") and get(record, "message", "role") for record in records
    )


def request(records: list[Json]) -> Json:
    turns: list[tuple[list[Json], list[Json]]] = [([], [])]  # the model's blocks, then the user's
    replies: dict[object, int] = {}
    calls: dict[object, int] = {}
    model = None
    for uuid, (role, message) in _messages(records).items():
        content = get(message, "content")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else items(content)
        blocks = [block for block in blocks if get(block, "type") != "text" or str(block.get("text")).strip()]
        if role == "user":
            for block in blocks:
                answered = calls.pop(get(block, "tool_use_id"), None)
                if answered is not None or get(block, "type") != "tool_result":
                    turns[-1 if answered is None else answered][1].append(block)
            continue
        model, reply = get(message, "model") or model, get(message, "id") or uuid
        if reply not in replies and (turns[-1][1] or len(turns) == 1):
            turns.append(([], []))
        at = replies.setdefault(reply, len(turns) - 1)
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
            yield record, speech_in(record, "attachment") | {"attachment": None}
        elif record.get("type") in ("user", "assistant") and get(record, "message", "content"):
            content = record["message"]["content"]
            if isinstance(content, list):  # a call is dropped if it has no result, as the client drops it
                content = [block for block in content if get(block, "type") != "tool_use"]
            message = speech_in(record["message"], "content") | {"content": content}
            yield record, speech_in(record, "message") | {"message": message}
        elif not _is_bookkeeping(record):
            yield record, without(record, *_COPIES)


def _live(records: list[Json]) -> Iterator[Json]:
    """The records of the main conversation."""
    records = [r for r in records if not (r.get("isSidechain") or r.get("parent_tool_use_id"))] or records
    abandoned, begun = _abandoned(records), False
    for record in records:
        # A summary stays only if the log lacks what it stands for.
        own = (record.get("isCompactSummary") and begun) or get(record, "message", "model") == "<synthetic>"
        if not own and str(record.get("uuid", "")) not in abandoned:
            begun = begun or record.get("type") in ("user", "assistant")
            yield record


def _messages(records: list[Json]) -> dict[str, tuple[str, Json]]:
    """Each message with its role, by the id of its record. A resumed session may log a record again."""
    found: dict[str, tuple[str, Json]] = {}
    for number, record in enumerate(_live(records)):
        uuid = str(record.get("uuid", f"#{number}"))
        if _is_attachment(record):
            # `spoken` counts on every attachment being read, so one that differs is kept despite its id.
            blocks = claude_attachments.blocks(record)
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
        results = any(get(block, "type") == "tool_result" for block in items(content))
        if (
            record.get("type") == "user"
            and isinstance(parent, str)
            and content
            and not results
            and not record.get("isMeta")
        ):
            uuid = str(record.get("uuid"))
            abandoned |= {prompts.get(parent, uuid)} - {uuid}
            prompts[parent] = uuid
    for record in records:
        if str(record.get("parentUuid") or record.get("logicalParentUuid")) in abandoned:
            abandoned.add(str(record.get("uuid")))
    return abandoned
