"""A file that is no client's log has to be a request. Formats let unknown fields pass, and this does not."""

from __future__ import annotations

import re
from typing import Any

from backfold import providers
from backfold.clients.logs.unread import Unread, unread, without
from backfold.errors import InvalidRequestError
from backfold.providers.base import Provider
from backfold.providers.message import Part
from backfold.providers.plain import Json, get
from backfold.replay.file_text import LISTS

# Fields of a request that may hold much text, and none of it conversation.
_SETTINGS = (
    "(?i)system(_?instruction)?|instructions|tools|functions|tool_?(config|choice)|prediction|metadata"
    "|(generation_?|output_)?config|(response_|output_)?format|text|stop(_sequences)?|context_management"
    "|user|safety_identifier|prompt_cache_key|model"
)
# Blocks and items that providers define, and that a format counts as their JSON.
_OPAQUE = (
    r'"type": "(\w+_(call|result|reference|tools|trigger)|refusal|compaction|container_upload|fallback'
    r"|mcp_\w+|tool_(addition|removal)|configuration_update|current_time_reminder|reasoning_deadline"
    r'|(video|audio)_url)"'
    r'|^\{"(executable_?[cC]ode|code_?[eE]xecution_?[rR]esult|tool(Call|Response)'
    r'|guardContent|cachePoint|citationsContent|searchResult)"'
)


class NotARequestError(InvalidRequestError):
    """The file is something else, and no format's own words would describe it."""


def check(value: Any, given: Provider | None) -> Unread:
    """Reads the request as its format will, and says what that leaves out."""
    field = next((name for name in LISTS if get(value, name) is not None), "")
    if not field and not isinstance(value, list):
        if isinstance(get(value, "previous_response_id") or get(value, "conversation"), str):
            return unread([(value, _beside_settings(value))], ())
        raise NotARequestError
    if given and field and get(value, given.list_field) is None:
        raise InvalidRequestError(f"a request with {field!r} is not in the format {given.name!r}")
    body, messages = providers.unpack(value, given)
    form = given or providers.evident(body, messages) or providers.likely(body, messages)
    read: list[str] = []
    for at, message in enumerate(messages):
        place = f"{field}[{at}]"
        parts = _parts(form, message, place, at)
        known = [part.text for part in parts if part.kind != "other" or _is_opaque(part)]
        if not known and unread([(message, message)], ()).records:
            raise NotARequestError(f"message {at + 1} has text that would not be read")
        read += known
    blank = all(message == "" or get(message, "content") in ("", []) for message in messages)
    if not read and not blank and not providers.held_by_server(value, given):
        raise NotARequestError("none of its messages can be read")
    rest = without(_beside_settings(body or {}), field)
    return unread(
        [(value, rest), *((message, {field: message} if field else message) for message in messages)], read
    )


def _beside_settings(body: Json) -> Json:
    return {name: value for name, value in body.items() if not re.fullmatch(_SETTINGS, name)}


def _parts(form: Provider, message: Any, place: str, at: int) -> list[Part]:
    try:
        return form.read(message, place).parts
    except InvalidRequestError as error:
        named = str(error).partition(": ")[0]
        if named == place or str(error).endswith(("found None", "found nothing")):  # it names what is missing
            raise NotARequestError(f"message {at + 1} has an unknown shape") from None
        raise


def _is_opaque(part: Part) -> bool:
    return not part.text.startswith("{") or bool(re.search(_OPAQUE, part.text))
