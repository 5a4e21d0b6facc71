"""What tokens cost with a prompt cache, and how long each provider keeps one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from backfold.providers.plain import Json, get

CACHE_LEAST = 1024  # A prefix of fewer tokens is not cached.
_MINUTE, _HOUR = 60, 3600
_USUAL = 5 * _MINUTE


class Lifetime(NamedTuple):
    """The seconds for which an unused prefix stays cached."""

    least: float = _USUAL
    most: float = _USUAL
    write: float = 0  # If this lifetime costs extra, a write costs this multiple of the input's price.

    @property
    def is_long(self) -> bool:
        return self.most > _USUAL


class Rates(NamedTuple):
    """Dollars per million tokens. The defaults stand in for a model that the table lacks."""

    input: float = 3.0
    output: float = 15.0
    cache_read: float = 0.3
    cache_write: float = 3.75


@dataclass(frozen=True, slots=True)
class Prices:
    """A model's prices. Each tier's rates apply to the whole of a prompt that is over the tier's size."""

    tiers: tuple[tuple[int, Rates], ...] = ((0, Rates()),)
    listed: bool = False

    def at(self, prompt: int, lifetime: Lifetime | None = None) -> Rates:
        rates = next(rates for start, rates in reversed(self.tiers) if prompt > start or not start)
        if lifetime and lifetime.write:
            return rates._replace(cache_write=rates.input * lifetime.write)
        return rates

    def turn(
        self,
        prompt: int,
        output: int = 0,
        *,
        repeated: int = 0,
        pause: float = 0,
        lifetime: Lifetime | None = None,
    ) -> float:
        """Dollars for a turn whose first `repeated` tokens also opened a request `pause` seconds earlier."""
        is_warm = pause <= (lifetime or Lifetime()).least
        cached = repeated if is_warm and repeated >= CACHE_LEAST else 0
        return self.billed(prompt, output, cached=cached, written=prompt - cached, lifetime=lifetime)

    def billed(
        self, prompt: int, output: int, *, cached: float, written: float, lifetime: Lifetime | None = None
    ) -> float:
        """Dollars for a call whose use of the cache is known."""
        rates, plain = self.at(prompt, lifetime), max(prompt - cached - written, 0)
        read = cached * rates.cache_read + written * rates.cache_write + plain * rates.input
        return (read + output * rates.output) / 1e6

    def summary(self, prompt: int, output: int, *, cached: int = 0) -> float:
        """A summary's prompt is never sent again, so none of it is written to the cache."""
        return self.billed(prompt, output, cached=cached, written=0)


def lifetime_of(request: Json, model: str, marker: object) -> Lifetime:
    """How long this request stays cached. `marker` is the value of its newest cache marker, if any."""
    asked = (
        get(marker, "ttl")
        or get(request, "cache_control", "ttl")
        or get(request, "prompt_cache_options", "ttl")
    )
    if asked == "1h":
        return Lifetime(_HOUR, _HOUR, 2.0)
    if asked == "12h":
        return Lifetime(12 * _HOUR, 12 * _HOUR, 2.5)
    version = re.search(r"gpt-(\d+)(?:\.(\d+))?(?![\do])", model)
    number = (int(version[1]), int(version[2] or 0)) if version else (0, 0)
    if number >= (5, 6):
        return Lifetime(30 * _MINUTE, 30 * _MINUTE)
    kept = get(request, "prompt_cache_retention") or ("24h" if (4, 1) <= number < (6, 0) else None)
    return Lifetime(most=24 * _HOUR) if kept == "24h" else Lifetime()


def needs_markers(request: Json, model: str) -> bool:
    """Whether the provider caches a prefix only if a cache marker ends it."""
    return "claude" in model or get(request, "prompt_cache_options", "mode") == "explicit"
