"""One conversation's turns. `Session`, the relay, the adapters and `replay` all go through this.

A turn is a generator that yields what to wait for, so sync and async callers share it:

    load what other processes did -> climb the ladder -> save -> wait for the job and climb again, or end
"""

from __future__ import annotations

import logging
import os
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
from backfold.core.folding import Failure, Written
from backfold.core.labels import Tip
from backfold.core.policy import Policy
from backfold.core.state import Job, State
from backfold.core.turn import Order, Progress, Step
from backfold.errors import BackfoldError, RedactionError, SettingError
from backfold.memory.text import merged_pins, new_pin, standing_pins
from backfold.providers.base import Format
from backfold.providers.message import Part
from backfold.providers.price_list import prices_of
from backfold.providers.rejections import Rejection
from backfold.providers.usage import Usage
from backfold.recall import archive
from backfold.session import readback
from backfold.session.inputs import Arrival, Options, Services, is_heavy
from backfold.session.job_slot import JobSlot
from backfold.session.job_thread import JobThread
from backfold.store.journal import Journal, Summarized
from backfold.store.scope import Scope
from backfold.summarizers.digest import Digest
from backfold.summarizers.model import ModelSummarizer
from backfold.summarizers.request import Summarizer
from backfold.summarizers.writer import Leftovers, Writer
from backfold.transcript.request import Request
from backfold.transcript.seal import Seal
from backfold.transcript.transcript import Transcript
from backfold.waiting import Waits, after_forks, aside
from backfold.watch.tracing import Tracing

if TYPE_CHECKING:
    from backfold.store.client import StoreCall
    from backfold.store.conversation import Found
    from backfold.store.sync import StoreSync

log = logging.getLogger("backfold")

_LEVELS = MappingProxyType({"failed": logging.WARNING, "unused": logging.WARNING, "started": logging.DEBUG})
_GRACE = 0.25  # seconds
_MESSAGE_BYTES = 1_500  # of memory, beside its text


