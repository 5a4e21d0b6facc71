"""What tokens cost, with a prompt cache."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime

from backfold.formats.models import entries


@dataclass(frozen=True, slots=True)
class Prices:
    """Dollars per million tokens. The defaults stand in for a model that the table lacks."""

    input: float = 3.0
    output: float = 15.0
    cache_read: float = 0.3
    cache_write: float = 3.75
    listed: bool = False

    def turn(self, cached: int, fresh: int, output: int) -> float:
        return (cached * self.cache_read + fresh * self.cache_write + output * self.output) / 1e6

    def summary(self, prompt: int, output: int) -> float:
        """Its prompt is written anew, so none of it is cached."""
        return (prompt * self.input + output * self.output) / 1e6


def prices_of(model: str) -> Prices:
    """The lowest tier's."""
    for entry in entries(model) if model else ():
        listed = entry.get_prices(datetime.now(UTC))
        found = (
            getattr(listed, f"{name}_mtok", None) for name in ("input", "output", "cache_read", "cache_write")
        )
        base, output, read, write = (float(getattr(price, "base", price) or 0) for price in found)
        if base:
            return Prices(base, output, read or base, write or base, listed=True)
    return Prices()
