"""One conversation's turns. `Session`, the relay, the adapters and `replay` all go through this.

A turn is a generator that yields what to wait for, so sync and async callers share it:

    load what other processes did -> take a step of the ladder -> save -> end, or wait and step again
"""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from backfold import providers
from backfold.core import fallbacks, ladder
from backfold.core.events import CompressionError, Event, View
from backfold.core.feedback import Feedback, Sent
from backfold.core.folding import DIGEST, Failure, Written
from backfold.core.policy import Policy
from backfold.core.state import Job, State
from backfold.core.turn import Turn
from backfold.errors import BackfoldError, RedactionError, SettingError
from backfold.memory.text import merged_pins, new_pin, standing_pins
from backfold.providers.base import Provider
from backfold.providers.message import Part
from backfold.providers.price_list import prices_of
from backfold.providers.rejections import BAD_REQUEST, Rejection
from backfold.providers.replies import Usage
from backfold.recall import answering, archive
from backfold.session.config import Runtime
from backfold.session.jobs import JobSlot, JobThread
from backfold.store.scope import Scope
from backfold.summarizers.model import ModelSummarizer
from backfold.summarizers.request import Summarizer
from backfold.summarizers.writer import Leftovers, Writer
from backfold.transcript.labels import Tip
from backfold.transcript.seal import Seal
from backfold.transcript.transcript import Transcript
from backfold.waiting import Waits, after_forks, aside
from backfold.watch.tracing import Tracing

if TYPE_CHECKING:
    from backfold.store.client import StoreCall
    from backfold.store.conversation import StoredConversation

log = logging.getLogger("backfold")

_LEVELS = MappingProxyType({"failed": logging.WARNING, "unused": logging.WARNING, "started": logging.DEBUG})
_GRACE = 0.25  # seconds
_MESSAGE_BYTES = 1_500  # of memory, beside its text

# A step ends with the view, with a job to wait for, or with an error.
_StepEnd = tuple[View[Any], Sent] | JobThread | CompressionError


def is_heavy(size: int, messages: int, changed: int = 0) -> bool:
    """Whether work on a request of `size` bytes would hold up the others on an event loop."""
    return size > 2 << 20 or messages > 4_000 or changed > 50


