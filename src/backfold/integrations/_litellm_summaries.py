"""Summaries from the model that a LiteLLM call goes to, with that call's credentials."""

from __future__ import annotations

from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import litellm

from backfold import SummaryRequest, providers
from backfold.integrations._adapter import Summarizer, described
from backfold.integrations._translator import Json
from backfold.providers.base import Provider
from backfold.providers.plain import get, plain
from backfold.summarizers.answers import finished
from backfold.summarizers.request import SummaryError

# True in a call that we make, which the callback must leave alone.
OWN_CALL = ContextVar("backfold_own_call", default=False)

_FORMATS = MappingProxyType(  # by LiteLLM's function
    {
        "acompletion": providers.OPENAI,
        "aresponses": providers.RESPONSES,
        "anthropic_messages": providers.ANTHROPIC,
        "agenerate_content": providers.GEMINI,
    }
)
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "generationConfig")
_OUTPUT_LIMIT = 8192  # tokens; nearly every model allows this much


def own_model(connection: Json, call_type: str, *, is_async: bool) -> Summarizer:
    """A summary is asked for as the call was made: sync or async, and through the same API.

    A call's `client` serves only one of these, and LiteLLM drops some fields when it translates between APIs.
    """

    def summarize(request: SummaryRequest) -> str:
        OWN_CALL.set(True)  # this thread is the summary's own
        return _text(litellm.completion(**_arguments(connection, providers.OPENAI, request)))

    async def asummarize(request: SummaryRequest) -> str:
        OWN_CALL.set(True)  # and so is this task
        function = call_type.removesuffix("_stream")
        form = _FORMATS[function]
        reply = await getattr(litellm, function)(**_arguments(connection, form, request))
        if form is providers.OPENAI:
            return _text(reply)
        answer = form.answer(plain(reply))
        if answer.stop != "done":
            raise SummaryError(answer.stop)
        return answer.text

    return described(asummarize if is_async else summarize, connection["model"], None, None)


def _arguments(connection: Json, form: Provider, request: SummaryRequest) -> Json:
    limit = max(_OUTPUT_LIMIT, request.max_tokens)
    body = form.summary_request(connection["model"], request.instructions, request.transcript, limit)
    if form is not providers.ANTHROPIC:  # the other APIs need no limit, and default to the model's
        body = {name: value for name, value in body.items() if name not in _LIMITS}
    # LiteLLM edits the dicts that it is given, so each call gets its own.
    copies = {name: dict(value) for name, value in connection.items() if isinstance(value, dict)}
    return body | connection | copies


def _text(reply: Any) -> str:
    choice = reply.choices[0]
    refused = get(choice.message, "refusal") or get(choice.message, "provider_specific_fields", "refusal")
    native = get(choice, "provider_specific_fields", "native_finish_reason")
    return finished(
        choice.message.content or "", choice.finish_reason, native, "refusal" if refused else None
    )
