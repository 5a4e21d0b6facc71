"""The way to a store: threads that make its calls, and whether it is up.

No caller's thread or loop ever blocks inside a database driver, so no wait outlasts `PATIENCE`. Once a
call has failed, turns go on from memory without waiting, until a ping gets through.
"""

from __future__ import annotations

import atexit
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Generic, Literal, TypeVar, cast

from backfold.errors import SettingError, StoreDownError
from backfold.phrases import Notice
from backfold.store.backlog import Backlog
from backfold.store.database import database_at
from backfold.store.store import Store
from backfold.waiting import Pending, Waits, after_forks, before_forks, joined

log = logging.getLogger("backfold")

T = TypeVar("T")
# A read is made while the store can be read, a write while it can be written, and the last kind regardless.
CallKind = Literal["read", "write", "always"]

PATIENCE = 5.0  # seconds
PING_SECONDS = 0.05  # enough for a store that is back, and little to lose on one that is not
_LAST_PING_SECONDS = 1.0
_RELAPSE_SECONDS = 60.0  # a store that fails again this soon was never really back
_IDLE_SECONDS = 60.0  # an idle lane ends its thread and its connection after this long


class StoreCall(Pending, Generic[T]):
    def __init__(self, work: Callable[[Store], T] | None, kind: CallKind = "always") -> None:
        """With no `work`, it only shows that the calls before it are done."""
        super().__init__()
        self.work = work
        self.kind = kind
        self.value: T | None = None
        self.ok = False


class StoreClient:
    def __init__(self, url: object, *, shared: bool = False, brief: bool = False) -> None:
        """Raises `SettingError` for a store that must not be touched.

        A `shared` client has more lanes. A `brief` one has threads only while it has calls to make.
        """
        self.brief = brief
        self.leases: dict[bytes, bytes] = {}  # the keys of those that this process holds, by holder
        self.renewed_at = -math.inf
        self.backlog = Backlog()
        self.database = database_at(url)
        self.problem: str | None = None  # why the store cannot be written
        self.readable = True
        self._refused = False
        self._back_at = self._retry_at = -math.inf
        self._pause = 0.0  # seconds to wait before the next ping
        self._ping: StoreCall[None] | None = None
        self._lanes = [Lane(self) for _ in range(self.database.lanes if shared else 1)]
        self._turns = itertools.cycle(self._lanes)
        # The spare lane takes work that no turn should queue behind. A memory store has only one connection.
        self.spare = Lane(self) if self.database.lasting else self._lanes[0]
        try:
            Store(self.database).close()
        except StoreDownError as error:
            self.fail(error, reading=True)
        before_forks(self._hang_up)
        after_forks(self._start_afresh)

    def now(self) -> float:
        return time.monotonic()

    def lane(self) -> Lane:
        """Hands out the lanes in turn. Calls on one lane are made in order."""
        return next(self._turns)

    def outcome(self, call: StoreCall[T]) -> Waits[T | None]:
        """Waits for the call's value, which is None if the call failed or took too long."""
        if not (call.done.is_set() or (yield call, PATIENCE)):
            self.fail(StoreDownError(f"{self.database.name}: no answer in {PATIENCE:g} s"), reading=True)
        return call.value

    def read(self, lane: Lane, work: Callable[[Store], T]) -> Waits[T | None]:
        return self.outcome(lane.submit(work, "read"))

    def must(self, work: Callable[[Store], T]) -> Waits[T]:
        """For long work whose failure the caller has to know of."""
        call = self.spare.submit(work, "always")
        yield call, None
        if self.brief:
            yield from self.spare.rest()
        if not call.ok:
            raise StoreDownError(self.problem or f"{self.database.name}: a record is damaged")
        return cast(T, call.value)

    def flush(self) -> Waits[None]:
        for lane in self._lanes:
            yield from lane.rest()

    def probe(self) -> Waits[None]:
        due = self.problem and not self._refused and self.now() >= self._retry_at
        if due and (self._ping is None or self._ping.done.is_set()):
            self._ping = self.spare.submit(self._come_back, "always")
            yield self._ping, PING_SECONDS

    def close(self) -> Waits[None]:
        """Closes every lane, and waits for what is queued to be written."""
        if self.backlog.requests():  # this is their last chance
            self._retry_at = -math.inf
            yield from self.probe()
        if self._ping:  # or it could open the store after the caller has removed it
            yield self._ping, _LAST_PING_SECONDS
        for call in [lane.close() for lane in {self.spare, *self._lanes}]:
            if call and self.readable:
                yield call, PATIENCE
        if lost := self.backlog.requests() + self.backlog.dropped:
            log.warning(Notice("notice.unlogged", count=f"{lost:,}"))
            self.backlog = Backlog()

    def allows(self, call: StoreCall[Any]) -> bool:
        if self._refused:
            return False
        if call.kind == "write":
            return self.problem is None
        return call.kind == "always" or self.readable

    def fail(self, error: Exception, *, reading: bool) -> None:
        refused = isinstance(error, SettingError)
        if self.problem is None or (refused and not self._refused):
            now = self.now()
            # Pings back off after a relapse: one can succeed where a larger write fails and makes a turn
            # wait.
            relapse = now - self._back_at < _RELAPSE_SECONDS
            self._pause = min(2 * self._pause + 5, _RELAPSE_SECONDS) if relapse else 0
            self._retry_at = now + self._pause
            if refused or not relapse:
                log.warning("The store cannot be used, so conversations go on from memory: %s", error)
        self.problem = str(error)
        self._refused = self._refused or refused
        self.readable = self.readable and not (reading or refused)

    def _hang_up(self) -> None:
        """An SQLite connection that is open across a fork breaks the child's locks on the file."""
        for call in [lane.hang_up() for lane in {self.spare, *self._lanes}]:
            if call and self.readable:
                call.wait(1)

    def _start_afresh(self) -> None:
        self.leases, self._ping, self.backlog = {}, None, Backlog()
        for lane in {self.spare, *self._lanes}:
            lane.start_afresh()

    def _come_back(self, store: Store) -> None:
        store.ping()
        if dropped := self.backlog.dropped:
            store.count_up("unlogged", dropped)
            self.backlog.dropped -= dropped
        self.problem, self.readable, self._back_at = None, True, self.now()
        log.info("Trying the store again: %s", self.database.name)
        self.backlog.submit_all()


