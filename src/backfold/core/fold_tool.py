"""The tool with which an agent asks for a fold. Its call in the transcript is the whole signal."""

from __future__ import annotations

from backfold.clients.calls import FOLD_TOOL
from backfold.clients.effects import fold_focus
from backfold.core.rewrite import Layout
from backfold.memory.section import line
from backfold.providers.base import Provider
from backfold.providers.plain import Json
from backfold.transcript.transcript import within

DESCRIPTION = (
    "Have the older part of this conversation summarized, to free context. Call it when you have finished a "
    "piece of work whose details you no longer need, and not in the middle of one. It returns at once."
)
FOCUS_DESCRIPTION = "What the summary should keep for the work that comes next."
RESULT = (
    "Noted. If it frees enough, the older messages will be summarized in the background. Go on with"
    " your work."
)


def tool(form: Provider) -> Json:
    focus = {"type": "string", "description": FOCUS_DESCRIPTION}
    return form.tool(
        FOLD_TOOL, DESCRIPTION, {"type": "object", "properties": {"focus": focus}, "required": ["focus"]}
    )


def asked(layout: Layout, start: int) -> str | None:
    """The focus of the latest call from message `start` on that was not refused, if there is one."""
    transcript = layout.transcript
    parts = (part for entry in transcript.entries[start:] for part in entry.message.parts)
    if not any(part.kind == "call" and (FOLD_TOOL in part.name or FOLD_TOOL in part.text) for part in parts):
        return None
    first = (0, *within(transcript.starts, 0, start + 1))[-1]
    for piece in reversed(layout.voices.read(first, len(transcript))):
        new = piece.voice == "tool" and piece.caller and piece.caller.place[0] >= start
        if new and (focus := fold_focus(piece.call)) is not None and not piece.failed:
            return line(focus)
    return None
