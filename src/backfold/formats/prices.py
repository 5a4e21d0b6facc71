"""What tokens cost, with a prompt cache."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime

from backfold.formats.models import entries

_CACHE_SECONDS = 300  # how long a provider keeps a cached prefix
_CACHE_LEAST = 1024  # tokens; a shorter prefix is not cached


@dataclass(frozen=True, slots=True)
class Prices:
    """Dollars per million tokens. The defaults stand in for a model that the table lacks."""

    input: float = 3.0
    output: float = 15.0
    cache_read: float = 0.3
    cache_write: float = 3.75
    listed: bool = False

    def turn(self, prompt: int, output: int = 0, *, repeated: int = 0, pause: float = 0) -> float:
        """The prompt's first `repeated` tokens also opened a request `pause` seconds earlier."""
        cached = repeated if repeated >= _CACHE_LEAST and pause <= _CACHE_SECONDS else 0
        return (cached * self.cache_read + (prompt - cached) * self.cache_write + output * self.output) / 1e6

    def summary(self, prompt: int, output: int) -> float:
        """A summary's prompt is new each time, so none of it is cached."""
        return (prompt * self.input + output * self.output) / 1e6


def prices_of(model: str) -> Prices:
    """Where prices rise with the prompt's size, these are the lowest."""
    for entry in entries(model) if model else ():
        listed = entry.get_prices(datetime.now(UTC))
        found = (
            getattr(listed, f"{name}_mtok", None) for name in ("input", "output", "cache_read", "cache_write")
        )
        base, output, read, write = (float(getattr(price, "base", price) or 0) for price in found)
        if base:
            return Prices(base, output, read or base, write or base, listed=True)
    return Prices()
