"""Stops summary calls that keep failing."""

from __future__ import annotations

import math
from dataclasses import dataclass

from backfold.core.policy import Policy


@dataclass(slots=True)
class Breaker:
    policy: Policy
    failures: int = 0
    failed_at: float = 0.0

    def is_open(self, now: float) -> bool:
        """After the cool-down one probe gets through; a session has one job, so there is no second."""
        return now < self.open_until

    @property
    def open_until(self) -> float:
        tripped = self.failures >= self.policy.max_failures
        return self.failed_at + self.policy.cooldown if tripped else -math.inf

    def fail(self, now: float, before: int) -> None:
        """`before` is the count when the job began, so a failure that many hear of is counted once."""
        if self.failures <= before:
            self.failures, self.failed_at = before + 1, now

    def succeed(self) -> None:
        self.failures = 0

    @property
    def reason(self) -> str:
        return f"circuit_breaker:{self.policy.max_failures}"
