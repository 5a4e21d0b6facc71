"""A session's state, and what a request, a usage or a provider's error does to it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from backfold import formats
from backfold.core import zones
from backfold.core.counting import envelope_tokens, estimate
from backfold.core.gauge import Gauge
from backfold.core.policy import Policy
from backfold.core.recall import TOOL_NAME, Archive, result_tokens
from backfold.core.rewrite import Fold, Layout, Rewrite, in_view
from backfold.core.text import Count, quote
from backfold.core.transcript import Transcript, nesting, within
from backfold.errors import SettingError, UnknownWindowError
from backfold.formats.base import Format, offers
from backfold.formats.message import Envelope
from backfold.formats.models import Window
from backfold.formats.plain import Json, fields, snapshot

_TALLIES = 3  # folds that keep their large tally; an older one falls back on its index
_PINS = 0.2  # of the room; they are never dropped, so too many are refused


@dataclass(frozen=True, slots=True)
class Taken:
    """One request, indexed but not yet matched with a rewrite."""

    body: Json | None
    messages: list[Any]
    envelope: Envelope


@dataclass(frozen=True, slots=True)
class Scene:
    """One request, read."""

    body: Json | None
    messages: list[Any]
    envelope: Envelope
    layout: Layout
    gauge: Gauge
    limits: zones.Limits

    @property
    def thresholds(self) -> zones.Thresholds:
        limits, tokens = self.limits, self.gauge.tokens
        return zones.Thresholds(limits.budget_tokens, tokens(limits.soft), tokens(limits.hard))


class Conversation:
    def __init__(
        self,
        policy: Policy,
        window: int | None,
        lookup: Callable[[str], Window | None],
        form: Format | None = None,
        counter: Count | None = None,
    ) -> None:
        self.policy = policy
        self.window = window
        self.count: Count = (lambda text: math.ceil(counter(text))) if counter else estimate
        self.estimated = counter is None
        self.transcript = Transcript(form or formats.OPENAI, self.count)
        self.rewrite = Rewrite()  # the one that holds for the transcript
        self.archive = Archive()
        self.pins: list[str] = []
        self.references: Callable[[bytes], str] | None = None
        self.envelope_tokens = (0, 0)
        self._room = window  # as of the latest request
        self.lookup: Callable[[str], Window | None] = cache(lookup)
        self._given = form
        self._evident: Format | None = None
        # Kept by prefix key, so that a rewind or a fork goes on from where its own prefix stood.
        self._folds: dict[bytes, Fold] = {}
        self._rewrites: dict[bytes, Rewrite] = {}
        self.gauges: dict[str, Gauge] = {}
        self.taken: Taken | None = None
        self._matched: tuple[int, bytes | None] = 0, b""  # the last request's length and key
        self._envelope: object = None
        self._has_recall = False

    @property
    def recall_tokens(self) -> int:
        return result_tokens(self._room or 0)

    @property
    def extended(self) -> int | None:
        """The last request's length, if the transcript extends it."""
        length, key = self._matched
        return length if self.transcript.keys[length : length + 1] == [key] else None

    def pin(self, text: str) -> None:
        pins = list(dict.fromkeys([*self.pins, quote(text)]))
        if self.too_many(pins):
            tokens = sum(map(self.count, pins))
            raise SettingError(f"the pins would take {tokens} tokens, which is over {_PINS:.0%} of the room")
        self.pins = pins

    def too_many(self, pins: list[str]) -> bool:
        return self._room is not None and sum(map(self.count, pins)) > self._room * _PINS

    def copy_from(self, other: Conversation, common: int) -> None:
        """Take what the other knows about its first `common` messages."""
        self.transcript, self._matched = other.transcript.copy(), other._matched
        keys = self.transcript.keys[: common + 1]
        self._rewrites = {key: other._rewrites[key] for key in keys if key in other._rewrites}
        shared = set(keys)
        self._folds = {key: fold for key, fold in other._folds.items() if key in shared}
        self.gauges = {model: replace(gauge) for model, gauge in other.gauges.items()}

    def held_by_server(self, request: Any) -> bool:
        body = None if isinstance(request, list) else fields(request)
        form = self._given or (formats.ANTHROPIC if "messages" in (body or ()) else formats.RESPONSES)
        return body is not None and form.envelope(body).server_held

    def take(self, request: Any) -> Taken:
        self.taken = None
        body, messages = formats.unpack(request, self._given)
        changed = self.transcript.changed(messages)
        form = self._format(body, messages, changed)
        transcript = self.transcript
        if form is not transcript.form:
            transcript, changed = Transcript(form, self.count), list(range(len(messages)))
        envelope = form.envelope(body or {})
        self._count_envelope(envelope, form)
        transcript.update(messages, changed, envelope.model)
        self.transcript = transcript
        self.taken = Taken(body, messages, envelope)
        return self.taken

    def read(self, request: Any, taken: Taken | None = None) -> Scene:
        """`taken` saves comparing the messages again, unless another request has come in since."""
        taken = taken if taken and taken is self.taken else self.take(request)
        self.taken = None
        transcript, envelope = self.transcript, taken.envelope
        gauge = self.gauge(envelope.model, transcript.form)
        budget = self._budget(envelope, transcript.form, gauge)
        frozen = zones.frozen_zone(transcript, self.policy, sum(self.envelope_tokens))
        binds = envelope.binds_reasoning or gauge.binds_reasoning
        layout = Layout(transcript, frozen, binds, envelope.needs_lead, self._has_recall)
        limits = zones.limits(budget, frozen.tokens, gauge, self.policy, estimated=self.estimated)
        self._room = max(limits.room, 1)
        self._match(layout, limits)
        return Scene(taken.body, taken.messages, envelope, layout, gauge, limits)

    def request(self, scene: Scene) -> Any:
        """What to send, under the rewrite that holds."""
        layout = scene.layout
        if not (self.rewrite or layout.stripped(self.rewrite) or layout.frozen.inherited):
            return formats.copied(scene.body, scene.messages)
        messages = layout.build(scene.messages, self.rewrite)
        if scene.body is None:
            return messages
        return self.transcript.form.finish(scene.body, messages, binds_reasoning=layout.binds_reasoning)

    def gauge(self, model: str, form: Format) -> Gauge:
        if model not in self.gauges:
            self.gauges[model] = Gauge(form.density(model) if self.estimated else 1.0)
        return self.gauges[model]

    def commit(self, rewrite: Rewrite) -> None:
        if rewrite.fold and rewrite.fold is not self.rewrite.fold:
            self._keep(rewrite.fold)
        for place, edit in rewrite.edits.items():
            if self.rewrite.edits.get(place) is not edit:
                self.archive.add(self.transcript.entries[place[0]], [place[1]])
        self.rewrite = self._rewrites[self.transcript.keys[-1]] = rewrite

    def _keep(self, fold: Fold) -> None:
        self._folds.pop(fold.key, None)  # the newest is tried first
        self._folds[fold.key] = fold
        for older in list(self._folds.values())[-_TALLIES - 1 : -_TALLIES]:
            older.tally.release()

    def remember_fold(self, fold: Fold) -> None:
        """One that another session made. The next request is matched afresh, so that it can use it."""
        self._keep(fold)
        self._matched = 0, None

    def remember(self, length: int, key: bytes, rewrite: Rewrite, *, latest: bool) -> None:
        """The rewrite under which another session sent this prefix, perhaps as the last request."""
        self._matched = (length, key) if latest else self._matched
        if rewrite.fold:
            self._keep(rewrite.fold)
        self._rewrites[key] = rewrite

    def _match(self, layout: Layout, limits: zones.Limits) -> None:
        """Find the rewrite that holds."""
        transcript, frozen, keys = layout.transcript, layout.frozen, layout.transcript.keys
        seen = next((length for length in range(len(transcript), 0, -1) if keys[length] in self._rewrites), 0)
        old = self._rewrites[keys[seen]] if seen else Rewrite()
        fold = old.fold if old.fold and old.fold.stands(transcript, frozen) else None
        jumped = seen != self.extended
        self._matched = len(transcript), keys[-1]
        if jumped or fold is not old.fold:
            # A fold that a side request needed for its smaller budget is used only where one is due.
            due = layout.size(Rewrite(fold)) >= limits.soft
            others = (other for other in reversed(self._folds.values()) if due or limits.like(other.budget))
            standing = (other for other in others if other.stands(transcript, frozen))
            # One that landed after its turn had ended lacks what a rewind into that turn needs.
            newest = next(
                (other for other in standing if {*layout.lead(other.cut)} <= {*other.carried}), None
            )
            fold = newest if newest and (fold is None or newest.cut > fold.cut) else fold
        edits = {at: edit for at, edit in old.edits.items() if at[0] >= frozen.end and in_view(at, fold)}
        first_change = len(transcript)
        if fold is not old.fold or len(edits) != len(old.edits):
            first_change = 0
        elif jumped and old:  # only the first reply after `seen` is known to have been made under `old`
            first_change = (*within(transcript.starts, seen + 1, first_change), first_change)[0]
        if first_change < len(transcript):
            old = Rewrite(fold, edits, layout.stale_after(first_change, old.stale))
        self.rewrite = self._rewrites[keys[-1]] = old

    def _format(self, body: Json | None, messages: list[Any], changed: list[int]) -> Format:
        if self._given:
            return self._given
        if 2 * len(changed) > len(messages):  # perhaps another conversation altogether
            self._evident = formats.evident(body, messages)
        elif self._evident is not formats.OPENAI:  # whose compatible servers borrow others' blocks
            self._evident = formats.evident(body, [messages[index] for index in changed]) or self._evident
        fits = self._evident and (body is None or self._evident.list_field in body)
        return self._evident if self._evident and fits else formats.likely(body, messages)

    def _count_envelope(self, envelope: Envelope, form: Format) -> None:
        seen = [form.name, envelope.model, envelope.system, envelope.tools]
        with nesting("tools"):
            if self._envelope != seen:
                self.envelope_tokens = envelope_tokens(envelope, form, self.count)
                self._has_recall = offers(envelope.tools, TOOL_NAME)
                self._envelope = snapshot(seen)

    def _budget(self, envelope: Envelope, form: Format, gauge: Gauge) -> int:
        model = envelope.model
        listed = Window(self.window, self.window) if self.window else self.lookup(model)
        if listed is None and not (gauge.window or gauge.input_limit):
            cause = f"the window of model {model!r} is unknown" if model else "the request names no model"
            raise UnknownWindowError(cause)
        window = min(listed.size if listed else math.inf, gauge.window or math.inf)
        reserve = min(envelope.output_limit, window / 2) if form.output_shares_window else 0
        ceiling = gauge.tokens(gauge.ceiling) if gauge.ceiling else math.inf
        input_limit = min(listed.input_limit if listed else math.inf, gauge.input_limit or math.inf)
        return max(1, int(min(window - reserve, input_limit, ceiling)))
