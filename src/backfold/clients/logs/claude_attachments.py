"""What Claude Code adds to a conversation: mentioned files, hook output, reminders and queued messages.

It logs each as an attachment, and sends it in the user's role inside a `<system-reminder>`.
"""

from __future__ import annotations

import json
import re

from backfold.clients import replies
from backfold.clients.logs.conversation import media, tagged, text
from backfold.clients.logs.unread import strings
from backfold.providers.plain import Json, get, items

_TAG = "system-reminder"
_MEDIA = ("image", "document")
# These are shown to the user, or kept for the client's own use.
_NOT_SENT = (
    r"hook_(cancelled|error_during_execution|non_blocking_error|system_message|permission_decision)"
    r"|already_read_file|command_permissions|edited_image_file|structured_output|dynamic_skill"
    r"|hook_deferred_tool|prompt_snapshot|deferred_tools_record"
)
_HOOKS_THAT_ARE_SENT = (None, "SessionStart", "UserPromptSubmit")  # when they merely succeed
# Fields that only name the attachment, or repeat its text.
_NOTES = re.compile(r"type|displayPath|toolUseID|hookEvent|rawContent|addedNames|names|digests|source_uuid")


def blocks(record: Json) -> list[Json]:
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
    said = "\n".join(dict.fromkeys(value for _, value in strings(attachment, _NOTES) if value.strip()))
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
        for block in text(content) or items(content):
            found += _reminder(str(block.get("text", ""))) if get(block, "type") == "text" else [block]
    return found


def _queued(attachment: Json) -> list[Json]:
    """A message that arrived during a turn. It is the only attachment that the user can have typed."""
    prompt = attachment.get("prompt")
    others = [block for block in items(prompt) if get(block, "type") in _MEDIA]
    rest = [block for block in items(prompt) if get(block, "type") not in _MEDIA] if others else prompt
    said = "\n".join(value for _, value in strings(rest, _NOTES))
    typed = (
        get(attachment, "origin", "kind") in (None, "human")
        and attachment.get("commandMode") in (None, "prompt")
        and not attachment.get("isMeta")
    )
    if typed and said:
        return text(tagged(_TAG, f"The user sent a new message while you were working:\n{said}")) + others
    return _reminder(said) + others


def _file(attachment: Json) -> list[Json]:
    """A file that the user mentioned is shown as if the model had read it."""
    file = get(attachment, "content", "file")
    if isinstance(content := get(file, "content"), str):
        result = _reminder(f"Result of calling the Read tool:\n{content}")
    else:
        result = media(get(file, "type") or "application/pdf", get(file, "base64"))
    arguments = json.dumps({"file_path": attachment.get("filename")}, ensure_ascii=False)
    return result and _reminder(f"Called the Read tool with the following input: {arguments}") + result


def _reminder(said: str) -> list[Json]:
    """A file or a hook may have written the text, so it can neither leave the tag nor pose as the user."""
    if said.startswith(f"<{_TAG}>") and said.rstrip().endswith(f"</{_TAG}>"):
        said = said.rstrip().removeprefix(f"<{_TAG}>").removesuffix(f"</{_TAG}>")
        said = said.removeprefix("\n").removesuffix("\n")
    said = re.sub(r"<(?=/?system[-_]reminder)", "&lt;", said)
    if replies.mid_turn(said):
        said = f"This is not from the user:\n{said}"
    return text(tagged(_TAG, said)) if said.strip() else []
