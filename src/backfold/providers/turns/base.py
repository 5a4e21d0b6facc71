"""What an agent needs of a wire format."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from backfold.providers.base import Format
from backfold.providers.plain import Json, dumps, get


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Json
    raw: Json


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    stop: str  # "done", "cut_off", "refused" or "empty"
    messages: list[Json]  # for the transcript, signatures and all; none unless it is done
    calls: list[ToolCall]
    response: Json


class Stream(ABC):
    """Builds the response that the same request would have had without streaming."""

    ended = False  # whether the event that ends a reply has come

    @abstractmethod
    def feed(self, event: Json) -> str:
        """Take one event, and give the text in it that the user should see."""

    @abstractmethod
    def response(self) -> Json: ...


class Turns(ABC):
    form: ClassVar[Format]
    stream: ClassVar[type[Stream]]
    reply_field: ClassVar[str]  # of a response

    def __init__(self, model: str) -> None:
        self.model = model

    def output_limit(self, window: int) -> int:
        """What each request sets aside for the answer. Most APIs need no limit, so none is set."""
        return 0

    @abstractmethod
    def request(self, system: str, tools: list[Json], messages: list[Json], window: int) -> Json:
        """The request as a session reads it."""

    @abstractmethod
    def http_request(self, request: Json) -> tuple[str, Json]:
        """The path and the body that stream the answer to a view."""

    def model_message(self, text: str) -> Json:
        return {"role": "assistant", "content": text}

    def results(self, calls: Sequence[ToolCall], outputs: Sequence[str]) -> list[Json]:
        return [self.form.tool_result(call.raw, text) for call, text in zip(calls, outputs, strict=True)]

    @abstractmethod
    def said(self, response: Json) -> tuple[list[Json], list[Json]]:
        """A response's messages, fit to be sent back, and the tool calls among them."""

    def reply(self, response: Json) -> Reply:
        answer = self.form.answer(response)
        if answer.stop != "done":  # its calls and signatures may be unfinished
            return Reply(answer.text, answer.stop, [], [], response)
        messages, found = self.said(response)
        if not found and not answer.text.strip():
            return Reply("", "empty", [], [], response)
        parts = [(self.form.read_call(raw), raw) for raw in found]
        calls = [ToolCall(part.name, as_object(part.text), raw) for part, raw in parts]
        return Reply(answer.text, "done", messages, calls, response)


def as_object(text: Any) -> Json:
    """A JSON object, or an empty one for anything else."""
    try:
        found = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def sendable(arguments: Any) -> str:
    """Local servers parse the arguments of old calls, so broken JSON would fail every later request."""
    text = dumps(arguments)
    return text if as_object(text) else "{}"


def complaint(error: Json) -> str:
    """The words in an error body or a stream's error event."""
    inner = get(error, "response", "error") or error.get("error") or error
    return dumps(get(inner, "message") or inner or "")
