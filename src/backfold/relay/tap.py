"""Reads usage, errors and the reply from a response on the side, while its bytes go on unchanged."""

from __future__ import annotations

import logging
from collections.abc import Callable

import httpx2

from backfold import providers
from backfold.providers import routes
from backfold.providers.base import Format
from backfold.providers.message import Part
from backfold.providers.plain import Json
from backfold.providers.rejections import Rejection, rejection
from backfold.providers.turns import TURNS
from backfold.providers.usage import Usage, usage_of
from backfold.relay import bodies, frames

log = logging.getLogger("backfold")

LINES = "application/x-ndjson"

_MOST = 16 << 20  # of one event or one body; a larger one is relayed unread


class Tap:
    def __init__(
        self,
        response: httpx2.Response,
        form: Format,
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
        self._turns = TURNS[form.name]("")
        self._reply = self._turns.stream()
        self._status = response.status_code
        self._events = headers.get("content-type", "").startswith("text/event-stream")
        self._frames = headers.get("content-type", "").startswith(frames.CONTENT_TYPE)
        self._lines = headers.get("content-type", "").startswith(LINES)
        encoded = httpx2.Headers() if response.is_closed else headers  # httpx2 decodes what it has read
        self._inflate = bodies.inflater(encoded.get("content-encoding", "").strip().lower())
        self._left = int(length) if (length := encoded.get("content-length", "")).isdigit() else -1
        self._buffer = bytearray()
        self._usage: Json = {}
        self._tokens = 0
        self._reading = True

    def feed(self, chunk: bytes) -> None:
        """An empty chunk is the end."""
        self._left -= len(chunk)
        try:
            if self._reading:
                self.parse(self._inflate(chunk) if chunk else b"", last=not chunk or self._left == 0)
        except Exception as error:  # whatever the upstream sent, the client still gets it
            log.debug("stopped reading a response: %s", type(error).__name__)
            self._stop()

    def end(self, broken: bool) -> None:
        if on_end := self._on_end:
            self._on_end = None
            failure = 0 if broken or self._failed else None
            on_end(usage_of(self._usage), self._status if self._status >= 400 else failure)

    def parse(self, data: bytes, *, last: bool) -> None:
        """Reads decoded bytes. Unlike `feed`, it lets a fault of ours raise."""
        self._buffer += data
        for event in frames.events(self._buffer) if self._frames else ():
            self._event(event)
        # Some servers send events without that content type.
        self._events = self._events or self._buffer.startswith((b"event:", b"data:"))
        if self._events and b"\n" in data:
            *lines, self._buffer = self._buffer.split(b"\n")
            for line in lines:
                named = self._on_model and b'"model' in line
                # Most events are deltas, which are not worth parsing. "sage" finds "usage" and "Usage".
                wanted = self.opening or self._on_reply or named or b"sage" in line or b"error" in line
                if wanted and line.startswith(b"data:"):
                    self._event(bodies.loads(bytes(line[5:])))
        if self._lines and self._status < 400 and (last or b"\n" in data):
            *lines, self._buffer = (self._buffer + b"\n" * last).split(b"\n")
            for line in filter(bytearray.strip, lines):
                self._event(bodies.loads(bytes(line)))
        if last and self._status >= 400:
            self._reject(rejection(httpx2.Response(self._status, content=bytes(self._buffer))))
        elif last and not (self._events or self._frames or self._lines):
            found = bodies.loads(bytes(self._buffer))
            for event in found if isinstance(found, list) else [found]:
                self._event(event, whole=event is found)
        if last or len(self._buffer) > _MOST:
            self._stop()

    def _event(self, event: object, *, whole: bool = False) -> None:
        self.opening = self.opening and isinstance(event, dict) and routes.only_opens(event)
        if not isinstance(event, dict):
            return
        if routes.is_error(event):
            self._failed = True
            self._reject(rejection(event))
            return
        if self._on_model and (model := routes.served_model(event)):
            self._on_model(model)
            self._on_model = None
        usage = routes.with_usage(self._usage, event)
        if tokens := providers.prompt_tokens(usage):
            self._usage = usage
        if tokens and tokens != self._tokens:
            self._tokens = tokens
            self._on_usage(usage_of(usage))
        if self._on_reply:
            self._listen(routes.unwrapped(event), self._on_reply, whole=whole)

    def _listen(self, event: Json, on_reply: Callable[[list[Part]], None], *, whole: bool) -> None:
        try:
            if not whole:
                self._reply.feed(event)
            if whole or self._reply.ended:
                reply, self._on_reply = self._turns.reply(event if whole else self._reply.response()), None
                on_reply(
                    [Part("text", reply.text), *(self._turns.form.read_call(one.raw) for one in reply.calls)]
                )
        except (TypeError, LookupError, AttributeError, ValueError):
            self._on_reply = None  # a reply of some other shape proves nothing

    def _reject(self, refused: Rejection | None) -> None:
        if refused:
            self._stop()
            self._on_rejection(refused)

    def _stop(self) -> None:
        self.end(False)
        self._reading = self.opening = False
        self._buffer = bytearray()
