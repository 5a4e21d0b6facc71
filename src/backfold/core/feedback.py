"""What the provider said about the views that were sent: their usage, or why it refused them."""

from __future__ import annotations

from msgspec import Struct

from backfold.core.edits import remove_media
from backfold.core.learned import Calibration, Learned, Scale
from backfold.core.rewrite import Fold, Layout, Rewrite, in_view
from backfold.core.state import State
from backfold.core.turn import Turn
from backfold.providers.rejections import BAD_REQUEST, Rejection
from backfold.providers.replies import Usage
from backfold.transcript.transcript import within

_RETRIES = 3  # after this many rejections of one transcript, no retry is advised
LEAST_SUSPECT = 16_000  # tokens; whatever the real window is, a smaller view is taken to fit it


class Sent(Struct):
    """The facts about a sent view that are needed to learn from the provider's answer to it."""

    layout: Layout
    rewrite: Rewrite
    units: int
    output_limit: int
    rewritten: bool
    original_tokens: int  # of the request itself
    cached: int  # the tokens that the provider's cache should hold
    tag: int  # of its turn
    window_is_known: bool  # and not only assumed
    answered: bool = False

    @classmethod
    def of(cls, turn: Turn) -> Sent:
        layout, rewrite = turn.layout, turn.rewrite
        rewritten = bool(rewrite or layout.stripped(rewrite))
        whole = (
            layout.frozen.tokens
            + turn.state.learned.last_units
            - layout.transcript.tokens(0, layout.frozen.end)
        )
        original = layout.scale.tokens(whole if rewritten else turn.size)
        warm = turn.warmth.length if rewrite is turn.arrived else 0  # a changed view misses the cache
        cached = warm and layout.scale.tokens(turn.size - layout.tokens_from(warm, rewrite))
        limit = turn.request.envelope.output_limit
        known = bool(turn.window and not turn.window.assumed_from)
        return cls(layout, rewrite, turn.size, limit, rewritten, original, cached, turn.tag, known)

    @property
    def tokens(self) -> int:
        return self.layout.scale.tokens(self.units)

    @property
    def key(self) -> bytes:
        """Of the request's messages."""
        return self.layout.transcript.keys[-1]

    def may_be_too_large(self) -> bool:
        near = self.layout.limits.budget_tokens // 2
        return self.tokens >= (near if self.window_is_known else min(near, LEAST_SUSPECT))

    def has_new_media(self) -> bool:
        transcript = self.layout.transcript
        kept = (
            *transcript.entries[: self.layout.frozen.end],
            *transcript.entries[transcript.newest_round() :],
        )
        return any(media.data for entry in kept for part in entry.message.parts for media in part.media)

    def has_signed_reasoning(self) -> bool:
        layout, fold = self.layout, self.rewrite.fold
        signed = within(layout.transcript.signed, layout.frozen.live, len(layout.transcript))
        sent = {index for index in signed if index < layout.frozen.end or in_view((index, 0), fold)}
        return bool(sent.difference(layout.stripped(self.rewrite)))


class _Trial(Struct, frozen=True):
    """A smaller view is being tried, to see whether a refusal with no known reason was an overflow."""

    refused: Sent
    ceiling: int | None  # as it was before

    def may_go_on_from(self, view: Sent) -> bool:
        """Whether this is the smaller view that was tried, and may still be too large itself."""
        is_ours = view.key == self.refused.key and view.units < self.refused.units
        return is_ours and view.tokens >= LEAST_SUSPECT


