"""What the three adapters share: their settings, one model call, and recall."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from backfold import (
    BackfoldError,
    CompressionError,
    Event,
    InvalidRequestError,
    Policy,
    Session,
    SummaryRequest,
    View,
)
from backfold.errors import UnknownWindowError
from backfold.integrations._conversations import Conversations
from backfold.integrations._mirror import Entry, Json, Mirror

Summarizer = Callable[[SummaryRequest], str | Awaitable[str]]

_BROKEN_SIGNATURE = "bound to a different conversation"
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "incomplete")
_REFUSED = ("content_filter", "refusal", "safety")
_USUAL_WINDOW = 128_000


@dataclass
class Call:
    """One model call, with its retries."""

    session: Session
    mirror: Mirror
    entries: list[Entry]
    request: Json
    resumed: bool  # the transcript began under a session that is gone
    fold_now: bool = False

    def prepare(self) -> View:
        with _asking_for_the_window():
            return (self.session.compress if self.fold_now else self.session.prepare)(self.request)

    async def aprepare(self) -> View:
        with _asking_for_the_window():
            return await (self.session.acompress if self.fold_now else self.session.aprepare)(self.request)

    def messages(self, view: View) -> list[Any]:
        return [self.mirror.restored(self.entries, wire) for wire in view.request[self.mirror.list_field]]

    def answered(self, prompt_tokens: int) -> None:
        self.session.observe({"prompt_tokens": prompt_tokens})

    def may_retry(self, error: Exception, overflow: type[Exception]) -> bool:
        """`overflow` is the framework's class for one, which may be in words that a session does not know."""
        if self.session.observe_error(error) or (
            isinstance(error, overflow) and self.session.observe_error("context_length_exceeded")
        ):
            self.fold_now = False
            return True
        # The thinking was signed over the lost session's view. A fold removes it.
        self.fold_now = self.resumed and _BROKEN_SIGNATURE in str(error)
        self.resumed = False
        return self.fold_now


class Adapter:
    def __init__(
        self,
        window: int | None,
        summarizer: str | Summarizer | None,
        policy: Policy | None,
        store: str | None,
        counter: Callable[[str], int] | None,
        on_event: Callable[[Event], object] | None,
    ) -> None:
        self._window = window
        self._store = store
        self._session = partial(
            Session, summarizer=summarizer, policy=policy, counter=counter, on_event=on_event
        )
        self._conversations = Conversations()
        # This also refuses a bad setting now, not in the middle of a run.
        with self._session(window=window, store=store) as session:
            self.recall_tool = session.recall_tool("anthropic")

    def call(
        self, mirror: Mirror, id: str | None, sources: Sequence[Any], envelope: Json, window: int | None
    ) -> Call:
        """`envelope` is the request but for its messages, and `window` is the framework's figure."""
        conversation, entries = self._conversations.find(mirror, id, sources, advance=True)
        window = self._window or window
        session = conversation.sessions.get(window)
        resumed = session is not conversation.latest or session is None
        if session is None:
            # With no id, nothing tells a stored conversation from another's that opens alike.
            name, store = (conversation.root, self._store) if id and conversation.root else (None, None)
            session = self._session(window=window, format=mirror.format, id=name, store=store)
            session = conversation.sessions.setdefault(window, session)
        conversation.latest = session
        return Call(session, mirror, entries, envelope | _body(mirror, entries), resumed)

    async def acall(
        self, mirror: Mirror, id: str | None, sources: Sequence[Any], envelope: Json, window: int | None
    ) -> Call:
        call = partial(self.call, mirror, id, sources, envelope, window)
        return await asyncio.to_thread(call) if self._store else call()  # a new session connects to it

    def recall(self, mirror: Mirror, id: str | None, sources: Sequence[Any], query: str) -> str:
        conversation, entries = self._conversations.find(mirror, id, sources, advance=False)
        if conversation.latest:
            return conversation.latest.recall(query)
        # A restart or a fork came between the model's call and the tool. The transcript still holds
        # the originals, and folding it with the digest makes them searchable at no cost.
        window = self._window or _USUAL_WINDOW
        with Session(window=window, format=mirror.format, policy=Policy(target=0.001)) as session:
            with suppress(CompressionError):
                session.compress(_body(mirror, entries))
            return session.recall(query)


def described(summarize: Summarizer, name: str, listed: int | None, given: int | None) -> Summarizer:
    """Events tell the name. The model's window bounds its chunks, and so does one that the user gave."""
    summarize.__name__ = name
    vars(summarize)["window"] = min(listed, given) if listed and isinstance(given, int) else listed
    return summarize


def summary(text: str, *stop_reasons: object) -> str:
    """A framework model's answer, unless it stopped early."""
    for reason in (str(reason).lower() for reason in stop_reasons):
        if reason in (*_CUT_OFF, *_REFUSED):
            raise BackfoldError(f"the summary was {'cut off' if reason in _CUT_OFF else 'refused'}: {reason}")
    return text


@contextmanager
def _asking_for_the_window() -> Iterator[None]:
    try:
        yield
    except UnknownWindowError as error:
        raise InvalidRequestError(f"{error.cause}: give the adapter a window, as in window=128_000") from None


def _body(mirror: Mirror, entries: Sequence[Entry]) -> Json:
    return {mirror.list_field: [entry.wire for entry in entries]}
