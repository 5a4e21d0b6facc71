"""Google ADK's contents, which have Gemini's shape whichever model reads them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from google.genai import types

from backfold.integrations import _translator as build
from backfold.integrations._translator import BlockTranslator, Json
from backfold.providers.plain import dumps

# ADK retells another agent's turns in the user's role, with one part for each thing that it did.
_RETOLD = "For context:"
_RETOLD_CALL = re.compile(r"\[[^\]\n]+\] called tool `([^`\n]*)` with parameters:\s*")
_RETOLD_RESULT = re.compile(r"\[[^\]\n]+\] `([^`\n]*)` tool returned result:\s*")
_RETOLD_PART = re.compile(r"\[[^\]\n]+\] (?:said:|thought:|called tool `|`[^`\n]*` tool returned)")


class Contents(BlockTranslator):
    def __init__(self, notes: Sequence[types.Content]) -> None:
        """`notes` are the contents that ADK adds to one request only, such as instructions and memories."""
        self._notes = notes

    def read(self, source: types.Content) -> tuple[str, list[Json]]:
        parts = source.parts or []
        if _is_retold(parts):
            blocks = [_retold(part) for part in parts[1:]]
            answers = any(block["type"] == "tool_result" for block in blocks)
            return "user" if answers else "assistant", blocks
        blocks = [_block(part) for part in parts]
        if any(source is note for note in self._notes):
            return "system", blocks
        return "assistant" if source.role == "model" else "user", blocks

    def edited(self, source: types.Content, before: list[Json], after: list[Json]) -> types.Content:
        parts = source.parts or []
        preamble, parts = (parts[:1], parts[1:]) if _is_retold(parts) else ([], parts)
        rebuilt = []
        for slot, piece in enumerate(build.merged(parts, before, after)):
            if isinstance(piece, dict):  # a result, which an edit leaves in its place
                piece = _with_result(parts[slot], piece["content"])
            rebuilt.append(types.Part(text=piece) if isinstance(piece, str) else piece)
        return source.model_copy(update={"parts": [*preamble, *rebuilt]})

    def user_message(self, text: str) -> types.Content:
        return types.Content(role="user", parts=[types.Part(text=text)])


def _is_retold(parts: Sequence[types.Part]) -> bool:
    opens = len(parts) > 1 and (parts[0].text or "").startswith(_RETOLD)
    return opens and any(_RETOLD_PART.match(part.text or "") for part in parts[1:])


def _retold(part: types.Part) -> Json:
    """Read as the model's own round, it can be folded and cleared, and is never quoted as the user."""
    text = part.text or ""
    if call := _RETOLD_CALL.match(text):
        return build.call(call[1], call[1], text[call.end() :])
    if result := _RETOLD_RESULT.match(text):
        return build.result(result[1], [build.text(text[result.end() :])])
    return _block(part)


def _block(part: types.Part) -> Json:
    if part.thought:
        return build.thinking(part.text or "")
    if part.text is not None:
        return build.text(part.text)
    if call := part.function_call:  # Gemini pairs calls and results by name where they have no id
        return build.call(call.id or call.name, call.name, call.args or {})
    if result := part.function_response:
        values = list((result.response or {}).values())
        text = values[0] if len(values) == 1 and isinstance(values[0], str) else dumps(result.response)
        blocks = [build.text(text), *filter(None, map(_media, result.parts or ()))]
        return build.result(
            result.id or result.name, blocks, failed=bool((result.response or {}).get("error"))
        )
    return _media(part) or {"type": "other"} | part.model_dump(
        exclude={"thought_signature"}, exclude_none=True
    )


def _media(part: types.Part | types.FunctionResponsePart) -> Json | None:
    if blob := part.inline_data:
        return build.media(blob.mime_type or "image", blob.data or b"")
    if file := part.file_data:
        return build.media(file.mime_type or "image", url=file.file_uri or "")
    return None


def _with_result(part: types.Part, text: str) -> types.Part:
    if header := _RETOLD_RESULT.match(part.text or ""):
        return types.Part(text=header[0] + text)
    assert part.function_response
    field = "error" if (part.function_response.response or {}).get("error") else "result"
    result = part.function_response.model_copy(update={"response": {field: text}, "parts": None})
    return part.model_copy(update={"function_response": result})
