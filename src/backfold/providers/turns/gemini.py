"""Turns in Gemini generateContent."""

from __future__ import annotations

from collections.abc import Sequence

from backfold.providers import GEMINI
from backfold.providers.base import own
from backfold.providers.plain import Json, get, items
from backfold.providers.turns.base import Stream, ToolCall, Turns


class GeminiStream(Stream):
    def __init__(self) -> None:
        self._parts: list[Json] = []
        self._finish: str | None = None
        self._rest: dict[str, Json] = {"usageMetadata": {}, "promptFeedback": {}}

    def feed(self, event: Json) -> str:
        for name, known in self._rest.items():  # later chunks may omit fields
            known.update(own(event.get(name)))
        self._finish = get(event, "candidates", 0, "finishReason") or self._finish
        self.ended = bool(self._finish or self._rest["promptFeedback"].get("blockReason"))
        parts = [own(part) for part in items(get(event, "candidates", 0, "content", "parts"))]
        for part in parts:
            last = self._parts[-1] if self._parts else {}
            if _plain(part) and _plain(last) and part.get("thought") == last.get("thought"):
                self._parts[-1] = last | {"text": last["text"] + part["text"]}
            else:
                self._parts.append(part)
        return "".join(part.get("text", "") for part in parts if not part.get("thought"))

    def response(self) -> Json:
        candidate = {"content": {"parts": self._parts}, "finishReason": self._finish}
        return {"candidates": [candidate], **self._rest}


class GeminiTurns(Turns):
    form = GEMINI
    stream = GeminiStream
    reply_field = "candidates"

    def request(self, system: str, tools: list[Json], messages: list[Json], window: int) -> Json:
        declarations = [declaration for tool in tools for declaration in tool["functionDeclarations"]]
        return {
            "model": self.model,
            "systemInstruction": {"parts": [{"text": system}]},
            "contents": list(messages),
            "tools": [{"functionDeclarations": declarations}],
        }

    def http_request(self, request: Json) -> tuple[str, Json]:
        path = f"/v1beta/models/{self.model.removeprefix('models/')}:streamGenerateContent?alt=sse"
        return path, {name: value for name, value in request.items() if name != "model"}

    def model_message(self, text: str) -> Json:
        return {"role": "model", "parts": [{"text": text}]}

    def results(self, calls: Sequence[ToolCall], outputs: Sequence[str]) -> list[Json]:
        return [{"role": "user", "parts": super().results(calls, outputs)}]

    def said(self, response: Json) -> tuple[list[Json], list[Json]]:
        given = map(own, items(get(response, "candidates", 0, "content", "parts")))
        parts = [part for part in given if not _plain(part) or part["text"]]  # an empty part is rejected
        return [{"role": "model", "parts": parts}], [part for part in parts if "functionCall" in part]


def _plain(part: Json) -> bool:
    """Text with no signature. A signed part is never merged or dropped."""
    return part.keys() - {"thought"} == {"text"}
