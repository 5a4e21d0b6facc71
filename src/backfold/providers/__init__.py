"""The table of providers, and the questions that take all of them: whose request, route or usage is this?

To add an API, write a subclass of `base.Provider` in a module of its own, and give it a row in `PROVIDERS`.
Shared code reads the table each time that it needs it. Only this file knows which APIs resemble one another.

`endpoint`, `client`, `asking` and `price_list` do I/O. The core may import all the other modules.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

from backfold.errors import ForeignFormatError, InvalidRequestError, SettingError
from backfold.providers.anthropic import AnthropicProvider
from backfold.providers.base import Provider, Route
from backfold.providers.converse import ConverseProvider
from backfold.providers.gemini import GeminiProvider
from backfold.providers.ollama import OllamaProvider
from backfold.providers.openai import OpenAIProvider
from backfold.providers.plain import Json, fields, get, items, own, positive
from backfold.providers.replies import TRANSFORMATIONS, Usage
from backfold.providers.responses import ResponsesProvider

# Other rooms that need one API by name import these. A new API needs no such name.
OPENAI, RESPONSES, ANTHROPIC = OpenAIProvider(), ResponsesProvider(), AnthropicProvider()
GEMINI, CONVERSE, OLLAMA = GeminiProvider(), ConverseProvider(), OllamaProvider()

PROVIDERS: Mapping[str, Provider] = MappingProxyType(
    {
        "openai": OPENAI,
        "responses": RESPONSES,
        "anthropic": ANTHROPIC,
        "gemini": GEMINI,
        "converse": CONVERSE,
        "ollama": OLLAMA,
    }
)
# Type checkers cannot read the table, so its names are spelled out for them.
FormatName = Literal["openai", "responses", "anthropic", "gemini", "converse", "ollama"]
# These APIs resemble one another, so detection asks them in this order, after any other row.
_ASKED_LAST = (CONVERSE, OLLAMA, GEMINI, OPENAI, RESPONSES, ANTHROPIC)
# Each of these is much like another API, and any one message can rule it out.
_LOOKALIKES = (CONVERSE, OLLAMA)
DEFAULT = OPENAI  # for a request that shows no format

# These routes carry a conversation in an API that backfold does not read.
_UNREAD_ROUTES = (
    (r"/interactions$", "Interactions"),
    (r"/v[12]/chat$", "Cohere Chat"),
    (r"/threads(/[^/]+)?/runs$", "Assistants"),
    (r"(?<!/count-tokens):(rawPredict|streamRawPredict)$", "rawPredict"),
    (r"^(?!.*/threads/).*/messages$", "Messages (with no /v1 in its path)"),
)
_INTERACTIONS_FIELDS = ("previous_interaction_id", "system_instruction", "generation_config", "agent_config")
_INTERACTIONS_STEPS = ("user_input", "model_output", "function_result")
_MOST_MESSAGES = 500_000


def named(name: object) -> Provider:
    if not isinstance(name, str) or name not in PROVIDERS:
        raise SettingError(f"unknown format {name!r}: use one of {', '.join(PROVIDERS)}")
    return PROVIDERS[name]


# A request's messages


def unpack(request: Any, form: Provider | None = None) -> tuple[Json | None, list[Any]]:
    """A request's body, which a bare list lacks, and its messages."""
    if isinstance(request, list | tuple):
        return None, _listed(request)
    body = fields(request)
    if body is None:
        raise InvalidRequestError(f"expected a request body or a list of messages, found {_kind(request)}")
    possible = [form] if form else PROVIDERS.values()
    field = _list_field(body, possible)
    if field is None:
        if held_by_server(body, form):
            return body, []
        wanted = dict.fromkeys(repr(one.list_field) for one in possible)
        raise InvalidRequestError(f"the request has no {' or '.join(wanted)} field")
    messages = body[field]
    if isinstance(messages, list | tuple):
        return body, _listed(messages)
    if any(one.list_field == field and one.is_lone_message(messages) for one in possible):
        return body, [messages]
    raise InvalidRequestError(f"{field}: expected a list, found {_kind(messages)}")