class Lane:
    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._closed = False
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._queue: SimpleQueue[StoreCall[Any]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last_thread: threading.Thread | None = None  # it may still be ending
        self._store: Store | None = None

    def submit(self, work: Callable[[Store], T], kind: CallKind) -> StoreCall[T]:
        call = StoreCall(work, kind)
        if self._client.allows(call):
            self._put(call)
        else:
            call.release()
        return call

    def close(self) -> StoreCall[None] | None:
        self._closed = True
        return self._put(StoreCall(None)) if self._thread or self._store else None

    def hang_up(self) -> StoreCall[None] | None:
        return self._put(StoreCall(lambda _: self._disconnect())) if self._store else None

    def rest(self) -> Waits[None]:
        """Waits for the calls that are queued, and for a thread that has no more to do."""
        if self._thread and self._client.readable:
            yield self._put(StoreCall(None)), PATIENCE
        if self._last_thread and not self._thread:
            yield from joined([self._last_thread], PATIENCE)

    def _put(self, call: StoreCall[T]) -> StoreCall[T]:
        with self._lock:
            self._queue.put(call)
            if not (self._thread and self._thread.is_alive()):  # the thread does not survive a fork
                self._store = None if self._thread else self._store
                self._thread = threading.Thread(
                    target=self._run, args=[self._last_thread], name="backfold-store", daemon=True
                )
                self._thread.start()
                self._last_thread = self._thread
                if not self._client.brief:
                    atexit.register(self._flush)
        return call

    def _run(self, before: threading.Thread | None) -> None:
        if before:
            before.join()
        while True:
            call = None
            try:
                call = self._queue.get(timeout=_IDLE_SECONDS)
                self._make(call)
            except Empty:
                pass
            leaving = (call is None or self._closed) and self._queue.empty()
            if leaving:
                self._disconnect()
            with self._lock:
                if ending := (leaving or self._client.brief) and self._queue.empty():
                    self._thread = None
                    atexit.unregister(self._flush)
            if call:
                call.release()
            if ending:
                return

    def _flush(self) -> None:
        """Runs at exit, so that a last pin is saved even if the session was never closed."""
        if self._thread and self._thread.is_alive() and not self._client.problem and (call := self.close()):
            call.wait(1)

    def _make(self, call: StoreCall[Any]) -> None:
        work, call.work = call.work, None
        if work is None or not self._client.allows(call):
            return
        try:
            try:
                call.value = work(self._connected())
            except StoreDownError:
                if not (self._store and self._store.connection.broken):
                    raise
                # The server has restarted, or dropped an idle connection, so try once on a new one.
                call.value = work(self._connected())
            call.ok = True
        except (StoreDownError, SettingError) as error:
            self._client.fail(error, reading=call.kind == "read" or self._store is None)
            self._disconnect()
        except Exception as error:  # only the type is logged, since the text might quote a conversation
            log.warning("A record of the store could not be used (%s)", type(error).__name__)

    def _connected(self) -> Store:
        if self._store and self._store.connection.broken:
            self._disconnect()
        self._store = self._store or Store(self._client.database)
        return self._store

    def _disconnect(self) -> None:
        store, self._store = self._store, None
        if store:
            store.close()
