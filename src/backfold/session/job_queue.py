"""Limits how many summary jobs of one front run at once."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from backfold.waiting import after_forks


class Queued(Protocol):
    tenant: bytes | None
    is_awaited: bool  # by a request
    is_cancelled: bool


class JobQueue:
    def __init__(self, most: float = math.inf) -> None:
        self.answered_at = -math.inf  # when a summarizer last answered any job, on the monotonic clock
        self._most = most
        self._start_empty()
        after_forks(self._start_empty)

    def _start_empty(self) -> None:
        self._waiting: dict[Queued, None] = {}  # in the order that they came
        self._running: set[Queued] = set()
        self._changed = threading.Condition()

    def note_answer(self) -> None:
        self.answered_at = time.monotonic()

    def wake(self) -> None:
        """Call this when a job has been cancelled, so that it leaves the queue."""
        with self._changed:
            self._changed.notify_all()

    @contextmanager
    def place(self, job: Queued) -> Iterator[bool]:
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
