"""Reads usage, errors and the reply from a response on the side, while its bytes go on unchanged."""

from __future__ import annotations

import logging
from collections.abc import Callable

import httpx2

from backfold import providers
from backfold.providers.base import Provider
from backfold.providers.framing import Framer
from backfold.providers.message import Part
from backfold.providers.plain import Json, decode_json
from backfold.providers.rejections import Rejection, rejection, rejection_of_view
from backfold.providers.replies import Usage, is_error
from backfold.relay import bodies

log = logging.getLogger("backfold")

_MOST = 16 << 20  # An event or a body of more bytes is relayed unread.


class Tap:
    def __init__(
        self,
        response: httpx2.Response,
        form: Provider,
        on_usage: Callable[[Usage], None],
        on_rejection: Callable[[Rejection], None],
        on_reply: Callable[[list[Part]], None] | None = None,
        on_model: Callable[[str], None] | None = None,
        on_end: Callable[[Usage, int | None], None] | None = None,
    ) -> None:
        """`on_end` gets the final usage, and the status if the request failed: 0 for a stream that did."""
        headers = response.headers
        self.opening = True  # True until the response shows whether the request was accepted
        self._on_usage = on_usage
        self._on_rejection = on_rejection
        self._on_reply = on_reply
        self._on_model = on_model
        self._on_end = on_end
        self._failed = False
        self._form = form
        self._stream = form.stream()
        self._status = response.status_code
        self._framer = Framer(headers.get("content-type", ""))
        self._error = bytearray()  # the body, if the status is an error's
        names = ("error", *(form.usage_fields.places or form.usage_fields.prompt))
        self._signs = [name.encode() for name in names]  # An event with none of these is a mere delta.
        encoded = httpx2.Headers() if response.is_closed else headers  # httpx2 decodes what it has read.
        self._inflate = bodies.inflater(encoded.get("content-encoding", "").strip().lower())
        self._left = int(length) if (length := encoded.get("content-length", "")).isdigit() else -1
        self._usage_source: Json = {}
        self._prompt = 0
        self._reading = True

    def feed(self, chunk: bytes) -> None:
        """Takes the next raw chunk. An empty one is the end."""
        self._left -= len(chunk)
        try:
            if self._reading:
                self.parse(self._inflate(chunk) if chunk else b"", last=not chunk or self._left == 0)
        except Exception as error:  # The client still gets whatever the upstream sent.
            log.debug("stopped reading a response: %s", type(error).__name__)
            self._stop()

    def end(self, broken: bool) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            failure = 0 if broken or self._failed else None
            on_end(providers.usage_of(self._usage_source), self._status if self._status >= 400 else failure)

    def parse(self, data: bytes, *, last: bool) -> None:
        """Reads decoded bytes. Unlike `feed`, it lets a fault of ours raise."""
        if self._status >= 400:
            self._error += data
            if last:
                self._reject(rejection_of_view(httpx2.Response(self._status, content=bytes(self._error))))
        else:
            for event in self._framer.feed(data, last=last):
                if self._is_worth_decoding(event):
                    self._event(decode_json(event))
            if last:
                self._unstreamed(decode_json(bytes(self._framer.rest)))
        if last or len(self._error) + self._framer.held > _MOST:
            self._stop()

    def _is_worth_decoding(self, event: bytes) -> bool:
        if self.opening or self._on_reply or (self._on_model and b'"model' in event):
            return True
        return any(sign in event for sign in self._signs)

    def _unstreamed(self, body: object) -> None:
        if isinstance(body, list):  # Some APIs can stream their events as one JSON array.
            for event in body:
                self._event(event)
        else:
            self._event(body, whole=True)

    def _event(self, event: object, *, whole: bool = False) -> None:
        if not isinstance(event, dict):
            self.opening = False
            return
        if self.opening:  # An event's name is its type, or in AWS's streams its only field.
            self.opening = any(name in (event.get("type"), *event) for name in self._form.opening_events)
        if is_error(event):
            self._failed = True
            self._reject(rejection(event))
            return
        if self._on_model and (model := self._form.served_model(event)) and isinstance(model, str):
            self._on_model(model)
            self._on_model = None
        event = self._form.unwrapped(event)
        self._measure(event)
        if self._on_reply:
            self._listen(event, self._on_reply, whole=whole)

    def _measure(self, event: Json) -> None:
        source = self._form.with_usage(self._usage_source, event)
        if prompt := providers.prompt_tokens(source):
            is_new = prompt != self._prompt
            self._usage_source, self._prompt = source, prompt
            if is_new:
                self._on_usage(providers.usage_of(source))

    def _listen(self, event: Json, on_reply: Callable[[list[Part]], None], *, whole: bool) -> None:
        try:
            if not whole:
                self._stream.feed(event)
            if whole or self._stream.ended:
                self._on_reply = None
                reply = self._form.reply(event if whole else self._stream.response())
                on_reply([Part("text", reply.text), *(self._form.read_call(one.raw) for one in reply.calls)])
        except (TypeError, LookupError, AttributeError, ValueError):
            self._on_reply = None  # A reply of some other shape proves nothing.

    def _reject(self, refused: Rejection | None) -> None:
        if refused:
            self._stop()
            self._on_rejection(refused)

    def _stop(self) -> None:
        self.end(False)
        self._reading = self.opening = False
        self._framer, self._error = Framer(""), bytearray()  # This frees what they held.
