"""Stops summary calls that keep failing."""

from __future__ import annotations

from dataclasses import dataclass

from backfold.core.policy import Policy


@dataclass(slots=True)
class Breaker:
    policy: Policy
    failures: int = 0
    failed_at: float = 0.0

    def is_open(self, now: float) -> bool:
        """After the cool-down one probe gets through; a session has one job, so there is no second."""
        return self.failures >= self.policy.max_failures and now - self.failed_at < self.policy.cooldown

    def fail(self, now: float) -> None:
        self.failures += 1
        self.failed_at = now

    def succeed(self) -> None:
        self.failures = 0

    @property
    def reason(self) -> str:
        return f"circuit_breaker:{self.policy.max_failures}"