class Feedback:
    """Tells which view an answer is about, and writes what it teaches into `Learned`."""

    def __init__(self) -> None:
        self.last: Sent | None = None
        self._before: Sent | None = None
        self._usage = 0
        self._rejections = 0
        self._early: Rejection | None = None  # an overflow that came before any view
        self._trial: _Trial | None = None
        # A trial that was refused too. It may go on, but no other starts until the provider has taken a view.
        self._in_vain: _Trial | None = None
        self._largest = 0  # the units of the largest view that it has taken
        self._told_of: Fold | None = None  # the last fold of which the user knows that it cost reasoning
        self.passed_through = False

    def sent(self, view: Sent | None) -> None:
        """Note the view that went out. None is a request that passed through, so its usage is ignored."""
        if not (view and self.last and self.last.key == view.key):
            self._rejections, self._trial = 0, None
        self._before, self.last, self.passed_through = self.last, view, view is None

    def apply_early(self, calibration: Calibration) -> None:
        """An error that came before any view is about the first model that the conversation uses."""
        rejection, self._early = self._early, None
        if rejection:
            calibration.overflowed(rejection, 0, 0)

    def usage(self, learned: Learned, usage: Usage, view: Sent | None = None) -> None:
        if (tokens := usage.prompt) and (view := view or self._measured_by(tokens)):
            if not view.answered:
                learned.cache.observe(min(view.cached, tokens), usage.cached)
            learned.calibration(view.layout.transcript.model).observe(view.units, tokens)
            view.answered, self._usage, self._rejections = True, tokens, 0
            self._largest = max(self._largest, view.units)
            self.taken()

    def taken(self) -> None:
        """The provider has taken a view, so any trial has shown that its size was at fault."""
        self._trial = self._in_vain = None

    def failed(self, state: State, status: int) -> None:
        """A request has failed. If it was a trial, nothing was learned, and the conversation is as before."""
        trial = self._trial
        if trial:
            transcript = trial.refused.layout.transcript
            state.learned.calibration(transcript.model).ceiling = trial.ceiling
            state.commit(trial.refused.rewrite, transcript)
            self._trial, self._in_vain = None, trial if status in BAD_REQUEST else None

    def lost_reasoning(self, usage: Usage, view: Sent | None) -> Sent | None:
        """The view, if its fold has made the provider drop reasoning, and that is news."""
        view = view or self.last
        if not (usage.dropped and view and view.rewrite.fold) or view.rewrite.fold is self._told_of:
            return None
        self._told_of = view.rewrite.fold
        return view

    def rejected(self, state: State, rejection: Rejection, view: Sent | None = None) -> bool:
        """Whether another view may help."""
        view = view or self.last
        if view is None:
            self._early = rejection if rejection.kind == "overflow" and not self.passed_through else None
            return self._early is not None
        if not view.answered:
            self._rejections += 1
        view.answered = True
        if self._rejections > _RETRIES:
            return False
        if rejection.kind == "unexplained":
            return self._start_trial(state, view, rejection)
        return _adjust(state.learned, view, rejection)

    def _start_trial(self, state: State, view: Sent, rejection: Rejection) -> bool:
        earlier, transcript = self._in_vain, view.layout.transcript
        is_suspect = earlier.may_go_on_from(view) if earlier else view.may_be_too_large()
        if view.units <= self._largest or not is_suspect:
            return False
        trial = earlier or _Trial(view, state.learned.calibration(transcript.model).ceiling)
        self._trial = trial if _adjust(state.learned, view, rejection) else None
        if self._trial and earlier:  # The fold that was taken back is paid for, so the next one builds on it.
            state.commit(view.rewrite, transcript)
        return self._trial is not None

    def _measured_by(self, tokens: int) -> Sent | None:
        """The view that this usage is for: the last one, or the larger one before it if usage came late."""
        view, before = self.last, self._before
        if not (view and before and before.units > view.units):
            return view
        if tokens == self._usage:
            return None
        # The usage belongs to whichever of the two it is nearer to, by ratio.
        return before if tokens**2 > before.tokens * view.tokens and not before.answered else view


def _adjust(learned: Learned, view: Sent, rejection: Rejection) -> bool:
    """Notes what the next view must do differently. False if no view would fare better."""
    layout = view.layout
    calibration = learned.calibration(layout.transcript.model)
    if rejection.kind == "signature":
        # Even an unchanged view may hold thinking that was signed over a fold which is lost by now.
        if helps := view.has_signed_reasoning():
            calibration.binds_reasoning, learned.remedy = True, "signature"
        return helps
    if rejection.kind in ("bytes", "media") and remove_media(layout, view.rewrite):
        learned.remedy = "bytes"
        return True
    if rejection.kind == "media":
        return False
    if rejection.kind == "bytes" and view.has_new_media():  # fewer tokens would hardly be fewer bytes
        return False
    calibration.overflowed(rejection, view.units, view.output_limit)
    reserve = 0 if rejection.input_only else min(view.output_limit, rejection.limit // 2)
    tokens = Scale(calibration, layout.scale.density).tokens(view.units)
    if not rejection.limit or tokens <= rejection.limit - reserve:
        # The error's numbers do not explain the rejection, so the next view is held to 90% of this one.
        if view.units * 9 // 10 <= layout.frozen.tokens:
            return False
        calibration.ceiling = view.units * 9 // 10
    return True
