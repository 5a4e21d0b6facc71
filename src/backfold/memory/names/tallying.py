"""Tallying the names of the rounds that are folded, and ranking them. This is the slow part."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from backfold.memory.names.finding import SHORTEST
from backfold.memory.names.odds import odds_of
from backfold.memory.names.reading import read_entry
from backfold.memory.names.uses import Use
from backfold.text import Count
from backfold.transcript.transcript import Entry

_UNUSED = Use()
_LISTED = Use(mentions=1, salience=8)  # all that is known of a name in an index whose tally is gone


class Tally(Struct):
    """Carried from fold to fold, so that each message is read once."""

    uses: Mapping[str, Use] = field(default_factory=dict)
    clock: int = 0  # messages tallied

    # Only landing needs these two, so they are not stored.
    ranked: Sequence[tuple[str, float]] = ()  # the best names first, each with its tokens
    inner: Mapping[str, Collection[str]] = field(default_factory=dict)  # the ranked names inside each

    # Loads a stored tally on demand, since it is large and only the next summary needs it.
    unread: Callable[[], Tally] | None = None

    def read(self) -> Tally:
        """Returns a loaded copy, since the conversation may release this tally meanwhile."""
        return unread() if (unread := self.unread) else replace(self)

    def release(self) -> None:
        self.uses, self.ranked, self.inner, self.unread = {}, (), {}, None


def tally(base: Tally, inherited: Iterable[str], entries: Sequence[Entry], share: int, count: Count) -> Tally:
    """Add the rounds that are being folded. It runs beside the summary."""
    base = base.read()
    uses, clock = dict(base.uses or dict.fromkeys(inherited, _LISTED)), base.clock
    for entry in entries:
        clock += 1
        # The names are not cached, since a zone can be huge.
        for name, use in (entry.names or read_entry(entry)).uses:
            uses[name] = uses.get(name, _UNUSED).then(use, clock)
    odds = {name: odds_of(name, use, clock) for name, use in uses.items()}
    # Keep more names than fit the share, since `index` skips those that the view already shows.
    order = sorted(uses, key=lambda name: ((len(name) + 4) / odds[name], name))
    kept, best = order[: 300 + min(share, 15_000)], order[: 300 + min(share, 5_000)]
    known = dict(base.ranked)
    tokens = {name: known.get(name) or _tokens(name, count) for name in best}
    inner = _inner(best)

    def price(name: str) -> float:
        """Tokens for each chance of use. A name takes the place of those inside it, and does their job."""
        own = tokens[name] / odds[name]
        pieces = inner.get(name, ())
        better = [piece for piece in pieces if tokens[piece] / odds[piece] < own]
        gain = odds[name] + sum(odds[piece] for piece in pieces if piece not in better)
        alone = max(tokens[name] - max((tokens[piece] for piece in better), default=0), 1) / gain
        return max([alone, *(tokens[piece] / odds[piece] for piece in better)])

    ranked = [(name, tokens[name]) for name in sorted(best, key=price)]
    return Tally({name: uses[name] for name in kept}, clock, ranked, inner)


def _tokens(name: str, count: Count) -> float:
    """A counter rounds, and over hundreds of names that would waste a tenth of the share."""
    return max(count(f" {name}" * 4) - 0.5, 1) / 4


def _inner(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """For each name that contains others, those others."""
    known = set(names)
    lengths: dict[str, set[int]] = {}
    for name in names:
        lengths.setdefault(name[:SHORTEST], set()).add(len(name))
    found = {}
    for name in names:
        pieces = (
            name[at : at + length]
            for at in range(len(name) - SHORTEST + 1)
            for length in lengths.get(name[at : at + SHORTEST], ())
            if at + length <= len(name)
        )
        if inner := known.intersection(pieces) - {name}:
            found[name] = tuple(sorted(inner))  # a set's order differs between processes
    return found
