"""What a conversation knows about its provider's prompt cache."""

from __future__ import annotations

from hashlib import sha256

from msgspec import Struct

from backfold.providers.prices import Lifetime, lifetime_of, needs_markers
from backfold.transcript.request import Request
from backfold.transcript.succession import Succession, opened
from backfold.transcript.transcript import within

_TELLING = 5_000  # tokens; a shorter prefix may be under the least that a provider caches
_MISSES = 2  # follow-ups in a row, after which no more are tried


class CacheUse(Struct, array_like=True):
    sent_at: float = 0
    setup: bytes = b""  # a hash of the last request's model, system text and tools
    unsteady: bool = False  # those have changed between two turns, or a change has cost it a fold
    hits: float = 1.0  # of what should have been read from the cache lately, the share that was
    misses: int = 0  # follow-ups in a row that missed the cache, or gave no summary
    rent: float = 0  # dollars that old tokens have cost since the last fold

    @property
    def serves_summaries(self) -> bool:
        return self.hits >= 0.5 and self.misses < _MISSES

    def observe(self, expected: int, cached: int | None) -> None:
        if cached is not None and expected >= _TELLING:
            self.hits += (min(cached / expected, 1) - self.hits) / 3


class Warmth(Struct, frozen=True):
    """The cache, as one request finds it."""

    lifetime: Lifetime = Lifetime()
    in_use: bool = False  # the request asks for caching, or need not ask
    length: int = 0  # the leading messages whose view should be cached


def arrive(use: CacheUse, request: Request, succession: Succession | None, now: float) -> Warmth:
    transcript, body, model = request.transcript, request.body or {}, request.envelope.model
    # A bare list hides the markers that its caller adds later.
    marked = within(transcript.marked, (0, 0, *transcript.starts[-2:])[-2], len(transcript))
    in_use = bool(marked or body.get("cache_control")) or not needs_markers(body, model)
    marker = transcript.entries[marked[-1]].message.marker if marked else None
    lifetime = lifetime_of(body, model, marker and marker[1])
    leading = transcript.unkeyed_hash(0, opened(transcript))
    setup = sha256(ascii(model).encode() + request.preamble.hash + leading).digest()[:8]
    use.unsteady = use.unsteady or bool(succession and succession.turns and use.setup not in (b"", setup))
    follows = succession and not succession.edited and succession.turns <= 1 and setup == use.setup
    warm = in_use and follows and now - use.sent_at < lifetime.least
    use.sent_at, use.setup = now, setup
    return Warmth(lifetime, in_use, transcript.newest_round() if warm else 0)