def held_by_server(request: Any, form: Provider | None) -> bool:
    """Whether the request carries only the newest messages of its conversation."""
    body = None if isinstance(request, list) else fields(request)
    if body is None:
        return False
    forms = [form] if form else _candidates(body)
    return any(one.is_held(body) for one in forms if not body.keys().isdisjoint(one.history_fields))


def copied(body: Json | None, messages: list[Any]) -> Any:
    """An unpacked request in containers of its own, so that it does not grow with the caller's list."""
    if body is None:
        return messages
    return {name: list(value) if type(value) is list else value for name, value in body.items()}


def _list_field(body: Json, possible: Iterable[Provider]) -> str | None:
    return next((one.list_field for one in possible if one.list_field in body), None)


def _listed(messages: Sequence[Any]) -> list[Any]:
    if len(messages) > _MOST_MESSAGES:
        raise InvalidRequestError(
            f"the request has {len(messages):,} messages; the limit is {_MOST_MESSAGES:,}"
        )
    return list(messages)


def _kind(value: Any) -> str:
    return "nothing" if value is None else type(value).__name__


# Detection


def evident(body: Json | None, messages: Iterable[Any]) -> Provider | None:
    """The format, if the body or one of these messages rules the others out."""
    found = [fields(message) or {} for message in messages]
    if name := _foreign_format(body, found):
        raise ForeignFormatError(f"the request is in the format of {name}", ", ".join(PROVIDERS))
    candidates = _candidates(body)
    if len(candidates) == 1:
        return candidates[0]
    for form in candidates:
        if form.is_shown_by(body or {}, found):
            return form
    if get(body, "system") or get(body, "thread") or get(body, "tools", 0, "input_schema"):
        return ANTHROPIC
    return OPENAI if get(body, "tools", 0, "function") else None


def still_evident(
    known: Provider | None, body: Json | None, messages: list[Any], changed: list[int]
) -> Provider | None:
    """What is evident once these messages have changed. It seldom has to look at the others."""
    found = evident(body, [messages[index] for index in changed])
    if found is not known and (found in _LOOKALIKES or known in _LOOKALIKES):
        return evident(body, messages)
    # Servers that are compatible with Chat Completions take other APIs' blocks too.
    return known if known is OPENAI else found or known


def likely(body: Json | None, messages: list[Any]) -> Provider:
    """The best guess for plain text, which several APIs write alike."""
    has_system_message = get(messages, 0, "role") in ("system", "developer")
    return ANTHROPIC if str(get(body, "model")).startswith("claude") and not has_system_message else DEFAULT


def check_format(given: Provider, body: Json | None, messages: list[Any]) -> None:
    """Refuses a request in Converse, if `given` would read it without seeing a word or a call."""
    is_misled = given not in _LOOKALIKES and given.list_field == CONVERSE.list_field
    if is_misled and CONVERSE.is_shown_by(body or {}, [fields(message) or {} for message in messages]):
        raise InvalidRequestError(f"the request is in the format 'converse', not {given.name!r}")


def of_call(call: Any) -> Provider:
    """The format of one tool call from a response. Gemini's may have no field but a name."""
    form = next((form for form in _candidates(None) if form.claims_call(call)), GEMINI)
    if not form.read_call(call).name:
        raise InvalidRequestError(f"expected a tool call, found {_kind(call)} with no tool's name in it")
    return form


def _candidates(body: Json | None) -> list[Provider]:
    """The providers whose request this may be, in the order in which they are asked."""
    ordered = [form for form in PROVIDERS.values() if form not in _ASKED_LAST] + list(_ASKED_LAST)
    if body is None:
        return ordered
    if field := _list_field(body, PROVIDERS.values()):
        return [form for form in ordered if form.list_field == field]
    return [RESPONSES]  # It alone takes a request with no list.


