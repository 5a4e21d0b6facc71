"""One body of logic for sync and async callers: it yields what to wait for, and a driver does the waiting."""

from __future__ import annotations

import contextvars
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

T = TypeVar("T")

_POLL = 0.001  # seconds


class Pending:
    """Something that another thread finishes."""

    def __init__(self) -> None:
        self.done = threading.Event()
        self._waiters: set[Callable[[], object]] = set()

    def wait(self, seconds: float | None) -> bool:
        return self.done.wait(seconds)

    async def await_(self, seconds: float | None) -> bool:
        loop = running_loop()
        over = loop.create_future()

        def end() -> None:
            if not over.done():
                over.set_result(None)

        def wake() -> None:
            loop.call_soon_threadsafe(end)

        self._waiters.add(wake)
        timer = None if seconds is None else loop.call_later(max(seconds, 0), end)
        try:
            if not self.done.is_set():
                await over
        finally:
            self._waiters.discard(wake)
            if timer:
                timer.cancel()
        return self.done.is_set()

    def release(self) -> None:
        self.done.set()
        for wake in list(self._waiters):
            with suppress(RuntimeError):  # its loop has closed
                wake()


# A generator that yields what to wait for and for how many seconds, and is sent whether it finished.
Waits = Generator[tuple[Pending, float | None], bool, T]


def drive(waits: Waits[T]) -> T:
    try:
        pending, seconds = next(waits)
        while True:
            pending, seconds = waits.send(pending.wait(seconds))
    except StopIteration as finished:
        value: T = finished.value
        return value
    finally:
        waits.close()  # after an interrupt, so that its own `finally` clauses run now


async def adrive(waits: Waits[T]) -> T:
    try:
        pending, seconds = next(waits)
        while True:
            pending, seconds = waits.send(await pending.await_(seconds))
    except StopIteration as finished:
        value: T = finished.value
        return value
    finally:
        waits.close()  # after an interrupt, so that its own `finally` clauses run now


def running_loop() -> AbstractEventLoop:
    import asyncio  # slow to import, and sync callers never need it

    return asyncio.get_running_loop()


def spawn(target: Callable[..., None], *arguments: object) -> threading.Thread:
    """Starts a daemon thread, so that a summarizer that hangs never keeps the process alive."""
    run = contextvars.copy_context().run  # tracing and the like follow the job
    thread = threading.Thread(target=run, args=(target, *arguments), name="backfold-work", daemon=True)
    thread.start()
    return thread


def joined(threads: Sequence[threading.Thread], seconds: float) -> Waits[None]:
    """Waits for threads that are about to end. A thread tells nobody that it has, so they are polled."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(_POLL)
        while thread.is_alive() and time.monotonic() < deadline:
            yield Pending(), _POLL


class _ForkHooks:
    """Python cannot remove a fork hook, so one hook calls the methods of all objects that are still alive."""

    def __init__(self, moment: str) -> None:
        self._methods: dict[int, tuple[weakref.ref[object], str]] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(**{moment: self._call})

    def add(self, method: Any) -> None:
        owner = weakref.ref(method.__self__, lambda gone: self._methods.pop(id(gone)))
        self._methods[id(owner)] = owner, method.__name__

    def _call(self) -> None:
        for held, name in self._methods.copy().values():
            if (owner := held()) is not None:
                getattr(owner, name)()


# Each takes a method, and calls it at every fork for as long as its object lives.
before_forks, after_forks = _ForkHooks("before").add, _ForkHooks("after_in_child").add


def aside(work: Callable[[], T], *, heavy: bool) -> Waits[T]:
    """Heavy work gets a thread of its own, so that an event loop goes on serving others meanwhile."""
    if not heavy:
        return work()
    pending, outcome = Pending(), beside(work)
    outcome.add_done_callback(lambda _: pending.release())
    yield pending, None
    return outcome.result()


def beside(work: Callable[[], T], start: Callable[[Callable[[], None]], object] = spawn) -> Future[T]:
    """Starts the work on a thread of its own."""
    from concurrent.futures import Future  # slow to import, and most turns never need it

    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    start(run)
    return outcome


class Clock:
    """The real clock. A replay and the tests use simulated ones."""

    def now(self) -> float:
        return time.time()  # unlike a monotonic clock, it goes on while a laptop sleeps and caches expire

    def elapsed(self) -> float:
        return time.monotonic()
