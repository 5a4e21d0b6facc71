"""Lets one session write a summary, while all others that need it wait for its outcome."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from backfold.core.folding import Failure, Written
from backfold.core.state import Job
from backfold.store import records
from backfold.store.client import CallKind, Lane, StoreCall, StoreClient
from backfold.store.records import DAMAGE
from backfold.store.scope import Scope
from backfold.store.store import Claim, Store
from backfold.text import Count
from backfold.waiting import drive

T = TypeVar("T")

LEASE_SECONDS = 10.0  # how long a dead holder delays a summary that no request waits for
BEAT_SECONDS = 0.2  # a holder renews its leases this often
SILENT_SECONDS = 0.6  # a request that waits takes over from a holder that has been silent this long
_POLL_SECONDS, _HURRIED_SECONDS = 0.2, 0.05
_SKEW_SECONDS = 60.0  # clocks may differ by this much; a lease that ends even later is damaged


class Lease:
    def __init__(
        self,
        client: StoreClient,
        lane: Lane,
        scope: Scope,
        conversation: str,
        job: Job,
        count: Count,
        now: Callable[[], float],
    ) -> None:
        self._client = client
        self._lane = lane
        self._scope = scope
        self._conversation = conversation
        self._job = job
        self._count = count
        self._now = now
        self._holder = os.urandom(12)
        self._following = job.from_peer
        self._lock = threading.RLock()
        self._over = threading.Event()
        self._nudged = threading.Event()
        self._hurried = False
        self._stored_key = b""

    def hurry(self) -> None:
        self._hurried = True
        self._nudged.set()

    def run(
        self,
        write: Callable[[], Written | Failure],
        spawn: Callable[[Callable[[], None]], None],
        place: Callable[[], AbstractContextManager[None]],
    ) -> Written | Failure:
        """Writes the summary, or waits for the holder's. With the store down, it simply writes.

        The lease is taken only with a `place` in this process's queue, so that nobody else waits for that.
        """
        while True:
            if not (claim := self._call(self._standing, "read")):
                with place():
                    claim = self._call(self._claim, "read")
                    if not claim or claim.holder == self._holder:
                        return self._write(write, spawn)
            if claim.outcome:
                stored = records.load_outcome(claim.outcome)
                plan, count = self._job.plan, self._count
                return stored.failure or replace(
                    Written.of(plan, stored.summaries, stored.summarizer, count), spent=stored.spent
                )
            self._nudged.wait(_HURRIED_SECONDS if self._hurried else _POLL_SECONDS)
            self._nudged.clear()
            if self._over.is_set():
                return Failure("cancelled")

    def _write(
        self, write: Callable[[], Written | Failure], spawn: Callable[[Callable[[], None]], None]
    ) -> Written | Failure:
        spawn(self._keep)
        written = write()
        if isinstance(written, Failure) and not written.counts:
            self.give_up()
        else:
            self._call(partial(self._release, records.dump_outcome(written)), "write", last=True)
        return written

    def give_up(self) -> None:
        """Releases the lease, so that another session may take over at once."""
        self._submit(partial(self._release, None), "write", last=True)

    def withdraw(self) -> None:
        """Deletes the lease, so that nobody uses its summary, even a finished one."""
        self._end()
        self._lane.submit(lambda store: store.withdraw(self._key(store)), "write")

    def _submit(
        self, work: Callable[[Store], T], kind: CallKind, *, last: bool = False
    ) -> StoreCall[T] | None:
        """Nothing is queued once the lease is over, since that would open a store that has been closed."""
        with self._lock:
            if self._over.is_set():
                return None
            if last:
                self._end()
            return self._lane.submit(work, kind)

    def _call(self, work: Callable[[Store], T], kind: CallKind, *, last: bool = False) -> T | None:
        call = self._submit(work, kind, last=last)
        return drive(self._client.outcome(call)) if call else None

    def _key(self, store: Store) -> bytes:
        return self._scope.keys(store)(self._job.ticket.name)

    def _standing(self, store: Store) -> Claim | None:
        """Another's claim that this job must wait for, or whose outcome it can use."""
        claim = self._read(store)
        if claim is None or self._is_free(claim, store):
            return None
        self._following = True
        return claim

    def _claim(self, store: Store) -> Claim | None:
        claim = self._read(store)
        if self._over.is_set():
            return claim
        if claim is None or self._is_free(claim, store):
            if self._client.problem:
                return None
            ours = Claim(self._holder, self._now() + store.connection.skew + LEASE_SECONDS, None)
            claim = store.claim(self._stored_key, self._conversation, claim, ours)
        self._following = True
        return claim

    def _read(self, store: Store) -> Claim | None:
        self._stored_key = self._key(store)
        claim = store.lease(self._stored_key)
        if claim and _is_damaged(claim, self._now() + store.connection.skew):
            store.withdraw(self._stored_key)
            return None
        return claim

    def _is_free(self, claim: Claim, store: Store) -> bool:
        if claim.outcome:
            return self._is_outdated(claim.outcome)
        early = LEASE_SECONDS - SILENT_SECONDS if self._hurried else 0
        return claim.expires <= self._now() + store.connection.skew + early

    def _is_outdated(self, outcome: bytes) -> bool:
        """Whether to ignore an earlier job's outcome: it is a failure, or this job is a retry or manual."""
        ticket = self._job.ticket
        again = ticket.failures or ticket.reason == "manual"
        return not self._following and bool(again or records.load_outcome(outcome).failure)

    def _end(self) -> None:
        with self._lock:
            self._over.set()
        self._nudged.set()

    def _keep(self) -> None:
        """Whichever of a process's holders wakes first renews all their leases, in one statement."""
        client = self._client
        client.leases[self._holder] = self._stored_key
        while not self._over.wait(BEAT_SECONDS / 2):
            if client.now() >= client.renewed_at + BEAT_SECONDS:
                client.renewed_at = client.now()
                self._submit(self._extend, "write")
        client.leases.pop(self._holder, None)

    def _extend(self, store: Store) -> None:
        store.extend(self._client.leases.copy(), self._now() + store.connection.skew + LEASE_SECONDS)

    def _release(self, outcome: bytes | None, store: Store) -> None:
        store.release(self._key(store), self._holder, outcome)


def _is_damaged(claim: Claim, now: float) -> bool:
    try:
        if claim.outcome is None:
            return not (
                isinstance(claim.holder, bytes) and claim.expires <= now + LEASE_SECONDS + _SKEW_SECONDS
            )
        stored = records.load_outcome(claim.outcome)
        return (
            not (stored.failure or stored.summarizer or stored.summaries)
            or not claim.expires <= now + _SKEW_SECONDS
        )
    except DAMAGE:
        return True
