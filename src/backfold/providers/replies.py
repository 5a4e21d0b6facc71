"""What comes back from a model, in any API: its answer, why it stopped, what it used, or an error.

Each provider reads its own responses into these types. The words for stops and errors are shared, since
gateways pass one API's words on in another's format.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from backfold.providers.plain import Json, as_object, dumps, get, positive
from backfold.text import regex

Stop = Literal["done", "cut_off", "refused"]
TRANSFORMATIONS = "input_transformations"  # where a response lists what the server took out of the prompt

_REFUSED = regex(
    r"\b(?:content_filter|refusal|sensitive"  # OpenAI, Anthropic and Z.ai
    r"|(?:image_)?(?:safety|recitation|prohibited_content)|blocklist|spii|model_armor|escalation"  # Gemini
    r"|content_filtered|guardrail_intervened)\b",  # Bedrock
    re.IGNORECASE,
)
_CUT_OFF = regex(
    r"\b(?:(?:model_)?length|(?:network_)?error|incomplete|max_output_tokens"  # OpenAI and its likes
    r"|insufficient_system_resource|abort|repetition"  # DeepSeek and vLLM
    r"|max_tokens|model_context_window_exceeded|server_timeout|pause_turn"  # Anthropic
    r"|continuation|language|other|malformed_\w+|\w+_tool_calls?|missing_thought_signature)\b",  # Gemini
    re.IGNORECASE,
)


class Answer(Struct, frozen=True):
    """The text of a response, which is all that a summary needs."""

    text: str
    stop: Stop
    calls: bool = False  # the model called a tool


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Json
    raw: Json


@dataclass(frozen=True, slots=True)
class Reply:
    """A response as an agent needs it, to run its calls and go on."""

    text: str
    stop: Stop | Literal["empty"]
    messages: list[Json]  # for the transcript, with their signatures; there are none unless it is done
    calls: list[ToolCall]
    response: Json


class Usage(Struct, frozen=True):
    """The tokens that a provider says a call used."""

    prompt: int = 0  # all of it, cached or not; 0 if that is not known
    cached: int | None = None  # None if the provider does not say
    output: int = 0  # with reasoning
    written: int = 0  # to the cache
    dropped: int = 0  # the pieces of reasoning that it left out, because what came before them had changed


class UsageFields(Struct, frozen=True):
    """Where an API states usage. A name with a dot in it is a path, as in "details.cached_tokens"."""

    prompt: tuple[str, ...]  # These add up to the prompt's size.
    output: tuple[str, ...]
    reasoning: tuple[str, ...] = ()  # output that the API counts apart
    cached: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    places: tuple[str, ...] = ("usage",)  # the field of a response that holds all of the above
    wrapper: str = ""  # the field of a stream's event that holds those places, or a list of such holders

    def prompt_in(self, usage: Json) -> int:
        return sum(positive(usage.get(name)) for name in self.prompt if name in usage)


class Stream:
    """Builds the response that the same request would have had without streaming.

    This base class serves an API whose last event is that whole response. Others have a subclass.
    """

    def __init__(self) -> None:
        self.ended = False  # whether the event that ends a reply has come
        self._last: Json = {}

    def feed(self, event: Json) -> str:
        """Takes one event, and returns the text in it that the user should see."""
        self._last = event
        return ""

    def response(self) -> Json:
        return self._last


def text_in(blocks: Iterable[Any]) -> str:
    return "".join(get(block, "text") or "" for block in blocks)


def stop_of(*reasons: object) -> Stop:
    """What the reasons given for one answer add up to. A refusal wins, and an unknown reason means done."""
    words = " ".join(map(str, reasons))
    if _REFUSED.search(words):
        return "refused"
    return "cut_off" if _CUT_OFF.search(words) else "done"


def is_error(event: Json) -> bool:
    """Whether a body or an event that came with status 200 reports an error."""
    return event.get("type") in ("error", "response.failed") or bool(event.get("error"))


def error_in(body: Json) -> Any:
    """The error itself, out of an error body or a stream's error event."""
    return get(body, "response", "error") or body.get("error") or body


def complaint(body: Json) -> str:
    """The words of the error in an error body or a stream's error event."""
    error = error_in(body)
    return dumps(get(error, "message") or error or "")


def sendable(arguments: Any) -> str:
    """A call's arguments as valid JSON. Local servers parse old calls, so bad JSON fails every later turn."""
    text = dumps(arguments)
    return text if as_object(text) else "{}"
