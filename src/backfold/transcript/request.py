"""Reading a request. The previous request serves as a cache, which saves time and nothing else."""

from __future__ import annotations

import math
from hashlib import sha256
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from backfold import providers
from backfold.clients.calls import RECALL_TOOL
from backfold.errors import NestingError
from backfold.providers import offers, unknown_fields
from backfold.providers.base import Provider
from backfold.providers.message import Envelope, unmarked
from backfold.providers.plain import Json, dumps, items, plain, snapshot
from backfold.text import Count
from backfold.transcript.counting import envelope_tokens, estimate
from backfold.transcript.redaction import Redact
from backfold.transcript.transcript import Transcript, Whose


class Preamble(Struct, frozen=True):
    """What stands before the messages: the system text and the tools."""

    source: object = None  # a private copy, to notice a change
    tokens: tuple[int, int] = (0, 0)
    has_recall: bool = False
    hash: bytes = b""


class Request(Struct, frozen=True):
    body: Json | None  # None for a bare list of messages
    messages: list[Any]
    envelope: Envelope
    transcript: Transcript
    preamble: Preamble
    estimated: bool  # False with the caller's own counter
    given: Provider | None  # the format that the caller named
    evident: Provider | None  # the format that the messages have shown so far

    @classmethod
    def blank(
        cls,
        form: Provider | None = None,
        counter: Count | None = None,
        *,
        whose: Whose = "conversation",
        redact: Redact | None = None,
    ) -> Request:
        """An empty request, on which `read` is called for a conversation's first one."""
        count: Count = (lambda text: math.ceil(counter(text))) if counter else estimate
        transcript = Transcript(form or providers.likely(None, []), count, whose=whose, redact=redact)
        return cls(None, [], Envelope(), transcript, Preamble(), counter is None, form, None)

    def read(self, request: Any, changed: list[int] | None = None) -> Request:
        """Reads the next request, a body or a list. `changed` lists the messages that differ, if known."""
        body, messages = providers.unpack(request, self.given)
        transcript = self.transcript
        changed = transcript.differences(messages) if changed is None else changed
        form, evident = self._detect(body, messages, changed)
        if form is not transcript.form:
            transcript = Transcript(form, transcript.count, whose=transcript.whose, redact=transcript.redact)
            changed = list(range(len(messages)))
        envelope = form.envelope(body or {})
        preamble = self._preamble(body or {}, envelope, form)
        transcript = transcript.updated(messages, changed, envelope.model)
        return Request(body, messages, envelope, transcript, preamble, self.estimated, self.given, evident)

    def as_cache(self) -> Request:
        """A copy to keep for the next `read`. It drops the caller's objects, so that they can be freed."""
        return replace(self, body=None, messages=[])

    def _detect(
        self, body: Json | None, messages: list[Any], changed: list[int]
    ) -> tuple[Provider, Provider | None]:
        is_new = 2 * len(changed) > len(messages)  # perhaps another conversation altogether
        if self.given:
            if is_new:
                providers.check_format(self.given, body, messages)
            return self.given, None
        if is_new:
            evident = providers.evident(body, messages)
        else:
            evident = providers.still_evident(self.evident, body, messages, changed)
        fits = evident and (body is None or evident.list_field in body)
        return evident if evident and fits else providers.likely(body, messages), evident

    def _preamble(self, body: Json, envelope: Envelope, form: Provider) -> Preamble:
        # A field that we do not read may also put private text before the model, as a prompt's variables do.
        unknown = unknown_fields(body) if self.transcript.whose == "anyone" else None
        source = [form.name, envelope.model, envelope.system, envelope.tools, unknown]
        try:
            if self.preamble.source == source:
                return self.preamble
            system = sha256(
                dumps(form.system_texts(plain(envelope.system))).encode("utf-8", "replace")
            ).digest()
            tokens = envelope_tokens(envelope, form, self.transcript.count)
            tools = dumps([unmarked(tool) for tool in items(plain(envelope.tools))])
            rest = tools + dumps(plain(unknown)) if unknown else tools
            hash = sha256(system + rest.encode("utf-8", "replace")).digest()[:12]
            return Preamble(snapshot(source), tokens, offers(envelope.tools, RECALL_TOOL), hash)
        except RecursionError:
            raise NestingError("tools") from None