class Driver:
    def __init__(
        self, id: str, blank: Request, services: Services, scope: Scope | None = None, *, given: bool = False
    ) -> None:
        """With a `scope`, the conversation is kept in the services' store. `given`: the caller named it."""
        self.id = id
        self.scope = scope or Scope()
        self.used_at = services.clock.now()
        self._tracing = Tracing(self.scope.name or id, given or bool(self.scope.name))
        self.state = State()
        self.latest = blank  # the last request, as a cache for reading the next
        self.room: int | None = None  # the room that the last request's frozen zone left
        self.tip: Tip | None = None  # a pool sets it, for a conversation that has only a label
        self.was_answered = False  # by the provider, which has thus taken its credential
        self._services = services
        self._count = blank.transcript.count
        self._feedback = Feedback()
        self._leftovers = Leftovers()
        self._closed = False
        self._sync: StoreSync | None = None
        self._start_afresh()
        after_forks(self._start_afresh)

    def _start_afresh(self) -> None:
        """A forked process does so too, since it has its parent's locks and job but not their threads."""
        services, unsaved = self._services, self._sync.unsaved_pins if self._sync else []
        self._lock = threading.RLock()  # never held while waiting, or while calling `on_event`
        self._slot, self.state.job = JobSlot(keeps_stopped=not services.background), None
        self._turns = 0  # that are being taken
        if (client := services.store_client) and (self.scope.id or self.scope.tenant):
            from backfold.store.sync import StoreSync  # a session with no store never loads it

            self._sync = StoreSync(client, self.id, self.scope, self._count, self._lock, services.clock)
            self._sync.unsaved_pins = unsaved

    def inherit(self, other: Driver, transcript: Transcript, wanted: Callable[[Seal], bool]) -> None:
        """Start from what another conversation has made of the same prefixes. It takes no lock."""
        job_thread = other._slot.thread
        self.state = other.state.inherited(transcript, wanted)
        self.state.job = self._slot.borrow(job_thread, self.state.job)

    def read(
        self, request: Any, form: Format | None, *, on_loop: bool = False, size: int = 0
    ) -> Waits[Arrival]:
        """Reads a request that is known to be this conversation's. With no `form`, that is detected."""
        length = len(providers.unpack(request, form)[1]) if on_loop else 0
        heavy = on_loop and is_heavy(size, length, length - len(self.latest.transcript))
        cache = self.latest if self.latest.given is form else replace(self.latest, given=form)
        read = yield from aside(partial(cache.read, request), heavy=heavy)
        if sync := self._sync:
            from backfold.store.collapsed import with_whole_keys

            read = yield from with_whole_keys(read, sync.client, sync.lane, sync.stored.scope)
        self.latest = read.as_cache()
        return Arrival(read, heavy=heavy)

    def turn(self, arrival: Arrival, options: Options, progress: Progress) -> Waits[tuple[View, Sent]]:
        """The caller owns `progress`, so that it can read the events and the wait even if this raises."""
        folded, progress.tag = False, int.from_bytes(os.urandom(4)) or 1
        with self._lock:
            self._turns += 1
        try:
            view, sent = yield from self._turn(arrival, options, progress)
            folded = bool(sent.rewrite.fold or sent.layout.frozen.inherited)
            return view, sent
        finally:
            self._end_turn(progress.tag)
            self._tracing.turn(progress.events, folded=folded)

    def _turn(self, arrival: Arrival, options: Options, progress: Progress) -> Waits[tuple[View, Sent]]:
        sync, request, clock = self._sync, arrival.request, self._services.clock
        if arrival.trims:
            yield from self._trim(request.transcript)
        found = None
        if sync and not self._closed:
            found = yield from sync.load(self.state, request, arrival.head)
        lasting = sync and sync.client.database.lasting  # other processes can recall only from such a store
        order = Order(
            request,
            options.policy,
            options.window,
            options.summarizer and _name(options.summarizer),
            options.manual,
            options.focus,
            options.own_model,
            prices_of,
            self._services.background,
            self._tracing.id,
            sync.stored.reference_of if sync and lasting else None,
            sync.stored.suffix_of if sync and lasting else None,
        )
        patience = options.patience or options.policy.timeout
        began = deadline = None
        while True:
            if sync and arrival.heavy and (end := self.state.furthest(request.transcript)):
                self._note_stored(request.transcript)
                yield from sync.save_ahead(request, end)
            told = len(progress.events)
            try:
                step = partial(self._step, order, options, progress, found)
                outcome, saving = yield from aside(step, heavy=arrival.heavy)
            finally:
                for event in progress.events[told:]:
                    self._report(event, _LEVELS.get(event.kind, logging.INFO))
            if sync and saving and (progress.events or not self._services.saves_behind):
                # Save before sending, so that a restart sends the same view.
                yield from sync.client.outcome(saving)
            if isinstance(outcome, CompressionError):
                raise outcome
            if not isinstance(outcome, JobThread):
                return outcome
            outcome.hurry()
            found = None
            if began is None or deadline is None:
                began = clock.elapsed()
                deadline = began + patience
            try:
                finished = yield outcome, max(0.0, deadline - clock.elapsed())
                while not finished and (more := outcome.overtime(patience)):
                    deadline = clock.elapsed() + more
                    finished = yield outcome, more
                # A summary call that began with this wait times out just after it. The short grace lets the
                # breaker count that timeout first.
                progress.expired = not (finished or (yield outcome, outcome.grace(_GRACE)))
            finally:
                progress.waited = clock.elapsed() - began

    def passed_through(self, reason: str) -> Event:
        """A request goes out unread, so the answer to it says nothing about our counts."""
        with self._lock:
            self._check_open()
            is_news = not self._feedback.passed_through
            self._feedback.sent(None)
        event = Event(kind="skipped", reason=reason, conversation=self._tracing.id or None)
        self._report(event, logging.WARNING if is_news else logging.INFO)
        self._tracing.turn([event], folded=False)
        return event

    def saved(self) -> Waits[None]:
        if self._sync:
            yield from self._sync.saved()

    def answered(self, usage: Usage, sent: Sent | None = None) -> None:
        """`sent` defaults to the last view."""
        self.measured(usage, sent)
        if usage.prompt:
            self.ended(sent, usage)

    def ended(self, turn: Sent | int | None, usage: Usage | None = None, error: int | None = None) -> None:
        """Records how a view's request ended. `error` is the provider's status, or 0 if it gave none."""
        with self._lock:
            turn = turn or self._feedback.last or 0
            self.was_answered = self.was_answered or error is None
            if self._sync and not self._closed:
                journal, tag = self._sync.journal, turn if isinstance(turn, int) else turn.tag
                before, news = journal.about, journal.answered(tag, usage or Usage(), error)
                if news:
                    self._sync.add_outcome(*news)
                if journal.about != before:
                    self._amend()

    def measured(self, usage: Usage, sent: Sent | None) -> None:
        """Learns from a prompt's usage, which a stream may tell long before it ends."""
        with self._lock:
            self.state.learned.active_at = self._services.clock.now()
            self._feedback.usage(self.state.learned, usage, sent)
            self._amend()

    def note_answer(self, arrival: Arrival, *, given: bool) -> None:
        """A request counts as answered from its arrival until it fails, so a retry keeps its label."""
        with self._lock:
            if (tip := self._tip_at(arrival)) and given != (arrival.number in tip.answers):
                tip.note_answer(arrival.number, given=given)
                self._amend()

    def note_reply(self, arrival: Arrival, reply: list[Part]) -> None:
        with self._lock:
            if tip := self._tip_at(arrival):
                before = tip.replies
                tip.note_reply(reply)
                if tip.replies != before:
                    self._amend()

    def rejected(self, rejection: Rejection, sent: Sent | None = None) -> bool:
        """Whether another view may help."""
        with self._lock:
            helps = self._feedback.rejected(self.state.learned, rejection, sent)
            self._amend()
            return helps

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
            self.state.pins, self.used_at = every, self._services.clock.now()
            if self._sync:
                self._sync.pin(pin)

    def unstored_pins(self) -> list[str]:
        """Those that would be lost with this driver. Unlike a fold, a pin cannot be made again."""
        return self._sync.unsaved_pins if self._sync else self.state.pins

    def take_over_pins(self, unstored: list[str]) -> None:
        self.state.pins = unstored
        if self._sync:
            self._sync.unsaved_pins = unstored

    def memory(self) -> Waits[str]:
        stored = (yield from self._sync.load_fold(self.state)) if self._sync else None
        with self._lock:
            return readback.memory_text(self.state, stored)

    def recall(self, query: str, sent: Sent | None = None) -> Waits[str]:
        """`sent` is the view whose history counts. By default that is the latest, also of another process."""
        line = (yield from self._sync.load_originals(self.state)) if self._sync else None
        try:
            with self._lock:
                kept = readback.recallable(self.state, sent, line)
        except RedactionError as error:
            return archive.UNAVAILABLE.format(error)
        return archive.recall(kept, query, archive.result_tokens(self.room or 0), self._count)

    def size(self) -> int:
        """About the bytes that it holds."""
        entries = self.latest.transcript.entries
        parts = [part for entry in entries for part in entry.message.parts]
        text = sum([len(part.text) for part in parts]) + sum(len(one.data) for p in parts for one in p.media)
        with self._lock:
            return _MESSAGE_BYTES * len(entries) + 2 * text + self.state.archive.size()

    def opening(self) -> Waits[bytes]:
        """The key of the first message of its latest request, or empty if it has had none."""
        last = self.state.learned.last or ((yield from self._sync.load_last()) if self._sync else None)
        return last.opening if last else b""

    def rest(self) -> Waits[None]:
        """Waits for what the next request must find stored. With no background, no thread is left."""
        with self._lock:
            stopped = self._slot.take_stopped()
        for job_thread in stopped:
            yield from job_thread.ended()
        if self._sync:
            yield from self._sync.rest()

    def forget(self) -> None:
        """Drops all that it knows. It can go on as a new conversation."""
        with self._lock:
            self.state.clear()
            self._slot.stop_unless(self.state.job)
            self._feedback, self._leftovers = Feedback(), Leftovers()
            if self._sync:
                self._sync.unsaved_pins, self._sync.journal = [], Journal()

    def wait(self, seconds: float | None) -> Waits[bool]:
        """False if the summary is still running."""
        job_thread = self._slot.thread
        return job_thread is None or (yield job_thread, seconds)

    def cancel(self, *, for_good: bool = False) -> None:
        """Stop the summary. Unless the driver is closed `for_good`, no other process may use it either."""
        with self._lock:
            self._closed = self._closed or for_good
            if self._slot.thread and self._slot.thread.lease and not for_good:
                self._slot.thread.lease.withdraw()
            self.state.job = None
            self._slot.stop_unless(self.state.job)

    def _step(
        self, order: Order, options: Options, progress: Progress, found: Found | None
    ) -> tuple[tuple[View, Sent] | JobThread | CompressionError, StoreCall[bool] | None]:
        with self._lock:
            self._check_open()
            state, request, rejected = self.state, order.request, self._feedback.last
            self.used_at = self._services.clock.now()
            self._feedback.apply_early(state.learned.calibration(request.envelope.model))
            step = Step(state, order, progress, self.used_at)
            self.room = max(step.limits.room, 1)
            outcome: tuple[View, Sent] | JobThread | CompressionError | None = None
            try:
                ladder.arrive(step)
                resumed = ladder.resume(step, found.ticket) if found and found.ticket else None
                # A job that another process has finished is fetched first, since that takes only a moment.
                if not (resumed and resumed.outcome is None and found and found.ready):
                    fallbacks.apply_remedy(step, rejected.units if rejected else 0)
                    outcome = None if ladder.climb(step) else self._send(step)
            except CompressionError as error:
                outcome = error
            finally:
                self._slot.stop_unless(self.state.job)
            self._note_stored(request.transcript)
            sent = outcome[1] if isinstance(outcome, tuple) else None
            saving = (
                self._sync.save(step, self.tip, sent, options.origin, ended=bool(outcome))
                if self._sync
                else None
            )
            if order.background or not outcome:  # after the save, since a lease needs its conversation's row
                self._run_job(options, request)
            outcome = outcome or self._slot.thread
            assert outcome is not None
            return outcome, saving

    def _send(self, step: Step) -> tuple[View, Sent]:
        request, sent = step.order.request, Sent.of(step)
        self._feedback.sent(sent)
        view, events = step.layout.view(request, step.rewrite), list(step.progress.events)
        facts = {"estimated": request.estimated, "fold_due": step.progress.fold_due}
        return View(request=view, tokens=sent.tokens, events=events, **facts), sent

    def _end_turn(self, tag: int) -> None:
        with self._lock:
            if self._sync and self._sync.journal.left(tag):  # its caller gave up
                self._amend()
            self._turns -= 1
            running = self._slot.thread and self._slot.thread.job.outcome is None
            if running and not (self._services.background or self._turns):
                self.state.job = None
                self._slot.stop_unless(self.state.job)

    def _run_job(self, options: Options, request: Request) -> None:
        job, services = self.state.job, self._services
        if job and not self._slot.thread:
            summarizer = None if job.free else options.summarizer
            name = _name(summarizer) if summarizer else ladder.DIGEST
            writer = Writer(
                summarizer or Digest(self._count),
                name,
                options.policy,
                self._count,
                self._leftovers,
                request.transcript.redact,
            )
            finish = partial(self._finish, job, options.policy, name)
            lease = self._sync and self._sync.lease(job)
            self._slot.thread = services.job_thread(
                job, writer, options.loop, finish, services.queue, lease, self._tracing, self.scope.tenant
            )
        if self._slot.thread:
            self._slot.thread.start()

    def _finish(
        self, job: Job, policy: Policy, name: str, outcome: Written | Failure, seconds: float | None
    ) -> None:
        cancelled = isinstance(outcome, Failure) and not outcome.counts
        if self._services.on_summary and seconds is not None and not cancelled:
            self._services.on_summary(seconds, isinstance(outcome, Written))
        with self._lock:
            now = self._services.clock.now()
            ladder.finish(self.state, job, outcome, policy, now)
            if self._sync and outcome.spent and seconds is not None and not self._closed:
                why = (outcome.reason, outcome.detail) if isinstance(outcome, Failure) else ()
                self._sync.add_outcome(Summarized(now, name, outcome.spent, *why))
            self._amend()

    def _trim(self, transcript: Transcript) -> Waits[None]:
        with self._lock:
            self.state.drop_all_but(transcript)
            self.state.archive = archive.Archive()
            if self._sync:
                self._sync.journal = Journal()
        if self._sync:
            yield from self._sync.trim()

    def _tip_at(self, arrival: Arrival) -> Tip | None:
        """The tip, unless the conversation has gone on since this request."""
        tip = self.tip
        return tip if tip and tip.settled.starts(arrival.request.transcript) else None

    def _note_stored(self, transcript: Transcript) -> None:
        if tip := self.tip:
            shown = (seal.length for seal in self.state.seals()[:2] if seal.starts(transcript))
            tip.note_stored(transcript, max([self.state.furthest(transcript), *shown]))

    def _amend(self) -> None:
        if self._sync and not self._closed:  # a job that ends after `close` must not open the store again
            self._sync.amend(self.state, self.tip)

    def _check_open(self) -> None:
        if self._closed:
            raise BackfoldError("the session is closed")

    def _report(self, event: Event, level: int) -> None:
        if log.isEnabledFor(level):
            extra = {"session": self.id, "event": event}
            log.log(level, "%s [%s: %s]", event.message(), event.kind, event.reason, extra=extra)
        try:
            if self._services.on_event:
                self._services.on_event(event)
        except Exception:
            log.exception("on_event raised; the turn goes on")


def _name(summarizer: Summarizer) -> str:
    if isinstance(summarizer, ModelSummarizer):
        return summarizer.name
    return getattr(summarizer, "__name__", type(summarizer).__name__)
