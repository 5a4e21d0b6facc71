"""The wire formats, and how a request's format is told."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from backfold.errors import InvalidRequestError, SettingError
from backfold.providers import foreign, ollama
from backfold.providers.anthropic import Anthropic
from backfold.providers.base import Format
from backfold.providers.converse import Converse
from backfold.providers.gemini import Gemini
from backfold.providers.openai import OpenAI
from backfold.providers.plain import Json, fields, get, items
from backfold.providers.responses import Responses

OPENAI, RESPONSES, ANTHROPIC, GEMINI = OpenAI(), Responses(), Anthropic(), Gemini()
CONVERSE, OLLAMA = Converse(), ollama.Ollama()
FORMATS: Mapping[str, Format] = MappingProxyType(
    {form.name: form for form in (OPENAI, RESPONSES, ANTHROPIC, GEMINI, CONVERSE, OLLAMA)}
)
_MOST_MESSAGES = 500_000


def named(name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise SettingError(f"unknown format {name!r}: use one of {', '.join(FORMATS)}")
    return FORMATS[name]


def unpack(request: Any, form: Format | None = None) -> tuple[Json | None, list[Any]]:
    """A request's body, which a bare list lacks, and its messages."""
    if isinstance(request, list | tuple):
        return None, _listed(request)
    body = fields(request)
    if body is None:
        raise InvalidRequestError(f"expected a request body or a list of messages, found {_kind(request)}")
    wanted = [form.list_field] if form else ["messages", "input", "contents"]
    field = next((name for name in wanted if name in body), None)
    if field is None:
        if (form or RESPONSES).envelope(body).server_held:
            return body, []
        raise InvalidRequestError(f"the request has no {' or '.join(map(repr, wanted))} field")
    messages = body[field]
    if isinstance(messages, list | tuple):
        return body, _listed(messages)
    if field != "messages" and (isinstance(messages, str) or (field == "contents" and fields(messages))):
        return body, [messages]
    raise InvalidRequestError(f"{field}: expected a list, found {_kind(messages)}")


def held_by_server(request: Any, form: Format | None) -> bool:
    """Whether the request carries only the newest messages of its conversation."""
    body = None if isinstance(request, list) else fields(request)
    form = form or (ANTHROPIC if "messages" in (body or ()) else RESPONSES)
    return body is not None and form.envelope(body).server_held


def copied(body: Json | None, messages: list[Any]) -> Any:
    """An unpacked request in containers of its own, so that it does not grow with the caller's list."""
    return messages if body is None else {k: list(v) if type(v) is list else v for k, v in body.items()}


def evident(body: Json | None, messages: Iterable[Any]) -> Format | None:
    """The format, if the body or one of these messages rules the others out."""
    found = [fields(message) or {} for message in messages]
    if name := foreign.name_of(body, found):
        known = ", ".join(FORMATS)
        raise InvalidRequestError(f"the request is in the format of {name}; backfold reads {known}")
    if body is not None and "messages" not in body:
        return GEMINI if "contents" in body else RESPONSES
    for lookalike in (CONVERSE, OLLAMA):
        if lookalike.is_shown_by(body or {}, found):
            return lookalike
    candidates = (OPENAI, ANTHROPIC) if body is not None else (GEMINI, OPENAI, ANTHROPIC, RESPONSES)
    for form in candidates:
        if any(map(form.claims, found)):
            return form
    if body is not None:
        tools = items(body.get("tools"))
        if body.get("system") or body.get("thread") or get(tools, 0, "input_schema"):
            return ANTHROPIC
        if get(tools, 0, "function"):
            return OPENAI
    return None


def still_evident(
    known: Format | None, body: Json | None, messages: list[Any], changed: list[int]
) -> Format | None:
    """What is evident once these messages have changed. It seldom has to look at the others."""
    found = evident(body, [messages[index] for index in changed])
    if found is not known and not {found, known}.isdisjoint((CONVERSE, OLLAMA)):
        return evident(body, messages)  # any one message can rule these two out
    return known if known and known.borrows_blocks else found or known


def check_not_converse(named: Format, body: Json | None, messages: list[Any]) -> None:
    """The other formats let unknown blocks pass, so they would read it without seeing a call or a word."""
    if named in (OPENAI, ANTHROPIC) and CONVERSE.is_shown_by(body or {}, [fields(m) or {} for m in messages]):
        raise InvalidRequestError(f"the request is in the format 'converse', not {named.name!r}")


def likely(body: Json | None, messages: list[Any]) -> Format:
    """For plain text, which Chat and Messages write alike."""
    claude = str(get(body, "model")).startswith("claude")
    return ANTHROPIC if claude and get(messages, 0, "role") not in ("system", "developer") else OPENAI


def of_call(call: Any) -> Format:
    """The format of one tool call from a response."""
    marks = (
        *(("toolUse", CONVERSE), ("toolUseId", CONVERSE)),
        *(
            ("function", OLLAMA if ollama.is_call(call) else OPENAI),
            ("call_id", RESPONSES),
            ("input", ANTHROPIC),
        ),
    )
    form = next((form for field, form in marks if get(call, field) is not None), GEMINI)
    if not form.read_call(call).name:
        raise InvalidRequestError(f"expected a tool call, found {_kind(call)} with no tool's name in it")
    return form


def prompt_tokens(response: Any) -> int:
    """The prompt's size according to a response, a stream event or a usage, or 0."""
    found = fields(response) or {}
    for form in (OPENAI, GEMINI, RESPONSES, ANTHROPIC, CONVERSE, OLLAMA):
        if (tokens := form.prompt_tokens(found)) is not None:
            return tokens
    return 0


def _listed(messages: Sequence[Any]) -> list[Any]:
    if len(messages) > _MOST_MESSAGES:
        raise InvalidRequestError(
            f"the request has {len(messages):,} messages; the limit is {_MOST_MESSAGES:,}"
        )
    return list(messages)


def _kind(value: Any) -> str:
    return "nothing" if value is None else type(value).__name__
