"""What a summary call inherits from the agent's request.

Providers and gateways keep adding fields that say where a text may go and how long it is kept. A list of
those would lag, and a field that it missed would leak the conversation. So a summary call inherits every
field except those that are known to shape the prompt or the answer. If we do not know of such a
field, the worst that happens is a summary that fails and says why.

Each provider names its API's fields in `request_fields`. Those of compatible servers and frameworks are here.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from backfold import providers
from backfold.providers.plain import Json, fields, get, items
from backfold.text import regex

# The patterns are matched against a name in lower case and without underscores, so that they cover the
# spellings of all formats, SDKs and frameworks.
_PROMPT = (
    "model|system|documents|prompt|conversationid|context(management)?|resumption|continuationtoken|image"
    "|chattemplate(kwargs)?|addgenerationprompt|continuefinalmessage"
)
_TOOLS = "tools|toolchoice|toolstream|searchparameters|enablesearch|datasources"
_SAMPLING = (
    "temperature|top[apk]|minp|typicalp|seed|randomseed|(frequency|presence|repetition|repeat|length)penalty"
    "|bestof|stop|stopsequences|stoptokenids|ignoreeos|(max|min)(completion|output|new)?tokens|npredict|maxgenlen"
)
_ANSWER = (
    "(enable|include)?(reasoning|thinking)(effort|config|budget|format|summary|display|mode|context|deadline)?"
    "|effort|(text)?verbosity|(response|output|text)format|(generation)?outputconfig|jsonschema|grammar|echo"
    "|guided(json|regex|choice|grammar)|structuredoutputs|(top|response|prompt)?logprobs|(response)?include"
    "|includeusage"
)
_DELIVERY = "stream(options)?"
_MIXED = "extra(body|args)"

_SECRET = regex(
    r"(?!.*(?:idempotency|cache|trace|request|routing))(?:.*[-_])?"
    r"(?:auth|authorization|(?:api)?key|token|secret|password|cookie)(?:[-_]id)?",
    re.IGNORECASE,
)
# These headers describe one request or one turn, so they would be wrong on another call.
_OF_ONE_REQUEST = regex(
    r"host$|content-|accept|transfer-|expect$|.*idempotency|x-codex-|x-stainless-|x-client-request-id$"
    r"|x-backfold-",
    re.IGNORECASE,
)


class Inherited(Struct, frozen=True):
    body: Json = {}  # None removes a field.
    headers: dict[str, str] = {}
    query: Json = {}


def inherited(request: Mapping[str, Any], *, own_model: bool = True) -> Json:
    """The fields of a request, or a framework's settings, that a summary call gets too."""
    dropped, mixed = [_PROMPT, _TOOLS, _SAMPLING, _ANSWER, _DELIVERY], [_MIXED]
    of_one_model: list[str] = []
    for form in providers.PROVIDERS.values():
        dropped += [plain_spelling(form.list_field), form.request_fields.not_inherited]
        mixed.append(form.request_fields.mixed)
        of_one_model += form.request_fields.of_one_model
    is_dropped, is_mixed = (
        re.compile("|".join(filter(None, patterns))).fullmatch for patterns in (dropped, mixed)
    )
    kept: Json = {}
    for name, value in request.items():
        spelling = plain_spelling(str(name))
        if value is None or is_dropped(spelling):
            continue
        if value and name in of_one_model and not own_model:
            continue
        if name == "cache_control" and get(value, "type") == "ephemeral":
            continue  # It asks for a cache, and nobody would read a transcript from there.
        if name == "plugins":  # OpenRouter's plugins add to the prompt, but an entry can turn one off.
            value = [plugin for plugin in items(value) if get(plugin, "enabled") is False] or None
        elif is_mixed(spelling) and (inner := fields(value)) is not None:
            value = inherited(inner, own_model=own_model) or None
        if value is not None:
            kept[name] = value
    return kept


def plain_spelling(name: str) -> str:
    return name.lower().replace("_", "")


def is_inherited_header(name: str) -> bool:
    return not _OF_ONE_REQUEST.match(name)


def headers_for_another_model(headers: dict[str, str], body: Json) -> dict[str, str]:
    """The agent's headers, for a call with this body to another model. Gateways take any API's headers."""
    for form in providers.PROVIDERS.values():
        headers = form.headers_for_another_model(headers, body)
    return headers


def wire_settings() -> list[str]:
    """The settings that a framework sends on as they are. Its other settings would be refused on the wire."""
    rules = [name for form in providers.PROVIDERS.values() for name in form.request_fields.rules]
    return ["extra_body", "extra_headers", "extra_query", *rules]


def without_secrets(values: Mapping[str, Any]) -> Json:
    """The values without credentials. A summarizer with a key of its own must not get the agent's."""
    return {name: value for name, value in values.items() if not _SECRET.fullmatch(str(name))}
