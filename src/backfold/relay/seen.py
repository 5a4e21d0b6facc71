"""What a relay remembers of the requests that it has seen, and of what it has said about them.

Anyone may send it requests, so all of this is bounded.
"""

from __future__ import annotations

import logging
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from backfold.clients import client_of
from backfold.clients.client import Headers
from backfold.phrases import Notice
from backfold.providers.message import Envelope
from backfold.text import one_line

log = logging.getLogger("backfold")

_MOST = 10_000  # entries of one kind
_MOST_PROBLEMS = 100
_BESIDE = 600  # seconds
_OPENING = 3  # messages

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(cache: OrderedDict[Key, Value], key: Key, value: Value) -> None:
    """Sets an entry, and drops the one that was set longest ago if there are too many.

    Sync clients share these caches between threads with no lock, which `cachetools` would not allow.
    """
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > _MOST:
        cache.popitem(last=False)


class News:
    """Tells what has not been said yet. Once `most` things have been said, nothing is new."""

    def __init__(self, most: int = _MOST) -> None:
        self._most = most
        self._said: set[object] = set()

    def is_new(self, *facts: object) -> bool:
        if facts in self._said or len(self._said) >= self._most:
            return False
        self._said.add(facts)
        return True


class Passed(NamedTuple):
    """Requests that went on as they came."""

    cause: str  # names a phrase
    subject: str  # such as the model
    requests: int
    last_at: float


class Notices:
    """Warnings about what the relay passes on without acting. Each is given once."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.passed: dict[tuple[str, str], Passed] = {}
        self._now = now
        self._warnings, self._problems = News(), News(_MOST_PROBLEMS)

    def count(self, cause: str, subject: str = "") -> None:
        """Counts a request for the live page, where nothing else would show it."""
        key = cause, one_line(subject, 100)
        if (known := self.passed.get(key)) or len(self.passed) < _MOST_PROBLEMS:
            self.passed[key] = Passed(*key, known.requests + 1 if known else 1, self._now())

    def passed_on(self, cause: str, api: str = "") -> None:
        """Says why once, and counts every time."""
        self.once(f"notice.{cause}", api=api)
        self.count(cause, api)

    def solved(self, cause: str, subject: str) -> None:
        if self.passed:
            self.passed.pop((cause, one_line(subject, 100)), None)

    def once(self, key: str, **facts: str) -> None:
        if self._warnings.is_new(key, *facts.values()):
            log.warning(Notice(key, **facts))

    def unread_body(self, format: str, problem: str) -> None:
        """Problems that differ only in a position, or in a value that they quote, count as one."""
        if self._problems.is_new(format, re.sub(r"""\d+|["'].*["']""", "", one_line(problem))):
            log.warning(Notice("notice.unread_body", format=format, problem=one_line(problem)))


class Origins:
    """Tells which client sent a request, and whether that is only an errand beside an agent's work."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._working: OrderedDict[bytes, tuple[tuple[str, bool], float]] = OrderedDict()  # by tenant

    def of(self, tenant: bytes, headers: Headers, envelope: Envelope, messages: int) -> tuple[str, bool]:
        """The client's name, and whether it is an errand.

        An errand has no tools. It comes from a coding agent, or differs from what its sender is doing.
        """
        agent, shape, now = client_of(headers), (envelope.model[:200], bool(envelope.tools)), self._now()
        usual, at = self._working.get(tenant, (shape, now))
        side = not envelope.tools and bool(agent or (usual != shape and now - at < _BESIDE))
        if envelope.tools or (messages > _OPENING and not side):
            remember(self._working, tenant, (shape, now))
        return agent or one_line(headers.get("user-agent", "").partition(" ")[0], 40), side
