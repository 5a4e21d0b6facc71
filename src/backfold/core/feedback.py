"""What the provider said about the views that were sent: their usage, or why it refused them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from backfold.core.clearing import is_edited, remove_media
from backfold.core.gauge import Gauge
from backfold.core.rewrite import Layout, Rewrite
from backfold.core.transcript import within
from backfold.formats.rejections import Rejection

_RETRIES = 3  # rejections of one transcript before trying again is called pointless


@dataclass(slots=True)
class Sent:
    layout: Layout
    rewrite: Rewrite
    units: int
    gauge: Gauge
    output_limit: int
    key: bytes = field(init=False)
    original_tokens: int = field(init=False)
    rewritten: bool = field(init=False)
    answered: bool = False

    def __post_init__(self) -> None:
        self.key = self.layout.transcript.keys[-1]
        self.rewritten = bool(self.rewrite or self.layout.stripped(self.rewrite))
        self.original_tokens = self.gauge.tokens(
            self.layout.size(Rewrite()) if self.rewritten else self.units
        )

    def has_old_media(self) -> bool:
        return self._is_current() and bool(remove_media(self.layout, self.rewrite))

    def has_new_media(self) -> bool:
        transcript = self.layout.transcript
        kept = (
            *transcript.entries[: self.layout.frozen.end],
            *transcript.entries[transcript.newest_round() :],
        )
        return any(media.data for entry in kept for part in entry.message.parts for media in part.media)

    def has_reasoning_after_our_edit(self) -> bool:
        layout, transcript = self.layout, self.layout.transcript
        kept_from = max(layout.active(self.rewrite), self.rewrite.stale if layout.binds_reasoning else 0)
        parts = (part for entry in transcript.entries for part in entry.message.parts)
        edited = self.rewrite or layout.frozen.inherited or any(map(is_edited, parts))
        return self._is_current() and bool(edited and within(transcript.signed, kept_from, len(transcript)))

    def _is_current(self) -> bool:
        return self.key == self.layout.transcript.keys[-1]


class Feedback:
    def __init__(self) -> None:
        self.remedy: Literal["bytes", "signature"] | None = None  # for the next turn to apply
        self._last: Sent | None = None
        self._before: Sent | None = None
        self._usage = 0
        self._rejections = 0
        self._unplaced: Rejection | None = None
        self._blind = False

    def sent(self, view: Sent | None) -> None:
        """None: a request that was passed through, whose usage says nothing about our counts."""
        if view is None or self._last is None or self._last.key != view.key:
            self._rejections = 0
        self._before, self._last, self._blind = self._last, view, view is None

    @property
    def last_units(self) -> int:
        return self._last.units if self._last else 0

    def adopt(self, gauge: Gauge) -> bool:
        """An error that came before any view is about the first model that the session sees."""
        rejection, self._unplaced = self._unplaced, None
        if rejection:
            gauge.overflowed(rejection, 0, 0)
        return rejection is not None

    def usage(self, tokens: int) -> None:
        view, before = self._last, self._before
        if view is None or not tokens:
            return
        if before and before.units > view.units:  # usage of the larger, earlier view can arrive late
            if tokens == self._usage:
                return
            nearer = tokens**2 > before.gauge.tokens(before.units) * view.gauge.tokens(view.units)
            view = before if nearer and not before.answered else view
        self.measured(view, tokens)

    def measured(self, view: Sent, tokens: int) -> None:
        view.gauge.observe(view.units, tokens)
        view.answered, self._usage, self._rejections = True, tokens, 0

    def rejected(self, rejection: Rejection, view: Sent | None = None) -> bool:
        """Whether another view may help."""
        view = view or self._last
        if view is None:
            self._unplaced = rejection if rejection.kind == "overflow" and not self._blind else None
            return self._unplaced is not None
        self._rejections += not view.answered
        view.answered = True
        return self._rejections <= _RETRIES and self._adjust(view, rejection)

    def _adjust(self, view: Sent, rejection: Rejection) -> bool:
        if rejection.kind == "signature":
            if ours := view.has_reasoning_after_our_edit():
                view.gauge.binds_reasoning, self.remedy = True, "signature"
            return ours
        if rejection.kind == "bytes" and view.has_old_media():
            self.remedy = "bytes"
            return True
        if rejection.kind == "bytes" and view.has_new_media():  # fewer tokens would hardly be fewer bytes
            return False
        gauge = view.gauge
        gauge.overflowed(rejection, view.units, view.output_limit)
        reserve = 0 if rejection.input_only else min(view.output_limit, rejection.limit // 2)
        if not rejection.limit or gauge.tokens(view.units) <= rejection.limit - reserve:
            # The numbers do not explain it, but this view is known to be too large.
            if view.units * 9 // 10 <= view.layout.frozen.tokens:
                return False
            gauge.ceiling = view.units * 9 // 10
        return True