class Driver:
    def __init__(
        self,
        id: str,
        runtime: Runtime,
        scope: Scope | None = None,
        form: Provider | None = None,
        *,
        named: bool = False,
    ) -> None:
        """With a `scope`, the conversation is kept in the runtime's store. `named`: its id was given."""
        self.id = id
        self.scope = scope or Scope()
        self.used_at = runtime.clock.now()
        self.state = State()
        self.latest = runtime.config.blank(form)  # the last request, as a cache for reading the next
        self.room: int | None = None  # the room that the last request's frozen zone left
        self.tip: Tip | None = None  # a pool sets it, for a conversation that has only a label
        self.was_answered = False  # by the provider, which has thus taken its credential
        self._runtime = runtime
        self._shown_id, self._is_named = self.scope.name or id, named or bool(self.scope.name)
        self._count = self.latest.transcript.count
        self._feedback = Feedback()
        self._leftovers = Leftovers()
        self._closed = False
        self._stored: StoredConversation | None = None
        self._start_afresh()
        after_forks(self._start_afresh)

    def _start_afresh(self) -> None:
        """A forked process runs this again, since it has its parent's locks and job but not their threads."""
        runtime, before = self._runtime, self._stored
        self._lock = threading.RLock()  # never held while waiting, or while calling `on_event`
        self._slot, self.state.job = JobSlot(keeps_stopped=not runtime.config.background), None
        self._turns = 0  # that are being taken
        self._waiting = 0  # of those, for a summary
        if (client := runtime.store_client) and (self.scope.id or self.scope.tenant):
            from backfold.store.conversation import StoredConversation  # loaded only with a store
            from backfold.watch.journal import Journal

            self._journal = Journal(runtime.on_totals, shadow=self.scope.shadow)
            self._stored = StoredConversation(
                client, self.id, self.scope, self._count, self._lock, runtime.clock, self._journal
            )
            self._stored.unsaved_pins = before.unsaved_pins if before else []

    def inherit(self, other: Driver, transcript: Transcript, wanted: Callable[[Seal], bool]) -> None:
        """Starts from what another conversation has made of the same prefixes. It takes no lock."""
        job_thread = other._slot.thread
        self.state = other.state.inherited(transcript, wanted)
        self.state.job = self._slot.borrow(job_thread, self.state.job)

    # Taking a turn

    def read(
        self, request: Any, form: Provider | None, *, on_loop: bool = False, size: int = 0
    ) -> Waits[Turn]:
        """Reads a request that is known to be this conversation's. With no `form`, that is detected."""
        length = len(providers.unpack(request, form)[1]) if on_loop else 0
        heavy = on_loop and is_heavy(size, length, length - len(self.latest.transcript))
        cache = self.latest if self.latest.given is form else replace(self.latest, given=form)
        read = yield from aside(partial(cache.read, request), heavy=heavy)
        if self._stored:
            read = yield from self._stored.with_whole_keys(read)
        self.latest = read.as_cache()
        return Turn(read, heavy=heavy)

    def take(self, turn: Turn) -> Waits[tuple[View, Sent]]:
        """Gives the view to send. Even if this raises, the turn has its events and its waiting time."""
        turn.begin(int.from_bytes(os.urandom(4)) or 1)
        turn.conversation, turn.prices_of = self._shown_id, prices_of
        turn.summarizer_name = _name(turn.summarizer) if turn.summarizer else None
        turn.background = self._runtime.config.background
        turn.has_session = not self.scope.tenant  # a tenant's conversations are known only by their requests
        folded = False
        with self._lock:
            self._turns += 1
        try:
            if turn.trims:
                yield from self._trim(turn.request.transcript)
            if self._stored and not self._closed:
                yield from self._stored.load(turn, self.state)
            view, sent = yield from self._steps(turn)
            folded = bool(sent.rewrite.fold or sent.layout.frozen.inherited)
            return view, sent
        finally:
            self._end_turn(turn.tag)
            if tracing := self._tracing():
                tracing.turn(turn.events, folded=folded)

    @property
    def is_waited_for(self) -> bool:
        """Whether a request stands still until the summary is written."""
        return self._waiting > 0

    def pass_through(self, reason: str) -> Event:
        """Tells of a request that goes out unread. The answer to it will say nothing about our counts."""
        with self._lock:
            self._check_open()
            is_first = not self._feedback.passed_through
            self._feedback.sent(None)
        event = self._event_of(None, "skipped", reason)
        self._report(event, logging.WARNING if is_first else logging.INFO)
        if tracing := self._tracing():
            tracing.turn([event], folded=False)
        return event

    def _steps(self, turn: Turn) -> Waits[tuple[View, Sent]]:
        clock, patience = self._runtime.clock, turn.patience or turn.policy.timeout
        outcome = yield from self._saved_step(turn)
        began = clock.elapsed()
        deadline = began + patience
        while isinstance(outcome, JobThread):
            outcome.hurry()
            with self._lock:
                self._waiting += 1
            try:
                finished = yield outcome, max(0.0, deadline - clock.elapsed())
                while not finished and (more := outcome.overtime(patience)):
                    deadline = clock.elapsed() + more
                    finished = yield outcome, more
                # A summary call that began with this wait times out just after it. The short grace lets the
                # breaker count that timeout first.
                turn.expired = not (finished or (yield outcome, outcome.grace(_GRACE)))
            finally:
                turn.waited = clock.elapsed() - began
                with self._lock:
                    self._waiting -= 1
            outcome = yield from self._saved_step(turn)
        if isinstance(outcome, CompressionError):
            raise outcome
        return outcome

    def _saved_step(self, turn: Turn) -> Waits[_StepEnd]:
        stored, transcript = self._stored, turn.request.transcript
        if stored and turn.heavy and (end := self.state.furthest(transcript)):
            self._note_stored(transcript)
            yield from stored.save_ahead(turn.request, end)
        told = len(turn.events)
        try:
            outcome, saving = yield from aside(partial(self._step, turn), heavy=turn.heavy)
        finally:
            for event in turn.events[told:]:
                self._report(event, _LEVELS.get(event.kind, logging.INFO))
        # The save comes before the view is sent, so that a restart sends the same view.
        if stored and saving and (turn.events or not self._runtime.saves_behind):
            yield from stored.client.outcome(saving)
        return outcome

    def _step(self, turn: Turn) -> tuple[_StepEnd, StoreCall[bool] | None]:
        """Takes one step under the lock, and submits its save."""
        with self._lock:
            self._check_open()
            state, last = self.state, self._feedback.last
            self.used_at = self._runtime.clock.now()
            self._feedback.apply_early(state.learned.calibration(turn.request.envelope.model))
            turn.begin_step(state, self.used_at)
            self.room = max(turn.limits.room, 1)
            ending: tuple[View, Sent] | CompressionError | None
            try:
                ending = None if ladder.step(turn, last.units if last else 0) else self._view(turn)
            except CompressionError as error:
                ending = error
                self._feedback.failed(state, BAD_REQUEST[0])
            finally:
                self._slot.stop_unless(state.job)
            self._note_stored(turn.request.transcript)
            saving = None
            if self._stored:
                sent = ending[1] if isinstance(ending, tuple) else None
                rows = self._journal.record(turn, sent, ended=ending is not None and not turn.hands_over)
                saving = self._stored.save(turn, self.tip, rows)
            if turn.background or not ending:  # after the save, since a lease needs its conversation's row
                self._run_job(turn)
            outcome = ending or self._slot.thread
            assert outcome is not None
            return outcome, saving

    def _view(self, turn: Turn) -> tuple[View, Sent]:
        sent = Sent.of(turn)
        self._feedback.sent(sent)
        view = View(
            request=turn.layout.view(turn.request, turn.rewrite),
            tokens=sent.tokens,
            events=list(turn.events),
            estimated=turn.request.estimated,
            fold_due=turn.fold_due,
        )
        return view, sent

    def _end_turn(self, tag: int) -> None:
        with self._lock:
            if self._stored and self._journal.stop_waiting(tag):  # its caller gave up
                self._amend()
            self._turns -= 1
            running = self._slot.thread and self._slot.thread.job.outcome is None
            if running and not (self._runtime.config.background or self._turns):
                self._stop_job()

    def _trim(self, transcript: Transcript) -> Waits[None]:
        """Drops what was made of messages that the client no longer sends."""
        with self._lock:
            self.state.drop_all_but(transcript)
            self.state.archive = archive.Archive()
            if not self._stored:
                return
            self._journal.clear()
        yield from self._stored.trim()

    # The job

    def wait(self, seconds: float | None) -> Waits[bool]:
        """False if the summary is still running."""
        job_thread = self._slot.thread
        return job_thread is None or (yield job_thread, seconds)

    def cancel(self, *, for_good: bool = False) -> None:
        """Stops the summary. Unless the driver is closed `for_good`, no other process may use it either."""
        with self._lock:
            self._closed = self._closed or for_good
            if self._slot.thread and self._slot.thread.lease and not for_good:
                self._slot.thread.lease.withdraw()
            self._stop_job()

    def close(self) -> None:
        """Also tells what a summary cost that no turn will use. A stored one is told of where it lands."""
        with self._lock:
            job, last = self.state.job, self._feedback.last
            spent = job.outcome.spent if job and job.outcome and not self._stored else None
            self.cancel(for_good=True)
        if spent and spent.input_tokens:
            event = self._event_of(last, "skipped", "closed", **spent.event_fields())
            self._report(event, logging.INFO)

    def _stop_job(self) -> None:
        self.state.job = None
        self._slot.stop_unless(None)

    def _run_job(self, turn: Turn) -> None:
        job, runtime = self.state.job, self._runtime
        if job and not self._slot.thread:
            summarizer = None if job.by_digest else turn.summarizer
            name = _name(summarizer) if summarizer else DIGEST
            count, redact = turn.request.transcript.count, turn.request.transcript.redact
            writer = Writer(summarizer, name, turn.policy, count, self._leftovers, redact)
            finish = partial(self._finish, job, turn.policy, name)
            lease = self._stored and self._stored.lease(job)
            self._slot.thread = runtime.job_thread(
                job, writer, turn.loop, finish, runtime.queue, lease, self._tracing(), self.scope.tenant
            )
        if self._slot.thread:
            self._slot.thread.start()

    def _finish(
        self, job: Job, policy: Policy, name: str, outcome: Written | Failure, seconds: float | None
    ) -> None:
        cancelled = isinstance(outcome, Failure) and not outcome.counts
        if self._runtime.on_summary and seconds is not None and not cancelled:
            self._runtime.on_summary(seconds, isinstance(outcome, Written))
        with self._lock:
            now = self._runtime.clock.now()
            ladder.finish(self.state, job, outcome, policy, now)
            if self._stored and seconds is not None and not self._closed:
                self._stored.add_to_log(self._journal.summarized(now, name, outcome))
            self._amend()

    # What the provider answered. Each `sent` defaults to the last view.

    def answered(self, usage: Usage, sent: Sent | None = None) -> None:
        self.measured(usage, sent)
        if usage.prompt:
            self.ended(sent, usage)

    def measured(self, usage: Usage, sent: Sent | None) -> None:
        """Learns from a prompt's usage, which a stream may tell long before it ends."""
        with self._lock:
            self.state.learned.active_at = self._runtime.clock.now()
            self._feedback.usage(self.state.learned, usage, sent)
            costly = self._feedback.lost_reasoning(usage, sent)
            self._amend()
        if costly:
            self._report(self._event_of(costly, "stripped", "provider"), logging.WARNING)

    def ended(self, sent: Sent | int | None, usage: Usage | None = None, error: int | None = None) -> None:
        """Records how the request with this view or tag ended. `error` is its status, or 0 if it had none."""
        with self._lock:
            sent = sent or self._feedback.last or 0
            self.was_answered = self.was_answered or error is None
            if error is None:
                self._feedback.taken()
            else:
                self._feedback.failed(self.state, error)
            if self._stored and not self._closed:
                before, tag = self._journal.about, sent if isinstance(sent, int) else sent.tag
                self._stored.add_to_log(self._journal.answered(tag, usage or Usage(), error))
                if self._journal.about != before:
                    self._amend()

    def rejected(self, rejection: Rejection, sent: Sent | None = None) -> bool:
        """Whether another view may help."""
        with self._lock:
            helps = self._feedback.rejected(self.state, rejection, sent)
            self._amend()
            return helps

    def note_answer(self, turn: Turn, *, given: bool) -> None:
        """A request counts as answered from its arrival until it fails, so a retry keeps its label."""
        with self._lock:
            if (tip := self._tip_at(turn)) and given != (turn.number in tip.answers):
                tip.note_answer(turn.number, given=given)
                self._amend()

    def note_reply(self, turn: Turn, reply: list[Part]) -> None:
        with self._lock:
            if tip := self._tip_at(turn):
                before = tip.replies
                tip.note_reply(reply)
                if tip.replies != before:
                    self._amend()

    def _tip_at(self, turn: Turn) -> Tip | None:
        """The tip, unless the conversation has gone on since this request."""
        tip = self.tip
        return tip if tip and tip.settled.starts(turn.request.transcript) else None

    # Pins, and reading back

    def pin(self, text: str, key: str | None = None) -> None:
        """An empty text removes the pin with this key."""
        pin = new_pin(self.latest.transcript.cleaned(text), key)
        with self._lock:
            every = merged_pins(self.state.pins, [pin])
            if text and self.room is not None and fallbacks.too_many(every, self.room, self._count):
                tokens, share = sum(map(self._count, standing_pins(every))), fallbacks.PINS
                raise SettingError(
                    f"the pins would take {tokens} tokens, which is over {share:.0%} of the room"
                )
            self.state.pins, self.used_at = every, self._runtime.clock.now()
            if self._stored:
                self._stored.pin(pin)

    def unstored_pins(self) -> list[str]:
        """Those that would be lost with this driver. Unlike a fold, a pin cannot be made again."""
        return self._stored.unsaved_pins if self._stored else self.state.pins

    def take_over_pins(self, unstored: list[str]) -> None:
        self.state.pins = unstored
        if self._stored:
            self._stored.unsaved_pins = unstored

    def memory(self) -> Waits[str]:
        newer = (yield from self._stored.newer_rewrite(self.state)) if self._stored else None
        with self._lock:
            return self.state.memory_text(newer)

    def recall(self, query: str, sent: Sent | None = None) -> Waits[str]:
        """`sent` is the view whose history counts. By default that is the latest, also of another process."""
        stored = (yield from self._stored.load_originals(self.state)) if self._stored else None
        try:
            with self._lock:
                kept = self.state.recallable((sent.layout, sent.rewrite) if sent else None, stored)
        except RedactionError as error:
            return answering.UNAVAILABLE.format(error)
        return answering.recall(kept, query, answering.result_tokens(self.room or 0), self._count)

    # For the pool and the fronts

    def size(self) -> int:
        """About the bytes that it holds."""
        entries = self.latest.transcript.entries
        text = sum([entry.length for entry in entries])
        with self._lock:
            return _MESSAGE_BYTES * len(entries) + 2 * text + self.state.archive.size()

    def opening(self) -> Waits[bytes]:
        """The key of the first message of its latest request, or empty if it has had none."""
        last = self.state.learned.last
        if last is None and self._stored and (learned := (yield from self._stored.learned())):
            last = learned.last
        return last.opening if last else b""

    def saved(self) -> Waits[None]:
        """Waits for the last turn's save, where the runtime `saves_behind`."""
        if self._stored:
            yield from self._stored.saved()

    def rest(self) -> Waits[None]:
        """Waits for what the next request must find stored. With no background, no thread is left."""
        with self._lock:
            stopped = self._slot.take_stopped()
        for job_thread in stopped:
            yield from job_thread.ended()
        if self._stored:
            yield from self._stored.rest()

    def forget(self) -> None:
        """Drops all that it knows. It can go on as a new conversation."""
        with self._lock:
            self.state.clear()
            self._stop_job()
            self._feedback, self._leftovers = Feedback(), Leftovers()
            if self._stored:
                self._stored.unsaved_pins = []
                self._stored.forget_log()

    def _note_stored(self, transcript: Transcript) -> None:
        """Tells the tip how far the request is stored or summarized, so that an edit there is noticed."""
        if tip := self.tip:
            shown = (seal.length for seal in self.state.seals()[:2] if seal.starts(transcript))
            tip.note_stored(transcript, max([self.state.furthest(transcript), *shown]))

    def _amend(self) -> None:
        if self._stored and not self._closed:  # a job that ends after `close` must not open the store again
            self._stored.amend(self.state.learned, self.tip, self._journal.dump_about())

    def _check_open(self) -> None:
        if self._closed:
            raise BackfoldError("the session is closed")

    def _tracing(self) -> Tracing | None:
        """A program that traces has imported OpenTelemetry. Any other should not pay for that."""
        api = sys.modules.get("opentelemetry.trace")
        return Tracing(api, self._shown_id, self._is_named) if api else None

    def _event_of(self, sent: Sent | None, kind: str, reason: str, **facts: Any) -> Event:
        """An event outside a turn, which leaves the view as it was sent."""
        size, id = sent.tokens if sent else 0, self._shown_id or None
        return Event(
            kind=kind, reason=reason, tokens_before=size, tokens_after=size, conversation=id, **facts
        )

    def _report(self, event: Event, level: int) -> None:
        if log.isEnabledFor(level):
            extra = {"session": self.id, "event": event}
            log.log(level, "%s [%s: %s]", event.message(), event.kind, event.reason, extra=extra)
        try:
            if on_event := self._runtime.config.on_event:
                on_event(event)
        except Exception:
            log.exception("on_event raised; the turn goes on")


def _name(summarizer: Summarizer) -> str:
    if isinstance(summarizer, ModelSummarizer):
        return summarizer.name
    return getattr(summarizer, "__name__", type(summarizer).__name__)
