"""Running summary jobs.

Each job has a `JobThread`, which calls the summarizer and enforces its timeout. A conversation keeps that
thread in its `JobSlot`, and a front's `JobQueue` limits how many jobs run at once.
"""

from __future__ import annotations

import inspect
import math
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from backfold.core.folding import Failure, Spent, Written
from backfold.core.state import Job
from backfold.summarizers.model import ModelSummarizer
from backfold.summarizers.request import SummaryError, SummaryRequest
from backfold.summarizers.writer import Writer
from backfold.waiting import Pending, Waits, after_forks, beside, joined, spawn
from backfold.watch.tracing import Tracing

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from backfold.store.lease import Lease

_WATCH_LOOP = 0.05  # seconds
_ENDING = 0.5
# The callback gets the outcome and the seconds that writing took, or None if another process wrote it.
Finish = Callable[[Written | Failure, float | None], None]
_STOPPED = 4


class JobQueue:
    def __init__(self, most: float = math.inf) -> None:
        self.answered_at = -math.inf  # when a summarizer last answered any job, on the monotonic clock
        self._most = most
        self._start_empty()
        after_forks(self._start_empty)

    def _start_empty(self) -> None:
        self._waiting: dict[JobThread, None] = {}  # in the order that they came
        self._running: set[JobThread] = set()
        self._changed = threading.Condition()

    def note_answer(self) -> None:
        self.answered_at = time.monotonic()

    def wake(self) -> None:
        """Call this when a job has been cancelled, so that it leaves the queue."""
        with self._changed:
            self._changed.notify_all()

    @contextmanager
    def place(self, job: JobThread) -> Iterator[bool]:
        """Waits for a job's turn, and gives whether it had to wait."""
        with self._changed:
            self._waiting[job] = None
            self._hand_out()
            had_to_wait = job in self._waiting
            self._changed.wait_for(lambda: job in self._running or job.is_cancelled)
            self._waiting.pop(job, None)
        try:
            yield had_to_wait
        finally:
            with self._changed:
                self._running.discard(job)
                self._hand_out()

    def _hand_out(self) -> None:
        """Awaited jobs go first. Among them, a tenant whose summaries hang must not keep the others out."""
        if self._waiting and len(self._running) < self._most:
            taken = Counter(job.tenant for job in self._running)
            job = min(self._waiting, key=lambda job: (not job.is_awaited, taken[job.tenant]))
            del self._waiting[job]
            self._running.add(job)
            self._changed.notify_all()


class _Attempt(Struct):
    """One call of the summarizer."""

    deadline: float
    on_callers_loop: bool = False
    done: bool = False
    abandoned: bool = False
    answer: object = None
    error: BaseException | None = None
    abort: Callable[[], object] | None = None


