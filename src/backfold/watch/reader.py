"""Who is looking at the page, and when."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from backfold.core.events import Event
from backfold.phrases import catalogue, phrase


@dataclass(frozen=True, slots=True)
class Reader:
    lang: str
    now: float
    with_text: bool
    summarizing: Collection[str] = ()  # the conversations for which a summary is being written

    def say(self, name: str, /, **facts: object) -> str:
        return phrase(f"page.{name}", self.lang, **facts)

    def label(self, kind: str) -> str:
        """A later release may have stored a kind of event that has none here."""
        return catalogue(self.lang).get(f"page.event_{kind}", kind)

    def text(self, text: str) -> str | None:
        return text if text and self.with_text else None

    def event(self, event: Event) -> Event:
        """A summarizer's error may quote the conversation, so it is hidden when the text is."""
        return event if self.with_text or not event.detail else replace(event, detail=None)


def iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
