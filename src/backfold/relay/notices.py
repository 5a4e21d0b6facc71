"""Warnings about what the relay passes on without acting. Each is given once."""

from __future__ import annotations

import logging
import re
from typing import NamedTuple

from backfold.phrases import Notice
from backfold.text import one_line

log = logging.getLogger("backfold")

_MOST_PROBLEMS = 100


class Passed(NamedTuple):
    """Requests that went on as they came."""

    cause: str  # names a phrase
    subject: str  # such as the model
    requests: int
    last_at: float


class Notices:
    def __init__(self) -> None:
        self.passed: dict[tuple[str, str], Passed] = {}
        self._said: set[object] = set()
        self._problems: set[tuple[str, str]] = set()

    def count(self, cause: str, subject: str, now: float) -> None:
        """For the live page, where nothing else would show them."""
        key = cause, one_line(subject, 100)
        if (known := self.passed.get(key)) or len(self.passed) < _MOST_PROBLEMS:
            self.passed[key] = Passed(*key, known.requests + 1 if known else 1, now)

    def passed_on(self, cause: str, now: float, api: str = "") -> None:
        """Says why once, and counts every time."""
        self.once(f"notice.{cause}", api=api)
        self.count(cause, api, now)

    def solved(self, cause: str, subject: str) -> None:
        if self.passed:
            self.passed.pop((cause, one_line(subject, 100)), None)

    def once(self, key: str, **facts: str) -> None:
        if (news := (key, *facts.values())) not in self._said:
            self._said.add(news)
            log.warning(Notice(key, **facts))

    def unread_body(self, format: str, problem: str) -> None:
        """Problems that differ only in a position, or in a value that they quote, count as one."""
        kind = format, re.sub(r"""\d+|["'].*["']""", "", one_line(problem))
        if kind not in self._problems and len(self._problems) < _MOST_PROBLEMS:
            self._problems.add(kind)
            log.warning(Notice("notice.unread_body", format=format, problem=one_line(problem)))
