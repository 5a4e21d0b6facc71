"""A session's state, and what a request, a usage or a provider's error does to it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from backfold import formats
from backfold.core import zones
from backfold.core.counting import envelope_tokens, estimate
from backfold.core.gauge import Gauge
from backfold.core.policy import Policy
from backfold.core.recall import TOOL_NAME, Archive
from backfold.core.rewrite import Edit, Fold, Layout, Place, Rewrite
from backfold.core.text import Count, quote
from backfold.core.transcript import Transcript, nesting, within
from backfold.errors import SettingError, UnknownWindowError
from backfold.formats.base import Format, offers
from backfold.formats.message import Envelope
from backfold.formats.models import Window
from backfold.formats.plain import Json, snapshot

_PINS = 0.2  # of the room; they are never dropped, so too many are refused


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
        self.envelope_tokens = (0, 0)
        self._room = window  # as of the latest request
        self.lookup = lookup
        self._given = form
        self._evident: Format | None = None
        # Every fold and edit is kept, so that a rewind or a fork finds the ones that still stand.
        self._folds: dict[bytes, Fold] = {}
        self._edits: dict[Place, Edit] = {}
        self._gauges: dict[str, Gauge] = {}
        self._windows: dict[str, Window | None] = {}
        self._envelope: object = None
        self._has_recall = False
        self._wandered = False  # the last request left the one before it, so the next may return to it

    @property
    def recall_tokens(self) -> int:
        """The size of one recall result: small enough never to need shortening."""
        return max(150, min(2500, (self._room or 0) // 10))

    def pin(self, text: str) -> None:
        pins = list(dict.fromkeys([*self.pins, quote(text)]))
        if self.too_many(pins):
            tokens = sum(map(self.count, pins))
            raise SettingError(f"the pins would take {tokens} tokens, which is over {_PINS:.0%} of the room")
        self.pins = pins

    def too_many(self, pins: list[str]) -> bool:
        return self._room is not None and sum(map(self.count, pins)) > self._room * _PINS

    def copy_from(self, other: Conversation) -> None:
        self.transcript, self.rewrite = other.transcript.copy(), other.rewrite
        self.archive, self.pins = other.archive.copy(), list(other.pins)
        self._folds, self._edits = dict(other._folds), dict(other._edits)
        self._gauges = {model: replace(gauge) for model, gauge in other._gauges.items()}

    def held_by_server(self, request: Any) -> bool:
        body, _ = formats.unpack(request, self._given)
        forms = [self._given] if self._given else (formats.RESPONSES, formats.ANTHROPIC)
        return body is not None and any(form.envelope(body).server_held for form in forms)

    def read(self, request: Any) -> Scene:
        body, messages = formats.unpack(request, self._given)
        known = len(self.transcript)
        changed = self.transcript.changed(messages)
        form = self._format(body, messages, changed)
        transcript = self.transcript
        if form is not transcript.form:
            transcript, changed = Transcript(form, self.count), list(range(len(messages)))
        envelope = form.envelope(body or {})
        gauge = self.gauge(envelope.model, form)
        budget = self._budget(envelope, form, gauge)
        self._count_envelope(envelope, form)
        common = transcript.update(messages, changed, envelope.model)
        self.transcript = transcript
        frozen = zones.frozen_zone(transcript, self.policy, sum(self.envelope_tokens))
        binds = envelope.binds_reasoning or gauge.binds_reasoning
        layout = Layout(transcript, frozen, binds, envelope.needs_lead, self._has_recall)
        limits = zones.limits(budget, frozen.tokens, gauge, self.policy, estimated=self.estimated)
        self._room = max(limits.room, 1)
        self._match(layout, limits, common, diverged=common < known)
        return Scene(body, messages, envelope, layout, gauge, limits)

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
        if model not in self._gauges:
            self._gauges[model] = Gauge(form.density(model) if self.estimated else 1.0)
        return self._gauges[model]

    def revised(self, layout: Layout, old: Rewrite, fold: Fold | None, edits: dict[Place, Edit]) -> Rewrite:
        """`old` with another fold or more edits. Reasoning that follows any change is stale from now on."""
        edits = {place: edit for place, edit in {**old.edits, **edits}.items() if _in_view(place, fold)}
        differing = [place[0] for place, edit in edits.items() if old.edits.get(place) is not edit]
        first = 0 if fold is not old.fold else min(differing, default=len(layout.transcript))
        return Rewrite(fold, edits, _stale(layout.transcript, first, old.stale))

    def commit(self, rewrite: Rewrite) -> None:
        if rewrite.fold:
            self._folds.pop(rewrite.fold.key, None)  # the newest is tried first
            self._folds[rewrite.fold.key] = rewrite.fold
        for place, edit in rewrite.edits.items():
            if self._edits.get(place) is not edit:
                self._edits[place] = edit
                self.archive.add(self.transcript.entries[place[0]], [place[1]])
        self.rewrite = rewrite

    def _match(self, layout: Layout, limits: zones.Limits, common: int, *, diverged: bool) -> None:
        """Find the fold and the edits that hold for this transcript."""
        transcript, old = layout.transcript, self.rewrite
        frozen = layout.frozen
        folds = self._folds.values()
        fold = next((fold for fold in reversed(folds) if fold.stands(transcript, frozen)), None)
        newest = transcript.newest_round()
        unmoved = fold is old.fold and not diverged and not self._wandered
        self._wandered = diverged
        edits = {
            place: edit
            for place, edit in (old.edits if unmoved else self._edits).items()
            if frozen.end <= place[0] < len(transcript)
            and transcript.entries[place[0]].key == edit.key
            and _in_view(place, fold)
            and (place[0] < newest or edit.kind == "shortened")
        }
        if diverged and layout.size(Rewrite(fold)) < limits.soft:  # a rewind took away their cause
            for place in [place for place, edit in edits.items() if edit.made_at > len(transcript)]:
                del edits[place], self._edits[place]
        if not diverged and fold is old.fold and edits == old.edits:
            return
        differing = [
            place[0] for place in {*edits, *old.edits} if edits.get(place) is not old.edits.get(place)
        ]
        first = 0 if fold is not old.fold else min([*differing, common if diverged else len(transcript)])
        rewrite = Rewrite(fold, edits, _stale(transcript, first, min(old.stale, common)))
        self.rewrite = rewrite if rewrite or not diverged else replace(rewrite, stale=0)

    def _format(self, body: Json | None, messages: list[Any], changed: list[int]) -> Format:
        if self._given:
            return self._given
        if changed[:1] == [0] and len(changed) == len(messages):  # another conversation altogether
            self._evident = None
        self._evident = formats.evident(body, (messages[index] for index in changed)) or self._evident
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
        if self.window is None and not self._windows.get(model):
            self._windows[model] = self.lookup(model)
        listed = Window(self.window, self.window) if self.window else self._windows.get(model)
        if listed is None and not (gauge.window or gauge.input_limit):
            cause = f"the window of model {model!r} is unknown" if model else "the request names no model"
            raise UnknownWindowError(cause)
        window = min(listed.size if listed else math.inf, gauge.window or math.inf)
        reserve = min(envelope.output_limit, window / 2) if form.output_shares_window else 0
        ceiling = gauge.tokens(gauge.ceiling) if gauge.ceiling else math.inf
        input_limit = min(listed.input_limit if listed else math.inf, gauge.input_limit or math.inf)
        return max(1, int(min(window - reserve, input_limit, ceiling)))


def _in_view(place: Place, fold: Fold | None) -> bool:
    return fold is None or place[0] >= fold.cut or place[0] in fold.carried


def _stale(transcript: Transcript, first_change: int, stale: int) -> int:
    """Kept reasoning must be one unbroken run, so when any is stale, all that exists so far is."""
    return len(transcript) if within(transcript.signed, max(first_change, stale), len(transcript)) else stale
