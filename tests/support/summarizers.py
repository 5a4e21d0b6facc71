"""Summarizers that a test can steer, and sessions on a clock that it can move."""

import threading
from unittest.mock import patch

from backfold import Session, Sessions
from backfold.waiting import Clock

_ONE_AT_A_TIME = threading.Lock()
PATIENCE = 20  # seconds before a gate that nobody opens fails its test


class Recorder:
    """Answers "Summary number N", or as `fault` says. A closed gate holds each call."""

    def __init__(self, fault=None, *, gated=False):
        self.fault = fault
        self.requests = []
        self.entered = threading.Event()
        self.gate = threading.Event()
        if not gated:
            self.gate.set()

    def __call__(self, request):
        self.requests.append(request)
        number = len(self.requests)
        self.entered.set()
        assert self.gate.wait(PATIENCE)
        return FAULTS[self.fault](request) if self.fault else f"<summary>Summary number {number}.</summary>"

    @property
    def read(self):
        return "\n".join(request.transcript for request in self.requests)


def _raise(error):
    raise error


FAULTS = {
    "error": lambda request: _raise(RuntimeError("the server is down")),
    "exit": lambda request: _raise(SystemExit(1)),
    "not_text": lambda request: {"text": "a summary"},
    "none": lambda request: None,
    "empty": lambda request: "<summary> </summary>",
    "cut_off": lambda request: "<summary>The agent read three files and th",
    "refused": lambda request: "I'm sorry, but I can't help with that. It goes against my guidelines.",
    "looping": lambda request: "The agent read the file. " * 30,
    "oversized": lambda request: " ".join(f"fact{n * 7919}" for n in range(request.max_tokens * 3 + 600)),
}
REASONS = {name: name for name in FAULTS} | {"exit": "error", "not_text": "error", "none": "empty"}


class SetClock(Clock):
    def __init__(self, read):
        self.now = read


class ClockedSession(Session):
    now = 0.0

    def __init__(self, **options):
        with _ONE_AT_A_TIME, patch("backfold.session.config.Clock", lambda: SetClock(lambda: self.now)):
            super().__init__(**options)


class ClockedSessions:
    """Acts as one conversation's `Session`, but borrows that from a `Sessions` for every call."""

    now = 0.0

    def __init__(self, id, owner, **options):
        with _ONE_AT_A_TIME, patch("backfold.session.config.Clock", lambda: SetClock(lambda: self.now)):
            self.sessions = Sessions(**options)
        self.close = self.sessions.close
        self._borrow = lambda: self.sessions.get(id, owner=owner)

    def __getattr__(self, name):
        def call(*arguments):
            with self._borrow() as session:
                return getattr(session, name)(*arguments)

        return call

    async def aprepare(self, request):
        async with self._borrow() as session:
            return await session.aprepare(request)
