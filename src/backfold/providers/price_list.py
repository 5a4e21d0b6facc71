"""Models' prices today, from the table that genai-prices ships.

Prices change with the date, so this file reads the clock. `prices` is the pure part that the core may import.
"""

from __future__ import annotations

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from backfold.providers.models import entries
from backfold.providers.prices import Prices, Rates


@lru_cache(256)
def prices_of(model: str) -> Prices:
    for entry in entries(model) if model else ():
        listed = entry.get_prices(datetime.now(UTC))
        prices = [getattr(listed, f"{name}_mtok", None) for name in Rates._fields]
        if _at(prices[0], 0):
            starts = sorted({0, *(tier.start for price in prices for tier in getattr(price, "tiers", ()))})
            return Prices(tuple((start, _rates(prices, start)) for start in starts), listed=True)
    return Prices()


def _rates(prices: list[Any], start: int) -> Rates:
    base, output, read, write = (_at(price, start) for price in prices)
    return Rates(base, output, read or base, write or base)


def _at(price: Any, start: int) -> float:
    reached = [tier.price for tier in getattr(price, "tiers", ()) if tier.start <= start]
    return float(reached[-1] if reached else getattr(price, "base", price) or 0)
