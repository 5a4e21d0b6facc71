"""What a conversation has learned from its requests, their usage and their errors.

The core counts in *units*, which are the sum of our own counts. A `Scale` turns units into the model's tokens
and back, along one rising line through the usage that was observed. So every count in a turn comes from the
same counter, and the usage of an older view is never mistaken for this one's.
"""

from __future__ import annotations

from bisect import bisect_left
from copy import copy
from hashlib import sha256
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from backfold.core.policy import Policy
from backfold.providers.prices import Lifetime, lifetime_of, needs_markers
from backfold.providers.rejections import Rejection
from backfold.transcript.request import Request
from backfold.transcript.seal import Seal
from backfold.transcript.succession import Fingerprint, Succession, opened
from backfold.transcript.transcript import Transcript, within

_SPAN = 1_000  # two observations must be this many units apart for their slope to be trusted
_TELLING = 5_000  # tokens; a shorter prefix may be under the least that a provider caches
_MISSES = 2  # follow-ups in a row, after which no more are tried
_UNUSED = 3  # after edits have wasted this many summaries, no more are bought
_CALM = 10  # calm turns after which wasted summaries are forgotten


class Calibration(Struct):
    """How one model counts, and how much it takes."""

    # (units, tokens) of the smallest and the latest observation. Two are needed to tell a denser
    # tokenizer from text that we never see, such as the tools beside a bare message list.
    smallest: tuple[int, int] | None = None
    latest: tuple[int, int] | None = None
    window: int | None = None  # as the provider's overflow error stated it
    input_limit: int | None = None
    ceiling: int | None = None  # units; a view above this was rejected
    binds_reasoning: bool = False

    def observe(self, units: int, tokens: int) -> None:
        # A server that truncates silently, or a mock, reports far too little. Believing it would overflow.
        if units <= 0 or tokens * 4 < units:
            return
        self.latest = units, tokens
        if self.smallest is None or units <= self.smallest[0] or tokens <= self.smallest[1]:
            self.smallest = self.latest

    def overflowed(self, rejection: Rejection, units: int, output_limit: int) -> None:
        if rejection.limit and rejection.input_only:
            self.input_limit = rejection.limit
        elif rejection.limit:
            self.window = rejection.limit
        self.observe(units, rejection.prompt or rejection.total - output_limit)


class Scale:
    """`density` is the model's tokens per unit before any observation."""

    def __init__(self, calibration: Calibration, density: float) -> None:
        self.density = density
        low_units, low_tokens = calibration.smallest or (0, 0)
        units, tokens = calibration.latest or (0, 0)
        if units - low_units >= _SPAN:
            slope = (tokens - low_tokens) / (units - low_units)
        else:
            slope = (tokens + density * _SPAN) / (units + _SPAN)
        onward = units + 1000, tokens + round(1000 * plausible(slope))
        self._line = sorted({(0, 0), (low_units, low_tokens), (units, tokens), onward})
        self._inverse = [(y, x) for x, y in self._line]

    def tokens(self, units: int) -> int:
        return _along(self._line, units)

    def units(self, tokens: float) -> int:
        """The most units that count as no more than `tokens`."""
        return _along(self._inverse, int(tokens))


def _along(line: list[tuple[int, int]], x: int) -> int:
    at = bisect_left(line, (x,), 1, len(line) - 1)
    (x0, y0), (x1, y1) = line[at - 1], line[at]
    return y0 + (x - x0) * (y1 - y0) // (x1 - x0)


def plausible(slope: float) -> float:
    """A measure of tokens for each unit, held to what a tokenizer can give."""
    return min(max(slope, 0.6), 2.5)


class CacheUse(Struct, array_like=True):
    """How well the provider's prompt cache has served the conversation."""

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


def warmth_of(request: Request, use: CacheUse, succession: Succession | None, now: float) -> Warmth:
    """How this request finds the cache. It also notes the request in `use`."""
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


class Breaker(Struct, frozen=True):
    """Stops summary calls that keep failing. After the cool-down, the conversation's one job is the probe."""

    failures: int = 0
    failed_at: float = 0.0
    open_until: float = 0

    def is_open(self, now: float) -> bool:
        """If the clock was set back to before the failure, the cool-down counts as over."""
        return self.failed_at <= now < self.open_until

    def failed(self, now: float, before: int, policy: Policy) -> Breaker:
        """`before` is the count when the job began, so a failure that several sessions see counts once."""
        if self.failures > before:
            return self
        return Breaker(before + 1, now, now + policy.cooldown if before + 1 >= policy.max_failures else 0)


class Waste(Struct, frozen=True, array_like=True):
    """Summaries that were paid for, and then made void by the client's edits to its history."""

    latest: Seal | None = None  # of the latest paid summary
    count: int = 0
    calm: int = 0  # turns since the last waste, or since the last edit once summaries have stopped
    told: bool = False  # the user has had the event that says so

    @property
    def stops_summaries(self) -> bool:
        return self.count >= _UNUSED

    def after(self, transcript: Transcript, preamble: bytes, *, edited: bool, chunked: bool) -> Waste:
        """After one more turn. `edited` says that the client has changed its history."""
        if edited and self.latest and not self.latest.admits(transcript, preamble):
            lost = 2 if chunked else 1  # a summary in chunks took several calls
            return Waste(None, self.count + lost, 0, self.told)
        if not self.count:
            return self
        calm = 0 if edited and self.stops_summaries else self.calm + 1
        return replace(self, calm=calm, count=self.count if calm < _CALM else 0)


class Learned(Struct):
    """What requests, usage and errors have taught."""

    calibrations: dict[str, Calibration] = field(default_factory=dict, name="gauges")  # by model
    breaker: Breaker = Breaker()
    active_at: float | None = None
    remedy: Literal["bytes", "signature"] | None = None  # what the provider's last error calls for
    last: Fingerprint | None = None
    last_units: int = 0  # of that request's messages, unfolded
    waste: Waste = Waste()
    cache: CacheUse = field(default_factory=CacheUse)
    unseen: int = 0  # the first message in which no call of the fold tool has been looked for
    due_after: int = -1  # where the active zone began when a request was last told that a fold is due

    def calibration(self, model: str) -> Calibration:
        return self.calibrations.get(model) or self.calibrations.setdefault(model, Calibration())

    def inherited(self, *, successor: bool) -> Learned:
        """A copy for a new conversation. Unless it is our `successor`, it gets only the models' facts."""
        calibrations = {model: copy(known) for model, known in list(self.calibrations.items())}
        cache = copy(self.cache) if successor else CacheUse(hits=self.cache.hits, misses=self.cache.misses)
        ours = self if successor else Learned()
        return replace(ours, calibrations=calibrations, cache=cache)