def _foreign_format(body: Json | None, messages: Sequence[Json]) -> str | None:
    """The name of a format that backfold does not read, and could mistake for one that it does."""
    field = _list_field(body or {}, PROVIDERS.values())
    if field not in (None, "input", "messages"):  # None of those formats uses another field.
        return None
    if field != "messages":
        has_its_field = any(name in (body or ()) for name in _INTERACTIONS_FIELDS)
        if has_its_field or any(message.get("type") in _INTERACTIONS_STEPS for message in messages):
            return "Gemini's Interactions API"
    for message in messages:
        if any(get(block, "type") in ("tool-call", "tool-result") for block in items(message.get("content"))):
            return "the Vercel AI SDK"
        parts = [] if "content" in message else items(message.get("parts"))
        if any(get(part, "type") or get(part, "part_kind") for part in parts):
            return "a framework's own messages"
        if parts and body is not None:
            return "Gemini, under another field than 'contents'"
    return None


def route(method: str, path: str, query: Container[str] = ()) -> Route | None:
    """The route of an HTTP request, if it carries a conversation that backfold reads."""
    if method != "POST":
        return None
    return next(filter(None, (form.route(path, query) for form in PROVIDERS.values())), None)


def unread_api(method: str, path: str) -> str | None:
    """The name of the API of a path that has no `route`, if it carries a conversation all the same."""
    if method != "POST":
        return None
    return next((api for pattern, api in _UNREAD_ROUTES if re.search(pattern, path)), None)


# Fields that are read under every API's names, since gateways mix them


def offers(tools: Any, name: str) -> bool:
    """Whether a request's tools hold one of this name."""
    groups = {group for form in PROVIDERS.values() for group in form.tool_groups}

    def holds(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(holds, value))
        found = get(value, "name") or getattr(value, "__name__", None)
        return found == name or any(holds(inner) for group in groups if (inner := get(value, group)))

    return holds(tools)


def unknown_fields(body: Json) -> Json:
    """The fields that may hold text for the model, and that no provider reads."""
    known = {name for form in PROVIDERS.values() for name in (form.list_field, *form.request_fields.known)}
    return {
        name: value
        for name, value in body.items()
        if name not in known and value and not isinstance(value, int | float)
    }


def prompt_tokens(response: Any) -> int:
    """`usage_of(response).prompt`, but quick enough for every event of a stream."""
    whole, usage, readers = _find_usage(fields(response) or {})
    for form in readers:
        if (size := form.prompt_tokens(usage, whole)) is not None:
            return size
    return 0


def usage_of(response: Any) -> Usage:
    """The usage in a response or a stream's event. It also takes the usage alone."""
    whole, usage, _ = _find_usage(fields(response) or {})

    def stated(kind: str, default: Any = 0) -> Any:
        paths = (path.split(".") for form in PROVIDERS.values() for path in getattr(form.usage_fields, kind))
        values = (get(usage, *path) for path in paths if path[0] in usage)
        return max((positive(value) for value in values if value is not None), default=default)

    output = stated("output") + stated("reasoning")
    return Usage(
        prompt_tokens(response), stated("cached", None), output, stated("written"), dropped_in(whole)
    )


def dropped_in(response: object) -> int:
    """`Usage.dropped`, from a response or from the fields of one that a framework has kept."""
    return sum(map(_is_dropped_reasoning, items(get(response, TRANSFORMATIONS))))


def _is_dropped_reasoning(change: Any) -> bool:
    is_gone = get(change, "action") == "removed" or get(change, "type") == "thinking_dropped"
    return is_gone and get(change, "reason") in ("prefix_mismatch", "prefix_binding_mismatch")


def _find_usage(found: Json) -> tuple[Json, Json, Iterable[Provider]]:
    """The response, out of any event that wraps it, its usage, and the providers that keep usage there."""
    forms = PROVIDERS.values()
    for form in forms:
        inner = found.get(form.usage_fields.wrapper)
        for whole in (found, own(get(inner, 0) or inner)) if inner else (found,):
            for place in form.usage_fields.places:
                if whole.get(place):
                    return whole, own(whole[place]), [f for f in forms if place in f.usage_fields.places]
    return found, found, forms
