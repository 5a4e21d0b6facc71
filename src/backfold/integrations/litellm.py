"""LiteLLM: a callback for its SDK and its proxy."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Unpack
from weakref import WeakValueDictionary

from backfold import (
    CompressionError,
    ContextOverflowError,
    InvalidRequestError,
    SummaryRequest,
    View,
    providers,
)
from backfold.errors import SettingError
from backfold.integrations import missing
from backfold.integrations._adapter import Adapter, ModelCall, described, keep_with
from backfold.phrases import Notice
from backfold.providers import usage_of
from backfold.providers.base import Provider
from backfold.providers.plain import Json, get, plain
from backfold.session.sessions import FrontSettings
from backfold.summarizers.answers import finished
from backfold.summarizers.request import Summarizer, SummaryError
from backfold.text import one_line

try:
    import litellm
    from litellm.exceptions import BadRequestError, ContextWindowExceededError
    from litellm.integrations.custom_guardrail import CustomGuardrail
    from litellm.integrations.custom_logger import CustomLogger

    from backfold.integrations import _litellm_request as read
except ImportError as error:
    raise missing("litellm", error) from error

__all__ = ["BackfoldCallback"]

log = logging.getLogger("backfold")

_TICKET = "backfold_ticket"  # in a call's details, which LiteLLM also gives to its logging hooks
_MOST_WARNINGS = 100


@dataclass
class _HookedCall:
    call: ModelCall
    call_type: str
    settings: Json  # what tells whether its usage is real
    messages: list[Any] = field(default_factory=list)  # the list that LiteLLM sends
    fallback: dict[str, str] = field(default_factory=dict)


class BackfoldCallback(CustomLogger):
    """Keeps what LiteLLM's async calls and its proxy send inside the model's window.

    List it in `litellm.callbacks`. LiteLLM shows a callback no sync call, so make those with `completion`.

    Args:
        window: Tokens. None takes each deployment's `max_input_tokens`, or else looks the model up.
        summarizer: Anything that `backfold.Session` takes. None is each call's own model, with its
            credentials, and "digest" makes no calls.
        sessions: A `backfold.Sessions`, whose conversations and settings are used.
        owner: Gives a call's owner from its arguments.

    The other arguments are those of `backfold.Session`.
    """

    def __init__(
        self,
        *,
        summarizer: str | Summarizer | None = None,
        owner: Callable[[Mapping[str, Any]], object] | None = None,
        **settings: Unpack[FrontSettings],
    ) -> None:
        super().__init__()
        self._adapter = Adapter(summarizer, owner, settings, copied=True)
        self._attempts: WeakValueDictionary[str, _HookedCall] = WeakValueDictionary()
        self._said: set[str] = set()

    def completion(self, model: str, messages: list[Any], **options: Any) -> Any:
        """`litellm.completion`, kept inside the window. A stream is a plain iterator of LiteLLM's chunks."""
        given, call = options | {"model": model, "messages": messages}, None
        owner = self._adapter.owner_of(given)
        while True:
            changes = None
            with self._guarded(model):
                if call := call or self._call(given, read.CHAT, model, owner, is_async=False):
                    changes = _changes(call, call.prepare(), given)
            try:
                return _sent(call if changes else None, given | (changes or {}))
            except Exception as error:
                if not (call and changes and call.may_retry(error, ContextWindowExceededError)):
                    raise

    async def async_pre_call_deployment_hook(self, kwargs: Json, call_type: Any) -> Json | None:
        kind, record = getattr(call_type, "value", ""), kwargs.get("litellm_logging_obj")
        if record is None or OWN_CALL.get() or self._moves_behind_guardrails():
            return None
        model = str(kwargs.get("model") or record.model)
        translator = read.translator_for(kind, model)
        if translator is None:
            return None
        # LiteLLM serves some calls by making another, in another format, which holds our view already.
        outer = self._attempt(record.model_call_details)
        if outer and (outer.call_type != kind or outer.messages == kwargs.get(translator.form.list_field)):
            return None
        owner = self._adapter.owner_of(kwargs)
        with self._guarded(model):
            if kind != read.CHAT and read.awaits_guardrail(kwargs):
                self._say_once(
                    "A call awaits a guardrail, so it is folded only if LiteLLM makes a chat call of it"
                )
                return None
            if not (call := self._call(kwargs, kind, model, owner, is_async=True)):
                return None
            changes = _changes(call, await call.aprepare(), kwargs)
            settings = {name: kwargs.get(name) for name in ("stream", "stream_options")}
            attempt = keep_with(
                record, _HookedCall(call, kind, settings, changes[translator.form.list_field])
            )
            ticket = record.model_call_details[_TICKET] = os.urandom(8).hex()
            self._attempts[ticket] = attempt
            if read.may_fall_back(kwargs, kind):
                changes["context_window_fallback_dict"] = attempt.fallback
            return kwargs | changes
        return None

    async def async_post_call_success_deployment_hook(
        self, request_data: Json, response: Any, call_type: Any
    ) -> None:
        if attempt := self._ended(request_data, call_type):
            _observe(attempt.call, response)

    async def async_log_success_event(
        self, kwargs: Json, response_obj: Any, start_time: object, end_time: object
    ) -> None:
        """A stream's usage comes only here."""
        attempt, provider = self._attempt(kwargs), kwargs.get("custom_llm_provider")
        if attempt and read.has_real_usage(attempt.settings, attempt.call_type, provider):
            _observe(attempt.call, response_obj)

    async def async_post_call_failure_deployment_hook(
        self,
        request_data: Mapping[str, Any],
        exception: Exception,
        call_type: Any,
        fallback_depth: int | None = None,
    ) -> None:
        attempt = self._ended(request_data, call_type)
        if not (attempt and attempt.call.may_retry(exception, ContextWindowExceededError)):
            return
        # A router's retry comes through our hook again. The SDK's does not: it sends the same list once more,
        # and it does that after an overflow if the model has a fallback, which may be the model itself.
        if attempt.call_type == read.CHAT and not get(request_data, "metadata", "model_group"):
            attempt.messages[:] = attempt.call.messages(await attempt.call.aprepare())
            attempt.fallback[attempt.call.request["model"]] = attempt.call.request["model"]

    async def async_log_failure_event(
        self, kwargs: Json, response_obj: object, start_time: object, end_time: object
    ) -> None:
        """A stream can fail after it has opened. Nothing resends it then, but the next view is smaller."""
        if (attempt := self._attempt(kwargs)) and isinstance(error := kwargs.get("exception"), Exception):
            del self._attempts[kwargs[_TICKET]]
            attempt.call.may_retry(error, ContextWindowExceededError)

    def log_pre_api_call(self, model: str, messages: object, kwargs: Mapping[str, Any]) -> None:
        if kwargs.get("call_type") in ("completion", "responses") and not (
            _TICKET in kwargs or OWN_CALL.get()
        ):
            self._say_once("LiteLLM shows a callback no sync call: use BackfoldCallback.completion")

    def _moves_behind_guardrails(self) -> bool:
        """A deployment's guardrails run in the callbacks' order, and we may read only what they leave."""
        listed = litellm.callbacks
        place = next((at for at, other in enumerate(listed) if other is self), len(listed))
        if not any(isinstance(other, CustomGuardrail) for other in listed[place:]):
            return False
        moved = [*(other for other in listed if other is not self), self]
        # This call and others are going through the old list. They skip nobody, and meet us at its end.
        listed[place] = CustomLogger()
        listed.append(self)
        litellm.callbacks = moved
        return True

    def _call(self, given: Json, kind: str, model: str, owner: object, *, is_async: bool) -> ModelCall | None:
        translator, envelope = read.translator_for(kind, model), read.envelope(given, model)
        assert translator
        name = translator.form.list_field
        if translator.form.is_held(envelope):
            raise InvalidRequestError("the provider holds its history")
        if name not in given:
            raise InvalidRequestError(f"LiteLLM shows a callback only keywords, so write {name}=…")
        if not isinstance(given[name], list):  # one prompt, with no history
            return None
        who, listed = read.who(given, owner, in_sessions=self._adapter.in_sessions), read.window(given, model)
        call = self._adapter.call(translator, who, given[name], envelope, listed)
        if self._adapter.config.summarizer is not None:
            call.summarizer = read.beside_call(call.summarizer, given, model)
        elif login := read.subscription(given, model):
            self._say_once(str(Notice("notice.subscription", name=login)))
        else:
            call.summarizer = own_model(read.connection(given, model), kind, is_async=is_async)
        return call

    @contextmanager
    def _guarded(self, model: str) -> Iterator[None]:
        """Refusals become LiteLLM's errors. After any other fault the request goes out as it came."""
        try:
            yield
        except ContextOverflowError as error:
            raise ContextWindowExceededError(f"backfold: {error}", model, "") from error
        except (CompressionError, SettingError) as error:
            raise BadRequestError(f"backfold: {error}", model, "") from error
        except InvalidRequestError as error:  # a proxy serves other models too, and those must go on working
            self._say_once(f"Forwarded a request unread: {one_line(str(error))}")
        except Exception:
            log.exception("A fault in backfold; the original request is forwarded")

    def _attempt(self, details: Mapping[str, Any]) -> _HookedCall | None:
        return self._attempts.get(details.get(_TICKET, ""))

    def _ended(self, request: Mapping[str, Any], call_type: Any) -> _HookedCall | None:
        details = getattr(request.get("litellm_logging_obj"), "model_call_details", {})
        attempt = self._attempt(details)
        ours = attempt and attempt.call_type == getattr(call_type, "value", "")
        return self._attempts.pop(details[_TICKET], None) if ours else None

    def _say_once(self, text: str) -> None:
        if text not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(text)
            log.warning(text)


def _changes(call: ModelCall, view: View, given: Json) -> Json:
    thinking = {"thinking": view.request["thinking"]} if given.get("thinking") else {}
    return {call.translator.form.list_field: call.messages(view)} | thinking


def _sent(call: ModelCall | None, arguments: Json) -> Any:
    token = OWN_CALL.set(True)
    try:
        reply = litellm.completion(**arguments)
        if isinstance(reply, litellm.CustomStreamWrapper):
            # For some providers nothing is sent until the first chunk is asked for.
            return _watched(call, chain(list(islice(reply, 1)), reply))
    finally:
        OWN_CALL.reset(token)
    _observe(call, reply)
    return reply


def _watched(call: ModelCall | None, chunks: Iterator[Any]) -> Iterator[Any]:
    for chunk in chunks:
        if getattr(chunk, "usage", None):
            _observe(call, chunk)
        yield chunk


def _observe(call: ModelCall | None, response: object) -> None:
    if call:
        call.answered(usage_of(response))


# The rest of this file asks a call's own model for summaries, with that call's credentials.


# True in a call that we make, which the callback must leave alone.
OWN_CALL = ContextVar("backfold_own_call", default=False)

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
        function, form = call_type.removesuffix("_stream"), read.FORMS[call_type]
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