class JobThread(Pending):
    def __init__(
        self,
        job: Job,
        writer: Writer,
        loop: AbstractEventLoop | None,
        finish: Finish,
        queue: JobQueue | None = None,
        lease: Lease | None = None,
        tracing: Tracing | None = None,
        tenant: bytes | None = None,
    ) -> None:
        super().__init__()
        self.job = job
        self.lease = lease
        self.tenant = tenant
        self.is_awaited = False  # by a request
        self.is_cancelled = False
        self._tracing = tracing
        self._threads: list[threading.Thread] = []
        self._seconds: float | None = None
        self._writer = writer
        self._finish = finish
        self._queue = queue or JobQueue()
        self._queued = False
        self._placed_at = -math.inf  # if it had to wait in the queue, when that ended
        # An async function runs on the caller's loop, to which its clients may be tied.
        self._loop = None if isinstance(writer.summarizer, ModelSummarizer) else loop
        self._changed = threading.Condition()
        self._attempts: list[_Attempt] = []  # the latest of the summary, and of a merge
        self._begun = threading.Lock()
        self._over = Pending()  # unlike `done`, it is not set by cancelling

    def start(self) -> None:
        """It is safe to call this again, since Ctrl-C can strike while a thread is starting."""
        if not self._begun.locked():
            self._spawn(self._run)

    def hurry(self) -> None:
        """A request is waiting for it."""
        self.is_awaited = True
        if self.lease:
            self.lease.hurry()

    def ended(self) -> Waits[None]:
        """Waits for its threads, once it is done or cancelled. A sync summarizer that hangs stays."""
        if self._threads:
            yield self._over, _ENDING
        yield from joined(self._threads, _ENDING)

    def cancel(self) -> None:
        with self._changed:
            self.is_cancelled = True
            for attempt in self._attempts:
                self._abandon(attempt)
        self._queue.wake()
        if self.lease:
            self.lease.give_up()
        self.release()

    def wait(self, seconds: float | None) -> bool:
        self._leave_stuck_loop(blocking=True)
        return super().wait(seconds)

    async def await_(self, seconds: float | None) -> bool:
        self._leave_stuck_loop(blocking=False)
        return await super().await_(seconds)

    def overtime(self, patience: float) -> float:
        """The seconds that are left if `patience` counts from when the queue last moved for this job.

        So time in our own queue costs a request nothing for as long as the summarizer keeps answering.
        """
        moved_at = self._queue.answered_at if self._queued else self._placed_at
        return max(moved_at + patience - time.monotonic(), 0)

    def grace(self, most: float) -> float:
        """The extra seconds to wait if the current attempt times out within `most` seconds, or else 0."""
        left = max((attempt.deadline - time.monotonic() for attempt in self._attempts[:]), default=0)
        return max(left, 0) + most if left <= most else 0

    def _run(self) -> None:
        if not self._begun.acquire(blocking=False):
            return
        outcome: Written | Failure = Failure("error")
        try:
            if self.lease:
                outcome = self.lease.run(self._write, self._spawn, self._place)
            else:
                with self._place():
                    outcome = self._write()
        finally:  # whoever waits must find an outcome, whatever went wrong
            self._finish(outcome, self._seconds)
            self.release()
            self._over.release()

    def _spawn(self, target: Callable[..., None], *arguments: object) -> None:
        self._threads.append(spawn(target, *arguments))

    @contextmanager
    def _place(self) -> Iterator[None]:
        self._queued = True
        with self._queue.place(self) as had_to_wait:
            if had_to_wait:
                self._placed_at = time.monotonic()
            self._queued = False
            yield

    def _write(self) -> Written | Failure:
        began = time.monotonic()
        write = partial(self._writer.write, self.job.plan, self._ask, self._beside)
        outcome = self._tracing.summary(self.job, self._writer.name, write) if self._tracing else write()
        self._seconds = time.monotonic() - began
        return replace(outcome, spent=replace(outcome.spent or Spent(), seconds=round(self._seconds, 3)))

    def _beside(self, work: Callable[[], str]) -> Callable[[], str]:
        return beside(work, self._spawn).result

    def _ask(self, request: SummaryRequest) -> object:
        timeout = self._writer.policy.timeout
        with self._changed:
            while not self.is_cancelled:
                attempt = _Attempt(time.monotonic() + timeout)
                running = [one for one in self._attempts if not (one.done or one.abandoned)]
                self._attempts = [*running, attempt]
                self._spawn(self._invoke, attempt, request)
                while not (attempt.done or attempt.abandoned):
                    if (left := attempt.deadline - time.monotonic()) <= 0:
                        self._abandon(attempt)
                        raise SummaryError("timeout")
                    # The caller's loop is polled, since it can close before it starts our task, and tells
                    # nobody.
                    self._changed.wait(min(left, _WATCH_LOOP) if self._loop else left)
                    if self._loop and self._loop.is_closed():
                        self._leave_loop()
                if attempt.abandoned:
                    continue
                if isinstance(attempt.error, Exception):
                    raise attempt.error
                if attempt.error:
                    raise SummaryError("error", type(attempt.error).__name__)
                self._queue.note_answer()
                return attempt.answer
        raise SummaryError("cancelled")

    def _invoke(self, attempt: _Attempt, request: SummaryRequest) -> None:
        summarizer = self._writer.summarizer
        assert summarizer, "the digest makes no calls"
        try:
            answer = (summarizer.acall if isinstance(summarizer, ModelSummarizer) else summarizer)(request)
            if inspect.isawaitable(answer):
                self._start_task(attempt, answer)
            else:
                self._settle(attempt, answer, None)
        except BaseException as error:
            self._settle(attempt, None, error)

    def _start_task(self, attempt: _Attempt, awaitable: Awaitable[str]) -> None:
        import asyncio

        async def run() -> None:
            task, loop = asyncio.current_task(), asyncio.get_running_loop()
            assert task is not None
            with self._changed:
                attempt.abort = lambda: loop.call_soon_threadsafe(task.cancel)
                if attempt.abandoned:
                    task.cancel()
            try:
                self._settle(attempt, await awaitable, None)
            except BaseException as error:
                shutting_down = attempt.on_callers_loop and task.cancelling() and not attempt.abandoned
                if shutting_down:
                    self._leave_loop()
                else:
                    self._settle(attempt, None, error)

        with self._changed:
            if self._loop and self._loop.is_running():
                attempt.on_callers_loop = True
                task = asyncio.run_coroutine_threadsafe(run(), self._loop)
                if inspect.iscoroutine(awaitable):  # an unstarted coroutine warns unless it is closed
                    task.add_done_callback(lambda _: awaitable.close())
                return
        asyncio.run(run())

    def _settle(self, attempt: _Attempt, answer: object, error: BaseException | None) -> None:
        with self._changed:
            attempt.answer, attempt.error, attempt.done = answer, error, True
            self._changed.notify_all()

    def _abandon(self, attempt: _Attempt) -> None:
        if not attempt.done:
            attempt.abandoned = True
            with suppress(RuntimeError):  # its loop has closed
                if attempt.abort:
                    attempt.abort()
        self._changed.notify_all()

    def _leave_stuck_loop(self, *, blocking: bool) -> None:
        """Leaves the caller's loop if it has stopped or this wait blocks it, since our task would hang."""
        if self._loop is not None:
            import asyncio

            here = asyncio._get_running_loop()  # noqa: SLF001 (asyncio exports it; it gives None off a loop)
            if not self._loop.is_running() or (blocking and here is self._loop):
                self._leave_loop()

    def _leave_loop(self) -> None:
        with self._changed:
            self._loop = None
            for attempt in self._attempts:
                if attempt.on_callers_loop:
                    self._abandon(attempt)  # `_ask` asks again, on a loop of our own


class JobSlot:
    def __init__(self, *, keeps_stopped: bool) -> None:
        """`keeps_stopped`: someone will wait for the threads of jobs that were stopped."""
        self.thread: JobThread | None = None
        self._borrowed: Job | None = None  # another driver's job, which only that driver may cancel
        self._keeps_stopped = keeps_stopped
        self._stopped: list[JobThread] = []

    def borrow(self, thread: JobThread | None, job: Job | None) -> Job | None:
        """Shares another driver's thread if it runs that job. Returns the job if so."""
        self._borrowed = job if thread and thread.job is job else None
        self.thread = thread if self._borrowed else None
        return self._borrowed

    def stop_unless(self, wanted: Job | None) -> None:
        thread = self.thread
        if thread and thread.job is not wanted:
            self.thread = None
            self._stopped = [*self._stopped[-_STOPPED:], thread] if self._keeps_stopped else []
            if thread.job is not self._borrowed:
                thread.job.outcome = thread.job.outcome or Failure("cancelled")
                thread.cancel()

    def take_stopped(self) -> list[JobThread]:
        stopped, self._stopped = self._stopped, []
        return stopped
