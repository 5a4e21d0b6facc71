"""What a summary call inherits from the agent's request.

Providers and gateways keep adding fields that say where a text may go and how long it is kept. A list of
those would lag, and a field that it missed would leak the conversation. So a summary call inherits every
field except the ones listed here, which are known to shape the prompt or the answer. If this list misses
one, the worst that happens is a summary that fails and says why.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from backfold.providers.plain import Json, fields, get, items

# The patterns are matched against a name in lower case and without underscores, so that they cover the
# spellings of all formats, SDKs and frameworks.
_PROMPT = (
    "model|modelid|anthropicversion|messages|input|contents|system|systeminstruction|instructions|documents"
    "|prompt|promptvariables|cachedcontent|conversation|conversationid|previous(response|message)id|thread"
    "|context(management)?|compaction|truncation|truncate|shift|resumption|continuationtoken|image"
    "|fallbackcredittoken|chattemplate(kwargs)?|addgenerationprompt|continuefinalmessage|mediaresolution"
)
_TOOLS = (
    "tools|toolchoice|toolconfig|toolstream|functions|functioncall|paralleltoolcalls|maxtoolcalls|mcpservers"
    "|container|websearchoptions|searchparameters|enablesearch|datasources|includeserversidetoolinvocations"
)
_SAMPLING = (
    "temperature|top[apk]|minp|typicalp|seed|randomseed|logitbias|(frequency|presence|repetition|repeat|length)"
    "penalty|n|bestof|candidatecount|stop|stopsequences|stoptokenids|ignoreeos|prediction|options"
    "|inferenceconfig|(max|min)(completion|output|new)?tokens|npredict|maxgenlen"
)
_ANSWER = (
    "(enable|include)?(reasoning|thinking)(effort|config|budget|format|summary|display|mode|context|deadline)?"
    "|think|effort|(text)?verbosity|text|format|(response|output|text)format|(generation)?outputconfig"
    "|response(mimetype|schema|jsonschema)|jsonschema|grammar|guided(json|regex|choice|grammar)|echo"
    "|structuredoutputs|(response)?modalities|audio(timestamp)?|(speech|image|translation)config|taskbudget"
    "|(top|response|prompt)?logprobs|(response)?include|includeusage|additionalmodelresponsefieldpaths"
)
_DELIVERY = (
    "stream(options|processingmode)?|background(options)?|speed|performanceconfig|keepalive|prewarm"
    "|diagnostics|comparisonresponseid|promptcachebreakpoint"
)
_NOT_INHERITED = re.compile("|".join((_PROMPT, _TOOLS, _SAMPLING, _ANSWER, _DELIVERY)))
# These hold fields of both kinds.
_MIXED = re.compile(
    "extra(body|args)|generationconfig|additionalmodelrequests?fields|guardrailconfig|promptcacheoptions|google"
)
# These name other models, or features that another model may lack.
_OF_ONE_MODEL = ("anthropic_beta", "betas", "fallbacks", "inference_profile")
# Claude takes these fields without any beta.
_STABLE = frozenset({"metadata", "service_tier", "inference_geo"})
_LOGIN_BETAS = ("oauth-", "claude-code-")

_SECRET = re.compile(
    r"(?!.*(?:idempotency|cache|trace|request|routing))(?:.*[-_])?"
    r"(?:auth|authorization|(?:api)?key|token|secret|password|cookie)(?:[-_]id)?",
    re.IGNORECASE,
)
# These headers describe one request or one turn, so they would be wrong on another call.
_OF_ONE_REQUEST = re.compile(
    r"host$|content-|accept|transfer-|expect$|.*idempotency|x-codex-|x-stainless-|x-client-request-id$"
    r"|x-backfold-",
    re.IGNORECASE,
)


class Inherited(Struct, frozen=True):
    body: Json = {}  # None removes a field
    headers: dict[str, str] = {}
    query: Json = {}


def inherited(request: Mapping[str, Any], *, own_model: bool = True) -> Json:
    """The fields of a request, or a framework's settings, that a summary call gets too."""
    kept: Json = {}
    for name, value in request.items():
        spelling = plain_spelling(str(name))
        if value is None or _NOT_INHERITED.fullmatch(spelling):
            continue
        if value and name in _OF_ONE_MODEL and not own_model:
            continue
        if name == "cache_control" and get(value, "type") == "ephemeral":
            continue  # It asks for a cache, and nobody would read a transcript from there.
        if name == "plugins":  # OpenRouter's add to the prompt, but an entry can also turn a default off.
            value = [plugin for plugin in items(value) if get(plugin, "enabled") is False] or None
        elif _MIXED.fullmatch(spelling) and (inner := fields(value)) is not None:
            value = inherited(inner, own_model=own_model) or None
        if value is not None:
            kept[name] = value
    return kept


def plain_spelling(name: str) -> str:
    return name.lower().replace("_", "")


def is_inherited_header(name: str) -> bool:
    return not _OF_ONE_REQUEST.match(name)


def betas_for_another_model(betas: str, body: Json) -> str:
    """Another model may refuse the agent's betas, so it gets only those that the call may need.

    A login's token is accepted only with its own, and a field that we do not know may depend on any.
    """
    listed = [beta.strip() for beta in betas.split(",")]
    if {name for name, value in body.items() if value is not None} <= _STABLE:
        return ",".join(beta for beta in listed if beta.startswith(_LOGIN_BETAS))
    return ",".join(beta for beta in listed if not re.match(r"context-\d", beta))  # a larger window


def without_secrets(values: Mapping[str, Any]) -> Json:
    """For a summarizer that has credentials of its own, and so must not be given the agent's."""
    return {name: value for name, value in values.items() if not _SECRET.fullmatch(str(name))}
