"""Lets one session write a summary, while all others that need it wait for its outcome."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial

from backfold.core.text import Count
from backfold.core.turn import Failure, Job, Written
from backfold.session.link import Lane, Link
from backfold.session.waiting import drive, spawn
from backfold.stores import records
from backfold.stores.store import Claim, Store

LEASE_SECONDS = 10.0  # how long a dead holder delays a summary
_POLL_SECONDS = 0.2


class Lease:
    def __init__(
        self,
        link: Link,
        lane: Lane,
        key: Callable[[Store], bytes],
        conversation: str,
        job: Job,
        count: Count,
        now: Callable[[], float],
    ) -> None:
        self._link = link
        self._lane = lane
        self._key = key
        self._conversation = conversation
        self._job = job
        self._count = count
        self._now = now
        self._holder = os.urandom(12)
        self._following = job.resumed
        self._over = threading.Event()

    def run(self, write: Callable[[], Written | Failure]) -> Written | Failure:
        """Blocks. With the store down, the summary is simply written."""
        while claim := drive(self._link.outcome(self._lane.submit(self._claim, writes=False))):
            if claim.outcome:
                outcome = records.load_outcome(claim.outcome)
                if isinstance(outcome, Failure):
                    return outcome
                plan = self._job.plan
                return Written(outcome, plan.count_names(self._count), plan.draft(outcome, self._count))
            if claim.holder == self._holder:
                break
            if self._over.wait(_POLL_SECONDS):
                return Failure("cancelled")
        spawn(self._keep)
        written = write()
        if isinstance(written, Failure) and not written.counts:
            self.give_up()
        else:
            self._over.set()
            data = records.dump_outcome(written if isinstance(written, Failure) else written.summaries)
            drive(self._link.outcome(self._lane.submit(partial(self._renew, 0, data), writes=True)))
        return written

    def give_up(self) -> None:
        """Another session may take over at once."""
        if not self._over.is_set():
            self._over.set()
            self._lane.submit(partial(self._renew, 0, None), writes=True)

    def withdraw(self) -> None:
        """Not even a finished summary is to be used."""
        self._over.set()
        self._lane.submit(lambda store: store.withdraw(self._key(store)), writes=True)

    def _claim(self, store: Store) -> Claim | None:
        key, now = self._key(store), self._now()
        claim = store.lease(key)
        if self._over.is_set():
            return claim
        if claim is None or (self._is_outdated(claim.outcome) if claim.outcome else claim.expires <= now):
            if self._link.problem:
                return None
            claim = store.claim(
                key, self._conversation, claim, Claim(self._holder, now + LEASE_SECONDS, None)
            )
        self._following = True
        return claim

    def _is_outdated(self, outcome: bytes) -> bool:
        """A new attempt takes an earlier one's summary, unless it is meant to try again."""
        ticket = self._job.ticket
        again = ticket.failures or ticket.reason == "manual"
        return not self._following and bool(again or isinstance(records.load_outcome(outcome), Failure))

    def _keep(self) -> None:
        while not self._over.wait(LEASE_SECONDS / 4):
            self._lane.submit(self._extend, writes=True)

    def _extend(self, store: Store) -> None:
        if not self._over.is_set():
            self._renew(self._now() + LEASE_SECONDS, None, store)

    def _renew(self, expires: float, outcome: bytes | None, store: Store) -> None:
        store.renew(self._key(store), Claim(self._holder, expires, outcome))
